//! The writes that the hub answers itself while offline: the node's own bookkeeping, and events. Those of
//! add-ons are in `add_ons.rs`.

use bytes::Bytes;
use http::{Response, StatusCode};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    Exchange, add_ons,
    held::held_json,
    plan::{LEASE_NAMESPACE, OfflineWrite},
};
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

/// Above what etcd stores for one object.
const OBJECT_LIMIT: usize = 3 << 20;
/// A recorder patches a count, a time and a message.
const EVENT_PATCH_LIMIT: usize = 8 << 10;

/// `None` leaves the write to fail like any other.
pub type Outcome = Result<Option<Response<Body>>, Status>;

/// Answers a write in the cloud's place.
pub fn do_offline(
    exchange: &Exchange,
    offline_write: OfflineWrite,
    writer: &Caller,
    target: &Target,
    body: Bytes,
) -> Outcome {
    match offline_write {
        OfflineWrite::Lease => renew_lease(exchange, target, &body),
        OfflineWrite::CreateNode => create_node(exchange, target, &body),
        OfflineWrite::Status => report_status(exchange, target, &body),
        OfflineWrite::CsiNode => report_csi_node(exchange, target, &body),
        OfflineWrite::Token | OfflineWrite::AddOnToken => replay_token(exchange, writer, target, &body),
        OfflineWrite::Event => spool_event(exchange, writer, target, body),
        OfflineWrite::EventPatch => spool_event_patch(exchange, writer, target, body),
        OfflineWrite::Amendment => add_ons::amend(exchange, writer, target, &body),
        OfflineWrite::CreateCustom => add_ons::create_existing(exchange, writer, target, &body),
        OfflineWrite::Review => add_ons::replay_review(exchange, writer, target, &body),
    }
}

fn reply(exchange: &Exchange, code: StatusCode, object: &Value) -> Outcome {
    response::object(code, object, &exchange.accept).map(Some)
}

/// The Lease keeps the cloud's resourceVersion, so kubelet's next renewal online is accepted.
fn renew_lease(exchange: &Exchange, target: &Target, body: &[u8]) -> Outcome {
    let (mut lease, node) = (exchange.decode(body)?, &exchange.proxy.config.node);
    if lease["metadata"]["name"] != **node {
        return Ok(None);
    }
    match (target.verb, held_json(exchange, target, node).and_then(Result::ok)) {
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
    exchange.proxy.cache.keep_reply(
        &Identity::node(),
        &target.resource.path_of(LEASE_NAMESPACE, node),
        kept,
        Urgency::Hour,
    );
    reply(exchange, if target.verb == Verb::Create { StatusCode::CREATED } else { StatusCode::OK }, &lease)
}

fn create_node(exchange: &Exchange, target: &Target, body: &[u8]) -> Outcome {
    let (cache, node, reader) = (&exchange.proxy.cache, &exchange.proxy.config.node, Identity::node());
    let is_held = || {
        cache.readable(&reader, false, &target.resource).iter().any(|entry| entry.collection.get(node).is_some())
            || cache.replies.find(&reader, &target.resource.path_of("", node)).iter().any(|kept| kept.found)
    };
    if Object::from_body(exchange.body_encoding()?, body)?.name() == node && is_held() {
        return Err(Status::already_exists(&target.resource, node));
    }
    Ok(None)
}

fn report_status(exchange: &Exchange, target: &Target, body: &[u8]) -> Outcome {
    let Some(mut object) = held_json(exchange, target, &target.name).transpose()? else { return Ok(None) };
    let is_pod = target.resource == Resource::pods();
    if is_pod && object["spec"]["nodeName"] != *exchange.proxy.config.node {
        return Ok(None);
    }
    let Some(written) = written(exchange, target, &object, body)? else { return Ok(None) };
    let earlier_status = std::mem::replace(&mut object["status"], written["status"].clone());
    // kubelet sets its Node's labels and annotations through the status.
    for field in ["labels", "annotations"].into_iter().filter(|field| !is_pod && written["metadata"][field].is_object())
    {
        object["metadata"][field] = written["metadata"][field].clone();
    }
    if is_pod {
        exchange.proxy.offline.readmission.note_report(&object, &earlier_status["phase"]);
    }
    report(exchange, target, StatusCode::OK, object)
}

fn report_csi_node(exchange: &Exchange, target: &Target, body: &[u8]) -> Outcome {
    let node = &exchange.proxy.config.node;
    let (code, written) = match (target.verb, held_json(exchange, target, node)) {
        (Verb::Create, Some(Ok(_))) => return Err(Status::already_exists(&target.resource, node)),
        (Verb::Create, _) => (StatusCode::CREATED, Some(exchange.decode(body)?)),
        (_, Some(held)) => (StatusCode::OK, written(exchange, target, &held?, body)?),
        (_, None) => return Ok(None),
    };
    let Some(mut written) = written.filter(|written| written["metadata"]["name"] == **node) else {
        return Ok(None);
    };
    (written["kind"], written["apiVersion"]) = (json!("CSINode"), json!("storage.k8s.io/v1"));
    report(exchange, target, code, written)
}

/// What a PUT or a PATCH makes of `held`. `None` for a form that the hub cannot apply.
pub fn written(exchange: &Exchange, target: &Target, held: &Value, body: &[u8]) -> Result<Option<Value>, Status> {
    let written = match (target.verb, PatchType::from_media_type(exchange.content_type()), exchange.decode(body)) {
        (Verb::Patch, Some(patch_type), _) => {
            let mut patched = held.clone();
            patch_type.apply(&mut patched, &transcode::decode(Encoding::Json, body)?)?;
            patched
        }
        (Verb::Update, _, Ok(whole)) => whole,
        (Verb::Update, _, Err(status)) if Encoding::of(&exchange.head.headers) != Some(Encoding::Protobuf) => {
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

fn report(exchange: &Exchange, target: &Target, code: StatusCode, object: Value) -> Outcome {
    if object.to_string().len() > OBJECT_LIMIT {
        return Err(Status::too_large(OBJECT_LIMIT));
    }
    let response = reply(exchange, code, &object)?;
    exchange.proxy.offline.overlay.report(&target.resource, object)?;
    Ok(response)
}

fn replay_token(exchange: &Exchange, writer: &Caller, target: &Target, body: &[u8]) -> Outcome {
    let issued = exchange.proxy.offline.tokens.replay(&writer.identity, &target.key(), &exchange.decode(body)?);
    issued.map_or(Ok(None), |issued| reply(exchange, StatusCode::CREATED, &issued))
}

/// Where leave to create one event is taken to hold: for the node, everywhere.
pub fn event_scope(exchange: &Exchange, target: &Target) -> Scope {
    Scope::within(target.resource.clone(), if exchange.credential == Credential::Node { "" } else { &target.namespace })
}

fn may_write_event(exchange: &Exchange, writer: &Caller, target: &Target, verb: Verb) -> Option<bool> {
    exchange.proxy.authorizations.standing(&writer.identity, AccessCheck::new(verb, &event_scope(exchange, target)))
}

/// The hub does not hold events, so the reply has only the event's name and what the patch sets.
/// That is all that a recorder reads from it.
fn spool_event_patch(exchange: &Exchange, writer: &Caller, target: &Target, body: Bytes) -> Outcome {
    let may = |verb| may_write_event(exchange, writer, target, verb);
    let content_type = exchange.content_type();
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
    exchange.proxy.offline.spool.add_patch(&exchange.credential, target.object_path(), content_type, body)?;
    Ok(Some(response::json(&event)))
}

fn spool_event(exchange: &Exchange, writer: &Caller, target: &Target, body: Bytes) -> Outcome {
    if may_write_event(exchange, writer, target, Verb::Create) != Some(true) {
        return Ok(None);
    }
    let encoding = exchange.body_encoding()?;
    // With a name of its own, an event that is delivered twice is created once.
    let body = Bytes::from(Object::with_generated_name(encoding, &body)?);
    let collection = Scope::within(target.resource.clone(), &target.namespace);
    exchange.proxy.offline.spool.add(&exchange.credential, collection.to_string(), encoding, body.clone())?;
    Ok(Some(response::whole(StatusCode::CREATED, encoding.media_type(), body)))
}
