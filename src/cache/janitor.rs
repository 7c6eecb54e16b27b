//! Collects what nobody uses. Never while offline, and never what a pod of this node needs to restart.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use jiff::Timestamp;
use tracing::debug;

use super::{Cache, Entry, Key, Settled, Source};
use crate::{
    api::{Object, Resource, Scope},
    identity::Identity,
};

/// What kubelet and kube-proxy read whichever pods there are.
const NODE_NEEDS: &str = "nodes pods services endpointslices endpoints servicecidrs leases csidrivers csinodes runtimeclasses \
                          persistentvolumes volumeattachments resourceslices";
/// What kubelet reads for a pod under names that the pod need not spell out.
const NAMESPACE_NEEDS: &str = "persistentvolumeclaims resourceclaims serviceaccounts";
/// The wall clock may have jumped, so a thing must also have lain unused for this long in this run.
const SURELY_UNUSED: Duration = Duration::from_secs(3600);

const QUOTA_REVIEW: Duration = Duration::from_secs(60);

/// What this node's pods need.
pub struct Needs {
    pods: Vec<Object>,
    /// A volume can name a Secret.
    volumes: Vec<Object>,
    accounts: Vec<String>,
}

impl Needs {
    fn new(pods: Vec<Object>, volumes: Vec<Object>) -> Self {
        let account = |pod: &Object| {
            let spec = pod.to_json().unwrap_or_default()["spec"].clone();
            format!(
                "system:serviceaccount:{}:{}",
                pod.namespace(),
                spec["serviceAccountName"].as_str().unwrap_or("default")
            )
        };
        Self { accounts: pods.iter().map(account).collect(), pods, volumes }
    }

    /// `scope` is absent for discovery. What a pod reads with its own account it may need to start.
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
}

impl Cache {
    /// From what is held. `None` if this node's pods are unknown.
    pub(super) fn needs(&self, entries: &[Arc<Entry>]) -> Option<Needs> {
        let own_pods = self.own_pods();
        let pods = entries.iter().find(|entry| entry.key == own_pods)?.collection.source_list()?.items;
        let volumes =
            self.replies.index().into_iter().filter(|reply| reply.uri.starts_with("/api/v1/persistentvolumes/"));
        Some(Needs::new(pods, volumes.filter_map(|reply| Some(reply.kept.object()?.1)).collect()))
    }

    pub(super) async fn collect_garbage(self: Arc<Self>) {
        let (unused_for, started) = (self.config.unused_for, tokio::time::Instant::now());
        loop {
            self.cloud.until_up().await;
            tokio::time::sleep(self.config.gc_period.min(unused_for / 2)).await;
            if self.cloud.is_up() && started.elapsed() >= unused_for.min(SURELY_UNUSED) {
                self.sweep(unused_for).await;
            }
        }
    }

    pub(super) async fn tidy(self: Arc<Self>) {
        let mut mounted = BTreeSet::new();
        loop {
            tokio::time::sleep(QUOTA_REVIEW.min(self.config.unused_for)).await;
            self.clear_after_pods(&mut mounted);
            self.enforce_quota();
        }
    }

    /// Drops each ConfigMap or Secret that no pod needs any more, if it is deleted or was `mounted` at
    /// an earlier call. Otherwise a node that runs Jobs would grow all day.
    fn clear_after_pods(&self, mounted: &mut BTreeSet<String>) {
        let (entries, own_pods) = (self.all(), self.own_pods());
        let is_current =
            self.cloud.is_up() && entries.iter().any(|entry| entry.key == own_pods && entry.source() == Source::Cloud);
        let Some(needs) = self.needs(&entries).filter(|_| is_current) else { return };
        let before = std::mem::take(mounted);
        for entry in &entries {
            let Key { owner, scope, .. } = &entry.key;
            if !owner.is_node() || scope.name().is_none() || !scope.resource.is_among("configmaps secrets") {
                continue;
            }
            let (is_needed, was_needed) = (needs.include(owner, Some(scope)), before.contains(&entry.id));
            if !is_needed && !entry.is_fed() && (was_needed || entry.collection.size() == Some(0)) {
                debug!(collection = entry.id, "collected");
                self.remove(entry);
            } else if is_needed || was_needed {
                mounted.insert(entry.id.clone());
            }
        }
    }

    async fn sweep(self: &Arc<Self>, unused_for: Duration) {
        // Only the cloud's present word on the pods will do.
        let pods = self.pin(self.own_pods()).await;
        if pods.settle(false, || true).await != Settled::Held(Source::Cloud) {
            return;
        }
        let entries = self.all();
        let Some(needs) = self.needs(&entries) else { return };
        let is_old = |on: i64| Timestamp::now().as_second().saturating_sub(on) > unused_for.as_secs().cast_signed();
        for entry in entries.iter().filter(|entry| !entry.is_fed() && is_old(entry.confirmed_on())) {
            if entry.unused_for() >= unused_for.min(SURELY_UNUSED)
                && !needs.include(&entry.key.owner, Some(&entry.key.scope))
            {
                debug!(collection = entry.id, "collected");
                self.remove(entry);
            }
        }
        self.replies.retain(|reply| {
            let scope = Scope::from_uri(&reply.uri);
            let of_a_gone_pod = scope.as_ref().is_some_and(|scope| {
                scope.resource == Resource::pods()
                    && scope
                        .name()
                        .is_some_and(|name| pods.collection.get(&Object::key_of(&scope.namespace, name)).is_none())
            });
            !is_old(reply.kept.on) || (!of_a_gone_pod && needs.include(&reply.reader, scope.as_ref()))
        });
        self.tokens.retain(|uid, _| needs.pods.iter().any(|pod| pod.uid() == uid));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_a_pod_or_its_volume_names_is_needed() {
        let pod =
            json!({"metadata": {"namespace": "a", "name": "p"}, "spec": {"imagePullSecrets": [{"name": "pull"}]}});
        let volume = json!({"metadata": {"name": "v"}, "spec": {"csi": {"nodeStageSecretRef": {"name": "stage", "namespace": "c"}}}});
        let needs = Needs::new(vec![Object::from_json(&pod).unwrap()], vec![Object::from_json(&volume).unwrap()]);
        let needed =
            |path: &str| needs.include(&Identity::node(), Scope::from_uri(&format!("/api/v1/{path}")).as_ref());
        let kept = [
            "services",
            "namespaces/a/secrets?fieldSelector=metadata.name%3Dpull",
            "namespaces/c/secrets/stage",
            "namespaces/a/persistentvolumeclaims/p-x",
        ];
        assert_eq!(kept.map(needed), [true; 4]);
        assert_eq!(
            [
                "namespaces/b/secrets/pull",
                "namespaces/a/secrets/pul",
                "namespaces/a/secrets",
                "namespaces/b/persistentvolumeclaims/x"
            ]
            .map(needed),
            [false; 4]
        );
    }
}
