//! Deltas, held against the API server's own bytes.

use std::{
    net::SocketAddr,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::{
    io::{self, AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use lab::{
    Lab, announce, assert_has,
    client::{Client, Watch, version, with},
    hub::{Hub, until_settled},
    link::{Cut, Link},
    manager::{Manager, ask, deltas_request},
    objects::*,
    pki, process, until, until_eq,
};

const TOPOLOGY: &str = "openyurt.io/topologyKeys";

fn far_nodes(count: usize) -> impl Iterator<Item = String> {
    (0..count).map(|index| format!("far-{index}"))
}

/// A new pod takes the place of one endpoint of a slice.
async fn replace_endpoint(lab: &Lab, slice: &str, index: usize, node: &str) -> Value {
    let (admin, new) = (lab.admin.header("content-type", "application/json-patch+json"), endpoint(node));
    let patch = json!([{"op": "replace", "path": format!("/endpoints/{index}"), "value": new}]);
    admin.send("PATCH", &at(SLICES, slice), patch.to_string()).await.ok();
    new["addresses"][0].clone()
}

/// Changes, deletes and creates objects of each resource.
async fn churn(lab: &Lab, round: usize) {
    replace_endpoint(lab, "wide", round, "far-0").await;
    for (collection, make) in
        [(SERVICES, service as fn(&str) -> Value), (WIDGETS, widget), (SLICES, |name| wide_slice(name, ["n1"]))]
    {
        let [kept, brief] = ["kept", "brief"].map(|name| format!("{name}-{round}"));
        lab.admin.create(collection, &make(&kept)).await;
        lab.admin.create(collection, &make(&brief)).await;
        lab.admin.label(&at(collection, &kept), "round", &round.to_string()).await;
        lab.admin.delete(&at(collection, &brief)).await;
    }
}

/// Waits until the hub holds the API server's bytes, and its clients' open watches have brought them all.
async fn until_exact(lab: &Lab, hub: &Hub, watches: &[Watch]) {
    join_all(watches.iter().map(|watch| watch.until_equal_to(&lab.admin))).await;
    join_all([ALL_SERVICES, ALL_SLICES].map(|uri| hub.client.until_same_bytes(&lab.admin, uri))).await;
}

/// Waits until a change reaches the hub with fewer bytes from the API server than the object has.
async fn until_on_deltas(lab: &Lab, hub: &Hub, resources: &[&str]) {
    hub.until_status("/deltas/resources", resources).await;
    until("a change comes as a delta", async || {
        let before = hub.link.bytes();
        replace_endpoint(lab, "wide", 99, "far-99").await;
        hub.client.until_same_bytes(&lab.admin, ALL_SLICES).await;
        (hub.link.bytes() - before < 3000).then_some(())
    })
    .await;
}

/// The status line of the manager's reply to a request for deltas.
async fn ask_for(manager: &Manager, certificate: Option<&Path>, resource: &str) -> String {
    let head = deltas_request(resource);
    ask(&Arc::new(pki::client_tls(certificate)).into(), manager.tunnel_address(), &head).await.unwrap().0
}

/// Waits until the API server and the manager both serve every resource.
async fn until_current(lab: &Lab, manager: &Manager) {
    lab.until_served("widgets").await;
    let node = lab.pki.node("n9");
    for resource in ["/v1/services", "discovery.k8s.io/v1/endpointslices", "example.test/v1/widgets"] {
        until_eq(resource, "101 Switching Protocols", async || ask_for(manager, Some(&node), resource).await).await;
    }
}

/// Stands between n1 and the manager with both their keys, and flips a bit in as many writes as `flips` says.
async fn corrupt(lab: &Lab, address: SocketAddr, manager: SocketAddr, flips: Arc<AtomicUsize>) -> JoinSet<()> {
    let acceptor = TlsAcceptor::from(Arc::new(pki::server_tls(&lab.path("tunnel/tls.crt"))));
    let connector = TlsConnector::from(Arc::new(pki::client_tls(Some(&lab.pki.node("n1")))));
    let (listener, mut task) = (TcpListener::bind(address).await.unwrap(), JoinSet::new());
    task.spawn(async move {
        let mut connections = JoinSet::new();
        while let Ok((near, _)) = listener.accept().await {
            let (acceptor, connector, flips) = (acceptor.clone(), connector.clone(), Arc::clone(&flips));
            connections.spawn(async move {
                let far = connector.connect(manager.ip().into(), TcpStream::connect(manager).await?).await?;
                let ((mut from_hub, mut to_hub), (mut from_manager, mut to_manager)) =
                    (io::split(acceptor.accept(near).await?), io::split(far));
                let down = async {
                    let mut buffer = vec![0; 1 << 16];
                    while let length @ 1.. = from_manager.read(&mut buffer).await? {
                        let is_due = || flips.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok();
                        buffer[length / 2] ^= u8::from(length > 50 && is_due());
                        to_hub.write_all(&buffer[..length]).await?;
                        to_hub.flush().await?;
                    }
                    io::Result::Ok(0)
                };
                tokio::select! { ended = io::copy(&mut from_hub, &mut to_manager) => ended, ended = down => ended }
            });
        }
    });
    task
}

#[tokio::test]
async fn a_hub_holds_the_api_servers_bytes_through_restarts_compaction_damaged_frames_and_a_restore() {
    const ALL: &[&str] = &["services", "endpointslices", "widgets"];
    let mut lab = Lab::start().await;
    lab.define("widgets", "Widget", "WidgetList").await;
    lab.admin.create(SLICES, &wide_slice("wide", far_nodes(100))).await;
    join_all(
        (0..50)
            .map(|index| wide_slice(&format!("s{index}"), far_nodes(100)))
            .map(async |slice| lab.admin.create(SLICES, &slice).await),
    )
    .await;
    let (mut manager, mut hub) =
        (lab.delta_manager("--delta-resources=example.test/v1/widgets"), lab.hub(1).unhurried());
    let (flips, between) = (Arc::<AtomicUsize>::default(), (lab.host(70), 10281).into());
    let _between = corrupt(&lab, between, manager.tunnel_address(), Arc::clone(&flips)).await;
    let link = Link::open((lab.host(71), 10281).into(), between);
    hub.flags
        .extend([format!("--tunnel-addr={}", link.address), "--pool-scope-resources=example.test/v1/widgets".into()]);
    manager.start().await;
    lab.until_setting("manager_deltas").await;
    hub.start().await;
    let inform =
        async |client: &Client| join_all([ALL_SERVICES, ALL_SLICES, WIDGETS].map(|uri| client.inform(uri))).await;
    let watches = inform(&hub.client).await;
    let first_sync = link.bytes();
    assert!(hub.link.bytes() < first_sync / 2, "the API server has sent a list");
    churn(&lab, 0).await;
    until_exact(&lab, &hub, &watches).await;

    let before = link.bytes();
    for index in 0..20 {
        replace_endpoint(&lab, "wide", index, "far-1").await;
    }
    until_exact(&lab, &hub, &watches).await;
    assert!(link.bytes() - before < 20 * 200, "{}", link.bytes() - before);
    assert_has(&hub.run(&["status"]).await.unwrap(), &["deltas from https://", "resource: endpointslices"]);

    flips.store(1, Relaxed);
    replace_endpoint(&lab, "wide", 0, "far-0").await;
    until_exact(&lab, &hub, &watches).await;
    assert_eq!(flips.load(Relaxed), 0);
    until_on_deltas(&lab, &hub, ALL).await;

    manager.kill();
    churn(&lab, 1).await;
    until_exact(&lab, &hub, &watches).await;
    hub.until_status_has("/retrying", "from the manager").await;

    // The new manager's history does not reach back to the hub, and neither does etcd's.
    hub.cut(Cut::Refused).await;
    churn(&lab, 2).await;
    lab.cloud.compact().await;
    manager.start().await;
    until_current(&lab, &manager).await;
    let before = link.bytes() + hub.link.bytes();
    hub.heal().await;
    until_exact(&lab, &hub, &watches).await;
    until_on_deltas(&lab, &hub, ALL).await;
    assert_eq!(manager.metric("poolhub_manager_delta_comparisons_total").await, Some(3));
    assert!(link.bytes() + hub.link.bytes() - before < first_sync / 2);

    // This history outlives the API server's.
    hub.cut(Cut::Refused).await;
    churn(&lab, 3).await;
    lab.cloud.back_up().await;
    until_current(&lab, &manager).await;
    churn(&lab, 4).await;
    hub.heal().await;
    until_exact(&lab, &hub, &watches).await;
    until_on_deltas(&lab, &hub, ALL).await;
    assert_eq!(manager.metric("poolhub_manager_delta_comparisons_total").await, Some(3));

    lab.cloud.restore().await;
    until_current(&lab, &manager).await;
    join_all(watches.iter().map(Watch::ended)).await;
    until_exact(&lab, &hub, &[]).await;
    let watches = inform(&hub.client).await;
    until_on_deltas(&lab, &hub, ALL).await;
    churn(&lab, 5).await;
    until_exact(&lab, &hub, &watches).await;

    // The hub cannot tell this restore by the version, which has passed its own by the time that it is back.
    lab.cloud.back_up().await;
    until_current(&lab, &manager).await;
    replace_endpoint(&lab, "wide", 50, "far-0").await;
    until_exact(&lab, &hub, &watches).await;
    let lost = version(&lab.admin.get(ALL_SLICES).await.ok());
    hub.cut(Cut::Refused).await;
    lab.cloud.restore().await;
    until_current(&lab, &manager).await;
    while version(&lab.admin.label(&at(SLICES, "s0"), "noise", &noise(9)).await) < lost + 20 {}
    hub.heal().await;
    until_exact(&lab, &hub, &[]).await;
}

#[tokio::test]
async fn a_manager_serves_only_what_the_api_server_would_and_one_that_is_behind_or_silent_is_passed_over() {
    let lab = Lab::stock(None).await;
    lab.admin.create(SLICES, &wide_slice("wide", far_nodes(100))).await;
    let (mut manager, mut to_the_cloud) = (lab.delta_manager(""), lab.link(140));
    manager.kubeconfig = lab.pki.kubeconfig("manager", &to_the_cloud.url(), Some(&lab.path("admin.pem")));
    manager.start().await;
    let (node, user) = (lab.pki.node("n1"), lab.pki.user("alice", "alice", "system:masters"));
    for (certificate, resource, answer) in [
        (Some(&node), "/v1/services", "101"),
        (Some(&node), "discovery.k8s.io/v1/endpointslices", "403 the node \"n1\" may not list endpointslices"),
        (Some(&node), "/v1/secrets", "404"),
        (Some(&user), "/v1/services", "403"),
        (None, "/v1/services", "403"),
    ] {
        assert_has(&ask_for(&manager, certificate.map(AsRef::as_ref), resource).await, &[answer]);
    }

    lab.apply_rbac().await;
    lab.until_setting("manager_deltas").await;
    let mut hubs = [1, 2].map(|index| lab.hub(index));
    let [silent, _behind] = hubs.each_mut().map(|hub| manager.link_from(hub));
    let mut watches = Vec::new();
    for hub in &mut hubs {
        hub.start().await;
        watches.push(hub.client.inform(ALL_SLICES).await);
        until_on_deltas(&lab, hub, &["endpointslices"]).await;
    }
    silent.set_paused(true);
    to_the_cloud.cut(Cut::BlackHole).await;
    replace_endpoint(&lab, "wide", 0, "far-0").await;
    join_all(watches.iter().map(|watch| watch.until_equal_to(&lab.admin))).await;
    hubs[1].until_status_has("/retrying", "the manager is behind the API server").await;
}

#[tokio::test]
async fn a_backlog_of_more_deltas_than_a_watcher_may_fall_behind_ends_no_watch() {
    let lab = Lab::start().await;
    lab.admin.create(SLICES, &wide_slice("wide", far_nodes(100))).await;
    let mut large = slice("large", "10.0.0.1");
    large["metadata"]["annotations"] = json!({"noise": noise(200_000)});
    lab.admin.create(SLICES, &large).await;
    let (mut manager, mut hub) = (lab.delta_manager(""), lab.hub(1).unhurried());
    let link = manager.link_from(&mut hub);
    manager.start().await;
    lab.until_setting("manager_deltas").await;
    hub.start().await;
    // It is sent nothing of the backlog, so the test's own pace cannot make it fall behind.
    let watch = hub.client.inform(&with(ALL_SLICES, "fieldSelector=metadata.name%3Dlast")).await;
    until_on_deltas(&lab, &hub, &["endpointslices"]).await;

    link.set_paused(true);
    for round in 0..100 {
        lab.admin.label(&at(SLICES, "large"), "round", &round.to_string()).await;
    }
    lab.admin.create(SLICES, &slice("last", "10.0.0.2")).await;
    link.set_paused(false);
    watch.until_equal_to(&lab.admin).await;
}

/// The addresses that a client has of the slice `wide`, by a list such as informers make.
async fn addresses(client: &Client) -> Vec<Value> {
    let list = client.get(&with(ALL_SLICES, "resourceVersion=0&fieldSelector=metadata.name%3Dwide")).await.ok();
    list["items"][0]["endpoints"].as_array().into_iter().flatten().map(|one| one["addresses"][0].clone()).collect()
}

/// A manager that filters, and the Service `wide`, which has pool topology and 100 endpoints at other sites.
async fn filtering_manager(lab: &Lab, flags: &str) -> Manager {
    let mut near = service("wide");
    near["metadata"]["annotations"] = json!({TOPOLOGY: "openyurt.io/nodepool"});
    lab.admin.create(SERVICES, &near).await;
    lab.admin.create(SLICES, &wide_slice("wide", far_nodes(100))).await;
    let mut manager = lab.delta_manager(&format!("--filter-topology {flags}"));
    manager.start().await;
    lab.until_setting("manager_filters_topology").await;
    manager
}

#[tokio::test]
async fn a_pool_pays_nothing_for_other_sites_endpoints_until_a_client_is_due_them() {
    let lab = Lab::start().await;
    let mut manager = filtering_manager(&lab, "").await;
    let [leader, follower, _] = lab.pool(1).await;
    let mut hubs = [leader, follower].map(Hub::unhurried);
    let links = hubs.each_mut().map(|hub| manager.link_from(hub));
    for hub in &mut hubs {
        hub.start().await;
        hub.until_status("/coordinator/ready", true).await;
    }
    hubs[1].until_status("/poolScopedSource", "coordinator").await;
    let proxies = hubs.each_ref().map(|hub| hub.client.header("user-agent", "kube-proxy/v1.34.3"));
    let until_all_have = async |address: &Value| {
        for proxy in &proxies {
            until_eq("kube-proxy has the endpoint", true, async || addresses(proxy).await.contains(address)).await;
        }
    };
    let watch = proxies[0].inform(ALL_SLICES).await;

    let wan = || links.iter().chain(hubs.iter().map(|hub| &hub.link)).map(Link::bytes).sum::<u64>();
    until("fifty changes elsewhere cost less than one here", async || {
        until_all_have(&replace_endpoint(&lab, "wide", 0, "n2").await).await;
        let before = wan();
        for index in 10..60 {
            replace_endpoint(&lab, "wide", index, "far-1").await;
        }
        lab.admin.create(SLICES, &json!({"metadata": {"generateName": "later-"}, "addressType": "IPv4"})).await;
        let count = async |client: &Client, query| client.get(&with(ALL_SLICES, query)).await.names().len();
        until_eq("a later change has come", count(&lab.admin, "").await, async || {
            count(&proxies[1], "resourceVersion=0").await
        })
        .await;
        (wan() - before < 1500).then_some(())
    })
    .await;
    assert_eq!(addresses(&proxies[1]).await.len(), 1);
    for hub in &hubs {
        assert_eq!(addresses(&hub.client).await, addresses(&lab.admin).await, "{}", hub.name);
    }

    // A node joins the pool. The change of its endpoint had been left out.
    let joined = replace_endpoint(&lab, "wide", 1, "n4").await;
    until_all_have(&replace_endpoint(&lab, "wide", 2, "n1").await).await;
    let moved = replace_endpoint(&lab, "wide", 1, "n4").await;
    lab.admin.create("/api/v1/nodes", &node("n4")).await;
    until_all_have(&moved).await;
    assert!(!addresses(&proxies[1]).await.contains(&joined));

    // The Service gives its topology up, and only the API server can say what was left out.
    let far = replace_endpoint(&lab, "wide", 70, "far-1").await;
    lab.admin.create(SLICES, &slice("last", "10.0.0.1")).await;
    until_eq("a later change has come", true, async || watch.story().contains(&"ADDED last".into())).await;
    manager.kill();
    lab.admin.patch(&at(SERVICES, "wide"), &json!({"metadata": {"annotations": null}})).await.ok();
    until_all_have(&far).await;
    watch.until_equal_to(&lab.admin).await;

    let [_, follower] = &mut hubs;
    follower.cut(Cut::Refused).await;
    follower.restart().await;
    assert_eq!(proxies[1].get(ALL_SLICES).await.names(), lab.admin.get(ALL_SLICES).await.names());
}

#[tokio::test]
#[ignore = "it needs POOLHUB_LAB_EARLIER"]
async fn a_released_pool_member_never_gets_filtered_slices_whoever_leads() {
    let lab = Lab::start().await;
    let _manager = filtering_manager(&lab, "").await;
    let mut hubs = lab.pool(1).await;
    hubs[0].binary = process::earlier_poolhub();
    for hub in &mut hubs {
        hub.start().await;
    }
    until_settled(&hubs.each_ref()).await;
    for leader in [1, 0, 2] {
        let others = [(leader + 1) % 3, (leader + 2) % 3];
        for other in others {
            hubs[other].cut(Cut::Refused).await;
        }
        hubs[leader].until_status("/role", "Leader").await;
        for other in others {
            hubs[other].heal().await;
        }
        assert_eq!(until_settled(&hubs.each_ref()).await, leader);
        let near = replace_endpoint(&lab, "wide", 0, "n2").await;
        replace_endpoint(&lab, "wide", 1, "far-1").await;
        for (index, hub) in hubs.iter().enumerate() {
            let proxy = hub.client.header("user-agent", "kube-proxy/v1.34.3");
            until_eq("kube-proxy has the pool's endpoint", [near.clone()], async || addresses(&proxy).await).await;
            if index != leader {
                hub.until_status("/poolScopedSource", "coordinator").await;
            }
        }
        hubs[0].client.until_same_bytes(&lab.admin, ALL_SLICES).await;
    }
}

#[tokio::test]
#[ignore = "it takes 16 minutes"]
async fn a_quiet_pool_keeps_its_streams_and_loses_one_whose_right_is_taken_away() {
    const QUIET: Duration = Duration::from_secs(900);
    let lab = Lab::start().await;
    let right = lab.grant("system:nodes", "list,watch", "namespaces").await;
    let manager = filtering_manager(&lab, "--delta-resources=/v1/namespaces").await;
    let (mut hubs, mut lone) = (lab.auto_pool(&[]).await, lab.hub(4));
    let links = hubs.each_mut().map(|hub| manager.link_from(hub));
    for hub in &mut hubs {
        hub.start().await;
    }
    let leader = until_settled(&hubs.each_ref()).await;
    lone.flags.push("--pool-scope-resources=/v1/namespaces".into());
    lone.start().await;
    let namespaces = lone.client.inform("/api/v1/namespaces").await;
    lone.until_status_has("/deltas/resources", "namespaces").await;
    lab.kubectl(&["delete", "clusterrolebinding", &right]).await;
    let proxy = hubs[(leader + 1) % 3].client.header("user-agent", "kube-proxy/v1.34.3");
    let watch = proxy.inform(ALL_SLICES).await;
    tokio::time::sleep(QUIET / 15).await;

    let (before, logs) = (links.each_ref().map(Link::bytes), hubs.each_ref().map(Hub::log));
    tokio::time::sleep(QUIET).await;
    let used: u64 = links.iter().zip(before).map(|(link, before)| link.bytes() - before).sum();
    announce(&format!(
        "figure: a quiet pool's deltas: {} kB of TCP payload a day",
        used * 86_400 / QUIET.as_secs() / 1000
    ));
    assert!(used < 5000, "{used} bytes: a stream has been opened again");
    assert_eq!(hubs.each_ref().map(Hub::log), logs);
    assert!(!namespaces.is_open());
    assert_eq!(lone.client.get("/api/v1/namespaces?resourceVersion=0").await.code, 403);
    replace_endpoint(&lab, "wide", 0, "n1").await;
    watch.until_story(&["MODIFIED wide"]).await;
    announce(&hubs[leader].run(&["status"]).await.unwrap());
}
