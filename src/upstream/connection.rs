//! One connection to a server. It is ended, with every request on it, when it falls silent.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::{
    body::Incoming,
    client::conn::{TrySendError, http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_rustls::client::TlsStream;
use tokio_util::sync::CancellationToken;

use super::{
    Error,
    packets::CoalescedWrites,
    socket::{Socket, SocketActivity},
    window::Windowed,
};
use crate::{
    api::{Target, Verb, response::Body},
    sys::tasks::Tasks,
};

/// What the hub holds of one reply that its client does not read.
pub const STREAM_WINDOW: u32 = 128 << 10;
/// hyper's own limit is never reached. [`Windowed`] keeps the real one.
const CONNECTION_WINDOW: u32 = 1 << 30;

/// A reply may carry many warnings.
const HEADER_BYTES: u32 = 2 << 20;

enum Sender {
    /// With the number of streams that the server allows.
    Http2(http2::SendRequest<Body>, Arc<AtomicUsize>),
    /// For upgrades, and for servers behind a balancer without HTTP/2.
    Http1(http1::SendRequest<Body>),
}

/// Whoever has a request on a connection holds a clone of it, so the count of clones is its load.
pub struct Connection {
    sender: Mutex<Sender>,
    pub multiplexed: bool,
    pub activity: Arc<SocketActivity>,
    /// Cancelled when it takes no new requests. Those under way may go on.
    pub retired: CancellationToken,
    pub last_used: Mutex<Instant>,
}

impl Connection {
    /// The connection is retired when its credential is `outdated`.
    pub async fn handshake(
        stream: TlsStream<Socket>,
        ping_after: Duration,
        outdated: &CancellationToken,
        tasks: &Tasks,
    ) -> Result<Arc<Self>, Error> {
        let failed = |error: hyper::Error| Error::from_cause(&error);
        let activity = Arc::clone(&stream.get_ref().0.activity);
        let multiplexed = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        let retired = outdated.child_token();
        let retire = retired.clone().drop_guard();
        let sender = if multiplexed {
            let mut builder = http2::Builder::new(TokioExecutor::new());
            builder.initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(CONNECTION_WINDOW);
            // hyper only sends the pings. The server's watchdog judges them, by a deadline that
            // follows the round trip and takes any byte for a sign of life.
            builder.timer(TokioTimer::new()).keep_alive_interval(ping_after).keep_alive_while_idle(true);
            builder.keep_alive_timeout(Duration::from_secs(600)).max_header_list_size(HEADER_BYTES);
            activity.gather_bursts();
            let backlog = stream.get_ref().0.traffic.backlog.clone();
            let stream = TokioIo::new(Windowed::new(CoalescedWrites::new(stream), backlog));
            let (sender, mut driver) = builder.handshake(stream).await.map_err(failed)?;
            let streams = Arc::new(AtomicUsize::new(driver.current_max_send_streams()));
            let allowed = Arc::clone(&streams);
            let driver = std::future::poll_fn(move |cx| {
                allowed.store(driver.current_max_send_streams(), Relaxed);
                driver.poll_unpin(cx)
            });
            tasks.spawn(driver.map(|_| drop(retire)));
            Sender::Http2(sender, streams)
        } else {
            let (mut sender, driver) = http1::handshake(TokioIo::new(stream)).await.map_err(failed)?;
            tasks.spawn(driver.with_upgrades().map(|_| drop(retire)));
            sender.ready().await.map_err(failed)?;
            Sender::Http1(sender)
        };
        Ok(Arc::new(Self {
            sender: Mutex::new(sender),
            multiplexed,
            activity,
            retired,
            last_used: Mutex::new(Instant::now()),
        }))
    }

    /// Requests under way, given that the pool holds one clone.
    pub fn load(self: &Arc<Self>) -> usize {
        Arc::strong_count(self) - 1
    }

    /// Whether it can take another request now.
    pub fn has_room(self: &Arc<Self>) -> bool {
        match &*self.sender.lock() {
            Sender::Http2(sender, streams) => !sender.is_closed() && self.load() < streams.load(Relaxed),
            Sender::Http1(sender) => sender.is_ready() && self.load() == 0,
        }
    }

    /// A failure hands the request back if it was never sent.
    pub async fn send(
        self: Arc<Self>,
        request: Request<Body>,
    ) -> Result<Response<Body>, (Error, Option<Box<Request<Body>>>)> {
        *self.last_used.lock() = Instant::now();
        let is_watch =
            matches!(Target::parse(request.method(), request.uri()), Ok(Some(Target { verb: Verb::Watch, .. })));
        let awaited = self.activity.await_reply();
        let sending: BoxFuture<Result<Response<Incoming>, TrySendError<_>>> = match &mut *self.sender.lock() {
            Sender::Http2(sender, _) => sender.try_send_request(request).boxed(),
            Sender::Http1(sender) => sender.try_send_request(request).boxed(),
        };
        match sending.await {
            Ok(response) => Ok(response.map(|body| {
                // The body holds the connection, and so counts towards its load. Of a watch, only the head is awaited.
                let awaited = Some(awaited).filter(|_| !is_watch);
                let note = move |_: &_| {
                    self.activity.note_taken();
                    if awaited.is_none() {
                        self.activity.note_message();
                    }
                };
                body.inspect_frame(note).map_err(io::Error::other).boxed_unsync()
            })),
            Err(mut error) => Err((Error::from_cause(error.error()), error.take_message().map(Box::new))),
        }
    }
}
