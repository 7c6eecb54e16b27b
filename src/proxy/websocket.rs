//! A watch over a WebSocket, as Java's fabric8 client makes it. It is served like any other watch, and
//! each event then becomes one message.

use std::io;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use futures_util::{SinkExt, StreamExt, TryStreamExt};
use http::{HeaderValue, Response, StatusCode, header, request::Parts};
use http_body_util::BodyDataStream;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::time::timeout;
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{
        Message,
        handshake::derive_accept_key,
        protocol::{
            CloseFrame, Role, WebSocketConfig,
            frame::{
                Frame,
                coding::{CloseCode, Data, OpCode},
            },
        },
    },
};
use tracing::debug;

use super::paced_body::{STALL, STALL_COST};
use crate::{
    api::{
        Encoding,
        response::{self, Body},
        watch::Decoder,
    },
    budget::Charge,
    sys::tasks::Tasks,
};

const TOKEN_PROTOCOL: &str = "base64url.bearer.authorization.k8s.io.";
/// A watch's client sends only pings and its close.
const INCOMING_LIMIT: usize = 4096;

/// A socket keeps a buffer as large as the largest frame that it has sent.
const FRAGMENT_BYTES: usize = 16 << 10;

/// A client's request for a WebSocket, to be accepted once the watch has an answer.
pub struct Handshake {
    upgrade: OnUpgrade,
    accept: HeaderValue,
    protocol: Option<HeaderValue>,
}

impl Handshake {
    /// Turns the request into a plain watch. `None`, and no change, if it does not ask for a WebSocket.
    pub fn take_from(head: &mut Parts) -> Option<Self> {
        let headers = &mut head.headers;
        let is_asked = headers.get(header::UPGRADE)?.as_bytes().eq_ignore_ascii_case(b"websocket")
            && headers.get(header::SEC_WEBSOCKET_VERSION)? == "13";
        let accept = derive_accept_key(headers.get(header::SEC_WEBSOCKET_KEY).filter(|_| is_asked)?.as_bytes());
        let offered = headers.get_all(header::SEC_WEBSOCKET_PROTOCOL).iter().map(HeaderValue::to_str);
        let offered = offered.collect::<Result<Vec<_>, _>>().ok()?.join(",");
        let (tokens, others): (Vec<_>, Vec<_>) = offered
            .split(',')
            .map(str::trim)
            .filter(|protocol| !protocol.is_empty())
            .partition(|protocol| protocol.contains("bearer.authorization.k8s.io"));
        // A browser cannot set a header, so it names its token as a protocol.
        let authorization = match tokens[..] {
            [] => None,
            [token] => {
                let token = BASE64_URL_SAFE_NO_PAD.decode(token.strip_prefix(TOKEN_PROTOCOL)?).ok()?;
                Some(HeaderValue::from_bytes(&[b"Bearer ", &token[..]].concat()).ok()?)
            }
            _ => return None,
        };
        let protocol = others.first().and_then(|protocol| protocol.parse().ok());
        let handshake = Self { accept: accept.parse().ok()?, protocol, upgrade: head.extensions.remove()? };
        if let Some(authorization) = authorization {
            headers.entry(header::AUTHORIZATION).or_insert(authorization);
        }
        for name in [
            header::UPGRADE,
            header::ACCEPT_ENCODING,
            header::SEC_WEBSOCKET_KEY,
            header::SEC_WEBSOCKET_VERSION,
            header::SEC_WEBSOCKET_PROTOCOL,
            header::SEC_WEBSOCKET_EXTENSIONS,
        ] {
            headers.remove(name);
        }
        Some(handshake)
    }

    /// Any answer but a watch is sent as it is, as the API server does.
    pub fn answer(self, watch: Response<Body>, charge: Charge, tasks: &Tasks) -> Response<Body> {
        let Some(encoding) = Encoding::of(watch.headers()).filter(|_| watch.status() == StatusCode::OK) else {
            return watch;
        };
        let (mut head, events) = watch.into_parts();
        head.status = StatusCode::SWITCHING_PROTOCOLS;
        head.headers.remove(header::CONTENT_TYPE);
        head.headers.remove(header::CONTENT_LENGTH);
        head.headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
        head.headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        head.headers.insert(header::SEC_WEBSOCKET_ACCEPT, self.accept);
        head.headers.extend(self.protocol.map(|protocol| (header::SEC_WEBSOCKET_PROTOCOL, protocol)));
        // The watch itself ends when the hub stops.
        tasks.spawn_for_connection(async move {
            let sent = Box::pin(send(self.upgrade, events, encoding, charge)).await;
            sent.unwrap_or_else(|error| debug!(%error, "a watch over a WebSocket broke"));
        });
        Response::from_parts(head, response::body(""))
    }
}

async fn send(upgrade: OnUpgrade, events: Body, encoding: Encoding, mut charge: Charge) -> io::Result<()> {
    let stream = TokioIo::new(upgrade.await.map_err(io::Error::other)?);
    let config = WebSocketConfig::default()
        .read_buffer_size(INCOMING_LIMIT)
        .write_buffer_size(0)
        .max_frame_size(Some(INCOMING_LIMIT))
        .max_message_size(Some(INCOMING_LIMIT));
    let mut socket = WebSocketStream::from_raw_socket(stream, Role::Server, Some(config)).await;
    let (mut events, mut decoder) = (BodyDataStream::new(events), Decoder::new(encoding));
    loop {
        // Reading is what answers the client's pings.
        let chunk = tokio::select! {
            chunk = events.try_next() => chunk?,
            received = socket.next() => match received {
                Some(Ok(_)) => continue,
                _ => return Ok(()),
            },
        };
        let Some(chunk) = chunk else { break };
        decoder.push(&chunk);
        // The events are copies, and the cloud goes on sending while the client does not read.
        charge.set(0);
        if !charge.try_add(decoder.buffered()) {
            return Err(io::Error::other("this caller's buffers are full"));
        }
        while let Some(mut event) = decoder.take_frame()? {
            let mut kind = if encoding == Encoding::Json { Data::Text } else { Data::Binary };
            while !event.is_empty() {
                let fragment = event.split_to(event.len().min(FRAGMENT_BYTES));
                let frame = Frame::message(fragment, OpCode::Data(kind), event.is_empty());
                let mut sent = std::pin::pin!(socket.send(Message::Frame(frame)));
                let sent = match timeout(STALL, &mut sent).await {
                    Ok(sent) => sent,
                    Err(_) if charge.try_add(STALL_COST) => {
                        sent.await.inspect(|()| charge.set(charge.bytes() - STALL_COST))
                    }
                    Err(_) => return Err(io::Error::other("this caller has too many watches that it does not read")),
                };
                sent.map_err(io::Error::other)?;
                kind = Data::Continue;
            }
        }
        charge.set(decoder.buffered());
    }
    socket.close(Some(CloseFrame { code: CloseCode::Normal, reason: "".into() })).await.map_err(io::Error::other)
}
