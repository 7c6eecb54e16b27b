//! Three nodes with their add-ons, through a cut, a power cycle, a dead node and the heal.
//!
//! `POOLHUB_LAB_MINUTES` makes the first cut last that long.

use std::{
    collections::BTreeSet,
    fs,
    path::PathBuf,
    time::{Duration, Instant, UNIX_EPOCH},
};

use futures_util::future::join_all;
use serde_json::{Value, json};

use super::manifests::{self, Pod, real_path};
use lab::{
    announce, figure, go,
    node::{Node, Site, is_ready},
    objects::*,
    process::{self, Process},
    until, until_eq,
};

/// The two replicas of CoreDNS in the cloud.
const OUTSIDE: [&str; 2] = ["10.77.0.98", "10.77.0.99"];
const ON_EVERY_NODE: [&str; 5] = ["kube-proxy", "flannel", "storage", "device-plugin", "device-user"];
/// How long a caller waits for an answer, and a little more.
const CALL_LIMIT_MS: u128 = 3500;

fn now_ms() -> u128 {
    UNIX_EPOCH.elapsed().unwrap().as_millis()
}

/// The start and the outcome of each call that a node's caller has begun since then.
fn calls_since(node: &Node, since_ms: u128) -> Vec<(u128, String)> {
    let log = fs::read_to_string(node.disk.join("var-lib/calls/log")).unwrap_or_default();
    let whole_lines = log.rsplit_once('\n').unwrap_or_default().0.lines();
    let calls = whole_lines
        .filter_map(|line| line.split_once(' ').and_then(|(at, outcome)| Some((at.parse().ok()?, outcome.into()))));
    calls.filter(|(at, _)| *at >= since_ms).collect()
}

async fn rules_of(node: &Node) -> String {
    node.shell("iptables-save -t nat").await.unwrap_or_default()
}

async fn web_address(node: &Node) -> String {
    node.pod(&format!("web-{}", node.name)).await["status"]["podIP"].as_str().unwrap_or("none").into()
}

struct Run {
    nodes: [Node; 3],
    _outside_dns: Vec<Process>,
    site: Site,
    operator_says: &'static str,
}

impl Run {
    async fn start() -> Self {
        let flannel = PathBuf::from(std::env::var_os("POOLHUB_LAB_FLANNEL").expect("POOLHUB_LAB_FLANNEL is not set"));
        go::add_ons();
        let site = Site::with_scheduler(&[]).await;
        let lab = &site.lab;
        let mut nodes = [1, 2, 3].map(|index| site.node(index, Some("--pool=auto"), ""));
        for node in &mut nodes {
            node.set("HOST_KUBE_PROXY", "no");
            node.set("CNI", "none");
            node.boot();
        }
        for node in &nodes {
            node.until_hub("/pods/pointedAtHub", true).await;
            let path = format!("/api/v1/nodes/{}", node.name);
            until_eq("the Node exists", 200, async || lab.admin.get(&path).await.code).await;
            lab.admin.label(&path, POOL_LABEL, lab::POOL).await;
        }
        manifests::kube_proxy(lab).await;
        manifests::flannel(lab, &flannel).await;
        manifests::storage(lab).await;
        manifests::device_plugin().run_everywhere(lab).await;
        Pod::new("device-user", "test -n \"$LAB_DEVICE\" && sleep 2147483647").with_device().run_everywhere(lab).await;
        manifests::core_dns(lab, &real_path("coredns")).await.run_on(lab, "n1").await;
        let operator_says = manifests::widgets(lab).await;
        manifests::operator(lab, "operator", ":8081").await.run_on(lab, "n2").await;
        for node in &nodes {
            Self::start_workload(&site, &node.name).await;
        }
        manifests::attach(lab, nodes.len()).await;
        Self { _outside_dns: Self::start_outside_dns(&site).await, nodes, site, operator_says }
    }

    /// A server whose page is on its volume, and a caller of the other nodes' servers.
    async fn start_workload(site: &Site, node: &str) {
        let (lab, name, others) = (&site.lab, format!("web-{node}"), format!("not-{node}"));
        let script = "[ -e /data/index.html ] || echo $RANDOM$RANDOM >/data/index.html; httpd -f -h /data";
        let mut web = Pod::new(&name, script).with_volume("/data", manifests::claim(lab, &name).await);
        for other in ["n1", "n2", "n3"].into_iter().filter(|other| *other != node) {
            web.0["metadata"]["labels"][format!("not-{other}")] = json!("true");
        }
        web.with_container("readinessProbe", json!({"httpGet": {"port": 80}, "periodSeconds": 1}))
            .run_on(lab, node)
            .await;
        let spec = json!({"selector": {&others: "true"}, "ports": [{"port": 80}]});
        lab.admin.create(SERVICES, &json!({"metadata": {"name": others}, "spec": spec})).await;
        let arguments = format!("caller {others}.default.svc.cluster.local. /var/lib/calls/log");
        Pod::add_on(&format!("caller-{node}"), &arguments).mounting("/var/lib/calls").run_on(lab, node).await;
    }

    async fn start_outside_dns(site: &Site) -> Vec<Process> {
        let (lab, mut replicas) = (&site.lab, Vec::new());
        for address in OUTSIDE {
            let mut add = process::command("ip");
            add.args(["address", "add", &format!("{address}/24"), "dev", "site"]);
            process::output(add).await.unwrap();
            let config = format!(
                ".:53 {{\n bind {address}\n kubernetes cluster.local {{\n  kubeconfig admin.conf lab\n }}\n}}\n"
            );
            fs::write(lab.path(address), config).unwrap();
            let mut serve = process::command(real_path("coredns"));
            replicas
                .push(Process::spawn(serve.current_dir(lab.path("")).args(["-conf", address]), &lab.path("dns.log")));
        }
        let slice = json!({
            "metadata": {"name": "outside", "labels": {"kubernetes.io/service-name": "dns"}}, "addressType": "IPv4",
            "endpoints": OUTSIDE.map(|address| json!({"addresses": [address], "nodeName": "far"})),
            "ports": [{"port": 53, "protocol": "UDP"}],
        });
        lab.admin.create(SLICES, &slice).await;
        replicas
    }

    /// Until every pod runs, and every caller has had a second of good calls.
    async fn until_working(&self) {
        for (node, own) in self.nodes.iter().zip([Some("coredns"), Some("operator"), None]) {
            let (web, caller) = (format!("web-{}", node.name), format!("caller-{}", node.name));
            node.until_running(&Vec::from_iter(ON_EVERY_NODE.into_iter().chain([&*web, &*caller]).chain(own))).await;
        }
        until_eq("the operator has reconciled", self.operator_says, async || {
            self.nodes[1].fetch("127.0.0.1:8081").await
        })
        .await;
        for node in &self.nodes {
            for other in self.nodes.iter().filter(|other| other.name != node.name) {
                until("the node's rules lead to the other's server", async || {
                    let address = web_address(other).await;
                    (rules_of(node).await.contains(&format!("{address}:80")) && !node.fetch(&address).await.is_empty())
                        .then_some(())
                })
                .await;
            }
        }
        let since = now_ms();
        for node in &self.nodes {
            until_eq("the last five calls were good", ["200 OK"; 5], async || {
                Vec::from_iter(calls_since(node, since).into_iter().rev().take(5).map(|(_, outcome)| outcome))
            })
            .await;
        }
    }

    /// What each node's volume holds.
    async fn pages(&self) -> Vec<String> {
        join_all(self.nodes.iter().map(async |node| node.fetch(&web_address(node).await).await)).await
    }

    async fn containers(&self) -> Vec<Result<String, String>> {
        join_all(self.nodes.iter().map(|node| node.shell("ctr -n k8s.io tasks ls | grep RUNNING | sort"))).await
    }

    async fn power_cycle(&mut self, how: &str) -> Duration {
        let pages = self.pages().await;
        for node in &self.nodes {
            node.until_hub("/cache/unsaved", 0).await;
        }
        self.nodes.iter_mut().for_each(Node::power_off);
        let start = Instant::now();
        self.nodes.iter_mut().for_each(Node::boot);
        self.until_working().await;
        let taken = start.elapsed();
        figure(&format!("the site works after a power cycle, {how}"), taken);
        assert_eq!(self.pages().await, pages);
        taken
    }

    /// Returns once every node has noticed.
    async fn cut(&self) {
        let start = Instant::now();
        join_all(self.nodes.iter().map(Node::cut)).await;
        for node in &self.nodes {
            until_eq("the cloud's DNS is out of the rules", false, async || rules_of(node).await.contains(OUTSIDE[0]))
                .await;
        }
        figure("every node has noticed the cut", start.elapsed());
    }

    async fn pods_in_the_cloud(&self) -> Vec<Value> {
        self.site.lab.admin.get("/api/v1/pods").await.ok()["items"].as_array().unwrap().clone()
    }

    async fn until_the_cloud_has_given_up(&self) {
        until_eq("the cloud has no pod Ready", false, async || self.pods_in_the_cloud().await.iter().any(is_ready))
            .await;
    }

    async fn until_the_cloud_agrees(&self) {
        until_eq("the cloud has every pod Ready, at its address", BTreeSet::<String>::new(), async || {
            let (mut behind, pods) = (BTreeSet::new(), self.pods_in_the_cloud().await);
            for pod in &pods {
                let (name, address) = (lab::client::name(pod), pod["status"]["podIP"].as_str().unwrap_or("none"));
                if !is_ready(pod) || (name.starts_with("web") && self.nodes[0].fetch(address).await.is_empty()) {
                    behind.insert(name.to_owned());
                }
            }
            behind
        })
        .await;
    }

    /// No call that has begun since then may have failed, up to when the hubs serve the cloud's endpoints again.
    async fn heal(&self, how: &str, since_ms: u128) {
        let (containers, start) = (self.containers().await, Instant::now());
        join_all(self.nodes.iter().map(Node::heal)).await;
        self.until_the_cloud_agrees().await;
        figure(&format!("the cloud agrees after the heal, {how}"), start.elapsed());
        for node in &self.nodes {
            node.until_hub("/cache/heldPods", 0).await;
            until_eq("the cloud's DNS is back", true, async || rules_of(node).await.contains(OUTSIDE[0])).await;
        }
        let end_ms = now_ms() + CALL_LIMIT_MS;
        for node in &self.nodes {
            until("the last calls have ended", async || calls_since(node, end_ms).pop()).await;
            let (good, failed): (Vec<_>, Vec<_>) =
                calls_since(node, since_ms).into_iter().partition(|(_, outcome)| outcome == "200 OK");
            announce(&format!(
                "figure: good calls from {} through the outage and the heal, {how}: {}",
                node.name,
                good.len()
            ));
            assert_eq!(failed, [], "from {}", node.name);
        }
        assert_eq!(self.containers().await, containers);
    }

    async fn kill_and_boot(&mut self, index: usize) {
        let address = web_address(&self.nodes[index]).await;
        let endpoint = format!("{address}:80");
        self.nodes[index].until_hub("/cache/unsaved", 0).await;
        self.nodes[index].power_off();
        let start = Instant::now();
        for other in self.nodes.iter().filter(|other| other.name != self.nodes[index].name) {
            until_eq("the dead node's endpoint is gone", false, async || rules_of(other).await.contains(&endpoint))
                .await;
        }
        figure(&format!("the endpoints of {} have left the others' Services", self.nodes[index].name), start.elapsed());
        let other = &self.nodes[(index + 1) % self.nodes.len()];
        let view = format!(
            "{} kubeconfig >/run/site.conf && {:?} --kubeconfig /run/site.conf --cache-dir /run/kubectl get nodes,endpointslices",
            other.hub_command(),
            real_path("kubectl")
        );
        let own = web_address(other).await;
        until("the site's view has the dead node, and the others' addresses", async || {
            other.shell(&view).await.ok().filter(|view| view.matches("NotReady").count() == 1 && view.contains(&own))
        })
        .await;
        self.nodes[index].boot();
        self.until_working().await;
        // For two minutes the kernel sends a call to the dead address if it has the port of one that went there.
        for node in &self.nodes {
            let _ = node.shell(&format!("conntrack --delete --reply-src {address}")).await;
        }
    }
}

#[tokio::test]
#[ignore = "needs POOLHUB_LAB_FLANNEL"]
async fn a_site_with_its_add_ons_works_through_a_cut_a_power_cycle_a_dead_node_and_the_heal() {
    let mut run = Run::start().await;
    run.until_working().await;
    let online = run.power_cycle("online").await;
    run.until_the_cloud_agrees().await;
    for node in &run.nodes {
        until_eq("the doctor says yes", true, async || node.doctor().await["safe"] == true).await;
        node.until_hub("/peers/1/leased", true).await;
    }

    let minutes = std::env::var("POOLHUB_LAB_MINUTES").map_or(0, |minutes| minutes.parse().unwrap());
    let end = tokio::time::Instant::now() + Duration::from_secs(60) * minutes;
    run.cut().await;
    let noticed_ms = now_ms();
    run.until_the_cloud_has_given_up().await;
    tokio::time::sleep_until(end).await;
    run.heal("without a reboot", noticed_ms).await;

    run.cut().await;
    let offline = run.power_cycle("offline").await;
    announce(&format!("figure: the offline power cycle to the online one: {:.2}", offline.div_duration_f64(online)));
    for index in 0..run.nodes.len() {
        run.kill_and_boot(index).await;
    }
    run.until_the_cloud_has_given_up().await;
    run.heal("after reboots", now_ms()).await;
}
