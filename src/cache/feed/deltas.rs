//! Feeds a pool-scoped collection from poolhub-manager.

use std::{convert::Infallible, time::Duration};

use tokio::time::{Instant, sleep_until, timeout};

use super::{attempts::Attempts, reader::Reader};
use crate::{
    api::{
        Malformed,
        delta::{self, BOOKMARK_AFTER, CATCH_UP_LIMIT, News, Receiver, View},
        list::List,
    },
    cache::{Source, entry::FeedState},
    sys::retries::Retry,
    upstream::{Error, Framed},
};

/// A backlog is read without waiting, and a small frame may be a large object. So the watchers get a turn after so many.
const FRAMES_IN_A_ROW: u32 = 16;

/// One feed's use of the manager.
#[derive(Default)]
pub struct Deltas {
    attempts: Attempts,
    retry: Retry,
}

/// Whether the feed may use the manager now. A list that is to undo an etcd restore must be the API server's own.
fn is_usable(Reader { cache, entry, link, .. }: Reader<'_>) -> bool {
    cache.manager.dialer.get().is_some()
        && cache.manager.offered.borrow().contains(&entry.key.scope.resource)
        && cache.policy.is_shared(&entry.key)
        && link.state().is_direct()
        && link.state().accepts_node
        && !entry.control.lock().is_invalidated
}

async fn until_usable_is(reader: Reader<'_>, wanted: bool) {
    let (mut offered, mut link) = (reader.cache.manager.offered.subscribe(), reader.link.watch());
    let mut feed = reader.entry.feed.subscribe();
    while is_usable(reader) != wanted {
        tokio::select! { _ = offered.changed() => {}, _ = link.changed() => {}, _ = feed.changed() => {} }
    }
}

impl Deltas {
    /// Whether to try the manager before the API server is asked for anything.
    pub fn comes_first(&mut self, reader: Reader<'_>) -> bool {
        self.attempts.handle_epoch(reader.link.state().epoch);
        is_usable(reader) && self.attempts.due().is_none()
    }

    /// One attempt, which readers wait for.
    pub async fn open_now(&mut self, reader: Reader<'_>) -> Option<Framed> {
        reader.progress(reader.link.answer_deadline());
        let opened = self.attempt(reader).await;
        reader.progress(Duration::ZERO);
        opened
    }

    /// Tries for as long as it takes, while the API server feeds the collection.
    pub async fn open_later(&mut self, reader: Reader<'_>) -> Framed {
        loop {
            if !is_usable(reader) {
                self.retry.clear();
                until_usable_is(reader, true).await;
                self.attempts.handle_offer(Instant::now(), fastrand::f32());
            }
            sleep_until(self.attempts.due().unwrap_or_else(Instant::now)).await;
            if is_usable(reader)
                && let Some(stream) = self.attempt(reader).await
            {
                return stream;
            }
        }
    }

    async fn attempt(&mut self, reader: Reader<'_>) -> Option<Framed> {
        let limit = CATCH_UP_LIMIT + reader.link.answer_deadline() * 3;
        let opened = timeout(limit, Box::pin(open(reader))).await.unwrap_or(Err(Error::Stalled));
        opened.inspect_err(|error| self.note_failure(reader, error, Duration::ZERO)).ok()
    }

    /// Feeds the collection until the stream fails, or the manager no longer offers it. `caught_up` is called each time
    /// that the collection is known to be current under the view.
    pub async fn follow(&mut self, reader: Reader<'_>, stream: Framed, view: &View, mut caught_up: impl FnMut()) {
        let began = Instant::now();
        let caught_up = || {
            self.retry.succeeded();
            self.attempts.handle_success();
            caught_up();
        };
        tokio::select! {
            Err(error) = follow(reader, stream, view, caught_up) => self.note_failure(reader, &error, began.elapsed()),
            () = until_usable_is(reader, false) => {}
        }
    }

    fn note_failure(&mut self, reader: Reader<'_>, error: &Error, lasted: Duration) {
        let has_answered = !matches!(error, Error::NotConnected(_));
        self.attempts.handle_failure(Instant::now(), lasted, has_answered, fastrand::f32());
        // An outage has its own report.
        if reader.link.is_up() {
            let resource = reader.entry.key.scope.resource.qualified();
            self.retry.failed(format_args!("get deltas of {resource} from the manager"), error);
        }
    }
}

async fn open(Reader { cache, entry, .. }: Reader<'_>) -> Result<Framed, Error> {
    let dialer = cache.manager.dialer.get().ok_or(Error::Unreachable)?;
    let (stream, headers) = dialer.open(&entry.key.scope.resource).await?;
    let version = headers.get(delta::VERSION_HEADER).and_then(|version| version.to_str().ok()?.parse::<u64>().ok());
    let version = version.ok_or_else(|| Malformed::new("the manager has named no resourceVersion"))?;
    if version > cache.history.version_at_reconnect() && cache.history.cloud_version().await? < Some(version) {
        return Err(Error::Failed("it is ahead of the API server, as after an etcd restore".into()));
    }
    // The manager has just asked the API server about the node's rights.
    entry.control.lock().accepted_at = Some(Instant::now());
    entry.note_warnings(&headers);
    Ok(Framed::new(stream))
}

async fn follow(
    reader: Reader<'_>,
    mut stream: Framed,
    view: &View,
    mut caught_up: impl FnMut(),
) -> Result<Infallible, Error> {
    let Reader { cache, entry, link, .. } = reader;
    let collection = &entry.collection;
    let encoding = collection.format().map_or(entry.key.encoding, |format| format.encoding);
    let (mut receiver, hello) = Receiver::new(view.clone(), encoding, collection.source_list());
    let write = async |stream: &mut Framed, message: Vec<u8>| {
        timeout(link.stall_limit(), stream.write(&message)).await.unwrap_or(Err(Error::Stalled))
    };
    write(&mut stream, delta::framed(&hello)).await?;
    let (mut charge, mut quiet) = (reader.charge(), link.answer_deadline());
    let mut frames_in_a_row = 0;
    loop {
        frames_in_a_row = (frames_in_a_row + 1) % FRAMES_IN_A_ROW;
        if frames_in_a_row == 0 {
            tokio::task::yield_now().await;
        }
        let silence_limit = quiet + link.answer_deadline() * if link.is_busy() { 8 } else { 2 };
        let frame = stream.read(delta::SIZE_LIMIT, silence_limit, || reader.progress(Duration::ZERO)).await?;
        let items = || collection.source_list().map_or(Vec::new(), |list| list.items);
        let (changes, version) =
            match receiver.handle(delta::decode(frame)?, |key| collection.source_item(key), items)? {
                News::Change(change, object) => (vec![(change, object)], None),
                News::Bookmark(version) => (Vec::new(), Some(version)),
                News::Answer(holdings) => {
                    write(&mut stream, delta::framed(&holdings)).await?;
                    // They may still be on their way.
                    quiet = BOOKMARK_AFTER;
                    continue;
                }
                News::List(list) => {
                    charge.set(0);
                    swap_in(reader, list)?;
                    continue;
                }
                News::Nothing => {
                    charge.set(0);
                    if receiver.gathered_bytes() > reader.size_limit() || !charge.try_add(receiver.gathered_bytes()) {
                        return Err(Error::TooLarge);
                    }
                    continue;
                }
            };
        cache.append(entry, changes, version);
        if collection.size().is_none_or(|size| size > reader.size_limit()) {
            return Err(Error::TooLarge);
        }
        if version.is_some() {
            quiet = BOOKMARK_AFTER;
            entry.set_state(FeedState::Live(Source::Cloud), Duration::ZERO);
            caught_up();
        }
    }
}

fn swap_in(reader: Reader<'_>, list: List) -> Result<(), Error> {
    let Reader { cache, entry, .. } = reader;
    if list.size() > reader.size_limit() {
        return Err(Error::TooLarge);
    }
    if Some(list.version) < entry.collection.version() {
        return Err(Error::Failed("it is behind this hub".into()));
    }
    cache.amend(entry, &list);
    if Some(list.version) > entry.collection.version() {
        cache.replace(entry, list);
    } else if !entry.collection.agrees_with(&list) {
        // Two lists of one version that differ are of two histories.
        cache.changed(entry, &entry.collection.reset(Some(list)));
    }
    Ok(())
}
