//! Whether the coordinator is ready, and what it offers the cache's feeds.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tracing::info;

use super::{client::Client, peers::Peers};
use crate::{
    api::{Resource, endpoints::ReportsByPod},
    cache::{Cache, CoordinatorSource},
    offline::Corrections,
    pool::{
        PoolStatus, Role,
        protocol::{SYNC_STALE_AFTER, State, StateQuery},
    },
    sys::{retries::Retry, tasks::send_if_changed},
    upstream::Link,
};

/// How long a starting follower waits for Ready before it turns to the cloud.
const START_WAIT: Duration = Duration::from_secs(10);
const POLL_WHEN_READY: Duration = Duration::from_secs(2);
const POLL_OTHERWISE: Duration = Duration::from_millis(500);

/// What feeds are told before the coordinator has been asked: wait for it.
pub fn starting_source() -> CoordinatorSource {
    CoordinatorSource { awaited: true, ..CoordinatorSource::default() }
}

/// A state machine without I/O.
struct Readiness {
    /// Cleared for good once the wait is over.
    awaited_until: Option<Instant>,
    fresh_until: Option<Instant>,
    synced: Vec<Resource>,
    versions: BTreeMap<Resource, u64>,
}

impl Readiness {
    fn new(now: Instant) -> Self {
        Self { awaited_until: Some(now + START_WAIT), fresh_until: None, synced: Vec::new(), versions: BTreeMap::new() }
    }

    /// `asked` is from before the call, so that the Lease never seems younger than it is.
    fn handle_state(&mut self, asked: Instant, state: State) {
        // A server that has just started has the Lease, but not its age.
        let keeps_up =
            self.versions.iter().all(|(resource, version)| state.versions.get(&resource.to_string()) >= Some(version));
        let known = self.fresh_until.filter(|_| keeps_up && !state.synced.is_empty());
        self.fresh_until =
            state.sync_age_ms.map(|age| asked + SYNC_STALE_AFTER.saturating_sub(Duration::from_millis(age))).or(known);
        self.synced = state.synced.iter().filter_map(|resource| resource.parse().ok()).collect();
        self.versions =
            state.versions.iter().filter_map(|(resource, &version)| Some((resource.parse().ok()?, version))).collect();
    }

    /// Returns Ready, and the source without its link.
    fn judge(&mut self, now: Instant, role: Role, uploaded: bool, cloud_up: bool) -> (bool, CoordinatorSource) {
        let healthy = matches!(role, Role::Leader | Role::Follower);
        let ready = healthy && uploaded && self.fresh_until > Some(now);
        self.awaited_until.take_if(|until| ready || matches!(role, Role::Leader | Role::Pending) || *until <= now);
        let mut coordinator =
            CoordinatorSource { awaited: self.awaited_until.is_some(), ..CoordinatorSource::default() };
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

/// `uploaded` names the coordinator instance that has this hub's Node and Pods.
pub async fn run(
    client: Client,
    cloud: Arc<Link>,
    cache: Arc<Cache>,
    corrections: Arc<Corrections>,
    peers: Arc<Peers>,
    mut uploaded: watch::Receiver<Option<String>>,
    status: watch::Sender<PoolStatus>,
) {
    let (mut readiness, mut changes) = (Readiness::new(Instant::now()), status.subscribe());
    let (mut uplink, mut digest, mut peers_digest) = (cloud.watch(), None, None);
    let retry = Retry::default();
    loop {
        let (asked, asked_as) = (Instant::now(), changes.borrow().role);
        let had_uploaded = *uploaded.borrow() == *client.instance.borrow();
        if !changes.borrow().is_healthy() || client.instance.borrow().is_none() {
            (digest, peers_digest) = (None, None);
            corrections.set_of_peers(&ReportsByPod::new());
            retry.clear();
        } else if let Some(state) = retry.check(
            "read the coordinator's state",
            client.state(&StateQuery { online: cloud.is_up(), digest, peers_digest }).await,
        ) {
            peers_digest = Some(state.peers_digest);
            if state.lacks_uploads && had_uploaded {
                // It has forgotten this node, as if it had restarted.
                client.instance.send_modify(|_| {});
            }
            state.peers.iter().for_each(|leased| peers.set_leased(leased.clone()));
            let is_recent = state.silent.is_some();
            send_if_changed(&client.knows_unchanged_pods, is_recent);
            peers.set_silent(state.silent.clone());
            digest = Some(state.corrections_digest);
            state.corrections.iter().for_each(|reaches| corrections.set_of_peers(reaches));
            readiness.handle_state(asked, state);
        }
        let is_uploaded =
            uploaded.borrow_and_update().as_ref().is_some_and(|to| Some(to) == client.instance.borrow().as_ref());
        let role = changes.borrow_and_update().role;
        if role != asked_as {
            continue;
        }
        let (ready, coordinator) = readiness.judge(Instant::now(), role, is_uploaded, cloud.is_up());
        cache.set_coordinator_source(CoordinatorSource {
            link: Some(Arc::clone(&client.link)),
            instance: client.instance.borrow().clone(),
            ..coordinator
        });
        let is_news = status.send_if_modified(|status| {
            (status.synced, status.uploaded) = (readiness.fresh_until > Some(Instant::now()), is_uploaded);
            std::mem::replace(&mut status.ready, ready) != ready
        });
        if is_news {
            info!(ready, "the coordinator's readiness changed");
        }
        tokio::select! {
            () = sleep(if ready { POLL_WHEN_READY } else { POLL_OTHERWISE }) => {}
            _ = changes.changed() => {}
            _ = uploaded.changed() => {}
            _ = uplink.changed() => {}
        }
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
