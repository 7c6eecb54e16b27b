//! The batches that wait for one watcher. One that falls too far behind is closed and they are freed,
//! whether or not it ever reads again.

use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Batch;

const BATCH_LIMIT: usize = 1024;
/// Beside the first batch, which may be the difference between two whole lists.
const BYTE_LIMIT: usize = 16 << 20;

#[derive(Default)]
struct Waiting {
    batches: VecDeque<Arc<Batch>>,
    bytes: usize,
    is_closed: bool,
}

/// The watcher's end of its queue.
#[derive(Default)]
pub struct Inbox {
    waiting: Mutex<Waiting>,
    wake: Notify,
}

/// Closes the inbox when it is dropped.
pub struct Sender(Weak<Inbox>);

impl Inbox {
    /// The collection's end and the watcher's.
    pub fn open() -> (Sender, Arc<Self>) {
        let inbox = Arc::new(Self::default());
        (Sender(Arc::downgrade(&inbox)), inbox)
    }

    /// The oldest batch that waits.
    pub fn take(&self) -> Option<Arc<Batch>> {
        let mut waiting = self.waiting.lock();
        let batch = waiting.batches.pop_front()?;
        waiting.bytes =
            if waiting.batches.is_empty() { 0 } else { waiting.bytes.saturating_sub(waiting.batches[0].size()) };
        if waiting.batches.is_empty() && waiting.batches.capacity() > 16 {
            waiting.batches = VecDeque::new();
        }
        Some(batch)
    }

    /// Waits until there is a batch, or says that there never will be. Cancel-safe.
    pub async fn filled(&self) -> bool {
        loop {
            let (is_filled, is_closed) = {
                let waiting = self.waiting.lock();
                (!waiting.batches.is_empty(), waiting.is_closed)
            };
            if is_filled || is_closed {
                return is_filled;
            }
            self.wake.notified().await;
        }
    }
}

impl Sender {
    /// Whether the watcher has gone.
    pub fn is_abandoned(&self) -> bool {
        self.0.strong_count() == 0
    }

    /// Of the batches that wait behind the first.
    pub fn backlog_bytes(&self) -> usize {
        self.0.upgrade().map_or(0, |inbox| inbox.waiting.lock().bytes)
    }

    /// Frees what waits. The sender must then be dropped, since the watcher has missed it.
    pub fn abandon_backlog(&self) {
        self.0.upgrade().into_iter().for_each(|inbox| *inbox.waiting.lock() = Waiting::default());
    }

    /// Says whether the watcher is still there, and keeping up.
    pub fn send(&self, batch: &Arc<Batch>) -> bool {
        let Some(inbox) = self.0.upgrade() else { return false };
        let mut waiting = inbox.waiting.lock();
        if waiting.batches.len() >= BATCH_LIMIT || waiting.bytes > BYTE_LIMIT {
            *waiting = Waiting::default();
            return false;
        }
        waiting.bytes += if waiting.batches.is_empty() { 0 } else { batch.size() };
        waiting.batches.push_back(Arc::clone(batch));
        inbox.wake.notify_one();
        true
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        if let Some(inbox) = self.0.upgrade() {
            inbox.waiting.lock().is_closed = true;
            inbox.wake.notify_one();
        }
    }
}
