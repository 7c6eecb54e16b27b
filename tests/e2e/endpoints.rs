//! Endpoints follow what the site knows during an outage, and until the cloud has caught up.

use std::net::SocketAddr;

use serde_json::{Value, json};
use tokio::net::TcpListener;

use lab::{
    Lab,
    client::{Client, Watch},
    hub::{Hub, until_settled},
    link::{Cut, SilentPort},
    objects::*,
    process::Process,
    until_eq,
};

const ENDPOINTS: &str = "/api/v1/namespaces/default/endpoints";

pub fn status(ip: &str, ready: bool) -> Value {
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

pub async fn endpoint_controllers(lab: &Lab) -> Process {
    lab.controllers("endpointslice-controller,endpoints-controller", "24h").await
}

/// A ready pod of the Service `web`.
pub async fn run_replica(lab: &Lab, name: &str, node: &str, ip: &str) {
    let mut replica = pod(name, node);
    replica["metadata"]["labels"] = json!({"app": "web"});
    lab.admin.create(PODS, &replica).await;
    lab.admin.patch(&at(PODS, &format!("{name}/status")), &status(ip, true)).await.ok();
}

/// The names of a Service's ready pods, in its slices and in its Endpoints.
async fn ready_pods(client: &Client, service: &str) -> [String; 2] {
    let elements = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let slices = client.get(&format!("{SLICES}?labelSelector=kubernetes.io/service-name={service}")).await.ok();
    let in_slices = elements(&slices["items"]).into_iter().flat_map(|slice| elements(&slice["endpoints"]));
    let subsets = elements(&client.get(&at(ENDPOINTS, service)).await.json()["subsets"]);
    [
        Vec::from_iter(in_slices.filter(|endpoint| endpoint["conditions"]["ready"] == true)),
        Vec::from_iter(subsets.iter().flat_map(|subset| elements(&subset["addresses"]))),
    ]
    .map(|ready| {
        let mut names = Vec::from_iter(ready.iter().map(|endpoint| endpoint["targetRef"]["name"].as_str().unwrap()));
        names.sort();
        names.join(" ")
    })
}

pub async fn until_ready_pods(client: &Client, service: &str, expected: &str) {
    until_eq("the ready pods are", [expected; 2], async || ready_pods(client, service).await).await;
}

/// Watches what kubelet, kube-proxy and an older CoreDNS do. The first watch is of the slices.
pub async fn follow(hub: &Hub) -> Vec<Watch> {
    let mut watches = Vec::new();
    for uri in [SLICES, ENDPOINTS, SERVICES, &format!("/api/v1/pods?fieldSelector=spec.nodeName={}", hub.name)] {
        watches.push(hub.client.inform(uri).await);
    }
    watches
}

/// The pod is on the last of the hubs.
async fn hides_the_verdict_of_an_outage(lab: &Lab, hubs: &mut [Hub]) {
    let _controllers = endpoint_controllers(lab).await;
    lab.admin.create(SERVICES, &service("web")).await;
    run_replica(lab, "p", &hubs.last().unwrap().name, "10.0.0.1").await;
    until_ready_pods(&lab.admin, "web", "p").await;
    let mut watches = Vec::new();
    for hub in hubs.iter_mut() {
        watches.push(follow(hub).await);
        until_ready_pods(&hub.client, "web", "p").await;
        hub.cut(Cut::Refused).await;
    }
    for hub in hubs.iter() {
        hub.until_status("/cache/heldPods", 1).await;
        assert_eq!(hub.status().await["cache"]["correctedPods"], 0);
    }

    lab.admin.patch(&at(PODS, "p/status"), &status("10.0.0.1", false)).await.ok();
    until_ready_pods(&lab.admin, "web", "").await;
    let metadata = |watch: &Watch| Vec::from_iter(watch.state().into_values().map(|slice| slice["metadata"].clone()));
    let verdict = metadata(&lab.admin.inform(SLICES).await);
    for hub in hubs.iter_mut() {
        hub.heal().await;
    }
    for (hub, watches) in hubs.iter().zip(&watches) {
        until_eq("the verdict has arrived", verdict.clone(), async || metadata(&watches[0])).await;
        assert_eq!(ready_pods(&hub.client, "web").await, ["p", "p"]);
    }

    hubs.last().unwrap().client.patch(&at(PODS, "p/status"), &status("10.0.0.1", true)).await.ok();
    for (hub, watches) in hubs.iter().zip(&watches) {
        hub.until_status("/cache/heldPods", 0).await;
        for event in watches[0].events().iter().filter(|event| event["type"] == "MODIFIED") {
            assert_eq!(event["object"]["endpoints"][0]["conditions"]["ready"], true, "{event}");
        }
    }
    lab.admin.patch(&at(PODS, "p/status"), &status("10.0.0.1", false)).await.ok();
    for hub in hubs.iter() {
        until_ready_pods(&hub.client, "web", "").await;
    }
}

#[tokio::test]
async fn a_lone_hub_hides_the_verdict_of_an_outage() {
    let lab = Lab::start().await;
    hides_the_verdict_of_an_outage(&lab, &mut [lab.unhurried_hub().await]).await;
}

#[tokio::test]
async fn a_pool_hides_the_verdict_of_an_outage() {
    let lab = Lab::start().await;
    let [peer, own, _] = lab.pool(1).await;
    let mut hubs = [peer.patient(), own.patient()];
    for hub in &mut hubs {
        hub.start().await;
    }
    until_settled(&[&hubs[0], &hubs[1]]).await;
    hides_the_verdict_of_an_outage(&lab, &mut hubs).await;
}

/// Each Service's endpoints and ports, in both APIs.
async fn contents(client: &Client) -> Value {
    let mut found = json!({});
    for slice in client.get(SLICES).await.ok()["items"].as_array().unwrap() {
        let mut ports = slice["ports"].as_array().cloned().unwrap_or_default();
        ports.sort_by_key(|port| port["name"].to_string());
        let service = slice["metadata"]["labels"]["kubernetes.io/service-name"].as_str().unwrap();
        found["slices"][service] = json!([slice["endpoints"], ports]);
    }
    for endpoints in client.get(ENDPOINTS).await.ok()["items"].as_array().unwrap() {
        let mut subsets = endpoints["subsets"].clone();
        if let Some(Value::Array(ports)) = subsets.pointer_mut("/0/ports") {
            ports.sort_by_key(|port| port["name"].to_string());
        }
        found["endpoints"][endpoints["metadata"]["name"].as_str().unwrap()] = subsets;
    }
    found
}

#[tokio::test]
async fn a_pod_that_starts_offline_gets_the_endpoints_that_the_controllers_would_give_it() {
    let lab = Lab::start().await;
    let _controllers = endpoint_controllers(&lab).await;
    let named = json!([
        {"name": "web", "port": 80, "targetPort": "http", "appProtocol": "http"},
        {"name": "dns", "port": 53, "targetPort": "dns", "protocol": "UDP"},
        {"name": "lacking", "port": 54, "targetPort": "dns"},
        {"name": "sidecar", "port": 81, "targetPort": "proxy"},
    ]);
    let specs = json!({
        "plain": {"ports": [{"port": 80, "targetPort": 8080}]},
        "named": {"ports": named},
        "headless": {"clusterIP": "None"},
        "unready": {"clusterIP": "None", "publishNotReadyAddresses": true, "ports": [{"port": 80}]},
        "other": {"selector": {"app": "web", "tier": "other"}, "ports": [{"port": 80}]},
    });
    for (name, spec) in specs.as_object().unwrap() {
        let mut spec = spec.clone();
        spec.as_object_mut().unwrap().entry("selector").or_insert(json!({"app": "web"}));
        lab.admin.create(SERVICES, &json!({"metadata": {"name": name}, "spec": spec})).await;
    }
    let ports =
        json!([{"name": "http", "containerPort": 8080}, {"name": "dns", "containerPort": 5353, "protocol": "UDP"}]);
    let sidecar = json!({"name": "side", "image": "none", "restartPolicy": "Always", "ports": [{"name": "proxy", "containerPort": 9000}]});
    let spec = json!({"nodeName": "n2", "hostname": "one", "subdomain": "headless", "initContainers": [sidecar],
        "containers": [{"name": "main", "image": "none", "ports": ports}]});
    lab.admin.create(PODS, &json!({"metadata": {"name": "p", "labels": {"app": "web"}}, "spec": spec})).await;
    let counts = async || {
        let found = contents(&lab.admin).await;
        ["slices", "endpoints"].map(|api| found[api].as_object().map_or(0, |services| services.len()))
    };
    until_eq("every Service has empty endpoints", [5, 5], counts).await;

    let [peer, own, _] = lab.pool(1).await;
    let mut hubs = [peer.patient(), own.patient()];
    let mut watches = Vec::new();
    for hub in &mut hubs {
        hub.start().await;
        watches.push(follow(hub).await);
    }
    until_settled(&[&hubs[0], &hubs[1]]).await;
    for hub in &mut hubs {
        hub.cut(Cut::Refused).await;
    }
    for client in [&hubs[1].client, &lab.admin] {
        client.patch(&at(PODS, "p/status"), &status("10.0.0.1", true)).await.ok();
    }
    for service in ["plain", "named", "headless", "unready"] {
        until_ready_pods(&lab.admin, service, "p").await;
    }
    let expected = contents(&lab.admin).await;
    for hub in &hubs {
        until_eq("the hub serves what the controllers made", expected.clone(), async || contents(&hub.client).await)
            .await;
    }

    // A correction ends only once the rule leaves the cloud's endpoints as they are.
    for hub in &mut hubs {
        hub.heal().await;
    }
    for (hub, watches) in hubs.iter().zip(&watches) {
        hub.until_status("/cache/heldPods", 0).await;
        watches[0].until_equal_to(&lab.admin).await;
    }
}

#[tokio::test]
async fn a_cut_off_pool_sends_no_traffic_outside_or_to_a_dead_member() {
    let lab = Lab::start().await;
    let _controllers = endpoint_controllers(&lab).await;
    let mut hubs = lab.pool(3).await.map(Hub::patient);
    let mut elsewhere = node("far");
    elsewhere["metadata"]["labels"] = json!({});
    lab.admin.create("/api/v1/nodes", &elsewhere).await;
    let mut everywhere = service("web");
    everywhere["metadata"] =
        json!({"name": "everywhere", "annotations": {"poolhub.io/keep-outside-endpoints": "true"}});
    for (index, node) in ["n1", "n2", "n3", "far"].into_iter().enumerate() {
        run_replica(&lab, node, node, &format!("10.0.{index}.1")).await;
    }
    for service in [service("web"), everywhere] {
        let created = lab.admin.create(SERVICES, &service).await;
        until_ready_pods(&lab.admin, created["metadata"]["name"].as_str().unwrap(), "far n1 n2 n3").await;
    }
    for hub in hubs.iter_mut().rev() {
        hub.start().await;
    }
    until_settled(&[&hubs[0], &hubs[1], &hubs[2]]).await;
    let watches = follow(&hubs[0]).await;
    until_eq("n1 knows its peers", 2, async || hubs[0].status().await["peers"].as_array().unwrap().len()).await;
    let peers = hubs[0].status().await["peers"].take();
    let [n2, n3] = [0, 1].map(|index| peers[index]["address"].as_str().unwrap().parse::<SocketAddr>().unwrap());
    let kubelet = |hub: SocketAddr| SocketAddr::new(hub.ip(), 10250);
    let kubelet_of_n2 = TcpListener::bind(kubelet(n2)).await.unwrap();
    for hub in &mut hubs {
        hub.cut(Cut::Refused).await;
    }
    let client = hubs[0].client.clone();
    until_ready_pods(&client, "web", "n1 n2 n3").await;
    assert_eq!(ready_pods(&client, "everywhere").await, ["far n1 n2 n3"; 2]);

    // n3 dies with the coordinator. n2 loses only its hub.
    hubs[1].kill();
    hubs[2].kill();
    let (hub_of_n2, ports_of_n3) = (SilentPort::new(n2), [n3, kubelet(n3)].map(SilentPort::new));
    until_ready_pods(&client, "web", "n1 n2").await;
    let status = hubs[0].status().await;
    assert_eq!([&status["peers"][0]["dead"], &status["peers"][1]["dead"]], [false, true]);
    assert!(hubs[0].log().contains("a member of the pool is dead"));

    drop((ports_of_n3, kubelet_of_n2));
    let kubelet_of_n2 = SilentPort::new(kubelet(n2));
    hubs[2].start().await;
    until_ready_pods(&client, "web", "n1 n3").await;

    drop((hub_of_n2, kubelet_of_n2));
    hubs[1].start().await;
    for hub in &mut hubs {
        hub.heal().await;
    }
    until_ready_pods(&client, "web", "far n1 n2 n3").await;
    watches[0].until_equal_to(&lab.admin).await;
}
