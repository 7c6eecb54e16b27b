//! Where pods really are, while the cloud's endpoints say otherwise.
//!
//! A pod that restarts offline has a new address, which only its kubelet knows. Its endpoints are
//! rewritten from then until the cloud's own agree or the pod is gone: dropping the correction at the
//! reconnect would send traffic to the old address until the cloud had caught up.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, time::Instant};

use crate::{
    api::{
        Object, Resource, Shape,
        endpoints::{self, AddressesByPod, PodAddresses, Rewrite},
        watch::Change,
    },
    cache::{Cache, Entry, Key, Observer, Source},
    collection::{Batch, BatchKind, Rewriter},
    identity::Identity,
    store::{Store, Table, Urgency},
    sys::tasks::Tasks,
};

/// A peer withdraws a correction when its own copy of the endpoints agrees. This hub's may lag.
const PEER_LAG: Duration = Duration::from_secs(10);
const REVIEW: Duration = Duration::from_secs(1);
/// An agreement also depends on the Service, whose changes are not followed for it.
const AGREEMENT_REUSE: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
struct Correction {
    reach: PodAddresses,
    /// Of a pod of this node, rather than a peer's.
    own: bool,
}

/// The addresses and readiness that replace the cloud's in the endpoints that the hub serves.
pub struct Corrections {
    cache: Arc<Cache>,
    by_uid: Table<Correction>,
    /// Peers' corrections that they no longer vouch for, and since when the feeds have been current.
    withdrawn: Mutex<BTreeMap<String, Instant>>,
    agreements: Mutex<Agreements>,
    own: watch::Sender<AddressesByPod>,
    changed: watch::Sender<()>,
}

/// Finding a pod's endpoints takes a search of every slice, so that is done again only when one that
/// names the pod has changed.
#[derive(Default)]
struct Agreements {
    /// The collections that were searched.
    searched: Vec<String>,
    by_uid: BTreeMap<String, (Instant, Option<bool>)>,
}

impl Corrections {
    /// With the corrections in the store.
    pub fn start(cache: &Arc<Cache>, store: &Store, tasks: &Tasks) -> Arc<Self> {
        let by_uid = Table::<Correction>::load(store, "correction");
        // Until a coordinator vouches for them again.
        let of_peers = by_uid.scan("").into_iter().filter(|(_, correction)| !correction.own);
        let withdrawn = Mutex::new(of_peers.map(|(uid, _)| (uid, Instant::now())).collect());
        let corrections = Arc::new(Self {
            cache: Arc::clone(cache),
            by_uid,
            withdrawn,
            agreements: Mutex::default(),
            own: watch::Sender::default(),
            changed: watch::Sender::default(),
        });
        corrections.apply();
        cache.add_observer(&corrections);
        tasks.spawn(Arc::clone(&corrections).review());
        corrections
    }

    fn reaches(&self, wanted: impl Fn(&Correction) -> bool) -> AddressesByPod {
        self.by_uid
            .scan("")
            .into_iter()
            .filter(|(_, correction)| wanted(correction))
            .map(|(uid, correction)| (uid, correction.reach.clone()))
            .collect()
    }

    fn is_own(&self, uid: &str) -> bool {
        self.by_uid.get(uid).is_some_and(|correction| correction.own)
    }

    /// Says whether that is a change.
    fn set(&self, uid: &str, reach: PodAddresses, own: bool) -> bool {
        let changed = self.by_uid.get(uid).is_none_or(|known| known.reach != reach);
        if changed {
            self.agreements.lock().by_uid.remove(uid);
            self.by_uid.put(uid, Correction { reach, own }, Urgency::Second);
        }
        changed
    }

    /// How many pods are corrected.
    pub fn count(&self) -> usize {
        self.by_uid.count()
    }

    /// The corrections of this node's pods, for the pool.
    pub fn watch_own(&self) -> watch::Receiver<AddressesByPod> {
        self.own.subscribe()
    }

    /// kubelet has reported this pod offline.
    pub fn correct(&self, pod: &Object) {
        if PodAddresses::of(pod).is_ok_and(|reach| self.set(pod.uid(), reach, true)) {
            self.apply();
        }
    }

    /// The cloud has this pod from kubelet. A correction follows, so that the cloud can come to agree.
    pub fn follow_pod(&self, pod: &Object) {
        if self.is_own(pod.uid()) {
            self.correct(pod);
        }
    }

    /// Takes the corrections of the pool's other nodes.
    pub fn set_of_peers(&self, reaches: &AddressesByPod) {
        let mut withdrawn = self.withdrawn.lock();
        let absent = self.reaches(|correction| !correction.own).into_keys().filter(|uid| !reaches.contains_key(uid));
        *withdrawn =
            absent.map(|uid| (uid.clone(), withdrawn.get(&uid).copied().unwrap_or_else(Instant::now))).collect();
        drop(withdrawn);
        let news = reaches.iter().filter(|(uid, reach)| !self.is_own(uid) && self.set(uid, (*reach).clone(), false));
        if news.count() > 0 {
            self.apply();
        }
    }

    fn apply(&self) {
        let own = self.reaches(|correction| correction.own);
        self.own.send_if_modified(|known| std::mem::replace(known, own.clone()) != own);
        let reaches = self.reaches(|_| true);
        for resource in endpoints::resources() {
            self.cache.set_rewriter(
                &resource,
                (!reaches.is_empty()).then(|| self.endpoint_rewriter(&resource, reaches.clone())),
            );
        }
        self.changed.send_replace(());
    }

    fn endpoint_rewriter(&self, resource: &Resource, reaches: AddressesByPod) -> Rewriter {
        let (resource, services) =
            (resource.clone(), self.cache.readable(&Identity::node(), false, &Resource::services()));
        Arc::new(move |object| {
            let service = |name: &str| {
                services.iter().find_map(|services| services.collection.get(&Object::key_of(object.namespace(), name)))
            };
            let publishes_unready =
                |name: &str| service(name).is_some_and(|service| endpoints::publishes_unready(&service));
            Rewrite { reach: &|uid| reaches.get(uid).cloned(), publishes_unready: &publishes_unready }
                .apply(&resource, object)
                .ok()?
        })
    }

    fn follow_own_pods(&self, batch: &Batch) {
        for event in batch.events.iter().filter(|event| self.is_own(event.object.uid())) {
            // The cloud marks a lost node's pods unready, but only kubelet moves one. A move from
            // before the reconnect is older than the correction.
            let is_recent = event.object.version() > self.cache.history.version_at_reconnect();
            let ips = |pod: &Object| PodAddresses::of(pod).ok().map(|reach| reach.ips);
            if event.change == Change::Deleted {
                self.by_uid.remove(event.object.uid());
                self.apply();
            } else if is_recent && event.previous.as_ref().map(ips) != Some(ips(event.source())) {
                self.follow_pod(event.source());
            }
        }
    }

    fn follow_endpoints(&self, batch: &Batch) {
        let changed = || batch.events.iter().flat_map(|event| event.previous.iter().chain([&event.object]));
        let mut uids = self.reaches(|_| true);
        uids.retain(|uid, _| batch.kind == BatchKind::Reset || changed().any(|object| object.mentions(uid)));
        self.agreements.lock().by_uid.retain(|uid, _| !uids.contains_key(uid));
        if !uids.is_empty() && batch.kind != BatchKind::Reset {
            self.retire();
        }
    }

    async fn review(self: Arc<Self>) {
        let mut changed = self.changed.subscribe();
        while changed.wait_for(|()| self.by_uid.count() > 0).await.is_ok() {
            tokio::time::sleep(REVIEW).await;
            self.retire();
        }
    }

    fn retire(&self) {
        let is_followed = |entry: &Arc<Entry>| {
            entry.is_fed() && entry.key.shape == Shape::Whole && entry.collection.version().is_some()
        };
        let followed = Vec::from_iter(
            self.cache
                .all()
                .into_iter()
                .filter(is_followed)
                .filter(|entry| endpoints::resources().contains(&entry.key.scope.resource)),
        );
        let mut withdrawn = self.withdrawn.lock();
        if followed.iter().any(|entry| entry.source() == Source::Cache && !entry.is_refused()) {
            return withdrawn.values_mut().for_each(|since| *since = Instant::now());
        }
        let own_pods = self
            .cache
            .entry(&self.cache.own_pods())
            .filter(|pods| pods.source() == Source::Cloud)
            .and_then(|pods| pods.collection.source_list());
        let is_settled = |uid: &str, correction: &Correction| {
            if !(if correction.own { self.cache.cloud().is_up() } else { withdrawn.contains_key(uid) }) {
                return false;
            }
            let pod = own_pods.as_ref().map(|pods| pods.items.iter().find(|pod| pod.uid() == uid));
            let pod_agrees = pod.flatten().is_some_and(|pod| PodAddresses::of(pod).as_ref() == Ok(&correction.reach));
            match (self.agreement(&followed, uid, &correction.reach), withdrawn.get(uid)) {
                (agrees, Some(since)) => agrees != Some(false) || since.elapsed() > PEER_LAG,
                (agrees, None) => pod == Some(None) || agrees.unwrap_or(pod_agrees),
            }
        };
        let before = self.by_uid.count();
        self.by_uid.retain(|uid, correction| !is_settled(uid, correction));
        drop(withdrawn);
        if self.by_uid.count() != before {
            self.apply();
        }
    }

    /// Whether the source's endpoints for this pod need no rewriting. `None` if it has none.
    fn agreement(&self, followed: &[Arc<Entry>], uid: &str, reach: &PodAddresses) -> Option<bool> {
        let mut known = self.agreements.lock();
        if !known.searched.iter().eq(followed.iter().map(|entry| &entry.id)) {
            *known =
                Agreements { searched: followed.iter().map(|entry| entry.id.clone()).collect(), ..Default::default() };
        }
        known.by_uid.retain(|_, (at, _)| at.elapsed() < AGREEMENT_REUSE);
        known
            .by_uid
            .entry(uid.into())
            .or_insert_with(|| (Instant::now(), self.search_agreement(followed, uid, reach)))
            .1
    }

    fn search_agreement(&self, followed: &[Arc<Entry>], uid: &str, reach: &PodAddresses) -> Option<bool> {
        let agreements = followed.iter().flat_map(|entry| {
            let rewrite = self.endpoint_rewriter(&entry.key.scope.resource, [(uid.to_owned(), reach.clone())].into());
            let items = entry.collection.source_list().into_iter().flat_map(|list| list.items);
            items.filter(|item| item.mentions(uid)).map(move |item| rewrite(&item).is_none())
        });
        agreements.min()
    }
}

impl Observer for Corrections {
    fn collection_changed(&self, key: &Key, batch: &Batch) {
        if self.count() == 0 {
            return;
        }
        if self.cache.is_own_pods(key) {
            self.follow_own_pods(batch);
        } else if endpoints::resources().contains(&key.scope.resource) {
            self.follow_endpoints(batch);
        }
    }

    fn cluster_changed(&self) {
        self.apply();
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
        assert_spelled::<Correction>(json!({"reach": {"ips": ["10.0.0.1"], "ready": true}, "own": true}));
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

    fn of_a_peer() -> AddressesByPod {
        [("1".into(), PodAddresses { ips: vec![[10, 0, 0, 3].into()], ready: true })].into()
    }

    #[tokio::test]
    async fn an_own_correction_outranks_a_peers_and_ends_with_its_pod() {
        let (fixture, corrections) = start();
        corrections.correct(&Object::from_json(&pod("10.0.0.2")).unwrap());
        corrections.set_of_peers(&of_a_peer());
        corrections.retire();
        assert_eq!(address(&fixture), "10.0.0.2");
        assert_eq!(corrections.watch_own().borrow().len(), 1);

        fixture.list(&fixture.cache.own_pods(), 2, &[]);
        assert_eq!(address(&fixture), "10.0.0.1");
        assert!(corrections.watch_own().borrow().is_empty());
    }

    #[tokio::test]
    async fn a_peers_correction_lasts_until_the_peer_withdraws_it() {
        let (fixture, corrections) = start();
        corrections.set_of_peers(&of_a_peer());
        corrections.retire();
        assert_eq!(address(&fixture), "10.0.0.3");

        corrections.set_of_peers(&AddressesByPod::new());
        corrections.retire();
        assert_eq!(address(&fixture), "10.0.0.1");
    }
}
