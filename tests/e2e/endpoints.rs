//! Endpoints follow pods that move while offline.

use serde_json::{Value, json};

use lab::{
    Lab,
    client::{Client, Watch},
    hub::until_settled,
    link::Cut,
    objects::*,
    until_eq,
};

const ENDPOINTS: &str = "/api/v1/namespaces/default/endpoints";

fn status(ip: &str, ready: bool) -> Value {
    let conditions = json!([{"type": "Ready", "status": if ready { "True" } else { "False" }}]);
    json!({"status": {"podIP": ip, "podIPs": [{"ip": ip}, {"$patch": "replace"}], "conditions": conditions}})
}

/// Does what the cloud's endpoint controllers would.
async fn publish(lab: &Lab, uid: &Value, ip: &str, ready: bool) {
    let pod = json!({"kind": "Pod", "name": "p", "namespace": "default", "uid": uid});
    let endpoints = json!([{"addresses": [ip], "conditions": {"ready": ready, "serving": ready}, "targetRef": pod}, {"addresses": ["10.9.9.9"]}]);
    let merge = lab.admin.header("content-type", "application/merge-patch+json");
    let subsets = json!([{if ready { "addresses" } else { "notReadyAddresses" }: [{"ip": ip, "targetRef": pod}], "ports": [{"port": 80}]}]);
    merge.send("PATCH", &at(ENDPOINTS, "web"), json!({"subsets": subsets}).to_string()).await.ok();
    merge.send("PATCH", &at(SLICES, "web"), json!({"endpoints": endpoints}).to_string()).await.ok();
}

fn summary(slice: &Value) -> String {
    assert_eq!(slice["endpoints"][1]["addresses"][0], "10.9.9.9");
    format!(
        "{} {}",
        slice["endpoints"][0]["addresses"][0].as_str().unwrap(),
        slice["endpoints"][0]["conditions"]["ready"]
    )
}

/// Every state of the pod's endpoint that a watch has been sent, without repeats.
fn history(watch: &Watch) -> Vec<String> {
    let mut states = Vec::from_iter(
        watch.events().iter().filter(|event| event["type"] == "MODIFIED").map(|event| summary(&event["object"])),
    );
    states.dedup();
    states
}

#[tokio::test]
async fn the_pool_follows_a_moved_pod_and_never_goes_back_to_its_old_address() {
    let lab = Lab::start().await;
    let uid = lab.admin.create(PODS, &pod("p", "n2")).await["metadata"]["uid"].clone();
    lab.admin.patch(&at(PODS, "p/status"), &status("10.0.0.1", true)).await.ok();
    lab.admin.create(SLICES, &slice("web", "10.0.0.1")).await;
    lab.admin.create(ENDPOINTS, &json!({"metadata": {"name": "web"}})).await;
    publish(&lab, &uid, "10.0.0.1", true).await;
    let [mut peer, mut own, _] = lab.pool(1).await;
    peer.start().await;
    until_settled(&[&peer]).await;
    own.start().await;
    until_settled(&[&peer, &own]).await;
    own.client.inform(ENDPOINTS).await;
    let on_peer = peer.client.inform(SLICES).await;
    own.cut(Cut::Refused).await;
    peer.cut(Cut::Refused).await;

    let mut expected = Vec::new();
    for (ip, ready) in [("10.0.0.1", false), ("10.0.0.2", true)] {
        own.client.patch(&at(PODS, "p/status"), &status(ip, ready)).await.ok();
        expected.push(format!("{ip} {ready}"));
        until_eq("the peer follows", expected.clone(), async || history(&on_peer)).await;
    }
    own.restart().await;
    let (on_own, legacy) = (own.client.inform(SLICES).await, own.client.inform(ENDPOINTS).await);
    assert_eq!(summary(&own.client.get(&at(SLICES, "web")).await.ok()), "10.0.0.2 true");
    assert_eq!(own.client.get(&at(ENDPOINTS, "web")).await.ok()["subsets"][0]["addresses"][0]["ip"], "10.0.0.2");

    // The cloud has given the node up, and still has the old address when the links heal.
    publish(&lab, &uid, "10.0.0.1", false).await;
    let stale = lab.admin.get(&at(SLICES, "web")).await.ok();
    peer.heal().await;
    own.heal().await;
    for watch in [&on_peer, &on_own] {
        let has_it = async || watch.state().into_values().any(|slice| slice["metadata"] == stale["metadata"]);
        until_eq("the cloud's change has arrived", true, has_it).await;
    }
    let consistent = own.client.get(SLICES).await;
    assert_eq!((consistent.outcome(), summary(&consistent.ok()["items"][0])), ((200, "cloud"), "10.0.0.2 true".into()));
    let coordinator = Client::tls((peer.ip, 10270).into(), Some(&lab.pki.node("n3")));
    until_eq("the coordinator's slice stays the cloud's", stale, async || {
        coordinator.get(&at(SLICES, "web")).await.ok()
    })
    .await;

    own.client.patch(&at(PODS, "p/status"), &status("10.0.0.2", true)).await.ok();
    publish(&lab, &uid, "10.0.0.2", true).await;
    for hub in [&own, &peer] {
        hub.until_status("/cache/correctedPods", 0).await;
    }
    publish(&lab, &uid, "10.0.0.3", true).await;
    for watch in [&on_peer, &on_own, &legacy] {
        watch.until_equal_to(&lab.admin).await;
    }
    assert_eq!(history(&on_peer), ["10.0.0.1 false", "10.0.0.2 true", "10.0.0.3 true"]);
    assert_eq!(history(&on_own), ["10.0.0.2 true", "10.0.0.3 true"]);

    // A correction also ends with its pod.
    own.cut(Cut::Refused).await;
    own.client.patch(&at(PODS, "p/status"), &status("10.0.0.4", true)).await.ok();
    peer.until_status("/cache/correctedPods", 1).await;
    lab.admin.delete(&at(PODS, "p")).await;
    own.heal().await;
    for watch in [&on_peer, &on_own] {
        watch.until_equal_to(&lab.admin).await;
    }
}
