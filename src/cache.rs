//! Collections, the feeds that keep them current, and the other things that the hub remembers.

mod announce;
mod apis;
mod autonomy;
mod client_lists;
mod corrections;
mod durability;
mod entry;
mod feed;
mod gap;
mod garbage;
mod history;
mod layout;
mod needs;
mod overlay;
mod persist;
mod quota;
mod refresh;
mod replies;
mod route;
mod rules;
pub mod serve;
mod settings;
mod snapshot;
mod spool;
mod tokens;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};
use tracing::{info, warn};

use crate::{
    api::{Encoding, Resource, Scope, Shape, list::List, watch::Change},
    collection::{Batch, Rewriter},
    identity::Identity,
    store::{Store, Table, Urgency},
    sys::{clock, retries::Retry, tasks::Tasks},
    upstream::{Credential, Link, LinkState, Reachability},
};
pub use corrections::AddressesByPod;
pub use entry::{Entry, FeedGuard, Key, Settled};
pub use feed::NEEDED_REFUSAL_GRACE;
pub use gap::{Gap, Missed};
pub use layout::{Layout, Superseded};
pub use quota::{Budget, NoRoom};
pub use replies::{CachedResponse, ReadUnderWay, ResponseCache};
use route::Route;
pub use route::{CoordinatorSource, Source};
pub use rules::Rule;
pub use snapshot::{Content, StoredAnswer};
pub use spool::Spool;
pub use tokens::Tokens;

/// How long the cloud waits for a heartbeat, by default.
pub const NODE_GRACE: Duration = Duration::from_secs(40);

/// The settings that a reload may change. `yurt-hub-cfg` adds to both.
#[derive(Clone)]
pub struct Sharing {
    pub pool_scoped: Vec<Resource>,
    pub never_cache: Vec<Rule>,
}

pub struct CacheConfig {
    pub sharing: Sharing,
    /// In cloud mode nothing else is held for clients.
    pub only_shared: bool,
    /// Of the ConfigMap with live settings.
    pub namespace: String,
    /// What has not been read for this long may be collected.
    pub unused_for: Duration,
    pub gc_period: Duration,
    /// How often kept replies that pods need are compared with the cloud.
    pub refresh_period: Duration,
    /// A feed's watch lasts three to five quarters of this.
    pub watch_timeout: Duration,
    /// Of all that is cached, and of what is cached for one caller other than the node.
    pub max_bytes: usize,
    pub caller_bytes: usize,
}

pub struct Cache {
    node: String,
    config: CacheConfig,
    cloud: Arc<Link>,
    store: Store,
    tasks: Tasks,
    entries: Mutex<BTreeMap<String, Arc<Entry>>>,
    coordinator: watch::Sender<CoordinatorSource>,
    history: history::ClusterCheck,
    sharing: Mutex<Sharing>,
    rules: Mutex<Vec<Rule>>,
    /// The live rules as they were last read. Empty until they have been.
    last_rules: Table<String>,
    rules_awaited: tokio_util::sync::CancellationToken,
    source_since: Mutex<Instant>,
    pool_scoped: watch::Sender<Arc<[Resource]>>,
    /// When kubelet last renewed its Lease here, if it ever has.
    kubelet_heard: Mutex<Option<Instant>>,
    live_settings: watch::Sender<BTreeMap<String, String>>,
    api_recheck_wanted: Notify,
    /// To be checked even if nothing is held of them any more: discovery may still name them.
    apis_to_recheck: Mutex<BTreeSet<Resource>>,
    rewriters: Mutex<BTreeMap<Resource, Rewriter>>,
    corrections: corrections::Corrections,
    pages: Mutex<client_lists::Pages>,
    overlay: Table<overlay::Reported>,
    /// By pod UID: what the overlay is to hold at the next start.
    interrupted: Table<overlay::Reported>,
    pub budget: Arc<Budget>,
    pub replies: ResponseCache,
    pub tokens: Tokens,
    pub spool: Spool,
}

impl Cache {
    pub fn load(node: &str, config: CacheConfig, cloud: &Arc<Link>, store: &Store, tasks: &Tasks) -> Arc<Self> {
        let budget = Arc::new(Budget::new(config.max_bytes, config.caller_bytes));
        let cache = Self {
            node: node.into(),
            sharing: config.sharing.clone().into(),
            source_since: Instant::now().into(),
            config,
            cloud: Arc::clone(cloud),
            store: store.clone(),
            tasks: tasks.clone(),
            entries: Mutex::new(persist::load(store, &budget).map(|entry| (entry.id.clone(), entry)).collect()),
            coordinator: watch::Sender::default(),
            history: history::ClusterCheck::load(store),
            rules: Mutex::default(),
            last_rules: Table::load(store, "settings"),
            rules_awaited: Default::default(),
            pool_scoped: watch::Sender::default(),
            kubelet_heard: Mutex::default(),
            live_settings: watch::Sender::default(),
            api_recheck_wanted: Notify::new(),
            apis_to_recheck: Mutex::default(),
            rewriters: Mutex::default(),
            corrections: corrections::Corrections::load(store),
            pages: Mutex::default(),
            overlay: Table::load(store, "overlay"),
            interrupted: Table::load(store, "interrupted"),
            replies: ResponseCache::load(store, &budget),
            tokens: Tokens::load(store),
            spool: Spool::load(store),
            budget,
        };
        cache.withhold_until_rules_are_known();
        cache.apply_settings();
        if !cache.replies.find(&Identity::node(), &Resource::leases().path_of("kube-node-lease", node)).is_empty() {
            cache.hear_kubelet();
        }
        cache.show_stored_overlay();
        cache.apply_corrections();
        Arc::new(cache)
    }

    /// Resumes the feeds that the node had when the hub stopped. They catch up together, where
    /// kubelet would wait for one after another.
    pub fn start(self: &Arc<Self>) {
        for entry in self.all().iter().filter(|entry| entry.key.owner.is_node() && entry.is_followed()) {
            let _ = self.keep_fed(entry.key.clone(), &Credential::Node, None);
        }
        self.follow_needs();
        self.tasks.spawn(Arc::clone(self).follow_link());
        self.tasks.spawn(Arc::clone(self).refresh_replies());
        self.tasks.spawn(Arc::clone(self).follow_heartbeat());
        self.tasks.spawn(Arc::clone(self).follow_settings());
        self.tasks.spawn(Arc::clone(self).follow_apis(self.config.gc_period));
        self.tasks.spawn(Arc::clone(self).review_corrections());
        self.tasks.spawn(Arc::clone(self).collect_garbage());
        self.tasks.spawn(Arc::clone(self).tidy());
        self.tasks.spawn(Arc::clone(self).deliver_events());
        if !self.config.only_shared {
            self.tasks.spawn(Arc::clone(self).report_store());
        }
    }

    /// Stores that the live collections were current until now.
    pub fn stop(&self) {
        self.all()
            .iter()
            .filter(|entry| entry.source() != Source::Cache)
            .for_each(|entry| self.save(entry, Urgency::Hour));
    }

    async fn follow_link(self: Arc<Self>) {
        let (mut cloud, mut coordinator) = (self.cloud.watch(), self.coordinator.subscribe());
        let mut logged = None;
        loop {
            let LinkState { reachability, via, .. } = *cloud.borrow_and_update();
            match reachability {
                Reachability::Up => {
                    self.drop_overlay();
                    let cache = Arc::clone(&self);
                    self.tasks.spawn(async move { _ = cache.check_history().await });
                }
                Reachability::Down => self.store.hurry(),
                Reachability::Unknown => {}
            }
            loop {
                let source = self.pool_scoped_source();
                if reachability != Reachability::Unknown && logged.replace((via, source)) != Some((via, source)) {
                    let others = if reachability == Reachability::Up { Source::Cloud.by(via) } else { Source::Cache };
                    *self.source_since.lock() = Instant::now();
                    info!(pool_scoped = source.name(), others = others.name(), "source changed");
                }
                tokio::select! {
                    _ = cloud.changed() => break,
                    _ = coordinator.changed() => {}
                }
            }
        }
    }

    /// Tells the feeds what the pool's coordinator can give them.
    pub fn set_coordinator_source(&self, coordinator: CoordinatorSource) {
        self.coordinator.send_if_modified(|held| std::mem::replace(held, coordinator.clone()) != coordinator);
    }

    pub fn cloud(&self) -> &Link {
        &self.cloud
    }

    pub fn pool_scoped(&self) -> Arc<[Resource]> {
        self.pool_scoped.borrow().clone()
    }

    pub fn watch_pool_scoped(&self) -> watch::Receiver<Arc<[Resource]>> {
        self.pool_scoped.subscribe()
    }

    pub fn hear_kubelet(&self) {
        *self.kubelet_heard.lock() = Some(Instant::now());
    }

    pub fn kubelet_silence(&self) -> Option<Duration> {
        self.kubelet_heard.lock().map(|at| at.elapsed())
    }

    pub fn is_kubelet_silent(&self) -> bool {
        self.kubelet_silence() > Some(NODE_GRACE)
    }

    /// How long the present sources have been in use.
    pub fn source_age(&self) -> Duration {
        self.source_since.lock().elapsed()
    }

    /// Seconds since a source confirmed the stalest collection that is in use and not current.
    pub fn age(&self) -> u64 {
        let is_stale = |entry: &Arc<Entry>| {
            entry.is_fed() && entry.source() == Source::Cache && entry.collection.version().is_some()
        };
        let oldest = self.all().into_iter().filter(is_stale).map(|entry| entry.confirmed_on()).min();
        oldest.map_or(0, |on| clock::seconds().saturating_sub(on).max(1).cast_unsigned())
    }

    /// The client that metrics name for the feeds of pool-scoped resources, as YurtHub's do.
    pub fn sharer(&self) -> String {
        format!("multiplexer-proxy-{}", self.node)
    }

    /// A peer that carries only heartbeats also carries the Node, which kubelet must see to correct.
    fn link_for(&self, key: &Key) -> Arc<Link> {
        if key.scope.resource == Resource::nodes() && *key == self.own_node() {
            self.cloud.heartbeat()
        } else {
            Arc::clone(&self.cloud)
        }
    }

    /// The coordinator if any pool-scoped resource is read from it.
    pub fn pool_scoped_source(&self) -> Source {
        let sources = Vec::from_iter(self.pool_scoped().iter().map(|resource| self.source_for(&Key::shared(resource))));
        sources.into_iter().max().unwrap_or(Source::Cache).by(self.cloud.state().via)
    }

    /// Where a collection's feed turns now.
    pub fn source_for(&self, key: &Key) -> Source {
        let (coordinator, held) =
            (self.coordinator.borrow().clone(), self.entry(key).and_then(|entry| entry.collection.version()));
        Route::choose(
            self.link_for(key).state().reachability,
            self.is_shared(key).then_some(&coordinator),
            &key.scope.resource,
            held,
        )
        .source()
    }

    fn is_shared(&self, key: &Key) -> bool {
        self.pool_scoped.borrow().contains(&key.scope.resource) && *key == Key::shared(&key.scope.resource)
    }

    /// The collections that kubelet and the pool share. They are JSON, which the overlay needs.
    pub fn own_pods(&self) -> Key {
        Key::of_node(Scope::all(Resource::pods()).with_field("spec.nodeName", &self.node), Shape::Whole, Encoding::Json)
    }

    pub fn own_node(&self) -> Key {
        Key::of_node(Scope::named(Resource::nodes(), "", &self.node), Shape::Whole, Encoding::Json)
    }

    pub fn entry(&self, key: &Key) -> Option<Arc<Entry>> {
        self.entries.lock().get(&key.to_string()).cloned()
    }

    fn all(&self) -> Vec<Arc<Entry>> {
        self.entries.lock().values().cloned().collect()
    }

    /// How many collections are held, and their items' bytes.
    pub fn size(&self) -> (usize, usize) {
        let sizes = self.all().into_iter().filter_map(|entry| entry.collection.size());
        sizes.fold((0, 0), |(count, bytes), size| (count + 1, bytes + size))
    }

    /// The highest resourceVersion in any collection of a resource.
    pub fn newest_version(&self, resource: &Resource) -> u64 {
        let entries = self.entries.lock();
        entries
            .values()
            .filter(|entry| entry.key.scope.resource == *resource)
            .filter_map(|entry| entry.collection.version())
            .max()
            .unwrap_or(0)
    }

    /// The highest version of one object in a reader's collections, or 0.
    pub fn version_of_object(&self, reader: &Identity, resource: &Resource, key: &str) -> u64 {
        let entries = self.readable(reader, true, resource);
        entries.iter().filter_map(|entry| Some(entry.collection.get(key)?.version())).max().unwrap_or(0)
    }

    pub fn newest_version_of_any(&self) -> u64 {
        self.all().iter().filter_map(|entry| entry.collection.version()).max().unwrap_or(0)
    }

    /// Keeps a collection fed for as long as the guard lives, and a while after. An unknown one is
    /// first listed at `wanted`, so that a watch from that version misses nothing.
    pub fn keep_fed(
        self: &Arc<Self>,
        key: Key,
        credential: &Credential,
        wanted: Option<u64>,
    ) -> Result<FeedGuard, NoRoom> {
        let mut entries = self.entries.lock();
        let entry = self.find_or_make(&mut entries, key)?;
        let credential = if entry.key.owner.is_node() { &Credential::Node } else { credential };
        let (feed_guard, idle) = entry.keep_fed(credential, wanted, self.cloud.answer_deadline());
        drop(entries);
        if idle {
            self.save_if_known(&entry, Urgency::Minute);
            self.tasks.spawn(feed::run(Arc::clone(self), entry));
        }
        Ok(feed_guard)
    }

    /// A guard for the hub's own use, waiting for room if there is none.
    pub async fn pin(self: &Arc<Self>, key: Key) -> FeedGuard {
        let retry = Retry::default();
        loop {
            match self.keep_fed(key.clone(), &Credential::Node, None) {
                Ok(feed_guard) => return feed_guard,
                Err(NoRoom) => retry.failed(format_args!("follow {}", key.scope), "--cache-max-bytes leaves no room"),
            }
            tokio::time::sleep(entry::LINGER).await;
        }
    }

    fn find_or_make(&self, entries: &mut BTreeMap<String, Arc<Entry>>, key: Key) -> Result<Arc<Entry>, NoRoom> {
        if let Some(entry) = entries.get(&key.to_string()) {
            return Ok(Arc::clone(entry));
        }
        self.make_room(entries, &key)?;
        let account = self.budget.account(&key.owner);
        let entry = Arc::new(Entry::new(key, &account));
        entry
            .collection
            .set_rewriter(self.rewriter(&entry.key.scope.resource).filter(|_| entry.key.shape == Shape::Whole));
        entries.insert(entry.id.clone(), Arc::clone(&entry));
        Ok(entry)
    }

    /// Stops a feed that nobody has used for a while, and says whether it did.
    fn release_if_unused(&self, entry: &Arc<Entry>) -> bool {
        let mut entries = self.entries.lock();
        let released = entry.release_if_unused(self.linger());
        if released && (entry.collection.version().is_none() || self.excludes_collection(&entry.key)) {
            entries.remove(&entry.id);
        }
        if released {
            self.save_if_known(entry, Urgency::Hour);
        }
        released
    }

    /// The held collections of a resource that are `reader`'s, newest first. With `shared`, the
    /// pool-scoped one too: the caller has checked that the reader may see it.
    pub fn readable(&self, reader: &Identity, shared: bool, resource: &Resource) -> Vec<Arc<Entry>> {
        let is_readable = |entry: &&Arc<Entry>| {
            entry.key.scope.resource == *resource
                && (entry.key.owner == *reader || (shared && self.is_shared(&entry.key)))
                && entry.collection.version().is_some()
                && !self.excludes_collection(&entry.key)
        };
        let mut found = Vec::from_iter(self.entries.lock().values().filter(is_readable).cloned());
        found.sort_by_cached_key(|entry| std::cmp::Reverse(entry.collection.version()));
        found
    }

    /// Saving an unknown collection deletes it, and the disk may hold one that could not be read at start.
    fn save_if_known(&self, entry: &Arc<Entry>, urgency: Urgency) {
        if entry.collection.version().is_some() {
            self.save(entry, urgency);
        }
    }

    fn save(&self, entry: &Arc<Entry>, urgency: Urgency) {
        let fits = self.fits_on_disk(entry);
        let was_memory_only = std::mem::replace(&mut entry.control.lock().is_memory_only, !fits);
        if !fits && was_memory_only {
            return;
        }
        if !fits {
            warn!(collection = entry.id, "no room on the disk for this caller's collection; holding it in memory only");
        }
        if !fits || self.excludes_collection(&entry.key) {
            // The pool may still need it in memory.
            return self.store.remove(&persist::name(&entry.id), urgency);
        }
        self.store.save(&persist::name(&entry.id), urgency, Arc::clone(entry) as _);
    }

    /// Drops a collection that has no feed.
    fn remove(&self, entry: &Entry) {
        self.entries.lock().remove(&entry.id);
        self.store.remove(&persist::name(&entry.id), Urgency::Second);
    }

    /// How long a feed outlives its last user.
    fn linger(&self) -> Duration {
        entry::LINGER.min(self.config.unused_for)
    }

    /// What readers of a resource see in place of some of its objects.
    pub fn rewriter(&self, resource: &Resource) -> Option<Rewriter> {
        self.rewriters.lock().get(resource).cloned()
    }

    fn set_rewriter(&self, resource: &Resource, rewriter: Option<Rewriter>) {
        match rewriter.clone() {
            Some(rewriter) => self.rewriters.lock().insert(resource.clone(), rewriter),
            None => self.rewriters.lock().remove(resource),
        };
        for entry in
            self.all().iter().filter(|entry| entry.key.scope.resource == *resource && entry.key.shape == Shape::Whole)
        {
            entry.collection.set_rewriter(rewriter.clone());
        }
    }

    fn clear_rewriters(&self) {
        let resources = Vec::from_iter(self.rewriters.lock().keys().cloned());
        resources.iter().for_each(|resource| self.set_rewriter(resource, None));
    }

    /// Swaps a complete list in, unless it is older than what is held.
    fn replace(&self, entry: &Arc<Entry>, list: List) {
        if let Some(batch) = entry.collection.replace(list) {
            self.changed(entry, &batch);
        }
    }

    /// Makes a collection unknown. Its watchers expire, and its feed lists again.
    fn forget(&self, entry: &Arc<Entry>) {
        if entry.collection.version().is_some() {
            self.drop_contents(entry);
            entry.restart_feed(self.cloud.answer_deadline());
        }
    }

    fn drop_contents(&self, entry: &Arc<Entry>) {
        self.changed(entry, &entry.collection.reset(None));
    }

    fn changed(&self, entry: &Arc<Entry>, batch: &Batch) {
        entry.confirm();
        entry.recount();
        if entry.key.scope.resource == Resource::pods() && entry.key == self.own_pods() {
            self.note_interrupted(batch);
            let deleted = batch.events.iter().filter(|event| event.change == Change::Deleted);
            for pod in deleted.map(|event| &event.object) {
                self.tokens.retain(|uid, _| uid != pod.uid());
                self.interrupted.remove(pod.uid());
                self.replies.forget(&Identity::node(), &Resource::pods().path_of(pod.namespace(), pod.name()));
            }
        }
        self.review_corrections_after(entry, batch);
        self.save(entry, durability::of(batch, &entry.key, &self.node));
        self.keep_within_budget(entry);
    }
}
