//! Keeps what pods need current after kubelet has stopped asking for it. kubelet reads a claim once,
//! and drops its watch of a Secret that only `env` or `envFrom` names.

use std::sync::Arc;

use http::{StatusCode, header};
use tokio::time::{Instant, sleep};

use super::{Cache, CachedResponse, needs::Needs, replies::Indexed};
use crate::{
    api::{Encoding, Object, Scope, Shape},
    identity::{Caller, Identity},
    store::Urgency,
    sys::retries::Retry,
    upstream::{Call, Credential, Error},
};

impl Cache {
    /// The feed of a collection that a pod needs goes on without readers.
    pub(super) fn follow_needs(self: &Arc<Self>) {
        let entries = self.all();
        let Some(needs) = self.needs(&entries) else { return };
        for entry in entries.iter().filter(|entry| entry.key.owner.is_node()) {
            let is_needed = entry.collection.version().is_some()
                && needs.name(&entry.key.scope)
                && !self.excludes_collection(&entry.key);
            entry.control.lock().is_needed = is_needed;
            if is_needed && !entry.is_fed() {
                let _ = self.keep_fed(entry.key.clone(), &Credential::Node, None);
            }
        }
    }

    /// A get has no watch to go on with, so its reply is compared with the cloud from time to time.
    pub(super) async fn refresh_replies(self: Arc<Self>) {
        let (period, retry) = (self.config.refresh_period, Retry::default());
        // The hub may have been stopped for long. kubelet's own start comes first.
        let mut pause = period / 16;
        loop {
            sleep(pause).await;
            self.cloud.until_up().await;
            let outcome = match self.needs(&self.all()) {
                Some(needs) => self.refresh_needed(&needs).await,
                None => Ok(()),
            };
            let has_failed = retry.check("compare what pods need with the cloud", outcome).is_none();
            pause = if has_failed { period / 8 } else { period };
            if !self.cloud.is_up() {
                retry.clear();
            }
        }
    }

    async fn refresh_needed(&self, needs: &Needs) -> Result<(), Error> {
        let node = Caller { identity: Identity::node(), credential: Credential::Node };
        let is_needed = |reply: &Indexed| {
            !reply.uri.contains('?') && Scope::from_uri(&reply.uri).is_some_and(|scope| needs.name(&scope))
        };
        let mut outcome = Ok(());
        for Indexed { uri, kept, .. } in self.replies.of(&node.identity).into_iter().filter(is_needed) {
            let refreshed = match self.has_changed(&uri, &kept).await {
                Ok(true) => self.fetch_again(&node, &uri, &kept.accept).await,
                unchanged => unchanged.map(drop),
            };
            outcome = outcome.and(refreshed);
        }
        outcome
    }

    /// Asks for the metadata only. A refusal changes nothing: kubelet would have to hear it first.
    async fn has_changed(&self, uri: &str, kept: &CachedResponse) -> Result<bool, Error> {
        let accept = Shape::Metadata.accept(Encoding::Protobuf, false);
        let reply = self.cloud.call(&Credential::Node, Call { accept: &accept, ..Call::get(uri) }).await?;
        match reply.status {
            StatusCode::OK => {
                let (_, metadata) = Object::from_standalone(reply.encoding()?, &reply.body)?;
                Ok(!kept.found || metadata.version() != kept.version)
            }
            StatusCode::NOT_FOUND => Ok(kept.found),
            StatusCode::FORBIDDEN => Ok(false),
            _ => Err(Error::Failed(reply.message())),
        }
    }

    /// Gets an object or a discovery document again, and keeps the answer.
    pub async fn fetch_again(&self, caller: &Caller, uri: &str, accept: &str) -> Result<(), Error> {
        let scope = Scope::from_uri(uri);
        let newest = scope.as_ref().map_or(0, |scope| self.newest_version(&scope.resource));
        let read = self.replies.begin(&caller.identity, uri);
        let asked = Instant::now();
        let reply = self.cloud.call(&caller.credential, Call { accept, ..Call::get(uri) }).await?;
        let version = match reply.status {
            StatusCode::NOT_FOUND => newest,
            StatusCode::OK if scope.is_some() => Object::from_standalone(reply.encoding()?, &reply.body)?.1.version(),
            StatusCode::OK => 0,
            _ => return Err(Error::Failed(reply.message())),
        };
        let content_type = reply.headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
        let kept = CachedResponse {
            accept: accept.into(),
            found: reply.status == StatusCode::OK,
            content_type: content_type.unwrap_or(Encoding::Json.media_type()).into(),
            ..CachedResponse::of_object(Encoding::Json, reply.body.clone(), version, asked)
        };
        if !read.is_overtaken() && !self.excludes(&caller.identity, scope.as_ref()) {
            self.keep_reply(&caller.identity, uri, kept, Urgency::Second);
        }
        Ok(())
    }

    /// A get or a write has shown an object at this version, or 0 if it is gone. An idle collection of
    /// that one object which says otherwise catches up.
    pub fn note_seen(self: &Arc<Self>, caller: &Caller, scope: &Scope, version: u64) {
        let key = Object::key_of(&scope.namespace, scope.name().unwrap_or_default());
        for entry in self.readable(&caller.identity, false, &scope.resource) {
            let differs = entry.collection.get(&key).map_or(0, |held| held.version()) != version;
            if differs && entry.key.scope == *scope && !entry.is_fed() {
                let _ = self.keep_fed(entry.key.clone(), &caller.credential, None);
            }
        }
    }
}
