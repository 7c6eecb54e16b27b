//! sled behind guard rails: its flush does not fsync, and damage can make it panic, hang or
//! silently return an older state.

use std::{
    collections::HashSet,
    fs::{self, File, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use secrecy::ExposeSecret;
use tracing::{error, warn};

use super::{
    Rendered, StoreKey, Stored,
    record::{self, Codec},
};
use crate::files::{self, create_directory, write_durably};

const FORMAT: u64 = 1;
const COMMIT_KEY: &[u8] = b"commit";
/// Opens that may end with the process before the data is taken to be the cause.
const OPEN_ATTEMPTS: u64 = 3;

#[derive(Clone)]
pub struct Location {
    pub directory: PathBuf,
    pub key: StoreKey,
}

impl Location {
    pub fn lock_file(&self) -> io::Result<File> {
        create_directory(&self.directory)?;
        files::private().open(self.directory.join("lock"))
    }

    fn data(&self) -> PathBuf {
        self.directory.join("data")
    }

    fn codec(&self) -> io::Result<Codec> {
        let refused = || io::Error::other("the cipher refused the key");
        let file = match &self.key {
            StoreKey::Given(secret) => return Codec::from_secret(secret.expose_secret()).ok_or_else(refused),
            StoreKey::Kept(file) => file,
        };
        let named = |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", file.display()));
        match fs::read(file).map(|key| Codec::new(&key)) {
            Ok(Some(codec)) => return Ok(codec),
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(named(error)),
            _ => {}
        }
        let key = record::random::<{ record::KEY_LENGTH }>()?;
        write_durably(file, &key).map_err(named)?;
        Codec::new(&key).ok_or_else(refused)
    }

    /// Keeps one copy under each name.
    pub fn set_aside(&self, name: &str) -> io::Result<()> {
        let aside = self.directory.join(name);
        if aside.exists() {
            fs::remove_dir_all(&aside)?;
        }
        fs::rename(self.data(), aside)
    }
}

enum Failure {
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

pub struct Disk {
    db: sled::Db,
    data: PathBuf,
    codec: Codec,
    commit: u64,
    synced: HashSet<PathBuf>,
}

impl Disk {
    pub fn open(location: &Location, deadline: Duration) -> io::Result<(Self, Vec<Stored>)> {
        let mut outcome = Self::open_guarded(location, deadline);
        if let Err(Failure::Damage(cause)) = &outcome {
            error!(cause, "the store is unusable; setting it aside and starting with nothing known");
            location.set_aside("set-aside")?;
            outcome = Self::open_guarded(location, deadline);
        }
        outcome.map_err(|failure| match failure {
            Failure::Io(error) => error,
            Failure::Damage(cause) => io::Error::other(cause),
        })
    }

    fn open_guarded(location: &Location, deadline: Duration) -> Result<(Self, Vec<Stored>), Failure> {
        let (data, codec) = (location.data(), location.codec()?);
        if !data.join("sled").exists() {
            write_mark(&data, 0)?;
        }
        let attempts = data.join("open-attempts");
        let attempted = fs::metadata(&attempts).map_or(0, |file| file.len());
        if attempted >= OPEN_ATTEMPTS {
            return Err(Failure::Damage(format!("the process ended {attempted} times while opening it")));
        }
        files::private().open(&attempts)?.set_len(attempted + 1)?;
        let (done, outcome) = mpsc::channel();
        thread::Builder::new().name("store-open".into()).spawn(move || done.send(Self::load(data, codec)).is_ok())?;
        let outcome = match outcome.recv_timeout(deadline) {
            Ok(outcome) => outcome,
            Err(RecvTimeoutError::Disconnected) => Err(Failure::Damage("sled panicked".into())),
            // That thread still uses the directory, so only a later process may set it aside.
            Err(RecvTimeoutError::Timeout) => {
                return Err(io::Error::new(io::ErrorKind::TimedOut, "opening the store took too long").into());
            }
        };
        fs::remove_file(attempts)?;
        outcome
    }

    fn load(data: PathBuf, codec: Codec) -> Result<(Self, Vec<Stored>), Failure> {
        let durable = read_mark(&data)?;
        // sled would take a snapshot that it never finished for its newest.
        for entry in fs::read_dir(data.join("sled")).into_iter().flatten().flatten() {
            if entry.path().extension().is_some_and(|extension| extension == "generating") {
                fs::remove_file(entry.path())?;
            }
        }
        let db = sled::Config::new().path(data.join("sled")).cache_capacity(8 << 20).flush_every_ms(None).open()?;
        let commit = db.get(COMMIT_KEY)?.and_then(|bytes| (*bytes).try_into().ok()).map_or(0, u64::from_be_bytes);
        if commit < durable {
            return Err(Failure::Damage(format!("it holds commit {commit}, but {durable} was made durable")));
        }
        let (documents, broken) = codec.read_all(&db)?;
        if !broken.is_empty() {
            warn!(records = broken.len(), "dropping stored records that are damaged or were written with another key");
        }
        for key in broken {
            db.remove(key)?;
        }
        Ok((Self { db, data, codec, commit, synced: HashSet::new() }, documents))
    }

    /// Writes all the changes or none. After an error the disk must be dropped and opened again.
    pub fn commit<'a>(&mut self, changes: impl Iterator<Item = (&'a str, Option<Rendered>)>) -> io::Result<()> {
        let commit = || {
            let mut batch = sled::Batch::default();
            for (name, document) in changes {
                self.codec.write(&self.db, &mut batch, name, document.as_ref())?;
            }
            self.commit += 1;
            batch.insert(COMMIT_KEY, &self.commit.to_be_bytes());
            self.db.apply_batch(batch)?;
            self.db.flush()?;
            self.sync()?;
            write_mark(&self.data, self.commit)
        };
        catch_unwind(AssertUnwindSafe(commit)).unwrap_or_else(|_| Err(io::Error::other("sled panicked")))
    }

    /// Syncs the data file, and the files for large pages, which are written once and never changed.
    fn sync(&mut self) -> io::Result<()> {
        let sled = self.data.join("sled");
        let mut present = HashSet::new();
        for directory in [sled.join("blobs"), sled.clone()] {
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
        File::open(sled.join("db"))?.sync_all()
    }
}

/// The mark, outside sled, names the format and the last commit known to be durable.
fn write_mark(data: &Path, commit: u64) -> io::Result<()> {
    write_durably(&data.join("mark"), mark(FORMAT, commit).as_bytes())
}

fn mark(format: u64, commit: u64) -> String {
    let text = format!("format {format} commit {commit}");
    format!("{text} crc {:08x}\n", crc32fast::hash(text.as_bytes()))
}

fn read_mark(data: &Path) -> Result<u64, Failure> {
    let text = match fs::read(data.join("mark")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            return Err(Failure::Damage("its mark is missing".into()));
        }
        bytes => String::from_utf8_lossy(&bytes?).into_owned(),
    };
    let number = |index| text.split(' ').nth(index).and_then(|word| word.parse().ok());
    match (number(1), number(3)) {
        (Some(FORMAT), Some(commit)) if text == mark(FORMAT, commit) => Ok(commit),
        (Some(format), _) if format > FORMAT => {
            Err(Failure::Damage(format!("it has format {format}; this build reads {FORMAT}")))
        }
        _ => Err(Failure::Damage("its mark is damaged".into())),
    }
}
