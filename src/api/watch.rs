//! Watch events and their framing: a line of JSON, or a length and a protobuf message.

use bytes::{Buf, Bytes, BytesMut};
use serde::Deserialize;
use serde_json::{json, value::RawValue};

use super::{Encoding, Kind, Malformed, Object, Status, proto, schema, transcode};

/// Well above the 3 MiB that the API server accepts for one object.
const FRAME_LIMIT: usize = 16 << 20;

/// What happened to an object.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Added,
    Modified,
    Deleted,
}

impl Change {
    /// From a watch event's `type`.
    pub(super) fn named(name: &str) -> Option<Self> {
        [Self::Added, Self::Modified, Self::Deleted].into_iter().find(|change| change.name() == name)
    }

    fn name(self) -> &'static str {
        match self {
            Self::Added => "ADDED",
            Self::Modified => "MODIFIED",
            Self::Deleted => "DELETED",
        }
    }
}

/// One event of a watch, as it is read.
#[derive(Debug)]
pub enum Message {
    Change(Change, Object),
    Bookmark(u64),
    /// The watch has failed with this HTTP status code.
    Error(u64),
}

/// The event for a changed object, given as it would be sent alone.
pub fn change_frame(encoding: Encoding, change: Change, standalone: &[u8]) -> Bytes {
    frame(encoding, change.name(), standalone)
}

/// The event with which a watch fails.
pub fn error_frame(encoding: Encoding, status: &Status) -> Bytes {
    frame(encoding, "ERROR", &status.encode(encoding))
}

/// A BOOKMARK event. With `ends_initial_events` it ends the initial state of a streaming list.
pub fn bookmark_frame(encoding: Encoding, kind: &Kind, version: u64, ends_initial_events: bool) -> Bytes {
    let mut object = json!({"kind": kind.name, "apiVersion": kind.api_version, "metadata": {"resourceVersion": version.to_string()}});
    if ends_initial_events {
        object["metadata"]["annotations"] = json!({"k8s.io/initial-events-end": "true"});
    }
    let standalone = match encoding {
        Encoding::Json => object.to_string().into_bytes(),
        Encoding::Protobuf => {
            proto::wrap(kind, &transcode::write_message(schema::METADATA_ONLY, &object).unwrap_or_default())
        }
    };
    frame(encoding, "BOOKMARK", &standalone)
}

/// One event of any type, framed for the wire.
pub(super) fn frame(encoding: Encoding, event_type: &str, standalone: &[u8]) -> Bytes {
    if encoding == Encoding::Json {
        return [b"{\"type\":\"", event_type.as_bytes(), b"\",\"object\":", standalone, b"}\n"].concat().into();
    }
    let wrapper = proto::field_size(standalone.len());
    let length = proto::field_size(event_type.len()) + proto::field_size(wrapper);
    let mut out = Vec::with_capacity(4 + length);
    out.extend_from_slice(&(length as u32).to_be_bytes());
    proto::put_bytes(&mut out, 1, event_type.as_bytes());
    proto::put_header(&mut out, 2, wrapper);
    proto::put_bytes(&mut out, 1, standalone);
    out.into()
}

/// Turns the chunks of a watch's body into messages, wherever the chunks end.
pub struct Decoder {
    encoding: Encoding,
    buffer: BytesMut,
    /// How much of the buffer is known to hold no line end.
    searched: usize,
}

impl Decoder {
    pub fn new(encoding: Encoding) -> Self {
        Self { encoding, buffer: BytesMut::new(), searched: 0 }
    }

    /// The messages that this chunk completes.
    pub fn feed(&mut self, chunk: &[u8]) -> Result<Vec<Message>, Malformed> {
        self.push(chunk);
        let mut messages = Vec::new();
        while let Some(frame) = self.take_frame()? {
            messages.push(self.parse(&frame)?);
        }
        Ok(messages)
    }

    /// Adds bytes from the wire, which may end anywhere.
    pub fn push(&mut self, chunk: &[u8]) {
        self.buffer.extend_from_slice(chunk);
    }

    /// The next whole event, undecoded and without its length.
    pub fn take_frame(&mut self) -> Result<Option<Bytes>, Malformed> {
        while let Some(frame) = self.cut()? {
            if !frame.trim_ascii().is_empty() {
                return Ok(Some(frame.freeze()));
            }
        }
        if self.buffer.is_empty() {
            // An idle watch holds no buffer.
            self.buffer = BytesMut::new();
        }
        Ok(None)
    }

    /// The bytes of an event that is not whole yet.
    pub fn buffered(&self) -> usize {
        self.buffer.len()
    }

    /// Whether a watch that ended now would have ended cleanly.
    pub fn is_between_frames(&self) -> bool {
        self.buffer.is_empty()
    }

    fn cut(&mut self) -> Result<Option<BytesMut>, Malformed> {
        let too_large = || Malformed(format!("a watch event is over {FRAME_LIMIT} bytes"));
        if self.encoding == Encoding::Json {
            let Some(offset) = self.buffer[self.searched..].iter().position(|&byte| byte == b'\n') else {
                self.searched = self.buffer.len();
                return if self.searched > FRAME_LIMIT { Err(too_large()) } else { Ok(None) };
            };
            return Ok(Some(self.buffer.split_to(std::mem::take(&mut self.searched) + offset + 1)));
        }
        let Some(length) = self.buffer.first_chunk().map(|length| u32::from_be_bytes(*length) as usize) else {
            return Ok(None);
        };
        if length > FRAME_LIMIT {
            return Err(too_large());
        }
        if self.buffer.len() < 4 + length {
            return Ok(None);
        }
        self.buffer.advance(4);
        Ok(Some(self.buffer.split_to(length)))
    }

    fn parse(&self, frame: &[u8]) -> Result<Message, Malformed> {
        let (event_type, standalone) = split(self.encoding, frame)?;
        if event_type == "ERROR" {
            return Ok(Message::Error(transcode::decode(self.encoding, standalone)?["code"].as_u64().unwrap_or(500)));
        }
        let (_, object) = Object::from_standalone(self.encoding, standalone)?;
        if event_type == "BOOKMARK" {
            return Ok(Message::Bookmark(object.version()));
        }
        match Change::named(event_type) {
            Some(change) if object.version() > 0 && !object.name().is_empty() => Ok(Message::Change(change, object)),
            _ => Err(Malformed::new("a watch event has an unknown type, no name or no numeric resourceVersion")),
        }
    }
}

/// An event's type and its object.
pub(super) fn split(encoding: Encoding, frame: &[u8]) -> Result<(&str, &[u8]), Malformed> {
    #[derive(Deserialize)]
    struct JsonEvent<'a> {
        r#type: &'a str,
        #[serde(borrow)]
        object: &'a RawValue,
    }
    Ok(match encoding {
        Encoding::Protobuf => (proto::text_at(frame, &[1])?, proto::bytes_at(frame, &[2, 1])?),
        Encoding::Json => {
            let event: JsonEvent = serde_json::from_slice(frame)?;
            (event.r#type, event.object.get().as_bytes())
        }
    })
}

/// The changes in a body of whole frames.
pub fn changes(encoding: Encoding, frames: &[u8]) -> Result<Vec<(Change, Object)>, Malformed> {
    let mut decoder = Decoder::new(encoding);
    let change = |message| if let Message::Change(change, object) = message { Some((change, object)) } else { None };
    let changes: Option<_> = decoder.feed(frames)?.into_iter().map(change).collect();
    changes.filter(|_| decoder.is_between_frames()).ok_or_else(|| Malformed::new("the body is not whole watch events"))
}
