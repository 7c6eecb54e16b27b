//! A clean reboot, in which kubelet's graceful node shutdown reports every pod as ended.

use std::fs;

use serde_json::{Value, json};

use lab::{
    announce, client,
    node::{Node, Site, is_ready, web_pod},
    objects::*,
    until_eq,
};

/// A pod that needs its ConfigMap, Secret and token, and answers SIGTERM with `exit_code`. It adds a line to the
/// node's `/var/lib/<name>/starts` at each start, and finishes once there is a file `finish` beside that.
fn worker(name: &str, restart_policy: &str, exit_code: u8) -> Value {
    let script = format!(
        "trap 'exit {exit_code}' TERM; cat /config/key /secret/key || exit 9; echo >>/state/starts; \
         until [ -e /state/finish ]; do sleep 1 & wait; done"
    );
    let mut pod = web_pod(name, "n1", None);
    let spec = &mut pod["spec"];
    spec["restartPolicy"] = json!(restart_policy);
    spec["terminationGracePeriodSeconds"] = json!(30);
    spec["containers"][0]["command"] = json!(["sh", "-c", script, format!("pod:{name}")]);
    let mount = json!({"name": "state", "mountPath": "/state"});
    spec["containers"][0]["volumeMounts"].as_array_mut().unwrap().push(mount);
    let volume =
        json!({"name": "state", "hostPath": {"path": format!("/var/lib/{name}"), "type": "DirectoryOrCreate"}});
    spec["volumes"].as_array_mut().unwrap().push(volume);
    pod
}

fn starts(node: &Node, name: &str) -> usize {
    fs::read_to_string(node.disk.join(format!("var-lib/{name}/starts"))).unwrap_or_default().lines().count()
}

/// The phase, and whether kubelet gives a shutdown as its cause.
fn verdict(pod: &Value) -> (String, bool) {
    let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
    let is_disrupted = conditions.any(|condition| condition["reason"] == "TerminationByKubelet");
    (pod["status"]["phase"].as_str().unwrap_or_default().into(), is_disrupted)
}

async fn until_shown(node: &Node, name: &str, phase: &str, is_disrupted: bool) {
    let what = format!("the hub shows this of {name}");
    until_eq(&what, (phase.into(), is_disrupted), async || verdict(&node.pod(name).await)).await;
    if std::env::var_os("POOLHUB_LAB_SHOW").is_some() {
        announce(&format!("{name}: {}", node.pod(name).await["status"]));
    }
}

async fn until_recorded(site: &Site, name: &str, phase: &str, is_disrupted: bool) {
    let recorded = async || verdict(&site.lab.admin.get(&at(PODS, name)).await.ok());
    until_eq(&format!("the cloud has this of {name}"), (phase.into(), is_disrupted), recorded).await;
}

/// A node on which these pods are Ready, and `job`, which is the one that may finish.
async fn node_with(site: &Site, pods: &[Value]) -> Node {
    let (admin, mut node) = (&site.lab.admin, site.graceful_node(1, ""));
    node.boot();
    site.until_ready(&node).await;
    admin.create(CONFIG_MAPS, &config_map("config", "config,")).await;
    admin.create(SECRETS, &json!({"metadata": {"name": "secret"}, "stringData": {"key": "secret"}})).await;
    let pods = [pods, &[worker("job", "Never", 1)]].concat();
    for pod in &pods {
        admin.create(PODS, pod).await;
    }
    for name in pods.iter().map(client::name) {
        until_eq("the pod is Ready", true, async || is_ready(&node.pod(name).await)).await;
        until_eq("it has set its trap", 1, async || starts(&node, name)).await;
    }
    node
}

async fn finish_job(node: &Node) {
    fs::write(node.disk.join("var-lib/job/finish"), "").unwrap();
    until_shown(node, "job", "Succeeded", false).await;
}

/// After an offline boot these pods run for the second time, and the job does not.
async fn until_back(node: &Node, names: &[&str]) {
    node.until_running(names).await;
    for name in names {
        until_eq("the hub shows the pod Ready", true, async || is_ready(&node.pod(name).await)).await;
        until_shown(node, name, "Running", false).await;
        until_eq("the pod has started again", 2, async || starts(node, name)).await;
    }
    until_shown(node, "job", "Succeeded", false).await;
    assert_eq!(starts(node, "job"), 1);
}

#[tokio::test]
async fn a_clean_offline_reboot_ends_no_pod_and_repeats_no_job() {
    let site = Site::start().await;
    let pods = [
        worker("exits-0", "Always", 0),
        worker("exits-1", "Always", 1),
        worker("once", "Never", 1),
        worker("retried", "OnFailure", 1),
    ];
    let mut node = node_with(&site, &pods).await;
    node.cut().await;
    node.until_hub("/cloud/healthy", false).await;
    finish_job(&node).await;

    node.begin_shutdown().await;
    for (name, phase) in [("exits-0", "Succeeded"), ("exits-1", "Failed"), ("once", "Failed"), ("retried", "Failed")] {
        until_shown(&node, name, phase, true).await;
    }
    node.finish_shutdown().await;
    node.boot();
    let back = ["exits-0", "exits-1", "retried"];
    until_back(&node, &back).await;
    // kubelet finds the dead container, and its restart policy forbids another.
    until_shown(&node, "once", "Failed", false).await;

    node.heal().await;
    until_recorded(&site, "job", "Succeeded", false).await;
    for name in back {
        until_eq("the cloud has the pod Ready after its restart", (true, json!(1)), async || {
            let pod = site.lab.admin.get(&at(PODS, name)).await.ok();
            (is_ready(&pod), pod["status"]["containerStatuses"][0]["restartCount"].clone())
        })
        .await;
    }
    assert_eq!([starts(&node, "job"), starts(&node, "once")], [1, 1]);
}

#[tokio::test]
async fn pods_that_a_shutdown_ended_online_come_back_in_an_offline_boot() {
    let site = Site::start().await;
    let mut node = node_with(&site, &[worker("exits-0", "Always", 0), worker("exits-1", "Always", 1)]).await;
    finish_job(&node).await;

    node.begin_shutdown().await;
    for (name, phase) in [("exits-0", "Succeeded"), ("exits-1", "Failed")] {
        until_recorded(&site, name, phase, true).await;
        until_shown(&node, name, phase, true).await;
    }
    node.finish_shutdown().await;
    node.cut().await;
    node.boot();
    until_back(&node, &["exits-0", "exits-1"]).await;

    // kubelet may end the pods again, or report them as running. Neither may run behind the cloud's back.
    node.heal().await;
    for name in ["exits-0", "exits-1"] {
        until_eq("the cloud and the node agree", true, async || {
            let (phase, _) = verdict(&site.lab.admin.get(&at(PODS, name)).await.ok());
            (phase == "Running") == node.running().await.contains(name)
        })
        .await;
    }
    until_recorded(&site, "job", "Succeeded", false).await;
    assert_eq!(starts(&node, "job"), 1);
}
