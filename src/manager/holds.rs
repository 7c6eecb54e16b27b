//! Takes the limit off the unreachable toleration of each pod in a pool, and puts it back when the node leaves.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, stream};
use kube::{ResourceExt, api::DynamicObject};
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::{
    cluster::{CallError, Cluster, if_found},
    health::Figures,
    mirror::{Mirror, Views},
    node::{NodeView, Nodes},
    tolerations::{self, OWN_LIMIT, Toleration},
};
use crate::{api::Resource, sys::retries::Retry};

/// Calls to the API server at a time.
pub const AT_ONCE: usize = 8;
/// After so many pods it looks again at which are the most urgent.
const ROUND_LIMIT: usize = 2000;
const PAUSE: Duration = Duration::from_millis(500);
/// For one pod whose patch has failed. It must not hold up the others.
const RETRY_AFTER: Duration = Duration::from_secs(15);

/// A pod whose toleration the manager may have to change.
#[derive(Clone, PartialEq)]
pub struct PodView {
    pub node: Box<str>,
    pub uid: Box<str>,
    pub toleration: Toleration,
}

impl PodView {
    /// `None` for a pod that no eviction would stop, unless it is held.
    pub fn of(pod: &DynamicObject) -> Option<Self> {
        let toleration = Toleration::of(pod);
        let has_ended = ["Succeeded", "Failed"].iter().any(|phase| pod.data["status"]["phase"] == *phase);
        let is_a_mirror = pod.annotations().contains_key("kubernetes.io/config.mirror");
        let matters = match toleration {
            Toleration::Unlimited => false,
            Toleration::Limited(_) => !has_ended && !is_a_mirror,
            Toleration::Held(_) | Toleration::Malformed => true,
        };
        let (node, uid) = (pod.data["spec"]["nodeName"].as_str()?.into(), pod.metadata.uid.as_deref()?.into());
        (matters && pod.metadata.deletion_timestamp.is_none()).then_some(Self { node, uid, toleration })
    }
}

/// For a key of the mirror.
pub fn path_of(key: &str) -> String {
    let (namespace, name) = key.split_once('/').unwrap_or_default();
    Resource::pods().path_of(namespace, name)
}

/// Holds or releases the pod as it is now, if it is still on that node.
pub async fn set_held(cluster: &Cluster, key: &str, node: &str, is_to_be_held: bool) -> Result<(), CallError> {
    let path = path_of(key);
    let pod = cluster.get(&path).await?.filter(|pod| pod.data["spec"]["nodeName"] == node);
    match pod.and_then(|pod| tolerations::patch(&pod, is_to_be_held)) {
        Some(patch) => if_found(cluster.patch(&path, &patch).await).map(drop),
        None => Ok(()),
    }
}

/// What one look at all the pods has found.
#[derive(Default)]
struct Round {
    /// Each pod with its node, and whether it is to be held.
    changes: Vec<(Box<str>, Arc<NodeView>, bool)>,
    held: usize,
    malformed: BTreeSet<Box<str>>,
}

/// Pods whose eviction is being timed come first.
fn survey(pods: &Views<PodView>, nodes: &Views<Arc<NodeView>>, is_resting: impl Fn(&str) -> bool) -> Round {
    let (mut round, mut later) = (Round::default(), Vec::new());
    for (key, pod) in pods {
        round.held += usize::from(matches!(pod.toleration, Toleration::Held(_)));
        let Some(node) = nodes.get(&pod.node) else { continue };
        match (pod.toleration, node.holds_pods()) {
            (Toleration::Malformed, _) => _ = round.malformed.insert(key.clone()),
            (Toleration::Limited(_), true) | (Toleration::Held(_), false) if !is_resting(key) => {
                let queue = if node.is_heard() { &mut later } else { &mut round.changes };
                queue.extend((queue.len() < ROUND_LIMIT).then(|| (key.clone(), Arc::clone(node), node.holds_pods())));
            }
            _ => {}
        }
    }
    round.changes.extend(later);
    round
}

/// Runs for as long as this manager leads.
pub async fn run(cluster: Cluster, nodes: Arc<Nodes>, pods: Arc<Mirror<PodView>>, figures: Arc<Figures>) {
    let (mut node_changes, mut pod_changes, retry) = (nodes.changes(), pods.changes(), Retry::default());
    let (mut resting, mut malformed) = (BTreeMap::<Box<str>, Instant>::new(), BTreeSet::new());
    pods.until_listed().await;
    loop {
        node_changes.mark_unchanged();
        pod_changes.mark_unchanged();
        resting.retain(|_, failed_at| failed_at.elapsed() < RETRY_AFTER);
        let round = survey(&pods.views(), &nodes.views(), |key| resting.contains_key(key));
        figures.set_held_pods(round.held);
        for pod in round.malformed.difference(&malformed) {
            warn!(pod, "{OWN_LIMIT} is not a number of seconds, so this pod is never evicted");
        }
        malformed = round.malformed;

        let change = |(key, node, is_to_be_held): (Box<str>, Arc<NodeView>, bool)| {
            let cluster = cluster.clone();
            async move { (set_held(&cluster, &key, &node.name, is_to_be_held).await, key) }
        };
        let mut outcomes = stream::iter(round.changes).map(change).buffer_unordered(AT_ONCE);
        while let Some((outcome, key)) = outcomes.next().await {
            if let Err(error) = outcome {
                retry.failed("change the toleration of every pod", format_args!("{key}: {error}"));
                resting.insert(key, Instant::now());
            }
        }
        if resting.is_empty() {
            retry.succeeded();
        }
        tokio::select! {
            _ = node_changes.changed() => {}
            _ = pod_changes.changed() => {}
            () = sleep(RETRY_AFTER), if !resting.is_empty() => {}
        }
        sleep(PAUSE).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pods_on_unheard_nodes_come_first_and_only_a_pools_are_held() {
        let nodes = [
            NodeView::member("heard", &[]),
            NodeView::member("unheard", &[]).unheard(1),
            NodeView { pool: None, ..NodeView::member("left", &[]) },
            NodeView { is_left_to_openyurt: true, ..NodeView::member("openyurt", &[]) },
        ];
        let nodes = Views::from_iter(nodes.map(|node| (node.name.as_str().into(), Arc::new(node))));
        let mut pods = Views::new();
        for node in ["heard", "unheard", "left", "openyurt", "gone"] {
            for (name, toleration) in [("limited", Toleration::Limited(1)), ("held", Toleration::Held(1))] {
                pods.insert(format!("{node}/{name}").into(), PodView { node: node.into(), uid: "".into(), toleration });
            }
        }
        let round = survey(&pods, &nodes, |_| false);
        let changes = Vec::from_iter(round.changes.iter().map(|(key, _, is_to_be_held)| (&**key, *is_to_be_held)));
        assert_eq!(
            changes,
            [("unheard/limited", true), ("heard/limited", true), ("left/held", false), ("openyurt/held", false)]
        );
        assert_eq!(survey(&pods, &nodes, |key| key.ends_with("held")).changes.len(), 2);
    }
}
