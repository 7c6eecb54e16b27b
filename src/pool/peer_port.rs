//! The port on which a hub serves the other members: tunnels to the cloud, and this node's pods and Events.

use std::sync::Arc;

use http::{Request, Response};
use hyper::body::Incoming;

use super::{
    hands::Hands,
    relay::{self, carrier::Carrier},
};
use crate::{
    api::{Encoding, Status, response::Body},
    identity::PoolTrust,
    listener::{Handler, Peer},
};

/// Only members are served.
pub struct PeerPort {
    pub trust: PoolTrust,
    pub carrier: Arc<Carrier>,
    pub hands: Hands,
}

impl Handler for PeerPort {
    type Client = Option<String>;
    const NEEDS_CERTIFICATE: bool = true;

    fn identify(&self, peer: &Peer) -> Option<String> {
        peer.certificate.as_ref().and_then(PoolTrust::node_of)
    }

    async fn handle(self: Arc<Self>, node: Option<String>, request: Request<Incoming>) -> Response<Body> {
        let answer = match node.filter(|node| self.trust.admits(node)) {
            None => Err(Status::forbidden("this node is not a member of the pool")),
            Some(node) if [relay::PATH, relay::MANAGER_PATH].contains(&request.uri().path()) => {
                self.carrier.carry(node, request).await
            }
            Some(node) => Box::pin(self.hands.handle(&node, request)).await,
        };
        answer.unwrap_or_else(|status| status.response(Encoding::Json))
    }
}
