//! Evicts held pods, each after its own toleration, from a node that is dead or whose outage is too long.
//!
//! The watches only say which nodes to look at. Each decision rests on what the API server has just answered.

mod inquiry;
mod pod;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use kube::{ResourceExt, api::DynamicObject};
use tokio::time::sleep;
use tracing::warn;

use super::{
    cluster::{CallError, Cluster},
    health::Figures,
    holds::{AT_ONCE, PodView},
    mirror::Mirror,
    node::{self, NodeView, Nodes},
    tolerations::Toleration,
};
use crate::{api::Resource, node::EventType, sys::retries::Retry};
use inquiry::{Doubt, Finding, Inquiry, Look, witnesses};
use pod::Outcome;

const TICK: Duration = Duration::from_secs(1);
const LOOK_PERIOD: Duration = Duration::from_secs(3);
/// While something that may last speaks against an eviction.
const SLOW_PERIOD: Duration = Duration::from_secs(30);
/// Looks begin this long before a pod is due, so that the death is confirmed by then.
const LEAD: Duration = Duration::from_secs(25);
/// The witnesses whose Node and Lease are read at each look.
const WITNESS_LIMIT: usize = 3;

/// Why a pod is evicted, for the metrics.
#[derive(Clone, Copy)]
pub enum Cause {
    Death,
    LongOutage,
}

/// The task that evicts.
pub struct Evictor {
    pub cluster: Cluster,
    pub nodes: Arc<Nodes>,
    pub pods: Arc<Mirror<PodView>>,
    pub figures: Arc<Figures>,
    pub longest_outage: Option<Duration>,
}

/// A node that the watches give reason to look at.
struct Suspect {
    node: Arc<NodeView>,
    members: Vec<Arc<NodeView>>,
    /// From when its pods' tolerations would count.
    since: Timestamp,
    /// Its held pods, each with its own toleration.
    pods: Vec<(Box<str>, PodView, Duration)>,
}

/// What is remembered of a suspect from one look to the next.
#[derive(Default)]
struct Case {
    inquiry: Inquiry,
    next_look: Option<Instant>,
    /// The UIDs of the pods that have been evicted, or that stay for their volumes.
    settled: BTreeSet<Box<str>>,
    announced: Option<Doubt>,
    retry: Retry,
}

fn elapsed(since: Timestamp) -> Duration {
    Timestamp::now().duration_since(since).try_into().unwrap_or_default()
}

impl Evictor {
    /// Runs for as long as this manager leads.
    pub async fn run(self) {
        let mut cases = BTreeMap::<String, Case>::new();
        self.pods.until_listed().await;
        loop {
            sleep(TICK).await;
            let mut earlier = std::mem::take(&mut cases);
            let examine = |suspect: Suspect| {
                let case = earlier.remove(&suspect.node.name).unwrap_or_default();
                Box::pin(self.examine(suspect, case))
            };
            cases = stream::iter(self.suspects()).map(examine).buffer_unordered(AT_ONCE).collect().await;
        }
    }

    /// Since when the node has been unreachable, if that is too long.
    fn long_outage(&self, node: &NodeView) -> Option<Timestamp> {
        let longest = self.longest_outage?;
        node.unheard_since.filter(|since| node.is_tainted && elapsed(*since) >= longest)
    }

    fn suspects(&self) -> Vec<Suspect> {
        let mut suspects = BTreeMap::new();
        for members in node::pools(&self.nodes).into_values() {
            let reports_a_death =
                |member: &Arc<NodeView>| Some(!member.valid_report()?.peers.as_ref()?.dead.is_empty());
            let has_a_death = members.iter().any(|member| reports_a_death(member) == Some(true));
            for node in members.iter().filter(|node| node.holds_pods()) {
                let reported = || witnesses(node, &members).first().map(|(_, since)| *since);
                let since = self.long_outage(node).into_iter().chain(has_a_death.then(reported).flatten()).min();
                let suspect =
                    |since| Suspect { node: Arc::clone(node), members: members.clone(), since, pods: Vec::new() };
                suspects.extend(since.map(|since| (Box::<str>::from(&*node.name), suspect(since))));
            }
        }
        if !suspects.is_empty() {
            for (key, pod) in self.pods.views().iter() {
                if let (Some(suspect), Toleration::Held(seconds)) = (suspects.get_mut(&pod.node), pod.toleration) {
                    suspect.pods.push((key.clone(), pod.clone(), Duration::from_secs(seconds)));
                }
            }
        }
        suspects.into_values().collect()
    }

    async fn examine(&self, mut suspect: Suspect, mut case: Case) -> (String, Case) {
        let name = suspect.node.name.clone();
        suspect.pods.retain(|(_, pod, _)| !case.settled.contains(&pod.uid));
        let is_near = suspect.pods.iter().any(|(.., toleration)| elapsed(suspect.since) + LEAD >= *toleration);
        if !is_near {
            case.retry.clear();
        } else if case.next_look.is_none_or(|at| Instant::now() >= at) {
            let looked = self.look(suspect, &mut case).await;
            let pause = case.retry.check(format_args!("judge or evict the pods of {name}"), looked);
            case.next_look = Some(Instant::now() + pause.unwrap_or(LOOK_PERIOD));
        }
        (name, case)
    }

    /// Evicts what is due, and returns the time until the next look.
    async fn look(&self, suspect: Suspect, case: &mut Case) -> Result<Duration, CallError> {
        let Some(object) = self.read_node(&suspect.node.name).await? else { return Ok(SLOW_PERIOD) };
        let node = NodeView::of(&object);
        let finding = self.inquire(&node, suspect.members, &mut case.inquiry).await?;
        let (cause, since) = match (self.long_outage(&node), finding) {
            _ if !node.holds_pods() => return Ok(SLOW_PERIOD),
            (Some(since), _) => (Cause::LongOutage, since),
            // The taint may be long in coming: Kubernetes gives it slowly while many nodes are cut off.
            (None, Finding::Dead(since)) if !node.is_heard() => (Cause::Death, since),
            (None, Finding::Dead(_) | Finding::Unconfirmed) => return Ok(LOOK_PERIOD),
            (None, Finding::Doubted(doubt)) => return Ok(self.announce(&object, node.is_heard(), doubt, case).await),
        };
        let message = match cause {
            Cause::Death => format!("The peers of {} have found it dead since {since:.0}.", node.name),
            Cause::LongOutage => {
                format!("{} has been unreachable since {since:.0}, for over --longest-outage.", node.name)
            }
        };
        let mut failure = None;
        for (key, pod, _) in suspect.pods.iter().filter(|(.., toleration)| elapsed(since) >= *toleration) {
            match Box::pin(pod::evict(&self.cluster, key, pod, &message)).await {
                Ok(Outcome::Changed) => continue,
                Ok(Outcome::Evicted) => self.figures.count_eviction(cause),
                Ok(Outcome::Kept) => {}
                // One pod that cannot be deleted must not keep the others.
                Err(error) => {
                    failure = Some(CallError::Failed(format!("{key}: {error}")));
                    continue;
                }
            }
            case.settled.insert(pod.uid.clone());
        }
        failure.map_or(Ok(LOOK_PERIOD), Err)
    }

    /// Says once why an unreachable node keeps its pods, and returns the time until the next look.
    async fn announce(&self, node: &DynamicObject, is_heard: bool, doubt: Doubt, case: &mut Case) -> Duration {
        if !is_heard && case.announced.replace(doubt.clone()).as_ref() != Some(&doubt) {
            warn!(node = node.name_any(), %doubt, "not evicting from a node that was reported dead");
            let message = format!("The node was reported dead, but {doubt}. Its pods stay.");
            self.cluster.record(node, EventType::Warning, "EvictionWithheld", &message).await;
        }
        // A peer that still sees the node is usually about to lose it too.
        if doubt == Doubt::Parted { SLOW_PERIOD } else { LOOK_PERIOD * 2 }
    }

    async fn inquire(
        &self,
        node: &NodeView,
        mut members: Vec<Arc<NodeView>>,
        inquiry: &mut Inquiry,
    ) -> Result<Finding, CallError> {
        let asked = Vec::from_iter(witnesses(node, &members).iter().take(WITNESS_LIMIT).map(|(of, _)| of.name.clone()));
        let mut heartbeats = BTreeMap::new();
        for name in asked.iter().chain([&node.name]) {
            let lease = self.cluster.get(&Resource::leases().path_of("kube-node-lease", name)).await?;
            heartbeats.extend(lease.as_ref().and_then(written_at).map(|at| (name.clone(), at)));
        }
        // After the Leases, so that each report is at least as new as its writer's heartbeat.
        members.retain(|member| !asked.contains(&member.name));
        for name in &asked {
            members.extend(self.read_node(name).await?.map(|witness| Arc::new(NodeView::of(&witness))));
        }
        Ok(inquiry.handle_look(Instant::now(), &Look { node, members: &members, heartbeats: &heartbeats }))
    }

    async fn read_node(&self, name: &str) -> Result<Option<DynamicObject>, CallError> {
        self.cluster.get(&Resource::nodes().path_of("", name)).await
    }
}

/// By the API server's clock. A Lease's own `renewTime` is by the node's, which may be wrong by any amount.
fn written_at(lease: &DynamicObject) -> Option<Timestamp> {
    let written = lease.managed_fields().iter().filter_map(|entry| Some(entry.time.as_ref()?.0)).max();
    written.or_else(|| lease.data["spec"]["renewTime"].as_str()?.parse().ok())
}
