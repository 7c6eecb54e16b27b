//! Whether the coordinator is ready, and what it offers the cache's feeds.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use crate::{
    api::Resource,
    cache::CoordinatorSource,
    pool::{
        Role,
        protocol::{SYNC_STALE_AFTER, State},
    },
};

/// How long a starting follower waits for Ready before it turns to the cloud.
const START_WAIT: Duration = Duration::from_secs(10);

/// What feeds are told before the coordinator has been asked: wait for it.
pub fn starting_source() -> CoordinatorSource {
    CoordinatorSource { awaited: true, ..CoordinatorSource::default() }
}

/// A state machine without I/O.
pub struct Readiness {
    /// Cleared for good once the wait is over.
    awaited_until: Option<Instant>,
    fresh_until: Option<Instant>,
    synced: Vec<Resource>,
    versions: BTreeMap<Resource, u64>,
}

impl Readiness {
    pub fn new(now: Instant) -> Self {
        Self { awaited_until: Some(now + START_WAIT), fresh_until: None, synced: Vec::new(), versions: BTreeMap::new() }
    }

    /// Takes what the coordinator has just sent.
    pub fn handle_state(&mut self, now: Instant, state: State) {
        // A server that has just started has the Lease, but not its age.
        let keeps_up =
            self.versions.iter().all(|(resource, version)| state.versions.get(&resource.to_string()) >= Some(version));
        let known = self.fresh_until.filter(|_| keeps_up && !state.synced.is_empty());
        self.fresh_until =
            state.sync_age_ms.map(|age| now + SYNC_STALE_AFTER.saturating_sub(Duration::from_millis(age))).or(known);
        self.synced = state.synced.iter().filter_map(|resource| resource.parse().ok()).collect();
        self.versions =
            state.versions.iter().filter_map(|(resource, &version)| Some((resource.parse().ok()?, version))).collect();
    }

    /// Whether the leader's word on the mirror still holds.
    pub fn is_synced(&self, now: Instant) -> bool {
        self.fresh_until > Some(now)
    }

    /// When [`Self::judge`] may next say otherwise, with no other input.
    pub fn next_deadline(&self, now: Instant) -> Option<Instant> {
        [self.awaited_until, self.fresh_until].into_iter().flatten().filter(|deadline| *deadline > now).min()
    }

    /// Returns Ready, and the source without its link.
    pub fn judge(&mut self, now: Instant, role: Role, uploaded: bool, cloud_up: bool) -> (bool, CoordinatorSource) {
        let healthy = matches!(role, Role::Leader | Role::Follower);
        let ready = healthy && uploaded && self.is_synced(now);
        self.awaited_until.take_if(|until| ready || matches!(role, Role::Leader | Role::Pending) || *until <= now);
        let mut coordinator =
            CoordinatorSource { awaited: self.awaited_until.is_some(), ..CoordinatorSource::default() };
        coordinator.is_follower = role == Role::Follower;
        if healthy {
            coordinator.head_starts.clone_from(&self.versions);
        }
        if role == Role::Follower && ready {
            coordinator.current.clone_from(&self.synced);
        } else if role == Role::Follower && !cloud_up {
            coordinator.versions.clone_from(&self.versions);
        }
        (ready, coordinator)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn synced(age_ms: u64) -> State {
        State {
            versions: [("/v1/services".into(), 7)].into(),
            sync_age_ms: Some(age_ms),
            synced: vec!["/v1/services".into()],
            ..State::default()
        }
    }

    #[test]
    fn ready_needs_health_an_upload_and_a_fresh_lease() {
        let start = Instant::now();
        let mut readiness = Readiness::new(start);
        readiness.handle_state(start, synced(20_000));
        let mut judge = |seconds, role, uploaded| {
            let (ready, coordinator) = readiness.judge(start + SECOND * seconds, role, uploaded, false);
            (ready, coordinator.current.len(), coordinator.versions.len())
        };
        assert_eq!(judge(9, Role::Follower, true), (true, 1, 0));
        assert_eq!(judge(9, Role::Leader, true), (true, 0, 0));
        assert_eq!(judge(9, Role::Pending, true), (false, 0, 0));
        assert_eq!(judge(9, Role::Follower, false), (false, 0, 1));
        assert_eq!(judge(10, Role::Follower, true), (false, 0, 1));
    }

    #[test]
    fn only_a_starting_follower_waits_and_only_once() {
        let start = Instant::now();
        let awaited = |steps: &[(u32, Role)]| {
            let mut readiness = Readiness::new(start);
            Vec::from_iter(
                steps
                    .iter()
                    .map(|&(seconds, role)| readiness.judge(start + SECOND * seconds, role, true, true).1.awaited),
            )
        };
        assert_eq!(awaited(&[(0, Role::Init), (9, Role::Follower), (10, Role::Follower)]), [true, true, false]);
        assert_eq!(awaited(&[(1, Role::Pending), (2, Role::Follower)]), [false, false]);
        assert_eq!(awaited(&[(1, Role::Leader)]), [false]);
    }
}
