//! A watch that resumes from before a collection's history. The API server may still have those
//! events, so they are fetched, and the watch goes on from the collection.

use std::time::Duration;

use http::StatusCode;
use tokio::time::Instant;

use super::{Cache, Entry};
use crate::{
    api::{
        Encoding, Scope,
        watch::{Change, Decoder, Message},
    },
    budget::Charge,
    collection::{Batch, BatchKind, Event},
    identity::Caller,
    upstream::{Call, Credential, Reply},
};

/// A longer gap is left to a watch that is proxied.
const BYTE_LIMIT: usize = 1 << 20;

/// The events from a watch's version up to the collection's history.
pub struct Missed {
    pub(super) events: Batch,
    pub(super) charge: Charge,
}

/// What can be done for a watch that resumes.
pub enum Gap {
    /// The collection has all that the watch needs, or else nobody can be asked.
    None,
    Filled(Missed),
    /// Only the API server can serve this watch.
    Unfilled,
}

/// For a watch of `scope` from `from`, which `entry` is to serve.
pub async fn fill_gap(cache: &Cache, entry: &Entry, scope: &Scope, caller: &Caller, from: u64) -> Gap {
    let Some(to) = entry.collection.gap_after(from) else { return Gap::None };
    // The cloud's events would undo local changes. And the node's clients list again from the hub,
    // which for what the pool shares costs no WAN bytes.
    let is_cheaper_to_list = caller.identity.is_node() && cache.policy.is_shared(&entry.key);
    if !cache.cloud.is_up()
        || from <= cache.history.invalidated_up_to()
        || cache.rewriter(&scope.resource).is_some()
        || is_cheaper_to_list
    {
        return Gap::None;
    }
    let mut charge = cache.budget.account(&caller.identity).buffer();
    match events_between(cache, entry, scope, &caller.credential, (from, to), &mut charge).await {
        Ok(events) => {
            if events.is_empty() && entry.key.scope == *scope {
                entry.collection.note_unchanged(from, to);
            }
            Gap::Filled(Missed { events: Batch { kind: BatchKind::Logged, from, to, events }, charge })
        }
        Err(Some(StatusCode::GONE)) => Gap::None,
        Err(_) => Gap::Unfilled,
    }
}

/// The API server sends a bookmark 2 s before a watch's timeout, after all that it had to send.
async fn events_between(
    cache: &Cache,
    entry: &Entry,
    scope: &Scope,
    credential: &Credential,
    (from, to): (u64, u64),
    charge: &mut Charge,
) -> Result<Vec<Event>, Option<StatusCode>> {
    let encoding = entry.collection.format().ok_or(None)?.encoding;
    let version = from.to_string();
    let uri = scope.uri(&[
        ("watch", "true"),
        ("allowWatchBookmarks", "true"),
        ("resourceVersion", &version),
        ("timeoutSeconds", "3"),
    ]);
    let accept = entry.key.shape.accept(encoding, false);
    let opened = cache.cloud.open(credential, Call { accept: &accept, gzip: false, ..Call::get(&uri) });
    let response = tokio::time::timeout(cache.cloud.pause_limit(), opened).await.or(Err(None))?.or(Err(None))?;
    if response.status() != StatusCode::OK || Encoding::of(response.headers()) != Some(encoding) {
        return Err(Some(response.status()));
    }
    let (mut body, mut decoder) = (response.into_body(), Decoder::new(encoding));
    let (mut events, opened) = (Vec::new(), Instant::now());
    while let Some(chunk) = Reply::next_chunk(&mut body, cache.cloud.pause_limit()).await.or(Err(None))? {
        if !charge.try_add(chunk.len()) || charge.bytes() > BYTE_LIMIT {
            return Err(None);
        }
        for message in decoder.feed(&chunk).or(Err(None))? {
            match message {
                Message::Change(_, object) if object.version() > to => return Ok(events),
                Message::Change(Change::Added, object) => events.push(Event::put(object, None)),
                Message::Change(Change::Modified, object) => events.push(Event::put(object.clone(), Some(object))),
                Message::Change(Change::Deleted, object) => events.push(Event::delete(object.clone(), object)),
                Message::Bookmark(version) if version >= to => return Ok(events),
                Message::Bookmark(_) => {}
                Message::Error(code) => return Err((code == 410).then_some(StatusCode::GONE)),
            }
        }
    }
    // A watch that ended early, or ran to its timeout while events still came, may have been cut short.
    let has_run_its_time = opened.elapsed() > Duration::from_millis(2500);
    (has_run_its_time && decoder.is_between_frames() && charge.bytes() < BYTE_LIMIT / 16).then_some(events).ok_or(None)
}
