//! The commands beside the daemon. They install a hub, or look at it through its management port or on its disk.

mod cache;
mod client;
mod cni;
mod doctor;
mod given_servers;
pub mod install;
mod status;
mod stored;
pub mod text;

use std::net::SocketAddr;

use http::Method;

use crate::{
    admin::StatusReport,
    config::{Operation, StoreLocation},
    store::{StoreConfig, StoreKey},
    sys::problems::Problems,
};
use client::{ask, status_if_any};

/// How a command ended.
pub type Outcome = Result<(), Problems>;

/// Runs a command that looks at the hub whose management port is `hub`.
pub async fn run(hub: SocketAddr, json: bool, operation: Operation) -> Outcome {
    let relay = async |method, uri: &str, body: &str| {
        text::print(&String::from_utf8_lossy(&ask(hub, method, uri, body).await?));
        Ok(())
    };
    match operation {
        Operation::Status { watch } => status::run(hub, json, watch).await,
        Operation::LogLevel(None) => relay(Method::GET, "/v1/log-level", "").await,
        Operation::LogLevel(Some(level)) => relay(Method::PUT, "/v1/log-level", &level).await,
        Operation::Kubeconfig { valid_for } => {
            relay(Method::POST, &format!("/v1/kubeconfig?seconds={}", valid_for.as_secs()), "").await
        }
        Operation::Cache(place, action) => {
            let status = if place.is_directory_given && place.is_key_given { None } else { status_if_any(hub).await };
            cache::run(hub, &locate(place, status.as_ref()), action, json).await
        }
        Operation::Doctor { place, site_registries } => {
            let status = status_if_any(hub).await;
            doctor::run(&locate(place, status.as_ref()), status.as_ref(), &site_registries, json).await
        }
    }
}

/// A running hub says where its store is, unless the operator has.
fn locate(place: StoreLocation, status: Option<&StatusReport>) -> StoreConfig {
    let mut store = place.store;
    let Some(status) = status.filter(|_| !place.is_directory_given) else { return store };
    if let Some(directory) = &status.cache.directory {
        store.directory = directory.into();
    }
    if let Some(file) = status.cache.key_file.as_ref().filter(|_| !place.is_key_given) {
        store.key = StoreKey::File(file.into());
    }
    store
}
