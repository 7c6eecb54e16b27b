//! Links that are neither up nor down. No hub is ever restarted here.

use std::time::Duration;

use serde_json::json;

use lab::{Lab, client::with, link::Cut, objects::*, until, until_eq};

const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/n1";

#[tokio::test]
async fn a_slow_and_lossy_link_stays_up() {
    let lab = Lab::start().await;
    let mut hub = lab.hub(1);
    hub.link.set_round_trip(Duration::from_millis(1500));
    hub.link.set_loss(0.05);
    hub.start().await;
    hub.until_status("/cloud/healthy", true).await;
    let outages = hub.log().matches("unreachable").count();
    let watch = hub.client.inform(ALL_SERVICES).await;
    for index in 0..8 {
        lab.admin.create(SERVICES, &service(&format!("s{index}"))).await;
        let list = hub.client.get(ALL_SERVICES).await;
        assert_eq!((list.outcome(), list.names().len()), ((200, "cloud"), index + 2));
    }
    watch.until_equal_to(&lab.admin).await;
    assert_eq!(hub.log().matches("unreachable").count(), outages);
}

#[tokio::test]
async fn forgotten_flows_are_replaced_without_an_outage() {
    let lab = Lab::start().await;
    lab.grant("system:serviceaccounts", "list,watch", "configmaps").await;
    let mut hub = lab.hub(1).patient();
    hub.start().await;
    let watches =
        [hub.client.inform(ALL_SERVICES).await, hub.client.bearer(&lab.token("app").await).inform(CONFIG_MAPS).await];
    for name in ["a", "b"] {
        hub.link.forget_flows();
        lab.admin.create(SERVICES, &service(name)).await;
        lab.admin.create(CONFIG_MAPS, &config_map(name, "")).await;
        for watch in &watches {
            watch.until_equal_to(&lab.admin).await;
        }
    }
    assert!(!hub.log().contains("unreachable"));
}

#[tokio::test]
async fn large_replies_that_stall_do_not_take_the_heartbeat_with_them() {
    let lab = Lab::start().await;
    lab.grant("system:nodes", "get,list,watch", "configmaps").await;
    let mut hub = lab.hub(1).patient();
    hub.start().await;
    lab.admin.create(CONFIG_MAPS, &config_map("big", &noise(100_000))).await;
    let lease = json!({"metadata": {"name": "n1"}, "spec": {"holderIdentity": "n1"}});
    let mut lease = hub.client.put(LEASE, &lease).await.ok();
    hub.client.get(&at(CONFIG_MAPS, "big")).await.ok();
    let services = hub.client.inform(ALL_SERVICES).await;

    hub.link.set_largest_burst(Some(12_000));
    assert_eq!(hub.client.get(&at(CONFIG_MAPS, "big")).await.outcome(), (200, "cache"));
    // That has cost the one connection. From now on each large reply stalls alone.
    until_eq("a new connection works", "cloud", async || {
        hub.client.get("/version").await.header("x-poolhub-source").to_owned()
    })
    .await;
    let unknown = with(CONFIG_MAPS, "resourceVersion=0");
    let renewals = async {
        for round in 0.. {
            let renewed = hub.client.put(LEASE, &lease).await;
            assert_eq!(renewed.outcome(), (200, "cloud"));
            lease = renewed.ok();
            if round < 3 {
                lab.admin.create(SERVICES, &service(&format!("s{round}"))).await;
                services.until_equal_to(&lab.admin).await;
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    };
    tokio::select! {
        reply = hub.client.get(&unknown) => assert_eq!(reply.code, 503),
        () = renewals => {}
    }
    hub.link.set_largest_burst(None);
    until("the list arrives", async || (hub.client.get(&unknown).await.code == 200).then_some(())).await;
    assert!(!hub.log().contains("unreachable"));
}

#[tokio::test]
async fn servers_that_fail_in_turn_never_leave_the_hub_offline() {
    let lab = Lab::start().await;
    let (mut hub, mut links) = (lab.hub(1).patient(), [111, 112, 113].map(|host| lab.link(host)));
    hub.flags.extend([
        format!("--server-addr={}", links.each_ref().map(|link| link.url()).join(",")),
        "--lb-mode=priority".into(),
    ]);
    hub.start().await;
    let watch = hub.client.inform(ALL_SERVICES).await;
    for (round, cut) in [Cut::Refused, Cut::BlackHole, Cut::Refused, Cut::Refused].into_iter().enumerate() {
        let last = (round + 1) % 3;
        links[last].heal();
        hub.until_status(&format!("/cloud/servers/{last}/healthy"), true).await;
        for (_, link) in links.iter_mut().enumerate().filter(|(index, _)| *index != last) {
            link.cut(cut).await;
        }
        lab.admin.create(SERVICES, &service(&format!("s{round}"))).await;
        watch.until_equal_to(&lab.admin).await;
        for index in (0..3).filter(|&index| index != last) {
            hub.until_status(&format!("/cloud/servers/{index}/healthy"), false).await;
        }
        assert_eq!(hub.client.get("/version").await.outcome(), (200, "cloud"));
    }
    assert_eq!(hub.log().matches("source changed").count(), 1);
}
