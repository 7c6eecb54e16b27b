//! Peers carry a node that has lost its uplink.

use std::time::Instant;

use serde_json::{Value, json};

use lab::{
    Lab,
    client::{Client, with},
    figure,
    hub::{Hub, until_settled},
    link::Cut,
    objects::*,
    until, until_eq,
};

const PEER_LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/poolhub-peers/leases";

async fn start(lab: &Lab, relays: [&str; 3]) -> [Hub; 3] {
    let mut hubs = lab.pool(1).await;
    for (hub, relay) in hubs.iter_mut().zip(relays) {
        hub.flags.push(format!("--pool-relay={relay}"));
        hub.start().await;
        // So the first one leads.
        hub.until_status("/leader", "n1").await;
    }
    until_settled(&hubs.each_ref()).await;
    for hub in &hubs {
        let with_uplink = async || {
            hub.status().await["peers"].as_array().unwrap().iter().filter(|peer| peer["uplink"] == true).count()
        };
        until_eq("the hub knows its peers", 2, with_uplink).await;
    }
    hubs
}

async fn reasons(lab: &Lab, node: &str) -> Vec<Value> {
    let events = lab.admin.get(&format!("/api/v1/events?fieldSelector=involvedObject.name%3D{node}")).await.ok();
    let mut events = events["items"].as_array().unwrap().clone();
    events.sort_by_key(lab::client::version);
    events.iter().map(|event| event["reason"].clone()).collect()
}

#[tokio::test]
async fn any_peer_with_an_uplink_carries_a_node_and_only_for_one_hop() {
    let lab = Lab::start().await;
    lab.grant("system:serviceaccounts", "list", "configmaps").await;
    let [mut a, mut b, mut c] = start(&lab, ["all"; 3]).await;
    let member = Client::tls((a.ip, 10270).into(), Some(&lab.pki.node("n1")));
    let lease = member.get(&at(PEER_LEASES, "n2")).await.ok();
    assert_eq!(lease["metadata"]["annotations"]["poolhub.io/address"], format!("{}:10269", b.ip));
    assert_eq!(member.put(&at(PEER_LEASES, "n2"), &lease).await.code, 403);

    // The leader, which is also the coordinator's host.
    let (pods, services) = (a.client.inform(PODS_OF_N1).await, a.client.inform(ALL_SERVICES).await);
    let before_the_cut = a.log().len();
    a.link.cut(Cut::BlackHole).await;
    figure("a peer carries a black-holed node", a.until_status("/cloud/via", "peer").await);
    assert!(!a.log()[before_the_cut..].contains("others=\"cache\""), "clients saw an outage");
    assert_ne!(until_settled(&[&a, &b, &c]).await, 0);
    lab.admin.create(PODS, &pod("p", "n1")).await;
    lab.admin.create(SERVICES, &service("s")).await;
    pods.until_story(&["ADDED p"]).await;
    services.until_story(&["ADDED s"]).await;
    let who = a.client.post("/apis/authentication.k8s.io/v1/selfsubjectreviews", &json!({})).await;
    assert_eq!(
        (who.outcome(), &who.json()["status"]["userInfo"]["username"]),
        ((201, "peer"), &json!("system:node:n1"))
    );
    assert_eq!(a.client.bearer(&lab.token("app").await).get(CONFIG_MAPS).await.outcome(), (200, "peer"));
    let relay = a.status().await["relay"].take();
    assert!(relay["healthy"] == true && relay["class"] == "all" && relay["secondsSinceSuccess"].is_u64(), "{relay}");

    // Its carrier loses its own uplink, and is carried in turn. It carries nobody then.
    let (first, second) = if relay["peer"] == "n2" { (&mut b, &mut c) } else { (&mut c, &mut b) };
    first.until_status("/relay/carrying", json!(["n1"])).await;
    first.link.cut(Cut::Refused).await;
    second.until_status("/relay/carrying", json!(["n1", first.name])).await;
    first.until_status("/relay/carrying", json!([])).await;

    // Peers are remembered: without a coordinator, and after a restart.
    a.flags.retain(|flag| flag != "--serve-coordinator");
    a.restart().await;
    a.until_status("/cloud/via", "peer").await;
    assert_eq!(a.status().await["relay"]["peer"], second.name);
    second.link.cut(Cut::Refused).await;
    for hub in [&a, first, second] {
        hub.until_status("/cloud/via", "none").await;
    }
    assert_eq!(a.client.get(PODS_OF_N1).await.outcome(), (200, "cache"));

    let pods = a.client.inform(PODS_OF_N1).await;
    first.link.heal();
    a.until_status("/cloud/via", "peer").await;
    // Once two have an uplink, the third may choose either.
    second.until_status("/cloud/via", "peer").await;
    a.link.heal();
    a.until_status("/cloud/via", "direct").await;
    first.until_status("/relay/carrying", json!([second.name])).await;
    lab.admin.delete(&at(PODS, "p")).await;
    pods.until_equal_to(&lab.admin).await;
    let ends = async || reasons(&lab, "n1").await.last().cloned().unwrap_or_default();
    until_eq("the Node's events tell of it", "RelayEnded", ends).await;
    assert_eq!(reasons(&lab, "n1").await[0], "RelayStarted");
}

#[tokio::test]
async fn a_heartbeat_tunnel_carries_the_lease_and_the_node_and_is_capped() {
    let lab = Lab::start().await;
    let [mut off, mut narrow, mut wide] = start(&lab, ["off", "heartbeat", "all"]).await;
    for hub in [&narrow, &wide] {
        hub.client.create(NODE_LEASES, &json!({"metadata": {"name": hub.name}})).await;
    }
    let carries_only_heartbeats = async |hub: &Hub| {
        hub.until_status("/relay/class", "heartbeat").await;
        assert_eq!(hub.status().await["cloud"]["via"], "none");
        let (lease, node) = (at(NODE_LEASES, &hub.name), format!("/api/v1/nodes/{}", hub.name));
        let mut renewed = hub.client.get(&lease).await.ok();
        renewed["spec"]["holderIdentity"] = json!("relayed");
        assert_eq!(hub.client.put(&lease, &renewed).await.outcome(), (200, "peer"));
        assert_eq!(lab.admin.get(&lease).await.ok()["spec"]["holderIdentity"], "relayed");
        let watch = hub.client.inform(&format!("/api/v1/nodes?fieldSelector=metadata.name%3D{}", hub.name)).await;
        let status = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
        assert_eq!(hub.client.patch(&at(&node, "status"), &status).await.outcome(), (200, "peer"));
        watch.until_equal_to(&lab.admin).await;
        assert_eq!(hub.client.get(&with(SECRETS, "limit=1")).await.outcome(), (503, "cache"));
        until_eq("the Node has an event", true, async || {
            reasons(&lab, &hub.name).await.contains(&json!("RelayStarted"))
        })
        .await;
    };
    // First the asker wants no more, and then the carrier gives no more.
    narrow.link.cut(Cut::Refused).await;
    carries_only_heartbeats(&narrow).await;
    narrow.heal().await;
    wide.link.cut(Cut::Refused).await;
    carries_only_heartbeats(&wide).await;

    // 128 KiB pass at once, and then 8 KiB a second. A busy machine could only make this slower.
    let (before, start) = (narrow.link.bytes(), Instant::now());
    let large = json!({"metadata": {"annotations": {"noise": noise(200_000)}}});
    let patient = wide.client.clone();
    let patching = tokio::spawn(async move { patient.patch("/api/v1/nodes/n3/status", &large).await });
    until("the cap has been reached", async || (narrow.link.bytes() - before > 170_000).then_some(())).await;
    assert!(start.elapsed().as_secs() >= 2);
    patching.abort();

    off.cut(Cut::Refused).await;
    assert_eq!(off.status().await["relay"]["healthy"], false);
    assert!(Client::tls((off.ip, 10269).into(), Some(&lab.pki.node("n2"))).try_get("/").await.is_err());
}

#[tokio::test]
async fn only_members_get_a_tunnel_and_peer_leases_end() {
    let lab = Lab::start().await;
    let [a, mut b, mut c] = start(&lab, ["all"; 3]).await;
    let asker = |node: &str| {
        let client = Client::tls((a.ip, 10269).into(), Some(&lab.pki.node(node)));
        client.header("connection", "upgrade").header("upgrade", "poolhub-tunnel").header("x-poolhub-class", "all")
    };
    assert_eq!(asker("n2").get("/poolhub/v1/tunnel").await.code, 101);
    assert_eq!(asker("stranger").get("/poolhub/v1/tunnel").await.code, 403);
    assert_eq!(asker("n2").get(ALL_SERVICES).await.code, 404);
    assert_eq!(asker("n2").send("CONNECT", &lab.cloud.address.to_string(), "").await.code, 404);
    assert_eq!(Client::tls((a.ip, 10269).into(), None).bearer(&lab.token("app").await).get("/").await.code, 403);

    let member = Client::tls((a.ip, 10270).into(), Some(&lab.path("n1.pem")));
    b.stop().await;
    assert_eq!(member.get(PEER_LEASES).await.names(), ["n1", "n3"]);
    b.flags.push("--peer-advertise-address=127.0.0.1:1".into());
    b.start().await;
    a.until_status("/peers/0/address", "127.0.0.1:1").await;
    c.until_status("/peers/1/address", "127.0.0.1:1").await;

    // A node that leaves the pool loses its tunnel, and is forgotten.
    c.link.cut(Cut::Refused).await;
    a.until_status("/relay/carrying", json!(["n3"])).await;
    lab.admin.delete("/api/v1/nodes/n3").await;
    c.until_status("/cloud/via", "none").await;
    for uri in [PEER_LEASES, "/api/v1/nodes"] {
        until_eq("the coordinator has forgotten it", ["n1", "n2"], async || member.get(uri).await.names()).await;
    }
    until_eq("so has its peer", 1, async || a.status().await["peers"].as_array().unwrap().len()).await;
}
