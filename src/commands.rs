//! The commands beside the daemon. They install a hub, or look at it through its management port or on its disk.

mod cache;
mod doctor;
pub mod install;
mod status;
mod stored;
pub mod text;

use std::{io, net::SocketAddr, time::Duration};

use bytes::Bytes;
use http::Method;
use serde_json::Value;
use tokio::time::timeout;

use crate::{
    config::{Operation, StoreLocation},
    store::{StoreConfig, StoreKey},
    upstream::{Reply, ask_plainly},
};
pub use doctor::own_pods;
use stored::StoredAnswer;

/// For a route that the hub answers from memory.
const PROMPT_LIMIT: Duration = Duration::from_secs(3);

/// The problems to print. With none, the command has said why it fails.
pub type Outcome = Result<(), Vec<String>>;

pub async fn run(hub: SocketAddr, json: bool, operation: Operation) -> Outcome {
    let relay = async |method, uri: &str, body: &str| {
        ask(hub, method, uri, body)
            .await
            .map(|reply| text::print(&String::from_utf8_lossy(&reply)))
            .map_err(|cause| vec![cause])
    };
    match operation {
        Operation::Status { watch } => status::run(hub, json, watch).await,
        Operation::LogLevel(None) => relay(Method::GET, "/v1/log-level", "").await,
        Operation::LogLevel(Some(level)) => relay(Method::PUT, "/v1/log-level", &level).await,
        Operation::Kubeconfig { valid_for } => {
            relay(Method::POST, &format!("/v1/kubeconfig?seconds={}", valid_for.as_secs()), "").await
        }
        Operation::Cache(place, action) => {
            let status = if place.is_given == [true; 2] { None } else { status_if_any(hub).await };
            cache::run(hub, &locate(place, status.as_ref()), action, json).await
        }
        Operation::Doctor { place, site_registries } => {
            let status = status_if_any(hub).await;
            doctor::run(&locate(place, status.as_ref()), status.as_ref(), &site_registries, json)
        }
    }
}

/// Why a hub gave no answer that can be used.
#[derive(Debug, thiserror::Error)]
enum Unanswered {
    #[error("no hub answers at {0}: {1}. See systemctl status poolhub, or give --bind-address and --serve-port")]
    Absent(SocketAddr, crate::upstream::Error),
    #[error("the hub at {0} hangs, or is still starting: no answer in {PROMPT_LIMIT:?}. See journalctl -u poolhub")]
    Hangs(SocketAddr),
    #[error("what answers at {0} is not poolhub")]
    Stranger(SocketAddr),
}

async fn ask_without_deadline(hub: SocketAddr, method: Method, uri: &str, body: &str) -> Result<Reply, Unanswered> {
    ask_plainly(hub, method, uri, body).await.map_err(|error| Unanswered::Absent(hub, error))
}

/// The port of a hung hub still takes connections, so only silence shows it.
async fn ask_promptly(hub: SocketAddr, method: Method, uri: &str, body: &str) -> Result<Reply, Unanswered> {
    timeout(PROMPT_LIMIT, ask_without_deadline(hub, method, uri, body)).await.unwrap_or(Err(Unanswered::Hangs(hub)))
}

/// The body of a successful reply. A POST may wait for the disk or the pool, so a hub that is seen to live gets longer.
async fn ask(hub: SocketAddr, method: Method, uri: &str, body: &str) -> Result<Bytes, String> {
    let asked = async {
        if method != Method::POST {
            return ask_promptly(hub, method, uri, body).await;
        }
        ask_promptly(hub, Method::GET, "/v1/healthz", "").await?;
        ask_without_deadline(hub, method, uri, body).await
    };
    let reply = asked.await.map_err(|cause| cause.to_string())?;
    if !reply.status.is_success() {
        return Err(format!("{:.300}", String::from_utf8_lossy(&reply.body).trim()));
    }
    Ok(reply.body)
}

async fn ask_for_status(hub: SocketAddr) -> Result<Value, Unanswered> {
    let reply = ask_promptly(hub, Method::GET, "/v1/status", "").await?;
    let status = serde_json::from_slice(&reply.body).ok();
    status.filter(|_| reply.status.is_success()).ok_or(Unanswered::Stranger(hub))
}

pub async fn status_of(hub: SocketAddr) -> Result<Value, String> {
    ask_for_status(hub).await.map_err(|cause| cause.to_string())
}

/// For a command that can go by the disk alone. A stopped hub is usual there, but a hung one is news.
async fn status_if_any(hub: SocketAddr) -> Option<Value> {
    let status = ask_for_status(hub).await;
    if let Err(cause @ Unanswered::Hangs(_)) = &status {
        eprintln!("poolhub: warning: {cause}");
    }
    status.ok()
}

/// A running hub says where its store is, unless the operator has.
fn locate(
    StoreLocation { mut store, is_given: [directory, key] }: StoreLocation,
    status: Option<&Value>,
) -> StoreConfig {
    let told = |field: &str| status?["cache"][field].as_str().map(Into::into);
    store.directory = told("directory").filter(|_| !directory).unwrap_or(store.directory);
    store.key = told("keyFile").filter(|_| !key && !directory).map_or(store.key, StoreKey::File);
    store
}

pub struct Snapshot {
    pub held: Vec<StoredAnswer>,
    pub damage: Vec<String>,
}

impl Snapshot {
    /// What a start would find now.
    pub fn read(store: &StoreConfig, thorough: bool) -> Result<Self, String> {
        let inspection = crate::store::inspect(store, thorough).map_err(|error| {
            let advice = match error.kind() {
                io::ErrorKind::PermissionDenied => "Run this as root",
                _ => "If the hub has other settings, give its --disk-cache-path, and --root-dir or --store-key-file",
            };
            format!("cannot read the store in {}: {error}. {advice}", store.directory.display())
        })?;
        let (mut held, mut damage) = (Vec::new(), inspection.damage);
        for read in inspection.documents.iter().filter_map(StoredAnswer::read) {
            held.extend(read.map_err(|name| damage.push(format!("{name} does not decode"))));
        }
        Ok(Self { held, damage })
    }
}
