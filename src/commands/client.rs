//! Asks a running hub, on its management port.

use std::{net::SocketAddr, time::Duration};

use bytes::Bytes;
use http::Method;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use crate::{
    admin::StatusReport,
    upstream::{self, Reply, ask_plainly},
};

/// For a route that the hub answers from memory.
const PROMPT_LIMIT: Duration = Duration::from_secs(3);

/// Why a hub gave no answer that can be used.
#[derive(Debug, thiserror::Error)]
pub enum Unanswered {
    #[error("no hub answers at {0}: {1}. See systemctl status poolhub, or give --bind-address and --serve-port")]
    Absent(SocketAddr, upstream::Error),
    #[error("the hub at {0} hangs, or is still starting: no answer in {PROMPT_LIMIT:?}. See journalctl -u poolhub")]
    Hangs(SocketAddr),
    #[error("what answers at {0} is not poolhub")]
    Stranger(SocketAddr),
    #[error("the status at {0} is not in a form that this poolhub knows ({1:.200}). Use the hub's own binary")]
    Unreadable(SocketAddr, String),
    /// With the hub's reason.
    #[error("{0:.300}")]
    Refused(String),
}

async fn ask_without_deadline(hub: SocketAddr, method: Method, uri: &str, body: &str) -> Result<Reply, Unanswered> {
    ask_plainly(hub, method, uri, body).await.map_err(|error| Unanswered::Absent(hub, error))
}

/// The port of a hung hub still takes connections, so only silence shows it.
async fn ask_promptly(hub: SocketAddr, method: Method, uri: &str, body: &str) -> Result<Reply, Unanswered> {
    timeout(PROMPT_LIMIT, ask_without_deadline(hub, method, uri, body)).await.unwrap_or(Err(Unanswered::Hangs(hub)))
}

/// The body of a successful reply. A POST may wait for the disk or the pool, so a hub that is seen to live gets longer.
pub async fn ask(hub: SocketAddr, method: Method, uri: &str, body: &str) -> Result<Bytes, Unanswered> {
    let reply = if method == Method::POST {
        ask_promptly(hub, Method::GET, "/v1/healthz", "").await?;
        ask_without_deadline(hub, method, uri, body).await?
    } else {
        ask_promptly(hub, method, uri, body).await?
    };
    if !reply.status.is_success() {
        return Err(Unanswered::Refused(String::from_utf8_lossy(&reply.body).trim().into()));
    }
    Ok(reply.body)
}

/// As a [`StatusReport`], or as JSON to keep what only another release knows.
pub async fn status_of<T: DeserializeOwned>(hub: SocketAddr) -> Result<T, Unanswered> {
    let reply = ask_promptly(hub, Method::GET, "/v1/status", "").await?;
    let status = serde_json::from_slice(&reply.body).ok().filter(|_| reply.status.is_success());
    let status: serde_json::Value = status.ok_or(Unanswered::Stranger(hub))?;
    T::deserialize(status).map_err(|error| Unanswered::Unreadable(hub, error.to_string()))
}

/// For a command that can go by the disk alone. A stopped hub is usual there, but one that hangs or
/// cannot be understood is news.
pub async fn status_if_any(hub: SocketAddr) -> Option<StatusReport> {
    let status = status_of(hub).await;
    if let Err(cause @ (Unanswered::Hangs(_) | Unanswered::Unreadable(..))) = &status {
        eprintln!("poolhub: warning: {cause}");
    }
    status.ok()
}
