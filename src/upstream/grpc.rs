//! gRPC's framing over HTTP/2, for the few calls that go to etcd and to the container runtime.

use bytes::{Buf, Bytes, BytesMut};
use http::{HeaderMap, request::Builder};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, client::conn::http2::SendRequest};
use prost::Message;

use super::{Error, Reply};
use crate::api::Malformed;

/// From a slice, so that values are copied and none keeps the whole reply in memory.
pub fn decode<T: Message + Default>(reply: &[u8]) -> Result<T, Error> {
    Ok(T::decode(reply).map_err(|error| Malformed(error.to_string()))?)
}

fn check_status(headers: &HeaderMap) -> Result<(), Error> {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    match text("grpc-status") {
        None | Some("0") => Ok(()),
        Some(code) => {
            Err(Error::Failed(format!("{:.300} (gRPC status {code:.3})", text("grpc-message").unwrap_or_default())))
        }
    }
}

/// The messages of one reply.
pub struct Messages {
    body: Incoming,
    buffer: BytesMut,
}

impl Messages {
    /// Makes a call. `head` is a POST to the method's URI.
    pub async fn open(sender: &mut SendRequest<Full<Bytes>>, head: Builder, message: &[u8]) -> Result<Self, Error> {
        let body = [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat();
        let request = head.header("content-type", "application/grpc").header("te", "trailers").body(Full::from(body));
        let response = sender.send_request(request.map_err(|error| Error::from_cause(&error))?).await;
        let response = response.map_err(|error| Error::from_cause(&error))?;
        check_status(response.headers())?;
        Ok(Self { body: response.into_body(), buffer: BytesMut::new() })
    }

    /// The next message. The end of the reply is an error.
    pub async fn next(&mut self) -> Result<Bytes, Error> {
        loop {
            match self.buffer.first_chunk().map(|&[_, length @ ..]: &[u8; 5]| u32::from_be_bytes(length) as usize) {
                Some(length) if length > Reply::LIMIT => return Err(Error::TooLarge),
                Some(length) if self.buffer.len() >= 5 + length => {
                    self.buffer.advance(5);
                    return Ok(self.buffer.split_to(length).freeze());
                }
                _ => {}
            }
            let frame = self.body.frame().await.ok_or_else(|| Error::Failed("the connection ended".into()))?;
            match frame.map_err(|error| Error::from_cause(&error))?.into_data() {
                Ok(data) => self.buffer.extend_from_slice(&data),
                Err(frame) => frame.trailers_ref().map_or(Ok(()), check_status)?,
            }
        }
    }
}
