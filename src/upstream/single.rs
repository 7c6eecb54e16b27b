//! One request on an HTTP/1.1 connection of its own.

use std::{fmt::Display, net::SocketAddr, sync::Arc, time::Duration};

use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::{Error, Io, Reply};
use crate::api::response::{self, Body};

const REPLY_LIMIT: Duration = Duration::from_secs(30);

/// A connection that the server has upgraded, and the headers of its reply.
pub type Upgraded = (Box<dyn Io>, HeaderMap);

/// Sends a request in plain HTTP to a hub on this machine, and reads the reply whole.
pub async fn ask_plainly(address: SocketAddr, method: Method, uri: &str, body: &str) -> Result<Reply, Error> {
    let exchange = async {
        let request = Request::builder().method(method).uri(uri).body(response::body(body.to_owned()));
        let request = request.map_err(|error| Error::from_cause(&error))?;
        Reply::read(send_on(TcpStream::connect(address).await?, address, request).await?, REPLY_LIMIT, || {}).await
    };
    timeout(REPLY_LIMIT, exchange).await.unwrap_or(Err(Error::Stalled))
}

/// Begins TLS on a new connection.
pub async fn secure(stream: TcpStream, tls: ClientConfig) -> Result<TlsStream<TcpStream>, Error> {
    stream.set_nodelay(true)?;
    let name = stream.peer_addr()?.ip().into();
    Ok(Box::pin(TlsConnector::from(Arc::new(tls)).connect(name, stream)).await?)
}

/// The connection lasts as long as the reply's body, or as what it is upgraded to.
pub async fn send_on(stream: impl Io, host: impl Display, mut request: Request<Body>) -> Result<Response<Body>, Error> {
    let failed = |error: hyper::Error| Error::from_cause(&error);
    let stream: Box<dyn Io> = Box::new(stream);
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(failed)?;
    tokio::spawn(connection.with_upgrades());
    request.headers_mut().extend(host.to_string().parse().ok().map(|host| (header::HOST, host)));
    request.headers_mut().insert(header::USER_AGENT, HeaderValue::from_static(super::USER_AGENT));
    Ok(sender.send_request(request).await.map_err(failed)?.map(response::incoming))
}

/// Asks for a change to another protocol.
pub fn upgrade_request(uri: &str, protocol: &str) -> Result<Request<Body>, Error> {
    let request = Request::get(uri).header(header::CONNECTION, "upgrade").header(header::UPGRADE, protocol);
    request.body(response::body("")).map_err(|error| Error::from_cause(&error))
}

/// Takes the reply to an [`upgrade_request`]. A refusal's message becomes the error.
pub async fn upgrade(reply: Response<Body>) -> Result<Upgraded, Error> {
    if reply.status() != StatusCode::SWITCHING_PROTOCOLS {
        return Err(Error::Failed(Reply::read(reply, REPLY_LIMIT, || {}).await?.message()));
    }
    let headers = reply.headers().clone();
    let stream = hyper::upgrade::on(reply).await.map_err(|error| Error::from_cause(&error))?;
    Ok((Box::new(TokioIo::new(stream)), headers))
}
