//! What kubelet has reported while offline. Readers see it in place of the cloud's version until
//! the cloud is back; kubelet then finds the difference and reports again.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Cache;
use crate::{
    api::{Encoding, Malformed, Object, Resource, Shape},
    store::Urgency,
};

/// A whole object that names its kind. There is one at most for each held Pod of this node, for
/// the Node and for its CSINode.
#[derive(Serialize, Deserialize)]
pub struct Reported {
    resource: String,
    object: Value,
}

impl Cache {
    pub fn reported(&self, resource: &Resource, key: &str) -> Option<Value> {
        self.overlay.get(&format!("{resource} {key}")).map(|reported| reported.object.clone())
    }

    pub fn report(&self, resource: &Resource, object: Value) -> Result<(), Malformed> {
        let key = format!("{resource} {}", self.show(resource, &object)?.key());
        self.overlay.put(&key, Reported { resource: resource.to_string(), object }, Urgency::Second);
        if self.cloud.is_up() {
            self.drop_overlay();
        }
        Ok(())
    }

    fn show(&self, resource: &Resource, object: &Value) -> Result<Object, Malformed> {
        let (_, object) = Object::from_standalone(Encoding::Json, &serde_json::to_vec(object)?)?;
        for entry in
            self.all().iter().filter(|entry| entry.key.scope.resource == *resource && entry.key.shape == Shape::Whole)
        {
            entry.collection.set_override(&object);
        }
        Ok(object)
    }

    pub(super) fn show_stored_overlay(&self) {
        self.overlay.retain(|_, reported| {
            reported.resource.parse().and_then(|resource| self.show(&resource, &reported.object)).is_ok()
        });
    }

    pub(super) fn drop_overlay(&self) {
        self.overlay.retain(|_, _| false);
        self.all().iter().for_each(|entry| entry.collection.clear_overrides());
    }
}
