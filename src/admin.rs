//! The management port: health, readiness, status and metrics.

mod metrics;

use std::{collections::BTreeSet, sync::Arc};

use http::{Method, Request, Response, StatusCode};
use hyper::body::Incoming;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::{
    api::response::{self, Body},
    cache::Cache,
    listener::{Handler, Peer},
    pool::PoolStatus,
    proxy::Proxy,
    store::Store,
    upstream::Link,
};

const TEXT: &str = "text/plain; charset=utf-8";

pub struct Admin {
    pub node: String,
    pub pool: String,
    pub cloud: Arc<Link>,
    pub cache: Arc<Cache>,
    pub proxy: Arc<Proxy>,
    pub store: Store,
    pub coordinator: watch::Receiver<PoolStatus>,
    /// What keeps the hub from being ready, by name. Losing the cloud is never among them.
    pub pending: Mutex<BTreeSet<&'static str>>,
}

impl Handler for Admin {
    type Client = ();

    fn identify(&self, _: &Peer) {}

    async fn handle(self: Arc<Self>, (): (), request: Request<Incoming>) -> Response<Body> {
        let pending = Vec::from_iter(self.pending.lock().iter().copied());
        match request.uri().path() {
            _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
                response::whole(StatusCode::METHOD_NOT_ALLOWED, TEXT, "use GET\n")
            }
            "/v1/readyz" if !pending.is_empty() => {
                response::whole(StatusCode::INTERNAL_SERVER_ERROR, TEXT, format!("pending: {}\n", pending.join(", ")))
            }
            // Installers compare the body with exactly this.
            "/v1/healthz" | "/v1/readyz" => response::whole(StatusCode::OK, TEXT, "OK"),
            "/v1/status" => response::json(&self.status()),
            "/metrics" => {
                response::whole(StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", metrics::render(&self))
            }
            _ => response::whole(StatusCode::NOT_FOUND, TEXT, "routes: /v1/healthz /v1/readyz /v1/status /metrics\n"),
        }
    }
}

impl Admin {
    fn status(&self) -> Value {
        let (pool, healthy, (collections, bytes)) =
            (self.coordinator.borrow().clone(), self.cloud.is_up(), self.cache.size());
        let servers = self.cloud.report().into_iter().map(|server| {
            json!({"address": server.address, "healthy": server.healthy, "roundTripMs": server.round_trip.as_millis() as u64})
        });
        json!({
            "node": self.node,
            "pool": self.pool,
            "role": format!("{:?}", pool.role),
            "leader": pool.leader.as_deref().unwrap_or_default(),
            "members": pool.members,
            "cloud": {"healthy": healthy, "via": if healthy { "direct" } else { "none" }, "servers": Vec::from_iter(servers)},
            "coordinator": {"healthy": pool.is_healthy(), "ready": pool.ready},
            "poolScopedSource": self.cache.pool_scoped_source().name(),
            "cache": {"collections": collections, "bytes": bytes, "correctedPods": self.cache.corrected_pods(), "spooledEvents": self.cache.spool.count(), "unsaved": self.store.unsaved(), "storeHealthy": self.store.is_healthy()},
            "version": env!("CARGO_PKG_VERSION"),
        })
    }
}
