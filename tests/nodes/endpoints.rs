//! Where kube-proxy sends a Service's traffic in a site that is cut off, loses nodes, and heals.

use std::time::Instant;

use serde_json::{Value, json};

use super::CLUSTER_IP;
use lab::{
    figure,
    node::{Node, Site, is_ready, web_pod},
    objects::*,
    until, until_eq,
};

const OUTSIDE: &str = "10.77.0.99";

/// Until the node's rules lead to exactly these addresses.
async fn until_routes(node: &Node, expected: &[&str]) {
    let mut expected = expected.to_vec();
    expected.sort();
    until_eq("kube-proxy's rules lead to", expected, async || {
        let rules = node.shell("iptables-save -t nat").await.unwrap_or_default();
        let targets = rules.lines().filter_map(|rule| rule.split_once("--to-destination ")?.1.strip_suffix(":80"));
        let mut targets = Vec::from_iter(targets.map(String::from));
        targets.sort();
        targets
    })
    .await;
}

async fn address_of(node: &Node) -> String {
    until("the node's pod is Ready", async || {
        let pod: Value =
            serde_json::from_str(&node.fetch(&format!("127.0.0.1:10261{PODS}/{}", node.name)).await).ok()?;
        let ip = pod["status"]["podIP"].as_str().filter(|_| is_ready(&pod))?;
        (node.fetch(ip).await == "config,secret").then(|| ip.into())
    })
    .await
}

#[tokio::test]
async fn a_service_answers_through_a_cut_the_death_of_any_member_and_the_heal() {
    let site = Site::start().await;
    let admin = &site.lab.admin;
    let pool = "--pool-members=n1,n2,n3 --enable-coordinator --coordinator-server-addr=10.77.0.13:10270";
    let coordinator = format!("{pool} --serve-coordinator");
    let [mut n1, mut n2, mut n3] =
        [(1, pool), (2, pool), (3, &*coordinator)].map(|(index, flags)| site.node(index, Some(flags), ""));
    admin.create(CONFIG_MAPS, &config_map("config", "config,")).await;
    admin.create(SECRETS, &json!({"metadata": {"name": "secret"}, "stringData": {"key": "secret"}})).await;
    let mut web = service("web");
    web["spec"]["clusterIP"] = json!(CLUSTER_IP);
    admin.create(SERVICES, &web).await;
    let mut outside = slice("outside", OUTSIDE);
    outside["metadata"]["labels"] = json!({"kubernetes.io/service-name": "web"});
    outside["endpoints"][0]["nodeName"] = json!("far");
    admin.create(SLICES, &outside).await;
    for node in [&mut n3, &mut n2, &mut n1] {
        node.boot();
    }
    for node in [&n1, &n2, &n3] {
        site.until_ready(node).await;
        let mut replica = web_pod(&node.name, &node.name, None);
        replica["metadata"]["labels"]["app"] = json!("web");
        admin.create(PODS, &replica).await;
    }
    let (first, second, third) = (address_of(&n1).await, address_of(&n2).await, address_of(&n3).await);
    for node in [&n1, &n2, &n3] {
        until_routes(node, &[&first, &second, &third, OUTSIDE]).await;
        node.until_hub("/peers/1/leased", true).await;
    }

    let start = Instant::now();
    for node in [&n1, &n2, &n3] {
        node.cut().await;
    }
    for node in [&n1, &n2, &n3] {
        until_routes(node, &[&first, &second, &third]).await;
    }
    figure("a replica outside has left the Service, from the cut", start.elapsed());

    n2.until_hub("/cache/unsaved", 0).await;
    n2.power_off();
    let start = Instant::now();
    for node in [&n1, &n3] {
        until_routes(node, &[&first, &third]).await;
    }
    figure("a dead member has left the Service", start.elapsed());
    n2.boot();
    n2.until_running(&["n2"]).await;
    let second = address_of(&n2).await;
    for node in [&n1, &n2] {
        until_routes(node, &[&first, &second, &third]).await;
    }

    n3.power_off();
    let start = Instant::now();
    for node in [&n1, &n2] {
        until_routes(node, &[&first, &second]).await;
    }
    figure("the coordinator's dead node has left the Service", start.elapsed());

    admin.delete(&at(SLICES, "outside")).await;
    let is_ready_in_the_cloud = async |name| is_ready(&admin.get(&at(PODS, name)).await.ok());
    for name in ["n1", "n2", "n3"] {
        until_eq("the cloud has marked the pod unready", false, async || is_ready_in_the_cloud(name).await).await;
    }
    for node in [&n1, &n2] {
        node.heal().await;
    }
    let healed = Instant::now();
    until("the cloud has caught up, and the hubs serve its endpoints", async || {
        let mut caught_up = is_ready_in_the_cloud("n1").await && is_ready_in_the_cloud("n2").await;
        for node in [&n1, &n2] {
            assert_eq!(node.fetch(CLUSTER_IP).await, "config,secret", "a call from {} failed", node.name);
            caught_up &= node.fetch("127.0.0.1:10267/v1/status").await.contains(r#""heldPods":0"#);
        }
        caught_up.then_some(())
    })
    .await;
    figure("the hubs serve the cloud's endpoints after the heal", healed.elapsed());
    until_routes(&n1, &[&first, &second]).await;
}
