//! Each hub advertises its address in a peer Lease, and remembers the others' on disk.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use http::Method;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};
use tokio_util::sync::CancellationToken;

use super::client::Client;
use crate::{
    api::{Resource, transcode::micro_time},
    identity::PoolTrust,
    node::KubeletHeartbeat,
    pool::protocol::{Advertisement, Class, LeaseName, PEER_NAMESPACE},
    store::{Store, Table, Urgency},
    sys::{netlink, retries::Retry},
    upstream::{Call, Link},
};

const RENEWAL: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(1);
const DURATION_SECONDS: u64 = 40;
/// How long the coordinator's word on who is silent holds. It is asked every 2 s.
const HEARSAY_LIFE: Duration = Duration::from_secs(4);

/// Another hub of the pool, as the status shows it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Peer {
    pub node: String,
    #[serde(flatten)]
    pub advertisement: Advertisement,
    /// Whether the coordinator had its Lease when last asked. If not, it is only remembered.
    pub leased: bool,
    /// Whether neither its hub nor its kubelet answers. That is tried only around an outage.
    #[serde(default)]
    pub dead: bool,
}

/// The other hubs: those that have a peer Lease now, and those that once had.
pub struct Peers {
    node: String,
    trust: PoolTrust,
    remembered: Table<Advertisement>,
    leased: watch::Sender<BTreeMap<String, Advertisement>>,
    /// The hubs that the coordinator has not heard from lately, and when it said so.
    silent: Mutex<Option<(Vec<String>, Instant)>>,
    dead: Mutex<BTreeSet<String>>,
    pub changes: watch::Sender<()>,
}

impl Peers {
    /// With the peers in the store.
    pub fn load(node: &str, trust: &PoolTrust, store: &Store) -> Self {
        let remembered = Table::load(store, "peer");
        Self {
            node: node.into(),
            trust: trust.clone(),
            remembered,
            leased: watch::Sender::default(),
            silent: Mutex::default(),
            dead: Mutex::default(),
            changes: watch::Sender::default(),
        }
    }

    /// Takes what the coordinator has. A peer without a Lease stays remembered while it is a member:
    /// the coordinator may have just lost them all.
    pub fn set_leased(&self, mut leased: BTreeMap<String, Advertisement>) {
        leased.remove(&self.node);
        self.remembered.retain(|node, _| leased.contains_key(node) || self.trust.is_member(node));
        for (node, new) in &leased {
            // If it has just joined, this makes the hub read the members while it still can.
            self.trust.admits(node);
            if self.remembered.get(node).is_none_or(|old| (old.address, old.relay) != (new.address, new.relay)) {
                self.remembered.put(node, new.clone(), Urgency::Second);
            }
        }
        if self.leased.send_replace(leased.clone()) != leased {
            self.changes.send_replace(());
        }
    }

    /// Takes the coordinator's word, if it gives one, on which hubs it has not heard from lately.
    pub fn set_silent(&self, nodes: Option<Vec<String>>) {
        *self.silent.lock() = nodes.map(|nodes| (nodes, Instant::now()));
    }

    /// Whether the coordinator has just said that it hears from this peer.
    pub fn is_heard(&self, peer: &Peer) -> bool {
        let silent = self.silent.lock();
        peer.leased
            && silent.as_ref().is_some_and(|(nodes, at)| at.elapsed() < HEARSAY_LIFE && !nodes.contains(&peer.node))
    }

    /// Takes the verdicts of the probes.
    pub fn set_dead(&self, nodes: BTreeSet<String>) {
        *self.dead.lock() = nodes;
    }

    /// Those that are still members. One without a Lease is taken to have no uplink.
    pub fn all(&self) -> Vec<Peer> {
        let leased = self.leased.borrow();
        let peer = |(node, remembered): (String, Arc<Advertisement>)| Peer {
            advertisement: leased.get(&node).cloned().unwrap_or(Advertisement { uplink: false, ..*remembered }),
            leased: leased.contains_key(&node),
            dead: self.dead.lock().contains(&node),
            node,
        };
        self.remembered.scan("").into_iter().filter(|(node, _)| self.trust.is_member(node)).map(peer).collect()
    }
}

/// Keeps this hub's peer Lease.
pub struct Advertiser {
    pub node: String,
    /// Without an IP address, the one from which this node reaches the coordinator.
    pub address: (Option<IpAddr>, u16),
    pub relay: Class,
    pub client: Client,
    pub cloud: Arc<Link>,
    pub kubelet: Arc<KubeletHeartbeat>,
}

impl Advertiser {
    /// Renews the Lease until `stopping`, and then deletes it.
    pub async fn run(self, stopping: CancellationToken) {
        let lease = LeaseName { namespace: PEER_NAMESPACE, name: &*self.node };
        stopping.run_until_cancelled(self.keep_renewed(&lease)).await;
        if self.client.link.is_up() && self.client.instance.borrow().is_some() {
            let path = Resource::leases().path_of(lease.namespace, lease.name);
            let _ =
                timeout(self.client.link.answer_deadline(), self.client.call(Call::write(Method::DELETE, &path, "")))
                    .await;
        }
    }

    async fn keep_renewed(&self, lease: &LeaseName<&str>) {
        let (mut cloud, mut instance) = (self.cloud.watch(), self.client.instance.subscribe());
        let retry = Retry::default();
        while instance.wait_for(Option::is_some).await.is_ok() {
            self.client.link.until_up().await;
            let uplink = cloud.borrow_and_update().is_direct();
            let on_site = self.client.link.local_address().filter(|ip| !ip.is_loopback());
            let renewed = match self.address.0.or(on_site).or_else(netlink::default_route_address) {
                Some(ip) => {
                    let (address, kubelet_silent) = ((ip, self.address.1).into(), self.kubelet.is_silent());
                    let advertisement = Advertisement { address, relay: self.relay, uplink, kubelet_silent };
                    let spec = json!({"holderIdentity": self.node, "leaseDurationSeconds": DURATION_SECONDS, "renewTime": micro_time(Timestamp::now())});
                    let renewal = self.client.renew_lease(lease, &advertisement.annotations(), &spec).await;
                    retry.check("renew the peer Lease", renewal).is_some()
                }
                None => {
                    retry.failed("renew the peer Lease", "this node has no address; set --peer-advertise-address");
                    false
                }
            };
            tokio::select! {
                _ = timeout(if renewed { RENEWAL } else { RETRY }, cloud.changed()) => {}
                _ = instance.changed() => {}
            }
        }
    }
}
