//! A collection in the cache: whose it is, who is using it, and how far its feed has come.

use std::{fmt, ops::Deref, sync::Arc, time::Duration};

use http::{HeaderMap, HeaderValue, StatusCode, header};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

use super::{Layout, Source};
use crate::{
    api::{Encoding, Resource, Scope, Shape},
    budget::{Account, Charge},
    collection::{Collection, Start},
    identity::{Identity, REUSE_FOR},
    sys::{clock, tasks::send_if_changed},
    upstream::{Credential, Link},
};

/// How long a feed outlives its last user. Informers renew their watches within this.
pub const LINGER: Duration = Duration::from_secs(60);
/// A reader that finds a refusal or a failure older than this makes the feed ask again.
const REFUSAL_REUSE: Duration = Duration::from_secs(1);
const WARNING_LIMIT: usize = 8;
const WARNING_BYTES: usize = 1024;
/// How long past its deadline a feed may be waited for, while the link is busy with other replies.
const BUSY_LINK_LIMIT: Duration = Duration::from_secs(30);

/// What names a collection.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Key {
    pub owner: Identity,
    pub scope: Scope,
    pub shape: Shape,
    /// What is asked for. A kind without a protobuf form comes as JSON all the same.
    pub encoding: Encoding,
}

impl Key {
    /// The key of a collection that the node owns.
    pub fn of_node(scope: Scope, shape: Shape, encoding: Encoding) -> Self {
        Self { owner: Identity::node(), scope, shape, encoding }
    }

    /// The one collection of a pool-scoped resource. It is protobuf, which is smaller on the WAN,
    /// if the hub can convert that kind for clients that want JSON.
    pub fn shared(resource: &Resource) -> Self {
        let convertible = [Resource::services(), Resource::endpoint_slices()].contains(resource);
        Self::of_node(
            Scope::all(resource.clone()),
            Shape::Whole,
            if convertible { Encoding::Protobuf } else { Encoding::Json },
        )
    }

    /// The EndpointSlices for clients that see only their pool's endpoints of a Service with pool topology. Such a
    /// Service's slice may be an earlier version, which differs only in the endpoints of other sites.
    pub fn filtered() -> Self {
        Self { owner: Identity::node_filtered(), ..Self::shared(&Resource::endpoint_slices()) }
    }

    /// Whether it is [`Self::filtered`].
    pub fn is_filtered(&self) -> bool {
        self.owner.is_filtered()
    }

    /// The resource under which a leader mirrors it. The filtered slices have one of their own, so that no hub takes
    /// them for the whole ones.
    pub fn mirrored_as(&self) -> Resource {
        if self.is_filtered() {
            Resource::new("poolhub.io", "v1", "filteredendpointslices")
        } else {
            self.scope.resource.clone()
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {} {}", self.owner, self.scope, self.shape.stored_name(), self.encoding.stored_name())
    }
}

/// What a feed is doing, which tells readers whether to wait.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum FeedState {
    Idle,
    /// Catching up. Readers wait for that, but not past `until` if something is held.
    Syncing {
        until: Instant,
    },
    Live(Source),
    /// The source is expected soon. Only readers for whom nothing is held wait.
    Awaiting,
    /// No source can be reached.
    NoSource,
    /// The source can, but has been failing.
    Failing {
        at: Instant,
    },
    /// The API server answers, but not with this collection.
    Refused {
        code: StatusCode,
        at: Instant,
    },
}

impl FeedState {
    fn source(self) -> Source {
        if let Self::Live(source) = self { source } else { Source::Cache }
    }
}

/// What a reader finds once it has waited for the feed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Settled {
    /// Caught up with this source; or, for `Source::Cache`, held while no source answers.
    Known(Source),
    Refused(StatusCode),
    /// Nothing is held, and the source has stopped making progress.
    Stalled,
    Unknown,
}

/// A collection, with its feed's state and its charge to the owner's budget.
pub struct Entry {
    pub key: Key,
    pub collection: Collection,
    pub id: String,
    pub(super) feed: watch::Sender<FeedState>,
    /// Wakes the feed to try again, or to list again.
    pub(super) restart_wanted: Notify,
    /// How many readers are waiting for the feed to catch up.
    pub(super) waiting_readers: watch::Sender<usize>,
    pub(super) control: Mutex<Control>,
    pub(super) layout: Mutex<Layout>,
    charge: Mutex<Charge>,
}

/// What readers tell an entry's feed, and what the feed leaves for them.
pub(super) struct Control {
    /// The newest that the owner has shown.
    pub credential: Credential,
    /// The client whose WAN bytes the feed's are: the last to read it.
    pub client: Option<Arc<str>>,
    pub wanted: Option<u64>,
    /// The cloud's history has been rewritten: only its own list will do, and watchers must expire.
    pub is_invalidated: bool,
    /// When the API server last accepted the feed's request.
    pub accepted_at: Option<Instant>,
    /// The `Warning` headers of its last answer, such as that the API is deprecated.
    pub warnings: Vec<String>,
    /// The collection was given up for the budget, and the feed is to stop.
    pub has_no_room: bool,
    /// The disk has no room for its owner.
    pub is_memory_only: bool,
    /// A pod needs it, so the feed goes on without readers.
    pub is_needed: bool,
    /// When a source last confirmed the collection, by the cloud's clock.
    pub confirmed_on: i64,
    /// Whether the feed was running when this was stored, or is now.
    pub followed: bool,
    users: usize,
    last_used: Instant,
}

impl Entry {
    pub(super) fn new(key: Key, account: &Arc<Account>) -> Self {
        Self {
            charge: Mutex::new(account.charge()),
            id: key.to_string(),
            key,
            collection: Collection::default(),
            feed: watch::Sender::new(FeedState::Idle),
            restart_wanted: Notify::new(),
            waiting_readers: watch::Sender::default(),
            layout: Mutex::default(),
            control: Mutex::new(Control {
                credential: Credential::None,
                client: None,
                wanted: None,
                is_invalidated: false,
                accepted_at: None,
                warnings: Vec::new(),
                has_no_room: false,
                is_memory_only: false,
                is_needed: false,
                confirmed_on: 0,
                followed: false,
                users: 0,
                last_used: Instant::now(),
            }),
        }
    }

    /// Also says whether the feed is idle, in which case the caller must start it.
    pub(super) fn keep_fed(
        self: &Arc<Self>,
        credential: &Credential,
        wanted: Option<u64>,
        answer_deadline: Duration,
    ) -> (FeedGuard, bool) {
        let mut control = self.control.lock();
        control.users += 1;
        control.followed = true;
        let renewed = std::mem::replace(&mut control.credential, credential.clone()) != *credential;
        let state = *self.feed.borrow();
        if state == FeedState::Idle {
            control.wanted = wanted;
            control.has_no_room = false;
        }
        let retry = match state {
            FeedState::Idle => true,
            // The same list would be downloaded, and found as unusable.
            FeedState::Refused { code: StatusCode::PAYLOAD_TOO_LARGE | StatusCode::NOT_ACCEPTABLE, .. } => false,
            FeedState::Refused { at, .. } | FeedState::Failing { at } => renewed || at.elapsed() > REFUSAL_REUSE,
            _ => false,
        };
        if retry {
            self.feed.send_replace(FeedState::Syncing { until: Instant::now() + answer_deadline });
            self.restart_wanted.notify_waiters();
        }
        (FeedGuard(Arc::clone(self)), state == FeedState::Idle)
    }

    /// Makes the feed idle if nobody has used or needed the collection for `linger`. Returns whether it did.
    pub(super) fn release_if_unused(&self, linger: Duration) -> bool {
        let mut control = self.control.lock();
        let unused = control.users == 0 && !control.is_needed && control.last_used.elapsed() >= linger;
        if unused {
            (control.followed, control.credential) = (false, Credential::None);
            drop(control);
            self.set_state(FeedState::Idle, Duration::ZERO);
        }
        unused
    }

    /// A collection is current for as long as its feed is live, however quiet it is. When that ends, it
    /// was current until its source fell silent.
    pub(super) fn set_state(&self, state: FeedState, silence: Duration) {
        if self.source() != Source::Cache && state.source() == Source::Cache {
            self.control.lock().confirmed_on = clock::seconds() - silence.as_secs().cast_signed();
        }
        send_if_changed(&self.feed, state);
    }

    /// The owner's budget.
    pub(super) fn account(&self) -> Arc<Account> {
        Arc::clone(self.charge.lock().account())
    }

    /// What its owner is charged for it.
    pub(super) fn charged(&self) -> usize {
        self.charge.lock().bytes()
    }

    /// Charges the owner what the collection takes now.
    pub(super) fn recount(&self) {
        self.charge.lock().set(self.collection.footprint());
    }

    /// Whether its feed has found it too large, or is about to be told so.
    pub(super) fn has_no_room(&self) -> bool {
        let is_too_large =
            matches!(*self.feed.borrow(), FeedState::Refused { code: StatusCode::PAYLOAD_TOO_LARGE, .. });
        is_too_large || self.control.lock().has_no_room
    }

    /// Whether it is kept off the disk.
    pub(super) fn is_memory_only(&self) -> bool {
        self.control.lock().is_memory_only
    }

    /// Remembers the API server's `Warning` headers, up to a limit.
    pub(super) fn note_warnings(&self, headers: &HeaderMap) {
        let warnings = headers.get_all(header::WARNING).iter().filter_map(|warning| warning.to_str().ok());
        let warnings = warnings.filter(|warning| warning.len() <= WARNING_BYTES).take(WARNING_LIMIT);
        self.control.lock().warnings = warnings.map(String::from).collect();
    }

    /// Gives a reply the `Warning` headers that the API server gave the feed.
    pub fn add_warnings(&self, headers: &mut HeaderMap) {
        for warning in self.control.lock().warnings.iter().filter_map(|text| HeaderValue::from_str(text).ok()) {
            headers.append(header::WARNING, warning);
        }
    }

    /// Whether its feed runs.
    pub fn is_fed(&self) -> bool {
        *self.feed.borrow() != FeedState::Idle
    }

    /// Makes the feed begin again. Readers wait for it, as after a change of source.
    pub(super) fn restart_feed(&self, answer_deadline: Duration) {
        if self.source() != Source::Cache {
            self.set_state(FeedState::Syncing { until: Instant::now() + answer_deadline }, Duration::ZERO);
        }
        self.restart_wanted.notify_waiters();
    }

    /// Whether the source refuses its feed.
    pub fn is_refused(&self) -> bool {
        matches!(*self.feed.borrow(), FeedState::Refused { .. })
    }

    /// Counts the feed's WAN bytes as this client's from now on.
    pub fn charge_to(&self, client: &str) {
        self.control.lock().client = Some(client.into());
    }

    /// Notes a read that takes no hold.
    pub fn touch(&self) {
        self.control.lock().last_used = Instant::now();
    }

    /// The time since a reader last used it.
    pub(super) fn unused_for(&self) -> Duration {
        self.control.lock().last_used.elapsed()
    }

    /// Whether it has a feed that has not been released.
    pub(super) fn is_followed(&self) -> bool {
        self.control.lock().followed
    }

    /// Records that a source has just confirmed its content.
    pub(super) fn confirm(&self) {
        self.control.lock().confirmed_on = clock::seconds();
    }

    /// When a source last confirmed it, in Unix seconds. While it is current, that is now.
    pub fn confirmed_on(&self) -> i64 {
        if self.source() == Source::Cache { self.control.lock().confirmed_on } else { clock::seconds() }
    }

    /// The source with which the collection has caught up, else the cache.
    pub fn source(&self) -> Source {
        self.feed.borrow().source()
    }

    /// Whether the feed's own request has just shown, or is about to show, what the API server
    /// allows the owner.
    pub fn vouches_for_owner(&self) -> bool {
        self.source() == Source::Cache || self.control.lock().accepted_at.is_some_and(|at| at.elapsed() < REUSE_FOR)
    }
}

/// Counts as one waiting reader until it is dropped.
struct Waiting<'a>(&'a watch::Sender<usize>);

impl<'a> Waiting<'a> {
    fn begin(count: &'a watch::Sender<usize>) -> Self {
        count.send_modify(|count| *count += 1);
        Self(count)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

/// Keeps a collection's feed running.
pub struct FeedGuard(Arc<Entry>);

impl FeedGuard {
    /// The entry, without keeping its feed running.
    pub fn entry(&self) -> Arc<Entry> {
        Arc::clone(&self.0)
    }

    /// Waits until the collection may be served, or cannot be. An `has_stalled` reader takes what is
    /// held without waiting for the feed to catch up. One that is `covered` by something else does not
    /// wait for a feed that has stalled.
    pub async fn settle(&self, link: &Link, has_stalled: bool, covered: impl Fn() -> bool) -> Settled {
        let mut feed = self.feed.subscribe();
        let mut is_overdue = false;
        loop {
            let (state, held) = (*feed.borrow_and_update(), self.collection.version().is_some());
            let deadline = match (state, held) {
                (FeedState::Live(source), true) => return Settled::Known(source),
                (FeedState::Refused { code, .. }, _) => return Settled::Refused(code),
                (FeedState::Syncing { until }, true) if !has_stalled && !is_overdue => Some(until),
                (_, true) => return Settled::Known(Source::Cache),
                (FeedState::NoSource | FeedState::Failing { .. } | FeedState::Idle, false) => return Settled::Unknown,
                (FeedState::Syncing { until }, false) if !is_overdue => Some(until),
                (FeedState::Syncing { .. }, false) if covered() => return Settled::Stalled,
                (_, false) => None,
            };
            let _waiting = Waiting::begin(&self.waiting_readers);
            is_overdue = match deadline {
                Some(until) => link.wait_longer_if_busy(until, BUSY_LINK_LIMIT, feed.changed()).await.is_none(),
                None => feed.changed().await.is_err(),
            };
        }
    }

    /// Waits until the feed has caught up with a source that `wanted` accepts, or is refused, and
    /// says which.
    pub async fn caught_up(&self, wanted: impl Fn(Source) -> bool) -> bool {
        let mut feed = self.feed.subscribe();
        let settled = |state: &FeedState| {
            matches!(*state, FeedState::Live(source) if wanted(source)) || matches!(state, FeedState::Refused { .. })
        };
        feed.wait_for(settled).await.is_ok_and(|state| matches!(*state, FeedState::Live(_)))
    }

    /// Waits until the API server has said that the owner may not list this, or that it does not exist.
    pub async fn denied(&self) {
        let is_denied = |state: &FeedState| {
            matches!(state, FeedState::Refused { code: StatusCode::FORBIDDEN | StatusCode::NOT_FOUND, .. })
        };
        let _ = self.feed.subscribe().wait_for(is_denied).await;
    }

    /// Ends at the first change after this call, however late it is awaited.
    pub fn next_change(&self) -> impl Future<Output = ()> {
        let changes = self.collection.subscribe(Start::Now);
        async move {
            match changes {
                Some(mut changes) => changes.changed().await,
                None => self.known().await,
            }
        }
    }

    /// The same, or when the feed gains or loses its source.
    pub fn next_news(&self) -> impl Future<Output = ()> {
        let (changed, moved) = (self.next_change(), self.next_source());
        async move {
            tokio::select! { () = changed => {}, () = moved => {} }
        }
    }

    /// Ends when the feed next gains or loses its source.
    pub fn next_source(&self) -> impl Future<Output = ()> {
        let source = self.source();
        async move { _ = self.feed.subscribe().wait_for(|state| state.source() != source).await }
    }

    /// Waits until something is held.
    pub async fn known(&self) {
        let _ = self.feed.subscribe().wait_for(|_| self.collection.version().is_some()).await;
    }
}

impl Deref for FeedGuard {
    type Target = Entry;

    fn deref(&self) -> &Entry {
        &self.0
    }
}

impl Drop for FeedGuard {
    fn drop(&mut self) {
        let mut control = self.control.lock();
        (control.users, control.last_used) = (control.users - 1, Instant::now());
    }
}
