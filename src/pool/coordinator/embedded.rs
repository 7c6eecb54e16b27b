//! The default back end: changes are ordered in this process, and kept in the hub's own store.

use std::{collections::BTreeMap, sync::Arc};

use futures_util::{FutureExt, future::BoxFuture};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    backend::{Backend, Change, Guard},
    state::State,
};
use crate::{
    api::{
        Format, Object, Resource, Status,
        endpoints::{PodReport, ReportsByPod},
        list::List,
    },
    cache::{Layout, Superseded},
    store::{Document, Rendered, Store, Stored, Urgency},
};

const PREFIX: &str = "coordinator/";
/// More than the revisions that a crash can lose, for when the clock has gone back too.
const REVISION_GAP: u64 = 1 << 24;

#[derive(Clone, Serialize, Deserialize)]
enum Slot {
    Lease { key: String },
    Mirror { resource: String },
    Upload { node: String, resource: String },
    Corrections { node: String },
}

impl Slot {
    fn name(&self) -> String {
        match self {
            Self::Lease { key } => format!("{PREFIX}lease/{key}"),
            Self::Mirror { resource } => format!("{PREFIX}mirror/{resource}"),
            Self::Upload { node, resource } => format!("{PREFIX}node/{node}/{resource}"),
            Self::Corrections { node } => format!("{PREFIX}node/{node}/corrections"),
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Head {
    slot: Slot,
    version: u64,
    format: Option<Format>,
    value: Value,
    #[serde(default)]
    superseded: Superseded,
}

/// One slot as the state has it when it is committed.
struct StoredSlot(Arc<State>, Slot, Mutex<Layout>);

impl Document for StoredSlot {
    fn render(&self, on_disk: &[u64]) -> Option<Rendered> {
        let Self(state, slot, layout) = self;
        let (list, value, version) = match slot {
            Slot::Lease { key } => (None, state.leases.get(key)?, state.leases.version_of(key)),
            Slot::Mirror { resource } => {
                (Some(state.data.collection(&resource.parse().ok()?)?.source_list()?), Value::Null, 0)
            }
            Slot::Upload { node, resource } => {
                (Some(state.data.upload_of(node, &resource.parse().ok()?)?), Value::Null, 0)
            }
            Slot::Corrections { node } => (None, serde_json::to_value(state.data.corrections_of(node)?).ok()?, 0),
        };
        let (parts, superseded) =
            list.as_ref().map(|list| layout.lock().arrange(&list.items, on_disk)).unwrap_or_default();
        let version = list.as_ref().map_or(version, |list| list.version);
        let head = Head { slot: slot.clone(), version, format: list.map(|list| list.format), value, superseded };
        Some(Rendered { head: serde_json::to_vec(&head).ok()?, parts })
    }
}

fn read(stored: &Stored) -> Option<(Slot, u64, Change, Layout)> {
    let Head { slot, version, format, value, superseded } = serde_json::from_slice(&stored.head).ok()?;
    let mut layout = Layout::default();
    let list = || {
        let format = format?;
        let items;
        (layout, items) = Layout::read(stored, format.encoding, &superseded)?;
        Some(List::new(format, version, items))
    };
    let change = match slot.clone() {
        Slot::Lease { key } => Change::Lease { key, lease: Some(value) },
        Slot::Mirror { resource } => Change::Replace { resource: resource.parse().ok()?, list: list()?, rewind: true },
        Slot::Upload { node, resource } => Change::Upload { node, resource: resource.parse().ok()?, list: list()? },
        Slot::Corrections { node } => {
            Change::Correct { node, reaches: serde_json::from_value::<ReportsByPod>(value).ok()? }
        }
    };
    Some((slot, version, change, layout))
}

type Documents = BTreeMap<String, Arc<dyn Document>>;

/// The back end of a coordinator that has no etcd.
pub struct Embedded {
    state: Arc<State>,
    store: Store,
    instance: u64,
    /// The last revision, and every slot that is stored. The lock orders all changes.
    log: Mutex<(u64, Documents)>,
}

impl Embedded {
    /// Fills `state` from the store.
    pub fn load(state: &Arc<State>, store: &Store) -> Self {
        let (mut revision, mut kept) = (Timestamp::now().as_microsecond().max(1).cast_unsigned(), BTreeMap::new());
        // Leases get new versions, so that one from before a crash never matches by chance.
        for (slot, version, change, layout) in store.take(PREFIX).into_iter().filter_map(|stored| read(&stored)) {
            if matches!(slot, Slot::Lease { .. }) {
                revision = (revision + 1).max(version.saturating_add(REVISION_GAP));
            }
            state.apply(change, revision, true);
            let document: Arc<dyn Document> = Arc::new(StoredSlot(Arc::clone(state), slot.clone(), layout.into()));
            store.track(&slot.name(), &document);
            kept.insert(slot.name(), document);
        }
        Self {
            state: Arc::clone(state),
            store: store.clone(),
            instance: fastrand::u64(..),
            log: Mutex::new((revision, kept)),
        }
    }

    /// The slots that a change touches, and how soon that must be durable. Hubs send everything
    /// again after a restart, so only what a dead node or a dead leader left depends on this.
    fn touched(&self, change: &Change) -> (Vec<Slot>, Urgency) {
        let mirror = |resource: &Resource| vec![Slot::Mirror { resource: resource.to_string() }];
        let upload =
            |node: &str, resource: &Resource| Slot::Upload { node: node.into(), resource: resource.to_string() };
        let routine_if = |same| if same { Urgency::Hour } else { Urgency::Minute };
        match change {
            Change::Lease { key, lease } => {
                let holder = |lease: &Value| lease["spec"]["holderIdentity"].clone();
                let renews = self.state.leases.get(key).as_ref().map(holder) == lease.as_ref().map(holder);
                (vec![Slot::Lease { key: key.clone() }], routine_if(renews))
            }
            Change::Replace { resource, .. } | Change::Drop { resource } => (mirror(resource), Urgency::Second),
            Change::Append { resource, changes, .. } => (mirror(resource), routine_if(changes.is_empty())),
            Change::Upload { node, resource, list } => {
                let same = |old: List| old.items.iter().map(Object::uid).eq(list.items.iter().map(Object::uid));
                (vec![upload(node, resource)], routine_if(self.state.data.upload_of(node, resource).is_some_and(same)))
            }
            Change::Correct { node, reaches } => {
                let old = self.state.data.corrections_of(node).unwrap_or_default();
                let is_changed = |(_, report): &(&String, &PodReport)| !report.unchanged;
                let same = old.iter().filter(is_changed).eq(reaches.iter().filter(is_changed));
                (vec![Slot::Corrections { node: node.clone() }], routine_if(same))
            }
            Change::Forget { node } => {
                let uploads = [Resource::nodes(), Resource::pods()].map(|resource| upload(node, &resource));
                ([&uploads[..], &[Slot::Corrections { node: node.clone() }]].concat(), Urgency::Minute)
            }
        }
    }
}

impl Backend for Embedded {
    fn instance(&self) -> Option<u64> {
        Some(self.instance)
    }

    fn catch_up(&self) -> BoxFuture<'_, Result<(), Status>> {
        std::future::ready(Ok(())).boxed()
    }

    fn commit(&self, guards: Vec<Guard>, change: Change) -> BoxFuture<'_, Result<Option<u64>, Status>> {
        let (revision, kept) = &mut *self.log.lock();
        let committed = guards.iter().all(|guard| self.state.holds(guard)).then(|| {
            let (slots, urgency) = self.touched(&change);
            let removes =
                matches!(change, Change::Lease { lease: None, .. } | Change::Drop { .. } | Change::Forget { .. });
            *revision += 1;
            self.state.apply(change, *revision, false);
            for slot in slots {
                let name = slot.name();
                if removes {
                    kept.remove(&name);
                    self.store.remove(&name, urgency);
                } else {
                    let document = kept
                        .entry(name.clone())
                        .or_insert_with(|| Arc::new(StoredSlot(Arc::clone(&self.state), slot, Mutex::default())));
                    self.store.save(&name, urgency, Arc::clone(document));
                }
            }
            *revision
        });
        std::future::ready(Ok(committed)).boxed()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::spelling::assert_spelled;

    #[test]
    fn it_is_stored_as_released() {
        for (slot, name) in [
            (json!({"Lease": {"key": "a/b"}}), "coordinator/lease/a/b"),
            (json!({"Mirror": {"resource": "/v1/services"}}), "coordinator/mirror//v1/services"),
            (json!({"Upload": {"node": "n1", "resource": "/v1/pods"}}), "coordinator/node/n1//v1/pods"),
            (json!({"Corrections": {"node": "n1"}}), "coordinator/node/n1/corrections"),
        ] {
            assert_spelled::<Head>(
                json!({"slot": slot, "version": 7, "format": null, "value": {}, "superseded": [[1]]}),
            );
            assert_eq!(serde_json::from_value::<Slot>(slot).unwrap().name(), name);
        }
    }
}
