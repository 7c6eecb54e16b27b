//! Keeps only the endpoints on this node, or in this pool, of the Services that ask for that.

use serde::{Deserialize, Serialize};

use super::{Inputs, Outcome, Spec};
use crate::api::{Field, Malformed, Object, Part, Verb};

/// As flags and live settings name this filter.
pub const NAME: &str = "servicetopology";

/// The filter, for EndpointSlices.
pub const SLICES: Spec = Spec {
    name: NAME,
    resource: "endpointslices.discovery.k8s.io",
    verbs: &[Verb::List, Verb::Watch],
    agents: &["kube-proxy", "coredns", "nginx-ingress-controller"],
    acts: |_| true,
    has_same_inputs: |a, b| (&a.node, &a.members, &a.topology) == (&b.node, &b.members, &b.topology),
    apply: slice,
};

/// The filter, for Endpoints.
pub const ENDPOINTS: Spec = Spec { resource: "endpoints", apply: endpoints, ..SLICES };

/// How near an endpoint must be.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Topology {
    Node,
    Pool,
}

impl Topology {
    /// From the annotation `openyurt.io/topologyKeys`.
    pub fn of(service: &Object) -> Option<Self> {
        match &*Part::of(service).annotation("openyurt.io/topologyKeys").ok()?? {
            "kubernetes.io/hostname" => Some(Self::Node),
            "openyurt.io/nodepool" | "kubernetes.io/zone" => Some(Self::Pool),
            _ => None,
        }
    }

    fn includes(self, inputs: &Inputs, node: &str) -> bool {
        node == inputs.node || (self == Self::Pool && inputs.members.contains(node))
    }
}

fn reach_of(inputs: &Inputs, namespace: &str, service: &str) -> Option<Topology> {
    (!inputs.topology.is_empty()).then(|| inputs.topology.get(&Object::key_of(namespace, service)).copied())?
}

fn slice(inputs: &Inputs, object: &Object, slice: Part) -> Outcome {
    let service = object.label("kubernetes.io/service-name");
    let Some(reach) = service.and_then(|service| reach_of(inputs, object.namespace(), service)) else {
        return Ok(Some(slice));
    };
    let keep = |endpoint: Part| Ok(reach.includes(inputs, &node_of(&endpoint)?).then_some(endpoint));
    slice.edit_list(Field("endpoints", 2), keep).map(Some)
}

/// Empty if the endpoint names none. Version v1beta1 has it in a map, which v1 keeps as deprecated.
fn node_of(endpoint: &Part) -> Result<String, Malformed> {
    let mut node = endpoint.text(Field("nodeName", 6))?;
    for map in ["topology", "deprecatedTopology"] {
        if node.is_empty() {
            node = endpoint.entry(Field(map, 5), "kubernetes.io/hostname")?.unwrap_or_default();
        }
    }
    Ok(node)
}

fn endpoints(inputs: &Inputs, object: &Object, endpoints: Part) -> Outcome {
    const LISTS: [Field; 2] = [Field("addresses", 1), Field("notReadyAddresses", 2)];
    let Some(reach) = reach_of(inputs, object.namespace(), object.name()) else { return Ok(Some(endpoints)) };
    let keep = |address: Part| Ok(reach.includes(inputs, &address.text(Field("nodeName", 4))?).then_some(address));
    // A subset without addresses is not valid.
    let subset = |subset: Part| {
        let subset = subset.edit_list(LISTS[0], keep)?.edit_list(LISTS[1], keep)?;
        Ok((subset.list(LISTS[0])?.len() + subset.list(LISTS[1])?.len() > 0).then_some(subset))
    };
    endpoints.edit_list(Field("subsets", 2), subset).map(Some)
}
