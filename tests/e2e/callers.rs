//! Nobody gets through the hub what the API server would refuse them.

use serde_json::json;

use lab::{Lab, client::with, link::Cut, objects::*, process, until, until_eq};

const WHO_AM_I: &str = "/apis/authentication.k8s.io/v1/selfsubjectreviews";

#[tokio::test]
async fn each_caller_is_itself_upstream_and_has_its_own_cache() {
    let lab = Lab::start().await;
    let mut hub = lab.unhurried_hub().await;
    // Only this level logs requests, and so could log a token.
    hub.flags.push("--v=4".into());
    hub.restart().await;
    let mut with_secret = pod("p", "n1");
    with_secret["spec"]["volumes"] = json!([{"name": "v", "secret": {"secretName": "s"}}]);
    lab.admin.create(SECRETS, &json!({"metadata": {"name": "s"}, "stringData": {"key": "hidden"}})).await;
    lab.admin.create(PODS, &with_secret).await;
    let (reader_token, other_token) = (lab.token("reader").await, lab.token("other").await);
    lab.kubectl(&["create", "rolebinding", "reader", "--clusterrole=poolhub", "--serviceaccount=default:reader"]).await;
    let (node, reader, other) = (hub.client.clone(), hub.client.bearer(&reader_token), hub.client.bearer(&other_token));
    let forged = hub.client.bearer("not-a-token").header("user-agent", "kubelet/v1.34.3");

    for (client, user) in
        [(&node, "system:node:n1"), (&reader, "system:serviceaccount:default:reader"), (&node, "system:node:n1")]
    {
        assert_eq!(client.create(WHO_AM_I, &json!({})).await["status"]["userInfo"]["username"], user);
    }
    let secret = at(SECRETS, "s");
    until_eq("the node may read its pod's Secret", 200, async || node.get(&secret).await.code).await;
    let (slices, all_slices) = (with(SLICES, "resourceVersion=0"), with(ALL_SLICES, "resourceVersion=0"));
    until_eq("the reader may read slices", 200, async || reader.get(&slices).await.code).await;
    let impersonating = node.header("impersonate-user", "someone");
    let cases = [
        (&node, &all_slices, 200, 200),
        (&reader, &slices, 200, 200),
        (&reader, &all_slices, 403, 403),
        (&other, &slices, 403, 403),
        (&other, &secret, 403, 403),
        (&forged, &all_slices, 401, 503),
        (&forged, &secret, 401, 503),
        (&impersonating, &secret, 403, 503),
        (&node, &secret, 200, 200),
    ];
    for (index, (client, uri, online, _)) in cases.iter().enumerate() {
        assert_eq!(client.get(uri).await.code, *online, "online case {index}");
    }
    hub.cut(Cut::Refused).await;
    hub.restart().await;
    for (index, (client, uri, _, offline)) in cases.iter().enumerate() {
        assert_eq!(client.get(uri).await.code, *offline, "offline case {index}");
    }
    // Never asked online, so unknown, though the node holds both.
    assert_eq!([reader.get(&secret).await.code, other.get(ALL_SERVICES).await.code], [503, 503]);
    assert!(hub.log().contains(&secret) && !hub.log().contains(&reader_token));
}

#[tokio::test]
async fn a_new_token_of_the_same_account_finds_its_cache() {
    let lab = Lab::start().await;
    let mut hub = lab.unhurried_hub().await;
    lab.grant("system:serviceaccounts", "get,list,watch", "configmaps").await;
    lab.admin.create(CONFIG_MAPS, &config_map("a", "1")).await;
    let (old, new) = (hub.client.bearer(&lab.token("app").await), hub.client.bearer(&lab.token("app").await));
    old.get(CONFIG_MAPS).await.ok();
    new.get("/version").await.ok();
    hub.cut(Cut::Refused).await;
    assert_eq!(new.get(CONFIG_MAPS).await.names(), ["a"]);
    assert_eq!(hub.client.get(CONFIG_MAPS).await.code, 503);
}

#[tokio::test]
async fn a_refusal_takes_away_what_was_held() {
    let lab = Lab::start().await;
    let mut hub = lab.unhurried_hub().await;
    let grant = lab.grant("system:serviceaccounts", "list,watch", "configmaps").await;
    lab.admin.create(CONFIG_MAPS, &config_map("a", "1")).await;
    let app = hub.client.bearer(&lab.token("app").await);
    let watch = app.inform(CONFIG_MAPS).await;
    lab.kubectl(&["delete", "clusterrolebinding", &grant]).await;
    until_eq("the grant is gone", 403, async || app.get(CONFIG_MAPS).await.code).await;
    watch.ended().await;
    hub.cut(Cut::Refused).await;
    for (uri, code) in
        [(CONFIG_MAPS.into(), 403), (with(CONFIG_MAPS, "labelSelector=!x"), 503), (at(CONFIG_MAPS, "a"), 503)]
    {
        assert_eq!(app.get(&uri).await.code, code, "{uri}");
    }
}

#[tokio::test]
async fn another_local_user_is_anonymous_unless_listed() {
    if !rustix::process::geteuid().is_root() {
        assert!(std::env::var_os("CI").is_none(), "this test needs root, and CI must run it");
        return lab::not_run("a request from another local user: it needs root");
    }
    let lab = Lab::start().await;
    let mut hub = lab.unhurried_hub().await;
    let url = format!("http://{}{ALL_SERVICES}", hub.client.address);
    let as_nobody = async || {
        let mut curl = process::command("curl");
        std::os::unix::process::CommandExt::uid(&mut curl, 65534).args(["-s", "-o/dev/null", "-w%{http_code}", &url]);
        process::output(curl).await.unwrap()
    };
    assert_eq!(as_nobody().await, "403");
    hub.flags.push("--node-uids=65534".into());
    hub.restart().await;
    assert_eq!(as_nobody().await, "200");
}

#[tokio::test]
async fn a_token_that_kubelet_fetched_works_offline_before_its_pod_has_used_it() {
    let lab = Lab::start().await;
    let mut hub = lab.unhurried_hub().await;
    lab.grant("system:serviceaccounts", "list", "configmaps").await;
    lab.admin.create(CONFIG_MAPS, &config_map("a", "1")).await;
    let mut with_audience = pod("p", "n1");
    let source = json!({"serviceAccountToken": {"audience": "vault", "path": "token"}});
    with_audience["spec"]["volumes"] = json!([{"name": "v", "projected": {"sources": [source]}}]);
    let uid = lab.admin.create(PODS, &with_audience).await["metadata"]["uid"].take();
    let node = hub.client.clone();
    let issue = async |audiences: &[&str]| {
        let bound = json!({"kind": "Pod", "apiVersion": "v1", "name": "p", "uid": uid});
        let request = json!({"spec": {"audiences": audiences, "boundObjectRef": bound}});
        let uri = "/api/v1/namespaces/default/serviceaccounts/default/token";
        let issued =
            until("a token is issued", async || Some(node.post(uri, &request).await).filter(|reply| reply.code == 201));
        node.bearer(issued.await.json()["status"]["token"].as_str().unwrap())
    };
    issue(&[]).await.get(CONFIG_MAPS).await.ok();
    let (rotated, for_another_service) = (issue(&[]).await, issue(&["vault"]).await);

    hub.cut(Cut::Refused).await;
    hub.restart().await;
    assert_eq!(rotated.get(CONFIG_MAPS).await.names(), ["a"]);
    assert_eq!([rotated.get(SERVICES).await.code, for_another_service.get(CONFIG_MAPS).await.code], [503, 503]);

    // A token goes with its pod, though nobody has asked the API server about it since.
    hub.heal().await;
    let uid = lab.admin.create(PODS, &pod("gone", "n1")).await["metadata"]["uid"].take();
    let (pods, bound) =
        (hub.client.inform(PODS_OF_N1).await, json!({"kind": "Pod", "apiVersion": "v1", "name": "gone", "uid": uid}));
    let issued = lab
        .admin
        .create("/api/v1/namespaces/default/serviceaccounts/default/token", &json!({"spec": {"boundObjectRef": bound}}))
        .await;
    let orphan = hub.client.bearer(issued["status"]["token"].as_str().unwrap());
    orphan.get(CONFIG_MAPS).await.ok();
    lab.admin.delete(&at(PODS, "gone")).await;
    pods.until_equal_to(&lab.admin).await;
    hub.cut(Cut::Refused).await;
    hub.restart().await;
    // Before 1.30 a token does not name its node.
    assert_eq!(orphan.get(CONFIG_MAPS).await.code, if lab.minor().await >= 30 { 503 } else { 200 });

    // Once the API server has refused it, that is the verdict which stands.
    hub.heal().await;

    lab.admin.delete("/api/v1/namespaces/default/serviceaccounts/default").await;
    until_eq("the token is refused", 401, async || rotated.get(CONFIG_MAPS).await.code).await;
    hub.cut(Cut::Refused).await;
    assert_eq!(rotated.get(CONFIG_MAPS).await.code, 503);
}

#[tokio::test]
async fn an_impersonated_user_never_reads_from_the_cache() {
    let lab = Lab::start().await;
    let mut hub = lab.unhurried_hub().await;
    lab.grant("system:nodes", "impersonate", "users").await;
    hub.client.inform(ALL_SERVICES).await;
    let (impersonated, informer_read) =
        (hub.client.header("impersonate-user", "someone"), with(ALL_SERVICES, "resourceVersion=0"));
    let refusal = impersonated.get(&informer_read).await;
    assert!(refusal.outcome() == (403, "cloud") && refusal.text().contains("someone"));
    hub.cut(Cut::Refused).await;
    assert_eq!([impersonated.get(&informer_read).await.code, hub.client.get(&informer_read).await.code], [503, 200]);
}
