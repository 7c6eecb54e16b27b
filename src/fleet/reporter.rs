//! Writes the hub's report and the doctor's verdict to its own Node, when they change.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use http::{Method, StatusCode};
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

use crate::{
    api::{
        Resource, elements,
        fleet::{DOCTOR_CONDITION, PeerStates, REPORT_ANNOTATION, Report},
        transcode,
    },
    cache::{Cache, Source},
    node::ManagerSettings,
    pool::{Coordinator, Role, Silence},
    sys::{backoff::Backoff, clock, retries::Retry, tasks::beat},
    upstream::{Call, Credential, Error, Link, Via},
};

const REVIEW: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// After a start, the hub needs this long to know its role and its peers. Until then its last report stands.
const SETTLING: Duration = Duration::from_secs(15);
/// Of dead members in one report. The manager takes the others to be up, and so evicts nothing from them.
const DEAD_LIMIT: usize = 64;

type Deaths = BTreeMap<String, Timestamp>;

fn deaths_in(node: &Value) -> Option<Deaths> {
    let report: Report = serde_json::from_str(node["metadata"]["annotations"][REPORT_ANNOTATION].as_str()?).ok()?;
    Some(report.peers?.dead)
}

/// What the reporter remembers from one review to the next.
#[derive(Default)]
struct Known {
    /// The Node as the hub last wrote or read it, or null. kubelet's watch may lag behind that.
    node: Value,
    /// Those in the report that the hub found at its start.
    earlier: Option<Deaths>,
    /// With their annotation, which would differ by a second each time that it was made.
    said: Option<(Facts, String)>,
}

/// All that the Node should say. Times are by the hub's own steady clock, so that they compare equal.
#[derive(Clone, PartialEq)]
struct Facts {
    report: Report,
    peers: Option<PeerStates<Silence>>,
    doctor: Option<bool>,
}

impl Facts {
    /// A death that the hub had reported before its start keeps its time: the manager judges a report by that.
    fn annotation(&self, earlier: &Deaths) -> String {
        let in_the_cloud = |(node, silence): (&String, &Silence)| {
            let own = || Timestamp::from_second(clock::in_the_cloud_at(silence.since.into_std())?.as_second()).ok();
            Some((node.clone(), earlier.get(node).copied().filter(|_| silence.is_from_the_start).or_else(own)?))
        };
        let peers = self.peers.as_ref().map(|peers| PeerStates {
            dead: peers.dead.iter().filter_map(in_the_cloud).take(DEAD_LIMIT).collect(),
            unknown: peers.unknown.clone(),
        });
        json!(Report { peers, ..self.report.clone() }).to_string()
    }
}

/// The patch that makes the Node say this, if it does not. Without a verdict, the last one stands.
fn patch_for(node: &Value, annotation: &str, doctor: Option<bool>) -> Option<Value> {
    let mut patch = Value::Null;
    if node["metadata"]["annotations"][REPORT_ANNOTATION] != annotation {
        patch["metadata"]["annotations"][REPORT_ANNOTATION] = json!(annotation);
    }
    let wanted = doctor.map(|is_safe| match is_safe {
        true => ("True", "DoctorSaysYes", "Every pod would restart if the node rebooted offline."),
        false => ("False", "DoctorSaysNo", "Some pod would not restart offline. poolhub doctor on the node says why."),
    });
    let present = elements(&node["status"]["conditions"]).find(|condition| condition["type"] == DOCTOR_CONDITION);
    let differs = |(status, ..): &(&str, _, _)| present.is_none_or(|present| present["status"] != *status);
    if let Some((status, reason, message)) = wanted.filter(differs) {
        let now = transcode::time(clock::now());
        patch["status"]["conditions"] = json!([{"type": DOCTOR_CONDITION, "status": status, "reason": reason,
            "message": message, "lastHeartbeatTime": now, "lastTransitionTime": now}]);
    }
    (!patch.is_null()).then_some(patch)
}

/// The parts of a Node that are worth holding here.
fn what_is_reported(node: &Value) -> Value {
    let (metadata, mut conditions) = (&node["metadata"], elements(&node["status"]["conditions"]));
    let annotations = json!({REPORT_ANNOTATION: metadata["annotations"][REPORT_ANNOTATION]});
    json!({
        "metadata": {"resourceVersion": metadata["resourceVersion"], "annotations": annotations},
        "status": {"conditions": [conditions.find(|condition| condition["type"] == DOCTOR_CONDITION)]},
    })
}

fn version_of(node: &Value) -> u64 {
    node["metadata"]["resourceVersion"].as_str().and_then(|version| version.parse().ok()).unwrap_or(0)
}

/// The task that reports to the manager.
pub struct Reporter {
    pub settings: watch::Receiver<ManagerSettings>,
    pub cache: Arc<Cache>,
    pub coordinator: Arc<Coordinator>,
}

impl Reporter {
    /// Reports for as long as a manager asks for it, and then takes the report away.
    pub async fn run(self) {
        // A peer that carries only heartbeats carries this too.
        let (cloud, mut settings, started) = (self.cache.cloud().heartbeat(), self.settings.clone(), Instant::now());
        while settings.wait_for(|settings| settings.wants_reports).await.is_ok() {
            tokio::select! {
                () = Box::pin(self.keep_reported(&cloud, started)) => {}
                _ = settings.wait_for(|settings| !settings.wants_reports) => {}
            }
            tokio::select! {
                () = Box::pin(self.withdraw(&cloud)) => {}
                _ = settings.wait_for(|settings| settings.wants_reports) => {}
            }
        }
    }

    fn facts(&self, cloud: &Link) -> Facts {
        let report = Report {
            version: env!("CARGO_PKG_VERSION").into(),
            relayed: cloud.state().via == Via::Peer,
            leader: self.coordinator.status().role == Role::Leader,
            tunnel: self.settings.borrow().tunnel.is_some(),
            peers: None,
        };
        Facts { report, peers: self.coordinator.peer_states(), doctor: self.coordinator.doctors_verdict() }
    }

    /// It never returns. It reads the Node that kubelet watches, and adds no watch of its own.
    async fn keep_reported(&self, cloud: &Link, started: Instant) {
        let (retry, mut backoff) = (Retry::default(), Backoff::new(REVIEW, LONGEST_PAUSE));
        let mut known = Known::default();
        loop {
            if !cloud.is_up() {
                retry.clear();
                cloud.until_up().await;
                // The cloud's versions may have gone back meanwhile.
                known.node = Value::Null;
            }
            let facts = self.facts(cloud);
            let written = self.write(cloud, &mut known, &facts, started.elapsed() < SETTLING).await;
            match retry.check("report to the manager", written) {
                Some(()) => backoff.reset(),
                // The manager acts on the last report, so a change does not wait for the pause.
                None => _ = timeout(backoff.next_pause(), self.until_changed(cloud, &facts)).await,
            }
            beat(REVIEW).await;
        }
    }

    async fn until_changed(&self, cloud: &Link, facts: &Facts) {
        while cloud.is_up() && self.facts(cloud) == *facts {
            beat(REVIEW).await;
        }
    }

    /// Makes the Node say this.
    async fn write(&self, cloud: &Link, known: &mut Known, facts: &Facts, is_settling: bool) -> Result<(), Error> {
        let Known { node, earlier, said } = known;
        if node.is_null() {
            *node = what_is_reported(&json_of(cloud, Call::get(&self.path())).await?);
        }
        let followed = self.cache.entry(&self.cache.own_node()).filter(|entry| entry.source() != Source::Cache);
        let held = followed.and_then(|entry| entry.collection.get(self.cache.node()));
        if let Some(newer) = held.filter(|held| held.version() > version_of(node)) {
            *node = what_is_reported(&newer.to_json()?);
        }
        let earlier = earlier.get_or_insert_with(|| deaths_in(node).unwrap_or_default());
        said.take_if(|(last, _)| last != facts);
        let (_, annotation) = said.get_or_insert_with(|| (facts.clone(), facts.annotation(earlier)));
        let is_left = is_settling && node["metadata"]["annotations"][REPORT_ANNOTATION].is_string();
        if let Some(patch) = patch_for(node, annotation, facts.doctor).filter(|_| !is_left) {
            // A write that fails may have been taken all the same.
            *node = Value::Null;
            *node = what_is_reported(&self.patch(cloud, &patch).await?);
        }
        Ok(())
    }

    async fn withdraw(&self, cloud: &Link) {
        let patch = json!({
            "metadata": {"annotations": {REPORT_ANNOTATION: null}},
            "status": {"conditions": [{"type": DOCTOR_CONDITION, "$patch": "delete"}]},
        });
        let (retry, mut backoff) = (Retry::default(), Backoff::new(REVIEW, LONGEST_PAUSE));
        loop {
            cloud.until_up().await;
            if retry.check("take the report off the Node", self.patch(cloud, &patch).await).is_some() {
                return;
            }
            sleep(backoff.next_pause()).await;
        }
    }

    fn path(&self) -> String {
        Resource::nodes().path_of("", self.cache.node())
    }

    async fn patch(&self, cloud: &Link, patch: &Value) -> Result<Value, Error> {
        let uri = format!("{}/status", self.path());
        let call = Call::write(Method::PATCH, &uri, patch.to_string());
        json_of(cloud, Call { content_type: "application/strategic-merge-patch+json", ..call }).await
    }
}

async fn json_of(cloud: &Link, call: Call<'_>) -> Result<Value, Error> {
    let reply = cloud.call(&Credential::Node, call).await?;
    if reply.status == StatusCode::OK { Ok(reply.json()?) } else { Err(Error::Failed(reply.message())) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_differs_is_written() {
        let node = patch_for(&json!({}), "a", Some(true)).unwrap();
        assert_eq!(node["status"]["conditions"][0]["status"], "True");
        assert_eq!([patch_for(&node, "a", Some(true)), patch_for(&node, "a", None)], [None, None]);
        assert_eq!(
            patch_for(&node, "b", None).unwrap(),
            json!({"metadata": {"annotations": {REPORT_ANNOTATION: "b"}}})
        );
        let patch = patch_for(&node, "a", Some(false)).unwrap();
        assert!(patch["metadata"].is_null() && patch["status"]["conditions"][0]["status"] == "False");
    }
}
