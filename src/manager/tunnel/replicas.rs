//! Asks the other replicas for a stream. A hub's tunnel is at whichever one the load balancer gave it.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use http::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::{
    net::{TcpStream, lookup_host},
    time::timeout,
};
use tokio_rustls::TlsConnector;

use super::{Failure, Stream, Trust};
use crate::{
    api::response,
    upstream::{self, Address, Error},
};

/// Within the cloud.
const CONNECT_LIMIT: Duration = Duration::from_secs(2);

/// The other managers. This one may be among them.
pub struct Replicas {
    pub addresses: Vec<Address>,
    pub trust: Arc<Trust>,
}

impl Replicas {
    /// Asks them all at once. `note` is told of each that cannot be asked.
    pub async fn open(&self, node: &str, port: u16, note: &(impl Fn(String) + Sync)) -> Result<Stream, Failure> {
        let mut asked = FuturesUnordered::new();
        for address in &self.addresses {
            let found = lookup_host(address.host_and_port()).await;
            let found = found.inspect_err(|error| note(format!("{address}: {error}")));
            asked.extend(found.into_iter().flatten().map(|replica| async move {
                let answer = Box::pin(self.ask(replica, format!("{node}:{port}"))).await;
                answer.unwrap_or_else(|error| {
                    note(format!("{replica}: {error}"));
                    Err(Failure::Absent)
                })
            }));
        }
        while let Some(answer) = asked.next().await {
            if !matches!(answer, Err(Failure::Absent)) {
                return answer;
            }
        }
        Err(Failure::Absent)
    }

    async fn ask(&self, replica: SocketAddr, target: String) -> Result<Result<Stream, Failure>, Error> {
        let tls = TlsConnector::from(Arc::new(self.trust.client_config()?));
        let connect = async {
            let stream = TcpStream::connect(replica).await?;
            stream.set_nodelay(true)?;
            tls.connect(self.trust.name.clone(), stream).await
        };
        let stream = timeout(CONNECT_LIMIT, connect).await.map_err(|_| Error::Stalled)??;
        let request = Request::connect(&target).body(response::body("")).map_err(|error| Error::from_cause(&error))?;
        let reply = upstream::send_on(stream, target, request).await?;
        Ok(match reply.status() {
            StatusCode::OK => {
                let upgraded = hyper::upgrade::on(reply).await.map_err(|error| Error::from_cause(&error))?;
                Ok(Stream { io: Box::new(TokioIo::new(upgraded)), tunnel: None })
            }
            StatusCode::NOT_FOUND => Err(Failure::Absent),
            _ => Err(Failure::read(reply).await),
        })
    }
}
