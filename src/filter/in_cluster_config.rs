//! Takes the kubeconfig out of kube-proxy's configuration, so that it finds the hub as any pod does.

use super::{Inputs, Outcome, Spec, master_service};
use crate::api::{Field, Object, Part, Verb};

/// The filter `inclusterconfig`.
pub const SPEC: Spec = Spec {
    name: "inclusterconfig",
    resource: "configmaps",
    verbs: &[Verb::Get, Verb::List, Verb::Watch],
    agents: &["kubelet"],
    // Otherwise kube-proxy would dial the cluster IP that it has yet to set up.
    acts: |inputs| inputs.is_enabled(&master_service::SPEC) && inputs.advertised().is_some(),
    has_same_inputs: Inputs::leads_pods_alike,
    apply,
};

const DATA: Field = Field("data", 2);
const FILE: &str = "config.conf";

fn apply(_: &Inputs, object: &Object, config_map: Part) -> Outcome {
    let file = if object.key() == "kube-system/kube-proxy" { config_map.entry(DATA, FILE)? } else { None };
    let Some(file) = file else { return Ok(Some(config_map)) };
    let comment_out = |line: &str| match line.split_once(':') {
        Some((key, value)) if key.trim() == "kubeconfig" && !value.contains(':') => {
            line.replacen("kubeconfig", "#kubeconfig", 1)
        }
        _ => line.into(),
    };
    let edited = String::from_iter(file.split_inclusive('\n').map(comment_out));
    Ok(Some(if edited == file { config_map } else { config_map.with_entry(DATA, FILE, &edited)? }))
}
