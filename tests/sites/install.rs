//! The hub comes to a node whose kube-proxy and CoreDNS are already running, as on every node of an existing cluster.

use std::fs;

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
