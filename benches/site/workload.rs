//! The node workload: 69 protobuf informers behind poolhub, behind YurtHub, and with no hub.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdout},
    time::sleep,
};

use lab::{
    Lab,
    client::PROTOBUF,
    go,
    hub::Hub,
    link::Cut,
    objects::{self, ALL_SERVICES, ALL_SLICES},
    process::{self, Process},
    until, yurthub,
};

use crate::{
    report::{Report, Subject, plot},
    setting,
    usage::Usage,
};

const MEMORY: &str = "Resident memory, steady, MiB";
const CHANGES_CPU: &str = "CPU for 2,000 changes, s";

/// Runs a job of the Go program as the cluster's administrator, and returns the numbers that it prints.
pub async fn job(lab: &Lab, server: Option<&str>, line: &str) -> Vec<f64> {
    let (mut command, (name, arguments)) = (process::command(go::workload()), line.split_once(' ').unwrap());
    let server = server.map_or(format!("https://{}", lab.cloud.address), String::from);
    command.args([name, &server]).arg(lab.path("admin.pem")).args(arguments.split(' '));
    process::output(command).await.unwrap().split_whitespace().map(|number| number.parse().unwrap()).collect()
}

struct Informers(Child, Lines<BufReader<ChildStdout>>);

impl Informers {
    /// How many slices they hold, and at which version.
    async fn slices(&mut self) -> [f64; 2] {
        self.0.stdin.as_mut().unwrap().write_all(b"\n").await.unwrap();
        let line = self.1.next_line().await.unwrap().unwrap();
        line.split_once(' ').map(|(count, version)| [count, version].map(|number| number.parse().unwrap())).unwrap()
    }
}

struct Node {
    subject: Subject,
    /// Its link, its addresses and its disk, whatever runs there.
    place: Hub,
    yurthub: Option<PathBuf>,
    process: Option<Process>,
    informers: Option<Informers>,
}

impl Node {
    fn is_hub(&self) -> bool {
        self.subject != Subject::NoHub
    }

    fn url(&self) -> String {
        if self.is_hub() { format!("http://{}", self.place.client.address) } else { self.place.link.url() }
    }

    fn command(&self, lab: &Lab, yurthub: &Path) -> Command {
        let (disk, mut command) = (lab.path(&self.place.name), process::command("unshare"));
        let flags = yurthub::prepare_disk(lab, &disk, &self.place.name, &self.place.link.url(), [self.place.ip; 2]);
        let line = format!(
            "mount -t overlay -o lowerdir=etc:/etc overlay /etc && mount --bind var-lib /var/lib && exec {yurthub:?} {flags}"
        );
        command.current_dir(disk).args(["--mount", "sh", "-c", &line]);
        command
    }

    /// Starts the hub and then the informers, as systemd would. Returns the seconds until all have synced.
    async fn start(&mut self, lab: &Lab) -> f64 {
        let start = Instant::now();
        if self.is_hub() {
            let mut command =
                self.yurthub.as_ref().map_or_else(|| self.place.command(), |yurthub| self.command(lab, yurthub));
            self.process = Some(Process::spawn(&mut command, &self.place.log_path()));
            while !self.place.admin.try_get("/v1/readyz").await.is_ok_and(|reply| reply.code == 200) {
                assert!(start.elapsed().as_secs() < 120, "the hub is not ready");
                sleep(Duration::from_millis(5)).await;
            }
        }
        let mut command = tokio::process::Command::from(process::command(go::workload()));
        command.args(["node", &self.url()]).arg(lab.path(&format!("{}.pem", self.place.name))).arg(&self.place.name);
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        tokio::time::timeout(Duration::from_secs(120), lines.next_line())
            .await
            .expect("the informers do not sync")
            .unwrap();
        self.informers = Some(Informers(child, lines));
        start.elapsed().as_secs_f64()
    }

    async fn stop(&mut self) {
        self.informers = None;
        if let Some(process) = self.process.take() {
            process.terminate().await;
        }
    }

    async fn until_at(&mut self, version: f64) {
        let informers = self.informers.as_mut().unwrap();
        until("the informers have the last change", async || (informers.slices().await[1] >= version).then_some(()))
            .await;
    }

    fn usage(&self) -> Usage {
        self.process.as_ref().map_or_else(Usage::default, |process| Usage::of(process.id()))
    }

    fn wan_kb(&self) -> f64 {
        self.place.link.bytes() as f64 / 1000.0
    }

    fn note(&self, report: &mut Report, name: &str, value: f64) {
        if self.is_hub() || ["WAN", "Time", "Added"].iter().any(|word| name.starts_with(word)) {
            report.add(name, self.subject, value);
        }
    }
}

/// Work for the processor is done in turn. The changes and the outage happen once, to all.
async fn round(lab: &Lab, nodes: &mut [Node], services: usize, report: &mut Report) {
    for node in nodes.iter_mut() {
        let _ = fs::remove_dir_all(lab.path(&node.place.name));
        let before = node.wan_kb();
        let time = node.start(lab).await;
        sleep(Duration::from_secs(4)).await;
        node.note(report, "Time to the first sync, s", time);
        node.note(report, "CPU for the first sync, s", node.usage().cpu_seconds);
        node.note(report, "WAN for the first sync, kB", node.wan_kb() - before);
    }

    let before = Vec::from_iter(nodes.iter().map(|node| (node.usage(), node.wan_kb())));
    let version = job(lab, None, &format!("change {services} 2000")).await[0];
    join_all(nodes.iter_mut().map(|node| node.until_at(version))).await;
    // Every change is on disk within a minute.
    sleep(Duration::from_secs(60)).await;
    for (node, (before, wan)) in nodes.iter().zip(before) {
        node.note(report, CHANGES_CPU, node.usage().cpu_seconds - before.cpu_seconds);
        node.note(report, "WAN for 2,000 changes, kB", node.wan_kb() - wan);
        node.note(report, "Disk writes for 2,000 changes, MB", (node.usage().disk_bytes - before.disk_bytes) / 1e6);
        node.note(report, MEMORY, node.usage().resident_mib);
    }
    for node in nodes.iter().filter(|node| node.is_hub()) {
        let before = node.usage();
        job(lab, Some(&node.url()), "list 20").await;
        node.note(report, "CPU for one list of all slices, ms", (node.usage().cpu_seconds - before.cpu_seconds) * 50.0);
    }

    let before = Vec::from_iter(nodes.iter().map(Node::wan_kb));
    join_all(nodes.iter_mut().map(|node| node.place.link.cut(Cut::BlackHole))).await;
    let version = job(lab, None, &format!("change {services} 10")).await[0];
    sleep(Duration::from_secs(55)).await;
    nodes.iter_mut().for_each(|node| node.place.link.heal());
    join_all(nodes.iter_mut().map(|node| node.until_at(version))).await;
    sleep(Duration::from_secs(10)).await;
    for (node, wan) in nodes.iter_mut().zip(before) {
        node.note(report, "WAN after a 55 s outage, kB", node.wan_kb() - wan);
        node.note(report, "Resident memory, peak, MiB", node.usage().peak_mib);
        node.stop().await;
    }

    for node in nodes.iter_mut() {
        let before = node.wan_kb();
        let time = node.start(lab).await;
        sleep(Duration::from_secs(4)).await;
        node.note(report, "Time for an online restart, s", time);
        node.note(report, "WAN for an online restart, kB", node.wan_kb() - before);
        node.stop().await;
        for (cut, how) in [(Cut::Refused, "refused"), (Cut::BlackHole, "black-holed")] {
            if node.is_hub() && services <= 1000 {
                node.place.link.cut(cut).await;
                let time = node.start(lab).await;
                let [slices, _] = node.informers.as_mut().unwrap().slices().await;
                assert_eq!(slices, services as f64, "a hub served part of the slices");
                node.note(report, &format!("Time to sync offline, {how}, s"), time);
                node.stop().await;
            }
        }
        node.place.link.heal();
    }
    // With no hub this compares two direct watches, which shows the method's own noise.
    for node in nodes.iter_mut() {
        node.start(lab).await;
        node.informers = None;
        sleep(Duration::from_secs(3)).await;
        // The direct watch crosses a link of the same kind.
        let delays = job(lab, Some(&node.place.link.url()), &format!("delay {services} {}", node.url())).await;
        node.note(report, "Added event delay, median, ms", delays[0]);
        node.note(report, "Added event delay, 99th percentile, ms", delays[1]);
        node.stop().await;
    }
}

pub async fn run(yurthub: Option<PathBuf>, earlier: Option<PathBuf>) {
    let lab = Lab::start().await;
    let names = &["n1", "n2", "n3", "n4"][..3 + usize::from(earlier.is_some())];
    yurthub::prepare_cluster(&lab, names).await;
    let mut nodes = Vec::new();
    for subject in [Subject::Poolhub, Subject::YurtHub, Subject::NoHub, Subject::Earlier] {
        let mut node = Node { subject, place: lab.hub(subject.node()), yurthub: None, process: None, informers: None };
        match (subject, &yurthub, &earlier) {
            (Subject::YurtHub, None, _) | (Subject::Earlier, _, None) => continue,
            (Subject::YurtHub, ..) => node.yurthub.clone_from(&yurthub),
            (Subject::Earlier, _, Some(binary)) => node.place.binary.clone_from(binary),
            _ => {}
        }
        lab.admin.create("/api/v1/nodes", &objects::node(&node.place.name)).await;
        nodes.push(node);
    }
    let (mut reports, mut sizes, mut made) = (Vec::new(), Vec::new(), 0);
    for services in setting("SERVICES", "1000,10000".to_owned()).split(',').map(|count| count.parse().unwrap()) {
        job(&lab, None, &format!("populate {made} {services} {}", names.join(" "))).await;
        made = services;
        let mut report = Report::default();
        for _ in 0..setting("ROUNDS", 3) {
            round(&lab, &mut nodes, services, &mut report).await;
        }
        let wire =
            join_all([ALL_SERVICES, ALL_SLICES].map(async |uri| lab.admin.accept(PROTOBUF).get(uri).await.body.len()))
                .await;
        sizes.push([
            wire.iter().sum::<usize>() as f64 / 1048576.0,
            report.median(MEMORY, Subject::Poolhub),
            report.median(CHANGES_CPU, Subject::Poolhub),
        ]);
        println!("{}", report.table(&format!("{services} Services")));
        reports.push((format!("{services} Services"), report));
    }
    if let [[wire, memory, cpu], .., [more_wire, more_memory, more_cpu]] = sizes[..] {
        let (added, grown) = (more_wire - wire, more_memory - memory);
        println!(
            "Growth: {grown:.1} MiB for {added:.1} MiB more on the wire ({:.2} times); CPU per change {:.2} times",
            grown / added,
            more_cpu / cpu
        );
    }
    if let Some(svg) = plot(&reports) {
        let file = process::poolhub().with_file_name("performance.svg");
        fs::write(&file, svg).unwrap();
        println!("The plot is {}", file.display());
    }
}
