//! The API server's last answers to TokenReviews and access reviews, so that kubelet's port and kube-rbac-proxy go on
//! admitting those whom they admitted.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    api::{Encoding, Resource, Scope},
    cache::{Cache, Observer},
    identity::{Identity, digest},
    store::{Store, Table, Urgency, base64_bytes},
    sys::clock,
};

/// Past this, whoever has asked the most loses their refusals, and then their oldest answers.
const LIMIT: usize = 1024;
const ANSWER_LIMIT: usize = 4096;
/// A right may have been revoked since. So an answer does not stand if the hub was online for this many seconds after it.
const STANDS_FOR: i64 = 24 * 3600;

/// Who asks, and what.
pub struct Question(String);

impl Question {
    /// `spec` may hold a token, so only its digest is kept.
    pub fn new(asker: &Identity, resource: &Resource, encoding: Encoding, spec: &[u8]) -> Self {
        Self(format!("{asker} {resource} {encoding:?} {}", digest(spec)))
    }
}

#[derive(Serialize, Deserialize)]
struct Answer {
    /// In the question's encoding.
    #[serde(with = "base64_bytes")]
    status: Bytes,
    is_granted: bool,
    on: i64,
}

/// The answers, by who asked and what.
pub struct Reviews {
    cache: Arc<Cache>,
    answers: Table<Answer>,
}

impl Reviews {
    /// With the answers in the store.
    pub fn start(cache: &Arc<Cache>, store: &Store) -> Arc<Self> {
        let reviews = Arc::new(Self { cache: Arc::clone(cache), answers: Table::load(store, "review") });
        reviews.rules_changed();
        cache.add_observer(&reviews);
        reviews
    }

    /// Whether the kept answer says yes.
    pub fn is_granted(&self, question: &Question) -> bool {
        self.answers.get(&question.0).is_some_and(|answer| answer.is_granted)
    }

    /// Notes what the API server has just answered.
    pub fn keep(&self, question: &Question, status: &[u8], is_granted: bool) {
        if status.len() > ANSWER_LIMIT {
            return self.answers.remove(&question.0);
        }
        // Anyone on the network can cause refusals, so new ones cost no commit.
        let urgency = match (self.is_granted(question), is_granted) {
            (true, false) => Urgency::Second,
            (false, true) => Urgency::SoonIfAffordable,
            _ => Urgency::Hour,
        };
        let answer = Answer { status: Bytes::copy_from_slice(status), is_granted, on: clock::seconds() };
        self.answers.put(&question.0, answer, urgency);
        let asker = |key: &str, _: &Answer| key.split(' ').next().unwrap_or_default().into();
        self.answers.trim_fairly(LIMIT, asker, |answer| (answer.is_granted, answer.on));
    }

    /// The status that stands offline. `last_online` is in Unix seconds.
    pub fn replay(&self, question: &Question, last_online: Option<i64>) -> Option<Bytes> {
        let answer = self.answers.get(&question.0)?;
        last_online.is_none_or(|online| online.saturating_sub(answer.on) < STANDS_FOR).then(|| answer.status.clone())
    }

    /// The API server no longer lets this caller ask.
    pub fn forget(&self, asker: &Identity, resource: &Resource) {
        self.answers.scan(&format!("{asker} {resource} ")).iter().for_each(|(key, _)| self.answers.remove(key));
    }
}

impl Observer for Reviews {
    fn rules_changed(&self) {
        self.answers.retain(|key, _| {
            let [asker, resource, ..] = Vec::from_iter(key.split(' '))[..] else { return false };
            let is_excluded =
                |resource| self.cache.policy.excludes(&Identity::from_key(asker), Some(&Scope::all(resource)));
            !resource.parse().map_or(true, is_excluded)
        });
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{cache::testing::Fixture, spelling::assert_spelled};

    fn question(spec: &str) -> Question {
        let resource = Resource::new("authentication.k8s.io", "v1", "tokenreviews");
        Question::new(&Identity::node(), &resource, Encoding::Json, spec.as_bytes())
    }

    #[test]
    fn it_is_stored_as_released() {
        assert_spelled::<Answer>(json!({"status": "e30=", "is_granted": true, "on": 9}));
        assert_eq!(question("").0, "node authentication.k8s.io/v1/tokenreviews Json 47DEQpj8HBSa-_TImW-5JCeu");
    }

    #[test]
    fn an_answer_outlasts_a_flood_of_refusals_but_not_a_day_online_or_a_rule() {
        let Fixture { cache, store, .. } = Fixture::new();
        let (reviews, valid, now) = (Reviews::start(&cache, &store), question("valid"), clock::seconds());
        reviews.keep(&valid, b"yes", true);
        (0..LIMIT * 2).for_each(|index| reviews.keep(&question(&index.to_string()), b"no", false));
        assert!(reviews.answers.count() <= LIMIT);
        assert_eq!(reviews.replay(&valid, Some(now)).unwrap(), "yes");
        assert_eq!(reviews.replay(&valid, Some(now + STANDS_FOR * 2)), None);

        cache.set_rules(vec!["resource=tokenreviews".parse().unwrap()]);
        assert_eq!(reviews.replay(&valid, Some(now)), None);
    }
}
