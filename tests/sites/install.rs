//! The hub comes to a node whose kube-proxy and CoreDNS are already running, as on every node of an existing cluster.

use std::{fs, path::PathBuf};

use serde_json::json;

use super::manifests::{self, Pod, real_path};
use lab::{
    assert_has, go,
    node::{Node, Site},
    objects::*,
    process, until_eq,
};

async fn until_calls_succeed(node: &Node) {
    let log = node.disk.join("var-lib/calls/log");
    let _ = fs::write(&log, "");
    until_eq("a name resolves and its Service answers", true, async || {
        fs::read_to_string(&log).unwrap_or_default().contains("200 OK")
    })
    .await;
}

#[tokio::test]
async fn after_the_install_has_restarted_them_kube_proxy_and_dns_come_back_offline() {
    let site = Site::with_scheduler(&[]).await;
    let (lab, mut node) = (&site.lab, site.systemd_node(1));
    // Of the machine's files, such a node sees only the lab's.
    let [hub, dns, add_ons] = ["poolhub", "coredns", "add-ons"].map(|name| lab.path(name));
    for (from, to) in [(process::poolhub(), &hub), (real_path("coredns"), &dns), (go::add_ons().into(), &add_ons)] {
        fs::copy(from, to).unwrap();
    }
    node.boot();
    site.until_ready(&node).await;
    node.shell("iptables -t nat -A POSTROUTING -d 10.77.0.1 -j MASQUERADE").await.unwrap();
    let mut kubernetes = slice("kubernetes", "10.77.0.1");
    kubernetes["metadata"]["labels"] = json!({"kubernetes.io/service-name": "kubernetes"});
    kubernetes["ports"] = json!([{"name": "https", "port": 6443}]);
    lab.admin.create(SLICES, &kubernetes).await;
    manifests::kube_proxy(lab).await;
    manifests::core_dns(lab, &dns).await.run_on(lab, "n1").await;
    lab.admin.create(SERVICES, &service("web")).await;
    Pod::new("web", "echo >/tmp/index.html; httpd -f -h /tmp").run_on(lab, "n1").await;
    let arguments = "caller web.default.svc.cluster.local. /var/lib/calls/log";
    Pod::running("caller", &add_ons, arguments).mounting("/var/lib/calls").run_on(lab, "n1").await;
    until_calls_succeed(&node).await;

    let said = node.shell(&format!("{hub:?} install")).await.unwrap();
    assert_has(&said, &["can start offline:\n  default/coredns\n  kube-system/kube-proxy-"]);
    let said = node.shell("poolhub doctor; true").await.unwrap();
    assert_has(&said, &["FAIL  pod default/coredns", "FAIL  pod kube-system/kube-proxy-", "No: 2 of 4 pods"]);
    node.shell("echo y | script -qec 'poolhub install' /dev/null").await.unwrap();
    until_eq("the doctor says yes", true, async || node.doctor().await["safe"] == true).await;
    until_calls_succeed(&node).await;

    node.cut().await;
    node.until_hub("/cache/unsaved", 0).await;
    node.power_off();
    node.boot();
    until_calls_succeed(&node).await;
}

/// Multus's thin plugin reads each pod when it makes its sandbox, by a kubeconfig that its own pod writes.
#[tokio::test]
#[ignore = "needs POOLHUB_LAB_MULTUS"]
async fn the_doctor_says_no_until_the_cni_plugin_has_read_each_pod_through_the_hub() {
    let programs = PathBuf::from(std::env::var_os("POOLHUB_LAB_MULTUS").expect("POOLHUB_LAB_MULTUS is not set"));
    let site = Site::start().await;
    let (lab, mut node) = (&site.lab, site.systemd_node(1));
    let [hub, plugin, entrypoint] = ["poolhub", "multus", "thin_entrypoint"].map(|name| lab.path(name));
    for (from, to) in [
        (process::poolhub(), &hub),
        (programs.join("multus"), &plugin),
        (programs.join("thin_entrypoint"), &entrypoint),
    ] {
        fs::copy(from, to).unwrap();
    }
    node.set("CNI", "none");
    node.boot();
    node.shell(&format!("cp {:?} /var/lib/cni/net.d", node.disk.join("cni/10-lab.conflist"))).await.unwrap();
    // With no kube-proxy, this leads the cluster IP to the cloud.
    let to_cloud = "-d 10.96.0.1 -p tcp -j DNAT --to-destination 10.77.0.1:6443";
    node.shell(&format!("iptables -t nat -A OUTPUT {to_cloud}")).await.unwrap();
    site.until_ready(&node).await;
    let arguments = format!(
        "--multus-bin-file={plugin:?} --cni-bin-dir=/var/lib/cni/bin --cni-conf-dir=/var/lib/cni/net.d --additional-bin-dir=/var/lib/cni/bin \
         --multus-autoconfig-dir=/var/lib/cni/net.d --multus-kubeconfig-file-host=/var/lib/cni/net.d/multus.d/multus.kubeconfig"
    );
    let multus = Pod::running("multus", &entrypoint, &arguments).mounting(&plugin).mounting("/var/lib/cni");
    let rules = [("get,update", "pods,pods/status"), ("create,patch", "events")];
    multus.with("hostNetwork", true).allowed(lab, &rules).await.run_on(lab, "n1").await;
    until_eq("Multus is the runtime's plugin", true, async || {
        node.shell("ls /var/lib/cni/net.d/00-multus.*").await.is_ok()
    })
    .await;
    for name in ["restarted", "unread"] {
        Pod::idle(name).run_on(lab, "n1").await;
        until_eq("Multus has given the pod its network", true, async || {
            lab.admin.get(&at(PODS, name)).await.text().contains("k8s.v1.cni.cncf.io/network-status")
        })
        .await;
    }
    node.until_running(&["multus", "restarted", "unread"]).await;
    until_eq("the cloud has them running", 3, async || {
        lab.admin.get(&format!("{PODS}?fieldSelector=status.phase%3DRunning")).await.names().len()
    })
    .await;

    let said = node.shell(&format!("{hub:?} install")).await.unwrap();
    assert_has(&said, &["can start offline:\n  default/multus\n  default/restarted\n  default/unread"]);
    let said = node.shell("poolhub doctor; true").await.unwrap();
    assert_has(&said, &["(system:serviceaccount:default:multus) has never read it", "No: 3 of 3 pods"]);
    node.shell("poolhub install --restart-pods").await.unwrap();
    until_eq("the doctor says yes", true, async || node.doctor().await["safe"] == true).await;

    // That leaves the hub as if the pod had not restarted.
    node.shell("poolhub cache rm $(poolhub cache ls pods | awk '/default.multus.*default.unread/ {print $1}')")
        .await
        .unwrap();
    until_eq("the doctor says no for that pod alone", true, async || {
        let said = node.shell("poolhub doctor; true").await.unwrap();
        said.contains("FAIL  pod default/unread") && said.contains("No: 1 of 3 pods")
    })
    .await;
    node.cut().await;
    node.until_hub("/cache/unsaved", 0).await;
    node.power_off();
    node.boot();
    node.until_running(&["multus", "restarted"]).await;
    until_eq("the plugin is refused the other", true, async || {
        node.fetch("127.0.0.1:10267/v1/status").await.contains("GET /api/v1/namespaces/default/pods/unread")
    })
    .await;
    assert!(!node.running().await.contains("unread"));
}

/// `POOLHUB_LAB_MINUTES` leaves it running for that long.
#[tokio::test]
async fn an_exec_plugin_runs_in_the_units_sandbox_and_the_node_comes_back_offline_without_it() {
    const RUNS: &str = "/var/lib/yurthub/plugin-runs";
    let site = Site::start().await;
    let (lab, mut node) = (&site.lab, site.systemd_node(1));
    let (hub, plugin, kubeconfig) = (lab.path("poolhub"), lab.path("plugin.sh"), lab.path("plugin.conf"));
    fs::copy(process::poolhub(), &hub).unwrap();
    let pair = json!(fs::read_to_string(lab.path("n1.pem")).unwrap());
    let script = format!(
        r#"echo >>{RUNS}; printf '{{"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status":
        {{"clientCertificateData": %s, "clientKeyData": %s, "expirationTimestamp": "%s"}}}}' '{pair}' '{pair}' $(date -ud '30 sec' +%FT%TZ)"#
    );
    fs::write(&plugin, script).unwrap();
    let mut settings: serde_json::Value = serde_json::from_slice(&fs::read(lab.path("n1.conf")).unwrap()).unwrap();
    let exec = json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "sh", "args": [plugin], "interactiveMode": "Never"});
    settings["users"][0]["user"] = json!({"exec": exec});
    fs::write(&kubeconfig, settings.to_string()).unwrap();
    node.boot();
    site.until_ready(&node).await;
    node.shell(&format!("{hub:?} install --node-name=n1 --kubeconfig={kubeconfig:?}")).await.unwrap();
    Pod::idle("app").run_on(lab, "n1").await;
    node.until_running(&["app"]).await;

    let minutes = std::env::var("POOLHUB_LAB_MINUTES").map_or(0, |minutes| minutes.parse().unwrap());
    tokio::time::sleep(std::time::Duration::from_secs(60) * minutes).await;
    let runs = async || node.shell(&format!("cat {RUNS}")).await.unwrap().len();
    let before = runs().await;
    until_eq("the credential is renewed", true, async || runs().await > before).await;
    lab::announce(&format!("figure: runs of the plugin: {before}"));
    assert_eq!(node.shell("journalctl --quiet --unit=poolhub --priority=warning").await.unwrap(), "");

    node.cut().await;
    node.until_hub("/cache/unsaved", 0).await;
    fs::write(&plugin, "exit 1").unwrap();
    node.power_off();
    node.boot();
    node.until_running(&["app"]).await;
}
