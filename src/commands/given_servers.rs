//! Which API server the running pods were given. A container is told only when it starts.

use std::fs;

use serde_json::Value;

use crate::api::elements;

/// Each process's cgroups, and its `KUBERNETES_SERVICE_HOST`.
#[derive(Default)]
pub struct GivenServers(Vec<(String, String)>);

impl GivenServers {
    /// From `/proc`, which shows other users' environments only to root.
    pub fn read() -> Self {
        let of_process = |process: fs::DirEntry| {
            let environment = fs::read(process.path().join("environ")).ok()?;
            let host = environment
                .split(|&byte| byte == 0)
                .find_map(|variable| variable.strip_prefix(b"KUBERNETES_SERVICE_HOST="))?;
            // The systemd driver spells a pod's UID with underscores.
            let cgroups = fs::read_to_string(process.path().join("cgroup")).ok()?.replace('_', "-");
            Some((cgroups, String::from_utf8_lossy(host).into()))
        };
        Self(fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(of_process).collect())
    }

    /// One for each of the pod's processes. A program that has overwritten its environment shows none.
    pub fn of<'a>(&'a self, pod: &'a Value) -> impl Iterator<Item = &'a str> {
        let uid = pod["metadata"]["uid"].as_str();
        self.0.iter().filter(move |(cgroups, _)| uid.is_some_and(|uid| cgroups.contains(uid))).map(|(_, host)| &**host)
    }
}

/// Whether the pod is running and has a token.
pub fn can_call_the_api(pod: &Value) -> bool {
    let mut sources = elements(&pod["spec"]["volumes"]).flat_map(|volume| elements(&volume["projected"]["sources"]));
    pod["status"]["phase"] == "Running" && sources.any(|source| source["serviceAccountToken"].is_object())
}
