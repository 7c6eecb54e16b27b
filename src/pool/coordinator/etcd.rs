//! The replicated back end. Each change is one etcd transaction, whose comparisons are its guards.
//! Every server, the writer included, learns of it from its watch.

mod client;
mod messages;
mod record;

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tracing::warn;

use super::{
    backend::{Backend, Change, Guard},
    state::State,
};
use crate::{
    api::{Malformed, Resource, Status},
    sys::{retries::Retry, tasks::Tasks},
    upstream::Error,
};
pub use client::EtcdConfig;
use client::{Client, Compare, Entry, Operation, after};
pub use record::Record;
#[cfg(any(test, fuzzing))]
pub use {
    client::events_in,
    record::{decode, encode},
};

/// Less than a hub waits, so that it hears the 503 and turns to another server.
const PROMPT: Duration = Duration::from_millis(1500);
const BULK: Duration = Duration::from_secs(20);
const RETRY: Duration = Duration::from_millis(250);
/// etcd takes 1.5 MiB in one request.
const CHUNK: usize = 1 << 20;
/// A mirror's log is folded into its list when it is larger than the list, and than this.
const LEAST_LOG: usize = 256 << 10;
/// Counted for each entry of a log beside its bytes.
const ENTRY_COST: usize = 1024;
/// etcd keeps every old value until it is told not to.
const HISTORY: Duration = Duration::from_secs(300);

/// Written by every transaction, so that its revision is the latest. A removal's record is its value.
const CLOCK: &str = "clock";
const INSTANCE: &str = "instance";
/// Who holds the election's Lease. The Lease's own revision changes with every renewal.
const HOLDER: &str = "holder";

/// The back end of coordinators that share an etcd.
pub struct Etcd {
    state: Arc<State>,
    client: Client,
    prefix: String,
    /// The revision that the state has reached; 0 while it is not loaded.
    applied: watch::Sender<u64>,
    instance: Mutex<Option<u64>>,
    /// The revision of the clock, as last seen.
    clock: Mutex<u64>,
    chunks: Mutex<BTreeMap<String, Bytes>>,
    logs: Mutex<BTreeMap<Resource, usize>>,
}

fn unavailable(error: Error) -> Status {
    Status::unavailable(format!("the coordinator cannot use etcd: {error}"))
}

impl Etcd {
    /// Its task loads `state` from etcd, and keeps it current.
    pub fn start(config: EtcdConfig, state: &Arc<State>, tasks: &Tasks) -> Arc<Self> {
        let etcd = Arc::new(Self {
            state: Arc::clone(state),
            prefix: format!("{}/poolhub/v1/", config.prefix.trim_end_matches('/')),
            client: Client::new(config, tasks),
            applied: watch::Sender::default(),
            instance: Mutex::default(),
            clock: Mutex::default(),
            chunks: Mutex::default(),
            logs: Mutex::default(),
        });
        tasks.spawn(Arc::clone(&etcd).keep_following());
        tasks.spawn(Arc::clone(&etcd).keep_compacted());
        etcd
    }

    fn key(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    async fn keep_following(self: Arc<Self>) {
        let retry = Retry::default();
        let mut failing_since = None::<Instant>;
        loop {
            let works = || {
                failing_since = None;
                retry.succeeded();
            };
            let Err(error) = self.follow(works).await;
            retry.failed("follow etcd", error);
            if failing_since.get_or_insert_with(Instant::now).elapsed() > PROMPT {
                // They would wait in silence. Their next watch is refused, and goes to another server.
                self.state.dismiss_watchers();
            }
            sleep(RETRY).await;
        }
    }

    async fn keep_compacted(self: Arc<Self>) {
        loop {
            let then = *self.applied.borrow();
            sleep(HISTORY).await;
            self.client.compact(then, BULK).await;
        }
    }

    async fn follow(&self, mut works: impl FnMut()) -> Result<Infallible, Error> {
        if *self.applied.borrow() > 0 {
            self.read_clock().await?;
        }
        loop {
            if *self.applied.borrow() == 0 {
                self.load().await?;
            }
            let from = *self.applied.borrow() + 1;
            let (mut watch, mut applied) = (self.client.watch(&self.prefix, from).await?, self.applied.subscribe());
            while let Some(entries) = tokio::select! {
                entries = watch.events() => entries?,
                _ = applied.wait_for(|applied| *applied == 0) => None,
            } {
                works();
                // The instance is written once, so any change of it means that etcd has been emptied.
                if *applied.borrow() == 0 || entries.iter().any(|entry| entry.key == self.key(INSTANCE)) {
                    break;
                }
                let last = entries.last().map(|entry| entry.revision);
                entries.into_iter().for_each(|entry| self.take(entry, false));
                last.into_iter().for_each(|last| _ = self.applied.send_replace(last));
            }
            self.applied.send_replace(0);
        }
    }

    async fn load(&self) -> Result<(), Error> {
        let (instance, id) = (self.key(INSTANCE), fastrand::u64(..).to_string());
        let first = [Operation::Put(instance.clone(), id.into()), Operation::Put(self.key(CLOCK), Bytes::new())];
        self.client.transact(&[Compare::Modified(instance, 0)], &first, BULK).await?;
        let (mut entries, revision) = self.client.scan(&self.prefix, BULK).await?;
        entries.sort_by_key(|entry| entry.revision);
        self.state.clear();
        self.chunks.lock().clear();
        entries.into_iter().for_each(|entry| self.take(entry, true));
        self.applied.send_replace(revision);
        Ok(())
    }

    fn take(&self, Entry { key, revision, value }: Entry, restored: bool) {
        let name = key.strip_prefix(&self.prefix).unwrap_or_default();
        if name == CLOCK {
            *self.clock.lock() = revision;
        }
        match value {
            None => drop(self.chunks.lock().remove(&key)),
            Some(value) if name == INSTANCE => *self.instance.lock() = String::from_utf8_lossy(&value).parse().ok(),
            Some(value) if name.contains("!chunk/") => drop(self.chunks.lock().insert(key, value)),
            Some(value) if name.contains("!record") || (name == CLOCK && !value.is_empty()) => {
                match self.read(&value) {
                    Ok(change) => self.state.apply(change, revision, restored),
                    Err(error) => warn!(key, %error, "ignoring a record in etcd"),
                }
            }
            Some(_) => {}
        }
    }

    fn read(&self, value: &[u8]) -> Result<Change, Malformed> {
        let (record, size) = match record::decode(value)? {
            Record::Chunked { prefix, count } => {
                let chunks = (0..count).map(|index| self.chunks.lock().remove(&format!("{prefix}{index}")));
                let whole =
                    chunks.collect::<Option<Vec<_>>>().ok_or_else(|| Malformed::new("a chunk is missing"))?.concat();
                (record::decode(&whole)?, whole.len())
            }
            whole => (whole, value.len()),
        };
        let Record::Whole(change) = record else { return Err(Malformed::new("chunks name further chunks")) };
        match &change {
            Change::Append { resource, .. } => {
                *self.logs.lock().entry(resource.clone()).or_default() += ENTRY_COST + size
            }
            Change::Replace { resource, .. } | Change::Drop { resource } => drop(self.logs.lock().remove(resource)),
            _ => {}
        }
        Ok(change)
    }

    async fn reach(&self, revision: u64, limit: Duration) -> Result<(), Error> {
        let mut applied = self.applied.subscribe();
        if timeout(limit, applied.wait_for(|applied| *applied >= revision)).await.is_err() {
            if *applied.borrow() > 0 {
                self.client.disconnect();
            }
            return Err(Error::Failed("this server is behind".into()));
        }
        Ok(())
    }

    /// The revision of etcd's latest change. Has the state loaded again if it is not of this etcd's history.
    async fn read_clock(&self) -> Result<u64, Error> {
        let (is_loaded, before) = (*self.applied.borrow() > 0, *self.clock.lock());
        let (clock, instance) = (self.key(CLOCK), self.key(INSTANCE));
        let (clock, instance) = tokio::try_join!(self.client.get(&clock, PROMPT), self.client.get(&instance, PROMPT))?;
        let instance = instance.and_then(|entry| String::from_utf8_lossy(&entry.value?).parse().ok());
        // etcd has been emptied or restored. A watch from the future would stay silent.
        if is_loaded
            && (instance != *self.instance.lock() || clock.as_ref().is_none_or(|clock| clock.revision < before))
        {
            self.applied.send_replace(0);
        }
        Ok(clock.map_or(1, |clock| clock.revision))
    }

    async fn try_catch_up(&self) -> Result<(), Error> {
        self.reach(self.read_clock().await?, PROMPT).await
    }

    fn compare(&self, guard: &Guard) -> Compare {
        match guard {
            Guard::Leads(node) => Compare::Value(self.key(HOLDER), node.clone()),
            Guard::LeaseAt { key, version } => Compare::Modified(self.key(&format!("lease/{key}!record")), *version),
            Guard::MirrorAt { resource, version } => {
                let key = self.key(&format!("mirror/{resource}!version"));
                version.map_or(Compare::Modified(key.clone(), 0), |version| Compare::Value(key, version.to_string()))
            }
        }
    }

    async fn try_commit(&self, guards: &[Guard], change: Change) -> Result<Option<u64>, Error> {
        let (mut compares, mut operations) =
            (Vec::from_iter(guards.iter().map(|guard| self.compare(guard))), Vec::new());
        let slot = self.key(&match &change {
            Change::Lease { key, .. } => format!("lease/{key}!"),
            Change::Replace { resource, .. } | Change::Append { resource, .. } | Change::Drop { resource } => {
                format!("mirror/{resource}!")
            }
            Change::Upload { node, resource, .. } => format!("node/{node}/{resource}!"),
            Change::Correct { node, .. } => format!("node/{node}/corrections!"),
            Change::Forget { node } => format!("node/{node}/"),
        });
        let version = |version: u64| Operation::Put(format!("{slot}version"), version.to_string().into());
        let mut place = Some(format!("{slot}record"));
        match &change {
            Change::Replace { list, .. } => operations.push(version(list.version)),
            Change::Append { to, .. } => {
                operations.push(version(*to));
                place = Some(format!("{slot}record/{to:020}"));
            }
            Change::Lease { lease: None, .. } | Change::Drop { .. } | Change::Forget { .. } => place = None,
            _ => {}
        }
        if let Change::Lease { key, lease } = &change
            && self.state.leases.is_election(key)
        {
            let holder = lease.as_ref().and_then(|lease| lease["spec"]["holderIdentity"].as_str()).unwrap_or_default();
            operations.push(Operation::Put(self.key(HOLDER), holder.to_owned().into()));
        }
        let appends = matches!(change, Change::Append { .. });
        let mut value = record::encode(change)?;
        let limit = if value.len() > 64 << 10 { BULK } else { PROMPT };
        let own_chunks = format!("{slot}chunk/{:016x}/", fastrand::u64(..));
        if value.len() > CHUNK {
            // Nobody reads them until the record names them. Another record of this slot deletes them.
            for (index, chunk) in value.chunks(CHUNK).enumerate() {
                let put = [
                    Operation::Put(format!("{own_chunks}{index}"), value.slice_ref(chunk)),
                    Operation::Put(self.key(CLOCK), Bytes::new()),
                ];
                if self.client.transact(&compares, &put, BULK).await?.is_none() {
                    return Ok(None);
                }
                compares.extend((index == 0).then(|| Compare::Exists(format!("{own_chunks}0"))));
            }
            value = record::pointer(&own_chunks, value.len().div_ceil(CHUNK))?;
        }
        match place {
            None => operations.extend([Operation::delete_under(slot), Operation::Put(self.key(CLOCK), value)]),
            Some(place) => {
                operations.extend([Operation::Put(place, value), Operation::Put(self.key(CLOCK), Bytes::new())]);
                if !appends {
                    let chunks = format!("{slot}chunk/");
                    operations.push(Operation::delete_under(format!("{slot}record/")));
                    operations.push(Operation::Delete(after(&own_chunks), after(&chunks)));
                    operations.push(Operation::Delete(chunks, own_chunks));
                }
            }
        }
        let Some(revision) = self.client.transact(&compares, &operations, limit).await? else { return Ok(None) };
        self.reach(revision, limit).await.map(|()| Some(revision))
    }

    async fn fold_log(&self, resource: Resource) {
        let (log, Some(collection)) = (self.logs.lock().get(&resource).copied(), self.state.data.collection(&resource))
        else {
            return;
        };
        if let Some(list) = (log > collection.size().max(Some(LEAST_LOG))).then(|| collection.source_list()).flatten() {
            let guard = Guard::MirrorAt { resource: resource.clone(), version: Some(list.version) };
            let _ = self.try_commit(&[guard], Change::Replace { resource, list, rewind: false }).await;
        }
    }
}

impl Backend for Etcd {
    fn instance(&self) -> Option<u64> {
        *self.instance.lock()
    }

    fn catch_up(&self) -> BoxFuture<'_, Result<(), Status>> {
        self.try_catch_up().map(|outcome| outcome.map_err(unavailable)).boxed()
    }

    fn commit(&self, guards: Vec<Guard>, change: Change) -> BoxFuture<'_, Result<Option<u64>, Status>> {
        async move {
            let appended = if let Change::Append { resource, .. } = &change { Some(resource.clone()) } else { None };
            let revision = self.try_commit(&guards, change).await.map_err(unavailable)?;
            if let Some(resource) = appended {
                self.fold_log(resource).await;
            }
            Ok(revision)
        }
        .boxed()
    }
}
