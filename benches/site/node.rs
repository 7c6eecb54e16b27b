//! One subject of a comparison: a hub or none, its links, and client-go's informers behind it.

use std::{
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
    Lab, go,
    hub::Hub,
    link::{Cut, Link},
    manager::Manager,
    objects,
    process::{self, Process},
    until, yurthub,
};

use crate::{
    report::{Report, Subject},
    usage::Usage,
};

pub struct Informers(Child, Lines<BufReader<ChildStdout>>);

impl Informers {
    /// How many slices they hold, and at which version.
    pub async fn slices(&mut self) -> [f64; 2] {
        self.0.stdin.as_mut().unwrap().write_all(b"\n").await.unwrap();
        let line = self.1.next_line().await.unwrap().unwrap();
        line.split_once(' ').map(|(count, version)| [count, version].map(|number| number.parse().unwrap())).unwrap()
    }
}

/// As after a boot. Linux caches a file that was just written in larger pieces, and makes each resident whole.
fn forget_pages(binary: &Path) {
    let file = std::fs::File::open(binary).unwrap();
    file.sync_all().unwrap();
    rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
}

pub struct Node {
    subject: Subject,
    /// Its link, its addresses and its disk, whatever runs there.
    pub place: Hub,
    to_the_manager: Option<Link>,
    /// The Go program's job that runs its informers.
    pub clients: &'static str,
    yurthub: Option<PathBuf>,
    process: Option<Process>,
    pub informers: Option<Informers>,
}

impl Node {
    /// One for each subject that can be run, on a cluster that is ready for them, and the names of their Nodes.
    pub async fn all(
        lab: &Lab,
        manager: &Manager,
        yurthub: Option<PathBuf>,
        earlier: Option<PathBuf>,
    ) -> (Vec<Self>, String) {
        let mut nodes = Vec::new();
        for subject in [Subject::Poolhub, Subject::YurtHub, Subject::NoHub, Subject::Earlier, Subject::Managed] {
            let place = lab.hub(subject.node());
            let mut node = Self {
                subject,
                place,
                to_the_manager: None,
                clients: "node",
                yurthub: None,
                process: None,
                informers: None,
            };
            match (subject, &yurthub, &earlier) {
                (Subject::YurtHub, None, _) | (Subject::Earlier, _, None) => continue,
                (Subject::YurtHub, ..) => node.yurthub.clone_from(&yurthub),
                (Subject::Earlier, _, Some(binary)) => node.place.binary.clone_from(binary),
                (Subject::Managed, ..) => node.to_the_manager = Some(manager.link_from(&mut node.place)),
                _ => node.place.flags.push("--enable-deltas=false".into()),
            }
            forget_pages(node.yurthub.as_ref().unwrap_or(&node.place.binary));
            lab.admin.create("/api/v1/nodes", &objects::node(&node.place.name)).await;
            nodes.push(node);
        }
        let names = Vec::from_iter(nodes.iter().map(|node| &*node.place.name));
        yurthub::prepare_cluster(lab, &names).await;
        let names = names.join(" ");
        (nodes, names)
    }

    fn links(&self) -> impl Iterator<Item = &Link> {
        self.to_the_manager.iter().chain([&self.place.link])
    }

    pub async fn cut(&mut self, cut: Cut) {
        join_all(self.to_the_manager.iter_mut().chain([&mut self.place.link]).map(|link| link.cut(cut))).await;
    }

    pub fn heal(&mut self) {
        self.to_the_manager.iter_mut().chain([&mut self.place.link]).for_each(Link::heal);
    }

    pub fn is_hub(&self) -> bool {
        self.subject != Subject::NoHub
    }

    pub fn url(&self) -> String {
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
    pub async fn start(&mut self, lab: &Lab) -> f64 {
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
        command
            .args([self.clients, &self.url()])
            .arg(lab.path(&format!("{}.pem", self.place.name)))
            .arg(&self.place.name);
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

    pub async fn stop(&mut self) {
        self.informers = None;
        if let Some(process) = self.process.take() {
            process.terminate().await;
        }
    }

    pub async fn until_at(&mut self, version: f64) {
        let informers = self.informers.as_mut().unwrap();
        until("the informers have the last change", async || (informers.slices().await[1] >= version).then_some(()))
            .await;
    }

    pub fn usage(&self) -> Usage {
        self.process.as_ref().map_or_else(Usage::default, |process| Usage::of(process.id()))
    }

    pub fn wan_kb(&self) -> f64 {
        self.links().map(Link::bytes).sum::<u64>() as f64 / 1000.0
    }

    pub fn note(&self, report: &mut Report, name: &str, value: f64) {
        if self.is_hub() || ["WAN", "Time", "Added"].iter().any(|word| name.starts_with(word)) {
            report.add(name, self.subject, value);
        }
    }
}
