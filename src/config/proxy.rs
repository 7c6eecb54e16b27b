//! The settings for the node's own two ports.

use std::net::{IpAddr, SocketAddr};

use clap::Args;

use crate::{identity::LocalCallers, values};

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

/// The port for kubelet and kube-proxy, and who acts as the node on it.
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
}
