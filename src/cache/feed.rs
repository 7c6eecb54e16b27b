//! Keeps one collection current from one source at a time, resuming from the held version.

mod catch_up;
mod machine;
mod router;

use std::{convert::Infallible, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_util::FutureExt;
use http::{Response, StatusCode};
use tokio::time::{Instant, sleep, timeout};
use tracing::{Instrument, debug, error_span, warn};

use super::{
    Cache, Source,
    entry::{Entry, FeedState},
    is_still_needed, name_kind,
    route::Route,
};
use crate::{
    api::{
        Encoding, Malformed, is_built_in,
        list::List,
        response::Body,
        watch::{Decoder, Message},
    },
    budget::Charge,
    store::Urgency,
    sys::{retries::Retry, tasks::beat},
    upstream::{self, Call, Credential, Link, Reply},
};
use catch_up::shows_currency;
pub use machine::NEEDED_REFUSAL_GRACE;
use machine::{CollectionState, Failure, FeedMachine, Grace, HeldData, Reaction, Refusal, Step, is_unusable};
use router::Router;

/// Bounds the memory that a list needs beside its items.
const PAGE: &str = "500";
/// A bookmark a minute, with its packets, for the length of a watch.
const BOOKMARK_BYTES: usize = 4096;
/// A watch that has had a bookmark gets one each minute, so this much silence means that it is stuck.
const BOOKMARK_SILENCE: Duration = Duration::from_secs(200);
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
            let feed = Feed { cache: &cache, entry: &entry, retry: &retry, machine: FeedMachine::default() };
            let _ = AssertUnwindSafe(feed.run()).catch_unwind().await;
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
}

impl Feed<'_> {
    async fn run(mut self) -> Infallible {
        let entry = self.entry;
        let mut router = Router::new(self.cache, entry);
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
            let link = router.link(route);
            let attempt = async {
                let Some(link) = link else { return std::future::pending().await };
                let Err(failure) = self.follow(&link, route.source()).await;
                let Some(pause) = Box::pin(self.react(&link, route.source(), failure)).await else { return true };
                // A new connection may have a new credential, or lead to another server.
                let _ = timeout(pause, link.watch().changed()).await;
                false
            };
            let falls_back = tokio::select! {
                falls_back = attempt => falls_back,
                () = router.departure(route) => false,
                () = entry.restart_wanted.notified() => false,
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
            current_with: self.entry.source(),
            is_the_nodes: self.entry.key.owner.is_node(),
            is_built_in: is_built_in(&self.entry.key.scope.resource.group),
            has_client: control.client.is_some(),
        }
    }

    /// Tells readers what a failure means for them. Gives the pause before the next attempt, or `None` if the
    /// cloud is to stand in for the coordinator.
    async fn react(&mut self, link: &Link, source: Source, failure: Failure) -> Option<Duration> {
        match self.machine.handle_failure(source, &failure, self.state(), fastrand::f32()) {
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
        }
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
        let listed = link.call(&self.credential(), Call::get(&self.entry.key.scope.uri(&[("limit", "1")]))).await;
        listed.is_ok_and(|reply| matches!(reply.status, StatusCode::FORBIDDEN | StatusCode::NOT_FOUND))
    }

    async fn follow(&mut self, link: &Link, source: Source) -> Result<Infallible, Failure> {
        if std::mem::take(&mut self.entry.control.lock().has_no_room) {
            return Err(upstream::Error::TooLarge.into());
        }
        if source == Source::Cloud && self.cache.cloud.is_up() {
            Box::pin(self.cache.history.check(self.cache)).await?;
        }
        self.machine.handle_start();
        loop {
            match self.machine.poll_step(source, self.state()) {
                Step::HeadStart => _ = Box::pin(self.take_head_start()).await,
                Step::List => Box::pin(self.relist(link, source)).await?,
                Step::CatchUp { seconds } => {
                    if self.watch(link, source, seconds).await? {
                        self.set(FeedState::Live(source));
                    }
                }
                Step::Watch => {
                    let length = self.cache.config.watch_timeout.mul_f32(0.75 + fastrand::f32() / 2.0);
                    self.watch(link, source, length.as_secs().max(4)).await?;
                }
            }
        }
    }

    async fn take_head_start(&mut self) -> Option<()> {
        let (coordinator, held) = (self.cache.coordinator.borrow().clone(), self.entry.collection.version());
        let is_ahead = coordinator.head_starts.get(&self.entry.key.scope.resource).copied() > held;
        let link = coordinator.link.filter(|_| {
            is_ahead && self.cache.policy.is_shared(&self.entry.key) && !self.entry.control.lock().is_invalidated
        })?;
        let list = self.list(&link, &[]).await.ok().filter(|list| Some(list.version) > held)?;
        // What is ahead of the cloud, or may be from before a restore, is of a history that is gone.
        let cloud = self.cache.history.cloud_version().await.ok()??;
        (list.version <= cloud && list.version > self.cache.history.invalidated_up_to()).then(|| {
            self.cache.replace(self.entry, list);
            self.machine.handle_list();
        })
    }

    async fn relist(&mut self, link: &Link, source: Source) -> Result<(), Failure> {
        let held = self.entry.collection.version();
        let wanted = self.entry.control.lock().wanted.take().filter(|_| held.is_none() && source == Source::Cloud);
        if let Some(version) = wanted.map(|version| version.to_string())
            && let Ok(list) = self.list(link, &[("resourceVersion", &version), ("resourceVersionMatch", "Exact")]).await
        {
            self.cache.replace(self.entry, list);
            self.progress(link, Duration::ZERO);
            return Ok(());
        }
        let list = self.list(link, &[]).await?;
        let behind = Some(list.version) < held;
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
        self.machine.handle_list();
        self.entry.confirm();
        self.set(FeedState::Live(source));
        Ok(())
    }

    /// A whole list, its pages joined. `first` are the parameters of its first page.
    async fn list(&mut self, link: &Link, first: &[(&str, &str)]) -> Result<List, Failure> {
        let limit = if self.entry.key.scope.pages_reliably() { PAGE } else { "" };
        let charge = &mut self.entry.account().buffer().replacing(self.entry.charged() * 2);
        let mut list = self.page(link, &[first, &[("limit", limit)]].concat(), charge).await?;
        while !list.continue_token.is_empty() && list.size() <= self.size_limit() {
            match self.page(link, &[("limit", PAGE), ("continue", &list.continue_token)], charge).await {
                Ok(page) => list.join(page)?,
                // The link is too slow to finish before the API server forgets the first page.
                Err(Failure::Expired) => {
                    list.items.clear();
                    charge.set(0);
                    list = self.page(link, first, charge).await?;
                }
                Err(failure) => return Err(failure),
            }
        }
        if list.size() > self.size_limit() {
            return Err(upstream::Error::TooLarge.into());
        }
        if list.version == 0 || list.format.shape() != Some(self.entry.key.shape) {
            return Err(Malformed::new("the list has no numeric resourceVersion, or not the form asked for").into());
        }
        if link.leads_to(&self.cache.cloud) {
            name_kind(self.cache, &self.credential(), &self.entry.key.scope.resource, &mut list).await?;
        }
        Ok(list)
    }

    async fn page(&mut self, link: &Link, parameters: &[(&str, &str)], charge: &mut Charge) -> Result<List, Failure> {
        let key = &self.entry.key;
        let (uri, accept) = (key.scope.uri(parameters), key.shape.accept(key.encoding, true));
        let response = self.open(link, Call { accept: &accept, ..Call::get(&uri) }).await?;
        let progress = || self.progress(link, Duration::ZERO);
        let reply = Reply::read_up_to(self.size_limit(), Some(charge), response, link.pause_limit(), progress).await;
        let reply = reply.map_err(|error| {
            if let upstream::Error::TooLarge = error { self.machine.lack_of_room(self.state()) } else { error }
        })?;
        Ok(List::parse(reply.encoding()?, &reply.body)?)
    }

    /// Runs one watch, and says whether it has shown the collection to be current.
    async fn watch(&mut self, link: &Link, source: Source, seconds: u64) -> Result<bool, Failure> {
        let key = &self.entry.key;
        let is_bulk = key.owner.is_node() && !key.scope.resource.is_among("pods nodes");
        let backlog = link.next_backlog();
        tokio::select! {
            is_current = self.watch_to_its_end(link, source, seconds) => is_current,
            () = backlog, if is_bulk => Ok(false),
        }
    }

    async fn watch_to_its_end(&mut self, link: &Link, source: Source, seconds: u64) -> Result<bool, Failure> {
        let collection = &self.entry.collection;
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
        let (uri, accept) =
            (self.entry.key.scope.uri(&parameters), self.entry.key.shape.accept(format.encoding, false));
        let (length, sent) = (Duration::from_secs(seconds), Instant::now());
        let response = self.open(link, Call { accept: &accept, gzip: false, ..Call::get(&uri) }).await?;
        if Encoding::of(response.headers()) != Some(format.encoding) {
            return Err(Failure::Expired);
        }
        self.progress(link, if source == Source::Cloud { length } else { Duration::ZERO });

        let (mut body, mut decoder, mut last_change) = (response.into_body(), Decoder::new(format.encoding), None);
        let is_behind_on_pods = self.entry.source() == Source::Cache && self.entry.key == self.cache.own_pods();
        let mut replayed = 0;
        let mut silence_limit = length + link.pause_limit();
        // An event may be 3 MiB, and a caller may have many feeds in the middle of one.
        let mut partial = self.entry.account().buffer();
        while let Some(chunk) = Reply::next_chunk(&mut body, silence_limit).await? {
            let messages = decoder.feed(&chunk)?;
            partial.set(0);
            if !partial.try_add(decoder.buffered()) {
                return Err(self.machine.lack_of_room(self.state()).into());
            }
            if source == Source::Cloud && messages.iter().any(|message| matches!(message, Message::Bookmark(_))) {
                silence_limit = silence_limit.min(BOOKMARK_SILENCE);
            }
            self.progress(
                link,
                if source == Source::Cloud { length.saturating_sub(sent.elapsed()) } else { Duration::ZERO },
            );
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
            // Lets watchers drain before the next chunk.
            tokio::task::yield_now().await;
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
        if self.entry.collection.size() > Some(self.size_limit()) {
            return Err(upstream::Error::TooLarge.into());
        }
        if bookmark.is_some() {
            self.set(FeedState::Live(source));
        }
        error.map_or(Ok(()), |code| Err(code.into()))
    }

    async fn open(&mut self, link: &Link, call: Call<'_>) -> Result<Response<Body>, Failure> {
        let is_shared = self.cache.policy.is_shared(&self.entry.key);
        let client =
            if is_shared { Some(self.cache.sharer().into()) } else { self.entry.control.lock().client.clone() };
        let response = timeout(link.stall_limit(), link.open(&self.credential(), Call { client, ..call }))
            .await
            .map_err(|_| upstream::Error::Stalled)??;
        if response.status() != StatusCode::OK {
            return Err(response.status().into());
        }
        if link.leads_to(&self.cache.cloud) {
            self.entry.control.lock().accepted_at = Some(Instant::now());
            self.entry.note_warnings(response.headers());
        }
        Ok(response)
    }

    /// A quiet watch without bookmarks has no other sign that it is current.
    fn confirm(&self) {
        self.entry.confirm();
        self.cache.save_if_known(self.entry, Urgency::Hour);
    }

    fn size_limit(&self) -> usize {
        self.cache.budget.list_limit(&self.entry.key.owner)
    }

    fn credential(&self) -> Credential {
        self.entry.control.lock().credential.clone()
    }

    /// The source is answering, and may now be silent for `quiet`. Readers go on waiting.
    fn progress(&self, link: &Link, quiet: Duration) {
        if self.entry.source() == Source::Cache {
            self.set(FeedState::Syncing { until: Instant::now() + quiet + link.answer_deadline() });
        }
    }

    fn set(&self, state: FeedState) {
        let is_from_the_cloud = self.entry.source() == Source::Cloud;
        self.entry.set_state(state, if is_from_the_cloud { self.cache.cloud.silence() } else { Duration::ZERO });
    }
}
