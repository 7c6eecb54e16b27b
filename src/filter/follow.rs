//! Keeps the filters' inputs current. Each is fetched only once some client's filter needs it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use tokio::sync::watch;

use super::{
    Filters, Selector, names, node_port_isolation, present_images,
    service_topology::{self, Topology},
};
use crate::{
    api::{Object, Resource},
    cache::{FeedGuard, Key},
    collection::{Start, Update},
    sys::tasks::send_if_changed,
    upstream::Reachability,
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

/// Which inputs some client has needed so far.
#[derive(Default)]
pub struct Following {
    topology: Demand,
    pool: Demand,
    /// The pool whose members some Service's topology needs.
    pub wanted_pool: watch::Sender<Option<String>>,
    pub members_asked: watch::Sender<bool>,
}

impl Following {
    /// Waits until the source of every input that is being fetched has been asked once.
    pub async fn until_asked(&self) {
        self.pool.until_asked().await;
        self.topology.until_asked().await;
        if self.wanted_pool.borrow().is_some() {
            let _ = self.members_asked.subscribe().wait_for(|asked| *asked).await;
        }
    }
}

/// Adds the user agents that the live settings name to each filter's.
pub(super) fn follow_settings(filters: &Arc<Filters>, mut settings: watch::Receiver<BTreeMap<String, String>>) {
    let tasks = &filters.tasks;
    let filters = Arc::clone(filters);
    let apply = move |settings: &BTreeMap<String, String>| {
        let agents = |list: &String| list.split(',').map(|agent| agent.trim().to_lowercase()).collect();
        let agents = names().into_iter().filter_map(|name| Some((name.to_owned(), agents(settings.get(name)?))));
        filters.update(|inputs| inputs.agents = agents.collect());
        // A leader needs the inputs for its followers, even if it has no client of the filter itself.
        let is_filtered = filters.cache.policy.filters_topology();
        follow_inputs(&filters, is_filtered, is_filtered);
        filters.publish_view();
    };
    apply(&settings.borrow_and_update());
    tasks.spawn(async move {
        while settings.changed().await.is_ok() {
            apply(&settings.borrow_and_update());
        }
    });
}

/// Takes over which pods are withheld from kubelet.
pub(super) async fn follow_withheld(filters: Arc<Filters>, mut withheld: watch::Receiver<BTreeSet<String>>) {
    while withheld.changed().await.is_ok() {
        filters.update(|inputs| inputs.withheld.clone_from(&withheld.borrow_and_update()));
    }
}

/// Follows the link and kubelet's version. Until either is known, what was stored holds.
pub(super) async fn follow_outages(filters: Arc<Filters>) {
    let (nodes, mut cloud) = (filters.cache.pin(filters.cache.own_node()).await, filters.cache.cloud().watch());
    loop {
        let (changed, reachability) = (nodes.next_change(), cloud.borrow_and_update().reachability);
        let node = nodes.collection.get(&filters.config.node).and_then(|node| node.to_json().ok());
        filters.update(|inputs| {
            if let Some(node) = &node {
                inputs.may_change_pull_policy = present_images::is_safe_on(node);
            }
            if reachability != Reachability::Unknown {
                inputs.is_offline = reachability == Reachability::Down;
            }
        });
        tokio::select! {
            () = changed => {}
            Ok(()) = cloud.changed() => {}
        }
    }
}

/// Says whether the request's filters read anything from the cloud.
pub(super) fn follow_inputs_of(filters: &Arc<Filters>, selector: &Selector) -> bool {
    let chosen = Vec::from_iter(selector.chosen(&filters.inputs()).map(|spec| spec.name));
    let topology = chosen.contains(&service_topology::NAME);
    let pool = topology || chosen.contains(&node_port_isolation::NAME);
    follow_inputs(filters, topology, pool);
    pool
}

fn follow_inputs(filters: &Arc<Filters>, topology: bool, pool: bool) {
    if topology && !filters.following.topology.started.swap(true, Relaxed) {
        filters.tasks.spawn(follow_topology(Arc::clone(filters)));
    }
    if pool && filters.config.pool.is_empty() && !filters.following.pool.started.swap(true, Relaxed) {
        filters.tasks.spawn(follow_pool(Arc::clone(filters)));
    }
}

fn review_wanted_pool(filters: &Filters) {
    let inputs = filters.inputs();
    let is_wanted = !inputs.pool.is_empty() && inputs.topology.values().any(|reach| *reach == Topology::Pool);
    let wanted = is_wanted.then(|| inputs.pool.clone());
    send_if_changed(&filters.following.wanted_pool, wanted);
}

async fn settled(filters: &Filters, key: Key) -> FeedGuard {
    let feed_guard = filters.cache.pin(key).await;
    feed_guard.settle(filters.cache.cloud(), false, || false).await;
    feed_guard
}

async fn follow_pool(filters: Arc<Filters>) {
    let node = settled(&filters, filters.cache.own_node()).await;
    loop {
        let changed = node.next_change();
        if let Some(node) = node.collection.get(&filters.config.node) {
            let pool = POOL_LABELS.iter().find_map(|label| node.label(label)).unwrap_or_default();
            filters.update(|inputs| inputs.set_pool(pool));
            review_wanted_pool(&filters);
        }
        filters.following.pool.asked.send_replace(true);
        changed.await;
    }
}

async fn follow_topology(filters: Arc<Filters>) {
    let services = settled(&filters, Key::shared(&Resource::services())).await;
    let publish = |topology: BTreeMap<String, Topology>| {
        filters.update(|inputs| inputs.topology = Arc::new(topology));
        review_wanted_pool(&filters);
    };
    let entry = |service: &Object| Some((service.key().to_owned(), Topology::of(service)?));
    loop {
        let Some(mut changes) = services.collection.subscribe(Start::WithState) else {
            review_wanted_pool(&filters);
            filters.following.topology.asked.send_replace(true);
            services.known().await;
            continue;
        };
        publish(std::mem::take(&mut changes.initial).iter().filter_map(entry).collect());
        filters.following.topology.asked.send_replace(true);
        while let Update::Batch(batch, _) = changes.next().await {
            let mut topology = filters.inputs().topology.clone();
            for event in &batch.events {
                let (key, reach) = (event.object.key(), Topology::of(&event.object).filter(|_| !event.is_deletion()));
                match reach {
                    _ if topology.get(key) == reach.as_ref() => None,
                    Some(reach) => Arc::make_mut(&mut topology).insert(key.into(), reach),
                    None => Arc::make_mut(&mut topology).remove(key),
                };
            }
            if !Arc::ptr_eq(&topology, &filters.inputs().topology) {
                publish(Arc::unwrap_or_clone(topology));
            }
        }
    }
}
