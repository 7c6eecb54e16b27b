//! Lists: read from the wire as objects, and written back without decoding them.

use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use super::{Encoding, Format, Kind, Malformed, Object, form::Chunks, proto};

/// How many bytes of small items are gathered into one write.
pub const CHUNK: usize = 64 * 1024;

/// A list, or one page of it.
#[derive(Debug, Clone)]
pub struct List {
    pub format: Format,
    /// 0 if the list has none, or one that is not a number.
    pub version: u64,
    pub items: Vec<Object>,
    /// Empty on the last page.
    pub continue_token: String,
    /// How many items follow this page, if that is known.
    pub remaining: Option<u64>,
}

#[derive(Deserialize)]
struct JsonList<'a> {
    kind: String,
    #[serde(rename = "apiVersion")]
    api_version: String,
    metadata: JsonListMetadata,
    /// Required, so that no other object passes for an empty list.
    #[serde(borrow, deserialize_with = "Option::deserialize")]
    items: Option<Vec<&'a RawValue>>,
}

#[derive(Deserialize, Default)]
#[serde(default, rename_all = "camelCase")]
struct JsonListMetadata {
    resource_version: String,
    r#continue: String,
}

impl List {
    pub fn new(format: Format, version: u64, items: Vec<Object>) -> Self {
        Self { format, version, items, continue_token: String::new(), remaining: None }
    }

    /// Splits a list's body into its items, which keep their bytes.
    pub fn parse(encoding: Encoding, body: &[u8]) -> Result<Self, Malformed> {
        let (list_kind, version, continue_token, items): (Kind, String, String, Vec<&[u8]>) = match encoding {
            Encoding::Protobuf => {
                let (kind, list) = proto::unwrap(body)?;
                if !kind.name.ends_with("List") {
                    return Err(Malformed(format!("expected a list, found a {:?}", kind.name)));
                }
                let items = proto::repeated(list, 2).collect::<Result<_, _>>()?;
                (kind, proto::text_at(list, &[1, 2])?.into(), proto::text_at(list, &[1, 3])?.into(), items)
            }
            Encoding::Json => {
                let list: JsonList = serde_json::from_slice(body)?;
                let items = list.items.into_iter().flatten().map(|item| item.get().as_bytes()).collect();
                let kind = Kind { api_version: list.api_version, name: list.kind };
                (kind, list.metadata.resource_version, list.metadata.r#continue, items)
            }
        };
        // A custom resource may call its list anything, but its items name their kind.
        let named = items.first().and_then(|item| Object::from_standalone(encoding, item).ok()).map(|(kind, _)| kind);
        let implied =
            || Kind::new(&list_kind.api_version, list_kind.name.strip_suffix("List").unwrap_or(&list_kind.name));
        let kind = named.unwrap_or_else(implied);
        let items: Vec<_> =
            items.into_iter().map(|item| Object::from_item(encoding, item)).collect::<Result<_, _>>()?;
        if items.iter().any(|item| item.name().is_empty()) {
            return Err(Malformed::new("an item of the list has no name"));
        }
        let format = Format { encoding, kind, list_kind: list_kind.name };
        Ok(Self { format, version: version.parse().unwrap_or(0), items, continue_token, remaining: None })
    }

    /// Appends the page that this one's continue token led to.
    pub fn join(&mut self, next: Self) -> Result<(), Malformed> {
        if (next.version, next.format.encoding) != (self.version, self.format.encoding) {
            return Err(Malformed::new("the pages of a list differ in version or encoding"));
        }
        self.items.extend(next.items);
        self.continue_token = next.continue_token;
        Ok(())
    }

    /// The bytes of its items.
    pub fn size(&self) -> usize {
        self.items.iter().map(|item| item.bytes().len()).sum()
    }

    /// The list's own `metadata`.
    pub(super) fn json_metadata(&self) -> Value {
        let mut metadata = json!({"resourceVersion": self.version.to_string()});
        if !self.continue_token.is_empty() {
            metadata["continue"] = self.continue_token.clone().into();
        }
        if let Some(count) = self.remaining {
            metadata["remainingItemCount"] = count.into();
        }
        metadata
    }

    /// The whole list, in the encoding that it is held in.
    pub fn into_bytes(self) -> Result<Bytes, Malformed> {
        let encoding = self.format.encoding;
        Ok(self.encode(encoding).collect::<Result<Vec<_>, _>>()?.concat().into())
    }

    /// The encoded list in chunks, each made when it is asked for.
    pub fn encode(self, to: Encoding) -> Chunks {
        let metadata = self.json_metadata();
        let Self { format, version, items, continue_token, remaining } = self;
        let (api_version, list_kind) = (format.kind.api_version.clone(), format.list_kind.clone());
        let items = items.into_iter().map(move |object| format.item(&object, to));
        if to == Encoding::Json {
            let (kind, api_version) = (Value::from(list_kind), Value::from(api_version));
            let head = format!(r#"{{"kind":{kind},"apiVersion":{api_version},"metadata":{metadata},"items":["#);
            let comma = |index| Ok(Bytes::from_static(if index == 0 { b"" } else { b"," }));
            let items = items.enumerate().flat_map(move |(index, item)| [comma(index), item]);
            return Box::new(gather([Ok(head.into())].into_iter().chain(items).chain([Ok("]}\n".into())])));
        }
        let items = match items.collect::<Result<Vec<_>, _>>() {
            Ok(items) => items,
            Err(error) => return Box::new(std::iter::once(Err(error))),
        };
        let mut metadata = Vec::new();
        proto::put_bytes(&mut metadata, 2, version.to_string().as_bytes());
        proto::put_bytes(&mut metadata, 3, continue_token.as_bytes());
        remaining.into_iter().for_each(|count| proto::put_number(&mut metadata, 4, count));
        let length = items.iter().map(Bytes::len).chain([metadata.len()]).map(proto::field_size).sum();
        let mut head = proto::envelope_head(&api_version, &list_kind, length);
        proto::put_bytes(&mut head, 1, &metadata);
        let items = items.into_iter().flat_map(|item| {
            let mut header = Vec::new();
            proto::put_header(&mut header, 2, item.len());
            [header.into(), item]
        });
        Box::new(gather([head.into()].into_iter().chain(items).map(Ok)))
    }
}

/// Joins small pieces, so that each write has at least [`CHUNK`] bytes but for the last.
pub(super) fn gather(
    pieces: impl Iterator<Item = Result<Bytes, Malformed>>,
) -> impl Iterator<Item = Result<Bytes, Malformed>> {
    let mut pieces = pieces.fuse();
    std::iter::from_fn(move || {
        let (mut chunk, mut length) = (Vec::new(), 0);
        while length < CHUNK {
            match pieces.next() {
                Some(Ok(piece)) => {
                    length += piece.len();
                    chunk.push(piece);
                }
                Some(Err(error)) => return Some(Err(error)),
                None => break,
            }
        }
        (length > 0).then(|| Ok(chunk.concat().into()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Status;

    #[test]
    fn only_a_list_passes_for_an_empty_list() {
        for encoding in [Encoding::Json, Encoding::Protobuf] {
            assert!(List::parse(encoding, &Status::unavailable("no").encode(encoding)).is_err());
            assert!(List::parse(encoding, b"").is_err());
        }
        assert!(List::parse(Encoding::Protobuf, b"k8s\0\n\r\n\x02v1\x12\x07PodList").is_err());
        let empty = br#"{"kind":"PodList","apiVersion":"v1","metadata":{"resourceVersion":"4"},"items":null}"#;
        let list = List::parse(Encoding::Json, empty).unwrap();
        assert_eq!((list.version, list.items.len(), &*list.format.kind.name), (4, 0, "Pod"));
    }
}
