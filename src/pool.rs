//! The hubs of one site: their election, the leader's mirror, each hub's upload, and the coordinator.

mod coordinator;
mod member;
mod membership;
mod protocol;
mod relay;

use std::{
    io,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::Duration,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use http::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::watch, time::timeout};
use tracing::warn;

use crate::{
    cache::Cache,
    filter::Filters,
    identity::{ClusterAccess, PoolTrust},
    listener,
    node::{EventRecorder, KubeletHeartbeat},
    offline::Corrections,
    store::{Store, Table},
    sys::tasks::Tasks,
    upstream::{self, Address, Balancing, Call, Link, LinkConfig, ServerReport, Timing, Via},
};
#[cfg(any(test, fuzzing))]
pub use coordinator::fuzz;
pub use coordinator::{AUTHORITY_FILE, EtcdConfig, LONGEST_LIFE};
use coordinator::{ReaderCredential, Readers, SERVER_NAME, Server};
use member::{
    client::Client,
    election, liveness, mirror,
    peers::{Advertiser, Peers},
    readiness,
    service::ServiceDialer,
    upload,
};
pub use member::{
    elector::{ElectionTiming, Role},
    peers::Peer,
};
use membership::Members;
pub use membership::{MemberSource, Membership};
use protocol::READER_PATH;
pub use protocol::{Class, LeaseName};
use relay::{TunnelDialer, carrier::Carrier};

/// The longest pause between attempts to find a peer with an uplink.
const RELAY_RETRY: Duration = Duration::from_secs(5);
/// How this hub takes part in its pool.
#[derive(Clone)]
pub struct PoolConfig {
    pub node: String,
    pub name: String,
    /// Empty to ask the cloud.
    pub members: Vec<String>,
    pub member_sources: Vec<MemberSource>,
    /// The coordinators to join, in order of preference. Empty to join none.
    pub coordinators: Vec<Address>,
    pub lease: LeaseName,
    pub election: ElectionTiming,
    /// Whether this hub may lead.
    pub campaigns: bool,
    /// Of a coordinator's Service that is given by its name alone.
    pub namespace: String,
    pub relay: Class,
    /// Where this hub listens for peers, and what it tells them.
    pub peer_address: SocketAddr,
    pub advertised: (Option<IpAddr>, u16),
    pub etcd: Option<EtcdConfig>,
    pub pki: PathBuf,
    pub timing: Timing,
}

/// This hub's view of its pool.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct PoolStatus {
    pub role: Role,
    pub leader: Option<String>,
    /// Healthy, and the next two: the leader's sync Lease is fresh, and this hub has uploaded.
    pub ready: bool,
    pub synced: bool,
    pub uploaded: bool,
    pub members: Vec<String>,
    pub membership: Membership,
}

impl PoolStatus {
    /// Whether the coordinator answers this hub.
    pub fn is_healthy(&self) -> bool {
        matches!(self.role, Role::Leader | Role::Follower)
    }
}

/// The way to the cloud through a peer, and what this hub carries for others.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RelayReport {
    /// This hub's `--pool-relay`.
    pub mode: Class,
    pub healthy: bool,
    /// The peer in use, and what it carries.
    pub peer: Option<String>,
    pub class: Option<Class>,
    /// The peers that use this hub.
    pub carrying: Vec<String>,
    pub problem: Option<String>,
    pub seconds_since_success: Option<u64>,
}

/// Why `poolhub kubeconfig` gets none.
#[derive(Debug, thiserror::Error)]
pub enum KubeconfigError {
    #[error("this hub is not in a pool: it has no --enable-coordinator")]
    NoPool,
    #[error("the coordinator does not answer: {0}")]
    Unanswered(#[from] upstream::Error),
    #[error("the coordinator's answer is malformed")]
    Malformed,
}

/// The hub's view of its pool. Every change goes out on the status channel.
pub struct Coordinator {
    status: watch::Sender<PoolStatus>,
    joined: OnceLock<Joined>,
}

struct Joined {
    client: Client,
    asker: Arc<TunnelDialer>,
    carrier: Arc<Carrier>,
}

/// What the pool needs from the rest of the hub.
pub struct Wiring {
    pub cloud: Arc<Link>,
    pub cloud_config: LinkConfig,
    pub cache: Arc<Cache>,
    pub corrections: Arc<Corrections>,
    pub events: Arc<EventRecorder>,
    pub kubelet: Arc<KubeletHeartbeat>,
    pub filters: Arc<Filters>,
    pub trust: PoolTrust,
    pub store: Store,
    pub round_trips: Arc<Table<Duration>>,
    /// The elector's tasks. They stop first, and give up the Lease while the others still run.
    pub election_tasks: Tasks,
    pub server_tasks: Tasks,
    pub tasks: Tasks,
}

impl Coordinator {
    /// Joins the configured coordinators, and serves as one on `listener`. With neither it is the null
    /// coordinator: never healthy, and it offers the cache nothing.
    pub fn start(config: PoolConfig, listener: Option<TcpListener>, wiring: Wiring) -> io::Result<Arc<Self>> {
        let coordinator = Arc::new(Self { status: watch::Sender::default(), joined: OnceLock::new() });
        let Wiring { cloud, cache, filters, trust, store, tasks, server_tasks, .. } = &wiring;
        let server = listener.map(|listener| {
            let readers = Readers::load(&config.pki, trust.clone())?;
            let tls = readers.server_config().map_err(io::Error::other)?;
            let stopping = server_tasks.stopping().clone();
            io::Result::Ok((
                listener,
                tls,
                Arc::new(Server::new(
                    &config.lease,
                    config.etcd.clone(),
                    trust.clone(),
                    readers,
                    store,
                    tasks,
                    stopping,
                )),
            ))
        });
        let (server, joins) = (server.transpose()?, !config.coordinators.is_empty());
        if joins {
            cache.set_coordinator_source(readiness::starting_source());
        }
        let (asked, mut members_asked) = watch::channel(false);
        let members = Members {
            config: config.clone(),
            cloud: cloud.clone(),
            cache: cache.clone(),
            filters: filters.clone(),
            trust: trust.clone(),
            status: coordinator.status.clone(),
            trusts: server.is_some() || joins,
            serves: server.is_some(),
            asked,
        };
        tasks.spawn(members.run());
        let this = Arc::clone(&coordinator);
        tasks.clone().spawn(async move {
            // Nobody can be trusted before the members are known.
            let _ = timeout(wiring.cloud.answer_deadline() * 2, members_asked.wait_for(|asked| *asked)).await;
            if let Some((listener, tls, server)) = server {
                wiring.server_tasks.spawn(Arc::clone(&server).keep_tidy(this.status.subscribe()));
                listener::serve(listener, Some(tls), server, &wiring.server_tasks);
            }
            if joins {
                this.joined.get_or_init(|| join(config, this.status.clone(), wiring));
            }
        });
        Ok(coordinator)
    }

    /// The pool as this hub sees it now.
    pub fn status(&self) -> PoolStatus {
        self.status.borrow().clone()
    }

    /// The link to each coordinator. Empty until the hub has joined.
    pub fn report(&self) -> Vec<ServerReport> {
        self.joined.get().map(|joined| joined.client.link.report()).unwrap_or_default()
    }

    /// The other hubs. Empty until the hub has joined.
    pub fn peers(&self) -> Vec<Peer> {
        self.joined.get().map(|joined| joined.asker.peers.all()).unwrap_or_default()
    }

    /// `None` outside a pool.
    pub fn relay_status(&self, cloud: &Link) -> Option<RelayReport> {
        let Joined { asker, carrier, .. } = self.joined.get()?;
        let report = cloud.relay_report();
        let is_used = cloud.heartbeat().state().via == Via::Peer;
        let (peer, class) = asker.last.lock().clone().filter(|_| is_used).unzip();
        Some(RelayReport {
            mode: asker.class,
            healthy: is_used,
            peer,
            class,
            carrying: carrier.carried(),
            problem: report.as_ref().and_then(|report| report.problem.clone()),
            seconds_since_success: report.and_then(|report| report.silent_for).map(|silence| silence.as_secs()),
        })
    }

    /// A read-only kubeconfig for the coordinator.
    pub async fn kubeconfig(&self, life: Duration) -> Result<Value, KubeconfigError> {
        let client = &self.joined.get().ok_or(KubeconfigError::NoPool)?.client;
        let reply =
            client.send(Call::write(Method::POST, &format!("{READER_PATH}?seconds={}", life.as_secs()), "")).await?;
        let pass: ReaderCredential = serde_json::from_slice(&reply.body).map_err(|_| KubeconfigError::Malformed)?;
        let [authority, certificate, key] =
            [pass.authority, pass.certificate, pass.key].map(|pem| BASE64_STANDARD.encode(pem));
        let cluster =
            json!({"server": pass.server, "tls-server-name": SERVER_NAME, "certificate-authority-data": authority});
        Ok(ClusterAccess::kubeconfig(cluster, json!({"client-certificate-data": certificate, "client-key-data": key})))
    }
}

fn join(config: PoolConfig, status: watch::Sender<PoolStatus>, wiring: Wiring) -> Joined {
    let (asker, carrier, carried) = start_relay(&config, &wiring);
    let Wiring { cloud, cache, corrections, kubelet, trust, round_trips, election_tasks, tasks, .. } = wiring;
    // On the site's own network bytes are free, so the coordinator is pinged and retried often.
    let timing =
        Timing { interval: config.timing.interval / 2, longest_pause: config.election.retry_period, ..config.timing };
    let dialer = Arc::new(ServiceDialer {
        cache: Arc::clone(&cache),
        trust: trust.clone(),
        namespace: config.namespace.clone(),
        status: status.subscribe(),
        last: Default::default(),
    });
    let link = LinkConfig {
        name: "the coordinator",
        sets_clock: false,
        addresses: config.coordinators.clone(),
        balancing: Balancing::Priority,
        tls: Arc::new(trust.clone()),
        dialer: dialer.clone(),
        timing,
    };
    let client = Client::new(Link::start(link, &round_trips, &tasks));
    tasks.spawn(dialer.leave_failing_endpoints(Arc::clone(&client.link)));
    let link = Arc::clone(&client.link);
    tasks.spawn(async move {
        loop {
            // The coordinator may be the one that was removed.
            trust.next_removal().cancelled().await;
            link.disconnect();
        }
    });
    let (uploaded, stopping) = (watch::Sender::default(), election_tasks.stopping());
    election_tasks.spawn_graceful(election::run(
        config.clone(),
        client.clone(),
        Arc::clone(&cloud),
        status.clone(),
        stopping.clone(),
    ));
    let advertiser = Advertiser {
        node: config.node.clone(),
        address: config.advertised,
        relay: carried,
        client: client.clone(),
        cloud: Arc::clone(&cloud),
        kubelet,
    };
    election_tasks.spawn_graceful(advertiser.run(stopping.clone()));
    election_tasks.spawn(mirror::run(config.node.clone(), client.clone(), Arc::clone(&cache), status.subscribe()));
    tasks.spawn(upload::run(client.clone(), Arc::clone(&cache), Arc::clone(&corrections), uploaded.clone()));
    tasks.spawn(liveness::run(Arc::clone(&asker.peers), Arc::clone(&corrections), status.subscribe()));
    tasks.spawn(readiness::run(
        client.clone(),
        cloud,
        cache,
        corrections,
        Arc::clone(&asker.peers),
        uploaded.subscribe(),
        status,
    ));
    Joined { client, asker, carrier }
}

/// Also returns what this hub carries for others: nothing, if it cannot listen.
fn start_relay(config: &PoolConfig, wiring: &Wiring) -> (Arc<TunnelDialer>, Arc<Carrier>, Class) {
    let Wiring { cloud, cloud_config, events, trust, store, round_trips, tasks, .. } = wiring;
    let peers = Arc::new(Peers::load(&config.node, trust, store));
    let asker = Arc::new(TunnelDialer {
        class: config.relay,
        peers,
        trust: trust.clone(),
        cloud: cloud.watch(),
        last: Default::default(),
    });
    let carrier = Arc::new(Carrier::new(config.relay, cloud, trust, tasks));
    if config.relay == Class::Off {
        return (asker, carrier, Class::Off);
    }
    let timing = Timing { longest_pause: RELAY_RETRY, healthy_threshold: 1, ..config.timing };
    cloud.add_relay(
        &LinkConfig { dialer: asker.clone(), timing, ..cloud_config.clone() },
        asker.clone(),
        round_trips,
        tasks,
    );
    tasks.spawn(Arc::clone(&asker).seek_better(Arc::clone(cloud)));
    tasks.spawn(Arc::clone(&asker).announce(Arc::clone(cloud), Arc::clone(events)));
    let listening = trust.server_config().map_err(io::Error::other).and_then(|tls| {
        listener::serve(listener::bind(config.peer_address)?, Some(tls), Arc::clone(&carrier), tasks);
        Ok(config.relay)
    });
    let carried =
        listening.inspect_err(|error| warn!(address = %config.peer_address, %error, "cannot listen for peers"));
    (asker, carrier, carried.unwrap_or(Class::Off))
}
