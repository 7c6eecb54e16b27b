//! Field selectors, and where their fields lie in each encoding.

use std::{borrow::Cow, collections::BTreeSet, fmt};

use super::{Encoding, Malformed, Object, Resource, proto};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct FieldRequirement {
    pub field: String,
    pub equal: bool,
    pub value: String,
}

/// The selectable string fields of core resources, with their protobuf paths.
const CORE_FIELDS: &[(&str, &str, &[u64])] = &[
    ("services", "spec.clusterIP", &[2, 3]),
    ("services", "spec.type", &[2, 4]),
    ("pods", "spec.nodeName", &[2, 10]),
    ("pods", "spec.restartPolicy", &[2, 3]),
    ("pods", "spec.schedulerName", &[2, 19]),
    ("pods", "spec.serviceAccountName", &[2, 8]),
    ("pods", "status.phase", &[3, 1]),
    ("pods", "status.podIP", &[3, 6]),
    ("pods", "status.nominatedNodeName", &[3, 11]),
    ("secrets", "type", &[3]),
    ("namespaces", "status.phase", &[3, 1]),
];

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

    pub fn is_on_metadata(&self) -> bool {
        matches!(&*self.field, "metadata.name" | "metadata.namespace")
    }

    /// The field's protobuf path in a whole object, if the hub knows it.
    pub fn path_in(&self, resource: &Resource) -> Option<&'static [u64]> {
        let found = CORE_FIELDS.iter().find(|(plural, field, _)| resource.is("", plural) && *field == self.field);
        found.map(|&(.., path)| path)
    }

    pub fn matches(&self, object: &Object, path: &[u64]) -> bool {
        let value: Cow<str> = match (&*self.field, object.encoding()) {
            ("metadata.name", _) => object.name().into(),
            ("metadata.namespace", _) => object.namespace().into(),
            (_, Encoding::Protobuf) => proto::text_at(object.bytes(), path).unwrap_or_default().into(),
            (field, Encoding::Json) => {
                let json = object.to_json().unwrap_or_default();
                field.split('.').fold(&json, |value, name| &value[name]).as_str().unwrap_or_default().to_owned().into()
            }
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
