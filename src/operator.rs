//! The commands that an operator runs beside the daemon. They ask it over its management port.

use std::{net::SocketAddr, time::Duration};

use bytes::Bytes;
use http::{Method, Request, header};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpStream, time::timeout};

use crate::{
    api::response,
    upstream::{Error, Reply},
};

const REPLY_LIMIT: Duration = Duration::from_secs(30);

pub enum Command {
    Kubeconfig { valid_for: Duration },
}

pub struct Invocation {
    pub command: Command,
    pub management: SocketAddr,
}

impl Invocation {
    /// What to print.
    pub async fn run(self) -> Result<String, String> {
        let Command::Kubeconfig { valid_for } = self.command;
        let reply =
            ask(self.management, Method::POST, &format!("/v1/kubeconfig?seconds={}", valid_for.as_secs())).await?;
        Ok(String::from_utf8_lossy(&reply).into())
    }
}

/// The body of a successful reply.
async fn ask(address: SocketAddr, method: Method, uri: &str) -> Result<Bytes, String> {
    let exchange = async {
        let failed = |error: hyper::Error| Error::from_cause(&error);
        let stream = TokioIo::new(TcpStream::connect(address).await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await.map_err(failed)?;
        tokio::spawn(connection);
        let request = Request::builder().method(method).uri(uri).header(header::HOST, address.to_string());
        let request = request.body(response::body("")).map_err(|error| Error::from_cause(&error))?;
        Reply::read(sender.send_request(request).await.map_err(failed)?.map(response::incoming), REPLY_LIMIT, || {})
            .await
    };
    match timeout(REPLY_LIMIT, exchange).await.unwrap_or(Err(Error::Stalled)) {
        Ok(reply) if reply.status.is_success() => Ok(reply.body),
        Ok(reply) => Err(String::from_utf8_lossy(&reply.body).trim().into()),
        Err(error) => Err(format!(
            "no hub answers at {address}: {error}. See systemctl status poolhub, or give --bind-address and --serve-port"
        )),
    }
}
