//! Makes the hub the one endpoint of the `kubernetes` Service, for pods that use its name or cluster IP.

use super::{Inputs, Outcome, Spec, master_service};
use crate::api::{Field, Object, Part, Verb};

/// The filter `forwardkubesvctraffic`.
pub const SPEC: Spec = Spec {
    name: "forwardkubesvctraffic",
    resource: "endpointslices.discovery.k8s.io",
    verbs: &[Verb::List, Verb::Watch],
    agents: &["kube-proxy"],
    // It also catches pods that were never given the local CA.
    acts: |inputs| {
        inputs.hub().is_some()
            && (inputs.forward_kube_service || inputs.route.as_ref().is_some_and(|route| !route.is_local))
    },
    has_same_inputs: Inputs::leads_pods_alike,
    apply,
};

fn apply(inputs: &Inputs, object: &Object, slice: Part) -> Outcome {
    let Some(hub) = inputs.hub().filter(|_| object.key() == master_service::KEY) else { return Ok(Some(slice)) };
    if slice.text(Field("addressType", 4))? != if hub.is_ipv4() { "IPv4" } else { "IPv6" } {
        return Ok(Some(slice));
    }
    let endpoint = slice
        .blank()
        .with_list(Field("addresses", 1), &[slice.string(&hub.ip().to_string())])?
        .with(Field("conditions", 2), &slice.blank().with_bool(Field("ready", 1), true)?)?;
    master_service::with_https_port(
        &slice.with_list(Field("endpoints", 2), &[endpoint])?,
        Field("ports", 3),
        hub.port(),
    )
    .map(Some)
}
