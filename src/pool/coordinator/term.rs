//! When a coordinator may serve site Leases, and when one may get a new holder. No I/O.
//!
//! A term is one stretch of one authority. It is granted once every member has joined it. A member ends any term of its
//! own before it joins another, so two terms of one pool are never both granted.

#[cfg(test)]
mod model;

use std::{collections::BTreeSet, time::Duration};

use serde::{Deserialize, Serialize};

use crate::pool::protocol::Record;

/// It is stored in an annotation of a Lease.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Term {
    pub id: String,
    /// A node that changes pools is no authority in the new one.
    pub pool: String,
    joined: BTreeSet<String>,
    /// It stays so when members are added.
    granted: bool,
}

impl Term {
    pub fn new(id: String, pool: &str) -> Self {
        Self { id, pool: pool.into(), joined: BTreeSet::new(), granted: false }
    }

    /// A member has named this term, and has no other. `members` is `None` while they are not known.
    pub fn join(&mut self, node: &str, members: Option<&[String]>) {
        if !self.granted {
            self.joined.insert(node.into());
            self.granted = members.is_some_and(|members| members.iter().all(|member| self.joined.contains(member)));
        }
    }

    /// The members that have not joined. `None` once it is granted.
    pub fn waiting_for(&self, members: &[String]) -> Option<Vec<String>> {
        (!self.granted).then(|| members.iter().filter(|member| !self.joined.contains(*member)).cloned().collect())
    }
}

/// How long a write must still wait. `serving_for` counts from the grant, or from the authority's start.
///
/// Before that, someone may have renewed this Lease elsewhere, or here without a trace on disk. That holder may lead
/// for one more duration, and a candidate that compares records cannot see it.
pub fn remaining_wait(held: Option<&Record>, new: &Record, serving_for: Duration) -> Duration {
    if new.holder.is_empty() || held.is_some_and(|held| held.holder == new.holder) {
        return Duration::ZERO;
    }
    new.duration.max(held.map(|held| held.duration).unwrap_or_default()).saturating_sub(serving_for)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::spelling::assert_spelled;

    #[test]
    fn it_is_stored_as_released() {
        assert_spelled::<Term>(json!({"id": "1", "pool": "a", "joined": ["n1"], "granted": true}));
    }
}
