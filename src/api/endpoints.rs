//! Applies the endpoint rule to EndpointSlices and Endpoints.

mod pod;
mod rule;
mod service;
mod slice;
mod subsets;

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{Malformed, Object, Resource, elements};
pub use pod::{PodAddresses, PodDescription, PodReport, ReportsByPod};
pub use rule::Site;
use rule::{Endpoint, Group};
use service::{Port, Service};
pub use slice::Siblings;

/// The resources that hold endpoints.
pub fn resources() -> [Resource; 2] {
    [Resource::endpoint_slices(), Resource::new("", "v1", "endpoints")]
}

/// Finds a Service by its key.
pub type Services = Box<dyn Fn(&str) -> Option<Object> + Send + Sync>;

/// All that the rule needs beside the object that it is applied to.
pub struct Rewrite {
    pub site: Site,
    pub siblings: Siblings,
    pub services: Services,
}

/// One object's groups, before and after the rule.
struct Outcome {
    service: Service,
    old: Vec<Group>,
    new: Vec<Group>,
}

impl Rewrite {
    /// `None` if nothing changes.
    pub fn apply(&self, resource: &Resource, object: &Object) -> Result<Option<Object>, Malformed> {
        let Some(Outcome { service, old, new }) = self.decide(resource, object)? else { return Ok(None) };
        if *resource == Resource::endpoint_slices() {
            slice::write(object, &old[0], &new[0], &self.site, &service).map(Some)
        } else {
            subsets::write(object, &new, &self.site, &service).map(Some)
        }
    }

    /// The UIDs of the pods whose endpoints [`Self::apply`] changes or adds.
    pub fn changed_pods(&self, resource: &Resource, object: &Object) -> Result<Vec<String>, Malformed> {
        let Some(Outcome { service, old, new }) = self.decide(resource, object)? else { return Ok(Vec::new()) };
        // Endpoints do not tell whether a pod is serving, only whether it is published.
        let is_slice = *resource == Resource::endpoint_slices();
        let shown = |one: &Endpoint| (one.address, one.is_ready(&service), is_slice && one.serving);
        let changed = old.iter().zip(new).flat_map(|(old, new)| {
            let differs =
                move |(index, new): &(usize, Endpoint)| old.endpoints.get(*index).map(shown) != Some(shown(new));
            new.endpoints.into_iter().enumerate().filter(differs)
        });
        Ok(changed.map(|(_, endpoint)| endpoint.uid).collect())
    }

    /// `None` if nothing changes.
    fn decide(&self, resource: &Resource, object: &Object) -> Result<Option<Outcome>, Malformed> {
        if *resource == Resource::endpoint_slices() {
            return self.decide_slice(object);
        }
        let service = self.service(Some(object.key()))?;
        let old = subsets::read(object, &service)?;
        let mut new = old.clone();
        rule::apply(&self.site, &service, &mut new);
        Ok((new != old).then_some(Outcome { service, old, new }))
    }

    fn decide_slice(&self, slice: &Object) -> Result<Option<Outcome>, Malformed> {
        let siblings = self.siblings.of(slice);
        let is_concerned = siblings.is_some() || slice::is_known(slice, &self.site)?;
        if !is_concerned && !self.site.described().any(|pod| pod.namespace == slice.namespace()) {
            return Ok(None);
        }
        let service = self.service(slice::service_key(slice).as_deref())?;
        if !is_concerned && !self.site.described().any(|pod| service.selects(pod)) {
            return Ok(None);
        }
        // In the order of their names, so that the rewrite of each slice chooses the same one for a new endpoint.
        let (old, mut by_name) = (slice::read(slice)?, siblings.cloned().unwrap_or_default());
        by_name.insert(slice.name().into(), old.clone());
        let index = by_name.keys().take_while(|name| *name != slice.name()).count();
        let mut groups = Vec::from_iter(by_name.into_values());
        rule::apply(&self.site, &service, &mut groups);
        let new = groups.swap_remove(index);
        Ok((new != old).then(|| Outcome { service, old: vec![old], new: vec![new] }))
    }

    fn service(&self, key: Option<&str>) -> Result<Service, Malformed> {
        key.and_then(&self.services).map_or_else(|| Ok(Service::default()), |service| Service::of(&service))
    }
}

/// The fields of a new endpoint that both APIs spell alike.
fn new_endpoint(endpoint: &Endpoint, site: &Site, service: &Service) -> Value {
    let Some(pod) = site.pods.get(&endpoint.uid).and_then(|report| report.description.as_ref()) else {
        return json!({});
    };
    let target = json!({"kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": endpoint.uid});
    let mut fields = json!({"targetRef": target, "nodeName": pod.node});
    if !pod.hostname.is_empty() && pod.subdomain == service.name {
        fields["hostname"] = pod.hostname.as_str().into();
    }
    fields
}

/// The ports of a slice or a subset, sorted.
fn ports_of(group: &Value) -> Vec<Port> {
    let mut ports = Vec::from_iter(elements(&group["ports"]).map(Port::of));
    ports.sort();
    ports
}

fn protocol_of(port: &Value) -> &str {
    port["protocol"].as_str().unwrap_or("TCP")
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

fn strings(map: &Value) -> BTreeMap<String, String> {
    map.as_object().into_iter().flatten().map(|(key, value)| (key.clone(), text(value))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::{Encoding, proto, schema, transcode};

    fn rewritten(resource: &Resource, object: &Object, ips: &[&str], ready: bool) -> Option<Object> {
        let reach = PodAddresses { ips: ips.iter().map(|ip| ip.parse().unwrap()).collect(), ready };
        let site = Site { pods: [("u".into(), reach.into())].into(), ..Site::default() };
        Rewrite { site, siblings: Siblings::default(), services: Box::new(|_| None) }.apply(resource, object).unwrap()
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
