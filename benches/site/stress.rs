//! Overload, leaks, and a soak.

use std::{
    cell::Cell,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::future::join_all;
use http_body_util::BodyExt;
use serde_json::json;
use tokio::{net::TcpListener, time::sleep};

use lab::{Lab, churn::Churn, client::with, hub::Hub, link::Cut, objects::*, until_eq};

use crate::{setting, usage::Usage, workload::job};

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";

async fn footprint(hub: &Hub) -> String {
    let (tasks, usage) = (hub.metric("poolhub_tasks").await, Usage::of(hub.pid()));
    format!("{:.1} MiB, {} descriptors, {tasks} tasks", usage.resident_mib, usage.descriptors)
}

/// The median and the longest of a hundred renewals, in milliseconds.
async fn renewals(hub: &Hub) -> String {
    let (mut lease, mut times) = (hub.client.get(&at(LEASES, "n1")).await.ok(), Vec::new());
    for count in 1..=100 {
        sleep(Duration::from_millis(200)).await;
        lease["spec"]["leaseDurationSeconds"] = json!(count);
        let start = Instant::now();
        lease = hub.client.put(&at(LEASES, "n1"), &lease).await.ok();
        times.push(start.elapsed().as_secs_f64() * 1000.0);
    }
    times.sort_by(f64::total_cmp);
    format!("median {:.1} ms, longest {:.1} ms", times[50], times[99])
}

pub async fn overload() {
    let lab = Lab::start().await;
    job(&lab, None, "populate 0 1000").await;
    lab.grant("system:serviceaccounts", "list,watch", "endpointslices.discovery.k8s.io").await;
    let mut hub = lab.lone_hub().await;
    hub.client.create(LEASES, &json!({"metadata": {"name": "n1"}})).await;
    let (pod, abuser) = (hub.client.bearer(&lab.token("pods").await), hub.client.bearer(&lab.token("abuser").await));
    let watch = with(ALL_SLICES, "watch=true&resourceVersionMatch=NotOlderThan&sendInitialEvents=false");
    let open = async || pod.accept(lab::client::PROTOBUF).open("GET", &watch, Bytes::new()).await.unwrap();
    let first = open().await;
    println!("Lease renewals on a quiet hub: {}", renewals(&hub).await);

    let (before, wan, delivered) = (Usage::of(hub.pid()), hub.link.bytes(), Arc::new(AtomicUsize::new(0)));
    let mut readers = tokio::task::JoinSet::new();
    for _ in 0..2000 {
        let (response, delivered) = (open().await, Arc::clone(&delivered));
        assert_eq!(response.status(), 200);
        readers.spawn(async move {
            let mut body = response.into_body();
            while let Some(Ok(_)) = body.frame().await {
                delivered.fetch_add(1, Relaxed);
            }
        });
    }
    let each = (Usage::of(hub.pid()).resident_mib - before.resident_mib) * 1024.0 / 2000.0;
    println!("2,000 more watchers: {each:.1} KiB each, and {} WAN bytes in all", hub.link.bytes() - wan);

    // 200 at once, each asking for every slice converted to JSON, and again at once if refused.
    let (done, served, refused) = (Cell::new(false), Cell::new(0), Cell::new(0));
    let abuse = async || {
        while !done.get() {
            let count =
                if abuser.get(&with(ALL_SLICES, "resourceVersion=0")).await.code == 200 { &served } else { &refused };
            count.set(count.get() + 1);
        }
    };
    let churn = async {
        while !done.get() {
            job(&lab, None, "change 1000 1").await;
            sleep(Duration::from_secs(1)).await;
        }
    };
    let measure = async {
        let loaded = renewals(&hub).await;
        done.set(true);
        loaded
    };
    let (loaded, ..) = tokio::join!(measure, churn, join_all((0..200).map(|_| abuse())));
    println!("With those watchers, and one abusive client: {loaded}");
    println!(
        "  {} lists served, {} refused, {} events delivered; peak {:.0} MiB",
        served.get(),
        refused.get(),
        delivered.load(Relaxed),
        Usage::of(hub.pid()).peak_mib
    );
    readers.shutdown().await;
    drop(first);

    hub.restart().await;
    for thousands in 1..=10 {
        for _ in 0..100 {
            join_all((0..10).map(|_| open())).await;
        }
        until_eq("they have gone", 1, async || hub.metric("poolhub_open_connections").await).await;
        if [1, 5, 10].contains(&thousands) {
            println!("After {thousands},000 aborted watches: {}", footprint(&hub).await);
        }
    }

    // Attempts back off, so it takes many servers to make this many.
    let (listener, attempts) = (TcpListener::bind((lab.host(200), 0)).await.unwrap(), Arc::new(AtomicUsize::new(0)));
    let servers = Vec::from_iter((0..300).map(|index| format!("{}/{index}", listener.local_addr().unwrap())));
    let counted = Arc::clone(&attempts);
    tokio::spawn(async move {
        while listener.accept().await.is_ok() {
            counted.fetch_add(1, Relaxed);
        }
    });
    hub.flags.push(format!("--server-addr={}", servers.join(",")));
    hub.restart().await;
    for count in [1000, 5000, 10_000] {
        until_eq("it has tried so often", true, async || attempts.load(Relaxed) >= count).await;
        println!("After {count} failed reconnects: {}", footprint(&hub).await);
    }
}

pub async fn soak() {
    let lab = Lab::start().await;
    job(&lab, None, "populate 0 1000").await;
    let (mut churn, mut rng) = (Churn::new(&lab, lab.hub(1)).await, fastrand::Rng::with_seed(1));
    churn.hub.start().await;
    let (start, minutes) = (Instant::now(), setting("MINUTES", 30));
    println!("| Minute | Footprint | Collections | Store on disk, MiB |\n|---|---|---|---|");
    for minute in 1..=minutes {
        let watch = churn.hub.client.inform(ALL_SLICES).await;
        churn.hub.link.cut(rng.choice([Cut::Refused, Cut::BlackHole]).unwrap()).await;
        let heal_at = Instant::now() + Duration::from_secs(rng.u64(2..20));
        while start.elapsed().as_secs() < minute * 60 {
            if Instant::now() > heal_at {
                churn.hub.link.heal();
                churn.sync().await;
            }
            churn.step(&mut rng).await;
            job(&lab, None, "change 1000 10").await;
            sleep(Duration::from_secs(2)).await;
        }
        watch.until_equal_to(&lab.admin).await;
        if minute % 3 == 0 {
            let (collections, disk) =
                (churn.hub.metric("poolhub_collections").await, churn.hub.metric("poolhub_store_disk_bytes").await);
            println!("| {minute} | {} | {collections} | {:.1} |", footprint(&churn.hub).await, disk as f64 / 1048576.0);
        }
    }
}
