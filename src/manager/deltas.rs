//! Serves hubs the pool-scoped resources as deltas. This file decides who is served; `api/delta.rs` has the protocol.

mod history;
mod origin;
mod sender;
mod stream;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use http::{Method, Request, Response, header};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::json;
use tokio::{
    sync::Semaphore,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tracing::debug;

use super::{Flags, cluster::Cluster, health::Figures};
use crate::{
    api::{
        Resource, Status,
        delta::{self, CATCH_UP_LIMIT},
        response::{self, Body},
    },
    sys::{problems::Problems, tasks::Tasks},
    upstream::Framed,
};
use origin::Origin;
use stream::Stream;

const REVIEWS: &str = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
/// A hub's own watch is checked less often.
const REVIEW_PERIOD: Duration = Duration::from_secs(600);
/// Of one replica, counting requests that wait.
const STREAM_LIMIT: usize = 32_768;
/// For one resource: whole, and filtered. A further one ends the oldest, which may have been left behind by an outage.
const STREAMS_PER_NODE: usize = 2;

/// What ends each stream, by node and resource, oldest first.
type Streams = BTreeMap<(String, Resource), Vec<CancellationToken>>;

/// Every replica serves deltas, from a history of its own.
pub struct Deltas {
    cluster: Cluster,
    origins: BTreeMap<Resource, Arc<Origin>>,
    streams: Mutex<Streams>,
    room: Arc<Semaphore>,
    figures: Arc<Figures>,
    tasks: Tasks,
}

impl Deltas {
    /// It follows the resources until `tasks` stop.
    pub async fn start(
        flags: &Flags,
        cluster: &Cluster,
        figures: &Arc<Figures>,
        tasks: &Tasks,
    ) -> Result<Arc<Self>, Problems> {
        let (resources, mut origins) = (flags.delta_resources(), BTreeMap::new());
        let cache = origin::connect(cluster, flags.kubeconfig.as_deref(), &resources, tasks)?;
        for resource in resources {
            origins.insert(resource.clone(), Origin::start(&cache, &resource, tasks).await);
        }
        Ok(Arc::new(Self {
            cluster: cluster.clone(),
            origins,
            streams: Mutex::default(),
            room: Semaphore::new(STREAM_LIMIT).into(),
            figures: Arc::clone(figures),
            tasks: tasks.clone(),
        }))
    }

    /// Takes the request of a hub whose certificate names this node, and ends at `expires`.
    pub async fn open(
        self: Arc<Self>,
        node: String,
        expires: Timestamp,
        request: Request<Incoming>,
    ) -> Result<Response<Body>, Status> {
        let mut query = form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes());
        let resource: Resource = query.find(|(key, _)| key == "resource").unwrap_or_default().1.parse()?;
        let is_upgrade = request.headers().get(header::UPGRADE).is_some_and(|to| to == delta::PROTOCOL);
        let origin = Arc::clone(self.origins.get(&resource).filter(|_| is_upgrade).ok_or_else(Status::no_such_path)?);
        let permit = Arc::clone(&self.room).try_acquire_owned();
        let permit =
            permit.map_err(|_| Status::too_many_requests(format!("the manager has {STREAM_LIMIT} streams already")))?;
        let version = timeout(CATCH_UP_LIMIT, until_current(&origin)).await;
        let version = version.map_err(|_| Status::unavailable("the manager is behind the API server"))?;
        self.review(&node, &resource).await?;

        let mut response = response::upgraded(delta::PROTOCOL);
        response.headers_mut().insert(delta::VERSION_HEADER, version.into());
        origin.feed.add_warnings(response.headers_mut());
        let upgrade = hyper::upgrade::on(request);
        self.tasks.clone().spawn_for_request(async move {
            let Ok(upgraded) = upgrade.await else { return };
            let (key, hub) = ((node, resource), Framed::new(Box::new(TokioIo::new(upgraded))));
            let ((node, resource), ended) = (&key, self.register(&key));
            let stream = Stream { origin: &origin, figures: &self.figures, hub };
            tokio::select! {
                Err(error) = stream.serve() => debug!(node, %resource, %error, "a stream of deltas has ended"),
                () = self.until_refused(node, resource) => {}
                () = sleep(expires.duration_since(Timestamp::now()).try_into().unwrap_or_default()) => {}
                () = ended.cancelled() => {}
            }
            self.unregister(&key, &ended);
            drop(permit);
        });
        Ok(response)
    }

    fn register(&self, key: &(String, Resource)) -> CancellationToken {
        let (mut streams, ended) = (self.streams.lock(), CancellationToken::new());
        let of_node = streams.entry(key.clone()).or_default();
        if of_node.len() >= STREAMS_PER_NODE {
            of_node.remove(0).cancel();
        }
        of_node.push(ended.clone());
        self.figures.delta_streams.fetch_add(1, Relaxed);
        ended
    }

    fn unregister(&self, key: &(String, Resource), ended: &CancellationToken) {
        let mut streams = self.streams.lock();
        ended.cancel();
        if streams.get_mut(key).is_some_and(|of_node| {
            of_node.retain(|stream| !stream.is_cancelled());
            of_node.is_empty()
        }) {
            streams.remove(key);
        }
        self.figures.delta_streams.fetch_sub(1, Relaxed);
    }

    /// Asks the API server whether it would serve the node.
    async fn review(&self, node: &str, resource: &Resource) -> Result<(), Status> {
        for verb in ["list", "watch"] {
            let Resource { group, version, plural } = resource;
            let spec = json!({"user": format!("system:node:{node}"), "groups": ["system:nodes", "system:authenticated"],
                "resourceAttributes": {"verb": verb, "group": group, "version": version, "resource": plural}});
            let review = Box::pin(self.cluster.send(Method::POST, REVIEWS, &json!({"spec": spec}))).await;
            let review =
                review.map_err(|error| Status::unavailable(format!("cannot review the node's rights: {error}")))?;
            if review.data["status"]["allowed"] != true {
                return Err(Status::forbidden(format!("the node {node:?} may not {verb} {}", resource.qualified())));
            }
        }
        Ok(())
    }

    async fn until_refused(&self, node: &str, resource: &Resource) {
        loop {
            sleep(REVIEW_PERIOD.mul_f32(0.5 + fastrand::f32() / 2.0)).await;
            if Box::pin(self.review(node, resource)).await.is_err() {
                return;
            }
        }
    }
}

async fn until_current(origin: &Origin) -> u64 {
    let mut changes = origin.changes();
    loop {
        if let Some(version) = origin.current_version() {
            return version;
        }
        let _ = changes.changed().await;
    }
}
