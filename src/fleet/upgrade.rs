//! A connection to poolhub-manager, upgraded to one of its protocols.

use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::{
    identity::NodeCredential,
    node::TunnelTarget,
    upstream::{self, Error, Socket, Upgraded},
};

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
    let request = upstream::upgrade_request(uri, protocol)?;
    upstream::upgrade(upstream::send_on(stream, target.address.authority(), request).await?).await
}
