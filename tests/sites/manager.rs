//! poolhub-manager as its chart installs it, with the real controllers and kubelets and their default timers.
//!
//! `POOLHUB_LAB_MINUTES` makes the cut last that long.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use serde_json::{Value, json};

use super::manifests::{self, Pod, real_path};
use lab::{
    Lab, POOL, announce, assert_has,
    client::name,
    figure,
    manager::{REPORT, tolerating},
    node::{Node, Site, is_ready},
    objects::*,
    process, until, until_eq,
};

const TOLERATION: u64 = 45;
const CHART: &str = "poolhub charts/poolhub-manager --namespace=kube-system --wait --timeout=120s";
const TUNNEL: &str = "deltas.enabled=true,deltas.filterTopology=true,tunnel.enabled=true,tunnel.host=10.77.0.14,tunnel.port=30281,tunnel.service.type=NodePort";
const IMAGE: &str = concat!("localhost/poolhub-manager:", env!("CARGO_PKG_VERSION"));

/// Its pods prefer n3, and may run on any member.
async fn deploy(lab: &Lab, plural: &str, app: &str) {
    let n3 = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["n3"]}]});
    let affinity = json!({"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": n3}]}});
    let pod = Pod::idle(app).with("tolerations", tolerating(TOLERATION)).with("affinity", affinity);
    let spec = json!({"selector": {"matchLabels": {"app": app}}, "template": pod.with("nodeSelector", json!({POOL_LABEL: POOL})).0});
    lab.admin
        .create(
            &format!("/apis/apps/v1/namespaces/default/{plural}"),
            &json!({"metadata": {"name": app}, "spec": spec}),
        )
        .await;
}

/// The workload's pods in the cloud, and every container of the members.
async fn state(lab: &Lab, members: &[Node]) -> (Vec<Value>, Vec<String>) {
    let pods = lab.admin.get(&format!("{PODS}?labelSelector=app+in+(web,db)")).await.ok();
    let identity = |pod: &Value| json!([pod["metadata"]["uid"], pod["metadata"]["deletionTimestamp"]]);
    let containers = join_all(members.iter().map(|node| node.shell("ctr -n k8s.io tasks ls | sort"))).await;
    (
        pods["items"].as_array().unwrap().iter().map(identity).collect(),
        containers.into_iter().map(Result::unwrap).collect(),
    )
}

async fn until_runs_elsewhere(survivors: &[Node], app: &str) {
    until_eq(&format!("{app} runs on another member"), true, async || {
        join_all(survivors.iter().map(Node::running)).await.iter().any(|running| running.contains(app))
    })
    .await;
}

/// A Service with pool topology has an endpoint in the pool, and one elsewhere.
async fn until_deltas_reach_kube_proxy(lab: &Lab, members: &[Node]) {
    until("the leader gets deltas", async || {
        let statuses = join_all(members.iter().map(|node| node.fetch("http://127.0.0.1:10267/v1/status"))).await;
        statuses.iter().any(|status| status.contains(r#""resources":["services","endpointslices"]"#)).then_some(())
    })
    .await;
    let metadata = json!({"name": "near", "annotations": {"openyurt.io/topologyKeys": "openyurt.io/nodepool"}});
    lab.admin.create(SERVICES, &json!({"metadata": metadata, "spec": {"ports": [{"port": 80}]}})).await;
    let mut slice = wide_slice("near", ["n1", "far"]);
    slice["ports"][0]["name"] = "".into();
    lab.admin.create(SLICES, &slice).await;
    let [near, far] = [0, 1].map(|index| format!("{}:80", slice["endpoints"][index]["addresses"][0].as_str().unwrap()));
    for node in members {
        until_eq("kube-proxy has the pool's endpoint alone", [true, false], async || {
            let rules = node.shell("iptables-save -t nat").await.unwrap();
            [rules.contains(&near), rules.contains(&far)]
        })
        .await;
    }
}

async fn restart_the_managers(lab: &Lab) {
    lab.kubectl(&[
        "-nkube-system",
        "delete",
        "pods",
        "--selector=app.kubernetes.io/name=poolhub-manager",
        "--wait=false",
    ])
    .await;
}

/// The pod `name` is in no pool, and is lost now. Kubernetes evicts it so many seconds after the taint.
async fn start_a_clock(lab: &Lab, name: &str, seconds: u64) {
    lab.admin.create("/api/v1/nodes", &json!({"metadata": {"name": name}})).await;
    let ready = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
    lab.admin.patch(&format!("/api/v1/nodes/{name}/status"), &ready).await.ok();
    let mut pod = pod(name, name);
    pod["spec"]["tolerations"] = tolerating(seconds);
    lab.admin.create(PODS, &pod).await;
}

async fn until_the_clock_has_run_out(lab: &Lab, name: &str, seconds: u64) {
    tokio::time::sleep(Duration::from_secs(seconds + 30)).await;
    until_eq("Kubernetes has evicted the pod that is in no pool", true, async || lab.is_evicted(name).await).await;
}

#[tokio::test]
async fn the_manager_from_its_chart_tells_a_cut_and_a_split_from_a_death() {
    let mut site = Site::with_scheduler(&[]).await;
    site.lab.kubectl(&["delete", "-f", lab::repository().join("configs/rbac.yaml").to_str().unwrap()]).await;
    let (mut members, mut cloud) =
        ([1, 2, 3].map(|index| site.node(index, Some("--pool=auto"), "")), site.node(4, None, ""));
    cloud.set("KUBELET_FLAG", "--cluster-domain=cluster.local");
    cloud.boot();
    site.until_ready(&cloud).await;
    site.load_managers_image(&cloud, IMAGE).await;
    cloud.shell("iptables -t nat -A POSTROUTING -d 10.77.0.1 -j MASQUERADE").await.unwrap();
    let mut kubernetes = slice("kubernetes", "10.77.0.1");
    kubernetes["metadata"]["labels"] = json!({"kubernetes.io/service-name": "kubernetes"});
    kubernetes["ports"] = json!([{"name": "https", "port": 6443}]);
    site.lab.admin.create(SLICES, &kubernetes).await;
    manifests::core_dns(&site.lab, &real_path("coredns")).await.run_on(&site.lab, "n4").await;
    site.lab.helm(&format!("install {CHART} --set=certificates.enabled=true,{TUNNEL}")).await.unwrap();

    // As the manual has it.
    let template = r#"go-template={{index .data "ca.crt" | base64decode}}"#;
    let get_authority = ["-nkube-system", "get", "secret", "poolhub-manager-tls", "-o", template];
    let authority = site.lab.kubectl(&get_authority).await;
    std::fs::create_dir(site.lab.path("tunnel")).unwrap();
    std::fs::write(site.lab.path("tunnel/ca.crt"), &authority).unwrap();
    site.lab.use_tunnel(([10, 77, 0, 14], 30281).into()).await;

    let lab = &site.lab;
    for node in &mut members {
        lab.admin.create("/api/v1/nodes", &lab::objects::node(&node.name)).await;
        node.boot();
    }
    for node in &members {
        site.until_ready(node).await;
        node.until_hub("/pods/certificate", "cluster").await;
        node.until_hub("/tunnel/open", true).await;
    }
    until_eq("n3 takes pods", false, async || {
        lab.admin.get("/api/v1/nodes/n3").await.ok()["spec"]["taints"].is_array()
    })
    .await;
    deploy(lab, "deployments", "web").await;
    deploy(lab, "statefulsets", "db").await;
    members[2].until_running(&["db", "web"]).await;
    lab.until_tolerates("db-0", None).await;
    lab.until_site(POOL, "/offlineReady", 3).await;
    announce(&lab.kubectl(&["get", "sites"]).await);
    // The load balancer gives each call to either replica.
    for _ in 0..6 {
        assert_eq!(lab.kubectl(&["exec", "db-0", "--", "hostname"]).await, "db-0\n");
    }
    let before = state(lab, &members).await;
    until_deltas_reach_kube_proxy(lab, &members).await;

    // The site is cut off for three times its toleration, and the managers restart meanwhile.
    let minutes = std::env::var("POOLHUB_LAB_MINUTES").map_or(0, |minutes| minutes.parse().unwrap());
    let seconds = (3 * TOLERATION).max(60 * minutes);
    join_all(members.iter().map(Node::cut)).await;
    start_a_clock(lab, "cut", seconds).await;
    lab.until_site(POOL, "/connection", "Cut").await;
    announce(&lab.kubectl(&["get", "sites"]).await);
    restart_the_managers(lab).await;
    until_the_clock_has_run_out(lab, "cut", seconds).await;
    join_all(members.iter().map(Node::heal)).await;
    lab.until_site(POOL, "/up", 3).await;
    lab.until_site(POOL, "/connection", "Connected").await;
    until_eq("its pod is Ready again", true, async || is_ready(&lab.admin.get(&at(PODS, "db-0")).await.ok())).await;
    assert_eq!(state(lab, &members).await, before);

    // n3 is parted from its peers while all have an uplink, and then loses its uplink too.
    let split = "iptables -t raw -I PREROUTING -m iprange --src-range 10.77.0.11-10.77.0.12 -j DROP";
    members[2].shell(split).await.unwrap();
    members[0].until_hub("/site/2/state", "dead").await;
    let renewals = lab.admin.inform(&format!("{NODE_LEASES}?fieldSelector=metadata.name%3Dn3")).await;
    until_eq("n3 goes on renewing its Lease", true, async || renewals.story().len() >= 2).await;
    members[2].cut().await;
    start_a_clock(lab, "split", TOLERATION).await;
    until_the_clock_has_run_out(lab, "split", TOLERATION).await;
    lab.until_event("n3", "it still reached the cloud after its peers had lost it").await;
    members[2].shell(&split.replace("-I", "-D")).await.unwrap();
    members[2].heal().await;
    site.until_ready(&members[2]).await;
    members[0].until_hub("/site/2/state", "alive").await;
    assert_eq!(state(lab, &members).await, before);

    let died = Instant::now();
    members[2].power_off();
    until_runs_elsewhere(&members[..2], "web").await;
    figure(&format!("a dead node's pod, with a toleration of {TOLERATION} s, runs on another"), died.elapsed());
    until_eq("the StatefulSet's pod is being deleted", true, async || lab.is_evicted("db-0").await).await;
    let db = lab.admin.get(&at(PODS, "db-0")).await.ok();
    assert_eq!((name(&db), &db["spec"]["nodeName"]), ("db-0", &json!("n3")));
    announce(&lab.kubectl(&["describe", "site", POOL]).await);
    lab.kubectl(&["taint", "node", "n3", "node.kubernetes.io/out-of-service:NoExecute"]).await;
    until_runs_elsewhere(&members[..2], "db").await;

    // A drain completes, and an upgrade keeps the tunnel's CA.
    let host = lab.admin.get(&at(PODS, "db-0")).await.ok()["spec"]["nodeName"].as_str().unwrap().to_owned();
    lab.kubectl(&["drain", &host, "--timeout=60s"]).await;
    until("the StatefulSet's pod has moved", async || {
        let db = lab.admin.get(&at(PODS, "db-0")).await.json();
        (is_ready(&db) && db["spec"]["nodeName"] != *host).then_some(())
    })
    .await;
    for (is_on, toleration) in [(false, Some(TOLERATION)), (true, None)] {
        lab.helm(&format!("upgrade {CHART} --reuse-values --set=evictions.enabled={is_on}")).await.unwrap();
        lab.until_tolerates("db-0", toleration).await;
    }
    assert_eq!(lab.kubectl(&get_authority).await, authority);
    let managers = "/api/v1/namespaces/kube-system/pods?labelSelector=app.kubernetes.io/name%3Dpoolhub-manager";
    until_eq("the earlier replicas have gone", 2, async || lab.admin.get(managers).await.names().len()).await;
    for node in &members[..2] {
        node.until_hub("/retrying", json!([])).await;
    }
    announce(
        &lab.kubectl(&["-nkube-system", "logs", "--selector=app.kubernetes.io/name=poolhub-manager", "--tail=20"])
            .await,
    );

    lab.helm("uninstall poolhub --namespace=kube-system --timeout=120s").await.unwrap();
    lab.until_tolerates("db-0", Some(TOLERATION)).await;
    assert_has(&process::kubectl(&lab.path("admin.conf"), &["get", "sites"]).await.unwrap_err(), &["resource type"]);
    until_eq("the hub has no report", false, async || lab.admin.get("/api/v1/nodes/n1").await.text().contains(REPORT))
        .await;
    members[0].until_hub("/tunnel", Value::Null).await;
    assert_has(&lab.kubectl(&["get", "clusterrolebindings"]).await, &["poolhub-nodes"]);
}
