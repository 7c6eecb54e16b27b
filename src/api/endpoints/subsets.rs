//! The endpoint rule's view of an Endpoints object. That API is frozen, so its field table is complete.

use serde_json::{Value, json};

use super::{
    new_endpoint, ports_of,
    rule::{Endpoint, Group, Site},
    service::{Port, Service},
    text,
};
use crate::api::{Encoding, Malformed, Object, elements, proto, schema, transcode};

const LISTS: [(&str, bool); 2] = [("addresses", true), ("notReadyAddresses", false)];

/// Each address of a subset, and whether it is ready.
fn entries(subset: &Value) -> impl Iterator<Item = (&Value, bool)> {
    LISTS.into_iter().flat_map(|(list, ready)| elements(&subset[list]).map(move |entry| (entry, ready)))
}

/// A group for each subset, and then an empty one that the rule may fill.
pub fn read(endpoints: &Object, service: &Service) -> Result<Vec<Group>, Malformed> {
    let endpoint = |(entry, serving): (&Value, bool)| Endpoint {
        uid: text(&entry["targetRef"]["uid"]),
        node: text(&entry["nodeName"]),
        address: entry["ip"].as_str().and_then(|address| address.parse().ok()),
        serving,
        terminating: false,
    };
    let group = |subset: &Value| Group {
        ports: ports_of(subset),
        endpoints: entries(subset).map(endpoint).collect(),
        takes_ipv4: Some(service.is_ipv4),
    };
    Ok(elements(&endpoints.read(schema::ENDPOINTS)?["subsets"]).chain([&Value::Null]).map(group).collect())
}

/// The object with the contents of `groups`, which are in the order that [`read`] gave.
pub fn write(endpoints: &Object, groups: &[Group], site: &Site, service: &Service) -> Result<Object, Malformed> {
    let mut json = endpoints.read(schema::ENDPOINTS)?;
    let subsets = elements(&json["subsets"]).chain([&Value::Null]).zip(groups);
    let filled = subsets.filter(|(_, group)| !group.endpoints.is_empty());
    json["subsets"] = filled.map(|(old, group)| subset(old, group, site, service)).collect();
    if endpoints.encoding() == Encoding::Json {
        return Object::from_json(&json);
    }
    let mut message = proto::splice(&[], &[1], proto::bytes_at(endpoints.bytes(), &[1])?)?;
    message.extend(transcode::write_message(schema::ENDPOINTS, &json)?);
    Object::from_item(Encoding::Protobuf, &message)
}

fn subset(old: &Value, group: &Group, site: &Site, service: &Service) -> Value {
    let mut subset = json!({});
    for (list, ready) in LISTS {
        let old_entries = entries(old).map(|(entry, _)| Some(entry)).chain(std::iter::repeat(None));
        let listed = group.endpoints.iter().zip(old_entries).filter(|(new, _)| new.is_ready(service) == ready);
        let listed = Vec::from_iter(listed.map(|(new, old)| {
            let mut entry =
                old.filter(|old| old.is_object()).cloned().unwrap_or_else(|| new_endpoint(new, site, service));
            if let Some(address) = new.address {
                entry["ip"] = json!(address);
            }
            entry
        }));
        if !listed.is_empty() {
            subset[list] = listed.into();
        }
    }
    if !group.ports.is_empty() {
        let is_same = ports_of(old) == group.ports;
        subset["ports"] = if is_same { old["ports"].clone() } else { group.ports.iter().map(port).collect() };
    }
    subset
}

/// Unlike a slice, a subset leaves out a port's empty name.
fn port(port: &Port) -> Value {
    let mut json = port.to_json();
    if let Some(fields) = json.as_object_mut().filter(|_| port.name.is_empty()) {
        fields.remove("name");
    }
    json
}
