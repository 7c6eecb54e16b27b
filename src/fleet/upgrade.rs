//! A connection to poolhub-manager, upgraded to one of its protocols.

use std::time::Duration;

use http::{Request, StatusCode, header};
use hyper_util::rt::TokioIo;
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::{
    api::response,
    cache::Upgraded,
    identity::NodeCredential,
    node::TunnelTarget,
    upstream::{self, Error, Reply, Socket},
};

const REFUSAL_PAUSE: Duration = Duration::from_secs(20);

/// Begins TLS as the node.
pub async fn secure(
    socket: Socket,
    target: &TunnelTarget,
    credential: &NodeCredential,
) -> Result<TlsStream<Socket>, Error> {
    let tls = TlsConnector::from(std::sync::Arc::new(credential.client_config_for(target.authorities.clone())?));
    Ok(tls.connect(target.address.server_name.clone(), socket).await?)
}

/// A refusal's message becomes the error.
pub async fn upgrade(
    stream: TlsStream<Socket>,
    target: &TunnelTarget,
    uri: &str,
    protocol: &str,
) -> Result<Upgraded, Error> {
    let request = Request::get(uri).header(header::CONNECTION, "upgrade").header(header::UPGRADE, protocol);
    let request = request.body(response::body("")).map_err(|error| Error::from_cause(&error))?;
    let reply = upstream::send_on(stream, target.address.authority(), request).await?;
    if reply.status() != StatusCode::SWITCHING_PROTOCOLS {
        return Err(Error::Failed(Reply::read(reply, REFUSAL_PAUSE, || {}).await?.message()));
    }
    let headers = reply.headers().clone();
    Ok((Box::new(TokioIo::new(hyper::upgrade::on(reply).await.map_err(|error| Error::from_cause(&error))?)), headers))
}
