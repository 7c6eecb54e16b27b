//! Watches and lists from versions that the hub does not have, and what else a client would hear from the API server.

use serde_json::json;

use lab::{
    Lab,
    client::{PROTOBUF, version, with},
    link::Cut,
    objects::*,
    until_eq,
};

#[tokio::test]
async fn a_watch_from_before_the_hubs_history_gets_what_the_api_server_gives() {
    let lab = Lab::start().await;
    let mut hub = lab.unhurried_hub().await;
    lab.grant("system:serviceaccounts", "list,watch", "configmaps,secrets").await;
    let app = hub.client.bearer(&lab.token("app").await);
    let from = version(&lab.admin.create(CONFIG_MAPS, &config_map("a", "1")).await);
    lab.admin.create(CONFIG_MAPS, &config_map("brief", "")).await;
    lab.admin.delete(&at(CONFIG_MAPS, "brief")).await;
    lab.admin.patch(&at(CONFIG_MAPS, "a"), &config_map("a", "2")).await.ok();
    let resumed = |collection| with(collection, &format!("resourceVersion={from}"));
    let _listed = [app.inform(CONFIG_MAPS).await, app.inform(SECRETS).await];
    let [changed, quiet] = [app.watch(&resumed(CONFIG_MAPS)).await, app.watch(&resumed(SECRETS)).await];
    lab.admin.create(CONFIG_MAPS, &config_map("later", "")).await;
    changed.until_story(&["ADDED brief", "DELETED brief", "MODIFIED a", "ADDED later"]).await;

    // Both are the hub's own, so they outlast a cut. Where nothing had changed, a renewal needs no cloud.
    hub.cut(Cut::Refused).await;
    let renewed = app.watch(&resumed(SECRETS)).await;
    hub.heal().await;
    lab.admin.create(SECRETS, &json!({"metadata": {"name": "s"}})).await;
    for watch in [&quiet, &renewed] {
        watch.until_story(&["ADDED s"]).await;
    }
    assert!(changed.is_open());
}

#[tokio::test]
async fn a_version_that_is_too_new_is_refused_in_the_api_servers_words() {
    let lab = Lab::start().await;
    let mut hub = lab.unhurried_hub().await;
    hub.client.inform(PODS_OF_N1).await;
    let uri = with(PODS_OF_N1, "resourceVersion=99999999");
    let expected = lab.admin.get(&uri).await;
    hub.cut(Cut::Refused).await;
    let found = hub.client.get(&uri).await;
    assert_eq!((found.code, &found.json()["reason"]), (expected.code, &expected.json()["reason"]));
    // client-go looks for this cause, and then lists without a version.
    assert_eq!(found.json()["details"]["causes"], expected.json()["details"]["causes"]);
    let kubelet = hub.client.accept(&format!("{PROTOBUF},application/json"));
    assert!(kubelet.get(&uri).await.text().contains("ResourceVersionTooLarge"));
    assert_eq!(hub.client.get(PODS_OF_N1).await.outcome(), (200, "cache"));
}

#[tokio::test]
async fn an_informer_hears_the_api_servers_warnings() {
    let lab = Lab::start().await;
    let mut hub = lab.unhurried_hub().await;
    lab.define("widgets", "Widget", "WidgetList").await;
    let deprecated = json!([{"op": "add", "path": "/spec/versions/0/deprecated", "value": true}]);
    let admin = lab.admin.header("content-type", "application/json-patch+json");
    admin.send("PATCH", &at(DEFINITIONS, "widgets.example.test"), deprecated.to_string()).await.ok();
    let (uri, warning) = (with(WIDGETS, "resourceVersion=0"), r#"299 - "example.test/v1 Widget is deprecated""#);
    until_eq("the API server warns", warning, async || lab.admin.get(&uri).await.header("warning").to_owned()).await;
    assert_eq!(hub.client.get(&uri).await.header("warning"), warning);
    hub.cut(Cut::Refused).await;
    hub.restart().await;
    assert_eq!(hub.client.get(&uri).await.header("warning"), warning);
}

#[tokio::test]
async fn an_event_that_recurs_offline_reaches_the_cloud_with_its_count() {
    const EVENTS: &str = "/api/v1/namespaces/default/events";
    let lab = Lab::start().await;
    let mut hub = lab.unhurried_hub().await;
    let about = json!({"kind": "Pod", "namespace": "default", "name": "p"});
    let event = |name| json!({"metadata": {"name": name}, "involvedObject": about, "count": 1});
    hub.client.create(EVENTS, &event("online")).await;
    hub.cut(Cut::Refused).await;
    hub.client.create(EVENTS, &event("offline")).await;
    for count in 2..=5 {
        for name in ["online", "offline"] {
            let patched = hub.client.patch(&at(EVENTS, name), &json!({"count": count})).await.ok();
            assert_eq!((&patched["metadata"]["name"], &patched["count"]), (&json!(name), &json!(count)));
        }
    }
    hub.restart().await;
    assert_eq!(hub.status().await["cache"]["spooledEvents"], 3);
    hub.heal().await;
    for name in ["online", "offline"] {
        until_eq("the cloud has the count", 5, async || lab.admin.get(&at(EVENTS, name)).await.json()["count"].take())
            .await;
    }
}
