//! Collects what nobody uses. Never while offline, and never what a pod of this node needs to restart.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use tracing::debug;

use super::{Cache, Key, Settled, Source, eviction::Eviction, needs::Needs, refresh::follow_needs};
use crate::{
    api::{Object, Resource, Scope, is_built_in},
    store::Urgency,
    sys::clock,
};

/// A time may have been stored under a wrong clock, so a thing must also have lain unused for this long in this run.
const SURELY_UNUSED: Duration = Duration::from_secs(3600);
const REVIEW: Duration = Duration::from_secs(60);

/// Drops what has long been unused, once in each period.
pub(super) async fn collect_garbage(cache: Arc<Cache>) {
    let (unused_for, started) = (cache.config.unused_for, tokio::time::Instant::now());
    loop {
        cache.cloud.until_up().await;
        tokio::time::sleep(cache.config.gc_period.min(unused_for / 2)).await;
        if cache.cloud.is_up() && started.elapsed() >= unused_for.min(SURELY_UNUSED) {
            sweep(&cache, unused_for).await;
        }
    }
}

/// Once a minute, brings what is held and followed into line with the pods, the budget and the disk.
pub(super) async fn tidy(cache: Arc<Cache>) {
    let mut mounted = BTreeSet::new();
    loop {
        tokio::time::sleep(REVIEW.min(cache.config.unused_for).min(cache.config.refresh_period)).await;
        clear_after_pods(&cache, &mut mounted);
        drop_spare_slices(&cache);
        cache.pages.lock().expire();
        Eviction::begin(&cache).enforce_budget();
        follow_needs(&cache);
        // The disk may have room again, or have lost it.
        for entry in cache.all().iter().filter(|entry| entry.is_memory_only() == cache.fits_on_disk(entry)) {
            cache.save_if_known(entry, Urgency::Minute);
        }
    }
}

/// Of the whole slices and the filtered ones, drops those that the pool does not follow once nobody reads them.
fn drop_spare_slices(cache: &Cache) {
    let (whole, filtered) = (Key::shared(&Resource::endpoint_slices()), Key::filtered());
    let pooled = cache.policy.pooled(&whole.scope.resource);
    let is_current = cache.entry(&pooled).is_some_and(|entry| entry.source() != Source::Cache);
    let spare = cache.entry(if pooled == whole { &filtered } else { &whole });
    if let Some(spare) =
        spare.filter(|spare| is_current && !spare.is_fed() && spare.unused_for() > cache.config.unused_for)
    {
        cache.remove(&spare);
    }
}

/// Drops each ConfigMap or Secret that no pod needs any more, if it is deleted or was `mounted` at
/// an earlier call. Otherwise a node that runs Jobs would grow all day.
fn clear_after_pods(cache: &Cache, mounted: &mut BTreeSet<String>) {
    let (entries, own_pods) = (cache.all(), cache.own_pods());
    let is_current =
        cache.cloud.is_up() && entries.iter().any(|entry| entry.key == own_pods && entry.source() == Source::Cloud);
    let Some(needs) = Needs::among(cache, &entries).filter(|_| is_current) else { return };
    let before = std::mem::take(mounted);
    for entry in &entries {
        let Key { owner, scope, .. } = &entry.key;
        if !owner.is_node() || scope.name().is_none() || !scope.resource.is_among("configmaps secrets") {
            continue;
        }
        let (is_needed, was_needed) = (needs.include(owner, Some(scope)), before.contains(&entry.id));
        if !is_needed && !entry.is_fed() && (was_needed || entry.collection.size() == Some(0)) {
            debug!(collection = entry.id, "collected");
            cache.remove(entry);
        } else if is_needed || was_needed {
            mounted.insert(entry.id.clone());
        }
    }
}

fn is_read_by_cni_plugins(scope: &Scope) -> bool {
    scope.resource.is_among("pods namespaces nodes") || !is_built_in(&scope.resource.group)
}

async fn sweep(cache: &Arc<Cache>, unused_for: Duration) {
    // Only the cloud's present word on the pods will do.
    let pods = cache.pin(cache.own_pods()).await;
    if pods.settle(&cache.cloud, false, || true).await != Settled::Known(Source::Cloud) {
        return;
    }
    let entries = cache.all();
    let Some(needs) = Needs::among(cache, &entries) else { return };
    let is_old = |on: i64| clock::seconds().saturating_sub(on) > unused_for.as_secs().cast_signed();
    for entry in entries.iter().filter(|entry| !entry.is_fed() && is_old(entry.confirmed_on())) {
        if entry.unused_for() >= unused_for.min(SURELY_UNUSED)
            && !needs.include(&entry.key.owner, Some(&entry.key.scope))
        {
            debug!(collection = entry.id, "collected");
            cache.remove(entry);
        }
    }
    // `None` for a reply that is not of one pod.
    let is_of_a_present_pod = |uri: &str| {
        let scope = Scope::from_uri(uri).filter(|scope| scope.resource == Resource::pods())?;
        Some(pods.collection.get(&Object::key_of(&scope.namespace, scope.name()?)).is_some())
    };
    // A CNI plugin reads a pod when its sandbox starts, under an account that no pod runs as.
    let replies = cache.replies.index().into_iter();
    let plugins = BTreeSet::from_iter(
        replies.filter(|reply| is_of_a_present_pod(&reply.uri) == Some(true)).map(|reply| reply.reader),
    );
    cache.replies.retain(|reply| {
        let scope = Scope::from_uri(&reply.uri);
        let is_of_a_plugin = plugins.contains(&reply.reader) && scope.as_ref().is_some_and(is_read_by_cni_plugins);
        let is_needed = || is_of_a_plugin || needs.include(&reply.reader, scope.as_ref());
        !is_old(reply.kept.on) || (is_of_a_present_pod(&reply.uri) != Some(false) && is_needed())
    });
    cache.observers.tell(|observer| observer.garbage_collected(&needs.pods));
}
