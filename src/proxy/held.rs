//! Reads answered from what the hub holds: a kept reply or a collection, whichever is newer.

use std::{collections::BTreeMap, sync::Arc};

use http::{HeaderValue, Response, StatusCode, header};
use serde_json::Value;

use super::{
    Answer, Exchange, access,
    informer::{Serving, may_read_filtered, serve_view},
    plan::Objects,
    read::Read,
};
use crate::{
    api::{Accept, Encoding, Filter, Form, Format, Object, Scope, Shape, Status, Target, Verb, VersionMatch, response},
    cache::{CachedResponse, Entry, Source, serve},
    identity::Identity,
    sys::clock,
};

/// The newest word on one object.
enum Found {
    Reply(Arc<CachedResponse>),
    Item(Arc<Entry>, Object),
    /// A collection that would hold it does not.
    Absent(Arc<Entry>),
}

impl Found {
    fn object(&self) -> Option<(Format, Object)> {
        match self {
            Self::Reply(kept) => kept.object(),
            Self::Item(entry, object) => Some(((*entry.collection.format()?).clone(), object.clone())),
            Self::Absent(_) => None,
        }
    }
}

/// `None` if the answer is unknown.
pub fn held(exchange: &Exchange, read: &Read) -> Option<Result<Answer, Status>> {
    let (cache, reader) = (&exchange.proxy.cache, &read.caller.identity);
    let accept = exchange.accept_header();
    let mut kept = cache.replies.find(reader, &read.uri);
    kept.retain(|kept| !kept.found || kept.accept.as_bytes() == accept || suits(exchange, kept));
    kept.sort_by_key(|kept| kept.accept.as_bytes() != accept);
    let kept = kept.into_iter().next();
    let Some(objects) = &read.objects else { return replay(exchange, &*kept?).map(Ok) };

    if exchange.proxy.live_settings.may_be_excluded(&objects.scope) {
        return None;
    }
    let standing = access::standing(exchange, &read.caller, objects.access_check());
    if standing == Some(false) {
        return Some(Err(Status::forbidden("the API server refused this request when it was last asked")));
    }
    let mut entries = cache.readable(reader, standing == Some(true), &objects.scope.resource);
    if (reader.is_node() || standing == Some(true)) && may_read_filtered(exchange, &objects.scope.resource) {
        cache.add_filtered(&mut entries);
    }
    match objects.target.verb {
        Verb::Get => held_get(exchange, reader, objects, &entries, kept),
        _ => held_list(exchange, objects, &entries, kept),
    }
}

/// Whether a reply that was made for another Accept header will do.
fn suits(exchange: &Exchange, kept: &CachedResponse) -> bool {
    let plain = Encoding::from_media_type(&kept.content_type).filter(|_| !kept.content_type.contains("as="));
    let made_plain = plain.is_some() && Accept::parse(&kept.accept).preferred().is_some();
    match kept.object() {
        Some((format, object)) => Form::negotiate_for(&format, &exchange.accept, || vec![object.clone()]).is_some(),
        None => made_plain && plain.is_some_and(|encoding| exchange.accept.allows(encoding, Shape::Whole)),
    }
}

/// The newest collection that covers a scope; or one with the same objects, in a form that the
/// client likes better.
fn best_covering<'a>(
    exchange: &Exchange,
    scope: &Scope,
    entries: &'a [Arc<Entry>],
) -> Option<(&'a Arc<Entry>, Filter, Form)> {
    let mut covering = entries.iter().filter_map(|entry| {
        let format = entry.collection.format()?;
        let filter = entry.key.scope.narrow_to(scope, format.shape()?)?;
        let form = entry.collection.negotiate(&filter, &exchange.accept)?;
        Some((entry, filter, form))
    });
    let newest = covering.next()?;
    let mut better =
        Vec::from_iter(covering.filter(|other| fit(other.0, &exchange.accept) < fit(newest.0, &exchange.accept)));
    better.sort_by_key(|other| fit(other.0, &exchange.accept));
    Some(
        better
            .into_iter()
            .find(|(entry, filter, _)| contents(entry, filter) == contents(newest.0, &newest.1))
            .unwrap_or(newest),
    )
}

fn held_list(
    exchange: &Exchange,
    objects: &Objects,
    entries: &[Arc<Entry>],
    kept: Option<Arc<CachedResponse>>,
) -> Option<Result<Answer, Status>> {
    let covering = best_covering(exchange, &objects.scope, entries);
    let rewritten = exchange.proxy.cache.rewriter(&objects.scope.resource).is_some();
    let unchanged_since = |kept: &CachedResponse| {
        covering.as_ref().is_none_or(|(entry, filter, form)| {
            let same_rows = || kept.table_rows().is_some_and(|rows| rows == contents(entry, filter));
            !(rewritten && matches!(form, Form::Table(_)))
                && (kept.version == 0 || entry.collection.changed_at() <= Some(kept.version) || same_rows())
        })
    };
    let is_new_enough = |kept: &CachedResponse| match objects.options.version {
        VersionMatch::Exact(version) => kept.version == version,
        _ => !kept.found || kept.version >= objects.options.least_version(),
    };
    if objects.options.continue_token.is_some() && !serve::is_own_continue_token(&objects.options) && kept.is_some() {
        return replay(exchange, &*kept?).map(Ok);
    }
    if let Some(kept) =
        kept.filter(|kept| objects.target.verb == Verb::List && is_new_enough(kept) && unchanged_since(kept))
    {
        return replay(exchange, &kept).map(Ok);
    }
    let (entry, filter, form) = covering?;
    let feed_guard = (objects.target.verb == Verb::Watch)
        .then(|| exchange.proxy.cache.keep_fed(entry.key.clone(), &exchange.credential, None).ok())
        .flatten();
    Some(serve_view(
        exchange,
        entry,
        filter,
        form,
        objects,
        Serving { feed_guard, missed: None, source: Source::Cache },
    ))
}

fn held_get(
    exchange: &Exchange,
    reader: &Identity,
    objects: &Objects,
    entries: &[Arc<Entry>],
    kept: Option<Arc<CachedResponse>>,
) -> Option<Result<Answer, Status>> {
    let target = &objects.target;
    let found = find(&objects.scope, &target.key(), entries, kept, &exchange.accept);
    let object = found.as_ref().and_then(Found::object);
    let confirmed_on = match &found {
        Some(Found::Reply(kept)) => kept.on,
        Some(Found::Item(entry, _) | Found::Absent(entry)) => entry.confirmed_on(),
        None => clock::seconds(),
    };
    let held = |response| Some(Ok(Answer::held(response, Source::Cache, confirmed_on)));
    if let Some(reported) = exchange.proxy.offline.overlay.reported(&target.resource, &target.key())
        && object.as_ref().map_or(reader.is_node(), |(_, object)| reported["metadata"]["uid"] == object.uid())
        && exchange.accept.preferred().is_some_and(|(_, shape)| shape == Shape::Whole)
        && let Ok(response) = response::object(StatusCode::OK, &reported, &exchange.accept)
    {
        return held(response);
    }
    let rewriter = exchange.proxy.cache.rewriter(&target.resource);
    let rewritten = object
        .as_ref()
        .filter(|(format, _)| format.shape() == Some(Shape::Whole))
        .zip(rewriter)
        .and_then(|((_, object), rewrite)| rewrite(object));
    match (found?, object) {
        (Found::Reply(kept), object)
            if kept.found
                && rewritten.is_none()
                && (object.is_none() || kept.accept.as_bytes() == exchange.accept_header()) =>
        {
            replay(exchange, &kept).map(Ok)
        }
        (_, Some((format, object))) => {
            let form = Form::negotiate_for(&format, &exchange.accept, || vec![object.clone()])?;
            held(response::whole(
                StatusCode::OK,
                form.encoding().media_type(),
                form.present(&format, &rewritten.unwrap_or(object)).ok()?,
            ))
        }
        (_, None) => {
            held(Status::not_found(&target.resource, &target.name).response(exchange.accept.status_encoding()))
        }
    }
}

/// One of the node's objects as JSON, with the overlay applied. An error if it is known not to exist.
pub fn held_json(exchange: &Exchange, target: &Target, name: &str) -> Option<Result<Value, Status>> {
    let (cache, resource, node) = (&exchange.proxy.cache, &target.resource, Identity::node());
    let key = Object::key_of(&target.namespace, name);
    if let Some(reported) = exchange.proxy.offline.overlay.reported(resource, &key) {
        return Some(Ok(reported));
    }
    let json = Accept::parse(Encoding::Json.media_type());
    let as_json = |kept: &Arc<CachedResponse>| {
        !kept.found || kept.object().is_some_and(|(format, _)| Form::negotiate(&format, &json).is_some())
    };
    let kept = cache.replies.find(&node, &resource.path_of(&target.namespace, name)).into_iter().find(as_json);
    let scope = Scope::named(resource.clone(), &target.namespace, name);
    let Some((format, object)) = find(&scope, &key, &cache.readable(&node, false, resource), kept, &json)?.object()
    else {
        return Some(Err(Status::not_found(resource, name)));
    };
    let object = cache.rewriter(resource).and_then(|rewrite| rewrite(&object)).unwrap_or(object);
    format.decode(&object).ok().map(Ok)
}

/// Whether the newest word that this reader has on an object is that it exists.
pub fn is_known_to_exist(exchange: &Exchange, reader: &Identity, target: &Target) -> bool {
    let (cache, scope) =
        (&exchange.proxy.cache, Scope::named(target.resource.clone(), &target.namespace, &target.name));
    let kept = cache.replies.find(reader, &target.object_path()).into_iter().next();
    let entries = cache.readable(reader, false, &target.resource);
    find(&scope, &target.key(), &entries, kept, &exchange.accept).is_some_and(|found| found.object().is_some())
}

/// Every whole copy of an object that a get by this reader could be answered with.
pub fn held_copies(exchange: &Exchange, reader: &Identity, target: &Target) -> Vec<Object> {
    let cache = &exchange.proxy.cache;
    let rewriter = cache.rewriter(&target.resource);
    let kept = cache.replies.find(reader, &target.object_path());
    let kept = kept.iter().filter_map(|kept| kept.object()).filter(|(format, _)| format.shape() == Some(Shape::Whole));
    let kept = kept.map(|(_, object)| rewriter.as_ref().and_then(|rewrite| rewrite(&object)).unwrap_or(object));
    let entries = cache.readable(reader, false, &target.resource);
    let whole = entries.iter().filter(|entry| entry.key.shape == Shape::Whole);
    whole.filter_map(|entry| entry.collection.get(&target.key())).chain(kept).collect()
}

fn replay(exchange: &Exchange, kept: &CachedResponse) -> Option<Answer> {
    let compressed = kept.gzip && exchange.takes_gzip();
    let mut response = Response::new(response::body(if compressed { kept.body.clone() } else { kept.plain_body()? }));
    *response.status_mut() = if kept.found { StatusCode::OK } else { StatusCode::NOT_FOUND };
    response.headers_mut().insert(header::CONTENT_TYPE, kept.content_type.parse().ok()?);
    response.headers_mut().extend(compressed.then_some((header::CONTENT_ENCODING, HeaderValue::from_static("gzip"))));
    Some(Answer::held(response, Source::Cache, kept.on))
}

/// Lower is better: the client's preference, then the API server's own bytes before converted ones.
fn fit(entry: &Entry, accept: &Accept) -> Option<(usize, bool)> {
    let format = entry.collection.format()?;
    let form = Form::negotiate(&format, accept)?;
    Some((accept.forms().position(|accepted| accepted == form)?, form.encoding() != format.encoding))
}

/// The key and version of each object that passes.
fn contents(entry: &Entry, filter: &Filter) -> BTreeMap<String, u64> {
    let items = entry.collection.list().into_iter().flat_map(|list| list.items);
    items.filter(|item| filter.matches(item)).map(|item| (item.key().into(), item.version())).collect()
}

/// `entries` are newest first. A collection with a selector can show that an object exists, but
/// only one that covers its name can show that it does not.
fn find(
    scope: &Scope,
    key: &str,
    entries: &[Arc<Entry>],
    kept: Option<Arc<CachedResponse>>,
    accept: &Accept,
) -> Option<Found> {
    let mut words = entries.iter().filter_map(|entry| match entry.collection.get(key) {
        Some(item) => Some((entry, Some(item))),
        None => entry.key.scope.contains(scope).then_some((entry, None)),
    });
    let servable =
        |entry: &Entry| entry.collection.format().is_some_and(|format| Form::negotiate(&format, accept).is_some());
    let word = words.find(|(entry, item)| item.is_none() || servable(entry));
    let outranks = |kept: &CachedResponse| match &word {
        None => true,
        Some((_, Some(item))) => (kept.found && kept.version == 0) || kept.version >= item.version(),
        Some((entry, None)) => kept.found && Some(kept.version) > entry.collection.version(),
    };
    if let Some(kept) = kept.filter(|kept| outranks(kept)) {
        return Some(Found::Reply(kept));
    }
    // An older collection lacks what a newer one holds in a form that this client cannot take.
    let newer_has_it = |older: &Entry| {
        entries
            .iter()
            .any(|entry| entry.collection.version() > older.collection.version() && entry.collection.get(key).is_some())
    };
    match word? {
        (_, Some(item)) => {
            let same = entries.iter().filter_map(|entry| {
                Some((entry, entry.collection.get(key).filter(|other| other.version() == item.version())?))
            });
            let ranked = same.filter_map(|(entry, item)| Some((fit(entry, accept)?, entry, item)));
            ranked.min_by_key(|(rank, ..)| *rank).map(|(_, entry, item)| Found::Item(Arc::clone(entry), item))
        }
        (entry, None) => (!newer_has_it(entry)).then(|| Found::Absent(Arc::clone(entry))),
    }
}
