//! The hubs of one site: their election, the leader's mirror, each hub's upload, and the coordinator.

mod client;
mod election;
mod elector;
mod members;
mod mirror;
mod readiness;
mod server;
mod upload;

use std::{sync::Arc, time::Duration};

use tokio::{net::TcpListener, sync::watch, time::timeout};

use crate::{
    cache::Cache,
    filter::Filters,
    identity::PoolTrust,
    listener,
    store::Table,
    tasks::Tasks,
    upstream::{Address, Balancing, Link, LinkConfig, Timing},
};
use client::Client;
pub use elector::{ElectionTiming, Role};
pub use members::Roster;
use members::{Members, Membership};

/// The Lease by which the leader says that the coordinator's data is current.
const SYNC_LEASE: LeaseName<&str> = LeaseName { namespace: "kube-system", name: "leader-informer-sync" };
const SYNC_RENEWAL: Duration = Duration::from_secs(10);
const SYNC_STALE_AFTER: Duration = Duration::from_secs(30);
/// On that Lease: the resources that the leader mirrors, separated by commas.
const SYNC_RESOURCES: &str = "poolhub.io/resources";

#[derive(Debug, Clone)]
pub struct LeaseName<S = String> {
    pub namespace: S,
    pub name: S,
}

#[derive(Clone)]
pub struct PoolConfig {
    pub node: String,
    pub name: String,
    /// Empty to ask the cloud.
    pub members: Vec<String>,
    pub rosters: Vec<Roster>,
    /// The coordinators to join, in order of preference. Empty to join none.
    pub coordinators: Vec<Address>,
    pub lease: LeaseName,
    pub election: ElectionTiming,
    /// Whether this hub may lead.
    pub campaigns: bool,
    pub timing: Timing,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct PoolStatus {
    pub role: Role,
    pub leader: Option<String>,
    pub ready: bool,
    pub members: Vec<String>,
    pub membership: Membership,
}

impl PoolStatus {
    pub fn is_healthy(&self) -> bool {
        matches!(self.role, Role::Leader | Role::Follower)
    }
}

/// The hub's view of its pool. Every change goes out on the status channel.
#[derive(Clone)]
pub struct Coordinator {
    status: watch::Sender<PoolStatus>,
}

/// What the pool needs from the rest of the hub.
pub struct Wiring {
    pub cloud: Arc<Link>,
    pub cache: Arc<Cache>,
    pub filters: Arc<Filters>,
    pub trust: PoolTrust,
    pub round_trips: Arc<Table<Duration>>,
    /// The elector's tasks. They stop first, and give up the Lease while the others still run.
    pub election_tasks: Tasks,
    pub server_tasks: Tasks,
    pub tasks: Tasks,
}

impl Coordinator {
    /// Joins the configured coordinators, and serves as one on `listener`. With neither it is the null
    /// coordinator: never healthy, and it offers the cache nothing.
    pub fn start(config: PoolConfig, listener: Option<TcpListener>, wiring: Wiring) -> Result<Self, rustls::Error> {
        let coordinator = Self { status: watch::Sender::default() };
        let server = listener.map(|listener| wiring.trust.server_config().map(|tls| (listener, tls))).transpose()?;
        if !config.coordinators.is_empty() {
            wiring.cache.set_offer(readiness::starting_offer());
        }
        let (status, tasks, (asked, mut members_asked)) =
            (coordinator.status.clone(), wiring.tasks.clone(), watch::channel(false));
        let members = Members {
            config: config.clone(),
            cloud: wiring.cloud.clone(),
            cache: wiring.cache.clone(),
            filters: wiring.filters.clone(),
            trust: wiring.trust.clone(),
            status: status.clone(),
            trusts: server.is_some() || !config.coordinators.is_empty(),
            serves: server.is_some(),
            asked,
        };
        tasks.spawn(members.run());
        tasks.spawn(async move {
            // Nobody can be trusted before the members are known.
            let _ = timeout(wiring.cloud.patience() * 2, members_asked.wait_for(|asked| *asked)).await;
            if let Some((listener, tls)) = server {
                let server =
                    server::Server::new(&config.lease, wiring.trust.clone(), wiring.server_tasks.stopping().clone());
                listener::serve(listener, Some(tls), Arc::new(server), &wiring.server_tasks);
            }
            if !config.coordinators.is_empty() {
                join(config, status, wiring);
            }
        });
        Ok(coordinator)
    }

    pub fn status(&self) -> watch::Receiver<PoolStatus> {
        self.status.subscribe()
    }
}

fn join(config: PoolConfig, status: watch::Sender<PoolStatus>, wiring: Wiring) {
    let Wiring { cloud, cache, trust, round_trips, election_tasks, tasks, .. } = wiring;
    // On the site's own network bytes are free, so the coordinator is pinged and retried often.
    let timing =
        Timing { interval: config.timing.interval / 2, longest_pause: config.election.retry_period, ..config.timing };
    let link = LinkConfig {
        name: "the coordinator",
        addresses: config.coordinators.clone(),
        balancing: Balancing::Priority,
        tls: Arc::new(trust.clone()),
        timing,
    };
    let client = Client::new(Link::start(link, &round_trips, &tasks));
    let link = Arc::clone(&client.link);
    tasks.spawn(async move {
        loop {
            // The coordinator may be the one that was removed.
            trust.next_removal().cancelled().await;
            link.disconnect();
        }
    });
    let uploaded = watch::Sender::default();
    let election = election::run(
        config.clone(),
        client.clone(),
        Arc::clone(&cloud),
        status.clone(),
        election_tasks.stopping().clone(),
    );
    election_tasks.spawn_graceful(election);
    election_tasks.spawn(mirror::run(config.node.clone(), client.clone(), Arc::clone(&cache), status.subscribe()));
    tasks.spawn(upload::run(client.clone(), Arc::clone(&cache), uploaded.clone()));
    tasks.spawn(readiness::run(client, cloud, cache, uploaded.subscribe(), status));
}
