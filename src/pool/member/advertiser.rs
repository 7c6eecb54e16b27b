//! Each hub tells the others of itself in a peer Lease.

use std::{
    net::{IpAddr, UdpSocket},
    sync::Arc,
    time::Duration,
};

use http::Method;
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::{sync::watch, time::timeout};
use tokio_util::sync::CancellationToken;

use super::{client::Client, peers::Peers};
use crate::{
    api::{Resource, elements, transcode::micro_time},
    cache::Cache,
    node::KubeletHeartbeat,
    pool::{
        PoolStatus,
        protocol::{About, Advertisement, Class, LeaseName, PEER_NAMESPACE},
    },
    sys::{netlink, retries::Retry},
    upstream::Call,
};

const RENEWAL: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(1);
const DURATION_SECONDS: u64 = 40;

/// Null if it is not held.
pub fn own_node(cache: &Cache) -> Value {
    let node = cache.entry(&cache.own_node()).and_then(|nodes| nodes.collection.get(cache.node()));
    node.and_then(|node| node.to_json().ok()).unwrap_or_default()
}

/// The Node's first InternalIP that this machine has now.
pub fn internal_ip(node: &Value) -> Option<IpAddr> {
    let internal = elements(&node["status"]["addresses"]).filter(|address| address["type"] == "InternalIP");
    internal
        .filter_map(|address| address["address"].as_str()?.parse().ok())
        .find(|ip| UdpSocket::bind((*ip, 0)).is_ok())
}

/// Keeps this hub's peer Lease.
pub struct Advertiser {
    /// Without an IP address, the one from which this node reaches the coordinator.
    pub address: (Option<IpAddr>, u16),
    pub relay: Class,
    pub about: watch::Receiver<About>,
    pub client: Client,
    pub cache: Arc<Cache>,
    pub peers: Arc<Peers>,
    pub kubelet: Arc<KubeletHeartbeat>,
    pub status: watch::Receiver<PoolStatus>,
}

impl Advertiser {
    /// Renews the Lease until `stopping`, and then deletes it.
    pub async fn run(self, stopping: CancellationToken) {
        let lease = LeaseName { namespace: PEER_NAMESPACE, name: self.cache.node() };
        stopping.run_until_cancelled(self.keep_renewed(&lease)).await;
        if self.client.link.is_up()
            && self.client.instance.borrow().is_some()
            && !self.status.borrow().yields_to_a_clone
        {
            let path = Resource::leases().path_of(lease.namespace, lease.name);
            let _ =
                timeout(self.client.link.answer_deadline(), self.client.call(Call::write(Method::DELETE, &path, "")))
                    .await;
        }
    }

    fn own_ip(&self) -> Option<IpAddr> {
        let on_site = || self.client.link.local_address().filter(|ip| !ip.is_loopback());
        self.address
            .0
            .or_else(on_site)
            .or_else(|| internal_ip(&own_node(&self.cache)))
            .or_else(netlink::default_route_address)
    }

    async fn keep_renewed(&self, lease: &LeaseName<&str>) {
        let (mut cloud, mut instance) = (self.cache.cloud().watch(), self.client.instance.subscribe());
        let (mut about, mut link) = (self.about.clone(), self.client.link.watch());
        let (retry, mut version) = (Retry::default(), None);
        while instance.wait_for(Option::is_some).await.is_ok() {
            self.client.link.until_up().await;
            link.mark_unchanged();
            let (uplink, told) = (cloud.borrow_and_update().is_direct(), about.borrow_and_update().clone());
            let (ip, yields) = (self.own_ip(), self.status.borrow().yields_to_a_clone);
            self.peers.set_own_address(ip);
            let renewed = match ip {
                _ if yields => true,
                Some(ip) => {
                    let (address, kubelet_silent) = ((ip, self.address.1).into(), self.kubelet.is_silent());
                    let advertisement =
                        Advertisement { address, relay: self.relay, uplink, kubelet_silent, about: told };
                    let spec = json!({"holderIdentity": lease.name, "leaseDurationSeconds": DURATION_SECONDS, "renewTime": micro_time(Timestamp::now())});
                    let renewal =
                        self.client.renew_lease(lease, &mut version, &advertisement.annotations(), &spec).await;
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
                _ = link.changed() => {}
                Ok(()) = about.changed() => {}
            }
        }
    }
}
