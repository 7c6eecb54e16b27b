//! Serves one hub one resource, on a connection that has been upgraded.

use std::{
    convert::Infallible,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::{
    sync::Semaphore,
    time::{Instant, sleep_until, timeout},
};

use super::{history::Start, origin::Origin, sender::Sender};
use crate::{
    api::delta::{self, BOOKMARK_AFTER, Hello, Holdings, Message},
    cache::Source,
    manager::health::Figures,
    upstream::{Error, Framed},
};

/// It has room for the fingerprints of 250,000 items.
const REQUEST_LIMIT: usize = 1 << 20;
const REQUEST_PAUSE: Duration = Duration::from_secs(30);
/// How long the manager may be behind a hub, or the API server, before it leaves the hub to the API server.
const LAG_LIMIT: Duration = Duration::from_secs(2);
/// Frames that wait are written together, up to about this size.
const WRITE_BYTES: usize = 16 << 10;

/// Pages are compressed one at a time, so that first syncs leave a processor to the changes.
static COMPRESSOR: Semaphore = Semaphore::const_new(1);

fn behind() -> Error {
    Error::Failed("the manager is behind".into())
}

/// One hub's stream.
pub struct Stream<'a> {
    pub origin: &'a Origin,
    pub figures: &'a Figures,
    pub hub: Framed,
}

impl Stream<'_> {
    /// It ends when the hub has gone, or would be better served by the API server.
    pub async fn serve(mut self) -> Result<Infallible, Error> {
        let hello: Hello = self.read().await?;
        let start = timeout(LAG_LIMIT, start(self.origin, &hello)).await.map_err(|_| behind())??;
        let (holds_nothing, format) = (hello.version == 0, self.origin.history().ok_or_else(behind)?.format.clone());
        let mut sender = Sender::new(hello, format);
        let position = match start {
            Start::Resume { position, version } => {
                sender.send_list(version);
                position
            }
            _ => Box::pin(self.compare(&mut sender, holds_nothing)).await?,
        };
        self.follow(&mut sender, position).await
    }

    /// Gives the position from which the hub needs steps.
    async fn compare(&mut self, sender: &mut Sender, holds_nothing: bool) -> Result<u64, Error> {
        self.figures.delta_comparisons.fetch_add(1, Relaxed);
        let mut holdings = Holdings::default();
        if !holds_nothing {
            sender.send(Message::Compare(()), 0);
            self.write(sender).await?;
            holdings = self.read().await?;
        }
        let mut comparison = sender.compare(&*self.origin.history().ok_or_else(behind)?, &holdings);
        while !comparison.missing.is_empty() {
            let turn = COMPRESSOR.acquire().await;
            let page = comparison.next_page().unwrap_or_default();
            let compressed = tokio::task::spawn_blocking(move || (delta::compress(&page, &[]), delta::hash(&page)));
            let (compressed, hash) = compressed.await.map_err(|error| Error::from_cause(&error))?;
            drop(turn);
            sender.send(Message::Page(compressed?), hash);
            self.write(sender).await?;
        }
        let position = comparison.position;
        sender.end_comparison(comparison);
        Ok(position)
    }

    async fn follow(&mut self, sender: &mut Sender, mut position: u64) -> Result<Infallible, Error> {
        let (mut changes, mut bookmark_at, mut lost_at) = (self.origin.changes(), Instant::now(), None);
        let mut has_caught_up = false;
        loop {
            changes.mark_unchanged();
            let (steps, version) = {
                let history = self.origin.history().ok_or_else(behind)?;
                let dropped = || Error::Failed("the history no longer reaches back to the hub".into());
                (Vec::from_iter(history.steps_from(position).ok_or_else(dropped)?.map(Arc::clone)), history.version)
            };
            for step in steps {
                sender.send_step(&step)?;
                position += 1;
                if sender.waiting() >= WRITE_BYTES {
                    self.write(sender).await?;
                }
            }
            let (now, is_current) = (Instant::now(), self.origin.feed.source() == Source::Cloud);
            lost_at = lost_at.or(Some(now)).filter(|_| !is_current);
            if is_current && (!has_caught_up || now >= bookmark_at) {
                sender.send_bookmark(version);
                has_caught_up = true;
            }
            if sender.waiting() > 0 {
                self.write(sender).await?;
                bookmark_at = Instant::now() + BOOKMARK_AFTER;
            }
            tokio::select! {
                _ = changes.changed() => {}
                () = sleep_until(lost_at.map_or(bookmark_at, |at| at + LAG_LIMIT)) => if lost_at.is_some() { return Err(behind()) },
                // The hub has nothing more to say.
                ended = self.hub.read(0, Duration::MAX, || {}) => return Err(ended.err().unwrap_or(Error::TooLarge)),
            }
        }
    }

    async fn read<M: prost::Message + Default>(&mut self) -> Result<M, Error> {
        Ok(delta::decode(self.hub.read(REQUEST_LIMIT, REQUEST_PAUSE, || {}).await?)?)
    }

    async fn write(&mut self, sender: &mut Sender) -> Result<(), Error> {
        let frames = sender.take();
        self.figures.delta_bytes.fetch_add(frames.len(), Relaxed);
        self.hub.write(&frames).await
    }
}

async fn start(origin: &Origin, hello: &Hello) -> Result<Start, Error> {
    let mut changes = origin.changes();
    loop {
        let start = origin.history().ok_or_else(behind)?.start(hello);
        if start != Start::Wait {
            return Ok(start);
        }
        let _ = changes.changed().await;
    }
}
