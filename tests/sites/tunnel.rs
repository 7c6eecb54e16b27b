//! Stock kubectl in the cloud, and real kubelets that accept no connection from there.

use std::fs;

use serde_json::json;

use lab::{
    Lab, assert_has,
    client::Client,
    node::{Node, Site, web_pod},
    objects::*,
    process::{self, Process, program},
    until_eq,
};

const REPLICAS: [&str; 2] = ["10.77.0.1:10281", "10.77.0.1:10282"];
const SHARED_ADDRESS: &str = "192.168.1.10";

/// As the manual has it for the node proxy: a search domain with a wildcard record. The test has mounts of its own.
async fn resolve_every_name(lab: &Lab) -> Process {
    let zone =
        "nodes.example.test {\n bind 10.77.0.1\n template IN A {\n answer \"{{ .Name }} 60 IN A 192.0.2.1\"\n }\n}\n";
    fs::write(lab.path("Corefile"), zone).unwrap();
    fs::write(lab.path("resolv.conf"), "nameserver 10.77.0.1\nsearch nodes.example.test\n").unwrap();
    assert_eq!(fs::read_to_string("/proc/1/comm").unwrap(), "tini\n", "run this with scripts/test");
    let mut mount = process::command("mount");
    mount.arg("--bind").arg(lab.path("resolv.conf")).arg("/etc/resolv.conf");
    process::output(mount).await.unwrap();
    Process::spawn(process::command(program("coredns")).current_dir(lab.path("")), &lab.path("coredns.log"))
}

#[tokio::test]
async fn kubectl_reaches_nodes_behind_nat_with_the_same_address_through_a_peer_and_either_replica() {
    let mut flags = Vec::new();
    let site = Site::start_with(async |lab| {
        flags.extend(lab.tunnel_flags(REPLICAS[0].parse().unwrap()));
        lab.use_tunnel(REPLICAS[0].parse().unwrap()).await;
    })
    .await;
    let _dns = resolve_every_name(&site.lab).await;
    let (lab, mut managers) = (&site.lab, [1, 2].map(|index| site.lab.manager(index)));
    for (manager, address) in managers.iter_mut().zip(REPLICAS) {
        manager
            .flags
            .extend([format!("--tunnel-bind-address={address}"), format!("--tunnel-replicas={}", REPLICAS.join(","))]);
        manager.flags.extend(flags.clone());
        manager.start().await;
    }
    // n1 and n2 are sites of their own. n3 and n4 are one, and the API server's replica has none of n2's and n4's tunnels.
    let other = format!("--tunnel-addr={}", REPLICAS[1]);
    let hubs = [String::new(), other.clone(), "--pool=auto".into(), format!("--pool=auto {other}")];
    let mut nodes = [1, 2, 3, 4].map(|index| site.node(index, Some(&hubs[usize::from(index) - 1]), ""));
    lab.admin.create(CONFIG_MAPS, &config_map("config", "config,")).await;
    lab.admin.create(SECRETS, &json!({"metadata": {"name": "secret"}, "stringData": {"key": "secret"}})).await;
    for (index, node) in nodes.iter_mut().enumerate() {
        node.set("HOST_KUBE_PROXY", "no");
        match index {
            0 | 1 => node.set("NODE_IP", SHARED_ADDRESS),
            _ => _ = lab.admin.create("/api/v1/nodes", &lab::objects::node(&node.name)).await,
        }
        node.boot();
        node.shell("iptables -I INPUT -s 10.77.0.1 -p tcp --syn -j DROP").await.unwrap();
    }
    for node in &nodes {
        site.until_ready(node).await;
        lab.admin.create(PODS, &web_pod(&format!("on-{}", node.name), &node.name, None)).await;
    }
    for node in &nodes {
        node.until_running(&[&format!("on-{}", node.name)]).await;
        node.until_hub("/tunnel/open", true).await;
    }
    assert_has(
        &lab.kubectl(&["get", "nodes", "n1", "n2", "-ojsonpath={..address}"]).await,
        &["192.168.1.10 n1 192.168.1.10 n2"],
    );
    nodes[2].until_hub("/peers/0/uplink", true).await;
    nodes[2].cut().await;
    nodes[2].until_hub("/cloud/via", "peer").await;

    fs::write(lab.path("sent"), noise(3_000_000)).unwrap();
    for (node, port) in nodes.iter().zip(9001..) {
        use_kubectl(&site, node, port).await;
    }
    assert_eq!(managers[1].metric("poolhub_manager_tunnels").await, Some(3));
    managers[1].kill();
    managers[1].start().await;
    for (node, port) in nodes.iter().zip(9011..).skip(1) {
        use_kubectl(&site, node, port).await;
    }
}

async fn use_kubectl(site: &Site, node: &Node, port: u16) {
    let (lab, pod) = (&site.lab, format!("on-{}", node.name));
    let shell = |line: String| {
        let kubectl = format!("{} --kubeconfig=admin.conf --cache-dir=kubectl", program("kubectl").display());
        let mut shell = process::command("sh");
        shell.current_dir(lab.path("")).args(["-c", &line.replace("KUBECTL", &kubectl)]);
        shell
    };
    let run = async |line| process::output(shell(line)).await.unwrap();
    assert_eq!(run(format!("KUBECTL logs --follow --tail=0 {pod} | head -n 2")).await, "tick\ntick\n");
    let typed = run(format!("echo 'tty; hostname; exit' | script /dev/null -qec 'KUBECTL exec -it {pod} -- sh'")).await;
    assert_has(&typed, &["/dev/pts/", &format!("{pod}\r")]);
    run(format!("KUBECTL cp sent {pod}:/tmp/copy && KUBECTL cp {pod}:/tmp/copy back && cmp sent back && rm back"))
        .await;
    let proxied = run(format!("KUBECTL get --raw /api/v1/nodes/{}/proxy/pods", node.name)).await;
    assert_has(&proxied, &[&pod]);
    let _forward =
        Process::spawn(&mut shell(format!("exec KUBECTL port-forward {pod} {port}:80")), &lab.path("forward.log"));
    let forwarded = Client::plain(([127, 0, 0, 1], port).into());
    until_eq("the forwarded port answers", Some("config,secret".to_owned()), async || {
        forwarded.try_get("/").await.ok().map(|reply| reply.text())
    })
    .await;
}
