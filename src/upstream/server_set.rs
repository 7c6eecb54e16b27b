//! A link's servers, the way to them through a peer, and their health as a whole.

use std::{
    sync::{Arc, OnceLock, atomic::AtomicUsize},
    time::Duration,
};

use tokio::{sync::watch, time::sleep};

use super::{
    Balancing, LinkState, Reachability, Tunnels, Via,
    server::{Server, monitor},
};
use crate::sys::tasks::send_if_changed;

/// How long requests wait for a peer before the offline table answers them. Without it kubelet's
/// heartbeat would be answered locally, and the next one come 10 s later.
const GRACE: Duration = Duration::from_millis(500);

/// The servers as they are reached through a peer.
pub struct Relay {
    pub server: Arc<Server>,
    pub tunnels: Arc<dyn Tunnels>,
}

/// Shared by the link for all traffic and the one for heartbeats.
pub struct ServerSet {
    pub servers: Vec<Arc<Server>>,
    pub relay: OnceLock<Relay>,
    pub balancing: Balancing,
    pub turn: AtomicUsize,
    /// Without the relay.
    pub direct: watch::Sender<Reachability>,
    /// For all traffic, and for heartbeats.
    pub states: [watch::Sender<LinkState>; 2],
}

impl ServerSet {
    /// Nothing is known of them yet.
    pub fn new(servers: Vec<Arc<Server>>, balancing: Balancing) -> Self {
        let unknown = LinkState { reachability: Reachability::Unknown, via: Via::None, epoch: 0, accepts_node: false };
        Self {
            servers,
            relay: OnceLock::new(),
            balancing,
            turn: AtomicUsize::new(0),
            direct: watch::Sender::new(Reachability::Unknown),
            states: [unknown; 2].map(watch::Sender::new),
        }
    }

    /// The way through a peer, while this kind of traffic is to take it.
    pub fn relay_for(&self, heartbeat: bool) -> Option<&Arc<Server>> {
        let is_usable = |relay: &&Relay| {
            heartbeat || relay.server.reachability() != Reachability::Up || relay.tunnels.carries_all()
        };
        self.relay
            .get()
            .filter(|_| *self.direct.borrow() == Reachability::Down)
            .filter(is_usable)
            .map(|relay| &relay.server)
    }

    /// Sums up the servers' health for the links. `reconnected` begins a new epoch.
    pub fn publish(&self, reconnected: bool) {
        let direct = self.servers.iter().map(|server| server.reachability()).max().unwrap_or(Reachability::Down);
        let was_up = *self.direct.borrow() == Reachability::Up;
        send_if_changed(&self.direct, direct);
        if let Some(relay) =
            self.relay.get().filter(|relay| was_up && direct == Reachability::Down && relay.tunnels.expects_a_peer())
        {
            relay.server.expect();
        }
        for (state, heartbeat) in self.states.iter().zip([false, true]) {
            let server_set = || self.servers.iter().chain(self.relay_for(heartbeat));
            let reachability = server_set().map(|server| server.reachability()).max().unwrap_or(Reachability::Down);
            let via = match (direct, reachability) {
                (Reachability::Up, _) => Via::Direct,
                (_, Reachability::Up) => Via::Peer,
                _ => Via::None,
            };
            let accepts_node = server_set().any(|server| server.accepts_node());
            state.send_if_modified(|state| {
                let new = LinkState {
                    reachability,
                    via,
                    epoch: state.epoch + u64::from(reconnected && reachability == Reachability::Up),
                    accepts_node,
                };
                std::mem::replace(state, new) != new
            });
        }
    }

    /// Looks for a way through a peer, whenever no server is reached directly.
    pub async fn keep_relayed(self: Arc<Self>) {
        let Some(Relay { server, tunnels }) = self.relay.get() else { return };
        let mut direct = self.direct.subscribe();
        while direct.wait_for(|reachability| *reachability == Reachability::Down).await.is_ok() {
            let is_awaited = server.reachability() == Reachability::Unknown;
            let deadline = self.servers.iter().map(|server| server.stretch(GRACE)).max().filter(|_| is_awaited);
            let monitor = monitor(Arc::clone(server), deadline.unwrap_or_default(), tunnels.changes(), |reconnected| {
                self.publish(reconnected)
            });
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
