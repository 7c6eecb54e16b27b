//! Collects what nobody uses. Never while offline, and never what a pod of this node needs to restart.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use tracing::debug;

use super::{Cache, Key, Settled, Source};
use crate::{
    api::{Object, Resource, Scope},
    store::Urgency,
    sys::clock,
};

/// A time may have been stored under a wrong clock, so a thing must also have lain unused for this long in this run.
const SURELY_UNUSED: Duration = Duration::from_secs(3600);
const REVIEW: Duration = Duration::from_secs(60);

impl Cache {
    pub(super) async fn collect_garbage(self: Arc<Self>) {
        let (unused_for, started) = (self.config.unused_for, tokio::time::Instant::now());
        loop {
            self.cloud.until_up().await;
            tokio::time::sleep(self.config.gc_period.min(unused_for / 2)).await;
            if self.cloud.is_up() && started.elapsed() >= unused_for.min(SURELY_UNUSED) {
                self.sweep(unused_for).await;
            }
        }
    }

    pub(super) async fn tidy(self: Arc<Self>) {
        let mut mounted = BTreeSet::new();
        loop {
            tokio::time::sleep(REVIEW.min(self.config.unused_for).min(self.config.refresh_period)).await;
            self.clear_after_pods(&mut mounted);
            self.pages.lock().expire();
            self.enforce_budget();
            self.follow_needs();
            // The disk may have room again, or have lost it.
            for entry in self.all().iter().filter(|entry| entry.is_memory_only() == self.fits_on_disk(entry)) {
                self.save_if_known(entry, Urgency::Minute);
            }
        }
    }

    /// Drops each ConfigMap or Secret that no pod needs any more, if it is deleted or was `mounted` at
    /// an earlier call. Otherwise a node that runs Jobs would grow all day.
    fn clear_after_pods(&self, mounted: &mut BTreeSet<String>) {
        let (entries, own_pods) = (self.all(), self.own_pods());
        let is_current =
            self.cloud.is_up() && entries.iter().any(|entry| entry.key == own_pods && entry.source() == Source::Cloud);
        let Some(needs) = self.needs(&entries).filter(|_| is_current) else { return };
        let before = std::mem::take(mounted);
        for entry in &entries {
            let Key { owner, scope, .. } = &entry.key;
            if !owner.is_node() || scope.name().is_none() || !scope.resource.is_among("configmaps secrets") {
                continue;
            }
            let (is_needed, was_needed) = (needs.include(owner, Some(scope)), before.contains(&entry.id));
            if !is_needed && !entry.is_fed() && (was_needed || entry.collection.size() == Some(0)) {
                debug!(collection = entry.id, "collected");
                self.remove(entry);
            } else if is_needed || was_needed {
                mounted.insert(entry.id.clone());
            }
        }
    }

    async fn sweep(self: &Arc<Self>, unused_for: Duration) {
        // Only the cloud's present word on the pods will do.
        let pods = self.pin(self.own_pods()).await;
        if pods.settle(&self.cloud, false, || true).await != Settled::Known(Source::Cloud) {
            return;
        }
        let entries = self.all();
        let Some(needs) = self.needs(&entries) else { return };
        let is_old = |on: i64| clock::seconds().saturating_sub(on) > unused_for.as_secs().cast_signed();
        for entry in entries.iter().filter(|entry| !entry.is_fed() && is_old(entry.confirmed_on())) {
            if entry.unused_for() >= unused_for.min(SURELY_UNUSED)
                && !needs.include(&entry.key.owner, Some(&entry.key.scope))
            {
                debug!(collection = entry.id, "collected");
                self.remove(entry);
            }
        }
        self.replies.retain(|reply| {
            let scope = Scope::from_uri(&reply.uri);
            let of_a_gone_pod = scope.as_ref().is_some_and(|scope| {
                scope.resource == Resource::pods()
                    && scope
                        .name()
                        .is_some_and(|name| pods.collection.get(&Object::key_of(&scope.namespace, name)).is_none())
            });
            !is_old(reply.kept.on) || (!of_a_gone_pod && needs.include(&reply.reader, scope.as_ref()))
        });
        self.observers.tell(|observer| observer.garbage_collected(&needs.pods));
    }
}
