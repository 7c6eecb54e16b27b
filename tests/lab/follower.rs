//! A client that lists and watches as client-go's reflector does: it resumes a watch that ends, and
//! lists again after an error. It keeps only names and versions.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde::Deserialize;
use tokio::task::JoinSet;

use super::{
    client::{Client, with},
    until, until_eq,
};

const PAUSE: Duration = Duration::from_millis(500);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    resource_version: String,
}

/// An object, or a list of them.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Object {
    metadata: Metadata,
    items: Vec<Object>,
}

#[derive(Deserialize)]
struct Event {
    r#type: String,
    object: Object,
}

/// Versions by name.
pub type Versions = BTreeMap<String, String>;

pub fn versions(list: &[u8]) -> Versions {
    by_name(serde_json::from_slice(list).unwrap())
}

fn by_name(list: Object) -> Versions {
    list.items.into_iter().map(|item| (item.metadata.name, item.metadata.resource_version)).collect()
}

#[derive(Default)]
struct Seen {
    first_list: Option<Versions>,
    objects: Versions,
    refusals: Vec<u16>,
}

pub struct Follower {
    uri: String,
    seen: Arc<Mutex<Seen>>,
    _task: JoinSet<()>,
}

impl Follower {
    pub fn start(client: &Client, uri: &str) -> Self {
        Self::telling(client, uri, |_| {})
    }

    /// `tell` gets the name of each object as it arrives, new or changed.
    pub fn telling(client: &Client, uri: &str, tell: impl Fn(&str) + Send + Sync + 'static) -> Self {
        let (seen, mut task) = (Arc::default(), JoinSet::new());
        task.spawn(Reflector { client: client.clone(), uri: uri.into(), seen: Arc::clone(&seen), tell }.run());
        Self { uri: uri.into(), seen, _task: task }
    }

    pub fn first_list(&self) -> Option<Versions> {
        self.seen.lock().unwrap().first_list.clone()
    }

    pub async fn listed(self) -> Self {
        until(&format!("{} is listed", self.uri), async || self.first_list()).await;
        self
    }

    /// The status of each reply that was not a 200.
    pub fn refusals(&self) -> Vec<u16> {
        self.seen.lock().unwrap().refusals.clone()
    }

    pub async fn until_holds(&self, truth: &Versions) {
        let held = async || self.seen.lock().unwrap().objects.clone();
        until_eq(&format!("the follower of {} has converged", self.uri), truth.clone(), held).await;
    }

    pub async fn until_equal_to(&self, server: &Client) {
        self.until_holds(&versions(&server.get(&self.uri).await.body)).await;
    }
}

struct Reflector<F> {
    client: Client,
    uri: String,
    seen: Arc<Mutex<Seen>>,
    tell: F,
}

impl<F: Fn(&str)> Reflector<F> {
    async fn run(self) {
        let mut from = "0".to_owned();
        loop {
            if let Some(mut version) = self.list(&from).await {
                while self.watch(&mut version).await.is_some() {
                    tokio::time::sleep(PAUSE).await;
                }
                from = version;
            } else if from != "0" {
                from.clear();
            }
            tokio::time::sleep(PAUSE).await;
        }
    }

    async fn open(&self, query: &str) -> Option<Incoming> {
        let response = self.client.open("GET", &with(&self.uri, query), Bytes::new()).await.ok()?;
        if response.status() != 200 {
            self.seen.lock().unwrap().refusals.push(response.status().as_u16());
            return None;
        }
        Some(response.into_body())
    }

    /// Returns the list's version.
    async fn list(&self, from: &str) -> Option<String> {
        let body = self.open(&format!("resourceVersion={from}")).await?.collect().await.ok()?.to_bytes();
        let list: Object = serde_json::from_slice(&body).unwrap();
        let (version, objects) = (list.metadata.resource_version.clone(), by_name(list));
        let mut seen = self.seen.lock().unwrap();
        for (name, _) in objects.iter().filter(|&(name, version)| seen.objects.get(name) != Some(version)) {
            (self.tell)(name);
        }
        seen.first_list.get_or_insert_with(|| objects.clone());
        seen.objects = objects;
        Some(version)
    }

    /// `None` if it cannot be resumed.
    async fn watch(&self, version: &mut String) -> Option<()> {
        let mut body = self.open(&format!("watch=true&allowWatchBookmarks=true&resourceVersion={version}")).await?;
        let mut line = Vec::new();
        while let Some(Ok(frame)) = body.frame().await {
            let mut data = frame.into_data().unwrap_or_default();
            while let Some(end) = memchr::memchr(b'\n', &data) {
                line.extend_from_slice(&data.split_to(end + 1));
                *version = self.apply(serde_json::from_slice(&std::mem::take(&mut line)).unwrap())?;
            }
            line.extend_from_slice(&data);
        }
        Some(())
    }

    /// Returns the event's version, unless it is an error.
    fn apply(&self, event: Event) -> Option<String> {
        let Metadata { name, resource_version } = event.object.metadata;
        let objects = &mut self.seen.lock().unwrap().objects;
        match &*event.r#type {
            "ERROR" => return None,
            "BOOKMARK" => {}
            "DELETED" => drop(objects.remove(&name)),
            _ => {
                (self.tell)(&name);
                objects.insert(name, resource_version.clone());
            }
        }
        Some(resource_version)
    }
}
