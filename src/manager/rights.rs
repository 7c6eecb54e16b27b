//! The rights that each job needs. They are checked at the start, so that no job is left half done.

use std::{fmt, time::Duration};

use http::Method;
use serde_json::json;
use tokio::time::sleep;

use super::{
    Flags,
    cluster::{CallError, Cluster, NAME},
    sites::DEFINITION_NAME,
};
use crate::{
    api::Resource,
    cache::SETTINGS_CONFIG_MAP,
    sys::{backoff::Backoff, problems::Problems, retries::Retry},
};

const REVIEWS: &str = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";
const PAUSES: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(10));
/// The only signer whose requests the manager approves.
pub const SERVING_SIGNER: &str = "kubernetes.io/kubelet-serving";

/// One verb on one resource, which is spelt as `kubectl auth can-i` takes it.
pub struct Right {
    /// The flag or the command that needs it.
    needed_by: &'static str,
    verb: &'static str,
    resource: String,
    namespace: String,
    name: &'static str,
}

impl fmt::Display for Right {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { needed_by, verb, resource, namespace, name } = self;
        let name = if name.is_empty() { String::new() } else { format!(" named {name}") };
        let place = if namespace.is_empty() { String::new() } else { format!(" in {namespace}") };
        write!(f, "{needed_by} needs the right to {verb} {resource}{name}{place}")
    }
}

/// Each row has verbs, a resource, a namespace and a name. The last two may be empty.
fn rights(needed_by: &'static str, rows: &[(&'static str, &str, &str, &'static str)]) -> Vec<Right> {
    let of_row = |&(verbs, resource, namespace, name): &(&'static str, &str, &str, _)| {
        Vec::from_iter(verbs.split(' ').map(|verb| Right {
            needed_by,
            verb,
            resource: resource.into(),
            namespace: namespace.into(),
            name,
        }))
    };
    rows.iter().flat_map(of_row).collect()
}

fn of_the_lease(needed_by: &'static str, namespace: &str) -> Vec<Right> {
    const LEASES: &str = "leases.coordination.k8s.io";
    rights(needed_by, &[("get update", LEASES, namespace, NAME), ("create", LEASES, namespace, "")])
}

/// What a manager with these flags needs.
pub fn of_jobs(flags: &Flags) -> Vec<Right> {
    let (namespace, events) = (&*flags.namespace, ("create", "events", "", ""));
    let always =
        [("list watch", "nodes", "", ""), ("list watch create patch", "configmaps", namespace, SETTINGS_CONFIG_MAP)];
    let evictions = [
        ("get list watch patch delete", "pods", "", ""),
        ("patch", "pods/status", "", ""),
        ("get", "nodes", "", ""),
        ("get", "persistentvolumeclaims", "", ""),
        ("get", "leases.coordination.k8s.io", "kube-node-lease", ""),
        events,
    ];
    let fleet_view = [
        ("create patch", "customresourcedefinitions.apiextensions.k8s.io", "", DEFINITION_NAME),
        ("list watch create patch delete", "sites.poolhub.io", "", ""),
        events,
    ];
    let certificates = [
        ("get list watch", "certificatesigningrequests.certificates.k8s.io", "", ""),
        ("update", "certificatesigningrequests.certificates.k8s.io/approval", "", ""),
        ("approve", "signers.certificates.k8s.io", "", SERVING_SIGNER),
        ("get", "services", "default", "kubernetes"),
        ("get", "endpointslices.discovery.k8s.io", "default", "kubernetes"),
        events,
    ];
    let followed = Vec::from_iter(flags.delta_resources().iter().map(Resource::qualified));
    let mut deltas = Vec::from_iter(followed.iter().map(|resource| ("list watch", &**resource, "", "")));
    deltas.push(("create", "subjectaccessreviews.authorization.k8s.io", "", ""));
    let jobs = [
        (true, rights(NAME, &always)),
        (flags.leader_elect, of_the_lease("--leader-elect", namespace)),
        (flags.evictions, rights("--evictions", &evictions)),
        (flags.fleet_view, rights("--fleet-view", &fleet_view)),
        (flags.approve_certificates, rights("--approve-certificates", &certificates)),
        (flags.deltas, rights("--deltas", &deltas)),
    ];
    jobs.into_iter().filter(|(is_on, _)| *is_on).flat_map(|(_, rights)| rights).collect()
}

/// What it takes to give pods their tolerations back.
pub fn of_a_release() -> Vec<Right> {
    rights("releasing pods", &[("get list patch", "pods", "", "")])
}

/// What `uninstall` needs.
pub fn of_an_uninstall(namespace: &str) -> Vec<Right> {
    let own = [
        ("patch", "configmaps", namespace, SETTINGS_CONFIG_MAP),
        ("delete", "customresourcedefinitions.apiextensions.k8s.io", "", DEFINITION_NAME),
        ("delete", "leases.coordination.k8s.io", namespace, NAME),
    ];
    [of_a_release(), of_the_lease("uninstall", namespace), rights("uninstall", &own)].into_iter().flatten().collect()
}

async fn is_allowed(cluster: &Cluster, right: &Right) -> Result<bool, CallError> {
    let (qualified, subresource) = right.resource.split_once('/').unwrap_or((&right.resource, ""));
    let (resource, group) = qualified.split_once('.').unwrap_or((qualified, ""));
    let attributes = json!({"verb": right.verb, "group": group, "resource": resource, "subresource": subresource,
        "namespace": right.namespace, "name": right.name});
    let review = cluster.send(Method::POST, REVIEWS, &json!({"spec": {"resourceAttributes": attributes}})).await?;
    Ok(review.data["status"]["allowed"] == true)
}

/// One line for each right that is missing.
pub async fn missing(cluster: &Cluster, rights: &[Right]) -> Result<Vec<String>, CallError> {
    let mut missing = Vec::new();
    for right in rights {
        missing.extend((!is_allowed(cluster, right).await?).then(|| right.to_string()));
    }
    Ok(missing)
}

/// Waits for the API server, and fails unless it gives every right.
pub async fn require(cluster: &Cluster, rights: &[Right]) -> Result<(), Problems> {
    let (retry, mut backoff) = (Retry::default(), Backoff::new(PAUSES.0, PAUSES.1));
    loop {
        match retry.check("ask the API server for the manager's rights", missing(cluster, rights).await) {
            Some(missing) if missing.is_empty() => return Ok(()),
            Some(missing) => return Err(Problems(missing)),
            None => sleep(backoff.next_pause()).await,
        }
    }
}
