//! Durable documents, in sled and in a log. A document loads whole and verified, or not at all.
//!
//! Callers keep their state in memory and say how soon a change must be durable. One thread merges
//! those changes and commits them, so a slow or failing disk never delays a reply.

mod database;
mod disk;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod inspect;
mod key;
mod log;
mod record;
mod schedule;
mod table;
#[cfg(test)]
mod tests;
mod writer;

use std::{
    fs::{File, TryLockError},
    io,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::watch;

use disk::Disk;
pub use disk::StoreConfig;
pub use inspect::{inspect, is_in_use};
pub use key::{StoreKey, remove_stray_key_copy};
pub use record::{KEY_LENGTH, Stored};
pub use table::{Table, base64_bytes};

/// How soon a change must be durable. sled writes about 100 KiB for even a small commit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    Second,
    /// Within a second if the document is quiet, and within a minute if it keeps changing.
    Soon,
    /// The same, but all such documents share a small allowance of early commits.
    SoonIfAffordable,
    Minute,
    Hour,
}

/// Something that the store keeps, and renders only when it commits.
pub trait Document: Send + Sync {
    /// The state to store, taken when it is committed. `None` deletes the document.
    /// `on_disk` are the fingerprints of its stored parts: one that keeps its place needs no pieces.
    fn render(&self, on_disk: &[u64]) -> Option<Rendered>;

    /// Whether, on a full disk, its stored state may go before its new one is written.
    fn is_dispensable(&self) -> bool {
        false
    }
}

/// A document as it is committed: a small head, and parts that are written only when they change.
pub struct Rendered {
    pub head: Vec<u8>,
    pub parts: Vec<Part>,
}

/// Written only if its fingerprint differs from the one stored at its position.
#[derive(Default, Clone)]
pub struct Part {
    pub fingerprint: u64,
    pub pieces: Vec<Bytes>,
}

/// Why the hub cannot start with this store.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("{} is in use by another poolhub", .0.display())]
    Locked(PathBuf),
    #[error("cannot use {}: {}", .0.display(), .1)]
    Unusable(PathBuf, io::Error),
}

/// Whether the store works.
#[derive(Clone, Default, PartialEq)]
pub struct Health {
    /// Why the last attempt to open or commit failed.
    pub problem: Option<String>,
    /// How often damage has been found in this run.
    pub recoveries: u64,
}

/// The store's size and activity, for the status and the metrics.
pub struct Figures {
    pub live_bytes: u64,
    pub disk_bytes: u64,
    /// What the store could take of its disk, if that is known.
    pub capacity: Option<u64>,
    pub commits: u64,
    pub since_commit: Option<Duration>,
    /// Documents that are scheduled or being committed, at any urgency. Withheld ones are not counted.
    pub waiting: usize,
}

/// A handle on the store. No call waits for the disk unless it says so.
#[derive(Clone)]
pub struct Store {
    queue: Arc<writer::Queue>,
    /// What the disk held at start, until each owner takes its share.
    loaded: Arc<Mutex<Vec<Stored>>>,
}

impl Store {
    /// Blocks while it reads the disk.
    /// Damage is repaired or set aside and a failing disk is retried, so neither is an error here.
    pub fn open(config: StoreConfig) -> Result<Self, OpenError> {
        let directory = config.directory.clone();
        let unusable = |error| OpenError::Unusable(directory.clone(), error);
        let lock = match config.lock_file() {
            Ok(lock) => Some(lock),
            Err(error) if is_misconfiguration(&error) => return Err(unusable(error)),
            Err(_) => None,
        };
        if let Some(Err(TryLockError::WouldBlock)) = lock.as_ref().map(File::try_lock) {
            return Err(OpenError::Locked(directory));
        }
        // With a good log the start does not wait for sled, which the writer opens and checks.
        let opened = config.read_log().and_then(|documents| match documents {
            Some(documents) => Ok((None, documents)),
            None => Disk::open(&config)
                .and_then(|disk| Ok((disk.documents()?, disk)))
                .map(|(documents, disk)| (Some(disk), documents)),
        });
        let (disk, loaded) = match opened {
            Err(error) if is_misconfiguration(&error) => return Err(unusable(error)),
            opened => opened.unwrap_or_default(),
        };
        let queue = writer::start(config, disk, lock).map_err(unusable)?;
        Ok(Self { queue, loaded: Arc::new(Mutex::new(loaded)) })
    }

    /// One that writes nothing, and so has nothing at the next start.
    pub fn forgetful() -> Self {
        Self { queue: Arc::default(), loaded: Arc::default() }
    }

    /// False if the thread that writes has died.
    pub fn has_writer(&self) -> bool {
        self.queue.has_writer()
    }

    /// The documents found at start whose names begin with `prefix`. Each is handed out once.
    pub fn take(&self, prefix: &str) -> Vec<Stored> {
        self.loaded.lock().extract_if(.., |stored| stored.name.starts_with(prefix)).collect()
    }

    /// Has the document committed as soon as `urgency` asks, as it is by then.
    pub fn save(&self, name: &str, urgency: Urgency, document: Arc<dyn Document>) {
        self.queue.push(name, urgency, Some(document));
    }

    /// Names the live form of a document that was loaded, to be written again if the disk loses it.
    pub fn track(&self, name: &str, document: &Arc<dyn Document>) {
        self.queue.track(name, document);
    }

    /// Has the document's removal committed as soon as `urgency` asks.
    pub fn remove(&self, name: &str, urgency: Urgency) {
        self.queue.push(name, urgency, None);
    }

    /// Holds back later saves of the documents whose names begin so. Each call replaces the prefixes.
    pub fn withhold(&self, prefixes: &'static [&'static str]) {
        self.queue.withhold(prefixes);
    }

    /// Commits everything pending within a second.
    pub fn hurry(&self) {
        self.queue.hurry();
    }

    /// Commits everything pending, and waits for that. While the disk fails, the wait has no end.
    pub async fn flush(&self) {
        self.queue.flush().await;
    }

    /// Empties every table. The next commit moves what is stored to `other-cluster`.
    pub fn start_afresh(&self) {
        self.queue.start_afresh();
    }

    /// How many documents have changes, other than routine ones, that a power cut would lose.
    pub fn unsaved(&self) -> usize {
        self.queue.unsaved()
    }

    /// Its health, now and at each change.
    pub fn watch_health(&self) -> watch::Receiver<Health> {
        self.queue.health.subscribe()
    }

    /// Its size and activity now.
    pub fn figures(&self) -> Figures {
        self.queue.figures()
    }

    /// Tries once to commit all but withheld documents, and releases the directory. Blocks until that is done.
    pub fn close(&self) {
        self.queue.close();
    }
}

/// Whether a document may hold a Secret, so that nothing of it may stay on disk once it is dropped.
/// The names of collections and replies have their paths in them.
fn may_hold_secrets(name: &[u8]) -> bool {
    memchr::memmem::find(name, b"/secrets").is_some()
}

/// Whether an operator's setting is at fault, rather than the disk.
fn is_misconfiguration(error: &io::Error) -> bool {
    use io::ErrorKind::*;
    matches!(error.kind(), PermissionDenied | NotADirectory | IsADirectory | AlreadyExists | InvalidFilename)
}
