//! Tunnels through a peer, for a hub that has lost its uplink. The asker runs its own TLS session to
//! the API server inside one, so the peer sees no plaintext and lends no credential.

pub mod carrier;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, select_ok},
};
use http::HeaderValue;
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::{
    direct,
    member::peers::{Peer, Peers},
    protocol::Class,
};
use crate::{
    identity::PoolTrust,
    node::{EventRecorder, EventType},
    upstream::{self, Address, Dialer, Dialled, Error, Link, LinkState, Tunnels, Via},
};

/// On the port for peers.
pub const PATH: &str = "/poolhub/v1/tunnel";
/// The same, for a tunnel to poolhub-manager. Release 0.1.0 refuses it.
pub const MANAGER_PATH: &str = "/poolhub/v1/manager";
const PROTOCOL: &str = "poolhub-tunnel";
/// The class that is asked for; in the reply, the one that is granted.
const CLASS_HEADER: &str = "x-poolhub-class";
/// The name of the API server that the peer has dialled.
const SERVER_HEADER: &str = "x-poolhub-server";
/// So many peers are asked in one attempt, each this long after the last.
const PEERS_AT_ONCE: usize = 3;
const STAGGER: Duration = Duration::from_millis(150);
const BETTER_PEER: Duration = Duration::from_secs(15);
/// For a peer to answer. It includes the peer's own TCP handshake over its uplink.
const OPEN_LIMIT: Duration = Duration::from_secs(10);

/// Dials the cloud through one of the peers.
pub struct TunnelDialer {
    pub class: Class,
    pub peers: Arc<Peers>,
    pub trust: PoolTrust,
    pub cloud: watch::Receiver<LinkState>,
    /// The peer of the last tunnel, and what it granted.
    pub last: Mutex<Option<(String, Class)>>,
}

impl TunnelDialer {
    /// Best first. What peers advertise may be out of date, so the rest are tried too, in random order.
    fn candidates(&self) -> Vec<Peer> {
        let (mut peers, last) = (self.peers.all(), self.last.lock().clone());
        // While all traffic goes through a peer, a further tunnel must carry it too.
        let least = if self.cloud.borrow().via == Via::Peer { Class::All } else { Class::Heartbeat };
        peers.retain(|peer| peer.advertisement.relay >= least);
        fastrand::shuffle(&mut peers);
        peers.sort_by_key(|Peer { node, advertisement, .. }| {
            let is_last = last.as_ref().is_some_and(|(last, _)| last == node);
            std::cmp::Reverse((advertisement.uplink, advertisement.relay.min(self.class), is_last))
        });
        if peers.len() > PEERS_AT_ONCE {
            let any = fastrand::usize(PEERS_AT_ONCE - 1..peers.len());
            peers.swap(PEERS_AT_ONCE - 1, any);
        }
        peers.truncate(PEERS_AT_ONCE);
        peers
    }

    /// Through one of the best peers, whichever answers first. Returns that peer too, and what it grants.
    async fn dial_for(&self, path: &str) -> Result<(Dialled, (String, Class)), Error> {
        let attempt = async |(index, peer): (usize, Peer)| {
            // A lesser peer must not win merely by being quicker.
            sleep(STAGGER * index as u32 * if peer.advertisement.relay < self.class { 10 } else { 1 }).await;
            let opened = timeout(OPEN_LIMIT, self.open(path, peer.advertisement.address)).await;
            match opened.unwrap_or(Err(Error::Stalled)) {
                Ok((dialled, class)) => Ok((dialled, (peer.node, class))),
                Err(error) => Err(Error::Failed(format!("{}: {error}", peer.node))),
            }
        };
        let attempts = Vec::from_iter(self.candidates().into_iter().enumerate().map(|peer| Box::pin(attempt(peer))));
        if attempts.is_empty() {
            return Err(Error::Failed("no peer that relays is known".into()));
        }
        Ok(select_ok(attempts).await?.0)
    }

    /// The peer chooses the address, as it does for the API server.
    pub async fn dial_the_manager(&self) -> Result<Dialled, Error> {
        Ok(self.dial_for(MANAGER_PATH).await?.0)
    }

    async fn open(&self, path: &str, address: SocketAddr) -> Result<(Dialled, Class), Error> {
        let mut request = upstream::upgrade_request(path, PROTOCOL)?;
        request.headers_mut().insert(CLASS_HEADER, HeaderValue::from_static(self.class.name()));
        let (_, reply) = direct::ask(&self.trust, address, request).await?;
        let (stream, headers) = upstream::upgrade(reply).await?;
        let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
        let class = text(CLASS_HEADER).and_then(Class::named).unwrap_or(Class::Heartbeat);
        Ok((Dialled { stream, server: text(SERVER_HEADER).map(String::from), local: None }, class.min(self.class)))
    }
}

impl Dialer for TunnelDialer {
    fn dial<'a>(&'a self, _: &'a Address) -> BoxFuture<'a, Result<Dialled, Error>> {
        async move {
            let (dialled, granted) = self.dial_for(PATH).await?;
            *self.last.lock() = Some(granted);
            Ok(dialled)
        }
        .boxed()
    }
}

impl Tunnels for TunnelDialer {
    fn expects_a_peer(&self) -> bool {
        self.peers.all().iter().any(|peer| peer.advertisement.uplink && peer.advertisement.relay != Class::Off)
    }

    fn carries_all(&self) -> bool {
        self.last.lock().as_ref().is_some_and(|(_, class)| *class == Class::All)
    }

    fn changes(&self) -> watch::Receiver<()> {
        self.peers.changes.subscribe()
    }
}

impl TunnelDialer {
    /// Leaves a peer that carries only heartbeats when another can carry all.
    pub async fn seek_better(self: Arc<Self>, cloud: Arc<Link>) {
        let is_better =
            |peer: &Peer| peer.advertisement.uplink && peer.advertisement.relay.min(self.class) == Class::All;
        let (heartbeat, mut state) = (cloud.heartbeat(), cloud.heartbeat().watch());
        while state.wait_for(|state| state.via == Via::Peer).await.is_ok() {
            sleep(BETTER_PEER).await;
            if heartbeat.state().via == Via::Peer && !self.carries_all() && self.peers.all().iter().any(is_better) {
                heartbeat.disconnect();
            }
        }
    }

    /// Records on the Node when relaying starts and ends.
    pub async fn announce(self: Arc<Self>, cloud: Arc<Link>, events: Arc<EventRecorder>) {
        let mut state = cloud.heartbeat().watch();
        while state.wait_for(|state| state.via == Via::Peer).await.is_ok() {
            let (peer, class) = self.last.lock().clone().unwrap_or((String::new(), Class::Off));
            let what = if class == Class::All { "its traffic" } else { "its heartbeat" };
            let message = format!("The node's uplink is down; {peer} carries {what}.");
            events.record(EventType::Warning, "RelayStarted", &message).await;
            // A change of peer is not an end.
            let is_over = |state: &LinkState| state.via != Via::Peer;
            let Ok(direct) = state.wait_for(is_over).await.map(|state| state.is_direct()) else { return };
            let (event_type, message) = match direct {
                true => (EventType::Normal, "The node's own uplink is back."),
                false => (EventType::Warning, "No peer carries the node's traffic any more."),
            };
            events.record(event_type, "RelayEnded", message).await;
        }
    }
}
