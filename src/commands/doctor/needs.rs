//! What kubelet asks the API server for before it starts a pod.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::api::elements;

/// One thing without which a pod does not start.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    /// Even an optional one must be known: an error is not an absence.
    Object {
        plural: &'static str,
        name: String,
        is_optional: bool,
    },
    /// Read with a get, where the others may be watched.
    DriverSecret(String),
    Claim(String),
    Drivers,
    /// Something of which the doctor knows only the name.
    Unjudged(&'static str),
    /// With its audience, or none.
    Token(Option<String>),
    /// Without it kubelet goes on, and only a pull fails.
    PullSecret(String),
}

/// Its init containers, then the others.
pub fn containers(pod: &Value) -> impl Iterator<Item = &Value> {
    elements(&pod["spec"]["initContainers"]).chain(elements(&pod["spec"]["containers"]))
}

/// All that the pod's spec names.
pub fn of(pod: &Value) -> BTreeSet<Need> {
    let name = |value: &Value| value.as_str().filter(|name| !name.is_empty()).map(String::from);
    let object = |plural, source: &Value, field: &str| {
        Some(Need::Object { plural, name: name(&source[field])?, is_optional: source["optional"] == true })
    };
    let mut needs = Vec::new();
    for container in containers(pod) {
        for source in elements(&container["envFrom"]) {
            needs.extend([
                object("configmaps", &source["configMapRef"], "name"),
                object("secrets", &source["secretRef"], "name"),
            ]);
        }
        for source in elements(&container["env"]).map(|variable| &variable["valueFrom"]) {
            needs.extend([
                object("configmaps", &source["configMapKeyRef"], "name"),
                object("secrets", &source["secretKeyRef"], "name"),
            ]);
        }
    }
    // kubelet leaves out a volume that no container uses.
    let uses = || {
        containers(pod)
            .flat_map(|container| elements(&container["volumeMounts"]).chain(elements(&container["volumeDevices"])))
    };
    for volume in elements(&pod["spec"]["volumes"]).filter(|volume| uses().any(|used| used["name"] == volume["name"])) {
        let generated = || Some(format!("{}-{}", name(&pod["metadata"]["name"])?, name(&volume["name"])?));
        needs.extend([
            object("configmaps", &volume["configMap"], "name"),
            object("secrets", &volume["secret"], "secretName"),
            name(&volume["csi"]["nodePublishSecretRef"]["name"]).map(Need::DriverSecret),
            volume["csi"].is_object().then_some(Need::Drivers),
            name(&volume["persistentVolumeClaim"]["claimName"]).map(Need::Claim),
            generated().filter(|_| volume["ephemeral"].is_object()).map(Need::Claim),
        ]);
        needs.extend(
            ["cephfs", "flexVolume", "iscsi", "rbd"]
                .map(|kind| name(&volume[kind]["secretRef"]["name"]).map(Need::DriverSecret)),
        );
        needs.push(volume["image"].is_object().then_some(Need::Unjudged("an image volume")));
        for source in elements(&volume["projected"]["sources"]) {
            let token = &source["serviceAccountToken"];
            needs.extend([
                object("configmaps", &source["configMap"], "name"),
                object("secrets", &source["secret"], "name"),
                source["clusterTrustBundle"].is_object().then_some(Need::Unjudged("a trust bundle")),
                source["podCertificate"].is_object().then_some(Need::Unjudged("a pod certificate")),
                token.is_object().then(|| Need::Token(name(&token["audience"]))),
            ]);
        }
    }
    needs.extend(elements(&pod["spec"]["imagePullSecrets"]).map(|secret| name(&secret["name"]).map(Need::PullSecret)));
    needs.push(elements(&pod["spec"]["resourceClaims"]).next().map(|_| Need::Unjudged("a ResourceClaim")));
    needs.into_iter().flatten().collect()
}

/// As containerd reads an image's name.
pub fn registry(image: &str) -> &str {
    image
        .split_once('/')
        .map(|(host, _)| host)
        .filter(|host| host.contains(['.', ':']) || *host == "localhost")
        .unwrap_or("docker.io")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_kind_of_reference_is_found_and_an_unused_volume_is_not() {
        let mounts = ["a", "b", "c", "d", "e"].map(|name| json!({"name": name}));
        let pod = json!({"metadata": {"name": "p"}, "spec": {
        "initContainers": [{"envFrom": [{"secretRef": {"name": "init", "optional": true}}]}],
        "containers": [{"env": [{"value": "x"}, {"valueFrom": {"configMapKeyRef": {"name": "env"}}}], "volumeMounts": mounts}],
        "imagePullSecrets": [{"name": "pull"}, {}],
        "volumes": [
            {"name": "a", "secret": {"secretName": "volume"}},
            {"name": "b", "projected": {"sources": [{"serviceAccountToken": {"audience": "vault"}}, {"configMap": {"name": "ca"}}]}},
            {"name": "c", "persistentVolumeClaim": {"claimName": "data"}},
            {"name": "d", "ephemeral": {}},
            {"name": "e", "emptyDir": {}},
            {"name": "unused", "configMap": {"name": "unused"}},
        ]}});
        let object = |plural, name: &str, is_optional| Need::Object { plural, name: name.into(), is_optional };
        let expected = [
            object("secrets", "init", true),
            object("configmaps", "env", false),
            object("secrets", "volume", false),
            object("configmaps", "ca", false),
            Need::Token(Some("vault".into())),
            Need::Claim("data".into()),
            Need::Claim("p-d".into()),
            Need::PullSecret("pull".into()),
        ];
        assert_eq!(of(&pod), expected.into());
        assert_eq!(
            ["busybox", "library/a", "a.io/b", "box:5000/b"].map(registry),
            ["docker.io", "docker.io", "a.io", "box:5000"]
        );
    }
}
