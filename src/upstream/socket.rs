//! The stream under a connection: what it has carried and when, its pauses, and its end.

use std::{
    any::Any,
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::{Instant, Sleep, sleep_until},
};
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

use super::{
    Io,
    bursts::{Bursts, GATHER_BYTES},
    packets::ThinLinkSocket,
};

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
    /// Absent unless bursts are gathered.
    bursts: Mutex<Option<Bursts>>,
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

    /// A reader has taken data.
    pub fn note_taken(&self) {
        *self.last_taken.lock() = Instant::now();
    }

    /// A watch has taken a frame, which is mostly one event.
    pub fn note_message(&self) {
        self.bursts.lock().iter_mut().for_each(|bursts| bursts.handle_message(Instant::now()));
    }

    /// From now on reads pause in a burst. That suits watches, and would not suit an exec or a forwarded port.
    pub fn gather_bursts(&self) {
        *self.bursts.lock() = Some(Bursts::default());
    }

    /// Call it before a request is sent.
    pub fn await_reply(self: &Arc<Self>) -> AwaitedReply {
        self.bursts.lock().iter_mut().for_each(Bursts::handle_request);
        AwaitedReply(Arc::clone(self))
    }
}

/// Reads do not pause while it lives.
pub struct AwaitedReply(Arc<SocketActivity>);

impl Drop for AwaitedReply {
    fn drop(&mut self) {
        self.0.bursts.lock().iter_mut().for_each(Bursts::handle_reply);
    }
}

/// A stream that counts its bytes and can be ended from outside.
pub struct Socket {
    stream: Box<dyn Io>,
    pub(super) traffic: Arc<Traffic>,
    pub activity: Arc<SocketActivity>,
    /// One for each direction, since each may be polled by another task.
    ended: [Pin<Box<WaitForCancellationFutureOwned>>; 2],
    /// The last write found the send buffer full.
    is_blocked: bool,
    /// Wakes the reader at the end of a pause.
    pause: Option<Pin<Box<Sleep>>>,
}

impl Socket {
    pub fn new(stream: Box<dyn Io>, traffic: &Arc<Traffic>, ended: CancellationToken) -> Self {
        traffic.open.fetch_add(1, Relaxed);
        let waits = [(); 2].map(|()| Box::pin(ended.clone().cancelled_owned()));
        let activity = Arc::new(SocketActivity {
            last_read: Instant::now().into(),
            last_taken: Instant::now().into(),
            bursts: Mutex::default(),
            ended,
        });
        Self { stream, traffic: Arc::clone(traffic), activity, ended: waits, is_blocked: false, pause: None }
    }

    fn check(&mut self, direction: usize, cx: &mut Context<'_>) -> io::Result<()> {
        match self.ended[direction].as_mut().poll(cx) {
            Poll::Ready(()) => Err(io::Error::new(io::ErrorKind::TimedOut, "the connection fell silent")),
            Poll::Pending => Ok(()),
        }
    }

    fn poll_read_or_pause(&mut self, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let mut bursts = self.activity.bursts.lock();
        let Some(bursts) = &mut *bursts else { return Pin::new(&mut self.stream).poll_read(cx, buf) };
        let (now, before) = (Instant::now(), buf.filled().len());
        if bursts.pause(now).is_none() {
            if self.pause.take().is_some() {
                wake_after(&mut *self.stream, 1)?;
            }
            if let Poll::Ready(read) = Pin::new(&mut self.stream).poll_read(cx, buf) {
                bursts.handle_data(now, buf.filled().len() - before);
                return Poll::Ready(read);
            }
            bursts.handle_drained(now);
        }
        let Some(until) = bursts.pause(now) else { return Poll::Pending };
        if self.pause.is_none() {
            wake_after(&mut *self.stream, GATHER_BYTES)?;
        }
        if self.pause.get_or_insert_with(|| Box::pin(sleep_until(until))).as_mut().poll(cx).is_ready() {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }
}

/// Otherwise each packet would wake the thread, even while nobody reads. A stream through a peer cannot be told.
fn wake_after(stream: &mut dyn Any, bytes: u16) -> io::Result<()> {
    stream.downcast_mut().map_or(Ok(()), |socket: &mut ThinLinkSocket| socket.wake_after(bytes))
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
        ready!(self.poll_read_or_pause(cx, buf))?;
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
            self.activity.note_taken();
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

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use futures_util::FutureExt;
    use rustix::event::{PollFd, PollFlags, poll};
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::{TcpListener, TcpStream},
        time::{sleep, timeout},
    };

    use super::*;
    use crate::upstream::Dialled;

    /// The milliseconds of the reads that take one byte each 2 ms, and one more after a second.
    async fn reads(gathers: bool) -> Vec<u128> {
        let (near, mut far) = tokio::io::duplex(1000);
        let mut socket = Socket::new(Box::new(near), &Arc::default(), CancellationToken::new());
        if gathers {
            socket.activity.gather_bursts();
        }
        tokio::spawn(async move {
            for pause in [2; 25].into_iter().chain([950]) {
                sleep(Duration::from_millis(pause)).await;
                far.write_all(b"x").await.unwrap();
            }
        });
        let (start, mut times, mut bytes) = (Instant::now(), Vec::new(), Vec::with_capacity(100));
        while socket.read_buf(&mut bytes).await.unwrap() > 0 {
            times.push(start.elapsed().as_millis());
            socket.activity.note_message();
        }
        assert_eq!(bytes.len(), 26);
        times
    }

    #[tokio::test(start_paused = true)]
    async fn a_burst_is_read_in_batches_if_that_is_asked_for_and_what_follows_it_at_once() {
        assert_eq!(reads(true).await, [2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 60, 1000]);
        assert_eq!(reads(false).await.len(), 26);
    }

    #[tokio::test]
    async fn the_kernel_keeps_quiet_during_a_pause_and_holds_nothing_back_after_it() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let near = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (same, mut far) = (near.as_fd().try_clone_to_owned().unwrap(), listener.accept().await.unwrap().0);
        let is_readable = || poll(&mut [PollFd::new(&same, PollFlags::IN)], Some(&Default::default())).unwrap() > 0;
        let mut socket = Socket::new(Dialled::from(near).stream, &Arc::default(), CancellationToken::new());
        let (mut bursts, soon) = (Bursts::default(), Instant::now() + Duration::from_secs(3600));
        (0..10).for_each(|_| bursts.handle_message(soon));
        bursts.handle_data(soon, 1);
        bursts.handle_drained(soon);
        *socket.activity.bursts.lock() = Some(bursts);

        assert!(socket.read_u8().now_or_never().is_none());
        far.write_all(b"x").await.unwrap();
        while rustix::io::ioctl_fionread(&same).unwrap() == 0 {
            tokio::task::yield_now().await;
        }
        assert!(!is_readable());
        let _reply = socket.activity.await_reply();
        assert_eq!(socket.read_u8().now_or_never().unwrap().unwrap(), b'x', "with no word from the kernel");
        assert!(socket.read_u8().now_or_never().is_none());
        far.write_all(b"y").await.unwrap();
        assert_eq!(timeout(Duration::from_secs(30), socket.read_u8()).await.unwrap().unwrap(), b'y');
    }
}
