//! A real etcd and kube-apiserver, and hubs that reach it over links which can be cut.
//!
//! Each lab has loopback addresses of its own, so labs run side by side on the usual ports.

pub mod bootstrap;
pub mod candidate;
pub mod churn;
pub mod client;
pub mod clients;
pub mod cloud;
pub mod etcd;
pub mod follower;
pub mod go;
pub mod hub;
pub mod kubeadm;
pub mod kubelet;
pub mod link;
pub mod manager;
pub mod node;
pub mod objects;
pub mod pki;
pub mod process;
pub mod scripted;
pub mod tun;
pub mod yurthub;

use std::{
    fmt::Debug,
    io::Write,
    net::{IpAddr, TcpListener},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use tempfile::TempDir;

use client::Client;
use cloud::ControlPlane;
use hub::Hub;
use link::Link;
use pki::Pki;

pub const POOL: &str = "site-a";
/// How long a condition may take. It only ends a failed test: no test passes by being fast.
const PATIENCE: Duration = Duration::from_secs(90);

/// Whether this process has a virtual machine. Under emulation all takes longer, and each look at it takes its time.
static IS_EMULATING: AtomicBool = AtomicBool::new(false);

/// How long a condition may take, and the pause between two looks at it.
fn pace() -> (Duration, Duration) {
    if IS_EMULATING.load(Relaxed) {
        (PATIENCE * 6, Duration::from_secs(3))
    } else {
        (PATIENCE, Duration::from_millis(50))
    }
}

pub struct Lab {
    pub cloud: ControlPlane,
    pub admin: Client,
    pub pki: Pki,
    network: Network,
    home: Arc<Home>,
}

/// A lab's directory. It outlives the lab's processes, and shows their logs if a test fails.
pub struct Home(TempDir);

impl Drop for Home {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.disable_cleanup(true);
            let logs = std::fs::read_dir(self.0.path()).into_iter().flatten().flatten().map(|entry| entry.path());
            for log in
                logs.filter(|path| ["hub.log", "manager.log"].iter().any(|end| path.to_string_lossy().ends_with(end)))
            {
                let text = std::fs::read_to_string(&log).unwrap_or_default();
                let lines = Vec::from_iter(text.lines());
                eprintln!("--- {}\n{}", log.display(), lines[lines.len().saturating_sub(40)..].join("\n"));
            }
            eprintln!("--- the lab's files are kept in {}", self.0.path().display());
        }
    }
}

/// A /24 of loopback, claimed by listening in it.
pub struct Network(TcpListener);

impl Network {
    pub fn claim() -> Self {
        let candidates = std::iter::repeat_with(|| IpAddr::from([127, fastrand::u8(1..255), fastrand::u8(..), 254]));
        Self(
            candidates.take(100).find_map(|ip| TcpListener::bind((ip, 10_000)).ok()).expect("no free loopback network"),
        )
    }

    pub fn host(&self, host: u8) -> IpAddr {
        let IpAddr::V4(claimed) = self.0.local_addr().unwrap().ip() else { unreachable!() };
        let [a, b, c, _] = claimed.octets();
        IpAddr::from([a, b, c, host])
    }
}

impl Lab {
    /// With `configs/rbac.yaml` applied.
    pub async fn start() -> Self {
        let lab = Self::stock(None).await;
        lab.apply_rbac().await;
        lab
    }

    /// With nothing installed. The API server listens on `address`, or on loopback.
    pub async fn stock(address: Option<IpAddr>) -> Self {
        let (home, network) = (Arc::new(Home(TempDir::with_prefix("poolhub-lab-").unwrap())), Network::claim());
        let pki = Pki::new(home.0.path());
        let cloud = ControlPlane::start(&pki, home.0.path(), &network, address.unwrap_or(network.host(1))).await;
        Self { admin: cloud.admin.clone(), cloud, pki, network, home }
    }

    pub async fn apply_rbac(&self) {
        self.kubectl(&["apply", "-f", repository().join("configs/rbac.yaml").to_str().unwrap()]).await;
        self.until_allowed("system:node:n1", "system:nodes", "list", "endpointslices.discovery.k8s.io").await;
    }

    /// Grants a group verbs on resources, both comma-separated, and waits until that is in force.
    pub async fn grant(&self, group: &str, verbs: &str, resources: &str) -> String {
        let name = format!("grant-{}", fastrand::u32(..));
        self.kubectl(&["create", "clusterrole", &name, "--verb", verbs, "--resource", resources]).await;
        self.kubectl(&["create", "clusterrolebinding", &name, "--clusterrole", &name, "--group", group]).await;
        let first = |list: &str| list.split([',', '/']).next().unwrap().to_owned();
        self.until_allowed("anyone", group, &first(verbs), &first(resources)).await;
        name
    }

    async fn until_allowed(&self, user: &str, group: &str, verb: &str, resource: &str) {
        let (resource, api_group) = resource.split_once('.').unwrap_or((resource, ""));
        let attributes = serde_json::json!({"verb": verb, "resource": resource, "group": api_group});
        let review = serde_json::json!({"spec": {"user": user, "groups": [group], "resourceAttributes": attributes}});
        let allowed = async || {
            self.admin.create("/apis/authorization.k8s.io/v1/subjectaccessreviews", &review).await["status"]["allowed"]
                .clone()
        };
        until_eq("the grant is in force", true, allowed).await;
    }

    /// The API server's minor version: 34 for 1.34.
    pub async fn minor(&self) -> u32 {
        self.admin.get("/version").await.ok()["minor"].as_str().unwrap().trim_end_matches('+').parse().unwrap()
    }

    /// Installs a custom resource of the group `example.test`, lets nodes read it, and waits until it is served.
    pub async fn define(&self, plural: &str, kind: &str, list_kind: &str) {
        let schema =
            serde_json::json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let definition = serde_json::json!({
            "metadata": {"name": format!("{plural}.example.test")},
            "spec": {
                "group": "example.test", "scope": "Namespaced", "names": {"plural": plural, "kind": kind, "listKind": list_kind},
                "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
            },
        });
        self.admin.create(objects::DEFINITIONS, &definition).await;
        self.until_served(plural).await;
        until_eq("discovery has it", true, async || {
            self.admin.get("/apis/example.test/v1").await.text().contains(plural)
        })
        .await;
        self.let_nodes_read("example.test").await;
    }

    /// The API server answers 429 for a custom resource at first, also after a restart.
    pub async fn until_served(&self, plural: &str) {
        let uri = format!("/apis/example.test/v1/{plural}?resourceVersion=0");
        until_eq("it is served", 200, async || self.admin.get(&uri).await.code).await;
    }

    pub async fn let_nodes_read(&self, api_group: &str) {
        let rule = serde_json::json!({"apiGroups": [api_group], "resources": ["*"], "verbs": ["get", "list", "watch"]});
        let name = format!("read-{}", fastrand::u32(..));
        self.admin
            .create(
                "/apis/rbac.authorization.k8s.io/v1/clusterroles",
                &serde_json::json!({"metadata": {"name": name}, "rules": [rule]}),
            )
            .await;
        self.kubectl(&["create", "clusterrolebinding", &name, "--clusterrole", &name, "--group=system:nodes"]).await;
        self.until_allowed("anyone", "system:nodes", "list", &format!("any.{api_group}")).await;
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home.0.path().join(name)
    }

    /// Runs kubectl as the cluster's administrator.
    pub async fn kubectl(&self, arguments: &[&str]) -> String {
        process::kubectl(&self.path("admin.conf"), arguments).await.unwrap()
    }

    /// A token of a new service account in `default`.
    pub async fn token(&self, account: &str) -> String {
        self.admin
            .post("/api/v1/namespaces/default/serviceaccounts", &serde_json::json!({"metadata": {"name": account}}))
            .await;
        let issued = self
            .admin
            .create(&format!("/api/v1/namespaces/default/serviceaccounts/{account}/token"), &serde_json::json!({}))
            .await;
        issued["status"]["token"].as_str().unwrap().into()
    }

    /// A token of an account in `default`, which the API server accepts for so many seconds.
    pub async fn brief_token(&self, account: &str, seconds: i64) -> String {
        use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
        use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING as ES256, EcdsaKeyPair};
        const LEEWAY: i64 = 60;
        let real = self.token(account).await;
        let [header, claims, _] = Vec::from_iter(real.split('.'))[..] else { panic!("not a JWT") };
        let mut claims: serde_json::Value = serde_json::from_slice(&BASE64.decode(claims).unwrap()).unwrap();
        claims["exp"] = (claims["iat"].as_i64().unwrap() + seconds - LEEWAY).into();
        let (signed, random) =
            (format!("{header}.{}", BASE64.encode(claims.to_string())), ring::rand::SystemRandom::new());
        let key = pem::parse(std::fs::read(self.path("sa.key")).unwrap()).unwrap();
        let key = EcdsaKeyPair::from_pkcs8(&ES256, key.contents(), &random).unwrap();
        format!("{signed}.{}", BASE64.encode(key.sign(&random, signed.as_bytes()).unwrap()))
    }

    /// A further link to the API server.
    pub fn link(&self, host: u8) -> Link {
        Link::open((self.network.host(host), 6443).into(), self.cloud.address)
    }

    pub fn host(&self, host: u8) -> IpAddr {
        self.network.host(host)
    }

    /// The hub of the node `n<index>`, not yet started.
    pub fn hub(&self, index: u8) -> Hub {
        Hub::new(self, index)
    }

    /// A running hub of the registered node n1.
    pub async fn lone_hub(&self) -> Hub {
        self.admin.create("/api/v1/nodes", &objects::node("n1")).await;
        let mut hub = self.hub(1);
        hub.start().await;
        hub
    }

    /// As `lone_hub`, for a link that never falls silent.
    pub async fn unhurried_hub(&self) -> Hub {
        self.admin.create("/api/v1/nodes", &objects::node("n1")).await;
        let mut hub = self.hub(1).unhurried();
        hub.start().await;
        hub
    }

    /// Three hubs of registered nodes, not yet started, that look for their coordinator on `host`.
    pub async fn pool(&self, host: u8) -> [Hub; 3] {
        let mut hubs = [1, 2, 3].map(|index| self.hub(index));
        for hub in &mut hubs {
            self.admin.create("/api/v1/nodes", &objects::node(&hub.name)).await;
            hub.join(self.host(10 + host));
        }
        hubs
    }

    /// Three hubs of labelled nodes, not yet started, with `--pool=auto` and these further flags.
    pub async fn auto_pool(&self, flags: &[&str]) -> [Hub; 3] {
        let mut hubs = [1, 2, 3].map(|index| self.hub(index));
        for hub in &mut hubs {
            self.register(hub, Some(POOL)).await;
            hub.find_its_pool(flags);
        }
        hubs
    }

    /// Creates the hub's Node, with its address as kubelet would report it.
    pub async fn register(&self, hub: &Hub, pool: Option<&str>) {
        let mut node = objects::node(&hub.name);
        node["metadata"]["labels"] = serde_json::json!(pool.map(|pool| serde_json::json!({objects::POOL_LABEL: pool})));
        node["status"] = serde_json::json!({
            "addresses": [{"type": "InternalIP", "address": hub.ip}], "conditions": [{"type": "Ready", "status": "True"}],
        });
        self.admin.create("/api/v1/nodes", &node).await;
    }

    /// How many watches of a resource the API server has open, its own included.
    pub async fn watches(&self, resource: &str) -> u64 {
        let metrics = self.admin.get("/metrics").await.text();
        let labels = [format!("resource=\"{resource}\""), "verb=\"WATCH\"".into()];
        let series = metrics.lines().filter(|line| {
            line.starts_with("apiserver_longrunning_requests{") && labels.iter().all(|label| line.contains(label))
        });
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
    }
}

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap()
}

/// The seeds of a randomized test: `quick`, or as many as `POOLHUB_LAB_SEEDS` says.
pub fn seeds(quick: u64) -> std::ops::Range<u64> {
    0..std::env::var("POOLHUB_LAB_SEEDS").map_or(quick, |count| count.parse().unwrap())
}

/// Whether the tests of crashes and damage run in full.
pub fn is_campaign() -> bool {
    std::env::var_os("POOLHUB_LAB_CAMPAIGN").is_some()
}

pub fn files_under(directory: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

/// Waits until `probe` gives something.
pub async fn until<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let (start, (patience, pause)) = (Instant::now(), pace());
    loop {
        if let Some(found) = probe().await {
            return found;
        }
        assert!(start.elapsed() < patience, "gave up waiting until {what}");
        tokio::time::sleep(pause).await;
    }
}

/// Waits until `probe` gives `expected`, and returns how long that took.
pub async fn until_eq<T: PartialEq<E> + Debug, E: Debug>(
    what: &str,
    expected: E,
    mut probe: impl AsyncFnMut() -> T,
) -> Duration {
    let (start, (patience, pause)) = (Instant::now(), pace());
    loop {
        let found = probe().await;
        if found == expected {
            return start.elapsed();
        }
        assert!(start.elapsed() < patience, "gave up waiting until {what}: expected {expected:?}, found {found:?}");
        tokio::time::sleep(pause).await;
    }
}

pub fn assert_has(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "{part:?} is not in:\n{text}"));
}

/// Prints past the test harness's capture.
pub fn announce(line: &str) {
    std::io::stderr().write_all(format!("{line}\n").as_bytes()).unwrap();
}

/// Reports a measured time. Times are never asserted.
pub fn figure(what: &str, time: Duration) {
    announce(&format!("figure: {what}: {:.2} s", time.as_secs_f64()));
}

pub fn not_run(what: &str) {
    announce(&format!("\n*** NOT RUN: {what} ***"));
}
