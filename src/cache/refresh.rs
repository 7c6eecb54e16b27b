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

/// The feed of a collection that a pod needs goes on without readers.
pub(super) fn follow_needs(cache: &Arc<Cache>) {
    let entries = cache.all();
    let Some(needs) = Needs::among(cache, &entries) else { return };
    for entry in entries.iter().filter(|entry| entry.key.owner.is_node()) {
        let is_needed = entry.collection.version().is_some()
            && needs.name(&entry.key.scope)
            && !cache.policy.excludes_collection(&entry.key);
        entry.control.lock().is_needed = is_needed;
        if is_needed && !entry.is_fed() {
            let _ = cache.keep_fed(entry.key.clone(), &Credential::Node, None);
        }
    }
}

/// A get has no watch to go on with, so its reply is compared with the cloud from time to time.
pub(super) async fn refresh_replies(cache: Arc<Cache>) {
    let (period, retry) = (cache.config.refresh_period, Retry::default());
    // The hub may have been stopped for long. kubelet's own start comes first.
    let mut pause = period / 16;
    loop {
        sleep(pause).await;
        cache.cloud.until_up().await;
        let outcome = match Needs::of(&cache) {
            Some(needs) => refresh_needed(&cache, &needs).await,
            None => Ok(()),
        };
        let has_failed = retry.check("compare what pods need with the cloud", outcome).is_none();
        pause = if has_failed { period / 8 } else { period };
        if !cache.cloud.is_up() {
            retry.clear();
        }
    }
}

async fn refresh_needed(cache: &Cache, needs: &Needs) -> Result<(), Error> {
    let node = Caller { identity: Identity::node(), credential: Credential::Node };
    let is_needed = |reply: &Indexed| {
        !reply.uri.contains('?') && Scope::from_uri(&reply.uri).is_some_and(|scope| needs.name(&scope))
    };
    let mut outcome = Ok(());
    for Indexed { uri, kept, .. } in cache.replies.of(&node.identity).into_iter().filter(is_needed) {
        let refreshed = match has_changed(cache, &uri, &kept).await {
            Ok(true) => fetch_again(cache, &node, &uri, &kept.accept).await,
            unchanged => unchanged.map(drop),
        };
        outcome = outcome.and(refreshed);
    }
    outcome
}

/// Asks for the metadata only. A refusal changes nothing: kubelet would have to hear it first.
async fn has_changed(cache: &Cache, uri: &str, kept: &CachedResponse) -> Result<bool, Error> {
    let accept = Shape::Metadata.accept(Encoding::Protobuf, false);
    let reply = cache.cloud.call(&Credential::Node, Call { accept: &accept, ..Call::get(uri) }).await?;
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
pub async fn fetch_again(cache: &Cache, caller: &Caller, uri: &str, accept: &str) -> Result<(), Error> {
    let scope = Scope::from_uri(uri);
    let newest = scope.as_ref().map_or(0, |scope| cache.newest_version(&scope.resource));
    let read = cache.replies.begin(&caller.identity, uri);
    let asked = Instant::now();
    let reply = cache.cloud.call(&caller.credential, Call { accept, ..Call::get(uri) }).await?;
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
    if !read.is_overtaken() && !cache.policy.excludes(&caller.identity, scope.as_ref()) {
        cache.keep_reply(&caller.identity, uri, kept, Urgency::Second);
    }
    Ok(())
}
