//! Custom resources and aggregated APIs, as they come and go.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use futures_util::{StreamExt, stream};
use http::Response;
use serde_json::json;

use lab::{Lab, client::with, link::Cut, objects::*, scripted, until, until_eq};

#[tokio::test]
async fn a_custom_resource_is_held_under_its_own_names_and_goes_with_its_definition() {
    let lab = Lab::start().await;
    let mut hub = lab.unhurried_hub().await;
    let (mice, mouse) = (
        "/apis/example.test/v1/namespaces/default/mice",
        json!({"apiVersion": "example.test/v1", "kind": "Mouse", "metadata": {"name": "m"}}),
    );
    lab.define("mice", "Mouse", "Mischief").await;
    lab.define("widgets", "Widget", "WidgetList").await;
    lab.admin.create(WIDGETS, &widget("w")).await;
    assert!(hub.client.get(mice).await.names().is_empty());
    hub.client.get(WIDGETS).await.ok();
    hub.client.get(&at(WIDGETS, "w")).await.ok();
    assert!(hub.kubectl(&["api-resources"]).await.unwrap().contains("widgets"));

    hub.cut(Cut::Refused).await;
    hub.restart().await;
    assert_eq!(hub.client.get(mice).await.ok()["kind"], "Mischief");
    let watch = hub.client.watch(&with(mice, STREAMING)).await;
    assert_eq!(until("the initial events end", async || watch.events().pop()).await["object"]["kind"], "Mouse");
    assert!(hub.kubectl(&["get", "widget", "w", "-ojson"]).await.unwrap().contains("\"size\": 1"));
    hub.heal().await;
    lab.admin.create(mice, &mouse).await;
    watch.until_story(&["ADDED m"]).await;

    // Nobody reads widgets again. Only mice show that something has changed.
    for plural in ["widgets", "mice"] {
        lab.kubectl(&["delete", "crd", &format!("{plural}.example.test")]).await;
    }
    watch.ended().await;
    until_eq("both are dropped", 2, async || {
        hub.log().matches("/v1/mice").count().min(1) + hub.log().matches("/v1/widgets").count().min(1)
    })
    .await;
    hub.cut(Cut::Refused).await;
    hub.restart().await;
    for uri in [WIDGETS, mice, &at(WIDGETS, "w")] {
        assert!([404, 503].contains(&hub.client.get(uri).await.code), "{uri}");
    }
    let resources = hub.kubectl(&["api-resources"]).await.unwrap();
    assert!(resources.contains("services") && !resources.contains("example.test"), "{resources}");
}

#[tokio::test]
async fn an_aggregated_api_is_held_is_unavailable_and_is_removed() {
    let lab = Lab::start().await;
    let (address, up) = ((lab.host(70), 8443).into(), Arc::new(AtomicBool::new(true)));
    let is_up = Arc::clone(&up);
    // Like the metrics API, it has no resourceVersions and no watch.
    scripted::serve(&lab, address, move |request| {
        let gauges = json!({"name": "gauges", "singularName": "gauge", "namespaced": false, "kind": "Gauge", "verbs": ["list"]});
        let (code, body) = match request.uri().path() {
            _ if !is_up.load(Relaxed) => (503, json!({})),
            "/apis/meters.test/v1" => (200, json!({"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": "meters.test/v1", "resources": [gauges]})),
            "/apis/meters.test/v1/gauges" => (200, json!({"kind": "GaugeList", "apiVersion": "meters.test/v1", "metadata": {}, "items": [{"metadata": {"name": "g"}}]})),
            _ => (404, json!({})),
        };
        Response::builder().status(code).header("content-type", "application/json").body(stream::iter([body.to_string().into()]).boxed()).unwrap()
    })
    .await;
    let mut hub = lab.unhurried_hub().await;
    lab.let_nodes_read("meters.test").await;
    lab.admin
        .create(
            SERVICES,
            &json!({"metadata": {"name": "meters"}, "spec": {"type": "ExternalName", "externalName": address.ip()}}),
        )
        .await;
    let (registrations, gauges) = ("/apis/apiregistration.k8s.io/v1/apiservices", "/apis/meters.test/v1/gauges");
    let spec = json!({
        "group": "meters.test", "version": "v1", "groupPriorityMinimum": 1, "versionPriority": 1, "insecureSkipTLSVerify": true,
        "service": {"namespace": "default", "name": "meters", "port": address.port()},
    });
    lab.admin.create(registrations, &json!({"metadata": {"name": "v1.meters.test"}, "spec": spec})).await;
    until_eq("it is served", 200, async || lab.admin.get(gauges).await.code).await;
    for uri in [gauges.into(), with(gauges, "resourceVersion=0")] {
        let reply = hub.client.get(&uri).await;
        assert_eq!((reply.outcome(), reply.names()), ((200, "cloud"), vec!["g".into()]));
    }
    until_eq("discovery has it", true, async || {
        hub.kubectl(&["api-resources"]).await.is_ok_and(|found| found.contains("gauges"))
    })
    .await;

    up.store(false, Relaxed);
    assert_eq!(hub.client.get(gauges).await.outcome(), (503, "cloud"));
    hub.cut(Cut::Refused).await;
    assert_eq!(hub.client.get(gauges).await.names(), ["g"]);
    assert_eq!(hub.client.get(&with(gauges, "watch=1")).await.code, 503);

    lab.admin.delete(&at(registrations, "v1.meters.test")).await;
    until_eq("it is gone", 404, async || lab.admin.get(gauges).await.code).await;
    hub.heal().await;
    until_eq("discovery lacks it", true, async || {
        hub.kubectl(&["api-resources"]).await.is_ok_and(|found| !found.contains("gauges"))
    })
    .await;
    until("it is dropped", async || hub.log().contains("held of it resource=meters.test/v1/gauges").then_some(()))
        .await;
    hub.cut(Cut::Refused).await;
    assert_eq!(hub.client.get(gauges).await.code, 503);
}
