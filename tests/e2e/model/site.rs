//! One hub, its link and the scripted upstream. A `Lab` would start etcd and kube-apiserver too.

use std::net::IpAddr;

use serde_json::Value;
use tempfile::TempDir;
use tokio::task::JoinSet;

use super::{upstream::Upstream, world::Caller};
use lab::{
    Network,
    client::Client,
    link::Link,
    pki::Pki,
    process::{self, Process},
    scripted, until,
};

pub struct Site {
    hub: Option<Process>,
    pub link: Link,
    ip: IpAddr,
    _server: JoinSet<()>,
    _network: Network,
    home: TempDir,
}

impl Site {
    pub async fn new(upstream: Upstream) -> Self {
        let (home, network) = (TempDir::with_prefix("poolhub-model-").unwrap(), Network::claim());
        let (pki, address) = (Pki::new(home.path()), (network.host(1), 6443).into());
        let certificate = pki.server("apiserver", [network.host(2)]);
        let server = scripted::serve_as(&certificate, address, move |request| upstream.clone().answer(request)).await;
        let link = Link::open((network.host(2), 6443).into(), address);
        pki.kubeconfig("n1", &link.url(), Some(&pki.node("n1")));
        Self { hub: None, link, ip: network.host(3), _server: server, _network: network, home }
    }

    pub fn client(&self, caller: Caller) -> Client {
        let client = Client::plain((self.ip, 10261).into());
        if caller == Caller::Pod { client.bearer("the-pods-token") } else { client }
    }

    fn admin(&self) -> Client {
        Client::plain((self.ip, 10267).into())
    }

    pub async fn start(&mut self) {
        let (home, ip) = (self.home.path().display(), self.ip);
        let mut command = process::command(process::poolhub());
        command.args([
            format!("--kubeconfig={home}/n1.conf"),
            format!("--root-dir={home}/root"),
            format!("--disk-cache-path={home}/cache"),
            format!("--bind-address={ip}"),
            format!("--bind-proxy-address={ip}"),
            format!("--node-ip={ip}"),
        ]);
        command.args(["--node-name=n1", "--enable-dummy-if=false"]);
        // Neither a held reply nor a busy machine may pass for an outage.
        command.args(["--heartbeat-timeout-seconds=8", "--heartbeat-interval-seconds=40"]);
        let mut hub = Process::spawn(&mut command, &self.home.path().join("hub.log"));
        until("the hub is ready", async || {
            hub.assert_running();
            self.admin().try_get("/v1/readyz").await.ok().filter(|reply| reply.code == 200)
        })
        .await;
        self.hub = Some(hub);
    }

    pub async fn stop(&mut self) {
        assert!(self.hub.take().unwrap().terminate().await.success());
    }

    pub fn kill(&mut self) {
        self.hub = None;
    }

    pub async fn status(&self) -> Value {
        self.admin().get("/v1/status").await.ok()
    }

    pub async fn commits(&self) -> u64 {
        let metrics = self.admin().get("/metrics").await.text();
        metrics.lines().find_map(|line| line.strip_prefix("poolhub_store_commits_total ")?.parse().ok()).unwrap()
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.home.path().join("hub.log")).unwrap_or_default()
    }
}
