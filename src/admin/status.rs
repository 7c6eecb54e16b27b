//! The hub's state: as JSON for `/v1/status`, and as one line for systemd.

use jiff::Timestamp;

use super::{
    Hub,
    report::{
        CacheReport, CallersReport, CloudReport, CoordinatorConditions, CoordinatorReport, KubeletReport, Mode,
        ServerHealth, StatusReport, WanReport,
    },
    update_bill, wan,
};
use crate::{
    offline::CloudUse,
    pool::{PoolStatus, Role},
    store::StoreKey,
    sys::{logs, retries},
    upstream::Via,
};

/// Asks each part of the hub for its state.
pub fn status(hub: &Hub) -> StatusReport {
    let (pod_check, reason) = hub.local_callers.pod_check();
    let pool = hub.coordinator.status();
    let healthy = pool.is_healthy();
    let source_age = hub.cache.source_age();
    let (site, pool_problems) = hub.coordinator.survey(hub.started.elapsed());
    StatusReport {
        node: hub.node.clone(),
        pool: pool.name.unwrap_or_default(),
        mode: if hub.store_config.is_some() { Mode::Edge } else { Mode::Cloud },
        pending: hub.pending().into_iter().map(String::from).collect(),
        role: pool.role,
        leader: pool.leader.unwrap_or_default(),
        members: pool.members,
        membership: pool.membership,
        credential: hub.enrolment.status(),
        callers: CallersReport { pod_check: pod_check.into(), reason: reason.map(String::from) },
        kubelet: KubeletReport { seconds_since_heartbeat: hub.kubelet.silence().map(|silence| silence.as_secs()) },
        pods: hub.pods.as_ref().map(|pods| pods.status()),
        filters: hub.filters.acting().into_iter().map(String::from).collect(),
        cloud: cloud(hub),
        relay: hub.coordinator.relay_status(&hub.cloud),
        peers: hub.coordinator.peers(),
        site,
        pool_problems,
        site_leases: hub.coordinator.site_leases.report(),
        tunnel: hub.tunnel.report(),
        deltas: hub
            .deltas
            .as_ref()
            .filter(|_| !hub.cache.manager.offered().is_empty())
            .and_then(|deltas| deltas.report()),
        coordinator: CoordinatorReport { node: pool.coordinator, healthy, ready: pool.ready },
        coordinator_conditions: CoordinatorConditions { healthy, synced: pool.synced, uploaded: pool.uploaded },
        pool_scoped_source: hub.cache.pool_scoped_source().name().into(),
        source_seconds: source_age.as_secs(),
        source_since: Timestamp::now().checked_sub(source_age).ok().map(|since| format!("{since:.0}")),
        cache: cache(hub),
        misses: hub.proxy.misses.recent(),
        cloud_uses: cloud_uses(hub),
        retrying: retries::report(),
        wan: WanReport { periods: update_bill(hub), since_the_start: wan::since_the_start(hub) },
        settings: hub.reloaded.lock().clone(),
        log_level: logs::level().into(),
        uptime_seconds: hub.started.elapsed().as_secs(),
        version: env!("CARGO_PKG_VERSION").into(),
    }
}

fn cloud(hub: &Hub) -> CloudReport {
    let via = hub.cloud.state().via;
    let servers = hub.cloud.report().into_iter().map(|server| ServerHealth {
        address: server.address,
        healthy: server.healthy,
        problem: server.problem,
        round_trip_ms: server.round_trip.as_millis() as u64,
    });
    CloudReport { healthy: via != Via::None, via, servers: servers.collect() }
}

/// Without those of pods that have left this node, and the Leases that have since become the site's.
fn cloud_uses(hub: &Hub) -> Vec<CloudUse> {
    let pods = hub.cache.entry(&hub.cache.own_pods()).and_then(|pods| pods.collection.source_list());
    let is_here = |uid: &str| uid.is_empty() || pods.iter().flat_map(|pods| &pods.items).any(|pod| pod.uid() == uid);
    let patterns = hub.coordinator.site_leases.patterns();
    let is_on_site = |key: &str| {
        key.split_once('/')
            .is_some_and(|(namespace, name)| patterns.iter().any(|pattern| pattern.covers(namespace, name)))
    };
    let mut uses = hub.proxy.cloud_uses.of_pods(is_here);
    uses.retain(|each| !(each.is_lease && is_on_site(&each.request)));
    uses
}

fn cache(hub: &Hub) -> CacheReport {
    let (collections, object_bytes) = hub.cache.size();
    let health = hub.store.watch_health().borrow().clone();
    let store = hub.store_config.as_ref();
    let key_file = store.and_then(|store| if let StoreKey::File(file) = &store.key { file.to_str() } else { None });
    CacheReport {
        collections,
        bytes: hub.cache.budget.total.used(),
        object_bytes,
        age_seconds: hub.cache.age(),
        corrected_pods: hub.offline.corrections.count(),
        held_pods: hub.offline.corrections.count_held(),
        spooled_events: hub.offline.spool.count(),
        pending_amendments: hub.offline.amendments.count(),
        unsaved: hub.store.unsaved(),
        store_healthy: health.problem.is_none(),
        store_problem: health.problem,
        store_recoveries: health.recoveries,
        directory: store.and_then(|store| store.directory.to_str()).map(String::from),
        key_file: key_file.map(String::from),
    }
}

/// The line that `systemctl status` shows.
pub fn summary(hub: &Hub) -> String {
    let (pending, PoolStatus { role, name, .. }) = (hub.pending(), hub.coordinator.status());
    let mut parts = vec![String::from(match hub.cloud.state().via {
        _ if !pending.is_empty() => return format!("Waiting for {}", pending.join(", ")),
        Via::Direct => "Online",
        Via::Peer => "Online through a peer",
        Via::None => "Offline",
    })];
    parts.push(format!("Services from the {}", hub.cache.pool_scoped_source().name()));
    parts.extend((role != Role::Init).then(|| format!("{role:?} in {}", name.unwrap_or_default())));
    parts.extend(hub.store.watch_health().borrow().problem.as_ref().map(|cause| format!("disk failing: {cause}")));
    parts.extend((!retries::report().is_empty()).then(|| "something is being retried".into()));
    let reloaded = hub.reloaded.lock();
    parts.extend((!reloaded.problems.is_empty()).then(|| "the last reload failed".into()));
    parts.extend((!reloaded.need_restart.is_empty()).then(|| "some settings need a restart".into()));
    logs::printable(&parts.join("; "))
}
