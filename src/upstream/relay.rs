//! The way to the servers through a peer. It is looked for only while no server is reached directly.

use std::{sync::Arc, time::Duration};

use tokio::{sync::watch, time::sleep};

use super::{Dialer, Reachability, ServerSet, server::Server};

/// How long requests wait for a peer before the offline table answers them. Without it kubelet's
/// heartbeat would be answered locally, and the next one come 10 s later.
const GRACE: Duration = Duration::from_millis(500);

pub trait Tunnels: Dialer {
    /// Whether some peer is thought to have an uplink.
    fn expects_a_peer(&self) -> bool;

    /// Whether the last tunnel is for more than heartbeats.
    fn carries_all(&self) -> bool;

    /// Marked when another peer may have become usable.
    fn changes(&self) -> watch::Receiver<()>;
}

pub(super) struct Relay {
    pub server: Arc<Server>,
    pub tunnels: Arc<dyn Tunnels>,
}

impl ServerSet {
    pub(super) async fn keep_relayed(self: Arc<Self>) {
        let Some(Relay { server, tunnels }) = self.relay.get() else { return };
        let mut direct = self.direct.subscribe();
        while direct.wait_for(|reachability| *reachability == Reachability::Down).await.is_ok() {
            let is_awaited = server.reachability() == Reachability::Unknown;
            let deadline = self.servers.iter().map(|server| server.stretch(GRACE)).max().filter(|_| is_awaited);
            let monitor = Arc::clone(server)
                .monitor(deadline.unwrap_or_default(), tunnels.changes(), |reconnected| self.publish(reconnected));
            tokio::select! {
                () = monitor => {}
                _ = direct.wait_for(|reachability| *reachability == Reachability::Up) => {}
            }
            server.rest();
            self.publish(false);
            // Requests under way may finish. Watches then move to the node's own uplink.
            tokio::select! {
                () = sleep(server.answer_deadline()) => {}
                _ = direct.wait_for(|reachability| *reachability == Reachability::Down) => {}
            }
            server.disconnect();
        }
    }
}
