//! Connections to a set of equivalent servers: their health, the choice among them, and deadlines.

mod bursts;
mod connection;
mod dial;
mod framed;
pub mod grpc;
pub mod health;
mod origin;
mod packets;
mod relay;
mod reply;
mod server;
mod server_set;
mod single;
mod socket;
mod timing;
mod watchdog;
mod window;

use std::{
    net::IpAddr,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, header};
use tokio::{sync::watch, time::Instant};

use crate::{
    api::{
        Malformed, is_answered_by_the_api_server,
        response::{self, Body},
    },
    meter::{Meter, OnBehalfOf},
    store::Table,
    sys::{netlink, tasks::Tasks},
};
pub use connection::STREAM_WINDOW;
pub use dial::{Address, AddressError, Dialer, Dialled, Direct, HttpProxy, Io, Tls};
pub use framed::Framed;
pub use health::Reachability;
pub use relay::Tunnels;
pub use reply::Reply;
use server::Server;
use server_set::{Relay, ServerSet};
pub use single::{Upgraded, ask_plainly, secure, send_on, upgrade, upgrade_request};
pub use socket::{Socket, Traffic};
pub use timing::Timing;

const USER_AGENT: &str = concat!("poolhub/", env!("CARGO_PKG_VERSION"));

/// What a request shows the server. Each kind has connections of its own, because the API server
/// prefers a connection's certificate to a request's token.
#[derive(Clone, PartialEq, Eq)]
pub enum Credential {
    Node,
    /// An Authorization header.
    Caller(HeaderValue),
    None,
}

impl Credential {
    /// A caller's own `Authorization` header.
    pub fn caller(mut authorization: HeaderValue) -> Self {
        // Keeps it out of debug output. The price is that HTTP/2 sends it in full every time.
        authorization.set_sensitive(true);
        Self::Caller(authorization)
    }
}

/// How requests are spread over the healthy servers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Balancing {
    RoundRobin,
    /// The first healthy server in the configured order.
    Priority,
}

/// Why a request got no reply that can be used.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    #[error("no server is reachable")]
    Unreachable,
    #[error("cannot connect: {0}")]
    NotConnected(String),
    #[error("the server stopped sending")]
    Stalled,
    #[error("the reply is too large to hold")]
    TooLarge,
    #[error("something other than the API server answers ({0})")]
    Foreign(String),
    #[error("{0}, and it asks for a pause of {1:?}")]
    Deferred(StatusCode, Duration),
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error("{0}")]
    Failed(String),
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::from_cause(&error)
    }
}

impl Error {
    /// For the reply of an overloaded server that says when to ask again. A pause of over a minute counts as one.
    pub fn deferral(status: StatusCode, headers: &HeaderMap) -> Option<Self> {
        let seconds: u64 = headers.get(header::RETRY_AFTER)?.to_str().ok()?.parse().ok()?;
        let is_overloaded = matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE);
        is_overloaded.then(|| Self::Deferred(status, Duration::from_secs(seconds.min(60))))
    }

    /// A failure whose text is that of the error and all its causes.
    pub fn from_cause(error: &(dyn std::error::Error + 'static)) -> Self {
        let causes = std::iter::successors(Some(error), |error| error.source());
        Self::Failed(Vec::from_iter(causes.map(ToString::to_string)).join(": "))
    }
}

/// The health of a link as a whole.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LinkState {
    /// Up if any server is, directly or through a peer; Down once all are.
    pub reachability: Reachability,
    pub via: Via,
    /// Rises whenever a server is reached anew. What was learnt of the servers before may no longer hold.
    pub epoch: u64,
    /// Some server is up and does not answer 401 to the node's credential.
    pub accepts_node: bool,
}

impl LinkState {
    /// Whether a server answers, but not to the node's credential.
    pub fn refuses_node(&self) -> bool {
        self.reachability == Reachability::Up && !self.accepts_node
    }
}

impl LinkState {
    /// Whether a server is reached without a peer.
    pub fn is_direct(&self) -> bool {
        self.via == Via::Direct
    }
}

/// How the servers are reached.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Via {
    Direct,
    Peer,
    #[default]
    None,
}

/// Which servers a link leads to, and how it reaches them.
#[derive(Clone)]
pub struct LinkConfig {
    /// What logs call these servers.
    pub name: &'static str,
    /// Whether the hub takes the time from them.
    pub sets_clock: bool,
    pub addresses: Vec<Address>,
    pub balancing: Balancing,
    pub tls: Arc<dyn Tls>,
    pub dialer: Arc<dyn Dialer>,
    pub timing: Timing,
}

/// One server's state, for the status and the metrics.
pub struct ServerReport {
    pub address: String,
    pub healthy: bool,
    pub problem: Option<String>,
    /// Since it last sent anything.
    pub silent_for: Option<Duration>,
    pub round_trip: Duration,
    pub bytes_received: u64,
    pub bytes_sent: u64,
    pub connections: u64,
    pub requests: Arc<Meter>,
    /// By verb.
    pub latencies: prometheus::HistogramVec,
}

/// A handle on the ways to a set of servers.
pub struct Link {
    server_set: Arc<ServerSet>,
    /// Whether a tunnel that carries only heartbeats will do.
    for_heartbeat: bool,
}

impl Link {
    /// Starts judging the servers. `round_trips` remembers each one's across restarts.
    pub fn start(config: LinkConfig, round_trips: &Arc<Table<Duration>>, tasks: &Tasks) -> Arc<Self> {
        let server = |address: &Address| {
            Arc::new(Server::new(&config, address.to_string(), vec![address.clone()], round_trips, tasks))
        };
        let server_set = Arc::new(ServerSet::new(config.addresses.iter().map(server).collect(), config.balancing));
        let network_changes = netlink::changes(tasks);
        for server in &server_set.servers {
            let server_set = Arc::clone(&server_set);
            tasks.spawn(server::monitor(
                Arc::clone(server),
                server.answer_deadline(),
                network_changes.clone(),
                move |reconnected| server_set.publish(reconnected),
            ));
        }
        Arc::new(Self { server_set, for_heartbeat: false })
    }

    /// A link on which every request fails, whatever a test sets its state to.
    #[cfg(test)]
    pub fn without_servers() -> Arc<Self> {
        Arc::new(Self { server_set: Arc::new(ServerSet::new(Vec::new(), Balancing::Priority)), for_heartbeat: false })
    }

    /// Overrules the health check, for a test.
    #[cfg(test)]
    pub fn set_reachability(&self, reachability: Reachability) {
        for state in &self.server_set.states {
            state.send_modify(|state| state.reachability = reachability);
        }
    }

    /// Goes through `tunnels` while no server is reached directly.
    pub fn add_relay(
        &self,
        config: &LinkConfig,
        tunnels: Arc<dyn Tunnels>,
        round_trips: &Arc<Table<Duration>>,
        tasks: &Tasks,
    ) {
        let server =
            Arc::new(Server::new(config, "through a peer".into(), config.addresses.clone(), round_trips, tasks));
        server.rest();
        if self.server_set.relay.set(Relay { server, tunnels }).is_ok() {
            tasks.spawn(Arc::clone(&self.server_set).keep_relayed());
        }
    }

    /// The same servers, for the node's Lease and Node: a peer may carry those and nothing else.
    pub fn heartbeat(&self) -> Arc<Self> {
        Arc::new(Self { server_set: Arc::clone(&self.server_set), for_heartbeat: true })
    }

    /// Whether both are handles on the same servers.
    pub fn leads_to(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.server_set, &other.server_set)
    }

    /// Its health now.
    pub fn state(&self) -> LinkState {
        *self.server_set.states[usize::from(self.for_heartbeat)].borrow()
    }

    /// Whether some server is reachable.
    pub fn is_up(&self) -> bool {
        self.state().reachability == Reachability::Up
    }

    /// Its health, now and at each change.
    pub fn watch(&self) -> watch::Receiver<LinkState> {
        self.server_set.states[usize::from(self.for_heartbeat)].subscribe()
    }

    /// Whether a server is reachable, waiting for the first health check after a start.
    pub async fn judged_up(&self) -> bool {
        self.watch()
            .wait_for(|state| state.reachability != Reachability::Unknown)
            .await
            .is_ok_and(|state| state.reachability == Reachability::Up)
    }

    /// Waits until some server is reachable.
    pub async fn until_up(&self) {
        let _ = self.watch().wait_for(|state| state.reachability == Reachability::Up).await;
    }

    /// Waits until a server is up that takes the node's credential.
    pub async fn until_accepted(&self) {
        let _ = self.watch().wait_for(|state| state.accepts_node).await;
    }

    /// After a failed request: whether the failure turns out to be an outage.
    pub async fn judged_down(&self) -> bool {
        let (mut state, epoch) = (self.watch(), self.state().epoch);
        let judged = state.wait_for(|state| state.reachability == Reachability::Down || state.epoch != epoch);
        tokio::time::timeout(self.answer_deadline(), judged)
            .await
            .is_ok_and(|state| state.is_ok_and(|state| state.reachability == Reachability::Down))
    }

    fn servers(&self) -> impl Iterator<Item = &Arc<Server>> {
        self.server_set.servers.iter().chain(self.server_set.relay_for(self.for_heartbeat))
    }

    /// How long a healthy server may stay silent before something held is served instead.
    pub fn answer_deadline(&self) -> Duration {
        self.servers().map(|server| server.answer_deadline()).max().unwrap_or_default()
    }

    /// The longest among the servers.
    pub fn round_trip(&self) -> Duration {
        self.servers().map(|server| server.connections.round_trip.lock().estimate()).max().unwrap_or_default()
    }

    /// Waits for `work` until a deadline. While the link is busy the answer may only be waiting its
    /// turn, so the wait then goes on for up to `further`.
    pub async fn wait_longer_if_busy<T>(
        &self,
        until: Instant,
        further: Duration,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        let mut work = std::pin::pin!(work);
        let mut deadline = until;
        loop {
            if let Ok(outcome) = tokio::time::timeout_at(deadline, &mut work).await {
                return Some(outcome);
            }
            deadline = Instant::now() + self.answer_deadline();
            if !self.is_busy() || deadline > until + further {
                return None;
            }
        }
    }

    /// Whether replies have lately been arriving in bulk from any server.
    pub fn is_busy(&self) -> bool {
        self.servers().any(|server| server.is_busy())
    }

    /// Ends when a watch that is opened now should be opened again, to leave the heartbeats' connection.
    pub fn next_backlog(&self) -> impl Future<Output = ()> + use<> {
        let sharing = self.servers().filter(|server| !server.connections.has_had_a_backlog());
        let backlogs = Vec::from_iter(sharing.map(|server| Box::pin(server.next_backlog())));
        async move {
            if backlogs.is_empty() {
                std::future::pending::<()>().await;
            }
            futures_util::future::select_all(backlogs).await;
        }
    }

    /// How long it is since any server sent anything.
    pub fn silence(&self) -> Duration {
        self.servers().filter_map(|server| server.silence()).min().unwrap_or_default()
    }

    /// Whether the server that is used next says that it is ready. Until then it refuses what it will allow.
    pub async fn is_ready(&self) -> bool {
        self.call(&Credential::Node, Call::get("/readyz")).await.is_ok_and(|reply| !reply.status.is_server_error())
    }

    /// Ends every connection, so that each server must prove itself again.
    pub fn disconnect(&self) {
        self.servers().for_each(|server| server.disconnect());
    }

    /// Of the servers as they are reached directly.
    pub fn report(&self) -> Vec<ServerReport> {
        self.server_set.servers.iter().map(|server| server.report()).collect()
    }

    /// The state of the way through a peer, if the link has one.
    pub fn relay_report(&self) -> Option<ServerReport> {
        self.server_set.relay.get().map(|relay| relay.server.report())
    }

    /// This node's address on its latest connection to a healthy server.
    pub fn local_address(&self) -> Option<IpAddr> {
        self.healthy().first()?.local_address()
    }

    /// A bare connection to a server, for a peer, and that server's name. It ends when the server is judged down.
    pub async fn connect_directly(&self) -> Result<(impl Io + use<>, String), Error> {
        let server = self.state().is_direct().then(|| self.healthy().into_iter().next()).flatten();
        server.ok_or(Error::Unreachable)?.connect_bare().await
    }

    /// In the order in which to try them.
    fn healthy(&self) -> Vec<&Server> {
        let mut healthy =
            Vec::from_iter(self.servers().map(Arc::as_ref).filter(|server| server.reachability() == Reachability::Up));
        if self.server_set.balancing == Balancing::RoundRobin && !healthy.is_empty() {
            let turn = self.server_set.turn.fetch_add(1, Ordering::Relaxed) % healthy.len();
            healthy.rotate_left(turn);
        }
        healthy.sort_by_key(|server| server.is_demoted());
        healthy
    }

    async fn candidates(&self) -> Vec<&Server> {
        self.judged_up().await;
        self.healthy()
    }

    /// Sends a request whose URI is a path and query. It fails when its server is judged down. A GET
    /// is repeated elsewhere after a failure or the server's own 5xx; anything else only if it was never sent.
    pub async fn send(&self, credential: &Credential, request: Request<Body>) -> Result<Response<Body>, Error> {
        let (candidates, mut request, mut outcome) = (self.candidates().await, Some(request), Err(Error::Unreachable));
        // The second round finds new connections where a server has just closed its old ones.
        for (index, server) in candidates.repeat(2).into_iter().enumerate() {
            let Some(next) = request.take().filter(|_| index < candidates.len() || outcome.is_err()) else { break };
            let repeat = repeatable(&next);
            let is_own = is_answered_by_the_api_server(next.uri());
            // Any other write may have been failed by a webhook, on every server alike.
            let is_own = is_own && (next.method() == Method::GET || next.uri().path().contains("/kube-node-lease/"));
            let names_a_version = next.uri().query().is_some_and(|query| query.contains("resourceVersion="));
            match Box::pin(server.send(credential, next)).await {
                // A 504 then says that the client's version is too large.
                Ok(response) if response.status() == StatusCode::GATEWAY_TIMEOUT && names_a_version => {
                    return Ok(response);
                }
                Ok(response) if response.status().is_server_error() && is_own => {
                    server.demote();
                    (outcome, request) = (Ok(response), repeat);
                }
                Ok(response) => return Ok(response),
                Err((error, unsent)) => {
                    (outcome, request) = (outcome.or(Err(error)), unsent.map(|unsent| *unsent).or(repeat))
                }
            }
        }
        outcome
    }

    /// Sends a request that asks to switch protocols, on an HTTP/1.1 connection of its own.
    pub async fn upgrade(&self, credential: &Credential, request: Request<Body>) -> Result<Response<Body>, Error> {
        Box::pin(self.candidates().await.first().ok_or(Error::Unreachable)?.upgrade(credential, request)).await
    }

    /// Sends a request of the hub's own and reads the whole reply, within progress deadlines.
    pub async fn call(&self, credential: &Credential, call: Call<'_>) -> Result<Reply, Error> {
        let response = tokio::time::timeout(self.stall_limit(), self.open(credential, call))
            .await
            .map_err(|_| Error::Stalled)??;
        Reply::read(response, self.pause_limit(), || {}).await
    }

    /// Sends a request of the hub's own, and leaves the reply's body to the caller.
    pub async fn open(&self, credential: &Credential, call: Call<'_>) -> Result<Response<Body>, Error> {
        // An empty body has a type too: no events are still events in some encoding.
        let has_body = call.method != Method::GET;
        let mut request = Request::builder().method(call.method).uri(call.uri).header(header::ACCEPT, call.accept);
        request = request.header(header::USER_AGENT, USER_AGENT);
        if let Some(client) = call.client {
            request = request.extension(OnBehalfOf(client));
        }
        if call.gzip {
            request = request.header(header::ACCEPT_ENCODING, "gzip");
        }
        if has_body {
            request = request.header(header::CONTENT_TYPE, call.content_type);
        }
        let request = request.body(response::body(call.body)).map_err(|error| Error::from_cause(&error))?;
        Box::pin(self.send(credential, request)).await
    }

    /// How long a reply that has begun may pause, on a connection that is otherwise alive.
    pub fn pause_limit(&self) -> Duration {
        self.answer_deadline() * 8
    }

    /// How long a reply may take to begin. The API server itself gives up after a minute.
    pub fn stall_limit(&self) -> Duration {
        Duration::from_secs(60) + self.answer_deadline()
    }
}

fn repeatable(request: &Request<Body>) -> Option<Request<Body>> {
    (request.method() == Method::GET && hyper::body::Body::is_end_stream(request.body())).then(|| {
        let mut copy = Request::new(response::body(""));
        (*copy.uri_mut(), *copy.headers_mut()) = (request.uri().clone(), request.headers().clone());
        *copy.extensions_mut() = request.extensions().clone();
        copy
    })
}

/// A request that the hub makes for itself. JSON both ways, unless changed.
pub struct Call<'a> {
    pub method: Method,
    pub uri: &'a str,
    pub accept: &'a str,
    pub gzip: bool,
    pub content_type: &'a str,
    pub body: Bytes,
    /// Whom metrics name, in place of the hub.
    pub client: Option<Arc<str>>,
}

impl<'a> Call<'a> {
    /// A GET that accepts JSON.
    pub fn get(uri: &'a str) -> Self {
        Self::write(Method::GET, uri, Bytes::new())
    }

    /// A request that sends and accepts JSON.
    pub fn write(method: Method, uri: &'a str, body: impl Into<Bytes>) -> Self {
        Self {
            method,
            uri,
            accept: "application/json",
            gzip: true,
            content_type: "application/json",
            body: body.into(),
            client: None,
        }
    }
}
