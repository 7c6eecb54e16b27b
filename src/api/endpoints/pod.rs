//! What a pod's node says about it, as far as endpoints depend on that.

use std::{collections::BTreeMap, net::IpAddr, ops::Not};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{protocol_of, strings, text};
use crate::api::{Malformed, Object, elements, schema};

/// The most that a pod's description may take as JSON. A node's reports must fit in one request.
const DESCRIPTION_LIMIT: usize = 3 * 1024;

/// What a pod's status says about reaching it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PodAddresses {
    /// Empty while it has no sandbox.
    pub ips: Vec<IpAddr>,
    pub ready: bool,
}

impl PodAddresses {
    /// Reads them from the Pod's status.
    pub fn of(pod: &Object) -> Result<Self, Malformed> {
        let status = &pod.read(schema::POD_REACH)?["status"];
        let listed = elements(&status["podIPs"]).map(|entry| &entry["ip"]);
        let mut ips =
            Vec::from_iter([&status["podIP"]].into_iter().chain(listed).filter_map(|ip| ip.as_str()?.parse().ok()));
        ips.dedup();
        let ready = elements(&status["conditions"])
            .any(|condition| condition["type"] == "Ready" && condition["status"] == "True");
        Ok(Self { ready: ready && !ips.is_empty(), ips })
    }

    /// Its address in one family.
    pub(super) fn in_family(&self, is_ipv4: bool) -> Option<IpAddr> {
        self.ips.iter().copied().find(|ip| ip.is_ipv4() == is_ipv4)
    }
}

/// What it takes to give a pod an endpoint where it has none.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PodDescription {
    pub namespace: String,
    pub name: String,
    pub node: String,
    pub hostname: String,
    pub subdomain: String,
    pub labels: BTreeMap<String, String>,
    /// The named ports, by `name/protocol`.
    pub ports: BTreeMap<String, u16>,
}

impl PodDescription {
    /// For a Pod that is held as JSON. `None` if it has ended or is being deleted, or past the limit.
    pub fn of(pod: &Object) -> Option<Self> {
        let json = pod.to_json().ok()?;
        let (metadata, spec, phase) = (&json["metadata"], &json["spec"], &json["status"]["phase"]);
        if metadata["deletionTimestamp"].is_string() || phase == "Succeeded" || phase == "Failed" {
            return None;
        }
        let sidecars = elements(&spec["initContainers"]).filter(|container| container["restartPolicy"] == "Always");
        let mut ports = BTreeMap::new();
        for port in elements(&spec["containers"]).chain(sidecars).flat_map(|container| elements(&container["ports"])) {
            if let Some((name, number)) = port["name"].as_str().zip(port_number(&port["containerPort"])) {
                ports.entry(format!("{name}/{}", protocol_of(port))).or_insert(number);
            }
        }
        let description = Self {
            namespace: pod.namespace().into(),
            name: pod.name().into(),
            node: text(&spec["nodeName"]),
            hostname: text(&spec["hostname"]),
            subdomain: text(&spec["subdomain"]),
            labels: strings(&metadata["labels"]),
            ports,
        };
        (serde_json::to_vec(&description).ok()?.len() <= DESCRIPTION_LIMIT).then_some(description)
    }
}

/// `None` for anything but a number that a port can have.
pub(super) fn port_number(value: &Value) -> Option<u16> {
    value.as_u64()?.try_into().ok()
}

/// What a hub tells its pool about one of its pods. Release 0.1.0 knows only the addresses.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PodReport {
    #[serde(flatten)]
    pub addresses: PodAddresses,
    /// The pod is as the cloud had it when the link failed. That is not worth a write to disk.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub unchanged: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub description: Option<PodDescription>,
}

impl From<PodAddresses> for PodReport {
    fn from(addresses: PodAddresses) -> Self {
        Self { addresses, unchanged: false, description: None }
    }
}

/// By pod UID.
pub type ReportsByPod = BTreeMap<String, PodReport>;

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::spelling::assert_spelled;

    #[test]
    fn a_report_is_sent_as_released_with_optional_fields_beside() {
        assert_spelled::<PodReport>(json!({"ips": ["10.0.0.1"], "ready": true}));
        let description = json!({"namespace": "a", "name": "p", "node": "n1", "hostname": "h", "subdomain": "s",
            "labels": {"app": "web"}, "ports": {"http/TCP": 80}});
        assert_spelled::<PodReport>(json!({"ips": [], "ready": false, "unchanged": true, "description": description}));
    }

    #[test]
    fn only_a_running_pod_of_bounded_size_is_described() {
        let described = |metadata: Value, phase: &str| {
            let pod = json!({"metadata": metadata, "status": {"phase": phase}});
            PodDescription::of(&Object::from_json(&pod).unwrap()).is_some()
        };
        assert!(described(json!({"name": "p"}), "Running"));
        assert!(!described(json!({"name": "p"}), "Failed"));
        assert!(!described(json!({"name": "p", "deletionTimestamp": "2026-01-01T00:00:00Z"}), "Running"));
        assert!(!described(json!({"name": "p", "labels": {"a": "x".repeat(DESCRIPTION_LIMIT)}}), "Running"));
    }
}
