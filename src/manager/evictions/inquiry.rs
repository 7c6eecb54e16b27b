//! Tells a dead node from one that is cut off. A state machine without I/O.
//!
//! A peer's report stays on its Node when the site is cut off, and a peer may be parted from a node that lives. So a
//! report counts only while that peer's heartbeats arrive, and only if the node's own ended when the peer lost it.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::{SignedDuration, Timestamp};

use crate::{api::fleet::REPORT_ANNOTATION, manager::node::NodeView};

/// A hub has the API server's time from a header that is in whole seconds and has crossed the link.
const CLOCK_SLACK: SignedDuration = SignedDuration::from_secs(5);
/// kubelet renews its Lease every 10 s.
const RENEWED_WITHIN: Duration = Duration::from_secs(25);
/// A hub whose link has just returned may pass a heartbeat on before it has written its report.
const REPORT_LAG: Duration = Duration::from_secs(3);
/// After an outage of the site, the node may be the last to find its uplink again.
const RETURN_LAG: Duration = Duration::from_secs(60);

/// The members that find a node dead, each with the time since which. The latest comes first.
pub fn witnesses<'a>(node: &NodeView, members: &'a [Arc<NodeView>]) -> Vec<(&'a NodeView, Timestamp)> {
    let mut witnesses = Vec::from_iter(members.iter().filter_map(|member| Some((&**member, member.finds_dead(node)?))));
    witnesses.sort_by_key(|(_, since)| std::cmp::Reverse(*since));
    witnesses
}

/// Why a node that has been reported dead keeps its pods.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Doubt {
    #[error("no peer that the cloud hears finds it dead")]
    NoWitness,
    #[error("{0} sees it up, or has no hub any more and still has its annotation {REPORT_ANNOTATION}")]
    Vouched(String),
    #[error("it still reached the cloud after its peers had lost it, so they cannot tell whether it runs")]
    Parted,
}

/// What one look shows.
#[derive(Debug, PartialEq)]
pub enum Finding {
    /// Since this time.
    Dead(Timestamp),
    /// No witness has been seen to be connected yet.
    Unconfirmed,
    Doubted(Doubt),
}

/// What has just been read from the API server.
pub struct Look<'a> {
    pub node: &'a NodeView,
    pub members: &'a [Arc<NodeView>],
    /// When the API server last took a renewal of the node's Lease, and of some witnesses'.
    pub heartbeats: &'a BTreeMap<String, Timestamp>,
}

/// What has been seen of one witness's Lease.
struct Renewals {
    last: Timestamp,
    looked_at: Instant,
    /// A time before its latest renewal, and the look that first showed a renewal in this unbroken run.
    run: Option<(Instant, Instant)>,
}

/// The looks so far at one node.
#[derive(Default)]
pub struct Inquiry {
    renewals: BTreeMap<String, Renewals>,
}

impl Inquiry {
    /// Looks should be a few seconds apart.
    pub fn handle_look(&mut self, now: Instant, look: &Look) -> Finding {
        let witnesses = witnesses(look.node, look.members);
        let last_heartbeat = look.heartbeats.get(&look.node.name);
        let saw_its_end =
            |since: Timestamp| last_heartbeat.is_none_or(|last| last.duration_since(since) <= CLOCK_SLACK);
        let credible =
            Vec::from_iter(witnesses.iter().filter(|(_, since)| saw_its_end(*since)).map(|(node, _)| &node.name));
        let doubt = match look.members.iter().find(|member| member.vouches_for(look.node)) {
            _ if witnesses.is_empty() => Some(Doubt::NoWitness),
            Some(member) => Some(Doubt::Vouched(member.name.clone())),
            None => credible.is_empty().then_some(Doubt::Parted),
        };
        self.renewals.retain(|name, _| doubt.is_none() && credible.contains(&name));
        if let Some(doubt) = doubt {
            return Finding::Doubted(doubt);
        }
        let mut is_confirmed = false;
        for (name, heartbeat) in look.heartbeats.iter().filter(|(name, _)| credible.contains(name)) {
            let first = Renewals { last: *heartbeat, looked_at: now, run: None };
            let connected_for = self.renewals.entry(name.clone()).or_insert(first).handle_heartbeat(now, *heartbeat);
            let has_returned =
                |(witness, _): &(&NodeView, _)| witness.name == *name && witness.heard_since.as_ref() > last_heartbeat;
            is_confirmed |= connected_for >= if witnesses.iter().any(has_returned) { RETURN_LAG } else { REPORT_LAG };
        }
        if is_confirmed { Finding::Dead(witnesses[0].1) } else { Finding::Unconfirmed }
    }
}

impl Renewals {
    /// Returns for how long the witness has been seen to be connected.
    fn handle_heartbeat(&mut self, now: Instant, heartbeat: Timestamp) -> Duration {
        let is_recent = |(renewed_after, _): &(Instant, Instant)| now - *renewed_after <= RENEWED_WITHIN;
        self.run = self.run.filter(is_recent);
        if heartbeat != self.last {
            self.run = Some((self.looked_at, self.run.map_or(now, |(_, first)| first))).filter(is_recent);
        }
        (self.last, self.looked_at) = (heartbeat, now);
        self.run.map_or(Duration::ZERO, |(_, first)| now - first)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    /// Looks at n3 every 4 s. Its last heartbeat was at 100, and n1's Lease has been renewed at each `+`.
    fn findings(members: &[NodeView], renewals: &str) -> String {
        let (node, members) =
            (NodeView::member("n3", &[]).unheard(150), Vec::from_iter(members.iter().cloned().map(Arc::new)));
        let (mut inquiry, start, mut renewed) = (Inquiry::default(), Instant::now(), 0);
        let look = |(index, mark): (usize, char)| {
            renewed += i64::from(mark == '+');
            let heartbeats = [("n3".into(), at(100)), ("n1".into(), at(renewed))].into();
            let look = Look { node: &node, members: &members, heartbeats: &heartbeats };
            match inquiry.handle_look(start + Duration::from_secs(4 * index as u64), &look) {
                Finding::Dead(since) => {
                    if since == at(110) {
                        'D'
                    } else {
                        'L'
                    }
                }
                Finding::Unconfirmed => '?',
                Finding::Doubted(Doubt::NoWitness) => 'n',
                Finding::Doubted(Doubt::Vouched(_)) => 'v',
                Finding::Doubted(Doubt::Parted) => 'p',
            }
        };
        renewals.chars().enumerate().map(look).collect()
    }

    #[test]
    fn a_death_counts_only_while_a_witness_keeps_renewing_its_lease() {
        let witness = [NodeView::member("n1", &[("n3", 110)])];
        assert_eq!(findings(&witness, "+........."), "??????????");
        assert_eq!(findings(&witness, ".+.+..+..+"), "??DDDDDDDD");
        assert_eq!(findings(&witness, ".+.......+."), "??DDDDD???D");
    }

    #[test]
    fn after_an_outage_of_the_site_the_node_has_a_minute_to_follow_its_witness() {
        let back_at = |second| [NodeView { heard_since: Some(at(second)), ..NodeView::member("n1", &[("n3", 110)]) }];
        assert_eq!(findings(&back_at(90), ".+."), "??D");
        assert_eq!(findings(&back_at(900), &".+".repeat(9)), "?".repeat(16) + "DD");
    }

    #[test]
    fn any_doubt_keeps_the_pods() {
        let witness = NodeView::member("n1", &[("n3", 110)]);
        for (members, expected) in [
            (vec![witness.clone().unheard(200)], "nnn"),
            (vec![witness.clone(), NodeView::member("n2", &[])], "vvv"),
            (vec![NodeView::member("n1", &[("n3", 90)])], "ppp"),
            (vec![witness.clone(), NodeView::member("n2", &[]).unheard(200)], "??D"),
            // The toleration counts from when the last peer lost it.
            (vec![witness.clone(), NodeView::member("n2", &[("n3", 120)])], "??L"),
            // A witness that was parted from it confirms nothing for one that is cut off.
            (vec![NodeView::member("n1", &[("n3", 90)]), NodeView::member("n2", &[("n3", 110)])], "???"),
        ] {
            assert_eq!(findings(&members, ".+."), expected, "{members:?}");
        }
    }
}
