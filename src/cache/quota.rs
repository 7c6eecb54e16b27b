//! What is given up when a caller passes its share, or the cache its budget. What the node's pods need
//! to restart is never given up, and always has room.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

use super::{Cache, Entry, Key, needs::Needs, persist};
use crate::{budget::Account, identity::Identity, store::Urgency, upstream::Reply};

const COLLECTION_LIMIT: usize = 4096;
/// Each of a caller's collections counts for at least this, which bounds its feeds on the WAN.
const LEAST_COST: usize = 128 << 10;
/// A caller that holds no more than this is stored on any disk.
const ALWAYS_STORED: usize = 256 << 10;

type Entries = BTreeMap<String, Arc<Entry>>;

/// The account of each caller, for as long as something is charged to it.
pub struct Budget {
    pub total: Arc<Account>,
    share: usize,
    accounts: Mutex<BTreeMap<Identity, Weak<Account>>>,
}

impl Budget {
    pub fn new(max_bytes: usize, caller_bytes: usize) -> Self {
        Self { total: Account::total(max_bytes), share: caller_bytes, accounts: Mutex::default() }
    }

    pub fn account(&self, owner: &Identity) -> Arc<Account> {
        let mut accounts = self.accounts.lock();
        accounts.get(owner).and_then(Weak::upgrade).unwrap_or_else(|| {
            let account = self.total.share(if owner.is_node() { usize::MAX } else { self.share });
            accounts.retain(|_, account| account.strong_count() > 0);
            accounts.insert(owner.clone(), Arc::downgrade(&account));
            account
        })
    }

    pub fn share(&self) -> usize {
        self.share
    }

    /// What each caller other than the node has cached.
    fn callers(&self) -> Vec<(Identity, usize)> {
        let accounts = self.accounts.lock();
        let callers = accounts.iter().filter(|(owner, _)| !owner.is_node());
        callers.filter_map(|(owner, account)| Some((owner.clone(), account.upgrade()?.cached()))).collect()
    }
}

/// There is no room for another collection. Its reader is proxied uncached.
#[derive(Debug)]
pub struct NoRoom;

fn is_needed(needs: Option<&Needs>, key: &Key) -> bool {
    needs.map_or(key.owner.is_node(), |needs| needs.include(&key.owner, Some(&key.scope)))
}

impl Cache {
    /// A larger list is streamed through, and not held.
    pub fn list_limit(&self, owner: &Identity) -> usize {
        if owner.is_node() { Reply::LIMIT } else { self.config.caller_bytes.min(Reply::LIMIT) }
    }

    /// How much a caller whose replies take `replies` now may have of them.
    pub(super) fn reply_limit(&self, reader: &Identity, replies: usize) -> usize {
        let on_disk = self.store.figures().capacity.map_or(usize::MAX, |capacity| (capacity / 32) as usize);
        let most = (self.config.caller_bytes / 2).min(on_disk.max(ALWAYS_STORED));
        let account = self.budget.account(reader);
        let collections = account.cached().saturating_sub(replies);
        let room =
            if self.budget.total.is_over_limit() { 0 } else { account.cache_limit().saturating_sub(collections) };
        // Discovery must fit beside full collections.
        most.min(room.max(ALWAYS_STORED))
    }

    /// Makes room for one more collection of `key`'s owner.
    pub(super) fn make_room(&self, entries: &mut Entries, key: &Key) -> Result<(), NoRoom> {
        let is_own = |entry: &Entry| entry.key.owner == key.owner;
        let cost = |entries: &Entries| {
            let own = entries.values().filter(|entry| is_own(entry));
            own.map(|entry| entry.charged().max(LEAST_COST)).sum::<usize>()
        };
        while !key.owner.is_node() && cost(entries) >= self.config.caller_bytes {
            self.evict(entries, |entry, _| is_own(entry)).ok_or(NoRoom)?;
        }
        while entries.len() >= COLLECTION_LIMIT || self.budget.total.is_over_limit() {
            if self.free_some(entries, &key.owner).is_none() {
                let needs = self.needs(&Vec::from_iter(entries.values().cloned()));
                let is_vital = key.owner.is_node() && (is_needed(needs.as_ref(), key) || *key == self.settings());
                return if is_vital && entries.len() < 4 * COLLECTION_LIMIT { Ok(()) } else { Err(NoRoom) };
            }
        }
        Ok(())
    }

    /// For a collection that has changed. If its owner has no room for it, it is given up.
    pub(super) fn keep_within_budget(&self, entry: &Arc<Entry>) {
        let (owner, account) = (&entry.key.owner, entry.account());
        let is_over = || account.is_over_limit() || self.budget.total.is_over_limit();
        if owner.is_node() || entry.collection.version().is_none() || !is_over() {
            return;
        }
        let mut entries = self.entries.lock();
        for own in entries.values().filter(|own| own.key.owner == *owner) {
            own.collection.drop_history();
            own.recount();
        }
        let is_older = |own: &Entry, _: Option<&Needs>| own.key.owner == *owner && own.id != entry.id;
        while account.is_over_limit() && self.evict(&mut entries, is_older).is_some() {}
        while !account.is_over_limit() && is_over() && self.free_some(&mut entries, owner).is_some() {}
        if is_over() {
            self.give_up(&mut entries, entry);
        }
    }

    /// For the node's own collections, which grow without asking.
    pub(super) fn enforce_budget(&self) {
        let mut entries = self.entries.lock();
        entries.values().for_each(|entry| entry.recount());
        self.replies.recount();
        while self.budget.total.is_over_limit() && self.free_some(&mut entries, &Identity::node()).is_some() {}
    }

    /// Frees something for `asker`: what nobody uses or needs, or else part of a caller that holds far more.
    fn free_some(&self, entries: &mut Entries, asker: &Identity) -> Option<()> {
        let is_spare = |entry: &Entry, needs: Option<&Needs>| {
            !is_needed(needs, &entry.key) && (asker.is_node() || !entry.key.owner.is_node())
        };
        if self.evict(entries, is_spare).is_some() {
            return Some(());
        }
        let asker_holds = if asker.is_node() { 0 } else { self.budget.account(asker).cached() };
        let modest = self.config.caller_bytes.min(self.config.max_bytes) / 4;
        let largest = self.budget.callers().into_iter().max_by_key(|&(_, holds)| holds);
        let (largest, _) = largest.filter(|&(_, holds)| holds > modest.max(2 * asker_holds))?;
        let held = entries.values().filter(|entry| entry.key.owner == largest && entry.charged() > 0);
        let victim = held.max_by_key(|entry| entry.charged()).filter(|_| self.cloud.is_up()).cloned()?;
        self.give_up(entries, &victim);
        Some(())
    }

    /// Drops an unused collection. Never offline, when nothing could be fetched again.
    fn evict(&self, entries: &mut Entries, may_go: impl Fn(&Entry, Option<&Needs>) -> bool) -> Option<()> {
        let mut idle = entries.values().filter(|entry| !entry.is_fed() && self.cloud.is_up()).peekable();
        idle.peek()?;
        let needs = self.needs(&Vec::from_iter(entries.values().cloned()));
        let victim = idle
            .filter(|entry| may_go(entry, needs.as_ref()))
            .min_by_key(|entry| (entry.key.owner.is_node(), entry.confirmed_on()))
            .cloned()?;
        self.give_up(entries, &victim);
        Some(())
    }

    /// Drops a collection. Its watches end cleanly, and those that resume are proxied.
    fn give_up(&self, entries: &mut Entries, entry: &Entry) {
        entry.collection.dismiss_watchers();
        entry.collection.reset(None);
        entry.recount();
        self.store.remove(&persist::name(&entry.id), Urgency::Second);
        if entry.is_fed() {
            entry.control.lock().has_no_room = true;
            entry.restart_feed(self.cloud.answer_deadline());
        } else {
            entries.remove(&entry.id);
        }
    }

    /// Whether a caller's data may be stored. The store takes several times what it holds, and on a
    /// small disk the node's own data must always fit.
    pub(super) fn fits_on_disk(&self, entry: &Entry) -> bool {
        let holds = entry.account().cached();
        if entry.key.owner.is_node() || holds <= ALWAYS_STORED {
            return true;
        }
        let capacity = self.store.figures().capacity.map_or(usize::MAX, |capacity| capacity as usize);
        let stored = self.budget.callers().into_iter().map(|(_, holds)| holds).filter(|&holds| holds <= capacity / 16);
        // Smaller callers come first, so that none pays for a larger one.
        holds <= capacity / 16 && stored.filter(|&other| other <= holds).sum::<usize>() <= capacity / 8
    }
}
