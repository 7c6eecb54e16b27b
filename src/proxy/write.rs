//! Writes go to the cloud, and the hub learns from their replies. Offline they fail, apart from the
//! node's own bookkeeping.

use bytes::Bytes;
use http::{Response, StatusCode};
use hyper::body::{Body as _, Incoming};
use tokio::time::Instant;

use super::{Answer, Exchange, consistent::refresh_urgency, offline_writes::OfflineWrite};
use crate::{
    api::{
        Encoding, Field, Object, Part, Resource, Scope, Status, Target, Verb,
        response::{self, Body},
        transcode,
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

impl Exchange {
    pub(super) async fn write(&mut self, target: Target, body: Incoming) -> Result<Answer, Status> {
        if target.parameter("dryRun").is_some() || target.verb == Verb::Other {
            return self.pass_through(response::incoming(body)).await;
        }
        let asked = Instant::now();
        let Some(offline_write) = self.offline_write(&target) else {
            let (body, may_be_dry_run) = match target.verb {
                Verb::Delete => read_delete_options(body).await?,
                _ => (response::incoming(body), false),
            };
            let response = self.send(body).await?;
            let writer = self.proxy.callers.remembered(&self.credential).map(|(caller, _)| caller);
            if let Some(writer) = writer.as_ref().filter(|_| may_be_dry_run) {
                let kept = self.proxy.cache.replies.find(&writer.identity, &target.object_path());
                kept.iter()
                    .take(1)
                    .for_each(|kept| self.fetch_again(writer, &target.object_path(), kept.accept.clone()));
                return Ok(Answer::cloud(response));
            }
            return self.learn(writer, &target, None, response, asked).await;
        };
        if offline_write == OfflineWrite::Lease {
            self.proxy.kubelet.note_renewal();
        }
        let length = body
            .size_hint()
            .upper()
            .map_or(OFFLINE_WRITE_LIMIT, |length| length.min(OFFLINE_WRITE_LIMIT as u64) as usize);
        let Ok(_charge) = self.reserve(length) else { return self.pass_through(response::incoming(body)).await };
        let body = read_whole(body, OFFLINE_WRITE_LIMIT).await?;
        let Some(writer) = self.caller().await? else { return self.pass_through(response::body(body)).await };
        if self.is_excluded(&writer, &target) {
            return self.pass_through(response::body(body)).await;
        }
        let sent = if offline_write == OfflineWrite::Lease && target.verb == Verb::Update {
            self.send_renewal(&target, &body).await
        } else {
            self.send(response::body(body.clone())).await
        };
        let error = match sent {
            // A pod must start even while the API server is failing or the node's certificate has expired.
            Ok(failed)
                if offline_write == OfflineWrite::Token
                    && (failed.status().is_server_error() || failed.status() == StatusCode::UNAUTHORIZED) =>
            {
                let replayed = self.do_offline(offline_write, &writer, &target, body).ok().flatten();
                return Ok(replayed.map_or(Answer::cloud(failed), Answer::local));
            }
            Ok(response) => {
                return self.learn(Some(writer), &target, Some((offline_write, body)), response, asked).await;
            }
            Err(error) => error,
        };
        if !self.cloud.judged_down().await {
            return Err(error.into());
        }
        self.do_offline(offline_write, &writer, &target, body)?.map(Answer::local).ok_or_else(|| error.into())
    }

    /// Room for a body in its caller's share. The node needs none.
    fn reserve(&self, bytes: usize) -> Result<Option<Charge>, NoRoom> {
        let Some(mut charge) = self.permit.as_ref().map(|permit| permit.account.buffer()) else { return Ok(None) };
        charge.try_add(bytes).then_some(Some(charge)).ok_or(NoRoom)
    }

    fn is_excluded(&self, writer: &Caller, target: &Target) -> bool {
        let cache = &self.proxy.cache;
        if self.offline_write(target) == Some(OfflineWrite::Status) && target.resource == Resource::pods() {
            return cache.policy.excludes_collection(&cache.own_pods());
        }
        cache.policy.excludes(&writer.identity, Some(&Scope::within(target.resource.clone(), &target.namespace)))
    }

    async fn learn(
        &self,
        writer: Option<Caller>,
        target: &Target,
        offline_write: Option<(OfflineWrite, Bytes)>,
        response: Response<Body>,
        asked: Instant,
    ) -> Result<Answer, Status> {
        let Some(writer) = writer.filter(|writer| !self.is_excluded(writer, target)) else {
            return Ok(Answer::cloud(response));
        };
        let (cache, status) = (&self.proxy.cache, response.status());
        let (offline_write, request) = offline_write.unzip();
        // A heartbeat waits for nothing, and the next one replaces what is kept of it.
        if offline_write != Some(OfflineWrite::Lease) {
            cache.history.until_checked().await;
        }
        let about_the_object = matches!(&*target.subresource, "" | "status") && !target.resource.is_events();
        match (offline_write, target.verb) {
            (Some(OfflineWrite::Event | OfflineWrite::EventPatch), verb)
                if status.is_success() || status == StatusCode::FORBIDDEN =>
            {
                let scope = self.event_scope(target);
                // The node may create events anywhere; one refusal is about that event or namespace.
                if status.is_success() || !writer.identity.is_node() {
                    self.proxy.authorizations.record(
                        &writer.identity,
                        AccessCheck { verb, scope: &scope },
                        status.is_success(),
                    );
                }
            }
            _ if !status.is_success() => {}
            (_, Verb::Delete) if target.name.is_empty() => self.forget_all_within(&writer, target),
            _ if offline_write == Some(OfflineWrite::Token) || about_the_object => {
                let length = response.body().size_hint().upper().map_or(OBJECT_BYTES, |length| length as usize);
                let Ok(mut charge) = self.reserve(length) else {
                    cache.replies.forget(&writer.identity, &target.object_path());
                    return Ok(Answer::cloud(response));
                };
                let mut reply = Reply::read(response, self.cloud.pause_limit(), || {}).await?;
                match (offline_write, request.and_then(|request| self.decode(&request).ok())) {
                    (Some(OfflineWrite::Token), Some(request)) => {
                        let is_caller = |identity: &Identity| self.proxy.callers.knows(identity);
                        if let Ok(issued) = reply.json() {
                            self.proxy.offline.tokens.keep(
                                &writer.identity,
                                &target.key(),
                                &request,
                                issued,
                                is_caller,
                            );
                        }
                    }
                    (Some(OfflineWrite::Token), None) => {}
                    _ if target.verb == Verb::Delete => self.keep_deleted(&writer, target, &reply, asked),
                    _ => self.keep_written(&writer, target, offline_write, &reply, asked),
                }
                charge.iter_mut().for_each(|charge| charge.set(reply.body.len()));
                reply.body = budget::guarded(reply.body, charge);
                return Ok(Answer::cloud(reply.into_response()));
            }
            _ => {}
        }
        Ok(Answer::cloud(response))
    }

    /// Whether an offline get of this object would be answered.
    fn was_read(&self, reader: &Identity, path: &str, scope: &Scope) -> bool {
        self.proxy.cache.replies.is_read(reader, path) || !self.proxy.cache.covering(reader, scope).is_empty()
    }

    /// The reply to a delete of a collection need not say what has gone.
    fn forget_all_within(&self, writer: &Caller, target: &Target) {
        let within = Scope::within(target.resource.clone(), &target.namespace);
        self.proxy.cache.replies.forget_under(&writer.identity, &format!("{within}/"));
    }

    /// A deleted object is gone, unless a finalizer or a grace period keeps it for a while.
    fn keep_deleted(&self, writer: &Caller, target: &Target, reply: &Reply, asked: Instant) {
        let (cache, resource, path) = (&self.proxy.cache, &target.resource, target.object_path());
        let scope = Scope::named(resource.clone(), &target.namespace, &target.name);
        let object = reply.encoding().and_then(|encoding| Object::from_standalone(encoding, &reply.body));
        let has_finalizers = |object: &Object| {
            let finalizers = Part::of(object).get(Field::METADATA).and_then(|of| of.list(Field("finalizers", 14)));
            finalizers.is_ok_and(|finalizers| !finalizers.is_empty())
        };
        let version = match object {
            _ if !self.was_read(&writer.identity, &path, &scope) => return,
            Ok((kind, _)) if kind.name == "Status" => 0,
            Ok((_, object)) if has_finalizers(&object) => return self.keep_written(writer, target, None, reply, asked),
            Ok((_, object)) if !resource.is_among("pods namespaces") => object.version(),
            _ => return cache.replies.forget(&writer.identity, &path),
        };
        let gone = Status::not_found(resource, &target.name).encode(Encoding::Json);
        let version = version.max(cache.version_of_object(&writer.identity, resource, &target.key()));
        let kept =
            CachedResponse { found: false, ..CachedResponse::of_object(Encoding::Json, gone.into(), version, asked) };
        self.keep_outcome(writer, &path, &scope, kept);
    }

    fn keep_outcome(&self, writer: &Caller, path: &str, scope: &Scope, kept: CachedResponse) {
        let (cache, accept, version) =
            (&self.proxy.cache, kept.accept.clone(), if kept.found { kept.version } else { 0 });
        let order =
            cache.keep_reply(&writer.identity, path, kept, refresh_urgency(&writer.identity, Some(&scope.resource)));
        if order.needs_recheck {
            self.fetch_again(writer, path, accept);
        }
        if order.is_newest && !scope.resource.is_leases() {
            cache.note_seen(writer, scope, version);
        }
    }

    /// Keeps a written object if an offline get would otherwise find an older one, or a 404.
    fn keep_written(
        &self,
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
            self.proxy.offline.corrections.follow_pod(&object);
        }
        let is_always_kept =
            matches!(offline_write, Some(OfflineWrite::Lease | OfflineWrite::CsiNode | OfflineWrite::CreateNode));
        if is_always_kept || self.was_read(&writer.identity, &path, &scope) {
            let kept =
                CachedResponse::of_object(encoding, Bytes::copy_from_slice(&reply.body), object.version(), asked);
            self.keep_outcome(writer, &path, &scope, kept);
        }
    }

    pub(super) fn decode(&self, body: &[u8]) -> Result<serde_json::Value, Status> {
        Ok(transcode::decode(self.body_encoding()?, body)?)
    }
}
