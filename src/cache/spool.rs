//! Events created while offline, delivered in order with their senders' credentials.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderValue, Method, StatusCode};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tracing::warn;

use super::Cache;
use crate::{
    api::{Encoding, Status},
    store::{Store, Table, Urgency, base64_bytes},
    upstream::{Call, Credential},
};

const COUNT_LIMIT: usize = 2000;
const BYTE_LIMIT: usize = 4 << 20;
const RETRY: Duration = Duration::from_secs(5);
/// An event that the API server fails this often must not hold up the rest.
const ATTEMPTS: u32 = 12;

#[derive(Serialize, Deserialize)]
enum Sender {
    Node,
    Token(#[serde(with = "base64_bytes")] Bytes),
    Anonymous,
}

#[derive(Serialize, Deserialize)]
struct Spooled {
    uri: String,
    encoding: Encoding,
    #[serde(with = "base64_bytes")]
    body: Bytes,
    sender: Sender,
}

pub struct Spool {
    /// By a sequence number in fixed-width hex.
    events: Table<Spooled>,
    added: Notify,
}

impl Spool {
    pub(super) fn load(store: &Store) -> Self {
        Self { events: Table::load(store, "event"), added: Notify::new() }
    }

    pub fn count(&self) -> usize {
        self.events.count()
    }

    pub fn add(&self, credential: &Credential, uri: String, encoding: Encoding, body: Bytes) -> Result<(), Status> {
        let waiting = self.events.scan("");
        if waiting.len() >= COUNT_LIMIT
            || waiting.iter().map(|(_, event)| event.body.len()).sum::<usize>() + body.len() > BYTE_LIMIT
        {
            return Err(Status::unavailable("the API server is unreachable, and the spool of events is full"));
        }
        let sender = match credential {
            Credential::Node => Sender::Node,
            Credential::Caller(token) => Sender::Token(Bytes::copy_from_slice(token.as_bytes())),
            Credential::None => Sender::Anonymous,
        };
        let last = waiting.last().and_then(|(key, _)| u64::from_str_radix(key, 16).ok()).unwrap_or(0);
        self.events.put(
            &format!("{:016x}", last.saturating_add(1)),
            Spooled { uri, encoding, body, sender },
            Urgency::Second,
        );
        self.added.notify_one();
        Ok(())
    }
}

impl Cache {
    /// An event keeps its name, so one that is sent twice is created once.
    pub(super) async fn deliver_events(self: Arc<Self>) {
        loop {
            for (key, event) in self.spool.events.scan("") {
                self.deliver(&key, &event).await;
                self.spool.events.remove(&key);
            }
            self.spool.added.notified().await;
        }
    }

    async fn deliver(&self, key: &str, event: &Spooled) {
        let cloud = &self.cloud;
        let credential = match &event.sender {
            Sender::Node => Credential::Node,
            Sender::Token(token) => HeaderValue::from_bytes(token).map_or(Credential::None, Credential::caller),
            Sender::Anonymous => Credential::None,
        };
        let mut attempts = 0;
        loop {
            cloud.until_up().await;
            // Another cluster must get neither the event nor its sender's token.
            // Nor may an expired node certificate cost the events.
            if !cloud.state().accepts_node || self.check_history().await.is_err() {
                tokio::time::sleep(RETRY).await;
                continue;
            }
            if self.spool.events.get(key).is_none() {
                return;
            }
            let call = Call {
                content_type: event.encoding.media_type(),
                ..Call::write(Method::POST, &event.uri, event.body.clone())
            };
            if let Ok(reply) = cloud.call(&credential, call).await {
                attempts += 1;
                if reply.status.is_success() || reply.status == StatusCode::CONFLICT {
                    return;
                }
                let may_pass = reply.status.is_server_error() || reply.status == StatusCode::TOO_MANY_REQUESTS;
                if !may_pass || attempts == ATTEMPTS {
                    return warn!(uri = event.uri, answer = reply.message(), "dropping a spooled event");
                }
            }
            tokio::time::sleep(RETRY).await;
        }
    }
}
