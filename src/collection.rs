//! The complete answer to one list, with a short history and its watchers. It is whole, or unknown.

mod inbox;
mod subscription;
#[cfg(test)]
mod tests;
mod transform;
mod unwritten;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use parking_lot::Mutex;

use crate::{
    api::{Accept, Filter, Form, Format, Object, list::List, watch::Change},
    budget::Charge,
};
use inbox::{Inbox, Sender};
pub use subscription::{Batch, BatchKind, Event, Start, Subscription, Update};
pub use transform::{ClientView, Transform};
use unwritten::Readers;
pub use unwritten::Unwritten;

/// A watch that resumes from before the history gets a 410, and lists from the hub.
const HISTORY_BYTES: usize = 1 << 20;
/// So many of its newest batches are searched for frames that no watcher needs any more.
const UNWRITTEN_BATCHES: usize = 4;

/// What the hub needs for an item beside its bytes: its key, its labels and its place in the set.
const ITEM_OVERHEAD: usize = 256;

/// How many local deletions are remembered for watches that resume.
const LOCAL_DELETIONS: usize = 1024;

/// Gives what readers see in place of an item, if that differs. It keeps the item's version.
pub type Rewriter = Arc<dyn Fn(&Object) -> Option<Object> + Send + Sync>;

/// The items of one list at one resourceVersion. Its readers give `None` while it is unknown.
#[derive(Default)]
pub struct Collection(Mutex<State>);

#[derive(Default)]
struct State {
    held: Option<Contents>,
    rewriter: Option<Rewriter>,
    watchers: Vec<Sender>,
    readers: Readers,
}

struct Contents {
    format: Arc<Format>,
    version: u64,
    /// No item has changed after this version.
    changed_at: u64,
    /// As the source gave them.
    items: BTreeSet<Object>,
    size: usize,
    rewriter: Option<Rewriter>,
    /// What it has made of the items.
    overrides: BTreeSet<Object>,
    /// The last state of each locally changed object, and the collection's version at the time.
    touched: BTreeMap<String, (u64, Change, Object)>,
    history: VecDeque<Arc<Batch>>,
    history_size: usize,
    /// The oldest version from which a watch can resume.
    floor: u64,
}

impl Collection {
    fn read<T>(&self, read: impl FnOnce(&Contents) -> T) -> Option<T> {
        self.0.lock().held.as_ref().map(read)
    }

    /// Its resourceVersion.
    pub fn version(&self) -> Option<u64> {
        self.read(|held| held.version)
    }

    /// The resourceVersion at which an item last changed. A bookmark does not move it.
    pub fn changed_at(&self) -> Option<u64> {
        self.read(|held| held.changed_at)
    }

    /// The kind and the encoding of its items.
    pub fn format(&self) -> Option<Arc<Format>> {
        self.read(|held| Arc::clone(&held.format))
    }

    /// The best form in which a client can be given each item that passes its filter, with all of its fields.
    pub fn negotiate(&self, filter: &Filter, accept: &Accept) -> Option<Form> {
        let items =
            || self.list().into_iter().flat_map(|list| list.items).filter(|item| filter.matches(item)).collect();
        Form::negotiate_for(&*self.format()?, accept, items)
    }

    /// The bytes of its items.
    pub fn size(&self) -> Option<usize> {
        self.read(|held| held.size)
    }

    /// The memory that it takes: items, history, and what waits for its slowest watcher.
    pub fn footprint(&self) -> usize {
        let state = self.0.lock();
        let backlog = state.watchers.iter().map(Sender::backlog_bytes).max().unwrap_or(0);
        // The backlog's newest batches are the history's.
        state
            .held
            .as_ref()
            .map_or(0, |held| held.size + held.items.len() * ITEM_OVERHEAD + held.history_size.max(backlog))
    }

    /// Frees all but the items. Watches that are behind end, and may resume.
    pub fn drop_history(&self) {
        let State { held, watchers, .. } = &mut *self.0.lock();
        watchers.extract_if(.., |watcher| watcher.backlog_bytes() > 0).for_each(|watcher| watcher.abandon_backlog());
        if let Some(held) = held {
            held.floor = held.history.back().map_or(held.floor, |newest| newest.to);
            held.history = VecDeque::new();
            held.history_size = 0;
        }
    }

    /// If a watch cannot resume from `version`, the next version from which one can.
    pub fn gap_after(&self, version: u64) -> Option<u64> {
        self.read(|held| {
            let hides_it =
                |batch: &&Arc<Batch>| batch.kind == BatchKind::Difference && batch.from < version && version < batch.to;
            (version < held.floor).then_some(held.floor).or_else(|| Some(held.history.iter().find(hides_it)?.to))
        })?
    }

    /// The API server has shown that nothing changed between these versions.
    pub fn note_unchanged(&self, from: u64, to: u64) {
        if let Some(held) = self.0.lock().held.as_mut().filter(|held| held.floor == to) {
            held.floor = from;
        }
    }

    /// One item as readers see it.
    pub fn get(&self, key: &str) -> Option<Object> {
        self.read(|held| held.visible(key).cloned())?
    }

    /// One item as the source gave it.
    pub fn source_item(&self, key: &str) -> Option<Object> {
        self.read(|held| held.items.get(key).cloned())?
    }

    /// What readers see, in key order.
    pub fn list(&self) -> Option<List> {
        self.read(|held| List::new((*held.format).clone(), held.version, held.all_visible()))
    }

    /// What the source gave, without overrides.
    pub fn source_list(&self) -> Option<List> {
        self.read(|held| List::new((*held.format).clone(), held.version, held.items.iter().cloned().collect()))
    }

    /// Takes what a reply will write of the current items, to charge it for those that are replaced meanwhile.
    pub fn track<T: 'static>(
        &self,
        items: impl Iterator<Item = T> + Send + 'static,
        charge: Option<Charge>,
    ) -> Unwritten<T> {
        let State { held, readers, .. } = &mut *self.0.lock();
        let (version, size) = held.as_ref().map_or((0, 0), |held| (held.version, held.size));
        readers.add(items, version, size, charge)
    }

    /// A new watcher's place, and the changes that it has missed since `start`.
    pub fn subscribe(&self, start: Start) -> Option<Subscription> {
        let State { held, watchers, .. } = &mut *self.0.lock();
        let held = held.as_ref()?;
        let (sender, live) = Inbox::open();
        watchers.retain(|watcher| !watcher.is_abandoned());
        watchers.push(sender);
        let (initial, version, backlog) = match start {
            Start::WithState => (held.all_visible(), held.version, VecDeque::new()),
            Start::Now => (Vec::new(), held.version, VecDeque::new()),
            Start::After(version) => (Vec::new(), version, held.since(version)),
            Start::Invalidated => (Vec::new(), held.version, [expiry()].into()),
        };
        Some(Subscription { format: Arc::clone(&held.format), initial, version, misled: false, backlog, live })
    }

    /// Ends every watch, so that each client asks again.
    pub fn dismiss_watchers(&self) {
        self.0.lock().watchers.clear();
    }

    /// Starts over from a list, or as unknown. Watchers expire.
    pub fn reset(&self, list: Option<List>) -> Arc<Batch> {
        self.0.lock().reset(list)
    }

    /// Swaps a newer list in, and emits the difference. `None` if the list is not newer.
    pub fn replace(&self, list: List) -> Option<Arc<Batch>> {
        let mut state = self.0.lock();
        let Some(held) = &mut state.held else { return Some(state.reset(Some(list))) };
        if list.version <= held.version {
            return None;
        }
        Some(match held.difference(&list) {
            Some(changes) => {
                let batch = held.advance(BatchKind::Difference, changes, list.version);
                state.publish(batch)
            }
            None => state.reset(Some(list)),
        })
    }

    /// Takes from a list the changes that the collection's version has passed without them, and tells the watchers.
    pub fn amend(&self, list: &List) -> Option<Arc<Batch>> {
        self.change_locally(0, |held| {
            let is_late = |listed: &&Object| {
                held.items.get(*listed).is_some_and(|item| {
                    (item.uid(), item.encoding()) == (listed.uid(), listed.encoding())
                        && (item.version()..=held.version).contains(&listed.version())
                        && item.bytes() != listed.bytes()
                })
            };
            let late = Vec::from_iter(list.items.iter().filter(is_late).cloned());
            late.into_iter().filter_map(|item| held.apply(Change::Modified, item)).collect()
        })
    }

    /// Whether `list` has the same items as the source last gave.
    pub fn agrees_with(&self, list: &List) -> bool {
        self.read(|held| held.difference(list).is_some_and(|changes| changes.is_empty())).unwrap_or(false)
    }

    /// Applies a watch's events, and moves on to at least `version`. Those already known are skipped.
    pub fn append(&self, changes: Vec<(Change, Object)>, version: u64) -> Option<Arc<Batch>> {
        let mut state = self.0.lock();
        let held = state.held.as_mut()?;
        let mut to = held.version;
        let is_new = |(_, object): &(Change, Object)| {
            let new = object.version() > to;
            to = to.max(object.version());
            new
        };
        let changes = Vec::from_iter(changes.into_iter().filter(is_new));
        let to = to.max(version);
        let batch = (to > held.version).then(|| held.advance(BatchKind::Logged, changes, to))?;
        Some(state.publish(batch))
    }

    /// Changes what readers see in place of items, and tells the watchers.
    pub fn set_rewriter(&self, rewriter: Option<Rewriter>) {
        self.0.lock().rewriter.clone_from(&rewriter);
        self.change_locally(0, |held| {
            held.rewriter = rewriter;
            let before = held.rewrite_all();
            let changed = |item: &Object| {
                let (old, new) = (before.get(item).unwrap_or(item), held.overrides.get(item).unwrap_or(item));
                (old.bytes() != new.bytes()).then(|| Event::put(new.clone(), Some(old.clone())))
            };
            before.union(&held.overrides).filter_map(|shown| changed(held.items.get(shown)?)).collect()
        });
    }

    /// Replaces the items with ones gathered from several sources, whose versions have no one order.
    pub fn gather(&self, items: BTreeSet<Object>, version: u64) {
        self.change_locally(version, |held| {
            let before = std::mem::replace(&mut held.items, items);
            held.size = held.items.iter().map(|item| item.bytes().len()).sum();
            let gone = before.difference(&held.items).map(|item| Event::delete(item.clone(), item.clone()));
            let changed =
                held.items.iter().filter(|item| before.get(*item).is_none_or(|old| old.bytes() != item.bytes()));
            gone.chain(changed.map(|item| Event::put(item.clone(), before.get(item).cloned()))).collect()
        });
    }

    fn change_locally(&self, version: u64, change: impl FnOnce(&mut Contents) -> Vec<Event>) -> Option<Arc<Batch>> {
        let mut state = self.0.lock();
        let held = state.held.as_mut()?;
        let events = change(held);
        let version = held.version.max(version);
        held.version = version;
        if held.touched.len() > held.items.len() + LOCAL_DELETIONS {
            held.touched.retain(|_, (at, ..)| *at == version);
            held.floor = version;
        }
        held.touched.extend(
            events.iter().map(|event| (event.object.key().into(), (version, event.change, event.object.clone()))),
        );
        (!events.is_empty())
            .then(|| state.publish(Batch { kind: BatchKind::Local, from: version, to: version, events }.into()))
    }
}

impl State {
    fn reset(&mut self, list: Option<List>) -> Arc<Batch> {
        self.held = list.map(|list| Contents {
            size: list.size(),
            format: list.format.into(),
            version: list.version,
            changed_at: list.version,
            items: list.items.into_iter().collect(),
            rewriter: self.rewriter.clone(),
            overrides: BTreeSet::new(),
            touched: BTreeMap::new(),
            history: VecDeque::new(),
            history_size: 0,
            floor: list.version,
        });
        self.held.iter_mut().for_each(|held| _ = held.rewrite_all());
        let batch = self.publish(expiry());
        self.watchers.clear();
        batch
    }

    fn publish(&mut self, batch: Arc<Batch>) -> Arc<Batch> {
        self.watchers.retain(|watcher| watcher.send(&batch));
        self.readers.note(&batch);
        batch
    }
}

fn expiry() -> Arc<Batch> {
    Batch { kind: BatchKind::Reset, from: 0, to: 0, events: Vec::new() }.into()
}

impl Contents {
    /// Returns the overrides that it replaces.
    fn rewrite_all(&mut self) -> BTreeSet<Object> {
        let rewritten =
            self.rewriter.iter().flat_map(|rewrite| self.items.iter().filter_map(|item| rewrite(item))).collect();
        std::mem::replace(&mut self.overrides, rewritten)
    }

    fn visible(&self, key: &str) -> Option<&Object> {
        self.overrides.get(key).or_else(|| self.items.get(key))
    }

    fn all_visible(&self) -> Vec<Object> {
        self.items.iter().map(|item| self.overrides.get(item).unwrap_or(item).clone()).collect()
    }

    /// The changes that lead to `list`, in version order. `None` if no history could lead there.
    fn difference(&self, list: &List) -> Option<Vec<(Change, Object)>> {
        let same_types =
            (&list.format.list_kind, list.format.encoding) == (&self.format.list_kind, self.format.encoding);
        let listed = BTreeSet::from_iter(&list.items);
        let survives = |item: &Object| listed.get(item).is_some_and(|new| new.uid() == item.uid());
        let is_held = |new: &Object| self.items.get(new).is_some_and(|item| item.is_revision(new));
        let mut changed = Vec::from_iter(list.items.iter().filter(|new| !is_held(new)).cloned());
        changed.sort_by_key(Object::version);
        if !same_types || changed.first().is_some_and(|oldest| oldest.version() <= self.version) {
            return None;
        }
        // When an object went is unknown. The earliest possible version keeps the watch in order, and
        // a client that resumes from it, having seen only part of the difference, gets a 410.
        let deleted = self.items.iter().filter(|item| !survives(item));
        let deleted =
            deleted.map(|item| Some((Change::Deleted, item.at_version(self.version.saturating_add(1)).ok()?)));
        deleted.chain(changed.into_iter().map(|new| Some((Change::Modified, new)))).collect()
    }

    fn advance(&mut self, kind: BatchKind, changes: Vec<(Change, Object)>, to: u64) -> Arc<Batch> {
        let events = Vec::from_iter(changes.into_iter().filter_map(|(change, object)| self.apply(change, object)));
        let batch = Arc::new(Batch { kind, from: std::mem::replace(&mut self.version, to), to, events });
        if !batch.events.is_empty() {
            self.changed_at = to;
        }
        if kind == BatchKind::Difference || !batch.events.is_empty() {
            // Every watcher has written those that only the history holds.
            self.history.iter_mut().rev().take(UNWRITTEN_BATCHES).filter_map(Arc::get_mut).for_each(Batch::drop_frames);
            self.history_size += batch.size();
            self.history.push_back(Arc::clone(&batch));
        }
        while self.history_size > HISTORY_BYTES
            && let Some(oldest) = self.history.pop_front()
        {
            (self.history_size, self.floor) = (self.history_size - oldest.size(), oldest.to);
        }
        batch
    }

    fn apply(&mut self, change: Change, object: Object) -> Option<Event> {
        let item =
            if change == Change::Deleted { self.items.take(&object) } else { self.items.replace(object.clone()) };
        self.size = self.size.saturating_sub(item.as_ref().map_or(0, |item| item.bytes().len()));
        self.touched.remove(object.key());
        let previous = self.overrides.take(&object).or(item);
        if change == Change::Deleted {
            return Some(Event::delete(object, previous?));
        }
        self.size += object.bytes().len();
        let Some(shown) = self.rewriter.as_ref().and_then(|rewrite| rewrite(&object)) else {
            return Some(Event::put(object, previous));
        };
        self.overrides.insert(shown.clone());
        Some(Event::put(shown, previous).rewritten_from(object))
    }

    /// What a watch that resumes from `version` has missed. Local changes have no version of their
    /// own, so any that it may have missed are sent again, as they stand now.
    fn since(&self, version: u64) -> VecDeque<Arc<Batch>> {
        if version < self.floor {
            return [expiry()].into();
        }
        let mut batches = VecDeque::from_iter(self.history.iter().filter(|batch| batch.to > version).cloned());
        let again = |(_, change, object): &(u64, Change, Object)| match change {
            Change::Deleted => Event::delete(object.clone(), object.clone()),
            _ => Event::put(object.clone(), Some(object.clone())),
        };
        let events = Vec::from_iter(
            self.touched.values().filter(|(at, ..)| *at >= version || version > self.version).map(again),
        );
        if !events.is_empty() {
            batches.push_back(Batch { kind: BatchKind::Local, from: self.version, to: self.version, events }.into());
        } else if batches.back().map_or(version, |last| last.to) < self.version {
            // The bookmarks since, which the history leaves out.
            batches.push_back(Batch { kind: BatchKind::Logged, from: version, to: self.version, events }.into());
        }
        batches
    }
}
