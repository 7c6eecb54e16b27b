//! The connections to one server, by credential and lane.

use std::{net::IpAddr, sync::Arc, time::Duration};

use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::{
    sys::tasks::Tasks,
    upstream::{
        Address, Credential, Dialer, Error, LinkConfig, Socket, Timing, Tls, Traffic, connection::Connection, dial,
        timing::RoundTrip, watchdog::Watchdog,
    },
};

const IDLE_LIMIT: Duration = Duration::from_secs(90);
const CONNECTIONS_PER_CREDENTIAL: usize = 256;
/// How long requests keep to their lanes after a backlog, or after a connection to a healthy server has fallen silent.
const LANES_FOR: Duration = Duration::from_secs(600);

/// Everything shares one connection, until one stalls while the server is reachable. On a link that
/// drops large packets a large reply would otherwise take kubelet's heartbeat with it each time.
#[derive(Clone, Copy, PartialEq)]
pub enum Lane {
    Main,
    /// After a backlog, also the node's lists and watches, other than those of its Pods and its Node.
    Watches,
    /// Any other read, each on a connection of its own. Also any request that is likely to get a 401,
    /// since the API server then closes the connection.
    Alone,
}

type Pool = Arc<Mutex<Vec<Arc<Connection>>>>;

/// Dials a server, pools the connections, and ends those that fall silent.
pub struct Connections {
    pub address: Address,
    /// The only names that its certificate is checked against. A peer may choose among them, and add none.
    names: Vec<ServerName<'static>>,
    pub local_address: Mutex<Option<IpAddr>>,
    pub dialer: Arc<dyn Dialer>,
    pub tls: Arc<dyn Tls>,
    pub timing: Timing,
    pub tasks: Tasks,
    pub round_trip: Arc<Mutex<RoundTrip>>,
    pub traffic: Arc<Traffic>,
    /// By credential and lane, each with a lock that lets one request dial for all.
    pools: [[(Pool, tokio::sync::Mutex<()>); 3]; 3],
    /// When a connection last fell silent, unless that turned out to be an outage.
    pub last_silence: Arc<Mutex<Option<Instant>>>,
    /// Cancelled and replaced when the server is judged down, which ends everything sent to it.
    outage: Mutex<CancellationToken>,
}

impl Connections {
    /// `addresses` is one, unless the dialer may lead to any of several.
    pub fn new(config: &LinkConfig, addresses: Vec<Address>, round_trip: RoundTrip, tasks: &Tasks) -> Self {
        Self {
            address: addresses[0].clone(),
            names: addresses.into_iter().map(|address| address.server_name).collect(),
            local_address: Mutex::default(),
            tls: Arc::clone(&config.tls),
            dialer: Arc::clone(&config.dialer),
            timing: config.timing,
            tasks: tasks.clone(),
            round_trip: Arc::new(Mutex::new(round_trip)),
            traffic: Arc::default(),
            pools: Default::default(),
            last_silence: Arc::default(),
            outage: Mutex::new(tasks.stopping().child_token()),
        }
    }

    /// Whether reads keep to their lanes, because a connection has fallen silent.
    pub fn has_stalled(&self) -> bool {
        self.last_silence.lock().is_some_and(|at| at.elapsed() < LANES_FOR)
    }

    /// Cancelled at the next [`Self::disconnect`].
    pub fn current_outage(&self) -> CancellationToken {
        self.outage.lock().clone()
    }

    fn pools_of(&self, credential: &Credential) -> &[(Pool, tokio::sync::Mutex<()>); 3] {
        // The API server closes a connection after an anonymous request, so those stay apart too.
        &self.pools[match credential {
            Credential::Node => 0,
            Credential::Caller(_) => 1,
            Credential::None => 2,
        }]
    }

    /// A pooled connection that has room, or else a new one.
    pub async fn get(&self, credential: &Credential, lane: Lane) -> Result<Arc<Connection>, Error> {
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

    /// A new connection, which is not pooled.
    pub async fn dial(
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
    pub fn adopt(&self, credential: &Credential, lane: Lane, connection: &Arc<Connection>) {
        let pool = Arc::clone(&self.pools_of(credential)[lane as usize].0);
        let last_silence = Arc::clone(&self.last_silence);
        let traffic = Arc::clone(&self.traffic);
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
                let server_heard = traffic.last_heard.lock().unwrap_or(last_heard);
                let Some(wake) = watchdog.poll(now, last_heard, server_heard, answer) else {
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

    /// Whether the node's bulk is kept apart from its heartbeats.
    pub fn has_had_a_backlog(&self) -> bool {
        self.traffic.backlog.borrow().is_some_and(|at| at.elapsed() < LANES_FOR)
    }

    /// Ends every connection, and every request on them.
    pub fn disconnect(&self) {
        std::mem::replace(&mut *self.outage.lock(), self.tasks.stopping().child_token()).cancel();
    }
}
