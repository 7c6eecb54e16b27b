//! The built-in coordinator: the Kubernetes API for Leases and for reading the pool's data, and the
//! routes by which hubs write that data. Only members are served.

mod data;
mod discovery;
mod leases;

use std::{sync::Arc, time::Duration};

use http::{HeaderValue, Method, Request, Response, StatusCode, request::Parts};
use hyper::body::Incoming;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::{
    LeaseName, SYNC_LEASE,
    client::{CORRECTIONS_PATH, INSTANCE_HEADER, MIRROR_PATH, STATE_PATH, State, UPLOAD_PATH},
};
use crate::{
    api::{
        Accept, Encoding, Malformed, Object, Resource, Scope, Shape, Status, Target, Verb,
        list::List,
        response::{self, Body},
        transcode,
    },
    cache::{
        Collection,
        serve::{FEED_PARAMETER, View, WatchLife},
    },
    identity::PoolTrust,
    listener::{Handler, Peer, read_whole},
    upstream::Reply,
};

const LEASE_LIMIT: usize = 64 << 10;
const CORRECTIONS_LIMIT: usize = 1 << 20;
const UPLOAD_LIMIT: usize = 32 << 20;
const WATCH_TIMEOUT: Duration = Duration::from_secs(1800);

pub struct Server {
    trust: PoolTrust,
    /// The key of the Lease whose holder may write pool-scoped data.
    election: String,
    leases: leases::Leases,
    data: data::Data,
    instance: u64,
    stopping: CancellationToken,
}

impl Handler for Server {
    /// The node that the client's certificate names.
    type Client = Option<Arc<str>>;

    fn identify(&self, peer: &Peer) -> Self::Client {
        peer.certificate.as_ref().and_then(PoolTrust::node_of).map(Into::into)
    }

    async fn handle(self: Arc<Self>, node: Self::Client, request: Request<Incoming>) -> Response<Body> {
        let (head, body) = request.into_parts();
        let answer = match node.filter(|node| self.trust.admits(node)) {
            Some(node) => self.route(&node, &head, body).await,
            None => Err(Status::forbidden("this node is not a member of the pool")),
        };
        let mut response = answer.unwrap_or_else(|status| status.response(Accept::of(&head).status_encoding()));
        response.headers_mut().insert(INSTANCE_HEADER, HeaderValue::from(self.instance));
        response
    }
}

impl Server {
    pub fn new(election: &LeaseName, trust: PoolTrust, stopping: CancellationToken) -> Self {
        let election = Object::key_of(&election.namespace, &election.name);
        Self {
            trust,
            election,
            leases: leases::Leases::new(),
            data: data::Data::new(),
            instance: fastrand::u64(..),
            stopping,
        }
    }

    async fn route(&self, node: &str, head: &Parts, body: Incoming) -> Result<Response<Body>, Status> {
        let accept = Accept::of(head);
        match (Target::parse(&head.method, &head.uri)?, &head.method, head.uri.path()) {
            (Some(target), ..) if !target.subresource.is_empty() => Err(Status::no_such_path()),
            (Some(target), &Method::GET, _) if target.resource == Resource::leases() => {
                self.read(self.leases.collection(), &target, &accept)
            }
            (Some(target), &Method::GET, _) => {
                let unknown =
                    || Status::unavailable(format!("the coordinator does not hold {}", target.resource.qualified()));
                self.read(&*self.data.collection(&target.resource).ok_or_else(unknown)?, &target, &accept)
            }
            (Some(target), ..) if target.resource == Resource::leases() => {
                self.write_lease(node, &target, head, body).await
            }
            (Some(_), ..) => Err(Status::method_not_allowed()),
            (None, _, MIRROR_PATH | UPLOAD_PATH) => {
                self.write_data(node, head, body).await.map(|()| response::json(&json!({})))
            }
            (None, &Method::PUT, CORRECTIONS_PATH) => {
                self.data.correct(
                    node,
                    serde_json::from_slice(&read_whole(body, CORRECTIONS_LIMIT).await?).map_err(Malformed::from)?,
                );
                Ok(response::json(&json!({})))
            }
            (None, &Method::GET, STATE_PATH) => {
                Ok(response::json(&serde_json::to_value(self.state(node, head)).map_err(Malformed::from)?))
            }
            (None, &Method::GET, "/readyz" | "/livez" | "/healthz") => {
                Ok(response::whole(StatusCode::OK, "text/plain", "ok"))
            }
            (None, &Method::GET, path) => discovery::describe(path, &self.data.served())
                .map(|found| response::json(&found))
                .ok_or_else(Status::no_such_path),
            (None, ..) => Err(Status::method_not_allowed()),
        }
    }

    fn state(&self, node: &str, head: &Parts) -> State {
        let corrections = self.data.corrections_for(node, parameter(head, "online") == "true");
        let digest = crc32fast::hash(&serde_json::to_vec(&corrections).unwrap_or_default());
        let (age, synced) = self.leases.sync().unzip();
        State {
            corrections: (parameter(head, "digest") != digest.to_string()).then_some(corrections),
            corrections_digest: digest,
            versions: self.data.versions(),
            sync_age_ms: age.map(|age| age.as_millis().try_into().unwrap_or(u64::MAX)),
            synced: synced.unwrap_or_default(),
        }
    }

    fn read(&self, collection: &Collection, target: &Target, accept: &Accept) -> Result<Response<Body>, Status> {
        let format = collection.format().ok_or_else(|| Status::unavailable("the coordinator has no data yet"))?;
        let form = format.negotiate(accept).ok_or_else(Status::not_acceptable)?;
        if target.verb == Verb::Get {
            let object =
                collection.get(&target.key()).ok_or_else(|| Status::not_found(&target.resource, &target.name))?;
            return Ok(response::whole(StatusCode::OK, form.encoding().media_type(), format.present(&object, form)?));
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
                void_up_to: 0,
                is_feed,
                hold: None,
            };
            return View { collection, filter, form, options: &options, sight: None }.watch(life);
        }
        // Pages would expire under churn, and the site's network needs none.
        options.limit = None;
        View { collection, filter, form, options: &options, sight: None }.list()
    }

    fn check_leads(&self, node: &str) -> Result<(), Status> {
        if self.leases.holder(&self.election).as_deref() == Some(node) {
            return Ok(());
        }
        Err(Status::forbidden(format!("only the holder of the Lease {} may write this", self.election)))
    }

    async fn write_lease(
        &self,
        node: &str,
        target: &Target,
        head: &Parts,
        body: Incoming,
    ) -> Result<Response<Body>, Status> {
        let body = read_whole(body, LEASE_LIMIT).await?;
        let lease = match (target.verb, target.name.is_empty(), target.namespace.is_empty()) {
            (Verb::Create, true, false) | (Verb::Update, false, false) => {
                Some(transcode::decode(encoding(head)?, &body)?)
            }
            (Verb::Delete, false, false) => None,
            _ => return Err(Status::method_not_allowed()),
        };
        if target.parameter("dryRun").is_some() {
            return Err(Status::bad_request("the coordinator does not support dryRun"));
        }
        let name = lease.as_ref().and_then(|lease| lease["metadata"]["name"].as_str()).unwrap_or(&target.name);
        if (&*target.namespace, name) == (SYNC_LEASE.namespace, SYNC_LEASE.name) {
            self.check_leads(node)?;
        }
        let (code, stands) = match lease {
            Some(lease) => self.leases.put(target, lease)?,
            None => (StatusCode::OK, self.leases.delete(target)?),
        };
        response::object(code, &stands, &Accept::of(head))
    }

    async fn write_data(&self, node: &str, head: &Parts, body: Incoming) -> Result<(), Status> {
        let parameter = |name| parameter(head, name);
        let version = |name| {
            parameter(name).parse().map_err(|_| Status::bad_request(format!("{name} must be a resourceVersion")))
        };
        let (resource, encoding): (Resource, _) = (parameter("resource").parse()?, encoding(head)?);
        if (&head.method, head.uri.path()) == (&Method::PUT, UPLOAD_PATH) {
            return self.data.upload(node, &resource, List::parse(encoding, &read_whole(body, UPLOAD_LIMIT).await?)?);
        }
        self.check_leads(node)?;
        let body = read_whole(body, Reply::LIMIT).await?;
        // Again, since the Lease may have passed on while the body came.
        self.check_leads(node)?;
        match (&head.method, head.uri.path()) {
            (&Method::PUT, MIRROR_PATH) => {
                self.data.replace(&resource, List::parse(encoding, &body)?, parameter("rewind") == "true")
            }
            (&Method::POST, MIRROR_PATH) => {
                self.data.append(&resource, version("from")?, version("to")?, encoding, &body)
            }
            _ => Err(Status::method_not_allowed()),
        }
    }
}

fn parameter(head: &Parts, name: &str) -> String {
    let mut query = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
    query.find(|(key, _)| key == name).map(|(_, value)| value.into()).unwrap_or_default()
}

fn encoding(head: &Parts) -> Result<Encoding, Status> {
    Encoding::of(&head.headers).ok_or_else(|| Status::bad_request("the body must be JSON or protobuf"))
}
