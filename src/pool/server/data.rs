//! The pool's data in the coordinator: what the leader mirrors, and what each hub uploads.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    api::{
        Encoding, Format, Kind, Object, Resource, Scope, Shape, Status,
        endpoints::Reach,
        list::List,
        watch::{Decoder, Message},
    },
    cache::{Collection, Reaches},
    upstream::Reply,
};

const RESOURCE_LIMIT: usize = 64;
/// A hub asks for the state every few seconds. After this its corrected pods count as unready.
const SILENCE: Duration = Duration::from_secs(40);

pub struct Data {
    mirrored: Mutex<BTreeMap<Resource, Arc<Collection>>>,
    uploaded: BTreeMap<Resource, Uploads>,
    /// By node, with when it was last heard from.
    corrections: Mutex<BTreeMap<String, (Reaches, Instant)>>,
}

struct Uploads {
    collection: Arc<Collection>,
    by_node: Mutex<BTreeMap<String, Vec<Object>>>,
    /// The field that names an object's node.
    owner_field: &'static str,
}

impl Data {
    pub fn new() -> Self {
        let uploads = |kind, owner_field| {
            let collection = Arc::new(Collection::default());
            collection.reset(Some(List::new(Format::new(Encoding::Json, Kind::new("v1", kind)), 1, Vec::new())));
            Uploads { collection, by_node: Mutex::default(), owner_field }
        };
        let uploaded = [
            (Resource::nodes(), uploads("Node", "metadata.name")),
            (Resource::pods(), uploads("Pod", "spec.nodeName")),
        ];
        Self { mirrored: Mutex::default(), uploaded: uploaded.into(), corrections: Mutex::default() }
    }

    pub fn collection(&self, resource: &Resource) -> Option<Arc<Collection>> {
        self.mirrored.lock().get(resource).or_else(|| Some(&self.uploaded.get(resource)?.collection)).cloned()
    }

    pub fn versions(&self) -> BTreeMap<String, u64> {
        self.mirrored
            .lock()
            .iter()
            .filter_map(|(resource, collection)| Some((resource.to_string(), collection.version()?)))
            .collect()
    }

    /// Each readable resource, its kind, and whether it is namespaced.
    pub fn served(&self) -> Vec<(Resource, String, bool)> {
        let resources = BTreeSet::from_iter(self.mirrored.lock().keys().chain(self.uploaded.keys()).cloned());
        let describe = |resource: Resource| {
            let list = self.collection(&resource)?.list()?;
            let namespaced =
                list.items.first().map_or(resource != Resource::nodes(), |item| !item.namespace().is_empty());
            Some((resource, list.format.kind.name, namespaced))
        };
        resources.into_iter().filter_map(describe).collect()
    }

    /// Takes a whole list. One that is behind is refused, unless the leader says that it is the cloud
    /// that has gone back.
    pub fn replace(&self, resource: &Resource, list: List, rewind: bool) -> Result<(), Status> {
        let mut mirrored = self.mirrored.lock();
        if list.version == 0 || !resource.may_be_pool_scoped() {
            return Err(Status::bad_request(
                "the list has no resourceVersion, or is of a resource that a pool never shares",
            ));
        }
        if mirrored.len() >= RESOURCE_LIMIT && !mirrored.contains_key(resource) {
            return Err(Status::forbidden(format!("the coordinator holds {RESOURCE_LIMIT} resources already")));
        }
        let collection = mirrored.entry(resource.clone()).or_default();
        match Some(list.version) < collection.version() {
            _ if rewind => drop(collection.reset(Some(list))),
            true => return Err(out_of_step(resource)),
            false => drop(collection.replace(list)),
        }
        Ok(())
    }

    /// Takes every event between two versions, as watch frames.
    pub fn append(
        &self,
        resource: &Resource,
        from: u64,
        to: u64,
        encoding: Encoding,
        frames: &[u8],
    ) -> Result<(), Status> {
        let mut decoder = Decoder::new(encoding);
        let change = |message| match message {
            Message::Change(change, object) if object.version() > from && object.version() <= to => {
                Some((change, object))
            }
            _ => None,
        };
        let changes = decoder
            .feed(frames)?
            .into_iter()
            .map(change)
            .collect::<Option<Vec<_>>>()
            .filter(|_| decoder.is_between_frames());
        let changes =
            changes.ok_or_else(|| Status::bad_request("the body is not the whole changes between the two versions"))?;
        let mirrored = self.mirrored.lock();
        let continues = |collection: &&Arc<Collection>| {
            collection.version() == Some(from) && collection.format().is_some_and(|format| format.encoding == encoding)
        };
        let collection = mirrored.get(resource).filter(continues).ok_or_else(|| out_of_step(resource))?;
        if collection.size() > Some(Reply::LIMIT) {
            return Err(Status::too_large(Reply::LIMIT));
        }
        collection.append(changes, to);
        Ok(())
    }

    pub fn correct(&self, node: &str, reaches: Reaches) {
        self.corrections.lock().insert(node.into(), (reaches, Instant::now()));
    }

    /// Notes that `asker` is alive, and gives it the other nodes' corrections of their own pods. On a
    /// silent node's pods, an asker that is online has the cloud's word instead.
    pub fn corrections_for(&self, asker: &str, online: bool) -> Reaches {
        let (mut corrections, mut found) = (self.corrections.lock(), Reaches::new());
        corrections.get_mut(asker).into_iter().for_each(|(_, heard)| *heard = Instant::now());
        let Some(pods) = self.uploaded.get(&Resource::pods()).map(|pods| pods.by_node.lock()) else { return found };
        for (node, (reaches, heard)) in
            corrections.iter().filter(|(node, (_, heard))| *node != asker && !(online && heard.elapsed() >= SILENCE))
        {
            for (uid, reach) in pods.get(node).into_iter().flatten().filter_map(|pod| reaches.get_key_value(pod.uid()))
            {
                found.insert(
                    uid.clone(),
                    Reach { ready: reach.ready && heard.elapsed() < SILENCE, ips: reach.ips.clone() },
                );
            }
        }
        found
    }

    /// Replaces what `node` has uploaded of a resource. Every item must be that node's own.
    pub fn upload(&self, node: &str, resource: &Resource, list: List) -> Result<(), Status> {
        let uploads =
            self.uploaded.get(resource).filter(|uploads| uploads.collection.format().as_deref() == Some(&list.format));
        let uploads =
            uploads.ok_or_else(|| Status::bad_request("a hub uploads only its Node and its Pods, as JSON lists"))?;
        let all = Scope::all(resource.clone());
        let own = all.narrow_to(&all.clone().with_field(uploads.owner_field, node), Shape::Whole);
        if !own.is_some_and(|own| list.items.iter().all(|item| own.matches(item))) {
            return Err(Status::forbidden(format!("the node {node:?} may upload only its own objects")));
        }
        let mut by_node = uploads.by_node.lock();
        by_node.insert(node.into(), list.items);
        // Two nodes name the same pod while it moves between them. The newer wins.
        let (mut items, mut gathered) = (Vec::from_iter(by_node.values().flatten()), BTreeSet::new());
        items.sort_by_key(|item| item.version());
        items.into_iter().for_each(|item| drop(gathered.replace(item.clone())));
        uploads.collection.gather(gathered, list.version);
        Ok(())
    }
}

fn out_of_step(resource: &Resource) -> Status {
    Status::conflict(resource, "the mirror")
}
