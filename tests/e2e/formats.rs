//! What a release has stored opens whole: a hub's store, and a coordinator's data in etcd.

use std::{fs, path::Path};

use serde_json::{Value, json};

use lab::{
    Lab,
    client::{Client, with},
    etcd::Cluster,
    hub::{Hub, until_settled},
    link::Cut,
    objects::*,
    process, repository, until, until_eq,
};

const FIXTURE: &str = "tests/stores/format-2";
const EVENTS: &str = "/api/v1/namespaces/default/events";
const TOKENS: &str = "/api/v1/namespaces/default/serviceaccounts/default/token";
const MISSING: &str = "/apis/storage.k8s.io/v1/csinodes/n1";
const MEMBERS: &str = "--pool-members=n1,n2";
const FILLERS: usize = 12;

async fn copy(from: &Path, to: &Path) {
    let mut copy = process::command("cp");
    copy.arg("-aT").args([from, to]);
    process::output(copy).await.unwrap();
}

fn token_request(pod: &Value) -> Value {
    let bound = json!({"kind": "Pod", "apiVersion": "v1", "name": "p", "uid": pod["metadata"]["uid"]});
    json!({"spec": {"boundObjectRef": bound}})
}

fn event(name: &str) -> Value {
    json!({"metadata": {"name": name}, "involvedObject": {"kind": "Pod", "namespace": "default", "name": "p"}})
}

fn coordinator_of(lab: &Lab, hub: &Hub) -> Client {
    Client::tls((hub.ip, 10270).into(), Some(&lab.pki.node("n2")))
}

/// Run it with `POOLHUB_LAB_BINARY` set to the release.
#[tokio::test]
#[ignore = "it writes the fixture, which the other tests here read"]
async fn write_the_fixture() {
    let lab = Lab::start().await;
    lab.grant("system:serviceaccounts", "get,list,watch", "configmaps,services").await;
    let cluster = Cluster::start(&lab, false).await;
    let [mut hub, mut peer, _] = lab.pool(1).await;
    hub.flags.push(MEMBERS.into());
    peer.flags.extend([MEMBERS.into(), "--serve-coordinator".into()]);
    peer.flags.extend(cluster.flags(0));
    for index in 0..FILLERS {
        let mut filler = service(&format!("s{index:02}"));
        filler["metadata"]["annotations"] = json!({"filler": "x".repeat(4000)});
        lab.admin.create(SERVICES, &filler).await;
    }
    let mut user = pod("p", "n1");
    user["spec"]["volumes"] =
        json!([{"name": "c", "configMap": {"name": "c"}}, {"name": "s", "secret": {"secretName": "s"}}]);
    let user = lab.admin.create(PODS, &user).await;
    lab.admin.create(CONFIG_MAPS, &config_map("c", "value")).await;
    lab.admin.create(SECRETS, &json!({"metadata": {"name": "s"}, "stringData": {"key": "secret"}})).await;
    let mut endpoints = slice("web", "10.0.0.1");
    endpoints["endpoints"][0]["targetRef"] = json!({"kind": "Pod", "name": "p", "uid": user["metadata"]["uid"]});
    lab.admin.create(SLICES, &endpoints).await;

    hub.start().await;
    peer.start().await;
    until_settled(&[&hub, &peer]).await;
    hub.until_status("/peers/0/node", "n2").await;
    until_eq("the node may read its pod's Secret", 200, async || hub.client.get(&at(SECRETS, "s")).await.code).await;
    hub.client.inform(&with(CONFIG_MAPS, "fieldSelector=metadata.name%3Dc")).await;
    assert_eq!(hub.client.get(MISSING).await.code, 404);
    hub.client.get("/version").await.ok();
    hub.client.create(EVENTS, &event("online")).await;
    let token = hub.client.create(TOKENS, &token_request(&user)).await["status"]["token"].take();
    let app = hub.client.bearer(token.as_str().unwrap());
    app.inform(CONFIG_MAPS).await;
    app.inform(SERVICES).await;
    assert_eq!(app.get(SECRETS).await.code, 403);

    // A change after a commit leaves a superseded piece in a stored part.
    hub.restart().await;
    until_settled(&[&hub, &peer]).await;
    let services = hub.client.inform(ALL_SERVICES).await;
    lab.admin.label(&at(SERVICES, "s03"), "changed", "yes").await;
    services.until_equal_to(&lab.admin).await;

    // Both hubs also fill the second coordinator, whose data is in etcd.
    let etcd_backed = format!("--coordinator-server-addr={}:10270", peer.ip);
    for hub in [&mut peer, &mut hub] {
        hub.flags.push(etcd_backed.clone());
        hub.restart().await;
    }
    until_settled(&[&hub, &peer]).await;
    lab.admin.create(SERVICES, &service("late")).await;
    let reader = coordinator_of(&lab, &peer);
    until_eq("etcd has the change", 200, async || reader.get(&at(SERVICES, "late")).await.code).await;
    hub.client.inform(ALL_SERVICES).await.until_equal_to(&lab.admin).await;
    hub.cut(Cut::Refused).await;
    let status = json!({"status": {"phase": "Running", "podIP": "10.0.0.9", "podIPs": [{"ip": "10.0.0.9"}]}});
    hub.client.patch(&at(PODS, "p/status"), &status).await.ok();
    hub.client.create(EVENTS, &event("offline")).await;
    until("the coordinator has the report", async || {
        reader.get(&at(PODS, "p")).await.text().contains("10.0.0.9").then_some(())
    })
    .await;
    hub.stop().await;
    peer.stop().await;

    let fixture = repository().join(FIXTURE);
    copy(&lab.path("n1"), &fixture).await;
    fs::remove_dir_all(fixture.join("root/pki")).unwrap();
    let everything = json!({"key": "AA==", "range_end": "AA==", "sort_target": "MOD", "sort_order": "ASCEND"});
    let pairs = cluster.client().create("/v3/kv/range", &everything).await["kvs"].take();
    let line = |pair: &Value| format!("{}\n", json!({"key": pair["key"], "value": pair["value"]}));
    fs::write(fixture.join("etcd.jsonl"), String::from_iter(pairs.as_array().unwrap().iter().map(line))).unwrap();
}

#[tokio::test]
async fn a_store_of_format_2_opens_whole() {
    let lab = Lab::stock(None).await;
    let mut hub = lab.hub(1);
    hub.join(hub.ip);
    hub.flags.push(MEMBERS.into());
    copy(&repository().join(FIXTURE), &lab.path("n1")).await;
    hub.link.cut(Cut::Refused).await;
    for _ in 0..2 {
        hub.start().await;
        let node = &hub.client;
        let own_pod = node.get(PODS_OF_N1).await.ok()["items"][0].take();
        assert_eq!(own_pod["status"]["podIP"], "10.0.0.9");
        assert_eq!(node.get(ALL_SERVICES).await.names().len(), FILLERS + 2);
        assert_eq!(node.get(&at(SERVICES, "s03")).await.ok()["metadata"]["labels"]["changed"], "yes");
        assert_eq!(node.get(&at(SLICES, "web")).await.ok()["endpoints"][0]["addresses"][0], "10.0.0.9");
        assert_eq!(node.get(&at(CONFIG_MAPS, "c")).await.ok()["data"]["key"], "value");
        assert_eq!(node.get(&at(SECRETS, "s")).await.ok()["data"]["key"], "c2VjcmV0");
        assert_eq!([node.get(MISSING).await.code, node.get("/version").await.code], [404, 200]);

        let token = node.create(TOKENS, &token_request(&own_pod)).await["status"]["token"].take();
        let app = node.bearer(token.as_str().unwrap());
        assert_eq!(app.get(CONFIG_MAPS).await.names(), ["c"]);
        assert_eq!([app.get(SERVICES).await.code, app.get(SECRETS).await.code], [200, 403]);

        let cache = hub.status().await["cache"].take();
        assert!(cache["spooledEvents"] == 1 && cache["correctedPods"] == 1 && cache["storeRecoveries"] == 0, "{cache}");
        hub.until_status("/peers/0/node", "n2").await;
        // The embedded coordinator was last used before the Service `late` was made.
        assert_eq!(coordinator_of(&lab, &hub).get(ALL_SERVICES).await.names().len(), FILLERS + 1);
        hub.stop().await;
    }
}

#[tokio::test]
async fn a_released_coordinators_data_in_etcd_is_served() {
    let lab = Lab::stock(None).await;
    let cluster = Cluster::start(&lab, false).await;
    for line in fs::read_to_string(repository().join(FIXTURE).join("etcd.jsonl")).unwrap().lines() {
        cluster.client().create("/v3/kv/put", &serde_json::from_str(line).unwrap()).await;
    }
    let mut server = lab.hub(9);
    server.flags.insert(0, "coordinator".into());
    server.flags.push(MEMBERS.into());
    server.flags.extend(cluster.flags(0));
    server.start().await;
    let reader = coordinator_of(&lab, &server);
    let listed = async || reader.try_get(ALL_SERVICES).await.ok().filter(|reply| reply.code == 200);
    assert_eq!(until("the coordinator serves", listed).await.names().len(), FILLERS + 2);
    assert_eq!(reader.get(ALL_SLICES).await.names(), ["web"]);
    assert_eq!(reader.get("/api/v1/nodes").await.names(), ["n1", "n2"]);
    assert_eq!(reader.get(&at(PODS, "p")).await.ok()["status"]["podIP"], "10.0.0.9");
    let leases = reader.get("/apis/coordination.k8s.io/v1/namespaces/kube-system/leases").await.names();
    assert_eq!(leases, ["leader-informer-sync", "yurthub"]);
}
