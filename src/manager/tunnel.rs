//! The tunnel's port. Hubs open tunnels and streams of deltas on it, and API servers use it as their HTTP CONNECT proxy.

mod hubs;
mod replicas;
mod route;
mod trust;

use std::{
    io,
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use http::{Method, Request, Response, StatusCode, header};
use hyper::{body::Incoming, ext::ReasonPhrase};
use hyper_util::rt::TokioIo;
use jiff::Timestamp;
use parking_lot::Mutex;
use rustix::net::sockopt;
use tokio::{
    io::copy_bidirectional,
    net::TcpStream,
    sync::{Semaphore, watch},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tracing::{debug, warn};

use super::{Flags, deltas::Deltas, health::Figures, node::Nodes};
use crate::{
    api::{
        Encoding, Status, delta,
        fleet::REPORT_ANNOTATION,
        response::{self, Body},
    },
    fleet::idle,
    listener::{self, Handler, Peer},
    sys::{logs::printable, tasks::Tasks},
    upstream::{Io, Reply},
};
use hubs::Hubs;
use replicas::Replicas;
use route::{Route, route};
use trust::Caller;
pub use trust::Trust;

/// Of one replica, counting those that are still being opened.
const STREAM_LIMIT: usize = 4096;
/// It is long enough for a hub to come back after a replica's restart. The API server waits for 30 s.
const TUNNEL_WAIT: Duration = Duration::from_secs(20);
/// For a node whose heartbeats do not arrive either.
const SHORT_WAIT: Duration = Duration::from_secs(3);
const SEARCH_PAUSE: Duration = Duration::from_millis(500);
const CONNECT_LIMIT: Duration = Duration::from_secs(10);
/// An idle hub pings sooner, so this costs the WAN nothing.
const KEEPALIVE_AFTER: Duration = Duration::from_secs(60);
/// Of a hub's refusal.
const REFUSAL_BYTES: usize = 4096;

/// An open connection to a target.
struct Stream {
    io: Box<dyn Io>,
    /// For a stream in a tunnel of this replica's: what keeps that tunnel in use, and its end.
    tunnel: Option<(watch::Receiver<()>, CancellationToken)>,
}

/// Why there is no stream through a tunnel.
enum Failure {
    /// The tunnel is not there, or has just ended. It is worth looking again.
    Absent,
    /// By the hub.
    Refused(Status),
}

impl Failure {
    async fn read(refusal: Response<Body>) -> Self {
        let refuse = if refusal.status() == StatusCode::FORBIDDEN { Status::forbidden } else { Status::unavailable };
        let body = Reply::read_up_to(REFUSAL_BYTES, None, refusal, CONNECT_LIMIT, || {}).await;
        let status = body.ok().and_then(|reply| reply.json().ok()).unwrap_or_default();
        Self::Refused(refuse(format!("{:.300}", status["message"].as_str().unwrap_or("the hub has refused"))))
    }
}

/// Serves hubs, API servers and other replicas, each by its certificate.
pub struct Port {
    trust: Arc<Trust>,
    nodes: Arc<Nodes>,
    takes_tunnels: bool,
    deltas: Option<Arc<Deltas>>,
    hubs: Hubs,
    replicas: Replicas,
    room: Arc<Semaphore>,
    figures: Arc<Figures>,
    tasks: Tasks,
}

impl Port {
    pub fn new(
        flags: &Flags,
        trust: &Arc<Trust>,
        nodes: &Arc<Nodes>,
        deltas: Option<Arc<Deltas>>,
        figures: &Arc<Figures>,
        tasks: &Tasks,
    ) -> Arc<Self> {
        Arc::new(Self {
            trust: Arc::clone(trust),
            nodes: Arc::clone(nodes),
            takes_tunnels: flags.tunnel,
            deltas,
            hubs: Hubs::new(figures),
            replicas: Replicas { addresses: flags.tunnel_replicas.clone(), trust: Arc::clone(trust) },
            room: Semaphore::new(STREAM_LIMIT).into(),
            figures: Arc::clone(figures),
            tasks: tasks.clone(),
        })
    }

    /// Listens until the tasks stop.
    pub fn serve(self: Arc<Self>, address: SocketAddr) -> io::Result<()> {
        let port = listener::bind(address)?;
        // Connections inherit these. A quiet stream would otherwise outlive an API server's machine.
        sockopt::set_socket_keepalive(&port, true)?;
        sockopt::set_tcp_keepidle(&port, KEEPALIVE_AFTER)?;
        sockopt::set_tcp_keepintvl(&port, KEEPALIVE_AFTER / 6)?;
        let (mut tls, tasks) = (self.trust.server_config().map_err(io::Error::other)?, self.tasks.clone());
        // Every request here is an upgrade of HTTP/1.1.
        tls.alpn_protocols.clear();
        listener::serve(port, Some(tls), self, &tasks);
        Ok(())
    }

    /// A hub does not say which node it is for: its certificate does.
    fn take_tunnel(
        self: Arc<Self>,
        node: String,
        expires: Timestamp,
        request: Request<Incoming>,
    ) -> Result<Response<Body>, Status> {
        if request.uri().path() != idle::PATH
            || request.headers().get(header::UPGRADE).is_none_or(|to| to != idle::PROTOCOL)
        {
            return Err(Status::no_such_path());
        }
        if !self.nodes.views().contains_key(node.as_str()) {
            return Err(Status::forbidden(format!("the cluster has no Node named {node:?}")));
        }
        let upgrade = hyper::upgrade::on(request);
        self.tasks.clone().spawn_for_request(async move {
            let Ok(upgraded) = upgrade.await else { return };
            let good_for = expires.duration_since(Timestamp::now()).try_into().unwrap_or_default();
            self.hubs.keep(node, Box::new(TokioIo::new(upgraded)), good_for).await;
        });
        Ok(response::upgraded(idle::PROTOCOL))
    }

    /// Another replica gets only what this one has a tunnel for, so that there is never a second hop.
    async fn connect(
        self: Arc<Self>,
        is_for_a_replica: bool,
        request: Request<Incoming>,
    ) -> Result<Response<Body>, Status> {
        let target = request.uri().authority().and_then(|target| Some((target.host().to_owned(), target.port_u16()?)));
        let (host, port) = target.ok_or_else(|| Status::bad_request("a CONNECT names a host and a port"))?;
        let permit = Arc::clone(&self.room).try_acquire_owned();
        let permit =
            permit.map_err(|_| Status::too_many_requests(format!("the manager has {STREAM_LIMIT} streams already")))?;
        let Stream { mut io, tunnel } = match is_for_a_replica {
            true => self.hubs.open(&host, port).await.map_err(|failure| match failure {
                Failure::Absent => Status::no_such_path(),
                Failure::Refused(status) => status,
            })?,
            false => self.open(&host, port).await.inspect_err(|status| {
                self.figures.failed_streams.fetch_add(1, Relaxed);
                warn!(host, port, cause = status.message(), "cannot open a stream");
            })?,
        };
        let upgrade = hyper::upgrade::on(request);
        self.tasks.clone().spawn_for_request(async move {
            self.figures.streams.fetch_add(1, Relaxed);
            let (_in_use, ended) = tunnel.unzip();
            let spliced = async {
                copy_bidirectional(&mut TokioIo::new(upgrade.await.map_err(io::Error::other)?), &mut io).await
            };
            if let Some(Err(error)) = ended.unwrap_or_default().run_until_cancelled(spliced).await {
                debug!(host, port, %error, "a stream broke");
            }
            self.figures.streams.fetch_sub(1, Relaxed);
            drop(permit);
        });
        Ok(Response::new(response::body("")))
    }

    async fn open(&self, host: &str, port: u16) -> Result<Stream, Status> {
        let node = self.nodes.views().get(host).cloned();
        match route(host, port, node.as_deref(), self.hubs.has(host)) {
            Route::OnlyKubelet(own) => Err(Status::forbidden(format!("the tunnel of {host} leads only to port {own}"))),
            Route::Direct(host) => {
                let connect = async { timeout(CONNECT_LIMIT, TcpStream::connect((host.as_str(), port))).await? };
                let unanswered = |error| Status::unavailable(format!("poolhub-manager cannot reach {host}: {error}"));
                let stream = connect.await.map_err(unanswered)?;
                let _ = stream.set_nodelay(true);
                Ok(Stream { io: Box::new(stream), tunnel: None })
            }
            Route::Tunnel => {
                let (wait, advice) = match node.is_some_and(|node| node.is_heard()) {
                    true => (
                        TUNNEL_WAIT,
                        format!("See poolhub status there, or remove {REPORT_ANNOTATION} if it has no hub"),
                    ),
                    false => (SHORT_WAIT, "Its heartbeats do not arrive either".into()),
                };
                let unasked = Mutex::new(None);
                let note = |cause| *unasked.lock() = Some(format!(". One replica could not be asked: {cause}"));
                let found = timeout(wait, Box::pin(self.search(host, port, &note))).await;
                let advice = advice + &unasked.into_inner().unwrap_or_default();
                found
                    .unwrap_or_else(|_| Err(Status::unavailable(format!("the tunnel of {host} is not open. {advice}"))))
            }
        }
    }

    /// Looks until it finds the tunnel. One that is here may be silent, while the hub has opened another elsewhere.
    async fn search(&self, node: &str, port: u16, note: &(impl Fn(String) + Sync)) -> Result<Stream, Status> {
        let until_found = async |is_here: bool| loop {
            match if is_here { self.hubs.open(node, port).await } else { self.replicas.open(node, port, note).await } {
                Ok(stream) => return Ok(stream),
                Err(Failure::Refused(status)) => return Err(status),
                Err(Failure::Absent) => sleep(SEARCH_PAUSE).await,
            }
        };
        let elsewhere = async {
            if self.hubs.has(node) {
                sleep(SEARCH_PAUSE * 2).await;
            }
            until_found(false).await
        };
        tokio::select! { found = until_found(true) => found, found = elsewhere => found }
    }
}

impl Handler for Port {
    type Client = Caller;
    const HEADER_BYTES: usize = listener::SMALL_HEADER_BYTES;
    const NEEDS_CERTIFICATE: bool = true;

    fn identify(&self, peer: &Peer) -> Caller {
        self.trust.identify(peer.certificate.as_ref())
    }

    async fn handle(self: Arc<Self>, caller: Caller, request: Request<Incoming>) -> Response<Body> {
        let answer = match (caller, request.method() == Method::CONNECT) {
            (Caller::Hub(node, expires), false) if request.uri().path() == delta::PATH => match self.deltas.clone() {
                Some(deltas) => Box::pin(deltas.open(node, expires, request)).await,
                None => Err(Status::forbidden("the manager runs without --deltas")),
            },
            _ if !self.takes_tunnels => Err(Status::forbidden("the manager runs with --tunnel=false")),
            (Caller::Hub(node, expires), false) => self.take_tunnel(node, expires, request),
            (Caller::ApiServer, true) => Box::pin(self.connect(false, request)).await,
            (Caller::Replica, true) => Box::pin(self.connect(true, request)).await,
            (Caller::Other(name), true) => Err(Status::forbidden(format!("{name:?} is not in --api-server-names"))),
            (Caller::Hub(..), true) => Err(Status::forbidden("only the API server may open a stream")),
            (_, false) => Err(Status::forbidden("a tunnel needs a node's client certificate")),
        };
        answer.unwrap_or_else(|status| {
            // The status line is all that the API server shows its client.
            let mut response = status.response(Encoding::Json);
            if let Ok(reason) = ReasonPhrase::try_from(printable(status.message())) {
                response.extensions_mut().insert(reason);
            }
            response
        })
    }
}
