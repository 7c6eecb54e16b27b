//! What add-ons that the lab cannot run ask as they start, read from their source. Each request is made online, and
//! again after an offline restart. `docs/add-ons.md` names the versions.

use serde_json::{Value, json};

use lab::{
    Lab, assert_has,
    client::{Client, PROTOBUF, with},
    hub::Hub,
    link::Cut,
    objects::*,
    until, until_eq,
};

const CALICO: &str = "/apis/crd.projectcalico.org/v1";
const CILIUM: &str = "/apis/cilium.io/v2";
const NETWORKS: &str = "/apis/k8s.cni.cncf.io/v1";
const METALLB: &str = "/apis/metallb.io/v1beta1";
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/default/leases";
const OWN_NODE: &str = "/api/v1/nodes/n1";
const OWN_POD: &str = "/api/v1/namespaces/default/pods/p";

enum Step {
    Get(String),
    /// A list, and a watch from it.
    Inform(String),
    /// A watch with neither a list nor a version.
    Watch(String),
    Post(String, Value),
    Patch(String, Value),
    /// A get, and an update with one more annotation.
    Update(String),
    /// A write that only the cloud can take.
    Refused(Box<Step>),
}
use Step::*;

fn refused(step: Step) -> Step {
    Refused(step.into())
}

fn gets<const N: usize>(prefix: &str, paths: [&str; N]) -> [Step; N] {
    paths.map(|path| Get(format!("{prefix}/{path}")))
}

fn informs(prefix: &str, plurals: &str) -> Vec<Step> {
    plurals.split(' ').map(|plural| Inform(format!("{prefix}/{plural}"))).collect()
}

fn custom(prefix: &str, kind: &str, name: &str) -> Value {
    json!({"apiVersion": prefix.trim_start_matches("/apis/"), "kind": kind, "metadata": {"name": name}})
}

fn calico_node() -> Vec<Step> {
    let condition = json!({"type": "NetworkUnavailable", "status": "False", "reason": "CalicoIsUp"});
    let token = json!({"spec": {"expirationSeconds": 86400}});
    let mut steps = vec![Post("/api/v1/namespaces/default/serviceaccounts/calico-cni-plugin/token".into(), token)];
    steps.extend(gets("/api/v1", ["nodes/foo", "nodes/n1", "nodes/n1?timeout=2s"]));
    steps.extend(gets(
        "/api/v1/namespaces/kube-system/configmaps",
        ["kubeadm-config?timeout=2s", "full-cluster-state?timeout=2s"],
    ));
    steps.extend(gets(CALICO, ["clusterinformations/default", "ippools", "felixconfigurations/default"]));
    steps.push(Get(format!("{CALICO}/blockaffinities?labelSelector=!projectcalico.org/affinity-type")));
    steps.push(Post(format!("{CALICO}/tiers"), custom(CALICO, "Tier", "default")));
    steps.extend(informs("/api/v1", "nodes pods namespaces serviceaccounts services"));
    steps.extend([Inform(ALL_SLICES.into()), Inform("/apis/networking.k8s.io/v1/networkpolicies".into())]);
    steps.push(Patch(format!("{OWN_NODE}/status?timeout=2s"), json!({"status": {"conditions": [condition]}})));
    steps
}

/// One sandbox. The last step is calico-ipam's, which `host-local` does without.
fn calico_plugin() -> Vec<Step> {
    let mut steps = vec![Get(format!("{CALICO}/clusterinformations/default"))];
    steps.extend(gets("/api/v1", ["namespaces/default/pods/p", "namespaces/default", "nodes/n1"]));
    let address = json!({"metadata": {"annotations": {"cni.projectcalico.org/podIP": format!("10.0.0.{}/32", fastrand::u8(..))}}});
    steps.push(Patch(format!("{OWN_POD}/status"), address));
    let handle = custom(CALICO, "IPAMHandle", &format!("sandbox-{}", fastrand::u32(..)));
    steps.push(refused(Post(format!("{CALICO}/ipamhandles"), handle)));
    steps
}

fn cilium() -> Vec<Step> {
    let mut steps = Vec::from(gets(
        "",
        ["api/v1/namespaces/kube-system", "version", "api/v1/namespaces/default/configmaps/cilium-config"],
    ));
    steps.extend(informs("/api/v1", "namespaces services nodes?fieldSelector=metadata.name%3Dn1"));
    steps.extend([DEFINITIONS, PODS_OF_N1, ALL_SLICES].map(|uri| Inform(uri.into())));
    steps.extend(informs(CILIUM, "ciliumnodes ciliumidentities"));
    steps.push(refused(Update(format!("{CILIUM}/ciliumnodes/n1"))));
    let identity = custom(CILIUM, "CiliumIdentity", &fastrand::u32(..).to_string());
    steps.push(refused(Post(format!("{CILIUM}/ciliumidentities"), identity)));
    steps
}

fn multus() -> Vec<Step> {
    let definitions = format!("{NETWORKS}/network-attachment-definitions");
    vec![
        Inform(PODS_OF_N1.into()),
        Inform(definitions),
        Get(with(OWN_POD, "timeout=1m0s")),
        Update(format!("{OWN_POD}/status")),
    ]
}

fn metallb() -> Vec<Step> {
    let mut steps = Vec::from(gets("", ["api", "apis", "apis/metallb.io/v1beta1"]));
    steps.extend([Get(OWN_POD.into()), Get(with(PODS, "labelSelector=app%3Dmetallb,component%3Dspeaker"))]);
    steps.extend([SECRETS, CONFIG_MAPS].map(|uri| Inform(with(uri, "fieldSelector=metadata.namespace%3Ddefault"))));
    steps.extend(informs("/api/v1", "nodes namespaces services"));
    steps.extend([Inform(ALL_SLICES.into()), Inform(format!("{METALLB}/ipaddresspools"))]);
    let status = custom(METALLB, "ServiceL2Status", &format!("l2-{}", fastrand::u32(..)));
    steps.push(refused(Post(format!("{METALLB}/servicel2statuses"), status)));
    steps
}

fn kube_vip() -> Vec<Step> {
    let slices = with(SLICES, "labelSelector=kubernetes.io/service-name%3Dweb");
    vec![Watch(ALL_SERVICES.into()), Watch(slices), refused(Get(format!("{LEASES}/plndr-svcs-lock?timeout=10s")))]
}

/// By service account. node-local-dns makes no request.
fn add_ons() -> [(&'static str, Vec<Step>); 6] {
    [
        ("calico-node", calico_node()),
        ("calico-cni-plugin", calico_plugin()),
        ("cilium", cilium()),
        ("multus", multus()),
        ("speaker", metallb()),
        ("kube-vip", kube_vip()),
    ]
}

async fn install_kinds(lab: &Lab) {
    let kinds = [
        (CALICO, "ClusterInformation IPPool FelixConfiguration BlockAffinity Tier IPAMHandle"),
        (CILIUM, "CiliumNode CiliumIdentity"),
        (NETWORKS, "NetworkAttachmentDefinition"),
        (METALLB, "IPAddressPool ServiceL2Status"),
    ];
    for (prefix, kind) in kinds.iter().flat_map(|(prefix, kinds)| kinds.split(' ').map(move |kind| (prefix, kind))) {
        let plural = match kind.to_lowercase() {
            _ if *prefix == NETWORKS => "network-attachment-definitions".into(),
            name if name.ends_with('s') => name + "es",
            name => name.strip_suffix('y').map_or(format!("{name}s"), |stem| format!("{stem}ies")),
        };
        let (group, version) = prefix.trim_start_matches("/apis/").split_once('/').unwrap();
        let schema = json!({"openAPIV3Schema": {"type": "object"}});
        let spec = json!({"group": group, "scope": "Cluster", "names": {"plural": plural, "kind": kind},
            "versions": [{"name": version, "served": true, "storage": true, "schema": schema}]});
        lab.admin.create(DEFINITIONS, &json!({"metadata": {"name": format!("{plural}.{group}")}, "spec": spec})).await;
        until_eq("it is served", 200, async || {
            lab.admin.get(&format!("{prefix}/{plural}?resourceVersion=0")).await.code
        })
        .await;
    }
    for (prefix, plural, kind, name) in [
        (CALICO, "clusterinformations", "ClusterInformation", "default"),
        (CALICO, "tiers", "Tier", "default"),
        (CILIUM, "ciliumnodes", "CiliumNode", "n1"),
    ] {
        lab.admin.create(&format!("{prefix}/{plural}"), &custom(prefix, kind, name)).await;
    }
}

/// The status code, and the text of an error.
async fn make(client: &Client, step: &Step) -> (u16, String) {
    let reply = match step {
        Get(uri) => client.accept(&format!("{PROTOBUF},application/json")).get(uri).await,
        Inform(uri) => return (if client.inform(uri).await.is_open() { 200 } else { 0 }, String::new()),
        Watch(uri) => return (if client.watch(uri).await.is_open() { 200 } else { 0 }, String::new()),
        Post(uri, body) => client.post(uri, body).await,
        Patch(uri, body) => client.patch(uri, body).await,
        Update(uri) => {
            let mut object = client.get(uri.trim_end_matches("/status")).await.ok();
            object["metadata"]["annotations"]["changed"] = json!(fastrand::u32(..).to_string());
            client.put(uri, &object).await
        }
        Refused(step) => return Box::pin(make(client, step)).await,
    };
    (reply.code, reply.text())
}

async fn until_collected(hub: &mut Hub, client: &Client) {
    client.inform(CONFIG_MAPS).await;
    hub.flags.extend(["--cache-unused-for=1s".into(), "--v=4".into()]);
    hub.restart().await;
    until("what nobody needs is collected", async || hub.log().contains("collected").then_some(())).await;
}

#[tokio::test]
async fn each_add_on_gets_offline_what_it_got_online_or_a_503_that_names_the_request() {
    let lab = Lab::start().await;
    install_kinds(&lab).await;
    let everything = ["--clusterrole=cluster-admin", "--group=system:serviceaccounts:default"];
    lab.kubectl(&[&["create", "clusterrolebinding", "add-ons"], &everything[..]].concat()).await;
    lab.admin.create(PODS, &pod("p", "n1")).await;
    let (mut hub, mut clients, mut online) = (lab.unhurried_hub().await, Vec::new(), Vec::new());
    for (account, _) in add_ons() {
        clients.push(hub.client.bearer(&lab.token(account).await));
        let mut own = pod(account, "n1");
        own["spec"]["serviceAccountName"] = json!(account);
        // No pod runs under the account of Calico's plugin.
        if account != "calico-cni-plugin" {
            lab.admin.create(PODS, &own).await;
        }
    }
    for uri in [PODS_OF_N1, "/api/v1/nodes?fieldSelector=metadata.name%3Dn1"] {
        hub.client.inform(uri).await;
    }
    for ((account, steps), client) in add_ons().iter().zip(&clients) {
        for step in steps {
            let (code, text) = make(client, step).await;
            assert!([200, 201, 404, 409].contains(&code), "{account}: {text}");
            online.push(code);
        }
    }
    let stranger = hub.client.bearer(&lab.token("stranger").await);
    stranger.get(OWN_NODE).await.ok();
    // Its data is the newest, so once that has been collected, so has all that would be.
    until_collected(&mut hub, &stranger).await;

    hub.cut(Cut::Refused).await;
    hub.restart().await;
    assert_eq!(stranger.get(OWN_NODE).await.code, 503);
    let mut online = online.into_iter();
    for ((account, steps), client) in add_ons().iter().zip(&clients) {
        for (step, code_online) in steps.iter().zip(&mut online) {
            let (code, text) = make(client, step).await;
            let Refused(step) = step else {
                assert_eq!(code, code_online, "{account}: {text}");
                continue;
            };
            let (Get(uri) | Post(uri, _) | Update(uri)) = &**step else { unreachable!() };
            assert_eq!(code, 503, "{account}: {text}");
            assert_has(&text, &[uri.split('?').next().unwrap()]);
        }
    }
}
