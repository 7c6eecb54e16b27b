//! What the status says of each member, and of why the pool does not form. No I/O.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Peer, PoolStatus, Presence, Role, protocol::About};
use crate::filter::POOL_LABELS;

/// One member, this node too.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MemberReport {
    pub node: String,
    pub state: Presence,
    /// For how long this hub has seen it so.
    pub seconds: Option<u64>,
    pub address: Option<IpAddr>,
    /// These two are absent unless its hub is heard from.
    pub uplink: Option<bool>,
    pub role: Option<Role>,
    /// These two are what it last said. Release 0.1.0 says neither.
    pub version: Option<String>,
    pub doctor: Option<bool>,
}

/// What a hub knows of itself and of the others.
pub struct Survey<'a> {
    pub node: &'a str,
    pub status: &'a PoolStatus,
    pub about: About,
    pub uptime: Duration,
    pub address: Option<IpAddr>,
    pub uplink: bool,
    /// Each with what has been found of it, and for how long.
    pub peers: Vec<(Peer, Presence, Option<Duration>)>,
    /// Why a member's coordinator did not answer, when it was last tried.
    pub unanswered: BTreeMap<String, String>,
    /// Why the coordinators of the flags do not answer.
    pub link_problems: Vec<String>,
    /// The resources that the cloud does not let this node list.
    pub refused: Vec<String>,
}

impl Survey<'_> {
    /// In the order of their names.
    pub fn members(&self) -> Vec<MemberReport> {
        self.status.members.iter().map(|node| MemberReport { node: node.clone(), ..self.member(node) }).collect()
    }

    fn member(&self, node: &str) -> MemberReport {
        let described = |about: &About| MemberReport {
            version: about.version.clone(),
            doctor: about.doctor,
            ..MemberReport::default()
        };
        if node == self.node {
            return MemberReport {
                state: Presence::Alive,
                seconds: Some(self.uptime.as_secs()),
                address: self.address,
                uplink: Some(self.uplink),
                role: Some(self.status.role),
                ..described(&self.about)
            };
        }
        let Some((peer, state, since)) = self.peers.iter().find(|(peer, ..)| peer.node == node) else {
            return MemberReport::default();
        };
        let is_heard = peer.leased && *state == Presence::Alive && self.status.is_healthy();
        let role = if self.status.leader.as_deref() == Some(node) { Role::Leader } else { Role::Follower };
        MemberReport {
            state: *state,
            seconds: since.map(|since| since.as_secs()),
            address: Some(peer.advertisement.address.ip()),
            uplink: is_heard.then_some(peer.advertisement.uplink),
            role: is_heard.then_some(role),
            ..described(&peer.advertisement.about)
        }
    }

    /// What keeps the pool from forming, or from being whole.
    pub fn problems(&self) -> Vec<String> {
        let (status, label) = (self.status, POOL_LABELS[0]);
        let lacking = |resource| format!("this node may not list {resource}: kubectl apply -f configs/rbac.yaml");
        let mut problems = Vec::from_iter(self.refused.iter().map(lacking));
        problems.extend(match status.name.as_deref() {
            None => Some("this node's Node has not been read yet, so its pool is not known".into()),
            Some("") if !status.membership.is_known() => {
                Some(format!("this node is in no pool: kubectl label node {} {label}=POOL", self.node))
            }
            Some(pool) if status.membership.lacks_own_node() => {
                Some(format!("this node is no member of {pool}: kubectl label node {} {label}={pool}", self.node))
            }
            Some(_) => None,
        });
        problems.extend(self.link_problems.iter().filter(|_| !status.is_healthy()).cloned());
        for member in self.members().iter().filter(|member| member.role.is_none()) {
            let cause = self.unanswered.get(&member.node);
            problems.extend(cause.map(|cause| format!("{} does not answer: {cause}", member.node)));
        }
        let cloned =
            |(node, addresses)| format!("several machines have the name and the certificate of {node}: {addresses:?}");
        problems.extend(status.clones.iter().map(cloned));
        problems
    }
}
