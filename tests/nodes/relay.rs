//! A node whose uplink fails stays Ready through its peer.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::json;

use lab::{
    figure,
    node::{Site, is_ready, web_pod},
    objects::*,
    until_eq,
};

#[tokio::test]
async fn each_node_in_turn_loses_its_uplink_and_nobody_notices() {
    let site = Site::start().await;
    let (admin, pool) =
        (&site.lab.admin, "--pool-members=n1,n2,n3 --enable-coordinator --coordinator-server-addr=10.77.0.12:10270");
    let mut nodes = [(1, ""), (2, "--serve-coordinator"), (3, "")]
        .map(|(index, flag)| site.node(index, Some(&format!("{pool} {flag}")), ""));
    for node in &mut nodes {
        node.set("HOST_KUBE_PROXY", "no");
        node.boot();
    }
    admin.create(CONFIG_MAPS, &config_map("config", "config,")).await;
    admin.create(SECRETS, &json!({"metadata": {"name": "secret"}, "stringData": {"key": "secret"}})).await;
    for node in &nodes {
        site.until_ready(node).await;
        node.until_hub("/peers/1/uplink", true).await;
    }
    let leases = admin.inform("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases").await;
    let conditions = admin.inform("/api/v1/nodes").await;
    let renewals = |node: &str| {
        let own = leases.events().into_iter().filter(|event| event["object"]["metadata"]["name"] == node);
        Vec::from_iter(
            own.map(|event| event["object"]["spec"]["renewTime"].as_str().unwrap().parse::<Timestamp>().unwrap()),
        )
    };

    // Every node has its turn, so the leader and the coordinator's host have theirs.
    for node in &nodes {
        let before = renewals(&node.name).len();
        until_eq("kubelet has just renewed", true, async || renewals(&node.name).len() > before).await;
        node.cut().await;
        admin.create(PODS, &web_pod(&node.name, &node.name, None)).await;
        node.until_hub("/cloud/via", "peer").await;
        node.until_running(&[&node.name]).await;
        until_eq("its heartbeat arrives", true, async || renewals(&node.name).len() > before + 1).await;
        until_eq("its pod is Ready in the cloud", true, async || {
            is_ready(&admin.get(&at(PODS, &node.name)).await.ok())
        })
        .await;
        if node.name != "n3" {
            node.heal().await;
            node.until_hub("/cloud/via", "direct").await;
        }
    }
    let gaps = nodes
        .iter()
        .flat_map(|node| Vec::from_iter(renewals(&node.name).windows(2).map(|pair| pair[1].duration_since(pair[0]))));
    figure(
        "longest gap between Lease renewals, with each node cut in turn",
        Duration::try_from(gaps.max().unwrap()).unwrap(),
    );
    assert!(conditions.events().iter().all(|event| event["type"] == "BOOKMARK" || is_ready(&event["object"])));

    // The hub invents no heartbeat.
    nodes[2].shell("kill $(pgrep -x kubelet)").await.unwrap();
    until_eq("the cloud has given the Node up", false, async || is_ready(&admin.get("/api/v1/nodes/n3").await.ok()))
        .await;
    let has_seen_it = async || !conditions.state().values().all(is_ready);
    until_eq("the watch that saw every Node stay Ready sees this", true, has_seen_it).await;
    nodes[2].until_hub("/cloud/via", "peer").await;
}
