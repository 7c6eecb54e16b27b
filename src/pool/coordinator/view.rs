//! What kubectl gets on site beside the objects that the coordinator holds: Events, and the use of a pod.

use std::{collections::BTreeSet, net::SocketAddr, time::Duration};

use futures_util::future::join_all;
use http::{HeaderValue, Request, Response, header};
use serde_json::Value;
use tokio::time::timeout;

use super::Server;
use crate::{
    api::{
        Accept, Encoding, Format, Kind, Malformed, Object, Resource, Status, Target, Verb,
        list::List,
        response::{self, Body},
    },
    collection::Collection,
    pool::{
        direct::{self, Passing},
        hands::PodUse,
        member::Member,
        protocol::{Advertisement, EVENTS_PATH},
    },
    upstream::{Credential, Error, Reply},
};

const EVENTS_LIMIT: Duration = Duration::from_secs(3);
const EVENTS_BYTES: usize = 1 << 20;
const ANSWER_LIMIT: Duration = Duration::from_secs(40);

/// The resource of Events that is served.
pub fn events() -> Resource {
    Resource::new("", "v1", "events")
}

/// Passes a reader's request to the coordinator that this hub uses, so that its kubeconfig outlives that coordinator.
pub async fn pass_to_coordinator(server: &Server, member: &Member, passing: Passing) -> Result<Response<Body>, Status> {
    let (link, request) = (&member.client.link, passing.unchanged());
    let sent = match passing.is_upgrade() {
        true => link.upgrade(&Credential::Node, request).await,
        false => link.send(&Credential::Node, request).await,
    };
    let reply =
        sent.map_err(|error| Status::unavailable(format!("the pool's coordinator does not answer: {error}")))?;
    Ok(passing.answer(reply, (), &server.tasks))
}

/// Passes the request to the hub of the pod's node, which decides.
pub async fn pass_to_pods_node(
    server: &Server,
    pod_use: PodUse,
    target: &Target,
    passing: Passing,
) -> Result<Response<Body>, Status> {
    let state = &server.storage.state;
    let pod = state.data.collection(&target.resource).and_then(|pods| pods.get(&target.key()));
    let pod = pod.ok_or_else(|| Status::not_found(&target.resource, &target.name))?.to_json()?;
    let node = pod["spec"]["nodeName"].as_str().unwrap_or_default();
    let silent = || Status::unavailable(format!("the hub of {node} is not heard from"));
    let Advertisement { address, about, .. } = state.leases.peers().remove(node).ok_or_else(silent)?;
    let earlier = || Status::not_offered(format!("the hub of {node} is of a release without --site-access"));
    let access = about.site_access.ok_or_else(earlier)?;
    match timeout(ANSWER_LIMIT, direct::ask(&server.trust, address, passing.unchanged()))
        .await
        .unwrap_or(Err(Error::Stalled))
    {
        Ok((_, reply)) => Ok(passing.answer(reply, (), &server.tasks)),
        // A hub that offers nothing may have no port for peers.
        Err(error) => pod_use
            .check(node, access)
            .and(Err(Status::unavailable(format!("the hub of {node} does not answer at {address}: {error}")))),
    }
}

/// Asks every hub for the Events that it has lately passed on. A warning names those that do not say.
pub async fn read_events(server: &Server, target: &Target, accept: &Accept) -> Result<Response<Body>, Status> {
    if target.verb == Verb::Watch {
        return Err(Status::not_offered("on site, Events can be listed but not watched"));
    }
    let peers = server.storage.state.leases.peers();
    let asked =
        peers.values().map(async |peer| timeout(EVENTS_LIMIT, events_at(server, peer.address)).await.ok()?.ok());
    let (mut all, mut missing) = (BTreeSet::new(), BTreeSet::from_iter(server.status.borrow().members.clone()));
    for (node, events) in join_all(asked).await.into_iter().flatten() {
        missing.remove(&node);
        all.extend(events.iter().filter_map(|event| Object::from_json(event).ok()));
    }
    let collection = Collection::default();
    collection.reset(Some(List::new(
        Format::new(Encoding::Json, Kind::new("v1", "Event")),
        1,
        all.into_iter().collect(),
    )));
    let mut response = server.read(&collection, target, accept)?;
    let warning = format!(
        "299 - \"the Events of {} are missing\"",
        Vec::from_iter(missing.iter().map(String::as_str)).join(", ")
    );
    let warning = HeaderValue::from_str(&warning).ok().filter(|_| !missing.is_empty());
    response.headers_mut().extend(warning.map(|warning| (header::WARNING, warning)));
    Ok(response)
}

async fn events_at(server: &Server, address: SocketAddr) -> Result<(String, Vec<Value>), Error> {
    let request = Request::get(EVENTS_PATH).body(response::body("")).map_err(|error| Error::from_cause(&error))?;
    let (node, reply) = direct::ask(&server.trust, address, request).await?;
    let reply = Reply::read_up_to(EVENTS_BYTES, None, reply, EVENTS_LIMIT, || {}).await?;
    Ok((node, serde_json::from_slice(&reply.body).map_err(Malformed::from)?))
}
