//! The body of a reply to a caller other than the node. It is written in turns, and only a little
//! ahead of its client.

use std::{
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture, task::AtomicWaker};
use hyper::body::{Frame, SizeHint};
use tokio::time::{Sleep, sleep};

use super::admission::RequestPermit;
use crate::{
    api::response::Body,
    budget::{self, Charge},
    upstream::STREAM_WINDOW,
};

/// After so many bytes of a reply, others get a turn.
const TURN_BYTES: usize = 32 << 10;
/// With this much not yet in the socket, the reply waits.
const AHEAD_BYTES: usize = 64 << 10;
/// A client that keeps a reply waiting for this long has stalled.
pub const STALL: Duration = Duration::from_millis(250);
/// What a stalled reply may hold: its own bytes, and those that the cloud goes on sending.
pub const STALL_COST: usize = 2 * AHEAD_BYTES + STREAM_WINDOW as usize;

#[derive(Default)]
struct Unwritten {
    bytes: AtomicUsize,
    waker: AtomicWaker,
}

/// Dropped when its bytes are in the socket.
struct Written(Arc<Unwritten>, usize);

impl Drop for Written {
    fn drop(&mut self) {
        self.0.bytes.fetch_sub(self.1, Relaxed);
        self.0.waker.wake();
    }
}

/// A body that holds its request's permit until it ends.
pub struct PacedBody {
    permit: RequestPermit,
    body: Body,
    /// A task of its own: a body that is not polled, as when its client stalls, must not hold the turn.
    waiting: Option<BoxFuture<'static, ()>>,
    written: usize,
    unwritten: Arc<Unwritten>,
    stall: Option<(Pin<Box<Sleep>>, Charge)>,
}

impl PacedBody {
    pub fn new(permit: RequestPermit, body: Body) -> Self {
        Self { permit, body, waiting: None, written: 0, unwritten: Arc::default(), stall: None }
    }

    /// A stalled watch for which its caller has no room is ended, and may resume.
    fn poll_client(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.unwritten.waker.register(cx.waker());
        if self.unwritten.bytes.load(Relaxed) < AHEAD_BYTES {
            self.stall = None;
            return Poll::Ready(Ok(()));
        }
        let (timer, charge) = self.stall.get_or_insert_with(|| (Box::pin(sleep(STALL)), self.permit.account.buffer()));
        ready!(timer.poll_unpin(cx));
        if charge.bytes() == 0 && !charge.try_add(STALL_COST) && self.permit.is_long {
            return Poll::Ready(Err(io::Error::other("this caller has too many watches that it does not read")));
        }
        Poll::Pending
    }
}

impl hyper::body::Body for PacedBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        ready!(self.poll_client(cx))?;
        if self.written >= TURN_BYTES {
            self.written = 0;
            self.waiting = Some(tokio::spawn(self.permit.turn()).map(drop).boxed());
        }
        if let Some(waiting) = &mut self.waiting {
            ready!(waiting.poll_unpin(cx));
            self.waiting = None;
        }
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        let count = |bytes: Bytes| {
            self.written += bytes.len();
            self.unwritten.bytes.fetch_add(bytes.len(), Relaxed);
            let written = Written(Arc::clone(&self.unwritten), bytes.len());
            budget::guarded(bytes, written)
        };
        Poll::Ready(frame.map(|frame| Ok(frame?.map_data(count))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
