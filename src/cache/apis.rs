//! What discovery says about custom and aggregated APIs: their kinds, and which of them are gone.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use http::StatusCode;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};
use tracing::info;

use super::{Cache, fetch_again};
use crate::{
    api::{Malformed, Resource, Scope, Shape, is_built_in, list::List},
    identity::Caller,
    upstream::{Call, Credential, Error},
};

/// Discovery lags the removal of an API a little, and signs of one come in bursts.
const SETTLING: Duration = Duration::from_secs(1);

/// The signs that an API has gone, which have yet to be checked against discovery.
#[derive(Default)]
pub struct ApiRechecks {
    wanted: Notify,
    /// To be checked even if nothing is held of them any more: discovery may still name them.
    resources: Mutex<BTreeSet<Resource>>,
}

impl ApiRechecks {
    /// A list of this resource was a 404. A client may ask for one that never was, again and again.
    pub fn recheck(&self, cache: &Cache, resource: &Resource) {
        if held_apis(cache).contains(resource) {
            self.resources.lock().insert(resource.clone());
            self.recheck_all();
        }
    }

    /// There is a sign that some API has gone.
    pub fn recheck_all(&self) {
        self.wanted.notify_one();
    }
}

/// The resources of a group and version, by its path; none if it is gone.
async fn discover(cache: &Cache, credential: &Credential, root: &str) -> Result<Vec<Value>, Error> {
    let reply = cache.cloud.call(credential, Call::get(root)).await?;
    match reply.status {
        StatusCode::NOT_FOUND => Ok(Vec::new()),
        StatusCode::OK => Ok(serde_json::from_value(reply.json()?["resources"].take()).map_err(Malformed::from)?),
        _ => Err(Error::Failed(reply.message())),
    }
}

/// An empty list does not say what kind its items would be, and a custom resource may call its
/// list anything. Bookmarks must name that kind.
pub async fn name_kind(
    cache: &Cache,
    credential: &Credential,
    resource: &Resource,
    list: &mut List,
) -> Result<(), Error> {
    if is_built_in(&resource.group) || !list.items.is_empty() || list.format.shape() != Some(Shape::Whole) {
        return Ok(());
    }
    let known = cache
        .all()
        .into_iter()
        .filter(|entry| entry.key.scope.resource == *resource)
        .filter_map(|entry| entry.collection.format());
    list.format.kind.name = match known.into_iter().find(|format| format.list_kind == list.format.list_kind) {
        Some(format) => format.kind.name.clone(),
        None => {
            let resources = discover(cache, credential, &resource.root()).await?;
            let kind = resources
                .iter()
                .find(|found| found["name"] == resource.plural)
                .and_then(|found| found["kind"].as_str());
            kind.ok_or_else(|| Error::Failed(format!("discovery does not know {resource}")))?.into()
        }
    };
    Ok(())
}

/// The custom and aggregated resources of which something is held.
fn held_apis(cache: &Cache) -> BTreeSet<Resource> {
    let listed = cache
        .all()
        .into_iter()
        .filter(|entry| entry.collection.version().is_some())
        .map(|entry| entry.key.scope.resource.clone());
    let kept =
        cache.replies.index().into_iter().filter(|reply| reply.kept.found).filter_map(|reply| resource_of(&reply.uri));
    listed.chain(kept).filter(|resource| !is_built_in(&resource.group)).collect()
}

/// Checks every held API after each such sign, and with the period of garbage collection.
pub(super) async fn follow(cache: Arc<Cache>) {
    loop {
        let _ = timeout(cache.config.gc_period, cache.apis.wanted.notified()).await;
        sleep(SETTLING).await;
        cache.cloud.until_up().await;
        let held = Vec::from_iter(held_apis(&cache).union(&std::mem::take(&mut cache.apis.resources.lock())).cloned());
        for resources in held.chunk_by(|a, b| a.root() == b.root()) {
            let Ok(served) = discover(&cache, &Credential::Node, &resources[0].root()).await else { continue };
            let is_served = |resource: &Resource| {
                served.iter().any(|found| resource.plural.is_empty() || found["name"] == resource.plural)
            };
            for resource in resources.iter().filter(|resource| !is_served(resource)) {
                remove_api(&cache, resource).await;
            }
        }
    }
}

async fn remove_api(cache: &Cache, resource: &Resource) {
    info!(%resource, "this API is gone; dropping what is held of it");
    cache.all().iter().filter(|entry| entry.key.scope.resource == *resource).for_each(|entry| cache.forget(entry));
    cache.replies.retain(|reply| {
        !reply.kept.found || Scope::from_uri(&reply.uri).is_none_or(|scope| scope.resource != *resource)
    });
    // Discovery is the same for every caller, so the node can fetch it for all.
    let documents = ["/apis".to_owned(), format!("/apis/{}", resource.group), resource.root()];
    for stale in cache.replies.index().into_iter().filter(|reply| documents.contains(&reply.uri)) {
        let reader = Caller { identity: stale.reader, credential: Credential::Node };
        let _ = fetch_again(cache, &reader, &stale.uri, &stale.kept.accept).await;
    }
}

/// The resource that a kept reply is about. For the discovery of a group and version it has no plural.
fn resource_of(uri: &str) -> Option<Resource> {
    match Vec::from_iter(uri.split('/'))[..] {
        ["", "apis", group, version] => Some(Resource::new(group, version, "")),
        _ => Scope::from_uri(uri).map(|scope| scope.resource),
    }
}
