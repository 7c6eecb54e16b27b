//! sled behind guard rails: its flush does not fsync, and damage can make it panic, hang, end the
//! process, or silently return an older state.

use std::{
    collections::{BTreeMap, HashSet},
    fs::{self, File, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt},
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use super::record::Record;
use crate::files;

const COMMIT_KEY: &[u8] = b"commit";
const EPOCHS_TO_FREE: usize = 8;
const OPEN_DEADLINE: Duration = Duration::from_secs(30);
/// Opens that may end with the process before the data is taken to be the cause.
const OPEN_ATTEMPTS: u64 = 2;

pub enum Failure {
    /// The disk is at fault, not the data.
    Io(io::Error),
    Damage(String),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl From<sled::Error> for Failure {
    fn from(error: sled::Error) -> Self {
        use io::ErrorKind::{InvalidInput, NotFound};
        match error {
            sled::Error::Io(error)
                if error.raw_os_error().is_some() && !matches!(error.kind(), InvalidInput | NotFound) =>
            {
                Self::Io(error)
            }
            // sled's own lock, held for a moment longer by a handle that has just been dropped.
            sled::Error::Io(error) if error.to_string().contains("could not acquire lock") => Self::Io(error),
            other => Self::Damage(other.to_string()),
        }
    }
}

pub struct Contents {
    pub commit: u64,
    pub records: BTreeMap<Vec<u8>, Vec<u8>>,
}

pub struct Database {
    db: sled::Db,
    directory: PathBuf,
    synced: HashSet<PathBuf>,
}

impl Database {
    pub fn directory(data: &Path) -> PathBuf {
        data.join("sled")
    }

    /// Opens or creates it, and reads all of it. That is done on a thread which is abandoned if it hangs.
    pub fn open(data: &Path) -> Result<(Self, Contents), Failure> {
        let attempts = data.join("open-attempts");
        let attempted = fs::metadata(&attempts).map_or(0, |file| file.len());
        if attempted >= OPEN_ATTEMPTS {
            fs::remove_file(attempts)?;
            return Err(Failure::Damage(format!("the process ended {attempted} times while opening it")));
        }
        files::private().open(&attempts)?.set_len(attempted + 1)?;
        let ((done, outcome), directory) = (mpsc::channel(), Self::directory(data));
        thread::Builder::new().name("store-open".into()).spawn(move || done.send(Self::load(directory)).is_ok())?;
        let outcome = outcome.recv_timeout(OPEN_DEADLINE).unwrap_or_else(|failure| {
            Err(Failure::Damage(
                if failure == RecvTimeoutError::Timeout { "sled hung" } else { "sled panicked" }.into(),
            ))
        });
        fs::remove_file(attempts)?;
        outcome
    }

    fn load(directory: PathBuf) -> Result<(Self, Contents), Failure> {
        // sled would take a snapshot that it never finished for its newest.
        for entry in fs::read_dir(&directory).into_iter().flatten().flatten() {
            if entry.path().extension().is_some_and(|extension| extension == "generating") {
                fs::remove_file(entry.path())?;
            }
        }
        let db = sled::Config::new().path(&directory).cache_capacity(1 << 20).flush_every_ms(None).open()?;
        let pairs = db.iter().map(|pair| pair.map(|(key, value)| (key.to_vec(), value.to_vec())));
        let mut records = pairs.collect::<sled::Result<BTreeMap<_, _>>>()?;
        let commit = records.remove(COMMIT_KEY).and_then(|bytes| bytes.try_into().ok()).map_or(0, u64::from_be_bytes);
        Ok((Self { db, directory, synced: HashSet::new() }, Contents { commit, records }))
    }

    /// Writes all the records or none. After an error the database must be dropped and opened again.
    pub fn commit(&mut self, commit: u64, records: Vec<Record>) -> io::Result<()> {
        let write = || {
            let mut batch = sled::Batch::default();
            for (key, value) in records {
                match value {
                    Some(value) => batch.insert(key, value),
                    None => batch.remove(key),
                }
            }
            batch.insert(COMMIT_KEY, &commit.to_be_bytes());
            self.db.apply_batch(batch)?;
            self.db.flush()?;
            // sled frees what it has overwritten only as epochs pass, which they seldom do by themselves.
            (0..EPOCHS_TO_FREE).for_each(|_| crossbeam_epoch::pin().flush());
            self.sync()
        };
        catch_unwind(AssertUnwindSafe(write)).unwrap_or_else(|_| Err(io::Error::other("sled panicked")))
    }

    /// Syncs the data file, and the files for large pages, which are written once and never changed.
    fn sync(&mut self) -> io::Result<()> {
        let mut present = HashSet::new();
        for directory in [self.directory.join("blobs"), self.directory.clone()] {
            let entries = fs::read_dir(&directory)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
            let mut new = entries.iter().filter(|path| !self.synced.contains(*path)).peekable();
            if new.peek().is_some() {
                for path in new.chain([&directory]) {
                    match File::open(path) {
                        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                        file => {
                            let file = file?;
                            // Earlier releases left these to the umask.
                            file.set_permissions(Permissions::from_mode(if path.is_dir() { 0o700 } else { 0o600 }))?;
                            file.sync_all()?;
                        }
                    }
                }
            }
            present.extend(entries);
        }
        self.synced = present;
        File::open(self.directory.join("db"))?.sync_all()
    }

    pub fn file_bytes(&self) -> u64 {
        self.synced.iter().filter_map(|path| fs::metadata(path).ok()).map(|file| file.blocks() * 512).sum()
    }
}
