//! `poolhub doctor`: would every pod restart if the node rebooted offline now? Judged from the disk,
//! since that is all that a reboot leaves, and from what kubelet and its runtime have.

mod clock;
mod held;
mod images;
mod needs;
mod obstacle;
mod pod;
mod storage;

use std::{collections::BTreeSet, net::IpAddr, path::PathBuf};

use serde::Serialize;
use serde_json::Value;

use super::{
    Outcome,
    cni::CniPlugins,
    given_servers::GivenServers,
    stored::{Snapshot, own_pods},
    text::{self, count, say, span},
};
use crate::{
    admin::{Mode, StatusReport},
    api::{kubelet_minor, pod::containers},
    config::installed,
    filter,
    node::{NODE_GRACE, kubelet::KubeletSettings},
    store::StoreConfig,
    sys::problems::Problems,
};
use held::{OfflineData, Wanted};
use images::Images;
use obstacle::Obstacle;

const CSI_NODE: Wanted = Wanted("CSINode", "storage.k8s.io", "csinodes");
const NO_CLOCK_KEEPER: &str = "if this machine boots with its clock set back, kubelet runs no pod; \
                               systemd-timesyncd or fake-hwclock prevents that, and neither is enabled";
const TOLERATE: &str = "To keep a pod, install poolhub-manager, or give it a toleration of node.kubernetes.io/unreachable without tolerationSeconds.";

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Findings {
    name: String,
    /// Each keeps it from restarting.
    missing: Vec<Obstacle>,
    warnings: Vec<String>,
    /// How long the cloud leaves a pod on a node that it has marked as unreachable, unless that is for ever.
    #[serde(skip_serializing_if = "Option::is_none")]
    evicted_after_seconds: Option<u64>,
}

#[derive(Default, Serialize)]
struct Diagnosis {
    safe: bool,
    node: Findings,
    pods: Vec<Findings>,
}

/// What the doctor knows beside the pods and what is held for them.
struct Surroundings<'a> {
    status: Option<&'a StatusReport>,
    site_registries: &'a [String],
    /// The held Node, or null.
    node: Value,
    kubelet: Option<KubeletSettings>,
    /// Or why they are not known.
    images: Result<Images, String>,
    given_servers: GivenServers,
    cni: CniPlugins,
    /// Where the hub listens for pods.
    hub: Option<IpAddr>,
}

impl<'a> Surroundings<'a> {
    async fn survey(
        status: Option<&'a StatusReport>,
        site_registries: &'a [String],
        node: Value,
        pods: &[Value],
    ) -> Self {
        // The pods' API servers are looked at only if the hub has said which address is its own.
        let hub = status.and_then(|status| Some(status.pods.as_ref()?.address.ip()));
        let is_known = status.is_some() && !hub.is_some_and(|ip| ip.is_unspecified());
        let given_servers = if is_known { GivenServers::read() } else { GivenServers::default() };
        let kubelet = kubelet_minor(&node).and_then(|_| KubeletSettings::find());
        let names = pods.iter().flat_map(needs::images).map(|used| used.image).collect();
        let images = match &kubelet {
            Some(kubelet) => {
                Images::survey(kubelet, names).await.map_err(|cause| format!("the container runtime: {cause}"))
            }
            None => Err("no process is called kubelet".into()),
        };
        let cni = match &kubelet {
            Some(kubelet) => CniPlugins::find(kubelet).await,
            None => CniPlugins::default(),
        };
        Self { status, site_registries, node, kubelet, images, given_servers, cni, hub }
    }

    fn uses_present_images(&self) -> bool {
        self.status.is_some_and(|status| status.filters.iter().any(|name| name == filter::PRESENT_IMAGES))
    }
}

fn is_meant_to_run(pod: &Value) -> bool {
    pod["metadata"]["deletionTimestamp"].is_null()
        && !["Succeeded", "Failed"].iter().any(|phase| pod["status"]["phase"] == *phase)
}

fn is_enabled(unit: &str) -> bool {
    let link = |target| PathBuf::from(format!("/etc/systemd/system/{target}.target.wants/{unit}.service"));
    ["multi-user", "sysinit"].into_iter().any(|target| link(target).symlink_metadata().is_ok())
}

fn is_a_hub(pod: &Value) -> bool {
    let programs = || containers(pod).filter_map(|container| container["command"][0].as_str());
    programs().any(|program| program.ends_with("poolhub") || program.ends_with("yurthub"))
}

/// What the hub says of itself, and whether it would start.
fn examine_hub(node: &mut Findings, status: Option<&StatusReport>) {
    // Only the unit's hub starts from that file.
    if is_enabled("poolhub") {
        let problems = installed::read(&[], &installed::variables().unwrap_or_default()).err().unwrap_or_default();
        node.missing.extend(problems.0.into_iter().map(Obstacle::BadSetting));
    }
    let Some(status) = status else {
        return node.warnings.push("the hub does not answer; this holds only if it starts at boot".into());
    };
    if status.mode == Mode::Cloud {
        return node.missing.push(Obstacle::CloudMode);
    }
    node.name.clone_from(&status.node);
    node.missing.extend(status.cache.store_problem.clone().map(Obstacle::DiskFailing));
    let of_no_pod = status.cloud_uses.iter().filter(|each| each.pod_uid.is_empty());
    node.warnings
        .extend(of_no_pod.map(|each| format!("a program has sent {}, which gets a 503 offline", each.request)));
    match status.kubelet.seconds_since_heartbeat {
        None => {
            node.warnings.push("no heartbeat of kubelet's has passed through the hub; is kubelet pointed at it?".into())
        }
        Some(seconds) if seconds > NODE_GRACE.as_secs() => node.missing.push(Obstacle::KubeletSilent(seconds)),
        Some(_) => {}
    }
}

/// Adds what the store lacks for the whole node, and returns the findings on its pods.
async fn examine_store(
    node: &mut Findings,
    Snapshot { held, damage }: Snapshot,
    status: Option<&StatusReport>,
    site_registries: &[String],
) -> Vec<Findings> {
    let data = OfflineData::of_node(&held);
    node.warnings.extend(damage);
    node.missing.extend(data.require_list("services", "Services").err());
    if data.list("endpointslices.discovery.k8s.io").is_none() {
        node.warnings
            .push("the node holds no EndpointSlices; unless kube-proxy has its own, Services would not answer".into());
    }
    let Some((name, mut pods)) = own_pods(&held) else {
        node.missing.push(Obstacle::NotHeld("the list of this node's pods".into()));
        return Vec::new();
    };
    let object = data.for_informers().require(Wanted::NODE, "", &name).map_err(|lack| node.missing.push(lack));
    let object = object.ok().and_then(|object| object.to_json().ok()).unwrap_or_default();
    // kubelet is not Ready until it has read its CSINode.
    node.missing.extend(kubelet_minor(&object).and_then(|_| data.require(CSI_NODE, "", &name).err()));
    node.name = name;
    if status.is_some() && !is_enabled("poolhub") && !is_enabled("yurthub") && !pods.iter().any(is_a_hub) {
        node.warnings.push("no enabled unit or static pod is seen to start the hub at boot".into());
    }
    pods.retain(is_meant_to_run);
    let surroundings = Surroundings::survey(status, site_registries, object, &pods).await;
    if surroundings.kubelet.is_some() && !is_enabled("systemd-timesyncd") && !is_enabled("fake-hwclock") {
        if clock::boots_in_the_past() {
            node.missing.push(Obstacle::ClockSetBack);
        } else {
            node.warnings.push(NO_CLOCK_KEEPER.into());
        }
    }
    let untried = |plugin| format!("whether the CNI plugin {plugin} works offline is not known");
    node.warnings.extend(surroundings.cni.unknown().map(untried));
    match &surroundings.images {
        Ok(images) => node.missing.extend(images.missing_sandbox.clone().map(Obstacle::NoImage)),
        Err(cause) => node.warnings.push(format!("images and kubelet's settings are not checked: {cause}")),
    }
    pods.iter().map(|pod| pod::examine(pod, data, &surroundings)).collect()
}

async fn diagnose(store: &StoreConfig, status: Option<&StatusReport>, site_registries: &[String]) -> Diagnosis {
    let (mut node, mut pods) = (Findings::default(), Vec::new());
    examine_hub(&mut node, status);
    match Snapshot::read(store, false) {
        Ok(snapshot) => pods = Box::pin(examine_store(&mut node, snapshot, status, site_registries)).await,
        Err(cause) => node.missing.push(cause.into()),
    }
    pods.sort_by(|a, b| a.name.cmp(&b.name));
    let safe = pods.iter().chain([&node]).all(|findings| findings.missing.is_empty());
    Diagnosis { safe, node, pods }
}

/// Prints the diagnosis, and fails unless the answer is yes.
pub async fn run(
    store: &StoreConfig,
    status: Option<&StatusReport>,
    site_registries: &[String],
    json: bool,
) -> Outcome {
    let diagnosis = diagnose(store, status, site_registries).await;
    if json {
        text::print(&(serde_json::to_string_pretty(&diagnosis).unwrap_or_default() + "\n"));
    } else {
        report(&diagnosis).iter().for_each(|line| say(line));
    }
    if diagnosis.safe { Ok(()) } else { Err(Problems::default()) }
}

fn report(Diagnosis { safe, node, pods }: &Diagnosis) -> Vec<String> {
    let mut lines = Vec::new();
    for (kind, findings) in [("node", node)].into_iter().chain(pods.iter().map(|pod| ("pod", pod))) {
        let mark = if findings.missing.is_empty() { "ok" } else { "FAIL" };
        lines.push(format!("{mark:6}{kind} {}", findings.name));
        lines.extend(findings.missing.iter().map(|missing| format!("        {missing}")));
        lines.extend(findings.warnings.iter().map(|warning| format!("        note: {warning}")));
        let eviction = |seconds| format!("        note: the cloud evicts it {} into an outage", span(seconds));
        lines.extend(findings.evicted_after_seconds.map(eviction));
    }
    let (failing, all) = (pods.iter().filter(|pod| !pod.missing.is_empty()).count(), count(pods.len(), "pod"));
    lines.push(String::new());
    lines.push(match node.missing[..] {
        _ if *safe => format!("Yes: every pod would restart if this node rebooted offline now ({all})."),
        [] => format!("No: {failing} of {all} would not restart if this node rebooted offline now."),
        _ => "No: this node could not be relied on to start any pod if it rebooted offline now.".into(),
    });
    let evicted = pods.iter().filter(|pod| pod.evicted_after_seconds.is_some()).count();
    if evicted > 0 {
        lines.push(format!("After a long outage, {evicted} of {all} would be ended when the link returns. {TOLERATE}"));
    }
    let obstacles = pods.iter().chain([node]).flat_map(|findings| &findings.missing);
    let advice = BTreeSet::from_iter(obstacles.flat_map(Obstacle::advice).copied());
    lines.extend(advice.into_iter().map(String::from));
    lines
}
