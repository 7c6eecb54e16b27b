//! The API server that the node's clients see: routing, forwarding and the offline table.

mod access;
mod add_ons;
mod admission;
mod config;
mod consistent;
mod exchange;
mod filtered;
mod forward;
mod headers;
mod held;
mod informer;
mod offline_writes;
mod paced_body;
mod plan;
mod read;
mod refusal;
mod refused_offline;
mod renewal;
mod route;
mod site_leases;
mod websocket;
mod write;

use std::sync::{Arc, atomic::AtomicBool};

use http::{Request, Response};
use hyper::body::Incoming;
use tokio::sync::Semaphore;

use crate::{
    api::{Status, response::Body},
    cache::Cache,
    filter::Filters,
    identity::{AuthorizationCache, Callers, LocalCallers, Origin},
    listener::{Handler, Peer},
    meter::{self, Meter},
    node::{KubeletHeartbeat, KubeletTokens, LiveSettings},
    offline::{CloudUses, Misses, Offline},
    pool::SiteLeases,
    store::Store,
    sys::tasks::Tasks,
    upstream::{self, Link},
};
use admission::Admission;
pub use config::{Limits, ProxyConfig};
use exchange::{Answer, Exchange};
use refusal::Refusals;

/// What the proxy needs from the rest of the hub.
pub struct Wiring {
    pub cloud: Arc<Link>,
    pub cache: Arc<Cache>,
    pub offline: Offline,
    pub live_settings: Arc<LiveSettings>,
    pub kubelet: Arc<KubeletHeartbeat>,
    pub kubelet_tokens: Arc<KubeletTokens>,
    pub site_leases: Arc<SiteLeases>,
    pub filters: Arc<Filters>,
    pub local_callers: Arc<LocalCallers>,
}

/// The handler of the ports that kubelet and pods use, and all that a request may need.
pub struct Proxy {
    config: ProxyConfig,
    cloud: Arc<Link>,
    cache: Arc<Cache>,
    offline: Offline,
    live_settings: Arc<LiveSettings>,
    kubelet: Arc<KubeletHeartbeat>,
    kubelet_tokens: Arc<KubeletTokens>,
    site_leases: Arc<SiteLeases>,
    admission: Arc<Admission>,
    filters: Arc<Filters>,
    local_callers: Arc<LocalCallers>,
    callers: Arc<Callers>,
    authorizations: Arc<AuthorizationCache>,
    refusals: Arc<Refusals>,
    pub misses: Misses,
    pub cloud_uses: CloudUses,
    /// Stops when draining starts.
    tasks: Tasks,
    /// Bounds the reads that go on after their clients were answered from the cache.
    background_reads: Arc<Semaphore>,
    /// False once the API server has refused a patch of the Lease and taken the update.
    may_patch_lease: AtomicBool,
    /// Lists and watches of pool-scoped resources; and the rest.
    pub shared_requests: Meter,
    pub own_requests: Meter,
    /// By source and verb.
    pub latencies: prometheus::HistogramVec,
}

impl From<upstream::Error> for Status {
    fn from(error: upstream::Error) -> Self {
        Self::unavailable(format!(
            "poolhub cannot reach the API server ({error}), and cannot answer this request itself"
        ))
    }
}

impl Proxy {
    pub fn new(config: ProxyConfig, wiring: Wiring, store: &Store, tasks: &Tasks) -> Arc<Self> {
        let Wiring {
            cloud,
            cache,
            offline,
            live_settings,
            kubelet,
            kubelet_tokens,
            site_leases,
            filters,
            local_callers,
        } = wiring;
        let callers = Arc::new(Callers::load(store, Arc::clone(&cloud)));
        let authorizations = Arc::new(AuthorizationCache::load(store, Arc::clone(&cloud)));
        let proxy = Arc::new(Self {
            admission: Arc::new(Admission::new(config.limits)),
            refusals: Refusals::new(&cache, &callers, &authorizations, &offline.tokens, tasks),
            misses: Misses::default(),
            cloud_uses: CloudUses::default(),
            config,
            cache,
            offline,
            live_settings,
            kubelet,
            kubelet_tokens,
            site_leases,
            filters,
            local_callers,
            callers,
            authorizations,
            cloud,
            tasks: tasks.clone(),
            background_reads: Arc::new(Semaphore::new(16)),
            may_patch_lease: true.into(),
            shared_requests: Meter::default(),
            own_requests: Meter::default(),
            latencies: meter::latencies(
                prometheus::Opts::new("poolhub_request_duration_seconds", "Time until a reply begins."),
                &["source", "verb"],
            ),
        });
        let this = Arc::clone(&proxy);
        tasks.spawn(async move { this.callers.note_time_online().await });
        proxy
    }

    /// How many requests have been refused for a limit.
    pub fn refused(&self) -> u64 {
        self.admission.refused()
    }

    /// They apply to requests that arrive from now on.
    pub fn set_limits(&self, limits: Limits) {
        self.admission.set_limits(limits);
    }
}

impl Handler for Proxy {
    type Client = Arc<Origin>;

    fn identify(&self, peer: &Peer) -> Arc<Origin> {
        Arc::new(Origin::of(peer))
    }

    async fn is_node(&self, origin: &Arc<Origin>) -> bool {
        self.local_callers.is_node(origin).await
    }

    async fn handle(self: Arc<Self>, origin: Arc<Origin>, request: Request<Incoming>) -> Response<Body> {
        route::handle(self, origin, request).await
    }
}
