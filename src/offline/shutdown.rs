//! Which of kubelet's reports must not outlive a boot.
//!
//! kubelet reports a pod as Failed or Succeeded when it stops it for a shutdown, or rejects it just
//! after a boot, and never starts such a pod again. Online a controller replaces the pod. Offline
//! nobody does, so the node would run nothing until the cloud was back.

use serde_json::{Value, json};

use crate::api::{elements, pod::has_resource_claims};

const SHUTDOWN_REASONS: [&str; 2] = ["Terminated", "NodeShutdown"];
/// Of a container that was running when the power went, or that the runtime has lost.
const LOST_CONTAINER_REASONS: [&str; 2] = ["Unknown", "ContainerStatusUnknown"];

fn is_one_of(value: &Value, words: &[&str]) -> bool {
    value.as_str().is_some_and(|word| words.contains(&word))
}

fn has_ended(pod: &Value) -> bool {
    is_one_of(&pod["status"]["phase"], &["Failed", "Succeeded"])
}

fn always_restarts(pod: &Value) -> bool {
    !is_one_of(&pod["spec"]["restartPolicy"], &["Never", "OnFailure"])
}

fn is_kubelets_disruption(condition: &Value) -> bool {
    condition["type"] == "DisruptionTarget" && condition["reason"] == "TerminationByKubelet"
}

/// Whether its own containers or its own deadline ended the pod, rather than kubelet or the node.
fn has_finished(pod: &Value) -> bool {
    let status = &pod["status"];
    let reason = status["reason"].as_str().unwrap_or_default();
    let mut containers = elements(&status["initContainerStatuses"]).chain(elements(&status["containerStatuses"]));
    let was_lost = containers.any(|of| is_one_of(&of["state"]["terminated"]["reason"], &LOST_CONTAINER_REASONS));
    let was_stopped = elements(&status["conditions"]).any(is_kubelets_disruption);
    reason == "DeadlineExceeded" || (reason.is_empty() && !always_restarts(pod) && !was_stopped && !was_lost)
}

fn is_about_a_shutdown(status: &Value) -> bool {
    let mentions_it = |condition: &Value| {
        let message = condition["message"].as_str().unwrap_or_default();
        message.contains("node shutdown") || message.contains("node is shutting down")
    };
    is_one_of(&status["reason"], &SHUTDOWN_REASONS) || elements(&status["conditions"]).any(mentions_it)
}

/// Whether a Pod or a Node, as kubelet reported it offline, still holds after the hub has started again.
pub fn outlives_a_boot(reported: &Value) -> bool {
    !is_about_a_shutdown(&reported["status"]) && (!has_ended(reported) || has_finished(reported))
}

fn is_owned_by(pod: &Value, kind: &str) -> bool {
    elements(&pod["metadata"]["ownerReferences"]).any(|owner| owner["kind"] == kind)
}

/// The cloud may replace an ended pod, and give its volume or its device to another.
fn is_harmless_twice(pod: &Value) -> bool {
    let is_claim = |volume: &Value| volume["persistentVolumeClaim"].is_object() || volume["ephemeral"].is_object();
    let has_claim = elements(&pod["spec"]["volumes"]).any(is_claim)
        || has_resource_claims(pod)
        || pod["status"]["extendedResourceClaimStatus"].is_object();
    always_restarts(pod) && !has_claim && !is_owned_by(pod, "StatefulSet")
}

/// Whether a pod that is meant to keep running stays down if kubelet ends it for a shutdown online, and the node then
/// boots offline. A DaemonSet deletes its ended pods at once.
pub fn is_lost_in_an_online_shutdown(pod: &Value) -> bool {
    always_restarts(pod) && (!is_harmless_twice(pod) || is_owned_by(pod, "DaemonSet"))
}

/// A pod that the cloud has recorded as ended by a shutdown, as kubelet must see it to start it offline.
///
/// There is none for a pod of which two copies would do harm: a StatefulSet's, one with a claim, or one that runs to
/// completion.
pub fn resumed(pod: &Value) -> Option<Value> {
    let is_deleted = !pod["metadata"]["deletionTimestamp"].is_null();
    if !has_ended(pod) || !is_about_a_shutdown(&pod["status"]) || !is_harmless_twice(pod) || is_deleted {
        return None;
    }
    let mut pod = pod.clone();
    let status = pod["status"].as_object_mut()?;
    status.retain(|field, _| field != "reason" && field != "message");
    status.insert("phase".into(), json!("Running"));
    if let Some(conditions) = status.get_mut("conditions").and_then(Value::as_array_mut) {
        conditions.retain(|condition| !is_kubelets_disruption(condition));
    }
    Some(pod)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(policy: &str, status: Value) -> Value {
        json!({"metadata": {"name": "p"}, "spec": {"restartPolicy": policy}, "status": status})
    }

    fn stopped() -> Value {
        json!([{"type": "DisruptionTarget", "reason": "TerminationByKubelet",
                "message": "Pod was terminated in response to imminent node shutdown."}])
    }

    fn exited(reason: &str) -> Value {
        json!([{"state": {"terminated": {"reason": reason}}}])
    }

    #[test]
    fn only_a_pod_that_really_finished_stays_finished() {
        for (policy, status, outlives) in [
            ("Always", json!({"phase": "Running"}), true),
            ("Never", json!({"phase": "Succeeded", "containerStatuses": exited("Completed")}), true),
            ("Never", json!({"phase": "Failed", "containerStatuses": exited("Error")}), true),
            ("OnFailure", json!({"phase": "Succeeded"}), true),
            ("Always", json!({"phase": "Failed", "reason": "DeadlineExceeded"}), true),
            ("Always", json!({"phase": "Failed", "reason": "Terminated"}), false),
            ("Always", json!({"phase": "Running", "reason": "Terminated"}), false),
            ("Always", json!({"phase": "Succeeded"}), false),
            ("Never", json!({"phase": "Succeeded", "conditions": stopped()}), false),
            ("Never", json!({"phase": "Failed", "reason": "NodeShutdown"}), false),
            ("Never", json!({"phase": "Failed", "containerStatuses": exited("Unknown")}), false),
            ("OnFailure", json!({"phase": "Failed", "reason": "UnexpectedAdmissionError"}), false),
            ("Always", json!({"phase": "Failed", "reason": "NodeAffinity"}), false),
            ("Always", json!({"phase": "Failed", "reason": "Evicted"}), false),
        ] {
            assert_eq!(outlives_a_boot(&pod(policy, status.clone())), outlives, "{policy} {status}");
        }
        let node = |message| json!({"status": {"conditions": [{"type": "Ready", "message": message}]}});
        assert!(outlives_a_boot(&node("kubelet is posting ready status")));
        assert!(!outlives_a_boot(&node("node is shutting down")));
    }

    #[test]
    fn what_the_cloud_has_recorded_is_resumed_only_where_two_copies_are_harmless() {
        let ended = pod("Always", json!({"phase": "Failed", "reason": "Terminated", "conditions": stopped()}));
        assert_eq!(resumed(&ended).unwrap()["status"], json!({"phase": "Running", "conditions": []}));
        for (pointer, field, value) in [
            ("/spec", "restartPolicy", json!("Never")),
            ("/spec", "volumes", json!([{"persistentVolumeClaim": {"claimName": "data"}}])),
            ("/spec", "resourceClaims", json!([{"name": "gpu"}])),
            ("/metadata", "ownerReferences", json!([{"kind": "StatefulSet"}])),
            ("/metadata", "deletionTimestamp", json!("2026-01-01T00:00:00Z")),
            ("", "status", json!({"phase": "Failed", "reason": "Evicted"})),
        ] {
            let mut other = ended.clone();
            other.pointer_mut(pointer).unwrap()[field] = value;
            assert_eq!(resumed(&other), None, "{field}");
        }
    }
}
