//! Which objects a list or watch is about, and when the answer to one holds the answer to another.

use std::{collections::BTreeSet, fmt};

use http::Method;

use super::{
    Malformed, Object, Resource, Shape, Target,
    fields::{self, FieldRequirement, SelectableField},
    labels::{self, LabelRequirement},
    request::escape_segment,
};

/// A resource, a namespace and selectors. Equivalent spellings are equal.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Scope {
    pub resource: Resource,
    /// Empty for every namespace, and for a cluster-scoped resource.
    pub namespace: String,
    labels: BTreeSet<LabelRequirement>,
    fields: BTreeSet<FieldRequirement>,
}

impl Scope {
    /// Every object of the resource.
    pub fn all(resource: Resource) -> Self {
        Self::within(resource, "")
    }

    /// Every object of the resource in one namespace.
    pub fn within(resource: Resource, namespace: &str) -> Self {
        Self { resource, namespace: namespace.into(), labels: BTreeSet::new(), fields: BTreeSet::new() }
    }

    pub fn new(resource: Resource, namespace: &str, labels: &str, fields: &str) -> Result<Self, Malformed> {
        Ok(Self {
            resource,
            namespace: namespace.into(),
            labels: labels::parse(labels)?,
            fields: fields::parse(fields)?,
        })
    }

    /// Reads back what `Display` writes.
    pub fn from_uri(uri: &str) -> Option<Self> {
        Target::parse(&Method::GET, &uri.parse().ok()?).ok()??.scope().ok()
    }

    /// The one object of this name.
    pub fn named(resource: Resource, namespace: &str, name: &str) -> Self {
        Self::within(resource, namespace).with_field("metadata.name", name)
    }

    /// Narrowed by the field selector `field=value`.
    pub fn with_field(mut self, field: &str, value: &str) -> Self {
        self.fields.insert(FieldRequirement::equals(field, value));
        self
    }

    /// The name that the field selector requires, which authorization takes for the request's name.
    pub fn name(&self) -> Option<&str> {
        self.fields.iter().find(|term| term.equal && term.field == "metadata.name").map(|term| &*term.value)
    }

    /// kube-apiserver 1.34 loses the later pages of a list across namespaces that selects one by field.
    pub fn pages_reliably(&self) -> bool {
        !self.namespace.is_empty() || !self.fields.iter().any(|term| term.equal && term.field == "metadata.namespace")
    }

    /// Whether it has a label selector or a field selector.
    pub fn has_selectors(&self) -> bool {
        !(self.labels.is_empty() && self.fields.is_empty())
    }

    /// In its canonical spelling.
    pub fn label_selector(&self) -> String {
        join(&self.labels)
    }

    /// In its canonical spelling.
    pub fn field_selector(&self) -> String {
        join(&self.fields)
    }

    /// The path and query of a list of this scope, with further parameters.
    pub fn uri(&self, parameters: &[(&str, &str)]) -> String {
        let mut path = self.resource.root();
        if !self.namespace.is_empty() {
            path = format!("{path}/namespaces/{}", escape_segment(&self.namespace));
        }
        let (labels, fields) = (self.label_selector(), self.field_selector());
        let selectors = [("labelSelector", &*labels), ("fieldSelector", &*fields)];
        let pairs = selectors.iter().chain(parameters).filter(|(_, value)| !value.is_empty());
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish();
        format!("{path}/{}{}{query}", escape_segment(&self.resource.plural), if query.is_empty() { "" } else { "?" })
    }

    /// Whether every object of `inner` is in this scope.
    pub fn contains(&self, inner: &Self) -> bool {
        self.resource == inner.resource
            && (self.namespace.is_empty() || self.namespace == inner.namespace)
            && self.labels.is_subset(&inner.labels)
            && self.fields.is_subset(&inner.fields)
    }

    /// What picks `inner` out of this scope's objects. `None` if some are missing here, or if the
    /// hub cannot evaluate the difference on objects of this shape.
    pub fn narrow_to(&self, inner: &Self, shape: Shape) -> Option<Filter> {
        if !self.contains(inner) {
            return None;
        }
        let mut fields = Vec::new();
        if self.namespace != inner.namespace {
            fields.push((FieldRequirement::equals("metadata.namespace", &inner.namespace), None));
        }
        for term in inner.fields.difference(&self.fields) {
            let place = if term.is_on_metadata() {
                None
            } else {
                Some(term.place_in(&self.resource).filter(|_| shape == Shape::Whole)?)
            };
            fields.push((term.clone(), place));
        }
        Some(Filter { labels: inner.labels.difference(&self.labels).cloned().collect(), fields })
    }
}

fn join(terms: &BTreeSet<impl ToString>) -> String {
    Vec::from_iter(terms.iter().map(ToString::to_string)).join(",")
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.uri(&[]))
    }
}

/// Requirements that the hub can evaluate. The default passes everything.
#[derive(Debug, Clone, Default)]
pub struct Filter {
    labels: Vec<LabelRequirement>,
    fields: Vec<(FieldRequirement, Option<&'static SelectableField>)>,
}

impl Filter {
    /// Whether the object passes every term.
    pub fn matches(&self, object: &Object) -> bool {
        self.labels.iter().all(|term| term.matches(object))
            && self.fields.iter().all(|(term, place)| term.matches(object, *place))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pods(namespace: &str, labels: &str, fields: &str) -> Scope {
        Scope::new(Resource::pods(), namespace, labels, fields).unwrap()
    }

    #[test]
    fn a_scope_answers_only_what_lies_within_it() {
        let mine = pods("", "", "spec.nodeName=n1");
        assert!(mine.narrow_to(&pods("", "", ""), Shape::Whole).is_none());
        assert!(mine.narrow_to(&pods("", "", "spec.nodeName=n2"), Shape::Whole).is_none());
        assert!(pods("a", "", "").narrow_to(&pods("b", "", ""), Shape::Whole).is_none());
        assert!(mine.narrow_to(&pods("", "", "spec.nodeName=n1,spec.unknown=x"), Shape::Whole).is_none());
        assert!(mine.narrow_to(&pods("", "", "spec.nodeName=n1,status.phase=Running"), Shape::Metadata).is_none());

        let filter = mine.narrow_to(&pods("a", "app", "spec.nodeName=n1,status.phase!=Failed"), Shape::Whole).unwrap();
        let selects = |namespace, phase| {
            let pod = json!({"metadata": {"name": "p", "namespace": namespace, "labels": {"app": "x"}}, "status": {"phase": phase}});
            filter.matches(&Object::from_json(&pod).unwrap())
        };
        assert_eq!([selects("a", "Running"), selects("b", "Running"), selects("a", "Failed")], [true, false, false]);
    }
}
