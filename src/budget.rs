//! Counts the bytes that each caller makes the hub hold. What to give up is for the holders to decide.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// How far buffers may take a caller past its share. One whose share is full can still be proxied.
const BUFFER_SLACK: usize = 8 << 20;

/// The bytes of one caller, or of all.
pub struct Account {
    limit: usize,
    /// Cached items, histories and replies.
    cached: AtomicUsize,
    /// Replies on their way through.
    buffered: AtomicUsize,
    /// The part of those that will take the place of cached bytes.
    replacing: AtomicUsize,
    /// Everything is counted there too.
    total: Option<Arc<Account>>,
    /// For a reply that can only be handled whole, whatever room there is.
    one_at_a_time: Arc<Semaphore>,
}

impl Account {
    /// The account that the callers' shares are part of.
    pub fn total(limit: usize) -> Arc<Self> {
        Self::new(limit, None)
    }

    fn new(limit: usize, total: Option<Arc<Self>>) -> Arc<Self> {
        Arc::new(Self {
            limit,
            cached: 0.into(),
            buffered: 0.into(),
            replacing: 0.into(),
            total,
            one_at_a_time: Semaphore::new(1).into(),
        })
    }

    /// Waits until the caller's last such reply has been sent.
    pub async fn turn_for_whole_reply(&self) -> Option<OwnedSemaphorePermit> {
        Arc::clone(&self.one_at_a_time).acquire_owned().await.ok()
    }

    /// A part of this total. With `usize::MAX` it is counted, and never refused.
    pub fn share(self: &Arc<Self>, limit: usize) -> Arc<Self> {
        Self::new(limit, Some(Arc::clone(self)))
    }

    /// The bytes of held data, without buffers.
    pub fn cached(&self) -> usize {
        self.cached.load(Relaxed)
    }

    /// The bytes of held data and of buffers.
    pub fn used(&self) -> usize {
        self.cached() + self.buffered.load(Relaxed)
    }

    /// How much may be cached now. What a caller's buffers take beyond their slack is missing from its share.
    pub fn cache_limit(&self) -> usize {
        if self.total.is_none() {
            return self.limit;
        }
        let buffered = self.buffered.load(Relaxed).saturating_sub(self.replacing.load(Relaxed));
        self.limit.saturating_sub(buffered.saturating_sub(BUFFER_SLACK))
    }

    /// Whether held data must be given up.
    pub fn is_over_limit(&self) -> bool {
        self.cached() > self.cache_limit()
    }

    /// How much more may be buffered. All callers' buffers may pass the total by one share.
    fn room(&self) -> usize {
        let limit = self.limit.saturating_add(BUFFER_SLACK);
        let in_total = |total: &Arc<Self>| {
            let used = total.cached().min(total.limit) + total.buffered.load(Relaxed);
            total.limit.saturating_add(limit).saturating_sub(used)
        };
        limit.saturating_sub(self.used()).min(self.total.as_ref().map_or(usize::MAX, in_total))
    }

    /// For cached data, which is counted as it is and given up afterwards.
    pub fn charge(self: &Arc<Self>) -> Charge {
        Charge { account: Arc::clone(self), is_buffer: false, bytes: 0, credit: 0 }
    }

    /// For a buffer, which asks before it grows.
    pub fn buffer(self: &Arc<Self>) -> Charge {
        Charge { account: Arc::clone(self), is_buffer: true, bytes: 0, credit: 0 }
    }
}

/// Bytes that count against an account until this is dropped.
pub struct Charge {
    account: Arc<Account>,
    is_buffer: bool,
    bytes: usize,
    credit: usize,
}

impl Charge {
    /// For a buffer, still empty, that will replace so many cached bytes.
    pub fn replacing(mut self, bytes: usize) -> Self {
        self.credit = bytes;
        self
    }

    /// Whose bytes they are.
    pub fn account(&self) -> &Arc<Account> {
        &self.account
    }

    /// What is charged now.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Changes what is charged, whether or not there is room.
    pub fn set(&mut self, bytes: usize) {
        for account in std::iter::once(&self.account).chain(&self.account.total) {
            let counter = if self.is_buffer { &account.buffered } else { &account.cached };
            counter.fetch_add(bytes.wrapping_sub(self.bytes), Relaxed);
        }
        self.account.replacing.fetch_add(bytes.min(self.credit).wrapping_sub(self.bytes.min(self.credit)), Relaxed);
        self.bytes = bytes;
    }

    /// How many more bytes it may take.
    pub fn room(&self) -> usize {
        self.account.room().max(self.credit.saturating_sub(self.bytes))
    }

    /// Says whether there was room.
    pub fn try_add(&mut self, bytes: usize) -> bool {
        let fits = bytes <= self.room();
        if fits {
            self.set(self.bytes + bytes);
        }
        fits
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

/// The same bytes, which keep `guard` alive until the last clone of them has been written.
pub fn guarded(bytes: Bytes, guard: impl Send + 'static) -> Bytes {
    struct Guarded<G> {
        bytes: Bytes,
        _guard: G,
    }

    impl<G> AsRef<[u8]> for Guarded<G> {
        fn as_ref(&self) -> &[u8] {
            &self.bytes
        }
    }

    Bytes::from_owner(Guarded { bytes, _guard: guard })
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn a_caller_fills_only_its_own_share_and_gets_it_back() {
        let total = Account::total(100 * MIB);
        let [greedy, modest, node] = [10 * MIB, 10 * MIB, usize::MAX].map(|limit| total.share(limit));
        let mut cached = greedy.charge();
        cached.set(10 * MIB);
        let mut buffer = greedy.buffer();
        assert!(buffer.try_add(BUFFER_SLACK) && !buffer.try_add(1) && !greedy.is_over_limit());
        assert!(greedy.buffer().replacing(MIB).try_add(MIB));
        assert!(modest.buffer().try_add(10 * MIB) && node.buffer().try_add(500 * MIB));

        let bytes = guarded(Bytes::from_static(b"reply"), buffer);
        let clone = bytes.slice(1..);
        drop((bytes, cached));
        assert_eq!([greedy.used(), total.used()], [BUFFER_SLACK; 2]);
        drop(clone);
        assert_eq!(total.used(), 0);
    }

    #[test]
    fn a_share_that_buffers_have_taken_cannot_be_cached_into_as_well() {
        let total = Account::total(12 * MIB);
        let caller = total.share(10 * MIB);
        let mut unread = caller.buffer();
        assert!(unread.try_add(BUFFER_SLACK + 9 * MIB));
        let mut cached = caller.charge();
        cached.set(MIB);
        assert!(!caller.is_over_limit());

        let mut relist = caller.buffer().replacing(MIB);
        assert!(relist.try_add(MIB) && !caller.is_over_limit());
        drop(relist);

        cached.set(MIB + 1);
        assert!(caller.is_over_limit() && !total.is_over_limit());
        drop(unread);
        assert_eq!(caller.cache_limit(), 10 * MIB);
    }
}
