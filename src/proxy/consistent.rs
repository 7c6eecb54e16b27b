//! Consistent reads go to the cloud, and what comes back is kept. If it stalls, what is held answers.

use std::{sync::Arc, time::Duration};

use bytes::{Bytes, BytesMut};
use futures_util::{FutureExt, StreamExt, stream};
use http::{HeaderValue, Response, StatusCode, header, response::Parts};
use http_body_util::BodyDataStream;
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use tokio::time::{Instant, timeout};

use super::{
    Answer, Exchange,
    plan::{CloudOutcome, Objects},
    read::{Read, held_instead, note_authorization},
};
use crate::{
    api::{
        Encoding, Format, Object, Resource, Status, Verb, VersionMatch, endpoints, gzip,
        list::List,
        response::{self, Body},
    },
    budget,
    cache::{self, CachedResponse, Key, ReadUnderWay},
    identity::{Caller, Identity},
    store::Urgency,
    sys::clock,
    upstream::{Error, Reply},
};

/// A reply that is larger than this, as it comes, is streamed through and not kept.
const BUFFER_LIMIT: usize = 32 << 20;
/// How much longer a read waits while the link is busy. kubelet gives its own up after 10 s.
const BUSY_LINK_LIMIT: Duration = Duration::from_secs(6);

/// How soon a changed reply must be durable.
pub fn refresh_urgency(reader: &Identity, resource: Option<&Resource>) -> Urgency {
    match resource {
        Some(resource) if resource.is_leases() || resource.is_among("pods nodes") => Urgency::Hour,
        _ if reader.is_node() => Urgency::Soon,
        _ => Urgency::SoonIfAffordable,
    }
}

/// Executes a read of [`super::plan::ReadKind::Consistent`].
pub async fn consistent_read(exchange: &mut Exchange, read: Read) -> Result<Answer, Status> {
    let read = Arc::new(read);
    let cloud = exchange.cloud.clone();
    cloud.judged_up().await;
    let progress = Arc::new(Mutex::new(Instant::now()));
    let mut fetch = fetch(exchange.duplicate(), Arc::clone(&read), Arc::clone(&progress)).boxed();
    let outcome = loop {
        let seen = *progress.lock();
        let deadline = if exchange.stalled { seen } else { seen + cloud.answer_deadline() };
        match cloud.wait_longer_if_busy(deadline, BUSY_LINK_LIMIT, &mut fetch).await {
            Some(outcome) => break outcome,
            None if *progress.lock() > seen => continue,
            None => {}
        }
        let Some(held) = held_instead(exchange, &read, CloudOutcome::Overdue).await else {
            break fetch.await;
        };
        // An answer that is always slow must still refresh what is held.
        if let Ok(permit) = exchange.proxy.background_reads.clone().try_acquire_owned() {
            exchange.proxy.tasks.spawn_for_request(fetch.map(|_| drop(permit)));
        }
        return held;
    };
    let summary = outcome.as_ref().map_or(CloudOutcome::Failed, |response| CloudOutcome::Answered(response.status()));
    held_instead(exchange, &read, summary).await.unwrap_or_else(|| Ok(Answer::cloud(outcome?)))
}

async fn fetch(exchange: Exchange, read: Arc<Read>, progress: Arc<Mutex<Instant>>) -> Result<Response<Body>, Error> {
    let cloud = &exchange.cloud;
    let newest =
        read.objects.as_ref().map_or(0, |objects| exchange.proxy.cache.newest_version(&objects.scope.resource));
    let mut request = exchange.upstream_request(response::body(""));
    // The WAN is metered, whatever the client takes.
    request.headers_mut().insert(header::ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
    if exchange.proxy.cache.replies.find(&read.caller.identity, &read.uri).is_empty() {
        // A 304 would leave nothing to keep.
        request.headers_mut().remove(header::IF_NONE_MATCH);
    }
    let under_way = exchange.proxy.cache.replies.begin(&read.caller.identity, &read.uri);
    let mut response =
        timeout(cloud.stall_limit(), cloud.send(&exchange.credential, request)).await.map_err(|_| Error::Stalled)??;
    // Confirming a refusal is progress: what is held must not answer in its place.
    *progress.lock() = Instant::now() + cloud.answer_deadline() * 2;
    exchange.received(&mut response).await;
    let asked = under_way.asked;
    let under_way = Some(under_way).filter(|_| response.status() != StatusCode::FORBIDDEN);
    note_authorization(&exchange, &read, response.status(), asked).await;
    let (mut head, mut body) = response.into_parts();
    let (mut buffer, must_inflate) = (BytesMut::new(), gzip::is_applied(&head.headers) && !exchange.takes_gzip());
    // The caller is charged for the reply until it has been sent.
    let mut charge = exchange.proxy.cache.budget.account(&read.caller.identity).buffer();
    let status = head.status;
    *progress.lock() = Instant::now();
    while let Some(chunk) = Reply::next_chunk(&mut body, cloud.pause_limit()).await? {
        *progress.lock() = Instant::now();
        buffer.extend_from_slice(&chunk);
        if buffer.len() > BUFFER_LIMIT || !charge.try_add(chunk.len()) {
            forget_outdated(&exchange, &read, status);
            if must_inflate {
                drop((body, buffer, charge));
                return exchange.send(response::body("")).await;
            }
            let whole = stream::iter([Ok(budget::guarded(buffer.freeze(), charge))]).chain(BodyDataStream::new(body));
            return Ok(Response::from_parts(head, response::streamed(whole)));
        }
    }
    let wire = buffer.freeze();
    let limit = charge.room().min(Reply::LIMIT);
    let plain = match gzip::is_applied(&head.headers).then(|| gzip::inflate(&wire, limit)) {
        None => wire.clone(),
        Some(Ok(Some(plain))) if charge.try_add(plain.len()) => plain,
        Some(Err(malformed)) if must_inflate => return Err(malformed.into()),
        Some(_) => {
            forget_outdated(&exchange, &read, status);
            return if must_inflate {
                drop((wire, charge));
                exchange.send(response::body("")).await
            } else {
                Ok(Response::from_parts(head, response::body(budget::guarded(wire, charge))))
            };
        }
    };
    exchange.proxy.cache.history.until_checked().await;
    if let Some(under_way) = under_way.filter(|_| !exchange.proxy.refusals.has_revoked_since(&read, asked)) {
        keep(&exchange, &read, &head, &wire, &plain, newest, under_way).await;
    }
    let rewritten = rewrite(&exchange, &read, &head, &plain);
    let (must_inflate, plain) = (must_inflate || rewritten.is_some(), rewritten.unwrap_or(plain));
    if must_inflate {
        head.headers.remove(header::CONTENT_ENCODING);
        head.headers.remove(header::CONTENT_LENGTH);
    }
    let body = if must_inflate { plain } else { wire };
    charge.set(body.len());
    Ok(Response::from_parts(head, response::body(budget::guarded(body, charge))))
}

/// The caller has been given an answer that is too large to keep. No older one may stand for it.
fn forget_outdated(exchange: &Exchange, read: &Read, status: StatusCode) {
    if status == StatusCode::OK {
        exchange.proxy.cache.replies.forget(&read.caller.identity, &read.uri);
    }
}

/// For when two answers have crossed, and only a third can say which of them still holds.
pub fn fetch_again(exchange: &Exchange, caller: &Caller, uri: &str, accept: String) {
    let Ok(permit) = exchange.proxy.background_reads.clone().try_acquire_owned() else { return };
    let (cache, caller, uri) = (Arc::clone(&exchange.proxy.cache), caller.clone(), uri.to_owned());
    exchange.proxy.tasks.spawn_for_request(async move {
        let _ = cache::fetch_again(&cache, &caller, &uri, &accept).await;
        drop(permit);
    });
}

/// Keeps nothing that does not parse. `newest` is the highest resourceVersion that the hub knew of before it asked.
async fn keep(
    exchange: &Exchange,
    read: &Read,
    head: &Parts,
    wire: &Bytes,
    plain: &[u8],
    newest: u64,
    under_way: ReadUnderWay,
) {
    let (cache, encoding) = (&exchange.proxy.cache, Encoding::of(&head.headers));
    let found = match head.status {
        StatusCode::OK => true,
        // The object may exist and have no such subresource.
        _ if read.is_of_subresource() => return,
        // A page of text says that the whole API is unknown, and nothing of this object.
        StatusCode::NOT_FOUND if encoding.is_some() || read.objects.is_none() => false,
        StatusCode::NOT_FOUND => return cache.replies.forget(&read.caller.identity, &read.uri),
        _ => return,
    };
    let version = match (&read.objects, encoding) {
        _ if !found => newest,
        (Some(objects), _) if matches!(objects.options.version, VersionMatch::Exact(_)) => return,
        (Some(objects), Some(encoding))
            if objects.target.verb == Verb::List && exchange.accept.preferred().is_some() =>
        {
            match List::parse(encoding, plain) {
                Ok(page) if page.version > 0 => {
                    return seed(exchange, read, objects, page, head, under_way.asked).await;
                }
                // An aggregated API may have no resourceVersions.
                Ok(_) => 0,
                Err(_) => return,
            }
        }
        (Some(_), Some(encoding)) => match Object::from_standalone(encoding, plain) {
            Ok((kind, object)) if kind.name != "Status" => object.version(),
            _ => return,
        },
        (None, Some(Encoding::Json)) if serde_json::from_slice::<IgnoredAny>(plain).is_err() => return,
        _ => 0,
    };
    let text = |value: Option<&HeaderValue>| value.and_then(|value| value.to_str().ok()).unwrap_or_default().to_owned();
    let kept = CachedResponse {
        accept: text(exchange.head.headers.get(header::ACCEPT)),
        found,
        content_type: text(head.headers.get(header::CONTENT_TYPE)),
        gzip: gzip::is_applied(&head.headers),
        body: Bytes::copy_from_slice(wire),
        version,
        on: clock::seconds(),
        span: Some((under_way.asked, Instant::now())),
    };
    let differs = |old: &Arc<CachedResponse>| old.accept == kept.accept && old.body != kept.body;
    let is_news = || {
        let old = cache.replies.find(&read.caller.identity, &read.uri);
        old.is_empty() || old.iter().any(differs)
    };
    if read.objects.is_none() && read.uri.starts_with("/apis") && is_news() {
        cache.apis.recheck_all();
    }
    let refresh = refresh_urgency(&read.caller.identity, read.objects.as_ref().map(|objects| &objects.scope.resource));
    let got = read.objects.as_ref().filter(|objects| objects.target.verb == Verb::Get);
    // With a resourceVersion, a get may be answered from a server that lags.
    let may_lag = got.is_some_and(|objects| objects.options.version != VersionMatch::Latest);
    let contradicts = || cache.replies.find(&read.caller.identity, &read.uri).iter().any(|old| old.found != found);
    let accept = kept.accept.clone();
    let needs_recheck = under_way.is_overtaken() || (may_lag && contradicts()) || {
        let order = cache.keep_reply(&read.caller.identity, &read.uri, kept, refresh);
        if let Some(objects) = got.filter(|_| order.is_newest) {
            cache.note_seen(&read.caller, &objects.scope, if found { version } else { 0 });
        }
        order.needs_recheck
    };
    if needs_recheck && got.is_some() {
        fetch_again(exchange, &read.caller, &read.uri, accept);
    }
}

/// Until the cloud's endpoints have caught up with pods that moved, no reader gets the old ones.
fn rewrite(exchange: &Exchange, read: &Read, head: &Parts, plain: &[u8]) -> Option<Bytes> {
    let objects = read
        .objects
        .as_ref()
        .filter(|objects| head.status == StatusCode::OK && endpoints::resources().contains(&objects.scope.resource))?;
    let (rewrite, encoding) = (exchange.proxy.cache.rewriter(&objects.scope.resource)?, Encoding::of(&head.headers)?);
    if objects.target.verb == Verb::Get {
        let (kind, object) = Object::from_standalone(encoding, plain).ok()?;
        return Format::new(encoding, kind).standalone(&rewrite(&object)?, encoding).ok();
    }
    let mut list = List::parse(encoding, plain).ok()?;
    let changed = list.items.iter_mut().filter_map(|item| rewrite(item).map(|shown| *item = shown)).count();
    (changed > 0).then(|| list.into_bytes().ok())?
}

async fn seed(exchange: &Exchange, read: &Read, objects: &Objects, mut page: List, head: &Parts, asked: Instant) {
    let named = cache::name_kind(&exchange.proxy.cache, &exchange.credential, &objects.scope.resource, &mut page);
    if !timeout(exchange.cloud.answer_deadline() / 2, named).await.is_ok_and(|named| named.is_ok()) {
        return;
    }
    let (Some((encoding, _)), Some(shape)) = (exchange.accept.preferred(), page.format.shape()) else { return };
    let (cache, owner) = (&exchange.proxy.cache, read.caller.identity.clone());
    cache.replies.forget_missing(&owner, &read.uri);
    for (uri, accept) in cache.replies.uphold_missing(&owner, &objects.scope, &page, asked) {
        fetch_again(exchange, &read.caller, &uri, accept);
    }
    cache::seed(
        cache,
        Key { owner, scope: objects.scope.clone(), shape, encoding },
        objects.options.continue_token.as_deref(),
        page,
        &head.headers,
    );
}
