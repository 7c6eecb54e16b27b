//! Evicts one pod as Kubernetes' own taint controller does: a condition, and a deletion that only kubelet completes.

use http::Method;
use jiff::Timestamp;
use kube::{ResourceExt, api::DynamicObject};
use serde_json::json;
use tracing::{info, warn};

use crate::{
    api::{Resource, elements, transcode},
    manager::{
        cluster::{CallError, Cluster, if_found},
        holds::{self, PodView},
    },
    node::EventType,
};

/// Inline volumes that are block devices.
const BLOCK_VOLUMES: [&str; 3] = ["fc", "iscsi", "rbd"];
const OUT_OF_SERVICE: &str = "If the node is off, taint it node.kubernetes.io/out-of-service:NoExecute.";

/// What has become of a pod.
#[derive(PartialEq)]
pub enum Outcome {
    Evicted,
    /// Its replacement could write to a volume that it may still be using.
    Kept,
    /// It is not what the watch showed.
    Changed,
}

/// `cause` is a sentence about the node.
pub async fn evict(cluster: &Cluster, key: &str, expected: &PodView, cause: &str) -> Result<Outcome, CallError> {
    let path = holds::path_of(key);
    let Some(pod) = cluster.get(&path).await?.filter(|pod| PodView::of(pod).as_ref() == Some(expected)) else {
        return Ok(Outcome::Changed);
    };
    // A StatefulSet makes no second copy until the deletion is complete. Other controllers make one at once.
    let is_stateful = pod.owner_references().iter().any(|owner| owner.kind == "StatefulSet");
    if !is_stateful && let Some(volume) = exclusive_volume(cluster, &pod).await? {
        warn!(pod = key, volume, "not evicting a pod whose volume is for one node only");
        let message =
            format!("{cause} The pod stays, since its volume {volume} is for one node only. {OUT_OF_SERVICE}");
        cluster.record(&pod, EventType::Warning, "EvictionWithheld", &message).await;
        return Ok(Outcome::Kept);
    }
    let condition = json!({"type": "DisruptionTarget", "status": "True", "reason": "DeletionByPoolhubManager",
        "message": cause, "lastTransitionTime": transcode::time(Timestamp::now())});
    let patch = json!({"metadata": {"uid": expected.uid}, "status": {"conditions": [condition]}});
    if_found(cluster.patch(&format!("{path}/status"), &patch).await)?;
    let mut options = json!({"preconditions": {"uid": expected.uid}});
    // With no grace period the API server would remove it at once, without kubelet's word that it has stopped.
    if pod.data["spec"]["terminationGracePeriodSeconds"] == 0 {
        options["gracePeriodSeconds"] = json!(1);
    }
    if_found(cluster.send(Method::DELETE, &path, &options).await)?;
    info!(pod = key, cause, "evicted a pod");
    let waits = format!("{cause} The StatefulSet replaces the pod once it is known to have stopped. {OUT_OF_SERVICE}");
    cluster.record(&pod, EventType::Warning, "Evicted", if is_stateful { &waits } else { cause }).await;
    Ok(Outcome::Evicted)
}

/// The name of a volume that two nodes must not use at once. A claim that cannot be found is taken for one.
async fn exclusive_volume(cluster: &Cluster, pod: &DynamicObject) -> Result<Option<String>, CallError> {
    let claims = Resource::new("", "v1", "persistentvolumeclaims");
    for volume in elements(&pod.data["spec"]["volumes"]) {
        let is_exclusive = match volume["persistentVolumeClaim"]["claimName"].as_str() {
            Some(name) => {
                let claim = cluster.get(&claims.path_of(&pod.namespace().unwrap_or_default(), name)).await?;
                claim.is_none_or(|claim| !is_for_many(&claim))
            }
            None => BLOCK_VOLUMES.iter().any(|kind| volume[kind].is_object() && volume[kind]["readOnly"] != true),
        };
        if is_exclusive {
            return Ok(Some(volume["name"].as_str().unwrap_or_default().into()));
        }
    }
    Ok(None)
}

fn is_for_many(claim: &DynamicObject) -> bool {
    let modes = || elements(&claim.data["spec"]["accessModes"]);
    modes().any(|mode| mode == "ReadWriteMany") || modes().all(|mode| mode == "ReadOnlyMany")
}
