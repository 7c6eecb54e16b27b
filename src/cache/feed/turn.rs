//! Makes a feed wait for its turn on the link to the cloud.

use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};

use super::{pacing::Priority, reader::Reader};
use crate::cache::{Cache, Entry, entry::FeedState};

/// kubelet's own wait for a busy link is as long.
const PODS_LIMIT: Duration = Duration::from_secs(30);
/// With two round trips, the silence which shows that no backlog is arriving.
const QUIET: Duration = Duration::from_millis(30);

/// For the feed of this entry.
pub fn priority_of(cache: &Cache, entry: &Entry) -> Priority {
    if cache.is_own_pods(&entry.key) || entry.key == cache.own_node() {
        Priority::Pods
    } else if cache.policy.is_shared(&entry.key) && cache.coordinator.borrow().is_follower {
        Priority::Follower
    } else {
        Priority::Rest
    }
}

/// Waits while this node's Pods are catching up and need the link for that.
pub async fn after_the_pods(reader: Reader<'_>) {
    let Reader { cache, entry, link, .. } = reader;
    let Some(pods) = cache.entry(&cache.own_pods()).filter(|_| priority_of(cache, entry) != Priority::Pods) else {
        return;
    };
    let (began, mut state) = (Instant::now(), pods.feed.subscribe());
    let until_quiet = async {
        loop {
            let needed = QUIET + link.round_trip() * 2;
            let lacking = needed.saturating_sub(link.silence().min(began.elapsed()));
            if lacking.is_zero() || began.elapsed() > PODS_LIMIT {
                return;
            }
            reader.progress(lacking);
            sleep(lacking).await;
        }
    };
    tokio::select! {
        biased;
        _ = state.wait_for(|state| !matches!(state, FeedState::Syncing { .. })) => {}
        () = until_quiet => {}
    }
}

/// Waits for the turn that [`super::pacing`] gives, or until a reader needs the collection to be current.
pub async fn with_the_fleet(reader: Reader<'_>, random: f32) {
    let Reader { cache, entry, .. } = reader;
    let turn = cache.pacing.lock().turn(priority_of(cache, entry), cache.size().1, random);
    let Some(turn) = turn.filter(|_| !cache.config.is_urgent) else { return };
    let mut readers = entry.waiting_readers.subscribe();
    reader.progress(turn.saturating_duration_since(Instant::now()));
    tokio::select! {
        () = sleep_until(turn) => {}
        _ = readers.wait_for(|count| *count > 0) => {}
    }
    reader.progress(Duration::ZERO);
}
