//! Events created or patched while offline, delivered in order with their senders' credentials.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use http::{Method, StatusCode};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tracing::warn;

use super::{RecentEvents, sender::Sender};
use crate::{
    api::{Encoding, Status, Target},
    cache::Cache,
    store::{Store, Table, Urgency, base64_bytes},
    sys::{retries::Retry, tasks::Tasks},
    upstream::{Call, Credential},
};

const COUNT_LIMIT: usize = 2000;
const BYTE_LIMIT: usize = 4 << 20;
/// Further room, for the Events that record a use of a pod on site. Without its Event a use is refused.
const RESERVED_COUNT: usize = 1000;
const RETRY: Duration = Duration::from_secs(5);
/// An event that the API server fails this often must not hold up the rest.
const ATTEMPTS: u32 = 12;
const FULL: &str = "the API server is unreachable, and the spool of events is full";
const DELIVER: &str = "deliver a spooled event";

#[derive(Serialize, Deserialize)]
struct Spooled {
    uri: String,
    encoding: Encoding,
    #[serde(with = "base64_bytes")]
    body: Bytes,
    sender: Sender,
    /// The media type of a patch, if this is one. `uri` is then the event's own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    patch_type: Option<String>,
}

impl Spooled {
    fn content_type(&self) -> &str {
        self.patch_type.as_deref().unwrap_or(self.encoding.media_type())
    }
}

/// Whether this many events of this size fit into a fraction of the spool.
fn fits<'a>(events: impl Iterator<Item = &'a Spooled>, fraction: usize) -> bool {
    let (count, bytes) =
        events.fold((0, 0), |(count, bytes), event| (count + 1, bytes + event.uri.len() + event.body.len()));
    count <= COUNT_LIMIT / fraction && bytes <= BYTE_LIMIT / fraction
}

/// The fields that a patch sets, by their paths.
fn fields_of(patch: &[u8]) -> Vec<String> {
    fn walk(value: &serde_json::Value, path: String, found: &mut Vec<String>) {
        match value.as_object() {
            Some(members) => members.iter().for_each(|(name, value)| walk(value, format!("{path}/{name}"), found)),
            None => found.push(path),
        }
    }
    let mut found = Vec::new();
    walk(&serde_json::from_slice(patch).unwrap_or_default(), String::new(), &mut found);
    found
}

/// The Events that wait on disk for the cloud.
pub struct Spool {
    cache: Arc<Cache>,
    /// By a sequence number in fixed-width hex.
    events: Table<Spooled>,
    /// No number is used twice in a run, since the event that had it may be on its way.
    last: AtomicU64,
    added: Notify,
}

impl Spool {
    /// With the Events in the store. Its task delivers them whenever the cloud is up.
    pub fn start(cache: &Arc<Cache>, store: &Store, tasks: &Tasks) -> Arc<Self> {
        let spool = Arc::new(Self {
            cache: Arc::clone(cache),
            events: Table::load(store, "event"),
            last: AtomicU64::default(),
            added: Notify::new(),
        });
        tasks.spawn(Arc::clone(&spool).deliver_events());
        spool
    }

    /// How many Events wait.
    pub fn count(&self) -> usize {
        self.events.count()
    }

    /// Tells `recent` of the Events that wait, which after a restart it does not know.
    pub fn recall_into(&self, recent: &RecentEvents) {
        for (_, event) in self.events.scan("") {
            let Some(Ok(Some(target))) = event.uri.parse().ok().map(|uri| Target::parse(&Method::POST, &uri)) else {
                continue;
            };
            recent.note(&target, event.content_type(), &event.body, event.sender == Sender::Node);
        }
    }

    /// Spools the create of an Event. The error is the sender's answer.
    pub fn add(&self, credential: &Credential, uri: String, encoding: Encoding, body: Bytes) -> Result<(), Status> {
        self.push(Spooled { uri, encoding, body, sender: Sender::of(credential), patch_type: None }, |_, _| false)
    }

    /// As [`Self::add`], for a small Event of the hub's that others must not crowd out.
    pub fn add_reserved(&self, uri: String, body: Bytes) -> Result<(), Status> {
        if self.count() >= COUNT_LIMIT + RESERVED_COUNT {
            return Err(Status::unavailable(FULL));
        }
        self.append(Spooled { uri, encoding: Encoding::Json, body, sender: Sender::Node, patch_type: None });
        Ok(())
    }

    /// A recorder patches an event's count each time that it recurs, so a patch replaces the earlier
    /// ones that set no other fields.
    pub fn add_patch(&self, credential: &Credential, uri: String, patch_type: &str, body: Bytes) -> Result<(), Status> {
        let fields = fields_of(&body);
        let replaces = |new: &Spooled, old: &Spooled| {
            let is_alike = old.uri == new.uri && old.sender == new.sender && old.patch_type.is_some();
            is_alike && fields_of(&old.body).iter().all(|field| fields.contains(field))
        };
        let (sender, patch_type) = (Sender::of(credential), Some(patch_type.into()));
        self.push(Spooled { uri, encoding: Encoding::Json, body, sender, patch_type }, replaces)
    }

    /// One token may fill a quarter of the spool, and all of them together half. The events that this one
    /// `replaces` go only if it is taken.
    fn push(&self, event: Spooled, replaces: impl Fn(&Spooled, &Spooled) -> bool) -> Result<(), Status> {
        let waiting = self.events.scan("");
        let (replaced, kept): (Vec<_>, Vec<_>) = waiting.iter().partition(|(_, old)| replaces(&event, old));
        let all = || kept.iter().map(|(_, event)| &**event).chain([&event]);
        let is_within_share = event.sender == Sender::Node
            || (fits(all().filter(|other| other.sender == event.sender), 4)
                && fits(all().filter(|other| other.sender != Sender::Node), 2));
        if !fits(all(), 1) || !is_within_share {
            return Err(Status::unavailable(FULL));
        }
        self.append(event);
        replaced.iter().for_each(|(key, _)| self.events.remove(key));
        Ok(())
    }

    fn append(&self, event: Spooled) {
        let last = self.events.scan("").last().and_then(|(key, _)| u64::from_str_radix(key, 16).ok()).unwrap_or(0);
        let number = self.last.fetch_max(last, Relaxed).max(last).saturating_add(1);
        self.last.store(number, Relaxed);
        self.events.put(&format!("{number:016x}"), event, Urgency::Second);
        self.added.notify_one();
    }

    /// An event keeps its name, so one that is sent twice is created once.
    async fn deliver_events(self: Arc<Self>) {
        loop {
            for (key, event) in self.events.scan("") {
                self.deliver(&key, &event).await;
                self.events.remove(&key);
            }
            self.added.notified().await;
        }
    }

    async fn deliver(&self, key: &str, event: &Spooled) {
        let cloud = self.cache.cloud();
        let credential = event.sender.credential();
        let (mut attempts, retry) = (0, Retry::default());
        loop {
            cloud.until_up().await;
            // Another cluster must get neither the event nor its sender's token.
            // Nor may an expired node certificate cost the events.
            if !cloud.state().accepts_node || self.cache.history.check(&self.cache).await.is_err() {
                retry.failed(DELIVER, "the API server does not answer the node's own requests");
                tokio::time::sleep(RETRY).await;
                continue;
            }
            if self.events.get(key).is_none() {
                return;
            }
            let method = if event.patch_type.is_some() { Method::PATCH } else { Method::POST };
            let content_type = event.content_type();
            let sent =
                cloud.call(&credential, Call { content_type, ..Call::write(method, &event.uri, event.body.clone()) });
            if let Ok(reply) = sent.await.inspect_err(|error| retry.failed(DELIVER, error)) {
                attempts += 1;
                if reply.status.is_success() || reply.status == StatusCode::CONFLICT {
                    return;
                }
                let may_pass = reply.status.is_server_error() || reply.status == StatusCode::TOO_MANY_REQUESTS;
                if !may_pass || attempts == ATTEMPTS {
                    return warn!(uri = event.uri, answer = reply.message(), "dropping a spooled event");
                }
                retry.failed(DELIVER, reply.message());
            }
            tokio::time::sleep(RETRY).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use http::HeaderValue;
    use serde_json::json;

    use super::*;
    use crate::{cache::testing::Fixture, spelling::assert_spelled};

    #[test]
    fn it_is_stored_as_released() {
        for sender in [json!("Node"), json!({"Token": "dA=="}), json!("Anonymous")] {
            let mut event = json!({"uri": "/api/v1/events", "encoding": "Json", "body": "e30=", "sender": sender});
            assert_spelled::<Spooled>(event.clone());
            event["patch_type"] = json!("application/merge-patch+json");
            assert_spelled::<Spooled>(event);
        }
    }

    fn spool() -> Arc<Spool> {
        let Fixture { cache, store, tasks, .. } = Fixture::new();
        Spool::start(&cache, &store, &tasks)
    }

    #[tokio::test]
    async fn callers_leave_half_of_the_spool_to_the_node() {
        let spool = spool();
        let fill = |credential: Credential| {
            let add = || spool.add(&credential, String::new(), Encoding::Json, vec![0; BYTE_LIMIT / 16].into()).ok();
            std::iter::from_fn(add).count()
        };
        let callers = ["a", "b", "c"].map(|token| fill(Credential::caller(HeaderValue::from_static(token))));
        assert_eq!((callers, fill(Credential::Node)), ([4, 4, 0], 8));
    }

    #[tokio::test]
    async fn a_patch_that_does_not_fit_leaves_the_one_before_it() {
        let spool = spool();
        let patch = |message: &str| {
            let body = json!({"message": message}).to_string();
            spool.add_patch(&Credential::Node, "/e".into(), "application/merge-patch+json", body.into())
        };
        patch("short").unwrap();
        assert!(patch(&"m".repeat(BYTE_LIMIT)).is_err());
        assert_eq!(spool.count(), 1);
    }

    #[tokio::test]
    async fn a_patch_replaces_those_that_set_no_other_field() {
        let spool = spool();
        let patches = [r#"{"count":2,"message":"m"}"#, r#"{"count":3}"#, r#"{"count":4}"#];
        for patch in patches {
            spool.add_patch(&Credential::Node, "/e".into(), "application/merge-patch+json", patch.into()).unwrap();
        }
        let waiting = Vec::from_iter(spool.events.scan("").into_iter().map(|(_, event)| event.body.clone()));
        assert_eq!(waiting, [patches[0], patches[2]]);
    }
}
