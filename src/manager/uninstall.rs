//! Undoes a manager's work. Each step may be repeated.

use std::collections::BTreeSet;

use futures_util::{StreamExt, stream};
use http::Method;
use kube::runtime::watcher::Event;
use serde_json::Value;
use tokio::time::{Duration, sleep, timeout};
use tracing::{info, warn};

use super::{
    cluster::{CallError, Cluster, if_found},
    holds::{self, AT_ONCE, PodView},
    leader::{Elector, LEASE_DURATION},
    mirror::{cause, key_of},
    rights, settings, sites,
    tolerations::{OWN_LIMIT, Toleration},
};
use crate::sys::{problems::Problems, retries::Retry};

/// Of the pods that could not be released.
const SHOWN_LIMIT: usize = 20;
const RETRY_AFTER: Duration = Duration::from_secs(60);

async fn check(cluster: &Cluster, needed: &[rights::Right]) -> Result<(), Problems> {
    let missing = rights::missing(cluster, needed).await?;
    if missing.is_empty() { Ok(()) } else { Err(Problems(missing)) }
}

/// Each with its node.
async fn held_pods(cluster: &Cluster) -> Result<BTreeSet<(Box<str>, Box<str>)>, CallError> {
    let (mut watch, mut held) = (cluster.watch_bound_pods(), BTreeSet::new());
    while let Some(event) = watch.events.next().await {
        let pod = match event.map_err(cause)? {
            Event::InitApply(pod) => pod,
            Event::InitDone => break,
            _ => continue,
        };
        match PodView::of(&pod) {
            Some(PodView { node, toleration: Toleration::Held(_), .. }) => _ = held.insert((key_of(&pod), node)),
            Some(PodView { toleration: Toleration::Malformed, .. }) => {
                warn!(pod = key_of(&pod), "{OWN_LIMIT} is not a number of seconds, so this pod stays unlimited");
            }
            _ => {}
        }
    }
    Ok(held)
}

/// Gives every held pod its own toleration back.
pub async fn release_pods(cluster: &Cluster) -> Result<(), Problems> {
    check(cluster, &rights::of_a_release()).await?;
    let held = held_pods(cluster).await?;
    let count = held.len();
    let release = |(key, node): (Box<str>, Box<str>)| {
        let cluster = cluster.clone();
        async move { holds::set_held(&cluster, &key, &node, false).await.err().map(|error| format!("{key}: {error}")) }
    };
    let outcomes: Vec<_> = stream::iter(held).map(release).buffer_unordered(AT_ONCE).collect().await;
    let failures = Vec::from_iter(outcomes.into_iter().flatten());
    if count > failures.len() {
        info!(pods = count - failures.len(), "released pods. Kubernetes evicts them again from a node that is cut off");
    }
    match failures.len() {
        0 => Ok(()),
        failed => Err(Problems::one(format!("{failed} pods are still held")).and(failures.iter().take(SHOWN_LIMIT))),
    }
}

/// For a manager whose evictions are off. Nothing else would ever evict the pods that an earlier one has held.
pub async fn release_pods_if_allowed(cluster: Cluster) {
    let retry = Retry::default();
    let attempt = async || match rights::missing(&cluster, &rights::of_a_release()).await? {
        missing if missing.is_empty() => Box::pin(release_pods(&cluster)).await,
        _ => {
            info!("evictions are off. If they were on, poolhub-manager release-pods gives pods their tolerations back");
            Ok(())
        }
    };
    while retry.check("release the pods that were held", attempt().await).is_none() {
        sleep(RETRY_AFTER).await;
    }
}

/// It holds the Lease meanwhile, so that no manager undoes it.
pub async fn run(cluster: &Cluster, namespace: &str) -> Result<(), Problems> {
    check(cluster, &rights::of_an_uninstall(namespace)).await?;
    let elector = Elector::new(cluster, namespace);
    let Ok(renewed_at) = timeout(LEASE_DURATION * 2, elector.acquire()).await else {
        return Err(Problems::one(format!("the manager {} is running. Stop every manager first", elector.holder())));
    };
    let undo = async {
        release_pods(cluster).await?;
        settings::withdraw(cluster, namespace).await?;
        let definition = sites::definitions().path_of("", sites::DEFINITION_NAME);
        if_found(cluster.send(Method::DELETE, &definition, &Value::Null).await).map_err(Problems::from)
    };
    tokio::select! {
        undone = Box::pin(undo) => drop(undone?),
        () = elector.until_lost(renewed_at) => return Err(Problems::one("the Lease was lost. Run this again")),
    }
    if_found(cluster.send(Method::DELETE, &elector.path(), &Value::Null).await)?;
    info!("uninstalled");
    Ok(())
}
