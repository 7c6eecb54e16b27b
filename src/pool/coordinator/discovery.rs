//! The coordinator's discovery documents, made from what it holds.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::{api::Resource, collection::Collection};

/// The resource, its kind, and whether it is namespaced. `None` while the collection is unknown.
pub fn entry_of(resource: Resource, collection: &Collection) -> Option<(Resource, String, bool)> {
    let list = collection.list()?;
    let namespaced = list.items.first().map_or(resource != Resource::nodes(), |item| !item.namespace().is_empty());
    Some((resource, list.format.kind.name, namespaced))
}

/// `served` gives each read-only resource, its kind, and whether it is namespaced.
pub fn describe(path: &str, served: &[(Resource, String, bool)]) -> Option<Value> {
    let leases = (Resource::leases(), "Lease".to_owned(), true);
    let served = Vec::from_iter(served.iter().chain([&leases]));
    let mut groups = BTreeMap::<&str, Vec<Value>>::new();
    for (Resource { group, version, .. }, ..) in served.iter().filter(|(resource, ..)| !resource.group.is_empty()) {
        let (versions, version) = (
            groups.entry(group).or_default(),
            json!({"groupVersion": format!("{group}/{version}"), "version": version}),
        );
        if !versions.contains(&version) {
            versions.push(version);
        }
    }
    let group = |(name, versions): (&&str, &Vec<Value>)| json!({"kind": "APIGroup", "apiVersion": "v1", "name": name, "versions": versions, "preferredVersion": versions.first()});
    let path = path.trim_end_matches('/');
    let resources = Vec::from_iter(served.iter().filter(|(resource, ..)| resource.root() == path).map(|(resource, kind, namespaced)| {
        let verbs = if resource.is_leases() { &["create", "delete", "get", "list", "update", "watch"][..] } else { &["get", "list", "watch"] };
        let short_names = [("pods", "po"), ("nodes", "no"), ("services", "svc"), ("events", "ev")].into_iter().filter(|(plural, _)| resource.is("", plural));
        let short_names = Vec::from_iter(short_names.map(|(_, short)| short));
        json!({"name": resource.plural, "singularName": kind.to_lowercase(), "namespaced": namespaced, "kind": kind, "verbs": verbs, "shortNames": short_names})
    }));
    Some(match path {
        "/version" => json!({
            "major": env!("CARGO_PKG_VERSION_MAJOR"), "minor": env!("CARGO_PKG_VERSION_MINOR"),
            "gitVersion": concat!("v", env!("CARGO_PKG_VERSION"), "+poolhub"),
        }),
        "/api" => json!({"kind": "APIVersions", "versions": ["v1"]}),
        "/apis" => {
            json!({"kind": "APIGroupList", "apiVersion": "v1", "groups": Vec::from_iter(groups.iter().map(group))})
        }
        _ if resources.is_empty() => group(groups.get_key_value(path.strip_prefix("/apis/")?)?),
        _ => {
            json!({"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": path.splitn(3, '/').nth(2), "resources": resources})
        }
    })
}
