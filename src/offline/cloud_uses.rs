//! What pods ask of the cloud while it is there, and would be refused offline. The doctor reports it.

use std::collections::VecDeque;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// Past each of these, the use that was seen longest ago is forgotten.
const LIMIT: usize = 512;
const LIMIT_FOR_A_POD: usize = 8;
const TEXT_LIMIT: usize = 200;

/// One kind of request of one pod, as the status shows it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CloudUse {
    /// Empty for a token that is no pod's, as a CNI plugin has.
    pub pod_uid: String,
    /// The namespace and name of a Lease, or else the verb and the resource of a write.
    pub request: String,
    pub is_lease: bool,
}

/// The uses since the hub started, newest first.
#[derive(Default)]
pub struct CloudUses(Mutex<VecDeque<CloudUse>>);

impl CloudUses {
    /// Notes a request of the pod with this UID.
    pub fn record(&self, pod_uid: &str, request: &str, is_lease: bool) {
        let [pod_uid, request] = [pod_uid, request].map(|text| format!("{text:.TEXT_LIMIT$}"));
        let new = CloudUse { pod_uid, request, is_lease };
        let (mut uses, mut of_the_pod) = (self.0.lock(), 1);
        uses.retain(|old| {
            let is_alike = old.pod_uid == new.pod_uid && old.is_lease == is_lease;
            of_the_pod += usize::from(is_alike && *old != new);
            !is_alike || (*old != new && of_the_pod <= LIMIT_FOR_A_POD)
        });
        uses.push_front(new);
        uses.truncate(LIMIT);
    }

    /// Those of the pods that pass.
    pub fn of_pods(&self, is_wanted: impl Fn(&str) -> bool) -> Vec<CloudUse> {
        self.0.lock().iter().filter(|each| is_wanted(&each.pod_uid)).cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_pod_pushes_out_neither_its_own_lease_nor_another_pod() {
        let uses = CloudUses::default();
        uses.record("quiet", "create widgets", false);
        uses.record("busy", "a/leader", true);
        (0..1000).for_each(|n| uses.record("busy", &(n % 20).to_string(), false));
        assert_eq!(uses.of_pods(|uid| uid == "quiet").len(), 1);
        assert_eq!(uses.of_pods(|uid| uid == "busy").len(), LIMIT_FOR_A_POD + 1);
        (0..1000).for_each(|n| uses.record(&n.to_string(), "create widgets", false));
        assert_eq!(uses.of_pods(|_| true).len(), LIMIT);
    }
}
