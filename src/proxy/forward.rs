//! Passing requests and replies through unchanged, upgraded connections included.

use http::{HeaderValue, Method, Response, StatusCode, header};
use hyper::upgrade::OnUpgrade;

use super::{Answer, Exchange};
use crate::{
    api::{
        Status,
        response::{self, Body},
    },
    listener,
};

/// Streams both ways, and keeps nothing.
pub async fn pass_through(exchange: &Exchange, body: Body) -> Result<Answer, Status> {
    Ok(Answer::cloud(ended_by_draining(exchange, exchange.send(body).await?)))
}

/// For a reply that is passed on. A watch or a followed log never ends by itself.
pub fn ended_by_draining(exchange: &Exchange, response: Response<Body>) -> Response<Body> {
    if exchange.head.method != Method::GET || response.headers().contains_key(header::CONTENT_LENGTH) {
        return response;
    }
    response.map(|body| listener::until_stopping(body, exchange.proxy.tasks.stopping().clone()))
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
        listener::splice(client, server).await;
    });
    Ok(Answer::cloud(response.map(|_| response::body(""))))
}
