//! Finds a coordinator whose address is a Service, from the cache: neither DNS nor kube-proxy need work.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::{
    net::TcpStream,
    sync::watch,
    time::{sleep, timeout},
};

use crate::{
    api::{Object, Resource, elements},
    cache::Cache,
    identity::PoolTrust,
    pool::{PoolStatus, Role},
    upstream::{Address, Dialer, Dialled, Direct, Error, Link},
};

/// For one endpoint, on the site's network.
const CONNECT_LIMIT: Duration = Duration::from_millis(500);

/// Dials one of the Service's endpoints.
pub struct ServiceDialer {
    pub cache: Arc<Cache>,
    pub trust: PoolTrust,
    /// Of a Service that is given by its name alone.
    pub namespace: String,
    pub status: watch::Receiver<PoolStatus>,
    pub last: Mutex<Option<SocketAddr>>,
}

impl ServiceDialer {
    /// While the hub stays Pending, drops the connection so that the next endpoint is tried.
    pub async fn leave_failing_endpoints(self: Arc<Self>, link: Arc<Link>) {
        let mut status = self.status.clone();
        while status.wait_for(|status| status.role == Role::Pending).await.is_ok() {
            sleep(link.answer_deadline() * 2).await;
            if status.borrow().role == Role::Pending && self.last.lock().is_some() {
                link.disconnect();
            }
        }
    }

    fn held(&self, resource: &Resource, wanted: impl Fn(&Object) -> bool) -> Vec<Value> {
        let Some(list) =
            self.cache.entry(&self.cache.policy.pooled(resource)).and_then(|entry| entry.collection.list())
        else {
            return Vec::new();
        };
        let json = |item| list.format.decode(item).ok();
        list.items.iter().filter(|item| wanted(item)).filter_map(json).collect()
    }

    /// Its endpoints in this pool in an order that every hub agrees on, then its cluster IP. Readiness
    /// plays no part: the cloud calls the pods of a cut-off site unready.
    fn resolve(&self, host: &str, port: u16) -> Option<Vec<SocketAddr>> {
        let (name, namespace) = match Vec::from_iter(host.split('.'))[..] {
            [name] => (name, &*self.namespace),
            [name, namespace] | [name, namespace, "svc", ..] => (name, namespace),
            _ => return None,
        };
        let service =
            self.held(&Resource::services(), |item| (item.namespace(), item.name()) == (namespace, name)).pop()?;
        let port_name = elements(&service["spec"]["ports"]).find(|entry| entry["port"] == port)?["name"]
            .as_str()
            .unwrap_or_default();
        let is_its =
            |slice: &Object| slice.namespace() == namespace && slice.label("kubernetes.io/service-name") == Some(name);
        let ip = |text: &Value| text.as_str()?.parse::<IpAddr>().ok();
        let mut found = Vec::new();
        for slice in self.held(&Resource::endpoint_slices(), is_its) {
            let target =
                elements(&slice["ports"]).find(|entry| entry["name"].as_str().unwrap_or_default() == port_name);
            let Some(target) = target.and_then(|entry| u16::try_from(entry["port"].as_u64()?).ok()) else { continue };
            let in_pool = elements(&slice["endpoints"])
                .filter(|endpoint| endpoint["nodeName"].as_str().is_some_and(|node| self.trust.is_member(node)));
            found.extend(in_pool.filter_map(|endpoint| Some(SocketAddr::new(ip(&endpoint["addresses"][0])?, target))));
        }
        found.sort();
        found
            .extend(ip(&service["spec"]["clusterIP"]).filter(|_| found.is_empty()).map(|ip| SocketAddr::new(ip, port)));
        Some(found)
    }
}

impl Dialer for ServiceDialer {
    fn dial<'a>(&'a self, address: &'a Address) -> BoxFuture<'a, Result<Dialled, Error>> {
        let (host, port) = address.host_and_port();
        let Some(mut found) = self.resolve(&host, port) else { return Direct.dial(address) };
        // One that takes connections may still be of no use.
        let failed = self.last.lock().filter(|_| self.status.borrow().role == Role::Pending);
        let next = found.iter().position(|endpoint| Some(*endpoint) == failed).map_or(0, |index| index + 1);
        found.rotate_left(next);
        async move {
            let mut failure = Error::Failed("the Service has no endpoint in this pool".into());
            for endpoint in found {
                match timeout(CONNECT_LIMIT, TcpStream::connect(endpoint))
                    .await
                    .unwrap_or_else(|elapsed| Err(elapsed.into()))
                {
                    Ok(stream) => {
                        *self.last.lock() = Some(endpoint);
                        return Ok(stream.into());
                    }
                    Err(error) => failure = Error::Failed(format!("{endpoint}: {error}")),
                }
            }
            Err(failure)
        }
        .boxed()
    }
}
