//! What people on site can do with stock kubectl while the cloud is out of reach.

use serde_json::json;

use lab::{
    POOL, assert_has,
    node::{Node, Site, web_pod},
    objects::*,
    process::program,
    until, until_eq,
};

/// Everything that it prints. `wrapper` comes before it on the command line.
async fn kubectl(node: &Node, wrapper: &str, arguments: &str) -> String {
    let line =
        format!("{} --kubeconfig /run/site.conf --cache-dir /run/kubectl {arguments}", program("kubectl").display());
    node.shell(&format!("{wrapper} '{line}' 2>&1; true")).await.unwrap()
}

#[tokio::test]
async fn kubectl_reads_logs_runs_a_shell_and_restarts_a_pod_on_any_node_offline() {
    let site = Site::start().await;
    let admin = &site.lab.admin;
    let flags = ["--pool=auto", "--pool=auto --site-access=logs", "--pool=auto --site-access=exec"];
    let mut nodes = [1, 2, 3].map(|index| site.node(index, Some(flags[usize::from(index) - 1]), ""));
    let static_pod = nodes[2].disk.join("static.json");
    nodes[2].set("STATIC_PODS", static_pod.to_str().unwrap());
    nodes.iter_mut().for_each(Node::boot);
    admin.create(CONFIG_MAPS, &config_map("config", "config,")).await;
    admin.create(SECRETS, &json!({"metadata": {"name": "secret"}, "stringData": {"key": "secret"}})).await;
    for node in &nodes {
        site.until_ready(node).await;
        admin.label(&format!("/api/v1/nodes/{}", node.name), POOL_LABEL, POOL).await;
        admin.create(PODS, &web_pod(&node.name, &node.name, None)).await;
    }
    for node in &nodes {
        node.until_running(&[&node.name]).await;
        node.until_hub("/peers/1/leased", true).await;
    }
    let container = json!({"name": "main", "image": "localhost/busybox:lab", "command": ["sleep", "9999"]});
    let spec = json!({"terminationGracePeriodSeconds": 1, "containers": [container]});
    let manifest = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "static"}, "spec": spec});
    std::fs::write(static_pod, manifest.to_string()).unwrap();
    until_eq("its mirror runs", "Running", async || nodes[2].pod("static-n3").await["status"]["phase"].take()).await;
    for node in &nodes {
        node.cut().await;
    }
    for node in &nodes {
        node.until_hub("/cloud/healthy", false).await;
    }
    let [mut n1, n2, n3] = nodes;
    n2.shell(&format!("{} kubeconfig >/run/site.conf", n2.hub_command())).await.unwrap();
    let run = async |arguments: &str| kubectl(&n2, "sh -c", arguments).await;
    let until_printed = async |arguments: &str, text: &str| {
        let printed = async || Some(run(arguments).await).filter(|printed| !printed.contains(text));
        until_eq(&format!("kubectl {arguments} prints {text}"), None, printed).await;
    };

    until_printed("logs n2", "serving\ntick").await;
    assert_eq!(run("logs --follow --tail=0 n3 | head -n 2").await, "tick\ntick\n");
    assert_eq!(run("exec n3 -- cat /config/key").await, "config,");
    assert_has(&run("exec n3 -- false").await, &["exit code 1"]);
    assert_has(&kubectl(&n2, "echo 'tty; exit' | script /dev/null -qec", "exec -it n3 -- sh").await, &["/dev/pts/"]);
    assert_has(&run("logs n1").await, &["Forbidden", "--site-access=view"]);
    assert_has(&run("exec n2 -- true").await, &["Forbidden", "--site-access=logs"]);
    assert_has(&run("attach n3").await, &["attach is not offered on site"]);

    run("exec n3 -- touch /mark").await;
    assert_has(&run("delete pod n3").await, &["its containers are being restarted"]);
    until_eq("it has restarted", json!(1), async || {
        n3.pod("n3").await["status"]["containerStatuses"][0]["restartCount"].take()
    })
    .await;
    until_printed("exec n3 -- ls /mark", "No such file").await;
    until_printed("logs --previous n3", "serving\ntick").await;
    assert_has(&run("get events").await, &["SiteLogs", "SiteExec", "SiteRestart", "Started"]);
    assert_has(&run("describe pod n3").await, &["Someone on n2 restarted its containers, through n1"]);

    let first = run("exec static-n3 -- cat /proc/1/stat").await;
    assert_has(&run("delete pod static-n3").await, &["its containers are being restarted"]);
    until("the static pod has restarted", async || {
        let started_at = |stat: &str| stat.split(' ').nth(21).and_then(|ticks| ticks.parse::<u64>().ok());
        (started_at(&run("exec static-n3 -- cat /proc/1/stat").await)? > started_at(&first)?).then_some(())
    })
    .await;

    // The same kubeconfig outlives the coordinator.
    n1.power_off();
    n2.until_hub("/site/0/state", "dead").await;
    until_printed("get node n1", "NotReady").await;
    until_printed("logs n3", "serving").await;
    assert_has(&n2.shell(&format!("{} status", n2.hub_command())).await.unwrap(), &["DEAD for", "NO UPLINK"]);
    n1.boot();
    n2.until_hub("/site/0/state", "alive").await;
    n3.heal().await;
    until("each use has reached the cloud", async || {
        let events = admin.get("/api/v1/namespaces/default/events").await.text();
        ["SiteLogs", "SiteExec", "SiteRestart"].iter().all(|reason| events.contains(reason)).then_some(())
    })
    .await;
    drop(n3);
    until_printed("get pod n3", "NodeLost").await;
}
