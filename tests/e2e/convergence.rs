//! Clouds that are not quite the one that the hub left.

use std::fs;

use serde_json::json;

use lab::{
    Lab,
    client::{Client, version, with},
    link::{Cut, Link},
    objects::*,
    pki::Pki,
    until_eq,
};

const EVENTS: &str = "/api/v1/namespaces/default/events";

#[tokio::test]
async fn a_lagging_api_server_takes_nothing_back() {
    let mut lab = Lab::start().await;
    let lagging = lab.host(2);
    let to_etcd = lab.cloud.add_server(lagging).await;
    let (mut hub, second) = (lab.hub(1), Link::open((lab.host(112), 6443).into(), (lagging, 6443).into()));
    hub.flags.extend([format!("--server-addr={},{}", hub.link.url(), second.url()), "--lb-mode=priority".into()]);
    hub.start().await;
    hub.until_status("/cloud/servers/0/healthy", true).await;
    hub.until_status("/cloud/servers/1/healthy", true).await;
    let watch = hub.client.inform(ALL_SERVICES).await;

    to_etcd.set_paused(true);
    lab.admin.create(SERVICES, &service("new")).await;
    let newest = version(&lab.admin.label(&at(SERVICES, "new"), "step", "1").await);
    let behind = Client::tls((lagging, 6443).into(), Some(&lab.path("admin.pem")));
    assert!(version(&behind.get(&with(ALL_SERVICES, "resourceVersion=0")).await.ok()) < newest);
    watch.until_equal_to(&lab.admin).await;
    hub.link.cut(Cut::Refused).await;
    assert_eq!(hub.client.get(&with(ALL_SERVICES, "resourceVersion=0")).await.names(), ["kubernetes", "new"]);
    lab.admin.label(&at(SERVICES, "new"), "step", "2").await;
    to_etcd.set_paused(false);
    watch.until_equal_to(&lab.admin).await;
    assert_eq!(watch.story(), ["ADDED new", "MODIFIED new", "MODIFIED new"]);
}

#[tokio::test]
async fn a_rotated_ca_is_the_same_cluster_and_another_cluster_is_not() {
    let (lab, other) = tokio::join!(Lab::start(), Lab::start());
    let mut hub = lab.unhurried_hub().await;
    lab.admin.create(PODS, &pod("old", "n1")).await;
    let event = |name| json!({"metadata": {"name": name}, "involvedObject": {"namespace": "default"}});
    hub.client.create(EVENTS, &event("online")).await;
    for uri in [PODS_OF_N1, "/api/v1/nodes/n1", "/version"] {
        hub.client.get(uri).await.ok();
    }

    // A new CA joins the bundle, and even the Service by which the hub knows the cluster is made anew.
    hub.stop().await;
    let next = tempfile::TempDir::new().unwrap();
    Pki::new(next.path());
    fs::write(
        lab.path("ca.crt"),
        [next.path().join("ca.crt"), lab.path("ca.crt")].map(|path| fs::read(path).unwrap()).concat(),
    )
    .unwrap();
    lab.admin.delete(&at(SERVICES, "kubernetes")).await;
    until_eq("the Service is back", 200, async || lab.admin.get(&at(SERVICES, "kubernetes")).await.code).await;
    hub.start().await;
    hub.client.inform(ALL_SERVICES).await;
    hub.cut(Cut::Refused).await;
    assert_eq!(hub.client.get(PODS_OF_N1).await.names(), ["old"]);
    hub.client.create(EVENTS, &event("spooled")).await;
    hub.stop().await;

    // The other cluster is further on, so no resourceVersion gives it away.
    other.admin.create("/api/v1/nodes", &node("n1")).await;
    other.admin.create(SERVICES, &service("other")).await;
    for step in 0..100 {
        other.admin.label(&at(SERVICES, "other"), "step", &step.to_string()).await;
    }
    let newest = async |lab: &Lab| version(&lab.admin.get(ALL_SERVICES).await.ok());
    assert!(newest(&other).await > newest(&lab).await);
    let mut link = other.link(101);
    hub.flags.push(format!(
        "--kubeconfig={}",
        other.pki.kubeconfig("n1", &link.url(), Some(&other.pki.node("n1"))).display()
    ));
    hub.start().await;
    hub.client.inform(ALL_SERVICES).await.until_equal_to(&other.admin).await;
    link.cut(Cut::Refused).await;
    hub.restart().await;
    for uri in [PODS_OF_N1, "/api/v1/nodes/n1", "/version"] {
        assert_eq!(hub.client.get(uri).await.code, 503, "{uri}");
    }
    assert_eq!(hub.client.get(ALL_SERVICES).await.names(), ["kubernetes", "other"]);
    assert!(hub.store().join("other-cluster/sled").exists());
    assert!(other.admin.get(EVENTS).await.names().iter().all(|name| name != "spooled"));
    assert_eq!(hub.status().await["cache"]["spooledEvents"], 0);
}
