//! A small API server, with the faults that a schedule asks of it.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Method, Request, Response, request::Parts};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde_json::{Value, json};
use tokio::{
    sync::{oneshot, watch},
    time::{Instant, timeout_at},
};

use super::world::{Caller, Item, MAPS, Read, World, kind_of};
use lab::{client::name, scripted::Chunks};

/// Each reply of the balancer has this word in its body.
pub const BALANCER_WORD: &str = "backend";

#[derive(Clone, Copy, Debug)]
pub enum Balancer {
    DefaultBackend,
    JsonNotFound,
    Html(u16),
    Redirect,
}

/// What happens to one request.
pub enum Trap {
    /// Its reply is made at once, and sent when the receiver wakes.
    Hold(Read, oneshot::Receiver<()>),
    /// Any request of that caller for that path, so a feed's too.
    Forbid(Read),
    /// Any request with the pod's token.
    Unauthorize,
}

pub struct State {
    pub world: World,
    pub revoked: bool,
    pub balancer: Option<Balancer>,
    pub trap: Option<Trap>,
    /// A watch ends when this moves on.
    pub era: u64,
    /// Each request with its status, for the report of a failure.
    pub journal: Vec<String>,
}

#[derive(Clone)]
pub struct Upstream {
    state: Arc<Mutex<State>>,
    changed: watch::Sender<()>,
}

/// What a request is about.
#[derive(Clone)]
struct Target {
    plural: String,
    namespace: Option<String>,
    name: Option<String>,
    query: BTreeMap<String, String>,
    metadata_only: bool,
}

impl Target {
    fn of(head: &Parts) -> Option<Self> {
        let segments = Vec::from_iter(head.uri.path().split('/').skip(1).map(String::from));
        let rest = segments.get(if segments[0] == "api" { 2 } else { 3 }..)?;
        let (namespace, rest) = match rest {
            [first, namespace, rest @ ..] if first == "namespaces" => (Some(namespace.clone()), rest),
            rest => (None, rest),
        };
        Some(Self {
            plural: rest.first().filter(|plural| kind_of(plural).is_some())?.clone(),
            namespace,
            name: rest.get(1).cloned(),
            query: form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes()).into_owned().collect(),
            metadata_only: head
                .headers
                .get("accept")
                .is_some_and(|accept| accept.to_str().unwrap().contains("as=Partial")),
        })
    }

    fn parameter(&self, name: &str) -> &str {
        self.query.get(name).map_or("", String::as_str)
    }

    /// Every pod is on this node, so only a selector of a name selects.
    fn selects(&self, item: Item) -> bool {
        let name = self.name.as_deref().or(self.parameter("fieldSelector").strip_prefix("metadata.name="));
        self.plural == item.0
            && self.namespace.as_ref().is_none_or(|namespace| namespace == "default")
            && name.is_none_or(|name| name == item.1)
    }

    fn shown(&self, object: &Value) -> Value {
        if !self.metadata_only {
            return object.clone();
        }
        json!({"kind": "PartialObjectMetadata", "apiVersion": "meta.k8s.io/v1", "metadata": object["metadata"]})
    }

    fn list(&self, world: &World) -> Value {
        let (kind, api_version) = if self.metadata_only {
            ("PartialObjectMetadata", "meta.k8s.io/v1")
        } else {
            kind_of(&self.plural).unwrap()
        };
        let objects = world.at(world.version()).into_iter().filter(|(item, _)| self.selects(*item));
        let items = objects.map(|(_, object)| {
            let mut object = self.shown(object);
            object
                .as_object_mut()
                .unwrap()
                .retain(|field, _| self.metadata_only || !["kind", "apiVersion"].contains(&&**field));
            object
        });
        json!({
            "kind": format!("{kind}List"), "apiVersion": api_version,
            "metadata": {"resourceVersion": world.version().to_string()}, "items": Vec::from_iter(items),
        })
    }
}

fn once(body: impl Into<Bytes>) -> Chunks {
    stream::iter([body.into()]).boxed()
}

/// hyper adds the `Date`.
fn true_reply(code: u16, content_type: &str, body: Chunks) -> Response<Chunks> {
    let audit_id = format!("{:08x}-0000-4000-8000-000000000000", fastrand::u32(..));
    Response::builder()
        .status(code)
        .header("audit-id", audit_id)
        .header("content-type", content_type)
        .body(body)
        .unwrap()
}

fn object(code: u16, object: &Value) -> Response<Chunks> {
    true_reply(code, "application/json", once(object.to_string()))
}

fn failure(code: u16, reason: &str) -> Response<Chunks> {
    let status = json!({
        "kind": "Status", "apiVersion": "v1", "metadata": {},
        "status": "Failure", "message": reason, "reason": reason, "code": code,
    });
    object(code, &status)
}

impl Balancer {
    fn reply(self) -> Response<Chunks> {
        let page = "<html><body>no backend here</body></html>";
        let (code, content_type, body) = match self {
            Self::DefaultBackend => (404, "text/plain; charset=utf-8", "default backend - 404"),
            Self::JsonNotFound => (404, "application/json", r#"{"message":"no route to a backend"}"#),
            Self::Html(code) => (code, "text/html", page),
            Self::Redirect => (302, "text/html", page),
        };
        let response = Response::builder().status(code).header("content-type", content_type);
        if code == 302 { response.header("location", "/login") } else { response }.body(once(body)).unwrap()
    }
}

impl Upstream {
    pub fn new() -> Self {
        let state =
            State { world: World::new(), revoked: false, balancer: None, trap: None, era: 0, journal: Vec::new() };
        Self { state: Arc::new(Mutex::new(state)), changed: watch::Sender::new(()) }
    }

    /// A failed check may have held the lock, and its report needs the journal.
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    /// Changes the state, and wakes the watches.
    pub fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let outcome = change(&mut self.state());
        self.changed.send_replace(());
        outcome
    }

    pub async fn answer(self, request: Request<Incoming>) -> Response<Chunks> {
        let (head, body) = request.into_parts();
        let body = body.collect().await.map(|body| body.to_bytes()).unwrap_or_default();
        let caller = if head.headers.contains_key("authorization") { Caller::Pod } else { Caller::Node };
        let (response, release) = self.change(|state| {
            let springs = |trap: &mut Trap| match trap {
                Trap::Hold(read, _) => read.caller() == caller && head.uri == *read.uri(),
                Trap::Forbid(read) => read.caller() == caller && read.uri().split('?').next() == Some(head.uri.path()),
                Trap::Unauthorize => caller == Caller::Pod,
            };
            let body = serde_json::from_slice(&body).unwrap_or_default();
            let (response, release) = match (state.balancer, state.trap.take_if(springs)) {
                (Some(balancer), _) => (balancer.reply(), None),
                (_, Some(Trap::Forbid(_))) => (failure(403, "Forbidden"), None),
                (_, Some(Trap::Unauthorize)) => (failure(401, "Unauthorized"), None),
                (_, Some(Trap::Hold(_, release))) => (self.serve(state, caller, &head, body), Some(release)),
                (_, None) => (self.serve(state, caller, &head, body), None),
            };
            let (code, version) = (response.status().as_u16(), state.world.version());
            let held = if release.is_some() { ", held" } else { "" };
            state.journal.push(format!("    {caller:?} {} {}: {code} at {version}{held}", head.method, head.uri));
            (response, release)
        });
        if let Some(release) = release {
            let _ = release.await;
        }
        response
    }

    fn serve(&self, state: &mut State, caller: Caller, head: &Parts, mut body: Value) -> Response<Chunks> {
        let may_use = |plural: &str| caller == Caller::Node || (plural == "configmaps" && !state.revoked);
        match head.uri.path() {
            "/readyz" | "/livez" | "/healthz" => return true_reply(200, "text/plain; charset=utf-8", once("ok")),
            "/version" => return object(200, &json!({"major": "1", "minor": "34", "gitVersion": "v1.34.0"})),
            "/apis/authentication.k8s.io/v1/selfsubjectreviews" => {
                let groups = ["system:serviceaccounts", "system:serviceaccounts:default", "system:authenticated"];
                body["status"]["userInfo"] = match caller {
                    Caller::Pod => {
                        json!({"username": "system:serviceaccount:default:app", "uid": "app", "groups": groups})
                    }
                    Caller::Node => json!({"username": "system:node:n1", "groups": ["system:nodes"]}),
                };
                return object(201, &body);
            }
            "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews" => {
                let allowed = may_use(body["spec"]["resourceAttributes"]["resource"].as_str().unwrap_or_default());
                body["status"] = json!({"allowed": allowed});
                return object(201, &body);
            }
            _ => {}
        }
        let Some(target) = Target::of(head) else { return failure(404, "NotFound") };
        if !may_use(&target.plural) {
            return failure(403, "Forbidden");
        }
        let world = &mut state.world;
        let found = world.at(world.version()).into_keys().find(|item| target.selects(*item));
        match (&head.method, &target.name, found) {
            (&Method::GET, None, _) if target.parameter("watch") == "true" => self.watch(target, state),
            (&Method::GET, None, _) => object(200, &target.list(world)),
            (&Method::POST, None, _) if let Some(item) = MAPS.into_iter().find(|item| item.1 == name(&body)) => {
                object(201, &world.put(item))
            }
            (&Method::GET, _, Some(item)) => object(200, &target.shown(&world.get(item).unwrap())),
            (&Method::PUT, Some(_), Some(item)) => object(200, &world.put(item)),
            (&Method::DELETE, Some(_), Some(item)) => {
                let uid = world.delete(item).unwrap()["metadata"]["uid"].take();
                let details = json!({"name": item.1, "kind": item.0, "uid": uid});
                object(
                    200,
                    &json!({"kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Success", "details": details}),
                )
            }
            (_, Some(_), None) => failure(404, "NotFound"),
            _ => failure(405, "MethodNotAllowed"),
        }
    }

    /// As with the real one, a revocation does not end it.
    fn watch(&self, target: Target, state: &State) -> Response<Chunks> {
        let (upstream, era) = (self.clone(), state.era);
        let end = Instant::now() + Duration::from_secs(target.parameter("timeoutSeconds").parse().unwrap_or(1800));
        let start = (target.parameter("resourceVersion").parse().unwrap_or(0), self.changed.subscribe());
        let events = stream::unfold(start, move |(mut sent, mut changed): (usize, _)| {
            let (upstream, target) = (upstream.clone(), target.clone());
            async move {
                loop {
                    let lines: String = {
                        let state = upstream.state();
                        let unsent = state.world.0.get(sent..).filter(|_| state.era == era)?;
                        sent += unsent.len();
                        let selected = unsent.iter().filter(|event| target.selects(event.item));
                        selected
                            .map(|event| {
                                json!({"type": event.kind, "object": target.shown(&event.object)}).to_string() + "\n"
                            })
                            .collect()
                    };
                    if !lines.is_empty() {
                        return Some((Bytes::from(lines), (sent, changed)));
                    }
                    timeout_at(end, changed.changed()).await.ok()?.ok()?;
                }
            }
        });
        true_reply(200, "application/json", events.boxed())
    }
}
