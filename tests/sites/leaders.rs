//! A Deployment that elects its leader with controller-runtime, on nodes that are set up as the manual says.
//!
//! `POOLHUB_LAB_MINUTES` makes the cut last that long.

use std::{
    fs,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use serde_json::json;

use super::manifests::{self, Pod, real_path};
use lab::{
    POOL, figure, go,
    node::{Node, Site, is_ready},
    objects::*,
    process, repository, until, until_eq,
};

const INSTALL: &str = "install --pool=auto --site-leases=default/lab-operator";

async fn start(site: &Site, has_etcd: bool) -> [Node; 3] {
    let lab = &site.lab;
    let mut nodes = [1, 2, 3].map(|index| site.systemd_node(index));
    // Of the machine's files, such a node sees only the lab's.
    for (from, name) in
        [(process::poolhub(), "poolhub"), (real_path("etcd"), "etcd-program"), (go::add_ons().into(), "add-ons")]
    {
        fs::copy(from, lab.path(name)).unwrap();
    }
    nodes.iter_mut().for_each(Node::boot);
    let mut recipe = process::command(repository().join("scripts/site-etcd"));
    recipe.arg(lab.path("site-etcd")).args(["n1=10.77.0.11", "n2=10.77.0.12", "n3=10.77.0.13"]);
    process::output(recipe).await.unwrap();
    for node in &nodes {
        site.until_ready(node).await;
        lab.admin.label(&format!("/api/v1/nodes/{}", node.name), POOL_LABEL, POOL).await;
        let mut line = format!("{:?} {INSTALL}", lab.path("poolhub"));
        if has_etcd {
            let (etcd, own) = (lab.path("etcd-program"), lab.path("site-etcd").join(&node.name));
            let unit = "systemctl enable --now /etc/site-etcd/site-etcd.service";
            line = format!(
                "cp {etcd:?} /usr/local/bin/etcd && cp -r {own:?} /etc/site-etcd && {unit} && {line} $(cat /etc/site-etcd/hub-flags)"
            );
        }
        node.shell(&line).await.unwrap();
    }
    if !has_etcd {
        lab.admin.label("/api/v1/nodes/n1", AUTHORITY_LABEL, "authority").await;
    }
    for node in &nodes {
        node.until_hub("/siteLeases/problem", json!(null)).await;
        node.until_hub("/pods/pointedAtHub", true).await;
    }
    nodes
}

/// The replicas run on the nodes with these indexes.
async fn lives_through_a_cut_and_the_death_of_its_leaders(has_etcd: bool, hosts: [usize; 2]) {
    let site = Site::with_scheduler(&[]).await;
    let (lab, mut nodes) = (&site.lab, start(&site, has_etcd).await);
    let reconciled = manifests::widgets(lab).await;
    for index in hosts {
        lab.admin.label(&format!("/api/v1/nodes/{}", nodes[index].name), "operator", "true").await;
    }
    let replica = Pod::running("operator", &lab.path("add-ons"), "operator :8081 elect");
    let replica = manifests::as_operator(lab, replica).await.with("nodeSelector", json!({"operator": "true"}));
    let replica = replica.with_container("ports", json!([{"containerPort": 8081}]));
    let spec = json!({"replicas": 2, "selector": {"matchLabels": {"app": "operator"}}, "template": replica.0});
    lab.admin
        .create(
            "/apis/apps/v1/namespaces/default/deployments",
            &json!({"metadata": {"name": "operator"}, "spec": spec}),
        )
        .await;
    let leads = async |node: &Node| node.fetch("127.0.0.1:8081").await == reconciled;
    let mut leader = until("a replica leads", async || {
        Some(hosts[join_all(hosts.map(|index| leads(&nodes[index]))).await.iter().position(|leads| *leads)?])
    })
    .await;
    for index in hosts {
        nodes[index].until_running(&["operator"]).await;
        nodes[0].until_hub(&format!("/site/{index}/doctor"), true).await;
    }
    let containers =
        async |nodes: &[Node; 3]| join_all(nodes.iter().map(|node| node.shell("ctr -n k8s.io tasks ls | sort"))).await;
    let before = containers(&nodes).await;

    let minutes = std::env::var("POOLHUB_LAB_MINUTES").map_or(0, |minutes| minutes.parse().unwrap());
    let end = tokio::time::Instant::now() + Duration::from_secs(60) * minutes;
    join_all(nodes.iter().map(Node::cut)).await;
    until_eq("the cloud has given up", false, async || is_ready(&lab.admin.get("/api/v1/nodes/n1").await.ok())).await;
    tokio::time::sleep_until(end).await;
    join_all(nodes.iter().map(Node::heal)).await;
    join_all(nodes.iter().map(|node| site.until_ready(node))).await;
    join_all(nodes.iter().map(|node| node.until_hub("/retrying", json!([])))).await;
    assert_eq!((containers(&nodes).await, leads(&nodes[leader]).await), (before, true));
    lab::announce(&nodes[1].shell(&format!("{} status", nodes[1].hub_command())).await.unwrap());

    join_all(nodes.iter().map(Node::cut)).await;
    join_all(nodes.iter().map(|node| node.until_hub("/cloud/healthy", false))).await;
    for _ in hosts {
        let standby = hosts[0] + hosts[1] - leader;
        nodes[leader].until_hub("/cache/unsaved", 0).await;
        let start = Instant::now();
        nodes[leader].power_off();
        until_eq("the standby leads", true, async || leads(&nodes[standby]).await).await;
        figure(
            &format!("another replica leads after {} has died (etcd: {has_etcd})", nodes[leader].name),
            start.elapsed(),
        );
        nodes[leader].boot();
        nodes[leader].until_running(&["operator"]).await;
        nodes[leader].until_hub("/siteLeases/problem", json!(null)).await;
        join_all(nodes.iter().map(|node| node.until_hub("/coordinator/node", "n1"))).await;
        leader = standby;
    }
}

#[tokio::test]
async fn an_elected_leader_lasts_and_moves_with_the_authority_on_another_node() {
    lives_through_a_cut_and_the_death_of_its_leaders(false, [1, 2]).await;
}

#[tokio::test]
async fn an_elected_leader_lasts_and_moves_with_the_authority_on_etcd() {
    lives_through_a_cut_and_the_death_of_its_leaders(true, [0, 1]).await;
}
