//! One request, and its answer.

use std::sync::Arc;

use http::{HeaderValue, Request, Response, StatusCode, header, request::Parts};

use super::{
    Proxy,
    admission::RequestPermit,
    headers::{self, remove_hop_by_hop},
    plan::Fallback,
};
use crate::{
    api::{Accept, Encoding, Status, response::Body, transcode},
    cache::{FeedGuard, Source},
    filter::Selector,
    upstream::{self, Credential, Link},
};

/// One request on its way through the proxy.
pub struct Exchange {
    pub proxy: Arc<Proxy>,
    /// The way to the cloud for this request.
    pub cloud: Arc<Link>,
    pub head: Parts,
    pub accept: Accept,
    pub credential: Credential,
    pub selector: Option<Selector>,
    /// The node needs none.
    pub permit: Option<RequestPermit>,
    /// The cloud has already missed this request's deadline, so whatever is held will do.
    pub stalled: bool,
    /// On the collections that could not answer this request.
    pub feed_guards: Vec<FeedGuard>,
}

impl Exchange {
    /// A request that has yet to be admitted.
    pub fn new(proxy: Arc<Proxy>, head: Parts, credential: Credential) -> Self {
        Self {
            cloud: Arc::clone(&proxy.cloud),
            proxy,
            accept: Accept::of(&head),
            head,
            credential,
            selector: None,
            permit: None,
            stalled: false,
            feed_guards: Vec::new(),
        }
    }

    /// This node's name, if the request is the node's own.
    pub fn as_node(&self) -> Option<&str> {
        (self.credential == Credential::Node).then_some(&self.proxy.config.node)
    }

    /// The hub's `own` answer, if it has one and `fallback` lets it be given.
    pub async fn fall_back(
        &self,
        fallback: Fallback,
        own: impl FnOnce() -> Option<Result<Answer, Status>>,
    ) -> Option<Result<Answer, Status>> {
        match fallback {
            Fallback::IfAllowed => own().filter(Result::is_ok),
            Fallback::IfOffline if self.cloud.judged_down().await => own(),
            Fallback::Always => own(),
            Fallback::IfOffline | Fallback::Never => None,
        }
    }

    /// The same request, for a fetch that may outlast its client.
    pub fn duplicate(&self) -> Self {
        Self {
            proxy: self.proxy.clone(),
            cloud: self.cloud.clone(),
            head: self.head.clone(),
            accept: self.accept.clone(),
            credential: self.credential.clone(),
            selector: None,
            permit: None,
            stalled: false,
            feed_guards: Vec::new(),
        }
    }

    /// Whether the client takes a compressed reply.
    pub fn takes_gzip(&self) -> bool {
        let codings =
            self.head.headers.get(header::ACCEPT_ENCODING).and_then(|value| value.to_str().ok()).unwrap_or_default();
        codings.split(',').any(|coding| coding.trim() == "gzip")
    }

    /// As it was sent, or empty.
    pub fn accept_header(&self) -> &[u8] {
        self.head.headers.get(header::ACCEPT).map_or(b"", HeaderValue::as_bytes)
    }

    /// As it was sent, or empty.
    pub fn content_type(&self) -> &str {
        self.head.headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default()
    }

    /// An error for any other than JSON and protobuf.
    pub fn body_encoding(&self) -> Result<Encoding, Status> {
        const CAUSE: &str = "offline, only JSON and protobuf bodies are understood";
        Encoding::of(&self.head.headers).ok_or_else(|| match self.content_type() {
            headers::CBOR => Status::unsupported_media_type(CAUSE),
            _ => Status::unavailable(CAUSE),
        })
    }

    /// The request's body as JSON.
    pub fn decode(&self, body: &[u8]) -> Result<serde_json::Value, Status> {
        Ok(transcode::decode(self.body_encoding()?, body)?)
    }

    /// The request as the cloud is to get it.
    pub fn upstream_request(&self, body: Body) -> Request<Body> {
        let mut request = Request::new(body);
        (*request.method_mut(), *request.uri_mut()) = (self.head.method.clone(), self.head.uri.clone());
        *request.headers_mut() = self.head.headers.clone();
        remove_hop_by_hop(request.headers_mut());
        request
    }

    /// Sends the request to the cloud with this body.
    pub async fn send(&self, body: Body) -> Result<Response<Body>, upstream::Error> {
        let mut response = self.cloud.send(&self.credential, self.upstream_request(body)).await?;
        self.received(&mut response).await;
        Ok(response)
    }

    /// To be called on every reply of the cloud's.
    pub async fn received(&self, response: &mut Response<Body>) {
        remove_hop_by_hop(response.headers_mut());
        if let (StatusCode::UNAUTHORIZED, Credential::Caller(token)) = (response.status(), &self.credential) {
            self.proxy.refusals.heed_refused_token(token).await;
        }
    }
}

/// A response, and where it came from.
pub struct Answer {
    pub response: Response<Body>,
    pub source: Source,
    /// When the API server last confirmed what the cache gives.
    pub confirmed_on: Option<i64>,
    /// Whether the client's filters have been applied.
    pub filtered: bool,
}

impl Answer {
    /// The cloud's own reply.
    pub fn cloud(response: Response<Body>) -> Self {
        Self { response, source: Source::Cloud, confirmed_on: None, filtered: false }
    }

    /// One that the hub has made up.
    pub fn local(response: Response<Body>) -> Self {
        Self { response, source: Source::Cache, confirmed_on: None, filtered: false }
    }

    /// One from a collection or a kept reply.
    pub fn held(response: Response<Body>, source: Source, confirmed_on: i64) -> Self {
        Self { response, source, confirmed_on: (source == Source::Cache).then_some(confirmed_on), filtered: false }
    }
}
