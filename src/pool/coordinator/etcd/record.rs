//! A change as an etcd value: a line of JSON, then its body. `docs/pool.md` describes the keys.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    api::{Encoding, Format, Malformed, list::List, watch},
    pool::coordinator::backend::Change,
};

#[derive(Serialize, Deserialize)]
enum Head {
    Lease {
        key: String,
    },
    Replace {
        resource: String,
        format: Format,
        rewind: bool,
    },
    Append {
        resource: String,
        format: Format,
        to: u64,
    },
    Drop {
        resource: String,
    },
    Upload {
        node: String,
        resource: String,
    },
    Correct {
        node: String,
    },
    Forget {
        node: String,
    },
    /// The record is in so many chunks, whose keys begin so.
    Chunks {
        prefix: String,
        count: usize,
    },
}

/// A change, or the place of the chunks of one that is too large for a value.
#[expect(clippy::large_enum_variant, reason = "one exists at a time, briefly")]
pub enum Record {
    Whole(Change),
    Chunked { prefix: String, count: usize },
}

fn join(head: &Head, body: &[u8]) -> Result<Bytes, Malformed> {
    Ok([&serde_json::to_vec(head)?, &b"\n"[..], body].concat().into())
}

/// The value that stands for `count` chunks under `prefix`.
pub fn pointer(prefix: &str, count: usize) -> Result<Bytes, Malformed> {
    join(&Head::Chunks { prefix: prefix.into(), count }, &[])
}

/// The change's value, which may have to be cut into chunks.
pub fn encode(change: Change) -> Result<Bytes, Malformed> {
    match change {
        Change::Lease { key, lease } => join(&Head::Lease { key }, &serde_json::to_vec(&lease)?),
        Change::Replace { resource, list, rewind } => join(
            &Head::Replace { resource: resource.to_string(), format: list.format.clone(), rewind },
            &list.into_bytes()?,
        ),
        Change::Append { resource, format, to, changes } => {
            let frame = |(change, object)| {
                Ok(watch::change_frame(format.encoding, change, &format.standalone(&object, format.encoding)?))
            };
            let frames = changes.into_iter().map(frame).collect::<Result<Vec<_>, Malformed>>()?;
            join(&Head::Append { resource: resource.to_string(), format, to }, &frames.concat())
        }
        Change::Drop { resource } => join(&Head::Drop { resource: resource.to_string() }, &[]),
        Change::Upload { node, resource, list } => {
            join(&Head::Upload { node, resource: resource.to_string() }, &list.into_bytes()?)
        }
        Change::Correct { node, reaches } => join(&Head::Correct { node }, &serde_json::to_vec(&reaches)?),
        Change::Forget { node } => join(&Head::Forget { node }, &[]),
    }
}

/// Reads what [`encode`] or [`pointer`] wrote.
pub fn decode(value: &[u8]) -> Result<Record, Malformed> {
    let (head, body) = value.split_at(memchr::memchr(b'\n', value).map_or(value.len(), |end| end + 1));
    Ok(Record::Whole(match serde_json::from_slice(head)? {
        Head::Chunks { prefix, count } => return Ok(Record::Chunked { prefix, count }),
        Head::Lease { key } => Change::Lease { key, lease: serde_json::from_slice(body)? },
        Head::Replace { resource, format, rewind } => Change::Replace {
            resource: resource.parse()?,
            list: List { format: format.clone(), ..List::parse(format.encoding, body)? },
            rewind,
        },
        Head::Append { resource, format, to } => {
            Change::Append { resource: resource.parse()?, changes: watch::changes(format.encoding, body)?, format, to }
        }
        Head::Drop { resource } => Change::Drop { resource: resource.parse()? },
        Head::Upload { node, resource } => {
            Change::Upload { node, resource: resource.parse()?, list: List::parse(Encoding::Json, body)? }
        }
        Head::Correct { node } => Change::Correct { node, reaches: serde_json::from_slice(body)? },
        Head::Forget { node } => Change::Forget { node },
    }))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::spelling::assert_spelled;

    #[test]
    fn it_is_stored_as_released() {
        let format = json!({"encoding": "Protobuf", "kind": {"api_version": "v1", "name": "Service"}, "list_kind": "ServiceList"});

        for head in [
            json!({"Lease": {"key": "a/b"}}),
            json!({"Replace": {"resource": "/v1/services", "format": format, "rewind": true}}),
            json!({"Append": {"resource": "/v1/services", "format": format, "to": 7}}),
            json!({"Drop": {"resource": "/v1/services"}}),
            json!({"Upload": {"node": "n1", "resource": "/v1/pods"}}),
            json!({"Correct": {"node": "n1"}}),
            json!({"Forget": {"node": "n1"}}),
            json!({"Chunks": {"prefix": "p", "count": 2}}),
        ] {
            assert_spelled::<Head>(head);
        }
    }
}
