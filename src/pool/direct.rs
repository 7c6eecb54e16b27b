//! A call to one member on a connection of its own, and the passing on of a client's request.

use std::{net::SocketAddr, time::Duration};

use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode, Uri, header, request::Parts};
use http_body_util::BodyExt;
use hyper::upgrade::OnUpgrade;
use tokio::{net::TcpStream, time::timeout};

use super::protocol::READER_HEADER;
use crate::{
    api::response::{self, Body},
    identity::PoolTrust,
    listener,
    sys::tasks::Tasks,
    upstream::{self, Error, Tls},
};

/// On the site's network.
const CONNECT_LIMIT: Duration = Duration::from_secs(1);
/// No credential is among them.
const PASSED_ON: &str = "accept content-type connection upgrade x-stream-protocol-version sec-websocket-key \
                         sec-websocket-version sec-websocket-protocol";

/// Fails soon if nothing is at that address.
pub async fn connect(address: SocketAddr) -> Result<TcpStream, Error> {
    Ok(timeout(CONNECT_LIMIT, TcpStream::connect(address)).await.map_err(|_| Error::Failed("no answer".into()))??)
}

/// Returns the member that is at this address, and its reply.
pub async fn ask(
    trust: &PoolTrust,
    address: SocketAddr,
    request: Request<Body>,
) -> Result<(String, Response<Body>), Error> {
    let stream = upstream::secure(connect(address).await?, trust.client_config(true)?).await?;
    let node = stream.get_ref().1.peer_certificates().and_then(<[_]>::first).and_then(PoolTrust::node_of);
    let node = node.ok_or_else(|| Error::Failed("what answers is no node".into()))?;
    Ok((node, upstream::send_on(stream, address, request).await?))
}

/// A client's request, on its way to the next server.
pub struct Passing {
    pub head: Parts,
    pub body: Bytes,
    /// The node that asked for the client's kubeconfig, or that is the client.
    pub reader: String,
}

impl Passing {
    /// The request that the next server is to get.
    pub fn request(&self, uri: Uri) -> Request<Body> {
        let mut request = Request::new(response::body(self.body.clone()));
        (*request.method_mut(), *request.uri_mut()) = (self.head.method.clone(), uri);
        for (name, value) in self.head.headers.iter().filter(|(name, _)| PASSED_ON.split(' ').any(|kept| *name == kept))
        {
            request.headers_mut().append(name, value.clone());
        }
        if let Ok(reader) = HeaderValue::from_str(&self.reader) {
            request.headers_mut().insert(READER_HEADER, reader);
        }
        request
    }

    /// The same, with the client's own path and query.
    pub fn unchanged(&self) -> Request<Body> {
        self.request(self.head.uri.path_and_query().cloned().map(Uri::from).unwrap_or_default())
    }

    /// Whether the connection is to become another protocol's.
    pub fn is_upgrade(&self) -> bool {
        self.head.headers.contains_key(header::UPGRADE)
    }

    /// Makes that server's reply the client's. `kept` lasts for as long as either sends.
    pub fn answer(mut self, mut reply: Response<Body>, kept: impl Send + 'static, tasks: &Tasks) -> Response<Body> {
        let client = self.head.extensions.remove::<OnUpgrade>();
        if let Some(client) = client.filter(|_| reply.status() == StatusCode::SWITCHING_PROTOCOLS) {
            let server = hyper::upgrade::on(&mut reply);
            tasks.spawn_for_request(async move {
                listener::splice(client, server).await;
                drop(kept);
            });
            return reply.map(|_| response::body(""));
        }
        for name in [header::CONNECTION, header::TRANSFER_ENCODING] {
            reply.headers_mut().remove(name);
        }
        let keep = move |_: &_| _ = &kept;
        reply.map(|body| listener::until_stopping(body, tasks.stopping().clone()).inspect_frame(keep).boxed_unsync())
    }
}
