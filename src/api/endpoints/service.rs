//! What a Service says about its endpoints.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{
    pod::{PodDescription, port_number},
    protocol_of, strings, text,
};
use crate::api::{Malformed, Object, Part, elements, schema};

/// With the value `true`, a Service keeps its endpoints outside a pool that is cut off.
const KEEP_OUTSIDE: &str = "poolhub.io/keep-outside-endpoints";

/// A port of an EndpointSlice, or of a subset of Endpoints.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Port {
    pub name: String,
    pub number: Option<u16>,
    pub protocol: String,
    pub app_protocol: Option<String>,
}

impl Port {
    /// Also for a Service's port.
    pub fn of(port: &Value) -> Self {
        Self {
            name: text(&port["name"]),
            number: port_number(&port["port"]),
            protocol: protocol_of(port).into(),
            app_protocol: port["appProtocol"].as_str().map(String::from),
        }
    }

    /// As an EndpointSlice has it.
    pub fn to_json(&self) -> Value {
        let mut port = json!({"name": self.name, "protocol": self.protocol, "port": self.number});
        if let Some(app_protocol) = &self.app_protocol {
            port["appProtocol"] = app_protocol.as_str().into();
        }
        port
    }
}

/// The default stands for a Service that the hub does not have: it selects no pod, and loses no endpoint
/// outside the pool.
#[derive(Default)]
pub struct Service {
    pub namespace: String,
    pub name: String,
    /// Empty if no controller makes its endpoints.
    pub selector: BTreeMap<String, String>,
    /// Each with its `targetPort`.
    pub ports: Vec<(Port, Value)>,
    pub publishes_unready: bool,
    /// Whether the pool's own endpoints alone serve it while the pool is cut off.
    pub prefers_pool: bool,
    /// Of its first family, which is the one that Endpoints have.
    pub is_ipv4: bool,
}

impl Service {
    /// Reads a Service in either encoding.
    pub fn of(service: &Object) -> Result<Self, Malformed> {
        let spec = &service.read(schema::SERVICE_SPEC_ONLY)?["spec"];
        Ok(Self {
            namespace: service.namespace().into(),
            name: service.name().into(),
            selector: if spec["type"] == "ExternalName" { BTreeMap::new() } else { strings(&spec["selector"]) },
            ports: elements(&spec["ports"]).map(|port| (Port::of(port), port["targetPort"].clone())).collect(),
            publishes_unready: spec["publishNotReadyAddresses"] == true,
            prefers_pool: Part::of(service).annotation(KEEP_OUTSIDE)?.is_none_or(|value| value != "true"),
            is_ipv4: spec["ipFamilies"][0] != "IPv6",
        })
    }

    /// Whether the controllers would give the pod an endpoint of this Service.
    pub fn selects(&self, pod: &PodDescription) -> bool {
        pod.namespace == self.namespace
            && !self.selector.is_empty()
            && self.selector.iter().all(|(key, value)| pod.labels.get(key) == Some(value))
    }

    /// The ports of the pod's endpoint, sorted. One whose name the pod lacks is left out.
    pub fn ports_of(&self, pod: &PodDescription) -> Vec<Port> {
        let resolve = |(port, target): &(Port, Value)| {
            let number = match target.as_str() {
                Some(name) => *pod.ports.get(&format!("{name}/{}", port.protocol))?,
                None => port_number(target).or(port.number)?,
            };
            Some(Port { number: Some(number), ..port.clone() })
        };
        let mut ports = Vec::from_iter(self.ports.iter().filter_map(resolve));
        ports.sort();
        ports
    }
}
