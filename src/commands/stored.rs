//! The cache as its store has it, for an operator's commands.

use std::{io, path::PathBuf, sync::Arc};

use serde_json::Value;

use crate::{
    api::{Resource, Scope, list::List},
    budget::Account,
    cache::{CachedResponse, persist, replies},
    identity::Identity,
    offline::tokens,
    store::{self, StoreConfig, Stored},
};

/// One thing that the hub could answer from its disk.
pub struct StoredAnswer {
    /// Its document's.
    pub name: String,
    pub reader: Identity,
    /// When the API server last confirmed it.
    pub on: i64,
    pub content: Content,
}

/// What a stored answer holds.
pub enum Content {
    Collection(Scope, List),
    Reply(String, Arc<CachedResponse>),
    Token(tokens::Purpose),
}

impl StoredAnswer {
    /// `None` for the hub's own state.
    fn read(stored: &Stored) -> Option<Result<Self, Undecodable>> {
        let (table, key) = stored.name.split_once('/')?;
        let read = match table {
            persist::TABLE => persist::read(stored, |_| Account::total(usize::MAX)).and_then(|entry| {
                let content = Content::Collection(entry.key.scope.clone(), entry.collection.source_list()?);
                Some((entry.key.owner.clone(), entry.confirmed_on(), content))
            }),
            replies::TABLE => serde_json::from_slice(&stored.head)
                .ok()
                .and_then(|kept| replies::Indexed::new(key, kept))
                .map(|reply| (reply.reader, reply.kept.on, Content::Reply(reply.uri, reply.kept))),
            tokens::TABLE => tokens::Purpose::of(key)
                .zip(tokens::issued_on(&stored.head))
                .map(|(purpose, on)| (purpose.asker.clone(), on, Content::Token(purpose))),
            _ => return None,
        };
        let name = stored.name.clone();
        Some(
            read.map(|(reader, on, content)| Self { name: name.clone(), reader, on, content }).ok_or(Undecodable(name)),
        )
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0} does not decode")]
struct Undecodable(String);

/// A store that cannot be read at all, with its directory.
#[derive(Debug, thiserror::Error)]
#[error("cannot read the store in {0}: {1}. {advice}", advice = advice(.1))]
pub struct UnreadableStore(PathBuf, io::Error);

fn advice(error: &io::Error) -> &'static str {
    match error.kind() {
        io::ErrorKind::PermissionDenied => "Run this as root",
        _ => "If the hub has other settings, give its --disk-cache-path, and --root-dir or --store-key-file",
    }
}

/// What a start of the hub would find now.
pub struct Snapshot {
    pub held: Vec<StoredAnswer>,
    pub damage: Vec<String>,
}

impl Snapshot {
    /// With `thorough`, it compares both copies even if the first is whole.
    pub fn read(store: &StoreConfig, thorough: bool) -> Result<Self, UnreadableStore> {
        let inspection =
            store::inspect(store, thorough).map_err(|error| UnreadableStore(store.directory.clone(), error))?;
        let mut snapshot = Self { held: Vec::new(), damage: inspection.damage };
        for read in inspection.documents.iter().filter_map(StoredAnswer::read) {
            match read {
                Ok(answer) => snapshot.held.push(answer),
                Err(error) => snapshot.damage.push(error.to_string()),
            }
        }
        Ok(snapshot)
    }
}

/// The node's name and its pods, from the newest list of them that the node has read.
pub fn own_pods(held: &[StoredAnswer]) -> Option<(String, Vec<Value>)> {
    let lists = held.iter().filter(|held| held.reader.is_node()).filter_map(|held| {
        let Content::Collection(scope, list) = &held.content else { return None };
        let node = scope.field_selector().strip_prefix("spec.nodeName=")?.to_owned();
        let is_whole =
            *scope == Scope::all(Resource::pods()).with_field("spec.nodeName", &node) && list.format.kind.name == "Pod";
        let pods = list.items.iter().map(|pod| pod.to_json().ok()).collect::<Option<_>>();
        Some((list.version, node, pods.filter(|_| is_whole)?))
    });
    lists.max_by_key(|(version, ..)| *version).map(|(_, node, pods)| (node, pods))
}
