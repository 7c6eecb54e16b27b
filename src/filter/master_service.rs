//! Points the `kubernetes` Service at the hub. kubelet makes pods' `KUBERNETES_SERVICE_*` from it.

use super::{Inputs, Outcome, Spec};
use crate::api::{Field, Malformed, Object, Part, Verb};

/// The filter `masterservice`.
pub const SPEC: Spec = Spec {
    name: "masterservice",
    resource: "services",
    verbs: &[Verb::List, Verb::Watch],
    agents: &["kubelet"],
    acts: |inputs| inputs.advertised().is_some(),
    has_same_inputs: Inputs::leads_pods_alike,
    apply,
};

/// The key of the Service, and of its EndpointSlice.
pub const KEY: &str = "default/kubernetes";

fn apply(inputs: &Inputs, object: &Object, service: Part) -> Outcome {
    let Some((host, port)) = (object.key() == KEY).then(|| inputs.advertised()).flatten() else {
        return Ok(Some(service));
    };
    let spec = with_https_port(&service.get(Field("spec", 2))?, Field("ports", 1), port)?
        .with_text(Field("clusterIP", 3), &host)?
        .with_list(Field("clusterIPs", 18), &[service.string(&host)])?;
    service.with(Field("spec", 2), &spec).map(Some)
}

/// A Service's ports and a slice's have these two fields in common.
pub fn with_https_port(owner: &Part, ports: Field, number: u16) -> Result<Part, Malformed> {
    owner.edit_list(ports, |port| {
        Ok(Some(if port.text(Field("name", 1))? == "https" {
            port.with_number(Field("port", 3), number)?
        } else {
            port
        }))
    })
}
