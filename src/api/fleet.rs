//! What hubs and poolhub-manager tell each other through the API server.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// The annotation of a Node that holds its hub's [`Report`].
pub const REPORT_ANNOTATION: &str = "poolhub.io/report";
/// The condition of a Node that holds the doctor's verdict.
pub const DOCTOR_CONDITION: &str = "OfflineReady";

/// A key of the live settings. Hubs report while it is `true`.
pub const REPORTS_KEY: &str = "manager_reports";
/// A key of the live settings: the URL to which hubs open a tunnel.
pub const TUNNEL_ADDRESS_KEY: &str = "manager_tunnel_addr";
/// A key of the live settings: the CA of the certificate at that URL, in PEM.
pub const TUNNEL_CA_KEY: &str = "manager_tunnel_ca";
/// A key of the live settings. Hubs open no tunnel while it is `false`.
pub const TUNNEL_KEY: &str = "manager_tunnel";
/// A key of the live settings: the resources whose deltas are served at the same URL, with commas between them.
pub const DELTAS_KEY: &str = "manager_deltas";
/// A key of the live settings. Hubs ask for filtered EndpointSlices while it is `true`.
pub const FILTER_KEY: &str = "manager_filters_topology";

/// What a hub says of itself and of its peers.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub version: String,
    /// It reaches the cloud through a peer.
    #[serde(default)]
    pub relayed: bool,
    /// It leads its pool.
    #[serde(default)]
    pub leader: bool,
    /// Its kubelet is reached through the tunnel.
    #[serde(default)]
    pub tunnel: bool,
    /// Absent if the hub has joined no pool.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub peers: Option<PeerStates<Timestamp>>,
}

/// The members that a hub does not see up. It vouches for all others.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PeerStates<Time> {
    /// Each with the time since which nothing at its address has answered.
    pub dead: BTreeMap<String, Time>,
    pub unknown: BTreeSet<String>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_keeps_its_spelling_and_may_grow() {
        let text = r#"{"version":"1","relayed":true,"leader":false,"tunnel":true,"peers":{"dead":{"n2":"2030-01-01T00:00:00Z"},"unknown":["n3"]}}"#;
        let report: Report = serde_json::from_str(text).unwrap();
        assert_eq!(serde_json::to_string(&report).unwrap(), text);
        assert_eq!(serde_json::from_str::<Report>(&text.replace("\"leader\"", "\"newer\"")).unwrap(), report);
    }
}
