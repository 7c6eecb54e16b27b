//! One connection to a server. It is ended, with every request on it, when it falls silent.

use std::{
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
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
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::Instant,
};
use tokio_rustls::client::TlsStream;
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

use super::{Error, Io, packets::CoalescedWrites, window::Windowed};
use crate::{api::response::Body, sys::tasks::Tasks};

/// What the hub holds of one reply that its client does not read.
pub const STREAM_WINDOW: u32 = 128 << 10;
/// hyper's own limit is never reached. [`Windowed`] keeps the real one.
const CONNECTION_WINDOW: u32 = 1 << 30;

/// A reply may carry many warnings.
const HEADER_BYTES: u32 = 2 << 20;

/// What has crossed all the connections to one server.
#[derive(Default)]
pub struct Traffic {
    pub received: AtomicU64,
    pub sent: AtomicU64,
    pub open: AtomicU64,
    /// When bytes last arrived, or the other end took some that had been waiting.
    pub last_heard: Mutex<Option<Instant>>,
    /// When the last two blocks of `BLOCK_BYTES` were complete.
    pub blocks_read: Mutex<[Option<Instant>; 2]>,
    /// When replies were last seen to wait behind others.
    pub backlog: tokio::sync::watch::Sender<Option<Instant>>,
}

impl Traffic {
    /// The bytes of both directions.
    pub fn total(&self) -> u64 {
        self.received.load(Relaxed) + self.sent.load(Relaxed)
    }
}

const BLOCK_BYTES: u64 = 4096;

/// What a socket shares with those who watch over it.
pub struct SocketActivity {
    last_read: Mutex<Instant>,
    /// When a reader last took data that had arrived earlier, from when hyper counts its pings. Or when the other end
    /// last took bytes that had been waiting, behind which a ping waits too.
    last_taken: Mutex<Instant>,
    /// Cancelled to end the socket, and when it has ended.
    pub ended: CancellationToken,
}

impl SocketActivity {
    /// When bytes last arrived.
    pub fn last_read(&self) -> Instant {
        *self.last_read.lock()
    }

    /// A slow reader or a long upload may put the next ping off by this much, and no more.
    pub fn last_sign_of_life(&self) -> Instant {
        self.last_read().max(*self.last_taken.lock()).min(self.last_read() + Duration::from_secs(60))
    }
}

/// A stream that counts its bytes and can be ended from outside.
pub struct Socket {
    stream: Box<dyn Io>,
    traffic: Arc<Traffic>,
    pub activity: Arc<SocketActivity>,
    /// One for each direction, since each may be polled by another task.
    ended: [Pin<Box<WaitForCancellationFutureOwned>>; 2],
    /// The last write found the send buffer full.
    is_blocked: bool,
}

impl Socket {
    pub fn new(stream: Box<dyn Io>, traffic: &Arc<Traffic>, ended: CancellationToken) -> Self {
        traffic.open.fetch_add(1, Relaxed);
        let waits = [(); 2].map(|()| Box::pin(ended.clone().cancelled_owned()));
        let activity =
            Arc::new(SocketActivity { last_read: Instant::now().into(), last_taken: Instant::now().into(), ended });
        Self { stream, traffic: Arc::clone(traffic), activity, ended: waits, is_blocked: false }
    }

    fn check(&mut self, direction: usize, cx: &mut Context<'_>) -> io::Result<()> {
        match self.ended[direction].as_mut().poll(cx) {
            Poll::Ready(()) => Err(io::Error::new(io::ErrorKind::TimedOut, "the connection fell silent")),
            Poll::Pending => Ok(()),
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.traffic.open.fetch_sub(1, Relaxed);
        self.activity.ended.cancel();
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.check(0, cx)?;
        let before = buf.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buf))?;
        let length = (buf.filled().len() - before) as u64;
        let earlier = self.traffic.received.fetch_add(length, Relaxed);
        let now = Instant::now();
        if earlier % BLOCK_BYTES + length >= BLOCK_BYTES {
            let mut blocks = self.traffic.blocks_read.lock();
            *blocks = [blocks[1], Some(now)];
        }
        *self.activity.last_read.lock() = now;
        if buf.filled().len() > before {
            *self.traffic.last_heard.lock() = Some(now);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[io::IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.check(1, cx)?;
        let write = Pin::new(&mut self.stream).poll_write_vectored(cx, bufs)?;
        let was_blocked = std::mem::replace(&mut self.is_blocked, write.is_pending());
        let written = ready!(write);
        // Only acknowledgements make room. The API server says nothing until a frame of up to 256 KiB is whole.
        if was_blocked {
            *self.activity.last_taken.lock() = Instant::now();
            *self.traffic.last_heard.lock() = Some(Instant::now());
        }
        self.traffic.sent.fetch_add(written as u64, Relaxed);
        Poll::Ready(Ok(written))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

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
        let sending: BoxFuture<Result<Response<Incoming>, TrySendError<_>>> = match &mut *self.sender.lock() {
            Sender::Http2(sender, _) => sender.try_send_request(request).boxed(),
            Sender::Http1(sender) => sender.try_send_request(request).boxed(),
        };
        match sending.await {
            Ok(response) => Ok(response.map(|body| {
                // The body holds the connection, and so counts towards its load.
                body.inspect_frame(move |_| *self.activity.last_taken.lock() = Instant::now())
                    .map_err(io::Error::other)
                    .boxed_unsync()
            })),
            Err(mut error) => Err((Error::from_cause(error.error()), error.take_message().map(Box::new))),
        }
    }
}
