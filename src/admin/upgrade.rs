//! OpenYurt's over-the-air routes: this node's pods, and upgrading one when its owner chooses to.

use std::{fs, io::Write, path::Path};

use http::{Method, Response, StatusCode};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Hub, Refusal};
use crate::{
    api::{
        Encoding, Resource, elements, is_subdomain,
        response::{self, Body},
        transcode,
    },
    sys::files,
    upstream::{Call, Credential, Reply},
};

const NEEDS_UPGRADE: &str = "PodNeedUpgrade";
const IMAGE_READY: &str = "PodImageReady";
const REVISION_PREFIX: &str = "controllerrevision: ";

fn failed(cause: impl ToString) -> Refusal {
    (StatusCode::INTERNAL_SERVER_ERROR, cause.to_string())
}

fn forbidden(cause: impl ToString) -> Refusal {
    (StatusCode::FORBIDDEN, cause.to_string())
}

fn condition<'a>(pod: &'a Value, kind: &str) -> Option<&'a Value> {
    elements(&pod["status"]["conditions"]).find(|condition| condition["type"] == kind)
}

fn revision(condition: &Value) -> &str {
    let message = condition["message"].as_str().unwrap_or_default();
    message.strip_prefix(REVISION_PREFIX).unwrap_or(message)
}

/// The revision that the pod waits for.
fn wanted_revision<'a>(pod: &'a Value, node: &str) -> Result<&'a str, Refusal> {
    match condition(pod, NEEDS_UPGRADE).filter(|condition| condition["status"] == "True") {
        _ if !pod["metadata"]["deletionTimestamp"].is_null() => Err(forbidden("the pod is terminating")),
        _ if pod["spec"]["nodeName"] != node => Err(forbidden("the pod is on another node")),
        None => Err(forbidden(format!("the pod's condition {NEEDS_UPGRADE} is not True"))),
        Some(condition) => Ok(revision(condition)),
    }
}

/// This node's Pods, once the cache has caught up or no source answers.
pub async fn pod_list(hub: &Hub) -> Result<Response<Body>, Refusal> {
    let unknown = || failed("this node's pods are not known here");
    let pods = hub.cache.keep_fed(hub.cache.own_pods(), &Credential::Node, None).map_err(|_| unknown())?;
    // Whatever is held after that will do, as when the node's certificate has expired.
    pods.settle(&hub.cloud, false, || true).await;
    let list = pods.collection.list().ok_or_else(unknown)?.into_bytes().map_err(failed)?;
    Ok(response::whole(StatusCode::OK, Encoding::Json.media_type(), list))
}

/// `action` is `upgrade` or `imagepull`. Returns a line that says what was done.
pub async fn act_on_pod(hub: &Hub, namespace: &str, name: &str, action: &str) -> Result<String, Refusal> {
    if !is_subdomain(namespace) || !is_subdomain(name) {
        return Err((StatusCode::BAD_REQUEST, "that is not the name of a pod".into()));
    }
    if !hub.cloud.judged_up().await {
        return Err((StatusCode::SERVICE_UNAVAILABLE, "pods cannot be upgraded while the node is offline".into()));
    }
    let path = Resource::pods().path_of(namespace, name);
    let pod = ask_cloud(hub, Call::get(&path)).await?.json().map_err(failed)?;
    let wanted = wanted_revision(&pod, &hub.node)?;
    if action == "imagepull" {
        request_pull(hub, &path, &pod, wanted).await?;
        return Ok(format!("Image pre-pull requested for pod {namespace}/{name}"));
    }
    if condition(&pod, IMAGE_READY).is_some_and(|image| image["status"] != "True" || revision(image) != wanted) {
        return Err(forbidden(format!("the images of revision {wanted:?} have not been pulled")));
    }
    match pod["metadata"]["ownerReferences"][0]["kind"].as_str() {
        Some("DaemonSet") => {
            let options = json!({"preconditions": {"uid": pod["metadata"]["uid"]}}).to_string();
            ask_cloud(hub, Call::write(Method::DELETE, &path, options)).await?;
        }
        Some("Node") => replace_manifest(hub, namespace, name).await?,
        _ => {
            return Err((StatusCode::BAD_REQUEST, "only a DaemonSet's pod or a static pod can be upgraded".into()));
        }
    }
    Ok(format!("Start updating pod {namespace}/{name}"))
}

async fn ask_cloud(hub: &Hub, call: Call<'_>) -> Result<Reply, Refusal> {
    let reply = hub.cloud.call(&Credential::Node, call).await.map_err(failed)?;
    if reply.status.is_success() { Ok(reply) } else { Err(failed(reply.message())) }
}

/// A controller in the cloud answers this condition with a job that pulls.
async fn request_pull(hub: &Hub, path: &str, pod: &Value, revision: &str) -> Result<(), Refusal> {
    let unchanged = condition(pod, IMAGE_READY).filter(|old| old["status"] == "False");
    let since =
        unchanged.map_or_else(|| transcode::time(Timestamp::now()).into(), |old| old["lastTransitionTime"].clone());
    let condition = json!({"type": IMAGE_READY, "status": "False", "reason": null,
        "message": format!("{REVISION_PREFIX}{revision}"), "lastTransitionTime": since});
    let (uri, patch) =
        (format!("{path}/status?fieldManager=yurthub-ota"), json!({"status": {"conditions": [condition]}}));
    let call = Call::write(Method::PATCH, &uri, patch.to_string());
    ask_cloud(hub, Call { content_type: "application/strategic-merge-patch+json", ..call }).await.map(drop)
}

async fn replace_manifest(hub: &Hub, namespace: &str, name: &str) -> Result<(), Refusal> {
    let set = name.strip_suffix(&format!("-{}", hub.node)).ok_or_else(|| failed("that is not a static pod's name"))?;
    let source = format!("yurt-static-set-{set}");
    let path = Resource::new("", "v1", "configmaps").path_of(namespace, &source);
    let reply = hub.cloud.call(&Credential::Node, Call::get(&path)).await.map_err(failed)?;
    let config_map = match reply.status {
        StatusCode::OK => reply.json().map_err(failed)?,
        StatusCode::NOT_FOUND => return Err(forbidden(format!("there is no ConfigMap {source}"))),
        _ => return Err(failed(reply.message())),
    };
    let is_pod =
        |text: &str| serde_saphyr::from_str::<Value>(text).is_ok_and(|pod| pod["spec"]["containers"][0].is_object());
    let (file, manifest) = match Vec::from_iter(config_map["data"].as_object().into_iter().flatten())[..] {
        [(key, Value::String(text))] if !key.contains('/') && is_pod(text) => (format!("{key}.yaml"), text.clone()),
        _ => return Err(failed(format!("the ConfigMap {source} does not hold exactly one pod's manifest"))),
    };
    let (path, backup) = (hub.manifests.directory.join(&file), hub.manifests.backups.join(&file));
    let cannot = format!("cannot replace {}", path.display());
    files::off_thread(move || replace(&path, &backup, &manifest))
        .await
        .map_err(|error| failed(format!("{cannot}: {error}")))
}

fn replace(path: &Path, backup: &Path, manifest: &str) -> std::io::Result<()> {
    let old = fs::read(path)?;
    if old == manifest.as_bytes() {
        return Ok(());
    }
    files::write_durably(backup, &old)?;
    // kubelet takes every file there for a pod, unless its name begins with a dot.
    let draft = path.with_file_name(format!(".poolhub-{:08x}", fastrand::u32(..)));
    let written =
        files::private().open(&draft).and_then(|mut file| file.write_all(manifest.as_bytes()).and(file.sync_all()));
    written.and_then(|()| files::publish(&draft, path)).inspect_err(|_| _ = fs::remove_file(&draft))
}
