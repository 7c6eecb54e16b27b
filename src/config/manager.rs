//! The hub's settings for poolhub-manager. All else about it comes from the live settings.

use clap::Args;

use crate::{node::TunnelConfig, upstream::Address};

/// The hub's end of the tunnel and the deltas.
#[derive(Args)]
#[command(next_help_heading = "Manager")]
pub struct ManagerFlags {
    /// Open a tunnel if poolhub-manager offers one, through which the API server reaches kubelet
    #[arg(long, default_value = "true")]
    enable_tunnel: bool,
    /// Get the pool-scoped resources as deltas, if poolhub-manager offers them
    #[arg(long, default_value = "true")]
    enable_deltas: bool,
    /// Where this node reaches the manager, in place of the address that the manager gives
    #[arg(long, value_name = "URL", value_parser = Address::parse)]
    tunnel_addr: Option<Address>,
}

impl ManagerFlags {
    /// `server` is the first API server.
    pub fn resolve(self, server: Option<&Address>) -> TunnelConfig {
        let proxy = server.and_then(|server| server.proxy.clone());
        TunnelConfig {
            is_enabled: self.enable_tunnel,
            takes_deltas: self.enable_deltas,
            address: self.tunnel_addr,
            proxy,
        }
    }
}
