//! The manager with many streams of deltas. Each simulated site asks for everything, and throws it away.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, BufReader},
    task::JoinSet,
    time::sleep,
};
use tokio_rustls::TlsConnector;

use lab::{
    Lab,
    manager::{ask, deltas_request},
    pki,
};

use crate::{setting, usage::Usage, workload::job};

const SERVICE_COUNT: usize = 1000;
const CHANGES: usize = 2000;
const RESOURCES: [&str; 2] = ["/v1/services", "discovery.k8s.io/v1/endpointslices"];
/// That of a hub which holds nothing, after its length.
const HELLO: &[u8] = b"\0\0\0\x02\x1a\0";
/// The first byte of a frame with a delta, and of one with a bookmark.
const DELTA: u8 = 3 << 3 | 2;
const BOOKMARK: u8 = 5 << 3;

/// Returns once the stream has caught up. The task that it gives ends when every change has come.
async fn open(tls: TlsConnector, manager: SocketAddr, resource: &'static str) -> impl Future<Output = impl Send> {
    let (status, mut stream) = ask(&tls, manager, &deltas_request(resource)).await.unwrap();
    assert_eq!(status, "101 Switching Protocols");
    stream.write_all(HELLO).await.unwrap();
    stream.flush().await.unwrap();
    let mut stream = BufReader::new(stream);
    let mut next_kind = async move || {
        let mut frame = vec![0; stream.read_u32().await.unwrap() as usize];
        stream.read_exact(&mut frame).await.unwrap();
        frame[0]
    };
    while next_kind().await != BOOKMARK {}
    let mut awaited = if resource == RESOURCES[1] { CHANGES } else { 0 };
    async move {
        while awaited > 0 {
            awaited -= usize::from(next_kind().await == DELTA);
        }
        next_kind
    }
}

pub async fn run() {
    let (lab, sites) = (Lab::start().await, setting("SITES", 2000usize));
    job(&lab, None, &format!("populate 0 {SERVICE_COUNT}")).await;
    let mut manager = lab.delta_manager("");
    manager.start().await;
    let (address, usage) = (manager.tunnel_address(), || Usage::of(manager.pid()));
    println!("| {sites} sites, {SERVICE_COUNT} Services | Time, s | The manager's CPU, s | Its memory then, MiB |");
    println!("|---|---|---|---|");
    let row = |name: &str, (began, before): (Instant, Usage)| {
        let (seconds, cpu) = (began.elapsed().as_secs_f64(), usage().cpu_seconds - before.cpu_seconds);
        println!("| {name} | {seconds:.1} | {cpu:.2} | {:.0} |", usage().resident_mib);
    };

    let (start, mut streams) = ((Instant::now(), usage()), JoinSet::new());
    let site = async |index| {
        let tls = TlsConnector::from(Arc::new(pki::client_tls(Some(&lab.pki.node(&format!("node-{index}"))))));
        [open(tls.clone(), address, RESOURCES[0]).await, open(tls, address, RESOURCES[1]).await]
    };
    for opened in stream::iter(0..sites).map(site).buffer_unordered(64).collect::<Vec<_>>().await {
        opened.into_iter().for_each(|stream| _ = streams.spawn(stream));
    }
    row("Every site's first sync", start);

    let start = (Instant::now(), usage());
    sleep(Duration::from_secs(60)).await;
    row("A quiet minute", start);

    let start = (Instant::now(), usage());
    job(&lab, None, &format!("change {SERVICE_COUNT} {CHANGES}")).await;
    let _still_open = streams.join_all().await;
    row(&format!("{CHANGES} changes, until every site has them"), start);
    println!("Its peak: {:.0} MiB. Its warnings: {}", usage().peak_mib, manager.log().matches(" WARN ").count());
}
