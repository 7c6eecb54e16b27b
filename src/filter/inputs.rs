//! Everything that filters read beside the object, and what it was before. It is stored, so that it
//! holds offline and a watch that resumes after a restart is told what changed.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    net::SocketAddr,
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{FilterConfig, Spec, local_ca, present_images, rejected_pods, service_topology::Topology};

/// A watch that resumes from before this many changes is sent every object again.
const PAST_LIMIT: usize = 8;

/// A listener that pods can reach and will trust.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PodRoute {
    pub address: SocketAddr,
    /// A CA that pods must be given, in PEM.
    pub local_ca: Option<String>,
    /// Whether that CA, and not the cluster's, has signed what is shown now.
    pub is_local: bool,
}

/// All that a filter may read beside the object.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Inputs {
    pub enabled: BTreeSet<String>,
    /// By filter, beside its default agents.
    pub agents: BTreeMap<String, BTreeSet<String>>,
    pub node: String,
    /// Empty if it is unknown.
    pub pool: String,
    /// The pool's other nodes.
    pub members: Arc<BTreeSet<String>>,
    /// By the key of each Service that restricts its endpoints.
    pub topology: Arc<BTreeMap<String, Topology>>,
    pub route: Option<PodRoute>,
    pub forward_kube_service: bool,
    pub direct_server: Option<(String, u16)>,
    /// The UIDs of the pods that kubelet is not to see.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub withheld: BTreeSet<String>,
    /// Whether `presentimages` is on, and kubelet is new enough for it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub may_change_pull_policy: bool,
    /// Followed only while `presentimages` is on.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_offline: bool,
}

impl Inputs {
    /// Takes the inputs that come from flags.
    pub fn configure(&mut self, config: &FilterConfig) {
        self.enabled.clone_from(&config.enabled);
        self.node.clone_from(&config.node);
        self.direct_server.clone_from(&config.direct_server);
        self.forward_kube_service = config.forward_kube_service;
        self.withheld.clear();
        self.may_change_pull_policy &= config.use_present_images;
        if !config.pool.is_empty() {
            self.set_pool(&config.pool);
        }
    }

    /// A change of pool forgets the members.
    pub fn set_pool(&mut self, pool: &str) {
        if self.pool != pool {
            (self.pool, self.members) = (pool.into(), Arc::default());
        }
    }

    /// The local CA's filter is on whenever one with a switch is.
    pub(super) fn is_enabled(&self, spec: &Spec) -> bool {
        match spec.name {
            name if name == local_ca::SPEC.name => !self.enabled.is_empty(),
            name if name == present_images::SPEC.name => self.may_change_pull_policy,
            name => name == rejected_pods::SPEC.name || self.enabled.contains(name),
        }
    }

    /// Whether the filter is on for clients with this user agent.
    pub(super) fn is_for(&self, spec: &Spec, agent: &str) -> bool {
        self.is_enabled(spec)
            && (spec.agents.contains(&agent) || self.agents.get(spec.name).is_some_and(|agents| agents.contains(agent)))
    }

    /// Where pods are to find the hub.
    pub fn hub(&self) -> Option<SocketAddr> {
        self.route.as_ref().filter(|_| self.direct_server.is_none()).map(|route| route.address)
    }

    /// Whether both give pods the same address and the same CA.
    pub(super) fn leads_pods_alike(&self, other: &Self) -> bool {
        (&self.route, &self.direct_server) == (&other.route, &other.direct_server)
    }

    /// The host and port that pods are given for the API server.
    pub fn advertised(&self) -> Option<(String, u16)> {
        self.hub().map(|hub| (hub.ip().to_string(), hub.port())).or_else(|| self.direct_server.clone())
    }
}

/// The inputs in force, and those under which a watch that resumes may have been served.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct InputHistory {
    present: Arc<Inputs>,
    /// Each with the highest resourceVersion that a client may have had while it was in force.
    past: VecDeque<(u64, Arc<Inputs>)>,
    /// That version, for those that have been dropped.
    forgotten_up_to: u64,
}

impl InputHistory {
    /// The inputs in force.
    pub fn present(&self) -> &Arc<Inputs> {
        &self.present
    }

    /// Puts new inputs in force. Clients have seen no version above `seen_up_to` under the old ones.
    pub fn advance(&mut self, inputs: Inputs, seen_up_to: u64) {
        let old = std::mem::replace(&mut self.present, inputs.into());
        // After an etcd restore, versions from before it would outrank every new one.
        self.forgotten_up_to = self.forgotten_up_to.min(seen_up_to);
        self.past.iter_mut().for_each(|(up_to, _)| *up_to = seen_up_to.min(*up_to));
        self.past.push_back((seen_up_to, old));
        if self.past.len() > PAST_LIMIT {
            self.forgotten_up_to = self.past.pop_front().map_or(0, |(up_to, _)| up_to);
        }
    }

    /// The earlier inputs that a client at `version` may have seen. `None` stands for any.
    pub fn since(&self, version: u64) -> Vec<Option<Arc<Inputs>>> {
        if version <= self.forgotten_up_to {
            return vec![None];
        }
        self.past.iter().filter(|(up_to, _)| version <= *up_to).map(|(_, inputs)| Some(Arc::clone(inputs))).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::spelling::assert_spelled;

    #[test]
    fn it_is_stored_as_released() {
        let inputs = json!({
            "enabled": ["masterservice"], "agents": {"masterservice": ["kubelet"]}, "node": "n1", "pool": "a",
            "members": ["n1"], "topology": {"default/a": "Node", "default/b": "Pool"},
            "route": {"address": "169.254.2.1:10268", "local_ca": "ca", "is_local": true},
            "forward_kube_service": true, "direct_server": ["cloud", 6443],
        });
        assert_spelled::<InputHistory>(json!({"present": inputs, "past": [[7, inputs]], "forgotten_up_to": 3}));
    }
}
