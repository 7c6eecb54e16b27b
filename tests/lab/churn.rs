//! A node under churn, a stand-in for its kubelet, and a check of what its hub holds after a crash.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    time::{Duration, Instant},
};

use fastrand::Rng;
use serde_json::{Value, json};

use super::{
    Lab,
    client::{Client, Watch, name, version, with},
    hub::Hub,
    link::Cut,
    objects::*,
};

/// A pod that has run for this long must survive a crash.
const RUNNING: Duration = Duration::from_secs(2);

/// Every change of one list, from the API server itself.
struct Truth {
    uri: String,
    history: Watch,
}

impl Truth {
    async fn of(admin: &Client, uri: String) -> Self {
        Self { history: admin.watch(&with(&uri, "timeoutSeconds=86400")).await, uri }
    }

    /// The name and version of each object, as they stood at a version.
    fn at(&self, at: u64) -> BTreeMap<String, u64> {
        let mut state = BTreeMap::new();
        for event in self.history.events().iter().filter(|event| version(&event["object"]) <= at) {
            let object = &event["object"];
            state.insert(name(object).to_owned(), version(object));
            state.retain(|key, _| event["type"] != "DELETED" || key != name(object));
        }
        state
    }
}

struct Started {
    token_request: Value,
    token: Value,
    at: Instant,
    /// The hub has since said that nothing is unsaved.
    is_durable: bool,
}

pub struct Churn {
    pub hub: Hub,
    admin: Client,
    /// The node's pods, and the slices of its namespace.
    truths: [Truth; 2],
    /// For each of them, a version that the hub has reported durable.
    durable: RefCell<[u64; 2]>,
    started: RefCell<BTreeMap<String, Started>>,
    made: RefCell<Vec<String>>,
}

#[derive(Debug, Default)]
pub struct Tally {
    pub lists: usize,
    pub pods: usize,
}

impl Churn {
    /// Each node has a namespace of its own.
    pub async fn new(lab: &Lab, hub: Hub) -> Self {
        let (admin, own) = (lab.admin.clone(), json!({"metadata": {"name": hub.name}}));
        admin.create("/api/v1/nodes", &node(&hub.name)).await;
        admin.create("/api/v1/namespaces", &own).await;
        admin
            .create(
                &format!("/api/v1/namespaces/{}/serviceaccounts", hub.name),
                &json!({"metadata": {"name": "default"}}),
            )
            .await;
        let pods = Truth::of(&admin, format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{}", hub.name)).await;
        let slices = Truth::of(&admin, SLICES.replace("default", &hub.name)).await;
        Self {
            hub,
            admin,
            truths: [pods, slices],
            durable: Default::default(),
            started: Default::default(),
            made: Default::default(),
        }
    }

    fn path(&self, plural: &str) -> String {
        format!("/api/v1/namespaces/{}/{plural}", self.hub.name)
    }

    fn needs(&self, pod: &str) -> [String; 2] {
        ["configmaps", "secrets"]
            .map(|plural| with(&self.path(plural), &format!("fieldSelector=metadata.name%3D{pod}&resourceVersion=0")))
    }

    /// Adds a pod with a ConfigMap, a Secret and a slice, and removes the oldest of more than five.
    pub async fn step(&self, rng: &mut Rng) {
        let (name, slices) = (format!("p{}", rng.u32(..)), &self.truths[1].uri);
        let mut pod = pod(&name, &self.hub.name);
        pod["spec"]["volumes"] =
            json!([{"name": "c", "configMap": {"name": name}}, {"name": "s", "secret": {"secretName": name}}]);
        let secret = json!({"metadata": {"name": name}, "stringData": {"key": name}});
        let mut slice = slice(&name, "10.0.0.1");
        slice["endpoints"][0]["nodeName"] = json!(self.hub.name);
        let collections = [self.path("configmaps"), self.path("secrets"), self.path("pods"), slices.clone()];
        for (collection, object) in
            collections.iter().zip([config_map(&name, &noise(rng.usize(..20_000))), secret, pod, slice])
        {
            self.admin.create(collection, &object).await;
        }
        self.made.borrow_mut().push(name);
        let oldest = {
            let mut made = self.made.borrow_mut();
            (made.len() > 5).then(|| made.remove(0))
        };
        for name in oldest.iter() {
            self.started.borrow_mut().remove(name);
            for collection in collections.iter().rev() {
                self.admin.delete(&at(collection, name)).await;
            }
        }
    }

    /// Does what kubelet does to start each new pod, and notes what the hub says is durable.
    pub async fn sync(&self) -> Option<()> {
        let get =
            async |uri: &str| Some(self.hub.client.try_get(uri).await.ok().filter(|reply| reply.code == 200)?.json());
        let lists = [
            get(&with(&self.truths[0].uri, "resourceVersion=0")).await?,
            get(&with(&self.truths[1].uri, "resourceVersion=0")).await?,
        ];
        let is_new = |pod: &&Value| {
            !self.started.borrow().contains_key(name(pod)) && self.made.borrow().iter().any(|made| made == name(pod))
        };
        let starts = lists[0]["items"].as_array().unwrap().iter().filter(is_new).map(async |pod| {
            for need in self.needs(name(pod)) {
                get(&need).await.filter(|list| list["items"][0].is_object())?;
            }
            let bound = json!({"kind": "Pod", "apiVersion": "v1", "name": name(pod), "uid": pod["metadata"]["uid"]});
            let token_request = json!({"spec": {"boundObjectRef": bound}});
            let issued = Some(self.hub.client.post(&self.path("serviceaccounts/default/token"), &token_request).await)
                .filter(|reply| reply.code == 201)?;
            let started = Started {
                token_request,
                token: issued.json()["status"]["token"].take(),
                at: Instant::now(),
                is_durable: false,
            };
            self.started.borrow_mut().insert(name(pod).into(), started)
        });
        futures_util::future::join_all(starts).await;
        if self.hub.status().await["cache"]["unsaved"] == 0 {
            // A list's own version may be a bookmark's, which is routine.
            *self.durable.borrow_mut() =
                lists.map(|list| list["items"].as_array().unwrap().iter().map(version).max().unwrap_or(0));
            self.started.borrow_mut().values_mut().for_each(|pod| pod.is_durable = true);
        }
        Some(())
    }

    /// Runs under churn for a random while, and returns when that was over. The caller then crashes the hub.
    pub async fn run_briefly(&self, rng: &mut Rng) -> Instant {
        let end = Instant::now() + Duration::from_millis(rng.u64(..if super::is_campaign() { 6000 } else { 3500 }));
        let churn = async {
            while Instant::now() < end {
                self.step(rng).await;
                tokio::time::sleep_until(end.min(Instant::now() + Duration::from_millis(rng.u64(..3000))).into()).await;
            }
        };
        let kubelet = async {
            loop {
                self.sync().await;
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        };
        tokio::select! { () = churn => Instant::now(), () = kubelet => unreachable!() }
    }

    /// Starts the crashed hub offline and checks it, and leaves it online. The rule of 2 s is about
    /// time, so only a campaign asserts it.
    pub async fn restart_and_check(&mut self, crashed: Instant, tally: &mut Tally) {
        self.hub.link.cut(Cut::Refused).await;
        self.hub.start().await;
        self.check(true, |pod| pod.is_durable || (super::is_campaign() && pod.at + RUNNING < crashed), tally).await;
        self.hub.heal().await;
    }

    pub async fn check_damaged(&self, is_whole: bool, tally: &mut Tally) {
        self.check(is_whole, |_| true, tally).await;
    }

    /// Whatever is answered must be true. Unless the store `is_whole`, an answer may be missing.
    async fn check(&self, is_whole: bool, must_restart: impl Fn(&Started) -> bool, tally: &mut Tally) {
        let get = async |uri: &str| {
            let reply = self.hub.client.get(uri).await;
            assert!([200, 503].contains(&reply.code), "{uri}: {reply:?}");
            (reply.code == 200).then(|| reply.json())
        };
        let (durable, mut pods) = (*self.durable.borrow(), None);
        for (truth, durable) in self.truths.iter().zip(durable) {
            truth.history.until_equal_to(&self.admin).await;
            let Some(list) = get(&with(&truth.uri, "resourceVersion=0")).await else {
                assert!(durable == 0 || !is_whole, "{} is lost", truth.uri);
                continue;
            };
            let held = BTreeMap::from_iter(
                list["items"].as_array().unwrap().iter().map(|item| (name(item).to_owned(), version(item))),
            );
            assert_eq!(held, truth.at(version(&list)), "{} never was so", truth.uri);
            assert!(version(&list) >= durable, "{} has gone back", truth.uri);
            tally.lists += 1;
            pods.get_or_insert(held);
        }
        let started = self.started.take();
        for (name, pod) in started.iter().filter(|(name, pod)| must_restart(pod) && self.made.borrow().contains(name)) {
            let [config, secret] = self.needs(name);
            let token = self.hub.client.post(&self.path("serviceaccounts/default/token"), &pod.token_request).await;
            let found = [
                pods.as_ref().map(|pods| pods.contains_key(name)),
                get(&config).await.map(|list| super::client::name(&list["items"][0]) == name),
                get(&secret).await.map(|list| super::client::name(&list["items"][0]) == name),
                (token.code == 201).then(|| token.json()["status"]["token"] == pod.token),
            ];
            assert!(
                !is_whole || found == [Some(true); 4],
                "{name} cannot restart: {found:?}, durable {}",
                pod.is_durable
            );
            assert!(!found[1..].contains(&Some(false)), "{name} is given something wrong: {found:?}");
            tally.pods += usize::from(found == [Some(true); 4]);
        }
        // As after a reboot, kubelet starts the others anew.
        self.started.borrow_mut().extend(started.into_iter().filter(|(_, pod)| must_restart(pod)));
    }

    /// Until five pods run and everything is on disk.
    pub async fn settle(&mut self) {
        let mut rng = Rng::with_seed(0);
        for _ in 0..5 {
            self.step(&mut rng).await;
        }
        super::until("five pods run", async || self.sync().await.filter(|()| self.started.borrow().len() == 5)).await;
        // Losing the link commits what could otherwise wait for a minute.
        self.hub.cut(Cut::Refused).await;
        super::until("everything is durable", async || {
            self.sync().await?;
            (self.started.borrow().values().filter(|pod| pod.is_durable).count() == 5).then_some(())
        })
        .await;
        self.hub.heal().await;
    }
}
