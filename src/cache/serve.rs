//! Answers to lists and watches, written from a collection without decoding its items.

use std::{sync::Arc, time::Duration};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use bytes::{Bytes, BytesMut};
use futures_util::{future::OptionFuture, stream};
use http::{Response, StatusCode};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::{FeedGuard, Missed};
use crate::{
    api::{
        Filter, Form, Malformed, Object, ReadOptions, Status, VersionMatch,
        list::{CHUNK, List},
        response::{self, Body},
        watch::{self, Change},
    },
    budget::{Account, Charge},
    collection::{Batch, BatchKind, ClientView, Collection, Event, Start, Subscription, Unwritten, Update},
};

/// Marks the watch of another hub's feed. Such a watch is told with a bookmark when it has caught
/// up, and gets a 410 in place of a difference, whose steps are no states of the cloud.
pub const FEED_PARAMETER: &str = "poolhubFeed";
const TOKEN_PREFIX: &str = "poolhub-";

/// Whether the request's `continue` token is one that the hub gave.
pub fn is_own_continue_token(options: &ReadOptions) -> bool {
    options.continue_token.as_ref().is_some_and(|token| token.starts_with(TOKEN_PREFIX))
}

/// One client's view of a collection.
pub struct CollectionRead<'a> {
    pub collection: &'a Collection,
    pub filter: Filter,
    pub form: Form,
    pub options: &'a ReadOptions,
    pub client_view: Option<ClientView>,
    /// Pays for what only the reply still holds.
    pub account: Option<&'a Arc<Account>>,
}

/// What ends a watch beside its own timeout, and what it keeps alive until then.
pub struct WatchLife {
    /// A watch without a timeout lasts between once and twice this.
    pub default_timeout: Duration,
    pub stopping: CancellationToken,
    /// Ends the watch so that its client is checked again.
    pub recheck: CancellationToken,
    /// Versions up to this that the collection has not reached are from a history that is gone.
    pub invalidated_up_to: u64,
    pub is_feed: bool,
    /// Keeps the collection fed. A watch with a transform needs it.
    pub feed_guard: Option<FeedGuard>,
    pub missed: Option<Missed>,
}

fn unknown() -> Status {
    Status::unavailable("this list is not known here")
}

impl CollectionRead<'_> {
    fn check_not_behind(&self, version: u64) -> Result<(), Status> {
        match self.options.least_version() {
            wanted if wanted > version => Err(Status::version_too_large(wanted, version)),
            _ => Ok(()),
        }
    }

    /// The list, or the page of it that is asked for.
    pub fn list(self) -> Result<Response<Body>, Status> {
        let mut list = self.collection.list().ok_or_else(unknown)?;
        self.check_not_behind(list.version)?;
        if matches!(self.options.version, VersionMatch::Exact(version) if version < list.version) {
            return Err(Status::expired("the resourceVersion is older than the one held here"));
        }
        self.cut_page(&mut list)?;
        let chunks = self.collection.track(self.form.present_list(list)?, self.account.map(Account::buffer));
        let chunks = stream::iter(chunks.map(|chunk| Ok(chunk??)));
        Ok(response::with_body(StatusCode::OK, self.form.encoding().media_type(), response::streamed(chunks)))
    }

    /// A continue token names the list's version and last key, and lasts until an item changes.
    fn cut_page(&self, list: &mut List) -> Result<(), Status> {
        if let Some(token) = &self.options.continue_token {
            let expired = || Status::expired("the continue token has expired; start the list again");
            let decoded = token
                .strip_prefix(TOKEN_PREFIX)
                .and_then(|token| BASE64_URL_SAFE_NO_PAD.decode(token).ok())
                .ok_or_else(expired)?;
            let (version, after): (u64, String) = serde_json::from_slice(&decoded).map_err(|_| expired())?;
            if version > list.version || Some(version) < self.collection.changed_at() {
                return Err(expired());
            }
            list.version = version;
            list.items.retain(|item| item.key() > &*after);
        }
        list.items.retain(|item| self.filter.matches(item));
        if let Some(client_view) = &self.client_view {
            list.items = list.items.iter().filter_map(|item| client_view.transform.show(item)).collect();
        }
        if let Some(limit) = self.options.limit.filter(|&limit| limit < list.items.len()) {
            list.remaining = self.options.counts_remaining.then(|| (list.items.len() - limit) as u64);
            list.items.truncate(limit);
            let position = serde_json::json!([list.version, list.items.last().map(Object::key)]);
            list.continue_token = TOKEN_PREFIX.to_owned() + &BASE64_URL_SAFE_NO_PAD.encode(position.to_string());
        }
        Ok(())
    }

    /// A watch that lasts as `life` says.
    pub fn watch(self, mut life: WatchLife) -> Result<Response<Body>, Status> {
        let (missed, missed_charge) = life.missed.take().map(|missed| (missed.events, missed.charge)).unzip();
        let start = match missed.as_ref().map(|missed| missed.to).or(self.options.resumes_from()) {
            Some(version) if version <= life.invalidated_up_to && Some(version) > self.collection.version() => {
                Start::Invalidated
            }
            Some(version) => Start::After(version),
            None if self.options.initial_events => Start::WithState,
            None => Start::Now,
        };
        let mut subscription = self.collection.subscribe(start).ok_or_else(unknown)?;
        let mut history_charge = self.account.map(Account::buffer);
        let history = subscription.backlog.iter().map(|batch| batch.size()).sum();
        if history_charge.as_mut().is_some_and(|charge| !charge.try_add(history)) {
            return Err(Status::unavailable("this caller has too many watches that it does not read"));
        }
        missed.into_iter().for_each(|missed| subscription.prepend(missed));
        if self.options.resumes_from().is_none() {
            self.check_not_behind(subscription.version())?;
        }
        let timeout = self.options.timeout.unwrap_or_else(|| life.default_timeout.mul_f32(1.0 + fastrand::f32()));
        let initial = std::mem::take(&mut subscription.initial).into_iter();
        let watcher = Watcher {
            initial: self.collection.track(initial, self.account.map(Account::buffer)),
            owes_initial_end: self.options.marks_initial_end,
            owes_caught_up: life.is_feed,
            subscription,
            batch: None,
            own_events: Vec::new().into_iter(),
            client_view: self.client_view,
            filter: self.filter,
            form: self.form,
            bookmarks: self.options.bookmarks,
            deadline: Instant::now() + timeout,
            ended: false,
            catching_up: [missed_charge, history_charge],
            life,
        };
        let chunks = stream::try_unfold(watcher, async |mut watcher| {
            Ok(watcher.next_chunk().await?.map(|chunk| (chunk, watcher)))
        });
        Ok(response::with_body(StatusCode::OK, self.form.encoding().watch_media_type(), response::streamed(chunks)))
    }
}

/// Polled only as the client reads, so a slow client holds up nothing but its own queue.
struct Watcher {
    subscription: Subscription,
    initial: Unwritten<Object>,
    owes_initial_end: bool,
    owes_caught_up: bool,
    /// The batch being written, and the index of its next event.
    batch: Option<(Arc<Batch>, usize)>,
    client_view: Option<ClientView>,
    /// What a change of transform has left to write.
    own_events: std::vec::IntoIter<Event>,
    filter: Filter,
    form: Form,
    bookmarks: bool,
    deadline: Instant,
    ended: bool,
    /// For the events from before its start, until they are written.
    catching_up: [Option<Charge>; 2],
    life: WatchLife,
}

impl Watcher {
    /// Whole frames only, so that a watch always ends between two.
    async fn next_chunk(&mut self) -> Result<Option<Bytes>, Malformed> {
        let first = loop {
            if let Some(frame) = self.ready_frame()? {
                break frame;
            }
            if self.ended {
                return Ok(None);
            }
            let update = tokio::select! {
                biased;
                () = self.life.stopping.cancelled() => Update::Closed,
                () = self.life.recheck.cancelled() => Update::Closed,
                () = sleep_until(self.deadline) => Update::Closed,
                Some(()) = OptionFuture::from(self.client_view.as_mut().map(ClientView::changed)) => continue,
                update = self.subscription.next() => update,
            };

            if let Some(frame) = self.begin(update) {
                break frame;
            }
        };
        let Some(second) = self.ready_frame()? else { return Ok(Some(first)) };
        let mut chunk = BytesMut::from(&first[..]);
        chunk.extend_from_slice(&second);
        while chunk.len() < CHUNK
            && let Some(frame) = self.ready_frame()?
        {
            chunk.extend_from_slice(&frame);
        }
        Ok(Some(chunk.freeze()))
    }

    /// Returns the last frame, if the update ends the watch with one.
    fn begin(&mut self, update: Update) -> Option<Bytes> {
        let last = match update {
            Update::Batch(batch, known) if !(self.life.is_feed && batch.kind == BatchKind::Difference) => {
                self.batch = Some((batch, known));
                return None;
            }
            // The client's next watch resumes from here, even if its selector hid the latest events.
            Update::Closed => self.bookmark(false),
            _ => Some(watch::error_frame(self.form.encoding(), &Status::expired("too old resource version"))),
        };
        self.ended = true;
        last
    }

    fn ready_frame(&mut self) -> Result<Option<Bytes>, Malformed> {
        let show = |object: Object| {
            self.client_view.as_ref().map_or(Some(object.clone()), |client_view| client_view.transform.show(&object))
        };
        for object in self.initial.by_ref() {
            if let Some(object) = Some(object?).filter(|object| self.filter.matches(object)).and_then(show) {
                let standalone = self.form.present(&self.subscription.format, &object)?;
                return Ok(Some(watch::change_frame(self.form.encoding(), Change::Added, &standalone)));
            }
        }
        if std::mem::take(&mut self.owes_initial_end) {
            return Ok(self.bookmark(true));
        }
        while !self.ended {
            if let Some(event) = self.own_events.next() {
                return event.frame(&Filter::default(), &self.subscription.format, self.form);
            }
            if let Some(frame) = self.next_of_batch()? {
                return Ok(Some(frame));
            }
            if self.change_transform() {
                continue;
            }
            if self.life.stopping.is_cancelled() || self.life.recheck.is_cancelled() || self.deadline <= Instant::now()
            {
                break;
            }
            let Some(update) = self.subscription.ready() else {
                self.client_view.iter_mut().for_each(|client_view| client_view.earlier.clear());
                self.catching_up = [None, None];
                return Ok(std::mem::take(&mut self.owes_caught_up).then(|| self.bookmark(false)).flatten());
            };
            if let Some(last) = self.begin(update) {
                return Ok(Some(last));
            }
        }
        Ok(None)
    }

    /// Before any later version is written: a watch that resumes from one is not told of the change.
    /// Says whether there are events to write; a bookmark follows them.
    fn change_transform(&mut self) -> bool {
        let (Some(client_view), feed_guard) = (&mut self.client_view, self.life.feed_guard.as_ref()) else {
            return false;
        };
        let Some(mut list) = client_view.refresh().then(|| feed_guard?.collection.list()).flatten() else {
            return false;
        };
        list.items.retain(|item| item.version() <= self.subscription.version());
        self.own_events = client_view.catch_up(&list.items, &self.filter).into_iter();
        if self.own_events.len() > 0 {
            self.subscription.note_local_change(list.version);
            let end = Batch { kind: BatchKind::Local, from: list.version, to: list.version, events: Vec::new() };
            self.batch = Some((end.into(), 0));
        }
        self.batch.is_some()
    }

    fn next_of_batch(&mut self) -> Result<Option<Bytes>, Malformed> {
        let Some((batch, next)) = &mut self.batch else { return Ok(None) };
        while let Some(event) = batch.events.get(*next) {
            *next += 1;
            let (format, form) = (&self.subscription.format, self.form);
            let frame = match self.client_view.as_ref().and_then(|client_view| client_view.adapt(event, &self.filter)) {
                None => event.frame(&self.filter, format, form)?,
                Some(Some(adapted)) => adapted.frame(&Filter::default(), format, form)?,
                Some(None) => None,
            };
            if let Some(frame) = frame {
                return Ok(Some(frame));
            }
        }
        // Unless the batch ends with its last logged event, a bookmark says where the watch stands.
        let told = batch.kind == BatchKind::Logged
            && batch.events.last().is_some_and(|last| last.object.version() == batch.to);
        self.batch = None;
        Ok((!told).then(|| self.bookmark(false)).flatten())
    }

    fn bookmark(&self, ends_initial_events: bool) -> Option<Bytes> {
        let kind = self.form.kind_of(&self.subscription.format).filter(|_| self.bookmarks)?;
        Some(watch::bookmark_frame(self.form.encoding(), &kind, self.subscription.version(), ends_initial_events))
    }
}
