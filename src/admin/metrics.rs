//! Prometheus metrics, read from the hub's state at each scrape.

use prometheus::{IntCounterVec, IntGaugeVec, Opts, Registry, TextEncoder};

use super::Admin;
use crate::cache::Source;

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
    for (name, help, value) in [
        ("node_yurthub_pool_coordinator_yurthub_role", "0 Init, 1 Leader, 2 Follower, 3 Pending.", pool.role as usize),
        ("node_yurthub_pool_coordinator_healthy_status", "1 if the coordinator is healthy.", pool.is_healthy().into()),
        ("node_yurthub_pool_coordinator_ready_status", "1 if the coordinator is ready.", pool.ready.into()),
        ("poolhub_collections", "Collections held.", collections),
        ("poolhub_collection_bytes", "Bytes of the objects in them.", bytes),
        ("poolhub_spooled_events", "Events waiting for the cloud.", hub.cache.spool.count()),
        ("poolhub_store_healthy", "1 if the last write to disk worked.", hub.store.is_healthy().into()),
    ] {
        gauges(name, help, &[])?.with_label_values::<&str>(&[]).set(value as i64);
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
