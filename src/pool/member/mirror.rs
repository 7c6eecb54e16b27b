//! The leader's duty: copy the pool-scoped collections into the coordinator, and vouch for them.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use futures_util::future::join_all;
use http::Method;
use jiff::Timestamp;
use serde_json::json;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tracing::warn;

use super::client::Client;
use crate::{
    api::{Resource, list::List, transcode::micro_time, watch::change_frame},
    cache::{Cache, FeedGuard, Source},
    collection::{BatchKind, Start, Subscription, Update},
    pool::{
        PoolStatus, Role,
        protocol::{self, MIRROR_PATH, SYNC_LEASE, SYNC_RENEWAL, SYNC_RESOURCES, SYNC_STALE_AFTER},
    },
    sys::retries::Retry,
    upstream::{Call, Error},
};

const RETRY: Duration = Duration::from_millis(500);
const STRAGGLING: Duration = Duration::from_secs(20);
/// Events that are waiting are sent together, up to about this size.
const BATCH_BYTES: usize = 1 << 20;

/// For each resource that is settled: whether it is mirrored, or refused by the cloud.
type Progress = watch::Sender<BTreeMap<Resource, bool>>;

/// Every hub of a pool keeps the pool-scoped collections fed, so that any can take over at once.
pub async fn run(node: String, client: Client, cache: Arc<Cache>, mut status: watch::Receiver<PoolStatus>) {
    cache.until_settings_are_read().await;
    let (mut instance, mut pool_scoped) = (client.instance.subscribe(), cache.policy.watch_pool_scoped());
    loop {
        let resources = pool_scoped.borrow_and_update().clone();
        let feed_guards = join_all(resources.iter().map(|resource| cache.pin(cache.policy.pooled(resource)))).await;
        // A server that names no instance is not poolhub's, and holds only the election's Lease.
        let is_known = instance.borrow_and_update().is_some();
        let leads = is_known && status.borrow().role == Role::Leader;
        let progress = Progress::default();
        let tidy = async {
            let retry = Retry::default();
            while retry.check("drop what the pool no longer shares", drop_stale(&client, &feed_guards).await).is_none()
            {
                sleep(RETRY).await;
            }
        };
        let lead = async {
            tokio::join!(
                join_all(feed_guards.iter().map(|feed_guard| keep_mirrored(&client, &cache, feed_guard, &progress))),
                vouch(&node, &client, &feed_guards, &progress),
                tidy
            )
        };
        tokio::select! {
            _ = lead, if leads => {}
            _ = async { status.wait_for(|status| (status.role == Role::Leader) != leads).await.is_ok() }, if is_known => {}
            _ = instance.changed() => {}
            _ = pool_scoped.changed() => {}
        }
    }
}

async fn keep_mirrored(client: &Client, cache: &Cache, feed_guard: &FeedGuard, progress: &Progress) -> Infallible {
    let resource = &feed_guard.key.mirrored_as();
    let set = |state: Option<bool>| {
        progress.send_if_modified(|progress| match state {
            Some(mirrored) => progress.insert(resource.clone(), mirrored) != state,
            None => progress.remove(resource).is_some(),
        })
    };
    let mut was_mirrored = false;
    let retry = Retry::default();
    loop {
        if feed_guard.caught_up(|source| source == Source::Cloud).await {
            was_mirrored = true;
            let Err(error) = mirror(client, cache, feed_guard, || _ = set(Some(true)), &retry).await;
            retry.failed(format_args!("mirror {} into the coordinator", resource.qualified()), error);
            set(None);
        } else {
            if set(Some(false)) {
                warn!(%resource, "the cloud refuses this node the resource, so the pool cannot share it; see configs/rbac.yaml");
            }
            // The refusal has lasted, and the hub has dropped its own copy.
            if feed_guard.collection.version().is_none() && std::mem::take(&mut was_mirrored) {
                was_mirrored = drop_mirror(client, resource).await.is_err();
            }
        }
        sleep(RETRY).await;
    }
}

/// Continues from the coordinator's version if the history reaches back to it, else sends the list.
async fn mirror(
    client: &Client,
    cache: &Cache,
    feed_guard: &FeedGuard,
    in_step: impl Fn(),
    retry: &Retry,
) -> Result<Infallible, Error> {
    let (resource, collection) = (&feed_guard.key.mirrored_as(), &feed_guard.collection);
    let theirs = client.state().await?.versions.get(&resource.to_string()).copied();
    // Two lists of the filtered slices may differ at one version.
    let is_filtered = feed_guard.key.is_filtered();
    // Ahead of this hub is normal for a moment. Ahead of the cloud means that etcd was restored.
    let mut rewind = is_filtered
        || (theirs > collection.version()
            && cache.history.cloud_version().await?.is_some_and(|cloud| Some(cloud) < theirs));
    let dropped = || Error::Failed("the collection was dropped".into());
    let mut subscription = theirs.filter(|_| !rewind).and_then(|version| collection.subscribe(Start::After(version)));
    loop {
        if let Some(subscription) = &mut subscription {
            let in_step = || {
                retry.succeeded();
                in_step();
            };
            while send_events(client, resource, subscription, &in_step).await? {}
            if feed_guard.source() == Source::Cache {
                return Err(Error::Failed("the feed has left the cloud".into()));
            }
        }
        let list = collection.source_list().ok_or_else(dropped)?;
        // Before the list is sent, or a late change in that time would be lost.
        subscription = collection.subscribe(Start::Now);
        let parameters = if std::mem::replace(&mut rewind, is_filtered) { &[("rewind", "true")][..] } else { &[] };
        put_list(client, &protocol::uri(MIRROR_PATH, resource, parameters), list).await?;
    }
}

/// Sends the coordinator a whole list, in its own encoding.
pub async fn put_list(client: &Client, uri: &str, list: List) -> Result<(), Error> {
    let encoding = list.format.encoding;
    let body = list.into_bytes()?;
    client.send(Call { content_type: encoding.media_type(), ..Call::write(Method::PUT, uri, body) }).await.map(drop)
}

/// Sends the next events. False if only a whole list can say what has changed.
async fn send_events(
    client: &Client,
    resource: &Resource,
    subscription: &mut Subscription,
    in_step: &impl Fn(),
) -> Result<bool, Error> {
    let (from, format, mut frames) = (subscription.version(), Arc::clone(&subscription.format), Vec::new());
    let mut next = subscription.ready();
    if next.is_none() {
        in_step();
        next = Some(subscription.next().await);
    }
    while let Some(update) = next {
        match update {
            Update::Batch(batch, known) if batch.kind == BatchKind::Logged => {
                // The coordinator's slices stay the cloud's: each hub rewrites its own.
                for event in &batch.events[known..] {
                    frames.extend_from_slice(&change_frame(
                        format.encoding,
                        event.change,
                        &format.standalone(event.source(), format.encoding)?,
                    ));
                }
            }
            Update::Batch(batch, _) if batch.kind == BatchKind::Local && !batch.is_late() => {}
            _ => return Ok(false),
        }
        next = (frames.len() < BATCH_BYTES).then(|| subscription.ready()).flatten();
    }
    let uri = protocol::uri(
        MIRROR_PATH,
        resource,
        &[("from", &from.to_string()), ("to", &subscription.version().to_string())],
    );
    client.send(Call { content_type: format.encoding.media_type(), ..Call::write(Method::POST, &uri, frames) }).await?;
    // Under steady churn there is never a moment with nothing to send.
    in_step();
    Ok(true)
}

/// Renews the sync Lease for the mirrors that are in step with the cloud. It waits a little for the others.
async fn vouch(node: &str, client: &Client, feed_guards: &[FeedGuard], progress: &Progress) -> Infallible {
    let (mut changes, mut whole_at) = (progress.subscribe(), Instant::now());
    let retry = Retry::default();
    loop {
        let settled = changes.borrow_and_update().clone();
        let state = |feed_guard: &FeedGuard| {
            settled
                .get(&feed_guard.key.mirrored_as())
                .copied()
                .filter(|&mirrored| !mirrored || feed_guard.source() == Source::Cloud)
        };
        let mirrored = Vec::from_iter(feed_guards.iter().filter(|feed_guard| state(feed_guard) == Some(true)));
        let is_whole = feed_guards.iter().all(|feed_guard| state(feed_guard).is_some());
        if is_whole {
            whole_at = Instant::now();
        }
        let in_step = !mirrored.is_empty() && (is_whole || whole_at.elapsed() > STRAGGLING);
        let resources =
            Vec::from_iter(mirrored.iter().map(|feed_guard| feed_guard.key.mirrored_as().to_string())).join(",");
        let renewed = in_step && retry.check("renew the sync Lease", renew(node, client, &resources).await).is_some();
        let _ = timeout(if renewed { SYNC_RENEWAL } else { RETRY }, changes.changed()).await;
    }
}

async fn renew(node: &str, client: &Client, resources: &str) -> Result<(), Error> {
    let spec = json!({"holderIdentity": node, "leaseDurationSeconds": SYNC_STALE_AFTER.as_secs(), "renewTime": micro_time(Timestamp::now())});
    client.renew_lease(&SYNC_LEASE, &mut None, &json!({SYNC_RESOURCES: resources}), &spec).await
}

async fn drop_mirror(client: &Client, resource: &Resource) -> Result<(), Error> {
    client.call(Call::write(Method::DELETE, &protocol::uri(MIRROR_PATH, resource, &[]), "")).await.map(drop)
}

/// Removes what an earlier leader mirrored and is not pool-scoped any more.
async fn drop_stale(client: &Client, feed_guards: &[FeedGuard]) -> Result<(), Error> {
    for resource in client.state().await?.versions.keys().filter_map(|resource| resource.parse().ok()) {
        if !feed_guards.iter().any(|feed_guard| feed_guard.key.mirrored_as() == resource) {
            drop_mirror(client, &resource).await?;
        }
    }
    Ok(())
}
