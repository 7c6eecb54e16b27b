//! Durable documents in sled. A document loads whole and verified, or not at all.
//!
//! Callers keep their state in memory and say how soon a change must be durable. One thread merges
//! those changes and commits them, so a slow or failing disk never delays a reply.

mod disk;
mod record;
mod table;
#[cfg(test)]
mod tests;
mod writer;

use std::{
    fs::{File, TryLockError},
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use tracing::warn;

use disk::{Disk, Location};
pub use record::{KEY_LENGTH, Stored};
pub use table::{Table, base64_bytes};

/// Past this the process ends. After three such starts the data is set aside.
const OPEN_DEADLINE: Duration = Duration::from_secs(60);

/// How soon a change must be durable. sled writes about 100 KiB for even a small commit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    Second,
    Minute,
    Hour,
}

pub trait Document: Send + Sync {
    /// The state to store, taken when it is committed. `None` deletes the document.
    fn render(&self) -> Option<Rendered>;
}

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

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("{} is in use by another poolhub", .0.display())]
    Locked(PathBuf),
    #[error("cannot use {}: {}", .0.display(), .1)]
    Unusable(PathBuf, io::Error),
}

#[derive(Clone)]
pub enum StoreKey {
    /// A file that the hub makes if it is missing.
    Kept(PathBuf),
    Given(secrecy::SecretSlice<u8>),
}

#[derive(Clone)]
pub struct Store {
    queue: Arc<writer::Queue>,
    /// What the disk held at start, until each owner takes its share.
    loaded: Arc<Mutex<Vec<Stored>>>,
}

impl Store {
    /// Damage is set aside and a failing disk is retried, so neither is an error here.
    pub fn open(directory: &Path, key: StoreKey) -> Result<Self, OpenError> {
        let location = Location { directory: directory.into(), key };
        let unusable = |error| OpenError::Unusable(directory.into(), error);
        let lock = match location.lock_file() {
            Ok(lock) => Some(lock),
            Err(error) if is_misconfiguration(&error) => return Err(unusable(error)),
            Err(_) => None,
        };
        if let Some(Err(TryLockError::WouldBlock)) = lock.as_ref().map(File::try_lock) {
            return Err(OpenError::Locked(directory.into()));
        }
        let (disk, loaded) = match Disk::open(&location, OPEN_DEADLINE) {
            Ok((disk, loaded)) => (Some(disk), loaded),
            Err(error) if is_misconfiguration(&error) || error.kind() == io::ErrorKind::TimedOut => {
                return Err(unusable(error));
            }
            Err(error) => {
                warn!(%error, "cannot open the store; caching in memory until the disk works");
                (None, Vec::new())
            }
        };
        let queue = writer::start(location, disk, lock).map_err(unusable)?;
        Ok(Self { queue, loaded: Arc::new(Mutex::new(loaded)) })
    }

    /// The documents found at start whose names begin with `prefix`. Each is handed out once.
    pub fn take(&self, prefix: &str) -> Vec<Stored> {
        self.loaded.lock().extract_if(.., |stored| stored.name.starts_with(prefix)).collect()
    }

    pub fn save(&self, name: &str, urgency: Urgency, document: Arc<dyn Document>) {
        self.queue.push(name, urgency, Some(document));
    }

    /// Names the live form of a document that was loaded, to be written again if the disk loses it.
    pub fn track(&self, name: &str, document: &Arc<dyn Document>) {
        self.queue.track(name, document);
    }

    pub fn remove(&self, name: &str, urgency: Urgency) {
        self.queue.push(name, urgency, None);
    }

    /// Commits everything pending within a second.
    pub fn hurry(&self) {
        self.queue.hurry();
    }

    /// Moves everything stored to `other-cluster`, and empties every table.
    pub fn start_afresh(&self) {
        self.queue.start_afresh();
    }

    /// How many documents have changes, other than routine ones, that a power cut would lose.
    pub fn unsaved(&self) -> usize {
        self.queue.unsaved()
    }

    /// Whether the last attempt to open or commit worked.
    pub fn is_healthy(&self) -> bool {
        self.queue.is_healthy()
    }

    /// Commits everything and releases the directory. Blocks until that is done.
    pub fn close(&self) {
        self.queue.close();
    }
}

/// Whether an operator's setting is at fault, rather than the disk.
fn is_misconfiguration(error: &io::Error) -> bool {
    use io::ErrorKind::*;
    matches!(error.kind(), PermissionDenied | NotADirectory | IsADirectory | AlreadyExists | InvalidFilename)
}
