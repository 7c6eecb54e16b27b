//! What kubeadm sets up for joining nodes, and the controllers that sign their certificates.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use x509_parser::pem::parse_x509_pem;

use super::{
    Lab,
    client::{Client, name},
    process::{Process, command, program},
    until_eq,
};

pub const REQUESTS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
const CLUSTER_INFO: &str = "/api/v1/namespaces/kube-public/configmaps/cluster-info";

impl Lab {
    /// Runs these controllers, with signers whose certificates last for `lifetime`.
    pub async fn controllers(&self, controllers: &str, lifetime: &str) -> Process {
        self.controllers_with(controllers, lifetime, &[]).await
    }

    pub async fn controllers_with(&self, controllers: &str, lifetime: &str, flags: &[&str]) -> Process {
        let mut manager = command(program("kube-controller-manager"));
        manager.current_dir(self.path("")).args([
            "--kubeconfig=admin.conf",
            "--secure-port=0",
            "--leader-elect=false",
            "--service-account-private-key-file=sa.key",
            "--root-ca-file=ca.crt",
            "--flex-volume-plugin-dir=flex",
            "--cluster-signing-cert-file=ca.crt",
            "--cluster-signing-key-file=ca.key",
            &format!("--cluster-signing-duration={lifetime}"),
            &format!("--controllers={controllers}"),
        ]);
        let manager = Process::spawn(manager.args(flags), &self.path("controllers.log"));
        let approve = "system:certificates.k8s.io:certificatesigningrequests";
        for (role, group) in [
            ("system:node-bootstrapper".into(), "system:bootstrappers"),
            (format!("{approve}:nodeclient"), "system:bootstrappers"),
            (format!("{approve}:selfnodeclient"), "system:nodes"),
        ] {
            let binding = json!({"metadata": {"generateName": "join-"}, "roleRef": {"kind": "ClusterRole", "name": role},
                "subjects": [{"kind": "Group", "name": group}]});
            self.admin.create("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", &binding).await;
        }
        manager
    }

    /// The controllers that approve and sign, and a public `cluster-info`.
    pub async fn signers(&self, lifetime: &str) -> Process {
        let signers = self.controllers("csrapproving,csrsigning,bootstrapsigner", lifetime).await;
        self.publish_cluster_info().await;
        signers
    }

    pub async fn publish_cluster_info(&self) {
        let authority = BASE64_STANDARD.encode(std::fs::read(self.path("ca.crt")).unwrap());
        let kubeconfig = format!(
            "apiVersion: v1\nclusters:\n- cluster:\n    certificate-authority-data: {authority}\n    server: https://{}\n  \
             name: \"\"\ncontexts: null\ncurrent-context: \"\"\nkind: Config\npreferences: {{}}\nusers: null\n",
            self.cloud.address
        );
        let info = json!({"metadata": {"name": "cluster-info"}, "data": {"kubeconfig": kubeconfig}});
        self.admin.create("/api/v1/namespaces/kube-public/configmaps", &info).await;
        self.kubectl(&["-nkube-public", "create", "role", "info", "--verb=get", "--resource=configmaps"]).await;
        self.kubectl(&["-nkube-public", "create", "rolebinding", "info", "--role=info", "--user=system:anonymous"])
            .await;
    }

    /// A join token with this six-character id, once it has signed `cluster-info`.
    pub async fn join_token(&self, id: &str) -> String {
        let data = json!({"token-id": id, "token-secret": "0123456789abcdef",
            "usage-bootstrap-authentication": "true", "usage-bootstrap-signing": "true"});
        let secret = json!({"metadata": {"name": format!("bootstrap-token-{id}")}, "type": "bootstrap.kubernetes.io/token", "stringData": data});
        self.admin.create("/api/v1/namespaces/kube-system/secrets", &secret).await;
        let anonymous = Client::tls(self.cloud.address, None);
        until_eq("cluster-info is signed", true, async || anonymous.get(CLUSTER_INFO).await.text().contains(id)).await;
        format!("{id}.0123456789abcdef")
    }

    pub fn ca_pin(&self) -> String {
        let (_, pem) = parse_x509_pem(&std::fs::read(self.path("ca.crt")).unwrap()).unwrap();
        let digest = ring::digest::digest(&ring::digest::SHA256, pem.parse_x509().unwrap().public_key().raw);
        digest.as_ref().iter().fold("sha256:".into(), |pin, byte| format!("{pin}{byte:02x}"))
    }

    /// Approves the waiting requests to one signer, and returns them.
    pub async fn approve(&self, signer: &str) -> Vec<Value> {
        let listed =
            self.admin.get(&format!("{REQUESTS}?fieldSelector=spec.signerName%3Dkubernetes.io/{signer}")).await;
        let mut waiting = listed.ok()["items"].as_array().unwrap().clone();
        waiting.retain(|request| request["status"]["conditions"].is_null());
        for request in &mut waiting {
            request["status"]["conditions"] = json!([{"type": "Approved", "status": "True"}]);
            self.admin.put(&format!("{REQUESTS}/{}/approval", name(request)), request).await.ok();
        }
        waiting
    }
}
