//! Writes go to the cloud, and the hub learns from their replies. Offline they fail, apart from those
//! of the offline table.

use bytes::Bytes;
use http::{Response, StatusCode};
use hyper::body::{Body as _, Incoming};
use tokio::time::Instant;

use super::{
    Answer, Exchange, access, add_ons,
    consistent::{fetch_again, refresh_urgency},
    forward::pass_through,
    offline_writes::{do_offline, event_scope},
    plan::{self, CloudOutcome, OfflineWrite},
    renewal::send_renewal,
};
use crate::{
    api::{
        Encoding, Field, Object, Part, Resource, Scope, Status, Target, Verb,
        response::{self, Body},
    },
    budget::{self, Charge},
    cache::{CachedResponse, NoRoom},
    identity::{AccessCheck, Caller, Identity},
    listener::read_whole,
    upstream::Reply,
};

/// Above the 3 MiB that the API server accepts. Other writes are streamed, and have its limit only.
const OFFLINE_WRITE_LIMIT: usize = 4 << 20;
/// Charged for a reply of unknown length: etcd stores no larger object.
const OBJECT_BYTES: usize = 3 << 19;

/// Gives the body back, and says whether it may ask for a dry run, whose one value is `All`.
async fn read_delete_options(body: Incoming) -> Result<(Body, bool), Status> {
    const OPTIONS_LIMIT: usize = 4096;
    if body.size_hint().upper().is_none_or(|length| length > OPTIONS_LIMIT as u64) {
        return Ok((response::incoming(body), true));
    }
    let options = read_whole(body, OPTIONS_LIMIT).await?;
    let may_be_dry_run = memchr::memmem::find(&options, b"All").is_some();
    Ok((response::body(options), may_be_dry_run))
}

/// Executes a [`super::plan::Plan::Write`].
pub async fn write(
    exchange: &mut Exchange,
    target: &Target,
    offline_write: Option<OfflineWrite>,
    body: Incoming,
) -> Result<Answer, Status> {
    add_ons::wait_for_earlier_writes(exchange, target).await?;
    let asked = Instant::now();
    let (body, may_be_dry_run) = match target.verb {
        Verb::Delete => read_delete_options(body).await?,
        _ => (response::incoming(body), false),
    };
    let Some(offline_write) = offline_write.filter(|_| !may_be_dry_run) else {
        let response = exchange.send(body).await?;
        let writer = exchange.proxy.callers.remembered(&exchange.credential).map(|(caller, _)| caller);
        if let Some(writer) = writer.as_ref().filter(|_| may_be_dry_run) {
            let kept = exchange.proxy.cache.replies.find(&writer.identity, &target.object_path());
            kept.iter()
                .take(1)
                .for_each(|kept| fetch_again(exchange, writer, &target.object_path(), kept.accept.clone()));
            return Ok(Answer::cloud(response));
        }
        return learn(exchange, writer, target, None, response, asked).await;
    };
    if offline_write == OfflineWrite::Lease {
        exchange.proxy.kubelet.note_renewal();
    }
    let length =
        body.size_hint().upper().map_or(OFFLINE_WRITE_LIMIT, |length| length.min(OFFLINE_WRITE_LIMIT as u64) as usize);
    let Ok(_charge) = reserve(exchange, length) else { return pass_through(exchange, body).await };
    let body = read_whole(body, OFFLINE_WRITE_LIMIT).await?;
    if let Some(answer) =
        (offline_write == OfflineWrite::Review).then(|| review_of_own_token(exchange, target, &body)).flatten()
    {
        return Ok(answer);
    }
    let Some(writer) = access::caller(exchange).await? else {
        return pass_through(exchange, response::body(body)).await;
    };
    if is_excluded(exchange, &writer, target, Some(offline_write)) {
        return pass_through(exchange, response::body(body)).await;
    }
    let sent = if offline_write == OfflineWrite::Lease && target.verb == Verb::Update {
        send_renewal(exchange, target, &body).await
    } else {
        exchange.send(response::body(body.clone())).await
    };
    let outcome = sent.as_ref().map_or(CloudOutcome::Failed, |response| CloudOutcome::Answered(response.status()));
    let own = || {
        do_offline(exchange, offline_write, &writer, target, body.clone())
            .map(|done| done.map(Answer::local))
            .transpose()
    };
    let answer = match exchange.fall_back(plan::write_fallback(offline_write, outcome), own).await {
        Some(answer) => answer?,
        None => learn(exchange, Some(writer), target, Some((offline_write, body.clone())), sent?, asked).await?,
    };
    if target.resource.is_events() && answer.response.status().is_success() {
        exchange.proxy.offline.recent_events.note(target, exchange.content_type(), &body, exchange.as_node().is_some());
    }
    Ok(answer)
}

/// The cloud knows nothing of a token that the hub has made up to call its kubelet.
fn review_of_own_token(exchange: &Exchange, target: &Target, body: &Bytes) -> Option<Answer> {
    let encoding = exchange.as_node().and(exchange.body_encoding().ok())?;
    let reply = exchange.proxy.kubelet_tokens.review(&target.resource, encoding, body)?;
    Some(Answer::local(response::whole(StatusCode::CREATED, encoding.media_type(), reply)))
}

/// Room for a body in its caller's share. The node needs none.
fn reserve(exchange: &Exchange, bytes: usize) -> Result<Option<Charge>, NoRoom> {
    let Some(mut charge) = exchange.permit.as_ref().map(|permit| permit.account.buffer()) else { return Ok(None) };
    charge.try_add(bytes).then_some(Some(charge)).ok_or(NoRoom)
}

fn is_excluded(exchange: &Exchange, writer: &Caller, target: &Target, offline_write: Option<OfflineWrite>) -> bool {
    let cache = &exchange.proxy.cache;
    if offline_write == Some(OfflineWrite::Status) && target.resource == Resource::pods() {
        return cache.policy.excludes_collection(&cache.own_pods());
    }
    cache.policy.excludes(&writer.identity, Some(&Scope::within(target.resource.clone(), &target.namespace)))
}

async fn learn(
    exchange: &Exchange,
    writer: Option<Caller>,
    target: &Target,
    offline_write: Option<(OfflineWrite, Bytes)>,
    response: Response<Body>,
    asked: Instant,
) -> Result<Answer, Status> {
    let (offline_write, request) = offline_write.unzip();
    let Some(writer) = writer.filter(|writer| !is_excluded(exchange, writer, target, offline_write)) else {
        return Ok(Answer::cloud(response));
    };
    let (cache, status) = (&exchange.proxy.cache, response.status());
    // A heartbeat waits for nothing, and the next one replaces what is kept of it.
    if offline_write != Some(OfflineWrite::Lease) {
        cache.history.until_checked().await;
    }
    if let Some(offline_write) = offline_write {
        add_ons::learn_verdict(exchange, offline_write, &writer, target, status).await;
    }
    let is_token = matches!(offline_write, Some(OfflineWrite::Token | OfflineWrite::AddOnToken));
    let about_the_object = matches!(&*target.subresource, "" | "status") && !target.resource.is_events();
    match (offline_write, target.verb) {
        (Some(OfflineWrite::Event | OfflineWrite::EventPatch), verb)
            if status.is_success() || status == StatusCode::FORBIDDEN =>
        {
            let scope = event_scope(exchange, target);
            // The node may create events anywhere; one refusal is about that event or namespace.
            if status.is_success() || !writer.identity.is_node() {
                exchange.proxy.authorizations.record(
                    &writer.identity,
                    AccessCheck::new(verb, &scope),
                    status.is_success(),
                );
            }
        }
        (Some(OfflineWrite::CreateCustom), _) if status == StatusCode::CONFLICT => {
            add_ons::keep_existing(exchange, &writer, target, &request.unwrap_or_default());
        }
        _ if !status.is_success() => {}
        (_, Verb::Delete) if target.name.is_empty() => forget_all_within(exchange, &writer, target),
        _ if is_token || about_the_object => {
            let length = response.body().size_hint().upper().map_or(OBJECT_BYTES, |length| length as usize);
            let Ok(mut charge) = reserve(exchange, length) else {
                cache.replies.forget(&writer.identity, &target.object_path());
                return Ok(Answer::cloud(response));
            };
            let mut reply = Reply::read(response, exchange.cloud.pause_limit(), || {}).await?;
            match request {
                Some(request) if is_token => keep_token(exchange, &writer, target, &request, &reply),
                Some(request) if offline_write == Some(OfflineWrite::Review) => {
                    add_ons::keep_review(exchange, &writer, target, &request, &reply).await;
                }
                _ if target.verb == Verb::Delete => keep_deleted(exchange, &writer, target, &reply, asked),
                _ => keep_written(exchange, &writer, target, offline_write, &reply, asked),
            }
            charge.iter_mut().for_each(|charge| charge.set(reply.body.len()));
            reply.body = budget::guarded(reply.body, charge);
            return Ok(Answer::cloud(reply.into_response()));
        }
        _ => {}
    }
    Ok(Answer::cloud(response))
}

fn keep_token(exchange: &Exchange, writer: &Caller, target: &Target, request: &[u8], reply: &Reply) {
    let is_caller = |identity: &Identity| exchange.proxy.callers.knows(identity);
    if let (Ok(request), Ok(issued)) = (exchange.decode(request), reply.json()) {
        exchange.proxy.offline.tokens.keep(&writer.identity, &target.key(), &request, issued, is_caller);
    }
}

/// Whether an offline get of this object would be answered.
fn was_read(exchange: &Exchange, reader: &Identity, path: &str, scope: &Scope) -> bool {
    exchange.proxy.cache.replies.is_read(reader, path) || !exchange.proxy.cache.covering(reader, scope).is_empty()
}

/// The reply to a delete of a collection need not say what has gone.
fn forget_all_within(exchange: &Exchange, writer: &Caller, target: &Target) {
    let within = Scope::within(target.resource.clone(), &target.namespace);
    exchange.proxy.cache.replies.forget_under(&writer.identity, &format!("{within}/"));
}

/// A deleted object is gone, unless a finalizer or a grace period keeps it for a while.
fn keep_deleted(exchange: &Exchange, writer: &Caller, target: &Target, reply: &Reply, asked: Instant) {
    let (cache, resource, path) = (&exchange.proxy.cache, &target.resource, target.object_path());
    let scope = Scope::named(resource.clone(), &target.namespace, &target.name);
    let object = reply.encoding().and_then(|encoding| Object::from_standalone(encoding, &reply.body));
    let has_finalizers = |object: &Object| {
        let finalizers = Part::of(object).get(Field::METADATA).and_then(|of| of.list(Field("finalizers", 14)));
        finalizers.is_ok_and(|finalizers| !finalizers.is_empty())
    };
    let version = match object {
        _ if !was_read(exchange, &writer.identity, &path, &scope) => return,
        Ok((kind, _)) if kind.name == "Status" => 0,
        Ok((_, object)) if has_finalizers(&object) => {
            return keep_written(exchange, writer, target, None, reply, asked);
        }
        Ok((_, object)) if !resource.is_among("pods namespaces") => object.version(),
        _ => return cache.replies.forget(&writer.identity, &path),
    };
    let gone = Status::not_found(resource, &target.name).encode(Encoding::Json);
    let version = version.max(cache.version_of_object(&writer.identity, resource, &target.key()));
    let kept =
        CachedResponse { found: false, ..CachedResponse::of_object(Encoding::Json, gone.into(), version, asked) };
    keep_outcome(exchange, writer, &path, &scope, kept);
}

fn keep_outcome(exchange: &Exchange, writer: &Caller, path: &str, scope: &Scope, kept: CachedResponse) {
    let (cache, accept, version) =
        (&exchange.proxy.cache, kept.accept.clone(), if kept.found { kept.version } else { 0 });
    let order =
        cache.keep_reply(&writer.identity, path, kept, refresh_urgency(&writer.identity, Some(&scope.resource)));
    if order.needs_recheck {
        fetch_again(exchange, writer, path, accept);
    }
    if order.is_newest && !scope.resource.is_leases() {
        cache.note_seen(writer, scope, version);
    }
}

/// Keeps a written object if an offline get would otherwise find an older one, or a 404.
fn keep_written(
    exchange: &Exchange,
    writer: &Caller,
    target: &Target,
    offline_write: Option<OfflineWrite>,
    reply: &Reply,
    asked: Instant,
) {
    let resource = &target.resource;
    let Ok(encoding) = reply.encoding() else { return };
    let Some((_, object)) = Object::from_standalone(encoding, &reply.body)
        .ok()
        .filter(|(kind, object)| object.version() > 0 && !kind.api_version.starts_with("meta.k8s.io/"))
    else {
        return;
    };
    let (path, scope) = (
        resource.path_of(object.namespace(), object.name()),
        Scope::named(resource.clone(), object.namespace(), object.name()),
    );
    if offline_write == Some(OfflineWrite::Status) && *resource == Resource::pods() {
        exchange.proxy.offline.corrections.follow_pod(&object);
    }
    let is_always_kept =
        matches!(offline_write, Some(OfflineWrite::Lease | OfflineWrite::CsiNode | OfflineWrite::CreateNode));
    if is_always_kept || was_read(exchange, &writer.identity, &path, &scope) {
        let kept = CachedResponse::of_object(encoding, Bytes::copy_from_slice(&reply.body), object.version(), asked);
        keep_outcome(exchange, writer, &path, &scope, kept);
    }
}
