//! Where pods really are, while the cloud's endpoints say otherwise.
//!
//! A pod that restarts offline has a new address, which only its kubelet knows. Its endpoints are
//! rewritten from then until the cloud's own agree or the pod is gone: dropping the correction at the
//! reconnect would send traffic to the old address until the cloud had caught up.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, time::Instant};

use super::{Cache, Entry, Source};
use crate::{
    api::{
        Object, Resource, Shape,
        endpoints::{self, PodAddresses, Rewrite},
        watch::Change,
    },
    collection::{Batch, BatchKind, Rewriter},
    identity::Identity,
    store::{Store, Table, Urgency},
};

/// A peer withdraws a correction when its own copy of the endpoints agrees. This hub's may lag.
const PEER_LAG: Duration = Duration::from_secs(10);
const REVIEW: Duration = Duration::from_secs(1);
/// An agreement also depends on the Service, whose changes are not followed for it.
const AGREEMENT_REUSE: Duration = Duration::from_secs(30);

/// By pod UID.
pub type AddressesByPod = BTreeMap<String, PodAddresses>;

#[derive(Serialize, Deserialize)]
struct Correction {
    reach: PodAddresses,
    /// Of a pod of this node, rather than a peer's.
    own: bool,
}

pub struct Corrections {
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
    pub fn load(store: &Store) -> Self {
        let by_uid = Table::<Correction>::load(store, "correction");
        // Until a coordinator vouches for them again.
        let of_peers = by_uid.scan("").into_iter().filter(|(_, correction)| !correction.own);
        let withdrawn = Mutex::new(of_peers.map(|(uid, _)| (uid, Instant::now())).collect());
        Self {
            by_uid,
            withdrawn,
            agreements: Mutex::default(),
            own: watch::Sender::default(),
            changed: watch::Sender::default(),
        }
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
}

impl Cache {
    pub fn corrected_pods(&self) -> usize {
        self.corrections.by_uid.count()
    }

    pub fn own_corrections(&self) -> watch::Receiver<AddressesByPod> {
        self.corrections.own.subscribe()
    }

    /// kubelet has reported this pod offline.
    pub(super) fn correct(&self, pod: &Object) {
        if PodAddresses::of(pod).is_ok_and(|reach| self.corrections.set(pod.uid(), reach, true)) {
            self.apply_corrections();
        }
    }

    /// The cloud has this pod from kubelet. A correction follows, so that the cloud can come to agree.
    pub fn follow_pod(&self, pod: &Object) {
        if self.corrections.is_own(pod.uid()) {
            self.correct(pod);
        }
    }

    /// Takes the corrections of the pool's other nodes.
    pub fn set_peer_corrections(&self, reaches: &AddressesByPod) {
        let corrections = &self.corrections;
        let mut withdrawn = corrections.withdrawn.lock();
        let absent =
            corrections.reaches(|correction| !correction.own).into_keys().filter(|uid| !reaches.contains_key(uid));
        *withdrawn =
            absent.map(|uid| (uid.clone(), withdrawn.get(&uid).copied().unwrap_or_else(Instant::now))).collect();
        drop(withdrawn);
        let news = reaches
            .iter()
            .filter(|(uid, reach)| !corrections.is_own(uid) && corrections.set(uid, (*reach).clone(), false));
        if news.count() > 0 {
            self.apply_corrections();
        }
    }

    pub(super) fn apply_corrections(&self) {
        let own = self.corrections.reaches(|correction| correction.own);
        self.corrections.own.send_if_modified(|known| std::mem::replace(known, own.clone()) != own);
        let reaches = self.corrections.reaches(|_| true);
        for resource in endpoints::resources() {
            self.set_rewriter(
                &resource,
                (!reaches.is_empty()).then(|| self.endpoint_rewriter(&resource, reaches.clone())),
            );
        }
        self.corrections.changed.send_replace(());
    }

    fn endpoint_rewriter(&self, resource: &Resource, reaches: AddressesByPod) -> Rewriter {
        let (resource, services) = (resource.clone(), self.readable(&Identity::node(), false, &Resource::services()));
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

    /// Called for every change to a collection.
    pub(super) fn review_corrections_after(&self, entry: &Entry, batch: &Batch) {
        if self.corrections.by_uid.count() == 0 {
            return;
        }
        if entry.key == self.own_pods() {
            for event in batch.events.iter().filter(|event| self.corrections.is_own(event.object.uid())) {
                // The cloud marks a lost node's pods unready, but only kubelet moves one. A move from
                // before the reconnect is older than the correction.
                let is_recent = event.object.version() > self.version_at_reconnect();
                let ips = |pod: &Object| PodAddresses::of(pod).ok().map(|reach| reach.ips);
                if event.change == Change::Deleted {
                    self.corrections.by_uid.remove(event.object.uid());
                    self.apply_corrections();
                } else if is_recent && event.previous.as_ref().map(ips) != Some(ips(event.source())) {
                    self.follow_pod(event.source());
                }
            }
        } else if endpoints::resources().contains(&entry.key.scope.resource) {
            let changed = || batch.events.iter().flat_map(|event| event.previous.iter().chain([&event.object]));
            let mut uids = self.corrections.reaches(|_| true);
            uids.retain(|uid, _| batch.kind == BatchKind::Reset || changed().any(|object| object.mentions(uid)));
            self.corrections.agreements.lock().by_uid.retain(|uid, _| !uids.contains_key(uid));
            if !uids.is_empty() && batch.kind != BatchKind::Reset {
                self.retire_corrections();
            }
        }
    }

    pub(super) async fn review_corrections(self: Arc<Self>) {
        let mut changed = self.corrections.changed.subscribe();
        while changed.wait_for(|()| self.corrections.by_uid.count() > 0).await.is_ok() {
            tokio::time::sleep(REVIEW).await;
            self.retire_corrections();
        }
    }

    fn retire_corrections(&self) {
        let is_followed = |entry: &Arc<Entry>| {
            entry.is_fed() && entry.key.shape == Shape::Whole && entry.collection.version().is_some()
        };
        let followed = Vec::from_iter(
            self.all()
                .into_iter()
                .filter(is_followed)
                .filter(|entry| endpoints::resources().contains(&entry.key.scope.resource)),
        );
        let mut withdrawn = self.corrections.withdrawn.lock();
        if followed.iter().any(|entry| entry.source() == Source::Cache && !entry.is_refused()) {
            return withdrawn.values_mut().for_each(|since| *since = Instant::now());
        }
        let own_pods = self
            .entry(&self.own_pods())
            .filter(|pods| pods.source() == Source::Cloud)
            .and_then(|pods| pods.collection.source_list());
        let is_settled = |uid: &str, correction: &Correction| {
            if !(if correction.own { self.cloud.is_up() } else { withdrawn.contains_key(uid) }) {
                return false;
            }
            let pod = own_pods.as_ref().map(|pods| pods.items.iter().find(|pod| pod.uid() == uid));
            let pod_agrees = pod.flatten().is_some_and(|pod| PodAddresses::of(pod).as_ref() == Ok(&correction.reach));
            match (self.agreement(&followed, uid, &correction.reach), withdrawn.get(uid)) {
                (agrees, Some(since)) => agrees != Some(false) || since.elapsed() > PEER_LAG,
                (agrees, None) => pod == Some(None) || agrees.unwrap_or(pod_agrees),
            }
        };
        let before = self.corrections.by_uid.count();
        self.corrections.by_uid.retain(|uid, correction| !is_settled(uid, correction));
        drop(withdrawn);
        if self.corrections.by_uid.count() != before {
            self.apply_corrections();
        }
    }

    /// Whether the source's endpoints for this pod need no rewriting. `None` if it has none.
    fn agreement(&self, followed: &[Arc<Entry>], uid: &str, reach: &PodAddresses) -> Option<bool> {
        let mut known = self.corrections.agreements.lock();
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
        let verdicts = followed.iter().flat_map(|entry| {
            let rewrite = self.endpoint_rewriter(&entry.key.scope.resource, [(uid.to_owned(), reach.clone())].into());
            let items = entry.collection.source_list().into_iter().flat_map(|list| list.items);
            items.filter(|item| item.mentions(uid)).map(move |item| rewrite(&item).is_none())
        });
        verdicts.min()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::spelling::assert_spelled;

    #[test]
    fn it_is_stored_as_released() {
        assert_spelled::<Correction>(json!({"reach": {"ips": ["10.0.0.1"], "ready": true}, "own": true}));
    }
}
