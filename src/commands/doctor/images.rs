//! Which images are on the node, and whether kubelet would pull one all the same.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
};

use serde_json::Value;

use crate::{
    api::{Object, elements},
    identity::sha256_hex,
    node::{kubelet::KubeletSettings, runtime::Runtime},
    upstream::Error,
};

/// From this version on, kubelet checks by default that a pod could have pulled an image that is present.
const VERIFIES_FROM: u32 = 35;

/// As containerd reads an image's name.
pub fn registry(image: &str) -> &str {
    let host = image.split_once('/').map(|(host, _)| host);
    host.filter(|host| host.contains(['.', ':']) || *host == "localhost").unwrap_or("docker.io")
}

/// An image's full name, without its tag or digest.
fn repository(image: &str) -> String {
    let registry = registry(image);
    let path = image.strip_prefix(registry).and_then(|rest| rest.strip_prefix('/')).unwrap_or(image);
    let path = path.split([':', '@']).next().unwrap_or_default();
    let library = if registry == "docker.io" && !path.contains('/') { "library/" } else { "" };
    format!("{registry}/{library}{path}")
}

/// An image that is on the node.
pub struct Present {
    /// kubelet's record of who has pulled it. Absent if kubelet has not pulled it.
    record: Option<Value>,
}

/// The images that the node's pods name, by those names.
pub struct Images {
    pub present: BTreeMap<String, Present>,
    /// The image of the pods' sandboxes, if it is not on the node.
    pub missing_sandbox: Option<String>,
}

impl Images {
    /// Asks kubelet's runtime.
    pub async fn survey(kubelet: &KubeletSettings, names: BTreeSet<&str>) -> Result<Self, Error> {
        let runtime = Runtime::connect(&kubelet.runtime_socket()).await?;
        let record = |reference: &String| {
            let name = sha256_hex(reference.as_bytes());
            let file = fs::read(kubelet.root().join(format!("image_manager/pulled/sha256-{name}"))).ok()?;
            Some(serde_json::from_slice(&file).unwrap_or_default())
        };
        let mut images = Self { present: BTreeMap::new(), missing_sandbox: None };
        for name in names {
            let references = runtime.references_of(name).await?;
            if !references.is_empty() {
                images.present.insert(name.into(), Present { record: references.iter().find_map(record) });
            }
        }
        if let Some(sandbox) = runtime.sandbox_image().await? {
            images.missing_sandbox = runtime.references_of(&sandbox).await?.is_empty().then_some(sandbox);
        }
        Ok(images)
    }
}

impl Present {
    /// Whether kubelet of this minor version would ask the registry before it lets the pod use the image.
    pub fn needs_the_registry(&self, kubelet: &KubeletSettings, minor: u32, image: &str, puller: &Puller) -> bool {
        let is_listed = |pattern: &str| match pattern.strip_suffix('*') {
            Some(prefix) => image.starts_with(prefix),
            None => image == pattern,
        };
        let is_exempt = match kubelet.setting("imagePullCredentialsVerificationPolicy").as_str() {
            _ if !kubelet.gate("KubeletEnsureSecretPulledImages").unwrap_or(minor >= VERIFIES_FROM) => true,
            Some("NeverVerify") => true,
            Some("AlwaysVerify") => false,
            Some("NeverVerifyAllowlistedImages") => elements(kubelet.setting("preloadedImagesVerificationAllowlist"))
                .filter_map(Value::as_str)
                .any(is_listed),
            _ => self.record.is_none(),
        };
        !is_exempt
            && !self.record.as_ref().is_some_and(|record| puller.is_in(&record["credentialMapping"][repository(image)]))
    }
}

/// The credentials that a pod would have offline.
pub struct Puller<'a> {
    pub namespace: &'a str,
    pub account: &'a str,
    /// Those of its pull Secrets that are held.
    pub secrets: Vec<Object>,
}

impl Puller<'_> {
    fn is_in(&self, pullers: &Value) -> bool {
        let is_own_secret = |named: &Value| self.secrets.iter().any(|secret| named["uid"] == secret.uid());
        let is_own_account = |named: &Value| named["namespace"] == self.namespace && named["name"] == self.account;
        pullers["nodePodsAccessible"] == true
            || elements(&pullers["kubernetesSecrets"]).any(is_own_secret)
            || elements(&pullers["kubernetesServiceAccounts"]).any(is_own_account)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn names_are_read_as_containerd_reads_them() {
        for (image, expected) in [
            ("busybox", "docker.io/library/busybox"),
            ("docker.io/busybox:1", "docker.io/library/busybox"),
            ("team/app@sha256:00", "docker.io/team/app"),
            ("a.io/b:1@sha256:00", "a.io/b"),
            ("box:5000/b:1", "box:5000/b"),
        ] {
            assert_eq!(repository(image), expected);
        }
    }

    #[test]
    fn a_present_image_needs_its_registry_only_if_kubelet_verifies_it_and_the_pod_lacks_the_credential() {
        let secret = Object::from_json(&json!({"metadata": {"name": "pull", "uid": "held"}})).unwrap();
        let puller = Puller { namespace: "a", account: "default", secrets: vec![secret] };
        let pulled = |by: Value| Some(json!({"credentialMapping": {"a.io/app": by}}));
        let by_secret = |uid| pulled(json!({"kubernetesSecrets": [{"uid": uid}]}));
        let policy = |name| json!({"imagePullCredentialsVerificationPolicy": name, "preloadedImagesVerificationAllowlist": ["a.io/*"]});
        for (minor, config, record, needs_it) in [
            (34, json!({}), by_secret("other"), false),
            (34, json!({"featureGates": {"KubeletEnsureSecretPulledImages": true}}), by_secret("other"), true),
            (35, json!({}), by_secret("other"), true),
            (35, json!({}), by_secret("held"), false),
            (35, json!({}), pulled(json!({"nodePodsAccessible": true})), false),
            (35, json!({}), Some(Value::Null), true),
            (35, json!({}), None, false),
            (35, policy("AlwaysVerify"), None, true),
            (35, policy("NeverVerify"), by_secret("other"), false),
            (35, policy("NeverVerifyAllowlistedImages"), by_secret("other"), false),
        ] {
            let (kubelet, present) = (KubeletSettings::given("kubelet", config.clone()), Present { record });
            assert_eq!(
                present.needs_the_registry(&kubelet, minor, "a.io/app:1", &puller),
                needs_it,
                "{minor} {config}"
            );
        }
    }
}
