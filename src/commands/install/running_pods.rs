//! Which running pods must be restarted to follow a change. A pod is told its API server only when it starts.

use std::fs;

use serde_json::Value;

use super::{Direction, Survey};
use crate::{
    api::{Object, elements},
    commands::stored::{Snapshot, own_pods},
};

/// Each process's cgroups, and the API server that it was given.
fn given_servers() -> Vec<(String, String)> {
    let of_process = |process: fs::DirEntry| {
        let environment = fs::read(process.path().join("environ")).ok()?;
        let host = environment
            .split(|&byte| byte == 0)
            .find_map(|variable| variable.strip_prefix(b"KUBERNETES_SERVICE_HOST="))?;
        // The systemd driver spells a pod's UID with underscores.
        Some((
            fs::read_to_string(process.path().join("cgroup")).ok()?.replace('_', "-"),
            String::from_utf8_lossy(host).into(),
        ))
    };
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(of_process).collect()
}

fn can_call_the_api(pod: &Value) -> bool {
    let mut sources = elements(&pod["spec"]["volumes"]).flat_map(|volume| elements(&volume["projected"]["sources"]));
    pod["status"]["phase"] == "Running" && sources.any(|source| source["serviceAccountToken"].is_object())
}

/// The lines that tell the operator which pods to restart.
pub fn report(node: &Survey) -> Vec<String> {
    let config = node.config.as_ref().filter(|_| node.kubelet.is_some() && !node.is_reset);
    let Some(hub) = config.and_then(|config| Some(config.pods.as_ref()?.ip)).filter(|ip| !ip.is_loopback()) else {
        return Vec::new();
    };
    let stored = || Some(own_pods(&Snapshot::read(config?.store.as_ref()?, false).ok()?.held)?.1);
    let Some(pods) = node.pods.clone().or_else(stored) else {
        return vec![
            "This node's pods are not known. Those that call the API follow the change when they restart.".into(),
        ];
    };
    let (given, installs) = (given_servers(), node.direction == Direction::Install);
    // A program may overwrite its environment, so a pod that shows nothing is listed.
    let follows = |pod: &Value| {
        let mut own = given
            .iter()
            .filter(|(cgroups, _)| pod["metadata"]["uid"].as_str().is_some_and(|uid| cgroups.contains(uid)))
            .peekable();
        own.peek().is_some() && own.all(|(_, host)| (host.parse() == Ok(hub)) == installs)
    };
    let key = |pod: &Value| {
        Some(format!("  {}", Object::key_of(pod["metadata"]["namespace"].as_str()?, pod["metadata"]["name"].as_str()?)))
    };
    let mut lines = Vec::from_iter(pods.iter().filter(|pod| can_call_the_api(pod) && !follows(pod)).filter_map(key));
    lines.sort();
    let heading = match installs {
        _ if lines.is_empty() => "No running pod needs a restart.",
        true => "If these pods call the API, they reach the cloud directly until they are restarted:",
        false => "If these pods call the API, restart them now: they were given the hub's address:",
    };
    lines.insert(0, heading.into());
    lines
}
