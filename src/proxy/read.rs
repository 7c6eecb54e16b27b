//! Reads whose answers the hub may hold, and the order in which it looks for one.

use http::StatusCode;
use http_body_util::BodyExt;
use tokio::time::Instant;

use super::{
    Answer, Exchange, access,
    consistent::consistent_read,
    forward::pass_through,
    held::held,
    informer::informer_read,
    plan::{self, CloudOutcome, Objects, ReadKind},
};
use crate::{
    api::{Status, Verb, response},
    identity::Caller,
};

/// A read by a known caller.
#[derive(Clone)]
pub struct Read {
    pub caller: Caller,
    /// The path and query that name its kept reply.
    pub uri: String,
    /// Absent for discovery, `/version` and OpenAPI.
    pub objects: Option<Box<Objects>>,
}

impl Read {
    /// Whether it reads a subresource, such as `status`.
    pub fn is_of_subresource(&self) -> bool {
        self.objects.as_ref().is_some_and(|objects| !objects.target.subresource.is_empty())
    }

    /// `None` if the answer may not be kept: the caller is not vouched for, or a rule excludes the read.
    pub async fn of(exchange: &mut Exchange, objects: Option<Box<Objects>>) -> Result<Option<Self>, Status> {
        let path = || exchange.head.uri.path().trim_end_matches('/').into();
        let uri = objects.as_deref().map_or_else(path, Objects::reply_uri);
        Box::pin(exchange.proxy.live_settings.wait_for_first_rules()).await;
        let Some(caller) = access::caller(exchange).await? else { return Ok(None) };
        let scope = objects.as_ref().map(|objects| &objects.scope);
        let is_excluded = exchange.proxy.cache.policy.excludes(&caller.identity, scope);
        Ok((!is_excluded).then_some(Self { caller, uri, objects }))
    }
}

/// Executes the plan of a read.
pub async fn read(exchange: &mut Exchange, kind: ReadKind, read: Read) -> Result<Answer, Status> {
    match (kind, &read.objects) {
        (ReadKind::NextPage, Some(objects)) => return next_page(exchange, &read, objects).await,
        (ReadKind::Informer, Some(objects)) => {
            if let Some(answer) = informer_read(exchange, &read, objects).await {
                return answer;
            }
            if objects.target.verb == Verb::Watch {
                return forward_watch(exchange, &read).await;
            }
        }
        _ => {}
    }
    consistent_read(exchange, read).await
}

async fn next_page(exchange: &mut Exchange, read: &Read, objects: &Objects) -> Result<Answer, Status> {
    let is_allowed = access::may(exchange, read, objects.access_check()).await != Some(false);
    let page = held(exchange, read).filter(|_| is_allowed);
    page.unwrap_or_else(|| Err(Status::expired("the continue token has expired")))
}

/// For a watch that no collection can serve.
async fn forward_watch(exchange: &mut Exchange, read: &Read) -> Result<Answer, Status> {
    if exchange.stalled
        && let Some(held) = held_instead(exchange, read, CloudOutcome::Overdue).await
    {
        return held;
    }
    let asked = Instant::now();
    let answer = match pass_through(exchange, response::body("")).await {
        Ok(answer) => answer,
        Err(unreachable) => {
            return held_instead(exchange, read, CloudOutcome::Failed).await.unwrap_or(Err(unreachable));
        }
    };
    let status = answer.response.status();
    note_authorization(exchange, read, status, asked).await;
    let instead = held_instead(exchange, read, CloudOutcome::Answered(status)).await;
    // A feed that was refused a moment ago goes on trying, so that changes still reach the disk.
    let feed_guards = std::mem::take(&mut exchange.feed_guards);
    let response = answer.response.map(|body| body.inspect_frame(move |_| _ = &feed_guards).boxed_unsync());
    instead.unwrap_or(Ok(Answer::cloud(response)))
}

/// What is held, if the plan lets it answer after this outcome.
pub async fn held_instead(exchange: &Exchange, read: &Read, outcome: CloudOutcome) -> Option<Result<Answer, Status>> {
    let is_node = read.caller.identity.is_node();
    let fallback = plan::read_fallback(exchange.head.uri.path(), read.objects.as_deref(), is_node, outcome);
    exchange.fall_back(fallback, || held(exchange, read)).await
}

/// Learns what the caller may read from the cloud's answer to a read that was sent at `asked`.
pub async fn note_authorization(exchange: &Exchange, read: &Read, status: StatusCode, asked: Instant) {
    let (identity, cache) = (&read.caller.identity, &exchange.proxy.cache);
    if read.is_of_subresource() {
        return;
    }
    if status == StatusCode::FORBIDDEN {
        return exchange.proxy.refusals.heed_refusal(read).await;
    }
    let Some(objects) = &read.objects else { return };
    if status == StatusCode::NOT_FOUND && objects.target.verb != Verb::Get {
        // What is held goes once discovery agrees that the API is gone.
        cache.apis.recheck(cache, &objects.scope.resource);
    }
    // Leave needs no record unless it opens the shared collection or ends a refusal.
    let matters = matches!(status, StatusCode::OK | StatusCode::NOT_FOUND)
        && (cache.policy.pool_scoped().contains(&objects.scope.resource)
            || access::standing(exchange, &read.caller, objects.access_check()) == Some(false));
    if matters && !identity.is_node() && !exchange.proxy.refusals.has_revoked_since(read, asked) {
        exchange.proxy.authorizations.record(identity, objects.access_check(), true);
    }
}
