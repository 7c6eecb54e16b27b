//! A hub's calls to its coordinator.

use std::sync::Arc;

use http::{Method, StatusCode};
use serde_json::{Value, json};
use tokio::{sync::watch, time::timeout};

use crate::{
    api::{Malformed, Resource, Scope},
    pool::protocol::{INSTANCE_HEADER, LeaseName, Record, STATE_PATH, State, StateQuery},
    upstream::{Call, Credential, Error, Link, Reply},
};

/// The link to the coordinator, and which run of it last answered.
#[derive(Clone)]
pub struct Client {
    pub link: Arc<Link>,
    /// When it changes, the coordinator has none of what it was sent.
    pub instance: watch::Sender<Option<String>>,
    /// Whether it tells a pod that is only held ready from one that has changed. Release 0.1.0 does not,
    /// and would call all of a silent hub's pods unready.
    pub knows_unchanged_pods: watch::Sender<bool>,
}

impl Client {
    pub fn new(link: Arc<Link>) -> Self {
        Self { link, instance: watch::Sender::default(), knows_unchanged_pods: watch::Sender::default() }
    }

    /// Any status is a reply. It notes the coordinator's instance.
    pub async fn call(&self, call: Call<'_>) -> Result<Reply, Error> {
        let reply = self.link.call(&Credential::Node, call).await?;
        let instance = reply.headers.get(INSTANCE_HEADER).and_then(|value| value.to_str().ok()).map(String::from);
        self.instance
            .send_if_modified(|known| instance.is_some() && std::mem::replace(known, instance.clone()) != instance);
        Ok(reply)
    }

    /// A call that must succeed.
    pub async fn send(&self, call: Call<'_>) -> Result<Reply, Error> {
        let reply = self.call(call).await?;
        if reply.status.is_success() { Ok(reply) } else { Err(Error::Failed(reply.message())) }
    }

    async fn promptly<T>(&self, call: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        timeout(self.link.answer_deadline(), call).await.map_err(|_| Error::Stalled)?
    }

    /// Asks for the coordinator's state. What matches the query's digests is left out of the answer.
    pub async fn state(&self, asker: &StateQuery) -> Result<State, Error> {
        let [digest, peers] = [asker.digest, asker.peers_digest]
            .map(|digest| digest.map(|digest| digest.to_string()).unwrap_or_default());
        let uri = format!("{STATE_PATH}?online={}&digest={digest}&peers={peers}&probes=true", asker.online);
        Ok(serde_json::from_slice(&self.promptly(self.send(Call::get(&uri))).await?.body).map_err(Malformed::from)?)
    }

    /// Gets one Lease.
    pub async fn read_lease(&self, lease: &LeaseName<impl AsRef<str>>) -> Result<LeaseReply, Error> {
        self.lease_call(Call::get(&Resource::leases().path_of(lease.namespace.as_ref(), lease.name.as_ref()))).await
    }

    /// Updates the Lease at `version`, or creates it if that is empty.
    pub async fn write_lease(
        &self,
        lease: &LeaseName<impl AsRef<str>>,
        version: &str,
        annotations: Value,
        spec: Value,
    ) -> Result<LeaseReply, Error> {
        let (namespace, name) = (lease.namespace.as_ref(), lease.name.as_ref());
        let mut metadata = json!({"namespace": namespace, "name": name, "resourceVersion": version});
        if annotations.is_object() {
            metadata["annotations"] = annotations;
        }
        let body = json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": spec});
        let (method, uri) = match version {
            "" => (Method::POST, Scope::within(Resource::leases(), namespace).to_string()),
            _ => (Method::PUT, Resource::leases().path_of(namespace, name)),
        };
        self.lease_call(Call::write(method, &uri, body.to_string())).await
    }

    /// Writes a Lease that has one writer, creating it if need be.
    pub async fn renew_lease(&self, lease: &LeaseName<&str>, annotations: &Value, spec: &Value) -> Result<(), Error> {
        for _ in 0..5 {
            let version = match self.read_lease(lease).await? {
                LeaseReply::Stands(lease) => Record::of(&lease).version,
                _ => String::new(),
            };
            if let LeaseReply::Stands(_) = self.write_lease(lease, &version, annotations.clone(), spec.clone()).await? {
                return Ok(());
            }
        }
        Err(Error::Failed("the Lease keeps changing".into()))
    }

    async fn lease_call(&self, call: Call<'_>) -> Result<LeaseReply, Error> {
        let reply = self.promptly(self.call(call)).await?;
        match reply.status {
            StatusCode::NOT_FOUND => Ok(LeaseReply::Missing),
            StatusCode::CONFLICT => Ok(LeaseReply::Conflict),
            status if status.is_success() => Ok(LeaseReply::Stands(reply.json()?)),
            _ => Err(Error::Failed(reply.message())),
        }
    }
}

/// What the coordinator says to a read or a write of a Lease.
pub enum LeaseReply {
    Stands(Value),
    Missing,
    Conflict,
}
