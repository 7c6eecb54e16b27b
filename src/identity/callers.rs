//! From a credential to the identity that the API server reports for it, which keys the cache.

use std::{fmt, sync::Arc, time::Duration};

use http::{HeaderValue, Method, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{REUSE_FOR, digest};
use crate::{
    store::{Store, Table, Urgency},
    sys::clock,
    upstream::{Call, Credential, Error, Link},
};

/// Past this, the tokens that were reviewed longest ago are forgotten.
const TOKEN_LIMIT: usize = 4096;
/// Long enough for kubelet to replace a token that expired in an outage.
const SETTLING: Duration = Duration::from_secs(180);
/// Earlier releases wrote `since`, by the node's own clock, which may have been wrong.
const SETTLED: &str = "since-by-the-cloud";
const ANONYMOUS: &str = "anonymous";

const NODE_FILTERED: &str = "node-filtered";

/// Free of spaces, so that it can begin a key.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Identity(String);

impl Identity {
    /// The identity of kubelet and root's other programs.
    pub fn node() -> Self {
        Self("node".into())
    }

    /// The owner of what the node holds for the clients of a filter alone. No caller has this identity.
    pub fn node_filtered() -> Self {
        Self(NODE_FILTERED.into())
    }

    /// Reads back what `Display` writes.
    pub fn from_key(key: &str) -> Self {
        Self(key.into())
    }

    /// Whether the API server calls this user so. The node has no name here.
    pub fn is_user(&self, name: &str) -> bool {
        self.0.starts_with(&Self::user_prefix(name)) || (self.0 == ANONYMOUS && name == "system:anonymous")
    }

    fn of_user(name: &str, uid: &Value, groups: &Value) -> Self {
        Self(Self::user_prefix(name) + &digest(json!([uid, groups]).to_string().as_bytes()))
    }

    /// What the API server reports for any token of this service account.
    pub fn of_account(namespace: &str, name: &str, uid: &str) -> Self {
        let groups =
            json!(["system:serviceaccounts", format!("system:serviceaccounts:{namespace}"), "system:authenticated"]);
        Self::of_user(&format!("system:serviceaccount:{namespace}:{name}"), &uid.into(), &groups)
    }

    fn user_prefix(name: &str) -> String {
        format!("user-{}-", digest(name.as_bytes()))
    }

    /// Whether it is [`Self::node`] or [`Self::node_filtered`].
    pub fn is_node(&self) -> bool {
        self.0 == "node" || self.is_filtered()
    }

    /// Whether it is [`Self::node_filtered`].
    pub fn is_filtered(&self) -> bool {
        self.0 == NODE_FILTERED
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Who sent a request, and the credential with which to ask the cloud for them.
#[derive(Clone)]
pub struct Caller {
    pub identity: Identity,
    pub credential: Credential,
}

#[derive(Serialize, Deserialize)]
struct Reviewed {
    identity: Identity,
    on: i64,
    #[serde(skip)]
    at: Option<Instant>,
}

/// The identities of the tokens that the API server has vouched for.
pub struct Callers {
    cloud: Arc<Link>,
    /// By a digest of the token. The token itself is not kept.
    tokens: Table<Reviewed>,
    /// When the cloud had last been reachable for a while, by its own clock.
    settled: Table<i64>,
}

impl Callers {
    /// With the identities in the store.
    pub fn load(store: &Store, cloud: Arc<Link>) -> Self {
        Self { cloud, tokens: Table::load(store, "identity"), settled: Table::load(store, "online") }
    }

    /// Records each time that the cloud has stayed reachable for a while. It never returns.
    pub async fn note_time_online(&self) {
        loop {
            self.cloud.until_up().await;
            let epoch = self.cloud.state().epoch;
            tokio::time::sleep(SETTLING).await;
            let has_lasted = self.cloud.is_up() && self.cloud.state().epoch == epoch;
            if let Some(now) = clock::of_the_cloud().filter(|_| has_lasted) {
                self.settled.put(SETTLED, now.as_second() - SETTLING.as_secs().cast_signed(), Urgency::Hour);
            }
        }
    }

    /// Whether a token had expired while the cloud could still have said so.
    pub fn expired_online(&self, claims: &Value) -> bool {
        claims["exp"].as_i64().zip(self.last_online()).is_some_and(|(expiry, since)| expiry < since)
    }

    /// When the cloud had last been reachable for a while, in Unix seconds by its own clock.
    pub fn last_online(&self) -> Option<i64> {
        self.settled.get(SETTLED).map(|since| *since)
    }

    /// The caller as last seen, and whether that is recent enough to rely on while online.
    pub fn remembered(&self, credential: &Credential) -> Option<(Caller, bool)> {
        let (identity, recent) = match credential {
            Credential::Node => (Identity::node(), true),
            Credential::None => (Identity(ANONYMOUS.into()), true),
            Credential::Caller(token) => {
                let reviewed = self.tokens.get(&digest(token.as_bytes()))?;
                (reviewed.identity.clone(), reviewed.at.is_some_and(|at| at.elapsed() < REUSE_FOR))
            }
        };
        Some((Caller { identity, credential: credential.clone() }, recent))
    }

    /// Asks the API server whose token this is. `None` if it is nobody's.
    pub async fn review(&self, token: &HeaderValue) -> Result<Option<Caller>, Error> {
        let (key, credential) = (digest(token.as_bytes()), Credential::Caller(token.clone()));
        let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}).to_string();
        let reply = self
            .cloud
            .call(&credential, Call::write(Method::POST, "/apis/authentication.k8s.io/v1/selfsubjectreviews", review))
            .await?;
        let identity = match reply.status {
            StatusCode::UNAUTHORIZED => return Ok(None),
            // Where the question may not be asked, the token stands for itself.
            StatusCode::FORBIDDEN | StatusCode::NOT_FOUND => Identity(format!("token-{key}")),
            status if status.is_success() => match &reply.json()?["status"]["userInfo"] {
                user if let Some(name) = user["username"].as_str() => {
                    Identity::of_user(name, &user["uid"], &user["groups"])
                }
                _ => Identity(format!("token-{key}")),
            },
            _ => return Err(Error::Failed(reply.message())),
        };
        let known = self.tokens.get(&key).is_some_and(|reviewed| reviewed.identity == identity);
        let reviewed = Reviewed { identity: identity.clone(), on: clock::seconds(), at: Some(Instant::now()) };
        self.tokens.put(&key, reviewed, if known { Urgency::Hour } else { Urgency::Second });
        self.tokens.trim_fairly(TOKEN_LIMIT, |_, of| of.identity.to_string(), |of| (of.at, of.on));
        Ok(Some(Caller { identity, credential }))
    }

    /// The API server's 401 to this token has been confirmed.
    pub fn forget(&self, token: &HeaderValue) {
        self.tokens.remove(&digest(token.as_bytes()));
    }

    /// Whether some token of this identity has been used here.
    pub fn knows(&self, identity: &Identity) -> bool {
        self.tokens.find(|reviewed| reviewed.identity == *identity).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spelling::assert_spelled;

    #[test]
    fn it_is_stored_as_released() {
        assert_spelled::<Reviewed>(json!({"identity": "node", "on": 9}));
        assert_eq!(
            Identity::of_account("default", "app", "1").to_string(),
            "user-qJtLH5qhH248wsRJ6jzPe6AF-KqtCdX-X3Nfo9kQmu14-aaiD"
        );
    }
}
