//! Answers that must not be believed at once: a balancer's, a single refusal, and kubelet's at a shutdown.

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::Response;
use serde_json::{Value, json};

use lab::{Lab, client::with, link::Cut, objects::*, until, until_eq};

const OWN_NODE: &str = "/api/v1/nodes/n1";
const CLAIMS: &str = "/api/v1/namespaces/default/persistentvolumeclaims";

#[tokio::test]
async fn a_balancers_page_is_an_outage_and_takes_nothing_away() {
    let lab = Lab::start().await;
    let mut hub = lab.unhurried_hub().await;
    lab.admin.create(PODS, &pod("p", "n1")).await;
    let watches = [hub.client.inform(PODS_OF_N1).await, hub.client.inform(ALL_SERVICES).await];
    hub.client.get(OWN_NODE).await.ok();

    hub.link.cut(Cut::Refused).await;
    let mut balancer = lab::scripted::serve_as(&lab.path("apiserver.pem"), hub.link.address, |_| async {
        let page = stream::iter([Bytes::from("default backend - 404")]).boxed();
        Response::builder().status(404).header("content-type", "text/plain").body(page).unwrap()
    })
    .await;
    for is_rebooted in [false, true] {
        hub.until_status_has("/cloud/servers/0/problem", "other than the API server answers (404").await;
        assert_eq!(hub.status().await["cloud"]["healthy"], false);
        for uri in [OWN_NODE, PODS_OF_N1, ALL_SERVICES] {
            assert_eq!(hub.client.get(uri).await.outcome(), (200, "cache"), "{uri}");
        }
        assert_eq!(hub.client.get(&at(SECRETS, "never-read")).await.code, 503);
        if !is_rebooted {
            assert!(watches.iter().all(|watch| watch.is_open()));
            hub.restart().await;
        }
    }
    balancer.shutdown().await;
    hub.heal().await;
    assert_eq!(hub.client.get(OWN_NODE).await.outcome(), (200, "cloud"));
}

#[tokio::test]
async fn a_claim_outlasts_the_api_servers_restarts_and_goes_with_its_pod() {
    let mut lab = Lab::start().await;
    let mut hub = lab.unhurried_hub().await;
    let storage = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}});
    lab.admin.create(CLAIMS, &json!({"metadata": {"name": "data"}, "spec": storage})).await;
    let mut user = pod("p", "n1");
    user["spec"]["volumes"] = json!([{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]);
    lab.admin.create(PODS, &user).await;
    let (kubelet, claim) = (hub.client.clone(), at(CLAIMS, "data"));
    let _pods = kubelet.inform(PODS_OF_N1).await;
    until_eq("the node may read the claim", 200, async || kubelet.get(&claim).await.code).await;

    // A server that has just started may refuse it, whether or not this run sees that.
    lab.cloud.restart().await;
    until("the cloud answers", async || (kubelet.get(&claim).await.outcome().1 == "cloud").then_some(())).await;
    hub.cut(Cut::Refused).await;
    assert_eq!(kubelet.get(&claim).await.outcome(), (200, "cache"));

    hub.heal().await;
    until_eq("it is allowed", (200, "cloud".to_owned()), async || {
        let reply = kubelet.get(&claim).await;
        (reply.code, reply.outcome().1.to_owned())
    })
    .await;
    lab.admin.delete(&at(PODS, "p")).await;
    until_eq("the right has gone with the pod", 403, async || kubelet.get(&claim).await.code).await;
    until_eq("it is refused offline too", 503, async || {
        hub.heal().await;
        kubelet.get(&claim).await;
        hub.cut(Cut::Refused).await;
        kubelet.get(&claim).await.code
    })
    .await;
}

#[tokio::test]
async fn a_delete_is_a_404_offline_and_a_dry_run_is_not() {
    let lab = Lab::start().await;
    let mut hub = lab.unhurried_hub().await;
    lab.grant("system:nodes", "get,delete", "configmaps").await;
    for (name, options) in [("stays", r#"{"dryRun": ["All"]}"#), ("goes", "{}")] {
        lab.admin.create(CONFIG_MAPS, &config_map(name, "")).await;
        hub.client.get(&at(CONFIG_MAPS, name)).await.ok();
        hub.client.send("DELETE", &at(CONFIG_MAPS, name), options).await.ok();
    }
    hub.cut(Cut::Refused).await;
    for (name, code) in [("stays", 200), ("goes", 404)] {
        assert_eq!(hub.client.get(&at(CONFIG_MAPS, name)).await.code, code, "{name}");
    }
}

#[tokio::test]
async fn a_shutdowns_verdict_ends_with_the_boot_and_a_finished_job_stays_finished() {
    let lab = Lab::start().await;
    let mut hub = lab.unhurried_hub().await;
    let stopped = json!({"phase": "Failed", "reason": "Terminated"});
    let rejected = json!({"phase": "Failed", "reason": "UnexpectedAdmissionError"});
    let cases = [
        ("finished", "Never", json!({"phase": "Succeeded"}), "Succeeded"),
        ("online", "Always", stopped.clone(), "Running"),
        ("rejected", "OnFailure", rejected, "Running"),
        ("stopped", "Always", stopped, "Running"),
    ];
    for (name, policy, ..) in &cases {
        let mut pod = pod(name, "n1");
        pod["spec"]["restartPolicy"] = json!(policy);
        lab.admin.create(PODS, &pod).await;
        lab.admin.patch(&at(PODS, &format!("{name}/status")), &json!({"status": {"phase": "Running"}})).await.ok();
    }
    let kubelet = hub.client.clone();
    let pods = kubelet.inform(PODS_OF_N1).await;
    let report = async |(name, _, status, _): &(&str, &str, Value, &str)| {
        kubelet.patch(&at(PODS, &format!("{name}/status")), &json!({"status": status})).await.ok()
    };
    let phases = async || {
        let list = kubelet.get(&with(PODS_OF_N1, "resourceVersion=0")).await.ok();
        Vec::from_iter(list["items"].as_array().unwrap().iter().map(|pod| pod["status"]["phase"].clone()))
    };
    report(&cases[1]).await;
    pods.until_equal_to(&lab.admin).await;
    hub.cut(Cut::Refused).await;
    for case in [&cases[0], &cases[2], &cases[3]] {
        report(case).await;
    }
    assert_eq!(phases().await, ["Succeeded", "Failed", "Failed", "Failed"]);
    for _ in 0..2 {
        hub.restart().await;
        assert_eq!(phases().await, cases.each_ref().map(|(.., after)| *after));
        // The next shutdown, which is offline.
        report(&cases[1]).await;
    }

    // The cloud's record counts again as soon as the cloud does.
    hub.heal().await;
    until_eq("the cloud's phases show", ["Running", "Failed", "Running", "Running"], phases).await;
}
