//! Judging links, and choosing among servers.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use rustix::process::Signal;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    time::sleep,
};

use lab::{Lab, client::with, figure, link::Cut, objects::*, until_eq};

#[tokio::test]
async fn a_cut_is_noticed_held_data_is_served_meanwhile_and_traffic_returns() {
    let lab = Lab::start().await;
    lab.grant("system:serviceaccounts", "list,watch", "services").await;
    let mut hub = lab.lone_hub().await;
    let pod = hub.client.bearer(&lab.token("app").await);
    let watch = pod.inform(ALL_SERVICES).await;

    figure("refused link noticed", hub.cut(Cut::Refused).await);
    figure("back on the cloud after a refusal", hub.heal().await);
    assert_eq!(hub.client.get("/version").await.outcome(), (200, "cloud"));

    hub.link.cut(Cut::BlackHole).await;
    let cut = Instant::now();
    let (list, version) = tokio::join!(pod.get(ALL_SERVICES), hub.client.get("/version"));
    figure("held read in an unnoticed black hole", cut.elapsed());
    assert_eq!([list.outcome(), version.outcome()], [(200, "cache"); 2]);
    let (unknown, write) =
        tokio::join!(hub.client.get(PODS_OF_N1), async { hub.client.post(PODS, &service("x")).await });
    figure("black hole noticed", cut.elapsed());
    assert_eq!([unknown.code, write.code], [503, 503]);
    hub.until_status("/cloud/healthy", false).await;
    lab.admin.create(SERVICES, &service("missed")).await;
    figure("back on the cloud after a black hole", hub.heal().await);
    watch.until_equal_to(&lab.admin).await;

    // Nothing but the hub's own pings can show this one.
    figure("idle black hole noticed", hub.cut(Cut::BlackHole).await);
    hub.stop().await;
    let start = Instant::now();
    hub.spawn().await;
    assert_eq!(pod.get(&with(ALL_SERVICES, "resourceVersion=0")).await.names(), ["kubernetes", "missed"]);
    figure("held read after a start in a black hole", start.elapsed());
}

#[tokio::test]
async fn a_hub_that_was_held_up_keeps_its_connections() {
    let lab = Lab::start().await;
    lab.grant("system:serviceaccounts", "list,watch", "configmaps").await;
    let mut hub = lab.hub(1);
    // The watch is passed through, so it ends with its connection.
    hub.flags.push("--never-cache=resource=configmaps".into());
    hub.start().await;
    let pod = hub.client.bearer(&lab.token("app").await);
    lab.admin.create(CONFIG_MAPS, &config_map("before", "1")).await;
    let watch = pod.watch(CONFIG_MAPS).await;
    watch.until_story(&["ADDED before"]).await;

    hub.signal(Signal::STOP);
    // Longer than a connection may be silent.
    sleep(Duration::from_secs(10)).await;
    hub.signal(Signal::CONT);
    hub.status().await;
    lab.admin.create(CONFIG_MAPS, &config_map("after", "1")).await;
    watch.until_story(&["ADDED before", "ADDED after"]).await;
}

#[tokio::test]
async fn a_link_with_a_round_trip_of_1500_ms_is_up_and_remembered() {
    let lab = Lab::start().await;
    let mut hub = lab.hub(1);
    hub.link.set_round_trip(Duration::from_millis(1500));
    hub.start().await;
    hub.until_status("/cloud/healthy", true).await;
    let watch = hub.client.inform(ALL_SERVICES).await;
    lab.admin.create(SERVICES, &service("far")).await;
    watch.until_equal_to(&lab.admin).await;
    let outages = hub.log().matches("unreachable").count();
    hub.stop().await;
    lab.admin.delete(&at(SERVICES, "far")).await;
    hub.spawn().await;
    assert_eq!(hub.client.get(&with(ALL_SERVICES, "resourceVersion=0")).await.names(), ["kubernetes"]);
    assert_eq!(hub.log().matches("unreachable").count(), outages);
}

#[tokio::test]
async fn servers_are_taken_in_turn_or_by_priority_and_the_last_one_serves() {
    let lab = Lab::start().await;
    for (index, mode, both_carry) in [(1, "rr", true), (2, "priority", false)] {
        let (mut hub, mut second) = (lab.hub(index).patient(), lab.link(110 + index));
        hub.flags.extend([format!("--server-addr={},{}", hub.link.url(), second.url()), format!("--lb-mode={mode}")]);
        hub.start().await;
        hub.until_status("/cloud/servers/0/healthy", true).await;
        hub.until_status("/cloud/servers/1/healthy", true).await;
        let before = [hub.link.bytes(), second.bytes()];
        for _ in 0..10 {
            hub.client.get("/api/v1").await.ok();
        }
        assert_eq!(
            [hub.link.bytes() - before[0] > 10_000, second.bytes() - before[1] > 10_000],
            [true, both_carry],
            "{mode}"
        );

        let watch = hub.client.inform(ALL_SERVICES).await;
        hub.link.cut(Cut::Refused).await;
        assert_eq!(hub.client.get("/api/v1").await.outcome(), (200, "cloud"));
        hub.until_status("/cloud/servers/0/healthy", false).await;
        hub.link.heal();
        hub.until_status("/cloud/servers/0/healthy", true).await;
        second.cut(Cut::BlackHole).await;
        lab.admin.create(SERVICES, &service(mode)).await;
        watch.until_equal_to(&lab.admin).await;
        assert_eq!(hub.log().matches("source changed").count(), 1);
    }
}

#[tokio::test]
async fn more_watches_than_one_connection_carries_do_not_block_kubelet() {
    let lab = Lab::start().await;
    lab.grant("system:nodes", "list,watch", "configmaps").await;
    let before = lab.watches("configmaps").await;
    let hub = lab.unhurried_hub().await;
    let uris =
        Vec::from_iter((0..260).map(|index| with(CONFIG_MAPS, &format!("fieldSelector=metadata.name%3Dc{index}"))));
    let watches = futures_util::future::join_all(uris.iter().map(|uri| hub.client.inform(uri))).await;
    until_eq("every feed is watching, that of the live settings too", before + 261, async || {
        lab.watches("configmaps").await
    })
    .await;
    assert_eq!(hub.client.get("/api/v1/nodes/n1").await.outcome(), (200, "cloud"));
    lab.admin.create(CONFIG_MAPS, &config_map("c259", "")).await;
    watches[259].until_story(&["ADDED c259"]).await;
}

#[tokio::test]
async fn an_expired_certificate_is_no_outage_and_a_renewed_one_is_picked_up() {
    let lab = Lab::start().await;
    let mut hub = lab.unhurried_hub().await;
    lab.admin.create(PODS, &pod("p", "n1")).await;
    hub.client.inform(PODS_OF_N1).await;
    lab.pki.expired_node("n1");
    hub.restart().await;
    hub.until_status("/cloud/healthy", true).await;
    // The API server closes a connection after a 401, which must not cost another request its answer.
    for _ in 0..5 {
        for reply in futures_util::future::join_all((0..4).map(|_| hub.client.get(ALL_SLICES))).await {
            assert_eq!(reply.outcome(), (401, "cloud"), "{reply:?}");
        }
    }
    let watch = hub.client.inform(PODS_OF_N1).await;
    assert_eq!(watch.state().len(), 1);
    assert!(!hub.log().contains("is unreachable"));
    lab.admin.delete(&at(PODS, "p")).await;
    lab.pki.node("n1");
    watch.until_equal_to(&lab.admin).await;
}

#[tokio::test]
async fn https_proxy_and_no_proxy_are_honoured() {
    let lab = Lab::start().await;
    let (listener, requests) =
        (TcpListener::bind((lab.host(50), 3128)).await.unwrap(), Arc::new(Mutex::new(Vec::new())));
    let (seen, server) = (Arc::clone(&requests), lab.cloud.address);
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let (mut stream, mut head) = (BufReader::new(stream), String::new());
            while !head.ends_with("\r\n\r\n") {
                stream.read_line(&mut head).await.unwrap();
            }
            seen.lock().unwrap().push(head);
            stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
            tokio::spawn(async move {
                tokio::io::copy_bidirectional(&mut stream, &mut TcpStream::connect(server).await?).await
            });
        }
    });
    let mut hub = lab.hub(1).unhurried();
    hub.variables.push(("HTTPS_PROXY", format!("http://user:secret@{}:3128", lab.host(50))));
    hub.start().await;
    assert_eq!(hub.client.get("/version").await.outcome(), (200, "cloud"));
    let head = requests.lock().unwrap().remove(0);
    assert!(
        head.starts_with(&format!("CONNECT {} ", hub.link.address)) && head.contains("Basic dXNlcjpzZWNyZXQ="),
        "{head}"
    );
    assert_eq!(hub.link.bytes(), 0);

    hub.variables.push(("NO_PROXY", "127.0.0.0/8".into()));
    hub.restart().await;
    assert_eq!(hub.client.get("/version").await.outcome(), (200, "cloud"));
    assert!(hub.link.bytes() > 0 && !hub.log().contains("secret"));
}
