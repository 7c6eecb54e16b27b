//! Limits on callers, and input at the edge of what Kubernetes allows.

use bytes::Bytes;
use futures_util::future::join_all;
use http_body_util::BodyExt;
use serde_json::json;
use tokio::net::TcpStream;

use lab::{
    Lab,
    client::{Client, Reply, with},
    hub::Hub,
    link::Cut,
    objects::*,
    process::{self, Process},
    until, until_eq,
};

async fn limited(lab: &Lab, flags: &[&str]) -> (Hub, [Client; 2]) {
    lab.grant("system:serviceaccounts", "get,list,watch", "configmaps,services").await;
    lab.admin.create("/api/v1/nodes", &node("n1")).await;
    let mut hub = lab.hub(1).unhurried();
    hub.flags.extend(flags.iter().map(|flag| flag.to_string()));
    hub.start().await;
    let callers = [hub.client.bearer(&lab.token("greedy").await), hub.client.bearer(&lab.token("modest").await)];
    for caller in &callers {
        caller.get("/version").await.ok();
    }
    (hub, callers)
}

fn is_refusal(reply: &Reply) -> bool {
    reply.code == 429 && reply.header("retry-after") == "1" && reply.json()["reason"] == "TooManyRequests"
}

#[tokio::test]
async fn one_caller_reaches_its_limits_and_the_others_and_the_node_do_not_notice() {
    let lab = Lab::start().await;
    let (hub, [greedy, modest]) =
        limited(&lab, &["--caller-max-watches=3", "--caller-max-requests=4", "--max-requests-in-flight=6"]).await;
    let mut watches = join_all((0..3).map(|_| greedy.watch(ALL_SERVICES))).await;
    assert!(is_refusal(&greedy.get(&with(ALL_SERVICES, "watch=true")).await));
    let _others = (modest.watch(ALL_SERVICES).await, join_all((0..8).map(|_| hub.client.watch(ALL_SERVICES))).await);
    watches.pop();
    let brief = with(ALL_SERVICES, "watch=true&timeoutSeconds=1");
    until_eq("its place is free again", 200, async || greedy.get(&brief).await.code).await;

    // A write stays under way for as long as its body has not come.
    let unfinished = async |token: String| {
        let mut stream = TcpStream::connect(hub.client.address).await.unwrap();
        let head = format!(
            "POST /api/v1/namespaces/default/events HTTP/1.1\r\nHost: hub\r\nAuthorization: {token}\r\nContent-Length: 9\r\n\r\n"
        );
        tokio::io::AsyncWriteExt::write_all(&mut stream, head.as_bytes()).await.unwrap();
        stream
    };
    // A probe may hold a place just as a write arrives, so writes are added until the limit is reached.
    let mut held = Vec::new();
    until("it is refused", async || {
        held.push(unfinished(greedy.authorization()).await);
        is_refusal(&greedy.get("/version").await).then_some(())
    })
    .await;
    modest.get("/version").await.ok();
    let mut more = Vec::new();
    until("the hub is full", async || {
        held.push(unfinished(greedy.authorization()).await);
        more.push(unfinished(modest.authorization()).await);
        modest.get("/version").await.text().contains("the hub has 6").then_some(())
    })
    .await;
    hub.client.get("/version").await.ok();
    drop((held, more));
    until_eq("it is served again", 200, async || greedy.get("/version").await.code).await;

    // Each made-up token costs a handshake on the WAN.
    let mut forged = 0;
    until("made-up tokens are refused here", async || {
        let replies = join_all(
            (forged..forged + 4).map(async |n| hub.client.bearer(&format!("forged-{n}")).get("/version").await),
        )
        .await;
        forged += 4;
        replies.iter().any(|reply| reply.text().contains("without a valid token")).then_some(())
    })
    .await;
    modest.get("/version").await.ok();
    assert!(hub.metric("node_yurthub_rejected_requests_counter").await >= 4);
}

#[tokio::test]
async fn a_callers_share_of_the_cache_is_bounded_and_what_pods_need_outlasts_the_quota() {
    let lab = Lab::start().await;
    let (mut hub, [greedy, modest]) = limited(&lab, &["--caller-max-bytes=400Ki", "--cache-max-bytes=1Mi"]).await;
    let named = |name: &str| with(CONFIG_MAPS, &format!("fieldSelector=metadata.name%3D{name}"));
    lab.admin.create(CONFIG_MAPS, &config_map("growing", "")).await;
    let growing = modest.inform(&named("growing")).await;
    lab.admin.patch(&at(CONFIG_MAPS, "growing"), &config_map("growing", &noise(500_000))).await.ok();
    growing.ended().await;

    // Too large to hold, so it is streamed through.
    let streamed = modest.inform(CONFIG_MAPS).await;
    lab.admin.create(CONFIG_MAPS, &config_map("small", "")).await;
    streamed.until_story(&["ADDED small"]).await;

    let _watches = [
        greedy.inform(&named("a")).await,
        greedy.inform(&named("b")).await,
        greedy.inform(&named("c")).await,
        greedy.inform(&named("d")).await,
    ];
    let proxied = greedy.inform(&named("e")).await;
    lab.admin.create(CONFIG_MAPS, &config_map("e", "")).await;
    proxied.until_story(&["ADDED e"]).await;
    modest.inform(&named("small")).await;

    let (mut needy, names) = (pod("p", "n1"), ["one", "two", "three"]);
    needy["spec"]["volumes"] = names.iter().map(|name| json!({"name": name, "configMap": {"name": name}})).collect();
    lab.admin.create(PODS, &needy).await;
    let _pods = hub.client.inform(PODS_OF_N1).await;
    for name in names {
        lab.admin.create(CONFIG_MAPS, &config_map(name, &noise(600_000))).await;
        until_eq("the node may read it", 200, async || {
            hub.client.get(&with(&named(name), "resourceVersion=0")).await.code
        })
        .await;
        hub.client.inform(&named(name)).await;
    }
    modest.inform(&named("beyond-the-quota")).await;
    hub.cut(Cut::Refused).await;
    hub.restart().await;
    for name in names {
        assert_eq!(hub.client.get(&named(name)).await.names(), [name]);
    }
    assert_eq!(greedy.get(&named("e")).await.code, 503);
    for (name, code) in [("growing", 503), ("beyond-the-quota", 503), ("small", 200)] {
        assert_eq!(modest.get(&named(name)).await.code, code, "{name}");
    }
}

#[tokio::test]
async fn a_stalled_watcher_is_cut_off_and_aborted_ones_leave_nothing() {
    let lab = Lab::start().await;
    let (hub, [stalled, brisk]) = limited(&lab, &[]).await;
    lab.admin.create(SERVICES, &service("s")).await;
    let watch = brisk.inform(ALL_SERVICES).await;
    let connections = async || hub.metric("poolhub_open_connections").await;
    until_eq("only the watch and this scrape are open", 2, connections).await;

    let mut unread = stalled.open("GET", &with(ALL_SERVICES, "watch=true"), Bytes::new()).await.unwrap().into_body();
    for _ in 0..60 {
        lab.admin
            .patch(&at(SERVICES, "s"), &json!({"metadata": {"annotations": {"noise": noise(250_000)}}}))
            .await
            .ok();
    }
    watch.until_equal_to(&lab.admin).await;
    for _ in 0..50 {
        join_all((0..10).map(|_| {
            stalled.open("GET", "/api/v1/services?watch=true&fieldSelector=metadata.name%3Dnone", Bytes::new())
        }))
        .await;
    }
    until_eq("the others have gone", 2, connections).await;
    while let Some(Ok(_)) = unread.frame().await {}
    assert!(watch.is_open() && hub.metric("poolhub_tasks").await < 100);
}

#[tokio::test]
async fn the_node_connects_when_others_have_taken_all_the_room() {
    let lab = Lab::start().await;
    let hub = lab.hub(1);
    let mut limited = process::command("sh");
    limited.args(["-c", "ulimit -n 200 && exec \"$@\"", "sh"]).arg(process::poolhub()).args(&hub.flags);
    let _process = Process::spawn(&mut limited, &hub.log_path());
    let pod = Client::tls((hub.ip, 10268).into(), None);
    until("pods are served", async || pod.try_get("/version").await.ok()).await;
    let mut idle = join_all((0..300).map(|_| TcpStream::connect(pod.address))).await;
    until("pods are turned away", async || {
        // An earlier request may have left its seat only after those came.
        idle.push(TcpStream::connect(pod.address).await);
        pod.try_get("/version").await.err()
    })
    .await;
    assert_eq!(hub.client.get(ALL_SERVICES).await.outcome(), (200, "cloud"));
}

#[tokio::test]
async fn what_the_api_server_allows_passes() {
    let lab = Lab::start().await;
    lab.define("widgets", "Widget", "WidgetList").await;
    let mut hub = lab.unhurried_hub().await;
    let deep = format!("{}1{}", "[".repeat(5000), "]".repeat(5000));
    let body = widget("deep").to_string().replace("\"size\":1", &format!("\"size\":{deep}"));
    assert_eq!(hub.client.header("x-large", &noise(900_000)).get(ALL_SERVICES).await.code, 200);
    assert_eq!(lab.admin.send("POST", WIDGETS, body).await.code, 201);
    let list = with(WIDGETS, "resourceVersion=0");
    until_eq("it is listed", true, async || hub.client.get(&list).await.text().contains(&deep)).await;
    hub.cut(Cut::Refused).await;
    hub.restart().await;
    assert!(
        hub.client.get(&list).await.text().contains(&deep)
            && hub.client.get(&at(WIDGETS, "deep")).await.text().contains(&deep)
    );
    assert_eq!(
        hub.client.accept("application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1").get(&list).await.names(),
        ["deep"]
    );

    for size in [(2 << 20) + 1, 3 << 20, 9 << 20] {
        let too_large = hub.client.header("x-large", &noise(size)).try_get(ALL_SERVICES).await;
        assert!(too_large.is_err() || too_large.is_ok_and(|reply| reply.code == 431), "{size}");
    }
    assert_eq!(hub.client.send("POST", "/api/v1/nodes", deep).await.code, 400);
}
