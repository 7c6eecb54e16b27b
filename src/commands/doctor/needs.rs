//! What kubelet asks the API server for before it starts a pod.

use std::collections::BTreeSet;

use serde_json::Value;

use super::held::Wanted;
use crate::api::{elements, pod::containers};

/// One thing without which a pod does not start.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    /// Even an optional one must be known: an error is not an absence.
    Object {
        kind: Wanted,
        name: String,
        is_optional: bool,
    },
    /// Read with a get, where the others may be watched.
    DriverSecret(String),
    Claim(String),
    Drivers,
    RuntimeClasses,
    TrustBundles,
    PodCertificate,
    ResourceClaim(String),
    /// With its audience, or none.
    Token(Option<String>),
    /// Without it kubelet goes on, but may not use an image that was pulled with it.
    PullSecret(String),
}

/// All that the pod's spec names.
pub fn of(pod: &Value) -> BTreeSet<Need> {
    let name = |value: &Value| value.as_str().filter(|name| !name.is_empty()).map(String::from);
    let object = |kind, source: &Value, field: &str| {
        Some(Need::Object { kind, name: name(&source[field])?, is_optional: source["optional"] == true })
    };
    let mut needs = Vec::new();
    for container in containers(pod) {
        for source in elements(&container["envFrom"]) {
            needs.extend([
                object(Wanted::CONFIG_MAP, &source["configMapRef"], "name"),
                object(Wanted::SECRET, &source["secretRef"], "name"),
            ]);
        }
        for source in elements(&container["env"]).map(|variable| &variable["valueFrom"]) {
            needs.extend([
                object(Wanted::CONFIG_MAP, &source["configMapKeyRef"], "name"),
                object(Wanted::SECRET, &source["secretKeyRef"], "name"),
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
            object(Wanted::CONFIG_MAP, &volume["configMap"], "name"),
            object(Wanted::SECRET, &volume["secret"], "secretName"),
            name(&volume["csi"]["nodePublishSecretRef"]["name"]).map(Need::DriverSecret),
            volume["csi"].is_object().then_some(Need::Drivers),
            name(&volume["persistentVolumeClaim"]["claimName"]).map(Need::Claim),
            generated().filter(|_| volume["ephemeral"].is_object()).map(Need::Claim),
        ]);
        needs.extend(
            ["cephfs", "flexVolume", "iscsi", "rbd"]
                .map(|kind| name(&volume[kind]["secretRef"]["name"]).map(Need::DriverSecret)),
        );
        for source in elements(&volume["projected"]["sources"]) {
            let token = &source["serviceAccountToken"];
            needs.extend([
                object(Wanted::CONFIG_MAP, &source["configMap"], "name"),
                object(Wanted::SECRET, &source["secret"], "name"),
                source["clusterTrustBundle"].is_object().then_some(Need::TrustBundles),
                source["podCertificate"].is_object().then_some(Need::PodCertificate),
                token.is_object().then(|| Need::Token(name(&token["audience"]))),
            ]);
        }
    }
    needs.extend(elements(&pod["spec"]["imagePullSecrets"]).map(|secret| name(&secret["name"]).map(Need::PullSecret)));
    needs.push(pod["spec"]["runtimeClassName"].is_string().then_some(Need::RuntimeClasses));
    // The status names the claims that were made from templates, and for extended resources.
    let claims = elements(&pod["spec"]["resourceClaims"]).chain(elements(&pod["status"]["resourceClaimStatuses"]));
    let claims = claims.chain([&pod["status"]["extendedResourceClaimStatus"]]);
    needs.extend(claims.map(|claim| name(&claim["resourceClaimName"]).map(Need::ResourceClaim)));
    needs.into_iter().flatten().collect()
}

/// A container or a volume, and its image.
pub struct ImageUse<'a> {
    /// `container` or `volume`.
    pub kind: &'static str,
    pub name: &'a str,
    pub image: &'a str,
    pub policy: &'a str,
}

/// Each use of an image in the pod.
pub fn images(pod: &Value) -> impl Iterator<Item = ImageUse<'_>> {
    fn used<'a>(kind: &'static str, [name, image, policy]: [&'a Value; 3]) -> Option<ImageUse<'a>> {
        Some(ImageUse {
            kind,
            name: name.as_str()?,
            image: image.as_str()?,
            policy: policy.as_str().unwrap_or_default(),
        })
    }
    let of_containers =
        containers(pod).map(|of| used("container", [&of["name"], &of["image"], &of["imagePullPolicy"]]));
    let volumes = elements(&pod["spec"]["volumes"]);
    let of_volumes =
        volumes.map(|of| used("volume", [&of["name"], &of["image"]["reference"], &of["image"]["pullPolicy"]]));
    of_containers.chain(of_volumes).flatten()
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
        "resourceClaims": [{"resourceClaimName": "gpu"}, {"resourceClaimTemplateName": "template"}],
        "imagePullSecrets": [{"name": "pull"}, {}],
        "volumes": [
            {"name": "a", "secret": {"secretName": "volume"}},
            {"name": "b", "projected": {"sources": [{"serviceAccountToken": {"audience": "vault"}}, {"configMap": {"name": "ca"}}]}},
            {"name": "c", "persistentVolumeClaim": {"claimName": "data"}},
            {"name": "d", "ephemeral": {}},
            {"name": "e", "emptyDir": {}},
            {"name": "unused", "configMap": {"name": "unused"}},
        ]}, "status": {"resourceClaimStatuses": [{"resourceClaimName": "made"}]}});
        let object = |kind, name: &str, is_optional| Need::Object { kind, name: name.into(), is_optional };
        let expected = [
            object(Wanted::SECRET, "init", true),
            object(Wanted::CONFIG_MAP, "env", false),
            object(Wanted::SECRET, "volume", false),
            object(Wanted::CONFIG_MAP, "ca", false),
            Need::Token(Some("vault".into())),
            Need::Claim("data".into()),
            Need::Claim("p-d".into()),
            Need::PullSecret("pull".into()),
            Need::ResourceClaim("gpu".into()),
            Need::ResourceClaim("made".into()),
        ];
        assert_eq!(of(&pod), expected.into());
    }
}
