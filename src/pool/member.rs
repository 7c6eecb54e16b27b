//! One hub's part in its pool: it follows a coordinator, stands for election, and mirrors while it leads.

pub mod advertiser;
pub mod client;
pub mod election;
pub mod elector;
pub mod finder;
pub mod liveness;
pub mod mirror;
pub mod peers;
pub mod readiness;
pub mod service;
pub mod state_follower;
pub mod upload;

use std::sync::Arc;

use super::relay::{TunnelDialer, carrier::Carrier};
use crate::{cache::Cache, identity::PoolTrust};

/// The parts of a hub that has joined.
#[derive(Clone)]
pub struct Member {
    pub client: client::Client,
    pub cache: Arc<Cache>,
    pub trust: PoolTrust,
    pub peers: Arc<peers::Peers>,
    /// With `--pool=auto`.
    pub finder: Option<Arc<finder::Finder>>,
    pub by_service: Arc<service::ServiceDialer>,
    pub asker: Arc<TunnelDialer>,
    pub carrier: Arc<Carrier>,
}
