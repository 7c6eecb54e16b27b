//! Events of the hub's own, on its Node and its Pods.

use std::sync::Arc;

use http::Method;
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::{
    api::{Encoding, Object, Status, Target, transcode},
    offline::{RecentEvents, Spool},
    upstream::{Call, Credential, Link},
};

/// An Event's `type`.
#[derive(Debug, Clone, Copy, serde::Serialize)]
pub enum EventType {
    Normal,
    Warning,
}

/// Creates the hub's Events, and spools them while it is offline.
pub struct EventRecorder {
    node: String,
    cloud: Arc<Link>,
    spool: Arc<Spool>,
    recent: Arc<RecentEvents>,
}

impl EventRecorder {
    pub fn new(node: &str, cloud: &Link, spool: &Arc<Spool>, recent: &Arc<RecentEvents>) -> Self {
        Self { node: node.into(), cloud: cloud.heartbeat(), spool: Arc::clone(spool), recent: Arc::clone(recent) }
    }

    /// An event that cannot be sent now is spooled.
    pub async fn record(&self, event_type: EventType, reason: &str, message: &str) {
        let (uri, event) = (events_of("default"), event(&self.node, event_type, reason, message).to_string());
        self.note(&uri, &event);
        let sent = self.cloud.call(&Credential::Node, Call::write(Method::POST, &uri, event.clone())).await;
        if !sent.is_ok_and(|reply| reply.status.is_success()) {
            let _ = self.spool.add(&Credential::Node, uri, Encoding::Json, event.into());
        }
    }

    /// Spools an Event on a Pod, so that it reaches the cloud now or later. It fails if the spool is full.
    pub fn record_on_pod(&self, pod: &Object, reason: &str, message: &str) -> Result<(), Status> {
        let mut event = event(&self.node, EventType::Normal, reason, message);
        event["metadata"]["namespace"] = json!(pod.namespace());
        event["involvedObject"] = json!({
            "apiVersion": "v1", "kind": "Pod", "namespace": pod.namespace(), "name": pod.name(), "uid": pod.uid(),
        });
        let (uri, event) = (events_of(pod.namespace()), event.to_string());
        self.spool.add_reserved(uri.clone(), event.clone().into())?;
        self.note(&uri, &event);
        Ok(())
    }

    fn note(&self, uri: &str, event: &str) {
        if let Some(Ok(Some(target))) = uri.parse().ok().map(|uri| Target::parse(&Method::POST, &uri)) {
            self.recent.note(&target, Encoding::Json.media_type(), event.as_bytes(), true);
        }
    }
}

fn events_of(namespace: &str) -> String {
    format!("/api/v1/namespaces/{namespace}/events")
}

fn event(node: &str, event_type: EventType, reason: &str, message: &str) -> Value {
    let now = transcode::time(Timestamp::now());
    let stem = format!("{:.200}", node.replace('.', "-"));
    let name = format!("{}.{:016x}", stem.trim_end_matches('-'), fastrand::u64(..));
    let event_type = match event_type {
        EventType::Normal => "Normal",
        EventType::Warning => "Warning",
    };
    // The UID is the name, as in kubelet's events, where kubectl describe looks for it.
    json!({
        "apiVersion": "v1", "kind": "Event", "metadata": {"name": name, "namespace": "default"},
        "involvedObject": {"apiVersion": "v1", "kind": "Node", "name": node, "uid": node},
        "type": event_type, "reason": reason, "message": message,
        "source": {"component": "poolhub", "host": node}, "firstTimestamp": now, "lastTimestamp": now, "count": 1,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{api::is_subdomain, cache::testing::Fixture};

    #[test]
    fn the_longest_node_name_gives_a_valid_event_name() {
        let node = format!("{}.{}", "a".repeat(199), "b".repeat(53));
        let event = event(&node, EventType::Warning, "Reason", "text");
        assert!(is_subdomain(event["metadata"]["name"].as_str().unwrap()));
        assert_eq!([&event["involvedObject"]["uid"], &event["type"]], [&*node, "Warning"]);
    }

    #[tokio::test]
    async fn an_event_that_cannot_be_sent_is_spooled() {
        let Fixture { cache, cloud, store, tasks } = Fixture::new();
        let spool = Spool::start(&cache, &store, &tasks);
        EventRecorder::new("n1", &cloud, &spool, &Arc::default()).record(EventType::Normal, "Reason", "text").await;
        assert_eq!(spool.count(), 1);

        while spool.add(&Credential::Node, events_of("a"), Encoding::Json, "x".repeat(40_000).into()).is_ok() {}
        while spool.add(&Credential::Node, events_of("a"), Encoding::Json, "x".repeat(100).into()).is_ok() {}
        let pod = Object::from_json(&json!({"metadata": {"namespace": "a", "name": "p"}})).unwrap();
        assert!(
            EventRecorder::new("n1", &cloud, &spool, &Arc::default()).record_on_pod(&pod, "SiteLogs", "text").is_ok()
        );
    }
}
