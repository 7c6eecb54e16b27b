//! Rewrites a pod's address and readiness in EndpointSlices and Endpoints. In a slice every other
//! byte stays as it was.

use std::{collections::BTreeMap, net::IpAddr};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Encoding, Malformed, Object, Resource, elements, proto, schema, transcode};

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

    /// The address that takes the place of `old`, and whether the pod is ready there.
    fn in_place_of(&self, old: &Value) -> (Value, bool) {
        let family = old.as_str().and_then(|old| old.parse::<IpAddr>().ok()).map(|old| old.is_ipv4());
        let new = self.ips.iter().find(|ip| Some(ip.is_ipv4()) == family);
        (new.map_or_else(|| old.clone(), |ip| json!(ip)), self.ready && new.is_some())
    }
}

/// By pod UID.
pub type AddressesByPod = BTreeMap<String, PodAddresses>;

/// The resources that hold endpoints.
pub fn resources() -> [Resource; 2] {
    [Resource::endpoint_slices(), Resource::new("", "v1", "endpoints")]
}

/// What a rewrite needs to know of pods and Services.
pub struct Rewrite<'a> {
    /// By pod UID.
    pub reach: &'a dyn Fn(&str) -> Option<PodAddresses>,
    /// Whether the Service of that name publishes addresses that are not ready.
    pub publishes_unready: &'a dyn Fn(&str) -> bool,
}

impl Rewrite<'_> {
    /// `None` if nothing changes.
    pub fn apply(&self, resource: &Resource, object: &Object) -> Result<Option<Object>, Malformed> {
        if *resource != Resource::endpoint_slices() {
            return self.endpoints(object);
        }
        let service = object.label("kubernetes.io/service-name").unwrap_or_default();
        let mut changed = false;
        if object.encoding() == Encoding::Json {
            let mut slice = object.to_json()?;
            for endpoint in slice.get_mut("endpoints").and_then(Value::as_array_mut).into_iter().flatten() {
                changed |= self.endpoint(service, endpoint);
            }
            return changed.then(|| Object::from_json(&slice)).transpose();
        }
        let slice = proto::map_repeated(object.bytes(), 2, |wire| {
            if (self.reach)(proto::text_at(wire, &[4, 4])?).is_none() {
                return Ok(None);
            }
            let mut endpoint = Value::from(transcode::read_message(schema::ENDPOINT, wire)?);
            if !self.endpoint(service, &mut endpoint) {
                return Ok(None);
            }
            changed = true;
            let new = transcode::write_message(schema::ENDPOINT, &endpoint)?;
            let addressed = proto::splice(wire, &[1], proto::bytes_at(&new, &[1])?)?;
            proto::splice(&addressed, &[2], proto::bytes_at(&new, &[2])?).map(Some)
        })?;
        changed.then(|| Object::from_item(Encoding::Protobuf, &slice)).transpose()
    }

    /// Says whether it changed the endpoint.
    fn endpoint(&self, service: &str, endpoint: &mut Value) -> bool {
        let Some(reach) = endpoint["targetRef"]["uid"].as_str().and_then(self.reach) else { return false };
        let ((address, serving), conditions) = (reach.in_place_of(&endpoint["addresses"][0]), &endpoint["conditions"]);
        let was_serving = conditions["serving"].as_bool().or(conditions["ready"].as_bool()).unwrap_or(true);
        if !address.is_string() || (address == endpoint["addresses"][0] && serving == was_serving) {
            return false;
        }
        let ready = (serving && conditions["terminating"] != true) || (self.publishes_unready)(service);
        let mut conditions = conditions.as_object().cloned().unwrap_or_default();
        conditions.extend([("ready".into(), ready.into()), ("serving".into(), serving.into())]);
        (endpoint["addresses"], endpoint["conditions"]) = (json!([address]), conditions.into());
        true
    }

    /// The Endpoints API is frozen, so its field table is complete.
    fn endpoints(&self, object: &Object) -> Result<Option<Object>, Malformed> {
        let mut endpoints = object.read(schema::ENDPOINTS)?;
        let mut changed = false;
        for subset in endpoints.get_mut("subsets").and_then(Value::as_array_mut).into_iter().flatten() {
            changed |= self.subset(object.name(), subset);
        }
        if !changed {
            return Ok(None);
        }
        if object.encoding() == Encoding::Json {
            return Object::from_json(&endpoints).map(Some);
        }
        let mut message = proto::splice(&[], &[1], proto::bytes_at(object.bytes(), &[1])?)?;
        message.extend(transcode::write_message(schema::ENDPOINTS, &endpoints)?);
        Object::from_item(Encoding::Protobuf, &message).map(Some)
    }

    fn subset(&self, service: &str, subset: &mut Value) -> bool {
        const LISTS: [(&str, bool); 2] = [("addresses", true), ("notReadyAddresses", false)];
        let (mut sorted, mut changed) = (Vec::new(), false);
        for (list, was_ready) in LISTS {
            for mut entry in elements(&subset[list]).cloned() {
                let mut ready = was_ready;
                if let Some(reach) = entry["targetRef"]["uid"].as_str().and_then(self.reach) {
                    let (ip, serving) = reach.in_place_of(&entry["ip"]);
                    ready = serving || (self.publishes_unready)(service);
                    changed |= ready != was_ready || ip != entry["ip"];
                    entry["ip"] = ip;
                }
                sorted.push((ready, entry));
            }
        }
        let Some(subset) = subset.as_object_mut().filter(|_| changed) else { return false };
        for (list, ready) in LISTS {
            let entries = Vec::from_iter(sorted.iter().filter(|entry| entry.0 == ready).map(|entry| entry.1.clone()));
            if entries.is_empty() {
                subset.shift_remove(list)
            } else {
                subset.insert(list.into(), entries.into())
            };
        }
        true
    }
}

/// Whether a Service has `publishNotReadyAddresses`.
pub fn publishes_unready(service: &Object) -> bool {
    service.read(schema::SERVICE).is_ok_and(|service| service["spec"]["publishNotReadyAddresses"] == true)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rewritten(resource: &Resource, object: &Object, ips: &[&str], ready: bool) -> Option<Object> {
        let reach = PodAddresses { ips: ips.iter().map(|ip| ip.parse().unwrap()).collect(), ready };
        let rewrite = Rewrite { reach: &|uid| (uid == "u").then(|| reach.clone()), publishes_unready: &|_| false };
        rewrite.apply(resource, object).unwrap()
    }

    #[test]
    fn a_slice_gets_the_address_of_its_family_and_keeps_unknown_fields() {
        let endpoint = |uid, address, ready| json!({"addresses": [address], "conditions": {"ready": ready, "serving": ready}, "targetRef": {"uid": uid}});
        let mut slice = proto::splice(&[], &[1, 1], b"s").unwrap();
        for endpoint in [endpoint("u", "10.0.0.1", false), endpoint("other", "10.0.0.2", true)] {
            let mut wire = transcode::write_message(schema::ENDPOINT, &endpoint).unwrap();
            proto::put_bytes(&mut wire, 99, b"future");
            proto::put_bytes(&mut slice, 2, &wire);
        }
        let (slices, slice) = (Resource::endpoint_slices(), Object::from_item(Encoding::Protobuf, &slice).unwrap());
        let new = rewritten(&slices, &slice, &["fd00::9", "10.0.0.9"], true).unwrap();
        let read =
            |wire: Result<&[u8], _>| Value::from(transcode::read_message(schema::ENDPOINT, wire.unwrap()).unwrap());
        assert_eq!(
            Vec::from_iter(proto::repeated(new.bytes(), 2).map(read)),
            [endpoint("u", "10.0.0.9", true), endpoint("other", "10.0.0.2", true)]
        );
        assert_eq!(proto::bytes_at(new.bytes(), &[2, 99]).unwrap(), b"future");
        assert!(rewritten(&slices, &new, &["10.0.0.9"], true).is_none());
        assert!(rewritten(&slices, &slice, &[], true).is_none());
    }

    #[test]
    fn an_unready_pod_moves_between_the_lists_of_endpoints() {
        let entry = |ip| json!([{"ip": ip, "targetRef": {"uid": "u"}}]);
        let before =
            json!({"metadata": {"name": "s"}, "subsets": [{"addresses": entry("10.0.0.1"), "ports": [{"port": 80}]}]});
        let mut wire = proto::splice(&[], &[1, 1], b"s").unwrap();
        wire.extend(transcode::write_message(schema::ENDPOINTS, &before).unwrap());
        for object in [Object::from_json(&before), Object::from_item(Encoding::Protobuf, &wire)] {
            let new = rewritten(&resources()[1], &object.unwrap(), &["10.0.0.9"], false).unwrap();
            assert_eq!(
                new.read(schema::ENDPOINTS).unwrap()["subsets"],
                json!([{"notReadyAddresses": entry("10.0.0.9"), "ports": [{"port": 80}]}])
            );
            assert_eq!(new.name(), "s");
        }
    }
}
