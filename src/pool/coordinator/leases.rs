//! The coordinator's Leases. Their ages are by this server's monotonic clock, never by their own times.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    authority::TERM_KEY,
    backend::{Change, Guard},
};
use crate::{
    api::{Encoding, Format, Kind, Object, Resource, Status, Target, Verb, is_subdomain, list::List, transcode, watch},
    collection::Collection,
    pool::protocol::{self, Advertisement, PEER_NAMESPACE, SYNC_LEASE, SYNC_RESOURCES},
};

const BYTE_LIMIT: usize = 4 << 20;

struct Written {
    at: Instant,
    /// It was written at some time before `at`.
    restored: bool,
    holder: String,
    duration: Duration,
    peer: Option<Advertisement>,
}

/// The Leases, and when each was last written.
pub struct Leases {
    /// The key of the Lease whose holder may write pool-scoped data.
    election: String,
    collection: Collection,
    written: Mutex<BTreeMap<String, Written>>,
}

impl Leases {
    pub fn new(election: String) -> Self {
        let leases = Self { election, collection: Collection::default(), written: Mutex::default() };
        leases.clear();
        leases
    }

    /// Forgets every Lease.
    pub fn clear(&self) {
        let format = Format::new(Encoding::Json, Kind::new("coordination.k8s.io/v1", "Lease"));
        self.collection.reset(Some(List::new(format, 1, Vec::new())));
        self.written.lock().clear();
    }

    /// What lists and watches of Leases are served from.
    pub fn collection(&self) -> &Collection {
        &self.collection
    }

    /// Whether this is the key of the election's Lease.
    pub fn is_election(&self, key: &str) -> bool {
        key == self.election
    }

    /// The node whose peer Lease has this key.
    pub fn peer_named_by(key: &str) -> Option<&str> {
        key.strip_prefix(PEER_NAMESPACE)?.strip_prefix('/')
    }

    /// A Lease as a standalone object.
    pub fn get(&self, key: &str) -> Option<Value> {
        let mut lease = self.collection.get(key)?.to_json().ok()?;
        (lease["kind"], lease["apiVersion"]) = (json!("Lease"), json!("coordination.k8s.io/v1"));
        Some(lease)
    }

    /// 0 if it does not exist.
    pub fn version_of(&self, key: &str) -> u64 {
        self.collection.get(key).map_or(0, |lease| lease.version())
    }

    /// Whether the node holds the election's Lease and may still write. A Lease that was restored does not count.
    pub fn is_led_by(&self, node: &str) -> bool {
        let written = self.written.lock();
        written
            .get(&self.election)
            .filter(|lease| !lease.restored)
            .is_some_and(|lease| protocol::may_write(node, &lease.holder, lease.duration, lease.at.elapsed()))
    }

    /// The sync Lease's age, if that is known, and the resources that it vouches for.
    pub fn sync(&self) -> (Option<Duration>, Vec<String>) {
        let key = sync_key();
        let lease = self.get(&key).unwrap_or_default();
        let resources = lease["metadata"]["annotations"][SYNC_RESOURCES].as_str().unwrap_or_default();
        let age = self.written.lock().get(&key).filter(|lease| !lease.restored).map(|lease| lease.at.elapsed());
        (age, resources.split_terminator(',').map(Into::into).collect())
    }

    /// Changes at each renewal of the sync Lease.
    pub fn sync_version(&self) -> u64 {
        self.version_of(&sync_key())
    }

    /// The election's Lease, or an empty object.
    pub fn election(&self) -> Value {
        self.get(&self.election).unwrap_or_else(|| json!({}))
    }

    /// For how long this server has had the Lease as it is.
    pub fn age_of(&self, key: &str) -> Option<Duration> {
        self.written.lock().get(key).map(|lease| lease.at.elapsed())
    }

    /// The keys of the election's Lease and the sync Lease, if they exist.
    pub fn leaders_keys(&self) -> Vec<String> {
        [self.election.clone(), sync_key()].into_iter().filter(|key| self.version_of(key) > 0).collect()
    }

    /// The keys of the Leases that are not the pool's own.
    pub fn site_keys(&self) -> Vec<String> {
        let pools = [&*self.election, &sync_key(), TERM_KEY];
        let is_of_the_site = |key: &&String| Self::peer_named_by(key).is_none() && !pools.contains(&key.as_str());
        self.written.lock().keys().filter(is_of_the_site).cloned().collect()
    }

    /// By node.
    pub fn peers(&self) -> BTreeMap<String, Advertisement> {
        let written = self.written.lock();
        written
            .iter()
            .filter_map(|(key, lease)| Some((Self::peer_named_by(key)?.into(), lease.peer.clone()?)))
            .collect()
    }

    /// The keys of the peer Leases that have run out, or whose node `has_left`.
    pub fn lapsed_peers(&self, has_left: impl Fn(&str) -> bool) -> Vec<String> {
        let is_lapsed = |(key, lease): &(&String, &Written)| {
            Self::peer_named_by(key).is_some_and(|node| lease.at.elapsed() > lease.duration || has_left(node))
        };
        self.written.lock().iter().filter(is_lapsed).map(|(key, _)| key.clone()).collect()
    }

    /// The change that deletes a Lease, and the guard that it has not been written meanwhile.
    pub fn removal(&self, key: &str) -> (Guard, Change) {
        (
            Guard::LeaseAt { key: key.into(), version: self.version_of(key) },
            Change::Lease { key: key.into(), lease: None },
        )
    }

    /// Checks a create or an update. Returns the Lease to store, and the version that it replaces.
    pub fn prepare(&self, target: &Target, mut lease: Value) -> Result<(Value, u64), Status> {
        (lease["kind"], lease["apiVersion"]) = (json!("Lease"), json!("coordination.k8s.io/v1"));
        // By way of the field table, which drops unknown fields and refuses wrong types.
        let mut lease = transcode::decode(Encoding::Protobuf, &transcode::encode(Encoding::Protobuf, &lease)?)?;
        let given = Object::from_json(&lease)?;
        if !is_subdomain(given.name()) || !is_subdomain(&target.namespace) {
            return Err(Status::invalid("the Lease's name and namespace must be RFC 1123 subdomains"));
        }
        if (target.verb == Verb::Update && given.name() != target.name)
            || !["", &target.namespace].contains(&given.namespace())
        {
            return Err(Status::bad_request("the Lease's name or namespace differs from the path's"));
        }
        let (key, metadata, leases) =
            (Object::key_of(&target.namespace, given.name()), &mut lease["metadata"], Resource::leases());
        match self.get(&key) {
            Some(_) if target.verb == Verb::Create => return Err(Status::already_exists(&leases, given.name())),
            Some(held) if held["metadata"]["resourceVersion"] != metadata["resourceVersion"] => {
                return Err(Status::conflict(&leases, given.name()));
            }
            Some(held) => {
                ["uid", "creationTimestamp"].iter().for_each(|field| metadata[field] = held["metadata"][field].clone())
            }
            None if given.version() > 0 => return Err(Status::not_found(&leases, given.name())),
            None if self.collection.size() > Some(BYTE_LIMIT) => {
                return Err(Status::forbidden("the coordinator holds too many Leases"));
            }
            None => {
                (metadata["uid"], metadata["creationTimestamp"]) =
                    (json!(random_uid()), json!(transcode::time(Timestamp::now())))
            }
        }
        metadata["namespace"] = json!(target.namespace);
        Ok((lease, self.version_of(&key)))
    }

    /// Stores a Lease at a revision, or deletes it. A `restored` one was loaded, and not just written by its holder.
    pub fn apply(&self, key: &str, lease: Option<Value>, revision: u64, restored: bool) {
        let change = if lease.is_some() { watch::Change::Modified } else { watch::Change::Deleted };
        let Some(lease) = lease.or_else(|| self.get(key)) else { return };
        let object = Object::from_standalone(Encoding::Json, lease.to_string().as_bytes());
        let Ok(object) = object.and_then(|(_, object)| object.at_version(revision)) else { return };
        self.collection.append(vec![(change, object)], 0);
        let record = protocol::Record::of(&lease);
        let written = Written {
            at: Instant::now(),
            restored,
            holder: record.holder,
            duration: record.duration,
            peer: Advertisement::of(&lease),
        };
        match change {
            watch::Change::Deleted => self.written.lock().remove(key),
            _ => self.written.lock().insert(key.into(), written),
        };
    }
}

fn sync_key() -> String {
    Object::key_of(SYNC_LEASE.namespace, SYNC_LEASE.name)
}

fn random_uid() -> String {
    let hex = format!("{:032x}", fastrand::u128(..));
    format!("{}-{}-4{}-8{}-{}", &hex[..8], &hex[8..12], &hex[13..16], &hex[17..20], &hex[20..])
}
