//! What a link needs in order to reach its servers through a peer.

use tokio::sync::watch;

use super::Dialer;

/// A dialer whose connections lead through peers.
pub trait Tunnels: Dialer {
    /// Whether some peer is thought to have an uplink.
    fn expects_a_peer(&self) -> bool;

    /// Whether the last tunnel is for more than heartbeats.
    fn carries_all(&self) -> bool;

    /// Marked when another peer may have become usable.
    fn changes(&self) -> watch::Receiver<()>;
}
