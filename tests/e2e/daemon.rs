//! The process as an operator meets it: flags, the management port, systemd and signals.

use std::{net::TcpListener, os::unix::net::UnixDatagram};

use serde_json::json;

use lab::{Lab, link::Cut, objects::*, process, until, until_eq};

#[tokio::test]
async fn the_management_port_systemd_and_a_clean_stop() {
    let lab = Lab::stock(None).await;
    let systemd = UnixDatagram::bind(lab.path("notify")).unwrap();
    systemd.set_nonblocking(true).unwrap();
    // The messages come from several tasks, in any order.
    let mut told = Vec::new();
    let mut notified = async |expected: &str| {
        let mut message = [0; 256];
        until("systemd is told so", async || {
            while let Ok(length) = systemd.recv(&mut message) {
                told.push(String::from_utf8_lossy(message[..length].trim_ascii()).into_owned());
            }
            told.iter().any(|told| told == expected).then_some(())
        })
        .await
    };
    let mut hub = lab.hub(1).unhurried();
    hub.variables.push(("NOTIFY_SOCKET", lab.path("notify").display().to_string()));
    hub.start().await;
    notified("READY=1").await;
    notified("STATUS=Online; Services from the cloud").await;

    let status = hub.status().await;
    let contract =
        ["/node", "/pool", "/role", "/leader", "/cloud/healthy", "/cloud/via", "/coordinator", "/poolScopedSource"];
    let expected = json!(["n1", "site-a", "Init", "", true, "direct", {"healthy": false, "ready": false}, "cloud"]);
    assert_eq!(json!(contract.map(|pointer| status.pointer(pointer))), expected);
    let watch = hub.client.inform(ALL_SERVICES).await;
    lab.admin.create(SERVICES, &service("last")).await;
    watch.until_story(&["ADDED last"]).await;
    let metrics = hub.admin.get("/metrics").await.text();
    assert!(
        metrics.contains(&format!("node_yurthub_server_healthy_status{{server=\"{}\"}} 1\n", hub.link.url())),
        "{metrics}"
    );
    assert!(metrics.contains("poolhub_requests_total{source=\"cloud\"} 2\n"), "{metrics}");

    // A Node's status would not be due on disk for an hour.
    lab.admin.create("/api/v1/nodes", &node("n1")).await;
    let own_node = hub.client.inform("/api/v1/nodes?fieldSelector=metadata.name%3Dn1").await;
    hub.until_status("/cache/unsaved", 0).await;
    lab.admin.patch("/api/v1/nodes/n1/status", &json!({"status": {"nodeInfo": {"bootID": "last"}}})).await.ok();
    own_node.until_story(&["MODIFIED n1"]).await;
    hub.stop().await;
    notified("STOPPING=1").await;
    assert!(watch.ended().await);
    assert!(!hub.log().contains("/api/v1"), "a request was logged");
    hub.link.cut(Cut::Refused).await;
    hub.start().await;
    assert_eq!(hub.admin.get("/v1/healthz").await.text(), "OK");
    assert_eq!(hub.client.get(ALL_SERVICES).await.names(), ["kubernetes", "last"]);
    assert_eq!(hub.client.get("/api/v1/nodes/n1").await.ok()["status"]["nodeInfo"]["bootID"], "last");
    assert_eq!(hub.status().await["cloud"]["via"], "none");
    until_eq("each start has logged its source", 2, async || hub.log().matches("source changed").count()).await;

    let second = process::output(hub.command()).await.unwrap_err();
    assert!(second.contains("is in use by another poolhub"), "{second}");
    hub.stop().await;
    let _taken = [10261, 10267].map(|port| TcpListener::bind((hub.ip, port)).unwrap());
    let refused = process::output(hub.command()).await.unwrap_err();
    assert!(
        refused.contains("--proxy-port: cannot listen") && refused.contains("--serve-port: cannot listen"),
        "{refused}"
    );
}

#[test]
fn bad_flags_and_files_are_all_named_and_the_exit_is_not_zero() {
    let arguments = ["--kubeconfig=/no/such/file", "--proxy-port=http", "--lb-mode=random", "--nodename=n1"];
    let output = process::command(process::poolhub()).args(arguments).output().unwrap();
    let problems = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(64));
    for named in
        ["--kubeconfig: /no/such/file", "--proxy-port: \"http\"", "--lb-mode: \"random\"", "--nodename: unknown flag"]
    {
        assert!(problems.contains(named), "{problems}");
    }
}

#[tokio::test]
async fn a_malformed_request_gets_a_status_online_and_offline() {
    let lab = Lab::start().await;
    let mut hub = lab.unhurried_hub().await;
    hub.client.inform(ALL_SERVICES).await;
    for offline in [false, true] {
        if offline {
            hub.cut(Cut::Refused).await;
        }
        for (query, code) in [
            ("labelSelector=a%20b%20c", 400),
            ("fieldSelector=x", 400),
            ("limit=many", 400),
            ("watch=1&sendInitialEvents=true", 422),
        ] {
            let reply = hub.client.get(&format!("{ALL_SERVICES}?{query}")).await;
            assert_eq!((reply.code, &reply.json()["kind"]), (code, &json!("Status")), "{query}");
        }
        for path in ["/api/v1/%ff", "/api/v1/namespaces//secrets", "/api/v1/services/../secrets"] {
            assert_eq!(hub.client.get(path).await.json()["reason"], "BadRequest", "{path}");
        }
        assert_eq!(hub.client.send("POST", "/api/v1/nodes", "{not json").await.json()["reason"], "BadRequest");
    }
}
