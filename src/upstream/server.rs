//! One server: its connections by credential, and what is known of it.

mod connections;
mod monitor;

use std::{
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::BodyExt;
use parking_lot::Mutex;
use prometheus::{HistogramVec, Opts};

use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

use super::{
    Address, Credential, Error, LinkConfig, Reachability, ServerReport, Socket,
    connection::Connection,
    origin::{self, Expectation},
    timing::RoundTrip,
};
use crate::{
    api::{Target, Verb, is_answered_by_the_api_server, response::Body},
    meter::{self, Flight, Labels, Meter, OnBehalfOf},
    store::{Table, Urgency},
    sys::{clock, tasks::Tasks},
};

use connections::{Connections, Lane};
pub use monitor::monitor;

/// How long one attempt to connect may go on after the server is judged down, so that a slow link is found at all.
const ATTEMPT_LIMIT: Duration = Duration::from_secs(20);

/// How long a server that has answered 5xx is tried last.
const DEMOTED_FOR: Duration = Duration::from_secs(30);

fn is_bulk(request: &Request<Body>) -> bool {
    let target = Target::parse(request.method(), request.uri()).ok().flatten();
    target.is_some_and(|target| {
        let is_the_nodes_own = target.resource.is_among("pods nodes") && target.parameter("fieldSelector").is_some();
        // The hub's check of the cloud's history holds every feed up.
        let is_the_check =
            target.verb == Verb::List && target.parameter("fieldSelector") == Some("metadata.name=kubernetes");
        matches!(target.verb, Verb::List | Verb::Watch) && !is_the_nodes_own && !is_the_check
    })
}

/// Sends requests to one server, and holds what its monitor has found out.
pub struct Server {
    name: &'static str,
    sets_clock: bool,
    label: String,
    pub(super) connections: Connections,
    reachability: Mutex<Reachability>,
    remembered: Arc<Table<Duration>>,
    requests: Arc<Meter>,
    latencies: HistogramVec,
    last_server_error: Mutex<Option<Instant>>,
    unready_since: Mutex<Option<Instant>>,
    /// It answers 401 to the node's credential.
    refuses_node: Mutex<bool>,
    /// Why the last attempt to reach it failed.
    problem: Mutex<Option<String>>,
    /// When it last answered 401 to a request of the node's, unless it has accepted one since.
    refused_node_at: Mutex<Option<Instant>>,
    /// Its last probe had an `Audit-Id`, so a reply without one is another server's.
    sets_audit_id: AtomicBool,
    /// Another server has answered in its place, and no probe has cleared it since.
    needs_recheck: AtomicBool,
    /// Asks for a probe now.
    suspicion: Notify,
}

impl Server {
    /// `addresses` is one, unless the dialer may lead to any of several.
    pub fn new(
        config: &LinkConfig,
        label: String,
        addresses: Vec<Address>,
        remembered: &Arc<Table<Duration>>,
        tasks: &Tasks,
    ) -> Self {
        let mut round_trip = RoundTrip::default();
        if let Some(known) = remembered.get(&label) {
            round_trip.record(*known);
        }
        let latencies = Opts::new("poolhub_upstream_duration_seconds", "Time until the cloud's reply begins.");
        let latencies = meter::latencies(latencies.const_label("server", &label), &["verb"]);
        Self {
            name: config.name,
            sets_clock: config.sets_clock,
            label,
            connections: Connections::new(config, addresses, round_trip, tasks),
            reachability: Mutex::new(Reachability::Unknown),
            remembered: Arc::clone(remembered),
            requests: Arc::default(),
            latencies,
            last_server_error: Mutex::default(),
            unready_since: Mutex::default(),
            refuses_node: Mutex::default(),
            problem: Mutex::default(),
            refused_node_at: Mutex::default(),
            sets_audit_id: AtomicBool::default(),
            needs_recheck: AtomicBool::default(),
            suspicion: Notify::new(),
        }
    }

    /// What the health check last found.
    pub fn reachability(&self) -> Reachability {
        *self.reachability.lock()
    }

    /// While no monitor runs, it counts as down.
    pub fn rest(&self) {
        (*self.reachability.lock(), *self.problem.lock()) = (Reachability::Down, None);
    }

    /// A monitor is about to run.
    pub fn expect(&self) {
        *self.reachability.lock() = Reachability::Unknown;
    }

    /// The address from which this node last reached it.
    pub fn local_address(&self) -> Option<IpAddr> {
        *self.connections.local_address.lock()
    }

    /// A deadline, made longer by the round trip to this server.
    pub fn stretch(&self, deadline: Duration) -> Duration {
        self.connections.round_trip.lock().stretch(deadline)
    }

    /// Whether it is up, and does not answer 401 to the node's credential.
    pub fn accepts_node(&self) -> bool {
        self.reachability() == Reachability::Up && !*self.refuses_node.lock()
    }

    /// It has failed a request, so other servers are tried first for a while.
    pub fn demote(&self) {
        *self.last_server_error.lock() = Some(Instant::now());
    }

    /// Whether it has lately failed a request.
    pub fn is_demoted(&self) -> bool {
        self.last_server_error.lock().is_some_and(|at| at.elapsed() < DEMOTED_FOR)
    }

    /// Whether it is sending much more than pings and heartbeats bring.
    pub fn is_busy(&self) -> bool {
        let is_within = |at: Option<Instant>, time| at.is_some_and(|at| at.elapsed() < time);
        let [earlier, later] = *self.connections.traffic.blocks_read.lock();
        is_within(later, self.answer_deadline()) && is_within(earlier, self.answer_deadline() * 2)
    }

    /// Ends when a backlog is next seen.
    pub fn next_backlog(&self) -> impl Future<Output = ()> + use<> {
        let mut backlog = self.connections.traffic.backlog.subscribe();
        async move { _ = backlog.changed().await }
    }

    /// The time since it last sent anything.
    pub fn silence(&self) -> Option<Duration> {
        self.connections.traffic.last_heard.lock().map(|at| at.elapsed())
    }

    fn lane_of(&self, credential: &Credential, request: &Request<Body>) -> Lane {
        let was_refused = self.refused_node_at.lock().is_some_and(|at| at.elapsed() < DEMOTED_FOR);
        if *credential == Credential::Node && (was_refused || *self.refuses_node.lock()) {
            return Lane::Alone;
        }
        let is_watch = || request.uri().query().is_some_and(|query| query.contains("watch=true"));
        match request.method() == Method::GET && self.connections.has_stalled() {
            true if is_watch() => Lane::Watches,
            true => Lane::Alone,
            false if *credential == Credential::Node && self.connections.has_had_a_backlog() && is_bulk(request) => {
                Lane::Watches
            }
            false => Lane::Main,
        }
    }

    /// How long its answer may take.
    pub fn answer_deadline(&self) -> Duration {
        self.stretch(self.connections.timing.timeout)
    }

    /// Its state now.
    pub fn report(&self) -> ServerReport {
        ServerReport {
            address: self.label.clone(),
            healthy: self.reachability() == Reachability::Up,
            problem: self.problem.lock().clone(),
            silent_for: self.silence(),
            round_trip: self.connections.round_trip.lock().estimate(),
            bytes_received: self.connections.traffic.received.load(Relaxed),
            bytes_sent: self.connections.traffic.sent.load(Relaxed),
            connections: self.connections.traffic.open.load(Relaxed),
            requests: Arc::clone(&self.requests),
            latencies: self.latencies.clone(),
        }
    }

    /// An error comes with the request if that was never sent, so that another server can be tried.
    pub async fn send(
        &self,
        credential: &Credential,
        request: Request<Body>,
    ) -> Result<Response<Body>, (Error, Option<Box<Request<Body>>>)> {
        let lane = self.lane_of(credential, &request);
        let connection = match self.until_outage(self.connections.get(credential, lane)).await {
            Ok(connection) => connection,
            Err(error) => {
                self.suspicion.notify_waiters();
                return Err((error, Some(request.into())));
            }
        };
        let expects_object = is_answered_by_the_api_server(request.uri());
        let response = self.send_on(Arc::clone(&connection), credential, request).await?;
        let response = self.check_origin(response, expects_object).await.map_err(|error| (error, None))?;
        if *credential == Credential::Node {
            let is_refused = response.status() == StatusCode::UNAUTHORIZED;
            *self.refused_node_at.lock() = is_refused.then(Instant::now);
            if is_refused {
                connection.retired.cancel();
                self.connections.tls.reload().await;
            }
        }
        Ok(response)
    }

    /// Another server's reply fails the request. The probes decide whether it fails the link.
    async fn check_origin(&self, response: Response<Body>, object: bool) -> Result<Response<Body>, Error> {
        let expected = Expectation { audit_id: self.sets_audit_id.load(Relaxed), object };
        let checked = origin::check(response, expected).await;
        if let Err(Error::Foreign(_)) = checked {
            self.needs_recheck.store(true, Relaxed);
            self.suspicion.notify_one();
        }
        checked
    }

    /// Sends a request for an upgrade, on an HTTP/1.1 connection of its own.
    pub async fn upgrade(&self, credential: &Credential, request: Request<Body>) -> Result<Response<Body>, Error> {
        let connection = self
            .until_outage(Box::pin(self.connections.dial(
                &self.connections.address,
                credential,
                &[b"http/1.1"],
                self.connections.current_outage(),
            )))
            .await?;
        // Not checked for its origin: the API server passes kubelet's refusal on as it is.
        self.send_on(connection, credential, request).await.map_err(|(error, _)| error)
    }

    async fn send_on(
        &self,
        connection: Arc<Connection>,
        credential: &Credential,
        mut request: Request<Body>,
    ) -> Result<Response<Body>, (Error, Option<Box<Request<Body>>>)> {
        let (path, flight) = (request.uri().clone(), self.begin(credential, &request));
        let is_own = self.sets_clock && (path == "/readyz" || is_answered_by_the_api_server(&path));
        *request.uri_mut() =
            self.connections.address.uri(&path, connection.multiplexed).map_err(|error| (error, None))?;
        let host = HeaderValue::from_str(self.connections.address.authority().as_str())
            .ok()
            .filter(|_| !connection.multiplexed);
        let authorization = match credential {
            Credential::Node => self.connections.tls.node_token(),
            Credential::Caller(authorization) => Some(authorization.clone()),
            Credential::None => None,
        };
        for (name, value) in [(header::HOST, host), (header::AUTHORIZATION, authorization)] {
            request.headers_mut().remove(&name);
            request.headers_mut().extend(value.map(|value| (name, value)));
        }
        let response = connection.send(request).await.map_err(|(error, mut unsent)| {
            if let Some(request) = &mut unsent {
                *request.uri_mut() = path;
            }
            (error, unsent)
        })?;
        if let Some(date) =
            response.headers().get(header::DATE).filter(|_| is_own && origin::has_audit_id(response.headers()))
        {
            clock::set(date.as_bytes());
        }
        let latency = flight.answered();
        self.record_round_trip(latency);
        self.latencies.with_label_values(&[flight.verb]).observe(latency.as_secs_f64());
        Ok(response.map(|body| body.inspect_frame(move |frame| flight.count(frame)).boxed_unsync()))
    }

    fn begin(&self, credential: &Credential, request: &Request<Body>) -> Flight {
        let client = request
            .extensions()
            .get()
            .map_or_else(|| meter::client_of(request.headers()), |OnBehalfOf(client)| client.to_string());
        let target = Target::parse(request.method(), request.uri()).ok().flatten();
        let flight = self
            .requests
            .begin(Labels::new(client, request.method(), target.as_ref()), *credential == Credential::Node);
        flight.series.bytes_sent.fetch_add(hyper::body::Body::size_hint(request.body()).lower(), Relaxed);
        flight
    }

    fn record_round_trip(&self, sample: Duration) {
        let (key, mut round_trip) = (self.label.clone(), self.connections.round_trip.lock());
        round_trip.record(sample);
        let known = self.remembered.get(&key);
        if round_trip.differs_from(known.as_deref().copied().unwrap_or_default()) {
            // A link that keeps changing must not wear the flash.
            self.remembered.put(
                &key,
                round_trip.estimate(),
                if known.is_some() { Urgency::Hour } else { Urgency::Minute },
            );
        }
    }

    /// A connection without TLS, for a peer's tunnel, and the name that the server's certificate must have.
    pub async fn connect_bare(&self) -> Result<(Socket, String), Error> {
        let dialled = self.until_outage(self.connections.dialer.dial(&self.connections.address)).await?;
        Ok((
            Socket::new(dialled.stream, &self.connections.traffic, self.connections.current_outage().child_token()),
            self.connections.address.server_name.to_str().into(),
        ))
    }

    async fn until_outage<T>(&self, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        if self.reachability() != Reachability::Up {
            return Err(Error::Unreachable);
        }
        let work = self
            .connections
            .current_outage()
            .run_until_cancelled_owned(timeout(ATTEMPT_LIMIT + self.answer_deadline(), work));
        work.await.ok_or(Error::Unreachable)?.map_err(|_| Error::Stalled)?
    }

    /// Ends every connection, and every request on them.
    pub fn disconnect(&self) {
        self.connections.disconnect();
    }
}
