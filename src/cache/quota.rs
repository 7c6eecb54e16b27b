//! How much each caller may make the hub hold, in memory and on disk. No I/O.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

use crate::{budget::Account, identity::Identity, upstream::Reply};

/// For the node's replies, which also have at most a quarter of the budget.
pub(super) const NODE_REPLY_LIMIT: usize = 32 << 20;
/// A caller that holds no more than this is stored on any disk.
const ALWAYS_STORED: usize = 256 << 10;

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

    /// The owner's account. The node's is limited only by the total.
    pub fn account(&self, owner: &Identity) -> Arc<Account> {
        let mut accounts = self.accounts.lock();
        accounts.get(owner).and_then(Weak::upgrade).unwrap_or_else(|| {
            let account = self.total.share(if owner.is_node() { usize::MAX } else { self.share });
            accounts.retain(|_, account| account.strong_count() > 0);
            accounts.insert(owner.clone(), Arc::downgrade(&account));
            account
        })
    }

    /// The bytes that each caller but the node may take.
    pub fn share(&self) -> usize {
        self.share
    }

    /// What each caller other than the node has cached.
    fn callers(&self) -> Vec<(Identity, usize)> {
        let accounts = self.accounts.lock();
        let callers = accounts.iter().filter(|(owner, _)| !owner.is_node());
        callers.filter_map(|(owner, account)| Some((owner.clone(), account.upgrade()?.cached()))).collect()
    }

    /// A larger list is streamed through, and not held.
    pub(super) fn list_limit(&self, owner: &Identity) -> usize {
        if owner.is_node() { Reply::LIMIT } else { self.share.min(Reply::LIMIT) }
    }

    /// How much a reader whose replies take `replies` now may have of them. `disk` is the store's capacity.
    pub(super) fn reply_limit(&self, reader: &Identity, replies: usize, disk: usize) -> usize {
        if reader.is_node() {
            return NODE_REPLY_LIMIT.min(self.total.cache_limit() / 4);
        }
        let most = (self.share / 2).min((disk / 32).max(ALWAYS_STORED));
        let account = self.account(reader);
        let collections = account.cached().saturating_sub(replies);
        let room = if self.total.is_over_limit() { 0 } else { account.cache_limit().saturating_sub(collections) };
        // Discovery must fit beside full collections.
        most.min(room.max(ALWAYS_STORED))
    }

    /// Whether an owner's data may be stored, where `disk` gives the store's capacity. The store takes several
    /// times what it holds, and on a small disk the node's own data must always fit.
    pub(super) fn fits_on_disk(&self, owner: &Identity, disk: impl FnOnce() -> usize) -> bool {
        let holds = self.account(owner).cached();
        if owner.is_node() || holds <= ALWAYS_STORED {
            return true;
        }
        let capacity = disk();
        let stored = self.callers().into_iter().map(|(_, holds)| holds).filter(|&holds| holds <= capacity / 16);
        // Smaller callers come first, so that none pays for a larger one.
        holds <= capacity / 16 && stored.filter(|&other| other <= holds).sum::<usize>() <= capacity / 8
    }

    /// The caller that must give something up for `asker`: one that holds far more.
    pub(super) fn largest_caller(&self, asker: &Identity) -> Option<Identity> {
        let asker_holds = if asker.is_node() { 0 } else { self.account(asker).cached() };
        let modest = self.share.min(self.total.cache_limit()) / 4;
        let (largest, holds) = self.callers().into_iter().max_by_key(|&(_, holds)| holds)?;
        (holds > modest.max(2 * asker_holds)).then_some(largest)
    }
}

/// There is no room for another collection. Its reader is proxied uncached.
#[derive(Debug)]
pub struct NoRoom;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::budget::Charge;

    const MIB: usize = 1 << 20;

    fn holding(budget: &Budget, owner: &str, bytes: usize) -> (Identity, Charge) {
        let owner = Identity::from_key(owner);
        let mut charge = budget.account(&owner).charge();
        charge.set(bytes);
        (owner, charge)
    }

    #[test]
    fn on_a_small_disk_the_node_and_then_the_smaller_callers_are_stored() {
        let budget = Budget::new(1024 * MIB, 64 * MIB);
        let sizes = [("node", 100), ("a", 3), ("b", 4), ("c", 2), ("d", 5)];
        let callers = sizes.map(|(owner, size)| holding(&budget, owner, size * MIB));
        let fits = callers.each_ref().map(|(owner, _)| budget.fits_on_disk(owner, || 64 * MIB));
        assert_eq!(fits, [true, true, false, true, false]);
    }

    #[test]
    fn only_a_caller_that_holds_far_more_gives_way() {
        let budget = Budget::new(128 * MIB, 64 * MIB);
        let (large, _large) = holding(&budget, "large", 40 * MIB);
        let (half, _half) = holding(&budget, "half", 20 * MIB);
        let (small, _small) = holding(&budget, "small", MIB);
        assert_eq!(budget.largest_caller(&small), Some(large.clone()));
        assert_eq!(budget.largest_caller(&Identity::node()), Some(large));
        assert_eq!(budget.largest_caller(&half), None);
    }

    #[test]
    fn a_caller_whose_share_is_full_still_has_room_for_discovery() {
        let budget = Budget::new(1024 * MIB, 64 * MIB);
        let (full, _full) = holding(&budget, "full", 64 * MIB);
        assert_eq!(budget.reply_limit(&full, 0, usize::MAX), ALWAYS_STORED);
        assert_eq!(budget.reply_limit(&Identity::from_key("new"), 0, usize::MAX), 32 * MIB);
        assert_eq!(budget.reply_limit(&Identity::from_key("new"), 0, 64 * MIB), 2 * MIB);
    }
}
