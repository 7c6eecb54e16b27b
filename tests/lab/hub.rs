//! One poolhub process, with its own disk and its own link to the cloud.

use std::{net::IpAddr, path::PathBuf, process::Command, sync::Arc, time::Duration};

use serde_json::Value;

use super::{
    Home, Lab, POOL,
    client::Client,
    link::{Cut, Link, SilentPort},
    process::{self, Process},
    until, until_eq,
};

pub struct Hub {
    process: Option<Process>,
    pub binary: PathBuf,
    pub name: String,
    pub ip: IpAddr,
    pub link: Link,
    /// The proxy's port. Without a token its caller is the node.
    pub client: Client,
    pub admin: Client,
    /// For clients of the hub.
    pub kubeconfig: PathBuf,
    pub flags: Vec<String>,
    pub variables: Vec<(&'static str, String)>,
    home: Arc<Home>,
}

impl Hub {
    pub(super) fn new(lab: &Lab, index: u8) -> Self {
        let (name, ip, link) = (format!("n{index}"), lab.host(10 + index), lab.link(100 + index));
        let own = lab.pki.kubeconfig(&name, &link.url(), Some(&lab.pki.node(&name)));
        let (own, disk) = (own.display(), lab.path(&name));
        let disk = disk.display();
        let flags = [
            format!("--kubeconfig={own}"),
            format!("--node-name={name}"),
            format!("--nodepool-name={POOL}"),
            format!("--root-dir={disk}/root"),
            format!("--disk-cache-path={disk}/cache"),
            format!("--bind-address={ip}"),
            format!("--bind-proxy-address={ip}"),
            format!("--node-ip={ip}"),
            "--enable-dummy-if=false".into(),
        ];
        Self {
            process: None,
            binary: process::poolhub(),
            kubeconfig: lab.pki.kubeconfig(&format!("via-{name}"), &format!("http://{ip}:10261"), None),
            client: Client::plain((ip, 10261).into()),
            admin: Client::plain((ip, 10267).into()),
            flags: flags.into(),
            variables: Vec::new(),
            home: Arc::clone(&lab.home),
            name,
            ip,
            link,
        }
    }

    /// Joins the coordinator at `ip`, and runs it if that is this hub's address. A cut is a cut: no peer relays.
    pub fn join(&mut self, ip: IpAddr) {
        self.flags.extend([
            "--enable-coordinator".into(),
            "--pool-relay=off".into(),
            format!("--coordinator-server-addr=https://{ip}:10270"),
        ]);
        self.flags.extend((ip == self.ip).then(|| "--serve-coordinator".into()));
    }

    /// Gives it `--pool=auto` in the place of its pool's name, and these further flags.
    pub fn find_its_pool(&mut self, flags: &[&str]) {
        self.flags.retain(|flag| !flag.starts_with("--nodepool-name"));
        self.flags.extend(["--pool=auto"].iter().chain(flags).map(|flag| flag.to_string()));
    }

    /// What one of the program's commands prints about this hub.
    pub async fn run(&self, arguments: &[&str]) -> Result<String, String> {
        let mut command = process::command(&self.binary);
        command.args(arguments).arg(format!("--bind-address={}", self.ip));
        process::output(command).await
    }

    /// Writes this hub's kubeconfig for the site, and returns its path.
    pub async fn site_kubeconfig(&self) -> PathBuf {
        let file = self.home.0.path().join(format!("{}.site.conf", self.name));
        std::fs::write(&file, self.run(&["kubeconfig"]).await.unwrap()).unwrap();
        file
    }

    /// For a test that counts outages: a busy machine must not pass for one.
    pub fn patient(mut self) -> Self {
        self.flags.push("--heartbeat-timeout-seconds=4".into());
        self
    }

    /// For a link that never falls silent. By default, an API server that a busy machine holds up for
    /// 2 s is passed over for the cache.
    pub fn unhurried(mut self) -> Self {
        self.flags.extend(["--heartbeat-timeout-seconds=10".into(), "--heartbeat-interval-seconds=30".into()]);
        self
    }

    pub fn store(&self) -> PathBuf {
        self.home.0.path().join(&self.name).join("cache/_internal/poolhub")
    }

    pub fn log_path(&self) -> PathBuf {
        self.home.0.path().join(format!("{}.hub.log", self.name))
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.log_path()).unwrap()
    }

    pub fn command(&self) -> Command {
        let mut command = process::command(&self.binary);
        command.args(&self.flags).envs(self.variables.iter().cloned());
        command
    }

    /// Starts the process, and waits until it listens.
    pub async fn spawn(&mut self) {
        let mut process = Process::spawn(&mut self.command(), &self.log_path());
        until("the hub listens", async || {
            process.assert_running();
            self.admin.try_get("/v1/healthz").await.ok()
        })
        .await;
        self.process = Some(process);
    }

    /// Starts the process, and waits until it is ready.
    pub async fn start(&mut self) {
        self.spawn().await;
        until_eq("the hub is ready", "OK", async || self.admin.get("/v1/readyz").await.text()).await;
    }

    pub async fn stop(&mut self) {
        assert!(self.process.take().unwrap().terminate().await.success());
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().unwrap().id()
    }

    pub fn signal(&self, signal: rustix::process::Signal) {
        rustix::process::kill_process(rustix::process::Pid::from_raw(self.pid() as i32).unwrap(), signal).unwrap();
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    /// Kills it, and leaves its address as silent as a dead machine's for as long as the result is kept.
    pub fn die(&mut self) -> Vec<SilentPort> {
        self.kill();
        [10250, 10269, 10270].map(|port| SilentPort::new((self.ip, port).into())).into()
    }

    pub async fn restart(&mut self) {
        self.stop().await;
        self.start().await;
    }

    pub async fn status(&self) -> Value {
        self.admin.get("/v1/status").await.ok()
    }

    /// A series without labels.
    pub async fn metric(&self, name: &str) -> u64 {
        let metrics = self.admin.get("/metrics").await.text();
        metrics
            .lines()
            .find_map(|line| line.strip_prefix(name)?.trim().parse().ok())
            .unwrap_or_else(|| panic!("no {name}"))
    }

    /// Waits until a field of the status, named by a JSON pointer, has a value.
    pub async fn until_status(&self, pointer: &str, expected: impl Into<Value>) -> Duration {
        let what = format!("{} has this {pointer}", self.name);
        until_eq(&what, expected.into(), async || self.status().await.pointer(pointer).cloned().unwrap_or_default())
            .await
    }

    /// Waits until a field of the status holds some text.
    pub async fn until_status_has(&self, pointer: &str, text: &str) {
        until_eq(&format!("{} has this in {pointer}", self.name), text, async || {
            let found = self.status().await.pointer(pointer).unwrap().to_string();
            if found.contains(text) { text.into() } else { found }
        })
        .await;
    }

    /// Cuts the link, and returns how long the hub took to notice.
    pub async fn cut(&mut self, cut: Cut) -> Duration {
        self.link.cut(cut).await;
        until_eq("the hub has lost its uplink", false, async || self.status().await["cloud"]["via"] == "direct").await
    }

    /// Heals the link, and returns how long the hub took to notice.
    pub async fn heal(&mut self) -> Duration {
        self.link.heal();
        self.until_status("/cloud/via", "direct").await
    }

    pub async fn kubectl(&self, arguments: &[&str]) -> Result<String, String> {
        process::kubectl(&self.kubeconfig, arguments).await
    }
}

/// Waits until exactly one of these hubs leads, and the others follow it and read from the
/// coordinator. Returns the leader's index.
pub async fn until_settled(hubs: &[&Hub]) -> usize {
    until("the pool has settled", async || {
        let mut statuses = Vec::new();
        for hub in hubs {
            statuses.push(hub.status().await);
        }
        let leader = statuses.iter().position(|status| status["role"] == "Leader")?;
        let settled = |(index, status): (usize, &Value)| {
            let (role, source) = if index == leader { ("Leader", "cloud") } else { ("Follower", "coordinator") };
            status["role"] == role
                && status["poolScopedSource"] == source
                && status["leader"] == *hubs[leader].name
                && status["coordinator"]["ready"] == true
        };
        statuses.iter().enumerate().all(settled).then_some(leader)
    })
    .await
}
