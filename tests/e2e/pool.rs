//! Three hubs, one pool.

use std::time::Instant;

use serde_json::json;

use lab::{
    Lab,
    client::{Watch, with},
    figure,
    hub::{Hub, until_settled},
    link::Cut,
    objects::*,
    until, until_eq,
};

/// Creates, changes and deletes Services and slices.
async fn churn(lab: &Lab, name: &str) {
    let doomed = format!("{name}-doomed");
    for name in [name, &doomed] {
        lab.admin.create(SERVICES, &service(name)).await;
        lab.admin.create(SLICES, &slice(name, "10.0.0.1")).await;
    }
    lab.admin.label(&at(SERVICES, "kubernetes"), "step", name).await;
    lab.admin.delete(&at(SERVICES, &doomed)).await;
    lab.admin.delete(&at(SLICES, &doomed)).await;
}

async fn inform(hub: &Hub) -> [Watch; 2] {
    [hub.client.inform(ALL_SERVICES).await, hub.client.inform(ALL_SLICES).await]
}

async fn converge(lab: &Lab, watches: &[&[Watch; 2]]) {
    for watch in watches.iter().copied().flatten() {
        watch.until_equal_to(&lab.admin).await;
    }
}

async fn source_of_a_list(hub: &Hub) -> String {
    hub.client.get(&with(ALL_SERVICES, "resourceVersion=0")).await.header("x-poolhub-source").into()
}

#[tokio::test]
async fn one_leader_watches_for_the_whole_pool() {
    let lab = Lab::start().await;
    let mut big = service("big");
    big["metadata"]["annotations"] = json!({"noise": noise(200_000)});
    lab.admin.create(SERVICES, &big).await;
    let cloud_watches = async || [lab.watches("services").await, lab.watches("endpointslices").await];
    let before = cloud_watches().await;
    let mut hubs = lab.pool(1).await;
    for hub in &mut hubs {
        hub.start().await;
    }
    let leader = until_settled(&hubs.each_ref()).await;
    let watches = [inform(&hubs[0]).await, inform(&hubs[1]).await, inform(&hubs[2]).await];
    churn(&lab, "a").await;
    converge(&lab, &watches.each_ref()).await;
    until_eq("the pool has one watch of each", before.map(|count| count + 1), cloud_watches).await;
    for (index, hub) in hubs.iter().enumerate() {
        assert_eq!(source_of_a_list(hub).await, if index == leader { "cloud" } else { "coordinator" });
        assert_eq!(hub.link.bytes() > 100_000, index == leader, "{} moved {} bytes", hub.name, hub.link.bytes());
        let role = format!("node_yurthub_pool_coordinator_yurthub_role {}\n", if index == leader { 1 } else { 2 });
        assert!(hub.admin.get("/metrics").await.text().contains(&role));
    }

    // The coordinator's host restarts.
    hubs[0].restart().await;
    let leader = until_settled(&hubs.each_ref()).await;
    churn(&lab, "b").await;
    converge(&lab, &[&watches[1], &watches[2]]).await;
    until_eq("the pool has one watch of each again", before.map(|count| count + 1), cloud_watches).await;
    assert!(hubs[leader].log().contains("role=Leader"));
}

#[tokio::test]
async fn nodes_with_certificates_of_x509_version_1_form_a_pool() {
    let lab = Lab::start().await;
    let mut hubs = lab.pool(1).await;
    for hub in &mut hubs {
        if hub.name != "n3" {
            lab.pki.version_1_node(&hub.name);
        }
        hub.start().await;
    }
    until_settled(&hubs.each_ref()).await;
    let watches = [inform(&hubs[0]).await, inform(&hubs[1]).await, inform(&hubs[2]).await];
    churn(&lab, "a").await;
    converge(&lab, &watches.each_ref()).await;
}

/// Each step happens under watches that are opened once.
#[tokio::test]
async fn watches_survive_every_change_of_leader_and_source() {
    let mut lab = Lab::start().await;
    let [mut a, mut b, mut c] = lab.pool(9).await;
    let mut coordinator = lab.hub(9);
    lab.admin.create("/api/v1/nodes", &node("n9")).await;
    coordinator.flags.insert(0, "coordinator".into());
    coordinator.start().await;
    a.start().await;
    until_settled(&[&a]).await;
    b.start().await;
    until_settled(&[&a, &b]).await;
    let watches = inform(&a).await;
    churn(&lab, "start").await;
    converge(&lab, &[&watches]).await;

    // The leader's uplink is cut. Its clients go on, from the coordinator.
    a.link.cut(Cut::BlackHole).await;
    churn(&lab, "unnoticed").await;
    a.until_status("/cloud/healthy", false).await;
    figure("new leader after a noticed uplink loss", b.until_status("/role", "Leader").await);
    assert_eq!(until_settled(&[&a, &b]).await, 1);
    churn(&lab, "cut").await;
    converge(&lab, &[&watches]).await;
    assert_eq!(source_of_a_list(&a).await, "coordinator");

    // The leader is killed. Only c may follow it, once the Lease has lapsed.
    c.start().await;
    until_settled(&[&a, &b, &c]).await;
    let others = inform(&c).await;
    b.kill();
    let killed = Instant::now();
    churn(&lab, "killed").await;
    assert_eq!(until_settled(&[&a, &c]).await, 1);
    figure("new leader after a kill", killed.elapsed());
    converge(&lab, &[&watches, &others]).await;

    // The leader must list again, and the difference reaches the hub without an uplink.
    c.cut(Cut::Refused).await;
    churn(&lab, "compacted").await;
    lab.admin.delete(&at(SERVICES, "start")).await;
    lab.cloud.restart().await;
    c.heal().await;
    converge(&lab, &[&watches, &others]).await;

    // The coordinator stops.
    a.heal().await;
    coordinator.stop().await;
    for hub in [&a, &c] {
        hub.until_status("/role", "Pending").await;
        hub.until_status("/poolScopedSource", "cloud").await;
        assert_eq!(hub.status().await["coordinator"], json!({"healthy": false, "ready": false}));
        until_eq("lists come from the cloud", "cloud", async || source_of_a_list(hub).await).await;
    }
    churn(&lab, "pending").await;
    converge(&lab, &[&watches, &others]).await;

    // Both are gone.
    let held = lab.admin.get(ALL_SERVICES).await.names();
    for hub in [&mut a, &mut c] {
        hub.cut(Cut::Refused).await;
        hub.until_status("/poolScopedSource", "cache").await;
    }
    churn(&lab, "dark").await;
    for hub in [&a, &c] {
        let list = hub.client.get(&with(ALL_SERVICES, "resourceVersion=0")).await;
        assert_eq!((list.outcome(), &list.names()), ((200, "cache"), &held));
    }

    // Everything returns.
    coordinator.start().await;
    c.heal().await;
    until_settled(&[&a, &c]).await;
    a.heal().await;
    churn(&lab, "healed").await;
    converge(&lab, &[&watches, &others]).await;
    c.stop().await;
    figure("new leader after a clean stop", a.until_status("/role", "Leader").await);
    churn(&lab, "end").await;
    converge(&lab, &[&watches]).await;
}

#[tokio::test]
async fn hubs_follow_the_first_healthy_coordinator_and_a_refused_hub_does_not_lead() {
    let lab = Lab::start().await;
    let mut hubs = lab.pool(1).await;
    for hub in &mut hubs {
        hub.flags.push(format!("--coordinator-server-addr={}:10270,{}:10270", lab.host(11), lab.host(12)));
    }
    let [a, b, c] = &mut hubs;
    b.flags.push("--serve-coordinator".into());
    b.start().await;
    until_settled(&[b]).await;
    c.start().await;
    until_settled(&[b, c]).await;
    let watches = inform(c).await;
    a.flags.push("--leader-elect=false".into());
    a.start().await;
    until_settled(&[a, b, c]).await;
    churn(&lab, "preferred").await;
    converge(&lab, &[&watches]).await;
    a.kill();
    let leader = until_settled(&[b, c]).await;
    churn(&lab, "second").await;
    converge(&lab, &[&watches]).await;

    // The leader's link comes back with a certificate that the cloud no longer accepts.
    let (leader, follower) = if leader == 0 { (b, c) } else { (c, b) };
    leader.cut(Cut::Refused).await;
    follower.until_status("/role", "Leader").await;
    lab.pki.expired_node(&leader.name);
    leader.heal().await;
    follower.cut(Cut::Refused).await;
    follower.until_status("/role", "Follower").await;
    let leaderships = leader.log().matches("role=Leader").count();
    until("the leader's word has lapsed", async || {
        (follower.status().await["coordinator"]["ready"] == false).then_some(())
    })
    .await;
    assert_eq!(leader.log().matches("role=Leader").count(), leaderships);
}

#[tokio::test]
async fn a_site_without_the_cloud_forms_its_pool_and_shares_what_is_newer() {
    let lab = Lab::start().await;
    let mut hubs = lab.pool(1).await;
    for hub in &mut hubs {
        hub.start().await;
        // So the first one leads.
        hub.until_status("/leader", "n1").await;
    }
    assert_eq!(until_settled(&hubs.each_ref()).await, 0);
    let [a, b, c] = &mut hubs;
    inform(c).await;
    c.stop().await;
    let watches = inform(b).await;
    churn(&lab, "missed").await;
    converge(&lab, &[&watches]).await;
    for hub in [&mut *b, &mut *c, &mut *a] {
        hub.link.cut(Cut::Refused).await;
    }
    a.until_status("/role", "Follower").await;
    a.until_status("/coordinator/ready", false).await;

    // An expired certificate is no bar while nobody could renew it.
    lab.pki.expired_node("n3");
    c.start().await;
    c.until_status("/role", "Follower").await;
    converge(&lab, &[&inform(c).await]).await;
    c.until_status("/poolScopedSource", "cache").await;
    assert_eq!(c.status().await["leader"], "");

    lab.pki.node("n3");
    for hub in &mut hubs {
        hub.restart().await;
    }
    for hub in &hubs {
        hub.until_status("/role", "Follower").await;
        assert_eq!(hub.status().await["members"], json!(["n1", "n2", "n3"]));
        until("the hub serves its cache", async || {
            hub.client.get(ALL_SERVICES).await.names().contains(&"missed".into()).then_some(())
        })
        .await;
    }
}
