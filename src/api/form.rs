//! The forms in which held objects can be given: whole, as metadata, or as a Table.

use bytes::Bytes;
use serde_json::{Value, json};

use super::{
    Accept, Encoding, Field, Format, Kind, Malformed, Object, Part, Shape, list::List, proto, schema, table, transcode,
};

/// How a reply presents its objects.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Objects(Encoding, Shape),
    /// With this much of each object in its row.
    Table(Option<Shape>),
}

impl Form {
    /// A Table is always JSON.
    pub fn encoding(self) -> Encoding {
        match self {
            Self::Objects(encoding, _) => encoding,
            Self::Table(_) => Encoding::Json,
        }
    }

    /// The best form that the client takes and items of this format can be given in, whatever fields they have.
    pub fn negotiate(format: &Format, accept: &Accept) -> Option<Self> {
        Self::negotiate_for(format, accept, Vec::new)
    }

    /// The same for these items, of which no field may be lost. They are asked for only if they would be converted.
    pub fn negotiate_for(format: &Format, accept: &Accept, items: impl Fn() -> Vec<Object>) -> Option<Self> {
        let whole = format.shape()? == Shape::Whole;
        let converts =
            || schema::of(&format.kind).is_some_and(|table| items().iter().all(|item| is_covered(table, item)));
        accept.forms().find(|&form| match form {
            Self::Objects(to, Shape::Whole) => whole && (to == format.encoding || converts()),
            Self::Objects(to, Shape::Metadata) => to == format.encoding || items().iter().all(has_known_metadata),
            Self::Table(_) => table::is_printable(&format.kind) && (format.encoding == Encoding::Json || converts()),
        })
    }

    /// Whether this form is the objects as they are held, apart from their encoding.
    pub fn keeps_shape_of(self, format: &Format) -> bool {
        matches!(self, Self::Objects(_, shape) if Some(shape) == format.shape())
    }

    /// The kind that a watch's bookmarks name. A watch of Tables gets none.
    pub fn kind_of(self, format: &Format) -> Option<Kind> {
        match self {
            Self::Objects(_, Shape::Whole) => Some(format.kind.clone()),
            Self::Objects(_, Shape::Metadata) => Some(metadata_kind()),
            Self::Table(_) => None,
        }
    }

    /// One object as a get or a watch event holds it.
    pub fn present(self, format: &Format, object: &Object) -> Result<Bytes, Malformed> {
        match self {
            Self::Objects(to, Shape::Whole) => format.standalone(object, to),
            Self::Objects(to, Shape::Metadata) => {
                Format::new(to, metadata_kind()).standalone(&metadata_only(object, to)?, to)
            }
            Self::Table(rows) => {
                table_of(format, &List::new(format.clone(), object.version(), vec![object.clone()]), rows)
            }
        }
    }

    /// A whole list, in pieces that are encoded as they are taken.
    pub fn present_list(self, list: List) -> Result<Chunks, Malformed> {
        Ok(match self {
            Self::Objects(to, Shape::Whole) => list.encode(to),
            Self::Objects(to, Shape::Metadata) => {
                let items = list.items.iter().map(|object| metadata_only(object, to)).collect::<Result<_, _>>()?;
                List { format: Format::new(to, metadata_kind()), items, ..list }.encode(to)
            }
            Self::Table(rows) => Box::new(std::iter::once(Ok(table_of(&list.format, &list, rows)?))),
        })
    }
}

/// A reply's body, made piece by piece as it is written.
pub type Chunks = Box<dyn Iterator<Item = Result<Bytes, Malformed>> + Send>;

fn covers(table: schema::Message, encoding: Encoding, bytes: &[u8]) -> bool {
    match encoding {
        Encoding::Protobuf => transcode::covers_message(table, bytes),
        Encoding::Json => serde_json::from_slice(bytes).is_ok_and(|object| transcode::covers_json(table, &object)),
    }
}

fn is_covered(table: schema::Message, object: &Object) -> bool {
    covers(table, object.encoding(), object.bytes())
}

fn has_known_metadata(object: &Object) -> bool {
    let metadata = Part::of(object).get(Field::METADATA);
    metadata.is_ok_and(|metadata| covers(schema::METADATA, object.encoding(), metadata.bytes()))
}

fn metadata_kind() -> Kind {
    Kind::new("meta.k8s.io/v1", "PartialObjectMetadata")
}

fn metadata_json(object: &Value) -> Value {
    json!({"kind": "PartialObjectMetadata", "apiVersion": "meta.k8s.io/v1", "metadata": object["metadata"]})
}

fn metadata_only(object: &Object, to: Encoding) -> Result<Object, Malformed> {
    if to != object.encoding() && !has_known_metadata(object) {
        return Err(transcode::newer_field());
    }
    let message = match (object.encoding(), to) {
        (Encoding::Protobuf, Encoding::Protobuf) => proto::splice(&[], &[1], proto::bytes_at(object.bytes(), &[1])?)?,
        (Encoding::Json, _) => {
            // The rest may be nested too deeply to decode.
            let metadata = Part::of(object).get(Field::METADATA)?;
            let alone = metadata
                .blank()
                .with_text(Field("kind", 0), "PartialObjectMetadata")?
                .with_text(Field("apiVersion", 0), "meta.k8s.io/v1")?;
            let alone = alone.with(Field::METADATA, &metadata)?.to_object()?;
            if to == Encoding::Json {
                return Ok(alone);
            }
            transcode::write_message(schema::METADATA_ONLY, &alone.to_json()?)?
        }
        (_, Encoding::Json) => return Object::from_json(&metadata_json(&object.read(schema::METADATA_ONLY)?)),
    };
    Object::from_item(to, &message)
}

fn table_of(format: &Format, list: &List, rows: Option<Shape>) -> Result<Bytes, Malformed> {
    let row = |object: &Object| {
        let whole: Value = serde_json::from_slice(&format.standalone(object, Encoding::Json)?)?;
        let cells = table::cells(&format.kind, &whole, jiff::Timestamp::now());
        let shown = match rows {
            Some(Shape::Whole) => whole,
            Some(Shape::Metadata) => metadata_json(&whole),
            None => Value::Null,
        };
        Ok(json!({"cells": cells, "object": shown}))
    };
    let rows = list.items.iter().map(row).collect::<Result<Value, Malformed>>()?;
    let table = json!({"kind": "Table", "apiVersion": "meta.k8s.io/v1", "metadata": list.json_metadata(), "columnDefinitions": table::columns(&format.kind), "rows": rows});
    Ok(table.to_string().into())
}
