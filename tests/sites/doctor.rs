//! The doctor's verdict on each pod, held against what an offline reboot then does.

use std::{collections::BTreeMap, fs};

use serde_json::{Value, json};

use super::manifests::{self, DRIVER, Pod};
use lab::{
    Lab, assert_has, go,
    node::{Node, Site, is_ready},
    objects::*,
    process::Process,
    until, until_eq,
};

/// What later versions turn on by default, and CBOR.
const GATES: &str = "WatchListClient=true,KubeletEnsureSecretPulledImages=true,PodCertificateRequest=true,\
    ClusterTrustBundle=true,ClusterTrustBundleProjection=true,ImageVolume=true,CBORServingAndStorage=true,\
    ClientsAllowCBOR=true,ClientsPreferCBOR=true";
const CERTIFICATES: &str = "/apis/certificates.k8s.io";
const RESOURCES: &str = "/apis/resource.k8s.io/v1";
const SIGNER: &str = "example.test/lab";

/// The pods that must not come back, with the doctor's cause and the sign of it in kubelet's or the hub's log.
const BROKEN: [(&str, &str, &str); 6] = [
    ("always-pulled", "imagePullPolicy Always", "127.0.0.1:5000/v2/always-pulled/"),
    ("image-removed", "is not on this node", "127.0.0.1:5000/v2/image-removed/"),
    ("private-without-secret", "would check with the registry", "127.0.0.1:5000/v2/private-without-secret/"),
    (
        "certified",
        "pod certificate",
        "POST /apis/certificates.k8s.io/v1alpha1/namespaces/default/podcertificaterequests",
    ),
    ("claim-unseen", "ResourceClaim default/claim-unseen is not held", "/resourceclaims/claim-unseen"),
    ("electing", "the Lease default/lab-operator", "/leases/lab-operator"),
];
/// The pods that work only once they answer on this port.
const OPERATORS: [(&str, u16); 2] = [("operator", 8081), ("electing", 8082)];

/// By the pod's name, what the doctor says is in its way.
async fn verdicts(node: &Node) -> BTreeMap<String, String> {
    let said = node.doctor().await;
    let verdict = |pod: &Value| {
        let causes = pod["missing"].as_array().unwrap().iter().map(|cause| cause.as_str().unwrap());
        (pod["name"].as_str().unwrap().replace("default/", ""), String::from_iter(causes))
    };
    said["pods"].as_array().into_iter().flatten().map(verdict).collect()
}

async fn working(node: &Node, answer: &str) -> Vec<String> {
    let mut working = node.running().await;
    for (name, port) in OPERATORS {
        if node.fetch(&format!("127.0.0.1:{port}")).await != answer {
            working.remove(name);
        }
    }
    working.into_iter().collect()
}

/// On the node's loopback, so that it is gone after a reboot.
async fn registry(node: &Node) -> Process {
    node.shell(&format!("tar -C /run -xf {:?} layer.tar", node.disk.with_file_name("images.tar"))).await.unwrap();
    let line = format!("exec {:?} registry 127.0.0.1:5000 /run/layer.tar", go::add_ons());
    let registry = Process::spawn(&mut node.command(&line).unwrap(), &node.disk.join("registry.log"));
    until_eq("the registry answers", false, async || node.fetch("127.0.0.1:5000").await.is_empty()).await;
    registry
}

fn pulled(name: &str, policy: &str) -> Pod {
    Pod::idle(name)
        .with_container("image", format!("127.0.0.1:5000/{name}:1"))
        .with_container("imagePullPolicy", policy)
}

async fn private(lab: &Lab, name: &str) -> Pod {
    // Each has a user of its own, since kubelet takes equal credentials for the same.
    let login = ["--docker-server=127.0.0.1:5000", "--docker-username", name, "--docker-password=secret"];
    lab.kubectl(&[&["create", "secret", "docker-registry", name], &login[..]].concat()).await;
    pulled(name, "IfNotPresent").with("imagePullSecrets", json!([{"name": name}]))
}

/// The scheduler places such a pod, and allocates its claim.
async fn run_with_claim(lab: &Lab, name: &str) {
    let request = json!({"name": "device", "exactly": {"deviceClassName": "any"}});
    let claim = json!({"metadata": {"name": name}, "spec": {"devices": {"requests": [request]}}});
    lab.admin.create(&format!("{RESOURCES}/namespaces/default/resourceclaims"), &claim).await;
    let pod = Pod::idle(name).with("resourceClaims", json!([{"name": "device", "resourceClaimName": name}]));
    lab.admin.create(PODS, &pod.with_container("resources", json!({"claims": [{"name": "device"}]})).0).await;
}

/// Does a signer's work for the one request that there is.
async fn sign(lab: &Lab) {
    let requests = format!("{CERTIFICATES}/v1alpha1/namespaces/default/podcertificaterequests");
    let mut request = until("kubelet asks for a certificate", async || {
        lab.admin.get(&requests).await.ok()["items"].as_array()?.first().cloned()
    })
    .await;
    let [not_before, refresh, not_after] =
        [0, 2, 3].map(|hours| std::time::SystemTime::now() + std::time::Duration::from_hours(hours));
    let time = |at| humantime::format_rfc3339_seconds(at).to_string();
    request["status"] = json!({
        "certificateChain": lab.pki.certify(request["spec"]["pkixPublicKey"].as_str().unwrap(), not_before, not_after),
        "notBefore": time(not_before), "beginRefreshAt": time(refresh), "notAfter": time(not_after),
        "conditions": [{"type": "Issued", "status": "True", "reason": "Issued", "message": "", "lastTransitionTime": time(not_before)}],
    });
    lab.admin.put(&format!("{requests}/{}/status", lab::client::name(&request)), &request).await.ok();
}

/// Returns what an operator answers.
async fn run_every_kind_of_pod(lab: &Lab, node: &Node) -> &'static str {
    let answer = manifests::widgets(lab).await;
    let bundle =
        json!({"metadata": {"name": "lab"}, "spec": {"trustBundle": fs::read_to_string(lab.path("ca.crt")).unwrap()}});
    lab.admin.create(&format!("{CERTIFICATES}/v1beta1/clustertrustbundles"), &bundle).await;
    lab.admin.create(&format!("{RESOURCES}/deviceclasses"), &json!({"metadata": {"name": "any"}, "spec": {}})).await;
    let projected = |name, source| Pod::idle(name).with_volume("/in", json!({"projected": {"sources": [source]}}));
    let certificate = json!({"signerName": SIGNER, "keyType": "ECDSAP256", "credentialBundlePath": "pair"});
    let cbor =
        ["Allow", "Prefer"].map(|verb| json!({"name": format!("KUBE_FEATURE_Clients{verb}CBOR"), "value": "true"}));
    let rules = [("get", "nodes,resourceclaims.resource.k8s.io"), ("*", "resourceslices.resource.k8s.io")];
    for pod in [
        pulled("pulled", "IfNotPresent"),
        pulled("always-pulled", "Always"),
        pulled("image-removed", "IfNotPresent"),
        private(lab, "private").await,
        private(lab, "private-without-secret").await,
        projected("trusting", json!({"clusterTrustBundle": {"name": "lab", "path": "bundle"}})),
        projected("certified", json!({"podCertificate": certificate})),
        manifests::operator(lab, "operator", ":8081").await.with_container("env", cbor),
        manifests::operator(lab, "electing", ":8082 elect").await,
        manifests::device_plugin(),
        Pod::add_on("claims-driver", "claims").mounting("/var/lib/kubelet").allowed(lab, &rules).await,
    ] {
        pod.run_on(lab, &node.name).await;
    }
    if node.shell("containerd --version | grep -E ' v?(2\\.[1-9]|[3-9])'").await.is_ok() {
        let volume = json!({"image": {"reference": "127.0.0.1:5000/volume:1", "pullPolicy": "IfNotPresent"}});
        Pod::new("image-volume", "test -e /in/bin/busybox && sleep 2147483647")
            .with_volume("/in", volume)
            .run_on(lab, &node.name)
            .await;
    } else {
        lab::not_run("an image volume needs containerd 2.1 on the PATH");
    }
    lab.admin.create(PODS, &Pod::idle("device-user").with_device().0).await;
    run_with_claim(lab, "claiming").await;
    run_with_claim(lab, "claim-unseen").await;
    sign(lab).await;
    answer
}

#[tokio::test]
async fn with_newer_features_on_the_doctor_says_yes_for_exactly_the_pods_that_come_back() {
    go::add_ons();
    let apis = "--runtime-config=certificates.k8s.io/v1alpha1=true,certificates.k8s.io/v1beta1=true";
    let site = Site::with_scheduler(&[&format!("--feature-gates={GATES}"), apis]).await;
    let (lab, mut node) = (&site.lab, site.node(1, Some(""), GATES));
    node.boot();
    site.until_ready(&node).await;
    node.until_hub("/pods/pointedAtHub", true).await;
    let _registry = registry(&node).await;
    let answer = run_every_kind_of_pod(lab, &node).await;
    let all = lab.admin.get(PODS).await.names();
    until_eq("every pod works online", all.clone(), async || working(&node, answer).await).await;

    lab.admin.delete(&at(SECRETS, "private-without-secret")).await;
    let image = "$(ctr -n k8s.io images ls | awk '/image-removed:1/ {print $3}')";
    node.shell(&format!("ctr -n k8s.io images rm $(ctr -n k8s.io images ls | grep {image} | cut -d' ' -f1)"))
        .await
        .unwrap();
    // That leaves the hub as if the pod had started before it.
    let cache = format!("{} cache", node.hub_command());
    node.shell(&format!("{cache} rm $({cache} ls resourceclaims | awk '/claim-unseen/ {{print $1}}')")).await.unwrap();
    let is_broken = |name: &String| BROKEN.iter().any(|(broken, ..)| broken == name);
    let sound = Vec::from_iter(all.iter().filter(|name| !is_broken(name)).cloned());
    until_eq("the doctor says yes for these pods", sound.clone(), async || {
        Vec::from_iter(verdicts(&node).await.into_iter().filter(|(_, cause)| cause.is_empty()).map(|(name, _)| name))
    })
    .await;
    let verdicts = verdicts(&node).await;
    BROKEN.iter().for_each(|(name, cause, _)| assert_has(&verdicts[*name], &[cause]));
    assert_eq!(node.doctor().await["node"]["missing"], json!([]));
    if std::env::var_os("POOLHUB_LAB_SHOW").is_some() {
        lab::announce(&node.shell(&format!("{} doctor; true", node.hub_command())).await.unwrap());
    }

    node.cut().await;
    node.until_hub("/cache/unsaved", 0).await;
    node.power_off();
    let logs = [node.disk.join("kubelet.log"), lab.path("n1.hub.log")];
    logs.iter().for_each(|log| fs::write(log, "").unwrap());
    node.boot();
    until_eq("exactly those pods work offline", sound.clone(), async || working(&node, answer).await).await;
    for (name, _, sign) in BROKEN {
        let has_failed = || logs.iter().any(|log| fs::read_to_string(log).unwrap().contains(sign));
        until_eq(&format!("{name} has failed"), true, async || has_failed()).await;
    }
    assert_eq!(working(&node, answer).await, sound);
    assert_has(&fs::read_to_string(&logs[0]).unwrap(), &["no healthy devices present", &format!("{DRIVER}/device")]);
    let misses = node.fetch("127.0.0.1:10267/v1/status").await;
    assert!(!misses.contains("WATCH /apis/example.test"), "the operator that prefers CBOR cannot watch: {misses}");
}

#[tokio::test]
async fn with_present_images_a_pod_that_always_pulls_comes_back_and_pulls_again_online() {
    go::add_ons();
    let site = Site::start().await;
    let (lab, mut node) = (&site.lab, site.node(1, Some("--use-present-images"), ""));
    node.boot();
    site.until_ready(&node).await;
    let _registry = registry(&node).await;
    pulled("always-pulled", "Always").run_on(lab, "n1").await;
    node.until_running(&["always-pulled"]).await;
    until_eq("the doctor says yes", true, async || node.doctor().await["safe"] == true).await;
    let policy = async |node: &Node| {
        let list = node.fetch(&format!("-A kubelet '127.0.0.1:10261{PODS_OF_N1}&resourceVersion=0'")).await;
        serde_json::from_str::<Value>(&list).unwrap_or_default()["items"][0]["spec"]["containers"][0]["imagePullPolicy"]
            .take()
    };
    assert_eq!(policy(&node).await, "Always");

    node.cut().await;
    node.until_hub("/cache/unsaved", 0).await;
    node.power_off();
    node.boot();
    node.until_running(&["always-pulled"]).await;
    assert_eq!(policy(&node).await, "IfNotPresent");

    let process = node.shell("pgrep -f ' po[d]:'").await;
    node.heal().await;
    until_eq("kubelet is shown the cloud's policy", "Always", async || policy(&node).await).await;
    let status = async || lab.admin.get(&at(PODS, "always-pulled")).await.ok()["status"]["containerStatuses"][0].take();
    until_eq("the cloud has the restart", 1, async || status().await["restartCount"].take()).await;
    assert_eq!(node.shell("pgrep -f ' po[d]:'").await, process);
    node.shell("pkill -x sleep").await.unwrap();
    until_eq("kubelet pulls again", true, async || {
        status().await["state"]["waiting"].to_string().contains("ImagePull")
    })
    .await;
}

#[tokio::test]
async fn the_doctor_names_the_pods_that_a_shutdown_online_ends_for_good() {
    let site = Site::with_scheduler(&[]).await;
    let (lab, mut node) = (&site.lab, site.graceful_node(1, ""));
    node.boot();
    site.until_ready(&node).await;
    Pod::idle("plain").run_on(lab, "n1").await;
    Pod::idle("daemon").run_everywhere(lab).await;
    node.until_running(&["daemon", "plain"]).await;
    let daemon = lab.admin.get(PODS).await.names().remove(0);
    for name in [&*daemon, "plain"] {
        until_eq("the hub has the pod Ready", true, async || is_ready(&node.pod(name).await)).await;
    }
    until_eq("the doctor says no for the DaemonSet's pod alone", [(true, false), (false, true)], async || {
        Vec::from_iter(
            verdicts(&node).await.values().map(|cause| (cause.contains("shuts down online"), cause.is_empty())),
        )
    })
    .await;

    node.begin_shutdown().await;
    until_eq("the DaemonSet has deleted its pod", Value::Null, async || node.pod(&daemon).await).await;
    until_eq("the other has ended", "Failed", async || node.pod("plain").await["status"]["phase"].take()).await;
    node.finish_shutdown().await;
    node.cut().await;
    node.boot();
    until_eq("the hub has the other Ready", true, async || is_ready(&node.pod("plain").await)).await;
    node.until_running(&["plain"]).await;
}
