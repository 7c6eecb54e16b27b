//! One server: its connections by credential, and what is known of it.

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
use rustls::pki_types::ServerName;
use tokio::{
    sync::Notify,
    time::{Instant, sleep_until, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    Address, Credential, Dialer, Error, LinkConfig, Reachability, ServerReport, Timing, Tls,
    connection::{Connection, Socket, Traffic},
    dial,
    origin::{self, Expectation},
    timing::RoundTrip,
    watchdog::Watchdog,
};
use crate::{
    api::{Target, Verb, is_answered_by_the_api_server, response::Body},
    meter::{self, Flight, Labels, Latencies, Meter, OnBehalfOf},
    store::{Table, Urgency},
    sys::{clock, tasks::Tasks},
};

/// How long one attempt to connect may go on after the server is judged down, so that a slow link is found at all.
const ATTEMPT_LIMIT: Duration = Duration::from_secs(20);
const IDLE_LIMIT: Duration = Duration::from_secs(90);
const CONNECTIONS_PER_CREDENTIAL: usize = 256;

/// How long a server that has answered 5xx is tried last.
const DEMOTED_FOR: Duration = Duration::from_secs(30);
/// How long requests keep to their lanes after a backlog, or after a connection to a healthy server has fallen silent.
const LANES_FOR: Duration = Duration::from_secs(600);

/// Everything shares one connection, until one stalls while the server is reachable. On a link that
/// drops large packets a large reply would otherwise take kubelet's heartbeat with it each time.
#[derive(Clone, Copy, PartialEq)]
enum Lane {
    Main,
    /// After a backlog, also the node's lists and watches, other than those of its Pods and its Node.
    Watches,
    /// Any other read, each on a connection of its own. Also any request that is likely to get a 401,
    /// since the API server then closes the connection.
    Alone,
}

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

type Pool = Arc<Mutex<Vec<Arc<Connection>>>>;

pub struct Server {
    name: &'static str,
    sets_clock: bool,
    label: String,
    address: Address,
    /// The only names that its certificate is checked against. A peer may choose among them, and add none.
    names: Vec<ServerName<'static>>,
    local_address: Mutex<Option<IpAddr>>,
    dialer: Arc<dyn Dialer>,
    tls: Arc<dyn Tls>,
    timing: Timing,
    tasks: Tasks,
    reachability: Mutex<Reachability>,
    round_trip: Arc<Mutex<RoundTrip>>,
    remembered: Arc<Table<Duration>>,
    traffic: Arc<Traffic>,
    requests: Arc<Meter>,
    latencies: Arc<Latencies>,
    /// By credential and lane, each with a lock that lets one request dial for all.
    pools: [[(Pool, tokio::sync::Mutex<()>); 3]; 3],
    /// When a connection last fell silent, unless that turned out to be an outage.
    last_silence: Arc<Mutex<Option<Instant>>>,
    last_server_error: Mutex<Option<Instant>>,
    /// Cancelled and replaced when the server is judged down, which ends everything sent to it.
    outage: Mutex<CancellationToken>,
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
        Self {
            name: config.name,
            sets_clock: config.sets_clock,
            label,
            address: addresses[0].clone(),
            names: addresses.into_iter().map(|address| address.server_name).collect(),
            local_address: Mutex::default(),
            tls: Arc::clone(&config.tls),
            dialer: Arc::clone(&config.dialer),
            timing: config.timing,
            tasks: tasks.clone(),
            reachability: Mutex::new(Reachability::Unknown),
            round_trip: Arc::new(Mutex::new(round_trip)),
            remembered: Arc::clone(remembered),
            traffic: Arc::default(),
            requests: Arc::default(),
            latencies: Arc::default(),
            pools: Default::default(),
            last_silence: Arc::default(),
            last_server_error: Mutex::default(),
            outage: Mutex::new(tasks.stopping().child_token()),
            unready_since: Mutex::default(),
            refuses_node: Mutex::default(),
            problem: Mutex::default(),
            refused_node_at: Mutex::default(),
            sets_audit_id: AtomicBool::default(),
            needs_recheck: AtomicBool::default(),
            suspicion: Notify::new(),
        }
    }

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

    pub fn local_address(&self) -> Option<IpAddr> {
        *self.local_address.lock()
    }

    pub fn stretch(&self, deadline: Duration) -> Duration {
        self.round_trip.lock().stretch(deadline)
    }

    pub async fn connect_bare(&self) -> Result<(Socket, String), Error> {
        let dialled = self.until_outage(self.dialer.dial(&self.address)).await?;
        Ok((
            Socket::new(dialled.stream, &self.traffic, self.current_outage().child_token()),
            self.address.server_name.to_str().into(),
        ))
    }

    pub fn accepts_node(&self) -> bool {
        self.reachability() == Reachability::Up && !*self.refuses_node.lock()
    }

    pub fn demote(&self) {
        *self.last_server_error.lock() = Some(Instant::now());
    }

    pub fn is_demoted(&self) -> bool {
        self.last_server_error.lock().is_some_and(|at| at.elapsed() < DEMOTED_FOR)
    }

    /// Whether it is sending much more than pings and heartbeats bring.
    pub fn is_busy(&self) -> bool {
        let is_within = |at: Option<Instant>, time| at.is_some_and(|at| at.elapsed() < time);
        let [earlier, later] = *self.traffic.blocks_read.lock();
        is_within(later, self.answer_deadline()) && is_within(earlier, self.answer_deadline() * 2)
    }

    /// Whether the node's bulk is kept apart from its heartbeats.
    pub fn has_had_a_backlog(&self) -> bool {
        self.traffic.backlog.borrow().is_some_and(|at| at.elapsed() < LANES_FOR)
    }

    /// Ends when a backlog is next seen.
    pub fn next_backlog(&self) -> impl Future<Output = ()> + use<> {
        let mut backlog = self.traffic.backlog.subscribe();
        async move { _ = backlog.changed().await }
    }

    pub fn silence(&self) -> Option<Duration> {
        self.traffic.last_read.lock().map(|at| at.elapsed())
    }

    fn lane_of(&self, credential: &Credential, request: &Request<Body>) -> Lane {
        let was_refused = self.refused_node_at.lock().is_some_and(|at| at.elapsed() < DEMOTED_FOR);
        if *credential == Credential::Node && (was_refused || *self.refuses_node.lock()) {
            return Lane::Alone;
        }
        let is_watch = || request.uri().query().is_some_and(|query| query.contains("watch=true"));
        match request.method() == Method::GET && self.last_silence.lock().is_some_and(|at| at.elapsed() < LANES_FOR) {
            true if is_watch() => Lane::Watches,
            true => Lane::Alone,
            false if *credential == Credential::Node && self.has_had_a_backlog() && is_bulk(request) => Lane::Watches,
            false => Lane::Main,
        }
    }

    pub fn answer_deadline(&self) -> Duration {
        self.stretch(self.timing.timeout)
    }

    pub fn report(&self) -> ServerReport {
        ServerReport {
            address: self.label.clone(),
            healthy: self.reachability() == Reachability::Up,
            problem: self.problem.lock().clone(),
            silent_for: self.silence(),
            round_trip: self.round_trip.lock().estimate(),
            bytes_received: self.traffic.received.load(Relaxed),
            bytes_sent: self.traffic.sent.load(Relaxed),
            connections: self.traffic.open.load(Relaxed),
            requests: Arc::clone(&self.requests),
            latencies: Arc::clone(&self.latencies),
        }
    }

    pub async fn send(
        &self,
        credential: &Credential,
        request: Request<Body>,
    ) -> Result<Response<Body>, (Error, Option<Box<Request<Body>>>)> {
        let lane = self.lane_of(credential, &request);
        let connection = match self.until_outage(self.connection(credential, lane)).await {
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
                self.tls.reload().await;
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

    pub async fn upgrade(&self, credential: &Credential, request: Request<Body>) -> Result<Response<Body>, Error> {
        let connection = self
            .until_outage(Box::pin(self.dial(&self.address, credential, &[b"http/1.1"], self.current_outage())))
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
        *request.uri_mut() = self.address.uri(&path, connection.multiplexed).map_err(|error| (error, None))?;
        let host = HeaderValue::from_str(self.address.authority().as_str()).ok().filter(|_| !connection.multiplexed);
        let authorization = match credential {
            Credential::Node => self.tls.node_token(),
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
        self.latencies.observe([flight.verb, ""], latency);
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
        let (key, mut round_trip) = (self.label.clone(), self.round_trip.lock());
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

    fn current_outage(&self) -> CancellationToken {
        self.outage.lock().clone()
    }

    async fn until_outage<T>(&self, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        if self.reachability() != Reachability::Up {
            return Err(Error::Unreachable);
        }
        let work =
            self.current_outage().run_until_cancelled_owned(timeout(ATTEMPT_LIMIT + self.answer_deadline(), work));
        work.await.ok_or(Error::Unreachable)?.map_err(|_| Error::Stalled)?
    }

    fn pools_of(&self, credential: &Credential) -> &[(Pool, tokio::sync::Mutex<()>); 3] {
        // The API server closes a connection after an anonymous request, so those stay apart too.
        &self.pools[match credential {
            Credential::Node => 0,
            Credential::Caller(_) => 1,
            Credential::None => 2,
        }]
    }

    async fn connection(&self, credential: &Credential, lane: Lane) -> Result<Arc<Connection>, Error> {
        let (pool, dialling) = &self.pools_of(credential)[lane as usize];
        let existing = || {
            pool.lock()
                .iter()
                .find(|connection| {
                    !connection.retired.is_cancelled()
                        && connection.has_room()
                        && (lane != Lane::Alone || connection.load() == 0)
                })
                .cloned()
        };
        if let Some(connection) = existing() {
            return Ok(connection);
        }
        let _dialling = dialling.lock().await;
        if let Some(connection) = existing() {
            return Ok(connection);
        }
        if pool.lock().len() >= CONNECTIONS_PER_CREDENTIAL {
            return Err(Error::Failed(format!(
                "all {CONNECTIONS_PER_CREDENTIAL} connections to {} are busy",
                self.address
            )));
        }
        let is_for_backlog = lane == Lane::Watches && self.has_had_a_backlog();
        let address = if is_for_backlog { &Box::new(self.address.with_small_window()) } else { &self.address };
        let connection = Box::pin(self.dial(address, credential, &[b"h2", b"http/1.1"], self.current_outage())).await?;
        self.adopt(credential, lane, &connection);
        Ok(connection)
    }

    async fn dial(
        &self,
        address: &Address,
        credential: &Credential,
        protocols: &[&[u8]],
        ended_by: CancellationToken,
    ) -> Result<Arc<Connection>, Error> {
        let as_node = *credential == Credential::Node;
        let outdated = if as_node { self.tls.next_change() } else { CancellationToken::new() };
        let connector = dial::connector(&*self.tls, as_node, protocols)?;
        let dialled = self.dialer.dial(address).await?;
        *self.local_address.lock() = dialled.local;
        let name = self
            .names
            .iter()
            .find(|name| dialled.server.as_deref() == Some(&name.to_str()))
            .unwrap_or(&self.address.server_name);
        let socket = Socket::new(dialled.stream, &self.traffic, ended_by.child_token());
        let stream = connector.connect(name.clone(), socket).await.map_err(|error| dial::explain(&error))?;
        Box::pin(Connection::handshake(stream, self.timing.ping_after(), &outdated, &self.tasks)).await
    }

    /// Pools a connection, under a watchdog that ends it when it falls silent and drops it when idle.
    fn adopt(&self, credential: &Credential, lane: Lane, connection: &Arc<Connection>) {
        let pool = Arc::clone(&self.pools_of(credential)[lane as usize].0);
        let last_silence = Arc::clone(&self.last_silence);
        pool.lock().push(Arc::clone(connection));
        let (activity, retired, multiplexed) =
            (Arc::clone(&connection.activity), connection.retired.clone(), connection.multiplexed);
        let (timing, round_trip, outage) = (self.timing, Arc::clone(&self.round_trip), self.current_outage());
        self.tasks.spawn(async move {
            let is_wanted = |connection: &Arc<Connection>| {
                !connection.retired.is_cancelled()
                    && (connection.load() > 0 || connection.last_used.lock().elapsed() < IDLE_LIMIT)
            };
            let mut watchdog = Watchdog::new(Instant::now(), timing.ping_after());
            loop {
                pool.lock().retain(is_wanted);
                if outage.is_cancelled() || activity.ended.is_cancelled() {
                    break;
                }
                let now = Instant::now();
                let last_heard = if multiplexed { activity.last_sign_of_life() } else { now };
                let answer = round_trip.lock().stretch(timing.timeout);
                let Some(wake) = watchdog.poll(now, last_heard, answer) else {
                    *last_silence.lock() = Some(now);
                    break;
                };
                tokio::select! {
                    () = sleep_until(wake) => {}
                    () = outage.cancelled() => {}
                    () = activity.ended.cancelled() => {}
                }
            }
            activity.ended.cancel();
            retired.cancel();
            pool.lock().retain(is_wanted);
        });
    }

    /// Ends every connection, and every request on them.
    pub fn disconnect(&self) {
        std::mem::replace(&mut *self.outage.lock(), self.tasks.stopping().child_token()).cancel();
    }
}
