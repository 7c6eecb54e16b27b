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
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::record::Record;
use crate::sys::files;

const COMMIT_KEY: &[u8] = b"commit";
const EPOCHS_TO_FREE: usize = 8;
const RESIDENT_BYTES: usize = 512 << 10;
/// A larger commit goes to sled in batches of about this size, since sled keeps each in memory several times.
const BATCH_BYTES: usize = 4 << 20;
const LOCK_DEADLINE: Duration = Duration::from_secs(2);
const OPEN_DEADLINE: Duration = Duration::from_secs(30);
/// Opens that may end with the process before the data is taken to be the cause.
const OPEN_ATTEMPTS: u64 = 2;

/// For each abandoned handle: sled's directory, and the device and inode of the file that it locks until the process ends.
static ABANDONED: Mutex<Vec<(PathBuf, (u64, u64))>> = Mutex::new(Vec::new());

fn data_file_in(directory: &Path) -> Option<(u64, u64)> {
    fs::metadata(directory.join("db")).ok().map(|file| (file.dev(), file.ino()))
}

fn note_abandoned(directory: &Path) {
    ABANDONED.lock().extend(data_file_in(directory).map(|file| (directory.into(), file)));
}

/// Why sled could not be opened, read or written.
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

impl From<Failure> for io::Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Io(error) => error,
            Failure::Damage(cause) => Self::other(cause),
        }
    }
}

fn is_locked(error: &io::Error) -> bool {
    error.to_string().contains("could not acquire lock")
}

/// sled frees what it has overwritten or closed only as epochs pass, which they seldom do by themselves.
fn free_garbage() {
    (0..EPOCHS_TO_FREE).for_each(|_| crossbeam_epoch::pin().flush());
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
            sled::Error::Io(error) if is_locked(&error) => Self::Io(error),
            other => Self::Damage(other.to_string()),
        }
    }
}

/// All that sled holds, and the commit that it has reached.
pub struct Contents {
    pub commit: u64,
    pub records: BTreeMap<Vec<u8>, Vec<u8>>,
}

/// The open sled database, and the files of it that have been synced.
pub struct Database {
    /// Absent after [`Self::release_memory`], until the next commit.
    db: Option<sled::Db>,
    commit: u64,
    /// Read or written since sled was opened.
    bytes_passed: usize,
    directory: PathBuf,
    synced: HashSet<PathBuf>,
}

impl Database {
    /// sled's directory within the store's `data`.
    pub fn directory(data: &Path) -> PathBuf {
        data.join("sled")
    }

    /// If an abandoned handle locks these files: how many handles of this store have been abandoned.
    pub fn abandoned(data: &Path) -> Option<usize> {
        let (directory, all) = (Self::directory(data), ABANDONED.lock());
        let is_locked = all.contains(&(directory.clone(), data_file_in(&directory)?));
        is_locked.then(|| all.iter().filter(|(of, _)| *of == directory).count())
    }

    /// Opens or creates it, and reads all of it.
    pub fn open(data: &Path) -> Result<(Self, Contents), Failure> {
        let (db, commit, records) = Self::open_guarded(data, |db| {
            let pairs = db.iter().map(|pair| pair.map(|(key, value)| (key.to_vec(), value.to_vec())));
            pairs
                .filter(|pair| !pair.as_ref().is_ok_and(|(key, _)| key == COMMIT_KEY))
                .collect::<sled::Result<BTreeMap<_, _>>>()
        })?;
        let (bytes_passed, directory) = (records.values().map(Vec::len).sum(), Self::directory(data));
        Ok((
            Self { db: Some(db), commit, bytes_passed, directory, synced: HashSet::new() },
            Contents { commit, records },
        ))
    }

    /// Opens it and reads, on a thread which is abandoned if it hangs. Also gives the last commit's number.
    fn open_guarded<T: Send + 'static>(
        data: &Path,
        read: fn(&sled::Db) -> sled::Result<T>,
    ) -> Result<(sled::Db, u64, T), Failure> {
        let attempts = data.join("open-attempts");
        let attempted = fs::metadata(&attempts).map_or(0, |file| file.len());
        if attempted >= OPEN_ATTEMPTS {
            fs::remove_file(attempts)?;
            return Err(Failure::Damage(format!("the process ended {attempted} times while opening it")));
        }
        files::private().open(&attempts)?.set_len(attempted + 1)?;
        let ((done, outcome), directory) = (mpsc::channel(), Self::directory(data));
        thread::Builder::new()
            .name("store-open".into())
            .spawn(move || done.send(Self::load(&directory, read)).is_ok())?;
        let outcome = outcome.recv_timeout(OPEN_DEADLINE).unwrap_or_else(|failure| match failure {
            RecvTimeoutError::Timeout => {
                note_abandoned(&Self::directory(data));
                Err(Failure::Damage("sled hung".into()))
            }
            RecvTimeoutError::Disconnected => Err(Failure::Damage("sled panicked".into())),
        });
        fs::remove_file(attempts)?;
        outcome
    }

    fn load<T>(directory: &Path, read: fn(&sled::Db) -> sled::Result<T>) -> Result<(sled::Db, u64, T), Failure> {
        // sled would take a snapshot that it never finished for its newest.
        for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
            if entry.path().extension().is_some_and(|extension| extension == "generating") {
                fs::remove_file(entry.path())?;
            }
        }
        let started = Instant::now();
        let db = loop {
            match sled::Config::new().path(directory).cache_capacity(1 << 20).flush_every_ms(None).open() {
                // A handle that has just been dropped holds sled's own lock for a moment longer.
                Err(sled::Error::Io(error)) if is_locked(&error) && started.elapsed() < LOCK_DEADLINE => {
                    free_garbage();
                    thread::sleep(Duration::from_millis(10));
                }
                opened => break opened?,
            }
        };
        let commit = db.get(COMMIT_KEY)?.and_then(|bytes| bytes[..].try_into().ok()).map_or(0, u64::from_be_bytes);
        let found = read(&db)?;
        Ok((db, commit, found))
    }

    /// Closes sled if much has passed through it. Whatever its cache's size, it never evicts the last
    /// page of each of 256 shards, which is all that a store has.
    pub fn release_memory(&mut self) {
        if self.bytes_passed > RESIDENT_BYTES {
            (self.db, self.bytes_passed) = (None, 0);
            free_garbage();
        }
    }

    fn reopen(&self) -> io::Result<sled::Db> {
        match Self::open_guarded(self.directory.parent().unwrap_or(&self.directory), |_| Ok(()))? {
            (db, commit, ()) if commit == self.commit => Ok(db),
            (_, commit, ()) => Err(io::Error::other(format!("sled has gone back to commit {commit}"))),
        }
    }

    /// The commit's number is written last, so one that is cut off leaves sled behind the log.
    /// After an error the database must be dropped and opened again.
    pub fn commit(&mut self, commit: u64, records: impl Iterator<Item = io::Result<Record>>) -> io::Result<()> {
        let (mut batch, mut size) = (Vec::new(), 0);
        for record in records {
            if size > BATCH_BYTES {
                self.write(self.commit, std::mem::take(&mut batch))?;
                self.release_memory();
                size = 0;
            }
            let record = record?;
            size += record.1.as_ref().map_or(0, Vec::len);
            batch.push(record);
        }
        self.write(commit, batch)
    }

    fn write(&mut self, commit: u64, records: Vec<Record>) -> io::Result<()> {
        let db = self.db.take().map_or_else(|| self.reopen(), Ok)?;
        self.bytes_passed += records.iter().filter_map(|(_, value)| value.as_ref()).map(Vec::len).sum::<usize>();
        let write = || {
            let mut batch = sled::Batch::default();
            for (key, value) in records {
                match value {
                    Some(value) => batch.insert(key, value),
                    None => batch.remove(key),
                }
            }
            batch.insert(COMMIT_KEY, &commit.to_be_bytes());
            db.apply_batch(batch)?;
            db.flush().map(drop)
        };
        let written = catch_unwind(AssertUnwindSafe(write));
        let written = written.map_or_else(|_| Err(io::Error::other("sled panicked")), |written| Ok(written?));
        if let Err(error) = written {
            self.close_after_failure(db);
            return Err(error);
        }
        free_garbage();
        (self.db, self.commit) = (Some(db), commit);
        self.sync()
    }

    /// A drop of sled flushes, unless sled has noted the failure. It does not note one of a large page's own file, and
    /// never finishes the buffer that was to refer to it, so that flush would wait for ever.
    fn close_after_failure(&self, db: sled::Db) {
        if db.context.global_error().is_ok() {
            note_abandoned(&self.directory);
            std::mem::forget(db);
        }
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

    /// The space that its files take on the disk.
    pub fn file_bytes(&self) -> u64 {
        self.synced.iter().filter_map(|path| fs::metadata(path).ok()).map(|file| file.blocks() * 512).sum()
    }
}
