//! Offline, lets kubelet start a container whose `imagePullPolicy` is `Always` from the image that is on the node.

use serde_json::Value;

use super::{Inputs, Outcome, Spec};
use crate::api::{Field, Object, Part, Verb, kubelet_minor, pod::edit_containers};

/// The filter that `--use-present-images` turns on.
pub const SPEC: Spec = Spec {
    name: "presentimages",
    resource: "pods",
    verbs: &[Verb::List, Verb::Watch],
    agents: &["kubelet"],
    acts: |inputs| inputs.may_change_pull_policy,
    has_same_inputs: |one, other| one.is_offline == other.is_offline,
    apply,
};

const POLICY: Field = Field("imagePullPolicy", 14);

/// Before 1.31, kubelet restarts a container when any of its fields changes.
pub fn is_safe_on(node: &Value) -> bool {
    kubelet_minor(node).is_some_and(|minor| minor >= 31)
}

fn apply(inputs: &Inputs, object: &Object, pod: Part) -> Outcome {
    if !inputs.is_offline || !object.mentions("Always") {
        return Ok(Some(pod));
    }
    let container = |container: Part| match &*container.text(POLICY)? {
        "Always" => container.with_text(POLICY, "IfNotPresent"),
        _ => Ok(container),
    };
    edit_containers(&pod, container).map(Some)
}
