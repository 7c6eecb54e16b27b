//! The cluster's objects with all their history, and the reads that can be made of them.

use std::{collections::BTreeMap, fmt};

use serde_json::{Value, json};

/// An object's plural and name. All but the Node are in `default`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Item(pub &'static str, pub &'static str);

pub const NODE: Item = Item("nodes", "n1");
/// It names the claim, the Secret and a ConfigMap.
pub const WEB: Item = Item("pods", "web");
pub const JOB: Item = Item("pods", "job");
pub const SERVICE: Item = Item("services", "shop");
/// Only the step that needs a new Service creates it.
pub const NEW_SERVICE: Item = Item("services", "till");
pub const SECRET: Item = Item("secrets", "password");
pub const CLAIM: Item = Item("persistentvolumeclaims", "data");
pub const MAPS: [Item; 2] = [Item("configmaps", "a"), Item("configmaps", "b")];

/// The kind and the API version of each resource that is served.
pub fn kind_of(plural: &str) -> Option<(&'static str, &'static str)> {
    Some(match plural {
        "nodes" => ("Node", "v1"),
        "pods" => ("Pod", "v1"),
        "services" => ("Service", "v1"),
        "secrets" => ("Secret", "v1"),
        "configmaps" => ("ConfigMap", "v1"),
        "persistentvolumeclaims" => ("PersistentVolumeClaim", "v1"),
        "endpointslices" => ("EndpointSlice", "discovery.k8s.io/v1"),
        _ => return None,
    })
}

impl Item {
    pub fn collection(self) -> String {
        if self == NODE { "/api/v1/nodes".into() } else { format!("/api/v1/namespaces/default/{}", self.0) }
    }

    pub fn path(self) -> String {
        format!("{}/{}", self.collection(), self.1)
    }

    pub fn object(self) -> Value {
        let mut object = json!({"kind": kind_of(self.0).unwrap().0, "apiVersion": "v1", "metadata": {"name": self.1}});
        if self != NODE {
            object["metadata"]["namespace"] = json!("default");
        }
        match self.0 {
            "pods" => {
                object["spec"] = json!({
                    "nodeName": NODE.1, "serviceAccountName": "app",
                    "containers": [{"name": "main", "image": "none", "envFrom": [{"secretRef": {"name": SECRET.1}}]}],
                    "volumes": [
                        {"name": "data", "persistentVolumeClaim": {"claimName": CLAIM.1}},
                        {"name": "settings", "configMap": {"name": MAPS[0].1}},
                    ],
                });
            }
            "services" => object["spec"] = json!({"clusterIP": "10.96.0.9", "ports": [{"port": 80}]}),
            _ => {}
        }
        object
    }
}

impl fmt::Debug for Item {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.0, self.1)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Caller {
    Node,
    /// It may use ConfigMaps, unless that right is revoked.
    Pod,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Read {
    Get(Caller, Item),
    /// The list in which that caller would find the item.
    List(Caller, Item),
}

impl Read {
    /// Names each list by one of its items, so that equal lists are equal.
    pub fn list(caller: Caller, item: Item) -> Self {
        match (caller, item.0) {
            (_, "pods") => Self::List(caller, WEB),
            (_, "services") => Self::List(caller, SERVICE),
            (Caller::Pod, _) => Self::List(caller, MAPS[0]),
            (Caller::Node, _) => Self::List(caller, item),
        }
    }

    pub fn caller(self) -> Caller {
        let (Self::Get(caller, _) | Self::List(caller, _)) = self;
        caller
    }

    pub fn item(self) -> Item {
        let (Self::Get(_, item) | Self::List(_, item)) = self;
        item
    }

    pub fn uri(self) -> String {
        match self {
            Self::Get(_, item) => item.path(),
            Self::List(_, WEB) => "/api/v1/pods?fieldSelector=spec.nodeName%3Dn1".into(),
            Self::List(_, SERVICE) => "/api/v1/services".into(),
            Self::List(Caller::Pod, item) => item.collection(),
            Self::List(Caller::Node, item) => format!("{}?fieldSelector=metadata.name%3D{}", item.collection(), item.1),
        }
    }

    pub fn covers(self, item: Item) -> bool {
        match self {
            Self::Get(_, own) => own == item,
            Self::List(caller, own) => own.0 == item.0 && Self::list(caller, item) == self,
        }
    }
}

/// The name and version of each object in an answer. A 404 has none.
pub type Answer = BTreeMap<String, u64>;

pub struct Event {
    pub kind: &'static str,
    pub item: Item,
    pub object: Value,
}

/// The event at index `n` made version `n + 1`.
pub struct World(pub Vec<Event>);

impl World {
    pub fn new() -> Self {
        let mut world = Self(Vec::new());
        for item in [Item("services", "kubernetes"), NODE, WEB, SERVICE, SECRET, CLAIM, MAPS[0]] {
            world.put(item);
        }
        world
    }

    pub fn version(&self) -> u64 {
        self.0.len() as u64
    }

    pub fn at(&self, version: u64) -> BTreeMap<Item, &Value> {
        let last = BTreeMap::from_iter(self.0[..version as usize].iter().map(|event| (event.item, event)));
        last.into_iter()
            .filter(|(_, event)| event.kind != "DELETED")
            .map(|(item, event)| (item, &event.object))
            .collect()
    }

    pub fn get(&self, item: Item) -> Option<Value> {
        self.at(self.version()).remove(&item).cloned()
    }

    /// Creates or updates. A label changes, so that no change passes for a routine status.
    pub fn put(&mut self, item: Item) -> Value {
        let (old, version) = (self.get(item), self.version() + 1);
        let mut object = item.object();
        object["metadata"]["uid"] =
            old.as_ref().map_or(json!(format!("uid-{version}")), |old| old["metadata"]["uid"].clone());
        object["metadata"]["labels"] = json!({"edit": version.to_string()});
        self.record(if old.is_some() { "MODIFIED" } else { "ADDED" }, item, object)
    }

    pub fn delete(&mut self, item: Item) -> Option<Value> {
        self.get(item).map(|object| self.record("DELETED", item, object))
    }

    fn record(&mut self, kind: &'static str, item: Item, mut object: Value) -> Value {
        object["metadata"]["resourceVersion"] = json!((self.version() + 1).to_string());
        self.0.push(Event { kind, item, object: object.clone() });
        object
    }

    pub fn answer(&self, read: Read, version: u64) -> Answer {
        let covered = self.at(version).into_iter().filter(|(item, _)| read.covers(*item));
        covered.map(|(item, object)| (item.1.into(), lab::client::version(object))).collect()
    }

    /// The first version from `since` on at which this was the true answer.
    pub fn when_true(&self, read: Read, answer: &Answer, since: u64) -> Option<u64> {
        (since..=self.version()).find(|&version| self.answer(read, version) == *answer)
    }
}
