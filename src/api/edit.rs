//! Passes the objects of an encoded reply or watch through a function, keeping the bytes around them.

use bytes::Bytes;

use super::{
    Encoding, Field, Kind, Malformed, Object, Part,
    form::Chunks,
    list::gather,
    proto,
    watch::{self, Change},
};

/// What is shown in an object's place. `None` hides it.
pub type Edit<'a> = &'a dyn Fn(&Object) -> Option<Object>;

/// Whether a body holds the resource's own objects, rather than a Table, metadata or a Status.
fn is_whole(kind: &Kind) -> bool {
    !kind.api_version.starts_with("meta.k8s.io/") && kind.name != "Status"
}

fn open(encoding: Encoding, body: &Bytes) -> Result<(Kind, Part), Malformed> {
    if encoding == Encoding::Protobuf {
        let (kind, message) = proto::unwrap(body)?;
        return Ok((kind, Part::new(encoding, body.slice_ref(message))));
    }
    let whole = Part::new(encoding, body.clone());
    Ok((Kind { api_version: whole.text(Field("apiVersion", 0))?, name: whole.text(Field("kind", 0))? }, whole))
}

fn close(encoding: Encoding, body: &[u8], edited: &Part) -> Result<Bytes, Malformed> {
    match encoding {
        Encoding::Json => Ok(edited.bytes().clone()),
        Encoding::Protobuf => Ok(proto::rewrap(body, edited.bytes())?.into()),
    }
}

fn apply(part: Part, edit: Edit) -> Result<Option<Part>, Malformed> {
    let object = part.to_object()?;
    Ok(edit(&object).map(|shown| if shown.is(&object) { part } else { Part::of(&shown) }))
}

/// One object that names its kind. `None` if it is hidden.
pub fn standalone(encoding: Encoding, body: &Bytes, edit: Edit) -> Result<Option<Bytes>, Malformed> {
    match open(encoding, body)? {
        (kind, object) if is_whole(&kind) => {
            apply(object, edit)?.map(|shown| close(encoding, body, &shown)).transpose()
        }
        _ => Ok(Some(body.clone())),
    }
}

/// A list, and its resourceVersion. Items that stay as they are are not copied until they are sent.
pub fn list(encoding: Encoding, body: &Bytes, edit: Edit) -> Result<(Chunks, u64), Malformed> {
    const ITEMS: Field = Field("items", 2);
    let unchanged = || Box::new(std::iter::once(Ok(body.clone())));
    let (kind, list) = open(encoding, body)?;
    if !is_whole(&kind) {
        return Ok((unchanged(), 0));
    }
    let version = list.get(Field::METADATA)?.text(Field("resourceVersion", 2))?.parse().unwrap_or(0);
    let old = list.list(ITEMS)?;
    let shown = old.iter().filter_map(|item| apply(item.clone(), edit).transpose()).collect::<Result<Vec<_>, _>>()?;
    let (Some(first), Some(last), false) = (old.first(), old.last(), shown == old) else {
        return Ok((unchanged(), version));
    };
    let items = shown.iter().map(|item| item.bytes().clone());
    let pieces: Vec<Bytes> = match encoding {
        Encoding::Json => {
            let offset = |item: &Part| item.bytes().as_ptr().addr() - body.as_ptr().addr();
            let joined = items.flat_map(|item| [Bytes::from_static(b","), item]).skip(1);
            let (head, tail) = (body.slice(..offset(first)), body.slice(offset(last) + last.bytes().len()..));
            [head].into_iter().chain(joined).chain([tail]).collect()
        }
        Encoding::Protobuf => {
            let metadata = list.with_list(ITEMS, &[])?.bytes().clone();
            let length = metadata.len() + items.clone().map(|item| proto::field_size(item.len())).sum::<usize>();
            let fields = items.flat_map(|item| {
                let mut header = Vec::new();
                proto::put_header(&mut header, ITEMS.1, item.len());
                [header.into(), item]
            });
            let head = proto::envelope_head(&kind.api_version, &kind.name, length);
            [head.into(), metadata].into_iter().chain(fields).collect()
        }
    };
    Ok((Box::new(gather(pieces.into_iter().map(Ok))), version))
}

/// One frame of a watch, from [`watch::Decoder::take_frame`]. The client may hold an object that is
/// hidden now, so a change to one becomes a deletion.
pub fn frame(encoding: Encoding, frame: &Bytes, edit: Edit) -> Result<Option<Bytes>, Malformed> {
    let (event_type, object) = watch::split(encoding, frame)?;
    let Some(change) = Change::named(event_type) else { return Ok(Some(watch::frame(encoding, event_type, object))) };
    Ok(match (standalone(encoding, &frame.slice_ref(object), edit)?, change) {
        (Some(shown), _) => Some(watch::change_frame(encoding, change, &shown)),
        (None, Change::Added) => None,
        (None, _) => Some(watch::change_frame(encoding, Change::Deleted, object)),
    })
}

/// An object in protobuf without its `managedFields`. In an update the API server then keeps those it has.
pub fn without_managed_fields(body: &Bytes) -> Result<Bytes, Malformed> {
    let (_, object) = open(Encoding::Protobuf, body)?;
    let metadata = object.get(Field::METADATA)?.with_list(Field("managedFields", 17), &[])?;
    close(Encoding::Protobuf, body, &object.with(Field::METADATA, &metadata)?)
}
