//! The API server that the node's clients see: routing, forwarding and the offline table.

mod access;
mod admission;
mod consistent;
mod filtered;
mod forward;
mod held;
mod informer;
mod offline_writes;
mod paced_body;
mod read;
mod refusal;
mod renewal;
mod websocket;
mod write;

use std::{
    net::IpAddr,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use http::{HeaderValue, Method, Request, Response, StatusCode, request::Parts};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::sync::Semaphore;
use tracing::debug;

use crate::{
    api::{
        Accept, Malformed, Status, Target, Verb,
        response::{self, Body},
    },
    cache::{Cache, FeedGuard, Source},
    filter::{Filters, Selector},
    identity::{AuthorizationCache, Callers, Identity, LocalCallers, Origin, claims_of},
    listener::{Handler, Peer},
    meter::{self, Flight, Labels, Latencies, Meter},
    node::{KubeletHeartbeat, LiveSettings},
    offline::{Misses, Offline},
    store::Store,
    sys::{clock, tasks::Tasks},
    upstream::{self, Credential, Link},
};
pub use admission::Limits;
use admission::{Account, Admission, RequestPermit};
use refusal::Refusals;

pub struct ProxyConfig {
    pub limits: Limits,
    pub node: String,

    pub default_watch_timeout: Duration,
}

/// What the proxy needs from the rest of the hub.
pub struct Wiring {
    pub cloud: Arc<Link>,
    pub cache: Arc<Cache>,
    pub offline: Offline,
    pub live_settings: Arc<LiveSettings>,
    pub kubelet: Arc<KubeletHeartbeat>,
    pub filters: Arc<Filters>,
    pub local_callers: Arc<LocalCallers>,
}

pub struct Proxy {
    config: ProxyConfig,
    cloud: Arc<Link>,
    cache: Arc<Cache>,
    offline: Offline,
    live_settings: Arc<LiveSettings>,
    kubelet: Arc<KubeletHeartbeat>,
    admission: Arc<Admission>,
    filters: Arc<Filters>,
    local_callers: Arc<LocalCallers>,
    callers: Callers,
    authorizations: AuthorizationCache,
    refusals: Refusals,
    pub misses: Misses,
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
    pub latencies: Latencies,
}

/// One request on its way through the proxy.
struct Exchange {
    proxy: Arc<Proxy>,
    /// The way to the cloud for this request.
    cloud: Arc<Link>,
    head: Parts,
    accept: Accept,
    credential: Credential,
    selector: Option<Selector>,
    /// The node needs none.
    permit: Option<RequestPermit>,
    /// The cloud has already missed this request's deadline, so whatever is held will do.
    stalled: bool,
    /// On the collections that could not answer this request.
    feed_guards: Vec<FeedGuard>,
}

struct Answer {
    response: Response<Body>,
    source: Source,
    /// When the API server last confirmed what the cache gives.
    confirmed_on: Option<i64>,
    filtered: bool,
}

impl Answer {
    fn cloud(response: Response<Body>) -> Self {
        Self { response, source: Source::Cloud, confirmed_on: None, filtered: false }
    }

    fn local(response: Response<Body>) -> Self {
        Self { response, source: Source::Cache, confirmed_on: None, filtered: false }
    }

    fn held(response: Response<Body>, source: Source, confirmed_on: i64) -> Self {
        Self { response, source, confirmed_on: (source == Source::Cache).then_some(confirmed_on), filtered: false }
    }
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
        let Wiring { cloud, cache, offline, live_settings, kubelet, filters, local_callers } = wiring;
        let proxy = Arc::new(Self {
            admission: Arc::new(Admission::new(config.limits)),
            refusals: Refusals::default(),
            misses: Misses::default(),
            config,
            cache,
            offline,
            live_settings,
            kubelet,
            filters,
            local_callers,
            callers: Callers::load(store, Arc::clone(&cloud)),
            authorizations: AuthorizationCache::load(store, Arc::clone(&cloud)),
            cloud,
            tasks: tasks.clone(),
            background_reads: Arc::new(Semaphore::new(16)),
            may_patch_lease: true.into(),
            shared_requests: Meter::default(),
            own_requests: Meter::default(),
            latencies: Latencies::default(),
        });
        let this = Arc::clone(&proxy);
        tasks.spawn(async move { this.callers.note_time_online().await });
        proxy
    }

    pub fn refused(&self) -> u64 {
        self.admission.refused()
    }

    pub fn set_limits(&self, limits: Limits) {
        self.admission.set_limits(limits);
    }

    fn begin(&self, head: &Parts, target: Option<&Target>, credential: &Credential) -> Flight {
        let is_shared = target.is_some_and(|target| {
            matches!(target.verb, Verb::List | Verb::Watch)
                && self.cache.policy.pool_scoped().contains(&target.resource)
        });
        let labels = Labels::new(meter::client_of(&head.headers), &head.method, target);
        if is_shared { &self.shared_requests } else { &self.own_requests }
            .begin(labels, *credential == Credential::Node)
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
        let (mut head, body) = request.into_parts();
        // As in Go's server, this asks only whether the port is served.
        if head.method == Method::OPTIONS && head.uri == "*" {
            return Response::new(response::body(""));
        }
        let target = Target::parse(&head.method, &head.uri);
        let is_watch =
            matches!(&target, Ok(Some(target)) if target.verb == Verb::Watch && target.subresource.is_empty());
        let websocket = is_watch.then(|| websocket::Handshake::take_from(&mut head)).flatten();
        let credential = match access::shown_credential(&head.headers) {
            Some(credential) => credential,
            None if self.local_callers.is_node(&origin).await => Credential::Node,
            None => Credential::None,
        };
        let accept = Accept::of(&head);
        let flight = self.begin(&head, target.as_ref().ok().and_then(Option::as_ref), &credential);
        let mut exchange = Exchange {
            cloud: Arc::clone(&self.cloud),
            proxy: self,
            head,
            accept,
            credential,
            selector: None,
            permit: None,
            stalled: false,
            feed_guards: Vec::new(),
        };
        let answer = exchange.route(origin.address, target, body).await;
        if matches!(&answer, Err(status) if status.code.is_server_error()) {
            exchange.record_miss();
        }
        let Answer { mut response, source, confirmed_on, .. } =
            answer.unwrap_or_else(|status| Answer::local(status.response(exchange.accept.status_encoding())));

        let source = source.by(exchange.cloud.state().via);
        response.headers_mut().insert("x-poolhub-source", HeaderValue::from_static(source.name()));
        if let Some(confirmed_on) = confirmed_on {
            response.headers_mut().insert("x-poolhub-age", clock::seconds().saturating_sub(confirmed_on).max(0).into());
        }
        exchange.proxy.latencies.observe([source.name(), flight.verb], flight.answered());
        // No query: that of an exec holds its command line.
        debug!(method = %exchange.head.method, path = exchange.head.uri.path(), status = response.status().as_u16(), source = source.name());
        let response = response.map(|body| body.inspect_frame(move |frame| flight.count(frame)).boxed_unsync());
        let is_stranger = response.status() == StatusCode::UNAUTHORIZED || exchange.credential == Credential::None;
        let websocket = websocket.map(|handshake| match &exchange.permit {
            Some(permit) => (handshake, permit.account.buffer()),
            None => (handshake, exchange.proxy.cache.budget.account(&Identity::node()).buffer()),
        });
        let response = match exchange.permit {
            Some(permit) => {
                if source != Source::Cache && is_stranger {
                    permit.charge_stranger();
                }
                response.map(|body| permit.pace(body))
            }
            None => response,
        };
        match websocket {
            Some((handshake, charge)) => handshake.answer(response, charge, &exchange.proxy.tasks),
            None => response,
        }
    }
}

impl Exchange {
    /// Names the caller and the request as an operator knows them. The query may hold a command line.
    fn record_miss(&self) {
        let Ok(target) = Target::parse(&self.head.method, &self.head.uri) else { return };
        let user = match (&self.credential, self.proxy.callers.remembered(&self.credential)) {
            (Credential::Node, _) => "node".into(),
            (Credential::None, _) => "anonymous".into(),
            (Credential::Caller(_), None) => "unknown token".into(),
            (Credential::Caller(token), Some((caller, _))) => {
                claims_of(token.as_bytes())["sub"].as_str().map_or(caller.identity.to_string(), String::from)
            }
        };
        let program = meter::client_of(&self.head.headers);
        let program = program.split('/').next().filter(|name| !name.is_empty()).unwrap_or("unnamed");
        let listed = target.filter(|target| matches!(target.verb, Verb::List | Verb::Watch));
        let request = match listed.and_then(|target| Some((target.verb, target.scope().ok()?))) {
            Some((Verb::Watch, scope)) => format!("WATCH {scope}"),
            Some((_, scope)) => format!("LIST {scope}"),
            None => format!("{} {}", self.head.method, self.head.uri.path()),
        };
        self.proxy.misses.record(&format!("{user} ({program})"), &request);
    }

    async fn route(
        &mut self,
        address: IpAddr,
        target: Result<Option<Target>, Malformed>,
        body: Incoming,
    ) -> Result<Answer, Status> {
        let target = target?;
        let upgrades = forward::asks_for_upgrade(&self.head.headers);
        if self.credential != Credential::Node {
            let is_long = |target: &Target| {
                target.verb == Verb::Watch || (target.subresource == "log" && target.parameter("follow").is_some())
            };
            let known = self.proxy.callers.remembered(&self.credential).filter(|_| self.credential != Credential::None);
            let identity = known.map(|(caller, _)| caller.identity);
            let account =
                identity.as_ref().map_or(Account::Stranger(address), |known| Account::Identity(known.to_string()));
            let budget =
                self.proxy.cache.budget.account(&identity.unwrap_or_else(|| Identity::from_key(&address.to_string())));
            let permit =
                self.proxy.admission.admit(account, budget, upgrades || target.as_ref().is_some_and(is_long))?;
            self.permit.insert(permit).turn().await;
        }
        if upgrades {
            return self.upgrade().await;
        }
        let Some(target) = target else { return self.answer(None, body).await };
        if self.is_heartbeat(&target) {
            self.cloud = self.cloud.heartbeat();
        }
        self.select_filters(&target).await;
        let verb = target.verb;
        let answer = self.answer(Some(target), body).await?;
        if answer.filtered {
            return Ok(answer);
        }
        Ok(Answer { response: self.filter(verb, answer.response).await?, ..answer })
    }

    async fn answer(&mut self, target: Option<Target>, body: Incoming) -> Result<Answer, Status> {
        if access::impersonates(&self.head.headers) {
            return self.pass_through(response::incoming(body)).await;
        }
        match target {
            Some(target) if self.head.method != Method::GET => self.write(target, body).await,
            target => match read::Read::of(self, target).await? {
                Some(read) => self.read(read).await,
                None => self.pass_through(response::incoming(body)).await,
            },
        }
    }
}
