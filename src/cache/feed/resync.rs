//! Gets a new list for less than its download: from a list of metadata, what is held, and the objects that differ.

use std::{collections::BTreeSet, io::Write};

use bytes::Bytes;
use flate2::{Compression, write::DeflateEncoder};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::{machine::Failure, reader::Reader};
use crate::{
    api::{Encoding, Field, Malformed, Object, Part, Shape, list::List},
    upstream,
};

/// The API server compresses no smaller reply.
const GZIP_FROM: usize = 128 << 10;
/// About what a request costs beside the objects in its reply.
const REQUEST_BYTES: usize = 400;
const SAMPLE_BYTES: usize = 64 << 10;
/// More requests would take longer than the list, and cost the API server more.
const FETCH_LIMIT: usize = 256;
const FETCHES_AT_ONCE: usize = 8;

/// About what a list of these items costs on the link.
fn cost(items: &[Bytes]) -> usize {
    let size: usize = items.iter().map(Bytes::len).sum();
    if size < GZIP_FROM {
        return REQUEST_BYTES + size;
    }
    // The API server's own level.
    let mut sample = DeflateEncoder::new(std::io::sink(), Compression::fast());
    for item in items.iter().step_by(size / SAMPLE_BYTES) {
        let _ = sample.write_all(&item[..item.len().min(SAMPLE_BYTES)]);
    }
    let _ = sample.try_finish();
    REQUEST_BYTES + (size as f64 * sample.total_out() as f64 / sample.total_in().max(1) as f64) as usize
}

/// The cost of the whole list, if that of its metadata is clearly lower.
fn cost_to_beat(held: &[Object]) -> Option<usize> {
    let metadata = |item| Some(Part::of(item).get(Field::METADATA).ok()?.bytes().clone());
    let metadata = cost(&held.iter().map(metadata).collect::<Option<Vec<_>>>()?);
    let whole = cost(&Vec::from_iter(held.iter().map(|item| item.bytes().clone())));
    (metadata < whole / 5 * 4).then_some(whole)
}

/// Splits the listed objects into the held copies that are current, and those to fetch. `None` if fetching them costs more
/// than `whole`.
fn compare(held: &[Object], listed: Vec<Object>, whole: usize) -> Option<(Vec<Object>, Vec<Object>)> {
    let usual_size = held.iter().map(|item| item.bytes().len()).sum::<usize>() / held.len().max(1);
    let (held, mut current, mut missing, mut cost) = (BTreeSet::from_iter(held), Vec::new(), Vec::new(), 0);
    for listed in listed {
        match held.get(&listed) {
            Some(&copy) if copy.is_revision(&listed) => current.push(copy.clone()),
            copy => {
                cost += REQUEST_BYTES + copy.map_or(usual_size, |copy| copy.bytes().len());
                missing.push(listed);
            }
        }
    }
    (cost < whole && missing.len() <= FETCH_LIMIT).then_some((current, missing))
}

/// The API server's present list. `None` if it is better, or only possible, to download that whole.
pub async fn list(reader: Reader<'_>) -> Result<Option<List>, Failure> {
    match Box::pin(try_list(reader)).await {
        // The server may lack metadata lists or exact versions. If it refuses the caller, it will again.
        Err(Failure::Expired | Failure::Answered(_) | Failure::Broken(upstream::Error::Malformed(_))) => Ok(None),
        outcome => outcome,
    }
}

async fn try_list(reader: Reader<'_>) -> Result<Option<List>, Failure> {
    let key = &reader.entry.key;
    let Some(held) = reader.entry.collection.source_list().filter(|_| key.shape == Shape::Whole) else {
        return Ok(None);
    };
    let Some(whole) = cost_to_beat(&held.items) else { return Ok(None) };
    // In one piece, since a last page might be too small to be compressed.
    let listed = reader.page(&key.scope.uri(&[]), Shape::Metadata, Encoding::Protobuf, &mut reader.charge()).await?;
    let (version, is_whole) = (listed.version, listed.continue_token.is_empty());
    let compared = compare(&held.items, listed.items, whole).filter(|_| is_whole && version >= held.version);
    let Some((mut items, missing)) = compared else { return Ok(None) };

    let mut fetches = stream::iter(missing).map(|one| fetch(reader, one, version)).buffer_unordered(FETCHES_AT_ONCE);
    let mut charge = reader.charge();
    while let Some(item) = fetches.try_next().await? {
        if item.encoding() != held.format.encoding || !charge.try_add(item.bytes().len()) {
            return Ok(None);
        }
        items.push(item);
    }
    Ok(Some(List::new(held.format, version, items)).filter(|list| list.size() <= reader.size_limit()))
}

/// A list of one, since a get cannot ask for a version, and needs a right of its own.
async fn fetch(reader: Reader<'_>, listed: Object, version: u64) -> Result<Object, Failure> {
    let key = &reader.entry.key;
    let mut scope = key.scope.clone().with_field("metadata.name", listed.name());
    scope.namespace = listed.namespace().into();
    let uri = scope.uri(&[("resourceVersion", &version.to_string()), ("resourceVersionMatch", "Exact")]);
    let mut list = reader.page(&uri, Shape::Whole, key.encoding, &mut reader.charge()).await?;
    let found = list.items.pop().filter(|item| item.is_revision(&listed) && list.format.shape() == Some(Shape::Whole));
    Ok(found.ok_or_else(|| Malformed::new("an object is not the one that was listed"))?)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn noise(length: usize) -> String {
        std::iter::repeat_with(fastrand::alphanumeric).take(length).collect()
    }

    fn object(index: usize, version: u64, annotation: &str, data: &str) -> Object {
        let metadata = json!({"name": format!("o{index}"), "uid": format!("u{index}"),
            "resourceVersion": version.to_string(), "annotations": {"a": annotation}});
        Object::from_json(&json!({"metadata": metadata, "data": data})).unwrap()
    }

    #[test]
    fn metadata_is_listed_only_if_that_is_cheaper_on_the_link() {
        let is_cheaper = |count, annotation, data: &dyn Fn() -> String| {
            cost_to_beat(&Vec::from_iter((0..count).map(|index| object(index, 1, &noise(annotation), &data()))))
                .is_some()
        };
        assert!(is_cheaper(1, 0, &|| noise(1000)) && is_cheaper(1000, 20, &|| noise(1000)));
        assert!(!is_cheaper(0, 0, &|| noise(0)) && !is_cheaper(1, 0, &|| noise(20)));
        assert!(!is_cheaper(1000, 1000, &|| noise(100)));
        assert!(!is_cheaper(1000, 20, &|| "x".repeat(1000)), "only the whole list is large enough to be compressed");
    }

    #[test]
    fn what_differs_is_fetched_unless_the_list_costs_less() {
        let held = Vec::from_iter((0..4).map(|index| object(index, 5, "", &noise(1000))));
        let recreated = Object::from_json(&json!({"metadata": {"name": "o2", "uid": "new", "resourceVersion": "5"}}));
        let listed = vec![object(0, 5, "", ""), object(1, 6, "", ""), recreated.unwrap(), object(9, 7, "", "")];
        let (current, missing) = compare(&held, listed.clone(), 5000).unwrap();
        assert!(current.len() == 1 && current[0].is(&held[0]));
        assert_eq!(Vec::from_iter(missing.iter().map(Object::name)), ["o1", "o2", "o9"]);
        assert!(compare(&held, listed, 4000).is_none());
        let many = Vec::from_iter((0..=FETCH_LIMIT).map(|index| object(index, 9, "", "")));
        assert!(compare(&held, many, usize::MAX).is_none());
    }
}
