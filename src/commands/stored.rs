//! The cache as its store has it, for an operator's commands.

use std::sync::Arc;

use crate::{
    api::{Scope, list::List},
    budget::Account,
    cache::{CachedResponse, persist, replies},
    identity::Identity,
    offline::tokens,
    store::Stored,
};

pub struct StoredAnswer {
    /// Its document's.
    pub name: String,
    pub reader: Identity,
    /// When the API server last confirmed it.
    pub on: i64,
    pub content: Content,
}

pub enum Content {
    Collection(Scope, List),
    Reply(String, Arc<CachedResponse>),
    Token(tokens::Purpose),
}

impl StoredAnswer {
    /// `None` for the hub's own state. The error is the name of a document that does not decode.
    pub fn read(stored: &Stored) -> Option<Result<Self, String>> {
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
        Some(read.map(|(reader, on, content)| Self { name: name.clone(), reader, on, content }).ok_or(name))
    }
}
