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
mod watch;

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
    api::{delta::View, is_built_in},
    sys::{retries::Retry, tasks::beat},
    upstream::{self, Call, Link},
};
use deltas::Deltas;
use lag::Lag;
pub use machine::NEEDED_REFUSAL_GRACE;
use machine::{CollectionState, Failure, FeedMachine, Grace, HeldData, Reaction, Refusal, Step, is_unusable};
pub use pacing::Pacing;
use reader::Reader;
use router::Router;
use watch::Watch;
pub(super) use watch::needs_bookmarks;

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
                    self.cache.confirm(entry);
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
        let (state, retry) = (self.state(), self.retry);
        Watch { reader, source, seconds, machine: &mut self.machine, state, retry }.run().await
    }

    fn set(&self, state: FeedState) {
        let is_from_the_cloud = self.entry.source() == Source::Cloud;
        self.entry.set_state(state, if is_from_the_cloud { self.cache.cloud.silence() } else { Duration::ZERO });
    }
}
