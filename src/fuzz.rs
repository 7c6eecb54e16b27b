//! An entry point for each parser, for `cargo fuzz`. A test runs each on its seeds and on mutations of them.

use bytes::Bytes;
use http::Method;
use serde_json::{Value, json};

use crate::{
    api::{
        Accept, Encoding, Form, Object, Resource, Scope, Shape, Target, edit,
        endpoints::{self, PodAddresses, PodDescription, PodReport, Rewrite, Siblings, Site},
        list::List,
        patch::PatchType,
        transcode,
        watch::{self, Change, Decoder},
    },
    filter, pool, store,
};

/// One fuzz target, and valid inputs to start from.
struct Parser {
    name: &'static str,
    run: fn(&[u8]),
    seeds: fn() -> Vec<Vec<u8>>,
}

const ENCODINGS: [Encoding; 2] = [Encoding::Protobuf, Encoding::Json];

/// Every fuzz target. `fuzz/Cargo.toml` has the same names.
const PARSERS: [Parser; 7] = [
    Parser {
        name: "paths",
        run: paths,
        seeds: || {
            texts(&[
                "/api/v1/namespaces/a/pods/b/status?resourceVersion=1&watch=true&timeoutSeconds=5\napplication/json;as=Table;g=meta.k8s.io;v=v1;q=0.9,*/*",
                "/apis/a.b/v1/watch/cs?limit=5&continue=x&labelSelector=a%3Db&sendInitialEvents=true&resourceVersionMatch=NotOlderThan",
            ])
        },
    },
    Parser {
        name: "selectors",
        run: selectors,
        seeds: || texts(&["a in (b,c),!d,e!=f,g>1,x.io/h==,i notin ()\nmetadata.name=a\\,b,spec.clusterIP!=None"]),
    },
    Parser {
        name: "objects",
        run: objects,
        seeds: || lists().into_iter().map(|list| list.into_bytes().unwrap_or_default().into()).collect(),
    },
    Parser { name: "watch_frames", run: watch_frames, seeds: || lists().iter().map(frames).collect() },
    Parser {
        name: "patches",
        run: patches,
        seeds: || {
            let target = r#"{"status":{"conditions":[{"type":"A"},{"type":"B"}],"podIPs":[{"ip":"1"}]},"metadata":{"finalizers":["f"]}}"#;
            let patch = r#"{"status":{"$setElementOrder/conditions":[{"type":"B"}],"conditions":[{"type":"A","$patch":"delete"}],"podIPs":null,"$retainKeys":["a"]}}"#;
            texts(&[&format!("{target}\n{patch}")])
        },
    },
    Parser { name: "store_records", run: store::fuzz::run, seeds: store::fuzz::seeds },
    Parser { name: "pool_protocol", run: pool::fuzz::run, seeds: || pool::fuzz::seeds(lists()) },
];

/// With `POOLHUB_FUZZ_SEEDS` set, the first call writes the parser's seeds into that directory.
#[cfg(fuzzing)]
pub fn run(name: &str, data: &[u8]) {
    static SEEDED: std::sync::Once = std::sync::Once::new();
    let parser = PARSERS.iter().find(|parser| parser.name == name).expect("no such parser");
    SEEDED.call_once(|| {
        for directory in std::env::var_os("POOLHUB_FUZZ_SEEDS").iter().map(std::path::Path::new) {
            for (index, seed) in (parser.seeds)().iter().enumerate() {
                std::fs::write(directory.join(format!("seed-{index}")), seed).expect("cannot write a seed");
            }
        }
    });
    (parser.run)(data);
}

fn texts(texts: &[&str]) -> Vec<Vec<u8>> {
    texts.iter().map(|text| text.as_bytes().into()).collect()
}

fn two_lines(data: &[u8]) -> (&str, &str) {
    let text = str::from_utf8(data).unwrap_or_default();
    text.split_once('\n').unwrap_or((text, ""))
}

fn lists() -> Vec<List> {
    let metadata = json!({"name": "kubernetes", "namespace": "default", "uid": "u", "resourceVersion": "7", "creationTimestamp": "2026-01-02T03:04:05Z",
        "labels": {"kubernetes.io/service-name": "web"}, "annotations": {"nodeport.openyurt.io/listen": "a"},
        "managedFields": [{"fieldsV1": {"f:a": {}}}]});
    let objects = [
        json!({"kind": "Service", "apiVersion": "v1", "metadata": metadata, "spec": {"type": "NodePort", "ports": [{"name": "https", "port": 1, "targetPort": "p"}]}}),
        json!({"kind": "EndpointSlice", "apiVersion": "discovery.k8s.io/v1", "metadata": metadata, "addressType": "IPv4",
            "endpoints": [{"addresses": ["10.0.0.1"], "nodeName": "n2", "targetRef": {"uid": "u"}, "conditions": {"ready": true}}]}),
        json!({"kind": "Pod", "apiVersion": "v1", "metadata": metadata, "spec": {"containers": [{"env": [{"name": "KUBERNETES_SERVICE_HOST"}]}]},
            "status": {"podIP": "10.0.0.1", "conditions": [{"type": "Ready", "status": "True"}], "containerStatuses": [{"restartCount": 1, "state": {}}]}}),
        json!({"kind": "Endpoints", "apiVersion": "v1", "metadata": metadata, "subsets": [{"addresses": [{"ip": "10.0.0.1", "targetRef": {"uid": "u"}}]}]}),
    ];
    let list = |encoding, object| {
        let (kind, object) = Object::from_standalone(encoding, &transcode::encode(encoding, object).ok()?).ok()?;
        Some(List::new(crate::api::Format::new(encoding, kind), 9, vec![object]))
    };
    objects.iter().flat_map(|object| ENCODINGS.map(|encoding| list(encoding, object))).flatten().collect()
}

fn frames(list: &List) -> Vec<u8> {
    let encoding = list.format.encoding;
    let change = |item| {
        watch::change_frame(encoding, Change::Modified, &list.format.standalone(item, encoding).unwrap_or_default())
    };
    list.items
        .iter()
        .map(change)
        .chain([watch::bookmark_frame(encoding, &list.format.kind, list.version, true)])
        .flatten()
        .collect()
}

fn paths(data: &[u8]) {
    let (uri, accept) = two_lines(data);
    let _ = Accept::parse(accept).status_encoding();
    let Some(target) = uri.parse().ok().and_then(|uri| Target::parse(&Method::GET, &uri).ok()?) else { return };
    let _ = (
        target.read_options(),
        target.has_only_known_parameters(),
        target.object_path(),
        target.scope().map(|scope| scope.to_string()),
    );
}

/// What is printed must read back the same: the cache is keyed by it.
fn selectors(data: &[u8]) {
    let (labels, fields) = two_lines(data);
    let Ok(scope) = Scope::new(Resource::services(), "", labels, fields) else { return };
    assert_eq!(
        Scope::new(Resource::services(), "", &scope.label_selector(), &scope.field_selector()).as_ref(),
        Ok(&scope)
    );
    static ITEMS: std::sync::LazyLock<Vec<List>> = std::sync::LazyLock::new(lists);
    let filter = Scope::all(Resource::services()).narrow_to(&scope, Shape::Whole).unwrap_or_default();
    ITEMS.iter().take(2).flat_map(|list| &list.items).for_each(|item| _ = filter.matches(item));
}

/// It takes the list's items for pods, slices and Services alike, and corrects endpoints that name no pod.
fn rewrite_for(list: &List) -> Rewrite {
    let first = list.items.first().cloned();
    let addresses = PodAddresses { ips: vec![[10, 0, 0, 9].into()], ready: true };
    let report = PodReport { description: first.as_ref().and_then(PodDescription::of), ..addresses.into() };
    let pods = ["", "new"].map(|uid| (uid.into(), report.clone())).into();
    let site = Site { pods, dead: ["n2".into()].into(), cut_off: ["n1".into()].into() };
    Rewrite { siblings: Siblings::among(list.items.clone(), &site), site, services: Box::new(move |_| first.clone()) }
}

fn objects(data: &[u8]) {
    for encoding in ENCODINGS {
        let _ = (transcode::decode(encoding, data), Object::with_generated_name(encoding, data));
        let _ = edit::list(encoding, &Bytes::copy_from_slice(data), &filter::through_every_filter);
        let Ok(list) = List::parse(encoding, data) else { continue };
        let rewrite = rewrite_for(&list);
        for item in &list.items {
            let _ = (
                item.at_version(1),
                PodAddresses::of(item),
                endpoints::resources().map(|resource| rewrite.apply(&resource, item)),
            );
        }
        let objects =
            ENCODINGS.into_iter().flat_map(|to| [Shape::Whole, Shape::Metadata].map(|shape| Form::Objects(to, shape)));
        for form in objects.chain([Form::Table(Some(Shape::Metadata))]) {
            form.present_list(list.clone()).into_iter().flatten().for_each(drop);
        }
    }
}

/// Where the chunks end must make no difference.
fn watch_frames(data: &[u8]) {
    for encoding in ENCODINGS {
        let whole = Decoder::new(encoding).feed(data).map(|messages| messages.len());
        let mut decoder = Decoder::new(encoding);
        let chunked: Result<usize, _> =
            data.chunks(1 + data.len() % 23).map(|chunk| decoder.feed(chunk).map(|messages| messages.len())).sum();
        assert_eq!(whole.ok(), chunked.ok());
        let mut decoder = Decoder::new(encoding);
        decoder.push(data);
        while let Ok(Some(frame)) = decoder.take_frame() {
            let _ = edit::frame(encoding, &frame, &filter::through_every_filter);
        }
    }
}

fn patches(data: &[u8]) {
    let (target, patch) = two_lines(data);
    let (Ok(target), Ok(patch)) = (serde_json::from_str::<Value>(target), serde_json::from_str(patch)) else { return };
    for media_type in ["application/strategic-merge-patch+json", "application/merge-patch+json"] {
        let _ = PatchType::from_media_type(media_type).map(|kind| kind.apply(&mut target.clone(), &patch));
    }
}

#[cfg(test)]
#[test]
fn every_parser_takes_its_seeds_and_their_mutations() {
    for parser in PARSERS {
        let (seeds, mut rng) = ((parser.seeds)(), fastrand::Rng::with_seed(7));
        assert!(!seeds.is_empty(), "{} has no seeds", parser.name);
        for round in 0..1000 {
            let mut input = seeds[round % seeds.len()].clone();
            for _ in 0..round / seeds.len() % 4 {
                let (at, from) = (rng.usize(..input.len()), rng.usize(..input.len()));
                input[at] = if rng.bool() { rng.u8(..) } else { input[from] };
            }
            (parser.run)(&input);
        }
    }
}
