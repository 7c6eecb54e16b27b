//! Tokens that the hub makes up to call its own kubelet. kubelet asks the hub whose they are, and what they may do.

use std::{collections::BTreeMap, sync::Arc};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use bytes::Bytes;
use parking_lot::Mutex;
use ring::rand::{SystemRandom, generate};

use crate::{
    api::{Encoding, Field, Part, Resource, review::Review},
    identity::digest,
};

/// The tokens of the calls under way: by digest, the user that each stands for.
#[derive(Default)]
pub struct KubeletTokens(Mutex<BTreeMap<String, String>>);

/// It is good until it is dropped.
pub struct KubeletToken {
    all: Arc<KubeletTokens>,
    pub secret: String,
}

impl Drop for KubeletToken {
    fn drop(&mut self) {
        self.all.0.lock().remove(&digest(self.secret.as_bytes()));
    }
}

impl KubeletTokens {
    /// `None` if the system has no random bytes. Each has a user of its own, since kubelet remembers a user's rights.
    pub fn issue(self: &Arc<Self>) -> Option<KubeletToken> {
        let secret = BASE64_URL_SAFE_NO_PAD.encode(generate::<[u8; 32]>(&SystemRandom::new()).ok()?.expose());
        let key = digest(secret.as_bytes());
        self.0.lock().insert(key.clone(), format!("poolhub:site:{key}"));
        Some(KubeletToken { all: Arc::clone(self), secret })
    }

    /// The reply to a review by kubelet, if it is about one of these tokens or their users.
    pub fn review(&self, resource: &Resource, encoding: Encoding, body: &Bytes) -> Option<Bytes> {
        let users = Some(self.0.lock()).filter(|users| !users.is_empty())?;
        let (review, blank) = (Review::parse(encoding, body).ok()?, Part::new(encoding, Bytes::new()));
        let status = if resource.plural == "tokenreviews" {
            let user = users.get(&digest(review.token().ok()?.as_bytes()))?;
            let user = blank.with_text(Field("username", 1), user).ok()?;
            blank.with_bool(Field("authenticated", 1), true).ok()?.with(Field("user", 2), &user).ok()?
        } else {
            let asked = Part::new(encoding, review.question().ok()?).text(Field("user", 3)).ok()?;
            users.values().find(|user| **user == asked)?;
            blank.with_bool(Field("allowed", 1), true).ok()?
        };
        review.reply(status.bytes().clone()).ok()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_token_and_its_user_count_only_during_their_call() {
        let tokens = Arc::new(KubeletTokens::default());
        let ask = |plural, spec: Value| {
            let body = json!({"spec": spec}).to_string().into();
            let reply = tokens.review(&Resource::new("", "v1", plural), Encoding::Json, &body)?;
            Some(serde_json::from_slice::<Value>(&reply).unwrap()["status"].take())
        };
        let (token, _other) = (tokens.issue().unwrap(), tokens.issue().unwrap());
        let of_token = json!({"token": token.secret});
        let of_user = json!({"user": ask("tokenreviews", of_token.clone()).unwrap()["user"]["username"]});
        assert_eq!(ask("subjectaccessreviews", of_user.clone()), Some(json!({"allowed": true})));
        assert_eq!(ask("tokenreviews", json!({"token": "guessed"})), None);
        drop(token);
        assert_eq!((ask("tokenreviews", of_token), ask("subjectaccessreviews", of_user)), (None, None));
    }
}
