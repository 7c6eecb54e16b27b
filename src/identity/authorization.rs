//! What the API server last allowed or refused each identity.

use std::{collections::BTreeSet, sync::Arc};

use http::{Method, StatusCode};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::{Instant, timeout};

use super::{Caller, Identity, REUSE_FOR};
use crate::{
    api::{Scope, Verb},
    store::{Store, Table, Urgency},
    sys::clock,
    upstream::{Call, Error, Link},
};

/// Past these, the verdicts given longest ago are forgotten: in all, and of one identity.
const LIMIT: usize = 16_384;
const CALLER_LIMIT: usize = 1024;
const KEY_LIMIT: usize = 2048;
/// How many seconds pass before a verdict is refreshed: one that allowed, and one that refused.
const REFRESH_ALLOWED: i64 = 3600;
const REFRESH_REFUSED: i64 = 24 * 3600;
/// No request for a site Lease reaches the API server, so only a refresh shows that a right has changed.
const REFRESH_OF_A_LEASE: i64 = 900;

/// A verb on a scope, which the API server allows or refuses.
#[derive(Clone, Copy)]
pub struct AccessCheck<'a> {
    pub verb: Verb,
    pub scope: &'a Scope,
    /// Empty for the objects themselves.
    pub subresource: &'a str,
}

impl<'a> AccessCheck<'a> {
    pub fn new(verb: Verb, scope: &'a Scope) -> Self {
        Self { verb, scope, subresource: "" }
    }

    /// What the keys of this verb have in common, whatever their scopes.
    fn prefix(&self, identity: &Identity) -> String {
        match self.subresource {
            "" => format!("{identity} {} ", self.verb.name()),
            subresource => format!("{identity} {}/{subresource} ", self.verb.name()),
        }
    }

    fn key(&self, identity: &Identity) -> String {
        format!("{}{}", self.prefix(identity), self.scope)
    }
}

#[derive(Serialize, Deserialize)]
struct Decision {
    allowed: bool,
    on: i64,
    #[serde(skip)]
    at: Option<Instant>,
}

/// The API server's decisions, kept on disk so that they hold offline.
pub struct AuthorizationCache {
    cloud: Arc<Link>,
    given: Table<Decision>,
    /// The keys of the verdicts that are being refreshed.
    refreshing: Mutex<BTreeSet<String>>,
}

impl AuthorizationCache {
    /// With the decisions in the store.
    pub fn load(store: &Store, cloud: Arc<Link>) -> Self {
        Self { cloud, given: Table::load(store, "verdict"), refreshing: Mutex::default() }
    }

    /// The verdict on exactly this question, if it is recent enough to rely on while online.
    pub fn recent(&self, identity: &Identity, access_check: AccessCheck) -> Option<bool> {
        let given = self.given.get(&access_check.key(identity))?;
        given.at.is_some_and(|at| at.elapsed() < REUSE_FOR).then_some(given.allowed)
    }

    /// The verdict that stands offline: on this question, or else leave to read a scope that holds
    /// the same objects, unless part of that has been refused since. For a write, the wider scope is the whole resource.
    pub fn standing(&self, identity: &Identity, access_check: AccessCheck) -> Option<bool> {
        if let Some(given) = self.given.get(&access_check.key(identity)) {
            return Some(given.allowed);
        }
        if !matches!(access_check.verb, Verb::Get | Verb::List | Verb::Watch) {
            let everywhere = AccessCheck { scope: &Scope::all(access_check.scope.resource.clone()), ..access_check };
            return self.given.get(&everywhere.key(identity))?.allowed.then_some(true);
        }
        let wider = [Verb::List, Verb::Watch].into_iter().flat_map(|verb| {
            let prefix = format!("{identity} {} ", verb.name());
            self.given.scan(&prefix).into_iter().filter_map(move |(key, given)| {
                Scope::from_uri(&key[prefix.len()..]).filter(|scope| scope.contains(access_check.scope)).map(|_| given)
            })
        });
        wider.max_by_key(|given| (given.at, given.on)).and_then(|latest| latest.allowed.then_some(true))
    }

    /// Notes what the API server has just decided.
    pub fn record(&self, identity: &Identity, access_check: AccessCheck, allowed: bool) {
        let key = access_check.key(identity);
        // No selector that a program needs offline is this long. Its reader then has no leave.
        if key.len() > KEY_LIMIT && self.given.get(&key).is_none() {
            return;
        }
        let unchanged = self.given.get(&key).is_some_and(|given| given.allowed == allowed);
        let given = Decision { allowed, on: clock::seconds(), at: Some(Instant::now()) };
        self.given.put(&key, given, if unchanged { Urgency::Hour } else { Urgency::Second });
        if !unchanged {
            self.trim_those_of(identity);
            let owner = |key: &str, _: &Decision| key.split(' ').next().unwrap_or_default().into();
            self.given.trim_fairly(LIMIT, owner, |given| (given.at, given.on));
        }
    }

    fn trim_those_of(&self, identity: &Identity) {
        let prefix = format!("{identity} ");
        if self.given.sum(&prefix, |_, _| 1) > CALLER_LIMIT {
            let mut own = self.given.scan(&prefix);
            own.sort_by_key(|(_, given)| (given.at, given.on));
            own.iter().take(CALLER_LIMIT / 8).for_each(|(key, _)| self.given.remove(key));
        }
    }

    /// Whether [`Self::refresh`] has anything to do.
    pub fn is_due(&self, identity: &Identity, access_check: AccessCheck) -> bool {
        let key = access_check.key(identity);
        let is_recent = |given: Arc<Decision>| {
            let period = match (access_check.scope.resource.is_leases(), given.allowed) {
                (true, _) => REFRESH_OF_A_LEASE,
                (false, true) => REFRESH_ALLOWED,
                (false, false) => REFRESH_REFUSED,
            };
            clock::seconds().abs_diff(given.on) < period.cast_unsigned()
        };
        !self.given.get(&key).is_some_and(is_recent) && !self.refreshing.lock().contains(&key)
    }

    /// Asks for a verdict that no request has needed yet. A verdict that has changed replaces the narrower ones.
    pub async fn refresh(&self, caller: &Caller, access_check: AccessCheck<'_>) {
        let (identity, key) = (&caller.identity, access_check.key(&caller.identity));
        if !self.is_due(identity, access_check) {
            return;
        }
        self.refreshing.lock().insert(key.clone());
        let review = async {
            let verdict = self.review(caller, access_check).await.ok()?;
            // A refused token is no verdict on its account.
            if verdict != Some(false) {
                return verdict;
            }
            // An API server that has just started refuses what it will allow a moment later.
            if !self.cloud.is_ready().await {
                return None;
            }
            self.review(caller, access_check).await.ok()?
        };
        if let Ok(Some(allowed)) = timeout(self.cloud.stall_limit(), review).await {
            if self.given.get(&key).is_some_and(|given| given.allowed != allowed) {
                self.forget_within(identity, access_check);
            }
            self.record(identity, access_check, allowed);
        }
        self.refreshing.lock().remove(&key);
    }

    fn forget_within(&self, identity: &Identity, access_check: AccessCheck) {
        let prefix = access_check.prefix(identity);
        for (key, _) in self.given.scan(&prefix) {
            if Scope::from_uri(&key[prefix.len()..]).is_some_and(|scope| access_check.scope.contains(&scope)) {
                self.given.remove(&key);
            }
        }
    }

    /// Asks the API server, as the caller. `None` if the caller may not even ask.
    pub async fn ask(&self, caller: &Caller, access_check: AccessCheck<'_>) -> Result<Option<bool>, Error> {
        let allowed = self.review(caller, access_check).await?;
        // After a refusal the request itself goes to the API server, and that refusal is confirmed before it stands.
        if allowed == Some(true) {
            self.record(&caller.identity, access_check, true);
        }
        Ok(allowed)
    }

    async fn review(&self, caller: &Caller, access_check: AccessCheck<'_>) -> Result<Option<bool>, Error> {
        let scope = access_check.scope;
        let mut attributes = json!({
            "verb": access_check.verb.name(), "group": scope.resource.group, "version": scope.resource.version,
            "resource": scope.resource.plural, "namespace": scope.namespace, "name": scope.name().unwrap_or_default(),
        });
        if !access_check.subresource.is_empty() {
            attributes["subresource"] = access_check.subresource.into();
        }
        for (name, selector) in [("fieldSelector", scope.field_selector()), ("labelSelector", scope.label_selector())] {
            if !selector.is_empty() {
                attributes[name] = json!({"rawSelector": selector});
            }
        }
        let review = json!({"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectAccessReview", "spec": {"resourceAttributes": attributes}});
        let call =
            Call::write(Method::POST, "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review.to_string());
        let reply = self.cloud.call(&caller.credential, call).await?;
        if reply.status.is_server_error() || reply.status == StatusCode::TOO_MANY_REQUESTS {
            return Err(Error::Failed(reply.message()));
        }
        let review = reply.json().ok().filter(|_| reply.status.is_success());
        Ok(review.and_then(|review| review["status"]["allowed"].as_bool()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spelling::assert_spelled;

    #[test]
    fn it_is_stored_as_released() {
        assert_spelled::<Decision>(json!({"allowed": true, "on": 9}));
        let scope = Scope::from_uri("/api/v1/services").unwrap();
        for (verb, name) in [
            (Verb::Get, "get"),
            (Verb::List, "list"),
            (Verb::Watch, "watch"),
            (Verb::Create, "create"),
            (Verb::Patch, "patch"),
        ] {
            assert_eq!(AccessCheck::new(verb, &scope).key(&Identity::node()), format!("node {name} /api/v1/services"));
        }
        let of_status = AccessCheck { subresource: "status", ..AccessCheck::new(Verb::Update, &scope) };
        assert_eq!(of_status.key(&Identity::node()), "node update/status /api/v1/services");
    }
}
