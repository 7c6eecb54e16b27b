//! The pool's data in the coordinator: what the leader mirrors, and what each hub uploads.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use serde_json::json;
use tokio::time::Instant;

use super::discovery;
use crate::{
    api::{
        Encoding, Format, Kind, Object, Resource, Scope, Shape, Status,
        endpoints::{PodReport, ReportsByPod},
        list::List,
        watch::Change,
    },
    collection::Collection,
    pool::protocol::digest,
};

/// A hub is heard from every few seconds. After this its node counts as dead.
const SILENCE: Duration = Duration::from_secs(40);

/// The mirror and the uploads. It applies changes that the back end has already ordered.
pub struct Data {
    mirrored: Mutex<BTreeMap<Resource, Arc<Collection>>>,
    /// What is served of the uploads, and the field that names an object's node.
    gathered: BTreeMap<Resource, (Arc<Collection>, &'static str)>,
    nodes: Mutex<BTreeMap<String, Node>>,
    /// The members that do not answer, with their last addresses. Some have uploaded nothing to this coordinator.
    absent: Mutex<BTreeMap<String, IpAddr>>,
}

#[derive(Default)]
struct Node {
    uploads: BTreeMap<Resource, List>,
    corrections: Option<ReportsByPod>,
    /// Of its reports.
    digest: u32,
    heard: Option<Instant>,
    /// Why it counts as dead, and its uploads as they are then shown.
    dead: Option<(&'static str, BTreeMap<Resource, Vec<Object>>)>,
}

impl Node {
    fn is_silent(&self) -> bool {
        self.heard.is_none_or(|heard| heard.elapsed() >= SILENCE)
    }

    /// Its corrections of the pods that it has uploaded.
    fn reports(&self) -> impl Iterator<Item = (&String, &PodReport)> {
        let pods = self.uploads.get(&Resource::pods()).into_iter().flat_map(|pods| &pods.items);
        pods.filter_map(|pod| self.corrections.as_ref()?.get_key_value(pod.uid()))
    }

    fn update_digest(&mut self) {
        self.digest = digest(&Vec::from_iter(self.reports()));
    }

    fn set_dead(&mut self, reason: Option<&'static str>) {
        let shown = |reason| {
            let of = |resource: &Resource, list: &List| {
                Vec::from_iter(
                    list.items.iter().map(|item| unready(resource, item, reason).unwrap_or_else(|| item.clone())),
                )
            };
            (reason, self.uploads.iter().map(|(resource, list)| (resource.clone(), of(resource, list))).collect())
        };
        self.dead = reason.map(shown);
    }

    fn shown(&self, resource: &Resource) -> Option<&Vec<Object>> {
        self.dead.as_ref().map_or(self.uploads.get(resource).map(|list| &list.items), |(_, shown)| shown.get(resource))
    }
}

/// All that is known of a member that was gone before this coordinator came into use.
fn absent_node(name: &str, address: IpAddr) -> Option<Object> {
    let message = "The node's hub has not reported to this coordinator.";
    let ready = json!({"type": "Ready", "status": "Unknown", "reason": "NodeStatusUnknown", "message": message});
    let status = json!({"conditions": [ready], "addresses": [{"type": "InternalIP", "address": address}]});
    Object::from_json(&json!({"metadata": {"name": name, "resourceVersion": "1"}, "spec": {}, "status": status})).ok()
}

/// As the node lifecycle controller would mark it. Nor is a Pod said to run.
fn unready(resource: &Resource, object: &Object, message: &str) -> Option<Object> {
    let mut json = object.to_json().ok()?;
    let conditions = json.pointer_mut("/status/conditions")?.as_array_mut()?;
    let ready = conditions.iter_mut().find(|condition| condition["type"] == "Ready")?;
    ready["status"] = json!(if *resource == Resource::nodes() { "Unknown" } else { "False" });
    (ready["reason"], ready["message"]) = (json!("NodeStatusUnknown"), json!(message));
    if json["status"]["phase"] == "Running" {
        (json["status"]["phase"], json["status"]["reason"]) = (json!("Unknown"), json!("NodeLost"));
        let containers = json["status"].get_mut("containerStatuses").and_then(|statuses| statuses.as_array_mut());
        let readiness = containers.into_iter().flatten().filter_map(|container| container.get_mut("ready"));
        readiness.for_each(|ready| *ready = json!(false));
    }
    Object::from_json(&json).ok()
}

impl Data {
    pub fn new() -> Self {
        let gathered = |kind, owner_field| {
            let collection = Arc::new(Collection::default());
            collection.reset(Some(List::new(Format::new(Encoding::Json, Kind::new("v1", kind)), 1, Vec::new())));
            (collection, owner_field)
        };
        let gathered = [
            (Resource::nodes(), gathered("Node", "metadata.name")),
            (Resource::pods(), gathered("Pod", "spec.nodeName")),
        ];
        Self {
            mirrored: Mutex::default(),
            gathered: gathered.into(),
            nodes: Mutex::default(),
            absent: Mutex::default(),
        }
    }

    /// Forgets everything.
    pub fn clear(&self) {
        std::mem::take(&mut *self.mirrored.lock()).values().for_each(|collection| drop(collection.reset(None)));
        self.change_nodes(|nodes| nodes.clear());
    }

    /// Ends every watch. Each may resume.
    pub fn dismiss_watchers(&self) {
        self.mirrored
            .lock()
            .values()
            .chain(self.gathered.values().map(|(collection, _)| collection))
            .for_each(|collection| collection.dismiss_watchers());
    }

    /// What is served for a resource: the mirror's copy, or the gathered uploads.
    pub fn collection(&self, resource: &Resource) -> Option<Arc<Collection>> {
        self.mirrored.lock().get(resource).or_else(|| Some(&self.gathered.get(resource)?.0)).cloned()
    }

    /// The resourceVersion of the mirror's copy.
    pub fn version_of(&self, resource: &Resource) -> Option<u64> {
        self.mirrored.lock().get(resource)?.version()
    }

    /// The resourceVersion of each mirrored resource.
    pub fn versions(&self) -> BTreeMap<String, u64> {
        self.mirrored
            .lock()
            .iter()
            .filter_map(|(resource, collection)| Some((resource.to_string(), collection.version()?)))
            .collect()
    }

    /// Each readable resource, its kind, and whether it is namespaced.
    pub fn served(&self) -> Vec<(Resource, String, bool)> {
        let resources = BTreeSet::from_iter(self.mirrored.lock().keys().chain(self.gathered.keys()).cloned());
        let describe = |resource: Resource| discovery::entry_of(resource.clone(), &*self.collection(&resource)?);
        resources.into_iter().filter_map(describe).collect()
    }

    /// Mirrors a whole list. Watchers get the difference, or with `rewind` must list again.
    pub fn replace(&self, resource: &Resource, list: List, rewind: bool) {
        let collection = Arc::clone(self.mirrored.lock().entry(resource.clone()).or_default());
        if rewind { drop(collection.reset(Some(list))) } else { drop(collection.replace(list)) }
    }

    /// Mirrors changes up to the version `to`. They are ignored for a resource that has no list yet.
    pub fn append(&self, resource: &Resource, changes: Vec<(Change, Object)>, to: u64) {
        self.mirrored.lock().get(resource).map(|collection| collection.append(changes, to));
    }

    /// Stops serving a mirrored resource.
    pub fn drop_mirror(&self, resource: &Resource) {
        self.mirrored.lock().remove(resource).map(|collection| collection.reset(None));
    }

    /// Every item must be that node's own.
    pub fn check_upload(&self, node: &str, resource: &Resource, list: &List) -> Result<(), Status> {
        let gathered =
            self.gathered.get(resource).filter(|(collection, _)| collection.format().as_deref() == Some(&list.format));
        let (_, owner_field) =
            gathered.ok_or_else(|| Status::bad_request("a hub uploads only its Node and its Pods, as JSON lists"))?;
        let all = Scope::all(resource.clone());
        let own = all.narrow_to(&all.clone().with_field(owner_field, node), Shape::Whole);
        if !own.is_some_and(|own| list.items.iter().all(|item| own.matches(item))) {
            return Err(Status::forbidden(format!("the node {node:?} may upload only its own objects")));
        }
        Ok(())
    }

    /// Replaces what a node has uploaded of a resource.
    pub fn upload(&self, node: &str, resource: &Resource, list: List) {
        let mut nodes = self.nodes.lock();
        let node = nodes.entry(node.into()).or_default();
        node.uploads.insert(resource.clone(), list);
        node.update_digest();
        node.set_dead(node.dead.as_ref().map(|(reason, _)| *reason));
        self.gather(&nodes, resource);
    }

    /// What a node last uploaded of a resource.
    pub fn upload_of(&self, node: &str, resource: &Resource) -> Option<List> {
        self.nodes.lock().get(node)?.uploads.get(resource).cloned()
    }

    fn change_nodes(&self, change: impl FnOnce(&mut BTreeMap<String, Node>)) {
        let mut nodes = self.nodes.lock();
        change(&mut nodes);
        self.gathered.keys().for_each(|resource| self.gather(&nodes, resource));
    }

    fn gather(&self, nodes: &BTreeMap<String, Node>, resource: &Resource) {
        // Two nodes name the same pod while it moves between them. The newer wins.
        let (mut items, mut gathered) =
            (Vec::from_iter(nodes.values().filter_map(|node| node.shown(resource)).flatten()), BTreeSet::new());
        items.sort_by_key(|item| item.version());
        items.into_iter().for_each(|item| drop(gathered.replace(item.clone())));
        if *resource == Resource::nodes() {
            // One that is there already stays.
            gathered.extend(self.absent.lock().iter().filter_map(|(name, address)| absent_node(name, *address)));
        }
        let version = nodes.values().filter_map(|node| Some(node.uploads.get(resource)?.version)).max().unwrap_or(0);
        self.gathered.get(resource).inspect(|(collection, _)| collection.gather(gathered, version));
    }

    /// Replaces a node's endpoint corrections.
    pub fn correct(&self, node: &str, reaches: ReportsByPod) {
        let mut nodes = self.nodes.lock();
        let node = nodes.entry(node.into()).or_default();
        node.corrections = Some(reaches);
        node.update_digest();
    }

    /// A node's endpoint corrections, if it has sent any.
    pub fn corrections_of(&self, node: &str) -> Option<ReportsByPod> {
        self.nodes.lock().get(node)?.corrections.clone()
    }

    /// The node has just been heard from.
    pub fn hear(&self, node: &str) {
        self.nodes.lock().entry(node.into()).or_default().heard = Some(Instant::now());
    }

    /// Whether the node has uploaded every resource that is gathered.
    pub fn has_uploads(&self, node: &str) -> bool {
        self.nodes.lock().get(node).is_some_and(|node| node.uploads.len() == self.gathered.len())
    }

    /// Whether the node was heard from that recently.
    pub fn was_heard_within(&self, node: &str, time: Duration) -> bool {
        self.nodes.lock().get(node).and_then(|node| node.heard).is_some_and(|heard| heard.elapsed() < time)
    }

    /// Every node of which anything is known.
    pub fn nodes(&self) -> Vec<String> {
        self.nodes.lock().keys().cloned().collect()
    }

    /// Drops all that is known of a node.
    pub fn forget(&self, node: &str) {
        self.change_nodes(|nodes| drop(nodes.remove(node)));
    }

    /// Shows these members as Nodes that are not ready, unless they have uploaded their own.
    pub fn set_absent(&self, absent: BTreeMap<String, IpAddr>) {
        if std::mem::replace(&mut *self.absent.lock(), absent.clone()) != absent {
            self.gather(&self.nodes.lock(), &Resource::nodes());
        }
    }

    /// Shows as dead the nodes whose hubs are silent, and those for which there is an `other_reason`.
    pub fn judge_nodes(&self, other_reason: impl Fn(&str) -> Option<&'static str>) {
        let reason = |name: &str, node: &Node| match node.is_silent() {
            true => Some("The node's hub has stopped reporting to the pool's coordinator."),
            false => other_reason(name),
        };
        let differs = |name: &str, node: &Node| reason(name, node) != node.dead.as_ref().map(|(reason, _)| *reason);
        if self.nodes.lock().iter().any(|(name, node)| differs(name, node)) {
            self.change_nodes(|nodes| {
                nodes
                    .iter_mut()
                    .filter(|(name, node)| differs(name, node))
                    .for_each(|(name, node)| node.set_dead(reason(name, node)))
            });
        }
    }

    /// The other nodes' corrections of their own pods. On a dead node's pods, an asker that is online
    /// has the cloud's word instead. For one that is offline a silent node's are not ready, unless it
    /// `probes` the node itself.
    pub fn corrections_for(&self, asker: &str, online: bool, probes: bool) -> ReportsByPod {
        let mut found = ReportsByPod::new();
        for node in vouching(&self.nodes.lock(), asker, online) {
            for (uid, report) in node.reports() {
                let mut report = report.clone();
                if probes || !node.is_silent() {
                    found.insert(uid.clone(), report);
                } else if !report.unchanged {
                    report.addresses.ready = false;
                    found.insert(uid.clone(), report);
                }
            }
        }
        found
    }

    /// Changes when [`Self::corrections_for`] does. Every hub asks for it twice a second in an outage.
    pub fn corrections_digest(&self, asker: &str, online: bool, probes: bool) -> u32 {
        let nodes = self.nodes.lock();
        digest(&Vec::from_iter(vouching(&nodes, asker, online).map(|node| (node.digest, !probes && node.is_silent()))))
    }
}

/// The nodes whose corrections the asker gets.
fn vouching<'a>(nodes: &'a BTreeMap<String, Node>, asker: &str, online: bool) -> impl Iterator<Item = &'a Node> {
    let counts = move |node: &Node| !(online && (node.is_silent() || node.dead.is_some()));
    nodes.iter().filter(move |(name, node)| *name != asker && counts(node)).map(|(_, node)| node)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::endpoints::PodAddresses;

    #[test]
    fn the_digest_follows_the_corrections_and_an_online_hub_gets_none_of_a_node_without_a_kubelet() {
        let data = Data::new();
        let pods = json!({"apiVersion": "v1", "kind": "PodList", "metadata": {"resourceVersion": "1"},
            "items": [{"metadata": {"namespace": "a", "name": "p", "uid": "1"}, "spec": {"nodeName": "n2"}}]});
        let report = |ready| [("1".into(), PodAddresses { ips: Vec::new(), ready }.into())].into();
        let seen = |online| (data.corrections_for("n1", online, true), data.corrections_digest("n1", online, true));
        data.hear("n2");
        data.correct("n2", report(true));
        let without_pods = seen(true);
        data.upload("n2", &Resource::pods(), List::parse(Encoding::Json, pods.to_string().as_bytes()).unwrap());
        let ready = seen(true);
        data.correct("n2", report(false));
        let unready = seen(true);
        data.judge_nodes(|_| Some("dead"));
        assert_eq!(seen(false), unready);

        let steps = [without_pods, ready, unready, seen(true)];
        assert_eq!(steps.clone().map(|step| step.0), [[].into(), report(true), report(false), [].into()]);
        assert!(steps.windows(2).all(|pair| pair[0].1 != pair[1].1));
    }
}
