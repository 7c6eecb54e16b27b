//! The two copies of the store, and the mark that says which commit each must have reached. A commit
//! goes to the log, then to sled, then into the mark. Either copy repairs the other.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use tracing::{error, warn};

use super::{
    Document, StoreKey, Stored,
    database::{Contents, Database, Failure},
    log::{Log, Residue},
    record::{self, Codec, Records},
};
use crate::sys::files::{self, write_durably};

/// A store of format 1 is one of format 2 in which no piece is superseded.
const FORMAT: u64 = 2;
/// Both copies are written afresh to erase a Secret, but not more often than this.
const ERASING_PERIOD: Duration = Duration::from_secs(3540);
/// The same, where most likely there is nothing to erase.
const LAZY_ERASING_PERIOD: Duration = Duration::from_secs(24 * 3600);
/// A commit is in memory several times over, so it ends with the document that takes it past this.
const COMMIT_BYTES: usize = 512 << 10;
const DEFAULT_FLOOR: u64 = 64 << 20;

/// The sizes past which the log and sled are written afresh. Garbage is the price of few rewrites,
/// and a large store or a small disk affords less of it.
fn size_limits(live: u64, capacity: Option<u64>) -> (u64, u64) {
    let affordable = |most: u64| capacity.map_or(most, |capacity| most.min(capacity / 8));
    let log = (2 * live + (2 << 20)).min(affordable(32 << 20).max(live / 2));
    let database = (3 * live + (16 << 20)).min(affordable(48 << 20).max(live * 3 / 2 + (2 << 20)));
    (live + log, live + database)
}

fn remove_if_present(directory: &Path) -> io::Result<()> {
    match fs::remove_dir_all(directory) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok(()),
    }
}

/// Where the store is, its key, and the room that it leaves.
#[derive(Clone)]
pub struct StoreConfig {
    pub directory: PathBuf,
    pub key: StoreKey,
    /// Nothing is written while the disk has fewer bytes free. `None` suits it to the disk's size.
    pub free_floor: Option<u64>,
}

impl StoreConfig {
    /// On a disk that cannot be written, an existing one is opened to read.
    pub(super) fn lock_file(&self) -> io::Result<File> {
        let path = self.directory.join("lock");
        let created = files::create_directory(&self.directory).and_then(|()| files::private().open(&path));
        created.or_else(|error| File::open(path).or(Err(error)))
    }

    /// The directory of the two copies and the mark.
    pub(super) fn data(&self) -> PathBuf {
        self.directory.join("data")
    }

    /// Moves the data, or only sled's directory. One copy is kept under each name.
    pub(super) fn set_aside(&self, name: &str, only_sled: bool) -> io::Result<()> {
        let (aside, moved) =
            (self.directory.join(name), if only_sled { Database::directory(&self.data()) } else { self.data() });
        if !moved.exists() {
            return Ok(());
        }
        if aside.exists() {
            fs::remove_dir_all(&aside)?;
        }
        fs::rename(moved, aside)
    }

    /// The bytes that are free, and the floor, below which they are kubelet's and the system's.
    /// `None` on a file system that has no size.
    fn free_and_floor(&self) -> io::Result<Option<(u64, u64)>> {
        files::create_directory(&self.directory)?;
        let disk = rustix::fs::statvfs(&self.directory)?;
        let [free, size] = [disk.f_bavail, disk.f_blocks].map(|blocks| blocks.saturating_mul(disk.f_frsize));
        Ok((size > 0).then(|| (free, self.free_floor.unwrap_or(DEFAULT_FLOOR.min(size / 20)))))
    }

    /// Fails if the disk has less free than the floor.
    pub(super) fn check_room(&self) -> io::Result<()> {
        match self.free_and_floor()? {
            Some((free, floor)) if free < floor => {
                Err(io::Error::new(io::ErrorKind::StorageFull, format!("the disk has under {floor} bytes free")))
            }
            _ => Ok(()),
        }
    }

    /// What the store could take in all, if it takes `used` now.
    pub(super) fn capacity(&self, used: u64) -> Option<u64> {
        let (free, floor) = self.free_and_floor().ok()??;
        Some((free + used).saturating_sub(floor))
    }

    /// Frees what a full disk holds of the store's garbage, and of documents that are not `wanted` any
    /// more. sled is removed first, to make room, so that is done only if the log is whole and the room
    /// will be enough. The next open builds sled again. Says whether it did anything.
    /// `wanted` is given each document's name and size.
    pub(super) fn reclaim(&self, wanted: impl Fn(&[u8], u64) -> bool) -> io::Result<bool> {
        let Some(log) = self.current_log(Mark::read(&self.data())) else { return Ok(false) };
        let others = [Database::directory(&self.data()), self.directory.join("set-aside")];
        let used = log.file_bytes() + others.iter().map(|directory| bytes_under(directory)).sum::<u64>();
        let keys = log.keys();
        let documents = keys.chunk_by(|a, b| record::name_in(a) == record::name_in(b));
        let kept =
            Vec::from_iter(documents.filter(|keys| wanted(record::name_in(&keys[0]), log.bytes_of(keys)))).concat();
        let needed = room_to_rebuild(log.bytes_of(&kept));
        if used < needed + (1 << 20) || self.capacity(used) < Some(needed) {
            return Ok(false);
        }
        warn!(used, "the disk is full; writing the store again without its garbage");
        others.iter().try_for_each(|directory| remove_if_present(directory))?;
        let records = kept.iter().map(|key| Ok((key.clone(), log.get(key)?)));
        Log::create(&self.data().join("log"), log.commit, records).map(|_| true)
    }

    /// Removes sled's files, which an abandoned handle locks, once there is room to build them again. Each such handle
    /// costs memory, so each doubles the room that is asked for.
    fn remove_abandoned(&self, log: &Log, handles: usize) -> io::Result<()> {
        let directory = Database::directory(&self.data());
        let needed = room_to_rebuild(log.live_bytes()).saturating_mul(2u64.saturating_pow(handles as u32 - 1));
        if self.capacity(bytes_under(&directory)).is_some_and(|room| room < needed) {
            let cause = format!("the disk has no room for the {needed} bytes that sled may need");
            return Err(io::Error::new(io::ErrorKind::StorageFull, cause));
        }
        // The handle would keep the file's blocks.
        File::create(directory.join("db"))?;
        remove_if_present(&directory)
    }

    /// The log, if it has every commit that the mark says was durable.
    pub(super) fn current_log(&self, mark: Mark) -> Option<Log> {
        let log = Log::read(&self.data().join("log"))
            .inspect_err(|error| warn!(%error, "cannot read the store's log"))
            .ok()?;
        log.filter(|log| match mark {
            Mark::Durable(commit) => log.commit >= commit,
            Mark::Unreadable => true,
            Mark::NewerFormat(_) => false,
        })
    }

    /// What the log holds, without writing anything. `None` if sled must be asked.
    pub(super) fn read_log(&self) -> io::Result<Option<Vec<Stored>>> {
        let Some(log) = self.current_log(Mark::read(&self.data())) else { return Ok(None) };
        Ok(self.key.read_or_create(Some(&log))?.read_all(&log).ok().map(|(documents, _)| documents))
    }
}

/// The bytes of the current records, of the files, and that the disk would allow.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub live_bytes: u64,
    pub disk_bytes: u64,
    pub capacity: Option<u64>,
}

/// The open store. Only the writer's thread uses it once the hub has started.
pub struct Disk {
    config: StoreConfig,
    codec: Codec,
    log: Log,
    /// Absent only while it is rebuilt.
    database: Option<Database>,
    /// Whether opening it found damage.
    pub recovered: bool,
    opened_at: Instant,
    erased_at: Option<Instant>,
    /// Of a log that has been compacted. sled may still have it.
    residue: Residue,
}

impl Disk {
    /// Checks each copy against the other, and writes again whichever is damaged or behind.
    pub fn open(config: &StoreConfig) -> io::Result<Self> {
        let data = config.data();
        let mark = Mark::read(&data);
        let log = config.current_log(mark);
        if let Some((log, handles)) = log.as_ref().zip(Database::abandoned(&data)) {
            config.remove_abandoned(log, handles)?;
        }
        let existed = Database::directory(&data).exists();
        files::create_directory(&data)?;
        // What earlier releases called an unfinished log.
        let _ = fs::remove_file(data.join("log.new"));
        let opened = match (mark, existed) {
            (Mark::NewerFormat(format), _) => {
                Err(Failure::Damage(format!("it has format {format}; this build reads {FORMAT}")))
            }
            (_, false) => Err(Failure::Damage("sled's files are missing".into())),
            _ => Database::open(&data),
        };
        let durable = if let Mark::Durable(commit) = mark { Some(commit) } else { None };
        let opened = match opened {
            Err(Failure::Io(error)) => return Err(error),
            Err(Failure::Damage(cause)) => Err(cause),
            Ok((_, contents)) if Some(contents.commit) < durable => {
                Err(format!("sled has gone back to commit {}", contents.commit))
            }
            Ok(opened) => Ok(opened),
        };
        let had_log = data.join("log").exists();
        let (log, database, damage) = match (log, opened) {
            (Some(log), Ok((database, contents))) if contents.commit <= log.commit => {
                let agrees = contents.commit == log.commit && is_same(&log, &contents);
                // One that is only behind was cut off between the two copies.
                let damage = (!agrees && contents.commit == log.commit).then(|| "sled has lost records".into());
                (log, agrees.then_some(database), damage)
            }
            (Some(log), Err(cause)) => (log, None, Some(cause).filter(|_| existed || durable > Some(0))),
            (log, Ok((database, Contents { commit, records }))) if durable.is_some() || log.is_some() => {
                let records = records.into_iter().map(|(key, value)| Ok((key, Some(value))));
                (
                    Log::create(&data.join("log"), commit, records)?,
                    Some(database),
                    had_log.then(|| "its log is damaged or behind".into()),
                )
            }
            (_, opened) => {
                let cause = opened.map_or_else(|cause| cause, |_| "its mark and its log are unreadable".into());
                let is_new = !existed && !had_log && durable <= Some(0);
                if !is_new {
                    error!(cause, "the store is unusable; setting it aside and starting with nothing known");
                    config.set_aside("set-aside", false)?;
                }
                let log = Log::create(&data.join("log"), 0, std::iter::empty())?;
                return Self::new(config, log, None, !is_new)?.completed();
            }
        };
        if let Some(cause) = &damage {
            warn!(cause, "one copy of the store is damaged; writing it again from the other");
            database.is_none().then(|| config.set_aside("set-aside", true)).transpose()?;
        }
        Self::new(config, log, database, damage.is_some())?.completed()
    }

    /// The key is chosen only now, when the log is whole and can show which copy of it is right.
    fn new(config: &StoreConfig, log: Log, database: Option<Database>, recovered: bool) -> io::Result<Self> {
        Ok(Self {
            config: config.clone(),
            codec: config.key.read_or_create(Some(&log))?,
            log,
            database,
            recovered,
            opened_at: Instant::now(),
            erased_at: None,
            residue: Residue::None,
        })
    }

    fn completed(mut self) -> io::Result<Self> {
        if self.database.is_none() {
            self.rebuild()?;
        }
        if Mark::read(&self.config.data()) != Mark::Durable(self.log.commit) {
            Mark::write(&self.config.data(), self.log.commit)?;
        }
        self.database.iter_mut().for_each(Database::release_memory);
        let broken = self.codec.find_broken(&self.log)?;
        if !broken.is_empty() {
            warn!(records = broken.len(), "dropping stored records that are damaged or were written with another key");
            self.write(broken.into_iter().map(|key| (key, None)).collect())?;
        }
        Ok(self)
    }

    /// Makes sled afresh from the log.
    fn rebuild(&mut self) -> io::Result<()> {
        let data = self.config.data();
        // sled stays while the log may be damaged.
        self.log.all().try_for_each(|record| record.map(drop))?;
        self.database = None;
        remove_if_present(&Database::directory(&data))?;
        let (mut database, _) = Database::open(&data)?;
        database.commit(self.log.commit, self.log.all())?;
        File::open(data)?.sync_all()?;
        self.database = Some(database);
        Ok(())
    }

    /// Every document that is whole, read from the log.
    pub fn documents(&self) -> io::Result<Vec<Stored>> {
        Ok(self.codec.read_all(&self.log)?.0)
    }

    /// Writes each change whole or not at all. After an error the disk must be dropped and opened again.
    pub fn commit<'a>(&mut self, changes: impl Iterator<Item = (&'a str, Option<&'a dyn Document>)>) -> io::Result<()> {
        let (mut records, mut size) = (Vec::new(), 0);
        for (name, document) in changes {
            let before = records.len();
            self.codec.write(&self.log, &mut records, name, |on_disk| document?.render(on_disk))?;
            size += records[before..].iter().filter_map(|(_, value)| value.as_ref()).map(Vec::len).sum::<usize>();
            if size > COMMIT_BYTES {
                self.write(std::mem::take(&mut records))?;
                size = 0;
            }
        }
        if !records.is_empty() {
            self.write(records)?;
        }
        let usage = self.usage();
        let (log_limit, database_limit) = size_limits(usage.live_bytes, usage.capacity);
        // A compacted log would no longer tell the next start that sled has a Secret.
        let would_forget = self.log.residue == Residue::Certain && self.log.file_bytes() > log_limit;
        if would_forget || self.erasing_due().is_some_and(|due| due <= Instant::now()) {
            self.erase()?;
        }
        if self.database.as_ref().is_some_and(|database| database.file_bytes() > database_limit) {
            self.rebuild()?;
        }
        if self.log.file_bytes() > log_limit {
            self.residue = self.residue.max(self.log.residue);
            self.log = self.log.compacted()?;
        }
        self.database.iter_mut().for_each(Database::release_memory);
        Ok(())
    }

    /// When the files must next be written afresh, for the Secrets that they still have.
    pub fn erasing_due(&self) -> Option<Instant> {
        match self.residue.max(self.log.residue) {
            Residue::None => None,
            Residue::Possible => Some(self.erased_at.unwrap_or(self.opened_at) + LAZY_ERASING_PERIOD),
            Residue::Certain => Some(self.erased_at.map_or(self.opened_at, |at| at + ERASING_PERIOD)),
        }
    }

    /// Leaves no file with a Secret that is not stored any more. The log goes last: it tells the next
    /// start that this was not finished.
    pub fn erase(&mut self) -> io::Result<()> {
        if self.erasing_due().is_some() {
            self.rebuild()?;
            remove_if_present(&self.config.directory.join("set-aside"))?;
            self.log = self.log.compacted()?;
            self.residue = Residue::None;
            self.erased_at = Some(Instant::now());
        }
        Ok(())
    }

    fn write(&mut self, records: Vec<record::Record>) -> io::Result<()> {
        self.log.append(&records)?;
        self.database.as_mut().ok_or(io::ErrorKind::NotFound)?.commit(self.log.commit, records.into_iter().map(Ok))?;
        Mark::write(&self.config.data(), self.log.commit)
    }

    /// Its size now.
    pub fn usage(&self) -> Usage {
        let disk_bytes = self.log.file_bytes() + self.database.as_ref().map_or(0, Database::file_bytes);
        Usage { live_bytes: self.log.live_bytes(), disk_bytes, capacity: self.config.capacity(disk_bytes) }
    }
}

fn room_to_rebuild(live_bytes: u64) -> u64 {
    live_bytes * 3 + (1 << 20)
}

fn bytes_under(directory: &Path) -> u64 {
    let size = |entry: fs::DirEntry| match entry.metadata() {
        Ok(file) if file.is_dir() => bytes_under(&entry.path()),
        file => file.map_or(0, |file| file.blocks() * 512),
    };
    fs::read_dir(directory).into_iter().flatten().flatten().map(size).sum()
}

/// Whether the two copies hold the same records.
pub(super) fn is_same(log: &Log, contents: &Contents) -> bool {
    log.keys().len() == contents.records.len() && contents.records.iter().all(|(key, value)| log.has(key, value))
}

/// Names the format, and the last commit that is durable in both copies.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mark {
    Durable(u64),
    NewerFormat(u64),
    Unreadable,
}

impl Mark {
    fn text(format: u64, commit: u64) -> String {
        let text = format!("format {format} commit {commit}");
        format!("{text} crc {:08x}\n", crc32fast::hash(text.as_bytes()))
    }

    fn write(data: &Path, commit: u64) -> io::Result<()> {
        write_durably(&data.join("mark"), Self::text(FORMAT, commit).as_bytes())
    }

    /// A mark that is missing or fails its checksum is unreadable.
    pub(super) fn read(data: &Path) -> Self {
        let text = fs::read_to_string(data.join("mark")).unwrap_or_default();
        let number = |index| text.split(' ').nth(index).and_then(|word| word.parse().ok());
        match number(1).zip(number(3)).filter(|&(format, commit)| text == Self::text(format, commit)) {
            Some((1..=FORMAT, commit)) => Self::Durable(commit),
            Some((format @ 1.., _)) => Self::NewerFormat(format),
            _ => Self::Unreadable,
        }
    }
}
