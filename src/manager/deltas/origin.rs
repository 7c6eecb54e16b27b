//! Follows the API server as a hub does, since deltas must be of its exact bytes, and keeps each resource's history.

use std::{path::Path, sync::Arc, time::Duration};

use parking_lot::{MappedRwLockReadGuard, RwLock, RwLockReadGuard};
use tokio::sync::watch;

use super::history::History;
use crate::{
    api::{Resource, list::List},
    cache::{Cache, CacheConfig, FeedGuard, Key, Source},
    collection::{Start, Update},
    identity::{ClusterAccess, CredentialSource, NodeCredential, Pem},
    manager::cluster::Cluster,
    store::{Store, Table},
    sys::{problems::Problems, tasks::Tasks},
    upstream::{Address, Balancing, Direct, HttpProxy, Link, LinkConfig, Timing},
};

/// Hubs wait for the manager after a restart of the API server, so it looks for that often.
const TIMING: Timing = Timing {
    interval: Duration::from_secs(15),
    timeout: Duration::from_secs(4),
    healthy_threshold: 1,
    longest_pause: Duration::from_secs(1),
};

/// A cache with the manager's credential, and no disk.
pub fn connect(
    cluster: &Cluster,
    kubeconfig: Option<&Path>,
    resources: &[Resource],
    tasks: &Tasks,
) -> Result<Arc<Cache>, Problems> {
    let unusable = |cause: &dyn std::fmt::Display| Problems::one(format!("--deltas: {cause}"));
    let config = &cluster.config;
    let source = match (kubeconfig, &config.root_cert_file, &config.auth_info.token_file) {
        (Some(file), ..) => CredentialSource::Kubeconfig(file.into(), None),
        (None, Some(authority), Some(token)) => {
            let mut access = ClusterAccess::default();
            (access.authority, access.token) = (Some(Pem::File(authority.clone())), Some(Pem::File(token.into())));
            CredentialSource::Fixed(access)
        }
        _ => return Err(unusable(&"it needs --kubeconfig outside a pod")),
    };
    let credential = Arc::new(NodeCredential::load(source).map_err(|error| unusable(&error))?);
    let mut address = Address::parse(&config.cluster_url.to_string()).map_err(|error| unusable(&error))?;
    if let Some(name) = config.tls_server_name.clone() {
        address.server_name = name.try_into().map_err(|error| unusable(&error))?;
    }
    if let Some(proxy) = &config.proxy_url {
        address.proxy = HttpProxy::choose(&proxy.to_string(), "", &address).map_err(|error| unusable(&error))?;
    }
    let link = LinkConfig {
        name: "the API server",
        sets_clock: false,
        addresses: vec![address],
        balancing: Balancing::Priority,
        tls: credential.clone(),
        dialer: Arc::new(Direct),
        timing: TIMING,
    };
    let store = Store::forgetful();
    let link = Link::start(link, &Table::load(&store, "round-trip").into(), tasks);
    tasks.spawn(Arc::clone(&credential).follow_files());
    tasks.spawn(credential.follow_plugin(link.watch()));
    let cache = Cache::load("", CacheConfig::of_the_manager(), &link, &store, tasks);
    cache.set_pool_scoped(resources.into());
    Ok(cache)
}

/// One resource, as the API server has it.
pub struct Origin {
    pub feed: FeedGuard,
    history: RwLock<Option<History>>,
    changes: watch::Sender<()>,
}

impl Origin {
    /// It follows the resource until `tasks` stop.
    pub async fn start(cache: &Arc<Cache>, resource: &Resource, tasks: &Tasks) -> Arc<Self> {
        let feed = cache.pin(Key::shared(resource)).await;
        let origin = Arc::new(Self { feed, history: RwLock::default(), changes: watch::Sender::default() });
        tasks.spawn(Arc::clone(&origin).follow());
        origin
    }

    /// `None` until the first list. It does not change while this is held.
    pub fn history(&self) -> Option<MappedRwLockReadGuard<'_, History>> {
        RwLockReadGuard::try_map(self.history.read(), Option::as_ref).ok()
    }

    /// The history's version, if the feed has caught up with the API server and the history with the feed.
    pub fn current_version(&self) -> Option<u64> {
        let version = self.history().map(|history| history.version);
        version.filter(|_| self.feed.source() == Source::Cloud && version == self.feed.collection.version())
    }

    /// Marked at each change of the history, and when the feed gains or loses the API server.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    async fn follow(self: Arc<Self>) {
        let note_sources = async {
            loop {
                self.feed.next_source().await;
                self.changes.send_replace(());
            }
        };
        tokio::join!(note_sources, self.keep_history());
    }

    async fn keep_history(&self) {
        loop {
            self.feed.known().await;
            let Some(mut batches) = self.feed.collection.subscribe(Start::WithState) else { continue };
            let list = List::new((*batches.format).clone(), batches.version(), std::mem::take(&mut batches.initial));
            let history = History::new(list, self.history().as_deref());
            *self.history.write() = Some(history);
            self.changes.send_replace(());
            while let Update::Batch(batch, _) = batches.next().await {
                self.history.write().iter_mut().for_each(|history| history.add(&batch));
                self.changes.send_replace(());
            }
        }
    }
}
