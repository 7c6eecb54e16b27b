//! When kubelet last renewed its Lease through the hub.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{api::Resource, cache::Cache, identity::Identity};

/// How long the cloud waits for a heartbeat, by default.
pub const NODE_GRACE: Duration = Duration::from_secs(40);

/// The hub watches kubelet's heartbeat, and never makes one.
pub struct KubeletHeartbeat {
    last: Mutex<Option<Instant>>,
}

impl KubeletHeartbeat {
    /// A cached Lease shows that kubelet used the hub before this start, so its silence counts from now.
    pub fn new(cache: &Cache) -> Self {
        let lease = Resource::leases().path_of("kube-node-lease", cache.node());
        let is_cached = !cache.replies.find(&Identity::node(), &lease).is_empty();
        Self { last: Mutex::new(is_cached.then(Instant::now)) }
    }

    /// kubelet has asked to renew its Lease, whatever comes of it.
    pub fn note_renewal(&self) {
        *self.last.lock() = Some(Instant::now());
    }

    /// `None` if kubelet has never used the hub.
    pub fn silence(&self) -> Option<Duration> {
        self.last.lock().map(|at| at.elapsed())
    }

    /// Whether its last renewal is older than the cloud's grace for a Node.
    pub fn is_silent(&self) -> bool {
        self.silence() > Some(NODE_GRACE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cache::testing::Fixture;

    #[test]
    fn only_a_kubelet_that_has_been_heard_can_fall_silent() {
        let heartbeat = KubeletHeartbeat::new(&Fixture::new().cache);
        assert_eq!((heartbeat.silence(), heartbeat.is_silent()), (None, false));
        *heartbeat.last.lock() = Some(Instant::now() - NODE_GRACE - Duration::from_secs(1));
        assert!(heartbeat.is_silent());
        heartbeat.note_renewal();
        assert!(!heartbeat.is_silent());
    }
}
