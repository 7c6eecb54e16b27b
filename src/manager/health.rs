//! The manager's health port, and the figures that its jobs leave for it.

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};

use http::{Request, Response, StatusCode};
use hyper::body::Incoming;
use serde_json::json;
use tracing::warn;

use super::{
    evictions::Cause,
    node::Nodes,
    sites::{Connection, Sites},
};
use crate::{
    api::response::{self, Body},
    listener::{self, Handler, Peer},
    sys::{problems::Problems, retries, scrape::Scrape, tasks::Tasks},
};

const DEFAULT_ADDRESS: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 10280);

/// What the jobs have done, and hold now.
#[derive(Default)]
pub struct Figures {
    is_ready: AtomicBool,
    is_leading: AtomicBool,
    held_pods: AtomicUsize,
    /// By their `Cause`.
    evictions: [AtomicUsize; 2],
    pub approved_certificates: AtomicUsize,
    pub refused_certificates: AtomicUsize,
    pub tunnels: AtomicUsize,
    pub streams: AtomicUsize,
    pub failed_streams: AtomicUsize,
    pub delta_streams: AtomicUsize,
    pub delta_bytes: AtomicUsize,
    pub delta_comparisons: AtomicUsize,
    /// Empty unless this manager leads.
    pub sites: Arc<Sites>,
}

impl Figures {
    /// The Nodes have been listed, and every port is open.
    pub fn set_ready(&self) {
        self.is_ready.store(true, Relaxed);
    }

    /// It also forgets what only a leader knows.
    pub fn set_leading(&self, is_leading: bool) {
        self.is_leading.store(is_leading, Relaxed);
        self.set_held_pods(0);
        self.sites.clear();
    }

    /// In the whole cluster.
    pub fn set_held_pods(&self, count: usize) {
        self.held_pods.store(count, Relaxed);
    }

    /// One pod has been evicted.
    pub fn count_eviction(&self, cause: Cause) {
        self.evictions[cause as usize].fetch_add(1, Relaxed);
    }
}

/// Serves `/healthz`, `/readyz`, `/status` and `/metrics`.
pub struct Health {
    pub nodes: Arc<Nodes>,
    pub figures: Arc<Figures>,
}

impl Health {
    /// An address that was asked for must be free. The default need not be, so that two managers can share a machine.
    pub fn serve(self, address: Option<SocketAddr>, tasks: &Tasks) -> Result<(), Problems> {
        let wanted = address.unwrap_or(DEFAULT_ADDRESS.into());
        match listener::bind(wanted) {
            Ok(port) => listener::serve(port, None, Arc::new(self), tasks),
            Err(error) if address.is_none() => warn!(address = %wanted, %error, "running without a health port"),
            Err(error) => {
                return Err(Problems::one(format!("--health-bind-address: cannot listen on {wanted}: {error}")));
            }
        }
        Ok(())
    }

    #[rustfmt::skip]
    fn metrics(&self) -> String {
        let (mut out, figures) = (Scrape::default(), &self.figures);
        for (name, help, value) in [
            ("poolhub_manager_leader", "Whether this manager leads.", figures.is_leading.load(Relaxed).into()),
            ("poolhub_manager_retrying_loops", "Loops that keep failing.", retries::report().len()),
            ("poolhub_manager_nodes", "Nodes of the cluster.", self.nodes.views().len()),
            ("poolhub_manager_held_pods", "Pods whose toleration has been made unlimited.", figures.held_pods.load(Relaxed)),
            ("poolhub_manager_tunnels", "Hubs with a tunnel to this manager.", figures.tunnels.load(Relaxed)),
            ("poolhub_manager_streams", "Connections that it carries for API servers.", figures.streams.load(Relaxed)),
            ("poolhub_manager_delta_streams", "Streams of deltas to hubs.", figures.delta_streams.load(Relaxed)),
        ] {
            out.gauge(name, help, &[], value as u64);
        }
        for (cause, count) in ["death", "long_outage"].into_iter().zip(&figures.evictions) {
            out.counter("poolhub_manager_evictions_total", "Pods evicted.", &[("cause", cause)], count.load(Relaxed) as f64);
        }
        for (outcome, count) in [("approved", &figures.approved_certificates), ("refused", &figures.refused_certificates)] {
            out.counter("poolhub_manager_certificates_total", "Hubs' requests.", &[("outcome", outcome)], count.load(Relaxed) as f64);
        }
        out.counter("poolhub_manager_failed_streams_total", "Streams that could not be opened.", &[], figures.failed_streams.load(Relaxed) as f64);
        out.counter("poolhub_manager_delta_bytes_total", "Bytes of deltas sent.", &[], figures.delta_bytes.load(Relaxed) as f64);
        out.counter("poolhub_manager_delta_comparisons_total", "Streams that could not begin from the history.", &[], figures.delta_comparisons.load(Relaxed) as f64);
        for (name, site) in figures.sites.views().iter() {
            let has_bad_report = site.condition("ReportsValid").is_some_and(|valid| valid.status == "False");
            for (metric, help, value) in [
                ("poolhub_site_cut", "Whether the cloud hears no member.", (site.connection == Connection::Cut).into()),
                ("poolhub_site_relayed", "Whether a member uses a peer's uplink.", (site.connection == Connection::Relayed).into()),
                ("poolhub_site_members", "Nodes with the pool's label.", site.members),
                ("poolhub_site_dead_members", "Members that their peers find dead.", site.dead.unwrap_or(0)),
                ("poolhub_site_offline_ready_members", "Members that would survive a reboot offline.", site.offline_ready),
                ("poolhub_site_bad_report", "Whether a member's report is ignored.", has_bad_report.into()),
            ] {
                out.gauge(metric, help, &[("site", name)], value as u64);
            }
        }
        out.add_process();
        out.text()
    }
}

impl Handler for Health {
    type Client = ();
    const HEADER_BYTES: usize = listener::SMALL_HEADER_BYTES;

    fn identify(&self, _: &Peer) {}

    async fn handle(self: Arc<Self>, (): (), request: Request<Incoming>) -> Response<Body> {
        let (is_ready, is_leading) = (self.figures.is_ready.load(Relaxed), self.figures.is_leading.load(Relaxed));
        let text = |code, text: &'static str| response::whole(code, "text/plain", text);
        match request.uri().path() {
            "/readyz" if !is_ready => text(StatusCode::SERVICE_UNAVAILABLE, "the Nodes have not been listed yet"),
            "/healthz" | "/readyz" => text(StatusCode::OK, "OK"),
            "/status" => response::json(&json!({
                "version": env!("CARGO_PKG_VERSION"), "ready": is_ready, "leading": is_leading, "retrying": retries::report(),
            })),
            "/metrics" => response::whole(StatusCode::OK, "text/plain; version=0.0.4", self.metrics()),
            _ => text(StatusCode::NOT_FOUND, "not found"),
        }
    }
}
