//! Events of the hub's own, on its Node.

use http::Method;
use jiff::Timestamp;
use serde_json::json;

use super::Cache;
use crate::{
    api::{Encoding, transcode},
    upstream::{Call, Credential},
};

const EVENTS: &str = "/api/v1/namespaces/default/events";

impl Cache {
    /// One that cannot be sent now is spooled.
    pub async fn announce(&self, is_warning: bool, reason: &str, message: &str) {
        let now = transcode::time(Timestamp::now());
        // The UID is the name, as in kubelet's events, where kubectl describe looks for it.
        let event = json!({
            "apiVersion": "v1", "kind": "Event",
            "metadata": {"name": format!("{:.200}.{:016x}", self.node.replace('.', "-"), fastrand::u64(..)), "namespace": "default"},
            "involvedObject": {"apiVersion": "v1", "kind": "Node", "name": self.node, "uid": self.node},
            "type": if is_warning { "Warning" } else { "Normal" }, "reason": reason, "message": message,
            "source": {"component": "poolhub", "host": self.node}, "firstTimestamp": now, "lastTimestamp": now, "count": 1,
        })
        .to_string();
        let sent =
            self.cloud.heartbeat().call(&Credential::Node, Call::write(Method::POST, EVENTS, event.clone())).await;
        if !sent.is_ok_and(|reply| reply.status.is_success()) {
            let _ = self.spool.add(&Credential::Node, EVENTS.into(), Encoding::Json, event.into());
        }
    }
}
