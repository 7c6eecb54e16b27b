//! Whether the cloud is still the one whose data is held. After an etcd restore, or in another
//! cluster, the API server accepts a watch from the future and stays silent. So after each reconnect
//! the hub makes one small consistent list, of the `kubernetes` Service.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use http::StatusCode;
use tokio::{
    sync::Mutex,
    time::{Instant, timeout},
};
use tracing::warn;

use super::Cache;
use crate::{
    api::{Encoding, Resource, Scope, Shape, list::List},
    identity::Identity,
    store::{Store, Table, Urgency},
    upstream::{Call, Credential, Error, Link},
};

const SERVICE_UID_KEY: &str = "kubernetes-service-uid";

#[derive(Default)]
struct LastCheck {
    /// The link's epoch at the last one that was conclusive.
    epoch: u64,
    /// When the last one ended, and its failure.
    ended: Option<(Instant, Option<Error>)>,
}

/// Finds out, after each reconnect, whether what is held is still of the cloud's history.
pub struct ClusterCheck {
    cloud: Arc<Link>,
    /// Held during a check: feeds must not go on before it has ended.
    checked: Mutex<LastCheck>,
    invalidated_up_to: AtomicU64,
    at_reconnect: AtomicU64,
    cluster: Table<String>,
}

impl ClusterCheck {
    /// With what the store remembers of the cluster.
    pub(super) fn load(cloud: &Arc<Link>, store: &Store) -> Self {
        Self {
            cloud: Arc::clone(cloud),
            checked: Mutex::default(),
            invalidated_up_to: AtomicU64::default(),
            at_reconnect: AtomicU64::default(),
            cluster: Table::load(store, "cluster"),
        }
    }

    /// The highest version of a history that the cloud has since abandoned.
    pub fn invalidated_up_to(&self) -> u64 {
        self.invalidated_up_to.load(Relaxed)
    }

    /// The version of the cloud's etcd when the link last came up.
    pub fn version_at_reconnect(&self) -> u64 {
        self.at_reconnect.load(Relaxed)
    }

    /// Waits briefly for a check that is under way, which might invalidate what is kept now.
    pub async fn until_checked(&self) {
        let _ = timeout(self.cloud.answer_deadline() / 2, self.checked.lock()).await;
    }

    /// Those who wait for one check share its outcome, so a hundred feeds do not fail one after another.
    pub async fn check(&self, cache: &Cache) -> Result<(), Error> {
        let asked = Instant::now();
        let mut last = self.checked.lock().await;
        let epoch = self.cloud.state().epoch;
        match &last.ended {
            _ if last.epoch == epoch => return Ok(()),
            Some((at, Some(failure))) if *at > asked => return Err(failure.clone()),
            Some((at, None)) if *at > asked && last.epoch == 0 => return Ok(()),
            _ => {}
        }
        let outcome = self.compare_histories(cache).await;
        last.ended = Some((Instant::now(), outcome.as_ref().err().cloned()));
        last.epoch = if matches!(outcome, Ok(true)) { epoch } else { 0 };
        outcome.map(drop)
    }

    /// False if the node may not ask.
    async fn compare_histories(&self, cache: &Cache) -> Result<bool, Error> {
        // Events and aggregated APIs may have an etcd of their own, whose versions prove nothing.
        let of_this_cluster = cache.all().into_iter().filter(|entry| {
            let resource = &entry.key.scope.resource;
            (resource.group.is_empty() && !resource.is_events()) || *resource == Resource::endpoint_slices()
        });
        let held = of_this_cluster.filter_map(|entry| entry.collection.version()).max().unwrap_or(0);
        // After a refusal the next feed asks again.
        if let Some(list) = list_metadata(&self.cloud, &kubernetes_service()).await? {
            self.at_reconnect.store(list.version, Relaxed);
            let uid = list.items.first().map(|service| service.uid().to_owned());
            let known = self.cluster.get(SERVICE_UID_KEY).map(|known| (*known).clone());
            if uid.is_some() && known.is_some() && uid != known && !has_a_held_object(cache).await? {
                warn!("this is another cluster; setting the old one's data aside and starting afresh");
                cache.store.start_afresh();
                self.invalidate_all(cache, held, true);
            } else if list.version < held {
                warn!(
                    cloud = list.version,
                    held,
                    "the cloud's resourceVersion has gone back, as after an etcd restore; listing everything again"
                );
                cache.replies.forget_versions();
                self.invalidate_all(cache, held, false);
            }
            if let Some(uid) = uid.filter(|uid| self.cluster.get(SERVICE_UID_KEY).as_deref() != Some(uid)) {
                self.cluster.put(SERVICE_UID_KEY, uid, Urgency::Second);
            }
            return Ok(true);
        }
        Ok(false)
    }

    /// After a restore, a followed collection stays until its new list has come: if the link failed
    /// first, it would still start the node's pods.
    fn invalidate_all(&self, cache: &Cache, held: u64, at_once: bool) {
        self.invalidated_up_to.fetch_max(held, Relaxed);
        for entry in cache.all().iter().filter(|entry| entry.collection.version().is_some()) {
            if entry.is_fed() {
                entry.control.lock().is_invalidated = true;
                entry.restart_feed(self.cloud.answer_deadline());
            }
            if at_once || !entry.is_fed() {
                cache.forget(entry);
            }
        }
        if at_once {
            cache.clear_rewriters();
            cache.observers.tell(|observer| observer.cluster_changed());
        }
    }

    /// The version of the cloud's etcd.
    pub async fn cloud_version(&self) -> Result<Option<u64>, Error> {
        Ok(list_metadata(&self.cloud, &kubernetes_service()).await?.map(|list| list.version))
    }
}

fn kubernetes_service() -> Scope {
    Scope::named(Resource::services(), "default", "kubernetes")
}

/// `None` if the node may not ask.
pub(super) async fn list_metadata(cloud: &Link, scope: &Scope) -> Result<Option<List>, Error> {
    let (uri, accept) = (scope.to_string(), Shape::Metadata.accept(Encoding::Protobuf, true));
    let reply = cloud.call(&Credential::Node, Call { accept: &accept, ..Call::get(&uri) }).await?;
    if reply.status.is_server_error() || reply.status == StatusCode::TOO_MANY_REQUESTS {
        return Err(Error::deferral(reply.status, &reply.headers).unwrap_or_else(|| Error::Failed(reply.message())));
    }
    Ok(reply.encoding().and_then(|encoding| List::parse(encoding, &reply.body)).ok().filter(|list| list.version > 0))
}

/// Further evidence, since that Service can be deleted and made again: this Node, and its Pods.
async fn has_a_held_object(cache: &Cache) -> Result<bool, Error> {
    let node = Identity::node();
    for scope in [cache.own_node().scope, cache.own_pods().scope] {
        let listed =
            cache.readable(&node, false, &scope.resource).into_iter().filter_map(|entry| entry.collection.list());
        let got = cache
            .replies
            .find(&node, &scope.resource.path_of("", &cache.node))
            .into_iter()
            .filter_map(|kept| Some(kept.object()?.1));
        let held = Vec::from_iter(listed.flat_map(|list| list.items).chain(got));
        if held.is_empty() {
            continue;
        }
        let now =
            list_metadata(&cache.cloud, &scope).await?.ok_or_else(|| Error::Failed(format!("cannot list {scope}")))?;
        if now.items.iter().any(|now| held.iter().any(|held| held.uid() == now.uid())) {
            return Ok(true);
        }
    }
    Ok(false)
}
