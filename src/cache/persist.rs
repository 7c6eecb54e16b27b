//! A collection as a document of the store.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Budget, Entry, Key, Layout, Superseded};
use crate::{
    api::{Encoding, Format, Scope, Shape, list::List},
    budget::Account,
    identity::Identity,
    store::{Document, Rendered, Store, Stored},
};

/// The first part of a collection's name in the store.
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
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    warnings: Vec<String>,
}

/// The name of an entry's document.
pub fn name(id: &str) -> String {
    format!("{TABLE}/{id}")
}

/// Takes every collection from the store. One that is not whole is left out.
pub fn load(store: &Store, budget: &Budget) -> impl Iterator<Item = Arc<Entry>> {
    store.take(&name("")).into_iter().filter_map(|stored| {
        let entry = Arc::new(read(&stored, |owner| budget.account(owner))?);
        store.track(&stored.name, &(Arc::clone(&entry) as _));
        Some(entry)
    })
}

/// `None` unless the document is a whole collection.
pub fn read(stored: &Stored, account_of: impl Fn(&Identity) -> Arc<Account>) -> Option<Entry> {
    let head: Head = serde_json::from_slice(&stored.head).ok()?;
    let (layout, items) =
        Layout::read(stored, head.format.encoding, &head.superseded).filter(|(_, items)| items.len() == head.count)?;
    let account = account_of(&head.owner);
    let key =
        Key { owner: head.owner, scope: Scope::from_uri(&head.scope)?, shape: head.shape, encoding: head.encoding };
    let entry = Entry::new(key, &account);
    entry.collection.reset(Some(List::new(head.format, head.version, items)));
    *entry.layout.lock() = layout;
    let mut control = entry.control.lock();
    (control.confirmed_on, control.followed) = (head.confirmed_on, head.followed);
    control.warnings = head.warnings;
    drop(control);
    entry.recount();
    Some(entry)
}

impl Document for Entry {
    fn render(&self, on_disk: &[u64]) -> Option<Rendered> {
        let list = self.collection.source_list()?;
        let mut layout = self.layout.lock();
        let (mut parts, mut superseded) = layout.arrange(&list.items, on_disk);
        if self.key.scope.resource.is("", "secrets") && !superseded.is_empty() {
            // A superseded piece would stay on disk, and be readable, for as long as its part.
            let is_whole = |index: usize| superseded.get(index).is_none_or(Vec::is_empty);
            let reusable = on_disk.iter().enumerate().map(|(index, &part)| if is_whole(index) { part } else { !part });
            (parts, superseded) = layout.arrange(&list.items, &Vec::from_iter(reusable));
        }
        drop(layout);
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
            warnings: self.control.lock().warnings.clone(),
        };
        Some(Rendered { head: serde_json::to_vec(&head).ok()?, parts })
    }

    fn is_dispensable(&self) -> bool {
        !self.key.owner.is_node()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::spelling::assert_spelled;

    #[test]
    fn it_is_stored_as_released() {
        let format = json!({"encoding": "Protobuf", "kind": {"api_version": "v1", "name": "Service"}, "list_kind": "ServiceList"});

        assert_spelled::<Head>(json!({
            "owner": "node", "scope": "/api/v1/services", "shape": "Whole", "encoding": "Json", "format": format,
            "version": 7, "count": 2, "confirmed_on": 9, "followed": true, "superseded": [[1]], "warnings": ["old"],
        }));
        assert_spelled::<Shape>(json!("Metadata"));
        let scope =
            Scope::from_uri("/api/v1/namespaces/a/pods?fieldSelector=spec.nodeName%3Dn1&labelSelector=app").unwrap();
        let name_of = |shape, encoding| name(&Key::of_node(scope.clone(), shape, encoding).to_string());
        let start = "collection/node /api/v1/namespaces/a/pods?labelSelector=app&fieldSelector=spec.nodeName%3Dn1";
        assert_eq!(name_of(Shape::Whole, Encoding::Json), format!("{start} Whole Json"));
        assert_eq!(name_of(Shape::Metadata, Encoding::Protobuf), format!("{start} Metadata Protobuf"));
    }
}
