//! The writes that add-ons need in order to start: amendments of this Node and its Pods, tokens, and reviews. Online
//! the hub learns what each caller may do, and offline it goes by that.

use bytes::Bytes;
use http::StatusCode;
use tokio::time::timeout;

use super::{
    Exchange, access,
    consistent::fetch_again,
    held::{held_copies, held_json, is_known_to_exist},
    offline_writes::{Outcome, written},
    plan::OfflineWrite,
    read::Read,
};
use crate::{
    api::{Amendment, Encoding, Object, Resource, Scope, Status, Target, Verb, is_subdomain, response, review::Review},
    identity::{AccessCheck, Caller},
    offline::Question,
    upstream::{Credential, Reply},
};

fn scope_of(target: &Target) -> Scope {
    Scope::named(target.resource.clone(), &target.namespace, &target.name)
}

fn access_check<'a>(target: &'a Target, scope: &'a Scope) -> AccessCheck<'a> {
    AccessCheck { verb: target.verb, scope, subresource: &target.subresource }
}

/// The caller and the resource, if a pod reads Pods or Nodes.
pub fn reader_of_amendable(read: &Read) -> Option<(Caller, Resource)> {
    let resource = &read.objects.as_ref()?.scope.resource;
    let is_pod = matches!(read.caller.credential, Credential::Caller(_));
    (is_pod && is_amendable(resource)).then(|| (read.caller.clone(), resource.clone()))
}

fn is_amendable(resource: &Resource) -> bool {
    *resource == Resource::pods() || *resource == Resource::nodes()
}

/// Finds out whether a reader of Pods or Nodes may write their status too. Its first write through the hub may come
/// after an offline reboot: a CNI plugin writes only when a sandbox starts.
pub fn ask_for_rights(exchange: &Exchange, caller: &Caller, resource: &Resource) {
    let proxy = &exchange.proxy;
    let scope = match *resource == Resource::nodes() {
        true => Scope::named(resource.clone(), "", &proxy.config.node),
        false => Scope::all(resource.clone()),
    };
    for verb in [Verb::Update, Verb::Patch] {
        let of_status = |scope| AccessCheck { verb, scope, subresource: "status" };
        if proxy.cloud.is_up() && proxy.authorizations.is_due(&caller.identity, of_status(&scope)) {
            let (authorizations, caller, scope) = (proxy.authorizations.clone(), caller.clone(), scope.clone());
            proxy.tasks.spawn_for_request(async move {
                authorizations.refresh(&caller, AccessCheck { verb, scope: &scope, subresource: "status" }).await;
            });
        }
    }
}

/// Learns from the status of the cloud's reply whether the caller may make this write.
pub async fn learn_verdict(
    exchange: &Exchange,
    offline_write: OfflineWrite,
    writer: &Caller,
    target: &Target,
    status: StatusCode,
) {
    let (proxy, identity) = (&exchange.proxy, &writer.identity);
    // An API server that has just started refuses what it will allow a moment later.
    let is_refused = async || status == StatusCode::FORBIDDEN && is_ready(exchange).await;
    match offline_write {
        OfflineWrite::Amendment if is_own(exchange, target) => {
            let scope = scope_of(target);
            let was_allowed = proxy.authorizations.standing(identity, access_check(target, &scope)) == Some(true);
            let has_changed = if was_allowed { is_refused().await } else { status.is_success() };
            if has_changed {
                proxy.authorizations.record(identity, access_check(target, &scope), !was_allowed);
            }
        }
        OfflineWrite::AddOnToken if status == StatusCode::NOT_FOUND || is_refused().await => {
            proxy.offline.tokens.forget(identity, &target.key());
        }
        OfflineWrite::Review if is_refused().await => proxy.offline.reviews.forget(identity, &target.resource),
        _ => {}
    }
}

async fn is_ready(exchange: &Exchange) -> bool {
    timeout(exchange.cloud.answer_deadline(), Box::pin(exchange.cloud.is_ready())).await == Ok(true)
}

/// Whether the target is this Node or one of its Pods.
fn is_own(exchange: &Exchange, target: &Target) -> bool {
    let cache = &exchange.proxy.cache;
    if target.resource == Resource::nodes() {
        return target.name == cache.node() && target.namespace.is_empty();
    }
    cache.entry(&cache.own_pods()).is_some_and(|pods| pods.collection.get(&target.key()).is_some())
}

/// While the cloud is up, a write waits for what its writer wrote to that object offline, which would undo it otherwise.
pub async fn wait_for_earlier_writes(exchange: &mut Exchange, target: &Target) -> Result<(), Status> {
    let may_be_undone = matches!(target.verb, Verb::Update | Verb::Patch) && is_amendable(&target.resource);
    if !may_be_undone || exchange.proxy.offline.amendments.count() == 0 {
        return Ok(());
    }
    let Some(writer) = &access::caller(exchange).await? else { return Ok(()) };
    let (cloud, amendments) = (&exchange.cloud, &exchange.proxy.offline.amendments);
    if !amendments.has_any(&writer.identity, target) || !cloud.judged_up().await {
        return Ok(());
    }
    amendments.renew_sender(writer);
    let delivered = timeout(cloud.answer_deadline(), amendments.until_delivered(&writer.identity, target)).await;
    if delivered.is_err() && cloud.is_up() {
        return Err(Status::unavailable("poolhub is still delivering what was written to this object offline"));
    }
    Ok(())
}

/// The object that a create is for.
fn created_by(exchange: &Exchange, target: &Target, body: &[u8]) -> Option<Target> {
    let mut created = target.clone();
    created.name = Object::from_body(exchange.body_encoding().ok()?, body).ok()?.name().into();
    is_subdomain(&created.name).then_some(created)
}

/// After a 409 to a create, keeps the object that was in the way.
pub fn keep_existing(exchange: &Exchange, writer: &Caller, target: &Target, body: &[u8]) {
    let created = created_by(exchange, target, body);
    if let Some(created) = created.filter(|created| !is_known_to_exist(exchange, &writer.identity, created)) {
        fetch_again(exchange, writer, &created.object_path(), Encoding::Json.media_type().into());
    }
}

/// Offline, refuses to create what the caller is known to be able to read. Calico creates its Tiers at each start, and
/// goes on only after this refusal.
pub fn create_existing(exchange: &Exchange, writer: &Caller, target: &Target, body: &[u8]) -> Outcome {
    match created_by(exchange, target, body) {
        Some(created) if is_known_to_exist(exchange, &writer.identity, &created) => {
            Err(Status::already_exists(&target.resource, &created.name))
        }
        _ => Ok(None),
    }
}

/// Offline, takes an add-on's change of this Node or of one of its Pods.
pub fn amend(exchange: &Exchange, writer: &Caller, target: &Target, body: &[u8]) -> Outcome {
    let proxy = &exchange.proxy;
    if proxy.authorizations.standing(&writer.identity, access_check(target, &scope_of(target))) != Some(true) {
        return Err(Status::unavailable(
            "poolhub cannot reach the API server, and does not know that it allows this caller this write",
        ));
    }
    let held = held_json(exchange, target, &target.name).filter(|_| is_own(exchange, target));
    let Some(mut held) = held.transpose()? else { return Ok(None) };
    let current = Object::from_json(&held)?;
    let amendment = if target.verb == Verb::Update {
        amendment_by_update(exchange, writer, target, &current, body)?
    } else {
        let Some(patched) = written(exchange, target, &held, body)? else { return Ok(None) };
        let amendment = Amendment::between(&target.resource, &current, &Object::from_json(&patched)?)?;
        let misses_the_status = amendment.has_conditions() && target.subresource.is_empty();
        if misses_the_status || Amendment::differ_elsewhere(&target.resource, &held, &patched) {
            return Err(beyond_an_amendment());
        }
        amendment
    };
    amendment.apply_to_json(&mut held);
    let response = response::object(StatusCode::OK, &held, &exchange.accept)?;
    proxy.offline.amendments.add(writer, target, current.uid(), &amendment)?;
    Ok(Some(response))
}

/// An update is compared with the copy that its writer read, which may be older than the node's. kubelet's part of the
/// status is left out, since kubelet would put that right at once.
fn amendment_by_update(
    exchange: &Exchange,
    writer: &Caller,
    target: &Target,
    current: &Object,
    body: &[u8],
) -> Result<Amendment, Status> {
    let new = Object::from_body(exchange.body_encoding()?, body)?;
    if new.name() != target.name {
        return Err(Status::bad_request("the name of the object does not match the name in the URL"));
    }
    let copies = held_copies(exchange, &writer.identity, target);
    let was_read = |copy: &&Object| {
        copy.uid() == current.uid()
            && [copy.uid(), ""].contains(&new.uid())
            && [copy.version(), 0].contains(&new.version())
    };
    let candidates = Vec::from_iter([current].into_iter().chain(&copies).filter(was_read));
    if candidates.is_empty() {
        return Err(Status::conflict(&target.resource, &target.name));
    }
    let mut amendments = Vec::new();
    for old in candidates {
        if !Amendment::labels_differ(old, &new)? {
            amendments.push(Amendment::between(&target.resource, old, &new)?);
        }
    }
    // Copies of one version differ by what kubelet has reported offline. The writer has read the one that is most alike.
    amendments.into_iter().min_by_key(Amendment::size).ok_or_else(beyond_an_amendment)
}

fn beyond_an_amendment() -> Status {
    Status::unavailable(
        "poolhub cannot reach the API server, and takes only changes of annotations and of conditions that are not kubelet's",
    )
}

fn question_of(exchange: &Exchange, asker: &Caller, target: &Target, body: &Bytes) -> Option<(Review, Question)> {
    let encoding = exchange.body_encoding().ok()?;
    let review = Review::parse(encoding, body).ok()?;
    let question = Question::new(&asker.identity, &target.resource, encoding, &review.question().ok()?);
    Some((review, question))
}

/// Keeps the cloud's answer, if it came in the question's encoding.
pub async fn keep_review(exchange: &Exchange, asker: &Caller, target: &Target, request: &Bytes, reply: &Reply) {
    let reviews = &exchange.proxy.offline.reviews;
    let Some((_, question)) = question_of(exchange, asker, target, request) else { return };
    let Some(encoding) = reply.encoding().ok().filter(|of| exchange.body_encoding().ok() == Some(*of)) else { return };
    let answer = Review::parse(encoding, &reply.body).and_then(|reply| Ok((reply.answer()?, reply.is_granted()?)));
    let Ok((status, is_granted)) = answer else { return };
    // An API server that cannot read etcd finds every token invalid.
    if is_granted || !reviews.is_granted(&question) || is_ready(exchange).await {
        reviews.keep(&question, &status, is_granted);
    }
}

/// Offline, gives the last answer to the same question.
pub fn replay_review(exchange: &Exchange, asker: &Caller, target: &Target, body: &Bytes) -> Outcome {
    let Some((review, question)) = question_of(exchange, asker, target, body) else { return Ok(None) };
    if target.resource.plural == "tokenreviews" && access::is_dead(exchange, review.token()?.as_bytes()) {
        return Ok(None);
    }
    let status = exchange.proxy.offline.reviews.replay(&question, exchange.proxy.callers.last_online());
    let Some(status) = status else { return Ok(None) };
    Ok(Some(response::whole(StatusCode::CREATED, exchange.body_encoding()?.media_type(), review.reply(status)?)))
}
