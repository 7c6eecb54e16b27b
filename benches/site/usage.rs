//! What a process has used, by the kernel's account.

use std::fs;

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub cpu_seconds: f64,
    pub resident_mib: f64,
    pub peak_mib: f64,
    /// Without the pages of files, which the kernel can take back.
    pub anonymous_mib: f64,
    pub disk_bytes: f64,
    pub descriptors: usize,
}

impl Usage {
    pub fn of(pid: u32) -> Self {
        let field = |file: &str, name: &str| {
            let text = fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
            text.lines()
                .find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse::<f64>().ok())
                .unwrap()
        };
        // Nanoseconds, but only of the threads that are alive. Ticks are coarse, and of all.
        let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
        let on_cpu = |thread: fs::DirEntry| {
            fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').next()?.parse::<f64>().ok()
        };
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
        let ticks: f64 = stat
            .rsplit(") ")
            .next()
            .unwrap()
            .split(' ')
            .skip(11)
            .take(2)
            .map(|ticks| ticks.parse::<f64>().unwrap())
            .sum();
        Self {
            cpu_seconds: (threads.filter_map(on_cpu).sum::<f64>() / 1e9).max(ticks / 100.0),
            resident_mib: field("status", "VmRSS:") / 1024.0,
            anonymous_mib: field("status", "RssAnon:") / 1024.0,
            peak_mib: field("status", "VmHWM:") / 1024.0,
            disk_bytes: field("io", "write_bytes:"),
            descriptors: fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count(),
        }
    }
}
