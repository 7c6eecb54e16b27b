//! How a hub takes part in its pool.

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
};

use super::{Class, ElectionTiming, EtcdConfig, LeaseName, MemberSource, SiteAccess};
use crate::{
    api::LeasePattern,
    upstream::{Address, Timing},
};

/// The pool's settings, checked.
#[derive(Clone)]
pub struct PoolConfig {
    pub node: String,
    /// Empty to go by the Node's label.
    pub name: String,
    /// Empty to ask the cloud.
    pub members: Vec<String>,
    pub member_sources: Vec<MemberSource>,
    /// The coordinators to join, in order of preference. Empty to join none, or to find one.
    pub coordinators: Vec<Address>,
    /// With `--pool=auto`: where this hub's own coordinator listens. The others have the same port.
    pub auto: Option<SocketAddr>,
    pub lease: LeaseName,
    pub election: ElectionTiming,
    /// Whether this hub may lead.
    pub campaigns: bool,
    /// Of a coordinator's Service that is given by its name alone.
    pub namespace: String,
    pub relay: Class,
    pub site_access: SiteAccess,
    /// Those of the flags. The live settings may add more.
    pub site_leases: Vec<LeasePattern>,
    /// Where this hub listens for peers, and what it tells them.
    pub peer_address: SocketAddr,
    pub advertised: (Option<IpAddr>, u16),
    pub etcd: Option<EtcdConfig>,
    pub pki: PathBuf,
    pub timing: Timing,
}

impl PoolConfig {
    /// Whether the hub uses a coordinator.
    pub fn joins(&self) -> bool {
        self.auto.is_some() || !self.coordinators.is_empty()
    }

    /// Whether the port for peers is open.
    pub fn listens_for_peers(&self) -> bool {
        self.auto.is_some() || (self.joins() && (self.relay != Class::Off || self.site_access != SiteAccess::View))
    }

    /// For a link within the site. Bytes are free there, so a coordinator is pinged and retried often.
    pub(super) fn timing_on_site(&self) -> Timing {
        let interval = (self.timing.interval / 2).min(self.timing.timeout * 5 / 2);
        Timing { interval, longest_pause: self.election.retry_period, ..self.timing }
    }
}
