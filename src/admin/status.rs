//! The hub's state: as JSON for `/v1/status`, and as one line for systemd.

use std::{collections::BTreeMap, sync::atomic::Ordering::Relaxed};

use jiff::Timestamp;
use serde_json::{Value, json};

use super::Hub;
use crate::{
    pool::Role,
    store::StoreKey,
    sys::{logs, retries},
    upstream::Via,
};

pub fn status(hub: &Hub) -> Value {
    let store = hub.store.watch_health().borrow().clone();
    let (pod_check, reason) = hub.local_callers.pod_check();
    let (pool, cloud, (collections, object_bytes)) = (hub.coordinator.status(), hub.cloud.state(), hub.cache.size());
    let servers = hub.cloud.report().into_iter().map(|server| {
        json!({"address": server.address, "healthy": server.healthy, "problem": server.problem,
               "roundTripMs": server.round_trip.as_millis() as u64})
    });
    let (source_age, place) = (hub.cache.source_age(), hub.store_config.as_ref());
    let key_file = place.and_then(|place| if let StoreKey::File(file) = &place.key { file.to_str() } else { None });
    json!({
        "node": hub.node,
        "pool": hub.pool,
        "mode": if place.is_some() { "edge" } else { "cloud" },
        "pending": hub.pending(),
        "role": format!("{:?}", pool.role),
        "leader": pool.leader.as_deref().unwrap_or_default(),
        "members": pool.members,
        "membership": pool.membership,
        "credential": hub.enrolment.status(),
        "callers": {"podCheck": pod_check, "reason": reason},
        "kubelet": {"secondsSinceHeartbeat": hub.kubelet.silence().map(|silence| silence.as_secs())},
        "pods": hub.pods.as_ref().map(|pods| pods.status()),
        "filters": hub.filters.acting(),
        "cloud": {"healthy": cloud.via != Via::None, "via": cloud.via, "servers": Vec::from_iter(servers)},
        "relay": hub.coordinator.relay_status(&hub.cloud),
        "peers": hub.coordinator.peers(),
        "coordinator": {"healthy": pool.is_healthy(), "ready": pool.ready},
        "coordinatorConditions": {"healthy": pool.is_healthy(), "synced": pool.synced, "uploaded": pool.uploaded},
        "poolScopedSource": hub.cache.pool_scoped_source().name(),
        "sourceSeconds": source_age.as_secs(),
        "sourceSince": Timestamp::now().checked_sub(source_age).ok().map(|since| format!("{since:.0}")),
        "cache": {"collections": collections, "bytes": hub.cache.budget.total.used(),
                  "objectBytes": object_bytes, "ageSeconds": hub.cache.age(),
                  "correctedPods": hub.offline.corrections.count(), "spooledEvents": hub.offline.spool.count(),
                  "unsaved": hub.store.unsaved(), "storeHealthy": store.problem.is_none(),
                  "storeProblem": store.problem, "storeRecoveries": store.recoveries,
                  "directory": place.and_then(|place| place.directory.to_str()), "keyFile": key_file},
        "misses": hub.proxy.misses.recent(),
        "retrying": retries::report(),
        "wan": wan(hub),
        "settings": *hub.reloaded.lock(),
        "logLevel": logs::level(),
        "uptimeSeconds": hub.started.elapsed().as_secs(),
        "version": env!("CARGO_PKG_VERSION"),
    })
}

/// TCP payload in all, and the bodies' share of it by program.
fn wan(hub: &Hub) -> Value {
    let (mut total, mut callers) = (0, BTreeMap::<String, u64>::new());
    for server in hub.cloud.report().into_iter().chain(hub.cloud.relay_report()) {
        total += server.bytes_received + server.bytes_sent;
        for (labels, series) in server.requests.series() {
            let program = labels.client.split('/').next().filter(|name| !name.is_empty()).unwrap_or("unnamed");
            *callers.entry(program.into()).or_default() +=
                series.bytes_received.load(Relaxed) + series.bytes_sent.load(Relaxed);
        }
    }
    json!({"bytes": total, "byCaller": callers})
}

pub fn summary(hub: &Hub) -> String {
    let (pending, role) = (hub.pending(), hub.coordinator.status().role);
    let mut parts = vec![String::from(match hub.cloud.state().via {
        _ if !pending.is_empty() => return format!("Waiting for {}", pending.join(", ")),
        Via::Direct => "Online",
        Via::Peer => "Online through a peer",
        Via::None => "Offline",
    })];
    parts.push(format!("Services from the {}", hub.cache.pool_scoped_source().name()));
    parts.extend((role != Role::Init).then(|| format!("{role:?} in {}", hub.pool)));
    parts.extend(hub.store.watch_health().borrow().problem.as_ref().map(|cause| format!("disk failing: {cause}")));
    parts.extend((!retries::report().is_empty()).then(|| "something is being retried".into()));
    let reloaded = hub.reloaded.lock();
    parts.extend((!reloaded.problems.is_empty()).then(|| "the last reload failed".into()));
    parts.extend((!reloaded.need_restart.is_empty()).then(|| "some settings need a restart".into()));
    logs::printable(&parts.join("; "))
}
