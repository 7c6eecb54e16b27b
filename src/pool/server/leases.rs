//! The coordinator's Leases, with compare-and-swap on their resourceVersions.

use std::time::Duration;

use http::StatusCode;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{
    api::{
        Encoding, Format, Kind, Object, Resource, Status, Target, Verb, is_subdomain, list::List, transcode,
        watch::Change,
    },
    cache::Collection,
    pool::{SYNC_LEASE, SYNC_RESOURCES},
};

const BYTE_LIMIT: usize = 4 << 20;

pub struct Leases {
    collection: Collection,
    /// When the sync Lease was last written. Its lock also orders all writes.
    sync_written: Mutex<Option<Instant>>,
}

impl Leases {
    pub fn new() -> Self {
        // Versions start at the time, so that one from before a restart never matches by chance.
        let version = Timestamp::now().as_microsecond().max(1).cast_unsigned();
        let collection = Collection::default();
        collection.reset(Some(List::new(
            Format::new(Encoding::Json, Kind::new("coordination.k8s.io/v1", "Lease")),
            version,
            Vec::new(),
        )));
        Self { collection, sync_written: Mutex::default() }
    }

    pub fn collection(&self) -> &Collection {
        &self.collection
    }

    fn get(&self, key: &str) -> Option<Value> {
        let mut lease = self.collection.get(key)?.to_json().ok()?;
        (lease["kind"], lease["apiVersion"]) = (json!("Lease"), json!("coordination.k8s.io/v1"));
        Some(lease)
    }

    pub fn holder(&self, key: &str) -> Option<String> {
        Some(self.get(key)?["spec"]["holderIdentity"].as_str()?.into())
    }

    /// The sync Lease's age, and the resources that it vouches for.
    pub fn sync(&self) -> Option<(Duration, Vec<String>)> {
        let lease = self.get(&Object::key_of(SYNC_LEASE.namespace, SYNC_LEASE.name))?;
        let resources = lease["metadata"]["annotations"][SYNC_RESOURCES].as_str().unwrap_or_default();
        Some((self.sync_written.lock().as_ref()?.elapsed(), resources.split(',').map(Into::into).collect()))
    }

    /// Creates or updates a Lease, and returns it as it then stands.
    pub fn put(&self, target: &Target, mut lease: Value) -> Result<(StatusCode, Value), Status> {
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
        let mut sync_written = self.sync_written.lock();
        let held = self.get(&Object::key_of(&target.namespace, given.name()));
        let (metadata, leases) = (&mut lease["metadata"], Resource::leases());
        match &held {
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
        self.commit(Change::Modified, &mut lease)?;
        if (&*target.namespace, given.name()) == (SYNC_LEASE.namespace, SYNC_LEASE.name) {
            *sync_written = Some(Instant::now());
        }
        Ok((if held.is_some() { StatusCode::OK } else { StatusCode::CREATED }, lease))
    }

    pub fn delete(&self, target: &Target) -> Result<Value, Status> {
        let _ordered = self.sync_written.lock();
        let mut lease = self.get(&target.key()).ok_or_else(|| Status::not_found(&target.resource, &target.name))?;
        self.commit(Change::Deleted, &mut lease)?;
        Ok(lease)
    }

    fn commit(&self, change: Change, lease: &mut Value) -> Result<(), Status> {
        lease["metadata"]["resourceVersion"] = json!((self.collection.version().unwrap_or(0) + 1).to_string());
        let (_, object) = Object::from_standalone(Encoding::Json, &transcode::encode(Encoding::Json, lease)?)?;
        self.collection.append(vec![(change, object)], 0);
        Ok(())
    }
}

fn random_uid() -> String {
    let hex = format!("{:032x}", fastrand::u128(..));
    format!("{}-{}-4{}-8{}-{}", &hex[..8], &hex[8..12], &hex[13..16], &hex[17..20], &hex[20..])
}
