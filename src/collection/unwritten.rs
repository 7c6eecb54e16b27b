//! The items that a reply has yet to write. They cost nothing while the collection has them too.
//! Once it has newer ones they are charged to the reply's caller, and a reply without room ends.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::subscription::{Batch, BatchKind};
use crate::{api::Malformed, budget::Charge};

/// Yields an error if the reply has been ended. A collection can free it even while nobody polls it.
pub struct Unwritten<T>(Option<Arc<Mutex<Rest<T>>>>);

struct Rest<T> {
    /// `None` once the reply has been ended.
    items: Option<Box<dyn Iterator<Item = T> + Send>>,
    /// The collection's, when the items were taken from it.
    version: u64,
    size: usize,
    /// The node has none.
    charge: Option<Charge>,
}

impl<T> Iterator for Unwritten<T> {
    type Item = Result<T, Malformed>;

    fn next(&mut self) -> Option<Self::Item> {
        let next = match &mut self.0.as_ref()?.lock().items {
            Some(items) => items.next().map(Ok),
            None => Some(Err(Malformed::new("this caller has too many replies that it does not read"))),
        };
        if !matches!(next, Some(Ok(_))) {
            self.0 = None;
        }
        next
    }
}

trait Reader: Send + Sync {
    /// `None` means that the collection has none of the items any more.
    fn note(&self, batch: Option<&Batch>);
}

impl<T> Reader for Mutex<Rest<T>> {
    fn note(&self, batch: Option<&Batch>) {
        let Rest { items, version, size, charge } = &mut *self.lock();
        let Some(counted) = charge else { return };
        let replaced = batch.map_or(*size, |batch| {
            let previous = batch.events.iter().filter_map(|event| event.previous.as_ref());
            previous.filter(|item| item.version() <= *version).map(|item| item.bytes().len()).sum()
        });
        if !counted.try_add(replaced.min(*size - counted.bytes())) {
            (*items, *charge) = (None, None);
        }
    }
}

/// The replies under way from one collection.
#[derive(Default)]
pub struct Readers(Vec<Weak<dyn Reader>>);

impl Readers {
    /// `items` hold at most `size` bytes of the collection as it was at `version`.
    pub fn add<T: 'static>(
        &mut self,
        items: impl Iterator<Item = T> + Send + 'static,
        version: u64,
        size: usize,
        charge: Option<Charge>,
    ) -> Unwritten<T> {
        let is_charged = charge.is_some();
        let rest = Arc::new(Mutex::new(Rest { items: Some(Box::new(items)), version, size, charge }));
        if is_charged {
            self.0.retain(|reader| reader.strong_count() > 0);
            self.0.push(Arc::downgrade(&rest) as _);
        }
        Unwritten(Some(rest))
    }

    /// Tells each reply that is being written what the batch has replaced.
    pub fn note(&self, batch: &Batch) {
        self.note_all(Some(batch).filter(|batch| batch.kind != BatchKind::Reset));
    }

    fn note_all(&self, batch: Option<&Batch>) {
        self.0.iter().filter_map(Weak::upgrade).for_each(|reader| reader.note(batch));
    }
}

impl Drop for Readers {
    fn drop(&mut self) {
        self.note_all(None);
    }
}
