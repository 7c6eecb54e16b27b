//! Keeps one Site object for each pool.

mod summary;

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use http::{Method, StatusCode};
use jiff::Timestamp;
use kube::api::DynamicObject;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::{
    cluster::{CallError, Cluster, if_found},
    holds::AT_ONCE,
    mirror::Mirror,
    node::{self, Nodes},
};
use crate::{
    api::{Resource, is_subdomain},
    identity,
    node::EventType,
    sys::{backoff::Backoff, retries::Retry},
};
pub use summary::{Connection, SiteStatus};

/// Of the CustomResourceDefinition.
pub const DEFINITION_NAME: &str = "sites.poolhub.io";
const DEFINITION: &str = include_str!("sites/definition.yaml");
/// Changes that come together are written together.
const PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// Every Site of the cluster.
pub type Sites = Mirror<SiteStatus>;

/// That of the Sites.
pub fn resource() -> Resource {
    Resource::new("poolhub.io", "v1alpha1", "sites")
}

/// That of CustomResourceDefinitions.
pub fn definitions() -> Resource {
    Resource::new("apiextensions.k8s.io", "v1", "customresourcedefinitions")
}

/// A status that cannot be read counts as empty, and so is written again.
fn status_of(site: &DynamicObject) -> Option<SiteStatus> {
    Some(serde_json::from_value(site.data["status"].clone()).unwrap_or_default())
}

/// A label's value may have characters that a name may not.
fn name_of(pool: &str) -> String {
    if is_subdomain(pool) {
        return pool.into();
    }
    let plain = pool.to_ascii_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    format!("{plain}-{:.8}", identity::sha256_hex(pool.as_bytes()))
}

/// Runs for as long as this manager leads.
pub async fn run(cluster: Cluster, nodes: Arc<Nodes>, sites: Arc<Sites>) {
    define(&cluster).await;
    let followed = Arc::clone(&sites).follow(cluster.watch_all(&resource()), status_of);
    tokio::join!(Box::pin(followed), Box::pin(keep_written(&cluster, &nodes, &sites)));
}

/// Applies the definition, which writes nothing if the cluster has it. It returns once Sites are served.
async fn define(cluster: &Cluster) {
    let (retry, mut backoff) = (Retry::default(), Backoff::new(PAUSE / 4, LONGEST_PAUSE));
    let is_established = |condition: &Value| condition["type"] == "Established" && condition["status"] == "True";
    loop {
        let applied = cluster.apply(&definitions().path_of("", DEFINITION_NAME), DEFINITION.into()).await;
        let applied = retry.check(format_args!("define {DEFINITION_NAME}"), applied);
        if applied
            .is_some_and(|applied| crate::api::elements(&applied.data["status"]["conditions"]).any(is_established))
        {
            return;
        }
        sleep(backoff.next_pause()).await;
    }
}

async fn keep_written(cluster: &Cluster, nodes: &Nodes, sites: &Sites) {
    let (mut node_changes, mut site_changes) = (nodes.changes(), sites.changes());
    let (retry, mut backoff) = (Retry::default(), Backoff::new(PAUSE, LONGEST_PAUSE));
    sites.until_listed().await;
    loop {
        node_changes.mark_unchanged();
        site_changes.mark_unchanged();
        let writes = stream::iter(differences(nodes, sites)).map(|change| Box::pin(write(cluster, sites, change)));
        let outcomes: Vec<_> = writes.buffer_unordered(AT_ONCE).collect().await;
        let outcome = outcomes.into_iter().collect::<Result<(), _>>();
        if outcome.as_ref().is_err_and(|error| error.is(StatusCode::NOT_FOUND)) {
            define(cluster).await;
        }
        let changed = async {
            tokio::select! { _ = node_changes.changed() => {}, _ = site_changes.changed() => {} }
        };
        match retry.check("write every Site", outcome) {
            Some(()) => {
                backoff.reset();
                changed.await;
            }
            None => _ = timeout(backoff.next_pause(), changed).await,
        }
        sleep(PAUSE).await;
    }
}

/// One Site's name, and its status before and after. It is absent where there is no such Site.
struct Change {
    name: String,
    last: Option<SiteStatus>,
    wanted: Option<SiteStatus>,
}

fn differences(nodes: &Nodes, sites: &Sites) -> Vec<Change> {
    let now = Timestamp::from_second(Timestamp::now().as_second()).unwrap_or_default();
    let pools = node::pools(nodes);
    let (all, sites) = (nodes.views(), sites.views());
    let mut left = std::collections::BTreeSet::from_iter(sites.keys().map(|name| &**name));
    let mut changes = Vec::new();
    for (pool, members) in &pools {
        let name = name_of(pool);
        left.remove(&*name);
        let last = sites.get(&*name);
        let wanted = SiteStatus::of(pool, members, &all, last, now);
        if last != Some(&wanted) {
            changes.push(Change { name, last: last.cloned(), wanted: Some(wanted) });
        }
    }
    changes.extend(left.into_iter().map(|name| Change { name: name.into(), last: None, wanted: None }));
    changes
}

/// The mirror takes the write at once, so that the next round does not make it again.
async fn write(cluster: &Cluster, sites: &Sites, Change { name, last, wanted }: Change) -> Result<(), CallError> {
    let path = resource().path_of("", &name);
    let Some(wanted) = wanted else {
        if_found(cluster.send(Method::DELETE, &path, &Value::Null).await)?;
        sites.set(name.into(), None);
        return Ok(());
    };
    let site =
        json!({"apiVersion": "poolhub.io/v1alpha1", "kind": "Site", "metadata": {"name": name}, "status": wanted});
    let site = cluster.apply(&path, site.to_string()).await?;
    sites.set(name.as_str().into(), Some(wanted.clone()));
    for news in wanted.news(last.as_ref()) {
        let event_type = if news.status == "False" {
            warn!(site = name, "{}", news.message);
            EventType::Warning
        } else {
            info!(site = name, "{}", news.message);
            EventType::Normal
        };
        cluster.record(&site, event_type, &news.reason, &news.message).await;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pool_has_a_valid_name_of_its_own() {
        let names = ["site-a", "Site-A", "site_a", "site..a", "a.b"].map(name_of);
        assert!(names.iter().all(|name| is_subdomain(name)), "{names:?}");
        assert_eq!((&*names[0], &*names[4], std::collections::BTreeSet::from_iter(&names).len()), ("site-a", "a.b", 5));
    }
}
