//! A node that boots systemd: the package, `poolhub install`, the unit, and the way back.

use serde_json::json;

use super::pods::pod_with_programs;
use lab::{
    announce, assert_has, figure,
    go::client_go,
    node::{Node, Site, is_ready, web_pod},
    objects::*,
    process, repository, until, until_eq,
};

const PODS_RUNNING: [&str; 2] = ["host", "web"];
const CONTAINERS: &str = "ctr -n k8s.io tasks ls | grep RUNNING | sort";
/// Every file that an install may touch, with its contents; and kubelet as it runs.
const STATE: &str = "find /etc/systemd/system /etc/poolhub /etc/kubernetes/kubelet.conf /etc/default /usr/local/bin /var/lib/kubelet/*.env \
    \\( -type f -size -1000k -exec md5sum {} + \\) -o -print 2>&1 | sort; cat /proc/$(pgrep -x kubelet)/cmdline";
const STORE: &str = "/etc/kubernetes/cache/_internal/poolhub";
const KEY: &str = "/var/lib/yurthub/poolhub-store.key";
const INSTALL: &str = "install --ready-for=5s";

/// A Ready node with two running pods, and no hub.
async fn kubeadm_node(site: &Site) -> Node {
    let (admin, mut node) = (&site.lab.admin, site.systemd_node(1));
    node.boot();
    site.until_ready(&node).await;
    admin.create(CONFIG_MAPS, &config_map("config", "config,")).await;
    admin.create(SECRETS, &json!({"metadata": {"name": "secret"}, "stringData": {"key": "secret"}})).await;
    for (name, host_port) in [("host", Some(8080)), ("web", None)] {
        admin.create(PODS, &web_pod(name, "n1", host_port)).await;
        until_eq("the pod is Ready", true, async || is_ready(&admin.get(&at(PODS, name)).await.json())).await;
    }
    node
}

/// What an operator does on a node.
trait Operator {
    async fn run(&self, line: &str) -> String;
    /// What a command that must fail says.
    async fn refusal(&self, line: &str) -> String;
    async fn property(&self, name: &str) -> String;
    async fn until_safe(&self, program: &str);
    async fn survives_an_offline_reboot(&mut self);
}

impl Operator for Node {
    async fn run(&self, line: &str) -> String {
        let line = format!("said=$(exec 2>&1; {line}) && echo \"$said\" || {{ echo \"$said\" >&2; false; }}");
        match self.shell(&line).await {
            Ok(said) => said,
            Err(said) => {
                // The journal goes with the node.
                let journal = self.shell("journalctl -u poolhub -u poolhub.socket -n 30").await.unwrap_or_default();
                panic!("{line}: {said}\n{journal}")
            }
        }
    }

    async fn refusal(&self, line: &str) -> String {
        self.run(&format!("! {line} 2>&1")).await
    }

    async fn property(&self, name: &str) -> String {
        self.run(&format!("systemctl show -P {name} poolhub")).await.trim().into()
    }

    async fn until_safe(&self, program: &str) {
        until_eq("the doctor says yes", true, async || self.shell(&format!("{program} doctor")).await.is_ok()).await;
    }

    async fn survives_an_offline_reboot(&mut self) {
        self.cut().await;
        self.power_off();
        self.boot();
        self.until_running(&PODS_RUNNING).await;
        self.heal().await;
        self.until_hub("/cloud/healthy", true).await;
    }
}

/// Prints what an operator would see, if `POOLHUB_LAB_SHOW` is set.
fn shown(text: String) -> String {
    std::env::var_os("POOLHUB_LAB_SHOW").inspect(|_| announce(&text));
    text
}

async fn package(node: &Node) -> String {
    if let Ok(built) = std::env::var("POOLHUB_LAB_PACKAGE") {
        std::fs::copy(built, node.disk.join("poolhub.deb")).unwrap();
        return node.disk.join("poolhub.deb").display().to_string();
    }
    let mut package = process::command(repository().join("scripts/package"));
    package.arg("--of").arg(process::poolhub()).arg(&node.disk).env("POOLHUB_DEB_COMPRESSION", "none");
    process::output(package).await.unwrap().trim().into()
}

#[tokio::test]
async fn the_package_installs_runs_under_systemd_and_leaves_kubelet_as_it_was() {
    let site = Site::start().await;
    let mut node = kubeadm_node(&site).await;
    let package = package(&node).await;
    node.run(&format!("dpkg -i {package}")).await;
    let (state, containers) = (node.run(STATE).await, node.run(CONTAINERS).await);
    assert_eq!(containers.lines().count(), 4);

    assert_has(
        &shown(node.run("poolhub install --dry-run").await),
        &["would write /etc/systemd/system/kubelet.service.d/99-poolhub.conf"],
    );
    assert_eq!(node.run(STATE).await, state);
    assert_has(
        &shown(node.run(&format!("poolhub {INSTALL}")).await),
        &["default/host", "default/web", "poolhub is installed"],
    );
    assert_eq!(node.run(CONTAINERS).await, containers);
    let pid = node.property("MainPID").await;
    assert_eq!(shown(node.run(&format!("poolhub {INSTALL}")).await).matches("nothing to do").count(), 5);
    assert_has(
        &shown(node.run("systemctl status poolhub").await),
        &["active (running)", "Status: \"Online; Services from the cloud\""],
    );
    let security = node.run("systemd-analyze security --offline=true --threshold=34 /usr/lib/systemd/system/poolhub.service | tail -1; exit ${PIPESTATUS[0]}").await;
    announce(&format!("figure: {}", security.trim()));
    node.until_hub("/callers/podCheck", "cgroup").await;
    node.until_hub("/pods/pointedAtHub", true).await;
    node.until_safe("poolhub").await;
    for command in ["status", "doctor", "cache ls", "cache verify"] {
        shown(node.run(&format!("poolhub {command}")).await);
    }

    node.run("cp /etc/poolhub/poolhub.yaml /run/good.yaml; echo 'v: loud' >>/etc/poolhub/poolhub.yaml").await;
    node.refusal("systemctl reload poolhub").await;
    assert_has(&node.refusal("poolhub doctor").await, &["the hub would not start", "loud"]);
    node.run("(cat /run/good.yaml; echo 'v: 4') >/etc/poolhub/poolhub.yaml; systemctl reload poolhub").await;
    node.until_hub("/logLevel", "debug").await;
    node.run("cp /run/good.yaml /etc/poolhub/poolhub.yaml").await;
    assert_eq!(node.property("MainPID").await, pid);
    let journal = node.run("journalctl -u poolhub -p info..info -o cat").await;
    assert!(journal.lines().any(|line| line.starts_with("starting node=")), "{journal}");

    // Each request has a connection of its own, through restarts and an upgrade of the package.
    let asked = node.run(&format!(
        "for url in 127.0.0.1:10267/v1/healthz 127.0.0.1:10261/api/v1/nodes/n1; do
           for _ in $(seq 5000); do [ -e /run/done ] && break; curl -sS -o /dev/null -w '%{{http_code}}\\n' $url 2>&1; done &
         done
         systemctl restart poolhub && systemctl restart poolhub && dpkg -i {package} >/dev/null 2>&1; done=$?
         touch /run/done; wait; exit $done"
    )).await;
    assert!(
        asked.lines().count() > 2 && asked.lines().all(|code| code == "200"),
        "{:?}",
        asked.lines().find(|code| *code != "200")
    );
    announce(&format!("figure: {} connections across three restarts, all answered", asked.lines().count()));
    assert_ne!(node.property("MainPID").await, pid);

    node.run("kill -STOP $(systemctl show -P MainPID poolhub)").await;
    let hung = std::time::Instant::now();
    assert_eq!(node.run("curl -sS -m 80 127.0.0.1:10267/v1/healthz").await.trim(), "OK");
    figure("a hung hub replaced by the watchdog", hung.elapsed());
    assert_has(&node.run("journalctl -u poolhub -o cat").await, &["Watchdog timeout"]);

    node.run("systemctl stop poolhub.socket poolhub").await;
    assert_eq!([node.property("ActiveState").await, node.property("Result").await], ["inactive", "success"]);
    assert_has(&shown(node.run("poolhub doctor").await), &["the hub does not answer", "Yes: every pod"]);
    node.run("mount -o remount,ro /tmp; systemctl start poolhub").await;
    assert_eq!(node.run(CONTAINERS).await, containers);

    node.survives_an_offline_reboot().await;
    let containers = node.run(CONTAINERS).await;
    for pod in PODS_RUNNING {
        until_eq("the pod is Ready", true, async || is_ready(&site.lab.admin.get(&at(PODS, pod)).await.json())).await;
    }
    assert_has(&shown(node.run("poolhub uninstall --ready-for=5s").await), &["restart them now", "default/web"]);
    assert_eq!((node.run(STATE).await, node.run(CONTAINERS).await), (state, containers));
    assert_has(&node.refusal("ip link show hub-dummy0").await, &["does not exist"]);
    assert_eq!(node.run("poolhub uninstall").await.matches("nothing to do").count(), 5);
    node.run("dpkg --purge poolhub && test ! -e /usr/bin/poolhub").await;
}

/// The same node, with a third pod that lists ConfigMaps under an account of its own.
async fn node_with_an_add_on(site: &Site) -> Node {
    let (lab, node) = (&site.lab, kubeadm_node(site).await);
    lab.admin.create("/api/v1/namespaces/default/serviceaccounts", &json!({"metadata": {"name": "add-on"}})).await;
    lab.grant("system:serviceaccounts:default", "list,watch", "configmaps").await;
    let program = node.disk.join("informer");
    std::fs::copy(client_go(), &program).unwrap();
    let mut add_on = pod_with_programs("add-on", true, &format!("{:?} in-cluster :8081", client_go()));
    add_on["spec"]["serviceAccountName"] = json!("add-on");
    for volume in add_on["spec"]["volumes"].as_array_mut().unwrap() {
        if volume["hostPath"]["path"] == json!(client_go()) {
            volume["hostPath"]["path"] = json!(program);
        }
    }
    lab.admin.create(PODS, &add_on).await;
    until_eq("the pod is Ready", true, async || is_ready(&lab.admin.get(&at(PODS, "add-on")).await.json())).await;
    node
}

async fn has_synced(node: &Node) -> bool {
    node.fetch("127.0.0.1:8081").await.contains("default/config")
}

#[tokio::test]
async fn the_install_restarts_the_pods_that_must_if_it_is_told_to_and_no_other() {
    let site = Site::start().await;
    let mut node = node_with_an_add_on(&site).await;
    let containers = node.run(CONTAINERS).await;
    let said = shown(node.run(&format!("dpkg -i {} && poolhub {INSTALL}", package(&node).await)).await);
    assert_has(&said, &["before they can start offline:\n  default/add-on\n`poolhub install --restart-pods`"]);
    assert_has(&node.run("echo n | script -qec 'poolhub install' /dev/null").await, &["[y/N]"]);
    assert_eq!(node.run(CONTAINERS).await, containers);

    assert_has(&shown(node.run("poolhub install --restart-pods").await), &["restart default/add-on"]);
    let unchanged = node.run(CONTAINERS).await.lines().filter(|line| containers.contains(line)).count();
    assert_eq!(unchanged, 2 * PODS_RUNNING.len());
    until_eq("the pod has synced online", true, async || has_synced(&node).await).await;
    node.until_safe("poolhub").await;
    node.until_hub("/cache/unsaved", 0).await;
    node.cut().await;
    node.power_off();
    node.boot();
    until_eq("the pod has synced offline", true, async || has_synced(&node).await).await;
}

#[tokio::test]
async fn the_doctor_says_no_while_a_pod_from_before_the_install_would_not_start_offline() {
    let site = Site::start().await;
    let mut node = node_with_an_add_on(&site).await;
    node.run(&format!("dpkg -i {} && poolhub {INSTALL}", package(&node).await)).await;
    let refusal = until("only that pod is in the way", async || {
        let said = node.shell("poolhub doctor; true").await.ok()?;
        (!said.contains("is not held")).then_some(said)
    });
    assert_has(&shown(refusal.await), &["FAIL  pod default/add-on", "goes past the hub", "No: 1 of 3 pods"]);

    let reboot_offline = async |node: &mut Node| {
        node.cut().await;
        node.power_off();
        node.boot();
    };
    reboot_offline(&mut node).await;
    until("the hub has had to refuse the pod", async || {
        node.fetch("127.0.0.1:10267/v1/status").await.contains("/api/v1/namespaces/default/configmaps").then_some(())
    })
    .await;
    node.heal().await;
    until_eq("the pod has synced online", true, async || has_synced(&node).await).await;
    node.until_safe("poolhub").await;
    node.until_hub("/cache/unsaved", 0).await;
    reboot_offline(&mut node).await;
    until_eq("the pod has synced offline", true, async || has_synced(&node).await).await;
}

#[tokio::test]
async fn a_failed_check_changes_nothing_and_a_node_that_does_not_stay_ready_is_rolled_back() {
    let site = Site::start().await;
    let node = kubeadm_node(&site).await;
    let program = node.disk.join("poolhub").display().to_string();
    std::fs::copy(process::poolhub(), &program).unwrap();
    let (state, containers) = (node.run(STATE).await, node.run(CONTAINERS).await);

    node.cut().await;
    let refusal = shown(node.refusal(&format!("{program} {INSTALL} --serve-port=8080 --root-dir=/sys/keys")).await);
    assert_has(
        &refusal,
        &["cannot write /sys", "the cloud is not reachable", "cannot listen on 127.0.0.1:8080", "nothing was changed"],
    );
    assert_eq!(node.run(STATE).await, state);
    node.heal().await;

    // Only kubelet's own traffic to the hub is lost, so every check passes.
    node.run(
        "nft 'add table inet fault; add chain inet fault out { type filter hook output priority 0; };
        add rule inet fault out tcp dport 10261 meta skgid 4242 reject with tcp reset'",
    )
    .await;
    node.run("mkdir -p /run/systemd/system/kubelet.service.d; printf '[Service]\\nGroup=4242\\n' >/run/systemd/system/kubelet.service.d/group.conf; groupadd -g 4242 cut").await;
    let failure = shown(node.refusal(&format!("{program} {INSTALL}")).await);
    assert_has(&failure, &["kubelet does not renew its Lease", "everything was rolled back"]);
    assert_eq!(node.run(STATE).await, state);
    node.run("test ! -e /var/lib/yurthub -a ! -e /etc/kubernetes/cache; nft delete table inet fault").await;
    site.until_ready(&node).await;

    let own_places = "'--disk-cache-path=/var/lib/my cache%h' --proxy-port=10361 --nodepool-name=site-a --pool-members=n1 \
        --enable-coordinator --serve-coordinator --node-ip=10.77.0.11 --coordinator-server-addr=10.77.0.11:10270";
    shown(node.run(&format!("{program} {INSTALL} {own_places}")).await);
    node.until_hub("/coordinator/ready", true).await;
    node.until_safe("/usr/local/bin/poolhub").await;
    assert_has(
        &shown(node.run("poolhub status").await),
        &["Leader in site-a", "healthy yes, synced yes, uploaded yes"],
    );
    assert_has(&node.refusal("poolhub install --root-dir=/var/lib/elsewhere").await, &["written with another key"]);
    let by_hand = "sh -c 'sleep 600; :' kube-proxy --kubeconfig=/etc/poolhub/kubelet.kubeconfig";
    node.run(&format!("systemd-run --unit=by-hand {by_hand}")).await;
    assert_has(&node.refusal("poolhub uninstall").await, &["still uses /etc/poolhub/kubelet.kubeconfig"]);
    node.cut().await;
    assert_has(&node.refusal("poolhub uninstall").await, &["the cloud is not reachable", "--force"]);
    shown(node.run("poolhub uninstall --force --purge").await);
    assert_eq!((node.run(STATE).await, node.run(CONTAINERS).await), (state, containers));
    node.run("test ! -e /var/lib/yurthub -a ! -e '/var/lib/my cache%h/_internal'").await;
}

#[tokio::test]
async fn another_layout_enrols_with_a_token_and_a_later_change_is_applied_or_undone() {
    let site = Site::start().await;
    let node = kubeadm_node(&site).await;
    let (disk, containers) = (node.disk.display().to_string(), node.run(CONTAINERS).await);
    std::fs::copy(process::poolhub(), node.disk.join("poolhub")).unwrap();
    let token =
        json!({"token-id": "abcdef", "token-secret": "0123456789abcdef", "usage-bootstrap-authentication": "true"});
    let secret = json!({"metadata": {"name": "bootstrap-token-abcdef"}, "type": "bootstrap.kubernetes.io/token", "stringData": token});
    site.lab.admin.create("/api/v1/namespaces/kube-system/secrets", &secret).await;
    let unit = format!(
        "[Service]\nRestart=always\nWorkingDirectory=/etc/edge\nExecStart={} \\\n  --kubeconfig node.conf \\\n  --config={disk}/kubelet.yaml --node-ip=10.77.0.11\n",
        process::program("kubelet").display()
    );
    std::fs::write(node.disk.join("edge.service"), unit).unwrap();
    node.run(&format!(
        "set -e; mkdir /etc/edge; cd /etc/edge; mv /etc/kubernetes/kubelet.conf node.conf; cp {disk}/edge.service /etc/systemd/system
         sed '/client-key:/d; s/client-certificate:.*/token: abcdef.0123456789abcdef/' node.conf >bootstrap.conf
         systemctl stop kubelet; systemctl start edge"
    )).await;
    let install = format!("cd /etc/edge && {disk}/poolhub {INSTALL}");
    assert_has(&node.refusal(&format!("({install})")).await, &["kubelet.service is not running", "--kubelet-unit"]);
    let install = install + " --kubelet-unit=edge";
    assert_has(&node.run(&format!("{install} --dry-run")).await, &["edge.service.d/99-poolhub.conf"]);
    node.run(&format!("{install} --bootstrap-file=bootstrap.conf --node-name=n1")).await;
    assert_has(
        &node.run("cat /etc/poolhub/poolhub.yaml; ls /var/lib/yurthub/pki").await,
        &["/etc/edge/bootstrap.conf", "yurthub-current.pem"],
    );
    node.until_safe("poolhub").await;

    let state = node.run(STATE).await;
    let interrupted = node.refusal(
        "(cd /etc/edge; poolhub install --kubelet-unit=edge --ready-for=1h --proxy-port=10361 --disk-cache-path=/var/lib/other >/run/said &
          for _ in $(seq 900); do grep -q 'stay Ready' /run/said && break; sleep 0.1; done; kill -HUP $!; kill $!; wait $!)"
    ).await;
    assert_has(&interrupted, &["interrupted", "everything was rolled back"]);
    // The new cache goes only when the hub that wrote to it has gone.
    let said = node.run("test ! -e /var/lib/other && cat /run/said").await;
    assert_has(said.rsplit("restart poolhub.service").next().unwrap(), &["remove /var/lib/other/_internal/poolhub"]);
    assert_eq!(node.run(STATE).await, state);
    assert_has(&node.fetch("127.0.0.1:10261/api/v1/nodes/n1").await, &["\"Node\""]);
    node.run(&format!("{install} --proxy-port=10361")).await;
    assert_has(&node.fetch("127.0.0.1:10361/api/v1/nodes/n1").await, &["\"Node\""]);
    node.run("poolhub uninstall --ready-for=5s && test ! -e /etc/systemd/system/edge.service.d").await;
    assert_eq!(node.run(CONTAINERS).await, containers);
}

/// A Ready node with no pods, and the path of a binary to install there.
async fn bare_node(site: &Site) -> (Node, String) {
    let mut node = site.systemd_node(1);
    node.boot();
    site.until_ready(&node).await;
    let program = node.disk.join("poolhub").display().to_string();
    std::fs::copy(process::poolhub(), &program).unwrap();
    (node, program)
}

#[tokio::test]
async fn a_purge_works_after_kubeadm_reset() {
    let site = Site::start().await;
    let (node, program) = bare_node(&site).await;
    node.run(&format!("{program} {INSTALL} --root-dir=/var/lib/keys --disk-cache-path=/var/lib/held")).await;
    node.run("rm /etc/kubernetes/kubelet.conf").await;
    // A kubelet that still runs has only the hub.
    assert_has(&node.refusal("poolhub uninstall --purge").await, &["--force", "nothing was changed"]);

    // The rest of what kubeadm does.
    node.run("systemctl stop kubelet && rm -r /etc/kubernetes/pki/* /var/lib/kubelet/pki /var/lib/kubelet/*.env").await;
    assert_has(&shown(node.run("poolhub uninstall --purge").await), &["has been reset", "poolhub is uninstalled"]);
    let left = "ls -d /var/lib/keys /var/lib/held/_internal /etc/poolhub /usr/local/bin/poolhub 2>/dev/null; find /etc/systemd/system -name '*poolhub*'";
    assert_eq!(node.run(left).await.trim(), "");
    node.run("! systemctl is-active poolhub kubelet").await;
    assert_has(&node.refusal("ip link show hub-dummy0").await, &["does not exist"]);
}

#[tokio::test]
async fn a_purge_takes_every_key_of_the_hubs_and_no_file_of_a_users() {
    let site = Site::start().await;
    let (node, program) = bare_node(&site).await;
    let theirs =
        "/etc/poolhub/poolhub.new /etc/poolhub/kubelet.new /usr/local/bin/poolhub.new /etc/systemd/system/poolhub.new";
    node.run(&format!("mkdir /etc/poolhub && echo mine | tee {theirs}")).await;
    node.run(&format!("{program} {INSTALL} --kubelet-unit= && poolhub uninstall")).await;

    node.run(&format!("cp {KEY} {KEY}.copy && cp {KEY} /var/lib/yurthub/.poolhub-store.key.poolhub-draft")).await;
    shown(node.run("poolhub uninstall --purge").await);
    assert_eq!(node.run("find /var/lib -path '/var/lib/yurthub*'").await.trim(), "");
    assert_eq!(node.run(&format!("cat {theirs}")).await, "mine\n".repeat(4));

    // Nor does it take the store from under a hub that it cannot stop.
    node.run(&format!("{program} {INSTALL} --kubelet-unit= && poolhub uninstall")).await;
    node.run(&format!("systemd-run --unit=by-hand -p Type=notify {program} --config=/etc/poolhub/poolhub.yaml")).await;
    assert_has(&node.refusal("poolhub uninstall --purge").await, &["a hub other than", "nothing was changed"]);
}

#[tokio::test]
async fn the_unit_binds_a_pools_ports_below_1024() {
    let site = Site::start().await;
    let (node, program) = bare_node(&site).await;
    let pool = "--nodepool-name=site-a --pool-members=n1 --enable-coordinator --serve-coordinator --node-ip=10.77.0.11 \
        --coordinator-port=443 --multiplexer-port=444 --coordinator-server-addr=10.77.0.11:443";
    node.run(&format!("{program} {INSTALL} --kubelet-unit= {pool} || {{ journalctl -u poolhub -o cat; false; }}"))
        .await;
    node.until_hub("/coordinator/ready", true).await;
    until("the port for peers is open", async || node.shell("ss -Hltn | grep ':444 '").await.ok()).await;
}

/// With `POOLHUB_LAB_YURTHUB`, the binary of a real YurtHub runs before and after.
#[tokio::test]
async fn it_takes_yurthubs_place_on_a_node_that_yurtadm_joined() {
    let site = Site::start().await;
    lab::yurthub::prepare_cluster(&site.lab, &["n1"]).await;
    let mut node = kubeadm_node(&site).await;
    let (containers, disk) = (node.run(CONTAINERS).await, node.disk.display().to_string());
    let serving = site
        .lab
        .pki
        .node_server("n1", &[[127, 0, 0, 1], [10, 77, 0, 11], [169, 254, 2, 1], [10, 96, 0, 1]].map(Into::into));
    let yurthub =
        std::env::var_os("POOLHUB_LAB_YURTHUB").map(|binary| std::fs::copy(binary, node.disk.join("yurthub")).unwrap());
    std::fs::copy(process::poolhub(), node.disk.join("poolhub")).unwrap();
    let unit = "[Service]\nRestart=always\n\
        Environment=\"CONFIG=--bootstrap-mode=kubeletcertificate --bind-address=127.0.0.1 --working-mode=edge --namespace=kube-system\"\n\
        ExecStart=/usr/local/bin/yurthub --node-name=n1 --nodepool-name=site-a --server-addr=https://10.77.0.1:6443 $CONFIG --v=2\n";
    std::fs::write(node.disk.join("yurthub.service"), unit).unwrap();
    std::fs::copy(repository().join("configs/kubelet.kubeconfig"), node.disk.join("kubelet.conf")).unwrap();
    node.run(&format!(
        "set -e; cd {disk}; cp yurthub.service /etc/systemd/system; systemctl add-wants multi-user.target yurthub
         install -D kubelet.conf /var/lib/openyurt/kubelet.conf; install -D {serving:?} /var/lib/yurthub/pki/yurthub-server-current.pem
         install -D kubelet.conf /etc/kubernetes/cache/kubelet/marker; ip link add hub-dummy0 type bridge
         sed -i 's|=\"|&--kubeconfig=/var/lib/openyurt/kubelet.conf --bootstrap-kubeconfig= |' /var/lib/kubelet/kubeadm-flags.env"
    )).await;
    let swap_in = async |node: &Node, binary: &str| {
        node.run(&format!("install {disk}/{binary} /usr/local/bin/yurthub && systemctl restart yurthub")).await;
        until_eq("the hub is ready", "OK", async || node.fetch("127.0.0.1:10267/v1/readyz").await).await;
    };
    if yurthub.is_some() {
        swap_in(&node, "yurthub").await;
        node.run("systemctl restart kubelet").await;
        until("YurtHub has the pods", async || {
            node.fetch("127.0.0.1:10267/pods").await.contains("\"web\"").then_some(())
        })
        .await;
    }

    swap_in(&node, "poolhub").await;
    let old_cache = "find /etc/kubernetes/cache -name poolhub -prune -o -type f -exec md5sum {} + | sort";
    let cache = node.run(old_cache).await;
    assert_has(&shown(node.refusal("yurthub doctor").await), &["is not held", "systemctl restart kubelet"]);
    node.run("systemctl restart kubelet").await;
    node.until_safe("yurthub").await;
    node.until_hub("/pods/certificate", "cluster").await;
    assert_eq!(node.run(CONTAINERS).await, containers);
    node.survives_an_offline_reboot().await;
    assert_eq!(node.run(old_cache).await, cache);

    if yurthub.is_some() {
        swap_in(&node, "yurthub").await;
        assert_has(&node.fetch("127.0.0.1:10267/pods").await, &["\"web\""]);
    }

    // The other way: poolhub's own unit takes over from the running one, and hands back.
    site.until_ready(&node).await;
    let (state, containers) = (node.run(STATE).await, node.run(CONTAINERS).await);
    node.run(&format!("{disk}/poolhub {INSTALL} && systemctl start yurthub && ! systemctl is-active yurthub")).await;
    // The old unit may run poolhub too, so the purge must be over before it starts.
    let starts_only_if = async |line: &str| {
        let directory = "/run/systemd/system/yurthub.service.d";
        let text = format!("[Service]\nRestart=no\nExecStartPre=/bin/sh -c '{line}'");
        node.run(&format!("mkdir -p {directory}; echo \"{text}\" >{directory}/test.conf; systemctl daemon-reload"))
            .await;
    };
    let kept = format!("md5sum {KEY} {STORE}/marker && stat -c %a /var/lib/yurthub && ls -A {STORE}/..");
    let (installed, before) = (node.run(STATE).await, node.run(&format!("touch {STORE}/marker && {kept}")).await);
    starts_only_if(&format!("mkdir -p {STORE}/data; test -e {KEY} || echo other >{KEY}; false")).await;
    let failure = shown(node.refusal("poolhub uninstall --ready-for=5s --purge").await);
    assert_has(&failure, &["cannot run systemctl start yurthub", "everything was rolled back"]);
    assert_eq!(node.run(&kept).await, before);
    until_eq("all is as it was installed", installed, async || node.run(&format!("{STATE} || true")).await).await;
    node.run("systemctl is-active poolhub && systemctl is-enabled poolhub && ! systemctl is-active yurthub").await;
    node.until_safe("poolhub").await;
    starts_only_if(&format!("test ! -e {STORE} -a ! -e {KEY}")).await;
    shown(node.run("poolhub uninstall --ready-for=5s --purge && systemctl is-active yurthub").await);
    node.run(&format!("! ls -A {STORE}/.. | grep purged")).await;
    assert_eq!((node.run(STATE).await, node.run(CONTAINERS).await), (state, containers));
    until_eq("the old hub is ready", "OK", async || node.fetch("127.0.0.1:10267/v1/readyz").await).await;
}

/// With `POOLHUB_LAB_IMAGE`, an archive of the Dockerfile's image; otherwise the binary is mounted into the lab's.
#[tokio::test]
async fn as_a_static_pod_it_brings_the_node_back_offline() {
    let site = Site::start().await;
    let mut node = kubeadm_node(&site).await;
    let (disk, mut manifest) = (
        node.disk.display().to_string(),
        std::fs::read_to_string(repository().join("configs/static-pod.yaml")).unwrap(),
    );
    std::fs::copy(process::poolhub(), node.disk.join("poolhub")).unwrap();
    match std::env::var_os("POOLHUB_LAB_IMAGE") {
        Some(image) => _ = std::fs::copy(image, node.disk.join("image.tar")).unwrap(),
        None => {
            let lent = ["/usr/lib", "/lib", "/lib64"]
                .into_iter()
                .filter(|path| std::path::Path::new(path).exists())
                .map(|path| (path, path));
            for (index, (from, to)) in lent.chain([(&*format!("{disk}/poolhub"), "/bin/poolhub")]).enumerate() {
                manifest = manifest.replace("  volumes:\n", &format!("        - {{name: v{index}, mountPath: {to}}}\n  volumes:\n    - {{name: v{index}, hostPath: {{path: {from}}}}}\n"));
            }
            manifest =
                manifest.replace(concat!("localhost/poolhub:", env!("CARGO_PKG_VERSION")), "localhost/busybox:lab");
        }
    }
    std::fs::write(node.disk.join("poolhub.yaml"), manifest).unwrap();
    std::fs::copy(repository().join("configs/kubelet.kubeconfig"), node.disk.join("kubelet.conf")).unwrap();
    node.run(&format!("cd {disk}; [ ! -e image.tar ] || ctr -n k8s.io images import image.tar; cp poolhub.yaml /etc/kubernetes/manifests")).await;
    until_eq("the hub is ready", "OK", async || node.fetch("127.0.0.1:10267/v1/readyz").await).await;
    node.run(&format!("sed -i 's|=\"|&--kubeconfig={disk}/kubelet.conf --bootstrap-kubeconfig= |' /var/lib/kubelet/kubeadm-flags.env; systemctl restart kubelet")).await;
    node.until_safe(&format!("{disk}/poolhub")).await;
    node.until_hub("/callers/podCheck", "cgroup").await;
    node.survives_an_offline_reboot().await;
}

/// The commands of `docs/getting-started.md` that begin so.
fn from_the_manual(start: &str) -> Vec<String> {
    let page = include_str!("../../docs/getting-started.md").replace("\\\n", "");
    page.lines().filter(|line| line.starts_with(start)).map(String::from).collect()
}

#[tokio::test]
#[ignore = "it takes minutes, and needs POOLHUB_LAB_LONG"]
async fn getting_started_leads_to_a_pool_that_survives_a_cut() {
    let site = Site::start().await;
    let admin = &site.lab.admin;
    let mut nodes = [1, 2, 3].map(|index| site.systemd_node(index));
    nodes.iter_mut().for_each(Node::boot);
    admin.create(CONFIG_MAPS, &config_map("config", "config,")).await;
    admin.create(SECRETS, &json!({"metadata": {"name": "secret"}, "stringData": {"key": "secret"}})).await;
    for node in &nodes {
        site.until_ready(node).await;
        admin.create(PODS, &web_pod(&node.name, &node.name, None)).await;
        node.until_running(&[&node.name]).await;
    }
    site.lab.kubectl(&Vec::from_iter(from_the_manual("kubectl label")[0].split(' ').skip(1))).await;
    let install = &from_the_manual("poolhub install")[0];
    for node in &nodes {
        node.run(&format!("dpkg -i {}", package(node).await)).await;
        assert_has(&shown(node.run(install).await), &["poolhub is installed"]);
    }
    for node in &nodes {
        node.until_hub("/coordinator/ready", true).await;
        assert_has(&shown(node.run("poolhub status").await), &["coordinator ready"]);
        node.until_safe("poolhub").await;
    }

    for node in &nodes {
        node.cut().await;
    }
    nodes[1].until_hub("/cloud/healthy", false).await;
    shown(nodes[1].run("poolhub status").await);
    nodes[1].power_off();
    nodes[1].boot();
    nodes[1].until_running(&["n2"]).await;
    let kubeconfig = site.lab.path("site.conf");
    let issued = until("the coordinator answers", async || nodes[1].shell("poolhub kubeconfig").await.ok()).await;
    std::fs::write(&kubeconfig, issued).unwrap();
    let view = format!("{:?} --kubeconfig {kubeconfig:?} get nodes,pods -A -o name", process::program("kubectl"));
    until_eq(
        "the view has the whole site",
        Ok("node/n1\nnode/n2\nnode/n3\npod/n1\npod/n2\npod/n3\n".to_owned()),
        async || nodes[1].shell(&view).await,
    )
    .await;

    for node in &nodes {
        node.heal().await;
    }
    for node in &nodes {
        node.until_hub("/cloud/via", "direct").await;
        node.until_hub("/coordinator/ready", true).await;
    }
}
