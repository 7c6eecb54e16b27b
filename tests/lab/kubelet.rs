//! A stand-in for kubelet's heartbeat, for tests that run no containers.

use std::time::Duration;

use serde_json::json;
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{
    Lab,
    client::Client,
    objects::{NODE_LEASES, at},
};

const PERIOD: Duration = Duration::from_secs(2);

/// Keeps a Node Ready and renews its Lease, until it is dropped.
pub struct Heartbeat(#[expect(dead_code, reason = "it ends the task when it is dropped")] JoinSet<()>);

impl Heartbeat {
    /// Its clock is decades behind, as a node's may be.
    pub async fn start(lab: &Lab, client: &Client, node: &str) -> Self {
        lab.admin.post(NODE_LEASES, &json!({"metadata": {"name": node}, "spec": {"holderIdentity": node}})).await;
        let client = client.header("content-type", "application/strategic-merge-patch+json");
        let (lease, status, mut task) = (at(NODE_LEASES, node), format!("/api/v1/nodes/{node}/status"), JoinSet::new());
        task.spawn(async move {
            loop {
                let micros = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() % 1_000_000;
                let renewal = json!({"spec": {"renewTime": format!("2001-01-01T00:00:00.{micros:06}Z")}});
                let ready = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
                for (uri, patch) in [(&lease, renewal), (&status, ready)] {
                    let _ = timeout(PERIOD * 2, client.try_send("PATCH", uri, patch.to_string().into())).await;
                }
                sleep(PERIOD).await;
            }
        });
        Self(task)
    }
}
