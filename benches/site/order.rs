//! Records which functions a hub runs on real nodes, for the linker script that puts them side by side.

use std::{
    collections::BTreeSet,
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use serde_json::json;

use lab::{
    Lab,
    node::{Node, Site, web_pod},
    objects::{self, *},
    process, repository,
};

use crate::{tunnel::MANAGER, workload::job};

const SCRIPT: &str = "packaging/code-order.ld";
/// Enough for lists in pages, and for large pages of sled's.
const SERVICE_COUNT: usize = 1000;

/// The beginning of a command line.
fn under_callgrind(output: &Path) -> String {
    format!("exec valgrind -q --tool=callgrind --demangle=no --compress-strings=no --callgrind-out-file={output:?}")
}

/// The symbols of the functions that have run.
fn read_calls(output: &Path) -> BTreeSet<String> {
    let calls = fs::read_to_string(output).unwrap();
    // A recursive call has its depth after an apostrophe.
    calls.lines().filter_map(|line| Some(line.strip_prefix("fn=")?.split('\'').next()?.into())).collect()
}

/// A real node whose hub runs under callgrind.
fn recorded_node(site: &Site, index: u8, flags: &str) -> Node {
    let node = site.node(index, Some(&format!("--heartbeat-timeout-seconds=4 {flags}")), "");
    let script = node.disk.join("hub.sh");
    let valgrind = under_callgrind(&node.disk.join("calls"));
    fs::write(&script, fs::read_to_string(&script).unwrap().replacen("exec", &valgrind, 1)).unwrap();
    node
}

/// Turns the node off, and gives the symbols of the functions that its hub has run.
async fn stop(node: &mut Node) -> BTreeSet<String> {
    node.shell("pid=$(pgrep -o callgrind) && kill $pid && tail --pid=$pid -f /dev/null").await.unwrap();
    node.power_off();
    read_calls(&node.disk.join("calls"))
}

/// A pod and a Service come and go, endpoints change, and the hub is monitored.
async fn live(site: &Site, node: &Node, name: &str, has_an_outage: bool) {
    let admin = &site.lab.admin;
    site.until_ready(node).await;
    admin.create(PODS, &web_pod(name, &node.name, None)).await;
    node.until_running(&[name]).await;
    admin.create(SERVICES, &service(name)).await;
    job(&site.lab, None, &format!("change {SERVICE_COUNT} 600")).await;
    admin.patch(&at(CONFIG_MAPS, "config"), &json!({"data": {"pod": name}})).await.ok();
    for path in ["metrics", "v1/healthz", "v1/readyz"] {
        node.fetch(&format!("127.0.0.1:10267/{path}")).await;
    }
    if has_an_outage {
        node.cut().await;
        node.until_hub("/cloud/healthy", false).await;
        node.doctor().await;
        node.heal().await;
        node.until_hub("/cloud/healthy", true).await;
    }
    node.until_hub("/cache/unsaved", 0).await;
    admin.delete(&at(SERVICES, name)).await;
    admin.delete(&at(PODS, name)).await;
    node.until_running(&[]).await;
}

/// A first start, a start from the store, and an outage.
async fn lone_hub(site: &Site) -> [BTreeSet<String>; 3] {
    let (mut node, mut ran) = (recorded_node(site, 1, "--nodepool-name=lone"), <[_; 3]>::default());
    for (round, ran) in ran.iter_mut().enumerate() {
        // The hub starts into a burst, which valgrind might be too slow for otherwise.
        job(&site.lab, None, &format!("change {SERVICE_COUNT} 200")).await;
        node.boot();
        live(site, &node, &format!("lone-{round}"), round == 2).await;
        *ran = stop(&mut node).await;
    }
    ran
}

/// The informers of a fuller node than the lab can run, on a cluster of their own.
async fn informers() -> BTreeSet<String> {
    let lab = Lab::start().await;
    let mut manager = lab.delta_manager("");
    let node = &mut crate::node::Node::all(&lab, &manager, None, None).await.0.swap_remove(0);
    manager.start().await;
    job(&lab, None, &format!("populate 0 {SERVICE_COUNT} {}", node.place.name)).await;
    let (script, calls) = (lab.path("hub.sh"), lab.path("calls"));
    fs::write(&script, format!("#!/bin/sh\n{} {:?} \"$@\"\n", under_callgrind(&calls), node.place.binary)).unwrap();
    fs::set_permissions(&script, Permissions::from_mode(0o755)).unwrap();
    node.place.binary = script;
    node.start(&lab).await;
    let version = job(&lab, None, &format!("change {SERVICE_COUNT} 2000")).await[0];
    node.until_at(version).await;
    node.place.until_status("/cache/unsaved", 0).await;
    node.stop().await;
    read_calls(&calls)
}

/// A leader and a follower, under a manager with deltas and a tunnel.
async fn pool(site: &Site) -> BTreeSet<String> {
    let mut manager = site.lab.manager(1);
    manager.flags.extend(site.lab.tunnel_flags(MANAGER.parse().unwrap()).into_iter().chain(["--deltas".into()]));
    manager.start().await;
    let (mut nodes, mut ran) = ([2, 3].map(|index| recorded_node(site, index, "--pool=auto")), BTreeSet::new());
    for node in &mut nodes {
        site.lab.admin.create("/api/v1/nodes", &objects::node(&node.name)).await;
        node.boot();
        node.until_hub("/coordinator/ready", true).await;
    }
    for node in &nodes {
        live(site, node, &node.name, true).await;
    }
    for node in &mut nodes {
        ran.extend(stop(node).await);
    }
    ran
}

pub async fn run() {
    let site = Site::start().await;
    let admin = &site.lab.admin;
    admin.create(CONFIG_MAPS, &config_map("config", "config,")).await;
    admin.create(SECRETS, &json!({"metadata": {"name": "secret"}, "stringData": {"key": "secret"}})).await;
    let settings = json!({"metadata": {"name": "yurt-hub-cfg"}, "data": {"pool_scope_resources": "/v1/services"}});
    admin.create("/api/v1/namespaces/kube-system/configmaps", &settings).await;
    job(&site.lab, None, &format!("populate 0 {SERVICE_COUNT}")).await;
    let ([first, again, outage], informers) = tokio::join!(lone_hub(&site), informers());
    let groups = json!([
        ["Any hub", &(&first | &again) | &informers],
        ["An outage, and the doctor's questions", outage],
        ["A pool, and a manager", pool(&site).await],
    ]);
    fs::write(site.lab.path("groups.json"), groups.to_string()).unwrap();
    let mut python = process::command("python3");
    python.arg(repository().join("benches/site/linker_script.py"));
    python.args([process::poolhub(), site.lab.path("groups.json")]);
    fs::write(repository().join(SCRIPT), process::output(python).await.unwrap()).unwrap();
    println!("Wrote {SCRIPT}");
}
