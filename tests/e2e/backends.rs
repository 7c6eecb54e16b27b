//! One suite for the coordinator's two back ends, and what only the replicated one can do.

use std::{path::PathBuf, time::Instant};

use rustix::process::Signal;
use serde_json::{Value, json};

use lab::{
    Lab,
    client::{Client, version},
    etcd::Cluster,
    figure, go,
    hub::{Hub, until_settled},
    link::Cut,
    objects::*,
    process::{self, Process},
    until, until_eq,
};

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases";
const BRISK: [&str; 3] =
    ["--leader-elect-lease-duration=6s", "--leader-elect-renew-deadline=5s", "--leader-elect-retry-period=500ms"];

/// Runs a test against the embedded back end, and against etcd.
macro_rules! on_both {
    ($($test:ident),*) => {
        $(mod $test {
            #[tokio::test]
            async fn embedded() {
                super::$test(&super::Lab::start().await, Vec::new()).await;
            }

            #[tokio::test]
            async fn etcd() {
                let lab = super::Lab::start().await;
                let cluster = super::Cluster::start(&lab, true).await;
                super::$test(&lab, cluster.flags(0)).await;
            }
        })*
    };
}

on_both!(writes_are_ordered_and_fenced, a_restart_offline_serves_what_was_held);

use crate::coordinator::leases_compare_and_swap_and_data_is_written_only_by_its_owner as the_api_is_served;
on_both!(the_api_is_served);

/// `poolhub coordinator` on the node n<index>.
async fn coordinator(lab: &Lab, index: u8, storage: Vec<String>) -> Hub {
    let mut coordinator = lab.hub(index);
    lab.admin.create("/api/v1/nodes", &node(&coordinator.name)).await;
    coordinator.flags.insert(0, "coordinator".into());
    coordinator.flags.extend(storage);
    coordinator.start().await;
    coordinator
}

fn member(lab: &Lab, server: &Hub, node: &str) -> Client {
    Client::tls((server.ip, 10270).into(), Some(&lab.pki.node(node)))
}

async fn until_served(client: &Client) {
    until("the coordinator serves", async || client.try_get(LEASES).await.ok().filter(|reply| reply.code == 200)).await;
}

async fn writes_are_ordered_and_fenced(lab: &Lab, mut storage: Vec<String>) {
    storage.push("--pool-members=a,b".into());
    let mut server = coordinator(lab, 9, storage).await;
    let (a, b) = (member(lab, &server, "a"), member(lab, &server, "b"));
    until_served(&a).await;
    let (election, mirror) = (at(LEASES, "yurthub"), "/poolhub/v1/mirror?resource=example.test/v1/widgets");
    let widget = |name: &str, version: u64, size: usize| {
        let metadata =
            json!({"name": name, "namespace": "default", "uid": name, "resourceVersion": version.to_string()});
        json!({"apiVersion": "example.test/v1", "kind": "Widget", "metadata": metadata, "noise": noise(size)})
    };
    let list = |version: u64, items: &[Value]| json!({"apiVersion": "example.test/v1", "kind": "WidgetList", "metadata": {"resourceVersion": version.to_string()}, "items": items});
    let append = async |writer: &Client, from: u64, event_type: &str, object: Value| {
        let uri = format!("{mirror}&from={from}&to={}", version(&object));
        writer.send("POST", &uri, format!("{}\n", json!({"type": event_type, "object": object}))).await.code
    };

    // Of many who create the Lease at once, one does.
    let mut lease =
        json!({"metadata": {"name": "yurthub"}, "spec": {"holderIdentity": "a", "leaseDurationSeconds": 600}});
    let codes = futures_util::future::join_all((0..8).map(|_| a.post(LEASES, &lease))).await;
    assert_eq!([201, 409].map(|code| codes.iter().filter(|reply| reply.code == code).count()), [1, 7]);

    // A list that is larger than one request to etcd, and a log that is longer than the list.
    let large = Vec::from_iter((1..=30).map(|n| widget(&format!("w{n}"), n, 100_000)));
    assert_eq!([b.put(mirror, &list(50, &large)).await.code, a.put(mirror, &list(50, &large)).await.code], [403, 200]);
    assert_eq!(b.get(WIDGETS).await.names().len(), 30);
    let watch = b.inform(WIDGETS).await;
    assert_eq!(a.put(mirror, &list(60, &large[..1])).await.code, 200);
    for version in 61..=66 {
        assert_eq!(
            append(&a, version - 1, "MODIFIED", widget("w1", version, if version == 63 { 1_200_000 } else { 100_000 }))
                .await,
            200
        );
    }
    assert_eq!(
        [append(&a, 65, "ADDED", widget("late", 67, 1)).await, a.put(mirror, &list(65, &[])).await.code],
        [409, 409]
    );
    assert_eq!(append(&a, 66, "ADDED", widget("last", 70, 1)).await, 200);
    watch.until_equal_to(&a).await;

    // A deposed leader, and then one whose Lease has run out though nobody has taken it.
    lease = a.get(&election).await.ok();
    lease["spec"] = json!({"holderIdentity": "b", "leaseDurationSeconds": 600});
    lease = b.put(&election, &lease).await.ok();
    assert_eq!(
        [append(&a, 70, "ADDED", widget("a", 71, 1)).await, append(&b, 70, "ADDED", widget("b", 71, 1)).await],
        [403, 200]
    );
    lease["spec"]["leaseDurationSeconds"] = json!(1);
    b.put(&election, &lease).await.ok();
    until_eq("its writes are refused", 403, async || b.put(mirror, &list(1, &[])).await.code).await;

    let held = a.get(WIDGETS).await.ok();
    server.restart().await;
    until_served(&a).await;
    assert_eq!((a.get(WIDGETS).await.names(), version(&held)), (vec!["b".into(), "last".into(), "w1".into()], 71));
    assert_eq!(a.get(WIDGETS).await.ok(), held);
}

async fn a_restart_offline_serves_what_was_held(lab: &Lab, storage: Vec<String>) {
    let [mut a, mut b, mut late] = lab.pool(9).await;
    let mut server = coordinator(lab, 9, storage).await;
    let mut big = service("big");
    big["metadata"]["annotations"] = json!({"noise": noise(200_000)});
    lab.admin.create(SERVICES, &big).await;
    lab.admin.create(SERVICES, &service("stale")).await;
    lab.admin.create(PODS, &pod("p", "n2")).await;
    for hub in [&mut a, &mut b] {
        hub.start().await;
    }
    until_settled(&[&a, &b]).await;
    let reader = member(lab, &server, "n1");
    let held = async || [reader.get(ALL_SERVICES).await.names(), reader.get("/api/v1/pods").await.names()];
    until_eq("the coordinator has it all", [&["big", "kubernetes", "stale"][..], &["p"]], held).await;
    let before = held().await;

    // Nobody is left who could fill it again.
    for hub in [&mut a, &mut b] {
        hub.link.cut(Cut::Refused).await;
        hub.stop().await;
    }
    server.cut(Cut::Refused).await;
    server.until_status("/cache/unsaved", 0).await;
    server.kill();
    server.start().await;
    until_served(&reader).await;
    assert_eq!(held().await, before);

    // A leader with an empty disk goes on from the coordinator's version.
    lab.admin.delete(&at(SERVICES, "stale")).await;
    late.start().await;
    until_settled(&[&late]).await;
    until_eq("what went stale is removed", ["big", "kubernetes"], async || reader.get(ALL_SERVICES).await.names())
        .await;
    assert!(late.link.bytes() < 100_000, "it listed again: {} bytes", late.link.bytes());
}

#[tokio::test]
async fn the_pool_outlives_any_one_etcd_member_and_its_server() {
    let lab = Lab::start().await;
    let mut cluster = Cluster::start(&lab, false).await;
    let mut servers = Vec::new();
    for index in 0..3 {
        servers.push(coordinator(&lab, 7 + index, cluster.flags(index.into())).await);
    }
    let mut hubs = lab.pool(9).await;
    for (index, hub) in hubs.iter_mut().enumerate() {
        // Each prefers another server.
        let addresses = Vec::from_iter((index..index + 3).map(|index| format!("{}:10270", servers[index % 3].ip)));
        hub.flags.push(format!("--coordinator-server-addr={}", addresses.join(",")));
        hub.start().await;
    }
    let leader = until_settled(&hubs.each_ref()).await;
    let watches = [
        hubs[0].client.inform(ALL_SERVICES).await,
        hubs[1].client.inform(ALL_SERVICES).await,
        hubs[2].client.inform(ALL_SERVICES).await,
    ];
    let converge = async |name: &str| {
        lab.admin.create(SERVICES, &service(name)).await;
        for watch in &watches {
            watch.until_equal_to(&lab.admin).await;
        }
    };
    for (index, server) in servers.iter_mut().enumerate() {
        cluster.members[index] = None;
        server.kill();
        converge(&format!("without-{index}")).await;
        assert_eq!(until_settled(&hubs.each_ref()).await, leader);
        cluster.spawn(index);
        server.start().await;
        until_served(&member(&lab, server, "n1")).await;
    }
    assert_eq!(hubs.iter().filter(|hub| hub.log().contains("role=Leader")).count(), 1);

    (cluster.members[0], cluster.members[1]) = (None, None);
    for hub in &hubs {
        hub.until_status("/role", "Pending").await;
        hub.until_status("/poolScopedSource", "cloud").await;
    }
    converge("no-quorum").await;
    cluster.spawn(0);
    until_settled(&hubs.each_ref()).await;
    converge("quorum").await;

    // Somebody empties etcd.
    let everything = json!({"key": "AA==", "range_end": "AA=="});
    cluster.client().post("/v3/kv/deleterange", &everything).await.ok();
    let reader = member(&lab, &servers[2], "n1");
    until_eq("it is filled again", true, async || {
        reader.get(ALL_SERVICES).await.text().contains("no-quorum")
            && reader.get(LEASES).await.text().contains("yurthub")
    })
    .await;
    until_settled(&hubs.each_ref()).await;
    converge("emptied").await;
}

#[tokio::test]
async fn a_server_that_nobody_asks_meanwhile_forgets_what_an_emptied_etcd_held() {
    let lab = Lab::start().await;
    let cluster = Cluster::start(&lab, false).await;
    let flags = [cluster.flags(0), vec!["--pool-members=a".into()]].concat();
    let servers = [coordinator(&lab, 8, flags.clone()).await, coordinator(&lab, 9, flags).await];
    let [asked, idle] = servers.each_ref().map(|server| member(&lab, server, "a"));
    until_served(&asked).await;
    until_served(&idle).await;
    let election = at(LEASES, "yurthub");
    let lease = json!({"metadata": {"name": "yurthub"}, "spec": {"holderIdentity": "a", "leaseDurationSeconds": 600}});
    asked.create(LEASES, &lease).await;
    until_eq("both have the Lease", 200, async || idle.get(&election).await.code).await;

    let everything = json!({"key": "AA==", "range_end": "AA=="});
    cluster.client().post("/v3/kv/deleterange", &everything).await.ok();
    until_eq("one has noticed", 404, async || asked.get(&election).await.code).await;
    until_eq("so has the other", 404, async || idle.get(&election).await.code).await;
}

#[tokio::test]
async fn a_paused_leader_is_replaced_and_writes_nothing_when_it_wakes() {
    let lab = Lab::start().await;
    let mut hubs = lab.pool(3).await;
    hubs[2].flags.push("--leader-elect=false".into());
    for hub in hubs.iter_mut().rev() {
        hub.flags.extend(BRISK.map(String::from));
        hub.start().await;
    }
    let leader = until_settled(&hubs.each_ref()).await;
    let watch = hubs[2].client.inform(ALL_SERVICES).await;
    hubs[leader].signal(Signal::STOP);
    lab.admin.create(SERVICES, &service("brief")).await;
    hubs[1 - leader].until_status("/role", "Leader").await;
    lab.admin.delete(&at(SERVICES, "brief")).await;
    watch.until_story(&["ADDED brief", "DELETED brief"]).await;
    hubs[leader].signal(Signal::CONT);
    assert_eq!(until_settled(&hubs.each_ref()).await, 1 - leader);
    lab.admin.create(SERVICES, &service("after")).await;
    watch.until_story(&["ADDED brief", "DELETED brief", "ADDED after"]).await;
}

/// Leadership passes each way by a release and by a lapse, and never while the other renews.
async fn contend_with_client_go(
    lab: &Lab,
    hub: &mut Hub,
    server: Client,
    certificate: PathBuf,
    [namespace, name]: [&str; 2],
) {
    hub.flags.extend([
        format!("--leader-elect-resource-namespace={namespace}"),
        format!("--leader-elect-resource-name={name}"),
    ]);
    hub.flags.extend(BRISK.map(String::from));
    hub.start().await;
    hub.until_status("/role", "Leader").await;
    let leases = server
        .watch(&format!(
            "/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases?fieldSelector=metadata.name%3D{name}"
        ))
        .await;
    let holders = || {
        Vec::from_iter(
            leases
                .events()
                .iter()
                .map(|event| event["object"]["spec"]["holderIdentity"].as_str().unwrap_or("").to_owned()),
        )
    };
    let log = lab.path("candidate.log");
    let candidate = || {
        let mut candidate = process::command(go::client_go());
        Process::spawn(
            candidate
                .args(["campaign", &format!("https://{}", server.address)])
                .arg(&certificate)
                .args([namespace, name]),
            &log,
        )
    };
    let until_renewed = async |holder: &str, times| {
        let from = holders().len();
        until_eq("the holder keeps the Lease", true, async || {
            holders()[from..].iter().filter(|name| *name == holder).count() >= times
        })
        .await;
    };

    let first = candidate();
    until_eq("client-go sees the holder", true, async || {
        std::fs::read_to_string(&log).unwrap().contains("leader is n1")
    })
    .await;
    until_renewed("n1", 15).await;
    hub.stop().await;
    until_renewed("go", 1).await;
    hub.start().await;
    hub.until_status("/leader", "go").await;
    until_renewed("go", 30).await;
    first.terminate().await;
    hub.until_status("/role", "Leader").await;

    let second = candidate();
    hub.kill();
    until_renewed("go", 1).await;
    hub.start().await;
    hub.until_status("/leader", "go").await;
    drop(second);
    let killed = Instant::now();
    until_renewed("n1", 1).await;
    figure("a hub takes a dead client-go candidate's Lease of 6 s", killed.elapsed());
    let mut story = holders();
    story.dedup();
    assert_eq!(story, ["n1", "", "go", "", "n1", "go", "n1"]);
}

#[tokio::test]
async fn the_elector_contends_with_client_go_on_an_api_server() {
    let (lab, _) = (Lab::start().await, go::client_go());

    let mut hub = lab.hub(1);
    hub.flags.extend([
        "--enable-coordinator".into(),
        "--pool-members=n1".into(),
        format!("--coordinator-server-addr={}", lab.cloud.address),
    ]);
    // The one Lease that NodeRestriction lets a node write.
    contend_with_client_go(&lab, &mut hub, lab.admin.clone(), lab.path("admin.pem"), ["kube-node-lease", "n1"]).await;
}

#[tokio::test]
async fn the_elector_contends_with_client_go_on_the_coordinator() {
    let (lab, _) = (Lab::start().await, go::client_go());
    let [mut hub, ..] = lab.pool(9).await;
    let server = coordinator(&lab, 9, Vec::new()).await;
    let client = member(&lab, &server, "n2");
    until_served(&client).await;
    contend_with_client_go(&lab, &mut hub, client, lab.path("n2.pem"), ["kube-system", "yurthub"]).await;
}
