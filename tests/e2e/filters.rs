//! The filters that need no pod-facing address. The others are in the tier with real nodes.

use serde_json::{Value, json};

use lab::{
    Lab, POOL,
    client::{Client, Watch, name, version, with},
    go::{client_go, decoded},
    link::Cut,
    objects::*,
    until_eq,
};

const ENDPOINTS: &str = "/api/v1/namespaces/default/endpoints";
const TOPOLOGY: &str = "openyurt.io/topologyKeys";
const SETTINGS: &str = "/api/v1/namespaces/kube-system/configmaps";

/// Building it blocks the test's thread, and with that every link, so it comes before any hub.
async fn lab_with_decoder() -> Lab {
    client_go();
    Lab::start().await
}

/// The Service `web`, with an endpoint 10.0.0.<n> on each of n1 to n3, and 10.0.0.4 on no node.
async fn web(lab: &Lab) {
    let nodes = [Some("n1"), Some("n2"), Some("n3"), None].into_iter().zip(1..);
    let mut slice = slice("web", "");
    slice["metadata"]["labels"] = json!({"kubernetes.io/service-name": "web"});
    slice["endpoints"] =
        nodes.clone().map(|(node, n)| json!({"addresses": [format!("10.0.0.{n}")], "nodeName": node})).collect();
    let addresses = Vec::from_iter(nodes.map(|(node, n)| json!({"ip": format!("10.0.0.{n}"), "nodeName": node})));
    let subsets = json!([
        {"addresses": addresses[..1], "notReadyAddresses": addresses[1..3], "ports": [{"port": 80}]},
        {"addresses": addresses[3..], "ports": [{"port": 81}]},
    ]);
    lab.admin.create(SERVICES, &service("web")).await;
    lab.admin.create(SLICES, &slice).await;
    lab.admin.create(ENDPOINTS, &json!({"metadata": {"name": "web"}, "subsets": subsets})).await;
}

async fn annotate(lab: &Lab, service: &str, key: &str, value: Option<&str>) {
    lab.admin.patch(&at(SERVICES, service), &json!({"metadata": {"annotations": {key: value}}})).await.ok();
}

/// The last digit of each address of 10.0.0.0/24.
fn hosts(objects: &Value) -> String {
    objects.to_string().split("\"10.0.0.").skip(1).map(|rest| &rest[..1]).collect()
}

async fn until_hosts(watches: &[&Watch], expected: &str) {
    for watch in watches {
        until_eq("the watch shows these endpoints", expected, async || {
            assert!(watch.is_open());
            hosts(&json!(watch.state()))
        })
        .await;
    }
}

fn agent(client: &Client, name: &str) -> Client {
    client.header("user-agent", &format!("{name}/v1.34.3 (linux/amd64)"))
}

#[tokio::test]
async fn topology_follows_annotations_and_members_on_open_watches() {
    let lab = lab_with_decoder().await;
    let mut hub = lab.unhurried_hub().await;
    lab.admin.create("/api/v1/nodes", &node("n2")).await;
    lab.admin.create("/api/v1/nodes", &json!({"metadata": {"name": "n3"}})).await;
    web(&lab).await;
    let (proxy, other) = (agent(&hub.client, "kube-proxy"), agent(&hub.client, "Ingress"));
    let (slices, endpoints) = (proxy.inform(SLICES).await, proxy.inform(ENDPOINTS).await);
    let (streaming, unfiltered) = (proxy.watch(&with(SLICES, STREAMING)).await, other.inform(SLICES).await);
    let forwarded = proxy.watch(&with(SLICES, "unknown=1")).await;
    let expect = async |expected: &str| {
        until_hosts(&[&slices, &endpoints, &streaming], expected).await;
        for uri in [SLICES, ENDPOINTS].into_iter().flat_map(|uri| [uri.into(), with(uri, "resourceVersion=0")]) {
            assert_eq!(hosts(&decoded(&proxy, &uri).await), expected, "{uri}");
        }
    };
    expect("1234").await;
    until_hosts(&[&forwarded], "1234").await;
    assert_eq!(hub.status().await["membership"]["state"], "unused");

    annotate(&lab, "web", TOPOLOGY, Some("kubernetes.io/hostname")).await;
    expect("1").await;
    let (k3s, as_kube_proxy) = (agent(&hub.client, "k3s"), "labelSelector=%21service.kubernetes.io%2Fheadless");
    assert_eq!(hosts(&decoded(&k3s, &with(SLICES, as_kube_proxy)).await), "1");
    assert_eq!(hosts(&decoded(&k3s, SLICES).await), "1234");
    assert_eq!(slices.events().last().unwrap()["type"], "BOOKMARK");
    assert!(forwarded.ended().await && forwarded.events().last().unwrap()["object"]["code"] == 410);
    until_hosts(&[&proxy.watch(&with(SLICES, "unknown=1")).await], "1").await;
    annotate(&lab, "web", TOPOLOGY, Some("openyurt.io/nodepool")).await;
    expect("12").await;
    lab.admin.label("/api/v1/nodes/n3", POOL_LABEL, POOL).await;
    expect("123").await;
    assert_eq!(hub.status().await["membership"], json!({"source": POOL_LABEL, "state": "current"}));
    lab.admin.label(&at(SLICES, "web"), "changed", "yes").await;
    until_eq("the change arrives", true, async || json!(slices.state()).to_string().contains("changed")).await;
    until_hosts(&[&slices], "123").await;

    // Everything else about the slice is the API server's.
    let mut truth = lab.admin.get(&at(SLICES, "web")).await.ok();
    truth["endpoints"].as_array_mut().unwrap().pop();
    truth.as_object_mut().unwrap().retain(|field, _| !["kind", "apiVersion"].contains(&&**field));
    assert_eq!(proxy.get(SLICES).await.ok()["items"][0], truth);

    until_hosts(&[&unfiltered], "1234").await;
    let settings = json!({"metadata": {"name": "yurt-hub-cfg"}, "data": {"servicetopology": "x, ingress"}});
    lab.admin.create(SETTINGS, &settings).await;
    until_hosts(&[&unfiltered], "123").await;
    lab.admin.delete(&at(SETTINGS, "yurt-hub-cfg")).await;
    until_hosts(&[&unfiltered], "1234").await;

    // A client lists, and watches only after the hub has restarted and the annotation has gone.
    let listed = version(&proxy.get(&with(SLICES, "resourceVersion=0")).await.ok());
    hub.cut(Cut::Refused).await;
    hub.restart().await;
    assert_eq!(hosts(&proxy.get(SLICES).await.ok()), "123");
    hub.until_status("/membership/state", "remembered").await;
    annotate(&lab, "web", TOPOLOGY, None).await;
    hub.heal().await;
    until_eq("lists are whole again", "1234", async || hosts(&proxy.get(SLICES).await.ok())).await;
    let resumed = proxy.watch(&with(SLICES, &format!("resourceVersion={listed}"))).await;
    resumed.until_story(&["MODIFIED web"]).await;
    assert_eq!(hosts(&json!(resumed.events())), "1234");
}

#[tokio::test]
async fn members_come_from_node_buckets_and_unknown_ones_leave_this_node_alone() {
    let lab = Lab::stock(None).await;
    lab.grant("system:nodes", "list,watch", "endpointslices.discovery.k8s.io").await;
    let mut hub = lab.unhurried_hub().await;
    web(&lab).await;
    annotate(&lab, "web", TOPOLOGY, Some("kubernetes.io/zone")).await;
    let proxy = agent(&hub.client, "coredns");
    assert_eq!(hosts(&proxy.get(SLICES).await.ok()), "1");
    hub.until_status("/membership/state", "unknown").await;

    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let definition = json!({"metadata": {"name": "nodebuckets.apps.openyurt.io"}, "spec": {
        "group": "apps.openyurt.io", "scope": "Cluster", "names": {"plural": "nodebuckets", "kind": "NodeBucket"},
        "versions": [{"name": "v1alpha1", "served": true, "storage": true, "schema": schema}],
    }});
    lab.admin.create(DEFINITIONS, &definition).await;
    lab.apply_rbac().await;
    let buckets = "/apis/apps.openyurt.io/v1alpha1/nodebuckets";
    for (name, pool, nodes) in
        [("a", POOL, json!([{"name": "n3"}])), ("b", POOL, Value::Null), ("c", "other", json!([{"name": "n2"}]))]
    {
        let bucket = json!({"apiVersion": "apps.openyurt.io/v1alpha1", "kind": "NodeBucket",
            "metadata": {"name": name, "labels": {"openyurt.io/pool-name": pool}}, "nodes": nodes});
        until_eq("the bucket exists", 201, async || lab.admin.post(buckets, &bucket).await.code).await;
    }
    // The pool's name now comes from the Node's label.
    hub.flags.retain(|flag| !flag.starts_with("--nodepool-name"));
    hub.restart().await;
    let watch = proxy.inform(SLICES).await;
    until_hosts(&[&watch], "13").await;
    hub.until_status("/membership/source", "NodeBucket").await;
    lab.admin.label(&at(buckets, "c"), "openyurt.io/pool-name", POOL).await;
    until_hosts(&[&watch], "123").await;
    lab.admin.label("/api/v1/nodes/n1", POOL_LABEL, "alone").await;
    until_hosts(&[&watch], "1").await;

    for flag in [
        "--disabled-resource-filters=servicetopology",
        "--disabled-resource-filters=*",
        "--enable-resource-filter=false",
    ] {
        hub.flags.push(flag.into());
        hub.restart().await;
        assert_eq!(hosts(&proxy.get(SLICES).await.ok()), "1234", "{flag}");
        hub.flags.pop();
    }
}

#[tokio::test]
async fn hidden_services_leave_and_return_as_events() {
    let lab = lab_with_decoder().await;
    let hub = lab.unhurried_hub().await;
    for (name, service_type) in [("balanced", "LoadBalancer"), ("ported", "NodePort")] {
        let mut service = service(name);
        service["spec"]["type"] = json!(service_type);
        lab.admin.create(SERVICES, &service).await;
    }
    lab.admin.create("/api/v1/namespaces/kube-system/services", &service("x-tunnel-server-internal-svc")).await;
    let (proxy, kubelet) = (agent(&hub.client, "kube-proxy"), agent(&hub.client, "kubelet"));
    let (held, whole) = (proxy.inform(ALL_SERVICES).await, kubelet.inform(ALL_SERVICES).await);
    let from = version(&lab.admin.get(ALL_SERVICES).await.ok());
    let forwarded = proxy.watch(&with(ALL_SERVICES, &format!("unknown=1&resourceVersion={from}"))).await;

    annotate(&lab, "balanced", "svc.openyurt.io/discard", Some("true")).await;
    annotate(&lab, "ported", "nodeport.openyurt.io/listen", Some("*,-site-a")).await;
    held.until_story(&["DELETED balanced", "DELETED ported"]).await;
    forwarded.until_story(&["DELETED balanced", "DELETED ported"]).await;
    for uri in [ALL_SERVICES.into(), with(ALL_SERVICES, "resourceVersion=0")] {
        assert_eq!(Vec::from_iter(decoded(&proxy, &uri).await.as_array().unwrap().iter().map(name)), ["kubernetes"]);
    }
    lab.admin.delete(&at(SERVICES, "balanced")).await;
    annotate(&lab, "ported", "nodeport.openyurt.io/listen", Some(POOL)).await;
    held.until_story(&["DELETED balanced", "DELETED ported", "ADDED ported"]).await;

    // On loopback no pod could reach the hub, so kubelet gets the real address.
    hub.until_status("/pods/certificate", "local").await;
    whole.until_equal_to(&lab.admin).await;
    assert_eq!(hub.status().await["filters"], json!(["discardcloudservice", "nodeportisolation", "servicetopology"]));
}
