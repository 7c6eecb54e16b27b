//! A pool: how fast leadership moves, what 50 hubs put on the WAN, and the coordinator's memory.

use std::time::Instant;

use futures_util::future::join_all;
use serde_json::json;

use lab::{
    Lab,
    client::{Client, version},
    hub::{Hub, until_settled},
    link::Cut,
    objects::*,
    until, until_eq,
};

use crate::{usage::Usage, workload::job};

fn members(count: usize) -> String {
    format!("--pool-members={}", Vec::from_iter((1..=count).map(|index| format!("n{index}"))).join(","))
}

async fn handovers(lab: &Lab) {
    let mut hubs = lab.pool(3).await;
    hubs[2].flags.push("--leader-elect=false".into());
    for hub in hubs.iter_mut().rev() {
        hub.start().await;
    }
    for stops in [true, false] {
        let mut times = Vec::new();
        for _ in 0..6 {
            let leader = until_settled(&hubs.each_ref()).await;
            // The follower's turn to look comes at any moment of the retry period.
            tokio::time::sleep(std::time::Duration::from_millis(fastrand::u64(..2000))).await;
            let mut start = Instant::now();
            if stops {
                hubs[leader].stop().await;
            } else {
                hubs[leader].cut(Cut::Refused).await;
                start = Instant::now();
            }
            hubs[1 - leader].until_status("/role", "Leader").await;
            times.push(start.elapsed().as_secs_f64());
            if stops { hubs[leader].start().await } else { _ = hubs[leader].heal().await }
        }
        times.sort_by(f64::total_cmp);
        println!(
            "A new leader after {}: {:.2} to {:.2} s",
            if stops { "a clean stop" } else { "a noticed loss of uplink" },
            times[0],
            times[5]
        );
    }
    for hub in &mut hubs {
        hub.link.cut(Cut::Refused).await;
        hub.stop().await;
        std::fs::remove_dir_all(lab.path(&hub.name)).unwrap();
    }
}

/// Everything that crosses the hubs' links, from cold starts and through some changes.
async fn traffic(lab: &Lab, count: u8, changes: usize) -> f64 {
    let mut hubs = Vec::from_iter((1..=count).map(|index| lab.hub(index)));
    for hub in &mut hubs {
        hub.join(lab.host(11));
        hub.flags.extend([members(count.into()), "--serving-certificate=local".into()]);
        hub.start().await;
    }
    until_settled(&Vec::from_iter(&hubs)).await;
    let last = if changes > 0 { job(lab, None, &format!("change 1000 {changes}")).await[0] as u64 } else { 0 };
    let at_last = async |hub: &Hub| {
        version(&hub.client.get(&format!("{ALL_SLICES}?resourceVersion=0&fieldSelector=metadata.name%3Dx")).await.ok())
            >= last
    };
    for hub in &hubs {
        until_eq("the hub has every change", true, async || at_last(hub).await).await;
    }
    let bytes = hubs.iter().map(|hub| hub.link.bytes() as f64).sum();
    for hub in hubs.iter_mut().rev() {
        hub.link.cut(Cut::Refused).await;
        hub.kill();
        std::fs::remove_dir_all(lab.path(&hub.name)).unwrap();
    }
    bytes
}

async fn coordinator_memory(lab: &Lab) {
    let mut server = lab.hub(1);
    server.flags.insert(0, "coordinator".into());
    server.flags.push(members(500));
    server.start().await;
    let client = |node: &str| Client::tls((server.ip, 10270).into(), Some(&lab.pki.node(node)));
    let empty = Usage::of(server.pid());
    for index in 1..=500 {
        let node = format!("n{index}");
        let object = |name: String| {
            let metadata =
                json!({"name": name, "uid": name, "resourceVersion": "2", "annotations": {"padding": noise(7850)}});
            json!({"metadata": metadata, "spec": {"nodeName": node}, "status": {"conditions": [{"type": "Ready", "status": "True"}]}})
        };
        let lists = [
            ("nodes", "NodeList", vec![object(node.clone())]),
            ("pods", "PodList", Vec::from(["a", "b"].map(|pod| object(format!("{node}-{pod}"))))),
        ];
        let member = client(&node);
        join_all(lists.map(async |(plural, kind, items)| {
            let list = json!({"apiVersion": "v1", "kind": kind, "metadata": {"resourceVersion": "2"}, "items": items});
            member.put(&format!("/poolhub/v1/upload?resource=/v1/{plural}"), &list).await.ok()
        }))
        .await;
    }
    assert_eq!(
        [client("n2").get("/api/v1/pods").await.names().len(), client("n2").get("/api/v1/nodes").await.names().len()],
        [1000, 500]
    );
    // A node is alive for as long as its hub asks for the state.
    let hubs = Vec::from_iter((1..=500).map(|index| client(&format!("n{index}"))));
    until("it is on disk", async || {
        for member in &hubs {
            member.get("/poolhub/v1/state").await.ok();
        }
        (server.status().await["cache"]["unsaved"] == 0).then_some(())
    })
    .await;
    let full = Usage::of(server.pid());
    println!(
        "The coordinator: {:.1} MiB empty; with 1,000 pods and 500 nodes of 8 KB, {:.1} MiB, and at its peak {:.1}",
        empty.resident_mib, full.resident_mib, full.peak_mib
    );
    let is_dead = |node: &serde_json::Value| node["status"]["conditions"][0]["status"] != "True";
    until("the others count as dead", async || is_dead(&hubs[0].get("/api/v1/nodes/n500").await.ok()).then_some(()))
        .await;
    println!("Once the other nodes have died: {:.1} MiB", Usage::of(server.pid()).resident_mib);
}

pub async fn run() {
    let lab = Lab::start().await;
    handovers(&lab).await;
    // What is not pool-scoped is what the same pool sends before there are any Services.
    let [own_of_one, own_of_fifty] = [traffic(&lab, 1, 0).await, traffic(&lab, 50, 0).await];
    job(&lab, None, "populate 0 1000").await;
    let [one, fifty] = [traffic(&lab, 1, 500).await - own_of_one, traffic(&lab, 50, 500).await - own_of_fifty];
    println!("Pool-scoped bytes: {one:.0} for one hub, {fifty:.0} for 50 ({:.3} times)", fifty / one);
    println!("All other bytes: {own_of_one:.0} for one hub, {own_of_fifty:.0} for 50");
    coordinator_memory(&lab).await;
}
