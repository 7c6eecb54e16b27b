//! The protobuf wire format and Kubernetes' envelope around it. Fields that are not asked for are
//! never decoded, so those newer than this build survive.

use super::{Kind, Malformed};

const MAGIC: &[u8] = b"k8s\0";

/// A field's value, by its wire type. The hub reads no fixed-width value.
#[derive(Clone, Copy)]
pub enum Value<'a> {
    Varint(u64),
    Bytes(&'a [u8]),
    Fixed,
}

/// One field of a message.
pub struct Field<'a> {
    pub number: u64,
    pub value: Value<'a>,
    /// The whole field as it stood, tag included.
    pub raw: &'a [u8],
}

/// The fields of a message in wire order. Ends after the first error.
pub fn fields(mut message: &[u8]) -> impl Iterator<Item = Result<Field<'_>, Malformed>> {
    std::iter::from_fn(move || {
        if message.is_empty() {
            return None;
        }
        let field = take_field(&mut message);
        if field.is_none() {
            message = &[];
        }
        Some(field.ok_or_else(|| Malformed::new("truncated or invalid protobuf")))
    })
}

fn take_field<'a>(input: &mut &'a [u8]) -> Option<Field<'a>> {
    let start = *input;
    let tag = take_varint(input)?;
    let value = match tag & 7 {
        0 => Value::Varint(take_varint(input)?),
        1 => input.split_off(..8).map(|_| Value::Fixed)?,
        2 => {
            let length = usize::try_from(take_varint(input)?).ok()?;
            Value::Bytes(input.split_off(..length)?)
        }
        5 => input.split_off(..4).map(|_| Value::Fixed)?,
        _ => return None,
    };
    Some(Field { number: tag >> 3, value, raw: &start[..start.len() - input.len()] })
}

fn take_varint(input: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = *input.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

/// Every length-delimited value of one field.
pub fn repeated(message: &[u8], number: u64) -> impl Iterator<Item = Result<&[u8], Malformed>> {
    fields(message).filter_map(move |field| match field {
        Ok(Field { number: found, value: Value::Bytes(bytes), .. }) if found == number => Some(Ok(bytes)),
        Ok(_) => None,
        Err(error) => Some(Err(error)),
    })
}

/// The length-delimited value at a path of field numbers; empty if absent, as protobuf defines.
pub fn bytes_at<'a>(message: &'a [u8], path: &[u64]) -> Result<&'a [u8], Malformed> {
    path.iter().try_fold(message, |message, &number| repeated(message, number).next().unwrap_or(Ok(&[])))
}

/// The string that these field numbers lead to.
pub fn text_at<'a>(message: &'a [u8], path: &[u64]) -> Result<&'a str, Malformed> {
    text(bytes_at(message, path)?)
}

/// The bytes of a string field as text.
pub fn text(bytes: &[u8]) -> Result<&str, Malformed> {
    str::from_utf8(bytes).map_err(|_| Malformed::new("a protobuf string is not UTF-8"))
}

/// The message with the value at `path` replaced and every other byte kept.
pub fn splice(message: &[u8], path: &[u64], value: &[u8]) -> Result<Vec<u8>, Malformed> {
    let Some((&number, rest)) = path.split_first() else { return Ok(value.to_vec()) };
    let mut field = Vec::new();
    put_bytes(&mut field, number, &splice(bytes_at(message, &[number])?, rest, value)?);
    replace_fields(message, number, &field)
}

/// The message with `wire`, which is whole fields, in place of all those of one number.
pub fn replace_fields(message: &[u8], number: u64, wire: &[u8]) -> Result<Vec<u8>, Malformed> {
    let (mut out, mut wire) = (Vec::with_capacity(message.len() + wire.len()), wire);
    for field in fields(message) {
        let field = field?;
        out.extend_from_slice(if field.number == number { std::mem::take(&mut wire) } else { field.raw });
    }
    out.extend_from_slice(wire);
    Ok(out)
}

/// The value of a numeric field; 0 if absent.
pub fn number_at(message: &[u8], number: u64) -> Result<i64, Malformed> {
    for field in fields(message) {
        let field = field?;
        if let (true, Value::Varint(value)) = (field.number == number, field.value) {
            return Ok(value.cast_signed());
        }
    }
    Ok(0)
}

fn put_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

/// Appends a varint field.
pub fn put_number(out: &mut Vec<u8>, number: u64, value: u64) {
    put_varint(out, number << 3);
    put_varint(out, value);
}

/// The tag and length of a field whose `length` bytes the caller writes next.
pub fn put_header(out: &mut Vec<u8>, number: u64, length: usize) {
    put_varint(out, number << 3 | 2);
    put_varint(out, length as u64);
}

/// Appends a string, bytes or message field.
pub fn put_bytes(out: &mut Vec<u8>, number: u64, bytes: &[u8]) {
    put_header(out, number, bytes.len());
    out.extend_from_slice(bytes);
}

/// The size of a length-delimited field with a number below 16.
pub fn field_size(length: usize) -> usize {
    2 + length.max(1).ilog2() as usize / 7 + length
}

/// Splits an enveloped object into its type and its message.
pub fn unwrap(enveloped: &[u8]) -> Result<(Kind, &[u8]), Malformed> {
    let envelope = enveloped.strip_prefix(MAGIC).ok_or_else(|| Malformed::new("not Kubernetes protobuf"))?;
    let kind = Kind { api_version: text_at(envelope, &[1, 1])?.into(), name: text_at(envelope, &[1, 2])?.into() };
    let message = repeated(envelope, 2).next().ok_or_else(|| Malformed::new("a protobuf envelope has no object"))??;
    Ok((kind, message))
}

/// The envelope up to where a message of `length` bytes begins.
pub fn envelope_head(api_version: &str, kind: &str, length: usize) -> Vec<u8> {
    let mut types = Vec::new();
    put_bytes(&mut types, 1, api_version.as_bytes());
    put_bytes(&mut types, 2, kind.as_bytes());
    let mut out = MAGIC.to_vec();
    put_bytes(&mut out, 1, &types);
    put_header(&mut out, 2, length);
    out
}

/// The message in Kubernetes' envelope, as a standalone object is sent.
pub fn wrap(kind: &Kind, message: &[u8]) -> Vec<u8> {
    [&envelope_head(&kind.api_version, &kind.name, message.len()), message].concat()
}

/// The same envelope around another message.
pub fn rewrap(enveloped: &[u8], message: &[u8]) -> Result<Vec<u8>, Malformed> {
    Ok([MAGIC, &splice(enveloped.strip_prefix(MAGIC).unwrap_or_default(), &[2], message)?].concat())
}
