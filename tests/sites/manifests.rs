//! The add-ons as a cluster has them. There is no registry, so each container mounts its program from the machine.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use lab::{Lab, go, objects::*, process::program, until};

pub const DRIVER: &str = "lab.example.test";
pub const DAEMON_SETS: &str = "/apis/apps/v1/namespaces/default/daemonsets";
pub const DNS_IP: &str = "10.96.0.10";

pub fn real_path(name: &str) -> PathBuf {
    program(name).canonicalize().unwrap()
}

/// A Pod or a pod template, as it is being put together.
#[derive(Clone)]
pub struct Pod(pub Value);

impl Pod {
    /// Its process shows in `Node::running` under its name.
    pub fn new(name: &str, script: &str) -> Self {
        let node = json!({"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}});
        let container = json!({
            "name": "main", "image": "localhost/busybox:lab", "imagePullPolicy": "Never", "env": [node], "volumeMounts": [],
            "command": ["sh", "-c", format!("export PATH=/bin:/usr/bin:/usr/sbin; {script}; exit 1"), format!("pod:{name}")],
        });
        Self(json!({
            "metadata": {"name": name, "labels": {"app": name}},
            "spec": {"terminationGracePeriodSeconds": 1, "tolerations": [{"operator": "Exists"}], "containers": [container], "volumes": []},
        }))
    }

    pub fn idle(name: &str) -> Self {
        Self::new(name, "sleep 2147483647")
    }

    pub fn running(name: &str, program: &Path, arguments: &str) -> Self {
        Self::new(name, &format!("{program:?} {arguments}")).mounting(program)
    }

    /// One of the programs in `tests/addons`.
    pub fn add_on(name: &str, arguments: &str) -> Self {
        Self::running(name, go::add_ons(), arguments)
    }

    pub fn name(&self) -> &str {
        lab::client::name(&self.0)
    }

    pub fn with(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.0["spec"][field] = value.into();
        self
    }

    pub fn with_container(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.0["spec"]["containers"][0][field] = value.into();
        self
    }

    pub fn with_volume(mut self, path: &str, mut volume: Value) -> Self {
        let volumes = self.0["spec"]["volumes"].as_array_mut().unwrap();
        volume["name"] = json!(format!("v{}", volumes.len()));
        let mount = json!({"name": volume["name"], "mountPath": path});
        volumes.push(volume);
        self.0["spec"]["containers"][0]["volumeMounts"].as_array_mut().unwrap().push(mount);
        self
    }

    /// A path of the node, at the same place.
    pub fn mounting(self, path: impl AsRef<Path>) -> Self {
        let path = path.as_ref().to_str().unwrap();
        let kind = if Path::new(path).is_file() { "File" } else { "DirectoryOrCreate" };
        self.with_volume(path, json!({"hostPath": {"path": path, "type": kind}}))
    }

    /// With the node's network, every privilege, and the node's programs, such as iptables.
    pub fn privileged(self) -> Self {
        let pod = self.with("hostNetwork", true).with_container("securityContext", json!({"privileged": true}));
        let paths = ["/usr", "/lib", "/lib64", "/sbin", "/etc/alternatives"].into_iter();
        paths.filter(|path| Path::new(path).exists()).fold(pod, Self::mounting)
    }

    pub fn with_device(self) -> Self {
        self.with_container("resources", json!({"limits": {format!("{DRIVER}/device"): 1}}))
    }

    /// Gives it a service account of its own, with these verbs on these resources.
    pub async fn allowed(self, lab: &Lab, rules: &[(&str, &str)]) -> Self {
        let name = self.name().to_owned();
        lab.kubectl(&["create", "serviceaccount", &name]).await;
        for (index, (verbs, resources)) in rules.iter().enumerate() {
            let (role, account) = (format!("{name}-{index}"), format!("default:{name}"));
            lab.kubectl(&["create", "clusterrole", &role, "--verb", verbs, "--resource", resources]).await;
            lab.kubectl(&["create", "clusterrolebinding", &role, "--clusterrole", &role, "--serviceaccount", &account])
                .await;
        }
        self.with("serviceAccountName", name)
    }

    pub async fn run_on(self, lab: &Lab, node: &str) {
        lab.admin.create(PODS, &self.with("nodeName", node).0).await;
    }

    pub async fn run_everywhere(self, lab: &Lab) {
        let spec = json!({"selector": {"matchLabels": self.0["metadata"]["labels"]}, "template": self.0});
        lab.admin.create(DAEMON_SETS, &json!({"metadata": {"name": self.name()}, "spec": spec})).await;
    }
}

/// As kubeadm deploys it: in `kube-system`, with a kubeconfig that names the cloud.
pub async fn kube_proxy(lab: &Lab) {
    let config = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\nmode: iptables\noomScoreAdj: 0\n\
        clusterCIDR: 10.244.0.0/16\nconntrack: {maxPerCore: 0}\nclientConnection:\n  kubeconfig: /config/kubeconfig.conf\n";
    let account = "/var/run/secrets/kubernetes.io/serviceaccount";
    let kubeconfig = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "default",
        "contexts": [{"name": "default", "context": {"cluster": "default", "user": "default"}}],
        "clusters": [{"name": "default", "cluster": {"server": "https://10.77.0.1:6443", "certificate-authority": format!("{account}/ca.crt")}}],
        "users": [{"name": "default", "user": {"tokenFile": format!("{account}/token")}}],
    });
    let data = json!({"config.conf": config, "kubeconfig.conf": kubeconfig.to_string()});
    let config = json!({"metadata": {"name": "kube-proxy"}, "data": data});
    lab.admin.create("/api/v1/namespaces/kube-system/configmaps", &config).await;
    lab.kubectl(&["-nkube-system", "create", "serviceaccount", "kube-proxy"]).await;
    let binding =
        "create clusterrolebinding proxy --clusterrole=system:node-proxier --serviceaccount=kube-system:kube-proxy";
    lab.kubectl(&Vec::from_iter(binding.split(' '))).await;
    let pod = Pod::running("kube-proxy", &real_path("kube-proxy"), "--config=/config/config.conf").privileged();
    let pod = pod
        .with_volume("/config", json!({"configMap": {"name": "kube-proxy"}}))
        .with("serviceAccountName", "kube-proxy");
    let spec = json!({"selector": {"matchLabels": {"app": "kube-proxy"}}, "template": pod.0});
    let daemon_set = json!({"metadata": {"name": "kube-proxy"}, "spec": spec});
    lab.admin.create("/apis/apps/v1/namespaces/kube-system/daemonsets", &daemon_set).await;
}

/// `programs` has `flanneld`, and the CNI plugin `flannel`. Each start puts the plugin and its settings in place.
pub async fn flannel(lab: &Lab, programs: &Path) {
    let plugin = json!({"type": "flannel", "delegate": {"hairpinMode": true, "isDefaultGateway": true}});
    let data = json!({
        "cni-conf.json": json!({"name": "cbr0", "cniVersion": "0.3.1", "plugins": [plugin]}).to_string(),
        "net-conf.json": json!({"Network": "10.244.0.0/16", "Backend": {"Type": "host-gw"}}).to_string(),
    });
    lab.admin.create(CONFIG_MAPS, &json!({"metadata": {"name": "flannel"}, "data": data})).await;
    let script = format!(
        "cd {programs:?}; cp -f flannel /var/lib/cni/bin; cp /etc/kube-flannel/cni-conf.json /var/lib/cni/net.d/10-flannel.conflist; \
         POD_NAME=$(cat /own/name) POD_NAMESPACE=default NODE_NAME= ./flanneld --ip-masq --kube-subnet-mgr"
    );
    let own = json!({"downwardAPI": {"items": [{"path": "name", "fieldRef": {"fieldPath": "metadata.name"}}]}});
    let pod =
        Pod::new("flannel", &script).privileged().mounting(programs).mounting("/run/flannel").mounting("/var/lib/cni");
    let pod = pod.with_volume("/etc/kube-flannel", json!({"configMap": {"name": "flannel"}})).with_volume("/own", own);
    let rules = [("get", "pods"), ("get,list,watch", "nodes"), ("patch", "nodes/status")];
    pod.allowed(lab, &rules).await.run_everywhere(lab).await;
}

/// Returns its replica for the site, and makes its Service.
pub async fn core_dns(lab: &Lab, program: &Path) -> Pod {
    let config = ".:53 {\n  errors\n  ready\n  kubernetes cluster.local\n}\n";
    lab.admin.create(CONFIG_MAPS, &config_map("coredns", config)).await;
    let spec = json!({"clusterIP": DNS_IP, "selector": {"app": "coredns"}, "ports": [{"port": 53, "protocol": "UDP"}]});
    lab.admin.create(SERVICES, &json!({"metadata": {"name": "dns"}, "spec": spec})).await;
    let pod = Pod::running("coredns", program, "-conf /config/key").mounting("/lib").mounting("/lib64");
    let pod = pod.with_volume("/config", json!({"configMap": {"name": "coredns"}}));
    let pod =
        pod.with_container("readinessProbe", json!({"httpGet": {"path": "/ready", "port": 8181}, "periodSeconds": 1}));
    pod.allowed(lab, &[("list,watch", "services,endpoints,pods,namespaces,endpointslices.discovery.k8s.io")]).await
}

/// A CSI driver whose volumes must be attached.
pub async fn storage(lab: &Lab) {
    let driver = json!({"metadata": {"name": DRIVER}, "spec": {"attachRequired": true, "podInfoOnMount": true}});
    lab.admin.create("/apis/storage.k8s.io/v1/csidrivers", &driver).await;
    let mut pod = Pod::add_on("storage", "storage").privileged().mounting("/var/lib/kubelet");
    let mounts = pod.0["spec"]["containers"][0]["volumeMounts"].as_array_mut().unwrap();
    mounts.last_mut().unwrap()["mountPropagation"] = json!("Bidirectional");
    pod.run_everywhere(lab).await;
}

/// A claim that is bound to a volume of that driver. Returns a pod's volume for it.
pub async fn claim(lab: &Lab, name: &str) -> Value {
    let (modes, size) = (json!(["ReadWriteOnce"]), json!({"storage": "1Gi"}));
    let volume = json!({"accessModes": modes, "capacity": size, "csi": {"driver": DRIVER, "volumeHandle": name}});
    lab.admin.create("/api/v1/persistentvolumes", &json!({"metadata": {"name": name}, "spec": volume})).await;
    let claim = json!({"accessModes": modes, "resources": {"requests": size}, "volumeName": name});
    let claims = "/api/v1/namespaces/default/persistentvolumeclaims";
    lab.admin.create(claims, &json!({"metadata": {"name": name}, "spec": claim})).await;
    json!({"persistentVolumeClaim": {"claimName": name}})
}

/// Does the work of the driver's attacher, which runs in the cloud, for this many volumes.
pub async fn attach(lab: &Lab, count: usize) {
    let attachments = "/apis/storage.k8s.io/v1/volumeattachments";
    let names = until("every volume is to be attached", async || {
        Some(lab.admin.get(attachments).await.names()).filter(|names| names.len() == count)
    });
    for name in names.await {
        lab.admin.patch(&format!("{attachments}/{name}/status"), &json!({"status": {"attached": true}})).await.ok();
    }
}

pub fn device_plugin() -> Pod {
    Pod::add_on("device-plugin", "device").mounting("/var/lib/kubelet/device-plugins")
}

/// The Widget that the operators reconcile, and their answer once they have.
pub async fn widgets(lab: &Lab) -> &'static str {
    lab.define("widgets", "Widget", "WidgetList").await;
    lab.admin.create(WIDGETS, &widget("main")).await;
    lab.admin.create(CONFIG_MAPS, &config_map("main", "size ")).await;
    "size 1"
}

/// On the node's network.
pub async fn operator(lab: &Lab, name: &str, arguments: &str) -> Pod {
    as_operator(lab, Pod::add_on(name, &format!("operator {arguments}"))).await
}

/// Gives a pod the network and the rights of an operator.
pub async fn as_operator(lab: &Lab, pod: Pod) -> Pod {
    let rules =
        [("get,list,watch", "configmaps,widgets.example.test"), ("get,create,update", "leases.coordination.k8s.io")];
    pod.with("hostNetwork", true).allowed(lab, &rules).await
}
