//! Hides from kube-proxy the Services that only the cloud can reach.

use super::{Inputs, Outcome, Spec};
use crate::api::{Field, Object, Part, Verb};

/// The filter `discardcloudservice`.
pub const SPEC: Spec = Spec {
    name: "discardcloudservice",
    resource: "services",
    verbs: &[Verb::List, Verb::Watch],
    agents: &["kube-proxy"],
    acts: |_| true,
    has_same_inputs: |_, _| true,
    apply,
};

fn apply(_: &Inputs, object: &Object, service: Part) -> Outcome {
    let is_discarded = object.key() == "kube-system/x-tunnel-server-internal-svc"
        || (service.annotation("svc.openyurt.io/discard")?.as_deref() == Some("true")
            && service.get(Field("spec", 2))?.text(Field("type", 4))? == "LoadBalancer");
    Ok((!is_discarded).then_some(service))
}
