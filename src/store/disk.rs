//! The two copies of the store, and the mark that says which commit each must have reached. A commit
//! goes to the log, then to sled, then into the mark. Either copy repairs the other.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use secrecy::ExposeSecret;
use tracing::{error, warn};

use super::{
    Document, StoreConfig, StoreKey, Stored,
    database::{Contents, Database, Failure},
    log::Log,
    record::{self, Codec, Records},
};
use crate::files::{self, write_durably};

/// A store of format 1 is one of format 2 in which no piece is superseded.
const FORMAT: u64 = 2;
/// Each copy is written afresh when it takes this many times its live bytes, and this much more.
const LOG_BUDGET: (u64, u64) = (3, 2 << 20);
const DATABASE_BUDGET: (u64, u64) = (4, 16 << 20);
/// A commit is in memory several times over, so it ends with the document that takes it past this.
const COMMIT_BYTES: usize = 512 << 10;
const DEFAULT_FLOOR: u64 = 64 << 20;

impl StoreConfig {
    /// On a disk that cannot be written, an existing one is opened to read.
    pub(super) fn lock_file(&self) -> io::Result<File> {
        let path = self.directory.join("lock");
        let created = files::create_directory(&self.directory).and_then(|()| files::private().open(&path));
        created.or_else(|error| File::open(path).or(Err(error)))
    }

    pub(super) fn data(&self) -> PathBuf {
        self.directory.join("data")
    }

    /// `None` if a key that the hub keeps is missing or damaged.
    pub(super) fn existing_codec(&self) -> io::Result<Option<Codec>> {
        match &self.key {
            StoreKey::Given(secret) => Ok(Codec::from_secret(secret.expose_secret())),
            StoreKey::Kept(file) => match fs::read(file) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
                key => Ok(Codec::new(&key.map_err(|error| naming(file, error))?)),
            },
        }
    }

    fn codec(&self) -> io::Result<Codec> {
        let codec = match (self.existing_codec()?, &self.key) {
            (None, StoreKey::Kept(file)) => {
                let key = record::random::<{ record::KEY_LENGTH }>()?;
                write_durably(file, &key).map_err(|error| naming(file, error))?;
                Codec::new(&key)
            }
            (codec, _) => codec,
        };
        codec.ok_or_else(|| io::Error::other("the cipher refused the key"))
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

    /// The rest of the disk is kubelet's and the system's.
    pub(super) fn check_room(&self) -> io::Result<()> {
        files::create_directory(&self.directory)?;
        let disk = rustix::fs::statvfs(&self.directory)?;
        let [free, size] = [disk.f_bavail, disk.f_blocks].map(|blocks| blocks.saturating_mul(disk.f_frsize));
        match self.free_floor.unwrap_or(DEFAULT_FLOOR.min(size / 20)) {
            floor if free < floor && size > 0 => {
                Err(io::Error::new(io::ErrorKind::StorageFull, format!("the disk has under {floor} bytes free")))
            }
            _ => Ok(()),
        }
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
        Ok(self.codec()?.read_all(&log).ok().map(|(documents, _)| documents))
    }
}

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub live_bytes: u64,
    pub disk_bytes: u64,
}

pub struct Disk {
    config: StoreConfig,
    codec: Codec,
    log: Log,
    /// Absent only while it is rebuilt.
    database: Option<Database>,
    /// Whether opening it found damage.
    pub recovered: bool,
}

impl Disk {
    /// Checks each copy against the other, and writes again whichever is damaged or behind.
    pub fn open(config: &StoreConfig) -> io::Result<Self> {
        let (data, codec) = (config.data(), config.codec()?);
        let (existed, mark) = (Database::directory(&data).exists(), Mark::read(&data));
        let log = config.current_log(mark);
        files::create_directory(&data)?;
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
                return Self { config: config.clone(), codec, log, database: None, recovered: !is_new }.completed();
            }
        };
        if let Some(cause) = &damage {
            warn!(cause, "one copy of the store is damaged; writing it again from the other");
            database.is_none().then(|| config.set_aside("set-aside", true)).transpose()?;
        }
        Self { config: config.clone(), codec, log, database, recovered: damage.is_some() }.completed()
    }

    fn completed(mut self) -> io::Result<Self> {
        if self.database.is_none() {
            self.rebuild()?;
        }
        if Mark::read(&self.config.data()) != Mark::Durable(self.log.commit) {
            Mark::write(&self.config.data(), self.log.commit)?;
        }
        let (_, broken) = self.codec.read_all(&self.log)?;
        if !broken.is_empty() {
            warn!(records = broken.len(), "dropping stored records that are damaged or were written with another key");
            self.write(broken.into_iter().map(|key| (key, None)).collect())?;
        }
        Ok(self)
    }

    /// Makes sled afresh from the log.
    fn rebuild(&mut self) -> io::Result<()> {
        let (data, records) = (self.config.data(), self.log.all().collect::<io::Result<Vec<_>>>()?);
        self.database = None;
        match fs::remove_dir_all(Database::directory(&data)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        let (mut database, _) = Database::open(&data)?;
        database.commit(self.log.commit, records)?;
        File::open(data)?.sync_all()?;
        self.database = Some(database);
        Ok(())
    }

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
        let live = self.log.live_bytes();
        let is_over = |bytes, (factor, slack)| bytes > live * factor + slack;
        if is_over(self.log.file_bytes(), LOG_BUDGET) {
            self.log = self.log.compacted()?;
        }
        if self.database.as_ref().is_some_and(|database| is_over(database.file_bytes(), DATABASE_BUDGET)) {
            self.rebuild()?;
        }
        self.database.iter_mut().for_each(Database::release_memory);
        Ok(())
    }

    fn write(&mut self, records: Vec<record::Record>) -> io::Result<()> {
        self.log.append(&records)?;
        self.database.as_mut().ok_or(io::ErrorKind::NotFound)?.commit(self.log.commit, records)?;
        Mark::write(&self.config.data(), self.log.commit)
    }

    pub fn usage(&self) -> Usage {
        Usage {
            live_bytes: self.log.live_bytes(),
            disk_bytes: self.log.file_bytes() + self.database.as_ref().map_or(0, Database::file_bytes),
        }
    }
}

fn naming(file: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", file.display()))
}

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
