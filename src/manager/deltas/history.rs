//! One resource's items, and its latest changes. No I/O.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::{Arc, OnceLock},
};

use bytes::Bytes;

use crate::{
    api::{
        Format, Malformed,
        delta::{self, Hello, Item, View},
        list::List,
    },
    collection::{Batch, BatchKind},
};

/// Of the versions that the changes hold.
const BYTE_LIMIT: usize = 32 << 20;
/// About what a small delta, a whole object and a fingerprint cost on the link.
const COSTS: [usize; 3] = [120, 500, 4];

/// One change of one object. It is compressed once, however many hubs get it.
pub struct Edit {
    pub item: Arc<Item>,
    pub previous: Option<Arc<Item>>,
    pub is_deletion: bool,
    /// Alone, and against the previous version.
    compressed: [OnceLock<Result<Bytes, Malformed>>; 2],
}

impl Edit {
    /// For a hub that has the previous version, or one that may not.
    pub fn compressed(&self, has_base: bool) -> Result<Bytes, Malformed> {
        let base = self.previous.as_ref().filter(|_| has_base).map(|previous| &previous.object.bytes()[..]);
        let compress = || delta::compress(self.item.object.bytes(), base.unwrap_or_default());
        self.compressed[usize::from(base.is_some())].get_or_init(compress).clone()
    }

    /// What it adds to a collection's digest. That is 0 if it changes nothing that matters.
    pub fn effect(&self, view: &View) -> u64 {
        let new = if self.is_deletion { 0 } else { view.fingerprint(&self.item) };
        new.wrapping_sub(self.previous.as_ref().map_or(0, |previous| view.fingerprint(previous)))
    }
}

/// The changes of one batch.
pub struct Step {
    pub to: u64,
    /// They are the difference between two lists, and no versions lie between them.
    pub is_difference: bool,
    pub edits: Vec<Edit>,
    bytes: usize,
}

impl Step {
    /// Those that a hub at this version lacks.
    pub fn edits_after(&self, version: u64) -> impl Iterator<Item = &Edit> {
        let is_new =
            move |edit: &&Edit| if self.is_difference { self.to } else { edit.item.object.version() } > version;
        self.edits.iter().filter(is_new)
    }
}

/// How a hub is brought up to date.
#[derive(Debug, PartialEq)]
pub enum Start {
    /// With the steps from this position on. The hub's items are also those of the given version.
    Resume {
        position: u64,
        version: u64,
    },
    Compare,
    /// The hub has something newer.
    Wait,
}

/// A position counts the steps since the manager began.
pub struct History {
    pub format: Format,
    pub version: u64,
    pub items: BTreeMap<String, Arc<Item>>,
    steps: VecDeque<Arc<Step>>,
    /// The position of the oldest step, and the version before it.
    first: u64,
    floor: u64,
    bytes: usize,
}

impl History {
    /// No position in the `earlier` one is valid in it.
    pub fn new(list: List, earlier: Option<&Self>) -> Self {
        let items = list.items.into_iter().map(|object| (object.key().into(), Item::new(object).into())).collect();
        let (first, version) = (earlier.map_or(0, |earlier| earlier.end() + 1), list.version);
        Self { format: list.format, version, items, steps: VecDeque::new(), first, floor: version, bytes: 0 }
    }

    /// The position of the next step.
    pub fn end(&self) -> u64 {
        self.first + self.steps.len() as u64
    }

    /// `None` if that position has been dropped.
    pub fn steps_from(&self, position: u64) -> Option<impl Iterator<Item = &Arc<Step>>> {
        Some(self.steps.iter().skip(position.checked_sub(self.first)? as usize))
    }

    /// Takes the collection's next batch.
    pub fn add(&mut self, batch: &Batch) {
        let edits = Vec::from_iter(batch.events.iter().map(|event| {
            let (item, is_deletion) = (Arc::new(Item::new(event.object.clone())), event.is_deletion());
            let previous = match is_deletion {
                true => self.items.remove(item.object.key()),
                false => self.items.insert(item.object.key().into(), Arc::clone(&item)),
            };
            Edit { item, previous, is_deletion, compressed: Default::default() }
        }));
        self.version = batch.to;
        let is_difference = batch.kind == BatchKind::Difference;
        if is_difference || !edits.is_empty() {
            self.bytes += batch.size();
            self.steps.push_back(Step { to: batch.to, is_difference, edits, bytes: batch.size() }.into());
        }
        while self.bytes > BYTE_LIMIT
            && let Some(oldest) = self.steps.pop_front()
        {
            (self.bytes, self.floor, self.first) = (self.bytes - oldest.bytes, oldest.to, self.first + 1);
        }
    }

    /// The digest of its items now.
    pub fn digest(&self, view: &View) -> u64 {
        view.digest(self.items.values().map(Arc::as_ref))
    }

    /// A hub resumes only if its items are known to be those of its version, and if that costs less than a comparison.
    pub fn start(&self, Hello { version, digest, view }: &Hello) -> Start {
        let place = self.steps.partition_point(|step| step.to <= *version);
        let edits = self.steps.range(place..).flat_map(|step| step.edits_after(*version));
        let edits = Vec::from_iter(edits.map(|edit| (edit, edit.effect(view))).filter(|(_, effect)| *effect != 0));
        let is_known = edits.iter().fold(*digest, |sum, (_, effect)| sum.wrapping_add(*effect)) == self.digest(view);
        let objects = BTreeSet::from_iter(edits.iter().map(|(edit, _)| edit.item.object.key())).len();
        let [delta, object, fingerprint] = COSTS;
        if is_known && *version > 0 && edits.len() * delta <= (objects + 8) * object + self.items.len() * fingerprint {
            Start::Resume { position: self.first + place as u64, version: self.floor.max(*version) }
        } else if *version > self.version {
            Start::Wait
        } else {
            Start::Compare
        }
    }
}
