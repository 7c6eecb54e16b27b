//! The findings on one pod. No I/O.

use serde_json::Value;

use super::{
    Findings, Obstacle, Surroundings,
    held::{OfflineData, Wanted},
    images::{self, Puller},
    needs::{self, ImageUse, Need},
    storage,
};
use crate::{
    api::{
        Object, elements, kubelet_minor,
        pod::{account_of, is_mirror_pod, namespace_and_name},
    },
    commands::{
        cni::{CniPlugins, uses_cni},
        given_servers::can_call_the_api,
    },
    offline::{devices_of, is_lost_in_an_online_shutdown},
};

const RESOURCE_CLAIM: Wanted = Wanted("ResourceClaim", "resource.k8s.io", "resourceclaims");
const ATTACHMENT: Wanted = Wanted("NetworkAttachmentDefinition", "k8s.cni.cncf.io", "network-attachment-definitions");
/// The taint that the cloud gives a node from which it does not hear.
const UNREACHABLE: &str = "node.kubernetes.io/unreachable";

struct Examination<'a> {
    pod: &'a Value,
    namespace: &'a str,
    data: OfflineData<'a>,
    surroundings: &'a Surroundings<'a>,
    findings: Findings,
}

/// Whether the pod would start, and what else an outage would do to it.
pub fn examine(pod: &Value, data: OfflineData, surroundings: &Surroundings) -> Findings {
    let (namespace, name) = namespace_and_name(pod);
    let findings = Findings { name: Object::key_of(namespace, name), ..Findings::default() };
    let mut examination = Examination { pod, namespace, data, surroundings, findings };
    // A static pod starts from its file, and the cloud cannot end it.
    if is_mirror_pod(pod) {
        examination.findings.missing.extend(devices_of(pod).into_iter().map(Obstacle::StaticPodWithDevice));
    } else {
        for need in needs::of(pod) {
            let obstacle = examination.check_need(need).err();
            examination.findings.missing.extend(obstacle);
        }
        examination.check_life_cycle();
    }
    for image in needs::images(pod) {
        let obstacle = examination.check_image(&image).err();
        examination.findings.missing.extend(obstacle);
    }
    if uses_cni(pod) {
        let obstacle = examination.check_network().err();
        examination.findings.missing.extend(obstacle);
    }
    examination.check_own_requests();
    examination.findings.missing.dedup();
    examination.findings
}

/// For how many seconds the cloud leaves a pod on a node that it does not hear from. `None` if for ever.
fn tolerated_outage(pod: &Value) -> Option<u64> {
    let tolerates = |toleration: &&Value| {
        let [key, effect] = ["key", "effect"].map(|field| toleration[field].as_str().unwrap_or_default());
        ["", UNREACHABLE].contains(&key) && ["", "NoExecute"].contains(&effect)
    };
    match elements(&pod["spec"]["tolerations"]).find(tolerates) {
        Some(toleration) => toleration["tolerationSeconds"].as_i64().map(|seconds| seconds.max(0).unsigned_abs()),
        None => Some(0),
    }
}

impl Examination<'_> {
    fn note(&mut self, note: impl ToString) {
        self.findings.warnings.push(note.to_string());
    }

    fn check_need(&mut self, need: Need) -> Result<(), Obstacle> {
        let (data, namespace) = (self.data, self.namespace);
        match need {
            Need::Object { kind, name, is_optional: true }
                if data.for_mounts().find(kind, namespace, &name).is_some() => {}
            Need::Object { kind, name, .. } => drop(data.for_mounts().require(kind, namespace, &name)?),
            Need::DriverSecret(name) => drop(data.require(Wanted::SECRET, namespace, &name)?),
            Need::Drivers => _ = storage::drivers(&data)?,
            Need::RuntimeClasses => _ = data.require_list("runtimeclasses.node.k8s.io", "RuntimeClasses")?,
            Need::TrustBundles => {
                _ = data.require_list("clustertrustbundles.certificates.k8s.io", "ClusterTrustBundles")?
            }
            Need::PodCertificate => return Err(Obstacle::PodCertificate),
            Need::PullSecret(name) => {
                if let Err(lack) = data.for_mounts().require(Wanted::SECRET, namespace, &name) {
                    self.note(lack);
                }
            }
            Need::Claim(name) => {
                self.note(format!("whether the storage of {name} mounts offline is up to its driver"));
                storage::check_claim(&data, &self.surroundings.node, namespace, &name)?;
            }
            // kubelet and the driver each read it, and only when they make the pod's sandbox.
            Need::ResourceClaim(name) => {
                if [data, data.for_pods()].iter().any(|data| data.require(RESOURCE_CLAIM, namespace, &name).is_err()) {
                    return Err(Obstacle::ResourceClaimNotHeld(Object::key_of(namespace, &name)));
                }
            }
            Need::Token(audience) if data.has_token(self.pod, &audience) => {}
            Need::Token(None) => return Err(Obstacle::NotHeld("its service account token".into())),
            Need::Token(Some(audience)) => return Err(Obstacle::NotHeld(format!("its token for {audience}"))),
        }
        Ok(())
    }

    fn check_image(&self, used: &ImageUse) -> Result<(), Obstacle> {
        let (surroundings, registry) = (self.surroundings, images::registry(used.image));
        if used.policy != "Never" && surroundings.site_registries.iter().any(|host| host == registry) {
            return Ok(());
        }
        let is_rewritten = surroundings.uses_present_images() && used.kind == "container" && !is_mirror_pod(self.pod);
        if used.policy == "Always" && !is_rewritten {
            return Err(Obstacle::AlwaysPulled { kind: used.kind, name: used.name.into(), registry: registry.into() });
        }
        let (Some(kubelet), Ok(images)) = (&surroundings.kubelet, &surroundings.images) else { return Ok(()) };
        let present = images.present.get(used.image).ok_or_else(|| Obstacle::NoImage(used.image.into()))?;
        let held =
            |secret: &Value| self.data.for_mounts().find(Wanted::SECRET, self.namespace, secret["name"].as_str()?)?;
        let secrets = elements(&self.pod["spec"]["imagePullSecrets"]).filter_map(held).collect();
        let puller = Puller { namespace: self.namespace, account: account_of(self.pod), secrets };
        let minor = kubelet_minor(&surroundings.node).unwrap_or_default();
        if present.needs_the_registry(kubelet, minor, used.image, &puller) {
            return Err(Obstacle::UnverifiedImage(used.image.into()));
        }
        Ok(())
    }

    fn check_network(&self) -> Result<(), Obstacle> {
        let works_offline = |plugins: &CniPlugins| match plugins.needing_the_cloud() {
            Some(plugin) => Err(Obstacle::NetworkNeedsTheCloud(plugin.into())),
            None => Ok(()),
        };
        let cni = &self.surroundings.cni;
        works_offline(cni)?;
        if let Some(user) = cni.reader_without(self.pod, self.data.held) {
            return Err(Obstacle::UnreadByPlugin(user.into()));
        }
        for (namespace, name) in cni.attachments_of(self.pod) {
            let definition = self.data.for_pods().require(ATTACHMENT, &namespace, &name)?;
            works_offline(&CniPlugins::of_attachment(&definition.to_json().unwrap_or_default()))?;
        }
        Ok(())
    }

    fn check_life_cycle(&mut self) {
        let (pod, surroundings) = (self.pod, self.surroundings);
        let is_graceful = surroundings.kubelet.as_ref().is_some_and(|kubelet| kubelet.shuts_down_gracefully());
        if is_graceful && is_lost_in_an_online_shutdown(pod) {
            self.findings.missing.push(Obstacle::LostInShutdown);
        }
        self.findings.evicted_after_seconds = tolerated_outage(pod);
        if pod["spec"]["restartPolicy"] == "Never" {
            self.note("its restartPolicy is Never, so any reboot ends it");
        }
        for device in devices_of(pod) {
            self.note(format!("it starts once a device plugin offers {device}, with its emptyDirs emptied"));
        }
    }

    /// What the pod itself asks the API server for.
    fn check_own_requests(&mut self) {
        let (pod, surroundings, account) = (self.pod, self.surroundings, account_of(self.pod));
        let mut servers = surroundings.given_servers.of(pod).filter(|_| can_call_the_api(pod));
        let other = servers.find(|host| surroundings.hub.is_none_or(|hub| host.parse() != Ok(hub))).map(String::from);
        // kube-proxy may lead the cluster IP to the hub, and then the pod's reads are held.
        match other.filter(|_| !self.data.has_answers_for(self.namespace, account)) {
            // That account has no rights unless someone grants them, and few of its pods call the API.
            Some(host) if account == "default" => self.note(Obstacle::PastTheHub(host)),
            Some(host) => self.findings.missing.push(Obstacle::PastTheHub(host)),
            None => {}
        }
        let uses = surroundings.status.iter().flat_map(|status| &status.cloud_uses);
        for each in uses.filter(|each| pod["metadata"]["uid"] == each.pod_uid) {
            match each.is_lease {
                true => self.findings.missing.push(Obstacle::Lease(each.request.clone())),
                false => self.note(format!("it has sent {}, which gets a 503 offline", each.request)),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{admin::StatusReport, filter};

    #[test]
    fn nothing_that_the_hub_shows_kubelet_helps_a_static_pod() {
        let status = StatusReport { filters: vec![filter::PRESENT_IMAGES.into()], ..StatusReport::default() };
        let surroundings = Surroundings {
            status: Some(&status),
            site_registries: &[],
            node: Value::Null,
            kubelet: None,
            images: Err(String::new()),
            given_servers: Default::default(),
            cni: Default::default(),
            hub: None,
        };
        let resources = json!({"limits": {"vendor.test/gpu": "1"}});
        let container = json!({"name": "main", "image": "app", "imagePullPolicy": "Always", "resources": resources});
        let mut pod = json!({"spec": {"containers": [container]}});
        assert_eq!(examine(&pod, OfflineData::of_node(&[]), &surroundings).missing, []);
        pod["metadata"]["annotations"]["kubernetes.io/config.mirror"] = json!("1");
        let missing = examine(&pod, OfflineData::of_node(&[]), &surroundings).missing;
        assert!(
            matches!(missing[..], [Obstacle::StaticPodWithDevice(_), Obstacle::AlwaysPulled { .. }]),
            "{missing:?}"
        );
    }

    #[test]
    fn the_first_toleration_of_the_unreachable_taint_counts() {
        let limited =
            json!({"key": UNREACHABLE, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300});
        for (tolerations, expected) in [
            (json!([limited]), Some(300)),
            (json!([{"operator": "Exists"}, limited]), None),
            (json!([{"operator": "Exists", "effect": "NoSchedule"}, {"key": "other"}, limited]), Some(300)),
            (json!([{"key": UNREACHABLE, "tolerationSeconds": -1}]), Some(0)),
            (json!([]), Some(0)),
        ] {
            assert_eq!(tolerated_outage(&json!({"spec": {"tolerations": tolerations}})), expected, "{tolerations}");
        }
    }
}
