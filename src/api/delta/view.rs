//! Which changes of an EndpointSlice matter to a pool, and the fingerprints by which a hub and the manager compare items.

use std::{collections::BTreeMap, sync::OnceLock};

use super::hash;
use crate::api::{Encoding, Malformed, Object, proto};

const SERVICE_LABEL: &str = "kubernetes.io/service-name";
/// The controller sets it at each change.
const TRIGGER_TIME: &[u8] = b"endpoints.kubernetes.io/last-change-trigger-time";
/// resourceVersion, generation and managedFields.
const VOLATILE_METADATA: [u64; 3] = [6, 7, 17];
const METADATA: u64 = 1;
const ANNOTATIONS: u64 = 12;
const ENDPOINTS: u64 = 2;
const NODE_NAME: u64 = 6;

/// An object, with the hashes that have been made of it.
pub struct Item {
    pub object: Object,
    /// Of its bytes.
    pub hash: u64,
    service: Option<u64>,
    outline: OnceLock<Option<Outline>>,
}

impl Item {
    pub fn new(object: Object) -> Self {
        let service = object.label(SERVICE_LABEL).map(|name| hash(Object::key_of(object.namespace(), name).as_bytes()));
        Self { hash: hash(object.bytes()), service, outline: OnceLock::new(), object }
    }
}

/// Sums of the hashes of a slice's fields, without those that change whenever any endpoint does.
#[derive(Default)]
struct Outline {
    /// By the hash of a node's name.
    endpoints: BTreeMap<u64, u64>,
    rest: u64,
}

impl Outline {
    fn of(slice: &[u8]) -> Result<Self, Malformed> {
        let mut outline = Self::default();
        for field in proto::fields(slice) {
            let field = field?;
            let (sum, part) = match (field.number, field.value) {
                (METADATA, proto::Value::Bytes(metadata)) => (&mut outline.rest, hash(&lasting_metadata(metadata)?)),
                (ENDPOINTS, proto::Value::Bytes(endpoint)) => match proto::bytes_at(endpoint, &[NODE_NAME])? {
                    [] => (&mut outline.rest, hash(field.raw)),
                    node => (outline.endpoints.entry(hash(node)).or_default(), hash(field.raw)),
                },
                _ => (&mut outline.rest, hash(field.raw)),
            };
            *sum = sum.wrapping_add(part);
        }
        Ok(outline)
    }
}

fn lasting_metadata(metadata: &[u8]) -> Result<Vec<u8>, Malformed> {
    let mut lasting = Vec::new();
    for field in proto::fields(metadata) {
        let field = field?;
        let is_volatile = match (field.number, field.value) {
            (ANNOTATIONS, proto::Value::Bytes(entry)) => proto::bytes_at(entry, &[1])? == TRIGGER_TIME,
            (number, _) => VOLATILE_METADATA.contains(&number),
        };
        lasting.extend_from_slice(if is_volatile { &[] } else { field.raw });
    }
    Ok(lasting)
}

/// Says of which Services only the endpoints on some nodes matter. The default is that every byte does.
#[derive(Clone, PartialEq, prost::Message)]
pub struct View {
    /// The hashes of the Services' keys, sorted.
    #[prost(fixed64, repeated, tag = 1)]
    services: Vec<u64>,
    /// Those of the nodes' names, sorted.
    #[prost(fixed64, repeated, tag = 2)]
    nodes: Vec<u64>,
}

impl View {
    pub fn new<'a>(services: impl Iterator<Item = &'a String>, nodes: impl Iterator<Item = &'a String>) -> Self {
        let sorted = |mut hashes: Vec<u64>| {
            hashes.sort_unstable();
            hashes
        };
        let services = sorted(services.map(|key| hash(key.as_bytes())).collect());
        let nodes = nodes.filter(|_| !services.is_empty()).map(|name| hash(name.as_bytes()));
        Self { nodes: sorted(nodes.collect()), services }
    }

    /// Whether some change that did not matter under `earlier` may matter under this.
    pub fn is_wider_than(&self, earlier: &Self) -> bool {
        let lacks_some = |all: &[u64], of: &[u64]| of.iter().any(|one| all.binary_search(one).is_err());
        !earlier.services.is_empty()
            && (lacks_some(&self.services, &earlier.services) || lacks_some(&earlier.nodes, &self.nodes))
    }

    fn outline<'a>(&self, item: &'a Item) -> Option<&'a Outline> {
        self.services.binary_search(&item.service?).ok().filter(|_| item.object.encoding() == Encoding::Protobuf)?;
        item.outline.get_or_init(|| Outline::of(item.object.bytes()).ok()).as_ref()
    }

    /// Whether a hub may hold an earlier version of it.
    pub fn covers(&self, item: &Item) -> bool {
        self.outline(item).is_some()
    }

    /// It is the same for two versions of an object only if they differ in nothing that matters.
    pub fn fingerprint(&self, item: &Item) -> u64 {
        let Some(outline) = self.outline(item) else { return item.hash };
        let inside = outline.endpoints.iter().filter(|(node, _)| self.nodes.binary_search(node).is_ok());
        inside.fold(outline.rest, |sum, (_, endpoints)| sum.wrapping_add(*endpoints))
    }

    /// The sum of the items' fingerprints.
    pub fn digest(&self, items: impl Iterator<Item = impl std::borrow::Borrow<Item>>) -> u64 {
        items.fold(0, |sum, item| sum.wrapping_add(self.fingerprint(item.borrow())))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::api::{Kind, transcode};

    fn view(services: &str, nodes: &str) -> View {
        let [services, nodes] = [services, nodes].map(|text| Vec::from_iter(text.split_whitespace().map(String::from)));
        View::new(services.iter(), nodes.iter())
    }

    fn slice(change: impl Fn(&mut Value)) -> Item {
        let endpoint = |node| json!({"addresses": ["10.0.0.1"], "nodeName": node});
        let metadata = json!({"name": "a", "namespace": "default", "uid": "u", "resourceVersion": "1",
            "labels": {SERVICE_LABEL: "web"}});
        let mut slice =
            json!({"metadata": metadata, "endpoints": [endpoint("n1"), endpoint("far"), {"addresses": []}]});
        change(&mut slice);
        let message = transcode::json_to_message(&Kind::new("discovery.k8s.io/v1", "EndpointSlice"), &slice).unwrap();
        Item::new(Object::from_item(Encoding::Protobuf, &message).unwrap())
    }

    #[test]
    fn only_other_sites_endpoints_of_a_named_service_do_not_matter() {
        let trigger = json!({str::from_utf8(TRIGGER_TIME).unwrap(): "now"});
        for (outer, inner, value, matters) in [
            ("/endpoints/1", "addresses", json!(["10.0.0.2"]), false),
            ("/metadata", "resourceVersion", json!("2"), false),
            ("/metadata", "annotations", trigger, false),
            ("/endpoints/0", "conditions", json!({"ready": false}), true),
            ("/endpoints/1", "nodeName", json!("n2"), true),
            ("/endpoints/2", "addresses", json!(["10.0.0.2"]), true),
            ("/metadata", "annotations", json!({"other": "now"}), true),
            ("/metadata", "uid", json!("new"), true),
            ("/metadata", "labels", json!({SERVICE_LABEL: "db"}), true),
            ("", "ports", json!([{"port": 81}]), true),
        ] {
            let (old, new) = (slice(|_| {}), slice(|slice| slice.pointer_mut(outer).unwrap()[inner] = value.clone()));
            let differs = |view: View| view.fingerprint(&old) != view.fingerprint(&new);
            assert_eq!(differs(view("default/web default/db", "n1 n2")), matters, "{outer} {inner}");
            assert!(differs(view("other/web", "n1")) && differs(View::default()), "{outer} {inner}");
        }
    }

    #[test]
    fn a_view_widens_with_a_further_node_or_a_service_less() {
        let earlier = view("a b", "n1 n2");
        let later = [("a b", "n1 n2 n3"), ("a", "n1 n2"), ("", ""), ("a b c", "n1 n2"), ("a b", "n1")];
        let is_wider = later.map(|(services, nodes)| view(services, nodes).is_wider_than(&earlier));
        assert_eq!(is_wider, [true, true, true, false, false]);
        assert!(!earlier.is_wider_than(&View::default()));
    }
}
