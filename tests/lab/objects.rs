//! Objects and paths that tests share. Namespaced ones are in `default`.

use serde_json::{Value, json};

use super::POOL;

pub const ALL_SERVICES: &str = "/api/v1/services";
pub const ALL_SLICES: &str = "/apis/discovery.k8s.io/v1/endpointslices";
pub const SERVICES: &str = "/api/v1/namespaces/default/services";
pub const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
pub const PODS: &str = "/api/v1/namespaces/default/pods";
pub const CONFIG_MAPS: &str = "/api/v1/namespaces/default/configmaps";
pub const SECRETS: &str = "/api/v1/namespaces/default/secrets";
pub const NODE_LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
pub const WIDGETS: &str = "/apis/example.test/v1/namespaces/default/widgets";
pub const DEFINITIONS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
pub const STREAMING: &str = "sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true";
pub const PODS_OF_N1: &str = "/api/v1/pods?fieldSelector=spec.nodeName%3Dn1";
pub const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/default/leases";
pub const AUTHORITY_LABEL: &str = "node-restriction.kubernetes.io/site-leases";
pub const POOL_LABEL: &str = "node-restriction.kubernetes.io/pool";

pub fn at(collection: &str, name: &str) -> String {
    format!("{collection}/{name}")
}

pub fn node(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": {POOL_LABEL: POOL}}})
}

pub fn pod(name: &str, node: &str) -> Value {
    json!({"metadata": {"name": name}, "spec": {"nodeName": node, "containers": [{"name": "main", "image": "none"}]}})
}

pub fn service(name: &str) -> Value {
    json!({"metadata": {"name": name, "labels": {"app": name}}, "spec": {"selector": {"app": name}, "ports": [{"port": 80}]}})
}

pub fn slice(name: &str, address: &str) -> Value {
    json!({"metadata": {"name": name}, "addressType": "IPv4", "endpoints": [{"addresses": [address]}], "ports": [{"port": 80}]})
}

/// A slice of the Service of the same name, with an endpoint on each of these nodes.
pub fn wide_slice(name: &str, nodes: impl IntoIterator<Item = impl Into<String>>) -> Value {
    let endpoints = Vec::from_iter(nodes.into_iter().map(|node| endpoint(&node.into())));
    let metadata = json!({"name": name, "labels": {"kubernetes.io/service-name": name}});
    json!({"metadata": metadata, "addressType": "IPv4", "endpoints": endpoints, "ports": [{"port": 80}]})
}

/// That of a new pod on this node.
pub fn endpoint(node: &str) -> Value {
    let address = format!("10.{}.{}.{}", fastrand::u8(128..192), fastrand::u8(..), fastrand::u8(1..255));
    json!({"addresses": [address], "nodeName": node, "targetRef": {"kind": "Pod", "name": noise(20)}})
}

pub fn widget(name: &str) -> Value {
    json!({"apiVersion": "example.test/v1", "kind": "Widget", "metadata": {"name": name}, "size": 1})
}

pub fn config_map(name: &str, value: &str) -> Value {
    json!({"metadata": {"name": name}, "data": {"key": value}})
}

/// Text that does not compress, so that a download shows in a link's byte count.
pub fn noise(length: usize) -> String {
    std::iter::repeat_with(fastrand::alphanumeric).take(length).collect()
}
