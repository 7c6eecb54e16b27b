//! What discovery says about custom and aggregated APIs: their kinds, and which of them are gone.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use http::StatusCode;
use serde_json::Value;
use tokio::time::{sleep, timeout};
use tracing::info;

use super::Cache;
use crate::{
    api::{Malformed, Resource, Scope, Shape, is_built_in, list::List},
    identity::Caller,
    upstream::{Call, Credential, Error},
};

/// Discovery lags the removal of an API a little, and signs of one come in bursts.
const SETTLING: Duration = Duration::from_secs(1);

impl Cache {
    /// The resources of a group and version, by its path; none if it is gone.
    async fn discover(&self, credential: &Credential, root: &str) -> Result<Vec<Value>, Error> {
        let reply = self.cloud.call(credential, Call::get(root)).await?;
        match reply.status {
            StatusCode::NOT_FOUND => Ok(Vec::new()),
            StatusCode::OK => Ok(serde_json::from_value(reply.json()?["resources"].take()).map_err(Malformed::from)?),
            _ => Err(Error::Failed(reply.message())),
        }
    }

    /// An empty list does not say what kind its items would be, and a custom resource may call its
    /// list anything. Bookmarks must name that kind.
    pub async fn name_kind(&self, credential: &Credential, resource: &Resource, list: &mut List) -> Result<(), Error> {
        if is_built_in(&resource.group) || !list.items.is_empty() || list.format.shape() != Some(Shape::Whole) {
            return Ok(());
        }
        let known = self
            .all()
            .into_iter()
            .filter(|entry| entry.key.scope.resource == *resource)
            .filter_map(|entry| entry.collection.format());
        list.format.kind.name = match known.into_iter().find(|format| format.list_kind == list.format.list_kind) {
            Some(format) => format.kind.name.clone(),
            None => {
                let resources = self.discover(credential, &resource.root()).await?;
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
    fn held_apis(&self) -> BTreeSet<Resource> {
        let listed = self
            .all()
            .into_iter()
            .filter(|entry| entry.collection.version().is_some())
            .map(|entry| entry.key.scope.resource.clone());
        let kept = self
            .replies
            .index()
            .into_iter()
            .filter(|reply| reply.kept.found)
            .filter_map(|reply| resource_of(&reply.uri));
        listed.chain(kept).filter(|resource| !is_built_in(&resource.group)).collect()
    }

    /// A list of this resource was a 404. A client may ask for one that never was, again and again.
    pub fn recheck_api(&self, resource: &Resource) {
        if self.held_apis().contains(resource) {
            self.apis_to_recheck.lock().insert(resource.clone());
            self.recheck_apis();
        }
    }

    /// There is a sign that some API has gone.
    pub fn recheck_apis(&self) {
        self.api_recheck_wanted.notify_one();
    }

    /// Checks every held API after each such sign, and every `period`.
    pub(super) async fn follow_apis(self: Arc<Self>, period: Duration) {
        loop {
            let _ = timeout(period, self.api_recheck_wanted.notified()).await;
            sleep(SETTLING).await;
            self.cloud.until_up().await;
            let held =
                Vec::from_iter(self.held_apis().union(&std::mem::take(&mut self.apis_to_recheck.lock())).cloned());
            for resources in held.chunk_by(|a, b| a.root() == b.root()) {
                let Ok(served) = self.discover(&Credential::Node, &resources[0].root()).await else { continue };
                let is_served = |resource: &Resource| {
                    served.iter().any(|found| resource.plural.is_empty() || found["name"] == resource.plural)
                };
                for resource in resources.iter().filter(|resource| !is_served(resource)) {
                    self.remove_api(resource).await;
                }
            }
        }
    }

    async fn remove_api(&self, resource: &Resource) {
        info!(%resource, "this API is gone; dropping what is held of it");
        self.all().iter().filter(|entry| entry.key.scope.resource == *resource).for_each(|entry| self.forget(entry));
        self.replies.retain(|reply| {
            !reply.kept.found || Scope::from_uri(&reply.uri).is_none_or(|scope| scope.resource != *resource)
        });
        // Discovery is the same for every caller, so the node can fetch it for all.
        let documents = ["/apis".to_owned(), format!("/apis/{}", resource.group), resource.root()];
        for stale in self.replies.index().into_iter().filter(|reply| documents.contains(&reply.uri)) {
            let reader = Caller { identity: stale.reader, credential: Credential::Node };
            let _ = self.fetch_again(&reader, &stale.uri, &stale.kept.accept).await;
        }
    }
}

/// The resource that a kept reply is about. For the discovery of a group and version it has no plural.
fn resource_of(uri: &str) -> Option<Resource> {
    match Vec::from_iter(uri.split('/'))[..] {
        ["", "apis", group, version] => Some(Resource::new(group, version, "")),
        _ => Scope::from_uri(uri).map(|scope| scope.resource),
    }
}
