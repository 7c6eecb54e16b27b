//! The manager with a large fleet. The Nodes and Pods are real objects; no kubelet or hub is behind them.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::Semaphore,
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_rustls::TlsConnector;

use lab::{
    Lab,
    manager::{self, Manager, OWN_LIMIT, REPORT, TUNNEL_REQUEST, UNREACHABLE},
    objects::*,
    pki,
};

use crate::{setting, usage::Usage};

const NODES_IN_A_SITE: usize = 5;
const PODS_ON_A_NODE: usize = 10;

/// All the hubs share one thread. With every handshake under way at once, it would finish none in time.
static HANDSHAKES: Semaphore = Semaphore::const_new(256);

/// With the labels, addresses, conditions and images that a small node has.
fn simulated_node(index: usize) -> Value {
    let (name, is_first) = (format!("node-{index}"), index.is_multiple_of(NODES_IN_A_SITE));
    let report = json!({"version": "0.1.0", "leader": is_first, "tunnel": true, "peers": {"dead": {}, "unknown": []}});
    let labels = json!({POOL_LABEL: format!("site-{}", index / NODES_IN_A_SITE), "kubernetes.io/hostname": name,
        "kubernetes.io/os": "linux", "kubernetes.io/arch": "arm64"});
    let condition = |kind, status| json!({"type": kind, "status": status, "reason": kind, "message": noise(40)});
    let pressures = ["MemoryPressure", "DiskPressure", "PIDPressure"].map(|kind| condition(kind, "False"));
    let conditions = [&pressures[..], &["Ready", "OfflineReady"].map(|kind| condition(kind, "True"))].concat();
    let images = Vec::from_iter((0..10).map(|_| json!({"names": [noise(100), noise(40)], "sizeBytes": 50_000_000})));
    let addresses = json!([{"type": "InternalIP", "address": "192.168.1.10"}, {"type": "Hostname", "address": name}]);
    json!({
        "metadata": {"name": name, "labels": labels, "annotations": {REPORT: report.to_string()}},
        "status": {"addresses": addresses, "conditions": conditions, "images": images},
    })
}

/// Nine in ten are held already, since the API server takes a quarter of an hour to patch them all.
fn simulated_pod(index: usize) -> Value {
    let mut pod = pod(&format!("workload-7d9c5b6f8d-{index}"), &format!("node-{}", index / PODS_ON_A_NODE));
    if !index.is_multiple_of(10) {
        pod["metadata"]["annotations"] = json!({OWN_LIMIT: "300"});
        pod["spec"]["tolerations"] = json!([{"key": UNREACHABLE, "operator": "Exists", "effect": "NoExecute"}]);
    }
    pod
}

/// Over one connection, since a handshake for each would take most of the time.
async fn create_all(lab: &Lab, uri: &str, objects: impl Iterator<Item = Value>) {
    let mut tls = pki::client_tls(Some(&lab.path("admin.pem")));
    tls.alpn_protocols = vec![b"h2".into()];
    let (address, tls) = (lab.cloud.address, TlsConnector::from(Arc::new(tls)));
    let stream = TcpStream::connect(address).await.unwrap();
    stream.set_nodelay(true).unwrap();
    let stream = tls.connect(address.ip().into(), stream).await.unwrap();
    let (sender, connection) = http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await.unwrap();
    tokio::spawn(connection);
    let create = async |object: Value| {
        let request = http::Request::post(format!("https://{address}{uri}")).header("content-type", "application/json");
        let reply = sender
            .clone()
            .send_request(request.body(Full::new(Bytes::from(object.to_string()))).unwrap())
            .await
            .unwrap();
        assert_eq!(reply.status(), 201);
        reply.into_body().collect().await.unwrap();
    };
    stream::iter(objects).for_each_concurrent(32, create).await;
}

/// An idle tunnel, with a hub's pings and its pauses between attempts.
async fn simulated_hub(tls: TlsConnector, manager: SocketAddr) {
    let mut longest_pause = 4.0_f64;
    loop {
        sleep(Duration::from_secs_f64(longest_pause * fastrand::f64())).await;
        longest_pause = (longest_pause * 2.0).min(15.0);
        let turn = HANDSHAKES.acquire().await;
        let asked = timeout(Duration::from_secs(20), manager::ask(&tls, manager, TUNNEL_REQUEST)).await;
        drop(turn);
        let Ok(Ok((_, mut tunnel))) = asked else { continue };
        longest_pause = 4.0;
        loop {
            match timeout(Duration::from_secs(35), tunnel.read_u8()).await {
                Ok(Ok(_)) => {}
                Ok(Err(_)) => break,
                Err(_) => _ = tunnel.write_u8(0).await.and(tunnel.flush().await),
            }
        }
    }
}

async fn until_metric(manager: &Manager, series: &str, expected: usize) {
    let line = format!("\n{series} {expected}\n");
    for _ in 0..3600 {
        if manager.health.try_get("/metrics").await.is_ok_and(|metrics| metrics.text().contains(&line)) {
            return;
        }
        sleep(Duration::from_secs(1)).await;
    }
    panic!("{series} has not become {expected} in an hour");
}

pub async fn run() {
    let (lab, nodes) = (Lab::start().await, setting("NODES", 10_000usize));
    let (pods, sites) = (nodes * PODS_ON_A_NODE, nodes / NODES_IN_A_SITE);
    create_all(&lab, "/api/v1/nodes", (0..nodes).map(simulated_node)).await;
    create_all(&lab, PODS, (0..pods).map(simulated_pod)).await;
    println!("| {nodes} nodes in {sites} sites, {pods} pods | Measured |\n|---|---|");

    let address = lab.manager(1).tunnel_address();
    let (mut manager, mut hubs) = (lab.manager(1).listening(&lab.tunnel_flags(address)), JoinSet::new());
    let clients =
        Vec::from_iter((0..nodes).map(|index| pki::client_tls(Some(&lab.pki.node(&format!("node-{index}"))))));
    for tls in clients {
        hubs.spawn(simulated_hub(Arc::new(tls).into(), address));
    }
    let last_site = format!("poolhub_site_members{{site=\"site-{}\"}}", sites - 1);
    for start in ["its first start", "a restart"] {
        let began = Instant::now();
        manager.spawn();
        until_metric(&manager, "poolhub_manager_tunnels", nodes).await;
        println!("| All tunnels are open after {start}, s | {:.0} |", began.elapsed().as_secs_f64());
        until_metric(&manager, "poolhub_manager_held_pods", pods).await;
        until_metric(&manager, &last_site, NODES_IN_A_SITE).await;
        println!("| All pods are known to be held after {start}, s | {:.0} |", began.elapsed().as_secs_f64());

        let (writes, before, quiet) = (lab.writes().await, Usage::of(manager.pid()), Duration::from_secs(60));
        sleep(quiet).await;
        let after = Usage::of(manager.pid());
        assert_eq!(manager.metric("poolhub_manager_tunnels").await, Some(nodes as u64));
        println!("| Writes in a quiet minute, other than of its Lease | {} |", lab.writes().await - writes);
        println!("| CPU in that minute, % of a core | {:.1} |", (after.cpu_seconds - before.cpu_seconds) / 0.6);
        println!("| Resident memory then, and its peak, MiB | {:.0}, {:.0} |", after.resident_mib, after.peak_mib);
        println!("| Warnings so far | {} |", manager.log().matches(" WARN ").count());
        manager.kill();
    }
}
