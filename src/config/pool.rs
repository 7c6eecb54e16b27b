//! The settings for a pool, its coordinator and its election.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::Path,
    str::FromStr,
    time::Duration,
};

use clap::Args;

use super::{etcd::EtcdFlags, settings::Settings};
use crate::{
    api::{LeasePattern, Resource, Scope},
    enrol::Layout,
    filter::POOL_LABELS,
    pool::{Class, ElectionTiming, LeaseName, MemberSource, PoolConfig, SiteAccess},
    sys::netlink,
    upstream::{Address, Timing},
    values::{self, Parsed, ValueError},
};

/// Which pool this hub is in, and what it does there.
#[derive(Args)]
#[command(next_help_heading = "Pool")]
pub struct PoolFlags {
    /// auto: a label on the Node names its pool, and the members find each other. manual: flags do
    #[arg(long = "pool", value_name = "MODE", default_value = "manual", value_parser = values::one_of(&[("auto", true), ("manual", false)]))]
    pub is_auto: IsAuto,
    /// Leases that live on site and never in the cloud; * in the pattern stands for any text
    #[arg(long, value_name = "NAMESPACE/PATTERN", value_parser = LeasePattern::from_str)]
    site_leases: Vec<LeasePattern>,
    /// What the pool's other nodes may do with this node's pods: view, logs or exec
    #[arg(long, value_name = "LEVEL", default_value = "view", value_parser = values::one_of(&SiteAccess::NAMES))]
    site_access: SiteAccess,
    /// The pool that this node belongs to
    #[arg(long, value_name = "NAME", value_parser = label_value)]
    nodepool_name: Option<String>,
    /// Join the pool at --coordinator-server-addr
    #[arg(long)]
    pub enable_coordinator: bool,
    /// Coordinators, in order of preference
    #[arg(long, value_name = "URL", default_value = "https://pool-coordinator-apiserver:443", value_parser = Address::parse)]
    coordinator_server_addr: Vec<Address>,
    /// Also run the built-in coordinator
    #[arg(long)]
    pub serve_coordinator: bool,
    /// Address for peers and the built-in coordinator; by default that of the default route
    #[arg(long, value_name = "IP", value_parser = values::ip)]
    pub node_ip: Option<IpAddr>,
    /// Port of the built-in coordinator
    #[arg(long, value_name = "PORT", default_value = "10270", value_parser = values::port)]
    coordinator_port: u16,
    /// The pool's members, instead of asking the cloud
    #[arg(long, value_name = "NODE", value_parser = values::name)]
    pool_members: Vec<String>,
    /// Take the members from the NodePool, if there is one
    #[arg(long, default_value = "true")]
    enable_node_pool: bool,
    /// Prefer NodeBuckets to the NodePool
    #[arg(long)]
    enable_pool_service_topology: bool,
    /// What goes through a peer without an uplink, and is carried for peers: all, heartbeat or off
    #[arg(long, value_name = "CLASS", default_value = "all", value_parser = values::one_of(&Class::NAMES))]
    pool_relay: Class,
    /// The port for peers
    #[arg(long, value_name = "PORT", default_value = "10269", value_parser = values::port)]
    multiplexer_port: u16,
    /// Where peers reach this hub; by default the node's address
    #[arg(long, value_name = "IP[:PORT]", value_parser = advertised)]
    peer_advertise_address: Option<(IpAddr, Option<u16>)>,
}

/// The Lease on which a pool elects its leader.
#[derive(Args)]
#[command(next_help_heading = "Election")]
pub struct ElectionFlags {
    /// Whether this hub may lead its pool
    #[arg(long, default_value = "true")]
    leader_elect: bool,
    /// How long others wait for a silent leader
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = values::duration)]
    leader_elect_lease_duration: Duration,
    /// A leader that cannot renew gives up after this
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = values::duration)]
    leader_elect_renew_deadline: Duration,
    /// Time between renewals, and between attempts
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = values::duration)]
    leader_elect_retry_period: Duration,
    /// Must be leases
    #[arg(long, value_name = "KIND", default_value = "leases", value_parser = values::one_of(&[("leases", ())]))]
    leader_elect_resource_lock: OnlyLeases,
    /// Namespace of the election's Lease
    #[arg(long, value_name = "NAME", default_value = "kube-system", value_parser = values::name)]
    leader_elect_resource_namespace: String,
    /// Name of the election's Lease
    #[arg(long, value_name = "NAME", default_value = "yurthub", value_parser = values::name)]
    leader_elect_resource_name: String,
}

type OnlyLeases = ();
/// Under its own name, clap would make a switch of it.
type IsAuto = bool;

impl ElectionFlags {
    /// The rules are client-go's.
    fn timing(&self, settings: &mut Settings) -> ElectionTiming {
        let timing = ElectionTiming {
            lease_duration: self.leader_elect_lease_duration,
            renew_deadline: self.leader_elect_renew_deadline,
            retry_period: self.leader_elect_retry_period,
        };
        if timing.lease_duration <= timing.renew_deadline && settings.is_valid("leader-elect-renew-deadline") {
            settings.problem("leader-elect-lease-duration", "must be longer than --leader-elect-renew-deadline");
        }
        if timing.renew_deadline <= timing.retry_period.mul_f32(1.2) && settings.is_valid("leader-elect-retry-period") {
            settings.problem("leader-elect-renew-deadline", "must be over 1.2 times --leader-elect-retry-period");
        }
        timing
    }
}

impl PoolFlags {
    /// Whether the hub joins a pool or serves one.
    pub fn is_in_a_pool(&self) -> bool {
        self.is_auto || self.serve_coordinator || self.enable_coordinator
    }

    /// Every address with `--pool=auto`, since the node's may change. So it is with no default route: a node must start
    /// without a network.
    pub fn coordinator_address(&self) -> Option<SocketAddr> {
        let routed = || netlink::default_route_address().filter(|_| !self.is_auto);
        let ip = || self.node_ip.or_else(routed).unwrap_or(Ipv4Addr::UNSPECIFIED.into());
        (self.serve_coordinator || self.is_auto).then(|| (ip(), self.coordinator_port).into())
    }

    fn check(&self, settings: &mut Settings) {
        if self.is_auto {
            for name in ["coordinator-server-addr", "pool-members"] {
                if settings.given(name).is_some_and(|text| !text.is_empty()) {
                    settings.problem(
                        name,
                        format!("--pool=auto finds these itself. Remove the setting, or give --{name}=''"),
                    );
                }
            }
            return;
        }
        if self.is_in_a_pool() && self.nodepool_name.is_none() && self.pool_members.is_empty() {
            settings.problem("nodepool-name", "required for a pool, unless --pool-members is given");
        }
        if self.enable_coordinator && self.coordinator_server_addr.is_empty() {
            settings.problem("coordinator-server-addr", "required with --enable-coordinator");
        }
    }

    /// Also parses the flags for the election and for etcd.
    pub fn resolve(
        self,
        settings: &mut Settings,
        node: &str,
        namespace: &str,
        root: &Path,
        timing: Timing,
    ) -> PoolConfig {
        self.check(settings);
        let own = self.coordinator_address();
        let etcd = settings.parse::<EtcdFlags>().resolve(settings, own.is_some());
        let coordinators =
            if self.enable_coordinator && !self.is_auto { self.coordinator_server_addr } else { Vec::new() };
        if own.is_some() && etcd.is_none() && coordinators.len() > 1 && !self.site_leases.is_empty() {
            let problem = "each of the coordinators would be an authority. Give them one etcd, or use --pool=auto";
            settings.problem("site-leases", problem);
        }
        let member_sources = match self.is_auto {
            true => POOL_LABELS.map(MemberSource::Label).into(),
            false => MemberSource::all(self.enable_node_pool, self.enable_pool_service_topology),
        };
        let election: ElectionFlags = settings.parse();
        let (advertised_ip, advertised_port) = self.peer_advertise_address.unzip();
        PoolConfig {
            node: node.into(),
            name: self.nodepool_name.unwrap_or_default(),
            members: self.pool_members,
            member_sources,
            coordinators,
            auto: own.filter(|_| self.is_auto),
            election: election.timing(settings),
            campaigns: election.leader_elect,
            lease: LeaseName {
                namespace: election.leader_elect_resource_namespace,
                name: election.leader_elect_resource_name,
            },
            namespace: namespace.into(),
            relay: self.pool_relay,
            site_access: self.site_access,
            site_leases: self.site_leases,
            peer_address: (self.node_ip.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), self.multiplexer_port).into(),
            advertised: (
                advertised_ip.or(self.node_ip.filter(|ip| !ip.is_unspecified())),
                advertised_port.flatten().unwrap_or(self.multiplexer_port),
            ),
            etcd,
            pki: Layout(root.into()).pki(),
            timing,
        }
    }
}

fn label_value(text: &str) -> Parsed<String> {
    let is_valid =
        Scope::new(Resource::nodes(), "", &format!("pool in ({text})"), "").is_ok() && !text.contains([',', ')']);
    is_valid.then(|| text.into()).ok_or(ValueError::Expected("a label value"))
}

/// An IP address, with a port if peers reach this hub at another than its own.
fn advertised(text: &str) -> Parsed<(IpAddr, Option<u16>)> {
    match (text.parse::<SocketAddr>(), text.parse::<IpAddr>()) {
        (Ok(socket), _) if !socket.ip().is_unspecified() && socket.port() > 0 => Ok((socket.ip(), Some(socket.port()))),
        (_, Ok(ip)) if !ip.is_unspecified() => Ok((ip, None)),
        _ => Err(ValueError::Expected("an IP address that peers can reach, with or without a port")),
    }
}
