//! Approves the serving certificates of hubs. What it refuses stays pending, for another approver to decide.

mod rule;

use std::{
    collections::BTreeMap,
    net::IpAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use http::Method;
use jiff::Timestamp;
use kube::api::DynamicObject;
use serde_json::{Value, json};
use tokio::{
    net::lookup_host,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use super::{
    cluster::{CallError, Cluster, if_found},
    health::Figures,
    mirror::Mirror,
    node::{NodeView, Nodes},
    rights::SERVING_SIGNER,
};
use crate::{
    api::{Resource, elements, transcode},
    node::EventType,
    sys::retries::Retry,
};
use rule::{Addresses, Asked, requester};

const PAUSE: Duration = Duration::from_millis(500);
const RETRY_AFTER: Duration = Duration::from_secs(10);

/// The task that approves.
pub struct Approver {
    pub cluster: Cluster,
    pub nodes: Arc<Nodes>,
    pub figures: Arc<Figures>,
    pub hub_ips: Vec<IpAddr>,
}

/// A hub's request on which nobody has decided.
#[derive(Clone, PartialEq)]
struct Pending {
    uid: String,
    node: String,
}

impl Pending {
    fn of(request: &DynamicObject) -> Option<Self> {
        let spec = &request.data["spec"];
        let is_undecided = elements(&request.data["status"]["conditions"]).next().is_none();
        Asked::of_a_hub(spec).filter(|_| is_undecided && spec["signerName"] == SERVING_SIGNER)?;
        Some(Self { uid: request.metadata.uid.clone()?, node: requester(spec).unwrap_or_default().into() })
    }
}

fn resource() -> Resource {
    Resource::new("certificates.k8s.io", "v1", "certificatesigningrequests")
}

impl Approver {
    /// Runs for as long as this manager leads.
    pub async fn run(self) {
        let requests = Arc::<Mirror<Pending>>::default();
        let watch = self.cluster.watch_with(&resource(), "", &format!("spec.signerName={SERVING_SIGNER}"));
        tokio::join!(Box::pin(Arc::clone(&requests).follow(watch, Pending::of)), Box::pin(self.keep_judged(&requests)));
    }

    /// A request is judged again if its Node appears or changes its addresses. A hub may ask before kubelet has registered.
    async fn keep_judged(&self, requests: &Mirror<Pending>) {
        let (mut request_changes, mut node_changes, retry) =
            (requests.changes(), self.nodes.changes(), Retry::default());
        let mut judged = BTreeMap::<String, Option<Vec<IpAddr>>>::new();
        loop {
            let (pending, mut earlier) = (requests.views().clone(), std::mem::take(&mut judged));
            let mut outcome = Ok(());
            for (name, Pending { uid, node }) in pending {
                let node = self.nodes.views().get(node.as_str()).cloned();
                let ips = node.as_ref().map(|node| node.internal_ips.clone());
                let is_new = earlier.remove(&uid).as_ref() != Some(&ips);
                match if is_new { self.judge(&name, node.as_deref()).await } else { Ok(()) } {
                    Ok(()) => _ = judged.insert(uid, ips),
                    Err(error) => outcome = Err(format!("{name}: {error}")),
                }
            }
            let changed = async {
                tokio::select! { _ = request_changes.changed() => {}, _ = node_changes.changed() => {} }
            };
            match retry.check("judge every request for a certificate", outcome) {
                Some(()) => changed.await,
                None => _ = timeout(RETRY_AFTER, changed).await,
            }
            sleep(PAUSE).await;
        }
    }

    async fn judge(&self, name: &str, node: Option<&NodeView>) -> Result<(), CallError> {
        let path = resource().path_of("", name);
        let Some(mut request) = self.cluster.get(&path).await?.filter(|request| Pending::of(request).is_some()) else {
            return Ok(());
        };
        let (spec, addresses) = (&request.data["spec"], self.addresses().await?);
        let Some(verdict) = Asked::of_a_hub(spec).map(|asked| asked.judge(spec, node, &addresses)) else {
            return Ok(());
        };
        if let Err(refusal) = verdict {
            self.figures.refused_certificates.fetch_add(1, Relaxed);
            warn!(request = name, %refusal, "not approving a certificate");
            let message = format!("poolhub-manager does not approve this request: {refusal}.");
            self.cluster.record(&request, EventType::Warning, "NotApproved", &message).await;
            return Ok(());
        }
        request.data["status"] = json!({"conditions": [{
            "type": "Approved", "status": "True", "reason": "ApprovedByPoolhubManager",
            "message": "It is a node's own request, for a hub's names alone.", "lastUpdateTime": transcode::time(Timestamp::now()),
        }]});
        if_found(self.cluster.send(Method::PUT, &format!("{path}/approval"), &json!(request)).await)?;
        self.figures.approved_certificates.fetch_add(1, Relaxed);
        info!(request = name, "approved a certificate");
        Ok(())
    }

    async fn addresses(&self) -> Result<Addresses, CallError> {
        let read = async |resource: Resource| {
            let object = self.cluster.get(&resource.path_of("default", "kubernetes")).await?;
            Ok::<_, CallError>(object.map(|object| object.data).unwrap_or_default())
        };
        let (service, slice) = (read(Resource::services()).await?, read(Resource::endpoint_slices()).await?);
        let ip = |text: &Value| text.as_str()?.parse::<IpAddr>().ok();
        let endpoints = elements(&slice["endpoints"]).flat_map(|endpoint| elements(&endpoint["addresses"]));
        let own_server = self.cluster.config.cluster_url.host().unwrap_or_default().trim_matches(['[', ']']);
        let found =
            lookup_host((own_server, 0)).await.map_err(|error| CallError::Failed(format!("{own_server}: {error}")));
        let own_server = found?.map(|address| address.ip());
        Ok(Addresses {
            of_any_hub: elements(&service["spec"]["clusterIPs"]).filter_map(ip).chain(self.hub_ips.clone()).collect(),
            // Every hub's certificate has 127.0.0.1, wherever the API server listens.
            of_api_servers: endpoints.filter_map(ip).chain(own_server).filter(|ip| !ip.is_loopback()).collect(),
        })
    }
}
