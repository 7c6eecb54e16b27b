//! Connections to a set of equivalent servers: their health, the choice among them, and deadlines.

mod connection;
mod dial;
mod health;
mod reply;

mod server;
mod timing;

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, header};
use tokio::sync::watch;

use crate::{
    api::{
        Malformed, is_built_in_path,
        response::{self, Body},
    },
    netlink,
    store::Table,
    tasks::Tasks,
};
pub use dial::{Address, HttpProxy, Tls};
pub use health::Verdict;
pub use reply::Reply;
use server::Server;
pub use timing::Timing;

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
    pub fn caller(mut authorization: HeaderValue) -> Self {
        // Keeps it out of debug output. The price is that HTTP/2 sends it in full every time.
        authorization.set_sensitive(true);
        Self::Caller(authorization)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Balancing {
    RoundRobin,
    /// The first healthy server in the configured order.
    Priority,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no server is reachable")]
    Unreachable,
    #[error("the server stopped sending")]
    Stalled,
    #[error("the reply is too large to hold")]
    TooLarge,
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error("{0}")]
    Failed(String),
}

impl Error {
    fn from_cause(error: &(dyn std::error::Error + 'static)) -> Self {
        let causes = std::iter::successors(Some(error), |error| error.source());
        Self::Failed(Vec::from_iter(causes.map(ToString::to_string)).join(": "))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LinkState {
    /// Up if any server is; Down once all are.
    pub verdict: Verdict,
    /// Rises whenever a server is reached anew. What was learnt of the servers before may be void.
    pub epoch: u64,
    /// Some server is up and does not answer 401 to the node's credential.
    pub accepts_node: bool,
}

pub struct LinkConfig {
    /// What logs call these servers.
    pub name: &'static str,
    pub addresses: Vec<Address>,
    pub balancing: Balancing,
    pub tls: Arc<dyn Tls>,
    pub timing: Timing,
}

pub struct ServerReport {
    pub address: String,
    pub healthy: bool,
    pub problem: Option<String>,
    pub round_trip: Duration,
    pub bytes_received: u64,
    pub bytes_sent: u64,
}

pub struct Link {
    servers: Vec<Arc<Server>>,
    balancing: Balancing,
    turn: AtomicUsize,
    state: watch::Sender<LinkState>,
}

impl Link {
    /// Starts judging the servers. `round_trips` remembers each one's across restarts.
    pub fn start(config: LinkConfig, round_trips: &Arc<Table<Duration>>, tasks: &Tasks) -> Arc<Self> {
        let server =
            |address| Arc::new(Server::new(config.name, address, &config.tls, config.timing, round_trips, tasks));
        let link = Arc::new(Self {
            servers: config.addresses.into_iter().map(server).collect(),
            balancing: config.balancing,
            turn: AtomicUsize::new(0),
            state: watch::Sender::new(LinkState { verdict: Verdict::Unknown, epoch: 0, accepts_node: false }),
        });
        let network_changes = netlink::changes(tasks);
        for server in &link.servers {
            let link = Arc::clone(&link);
            tasks.spawn(
                Arc::clone(server).monitor(network_changes.clone(), move |reconnected| link.publish(reconnected)),
            );
        }
        link
    }

    fn publish(&self, reconnected: bool) {
        let verdict = self.servers.iter().map(|server| server.verdict()).max().unwrap_or(Verdict::Down);
        self.state.send_if_modified(|state| {
            let accepts_node = self.servers.iter().any(|server| server.accepts_node());
            let new = LinkState { verdict, epoch: state.epoch + u64::from(reconnected), accepts_node };
            std::mem::replace(state, new) != new
        });
    }

    pub fn state(&self) -> LinkState {
        *self.state.borrow()
    }

    pub fn is_up(&self) -> bool {
        self.state().verdict == Verdict::Up
    }

    pub fn watch(&self) -> watch::Receiver<LinkState> {
        self.state.subscribe()
    }

    /// Whether a server is reachable, waiting for the first verdict after a start.
    pub async fn judged_up(&self) -> bool {
        self.watch()
            .wait_for(|state| state.verdict != Verdict::Unknown)
            .await
            .is_ok_and(|state| state.verdict == Verdict::Up)
    }

    pub async fn until_up(&self) {
        let _ = self.watch().wait_for(|state| state.verdict == Verdict::Up).await;
    }

    /// Waits until a server is up that takes the node's credential.
    pub async fn until_accepted(&self) {
        let _ = self.watch().wait_for(|state| state.accepts_node).await;
    }

    /// After a failed request: whether the failure turns out to be an outage.
    pub async fn judged_down(&self) -> bool {
        let mut state = self.watch();
        let down = state.wait_for(|state| state.verdict == Verdict::Down);
        tokio::time::timeout(self.patience(), down).await.is_ok()
    }

    /// How long a healthy server may stay silent before something held is served instead.
    pub fn patience(&self) -> Duration {
        self.servers.iter().map(|server| server.patience()).max().unwrap_or_default()
    }

    /// Ends every connection, so that each server must prove itself again.
    pub fn disconnect(&self) {
        self.servers.iter().for_each(|server| server.disconnect());
    }

    pub fn report(&self) -> Vec<ServerReport> {
        self.servers.iter().map(|server| server.report()).collect()
    }

    /// The healthy servers, in the order in which to try them.
    async fn candidates(&self) -> Vec<&Server> {
        self.judged_up().await;
        let mut healthy =
            Vec::from_iter(self.servers.iter().map(Arc::as_ref).filter(|server| server.verdict() == Verdict::Up));
        if self.balancing == Balancing::RoundRobin && !healthy.is_empty() {
            let turn = self.turn.fetch_add(1, Ordering::Relaxed) % healthy.len();
            healthy.rotate_left(turn);
        }
        healthy.sort_by_key(|server| server.is_shunned());
        healthy
    }

    /// Sends a request whose URI is a path and query. It fails when its server is judged down. A GET
    /// is repeated elsewhere after a failure or a 5xx; anything else only if it was never sent.
    pub async fn send(&self, credential: &Credential, request: Request<Body>) -> Result<Response<Body>, Error> {
        let (candidates, mut request, mut outcome) = (self.candidates().await, Some(request), Err(Error::Unreachable));
        // The second round finds new connections where a server has just closed its old ones.
        for (index, server) in candidates.repeat(2).into_iter().enumerate() {
            let Some(next) = request.take().filter(|_| index < candidates.len() || outcome.is_err()) else { break };
            let (repeat, is_own) = (repeatable(&next), is_built_in_path(next.uri().path()));
            match server.send(credential, next).await {
                Ok(response) if response.status().is_server_error() && is_own => {
                    server.shun();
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
        self.candidates().await.first().ok_or(Error::Unreachable)?.upgrade(credential, request).await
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
        let mut request = Request::builder().method(call.method).uri(call.uri).header(header::ACCEPT, call.accept);
        request = request.header(header::USER_AGENT, concat!("poolhub/", env!("CARGO_PKG_VERSION")));
        if call.gzip {
            request = request.header(header::ACCEPT_ENCODING, "gzip");
        }
        if !call.body.is_empty() {
            request = request.header(header::CONTENT_TYPE, call.content_type);
        }
        self.send(credential, request.body(response::body(call.body)).map_err(|error| Error::from_cause(&error))?).await
    }

    /// How long a reply that has begun may pause, on a connection that is otherwise alive.
    pub fn pause_limit(&self) -> Duration {
        self.patience() * 8
    }

    /// How long a reply may take to begin. The API server itself gives up after a minute.
    pub fn stall_limit(&self) -> Duration {
        Duration::from_secs(60) + self.patience()
    }
}

fn repeatable(request: &Request<Body>) -> Option<Request<Body>> {
    (request.method() == Method::GET && hyper::body::Body::is_end_stream(request.body())).then(|| {
        let mut copy = Request::new(response::body(""));
        (*copy.uri_mut(), *copy.headers_mut()) = (request.uri().clone(), request.headers().clone());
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
}

impl<'a> Call<'a> {
    pub fn get(uri: &'a str) -> Self {
        Self::write(Method::GET, uri, Bytes::new())
    }

    pub fn write(method: Method, uri: &'a str, body: impl Into<Bytes>) -> Self {
        Self {
            method,
            uri,
            accept: "application/json",
            gzip: true,
            content_type: "application/json",
            body: body.into(),
        }
    }
}
