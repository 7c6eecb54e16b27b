//! The settings for the node's own two ports, and for those who call them.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use clap::Args;

use super::values;
use crate::{
    identity::LocalCallers,
    proxy::{Limits, ProxyConfig},
};

/// The port for health, status and metrics.
#[derive(Args)]
#[command(next_help_heading = "Ports and callers")]
pub struct ManagementFlags {
    /// Address of the management port
    #[arg(long, value_name = "IP", default_value = "127.0.0.1", value_parser = values::ip)]
    bind_address: IpAddr,
    /// The management port
    #[arg(long, value_name = "PORT", default_value = "10267", value_parser = values::port)]
    serve_port: u16,
}

impl ManagementFlags {
    /// Both flags as one address.
    pub fn address(&self) -> SocketAddr {
        (self.bind_address, self.serve_port).into()
    }
}

/// The port for kubelet and kube-proxy, and the limits on everyone else.
#[derive(Args)]
#[command(next_help_heading = "Ports and callers")]
pub struct ProxyFlags {
    /// Address of the proxy
    #[arg(long, value_name = "IP", default_value = "127.0.0.1", value_parser = values::ip)]
    bind_proxy_address: IpAddr,
    /// Port of the proxy
    #[arg(long, value_name = "PORT", default_value = "10261", value_parser = values::port)]
    proxy_port: u16,
    /// Users beside root and the hub's own who act as the node on loopback
    #[arg(long, value_name = "UID", value_parser = values::number(0..=u32::MAX))]
    node_uids: Vec<u32>,
    /// Let those users act as the node from within a pod, too
    #[arg(long)]
    trust_host_network_pods: bool,
    /// Requests under way, of all callers but the node; 0 for no limit
    #[arg(long, value_name = "N", default_value = "250", value_parser = values::limit)]
    max_requests_in_flight: usize,
    /// Requests under way, of one such caller
    #[arg(long, value_name = "N", default_value = "64", value_parser = values::limit)]
    caller_max_requests: usize,
    /// Its watches, followed logs and execs
    #[arg(long, value_name = "N", default_value = "2048", value_parser = values::limit)]
    caller_max_watches: usize,
    /// A watch without a timeout lasts once to twice this
    #[arg(long, value_name = "DURATION", default_value = "30m", value_parser = values::duration)]
    min_request_timeout: Duration,
}

impl ProxyFlags {
    /// Where the proxy listens.
    pub fn address(&self) -> SocketAddr {
        (self.bind_proxy_address, self.proxy_port).into()
    }

    /// Who counts as the node on loopback.
    pub fn local_callers(&self) -> LocalCallers {
        let uids = [&self.node_uids[..], &[0, rustix::process::geteuid().as_raw()]].concat();
        LocalCallers::new(uids, self.trust_host_network_pods)
    }

    /// The proxy's own settings.
    pub fn resolve(&self, node: &str) -> ProxyConfig {
        ProxyConfig {
            node: node.into(),
            limits: Limits {
                requests: self.max_requests_in_flight,
                caller_requests: self.caller_max_requests,
                caller_watches: self.caller_max_watches,
            },
            default_watch_timeout: self.min_request_timeout,
        }
    }
}
