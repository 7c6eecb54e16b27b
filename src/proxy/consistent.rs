//! Consistent reads go to the cloud, and what comes back is kept. If it stalls, what is held answers.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use futures_util::{FutureExt, StreamExt, stream};
use http::{HeaderValue, Response, StatusCode, header, response::Parts};
use http_body_util::BodyDataStream;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use tokio::{
    sync::OwnedSemaphorePermit,
    time::{Instant, timeout, timeout_at},
};

use super::{
    Answer, Exchange,
    read::{Objects, Read},
};
use crate::{
    api::{
        Encoding, Format, Object, Resource, Status, Verb, VersionMatch, endpoints, gzip,
        list::List,
        response::{self, Body},
    },
    cache::{Kept, Key},
    store::Urgency,
    upstream::{Error, Reply},
};

/// A reply that is larger than this, as it comes, is streamed through and not kept.
const BUFFER_LIMIT: usize = 32 << 20;

/// How soon a changed reply must be durable.
pub fn refresh_urgency(resource: &Resource) -> Urgency {
    match &*resource.plural {
        "configmaps" | "secrets" => Urgency::Second,
        "leases" | "pods" | "nodes" => Urgency::Hour,
        _ => Urgency::Minute,
    }
}

/// Bytes that count against the callers' allowance for as long as they live.
struct Reserved {
    bytes: Bytes,
    _allowance: Option<OwnedSemaphorePermit>,
}

impl Reserved {
    fn bytes(bytes: Bytes, allowance: Option<OwnedSemaphorePermit>) -> Bytes {
        Bytes::from_owner(Self { bytes, _allowance: allowance })
    }
}

impl AsRef<[u8]> for Reserved {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Exchange {
    pub(super) async fn consistent_read(&mut self, read: Read) -> Result<Answer, Status> {
        let (read, cloud) = (Arc::new(read), self.cloud.clone());
        // While the cloud is healthy, no Lease is ever read from the cache.
        let is_lease = read.objects.as_ref().is_some_and(|objects| objects.scope.resource.is_leases());
        cloud.judged_up().await;
        let progress = Arc::new(Mutex::new(Instant::now()));
        let mut fetch = self.duplicate().fetch(Arc::clone(&read), Arc::clone(&progress)).boxed();
        let outcome = loop {
            let seen = *progress.lock();
            let deadline = if self.stalled { seen } else { seen + cloud.patience() };
            match timeout_at(deadline, &mut fetch).await {
                Ok(outcome) => break outcome,
                Err(_) if *progress.lock() > seen => continue,
                Err(_) => {}
            }
            let Some(held) = (!is_lease).then(|| self.held(&read)).flatten().filter(Result::is_ok) else {
                break fetch.await;
            };
            // An answer that is always slow must still refresh what is held.
            if let Ok(permit) = self.proxy.stragglers.clone().try_acquire_owned() {
                self.proxy.tasks.spawn(fetch.map(|_| drop(permit)));
            }
            return held;
        };
        match outcome {
            Ok(response) if is_lease || !self.cannot_serve(&read, response.status()) => Ok(Answer::cloud(response)),
            Ok(response) => self.held(&read).filter(Result::is_ok).unwrap_or(Ok(Answer::cloud(response))),
            Err(error) if is_lease && !cloud.judged_down().await => Err(error.into()),
            Err(error) => self.held(&read).unwrap_or_else(|| Err(error.into())),
        }
    }

    fn duplicate(&self) -> Self {
        Self {
            proxy: self.proxy.clone(),
            cloud: self.cloud.clone(),
            head: self.head.clone(),
            accept: self.accept.clone(),
            credential: self.credential.clone(),
            selector: None,
            ticket: None,
            stalled: false,
            holds: Vec::new(),
        }
    }

    async fn fetch(self, read: Arc<Read>, progress: Arc<Mutex<Instant>>) -> Result<Response<Body>, Error> {
        let cloud = &self.cloud;
        let newest =
            read.objects.as_ref().map_or(0, |objects| self.proxy.cache.newest_version(&objects.scope.resource));
        let mut request = self.upstream_request(response::body(""));
        // The WAN is metered, whatever the client takes.
        request.headers_mut().insert(header::ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        if self.proxy.cache.replies.find(&read.caller.identity, &read.uri).is_empty() {
            // A 304 would leave nothing to keep.
            request.headers_mut().remove(header::IF_NONE_MATCH);
        }
        let mut response =
            timeout(cloud.stall_limit(), cloud.send(&self.credential, request)).await.map_err(|_| Error::Stalled)??;
        self.received(&mut response);
        self.note_verdict(&read, response.status());
        let (mut head, mut body) = response.into_parts();
        let (mut buffer, must_inflate) = (BytesMut::new(), gzip::is_applied(&head.headers) && !self.takes_gzip());
        // Other callers share an allowance, which a reply keeps until it has been sent.
        let (is_node, mut reserved) = (read.caller.identity.is_node(), None::<OwnedSemaphorePermit>);
        let mut reserve = |bytes: usize| {
            let more = || self.proxy.buffers.clone().try_acquire_many_owned(u32::try_from(bytes).ok()?).ok();
            is_node
                || more()
                    .map(|more| match &mut reserved {
                        Some(held) => held.merge(more),
                        None => reserved = Some(more),
                    })
                    .is_some()
        };
        *progress.lock() = Instant::now();
        while let Some(chunk) = Reply::next_chunk(&mut body, cloud.pause_limit()).await? {
            *progress.lock() = Instant::now();
            buffer.extend_from_slice(&chunk);
            if buffer.len() > BUFFER_LIMIT || !reserve(chunk.len()) {
                self.proxy.cache.replies.forget(&read.caller.identity, &read.uri);
                if must_inflate {
                    drop(body);
                    return self.send(response::body("")).await;
                }
                let whole =
                    stream::iter([Ok(Reserved::bytes(buffer.freeze(), reserved))]).chain(BodyDataStream::new(body));
                return Ok(Response::from_parts(head, response::streamed(whole)));
            }
        }
        let wire = buffer.freeze();
        let limit = if is_node { Reply::LIMIT } else { self.proxy.buffers.available_permits() };
        let plain = match gzip::is_applied(&head.headers).then(|| gzip::inflate(&wire, limit)) {
            None => wire.clone(),
            Some(Ok(Some(plain))) if reserve(plain.len()) => plain,
            Some(Err(malformed)) if must_inflate => return Err(malformed.into()),
            Some(_) => {
                self.proxy.cache.replies.forget(&read.caller.identity, &read.uri);
                return if must_inflate {
                    self.send(response::body("")).await
                } else {
                    Ok(Response::from_parts(head, response::body(Reserved::bytes(wire, reserved))))
                };
            }
        };
        self.proxy.cache.history_checked().await;
        self.keep(&read, &head, &wire, &plain, newest).await;
        let rewritten = self.rewrite(&read, &head, &plain);
        let (must_inflate, plain) = (must_inflate || rewritten.is_some(), rewritten.unwrap_or(plain));
        if must_inflate {
            head.headers.remove(header::CONTENT_ENCODING);
            head.headers.remove(header::CONTENT_LENGTH);
        }
        Ok(Response::from_parts(
            head,
            response::body(Reserved::bytes(if must_inflate { plain } else { wire }, reserved)),
        ))
    }

    pub(super) fn takes_gzip(&self) -> bool {
        let codings =
            self.head.headers.get(header::ACCEPT_ENCODING).and_then(|value| value.to_str().ok()).unwrap_or_default();
        codings.split(',').any(|coding| coding.trim() == "gzip")
    }

    /// Keeps nothing that does not parse. `newest` is the highest resourceVersion that the hub knew of before it asked.
    async fn keep(&self, read: &Read, head: &Parts, wire: &Bytes, plain: &[u8], newest: u64) {
        let (cache, encoding) = (&self.proxy.cache, Encoding::of(&head.headers));
        let found = match head.status {
            StatusCode::OK => true,
            // The object may exist and have no such subresource.
            _ if read.is_of_subresource() => return,
            // A balancer's 404 page is no word of the API server's that an object is gone.
            StatusCode::NOT_FOUND if encoding.is_some() || read.objects.is_none() => false,
            StatusCode::NOT_FOUND => return cache.replies.forget(&read.caller.identity, &read.uri),
            _ => return,
        };
        let version = match (&read.objects, encoding) {
            _ if !found => newest,
            (Some(objects), _) if matches!(objects.options.version, VersionMatch::Exact(_)) => return,
            (Some(objects), Some(encoding))
                if objects.target.verb == Verb::List && self.accept.preferred().is_some() =>
            {
                match List::parse(encoding, plain) {
                    Ok(page) if page.version > 0 => return self.seed(read, objects, page).await,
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
        let text =
            |value: Option<&HeaderValue>| value.and_then(|value| value.to_str().ok()).unwrap_or_default().to_owned();
        let kept = Kept {
            accept: text(self.head.headers.get(header::ACCEPT)),
            found,
            content_type: text(head.headers.get(header::CONTENT_TYPE)),
            gzip: gzip::is_applied(&head.headers),
            body: Bytes::copy_from_slice(wire),
            version,
            on: Timestamp::now().as_second(),
        };
        let differs = |old: &Arc<Kept>| old.accept == kept.accept && old.body != kept.body;
        let is_news = || {
            let old = cache.replies.find(&read.caller.identity, &read.uri);
            old.is_empty() || old.iter().any(differs)
        };
        if read.objects.is_none() && read.uri.starts_with("/apis") && is_news() {
            cache.doubt_apis();
        }
        let refresh = read.objects.as_ref().map_or(Urgency::Minute, |objects| refresh_urgency(&objects.scope.resource));
        cache.replies.keep(&read.caller.identity, &read.uri, kept, refresh);
    }

    /// Until the cloud's endpoints have caught up with pods that moved, no reader gets the old ones.
    fn rewrite(&self, read: &Read, head: &Parts, plain: &[u8]) -> Option<Bytes> {
        let objects = read.objects.as_ref().filter(|objects| {
            head.status == StatusCode::OK && endpoints::resources().contains(&objects.scope.resource)
        })?;
        let (rewrite, encoding) = (self.proxy.cache.rewriter(&objects.scope.resource)?, Encoding::of(&head.headers)?);
        if objects.target.verb == Verb::Get {
            let (kind, object) = Object::from_standalone(encoding, plain).ok()?;
            return Format::new(encoding, kind).standalone(&rewrite(&object)?, encoding).ok();
        }
        let mut list = List::parse(encoding, plain).ok()?;
        let changed = list.items.iter_mut().filter_map(|item| rewrite(item).map(|shown| *item = shown)).count();
        (changed > 0).then(|| list.into_bytes().ok())?
    }

    async fn seed(&self, read: &Read, objects: &Objects, mut page: List) {
        let named = self.proxy.cache.name_kind(&self.credential, &objects.scope.resource, &mut page);
        if !timeout(self.cloud.patience() / 2, named).await.is_ok_and(|named| named.is_ok()) {
            return;
        }
        let (Some((encoding, _)), Some(shape)) = (self.accept.preferred(), page.format.shape()) else { return };
        let (cache, owner) = (&self.proxy.cache, read.caller.identity.clone());
        cache.replies.forget_missing(&owner, &read.uri);
        cache.seed(
            Key { owner, scope: objects.scope.clone(), shape, encoding },
            objects.options.continue_token.as_deref(),
            page,
        );
    }
}
