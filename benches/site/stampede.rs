//! Real hubs through a restart of the API server, the simulation of the same, and then the simulation of 10,000.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use bytes::Bytes;
use http_body_util::BodyExt;
use serde_json::json;
use tokio::{
    task::JoinSet,
    time::{MissedTickBehavior, interval, sleep},
};

use lab::{
    Lab,
    client::{Client, PROTOBUF, with},
    hub::Hub,
    objects::*,
};
use poolhub::simulation::{Fleet, Outcome};

use crate::{setting, workload::job};

const ROUND_TRIP: Duration = Duration::from_millis(50);
const OBSERVED_SECONDS: usize = 40;
const RENEWAL: Duration = Duration::from_secs(10);

/// Keeps a collection in use, as an informer would, and throws its events away.
async fn watch(client: Client, uri: String) {
    loop {
        if let Ok(response) = client.open("GET", &with(&uri, "watch=true&resourceVersion=0"), Bytes::new()).await {
            let mut body = response.into_body();
            while let Some(Ok(_)) = body.frame().await {}
        }
        sleep(Duration::from_secs(1)).await;
    }
}

async fn renew(client: Client, node: String, longest_gap: Arc<Mutex<Duration>>) {
    let (uri, mut last) = (at(NODE_LEASES, &node), None::<Instant>);
    sleep(RENEWAL.mul_f32(fastrand::f32())).await;
    loop {
        let mut lease = client.get(&uri).await.json();
        lease["spec"]["renewTime"] = format!("{:.6}", jiff::Timestamp::now()).into();
        if client.put(&uri, &lease).await.outcome() == (200, "cloud") {
            let gap = last.replace(Instant::now()).map_or(Duration::ZERO, |last| last.elapsed());
            let mut longest = longest_gap.lock().unwrap();
            *longest = longest.max(gap);
        }
        sleep(RENEWAL).await;
    }
}

/// What the real hubs did, and a fleet with their sizes.
async fn observe(count: u8, binary: Option<&PathBuf>) -> (Outcome, Fleet) {
    let mut lab = Lab::start().await;
    job(&lab, None, "populate 0 1000").await;
    for index in 0..count * 5 {
        lab.admin.create(PODS, &pod(&format!("pod-{index}"), &format!("n{}", 1 + index % count))).await;
    }
    let (mut hubs, mut clients, gap) = (Vec::<Hub>::new(), JoinSet::new(), Arc::<Mutex<Duration>>::default());
    for index in 1..=count {
        let mut hub = lab.hub(index);
        binary.into_iter().for_each(|binary| hub.binary.clone_from(binary));
        lab.admin.create(NODE_LEASES, &json!({"metadata": {"name": hub.name}})).await;
        hub.start().await;
        for uri in [&format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{}", hub.name), ALL_SERVICES, ALL_SLICES] {
            let client = hub.client.accept(&format!("{PROTOBUF},application/json"));
            client.get(&with(uri, "resourceVersion=0")).await;
            clients.spawn(watch(client, uri.into()));
        }
        clients.spawn(renew(hub.client.clone(), hub.name.clone(), Arc::clone(&gap)));
        hub.link.set_round_trip(ROUND_TRIP);
        hubs.push(hub);
    }
    sleep(RENEWAL * 2).await;
    let held_bytes = hubs[0].metric("poolhub_collection_bytes").await as usize;
    let by_resource = async |hub: &Hub| {
        let metrics = hub.admin.get("/metrics").await.text();
        ["pods", "services", "endpointslices"].map(|resource| {
            let is_of_lists = |line: &&str| {
                line.starts_with("node_yurthub_proxy_traffic_collector")
                    && [&format!("resource=\"{resource}\""), "verb=\"list\""].iter().all(|label| line.contains(label))
            };
            metrics
                .lines()
                .filter(is_of_lists)
                .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
                .sum::<f64>()
        })
    };
    let before = by_resource(&hubs[0]).await;

    // Without this write the hubs' versions would be the new API server's first.
    lab.admin.label("/api/v1/namespaces/default", "round", &fastrand::u32(..).to_string()).await;
    let began = Instant::now();
    lab.cloud.restart().await;
    let outage = began.elapsed();
    let (mut totals, mut seconds) = (Vec::new(), interval(Duration::from_secs(1)));
    seconds.set_missed_tick_behavior(MissedTickBehavior::Skip);
    for _ in 0..=OBSERVED_SECONDS {
        seconds.tick().await;
        totals.push(hubs.iter().map(|hub| hub.link.bytes()).sum::<u64>());
    }
    let list_bytes = totals.windows(2).map(|pair| (pair[1] - pair[0]) as f64).collect();
    let fleet = Fleet {
        hubs: count.into(),
        is_paced: binary.is_none(),
        list_bytes: by_resource(&hubs[0]).await.iter().zip(before).map(|(after, before)| after - before).collect(),
        held_bytes,
        outage,
        round_trip: ROUND_TRIP,
        link_bytes_per_second: 2.5e6,
        server_bytes_per_second: f64::INFINITY,
        seats: usize::MAX,
    };
    (Outcome { list_bytes, longest_heartbeat_gap: *gap.lock().unwrap() }, fleet)
}

fn print_row(name: &str, Outcome { list_bytes, longest_heartbeat_gap }: &Outcome) {
    let (total, peak) = (list_bytes.iter().sum::<f64>(), list_bytes.iter().copied().fold(0.0, f64::max));
    let [half, most] = [0.5, 0.9].map(|share| {
        let sums = list_bytes.iter().scan(0.0, |sum, bytes| Some(std::mem::replace(sum, *sum + bytes)));
        sums.take_while(|sum| *sum < total * share).count()
    });
    let (total, peak, gap) = (total / 1e6, peak / 1e6, longest_heartbeat_gap.as_secs_f64());
    println!("| {name} | {total:.1} | {peak:.2} | {half} | {most} | {gap:.1} |");
}

pub async fn run(earlier: Option<PathBuf>) {
    let count: u8 = setting("HUBS", 40);
    assert!(count < 50, "the lab has addresses for 49 hubs");
    println!(
        "| | MB in all | Peak, MB/s | Half by, s | 90 % by, s | Longest heartbeat gap, s |\n|---|---|---|---|---|---|"
    );
    for (name, binary) in
        [("poolhub", None)].into_iter().chain(earlier.as_ref().map(|binary| ("Earlier", Some(binary))))
    {
        let (real, fleet) = observe(count, binary).await;
        eprintln!(
            "{name}: lists of {:?} bytes, an outage of {:?}, by second {:?}",
            fleet.list_bytes, fleet.outage, real.list_bytes
        );
        print_row(&format!("{name}, {count} real hubs"), &real);
        print_row(&format!("{name}, {count} simulated"), &fleet.restart(1));
        let large = Fleet { hubs: setting("NODES", 10_000), outage: Duration::from_secs(15), ..fleet };
        print_row(&format!("{name}, {} simulated", large.hubs), &large.restart(1));
        let limited = Fleet { server_bytes_per_second: 125e6, seats: 400, ..large };
        print_row(&format!("{name}, the same at 1 Gbit/s and 400 seats"), &limited.restart(1));
    }
}
