//! Opens the feeds' streams of deltas, over the node's own uplink, and counts their bytes.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, time::timeout};
use tokio_util::sync::CancellationToken;

use super::upgrade::{secure, upgrade};
use crate::{
    api::{Resource, delta},
    cache::DeltaDialer,
    identity::NodeCredential,
    node::ManagerSettings,
    upstream::{Dialer, Direct, Error, Link, Socket, Traffic, Upgraded},
};

/// The deltas, as the status shows them.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct DeltasReport {
    pub address: String,
    /// The resources for which a connection is open.
    pub resources: Vec<String>,
}

/// The cache's way to the manager.
pub struct Deltas {
    settings: watch::Receiver<ManagerSettings>,
    credential: Arc<NodeCredential>,
    cloud: Arc<Link>,
    traffic: Mutex<BTreeMap<Resource, Arc<Traffic>>>,
}

impl Deltas {
    pub fn new(
        settings: &watch::Receiver<ManagerSettings>,
        credential: &Arc<NodeCredential>,
        cloud: &Arc<Link>,
    ) -> Arc<Self> {
        let (credential, cloud) = (Arc::clone(credential), Arc::clone(cloud));
        Arc::new(Self { settings: settings.clone(), credential, cloud, traffic: Mutex::default() })
    }

    /// `None` unless the live settings have the manager's address.
    pub fn report(&self) -> Option<DeltasReport> {
        let (address, traffic) = (self.settings.borrow().target.as_ref()?.address.to_string(), self.traffic.lock());
        let open = traffic.iter().filter(|(_, traffic)| traffic.open.load(Relaxed) > 0);
        Some(DeltasReport { address, resources: open.map(|(resource, _)| resource.plural.clone()).collect() })
    }

    /// TCP payload since the hub started, both ways, by resource.
    pub fn bytes(&self) -> Vec<(String, u64)> {
        self.traffic.lock().iter().map(|(resource, traffic)| (resource.plural.clone(), traffic.total())).collect()
    }

    async fn connect(&self, resource: &Resource) -> Result<Upgraded, Error> {
        let (mut settings, limit) = (self.settings.clone(), self.cloud.answer_deadline());
        let known = timeout(limit, settings.wait_for(|settings| settings.target.is_some())).await;
        let target = known.ok().and_then(|settings| settings.ok()?.target.clone());
        let target = target.ok_or_else(|| Error::NotConnected("the live settings have no valid address".into()))?;
        let dialled = timeout(limit, Direct.dial(&target.address)).await.unwrap_or(Err(Error::Stalled));
        let dialled = dialled.map_err(|error| Error::NotConnected(error.to_string()))?;
        let traffic = Arc::clone(self.traffic.lock().entry(resource.clone()).or_default());
        let socket = Socket::new(dialled.stream, &traffic, CancellationToken::new());
        let stream =
            timeout(limit * 2, secure(socket, &target, &self.credential)).await.map_err(|_| Error::Stalled)??;
        let query =
            form_urlencoded::Serializer::new(String::new()).append_pair("resource", &resource.to_string()).finish();
        upgrade(stream, &target, &format!("{}?{query}", delta::PATH), delta::PROTOCOL).await
    }
}

impl DeltaDialer for Deltas {
    fn open<'a>(&'a self, resource: &'a Resource) -> BoxFuture<'a, Result<Upgraded, Error>> {
        Box::pin(self.connect(resource))
    }
}
