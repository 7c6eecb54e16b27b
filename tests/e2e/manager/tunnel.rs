//! Who may open a stream, and where it leads. kubelet's port is a stand-in that says which node it is.

use std::net::IpAddr;

use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
    task::JoinSet,
};

use lab::{
    Lab, POOL, assert_has,
    link::{Cut, Link},
    manager::{TUNNEL_REQUEST, ask, connect},
    objects::*,
    pki::{self, Pki},
    until_eq,
};

/// Sends its name, and then echoes.
async fn listen(ip: IpAddr, port: u16, name: String, tasks: &mut JoinSet<()>) {
    let listener = TcpListener::bind((ip, port)).await.unwrap();
    tasks.spawn(async move {
        let mut connections = JoinSet::new();
        while let Ok((mut stream, _)) = listener.accept().await {
            let name = name.clone();
            connections.spawn(async move {
                stream.write_all(name.as_bytes()).await?;
                let (mut from, mut to) = stream.split();
                tokio::io::copy(&mut from, &mut to).await
            });
        }
    });
}

#[tokio::test]
async fn a_stream_reaches_only_the_named_nodes_kubelet_by_either_replica_and_through_a_peer() {
    let mut lab = Lab::start().await;
    let address = lab.manager(1).tunnel_address();
    let mut flags = lab.tunnel_flags(address).to_vec();
    flags.push(format!("--tunnel-replicas={address},{}", lab.manager(2).tunnel_address()));
    lab.use_tunnel(address).await;
    let mut managers = [1, 2].map(|index| lab.manager(index).listening(&flags));
    let (mut tasks, [first, second, _]) = (JoinSet::new(), lab.auto_pool(&[]).await);
    let (mut hubs, mut links, mut watches) = ([first, second], Vec::new(), Vec::new());
    // Each hub reaches one replica, over a link of its own.
    for (hub, manager) in hubs.iter_mut().zip(&mut managers) {
        links.push(Link::open((hub.link.address.ip(), 10281).into(), manager.tunnel_address()));
        hub.flags.push(format!("--tunnel-addr={}", links.last().unwrap().address));
        listen(hub.ip, 10250, hub.name.clone(), &mut tasks).await;
        listen(hub.ip, 2222, "ssh".into(), &mut tasks).await;
        manager.start().await;
        hub.start().await;
        watches.push(hub.client.inform(&format!("/api/v1/nodes?fieldSelector=metadata.name%3D{}", hub.name)).await);
        manager.until_metric("poolhub_manager_tunnels", 1).await;
    }
    lab.until_site(POOL, "/nodes/1/version", env!("CARGO_PKG_VERSION")).await;
    listen(lab.host(13), 10250, "n3".into(), &mut tasks).await;
    let server = lab.api_server_certificate();
    let answer = async |target: &str| {
        let (status, mut stream) = connect(address, Some(&server), target).await;
        if status != "200 OK" {
            return status;
        }
        let (sent, mut received) = (noise(300_000), String::new());
        let (mut from, mut to) = tokio::io::split(&mut stream);
        let send = async { to.write_all(sent.as_bytes()).await.and(to.shutdown().await) };
        tokio::try_join!(send, from.read_to_string(&mut received)).unwrap();
        received.strip_suffix(&sent).expect("the stream has lost bytes").to_owned()
    };
    // n2's tunnel is at the other replica. n3 has no hub, and the last is no node, as a webhook is not.
    for (target, name) in
        [("n1:10250", "n1"), ("n2:10250", "n2"), ("n3:10250", "n3"), (&format!("{}:2222", hubs[0].ip), "ssh")]
    {
        assert_eq!(answer(target).await, name);
    }
    assert!(links.iter().all(|link| link.bytes() > 600_000));
    assert_has(&hubs[0].run(&["status"]).await.unwrap(), &["tunnel to https://", ": open", "  tunnel"]);

    // Neither the manager nor the hub lets a stream go to another port, whoever asks.
    assert_eq!(answer("n1:2222").await, "403 the tunnel of n1 leads only to port 10250");
    let replica = lab.path("tunnel/own.pem");
    assert_eq!(connect(address, Some(&replica), "n1:2222").await.0, "403 the hub's tunnel leads only to n1:10250");
    for certificate in [Some(lab.path("n2.pem")), Some(lab.path("admin.pem")), None] {
        assert_has(&connect(address, certificate.as_deref(), "n1:10250").await.0, &["403 "]);
    }
    assert_eq!(managers[0].health.header("x-large", &noise(20_000)).get("/healthz").await.code, 431);
    let as_a_hub = async |certificate| {
        let tls = std::sync::Arc::new(pki::client_tls(Some(certificate))).into();
        ask(&tls, address, TUNNEL_REQUEST).await.map(|(status, _)| status).ok()
    };
    std::fs::create_dir(lab.path("forger")).unwrap();
    let [stranger, forged] = [lab.pki.node("stranger"), Pki::new(&lab.path("forger")).node("n1")];
    assert_eq!(as_a_hub(&stranger).await.unwrap(), r#"403 the cluster has no Node named "stranger""#);
    assert_eq!(as_a_hub(&server).await.unwrap(), "403 a tunnel needs a node's client certificate");
    assert_eq!(as_a_hub(&forged).await, None);

    // A hub has a limit on its streams, and one that is not read holds up no other.
    let mut open = Vec::new();
    hubs[0].until_status("/tunnel/streams", 0).await;
    for _ in 0..64 {
        open.push(connect(address, Some(&server), "n1:10250").await);
    }
    assert_eq!(answer("n1:10250").await, "503 n1 has 64 streams already");
    open.truncate(1);
    let (_, mut unread) = open.remove(0);
    tasks.spawn(async move { while unread.write_all(&[0; 1 << 16]).await.is_ok() {} });
    until_eq("there is room again", "n1", async || answer("n1:10250").await).await;

    links[1].cut(Cut::BlackHole).await;
    hubs[1].link.cut(Cut::Refused).await;
    hubs[1].until_status("/cloud/via", "peer").await;
    assert_eq!(answer("n2:10250").await, "n2");
    managers[0].kill();
    hubs[0].until_status_has("/retrying", "keep a tunnel to the manager").await;
    managers[0].start().await;
    managers[0].until_metric("poolhub_manager_tunnels", 2).await;
    assert_eq!([answer("n1:10250").await, answer("n2:10250").await], ["n1", "n2"]);

    // What the real API server tells its client when a tunnel is gone.
    hubs[1].kill();
    managers[1].kill();
    let unheard = json!({"type": "Ready", "status": "Unknown", "lastTransitionTime": "2020-01-01T00:00:00Z"});
    let status = json!({"addresses": [{"type": "Hostname", "address": "n2"}], "conditions": [unheard]});
    lab.admin.patch("/api/v1/nodes/n2/status", &json!({"status": status})).await.ok();
    lab.admin.create(PODS, &pod("far", "n2")).await;
    assert_has(
        &lab.admin.get(&at(PODS, "far/log")).await.text(),
        &["the tunnel of n2 is not open", "One replica could not be asked"],
    );

    // A new CA and certificate reach the hubs with no restart.
    lab.tunnel_flags(address);
    let authority = pem::parse(std::fs::read(lab.path("tunnel/ca.crt")).unwrap()).unwrap();
    until_eq("the new CA is published", true, async || {
        let settings = lab.admin.get("/api/v1/namespaces/kube-system/configmaps/yurt-hub-cfg").await.ok();
        pem::parse(settings["data"]["manager_tunnel_ca"].as_str().unwrap()).unwrap() == authority
    })
    .await;
    links[0].cut(Cut::Refused).await;
    links[0].heal();
    until_eq("the tunnel is open again", "n1", async || answer("n1:10250").await).await;

    managers[0].terminate();
    until_eq("it is stopping", true, async || managers[0].log().contains("draining")).await;
    assert_eq!(answer("n1:10250").await, "n1");
}
