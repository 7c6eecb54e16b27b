//! The manager's end of one stream: the frames for one hub. No I/O.

use std::{collections::BTreeSet, sync::Arc};

use super::history::{History, Step};
use crate::api::{
    Format, Malformed,
    delta::{self, Chain, Delta, Frame, Hello, Holdings, Item, ListEnd, Message, View},
    proto,
};

/// A page ends once it has this much.
const PAGE_BYTES: usize = 256 << 10;

/// What a hub lacks of the list at one position of the history.
pub struct Comparison {
    pub position: u64,
    pub missing: Vec<Arc<Item>>,
    removed: Vec<u32>,
    version: u64,
    digest: u64,
}

impl Comparison {
    /// Takes the items for the next page.
    pub fn next_page(&mut self) -> Option<Vec<u8>> {
        let mut page = Vec::new();
        while page.len() < PAGE_BYTES
            && let Some(item) = self.missing.pop()
        {
            proto::put_bytes(&mut page, 1, item.object.bytes());
        }
        (!page.is_empty()).then_some(page)
    }
}

/// It follows what the hub holds, and gathers frames until they are taken.
pub struct Sender {
    view: View,
    format: Format,
    version: u64,
    digest: u64,
    /// The items that the view covers, and of which the hub is known to have the newest version.
    exact: BTreeSet<String>,
    chain: Chain,
    frames: Vec<u8>,
}

impl Sender {
    pub fn new(Hello { version, digest, view }: Hello, format: Format) -> Self {
        Self { view, format, version, digest, exact: BTreeSet::new(), chain: Chain::default(), frames: Vec::new() }
    }

    /// The bytes that wait to be taken.
    pub fn waiting(&self) -> usize {
        self.frames.len()
    }

    /// Takes what is to be written.
    pub fn take(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.frames)
    }

    /// Adds one frame. `content` is the hash of what it decompresses to.
    pub fn send(&mut self, message: Message, content: u64) {
        let check = self.chain.add(&message, content);
        self.frames.extend(delta::framed(&Frame { message: Some(message), check }));
    }

    /// Says that the hub has all up to this version.
    pub fn send_bookmark(&mut self, version: u64) {
        self.version = self.version.max(version);
        self.send(Message::Bookmark(version), 0);
    }

    /// Says that the hub's items are the list of this version, if that is newer than its own.
    pub fn send_list(&mut self, version: u64) {
        if version > self.version {
            self.end_list(version, Vec::new());
        }
    }

    fn end_list(&mut self, version: u64, removed: Vec<u32>) {
        let format = serde_json::to_vec(&self.format).unwrap_or_default();
        self.version = version;
        self.send(Message::List(ListEnd { version, format, removed, digest: self.digest }), 0);
    }

    /// Against the history's newest list.
    pub fn compare(&self, history: &History, Holdings { fingerprints }: &Holdings) -> Comparison {
        let short = |item: &Item| self.view.fingerprint(item) as u32;
        let theirs = BTreeSet::from_iter(fingerprints);
        let own = BTreeSet::from_iter(history.items.values().map(|item| short(item)));
        Comparison {
            position: history.end(),
            missing: history.items.values().rev().filter(|item| !theirs.contains(&short(item))).cloned().collect(),
            removed: (0..).zip(fingerprints).filter(|(_, held)| !own.contains(held)).map(|(place, _)| place).collect(),
            version: history.version,
            digest: history.digest(&self.view),
        }
    }

    /// After its last page.
    pub fn end_comparison(&mut self, comparison: Comparison) {
        self.digest = comparison.digest;
        self.end_list(comparison.version, comparison.removed);
    }

    /// Leaves out the changes that do not matter under the hub's view.
    pub fn send_step(&mut self, step: &Step) -> Result<(), Malformed> {
        for edit in step.edits_after(self.version) {
            let (key, effect) = (edit.item.object.key(), edit.effect(&self.view));
            let is_exact = self.exact.remove(key);
            if effect == 0 {
                continue;
            }
            let has_base = edit.previous.as_ref().is_some_and(|previous| is_exact || !self.view.covers(previous));
            let base = if has_base { key.into() } else { String::new() };
            let (compressed, is_deletion) = (edit.compressed(has_base)?, edit.is_deletion);
            self.exact.extend((!is_deletion && self.view.covers(&edit.item)).then(|| key.into()));
            self.digest = self.digest.wrapping_add(effect);
            let delta = Delta { base, compressed, is_deletion, is_of_a_list: step.is_difference };
            self.send(Message::Delta(delta), edit.item.hash);
        }
        if step.is_difference {
            self.send_list(step.to);
        }
        Ok(())
    }
}
