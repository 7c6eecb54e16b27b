//! A pool that a label makes: `--pool=auto`.

use std::path::Path;

use serde_json::{Value, json};

use lab::{
    Lab, POOL, assert_has,
    client::Client,
    hub::{Hub, until_settled},
    link::Cut,
    objects::*,
    process, until, until_eq,
};

async fn until_printed(kubeconfig: &Path, line: &str, rows: &[&str]) {
    until_eq(&format!("kubectl {line} has {rows:?}"), "", async || {
        let (Ok(table) | Err(table)) = process::kubectl(kubeconfig, &Vec::from_iter(line.split(' '))).await;
        let table = Vec::from_iter(table.split_whitespace()).join(" ");
        if rows.iter().all(|row| table.contains(row)) { String::new() } else { table }
    })
    .await;
}

async fn until_coordinator(hubs: &[&Hub], node: &str) {
    for hub in hubs {
        hub.until_status("/coordinator/node", node).await;
        hub.until_status("/coordinatorConditions/uploaded", true).await;
    }
}

#[tokio::test]
async fn a_label_makes_a_member_and_no_one_node_matters() {
    let lab = Lab::start().await;
    let mut hubs = lab.auto_pool(&[]).await;
    lab.kubectl(&["label", "node", "n1", &format!("{POOL_LABEL}-")]).await;
    lab.admin.create(SERVICES, &service("web")).await;
    for hub in &mut hubs {
        lab.admin.create(PODS, &pod(&format!("on-{}", hub.name), &hub.name)).await;
        hub.start().await;
    }
    hubs[0].until_status_has("/poolProblems", "kubectl label node n1").await;
    until_settled(&[&hubs[1], &hubs[2]]).await;
    until_coordinator(&[&hubs[1], &hubs[2]], "n2").await;

    lab.admin.label("/api/v1/nodes/n1", POOL_LABEL, POOL).await;
    until_coordinator(&hubs.each_ref(), "n1").await;
    until_settled(&hubs.each_ref()).await;
    let unused = Client::tls((hubs[1].ip, 10270).into(), Some(&lab.path("n3.pem")));
    until_eq("a coordinator that is not used holds nothing", (503, 0), async || {
        (unused.get(ALL_SERVICES).await.code, unused.get("/api/v1/pods").await.names().len())
    })
    .await;
    // The doctor says no, since no kubelet has read what the pods need.
    hubs[2].until_status("/site/0/doctor", false).await;
    let screen = hubs[2].run(&["status"]).await.unwrap();
    assert_has(
        &screen,
        &["in site-a (3 members)", "coordinator ready on n1", "alive for", "online", "Leader", "DOCTOR: NO"],
    );

    for hub in &mut hubs {
        hub.link.cut(Cut::Refused).await;
    }
    let mut views = Vec::new();
    for hub in &hubs {
        hub.until_status("/cloud/healthy", false).await;
        views.push(hub.site_kubeconfig().await);
    }
    for gone in 0..hubs.len() {
        hubs[gone].until_status("/cache/unsaved", 0).await;
        hubs[gone].kill();
        let (first, other) = (usize::from(gone == 0), (gone + 1) % 3);
        hubs[other].until_status("/coordinator/node", hubs[first].name.clone()).await;
        hubs[other].until_status(&format!("/site/{gone}/state"), "hubSilent").await;
        let rest = [other, (gone + 2) % 3].map(|index| format!("pod/on-{}", hubs[index].name));
        until_printed(&views[other], "get pods,services", &[&rest[0], &rest[1], "service/web"]).await;
        if gone == 0 {
            until_printed(&views[other], "get nodes", &["n1 NotReady", "n2 Ready"]).await;
        }
        hubs[gone].start().await;
        until_coordinator(&hubs.each_ref(), "n1").await;
        hubs[other].until_status(&format!("/site/{gone}/state"), "alive").await;
    }
    assert_has(&hubs[1].log(), &["a member's hub does not answer", "a member of the pool answers again"]);

    // The whole site boots offline, and the coordinator's node has another address.
    hubs.iter_mut().for_each(Hub::kill);
    hubs[0].flags.push(format!("--node-ip={}", lab.host(21)));
    for hub in hubs.iter_mut().rev() {
        hub.start().await;
    }
    until_coordinator(&hubs.each_ref(), "n1").await;
    hubs[2].until_status("/site/0/address", lab.host(21).to_string()).await;
    until_printed(&views[2], "get nodes", &["n1 Ready", "n2 Ready", "n3 Ready"]).await;

    hubs.iter_mut().for_each(|hub| hub.link.heal());
    lab.admin.label("/api/v1/nodes/n1", POOL_LABEL, "site-b").await;
    hubs[0].until_status("/pool", "site-b").await;
    for (hub, members) in hubs.iter().zip([json!(["n1"]), json!(["n2", "n3"]), json!(["n2", "n3"])]) {
        hub.until_status("/members", members).await;
    }
    until_settled(&[&hubs[1], &hubs[2]]).await;
    until_coordinator(&[&hubs[1], &hubs[2]], "n2").await;
}

#[tokio::test]
async fn the_status_names_what_keeps_a_pool_from_forming_and_a_cloned_machine() {
    let lab = Lab::stock(None).await;
    let [mut first, mut second, _] = lab.auto_pool(&[]).await;
    first.start().await;
    first.until_status_has("/poolProblems", "may not list nodes: kubectl apply -f configs/rbac.yaml").await;
    lab.apply_rbac().await;
    first.until_status_has("/poolProblems", &format!("n2 does not answer: {}:10270", second.ip)).await;
    second.start().await;
    assert_eq!(until_settled(&[&first, &second]).await, 0);

    let mut clone = lab.hub(4);
    clone.find_its_pool(&["--node-name=n1", &first.flags[0]]);
    clone.start().await;
    for hub in [&first, &second, &clone] {
        hub.until_status_has("/poolProblems", "several machines have the name and the certificate of n1").await;
    }
    assert_has(&second.run(&["status"]).await.unwrap(), &[&first.ip.to_string(), &clone.ip.to_string()]);
    until_eq("one of the two leads", 1, async || {
        [first.status().await, clone.status().await].iter().filter(|status| status["role"] == "Leader").count()
    })
    .await;
    clone.kill();
    until("the clone is forgotten", async || {
        (!second.status().await["poolProblems"].to_string().contains("several")).then_some(())
    })
    .await;
    until_settled(&[&first, &second]).await;
}

/// The requests that a hub has sent its coordinator, by their verbs.
async fn requests_to_the_coordinator(hub: &Hub) -> (u64, u64) {
    let metrics = hub.admin.get("/metrics").await.text();
    let count = |verb: &str| {
        let series = metrics.lines().filter(|line| line.starts_with("poolhub_coordinator_requests_total"));
        let series = series.filter(|line| line.contains(verb));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
    };
    (count("\"get\""), count("\"update\""))
}

#[tokio::test]
async fn a_follower_does_not_poll_and_only_members_reach_a_nodes_pods() {
    let lab = Lab::start().await;
    let mut hubs = lab.auto_pool(&[]).await;
    hubs[2].flags.push("--site-access=exec".into());
    lab.admin.create("/api/v1/nodes", &json!({"metadata": {"name": "far", "labels": {POOL_LABEL: "site-b"}}})).await;
    lab.admin.create(SECRETS, &json!({"metadata": {"name": "secret"}})).await;
    for hub in &mut hubs {
        lab.admin.create(PODS, &pod(&format!("on-{}", hub.name), &hub.name)).await;
        hub.start().await;
    }
    let leader = until_settled(&hubs.each_ref()).await;
    let view = hubs[1].site_kubeconfig().await;
    until_printed(&view, "get pods", &["on-n1", "on-n2", "on-n3"]).await;

    let token = lab.token("app").await;
    for (hub, certificate) in [(2, None), (2, Some(lab.pki.node("far"))), (1, Some(lab.path("n3.pem")))] {
        for (port, route) in [(10269, "log"), (10269, "exec?command=id"), (10270, "log"), (10270, "exec?command=id")] {
            let host = if port == 10270 { hubs[0].ip } else { hubs[hub].ip };
            let client = Client::tls((host, port).into(), certificate.as_deref()).bearer(&token);
            let reply = client.get(&format!("{PODS}/on-{}/{route}", hubs[hub].name)).await;
            assert_eq!(
                (reply.code, &reply.json()["reason"]),
                (403, &Value::from("Forbidden")),
                "{certificate:?} {port} {route}"
            );
        }
    }
    for (line, refusal) in [
        ("logs on-n2", "--site-access=view"),
        ("exec on-n2 -- id", "--site-access=view"),
        ("delete pod on-n2", "--site-access=view"),
        ("get --raw /api/v1/namespaces/default/secrets/secret", "no Secret is ever offered"),
        ("get --raw /api/v1/namespaces/default/pods/on-n3/portforward", "portforward is not offered on site"),
        ("label pod on-n3 a=b", "read-only"),
        ("delete pod on-n3 --dry-run=server", "has no dry run"),
    ] {
        assert_has(&process::kubectl(&view, &Vec::from_iter(line.split(' '))).await.unwrap_err(), &[refusal]);
    }

    // A busy machine may cost it a connection, and with that a few reads.
    let follower = &hubs[(leader + 1) % 3];
    until("it reads nothing between two renewals of its peer Lease", async || {
        let (reads, renewals) = requests_to_the_coordinator(follower).await;
        assert!(reads > 0);
        until_eq("it has renewed", true, async || requests_to_the_coordinator(follower).await.1 > renewals + 1).await;
        (requests_to_the_coordinator(follower).await.0 == reads).then_some(())
    })
    .await;
}
