//! A site as its operator sees it: finding the coordinator, choosing what it shares, and looking at it
//! without the cloud.

use serde_json::{Value, json};

use lab::{
    Lab,
    client::{Client, with},
    hub::{Hub, until_settled},
    link::Cut,
    objects::*,
    process::{self, Process, program},
    repository, until, until_eq,
};

async fn kubeconfig(hub: &Hub, flags: &[&str]) -> Result<String, String> {
    let mut command = process::command(process::poolhub());
    command.args(["kubeconfig", &format!("--bind-address={}", hub.ip)]).args(flags);
    process::output(command).await
}

/// Pods in the states that kubectl prints differently.
async fn create_pods(lab: &Lab) {
    let container = |name, ready, state: Value| json!({"name": name, "image": "none", "imageID": "", "ready": ready, "restartCount": 0, "state": state});
    let (running, ready) = (
        json!({"running": {}}),
        json!([{"type": "Ready", "status": "True"}, {"type": "Initialized", "status": "True"}]),
    );
    let mut crashing = container("main", false, json!({"waiting": {"reason": "CrashLoopBackOff"}}));
    (crashing["restartCount"], crashing["lastState"]) =
        (json!(3), json!({"terminated": {"exitCode": 1, "finishedAt": "2001-01-01T00:00:00Z"}}));
    let mut sidecar = container("init", true, running.clone());
    sidecar["started"] = json!(true);
    let serving = json!([container("main", true, running.clone())]);
    for (name, node, status) in [
        ("crashing", "n1", json!({"phase": "Running", "containerStatuses": [crashing]})),
        (
            "done",
            "n1",
            json!({"phase": "Succeeded", "containerStatuses": [container("main", false, json!({"terminated": {"exitCode": 0, "reason": "Completed"}}))]}),
        ),
        (
            "init-failed",
            "n1",
            json!({"initContainerStatuses": [container("init", false, json!({"terminated": {"exitCode": 2}}))]}),
        ),
        ("init-running", "n2", json!({"initContainerStatuses": [container("init", false, running)]})),
        (
            "init-sidecar",
            "n2",
            json!({"phase": "Running", "conditions": ready, "initContainerStatuses": [sidecar], "containerStatuses": serving}),
        ),
        ("leaving", "n2", json!({})),
        (
            "web",
            "n3",
            json!({"phase": "Running", "podIP": "10.244.3.2", "conditions": ready, "containerStatuses": serving}),
        ),
    ] {
        let mut pod = pod(name, node);
        pod["spec"]["readinessGates"] =
            json!(Vec::from_iter((name == "done").then(|| json!({"conditionType": "example.test/gate"}))));
        if name.starts_with("init") {
            pod["spec"]["initContainers"] = json!([{"name": "init", "image": "none", "restartPolicy": (name == "init-sidecar").then_some("Always")}]);
        }
        lab.admin.create(PODS, &pod).await;
        lab.admin.patch(&at(&at(PODS, name), "status"), &json!({"status": status})).await.ok();
    }
    lab.admin.send("DELETE", &at(PODS, "leaving"), "").await.ok();
}

#[tokio::test]
async fn kubectl_shows_the_whole_pool_without_the_cloud_and_a_dead_node_as_such() {
    let lab = Lab::start().await;
    let mut hubs = lab.pool(1).await;
    let status = json!({"conditions": [{"type": "Ready", "status": "True"}], "nodeInfo": {"kubeletVersion": "v1.34.3"},
        "addresses": [{"type": "InternalIP", "address": "192.168.1.1"}]});
    for hub in &mut hubs {
        lab.admin.patch(&format!("/api/v1/nodes/{}/status", hub.name), &json!({"status": status})).await.ok();
        hub.start().await;
    }
    lab.kubectl(&["cordon", "n1"]).await;
    lab.admin.label("/api/v1/nodes/n1", "node-role.kubernetes.io/edge", "").await;
    create_pods(&lab).await;
    lab.admin.create(SERVICES, &service("web")).await;
    lab.admin.create(SLICES, &slice("web", "10.244.3.2")).await;
    until_settled(&hubs.each_ref()).await;
    let file = lab.path("site.conf");
    std::fs::write(&file, kubeconfig(&hubs[1], &[]).await.unwrap()).unwrap();
    let kubectl = async |line: &str| process::kubectl(&file, &Vec::from_iter(line.split(' '))).await;

    // Each row but its age.
    let rows = |table: String| {
        let is_age = |cell: &str| cell.starts_with(|c: char| c.is_ascii_digit()) && cell.ends_with(['s', 'm']);
        Vec::from_iter(
            table.lines().map(|row| Vec::from_iter(row.split_whitespace().filter(|cell| !is_age(cell))).join(" ")),
        )
    };
    let everything = "get nodes,pods,svc,endpointslices -A -o wide";
    let truth = rows(lab.kubectl(&Vec::from_iter(everything.split(' '))).await);
    until_eq("the coordinator prints what the API server does", truth.clone(), async || {
        rows(kubectl(everything).await.unwrap())
    })
    .await;
    for hub in &mut hubs {
        hub.cut(Cut::Refused).await;
    }
    std::fs::write(&file, kubeconfig(&hubs[1], &[]).await.unwrap()).unwrap();
    assert_eq!(rows(kubectl(everything).await.unwrap()), truth);
    assert!(kubectl("get leases -A -o wide").await.unwrap().contains("poolhub-peers"));
    for (line, expected) in [
        ("describe node n3", "default                     web"),
        ("describe pod web", "10.244.3.2"),
        ("describe svc web", "app=web"),
        ("describe endpointslice web", "10.244.3.2"),
        ("describe lease -n kube-system yurthub", "Holder Identity"),
    ] {
        let described = kubectl(line).await.unwrap();
        assert!(described.contains(expected), "{line}: {described}");
    }
    assert!(kubectl("delete lease -n kube-system yurthub").await.unwrap_err().contains("read-only"));

    // n2's kubelet renews once and no more, and n3 dies.
    let (mut watch, printed) = (process::command(program("kubectl")), lab.path("watch.log"));
    watch.arg("--kubeconfig").arg(&file).arg("--cache-dir").arg(lab.path("kubectl")).args(["get", "nodes", "-w"]);
    let _watch = Process::spawn(&mut watch, &printed);
    hubs[1]
        .client
        .create("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases", &json!({"metadata": {"name": "n2"}}))
        .await;
    hubs[2].kill();
    until("kubectl has printed that both are not ready", async || {
        let printed = rows(std::fs::read_to_string(&printed).unwrap());
        ["n2", "n3"]
            .iter()
            .all(|node| printed.iter().any(|row| row.starts_with(&format!("{node} NotReady"))))
            .then_some(())
    })
    .await;
    assert!(kubectl("describe node n3").await.unwrap().contains("hub has stopped reporting"));
    until_eq("its Lease has expired", false, async || kubectl("get lease -n poolhub-peers n3").await.is_ok()).await;
    hubs[2].start().await;
    until_eq("it is Ready again", true, async || kubectl("get node n3").await.unwrap().contains(" Ready")).await;

    std::fs::write(&file, kubeconfig(&hubs[0], &["--valid-for=1s"]).await.unwrap()).unwrap();
    until_eq("a kubeconfig expires", true, async || kubectl("get nodes").await.is_err()).await;
    assert!(kubeconfig(&hubs[0], &["--valid-for=25h"]).await.unwrap_err().contains("--valid-for"));
    assert!(kubeconfig(&lab.hub(8), &[]).await.unwrap_err().contains("no hub answers"));
}

#[tokio::test]
async fn the_coordinator_is_found_through_its_service_and_shares_what_the_settings_say() {
    let lab = Lab::start().await;
    lab.define("widgets", "Widget", "WidgetList").await;
    let [mut a, mut b, _] = lab.pool(1).await;
    // The API server allows no endpoint on loopback, but it allows one by name.
    let name = "pool-coordinator-apiserver";
    let service = json!({"metadata": {"name": name}, "spec": {"ports": [{"name": "https", "port": 443}]}});
    lab.admin.create("/api/v1/namespaces/kube-system/services", &service).await;
    let endpoint = |ip: String, node| json!({"addresses": [ip], "nodeName": node, "conditions": {"ready": false}});
    let slice = json!({
        "metadata": {"name": name, "labels": {"kubernetes.io/service-name": name}}, "addressType": "FQDN",
        "endpoints": [endpoint(lab.host(5).to_string(), "elsewhere"), endpoint(lab.host(6).to_string(), "n3"), endpoint(a.ip.to_string(), "n1")],
        "ports": [{"name": "other", "port": 1}, {"name": "https", "port": 10270}],
    });
    lab.admin.create("/apis/discovery.k8s.io/v1/namespaces/kube-system/endpointslices", &slice).await;
    let elsewhere = std::net::TcpListener::bind((lab.host(5), 10270)).unwrap();
    elsewhere.set_nonblocking(true).unwrap();
    a.flags.push(format!("--coordinator-server-addr=https://{name}.kube-system.svc.cluster.local"));
    b.flags.retain(|flag| !flag.starts_with("--coordinator-server-addr"));
    for hub in [&mut a, &mut b] {
        hub.start().await;
        hub.until_status("/coordinator/ready", true).await;
    }
    assert_eq!(until_settled(&[&a, &b]).await, 0);
    assert!(elsewhere.accept().is_err(), "another pool's endpoint was dialled");

    let (settings, before) = ("/api/v1/namespaces/kube-system/configmaps", lab.watches("widgets").await);
    let listed = r#"[{"Group": "example.test", "Version": "v1", "Resource": "widgets"}, {"Version": "v1", "Resource": "secrets"}]"#;
    lab.admin
        .create(settings, &json!({"metadata": {"name": "yurt-hub-cfg"}, "data": {"pool_scope_resources": listed}}))
        .await;
    let coordinator = Client::tls((a.ip, 10270).into(), Some(&lab.path("n2.pem")));
    until_eq("the coordinator has them", 200, async || coordinator.get(WIDGETS).await.code).await;
    let source = async || b.client.get(&with(WIDGETS, "resourceVersion=0")).await.outcome().1.to_owned();
    until_eq("the follower reads them there", "coordinator", source).await;
    let watch = b.client.inform(WIDGETS).await;
    lab.admin.create(WIDGETS, &widget("shared")).await;
    watch.until_story(&["ADDED shared"]).await;
    until_eq("the pool has one watch", before + 1, async || lab.watches("widgets").await).await;
    assert_eq!(coordinator.get(SECRETS).await.code, 503);

    lab.admin.delete(&at(settings, "yurt-hub-cfg")).await;
    until_eq("the coordinator has dropped them", 503, async || coordinator.get(WIDGETS).await.code).await;
    lab.admin.create(WIDGETS, &widget("own")).await;
    watch.until_story(&["ADDED shared", "ADDED own"]).await;

    for hub in [&mut a, &mut b] {
        hub.cut(Cut::Refused).await;
        hub.restart().await;
    }
    b.until_status("/coordinator/healthy", true).await;
}

#[tokio::test]
async fn the_example_tolerations_keep_pods_on_a_site_that_is_cut_off() {
    let lab = Lab::start().await;
    let example = |name: &str| repository().join("configs/eviction").join(name).display().to_string();
    let _controllers = lab
        .controllers_with(
            "deployment,replicaset,nodelifecycle,taint-eviction-controller",
            "24h",
            &["--node-monitor-grace-period=4s", "--node-monitor-period=1s"],
        )
        .await;
    // With every node of a cluster unready, the controller evicts nothing.
    let ready = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
    for name in ["n1", "in-the-cloud"] {
        lab.admin.create("/api/v1/nodes", &node(name)).await;
        lab.admin.patch(&format!("/api/v1/nodes/{name}/status"), &ready).await.ok();
    }
    let mut deployment = pod("", "n1");
    deployment["metadata"] = json!({"labels": {"app": "kept"}});
    let spec = json!({"selector": {"matchLabels": {"app": "kept"}}, "template": deployment});
    lab.admin
        .create("/apis/apps/v1/namespaces/default/deployments", &json!({"metadata": {"name": "kept"}, "spec": spec}))
        .await;
    lab.kubectl(&["patch", "deployment", "kept", "--patch-file", &example("tolerations.yaml")]).await;
    let mut evicted = pod("evicted", "n1");
    evicted["spec"]["tolerations"] = json!([{"key": "node.kubernetes.io/unreachable", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 1}]);
    lab.admin.create(PODS, &evicted).await;

    let mut beats = 0;
    until("the pod with a limit is evicted", async || {
        beats += 1;
        let beat = jiff::Timestamp::from_second(beats).unwrap().to_string();
        let alive = json!({"status": {"conditions": [{"type": "Ready", "status": "True", "lastHeartbeatTime": beat}]}});
        lab.admin.patch("/api/v1/nodes/in-the-cloud/status", &alive).await.ok();
        lab.admin.get(&at(PODS, "evicted")).await.ok()["metadata"].get("deletionTimestamp").cloned()
    })
    .await;
    let pods = lab.admin.get(&with(PODS, "labelSelector=app%3Dkept")).await.ok()["items"].take();
    let is_safe = |pod: &&Value| {
        !pod["spec"]["tolerations"].to_string().contains("tolerationSeconds")
            && pod["metadata"]["deletionTimestamp"].is_null()
    };
    assert_eq!(pods.as_array().unwrap().iter().filter(is_safe).count(), 1, "{pods}");

    lab.kubectl(&["patch", "node", "n1", "--patch-file", &example("openyurt-node.yaml")]).await;
    assert_eq!(
        lab.admin.get("/api/v1/nodes/n1").await.ok()["metadata"]["annotations"]["node.openyurt.io/autonomy-duration"],
        "0"
    );
}
