//! The management port: health, readiness, status, metrics, and what the node's own users may ask for.

mod bill;
mod metrics;
mod report;
mod status;
mod upgrade;
mod wan;

use std::{
    collections::BTreeSet,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode};
use hyper::body::Incoming;
use parking_lot::Mutex;
use serde_json::Value;
use tracing::info;

use crate::{
    api::response::{self, Body},
    cache::Cache,
    enrol::Enrolment,
    filter::Filters,
    fleet::{Deltas, Tunnel},
    identity::{LocalCallers, Origin},
    listener::{Handler, Peer, read_whole},
    node::{KubeletHeartbeat, LiveSettings},
    offline::Offline,
    pods::Pods,
    pool::Coordinator,
    proxy::Proxy,
    store::{Store, StoreConfig},
    sys::logs,
    upstream::Link,
};

pub use bill::{Bill, Usage, keep_bill, update_bill};
pub use report::{Mode, Reloaded, StatusReport};
pub use status::{status, summary};

const TEXT: &str = "text/plain; charset=utf-8";
const BODY_LIMIT: usize = 128 << 10;
const NODE_ONLY: &str = "only the node's own users may do this, on loopback and from outside a pod";
const ROUTES: &str = "routes: /v1/healthz /v1/readyz /v1/status /v1/token /v1/kubeconfig /v1/log-level /v1/cache/remove \
                      /metrics /pods /openyurt.io/v1/namespaces/NAMESPACE/pods/NAME/{upgrade,imagepull}";

type Refusal = (StatusCode, String);

/// The directories that an over-the-air upgrade of a static pod works in.
pub struct Manifests {
    /// Where kubelet finds its static pods.
    pub directory: PathBuf,
    pub backups: PathBuf,
}

/// The parts of a running hub that the management port reports on and acts through.
pub struct Hub {
    pub node: String,
    pub cloud: Arc<Link>,
    pub cache: Arc<Cache>,
    pub offline: Offline,
    pub live_settings: Arc<LiveSettings>,
    pub kubelet: Arc<KubeletHeartbeat>,
    pub proxy: Arc<Proxy>,
    pub filters: Arc<Filters>,
    pub pods: Option<Arc<Pods>>,
    pub enrolment: Arc<Enrolment>,
    pub local_callers: Arc<LocalCallers>,
    pub store: Store,
    /// Absent in cloud mode.
    pub store_config: Option<StoreConfig>,
    pub coordinator: Arc<Coordinator>,
    pub tunnel: Arc<Tunnel>,
    /// Absent with `--enable-deltas=false`.
    pub deltas: Option<Arc<Deltas>>,
    pub bill: Bill,
    pub manifests: Manifests,
    pub started: Instant,
    pub reloaded: Mutex<Reloaded>,
    /// What keeps the hub from being ready, by name. Losing the cloud is never among them.
    pub pending: Mutex<BTreeSet<&'static str>>,
}

impl Handler for Hub {
    type Client = Arc<Origin>;

    fn identify(&self, peer: &Peer) -> Arc<Origin> {
        Arc::new(Origin::of(peer))
    }

    async fn is_node(&self, origin: &Arc<Origin>) -> bool {
        self.local_callers.is_node(origin).await
    }

    async fn handle(self: Arc<Self>, origin: Arc<Origin>, request: Request<Incoming>) -> Response<Body> {
        Box::pin(self.route(&origin, request))
            .await
            .unwrap_or_else(|(code, text)| response::whole(code, TEXT, text + "\n"))
    }
}

fn bad(cause: impl ToString) -> Refusal {
    (StatusCode::BAD_REQUEST, cause.to_string())
}

impl Hub {
    fn pending(&self) -> Vec<&'static str> {
        let mut pending = Vec::from_iter(self.pending.lock().iter().copied());
        // A plugin may need the link, and losing that does not make the hub unready.
        let credential = &self.enrolment.credential;
        pending
            .extend((!credential.is_complete() && !credential.has_plugin()).then_some("the node's client certificate"));
        pending
    }

    async fn route(&self, origin: &Origin, request: Request<Incoming>) -> Result<Response<Body>, Refusal> {
        let (uri, reads) = (request.uri().clone(), [Method::GET, Method::HEAD].contains(request.method()));
        let text = |text: &str| response::whole(StatusCode::OK, TEXT, format!("{text}\n"));
        Ok(match Vec::from_iter(uri.path().split('/').skip(1))[..] {
            ["v1", "token"] => self.set_token(&self.posted(origin, request).await?).await.map(|()| text("OK"))?,
            ["v1", "kubeconfig"] => {
                self.posted(origin, request).await?;
                response::whole(
                    StatusCode::OK,
                    "application/json",
                    format!("{:#}\n", self.kubeconfig(uri.query()).await?),
                )
            }
            ["v1", "log-level"] => {
                if !reads {
                    set_log_level(&self.posted(origin, request).await?)?;
                }
                text(logs::level())
            }
            ["v1", "cache", "remove"] => {
                let name = self.posted(origin, request).await?;
                let name = String::from_utf8_lossy(&name);
                let discarded = self.cache.discard(&name).or_else(|| self.offline.tokens.discard(&name));
                discarded.ok_or((StatusCode::NOT_FOUND, "that is not held".into()))?;
                info!(name = &*name, "dropped from the cache, as asked");
                text("OK")
            }
            ["openyurt.io", "v1", "namespaces", namespace, "pods", name, action @ ("upgrade" | "imagepull")] => {
                self.posted(origin, request).await?;
                // A line of text with this label is what YurtHub's clients get.
                response::whole(
                    StatusCode::OK,
                    "application/json",
                    upgrade::act_on_pod(self, namespace, name, action).await?,
                )
            }
            _ if !reads => return Err((StatusCode::METHOD_NOT_ALLOWED, "use GET".into())),
            ["v1", "readyz"] if !self.pending().is_empty() => {
                return Err((StatusCode::INTERNAL_SERVER_ERROR, format!("pending: {}", self.pending().join(", "))));
            }
            // Installers compare the body with exactly this.
            ["v1", "healthz" | "readyz"] => response::whole(StatusCode::OK, TEXT, "OK"),
            ["v1", "status"] => response::json(&serde_json::json!(status(self))),
            ["metrics"] => {
                response::whole(StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", metrics::render(self))
            }
            ["pods"] => {
                self.check_node(origin).await?;
                upgrade::pod_list(self).await?
            }
            _ => return Err((StatusCode::NOT_FOUND, ROUTES.into())),
        })
    }

    async fn check_node(&self, origin: &Origin) -> Result<(), Refusal> {
        self.local_callers.is_node(origin).await.then_some(()).ok_or((StatusCode::FORBIDDEN, NODE_ONLY.into()))
    }

    /// The body of a write by one of the node's own users.
    async fn posted(&self, origin: &Origin, request: Request<Incoming>) -> Result<Bytes, Refusal> {
        if ![Method::POST, Method::PUT].contains(request.method()) {
            return Err((StatusCode::METHOD_NOT_ALLOWED, "use POST".into()));
        }
        self.check_node(origin).await?;
        read_whole(request.into_body(), BODY_LIMIT).await.map_err(|status| (status.code, status.to_string()))
    }

    async fn kubeconfig(&self, query: Option<&str>) -> Result<Value, Refusal> {
        let seconds = query.and_then(|query| query.strip_prefix("seconds=")?.parse().ok());
        let life = Duration::from_secs(seconds.ok_or_else(|| bad("give ?seconds=N"))?);
        self.coordinator.kubeconfig(life).await.map_err(|cause| (StatusCode::SERVICE_UNAVAILABLE, cause.to_string()))
    }

    async fn set_token(&self, body: &[u8]) -> Result<(), Refusal> {
        let body: Value = serde_json::from_slice(body).map_err(|_| bad("the body is not JSON"))?;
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
            .map_err(|cause| (StatusCode::INTERNAL_SERVER_ERROR, cause.to_string()))
    }
}

fn set_log_level(body: &[u8]) -> Result<(), Refusal> {
    let known = logs::LEVELS.iter().find(|(name, _)| name.as_bytes() == body.trim_ascii());
    let (name, level) = known.ok_or_else(|| bad("the level must be error, warn, info or debug"))?;
    info!("the log level is now {name}");
    logs::set_level(*level);
    Ok(())
}
