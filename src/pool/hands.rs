//! What people on site may do with this node's pods. This hub decides that, and records each use.

mod kubelet;

pub use kubelet::kubelet_address;

use std::{sync::Arc, time::Duration};

use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use hyper::body::Incoming;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tracing::{info, warn};

use super::{
    direct::Passing,
    protocol::{EVENTS_PATH, READER_HEADER, SiteAccess},
};
use crate::{
    api::{
        Object, Resource, Status, Target, elements, is_subdomain,
        pod::containers,
        response::{self, Body},
    },
    cache::Cache,
    listener::read_whole,
    node::{EventRecorder, KubeletTokens, kubelet::KubeletSettings, runtime::Runtime},
    offline::RecentEvents,
    sys::tasks::Tasks,
};

/// For the options of a delete.
pub const BODY_LIMIT: usize = 4 << 10;
const USES_AT_ONCE: usize = 32;
const RESTARTED: &str = "299 - \"the pod stays, and its containers are being restarted\"";

/// One thing to do with a pod.
#[derive(Clone, Copy, PartialEq)]
pub enum PodUse {
    Logs,
    Exec,
    Restart,
}

impl PodUse {
    /// `None` for any other request.
    pub fn of(method: &Method, target: &Target) -> Option<Self> {
        match (method, &*target.subresource) {
            _ if target.resource != Resource::pods() || target.name.is_empty() => None,
            (&Method::GET, "log") => Some(Self::Logs),
            (&Method::GET | &Method::POST, "exec") => Some(Self::Exec),
            (&Method::DELETE, "") => Some(Self::Restart),
            _ => None,
        }
    }

    /// The refusal of a node with this `--site-access`, if it refuses.
    pub fn check(self, node: &str, access: SiteAccess) -> Result<(), Status> {
        let needed = if self == Self::Logs { SiteAccess::Logs } else { SiteAccess::Exec };
        let refusal =
            || format!("the node {node} has --site-access={}, and this needs {}", access.name(), needed.name());
        (access >= needed).then_some(()).ok_or_else(|| Status::forbidden(refusal()))
    }

    /// Its Event's reason, and what the message says was done.
    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Logs => ("SiteLogs", "read the log of"),
            Self::Exec => ("SiteExec", "ran a command in"),
            Self::Restart => ("SiteRestart", "restarted"),
        }
    }
}

/// Serves the requests that a coordinator passes on.
pub struct Hands {
    access: SiteAccess,
    cache: Arc<Cache>,
    events: Arc<EventRecorder>,
    recent_events: Arc<RecentEvents>,
    tokens: Arc<KubeletTokens>,
    uses: Arc<Semaphore>,
    tasks: Tasks,
}

impl Hands {
    pub fn new(access: SiteAccess, wiring: &super::Wiring) -> Self {
        wiring.offline.recent_events.enable();
        wiring.offline.spool.recall_into(&wiring.offline.recent_events);
        Self {
            access,
            cache: Arc::clone(&wiring.cache),
            events: Arc::clone(&wiring.events),
            recent_events: Arc::clone(&wiring.offline.recent_events),
            tokens: Arc::clone(&wiring.kubelet_tokens),
            uses: Arc::new(Semaphore::new(USES_AT_ONCE)),
            tasks: wiring.tasks.clone(),
        }
    }

    /// `member` is who has connected.
    pub async fn handle(&self, member: &str, request: Request<Incoming>) -> Result<Response<Body>, Status> {
        let (head, body) = request.into_parts();
        if head.method == Method::GET && head.uri.path() == EVENTS_PATH {
            return Ok(response::whole(StatusCode::OK, "application/json", self.recent_events.to_json()));
        }
        let target = Target::parse(&head.method, &head.uri).ok().flatten().ok_or_else(Status::no_such_path)?;
        let pod_use = PodUse::of(&head.method, &target).ok_or_else(Status::no_such_path)?;
        let named = head.headers.get(READER_HEADER).and_then(|reader| reader.to_str().ok());
        let reader = named.filter(|reader| is_subdomain(reader)).unwrap_or(member).to_owned();
        pod_use.check(self.cache.node(), self.access).inspect_err(|_| {
            warn!(member, reader, pod = target.key(), "refused a use of a pod that --site-access does not allow");
        })?;
        let pod = self.cache.entry(&self.cache.own_pods()).and_then(|pods| pods.collection.get(&target.key()));
        let pod = pod.ok_or_else(|| Status::not_found(&target.resource, &target.name))?;
        let full = |_| Status::too_many_requests(format!("this node serves {USES_AT_ONCE} logs and commands already"));
        let permit = Arc::clone(&self.uses).try_acquire_owned().map_err(full)?;
        let passing = Passing { head, body: read_whole(body, BODY_LIMIT).await?, reader };
        // The command is left out, since it may hold a secret.
        let record = |what: &str| {
            let ((reason, done), reader) = (pod_use.words(), &passing.reader);
            let message = format!("Someone on {reader} {done} {what}, through {member}.");
            self.events.record_on_pod(&pod, reason, &message).inspect(|()| info!(pod = pod.key(), "{message}"))
        };
        if pod_use == PodUse::Restart {
            let runtime = check_restart(&pod, &target, &passing.body).await?;
            record("its containers")?;
            return Ok(self.restart(runtime, pod, permit));
        }
        let container = container_of(&pod.to_json()?, &target)?;
        let request = kubelet::request(pod_use, &target, &container, &passing)?;
        record(&format!("the container {container}"))?;
        let token = self.tokens.issue().ok_or_else(|| Status::unavailable("the node has no random bytes"))?;
        let reply = kubelet::call(&self.cache, request, &token.secret).await?;
        Ok(passing.answer(reply, permit, &self.tasks))
    }

    fn restart(&self, runtime: Runtime, pod: Object, permit: impl Send + 'static) -> Response<Body> {
        // kubectl waits until the Pod has another UID than the one in the reply.
        let details = json!({"name": pod.name(), "kind": "pods", "uid": "restarted"});
        let status =
            json!({"kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Success", "details": details});
        self.tasks.spawn_for_request(async move {
            let json = pod.to_json().unwrap_or_default();
            let grace = json["spec"]["terminationGracePeriodSeconds"].as_u64();
            // The runtime knows a static pod by another UID than that of its mirror.
            let uid = json["metadata"]["annotations"]["kubernetes.io/config.mirror"].as_str().unwrap_or(pod.uid());
            if let Err(error) = runtime.stop_containers(uid, Duration::from_secs(grace.unwrap_or(30))).await {
                warn!(pod = pod.key(), %error, "cannot restart a pod's containers");
            }
            drop(permit);
        });
        let mut response = response::json(&status);
        response.headers_mut().insert(header::WARNING, HeaderValue::from_static(RESTARTED));
        response
    }
}

/// The one that the request names, or else the first.
fn container_of(pod: &Value, target: &Target) -> Result<String, Status> {
    let wanted = target.parameter("container").filter(|name| !name.is_empty());
    let wanted = wanted.or(pod["spec"]["containers"][0]["name"].as_str()).unwrap_or_default();
    let mut all = containers(pod).chain(elements(&pod["spec"]["ephemeralContainers"]));
    let unknown = || Status::bad_request(format!("container {wanted:.100} is not valid for pod {}", target.name));
    all.any(|container| container["name"] == wanted).then(|| wanted.into()).ok_or_else(unknown)
}

/// Gives the runtime, if the pod's containers can be restarted.
async fn check_restart(pod: &Object, target: &Target, options: &[u8]) -> Result<Runtime, Status> {
    // A dry run has one value, in either encoding.
    if target.parameter("dryRun").is_some() || memchr::memmem::find(options, b"All").is_some() {
        return Err(Status::not_offered("on site a delete restarts the pod's containers, and has no dry run"));
    }
    if pod.to_json()?["spec"]["restartPolicy"] != "Always" {
        return Err(Status::not_offered(
            "on site a delete restarts the pod's containers, which needs restartPolicy Always",
        ));
    }
    let kubelet = tokio::task::spawn_blocking(KubeletSettings::find).await.ok().flatten();
    let kubelet =
        kubelet.ok_or_else(|| Status::unavailable("the hub sees no kubelet process, and so no container runtime"))?;
    let unreachable = |error| Status::unavailable(format!("the hub cannot reach the container runtime: {error}"));
    Runtime::connect(&kubelet.runtime_socket()).await.map_err(unreachable)
}
