//! One poolhub-manager process, its chart, and an API server that uses its tunnel.

use std::{
    fs, io,
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::{
    Home, Lab,
    client::Client,
    hub::Hub,
    link::Link,
    objects::{PODS, at},
    pki::{self, Pki},
    process::{self, Process},
    repository, until, until_eq,
};

pub const UNREACHABLE: &str = "node.kubernetes.io/unreachable";
pub const OWN_LIMIT: &str = "poolhub.io/toleration-seconds";
pub const REPORT: &str = "poolhub.io/report";

pub struct Manager {
    process: Option<Process>,
    pub ip: IpAddr,
    pub health: Client,
    pub kubeconfig: PathBuf,
    pub flags: Vec<String>,
    log: PathBuf,
    _home: Arc<Home>,
}

impl Lab {
    /// A manager with the administrator's rights, not yet started.
    pub fn manager(&self, index: u8) -> Manager {
        let ip = self.host(60 + index);
        Manager {
            process: None,
            ip,
            health: Client::plain((ip, 10280).into()),
            kubeconfig: self.path("admin.conf"),
            flags: vec![format!("--health-bind-address={ip}:10280")],
            log: self.path(&format!("m{index}.manager.log")),
            _home: Arc::clone(&self.home),
        }
    }

    /// Makes a CA and a certificate for a tunnel at this address, and returns the flags that offer it.
    pub fn tunnel_flags(&self, address: SocketAddr) -> [String; 2] {
        let directory = self.path("tunnel");
        fs::create_dir_all(&directory).unwrap();
        let pair = Pki::new(&directory).server("own", [address.ip()]);
        ["tls.crt", "tls.key"].iter().for_each(|name| _ = fs::copy(&pair, directory.join(name)).unwrap());
        [format!("--tunnel-addr={address}"), format!("--tunnel-tls-dir={}", directory.display())]
    }

    /// A manager that serves deltas and does nothing else, not yet started.
    pub fn delta_manager(&self, flags: &str) -> Manager {
        let manager = self.manager(1);
        let tunnel_flags = self.tunnel_flags(manager.tunnel_address());
        let mut manager = manager.listening(&tunnel_flags);
        let own = "--deltas --tunnel=false --evictions=false --fleet-view=false --leader-elect=false";
        manager.flags.extend(own.split(' ').chain(flags.split_whitespace()).map(String::from));
        manager
    }

    /// Waits until the live settings have this key of the manager's.
    pub async fn until_setting(&self, key: &str) {
        let uri = "/api/v1/namespaces/kube-system/configmaps/yurt-hub-cfg";
        until(key, async || self.admin.get(uri).await.json()["data"].get(key).map(drop)).await;
    }

    /// The client certificate of the API server's, as kubeadm names it.
    pub fn api_server_certificate(&self) -> PathBuf {
        self.pki.user("kubelet-client", "kube-apiserver-kubelet-client", "kubeadm:cluster-admins")
    }

    /// Restarts the API server with what the real kubeadm makes of `configs/tunnel`. The manager's CA is `tunnel/ca.crt`.
    pub async fn use_tunnel(&mut self, address: SocketAddr) {
        let configs = repository().join("configs/tunnel");
        let read = |name| fs::read_to_string(configs.join(name)).unwrap();
        let init = json!({"apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "InitConfiguration",
            "localAPIEndpoint": {"advertiseAddress": "192.0.2.1"}, "nodeRegistration": {"name": "cloud", "criSocket": "unix:///none"}});
        let version = format!("kubernetesVersion: v1.{}.0", self.minor().await);
        fs::write(self.path("kubeadm.yaml"), format!("{}{version}\n---\n{init}", read("kubeadm.yaml"))).unwrap();
        let mut kubeadm =
            process::command(tokio::task::spawn_blocking(|| process::for_charts("kubeadm")).await.unwrap());
        kubeadm.args("init phase control-plane apiserver --dry-run --config".split(' ')).arg(self.path("kubeadm.yaml"));
        kubeadm.env("KUBEADM_INIT_DRYRUN_DIR", self.path("kubeadm"));
        process::output(kubeadm).await.unwrap();
        let written = super::files_under(&self.path("kubeadm"));
        let manifest = written.iter().find(|file| file.ends_with("kube-apiserver.yaml")).unwrap();
        let manifest = fs::read_to_string(manifest).unwrap();
        super::assert_has(&manifest, &["mountPath: /etc/kubernetes/poolhub\n", "/apiserver-kubelet-client.key\n"]);

        let (own, certificate) = (self.path("tunnel"), self.api_server_certificate());
        let here = |text: &str| {
            let text = text.replace("/etc/kubernetes/poolhub", own.to_str().unwrap());
            let kubeadms = ["crt", "key"].map(|end| format!("/etc/kubernetes/pki/apiserver-kubelet-client.{end}"));
            kubeadms.iter().fold(text, |text, file| text.replace(file, certificate.to_str().unwrap()))
        };
        let egress = here(&read("egress-selector.yaml")).replace("tunnel.example.com:10281", &address.to_string());
        fs::write(own.join("egress-selector.yaml"), egress).unwrap();
        let flags = manifest.lines().filter_map(|line| line.trim().strip_prefix("- "));
        let flags = Vec::from_iter(
            flags.filter(|flag| flag.contains("--egress") || flag.contains("--kubelet-preferred")).map(here),
        );
        self.cloud.add_flags(&Vec::from_iter(flags.iter().map(String::as_str))).await;
    }

    /// Runs Helm as the cluster's administrator, in the repository.
    pub async fn helm(&self, line: &str) -> Result<String, String> {
        let mut helm = process::command(tokio::task::spawn_blocking(|| process::for_charts("helm")).await.unwrap());
        helm.current_dir(repository()).env("HOME", self.path("")).env("KUBECONFIG", self.path("admin.conf"));
        helm.args(line.split(' '));
        process::output(helm).await
    }

    /// The status of a Site, or null.
    pub async fn site(&self, name: &str) -> Value {
        let reply = self.admin.get(&format!("/apis/poolhub.io/v1alpha1/sites/{name}")).await;
        if reply.code == 200 { reply.json()["status"].take() } else { Value::Null }
    }

    /// Waits until a field of a Site's status, named by a JSON pointer, has a value.
    pub async fn until_site(&self, name: &str, pointer: &str, expected: impl Into<Value>) {
        let field = async || self.site(name).await.pointer(pointer).cloned().unwrap_or_default();
        until_eq(&format!("the Site {name} has this {pointer}"), expected.into(), field).await;
    }

    /// Waits until the pod has this limit for the unreachable taint, or with `None` is held.
    pub async fn until_tolerates(&self, pod: &str, seconds: Option<u64>) {
        until_eq(&format!("{pod} has this toleration"), (seconds, seconds.is_none()), async || {
            let pod = self.admin.get(&at(PODS, pod)).await.ok();
            let own = pod["spec"]["tolerations"].as_array().unwrap().iter().find(|each| each["key"] == UNREACHABLE);
            (
                own.and_then(|own| own["tolerationSeconds"].as_u64()),
                pod["metadata"]["annotations"][OWN_LIMIT].is_string(),
            )
        })
        .await;
    }

    /// How many writes the API server has been asked for, other than Leases and reviews.
    pub async fn writes(&self) -> u64 {
        let metrics = self.admin.get("/metrics").await.text();
        let counts = |line: &&str| {
            let has_any = |parts: &[&str]| parts.iter().any(|part| line.contains(part));
            line.starts_with("apiserver_request_total")
                && !has_any(&["\"GET\"", "\"LIST\"", "\"WATCH\"", "leases", "reviews"])
        };
        metrics.lines().filter(counts).map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
    }

    /// Whether the pod is gone, or is being deleted.
    pub async fn is_evicted(&self, pod: &str) -> bool {
        let reply = self.admin.get(&at(PODS, pod)).await;
        reply.code == 404 || reply.ok()["metadata"]["deletionTimestamp"].is_string()
    }

    /// Waits for an Event in `default` about this object, with this text in its reason or message.
    pub async fn until_event(&self, about: &str, text: &str) {
        let uri = format!("/api/v1/namespaces/default/events?fieldSelector=involvedObject.name%3D{about}");
        until_eq(&format!("{about} has an Event"), text, async || {
            let events = self.admin.get(&uri).await.ok()["items"].take();
            let said = String::from_iter(
                events.as_array().unwrap().iter().map(|event| format!("{}{}", event["reason"], event["message"])),
            );
            if said.contains(text) { text.into() } else { said }
        })
        .await;
    }
}

/// The tolerations of a pod that stays on an unreachable node for so many seconds.
pub fn tolerating(seconds: u64) -> Value {
    json!([{"key": UNREACHABLE, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": seconds}])
}

impl Manager {
    /// Where it takes tunnels, once it has been given `listening`.
    pub fn tunnel_address(&self) -> SocketAddr {
        (self.ip, 10281).into()
    }

    /// With these flags of `Lab::tunnel_flags`, on its own address.
    pub fn listening(mut self, flags: &[String]) -> Self {
        self.flags.extend(flags.iter().cloned().chain([format!("--tunnel-bind-address={}", self.tunnel_address())]));
        self
    }

    /// Gives a hub that has not started a link of its own to this manager.
    pub fn link_from(&self, hub: &mut Hub) -> Link {
        let link = Link::open((hub.link.address.ip(), 10281).into(), self.tunnel_address());
        hub.flags.push(format!("--tunnel-addr={}", link.address));
        link
    }

    fn command(&self) -> Command {
        let mut command = process::command(process::manager());
        command.arg("--kubeconfig").arg(&self.kubeconfig);
        command
    }

    /// Runs it with these arguments alone, until it ends by itself.
    pub async fn run(&self, line: &str) -> Result<String, String> {
        let mut command = self.command();
        command.args(line.split_whitespace());
        tokio::time::timeout(super::PATIENCE, process::output(command)).await.expect("the manager has not ended")
    }

    /// Starts the process, and does not wait.
    pub fn spawn(&mut self) {
        self.process = Some(Process::spawn(self.command().args(&self.flags), &self.log));
    }

    /// Starts the process, and waits until it is ready.
    pub async fn start(&mut self) {
        self.spawn();
        until("the manager is ready", async || {
            self.process.as_mut().unwrap().assert_running();
            self.health.try_get("/readyz").await.ok().filter(|reply| reply.code == 200)
        })
        .await;
    }

    pub async fn stop(&mut self) {
        assert!(self.process.take().unwrap().terminate().await.success());
    }

    /// Tells it to stop, and does not wait.
    pub fn terminate(&self) {
        let pid = rustix::process::Pid::from_raw(self.pid() as i32).unwrap();
        rustix::process::kill_process(pid, rustix::process::Signal::TERM).unwrap();
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().unwrap().id()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    /// A series, with its labels as they are printed.
    pub async fn metric(&self, series: &str) -> Option<u64> {
        let metrics = self.health.get("/metrics").await.text();
        metrics.lines().find_map(|line| line.strip_prefix(series)?.trim().parse().ok())
    }

    pub async fn until_metric(&self, series: &str, expected: u64) {
        until_eq(series, Some(expected), async || self.metric(series).await).await;
    }
}

/// Sends a request's head to a manager, and returns the reply's status line and the connection.
pub async fn ask(tls: &TlsConnector, manager: SocketAddr, head: &str) -> io::Result<(String, TlsStream<TcpStream>)> {
    let stream = TcpStream::connect(manager).await?;
    stream.set_nodelay(true)?;
    let (mut stream, mut reply) = (tls.connect(manager.ip().into(), stream).await?, Vec::new());
    stream.write_all(format!("{head}\r\nHost: manager\r\n\r\n").as_bytes()).await?;
    stream.flush().await?;
    while !reply.ends_with(b"\r\n\r\n") {
        reply.push(stream.read_u8().await?);
    }
    Ok((String::from_utf8_lossy(&reply).lines().next().unwrap().replace("HTTP/1.1 ", ""), stream))
}

/// Asks for a stream, as the API server does.
pub async fn connect(manager: SocketAddr, certificate: Option<&Path>, target: &str) -> (String, TlsStream<TcpStream>) {
    let tls = Arc::new(pki::client_tls(certificate)).into();
    ask(&tls, manager, &format!("CONNECT {target} HTTP/1.1")).await.unwrap()
}

/// The head with which a hub asks for the deltas of a resource.
pub fn deltas_request(resource: &str) -> String {
    format!("GET /poolhub/v1/deltas?resource={resource} HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: poolhub-deltas")
}

/// The head with which a hub opens its tunnel.
pub const TUNNEL_REQUEST: &str = "GET /poolhub/v1/kubelet HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: poolhub-kubelet";
