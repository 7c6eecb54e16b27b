//! A request for a site Lease: the hub checks the caller's rights, and the pool's authority answers.

use bytes::Bytes;
use http::{Request, header};
use hyper::body::Incoming;
use tokio::time::timeout;

use super::{Answer, Exchange, access, forward, headers, plan::SiteLease};
use crate::{
    api::{Object, Resource, Scope, Status, Target, Verb, response},
    cache::Source,
    identity::{AccessCheck, Caller},
    listener::read_whole,
    pool::SITE_LEASE_LIMIT,
    upstream::Credential,
};

/// For the create of any Lease in a namespace that has site Leases. The API server takes 256 KiB of annotations.
const CREATE_LIMIT: usize = 320 << 10;

/// A create goes to the cloud after all, if its body names another Lease.
pub async fn serve(
    exchange: &mut Exchange,
    target: &Target,
    lease: SiteLease,
    body: Incoming,
) -> Result<Answer, Status> {
    let body = read_whole(body, if lease == SiteLease::NamedInBody { CREATE_LIMIT } else { SITE_LEASE_LIMIT }).await?;
    let encoding = matches!(target.verb, Verb::Create | Verb::Update).then(|| exchange.body_encoding()).transpose()?;
    let name = match (lease, encoding) {
        (SiteLease::Named(name), _) => name,
        (SiteLease::NamedInBody, Some(encoding)) => Object::from_body(encoding, &body)?.name().into(),
        _ => String::new(),
    };
    if !exchange.proxy.site_leases.patterns().iter().any(|pattern| pattern.covers(&target.namespace, &name)) {
        return forward::pass_through(exchange, response::body(body)).await;
    }
    check_form(exchange, target, &body)?;
    check_rights(exchange, target, &name).await?;
    let mut request = Request::new(body);
    (*request.method_mut(), *request.uri_mut()) = (exchange.head.method.clone(), exchange.head.uri.clone());
    for name in [header::ACCEPT, header::CONTENT_TYPE] {
        request.headers_mut().extend(exchange.head.headers.get(&name).map(|value| (name, value.clone())));
    }
    let mut response = exchange.proxy.site_leases.send(&target.namespace, &name, request).await?;
    headers::remove_hop_by_hop(response.headers_mut());
    Ok(Answer { source: Source::Coordinator, ..Answer::cloud(forward::ended_by_draining(exchange, response)) })
}

fn check_form(exchange: &Exchange, target: &Target, body: &Bytes) -> Result<(), Status> {
    match target.verb {
        _ if headers::impersonates(&exchange.head.headers) => {
            Err(Status::forbidden("a site Lease cannot be used in another's name"))
        }
        _ if body.len() > SITE_LEASE_LIMIT => Err(Status::too_large(SITE_LEASE_LIMIT)),
        Verb::Patch | Verb::Other => {
            Err(Status::not_offered("this is a site Lease, which has get, create, update, delete and watch"))
        }
        _ => Ok(()),
    }
}

/// What RBAC is asked about. A create has no name there.
fn scope_of(verb: Verb, namespace: &str, name: &str) -> Scope {
    match verb == Verb::Create || name.is_empty() {
        true => Scope::within(Resource::leases(), namespace),
        false => Scope::named(Resource::leases(), namespace, name),
    }
}

/// Goes by the verdict that stands, so that a renewal costs no WAN bytes.
async fn check_rights(exchange: &mut Exchange, target: &Target, name: &str) -> Result<(), Status> {
    let (proxy, scope) = (exchange.proxy.clone(), scope_of(target.verb, &target.namespace, name));
    let access_check = AccessCheck::new(target.verb, &scope);
    let is_dead =
        matches!(&exchange.credential, Credential::Caller(token) if access::is_dead(exchange, token.as_bytes()));
    let is_due = |caller: &Caller| proxy.cloud.is_up() && proxy.authorizations.is_due(&caller.identity, access_check);
    let caller = match proxy.callers.remembered(&exchange.credential) {
        Some((caller, _)) if !is_dead && !is_due(&caller) => caller,
        _ => access::caller(exchange).await?.ok_or_else(Status::unauthorized)?,
    };
    refresh_rights(exchange, &caller, target, name);
    let mut verdict = proxy.authorizations.standing(&caller.identity, access_check);
    if verdict != Some(true) && proxy.cloud.judged_up().await {
        let asked = timeout(proxy.cloud.answer_deadline() * 2, proxy.authorizations.ask(&caller, access_check)).await;
        verdict = asked.ok().and_then(Result::ok).map(|allowed| allowed == Some(true)).or(verdict);
    }
    let what = format!("{} this site Lease", target.verb.name());
    match verdict {
        Some(true) => Ok(()),
        Some(false) => Err(Status::forbidden(format!("the API server does not allow this caller to {what}"))),
        None => Err(Status::unavailable(format!(
            "poolhub cannot reach the API server, and does not know that it allows this caller to {what}"
        ))),
    }
}

/// A standby only reads, and may have to create or update the Lease when the cloud is out of reach.
fn refresh_rights(exchange: &Exchange, caller: &Caller, target: &Target, name: &str) {
    let proxy = &exchange.proxy;
    let of_a_candidate =
        [Verb::Get, Verb::Create, Verb::Update].into_iter().filter(|verb| !name.is_empty() && *verb != target.verb);
    for verb in of_a_candidate.chain([target.verb]) {
        let scope = scope_of(verb, &target.namespace, name);
        if proxy.cloud.is_up() && proxy.authorizations.is_due(&caller.identity, AccessCheck::new(verb, &scope)) {
            let (authorizations, caller) = (proxy.authorizations.clone(), caller.clone());
            proxy.tasks.spawn_for_request(async move {
                authorizations.refresh(&caller, AccessCheck::new(verb, &scope)).await
            });
        }
    }
}
