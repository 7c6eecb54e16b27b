//! The accept loop that every port shares: limits, TLS, and draining.

mod inherited;
mod passing;
mod permits;
mod write_timeout;

use std::{
    convert::Infallible,
    io,
    net::SocketAddr,
    sync::{Arc, atomic::AtomicU32},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http::{Request, Response, StatusCode};
use http_body_util::BodyExt;
use hyper::{
    body::{Body as HttpBody, Incoming},
    server::conn::{http1, http2},
    service::Service,
};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::{ServerConfig, pki_types::CertificateDer};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpSocket, TcpStream},
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tracing::{debug, warn};

use crate::{
    api::{
        Status,
        response::{self, Body},
    },
    sys::tasks::Tasks,
};
pub use inherited::{inherit, turn_away_others};
pub use passing::{splice, until_stopping};
use permits::ConnectionPermit;
pub use permits::{open_connections, raise_descriptor_limit};
use write_timeout::WriteTimeout;

/// For a port that no client of the API server's uses.
pub const SMALL_HEADER_BYTES: usize = 16 << 10;
const HEADER_COUNT: usize = 256;
const FIRST_REQUEST_LIMIT: Duration = Duration::from_secs(1);
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
/// Longer than the 90 s for which Go keeps an idle connection, so that the client closes first.
const IDLE_LIMIT: Duration = Duration::from_secs(120);

/// Anyone on the site's network can make a connection without a certificate. So those are few and short.
static BEING_REFUSED: tokio::sync::Semaphore = tokio::sync::Semaphore::const_new(8);
const REFUSAL_LIMIT: Duration = Duration::from_secs(5);

/// The other end of a connection.
pub struct Peer {
    pub remote: SocketAddr,
    pub local: SocketAddr,
    pub secure: bool,
    pub certificate: Option<CertificateDer<'static>>,
    /// Changes whenever anything arrives on the connection, a ping too.
    pub reads: Arc<AtomicU32>,
}

/// What serves the requests of one port.
pub trait Handler: Send + Sync + 'static {
    /// What the handler needs to know of a connection's peer.
    type Client: Clone + Send + Sync + 'static;

    fn identify(&self, peer: &Peer) -> Self::Client;

    /// The limit on a request's head. By default it is twice what the API server takes.
    const HEADER_BYTES: usize = 2 << 20;

    /// Whether a peer without a certificate gets nothing but a refusal.
    const NEEDS_CERTIFICATE: bool = false;

    /// Whether it may connect when others have taken all the room.
    fn is_node(&self, _: &Self::Client) -> impl Future<Output = bool> + Send {
        std::future::ready(false)
    }

    fn handle(
        self: Arc<Self>,
        client: Self::Client,
        request: Request<Incoming>,
    ) -> impl Future<Output = Response<Body>> + Send;
}

/// The token is cancelled by the connection's first request.
struct Serving<H: Handler>(Arc<H>, H::Client, CancellationToken);

impl<H: Handler> Service<Request<Incoming>> for Serving<H> {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;

    fn call(&self, request: Request<Incoming>) -> Self::Future {
        self.2.cancel();
        // hyper applies its limit only to a head that is still incomplete after a read.
        let size: usize = request.headers().iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
        if size > H::HEADER_BYTES {
            let refusal = response::whole(
                StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
                "text/plain",
                format!("the headers are over {} KiB\n", H::HEADER_BYTES >> 10),
            );
            return std::future::ready(Ok(refusal)).boxed();
        }
        Arc::clone(&self.0).handle(self.1.clone(), request).map(Ok).boxed()
    }
}

/// Serves until `tasks` stops, and then lets the requests under way finish.
pub fn serve<H: Handler>(listener: TcpListener, tls: Option<ServerConfig>, handler: Arc<H>, tasks: &Tasks) {
    let (tls, group) = (tls.map(|config| TlsAcceptor::from(Arc::new(config))), tasks.clone());
    tasks.spawn(async move {
        loop {
            match listener.accept().await {
                Ok((stream, remote)) => {
                    let Some(permit) = ConnectionPermit::take(remote.ip()) else { continue };
                    let served =
                        accept(stream, permit.is_reserved, tls.clone(), Arc::clone(&handler), group.stopping().clone());
                    group.spawn_for_connection(async move {
                        served.await.unwrap_or_else(|error| debug!(%error, "a client's connection failed"));
                        drop(permit);
                    });
                }
                Err(error) => {
                    warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_millis(250)).await;
                }
            }
        }
    });
}

async fn accept<H: Handler>(
    stream: TcpStream,
    is_reserved: bool,
    tls: Option<TlsAcceptor>,
    handler: Arc<H>,
    stopping: CancellationToken,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut peer = Peer {
        remote: stream.peer_addr()?,
        local: stream.local_addr()?,
        secure: tls.is_some(),
        certificate: None,
        reads: Arc::default(),
    };
    if is_reserved && !handler.is_node(&handler.identify(&peer)).await {
        return Ok(());
    }
    let stream = WriteTimeout::new(stream, Arc::clone(&peer.reads));
    let Some(tls) = tls else {
        return Box::pin(speak(stream, false, &peer, handler, stopping)).await.map_err(io::Error::other);
    };
    let stream = Box::new(Box::pin(timeout(HANDSHAKE_LIMIT, tls.accept(stream))).await??);
    let session = stream.get_ref().1;
    peer.certificate = session.peer_certificates().and_then(<[_]>::first).cloned();
    let http2 = session.alpn_protocol() == Some(b"h2");
    let speaking = Box::pin(speak(stream, http2, &peer, handler, stopping));
    if H::NEEDS_CERTIFICATE && peer.certificate.is_none() {
        let _permit = BEING_REFUSED.try_acquire().map_err(io::Error::other)?;
        return timeout(REFUSAL_LIMIT, speaking).await?.map_err(io::Error::other);
    }
    speaking.await.map_err(io::Error::other)
}

async fn speak<H: Handler>(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    http2: bool,
    peer: &Peer,
    handler: Arc<H>,
    stopping: CancellationToken,
) -> hyper::Result<()> {
    let client = handler.identify(peer);
    let asked = CancellationToken::new();
    let service = Serving(handler, client, asked.clone());
    macro_rules! until_drained {
        ($connection:expr) => {{
            let mut connection = Box::pin($connection);
            if let Some(outcome) = stopping.run_until_cancelled(&mut connection).await {
                return outcome;
            }
            // One that was accepted just before the stop would otherwise be closed with its request unread.
            if let Ok(Some(outcome)) = timeout(FIRST_REQUEST_LIMIT, asked.run_until_cancelled(&mut connection)).await {
                return outcome;
            }
            connection.as_mut().graceful_shutdown();
            connection.await
        }};
    }
    if http2 {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder
            .timer(TokioTimer::new())
            .keep_alive_interval(IDLE_LIMIT / 4)
            .max_header_list_size(H::HEADER_BYTES as u32);
        until_drained!(builder.serve_connection(TokioIo::new(stream), service))
    } else {
        let mut builder = http1::Builder::new();
        builder
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE_LIMIT)
            .max_buf_size(H::HEADER_BYTES)
            .max_headers(HEADER_COUNT);
        until_drained!(builder.serve_connection(TokioIo::new(stream), service).with_upgrades())
    }
}

/// Reads a request's body whole, refusing one that is over `limit` or that pauses for too long.
pub async fn read_whole(mut body: impl HttpBody<Data = Bytes> + Unpin, limit: usize) -> Result<Bytes, Status> {
    const PAUSE_LIMIT: Duration = Duration::from_secs(30);
    let mut bytes = Vec::new();
    while bytes.len() as u64 + body.size_hint().lower() <= limit as u64 {
        match tokio::time::timeout(PAUSE_LIMIT, body.frame()).await {
            Ok(None) => return Ok(bytes.into()),
            Ok(Some(Ok(frame))) => bytes.extend_from_slice(&frame.into_data().unwrap_or_default()),
            _ => return Err(Status::bad_request("the request's body did not arrive whole")),
        }
    }
    Err(Status::too_large(limit))
}

/// What a TLS listener offers by ALPN.
pub fn protocols() -> Vec<Vec<u8>> {
    vec![b"h2".to_vec(), b"http/1.1".to_vec()]
}

/// Takes the socket that systemd passed for this address, if there is one.
pub fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    if let Some(passed) = inherited::claim(address) {
        return passed;
    }
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    if let Err(error) = socket.bind(address) {
        if error.kind() != io::ErrorKind::AddrNotAvailable {
            return Err(error);
        }
        // The hub starts before the network, so the node's address may not be there yet.
        warn!(%address, "this node has no such address; listening for when it does");
        rustix::net::sockopt::set_ip_freebind(&socket, true)?;
        socket.bind(address)?;
    }
    socket.listen(1024)
}
