//! The built-in coordinator: the Kubernetes API for Leases and for reading the pool's data, and the
//! routes by which hubs write that data. Only members are served.

mod backend;
mod data;
mod discovery;
mod embedded;
mod etcd;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod leases;
mod readers;
mod state;
mod writes;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use http::{HeaderValue, Method, Request, Response, StatusCode, request::Parts};
use hyper::body::Incoming;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{
    PoolStatus,
    protocol::{self, CORRECTIONS_PATH, INSTANCE_HEADER, LeaseName, MIRROR_PATH, READER_PATH, STATE_PATH, UPLOAD_PATH},
};
use crate::{
    api::{
        Accept, Filter, Malformed, Object, Resource, Scope, Shape, Status, Target, Verb,
        response::{self, Body},
    },
    cache::serve::{CollectionRead, FEED_PARAMETER, WatchLife},
    collection::Collection,
    identity::PoolTrust,
    listener::{Handler, Peer},
    store::Store,
    sys::tasks::Tasks,
};
use backend::{Backend, Change};
pub use etcd::EtcdConfig;
pub use readers::{AUTHORITY_FILE, LONGEST_LIFE, ReaderCredential, Readers, SERVER_NAME};
use state::State;

const WATCH_TIMEOUT: Duration = Duration::from_secs(1800);
/// A node that another server still hears from is a member there.
const STILL_AROUND: Duration = Duration::from_secs(15);
/// A hub asks for the state every 2 s. After this the others try to reach its node themselves.
const SILENT_AFTER: Duration = Duration::from_secs(5);
const REVIEW: Duration = Duration::from_secs(1);

/// Answers the requests of the coordinator's port.
pub struct Server {
    trust: PoolTrust,
    readers: Arc<Readers>,
    state: Arc<State>,
    backend: Arc<dyn Backend>,
    stopping: CancellationToken,
}

/// Who is at the other end of a connection.
#[derive(Clone)]
pub struct CoordinatorClient {
    /// The node that the certificate names, or that asked for a reader's.
    node: Arc<str>,
    /// The expiry of a reader's certificate.
    reads_until: Option<Timestamp>,
    local: SocketAddr,
}

impl Handler for Server {
    type Client = Option<CoordinatorClient>;

    fn identify(&self, peer: &Peer) -> Option<CoordinatorClient> {
        let certificate = peer.certificate.as_ref()?;
        let reader = Readers::sponsor_of(certificate).map(|(node, expiry)| (node, Some(expiry)));
        let (node, reads_until) = reader.or_else(|| Some((PoolTrust::node_of(certificate)?, None)))?;
        Some(CoordinatorClient { node: node.into(), reads_until, local: peer.local })
    }

    async fn handle(self: Arc<Self>, client: Option<CoordinatorClient>, request: Request<Incoming>) -> Response<Body> {
        let (head, body) = request.into_parts();
        let answer = match client.filter(|client| self.trust.admits(&client.node)) {
            None => Err(Status::forbidden("this node is not a member of the pool")),
            Some(CoordinatorClient { reads_until: Some(expiry), .. }) if expiry < Timestamp::now() => {
                Err(Status::forbidden("this kubeconfig has expired; run poolhub kubeconfig again"))
            }
            Some(CoordinatorClient { reads_until: Some(_), .. })
                if head.method != Method::GET || head.uri.path() == STATE_PATH =>
            {
                Err(Status::forbidden("this kubeconfig is read-only"))
            }
            Some(client) => self.route(&client, &head, body).await,
        };
        let mut response = answer.unwrap_or_else(|status| status.response(Accept::of(&head).status_encoding()));
        self.backend
            .instance()
            .into_iter()
            .for_each(|instance| drop(response.headers_mut().insert(INSTANCE_HEADER, HeaderValue::from(instance))));
        response
    }
}

impl Server {
    /// With `etcd` its data is kept there, and otherwise in `store`.
    pub fn new(
        election: &LeaseName,
        etcd: Option<EtcdConfig>,
        trust: PoolTrust,
        readers: Arc<Readers>,
        store: &Store,
        tasks: &Tasks,
        stopping: CancellationToken,
    ) -> Self {
        let state = Arc::new(State::new(Object::key_of(&election.namespace, &election.name)));
        let backend: Arc<dyn Backend> = match etcd {
            Some(config) => etcd::Etcd::start(config, &state, tasks),
            None => Arc::new(embedded::Embedded::load(&state, store)),
        };
        Self { trust, readers, state, backend, stopping }
    }

    /// Expires peer Leases, shows silent nodes as dead, and forgets those that have left.
    pub async fn keep_tidy(self: Arc<Self>, status: watch::Receiver<PoolStatus>) {
        let State { leases, data } = &*self.state;
        loop {
            let peers = leases.peers();
            data.judge_nodes(|node| peers.get(node).is_some_and(|peer| peer.kubelet_silent));
            // Only on the cloud's present word: a server that knows less must not wipe what others hold.
            let is_sure = status.borrow().membership.is_current();
            let has_left =
                |node: &str| is_sure && !self.trust.is_member(node) && !data.was_heard_within(node, STILL_AROUND);
            if !leases.lapsed_peers(has_left).is_empty() && self.backend.catch_up().await.is_ok() {
                for (guard, removal) in
                    Vec::from_iter(leases.lapsed_peers(has_left).iter().map(|key| leases.removal(key)))
                {
                    let _ = self.backend.commit(vec![guard], removal).await;
                }
            }
            for node in data.nodes().into_iter().filter(|node| has_left(node)) {
                let _ = self.backend.commit(Vec::new(), Change::Forget { node }).await;
            }
            tokio::time::sleep(REVIEW).await;
        }
    }

    async fn route(&self, client: &CoordinatorClient, head: &Parts, body: Incoming) -> Result<Response<Body>, Status> {
        let (accept, node, State { leases, data }) = (Accept::of(head), &*client.node, &*self.state);
        if head.method == Method::GET {
            self.backend.catch_up().await?;
        }
        match (Target::parse(&head.method, &head.uri)?, &head.method, head.uri.path()) {
            (Some(target), ..) if !target.subresource.is_empty() => Err(Status::no_such_path()),
            (Some(target), &Method::GET, _) if target.resource == Resource::leases() => {
                self.read(leases.collection(), &target, &accept)
            }
            (Some(target), &Method::GET, _) => {
                let unknown =
                    || Status::unavailable(format!("the coordinator does not hold {}", target.resource.qualified()));
                self.read(&*data.collection(&target.resource).ok_or_else(unknown)?, &target, &accept)
            }
            (Some(target), ..) if target.resource == Resource::leases() => {
                writes::write_lease(self, node, &target, head, body).await
            }
            (Some(_), ..) => Err(Status::method_not_allowed()),
            (None, _, MIRROR_PATH | UPLOAD_PATH | CORRECTIONS_PATH) => {
                writes::write_data(self, node, head, body).await.map(|()| response::json(&json!({})))
            }
            (None, &Method::POST, READER_PATH) => {
                let life = Duration::from_secs(
                    parameter(head, "seconds").parse().map_err(|_| Status::bad_request("seconds must be a number"))?,
                );
                let pass = self.readers.issue(node, life, format!("https://{}", client.local));
                as_json(&pass.map_err(|error| Status::unavailable(error.to_string()))?)
            }
            (None, &Method::GET, STATE_PATH) => as_json(&self.report(node, head)),
            (None, &Method::GET, "/readyz" | "/livez" | "/healthz") => {
                Ok(response::whole(StatusCode::OK, "text/plain", "ok"))
            }
            (None, &Method::GET, path) => discovery::describe(path, &data.served())
                .map(|found| response::json(&found))
                .ok_or_else(Status::no_such_path),
            (None, ..) => Err(Status::method_not_allowed()),
        }
    }

    fn report(&self, node: &str, head: &Parts) -> protocol::State {
        let State { leases, data } = &*self.state;
        data.hear(node);
        let [online, probes] = ["online", "probes"].map(|name| parameter(head, name) == "true");
        let (corrections_digest, peers) = (data.corrections_digest(node, online, probes), leases.peers());
        let (peers_digest, (age, synced)) = (digest(&peers), leases.sync());
        protocol::State {
            corrections: (parameter(head, "digest") != corrections_digest.to_string())
                .then(|| data.corrections_for(node, online, probes)),
            corrections_digest,
            peers: (parameter(head, "peers") != peers_digest.to_string()).then_some(peers),
            peers_digest,
            versions: data.versions(),
            lacks_uploads: !data.has_uploads(node),
            sync_age_ms: age.map(|age| age.as_millis().try_into().unwrap_or(u64::MAX)),
            synced,
            silent: probes
                .then(|| data.nodes().into_iter().filter(|node| !data.was_heard_within(node, SILENT_AFTER)).collect()),
        }
    }

    fn read(&self, collection: &Collection, target: &Target, accept: &Accept) -> Result<Response<Body>, Status> {
        let format = collection.format().ok_or_else(|| Status::unavailable("the coordinator has no data yet"))?;
        let form = collection.negotiate(&Filter::default(), accept).ok_or_else(Status::not_acceptable)?;
        if target.verb == Verb::Get {
            let object =
                collection.get(&target.key()).ok_or_else(|| Status::not_found(&target.resource, &target.name))?;
            return Ok(response::whole(StatusCode::OK, form.encoding().media_type(), form.present(&format, &object)?));
        }
        let filter = Scope::all(target.resource.clone()).narrow_to(&target.scope()?, Shape::Whole);
        let filter =
            filter.ok_or_else(|| Status::bad_request("the coordinator cannot evaluate this field selector"))?;
        let (mut options, is_feed) = (target.read_options()?, target.parameter(FEED_PARAMETER).is_some());
        if target.verb == Verb::Watch {
            let life = WatchLife {
                default_timeout: WATCH_TIMEOUT,
                stopping: self.stopping.clone(),
                recheck: self.trust.next_removal(),
                invalidated_up_to: 0,
                is_feed,
                feed_guard: None,
                missed: None,
            };
            return CollectionRead { collection, filter, form, options: &options, client_view: None, account: None }
                .watch(life);
        }
        // Pages would expire under churn, and the site's network needs none.
        options.limit = None;
        CollectionRead { collection, filter, form, options: &options, client_view: None, account: None }.list()
    }
}

fn as_json(value: &impl Serialize) -> Result<Response<Body>, Status> {
    Ok(response::json(&serde_json::to_value(value).map_err(Malformed::from)?))
}

fn digest(value: &impl Serialize) -> u32 {
    crc32fast::hash(&serde_json::to_vec(value).unwrap_or_default())
}

fn parameter(head: &Parts, name: &str) -> String {
    let mut query = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
    query.find(|(key, _)| key == name).map(|(_, value)| value.into()).unwrap_or_default()
}
