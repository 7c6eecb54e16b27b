//! A site upgrades one node at a time, so a pool of released and new hubs must work.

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
