//! What goes wrong only when time passes: bookmarks, watches that kubelet drops, ages and clocks.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::Response;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use lab::{
    Lab,
    client::{Client, version, with},
    etcd::Cluster,
    hub::until_settled,
    link::Cut,
    objects::*,
    scripted::Chunks,
    until, until_eq,
};

async fn a_quiet_pool_keeps_sharing(lab: &Lab, storage: Vec<String>) {
    let mut hubs = lab.pool(1).await;
    hubs[0].flags.extend(storage);
    for hub in &mut hubs {
        hub.flags.push("--upstream-watch-timeout=5s".into());
        hub.start().await;
    }
    let leader = until_settled(&hubs.each_ref()).await;
    let coordinator = Client::tls((hubs[0].ip, 10270).into(), Some(&lab.pki.node(&hubs[leader].name)));
    for name in ["a", "b"] {
        // The cloud's version moves on with no Service changed. A consistent list shows that to its watch cache.
        let written = version(&lab.admin.create(CONFIG_MAPS, &config_map(name, "")).await);
        lab.admin.get(ALL_SERVICES).await.ok();
        for hub in &hubs {
            until("the version has reached every hub", async || {
                let list = hub.client.get(&with(ALL_SERVICES, "resourceVersion=0")).await.ok();
                (version(&list) >= written).then_some(())
            })
            .await;
        }
        until("the coordinator has it", async || {
            (version(&coordinator.get(ALL_SERVICES).await.ok()) >= written).then_some(())
        })
        .await;
    }
    assert!(hubs.iter().all(|hub| !hub.log().contains("cannot mirror")));

    // A leader of an earlier release names no encoding for a batch without events.
    until_eq("such a batch is taken between two of the leader's own", 200, async || {
        let from = version(&coordinator.get(ALL_SERVICES).await.ok());
        coordinator
            .send("POST", &format!("/poolhub/v1/mirror?resource=/v1/services&from={from}&to={from}"), "")
            .await
            .code
    })
    .await;
}

#[tokio::test]
async fn a_quiet_pool_keeps_sharing_with_the_embedded_coordinator() {
    a_quiet_pool_keeps_sharing(&Lab::start().await, Vec::new()).await;
}

#[tokio::test]
async fn a_quiet_pool_keeps_sharing_on_etcd() {
    let lab = Lab::start().await;
    let cluster = Cluster::start(&lab, false).await;
    a_quiet_pool_keeps_sharing(&lab, cluster.flags(0)).await;
}

#[tokio::test]
async fn what_a_pod_needs_stays_current_after_kubelet_has_stopped_asking() {
    let lab = Lab::start().await;
    lab.admin.create("/api/v1/nodes", &node("n1")).await;
    let mut hub = lab.hub(1).patient();
    hub.flags.extend(["--cache-unused-for=6s".into(), "--cache-refresh-period=5s".into()]);
    hub.start().await;
    let mut user = pod("p", "n1");
    user["spec"]["containers"][0]["envFrom"] =
        json!([{"secretRef": {"name": "watched"}}, {"secretRef": {"name": "got"}}]);
    lab.admin.create(PODS, &user).await;
    let secret = |name: &str, value: &str| json!({"metadata": {"name": name}, "stringData": {"password": value}});
    let (watched, got) = (with(SECRETS, "fieldSelector=metadata.name%3Dwatched"), at(SECRETS, "got"));
    for name in ["watched", "got"] {
        lab.admin.create(SECRETS, &secret(name, "old")).await;
        until_eq("the node may read it", 200, async || hub.client.get(&at(SECRETS, name)).await.code).await;
    }
    let _pods = hub.client.inform(PODS_OF_N1).await;
    drop(hub.client.inform(&watched).await);
    // An unused feed would have ended by the time this watch does.
    assert!(hub.client.watch(&with(PODS_OF_N1, "timeoutSeconds=9")).await.ended().await);

    for name in ["watched", "got"] {
        lab.admin.patch(&at(SECRETS, name), &secret(name, "new")).await.ok();
    }
    let wanted =
        [version(&lab.admin.get(&at(SECRETS, "watched")).await.ok()), version(&lab.admin.get(&got).await.ok())];
    // Asking the hub online would fetch them, so each look is offline.
    until_eq("the hub has both", wanted, async || {
        hub.heal().await;
        assert!(hub.client.watch(&with(PODS_OF_N1, "timeoutSeconds=7")).await.ended().await);
        hub.cut(Cut::Refused).await;
        let listed = hub.client.get(&watched).await.ok();
        [version(&listed["items"][0]), version(&hub.client.get(&got).await.ok())]
    })
    .await;
    hub.restart().await;
    assert_eq!(hub.client.get(&watched).await.ok()["items"][0]["data"]["password"], BASE64.encode("new"));
}

#[tokio::test]
async fn the_age_counts_from_the_cut_and_misses_and_retries_show() {
    let lab = Lab::start().await;
    let mut hub = lab.unhurried_hub().await;
    let grant = lab.grant("system:nodes", "get,list,watch", "configmaps").await;
    let kubelet = hub.client.header("user-agent", "kubelet/v1.34.3");
    let _quiet = kubelet.inform(PODS_OF_N1).await;
    // Longer than the silence between two pings.
    assert!(kubelet.watch(&with(PODS_OF_N1, "timeoutSeconds=20")).await.ended().await);
    let before_the_cut = std::time::Instant::now();
    kubelet.get("/version").await.ok();
    hub.cut(Cut::Refused).await;
    let age =
        until("it has an age", async || hub.status().await["cache"]["ageSeconds"].as_u64().filter(|&age| age > 0));
    let age = age.await;
    assert!(age <= before_the_cut.elapsed().as_secs() + 2, "{age}");

    for _ in 0..2 {
        assert_eq!(kubelet.get(&at(SECRETS, "unknown")).await.code, 503);
    }
    let mut miss = hub.status().await["misses"][0].take();
    miss["secondsAgo"].take();
    let request = "GET /api/v1/namespaces/default/secrets/unknown";
    assert_eq!(miss, json!({"caller": "node (kubelet)", "request": request, "count": 2, "secondsAgo": null}));
    assert_eq!(hub.metric(r#"poolhub_misses_total{caller="node (kubelet)"}"#).await, 2);
    assert_eq!(hub.log().lines().filter(|line| line.contains("WARN") && line.contains(request)).count(), 1);

    hub.heal().await;
    let _refused = kubelet.inform(CONFIG_MAPS).await;
    hub.cut(Cut::Refused).await;
    lab.kubectl(&["delete", "clusterrolebinding", &grant]).await;
    let direct = Client::tls(lab.cloud.address, Some(&lab.pki.node("n1")));
    until_eq("the grant is gone", 403, async || direct.get(CONFIG_MAPS).await.code).await;
    hub.heal().await;
    hub.until_status_has("/retrying", "follow /api/v1/namespaces/default/configmaps").await;
    assert!(
        hub.log()
            .lines()
            .any(|line| line.contains("WARN") && line.contains("cannot follow /api/v1/namespaces/default/"))
    );
}

/// An API server whose clock is two hours behind this machine's. It has one Secret, and gives
/// `yurt-hub-cfg` only once it `has_rules`.
fn answer_from_the_past<B>(request: &http::Request<B>, has_rules: &AtomicBool) -> Response<Chunks> {
    let list = |kind: &str, items: Value| json!({"kind": kind, "apiVersion": "v1", "metadata": {"resourceVersion": "9"}, "items": items});
    let metadata = |name: &str, namespace: &str| json!({"name": name, "namespace": namespace, "resourceVersion": "5"});
    let (path, query) = (request.uri().path(), request.uri().query().unwrap_or_default());
    let body = match path.rsplit('/').next().unwrap() {
        _ if query.contains("watch=true") => None,
        "configmaps" => has_rules.load(Relaxed).then(|| {
            let rules = json!({"metadata": metadata("yurt-hub-cfg", "kube-system"), "data": {"never_cache": "resource=secrets"}});
            list("ConfigMapList", json!([rules]))
        }),
        "selfsubjectreviews" => Some(json!({"status": {"userInfo": {"username": "app"}}})),
        "services" => Some(list("ServiceList", json!([]))),
        name => Some(json!({"kind": "Secret", "apiVersion": "v1", "metadata": metadata(name, "default")})),
    };
    let chunks = body.map_or(stream::pending().boxed(), |body| stream::iter([Bytes::from(body.to_string())]).boxed());
    let date = jiff::fmt::rfc2822::DateTimePrinter::new().timestamp_to_rfc9110_string(&cloud_time()).unwrap();
    let response = Response::builder().header("content-type", "application/json").header("audit-id", "1");
    response.header("date", date).body(chunks).unwrap()
}

fn cloud_time() -> Timestamp {
    Timestamp::now() - SignedDuration::from_hours(2)
}

async fn hub_of_a_scripted_server(lab: &Lab, has_rules: &Arc<AtomicBool>) -> lab::hub::Hub {
    let (has_rules, address) = (Arc::clone(has_rules), (lab.host(60), 6443).into());
    lab::scripted::serve(lab, address, move |request| answer_from_the_past(&request, &has_rules)).await;
    let mut hub = lab.hub(1);
    hub.link = lab::link::Link::open((lab.host(61), 6443).into(), address);
    hub.flags.push(format!("--server-addr={}", hub.link.url()));
    let mut hub = hub.patient();
    hub.start().await;
    hub
}

#[tokio::test]
async fn nothing_is_stored_before_the_live_rules_have_arrived() {
    let (lab, has_rules) = (Lab::stock(None).await, Arc::new(AtomicBool::new(false)));
    let mut hub = hub_of_a_scripted_server(&lab, &has_rules).await;
    let (secret, other) = (at(SECRETS, "s"), at(CONFIG_MAPS, "c"));
    for are_rules_known in [false, true] {
        for uri in [&secret, &other] {
            assert_eq!(hub.client.get(uri).await.outcome(), (200, "cloud"));
        }
        if are_rules_known {
            until("the rules have arrived", async || hub.log().contains("never cached changed").then_some(())).await;
        }
        hub.cut(Cut::Refused).await;
        assert_eq!([hub.client.get(&secret).await.code, hub.client.get(&other).await.code], [503, 200]);
        hub.restart().await;
        let stored = if are_rules_known { 200 } else { 503 };
        assert_eq!([hub.client.get(&secret).await.code, hub.client.get(&other).await.code], [503, stored]);
        has_rules.store(true, Relaxed);
        hub.heal().await;
    }
}

#[tokio::test]
async fn a_token_expires_by_the_clouds_clock() {
    let lab = Lab::stock(None).await;
    let mut hub = hub_of_a_scripted_server(&lab, &Arc::new(AtomicBool::new(true))).await;
    let callers = [56, -10].map(|minutes_left| {
        let claims = json!({"exp": cloud_time().as_second() + 60 * minutes_left});
        hub.client.bearer(&format!("header.{}.signature", BASE64.encode(claims.to_string())))
    });
    let uri = at(CONFIG_MAPS, "c");
    for caller in &callers {
        caller.get(&uri).await.ok();
    }
    // The hub takes the cloud to have had its say after three minutes online.
    for _ in 0..3 {
        let uptime = async || hub.status().await["uptimeSeconds"].as_u64().unwrap();
        let wanted = uptime().await + 62;
        until("a minute has passed", async || (uptime().await >= wanted).then_some(())).await;
    }
    hub.cut(Cut::Refused).await;
    hub.restart().await;
    assert_eq!([callers[0].get(&uri).await.code, callers[1].get(&uri).await.code], [200, 503]);
}

/// An API server whose first watch of ConfigMaps sticks after a bookmark. Later ones bring a ConfigMap.
fn answer_with_a_stuck_watch<B>(request: &http::Request<B>, has_stuck: &AtomicBool) -> Response<Chunks> {
    let response = answer_from_the_past(request, &AtomicBool::new(true));
    if request.uri().path() != CONFIG_MAPS || !request.uri().query().unwrap_or_default().contains("watch=true") {
        return response;
    }
    let (change, version) = if has_stuck.swap(true, Relaxed) { ("ADDED", "11") } else { ("BOOKMARK", "10") };
    let metadata = json!({"name": "late", "namespace": "default", "resourceVersion": version});
    let event = json!({"type": change, "object": {"kind": "ConfigMap", "apiVersion": "v1", "metadata": metadata}});
    response.map(|silence| stream::iter([Bytes::from(format!("{event}\n"))]).chain(silence).boxed())
}

#[tokio::test]
#[ignore = "it takes 200 s"]
async fn a_watch_that_falls_silent_is_made_again() {
    let (lab, has_stuck) = (Lab::stock(None).await, Arc::new(AtomicBool::new(false)));
    let address = (lab.host(60), 6443).into();
    lab::scripted::serve(&lab, address, move |request| answer_with_a_stuck_watch(&request, &has_stuck)).await;
    let mut hub = lab.hub(1).unhurried();
    hub.flags.push(format!("--server-addr={address}"));
    hub.start().await;
    let watch = hub.client.inform(CONFIG_MAPS).await;
    let began = std::time::Instant::now();
    while watch.story().is_empty() {
        // The watch's own timeout is 15 minutes at least.
        assert!(began.elapsed() < Duration::from_secs(300), "the hub still waits on the stuck watch");
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    assert_eq!(watch.story(), ["ADDED late"]);
}
