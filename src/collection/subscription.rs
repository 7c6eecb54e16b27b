//! What a collection tells its watchers, and one watcher's place in that sequence.

use std::{
    collections::VecDeque,
    sync::{Arc, OnceLock},
};

use bytes::Bytes;

use super::inbox::Inbox;
use crate::api::{
    Filter, Form, Format, Malformed, Object,
    watch::{self, Change},
};

/// One change to one item.
pub struct Event {
    pub change: Change,
    pub object: Object,
    pub previous: Option<Object>,
    /// What the source gave, if `object` was rewritten.
    original: Option<Object>,
    /// By encoding. Made once, however many watchers there are.
    frames: [OnceLock<Bytes>; 2],
}

impl Event {
    /// An addition, or a modification if there is a `previous`.
    pub fn put(object: Object, previous: Option<Object>) -> Self {
        let change = if previous.is_some() { Change::Modified } else { Change::Added };
        Self { change, object, previous, original: None, frames: Default::default() }
    }

    /// `object` is what the watcher is sent, and `previous` what was held.
    pub fn delete(object: Object, previous: Object) -> Self {
        Self { change: Change::Deleted, object, previous: Some(previous), original: None, frames: Default::default() }
    }

    /// Records what the source gave for this event.
    pub(super) fn rewritten_from(self, original: Object) -> Self {
        Self { original: Some(original), ..self }
    }

    /// Whether the item is gone.
    pub fn is_deletion(&self) -> bool {
        self.change == Change::Deleted
    }

    /// The object as the source gave it.
    pub fn source(&self) -> &Object {
        self.original.as_ref().unwrap_or(&self.object)
    }

    /// The frame that a watcher with this filter gets, if any. An object that enters or leaves the
    /// selection is added or deleted.
    pub fn frame(&self, filter: &Filter, format: &Format, form: Form) -> Result<Option<Bytes>, Malformed> {
        let encode = |change, object: &Object| {
            Ok(Some(watch::change_frame(form.encoding(), change, &form.present(format, object)?)))
        };
        let selected = self.change != Change::Deleted && filter.matches(&self.object);
        match (self.previous.as_ref().filter(|previous| filter.matches(previous)), selected, self.change) {
            (None, false, _) => Ok(None),
            (None, true, Change::Modified) => encode(Change::Added, &self.object),
            (Some(previous), false, Change::Modified) => {
                encode(Change::Deleted, &previous.at_version(self.object.version())?)
            }
            _ if !form.keeps_shape_of(format) => encode(self.change, &self.object),
            _ => match &self.frames[form.encoding() as usize] {
                shared if shared.get().is_some() => Ok(shared.get().cloned()),
                shared => Ok(encode(self.change, &self.object)?.map(|frame| shared.get_or_init(|| frame).clone())),
            },
        }
    }
}

/// Where a batch's events come from, which decides who can resume from inside it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BatchKind {
    /// Every change between the two versions, as the API server reported it. None for a bookmark.
    Logged,
    /// The difference between two lists. Nothing is known of the versions between them.
    Difference,
    /// Changes that the hub originates, or that have come late. They keep their objects' resourceVersions.
    Local,
    /// The collection begins here: what watchers know of it no longer holds.
    Reset,
}

/// The events that take a collection from one resourceVersion to another.
pub struct Batch {
    pub kind: BatchKind,
    pub from: u64,
    pub to: u64,
    pub events: Vec<Event>,
}

impl Batch {
    /// Whether it brings a newer version of some object, although the collection's own version stays.
    pub fn is_late(&self) -> bool {
        let is_newer =
            |event: &Event| event.previous.as_ref().is_some_and(|old| old.version() < event.object.version());
        self.kind == BatchKind::Local && self.events.iter().any(is_newer)
    }

    /// A watcher that needs one later makes it again.
    pub(super) fn drop_frames(&mut self) {
        self.events.iter_mut().for_each(|event| event.frames = Default::default());
    }

    /// About the bytes that holding it takes.
    pub fn size(&self) -> usize {
        let objects = self.events.iter().flat_map(|event| event.previous.iter().chain([&event.object]));
        256 + objects.map(|object| object.bytes().len()).sum::<usize>()
    }
}

/// Where a watch begins.
#[derive(Debug, Clone, Copy)]
pub enum Start {
    /// With the present state as `initial`.
    WithState,
    Now,
    After(u64),
    /// From a version that means nothing any more.
    Invalidated,
}

/// What a watcher must do next.
pub enum Update {
    /// A batch, and the index of the first of its events that is new to this watcher.
    Batch(Arc<Batch>, usize),
    /// The watcher cannot go on truthfully, and must list again.
    Expired,
    /// The watcher fell behind or was dismissed. It may resume.
    Closed,
}

/// One watcher's place in a collection.
pub struct Subscription {
    pub format: Arc<Format>,
    pub initial: Vec<Object>,
    pub(super) version: u64,
    /// It was sent a local change of an object of which it may know a newer version.
    pub(super) misled: bool,
    pub backlog: VecDeque<Arc<Batch>>,
    pub(super) live: Arc<Inbox>,
}

impl Subscription {
    /// The version up to which updates have been handed out.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// Starts earlier, with the events that lead up to its present version.
    pub fn prepend(&mut self, missed: Batch) {
        self.version = missed.from;
        self.backlog.push_front(missed.into());
    }

    /// Notes that the watcher is sent objects as they stood at `version`, outside this sequence.
    pub fn note_local_change(&mut self, version: u64) {
        self.misled |= version < self.version;
    }

    /// Cancel-safe.
    pub async fn next(&mut self) -> Update {
        loop {
            if let Some(update) = self.ready() {
                return update;
            }
            if !self.live.filled().await {
                return Update::Closed;
            }
        }
    }

    /// Waits for anything but a bookmark.
    pub async fn changed(&mut self) {
        while matches!(self.next().await, Update::Batch(batch, _) if batch.events.is_empty()) {}
    }

    /// The next update, if there is one already.
    pub fn ready(&mut self) -> Option<Update> {
        loop {
            let batch = self.backlog.pop_front().or_else(|| self.live.take())?;
            let known = match batch.kind {
                BatchKind::Reset => return Some(Update::Expired),
                // A watcher may be ahead of the collection: it has read elsewhere, or the hub has crashed.
                // It needs local changes all the same, and lists again once the collection has caught up.
                BatchKind::Local => {
                    self.note_local_change(batch.to);
                    0
                }
                _ if batch.to < self.version => continue,
                _ if self.misled => return Some(Update::Expired),
                _ if batch.to == self.version && !(batch.kind == BatchKind::Logged && batch.events.is_empty()) => {
                    continue;
                }
                BatchKind::Difference if batch.from < self.version => return Some(Update::Expired),
                BatchKind::Difference => 0,
                BatchKind::Logged => batch.events.partition_point(|event| event.object.version() <= self.version),
            };
            self.version = self.version.max(batch.to);
            return Some(Update::Batch(batch, known));
        }
    }
}
