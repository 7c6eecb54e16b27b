//! What the tunnel costs an idle real node, and how it compares with a direct connection to kubelet.

use std::{
    process::Stdio,
    time::{Duration, Instant},
};

use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::Command,
    time::sleep,
};

use lab::{
    Lab,
    node::{Node, Site, web_pod},
    objects::*,
    process::{self, program},
};

use crate::{idle::hub_of, setting, usage::Usage};

pub const MANAGER: &str = "10.77.0.1:10281";
const COPIED: usize = 20_000_000;

fn exec(lab: &Lab, pod: &str, line: &str) -> Command {
    let mut kubectl = Command::from(process::command(program("kubectl")));
    kubectl.current_dir(lab.path("")).args([
        "--kubeconfig=admin.conf",
        "--cache-dir=kubectl",
        "exec",
        "-i",
        pod,
        "--",
        "sh",
        "-c",
        line,
    ]);
    kubectl.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
    kubectl
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The median echo of a byte in milliseconds, and MB/s from the pod and to it.
async fn exchange(lab: &Lab, pod: &str) -> [f64; 3] {
    let mut shell = exec(lab, pod, "cat").spawn().unwrap();
    let (mut keys, mut screen, mut echoes) = (shell.stdin.take().unwrap(), shell.stdout.take().unwrap(), Vec::new());
    for _ in 0..200 {
        let typed = Instant::now();
        keys.write_u8(b'x').await.unwrap();
        screen.read_u8().await.unwrap();
        echoes.push(typed.elapsed().as_secs_f64() * 1000.0);
        sleep(Duration::from_millis(10)).await;
    }
    let mut copy = exec(lab, pod, &format!("echo; head -c {COPIED} /dev/zero; head -c {COPIED} >/dev/null; echo"))
        .spawn()
        .unwrap();
    let (mut input, mut output, mut bytes) = (copy.stdin.take().unwrap(), copy.stdout.take().unwrap(), vec![0; COPIED]);
    let rate = |since: Instant| COPIED as f64 / 1e6 / since.elapsed().as_secs_f64();
    output.read_u8().await.unwrap();
    let began = Instant::now();
    output.read_exact(&mut bytes).await.unwrap();
    let (from_pod, began) = (rate(began), Instant::now());
    input.write_all(&bytes).await.unwrap();
    output.read_u8().await.unwrap();
    [median(echoes), from_pod, rate(began)]
}

async fn print_exchanges(lab: &Lab, way: &str) {
    let mut rounds = Vec::new();
    for _ in 0..setting("ROUNDS", 3) {
        rounds.push(exchange(lab, "n1-0").await);
    }
    let [echo, from, to] = [0, 1, 2].map(|index| median(rounds.iter().map(|round| round[index]).collect()));
    println!("| {way} | {echo:.2} | {from:.1} | {to:.1} |");
}

pub async fn run() {
    let mut site = Site::start().await;
    let mut manager = site.lab.manager(1);
    manager.flags.extend(site.lab.tunnel_flags(MANAGER.parse().unwrap()));
    manager.start().await;
    // The third reads its live settings where there are none, and so knows of no manager.
    let subjects = [
        ("With the tunnel", ""),
        ("With reports alone", "--enable-tunnel=false"),
        ("With no manager", "--namespace=kube-public"),
    ];
    site.lab
        .kubectl(&["-nkube-public", "create", "role", "settings", "--verb=get,list,watch", "--resource=configmaps"])
        .await;
    site.lab
        .kubectl(&["-nkube-public", "create", "rolebinding", "settings", "--role=settings", "--group=system:nodes"])
        .await;
    let mut nodes = [1, 2, 3].map(|index| site.node(index, Some(subjects[usize::from(index) - 1].1), ""));
    site.lab.admin.create(CONFIG_MAPS, &config_map("config", "config,")).await;
    site.lab.admin.create(SECRETS, &json!({"metadata": {"name": "secret"}, "stringData": {"key": "secret"}})).await;
    for node in &mut nodes {
        node.boot();
        site.until_ready(node).await;
        let pods = [0, 1, 2, 3, 4].map(|index| format!("{}-{index}", node.name));
        for pod in &pods {
            site.lab.admin.create(PODS, &web_pod(pod, &node.name, None)).await;
        }
        node.until_running(&pods.each_ref().map(String::as_str)).await;
    }
    nodes[0].until_hub("/tunnel/open", true).await;
    sleep(Duration::from_secs(75)).await;

    let minutes = setting("MINUTES", 11u32);
    let wan = async || futures_util::future::join_all(nodes.iter().map(Node::link_bytes)).await;
    let before = wan().await;
    sleep(Duration::from_secs(60) * minutes).await;
    println!("| Idle for {minutes} minutes | WAN, MB a day | Resident memory, MiB |\n|---|---|---|");
    for (index, after) in wan().await.into_iter().enumerate() {
        let daily = (after - before[index]) as f64 * 1440.0 / f64::from(minutes) / 1e6;
        let memory = Usage::of(hub_of(&nodes[index]).unwrap()).resident_mib;
        println!("| {} | {daily:.2} | {memory:.1} |", subjects[index].0);
    }

    println!("\n| kubectl exec | A keystroke's echo, ms | From the pod, MB/s | To the pod, MB/s |\n|---|---|---|---|");
    print_exchanges(&site.lab, "Direct").await;
    site.lab.use_tunnel(MANAGER.parse().unwrap()).await;
    nodes[0].until_hub("/cloud/healthy", true).await;
    nodes[0].until_hub("/tunnel/open", true).await;
    print_exchanges(&site.lab, "Through the tunnel").await;
    assert_eq!(manager.metric("poolhub_manager_failed_streams_total").await, Some(0));
}
