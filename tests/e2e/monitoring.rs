//! The metrics, the alert rules and the dashboard, before a real Prometheus.

use std::fs;

use serde_json::Value;

use lab::{
    Lab, assert_has,
    client::Client,
    hub::until_settled,
    objects::*,
    process::{self, Process, monitoring},
    repository, until, until_eq,
};

#[tokio::test]
async fn the_alert_rules_are_valid_and_fire_only_for_an_ailing_hub() {
    for arguments in [["check", "rules", "configs/monitoring/alerts.yaml"], ["test", "rules", "tests/alerts.yaml"]] {
        let mut promtool = process::command(monitoring("promtool"));
        promtool.current_dir(repository()).args(arguments);
        assert_has(&process::output(promtool).await.unwrap(), &["SUCCESS"]);
    }
}

#[tokio::test]
async fn yurthubs_series_count_what_happens_and_every_query_finds_data() {
    // Finding it blocks this thread, which also carries the lab's links.
    let program = monitoring("prometheus");
    let lab = Lab::start().await;
    let [mut first, mut second, _] = lab.pool(1).await;
    first.start().await;
    second.start().await;
    let follower = [&second, &first][until_settled(&[&first, &second]).await];
    let kubelet = follower.client.header("user-agent", "kubelet/v1.34.3 (Linux)");
    let own_pods = PODS_OF_N1.replace("n1", &follower.name);
    let _watches = [kubelet.inform(ALL_SERVICES).await, kubelet.inform(&own_pods).await];
    let version = kubelet.get("/version").await.body.len();
    follower.client.header("user-agent", "a\"} 1 \\").get("/api").await;

    let (client, server) = (r#"client="kubelet/v1.34.3 (linux)""#, follower.link.url());
    let expected = [
        format!(r#"server_healthy_status{{server="{server}"}} 1"#),
        format!(r#"closable_conns_collector{{server="{}"}} 1"#, follower.link.address),
        format!(r#"in_flight_requests_collector{{{client},resource="pods",subresources="",verb="watch"}} 1"#),
        format!(r#"in_flight_requests_collector{{{client},resource="pods",subresources="",verb="list"}} 0"#),
        format!(
            r#"aggregated_in_flight_requests_collector{{{client},resource="services",subresources="",verb="watch"}} 1"#
        ),
        format!(r#"proxy_traffic_collector{{{client},resource="",subresources="",verb="get"}} {version}"#),
        format!(
            r#"target_for_multiplexer_requests_collector{{client="multiplexer-proxy-{}",resource="services",server="https://{}:10270",subresources="",verb="watch"}} 1"#,
            follower.name, first.ip
        ),
    ];
    let totals = "in_flight_requests_total 1,aggregated_in_flight_requests_total 1,error_keys_count 0,error_keys_persistency_status 1,\
        rejected_requests_counter 0,pool_coordinator_yurthub_role 2,pool_coordinator_healthy_status 1,pool_coordinator_ready_status 1";
    for sample in expected.iter().map(String::as_str).chain(totals.split(',')) {
        until_eq(sample, "", async || {
            let metrics = follower.admin.get("/metrics").await.text();
            if metrics.contains(&format!("\nnode_yurthub_{sample}\n")) { String::new() } else { metrics }
        })
        .await;
    }
    let metrics = follower.admin.get("/metrics").await.text();
    assert_has(&metrics, &[r#"type="apiserver_latency""#, r#"type="full_latency""#, "\nopenyurt_version_info{"]);
    let manual = fs::read_to_string(repository().join("docs/operations.md")).unwrap();
    for name in metrics.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert!(manual.contains(name.trim_start_matches("node_yurthub_")), "{name} is not in the manual");
    }

    let mut manager = lab.manager(1);
    manager.start().await;
    manager.until_metric("poolhub_site_members{site=\"site-a\"}", 3).await;
    let manual = fs::read_to_string(repository().join("docs/manager.md")).unwrap();
    let metrics = manager.health.get("/metrics").await.text();
    for name in metrics.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert!(manual.contains(name), "{name} is not in the manual");
    }

    let address = (lab.host(50), 9090).into();
    let targets = format!("['{}:10267', '{}:10267', '{}']", first.ip, second.ip, manager.health.address);
    let scraping = format!(
        "scrape_configs: [{{job_name: poolhub, scrape_interval: 500ms, static_configs: [{{targets: {targets}}}]}}]"
    );
    fs::write(lab.path("prometheus.yaml"), scraping).unwrap();
    let mut prometheus = process::command(program);
    prometheus.current_dir(lab.path("")).args([
        "--config.file=prometheus.yaml",
        "--storage.tsdb.path=tsdb",
        &format!("--web.listen-address={address}"),
    ]);
    let (_process, prometheus) = (Process::spawn(&mut prometheus, &lab.path("prometheus.log")), Client::plain(address));

    let read = |file: &str| fs::read_to_string(repository().join("configs/monitoring").join(file)).unwrap();
    let dashboard: Value = serde_json::from_str(&read("dashboard.json")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter().filter(|panel| panel["type"] != "row");
    let panels = panels.flat_map(|panel| panel["targets"].as_array().unwrap());
    let panels = panels
        .map(|target| target["expr"].as_str().unwrap().replace("$instance", ".*").replace("$__rate_interval", "1m"));
    // No alert fires here, so it is each series that they read that must exist.
    let alerts = read("alerts.yaml");
    let words = alerts.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let series =
        words.filter(|word| word.starts_with("poolhub_") || word.starts_with("node_yurthub_")).map(String::from);
    let queries = Vec::from_iter(panels.chain(series));
    assert!(queries.len() > 20);
    for query in queries {
        let uri =
            format!("/api/v1/query?query={}", String::from_iter(form_urlencoded::byte_serialize(query.as_bytes())));
        until(&format!("this has data: {query}"), async || {
            kubelet.get("/version").await;
            let reply = prometheus.try_get(&uri).await.ok().filter(|reply| reply.code == 200)?.json();
            let mut values =
                reply["data"]["result"].as_array()?.iter().map(|series| series["value"][1].as_str().unwrap());
            values.any(|value| value != "NaN").then_some(())
        })
        .await;
    }
}
