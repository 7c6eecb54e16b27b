//! Reads the counters of every connection that crosses the WAN.

use std::sync::atomic::Ordering::Relaxed;

use super::{Hub, bill::Usage};

/// For a request that names no resource, such as discovery.
const NO_RESOURCE: &str = "discovery and health";
const TUNNEL: &str = "tunnel";

/// What the hub has used since it started.
pub fn since_the_start(hub: &Hub) -> Usage {
    let mut usage = Usage::default();
    let deltas = hub.deltas.iter().flat_map(|deltas| deltas.bytes());
    let deltas = deltas.map(|(resource, bytes)| (resource, hub.cache.sharer(), bytes));
    for (resource, caller, bytes) in deltas.chain([(TUNNEL.into(), TUNNEL.into(), hub.tunnel.bytes())]) {
        if bytes > 0 {
            usage.bytes += bytes;
            usage.attribute(&resource, &caller, bytes);
        }
    }
    for server in hub.cloud.report().into_iter().chain(hub.cloud.relay_report()) {
        usage.bytes += server.bytes_received + server.bytes_sent;
        for (labels, series) in server.requests.series() {
            let program = labels.client.split('/').next().filter(|name| !name.is_empty()).unwrap_or("unnamed");
            let resource = if labels.resource.is_empty() { NO_RESOURCE } else { &labels.resource };
            usage.attribute(resource, program, series.bytes_received.load(Relaxed) + series.bytes_sent.load(Relaxed));
        }
    }
    usage
}
