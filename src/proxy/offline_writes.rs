//! The writes that succeed offline: the node's own bookkeeping, and events.

use bytes::Bytes;
use http::{Response, StatusCode, header};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::Exchange;
use crate::{
    api::{
        Encoding, Object, Resource, Scope, Status, Target, Verb,
        patch::PatchType,
        response::{self, Body},
        transcode,
    },
    cache::CachedResponse,
    identity::{AccessCheck, Caller, Identity},
    store::Urgency,
    upstream::Credential,
};

const LEASE_NAMESPACE: &str = "kube-node-lease";
/// Above what etcd stores for one object.
const OBJECT_LIMIT: usize = 3 << 20;
/// A recorder patches a count, a time and a message.
const EVENT_PATCH_LIMIT: usize = 8 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OfflineWrite {
    Lease,
    CreateNode,
    Status,
    CsiNode,
    Token,
    Event,
    EventPatch,
}

/// `None` leaves the write to fail like any other.
type Outcome = Result<Option<Response<Body>>, Status>;

impl Exchange {
    pub(super) fn is_own_lease(&self, target: &Target) -> bool {
        self.credential == Credential::Node
            && target.namespace == LEASE_NAMESPACE
            && target.name == self.proxy.config.node
    }

    /// Whether the request is one that keeps the node Ready.
    pub(super) fn is_heartbeat(&self, target: &Target) -> bool {
        let is_own_node = self.credential == Credential::Node
            && target.resource == Resource::nodes()
            && target.name == self.proxy.config.node;
        is_own_node
            || (target.resource.is_leases() && (self.is_own_lease(target) || self.offline_write(target).is_some()))
    }

    pub(super) fn offline_write(&self, target: &Target) -> Option<OfflineWrite> {
        let (resource, this_node) = (&target.resource, target.name == self.proxy.config.node);
        let creates = target.verb == Verb::Create && target.name.is_empty();
        let changes = matches!(target.verb, Verb::Update | Verb::Patch);
        Some(match &*target.subresource {
            "" if resource.is_events() && creates && !target.namespace.is_empty() => OfflineWrite::Event,
            "" if resource.is_events() && target.verb == Verb::Patch && !target.name.is_empty() => {
                OfflineWrite::EventPatch
            }
            _ if self.credential != Credential::Node => return None,
            "" if resource.is_leases() && target.verb == Verb::Update && self.is_own_lease(target) => {
                OfflineWrite::Lease
            }
            "" if resource.is_leases() && creates && target.namespace == LEASE_NAMESPACE => OfflineWrite::Lease,
            "" if *resource == Resource::nodes() && creates => OfflineWrite::CreateNode,
            "" if resource.is("storage.k8s.io", "csinodes") && (creates || (changes && this_node)) => {
                OfflineWrite::CsiNode
            }
            "status" if changes && (*resource == Resource::pods() || (*resource == Resource::nodes() && this_node)) => {
                OfflineWrite::Status
            }
            "token" if resource.is("", "serviceaccounts") && target.verb == Verb::Create => OfflineWrite::Token,
            _ => return None,
        })
    }

    pub(super) fn do_offline(
        &self,
        offline_write: OfflineWrite,
        writer: &Caller,
        target: &Target,
        body: Bytes,
    ) -> Outcome {
        match offline_write {
            OfflineWrite::Lease => self.renew_lease(target, &body),
            OfflineWrite::CreateNode => self.create_node(target, &body),
            OfflineWrite::Status => self.report_status(target, &body),
            OfflineWrite::CsiNode => self.report_csi_node(target, &body),
            OfflineWrite::Token => self.replay_token(writer, target, &body),
            OfflineWrite::Event => self.spool_event(writer, target, body),
            OfflineWrite::EventPatch => self.spool_event_patch(writer, target, body),
        }
    }

    pub(super) fn body_encoding(&self) -> Result<Encoding, Status> {
        Encoding::of(&self.head.headers)
            .ok_or_else(|| Status::unavailable("offline, only JSON and protobuf bodies are understood"))
    }

    fn reply(&self, code: StatusCode, object: &Value) -> Outcome {
        response::object(code, object, &self.accept).map(Some)
    }

    /// The Lease keeps the cloud's resourceVersion, so kubelet's next renewal online is accepted.
    fn renew_lease(&self, target: &Target, body: &[u8]) -> Outcome {
        let (mut lease, node) = (self.decode(body)?, &self.proxy.config.node);
        if lease["metadata"]["name"] != **node {
            return Ok(None);
        }
        match (target.verb, self.held_json(target, node).and_then(Result::ok)) {
            (Verb::Create, Some(_)) => return Err(Status::already_exists(&target.resource, node)),
            (_, Some(held)) => {
                lease["metadata"]["resourceVersion"] =
                    held["metadata"]["resourceVersion"].as_str().unwrap_or_default().into()
            }
            (_, None) => {}
        }
        (lease["kind"], lease["apiVersion"]) = (json!("Lease"), json!("coordination.k8s.io/v1"));
        lease["metadata"]["namespace"] = json!(LEASE_NAMESPACE);
        let kept = CachedResponse::of_object(
            Encoding::Json,
            transcode::encode(Encoding::Json, &lease)?.into(),
            Object::from_json(&lease)?.version(),
            Instant::now(),
        );
        self.proxy.cache.keep_reply(
            &Identity::node(),
            &target.resource.path_of(LEASE_NAMESPACE, node),
            kept,
            Urgency::Hour,
        );
        self.reply(if target.verb == Verb::Create { StatusCode::CREATED } else { StatusCode::OK }, &lease)
    }

    fn create_node(&self, target: &Target, body: &[u8]) -> Outcome {
        let (cache, node, reader) = (&self.proxy.cache, &self.proxy.config.node, Identity::node());
        let is_held = || {
            cache.readable(&reader, false, &target.resource).iter().any(|entry| entry.collection.get(node).is_some())
                || cache.replies.find(&reader, &target.resource.path_of("", node)).iter().any(|kept| kept.found)
        };
        if Object::from_body(self.body_encoding()?, body)?.name() == node && is_held() {
            return Err(Status::already_exists(&target.resource, node));
        }
        Ok(None)
    }

    fn report_status(&self, target: &Target, body: &[u8]) -> Outcome {
        let Some(mut object) = self.held_json(target, &target.name).transpose()? else { return Ok(None) };
        let is_pod = target.resource == Resource::pods();
        if is_pod && object["spec"]["nodeName"] != *self.proxy.config.node {
            return Ok(None);
        }
        let Some(written) = self.written(target, &object, body)? else { return Ok(None) };
        object["status"] = written["status"].clone();
        // kubelet sets its Node's labels and annotations through the status.
        for field in
            ["labels", "annotations"].into_iter().filter(|field| !is_pod && written["metadata"][field].is_object())
        {
            object["metadata"][field] = written["metadata"][field].clone();
        }
        self.report(target, StatusCode::OK, object)
    }

    fn report_csi_node(&self, target: &Target, body: &[u8]) -> Outcome {
        let node = &self.proxy.config.node;
        let (code, written) = match (target.verb, self.held_json(target, node)) {
            (Verb::Create, Some(Ok(_))) => return Err(Status::already_exists(&target.resource, node)),
            (Verb::Create, _) => (StatusCode::CREATED, Some(self.decode(body)?)),
            (_, Some(held)) => (StatusCode::OK, self.written(target, &held?, body)?),
            (_, None) => return Ok(None),
        };
        let Some(mut written) = written.filter(|written| written["metadata"]["name"] == **node) else {
            return Ok(None);
        };
        (written["kind"], written["apiVersion"]) = (json!("CSINode"), json!("storage.k8s.io/v1"));
        self.report(target, code, written)
    }

    /// What a PUT or a PATCH makes of `held`. `None` for a form that the hub cannot apply.
    fn written(&self, target: &Target, held: &Value, body: &[u8]) -> Result<Option<Value>, Status> {
        let written = match (target.verb, PatchType::from_media_type(self.content_type()), self.decode(body)) {
            (Verb::Patch, Some(patch_type), _) => {
                let mut patched = held.clone();
                patch_type.apply(&mut patched, &transcode::decode(Encoding::Json, body)?)?;
                patched
            }
            (Verb::Update, _, Ok(whole)) => whole,
            (Verb::Update, _, Err(status)) if Encoding::of(&self.head.headers) == Some(Encoding::Json) => {
                return Err(status);
            }
            _ => return Ok(None),
        };
        // kubelet names the UID, so that a status never lands on another pod of the same name.
        if written["metadata"]["uid"].as_str().is_some_and(|uid| !uid.is_empty() && held["metadata"]["uid"] != uid) {
            return Err(Status::conflict(&target.resource, &target.name));
        }
        Ok(Some(written))
    }

    fn report(&self, target: &Target, code: StatusCode, object: Value) -> Outcome {
        if object.to_string().len() > OBJECT_LIMIT {
            return Err(Status::too_large(OBJECT_LIMIT));
        }
        let response = self.reply(code, &object)?;
        self.proxy.offline.overlay.report(&target.resource, object)?;
        Ok(response)
    }

    fn replay_token(&self, writer: &Caller, target: &Target, body: &[u8]) -> Outcome {
        let issued = self.proxy.offline.tokens.replay(&writer.identity, &target.key(), &self.decode(body)?);
        issued.map_or(Ok(None), |issued| self.reply(StatusCode::CREATED, &issued))
    }

    /// Where leave to create one event is taken to hold: for the node, everywhere.
    pub(super) fn event_scope(&self, target: &Target) -> Scope {
        Scope::within(target.resource.clone(), if self.credential == Credential::Node { "" } else { &target.namespace })
    }

    fn may_write_event(&self, writer: &Caller, target: &Target, verb: Verb) -> Option<bool> {
        self.proxy.authorizations.standing(&writer.identity, AccessCheck { verb, scope: &self.event_scope(target) })
    }

    /// The hub does not hold events, so the reply has only the event's name and what the patch sets.
    /// That is all that a recorder reads from it.
    fn spool_event_patch(&self, writer: &Caller, target: &Target, body: Bytes) -> Outcome {
        let may = |verb| self.may_write_event(writer, target, verb);
        let content_type = self.content_type();
        let patch_type = PatchType::from_media_type(content_type);
        let Some(patch_type) = patch_type.filter(|_| may(Verb::Patch).or(may(Verb::Create)) == Some(true)) else {
            return Ok(None);
        };
        if body.len() > EVENT_PATCH_LIMIT {
            return Err(Status::too_large(EVENT_PATCH_LIMIT));
        }
        let resource = &target.resource;
        let api_version = format!("{}/{}", resource.group, resource.version);
        let mut event = json!({"kind": "Event", "apiVersion": api_version.trim_start_matches('/'),
            "metadata": {"name": target.name, "namespace": target.namespace}});
        let patch = transcode::decode(Encoding::Json, &body)?;
        if !patch.is_object() {
            return Err(Status::bad_request("the patch is not a JSON object"));
        }
        patch_type.apply(&mut event, &patch)?;
        self.proxy.offline.spool.add_patch(&self.credential, target.object_path(), content_type, body)?;
        Ok(Some(response::json(&event)))
    }

    fn content_type(&self) -> &str {
        self.head.headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default()
    }

    fn spool_event(&self, writer: &Caller, target: &Target, body: Bytes) -> Outcome {
        if self.may_write_event(writer, target, Verb::Create) != Some(true) {
            return Ok(None);
        }
        let encoding = self.body_encoding()?;
        // With a name of its own, an event that is delivered twice is created once.
        let body = Bytes::from(Object::with_generated_name(encoding, &body)?);
        let collection = Scope::within(target.resource.clone(), &target.namespace);
        self.proxy.offline.spool.add(&self.credential, collection.to_string(), encoding, body.clone())?;
        Ok(Some(response::whole(StatusCode::CREATED, encoding.media_type(), body)))
    }
}
