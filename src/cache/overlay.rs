//! What kubelet has reported while offline. Readers see it in place of the cloud's version until
//! the cloud is back; kubelet then finds the difference and reports again.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Cache;
use crate::{
    api::{Encoding, Malformed, Object, Resource},
    collection::{Batch, Rewriter},
    offline::shutdown,
    store::Urgency,
    upstream::Via,
};

/// A node that is still up this long after kubelet stopped its pods was not shut down after all.
const SHUTDOWN_LIMIT: Duration = Duration::from_secs(1800);

/// A whole object that names its kind. There is one at most for each held Pod of this node, for
/// the Node and for its CSINode.
#[derive(Serialize, Deserialize)]
pub struct Reported {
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

impl Cache {
    pub fn reported(&self, resource: &Resource, key: &str) -> Option<Value> {
        self.overlay.get(&format!("{resource} {key}")).map(|reported| reported.object.clone())
    }

    pub fn report(&self, resource: &Resource, object: Value) -> Result<(), Malformed> {
        let item = as_item(&object)?;
        self.overlay.put(&format!("{resource} {}", item.key()), Reported::new(resource, object), Urgency::Second);
        self.show_overlay_of(resource);
        if *resource == Resource::pods() {
            self.correct(&item);
        }
        if self.cloud.is_up() {
            self.drop_overlay();
        }
        Ok(())
    }

    fn overlaid_resources(&self) -> BTreeSet<Resource> {
        self.overlay.scan("").iter().filter_map(|(_, reported)| reported.resource.parse().ok()).collect()
    }

    fn show_overlay_of(&self, resource: &Resource) {
        let reported = self.overlay.scan(&format!("{resource} "));
        let reported = BTreeSet::from_iter(reported.iter().filter_map(|(_, reported)| as_item(&reported.object).ok()));
        let rewriter: Rewriter = Arc::new(move |item| {
            let shown =
                reported.get(item).filter(|shown| shown.uid() == item.uid() && item.encoding() == Encoding::Json)?;
            shown.at_version(item.version()).ok()
        });
        self.set_rewriter(resource, Some(rewriter));
    }

    /// Notes the pods that the cloud has just recorded as ended by a shutdown of this node.
    pub(super) fn note_interrupted(&self, batch: &Batch) {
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
    pub(super) fn set_interrupted(&self, pod: &Object) {
        match pod.to_json().ok().as_ref().and_then(shutdown::resumed) {
            Some(mut resumed) => {
                resumed["kind"] = "Pod".into();
                resumed["apiVersion"] = "v1".into();
                self.interrupted.put(pod.uid(), Reported::new(&Resource::pods(), resumed), Urgency::Second);
            }
            None => self.interrupted.remove(pod.uid()),
        }
    }

    pub(super) fn expire_interrupted(&self) {
        self.interrupted.retain(|_, pod| pod.at.is_none_or(|at| at.elapsed() < SHUTDOWN_LIMIT));
    }

    /// The hub cannot tell its own restart from the node's. If kubelet has outlived it, kubelet reports again.
    pub(super) fn show_stored_overlay(&self) {
        self.overlay.retain(|_, reported| shutdown::outlives_a_boot(&reported.object));
        // These stay stored until the cloud is back, for any further boot.
        for (_, pod) in self.interrupted.scan("") {
            let key = as_item(&pod.object).map(|item| format!("{} {}", pod.resource, item.key()));
            if let Some(key) = key.ok().filter(|key| self.overlay.get(key).is_none()) {
                self.overlay.put(&key, Reported::new(&Resource::pods(), pod.object.clone()), Urgency::Second);
            }
        }
        self.overlaid_resources().iter().for_each(|resource| self.show_overlay_of(resource));
    }

    /// Where only heartbeats reach the cloud, kubelet reports its Node there, and its Pods here.
    pub(super) async fn follow_heartbeat(self: Arc<Self>) {
        let (mut state, nodes) = (self.cloud.heartbeat().watch(), Resource::nodes());
        while state.changed().await.is_ok() {
            if state.borrow().via == Via::Peer {
                self.set_rewriter(&nodes, None);
                self.overlay.retain(|_, reported| reported.resource != nodes.to_string());
            }
        }
    }

    pub(super) fn drop_overlay(&self) {
        self.overlaid_resources().iter().for_each(|resource| self.set_rewriter(resource, None));
        self.overlay.retain(|_, _| false);
        self.interrupted.retain(|_, pod| pod.at.is_some());
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::spelling::assert_spelled;

    #[test]
    fn it_is_stored_as_released() {
        assert_spelled::<Reported>(json!({"resource": "/v1/pods", "object": {}}));
    }
}
