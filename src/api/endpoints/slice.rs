//! The endpoint rule's view of an EndpointSlice. A rewrite keeps every byte that it does not change.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{
    new_endpoint, ports_of,
    rule::{Endpoint, Group, Site},
    service::{Port, Service},
    text,
};
use crate::api::{
    Encoding, Field, Malformed, Object, Part, elements,
    schema::{self, Message},
    transcode,
};

const ENDPOINTS: Field = Field("endpoints", 2);
const PORTS: Field = Field("ports", 3);
const ADDRESS_TYPE: Field = Field("addressType", 4);
const ADDRESSES: Field = Field("addresses", 1);
const CONDITIONS: Field = Field("conditions", 2);

/// The key of the slice's Service.
pub fn service_key(slice: &Object) -> Option<String> {
    Some(Object::key_of(slice.namespace(), slice.label("kubernetes.io/service-name")?))
}

/// What the slices of one Service and address family have in common.
fn family_key(slice: &Object) -> Option<(String, String)> {
    Some((service_key(slice)?, Part::of(slice).text(ADDRESS_TYPE).ok()?))
}

/// Whether the site knows one of its pods or nodes. This is much cheaper than [`read`].
pub fn is_known(slice: &Object, site: &Site) -> Result<bool, Malformed> {
    for endpoint in Part::of(slice).list(ENDPOINTS)? {
        let uid = endpoint.get(Field("targetRef", 4))?.text(Field("uid", 4))?;
        if site.knows(&uid, &endpoint.text(Field("nodeName", 6))?) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The slice as the rule sees it.
pub fn read(slice: &Object) -> Result<Group, Malformed> {
    let json = slice.read(schema::SLICE_CONTENTS)?;
    let endpoint = |endpoint: &Value| {
        let conditions = &endpoint["conditions"];
        Endpoint {
            uid: text(&endpoint["targetRef"]["uid"]),
            node: text(&endpoint["nodeName"]),
            address: endpoint["addresses"][0].as_str().and_then(|address| address.parse().ok()),
            serving: conditions["serving"].as_bool().or(conditions["ready"].as_bool()).unwrap_or(true),
            terminating: conditions["terminating"] == true,
        }
    };
    let is_managed = slice.label("endpointslice.kubernetes.io/managed-by") == Some("endpointslice-controller.k8s.io");
    Ok(Group {
        ports: ports_of(&json),
        endpoints: elements(&json["endpoints"]).map(endpoint).collect(),
        takes_ipv4: is_managed.then(|| json["addressType"] == "IPv4"),
    })
}

/// The slice, which was read as `old`, with the contents of `new`.
pub fn write(slice: &Object, old: &Group, new: &Group, site: &Site, service: &Service) -> Result<Object, Malformed> {
    let mut whole = Part::of(slice);
    let mut parts = whole.list(ENDPOINTS)?;
    for ((part, old), new) in parts.iter_mut().zip(&old.endpoints).zip(&new.endpoints) {
        if let Some(address) = new.address.filter(|_| new.address != old.address) {
            *part = part.with_list(ADDRESSES, &[part.string(&address.to_string())])?;
        }
        if new.serving != old.serving {
            let conditions = part.get(CONDITIONS)?.with_bool(Field("ready", 1), new.is_ready(service))?;
            *part = part.with(CONDITIONS, &conditions.with_bool(Field("serving", 2), new.serving)?)?;
        }
    }
    for added in new.endpoints.iter().skip(old.endpoints.len()) {
        let mut endpoint = new_endpoint(added, site, service);
        endpoint["addresses"] = json!([added.address]);
        endpoint["conditions"] =
            json!({"ready": added.is_ready(service), "serving": added.serving, "terminating": false});
        parts.push(encode(slice.encoding(), schema::ENDPOINT, &endpoint)?);
    }
    if new.ports != old.ports {
        let encoded = |port: &Port| encode(slice.encoding(), schema::SLICE_PORT, &port.to_json());
        whole = whole.with_list(PORTS, &new.ports.iter().map(encoded).collect::<Result<Vec<_>, _>>()?)?;
    }
    whole.with_list(ENDPOINTS, &parts)?.to_object()
}

fn encode(encoding: Encoding, table: Message, value: &Value) -> Result<Part, Malformed> {
    let bytes = match encoding {
        Encoding::Json => serde_json::to_vec(value)?,
        Encoding::Protobuf => transcode::write_message(table, value)?,
    };
    Ok(Part::new(encoding, bytes.into()))
}

/// A summary of each slice whose Service has several in one address family. The rule needs them all
/// to rewrite one.
#[derive(Default)]
pub struct Siblings(BTreeMap<(String, String), BTreeMap<String, Group>>);

impl Siblings {
    /// Of two slices with one name, the first counts.
    pub fn among(slices: impl IntoIterator<Item = Object>, site: &Site) -> Self {
        let mut families = BTreeMap::<_, BTreeMap<String, Object>>::new();
        for (key, slice) in slices.into_iter().filter_map(|slice| Some((family_key(&slice)?, slice))) {
            families.entry(key).or_default().entry(slice.name().into()).or_insert(slice);
        }
        let summary = |(name, slice): (String, Object)| {
            let mut group = read(&slice).ok()?;
            group.summarize(site);
            Some((name, group))
        };
        let several = families.into_iter().filter(|(_, slices)| slices.len() > 1);
        Self(several.map(|(key, slices)| (key, slices.into_iter().filter_map(summary).collect())).collect())
    }

    /// By name. It may include the slice itself.
    pub(super) fn of(&self, slice: &Object) -> Option<&BTreeMap<String, Group>> {
        self.0.get(&family_key(slice)?)
    }
}
