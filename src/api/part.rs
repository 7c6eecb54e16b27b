//! Reads and edits single fields of an object in either encoding. Every other byte is kept.

use std::{borrow::Cow, fmt};

use bytes::Bytes;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::{Value, value::RawValue};

use super::{Encoding, Malformed, Object, proto};

/// A field's name in JSON, and its number in protobuf.
#[derive(Clone, Copy)]
pub struct Field(pub &'static str, pub u64);

impl Field {
    /// Every object's `metadata`.
    pub const METADATA: Self = Self("metadata", 1);
}

/// A message, or a string within a list. What is absent or `null` is an empty part.
#[derive(Clone, PartialEq)]
pub struct Part {
    encoding: Encoding,
    bytes: Bytes,
}

impl Part {
    pub fn new(encoding: Encoding, bytes: Bytes) -> Self {
        Self { encoding, bytes }
    }

    /// The whole object.
    pub fn of(object: &Object) -> Self {
        Self::new(object.encoding(), object.bytes().clone())
    }

    /// Its bytes, in the object's encoding.
    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// For a part that is a whole object.
    pub fn to_object(&self) -> Result<Object, Malformed> {
        Object::from_item(self.encoding, &self.bytes)
    }

    /// An empty message in the same encoding.
    pub fn blank(&self) -> Self {
        self.made(Vec::new())
    }

    /// An element for a list of strings, in the same encoding.
    pub fn string(&self, text: &str) -> Self {
        self.made(match self.encoding {
            Encoding::Json => Value::from(text).to_string().into(),
            Encoding::Protobuf => text.into(),
        })
    }

    fn made(&self, bytes: Vec<u8>) -> Self {
        Self::new(self.encoding, bytes.into())
    }

    fn within(&self, bytes: &[u8]) -> Self {
        let is_null = self.encoding == Encoding::Json && bytes == b"null";
        Self::new(self.encoding, if is_null { Bytes::new() } else { self.bytes.slice_ref(bytes) })
    }

    /// A field that is missing is empty.
    pub fn get(&self, field: Field) -> Result<Self, Malformed> {
        Ok(self.within(match self.encoding {
            Encoding::Json => member(&self.bytes, field.0)?.unwrap_or_default(),
            Encoding::Protobuf => proto::bytes_at(&self.bytes, &[field.1])?,
        }))
    }

    fn as_text(&self) -> Result<String, Malformed> {
        match self.encoding {
            Encoding::Json if !self.bytes.is_empty() => Ok(serde_json::from_slice(&self.bytes)?),
            _ => Ok(proto::text(&self.bytes)?.into()),
        }
    }

    /// A string field. One that is missing is empty.
    pub fn text(&self, field: Field) -> Result<String, Malformed> {
        self.get(field)?.as_text()
    }

    /// The elements of a repeated field.
    pub fn list(&self, field: Field) -> Result<Vec<Self>, Malformed> {
        if self.encoding == Encoding::Protobuf {
            return proto::repeated(&self.bytes, field.1).map(|element| Ok(self.within(element?))).collect();
        }
        let elements: Option<Vec<&RawValue>> =
            serde_json::from_slice(member(&self.bytes, field.0)?.unwrap_or(b"null"))?;
        Ok(elements.into_iter().flatten().map(|element| self.within(element.get().as_bytes())).collect())
    }

    /// A value of a map of strings.
    pub fn entry(&self, map: Field, key: &str) -> Result<Option<String>, Malformed> {
        if self.encoding == Encoding::Json {
            let map = self.get(map)?;
            return member(&map.bytes, key)?.map(|value| map.within(value).as_text()).transpose();
        }
        for entry in proto::repeated(&self.bytes, map.1) {
            let entry = entry?;
            if proto::bytes_at(entry, &[1])? == key.as_bytes() {
                return Ok(Some(proto::text_at(entry, &[2])?.into()));
            }
        }
        Ok(None)
    }

    /// For a part that is a whole object.
    pub fn annotation(&self, key: &str) -> Result<Option<String>, Malformed> {
        self.get(Field::METADATA)?.entry(Field("annotations", 12), key)
    }

    /// A copy in which the field has this value.
    pub fn with(&self, field: Field, value: &Self) -> Result<Self, Malformed> {
        Ok(self.made(match self.encoding {
            _ if self.get(field)? == *value => return Ok(self.clone()),
            Encoding::Json => with_member(&self.bytes, field.0, value.json())?,
            Encoding::Protobuf => proto::splice(&self.bytes, &[field.1], &value.bytes)?,
        }))
    }

    fn json(&self) -> &[u8] {
        if self.bytes.is_empty() { b"{}" } else { &self.bytes }
    }

    /// A copy in which the field has this string.
    pub fn with_text(&self, field: Field, text: &str) -> Result<Self, Malformed> {
        self.with(field, &self.string(text))
    }

    /// A copy in which the field has this number.
    pub fn with_number(&self, field: Field, number: u16) -> Result<Self, Malformed> {
        self.with_scalar(field, &number.to_string(), number.into())
    }

    /// A copy in which the field has this Boolean.
    pub fn with_bool(&self, field: Field, value: bool) -> Result<Self, Malformed> {
        self.with_scalar(field, &value.to_string(), value.into())
    }

    fn with_scalar(&self, field: Field, json: &str, varint: u64) -> Result<Self, Malformed> {
        if self.encoding == Encoding::Json {
            return Ok(self.made(with_member(&self.bytes, field.0, json.as_bytes())?));
        }
        let mut wire = Vec::new();
        proto::put_number(&mut wire, field.1, varint);
        Ok(self.made(proto::replace_fields(&self.bytes, field.1, &wire)?))
    }

    /// A copy in which the repeated field has these elements. With none, JSON has `[]`.
    pub fn with_list(&self, field: Field, elements: &[Self]) -> Result<Self, Malformed> {
        if self.encoding == Encoding::Json {
            let joined = Vec::from_iter(elements.iter().map(Self::json)).join(&b',');
            return Ok(self.made(with_member(&self.bytes, field.0, &[b"[", &joined[..], b"]"].concat())?));
        }
        let mut wire = Vec::new();
        elements.iter().for_each(|element| proto::put_bytes(&mut wire, field.1, &element.bytes));
        Ok(self.made(proto::replace_fields(&self.bytes, field.1, &wire)?))
    }

    /// Replaces each element of a list with what `edit` gives, and drops those for which it gives nothing.
    pub fn edit_list(
        &self,
        field: Field,
        edit: impl Fn(Self) -> Result<Option<Self>, Malformed>,
    ) -> Result<Self, Malformed> {
        let old = self.list(field)?;
        let new = old.iter().cloned().map(edit).filter_map(Result::transpose).collect::<Result<Vec<_>, _>>()?;
        if new == old { Ok(self.clone()) } else { self.with_list(field, &new) }
    }

    /// Replaces a value that a map of strings has.
    pub fn with_entry(&self, map: Field, key: &str, value: &str) -> Result<Self, Malformed> {
        if self.encoding == Encoding::Json {
            return self.with(map, &self.made(with_member(&self.get(map)?.bytes, key, &self.string(value).bytes)?));
        }
        let (entry_key, entry_value) = (Field("", 1), Field("", 2));
        self.edit_list(map, |entry| {
            Ok(Some(if entry.text(entry_key)? == key { entry.with_text(entry_value, value)? } else { entry }))
        })
    }
}

/// The value of a member of a JSON object, as a slice of it.
fn member<'a>(object: &'a [u8], name: &str) -> Result<Option<&'a [u8]>, Malformed> {
    #[derive(serde::Deserialize)]
    struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

    struct Find<'n>(&'n str);

    impl<'a> Visitor<'a> for Find<'_> {
        type Value = Option<&'a RawValue>;

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<M: MapAccess<'a>>(self, mut members: M) -> Result<Self::Value, M::Error> {
            let mut found = None;
            while let Some((Name(name), value)) = members.next_entry()? {
                found = Some(value).filter(|_| name == self.0).or(found);
            }
            Ok(found)
        }
    }

    if object.is_empty() {
        return Ok(None);
    }
    Ok(serde_json::Deserializer::from_slice(object).deserialize_map(Find(name))?.map(|value| value.get().as_bytes()))
}

fn with_member(object: &[u8], name: &str, value: &[u8]) -> Result<Vec<u8>, Malformed> {
    if let Some(old) = member(object, name)? {
        let start = old.as_ptr().addr() - object.as_ptr().addr();
        return Ok([&object[..start], value, &object[start + old.len()..]].concat());
    }
    let open = object.trim_ascii().strip_suffix(b"}").unwrap_or(b"{").trim_ascii();
    let comma: &[u8] = if open == b"{" { b"" } else { b"," };
    Ok([open, comma, Value::from(name).to_string().as_bytes(), b":", value, b"}"].concat())
}
