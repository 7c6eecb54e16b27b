//! Tells the cloud when the store fails: in Events, and in the Node's `Autonomy` condition.

use std::{sync::Arc, time::Duration};

use http::Method;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::events::{EventRecorder, EventType};
use crate::{
    api::{Resource, transcode},
    cache::{Cache, Source},
    store::Store,
    sys::{
        retries::Retry,
        tasks::{Tasks, beat},
    },
    upstream::{Call, Credential, Error},
};

const REVIEW: Duration = Duration::from_secs(10);
const CONDITION: &str = "Autonomy";

/// The status, reason and message that the condition should have, if it must be written. A healthy
/// node that has never had one gets none, unless it asks for autonomy as on OpenYurt.
fn wanted(node: &Value, problem: Option<&str>) -> Option<[String; 3]> {
    let annotations = &node["metadata"]["annotations"];
    let is_annotated = annotations["node.beta.openyurt.io/autonomy"] == "true"
        || annotations["node.openyurt.io/autonomy-duration"].is_string();
    let is_enabled = is_annotated && node["metadata"]["labels"]["openyurt.io/is-edge-worker"] != "false";
    let present =
        node["status"]["conditions"].as_array().into_iter().flatten().find(|condition| condition["type"] == CONDITION);
    let (status, reason, message) = match problem {
        Some(problem) => ("Unknown", "cache failed", problem),
        None if is_enabled => ("True", "autonomy enabled successfully", "The cache works."),
        None => present
            .map(|_| ("False", "autonomy disabled", "The cache works; the node is not annotated for autonomy."))?,
    };
    let is_current = present.is_some_and(|present| present["status"] == status && present["reason"] == reason);
    (!is_current).then(|| [status, reason, message].map(String::from))
}

/// The task that reports the store's health.
pub struct AutonomyCondition {
    cache: Arc<Cache>,
    store: Store,
    events: Arc<EventRecorder>,
}

impl AutonomyCondition {
    /// It runs until `tasks` stop.
    pub fn start(cache: &Arc<Cache>, store: &Store, events: &Arc<EventRecorder>, tasks: &Tasks) {
        tasks.spawn(Self { cache: Arc::clone(cache), store: store.clone(), events: Arc::clone(events) }.run());
    }

    async fn run(self) {
        let mut health = self.store.watch_health();
        let mut announced = false;
        let mut recoveries = 0;
        // The state and the Node's version for which the condition is right.
        let mut settled = None;
        let retry = Retry::default();
        loop {
            let now = health.borrow_and_update().clone();
            let is_failing = now.problem.is_some();
            if std::mem::replace(&mut announced, is_failing) != is_failing {
                self.record_health(now.problem.as_deref()).await;
            }
            if std::mem::replace(&mut recoveries, now.recoveries) < now.recoveries {
                let message = "The cache on disk was damaged, and has been written again.";
                self.events.record(EventType::Warning, "CacheDamaged", message).await;
            }
            let followed = self.cache.entry(&self.cache.own_node()).filter(|entry| entry.source() != Source::Cache);
            let held = followed.and_then(|entry| entry.collection.get(self.cache.node()));
            let state = Some((is_failing, held.as_ref().map_or(0, |node| node.version())));
            if !self.cache.cloud().is_up() {
                retry.clear();
            } else if state != settled {
                let written = self.set_condition(held.and_then(|node| node.to_json().ok()), now.problem).await;
                settled = retry.check("write the Node's Autonomy condition", written).and(state).or(settled);
            }
            tokio::select! { () = beat(REVIEW) => {}, _ = health.changed() => {} }
        }
    }

    async fn record_health(&self, problem: Option<&str>) {
        match problem {
            Some(problem) => {
                let message = format!("Changes would not survive a restart: {problem}");
                self.events.record(EventType::Warning, "CacheFailed", &message).await;
            }
            None => {
                self.events.record(EventType::Normal, "CacheRecovered", "The cache is written to disk again.").await
            }
        }
    }

    /// Fails if it must be tried again.
    async fn set_condition(&self, held: Option<Value>, problem: Option<String>) -> Result<(), Error> {
        let path = Resource::nodes().path_of("", self.cache.node());
        let node = match held {
            Some(node) => node,
            None => self.cache.cloud().call(&Credential::Node, Call::get(&path)).await?.json()?,
        };
        let Some([status, reason, message]) = wanted(&node, problem.as_deref()) else { return Ok(()) };
        let now = transcode::time(Timestamp::now());
        let condition = json!({"type": CONDITION, "status": status, "reason": reason, "message": message,
            "lastHeartbeatTime": now, "lastTransitionTime": now});
        let (uri, patch) = (format!("{path}/status"), json!({"status": {"conditions": [condition]}}).to_string());
        let call =
            Call { content_type: "application/strategic-merge-patch+json", ..Call::write(Method::PATCH, &uri, patch) };
        let reply = self.cache.cloud().call(&Credential::Node, call).await?;
        if reply.status.is_server_error() { Err(Error::Failed(reply.message())) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_condition_is_written_only_when_it_changes() {
        let status = |node: &Value, problem| wanted(node, problem).map(|[status, ..]| status);
        let mut node = json!({});
        assert_eq!([status(&node, None), status(&node, Some("full"))], [None, Some("Unknown".into())]);
        node["status"]["conditions"] = json!([{"type": "Autonomy", "status": "Unknown", "reason": "cache failed"}]);
        assert_eq!([status(&node, None), status(&node, Some("fuller"))], [Some("False".into()), None]);
        node["metadata"]["annotations"] = json!({"node.beta.openyurt.io/autonomy": "true"});
        assert_eq!(status(&node, None).unwrap(), "True");
        node["metadata"]["labels"] = json!({"openyurt.io/is-edge-worker": "false"});
        assert_eq!(status(&node, None).unwrap(), "False");
    }
}
