//! How much may be held, in all and for each caller. What the node's pods need to restart is never
//! given up, and always has room.

use std::{collections::BTreeMap, sync::Arc};

use super::{Cache, Entry, Key, janitor::Needs, persist};
use crate::{identity::Identity, store::Urgency, upstream::Reply};

const COLLECTION_LIMIT: usize = 4096;
/// Each of a caller's collections counts for at least this, which bounds its watches on the WAN.
const LEAST_COST: usize = 128 << 10;

type Entries = BTreeMap<String, Arc<Entry>>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NoRoom {
    /// This caller holds its share.
    ForCaller,
    InCache,
}

fn size(entry: &Entry) -> usize {
    entry.collection.size().unwrap_or(0)
}

fn is_needed(needs: Option<&Needs>, key: &Key) -> bool {
    needs.map_or(key.owner.is_node(), |needs| needs.include(&key.owner, Some(&key.scope)))
}

impl Cache {
    /// A larger list is streamed through, and not held.
    pub fn list_limit(&self, owner: &Identity) -> usize {
        if owner.is_node() { Reply::LIMIT } else { self.config.caller_bytes.min(Reply::LIMIT) }
    }

    /// Drops unused collections until there is room for one more of `key`'s owner.
    pub(super) fn make_room(&self, entries: &mut Entries, key: &Key) -> Result<(), NoRoom> {
        let is_own = |entry: &Entry| entry.key.owner == key.owner;
        let held = |entries: &Entries| {
            entries.values().filter(|entry| is_own(entry)).map(|entry| size(entry).max(LEAST_COST)).sum::<usize>()
        };
        while !key.owner.is_node() && held(entries) >= self.config.caller_bytes {
            self.evict(entries, |entry, _| is_own(entry)).ok_or(NoRoom::ForCaller)?;
        }
        while entries.len() >= COLLECTION_LIMIT || self.is_over_quota(entries) {
            // A pod's reads never push out the node's, nor what another pod may need.
            let may_go = |entry: &Entry, needs: Option<&Needs>| match entry.key.owner.is_node() {
                true => key.owner.is_node() && !is_needed(needs, &entry.key),
                false => key.owner.is_node() || !is_needed(needs, &entry.key),
            };
            if self.evict(entries, may_go).is_none() {
                let needs = self.needs(&Vec::from_iter(entries.values().cloned()));
                let is_vital = key.owner.is_node() && (is_needed(needs.as_ref(), key) || *key == self.settings());
                return if is_vital && entries.len() < 4 * COLLECTION_LIMIT { Ok(()) } else { Err(NoRoom::InCache) };
            }
        }
        Ok(())
    }

    /// For collections that have grown since they were made.
    pub(super) fn enforce_quota(&self) {
        let mut entries = self.entries.lock();
        while self.is_over_quota(&entries)
            && self.evict(&mut entries, |entry, needs| !is_needed(needs, &entry.key)).is_some()
        {}
    }

    fn is_over_quota(&self, entries: &Entries) -> bool {
        entries.values().map(|entry| size(entry)).sum::<usize>() >= self.config.max_bytes
    }

    /// Never offline, when nothing could be fetched again.
    fn evict(&self, entries: &mut Entries, may_go: impl Fn(&Entry, Option<&Needs>) -> bool) -> Option<()> {
        let mut idle = entries.values().filter(|entry| !entry.is_fed() && self.cloud.is_up()).peekable();
        idle.peek()?;
        let needs = self.needs(&Vec::from_iter(entries.values().cloned()));
        let victim = idle
            .filter(|entry| may_go(entry, needs.as_ref()))
            .min_by_key(|entry| (entry.key.owner.is_node(), entry.confirmed_on()))?;
        let id = victim.id.clone();
        self.store.remove(&persist::name(&id), Urgency::Minute);
        entries.remove(&id).map(drop)
    }
}
