//! Who is calling, and whether the API server would let them.

use http::{HeaderMap, header};

use super::{Exchange, read::Read};
use crate::{
    api::Status,
    identity::{AccessCheck, Caller, claims_of},
    upstream::{self, Credential},
};

/// `None` if the request shows none.
pub fn shown_credential(headers: &HeaderMap) -> Option<Credential> {
    // A WebSocket client may put its token here. The node's certificate would outrank it.
    let protocols = headers.get_all(header::SEC_WEBSOCKET_PROTOCOL);
    let has_protocol_token =
        protocols.iter().any(|value| String::from_utf8_lossy(value.as_bytes()).contains("bearer.authorization.k8s.io"));
    headers
        .get(header::AUTHORIZATION)
        .cloned()
        .map(Credential::caller)
        .or(has_protocol_token.then_some(Credential::None))
}

/// `None` for a token that the API server does not vouch for. A token never seen fails offline.
pub async fn caller(exchange: &mut Exchange) -> Result<Option<Caller>, Status> {
    let (proxy, credential) = (exchange.proxy.clone(), exchange.credential.clone());
    let (remembered, token) = match (proxy.callers.remembered(&credential), &credential) {
        (remembered @ (None | Some((_, false))), Credential::Caller(token)) => {
            let issued =
                || Some(Caller { identity: proxy.offline.tokens.identity_of(token)?, credential: credential.clone() });
            (
                remembered.map(|(caller, _)| caller).or_else(issued).filter(|_| !is_dead(exchange, token.as_bytes())),
                token,
            )
        }
        (remembered, _) => return Ok(remembered.map(|(caller, _)| caller)),
    };
    match (unless_overdue(exchange, remembered.is_some(), proxy.callers.review(token)).await, remembered) {
        (Ok(None), _) => {
            proxy.refusals.heed_refused_token(token).await;
            Ok(None)
        }
        (Ok(reviewed), _) => Ok(reviewed),
        (Err(_), Some(remembered)) => Ok(Some(remembered)),
        // The API server may still answer the request itself.
        (Err(_), None) if proxy.cloud.is_up() => Ok(None),
        (Err(error), None) => Err(error.into()),
    }
}

/// Whether the API server would have refused a token before the outage, had it been asked again.
pub fn is_dead(exchange: &Exchange, token: &[u8]) -> bool {
    let (claims, cache) = (claims_of(token), &exchange.proxy.cache);
    let bound = &claims["kubernetes.io"];
    let own_pods = cache.entry(&cache.own_pods()).and_then(|pods| pods.collection.list());
    let has_lost_its_pod = bound["node"]["name"] == *exchange.proxy.config.node
        && bound["pod"].is_object()
        && own_pods.is_some_and(|pods| !pods.items.iter().any(|pod| bound["pod"]["uid"] == pod.uid()));
    has_lost_its_pod || exchange.proxy.callers.expired_online(&claims)
}

/// The API server's verdict on a read: a recent one, a new one, or offline the one that stands.
pub async fn may(exchange: &mut Exchange, read: &Read, access_check: AccessCheck<'_>) -> Option<bool> {
    let proxy = exchange.proxy.clone();
    if proxy.authorizations.recent(&read.caller.identity, access_check) == Some(true) {
        return Some(true);
    }
    let standing = standing(exchange, &read.caller, access_check);
    unless_overdue(exchange, standing.is_some(), proxy.authorizations.ask(&read.caller, access_check))
        .await
        .unwrap_or(standing)
}

/// What the node holds it may read: a confirmed refusal removes the data instead. The Node
/// authorizer refuses briefly while it learns of a new pod, and that must not stand offline.
pub fn standing(exchange: &Exchange, caller: &Caller, access_check: AccessCheck) -> Option<bool> {
    if caller.identity.is_node() {
        Some(true)
    } else {
        exchange.proxy.authorizations.standing(&caller.identity, access_check)
    }
}

/// Waits for the cloud, but with a fallback at hand only until the request's deadline.
async fn unless_overdue<T>(
    exchange: &mut Exchange,
    has_fallback: bool,
    call: impl Future<Output = Result<T, upstream::Error>>,
) -> Result<T, upstream::Error> {
    if !has_fallback {
        return call.await;
    }
    if !exchange.stalled && exchange.cloud.judged_up().await {
        match tokio::time::timeout(exchange.cloud.answer_deadline(), call).await {
            Ok(outcome) => return outcome,
            Err(_) => exchange.stalled = true,
        }
    }
    Err(upstream::Error::Stalled)
}
