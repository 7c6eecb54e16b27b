//! The second copy: every commit's records, appended to one checksummed file. It can be read from a
//! disk that is full or read-only, and damage to it is always noticed.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write},
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
};

use super::{
    may_hold_secrets,
    record::{self, Record, Records},
};
use crate::sys::files;

/// In place of a value's length.
const REMOVED: u32 = u32::MAX;

/// Where a value lies in the file.
#[derive(Clone, Copy)]
pub struct ValueLocation {
    offset: u64,
    length: u32,
    checksum: u32,
}

/// The log's file, and where the current value of each record is in it.
pub struct Log {
    path: PathBuf,
    file: File,
    places: BTreeMap<Vec<u8>, ValueLocation>,
    /// The end of the last whole commit. Anything after it is torn or damaged.
    end: u64,
    pub commit: u64,
    pub residue: Residue,
}

/// What the file still has of Secrets that are not stored any more. sled's files may have the same.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Residue {
    None,
    /// A manifest was replaced. Mostly only a time in it has changed.
    Possible,
    Certain,
}

/// Counts and sums what passes.
struct Summed<T> {
    inner: T,
    offset: u64,
    sum: crc32fast::Hasher,
}

impl<T> Summed<T> {
    fn new(inner: T, offset: u64) -> Self {
        Self { inner, offset, sum: crc32fast::Hasher::new() }
    }

    fn note(&mut self, bytes: &[u8]) {
        self.offset += bytes.len() as u64;
        self.sum.update(bytes);
    }
}

impl<T: Read> Summed<T> {
    fn fixed<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.inner.read_exact(&mut bytes)?;
        self.note(&bytes);
        Ok(bytes)
    }

    /// Memory grows with what is there, not with a length that may be damaged.
    fn bytes(&mut self, length: u32) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        if self.inner.by_ref().take(length.into()).read_to_end(&mut bytes)? < length as usize {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.note(&bytes);
        Ok(bytes)
    }
}

impl<T: Write> Summed<T> {
    fn put(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.note(bytes);
        self.inner.write_all(bytes)
    }
}

type Changes = Vec<(Vec<u8>, Option<ValueLocation>)>;

/// A commit is its number and its count of records; each record's two lengths, key and value; and a CRC-32.
fn read_commit(from: &mut Summed<impl Read>) -> io::Result<(u64, Changes)> {
    let (commit, count, mut changes) =
        (u64::from_be_bytes(from.fixed()?), u32::from_be_bytes(from.fixed()?), Vec::new());
    for _ in 0..count {
        let (key_length, length) = (u32::from_be_bytes(from.fixed()?), u32::from_be_bytes(from.fixed()?));
        if key_length == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let (key, offset) = (from.bytes(key_length)?, from.offset);
        let value = (length != REMOVED).then(|| from.bytes(length)).transpose()?;
        changes.push((key, value.map(|value| ValueLocation { offset, length, checksum: crc32fast::hash(&value) })));
    }
    let sum = from.sum.clone().finalize();
    let is_whole = u32::from_be_bytes(from.fixed()?) == sum;
    from.sum.reset();
    if is_whole { Ok((commit, changes)) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

/// Returns the changes, and where the commit ends.
fn write_commit(
    mut file: &File,
    offset: u64,
    commit: u64,
    records: impl ExactSizeIterator<Item = io::Result<Record>>,
) -> io::Result<(Changes, u64)> {
    let length = |length: usize| u32::try_from(length).map_err(io::Error::other);
    file.seek(SeekFrom::Start(offset))?;
    let (mut to, mut changes) = (Summed::new(BufWriter::with_capacity(64 << 10, file), offset), Vec::new());
    to.put(&[&commit.to_be_bytes()[..], &length(records.len())?.to_be_bytes()].concat())?;
    for record in records {
        let (key, value) = record?;
        let value_length = value.as_ref().map_or(Ok(REMOVED), |value| length(value.len()))?;
        to.put(&[&length(key.len())?.to_be_bytes()[..], &value_length.to_be_bytes(), &key].concat())?;
        let place = value.as_ref().map(|value| ValueLocation {
            offset: to.offset,
            length: value_length,
            checksum: crc32fast::hash(value),
        });
        to.put(&value.unwrap_or_default())?;
        changes.push((key, place));
    }
    to.put(&to.sum.clone().finalize().to_be_bytes())?;
    to.inner.flush()?;
    file.set_len(to.offset)?;
    file.sync_data()?;
    Ok((changes, to.offset))
}

/// Every whole commit from the start, each the successor of the last.
pub fn replay(from: impl Read, mut apply: impl FnMut(u64, Changes, u64)) -> io::Result<()> {
    let (mut from, mut last) = (Summed::new(from, 0), None::<u64>);
    loop {
        match read_commit(&mut from) {
            Ok((commit, changes)) if last.is_none_or(|last| last.checked_add(1) == Some(commit)) => {
                last = Some(commit);
                apply(commit, changes, from.offset);
            }
            Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => return Err(error),
            _ => return Ok(()),
        }
    }
}

impl Log {
    /// Writes nothing. `None` if there is no whole commit.
    pub fn read(path: &Path) -> io::Result<Option<Self>> {
        let file = match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => file?,
        };
        let mut log = Self::empty(path, file.try_clone()?);
        replay(BufReader::with_capacity(64 << 10, file), |commit, changes, end| log.apply(commit, changes, end))?;
        Ok((log.end > 0).then_some(log))
    }

    /// Replaces the file with one commit that has these records.
    pub fn create(
        path: &Path,
        commit: u64,
        records: impl ExactSizeIterator<Item = io::Result<Record>>,
    ) -> io::Result<Self> {
        let draft = files::draft_of(path)?;
        let file = files::private().read(true).open(&draft)?;
        let (changes, end) = write_commit(&file, 0, commit, records).inspect_err(|_| _ = fs::remove_file(&draft))?;
        files::publish(&draft, path)?;
        let mut log = Self::empty(path, file);
        log.apply(commit, changes, end);
        Ok(log)
    }

    fn empty(path: &Path, file: File) -> Self {
        Self { path: path.into(), file, places: BTreeMap::new(), end: 0, commit: 0, residue: Residue::None }
    }

    fn apply(&mut self, commit: u64, changes: Changes, end: u64) {
        for (key, place) in changes {
            if may_hold_secrets(&key) && self.places.contains_key(&key) {
                let is_certain = place.is_none() || !record::is_manifest(&key);
                self.residue = self.residue.max(if is_certain { Residue::Certain } else { Residue::Possible });
            }
            match place {
                Some(place) => self.places.insert(key, place),
                None => self.places.remove(&key),
            };
        }
        (self.commit, self.end) = (commit, end);
    }

    /// Durable when it returns.
    pub fn append(&mut self, records: &[Record]) -> io::Result<()> {
        let file = File::options().write(true).open(&self.path)?;
        let now = file.metadata()?;
        if now.ino() != self.file.metadata()?.ino() || now.len() < self.end {
            return Err(io::Error::other("the log has been replaced or cut short"));
        }
        let (changes, end) = write_commit(&file, self.end, self.commit + 1, records.iter().cloned().map(Ok))?;
        self.apply(self.commit + 1, changes, end);
        Ok(())
    }

    /// Without what has been overwritten.
    pub fn compacted(&self) -> io::Result<Self> {
        Self::create(&self.path, self.commit, self.all())
    }

    /// The current records in key order, each read from the file.
    pub fn all(&self) -> impl ExactSizeIterator<Item = io::Result<Record>> {
        self.places.keys().map(|key| Ok((key.clone(), self.get(key)?)))
    }

    /// The bytes of the current records.
    pub fn live_bytes(&self) -> u64 {
        self.places.iter().map(|(key, place)| key.len() as u64 + u64::from(place.length)).sum()
    }

    /// The bytes of those of these records that exist.
    pub fn bytes_of(&self, keys: &[Vec<u8>]) -> u64 {
        keys.iter().filter_map(|key| Some(key.len() as u64 + u64::from(self.places.get(key)?.length))).sum()
    }

    /// The file's length, up to its last whole commit.
    pub fn file_bytes(&self) -> u64 {
        self.end
    }

    /// Whether the record has this value, by its length and checksum.
    pub fn has(&self, key: &[u8], value: &[u8]) -> bool {
        self.places
            .get(key)
            .is_some_and(|place| (place.length as usize, place.checksum) == (value.len(), crc32fast::hash(value)))
    }
}

impl Records for Log {
    fn keys(&self) -> Vec<Vec<u8>> {
        self.places.keys().cloned().collect()
    }

    fn get(&self, key: &[u8]) -> io::Result<Option<Vec<u8>>> {
        let Some(place) = self.places.get(key) else { return Ok(None) };
        let mut value = vec![0; place.length as usize];
        self.file.read_exact_at(&mut value, place.offset)?;
        if self.has(key, &value) { Ok(Some(value)) } else { Err(io::Error::other("the log has been damaged")) }
    }
}
