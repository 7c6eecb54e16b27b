//! Informer reads: watches, streaming lists and lists with a resourceVersion, served from a
//! collection whose one feed all its clients share.

use http::StatusCode;

use super::{Answer, Exchange, access, held::held, plan::Objects, read::Read};
use crate::{
    api::{Encoding, Filter, Form, Resource, Shape, Status, Verb},
    cache::{
        Entry, FeedGuard, Gap, Key, Missed, Settled, Source, fill_gap,
        serve::{CollectionRead, WatchLife},
    },
    meter,
};

enum Miss {
    /// The shared collection is not for this request; the caller's own may be.
    NotShared,
    Other,
}

/// What an answer from a collection needs beside the collection.
pub struct Serving {
    /// Keeps the collection fed while a watch lasts.
    pub feed_guard: Option<FeedGuard>,
    pub missed: Option<Missed>,
    pub source: Source,
}

/// `None` leaves the request to the API server, or to whatever else is held.
pub async fn informer_read(exchange: &mut Exchange, read: &Read, objects: &Objects) -> Option<Result<Answer, Status>> {
    let (preferred, shape) = exchange.accept.preferred()?;
    let resource = &objects.scope.resource;
    let shared = if may_read_filtered(exchange, resource) { Key::filtered() } else { Key::shared(resource) };
    if exchange.proxy.cache.policy.pool_scoped().contains(resource)
        && !exchange.proxy.cache.policy.excludes_collection(&shared)
        && let Some(filter) = shared.scope.narrow_to(&objects.scope, Shape::Whole)
    {
        match serve_from(exchange, shared, filter, read, objects).await {
            Err(Miss::NotShared) => {}
            outcome => return outcome.ok().map(Ok),
        }
    }
    // The overlay must understand these objects whole, and kubelet accepts JSON.
    let overlaid = read.caller.identity.is_node()
        && shape == Shape::Whole
        && [Resource::pods(), Resource::nodes()].contains(resource);
    let encoding = if overlaid && exchange.accept.allows(Encoding::Json, shape) { Encoding::Json } else { preferred };
    let own = Key { owner: read.caller.identity.clone(), scope: objects.scope.clone(), shape, encoding };
    serve_from(exchange, own, Filter::default(), read, objects).await.ok().map(Ok)
}

/// Whether the pool follows the filtered slices, and this client would not see what they leave out.
pub fn may_read_filtered(exchange: &Exchange, resource: &Resource) -> bool {
    exchange.proxy.cache.policy.pooled(resource).is_filtered()
        && exchange.accept.preferred().is_some_and(|(_, shape)| shape == Shape::Whole)
        && exchange.selector.as_ref().is_some_and(|selector| exchange.proxy.filters.applies_topology(selector))
}

async fn serve_from(
    exchange: &mut Exchange,
    key: Key,
    filter: Filter,
    read: &Read,
    objects: &Objects,
) -> Result<Answer, Miss> {
    let cache = exchange.proxy.cache.clone();
    let resumes_from = objects.options.resumes_from().filter(|_| objects.target.verb == Verb::Watch);
    let own = key.owner == read.caller.identity || (key.is_filtered() && read.caller.identity.is_node());
    // Without a verdict, only the node may start a feed for what it has never been given.
    let known = cache.entry(&key).filter(|entry| entry.collection.version().is_some());
    let vouched = own && known.map_or(read.caller.identity.is_node(), |entry| entry.vouches_for_owner());
    // For the node, resuming a watch is like keeping it open: a review each time would cost more
    // WAN bytes than the watch itself, and the feed's own renewal finds a revocation.
    if !(read.caller.identity.is_node() && (vouched || resumes_from.is_some())) {
        match access::may(exchange, read, objects.access_check()).await {
            Some(true) => {}
            None if vouched || (own && read.caller.identity.is_node()) => {}
            None if !own => return Err(Miss::NotShared),
            _ => return Err(Miss::Other),
        }
    }
    let feed_guard = cache.keep_fed(key, &exchange.credential, resumes_from).map_err(|_| Miss::Other)?;
    feed_guard.charge_to(&meter::client_of(&exchange.head.headers));
    // A resumed watch shows nothing stale, so it need not wait for the feed to catch up.
    let covered = || held(exchange, read).is_some_and(|answer| answer.is_ok());
    let source = match feed_guard.settle(&exchange.cloud, exchange.stalled || resumes_from.is_some(), covered).await {
        Settled::Known(Source::Cache) if exchange.proxy.live_settings.may_be_excluded(&objects.scope) => {
            return Err(Miss::Other);
        }
        Settled::Known(source) => source,
        missed => {
            exchange.stalled |= missed == Settled::Stalled;
            exchange.feed_guards.push(feed_guard);
            let not_shared = matches!(missed, Settled::Refused(StatusCode::FORBIDDEN | StatusCode::PAYLOAD_TOO_LARGE));
            return Err(if not_shared { Miss::NotShared } else { Miss::Other });
        }
    };
    let entry = feed_guard.entry();
    let form = entry.collection.negotiate(&filter, &exchange.accept).ok_or(Miss::NotShared)?;
    let source = if resumes_from.is_some() && source == Source::Cache { cache.source_for(&entry.key) } else { source };
    let gap = match resumes_from {
        Some(from) => Box::pin(fill_gap(&cache, &entry, &objects.scope, &read.caller, from)).await,
        None => Gap::None,
    };
    let missed = match gap {
        Gap::None => None,
        Gap::Filled(missed) => Some(missed),
        Gap::Unfilled => {
            exchange.feed_guards.push(feed_guard);
            return Err(Miss::Other);
        }
    };
    let serving = Serving { feed_guard: Some(feed_guard), missed, source };
    serve_view(exchange, &entry, filter, form, objects, serving).map_err(|_| Miss::Other)
}

/// A list or a watch of a collection.
pub fn serve_view(
    exchange: &Exchange,
    entry: &Entry,
    filter: Filter,
    form: Form,
    objects: &Objects,
    Serving { feed_guard, missed, source }: Serving,
) -> Result<Answer, Status> {
    entry.touch();
    let selector = exchange.selector.as_ref().filter(|_| entry.key.shape == Shape::Whole);
    let resumes_from = objects.options.resumes_from().filter(|_| objects.target.verb == Verb::Watch);
    let client_view = selector.map(|selector| exchange.proxy.filters.client_view(selector, resumes_from));
    let account = exchange.permit.as_ref().map(|permit| &permit.account);
    let view =
        CollectionRead { collection: &entry.collection, filter, form, options: &objects.options, client_view, account };
    let response = if objects.target.verb == Verb::Watch {
        let (default_timeout, stopping) =
            (exchange.proxy.config.default_watch_timeout, exchange.proxy.tasks.stopping().clone());
        view.watch(WatchLife {
            default_timeout,
            stopping,
            recheck: Default::default(),
            invalidated_up_to: exchange.proxy.cache.history.invalidated_up_to(),
            is_feed: false,
            feed_guard,
            missed,
        })
    } else {
        view.list()
    };
    let mut response = response?;
    entry.add_warnings(response.headers_mut());
    Ok(Answer { filtered: true, ..Answer::held(response, source, entry.confirmed_on()) })
}
