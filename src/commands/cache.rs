//! `poolhub cache`: what is on disk. No token and no Secret's value is ever printed.

use std::net::SocketAddr;

use http::Method;
use jiff::Timestamp;
use percent_encoding::percent_decode_str;
use serde_json::{Map, Value, json};

use super::{
    Outcome,
    client::{Unanswered, ask},
    stored::{Content, Snapshot, StoredAnswer, own_pods},
    text::{self, count, say, size, span, table},
};
use crate::{
    api::{Encoding, Field, Format, Object, Part, Scope, list::List, transcode},
    cache::CachedResponse,
    config::CacheAction,
    store::{Store, StoreConfig, Urgency},
    sys::problems::Problems,
};

const REDACTED: &str = "<redacted>";

#[derive(Debug, thiserror::Error)]
enum CacheError {
    #[error("nothing on disk has the ID {0:?}; poolhub cache ls shows the IDs")]
    UnknownId(String),
    #[error("several IDs begin with {0:?}")]
    AmbiguousId(String),
    #[error("that list has no {0:?}")]
    UnknownName(String),
    #[error("that list has several {0:?}; give NAMESPACE/NAME")]
    AmbiguousName(String),
    #[error("a reply of type {0} cannot be shown here")]
    ContentType(String),
    #[error("cannot write the store: {0}")]
    Write(String),
    #[error(transparent)]
    Open(#[from] crate::store::OpenError),
    #[error(transparent)]
    Hub(#[from] Unanswered),
}

/// Does one action of `poolhub cache`.
pub async fn run(hub: SocketAddr, store: &StoreConfig, action: CacheAction, json: bool) -> Outcome {
    let Snapshot { held, damage } = Snapshot::read(store, matches!(action, CacheAction::Verify))?;
    match action {
        CacheAction::Verify => return verify(&held, &damage, json),
        CacheAction::List(text) => list(&held, &text, json),
        CacheAction::Get(id, name) => {
            let shown = find(&held, &id).and_then(|found| show(found, name.as_deref()));
            text::print(&format!("{:#}\n", shown?));
        }
        CacheAction::Remove(ids) => {
            let found = ids.iter().map(|id| find(&held, id)).collect::<Result<Vec<_>, _>>()?;
            remove(hub, store, &found).await?;
            found.iter().for_each(|held| say(&format!("removed {} {}", id(held), subject(held))));
            say("What is in use is fetched again while the cloud is reachable. Check with: poolhub doctor");
        }
    }
    damage.iter().for_each(|damage| eprintln!("poolhub: warning: {}", crate::sys::logs::printable(damage)));
    Ok(())
}

fn id(held: &StoredAnswer) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, held.name.as_bytes());
    digest.as_ref()[..4].iter().map(|byte| format!("{byte:02x}")).collect()
}

fn find<'a>(held: &'a [StoredAnswer], wanted: &str) -> Result<&'a StoredAnswer, CacheError> {
    match Vec::from_iter(held.iter().filter(|held| !wanted.is_empty() && id(held).starts_with(wanted)))[..] {
        [one] => Ok(one),
        [] => Err(CacheError::UnknownId(wanted.into())),
        _ => Err(CacheError::AmbiguousId(wanted.into())),
    }
}

/// As short as says it: `secrets default/db`, `pods spec.nodeName=n1`.
fn subject(held: &StoredAnswer) -> String {
    let of_scope = |scope: &Scope| {
        let which = match scope.name() {
            Some(name) => Object::key_of(&scope.namespace, name),
            None if scope.namespace.is_empty() => scope.field_selector(),
            None => format!("{}/* {}", scope.namespace, scope.field_selector()),
        };
        let words = [scope.resource.plural.clone(), which, scope.label_selector()].join(" ");
        Vec::from_iter(words.split_whitespace()).join(" ")
    };
    match &held.content {
        Content::Collection(scope, _) => of_scope(scope),
        Content::Reply(uri, _) => Scope::from_uri(uri)
            .map_or_else(|| percent_decode_str(uri).decode_utf8_lossy().into(), |scope| of_scope(&scope)),
        Content::Token(purpose) if purpose.pod.is_empty() => purpose.account.clone(),
        Content::Token(purpose) => format!("{} for pod {:.8}", purpose.account, purpose.pod),
    }
}

fn list(held: &[StoredAnswer], text: &str, json: bool) {
    // The store has only digests of callers' names, but the pods name their accounts.
    let pods = own_pods(held).map(|(_, pods)| pods).unwrap_or_default();
    let reader = |held: &StoredAnswer| {
        let account = |pod: &Value| {
            Some((
                pod["metadata"]["namespace"].as_str()?.to_owned(),
                pod["spec"]["serviceAccountName"].as_str()?.to_owned(),
            ))
        };
        let known = pods
            .iter()
            .filter_map(account)
            .find(|(namespace, name)| held.reader.is_user(&format!("system:serviceaccount:{namespace}:{name}")));
        known.map_or_else(
            || format!("{:.12}", held.reader.to_string()),
            |(namespace, name)| format!("{namespace}/{name}"),
        )
    };
    let mut rows = Vec::from_iter(held.iter().map(|held| {
        let (kind, items, bytes) = match &held.content {
            Content::Collection(_, list) => ("list", Some(list.items.len()), Some(list.size())),
            Content::Reply(_, kept) => (if kept.found { "reply" } else { "404" }, None, Some(kept.body.len())),
            Content::Token(_) => ("token", None, None),
        };
        let age = Timestamp::now().as_second().saturating_sub(held.on).max(0).cast_unsigned();
        (kind, subject(held), id(held), reader(held), items, bytes, age)
    }));
    rows.retain(|(kind, subject, _, reader, ..)| *kind == text || subject.contains(text) || reader == text);
    rows.sort();
    if json {
        let rows = rows.into_iter().map(|(kind, subject, id, reader, items, bytes, age)| {
            json!({"id": id, "kind": kind, "reader": reader, "what": subject, "items": items, "bytes": bytes, "ageSeconds": age})
        });
        return text::print(&format!("{:#}\n", Value::from_iter(rows)));
    }
    let rows = rows.into_iter().map(|(kind, subject, id, reader, items, bytes, age)| {
        let (items, bytes) = (items.map(|items| items.to_string()), bytes.map(|bytes| size(bytes as u64)));
        [id, kind.into(), reader, items.unwrap_or_default(), bytes.unwrap_or_default(), span(age), subject]
    });
    let head = ["ID", "KIND", "READER", "ITEMS", "SIZE", "AGE", "WHAT"].map(String::from);
    table(&Vec::from_iter([head].into_iter().chain(rows))).iter().for_each(|line| say(line));
}

fn show(held: &StoredAnswer, name: Option<&str>) -> Result<Value, CacheError> {
    let items = |list: &List, is_secret| match name {
        None => {
            let items = Vec::from_iter(list.items.iter().map(|item| object(&list.format, item, is_secret)));
            Ok(
                json!({"kind": list.format.list_kind, "metadata": {"resourceVersion": list.version.to_string()}, "items": items}),
            )
        }
        Some(name) => {
            match Vec::from_iter(list.items.iter().filter(|item| item.key() == name || item.name() == name))[..] {
                [item] => Ok(object(&list.format, item, is_secret)),
                [] => Err(CacheError::UnknownName(name.into())),
                _ => Err(CacheError::AmbiguousName(name.into())),
            }
        }
    };
    match &held.content {
        Content::Collection(scope, list) => items(list, scope.resource.is("", "secrets")),
        Content::Token(token) => Ok(
            json!({"serviceAccount": token.account, "podUID": token.pod, "audiences": token.audiences, "token": REDACTED}),
        ),
        Content::Reply(uri, kept) => {
            let is_secret =
                Scope::from_uri(uri).map_or(uri.contains("/secrets"), |scope| scope.resource.is("", "secrets"));
            match (kept.object(), decoded(kept).and_then(|(encoding, body)| List::parse(encoding, &body).ok())) {
                (Some((format, item)), _) => Ok(object(&format, &item, is_secret)),
                (None, Some(list)) => items(&list, is_secret),
                // A Table's rows may hold whole objects.
                _ => decoded(kept)
                    .filter(|_| !is_secret || !kept.found)
                    .and_then(|(encoding, body)| transcode::decode(encoding, &body).ok())
                    .ok_or_else(|| CacheError::ContentType(kept.content_type.to_string())),
            }
        }
    }
}

fn decoded(kept: &CachedResponse) -> Option<(Encoding, bytes::Bytes)> {
    Encoding::from_media_type(&kept.content_type).zip(kept.plain_body())
}

/// Of a Secret, only what cannot hold a value: its annotations often repeat the whole of it.
fn object(format: &Format, item: &Object, is_secret: bool) -> Value {
    let whole = format.decode(item).ok();
    let mut shown = match &whole {
        Some(whole) if !is_secret => return whole.clone(),
        _ => json!({"kind": format.kind.name, "apiVersion": format.kind.api_version, "metadata": {
            "name": item.name(), "namespace": item.namespace(), "uid": item.uid(), "resourceVersion": item.version().to_string()}}),
    };
    // A Secret and a ConfigMap have their data in the same field.
    let entries = || Part::of(item).list(Field("data", 2)).unwrap_or_default().into_iter();
    let pair =
        |entry: Part| Some((entry.text(Field("", 1)).ok()?, entry.text(Field("", 2)).unwrap_or_default().into()));
    let mut data: Map<_, _> = match &whole {
        Some(whole) => whole["data"].as_object().cloned().unwrap_or_default(),
        None if ["Secret", "ConfigMap"].contains(&&*format.kind.name) => entries().filter_map(pair).collect(),
        None => {
            shown["notShown"] = format!("{} of protobuf", size(item.bytes().len() as u64)).into();
            return shown;
        }
    };
    data.values_mut().filter(|_| is_secret).for_each(|value| *value = REDACTED.into());
    shown["data"] = data.into();
    shown
}

async fn remove(hub: SocketAddr, config: &StoreConfig, found: &[&StoredAnswer]) -> Result<(), CacheError> {
    if crate::store::is_in_use(config) {
        for held in found {
            ask(hub, Method::POST, "/v1/cache/remove", &held.name).await?;
        }
        return Ok(());
    }
    let store = Store::open(config.clone())?;
    found.iter().for_each(|held| store.remove(&held.name, Urgency::Second));
    store.close();
    let problem = store.watch_health().borrow().problem.clone();
    problem.map_or(Ok(()), |problem| Err(CacheError::Write(problem)))
}

fn verify(held: &[StoredAnswer], damage: &[String], json: bool) -> Outcome {
    match damage {
        _ if json => text::print(&format!(
            "{:#}\n",
            json!({"whole": damage.is_empty(), "readable": held.len(), "damage": damage})
        )),
        [] => say(&format!("Both copies are whole and agree: {}.", count(held.len(), "record"))),
        _ => {
            damage.iter().for_each(|damage| say(&format!("damage: {damage}")));
            say(&format!(
                "{} can still be read. A start of the hub repairs one copy from the other.",
                count(held.len(), "record")
            ));
        }
    }
    if damage.is_empty() { Ok(()) } else { Err(Problems::default()) }
}
