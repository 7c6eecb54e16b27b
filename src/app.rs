//! Wires the parts together, runs them, and drains.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use parking_lot::Mutex;
use sd_notify::NotifyState;
use tokio::{
    net::{TcpListener, TcpSocket},
    signal::unix::{SignalKind, signal},
    time::timeout,
};
use tracing::{Level, info, warn};
use tracing_subscriber::{filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

use crate::{
    admin::Admin,
    cache::Cache,
    cli::Config,
    identity::PoolTrust,
    listener,
    pool::{Coordinator, Wiring},
    proxy::Proxy,
    store::{Store, Table},
    tasks::Tasks,
    upstream::{Link, LinkConfig},
};

/// How long requests under way, and the release of the Lease, may take at a stop.
const DRAIN_LIMIT: Duration = Duration::from_secs(5);
const FIRST_VERDICT: &str = "the first verdict on the cloud";

pub fn run(config: Config) -> Result<(), Vec<String>> {
    let level = if config.verbose { Level::DEBUG } else { Level::INFO };
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).with_target(false);
    tracing_subscriber::registry().with(lines).with(Targets::new().with_target("poolhub", level)).init();
    info!(node = config.proxy.node, version = env!("CARGO_PKG_VERSION"), "starting");
    config.notices.iter().for_each(|notice| warn!("{notice}"));

    let store = Store::open(&config.store_directory, &config.key_file)
        .map_err(|error| vec![format!("--disk-cache-path or --root-dir: {error}")])?;
    // One thread is enough for a node's traffic, and the least memory.
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(|error| vec![error.to_string()])?;
    let outcome = runtime.block_on(serve(config, &store));
    // A name lookup may hang for as long as the link is down.
    runtime.shutdown_background();
    store.close();
    outcome.inspect(|()| info!("stopped"))
}

async fn serve(config: Config, store: &Store) -> Result<(), Vec<String>> {
    let failed = |error: &dyn std::fmt::Display| vec![error.to_string()];
    let listen_for = |kind| signal(kind).map_err(|error| failed(&error));
    let (mut terminate, mut interrupt) = (listen_for(SignalKind::terminate())?, listen_for(SignalKind::interrupt())?);
    let [proxy_port, admin_port, coordinator_port] = bind_all(&config)?;

    // In the order in which they stop.
    let (clients, election, coordinator_server, core) =
        (Tasks::default(), Tasks::default(), Tasks::default(), Tasks::default());
    let round_trips = Arc::new(Table::load(store, "round-trip"));
    let link = LinkConfig {
        name: "the API server",
        addresses: config.servers,
        balancing: config.balancing,
        tls: config.credential.clone(),
        timing: config.timing,
    };
    let cloud = Link::start(link, &round_trips, &core);
    let (node, pool) = (config.proxy.node.clone(), config.pool.name.clone());
    let cache = Cache::load(&node, config.cache, &cloud, store, &core);
    let coordinator = if config.pool.coordinators.is_empty() && coordinator_port.is_none() {
        Coordinator::null()
    } else {
        let trust = PoolTrust::new(config.credential, cloud.watch()).map_err(|error| failed(&error))?;
        let (cloud, cache) = (Arc::clone(&cloud), Arc::clone(&cache));
        let wiring = Wiring {
            cloud,
            cache,
            trust,
            round_trips,
            election_tasks: election.clone(),
            server_tasks: coordinator_server.clone(),
            tasks: core.clone(),
        };
        Coordinator::start(config.pool, coordinator_port, wiring).map_err(|error| failed(&error))?
    };
    cache.start();
    let proxy = Proxy::new(config.proxy, &cloud, &cache, store, &clients);
    proxy_port.into_iter().for_each(|port| listener::serve(port, None, Arc::clone(&proxy), &clients));
    let pending = Mutex::new([FIRST_VERDICT].into());
    let admin = Arc::new(Admin {
        node,
        pool,
        cloud,
        cache,
        proxy,
        store: store.clone(),
        coordinator: coordinator.status(),
        pending,
    });
    admin_port.into_iter().for_each(|port| listener::serve(port, None, Arc::clone(&admin), &core));

    // kubelet may start now: its requests wait for the verdict, which comes within the timeout.
    notify(NotifyState::Ready);
    let starting = Arc::clone(&admin);
    core.spawn(async move {
        starting.cloud.judged_up().await;
        starting.pending.lock().remove(FIRST_VERDICT);
    });

    let mut stop_signal = async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
    stop_signal().await;
    info!("draining");
    notify(NotifyState::Stopping);
    admin.pending.lock().insert("the hub is stopping");
    store.hurry();
    let drain = async {
        tokio::join!(clients.stop(), election.stop());
        coordinator_server.stop().await;
    };
    tokio::select! {
        drained = timeout(DRAIN_LIMIT, drain) => drained.unwrap_or_else(|_| warn!("requests were still under way after {DRAIN_LIMIT:?}")),
        () = stop_signal() => {}
    }
    core.stopping().cancel();
    Ok(())
}

fn notify(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        warn!(%error, "cannot notify systemd");
    }
}

fn bind_all(config: &Config) -> Result<[Option<TcpListener>; 3], Vec<String>> {
    let mut problems = Vec::new();
    let ports = [
        ("--bind-proxy-address, --proxy-port", config.proxy_address),
        ("--bind-address, --serve-port", Some(config.admin_address)),
        ("--node-ip, --coordinator-port", config.coordinator_address),
    ];
    let bound = ports.map(|(flags, address)| {
        let address = address?;
        bind(address).map_err(|error| problems.push(format!("{flags}: cannot listen on {address}: {error}"))).ok()
    });
    if problems.is_empty() { Ok(bound) } else { Err(problems) }
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    if let Err(error) = socket.bind(address) {
        if error.kind() != io::ErrorKind::AddrNotAvailable {
            return Err(error);
        }
        // The hub starts before the network, so the node's address may not be there yet.
        warn!(%address, "this node has no such address; listening for when it does");
        rustix::net::sockopt::set_ip_freebind(&socket, true)?;
        socket.bind(address)?;
    }
    socket.listen(1024)
}
