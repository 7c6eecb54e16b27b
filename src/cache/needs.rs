//! What this node's pods need to restart, as far as the cache can tell.

use std::sync::Arc;

use super::{Cache, Entry, history::list_metadata};
use crate::{
    api::{Object, Scope, pod::account_of},
    identity::Identity,
    upstream::Error,
};

/// What kubelet and kube-proxy read whichever pods there are.
const NODE_NEEDS: &str = "nodes pods services endpoints persistentvolumes endpointslices.discovery.k8s.io \
                          servicecidrs.networking.k8s.io leases.coordination.k8s.io csidrivers.storage.k8s.io \
                          csinodes.storage.k8s.io volumeattachments.storage.k8s.io runtimeclasses.node.k8s.io \
                          resourceslices.resource.k8s.io clustertrustbundles.certificates.k8s.io";
/// What kubelet reads for a pod under names that the pod need not spell out.
const NAMESPACE_NEEDS: &str = "persistentvolumeclaims serviceaccounts resourceclaims.resource.k8s.io";

/// This node's pods, and the objects through which they name further ones.
pub struct Needs {
    pub(super) pods: Vec<Object>,
    /// A claim names its volume, and a volume can name a Secret.
    claims: Vec<Object>,
    volumes: Vec<Object>,
    accounts: Vec<String>,
}

impl Needs {
    fn new(pods: Vec<Object>, claims: Vec<Object>, volumes: Vec<Object>) -> Self {
        let account = |pod: &Object| {
            format!("system:serviceaccount:{}:{}", pod.namespace(), account_of(&pod.to_json().unwrap_or_default()))
        };
        Self { accounts: pods.iter().map(account).collect(), pods, claims, volumes }
    }

    /// Whether it may be needed, and so must be kept. `scope` is absent for discovery. What a pod reads
    /// with its own account it may need to start.
    pub fn include(&self, reader: &Identity, scope: Option<&Scope>) -> bool {
        let Some(scope) = scope.filter(|_| reader.is_node()) else {
            return reader.is_node() || self.accounts.iter().any(|account| reader.is_user(account));
        };
        let mut neighbours = self.pods.iter().filter(|pod| pod.namespace() == scope.namespace);
        match scope.name() {
            _ if scope.resource.is_among(NODE_NEEDS) => true,
            Some(_) if scope.resource.is_among(NAMESPACE_NEEDS) => neighbours.next().is_some(),
            Some(name) => neighbours.chain(&self.volumes).any(|object| object.mentions(name)),
            None => false,
        }
    }

    /// Whether a pod leads to this one object by name, which makes it worth WAN bytes to keep it current.
    pub fn name(&self, scope: &Scope) -> bool {
        let Some(name) = scope.name() else { return false };
        let is_used = |claim: &Object| self.pod_names(claim.namespace(), claim.name());
        let is_bound = |volume: &str| self.claims.iter().any(|claim| claim.mentions(volume) && is_used(claim));
        if scope.resource.is("", "persistentvolumes") {
            return is_bound(name);
        }
        let of_a_volume = || self.volumes.iter().any(|volume| volume.mentions(name) && is_bound(volume.name()));
        let is_mountable = scope.resource.is_among("configmaps secrets") || scope.resource.is_among(NAMESPACE_NEEDS);
        is_mountable && (self.pod_names(&scope.namespace, name) || (scope.resource.is("", "secrets") && of_a_volume()))
    }

    /// The claim of an ephemeral volume is called after the pod and the volume.
    fn pod_names(&self, namespace: &str, name: &str) -> bool {
        let names_it = |pod: &Object| {
            let volume = name.strip_prefix(pod.name()).and_then(|rest| rest.strip_prefix('-'));
            pod.mentions(name) || volume.is_some_and(|volume| pod.mentions(volume))
        };
        self.pods.iter().any(|pod| pod.namespace() == namespace && names_it(pod))
    }

    /// From what is held. `None` if this node's pods are unknown.
    pub(super) fn of(cache: &Cache) -> Option<Self> {
        Self::among(cache, &cache.all())
    }

    /// The same, for a caller that already has all the cache's entries.
    pub(super) fn among(cache: &Cache, entries: &[Arc<Entry>]) -> Option<Self> {
        let own_pods = cache.own_pods();
        let pods = entries.iter().find(|entry| entry.key == own_pods)?.collection.source_list()?.items;
        let replies = cache.replies.of(&Identity::node());
        let objects = |path: &str| {
            let replies = replies.iter().filter(|reply| reply.uri.contains(path));
            Vec::from_iter(replies.filter_map(|reply| Some(reply.kept.object()?.1)))
        };
        Some(Self::new(pods, objects("/persistentvolumeclaims/"), objects("/api/v1/persistentvolumes/")))
    }
}

/// Whether the node needs this for a pod that the cloud still has here, or for any pod.
pub async fn is_still_needed(cache: &Cache, scope: &Scope) -> Result<bool, Error> {
    let node = Identity::node();
    let Some(mut needs) = Needs::of(cache) else { return Ok(scope.resource.is_among(NODE_NEEDS)) };
    let is_of_a_pod = scope.resource.is("", "pods") && scope.name().is_some();
    if !is_of_a_pod && (scope.resource.is_among(NODE_NEEDS) || !needs.include(&node, Some(scope))) {
        return Ok(scope.resource.is_among(NODE_NEEDS));
    }
    // The held list may lag. A node that may not list its pods is no judge of them.
    let Some(now) = list_metadata(&cache.cloud, &cache.own_pods().scope).await? else { return Ok(true) };
    needs.pods.retain(|held| now.items.iter().any(|pod| pod.uid() == held.uid()));
    let is_here = || now.items.iter().any(|pod| pod.namespace() == scope.namespace && Some(pod.name()) == scope.name());
    Ok(if is_of_a_pod { is_here() } else { needs.name(scope) })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn needs() -> Needs {
        let volumes = json!([{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}, {"name": "x"}]);
        let spec = json!({"imagePullSecrets": [{"name": "pull"}], "volumes": volumes});
        let pod = json!({"metadata": {"namespace": "a", "name": "p"}, "spec": spec});
        let claim =
            |name, volume| json!({"metadata": {"namespace": "a", "name": name}, "spec": {"volumeName": volume}});
        let secret = json!({"nodeStageSecretRef": {"name": "stage", "namespace": "c"}});
        let volume = json!({"metadata": {"name": "disk"}, "spec": {"csi": secret}});
        let objects = |objects: &[Value]| objects.iter().map(|object| Object::from_json(object).unwrap()).collect();
        Needs::new(objects(&[pod]), objects(&[claim("data", "disk"), claim("old", "old-disk")]), objects(&[volume]))
    }

    #[test]
    fn what_is_kept_and_what_is_kept_current() {
        for (path, is_kept, is_kept_current) in [
            ("namespaces/a/secrets?fieldSelector=metadata.name%3Dpull", true, true),
            ("namespaces/c/secrets/stage", true, true),
            ("namespaces/a/persistentvolumeclaims/p-x", true, true),
            ("namespaces/a/persistentvolumeclaims/data", true, true),
            ("persistentvolumes/disk", true, true),
            ("namespaces/a/persistentvolumeclaims/old", true, false),
            ("persistentvolumes/old-disk", true, false),
            ("services", true, false),
            ("namespaces/b/secrets/pull", false, false),
            ("namespaces/a/secrets/pul", false, false),
            ("namespaces/a/secrets", false, false),
            ("namespaces/b/persistentvolumeclaims/x", false, false),
        ] {
            let scope = Scope::from_uri(&format!("/api/v1/{path}")).unwrap();
            let found = (needs().include(&Identity::node(), Some(&scope)), needs().name(&scope));
            assert_eq!(found, (is_kept, is_kept_current), "{path}");
        }
    }
}
