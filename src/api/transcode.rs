//! Converts between protobuf and JSON by a field table. Fields that the table lacks are dropped,
//! so converted bytes are for a client that needs them, never for the cache's collections.

use jiff::Timestamp;
use serde_json::{Map, Value, json};

use super::{
    Encoding, Kind, Malformed,
    proto::{self, number_at},
    schema::{self, Message, Presence, Type},
};

/// Decodes a standalone object in either encoding.
pub fn decode(encoding: Encoding, body: &[u8]) -> Result<Value, Malformed> {
    if encoding == Encoding::Json {
        let value: Value = serde_json::from_slice(body)?;
        return if value.is_object() { Ok(value) } else { Err(Malformed::new("the body is not a JSON object")) };
    }
    let (kind, message) = proto::unwrap(body)?;
    let mut object =
        Map::from_iter([("kind".into(), json!(kind.name)), ("apiVersion".into(), json!(kind.api_version))]);
    object.extend(read_message(table(&kind)?, message)?);
    Ok(object.into())
}

/// Encodes an object that names its kind.
pub fn encode(encoding: Encoding, object: &Value) -> Result<Vec<u8>, Malformed> {
    if encoding == Encoding::Json {
        return Ok(serde_json::to_vec(object)?);
    }
    let text = |field| object[field].as_str().unwrap_or_default();
    let kind = Kind::new(text("apiVersion"), text("kind"));
    Ok(proto::wrap(&kind, &json_to_message(&kind, object)?))
}

/// A timestamp as a `Time` field holds it.
pub fn time(at: Timestamp) -> String {
    format!("{at:.0}")
}

/// A timestamp as a `MicroTime` field holds it.
pub fn micro_time(at: Timestamp) -> String {
    format!("{at:.6}")
}

/// For a message without its envelope. It fails for a kind that has no table.
pub(super) fn message_to_json(kind: &Kind, message: &[u8]) -> Result<Value, Malformed> {
    Ok(read_message(table(kind)?, message)?.into())
}

/// The message, without its envelope. It fails for a kind that has no table.
pub(super) fn json_to_message(kind: &Kind, object: &Value) -> Result<Vec<u8>, Malformed> {
    write_message(table(kind)?, object)
}

fn table(kind: &Kind) -> Result<Message, Malformed> {
    schema::of(kind).ok_or_else(|| Malformed(format!("the hub cannot convert a {:?} between encodings", kind.name)))
}

/// The fields of the message that the table has, as JSON.
pub(super) fn read_message(table: Message, message: &[u8]) -> Result<Map<String, Value>, Malformed> {
    let wire = proto::fields(message).collect::<Result<Vec<_>, _>>()?;
    let mut object = Map::new();
    for field in table {
        let mut found = wire.iter().filter(|wire| wire.number == field.number).map(|wire| wire.value).peekable();
        let value = match (field.presence, found.peek()) {
            (Presence::ListOrNull, None) => Value::Null,
            (_, None) => continue,
            (Presence::List | Presence::ListOrNull, _) => {
                found.map(|value| read_value(field.value, value)).collect::<Result<_, _>>()?
            }
            (Presence::Map, _) => Value::Object(found.map(read_map_entry).collect::<Result<_, _>>()?),
            (Presence::Present | Presence::NonZero, Some(&value)) => read_value(field.value, value)?,
        };
        let zero = value.is_null() || value == "" || value == 0 || value == false;
        if !(zero && field.presence == Presence::NonZero) {
            object.insert(field.name.into(), value);
        }
    }
    Ok(object)
}

fn read_map_entry(entry: proto::Value) -> Result<(String, Value), Malformed> {
    let proto::Value::Bytes(entry) = entry else { return Err(wrong_type()) };
    Ok((proto::text_at(entry, &[1])?.into(), proto::text_at(entry, &[2])?.into()))
}

fn read_value(of: Type, value: proto::Value) -> Result<Value, Malformed> {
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
        (Type::Nested(table), Bytes(bytes)) => read_message(table, bytes)?.into(),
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
