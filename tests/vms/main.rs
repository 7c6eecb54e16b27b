//! Nodes in virtual machines, joined by kubeadm and given the hub from its package. Run it with `scripts/test vms`.

use std::{fs, path::Path, time::Instant};

use serde_json::{Value, json};

use lab::{
    assert_has,
    client::Client,
    figure,
    node::{Node, Site, is_ready, web_pod},
    not_run,
    objects::*,
    process::{self, command, program},
    repository, until, until_eq,
};

/// The version that a node is upgraded from, and the control plane's. `scripts/test` installs both.
const VERSIONS: [&str; 2] = ["1.33.4", "1.34.3"];
const PODS_RUNNING: [&str; 3] = ["host", "static", "web"];
const CONTAINERS: &str = "ctr -n k8s.io tasks ls | grep RUNNING | sort";
const CERTIFICATE: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";

/// A Ready node with three pods and the hub.
struct Machine {
    node: Node,
    site: Site,
    join: String,
}

/// Fills the directory that machines see at `/opt/lab`.
async fn gather_tools(site: &Site) {
    let tools = site.lab.path("tools");
    for version in VERSIONS {
        fs::create_dir_all(tools.join(version)).unwrap();
        for name in ["kubelet", "kubeadm"] {
            fs::copy(process::of_kubernetes(version, name), tools.join(version).join(name)).unwrap();
        }
    }
    fs::copy(site.lab.path("images.tar"), tools.join("images.tar")).unwrap();
    let mut package = command(repository().join("scripts/package"));
    package.arg("--of").arg(process::poolhub()).arg(&tools).env("POOLHUB_DEB_COMPRESSION", "none");
    fs::rename(process::output(package).await.unwrap().trim(), tools.join("poolhub.deb")).unwrap();
}

impl Machine {
    /// `package` is the first to be installed, if it is not this build's.
    async fn start(version: &str, kubelet: Value, package: Option<&Path>) -> Self {
        let site = Site::start().await;
        gather_tools(&site).await;
        fs::copy(package.unwrap_or(&site.lab.path("tools/poolhub.deb")), site.lab.path("tools/first.deb")).unwrap();
        let (join, mut node) = (site.lab.prepare_for_kubeadm(version, kubelet).await, site.virtual_node(1));
        let admin = &site.lab.admin;
        admin.create(CONFIG_MAPS, &config_map("config", "config,")).await;
        admin.create(SECRETS, &json!({"metadata": {"name": "secret"}, "stringData": {"key": "secret"}})).await;
        let start = Instant::now();
        node.boot();
        let machine = Self { node, site, join };
        machine.until_booted().await;
        figure("a virtual machine's first boot", start.elapsed());
        machine
            .run(&format!("ln -s /opt/lab/{version}/* /usr/bin; ctr -n k8s.io images import /opt/lab/images.tar"))
            .await;
        machine.join_and_install("first.deb").await;
        assert_eq!(machine.run("stat -fc %T /sys/fs/cgroup").await.trim(), "cgroup2fs");
        assert_has(&machine.run("cat /proc/$(pgrep -f ' po[d]:web')/cgroup").await, &["/kubepods.slice/"]);
        machine
    }

    async fn run(&self, line: &str) -> String {
        match self.node.shell(&format!("set -e; {line}")).await {
            Ok(said) => said,
            Err(said) => panic!("{line}: {said}"),
        }
    }

    async fn until_booted(&self) {
        until("the machine has booted", async || self.node.shell("systemctl is-active containerd").await.ok()).await;
    }

    async fn join_and_install(&self, package: &str) {
        let start = Instant::now();
        self.run(&self.join).await;
        self.site.until_ready(&self.node).await;
        figure("kubeadm join", start.elapsed());
        let mut fixed = web_pod("static", "", None);
        (fixed["apiVersion"], fixed["kind"], fixed["spec"]["volumes"]) = (json!("v1"), json!("Pod"), json!([]));
        fixed["spec"]["containers"][0] = json!({
            "name": "main", "image": "localhost/busybox:lab", "command": ["sh", "-c", "sleep 2147483647; :", "pod:static"],
        });
        self.run(&format!("install -D /dev/stdin /etc/kubernetes/manifests/static.yaml <<'POD'\n{fixed}\nPOD")).await;
        for (name, host_port) in [("host", Some(8080)), ("web", None)] {
            let mut pod = web_pod(name, "n1", host_port);
            // Emulation is slow to start a process, so this one starts none.
            let script = pod["spec"]["containers"][0]["command"][2].as_str().unwrap().replace("sleep 1;", "sleep 600;");
            pod["spec"]["containers"][0]["command"][2] = json!(script);
            self.site.lab.admin.create(PODS, &pod).await;
        }
        self.until_the_cloud_agrees().await;
        let (containers, start) = (self.run(CONTAINERS).await, Instant::now());
        self.run(&format!("dpkg -i /opt/lab/{package}; poolhub install")).await;
        figure("dpkg -i and poolhub install", start.elapsed());
        assert_eq!(self.run(CONTAINERS).await, containers);
        self.node.until_hub("/callers/podCheck", "cgroup").await;
        self.until_safe().await;
    }

    async fn until_safe(&self) {
        let verdict = async || self.node.shell("poolhub doctor >&2").await.map(drop);
        until_eq("the doctor says yes", Ok::<_, String>(()), verdict).await;
    }

    async fn until_serving(&self) {
        self.node.until_running(&PODS_RUNNING).await;
        until_eq("a pod serves its volumes", "config,secret", async || self.node.fetch("127.0.0.1:8080").await).await;
    }

    async fn until_the_cloud_agrees(&self) {
        self.until_serving().await;
        self.site.until_ready(&self.node).await;
        for name in ["host", "static-n1", "web"] {
            until_eq("the pod is Ready", true, async || {
                is_ready(&self.site.lab.admin.get(&at(PODS, name)).await.json())
            })
            .await;
        }
    }

    async fn heal(&self) {
        self.node.heal().await;
        self.node.until_hub("/cloud/healthy", true).await;
        self.until_the_cloud_agrees().await;
    }

    /// Kills qemu, and with it all that the machine has not synced.
    async fn lose_power_offline(&mut self, when: &str) {
        // kubeadm, dpkg and the lab do not sync all that they write.
        self.run("sync").await;
        self.node.cut().await;
        self.node.until_hub("/cloud/healthy", false).await;
        self.node.power_off();
        let start = Instant::now();
        self.node.boot();
        self.until_serving().await;
        figure(&format!("pods run after a power cut offline, {when}"), start.elapsed());
    }
}

#[tokio::test]
async fn a_node_comes_back_after_upgrades_of_the_hub_and_of_kubernetes_and_a_rejoin() {
    let earlier = std::env::var_os("POOLHUB_LAB_EARLIER_PACKAGE");
    if earlier.is_none() {
        not_run("the upgrade from a release's package needs POOLHUB_LAB_EARLIER_PACKAGE");
    }
    let mut machine = Machine::start(VERSIONS[0], json!({}), earlier.as_deref().map(Path::new)).await;
    let containers = machine.run(CONTAINERS).await;
    machine.node.cut().await;
    machine.run("dpkg -i --force-confold /opt/lab/poolhub.deb").await;
    assert_eq!(machine.run("cmp /proc/$(pgrep -x poolhub)/exe /usr/bin/poolhub; echo same").await.trim(), "same");
    assert_eq!(machine.run(CONTAINERS).await, containers);
    machine.node.heal().await;
    machine.lose_power_offline("after the hub's upgrade").await;
    machine.heal().await;

    // A new kubelet may give a static pod a new UID, and so restart it.
    let others = "pgrep -f ' po[d]:(host|web)'";
    let processes = machine.run(others).await;
    machine.site.lab.announce_version(VERSIONS[1]).await;
    let new = format!("/opt/lab/{}", VERSIONS[1]);
    machine.run(&format!("ln -sf {new}/kubeadm /usr/bin; kubeadm upgrade node")).await;
    machine.run(&format!("ln -sf {new}/kubelet /usr/bin; systemctl daemon-reload; systemctl restart kubelet")).await;
    until_eq("the cloud has the new kubelet", json!(format!("v{}", VERSIONS[1])), async || {
        machine.site.lab.admin.get("/api/v1/nodes/n1").await.ok()["status"]["nodeInfo"]["kubeletVersion"].take()
    })
    .await;
    machine.until_the_cloud_agrees().await;
    machine.until_safe().await;
    assert_eq!(machine.run(others).await, processes);
    machine.lose_power_offline("after kubeadm upgrade node").await;
    machine.heal().await;

    machine.run("kubeadm reset --force; poolhub uninstall --purge").await;
    for uri in [at(PODS, "host"), at(PODS, "web"), at(PODS, "static-n1"), "/api/v1/nodes/n1".into()] {
        machine.site.lab.admin.delete(&uri).await;
    }
    machine.join_and_install("poolhub.deb").await;
    machine.lose_power_offline("after a rejoin").await;
}

#[tokio::test]
async fn a_node_comes_back_after_a_clean_reboot_a_new_certificate_and_with_its_clock_at_1970() {
    let graceful = json!({"shutdownGracePeriod": "120s", "shutdownGracePeriodCriticalPods": "30s"});
    let mut machine = Machine::start(VERSIONS[1], graceful, None).await;
    let boot_id = "cat /proc/sys/kernel/random/boot_id";
    let first_boot = machine.run(boot_id).await;
    assert_has(&machine.run("systemd-inhibit --list").await, &["kubelet"]);
    machine.node.cut().await;
    machine.node.until_hub("/cloud/healthy", false).await;
    // The machine may be gone before this has returned.
    let _ = machine.node.shell("systemctl reboot").await;
    until("it has booted again", async || machine.node.shell(boot_id).await.ok().filter(|id| *id != first_boot)).await;
    machine.until_serving().await;
    machine.run("journalctl -b -1 -u kubelet | grep 'node is shutting down'").await;
    machine.heal().await;

    // kubelet renews a certificate at once that is so close to its end.
    let brief = machine.site.lab.pki.node_expiring_in("n1", 120);
    let write = format!("cat >{CERTIFICATE}.brief <<'PEM'\n{}PEM", fs::read_to_string(&brief).unwrap());
    machine.run(&format!("{write}\nln -sf {CERTIFICATE}.brief {CERTIFICATE}; systemctl restart kubelet")).await;
    let old = Client::tls(machine.site.lab.cloud.address, Some(&brief));
    until_eq("that certificate has expired", 401, async || old.get(ALL_SERVICES).await.code).await;
    assert!(!machine.run(&format!("readlink {CERTIFICATE}")).await.contains("brief"));
    assert_has(
        &machine.node.fetch("-D - 127.0.0.1:10261/api/v1/nodes/n1").await,
        &["200 OK", "x-poolhub-source: cloud"],
    );
    machine.until_safe().await;

    machine.node.set("CLOCK", "1970-01-02");
    machine.lose_power_offline("with the hardware clock at 1970").await;
    assert_has(&machine.run("cat /sys/class/rtc/rtc0/date").await, &["1970"]);
    machine.heal().await;

    // Without timesyncd the hub works as before, but kubelet takes the last boot's sandboxes for the newer ones.
    assert!(!machine.run("poolhub doctor").await.contains("systemd-timesyncd"));
    machine.run("systemctl disable --now systemd-timesyncd; sync").await;
    assert_has(&machine.run("poolhub doctor || true").await, &["FAIL  node", "hardware clock", "systemd-timesyncd"]);
    machine.node.power_off();
    machine.node.boot();
    let has_ended_a_pod = "journalctl -b -u kubelet | grep 'failed to reserve sandbox name.*web_default'";
    until("kubelet has started a pod and ended it", async || machine.node.shell(has_ended_a_pod).await.ok()).await;
    assert_eq!(machine.run("date +%Y").await.trim(), "1970");
    assert_has(&machine.node.fetch("127.0.0.1:10267/v1/status").await, &["This node's clock says"]);
    // A container of today in a sandbox of 1970 would keep that sandbox, and its pod down, for good.
    machine.run("systemctl stop kubelet").await;
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    machine.run(&format!("date --set=@{now}; systemctl start kubelet")).await;
    machine.node.until_hub("/cloud/healthy", true).await;
    machine.until_the_cloud_agrees().await;
}

/// Such a machine is where `scripts/test nodes` runs for most people.
#[tokio::test]
async fn the_labs_own_nodes_run_on_a_machine_with_cgroup_v2() {
    let site = Site::start().await;
    let (lab, script) = (&site.lab, repository().join("tests/lab/node.sh"));
    let nodes = [site.node(1, Some(""), ""), site.graceful_node(2, "")];
    fs::create_dir(lab.path("tools")).unwrap();
    let mut pack = command("tar");
    pack.arg("-chf").arg(lab.path("tools/lab.tar")).args([&script, &script.with_file_name("systemd.sh")]);
    pack.args([program("kubelet"), program("kube-proxy"), process::poolhub(), repository().join("configs")]);
    pack.args(["n1", "n2", "n1.conf", "n1.pem", "n2.pem", "ca.crt", "images.tar"].map(|name| lab.path(name)));
    process::output(pack).await.unwrap();
    let mut host = site.virtual_node(3);
    host.boot();
    until("the machine has booted", async || host.shell("systemctl is-active containerd").await.ok()).await;
    let bridge = "ip link add site type bridge; ip link set eth0 master site; ip address flush dev eth0; \
        ip address add 10.77.0.23/24 dev site; ip link set site address 02:00:00:00:00:13 up";
    host.shell(&format!("set -e; systemctl stop kubelet containerd; tar -C / -xf /opt/lab/lab.tar; {bridge}"))
        .await
        .unwrap();
    lab.admin.create(CONFIG_MAPS, &config_map("config", "config,")).await;
    lab.admin.create(SECRETS, &json!({"metadata": {"name": "secret"}, "stringData": {"key": "secret"}})).await;

    for (node, index) in nodes.iter().zip(1..) {
        node.set("HOST_KUBE_PROXY", "no");
        let disk = &node.disk;
        host.shell(&format!("{script:?} delegate {script:?} boot {disk:?} {index} >{disk:?}/boot.log 2>&1 &"))
            .await
            .unwrap();
        site.until_ready(node).await;
        lab.admin.create(PODS, &web_pod(&node.name, &node.name, Some(8080))).await;
        let page = async || host.fetch(&format!("10.77.0.1{index}:8080")).await;
        until_eq("a pod serves its volumes", "config,secret", page).await;
        let group = "$(find /sys/fs/cgroup -maxdepth 3 -name 'poolhub-lab-*')";
        host.shell(&format!("echo 1 >{group}/cgroup.kill; {script:?} clean {disk:?} {index}; test -z {group}"))
            .await
            .unwrap();
    }
}
