//! The forms in which held objects can be given: whole, as metadata, or as a Table.

use bytes::Bytes;
use serde_json::{Value, json};

use super::{
    Accept, Encoding, Field, Format, Kind, Malformed, Object, Part, Shape, list::List, proto, schema, table, transcode,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Objects(Encoding, Shape),
    /// With this much of each object in its row.
    Table(Option<Shape>),
}

impl Form {
    pub fn encoding(self) -> Encoding {
        match self {
            Self::Objects(encoding, _) => encoding,
            Self::Table(_) => Encoding::Json,
        }
    }
}

pub type Chunks = Box<dyn Iterator<Item = Result<Bytes, Malformed>> + Send>;

fn metadata_kind() -> Kind {
    Kind::new("meta.k8s.io/v1", "PartialObjectMetadata")
}

impl Format {
    /// The best form that the client takes and these items can be given in.
    pub fn negotiate(&self, accept: &Accept) -> Option<Form> {
        let whole = self.shape()? == Shape::Whole;
        accept.forms().find(|&form| match form {
            Form::Objects(encoding, Shape::Whole) => {
                whole && (encoding == self.encoding || schema::of(&self.kind).is_some())
            }
            Form::Objects(_, Shape::Metadata) => true,
            Form::Table(_) => {
                table::is_printable(&self.kind) && (self.encoding == Encoding::Json || schema::of(&self.kind).is_some())
            }
        })
    }

    /// Whether a form is the objects as they are held, apart from their encoding.
    pub fn keeps_shape(&self, form: Form) -> bool {
        matches!(form, Form::Objects(_, shape) if Some(shape) == self.shape())
    }

    /// The kind that a watch's bookmarks name. A watch of Tables gets none.
    pub fn kind_in(&self, form: Form) -> Option<Kind> {
        match form {
            Form::Objects(_, Shape::Whole) => Some(self.kind.clone()),
            Form::Objects(_, Shape::Metadata) => Some(metadata_kind()),
            Form::Table(_) => None,
        }
    }

    /// One object as a get or a watch event holds it.
    pub fn present(&self, object: &Object, form: Form) -> Result<Bytes, Malformed> {
        match form {
            Form::Objects(to, Shape::Whole) => self.standalone(object, to),
            Form::Objects(to, Shape::Metadata) => {
                Format::new(to, metadata_kind()).standalone(&metadata_only(object, to)?, to)
            }
            Form::Table(rows) => self.table(&List::new(self.clone(), object.version(), vec![object.clone()]), rows),
        }
    }

    fn table(&self, list: &List, rows: Option<Shape>) -> Result<Bytes, Malformed> {
        let row = |object: &Object| {
            let whole: Value = serde_json::from_slice(&self.standalone(object, Encoding::Json)?)?;
            let cells = table::cells(&self.kind, &whole, jiff::Timestamp::now());
            let shown = match rows {
                Some(Shape::Whole) => whole,
                Some(Shape::Metadata) => metadata_json(&whole),
                None => Value::Null,
            };
            Ok(json!({"cells": cells, "object": shown}))
        };
        let rows = list.items.iter().map(row).collect::<Result<Value, Malformed>>()?;
        let table = json!({"kind": "Table", "apiVersion": "meta.k8s.io/v1", "metadata": list.json_metadata(), "columnDefinitions": table::columns(&self.kind), "rows": rows});
        Ok(table.to_string().into())
    }
}

impl List {
    pub fn present(self, form: Form) -> Result<Chunks, Malformed> {
        Ok(match form {
            Form::Objects(to, Shape::Whole) => self.encode(to),
            Form::Objects(to, Shape::Metadata) => {
                let items = self.items.iter().map(|object| metadata_only(object, to)).collect::<Result<_, _>>()?;
                Self { format: Format::new(to, metadata_kind()), items, ..self }.encode(to)
            }
            Form::Table(rows) => Box::new(std::iter::once(Ok(self.format.table(&self, rows)?))),
        })
    }
}

fn metadata_json(object: &Value) -> Value {
    json!({"kind": "PartialObjectMetadata", "apiVersion": "meta.k8s.io/v1", "metadata": object["metadata"]})
}

fn metadata_only(object: &Object, to: Encoding) -> Result<Object, Malformed> {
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
