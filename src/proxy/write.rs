//! Writes go to the cloud, and the hub learns from their replies. Offline they fail, apart from the
//! node's own bookkeeping.

use bytes::Bytes;
use http::{Response, StatusCode};
use hyper::body::Incoming;

use super::{Answer, Exchange, bookkeeping::Chore, consistent::refresh_urgency};
use crate::{
    api::{
        Object, Resource, Scope, Status, Target, Verb,
        response::{self, Body},
        transcode,
    },
    cache::Kept,
    identity::{Caller, Identity, Question},
    listener::read_whole,
    upstream::Reply,
};

/// Above the 3 MiB that the API server accepts. Other writes are streamed, and have its limit only.
const CHORE_LIMIT: usize = 4 << 20;

impl Exchange {
    pub(super) async fn write(&mut self, target: Target, body: Incoming) -> Result<Answer, Status> {
        if target.parameter("dryRun").is_some() || target.verb == Verb::Other {
            return self.pass_through(response::incoming(body)).await;
        }
        let Some(chore) = self.chore(&target) else {
            let response = self.send(response::incoming(body)).await?;
            let writer = self.proxy.callers.remembered(&self.credential).map(|(caller, _)| caller);
            return self.learn(writer, &target, None, response).await;
        };
        if chore == Chore::Lease {
            self.proxy.cache.hear_kubelet();
        }
        let body = read_whole(body, CHORE_LIMIT).await?;
        let Some(writer) = self.caller().await? else { return self.pass_through(response::body(body)).await };
        if self.is_excluded(&writer, &target) {
            return self.pass_through(response::body(body)).await;
        }
        let sent = if chore == Chore::Lease && target.verb == Verb::Update {
            self.send_renewal(&target, &body).await
        } else {
            self.send(response::body(body.clone())).await
        };
        let error = match sent {
            // A pod must start even while the API server is failing or the node's certificate has expired.
            Ok(failed)
                if chore == Chore::Token
                    && (failed.status().is_server_error() || failed.status() == StatusCode::UNAUTHORIZED) =>
            {
                let replayed = self.do_offline(chore, &writer, &target, body).ok().flatten();
                return Ok(replayed.map_or(Answer::cloud(failed), Answer::local));
            }
            Ok(response) => return self.learn(Some(writer), &target, Some((chore, body)), response).await,
            Err(error) => error,
        };
        if !self.cloud.judged_down().await {
            return Err(error.into());
        }
        self.do_offline(chore, &writer, &target, body)?.map(Answer::local).ok_or_else(|| error.into())
    }

    fn is_excluded(&self, writer: &Caller, target: &Target) -> bool {
        let cache = &self.proxy.cache;
        if self.chore(target) == Some(Chore::Status) && target.resource == Resource::pods() {
            return cache.excludes_collection(&cache.own_pods());
        }
        cache.excludes(&writer.identity, Some(&Scope::within(target.resource.clone(), &target.namespace)))
    }

    async fn learn(
        &self,
        writer: Option<Caller>,
        target: &Target,
        chore: Option<(Chore, Bytes)>,
        response: Response<Body>,
    ) -> Result<Answer, Status> {
        let Some(writer) = writer.filter(|writer| !self.is_excluded(writer, target)) else {
            return Ok(Answer::cloud(response));
        };
        let (cache, status) = (&self.proxy.cache, response.status());
        cache.history_checked().await;
        let (chore, request) = chore.unzip();
        let about_the_object = matches!(&*target.subresource, "" | "status") && !target.resource.is_events();
        match (chore, target.verb) {
            (Some(Chore::Event), _) if status.is_success() || status == StatusCode::FORBIDDEN => {
                let scope = self.event_scope(target);
                // The node may create events anywhere; one refusal is about that event or namespace.
                if status.is_success() || !writer.identity.is_node() {
                    self.proxy.verdicts.record(
                        &writer.identity,
                        Question { verb: Verb::Create, scope: &scope },
                        status.is_success(),
                    );
                }
            }
            _ if !status.is_success() => {}
            (_, Verb::Delete) if about_the_object => cache.replies.forget(&writer.identity, &target.object_path()),
            _ if chore == Some(Chore::Token) || about_the_object => {
                let reply = Reply::read(response, self.cloud.pause_limit(), || {}).await?;
                match (chore, request.and_then(|request| self.decode(&request).ok())) {
                    (Some(Chore::Token), Some(request)) => {
                        let is_caller = |identity: &Identity| self.proxy.callers.knows(identity);
                        if let Ok(issued) = reply.json() {
                            cache.tokens.keep(&writer.identity, &target.key(), &request, issued, is_caller);
                        }
                    }
                    (Some(Chore::Token), None) => {}
                    _ => self.keep_written(&writer, target, chore, &reply),
                }
                return Ok(Answer::cloud(reply.into_response()));
            }
            _ => {}
        }
        Ok(Answer::cloud(response))
    }

    /// Keeps a written object if an offline get would otherwise find an older one, or a 404.
    fn keep_written(&self, writer: &Caller, target: &Target, chore: Option<Chore>, reply: &Reply) {
        let (cache, resource) = (&self.proxy.cache, &target.resource);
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
        if chore == Some(Chore::Status) && *resource == Resource::pods() {
            cache.follow_pod(&object);
        }
        let was_read = || {
            !cache.replies.find(&writer.identity, &path).is_empty()
                || cache
                    .readable(&writer.identity, false, resource)
                    .iter()
                    .any(|entry| entry.key.scope.contains(&scope))
        };
        if matches!(chore, Some(Chore::Lease | Chore::CsiNode | Chore::CreateNode)) || was_read() {
            let kept = Kept::of_object(encoding, Bytes::copy_from_slice(&reply.body), object.version());
            cache.replies.keep(&writer.identity, &path, kept, refresh_urgency(resource));
        }
    }

    pub(super) fn decode(&self, body: &[u8]) -> Result<serde_json::Value, Status> {
        Ok(transcode::decode(self.body_encoding()?, body)?)
    }
}
