//! The hubs of one site: their election, the leader's mirror, each hub's upload, the coordinator, and site Leases.

mod config;
mod coordinator;
mod direct;
mod hands;
mod join;
mod member;
mod membership;
mod peer_port;
mod protocol;
mod relay;
mod report;
mod site_leases;
mod status;

use std::{
    io,
    sync::{Arc, OnceLock},
    time::Duration,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use http::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::watch, time::timeout};

use crate::{
    api::{LeasePattern, fleet::PeerStates},
    cache::{Cache, Key},
    filter::Filters,
    identity::{ClusterAccess, PoolTrust},
    listener,
    node::{EventRecorder, KubeletHeartbeat, KubeletTokens, ManagerSettings},
    offline::Offline,
    store::{Store, Table},
    sys::tasks::Tasks,
    upstream::{self, Call, Dialled, Link, LinkConfig, ServerReport, Via},
};
pub use config::PoolConfig;
#[cfg(any(test, fuzzing))]
pub use coordinator::fuzz;
pub use coordinator::{AUTHORITY_FILE, EtcdConfig, LONGEST_LIFE, SITE_LEASE_LIMIT};
use coordinator::{Authority, Followers, ReaderCredential, Readers, SERVER_NAME, Server, Storage};
pub use hands::kubelet_address;
use member::{Member, readiness};
pub use member::{
    elector::{ElectionTiming, Role},
    peers::{Peer, Presence, Silence},
};
use membership::Members;
pub use membership::{MemberSource, Membership};
use protocol::{About, READER_PATH};
pub use protocol::{Class, KUBELET_PORT, LeaseName, SiteAccess};
pub use report::MemberReport;
use report::Survey;
use site_leases::Joiner;
pub use site_leases::{SiteLeases, SiteLeasesReport};
pub use status::PoolStatus;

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
    #[error("this hub is not in a pool: it has neither --pool=auto nor --enable-coordinator")]
    NoPool,
    #[error("the coordinator does not answer: {0}")]
    Unanswered(#[from] upstream::Error),
    #[error("the coordinator's answer is malformed")]
    Malformed,
    #[error("cannot issue a certificate: {0}")]
    NotIssued(#[from] rcgen::Error),
}

/// The hub's view of its pool. Every change goes out on the status channel.
pub struct Coordinator {
    config: PoolConfig,
    status: watch::Sender<PoolStatus>,
    about: watch::Sender<About>,
    /// Those of this hub's own coordinator.
    readers: Option<Arc<Readers>>,
    member: OnceLock<Member>,
    pub site_leases: Arc<SiteLeases>,
}

/// What the pool needs from the rest of the hub.
pub struct Wiring {
    pub cloud: Arc<Link>,
    pub cloud_config: LinkConfig,
    pub cache: Arc<Cache>,
    pub offline: Offline,
    pub events: Arc<EventRecorder>,
    pub kubelet: Arc<KubeletHeartbeat>,
    pub kubelet_tokens: Arc<KubeletTokens>,
    pub site_leases: watch::Receiver<Vec<LeasePattern>>,
    pub manager: watch::Receiver<ManagerSettings>,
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
    /// Joins a coordinator, and serves as one on `listener`. With neither it is the null coordinator: never
    /// healthy, and it offers the cache nothing.
    pub fn start(config: PoolConfig, listener: Option<TcpListener>, wiring: Wiring) -> io::Result<Arc<Self>> {
        let Wiring { cloud, cache, filters, trust, tasks, site_leases, .. } = &wiring;
        let readers = listener.as_ref().map(|_| Readers::load(&config.pki, trust.clone())).transpose()?;
        let tls = readers.as_ref().map(|readers| readers.server_config().map_err(io::Error::other)).transpose()?;
        let about = About {
            version: Some(env!("CARGO_PKG_VERSION").into()),
            site_access: Some(config.site_access),
            site_leases: site_leases.borrow().clone(),
            doctor: None,
        };
        let coordinator = Arc::new(Self {
            status: watch::Sender::default(),
            about: watch::Sender::new(about),
            readers,
            member: OnceLock::new(),
            site_leases: Arc::new(SiteLeases::new(&config, site_leases.clone())),
            config,
        });
        if coordinator.config.joins() {
            cache.set_coordinator_source(readiness::starting_source());
            tasks.spawn(Arc::clone(&coordinator).advertise_patterns(site_leases.clone()));
        }
        let (asked, mut members_asked) = watch::channel(false);
        let members = Members {
            config: coordinator.config.clone(),
            cloud: cloud.clone(),
            cache: cache.clone(),
            filters: filters.clone(),
            trust: trust.clone(),
            status: coordinator.status.clone(),
            serves: listener.is_some(),
            site_leases: site_leases.clone(),
            asked,
        };
        tasks.spawn(members.run());
        let this = Arc::clone(&coordinator);
        tasks.clone().spawn(async move {
            if listener.is_some() || this.config.joins() {
                // Nobody can be trusted before the members are known.
                let _ = timeout(wiring.cloud.answer_deadline() * 2, members_asked.wait_for(|asked| *asked)).await;
            }
            this.start_parts(listener.zip(tls), wiring);
        });
        Ok(coordinator)
    }

    fn start_parts(&self, port: Option<(TcpListener, rustls::ServerConfig)>, wiring: Wiring) {
        let (config, Wiring { trust, store, server_tasks, tasks, .. }) = (&self.config, &wiring);
        let join =
            || self.member.get_or_init(|| join::join(config, &self.status, self.about.subscribe(), &wiring)).clone();
        let member = config.joins().then(join);
        let own = port.zip(self.readers.clone()).map(|((listener, tls), readers)| {
            let storage = Storage::open(config, store, tasks);
            let authority = Arc::new(Authority::new(&config.node, storage.clone(), store, server_tasks));
            let server = Arc::new(Server {
                trust: trust.clone(),
                readers,
                storage,
                authority: Arc::clone(&authority),
                status: self.status.subscribe(),
                member: member.clone(),
                followers: Followers::default(),
                tasks: server_tasks.clone(),
            });
            server_tasks.spawn(coordinator::keep_tidy(Arc::clone(&server)));
            listener::serve(listener, Some(tls), server, server_tasks);
            authority
        });
        let (leases, status, tasks) = (Arc::clone(&self.site_leases), self.status.subscribe(), tasks.clone());
        tasks.spawn(Joiner { leases, config: config.clone(), status, member, own, wiring }.run());
    }

    async fn advertise_patterns(self: Arc<Self>, mut patterns: watch::Receiver<Vec<LeasePattern>>) {
        while patterns.changed().await.is_ok() {
            self.about.send_modify(|about| about.site_leases.clone_from(&patterns.borrow_and_update()));
        }
    }

    /// Tells the peers what the doctor says of this node.
    pub fn set_doctors_verdict(&self, is_safe: Option<bool>) {
        self.about.send_if_modified(|about| std::mem::replace(&mut about.doctor, is_safe) != is_safe);
    }

    /// `None` until the doctor has run.
    pub fn doctors_verdict(&self) -> Option<bool> {
        self.about.borrow().doctor
    }

    /// Which members this hub finds dead, and since when. `None` unless it has joined and knows the members.
    pub fn peer_states(&self) -> Option<PeerStates<Silence>> {
        Some(self.member.get()?.peers.states_of(self.status.borrow().known_members()?))
    }

    /// A connection to poolhub-manager over a peer's uplink.
    pub async fn dial_the_manager(&self) -> Result<Dialled, upstream::Error> {
        self.member.get().ok_or(upstream::Error::Unreachable)?.asker.dial_the_manager().await
    }

    /// The pool as this hub sees it now.
    pub fn status(&self) -> PoolStatus {
        self.status.borrow().clone()
    }

    /// The link to each coordinator. Empty until the hub has joined.
    pub fn report(&self) -> Vec<ServerReport> {
        self.member.get().map(|member| member.client.link.report()).unwrap_or_default()
    }

    /// The other hubs. Empty until the hub has joined.
    pub fn peers(&self) -> Vec<Peer> {
        self.member.get().map(|member| member.peers.all()).unwrap_or_default()
    }

    /// Each member, and what keeps the pool from forming. Both are empty until the hub has joined.
    pub fn survey(&self, uptime: Duration) -> (Vec<MemberReport>, Vec<String>) {
        let Some(Member { cache, peers, finder, .. }) = self.member.get() else { return Default::default() };
        let status = self.status();
        let is_refused = |key: &Key| cache.entry(key).is_some_and(|entry| entry.is_refused());
        let shared = cache.policy.pool_scoped();
        let refused = shared
            .iter()
            .filter(|resource| is_refused(&cache.policy.pooled(resource)))
            .map(|resource| resource.qualified());
        let down = |server: ServerReport| {
            Some(format!("the coordinator {} does not answer: {}", server.address, server.problem?))
        };
        let survey = Survey {
            node: &self.config.node,
            status: &status,
            about: self.about.borrow().clone(),
            uptime,
            address: peers.own_address(),
            uplink: cache.cloud().state().is_direct(),
            peers: peers.with_presence(),
            unanswered: finder.as_ref().map(|finder| finder.unanswered()).unwrap_or_default(),
            link_problems: self.report().into_iter().filter(|_| finder.is_none()).filter_map(down).collect(),
            refused: refused.chain(status.membership.is_refused().then(|| "nodes".into())).collect(),
        };
        (survey.members(), survey.problems())
    }

    /// `None` outside a pool.
    pub fn relay_status(&self, cloud: &Link) -> Option<RelayReport> {
        let Member { asker, carrier, .. } = self.member.get()?;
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

    /// A kubeconfig for the site. With `--pool=auto` it names this node, and otherwise the coordinator in use.
    pub async fn kubeconfig(&self, life: Duration) -> Result<Value, KubeconfigError> {
        let Member { client, peers, .. } = self.member.get().ok_or(KubeconfigError::NoPool)?;
        let pass: ReaderCredential = match self.config.auto.zip(self.readers.as_ref()) {
            Some((mut own, readers)) => {
                if own.ip().is_unspecified() {
                    own.set_ip(peers.own_address().unwrap_or(std::net::Ipv4Addr::LOCALHOST.into()));
                }
                readers.issue(&self.config.node, life, format!("https://{own}"))?
            }
            None => {
                let uri = format!("{READER_PATH}?seconds={}", life.as_secs());
                let reply = client.send(Call::write(Method::POST, &uri, "")).await?;
                serde_json::from_slice(&reply.body).map_err(|_| KubeconfigError::Malformed)?
            }
        };
        let [authority, certificate, key] =
            [pass.authority, pass.certificate, pass.key].map(|pem| BASE64_STANDARD.encode(pem));
        let cluster =
            json!({"server": pass.server, "tls-server-name": SERVER_NAME, "certificate-authority-data": authority});
        Ok(ClusterAccess::kubeconfig(cluster, json!({"client-certificate-data": certificate, "client-key-data": key})))
    }
}
