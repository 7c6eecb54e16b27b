//! What members and etcd send a coordinator, and what it sends hubs, as a fuzzer meets it.

use http::Method;
use serde_json::json;

use super::{
    backend::Change,
    discovery,
    etcd::{self, Record},
    state::State,
};
use crate::{
    api::{Encoding, Resource, Target, list::List, transcode, watch},
    pool::protocol,
};

/// The input is records, separated by `0xfe`, which are applied in turn.
pub fn run(data: &[u8]) {
    let _ = (serde_json::from_slice::<protocol::State>(data), etcd::events_in(data));
    let state = State::new("kube-system/yurthub".into());
    let create = Target::parse(&Method::POST, &"/apis/coordination.k8s.io/v1/namespaces/a/leases".parse().unwrap());
    let create = create.unwrap().unwrap();
    for (value, revision) in data.split(|&byte| byte == 0xfe).zip(2..10) {
        let _ = transcode::decode(Encoding::Json, value).map(|lease| state.leases.prepare(&create, lease));
        if let Ok(Record::Whole(change)) = etcd::decode(value) {
            let _ = etcd::encode(change.clone());
            state.apply(change, revision, false);
        }
        state.data.judge_nodes(|_| Some("dead"));
    }
    let _ = (
        state.leases.sync(),
        state.leases.peers(),
        state.leases.is_led_by("n1"),
        state.data.corrections_for("n2", false, false),
    );
    let _ = discovery::describe("/apis", &state.data.served());
}

/// Valid inputs, made of these lists.
pub fn seeds(lists: Vec<List>) -> Vec<Vec<u8>> {
    let annotations =
        json!({"poolhub.io/address": "10.0.0.1:1", "poolhub.io/relay": "all", "poolhub.io/resources": "/v1/services"});
    let lease = json!({"kind": "Lease", "apiVersion": "coordination.k8s.io/v1", "metadata": {"name": "n1", "annotations": annotations},
        "spec": {"holderIdentity": "n1", "leaseDurationSeconds": 15}});
    let seed = |list: List| {
        let (resource, node) = (Resource::services(), || "n1".to_owned());
        let changes =
            Vec::from_iter(list.items.iter().map(|item| (watch::Change::Deleted, item.at_version(10).unwrap())));
        let records = [
            Change::Lease { key: "poolhub-peers/n1".into(), lease: Some(lease.clone()) },
            Change::Replace { resource: resource.clone(), list: list.clone(), rewind: false },
            Change::Append { resource, format: list.format.clone(), to: 11, changes },
            Change::Upload { node: node(), resource: Resource::pods(), list },
            Change::Correct {
                node: node(),
                reaches: serde_json::from_value(json!({"u": {"ips": ["10.0.0.2"], "ready": true}})).unwrap(),
            },
        ];
        records.map(|change| etcd::encode(change).unwrap().to_vec()).join(&0xfe)
    };
    lists
        .into_iter()
        .map(seed)
        .chain([lease.to_string().into(), serde_json::to_vec(&protocol::State::default()).unwrap()])
        .collect()
}
