//! A hub's view of its pool, as its tasks share it.

use std::{collections::BTreeMap, net::IpAddr};

use super::{Membership, Role};

/// Every change goes out on one channel.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct PoolStatus {
    /// Empty for a node that is in no pool. `None` while it depends on a Node that is not known.
    pub name: Option<String>,
    pub role: Role,
    pub leader: Option<String>,
    /// Healthy, and the next two: the leader's sync Lease is fresh, and this hub has uploaded.
    pub ready: bool,
    pub synced: bool,
    pub uploaded: bool,
    pub members: Vec<String>,
    pub membership: Membership,
    /// The members that are labelled as the authority for site Leases.
    pub authorities: Vec<String>,
    /// With `--pool=auto`: the member whose coordinator is in use, and whether that is this very process.
    pub coordinator: Option<String>,
    pub coordinates: bool,
    /// With `--pool=auto`: a member that has refused this node, while no other admits it.
    pub turned_away_by: Option<String>,
    /// The members of which several machines run, with their addresses.
    pub clones: BTreeMap<String, Vec<IpAddr>>,
    /// Whether this is such a machine, and not the one that takes part in the election.
    pub yields_to_a_clone: bool,
}

impl PoolStatus {
    /// Whether the coordinator answers this hub.
    pub fn is_healthy(&self) -> bool {
        matches!(self.role, Role::Leader | Role::Follower)
    }

    /// `None` unless the members are known. A node that is in no pool has no other.
    pub fn known_members(&self) -> Option<&[String]> {
        (self.membership.is_known() || self.name.as_deref() == Some("")).then_some(&self.members)
    }

    /// Equal on two hubs that have read the same of the members.
    pub fn members_digest(&self) -> u32 {
        super::protocol::digest(&(&self.members, &self.authorities))
    }
}
