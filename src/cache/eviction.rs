//! What is given up when a caller passes its share, or the cache its budget. What the node's pods need
//! to restart is never given up, and always has room.

use std::sync::Arc;

use parking_lot::MutexGuard;

use super::{Cache, Entries, Entry, Key, NoRoom, needs::Needs, persist};
use crate::{identity::Identity, store::Urgency};

const COLLECTION_LIMIT: usize = 4096;
/// Each of a caller's collections counts for at least this, which bounds its feeds on the WAN.
const LEAST_COST: usize = 128 << 10;

fn is_needed(needs: Option<&Needs>, key: &Key) -> bool {
    needs.map_or(key.owner.is_node(), |needs| needs.include(&key.owner, Some(&key.scope)))
}

/// One round of making room. No collection is added or looked up while it lasts.
pub struct Eviction<'a> {
    cache: &'a Cache,
    entries: MutexGuard<'a, Entries>,
}

impl<'a> Eviction<'a> {
    /// Locks the registry.
    pub fn begin(cache: &'a Cache) -> Self {
        Self { cache, entries: cache.entries.lock() }
    }

    /// Makes room for one more collection of `key`'s owner.
    pub fn make_room(&mut self, key: &Key) -> Result<(), NoRoom> {
        let cache = self.cache;
        let is_own = |entry: &Entry| entry.key.owner == key.owner;
        let cost = |entries: &Entries| {
            let own = entries.values().filter(|entry| is_own(entry));
            own.map(|entry| entry.charged().max(LEAST_COST)).sum::<usize>()
        };
        while !key.owner.is_node() && cost(&self.entries) >= cache.budget.share() {
            self.evict(|entry, _| is_own(entry)).ok_or(NoRoom)?;
        }
        while self.entries.len() >= COLLECTION_LIMIT || cache.budget.total.is_over_limit() {
            if self.free_some(&key.owner).is_none() {
                let is_vital =
                    key.owner.is_node() && (is_needed(self.needs().as_ref(), key) || key == cache.policy.settings());
                return if is_vital && self.entries.len() < 4 * COLLECTION_LIMIT { Ok(()) } else { Err(NoRoom) };
            }
        }
        Ok(())
    }

    /// For a collection that has changed. If its owner has no room for it, it is given up.
    pub fn keep_within_budget(cache: &'a Cache, entry: &Arc<Entry>) {
        let (owner, account) = (&entry.key.owner, entry.account());
        let is_over = || account.is_over_limit() || cache.budget.total.is_over_limit();
        if owner.is_node() || entry.collection.version().is_none() || !is_over() {
            return;
        }
        let mut eviction = Self::begin(cache);
        for own in eviction.entries.values().filter(|own| own.key.owner == *owner) {
            own.collection.drop_history();
            own.recount();
        }
        let is_older = |own: &Entry, _: Option<&Needs>| own.key.owner == *owner && own.id != entry.id;
        while account.is_over_limit() && eviction.evict(is_older).is_some() {}
        while !account.is_over_limit() && is_over() && eviction.free_some(owner).is_some() {}
        if is_over() {
            eviction.give_up(entry);
        }
    }

    /// For the node's own collections, which grow without asking.
    pub fn enforce_budget(mut self) {
        self.entries.values().for_each(|entry| entry.recount());
        self.cache.replies.recount();
        while self.cache.budget.total.is_over_limit() && self.free_some(&Identity::node()).is_some() {}
    }

    fn needs(&self) -> Option<Needs> {
        Needs::among(self.cache, &Vec::from_iter(self.entries.values().cloned()))
    }

    /// Frees something for `asker`: what nobody uses or needs, or else part of a caller that holds far more.
    fn free_some(&mut self, asker: &Identity) -> Option<()> {
        let is_spare = |entry: &Entry, needs: Option<&Needs>| {
            !is_needed(needs, &entry.key) && (asker.is_node() || !entry.key.owner.is_node())
        };
        if self.evict(is_spare).is_some() {
            return Some(());
        }
        let largest = self.cache.budget.largest_caller(asker)?;
        let held = self.entries.values().filter(|entry| entry.key.owner == largest && entry.charged() > 0);
        let victim = held.max_by_key(|entry| entry.charged()).filter(|_| self.cache.cloud.is_up()).cloned()?;
        self.give_up(&victim);
        Some(())
    }

    /// Drops an unused collection. Never offline, when nothing could be fetched again.
    fn evict(&mut self, may_go: impl Fn(&Entry, Option<&Needs>) -> bool) -> Option<()> {
        let mut idle = self.entries.values().filter(|entry| !entry.is_fed() && self.cache.cloud.is_up()).peekable();
        idle.peek()?;
        let needs = self.needs();
        let victim = idle
            .filter(|entry| may_go(entry, needs.as_ref()))
            .min_by_key(|entry| (entry.key.owner.is_node(), entry.confirmed_on()))
            .cloned()?;
        self.give_up(&victim);
        Some(())
    }

    /// Drops a collection. Its watches end cleanly, and those that resume are proxied.
    fn give_up(&mut self, entry: &Entry) {
        entry.collection.dismiss_watchers();
        entry.collection.reset(None);
        entry.recount();
        self.cache.store.remove(&persist::name(&entry.id), Urgency::Second);
        if entry.is_fed() {
            entry.control.lock().has_no_room = true;
            entry.restart_feed(self.cache.cloud.answer_deadline());
        } else {
            self.entries.remove(&entry.id);
        }
    }
}
