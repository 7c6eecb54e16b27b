//! The hot paths on inputs of a usual size, for `cargo bench --features bench`.

use std::hint::black_box;

use serde_json::json;

use crate::{
    api::{
        Encoding, Format, Kind, Object, Resource, Scope, Shape,
        list::List,
        watch::{self, Change, Decoder},
    },
    filter,
};

/// A thousand slices of ten endpoints.
fn slices(encoding: Encoding) -> List {
    let format = Format::new(encoding, Kind::new("discovery.k8s.io/v1", "EndpointSlice"));
    let endpoint = |n: u32| {
        json!({"addresses": [format!("10.128.0.{n}")], "conditions": {"ready": true}, "nodeName": format!("edge-node-{n}"),
            "targetRef": {"kind": "Pod", "namespace": "default", "name": format!("web-{n:016x}"), "uid": format!("{n:036x}")}})
    };
    let slice = |n: u64| {
        let metadata = json!({"name": format!("web-{n}"), "namespace": "default", "resourceVersion": n.to_string(),
            "labels": {"kubernetes.io/service-name": "web"}});
        let slice =
            json!({"metadata": metadata, "addressType": "IPv4", "endpoints": Vec::from_iter((0..10).map(endpoint))});
        Object::from_item(encoding, &format.item(&Object::from_json(&slice)?, encoding)?)
    };
    List::new(format.clone(), 1000, (1..=1000).filter_map(|n| slice(n).ok()).collect())
}

/// Gives `measure` each path's name, and a call that takes it through all the slices.
pub fn each(mut measure: impl FnMut(&str, &dyn Fn())) {
    for encoding in [Encoding::Protobuf, Encoding::Json] {
        let (list, mut measure) =
            (slices(encoding), |name: &str, work: &dyn Fn()| measure(&format!("{name}/{encoding:?}"), work));
        let frame = |item| {
            watch::change_frame(encoding, Change::Modified, &list.format.standalone(item, encoding).unwrap_or_default())
        };
        let (frames, whole) =
            (Vec::from_iter(list.items.iter().map(frame)), list.clone().into_bytes().unwrap_or_default());
        measure("parse frames", &|| {
            let mut decoder = Decoder::new(encoding);
            frames.iter().for_each(|frame| drop(black_box(decoder.feed(frame))));
        });
        measure("parse a list", &|| drop(black_box(List::parse(encoding, &whole))));
        measure("assemble a list", &|| list.clone().encode(encoding).for_each(|chunk| drop(black_box(chunk))));
        measure("assemble a list as JSON", &|| {
            list.clone().encode(Encoding::Json).for_each(|chunk| drop(black_box(chunk)))
        });
        measure("select", &|| {
            let all = Scope::all(Resource::endpoint_slices());
            let scope =
                Scope::new(all.resource.clone(), "default", "!headless,kubernetes.io/service-name in (web,db)", "");
            let filter = scope.ok().and_then(|scope| all.narrow_to(&scope, Shape::Whole)).unwrap_or_default();
            black_box(list.items.iter().filter(|item| filter.matches(item)).count());
        });
        measure("filter", &|| list.items.iter().for_each(|item| drop(black_box(filter::through_every_filter(item)))));
    }
}
