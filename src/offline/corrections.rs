//! Keeps the endpoint rule in force while the site knows more than the cloud.
//!
//! A pod that restarts offline has a new address, which only its kubelet knows. The cloud calls a lost
//! node's pods unready, and that verdict arrives at the heal. So a correction lasts until the cloud's own
//! endpoints agree or the pod is gone, not just until the link is back.

mod state;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use crate::{
    api::{
        Object, Resource, Shape,
        endpoints::{self, PodAddresses, PodDescription, PodReport, ReportsByPod, Rewrite, Siblings, Site},
        list::List,
        watch::Change,
    },
    cache::{Cache, Entry, Key, Observer, Source},
    collection::{Batch, BatchKind, Rewriter},
    identity::Identity,
    store::{Store, Table, Urgency},
    sys::tasks::{Tasks, send_if_changed},
    upstream::Reachability,
};
use state::{Cloud, Correction, State};

const REVIEW: Duration = Duration::from_secs(1);

/// A correction on disk. One whose pod is unchanged is made anew after a restart.
#[derive(PartialEq, Serialize, Deserialize)]
struct Stored {
    reach: PodAddresses,
    own: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    description: Option<PodDescription>,
}

/// What replaces the cloud's word in the endpoints that the hub serves.
pub struct Corrections {
    cache: Arc<Cache>,
    stored: Table<Stored>,
    known: Mutex<Known>,
    own: watch::Sender<ReportsByPod>,
    /// Whether there is an outage or a correction.
    active: watch::Sender<bool>,
}

struct Known {
    state: State,
    members: BTreeSet<String>,
    dead: BTreeSet<String>,
    /// Whether a collection that the rule reads has changed since it was applied.
    is_stale: bool,
    /// Finding them takes a search of every slice, so they are kept until the rule is applied again.
    disputed: Option<BTreeSet<String>>,
}

impl Corrections {
    /// With the corrections in the store.
    pub fn start(cache: &Arc<Cache>, store: &Store, tasks: &Tasks) -> Arc<Self> {
        let stored = Table::<Stored>::load(store, "correction");
        let restore = |(uid, stored): (String, Arc<Stored>)| {
            let report = PodReport { description: stored.description.clone(), ..stored.reach.clone().into() };
            (uid, Correction { report, own: stored.own })
        };
        let state = State::new(stored.scan("").into_iter().map(restore).collect(), Instant::now());
        let known = Known { state, members: BTreeSet::new(), dead: BTreeSet::new(), is_stale: false, disputed: None };
        let corrections = Arc::new(Self {
            cache: Arc::clone(cache),
            stored,
            known: Mutex::new(known),
            own: watch::Sender::default(),
            active: watch::Sender::default(),
        });
        corrections.change(|_| true);
        cache.add_observer(&corrections);
        tasks.spawn(Arc::clone(&corrections).keep_reviewing());
        corrections
    }

    /// How many pods differ from what the cloud had when the link failed.
    pub fn count(&self) -> usize {
        self.stored.count()
    }

    /// How many pods' endpoints follow their kubelets rather than the cloud, changed or not.
    pub fn count_held(&self) -> usize {
        self.known.lock().state.corrections().len()
    }

    /// The corrections of this node's pods, for the pool.
    pub fn watch_own(&self) -> watch::Receiver<ReportsByPod> {
        self.own.subscribe()
    }

    /// Whether there is an outage or a correction. Only then does [`Self::set_pool`] matter.
    pub fn watch_active(&self) -> watch::Receiver<bool> {
        self.active.subscribe()
    }

    /// kubelet has reported this pod offline.
    pub fn correct(&self, pod: &Object) {
        self.change(|known| PodAddresses::of(pod).is_ok_and(|addresses| known.state.report(pod.uid(), addresses)));
    }

    /// The cloud has this pod from kubelet. A correction follows, so that the cloud can come to agree.
    pub fn follow_pod(&self, pod: &Object) {
        if self.known.lock().state.is_own(pod.uid()) {
            self.correct(pod);
        }
    }

    /// Takes the corrections of the pool's other nodes.
    pub fn set_of_peers(&self, reports: &ReportsByPod) {
        self.change(|known| known.state.set_of_peers(Instant::now(), reports));
    }

    /// Takes the pool's nodes, and those of them that are dead.
    pub fn set_pool(&self, members: BTreeSet<String>, dead: BTreeSet<String>) {
        let has_dead = !dead.is_empty();
        self.change(|known| {
            let is_news = known.members != members || known.dead != dead;
            (known.members, known.dead) = (members, dead);
            is_news
        });
        // A death may be found after the last correction has gone, while the reviews pause.
        self.active.send_if_modified(|_| has_dead);
    }

    /// Stores, publishes and applies the corrections, if `change` says that it changed them.
    fn change(&self, change: impl FnOnce(&mut Known) -> bool) {
        let known = &mut *self.known.lock();
        if !change(known) {
            return;
        }
        (known.is_stale, known.disputed) = (false, None);
        self.store(&known.state);
        let (pods, is_outage) = (self.reports(&known.state), known.state.is_outage());
        let own = ReportsByPod::from_iter(pods.clone().into_iter().filter(|(uid, _)| known.state.is_own(uid)));
        send_if_changed(&self.own, own);
        let is_active = is_outage || !pods.is_empty();
        send_if_changed(&self.active, is_active);

        let cut_off = if known.state.is_cut_off() { known.members.clone() } else { BTreeSet::new() };
        let site = Site { pods, dead: known.dead.clone(), cut_off };
        let rewrite = (!site.is_empty()).then(|| Arc::new(self.rewrite(site)));
        for resource in endpoints::resources() {
            let rewriter = |rewrite: Arc<Rewrite>| -> Rewriter {
                let resource = resource.clone();
                Arc::new(move |object| rewrite.apply(&resource, object).ok()?)
            };
            self.cache.set_rewriter(&resource, rewrite.clone().map(rewriter));
        }
    }

    fn store(&self, state: &State) {
        let changed = || state.corrections().iter().filter(|(_, correction)| !correction.report.unchanged);
        let kept = BTreeSet::from_iter(changed().map(|(uid, _)| &**uid));
        self.stored.retain(|uid, _| kept.contains(uid));
        for (uid, Correction { report, own }) in changed() {
            let new = Stored { reach: report.addresses.clone(), own: *own, description: report.description.clone() };
            if self.stored.get(uid).is_none_or(|old| *old != new) {
                self.stored.put(uid, new, Urgency::Second);
            }
        }
    }

    /// A hub that is online takes the cloud's word on which of a peer's pods a Service selects.
    fn reports(&self, state: &State) -> ReportsByPod {
        let own_pods = self.own_pods();
        let report = |(uid, Correction { report, own }): (&String, &Correction)| {
            let description = if *own {
                own_pods.iter().find(|pod| pod.uid() == uid).and_then(PodDescription::of)
            } else {
                report.description.clone().filter(|_| state.is_outage())
            };
            (uid.clone(), PodReport { description, ..report.clone() })
        };
        state.corrections().iter().map(report).collect()
    }

    /// As kubelet last reported them.
    fn own_pods(&self) -> Vec<Object> {
        let list = self.cache.entry(&self.cache.own_pods()).and_then(|pods| pods.collection.list());
        list.map(|list| list.items).unwrap_or_default()
    }

    fn rewrite(&self, site: Site) -> Rewrite {
        let whole = |resource: Resource| {
            let mut entries = self.cache.readable(&Identity::node(), false, &resource);
            if resource == Resource::endpoint_slices() {
                self.cache.add_filtered(&mut entries);
            }
            entries.retain(|entry| entry.key.shape == Shape::Whole);
            // The first is the newest. An older one that is not fed may hold objects that are gone.
            let mut entries = entries.into_iter();
            let newest = entries.next();
            Vec::from_iter(newest.into_iter().chain(entries.filter(|entry| entry.is_fed())))
        };
        let (services, slices) = (whole(Resource::services()), whole(Resource::endpoint_slices()));
        Rewrite {
            siblings: Siblings::among(slices.iter().flat_map(|entry| source_items(entry)), &site),
            services: Box::new(move |key| services.iter().find_map(|entry| entry.collection.get(key))),
            site,
        }
    }

    fn follow_own_pods(&self, batch: &Batch) {
        for event in &batch.events {
            let uid = event.object.uid();
            if !self.known.lock().state.is_own(uid) {
                continue;
            }
            // The cloud marks a lost node's pods unready, but only kubelet moves one. A move from
            // before the reconnect is older than the correction.
            let is_recent = event.object.version() > self.cache.history.version_at_reconnect();
            let ips = |pod: &Object| PodAddresses::of(pod).ok().map(|addresses| addresses.ips);
            if event.change == Change::Deleted {
                self.change(|known| {
                    known.state.remove(uid);
                    true
                });
            } else if is_recent && event.previous.as_ref().map(ips) != Some(ips(event.source())) {
                self.correct(event.source());
            }
        }
    }

    async fn keep_reviewing(self: Arc<Self>) {
        let (mut link, mut active) = (self.cache.cloud().watch(), self.active.subscribe());
        loop {
            self.review();
            let is_active = *active.borrow_and_update();
            let is_needed = is_active || !self.known.lock().dead.is_empty();
            tokio::select! {
                () = sleep(REVIEW), if is_needed => {}
                _ = active.changed() => {}
                Ok(()) = link.changed() => {}
            }
        }
    }

    /// Follows the link and the cloud's changes, and retires what the cloud has caught up with.
    fn review(&self) {
        let mut followed = self.cache.all();
        followed.retain(|entry| {
            let is_whole = entry.key.shape == Shape::Whole && entry.collection.version().is_some();
            is_whole && entry.is_fed() && endpoints::resources().contains(&entry.key.scope.resource)
        });
        let (now, link) = (Instant::now(), self.cache.cloud().state().reachability);
        // A pod's own failing feed must not prolong an outage.
        let of_node = Vec::from_iter(followed.iter().filter(|entry| entry.key.owner.is_node()));
        let is_current = if of_node.is_empty() {
            link == Reachability::Up
        } else {
            of_node.iter().all(|entry| entry.source() != Source::Cache || entry.is_refused())
        };
        self.change(|known| known.state.observe(now, link, is_current, || by_uid(&self.own_pods())) || known.is_stale);
        self.change(|Known { state, disputed, .. }| {
            if !(is_current && state.may_retire()) {
                return false;
            }
            let disputed =
                (!followed.is_empty()).then(|| &*disputed.get_or_insert_with(|| self.disputed(state, &followed)));
            let own_pods = self.cache.entry(&self.cache.own_pods()).filter(|pods| pods.source() == Source::Cloud);
            let own_pods = own_pods.and_then(|pods| pods.collection.source_list()).map(|list| by_uid(&list.items));
            state.retire(now, &Cloud { disputed, own_pods })
        });
    }

    /// The pods whose endpoints in the cloud differ from their corrections.
    fn disputed(&self, state: &State, followed: &[Arc<Entry>]) -> BTreeSet<String> {
        let rewrite = self.rewrite(Site { pods: self.reports(state), ..Site::default() });
        let mut disputed = BTreeSet::new();
        for entry in followed {
            for item in source_items(entry) {
                disputed.extend(rewrite.changed_pods(&entry.key.scope.resource, &item).unwrap_or_default());
            }
        }
        disputed
    }
}

fn source_items(entry: &Entry) -> Vec<Object> {
    entry.collection.source_list().map(|List { items, .. }| items).unwrap_or_default()
}

fn by_uid(pods: &[Object]) -> BTreeMap<String, PodAddresses> {
    pods.iter().filter_map(|pod| Some((pod.uid().into(), PodAddresses::of(pod).ok()?))).collect()
}

impl Observer for Corrections {
    fn collection_changed(&self, key: &Key, batch: &Batch) {
        let (resource, is_own_pods) = (&key.scope.resource, || self.cache.is_own_pods(key));
        let is_active = *self.active.borrow();
        if !is_active && self.known.lock().dead.is_empty() {
            return;
        }
        if is_own_pods() {
            self.follow_own_pods(batch);
        }
        if is_own_pods() || *resource == Resource::services() || endpoints::resources().contains(resource) {
            self.known.lock().is_stale |= !batch.events.is_empty() || batch.kind == BatchKind::Reset;
        }
    }

    fn cluster_changed(&self) {
        self.change(|known| {
            known.state = State::new(BTreeMap::new(), Instant::now());
            true
        });
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{
        api::{Encoding, Scope},
        cache::testing::Fixture,
        spelling::assert_spelled,
    };

    #[test]
    fn it_is_stored_as_released() {
        assert_spelled::<Stored>(json!({"reach": {"ips": ["10.0.0.1"], "ready": true}, "own": true}));
    }

    fn slices() -> Key {
        Key::of_node(Scope::all(Resource::endpoint_slices()), Shape::Whole, Encoding::Json)
    }

    fn pod(ip: &str) -> serde_json::Value {
        json!({"metadata": {"namespace": "a", "name": "p", "uid": "1"}, "status": {"podIP": ip}})
    }

    /// The cloud has the pod at 10.0.0.1.
    fn start() -> (Fixture, Arc<Corrections>) {
        let fixture = Fixture::new();
        let endpoint = json!({"addresses": ["10.0.0.1"], "targetRef": {"kind": "Pod", "uid": "1"}});
        fixture.list(&slices(), 1, &[json!({"metadata": {"namespace": "a", "name": "s"}, "endpoints": [endpoint]})]);
        fixture.list(&fixture.cache.own_pods(), 1, &[pod("10.0.0.1")]);
        let corrections = Corrections::start(&fixture.cache, &fixture.store, &fixture.tasks);
        (fixture, corrections)
    }

    fn address(fixture: &Fixture) -> serde_json::Value {
        fixture.shown(&slices(), "a/s")["endpoints"][0]["addresses"][0].take()
    }

    fn of_a_peer() -> ReportsByPod {
        [("1".into(), PodAddresses { ips: vec![[10, 0, 0, 3].into()], ready: true }.into())].into()
    }

    #[tokio::test]
    async fn an_own_correction_outranks_a_peers_and_ends_with_its_pod() {
        let (fixture, corrections) = start();
        corrections.correct(&Object::from_json(&pod("10.0.0.2")).unwrap());
        corrections.set_of_peers(&of_a_peer());
        corrections.review();
        assert_eq!(address(&fixture), "10.0.0.2");
        assert_eq!(corrections.watch_own().borrow().len(), 1);

        fixture.list(&fixture.cache.own_pods(), 2, &[]);
        assert_eq!(address(&fixture), "10.0.0.1");
        assert!(corrections.watch_own().borrow().is_empty());
    }

    #[tokio::test]
    async fn a_peers_correction_outlasts_the_coordinator_while_the_cloud_cannot_be_asked() {
        let (fixture, corrections) = start();
        corrections.set_of_peers(&of_a_peer());
        corrections.review();
        assert_eq!(address(&fixture), "10.0.0.3");

        corrections.set_of_peers(&ReportsByPod::new());
        corrections.review();
        assert_eq!(address(&fixture), "10.0.0.3");
    }

    /// A slice of the Service `a/web`, with one ready endpoint on this node.
    fn slice_on(node: &str) -> serde_json::Value {
        let endpoint = json!({"addresses": ["10.0.0.1"], "nodeName": node, "conditions": {"ready": true}});
        json!({"metadata": {"namespace": "a", "name": node, "labels": {"kubernetes.io/service-name": "web"}},
            "addressType": "IPv4", "endpoints": [endpoint]})
    }

    #[tokio::test]
    async fn a_dead_members_endpoint_goes_once_the_newest_slices_have_another() {
        let fixture = Fixture::new();
        fixture.cloud.set_reachability(Reachability::Up);
        let outdated = Key { scope: Scope::within(Resource::endpoint_slices(), "a"), ..slices() };
        fixture.list(&outdated, 1, &[slice_on("dead"), slice_on("gone")]);
        fixture.list(&slices(), 2, &[slice_on("dead")]);
        let corrections = Corrections::start(&fixture.cache, &fixture.store, &fixture.tasks);
        fixture.run_tasks().await;
        let is_ready = async || fixture.shown(&slices(), "a/dead")["endpoints"][0]["conditions"]["ready"].take();
        corrections.set_pool(BTreeSet::new(), ["dead".into()].into());
        assert_eq!(is_ready().await, true, "it is the last one");

        fixture.list(&slices(), 3, &[slice_on("dead"), slice_on("new")]);
        lab::until_eq("the reviews have begun again", false, is_ready).await;
    }
}
