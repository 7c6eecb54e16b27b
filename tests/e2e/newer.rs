//! What a Kubernetes that is newer than this build may send: fields that the hub does not know, and CBOR.

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use serde_json::json;

use lab::{
    Lab,
    client::{PROTOBUF, with},
    link::Cut,
    objects::*,
    scripted::{self, Chunks},
};

const NEWER: &str = "from-the-future";

fn field(number: u8, parts: &[&[u8]]) -> Vec<u8> {
    let value = parts.concat();
    let tag = if number < 16 { vec![number << 3 | 2] } else { vec![number << 3 | 0x82, number >> 4] };
    [tag, vec![u8::try_from(value.len()).ok().filter(|length| *length < 128).unwrap()], value].concat()
}

fn envelope(api_version: &str, kind: &str, message: &[u8]) -> Vec<u8> {
    let kind = field(1, &[&field(1, &[api_version.as_bytes()]), &field(2, &[kind.as_bytes()])]);
    [b"k8s\0", &kind[..], &field(2, &[message])].concat()
}

fn metadata(namespace: &str, name: &str) -> Vec<u8> {
    field(1, &[&field(1, &[name.as_bytes()]), &field(3, &[namespace.as_bytes()]), &field(6, &[b"5"])])
}

/// No real API server has such a field yet. This one has one Service, whose spec has it.
fn answer<B>(request: &Request<B>) -> Response<Chunks> {
    let takes_protobuf =
        request.headers().get("accept").is_some_and(|accept| accept.as_bytes().starts_with(PROTOBUF.as_bytes()));
    let service =
        json!({"metadata": {"name": "web", "namespace": "default", "resourceVersion": "5"}, "spec": {"newer": NEWER}});
    let list =
        json!({"kind": "ServiceList", "apiVersion": "v1", "metadata": {"resourceVersion": "9"}, "items": [service]});
    let (code, media_type, body) = match request.uri().path() {
        "/readyz" => (200, "text/plain", b"ok".into()),
        path if path.ends_with("reviews") => {
            (201, "application/json", json!({"status": {"allowed": true}}).to_string().into())
        }
        path if !path.ends_with("/services") => {
            (403, "application/json", json!({"kind": "Status", "code": 403}).to_string().into())
        }
        _ if request.uri().to_string().contains("watch=true") => {
            (200, if takes_protobuf { PROTOBUF } else { "application/json" }, Vec::new())
        }
        _ if takes_protobuf => {
            let service = field(2, &[&metadata("default", "web"), &field(2, &[&field(30, &[NEWER.as_bytes()])])]);
            (200, PROTOBUF, envelope("v1", "ServiceList", &[field(1, &[&field(2, &[b"9"])]), service].concat()))
        }
        _ => (200, "application/json", list.to_string().into()),
    };
    let chunks = if body.is_empty() { stream::pending().boxed() } else { stream::iter([Bytes::from(body)]).boxed() };
    Response::builder().status(code).header("content-type", media_type).header("audit-id", "1").body(chunks).unwrap()
}

#[tokio::test]
async fn a_field_that_the_hub_does_not_know_is_in_every_answer_or_there_is_none() {
    let lab = Lab::stock(None).await;
    let address = (lab.host(60), 6443).into();
    let server = scripted::serve_as(&lab.path("apiserver.pem"), address, async |request| answer(&request)).await;
    let mut hub = lab.hub(1).unhurried();
    hub.flags.push(format!("--server-addr={address}"));
    hub.start().await;
    let (all, some) = (with(ALL_SERVICES, "resourceVersion=0"), with(SERVICES, "resourceVersion=0&labelSelector=!a"));
    for (encoding, uri) in [(PROTOBUF, &all), ("application/json", &some)] {
        assert!(hub.client.accept(encoding).get(uri).await.text().contains(NEWER), "{encoding}");
    }

    drop(server);
    hub.restart().await;
    let either = format!("{PROTOBUF},application/json");
    for (accept, uri, code) in [
        (PROTOBUF, &all, 200),
        (PROTOBUF, &at(SERVICES, "web"), 200),
        ("application/json", &some, 200),
        ("application/json", &at(SERVICES, "web"), 200),
        (&either, &some, 200),
        ("application/json", &all, 503),
    ] {
        let reply = hub.client.accept(accept).get(uri).await;
        assert_eq!((reply.code, reply.text().contains(NEWER)), (code, code == 200), "{accept} {uri}: {reply:?}");
    }
    let lease = [metadata("kube-node-lease", "n1"), field(2, &[&field(30, &[NEWER.as_bytes()])])].concat();
    let (kubelet, own) = (hub.client.accept(&either).header("content-type", PROTOBUF), at(NODE_LEASES, "n1"));
    for reply in
        [kubelet.send("PUT", &own, envelope("coordination.k8s.io/v1", "Lease", &lease)).await, kubelet.get(&own).await]
    {
        assert_eq!((reply.code, reply.text().contains(NEWER)), (200, true), "{reply:?}");
    }
}

#[tokio::test]
async fn a_client_that_prefers_cbor_is_given_json_and_so_can_watch_offline() {
    let mut lab = Lab::start().await;
    if lab.minor().await >= 32 {
        lab.cloud.add_flags(&["--feature-gates=CBORServingAndStorage=true"]).await;
    }
    lab.define("widgets", "Widget", "WidgetList").await;
    let mut hub = lab.unhurried_hub().await;
    let dynamic = hub.client.accept("application/json;q=0.9,application/cbor;q=1");
    let widgets = dynamic.inform(WIDGETS).await;
    lab.admin.create(WIDGETS, &widget("later")).await;
    widgets.until_story(&["ADDED later"]).await;

    hub.cut(Cut::Refused).await;
    hub.restart().await;
    dynamic.inform(WIDGETS).await.until_equal_to(&lab.admin).await;
    let in_cbor = hub.client.header("content-type", "application/cbor");
    assert_eq!(in_cbor.send("PUT", &at(NODE_LEASES, "n1"), &b"\xa0"[..]).await.code, 415);
}
