//! Sums a pool's Nodes up as the status of its Site. No I/O.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    api::fleet::REPORT_ANNOTATION,
    manager::{mirror::Views, node::NodeView},
};

const NODE_LIMIT: usize = 100;
/// In one message.
const NAME_LIMIT: usize = 5;
const VERSION_LIMIT: usize = 40;

/// How a site reaches the cloud.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Connection {
    Connected,
    Relayed,
    #[default]
    Cut,
}

/// From the worst to the best.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum State {
    Dead,
    Unknown,
    Unheard,
    Relayed,
    Up,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Member {
    name: String,
    state: State,
    #[serde(skip_serializing_if = "Option::is_none")]
    offline_ready: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    version: Option<String>,
}

/// As Kubernetes has them.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    pub r#type: String,
    pub status: String,
    pub reason: String,
    pub message: String,
    last_transition_time: Timestamp,
}

/// `definition.yaml` describes the fields.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SiteStatus {
    pub pool: String,
    pub connection: Connection,
    since: Timestamp,
    pub members: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    up: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dead: Option<usize>,
    pub offline_ready: usize,
    leader: String,
    nodes: Vec<Member>,
    pub conditions: Vec<Condition>,
}

/// The status, the reason and the message of a condition.
type Verdict = (&'static str, &'static str, String);

fn state_of(node: &NodeView, members: &[Arc<NodeView>]) -> State {
    match node.is_heard() {
        true if node.valid_report().is_some_and(|report| report.relayed) => State::Relayed,
        true => State::Up,
        false if members.iter().any(|member| member.vouches_for(node)) => State::Unheard,
        false if members.iter().any(|member| member.finds_dead(node).is_some()) => State::Dead,
        false => State::Unknown,
    }
}

/// `None` if there are none.
fn listed<'a>(names: impl Iterator<Item = &'a String>) -> Option<String> {
    let names = Vec::from_iter(names.map(String::as_str));
    match names.split_at_checked(NAME_LIMIT) {
        Some((first, rest)) if !rest.is_empty() => Some(format!("{} and {} more", first.join(", "), rest.len())),
        _ => (!names.is_empty()).then(|| names.join(", ")),
    }
}

fn in_state(nodes: &[Member], state: State) -> Option<String> {
    listed(nodes.iter().filter(|node| node.state == state).map(|node| &node.name))
}

fn connected(nodes: &[Member], connection: Connection) -> Verdict {
    let relayed = in_state(nodes, State::Relayed).unwrap_or_default();
    match connection {
        Connection::Connected => ("True", "Connected", "The cloud hears the site.".into()),
        Connection::Relayed => ("True", "Relayed", format!("A peer carries the traffic of {relayed}.")),
        Connection::Cut => ("False", "Cut", "The cloud hears no member of the site.".into()),
    }
}

fn members_up(nodes: &[Member]) -> Verdict {
    match (in_state(nodes, State::Dead), in_state(nodes, State::Unknown)) {
        (Some(dead), _) => ("False", "MemberDead", format!("Their peers find these members dead: {dead}.")),
        (None, Some(unknown)) => ("Unknown", "MemberUnknown", format!("Nothing is known of {unknown}.")),
        (None, None) => ("True", "MembersUp", "Every member is up.".into()),
    }
}

fn offline_ready(nodes: &[Member]) -> Verdict {
    let with = |verdict| listed(nodes.iter().filter(|node| node.offline_ready == verdict).map(|node| &node.name));
    match (with(Some(false)), with(None)) {
        (Some(unsafe_nodes), _) => ("False", "DoctorSaysNo", format!("poolhub doctor says no on {unsafe_nodes}.")),
        (None, Some(silent)) => ("Unknown", "NoVerdict", format!("There is no verdict from {silent}.")),
        (None, None) => ("True", "DoctorSaysYes", "Every member would survive a reboot offline.".into()),
    }
}

/// A name that is no Node's is not held against a report: the Node may just have been deleted.
fn reports_valid(members: &[Arc<NodeView>], all: &Views<Arc<NodeView>>) -> Verdict {
    let fault = |member: &Arc<NodeView>| match member.report.as_ref()? {
        Err(error) => Some(("MalformedReport", format!("{REPORT_ANNOTATION} of {} is ignored: {error}.", member.name))),
        Ok(report) => {
            let mut named = report.peers.as_ref()?.dead.keys().filter_map(|name| all.get(name.as_str()));
            let other = &named.find(|other| !member.may_report_on(other))?.name;
            Some(("ForeignReport", format!("{} may not report on {other}, so that is ignored.", member.name)))
        }
    };
    let valid = ("True", "ReportsValid", "Every report is well formed.".into());
    members.iter().find_map(fault).map_or(valid, |(reason, message)| ("False", reason, message))
}

impl SiteStatus {
    /// It equals `last` if nothing has changed, whatever the time is.
    pub fn of(
        pool: &str,
        members: &[Arc<NodeView>],
        all: &Views<Arc<NodeView>>,
        last: Option<&Self>,
        now: Timestamp,
    ) -> Self {
        let member = |node: &Arc<NodeView>| Member {
            name: node.name.clone(),
            state: state_of(node, members),
            offline_ready: node.doctor,
            version: node.valid_report().map(|report| format!("{:.VERSION_LIMIT$}", report.version)),
        };
        let mut nodes = Vec::from_iter(members.iter().map(member));
        let count = |counts: fn(&Member) -> bool| nodes.iter().filter(|node| counts(node)).count();
        let connection = match (count(|node| node.state >= State::Relayed), count(|node| node.state == State::Relayed))
        {
            (0, _) => Connection::Cut,
            (_, 0) => Connection::Connected,
            _ => Connection::Relayed,
        };
        let is_cut = connection == Connection::Cut;
        let cut_at = members.iter().filter_map(|node| node.unheard_since).max().filter(|_| is_cut);
        let condition = |name: &str, (status, reason, message): Verdict| {
            let same = last.and_then(|last| last.condition(name)).filter(|same| same.status == status);
            let last_transition_time = same.map_or(now, |same| same.last_transition_time);
            Condition {
                r#type: name.into(),
                status: status.into(),
                reason: reason.into(),
                message,
                last_transition_time,
            }
        };
        let leads = |node: &&Arc<NodeView>| node.is_heard() && node.valid_report().is_some_and(|report| report.leader);
        let status = Self {
            pool: pool.into(),
            connection,
            since: last.filter(|last| last.connection == connection).map_or(cut_at.unwrap_or(now), |last| last.since),
            members: members.len(),
            up: (!is_cut).then(|| count(|node| node.state >= State::Unheard)),
            dead: (!is_cut).then(|| count(|node| node.state == State::Dead)),
            offline_ready: count(|node| node.offline_ready == Some(true)),
            leader: listed(members.iter().filter(leads).map(|node| &node.name)).unwrap_or_default(),
            nodes: Vec::new(),
            conditions: vec![
                condition("Connected", connected(&nodes, connection)),
                condition("MembersUp", members_up(&nodes)),
                condition("OfflineReady", offline_ready(&nodes)),
                condition("ReportsValid", reports_valid(members, all)),
            ],
        };
        nodes.sort_by_key(|node| node.state);
        nodes.truncate(NODE_LIMIT);
        Self { nodes, ..status }
    }

    /// By its type.
    pub fn condition(&self, name: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.r#type == name)
    }

    /// The conditions that are worth an Event: what has gone wrong, and what is no longer wrong.
    pub fn news<'a>(&'a self, last: Option<&'a Self>) -> impl Iterator<Item = &'a Condition> {
        let is_a_fault = |condition: &Condition| condition.status == "False" || condition.reason == "Relayed";
        self.conditions.iter().filter(move |now| {
            let before = last.and_then(|last| last.condition(&now.r#type));
            let has_changed = before.is_none_or(|before| before.message != now.message);
            has_changed && (is_a_fault(now) || (before.is_some_and(is_a_fault) && now.status == "True"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::{Malformed, fleet::Report};

    fn summed(members: &[NodeView], last: Option<&SiteStatus>, second: i64) -> SiteStatus {
        let members = Vec::from_iter(members.iter().cloned().map(Arc::new));
        let stranger = Arc::new(NodeView { pool: Some("b".into()), ..NodeView::member("stranger", &[]) });
        let all =
            Views::from_iter(members.iter().cloned().chain([stranger]).map(|node| (node.name.as_str().into(), node)));
        SiteStatus::of("a", &members, &all, last, Timestamp::from_second(second).unwrap())
    }

    #[test]
    fn each_state_of_a_site_has_its_row_and_its_events() {
        let up = |name| NodeView::member(name, &[]);
        let relayed = NodeView { report: Some(Ok(Report { relayed: true, ..Report::default() })), ..up("n2") };
        let malformed = NodeView { report: Some(Err(Malformed::new("junk"))), ..up("n2") };
        let mut last = None;
        for (second, members, row, events) in [
            (1, [up("n1"), up("n2")], "Connected 1 Some(2) Some(0)", ""),
            (2, [up("n1"), relayed], "Relayed 2 Some(2) Some(0)", "Relayed"),
            (3, [up("n1"), up("n2").unheard(3)], "Connected 3 Some(2) Some(0)", "Connected"),
            (
                4,
                [NodeView::member("n1", &[("n2", 3)]), up("n2").unheard(3)],
                "Connected 3 Some(1) Some(1)",
                "MemberDead",
            ),
            (9, [NodeView::member("n1", &[("n2", 3)]).unheard(5), up("n2").unheard(3)], "Cut 5 None None", "Cut"),
            (10, [up("n1"), malformed], "Connected 10 Some(2) Some(0)", "Connected MalformedReport"),
            (
                11,
                [NodeView::member("n1", &[("stranger", 1)]), up("n2")],
                "Connected 10 Some(2) Some(0)",
                "ForeignReport",
            ),
            (12, [NodeView::member("n1", &[("deleted", 1)]), up("n2")], "Connected 10 Some(2) Some(0)", "ReportsValid"),
        ] {
            let status = summed(&members, last.as_ref(), second);
            let SiteStatus { connection, since, up, dead, .. } = &status;
            assert_eq!(format!("{connection:?} {} {up:?} {dead:?}", since.as_second()), row);
            assert_eq!(Vec::from_iter(status.news(last.as_ref()).map(|news| &*news.reason)).join(" "), events, "{row}");
            let stored = serde_json::from_value(serde_json::json!(status)).unwrap();
            assert_eq!(summed(&members, Some(&stored), 1000), status);
            last = Some(status);
        }
    }
}
