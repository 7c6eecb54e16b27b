//! The body of `/v1/status`. The hub writes it, and the commands read it.
//!
//! Its keys are an interface: add to them, and never rename one. A new key needs a default, since a command may meet a
//! hub of an earlier release.

use serde::{Deserialize, Serialize};

use super::bill::{Periods, Usage};
use crate::{
    enrol::CredentialReport,
    fleet::{DeltasReport, TunnelReport},
    offline::{CloudUse, MissReport},
    pods::PodsReport,
    pool::{MemberReport, Membership, Peer, RelayReport, Role, SiteLeasesReport},
    sys::retries::RetryReport,
    upstream::Via,
};

/// Everything that a hub says about itself. `docs/operations.md` explains the keys.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StatusReport {
    pub node: String,
    pub pool: String,
    pub mode: Mode,
    /// What keeps the hub from being ready.
    pub pending: Vec<String>,
    pub role: Role,
    /// Empty while nobody leads.
    pub leader: String,
    pub members: Vec<String>,
    pub membership: Membership,
    pub credential: CredentialReport,
    pub callers: CallersReport,
    pub kubelet: KubeletReport,
    /// Absent if the hub has no listener for pods.
    pub pods: Option<PodsReport>,
    pub filters: Vec<String>,
    pub cloud: CloudReport,
    /// Absent outside a pool.
    pub relay: Option<RelayReport>,
    pub peers: Vec<Peer>,
    /// Every member, this node too.
    pub site: Vec<MemberReport>,
    /// What keeps the pool from forming, or from being whole.
    pub pool_problems: Vec<String>,
    /// Absent if there are none.
    pub site_leases: Option<SiteLeasesReport>,
    /// Absent unless poolhub-manager offers one.
    pub tunnel: Option<TunnelReport>,
    /// Absent unless poolhub-manager offers them.
    pub deltas: Option<DeltasReport>,
    pub coordinator: CoordinatorReport,
    pub coordinator_conditions: CoordinatorConditions,
    pub pool_scoped_source: String,
    pub source_seconds: u64,
    pub source_since: Option<String>,
    pub cache: CacheReport,
    pub misses: Vec<MissReport>,
    pub cloud_uses: Vec<CloudUse>,
    pub retrying: Vec<RetryReport>,
    pub wan: WanReport,
    pub settings: Reloaded,
    pub log_level: String,
    pub uptime_seconds: u64,
    pub version: String,
}

/// The hub's `--working-mode`.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Edge,
    Cloud,
}

/// How the hub tells a pod on loopback from the node's own users.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CallersReport {
    pub pod_check: String,
    pub reason: Option<String>,
}

/// What the hub has seen of kubelet.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct KubeletReport {
    /// Absent if no heartbeat has passed through this hub.
    pub seconds_since_heartbeat: Option<u64>,
}

/// The link to the API servers.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CloudReport {
    pub healthy: bool,
    pub via: Via,
    pub servers: Vec<ServerHealth>,
}

/// One API server.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServerHealth {
    pub address: String,
    pub healthy: bool,
    pub problem: Option<String>,
    pub round_trip_ms: u64,
}

/// Whether the pool's coordinator can be used.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CoordinatorReport {
    /// With `--pool=auto`: the member whose coordinator is in use.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    pub healthy: bool,
    pub ready: bool,
}

/// The three conditions of a ready coordinator.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CoordinatorConditions {
    pub healthy: bool,
    pub synced: bool,
    pub uploaded: bool,
}

/// What is held, in memory and on disk.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CacheReport {
    pub collections: usize,
    /// All that counts against the budget.
    pub bytes: usize,
    pub object_bytes: usize,
    pub age_seconds: u64,
    pub corrected_pods: usize,
    #[serde(default)]
    pub held_pods: usize,
    pub spooled_events: usize,
    pub pending_amendments: usize,
    pub unsaved: usize,
    pub store_healthy: bool,
    pub store_problem: Option<String>,
    pub store_recoveries: u64,
    pub directory: Option<String>,
    /// Absent if the key was given to the hub.
    pub key_file: Option<String>,
}

/// The data bill.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WanReport {
    #[serde(flatten)]
    pub since_the_start: Usage,
    #[serde(flatten)]
    pub periods: Periods,
}

/// What came of the last reload.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Reloaded {
    pub problems: Vec<String>,
    pub need_restart: Vec<String>,
}
