//! The last real service account token of each pod, so that its volume mounts after an offline reboot; and the last that
//! each add-on has asked for.

use std::sync::Arc;

use http::HeaderValue;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    api::{Object, Resource, Scope, transcode},
    cache::{Cache, Key, Observer},
    collection::Batch,
    identity::{Identity, claims_of, digest},
    store::{Store, Table, Urgency},
    sys::clock,
};

/// The first part of a token's name in the store.
pub const TABLE: &str = "token";
/// Past this the oldest tokens go, of whoever has asked for the most.
const LIMIT: usize = 4096;
/// The same, for one caller other than the node.
const ADD_ON_LIMIT: usize = 64;
/// Of a TokenRequest as JSON. A larger one is not kept.
const SIZE_LIMIT: usize = 16 << 10;
/// A token that is bound to no pod goes once it has been expired for this many seconds, and the hub is online.
const KEPT_PAST_EXPIRY: i64 = 24 * 3600;
/// kubelet asks again for a token that is this close to its expiry, each time it syncs the pod.
const OFFLINE_LIFE: SignedDuration = SignedDuration::from_secs(60);

#[derive(Serialize, Deserialize)]
struct Issued {
    /// The API server's TokenRequest.
    reply: Value,
    on: i64,
    /// Whom the API server takes the token for, if it is meant for the API server and has not been refused.
    #[serde(default)]
    identity: Option<Identity>,
}

/// What a token was asked for.
pub struct Purpose {
    pub asker: Identity,
    /// Its UID. Empty for a token that is bound to nothing.
    pub pod: String,
    /// As `namespace/name`.
    pub account: String,
    pub audiences: Vec<String>,
}

impl Purpose {
    /// From a token's key in the store.
    pub fn of(key: &str) -> Option<Self> {
        let [asker, pod, rest] = Vec::from_iter(key.splitn(3, ' '))[..] else { return None };
        let (account, audiences) = serde_json::from_str(rest).ok()?;
        Some(Self { asker: Identity::from_key(asker), pod: pod.into(), account, audiences })
    }
}

/// When a stored token was issued, in Unix seconds.
pub fn issued_on(stored: &[u8]) -> Option<i64> {
    serde_json::from_slice::<Issued>(stored).ok().map(|issued| issued.on)
}

/// The issued tokens, by who asked and for what.
pub struct Tokens {
    cache: Arc<Cache>,
    issued: Table<Issued>,
}

impl Tokens {
    /// With the tokens in the store.
    pub fn start(cache: &Arc<Cache>, store: &Store) -> Arc<Self> {
        let tokens = Arc::new(Self { cache: Arc::clone(cache), issued: Table::load(store, TABLE) });
        tokens.rules_changed();
        cache.add_observer(&tokens);
        tokens
    }

    /// Keeps the answer to a request for a token that is bound to a pod or to nothing. `account` is its key.
    /// The pod may turn to a new token at any time, so one of an identity that `is_caller` is stored at once.
    pub fn keep(
        &self,
        asker: &Identity,
        account: &str,
        request: &Value,
        reply: Value,
        is_caller: impl Fn(&Identity) -> bool,
    ) {
        let Some(key) = key(asker, account, request) else { return };
        if !asker.is_node() && reply.to_string().len() > SIZE_LIMIT {
            return;
        }
        let now = clock::seconds();
        let outlasts_the_delay =
            self.issued.get(&key).and_then(|old| expiry(&old.reply)).is_some_and(|expiry| expiry > now + 7200);
        let identity = bearer(request, &reply);
        let can_wait = outlasts_the_delay && !identity.as_ref().is_some_and(is_caller);
        let urgency = match can_wait {
            true => Urgency::Hour,
            false if asker.is_node() => Urgency::Second,
            false => Urgency::SoonIfAffordable,
        };
        if !asker.is_node() {
            self.make_room_for(asker, &key);
        }
        self.issued.put(&key, Issued { reply, on: now, identity }, urgency);
        self.issued.trim_fairly(LIMIT, |key, _| key.split(' ').next().unwrap_or_default().into(), |issued| issued.on);
    }

    fn make_room_for(&self, add_on: &Identity, key: &str) {
        let mut others = self.issued.scan(&format!("{add_on} "));
        others.retain(|(other, _)| other != key);
        if let Some((oldest, _)) =
            others.iter().min_by_key(|(_, issued)| issued.on).filter(|_| others.len() >= ADD_ON_LIMIT)
        {
            self.issued.remove_within(oldest, Urgency::SoonIfAffordable);
        }
    }

    /// The kept reply to the same TokenRequest. It is said to expire soon, so that the asker asks again. An add-on is
    /// told a true expiry that is later than that, since Calico rewrites its plugin's kubeconfig at each renewal.
    pub fn replay(&self, asker: &Identity, account: &str, request: &Value) -> Option<Value> {
        let mut reply = self.issued.get(&key(asker, account, request)?)?.reply.clone();
        // kubelet compares it with the node's own clock.
        let soon = Timestamp::now().checked_add(OFFLINE_LIFE).ok()?;
        if asker.is_node() || expiry(&reply).is_none_or(|expiry| expiry < soon.as_second()) {
            reply
                .get_mut("status")?
                .as_object_mut()?
                .insert("expirationTimestamp".into(), transcode::time(soon).into());
        }
        Some(reply)
    }

    /// The API server no longer gives this caller a token of this account.
    pub fn forget(&self, asker: &Identity, account: &str) {
        self.retain(|purpose, _| purpose.asker != *asker || purpose.account != account);
    }

    /// The identity of a token that was issued through the hub, though its pod may not have used it yet.
    pub fn identity_of(&self, authorization: &HeaderValue) -> Option<Identity> {
        self.find(authorization)?.1.identity.clone()
    }

    /// The API server has refused this token, so it no longer stands for its account offline.
    pub fn note_refused(&self, authorization: &HeaderValue) {
        if let Some((key, issued)) = self.find(authorization).filter(|(_, issued)| issued.identity.is_some()) {
            self.issued.put(
                &key,
                Issued { reply: issued.reply.clone(), on: issued.on, identity: None },
                Urgency::Second,
            );
        }
    }

    fn find(&self, authorization: &HeaderValue) -> Option<(String, Arc<Issued>)> {
        // By digest, so that the time taken says nothing of a token.
        let shown = digest(authorization.as_bytes().strip_prefix(b"Bearer ")?);
        self.issued.find(|issued| {
            issued.reply["status"]["token"].as_str().is_some_and(|token| digest(token.as_bytes()) == shown)
        })
    }

    /// Drops the token that a stored document holds, if it holds one.
    pub fn discard(&self, name: &str) -> Option<()> {
        let (TABLE, key) = name.split_once('/')? else { return None };
        self.issued.get(key).map(|_| self.issued.remove(key))
    }

    fn retain(&self, keep: impl Fn(&Purpose, &Issued) -> bool) {
        self.issued.retain(|key, issued| Purpose::of(key).is_some_and(|purpose| keep(&purpose, issued)));
    }
}

impl Observer for Tokens {
    fn collection_changed(&self, key: &Key, batch: &Batch) {
        if !self.cache.is_own_pods(key) {
            return;
        }
        for event in batch.events.iter().filter(|event| event.is_deletion()) {
            self.retain(|purpose, _| purpose.pod != event.object.uid());
        }
    }

    fn rules_changed(&self) {
        self.retain(|purpose, _| {
            let (namespace, name) = purpose.account.split_once('/').unwrap_or_default();
            let account = Scope::named(Resource::new("", "v1", "serviceaccounts"), namespace, name);
            !self.cache.policy.excludes(&purpose.asker, Some(&account))
        });
    }

    fn garbage_collected(&self, pods: &[Object]) {
        let long_ago = clock::seconds() - KEPT_PAST_EXPIRY;
        self.retain(|purpose, issued| match &*purpose.pod {
            "" => expiry(&issued.reply).is_some_and(|expiry| expiry > long_ago),
            uid => pods.iter().any(|pod| pod.uid() == uid),
        });
    }
}

fn key(asker: &Identity, account: &str, request: &Value) -> Option<String> {
    let spec = &request["spec"];
    let uid = match &spec["boundObjectRef"] {
        Value::Null => "",
        bound => bound["uid"].as_str().filter(|uid| bound["kind"] == "Pod" && !uid.is_empty())?,
    };
    Some(format!("{asker} {uid} {}", json!([account, spec["audiences"].as_array().unwrap_or(&Vec::new())])))
}

fn claims(reply: &Value) -> Option<Value> {
    Some(claims_of(reply["status"]["token"].as_str()?.as_bytes()))
}

/// The token's own expiry, which is usually much later than the one that kubelet is told.
fn expiry(reply: &Value) -> Option<i64> {
    claims(reply)?["exp"].as_i64()
}

/// A token that names audiences of its own may be one that the API server would not take.
fn bearer(request: &Value, reply: &Value) -> Option<Identity> {
    let claims = claims(reply).filter(|_| request["spec"]["audiences"].as_array().is_none_or(Vec::is_empty))?;
    let (namespace, account) = (&claims["kubernetes.io"]["namespace"], &claims["kubernetes.io"]["serviceaccount"]);
    Some(Identity::of_account(namespace.as_str()?, account["name"].as_str()?, account["uid"].as_str()?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{cache::testing::Fixture, spelling::assert_spelled};

    #[test]
    fn it_is_stored_as_released() {
        assert_spelled::<Issued>(json!({"reply": {}, "on": 9, "identity": "node"}));
        let request = json!({"spec": {"boundObjectRef": {"kind": "Pod", "uid": "1"}, "audiences": ["a"]}});
        assert_eq!(key(&Identity::node(), "default/app", &request).unwrap(), r#"node 1 ["default/app",["a"]]"#);
    }

    #[test]
    fn an_add_on_is_told_the_true_expiry_and_has_a_limit_of_its_own() {
        use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
        let fixture = Fixture::new();
        let tokens = Tokens::start(&fixture.cache, &fixture.store);
        let (add_on, node, request) = (Identity::from_key("calico"), Identity::node(), json!({"spec": {}}));
        for (asker, lasts, is_true) in [(&add_on, 3600, true), (&add_on, -3600, false), (&node, 3600, false)] {
            let claims = BASE64_URL_SAFE_NO_PAD.encode(json!({"exp": clock::seconds() + lasts}).to_string());
            let reply = json!({"status": {"token": format!("a.{claims}.c"), "expirationTimestamp": "as issued"}});
            tokens.keep(asker, "default/plugin", &request, reply.clone(), |_| false);
            assert_eq!(tokens.replay(asker, "default/plugin", &request).unwrap() == reply, is_true);
        }
        for index in 0..200 {
            tokens.keep(&add_on, &format!("default/{index}"), &request, json!({"status": {}}), |_| false);
        }
        assert_eq!(tokens.issued.count(), ADD_ON_LIMIT + 1);
        assert!(tokens.replay(&add_on, "default/199", &request).is_some());
    }

    #[test]
    fn a_token_goes_with_its_pod_or_by_a_rule() {
        let fixture = Fixture::new();
        let tokens = Tokens::start(&fixture.cache, &fixture.store);
        let pod = |name| json!({"metadata": {"namespace": name, "name": name, "uid": name}});
        let request = |name| json!({"spec": {"boundObjectRef": {"kind": "Pod", "uid": name}}});
        let names = ["deleted", "excluded", "gone", "running"];
        fixture.list(&fixture.cache.own_pods(), 1, &names.map(pod));
        for name in names {
            let reply = json!({"status": {"token": name}});
            tokens.keep(&Identity::node(), &format!("{name}/default"), &request(name), reply, |_| false);
        }
        let replay = |name| tokens.replay(&Identity::node(), &format!("{name}/default"), &request(name));
        let left =
            || Vec::from_iter(names.into_iter().filter_map(replay).map(|reply| reply["status"]["token"].clone()));

        fixture.list(&fixture.cache.own_pods(), 2, &names.map(pod)[1..]);
        assert_eq!(left(), names[1..]);
        fixture.cache.set_rules(vec!["namespace=excluded".parse().unwrap()]);
        assert_eq!(left(), names[2..]);
        tokens.garbage_collected(&[Object::from_json(&pod("running")).unwrap()]);
        assert_eq!(left(), names[3..]);
    }
}
