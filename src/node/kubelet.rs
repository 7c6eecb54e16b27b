//! The running kubelet's settings, from its command line and its config file.

use std::{fs, os::unix::fs::MetadataExt, path::PathBuf};

use serde_json::Value;

use crate::{api::elements, values};

const DEFAULT_RUNTIME: &str = "unix:///run/containerd/containerd.sock";

/// The words of a process's `cmdline` or `environ`.
pub fn words_of(pid: u32, file: &str) -> Vec<String> {
    let bytes = fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
    String::from_utf8_lossy(&bytes).split_terminator('\0').map(String::from).collect()
}

/// The ID of every process.
pub fn processes() -> impl Iterator<Item = u32> {
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// The values that a command line gives a flag. The last comes first, as they count.
pub fn values_of<'a>(arguments: &'a [String], flag: &'a str) -> impl Iterator<Item = &'a str> {
    arguments.iter().enumerate().rev().filter_map(move |(index, argument)| match argument.strip_prefix(flag)? {
        "" => arguments.get(index + 1).map(String::as_str),
        attached => attached.strip_prefix('='),
    })
}

/// A flag outranks the config file.
pub struct KubeletSettings {
    arguments: Vec<String>,
    config: Value,
}

impl KubeletSettings {
    /// Of the process `kubelet` in this network namespace. k3s has none.
    pub fn find() -> Option<Self> {
        let network = |process: &str| fs::metadata(format!("/proc/{process}/ns/net")).map(|link| link.ino()).ok();
        let is_kubelet = |pid: &u32| fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"kubelet\n");
        // A pod's process may have any name, and has no say in which socket root connects to.
        let is_in_a_pod =
            |pid: &u32| fs::read_to_string(format!("/proc/{pid}/cgroup")).is_ok_and(|of| of.contains("kubepods"));
        let is_roots = |pid: &u32| fs::metadata(format!("/proc/{pid}")).is_ok_and(|process| process.uid() == 0);
        let mut candidates = processes().filter(is_kubelet).filter(is_roots).filter(|pid| !is_in_a_pod(pid));
        candidates.find(|pid| network(&pid.to_string()) == network("self")).map(Self::of)
    }

    fn of(pid: u32) -> Self {
        let arguments = words_of(pid, "cmdline");
        let file =
            values_of(&arguments, "--config").next().map(|file| PathBuf::from(format!("/proc/{pid}/cwd")).join(file));
        let config = file.and_then(|file| serde_saphyr::from_reader(fs::File::open(file).ok()?).ok());
        Self { arguments, config: config.unwrap_or_default() }
    }

    /// A key of the config file, or null.
    pub fn setting(&self, key: &str) -> &Value {
        &self.config[key]
    }

    /// The container runtime's socket.
    pub fn runtime_socket(&self) -> PathBuf {
        let flag = values_of(&self.arguments, "--container-runtime-endpoint").next();
        let endpoint =
            flag.or(self.config["containerRuntimeEndpoint"].as_str()).filter(|endpoint| !endpoint.is_empty());
        endpoint.unwrap_or(DEFAULT_RUNTIME).trim_start_matches("unix://").into()
    }

    /// The directory of kubelet's state.
    pub fn root(&self) -> PathBuf {
        values_of(&self.arguments, "--root-dir").next().unwrap_or("/var/lib/kubelet").into()
    }

    /// `None` if the feature gate is left at its default.
    pub fn gate(&self, name: &str) -> Option<bool> {
        let mut pairs = values_of(&self.arguments, "--feature-gates").flat_map(|gates| gates.rsplit(','));
        let flag =
            pairs.find_map(|pair| pair.trim().strip_prefix(name)?.strip_prefix('=')?.to_lowercase().parse().ok());
        flag.or(self.config["featureGates"][name].as_bool())
    }

    /// Whether kubelet ends its pods when the node shuts down.
    pub fn shuts_down_gracefully(&self) -> bool {
        let period = self.config["shutdownGracePeriod"].as_str().and_then(|period| values::duration(period).ok());
        let is_set = period.is_some_and(|period| !period.is_zero())
            || elements(&self.config["shutdownGracePeriodByPodPriority"]).next().is_some();
        is_set && self.gate("GracefulNodeShutdown") != Some(false)
    }
}

#[cfg(test)]
impl KubeletSettings {
    /// For a test, with a command line whose words hold no space.
    pub fn given(line: &str, config: Value) -> Self {
        Self { arguments: line.split(' ').map(String::from).collect(), config }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_flag_outranks_the_file_and_an_earlier_flag() {
        let config = json!({"containerRuntimeEndpoint": "unix:///file", "featureGates": {"A": true, "B": true}});
        let line = "kubelet --feature-gates=A=true,AB=true --feature-gates C=true,A=false --root-dir-x=/no";
        let kubelet = KubeletSettings::given(line, config.clone());
        assert_eq!(["A", "B", "C", "D"].map(|gate| kubelet.gate(gate)), [Some(false), Some(true), Some(true), None]);
        assert_eq!([kubelet.runtime_socket(), kubelet.root()], ["/file", "/var/lib/kubelet"].map(PathBuf::from));
        let kubelet = KubeletSettings::given("kubelet --container-runtime-endpoint /flag", config);
        assert_eq!(kubelet.runtime_socket(), PathBuf::from("/flag"));
    }

    #[test]
    fn kubeadms_period_of_zero_is_no_graceful_shutdown() {
        for (config, is_graceful) in [
            (json!({"shutdownGracePeriod": "0s"}), false),
            (json!({"shutdownGracePeriod": "1m30s"}), true),
            (json!({"shutdownGracePeriodByPodPriority": [{"priority": 0}]}), true),
            (json!({"shutdownGracePeriod": "30s", "featureGates": {"GracefulNodeShutdown": false}}), false),
        ] {
            assert_eq!(
                KubeletSettings::given("kubelet", config.clone()).shuts_down_gracefully(),
                is_graceful,
                "{config}"
            );
        }
    }
}
