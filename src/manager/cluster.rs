//! The manager's client of the API server.

use std::{path::Path, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::BoxStream};
use http::{Method, Request, StatusCode, header};
use jiff::Timestamp;
use kube::{
    Api, Client, Config,
    api::{ApiResource, DynamicObject, ObjectMeta},
    config::{KubeConfigOptions, Kubeconfig},
    runtime::watcher,
};
use serde_json::{Value, json};
use tokio::time::timeout;
use tracing::{debug, warn};

use crate::{
    api::{Resource, Scope, transcode},
    identity::{self, ClusterAccess},
    node::EventType,
    sys::problems::Problems,
    upstream,
};

/// As the API server, Events and field managers know it.
pub const NAME: &str = "poolhub-manager";
const CALL_LIMIT: Duration = Duration::from_secs(30);
/// A page is held whole while it is read.
const PAGE_SIZE: u32 = 250;
const MESSAGE_LIMIT: usize = 1000;

/// A list, and then a watch that is resumed or begun again.
pub struct Watch {
    /// For messages.
    pub resource: String,
    pub events: BoxStream<'static, watcher::Result<watcher::Event<DynamicObject>>>,
}

/// Why a call has failed.
#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error("{0}: {1}")]
    Refused(StatusCode, String),
    #[error("the API server has not answered within {CALL_LIMIT:?}")]
    Unanswered,
    #[error("{0}")]
    Failed(String),
}

impl CallError {
    /// Whether the API server has answered with this code.
    pub fn is(&self, code: StatusCode) -> bool {
        matches!(self, Self::Refused(own, _) if *own == code)
    }
}

impl From<kube::Error> for CallError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => {
                Self::Refused(StatusCode::from_u16(status.code).unwrap_or(StatusCode::BAD_GATEWAY), status.message)
            }
            other => Self::Failed(upstream::Error::from_cause(&other).to_string()),
        }
    }
}

/// Turns a 404 into `None`.
pub fn if_found<T>(outcome: Result<T, CallError>) -> Result<Option<T>, CallError> {
    match outcome {
        Err(error) if error.is(StatusCode::NOT_FOUND) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// A handle on the API server.
#[derive(Clone)]
pub struct Cluster {
    client: Client,
    pub config: Arc<Config>,
}

impl Cluster {
    /// Reads the credential. It sends nothing yet.
    pub async fn connect(kubeconfig: Option<&Path>) -> Result<Self, Problems> {
        let _ = Arc::unwrap_or_clone(identity::provider()).install_default();
        let unusable = |cause: &dyn std::fmt::Display| match kubeconfig {
            Some(file) => Problems::one(format!("--kubeconfig: {}: {cause}", file.display())),
            None => Problems::one(format!("--kubeconfig is required outside a pod: {cause}")),
        };
        let config = match kubeconfig.map(Kubeconfig::read_from) {
            // kube's message quotes the file, which may hold a key. The hub's reader names only the place.
            Some(Err(kube::config::KubeconfigError::Parse(_))) => {
                let cause = kubeconfig.and_then(|file| ClusterAccess::read(file).err());
                return Err(unusable(&cause.map_or("it is not a kubeconfig".into(), |cause| cause.to_string())));
            }
            Some(read) => {
                let read = read.map_err(|error| unusable(&error))?;
                let config = Config::from_custom_kubeconfig(read, &KubeConfigOptions::default()).await;
                config.map_err(|error| unusable(&error))?
            }
            None => Config::infer().await.map_err(|_| unusable(&"kubectl's own cannot be read"))?,
        };
        let mut own = config.clone();
        let agent = header::HeaderValue::from_static(concat!("poolhub-manager/", env!("CARGO_PKG_VERSION")));
        own.headers.push((header::USER_AGENT, agent));
        let client = Client::try_from(own).map_err(|error| unusable(&error))?;
        Ok(Self { client, config: config.into() })
    }

    /// Of every object of a resource.
    pub fn watch_all(&self, resource: &Resource) -> Watch {
        self.watch(&Scope::all(resource.clone()))
    }

    /// Of every Node.
    pub fn watch_nodes(&self) -> Watch {
        self.watch_all(&Resource::nodes())
    }

    /// Of every Pod that has a node.
    pub fn watch_bound_pods(&self) -> Watch {
        self.watch_with(&Resource::pods(), "", "spec.nodeName!=")
    }

    /// Of what the scope's namespace and fields select.
    pub fn watch(&self, scope: &Scope) -> Watch {
        self.watch_with(&scope.resource, &scope.namespace, &scope.field_selector())
    }

    /// Of what a field selector picks, in one namespace or in all.
    pub fn watch_with(&self, resource: &Resource, namespace: &str, fields: &str) -> Watch {
        let Resource { group, version, plural } = resource.clone();
        let api_version = if group.is_empty() { version.clone() } else { format!("{group}/{version}") };
        let kind = ApiResource { group, version, api_version, kind: String::new(), plural };
        let api: Api<DynamicObject> = match namespace {
            "" => Api::all_with(self.client.clone(), &kind),
            _ => Api::namespaced_with(self.client.clone(), namespace, &kind),
        };
        let events = watcher(api, watcher::Config::default().page_size(PAGE_SIZE).fields(fields)).boxed();
        Watch { resource: resource.qualified(), events }
    }

    async fn call(
        &self,
        method: Method,
        uri: &str,
        media_type: &str,
        body: String,
    ) -> Result<DynamicObject, CallError> {
        debug!(%method, uri, "calling the API server");
        let request = Request::builder().method(method).uri(uri).header(header::CONTENT_TYPE, media_type);
        let request = request.body(body.into_bytes()).map_err(|error| CallError::Failed(error.to_string()))?;
        Ok(timeout(CALL_LIMIT, Box::pin(self.client.request(request))).await.map_err(|_| CallError::Unanswered)??)
    }

    /// The object as it is now, and not as a watch last showed it.
    pub async fn get(&self, path: &str) -> Result<Option<DynamicObject>, CallError> {
        if_found(self.send(Method::GET, path, &Value::Null).await)
    }

    /// With a body of JSON, unless that is null.
    pub async fn send(&self, method: Method, path: &str, body: &Value) -> Result<DynamicObject, CallError> {
        self.call(method, path, "application/json", if body.is_null() { String::new() } else { body.to_string() }).await
    }

    /// A strategic merge patch.
    pub async fn patch(&self, path: &str, patch: &Value) -> Result<DynamicObject, CallError> {
        self.call(Method::PATCH, path, "application/strategic-merge-patch+json", patch.to_string()).await
    }

    /// A server-side apply of YAML or JSON, which also creates the object.
    pub async fn apply(&self, path: &str, object: String) -> Result<DynamicObject, CallError> {
        let uri = format!("{path}?fieldManager={NAME}&force=true");
        self.call(Method::PATCH, &uri, "application/apply-patch+yaml", object).await
    }

    /// An Event that cannot be written is logged, and not tried again.
    pub async fn record(&self, about: &DynamicObject, event_type: EventType, reason: &str, message: &str) {
        let (types, now) = (about.types.clone().unwrap_or_default(), transcode::time(Timestamp::now()));
        let ObjectMeta { namespace, name, uid, .. } = &about.metadata;
        let event = json!({
            "metadata": {"generateName": format!("{:.200}-", name.as_deref().unwrap_or_default())},
            "involvedObject": {"apiVersion": types.api_version, "kind": types.kind, "namespace": namespace, "name": name, "uid": uid},
            "type": event_type, "reason": reason, "message": format!("{message:.MESSAGE_LIMIT$}"),
            "source": {"component": NAME}, "firstTimestamp": now, "lastTimestamp": now, "count": 1,
        });
        let events = Scope::within(Resource::new("", "v1", "events"), namespace.as_deref().unwrap_or("default"));
        if let Err(error) = self.send(Method::POST, &events.to_string(), &event).await {
            warn!(%error, reason, name, "cannot record an Event");
        }
    }
}
