//! What add-ons must write in order to start, with the requests and the rights that they really have.

use serde_json::{Value, json};

use lab::{
    Lab, assert_has,
    client::{Client, PROTOBUF},
    go,
    hub::Hub,
    link::Cut,
    objects::*,
    process, until, until_eq,
};

const ACCOUNTS: &str = "system:serviceaccounts:default";
const OWN_NODE: &str = "/api/v1/nodes/n1";
const NODES_OF_N1: &str = "/api/v1/nodes?fieldSelector=metadata.name%3Dn1";

/// Building it blocks the test's thread, and with that every link, so it comes before any hub.
async fn lab_with_client_go() -> Lab {
    go::client_go();
    Lab::start().await
}

/// Runs a job of `tests/informers/addons.go`.
async fn add_on(hub: &Hub, token: &str, job: &[&str]) -> Result<String, String> {
    let mut command = process::command(go::client_go());
    command.args(["add-on", &format!("http://{}:10261", hub.ip), token]).args(job);
    process::output(command).await
}

async fn annotations(client: &Client, uri: &str) -> Value {
    client.get(uri).await.ok()["metadata"]["annotations"].take()
}

/// Waits until the hub has stored this many verdicts on writes of a status, which it asks for unbidden.
async fn until_asked(lab: &Lab, hub: &Hub, reviews: usize) {
    until("the hub has asked what the add-on may write", async || {
        let metrics = lab.admin.get("/metrics").await.text();
        let counts = metrics.lines().filter(|line| line.starts_with("apiserver_request_total{"));
        let counts = counts.filter(|line| line.contains(r#"resource="selfsubjectaccessreviews""#));
        let asked: usize = counts.map(|line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap()).sum();
        (asked >= reviews).then_some(())
    })
    .await;
    // This reply comes after theirs, on the same connection.
    hub.client.get("/version").await.ok();
}

async fn until_failed(hub: &Hub, attempts: u64, cause: &str) {
    let is_it = |retry: &Value| {
        retry["what"].to_string().contains("add-on")
            && retry["attempts"].as_u64() >= Some(attempts)
            && retry["cause"].to_string().contains(cause)
    };
    until("the status shows the failing delivery", async || {
        hub.status().await["retrying"].as_array()?.iter().any(is_it).then_some(())
    })
    .await;
}

#[tokio::test]
async fn multus_sets_a_pods_network_status_offline_and_the_cloud_gets_it_at_the_heal() {
    let lab = lab_with_client_go().await;
    lab.grant(ACCOUNTS, "get,list,watch,update", "pods,pods/status").await;
    let (mut hub, token, own_pod) = (lab.unhurried_hub().await, lab.token("multus").await, at(PODS, "p"));
    for (name, node) in [("p", "n1"), ("doomed", "n1"), ("elsewhere", "n2")] {
        lab.admin.create(PODS, &pod(name, node)).await;
    }
    let (kubelet, multus) = (hub.client.clone(), hub.client.bearer(&token));
    // It has only ever read through the hub, and its copy is older than the node's.
    multus.accept(&format!("{PROTOBUF},application/json")).get(PODS).await;
    until_asked(&lab, &hub, 3).await;
    lab.admin.patch(&own_pod, &json!({"metadata": {"annotations": {"later": "1"}}})).await.ok();
    kubelet.inform(PODS_OF_N1).await.until_equal_to(&lab.admin).await;

    hub.cut(Cut::Refused).await;
    hub.restart().await;
    for value in ["first", "second"] {
        assert_eq!(add_on(&hub, &token, &["network-status", "p", value]).await.unwrap(), value);
        kubelet.patch(&at(&own_pod, "status"), &json!({"status": {"podIP": "10.0.0.2"}})).await.ok();
    }
    add_on(&hub, &token, &["network-status", "doomed", "lost"]).await.unwrap();
    assert!(add_on(&hub, &token, &["network-status", "elsewhere", "x"]).await.is_err());
    let patch = multus.patch(&at(&own_pod, "status"), &json!({"metadata": {"annotations": {"a": "1"}}})).await;
    assert_eq!(patch.code, 503, "it may update, but not patch");
    hub.restart().await;
    assert_eq!(annotations(&kubelet, &own_pod).await, json!({"later": "1", "network-status": "second"}));
    assert_eq!(kubelet.get(&own_pod).await.ok()["status"]["podIP"], "10.0.0.2");
    assert_eq!(hub.status().await["cache"]["pendingAmendments"], 2);

    lab.admin.patch(&own_pod, &json!({"metadata": {"annotations": {"meanwhile": "1"}}})).await.ok();
    lab.admin.delete(&at(PODS, "doomed")).await;
    lab.admin.create(PODS, &pod("doomed", "n1")).await;
    let pods = kubelet.inform(PODS_OF_N1).await;
    hub.heal().await;
    hub.until_status("/cache/pendingAmendments", 0).await;
    let expected = json!({"later": "1", "meanwhile": "1", "network-status": "second"});
    assert_eq!(annotations(&lab.admin, &own_pod).await, expected);
    assert_eq!(annotations(&lab.admin, &at(PODS, "doomed")).await, Value::Null);
    pods.until_equal_to(&lab.admin).await;
    for event in pods.events().iter().filter(|event| event["object"]["metadata"]["name"] == "p") {
        assert_eq!(event["object"]["metadata"]["annotations"]["network-status"], "second", "it went back");
    }
}

#[tokio::test]
async fn a_right_that_could_not_be_asked_for_is_asked_again() {
    let lab = Lab::start().await;
    lab.grant(ACCOUNTS, "get,update", "nodes,nodes/status").await;
    let (mut hub, token, status) = (lab.unhurried_hub().await, lab.token("writer").await, at(OWN_NODE, "status"));
    let (writer, direct) = (hub.client.bearer(&token), Client::tls(lab.cloud.address, None).bearer(&token));
    let role = "/apis/rbac.authorization.k8s.io/v1/clusterroles/system:basic-user";
    let rules = lab.admin.get(role).await.ok()["rules"].take();
    let but_reviews = rules.as_array().unwrap().iter().filter(|rule| rule["apiGroups"][0] != "authorization.k8s.io");
    let mut read = Value::Null;
    for (rules, code) in [(json!(Vec::from_iter(but_reviews)), 403), (rules.clone(), 400)] {
        lab.admin.patch(role, &json!({"rules": rules})).await.ok();
        until_eq("the role has changed", code, async || {
            direct.post("/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", &json!({"spec": 1})).await.code
        })
        .await;
        read = writer.get(OWN_NODE).await.ok();
        hub.client.get("/version").await.ok();
    }
    until_asked(&lab, &hub, 4).await;
    hub.client.inform(NODES_OF_N1).await;

    hub.cut(Cut::Refused).await;
    read["metadata"]["annotations"] = json!({"mine": "1"});
    writer.put(&status, &read).await.ok();
    assert_eq!(annotations(&hub.client, OWN_NODE).await, json!({"mine": "1"}));
}

#[tokio::test]
async fn a_pod_that_a_plugin_has_read_and_at_once_written_is_held_after_a_power_cut() {
    let lab = Lab::start().await;
    lab.grant(ACCOUNTS, "get,update", "pods,pods/status").await;
    let (mut hub, own_pod) = (lab.unhurried_hub().await, at(PODS, "p"));
    lab.admin.create(PODS, &pod("p", "n1")).await;
    let plugin = hub.client.bearer(&lab.token("plugin").await).accept("application/json, */*");
    let mut read = plugin.get(&own_pod).await.ok();
    read["metadata"]["annotations"] = json!({"network": "1"});
    plugin.put(&at(&own_pod, "status"), &read).await.ok();
    hub.until_status("/cache/unsaved", 0).await;
    hub.kill();
    hub.link.cut(Cut::Refused).await;
    hub.start().await;
    assert_eq!(plugin.get(&own_pod).await.outcome(), (200, "cache"));
}

#[tokio::test]
async fn flannel_records_a_new_address_offline_and_nothing_that_is_kubelets() {
    let lab = lab_with_client_go().await;
    lab.grant(ACCOUNTS, "get,list,watch", "nodes").await;
    let (mut hub, status) = (lab.unhurried_hub().await, at(OWN_NODE, "status"));
    let stranger = hub.client.bearer(&lab.token("stranger").await);
    stranger.get(OWN_NODE).await.ok();
    until_asked(&lab, &hub, 4).await;
    let grant = lab.grant(ACCOUNTS, "patch", "nodes,nodes/status").await;
    let renewed = hub.client.bearer(&lab.token("flannel").await);
    // Its first token lasts as long as this Secret.
    lab.admin.create(SECRETS, &json!({"metadata": {"name": "s"}})).await;
    let request = json!({"spec": {"boundObjectRef": {"apiVersion": "v1", "kind": "Secret", "name": "s"}}});
    let issued = lab.admin.create("/api/v1/namespaces/default/serviceaccounts/flannel/token", &request).await;
    let token = issued["status"]["token"].as_str().unwrap();
    let flannel = hub.client.bearer(token);
    let address = |ip: &str| json!({"metadata": {"annotations": {"public-ip": ip}}});
    let condition = |name: &str| {
        let set = json!({"type": name, "status": "False", "reason": "Up", "lastHeartbeatTime": "2026-01-02T03:04:05Z"});
        json!({"status": {"conditions": [set]}})
    };
    hub.client.inform(NODES_OF_N1).await;
    let nodes = renewed.inform("/api/v1/nodes").await;
    flannel.patch(&status, &address("10.0.0.1")).await.ok();
    hub.client.get(OWN_NODE).await.ok();

    hub.cut(Cut::Refused).await;
    for ip in ["10.0.0.2", "10.0.0.1", "10.0.0.2"] {
        assert_eq!(flannel.patch(&status, &address(ip)).await.outcome(), (200, "cache"));
        assert_eq!(annotations(&hub.client, OWN_NODE).await["public-ip"], ip);
    }
    flannel.patch(&status, &condition("NetworkUnavailable")).await.ok();
    until_eq("its own watch has the change", json!({"public-ip": "10.0.0.2"}), async || {
        nodes.state().into_values().find(|node| node["metadata"]["name"] == "n1").unwrap()["metadata"]["annotations"]
            .take()
    })
    .await;
    for (caller, uri, patch, cause) in [
        (&stranger, &*status, address("10.6.6.6"), "does not know that it allows"),
        (&flannel, "/api/v1/nodes/n2/status", address("10.6.6.6"), "does not know that it allows"),
        (&flannel, OWN_NODE, address("10.6.6.6"), "does not know that it allows"),
        (&flannel, &status, condition("Ready"), "not kubelet's"),
        (&flannel, &status, json!({"metadata": {"labels": {"a": "b"}}}), "not kubelet's"),
    ] {
        let reply = caller.patch(uri, &patch).await;
        assert_eq!(reply.code, 503, "{uri} {patch}");
        assert_has(&reply.text(), &[cause]);
    }
    assert_eq!(flannel.patch(&status, &json!({"metadata": {"annotations": {"a": 1}}})).await.code, 400);

    // The delivery waits for a token that works, and the write that brings one comes after it.
    lab.admin.delete(&at(SECRETS, "s")).await;
    until_eq("the token is void", 401, async || {
        Client::tls(lab.cloud.address, None).bearer(token).get(OWN_NODE).await.code
    })
    .await;
    hub.heal().await;
    until_failed(&hub, 2, "Unauthorized").await;
    until_eq("it is taken", 200, async || renewed.patch(&status, &address("10.0.0.3")).await.code).await;
    assert_eq!(hub.status().await["cache"]["pendingAmendments"], 0);
    let in_cloud = lab.admin.get(OWN_NODE).await.ok();
    assert_eq!(in_cloud["metadata"]["annotations"], json!({"public-ip": "10.0.0.3"}));
    assert_eq!(in_cloud["status"]["conditions"][0]["reason"], "Up");

    // A right that was revoked during the outage.
    hub.cut(Cut::Refused).await;
    renewed.patch(&status, &address("10.0.0.4")).await.ok();
    lab.kubectl(&["delete", "clusterrolebinding", &grant]).await;
    let direct = Client::tls(lab.cloud.address, None).bearer(&lab.token("flannel").await);
    until_eq("the right is gone", 403, async || direct.patch(&status, &json!({})).await.code).await;
    hub.heal().await;
    until_failed(&hub, 2, "forbidden").await;
    assert_has(&renewed.put(OWN_NODE, &in_cloud).await.text(), &["still delivering"]);
    until_failed(&hub, 10, "forbidden").await;
    hub.until_status("/cache/pendingAmendments", 0).await;
    assert_eq!(annotations(&lab.admin, OWN_NODE).await["public-ip"], "10.0.0.3");
    assert_eq!(renewed.patch(&status, &address("10.0.0.4")).await.code, 403);
    hub.cut(Cut::Refused).await;
    assert_eq!(annotations(&hub.client, OWN_NODE).await["public-ip"], "10.0.0.3");
    assert_eq!(renewed.patch(&status, &address("10.0.0.4")).await.code, 503);
}

#[tokio::test]
async fn calico_gets_its_plugins_last_token_offline_and_the_hub_knows_that_token() {
    let lab = lab_with_client_go().await;
    lab.grant(ACCOUNTS, "get", "configmaps").await;
    let grant = lab.grant(ACCOUNTS, "create", "serviceaccounts,serviceaccounts/token").await;
    let (mut hub, calico, other) = (lab.unhurried_hub().await, lab.token("calico").await, lab.token("other").await);
    lab.token("plugin").await;
    lab.admin.create(CONFIG_MAPS, &config_map("a", "1")).await;
    let request = async |hub: &Hub, token: &str| add_on(hub, token, &["plugin-token", "plugin"]).await;
    let used = request(&hub, &calico).await.unwrap();
    for token in [&used, &other] {
        hub.client.bearer(token).get(&at(CONFIG_MAPS, "a")).await.ok();
    }
    let unused = request(&hub, &calico).await.unwrap();
    assert_ne!(used, unused);

    hub.cut(Cut::Refused).await;
    hub.restart().await;
    assert!(request(&hub, &calico).await.unwrap() == unused);
    assert_eq!(hub.client.bearer(&unused).get(&at(CONFIG_MAPS, "a")).await.outcome(), (200, "cache"));
    assert!(request(&hub, &other).await.is_err(), "another caller was given the token");

    hub.heal().await;
    lab.kubectl(&["delete", "clusterrolebinding", &grant]).await;
    until("the right is gone", async || request(&hub, &calico).await.err().filter(|why| why.contains("forbidden")))
        .await;
    hub.cut(Cut::Refused).await;
    assert!(request(&hub, &calico).await.is_err());
}

#[tokio::test]
async fn a_review_gets_the_last_answer_to_the_same_question_from_the_same_caller() {
    let lab = lab_with_client_go().await;
    lab.grant(ACCOUNTS, "create", "tokenreviews.authentication.k8s.io,subjectaccessreviews.authorization.k8s.io").await;
    let (mut hub, proxy) = (lab.unhurried_hub().await, lab.token("rbac-proxy").await);
    let [scraper, dismissed, unseen] =
        [lab.token("scraper").await, lab.token("dismissed").await, lab.token("unseen").await];
    let guard = async |hub: &Hub, token: &str, path: &str| add_on(hub, &proxy, &["guard", token, path]).await;
    let (reviews, in_json) = ("/apis/authentication.k8s.io/v1/tokenreviews", json!({"spec": {"token": scraper}}));
    guard(&hub, &dismissed, "/version").await.unwrap();
    lab.admin.delete("/api/v1/namespaces/default/serviceaccounts/dismissed").await;
    until_eq("the token is void", "unknown", async || guard(&hub, &dismissed, "/version").await.unwrap()).await;
    let of_the_node = hub.client.create(reviews, &in_json).await;

    for is_online in [true, false] {
        for (token, path, expected) in [
            (&scraper, "/version", "system:serviceaccount:default:scraper true"),
            (&scraper, "/metrics", "system:serviceaccount:default:scraper false"),
            (&dismissed, "/version", "unknown"),
        ] {
            assert_eq!(guard(&hub, token, path).await.unwrap(), expected);
        }
        if is_online {
            hub.cut(Cut::Refused).await;
            hub.restart().await;
        }
    }
    assert_eq!(hub.client.create(reviews, &in_json).await["status"], of_the_node["status"]);
    assert_eq!(hub.client.bearer(&proxy).post(reviews, &in_json).await.code, 503, "that was the node's question");
    for (token, path) in [(&unseen, "/version"), (&scraper, "/logs")] {
        assert_has(&guard(&hub, token, path).await.unwrap_err(), &["cannot reach the API server"]);
    }
}

#[tokio::test]
async fn a_pod_that_kubelet_rejected_for_a_device_is_shown_to_it_again_once_the_device_is_there() {
    let lab = Lab::start().await;
    let mut hub = lab.unhurried_hub().await;
    let mut user = pod("user", "n1");
    user["spec"]["containers"][0]["resources"] = json!({"limits": {"vendor.test/gpu": 1}});
    let mut earlier = user.clone();
    earlier["metadata"]["name"] = json!("earlier");
    for pod in [user, earlier, pod("other", "n1")] {
        lab.admin.create(PODS, &pod).await;
    }
    let rejected = json!({"status": {"phase": "Failed", "reason": "UnexpectedAdmissionError"}});
    lab.admin.patch(&format!("{PODS}/earlier/status"), &rejected).await.ok();
    let kubelet = hub.client.header("user-agent", "kubelet/v1.34.3");
    let (_node, _pods) = (kubelet.inform(NODES_OF_N1).await, kubelet.inform(PODS_OF_N1).await);
    hub.cut(Cut::Refused).await;
    let pods = kubelet.inform(PODS_OF_N1).await;
    // The type of the last event of the pod with a device, and the phase that it has.
    let last = async || {
        let event =
            pods.events().into_iter().rfind(|event| event["object"]["metadata"]["name"] == "user").unwrap_or_default();
        json!([event["type"], event["object"]["status"]["phase"]])
    };
    let is_withheld = async || last().await[0] == "DELETED";
    let reject = async |name| kubelet.patch(&format!("{PODS}/{name}/status"), &rejected).await.ok();
    for name in ["earlier", "other", "user"] {
        reject(name).await;
    }
    until_eq("the pod is withheld", true, is_withheld).await;
    assert_eq!(kubelet.get(PODS_OF_N1).await.names(), ["earlier", "other"]);
    assert_eq!(hub.client.get(PODS_OF_N1).await.names(), ["earlier", "other", "user"]);

    let allocatable = json!({"status": {"allocatable": {"vendor.test/gpu": "1"}}});
    kubelet.patch(&at(OWN_NODE, "status"), &allocatable).await.ok();
    until_eq("kubelet is given the pod as the cloud has it", json!(["ADDED", "Pending"]), last).await;
    reject("user").await;
    until_eq("the pod is withheld again", true, is_withheld).await;
    hub.until_status("/retrying/0/what", "start the pod default/user").await;
    hub.heal().await;
    until_eq("online it is the cloud's to replace", false, is_withheld).await;
    hub.until_status("/retrying", json!([])).await;
}

#[tokio::test]
async fn a_create_gets_a_409_offline_only_while_the_object_is_known_to_exist() {
    let lab = Lab::start().await;
    lab.define("widgets", "Widget", "WidgetList").await;
    lab.grant(ACCOUNTS, "get,list,watch,create", "widgets.example.test").await;
    let mut hub = lab.unhurried_hub().await;
    let [operator, other] =
        [lab.token("operator").await, lab.token("other").await].map(|token| hub.client.bearer(&token));
    for name in ["stays", "goes"] {
        lab.admin.create(WIDGETS, &widget(name)).await;
        operator.get(&at(WIDGETS, name)).await.ok();
    }
    other.get("/version").await.ok();
    let widgets = operator.inform(WIDGETS).await;
    lab.admin.delete(&at(WIDGETS, "goes")).await;
    widgets.until_story(&["DELETED goes"]).await;
    hub.cut(Cut::Refused).await;
    for (client, name, code) in [(&operator, "stays", 409), (&operator, "goes", 503), (&other, "stays", 503)] {
        assert_eq!(client.post(WIDGETS, &widget(name)).await.code, code, "{name}");
    }
}
