//! The columns of Nodes and Pods, for an operator on site.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde_json::Value;

use super::{AGE, Cell, Column, NAME, age, elements, or, text, text_column};

const fn wide(name: &'static str, cell: fn(&Value) -> String) -> Column {
    Column { name, priority: 1, cell: Cell::Text(cell) }
}

/// The columns of `kubectl get nodes`.
pub const NODE: &[Column] = &[
    NAME,
    text_column("Status", node_status),
    text_column("Roles", roles),
    AGE,
    text_column("Version", |node| text(&node["status"]["nodeInfo"]["kubeletVersion"])),
    wide("Internal-IP", |node| node_address(node, "InternalIP")),
    wide("External-IP", |node| node_address(node, "ExternalIP")),
    wide("OS-Image", |node| node_info(node, "osImage")),
    wide("Kernel-Version", |node| node_info(node, "kernelVersion")),
    wide("Container-Runtime", |node| node_info(node, "containerRuntimeVersion")),
];

/// The columns of `kubectl get pods`.
pub const POD: &[Column] = &[
    NAME,
    text_column("Ready", ready),
    text_column("Status", pod_status),
    Column { name: "Restarts", priority: 0, cell: Cell::Timed(restarts) },
    AGE,
    wide("IP", |pod| or(text(&pod["status"]["podIPs"][0]["ip"]), "<none>")),
    wide("Node", |pod| or(text(&pod["spec"]["nodeName"]), "<none>")),
    wide("Nominated Node", |pod| or(text(&pod["status"]["nominatedNodeName"]), "<none>")),
    wide("Readiness Gates", readiness_gates),
];

fn condition<'a>(object: &'a Value, name: &str) -> Option<&'a Value> {
    elements(&object["status"]["conditions"]).find(|condition| condition["type"] == name)
}

fn holds(object: &Value, name: &str) -> bool {
    condition(object, name).is_some_and(|condition| condition["status"] == "True")
}

fn node_status(node: &Value) -> String {
    let status =
        condition(node, "Ready").map_or("Unknown", |_| if holds(node, "Ready") { "Ready" } else { "NotReady" });
    format!("{status}{}", if node["spec"]["unschedulable"] == true { ",SchedulingDisabled" } else { "" })
}

fn roles(node: &Value) -> String {
    let labels = node["metadata"]["labels"].as_object().into_iter().flatten();
    let roles = labels.filter_map(|(key, value)| {
        key.strip_prefix("node-role.kubernetes.io/").or(value.as_str().filter(|_| key == "kubernetes.io/role"))
    });
    or(Vec::from_iter(BTreeSet::from_iter(roles.filter(|role| !role.is_empty()))).join(","), "<none>")
}

fn node_address(node: &Value, kind: &str) -> String {
    let found = elements(&node["status"]["addresses"]).find(|address| address["type"] == kind);
    found.map_or("<none>".into(), |address| text(&address["address"]))
}

fn node_info(node: &Value, field: &str) -> String {
    or(text(&node["status"]["nodeInfo"][field]), "<unknown>")
}

/// Init containers that go on running beside the others.
fn sidecars(pod: &Value) -> impl Iterator<Item = &Value> {
    elements(&pod["spec"]["initContainers"]).filter(|container| container["restartPolicy"] == "Always")
}

fn is_sidecar(pod: &Value, status: &Value) -> bool {
    sidecars(pod).any(|container| container["name"] == status["name"])
}

/// The first init container that holds the pod up, and its index.
fn initializing(pod: &Value) -> Option<(usize, &Value)> {
    let is_past = |status: &Value| {
        status["state"]["terminated"]["exitCode"] == 0 || (is_sidecar(pod, status) && status["started"] == true)
    };
    elements(&pod["status"]["initContainerStatuses"])
        .enumerate()
        .find(|(_, status)| !is_past(status))
        .filter(|_| !holds(pod, "Initialized"))
}

/// The statuses that the Ready and Restarts columns count.
fn counted(pod: &Value) -> Vec<&Value> {
    let initial = elements(&pod["status"]["initContainerStatuses"]);
    match initializing(pod) {
        Some((index, _)) => initial.take(index + 1).collect(),
        None => initial
            .filter(|status| is_sidecar(pod, status))
            .chain(elements(&pod["status"]["containerStatuses"]))
            .collect(),
    }
}

fn is_serving(status: &Value) -> bool {
    status["ready"] == true && status["state"]["running"].is_object()
}

fn ready(pod: &Value) -> String {
    let ready = counted(pod).into_iter().filter(|status| is_serving(status)).count();
    format!("{ready}/{}", elements(&pod["spec"]["containers"]).chain(sidecars(pod)).count())
}

/// Why a container does not run, if it says.
fn trouble(status: &Value) -> Option<String> {
    let (waiting, ended) = (&status["state"]["waiting"], &status["state"]["terminated"]);
    let reason =
        [waiting, ended].into_iter().find_map(|state| state["reason"].as_str().filter(|reason| !reason.is_empty()));
    reason.map(String::from).or_else(|| match ended["signal"].as_i64() {
        Some(signal @ 1..) => Some(format!("Signal:{signal}")),
        _ => ended.is_object().then(|| format!("ExitCode:{}", ended["exitCode"].as_i64().unwrap_or(0))),
    })
}

fn pod_status(pod: &Value) -> String {
    let (status, phase) = (&pod["status"], text(&pod["status"]["phase"]));
    if pod["metadata"]["deletionTimestamp"].is_string() && !["Succeeded", "Failed"].contains(&&*phase) {
        return if status["reason"] == "NodeLost" { "Unknown" } else { "Terminating" }.into();
    }
    if let Some((index, container)) = initializing(pod) {
        let progress = || format!("{index}/{}", elements(&pod["spec"]["initContainers"]).count());
        return format!(
            "Init:{}",
            trouble(container).filter(|reason| reason != "PodInitializing").unwrap_or_else(progress)
        );
    }
    let containers = || elements(&status["containerStatuses"]);
    match containers().find_map(trouble) {
        Some(reason) if reason == "Completed" && containers().any(is_serving) => {
            if holds(pod, "Ready") { "Running" } else { "NotReady" }.into()
        }
        Some(reason) => reason,
        None => or(text(&status["reason"]), &phase),
    }
}

fn restarts(pod: &Value, now: Timestamp) -> String {
    let counted = counted(pod);
    let count = counted.iter().filter_map(|status| status["restartCount"].as_u64()).fold(0, u64::saturating_add);
    let last =
        counted.iter().filter_map(|status| text(&status["lastState"]["terminated"]["finishedAt"]).parse().ok()).max();
    match last.filter(|_| count > 0) {
        Some(last) => format!("{count} ({} ago)", age(now.duration_since(last).as_secs())),
        None => count.to_string(),
    }
}

fn readiness_gates(pod: &Value) -> String {
    let gates =
        Vec::from_iter(elements(&pod["spec"]["readinessGates"]).map(|gate| holds(pod, &text(&gate["conditionType"]))));
    if gates.is_empty() {
        "<none>".into()
    } else {
        format!("{}/{}", gates.iter().filter(|open| **open).count(), gates.len())
    }
}
