//! A collection as a document of the store.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Entry, Key, Layout, Superseded};
use crate::{
    api::{Encoding, Format, Scope, Shape, list::List},
    identity::Identity,
    store::{Document, Rendered, Store, Stored},
};

pub const TABLE: &str = "collection";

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
    #[serde(default)]
    superseded: Superseded,
}

pub fn name(id: &str) -> String {
    format!("{TABLE}/{id}")
}

pub fn load(store: &Store) -> impl Iterator<Item = Arc<Entry>> {
    store.take(&name("")).into_iter().filter_map(|stored| {
        let entry = Arc::new(read(&stored)?);
        store.track(&stored.name, &(Arc::clone(&entry) as _));
        Some(entry)
    })
}

pub fn read(stored: &Stored) -> Option<Entry> {
    let head: Head = serde_json::from_slice(&stored.head).ok()?;
    let (layout, items) =
        Layout::read(stored, head.format.encoding, &head.superseded).filter(|(_, items)| items.len() == head.count)?;
    let entry = Entry::new(Key {
        owner: head.owner,
        scope: Scope::from_uri(&head.scope)?,
        shape: head.shape,
        encoding: head.encoding,
    });
    entry.collection.reset(Some(List::new(head.format, head.version, items)));
    *entry.layout.lock() = layout;
    let mut control = entry.control.lock();
    (control.confirmed_on, control.followed) = (head.confirmed_on, head.followed);
    drop(control);
    Some(entry)
}

impl Document for Entry {
    fn render(&self, on_disk: &[u64]) -> Option<Rendered> {
        let list = self.collection.source_list()?;
        let (parts, superseded) = self.layout.lock().arrange(&list.items, on_disk);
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
            superseded,
        };
        Some(Rendered { head: serde_json::to_vec(&head).ok()?, parts })
    }
}
