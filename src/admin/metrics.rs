//! Prometheus metrics, read from the hub's state at each scrape.

use std::sync::atomic::Ordering::Relaxed;

use prometheus::core::Collector;

use super::Hub;
use crate::{
    cache::Source,
    listener,
    meter::{Labels, Meter},
    sys::{
        retries,
        scrape::{Pairs, Scrape},
    },
    upstream::ServerReport,
};

/// The body of `/metrics`.
pub fn render(hub: &Hub) -> String {
    let mut scrape = Scrape::default();
    state(hub, &mut scrape);
    requests(hub, &mut scrape);
    upstream(hub, &mut scrape);
    process(&mut scrape);
    scrape.text()
}

#[rustfmt::skip]
fn state(hub: &Hub, out: &mut Scrape) {
    let (pool, (collections, bytes)) = (hub.coordinator.status(), hub.cache.size());
    let (health, store) = (hub.store.watch_health().borrow().clone(), hub.store.figures());
    let works = health.problem.is_none();
    for (name, help, value) in [
        ("node_yurthub_pool_coordinator_yurthub_role", "0 Init, 1 Leader, 2 Follower, 3 Pending.", pool.role as u64),
        ("node_yurthub_pool_coordinator_healthy_status", "1 if the coordinator is healthy.", pool.is_healthy().into()),
        ("node_yurthub_pool_coordinator_ready_status", "1 if the coordinator is ready.", pool.ready.into()),
        ("node_yurthub_error_keys_count", "Documents that the disk has failed to take.", if works { 0 } else { store.waiting as u64 }),
        ("node_yurthub_error_keys_persistency_status", "1 if the last write to disk worked.", works.into()),
        ("poolhub_ready", "1 if /v1/readyz answers OK.", hub.pending().is_empty().into()),
        ("poolhub_collections", "Collections held.", collections as u64),
        ("poolhub_collection_bytes", "Bytes of the objects in them.", bytes as u64),
        ("poolhub_cache_bytes", "Bytes that count against the budget: items, histories, replies and buffers.", hub.cache.budget.total.used() as u64),
        ("poolhub_retrying_loops", "Loops that are failing and trying again.", retries::report().len() as u64),
        ("poolhub_cache_age_seconds", "Since a source confirmed the stalest collection in use; 0 if all are current.", hub.cache.age()),
        ("poolhub_spooled_events", "Events waiting for the cloud.", hub.offline.spool.count() as u64),
        ("poolhub_pending_amendments", "Add-ons' changes of this Node and its Pods that wait for the cloud.", hub.offline.amendments.count() as u64),
        ("poolhub_store_healthy", "1 if the last write to disk worked.", works.into()),
        ("poolhub_store_live_bytes", "Bytes of the store's records.", store.live_bytes),
        ("poolhub_store_disk_bytes", "Bytes that its two copies take on disk.", store.disk_bytes),
        ("poolhub_store_commit_age_seconds", "Time since the last commit.", store.since_commit.unwrap_or_default().as_secs()),
        ("poolhub_store_waiting_documents", "Documents with changes that are not on disk.", store.waiting as u64),
        ("poolhub_open_connections", "Connections from clients and peers.", listener::open_connections() as u64),
        ("poolhub_tasks", "Tasks of the runtime.", tokio::runtime::Handle::current().metrics().num_alive_tasks() as u64),
    ] {
        out.gauge(name, help, &[], value);
    }
    out.counter("poolhub_store_commits_total", "Commits to disk.", &[], store.commits as f64);
    out.counter("poolhub_store_recoveries_total", "Times that damage to the store was found.", &[], health.recoveries as f64);
    for (certificate, expires) in [("node", hub.enrolment.status().expires), ("pods", hub.pods.as_ref().and_then(|pods| pods.status().expires))] {
        if let Some(expires) = expires {
            let (name, at) = ("poolhub_certificate_expiry_timestamp_seconds", expires.as_second().max(0).cast_unsigned());
            out.gauge(name, "When a certificate from the cluster expires.", &[("certificate", certificate)], at);
        }
    }
}

/// The label really is spelt in the plural.
fn pairs<'a>(labels: &'a Labels, further: Pairs<'a>) -> Vec<(&'static str, &'a str)> {
    let Labels { client, verb, resource, subresource } = labels;
    let mut pairs =
        [&[("client", &**client), ("resource", resource), ("subresources", subresource), ("verb", verb)], further]
            .concat();
    pairs.sort_unstable();
    pairs
}

fn last_latencies(meter: &Meter, kind: &str, out: &mut Scrape) {
    for (labels, series) in meter.series() {
        let (name, help) = ("node_yurthub_proxy_latency_collector", "Milliseconds until the last such reply began.");
        // Of several servers' figures one stands.
        out.gauge_for(name, help, &pairs(&labels, &[("type", kind)])).set(series.last_latency_ms.load(Relaxed) as f64);
    }
}

#[rustfmt::skip]
fn requests(hub: &Hub, out: &mut Scrape) {
    for (meter, each, total, help) in [
        (&hub.proxy.own_requests, "node_yurthub_in_flight_requests_collector", "node_yurthub_in_flight_requests_total",
         "Requests under way, other than lists and watches of pool-scoped resources."),
        (&hub.proxy.shared_requests, "node_yurthub_aggregated_in_flight_requests_collector", "node_yurthub_aggregated_in_flight_requests_total",
         "Lists and watches of pool-scoped resources under way."),
    ] {
        out.gauge(total, help, &[], 0);
        for (labels, series) in meter.series() {
            out.gauge(each, help, &pairs(&labels, &[]), series.in_flight.load(Relaxed));
            out.gauge(total, help, &[], series.in_flight.load(Relaxed));
        }
        last_latencies(meter, "full_latency", out);
    }
    out.counter("node_yurthub_rejected_requests_counter", "Requests refused with 429.", &[], hub.proxy.refused() as f64);
    let misses = hub.proxy.misses.totals();
    for (caller, count) in misses.iter().map(|(caller, count)| (&**caller, *count)).chain([("others", 0)]) {
        out.counter("poolhub_misses_total", "Requests that neither the cloud nor the cache could answer.", &[("caller", caller)], count as f64);
    }
    out.histograms.push(hub.proxy.latencies.clone());
    let mut answered = |source: &str, count: u64| out.counter("poolhub_requests_total", "Requests answered, by source.", &[("source", source)], count as f64);
    Source::ALL.iter().for_each(|source| answered(source.name(), 0));
    for times in hub.proxy.latencies.collect().iter().flat_map(|family| family.get_metric()) {
        let source = times.get_label().iter().filter(|label| label.name() == "source");
        source.for_each(|source| answered(source.value(), times.get_histogram().get_sample_count()));
    }
}

#[rustfmt::skip]
fn upstream(hub: &Hub, out: &mut Scrape) {
    let servers = hub.cloud.report();
    for ServerReport { address, healthy, connections, bytes_received, bytes_sent, .. } in &servers {
        out.gauge("node_yurthub_server_healthy_status", "1 if the API server is healthy.", &[("server", address)], (*healthy).into());
        let authority = address.split('/').nth(2).unwrap_or(address);
        out.gauge("node_yurthub_closable_conns_collector", "Open connections to the API server.", &[("server", authority)], *connections);
        for (direction, bytes) in [("received", bytes_received), ("sent", bytes_sent)] {
            let labels = [("direction", direction), ("server", address)];
            out.counter("poolhub_upstream_bytes_total", "TCP payload exchanged with the API server.", &labels, *bytes as f64);
        }
    }
    for (resource, bytes) in hub.deltas.iter().flat_map(|deltas| deltas.bytes()) {
        out.counter("poolhub_delta_bytes_total", "TCP payload exchanged with the manager for deltas.", &[("resource", &resource)], bytes as f64);
    }
    let servers = Vec::from_iter(servers.into_iter().chain(hub.cloud.relay_report()));
    for server in &servers {
        for (labels, series) in server.requests.series() {
            let bytes = series.bytes_received.load(Relaxed) as f64;
            out.counter("node_yurthub_proxy_traffic_collector", "Bytes of the cloud's replies.", &pairs(&labels, &[]), bytes);
        }
        out.histograms.push(server.latencies.clone());
        last_latencies(&server.requests, "apiserver_latency", out);
    }
    let sharer = hub.cache.sharer();
    for family in hub.coordinator.report().iter().flat_map(|server| server.latencies.collect()) {
        for times in family.get_metric() {
            let verb = times.get_label().iter().find(|label| label.name() == "verb").map_or("", |label| label.value());
            let count = times.get_histogram().get_sample_count() as f64;
            out.counter("poolhub_coordinator_requests_total", "Requests that the coordinator has answered.", &[("verb", verb)], count);
        }
    }
    for server in servers.into_iter().chain(hub.coordinator.report()) {
        for (labels, series) in server.requests.series().iter().filter(|(labels, _)| labels.client == *sharer) {
            let (name, help) = ("node_yurthub_target_for_multiplexer_requests_collector", "Where pool-scoped resources are being read.");
            out.gauge(name, help, &pairs(labels, &[("server", &server.address)]), series.in_flight.load(Relaxed));
        }
    }
}

fn process(out: &mut Scrape) {
    let architecture = match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    let build = [
        ("build_date", ""),
        ("compiler", "rustc"),
        ("component_name", "yurthub"),
        ("git_commit", ""),
        ("git_version", concat!("poolhub-", env!("CARGO_PKG_VERSION"))),
        ("go_version", ""),
        ("nodepoollabelkey", "apps.openyurt.io/nodepool"),
        ("platform", &format!("linux/{architecture}")),
    ];
    out.gauge("openyurt_version_info", "The build.", &build, 1);
    out.add_process();
}
