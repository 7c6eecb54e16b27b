//! A node whose credential comes from an exec plugin.

use std::fs;

use serde_json::{Value, json};

use lab::{Lab, assert_has, hub::Hub, link::Cut, objects::*, until_eq};

const VERSION: &str = "client.authentication.k8s.io/v1";

/// Its plugin prints the lab's file `credential`, and fails while there is none.
fn hub_with_plugin(lab: &Lab) -> Hub {
    let hub = lab.hub(1).unhurried();
    let mut kubeconfig: Value = serde_json::from_slice(&fs::read(lab.path("n1.conf")).unwrap()).unwrap();
    let exec =
        json!({"apiVersion": VERSION, "command": "cat", "args": [lab.path("credential")], "interactiveMode": "Never"});
    kubeconfig["users"][0]["user"] = json!({"exec": exec});
    fs::write(lab.path("n1.conf"), kubeconfig.to_string()).unwrap();
    hub
}

fn issue(lab: &Lab, status: Value) {
    let credential = json!({"apiVersion": VERSION, "kind": "ExecCredential", "status": status});
    fs::write(lab.path("next"), credential.to_string()).unwrap();
    fs::rename(lab.path("next"), lab.path("credential")).unwrap();
}

async fn until_known_as(hub: &Hub, user: &str) {
    let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"});
    until_eq("the API server knows the node as", user, async || {
        let reply = hub.client.post("/apis/authentication.k8s.io/v1/selfsubjectreviews", &review).await;
        reply.json()["status"]["userInfo"]["username"].clone()
    })
    .await;
}

#[tokio::test]
async fn a_plugins_credential_is_renewed_and_the_hub_starts_offline_without_it() {
    let lab = Lab::start().await;
    lab.admin.create(PODS, &pod("p", "n1")).await;
    let mut hub = hub_with_plugin(&lab);
    let tokens = [lab.token("first").await, lab.token("second").await];
    let soon = jiff::Timestamp::now() + jiff::SignedDuration::from_secs(10);
    issue(&lab, json!({"token": tokens[0], "expirationTimestamp": soon}));
    hub.start().await;
    until_known_as(&hub, "system:serviceaccount:default:first").await;
    assert!(!hub.log().contains("unreachable"), "{}", hub.log());
    issue(&lab, json!({"token": tokens[1]}));
    until_known_as(&hub, "system:serviceaccount:default:second").await;

    // That token has no end, so only its refusal makes the hub ask again.
    let pair = fs::read_to_string(lab.path("n1.pem")).unwrap();
    issue(&lab, json!({"clientCertificateData": pair, "clientKeyData": pair}));
    lab.admin.delete("/api/v1/namespaces/default/serviceaccounts/second").await;
    until_known_as(&hub, "system:node:n1").await;
    hub.client.inform(PODS_OF_N1).await;

    hub.cut(Cut::Refused).await;
    fs::remove_file(lab.path("credential")).unwrap();
    hub.restart().await;
    assert_eq!(hub.client.get(PODS_OF_N1).await.names(), ["p"]);
    hub.until_status("/retrying/0/what", "get the node's credential").await;
    assert_has(&hub.log(), &["WARN", "the credential plugin cat has failed", "No such file"]);
    assert_eq!(hub.status().await["credential"]["state"], "missing");

    issue(&lab, json!({"clientCertificateData": pair, "clientKeyData": pair}));
    hub.heal().await;
    until_known_as(&hub, "system:node:n1").await;
    hub.until_status("/retrying", json!([])).await;
    assert!(tokens.iter().all(|token| !hub.log().contains(token)));
}
