//! A collection as a document of the store. Items are spread over parts by key, so that a change
//! rewrites one part, and each part is large enough to compress well.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{Entry, Key};
use crate::{
    api::{Encoding, Format, Object, Scope, Shape, list::List},
    identity::Identity,
    store::{Document, Part, Rendered, Store, Stored},
};

const PREFIX: &str = "collection/";
const PART_BYTES: usize = 256 << 10;

#[derive(Serialize, Deserialize)]
struct Head {
    owner: Identity,
    scope: String,
    shape: Shape,
    encoding: Encoding,
    format: Format,
    version: u64,
    count: usize,
    confirmed_on: i64,
    followed: bool,
}

pub fn name(id: &str) -> String {
    format!("{PREFIX}{id}")
}

pub fn load(store: &Store) -> impl Iterator<Item = Arc<Entry>> {
    store.take(PREFIX).into_iter().filter_map(|stored| {
        let entry = Arc::new(read(&stored)?);
        store.track(&stored.name, &(Arc::clone(&entry) as _));
        Some(entry)
    })
}

fn read(stored: &Stored) -> Option<Entry> {
    let head: Head = serde_json::from_slice(&stored.head).ok()?;
    let items = stored
        .pieces(|item| Object::from_item(head.format.encoding, item).ok())
        .filter(|items| items.len() == head.count)?;
    let entry = Entry::new(Key {
        owner: head.owner,
        scope: Scope::from_uri(&head.scope)?,
        shape: head.shape,
        encoding: head.encoding,
    });
    entry.collection.reset(Some(List::new(head.format, head.version, items)));
    let mut control = entry.control.lock();
    (control.confirmed_on, control.followed) = (head.confirmed_on, head.followed);
    drop(control);
    Some(entry)
}

impl Document for Entry {
    fn render(&self) -> Option<Rendered> {
        let list = self.collection.source_list()?;
        let parts = stored_parts(&list);
        let Key { owner, scope, shape, encoding } = self.key.clone();
        let (confirmed_on, followed) = (self.confirmed_on(), self.is_followed());
        let (count, version) = (list.items.len(), list.version);
        let head = Head {
            owner,
            scope: scope.to_string(),
            shape,
            encoding,
            format: list.format,
            version,
            count,
            confirmed_on,
            followed,
        };
        Some(Rendered { head: serde_json::to_vec(&head).ok()?, parts })
    }
}

pub fn stored_parts(list: &List) -> Vec<Part> {
    let mut parts = vec![Part::default(); list.size().div_ceil(PART_BYTES).next_power_of_two()];
    for item in &list.items {
        let index = crc32fast::hash(item.key().as_bytes()) as usize % parts.len();
        let (part, mut hasher) = (&mut parts[index], DefaultHasher::new());
        (part.fingerprint, item.key(), item.version(), crc32fast::hash(item.bytes())).hash(&mut hasher);
        part.fingerprint = hasher.finish();
        part.pieces.push(item.bytes().clone());
    }
    parts
}
