//! How a document lies in records. `docs/architecture.md` describes the format.

use std::{
    collections::BTreeMap,
    io::{self, Read, Write},
};

use flate2::{Compression, bufread::DeflateDecoder, write::DeflateEncoder};
use ring::{
    aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey},
    digest::{SHA256, digest},
    rand::{SecureRandom, SystemRandom},
};

use super::Rendered;

/// The bytes of the store's key.
pub const KEY_LENGTH: usize = 32;

/// A document as it was found at start. Parts stay compressed until they are read.
pub struct Stored {
    pub name: String,
    pub head: Vec<u8>,
    parts: Vec<(u64, Vec<u8>)>,
}

impl Stored {
    /// Each part's fingerprint and decoded pieces; `None` for a part of which any piece fails.
    pub fn parts<T>(&self, decode: impl Fn(&[u8]) -> Option<T>) -> impl Iterator<Item = Option<(u64, Vec<T>)>> {
        self.parts.iter().map(move |(fingerprint, part)| {
            Some((*fingerprint, split(&inflate(part)?)?.into_iter().map(&decode).collect::<Option<_>>()?))
        })
    }
}

/// A key, and its new value or its removal.
pub type Record = (Vec<u8>, Option<Vec<u8>>);

/// A copy of the store from which documents can be read.
pub trait Records {
    /// In order.
    fn keys(&self) -> Vec<Vec<u8>>;

    fn get(&self, key: &[u8]) -> io::Result<Option<Vec<u8>>>;
}

impl Records for BTreeMap<Vec<u8>, Vec<u8>> {
    fn keys(&self) -> Vec<Vec<u8>> {
        self.keys().cloned().collect()
    }

    fn get(&self, key: &[u8]) -> io::Result<Option<Vec<u8>>> {
        Ok(self.get(key).cloned())
    }
}

/// Seals documents into records, and opens them.
pub struct Codec(LessSafeKey);

impl Codec {
    pub fn new(key: &[u8]) -> Option<Self> {
        UnboundKey::new(&CHACHA20_POLY1305, key).ok().map(|key| Self(LessSafeKey::new(key)))
    }

    /// A secret of the key's length is the key. Any other is hashed.
    pub fn from_secret(secret: &[u8]) -> Option<Self> {
        Self::new(secret).or_else(|| Self::new(digest(&SHA256, secret).as_ref()))
    }

    /// Adds to `batch` what turns the stored document into the rendered one.
    pub fn write(
        &self,
        held: &impl Records,
        batch: &mut Vec<Record>,
        name: &str,
        render: impl FnOnce(&[u64]) -> Option<Rendered>,
    ) -> io::Result<()> {
        let manifest_key = manifest_key(name);
        let manifest = held.get(&manifest_key)?;
        let stored = manifest.as_ref().and_then(|sealed| self.read_manifest(&manifest_key, sealed));
        let old = stored.as_ref().map_or(&[][..], |(fingerprints, _)| fingerprints);
        let document = render(old);
        let (parts, before) = (document.as_ref().map_or(&[][..], |document| &document.parts), batch.len());
        batch.extend((parts.len()..old.len()).map(|index| (part_key(name, index), None)));
        for (index, part) in parts.iter().enumerate().filter(|(index, part)| old.get(*index) != Some(&part.fingerprint))
        {
            let key = part_key(name, index);
            let sealed = self.seal(&part_binding(&key, part.fingerprint), &part.pieces)?;
            batch.push((key, Some(sealed)));
        }
        match &document {
            None => batch.extend(manifest.map(|_| (manifest_key, None))),
            Some(document) if batch.len() == before && stored.is_some_and(|(_, head)| head == document.head) => {}
            Some(document) => {
                let fingerprints = Vec::from_iter(parts.iter().flat_map(|part| part.fingerprint.to_be_bytes()));
                let sealed = self.seal(&manifest_key, &[&fingerprints, &document.head])?;
                batch.push((manifest_key, Some(sealed)));
            }
        }
        Ok(())
    }

    /// Every whole document, and the keys of the records that belong to none.
    pub fn read_all(&self, held: &impl Records) -> io::Result<(Vec<Stored>, Vec<Vec<u8>>)> {
        let mut documents = Vec::new();
        let broken = self.read_each(held, |document| documents.push(document))?;
        Ok((documents, broken))
    }

    fn read_each(&self, held: &impl Records, mut take: impl FnMut(Stored)) -> io::Result<Vec<Vec<u8>>> {
        let mut broken = Vec::new();
        for keys in held.keys().chunk_by(|a, b| name_in(a) == name_in(b)) {
            let records = keys
                .iter()
                .map(|key| Ok((&key[..], held.get(key)?.unwrap_or_default())))
                .collect::<io::Result<Vec<_>>>()?;
            match self.read(&records) {
                Some(document) => take(document),
                None => broken.extend_from_slice(keys),
            }
        }
        Ok(broken)
    }

    /// Whether the first few of these records were written with this key.
    pub fn opens(&self, held: &impl Records) -> bool {
        let opens =
            |key: &Vec<u8>| held.get(key).ok().flatten().is_some_and(|sealed| self.open(key, &sealed).is_some());
        held.keys().iter().filter(|key| is_manifest(key)).take(8).any(opens)
    }

    /// The keys of the records that belong to no whole document.
    pub fn find_broken(&self, held: &impl Records) -> io::Result<Vec<Vec<u8>>> {
        self.read_each(held, drop)
    }

    fn read(&self, records: &[(&[u8], Vec<u8>)]) -> Option<Stored> {
        let ((key, sealed), parts) = records.split_first()?;
        let (fingerprints, head) = self.read_manifest(key, sealed)?;
        let open = |((key, sealed), fingerprint): (&(&[u8], Vec<u8>), u64)| {
            Some((fingerprint, self.open(&part_binding(key, fingerprint), sealed)?))
        };
        (parts.len() == fingerprints.len()).then_some(())?;
        let parts = parts.iter().zip(fingerprints).map(open).collect::<Option<_>>()?;
        Some(Stored { name: String::from_utf8(name_in(key).to_vec()).ok()?, head, parts })
    }

    fn read_manifest(&self, key: &[u8], sealed: &[u8]) -> Option<(Vec<u64>, Vec<u8>)> {
        let plain = inflate(&self.open(key, sealed)?)?;
        let [fingerprints, head] = split(&plain)?[..] else { return None };
        Some((fingerprints.as_chunks().0.iter().copied().map(u64::from_be_bytes).collect(), head.to_vec()))
    }

    fn seal(&self, binding: &[u8], pieces: &[impl AsRef<[u8]>]) -> io::Result<Vec<u8>> {
        let mut encoder = DeflateEncoder::new(Vec::new(), Compression::fast());
        for piece in pieces.iter().map(AsRef::as_ref) {
            encoder.write_all(&u32::try_from(piece.len()).map_err(io::Error::other)?.to_be_bytes())?;
            encoder.write_all(piece)?;
        }
        let (mut sealed, nonce) = (encoder.finish()?, random::<NONCE_LEN>()?);
        let result =
            self.0.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(binding), &mut sealed);
        result.map_err(|_| io::Error::other("a record is too large to encrypt"))?;
        sealed.extend_from_slice(&nonce);
        sealed.shrink_to_fit();
        Ok(sealed)
    }

    fn open(&self, binding: &[u8], sealed: &[u8]) -> Option<Vec<u8>> {
        let (sealed, nonce) = sealed.split_last_chunk()?;
        let mut plain = sealed.to_vec();
        let length =
            self.0.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(binding), &mut plain).ok()?.len();
        plain.truncate(length);
        Some(plain)
    }
}

/// Bytes that are fit for a key or a nonce.
pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).map_err(|_| io::Error::other("the system has no randomness"))?;
    Ok(bytes)
}

const DOCUMENTS: &[u8] = b"d";
/// Never part of UTF-8, so no name can run into another's records.
const NAME_END: u8 = 0xff;

fn manifest_key(name: &str) -> Vec<u8> {
    [DOCUMENTS, name.as_bytes(), &[NAME_END]].concat()
}

/// Whether the record is a document's manifest, and not one of its parts.
pub fn is_manifest(key: &[u8]) -> bool {
    key.len() == DOCUMENTS.len() + name_in(key).len() + 1
}

fn part_key(name: &str, index: usize) -> Vec<u8> {
    [&manifest_key(name)[..], &(index as u32).to_be_bytes()].concat()
}

/// The name of the document that a record belongs to.
pub fn name_in(key: &[u8]) -> &[u8] {
    key.get(DOCUMENTS.len()..).and_then(|rest| rest.split(|&byte| byte == NAME_END).next()).unwrap_or_default()
}

/// Ties a part to its place and its manifest: one left from another commit does not decrypt.
fn part_binding(key: &[u8], fingerprint: u64) -> Vec<u8> {
    [key, &fingerprint.to_be_bytes()].concat()
}

/// Only for authenticated bytes, whose size this program chose.
fn inflate(compressed: &[u8]) -> Option<Vec<u8>> {
    let mut plain = Vec::new();
    DeflateDecoder::new(compressed).read_to_end(&mut plain).ok()?;
    Some(plain)
}

fn split(mut plain: &[u8]) -> Option<Vec<&[u8]>> {
    let mut pieces = Vec::new();
    while !plain.is_empty() {
        let length = u32::from_be_bytes(plain.split_off(..4)?.try_into().ok()?);
        pieces.push(plain.split_off(..length as usize)?);
    }
    Some(pieces)
}
