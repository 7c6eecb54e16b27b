//! What OpenYurt's own parts expect of a hub: its command lines, cloud mode, and the upgrade routes.

use std::fs;

use serde_json::{Value, json};

use lab::{Lab, assert_has, hub::Hub, link::Cut, objects::*, process, until_eq};

#[tokio::test]
async fn the_charts_command_line_runs_on_yurthubs_certificates_and_what_is_lacking_is_refused() {
    let lab = Lab::start().await;
    let mut hub = lab.hub(1).unhurried();
    let pki = lab.path("n1/root/pki");
    fs::create_dir_all(&pki).unwrap();
    fs::copy(lab.path("ca.crt"), pki.join("ca.crt")).unwrap();
    fs::copy(lab.path("n1.pem"), pki.join("yurthub-2026-01-01-00-00-00.pem")).unwrap();
    std::os::unix::fs::symlink("yurthub-2026-01-01-00-00-00.pem", pki.join("yurthub-current.pem")).unwrap();
    hub.flags.retain(|flag| !flag.starts_with("--kubeconfig"));
    let line = format!(
        "--v=2 --server-addr={} --nodepool-name= --bootstrap-file={} --working-mode=edge --namespace=kube-system \
         --logtostderr=true --log-flush-frequency=5s --vmodule=cache=5",
        hub.link.url(),
        lab.path("n1/root/bootstrap-hub.conf").display()
    );
    hub.flags.extend(line.split(' ').map(String::from));
    hub.start().await;
    assert_eq!(hub.client.get(ALL_SERVICES).await.outcome(), (200, "cloud"));
    assert_eq!(hub.status().await["credential"]["state"], "valid");

    for (flag, cause) in [
        ("--working-mode=local", "poolhub has no local mode"),
        ("--hub-cert-organizations=openyurt:tenant:a", "does not substitute a tenant's token"),
    ] {
        let mut command = hub.command();
        command.arg(flag);
        assert_has(&process::output(command).await.unwrap_err(), &[cause]);
    }
}

#[tokio::test]
async fn cloud_mode_shares_and_filters_but_stores_nothing_and_answers_nothing_else_offline() {
    let lab = Lab::start().await;
    let mut hub = lab.hub(1).unhurried();
    lab.admin.create("/api/v1/nodes", &node("n1")).await;
    lab.admin.create(PODS, &pod("web", "n1")).await;
    for (name, annotation, value) in
        [("edge-only", "svc.openyurt.io/discard", "true"), ("isolated", "nodeport.openyurt.io/listen", "site-b")]
    {
        let mut service = service(name);
        (service["spec"]["type"], service["metadata"]["annotations"]) =
            (json!("LoadBalancer"), json!({annotation: value}));
        lab.admin.create(SERVICES, &service).await;
    }
    hub.flags.push("--working-mode=cloud".into());
    let (before, kube_proxy) = (lab.watches("services").await, hub.client.header("user-agent", "kube-proxy/v1"));
    hub.start().await;
    let watches = [kube_proxy.inform(ALL_SERVICES).await, hub.client.inform(ALL_SERVICES).await];
    assert_eq!(kube_proxy.get(ALL_SERVICES).await.names(), ["edge-only", "kubernetes"]);
    lab.admin.create(SERVICES, &service("new")).await;
    for watch in &watches {
        watch.until_story(&["ADDED new"]).await;
    }
    until_eq("they share one watch", before + 1, async || lab.watches("services").await).await;
    assert_eq!([hub.client.get(PODS_OF_N1).await.names(), hub.admin.get("/pods").await.names()], [["web"]; 2]);
    hub.client.create(NODE_LEASES, &json!({"metadata": {"name": "n1"}})).await;

    hub.cut(Cut::Refused).await;
    let lease = at(NODE_LEASES, "n1");
    assert_eq!([hub.client.get(PODS_OF_N1).await.code, hub.client.get(&lease).await.code], [503; 2]);
    assert_eq!(hub.client.put(&lease, &json!({"metadata": {"name": "n1"}})).await.code, 503);
    hub.stop().await;
    assert!(!lab.path("n1/cache").exists());
}

async fn act(hub: &Hub, pod: &str, action: &str) -> u16 {
    hub.admin.send("POST", &format!("/openyurt.io/v1/namespaces/default/pods/{pod}/{action}"), "").await.code
}

async fn set_condition(lab: &Lab, pod: &str, kind: &str, revision: &str) {
    let condition = json!({"type": kind, "status": "True", "message": format!("controllerrevision: {revision}")});
    let patch = json!({"status": {"conditions": [condition]}}).to_string();
    let admin = lab.admin.header("content-type", "application/strategic-merge-patch+json");
    admin.send("PATCH", &at(PODS, &format!("{pod}/status")), patch).await.ok();
}

#[tokio::test]
async fn a_pod_is_upgraded_only_when_it_is_due_and_its_images_are_there() {
    let lab = Lab::start().await;
    let (mut hub, manifests) = (lab.hub(1).unhurried(), lab.path("manifests"));
    lab.admin.create("/api/v1/nodes", &node("n1")).await;
    lab.grant("system:nodes", "get", "configmaps,pods").await;
    hub.flags.push(format!("--static-pod-path={}", manifests.display()));
    hub.link.cut(Cut::Refused).await;
    hub.start().await;
    assert_eq!((hub.admin.get("/pods").await.code, act(&hub, "agent", "upgrade").await), (500, 503));
    hub.heal().await;

    for (name, node, owner) in [
        ("agent", "n1", "DaemonSet"),
        ("far", "n2", "DaemonSet"),
        ("hub-n1", "n1", "Node"),
        ("web", "n1", "ReplicaSet"),
    ] {
        let mut pod = pod(name, node);
        pod["metadata"]["ownerReferences"] = json!([{"apiVersion": "v1", "kind": owner, "name": "owner", "uid": "1"}]);
        lab.admin.create(PODS, &pod).await;
        assert_eq!([act(&hub, name, "upgrade").await, act(&hub, name, "imagepull").await], [403; 2]);
        set_condition(&lab, name, "PodNeedUpgrade", "r2").await;
    }
    until_eq("the pods are listed", ["agent", "hub-n1", "web"], async || {
        Some(hub.admin.get("/pods").await)
            .filter(|reply| reply.code == 200)
            .map(|reply| reply.names())
            .unwrap_or_default()
    })
    .await;
    for (name, code) in [("absent", 500), ("far", 403), ("web", 400), ("hub-n1", 403), ("..", 400)] {
        assert_eq!(act(&hub, name, "upgrade").await, code, "{name}");
    }

    assert_eq!(act(&hub, "agent", "imagepull").await, 200);
    let conditions = lab.admin.get(&at(PODS, "agent")).await.ok()["status"]["conditions"].clone();
    let state = |kind| {
        conditions
            .as_array()
            .unwrap()
            .iter()
            .find(|found| found["type"] == kind)
            .map(|found| json!([found["status"], found["message"]]))
    };
    assert_eq!(
        Value::from_iter(["PodImageReady", "PodNeedUpgrade"].map(state)),
        json!([["False", "controllerrevision: r2"], ["True", "controllerrevision: r2"]])
    );
    assert_eq!(act(&hub, "agent", "upgrade").await, 403);
    set_condition(&lab, "agent", "PodImageReady", "r1").await;
    assert_eq!(act(&hub, "agent", "upgrade").await, 403);
    set_condition(&lab, "agent", "PodImageReady", "r2").await;
    assert_eq!([act(&hub, "agent", "upgrade").await, act(&hub, "agent", "upgrade").await], [200, 403]);
    assert!(lab.admin.get(&at(PODS, "agent")).await.ok()["metadata"]["deletionTimestamp"].is_string());

    let (file, source, new) = (manifests.join("key.yaml"), "yurt-static-set-hub", pod("hub", "").to_string());
    fs::create_dir(&manifests).and_then(|()| fs::write(&file, "old")).unwrap();
    lab.admin.create(CONFIG_MAPS, &config_map(source, "not: a pod")).await;
    assert_eq!((act(&hub, "hub-n1", "upgrade").await, fs::read_to_string(&file).unwrap()), (500, "old".into()));
    lab.admin.put(&at(CONFIG_MAPS, source), &config_map(source, &new)).await.ok();
    assert_eq!((act(&hub, "hub-n1", "upgrade").await, fs::read_to_string(&file).unwrap()), (200, new));
    assert_eq!(fs::read_to_string(lab.path("n1/root/replaced-manifests/key.yaml")).unwrap(), "old");
    assert_eq!(fs::read_dir(manifests).unwrap().count(), 1);

    hub.cut(Cut::Refused).await;
    assert_eq!(hub.admin.get("/pods").await.names(), ["agent", "hub-n1", "web"]);
}
