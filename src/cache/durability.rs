//! How soon a change to a collection must be on disk.

use serde_json::Value;

use super::Key;
use crate::{
    api::{Object, watch::Change},
    collection::{Batch, BatchKind, Event},
    store::Urgency,
};

/// That of the batch's most urgent event.
pub fn of(batch: &Batch, key: &Key, node: &str) -> Urgency {
    if batch.kind == BatchKind::Reset {
        return Urgency::Second;
    }
    batch.events.iter().map(|event| of_event(event, key, node)).min().unwrap_or(Urgency::Hour)
}

fn of_event(event: &Event, key: &Key, node: &str) -> Urgency {
    let resource = &key.scope.resource;
    let mentions_node = || event.previous.iter().chain([&event.object]).any(|object| object.mentions(node));
    match (&*resource.group, &*resource.plural) {
        ("", "configmaps" | "secrets") if key.owner.is_node() => Urgency::Second,
        // Its pods are stored at once, and must not come back without it.
        ("", "services") if key.owner.is_node() && event.change == Change::Added => Urgency::Second,
        ("", "endpoints") | ("discovery.k8s.io", "endpointslices") if mentions_node() => Urgency::Second,
        ("", "pods" | "nodes") if key.owner.is_node() && is_routine_status(event) => Urgency::Hour,
        ("", "pods" | "nodes") if key.owner.is_node() && mentions_node() => Urgency::Second,
        _ if key.owner.is_node() => Urgency::Soon,
        _ => Urgency::SoonIfAffordable,
    }
}

/// A status is not routine where kubelet reads it back after a boot: it would run a finished pod again, or wait for a
/// volume or a claim that it has had.
fn is_routine_status(event: &Event) -> bool {
    const LASTING: [&str; 10] = [
        "/spec",
        "/metadata/labels",
        "/metadata/annotations",
        "/metadata/deletionTimestamp",
        "/status/phase",
        "/status/resourceClaimStatuses",
        "/status/extendedResourceClaimStatus",
        "/status/volumesAttached",
        "/status/allocatable",
        "/status/nodeInfo/kubeletVersion",
    ];
    let decoded = |object: &Object| object.to_json().ok();
    let same = |(old, new): (Value, Value)| LASTING.iter().all(|path| old.pointer(path) == new.pointer(path));
    event.change == Change::Modified
        && event.previous.as_ref().and_then(decoded).zip(decoded(&event.object)).is_some_and(same)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::{Encoding, Resource, Scope, Shape};

    #[test]
    fn what_a_pod_needs_to_restart_is_urgent_and_routine_status_is_not() {
        let urgency = |resource, old: Option<Value>, new: Value| {
            let event = Event::put(Object::from_json(&new).unwrap(), old.map(|old| Object::from_json(&old).unwrap()));
            of_event(&event, &Key::of_node(Scope::all(resource), Shape::Whole, Encoding::Json), "n1")
        };
        let pod =
            |phase, restarts| json!({"spec": {"nodeName": "n1"}, "status": {"phase": phase, "restarts": restarts}});
        assert_eq!(urgency(Resource::pods(), None, pod("Pending", 0)), Urgency::Second);
        assert_eq!(urgency(Resource::pods(), Some(pod("Running", 0)), pod("Running", 1)), Urgency::Hour);
        assert_eq!(urgency(Resource::pods(), Some(pod("Running", 0)), pod("Succeeded", 0)), Urgency::Second);
        let node = |field: &str, value| json!({"metadata": {"name": "n1"}, "status": {field: value}});
        for (field, expected) in
            [("volumesAttached", Urgency::Second), ("allocatable", Urgency::Second), ("images", Urgency::Hour)]
        {
            assert_eq!(urgency(Resource::nodes(), Some(node(field, 0)), node(field, 1)), expected, "{field}");
        }
        let slice = |node| json!({"endpoints": [{"nodeName": node}]});
        assert_eq!(urgency(Resource::endpoint_slices(), Some(slice("n1")), slice("n2")), Urgency::Second);
        assert_eq!(urgency(Resource::endpoint_slices(), None, slice("n10")), Urgency::Soon);
        assert_eq!(urgency(Resource::services(), None, json!({})), Urgency::Second);
        assert_eq!(urgency(Resource::new("", "v1", "secrets"), None, json!({})), Urgency::Second);
    }
}
