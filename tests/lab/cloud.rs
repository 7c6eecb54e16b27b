//! etcd and kube-apiserver.

use std::{
    fs,
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
};

use super::{
    Network,
    client::Client,
    link::Link,
    pki::Pki,
    process::{Process, command, output, program},
    until,
};

const KUBERNETES_SERVICE: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(10, 96, 0, 1));

pub struct ControlPlane {
    pub address: SocketAddr,
    pub admin: Client,
    home: PathBuf,
    etcd_ip: IpAddr,
    flags: Vec<String>,
    /// The API server, then etcd: the order in which they end.
    processes: Vec<Process>,
}

impl ControlPlane {
    pub async fn start(pki: &Pki, home: &Path, network: &Network, ip: IpAddr) -> Self {
        let address = SocketAddr::new(ip, 6443);
        pki.server("apiserver", (1..=150).map(|host| network.host(host)).chain([ip, KUBERNETES_SERVICE]));
        let admin = pki.user("admin", "admin", "system:masters");
        pki.kubeconfig("admin", &format!("https://{address}"), Some(&admin));
        let admin = Client::tls(address, Some(&admin));
        let mut cloud = Self {
            address,
            admin,
            home: home.into(),
            etcd_ip: network.host(1),
            flags: Vec::new(),
            processes: Vec::new(),
        };
        cloud.resume().await;
        cloud
    }

    /// Afterwards the API server accepts no earlier resourceVersion: its watch cache starts anew.
    pub async fn restart(&mut self) {
        self.processes.clear();
        self.resume().await;
    }

    /// Gives the API server further flags, which needs a restart. Paths are from the lab's directory.
    pub async fn add_flags(&mut self, flags: &[&str]) {
        self.flags.extend(flags.iter().map(|flag| flag.to_string()));
        self.restart().await;
    }

    /// Takes a backup of etcd, which needs a restart.
    pub async fn back_up(&mut self) {
        self.processes.clear();
        let mut copy = command("cp");
        copy.current_dir(&self.home).args(["-a", "etcd", "etcd-backup"]);
        output(copy).await.unwrap();
        self.resume().await;
    }

    /// Goes back to the backup, and its resourceVersions.
    pub async fn restore(&mut self) {
        self.processes.clear();
        fs::remove_dir_all(self.home.join("etcd")).unwrap();
        fs::rename(self.home.join("etcd-backup"), self.home.join("etcd")).unwrap();
        self.resume().await;
    }

    /// Makes etcd forget every earlier version.
    pub async fn compact(&self) {
        let etcd = Client::plain((self.etcd_ip, 2379).into());
        let status = etcd.post("/v3/maintenance/status", &serde_json::json!({})).await.ok();
        etcd.post("/v3/kv/compaction", &serde_json::json!({"revision": status["header"]["revision"]})).await.ok();
    }

    async fn resume(&mut self) {
        let (client, peer) = (format!("http://{}:2379", self.etcd_ip), format!("http://{}:2380", self.etcd_ip));
        let mut etcd = command(program("etcd"));
        etcd.current_dir(&self.home).args(["--data-dir=etcd", "--heartbeat-interval=10", "--election-timeout=100"]);
        // No test cuts the control plane's power.
        etcd.arg("--unsafe-no-fsync");
        etcd.args(["--listen-client-urls", &client, "--advertise-client-urls", &client, "--listen-peer-urls", &peer]);
        self.processes.push(Process::spawn(&mut etcd, &self.home.join("etcd.log")));
        let etcd = Client::plain((self.etcd_ip, 2379).into());
        self.until_ok(&etcd, "/health").await;

        self.processes.insert(0, self.spawn_server(self.address.ip(), &client));
        for path in ["/readyz", "/api/v1/namespaces/kube-node-lease", "/api/v1/namespaces/default/services/kubernetes"]
        {
            self.until_ok(&self.admin.clone(), path).await;
        }
        // No controller manager runs to create it.
        self.admin
            .post("/api/v1/namespaces/default/serviceaccounts", &serde_json::json!({"metadata": {"name": "default"}}))
            .await;
    }

    fn spawn_server(&self, ip: IpAddr, etcd_url: &str) -> Process {
        let ip = ip.to_string();
        let mut server = command(program("kube-apiserver"));
        // It would spend much of its start on collecting garbage.
        server.env("GOGC", "400");
        server
            .current_dir(&self.home)
            .args(["--etcd-servers", etcd_url, "--bind-address", &ip, "--advertise-address", &ip])
            .args([
                "--tls-cert-file=apiserver.pem",
                "--tls-private-key-file=apiserver.pem",
                "--client-ca-file=ca.crt",
                "--authorization-mode=Node,RBAC",
                "--enable-admission-plugins=NodeRestriction",
                "--enable-bootstrap-token-auth",
                "--allow-privileged",
                "--endpoint-reconciler-type=none",
                "--feature-gates=WatchList=true",
                "--service-cluster-ip-range=10.96.0.0/16",
                "--service-account-issuer=https://kubernetes.default.svc",
                "--service-account-key-file=sa.pub",
                "--service-account-signing-key-file=sa.key",
                "--kubelet-client-certificate=admin.pem",
                "--kubelet-client-key=admin.pem",
            ])
            .args(&self.flags);
        // A second one would add to the first.
        if !self.flags.iter().any(|flag| flag.starts_with("--kubelet-preferred-address-types")) {
            server.arg("--kubelet-preferred-address-types=InternalIP");
        }
        Process::spawn(&mut server, &self.home.join("apiserver.log"))
    }

    /// A second API server at `ip`. It reaches etcd over the returned link, so it can be made to lag.
    pub async fn add_server(&mut self, ip: IpAddr) -> Link {
        let to_etcd = Link::open((ip, 2379).into(), (self.etcd_ip, 2379).into());
        self.processes.insert(0, self.spawn_server(ip, &format!("http://{}", to_etcd.address)));
        self.until_ok(&Client::tls((ip, 6443).into(), Some(&self.home.join("admin.pem"))), "/readyz").await;
        to_etcd
    }

    async fn until_ok(&mut self, client: &Client, path: &str) {
        until(path, async || {
            self.processes.iter_mut().for_each(Process::assert_running);
            client.try_get(path).await.ok().filter(|reply| reply.code == 200)
        })
        .await;
    }
}
