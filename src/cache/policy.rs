//! Which resources the pool shares, and what is never cached. No I/O.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::{Key, Rule};
use crate::{
    api::{Encoding, Resource, Scope, Shape},
    identity::Identity,
    sys::tasks::send_if_changed,
};

/// It holds the live settings.
pub const SETTINGS_CONFIG_MAP: &str = "yurt-hub-cfg";

/// The rules in force for what may be held, and for whom.
pub struct Policy {
    node: String,
    only_shared: bool,
    settings: Key,
    rules: Mutex<Vec<Rule>>,
    pool_scoped: watch::Sender<Arc<[Resource]>>,
    filters_topology: AtomicBool,
}

impl Policy {
    /// `namespace` is that of the ConfigMap with live settings.
    pub(super) fn new(node: &str, namespace: &str, only_shared: bool) -> Self {
        let config_map = Scope::named(Resource::new("", "v1", "configmaps"), namespace, SETTINGS_CONFIG_MAP);
        Self {
            node: node.into(),
            only_shared,
            settings: Key::of_node(config_map, Shape::Whole, Encoding::Json),
            rules: Mutex::default(),
            pool_scoped: watch::Sender::default(),
            filters_topology: AtomicBool::default(),
        }
    }

    /// The collection of the ConfigMap with the live settings.
    pub fn settings(&self) -> &Key {
        &self.settings
    }

    /// The resources that are fetched once for a whole pool.
    pub fn pool_scoped(&self) -> Arc<[Resource]> {
        self.pool_scoped.borrow().clone()
    }

    /// The collection of a pool-scoped resource that every member follows, and that the leader mirrors.
    pub fn pooled(&self, resource: &Resource) -> Key {
        let is_filtered = self.filters_topology() && *resource == Resource::endpoint_slices();
        if is_filtered { Key::filtered() } else { Key::shared(resource) }
    }

    /// Whether the manager filters by pool topology.
    pub fn filters_topology(&self) -> bool {
        self.filters_topology.load(Relaxed)
    }

    /// Changes [`Self::filters_topology`].
    pub fn set_filters_topology(&self, filters: bool) {
        if self.filters_topology.swap(filters, Relaxed) != filters {
            self.pool_scoped.send_modify(|_| {});
        }
    }

    /// Follows [`Self::pool_scoped`]. It is also marked when [`Self::pooled`] changes.
    pub fn watch_pool_scoped(&self) -> watch::Receiver<Arc<[Resource]>> {
        self.pool_scoped.subscribe()
    }

    /// Says whether that is a change.
    pub(super) fn set_pool_scoped(&self, resources: Arc<[Resource]>) -> bool {
        send_if_changed(&self.pool_scoped, resources)
    }

    /// Says whether that is a change.
    pub(super) fn set_rules(&self, rules: &[Rule]) -> bool {
        std::mem::replace(&mut *self.rules.lock(), rules.to_vec()) != rules
    }

    /// Whether this is the one collection of a pool-scoped resource, or the filtered one.
    pub(super) fn is_shared(&self, key: &Key) -> bool {
        self.pool_scoped.borrow().contains(&key.scope.resource)
            && (key.is_filtered() || *key == Key::shared(&key.scope.resource))
    }

    /// Whether nothing of this read may be held. `scope` is absent for discovery.
    pub fn excludes(&self, reader: &Identity, scope: Option<&Scope>) -> bool {
        let is_pool_scoped = || scope.is_some_and(|scope| self.pool_scoped.borrow().contains(&scope.resource));
        (self.only_shared && !is_pool_scoped())
            || self.rules.lock().iter().any(|rule| rule.matches(&self.node, reader, scope))
    }

    /// The hub's own settings are exempt, or it would forget the rules at an offline start.
    pub fn excludes_collection(&self, key: &Key) -> bool {
        self.excludes(&key.owner, Some(&key.scope)) && *key != self.settings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(uri: &str) -> Key {
        Key::of_node(Scope::from_uri(uri).unwrap(), Shape::Whole, Encoding::Json)
    }

    #[test]
    fn no_rule_excludes_the_settings_that_hold_the_rules() {
        let policy = Policy::new("n1", "kube-system", false);
        let rules = ["resource=configmaps".parse().unwrap()];
        assert!(policy.set_rules(&rules) && !policy.set_rules(&rules));
        assert!(policy.excludes_collection(&key("/api/v1/namespaces/kube-system/configmaps")));
        assert!(!policy.excludes_collection(policy.settings()));
        assert!(!policy.excludes_collection(&key("/api/v1/secrets")));
    }

    #[test]
    fn in_cloud_mode_only_what_the_pool_shares_is_held() {
        let policy = Policy::new("n1", "kube-system", true);
        let services = Key::shared(&Resource::services());
        assert!(policy.excludes_collection(&services) && !policy.is_shared(&services));
        policy.set_pool_scoped([Resource::services()].into());
        assert!(!policy.excludes_collection(&services) && policy.is_shared(&services));
        assert!(!policy.is_shared(&key("/api/v1/namespaces/a/services")));
        assert!(policy.excludes(&Identity::node(), None));
    }
}
