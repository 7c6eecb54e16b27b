//! The little that the manager holds of each object of one resource, kept current by a watch.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::StreamExt;
use kube::{ResourceExt, api::DynamicObject, runtime::watcher};
use parking_lot::{RwLock, RwLockReadGuard};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::cluster::{CallError, Watch};
use crate::{
    api::Object,
    sys::{backoff::Backoff, heap, retries::Retry},
};

const PAUSES: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(10));
/// A resumed watch says nothing until there is a change. Any attempt to resume has failed by this time.
const QUIET: Duration = Duration::from_secs(45);

/// By `namespace/name`, or by the name alone.
pub type Views<V> = BTreeMap<Box<str>, V>;

/// A view of each object. It is empty until the first list is whole.
pub struct Mirror<V> {
    views: RwLock<Views<V>>,
    /// Whether it has been listed. It is marked at each change of a view.
    is_listed: watch::Sender<bool>,
}

impl<V> Default for Mirror<V> {
    fn default() -> Self {
        Self { views: RwLock::default(), is_listed: watch::Sender::default() }
    }
}

/// Under which a mirror holds it.
pub fn key_of(object: &DynamicObject) -> Box<str> {
    Object::key_of(object.metadata.namespace.as_deref().unwrap_or_default(), &object.name_any()).into()
}

impl<V: PartialEq> Mirror<V> {
    /// The watch waits while this is held.
    pub fn views(&self) -> RwLockReadGuard<'_, Views<V>> {
        self.views.read()
    }

    /// Marked at each change of a view.
    pub fn changes(&self) -> watch::Receiver<bool> {
        self.is_listed.subscribe()
    }

    /// Waits until the first list is whole.
    pub async fn until_listed(&self) {
        let _ = self.changes().wait_for(|is_listed| *is_listed).await;
    }

    /// Takes what a watch or the reply to a write says of one object.
    pub fn set(&self, key: Box<str>, view: Option<V>) {
        let mut views = self.views.write();
        if views.get(&key) != view.as_ref() {
            match view {
                Some(view) => views.insert(key, view),
                None => views.remove(&key),
            };
            self.is_listed.send_modify(|_| {});
        }
    }

    /// For when nothing follows it any more.
    pub fn clear(&self) {
        self.views.write().clear();
        self.is_listed.send_replace(false);
    }

    /// Runs for ever. An object for which `view` gives nothing is left out.
    pub async fn follow(self: Arc<Self>, mut watch: Watch, view: fn(&DynamicObject) -> Option<V>) {
        let (retry, mut backoff, mut listed) = (Retry::default(), Backoff::new(PAUSES.0, PAUSES.1), Views::new());
        loop {
            match timeout(QUIET, watch.events.next()).await {
                Ok(None) => return,
                // The watcher lists again by itself, as after each restart of an API server.
                Ok(Some(Err(watcher::Error::WatchError(status)))) if status.code == 410 => {
                    sleep(backoff.next_pause()).await;
                    continue;
                }
                Ok(Some(Err(error))) => {
                    retry.failed(format_args!("follow {}", watch.resource), cause(error));
                    sleep(backoff.next_pause()).await;
                    continue;
                }
                // This comes before each attempt to list.
                Ok(Some(Ok(watcher::Event::Init))) => {
                    listed.clear();
                    continue;
                }
                Ok(Some(Ok(watcher::Event::InitApply(object)))) => {
                    listed.extend(view(&object).map(|view| (key_of(&object), view)));
                    continue;
                }
                Ok(Some(Ok(watcher::Event::InitDone))) => {
                    *self.views.write() = std::mem::take(&mut listed);
                    self.is_listed.send_replace(true);
                    heap::trim();
                }
                Ok(Some(Ok(watcher::Event::Apply(object)))) => self.set(key_of(&object), view(&object)),
                Ok(Some(Ok(watcher::Event::Delete(object)))) => self.set(key_of(&object), None),
                Err(_) => {}
            }
            retry.succeeded();
            backoff.reset();
        }
    }
}

/// What has made a watch fail.
pub fn cause(error: watcher::Error) -> CallError {
    match error {
        watcher::Error::InitialListFailed(error)
        | watcher::Error::WatchStartFailed(error)
        | watcher::Error::WatchFailed(error) => error.into(),
        watcher::Error::WatchError(status) => kube::Error::Api(status).into(),
        other => CallError::Failed(other.to_string()),
    }
}
