//! The node's CNI plugins, and what they ask of the API server when they make a pod's sandbox.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use serde_json::Value;

use super::stored::{Content, StoredAnswer};
use crate::{
    api::{Resource, elements, pod::namespace_and_name},
    identity::{ClusterAccess, claims_of},
    node::{kubelet::KubeletSettings, runtime::Runtime},
};

const DEFAULT_DIRECTORY: &str = "/etc/cni/net.d";
/// These allocate from a pool that the whole cluster shares.
const NEED_THE_CLOUD: [&str; 3] = ["calico-ipam", "cilium-cni", "whereabouts"];
/// The reference plugins, which make no request, and those that the manual lists as working.
const WORK_OFFLINE: &str = "bandwidth bridge dhcp dummy firewall host-device host-local ipvlan loopback macvlan portmap \
                            ptp sbr static tap tuning vlan vrf calico flannel multus multus-shim";
const EXTRA_NETWORKS: &str = "k8s.v1.cni.cncf.io/networks";

/// The plugins of one network.
#[derive(Default)]
pub struct CniPlugins {
    types: BTreeSet<String>,
    /// Of the plugins that read each pod themselves.
    kubeconfigs: BTreeSet<PathBuf>,
    /// The users whose tokens those have.
    readers: BTreeSet<String>,
}

impl CniPlugins {
    /// Those of the network that the runtime gives every pod.
    pub async fn find(kubelet: &KubeletSettings) -> Self {
        let told = async { Runtime::connect(&kubelet.runtime_socket()).await?.cni_directory().await };
        Self::read(&told.await.ok().flatten().unwrap_or(DEFAULT_DIRECTORY.into()))
    }

    /// A runtime uses the first file by name. Multus's daemon delegates to the one after its own.
    fn read(directory: &Path) -> Self {
        let files = fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
        let is_config =
            |file: &PathBuf| ["conf", "conflist", "json"].iter().any(|end| file.extension() == Some(end.as_ref()));
        let mut plugins = Self::default();
        for file in BTreeSet::from_iter(files.filter(is_config)) {
            let had_shim = plugins.types.contains("multus-shim");
            plugins.add(&serde_json::from_slice(&fs::read(file).unwrap_or_default()).unwrap_or_default());
            if had_shim || !plugins.types.contains("multus-shim") {
                break;
            }
        }
        plugins.readers = plugins.kubeconfigs.iter().filter_map(|file| user_of(file)).collect();
        plugins
    }

    /// Those of a NetworkAttachmentDefinition.
    pub fn of_attachment(definition: &Value) -> Self {
        let mut plugins = Self::default();
        plugins
            .add(&serde_json::from_str(definition["spec"]["config"].as_str().unwrap_or_default()).unwrap_or_default());
        plugins
    }

    fn add(&mut self, config: &Value) {
        let types = [&config["type"], &config["ipam"]["type"]];
        self.types.extend(types.into_iter().filter_map(Value::as_str).map(String::from));
        let kubeconfigs = [&config["kubeconfig"], &config["kubernetes"]["kubeconfig"]];
        self.kubeconfigs.extend(kubeconfigs.into_iter().filter_map(Value::as_str).map(PathBuf::from));
        for inner in elements(&config["plugins"]).chain(elements(&config["delegates"])) {
            self.add(inner);
        }
    }

    /// A plugin that can give no pod a network offline.
    pub fn needing_the_cloud(&self) -> Option<&str> {
        self.types.iter().map(String::as_str).find(|name| NEED_THE_CLOUD.contains(name))
    }

    /// The plugins of which it is not known what they need.
    pub fn unknown(&self) -> impl Iterator<Item = &str> {
        let is_known =
            |name: &str| NEED_THE_CLOUD.contains(&name) || WORK_OFFLINE.split(' ').any(|known| known == name);
        self.types.iter().map(String::as_str).filter(move |name| !is_known(name))
    }

    /// The user of a plugin that reads the pod for its sandbox, and has never done so through the hub.
    pub fn reader_without(&self, pod: &Value, held: &[StoredAnswer]) -> Option<&str> {
        let (namespace, name) = namespace_and_name(pod);
        let path = Resource::pods().path_of(namespace, name);
        let is_the_pod = |held: &&StoredAnswer| match &held.content {
            Content::Reply(uri, kept) if *uri == path => {
                kept.object().is_some_and(|(_, object)| pod["metadata"]["uid"] == object.uid())
            }
            _ => false,
        };
        let has_read = |user: &str| held.iter().filter(is_the_pod).any(|held| held.reader.is_user(user));
        self.readers.iter().map(String::as_str).filter(|_| uses_cni(pod)).find(|user| !has_read(user))
    }

    /// The namespace and name of each further network that Multus gives the pod.
    pub fn attachments_of(&self, pod: &Value) -> Vec<(String, String)> {
        let has_multus = self.types.iter().any(|name| name.starts_with("multus"));
        let Some(text) = pod["metadata"]["annotations"][EXTRA_NETWORKS].as_str().filter(|_| has_multus) else {
            return Vec::new();
        };
        let own = namespace_and_name(pod).0;
        let of_json = |item: &Value| {
            let namespace = item["namespace"].as_str().filter(|namespace| !namespace.is_empty());
            Some((namespace.unwrap_or(own).into(), item["name"].as_str()?.into()))
        };
        let of_text = |item: &str| {
            let item = item.split('@').next().unwrap_or_default().trim();
            let (namespace, name) = item.split_once('/').unwrap_or((own, item));
            (!name.is_empty()).then(|| (namespace.into(), name.into()))
        };
        match serde_json::from_str::<Vec<Value>>(text) {
            Ok(items) => items.iter().filter_map(of_json).collect(),
            Err(_) => text.split(',').filter_map(of_text).collect(),
        }
    }
}

/// Whether the pod has a network of its own.
pub fn uses_cni(pod: &Value) -> bool {
    pod["spec"]["hostNetwork"] != true
}

fn user_of(kubeconfig: &Path) -> Option<String> {
    let token = ClusterAccess::read(kubeconfig).ok()?.token?.read("token").ok()?;
    claims_of(token.trim_ascii())["sub"].as_str().map(String::from)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(files: &[(&str, Value)]) -> CniPlugins {
        let directory = tempfile::tempdir().unwrap();
        for (name, config) in files {
            fs::write(directory.path().join(name), config.to_string()).unwrap();
        }
        CniPlugins::read(directory.path())
    }

    #[test]
    fn only_the_network_in_use_counts_and_multus_leads_to_its_delegate() {
        let calico = |ipam| json!({"plugins": [{"type": "calico", "ipam": {"type": ipam}, "policy": {"type": "k8s"}}]});
        let thin = json!({"plugins": [{"type": "multus", "delegates": [calico("calico-ipam")]}]});
        let (shim, cilium) = (json!({"type": "multus-shim"}), json!({"plugins": [{"type": "cilium-cni"}]}));
        for (files, expected) in [
            (vec![("10.conflist", calico("calico-ipam"))], Some("calico-ipam")),
            (vec![("05.conflist.bak", cilium.clone()), ("10.conflist", calico("host-local"))], None),
            (vec![("10.conflist", calico("host-local")), ("20.conflist", cilium.clone())], None),
            (vec![("00.conflist", thin)], Some("calico-ipam")),
            (vec![("00.conf", shim.clone()), ("05.conflist", cilium.clone())], Some("cilium-cni")),
            (vec![("00.conf", shim), ("10.conflist", calico("host-local")), ("20.conflist", cilium)], None),
        ] {
            let plugins = read(&files);
            assert_eq!((plugins.needing_the_cloud(), plugins.unknown().next()), (expected, None), "{files:?}");
        }
        assert!(read(&[("10.conf", json!({"type": "kube-ovn"}))]).unknown().eq(["kube-ovn"]));
    }

    #[test]
    fn further_networks_are_read_in_both_of_multuss_spellings() {
        let multus = read(&[("00.conf", json!({"type": "multus"}))]);
        for text in ["one@net1, b/two", r#"[{"name": "one"}, {"namespace": "b", "name": "two"}]"#] {
            let pod = json!({"metadata": {"namespace": "a", "annotations": {EXTRA_NETWORKS: text}}});
            assert_eq!(multus.attachments_of(&pod), [("a".into(), "one".into()), ("b".into(), "two".into())]);
            assert_eq!(CniPlugins::default().attachments_of(&pod), []);
        }
    }
}
