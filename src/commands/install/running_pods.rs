//! Which running pods must be restarted to follow a change.

use serde_json::Value;

use super::{Direction, Survey};
use crate::{
    api::Object,
    commands::{
        given_servers::{GivenServers, can_call_the_api},
        stored::{Snapshot, own_pods},
    },
};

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
    let (given, installs) = (GivenServers::read(), node.direction == Direction::Install);
    // A program may overwrite its environment, so a pod that shows nothing is listed.
    let follows = |pod: &Value| {
        let mut own = given.of(pod).peekable();
        own.peek().is_some() && own.all(|host| (host.parse() == Ok(hub)) == installs)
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
