//! What add-ons have written to this Node and its Pods while offline. Unlike kubelet they do not write again, so each
//! amendment is shown in the overlay until it has been delivered with its writer's credential.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use http::{Method, StatusCode};
use serde::{Deserialize, Serialize};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tracing::warn;

use super::{
    overlay::{AmendmentsByUid, Overlay},
    redelivery::{self, Failures},
    sender::Sender,
};
use crate::{
    api::{Amendment, Object, Resource, Status, Target, Verb},
    cache::{Cache, Observer},
    identity::{Caller, Identity},
    store::{Store, Table, Urgency},
    sys::{retries::Retry, tasks::Tasks},
    upstream::{self, Call, Credential},
};

/// What the API server allows for one object's annotations.
const OBJECT_LIMIT: usize = 256 << 10;
const WRITER_LIMIT: usize = 1 << 20;
const TOTAL_LIMIT: usize = 4 << 20;
/// How long a delivered amendment is still shown, if the cloud's watch has not brought it yet.
const ARRIVAL_LIMIT: Duration = Duration::from_secs(5);
const ARRIVAL_POLL: Duration = Duration::from_millis(20);

/// All that one writer has changed in one object by one kind of request. No two of an object change the same thing.
#[derive(Clone, Serialize, Deserialize)]
struct Pending {
    /// Empty for the Node.
    namespace: String,
    name: String,
    uid: String,
    writer: Identity,
    sender: Sender,
    /// A writer may have the right to only one of update and patch.
    is_update: bool,
    is_of_status: bool,
    amendment: Amendment,
}

impl Pending {
    fn resource(&self) -> Resource {
        if self.namespace.is_empty() { Resource::nodes() } else { Resource::pods() }
    }

    fn path(&self) -> String {
        self.resource().path_of(&self.namespace, &self.name)
    }

    fn key(&self) -> String {
        format!("{} {} {} {} {}", self.path(), self.uid, self.writer, self.is_update, self.is_of_status)
    }
}

/// How one attempt at a delivery has ended.
enum Attempt {
    /// With the object's new resourceVersion.
    Delivered(u64),
    ObjectGone,
    Failed {
        cause: String,
        is_refusal: bool,
    },
}

/// The amendments that wait on disk for the cloud.
pub struct Amendments {
    cache: Arc<Cache>,
    overlay: Arc<Overlay>,
    pending: Table<Pending>,
    changed: watch::Sender<()>,
}

impl Amendments {
    /// What is stored is shown when this returns. Its task delivers whenever the cloud is up.
    pub fn start(cache: &Arc<Cache>, overlay: &Arc<Overlay>, store: &Store, tasks: &Tasks) -> Arc<Self> {
        let amendments = Arc::new(Self {
            cache: Arc::clone(cache),
            overlay: Arc::clone(overlay),
            pending: Table::load(store, "amendment"),
            changed: watch::Sender::default(),
        });
        amendments.show();
        cache.add_observer(&amendments);
        tasks.spawn(Arc::clone(&amendments).deliver_all());
        amendments
    }

    /// How many wait.
    pub fn count(&self) -> usize {
        self.pending.count()
    }

    /// Takes a change of the object with this UID. The error is the writer's answer.
    pub fn add(&self, writer: &Caller, target: &Target, uid: &str, amendment: &Amendment) -> Result<(), Status> {
        if amendment.is_empty() {
            return Ok(());
        }
        let mut new = Pending {
            namespace: target.namespace.clone(),
            name: target.name.clone(),
            uid: uid.into(),
            writer: writer.identity.clone(),
            sender: Sender::of(&writer.credential),
            is_update: target.verb == Verb::Update,
            is_of_status: !target.subresource.is_empty(),
            amendment: amendment.clone(),
        };
        let key = new.key();
        if let Some(earlier) = self.pending.get(&key) {
            new.amendment = earlier.amendment.followed_by(amendment);
        }
        self.check_room(&key, &new)?;
        let others = self.pending.scan(&format!("{} {uid} ", new.path()));
        // The resourceVersion does not move offline, so it cannot show that an update was made from an older copy.
        let would_undo =
            |other: &Pending| other.writer != new.writer && other.amendment.without(amendment) != other.amendment;
        if new.is_update && others.iter().any(|(_, other)| would_undo(other)) {
            return Err(Status::conflict(&target.resource, &target.name));
        }
        for (other_key, other) in others {
            let left = other.amendment.without(amendment);
            if left.is_empty() {
                self.pending.remove_within(&other_key, Urgency::SoonIfAffordable);
            } else if left != other.amendment {
                self.pending.put(
                    &other_key,
                    Pending { amendment: left, ..(*other).clone() },
                    Urgency::SoonIfAffordable,
                );
            }
        }
        self.pending.put(&key, new, Urgency::SoonIfAffordable);
        self.show();
        Ok(())
    }

    fn check_room(&self, key: &str, new: &Pending) -> Result<(), Status> {
        let size = new.amendment.size();
        if size > OBJECT_LIMIT {
            return Err(Status::too_large(OBJECT_LIMIT));
        }
        let others = |counts: &dyn Fn(&Pending) -> bool| {
            self.pending.sum("", |of, other| if of != key && counts(other) { other.amendment.size() } else { 0 })
        };
        if size + others(&|other| other.writer == new.writer) > WRITER_LIMIT || size + others(&|_| true) > TOTAL_LIMIT {
            return Err(Status::unavailable(
                "the API server is unreachable, and the hub holds too many changes for it",
            ));
        }
        Ok(())
    }

    /// Whether an amendment of this object by this writer waits.
    pub fn has_any(&self, writer: &Identity, target: &Target) -> bool {
        self.pending.scan(&format!("{} ", target.object_path())).iter().any(|(_, pending)| pending.writer == *writer)
    }

    /// Returns once there is none.
    pub async fn until_delivered(&self, writer: &Identity, target: &Target) {
        let _ = self.changed.subscribe().wait_for(|()| !self.has_any(writer, target)).await;
    }

    /// Online, takes the caller's present token for its amendments: the one that made them may have expired.
    pub fn renew_sender(&self, caller: &Caller) {
        if !self.cache.cloud().is_up() {
            return;
        }
        for (key, pending) in self.pending.scan("").iter().filter(|(_, pending)| pending.writer == caller.identity) {
            let sender = Sender::of(&caller.credential);
            if sender != pending.sender {
                self.pending.put(key, Pending { sender, ..(**pending).clone() }, Urgency::Minute);
                self.changed.send_replace(());
            }
        }
    }

    fn show(&self) {
        let mut by_uid = AmendmentsByUid::new();
        for (_, pending) in self.pending.scan("") {
            let (_, all) = by_uid.entry(pending.uid.clone()).or_insert((pending.resource(), Amendment::default()));
            *all = all.followed_by(&pending.amendment);
        }
        self.overlay.set_amendments(by_uid);
        self.changed.send_replace(());
    }

    /// In rounds, so that one which fails does not hold up the rest.
    async fn deliver_all(self: Arc<Self>) {
        let (cloud, retry, mut failures) = (self.cache.cloud(), Retry::default(), BTreeMap::new());
        let mut changes = self.changed.subscribe();
        while changes.wait_for(|()| self.count() > 0).await.is_ok() {
            if !cloud.is_up() {
                failures.clear();
                cloud.until_up().await;
            }
            // Another cluster must get neither the change nor its writer's token.
            let again = if cloud.state().accepts_node && self.cache.history.check(&self.cache).await.is_ok() {
                self.deliver_round(&mut failures).await
            } else {
                Some((redelivery::SHORT_PAUSE, "the API server does not answer the node's own requests".into()))
            };
            let Some((pause, cause)) = again else {
                retry.clear();
                continue;
            };
            retry.failed("deliver what an add-on wrote offline", cause);
            let _ = tokio::join!(sleep(redelivery::SHORT_PAUSE), timeout(pause, changes.changed()));
        }
    }

    /// If one is left to try again, returns the pause before that and the cause. `failures` is by key.
    async fn deliver_round(&self, failures: &mut BTreeMap<String, Failures>) -> Option<(Duration, String)> {
        let mut again = Vec::new();
        for (key, _) in self.pending.scan("") {
            let Some(pending) = self.pending.get(&key) else { continue };
            let attempt = match self.attempt(&pending).await {
                Ok(attempt) => attempt,
                Err(error) if !self.cache.cloud().is_up() => return Some((redelivery::SHORT_PAUSE, error.to_string())),
                Err(error) => Attempt::Failed { cause: error.to_string(), is_refusal: false },
            };
            match attempt {
                Attempt::Delivered(version) => self.until_arrived(&pending, version).await,
                Attempt::ObjectGone => {}
                Attempt::Failed { cause, is_refusal } => {
                    if let Some(pause) = failures.entry(key.clone()).or_default().add(Instant::now(), is_refusal) {
                        again.push((pause, cause));
                        continue;
                    }
                    warn!(object = pending.path(), cause, "dropping what an add-on wrote offline");
                }
            }
            // The link may have failed again meanwhile, and the writer added to it.
            if self.pending.get(&key).is_some_and(|now| now.amendment == pending.amendment) {
                self.pending.remove(&key);
                self.show();
            }
        }
        failures.retain(|key, _| self.pending.get(key).is_some());
        again.into_iter().min()
    }

    /// Makes the change to the object as the cloud has it now. The node reads that, since the writer may not be allowed to.
    async fn attempt(&self, pending: &Pending) -> Result<Attempt, upstream::Error> {
        let (cloud, path) = (self.cache.cloud(), pending.path());
        let current = cloud.call(&Credential::Node, Call::get(&path)).await?;
        // A node is refused a pod that is no longer bound to it, before it is told that there is none.
        let is_gone = current.status == StatusCode::NOT_FOUND
            || (current.status == StatusCode::FORBIDDEN && self.held_version(pending) == 0);
        if is_gone {
            return Ok(Attempt::ObjectGone);
        }
        if !current.status.is_success() {
            return Ok(Attempt::Failed { cause: current.message(), is_refusal: false });
        }
        let mut object = current.json()?;
        if object["metadata"]["uid"] != *pending.uid {
            return Ok(Attempt::ObjectGone);
        }
        let uri = if pending.is_of_status { format!("{path}/status") } else { path };
        let call = if pending.is_update {
            pending.amendment.apply_to_json(&mut object);
            Call::write(Method::PUT, &uri, object.to_string())
        } else {
            let patch = pending.amendment.merge_patch_of(&object).to_string();
            Call { content_type: "application/merge-patch+json", ..Call::write(Method::PATCH, &uri, patch) }
        };
        let reply = cloud.call(&pending.sender.credential(), call).await?;
        if !reply.status.is_success() {
            return Ok(Attempt::Failed { cause: reply.message(), is_refusal: redelivery::is_refusal(reply.status) });
        }
        Ok(Attempt::Delivered(Object::from_json(&reply.json()?).map_or(0, |written| written.version())))
    }

    /// 0 if the node's collections do not have the object.
    fn held_version(&self, pending: &Pending) -> u64 {
        let key = Object::key_of(&pending.namespace, &pending.name);
        self.cache.version_of_object(&Identity::node(), &pending.resource(), &key)
    }

    /// Without this wait, kubelet would see a readiness gate close and open again.
    async fn until_arrived(&self, pending: &Pending, version: u64) {
        let arrived = async {
            while (1..version).contains(&self.held_version(pending)) {
                sleep(ARRIVAL_POLL).await;
            }
        };
        let _ = timeout(ARRIVAL_LIMIT, arrived).await;
    }
}

impl Observer for Amendments {
    fn cluster_changed(&self) {
        self.show();
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::{cache::testing::Fixture, offline::Offline, spelling::assert_spelled};

    #[test]
    fn it_is_stored_as_released() {
        assert_spelled::<Pending>(json!({
            "namespace": "a", "name": "p", "uid": "1", "writer": "w", "sender": {"Token": "dA=="},
            "is_update": true, "is_of_status": true, "amendment": {"annotations": {"a": null}, "conditions": {}},
        }));
    }

    fn pod(name: &str, annotations: Value) -> Value {
        json!({"metadata": {"namespace": "a", "name": name, "uid": name, "annotations": annotations}, "status": {}})
    }

    fn annotate(offline: &Offline, writer: &str, name: &str, annotations: Value) -> Result<(), Status> {
        write(offline, Method::PATCH, writer, name, annotations)
    }

    fn write(offline: &Offline, method: Method, writer: &str, name: &str, annotations: Value) -> Result<(), Status> {
        let [old, new] = [json!({}), annotations].map(|of| Object::from_json(&pod(name, of)).unwrap());
        let uri = format!("/api/v1/namespaces/a/pods/{name}/status").parse().unwrap();
        let target = Target::parse(&method, &uri).unwrap().unwrap();
        let writer = Caller { identity: Identity::from_key(writer), credential: Credential::None };
        offline.amendments.add(&writer, &target, name, &Amendment::between(&Resource::pods(), &old, &new).unwrap())
    }

    #[tokio::test]
    async fn the_last_writer_wins_and_kubelets_report_hides_no_amendment() {
        let fixture = Fixture::new();
        let Fixture { cache, store, tasks, .. } = &fixture;
        fixture.list(&cache.own_pods(), 1, &[pod("p", json!({}))]);
        let offline = Offline::start(cache, store, tasks);
        annotate(&offline, "z", "p", json!({"ip": "1", "of-z": "1"})).unwrap();
        annotate(&offline, "a", "p", json!({"ip": "2"})).unwrap();
        let mut report = pod("p", json!({}));
        (report["kind"], report["apiVersion"], report["status"]) =
            ("Pod".into(), "v1".into(), json!({"phase": "Running"}));
        offline.overlay.report(&Resource::pods(), report).unwrap();

        let reported = offline.overlay.reported(&Resource::pods(), "a/p").unwrap();
        for shown in [fixture.shown(&cache.own_pods(), "a/p"), reported] {
            assert_eq!(shown["metadata"]["annotations"], json!({"ip": "2", "of-z": "1"}));
            assert_eq!(shown["status"]["phase"], "Running");
        }
    }

    #[tokio::test]
    async fn an_update_does_not_undo_what_another_writer_has_changed() {
        let Fixture { cache, store, tasks, .. } = Fixture::new();
        let offline = Offline::start(&cache, &store, &tasks);
        let update = |writer, annotations| write(&offline, Method::PUT, writer, "p", annotations).map_err(|of| of.code);
        assert_eq!(update("a", json!({"ip": "1"})), Ok(()));
        assert_eq!(update("a", json!({"ip": "2"})), Ok(()));
        assert_eq!(update("b", json!({"ip": "1", "of-b": "1"})), Err(StatusCode::CONFLICT));
        assert_eq!(update("b", json!({"of-b": "1"})), Ok(()));
    }

    #[tokio::test]
    async fn one_writer_leaves_room_for_the_others() {
        let Fixture { cache, store, tasks, .. } = Fixture::new();
        let offline = Offline::start(&cache, &store, &tasks);
        let fill = |writer: &str| {
            let large = || json!({"a": "x".repeat(OBJECT_LIMIT - 100)});
            (0..20).take_while(|index| annotate(&offline, writer, &format!("{writer}{index}"), large()).is_ok()).count()
        };
        assert!(annotate(&offline, "a", "p", json!({"a": "x".repeat(OBJECT_LIMIT)})).is_err());
        assert_eq!(["a", "b", "c", "d", "e"].map(fill), [4, 4, 4, 4, 0]);
    }
}
