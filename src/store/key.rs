//! The store's key. One that the hub keeps has a second copy beside it, and either repairs the other.

use std::{
    fs, io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use secrecy::ExposeSecret;
use tracing::warn;

use super::{
    KEY_LENGTH,
    log::Log,
    record::{self, Codec},
};
use crate::sys::files::write_durably;

fn copies_of(file: &Path) -> [PathBuf; 2] {
    [file.into(), file.with_added_extension("copy")]
}

fn naming(file: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", file.display()))
}

fn read_file(file: &Path) -> io::Result<Option<Vec<u8>>> {
    match fs::read(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        key => Ok(Some(key.map_err(|error| naming(file, error))?).filter(|key| key.len() == KEY_LENGTH)),
    }
}

/// The copy with which `log` was written, or else the first that is a key at all.
fn choose(file: &Path, log: Option<&Log>) -> io::Result<Option<Vec<u8>>> {
    let read = copies_of(file).map(|file| read_file(&file));
    let keys = Vec::from_iter(read.iter().flatten().flatten());
    let opens = |key: &&&Vec<u8>| log.zip(Codec::new(key)).is_some_and(|(log, codec)| codec.opens(log));
    match keys.iter().find(opens).or(keys.first()) {
        Some(key) => Ok(Some(key.to_vec())),
        None => read.into_iter().find(Result::is_err).unwrap_or(Ok(None)),
    }
}

/// The key that seals the store's values.
#[derive(Clone)]
pub enum StoreKey {
    /// A file that the hub makes if it is missing.
    File(PathBuf),
    Given(secrecy::SecretSlice<u8>),
}

impl StoreKey {
    /// Writes nothing. `None` if no copy of a key that the hub keeps is whole.
    pub(super) fn read(&self, log: Option<&Log>) -> io::Result<Option<Codec>> {
        match self {
            Self::Given(secret) => Ok(Codec::from_secret(secret.expose_secret())),
            Self::File(file) => Ok(choose(file, log)?.and_then(|key| Codec::new(&key))),
        }
    }

    /// A key file is made if there is none, and a copy that differs is written again.
    pub(super) fn read_or_create(&self, log: Option<&Log>) -> io::Result<Codec> {
        if let Self::File(file) = self {
            let known = choose(file, log)?;
            let key = known.clone().map_or_else(|| record::random::<KEY_LENGTH>().map(Vec::from), Ok)?;
            for file in copies_of(file).iter().filter(|file| read_file(file).ok().flatten().as_ref() != Some(&key)) {
                match write_durably(file, &key).map_err(|error| naming(file, error)) {
                    // A full or read-only disk must not keep a store from opening.
                    Err(error) if known.is_some() => warn!(%error, "cannot write a copy of the store's key"),
                    written => written?,
                }
            }
        }
        self.read(log)?.ok_or_else(|| io::Error::other("the cipher refused the key"))
    }
}

/// An operator who gives the key, as from a TPM, deletes the hub's own file. The copy must not outlive that.
pub fn remove_stray_key_copy(key: &StoreKey, root: &Path, given_file: &Path) {
    let [_, copy] = copies_of(&root.join("poolhub-store.key"));
    let shred = || {
        let file = fs::File::options().write(true).open(&copy)?;
        file.write_all_at(&[0; KEY_LENGTH], 0)?;
        file.sync_all()?;
        fs::remove_file(&copy)
    };
    if let StoreKey::Given(secret) = key
        && given_file.file_name() != copy.file_name()
        && read_file(&copy).is_ok_and(|copied| copied.as_deref() == Some(secret.expose_secret()))
        && let Err(error) = shred()
    {
        warn!(%error, file = %copy.display(), "cannot remove the copy of the store's key");
    }
}
