//! HTTP bodies and the replies built from them.

use std::io;

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use http::{HeaderValue, Response, StatusCode, header};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::{Frame, Incoming};
use serde_json::Value;

use super::{Accept, Status, transcode};

/// The body of every request and reply that the hub sends.
pub type Body = UnsyncBoxBody<Bytes, io::Error>;

/// A body of bytes that are at hand.
pub fn body(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

/// A body that was received, to be passed on as it arrives.
pub fn incoming(body: Incoming) -> Body {
    body.map_err(io::Error::other).boxed_unsync()
}

/// A body that is sent as the stream yields it.
pub fn streamed(chunks: impl Stream<Item = io::Result<Bytes>> + Send + 'static) -> Body {
    StreamBody::new(chunks.map_ok(Frame::data)).boxed_unsync()
}

/// A reply with this status, `Content-Type` and body.
pub fn with_body(code: StatusCode, media_type: &'static str, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    *response.status_mut() = code;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(media_type));
    response
}

/// A reply whose bytes are at hand.
pub fn whole(code: StatusCode, media_type: &'static str, bytes: impl Into<Bytes>) -> Response<Body> {
    with_body(code, media_type, body(bytes))
}

/// A 101 that agrees to an upgrade to this protocol.
pub fn upgraded(protocol: &'static str) -> Response<Body> {
    let mut response = Response::new(body(""));
    *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
    response.headers_mut().insert(header::UPGRADE, HeaderValue::from_static(protocol));
    response
}

/// A 200 with JSON.
pub fn json(value: &Value) -> Response<Body> {
    whole(StatusCode::OK, "application/json", value.to_string())
}

/// An object that names its kind, in the best encoding that the client takes and the kind has.
pub fn object(code: StatusCode, object: &Value, accept: &Accept) -> Result<Response<Body>, Status> {
    let mut encoded = accept.whole_encodings().filter_map(|to| Some((to, transcode::encode(to, object).ok()?)));
    let (encoding, bytes) = encoded.next().ok_or_else(Status::not_acceptable)?;
    Ok(whole(code, encoding.media_type(), bytes))
}
