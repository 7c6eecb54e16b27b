//! The commands with which an operator looks at a hub: through its management port, or on its disk.

mod cache;
mod doctor;
mod status;
pub mod text;

use std::{io, net::SocketAddr};

use bytes::Bytes;
use http::Method;
use serde_json::Value;

use crate::{
    cache::Held,
    cli::{Operation, Place},
    store::{StoreConfig, StoreKey},
    upstream::ask_plainly,
};
pub use doctor::own_pods;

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
            let status = if place.is_given == [true; 2] { None } else { status_of(hub).await.ok() };
            cache::run(hub, &locate(place, status.as_ref()), action, json).await
        }
        Operation::Doctor { place, site_registries } => {
            let status = status_of(hub).await.ok();
            doctor::run(&locate(place, status.as_ref()), status.as_ref(), &site_registries, json)
        }
    }
}

/// The body of a successful reply.
async fn ask(hub: SocketAddr, method: Method, uri: &str, body: &str) -> Result<Bytes, String> {
    match ask_plainly(hub, method, uri, body).await {
        Ok(reply) if reply.status.is_success() => Ok(reply.body),
        Ok(reply) => Err(format!("{:.300}", String::from_utf8_lossy(&reply.body).trim())),
        Err(error) => Err(format!(
            "no hub answers at {hub}: {error}. See systemctl status poolhub, or give --bind-address and --serve-port"
        )),
    }
}

pub async fn status_of(hub: SocketAddr) -> Result<Value, String> {
    let status = ask(hub, Method::GET, "/v1/status", "")
        .await
        .and_then(|body| serde_json::from_slice(&body).or(Err(String::new())));
    status.map_err(
        |cause| if cause.starts_with("no hub") { cause } else { format!("what answers at {hub} is not poolhub") },
    )
}

/// A running hub says where its store is, unless the operator has.
fn locate(Place { mut store, is_given: [directory, key] }: Place, status: Option<&Value>) -> StoreConfig {
    let told = |field: &str| status?["cache"][field].as_str().map(Into::into);
    store.directory = told("directory").filter(|_| !directory).unwrap_or(store.directory);
    store.key = told("keyFile").filter(|_| !key && !directory).map_or(store.key, StoreKey::Kept);
    store
}

pub struct Snapshot {
    pub held: Vec<Held>,
    pub damage: Vec<String>,
}

impl Snapshot {
    /// What a start would find now.
    pub fn read(store: &StoreConfig, thorough: bool) -> Result<Self, String> {
        let inspection = store.inspect(thorough).map_err(|error| {
            let advice = match error.kind() {
                io::ErrorKind::PermissionDenied => "Run this as root",
                _ => "If the hub has other settings, give its --disk-cache-path, and --root-dir or --store-key-file",
            };
            format!("cannot read the store in {}: {error}. {advice}", store.directory.display())
        })?;
        let (mut held, mut damage) = (Vec::new(), inspection.damage);
        for read in inspection.documents.iter().filter_map(Held::read) {
            held.extend(read.map_err(|name| damage.push(format!("{name} does not decode"))));
        }
        Ok(Self { held, damage })
    }
}
