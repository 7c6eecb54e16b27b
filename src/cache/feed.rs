//! Keeps one collection current from one source at a time, resuming from the held version.

use std::{convert::Infallible, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_util::FutureExt;
use http::{Response, StatusCode};
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until, timeout},
};
use tracing::{debug, warn};

use super::{
    Cache, CoordinatorSource, Key, Source,
    catch_up::shows_currency,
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
    upstream::{self, Call, Credential, Link, LinkState, Reply},
};

/// Bounds the memory that a list needs beside its items.
const PAGE: &str = "500";
/// A bookmark a minute, with its packets, for the length of a watch.
const BOOKMARK_BYTES: usize = 4096;
/// How long the cloud stands in for a coordinator that is ready but cannot serve this collection.
const FALLBACK_FOR: Duration = Duration::from_secs(10);
/// How long a refusal must last before what is held is dropped. An API server that has just started
/// refuses a node the Secrets of its own pods.
const REFUSAL_GRACE: Duration = Duration::from_secs(10);
/// The same, for what a pod on this node needs.
pub const NEEDED_REFUSAL_GRACE: Duration = Duration::from_secs(30);
/// A watch that has had a bookmark gets one each minute, so this much silence means that it is stuck.
const BOOKMARK_SILENCE: Duration = Duration::from_secs(200);
const AFTER_PANIC: Duration = Duration::from_secs(30);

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
            let feed = Feed { cache: &cache, entry: &entry, retry: &retry, expired: false, failures: 0, refused: None };
            let router = Router {
                cache: &cache,
                entry: &entry,
                cloud: cache.link_for(&entry.key).watch(),
                coordinator: cache.coordinator.subscribe(),
                may_be_shared: entry.key == Key::shared(&entry.key.scope.resource),
                fallback_until: None,
            };
            let _ = AssertUnwindSafe(feed.run(router)).catch_unwind().await;
            entry.set_state(FeedState::Failing { at: Instant::now() }, Duration::ZERO);
            entry.control.lock().is_invalidated = true;
            retry.failed(format_args!("follow {}", entry.key.scope), "the feed has panicked");
            sleep(AFTER_PANIC).await;
        }
    };
    tokio::select! {
        () = unused => {}
        () = feeding => {}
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

enum Failure {
    /// The source no longer has the held version.
    Expired,
    Answered(StatusCode),
    Broken(upstream::Error),
}

impl From<upstream::Error> for Failure {
    fn from(error: upstream::Error) -> Self {
        match error {
            upstream::Error::TooLarge => Self::Answered(StatusCode::PAYLOAD_TOO_LARGE),
            error => Self::Broken(error),
        }
    }
}

impl From<Malformed> for Failure {
    fn from(error: Malformed) -> Self {
        Self::Broken(error.into())
    }
}

impl From<StatusCode> for Failure {
    fn from(code: StatusCode) -> Self {
        if code == StatusCode::GONE { Self::Expired } else { Self::Answered(code) }
    }
}

struct Router<'a> {
    cache: &'a Cache,
    entry: &'a Entry,
    cloud: watch::Receiver<LinkState>,
    coordinator: watch::Receiver<CoordinatorSource>,
    may_be_shared: bool,
    fallback_until: Option<Instant>,
}

impl Router<'_> {
    fn route(&mut self) -> Route {
        self.fallback_until.take_if(|until| *until <= Instant::now());
        let (cloud, coordinator) =
            (self.cloud.borrow_and_update().reachability, self.coordinator.borrow_and_update().clone());
        let usable = self.cache.policy.is_shared(&self.entry.key)
            && self.fallback_until.is_none()
            && !self.entry.control.lock().is_invalidated;
        Route::choose(
            cloud,
            usable.then_some(&coordinator),
            &self.entry.key.scope.resource,
            self.entry.collection.version(),
        )
    }

    fn link(&self, route: Route) -> Option<Arc<Link>> {
        match route {
            Route::Cloud => Some(self.cache.link_for(&self.entry.key)),
            Route::Coordinator => self.coordinator.borrow().link.clone(),
            _ => None,
        }
    }

    /// Waits until the feed must leave `route`.
    async fn departure(&mut self, route: Route) {
        // With several coordinators, an open watch may be on one that nobody feeds any more.
        let instance = self.coordinator.borrow().instance.clone();
        while self.route() == route && (route != Route::Coordinator || self.coordinator.borrow().instance == instance) {
            tokio::select! {
                _ = self.cloud.changed() => {}
                _ = self.coordinator.changed(), if self.may_be_shared => self.fallback_until = None,
                () = sleep_until(self.fallback_until.unwrap_or_else(Instant::now)), if self.fallback_until.is_some() => {}
            }
        }
    }
}

struct Feed<'a> {
    cache: &'a Cache,
    entry: &'a Arc<Entry>,
    retry: &'a Retry,
    expired: bool,
    /// Since a watch last worked.
    failures: u32,
    /// Since when, and in which of the link's epochs: a server that has started again refuses afresh.
    refused: Option<(Instant, u64)>,
}

impl Feed<'_> {
    async fn run(mut self, mut router: Router<'_>) -> Infallible {
        let entry = self.entry;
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
                let falls_back =
                    route == Route::Coordinator && (self.failures >= 2 || matches!(failure, Failure::Answered(_)));
                if !falls_back {
                    let pause = Box::pin(self.handle(&link, failure)).await;
                    // A new connection may have a new credential, or lead to another server.
                    let _ = timeout(pause, link.watch().changed()).await;
                }
                falls_back
            };
            let falls_back = tokio::select! {
                falls_back = attempt => falls_back,
                () = router.departure(route) => false,
                () = entry.restart_wanted.notified() => false,
            };
            if falls_back {
                router.fallback_until = Some(Instant::now() + FALLBACK_FOR);
            }
        }
    }

    /// Tells readers what a failure means for them, and returns the pause before the next attempt.
    async fn handle(&mut self, link: &Link, failure: Failure) -> Duration {
        self.failures += 1;
        let pause = Duration::from_millis(125 << self.failures.min(13)).mul_f32(0.5 + fastrand::f32() / 2.0);
        // For what may pass by itself: about a minute of quick retries, as for a reconnect.
        let brief = pause.min(Duration::from_secs(if self.failures < 20 { 4 } else { 30 }));
        let code = match failure {
            Failure::Answered(code) if !code.is_server_error() => code,
            // An aggregated API may give lists that no collection can be made of. From the API server
            // itself, that is a passing fault.
            Failure::Broken(upstream::Error::Malformed(error))
                if self.entry.collection.version().is_none() && !is_built_in(&self.entry.key.scope.resource.group) =>
            {
                debug!(collection = self.entry.id, %error, "not a collection");
                StatusCode::NOT_ACCEPTABLE
            }
            failure => {
                match &failure {
                    Failure::Broken(error) => self.note_failure(link, error),
                    Failure::Answered(code) => self.note_failure(link, code),
                    Failure::Expired if self.failures > 1 => self.note_failure(link, "its watches expire at once"),
                    Failure::Expired => {}
                }
                self.expired |= matches!(failure, Failure::Expired);
                if self.failures > 1 && !matches!(failure, Failure::Expired) {
                    self.set(FeedState::Failing { at: Instant::now() });
                } else if self.entry.source() != Source::Cache {
                    self.set(FeedState::Syncing { until: Instant::now() + link.answer_deadline() });
                }
                return if self.failures == 1 { Duration::ZERO } else { brief };
            }
        };
        debug!(collection = self.entry.id, %code, "the feed was refused");
        self.set(FeedState::Refused { code, at: Instant::now() });
        // The hub also asks for what few clusters have, such as NodePools. Nothing is amiss without them.
        let is_wanted = self.entry.collection.version().is_some() || self.entry.control.lock().client.is_some();
        match code {
            StatusCode::PAYLOAD_TOO_LARGE | StatusCode::NOT_ACCEPTABLE => self.retry.clear(),
            _ if is_wanted => self.note_failure(link, code),
            _ => {}
        }
        if code == StatusCode::NOT_FOUND {
            self.cache.apis.recheck(self.cache, &self.entry.key.scope.resource);
        }
        let is_owners_token = code == StatusCode::UNAUTHORIZED && !self.entry.key.owner.is_node();
        let is_definite = !matches!(code, StatusCode::UNAUTHORIZED | StatusCode::TOO_MANY_REQUESTS);
        if is_owners_token || is_definite {
            // They come back with a newer token, or hear the refusal from the API server.
            self.entry.collection.dismiss_watchers();
        }
        if code == StatusCode::PAYLOAD_TOO_LARGE && !self.entry.key.owner.is_node() {
            warn!(
                collection = self.entry.id,
                "no room in the cache for this caller's collection; proxying it uncached"
            );
            self.cache.drop_contents(self.entry);
        }
        let needs_recheck = is_definite && self.entry.collection.version().is_some();
        if needs_recheck && self.is_revoked(link).await {
            self.cache.forget(self.entry);
        }
        match code {
            // The whole list would be downloaded again.
            StatusCode::PAYLOAD_TOO_LARGE | StatusCode::NOT_ACCEPTABLE => Duration::from_secs(3600),
            StatusCode::TOO_MANY_REQUESTS => brief.max(Duration::from_secs(1)),
            _ if needs_recheck && self.failures < 12 => pause.clamp(Duration::from_secs(1), REFUSAL_GRACE / 2),
            _ => pause.max(Duration::from_secs(1)),
        }
    }

    fn note_failure(&self, link: &Link, cause: impl std::fmt::Display) {
        // An outage has its own report.
        if link.is_up() {
            self.retry.failed(format_args!("follow {}", self.entry.key.scope), cause);
        }
    }

    fn note_success(&mut self) {
        if std::mem::take(&mut self.failures) > 0 {
            self.retry.clear();
        }
        self.refused = None;
    }

    /// Whether a refusal has lasted on one run of a ready server.
    async fn is_revoked(&mut self, link: &Link) -> bool {
        let epoch = link.state().epoch;
        self.refused.take_if(|(_, known)| *known != epoch);
        let lasted = self.refused.get_or_insert((Instant::now(), epoch)).0.elapsed();
        let Key { owner, scope, .. } = &self.entry.key;
        if lasted < REFUSAL_GRACE {
            return false;
        }
        if owner.is_node() && lasted < NEEDED_REFUSAL_GRACE && is_still_needed(self.cache, scope).await.unwrap_or(true)
        {
            return false;
        }
        link.is_ready().await && self.may_not_list(link).await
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
            Box::pin(self.cache.history.check(&self.cache)).await?;
        }
        let must_list = self.expired || self.entry.collection.version().is_none();
        if source == Source::Cloud && must_list && self.refused.is_none() {
            Box::pin(self.take_head_start()).await;
        }
        if self.expired || self.entry.control.lock().is_invalidated || self.entry.collection.version().is_none() {
            Box::pin(self.relist(link, source)).await?;
        }
        // A resumed watch does not say when it has caught up. A short one does, by going quiet before
        // its end or by the bookmark that the API server sends 2 s before a timeout of 3 s or more.
        // The coordinator sends a bookmark at once.
        let mut seconds = 1;
        while source == Source::Cloud && self.entry.source() != source {
            if self.watch(link, source, seconds).await? {
                self.set(FeedState::Live(source));
            }
            seconds = 3;
        }
        loop {
            let length = self.cache.config.watch_timeout.mul_f32(0.75 + fastrand::f32() / 2.0);
            self.watch(link, source, length.as_secs().max(4)).await?;
        }
    }

    /// Lists from the coordinator if that is ahead, so that only the changes since cross the WAN.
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
            self.expired = false;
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
            warn!(collection = self.entry.id, "the cloud's history has changed; starting this collection over");
            self.cache.changed(self.entry, &self.entry.collection.reset(Some(list)));
        } else {
            self.cache.replace(self.entry, list);
        }
        self.expired = false;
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
            name_kind(&self.cache, &self.credential(), &self.entry.key.scope.resource, &mut list).await?;
        }
        Ok(list)
    }

    async fn page(&mut self, link: &Link, parameters: &[(&str, &str)], charge: &mut Charge) -> Result<List, Failure> {
        let key = &self.entry.key;
        let (uri, accept) = (key.scope.uri(parameters), key.shape.accept(key.encoding, true));
        let response = self.open(link, Call { accept: &accept, ..Call::get(&uri) }).await?;
        let progress = || self.progress(link, Duration::ZERO);
        let reply = Reply::read_up_to(self.size_limit(), Some(charge), response, link.pause_limit(), progress).await;
        let reply =
            reply.map_err(|error| if let upstream::Error::TooLarge = error { self.lack_of_room() } else { error })?;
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
                return Err(self.lack_of_room().into());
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

    /// Buffers may be full for a moment, which is no reason to give up what is held.
    fn lack_of_room(&self) -> upstream::Error {
        match self.entry.collection.version() {
            Some(_) if self.failures < 6 => upstream::Error::Failed("its caller's buffers are full".into()),
            _ => upstream::Error::TooLarge,
        }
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
