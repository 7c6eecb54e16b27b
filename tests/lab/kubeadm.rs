//! What `kubeadm init` leaves in a cluster for `kubeadm join` and `kubeadm upgrade node` to read.

use serde_json::{Value, json};

use super::Lab;

const SYSTEM_MAPS: &str = "/api/v1/namespaces/kube-system/configmaps";

fn cluster_configuration(lab: &Lab, version: &str) -> Value {
    let cluster = json!({
        "apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "ClusterConfiguration", "kubernetesVersion": format!("v{version}"),
        "controlPlaneEndpoint": lab.cloud.address.to_string(), "proxy": {"disabled": true},
    });
    json!({"metadata": {"name": "kubeadm-config"}, "data": {"ClusterConfiguration": cluster.to_string()}})
}

impl Lab {
    /// Returns the command that joins a node. `kubelet` has the kubelets' settings that are not kubeadm's defaults.
    pub async fn prepare_for_kubeadm(&self, version: &str, mut kubelet: Value) -> String {
        kubelet["apiVersion"] = json!("kubelet.config.k8s.io/v1beta1");
        kubelet["kind"] = json!("KubeletConfiguration");
        let kubelet = json!({"metadata": {"name": "kubelet-config"}, "data": {"kubelet": kubelet.to_string()}});
        for config_map in [kubelet, cluster_configuration(self, version)] {
            self.admin.create(SYSTEM_MAPS, &config_map).await;
        }
        let names = ["--resource-name=kubeadm-config", "--resource-name=kubelet-config"];
        let role = ["-nkube-system", "create", "role", "join", "--verb=get", "--resource=configmaps"];
        self.kubectl(&[&role[..], &names].concat()).await;
        let groups = ["--group=system:nodes", "--group=system:bootstrappers"];
        self.kubectl(&[&["-nkube-system", "create", "rolebinding", "join", "--role=join"], &groups[..]].concat()).await;
        self.grant("system:bootstrappers", "get", "nodes").await;
        self.publish_cluster_info().await;
        let (token, pin) = (self.join_token("kubead").await, self.ca_pin());
        format!("kubeadm join {} --token {token} --discovery-token-ca-cert-hash {pin}", self.cloud.address)
    }

    /// As `kubeadm upgrade apply` does.
    pub async fn announce_version(&self, version: &str) {
        self.admin.put(&format!("{SYSTEM_MAPS}/kubeadm-config"), &cluster_configuration(self, version)).await.ok();
    }
}
