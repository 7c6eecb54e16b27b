//! Seeded requests go to the API server and to the hub, and the answers must be the same: online,
//! and again after the link is cut and the hub restarted. `normal` drops exactly the differences that
//! `docs/requests.md` lists.

use fastrand::Rng;
use serde_json::{Value, json};

use lab::{
    Lab,
    client::{Client, PROTOBUF, Reply, with},
    link::Cut,
    objects::*,
    seeds, until_eq,
};

use crate::informers::mutate;

const TABLE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io";
const PROTOBUF_OR_JSON: &str = "application/vnd.kubernetes.protobuf,application/json";

#[derive(Debug, Clone)]
struct Request {
    uri: String,
    accept: String,
    page: Option<u8>,
    streamed: bool,
}

fn pick<'a>(rng: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[rng.usize(..choices.len())]
}

fn generate(rng: &mut Rng, minor: u32) -> Request {
    let collection =
        pick(rng, &[SERVICES, ALL_SERVICES, SLICES, CONFIG_MAPS, WIDGETS, "/api/v1/namespaces/kube-public/configmaps"]);
    let is_get = rng.u8(..4) == 0 && collection != ALL_SERVICES;
    // Where streaming lists are alpha, the API server may never end their initial events.
    let streamed = !is_get && rng.u8(..8) == 0 && minor >= 32;
    let metadata = |encoding| {
        format!(
            "{encoding};as=PartialObjectMetadata{};g=meta.k8s.io;v=v1",
            if is_get || streamed { "" } else { "List" }
        )
    };
    let accepts = [
        "application/json".into(),
        metadata("application/json"),
        PROTOBUF_OR_JSON.into(),
        metadata(PROTOBUF),
        TABLE.into(),
        "*/*".into(),
    ];
    let mut request = Request {
        uri: collection.into(),
        accept: accepts[rng.usize(..if streamed { 2 } else { 6 })].clone(),
        page: None,
        streamed,
    };
    if is_get {
        request.uri = at(collection, &format!("o{}", rng.u8(..7)));
        return request;
    }
    let labels = [
        "colour",
        "!colour",
        "colour=red",
        "colour!=red",
        "colour=",
        "colour in (red,blue)",
        "colour notin (blue,)",
        "rank>4",
        "rank<6",
    ];
    let mut fields = vec!["metadata.name=o1", "metadata.name!=o2", "metadata.namespace=default"];
    fields.extend(
        ["spec.type=ClusterIP", "spec.clusterIP!=None"]
            .into_iter()
            .filter(|_| collection.ends_with("services") && minor >= 31),
    );
    let mut query = form_urlencoded::Serializer::new(String::new());
    for (parameter, terms) in [("labelSelector", &labels[..]), ("fieldSelector", &fields)] {
        let selector = Vec::from_iter((0..rng.u8(..3)).map(|_| pick(rng, terms))).join(",");
        query.append_pair(parameter, &selector);
    }
    match rng.u8(..4) {
        _ if streamed => {}
        0 => _ = query.append_pair("resourceVersion", "0"),
        1 => _ = query.append_pair("resourceVersion", "1").append_pair("resourceVersionMatch", "NotOlderThan"),
        2 => request.page = Some(rng.u8(1..4)),
        _ => {}
    }
    request.uri = with(collection, &query.finish());
    // kube-apiserver 1.34 itself loses the later pages of such a list.
    request.page.take_if(|_| collection == ALL_SERVICES && request.uri.contains("metadata.namespace"));
    request
}

/// The length-delimited fields of a protobuf message, read here so that the hub is not its own judge.
fn fields(mut message: &[u8], number: u64) -> Vec<&[u8]> {
    fn varint(input: &mut &[u8]) -> u64 {
        let (bytes, rest) = input.split_at(input.iter().position(|byte| *byte < 0x80).unwrap() + 1);
        *input = rest;
        bytes.iter().rev().fold(0, |value, byte| value << 7 | u64::from(byte & 0x7f))
    }
    let mut found = Vec::new();
    while !message.is_empty() {
        let (tag, value) = (varint(&mut message), varint(&mut message));
        let bytes = message.split_off(..if tag & 7 == 2 { value as usize } else { 0 }).unwrap();
        found.extend((tag == number << 3 | 2).then_some(bytes));
    }
    found
}

/// The body, and its continue token. A protobuf body becomes its type and a digest of each object's bytes.
fn normal(reply: &Reply) -> (Value, String) {
    if reply.header("content-type").starts_with(PROTOBUF) {
        let text = |bytes: Option<&&[u8]>| String::from_utf8_lossy(bytes.copied().unwrap_or_default()).into_owned();
        let (types, message) = (fields(&reply.body[4..], 1)[0], fields(&reply.body[4..], 2)[0]);
        let (api_version, kind) = (text(fields(types, 1).first()), text(fields(types, 2).first()));
        let digest = |object: &[u8]| {
            let metadata = fields(object, 1)[0];
            // Metadata may have been converted from JSON, and then lacks the empty fields that Go writes.
            let decoded = [1, 3, 5, 6, 11, 12].into_iter().flat_map(|number| fields(metadata, number));
            let managed = fields(metadata, 17)
                .into_iter()
                .flat_map(|entry| [1, 2, 7].map(|number| fields(entry, number)))
                .flatten();
            let bytes = if api_version == "meta.k8s.io/v1" {
                Vec::from_iter(decoded.chain(managed)).concat()
            } else {
                object.into()
            };
            json!([text(fields(metadata, 1).first()), crc32fast::hash(&bytes)])
        };
        let (items, token) = match &*kind {
            "Status" => (vec![json!([3, 4].map(|number| text(fields(message, number).first())))], String::new()),
            list if list.ends_with("List") => {
                (fields(message, 2).into_iter().map(digest).collect(), text(fields(fields(message, 1)[0], 3).first()))
            }
            _ => (vec![digest(message)], String::new()),
        };
        return (json!({"apiVersion": api_version, "kind": kind, "items": items}), token);
    }
    let mut body = reply.json();
    let token = body["metadata"]["continue"].as_str().unwrap_or_default().to_owned();
    if body.get("items").is_some() || body["kind"] == "Table" {
        body["metadata"] = Value::Null;
    }
    if body["kind"] == "Table" {
        let columns = body["columnDefinitions"].as_array_mut().unwrap();
        columns.iter_mut().for_each(|column| column["description"] = Value::Null);
        let age = columns.iter().position(|column| column["name"] == "Age");
        body["items"] = body["rows"].take();
        age.into_iter().for_each(|age| {
            body["items"].as_array_mut().into_iter().flatten().for_each(|row| row["cells"][age] = Value::Null)
        });
    }
    if body.get("items") == Some(&Value::Null) {
        body["items"] = json!([]);
    }
    (body, token)
}

/// The status, the content type and the body, with all pages joined.
async fn answer(client: &Client, request: &Request) -> (u16, String, Value) {
    let client = client.accept(&request.accept);
    if request.streamed {
        let watch = client.watch(&with(&request.uri, STREAMING)).await;
        let is_end = |event: &Value| event["object"]["metadata"]["annotations"]["k8s.io/initial-events-end"] == "true";
        until_eq("the initial events end", true, async || watch.events().iter().any(is_end)).await;
        let end = watch.events().into_iter().find(is_end).unwrap();
        return (200, end["object"]["kind"].to_string(), json!(watch.state()));
    }
    let (mut whole, mut token) = (Value::Null, String::new());
    loop {
        let page = request.page.map(|limit| with(&request.uri, &format!("limit={limit}&continue={token}")));
        let reply = client.get(page.as_ref().unwrap_or(&request.uri)).await;
        let (mut body, next) = normal(&reply);
        if let (Some(earlier), Some(items)) =
            (whole["items"].as_array(), body.get_mut("items").and_then(Value::as_array_mut))
        {
            items.splice(..0, earlier.clone());
        }
        (whole, token) = (body, next);
        if token.is_empty() {
            return (reply.code, reply.header("content-type").into(), whole);
        }
    }
}

#[tokio::test]
async fn the_hub_answers_as_the_api_server_does() {
    let lab = Lab::start().await;
    lab.define("widgets", "Widget", "WidgetList").await;
    lab.grant("system:nodes", "get,list,watch", "configmaps").await;
    let (mut hub, minor) = (lab.unhurried_hub().await, lab.minor().await);
    let server = Client::tls(lab.cloud.address, Some(&lab.path("n1.pem")));
    for seed in seeds(3) {
        let mut rng = Rng::with_seed(seed);
        for _ in 0..60 {
            mutate(&lab, &mut rng).await;
        }
        let mut answers = Vec::new();
        for request in Vec::from_iter((0..100).map(|_| generate(&mut rng, minor))) {
            let expected = answer(&server, &request).await;
            // A read that names a resourceVersion may be a moment behind, on either side.
            until_eq(&format!("seed {seed}, online: {request:?}"), true, async || {
                answer(&hub.client, &request).await == answer(&server, &request).await
            })
            .await;
            if !request.streamed && !request.uri.contains("resourceVersion") {
                assert_eq!(answer(&hub.client, &request).await, expected, "seed {seed}, online: {request:?}");
            }
            answers.push((answer(&server, &request).await, request));
        }
        hub.cut(Cut::Refused).await;
        hub.restart().await;
        for (expected, request) in &answers {
            assert_eq!(&answer(&hub.client, request).await, expected, "seed {seed}, offline: {request:?}");
        }
        hub.heal().await;
    }
}

/// The hub has seen nothing but one list, and must work out each selector, page and form itself.
#[tokio::test]
async fn one_list_answers_requests_that_were_never_seen() {
    let lab = Lab::start().await;
    lab.define("widgets", "Widget", "WidgetList").await;
    lab.grant("system:nodes", "get,list,watch", "configmaps").await;
    let (mut hub, minor) = (lab.unhurried_hub().await, lab.minor().await);
    let server = Client::tls(lab.cloud.address, Some(&lab.path("n1.pem")));
    for seed in seeds(2) {
        let mut rng = Rng::with_seed(1000 + seed);
        for _ in 0..60 {
            mutate(&lab, &mut rng).await;
        }
        for uri in [ALL_SERVICES, ALL_SLICES, "/api/v1/configmaps", "/apis/example.test/v1/widgets"] {
            hub.client.accept(PROTOBUF_OR_JSON).get(uri).await;
        }
        hub.cut(Cut::Refused).await;
        for request in Vec::from_iter((0..200).map(|_| generate(&mut rng, minor))) {
            // Without a field table, whole objects come only in the encoding that is held.
            let has_table = request.uri.contains("/services") || request.uri.contains("/endpointslices");
            let is_held_form = request.accept.contains("Metadata")
                || request.accept == PROTOBUF_OR_JSON
                || (request.uri.contains("widgets") && request.accept != TABLE);
            let expected = answer(&server, &request).await;
            if has_table || is_held_form {
                assert_eq!(answer(&hub.client, &request).await, expected, "seed {seed}: {request:?}");
            } else if !request.streamed {
                assert_eq!(
                    answer(&hub.client, &request).await.0,
                    if expected.0 == 404 { 404 } else { 503 },
                    "seed {seed}: {request:?}"
                );
            }
        }
        hub.stop().await;
        std::fs::remove_dir_all(hub.store()).unwrap();
        hub.link.heal();
        hub.start().await;
    }
}
