//! The built-in coordinator: the Kubernetes API for Leases and for reading the pool's data, and the
//! routes by which hubs write that data. Only members are served.

mod authority;
mod backend;
mod data;
mod discovery;
mod embedded;
mod etcd;
mod followers;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod leases;
mod readers;
mod reads;
mod state;
mod storage;
mod term;
mod tidy;
mod view;
mod writes;

use std::{
    net::{IpAddr, SocketAddr},
    sync::{Arc, atomic::AtomicU32},
    time::Duration,
};

use http::{HeaderValue, Method, Request, Response, StatusCode, request::Parts};
use hyper::body::Incoming;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;
use tokio::sync::watch;

use super::{
    PoolStatus,
    direct::Passing,
    hands::{self, PodUse},
    member::Member,
    protocol::{
        self, CORRECTIONS_PATH, HELLO_PATH, Hello, INSTANCE_HEADER, MIRROR_PATH, READER_HEADER, READER_PATH,
        SITE_LEASES_PATH, STATE_PATH, UPLOAD_PATH,
    },
};
use crate::{
    api::{
        Accept, Malformed, Resource, Status, Target,
        response::{self, Body},
    },
    cache::{Entry, Key},
    collection::Collection,
    identity::PoolTrust,
    listener::{Handler, Peer, read_whole},
    sys::tasks::Tasks,
};
pub use authority::{Authority, BYTE_LIMIT as SITE_LEASE_LIMIT};
pub use etcd::EtcdConfig;
pub use followers::Followers;
pub use readers::{AUTHORITY_FILE, LONGEST_LIFE, ReaderCredential, Readers, SERVER_NAME};
use state::State;
pub use storage::Storage;
pub use tidy::keep_tidy;

const READ_ONLY: &str =
    "this kubeconfig is read-only, apart from logs, exec and the delete of a pod. Objects change in the cloud";

/// Answers the requests of the coordinator's port.
pub struct Server {
    pub trust: PoolTrust,
    pub readers: Arc<Readers>,
    pub storage: Storage,
    pub authority: Arc<Authority>,
    pub status: watch::Receiver<PoolStatus>,
    /// The hub that it runs in, if that uses a coordinator.
    pub member: Option<Member>,
    pub followers: Followers,
    pub tasks: Tasks,
}

/// Who is at the other end of a connection.
#[derive(Clone)]
pub struct CoordinatorClient {
    /// The node that the certificate names, or that asked for a reader's.
    node: Arc<str>,
    /// The expiry of a reader's certificate.
    reads_until: Option<Timestamp>,
    local: SocketAddr,
    remote: IpAddr,
    reads: Arc<AtomicU32>,
}

impl CoordinatorClient {
    /// The one that its hub is configured with, or else the one that it comes from.
    fn address(&self, head: &Parts) -> IpAddr {
        parameter(head, "address").parse().unwrap_or(self.remote)
    }
}

impl Handler for Server {
    type Client = Option<CoordinatorClient>;
    const NEEDS_CERTIFICATE: bool = true;

    fn identify(&self, peer: &Peer) -> Option<CoordinatorClient> {
        let certificate = peer.certificate.as_ref()?;
        let reader = Readers::sponsor_of(certificate).map(|(node, expiry)| (node, Some(expiry)));
        let (node, reads_until) = reader.or_else(|| Some((PoolTrust::node_of(certificate)?, None)))?;
        let (local, remote) = (peer.local, peer.remote.ip().to_canonical());
        Some(CoordinatorClient { node: node.into(), reads_until, local, remote, reads: Arc::clone(&peer.reads) })
    }

    async fn handle(self: Arc<Self>, client: Option<CoordinatorClient>, request: Request<Incoming>) -> Response<Body> {
        let (head, body) = request.into_parts();
        let encoding = Accept::of(&head).status_encoding();
        let answer = match client.filter(|client| self.trust.admits(&client.node)) {
            None => Err(Status::forbidden("this node is not a member of the pool")),
            Some(CoordinatorClient { reads_until: Some(expiry), .. }) if expiry < Timestamp::now() => {
                Err(Status::forbidden("this kubeconfig has expired; run poolhub kubeconfig again"))
            }
            Some(client) => Box::pin(self.serve(&client, head, body)).await,
        };
        let mut response = answer.unwrap_or_else(|status| status.response(encoding));
        if let Some(instance) = self.storage.backend.instance() {
            response.headers_mut().insert(INSTANCE_HEADER, HeaderValue::from(instance));
        }
        response
    }
}

impl Server {
    /// Passes on what another server must answer.
    async fn serve(
        self: &Arc<Self>,
        client: &CoordinatorClient,
        head: Parts,
        body: Incoming,
    ) -> Result<Response<Body>, Status> {
        let target = Target::parse(&head.method, &head.uri)?;
        let pod_use = target.as_ref().and_then(|target| Some((PodUse::of(&head.method, target)?, target)));
        let is_reader = client.reads_until.is_some();
        if let Some(target) = target.as_ref().filter(|target| pod_use.is_none() && !target.subresource.is_empty()) {
            return Err(Status::not_offered(format!("{:.60} is not offered on site", target.subresource)));
        }
        if is_reader && pod_use.is_none() && (head.method != Method::GET || head.uri.path().starts_with("/poolhub/")) {
            return Err(Status::forbidden(READ_ONLY));
        }
        let passing = async |head: Parts, body| {
            let reader = client.node.to_string();
            Ok::<_, Status>(Passing { head, body: read_whole(body, hands::BODY_LIMIT).await?, reader })
        };
        // It goes on in this node's name, so the kubeconfig must be this node's.
        let passes_on = |member: &&Member| is_reader && member.finder.is_some() && *client.node == *member.cache.node();
        match (self.member.as_ref().filter(passes_on), pod_use) {
            (Some(member), _) => view::pass_to_coordinator(self, member, passing(head, body).await?).await,
            (None, Some((pod_use, target))) => {
                view::pass_to_pods_node(self, pod_use, target, passing(head, body).await?).await
            }
            (None, None) => self.route(client, target, &head, body).await,
        }
    }

    async fn route(
        self: &Arc<Self>,
        client: &CoordinatorClient,
        target: Option<Target>,
        head: &Parts,
        body: Incoming,
    ) -> Result<Response<Body>, Status> {
        let (accept, node, State { leases, data }) = (Accept::of(head), &*client.node, &*self.storage.state);
        if head.uri.path().starts_with(SITE_LEASES_PATH) {
            let status = self.status.borrow().clone();
            return self.authority.handle(node, &status, head, read_whole(body, SITE_LEASE_LIMIT).await?).await;
        }
        if head.method == Method::GET {
            self.storage.backend.catch_up().await?;
        }
        let is_for_a_reader = client.reads_until.is_some() || head.headers.contains_key(READER_HEADER);
        match (target, &head.method, head.uri.path()) {
            (Some(target), &Method::GET, _) if target.resource == Resource::leases() => {
                self.read(leases.collection(), &target, &accept)
            }
            (Some(target), &Method::GET, _) if target.resource == view::events() => {
                view::read_events(self, &target, &accept).await
            }
            (Some(target), &Method::GET, _) => {
                match (self.hubs_copy(&target.resource), data.collection(&target.resource)) {
                    (Some(entry), _) if is_for_a_reader => self.read(&entry.collection, &target, &accept),
                    (_, Some(collection)) => self.read(&collection, &target, &accept),
                    _ if is_for_a_reader && target.resource.is("", "secrets") => {
                        Err(Status::forbidden("no Secret is ever offered on site"))
                    }
                    _ => Err(Status::unavailable(format!(
                        "the coordinator does not hold {}",
                        target.resource.qualified()
                    ))),
                }
            }
            (Some(target), ..) if target.resource == Resource::leases() => {
                let body = read_whole(body, writes::LEASE_LIMIT).await?;
                writes::write_lease(&self.storage, node, &target, head, &body, |_, _| Ok(())).await
            }
            (Some(_), ..) => Err(Status::method_not_allowed()),
            (None, _, MIRROR_PATH | UPLOAD_PATH | CORRECTIONS_PATH) => {
                writes::write_data(&self.storage, node, head, body).await.map(|()| response::json(&json!({})))
            }
            (None, &Method::POST, READER_PATH) => {
                let life = Duration::from_secs(
                    parameter(head, "seconds").parse().map_err(|_| Status::bad_request("seconds must be a number"))?,
                );
                let pass = self.readers.issue(node, life, format!("https://{}", client.local));
                as_json(&pass.map_err(|error| Status::unavailable(error.to_string()))?)
            }
            (None, &Method::GET, STATE_PATH) => followers::answer(Arc::clone(self), client, head),
            (None, &Method::GET, HELLO_PATH) => as_json(&self.hello(client, head)),
            (None, &Method::GET, "/readyz" | "/livez" | "/healthz") => {
                Ok(response::whole(StatusCode::OK, "text/plain", "ok"))
            }
            (None, &Method::GET, path) => discovery::describe(path, &self.served())
                .map(|found| response::json(&found))
                .ok_or_else(Status::no_such_path),
            (None, ..) => Err(Status::method_not_allowed()),
        }
    }

    fn hello(&self, client: &CoordinatorClient, head: &Parts) -> Hello {
        let (run, coordinates) =
            (parameter(head, "run").parse().unwrap_or(0), parameter(head, "coordinates") == "true");
        let finder = self.member.as_ref().and_then(|member| member.finder.as_ref());
        let addresses =
            finder.map(|finder| finder.handle_greeting(&client.node, client.address(head), run, coordinates));
        Hello { run: protocol::run_id(), is_auto: finder.is_some(), addresses: addresses.unwrap_or_default() }
    }

    /// A pool-scoped collection as the coordinator's own hub serves it: with the site's endpoints, and even with no leader.
    fn hubs_copy(&self, resource: &Resource) -> Option<Arc<Entry>> {
        let cache = &self.member.as_ref()?.cache;
        let entry = cache.policy.pool_scoped().contains(resource).then(|| cache.entry(&Key::shared(resource)))??;
        // While the pool follows the filtered slices, the whole ones may have been left behind.
        let is_followed = entry.is_fed() || !cache.policy.pooled(resource).is_filtered();
        (is_followed && entry.collection.version().is_some()).then_some(entry)
    }

    /// Each readable resource, its kind, and whether it is namespaced.
    fn served(&self) -> Vec<(Resource, String, bool)> {
        let mut served = self.storage.state.data.served();
        for resource in self.member.iter().flat_map(|member| member.cache.policy.pool_scoped().to_vec()) {
            let entry = self.hubs_copy(&resource).filter(|_| !served.iter().any(|(held, ..)| *held == resource));
            served.extend(entry.and_then(|entry| discovery::entry_of(resource, &entry.collection)));
        }
        served.push((view::events(), "Event".into(), true));
        served
    }

    fn read(&self, collection: &Collection, target: &Target, accept: &Accept) -> Result<Response<Body>, Status> {
        reads::read(collection, target, accept, self.tasks.stopping().clone(), self.trust.next_removal())
    }
}

fn as_json(value: &impl Serialize) -> Result<Response<Body>, Status> {
    Ok(response::whole(StatusCode::OK, "application/json", serde_json::to_vec(value).map_err(Malformed::from)?))
}

fn parameter(head: &Parts, name: &str) -> String {
    let mut query = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
    query.find(|(key, _)| key == name).map(|(_, value)| value.into()).unwrap_or_default()
}
