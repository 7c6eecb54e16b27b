//! One watch of a feed: its request, and the events that it appends to the collection.

use std::time::Duration;

use futures_util::StreamExt;
use http::StatusCode;
use http_body_util::BodyExt;
use tokio::time::{Instant, timeout};

use super::{
    catch_up::shows_currency,
    machine::{CollectionState, Failure, FeedMachine},
    reader::Reader,
};
use crate::{
    api::{
        Encoding,
        watch::{Decoder, Message},
    },
    cache::{Cache, Entry, Source, entry::FeedState, serve::FEED_PARAMETER},
    sys::retries::Retry,
    upstream::{self, Call},
};

/// A bookmark a minute, with its packets, for the length of a watch.
const BOOKMARK_BYTES: usize = 4096;
/// A watch that has had a bookmark gets one each minute, so this much silence means that it is stuck.
const BOOKMARK_SILENCE: Duration = Duration::from_secs(200);
/// Of the parts of a reply that have arrived, so many are applied as one batch.
const BATCH_CHUNKS: usize = 32;

/// Bookmarks spare a relist, but those of one watch cost more than a small list does. The pool and
/// the overlay compare versions, so theirs must move on; so must any after an etcd restore.
pub fn needs_bookmarks(cache: &Cache, entry: &Entry) -> bool {
    entry.collection.size() > Some(BOOKMARK_BYTES)
        || cache.policy.is_shared(&entry.key)
        || entry.key.scope.resource.is_among("pods nodes")
        || entry.collection.version() <= Some(cache.history.invalidated_up_to())
}

/// It tells the feed's machine and its report of retries as soon as it works.
pub struct Watch<'a> {
    pub reader: Reader<'a>,
    pub source: Source,
    /// Its timeout.
    pub seconds: u64,
    pub machine: &'a mut FeedMachine,
    pub state: CollectionState,
    pub retry: &'a Retry,
}

impl Watch<'_> {
    /// Says whether it has shown the collection to be current.
    pub async fn run(mut self) -> Result<bool, Failure> {
        let key = &self.reader.entry.key;
        let is_bulk = key.owner.is_node() && !key.scope.resource.is_among("pods nodes");
        let backlog = self.reader.link.next_backlog();
        tokio::select! {
            is_current = self.run_to_its_end() => is_current,
            () = backlog, if is_bulk => Ok(false),
        }
    }

    async fn run_to_its_end(&mut self) -> Result<bool, Failure> {
        let Self { reader, source, seconds, .. } = *self;
        let Reader { cache, entry, link, .. } = reader;
        let collection = &entry.collection;
        let (Some(version), Some(format)) = (collection.version(), collection.format()) else {
            return Err(Failure::Expired);
        };
        let (version, seconds_text) = (version.to_string(), seconds.to_string());
        let mut parameters = vec![
            ("watch", "true"),
            ("allowWatchBookmarks", if seconds <= 3 || needs_bookmarks(cache, entry) { "true" } else { "false" }),
            ("resourceVersion", &version),
            ("timeoutSeconds", &seconds_text),
        ];
        parameters.extend((source == Source::Coordinator).then_some((FEED_PARAMETER, "true")));
        let (uri, accept) = (reader.scope().uri(&parameters), entry.key.shape.accept(format.encoding, false));
        let (length, sent) = (Duration::from_secs(seconds), Instant::now());
        let response = reader.open(Call { accept: &accept, gzip: false, ..Call::get(&uri) }).await?;
        if Encoding::of(response.headers()) != Some(format.encoding) {
            return Err(Failure::Expired);
        }
        // A coordinator's late changes have no events, and end only the watches that are open by then.
        if source == Source::Coordinator && entry.key.is_filtered() {
            cache.amend(entry, &Box::pin(reader.list(&[])).await?);
        }
        reader.progress(if source == Source::Cloud { length } else { Duration::ZERO });

        let mut body = response.into_body().into_data_stream().ready_chunks(BATCH_CHUNKS);
        let (mut decoder, mut last_change) = (Decoder::new(format.encoding), None);
        let is_behind_on_pods = entry.source() == Source::Cache && entry.key == cache.own_pods();
        let mut replayed = 0;
        let mut silence_limit = length + link.pause_limit();
        // An event may be 3 MiB, and a caller may have many feeds in the middle of one.
        let mut partial = entry.account().buffer();
        while let Some(chunks) = timeout(silence_limit, body.next()).await.map_err(|_| upstream::Error::Stalled)? {
            let (mut messages, mut arrived) = (Vec::new(), 0);
            let decoded = chunks.into_iter().try_for_each(|chunk| {
                let chunk = chunk.map_err(|error| upstream::Error::from_cause(&error))?;
                arrived += chunk.len();
                messages.extend(decoder.feed(&chunk)?);
                Ok::<_, Failure>(())
            });
            partial.set(0);
            if !partial.try_add(decoder.buffered()) {
                return Err(self.machine.lack_of_room(self.state).into());
            }
            if source == Source::Cloud && messages.iter().any(|message| matches!(message, Message::Bookmark(_))) {
                silence_limit = silence_limit.min(BOOKMARK_SILENCE);
            }
            reader.progress(if source == Source::Cloud {
                length.saturating_sub(sent.elapsed())
            } else {
                Duration::ZERO
            });
            last_change = Some(Instant::now()).filter(|_| arrived > 0).or(last_change);
            self.apply(messages)?;
            decoded?;
            replayed += arrived;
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
        cache.confirm(entry);
        Ok(shows_currency(length, sent.elapsed(), last_change.map(|at| at.elapsed()), link.is_busy()))
    }

    fn apply(&mut self, messages: Vec<Message>) -> Result<(), Failure> {
        let Reader { cache, entry, .. } = self.reader;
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
        cache.append(entry, changes, bookmark);
        if entry.collection.size() > Some(self.reader.size_limit()) {
            return Err(upstream::Error::TooLarge.into());
        }
        if bookmark.is_some() {
            entry.set_state(FeedState::Live(self.source), Duration::ZERO);
        }
        error.map_or(Ok(()), |code| Err(code.into()))
    }

    fn note_success(&mut self) {
        if self.machine.handle_success() {
            self.retry.clear();
        }
    }
}
