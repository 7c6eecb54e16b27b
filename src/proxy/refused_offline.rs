//! Tells the operator what only the cloud can answer: the requests that were refused, and those that would be.

use http::StatusCode;

use super::{
    Exchange,
    plan::{LEASE_NAMESPACE, OfflineWrite, Plan},
};
use crate::{
    api::{Status, Target, Verb},
    identity::claims_of,
    meter,
    upstream::Credential,
};

/// Records a request that the hub could not answer, and names it in the error. The query may hold a command line.
pub fn record_miss(exchange: &Exchange, status: Status) -> Status {
    let Ok(target) = Target::parse(&exchange.head.method, &exchange.head.uri) else { return status };
    let user = match (&exchange.credential, exchange.proxy.callers.remembered(&exchange.credential)) {
        (Credential::Node, _) => "node".into(),
        (Credential::None, _) => "anonymous".into(),
        (Credential::Caller(_), None) => "unknown token".into(),
        (Credential::Caller(token), Some((caller, _))) => {
            claims_of(token.as_bytes())["sub"].as_str().map_or(caller.identity.to_string(), String::from)
        }
    };
    let program = meter::client_of(&exchange.head.headers);
    let program = program.split('/').next().filter(|name| !name.is_empty()).unwrap_or("unnamed");
    let listed = target.filter(|target| matches!(target.verb, Verb::List | Verb::Watch));
    let request = match listed.and_then(|target| Some((target.verb, target.scope().ok()?))) {
        Some((Verb::Watch, scope)) => format!("WATCH {scope}"),
        Some((_, scope)) => format!("LIST {scope}"),
        None => format!("{} {}", exchange.head.method, exchange.head.uri.path()),
    };
    exchange.proxy.misses.record(&format!("{user} ({program})"), &request);
    status.naming(&request)
}

/// Whether a request with this plan would get a 503 offline, as far as it matters to a pod.
pub fn needs_the_cloud(plan: &Plan, target: &Target) -> bool {
    match plan {
        Plan::Write(_, offline_write) => matches!(offline_write, None | Some(OfflineWrite::CreateCustom)),
        Plan::Forward => target.resource.is_leases() && target.verb == Verb::Get,
        _ => false,
    }
}

/// Records such a request under its pod, if the API server has taken it, or the hub has had to refuse a known caller.
pub fn record_use(exchange: &Exchange, target: &Target, status: StatusCode) {
    let Credential::Caller(token) = &exchange.credential else { return };
    let is_lease = target.resource.is_leases();
    let counts = match status {
        StatusCode::SERVICE_UNAVAILABLE => exchange.proxy.callers.remembered(&exchange.credential).is_some(),
        // A candidate creates its Lease after a get, which names it.
        StatusCode::NOT_FOUND => is_lease,
        _ => status.is_success(),
    };
    if !counts || (is_lease && (target.name.is_empty() || target.namespace == LEASE_NAMESPACE)) {
        return;
    }
    let (claims, uses) = (claims_of(token.as_bytes()), &exchange.proxy.cloud_uses);
    let request = format!("{} {}", exchange.head.method, target.resource.qualified());
    match (claims["kubernetes.io"]["pod"]["uid"].as_str(), claims["sub"].as_str()) {
        (Some(pod), _) if is_lease => uses.record(pod, &target.key(), true),
        (Some(pod), _) => uses.record(pod, &request, false),
        (None, Some(account)) => uses.record("", &format!("{request} as {account}"), false),
        (None, None) => {}
    }
}
