//! One request in plain HTTP, to a hub on this machine.

use std::{net::SocketAddr, time::Duration};

use http::{Method, Request, header};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpStream, time::timeout};

use super::{Error, Reply};
use crate::api::response;

const REPLY_LIMIT: Duration = Duration::from_secs(30);

/// Sends the request on a connection of its own, and reads the reply whole.
pub async fn ask_plainly(address: SocketAddr, method: Method, uri: &str, body: &str) -> Result<Reply, Error> {
    let exchange = async {
        let failed = |error: hyper::Error| Error::from_cause(&error);
        let stream = TokioIo::new(TcpStream::connect(address).await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await.map_err(failed)?;
        tokio::spawn(connection);
        let request = Request::builder()
            .method(method)
            .uri(uri)
            .header(header::HOST, address.to_string())
            .header(header::USER_AGENT, super::USER_AGENT);
        let request = request.body(response::body(body.to_owned())).map_err(|error| Error::from_cause(&error))?;
        Reply::read(sender.send_request(request).await.map_err(failed)?.map(response::incoming), REPLY_LIMIT, || {})
            .await
    };
    timeout(REPLY_LIMIT, exchange).await.unwrap_or(Err(Error::Stalled))
}
