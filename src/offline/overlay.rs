//! What kubelet has reported while offline. Readers see it in place of the cloud's version until
//! the cloud is back; kubelet then finds the difference and reports again. Add-ons' amendments are shown on top of either.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{corrections::Corrections, shutdown};
use crate::{
    api::{Amendment, Encoding, Malformed, Object, Resource},
    cache::{Cache, Key, Observer},
    collection::{Batch, Rewriter},
    store::{Store, Table, Urgency},
    sys::tasks::{Tasks, beat},
    upstream::{Reachability, Via},
};

/// A node that is still up this long after kubelet stopped its pods was not shut down after all.
const SHUTDOWN_LIMIT: Duration = Duration::from_secs(1800);
const REVIEW: Duration = Duration::from_secs(60);

/// A whole object that names its kind. There is one at most for each held Pod of this node, for
/// the Node and for its CSINode.
#[derive(Serialize, Deserialize)]
struct Reported {
    resource: String,
    object: Value,
    /// Absent if an earlier run stored it.
    #[serde(skip)]
    at: Option<Instant>,
}

impl Reported {
    fn new(resource: &Resource, object: Value) -> Self {
        Self { resource: resource.to_string(), object, at: Some(Instant::now()) }
    }
}

fn as_item(object: &Value) -> Result<Object, Malformed> {
    Ok(Object::from_standalone(Encoding::Json, &serde_json::to_vec(object)?)?.1)
}

/// By the UID of a Pod or of the Node.
pub type AmendmentsByUid = BTreeMap<String, (Resource, Amendment)>;

/// The reports, which it keeps on disk and applies to the cache's collections.
pub struct Overlay {
    cache: Arc<Cache>,
    corrections: Arc<Corrections>,
    /// By resource and key.
    reports: Table<Reported>,
    /// By pod UID: what the overlay is to hold at the next start.
    interrupted: Table<Reported>,
    amendments: Mutex<Arc<AmendmentsByUid>>,
}

impl Overlay {
    /// What is stored is shown when this returns.
    pub fn start(cache: &Arc<Cache>, corrections: &Arc<Corrections>, store: &Store, tasks: &Tasks) -> Arc<Self> {
        let overlay = Arc::new(Self {
            cache: Arc::clone(cache),
            corrections: Arc::clone(corrections),
            reports: Table::load(store, "overlay"),
            interrupted: Table::load(store, "interrupted"),
            amendments: Mutex::default(),
        });
        overlay.show_stored();
        cache.add_observer(&overlay);
        tasks.spawn(Arc::clone(&overlay).run());
        overlay
    }

    async fn run(self: Arc<Self>) {
        tokio::join!(self.follow_cloud(), self.follow_heartbeat(), self.expire_interrupted());
    }

    /// The object as kubelet last reported it offline, with its amendments.
    pub fn reported(&self, resource: &Resource, key: &str) -> Option<Value> {
        let mut object = self.reports.get(&format!("{resource} {key}"))?.object.clone();
        let uid = object["metadata"]["uid"].as_str().unwrap_or_default();
        if let Some((_, amendment)) = self.amendments.lock().get(uid) {
            amendment.apply_to_json(&mut object);
        }
        Some(object)
    }

    /// Replaces the amendments that readers see.
    pub(super) fn set_amendments(&self, amendments: AmendmentsByUid) {
        *self.amendments.lock() = Arc::new(amendments);
        self.show(&Resource::pods());
        self.show(&Resource::nodes());
    }

    /// Shows kubelet's write in place of the cloud's version of the object.
    pub fn report(&self, resource: &Resource, object: Value) -> Result<(), Malformed> {
        let item = as_item(&object)?;
        self.reports.put(&format!("{resource} {}", item.key()), Reported::new(resource, object), Urgency::Second);
        self.show(resource);
        if *resource == Resource::pods() {
            self.corrections.correct(&item);
        }
        if self.cache.cloud().is_up() {
            self.clear();
        }
        Ok(())
    }

    /// Shows a pod as it was before kubelet's reports of this boot.
    pub(super) fn withdraw_pod(&self, key: &str, uid: &str) {
        let (pods, name) = (Resource::pods(), format!("{} {key}", Resource::pods()));
        match self.interrupted.get(uid) {
            Some(resumed) => self.reports.put(&name, Reported::new(&pods, resumed.object.clone()), Urgency::Second),
            None => self.reports.remove(&name),
        }
        self.show(&pods);
    }

    fn overlaid_resources(&self) -> BTreeSet<Resource> {
        self.reports.scan("").iter().filter_map(|(_, reported)| reported.resource.parse().ok()).collect()
    }

    fn show(&self, resource: &Resource) {
        let reported = self.reports.scan(&format!("{resource} "));
        let reported = BTreeSet::from_iter(reported.iter().filter_map(|(_, reported)| as_item(&reported.object).ok()));
        let amendments = Arc::clone(&self.amendments.lock());
        if reported.is_empty() && amendments.values().all(|(of, _)| of != resource) {
            return self.cache.set_rewriter(resource, None);
        }
        let rewriter: Rewriter = Arc::new(move |item| {
            let report =
                reported.get(item).filter(|report| report.uid() == item.uid() && item.encoding() == Encoding::Json);
            let report = report.and_then(|report| report.at_version(item.version()).ok());
            let Some((resource, amendment)) = amendments.get(item.uid()) else { return report };
            amendment.apply(resource, report.as_ref().unwrap_or(item)).ok().or(report)
        });
        self.cache.set_rewriter(resource, Some(rewriter));
    }

    /// Notes the pods that the cloud has just recorded as ended by a shutdown of this node.
    fn note_interrupted(&self, batch: &Batch) {
        for event in batch.events.iter().filter(|event| !event.is_deletion() && event.previous.is_some()) {
            let pod = event.source();
            if !pod.mentions("Failed") && !pod.mentions("Succeeded") {
                continue;
            }
            let was_running = event.previous.as_ref().is_some_and(|previous| previous.mentions("Running"));
            if was_running || self.interrupted.get(pod.uid()).is_some() {
                self.set_interrupted(pod);
            }
        }
    }

    /// Takes one of the node's pods as the cloud has it now.
    fn set_interrupted(&self, pod: &Object) {
        match pod.to_json().ok().as_ref().and_then(shutdown::resumed) {
            Some(mut resumed) => {
                resumed["kind"] = "Pod".into();
                resumed["apiVersion"] = "v1".into();
                self.interrupted.put(pod.uid(), Reported::new(&Resource::pods(), resumed), Urgency::Second);
            }
            None => self.interrupted.remove(pod.uid()),
        }
    }

    async fn expire_interrupted(&self) {
        loop {
            beat(REVIEW).await;
            self.interrupted.retain(|_, pod| pod.at.is_none_or(|at| at.elapsed() < SHUTDOWN_LIMIT));
        }
    }

    /// The hub cannot tell its own restart from the node's. If kubelet has outlived it, kubelet reports again.
    fn show_stored(&self) {
        self.reports.retain(|_, reported| shutdown::outlives_a_boot(&reported.object));
        // These stay stored until the cloud is back, for any further boot.
        for (_, pod) in self.interrupted.scan("") {
            let key = as_item(&pod.object).map(|item| format!("{} {}", pod.resource, item.key()));
            if let Some(key) = key.ok().filter(|key| self.reports.get(key).is_none()) {
                self.reports.put(&key, Reported::new(&Resource::pods(), pod.object.clone()), Urgency::Second);
            }
        }
        self.overlaid_resources().iter().for_each(|resource| self.show(resource));
    }

    async fn follow_cloud(&self) {
        let mut state = self.cache.cloud().watch();
        state.mark_changed();
        while state.changed().await.is_ok() {
            if state.borrow().reachability == Reachability::Up {
                self.clear();
            }
        }
    }

    /// Where only heartbeats reach the cloud, kubelet reports its Node there, and its Pods here.
    async fn follow_heartbeat(&self) {
        let (mut state, nodes) = (self.cache.cloud().heartbeat().watch(), Resource::nodes());
        while state.changed().await.is_ok() {
            if state.borrow().via == Via::Peer {
                self.reports.retain(|_, reported| reported.resource != nodes.to_string());
                self.show(&nodes);
            }
        }
    }

    fn clear(&self) {
        let overlaid = self.overlaid_resources();
        self.reports.retain(|_, _| false);
        overlaid.iter().for_each(|resource| self.show(resource));
        self.interrupted.retain(|_, pod| pod.at.is_some());
    }
}

impl Observer for Overlay {
    fn collection_changed(&self, key: &Key, batch: &Batch) {
        if !self.cache.is_own_pods(key) {
            return;
        }
        self.note_interrupted(batch);
        for event in batch.events.iter().filter(|event| event.is_deletion()) {
            self.interrupted.remove(event.object.uid());
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{cache::testing::Fixture, spelling::assert_spelled};

    #[test]
    fn it_is_stored_as_released() {
        assert_spelled::<Reported>(json!({"resource": "/v1/pods", "object": {}}));
    }

    fn pod(uid: &str, status: Value) -> Value {
        let metadata = json!({"namespace": "a", "name": "p", "uid": uid, "resourceVersion": "1"});
        json!({"kind": "Pod", "apiVersion": "v1", "metadata": metadata, "status": status})
    }

    fn start(phase: &str) -> (Fixture, Arc<Overlay>) {
        let fixture = Fixture::new();
        let Fixture { cache, store, tasks, .. } = &fixture;
        fixture.list(&cache.own_pods(), 1, &[pod("1", json!({"phase": phase}))]);
        let overlay = Overlay::start(cache, &Corrections::start(cache, store, tasks), store, tasks);
        (fixture, overlay)
    }

    fn phase(fixture: &Fixture) -> Value {
        fixture.shown(&fixture.cache.own_pods(), "a/p")["status"]["phase"].take()
    }

    #[tokio::test]
    async fn a_report_is_shown_until_the_cloud_is_back() {
        let (fixture, overlay) = start("Pending");
        overlay.report(&Resource::pods(), pod("1", json!({"phase": "Running"}))).unwrap();
        fixture.run_tasks().await;
        assert_eq!(phase(&fixture), "Running");

        fixture.cloud.set_reachability(Reachability::Up);
        fixture.run_tasks().await;
        assert_eq!(phase(&fixture), "Pending");
    }

    #[tokio::test]
    async fn a_report_says_nothing_of_another_pod_of_that_name() {
        let (fixture, overlay) = start("Pending");
        overlay.report(&Resource::pods(), pod("2", json!({"phase": "Running"}))).unwrap();
        assert_eq!(phase(&fixture), "Pending");
    }

    #[tokio::test]
    async fn a_pod_that_a_shutdown_ended_runs_at_the_next_start_unless_it_is_deleted() {
        let ended = [pod("1", json!({"phase": "Failed", "reason": "Terminated"}))];
        let (fixture, overlay) = start("Running");
        fixture.list(&fixture.cache.own_pods(), 2, &ended);
        assert_eq!(phase(&fixture), "Failed");
        overlay.show_stored();
        assert_eq!(phase(&fixture), "Running");
        overlay.report(&Resource::pods(), pod("1", json!({"phase": "Failed"}))).unwrap();
        overlay.withdraw_pod("a/p", "1");
        assert_eq!(phase(&fixture), "Running", "it was rejected for a device, and is admitted again");

        fixture.list(&fixture.cache.own_pods(), 3, &[]);
        assert_eq!(overlay.interrupted.count(), 0);
    }
}
