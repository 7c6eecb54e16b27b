use serde_json::{Value, json};

use super::*;
use crate::api::{Encoding, Format, Kind};
use service_topology::Topology;

const UNKNOWN_PROTOBUF: &[u8] = b"\xfa\x3e\x05newer";
const UNKNOWN_JSON: &str = r#""newer":{"html":"\u003cb\u003e","exact":1.50}"#;

fn inputs() -> Inputs {
    Inputs {
        enabled: names().into_iter().map(Into::into).collect(),
        node: "n1".into(),
        pool: "a".into(),
        members: Arc::new(["n2".into()].into()),
        topology: Arc::new([("default/web".into(), Topology::Pool), ("default/local".into(), Topology::Node)].into()),
        route: Some(PodRoute { address: "169.254.2.1:10268".parse().unwrap(), local_ca: None, is_local: false }),
        ..Inputs::default()
    }
}

fn chain(inputs: Inputs, agent: &str, resource: Resource) -> Arc<Chain> {
    Selector::new(agent, &resource, Verb::List, "").unwrap().chain(&inputs.into())
}

#[test]
fn k3s_gets_the_filters_of_the_program_that_is_asking_and_those_set_for_its_own_name() {
    let chosen = |inputs: &Inputs, agent, resource: &Resource, labels| {
        let selector = Selector::new(agent, resource, Verb::Watch, labels).unwrap();
        Vec::from_iter(selector.chosen(inputs).map(|spec| spec.name))
    };
    let (k3s, slices, mut inputs) = ("k3s/v1.34.3+k3s1 (linux/amd64)", Resource::endpoint_slices(), inputs());
    for (program, resource, labels) in [
        ("kubelet", Resource::services(), ""),
        ("kubelet", Resource::pods(), ""),
        ("kube-proxy", Resource::services(), "!service.kubernetes.io/service-proxy-name"),
        ("kube-proxy", slices.clone(), "!service.kubernetes.io/headless"),
    ] {
        assert!(!chosen(&inputs, k3s, &resource, labels).is_empty());
        assert_eq!(chosen(&inputs, k3s, &resource, labels), chosen(&inputs, program, &resource, labels));
    }
    // A search for the API servers themselves must not find the hub.
    assert_eq!(chosen(&inputs, k3s, &slices, "kubernetes.io/service-name=kubernetes"), [""; 0]);
    inputs.agents.insert("servicetopology".into(), ["k3s".into()].into());
    assert_eq!(chosen(&inputs, k3s, &slices, ""), ["servicetopology"]);
}

/// The object in both encodings, each ending with a field that this build does not know.
fn encodings(kind: &Kind, object: &Value) -> [(Format, Object); 2] {
    let protobuf = Format::new(Encoding::Protobuf, kind.clone());
    let wire = protobuf.item(&Object::from_json(object).unwrap(), Encoding::Protobuf).unwrap();
    let json = format!("{},{UNKNOWN_JSON}}}", object.to_string().strip_suffix('}').unwrap());
    [
        (protobuf, Object::from_item(Encoding::Protobuf, &[&wire, UNKNOWN_PROTOBUF].concat()).unwrap()),
        (Format::new(Encoding::Json, kind.clone()), Object::from_item(Encoding::Json, json.as_bytes()).unwrap()),
    ]
}

/// Both encodings must come out as exactly the bytes of `expected`.
fn check(chain: &Chain, kind: &Kind, given: &Value, expected: Option<&Value>) {
    let expected = expected.map_or([None, None], |object| encodings(kind, object).map(|(_, object)| Some(object)));
    for ((_, given), expected) in encodings(kind, given).iter().zip(expected) {
        assert_eq!(chain.try_show(given).unwrap().as_ref().map(Object::bytes), expected.as_ref().map(Object::bytes));
    }
}

fn slice_kind() -> Kind {
    Kind::new("discovery.k8s.io/v1", "EndpointSlice")
}

fn slice(service: &str, nodes: &[Option<&str>]) -> Value {
    let endpoints = Vec::from_iter(nodes.iter().map(|node| json!({"addresses": ["10.0.0.1"], "nodeName": node})));
    let labels = json!({"kubernetes.io/service-name": service});
    json!({"metadata": {"name": service, "namespace": "default", "labels": labels}, "addressType": "IPv4", "endpoints": endpoints})
}

#[test]
fn topology_keeps_this_node_or_pool_and_every_other_byte() {
    let (proxy, all) =
        (chain(inputs(), "Kube-Proxy/v1", Resource::endpoint_slices()), [Some("n1"), None, Some("n2"), Some("n3")]);
    for (service, kept) in [("web", &[Some("n1"), Some("n2")][..]), ("local", &[Some("n1")]), ("other", &all)] {
        check(&proxy, &slice_kind(), &slice(service, &all), Some(&slice(service, kept)));
    }
    check(&proxy, &slice_kind(), &slice("web", &[Some("n3")]), Some(&slice("web", &[])));
    assert!(chain(inputs(), "kubectl/v1", Resource::endpoint_slices()).is_empty());
}

#[test]
fn services_are_hidden_by_annotation_type_and_pool() {
    let (proxy, kind) = (chain(inputs(), "kube-proxy", Resource::services()), Kind::new("v1", "Service"));
    let (discard, listen) = ("svc.openyurt.io/discard", "nodeport.openyurt.io/listen");
    for (key, value, service_type, shown) in [
        (discard, "true", "LoadBalancer", false),
        (discard, "true", "NodePort", true),
        (discard, "false", "LoadBalancer", true),
        (listen, "b, a", "NodePort", true),
        (listen, "*", "NodePort", true),
        (listen, "a,-a", "NodePort", true),
        (listen, "-a,a,*", "NodePort", false),
        (listen, "*,-a", "LoadBalancer", false),
        (listen, "-b", "NodePort", false),
        (listen, "", "NodePort", false),
        (listen, "", "ClusterIP", true),
    ] {
        let service = json!({"metadata": {"name": "s", "annotations": {key: value}}, "spec": {"type": service_type}});
        check(&proxy, &kind, &service, shown.then_some(&service));
        let unplaced = chain(Inputs { pool: String::new(), ..inputs() }, "kube-proxy", Resource::services());
        check(&unplaced, &kind, &service, (shown || key == listen).then_some(&service));
    }
}

#[test]
fn the_kubernetes_service_is_pointed_at_the_hub_only_while_pods_can_use_it() {
    let service = |ip: &str, port: u16| {
        let ports = json!([{"name": "other", "port": 1}, {"name": "https", "port": port, "targetPort": 6443}]);
        json!({"metadata": {"name": "kubernetes", "namespace": "default"}, "spec": {"ports": ports, "clusterIP": ip, "clusterIPs": [ip]}})
    };
    let (kind, real) = (Kind::new("v1", "Service"), service("10.96.0.1", 443));
    for (inputs, expected) in [
        (inputs(), service("169.254.2.1", 10268)),
        (Inputs { route: None, ..inputs() }, real.clone()),
        (Inputs { direct_server: Some(("10.0.0.1".into(), 6443)), ..inputs() }, service("10.0.0.1", 6443)),
    ] {
        check(&chain(inputs, "kubelet", Resource::services()), &kind, &real, Some(&expected));
    }
}

#[test]
fn a_resumed_watch_is_compared_with_every_input_that_it_may_have_seen() {
    let mut history = InputHistory::default();
    for version in 1..=10 {
        history.advance(Inputs { pool: version.to_string(), ..inputs() }, version * 10);
    }
    let pools = |version| Vec::from_iter(history.since(version).iter().map(|past| Some(past.as_ref()?.pool.clone())));
    assert_eq!([pools(101), pools(90), pools(20)], [vec![], vec![Some("8".into()), Some("9".into())], vec![None]]);
}
