//! The node's part in a pool.

use super::{Action, Checks, Component, Direction, Survey};

/// The component for the pool.
pub struct PoolMembership;

impl Component for PoolMembership {
    fn name(&self) -> &'static str {
        "coordinator"
    }

    fn check(&self, node: &Survey, checks: &mut Checks) {
        let Some(config) = &node.config else { return };
        if node.direction == Direction::Uninstall {
            let serves = config.coordinator_address.filter(|_| node.is_hub_active && config.pool.auto.is_none());
            checks
                .notes
                .extend(serves.map(|_| "hubs that use this node's coordinator will read from the cloud".into()));
            return;
        }
        config.pool_listeners().into_iter().for_each(|address| checks.reserve(node, address));
        if config.pool.joins() && !node.may_list_slices {
            checks
                .problems
                .push("a pool needs nodes to read EndpointSlices: kubectl apply -f configs/rbac.yaml".into());
        }
    }

    /// Another node's coordinator is not awaited: a site's hubs are installed in any order.
    fn reconcile(&self, node: &Survey, earlier: &[&Action]) -> Vec<Action> {
        let starts = earlier.iter().any(|action| matches!(action, Action::AwaitHub));
        node.config
            .iter()
            .filter_map(|config| config.coordinator_address)
            .filter(|_| starts)
            .map(Action::AwaitCoordinator)
            .collect()
    }

    /// Its CA goes with the other keys, once the hub has stopped.
    fn remove(&self, _: &Survey) -> Vec<Action> {
        Vec::new()
    }
}
