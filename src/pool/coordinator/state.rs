//! What a coordinator holds, in the form in which it is served.

use super::{
    backend::{Change, Guard},
    data::Data,
    leases::Leases,
};

/// The Leases and the pool's data.
pub struct State {
    pub leases: Leases,
    pub data: Data,
}

impl State {
    pub fn new(election: String) -> Self {
        Self { leases: Leases::new(election), data: Data::new() }
    }

    /// A change that is `restored` was made at some unknown time before.
    pub fn apply(&self, change: Change, revision: u64, restored: bool) {
        match change {
            Change::Lease { key, lease } => {
                if let Some(node) = Leases::peer_named_by(&key).filter(|_| lease.is_some()) {
                    self.data.hear(node);
                }
                self.leases.apply(&key, lease, revision, restored);
            }
            Change::Replace { resource, list, rewind } => self.data.replace(&resource, list, rewind),
            Change::Append { resource, to, changes, .. } => self.data.append(&resource, changes, to),
            Change::Drop { resource } => self.data.drop_mirror(&resource),
            Change::Upload { node, resource, list } => {
                if !restored {
                    self.data.hear(&node);
                }
                self.data.upload(&node, &resource, list);
            }
            Change::Correct { node, reaches } => self.data.correct(&node, reaches),
            Change::Forget { node } => self.data.forget(&node),
        }
    }

    /// Whether a change with this guard may be applied now.
    pub fn holds(&self, guard: &Guard) -> bool {
        match guard {
            Guard::Leads(node) => self.leases.is_led_by(node),
            Guard::LeaseAt { key, version } => self.leases.version_of(key) == *version,
            Guard::MirrorAt { resource, version } => self.data.version_of(resource) == *version,
        }
    }

    /// Ends every watch. Each may resume.
    pub fn dismiss_watchers(&self) {
        self.leases.collection().dismiss_watchers();
        self.data.dismiss_watchers();
    }

    /// Empties it. Watchers expire.
    pub fn clear(&self) {
        self.leases.clear();
        self.data.clear();
    }
}
