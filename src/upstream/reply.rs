//! A reply that has been read whole.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use http::{HeaderMap, Response, StatusCode, header};
use http_body_util::BodyExt;
use serde_json::Value;

use super::Error;
use crate::{
    api::{
        Encoding, Malformed, gzip,
        response::{self, Body},
        transcode,
    },
    budget::Charge,
};

/// A status, headers and the whole body.
pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    /// Decompressed.
    pub body: Bytes,
}

impl Reply {
    /// The largest reply that the hub reads for itself, compressed or not.
    pub const LIMIT: usize = 256 << 20;

    /// Fails if the body pauses for `stall`. Calls `progress` for each part that arrives.
    pub async fn read(response: Response<Body>, stall: Duration, progress: impl Fn()) -> Result<Self, Error> {
        Self::read_up_to(Self::LIMIT, None, response, stall, progress).await
    }

    /// The body is added to `charge` as it arrives, and is too large if that has no room for it.
    pub async fn read_up_to(
        limit: usize,
        mut charge: Option<&mut Charge>,
        response: Response<Body>,
        stall: Duration,
        progress: impl Fn(),
    ) -> Result<Self, Error> {
        let (head, mut body) = response.into_parts();
        let mut bytes = BytesMut::new();
        while let Some(chunk) = Self::next_chunk(&mut body, stall).await? {
            progress();
            bytes.extend_from_slice(&chunk);
            if bytes.len() > limit || charge.as_mut().is_some_and(|charge| !charge.try_add(chunk.len())) {
                return Err(Error::TooLarge);
            }
        }
        let body = if gzip::is_applied(&head.headers) {
            let limit = charge.as_ref().map_or(limit, |charge| limit.min(charge.room().saturating_add(bytes.len())));
            let plain = gzip::inflate(&bytes, limit)?.ok_or(Error::TooLarge)?;
            charge.into_iter().for_each(|charge| charge.set(charge.bytes() - bytes.len() + plain.len()));
            plain
        } else {
            bytes.freeze()
        };
        Ok(Self { status: head.status, headers: head.headers, body })
    }

    /// The next data of a body; `None` at its end.
    pub async fn next_chunk(body: &mut Body, stall: Duration) -> Result<Option<Bytes>, Error> {
        let frame = tokio::time::timeout(stall, body.frame()).await.map_err(|_| Error::Stalled)?;
        let frame = frame.transpose().map_err(|error| Error::from_cause(&error))?;
        Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
    }

    /// For a client: uncompressed, and with a body that may have been edited.
    pub fn into_response(mut self) -> Response<Body> {
        self.headers.remove(header::CONTENT_ENCODING);
        self.headers.remove(header::CONTENT_LENGTH);
        let mut response = Response::new(response::body(self.body));
        (*response.status_mut(), *response.headers_mut()) = (self.status, self.headers);
        response
    }

    /// From its `Content-Type`.
    pub fn encoding(&self) -> Result<Encoding, Malformed> {
        Encoding::of(&self.headers).ok_or_else(|| Malformed::new("the reply is neither JSON nor protobuf"))
    }

    /// Its object as JSON. Protobuf is converted if the kind has a field table.
    pub fn json(&self) -> Result<Value, Malformed> {
        transcode::decode(self.encoding()?, &self.body)
    }

    /// What a refusal says, for a log.
    pub fn message(&self) -> String {
        format!("{}: {:.300}", self.status, self.json().unwrap_or_default()["message"].as_str().unwrap_or_default())
    }
}
