//! Hides from kubelet the pods that it has rejected offline and is to admit again.

use super::{Inputs, Outcome, Spec};
use crate::api::{Object, Part, Verb};

/// It has no switch, and acts only while there is such a pod.
pub const SPEC: Spec = Spec {
    name: "rejectedpods",
    resource: "pods",
    verbs: &[Verb::List, Verb::Watch],
    agents: &["kubelet"],
    acts: |inputs| !inputs.withheld.is_empty(),
    has_same_inputs: |one, other| one.withheld == other.withheld,
    apply,
};

fn apply(inputs: &Inputs, object: &Object, pod: Part) -> Outcome {
    Ok((!inputs.withheld.contains(object.uid())).then_some(pod))
}
