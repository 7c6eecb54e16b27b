//! Prometheus metrics, read from the hub's state at each scrape.

use prometheus::{IntCounterVec, IntGaugeVec, Opts, Registry, TextEncoder};

use super::Admin;
use crate::{cache::Source, listener};

pub fn render(hub: &Admin) -> String {
    let registry = Registry::new();
    let encoded = collect(hub, &registry).and_then(|()| TextEncoder::new().encode_to_string(&registry.gather()));
    encoded.unwrap_or_else(|error| format!("# {}\n", error.to_string().escape_debug()))
}

fn collect(hub: &Admin, registry: &Registry) -> prometheus::Result<()> {
    let gauges = |name, help, labels| {
        let family = IntGaugeVec::new(Opts::new(name, help), labels)?;
        registry.register(Box::new(family.clone())).map(|()| family)
    };
    let counters = |name, help, labels| {
        let family = IntCounterVec::new(Opts::new(name, help), labels)?;
        registry.register(Box::new(family.clone())).map(|()| family)
    };
    let (pool, (collections, bytes)) = (hub.coordinator.status(), hub.cache.size());
    let (health, store) = (hub.store.watch_health().borrow().clone(), hub.store.figures());
    for (name, help, value) in [
        ("node_yurthub_pool_coordinator_yurthub_role", "0 Init, 1 Leader, 2 Follower, 3 Pending.", pool.role as usize),
        ("node_yurthub_pool_coordinator_healthy_status", "1 if the coordinator is healthy.", pool.is_healthy().into()),
        ("node_yurthub_pool_coordinator_ready_status", "1 if the coordinator is ready.", pool.ready.into()),
        ("poolhub_collections", "Collections held.", collections),
        ("poolhub_collection_bytes", "Bytes of the objects in them.", bytes),
        ("poolhub_spooled_events", "Events waiting for the cloud.", hub.cache.spool.count()),
        ("poolhub_store_healthy", "1 if the last write to disk worked.", health.problem.is_none().into()),
        ("poolhub_store_live_bytes", "Bytes of the store's records.", store.live_bytes as usize),
        ("poolhub_store_disk_bytes", "Bytes that its two copies take on disk.", store.disk_bytes as usize),
        (
            "poolhub_store_commit_age_seconds",
            "Time since the last commit.",
            store.since_commit.unwrap_or_default().as_secs() as usize,
        ),
        ("poolhub_store_waiting_documents", "Documents with changes that are not on disk.", store.waiting),
        (
            "node_yurthub_error_keys_count",
            "Documents that the disk has failed to take.",
            if health.problem.is_some() { store.waiting } else { 0 },
        ),
        ("poolhub_open_connections", "Connections from clients and peers.", listener::open_connections()),
        ("poolhub_tasks", "Tasks of the runtime.", tokio::runtime::Handle::current().metrics().num_alive_tasks()),
    ] {
        gauges(name, help, &[])?.with_label_values::<&str>(&[]).set(value as i64);
    }
    for (name, help, value) in [
        ("poolhub_store_commits_total", "Commits to disk.", store.commits),
        ("poolhub_store_recoveries_total", "Times that damage to the store was found.", health.recoveries),
        ("node_yurthub_rejected_requests_counter", "Requests refused with 429.", hub.proxy.refused()),
    ] {
        counters(name, help, &[])?.with_label_values::<&str>(&[]).inc_by(value);
    }
    let healthy = gauges("node_yurthub_server_healthy_status", "1 if the API server is healthy.", &["server"])?;
    let traffic = counters(
        "poolhub_upstream_bytes_total",
        "TCP payload exchanged with the API server.",
        &["server", "direction"],
    )?;
    for server in hub.cloud.report() {
        healthy.with_label_values(&[&server.address]).set(server.healthy.into());
        traffic.with_label_values(&[&server.address, "received"]).inc_by(server.bytes_received);
        traffic.with_label_values(&[&server.address, "sent"]).inc_by(server.bytes_sent);
    }
    let requests = counters("poolhub_requests_total", "Requests answered, by source.", &["source"])?;
    for source in Source::ALL {
        requests.with_label_values(&[source.name()]).inc_by(hub.proxy.answered_from(source));
    }
    Ok(())
}
