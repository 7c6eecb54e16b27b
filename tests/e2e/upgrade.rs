//! A site upgrades one node at a time, so a pool of released and new hubs must work.

use super::endpoints::{endpoint_controllers, follow, run_replica, status, until_ready_pods};
use lab::{
    Lab,
    client::with,
    hub::{Hub, until_settled},
    link::Cut,
    objects::*,
    process,
};

/// Each hub in turn has the only uplink. So it leads, and carries the other two.
async fn each_leads_and_carries(lab: &Lab, hubs: &mut [Hub; 3], stage: usize) {
    for turn in 0..hubs.len() {
        hubs[turn].heal().await;
        let others = [(turn + 1) % 3, (turn + 2) % 3];
        for other in others {
            hubs[other].cut(Cut::Refused).await;
        }
        hubs[turn].until_status("/role", "Leader").await;
        assert_eq!(until_settled(&hubs.each_ref()).await, turn);
        for other in others {
            let hub = &hubs[other];
            hub.until_status("/relay/peer", hubs[turn].name.clone()).await;
            hub.until_status("/cloud/via", "peer").await;
            let (services, pods) = (hub.client.inform(ALL_SERVICES).await, hub.client.inform(&pods_of(hub)).await);
            let name = format!("stage{stage}-turn{turn}-{}", hub.name);
            lab.admin.create(SERVICES, &service(&name)).await;
            lab.admin.create(PODS, &pod(&name, &hub.name)).await;
            services.until_equal_to(&lab.admin).await;
            pods.until_equal_to(&lab.admin).await;
        }
    }
}

fn pods_of(hub: &Hub) -> String {
    with("/api/v1/pods", &format!("fieldSelector=spec.nodeName%3D{}", hub.name))
}

/// The first hub is the coordinator's host.
async fn upgrade_in(order: [usize; 3]) {
    let lab = Lab::start().await;
    let mut hubs = lab.pool(1).await;
    for hub in &mut hubs {
        hub.binary = process::earlier_poolhub();
        hub.flags.push("--pool-relay=all".into());
        hub.start().await;
    }
    // A hub that is cut off before it has read the pool's members trusts no peer.
    until_settled(&hubs.each_ref()).await;
    each_leads_and_carries(&lab, &mut hubs, 0).await;
    for (done, index) in order.into_iter().enumerate() {
        hubs[index].binary = process::poolhub();
        hubs[index].restart().await;
        each_leads_and_carries(&lab, &mut hubs, done + 1).await;
    }
}

#[tokio::test]
#[ignore = "it needs POOLHUB_LAB_EARLIER"]
async fn a_pool_works_while_it_is_upgraded_from_the_coordinators_host_on() {
    upgrade_in([0, 1, 2]).await;
}

#[tokio::test]
#[ignore = "it needs POOLHUB_LAB_EARLIER"]
async fn a_pool_works_while_it_is_upgraded_with_the_coordinators_host_last() {
    upgrade_in([2, 1, 0]).await;
}

#[tokio::test]
#[ignore = "it needs POOLHUB_LAB_EARLIER"]
async fn endpoints_follow_kubelets_through_a_released_coordinator() {
    let lab = Lab::start().await;
    let _controllers = endpoint_controllers(&lab).await;
    let mut hubs = lab.pool(1).await.map(Hub::patient);
    hubs[0].binary = process::earlier_poolhub();
    lab.admin.create(SERVICES, &service("web")).await;
    for (name, node, ip) in [("old", "n1", "10.0.1.1"), ("new", "n2", "10.0.2.1"), ("steady", "n2", "10.0.2.2")] {
        run_replica(&lab, name, node, ip).await;
    }
    let mut watches = Vec::new();
    for hub in &mut hubs {
        hub.start().await;
        watches.push(follow(hub).await);
        until_ready_pods(&hub.client, "web", "new old steady").await;
    }
    until_settled(&hubs.each_ref()).await;
    for hub in &mut hubs {
        hub.cut(Cut::Refused).await;
    }
    hubs[1].until_status("/cache/heldPods", 2).await;
    hubs[0].client.patch(&at(PODS, "old/status"), &status("10.0.1.1", false)).await.ok();
    hubs[1].client.patch(&at(PODS, "new/status"), &status("10.0.2.1", false)).await.ok();
    for hub in &hubs {
        until_ready_pods(&hub.client, "web", "steady").await;
    }
    // That coordinator would call `steady` unready if n2's hub fell silent, so it is not told of it.
    assert_eq!(hubs[2].status().await["cache"]["heldPods"], 2);
}
