//! What is never cached, and what is collected.

use serde_json::json;

use lab::{Lab, client::with, link::Cut, objects::*, until, until_eq};

#[tokio::test]
async fn rules_from_flags_and_from_the_cloud_keep_things_out() {
    let lab = Lab::start().await;
    for group in ["system:nodes", "system:serviceaccounts"] {
        lab.grant(group, "get,list,watch", "configmaps,secrets").await;
    }
    let mut hub = lab.hub(1).unhurried();
    hub.flags.push("--never-cache=resource=secrets,caller=system:serviceaccount:default:shy".into());
    hub.start().await;
    let (node, shy, app) =
        (hub.client.clone(), hub.client.bearer(&lab.token("shy").await), hub.client.bearer(&lab.token("app").await));
    let (public, everywhere) = ("/api/v1/namespaces/kube-public/configmaps", "/api/v1/configmaps");
    lab.admin.create(public, &config_map("p", "")).await;
    let cases = [
        (&node, SECRETS, 503),
        (&shy, CONFIG_MAPS, 503),
        (&node, public, 503),
        (&app, &at(public, "p"), 503),
        (&app, everywhere, 503),
        (&app, CONFIG_MAPS, 200),
        (&node, ALL_SERVICES, 200),
    ];
    for (client, uri, _) in cases {
        assert_eq!(client.get(uri).await.outcome(), (200, "cloud"));
    }
    let (forwarded, held) = (node.inform(SECRETS).await, node.inform(public).await);
    lab.admin.create(SECRETS, &json!({"metadata": {"name": "s"}})).await;
    forwarded.until_story(&["ADDED s"]).await;

    let settings = json!({"metadata": {"name": "yurt-hub-cfg"}, "data": {"never_cache": "namespace=kube-public\nnonsense, namespace=kube-system"}});
    lab.admin.create("/api/v1/namespaces/kube-system/configmaps", &settings).await;
    assert!(held.ended().await);
    assert!(hub.log().contains("ignoring a rule"));
    assert_eq!(node.get(&with(public, "resourceVersion=0")).await.names(), ["p"]);
    hub.cut(Cut::Refused).await;
    hub.restart().await;
    for (client, uri, offline) in cases {
        assert_eq!(client.get(uri).await.code, offline, "{uri}");
    }

    // Without the rules it is still unknown, so it is gone from the disk and not only hidden.
    hub.heal().await;
    let changes = hub.log().matches("never cached changed").count();
    lab.admin.delete("/api/v1/namespaces/kube-system/configmaps/yurt-hub-cfg").await;
    until_eq("the live rules are gone", changes + 1, async || hub.log().matches("never cached changed").count()).await;
    hub.cut(Cut::Refused).await;
    hub.flags.pop();
    hub.restart().await;
    for (client, uri, offline) in cases {
        assert_eq!(client.get(uri).await.code, offline, "{uri}");
    }
}

#[tokio::test]
async fn the_unused_is_collected_online_only_and_never_what_a_pod_needs() {
    let lab = Lab::start().await;
    for group in ["system:nodes", "system:serviceaccounts"] {
        lab.grant(group, "get,list,watch", "configmaps").await;
    }
    let mut hub = lab.unhurried_hub().await;
    let (running, gone) = (hub.client.bearer(&lab.token("running").await), hub.client.bearer(&lab.token("gone").await));
    let mut user = pod("p", "n1");
    user["spec"]["serviceAccountName"] = json!("running");
    user["spec"]["volumes"] = json!([{"name": "v", "configMap": {"name": "mounted"}}]);
    lab.admin.create(PODS, &user).await;
    let node = hub.client.clone();
    let [mounted, stray] =
        ["mounted", "stray"].map(|name| with(CONFIG_MAPS, &format!("fieldSelector=metadata.name%3D{name}")));
    let cases = [
        (&node, &*mounted, 200),
        (&node, PODS_OF_N1, 200),
        (&running, CONFIG_MAPS, 200),
        (&node, &*stray, 503),
        (&gone, CONFIG_MAPS, 503),
    ];
    for (client, uri, _) in cases {
        client.inform(uri).await;
    }

    hub.cut(Cut::Refused).await;
    hub.flags.extend(["--cache-unused-for=1s".into(), "--v=4".into()]);
    hub.restart().await;
    // Several rounds of collection would be due by the time this watch ends.
    assert!(node.watch(&with(PODS_OF_N1, "timeoutSeconds=4")).await.ended().await);
    for (client, uri, _) in cases {
        assert_eq!(client.get(uri).await.code, 200, "{uri}");
    }

    let before = lab.watches("configmaps").await;
    hub.heal().await;
    until("both are collected", async || (hub.log().matches("collected").count() == 2).then_some(())).await;
    let watched = async || lab.watches("configmaps").await <= before + 2;
    until_eq("only the live settings and what the pod mounts are still watched", true, watched).await;
    hub.cut(Cut::Refused).await;
    hub.restart().await;
    for (client, uri, after) in cases {
        assert_eq!(client.get(uri).await.code, after, "{uri}");
    }
}

#[tokio::test]
async fn what_a_deleted_pod_mounted_goes_without_waiting_a_day() {
    let lab = Lab::start().await;
    lab.grant("system:nodes", "get,list,watch", "configmaps").await;
    let mut hub = lab.hub(1).unhurried();
    hub.flags.push("--v=4".into());
    hub.start().await;
    let by_name = |name: &str| with(CONFIG_MAPS, &format!("fieldSelector=metadata.name%3D{name}&resourceVersion=0"));
    for name in ["stays", "goes"] {
        let mut user = pod(name, "n1");
        user["spec"]["volumes"] = json!([{"name": "v", "configMap": {"name": name}}]);
        lab.admin.create(PODS, &user).await;
    }
    for name in ["stays", "goes", "unmounted"] {
        lab.admin.create(CONFIG_MAPS, &config_map(name, "")).await;
        until_eq("it is held", [name], async || hub.client.get(&by_name(name)).await.names()).await;
    }
    lab.admin.delete(&at(PODS, "goes")).await;
    lab.admin.delete(&at(CONFIG_MAPS, "goes")).await;
    until_eq("it is known to be gone", 0, async || hub.client.get(&by_name("goes")).await.names().len()).await;
    hub.restart().await;
    let kubelet = hub.client.inform(PODS_OF_N1).await;
    // A feed lingers for a minute, and reviews are a minute apart.
    for _ in 0..2 {
        assert!(hub.client.watch(&with(PODS_OF_N1, "timeoutSeconds=45")).await.ended().await);
    }
    until("it is collected", async || hub.log().contains("collected").then_some(())).await;
    assert!(kubelet.is_open());
    hub.cut(Cut::Refused).await;
    for (name, code) in [("stays", 200), ("goes", 503), ("unmounted", 200)] {
        assert_eq!(hub.client.get(&by_name(name)).await.code, code, "{name}");
    }
}
