//! What the API server last allowed or refused each identity.

use std::sync::Arc;

use http::{Method, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::Instant;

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

/// A verb on a scope, which the API server allows or refuses.
#[derive(Clone, Copy)]
pub struct AccessCheck<'a> {
    pub verb: Verb,
    pub scope: &'a Scope,
}

impl AccessCheck<'_> {
    fn key(&self, identity: &Identity) -> String {
        format!("{identity} {} {}", self.verb.name(), self.scope)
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
}

impl AuthorizationCache {
    /// With the decisions in the store.
    pub fn load(store: &Store, cloud: Arc<Link>) -> Self {
        Self { cloud, given: Table::load(store, "verdict") }
    }

    /// The verdict on exactly this question, if it is recent enough to rely on while online.
    pub fn recent(&self, identity: &Identity, access_check: AccessCheck) -> Option<bool> {
        let given = self.given.get(&access_check.key(identity))?;
        given.at.is_some_and(|at| at.elapsed() < REUSE_FOR).then_some(given.allowed)
    }

    /// The verdict that stands offline: on this question, or else leave to read a scope that holds
    /// the same objects, unless part of that has been refused since.
    pub fn standing(&self, identity: &Identity, access_check: AccessCheck) -> Option<bool> {
        if let Some(given) = self.given.get(&access_check.key(identity)) {
            return Some(given.allowed);
        }
        if !matches!(access_check.verb, Verb::Get | Verb::List | Verb::Watch) {
            return None;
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

    /// Asks the API server, as the caller. `None` if the caller may not even ask.
    pub async fn ask(&self, caller: &Caller, access_check: AccessCheck<'_>) -> Result<Option<bool>, Error> {
        let scope = access_check.scope;
        let mut attributes = json!({
            "verb": access_check.verb.name(), "group": scope.resource.group, "version": scope.resource.version,
            "resource": scope.resource.plural, "namespace": scope.namespace, "name": scope.name().unwrap_or_default(),
        });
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
        let allowed = reply
            .json()
            .ok()
            .filter(|_| reply.status.is_success())
            .and_then(|review| review["status"]["allowed"].as_bool());
        // The request itself then goes to the API server, and its refusal is confirmed before it stands.
        Ok(allowed.inspect(|&allowed| {
            if allowed {
                self.record(&caller.identity, access_check, true)
            }
        }))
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
            assert_eq!(
                AccessCheck { verb, scope: &scope }.key(&Identity::node()),
                format!("node {name} /api/v1/services")
            );
        }
    }
}
