//! The last real service account token of each pod, so that its volume mounts after an offline reboot.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    api::{Resource, Scope, transcode},
    identity::Identity,
    store::{Store, Table, Urgency},
};

/// Past this the oldest tokens go, the node's last.
const LIMIT: usize = 4096;
/// kubelet asks again for a token that is this close to its expiry, each time it syncs the pod.
const OFFLINE_LIFE: SignedDuration = SignedDuration::from_secs(60);

#[derive(Serialize, Deserialize)]
struct Issued {
    /// The API server's TokenRequest.
    reply: Value,
    on: i64,
}

pub struct Tokens(Table<Issued>);

impl Tokens {
    pub(super) fn load(store: &Store) -> Self {
        Self(Table::load(store, "token"))
    }

    /// Keeps the answer to a request for a token that is bound to a pod. `account` is its key.
    pub fn keep(&self, asker: &Identity, account: &str, request: &Value, reply: Value) {
        let Some(key) = key(asker, account, request) else { return };
        let now = Timestamp::now().as_second();
        let outlasts_the_delay =
            self.0.get(&key).and_then(|old| expiry(&old.reply)).is_some_and(|expiry| expiry > now + 7200);
        self.0.put(&key, Issued { reply, on: now }, if outlasts_the_delay { Urgency::Hour } else { Urgency::Second });
        self.0.trim(LIMIT, |_| 1, |key, issued| (key.starts_with("node "), issued.on));
    }

    pub fn replay(&self, asker: &Identity, account: &str, request: &Value) -> Option<Value> {
        let mut reply = self.0.get(&key(asker, account, request)?)?.reply.clone();
        let expiry = transcode::time(Timestamp::now().checked_add(OFFLINE_LIFE).ok()?);
        reply.get_mut("status")?.as_object_mut()?.insert("expirationTimestamp".into(), expiry.into());
        Some(reply)
    }

    /// `keep` is given each token's pod UID and account.
    pub(super) fn retain(&self, keep: impl Fn(&str, &Scope) -> bool) {
        self.0.retain(|key, _| {
            let [_, uid, rest] = Vec::from_iter(key.splitn(3, ' '))[..] else { return false };
            let account = serde_json::from_str::<(String, Value)>(rest).unwrap_or_default().0;
            let (namespace, name) = account.split_once('/').unwrap_or_default();
            keep(uid, &Scope::named(Resource::new("", "v1", "serviceaccounts"), namespace, name))
        });
    }
}

fn key(asker: &Identity, account: &str, request: &Value) -> Option<String> {
    let spec = &request["spec"];
    let uid = spec["boundObjectRef"]["uid"].as_str().filter(|_| spec["boundObjectRef"]["kind"] == "Pod")?;
    Some(format!("{asker} {uid} {}", json!([account, spec["audiences"].as_array().unwrap_or(&Vec::new())])))
}

/// The token's own expiry, which is usually much later than the one that kubelet is told.
fn expiry(reply: &Value) -> Option<i64> {
    let claims = BASE64_URL_SAFE_NO_PAD.decode(reply["status"]["token"].as_str()?.split('.').nth(1)?).ok()?;
    serde_json::from_slice::<Value>(&claims).ok()?["exp"].as_i64()
}
