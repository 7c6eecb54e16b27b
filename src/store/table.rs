//! A durable map of small values: in memory, with one document per entry.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use serde::{Serialize, de::DeserializeOwned};

use super::{Document, Rendered, Store, Urgency};

/// Reads come from memory. A write reaches the disk as soon as its urgency asks.
pub struct Table<V> {
    store: Store,
    prefix: String,
    /// With the store's generation that they belong to.
    entries: Mutex<(u64, BTreeMap<String, Arc<V>>)>,
}

impl<V: Serialize + Send + Sync> Document for V {
    fn render(&self, _: &[u64]) -> Option<Rendered> {
        Some(Rendered { head: serde_json::to_vec(self).ok()?, parts: Vec::new() })
    }
}

impl<V: Serialize + DeserializeOwned + Send + Sync + 'static> Table<V> {
    /// Takes the documents under `name/` from the store. One that does not parse is left out.
    pub fn load(store: &Store, name: &str) -> Self {
        let prefix = format!("{name}/");
        let entries = store.take(&prefix).into_iter().filter_map(|stored| {
            let value: Arc<V> = Arc::new(serde_json::from_slice(&stored.head).ok()?);
            store.track(&stored.name, &(Arc::clone(&value) as _));
            Some((stored.name[prefix.len()..].to_owned(), value))
        });
        Self { store: store.clone(), entries: Mutex::new((store.queue.generation(), entries.collect())), prefix }
    }

    fn entries(&self) -> MappedMutexGuard<'_, BTreeMap<String, Arc<V>>> {
        let (generation, mut entries) = (self.store.queue.generation(), self.entries.lock());
        if entries.0 < generation {
            *entries = (generation, BTreeMap::new());
        }
        MutexGuard::map(entries, |entries| &mut entries.1)
    }

    /// The value under a key.
    pub fn get(&self, key: &str) -> Option<Arc<V>> {
        self.entries().get(key).cloned()
    }

    /// The entries whose keys begin with `prefix`, in key order.
    pub fn scan(&self, prefix: &str) -> Vec<(String, Arc<V>)> {
        let entries = self.entries();
        let found = entries.range(prefix.to_owned()..).take_while(|(key, _)| key.starts_with(prefix));
        found.map(|(key, value)| (key.clone(), Arc::clone(value))).collect()
    }

    /// Adds up a measure of the entries whose keys begin with `prefix`.
    pub fn sum(&self, prefix: &str, measure: impl Fn(&str, &V) -> usize) -> usize {
        let entries = self.entries();
        let found = entries.range(prefix.to_owned()..).take_while(|(key, _)| key.starts_with(prefix));
        found.map(|(key, value)| measure(key, value)).sum()
    }

    /// The first entry, in key order, whose value is wanted.
    pub fn find(&self, wanted: impl Fn(&V) -> bool) -> Option<(String, Arc<V>)> {
        self.entries().iter().find(|(_, value)| wanted(value)).map(|(key, value)| (key.clone(), Arc::clone(value)))
    }

    /// How many entries it has.
    pub fn count(&self) -> usize {
        self.entries().len()
    }

    /// Adds or replaces an entry.
    pub fn put(&self, key: &str, value: V, urgency: Urgency) {
        let (value, mut entries) = (Arc::new(value), self.entries());
        entries.insert(key.into(), Arc::clone(&value));
        self.store.save(&format!("{}{key}", self.prefix), urgency, value);
    }

    /// How soon an entry's last change is to be committed. `None` if it does not wait.
    pub fn urgency_of(&self, key: &str) -> Option<Urgency> {
        self.store.queue.urgency_of(&format!("{}{key}", self.prefix))
    }

    /// The removal is on disk within a second.
    pub fn remove(&self, key: &str) {
        self.remove_within(key, Urgency::Second);
    }

    /// The removal is on disk as soon as `urgency` asks.
    pub fn remove_within(&self, key: &str, urgency: Urgency) {
        let mut entries = self.entries();
        if entries.remove(key).is_some() {
            self.store.remove(&format!("{}{key}", self.prefix), urgency);
        }
    }

    /// Removes the entries that `keep` rejects.
    pub fn retain(&self, keep: impl Fn(&str, &V) -> bool) {
        self.scan("").iter().filter(|(key, value)| !keep(key, value)).for_each(|(key, _)| self.remove(key));
    }

    /// Removes entries until `limit` are left: those of lowest rank, of whichever owner has the most.
    /// It then removes a sixteenth more, so that a full table is not sorted for each new entry.
    pub fn trim_fairly<R: Ord>(&self, limit: usize, owner: impl Fn(&str, &V) -> String, rank: impl Fn(&V) -> R) {
        if self.count() <= limit {
            return;
        }
        let mut entries = self.scan("");
        entries.sort_by_cached_key(|(_, value)| std::cmp::Reverse(rank(value)));
        let mut owners = BTreeMap::<String, Vec<String>>::new();
        for (key, value) in entries {
            owners.entry(owner(&key, &value)).or_default().push(key);
        }
        while self.count() > limit - limit / 16
            && let Some(key) = owners.values_mut().max_by_key(|keys| keys.len()).and_then(Vec::pop)
        {
            self.remove(&key);
        }
    }
}

/// For `#[serde(with)]` on a `Bytes` field of a table's value.
pub mod base64_bytes {
    use base64::prelude::{BASE64_STANDARD, Engine};
    use bytes::Bytes;
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    /// Bytes as a base64 string.
    pub fn serialize<S: Serializer>(bytes: &Bytes, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
    }

    /// Bytes from a base64 string.
    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Bytes, D::Error> {
        BASE64_STANDARD.decode(String::deserialize(deserializer)?).map(Bytes::from).map_err(D::Error::custom)
    }
}
