//! What several parts of the hub read from a Pod, or change in one.

use serde_json::Value;

use super::{Field, Malformed, Object, Part, elements};

/// Its namespace and its name.
pub fn namespace_and_name(pod: &Value) -> (&str, &str) {
    let text = |field| pod["metadata"][field].as_str().unwrap_or_default();
    (text("namespace"), text("name"))
}

/// As `namespace/name`.
pub fn key_of(pod: &Value) -> String {
    let (namespace, name) = namespace_and_name(pod);
    Object::key_of(namespace, name)
}

/// The name of its service account.
pub fn account_of(pod: &Value) -> &str {
    pod["spec"]["serviceAccountName"].as_str().unwrap_or("default")
}

/// Its init containers, then the others.
pub fn containers(pod: &Value) -> impl Iterator<Item = &Value> {
    elements(&pod["spec"]["initContainers"]).chain(elements(&pod["spec"]["containers"]))
}

/// Whether its spec asks for a ResourceClaim.
pub fn has_resource_claims(pod: &Value) -> bool {
    elements(&pod["spec"]["resourceClaims"]).next().is_some()
}

/// Whether it stands for a static pod, which kubelet starts from its own file.
pub fn is_mirror_pod(pod: &Value) -> bool {
    pod["metadata"]["annotations"]["kubernetes.io/config.mirror"].is_string()
}

/// A copy in which each container and each init container is what `edit` makes of it.
pub fn edit_containers(pod: &Part, edit: impl Fn(Part) -> Result<Part, Malformed>) -> Result<Part, Malformed> {
    const SPEC: Field = Field("spec", 2);
    let edit = |container| edit(container).map(Some);
    let spec = pod.get(SPEC)?.edit_list(Field("containers", 2), edit)?;
    pod.with(SPEC, &spec.edit_list(Field("initContainers", 20), edit)?)
}
