//! The offline table.

use std::fs;

use serde_json::{Value, json};

use lab::{
    Lab,
    client::{Client, PROTOBUF, version, with},
    link::Cut,
    objects::*,
    until, until_eq,
};

const EVENTS: &str = "/api/v1/namespaces/default/events";
const CSI_NODES: &str = "/apis/storage.k8s.io/v1/csinodes";

fn event(name: &str) -> Value {
    let about = json!({"kind": "Node", "name": "n1", "namespace": "default"});
    json!({"metadata": {"name": name}, "involvedObject": about, "reason": "Test", "firstTimestamp": "2026-01-02T03:04:05Z"})
}

#[tokio::test]
async fn with_an_empty_or_damaged_cache_a_pod_list_is_a_503() {
    let lab = Lab::start().await;
    let mut hub = lab.hub(1).unhurried();
    let reads = [PODS_OF_N1.into(), with(PODS_OF_N1, "resourceVersion=0"), with(PODS_OF_N1, "watch=1"), at(PODS, "p")];
    let assert_unknown = async |client: &Client| {
        for uri in &reads {
            let reply = client.get(uri).await;
            assert_eq!(
                (reply.outcome(), &reply.json()["reason"]),
                ((503, "cache"), &json!("ServiceUnavailable")),
                "{uri}"
            );
            assert_eq!(reply.header("retry-after"), "");
        }
        let reply = client.accept(PROTOBUF).get(PODS_OF_N1).await;
        assert_eq!((reply.code, reply.header("content-type"), &reply.body[..4]), (503, PROTOBUF, &b"k8s\0"[..]));
    };
    hub.link.cut(Cut::Refused).await;
    hub.start().await;
    assert_unknown(&hub.client).await;

    // The worst damage is a return to the time when the node really had no pods.
    let copies = ["data/sled/db", "data/log"].map(|file| hub.store().join(file));
    type Damage = fn(&[u8], Vec<u8>) -> Vec<u8>;
    let damages: [Damage; 3] = [
        |earlier, _| earlier.to_vec(),
        |_, bytes| bytes[..bytes.len() / 2].to_vec(),
        |_, bytes| bytes.iter().map(|byte| byte ^ 0x55).collect(),
    ];
    let mut lost = 0;
    for (files, damage) in [&copies[..1], &copies].into_iter().flat_map(|files| damages.map(|damage| (files, damage))) {
        hub.heal().await;
        assert!(hub.client.get(PODS_OF_N1).await.names().is_empty());
        hub.stop().await;
        let earlier = Vec::from_iter(files.iter().map(|file| fs::read(file).unwrap()));
        hub.start().await;
        lab.admin.create(PODS, &pod("p", "n1")).await;
        assert_eq!(hub.client.get(PODS_OF_N1).await.names(), ["p"]);
        hub.stop().await;
        lab.admin.delete(&at(PODS, "p")).await;
        for (file, earlier) in files.iter().zip(earlier) {
            fs::write(file, damage(&earlier, fs::read(file).unwrap())).unwrap();
        }
        hub.link.cut(Cut::Refused).await;
        hub.start().await;
        let reply = hub.client.get(PODS_OF_N1).await;
        // One whole copy is enough, and the damage may miss everything that is in use.
        if files.len() == 1 || reply.code == 200 {
            assert_eq!(reply.names(), ["p"]);
        } else {
            assert_unknown(&hub.client).await;
            lost += 1;
        }
    }
    assert!(lost > 0, "no damage cost the list");
    assert!(hub.store().join("set-aside").exists());
}

#[tokio::test]
async fn a_write_that_the_table_does_not_name_fails_and_is_never_replayed() {
    let lab = Lab::start().await;
    lab.grant("system:nodes", "get,list,watch,create,update,patch,delete", "configmaps,leases.coordination.k8s.io")
        .await;
    let mut hub = lab.unhurried_hub().await;
    let leases = "/apis/coordination.k8s.io/v1/namespaces/default/leases";
    lab.admin.create(PODS, &pod("p", "n1")).await;
    let (map, lease) = (
        hub.client.create(CONFIG_MAPS, &config_map("a", "1")).await,
        lab.admin.create(leases, &json!({"metadata": {"name": "lock"}})).await,
    );
    for uri in [CONFIG_MAPS, PODS_OF_N1, &at(leases, "lock"), leases] {
        hub.client.get(uri).await.ok();
    }
    hub.cut(Cut::Refused).await;
    for (method, uri, body) in [
        ("POST", CONFIG_MAPS.into(), config_map("b", "2")),
        ("PUT", at(CONFIG_MAPS, "a"), config_map("a", "changed")),
        ("PATCH", at(CONFIG_MAPS, "a"), json!({})),
        ("DELETE", at(CONFIG_MAPS, "a"), json!({})),
        ("DELETE", at(PODS, "p"), json!({})),
        ("POST", at(PODS, "p/eviction"), json!({})),
        ("POST", PODS.into(), pod("mirror", "n1")),
        ("PATCH", at(PODS, "unknown/status"), json!({})),
        ("PATCH", at(PODS, "p/status?dryRun=All"), json!({})),
        ("PATCH", "/api/v1/nodes/n2/status".into(), json!({})),
        ("POST", "/api/v1/nodes".into(), node("n2")),
        ("PUT", at(leases, "lock"), lease),
        ("GET", at(leases, "lock"), Value::Null),
        ("GET", leases.into(), Value::Null),
        ("PUT", at(NODE_LEASES, "n2"), json!({"metadata": {"name": "n2"}})),
        ("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews".into(), json!({})),
        ("POST", "/api/v1/namespaces/default/serviceaccounts/default/token".into(), json!({})),
        // This sender has never created an Event online.
        ("POST", EVENTS.into(), event("e")),
        ("GET", "/healthz".into(), Value::Null),
    ] {
        let reply = if method == "PATCH" {
            hub.client.patch(&uri, &body).await
        } else {
            hub.client.send(method, &uri, body.to_string()).await
        };
        assert_eq!((reply.outcome(), reply.header("retry-after")), ((503, "cache"), ""), "{method} {uri}");
    }
    // A replay would come with the link or at a start, and so before a feed has caught up after both.
    hub.heal().await;
    hub.restart().await;
    let pods = hub.client.inform(PODS_OF_N1).await;
    lab.admin.label(&at(PODS, "p"), "after", "").await;
    pods.until_equal_to(&lab.admin).await;
    assert_eq!(hub.client.get(CONFIG_MAPS).await.names(), ["a"]);
    assert_eq!(lab.admin.get(&at(CONFIG_MAPS, "a")).await.ok(), map);
    assert_eq!(lab.admin.get(PODS).await.names(), ["p"]);
    assert!(lab.admin.get(&at(PODS, "p")).await.ok()["metadata"]["deletionTimestamp"].is_null());
    assert_eq!(lab.admin.get(&at(EVENTS, "e")).await.code, 404);
}

#[tokio::test]
async fn the_nodes_lease_registration_tokens_and_events_go_on() {
    let lab = Lab::start().await;
    let mut hub = lab.unhurried_hub().await;
    let uid = lab.admin.create(PODS, &pod("p", "n1")).await["metadata"]["uid"].clone();
    let (own_lease, token) = (at(NODE_LEASES, "n1"), "/api/v1/namespaces/default/serviceaccounts/default/token");
    let request = |uid: &Value, audiences: &[&str]| json!({"spec": {"audiences": audiences, "boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": "p", "uid": uid}}});
    let issued = until("the node may have the pod's token", async || {
        Some(hub.client.post(token, &request(&uid, &[])).await).filter(|reply| reply.code == 201)
    })
    .await
    .ok();
    let mut lease =
        hub.client.create(NODE_LEASES, &json!({"metadata": {"name": "n1"}, "spec": {"holderIdentity": "n1"}})).await;
    hub.client.create(EVENTS, &event("online")).await;
    hub.client.get("/api/v1/nodes/n1").await.ok();
    hub.client.inform(PODS_OF_N1).await;

    hub.cut(Cut::Refused).await;
    assert_eq!(hub.client.post(EVENTS, &event("offline")).await.outcome(), (201, "cache"));
    // Sent again, as after a reply that was lost, it must not be created twice.
    let mut nameless = event("");
    nameless["metadata"] = json!({"generateName": "generated-"});
    let generated = hub.client.create(EVENTS, &nameless).await;
    hub.client.create(EVENTS, &generated).await;
    hub.restart().await;
    assert_eq!(hub.client.get(&own_lease).await.ok(), lease);
    lease["spec"]["renewTime"] = json!("2026-01-02T03:04:05.000006Z");
    assert_eq!(hub.client.put(&own_lease, &lease).await.ok(), lease);
    assert_eq!(hub.client.get(&own_lease).await.ok(), lease);
    let conflict = hub.client.post("/api/v1/nodes", &node("n1")).await;
    assert_eq!(conflict.json(), lab.admin.post("/api/v1/nodes", &node("n1")).await.json());

    let replayed = hub.client.create(token, &request(&uid, &[])).await;
    assert_eq!(replayed["status"]["token"], issued["status"]["token"]);
    assert!(replayed["status"]["expirationTimestamp"].as_str() < issued["status"]["expirationTimestamp"].as_str());
    for other in [request(&json!("another"), &[]), request(&uid, &["vault"])] {
        assert_eq!(hub.client.post(token, &other).await.code, 503);
    }

    hub.heal().await;
    until_eq(
        "the event is delivered",
        [generated["metadata"]["name"].as_str().unwrap(), "offline", "online"],
        async || lab.admin.get(EVENTS).await.names(),
    )
    .await;
    assert_eq!(lab.admin.get(&at(EVENTS, "offline")).await.ok()["firstTimestamp"], "2026-01-02T03:04:05Z");
    hub.until_status("/cache/spooledEvents", 0).await;
    // The hub invents no heartbeat, and kubelet's next one is accepted.
    let in_cloud = hub.client.get(&own_lease).await;
    assert_eq!((in_cloud.outcome(), &in_cloud.json()["spec"]["renewTime"]), ((200, "cloud"), &Value::Null));
    assert_eq!(hub.client.put(&own_lease, &lease).await.outcome(), (200, "cloud"));

    let watch = hub.client.inform(PODS_OF_N1).await;
    lab.admin.delete(&at(PODS, "p")).await;
    watch.until_equal_to(&lab.admin).await;
    hub.cut(Cut::Refused).await;
    assert_eq!(hub.client.post(token, &request(&uid, &[])).await.code, 503);
}

#[tokio::test]
async fn status_goes_to_the_overlay_until_the_cloud_is_back() {
    let lab = Lab::start().await;
    let mut hub = lab.unhurried_hub().await;
    let created = lab.admin.create(PODS, &pod("p", "n1")).await;
    let (own_pod, own_node, own_csi_node) =
        (at(PODS, "p"), "/api/v1/nodes?fieldSelector=metadata.name%3Dn1", at(CSI_NODES, "n1"));
    let mut csi_node =
        hub.client.create(CSI_NODES, &json!({"metadata": {"name": "n1"}, "spec": {"drivers": []}})).await;
    let kubelet = hub.client.accept(&format!("{PROTOBUF},application/json"));
    let (pods, _) = (kubelet.inform(PODS_OF_N1).await, kubelet.inform(own_node).await);

    hub.cut(Cut::Refused).await;
    let patches = [
        json!({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "False"}], "podIP": "10.0.0.1", "podIPs": [{"ip": "10.0.0.1"}]}}),
        json!({
            "metadata": {"uid": created["metadata"]["uid"]}, "spec": {"hostname": "ignored"},
            "status": {
                "$setElementOrder/conditions": [{"type": "Initialized"}, {"type": "Ready"}],
                "conditions": [{"type": "Initialized", "status": "True"}, {"type": "Ready", "status": "True"}],
                "podIP": "10.0.0.2", "$setElementOrder/podIPs": [{"ip": "10.0.0.2"}], "podIPs": [{"ip": "10.0.0.2"}, {"$patch": "delete", "ip": "10.0.0.1"}],
            },
        }),
    ];
    for patch in &patches {
        assert_eq!(kubelet.patch(&at(&own_pod, "status"), patch).await.outcome(), (200, "cache"));
    }
    assert_eq!(kubelet.patch(&at(&own_pod, "status"), &json!({"metadata": {"uid": "another"}})).await.code, 409);
    kubelet.patch("/api/v1/nodes/n1/status", &json!({"status": {"nodeInfo": {"bootID": "new"}}})).await.ok();
    csi_node["spec"]["drivers"] = json!([{"name": "d", "nodeID": "n1", "topologyKeys": null}]);
    hub.client.put(&own_csi_node, &csi_node).await.ok();
    until_eq("each change is followed by a bookmark", ["MODIFIED", "BOOKMARK", "MODIFIED", "BOOKMARK"], async || {
        let events = pods.events().into_iter().skip_while(|event| event["type"] == "BOOKMARK");
        Vec::from_iter(events.map(|event| event["type"].clone()))
    })
    .await;

    hub.restart().await;
    let overlaid = kubelet.get(&own_pod).await.ok();
    assert_eq!((version(&overlaid), &overlaid["spec"]), (version(&created), &created["spec"]));
    assert_eq!(kubelet.get(own_node).await.ok()["items"][0]["status"]["nodeInfo"]["bootID"], "new");
    assert_eq!(hub.client.get(&own_csi_node).await.ok(), csi_node);
    let pods = kubelet.inform(PODS_OF_N1).await;
    assert_eq!(pods.state().pop_first().unwrap().1["status"], overlaid["status"]);
    hub.heal().await;
    pods.until_equal_to(&lab.admin).await;

    // The API server makes the same of those patches.
    for patch in &patches {
        lab.admin.patch(&at(&own_pod, "status"), patch).await.ok();
    }
    let mut real = lab.admin.get(&own_pod).await.ok()["status"].clone();
    real["conditions"]
        .as_array_mut()
        .unwrap()
        .iter_mut()
        .for_each(|condition| condition.as_object_mut().unwrap().retain(|_, value| !value.is_null()));
    assert_eq!(overlaid["status"], real);
}

#[tokio::test]
async fn kubectl_works_offline_for_what_it_has_seen() {
    let lab = Lab::start().await;
    let mut hub = lab.unhurried_hub().await;
    lab.grant("system:nodes", "list", "events").await;
    lab.admin.create(SERVICES, &service("web")).await;
    let commands: [&[&str]; 6] = [
        &["describe", "service", "web"],
        &["explain", "service.spec.type"],
        &["get", "services", "-A", "-o", "yaml"],
        &["get", "node", "n1", "-o", "json"],
        &["api-resources"],
        &["version"],
    ];
    let mut online = Vec::new();
    for command in commands {
        online.push(hub.kubectl(command).await.unwrap());
    }
    assert!(hub.kubectl(&["get", "services"]).await.unwrap().contains("CLUSTER-IP"));
    hub.cut(Cut::Refused).await;
    hub.restart().await;
    for (command, online) in commands.iter().zip(online) {
        assert_eq!(hub.kubectl(command).await.unwrap(), online);
    }
    assert!(hub.kubectl(&["get", "services"]).await.unwrap().contains("CLUSTER-IP"));
    assert!(hub.kubectl(&["get", "service", "absent"]).await.unwrap_err().contains("NotFound"));
    assert!(hub.kubectl(&["get", "configmaps"]).await.unwrap_err().contains("ServiceUnavailable"));
}

#[tokio::test]
async fn a_lease_renewal_crosses_the_link_without_managed_fields_and_the_cloud_keeps_them() {
    let lab = Lab::start().await;
    let (mut hub, own_lease) = (lab.hub(1).unhurried(), at(NODE_LEASES, "n1"));
    let labels = serde_json::Map::from_iter((0..2000).map(|index| (format!("label-{index}"), json!(""))));
    let lease = json!({"metadata": {"name": "n1", "labels": labels}, "spec": {"holderIdentity": "holder-a"}});
    let created = lab.admin.create(NODE_LEASES, &lease).await;
    hub.start().await;
    let client = hub.client.accept(PROTOBUF).header("content-type", PROTOBUF);
    let mut renewal = client.get(&own_lease).await.body.to_vec();
    let holder = renewal.windows(8).rposition(|bytes| bytes == b"holder-a").unwrap();
    renewal[holder + 7] = b'b';

    let before = hub.link.bytes();
    assert_eq!(client.send("PUT", &own_lease, renewal.clone()).await.code, 200);
    assert!(((hub.link.bytes() - before) as usize) < renewal.len() * 7 / 4, "it went whole, and came back whole");
    let renewed = lab.admin.get(&own_lease).await.ok();
    assert_eq!(renewed["spec"]["holderIdentity"], "holder-b");
    let owned_labels = |lease: &Value| {
        let managers = lease["metadata"]["managedFields"].as_array().unwrap();
        managers.iter().find_map(|manager| manager["fieldsV1"].get("f:metadata").cloned()).unwrap()
    };
    assert_eq!(owned_labels(&renewed), owned_labels(&created));
}

#[tokio::test]
async fn a_renewal_of_the_time_alone_is_a_patch_with_the_answers_of_an_update() {
    let lab = Lab::start().await;
    let (mut hub, own_lease) = (lab.hub(1).unhurried(), at(NODE_LEASES, "n1"));
    let lease = json!({"metadata": {"name": "n1", "annotations": {"a": noise(50_000)}}, "spec": {"renewTime": "2026-01-01T00:00:00.000001Z"}});
    lab.admin.create(NODE_LEASES, &lease).await;
    hub.start().await;
    let client = hub.client.accept(PROTOBUF).header("content-type", PROTOBUF);
    // The time's nanoseconds, as protobuf has 1,000 and 2,000.
    let renewed = |lease: &[u8], [from, to]: [[u8; 3]; 2]| {
        let at = lease.windows(3).rposition(|bytes| bytes == from).unwrap();
        [&lease[..at], &to, &lease[at + 3..]].concat()
    };
    let [first, second] = [[0x10, 0xe8, 0x07], [0x10, 0xd0, 0x0f]];
    let renewal = renewed(&client.get(&own_lease).await.body, [first, second]);

    let before = hub.link.bytes();
    let reply = client.send("PUT", &own_lease, renewal.clone()).await;
    assert!(((hub.link.bytes() - before) as usize) < renewal.len() * 3 / 2, "it went whole, and came back whole");
    assert_eq!((reply.code, &reply.body), (200, &lab.admin.accept(PROTOBUF).get(&own_lease).await.body));
    assert_eq!(lab.admin.get(&own_lease).await.ok()["spec"]["renewTime"], "2026-01-01T00:00:00.000002Z");

    let (stale, direct) = (renewed(&reply.body, [second, first]), lab.admin.header("content-type", PROTOBUF));
    lab.admin.label(&own_lease, "changed", "elsewhere").await;
    assert_eq!(client.send("PUT", &own_lease, stale.clone()).await.code, 409);
    lab.admin.delete(&own_lease).await;
    let expected = direct.send("PUT", &own_lease, stale.clone()).await.code;
    assert_eq!(client.send("PUT", &own_lease, stale).await.code, expected);
}

#[tokio::test]
async fn routine_reports_of_the_nodes_status_do_not_wear_the_disk() {
    let lab = Lab::start().await;
    let hub = lab.unhurried_hub().await;
    let (kubelet, mut commits) = (hub.client.accept("application/json, */*"), Vec::new());
    for round in 0..8 {
        kubelet.get("/api/v1/nodes/n1").await.ok();
        kubelet
            .patch("/api/v1/nodes/n1/status", &json!({"status": {"nodeInfo": {"bootID": round.to_string()}}}))
            .await
            .ok();
        hub.until_status("/cache/unsaved", 0).await;
        commits.push(hub.metric("poolhub_store_commits_total").await);
    }
    // The start's own commits may fall in between.
    assert!(commits[7] - commits[0] < 4, "{commits:?}");
}

#[tokio::test]
async fn a_small_collection_without_bookmarks_reaches_the_version_of_a_clients_list() {
    let lab = Lab::start().await;
    let (mut hub, classes) = (lab.unhurried_hub().await, "/apis/node.k8s.io/v1/runtimeclasses");
    let watch = hub.client.inform(classes).await;
    lab.admin.create(CONFIG_MAPS, &config_map("elsewhere", "")).await;
    let version = hub.client.get(classes).await.ok()["metadata"]["resourceVersion"].as_str().unwrap().to_owned();
    hub.cut(Cut::Refused).await;
    let relist = format!("{classes}?resourceVersion={version}&labelSelector=any");
    until_eq("a relist at that version is answered", 200, async || hub.client.get(&relist).await.code).await;
    assert!(watch.is_open() && watch.story().is_empty());
}
