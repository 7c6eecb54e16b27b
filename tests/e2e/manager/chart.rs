//! The chart's rights and arguments, the election, and certificates. No kubelet runs the chart's pods here.

use std::{collections::BTreeSet, fs};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use lab::{
    Lab, POOL, assert_has,
    bootstrap::REQUESTS,
    client::Client,
    manager::{Manager, tolerating},
    objects::*,
    until, until_eq,
};

const INSTALL: &str = "upgrade --install poolhub charts/poolhub-manager --namespace=kube-system";
const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";

fn each(list: &Value) -> Vec<String> {
    list.as_array().map_or(vec![String::new()], |all| all.iter().map(|one| one.as_str().unwrap().into()).collect())
}

/// Every right that the roles of this name give, in the manager's own words.
async fn granted(lab: &Lab, role: &str) -> BTreeSet<String> {
    let mut rights = BTreeSet::new();
    for plural in ["clusterroles", "roles"] {
        let roles = lab.admin.get(&format!("{RBAC}/{plural}?fieldSelector=metadata.name%3D{role}")).await.ok();
        for role in roles["items"].as_array().unwrap() {
            let place = role["metadata"]["namespace"].as_str().map_or(String::new(), |name| format!(" in {name}"));
            for rule in role["rules"].as_array().unwrap() {
                let group = each(&rule["apiGroups"]).concat();
                let name = Some(each(&rule["resourceNames"]).concat()).filter(|name| !name.is_empty());
                let name = name.map_or(String::new(), |name| format!(" named {name}"));
                for resource in each(&rule["resources"]) {
                    let (plural, subresource) = resource.split_at(resource.find('/').unwrap_or(resource.len()));
                    let resource = format!("{plural}.{group}").trim_end_matches('.').to_owned() + subresource;
                    rights.extend(each(&rule["verbs"]).iter().map(|verb| format!("{verb} {resource}{name}{place}")));
                }
            }
        }
    }
    rights
}

/// Writes a kubeconfig with a token of this service account of `kube-system`, for the manager to use.
async fn run_as(lab: &Lab, manager: &mut Manager, account: &str) {
    let token =
        lab.admin.create(&format!("/api/v1/namespaces/kube-system/serviceaccounts/{account}/token"), &json!({})).await;
    let mut config: Value = serde_json::from_slice(&fs::read(lab.path("admin.conf")).unwrap()).unwrap();
    config["users"][0]["user"] = json!({"token": token["status"]["token"]});
    manager.kubeconfig = lab.path(&format!("{account}.conf"));
    fs::write(&manager.kubeconfig, config.to_string()).unwrap();
}

/// The Deployment's, without its ports and paths.
async fn arguments(lab: &Lab) -> Vec<String> {
    let deployment = lab.admin.get("/apis/apps/v1/namespaces/kube-system/deployments/poolhub-manager").await.ok();
    let mut arguments = each(&deployment["spec"]["template"]["spec"]["containers"][0]["args"]);
    arguments.retain(|argument| !argument.starts_with("--health"));
    arguments
}

/// The API server itself refuses a node that asks in another's name.
async fn ask_for_a_certificate(lab: &Lab, requester: &str, names: &str) -> String {
    let mut params = rcgen::CertificateParams::new(Vec::from_iter(names.split(' ').map(String::from))).unwrap();
    params.distinguished_name.push(rcgen::DnType::OrganizationName, "system:nodes");
    params.distinguished_name.push(rcgen::DnType::CommonName, format!("system:node:{requester}"));
    let pem = params.serialize_request(&rcgen::KeyPair::generate().unwrap()).unwrap().pem().unwrap();
    let spec = json!({"signerName": "kubernetes.io/kubelet-serving", "usages": ["digital signature", "server auth"],
        "request": BASE64_STANDARD.encode(pem)});
    let request = json!({"metadata": {"generateName": "forged-"}, "spec": spec});
    let created = Client::tls(lab.cloud.address, Some(&lab.pki.node(requester))).create(REQUESTS, &request).await;
    lab::client::name(&created).into()
}

#[tokio::test]
async fn the_chart_gives_each_job_the_rights_that_it_needs_and_no_more() {
    let lab = Lab::stock(None).await;
    let (mut powerless, mut managers) = (lab.manager(9), [1, 2].map(|index| lab.manager(index)));
    lab.kubectl(&["create", "serviceaccount", "powerless", "--namespace=kube-system"]).await;
    run_as(&lab, &mut powerless, "powerless").await;
    let deltas = "deltas.enabled=true,deltas.resources={/v1/endpoints},tunnel.host=127.0.0.1";
    let files = &lab.tunnel_flags(([127, 0, 0, 1], 10281).into())[1];
    for settings in [deltas, "evictions.enabled=false,fleetView.enabled=false", "certificates.enabled=true"] {
        lab.helm(&format!("{INSTALL} --no-hooks --set={settings}")).await.unwrap();
        let line = arguments(&lab).await.join(" ").replace("--tunnel-tls-dir=/etc/poolhub-manager", files);
        let refusal = powerless.run(&line).await.unwrap_err();
        let needed = refusal.lines().filter_map(|line| Some(line.split_once(" needs the right to ")?.1.to_owned()));
        assert_eq!(BTreeSet::from_iter(needed), granted(&lab, "poolhub-manager").await, "{settings}");
    }
    for (settings, cause) in
        [("tunnel.enabled=true", "tunnel.host is required"), ("eviction.enabled=false", "eviction")]
    {
        assert_has(&lab.helm(&format!("{INSTALL} --set={settings}")).await.unwrap_err(), &[cause]);
    }
    for (line, cause) in [
        ("--longest-outage=0", "--longest-outage"),
        ("--tunnel-addr=a:1", "--tunnel-tls-dir"),
        ("--deltas", "--deltas needs --tunnel-addr"),
        ("--filter-topology", "need --deltas"),
        ("--delta-resources=/v1/secrets", "cannot be pool-scoped"),
        ("--tunnel-addr=a:1 --tunnel-tls-dir=/none", "cannot read /none/ca.crt"),
        (&format!("--tunnel-addr=other:1 {}", lab.tunnel_flags(lab.cloud.address)[1]), "would not accept tls.crt"),
        ("--api-server-names=system:node:n1", "not a node's"),
        ("release-pods", "releasing pods needs the right to patch pods"),
    ] {
        assert_has(&powerless.run(line).await.unwrap_err(), &[cause]);
    }

    // The chart's rights are all that a pool has here.
    let _signer = lab.controllers("csrsigning", "1h").await;
    let [mut hub, ..] = lab.auto_pool(&[]).await;
    hub.start().await;
    hub.until_status("/coordinator/ready", true).await;
    hub.until_status_has("/pods/request", "waits for approval").await;
    let mut held = pod("held", "n2");
    held["spec"]["tolerations"] = tolerating(7);
    lab.admin.create(PODS, &held).await;
    let kubelets = ask_for_a_certificate(&lab, "n2", "n2").await;
    for manager in &mut managers {
        run_as(&lab, manager, "poolhub-manager").await;
        manager.flags.extend(arguments(&lab).await);
        manager.start().await;
        until("one leads", async || lab.site(POOL).await.as_object().map(drop)).await;
    }
    hub.until_status("/pods/certificate", "cluster").await;
    lab.until_tolerates("held", None).await;
    for (requester, names, cause) in [
        ("n2", "kubernetes bank.example.test", "a hub may not have the name"),
        ("n2", "kubernetes 192.0.2.7", "may not have the address 192.0.2.7"),
        ("deleted", "kubernetes", "it was not made by a node of this cluster"),
    ] {
        let request = ask_for_a_certificate(&lab, requester, names).await;
        lab.until_event(&request, cause).await;
        assert_eq!(lab.admin.get(&at(REQUESTS, &request)).await.ok()["status"], json!({}));
    }
    assert_eq!(lab.admin.get(&at(REQUESTS, &kubelets)).await.ok()["status"], json!({}));

    // Once the doctor has spoken nothing changes, and so nothing is written.
    until("the doctor has spoken", async || lab.site(POOL).await["nodes"][0]["offlineReady"].as_bool()).await;
    let lease =
        "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases?fieldSelector=metadata.name%3Dpoolhub-manager";
    let renewals = lab.admin.inform(lease).await;
    until("five renewals of the Lease pass with no other write", async || {
        let (before, renewed) = (lab.writes().await, renewals.story().len());
        until_eq("it is renewed", true, async || renewals.story().len() >= renewed + 5).await;
        (lab.writes().await == before).then_some(())
    })
    .await;
    assert_eq!(managers[1].metric("poolhub_manager_leader").await, Some(0));
    managers[0].stop().await;
    managers[1].until_metric("poolhub_manager_held_pods", 1).await;

    // A right that is taken away later is named too.
    lab.kubectl(&["delete", "clusterrolebinding", "poolhub-manager"]).await;
    until("the status names the right", async || {
        lab.admin.label("/api/v1/nodes/n3", POOL_LABEL, &format!("pool-{}", fastrand::u32(..))).await;
        managers[1].health.get("/status").await.text().contains(r#"cannot patch resource \"sites\""#).then_some(())
    })
    .await;

    lab.apply_rbac().await;
    assert_eq!(granted(&lab, "poolhub-nodes").await, granted(&lab, "poolhub").await);
}
