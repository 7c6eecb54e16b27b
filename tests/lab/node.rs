//! Real nodes, driven through `tests/lab/node.sh`, or `tests/lab/vm.sh` for a virtual machine.

use std::{collections::BTreeSet, fs, path::PathBuf, process::Command, time::Duration};

use serde_json::{Value, json};

use super::{
    Lab,
    objects::{self, CONFIG_MAPS},
    process::{self, Process, command, program},
    repository, until, until_eq,
};

const IN_NAMESPACES: &str = "tests/lab/node.sh";
const VIRTUAL: &str = "tests/lab/vm.sh";

fn script(path: &str, arguments: &[&str]) -> Command {
    let mut script = command(repository().join(path));
    script.args(arguments);
    script
}

async fn run(arguments: &[&str]) {
    process::output(script(IN_NAMESPACES, arguments)).await.unwrap();
}

/// A control plane with its controllers, on a bridge that nodes can join.
pub struct Site {
    controllers: Vec<Process>,
    pub lab: Lab,
}

impl Site {
    pub async fn start() -> Self {
        Self::start_with(async |_| {}).await
    }

    /// `prepare` has the lab before its controllers run.
    pub async fn start_with(prepare: impl AsyncFnOnce(&mut Lab)) -> Self {
        Self::with_controllers(prepare, &[]).await
    }

    /// With a scheduler, a range of pod addresses for each Node, and these further flags of the API server's.
    pub async fn with_scheduler(flags: &[&str]) -> Self {
        // Lost Nodes are tainted for as long as any is left.
        let own = ["--allocate-node-cidrs", "--cluster-cidr=10.244.0.0/16", "--unhealthy-zone-threshold=1"];
        let mut site = Self::with_controllers(async |lab| lab.cloud.add_flags(flags).await, &own).await;
        let mut scheduler = command(program("kube-scheduler"));
        scheduler
            .arg("--kubeconfig")
            .arg(site.lab.path("admin.conf"))
            .args(["--secure-port=0", "--leader-elect=false"]);
        site.controllers.push(Process::spawn(&mut scheduler, &site.lab.path("scheduler.log")));
        site
    }

    async fn with_controllers(prepare: impl AsyncFnOnce(&mut Lab), flags: &[&str]) -> Self {
        run(&["network"]).await;
        let mut lab = Lab::stock(Some([10, 77, 0, 1].into())).await;
        prepare(&mut lab).await;
        lab.apply_rbac().await;
        run(&["images", lab.path("images.tar").to_str().unwrap()]).await;
        let controllers = vec![lab.controllers_with("*,bootstrapsigner", "24h", flags).await];
        until_eq("the controllers run", 200, async || {
            lab.admin.get(&objects::at(CONFIG_MAPS, "kube-root-ca.crt")).await.code
        })
        .await;
        Self { controllers, lab }
    }

    /// The node `n<index>`, not yet booted. With `hub`, its kubelet and kube-proxy go through a hub
    /// that has these further flags.
    pub fn node(&self, index: u8, hub: Option<&str>, gates: &str) -> Node {
        let (lab, name) = (&self.lab, format!("n{index}"));
        let (disk, own) =
            (lab.path(&name), lab.pki.kubeconfig(&name, "https://10.77.0.1:6443", Some(&lab.pki.node(&name))));
        fs::create_dir(&disk).unwrap();
        if let Some(flags) = hub {
            let line = format!(
                "exec {:?} --kubeconfig {own:?} --disk-cache-path /var/lib/cache {flags}\n",
                process::poolhub()
            );
            fs::write(disk.join("hub.sh"), line).unwrap();
        }
        let kubeconfig = if hub.is_some() { repository().join("configs/kubelet.kubeconfig") } else { own };
        let settings = format!(
            "BIN={:?}\nCA={:?}\nKUBECONFIG_FILE={kubeconfig:?}\nGATES={gates:?}\n",
            program(""),
            lab.path("ca.crt")
        );
        fs::write(disk.join("settings"), settings).unwrap();
        Node { process: None, script: IN_NAMESPACES, index: index.to_string(), name, disk }
    }

    /// A virtual machine that has joined no cluster. It has kubelet's unit, and what the lab's `tools` holds.
    pub fn virtual_node(&self, index: u8) -> Node {
        super::IS_EMULATING.store(true, std::sync::atomic::Ordering::Relaxed);
        let mut node = self.node(index, None, "");
        node.set("IMAGE", program("").with_file_name("vm").to_str().unwrap());
        node.script = VIRTUAL;
        node
    }

    /// One that boots systemd, with kubelet set up as by kubeadm, and neither a hub nor kube-proxy.
    pub fn systemd_node(&self, index: u8) -> Node {
        let node = self.node(index, None, "");
        node.set("INIT", "systemd");
        node
    }

    /// One that can shut down cleanly: systemd and logind, kubelet with a `shutdownGracePeriod`, kube-proxy, and
    /// a hub that has these further flags.
    pub fn graceful_node(&self, index: u8, flags: &str) -> Node {
        let node = self.systemd_node(index);
        node.set("HUB", process::poolhub().to_str().unwrap());
        node.set("HUB_FLAGS", flags);
        node.set("KUBECONFIG_FILE", repository().join("configs/kubelet.kubeconfig").to_str().unwrap());
        node
    }

    /// Gives a running node the manager's image: the archive that `POOLHUB_LAB_MANAGER_IMAGE` names, or one of this build.
    pub async fn load_managers_image(&self, node: &Node, name: &str) {
        let archive = self.lab.path("manager.tar");
        match std::env::var_os("POOLHUB_LAB_MANAGER_IMAGE") {
            Some(given) => _ = fs::copy(given, &archive).unwrap(),
            None => run(&["images", archive.to_str().unwrap(), process::manager().to_str().unwrap(), name]).await,
        }
        node.shell(&format!("ctr -n k8s.io images import {archive:?}")).await.unwrap();
    }

    pub async fn until_ready(&self, node: &Node) {
        until_eq("the Node is Ready", true, async || {
            is_ready(&self.lab.admin.get(&format!("/api/v1/nodes/{}", node.name)).await.json())
        })
        .await;
    }
}

/// Whether a Node or a Pod has the condition Ready.
pub fn is_ready(object: &Value) -> bool {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == json!("True"))
}

pub struct Node {
    process: Option<Process>,
    script: &'static str,
    index: String,
    pub name: String,
    pub disk: PathBuf,
}

impl Node {
    /// One of the settings that `node.sh` reads at each boot.
    pub fn set(&self, name: &str, value: &str) {
        let file = self.disk.join("settings");
        fs::write(&file, fs::read_to_string(&file).unwrap() + &format!("{name}={value:?}\n")).unwrap();
    }

    pub fn boot(&mut self) {
        self.process = Some(Process::spawn(
            &mut script(self.script, &["boot", self.disk.to_str().unwrap(), &self.index]),
            &self.disk.join("boot.log"),
        ));
    }

    /// Kills every process of the node at once. Only its disk is left.
    pub fn power_off(&mut self) {
        self.process = None;
        let cleaned = script(self.script, &["clean", self.disk.to_str().unwrap(), &self.index]).status();
        assert!(cleaned.is_ok_and(|status| status.success()) || std::thread::panicking());
    }

    /// Has the node's logind announce a shutdown, upon which kubelet ends the pods. A lock of the lab's own then
    /// keeps the node up until `finish_shutdown`, as a pod that is slow to stop would.
    pub async fn begin_shutdown(&self) {
        self.shell("systemd-run --unit=lab-lock systemd-inhibit --what=shutdown --mode=delay --who=lab-lock sleep 600")
            .await
            .unwrap();
        until("kubelet and the lab hold their locks", async || {
            let locks = self.shell("systemd-inhibit --list").await.ok()?;
            (locks.contains("kubelet") && locks.contains("lab-lock")).then_some(())
        })
        .await;
        self.shell("systemctl poweroff").await.unwrap();
    }

    /// Lets systemd stop every unit. What is left then, such as a container's shim, it would give 90 s to end.
    pub async fn finish_shutdown(&mut self) {
        // The node may be gone before this has returned.
        let _ = self.shell("systemctl kill lab-lock").await;
        until("every unit has stopped", async || match self.command("pgrep -x 'poolhub|kubelet|containerd'") {
            Some(search) => process::output(search).await.is_err().then_some(()),
            None => Some(()),
        })
        .await;
        self.power_off();
    }

    /// What its link to the cloud has carried, both ways and with IP headers.
    pub async fn link_bytes(&self) -> u64 {
        process::output(script(IN_NAMESPACES, &["bytes", &self.index])).await.unwrap().trim().parse().unwrap()
    }

    /// A pod of this node as its hub shows it to kubelet, or null.
    pub async fn pod(&self, name: &str) -> Value {
        let list = format!("'127.0.0.1:10261/api/v1/pods?resourceVersion=0&fieldSelector=spec.nodeName={}'", self.name);
        let list: Value = serde_json::from_str(&self.fetch(&list).await).unwrap_or_default();
        let mut pods = list["items"].as_array().into_iter().flatten();
        pods.find(|pod| pod["metadata"]["name"] == name).cloned().unwrap_or_default()
    }

    pub async fn cut(&self) {
        run(&["cut", &self.index]).await;
    }

    pub async fn heal(&self) {
        run(&["heal", &self.index]).await;
    }

    /// A shell command in the node's namespaces. `None` until they exist.
    pub fn command(&self, line: &str) -> Option<Command> {
        if self.script == VIRTUAL {
            return Some(script(VIRTUAL, &["run", &self.index, line]));
        }
        let first_child = |pid: &String| {
            Some(
                fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"))
                    .ok()?
                    .split_whitespace()
                    .next()?
                    .to_owned(),
            )
        };
        let mut descendants = std::iter::successors(Some(self.process.as_ref()?.id().to_string()), first_child).skip(1);
        let init = descendants.find(|pid| fs::metadata(format!("/proc/{pid}/root/run/lab-node-booted")).is_ok())?;
        let mut inside = command("nsenter");
        inside.args(["--target", &init, "--mount", "--net", "--pid", "--uts", "--", "bash", "-c", line]);
        Some(inside)
    }

    /// Standard output, or what went wrong.
    pub async fn shell(&self, line: &str) -> Result<String, String> {
        process::output(until("the node has booted", async || self.command(line)).await).await
    }

    /// The names of the test pods whose main process runs. Each ends its command line with `pod:<name>`.
    pub async fn running(&self) -> BTreeSet<String> {
        let lines = self.shell("pgrep --list-full --full ' po[d]:'").await.unwrap_or_default();
        lines.lines().filter_map(|line| Some(line.rsplit_once(" pod:")?.1.into())).collect()
    }

    pub async fn until_running(&self, pods: &[&str]) -> Duration {
        until_eq("these pods run", BTreeSet::from_iter(pods.iter().map(|pod| pod.to_string())), async || {
            self.running().await
        })
        .await
    }

    /// What an HTTP server answers, seen from the node.
    pub async fn fetch(&self, url: &str) -> String {
        self.shell(&format!("curl --silent --connect-timeout 2 --max-time 20 {url}")).await.unwrap_or_default()
    }

    /// The hub's program, for a node that the lab has given one.
    pub fn hub_command(&self) -> String {
        format!("$(command -v /usr/local/bin/poolhub || echo {:?})", process::poolhub())
    }

    /// What `poolhub doctor` says there, or null.
    pub async fn doctor(&self) -> Value {
        let said = self.shell(&format!("{} doctor -o json; true", self.hub_command())).await;
        serde_json::from_str(&said.unwrap_or_default()).unwrap_or_default()
    }

    pub async fn until_hub(&self, pointer: &str, expected: impl Into<Value>) -> Duration {
        let field = async || {
            let status: Value =
                serde_json::from_str(&self.fetch("127.0.0.1:10267/v1/status").await).unwrap_or_default();
            status.pointer(pointer).cloned().unwrap_or_default()
        };
        until_eq(&format!("the hub has this {pointer}"), expected.into(), field).await
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let journal = "journalctl --no-pager -n 40 -o short-precise -u poolhub -u poolhub.socket";
        if let Some(mut journal) = self.command(journal).filter(|_| std::thread::panicking() && self.process.is_some())
        {
            let journal = journal.output().map(|output| output.stdout).unwrap_or_default();
            eprintln!("--- the hub's journal of {}\n{}", self.name, String::from_utf8_lossy(&journal));
        }
        self.power_off();
    }
}

/// A pod that runs only with its ConfigMap, Secret and token, and serves all three over HTTP.
pub fn web_pod(name: &str, node: &str, host_port: Option<u16>) -> Value {
    let script = format!(
        "set -e; cat /config/key /secret/key >/tmp/index.html; cp /var/run/secrets/kubernetes.io/serviceaccount/token /tmp/token; \
         httpd -p {} -h /tmp; echo serving; exec sh -c 'while sleep 1; do echo tick; done' pod:$0",
        host_port.unwrap_or(80)
    );
    let container = json!({
        "name": "main", "image": "localhost/busybox:lab", "imagePullPolicy": "Never", "command": ["sh", "-c", script, name],
        "volumeMounts": [{"name": "config", "mountPath": "/config"}, {"name": "secret", "mountPath": "/secret"}],
    });
    json!({
        "metadata": {"name": name, "labels": {"app": name}},
        "spec": {
            "nodeName": node, "hostNetwork": host_port.is_some(), "terminationGracePeriodSeconds": 1, "tolerations": [{"operator": "Exists"}], "containers": [container],
            "volumes": [{"name": "config", "configMap": {"name": "config"}}, {"name": "secret", "secret": {"secretName": "secret"}}],
        },
    })
}
