//! Passing on what has no end of its own: a watch, a followed log, an upgraded connection.

use std::io;

use futures_util::{TryStreamExt, stream};
use http_body_util::BodyDataStream;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio_util::sync::CancellationToken;
use tracing::debug;

use crate::api::response::{self, Body};

/// Draining breaks the body off. The client sees an error, since it may have only part of the reply.
pub fn until_stopping(body: Body, stopping: CancellationToken) -> Body {
    response::streamed(stream::try_unfold((BodyDataStream::new(body), stopping), async |(mut body, stopping)| {
        let chunk = stopping.run_until_cancelled(body.try_next()).await.ok_or(io::ErrorKind::Interrupted)??;
        Ok(chunk.map(|chunk| (chunk, (body, stopping))))
    }))
}

/// Joins two connections once both have been upgraded, until both have closed.
pub async fn splice(client: OnUpgrade, server: OnUpgrade) {
    let spliced = async {
        let (client, server) = tokio::try_join!(client, server).map_err(io::Error::other)?;
        tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server)).await
    };
    if let Err(error) = spliced.await {
        debug!(%error, "an upgraded connection broke");
    }
}
