//! A hub's calls to its coordinator.

use std::{sync::Arc, time::Duration};

use bytes::BytesMut;
use http::{HeaderMap, Method, StatusCode};
use serde_json::{Value, json};
use tokio::{sync::watch, time::timeout};

use crate::{
    api::{Malformed, Resource, Scope, response::Body},
    pool::{
        PoolConfig, Wiring,
        protocol::{self, INSTANCE_HEADER, LeaseName, Record, STATE_PATH, State, StateQuery},
    },
    upstream::{Address, Balancing, Call, Credential, Dialer, Error, Link, LinkConfig, Reply},
};

/// The first state has every node's corrections.
const STATE_LIMIT: usize = 64 << 20;

/// The link to the coordinator, and which run of it last answered.
#[derive(Clone)]
pub struct Client {
    pub link: Arc<Link>,
    /// When it changes, the coordinator has none of what it was sent.
    pub instance: watch::Sender<Option<String>>,
    /// Whether it tells a pod that is only held ready from one that has changed. Release 0.1.0 does not,
    /// and would call all of a silent hub's pods unready.
    pub knows_unchanged_pods: watch::Sender<bool>,
    /// The election's Lease, for as long as the coordinator sends each change of it.
    pub election: watch::Sender<Option<Value>>,
}

impl Client {
    /// `name` is what logs call the server.
    pub fn start(
        name: &'static str,
        addresses: Vec<Address>,
        dialer: Arc<dyn Dialer>,
        config: &PoolConfig,
        wiring: &Wiring,
    ) -> Self {
        let Wiring { trust, round_trips, tasks, .. } = wiring;
        let (tls, timing) = (Arc::new(trust.clone()), config.timing_on_site());
        let config =
            LinkConfig { name, sets_clock: false, addresses, balancing: Balancing::Priority, tls, dialer, timing };
        let link = Link::start(config, round_trips, tasks);
        let (trust, checked) = (trust.clone(), Arc::clone(&link));
        // A server is verified only at a handshake.
        tasks.spawn(async move {
            loop {
                trust.next_removal().cancelled().await;
                checked.disconnect();
            }
        });
        Self {
            link,
            instance: Default::default(),
            knows_unchanged_pods: Default::default(),
            election: Default::default(),
        }
    }

    /// Any status is a reply. It notes the coordinator's instance.
    pub async fn call(&self, call: Call<'_>) -> Result<Reply, Error> {
        self.link.call(&Credential::Node, call).await.inspect(|reply| self.note_instance(&reply.headers))
    }

    fn note_instance(&self, headers: &HeaderMap) {
        let instance = headers.get(INSTANCE_HEADER).and_then(|value| value.to_str().ok()).map(String::from);
        self.instance
            .send_if_modified(|known| instance.is_some() && std::mem::replace(known, instance.clone()) != instance);
    }

    /// A call that must succeed.
    pub async fn send(&self, call: Call<'_>) -> Result<Reply, Error> {
        let reply = self.call(call).await?;
        if reply.status.is_success() { Ok(reply) } else { Err(Error::Failed(reply.message())) }
    }

    async fn promptly<T>(&self, call: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        timeout(self.link.answer_deadline(), call).await.map_err(|_| Error::Stalled)?
    }

    /// Asks for the coordinator's state once.
    pub async fn state(&self) -> Result<State, Error> {
        let uri = format!("{STATE_PATH}?probes=true");
        Ok(serde_json::from_slice(&self.promptly(self.send(Call::get(&uri))).await?.body).map_err(Malformed::from)?)
    }

    /// Asks for the state, and for each change. What matches the query's digests is left out of the first answer.
    pub async fn follow_state(&self, asker: &StateQuery) -> Result<States, Error> {
        let [digest, peers] = [asker.digest, asker.peers_digest]
            .map(|digest| digest.map(|digest| digest.to_string()).unwrap_or_default());
        let (online, run, address) =
            (asker.online, protocol::run_id(), asker.address.map(|ip| ip.to_string()).unwrap_or_default());
        let uri = format!(
            "{STATE_PATH}?online={online}&digest={digest}&peers={peers}&probes=true&follow=true&run={run}&address={address}"
        );
        let response = self.promptly(self.link.open(&Credential::Node, Call::get(&uri))).await?;
        self.note_instance(response.headers());
        if !response.status().is_success() {
            return Err(Error::Failed(Reply::read(response, self.link.answer_deadline(), || {}).await?.message()));
        }
        Ok(States { body: Some(response.into_body()), pending: BytesMut::new() })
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

    /// Writes a Lease that has one writer, creating it if need be. `known` keeps its version for the next renewal.
    pub async fn renew_lease(
        &self,
        lease: &LeaseName<&str>,
        known: &mut Option<String>,
        annotations: &Value,
        spec: &Value,
    ) -> Result<(), Error> {
        for _ in 0..5 {
            let version = match known.take() {
                Some(version) => version,
                None => match self.read_lease(lease).await? {
                    LeaseReply::Stands(lease) => Record::of(&lease).version,
                    _ => String::new(),
                },
            };
            if let LeaseReply::Stands(written) =
                self.write_lease(lease, &version, annotations.clone(), spec.clone()).await?
            {
                *known = Some(Record::of(&written).version);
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

/// The coordinator's states as they come, one on each line.
pub struct States {
    /// `None` once it has ended.
    body: Option<Body>,
    pending: BytesMut,
}

impl States {
    /// `None` after the last. Release 0.1.0 sends only one. The wait may be given up, and begun again.
    pub async fn next(&mut self) -> Result<Option<State>, Error> {
        let length = loop {
            match (memchr::memchr(b'\n', &self.pending), &mut self.body) {
                (Some(end), _) => break end + 1,
                (None, None) if self.pending.is_empty() => return Ok(None),
                (None, None) => break self.pending.len(),
                _ if self.pending.len() > STATE_LIMIT => return Err(Error::TooLarge),
                // The link's pings show whether the coordinator lives.
                (None, Some(body)) => match Reply::next_chunk(body, Duration::MAX).await? {
                    Some(chunk) => self.pending.extend_from_slice(&chunk),
                    None => self.body = None,
                },
            }
        };
        Ok(Some(serde_json::from_slice(&self.pending.split_to(length)).map_err(Malformed::from)?))
    }
}
