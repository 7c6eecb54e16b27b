//! Kept replies: the API server's last answer to each read that is not a collection.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    api::{Encoding, Format, Object, gzip},
    identity::{Identity, digest},
    store::{Store, Table, Urgency, base64_bytes},
    upstream::Reply,
};

pub(super) const TABLE: &str = "reply";
/// Past this the oldest replies go, the node's last.
const BYTE_LIMIT: usize = 32 << 20;
/// Counted for each reply beside its body, which bounds their number.
const OVERHEAD: usize = 2048;

#[derive(Clone, Serialize, Deserialize)]
pub struct Kept {
    /// The request's Accept header.
    pub accept: String,
    /// False for a 404.
    pub found: bool,
    pub content_type: String,
    pub gzip: bool,
    #[serde(with = "base64_bytes")]
    pub body: Bytes,
    /// The resourceVersion of what it holds, or 0. For a 404, the newest that the hub knew of then.
    pub version: u64,
    pub on: i64,
}

impl Kept {
    pub const BODY_LIMIT: usize = 8 << 20;

    /// One object as a get would return it.
    pub fn of_object(encoding: Encoding, body: Bytes, version: u64) -> Self {
        let media_type = encoding.media_type();
        Self {
            accept: media_type.into(),
            found: true,
            content_type: media_type.into(),
            gzip: false,
            body,
            version,
            on: Timestamp::now().as_second(),
        }
    }

    /// The object that it holds, if it holds one.
    pub fn object(&self) -> Option<(Format, Object)> {
        let encoding = Encoding::from_media_type(&self.content_type).filter(|_| self.found)?;
        let (kind, object) = Object::from_standalone(encoding, &self.plain_body()?).ok()?;
        (!object.name().is_empty()).then(|| (Format::new(encoding, kind), object))
    }

    /// The key and version of each row's object, if this is a whole Table whose rows name them.
    pub fn table_rows(&self) -> Option<BTreeMap<String, u64>> {
        let table: Value = serde_json::from_slice(&self.plain_body()?).ok()?;
        let row =
            |row: &Value| Object::from_json(&row["object"]).ok().map(|object| (object.key().into(), object.version()));
        (table["kind"] == "Table" && table["metadata"]["continue"].is_null())
            .then(|| table["rows"].as_array().into_iter().flatten().map(row).collect())?
    }

    pub fn plain_body(&self) -> Option<Bytes> {
        if self.gzip { gzip::inflate(&self.body, Reply::LIMIT).ok()? } else { Some(self.body.clone()) }
    }
}

/// A kept reply, and what it answers.
pub struct Indexed {
    pub reader: Identity,
    pub uri: String,
    pub kept: Arc<Kept>,
}

impl Indexed {
    pub(super) fn new(key: &str, kept: Arc<Kept>) -> Option<Self> {
        let mut words = key.split(' ');
        Some(Self { reader: Identity::from_key(words.next()?), uri: words.next()?.into(), kept })
    }
}

pub struct Replies(Table<Kept>);

impl Replies {
    pub(super) fn load(store: &Store) -> Self {
        Self(Table::load(store, TABLE))
    }

    /// Every form in which the answer to `uri` is kept, newest first.
    pub fn find(&self, reader: &Identity, uri: &str) -> Vec<Arc<Kept>> {
        let mut forms = Vec::from_iter(self.0.scan(&prefix(reader, uri)).into_iter().map(|(_, kept)| kept));
        forms.sort_by_key(|kept| std::cmp::Reverse((kept.version, kept.on)));
        forms
    }

    /// Keeps a reply, and drops the other forms that it shows to be out of date. A first reply is
    /// durable within a second; a later one as `refresh` says.
    pub fn keep(&self, reader: &Identity, uri: &str, kept: Kept, refresh: Urgency) {
        let prefix = prefix(reader, uri);
        let key = prefix.clone() + &digest(kept.accept.as_bytes());
        let forms = self.0.scan(&prefix);
        let older = |old: &Kept| old.found != kept.found || (kept.found && (1..kept.version).contains(&old.version));
        // A slow read can finish after a later one.
        if forms.iter().any(|(_, old)| old.found && kept.found && (1..old.version).contains(&kept.version)) {
            return;
        }
        // The replies to a get and to a write take turns, as kubelet's Node does every few minutes.
        let is_twin = |old: &Kept| {
            old.content_type == kept.content_type && [&old.accept, &kept.accept].contains(&&kept.content_type)
        };
        let urgency = match forms.iter().find(|(of, old)| (*of == key || is_twin(old)) && old.found == kept.found) {
            _ if kept.body.len() > Kept::BODY_LIMIT => return self.forget(reader, uri),
            Some((_, old)) if old.body == kept.body => Urgency::Hour,
            Some(_) => refresh,
            None => Urgency::Second,
        };
        forms.iter().filter(|(of, old)| *of != key && older(old)).for_each(|(of, _)| self.0.remove_within(of, urgency));
        self.0.put(&key, kept, urgency);
        self.0.trim(BYTE_LIMIT, |kept| OVERHEAD + kept.body.len(), |key, kept| (key.starts_with("node "), kept.on));
    }

    pub fn forget(&self, reader: &Identity, uri: &str) {
        self.0.scan(&prefix(reader, uri)).iter().for_each(|(key, _)| self.0.remove(key));
    }

    pub(super) fn remove(&self, key: &str) -> Option<()> {
        self.0.get(key).map(|_| self.0.remove(key))
    }

    pub(super) fn index(&self) -> Vec<Indexed> {
        self.0.scan("").into_iter().filter_map(|(key, kept)| Indexed::new(&key, kept)).collect()
    }

    pub(super) fn retain(&self, keep: impl Fn(&Indexed) -> bool) {
        for (key, kept) in self.0.scan("") {
            if !Indexed::new(&key, kept).is_some_and(|reply| keep(&reply)) {
                self.0.remove(&key);
            }
        }
    }

    /// Drops a kept 404, now that the answer exists.
    pub fn forget_missing(&self, reader: &Identity, uri: &str) {
        self.0
            .scan(&prefix(reader, uri))
            .iter()
            .filter(|(_, kept)| !kept.found)
            .for_each(|(key, _)| self.0.remove(key));
    }

    /// After an etcd restore, versions from before it must not outrank new ones.
    pub(super) fn forget_versions(&self) {
        self.0.retain(|_, kept| kept.version == 0);
    }
}

fn prefix(reader: &Identity, uri: &str) -> String {
    format!("{reader} {uri} ")
}
