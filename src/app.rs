//! Wires the parts together, runs them, and drains.

mod doctor;
mod reload;
mod systemd;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use sd_notify::NotifyState;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    time::timeout,
};
use tracing::{info, warn};

use crate::{
    admin::{self, Bill, Hub, Manifests},
    cache::Cache,
    config::Config,
    enrol::Enrolment,
    filter::Filters,
    fleet::{Deltas, Reporter, Tunnel},
    identity::PoolTrust,
    listener,
    node::{AutonomyCondition, EventRecorder, KubeletHeartbeat, KubeletTokens, LiveSettings, ManagerSettings},
    offline::Offline,
    pods::Pods,
    pool::{self, Coordinator},
    proxy::{self, Proxy},
    store::{self, Store, Table},
    sys::{
        heap, logs,
        problems::Problems,
        tasks::{self, Tasks},
    },
    upstream::{Direct, Link, LinkConfig},
};

use systemd::notify;

/// How long requests under way, and the release of the Lease, may take at a stop.
const DRAIN_LIMIT: Duration = Duration::from_secs(5);
/// How long systemd may hold kubelet back for the pods' listener, so that their first start can use it.
const POD_LISTENER_LEAD: Duration = Duration::from_millis(250);
const ADMIN_DRAIN_LIMIT: Duration = Duration::from_secs(1);
const FIRST_HEALTH_CHECK: &str = "the first verdict on the cloud";

/// Runs a hub until it is told to stop, or one of its tasks fails.
pub fn run(config: Config) -> Result<(), Problems> {
    heap::configure();
    logs::start(config.logs);
    listener::inherit();
    info!(node = config.proxy.node, version = env!("CARGO_PKG_VERSION"), "starting");
    config.notices.iter().for_each(|notice| warn!("{notice}"));

    listener::raise_descriptor_limit();
    // For the files that sled makes.
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o077));
    let store = config
        .store
        .clone()
        .map_or_else(|| Ok(Store::forgetful()), Store::open)
        .map_err(|error| Problems::one(format!("--disk-cache-path or --root-dir: {error}")))?;
    let key_file = config.texts.get("store-key-file").map_or("", String::as_str).as_ref();
    config.store.iter().for_each(|store| store::remove_stray_key_copy(&store.key, &config.root, key_file));
    // One thread is enough for a node's traffic, and the least memory.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(serve(config, &store));
    // A name lookup may hang for as long as the link is down.
    runtime.shutdown_background();
    store.close();
    outcome.inspect(|()| info!("stopped"))
}

async fn serve(config: Config, store: &Store) -> Result<(), Problems> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (mut hang_up, mut dump) = (signal(SignalKind::hangup())?, signal(SignalKind::user_defined1())?);
    let [proxy_port, admin_port, coordinator_port] = bind_all(&config)?;

    // In the order in which they stop.
    let [clients, election, coordinator_server, management, core] = std::array::from_fn(|_| Tasks::default());
    listener::turn_away_others(&config.node_listeners(), &core);
    let round_trips = Arc::new(Table::load(store, "round-trip"));
    let credential = config.credential;
    let link = LinkConfig {
        name: "the API server",
        sets_clock: true,
        addresses: config.servers.clone(),
        balancing: config.balancing,
        tls: credential.clone(),
        dialer: Arc::new(Direct),
        timing: config.timing,
    };
    let cloud = Link::start(link.clone(), &round_trips, &core);
    let (node, is_a_member) = (config.proxy.node.clone(), config.pool.joins());
    let enrolment = Arc::new(Enrolment {
        node: node.clone(),
        mode: config.token_mode,
        servers: config.servers,
        timing: config.timing,
        round_trips: Arc::clone(&round_trips),
        credential: Arc::clone(&credential),
        cloud: Arc::clone(&cloud),
        progress: Default::default(),
    });
    core.spawn(Arc::clone(&enrolment).run());
    core.spawn(Arc::clone(&credential).follow_files());
    core.spawn(Arc::clone(&credential).follow_plugin(cloud.watch()));
    let sharing = config.cache.sharing.clone();
    let is_cloud_mode = config.cache.only_shared;
    let cache = Cache::load(&node, config.cache, &cloud, store, &core);
    let live_settings = LiveSettings::start(sharing, config.pool.site_leases.clone(), &cache, store, &core);
    let offline = Offline::start(&cache, store, &core);
    let kubelet = Arc::new(KubeletHeartbeat::new(&cache));
    let events = Arc::new(EventRecorder::new(&node, &cloud, &offline.spool, &offline.recent_events));
    let kubelet_tokens = Arc::<KubeletTokens>::default();
    let filters = Filters::start(config.filters, &cache, &live_settings, &offline.readmission, store, &core);
    let takes_deltas = config.tunnel.takes_deltas;
    let manager = ManagerSettings::follow(config.tunnel, live_settings.watch(), &core);
    let deltas = takes_deltas.then(|| Deltas::new(&manager, &credential, &cloud));
    deltas.iter().for_each(|deltas| cache.manager.set_dialer(deltas.clone()));
    let wiring = pool::Wiring {
        cloud: Arc::clone(&cloud),
        cloud_config: link,
        store: store.clone(),
        cache: Arc::clone(&cache),
        offline: offline.clone(),
        kubelet_tokens: Arc::clone(&kubelet_tokens),
        site_leases: live_settings.watch_site_leases(),
        manager: manager.clone(),
        events: Arc::clone(&events),
        kubelet: Arc::clone(&kubelet),
        filters: Arc::clone(&filters),
        trust: PoolTrust::new(Arc::clone(&credential), cloud.watch()),
        round_trips,
        election_tasks: election.clone(),
        server_tasks: coordinator_server.clone(),
        tasks: core.clone(),
    };
    let coordinator = Coordinator::start(config.pool, coordinator_port, wiring)?;
    cache.start();
    if !is_cloud_mode {
        AutonomyCondition::start(&cache, store, &events, &core);
    }
    let tunnel = Tunnel::start(&manager, &credential, &cache, &coordinator, &clients);
    let reporter =
        Reporter { settings: manager.clone(), cache: Arc::clone(&cache), coordinator: Arc::clone(&coordinator) };
    // A coordinator that runs alone speaks for no node.
    if config.proxy_address.is_some() {
        clients.spawn(reporter.run());
    }
    let local_callers = Arc::new(config.local_callers);
    let wiring = proxy::Wiring {
        cloud: Arc::clone(&cloud),
        cache: Arc::clone(&cache),
        offline: offline.clone(),
        live_settings: Arc::clone(&live_settings),
        kubelet: Arc::clone(&kubelet),
        filters: Arc::clone(&filters),
        kubelet_tokens,
        site_leases: Arc::clone(&coordinator.site_leases),
        local_callers: Arc::clone(&local_callers),
    };
    let proxy = Proxy::new(config.proxy, wiring, store, &clients);
    proxy_port.into_iter().for_each(|port| listener::serve(port, None, Arc::clone(&proxy), &clients));
    let pods = config.pods.map(|config| Pods::start(config, &cloud, &credential, &filters, &proxy, &clients));
    let pending = Mutex::new([FIRST_HEALTH_CHECK].into());
    let admin = Arc::new(Hub {
        node,
        cloud,
        cache,
        offline,
        live_settings,
        kubelet,
        proxy,
        filters,
        pods,
        enrolment,
        local_callers,
        store: store.clone(),
        store_config: config.store,
        coordinator,
        tunnel,
        deltas,
        bill: Bill::load(store),
        manifests: Manifests { directory: config.static_pods, backups: config.root.join("replaced-manifests") },
        started: Instant::now(),
        reloaded: Mutex::default(),
        pending,
    });
    admin_port.into_iter().for_each(|port| listener::serve(port, None, Arc::clone(&admin), &management));
    if let Some(pods) = &admin.pods {
        let _ = timeout(POD_LISTENER_LEAD, pods.tried()).await;
    }

    // kubelet may start now: its requests wait for the first health check, which ends within the timeout.
    notify(NotifyState::Ready);
    clients.spawn(systemd::keep_status(Arc::clone(&admin)));
    clients.spawn(systemd::feed_watchdog(Arc::clone(&admin), config.proxy_address.unwrap_or(config.admin_address)));
    if config.proxy_address.is_some() && !is_cloud_mode {
        let arguments = doctor::arguments(config.admin_address, &config.texts);
        clients.spawn(doctor::keep_verdict_while_read(Arc::clone(&admin), arguments, is_a_member, manager));
    }
    core.spawn(admin::keep_bill(Arc::clone(&admin)));
    let starting = Arc::clone(&admin);
    core.spawn(async move {
        starting.cloud.judged_up().await;
        starting.pending.lock().remove(FIRST_HEALTH_CHECK);
    });

    let mut stop_signal = async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
    let outcome = loop {
        tokio::select! {
            () = stop_signal() => break Ok(()),
            // Without that task the hub might serve stale data as current. A new process has them all.
            () = tasks::panicked() => break Err(Problems::one("a background task has panicked")),
            _ = hang_up.recv() => reload::reload(&admin, &config.texts).await,
            _ = dump.recv() => info!(status = %serde_json::json!(admin::status(&admin))),
        }
    };
    info!("draining");
    notify(NotifyState::Stopping);
    notify(NotifyState::Status("Stopping"));
    admin.pending.lock().insert("the hub is stopping");
    admin.cache.stop();
    store.hurry();
    let drain = async {
        tokio::join!(clients.stop(), election.stop());
        coordinator_server.stop().await;
    };
    tokio::select! {
        drained = timeout(DRAIN_LIMIT, drain) => drained.unwrap_or_else(|_| warn!("requests were still under way after {DRAIN_LIMIT:?}")),
        () = stop_signal() => {}
    }
    admin::update_bill(&admin);
    let _ = timeout(ADMIN_DRAIN_LIMIT, management.stop()).await;
    core.stopping().cancel();
    outcome
}

fn bind_all(config: &Config) -> Result<[Option<TcpListener>; 3], Problems> {
    let mut problems = Vec::new();
    let ports = [
        ("--bind-proxy-address, --proxy-port", config.proxy_address),
        ("--bind-address, --serve-port", Some(config.admin_address)),
        ("--node-ip, --coordinator-port", config.coordinator_address),
    ];
    let bound = ports.map(|(flags, address)| {
        let address = address?;
        listener::bind(address)
            .map_err(|error| problems.push(format!("{flags}: cannot listen on {address}: {error}")))
            .ok()
    });
    if problems.is_empty() { Ok(bound) } else { Err(Problems(problems)) }
}
