//! How the services above the cache hear of what happens in it.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::entry::Key;
use crate::{api::Object, collection::Batch};

/// Each method is called at once, before any reader runs again. It may call the cache, and must not block.
pub trait Observer: Send + Sync {
    /// The batch has been applied to the collection of `key`.
    fn collection_changed(&self, _key: &Key, _batch: &Batch) {}

    /// The cloud is another cluster. The store's tables, the collections and their rewriters are gone.
    fn cluster_changed(&self) {}

    /// What [`Policy::excludes`](super::Policy::excludes) says has changed.
    fn rules_changed(&self) {}

    /// Garbage has been collected, with these as the node's pods in the cloud.
    fn garbage_collected(&self, _pods: &[Object]) {}
}

/// Observers hold the cache, so it holds them weakly.
#[derive(Default)]
pub struct Observers(Mutex<Arc<[Weak<dyn Observer>]>>);

impl Observers {
    /// It is told for as long as it lives.
    pub fn add(&self, observer: Weak<dyn Observer>) {
        let mut all = self.0.lock();
        *all = all.iter().cloned().chain([observer]).collect();
    }

    /// In the order in which they were added.
    pub fn tell(&self, news: impl Fn(&dyn Observer)) {
        let all = Arc::clone(&self.0.lock());
        for observer in all.iter().filter_map(Weak::upgrade) {
            news(&*observer);
        }
    }
}
