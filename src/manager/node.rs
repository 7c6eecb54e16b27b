//! What the manager knows of a Node, and whose word on whom counts. No I/O.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use jiff::Timestamp;
use kube::{ResourceExt, api::DynamicObject};
use serde_json::Value;

use super::{mirror::Mirror, tolerations::UNREACHABLE};
use crate::{
    api::{
        Malformed, elements,
        fleet::{DOCTOR_CONDITION, PeerStates, REPORT_ANNOTATION, Report},
    },
    filter::POOL_LABELS,
    pool::KUBELET_PORT,
};

const REPORT_LIMIT: usize = 64 << 10;

/// Every Node of the cluster.
pub type Nodes = Mirror<Arc<NodeView>>;
/// The members of each pool, in the order of their names.
pub type Pools = BTreeMap<String, Vec<Arc<NodeView>>>;

/// As they are now.
pub fn pools(nodes: &Nodes) -> Pools {
    let mut pools = Pools::new();
    for node in nodes.views().values() {
        node.pool.iter().for_each(|pool| pools.entry(pool.clone()).or_default().push(Arc::clone(node)));
    }
    pools
}

/// It does not change with a heartbeat.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct NodeView {
    pub name: String,
    pub pool: Option<String>,
    /// Whether the pool comes from the label that a kubelet cannot set.
    pub has_restricted_label: bool,
    /// Since when the cloud has given up waiting for its heartbeat.
    pub unheard_since: Option<Timestamp>,
    /// When its Ready condition last changed otherwise, by its own clock.
    pub heard_since: Option<Timestamp>,
    /// Whether it has the taint upon which Kubernetes evicts from an unreachable node.
    pub is_tainted: bool,
    /// Whether OpenYurt takes it for a cloud node, or it asks yurt-manager to set its pods' tolerations.
    pub is_left_to_openyurt: bool,
    pub report: Option<Result<Report, Malformed>>,
    pub doctor: Option<bool>,
    pub internal_ips: Vec<IpAddr>,
    pub kubelet_port: u16,
}

impl NodeView {
    /// What is absent or malformed counts as unknown.
    pub fn of(node: &DynamicObject) -> Self {
        let (labels, annotations, status) = (node.labels(), node.annotations(), &node.data["status"]);
        let label = POOL_LABELS.iter().find_map(|key| Some((*key, labels.get(*key).filter(|pool| !pool.is_empty())?)));
        let condition = |name: &str| elements(&status["conditions"]).find(|condition| condition["type"] == name);
        let changed_at = condition("Ready").and_then(|ready| ready["lastTransitionTime"].as_str()?.parse().ok());
        let is_unheard = condition("Ready").is_some_and(|ready| ready["status"] == "Unknown");
        let is_unreachable = |taint: &Value| taint["key"] == UNREACHABLE && taint["effect"] == "NoExecute";
        let is_true = |key| annotations.get(key).is_some_and(|value| value == "true");
        let is_autonomous = is_true("node.beta.openyurt.io/autonomy")
            || is_true("apps.openyurt.io/binding")
            || annotations.contains_key("node.openyurt.io/autonomy-duration");
        let internal = elements(&status["addresses"]).filter(|address| address["type"] == "InternalIP");
        let port = status["daemonEndpoints"]["kubeletEndpoint"]["Port"].as_u64().filter(|port| *port > 0);
        Self {
            name: node.name_any(),
            pool: label.map(|(_, pool)| pool.clone()),
            has_restricted_label: label.is_some_and(|(key, _)| key == POOL_LABELS[0]),
            unheard_since: changed_at.filter(|_| is_unheard),
            heard_since: changed_at.filter(|_| !is_unheard),
            is_tainted: elements(&node.data["spec"]["taints"]).any(is_unreachable),
            is_left_to_openyurt: labels
                .get("openyurt.io/is-edge-worker")
                .is_some_and(|is_edge| is_edge != "true" || is_autonomous),
            report: annotations.get(REPORT_ANNOTATION).map(|text| read_report(text)),
            doctor: condition(DOCTOR_CONDITION).map(|condition| condition["status"] == "True"),
            internal_ips: internal.filter_map(|address| address["address"].as_str()?.parse().ok()).collect(),
            kubelet_port: port.and_then(|port| port.try_into().ok()).unwrap_or(KUBELET_PORT),
        }
    }

    /// Whether the manager decides on the eviction of its pods.
    pub fn holds_pods(&self) -> bool {
        self.pool.is_some() && !self.is_left_to_openyurt
    }

    /// Whether its heartbeats arrive, as far as the Node shows.
    pub fn is_heard(&self) -> bool {
        self.unheard_since.is_none() && !self.is_tainted
    }

    /// `None` if there is none, or it is malformed.
    pub fn valid_report(&self) -> Option<&Report> {
        self.report.as_ref()?.as_ref().ok()
    }

    /// A node that could have labelled itself has no say on one that the operator has labelled.
    pub fn may_report_on(&self, other: &Self) -> bool {
        self.name != other.name
            && self.pool.is_some()
            && self.pool == other.pool
            && (self.has_restricted_label || !other.has_restricted_label)
    }

    fn word_on(&self, other: &Self) -> Option<&PeerStates<Timestamp>> {
        self.valid_report()?.peers.as_ref().filter(|_| self.is_heard() && self.may_report_on(other))
    }

    /// Since when this node finds the other dead, if its word counts.
    pub fn finds_dead(&self, other: &Self) -> Option<Timestamp> {
        self.word_on(other)?.dead.get(&other.name).copied()
    }

    /// Whether this node sees the other up, and its word counts.
    pub fn vouches_for(&self, other: &Self) -> bool {
        let name = &other.name;
        self.word_on(other).is_some_and(|peers| !peers.dead.contains_key(name) && !peers.unknown.contains(name))
    }
}

fn read_report(text: &str) -> Result<Report, Malformed> {
    if text.len() > REPORT_LIMIT {
        return Err(Malformed(format!("it is over {REPORT_LIMIT} bytes")));
    }
    Ok(serde_json::from_str(text)?)
}

#[cfg(test)]
impl NodeView {
    /// For a test: a heard member of the pool `a`, which finds these members dead since these seconds.
    pub fn member(name: &str, dead: &[(&str, i64)]) -> Self {
        let dead = dead.iter().map(|&(node, second)| (node.into(), Timestamp::from_second(second).unwrap())).collect();
        let report = Report { peers: Some(PeerStates { dead, unknown: Default::default() }), ..Report::default() };
        let (pool, report) = (Some("a".into()), Some(Ok(report)));
        Self { name: name.into(), pool, has_restricted_label: true, report, ..Self::default() }
    }

    /// For a test: the same node, which the cloud has given up.
    pub fn unheard(self, since: i64) -> Self {
        Self { unheard_since: Timestamp::from_second(since).ok(), is_tainted: true, ..self }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_heard_member_of_the_same_pool_has_a_say() {
        let (dead, up) = (NodeView::member("n2", &[]), NodeView::member("n3", &[]));
        let says = |witness: NodeView| (witness.finds_dead(&dead).is_some(), witness.vouches_for(&up));
        let witness = NodeView::member("n1", &[("n2", 5)]);
        assert_eq!(says(witness.clone()), (true, true));
        for other in [
            witness.clone().unheard(1),
            NodeView { pool: Some("b".into()), ..witness.clone() },
            NodeView { has_restricted_label: false, ..witness.clone() },
            NodeView { report: Some(read_report("{")), ..witness.clone() },
            NodeView { report: Some(Ok(Report::default())), ..witness.clone() },
        ] {
            assert_eq!(says(other.clone()), (false, false), "{other:?}");
        }
        assert_eq!(NodeView::member("n2", &[("n2", 5)]).finds_dead(&dead), None);
    }

    #[test]
    fn a_damaged_report_is_an_error_or_a_report_and_never_a_panic() {
        let whole = json!(NodeView::member("n1", &[("n2", 5)]).valid_report()).to_string();
        let (mut rng, mut errors) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..5000 {
            let mut text = whole.clone().into_bytes();
            text[rng.usize(..whole.len())] = rng.u8(..128);
            text.truncate(rng.usize(..whole.len() * 4));
            let annotations = json!({REPORT_ANNOTATION: String::from_utf8(text).unwrap()});
            let node = serde_json::from_value(json!({"metadata": {"name": "n1", "annotations": annotations}})).unwrap();
            errors += usize::from(NodeView::of(&node).report.unwrap().is_err());
        }
        assert!((2500..5000).contains(&errors), "{errors}");
        assert!(read_report(&format!("{whole}{}", " ".repeat(REPORT_LIMIT))).is_err());
    }
}
