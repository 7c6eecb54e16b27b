//! What the node and its pods could read offline, by what is on the disk.

use serde_json::Value;

use super::Obstacle;
use crate::{
    api::{Object, Resource, Scope},
    commands::stored::{Content, StoredAnswer},
};

/// A kind of object that kubelet reads: its name, and its resource's group and plural.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Wanted(pub &'static str, pub &'static str, pub &'static str);

impl Wanted {
    /// A ConfigMap.
    pub const CONFIG_MAP: Self = Self("ConfigMap", "", "configmaps");
    /// A Secret.
    pub const SECRET: Self = Self("Secret", "", "secrets");
    /// A Node.
    pub const NODE: Self = Self("Node", "", "nodes");
}

/// The stored answers, as one kind of reader would be given them.
#[derive(Clone, Copy)]
pub struct OfflineData<'a> {
    /// All of them, whoever their reader is.
    pub held: &'a [StoredAnswer],
    with_replies: bool,
    /// Otherwise it is what any other caller could read.
    is_the_nodes: bool,
}

impl<'a> OfflineData<'a> {
    /// What the node could read.
    pub fn of_node(held: &'a [StoredAnswer]) -> Self {
        Self { held, with_replies: true, is_the_nodes: true }
    }

    fn contents(&self) -> impl Iterator<Item = &Content> {
        let counts = |content: &&Content| self.with_replies || !matches!(content, Content::Reply(..));
        let own = self.held.iter().filter(|held| held.reader.is_node() == self.is_the_nodes);
        own.map(|held| &held.content).filter(counts)
    }

    /// What some pod could read.
    pub fn for_pods(self) -> Self {
        Self { is_the_nodes: false, ..self }
    }

    /// An informer is never answered from the reply to a get.
    pub fn for_informers(self) -> Self {
        Self { with_replies: false, ..self }
    }

    /// kubelet watches its pods' ConfigMaps and Secrets, unless it is set to get them.
    pub fn for_mounts(self) -> Self {
        let is_mount = |scope: &Scope| {
            scope.resource.is_among("configmaps secrets") && scope.name().is_some_and(|name| name != "yurt-hub-cfg")
        };
        let is_watched = |content: &Content| matches!(content, Content::Collection(scope, _) if is_mount(scope));
        if self.contents().any(is_watched) { self.for_informers() } else { self }
    }

    /// A list of all of a resource, with any selectors: kubelet's and kube-proxy's differ from one version to the next.
    pub fn list(&self, resource: &str) -> Option<&[Object]> {
        self.contents().find_map(|content| {
            let Content::Collection(scope, list) = content else { return None };
            let is_of_all = scope.resource.is_among(resource) && scope.namespace.is_empty() && scope.name().is_none();
            (is_of_all && list.format.kind.name != "PartialObjectMetadata").then_some(&*list.items)
        })
    }

    /// The same, or the obstacle that its lack is. `kinds` names it.
    pub fn require_list(&self, resource: &str, kinds: &str) -> Result<&[Object], Obstacle> {
        self.list(resource).ok_or_else(|| Obstacle::NotHeld(format!("the list of {kinds}")))
    }

    /// `None` if unknown, and `Some(None)` if it is known not to exist. The newest word counts, in any API version.
    pub fn find(&self, Wanted(_, group, plural): Wanted, namespace: &str, name: &str) -> Option<Option<Object>> {
        let wanted =
            |resource: &Resource| resource.is(group, plural).then(|| Scope::named(resource.clone(), namespace, name));
        let words = self.contents().filter_map(|content| match content {
            Content::Collection(scope, list) => {
                let covers =
                    scope.contains(&wanted(&scope.resource)?) && list.format.kind.name != "PartialObjectMetadata";
                let mut items = list.items.iter();
                covers.then(|| {
                    (list.version, items.find(|item| (item.namespace(), item.name()) == (namespace, name)).cloned())
                })
            }
            Content::Reply(uri, kept) => {
                let resource =
                    Some(uri).filter(|uri| uri.ends_with(name)).and_then(|uri| Scope::from_uri(uri))?.resource;
                let is_of_it = resource.is(group, plural) && *uri == resource.path_of(namespace, name);
                let object = if kept.found { Some(kept.object()?.1) } else { None };
                is_of_it.then_some((kept.version, object))
            }
            Content::Token(_) => None,
        });
        words.max_by_key(|(version, _)| *version).map(|(_, object)| object)
    }

    /// The object, or the obstacle that its lack is.
    pub fn require(&self, wanted: Wanted, namespace: &str, name: &str) -> Result<Object, Obstacle> {
        let object = format!("{} {}", wanted.0, Object::key_of(namespace, name));
        match self.find(wanted, namespace, name) {
            None => Err(Obstacle::NotHeld(object)),
            Some(found) => found.ok_or(Obstacle::DoesNotExist(object)),
        }
    }

    /// Whether kubelet has a token for the pod and this audience.
    pub fn has_token(&self, pod: &Value, audience: &Option<String>) -> bool {
        self.contents().any(|content| {
            let Content::Token(token) = content else { return false };
            pod["metadata"]["uid"] == *token.pod && token.audiences == audience.as_slice()
        })
    }

    /// Whether a service account has read anything through the hub.
    pub fn has_answers_for(&self, namespace: &str, account: &str) -> bool {
        let user = format!("system:serviceaccount:{namespace}:{account}");
        self.held.iter().any(|held| held.reader.is_user(&user))
    }
}
