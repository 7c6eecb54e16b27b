//! What a YurtHub 1.7.0 binary needs in order to run on a stock cluster.

use std::{fs, net::IpAddr, path::Path};

use serde_json::json;

use super::{Lab, POOL, objects::DEFINITIONS, until_eq};

pub async fn prepare_cluster(lab: &Lab, nodes: &[&str]) {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let definition = json!({"metadata": {"name": "nodepools.apps.openyurt.io"}, "spec": {
        "group": "apps.openyurt.io", "scope": "Cluster", "names": {"plural": "nodepools", "kind": "NodePool"},
        "versions": [{"name": "v1beta2", "served": true, "storage": true, "schema": schema}],
    }});
    lab.admin.create(DEFINITIONS, &definition).await;
    let pool = json!({"apiVersion": "apps.openyurt.io/v1beta2", "kind": "NodePool",
        "metadata": {"name": POOL, "labels": {"openyurt.io/pool-name": POOL}}, "status": {"nodes": nodes}});
    until_eq("the NodePool exists", 201, async || {
        lab.admin.post("/apis/apps.openyurt.io/v1beta2/nodepools", &pool).await.code
    })
    .await;
    let settings = json!({"metadata": {"name": "yurt-hub-cfg", "labels": {"openyurt.io/configmap-name": "yurt-hub-cfg"}}, "data": {"cache_agents": "*"}});
    lab.admin.create("/api/v1/namespaces/kube-system/configmaps", &settings).await;
    lab.grant("system:nodes", "get,list,watch", "configmaps").await;
}

/// Writes its files into `disk/etc` and `disk/var-lib`, which stand for `/etc` and `/var/lib`, and
/// returns its flags.
pub fn prepare_disk(lab: &Lab, disk: &Path, node: &str, server: &str, [bound, node_ip]: [IpAddr; 2]) -> String {
    let certificate = lab.pki.node(node);
    let serving = lab.pki.node_server(node, &[bound, node_ip, [10, 96, 0, 1].into()]);
    for (from, to) in [
        (lab.pki.kubeconfig("for-yurthub", server, Some(&certificate)), "etc/kubernetes/kubelet.conf"),
        (lab.path("ca.crt"), "etc/kubernetes/pki/ca.crt"),
        (certificate, "var-lib/kubelet/pki/kubelet-client-current.pem"),
        (serving, "var-lib/yurthub/pki/yurthub-server-current.pem"),
    ] {
        fs::create_dir_all(disk.join(to).parent().unwrap()).unwrap();
        fs::copy(from, disk.join(to)).unwrap();
    }
    format!(
        "--bootstrap-mode=kubeletcertificate --server-addr={server} --node-name={node} --nodepool-name={POOL} --node-ip={node_ip} \
         --bind-address={bound} --bind-proxy-address={bound} --enable-dummy-if=false --disk-cache-path=/var/lib/cache"
    )
}
