//! Heartbeats and new pods on a 64 kbit/s link with a backlog. Each node has a link of its own.
//!
//! A wait is judged by the bytes that the link carried meanwhile, which a busy machine does not add to.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use http_body_util::BodyExt;
use serde_json::{Value, json};
use tokio::{
    io::{self, AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
    task::JoinSet,
    time::{sleep, timeout},
};

use lab::{
    Lab, announce,
    client::{Client, with},
    follower::Follower,
    hub::Hub,
    is_campaign, manager,
    objects::*,
    tun::{self, FAST, Reading, Shape, THIN, TunLink},
    until,
};

/// What the link carries in 20 s, and in 10 s.
const LEASE_GAP: u64 = 20 * THIN.bytes_per_second;
const POD_DELAY: u64 = 10 * THIN.bytes_per_second;
/// A new pod is created each time the link has carried this much more.
const POD_STEP: u64 = 13 * THIN.bytes_per_second;
/// kubelet's pause between renewals, and its timeout for one.
const RENEWAL: Duration = Duration::from_secs(10);

/// The steps that a run lasts. Every backlog outlasts them.
fn steps() -> u64 {
    if is_campaign() { 10 } else { 4 }
}

/// A whole reply, or `None` if the connection failed.
async fn call(client: &Client, method: &str, uri: &str, body: Bytes) -> Option<(u16, Bytes)> {
    let (head, body) = client.open(method, uri, body).await.ok()?.into_parts();
    Some((head.status.as_u16(), body.collect().await.ok()?.to_bytes()))
}

/// As kubelet does: it tries again at once, and reads the Lease at the start and after a conflict.
async fn renew_lease(client: Client, node: String) {
    let (uri, mut held) = (with(&at(NODE_LEASES, &node), "timeout=10s"), None::<Value>);
    loop {
        let (method, body) = match &mut held {
            Some(lease) => {
                lease["spec"]["renewTime"] = format!("{:.6}", jiff::Timestamp::now()).into();
                ("PUT", lease.to_string())
            }
            None => ("GET", String::new()),
        };
        match timeout(RENEWAL, call(&client, method, &uri, body.into())).await.ok().flatten() {
            Some((200, lease)) => {
                held = serde_json::from_slice(&lease).ok();
                if method == "PUT" {
                    sleep(RENEWAL).await;
                }
            }
            Some((409, _)) => held = None,
            _ => sleep(Duration::from_millis(200)).await,
        }
    }
}

/// A stand-in, which runs until it is dropped.
struct Kubelet {
    client: Client,
    pods: Follower,
    services: Follower,
    /// The link's reading when each pod first arrived.
    arrivals: Arc<Mutex<BTreeMap<String, Reading>>>,
    _heartbeat: JoinSet<()>,
}

impl Kubelet {
    fn start(hub: &Hub, link: &TunLink) -> Self {
        let client = hub.client.header("user-agent", "kubelet/v1.34.3 (linux/amd64) kubernetes/df11db1");
        let arrivals = Arc::<Mutex<BTreeMap<_, _>>>::default();
        let (noted, link) = (Arc::clone(&arrivals), link.clone());
        let note = move |name: &str| _ = noted.lock().unwrap().entry(name.to_owned()).or_insert(link.read());
        let services = Follower::start(&client, ALL_SERVICES);
        let pods =
            Follower::telling(&client, &format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{}", hub.name), note);
        let mut heartbeat = JoinSet::new();
        heartbeat.spawn(renew_lease(client.clone(), hub.name.clone()));
        Self { client, pods, services, arrivals, _heartbeat: heartbeat }
    }

    fn arrival(&self, pod: &str) -> Option<Reading> {
        self.arrivals.lock().unwrap().get(pod).copied()
    }
}

struct Edge {
    hub: Hub,
    link: TunLink,
    /// The link's reading at each renewal that the API server took.
    renewals: Arc<Mutex<Vec<Reading>>>,
    _lease: Follower,
}

impl Edge {
    /// The node `n<index>`, once its kubelet has listed everything and renewed its Lease.
    async fn start(lab: &Lab, index: u8, shape: Shape) -> (Self, Kubelet) {
        let (mut hub, link) = (lab.hub(index), TunLink::open(index, shape).await);
        link.attach(lab, &mut hub);
        hub.flags.push(format!("--tunnel-addr={}:10281", link.address.ip()));
        lab.admin.create("/api/v1/nodes", &node(&hub.name)).await;
        let spec = json!({"holderIdentity": hub.name, "leaseDurationSeconds": 40});
        lab.admin.create(NODE_LEASES, &json!({"metadata": {"name": hub.name}, "spec": spec})).await;
        let renewals = Arc::<Mutex<Vec<_>>>::default();
        let (noted, meter) = (Arc::clone(&renewals), link.clone());
        let note = move |_: &str| noted.lock().unwrap().push(meter.read());
        let lease = Follower::telling(&lab.admin, &named(NODE_LEASES, &hub.name), note).listed().await;
        hub.start().await;
        let kubelet = Kubelet::start(&hub, &link);
        until("kubelet has started", async || {
            kubelet.pods.first_list().and(kubelet.services.first_list()).filter(|_| renewals.lock().unwrap().len() > 1)
        })
        .await;
        (Self { hub, link, renewals, _lease: lease }, kubelet)
    }

    /// Creates pods while the link works on a backlog, prints the figures, and returns what was wrong.
    async fn judge(&self, lab: &Lab, kubelet: &Kubelet, backlog: &str) -> Vec<String> {
        let (start, goal) = (self.link.read(), steps() * POD_STEP);
        // It only ends a failed run.
        let patience = Duration::from_secs(2 * goal / THIN.bytes_per_second);
        let mut created = Vec::<(String, Reading)>::new();
        let end = loop {
            let now = self.link.read();
            let step = now.bytes_since(&start) / POD_STEP;
            if (created.len() as u64) < step.min(steps() - 1) {
                let name = format!("{}-new-{}", self.hub.name, created.len());
                lab.admin.create(PODS, &pod(&name, &self.hub.name)).await;
                created.push((name, self.link.read()));
            }
            let has_renewed = self.renewals.lock().unwrap().last().unwrap().bytes_since(&start) >= goal;
            let have_arrived = created.iter().all(|(name, _)| kubelet.arrival(name).is_some());
            if (has_renewed && have_arrived) || now.at - start.at > patience {
                break now;
            }
            sleep(Duration::from_millis(50)).await;
        };

        // A wait that has not ended counts up to now.
        let mut renewals = self.renewals.lock().unwrap().clone();
        renewals.retain(|renewal| renewal.at > start.at);
        let marks = [&[start], &renewals[..], &[end]].concat();
        let gaps = Vec::from_iter(marks.windows(2).map(|pair| (pair[0], pair[1])));
        let delays = Vec::from_iter(created.iter().map(|(name, at)| (*at, kubelet.arrival(name).unwrap_or(end))));
        let mut faults = Vec::new();
        for (what, waits, limit) in [("longest Lease gap", gaps, LEASE_GAP), ("a new pod's delay", delays, POD_DELAY)] {
            let bytes = waits.iter().map(|(from, to)| to.bytes_since(from)).max().unwrap_or(0);
            let seconds = waits.iter().map(|(from, to)| to.at - from.at).max().unwrap_or_default().as_secs_f64();
            announce(&format!("figure: {backlog}: {what}: {seconds:.1} s, {} kB", bytes / 1000));
            faults.extend((bytes > limit).then(|| format!("{backlog}: {what} was {bytes} bytes, over {limit}")));
        }
        // An idle link would pass the checks above.
        let carried = end.bytes_since(&start);
        let rate = carried as f64 / (end.at - start.at).as_secs_f64();
        announce(&format!("figure: {backlog}: the link carried {:.0} kbit/s", rate * 8.0 / 1000.0));
        faults.extend((carried < goal).then(|| format!("{backlog}: the backlog stalled after {carried} bytes")));
        if renewals.is_empty() || created.iter().any(|(name, _)| kubelet.arrival(name).is_none()) {
            faults.push(format!("{backlog}: a renewal or a pod never arrived"));
        }
        faults
    }
}

fn named(collection: &str, name: &str) -> String {
    with(collection, &format!("fieldSelector=metadata.name%3D{name}"))
}

async fn change(lab: &Lab, uri: &str, bytes: usize) {
    lab.admin.patch(uri, &json!({"metadata": {"annotations": {"noise": noise(bytes)}}})).await.ok();
}

async fn churn_a_service(lab: &Lab) {
    for _ in 0..60 {
        change(lab, &at(SERVICES, "busy"), 25_000).await;
    }
}

fn assert_none(faults: &[Vec<String>]) {
    let faults = faults.concat();
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[tokio::test]
async fn heartbeats_and_pods_pass_a_backlog_of_services_also_after_a_restart() {
    let lab = tun::lab().await;
    lab.admin.create(SERVICES, &service("busy")).await;
    lab.admin.create(PODS, &pod("doomed", "n2")).await;
    lab.admin.create(PODS, &pod("kept", "n2")).await;
    let ((steady, kubelet), (mut restarted, stopped)) =
        tokio::join!(Edge::start(&lab, 1, THIN), Edge::start(&lab, 2, THIN));
    assert!(stopped.pods.first_list().unwrap().contains_key("doomed"));
    drop(stopped);
    restarted.hub.stop().await;
    churn_a_service(&lab).await;
    // The deletion is some ten seconds down the watch of the pods.
    for _ in 0..8 {
        change(&lab, &at(PODS, "kept"), 8_000).await;
    }
    lab.admin.delete(&at(PODS, "doomed")).await;

    let restart = async {
        restarted.hub.spawn().await;
        let kubelet = Kubelet::start(&restarted.hub, &restarted.link);
        let mut faults = restarted.judge(&lab, &kubelet, "a restart into 60 changes of a Service").await;
        let listed = Vec::from_iter(kubelet.pods.first_list().unwrap_or_default().into_keys());
        if listed.contains(&"doomed".into()) || !listed.contains(&"kept".into()) {
            faults.push(format!("kubelet's first list after the restart was {listed:?}"));
        }
        faults
    };
    let (steady, restart) = tokio::join!(steady.judge(&lab, &kubelet, "60 changes of a Service"), restart);
    assert_none(&[steady, restart]);
}

/// By then TCP's windows, and whatever the hub has learnt, are those of a fast link.
#[tokio::test]
async fn heartbeats_and_pods_pass_a_backlog_on_a_link_that_was_fast() {
    let lab = tun::lab().await;
    lab.admin.create(SERVICES, &service("busy")).await;
    for name in (0..20).map(|index| format!("large-{index}")) {
        lab.admin.create(SERVICES, &service(&name)).await;
        change(&lab, &at(SERVICES, &name), 200_000).await;
    }
    let (edge, kubelet) = Edge::start(&lab, 1, FAST).await;
    // So that the watch has run fast too.
    churn_a_service(&lab).await;
    kubelet.services.until_equal_to(&lab.admin).await;
    edge.link.reshape(THIN);
    churn_a_service(&lab).await;
    assert_none(&[edge.judge(&lab, &kubelet, "60 changes of a Service on a link that was fast").await]);
}

#[tokio::test]
async fn heartbeats_and_pods_pass_many_watches_a_download_and_an_upload() {
    let lab = tun::lab().await;
    lab.grant("system:serviceaccounts", "list,create", "secrets").await;
    let token = lab.token("bulky").await;

    let watches = async {
        let (mut user, names) = (pod("user", "n1"), Vec::from_iter((0..12).map(|index| format!("mounted-{index}"))));
        user["spec"]["volumes"] = names.iter().map(|name| json!({"name": name, "configMap": {"name": name}})).collect();
        lab.admin.create(PODS, &user).await;
        for name in &names {
            lab.admin.create(CONFIG_MAPS, &config_map(name, "")).await;
        }
        let (edge, kubelet) = Edge::start(&lab, 1, THIN).await;
        let follow = |name: &String| Follower::start(&kubelet.client, &named(CONFIG_MAPS, name)).listed();
        let _followers = futures_util::future::join_all(names.iter().map(follow)).await;
        for name in names.iter().cycle().take(72) {
            change(&lab, &at(CONFIG_MAPS, name), 25_000).await;
        }
        edge.judge(&lab, &kubelet, "a dozen watches").await
    };
    // The pod begins again whenever its transfer ends or fails.
    let transfer = async |index, backlog, method, body: String| {
        let (edge, kubelet) = Edge::start(&lab, index, THIN).await;
        let (client, body, mut pod) = (edge.hub.client.bearer(&token), Bytes::from(body), JoinSet::new());
        pod.spawn(async move {
            loop {
                call(&client, method, SECRETS, body.clone()).await;
                sleep(Duration::from_millis(200)).await;
            }
        });
        let mut faults = edge.judge(&lab, &kubelet, backlog).await;
        let log = edge.hub.log();
        let outages = log.lines().filter(|line| line.contains("unreachable"));
        faults.extend(outages.map(|line| format!("{backlog}: on a link that works: {line}")));
        faults
    };
    let secret = || json!({"metadata": {"generateName": "large-"}, "stringData": {"key": noise(900_000)}});
    for _ in 0..3 {
        lab.admin.create(SECRETS, &secret()).await;
    }
    let faults = tokio::join!(
        watches,
        transfer(2, "a pod's download", "GET", String::new()),
        transfer(3, "a pod's upload", "POST", secret().to_string()),
    );
    assert_none(&<[_; 3]>::from(faults));
}

#[tokio::test]
async fn heartbeats_and_pods_pass_a_backlog_of_deltas_and_a_first_sync_from_the_manager() {
    let lab = tun::lab().await;
    let mut manager = lab.manager(1);
    manager.flags.extend(lab.tunnel_flags((tun::SERVER, 10281).into()));
    manager.flags.extend(["--deltas".into(), "--tunnel=false".into()]);
    manager.start().await;
    lab.until_setting("manager_deltas").await;
    lab.admin.create(SERVICES, &service("busy")).await;
    let ((steady, kubelet), (mut afresh, stopped)) =
        tokio::join!(Edge::start(&lab, 1, THIN), Edge::start(&lab, 2, THIN));
    steady.hub.until_status("/deltas/resources", ["services"]).await;
    drop(stopped);
    afresh.hub.stop().await;
    std::fs::remove_dir_all(afresh.hub.store()).unwrap();
    churn_a_service(&lab).await;
    for name in (0..6).map(|index| format!("large-{index}")) {
        lab.admin.create(SERVICES, &service(&name)).await;
        change(&lab, &at(SERVICES, &name), 200_000).await;
    }

    let first_sync = async {
        afresh.hub.spawn().await;
        let kubelet = Kubelet::start(&afresh.hub, &afresh.link);
        afresh.judge(&lab, &kubelet, "a first sync from the manager").await
    };
    assert_none(&<[_; 2]>::from(tokio::join!(steady.judge(&lab, &kubelet, "60 deltas of a Service"), first_sync)));
    for hub in [&steady.hub, &afresh.hub] {
        let status = hub.status().await;
        assert_eq!((&status["deltas"]["resources"], &status["retrying"]), (&json!(["services"]), &json!([])));
    }
}

#[tokio::test]
async fn heartbeats_and_pods_pass_eight_busy_streams_in_the_tunnel_either_way() {
    let lab = tun::lab().await;
    let (address, mut manager) = ((tun::SERVER, 10281).into(), lab.manager(1));
    manager.flags.extend(lab.tunnel_flags(address));
    manager.start().await;
    // Both hubs' kubelet. It reads all that comes, and sends without end if the first byte asks for that.
    let (port, mut tasks) = (TcpListener::bind("127.0.0.1:10250").await.unwrap(), JoinSet::new());
    tasks.spawn(async move {
        while let Ok((mut stream, _)) = port.accept().await {
            tokio::spawn(async move {
                match stream.read_u8().await? {
                    b'^' => io::copy(&mut io::repeat(0), &mut stream).await,
                    _ => io::copy(&mut stream, &mut io::sink()).await,
                }
            });
        }
    });
    let certificate = lab.api_server_certificate();
    let transfer = async |index, backlog, direction| {
        let ((edge, kubelet), mut streams) = (Edge::start(&lab, index, THIN).await, JoinSet::new());
        edge.hub.until_status("/tunnel/open", true).await;
        let target = format!("{}:10250", edge.hub.name);
        let opened =
            futures_util::future::join_all((0..8).map(|_| manager::connect(address, Some(&certificate), &target)));
        for (status, mut stream) in opened.await {
            assert_eq!(status, "200 OK");
            streams.spawn(async move {
                stream.write_u8(direction).await?;
                match direction {
                    b'^' => io::copy(&mut stream, &mut io::sink()).await,
                    _ => io::copy(&mut io::repeat(0), &mut stream).await,
                }
            });
        }
        let mut faults = edge.judge(&lab, &kubelet, backlog).await;
        faults.extend(streams.try_join_next().map(|ended| format!("{backlog}: a stream has ended: {ended:?}")));
        faults
    };
    let faults = tokio::join!(transfer(1, "streams from kubelet", b'^'), transfer(2, "streams to kubelet", b'v'));
    assert_none(&<[_; 2]>::from(faults));
}
