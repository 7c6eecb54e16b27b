//! The manager's command line.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use clap::{Arg, ArgAction, CommandFactory, FromArgMatches, Parser, Subcommand, error::ErrorKind};

use crate::{
    api::Resource,
    cache,
    sys::logs::LogConfig,
    upstream::Address,
    values::{self, Format, Parsed, ValueError},
};

const LEAST_OUTAGE: Duration = Duration::from_secs(10);

/// The optional part of poolhub in the cloud. It keeps the pods of a site that is cut off, replaces those of a dead
/// node, and shows the fleet in `kubectl get sites`.
#[derive(Parser)]
#[command(name = "poolhub-manager", version)]
pub struct Flags {
    #[command(subcommand)]
    pub undo: Option<Undo>,
    /// The API server and the manager's credential; by default kubectl's, or in a pod its service account
    #[arg(long, value_name = "FILE", global = true)]
    pub kubeconfig: Option<PathBuf>,
    /// Namespace of the hubs' ConfigMap yurt-hub-cfg, and of the manager's Lease
    #[arg(long, value_name = "NAME", default_value = "kube-system", value_parser = values::name, global = true)]
    pub namespace: String,
    /// Do the jobs that write only while holding a Lease
    #[arg(long, default_value = "true")]
    pub leader_elect: bool,
    /// Where /healthz, /readyz, /status and /metrics are served [default: 127.0.0.1:10280, if that is free]
    #[arg(long, value_name = "IP:PORT")]
    pub health_bind_address: Option<SocketAddr>,
    /// text or json
    #[arg(long, value_name = "FORMAT", default_value = "text", value_parser = values::format, global = true)]
    log_format: Format,
    /// From 4 on, log each call and each retry
    #[arg(long, value_name = "LEVEL", default_value = "0", value_parser = values::number(0..=100), global = true)]
    v: u32,

    /// Keep the pods of a pool's unreachable nodes, and evict them from a node that its peers find dead
    #[arg(long, default_value = "true", help_heading = "Jobs")]
    pub evictions: bool,
    /// Also evict from a node that has been unreachable for this long, such as 72h [default: never]
    #[arg(long, value_name = "DURATION", value_parser = outage, help_heading = "Jobs")]
    pub longest_outage: Option<Duration>,
    /// Keep a Site object for each pool
    #[arg(long, default_value = "true", help_heading = "Jobs")]
    pub fleet_view: bool,
    /// Approve hubs' serving certificates, which can pass for the API server's
    #[arg(long, default_value = "false", help_heading = "Jobs")]
    pub approve_certificates: bool,
    /// The hubs' --dummy-if-ip, which their certificates may name
    #[arg(long, value_name = "IP,...", default_value = "169.254.2.1,fd00::2:1", value_delimiter = ',')]
    #[arg(value_parser = values::ip, help_heading = "Jobs")]
    pub hub_ips: Vec<IpAddr>,

    /// Serve hubs the pool-scoped resources as deltas, at --tunnel-addr
    #[arg(long, default_value = "false", help_heading = "Jobs")]
    pub deltas: bool,
    /// The resources for that, beside Services and EndpointSlices
    #[arg(long, value_name = "GROUP/VERSION/RESOURCE,...", value_delimiter = ',', value_parser = cache::pool_scoped)]
    #[arg(help_heading = "Jobs")]
    delta_resources: Vec<Resource>,
    /// With --deltas, send a pool no change of another site's endpoints in a Service with pool topology
    #[arg(long, default_value = "false", help_heading = "Jobs")]
    pub filter_topology: bool,
    /// Offer hubs a tunnel at --tunnel-addr, through which the API server reaches their kubelets
    #[arg(long, default_value = "true", help_heading = "Jobs")]
    pub tunnel: bool,

    /// Where hubs reach the manager, for the tunnel and for deltas
    #[arg(long, value_name = "URL", value_parser = Address::parse, requires = "tunnel_tls_dir", help_heading = "Tunnel")]
    pub tunnel_addr: Option<Address>,
    /// Holds tls.crt and tls.key for that address, and their CA as ca.crt
    #[arg(long, value_name = "DIR", requires = "tunnel_addr", help_heading = "Tunnel")]
    pub tunnel_tls_dir: Option<PathBuf>,
    /// Where hubs, API servers and other replicas are served
    #[arg(long, value_name = "IP:PORT", default_value = "0.0.0.0:10281", help_heading = "Tunnel")]
    pub tunnel_bind_address: SocketAddr,
    /// The tunnel ports of the other replicas; a name may stand for several
    #[arg(long, value_name = "HOST:PORT,...", value_delimiter = ',', value_parser = Address::parse, help_heading = "Tunnel")]
    pub tunnel_replicas: Vec<Address>,
    /// The CA of the nodes' and the API servers' client certificates; by default the kubeconfig's
    #[arg(long, value_name = "FILE", help_heading = "Tunnel")]
    pub client_ca_file: Option<PathBuf>,
    /// The common names of the client certificates that may open a stream
    #[arg(long, value_name = "NAME,...", default_value = "kube-apiserver-kubelet-client", value_delimiter = ',')]
    #[arg(value_parser = api_server_name, help_heading = "Tunnel")]
    pub api_server_names: Vec<String>,
}

/// The commands that undo a manager's work.
#[derive(Clone, Copy, Subcommand)]
pub enum Undo {
    /// Give every pod its own toleration back
    ReleasePods,
    /// The same, and remove the Sites, the manager's live settings and its Lease. Stop every manager first
    Uninstall,
}

impl Flags {
    /// From the process's arguments. The error is also how help and the version are given.
    pub fn read() -> Result<Self, clap::Error> {
        let mut command = Self::command().mut_args(as_in_go);
        let flags = Self::from_arg_matches(&command.try_get_matches_from_mut(std::env::args_os())?)?;
        let lack = if flags.deltas && flags.tunnel_addr.is_none() {
            "--deltas needs --tunnel-addr and --tunnel-tls-dir"
        } else if !flags.deltas && (flags.filter_topology || !flags.delta_resources.is_empty()) {
            "--filter-topology and --delta-resources need --deltas"
        } else {
            return Ok(flags);
        };
        Err(command.error(ErrorKind::MissingRequiredArgument, lack))
    }

    /// Those that are served as deltas.
    pub fn delta_resources(&self) -> Vec<Resource> {
        let all = self.delta_resources.iter().cloned().chain([Resource::services(), Resource::endpoint_slices()]);
        Vec::from_iter(BTreeSet::from_iter(all.filter(|_| self.deltas)))
    }

    /// The level and the format.
    pub fn logs(&self) -> LogConfig {
        LogConfig::new(self.v, self.log_format == Format::Json)
    }
}

/// A switch may be given a value, so that one that is on by default can be turned off.
fn as_in_go(arg: Arg) -> Arg {
    if !matches!(arg.get_action(), ArgAction::SetTrue) {
        return arg;
    }
    let arg = arg.action(ArgAction::Set).value_parser(values::switch).value_name("BOOL");
    arg.num_args(0..=1).require_equals(true).default_missing_value("true")
}

fn outage(text: &str) -> Parsed<Duration> {
    let parsed = values::duration(text).ok().filter(|outage| *outage >= LEAST_OUTAGE);
    parsed.ok_or(ValueError::Expected("a duration from 10s to 720h. Without the flag there is no limit"))
}

fn api_server_name(text: &str) -> Parsed<String> {
    let is_valid = !text.is_empty() && !text.starts_with("system:node:");
    is_valid.then(|| text.into()).ok_or(ValueError::Expected("a common name that is not a node's"))
}
