//! Converts between protobuf and JSON by a field table.
//!
//! A field that the table lacks has no name in the other encoding, so an object that has one is not converted for a
//! client. [`decode`] carries such fields along, for [`encode`] to put back.

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use serde_json::{Map, Value, json};

use super::{
    Encoding, Kind, Malformed,
    proto::{self, number_at},
    schema::{self, Message, Presence, Type},
};

/// The member in which a decoded message has the protobuf fields that its table lacks, in base64.
const NEWER_FIELDS: &str = "poolhub.io/newer-fields";

/// Decodes a standalone object in either encoding.
pub fn decode(encoding: Encoding, body: &[u8]) -> Result<Value, Malformed> {
    if encoding == Encoding::Json {
        let value: Value = serde_json::from_slice(body)?;
        return if value.is_object() { Ok(value) } else { Err(Malformed::new("the body is not a JSON object")) };
    }
    let (kind, message) = proto::unwrap(body)?;
    let mut object =
        Map::from_iter([("kind".into(), json!(kind.name)), ("apiVersion".into(), json!(kind.api_version))]);
    object.extend(read_fields(table(&kind)?, message, true)?);
    Ok(object.into())
}

/// Encodes an object that names its kind.
pub fn encode(encoding: Encoding, object: &Value) -> Result<Vec<u8>, Malformed> {
    if encoding == Encoding::Json {
        return Ok(serde_json::to_vec(object)?);
    }
    let text = |field| object[field].as_str().unwrap_or_default();
    let kind = Kind::new(text("apiVersion"), text("kind"));
    Ok(proto::wrap(&kind, &write_message(table(&kind)?, object)?))
}

/// A timestamp as a `Time` field holds it.
pub fn time(at: Timestamp) -> String {
    format!("{at:.0}")
}

/// A timestamp as a `MicroTime` field holds it.
pub fn micro_time(at: Timestamp) -> String {
    format!("{at:.6}")
}

/// For a message without its envelope. It fails unless the kind's table has every field.
pub(super) fn message_to_json(kind: &Kind, message: &[u8]) -> Result<Value, Malformed> {
    let table = Some(table(kind)?).filter(|table| covers_message(table, message)).ok_or_else(newer_field)?;
    Ok(read_message(table, message)?.into())
}

/// The message, without its envelope. It fails unless the kind's table has every field.
pub(super) fn json_to_message(kind: &Kind, object: &Value) -> Result<Vec<u8>, Malformed> {
    write_message(Some(table(kind)?).filter(|table| covers_json(table, object)).ok_or_else(newer_field)?, object)
}

/// The error for an object that would lose a field.
pub(super) fn newer_field() -> Malformed {
    Malformed::new("the object has a field that this hub does not know, and cannot be given in another encoding")
}

/// Whether the table has every field of the message, at every depth.
pub(super) fn covers_message(table: Message, message: &[u8]) -> bool {
    proto::fields(message).flatten().all(|wire| {
        let field = table.iter().find(|field| field.number == wire.number);
        field.is_some_and(|field| match (field.value, wire.value) {
            (Type::Nested(inner), proto::Value::Bytes(bytes)) => covers_message(inner, bytes),
            _ => true,
        })
    })
}

/// Whether the table has every member of the object, at every depth. Protobuf has the kind in its envelope.
pub(super) fn covers_json(table: Message, object: &Value) -> bool {
    object.as_object().into_iter().flatten().all(|(name, value)| {
        match (table.iter().find(|field| field.name == name).map(|field| field.value), value) {
            (None, _) => ["kind", "apiVersion", NEWER_FIELDS].contains(&name.as_str()),
            (Some(Type::Nested(inner)), Value::Array(values)) => values.iter().all(|value| covers_json(inner, value)),
            (Some(Type::Nested(inner)), _) => covers_json(inner, value),
            _ => true,
        }
    })
}

fn table(kind: &Kind) -> Result<Message, Malformed> {
    schema::of(kind).ok_or_else(|| Malformed(format!("the hub cannot convert a {:?} between encodings", kind.name)))
}

/// The fields of the message that the table has, as JSON.
pub(super) fn read_message(table: Message, message: &[u8]) -> Result<Map<String, Value>, Malformed> {
    read_fields(table, message, false)
}

/// The fields of a message that the table lacks, as they stand.
fn newer_fields(table: Message, message: &[u8]) -> Vec<u8> {
    let newer = proto::fields(message).flatten().filter(|wire| table.iter().all(|field| field.number != wire.number));
    newer.flat_map(|wire| wire.raw).copied().collect()
}

fn read_fields(table: Message, message: &[u8], keeps_newer: bool) -> Result<Map<String, Value>, Malformed> {
    let wire = proto::fields(message).collect::<Result<Vec<_>, _>>()?;
    let mut object = Map::new();
    for field in table {
        let mut found = wire.iter().filter(|wire| wire.number == field.number).map(|wire| wire.value).peekable();
        let value = match (field.presence, found.peek()) {
            (Presence::ListOrNull, None) => Value::Null,
            (_, None) => continue,
            (Presence::List | Presence::ListOrNull, _) => {
                found.map(|value| read_value(field.value, value, keeps_newer)).collect::<Result<_, _>>()?
            }
            (Presence::Map, _) => Value::Object(found.map(read_map_entry).collect::<Result<_, _>>()?),
            (Presence::Present | Presence::NonZero, Some(&value)) => read_value(field.value, value, keeps_newer)?,
        };
        let zero = value.is_null() || value == "" || value == 0 || value == false;
        if !(zero && field.presence == Presence::NonZero) {
            object.insert(field.name.into(), value);
        }
    }
    if let Some(newer) = keeps_newer.then(|| newer_fields(table, message)).filter(|newer| !newer.is_empty()) {
        object.insert(NEWER_FIELDS.into(), BASE64_STANDARD.encode(newer).into());
    }
    Ok(object)
}

fn read_map_entry(entry: proto::Value) -> Result<(String, Value), Malformed> {
    let proto::Value::Bytes(entry) = entry else { return Err(wrong_type()) };
    Ok((proto::text_at(entry, &[1])?.into(), proto::text_at(entry, &[2])?.into()))
}

fn read_value(of: Type, value: proto::Value, keeps_newer: bool) -> Result<Value, Malformed> {
    use proto::Value::{Bytes, Varint};
    Ok(match (of, value) {
        (Type::Text, Bytes(bytes)) => proto::text(bytes)?.into(),
        (Type::Int, Varint(number)) => number.cast_signed().into(),
        (Type::Bool, Varint(number)) => (number != 0).into(),
        (Type::Time | Type::MicroTime, Bytes([])) => Value::Null,
        (Type::Time, Bytes(bytes)) => time(read_timestamp(bytes)?).into(),
        (Type::MicroTime, Bytes(bytes)) => micro_time(read_timestamp(bytes)?).into(),
        (Type::IntOrString, Bytes(bytes)) if number_at(bytes, 1)? == 0 => number_at(bytes, 2)?.into(),
        (Type::IntOrString, Bytes(bytes)) => proto::text_at(bytes, &[3])?.into(),
        (Type::EmbeddedJson, Bytes(bytes)) => serde_json::from_slice(proto::bytes_at(bytes, &[1])?)?,
        (Type::Nested(table), Bytes(bytes)) => read_fields(table, bytes, keeps_newer)?.into(),
        _ => return Err(wrong_type()),
    })
}

fn read_timestamp(message: &[u8]) -> Result<Timestamp, Malformed> {
    let nanoseconds = i32::try_from(number_at(message, 2)?).map_err(|_| wrong_type())?;
    Timestamp::new(number_at(message, 1)?, nanoseconds).map_err(|_| Malformed::new("a time is out of range"))
}

/// The fields of the object that the table has, as protobuf.
pub(super) fn write_message(table: Message, object: &Value) -> Result<Vec<u8>, Malformed> {
    let mut out = Vec::new();
    for field in table {
        match (field.presence, &object[field.name]) {
            (_, Value::Null) => {}
            (Presence::List | Presence::ListOrNull, Value::Array(values)) => {
                values.iter().try_for_each(|value| write_value(&mut out, field.number, field.value, value))?;
            }
            (Presence::Map, Value::Object(entries)) => {
                for (key, value) in entries {
                    let mut entry = Vec::new();
                    proto::put_bytes(&mut entry, 1, key.as_bytes());
                    write_value(&mut entry, 2, field.value, value)?;
                    proto::put_bytes(&mut out, field.number, &entry);
                }
            }
            (_, value) => write_value(&mut out, field.number, field.value, value)?,
        }
    }
    if let Some(newer) = object[NEWER_FIELDS].as_str() {
        out.extend(newer_fields(table, &BASE64_STANDARD.decode(newer).map_err(|_| wrong_type())?));
    }
    Ok(out)
}

fn write_value(out: &mut Vec<u8>, number: u64, of: Type, value: &Value) -> Result<(), Malformed> {
    let mut inner = Vec::new();
    match (of, value) {
        (Type::Int, Value::Number(int)) => {
            proto::put_number(out, number, int.as_i64().ok_or_else(wrong_type)?.cast_unsigned());
            return Ok(());
        }
        (Type::Bool, &Value::Bool(flag)) => {
            proto::put_number(out, number, flag.into());
            return Ok(());
        }
        (Type::Text, Value::String(text)) => inner.extend_from_slice(text.as_bytes()),
        (Type::Time | Type::MicroTime, Value::String(text)) => {
            let at: Timestamp = text.parse().map_err(|_| Malformed::new("a time is not in RFC 3339 form"))?;
            proto::put_number(&mut inner, 1, at.as_second().cast_unsigned());
            proto::put_number(&mut inner, 2, i64::from(at.subsec_nanosecond()).cast_unsigned());
        }
        (Type::IntOrString, Value::Number(_)) => write_value(&mut inner, 2, Type::Int, value)?,
        (Type::IntOrString, Value::String(_)) => {
            proto::put_number(&mut inner, 1, 1);
            write_value(&mut inner, 3, Type::Text, value)?;
        }
        (Type::EmbeddedJson, _) => proto::put_bytes(&mut inner, 1, &serde_json::to_vec(value)?),
        (Type::Nested(table), Value::Object(_)) => inner = write_message(table, value)?,
        _ => return Err(wrong_type()),
    }
    proto::put_bytes(out, number, &inner);
    Ok(())
}

fn wrong_type() -> Malformed {
    Malformed::new("a field has the wrong type")
}
