//! Points containers that set `KUBERNETES_SERVICE_HOST` or `_PORT` themselves at the hub.

use super::{Inputs, Outcome, Spec};
use crate::api::{Field, Object, Part, Verb, pod::edit_containers};

/// The filter's name.
pub const NAME: &str = "serviceenvupdater";

/// For a container's `env`.
pub const PODS: Spec = Spec {
    name: NAME,
    resource: "pods",
    verbs: &[Verb::Get, Verb::List, Verb::Watch, Verb::Patch],
    agents: &["kubelet"],
    acts: |inputs| inputs.hub().is_some(),
    has_same_inputs: Inputs::leads_pods_alike,
    apply,
};

/// For its `envFrom`.
pub const CONFIG_MAPS: Spec =
    Spec { resource: "configmaps", verbs: &[Verb::Get, Verb::List, Verb::Watch], apply: apply_to_config_map, ..PODS };

const DATA: Field = Field("data", 2);
const HOST: &str = "KUBERNETES_SERVICE_HOST";
const PORT: &str = "KUBERNETES_SERVICE_PORT";

fn apply(inputs: &Inputs, object: &Object, pod: Part) -> Outcome {
    let Some(hub) = inputs.hub().filter(|_| object.mentions(HOST) || object.mentions(PORT)) else {
        return Ok(Some(pod));
    };
    let variable = |variable: Part| {
        Ok(Some(match &*variable.text(Field("name", 1))? {
            HOST => variable.with_text(Field("value", 2), &hub.ip().to_string())?,
            PORT => variable.with_text(Field("value", 2), &hub.port().to_string())?,
            _ => variable,
        }))
    };
    edit_containers(&pod, |container| container.edit_list(Field("env", 7), variable)).map(Some)
}

fn apply_to_config_map(inputs: &Inputs, _: &Object, mut config_map: Part) -> Outcome {
    let Some(hub) = inputs.hub() else { return Ok(Some(config_map)) };
    for (key, value) in [(HOST, hub.ip().to_string()), (PORT, hub.port().to_string())] {
        if config_map.entry(DATA, key)?.is_some() {
            config_map = config_map.with_entry(DATA, key, &value)?;
        }
    }
    Ok(Some(config_map))
}
