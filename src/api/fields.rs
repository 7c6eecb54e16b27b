//! Field selectors, and where their fields lie in each encoding.

use std::{borrow::Cow, collections::BTreeSet, fmt};

use super::{Encoding, Malformed, Object, Resource, proto};

/// One term of a field selector.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct FieldRequirement {
    pub field: String,
    pub equal: bool,
    pub value: String,
}

/// Where a selectable field lies.
#[derive(Debug)]
pub struct SelectableField {
    /// As `plural.group`.
    resource: &'static str,
    field: &'static str,
    protobuf: &'static [u64],
    is_flag: bool,
}

const fn text(resource: &'static str, field: &'static str, protobuf: &'static [u64]) -> SelectableField {
    SelectableField { resource, field, protobuf, is_flag: false }
}

/// For version v1 of each resource.
const SELECTABLE_FIELDS: &[SelectableField] = &[
    text("services", "spec.clusterIP", &[2, 3]),
    text("services", "spec.type", &[2, 4]),
    text("pods", "spec.nodeName", &[2, 10]),
    text("pods", "spec.restartPolicy", &[2, 3]),
    text("pods", "spec.schedulerName", &[2, 19]),
    text("pods", "spec.serviceAccountName", &[2, 8]),
    SelectableField { is_flag: true, ..text("pods", "spec.hostNetwork", &[2, 11]) },
    text("pods", "status.phase", &[3, 1]),
    text("pods", "status.podIP", &[3, 6]),
    text("pods", "status.nominatedNodeName", &[3, 11]),
    SelectableField { is_flag: true, ..text("nodes", "spec.unschedulable", &[2, 4]) },
    text("secrets", "type", &[3]),
    text("namespaces", "status.phase", &[3, 1]),
    text("events", "involvedObject.kind", &[2, 1]),
    text("events", "involvedObject.namespace", &[2, 2]),
    text("events", "involvedObject.name", &[2, 3]),
    text("events", "involvedObject.uid", &[2, 4]),
    text("events", "involvedObject.apiVersion", &[2, 5]),
    text("events", "involvedObject.resourceVersion", &[2, 6]),
    text("events", "involvedObject.fieldPath", &[2, 7]),
    text("events", "reason", &[3]),
    text("events", "type", &[9]),
    text("events", "reportingComponent", &[14]),
    text("certificatesigningrequests.certificates.k8s.io", "spec.signerName", &[2, 7]),
    text("resourceslices.resource.k8s.io", "spec.driver", &[2, 1]),
    text("resourceslices.resource.k8s.io", "spec.nodeName", &[2, 3]),
];

impl SelectableField {
    fn read<'a>(&self, object: &'a Object) -> Option<Cow<'a, str>> {
        if object.encoding() == Encoding::Json {
            let json = object.to_json().ok()?;
            let value = self.field.split('.').fold(&json, |value, name| &value[name]);
            return Some(if self.is_flag { (*value == true).to_string() } else { value.as_str()?.into() }.into());
        }
        let (last, outer) = self.protobuf.split_last()?;
        let message = proto::bytes_at(object.bytes(), outer).ok()?;
        Some(if self.is_flag {
            (proto::number_at(message, *last).ok()? != 0).to_string().into()
        } else {
            proto::text_at(message, &[*last]).ok()?.into()
        })
    }
}

/// The terms of a selector, in a fixed order.
pub fn parse(selector: &str) -> Result<BTreeSet<FieldRequirement>, Malformed> {
    let mut escaped = false;
    let unescaped_comma = |c| {
        let splits = c == ',' && !escaped;
        escaped = c == '\\' && !escaped;
        splits
    };
    let invalid = |term| Malformed(format!("fieldSelector: {term:?} is not a valid requirement"));
    let terms = selector.split(unescaped_comma).filter(|term| !term.is_empty());
    terms.map(|term| FieldRequirement::parse(term).ok_or_else(|| invalid(term))).collect()
}

impl FieldRequirement {
    /// The term `field=value`.
    pub fn equals(field: &str, value: &str) -> Self {
        Self { field: field.into(), equal: true, value: value.into() }
    }

    fn parse(term: &str) -> Option<Self> {
        let (field, rest) = term.split_once('=')?;
        let (field, equal, escaped) = match field.strip_suffix('!') {
            Some(field) => (field, false, rest),
            None => (field, true, rest.strip_prefix('=').unwrap_or(rest)),
        };
        let (mut value, mut chars) = (String::new(), escaped.chars());
        while let Some(c) = chars.next() {
            match c {
                '\\' => value.push(chars.next().filter(|next| "\\,=".contains(*next))?),
                '=' => return None,
                _ => value.push(c),
            }
        }
        (!field.is_empty() && !field.contains('\\')).then(|| Self { field: field.into(), equal, value })
    }

    /// Whether it tests the name or the namespace, which every kind has.
    pub fn is_on_metadata(&self) -> bool {
        matches!(&*self.field, "metadata.name" | "metadata.namespace")
    }

    /// Where the field lies in a whole object, if the hub knows.
    pub fn place_in(&self, resource: &Resource) -> Option<&'static SelectableField> {
        SELECTABLE_FIELDS.iter().find(|place| {
            resource.version == "v1" && place.resource == resource.qualified() && place.field == self.field
        })
    }

    /// `place` is absent for a field of the metadata.
    pub fn matches(&self, object: &Object, place: Option<&SelectableField>) -> bool {
        let value = match place {
            Some(place) => place.read(object).unwrap_or_default(),
            None if self.field == "metadata.name" => object.name().into(),
            None => object.namespace().into(),
        };
        (value == self.value) == self.equal
    }
}

impl fmt::Display for FieldRequirement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = self.value.replace('\\', "\\\\").replace(',', "\\,").replace('=', "\\=");
        write!(f, "{}{}{value}", self.field, if self.equal { "=" } else { "!=" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn operators_and_escapes() {
        let parsed = Vec::from_iter(parse(r"a==1,b!=,,c=x\,y\=\\").unwrap());
        let not_b = FieldRequirement { equal: false, ..FieldRequirement::equals("b", "") };
        assert_eq!(parsed, [FieldRequirement::equals("a", "1"), not_b, FieldRequirement::equals("c", r"x,y=\")]);
        for bad in ["a", "a=b=c", r"a=\x", r"a=\"] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }
}
