//! A cache without a cloud or a disk, for the unit tests of the services above it.

use std::sync::Arc;

use serde_json::Value;

use super::{Cache, CacheConfig, Key};
use crate::{
    api::{Encoding, Format, Kind, Object, list::List},
    store::Store,
    sys::tasks::Tasks,
    upstream::{Link, Reachability},
};

/// The name of the fixture's node.
pub const NODE: &str = "n1";

/// A cache and what it was made from.
pub struct Fixture {
    pub cache: Arc<Cache>,
    /// It is down until a test says otherwise.
    pub cloud: Arc<Link>,
    pub store: Store,
    pub tasks: Tasks,
}

impl Fixture {
    pub fn new() -> Self {
        let config =
            CacheConfig { only_shared: false, namespace: "kube-system".into(), ..CacheConfig::of_the_manager() };
        let cloud = Link::without_servers();
        cloud.set_reachability(Reachability::Down);
        let store = Store::forgetful();
        let tasks = Tasks::default();
        let cache = Cache::load(NODE, config, &cloud, &store, &tasks);
        Self { cache, cloud, store, tasks }
    }

    /// Gives the cache a list, as a feed would.
    pub fn list(&self, key: &Key, version: u64, objects: &[Value]) {
        let at_version = |object: &Value| {
            let mut object = object.clone();
            object["metadata"]["resourceVersion"] = version.to_string().into();
            Object::from_json(&object).unwrap()
        };
        let format = Format::new(Encoding::Json, Kind::new("v1", "Any"));
        let entry = self.cache.find_or_make(key.clone()).unwrap();
        self.cache.replace(&entry, List::new(format, version, objects.iter().map(at_version).collect()));
    }

    /// What a client is shown of an object, which is named as `namespace/name`.
    pub fn shown(&self, key: &Key, object: &str) -> Value {
        self.cache.entry(key).unwrap().collection.get(object).unwrap().to_json().unwrap()
    }

    /// Lets the services' tasks run.
    pub async fn run_tasks(&self) {
        for _ in 0..10 {
            tokio::task::yield_now().await;
        }
    }
}
