//! Keeps one collection current from one source at a time, resuming from the held version.

mod attempts;
mod catch_up;
mod deltas;
mod lag;
pub mod machine;
pub mod pacing;
mod reader;
mod resync;
mod router;
mod turn;

use std::{convert::Infallible, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_util::FutureExt;
use http::StatusCode;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::{Instrument, debug, error_span, warn};

use super::{
    Cache, Source,
    entry::{Entry, FeedState},
    is_still_needed,
    route::Route,
};
use crate::{
    api::{
        Encoding,
        delta::View,
        is_built_in,
        watch::{Decoder, Message},
    },
    store::Urgency,
    sys::{bursts::Bursts, retries::Retry, tasks::beat},
    upstream::{self, Call, Link, Reply},
};
use catch_up::shows_currency;
use deltas::Deltas;
use lag::Lag;
pub use machine::NEEDED_REFUSAL_GRACE;
use machine::{CollectionState, Failure, FeedMachine, Grace, HeldData, Reaction, Refusal, Step, is_unusable};
pub use pacing::Pacing;
use reader::Reader;
use router::Router;

/// A bookmark a minute, with its packets, for the length of a watch.
const BOOKMARK_BYTES: usize = 4096;
/// A watch that has had a bookmark gets one each minute, so this much silence means that it is stuck.
const BOOKMARK_SILENCE: Duration = Duration::from_secs(200);
/// On a thin link a list of metadata may outlast the API server's timeout, which a list in pages does not.
const RESYNC_ATTEMPTS: u8 = 2;
const AFTER_PANIC: Duration = Duration::from_secs(30);

/// Feeds the collection until nobody has used it for a while.
pub async fn run(cache: Arc<Cache>, entry: Arc<Entry>) {
    let unused = async {
        while !cache.release_if_unused(&entry) {
            beat(cache.linger() / 6).await;
        }
    };
    let retry = Retry::default();
    // A bug that one collection's data sets off must not stop the others, or freeze this one as current.
    let feeding = async {
        loop {
            let _ = AssertUnwindSafe(Feed::new(&cache, &entry, &retry).run()).catch_unwind().await;
            entry.set_state(FeedState::Failing { at: Instant::now() }, Duration::ZERO);
            entry.control.lock().is_invalidated = true;
            retry.failed(format_args!("follow {}", entry.key.scope), "the feed has panicked");
            sleep(AFTER_PANIC).await;
        }
    };
    // A span at this level names the collection in every warning, whatever the log level.
    tokio::select! {
        () = unused => {}
        () = feeding.instrument(error_span!("feed", collection = entry.id)) => {}
    }
}

/// Bookmarks spare a relist, but those of one watch cost more than a small list does. The pool and
/// the overlay compare versions, so theirs must move on; so must any after an etcd restore.
pub(super) fn needs_bookmarks(cache: &Cache, entry: &Entry) -> bool {
    entry.collection.size() > Some(BOOKMARK_BYTES)
        || cache.policy.is_shared(&entry.key)
        || entry.key.scope.resource.is_among("pods nodes")
        || entry.collection.version() <= Some(cache.history.invalidated_up_to())
}

/// Takes the steps that its machine asks for.
struct Feed<'a> {
    cache: &'a Cache,
    entry: &'a Arc<Entry>,
    retry: &'a Retry,
    machine: FeedMachine,
    has_been_current: bool,
    /// Since the last list.
    failed_resyncs: u8,
    /// For the present attempt. Only that of the filtered slices leaves anything out.
    view: View,
    lag: Lag,
    /// Its place among the fleet's feeds, from 0 to 1.
    place: f32,
    /// The end of the API server's last `Retry-After`, which nothing cuts short.
    deferred_until: Option<Instant>,
}

impl<'a> Feed<'a> {
    fn new(cache: &'a Cache, entry: &'a Arc<Entry>, retry: &'a Retry) -> Self {
        let (machine, place) = (FeedMachine::default(), fastrand::f32());
        let (view, lag) = (View::default(), if entry.key.is_filtered() { Lag::Unknown } else { Lag::None });
        Self {
            cache,
            entry,
            retry,
            machine,
            has_been_current: false,
            failed_resyncs: 0,
            view,
            lag,
            place,
            deferred_until: None,
        }
    }

    async fn run(mut self) -> Infallible {
        let (entry, views) = (self.entry, &self.cache.manager.view);
        let mut router = Router::new(self.cache, entry);
        let mut deltas = Deltas::default();
        let mut previous = None;
        loop {
            let route = router.route();
            if previous.replace(route) != Some(route) {
                self.note_success();
                if entry.source() != Source::Cache {
                    self.confirm();
                }
                self.set(match route {
                    Route::Nowhere => FeedState::NoSource,
                    Route::AwaitingCoordinator => FeedState::Awaiting,
                    _ => FeedState::Syncing { until: Instant::now() + self.cache.cloud.answer_deadline() },
                });
            }
            if entry.key.is_filtered() {
                self.view = views.borrow().clone();
            }
            let (link, view) = (router.link(route), self.view.clone());
            let attempt = async {
                let Some(link) = link else { return std::future::pending().await };
                let Err(failure) = self.follow(&link, route.source(), &mut deltas).await;
                let Some(pause) = Box::pin(self.react(&link, route.source(), failure)).await else { return true };
                // A new connection may have a new credential, or lead to another server.
                let _ = timeout(pause, link.watch().changed()).await;
                false
            };
            let falls_back = tokio::select! {
                falls_back = attempt => falls_back,
                () = router.departure(route) => false,
                () = entry.restart_wanted.notified() => false,
                () = lag::until_view_differs(views, &view, entry), if entry.key.is_filtered() => false,
            };
            if falls_back {
                router.fall_back();
            }
        }
    }

    fn state(&self) -> CollectionState {
        let control = self.entry.control.lock();
        CollectionState {
            is_known: self.entry.collection.version().is_some(),
            is_invalidated: control.is_invalidated,
            lacks_changes: self.lag.matters_to(&self.view),
            current_with: self.entry.source(),
            is_the_nodes: self.entry.key.owner.is_node(),
            is_built_in: is_built_in(&self.entry.key.scope.resource.group),
            has_client: control.client.is_some(),
        }
    }

    /// Tells readers what a failure means for them. Gives the pause before the next attempt, or `None` if the
    /// cloud is to stand in for the coordinator.
    async fn react(&mut self, link: &Link, source: Source, failure: Failure) -> Option<Duration> {
        if source == Source::Cloud && (matches!(failure, Failure::Expired) || failure.deferral().is_some()) {
            self.cache.pacing.lock().handle_expiry();
        }
        let pause = match self.machine.handle_failure(source, &failure, self.state(), fastrand::f32()) {
            Reaction::FallBack => None,
            Reaction::Retry { pause, is_reported, is_failing } => {
                if is_reported {
                    self.note_failure(link, &failure);
                }
                if is_failing {
                    self.set(FeedState::Failing { at: Instant::now() });
                } else if self.entry.source() != Source::Cache {
                    self.set(FeedState::Syncing { until: Instant::now() + link.answer_deadline() });
                }
                Some(pause)
            }
            Reaction::Refused(refusal) => {
                debug!(%failure, "the feed was refused");
                self.heed(link, &refusal).await;
                Some(refusal.pause)
            }
        };
        self.deferred_until = pause.filter(|_| failure.deferral().is_some()).map(|pause| Instant::now() + pause);
        pause
    }

    async fn heed(&mut self, link: &Link, refusal: &Refusal) {
        let code = refusal.code;
        self.set(FeedState::Refused { code, at: Instant::now() });
        if refusal.is_reported {
            self.note_failure(link, code);
        } else if is_unusable(code) {
            self.retry.clear();
        }
        if code == StatusCode::NOT_FOUND {
            self.cache.apis.recheck(self.cache, &self.entry.key.scope.resource);
        }
        if refusal.dismisses_watchers {
            self.entry.collection.dismiss_watchers();
        }
        match refusal.held {
            HeldData::Drop => {
                warn!("no room in the cache for this caller's collection; proxying it uncached");
                self.cache.drop_contents(self.entry);
            }
            HeldData::DropIfRevoked if self.is_revoked(link).await => self.cache.forget(self.entry),
            HeldData::DropIfRevoked | HeldData::Keep => {}
        }
    }

    fn note_failure(&self, link: &Link, cause: impl std::fmt::Display) {
        // An outage has its own report.
        if link.is_up() {
            self.retry.failed(format_args!("follow {}", self.entry.key.scope), cause);
        }
    }

    fn note_success(&mut self) {
        if self.machine.handle_success() {
            self.retry.clear();
        }
    }

    /// Whether a refusal has lasted on one run of a ready server.
    async fn is_revoked(&mut self, link: &Link) -> bool {
        let has_lasted = match self.machine.grace(Instant::now(), link.state().epoch, self.state()) {
            Grace::Running => false,
            Grace::OverUnlessNeeded => !is_still_needed(self.cache, &self.entry.key.scope).await.unwrap_or(true),
            Grace::Over => true,
        };
        has_lasted && link.is_ready().await && self.may_not_list(link).await
    }

    /// An owner may be allowed to list and not to watch; what it listed then stays.
    async fn may_not_list(&self, link: &Link) -> bool {
        let credential = self.entry.control.lock().credential.clone();
        let listed = link.call(&credential, Call::get(&self.entry.key.scope.uri(&[("limit", "1")]))).await;
        listed.is_ok_and(|reply| matches!(reply.status, StatusCode::FORBIDDEN | StatusCode::NOT_FOUND))
    }

    async fn follow(&mut self, link: &Link, source: Source, deltas: &mut Deltas) -> Result<Infallible, Failure> {
        if std::mem::take(&mut self.entry.control.lock().has_no_room) {
            return Err(upstream::Error::TooLarge.into());
        }
        let lack_of_room = &self.machine.lack_of_room(self.state());
        let reader = Reader { cache: self.cache, entry: self.entry, link, lack_of_room };
        if source == Source::Cloud {
            Box::pin(self.prepare(reader)).await?;
        } else if self.entry.key.is_filtered() {
            self.lag = Lag::Unknown;
        }
        if source == Source::Cloud && self.cache.policy.is_shared(&self.entry.key) {
            return Box::pin(self.prefer_the_manager(reader, deltas)).await;
        }
        self.take_steps(reader, source).await
    }

    /// The API server feeds the collection whenever the manager does not, and until a new stream is open.
    async fn prefer_the_manager(&mut self, reader: Reader<'_>, deltas: &mut Deltas) -> Result<Infallible, Failure> {
        self.cache.until_settings_are_read().await;
        let mut opened = None;
        if deltas.comes_first(reader) {
            self.wait_for_turn(reader).await;
            opened = deltas.open_now(reader).await;
        }
        loop {
            let stream = match opened.take() {
                Some(stream) => stream,
                None => tokio::select! {
                    failed = self.take_steps(reader, Source::Cloud) => return failed,
                    stream = deltas.open_later(reader) => stream,
                },
            };
            let view = self.view.clone();
            if self.entry.key.is_filtered() && !self.lag.matters_to(&view) {
                self.lag = Lag::Under(view.clone());
            }
            let caught_up = || {
                self.note_success();
                self.machine.handle_list();
                self.has_been_current = true;
                if self.lag != Lag::None {
                    self.lag = Lag::Under(view.clone());
                }
            };
            deltas.follow(reader, stream, &view, caught_up).await;
            self.set(FeedState::Syncing { until: Instant::now() + reader.link.answer_deadline() });
        }
    }

    /// A hub that has just started is not one of many, and kubelet waits for it.
    async fn wait_for_turn(&self, reader: Reader<'_>) {
        if self.has_been_current {
            turn::with_the_fleet(reader, self.place).await;
        }
    }

    async fn take_steps(&mut self, reader: Reader<'_>, source: Source) -> Result<Infallible, Failure> {
        if source == Source::Cloud && self.machine.is_expired() {
            Box::pin(self.wait_for_turn(reader)).await;
        }
        self.machine.handle_start();
        loop {
            let step = self.machine.poll_step(source, self.state());
            debug!(?step, "the feed's next step");
            match step {
                Step::HeadStart => _ = Box::pin(self.take_head_start(reader)).await,
                Step::List => Box::pin(self.relist(reader, source)).await?,
                Step::CatchUp { seconds } => {
                    if self.watch(reader, source, seconds).await? {
                        self.set(FeedState::Live(source));
                    }
                }
                Step::Watch => {
                    self.has_been_current = true;
                    let length = self.cache.config.watch_timeout.mul_f32(0.75 + fastrand::f32() / 2.0);
                    self.watch(reader, source, length.as_secs().max(4)).await?;
                }
            }
        }
    }

    /// What must come before any request to the cloud.
    async fn prepare(&self, reader: Reader<'_>) -> Result<(), Failure> {
        self.cache.pacing.lock().handle_attempt(Instant::now(), self.cache.cloud.state().epoch);
        if let Some(deferred_until) = self.deferred_until.filter(|until| *until > Instant::now()) {
            // No reader waits for that.
            self.set(FeedState::Failing { at: Instant::now() });
            sleep_until(deferred_until).await;
        }
        if self.cache.cloud.is_up() {
            self.cache.history.check(self.cache).await?;
        }
        if self.entry.source() == Source::Cache {
            turn::after_the_pods(reader).await;
        }
        Ok(())
    }

    async fn take_head_start(&mut self, reader: Reader<'_>) -> Option<()> {
        let (coordinator, held) = (self.cache.coordinator.borrow().clone(), self.entry.collection.version());
        let is_ahead = coordinator.head_starts.get(&self.entry.key.scope.resource).copied() > held;
        let link = &coordinator.link.filter(|_| {
            is_ahead
                && self.cache.policy.is_shared(&self.entry.key)
                && !self.entry.key.is_filtered()
                && !self.entry.control.lock().is_invalidated
        })?;
        let list = Reader { link, ..reader }.list(&[]).await.ok().filter(|list| Some(list.version) > held)?;
        // What is ahead of the cloud, or may be from before a restore, is of a history that is gone.
        let cloud = self.cache.history.cloud_version().await.ok()??;
        (list.version <= cloud && list.version > self.cache.history.invalidated_up_to()).then(|| {
            self.cache.replace(self.entry, list);
            self.machine.handle_list();
        })
    }

    async fn relist(&mut self, reader: Reader<'_>, source: Source) -> Result<(), Failure> {
        let held = self.entry.collection.version();
        let wanted = self.entry.control.lock().wanted.take().filter(|_| held.is_none() && source == Source::Cloud);
        if let Some(version) = wanted.map(|version| version.to_string())
            && let Ok(list) = reader.list(&[("resourceVersion", &version), ("resourceVersionMatch", "Exact")]).await
        {
            self.cache.replace(self.entry, list);
            reader.progress(Duration::ZERO);
            return Ok(());
        }
        let is_invalidated = self.state().is_invalidated;
        let mut resynced = None;
        if source == Source::Cloud && !is_invalidated && self.failed_resyncs < RESYNC_ATTEMPTS {
            let is_its_own_fault = |failure: &Failure| failure.deferral().is_none();
            let outcome = resync::list(reader).await;
            resynced = outcome.inspect_err(|failure| self.failed_resyncs += u8::from(is_its_own_fault(failure)))?;
        }
        let mut list = match resynced {
            Some(list) => list,
            None => reader.list(&[]).await?,
        };
        self.failed_resyncs = 0;
        let behind = Some(list.version) < held;
        if self.entry.key.is_filtered() && !is_invalidated && !behind {
            lag::keep_equivalents(&mut list, &self.entry.collection, &self.view);
            self.cache.amend(self.entry, &list);
        }
        if behind && source == Source::Coordinator {
            return Err(Failure::Answered(StatusCode::CONFLICT));
        }
        // The cloud's list is consistent, so one behind what was held before it is a restored etcd's.
        if std::mem::take(&mut self.entry.control.lock().is_invalidated) || behind {
            warn!("the cloud's history has changed; starting this collection over");
            self.cache.changed(self.entry, &self.entry.collection.reset(Some(list)));
        } else {
            self.cache.replace(self.entry, list);
        }
        if source == Source::Cloud {
            self.lag = Lag::None;
        }
        self.machine.handle_list();
        self.entry.confirm();
        self.set(FeedState::Live(source));
        Ok(())
    }

    /// Runs one watch, and says whether it has shown the collection to be current.
    async fn watch(&mut self, reader: Reader<'_>, source: Source, seconds: u64) -> Result<bool, Failure> {
        let key = &self.entry.key;
        let is_bulk = key.owner.is_node() && !key.scope.resource.is_among("pods nodes");
        let backlog = reader.link.next_backlog();
        tokio::select! {
            is_current = self.watch_to_its_end(reader, source, seconds) => is_current,
            () = backlog, if is_bulk => Ok(false),
        }
    }

    async fn watch_to_its_end(&mut self, reader: Reader<'_>, source: Source, seconds: u64) -> Result<bool, Failure> {
        let (collection, link) = (&self.entry.collection, reader.link);
        let (Some(version), Some(format)) = (collection.version(), collection.format()) else {
            return Err(Failure::Expired);
        };
        let (version, timeout) = (version.to_string(), seconds.to_string());
        let mut parameters = vec![
            ("watch", "true"),
            (
                "allowWatchBookmarks",
                if seconds <= 3 || needs_bookmarks(self.cache, self.entry) { "true" } else { "false" },
            ),
            ("resourceVersion", &version),
            ("timeoutSeconds", &timeout),
        ];
        parameters.extend((source == Source::Coordinator).then_some((super::serve::FEED_PARAMETER, "true")));
        let (uri, accept) = (reader.scope().uri(&parameters), self.entry.key.shape.accept(format.encoding, false));
        let (length, sent) = (Duration::from_secs(seconds), Instant::now());
        let response = reader.open(Call { accept: &accept, gzip: false, ..Call::get(&uri) }).await?;
        if Encoding::of(response.headers()) != Some(format.encoding) {
            return Err(Failure::Expired);
        }
        // A coordinator's late changes have no events, and end only the watches that are open by then.
        if source == Source::Coordinator && self.entry.key.is_filtered() {
            self.cache.amend(self.entry, &Box::pin(reader.list(&[])).await?);
        }
        reader.progress(if source == Source::Cloud { length } else { Duration::ZERO });

        let (mut body, mut decoder, mut last_change) = (response.into_body(), Decoder::new(format.encoding), None);
        let is_behind_on_pods = self.entry.source() == Source::Cache && self.entry.key == self.cache.own_pods();
        let mut replayed = 0;
        let mut silence_limit = length + link.pause_limit();
        // An event may be 3 MiB, and a caller may have many feeds in the middle of one.
        let mut partial = self.entry.account().buffer();
        let mut bursts = Bursts::default();
        while let Some(chunk) = bursts.next(Reply::next_chunk(&mut body, silence_limit)).await? {
            let messages = decoder.feed(&chunk)?;
            partial.set(0);
            if !partial.try_add(decoder.buffered()) {
                return Err(self.machine.lack_of_room(self.state()).into());
            }
            if source == Source::Cloud && messages.iter().any(|message| matches!(message, Message::Bookmark(_))) {
                silence_limit = silence_limit.min(BOOKMARK_SILENCE);
            }
            reader.progress(if source == Source::Cloud {
                length.saturating_sub(sent.elapsed())
            } else {
                Duration::ZERO
            });
            last_change = Some(Instant::now()).filter(|_| !chunk.is_empty()).or(last_change);
            self.apply(messages, source)?;
            replayed += chunk.len();
            // kubelet waits for these, and on a thin link the list is then the quicker way.
            if is_behind_on_pods
                && seconds <= 3
                && link.is_busy()
                && sent.elapsed() > length * 2
                && Some(replayed) > collection.size()
            {
                return Err(Failure::Expired);
            }
        }
        if !decoder.is_between_frames() || sent.elapsed() < Duration::from_millis(900) {
            return Err(Failure::Broken(upstream::Error::Failed("the watch ended early".into())));
        }
        self.note_success();
        self.confirm();
        Ok(shows_currency(length, sent.elapsed(), last_change.map(|at| at.elapsed()), link.is_busy()))
    }

    fn apply(&mut self, messages: Vec<Message>, source: Source) -> Result<(), Failure> {
        let (mut changes, mut bookmark, mut error) = (Vec::new(), None, None);
        for message in messages {
            match message {
                Message::Change(change, object) => changes.push((change, object)),
                Message::Bookmark(version) => bookmark = Some(version),
                Message::Error(code) => {
                    error = u16::try_from(code)
                        .ok()
                        .and_then(|code| StatusCode::from_u16(code).ok())
                        .or(Some(StatusCode::BAD_GATEWAY))
                }
            }
        }
        if !changes.is_empty() || bookmark.is_some() {
            self.note_success();
        }
        if let Some(batch) = self.entry.collection.append(changes, bookmark.unwrap_or(0)) {
            self.cache.changed(self.entry, &batch);
        }
        if self.entry.collection.size() > Some(self.cache.budget.list_limit(&self.entry.key.owner)) {
            return Err(upstream::Error::TooLarge.into());
        }
        if bookmark.is_some() {
            self.set(FeedState::Live(source));
        }
        error.map_or(Ok(()), |code| Err(code.into()))
    }

    /// A quiet watch without bookmarks has no other sign that it is current.
    fn confirm(&self) {
        self.entry.confirm();
        self.cache.save_if_known(self.entry, Urgency::Hour);
    }

    fn set(&self, state: FeedState) {
        let is_from_the_cloud = self.entry.source() == Source::Cloud;
        self.entry.set_state(state, if is_from_the_cloud { self.cache.cloud.silence() } else { Duration::ZERO });
    }
}
