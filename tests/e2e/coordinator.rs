//! The built-in coordinator, as its clients see it.

use serde_json::json;

use lab::{
    Lab, POOL,
    client::{Client, PROTOBUF, version, with},
    hub::until_settled,
    link::Cut,
    objects::*,
    pki::Pki,
    process, until_eq,
};

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases";

fn as_node(lab: &Lab, name: &str) -> Client {
    Client::tls((lab.host(11), 10270).into(), Some(&lab.pki.node(name)))
}

#[tokio::test]
async fn only_members_are_served_by_the_strongest_source_of_membership() {
    let lab = Lab::start().await;
    let weak = |name| json!({"metadata": {"name": name, "labels": {"apps.openyurt.io/nodepool": POOL}}});
    for name in ["n1", "weak"] {
        lab.admin.create("/api/v1/nodes", &weak(name)).await;
    }
    let mut hub = lab.hub(1);
    hub.join(hub.ip);
    hub.start().await;
    let admitted = async || {
        let mut admitted = Vec::new();
        for name in ["weak", "strong", "listed"] {
            let code = as_node(&lab, name).get(LEASES).await.code;
            assert!([200, 403].contains(&code));
            admitted.extend((code == 200).then_some(name));
        }
        admitted
    };
    until_eq("the weak label counts", ["weak"], admitted).await;
    let watch = as_node(&lab, "weak").watch(LEASES).await;
    lab.admin.create("/api/v1/nodes", &node("strong")).await;
    assert!(watch.ended().await);
    until_eq("the restricted label outranks it", ["strong"], admitted).await;
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let definition = json!({
        "metadata": {"name": "nodepools.apps.openyurt.io"},
        "spec": {
            "group": "apps.openyurt.io", "scope": "Cluster", "names": {"plural": "nodepools", "kind": "NodePool"},
            "versions": [{"name": "v1beta2", "served": true, "storage": true, "schema": schema}],
        },
    });
    lab.admin.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", &definition).await;
    let pool = json!({"apiVersion": "apps.openyurt.io/v1beta2", "kind": "NodePool", "metadata": {"name": POOL}, "status": {"nodes": ["listed"]}});
    until_eq("the NodePool exists", 201, async || {
        lab.admin.post("/apis/apps.openyurt.io/v1beta2/nodepools", &pool).await.code
    })
    .await;
    until_eq("the NodePool outranks both", ["listed"], admitted).await;

    let elsewhere = tempfile::TempDir::new().unwrap();
    let strangers = [
        Some(lab.path("admin.pem")),
        Some(lab.pki.user("posing", "system:node:listed", "others")),
        Some(Pki::new(elsewhere.path()).node("listed")),
    ];
    assert_eq!(Client::tls((hub.ip, 10270).into(), None).bearer("x").get(LEASES).await.code, 403);
    for certificate in strangers {
        assert!(
            Client::tls((hub.ip, 10270).into(), certificate.as_deref()).bearer("x").try_get(LEASES).await.is_err(),
            "{certificate:?}"
        );
    }

    // Nor does a hub trust a coordinator that is no member of its own pool.
    let mut outsider = lab.hub(2);
    outsider.join(hub.ip);
    outsider.flags.push("--pool-members=n2,n3".into());
    hub.flags.push("--pool-members=n1,n2".into());
    hub.restart().await;
    outsider.start().await;
    outsider.until_status("/role", "Pending").await;
    until_eq("it says why", true, async || outsider.log().contains("is not a member")).await;
    assert_eq!(outsider.status().await["role"], "Pending");
}

/// Run on each back end.
pub async fn leases_compare_and_swap_and_data_is_written_only_by_its_owner(lab: &Lab, storage: Vec<String>) {
    let [mut leader, mut follower, _] = lab.pool(1).await;
    leader.flags.extend(storage);
    lab.admin.create(PODS, &pod("p", "n2")).await;
    lab.admin.create(SERVICES, &service("web")).await;
    leader.start().await;
    until_settled(&[&leader]).await;
    follower.start().await;
    until_settled(&[&leader, &follower]).await;
    let member = as_node(lab, "n3");

    assert_eq!(member.get(LEASES).await.names(), ["leader-informer-sync", "yurthub"]);
    let (lock, watch) = (at(LEASES, "lock"), member.watch(&with(LEASES, "fieldSelector=metadata.name%3Dlock")).await);
    let mut lease =
        member.create(LEASES, &json!({"metadata": {"name": "lock"}, "spec": {"holderIdentity": "a"}})).await;
    assert_eq!(member.post(LEASES, &lease).await.json()["reason"], "AlreadyExists");
    lease["spec"]["holderIdentity"] = json!("b");
    assert!(version(&member.put(&lock, &lease).await.ok()) > version(&lease));
    assert_eq!(member.put(&lock, &lease).await.json()["reason"], "Conflict");
    let encoded = member.accept(PROTOBUF).get(&lock).await.body;
    assert_eq!(
        member.header("content-type", PROTOBUF).send("PUT", &lock, encoded).await.ok()["spec"]["holderIdentity"],
        "b"
    );
    for malformed in
        [json!([]), json!({"metadata": 1}), json!({"metadata": {"name": "x"}, "spec": {"renewTime": "soon"}})]
    {
        assert_eq!(member.post(LEASES, &malformed).await.code, 400, "{malformed}");
    }
    member.delete(&lock).await;
    watch.until_story(&["ADDED lock", "MODIFIED lock", "MODIFIED lock", "DELETED lock"]).await;

    // The leader creates the sync Lease again if it goes, and renews it.
    let sync = at(LEASES, "leader-informer-sync");
    assert_eq!(member.send("DELETE", &sync, "").await.code, 403);
    let renewals = member.inform(&with(LEASES, "fieldSelector=metadata.name%3Dleader-informer-sync")).await;
    as_node(lab, "n1").delete(&sync).await;
    until_eq("the sync Lease is back and renewed", true, async || {
        renewals.story().ends_with(&["ADDED", "MODIFIED"].map(|change| format!("{change} leader-informer-sync")))
    })
    .await;

    assert_eq!(member.get(ALL_SERVICES).await.ok()["items"], lab.admin.get(ALL_SERVICES).await.ok()["items"]);
    assert_eq!(member.post(SERVICES, &service("x")).await.code, 405);
    assert_eq!(member.get(SECRETS).await.code, 503);
    let (services, pods) = (member.get(ALL_SERVICES).await.ok(), member.get("/api/v1/pods").await.ok());
    assert_eq!(member.put("/poolhub/v1/mirror?resource=/v1/services", &services).await.code, 403);
    assert_eq!(member.put("/poolhub/v1/upload?resource=/v1/pods", &pods).await.code, 403);

    // Uploads follow the overlay, with or without an uplink.
    assert_eq!(member.get("/api/v1/nodes").await.names(), ["n1", "n2"]);
    let uploads = member.inform("/api/v1/pods").await;
    uploads.until_equal_to(&lab.admin).await;
    follower.cut(Cut::Refused).await;
    follower.client.patch(&at(PODS, "p/status"), &json!({"status": {"podIP": "10.0.0.9"}})).await.ok();
    until_eq("the new address is uploaded", "10.0.0.9", async || {
        uploads.state().pop_first().unwrap().1["status"]["podIP"].clone()
    })
    .await;
    follower.heal().await;
    lab.admin.delete(&at(PODS, "p")).await;
    uploads.until_equal_to(&lab.admin).await;

    let pem = lab.path("n3.pem").display().to_string();
    let flags = format!(
        "--server=https://{} --insecure-skip-tls-verify --client-certificate={pem} --client-key={pem}",
        member.address
    );
    let arguments =
        Vec::from_iter(flags.split(' ').chain(["get", "nodes,svc,endpointslices,leases", "-A", "-o", "name"]));
    let listed = process::kubectl("/dev/null".as_ref(), &arguments).await.unwrap();
    assert!(
        ["node/n2", "service/web", "lease.coordination.k8s.io/yurthub"].iter().all(|name| listed.contains(name)),
        "{listed}"
    );
}
