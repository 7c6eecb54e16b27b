//! A request's way through the proxy: admit it, plan it, execute the plan, filter the answer.

use std::{net::IpAddr, sync::Arc};

use http::{HeaderValue, Method, Request, Response, StatusCode, request::Parts};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tracing::{Instrument, debug, debug_span};

use super::{
    Answer, Exchange, Proxy, access, add_ons,
    admission::Account,
    filtered, forward, headers,
    plan::{self, Plan},
    read::{self, Read},
    refused_offline, site_leases, websocket, write,
};
use crate::{
    api::{
        Malformed, Status, Target, Verb,
        response::{self, Body},
    },
    cache::Source,
    identity::{Identity, Origin},
    meter::{self, Flight, Labels},
    sys::clock,
    upstream::Credential,
};

/// Answers one request, and counts it.
pub async fn handle(proxy: Arc<Proxy>, origin: Arc<Origin>, request: Request<Incoming>) -> Response<Body> {
    let (mut head, body) = request.into_parts();
    // As in Go's server, this asks only whether the port is served.
    if head.method == Method::OPTIONS && head.uri == "*" {
        return Response::new(response::body(""));
    }
    let target = Target::parse(&head.method, &head.uri);
    let is_watch = matches!(&target, Ok(Some(target)) if target.verb == Verb::Watch && target.subresource.is_empty());
    if matches!(target, Ok(Some(_))) {
        headers::decline_cbor(&mut head.headers);
    }
    let websocket = is_watch.then(|| websocket::Handshake::take_from(&mut head)).flatten();
    let credential = match access::shown_credential(&head.headers) {
        Some(credential) => credential,
        None if proxy.local_callers.is_node(&origin).await => Credential::Node,
        None => Credential::None,
    };
    let flight = begin(&proxy, &head, target.as_ref().ok().and_then(Option::as_ref), &credential);
    let mut exchange = Exchange::new(proxy, head, credential);
    // No query: that of an exec holds its command line.
    let span = debug_span!("request", method = %exchange.head.method, path = exchange.head.uri.path());
    let answer = route(&mut exchange, origin.address, target, body).instrument(span).await;
    let answer = match answer {
        Err(status) if status.code.is_server_error() => Err(refused_offline::record_miss(&exchange, status)),
        answer => answer,
    };
    let Answer { mut response, source, confirmed_on, .. } =
        answer.unwrap_or_else(|status| Answer::local(status.response(exchange.accept.status_encoding())));

    let source = source.by(exchange.cloud.state().via);
    response.headers_mut().insert("x-poolhub-source", HeaderValue::from_static(source.name()));
    if let Some(confirmed_on) = confirmed_on {
        response.headers_mut().insert("x-poolhub-age", clock::seconds().saturating_sub(confirmed_on).max(0).into());
    }
    exchange.proxy.latencies.with_label_values(&[source.name(), flight.verb]).observe(flight.answered().as_secs_f64());
    debug!(method = %exchange.head.method, path = exchange.head.uri.path(), status = response.status().as_u16(), source = source.name());
    let response = response.map(|body| body.inspect_frame(move |frame| flight.count(frame)).boxed_unsync());
    let is_stranger = response.status() == StatusCode::UNAUTHORIZED || exchange.credential == Credential::None;
    let websocket = websocket.map(|handshake| match &exchange.permit {
        Some(permit) => (handshake, permit.account.buffer()),
        None => (handshake, exchange.proxy.cache.budget.account(&Identity::node()).buffer()),
    });
    let response = match exchange.permit {
        Some(permit) => {
            if source != Source::Cache && is_stranger {
                permit.charge_stranger();
            }
            response.map(|body| permit.pace(body))
        }
        None => response,
    };
    match websocket {
        Some((handshake, charge)) => handshake.answer(response, charge, &exchange.proxy.tasks),
        None => response,
    }
}

fn begin(proxy: &Proxy, head: &Parts, target: Option<&Target>, credential: &Credential) -> Flight {
    let is_shared = target.is_some_and(|target| {
        matches!(target.verb, Verb::List | Verb::Watch) && proxy.cache.policy.pool_scoped().contains(&target.resource)
    });
    let labels = Labels::new(meter::client_of(&head.headers), &head.method, target);
    if is_shared { &proxy.shared_requests } else { &proxy.own_requests }.begin(labels, *credential == Credential::Node)
}

async fn route(
    exchange: &mut Exchange,
    address: IpAddr,
    target: Result<Option<Target>, Malformed>,
    body: Incoming,
) -> Result<Answer, Status> {
    let target = target?;
    let upgrades = headers::asks_for_upgrade(&exchange.head.headers);
    if exchange.credential != Credential::Node {
        admit(exchange, address, upgrades || target.as_ref().is_some_and(is_long)).await?;
    }
    let plan = plan::plan(&exchange.head, target.as_ref(), exchange.as_node());
    let Some(target) = target.filter(|_| !upgrades) else { return execute(exchange, plan, body).await };
    if target.resource.is_leases() && target.namespace != plan::LEASE_NAMESPACE {
        exchange.proxy.live_settings.wait_for_first_rules().await;
        if let Some(lease) = plan::site_lease(&target, &exchange.proxy.site_leases.patterns()) {
            return Box::pin(site_leases::serve(exchange, &target, lease, body)).await;
        }
    }
    if plan::is_heartbeat(&target, exchange.as_node()) {
        exchange.cloud = exchange.cloud.heartbeat();
    }
    filtered::select_filters(exchange, &target).await;
    let needs_the_cloud = refused_offline::needs_the_cloud(&plan, &target);
    let answer = execute(exchange, plan, body).await;
    if needs_the_cloud {
        let status = answer.as_ref().map_or_else(|refusal| refusal.code, |answer| answer.response.status());
        refused_offline::record_use(exchange, &target, status);
    }
    let answer = answer?;
    if answer.filtered {
        return Ok(answer);
    }
    Ok(Answer { response: filtered::filter(exchange, target.verb, answer.response).await?, ..answer })
}

fn is_long(target: &Target) -> bool {
    target.verb == Verb::Watch || (target.subresource == "log" && target.parameter("follow").is_some())
}

/// Waits for the caller's turn. A caller that is not known yet is counted by its address.
async fn admit(exchange: &mut Exchange, address: IpAddr, is_long: bool) -> Result<(), Status> {
    let proxy = &exchange.proxy;
    let known = proxy.callers.remembered(&exchange.credential).filter(|_| exchange.credential != Credential::None);
    let identity = known.map(|(caller, _)| caller.identity);
    let account = identity.as_ref().map_or(Account::Stranger(address), |known| Account::Identity(known.to_string()));
    let budget = proxy.cache.budget.account(&identity.unwrap_or_else(|| Identity::from_key(&address.to_string())));
    let permit = proxy.admission.admit(account, budget, is_long)?;
    exchange.permit.insert(permit).turn().await;
    Ok(())
}

async fn execute(exchange: &mut Exchange, plan: Plan, body: Incoming) -> Result<Answer, Status> {
    match plan {
        Plan::Upgrade => return forward::upgrade(exchange).await,
        Plan::Write(target, offline_write) => return write::write(exchange, &target, offline_write, body).await,
        Plan::Read(kind, objects) => {
            if let Some(read) = Read::of(exchange, objects).await? {
                let reader = add_ons::reader_of_amendable(&read);
                let answer = read::read(exchange, kind, read).await?;
                if let Some((caller, resource)) = reader.filter(|_| answer.response.status().is_success()) {
                    exchange.proxy.offline.amendments.renew_sender(&caller);
                    add_ons::ask_for_rights(exchange, &caller, &resource);
                }
                return Ok(answer);
            }
        }
        Plan::Malformed(status) if !exchange.cloud.judged_up().await => return Err(status),
        Plan::Malformed(_) | Plan::Forward => {}
    }
    forward::pass_through(exchange, response::incoming(body)).await
}
