//! Which pods are kept and which are evicted, and what `kubectl get sites` says meanwhile.

use serde_json::{Value, json};

use lab::{
    Lab, POOL, assert_has,
    client::{Client, name},
    hub::until_settled,
    kubelet::Heartbeat,
    link::Cut,
    manager::{OWN_LIMIT, REPORT, UNREACHABLE, tolerating},
    objects::*,
    process, until, until_eq,
};

const CONTROLLERS: &str = "nodelifecycle,taint-eviction-controller,replicaset,statefulset,disruption";
const QUICKLY: [&str; 4] = [
    "--node-monitor-grace-period=15s",
    "--node-monitor-period=1s",
    "--node-eviction-rate=10",
    "--unhealthy-zone-threshold=1",
];

fn staying(name: &str, node: &str, seconds: u64) -> Value {
    let mut pod = pod(name, node);
    pod["metadata"]["labels"] = json!({"app": name});
    pod["spec"]["tolerations"] = tolerating(seconds);
    pod
}

/// A ReplicaSet or a StatefulSet of one. Returns the name of its pod.
async fn replicate(lab: &Lab, plural: &str, template: Value) -> String {
    let app = name(&template).to_owned();
    let mut spec = json!({"selector": {"matchLabels": {"app": app}}, "template": template});
    spec["template"]["metadata"]["name"] = Value::Null;
    let controller = json!({"metadata": {"name": app}, "spec": spec});
    lab.admin.create(&format!("/apis/apps/v1/namespaces/default/{plural}"), &controller).await;
    until("its pod is made", async || pods_of(lab, &app).await.pop()).await
}

async fn pods_of(lab: &Lab, app: &str) -> Vec<String> {
    lab.admin.get(&format!("{PODS}?labelSelector=app%3D{app}")).await.names()
}

async fn with_claim(lab: &Lab, mut pod: Value, mode: &str) -> Value {
    let spec = json!({"accessModes": [mode], "resources": {"requests": {"storage": "1Mi"}}});
    let claim = json!({"metadata": {"name": name(&pod)}, "spec": spec});
    lab.admin.create("/api/v1/namespaces/default/persistentvolumeclaims", &claim).await;
    pod["spec"]["volumes"] = json!([{"name": "data", "persistentVolumeClaim": {"claimName": name(&claim)}}]);
    pod
}

async fn until_evicted(lab: &Lab, pod: &str) {
    until_eq(&format!("{pod} is evicted"), true, async || lab.is_evicted(pod).await).await;
}

async fn assert_kept(lab: &Lab, pods: &[&str]) {
    for pod in pods {
        assert!(!lab.is_evicted(pod).await, "{pod} has been evicted");
    }
}

async fn until_tainted(lab: &Lab, node: &str, expected: bool) {
    let is_tainted = async || lab.admin.get(&format!("/api/v1/nodes/{node}")).await.text().contains(r#""NoExecute""#);
    until_eq(&format!("{node} is tainted"), expected, is_tainted).await;
}

#[tokio::test]
async fn a_cut_evicts_nothing_a_death_evicts_in_time_and_an_uninstall_leaves_no_trace() {
    let lab = Lab::start().await;
    let _controllers = lab.controllers_with(CONTROLLERS, "1h", &QUICKLY).await;
    let (mut hubs, mut manager) = (lab.auto_pool(&[]).await, lab.manager(1));
    // Kubernetes evicts nothing while it hears no node at all. `stock` is in no pool, and is cut off with the site.
    let mut heartbeats = Vec::new();
    for name in ["cloud", "stock"] {
        lab.admin.create("/api/v1/nodes", &json!({"metadata": {"name": name}})).await;
        heartbeats.push(Heartbeat::start(&lab, &lab.admin, name).await);
    }
    let of_stock = heartbeats.pop();
    for hub in &mut hubs {
        hub.start().await;
        heartbeats.push(Heartbeat::start(&lab, &hub.client, &hub.name).await);
    }
    let web = replicate(&lab, "replicasets", staying("web", "n3", 20)).await;
    let mut hasty = staying("db", "n3", 20);
    hasty["spec"]["terminationGracePeriodSeconds"] = json!(0);
    let db = replicate(&lab, "statefulsets", hasty).await;
    lab.admin.create(PODS, &with_claim(&lab, staying("writer", "n3", 20), "ReadWriteOnce").await).await;
    lab.admin.create(PODS, &with_claim(&lab, staying("sharer", "n3", 20), "ReadWriteMany").await).await;
    for pod in [staying("patient", "n3", 3600), staying("bystander", "n1", 20), staying("clock", "stock", 60)] {
        lab.admin.create(PODS, &pod).await;
    }
    let all = [&*web, &db, "writer", "sharer", "patient", "bystander"];
    until_settled(&hubs.each_ref()).await;
    assert!(!lab.admin.get("/api/v1/nodes").await.text().contains(REPORT), "hubs report with no manager");

    // The site is cut off before there is a manager, whose first leader then dies.
    drop(of_stock);
    for hub in &mut hubs {
        hub.link.cut(Cut::BlackHole).await;
    }
    until_tainted(&lab, "n3", true).await;
    manager.start().await;
    manager.until_metric("poolhub_manager_held_pods", 6).await;
    lab.until_site(POOL, "/connection", "Cut").await;
    lab.until_event(POOL, "Cut").await;
    manager.kill();
    manager.start().await;
    until_evicted(&lab, "clock").await;
    manager.until_metric("poolhub_manager_leader", 1).await;
    // One link at a time, since a hub may find a peer's healed link before its own.
    hubs[1].link.heal();
    lab.until_event(POOL, "A peer carries the traffic of n1, n3.").await;
    hubs[0].link.heal();
    // The members that are worst off come first.
    lab.until_site(POOL, "/nodes/0/name", "n3").await;
    lab.until_site(POOL, "/nodes/0/state", "Relayed").await;
    lab.until_event(POOL, "A peer carries the traffic of n3.").await;
    hubs[2].link.heal();
    lab.until_site(POOL, "/connection", "Connected").await;
    lab.until_site(POOL, "/up", 3).await;
    let leader = &hubs[until_settled(&hubs.each_ref()).await].name;
    lab.until_site(POOL, "/leader", leader.clone()).await;
    // The doctor says no where there are pods, since no kubelet has read what they need.
    lab.until_site(POOL, "/nodes/2/offlineReady", false).await;
    assert_has(&lab.kubectl(&["get", "sites"]).await, &["OFFLINE-READY", POOL, "Connected", leader]);
    lab.until_event(POOL, "DoctorSaysNo").await;
    assert_kept(&lab, &all).await;

    // n3 dies while the manager is down.
    manager.stop().await;
    heartbeats.pop();
    let silence = hubs[2].die();
    until_tainted(&lab, "n3", true).await;
    assert_kept(&lab, &all).await;
    manager.start().await;
    for pod in [&*web, &db, "sharer"] {
        until_evicted(&lab, pod).await;
    }
    until_eq("the ReplicaSet replaces its pod", true, async || pods_of(&lab, "web").await.len() > 1).await;
    assert_has(&lab.admin.get(&at(PODS, &db)).await.text(), &["DisruptionTarget", "deletionTimestamp"]);
    lab.until_event("writer", "its volume data is for one node only").await;
    lab.until_event(&db, "out-of-service").await;
    lab.until_event(POOL, "find these members dead: n3").await;
    assert_kept(&lab, &["writer", "patient", "bystander"]).await;
    manager.until_metric("poolhub_site_dead_members{site=\"site-a\"}", 1).await;
    lab.kubectl(&["delete", "replicaset", "web", "--wait=false"]).await;

    // A witness that restarts does not make the death a later one.
    let of_n2 = async || {
        let node = lab.admin.get("/api/v1/nodes/n2").await.ok();
        serde_json::from_str::<Value>(node["metadata"]["annotations"][REPORT].as_str().unwrap()).unwrap()
    };
    let mut before = of_n2().await;
    hubs[1].kill();
    before["version"] = json!("earlier");
    report(&lab, "n2", before.to_string()).await;
    hubs[1].start().await;
    until("it has reported again", async || (of_n2().await["version"] != "earlier").then_some(())).await;
    until_eq("it finds n3 dead", true, async || of_n2().await["peers"]["dead"]["n3"].is_string()).await;
    assert_eq!(of_n2().await["peers"], before["peers"]);

    drop(silence);
    hubs[2].start().await;
    heartbeats.push(Heartbeat::start(&lab, &hubs[2].client, "n3").await);
    lab.until_site(POOL, "/up", 3).await;
    until_tainted(&lab, "n3", false).await;

    // A budget stops a drain of a held pod, as it does any other's.
    let running = json!({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}});
    lab.admin.patch(&format!("{PODS}/bystander/status"), &running).await.ok();
    lab.kubectl(&["create", "pdb", "one", "--selector=app=bystander", "--min-available=1"]).await;
    let drain = async || process::kubectl(&lab.path("admin.conf"), &["drain", "n1", "--force", "--timeout=2s"]).await;
    assert_has(&drain().await.unwrap_err(), &["disruption budget"]);
    assert_kept(&lab, &["bystander"]).await;
    lab.kubectl(&["delete", "pdb", "one"]).await;
    // No kubelet completes the deletion.
    let _ = drain().await;
    until_evicted(&lab, "bystander").await;

    manager.stop().await;
    manager.run("uninstall").await.unwrap();
    lab.until_tolerates("patient", Some(3600)).await;
    lab.until_tolerates("writer", Some(20)).await;
    until_eq("the hubs have taken their reports away", false, async || {
        let nodes = lab.admin.get("/api/v1/nodes").await.text();
        nodes.contains(REPORT) || nodes.contains("OfflineReady")
    })
    .await;
    lab.until_site(POOL, "/connection", Value::Null).await;
}

/// Written with the node's own credential, as by a hub that finds these nodes dead since then.
async fn report(lab: &Lab, node: &str, text: String) {
    let own = Client::tls(lab.cloud.address, Some(&lab.pki.node(node)));
    own.patch(&format!("/api/v1/nodes/{node}/status"), &json!({"metadata": {"annotations": {REPORT: text}}}))
        .await
        .ok();
}

fn finding_dead(node: &str, seconds_ago: i64) -> String {
    let since = jiff::Timestamp::now() - jiff::SignedDuration::from_secs(seconds_ago);
    json!({"version": "test", "peers": {"dead": {node: since}, "unknown": []}}).to_string()
}

/// A Node of the pool that its name begins with.
async fn register(lab: &Lab, name: &str, label: &str) {
    let pool = name.split('-').next().unwrap();
    lab.admin.create("/api/v1/nodes", &json!({"metadata": {"name": name, "labels": {label: pool}}})).await;
}

/// As the node controller leaves a node that has just renewed its Lease for the last time. It has a pod of its own name.
async fn lose(lab: &Lab, name: &str, unheard_since: &str) {
    register(lab, name, POOL_LABEL).await;
    lab.admin.create(NODE_LEASES, &json!({"metadata": {"name": name}, "spec": {"holderIdentity": name}})).await;
    lab.admin.create(PODS, &staying(name, name, 1)).await;
    let (path, taint) = (format!("/api/v1/nodes/{name}"), json!({"key": UNREACHABLE, "effect": "NoExecute"}));
    lab.admin.patch(&path, &json!({"spec": {"taints": [taint]}})).await.ok();
    let unknown = json!({"type": "Ready", "status": "Unknown", "lastTransitionTime": unheard_since});
    lab.admin.patch(&format!("{path}/status"), &json!({"status": {"conditions": [unknown]}})).await.ok();
}

/// No hub would write most of these reports, so the test does.
#[tokio::test]
async fn only_a_connected_peer_that_saw_a_node_end_can_have_its_pods_evicted() {
    let lab = Lab::start().await;
    let (mut manager, mut heartbeats, now) = (lab.manager(1), Vec::new(), format!("{:.0}", jiff::Timestamp::now()));
    let kept = ["cloudy", "split", "stale", "vouched", "foreign", "malformed", "self", "annotated", "openyurt"];
    for pool in kept.into_iter().chain(["dead"]) {
        let (lost, peer) = (format!("{pool}-lost"), format!("{pool}-peer"));
        lose(&lab, &lost, &now).await;
        register(&lab, &peer, if pool == "self" { "apps.openyurt.io/nodepool" } else { POOL_LABEL }).await;
        let heartbeat = Heartbeat::start(&lab, &lab.admin, &peer).await;
        heartbeats.extend((pool != "stale").then_some(heartbeat));
        let text = match pool {
            "split" => finding_dead(&lost, 600),
            "malformed" => finding_dead(&lost, 0).replace("Z", ""),
            _ => finding_dead(&lost, 0),
        };
        report(&lab, &peer, text).await;
    }
    register(&lab, "vouched-friend", POOL_LABEL).await;
    report(&lab, "vouched-friend", finding_dead("nobody", 0)).await;
    lab.admin.label("/api/v1/nodes/foreign-peer", POOL_LABEL, "elsewhere").await;
    lab.admin.label("/api/v1/nodes/openyurt-lost", "openyurt.io/is-edge-worker", "true").await;
    lab.kubectl(&["annotate", "node", "openyurt-lost", "node.openyurt.io/autonomy-duration=1h"]).await;
    lab.admin.label("/api/v1/nodes/cloudy-lost", "openyurt.io/is-edge-worker", "false").await;
    let unlimited = json!([{"key": UNREACHABLE, "operator": "Exists", "effect": "NoExecute"}]);
    let mut tolerations = lab.admin.get(&at(PODS, "annotated-lost")).await.ok()["spec"]["tolerations"].take();
    tolerations[0] = unlimited[0].clone();
    let damage = json!({"metadata": {"annotations": {OWN_LIMIT: "soon"}}, "spec": {"tolerations": tolerations}});
    lab.admin.patch(&at(PODS, "annotated-lost"), &damage).await.ok();
    lose(&lab, "forgotten", "2020-01-01T00:00:00Z").await;
    lab.admin.patch("/api/v1/nodes/dead-lost", &json!({"spec": {"taints": null}})).await.ok();
    // Its eviction shows that the others have had their time.
    lab.admin.create(PODS, &staying("later", "dead-lost", 20)).await;

    manager.flags.push("--longest-outage=72h".into());
    manager.start().await;
    for pod in ["forgotten", "dead-lost"] {
        until_evicted(&lab, pod).await;
    }
    until_evicted(&lab, "later").await;
    for pool in kept {
        assert_kept(&lab, &[&format!("{pool}-lost")]).await;
    }
    assert_eq!(manager.metric("poolhub_manager_evictions_total{cause=\"long_outage\"}").await, Some(1));
    lab.until_tolerates("openyurt-lost", Some(1)).await;
    lab.until_event("split-lost", "it still reached the cloud after its peers had lost it").await;
    lab.until_event("vouched-lost", "vouched-friend sees it up").await;
    lab.until_event("elsewhere", "foreign-peer may not report on foreign-lost").await;
    lab.until_event("self", "self-peer may not report on self-lost").await;
    lab.until_event("malformed", "poolhub.io/report of malformed-peer is ignored: invalid JSON").await;
    assert_has(&manager.log(), &["poolhub.io/toleration-seconds is not a number of seconds", "default/annotated-lost"]);

    // A node that leaves its pool, and then the job's switch, give pods back to Kubernetes.
    lab.kubectl(&["label", "node", "split-lost", "split-peer", &format!("{POOL_LABEL}-")]).await;
    lab.until_tolerates("split-lost", Some(1)).await;
    lab.until_site("split", "/pool", Value::Null).await;
    assert_has(&manager.run("uninstall").await.unwrap_err(), &["Stop every manager first"]);
    lab.until_tolerates("stale-lost", None).await;
    manager.stop().await;
    manager.flags.push("--evictions=false".into());
    manager.start().await;
    lab.until_tolerates("stale-lost", Some(1)).await;
}
