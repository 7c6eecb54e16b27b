//! Hides a NodePort or LoadBalancer Service from the pools that it is not to listen in.

use super::{Inputs, Outcome, Spec};
use crate::api::{Field, Object, Part, Verb};

/// As flags and live settings name this filter.
pub const NAME: &str = "nodeportisolation";

/// The filter `nodeportisolation`.
pub const SPEC: Spec = Spec {
    name: NAME,
    resource: "services",
    verbs: &[Verb::List, Verb::Watch],
    agents: &["kube-proxy"],
    acts: |inputs| !inputs.pool.is_empty(),
    has_same_inputs: |a, b| a.pool == b.pool,
    apply,
};

fn apply(inputs: &Inputs, _: &Object, service: Part) -> Outcome {
    let Some(pools) = service.annotation("nodeport.openyurt.io/listen")? else { return Ok(Some(service)) };
    let has_node_ports =
        matches!(&*service.get(Field("spec", 2))?.text(Field("type", 4))?, "NodePort" | "LoadBalancer");
    Ok((!has_node_ports || listens(&pools, &inputs.pool)).then_some(service))
}

/// The first mention of the pool decides, and failing that a `*`.
fn listens(pools: &str, pool: &str) -> bool {
    let mut mentions = pools.split(',').map(str::trim);
    match mentions.clone().find(|mention| mention.strip_prefix('-').unwrap_or(mention) == pool) {
        Some(mention) => mention == pool,
        None => mentions.any(|mention| mention == "*"),
    }
}
