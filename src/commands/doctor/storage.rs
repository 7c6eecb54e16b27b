//! What kubelet reads before it mounts a claim's volume.

use serde_json::Value;

use super::{
    Obstacle,
    held::{OfflineData, Wanted},
};
use crate::{
    api::{Encoding, Field, Object, Part, elements, proto},
    identity::sha256_hex,
};

const CLAIM: Wanted = Wanted("PersistentVolumeClaim", "", "persistentvolumeclaims");
const VOLUME: Wanted = Wanted("PersistentVolume", "", "persistentvolumes");
const ATTACHMENT: Wanted = Wanted("VolumeAttachment", "storage.k8s.io", "volumeattachments");
const SPEC: Field = Field("spec", 2);

/// The CSIDrivers, without which no CSI volume is mounted.
pub fn drivers<'a>(data: &'a OfflineData) -> Result<&'a [Object], Obstacle> {
    data.require_list("csidrivers.storage.k8s.io", "CSIDrivers")
}

/// Follows a claim to its volume, and a CSI volume to its Secrets and its attachment to the Node.
pub fn check_claim(data: &OfflineData, node: &Value, namespace: &str, name: &str) -> Result<(), Obstacle> {
    let claim = Part::of(&data.require(CLAIM, namespace, name)?);
    let volume = claim.get(SPEC).and_then(|spec| spec.text(Field("volumeName", 3))).unwrap_or_default();
    if volume.is_empty() {
        return Err(Obstacle::UnboundClaim(Object::key_of(namespace, name)));
    }
    let Some(csi) = csi_source(&data.require(VOLUME, "", &volume)?) else { return Ok(()) };
    let text = |of: &Part, field| of.text(field).unwrap_or_default();
    let secrets = [Field("nodeStageSecretRef", 7), Field("nodePublishSecretRef", 8)].map(|field| csi.get(field));
    for secret in secrets.iter().flatten().filter(|secret| !secret.bytes().is_empty()) {
        data.require(Wanted::SECRET, &text(secret, Field("namespace", 2)), &text(secret, Field("name", 1)))?;
    }
    let (driver, handle) = (text(&csi, Field("driver", 1)), text(&csi, Field("volumeHandle", 2)));
    if drivers(data)?.iter().any(|known| known.name() == driver && !needs_attaching(known)) {
        return Ok(());
    }
    let unique_name = format!("kubernetes.io/csi/{driver}^{handle}");
    if !elements(&node["status"]["volumesAttached"]).any(|attached| attached["name"] == unique_name) {
        return Err(Obstacle::NotAttached(volume));
    }
    let node_name = node["metadata"]["name"].as_str().unwrap_or_default();
    let attachment = format!("csi-{}", sha256_hex(format!("{handle}{driver}{node_name}").as_bytes()));
    data.require(ATTACHMENT, "", &attachment).map(drop)
}

fn csi_source(volume: &Object) -> Option<Part> {
    let spec = Part::of(volume).get(SPEC).ok()?;
    // JSON has the source's fields inline.
    let source = if volume.encoding() == Encoding::Json { spec } else { spec.get(Field("", 2)).ok()? };
    source.get(Field("csi", 22)).ok().filter(|csi| !csi.bytes().is_empty())
}

/// The API server gives every CSIDriver its `attachRequired`.
fn needs_attaching(driver: &Object) -> bool {
    match driver.encoding() {
        Encoding::Json => driver.to_json().is_ok_and(|driver| driver["spec"]["attachRequired"] == true),
        Encoding::Protobuf => {
            proto::bytes_at(driver.bytes(), &[SPEC.1]).and_then(|spec| proto::number_at(spec, 1)) == Ok(1)
        }
    }
}
