//! A pod's toleration of the unreachable taint, and the patches that take its limit away and put it back. No I/O.
//!
//! Kubernetes goes by the first toleration that matches a taint. A Pod's tolerations may be added to, and their
//! `tolerationSeconds` may be changed, but none may be removed.

use kube::{ResourceExt, api::DynamicObject};
use serde_json::{Value, json};

use crate::api::elements;

/// The taint of a node whose heartbeats do not arrive.
pub const UNREACHABLE: &str = "node.kubernetes.io/unreachable";
/// The annotation of a held pod: the limit that it had.
pub const OWN_LIMIT: &str = "poolhub.io/toleration-seconds";

/// How long a pod tolerates an unreachable node.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Toleration {
    /// For ever, by its own wish.
    Unlimited,
    /// Kubernetes evicts it after so many seconds.
    Limited(u64),
    /// The manager has taken that limit away.
    Held(u64),
    /// It is unlimited, and its annotation is not a number.
    Malformed,
}

fn tolerations(pod: &DynamicObject) -> Vec<Value> {
    elements(&pod.data["spec"]["tolerations"]).cloned().collect()
}

fn matches(toleration: &Value) -> bool {
    let text = |field: &str| toleration[field].as_str().unwrap_or_default();
    ["", UNREACHABLE].contains(&text("key"))
        && ["", "NoExecute"].contains(&text("effect"))
        && (text("operator") == "Exists" || text("value").is_empty())
}

/// Whether its limit can be changed without a change for any other taint.
fn is_specific(toleration: &Value) -> bool {
    toleration["key"] == UNREACHABLE && toleration["effect"] == "NoExecute"
}

impl Toleration {
    /// A pod with no toleration at all is evicted at once.
    pub fn of(pod: &DynamicObject) -> Self {
        let Some(first) = elements(&pod.data["spec"]["tolerations"]).find(|toleration| matches(toleration)) else {
            return Self::Limited(0);
        };
        match (first["tolerationSeconds"].as_i64(), pod.annotations().get(OWN_LIMIT)) {
            (Some(seconds), _) => Self::Limited(seconds.max(0).cast_unsigned()),
            (None, Some(text)) if is_specific(first) => {
                text.parse::<i64>().ok().and_then(|seconds| seconds.try_into().ok()).map_or(Self::Malformed, Self::Held)
            }
            (None, _) => Self::Unlimited,
        }
    }
}

/// The patch that holds a pod, or that releases it. `None` if there is nothing to do.
pub fn patch(pod: &DynamicObject, is_to_be_held: bool) -> Option<Value> {
    let mut tolerations = tolerations(pod);
    let first = tolerations.iter_mut().find(|toleration| matches(toleration)).filter(|first| is_specific(first));
    let own_limit = match (Toleration::of(pod), is_to_be_held, first) {
        (Toleration::Limited(seconds), true, Some(first)) => {
            first.as_object_mut()?.remove("tolerationSeconds");
            Some(seconds.to_string())
        }
        (Toleration::Limited(seconds), true, None) => {
            tolerations.insert(0, json!({"key": UNREACHABLE, "operator": "Exists", "effect": "NoExecute"}));
            Some(seconds.to_string())
        }
        (Toleration::Held(seconds), false, Some(first)) => {
            first["tolerationSeconds"] = json!(seconds);
            None
        }
        _ => return None,
    };
    // The UID cannot be changed, so the patch fails on another pod of the same name.
    let metadata = json!({"uid": pod.metadata.uid, "annotations": {OWN_LIMIT: own_limit}});
    Some(json!({"metadata": metadata, "spec": {"tolerations": tolerations}}))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(annotations: &Value, tolerations: &Value) -> DynamicObject {
        let annotations = Some(annotations).filter(|annotations| annotations[OWN_LIMIT].is_string());
        serde_json::from_value(json!({"metadata": {"annotations": annotations}, "spec": {"tolerations": tolerations}}))
            .unwrap()
    }

    fn patched(before: &DynamicObject, is_to_be_held: bool) -> DynamicObject {
        let patch = patch(before, is_to_be_held).unwrap();
        pod(&patch["metadata"]["annotations"], &patch["spec"]["tolerations"])
    }

    #[test]
    fn a_hold_changes_only_the_limit_for_this_taint_and_a_release_puts_it_back() {
        let stock = json!({"key": UNREACHABLE, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300});
        let any_taint = json!({"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 60});
        let other_value = json!({"key": UNREACHABLE, "value": "x", "effect": "NoExecute"});
        let negative = json!({"key": UNREACHABLE, "effect": "NoExecute", "tolerationSeconds": -5});
        for (own, seconds, added) in [
            (json!([{"key": "other"}, stock]), 300, 0),
            (json!([any_taint, stock]), 60, 1),
            (json!([other_value, negative]), 0, 0),
            (json!([]), 0, 1),
        ] {
            let before = pod(&Value::Null, &own);
            assert_eq!((Toleration::of(&before), patch(&before, false)), (Toleration::Limited(seconds), None));
            let held = patched(&before, true);
            assert_eq!((Toleration::of(&held), patch(&held, true)), (Toleration::Held(seconds), None));
            assert_eq!(tolerations(&held).len(), tolerations(&before).len() + added);
            assert_eq!(tolerations(&held).contains(&any_taint), tolerations(&before).contains(&any_taint));
            let released = patched(&held, false);
            assert_eq!((Toleration::of(&released), released.annotations().len()), (Toleration::Limited(seconds), 0));
        }
    }

    #[test]
    fn an_unlimited_toleration_or_a_malformed_annotation_is_left_alone() {
        let specific = json!([{"key": UNREACHABLE, "operator": "Exists", "effect": "NoExecute"}]);
        for (annotation, own, expected) in [
            (json!(null), &specific, Toleration::Unlimited),
            (json!("5"), &json!([{"operator": "Exists"}]), Toleration::Unlimited),
            (json!("-5"), &specific, Toleration::Malformed),
            (json!("soon"), &specific, Toleration::Malformed),
        ] {
            let pod = pod(&json!({OWN_LIMIT: annotation}), own);
            assert_eq!((Toleration::of(&pod), patch(&pod, true), patch(&pod, false)), (expected, None, None));
        }
    }
}
