//! The WAN bytes of small changes, of other sites' endpoints, and of a restart of the API server.

use std::{fs, path::PathBuf, time::Duration};

use futures_util::future::join_all;
use serde_json::json;
use tokio::time::sleep;

use lab::{
    Lab,
    link::Cut,
    objects::{SERVICES, service},
};

use crate::{node::Node, report::Report, setting, workload::job};

const SERVICE_COUNT: usize = 1000;
/// Longer than any feed waits for its turn.
const SPREAD: Duration = Duration::from_secs(25);

async fn start_afresh(lab: &Lab, nodes: &mut [Node], clients: &'static str) {
    for node in nodes.iter_mut() {
        node.stop().await;
        let _ = fs::remove_dir_all(lab.path(&node.place.name));
        node.clients = clients;
        node.start(lab).await;
    }
    // The view of a hub that has just learnt of a Service with topology takes this long.
    sleep(Duration::from_secs(8)).await;
}

async fn replace_endpoints(lab: &Lab, nodes: &mut [Node], slice: &str, row: &str, report: &mut Report) {
    let before = Vec::from_iter(nodes.iter().map(Node::wan_kb));
    job(lab, None, &format!("replace {slice} 200")).await;
    // A change that every node gets.
    let version = job(lab, None, &format!("change {SERVICE_COUNT} 1")).await[0];
    join_all(nodes.iter_mut().map(|node| node.until_at(version))).await;
    nodes.iter().zip(before).for_each(|(node, before)| node.note(report, row, node.wan_kb() - before));
}

/// The links are cut meanwhile, so that no node has the changes before the restart.
async fn restart(lab: &mut Lab, nodes: &mut [Node], row: &str, report: &mut Report) {
    join_all(nodes.iter_mut().map(|node| node.cut(Cut::Refused))).await;
    let version = job(lab, None, &format!("change {SERVICE_COUNT} 10")).await[0];
    lab.cloud.restart().await;
    let before = Vec::from_iter(nodes.iter().map(Node::wan_kb));
    nodes.iter_mut().for_each(Node::heal);
    tokio::join!(sleep(SPREAD), join_all(nodes.iter_mut().map(|node| node.until_at(version))));
    nodes.iter().zip(before).for_each(|(node, before)| node.note(report, row, node.wan_kb() - before));
}

pub async fn run(yurthub: Option<PathBuf>, earlier: Option<PathBuf>) {
    let mut lab = Lab::start().await;
    let mut manager = lab.delta_manager("--filter-topology");
    let (mut nodes, names) = Node::all(&lab, &manager, yurthub, earlier).await;
    nodes.retain(Node::is_hub);
    job(&lab, None, &format!("populate 0 {SERVICE_COUNT} {names}")).await;
    let mut near = service("near");
    near["metadata"]["annotations"] = json!({"openyurt.io/topologyKeys": "openyurt.io/nodepool"});
    lab.admin.create(SERVICES, &near).await;
    job(&lab, None, "replace wide 0").await;
    job(&lab, None, "replace near 0").await;
    manager.start().await;
    lab.until_setting("manager_deltas").await;
    let mut report = Report::default();
    for _ in 0..setting("ROUNDS", 3) {
        start_afresh(&lab, &mut nodes, "proxies").await;
        restart(&mut lab, &mut nodes, "A restart of the API server, Services and slices only", &mut report).await;
        start_afresh(&lab, &mut nodes, "node").await;
        restart(&mut lab, &mut nodes, "A restart of the API server, all 69 informers", &mut report).await;
        replace_endpoints(&lab, &mut nodes, "wide", "One of 100 endpoints replaced, 200 times", &mut report).await;
        replace_endpoints(&lab, &mut nodes, "near", "The same at other sites, with pool topology", &mut report).await;
    }
    println!("{}", report.table("WAN, kB"));
}
