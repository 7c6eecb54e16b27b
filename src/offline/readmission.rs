//! Gives a pod another start if kubelet has rejected it offline, because its device plugin was not there yet.
//!
//! kubelet admits each pod once. Online a controller replaces a rejected pod. Offline the hub withholds it from kubelet
//! until kubelet has forgotten it and has the device, and then shows it again. It withholds no pod that runs.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serde_json::Value;
use tokio::{sync::watch, time::sleep};
use tracing::info;

use super::Overlay;
use crate::{
    api::pod::{containers, is_mirror_pod, key_of},
    cache::Cache,
    sys::{
        backoff::Backoff,
        retries::Retry,
        tasks::{Tasks, send_if_changed},
    },
};

/// kubelet forgets a pod in two of its clean-ups, which are 2 s apart.
const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
const REVIEW: Duration = Duration::from_millis(500);
/// A plugin that takes longer than this to register is warned of.
const USUAL_WAIT: Duration = Duration::from_secs(60);

/// The names of the extended resources, such as devices, that a pod's containers ask for.
pub fn devices_of(pod: &Value) -> BTreeSet<String> {
    let limits = containers(pod).filter_map(|container| container["resources"]["limits"].as_object()).flatten();
    let is_extended = |name: &str| name.contains('/') && !name.contains("kubernetes.io/");
    limits.filter(|(name, amount)| is_extended(name) && *amount != "0").map(|(name, _)| name.clone()).collect()
}

/// A pod with the restart policy `Never` must not run twice, and kubelet has a static pod from its file.
fn was_rejected_for_a_device(pod: &Value) -> bool {
    let reason = pod["status"]["reason"].as_str().unwrap_or_default();
    let is_its_fault =
        |device: &String| reason == "UnexpectedAdmissionError" || reason.strip_prefix("OutOf") == Some(device);
    pod["status"]["phase"] == "Failed"
        && pod["spec"]["restartPolicy"] != "Never"
        && !is_mirror_pod(pod)
        && devices_of(pod).iter().any(is_its_fault)
}

struct Rejected {
    key: String,
    devices: BTreeSet<String>,
    backoff: Backoff,
    /// The earliest time to show it again. Absent while it is shown.
    withheld_until: Option<Instant>,
    retry: Retry,
}

/// The rejected pods by UID, at most all of this node's. No I/O.
#[derive(Default)]
struct Rejections(BTreeMap<String, Rejected>);

impl Rejections {
    fn handle_report(&mut self, now: Instant, pod: &Value) {
        let uid = pod["metadata"]["uid"].as_str().unwrap_or_default();
        if !was_rejected_for_a_device(pod) {
            self.0.retain(|of, rejected| of != uid || rejected.withheld_until.is_some());
            return;
        }
        let rejected = self.0.entry(uid.into()).or_insert_with(|| Rejected {
            key: key_of(pod),
            devices: devices_of(pod),
            backoff: Backoff::new(FIRST_PAUSE, LONGEST_PAUSE),
            withheld_until: None,
            retry: Retry::default(),
        });
        if rejected.withheld_until.is_none() {
            rejected.withheld_until = Some(now + rejected.backoff.next_pause());
            let cause = pod["status"]["message"].as_str().unwrap_or_default();
            rejected.retry.failed(format_args!("start the pod {}", rejected.key), cause);
        }
    }

    /// Ends the withholding of each pod that is due and whose devices the Node has. Returns their keys and UIDs.
    fn release(&mut self, now: Instant, node: &Value) -> Vec<(String, String)> {
        let mut released = Vec::new();
        for (uid, rejected) in &mut self.0 {
            let Some(due) = rejected.withheld_until.filter(|due| *due <= now) else { continue };
            let is_lacking =
                |device: &&String| node["status"]["allocatable"][device].as_str().is_none_or(|all| all == "0");
            match rejected.devices.iter().find(is_lacking) {
                Some(device) if now >= due + USUAL_WAIT => {
                    rejected.withheld_until = Some(now);
                    let what = format_args!("start the pod {}", rejected.key);
                    rejected.retry.failed(what, format_args!("no device plugin offers {device}"));
                }
                Some(_) => {}
                None => {
                    rejected.withheld_until = None;
                    released.push((rejected.key.clone(), uid.clone()));
                }
            }
        }
        released
    }

    fn withheld(&self) -> BTreeSet<String> {
        self.0.iter().filter(|(_, rejected)| rejected.withheld_until.is_some()).map(|(uid, _)| uid.clone()).collect()
    }
}

/// Says which pods kubelet is not to see now. Nothing of this is stored: a new start shows every pod.
pub struct Readmission {
    cache: Arc<Cache>,
    overlay: Arc<Overlay>,
    rejections: Mutex<Rejections>,
    withheld: watch::Sender<BTreeSet<String>>,
}

impl Readmission {
    /// With no pod withheld.
    pub fn start(cache: &Arc<Cache>, overlay: &Arc<Overlay>, tasks: &Tasks) -> Arc<Self> {
        let (cache, overlay) = (Arc::clone(cache), Arc::clone(overlay));
        let readmission = Arc::new(Self { cache, overlay, rejections: Mutex::default(), withheld: Default::default() });
        tasks.spawn(Arc::clone(&readmission).run());
        readmission
    }

    /// The UIDs of the pods that are withheld.
    pub fn watch(&self) -> watch::Receiver<BTreeSet<String>> {
        self.withheld.subscribe()
    }

    /// Takes a pod as kubelet has reported it offline, and its phase until then.
    pub fn note_report(&self, pod: &Value, earlier_phase: &Value) {
        // kubelet also reports on the pods that it rejected at earlier boots, which the cloud has replaced.
        if earlier_phase == "Failed" {
            return;
        }
        let mut rejections = self.rejections.lock();
        rejections.handle_report(Instant::now(), pod);
        send_if_changed(&self.withheld, rejections.withheld());
    }

    async fn run(self: Arc<Self>) {
        let mut withheld = self.watch();
        while withheld.wait_for(|withheld| !withheld.is_empty()).await.is_ok() {
            sleep(REVIEW).await;
            self.review();
        }
    }

    fn review(&self) {
        let node = self.cache.entry(&self.cache.own_node()).and_then(|nodes| nodes.collection.get(self.cache.node()));
        let node = node.and_then(|node| node.to_json().ok()).unwrap_or_default();
        let mut rejections = self.rejections.lock();
        if self.cache.cloud().is_up() {
            *rejections = Rejections::default();
        }
        for (pod, uid) in rejections.release(Instant::now(), &node) {
            info!(pod, "kubelet has the pod's devices now, and is shown the pod again");
            self.overlay.withdraw_pod(&pod, &uid);
        }
        send_if_changed(&self.withheld, rejections.withheld());
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pod(limits: Value, phase: &str, reason: &str) -> Value {
        json!({"metadata": {"namespace": "a", "name": "p", "uid": "1"},
            "spec": {"containers": [{"resources": {"limits": limits}}]}, "status": {"phase": phase, "reason": reason}})
    }

    #[test]
    fn only_a_pod_that_was_rejected_for_a_device_is_withheld() {
        let device = || json!({"cpu": "1", "vendor.test/gpu": "1"});
        let mut once = pod(device(), "Failed", "UnexpectedAdmissionError");
        once["spec"]["restartPolicy"] = json!("Never");
        for (pod, is_withheld) in [
            (pod(device(), "Failed", "UnexpectedAdmissionError"), true),
            (pod(device(), "Failed", "OutOfvendor.test/gpu"), true),
            (pod(device(), "Failed", "OutOfcpu"), false),
            (pod(device(), "Failed", "Evicted"), false),
            (pod(device(), "Running", "UnexpectedAdmissionError"), false),
            (pod(json!({"hugepages-2Mi": "2Mi", "vendor.test/gpu": "0"}), "Failed", "UnexpectedAdmissionError"), false),
            (once, false),
        ] {
            let mut rejections = Rejections::default();
            rejections.handle_report(Instant::now(), &pod);
            assert_eq!(!rejections.withheld().is_empty(), is_withheld, "{pod}");
        }
    }

    #[test]
    fn it_is_shown_again_once_kubelet_has_forgotten_it_and_has_the_device() {
        let rejected = pod(json!({"vendor.test/gpu": "1"}), "Failed", "UnexpectedAdmissionError");
        let node = |devices| json!({"status": {"allocatable": {"vendor.test/gpu": devices}}});
        let (start, mut rejections) = (Instant::now(), Rejections::default());
        let at = |seconds| start + Duration::from_secs(seconds);
        rejections.handle_report(at(0), &rejected);
        rejections.handle_report(at(3), &rejected);
        assert!(rejections.release(at(4), &node("1")).is_empty());
        assert!(rejections.release(at(5), &node("0")).is_empty());
        assert_eq!(rejections.release(at(5), &node("1")), [("a/p".into(), "1".into())]);

        rejections.handle_report(at(6), &rejected);
        assert!(rejections.release(at(15), &node("1")).is_empty(), "the pause has doubled");
        assert_eq!(rejections.release(at(16), &node("1")), [("a/p".into(), "1".into())]);
        rejections.handle_report(at(17), &pod(json!({}), "Running", ""));
        assert!(rejections.0.is_empty());
    }
}
