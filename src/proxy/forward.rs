//! Passing requests and replies through unchanged, upgraded connections included.

use std::io;

use futures_util::{TryStreamExt, stream};
use http::{HeaderValue, Method, StatusCode, header};
use http_body_util::BodyDataStream;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tracing::debug;

use super::{Answer, Exchange};
use crate::api::{
    Status,
    response::{self, Body},
};

/// Streams both ways, and keeps nothing.
pub async fn pass_through(exchange: &Exchange, body: Body) -> Result<Answer, Status> {
    let response = exchange.send(body).await?;
    if exchange.head.method != Method::GET || response.headers().contains_key(header::CONTENT_LENGTH) {
        return Ok(Answer::cloud(response));
    }
    // A watch or a followed log never ends by itself, so draining breaks it off. The client sees
    // an error, since it may have only part of the reply.
    let stopping = exchange.proxy.tasks.stopping().clone();
    let chunks = |body| {
        stream::try_unfold((BodyDataStream::new(body), stopping), async |(mut body, stopping)| {
            let chunk = stopping.run_until_cancelled(body.try_next()).await.ok_or(io::ErrorKind::Interrupted)??;
            Ok(chunk.map(|chunk| (chunk, (body, stopping))))
        })
    };
    Ok(Answer::cloud(response.map(|body| response::streamed(chunks(body)))))
}

/// SPDY and WebSocket: exec, attach, port-forward.
pub async fn upgrade(exchange: &mut Exchange) -> Result<Answer, Status> {
    let client = exchange
        .head
        .extensions
        .remove::<OnUpgrade>()
        .ok_or_else(|| Status::bad_request("an upgrade needs HTTP/1.1"))?;
    let mut request = exchange.upstream_request(response::body(""));
    request.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    request
        .headers_mut()
        .extend(exchange.head.headers.get(header::UPGRADE).map(|protocol| (header::UPGRADE, protocol.clone())));
    let mut response = exchange.cloud.upgrade(&exchange.credential, request).await?;
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        exchange.received(&mut response).await;
        return Ok(Answer::cloud(response));
    }
    let server = hyper::upgrade::on(&mut response);
    let permit = exchange.permit.take();
    exchange.proxy.tasks.spawn_for_request(async move {
        let _permit = permit;
        let spliced = async {
            let (client, server) = tokio::try_join!(client, server).map_err(io::Error::other)?;
            tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server)).await
        };
        if let Err(error) = spliced.await {
            debug!(%error, "an upgraded connection broke");
        }
    });
    Ok(Answer::cloud(response.map(|_| response::body(""))))
}
