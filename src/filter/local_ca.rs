//! Adds the node-local CA to the bundle that kubelet mounts beside each pod's token.

use super::{Inputs, Outcome, Spec};
use crate::api::{Field, Object, Part, Verb};

/// It has no switch of its own: without it, the other filters would send pods to a server that they distrust.
pub const SPEC: Spec = Spec {
    name: "localca",
    resource: "configmaps",
    verbs: &[Verb::Get, Verb::List, Verb::Watch],
    agents: &["kubelet"],
    acts: |inputs| authority(inputs).is_some(),
    has_same_inputs: Inputs::leads_pods_alike,
    apply,
};

const DATA: Field = Field("data", 2);
const FILE: &str = "ca.crt";

fn authority(inputs: &Inputs) -> Option<&str> {
    inputs.hub().and(inputs.route.as_ref()?.local_ca.as_deref())
}

fn apply(inputs: &Inputs, object: &Object, config_map: Part) -> Outcome {
    let bundle = if object.name() == "kube-root-ca.crt" { config_map.entry(DATA, FILE)? } else { None };
    let Some((bundle, authority)) = bundle.zip(authority(inputs)) else { return Ok(Some(config_map)) };
    let gap = if bundle.ends_with('\n') { "" } else { "\n" };
    config_map.with_entry(DATA, FILE, &format!("{bundle}{gap}{authority}")).map(Some)
}
