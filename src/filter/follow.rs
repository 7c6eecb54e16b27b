//! Keeps the filters' inputs current. Each is fetched only once some client's filter needs it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use tokio::{sync::watch, time::timeout};

use super::{
    Filters, Selector, names, node_port_isolation,
    service_topology::{self, Topology},
};
use crate::{
    api::{Object, Resource},
    cache::{FeedGuard, Key},
    collection::{Start, Update},
};

/// In order of precedence. A kubelet can set the second on its own Node, but not the first.
pub const POOL_LABELS: [&str; 2] = ["node-restriction.kubernetes.io/pool", "apps.openyurt.io/nodepool"];

/// One input that is fetched on demand.
#[derive(Default)]
struct Demand {
    started: AtomicBool,
    /// Whether its source has been asked once.
    asked: watch::Sender<bool>,
}

impl Demand {
    async fn until_asked(&self) {
        if self.started.load(Relaxed) {
            let _ = self.asked.subscribe().wait_for(|asked| *asked).await;
        }
    }
}

#[derive(Default)]
pub struct Following {
    topology: Demand,
    pool: Demand,
    /// The pool whose members some Service's topology needs.
    wanted_pool: watch::Sender<Option<String>>,
    members_asked: watch::Sender<bool>,
}

impl Filters {
    pub(super) fn follow_settings(self: &Arc<Self>, mut settings: watch::Receiver<BTreeMap<String, String>>) {
        let filters = Arc::clone(self);
        let apply = move |settings: &BTreeMap<String, String>| {
            let agents = |list: &String| list.split(',').map(|agent| agent.trim().to_lowercase()).collect();
            let agents = names().into_iter().filter_map(|name| Some((name.to_owned(), agents(settings.get(name)?))));
            filters.update(|inputs| inputs.agents = agents.collect());
        };
        apply(&settings.borrow_and_update());
        self.tasks.spawn(async move {
            while settings.changed().await.is_ok() {
                apply(&settings.borrow_and_update());
            }
        });
    }

    /// Says whether the request's filters read anything from the cloud.
    pub(super) fn follow_inputs_of(self: &Arc<Self>, selector: &Selector) -> bool {
        let chosen = Vec::from_iter(selector.chosen(&self.inputs()).map(|spec| spec.name));
        let topology = chosen.contains(&service_topology::NAME);
        let pool = topology || chosen.contains(&node_port_isolation::NAME);
        if topology && !self.following.topology.started.swap(true, Relaxed) {
            self.tasks.spawn(Arc::clone(self).follow_topology());
        }
        if pool && self.config.pool.is_empty() && !self.following.pool.started.swap(true, Relaxed) {
            self.tasks.spawn(Arc::clone(self).follow_pool());
        }
        pool
    }

    /// Waits briefly for inputs that are being fetched for the first time. If they come later, the
    /// client's watch is told.
    pub async fn prepare(self: &Arc<Self>, selector: &Selector, answer_deadline: std::time::Duration) {
        let following = &self.following;
        let asked = async {
            following.pool.until_asked().await;
            following.topology.until_asked().await;
            if following.wanted_pool.borrow().is_some() {
                let _ = following.members_asked.subscribe().wait_for(|asked| *asked).await;
            }
        };
        if self.follow_inputs_of(selector) {
            let _ = timeout(answer_deadline, asked).await;
        }
    }

    /// Names a pool for as long as [`Self::set_members`] must be called for it.
    pub fn wanted_pool(&self) -> watch::Receiver<Option<String>> {
        self.following.wanted_pool.subscribe()
    }

    /// `None` keeps the members that are remembered. Returns how many other nodes count as members.
    pub fn set_members(&self, members: Option<&BTreeSet<String>>) -> usize {
        if let Some(members) = members {
            let others = members.iter().filter(|member| **member != self.config.node).cloned().collect();
            self.update(|inputs| inputs.members = Arc::new(others));
        }
        self.following.members_asked.send_replace(true);
        self.inputs().members.len()
    }

    fn review_wanted_pool(&self) {
        let inputs = self.inputs();
        let is_wanted = !inputs.pool.is_empty() && inputs.topology.values().any(|reach| *reach == Topology::Pool);
        let wanted = is_wanted.then(|| inputs.pool.clone());
        self.following.wanted_pool.send_if_modified(|known| std::mem::replace(known, wanted.clone()) != wanted);
    }

    async fn settled(&self, key: Key) -> FeedGuard {
        let feed_guard = self.cache.pin(key).await;
        feed_guard.settle(self.cache.cloud(), false, || false).await;
        feed_guard
    }

    async fn follow_pool(self: Arc<Self>) {
        let node = self.settled(self.cache.own_node()).await;
        loop {
            let changed = node.next_change();
            if let Some(node) = node.collection.get(&self.config.node) {
                let pool = POOL_LABELS.iter().find_map(|label| node.label(label)).unwrap_or_default();
                self.update(|inputs| inputs.set_pool(pool));
                self.review_wanted_pool();
            }
            self.following.pool.asked.send_replace(true);
            changed.await;
        }
    }

    async fn follow_topology(self: Arc<Self>) {
        let services = self.settled(Key::shared(&Resource::services())).await;
        let publish = |topology: BTreeMap<String, Topology>| {
            self.update(|inputs| inputs.topology = Arc::new(topology));
            self.review_wanted_pool();
        };
        let entry = |service: &Object| Some((service.key().to_owned(), Topology::of(service)?));
        loop {
            let Some(mut changes) = services.collection.subscribe(Start::WithState) else {
                self.review_wanted_pool();
                self.following.topology.asked.send_replace(true);
                services.known().await;
                continue;
            };
            publish(std::mem::take(&mut changes.initial).iter().filter_map(entry).collect());
            self.following.topology.asked.send_replace(true);
            while let Update::Batch(batch, _) = changes.next().await {
                let mut topology = self.inputs().topology.clone();
                for event in &batch.events {
                    let (key, reach) =
                        (event.object.key(), Topology::of(&event.object).filter(|_| !event.is_deletion()));
                    match reach {
                        _ if topology.get(key) == reach.as_ref() => None,
                        Some(reach) => Arc::make_mut(&mut topology).insert(key.into(), reach),
                        None => Arc::make_mut(&mut topology).remove(key),
                    };
                }
                if !Arc::ptr_eq(&topology, &self.inputs().topology) {
                    publish(Arc::unwrap_or_clone(topology));
                }
            }
        }
    }
}
