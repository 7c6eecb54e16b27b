//! The root tier: real kubelet, containerd and kube-proxy. Run it with `scripts/test`, which gives it
//! namespaces of its own and runs its tests one at a time.

mod disks;
mod endpoints;
mod greedy;
mod hands;
mod install;
mod main_job;
mod pods;
mod reboots;
mod relay;
mod thin_link;

use std::time::Instant;

use serde_json::{Value, json};

use lab::{
    figure,
    node::{Node, Site, is_ready, web_pod},
    objects::*,
    process::{Process, program},
    until, until_eq,
};

const CLUSTER_IP: &str = "10.96.0.80";

/// Boots the node with the pods `doomed`, `host` and `web`, the last behind a Service.
async fn run_workload(site: &Site, node: &mut Node) {
    let admin = &site.lab.admin;
    node.boot();
    site.until_ready(node).await;
    admin.create(CONFIG_MAPS, &config_map("config", "config,")).await;
    admin.create(SECRETS, &json!({"metadata": {"name": "secret"}, "stringData": {"key": "secret"}})).await;
    let mut web = service("web");
    web["spec"]["clusterIP"] = json!(CLUSTER_IP);
    admin.create(SERVICES, &web).await;
    for (name, host_port) in [("doomed", None), ("host", Some(8080)), ("web", None)] {
        admin.create(PODS, &web_pod(name, &node.name, host_port)).await;
    }
    node.until_running(&["doomed", "host", "web"]).await;
    until_eq("the Service answers", "config,secret", async || node.fetch(CLUSTER_IP).await).await;
}

async fn reboot(node: &mut Node, what: &str) {
    node.power_off();
    let start = Instant::now();
    node.boot();
    node.until_running(&["doomed", "host", "web"]).await;
    figure(what, start.elapsed());
}

/// n1's kubelet asks its API server whose the token is, and whether that user may read its metrics.
async fn scrape_kubelet(node: &Node, token: &str) {
    let server = "--server=https://10.77.0.11:10250 --insecure-skip-tls-verify --cache-dir=/run/kubectl";
    let line = format!("{:?} {server} --token={token} get --raw /metrics", program("kubectl"));
    until_eq("kubelet gives its metrics", Ok::<_, String>(true), async || {
        node.shell(&line).await.map(|metrics| metrics.contains("kubelet_running_pods"))
    })
    .await;
}

async fn survives_an_offline_reboot(gates: &str) {
    let site = Site::start().await;
    let (admin, mut node) = (&site.lab.admin, site.node(1, Some(""), gates));
    run_workload(&site, &mut node).await;
    reboot(&mut node, &format!("pods after an online reboot ({gates})")).await;
    until_eq("the Service answers again", "config,secret", async || node.fetch(CLUSTER_IP).await).await;
    site.lab.grant("system:serviceaccounts", "get", "nodes,nodes/metrics").await;
    let scraper = site.lab.token("scraper").await;
    scrape_kubelet(&node, &scraper).await;

    node.cut().await;
    figure("black hole noticed on a real node", node.until_hub("/cloud/healthy", false).await);
    node.until_hub("/cache/unsaved", 0).await;
    reboot(&mut node, &format!("pods after a reboot in a black hole ({gates})")).await;
    assert_eq!(node.fetch("127.0.0.1:8080").await, "config,secret");
    scrape_kubelet(&node, &scraper).await;
    let token = json!({"spec": {"token": node.fetch("127.0.0.1:8080/token").await}});
    let review = admin.create("/apis/authentication.k8s.io/v1/tokenreviews", &token).await;
    assert_eq!(review["status"]["user"]["extra"]["authentication.kubernetes.io/pod-name"], json!(["host"]));
    let rules = async || node.shell("iptables-save -t nat").await.unwrap();
    until("kube-proxy has written its rules", async || {
        Some(rules().await).filter(|rules| rules.contains(CLUSTER_IP) && rules.contains("DNAT"))
    })
    .await;
    let reported = until("kubelet's report is in the overlay", async || {
        let pod: Value = serde_json::from_str(&node.fetch(&format!("127.0.0.1:10261{PODS}/web")).await).ok()?;
        let ip = pod["status"]["podIP"].as_str()?.to_owned();
        (node.fetch(&ip).await == "config,secret").then_some(ip)
    })
    .await;
    until_eq("the Service answers at the pod's new address", "config,secret", async || node.fetch(CLUSTER_IP).await)
        .await;
    assert_ne!(admin.get(&at(PODS, "web")).await.ok()["status"]["podIP"], reported);

    admin.delete(&at(PODS, "doomed")).await;
    admin.create(PODS, &web_pod("new", &node.name, None)).await;
    until_eq("the cloud has given the Node up", false, async || is_ready(&admin.get("/api/v1/nodes/n1").await.ok()))
        .await;
    assert_eq!(Vec::from_iter(node.running().await), ["doomed", "host", "web"]);

    node.heal().await;
    let healed = Instant::now();
    figure("back on the cloud on a real node", node.until_hub("/cloud/healthy", true).await);
    node.until_running(&["host", "new", "web"]).await;
    site.until_ready(&node).await;
    until_eq("the cloud has the pod's new state", (true, json!(reported)), async || {
        let pod = admin.get(&at(PODS, "web")).await.ok();
        (is_ready(&pod), pod["status"]["podIP"].clone())
    })
    .await;
    figure("Node and pods Ready after the heal", healed.elapsed());
    until_eq("the Service answers after the heal", "config,secret", async || node.fetch(CLUSTER_IP).await).await;
    let log = std::fs::read_to_string(node.disk.join("kubelet.log")).unwrap();
    assert!(
        !log.contains("Unable to decode an event") && !log.contains("unable to decode"),
        "kubelet could not read the hub"
    );
}

#[tokio::test]
async fn a_node_survives_an_offline_reboot() {
    survives_an_offline_reboot("WatchListClient=false").await;
}

#[tokio::test]
async fn a_node_with_streaming_lists_survives_an_offline_reboot() {
    survives_an_offline_reboot("WatchListClient=true").await;
}

#[tokio::test]
async fn a_service_answers_from_both_nodes_after_one_reboots_in_a_cut_off_site() {
    let site = Site::start().await;
    let pool = "--pool-members=n1,n2 --enable-coordinator --coordinator-server-addr=10.77.0.12:10270";
    let (mut moved, mut other) =
        (site.node(1, Some(pool), ""), site.node(2, Some(&format!("{pool} --serve-coordinator")), ""));
    other.boot();
    run_workload(&site, &mut moved).await;
    site.lab.admin.create(PODS, &web_pod("steady", &other.name, None)).await;
    let pod = async |name| site.lab.admin.get(&at(PODS, name)).await.ok();
    until_eq("the other node's pod is Ready", true, async || is_ready(&pod("steady").await)).await;
    until_eq("the Service answers from the other node", "config,secret", async || other.fetch(CLUSTER_IP).await).await;
    let old_address = format!("{}:80", pod("web").await["status"]["podIP"].as_str().unwrap());

    for node in [&moved, &other] {
        node.cut().await;
    }
    for node in [&moved, &other] {
        node.until_hub("/cloud/healthy", false).await;
        node.until_hub("/cache/unsaved", 0).await;
    }
    let start = Instant::now();
    reboot(&mut moved, "pods after a reboot in a cut-off pool").await;
    let routes_to_old = async |node: &Node| node.shell("iptables-save -t nat").await.unwrap().contains(&old_address);
    // The other node's kube-proxy has run throughout, and gets only events that the hub originates.
    for node in [&moved, &other] {
        until_eq("the Service answers", "config,secret", async || node.fetch(CLUSTER_IP).await).await;
        assert!(!routes_to_old(node).await);
    }
    figure("Service answers from both nodes after that reboot", start.elapsed());

    for name in ["web", "steady"] {
        until_eq("the cloud has marked the pod unready", false, async || is_ready(&pod(name).await)).await;
    }
    for node in [&moved, &other] {
        node.heal().await;
    }
    let healed = Instant::now();
    until("the cloud has caught up, and the corrections are gone", async || {
        let mut caught_up = is_ready(&pod("web").await) && is_ready(&pod("steady").await);
        for node in [&moved, &other] {
            assert!(!routes_to_old(node).await, "traffic went back to the old address");
            assert_eq!(node.fetch(CLUSTER_IP).await, "config,secret");
            caught_up &= node.fetch("127.0.0.1:10267/v1/status").await.contains(r#""correctedPods":0"#);
        }
        caught_up.then_some(())
    })
    .await;
    figure("pods Ready in the cloud after the site's heal", healed.elapsed());
}

/// The yardstick for the figures above, and proof that the lab's reboot and cut are real.
#[tokio::test]
async fn a_node_without_a_hub_comes_back_only_online() {
    let site = Site::start().await;
    let mut node = site.node(1, None, "");
    run_workload(&site, &mut node).await;
    reboot(&mut node, "pods after an online reboot with no hub").await;
    node.cut().await;
    node.power_off();
    std::fs::remove_file(node.disk.join("kubelet.log")).unwrap();
    node.boot();
    let log = || std::fs::read_to_string(node.disk.join("kubelet.log")).unwrap_or_default();
    until("kubelet has failed to reach the cloud", async || {
        log().contains("Failed to ensure lease exists").then_some(())
    })
    .await;
    assert!(node.running().await.is_empty());
}

#[tokio::test]
async fn exec_logs_and_port_forward_pass_through_the_hub() {
    let site = Site::start().await;
    let mut node = site.node(1, Some(""), "");
    site.lab.grant("system:nodes", "get,create", "pods,pods/exec,pods/log,pods/portforward").await;
    run_workload(&site, &mut node).await;
    let kubectl = format!("{:?} --server=http://127.0.0.1:10261 --cache-dir=/run/kubectl", program("kubectl"));
    for (websockets, port) in [(true, 9001), (false, 9002)] {
        let kubectl = format!(
            "KUBECTL_REMOTE_COMMAND_WEBSOCKETS={websockets} KUBECTL_PORT_FORWARD_WEBSOCKETS={websockets} {kubectl}"
        );
        let counted = node.shell(&format!("head -c 3000000 /dev/zero | {kubectl} exec -i web -- wc -c")).await;
        assert_eq!(counted.unwrap().trim(), "3000000");
        let _forward = Process::spawn(
            &mut node.command(&format!("{kubectl} port-forward web {port}:80")).unwrap(),
            &node.disk.join("forward.log"),
        );
        until_eq("the forwarded port answers", "config,secret", async || {
            node.fetch(&format!("127.0.0.1:{port}")).await
        })
        .await;
    }
    let followed = node.disk.join("followed.log");
    let _follow = Process::spawn(&mut node.command(&format!("{kubectl} logs -f --tail=0 web")).unwrap(), &followed);
    until("new lines arrive", async || {
        std::fs::read_to_string(&followed).unwrap().starts_with("tick\ntick\n").then_some(())
    })
    .await;
}
