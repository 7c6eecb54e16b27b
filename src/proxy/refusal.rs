//! A refusal is always passed on. It takes away what is held only once it has been confirmed: an API
//! server that has just started refuses what it will allow a moment later.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use http::{HeaderValue, StatusCode};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tracing::info;

use super::read::Read;
use crate::{
    api::{Resource, Verb},
    cache::{self, Cache, Entry, NEEDED_REFUSAL_GRACE},
    identity::{AuthorizationCache, Callers, Identity, digest},
    offline::Tokens,
    sys::tasks::Tasks,
    upstream::{Call, Credential, Error, Link},
};

/// For each caller. Further refusals are confirmed when they are next heard.
const RECHECK_LIMIT: usize = 64;
/// How often a recheck starts over because the link or the server has changed.
const RECHECK_ROUNDS: usize = 8;
/// Longer than any reply can be under way.
const REMEMBER_FOR: Duration = Duration::from_secs(600);
const REMEMBER_LIMIT: usize = 4096;

/// Whose it is, and what was refused.
type Recheck = (Identity, String);

fn recheck_of(read: &Read) -> Recheck {
    (read.caller.identity.clone(), read.uri.clone())
}

/// Confirms refusals, and then takes away what is held.
pub struct Refusals {
    cloud: Arc<Link>,
    cache: Arc<Cache>,
    callers: Arc<Callers>,
    authorizations: Arc<AuthorizationCache>,
    tokens: Arc<Tokens>,
    tasks: Tasks,
    /// The reads that will be asked again.
    rechecks: Mutex<BTreeMap<Identity, BTreeSet<String>>>,
    /// When a refusal last took effect. A reply that was asked for before that must not undo it.
    revoked: Mutex<BTreeMap<(Identity, Resource), Instant>>,
}

impl Refusals {
    /// Its rechecks run among `tasks`.
    pub fn new(
        cache: &Arc<Cache>,
        callers: &Arc<Callers>,
        authorizations: &Arc<AuthorizationCache>,
        tokens: &Arc<Tokens>,
        tasks: &Tasks,
    ) -> Arc<Self> {
        Arc::new(Self {
            cloud: Arc::clone(cache.cloud()),
            cache: Arc::clone(cache),
            callers: Arc::clone(callers),
            authorizations: Arc::clone(authorizations),
            tokens: Arc::clone(tokens),
            tasks: tasks.clone(),
            rechecks: Mutex::default(),
            revoked: Mutex::default(),
        })
    }

    /// Whether a refusal has taken effect after this read was sent.
    pub fn has_revoked_since(&self, read: &Read, asked: Instant) -> bool {
        let Some(objects) = &read.objects else { return false };
        let key = (read.caller.identity.clone(), objects.scope.resource.clone());
        self.revoked.lock().get(&key).is_some_and(|&at| at > asked)
    }

    fn note_revoked(&self, identity: &Identity, resource: &Resource) {
        let mut revoked = self.revoked.lock();
        if revoked.len() >= REMEMBER_LIMIT {
            revoked.retain(|(owner, _), at| owner != identity && at.elapsed() < REMEMBER_FOR);
        }
        revoked.insert((identity.clone(), resource.clone()), Instant::now());
    }

    fn is_rechecking(&self, (identity, uri): &Recheck) -> bool {
        self.rechecks.lock().get(identity).is_some_and(|uris| uris.contains(uri))
    }

    fn begin_recheck(&self, (identity, uri): &Recheck) -> bool {
        let mut rechecks = self.rechecks.lock();
        let uris = rechecks.entry(identity.clone()).or_default();
        uris.len() < RECHECK_LIMIT && uris.insert(uri.clone())
    }

    fn end_recheck(&self, (identity, uri): &Recheck) {
        let mut rechecks = self.rechecks.lock();
        rechecks.get_mut(identity).map(|uris| uris.remove(uri));
        rechecks.retain(|_, uris| !uris.is_empty());
    }

    /// The API server has answered 403 to this read. Its client hears that afterwards, so that what it
    /// has been refused is refused offline too.
    pub async fn heed_refusal(self: &Arc<Self>, read: &Read) {
        if !self.holds_an_answer_to(read) {
            return self.revoke(read);
        }
        if self.is_rechecking(&recheck_of(read)) {
            return;
        }
        match timeout(self.cloud.answer_deadline() * 2, Box::pin(self.weigh(read))).await {
            Ok(Ok(Evidence::Allowed)) => {}
            Ok(Ok(Evidence::Revoked)) => self.revoke(read),
            _ if self.begin_recheck(&recheck_of(read)) => {
                self.tasks.spawn_for_request(Arc::clone(self).recheck(read.clone()))
            }
            _ => {}
        }
    }

    /// The API server has answered 401 to this token. It does that to every token while it cannot read etcd.
    pub async fn heed_refused_token(self: &Arc<Self>, token: &HeaderValue) {
        let is_known = self.callers.remembered(&Credential::Caller(token.clone())).is_some()
            || self.tokens.identity_of(token).is_some();
        let key = (Identity::from_key("tokens"), digest(token.as_bytes()));
        if !is_known || self.is_rechecking(&key) || self.settle_token(token).await || !self.begin_recheck(&key) {
            return;
        }
        let refusals = Arc::clone(self);
        let token = token.clone();
        self.tasks.spawn_for_request(async move {
            for _ in 0..RECHECK_ROUNDS {
                refusals.cloud.until_up().await;
                sleep(NEEDED_REFUSAL_GRACE).await;
                if refusals.settle_token(&token).await {
                    break;
                }
            }
            refusals.end_recheck(&key);
        });
    }

    /// Forgets a token that a ready server refuses. False if no ready server has answered.
    async fn settle_token(&self, token: &HeaderValue) -> bool {
        let review = async { if self.cloud.is_ready().await { self.callers.review(token).await.ok() } else { None } };
        let Ok(Some(reviewed)) = timeout(self.cloud.answer_deadline() * 2, Box::pin(review)).await else {
            return false;
        };
        if reviewed.is_none() {
            self.callers.forget(token);
            self.tokens.note_refused(token);
        }
        true
    }

    fn holds_an_answer_to(&self, read: &Read) -> bool {
        let identity = &read.caller.identity;
        self.cache.replies.is_read(identity, &read.uri)
            || read.objects.as_ref().is_some_and(|objects| {
                let has_item = |entry: &Arc<Entry>| entry.collection.get(&objects.target.key()).is_some();
                !self.cache.covering(identity, &objects.scope).is_empty()
                    || (!identity.is_node()
                        && self.cache.readable(identity, false, &objects.scope.resource).iter().any(has_item))
                    || self.authorizations.standing(identity, objects.access_check()) == Some(true)
            })
    }

    async fn weigh(&self, read: &Read) -> Result<Evidence, Error> {
        let evidence = self.ask_again(read).await?;
        let of_the_node = read.objects.as_ref().filter(|_| read.caller.identity.is_node());
        match (evidence, of_the_node) {
            (Evidence::Revoked, Some(objects)) if cache::is_still_needed(&self.cache, &objects.scope).await? => {
                Ok(Evidence::NotYet)
            }
            (evidence, _) => Ok(evidence),
        }
    }

    /// Readiness comes first: it shows that the authorizer had its data when the request was repeated.
    async fn ask_again(&self, read: &Read) -> Result<Evidence, Error> {
        if !self.cloud.is_ready().await {
            return Ok(Evidence::NotYet);
        }
        let uri = match &read.objects {
            Some(objects) if objects.target.verb == Verb::List => objects.scope.uri(&[("limit", "1")]),
            Some(objects) if objects.target.verb == Verb::Watch => {
                objects.scope.uri(&[("watch", "true"), ("resourceVersion", "1"), ("timeoutSeconds", "1")])
            }
            _ => read.uri.clone(),
        };
        let response = self.cloud.open(&read.caller.credential, Call { accept: "*/*", ..Call::get(&uri) }).await?;
        Ok(match response.status() {
            StatusCode::FORBIDDEN => Evidence::Revoked,
            StatusCode::OK | StatusCode::NOT_FOUND | StatusCode::GONE => Evidence::Allowed,
            _ => Evidence::NotYet,
        })
    }

    /// A refusal that lasts on one run of a ready server is no passing one, whatever needs the object.
    async fn recheck(self: Arc<Self>, read: Read) {
        for _ in 0..RECHECK_ROUNDS {
            self.cloud.until_up().await;
            let epoch = self.cloud.state().epoch;
            sleep(NEEDED_REFUSAL_GRACE).await;
            match timeout(self.cloud.stall_limit(), self.ask_again(&read)).await {
                Ok(Ok(Evidence::Allowed)) => break,
                Ok(Ok(Evidence::Revoked)) if self.cloud.state().epoch == epoch => {
                    info!(uri = read.uri, "the API server goes on refusing this; dropping what is held of it");
                    self.revoke(&read);
                    break;
                }
                _ => {}
            }
        }
        self.end_recheck(&recheck_of(&read));
    }

    fn revoke(&self, read: &Read) {
        let identity = &read.caller.identity;
        self.cache.replies.forget(identity, &read.uri);
        let Some(objects) = &read.objects else { return };
        if objects.target.verb != Verb::Watch {
            self.cache.revoke(identity, &objects.scope, objects.target.verb == Verb::Get);
        }
        if !identity.is_node() {
            self.note_revoked(identity, &objects.scope.resource);
            self.authorizations.record(identity, objects.access_check(), false);
        }
    }
}

enum Evidence {
    /// The same request has been allowed since.
    Allowed,
    Revoked,
    /// The server is not ready, or a pod on this node still needs the object.
    NotYet,
}
