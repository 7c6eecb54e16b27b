//! One API object: the bytes that the API server sent, and the little metadata that the hub reads.

use std::{borrow::Borrow, borrow::Cow, cmp::Ordering, collections::BTreeMap, fmt, sync::Arc};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Encoding, Field, Malformed, Part, Shape, proto, schema, transcode};

/// An object's `apiVersion` and `kind`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Kind {
    pub api_version: String,
    pub name: String,
}

impl Kind {
    pub fn new(api_version: &str, name: &str) -> Self {
        Self { api_version: api_version.into(), name: name.into() }
    }

    /// How the API server begins a built-in object in JSON, up to the comma before its other fields.
    fn json_head(&self) -> String {
        format!("{{\"kind\":{},\"apiVersion\":{}", Value::from(&*self.name), Value::from(&*self.api_version))
    }
}

/// What the items of one list have in common.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Format {
    pub encoding: Encoding,
    pub kind: Kind,
    pub list_kind: String,
}

impl Format {
    pub fn new(encoding: Encoding, kind: Kind) -> Self {
        Self { encoding, list_kind: format!("{}List", kind.name), kind }
    }

    /// `None` for a Table, or any other kind of `meta.k8s.io`.
    pub fn shape(&self) -> Option<Shape> {
        match (self.kind.api_version.starts_with("meta.k8s.io/"), &*self.kind.name) {
            (false, _) => Some(Shape::Whole),
            (true, "PartialObjectMetadata") => Some(Shape::Metadata),
            (true, _) => None,
        }
    }

    /// An object as a list holds it.
    pub fn item(&self, object: &Object, to: Encoding) -> Result<Bytes, Malformed> {
        match (object.encoding(), to) {
            (Encoding::Protobuf, Encoding::Json) => {
                Ok(serde_json::to_vec(&transcode::message_to_json(&self.kind, object.bytes())?)?.into())
            }
            (Encoding::Json, Encoding::Protobuf) => {
                Ok(transcode::json_to_message(&self.kind, &object.to_json()?)?.into())
            }
            _ => Ok(object.bytes().clone()),
        }
    }

    /// An object as JSON for the hub itself, from which [`transcode::encode`] restores every field.
    pub fn decode(&self, object: &Object) -> Result<Value, Malformed> {
        transcode::decode(object.encoding(), &self.standalone(object, object.encoding())?)
    }

    /// An object as a get or a watch event holds it: with its kind.
    pub fn standalone(&self, object: &Object, to: Encoding) -> Result<Bytes, Malformed> {
        let item = self.item(object, to)?;
        Ok(match (to, item.strip_prefix(b"{")) {
            (Encoding::Protobuf, _) => proto::wrap(&self.kind, &item).into(),
            (Encoding::Json, Some(rest)) if !object.0.names_its_kind => {
                let comma: &[u8] = if rest == b"}" { b"" } else { b"," };
                [self.kind.json_head().as_bytes(), comma, rest].concat().into()
            }
            (Encoding::Json, _) => item,
        })
    }
}

/// Cheap to clone. Objects are equal and ordered by key, as the API server lists them.
#[derive(Clone)]
pub struct Object(Arc<Inner>);

struct Inner {
    bytes: Bytes,
    /// The key, the UID, then a `label=value` line per label: selectors never decode the object.
    index: Box<str>,
    name_start: u16,
    key_end: u32,
    uid_end: u32,
    version: u64,
    checksum: u32,
    encoding: Encoding,
    names_its_kind: bool,
}

#[derive(Deserialize)]
struct JsonHead<'a> {
    kind: Option<String>,
    #[serde(rename = "apiVersion")]
    api_version: Option<String>,
    #[serde(borrow, default)]
    metadata: Metadata<'a>,
}

#[derive(Deserialize, Default)]
#[serde(default, rename_all = "camelCase")]
struct Metadata<'a> {
    #[serde(borrow)]
    name: Cow<'a, str>,
    #[serde(borrow)]
    namespace: Cow<'a, str>,
    #[serde(borrow)]
    uid: Cow<'a, str>,
    #[serde(borrow)]
    resource_version: Cow<'a, str>,
    labels: Option<BTreeMap<Cow<'a, str>, Cow<'a, str>>>,
}

impl<'a> Metadata<'a> {
    fn from_protobuf(object: &'a [u8]) -> Result<Self, Malformed> {
        let mut metadata = Self::default();
        for field in proto::fields(proto::bytes_at(object, &[1])?) {
            let field = field?;
            let proto::Value::Bytes(bytes) = field.value else { continue };
            match field.number {
                1 => metadata.name = proto::text(bytes)?.into(),
                3 => metadata.namespace = proto::text(bytes)?.into(),
                5 => metadata.uid = proto::text(bytes)?.into(),
                6 => metadata.resource_version = proto::text(bytes)?.into(),
                11 => {
                    let (key, value) = (proto::text_at(bytes, &[1])?, proto::text_at(bytes, &[2])?);
                    metadata.labels.get_or_insert_default().insert(key.into(), value.into());
                }
                _ => {}
            }
        }
        Ok(metadata)
    }
}

impl Object {
    /// Reads an item of a list. The bytes are copied, so that the list's buffer can be freed.
    pub fn from_item(encoding: Encoding, item: &[u8]) -> Result<Self, Malformed> {
        match encoding {
            Encoding::Protobuf => Self::new(encoding, item.to_vec(), &Metadata::from_protobuf(item)?, false),
            Encoding::Json => {
                let head: JsonHead = serde_json::from_slice(item)?;
                Self::new(encoding, compact(item), &head.metadata, head.kind.is_some())
            }
        }
    }

    /// Reads the reply to a get or a write, or the object of a watch event.
    pub fn from_standalone(encoding: Encoding, body: &[u8]) -> Result<(Kind, Self), Malformed> {
        if encoding == Encoding::Protobuf {
            let (kind, message) = proto::unwrap(body)?;
            return Ok((kind, Self::from_item(encoding, message)?));
        }
        let head: JsonHead = serde_json::from_slice(body)?;
        let (Some(api_version), Some(name)) = (head.api_version, head.kind) else {
            return Err(Malformed::new("the object has no kind or apiVersion"));
        };
        let kind = Kind { api_version, name };
        // Built-in objects have no kind inside a list. Custom and metadata-only ones do.
        let mut bytes = compact(body);
        let prefix = kind.json_head() + ",";
        let built_in = bytes.starts_with(prefix.as_bytes()) && kind.name != "PartialObjectMetadata";
        if built_in {
            bytes.drain(1..prefix.len());
        }
        Ok((kind, Self::new(encoding, bytes, &head.metadata, !built_in)?))
    }

    /// Reads the body of a write, which in JSON need not name its kind.
    pub fn from_body(encoding: Encoding, body: &[u8]) -> Result<Self, Malformed> {
        Self::from_item(encoding, if encoding == Encoding::Protobuf { proto::unwrap(body)?.1 } else { body })
    }

    /// The object that a JSON value describes.
    pub fn from_json(value: &Value) -> Result<Self, Malformed> {
        Self::from_item(Encoding::Json, &serde_json::to_vec(value)?)
    }

    fn new(encoding: Encoding, bytes: Vec<u8>, metadata: &Metadata, names_its_kind: bool) -> Result<Self, Malformed> {
        if encoding == Encoding::Json && !bytes.starts_with(b"{") {
            return Err(Malformed::new("the object is not a JSON object"));
        }
        let mut index = Self::key_of(&metadata.namespace, &metadata.name);
        let key_end = index.len();
        let labels = metadata.labels.iter().flatten().map(|(label, value)| label.len() + value.len() + 2);
        index.reserve_exact(metadata.uid.len() + labels.sum::<usize>());
        index.push_str(&metadata.uid);
        let uid_end = index.len();
        for (label, value) in metadata.labels.iter().flatten() {
            index.extend([&**label, "=", value, "\n"]);
        }
        let too_long = |_| Malformed::new("the object's name is too long");
        Ok(Self(Arc::new(Inner {
            checksum: crc32fast::hash(&bytes),
            bytes: bytes.into_boxed_slice().into(),
            index: index.into(),
            name_start: (key_end - metadata.name.len()).try_into().map_err(too_long)?,
            key_end: key_end.try_into().map_err(too_long)?,
            uid_end: uid_end.try_into().map_err(too_long)?,
            version: metadata.resource_version.parse().unwrap_or(0),
            encoding,
            names_its_kind,
        })))
    }

    /// The key of the object with this namespace and name.
    pub fn key_of(namespace: &str, name: &str) -> String {
        if namespace.is_empty() { name.into() } else { format!("{namespace}/{name}") }
    }

    /// Whether the two are clones of one object.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Whether the two are the same object at the same resourceVersion.
    pub fn is_revision(&self, other: &Self) -> bool {
        (self.key(), self.uid(), self.version()) == (other.key(), other.uid(), other.version())
    }

    /// `namespace/name`, or the name alone if it is cluster-scoped.
    pub fn key(&self) -> &str {
        &self.0.index[..self.0.key_end as usize]
    }

    /// Its `metadata.name`.
    pub fn name(&self) -> &str {
        &self.key()[self.0.name_start as usize..]
    }

    /// Empty if it is cluster-scoped.
    pub fn namespace(&self) -> &str {
        &self.key()[..(self.0.name_start as usize).saturating_sub(1)]
    }

    /// Its `metadata.uid`.
    pub fn uid(&self) -> &str {
        &self.0.index[self.0.key_end as usize..self.0.uid_end as usize]
    }

    /// The value of one label.
    pub fn label(&self, key: &str) -> Option<&str> {
        let mut lines = self.0.index[self.0.uid_end as usize..].lines();
        lines.find_map(|line| line.strip_prefix(key)?.strip_prefix('='))
    }

    /// The resourceVersion; 0 if it is absent or not a number.
    pub fn version(&self) -> u64 {
        self.0.version
    }

    /// The CRC-32 of [`Self::bytes`]. It is kept, since each commit of a collection needs that of every item.
    pub fn checksum(&self) -> u32 {
        self.0.checksum
    }

    /// The encoding of [`Self::bytes`].
    pub fn encoding(&self) -> Encoding {
        self.0.encoding
    }

    /// The object as an item of a list.
    pub fn bytes(&self) -> &Bytes {
        &self.0.bytes
    }

    /// Decodes an object that is held as JSON.
    pub fn to_json(&self) -> Result<Value, Malformed> {
        Ok(serde_json::from_slice(self.bytes())?)
    }

    /// As JSON: all of an object that is held so, and of any other the fields in `table`.
    pub(super) fn read(&self, table: schema::Message) -> Result<Value, Malformed> {
        match self.encoding() {
            Encoding::Json => self.to_json(),
            Encoding::Protobuf => transcode::read_message(table, self.bytes()).map(Value::from),
        }
    }

    /// Whether some string field has exactly this value. Cheaper than decoding; it may match falsely.
    pub fn mentions(&self, text: &str) -> bool {
        let needle = match self.encoding() {
            Encoding::Json => [b"\"", text.as_bytes(), b"\""].concat(),
            Encoding::Protobuf if text.len() < 128 => [&[text.len() as u8], text.as_bytes()].concat(),
            Encoding::Protobuf => text.into(),
        };
        memchr::memmem::find(self.bytes(), &needle).is_some()
    }

    /// Gives the body of a create a name of its own, if it asks the server to generate one.
    pub fn with_generated_name(encoding: Encoding, body: &[u8]) -> Result<Vec<u8>, Malformed> {
        let object = Self::from_body(encoding, body)?;
        let mut json = object.read(schema::METADATA_ONLY)?;
        let Some(prefix) = json["metadata"]["generateName"].as_str().filter(|_| object.name().is_empty()) else {
            return Ok(body.into());
        };
        let name = format!("{prefix:.200}{:016x}", fastrand::u64(..));
        if encoding == Encoding::Protobuf {
            return Ok(proto::wrap(&proto::unwrap(body)?.0, &proto::splice(object.bytes(), &[1, 1], name.as_bytes())?));
        }
        json["metadata"]["name"] = name.into();
        Ok(serde_json::to_vec(&json)?)
    }

    /// The same object at another resourceVersion, as a DELETED event carries it.
    pub fn at_version(&self, version: u64) -> Result<Self, Malformed> {
        let version = version.to_string();
        let (object, metadata) = (Part::of(self), Field::METADATA);
        object.with(metadata, &object.get(metadata)?.with_text(Field("resourceVersion", 6), &version)?)?.to_object()
    }
}

/// Valid JSON without the indentation that the API server adds for curl, which would break a
/// watch's one event per line.
fn compact(json: &[u8]) -> Vec<u8> {
    let json = json.trim_ascii();
    if !json.contains(&b'\n') {
        return json.to_vec();
    }
    let (mut quoted, mut escaped) = (false, false);
    let significant = |byte: &u8| {
        quoted ^= *byte == b'"' && !escaped;
        escaped = *byte == b'\\' && !escaped;
        quoted || !byte.is_ascii_whitespace()
    };
    json.iter().copied().filter(significant).collect()
}

impl fmt::Debug for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.key(), self.version())
    }
}

impl Borrow<str> for Object {
    fn borrow(&self) -> &str {
        self.key()
    }
}

impl PartialEq for Object {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Object {}

impl PartialOrd for Object {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Object {
    fn cmp(&self, other: &Self) -> Ordering {
        self.key().cmp(other.key())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_built_in_object_loses_its_kind_in_a_list_and_regains_it_alone() {
        let body = br#"{"kind":"Pod","apiVersion":"v1","metadata":{"name":"a","namespace":"n","uid":"u","resourceVersion":"7","labels":{"app":"web","ap":""}},"future":1}"#;
        let (kind, object) = Object::from_standalone(Encoding::Json, body).unwrap();
        assert_eq!((object.namespace(), object.name(), object.uid(), object.version()), ("n", "a", "u", 7));
        assert_eq!((object.label("app"), object.label("ap"), object.label("a")), (Some("web"), Some(""), None));
        assert!(object.bytes().starts_with(b"{\"metadata\""));
        assert_eq!(Format::new(Encoding::Json, kind).standalone(&object, Encoding::Json).unwrap(), &body[..]);
    }

    #[test]
    fn a_custom_object_keeps_every_byte() {
        let body = br#"{"apiVersion":"x.io/v1","kind":"Widget","metadata":{"name":"a"}}"#;
        let (kind, object) = Object::from_standalone(Encoding::Json, body).unwrap();
        assert_eq!(object.bytes(), &body[..]);
        assert_eq!(Format::new(Encoding::Json, kind).standalone(&object, Encoding::Json).unwrap(), &body[..]);
    }

    #[test]
    fn indentation_goes_and_strings_stay() {
        let object = Object::from_item(Encoding::Json, b"{\n  \"a\": \"x \\\" y\\\\\",\n  \"b\": [ 1 ]\n}").unwrap();
        assert_eq!(object.bytes(), &br#"{"a":"x \" y\\","b":[1]}"#[..]);
    }

    #[test]
    fn a_new_version_keeps_unknown_protobuf_fields() {
        let mut message = proto::splice(&[], &[1, 1], b"a").unwrap();
        proto::put_bytes(&mut message, 999, b"future");
        let object = Object::from_item(Encoding::Protobuf, &message).unwrap().at_version(12).unwrap();
        assert_eq!((object.name(), object.version()), ("a", 12));
        assert_eq!(proto::bytes_at(object.bytes(), &[999]).unwrap(), b"future");
    }
}
