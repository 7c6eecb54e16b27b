//! The registry of collections, the feeds that keep them current, and cached responses.

mod apis;
mod client_lists;
mod config;
mod durability;
mod entry;
mod eviction;
pub mod feed;
mod gap;
mod garbage;
mod history;
mod layout;
mod manager;
mod needs;
mod observer;
pub mod persist;
mod policy;
mod quota;
mod refresh;
pub mod replies;
mod route;
mod rules;
pub mod serve;
#[cfg(test)]
pub mod testing;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tracing::{info, warn};

use crate::{
    api::{Encoding, Object, Resource, Scope, Shape, list::List, watch::Change},
    collection::{Batch, Rewriter},
    identity::{Caller, Identity},
    store::{Store, Urgency},
    sys::{
        clock,
        retries::Retry,
        tasks::{Tasks, send_if_changed},
    },
    upstream::{Credential, Link, LinkState, Reachability},
};
pub use apis::name_kind;
pub use client_lists::seed;
pub use config::{CacheConfig, Sharing, pool_scoped};
use entry::FeedState;
pub use entry::{Entry, FeedGuard, Key, Settled};
use eviction::Eviction;
pub use feed::NEEDED_REFUSAL_GRACE;
pub use gap::{Gap, Missed, fill_gap};
pub use layout::{Layout, Superseded};
pub use manager::DeltaDialer;
use needs::Needs;
pub use needs::is_still_needed;
pub use observer::Observer;
use observer::Observers;
pub use policy::{Policy, SETTINGS_CONFIG_MAP};
pub use quota::{Budget, NoRoom};
pub use refresh::fetch_again;
use replies::Order;
pub use replies::{CachedResponse, ReadUnderWay, ResponseCache};
use route::Route;
pub use route::{CoordinatorSource, Source};
pub use rules::Rule;

/// By the text of their keys.
type Entries = BTreeMap<String, Arc<Entry>>;

/// The registry of collections. It hands out their feeds, and stores them as they change.
pub struct Cache {
    node: String,
    pub config: CacheConfig,
    cloud: Arc<Link>,
    store: Store,
    tasks: Tasks,
    entries: Mutex<Entries>,
    coordinator: watch::Sender<CoordinatorSource>,
    pub manager: manager::ManagerSource,
    pub history: history::ClusterCheck,
    pacing: Mutex<feed::Pacing>,
    pub policy: Policy,
    observers: Observers,
    source_since: Mutex<Instant>,
    pub apis: apis::ApiRechecks,
    rewriters: Mutex<BTreeMap<Resource, Rewriter>>,
    pages: Mutex<client_lists::Pages>,
    pub budget: Arc<Budget>,
    pub replies: ResponseCache,
}

impl Cache {
    /// With what the store held. No feed runs yet.
    pub fn load(node: &str, config: CacheConfig, cloud: &Arc<Link>, store: &Store, tasks: &Tasks) -> Arc<Self> {
        let budget = Arc::new(Budget::new(config.max_bytes, config.caller_bytes));
        Arc::new(Self {
            node: node.into(),
            source_since: Instant::now().into(),
            policy: Policy::new(node, &config.namespace, config.only_shared),
            config,
            cloud: Arc::clone(cloud),
            store: store.clone(),
            tasks: tasks.clone(),
            entries: Mutex::new(persist::load(store, &budget).map(|entry| (entry.id.clone(), entry)).collect()),
            coordinator: watch::Sender::default(),
            history: history::ClusterCheck::load(cloud, store),
            manager: manager::ManagerSource::default(),
            pacing: Mutex::default(),
            observers: Observers::default(),
            apis: apis::ApiRechecks::default(),
            rewriters: Mutex::default(),
            pages: Mutex::default(),
            replies: ResponseCache::load(store, &budget),
            budget,
        })
    }

    /// The cache does not keep the observer alive.
    pub fn add_observer(&self, observer: &Arc<impl Observer + 'static>) {
        self.observers.add(Arc::downgrade(observer) as _);
    }

    /// Resumes the feeds that the node had when the hub stopped. They catch up together, where
    /// kubelet would wait for one after another.
    pub fn start(self: &Arc<Self>) {
        for entry in self.all().iter().filter(|entry| entry.key.owner.is_node() && entry.is_followed()) {
            let _ = self.keep_fed(entry.key.clone(), &Credential::Node, None);
        }
        refresh::follow_needs(self);
        self.tasks.spawn(Arc::clone(self).follow_link());
        self.tasks.spawn(refresh::refresh_replies(Arc::clone(self)));
        self.tasks.spawn(apis::follow(Arc::clone(self)));
        self.tasks.spawn(garbage::collect_garbage(Arc::clone(self)));
        self.tasks.spawn(garbage::tidy(Arc::clone(self)));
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
                    let cache = Arc::clone(&self);
                    self.tasks.spawn(async move { _ = cache.history.check(&cache).await });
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

    /// On a new hub, waits briefly for the live settings. They say whether a manager has the pool-scoped resources for less.
    pub async fn until_settings_are_read(&self) {
        let settings = self.entry(self.policy.settings()).filter(|_| !*self.manager.is_known.borrow());
        if let Some(settings) = settings
            && self.cloud.judged_up().await
        {
            let (mut state, mut is_known) = (settings.feed.subscribe(), self.manager.is_known.subscribe());
            tokio::select! {
                _ = is_known.wait_for(|is_known| *is_known) => {}
                _ = state.wait_for(|state| !matches!(state, FeedState::Syncing { .. } | FeedState::Live(_))) => {}
                () = sleep(self.cloud.answer_deadline()) => {}
            }
        }
    }

    /// Tells the feeds what the pool's coordinator can give them.
    pub fn set_coordinator_source(&self, coordinator: CoordinatorSource) {
        send_if_changed(&self.coordinator, coordinator);
    }

    /// The link over which the cache reaches the cloud.
    pub fn cloud(&self) -> &Arc<Link> {
        &self.cloud
    }

    /// This node's name.
    pub fn node(&self) -> &str {
        &self.node
    }

    /// Changes which resources are fetched once for the whole pool.
    pub fn set_pool_scoped(&self, resources: Arc<[Resource]>) {
        if self.policy.set_pool_scoped(resources) {
            // Each feed chooses its source again.
            self.coordinator.send_modify(|_| {});
        }
    }

    /// Puts rules for what is never cached in force, and drops what they exclude.
    pub fn set_rules(&self, rules: Vec<Rule>) {
        if !self.policy.set_rules(&rules) {
            return;
        }
        info!(rules = rules.len(), "the rules for what is never cached changed");
        for entry in self.all() {
            let excluded = self.policy.excludes_collection(&entry.key);
            if excluded {
                // Their next watches are forwarded.
                entry.collection.dismiss_watchers();
            }
            if excluded && !entry.is_fed() {
                self.remove(&entry);
            } else if excluded || entry.is_fed() {
                self.save_if_known(&entry, Urgency::Second);
            }
        }
        self.replies.retain(|reply| !self.policy.excludes(&reply.reader, Scope::from_uri(&reply.uri).as_ref()));
        self.observers.tell(|observer| observer.rules_changed());
    }

    /// Whether no collection and no response is held.
    pub fn is_empty(&self) -> bool {
        self.entries.lock().is_empty() && self.replies.index().is_empty()
    }

    /// Drops what a document holds, if it is held. A collection that is in use is listed again.
    pub fn discard(&self, name: &str) -> Option<()> {
        match name.split_once('/')? {
            (persist::TABLE, id) => {
                let entry = self.entries.lock().get(id).cloned()?;
                if entry.is_fed() { self.forget(&entry) } else { self.remove(&entry) }
            }
            (replies::TABLE, key) => self.replies.remove(key)?,
            _ => return None,
        }
        Some(())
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
        let sources = Vec::from_iter(
            self.policy.pool_scoped().iter().map(|resource| self.source_for(&self.policy.pooled(resource))),
        );
        sources.into_iter().max().unwrap_or(Source::Cache).by(self.cloud.state().via)
    }

    /// Where a collection's feed turns now.
    pub fn source_for(&self, key: &Key) -> Source {
        let (coordinator, held) =
            (self.coordinator.borrow().clone(), self.entry(key).and_then(|entry| entry.collection.version()));
        Route::choose(
            self.link_for(key).state().reachability,
            self.policy.is_shared(key).then_some(&coordinator),
            &coordinator.name_of(key),
            held,
        )
        .source()
    }

    /// The key of the collection of this node's Pods. It is JSON, which the overlay needs.
    pub fn own_pods(&self) -> Key {
        Key::of_node(Scope::all(Resource::pods()).with_field("spec.nodeName", &self.node), Shape::Whole, Encoding::Json)
    }

    /// Whether it names the collection of this node's Pods.
    pub fn is_own_pods(&self, key: &Key) -> bool {
        key.scope.resource.is("", "pods") && *key == self.own_pods()
    }

    /// The key of the collection that holds this Node.
    pub fn own_node(&self) -> Key {
        Key::of_node(Scope::named(Resource::nodes(), "", &self.node), Shape::Whole, Encoding::Json)
    }

    /// The entry for a key, if there is one. It starts no feed.
    pub fn entry(&self, key: &Key) -> Option<Arc<Entry>> {
        self.entries.lock().get(&key.to_string()).cloned()
    }

    /// Every entry, of every owner.
    pub fn all(&self) -> Vec<Arc<Entry>> {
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

    /// The highest version of one object in a reader's collections and the pool-scoped one, or 0.
    pub fn version_of_object(&self, reader: &Identity, resource: &Resource, key: &str) -> u64 {
        let entries = self.readable(reader, true, resource);
        entries.iter().filter_map(|entry| Some(entry.collection.get(key)?.version())).max().unwrap_or(0)
    }

    /// The highest resourceVersion of any collection, or 0.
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
        let entry = self.find_or_make(key)?;
        let credential = if entry.key.owner.is_node() { &Credential::Node } else { credential };
        let (feed_guard, idle) = entry.keep_fed(credential, wanted, self.cloud.answer_deadline());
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
            sleep(entry::LINGER).await;
        }
    }

    fn find_or_make(&self, key: Key) -> Result<Arc<Entry>, NoRoom> {
        if let Some(entry) = self.entry(&key) {
            return Ok(entry);
        }
        Eviction::begin(self).make_room(&key)?;
        let account = self.budget.account(&key.owner);
        let entry = Arc::new(Entry::new(key, &account));
        entry
            .collection
            .set_rewriter(self.rewriter(&entry.key.scope.resource).filter(|_| entry.key.shape == Shape::Whole));
        self.entries.lock().insert(entry.id.clone(), Arc::clone(&entry));
        if entry.key.is_filtered()
            && let Some(whole) = self.entry(&Key::shared(&entry.key.scope.resource))
            && let Some(list) = whole.collection.source_list().filter(|_| !whole.control.lock().is_invalidated)
        {
            self.replace(&entry, list);
        }
        Ok(entry)
    }

    /// Stops a feed that nobody has used for a while, and says whether it did.
    fn release_if_unused(&self, entry: &Arc<Entry>) -> bool {
        let mut entries = self.entries.lock();
        let released = entry.release_if_unused(self.linger());
        if released && (entry.collection.version().is_none() || self.policy.excludes_collection(&entry.key)) {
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
                && (entry.key.owner == *reader
                    || (shared && !entry.key.is_filtered() && self.policy.is_shared(&entry.key)))
                && entry.collection.version().is_some()
                && !self.policy.excludes_collection(&entry.key)
        };
        let mut found = Vec::from_iter(self.entries.lock().values().filter(is_readable).cloned());
        found.sort_by_cached_key(|entry| std::cmp::Reverse(entry.collection.version()));
        found
    }

    /// Adds the filtered slices, if they are held, to collections of slices that are newest first.
    pub fn add_filtered(&self, entries: &mut Vec<Arc<Entry>>) {
        entries.extend(self.readable(&Identity::node_filtered(), false, &Resource::endpoint_slices()));
        entries.sort_by_cached_key(|entry| std::cmp::Reverse(entry.collection.version()));
    }

    /// The collections that answer for this list: it, and any wider one.
    pub fn covering(&self, owner: &Identity, scope: &Scope) -> Vec<Arc<Entry>> {
        let mut entries = self.readable(owner, false, &scope.resource);
        entries.retain(|entry| entry.key.scope.contains(scope));
        entries
    }

    /// The API server's refusal of this list has been confirmed, and holds for any wider one. A refused
    /// get says nothing of a wider list.
    pub fn revoke(&self, owner: &Identity, scope: &Scope, is_get: bool) {
        let refused = self.covering(owner, scope).into_iter().filter(|entry| !is_get || entry.key.scope == *scope);
        refused.for_each(|entry| self.forget(&entry));
    }

    /// A get or a write has shown an object at this version, or 0 if it is gone. An idle collection of
    /// that one object which says otherwise catches up.
    pub fn note_seen(self: &Arc<Self>, caller: &Caller, scope: &Scope, version: u64) {
        let key = Object::key_of(&scope.namespace, scope.name().unwrap_or_default());
        for entry in self.readable(&caller.identity, false, &scope.resource) {
            let differs = entry.collection.get(&key).map_or(0, |held| held.version()) != version;
            if differs && entry.key.scope == *scope && !entry.is_fed() {
                let _ = self.keep_fed(entry.key.clone(), &caller.credential, None);
            }
        }
    }

    /// A quiet watch without bookmarks has no other sign that it is current.
    fn confirm(&self, entry: &Arc<Entry>) {
        entry.confirm();
        self.save_if_known(entry, Urgency::Hour);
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
        if !fits || self.policy.excludes_collection(&entry.key) {
            // The pool may still need it in memory.
            return self.store.remove(&persist::name(&entry.id), urgency);
        }
        self.store.save(&persist::name(&entry.id), urgency, Arc::clone(entry) as _);
    }

    fn fits_on_disk(&self, entry: &Entry) -> bool {
        self.budget.fits_on_disk(&entry.key.owner, || self.disk_capacity())
    }

    fn disk_capacity(&self) -> usize {
        self.store.figures().capacity.map_or(usize::MAX, |capacity| capacity as usize)
    }

    /// Keeps a reply unless a newer one is kept, it is too large, or it is a 404 for which there is no room.
    /// A reader that has too many loses its own.
    pub fn keep_reply(&self, reader: &Identity, uri: &str, kept: CachedResponse, refresh: Urgency) -> Order {
        let limit = |taken| self.budget.reply_limit(reader, taken, self.disk_capacity());
        self.replies.keep_within(reader, uri, kept, refresh, limit, &|| Needs::of(self))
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

    /// Sets or removes the rewriter of a resource's collections of whole objects, present and future.
    pub fn set_rewriter(&self, resource: &Resource, rewriter: Option<Rewriter>) {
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

    /// Applies a source's events, and moves on to at least `version`.
    fn append(&self, entry: &Arc<Entry>, changes: Vec<(Change, Object)>, version: Option<u64>) {
        if let Some(batch) = entry.collection.append(changes, version.unwrap_or(0)) {
            self.changed(entry, &batch);
        }
    }

    /// Takes a list's late changes.
    fn amend(&self, entry: &Arc<Entry>, list: &List) {
        if let Some(batch) = entry.collection.amend(list) {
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
        if self.is_own_pods(&entry.key) {
            let deleted = batch.events.iter().filter(|event| event.change == Change::Deleted);
            for pod in deleted.map(|event| &event.object) {
                self.replies.forget(&Identity::node(), &Resource::pods().path_of(pod.namespace(), pod.name()));
            }
        }
        self.observers.tell(|observer| observer.collection_changed(&entry.key, batch));
        self.save(entry, durability::of(batch, &entry.key, &self.node));
        Eviction::keep_within_budget(self, entry);
    }
}
