//! Passing requests and replies through unchanged, upgraded connections included.

use std::io;

use futures_util::{TryStreamExt, stream};
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::BodyDataStream;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tracing::debug;

use super::{Answer, Exchange};
use crate::{
    api::{
        Status,
        response::{self, Body},
    },
    upstream::{self, Credential},
};

pub fn asks_for_upgrade(headers: &HeaderMap) -> bool {
    // curl offers h2c on plain connections. That is between it and the hub, which declines.
    headers.get(header::UPGRADE).is_some_and(|protocol| protocol != "h2c")
        && connection_options(headers).iter().any(|option| option.eq_ignore_ascii_case("upgrade"))
}

fn connection_options(headers: &HeaderMap) -> Vec<String> {
    let values = headers.get_all(header::CONNECTION).iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).map(|option| option.trim().into()).collect()
}

fn remove_hop_by_hop(headers: &mut HeaderMap) {
    const ALWAYS: [&str; 9] = [
        "connection",
        "keep-alive",
        "proxy-connection",
        "proxy-authorization",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
        "expect",
    ];
    for name in connection_options(headers).iter().map(String::as_str).chain(ALWAYS) {
        headers.remove(name);
    }
}

impl Exchange {
    pub(super) fn upstream_request(&self, body: Body) -> Request<Body> {
        let mut request = Request::new(body);
        (*request.method_mut(), *request.uri_mut()) = (self.head.method.clone(), self.head.uri.clone());
        *request.headers_mut() = self.head.headers.clone();
        remove_hop_by_hop(request.headers_mut());
        request
    }

    pub(super) async fn send(&self, body: Body) -> Result<Response<Body>, upstream::Error> {
        let mut response = self.cloud.send(&self.credential, self.upstream_request(body)).await?;
        self.received(&mut response).await;
        Ok(response)
    }

    pub(super) async fn received(&self, response: &mut Response<Body>) {
        remove_hop_by_hop(response.headers_mut());
        if let (StatusCode::UNAUTHORIZED, Credential::Caller(token)) = (response.status(), &self.credential) {
            self.proxy.heed_refused_token(token).await;
        }
    }

    /// Streams both ways, and keeps nothing.
    pub(super) async fn pass_through(&self, body: Body) -> Result<Answer, Status> {
        let response = self.send(body).await?;
        if self.head.method != Method::GET || response.headers().contains_key(header::CONTENT_LENGTH) {
            return Ok(Answer::cloud(response));
        }
        // A watch or a followed log never ends by itself, so draining breaks it off. The client sees
        // an error, since it may have only part of the reply.
        let stopping = self.proxy.tasks.stopping().clone();
        let chunks = |body| {
            stream::try_unfold((BodyDataStream::new(body), stopping), async |(mut body, stopping)| {
                let chunk = stopping.run_until_cancelled(body.try_next()).await.ok_or(io::ErrorKind::Interrupted)??;
                Ok(chunk.map(|chunk| (chunk, (body, stopping))))
            })
        };
        Ok(Answer::cloud(response.map(|body| response::streamed(chunks(body)))))
    }

    /// SPDY and WebSocket: exec, attach, port-forward.
    pub(super) async fn upgrade(&mut self) -> Result<Answer, Status> {
        let client = self
            .head
            .extensions
            .remove::<OnUpgrade>()
            .ok_or_else(|| Status::bad_request("an upgrade needs HTTP/1.1"))?;
        let mut request = self.upstream_request(response::body(""));
        request.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        request
            .headers_mut()
            .extend(self.head.headers.get(header::UPGRADE).map(|protocol| (header::UPGRADE, protocol.clone())));
        let mut response = self.cloud.upgrade(&self.credential, request).await?;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            self.received(&mut response).await;
            return Ok(Answer::cloud(response));
        }
        let server = hyper::upgrade::on(&mut response);
        let permit = self.permit.take();
        self.proxy.tasks.spawn_for_request(async move {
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
}
