//! What kubelet has reported while offline. Readers see it in place of the cloud's version until
//! the cloud is back; kubelet then finds the difference and reports again.

use std::{collections::BTreeSet, sync::Arc};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Cache, Rewriter};
use crate::{
    api::{Encoding, Malformed, Object, Resource},
    store::Urgency,
    upstream::Via,
};

/// A whole object that names its kind. There is one at most for each held Pod of this node, for
/// the Node and for its CSINode.
#[derive(Serialize, Deserialize)]
pub struct Reported {
    resource: String,
    object: Value,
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
        self.overlay.put(
            &format!("{resource} {}", item.key()),
            Reported { resource: resource.to_string(), object },
            Urgency::Second,
        );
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

    pub(super) fn show_stored_overlay(&self) {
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
    }
}
