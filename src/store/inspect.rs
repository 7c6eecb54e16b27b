//! Reads a store without changing it, whether or not a hub is using it.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io,
    os::unix::fs::DirBuilderExt,
    path::Path,
};

use super::{
    StoreConfig, Stored,
    database::{Contents, Database},
    disk::{Mark, is_same},
};

/// A commit by a running hub can spoil a look at the two copies.
const ATTEMPTS: usize = 5;

/// The documents of a store, and what is wrong with its files.
pub struct Inspection {
    /// What a start would find.
    pub documents: Vec<Stored>,
    pub damage: Vec<String>,
}

/// Whether a hub has the store open.
pub fn is_in_use(config: &StoreConfig) -> bool {
    File::open(config.directory.join("lock"))
        .is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

/// Looks at sled only if the log will not do, or if `thorough`.
pub fn inspect(config: &StoreConfig, thorough: bool) -> io::Result<Inspection> {
    let mut inspection = inspect_once(config, thorough);
    for _ in 1..ATTEMPTS {
        if inspection.as_ref().is_ok_and(|found| found.damage.is_empty()) || !is_in_use(config) {
            break;
        }
        std::thread::sleep(std::time::Duration::from_millis(150));
        inspection = inspect_once(config, thorough);
    }
    inspection
}

fn inspect_once(config: &StoreConfig, thorough: bool) -> io::Result<Inspection> {
    let (data, mut damage) = (config.data(), Vec::new());
    fs::read_dir(&data)?;
    let mark = Mark::read(&data);
    let durable = match mark {
        Mark::Durable(commit) => Some(commit),
        Mark::NewerFormat(format) => {
            return Err(io::Error::other(format!("it has format {format}, of a newer poolhub")));
        }
        Mark::Unreadable => None,
    };
    let log = config.current_log(mark);
    let codec = config.key.read(log.as_ref())?.ok_or_else(|| io::Error::other("its key is missing"))?;
    damage.extend(durable.is_none().then(|| "the mark is unreadable".into()));
    damage.extend(log.is_none().then(|| "the log is missing, damaged or behind".into()));
    let mut sled = None;
    if thorough || log.is_none() {
        match read_copy(&data)? {
            Err(cause) => damage.push(format!("sled is damaged: {cause}")),
            Ok(contents) if Some(contents.commit) < durable => {
                damage.push(format!("sled has gone back to commit {}", contents.commit))
            }
            Ok(contents)
                if log.as_ref().is_some_and(|log| log.commit == contents.commit && !is_same(log, &contents)) =>
            {
                damage.push("sled has lost records".into());
            }
            Ok(contents) => sled = Some(contents.records).filter(|_| durable.is_some()),
        }
    }
    let (documents, broken) = match (log, sled) {
        (Some(log), _) => codec.read_all(&log)?,
        (None, Some(records)) => codec.read_all(&records)?,
        (None, None) => Default::default(),
    };
    damage.extend(
        (!broken.is_empty()).then(|| format!("{} records are damaged, or were written with another key", broken.len())),
    );
    Ok(Inspection { documents, damage })
}

/// sled writes whenever it is opened, so it is given a copy. The inner error is damage.
fn read_copy(data: &Path) -> io::Result<io::Result<Contents>> {
    if !Database::directory(data).exists() {
        return Ok(Err(io::Error::other("its files are missing")));
    }
    let scratch = std::env::temp_dir().join(format!("poolhub-{:016x}", fastrand::u64(..)));
    let named = |error: io::Error| io::Error::other(format!("cannot copy sled to {}: {error}", scratch.display()));
    DirBuilder::new().mode(0o700).create(&scratch).map_err(named)?;
    let read = copy(&Database::directory(data), &Database::directory(&scratch))
        .map_err(named)
        .map(|()| Database::open(&scratch).map(|(_, contents)| contents).map_err(io::Error::from));
    let _ = fs::remove_dir_all(&scratch);
    read
}

fn copy(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir(to)?;
    fs::read_dir(from)?.try_for_each(|entry| {
        let (from, to) = entry.map(|entry| (entry.path(), to.join(entry.file_name())))?;
        if from.is_dir() { copy(&from, &to) } else { fs::copy(from, to).map(drop) }
    })
}
