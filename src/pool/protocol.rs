//! What hubs and their coordinator say to each other. A pool may mix releases, so every spelling here stays.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    sync::LazyLock,
    time::Duration,
};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::api::{LeasePattern, Resource, endpoints::ReportsByPod};

/// Where a member asks for the coordinator's state.
pub const STATE_PATH: &str = "/poolhub/v1/state";
/// Where the leader writes pool-scoped resources.
pub const MIRROR_PATH: &str = "/poolhub/v1/mirror";
/// Where a member uploads its node's objects.
pub const UPLOAD_PATH: &str = "/poolhub/v1/upload";
/// Where a member sends its endpoint corrections.
pub const CORRECTIONS_PATH: &str = "/poolhub/v1/corrections";
/// Where a member asks for a reader's certificate.
pub const READER_PATH: &str = "/poolhub/v1/reader";
/// Where a member greets another's coordinator, to learn whether it answers.
pub const HELLO_PATH: &str = "/poolhub/v1/hello";
/// Where a member asks for the authority's term, and joins it. The Kubernetes paths of site Leases are below it.
pub const SITE_LEASES_PATH: &str = "/poolhub/v1/site-leases";
/// On the port for peers: the Events that a hub has lately passed on.
pub const EVENTS_PATH: &str = "/poolhub/v1/events";
/// On a request that is passed on: the node that asked for its client's kubeconfig.
pub const READER_HEADER: &str = "x-poolhub-reader";
/// On a request for a site Lease: the term that its hub has joined.
pub const TERM_HEADER: &str = "x-poolhub-term";
/// And for how many milliseconds no hub has changed its patterns.
pub const SETTLED_HEADER: &str = "x-poolhub-settled";
/// On every reply: which run of which coordinator gave it.
pub const INSTANCE_HEADER: &str = "x-poolhub-instance";

/// The Lease by which the leader says that the coordinator's data is current.
pub const SYNC_LEASE: LeaseName<&str> = LeaseName { namespace: "kube-system", name: "leader-informer-sync" };
/// How often the leader renews the Lease that vouches for the mirror.
pub const SYNC_RENEWAL: Duration = Duration::from_secs(10);
/// A mirror that has not been vouched for this long is not ready.
pub const SYNC_STALE_AFTER: Duration = Duration::from_secs(30);
/// On that Lease: the resources that the leader mirrors, separated by commas.
pub const SYNC_RESOURCES: &str = "poolhub.io/resources";

/// The namespace of the peer Leases, each named after its node.
pub const PEER_NAMESPACE: &str = "poolhub-peers";

/// On the Node whose coordinator serves the site Leases. No kubelet may set it.
pub const AUTHORITY_LABEL: &str = "node-restriction.kubernetes.io/site-leases";
/// Unless its Node names another.
pub const KUBELET_PORT: u16 = 10250;

/// Tells two values apart without sending either.
pub fn digest(value: &impl Serialize) -> u32 {
    crc32fast::hash(&serde_json::to_vec(value).unwrap_or_default())
}

/// Names this process. It is never 0.
pub fn run_id() -> u64 {
    static RUN: LazyLock<u64> = LazyLock::new(|| fastrand::u64(1..));
    *RUN
}

/// The answer to a greeting.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Hello {
    pub run: u64,
    pub is_auto: bool,
    /// Where the one who answers takes each member to be.
    pub addresses: BTreeMap<String, Vec<IpAddr>>,
}

/// One process that acts as a member.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Machine {
    pub run: u64,
    pub address: IpAddr,
}

/// What an authority for site Leases says of its term.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TermReport {
    pub id: String,
    /// The node whose coordinator answers.
    pub node: String,
    /// Whether the term is in etcd.
    pub is_shared: bool,
    /// The members that have not joined, until the term is granted.
    pub waiting_for: Option<Vec<String>>,
}

/// A Lease's namespace and name.
#[derive(Debug, Clone)]
pub struct LeaseName<S = String> {
    pub namespace: S,
    pub name: S,
}

/// What the election reads of a Lease.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Record {
    /// Empty if the Lease is free.
    pub holder: String,
    pub duration: Duration,
    pub transitions: u64,
    /// What a write must name to succeed. Empty to create the Lease.
    pub version: String,
}

impl Record {
    /// A field that is missing is empty, or 0.
    pub fn of(lease: &serde_json::Value) -> Self {
        let spec = &lease["spec"];
        Self {
            holder: spec["holderIdentity"].as_str().unwrap_or_default().into(),
            duration: Duration::from_secs(spec["leaseDurationSeconds"].as_u64().unwrap_or(0).min(i32::MAX as u64)),
            transitions: spec["leaseTransitions"].as_u64().unwrap_or(0),
            version: lease["metadata"]["resourceVersion"].as_str().unwrap_or_default().into(),
        }
    }
}

/// The coordinator's fence. `age` is the time since the Lease was written, by its own clock.
pub fn may_write(node: &str, holder: &str, duration: Duration, age: Duration) -> bool {
    node == holder && age < duration
}

/// What a coordinator holds. Resources are `group/version/resource`.
#[derive(Serialize, Deserialize, Default)]
#[serde(rename_all = "camelCase")]
pub struct State {
    pub versions: BTreeMap<String, u64>,
    /// Since the sync Lease was renewed, by the coordinator's monotonic clock.
    pub sync_age_ms: Option<u64>,
    pub synced: Vec<String>,
    /// The other nodes' corrections, unless the asker named their digest.
    pub corrections: Option<ReportsByPod>,
    pub corrections_digest: u32,
    /// By node, unless the asker named their digest.
    #[serde(default)]
    pub peers: Option<BTreeMap<String, Advertisement>>,
    #[serde(default)]
    pub peers_digest: u32,
    /// Of the asker.
    #[serde(default)]
    pub lacks_uploads: bool,
    /// The nodes that have not asked for some seconds. Release 0.1.0 neither asks for them nor names them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub silent: Option<Vec<String>>,
    /// For a hub that follows the state: the election's Lease, or an empty object if there is none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub election: Option<Value>,
    /// Of the members, if the coordinator has the cloud's present word on them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub members_digest: Option<u32>,
    /// The members of which several machines run.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub clones: BTreeMap<String, Vec<Machine>>,
}

/// What a hub says of itself when it asks for the state.
#[derive(Default)]
pub struct StateQuery {
    pub online: bool,
    /// Of the corrections that it has.
    pub digest: Option<u32>,
    pub peers_digest: Option<u32>,
    /// The one that it is configured to advertise.
    pub address: Option<IpAddr>,
}

/// The URI of one of the coordinator's own routes, for a resource.
pub fn uri(path: &str, resource: &Resource, parameters: &[(&str, &str)]) -> String {
    let mut query = form_urlencoded::Serializer::new(String::new());
    format!("{path}?{}", query.append_pair("resource", &resource.to_string()).extend_pairs(parameters).finish())
}

/// What a hub tells its peers in its peer Lease.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Advertisement {
    pub address: SocketAddr,
    /// What it carries for others.
    pub relay: Class,
    pub uplink: bool,
    pub kubelet_silent: bool,
    #[serde(flatten)]
    pub about: About,
}

/// What release 0.1.0 does not tell its peers.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct About {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// Whether the node would come back from an offline reboot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub doctor: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub site_access: Option<SiteAccess>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub site_leases: Vec<LeasePattern>,
}

/// What people on site may do with a node's pods. Each level includes those before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SiteAccess {
    View,
    Logs,
    /// Also a restart.
    Exec,
}

impl SiteAccess {
    /// As the flag spells them, in the order of the variants.
    pub const NAMES: [(&str, Self); 3] = [("view", Self::View), ("logs", Self::Logs), ("exec", Self::Exec)];

    /// Its spelling in the flag.
    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize].0
    }
}

impl Advertisement {
    /// `None` if the Lease has no valid address.
    pub fn of(lease: &Value) -> Option<Self> {
        let text = |name| lease["metadata"]["annotations"][format!("poolhub.io/{name}")].as_str();
        Some(Self {
            address: text("address")?.parse().ok()?,
            relay: text("relay").and_then(Class::named).unwrap_or(Class::Off),
            uplink: text("uplink") == Some("true"),
            kubelet_silent: text("kubelet") == Some("silent"),
            about: text("about").and_then(|about| serde_json::from_str(about).ok()).unwrap_or_default(),
        })
    }

    /// The Lease's annotations, which [`Self::of`] reads.
    pub fn annotations(&self) -> Value {
        json!({
            "poolhub.io/address": self.address, "poolhub.io/relay": self.relay, "poolhub.io/uplink": self.uplink.to_string(),
            "poolhub.io/kubelet": if self.kubelet_silent { "silent" } else { "ok" },
            "poolhub.io/about": json!(self.about).to_string(),
        })
    }
}

/// Which requests go through a peer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Class {
    Off,
    /// This node's Lease and Node.
    Heartbeat,
    All,
}

impl Class {
    /// As flags and annotations spell them, in the order of the variants.
    pub const NAMES: [(&str, Self); 3] = [("off", Self::Off), ("heartbeat", Self::Heartbeat), ("all", Self::All)];

    /// Its spelling in flags and annotations.
    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize].0
    }

    /// The class with this spelling.
    pub fn named(name: &str) -> Option<Self> {
        Self::NAMES.iter().find(|(known, _)| *known == name).map(|&(_, class)| class)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spelling::assert_spelled;

    #[test]
    fn the_state_is_sent_as_released() {
        assert_spelled::<State>(json!({
            "versions": {"/v1/services": 7}, "syncAgeMs": 1, "synced": ["/v1/services"],
            "corrections": {"uid": {"ips": ["10.0.0.1"], "ready": true}}, "correctionsDigest": 2,
            "peers": {}, "peersDigest": 3, "lacksUploads": true,
        }));
    }

    #[test]
    fn what_a_site_adds_is_sent_as_released() {
        assert_spelled::<About>(json!({"version": "1", "doctor": true, "siteAccess": "logs", "siteLeases": ["a/b*"]}));
        assert_spelled::<Hello>(json!({"run": 1, "isAuto": true, "addresses": {"n1": ["10.0.0.1"]}}));
        assert_spelled::<Machine>(json!({"run": 1, "address": "10.0.0.1"}));
        assert_spelled::<TermReport>(json!({"id": "1", "node": "n1", "isShared": false, "waitingFor": ["n2"]}));
    }

    #[test]
    fn an_advertisement_is_stored_and_sent_as_released() {
        for relay in ["off", "heartbeat", "all"] {
            assert_spelled::<Advertisement>(
                json!({"address": "10.0.0.1:10269", "relay": relay, "uplink": true, "kubeletSilent": false}),
            );
        }
    }
}
