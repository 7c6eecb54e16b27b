//! Reads whose answers the hub may hold, and the order in which it looks for one.

use http::{Method, StatusCode};
use http_body_util::BodyExt;
use tokio::time::Instant;

use super::{Answer, Exchange};
use crate::{
    api::{ReadOptions, Scope, Status, Target, Verb, VersionMatch, is_built_in, response},
    cache::serve,
    identity::{AccessCheck, Caller},
};

#[derive(Clone)]
pub struct Read {
    pub caller: Caller,
    /// The path and query that name its kept reply.
    pub uri: String,
    /// Absent for discovery, `/version` and OpenAPI.
    pub objects: Option<Objects>,
}

#[derive(Clone)]
pub struct Objects {
    pub target: Target,
    pub scope: Scope,
    pub options: ReadOptions,
}

impl Objects {
    pub fn access_check(&self) -> AccessCheck<'_> {
        AccessCheck { verb: self.target.verb, scope: &self.scope }
    }

    fn is_informer_read(&self) -> bool {
        match self.target.verb {
            Verb::Watch => true,
            Verb::List => {
                matches!(self.options.version, VersionMatch::AtLeast(_)) && self.options.continue_token.is_none()
            }
            _ => false,
        }
    }

    fn reply_uri(&self) -> String {
        let parameters =
            ["limit", "continue", "includeObject"].map(|name| (name, self.target.parameter(name).unwrap_or_default()));
        match (self.target.verb, self.target.parameter("includeObject")) {
            (Verb::Get, None) => self.target.object_path(),
            (Verb::Get, Some(rows)) => format!(
                "{}?includeObject={}",
                self.target.object_path(),
                String::from_iter(form_urlencoded::byte_serialize(rows.as_bytes()))
            ),
            _ => self.scope.uri(&parameters),
        }
    }
}

impl Read {
    pub fn is_of_subresource(&self) -> bool {
        self.objects.as_ref().is_some_and(|objects| !objects.target.subresource.is_empty())
    }

    /// `None` for a request that only the API server can answer.
    pub async fn of(exchange: &mut Exchange, target: Option<Target>) -> Result<Option<Self>, Status> {
        let objects = match target {
            Some(target) if exchange.may_hold(&target) => match (target.scope(), target.read_options()) {
                (Ok(scope), Ok(options)) => Some(Objects { target, scope, options }),
                // The API server says best what is wrong, or understands what the hub does not.
                _ if exchange.cloud.judged_up().await => return Ok(None),
                (Err(malformed), _) => return Err(malformed.into()),
                (_, Err(status)) => return Err(status),
            },
            None if exchange.head.method == Method::GET && describes_the_api(exchange.head.uri.path()) => None,
            _ => return Ok(None),
        };
        let uri =
            objects.as_ref().map_or_else(|| exchange.head.uri.path().trim_end_matches('/').into(), Objects::reply_uri);
        Box::pin(exchange.proxy.live_settings.wait_for_first_rules()).await;
        let (caller, scope) = (exchange.caller().await?, objects.as_ref().map(|objects| &objects.scope));
        Ok(caller.filter(|caller| !exchange.proxy.cache.policy.excludes(&caller.identity, scope)).map(|caller| Self {
            caller,
            uri,
            objects,
        }))
    }
}

/// Unlike health and metrics, these are still true when the API server is out of reach.
fn describes_the_api(path: &str) -> bool {
    matches!(path.split('/').nth(1), Some("api" | "apis" | "version" | "openapi" | "openid" | ".well-known"))
}

impl Exchange {
    fn may_hold(&self, target: &Target) -> bool {
        // A cut-off controller must not believe that it leads.
        let other_lease = target.resource.is_leases() && !(target.verb == Verb::Get && self.is_own_lease(target));
        matches!(&*target.subresource, "" | "status") && target.has_only_known_parameters() && !other_lease
    }

    pub(super) async fn read(&mut self, read: Read) -> Result<Answer, Status> {
        let Some(objects) = &read.objects else { return self.consistent_read(read).await };
        if serve::is_own_continue_token(&objects.options) {
            let allowed = self.may(&read, objects.access_check()).await != Some(false);
            return self
                .held(&read)
                .filter(|_| allowed)
                .unwrap_or_else(|| Err(Status::expired("the continue token has expired")));
        }
        if objects.is_informer_read()
            && let Some(answer) = self.informer_read(&read, objects).await
        {
            return answer;
        }
        if objects.target.verb != Verb::Watch {
            return self.consistent_read(read).await;
        }
        if self.stalled
            && let Some(held) = self.held(&read)
        {
            return held;
        }
        let asked = Instant::now();
        match self.pass_through(response::body("")).await {
            Ok(answer) => {
                self.note_authorization(&read, answer.response.status(), asked).await;
                let instead = self.cannot_serve(&read, answer.response.status()).then(|| self.held(&read)).flatten();
                // A feed that was refused a moment ago goes on trying, so that changes still reach the disk.
                let feed_guards = std::mem::take(&mut self.feed_guards);
                let response = answer.response.map(|body| body.inspect_frame(move |_| _ = &feed_guards).boxed_unsync());
                instead.unwrap_or(Ok(Answer::cloud(response)))
            }
            Err(unreachable) => self.held(&read).unwrap_or(Err(unreachable)),
        }
    }

    /// Whether this status means that the API server is failing, so that held data is better.
    pub(super) fn cannot_serve(&self, read: &Read, status: StatusCode) -> bool {
        match status {
            // The node's certificate has expired. Its pods must still start.
            StatusCode::UNAUTHORIZED => read.caller.identity.is_node(),
            // A healthy API server's word that another server is down.
            StatusCode::SERVICE_UNAVAILABLE => self
                .head
                .uri
                .path()
                .strip_prefix("/apis/")
                .and_then(|rest| rest.split('/').next())
                .is_none_or(is_built_in),
            // Its word that a resourceVersion is too large.
            StatusCode::GATEWAY_TIMEOUT => {
                read.objects.as_ref().is_none_or(|objects| objects.options.least_version() == 0)
            }
            status => status.is_server_error(),
        }
    }

    pub(super) async fn note_authorization(&self, read: &Read, status: StatusCode, asked: Instant) {
        let (identity, cache) = (&read.caller.identity, &self.proxy.cache);
        if read.is_of_subresource() {
            return;
        }
        if status == StatusCode::FORBIDDEN {
            return self.proxy.heed_refusal(read).await;
        }
        let Some(objects) = &read.objects else { return };
        if status == StatusCode::NOT_FOUND && objects.target.verb != Verb::Get {
            // What is held goes once discovery agrees that the API is gone.
            cache.apis.recheck(cache, &objects.scope.resource);
        }
        // Leave needs no record unless it opens the shared collection or ends a refusal.
        let matters = matches!(status, StatusCode::OK | StatusCode::NOT_FOUND)
            && (cache.policy.pool_scoped().contains(&objects.scope.resource)
                || self.standing(&read.caller, objects.access_check()) == Some(false));
        if matters && !identity.is_node() && !self.proxy.refusals.has_revoked_since(read, asked) {
            self.proxy.authorizations.record(identity, objects.access_check(), true);
        }
    }
}
