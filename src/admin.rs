//! The management port: health, readiness, status and metrics.

mod metrics;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use http::{Method, Request, Response, StatusCode};
use hyper::body::Incoming;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{
    api::response::{self, Body},
    cache::Cache,
    enrol::Enrolment,
    filter::Filters,
    identity::{LocalCallers, Origin},
    listener::{Handler, Peer, read_whole},
    pods::Pods,
    pool::Coordinator,
    proxy::Proxy,
    store::Store,
    upstream::{Link, Via},
};

const TEXT: &str = "text/plain; charset=utf-8";

const NODE_ONLY: &str = "only the node's own users may do this, on loopback and from outside a pod";

pub struct Admin {
    pub node: String,
    pub pool: String,
    pub cloud: Arc<Link>,
    pub cache: Arc<Cache>,
    pub proxy: Arc<Proxy>,
    pub filters: Arc<Filters>,
    pub pods: Option<Arc<Pods>>,
    pub enrolment: Arc<Enrolment>,
    pub local_callers: Arc<LocalCallers>,
    pub store: Store,
    pub coordinator: Arc<Coordinator>,
    /// What keeps the hub from being ready, by name. Losing the cloud is never among them.
    pub pending: Mutex<BTreeSet<&'static str>>,
}

impl Handler for Admin {
    type Client = Arc<Origin>;

    fn identify(&self, peer: &Peer) -> Arc<Origin> {
        Arc::new(Origin::of(peer))
    }

    async fn is_node(&self, origin: &Arc<Origin>) -> bool {
        self.local_callers.is_node(origin).await
    }

    async fn handle(self: Arc<Self>, origin: Arc<Origin>, request: Request<Incoming>) -> Response<Body> {
        let mut pending = Vec::from_iter(self.pending.lock().iter().copied());
        pending.extend((!self.enrolment.credential.is_complete()).then_some("the node's client certificate"));
        match request.uri().path() {
            "/v1/token" => {
                let (code, text) =
                    self.set_token(&origin, request).await.err().unwrap_or((StatusCode::OK, "OK".into()));
                response::whole(code, TEXT, text + "\n")
            }
            "/v1/kubeconfig" => match self.kubeconfig(&origin, request).await {
                Ok(kubeconfig) => response::whole(StatusCode::OK, "application/json", format!("{kubeconfig:#}\n")),
                Err((code, text)) => response::whole(code, TEXT, text + "\n"),
            },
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
            _ => response::whole(
                StatusCode::NOT_FOUND,
                TEXT,
                "routes: /v1/healthz /v1/readyz /v1/status /v1/token /v1/kubeconfig /metrics\n",
            ),
        }
    }
}

impl Admin {
    async fn check_post(&self, origin: &Origin, method: &Method) -> Result<(), (StatusCode, String)> {
        if ![Method::POST, Method::PUT].contains(method) {
            return Err((StatusCode::METHOD_NOT_ALLOWED, "use POST".into()));
        }
        if !self.local_callers.is_node(origin).await {
            return Err((StatusCode::FORBIDDEN, NODE_ONLY.into()));
        }
        Ok(())
    }

    async fn kubeconfig(&self, origin: &Origin, request: Request<Incoming>) -> Result<Value, (StatusCode, String)> {
        self.check_post(origin, request.method()).await?;
        let seconds = request.uri().query().and_then(|query| query.strip_prefix("seconds=")?.parse().ok());
        let life = Duration::from_secs(seconds.ok_or((StatusCode::BAD_REQUEST, "give ?seconds=N".into()))?);
        self.coordinator.kubeconfig(life).await.map_err(|cause| (StatusCode::SERVICE_UNAVAILABLE, cause))
    }

    async fn set_token(&self, origin: &Origin, request: Request<Incoming>) -> Result<(), (StatusCode, String)> {
        let bad = |cause: &str| (StatusCode::BAD_REQUEST, cause.to_owned());
        self.check_post(origin, request.method()).await?;
        let body = read_whole(request.into_body(), 4096).await.map_err(|status| (status.code, status.to_string()))?;
        let body: Value = serde_json::from_slice(&body).map_err(|_| bad("the body is not JSON"))?;
        let token = body["jointoken"]
            .as_str()
            .filter(|token| !token.is_empty())
            .ok_or_else(|| bad("the body has no jointoken"))?;
        if self.enrolment.mode.is_none() {
            return Ok(());
        }
        self.enrolment
            .set_token(&token.parse().map_err(bad)?)
            .await
            .map_err(|cause| (StatusCode::INTERNAL_SERVER_ERROR, cause))
    }

    fn status(&self) -> Value {
        let store = self.store.watch_health().borrow().clone();
        let (pod_check, reason) = self.local_callers.pod_check();
        let (pool, cloud, (collections, bytes)) = (self.coordinator.status(), self.cloud.state(), self.cache.size());
        let servers = self.cloud.report().into_iter().map(|server| {
            json!({"address": server.address, "healthy": server.healthy, "problem": server.problem,
                   "roundTripMs": server.round_trip.as_millis() as u64})
        });
        json!({
            "node": self.node,
            "pool": self.pool,
            "role": format!("{:?}", pool.role),
            "leader": pool.leader.as_deref().unwrap_or_default(),
            "members": pool.members,
            "membership": pool.membership,
            "credential": self.enrolment.status(),
            "callers": {"podCheck": pod_check, "reason": reason},
            "pods": self.pods.as_ref().map(|pods| pods.status()),
            "filters": self.filters.acting(),
            "cloud": {"healthy": cloud.via != Via::None, "via": cloud.via, "servers": Vec::from_iter(servers)},
            "relay": self.coordinator.relay_status(&self.cloud),
            "peers": self.coordinator.peers(),
            "coordinator": {"healthy": pool.is_healthy(), "ready": pool.ready},
            "poolScopedSource": self.cache.pool_scoped_source().name(),
            "cache": {"collections": collections, "bytes": bytes, "correctedPods": self.cache.corrected_pods(), "spooledEvents": self.cache.spool.count(), "unsaved": self.store.unsaved(), "storeHealthy": store.problem.is_none(),
                      "storeProblem": store.problem, "storeRecoveries": store.recoveries},
            "version": env!("CARGO_PKG_VERSION"),
        })
    }
}
