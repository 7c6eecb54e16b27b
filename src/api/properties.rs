//! Seeded property tests of the parsers: what is written reads back, and nothing makes them panic.

use fastrand::Rng;
use http::Method;
use serde_json::{Value, json};

use super::{
    list::List,
    patch::PatchType,
    watch::{self, Change, Decoder, Message},
    *,
};

const ENCODINGS: [Encoding; 2] = [Encoding::Json, Encoding::Protobuf];

fn seeds(count: u64) -> impl Iterator<Item = Rng> {
    (0..count).map(Rng::with_seed)
}

fn soup(rng: &mut Rng, words: &[&str]) -> String {
    (0..rng.usize(..9)).map(|_| words[rng.usize(..words.len())]).collect()
}

fn service(rng: &mut Rng) -> Value {
    let note = soup(rng, &["\"", "\\", "\n", " ", "é", &"x".repeat(100)]);
    json!({
        "kind": "Service", "apiVersion": "v1",
        "metadata": {
            "name": format!("s{}", rng.u32(..)), "namespace": "n", "resourceVersion": rng.u64(1..).to_string(),
            "creationTimestamp": "2026-01-02T03:04:05Z", "labels": {"a": "b"}, "annotations": {"note": note},
        },
        "spec": {"ports": [{"port": rng.i32(..), "targetPort": if rng.bool() { json!("http") } else { json!(rng.u16(..)) }}]},
    })
}

fn list(rng: &mut Rng, encoding: Encoding) -> List {
    let item = |rng: &mut Rng| {
        Object::from_standalone(encoding, &transcode::encode(encoding, &service(rng)).unwrap()).unwrap().1
    };
    let items = (0..rng.usize(..5)).map(|_| item(rng)).collect();
    List::new(Format::new(encoding, Kind::new("v1", "Service")), rng.u64(1..), items)
}

fn encoded(list: &List, to: Encoding) -> Vec<u8> {
    list.clone().encode(to).flat_map(Result::unwrap).collect()
}

fn frames(list: &List) -> Vec<u8> {
    let encoding = list.format.encoding;
    let frame =
        |item| watch::change_frame(encoding, Change::Modified, &list.format.standalone(item, encoding).unwrap());
    list.items
        .iter()
        .map(frame)
        .chain([watch::bookmark_frame(encoding, &list.format.kind, list.version, true)])
        .flatten()
        .collect()
}

fn damage(rng: &mut Rng, mut bytes: Vec<u8>) -> Vec<u8> {
    for _ in 0..rng.usize(1..4) {
        let at = rng.usize(..bytes.len());
        match rng.u8(..3) {
            0 => bytes[at] = rng.u8(..),
            1 => bytes.insert(at, rng.u8(..)),
            _ => bytes.truncate(at + 1),
        }
    }
    bytes
}

#[test]
fn objects_and_lists_survive_both_encodings() {
    for mut rng in seeds(200) {
        let object = service(&mut rng);
        assert_eq!(
            transcode::decode(Encoding::Protobuf, &transcode::encode(Encoding::Protobuf, &object).unwrap()).unwrap(),
            object
        );
        let held = list(&mut rng, Encoding::Protobuf);
        for to in ENCODINGS {
            let read = List::parse(to, &encoded(&held, to)).unwrap();
            assert_eq!(encoded(&read, Encoding::Protobuf), encoded(&held, Encoding::Protobuf));
        }
    }
}

#[test]
fn watch_frames_read_back_wherever_the_chunks_end() {
    for mut rng in seeds(200) {
        for encoding in ENCODINGS {
            let sent = list(&mut rng, encoding);
            let mut decoder = Decoder::new(encoding);
            let mut read: Vec<_> =
                frames(&sent).chunks(rng.usize(1..300)).flat_map(|chunk| decoder.feed(chunk).unwrap()).collect();
            assert!(matches!(read.pop(), Some(Message::Bookmark(version)) if version == sent.version));
            assert!(decoder.is_between_frames() && read.len() == sent.items.len());
            for (read, sent) in read.iter().zip(&sent.items) {
                assert!(matches!(read, Message::Change(Change::Modified, object) if object.bytes() == sent.bytes()));
            }
        }
    }
}

#[test]
fn damaged_bytes_are_an_error_or_usable() {
    let mut refused = 0;
    for mut rng in seeds(2000) {
        for encoding in ENCODINGS {
            let held = list(&mut rng, encoding);
            let _ = Decoder::new(encoding).feed(&damage(&mut rng, frames(&held)));
            let Ok(read) = List::parse(encoding, &damage(&mut rng, encoded(&held, encoding))) else {
                refused += 1;
                continue;
            };
            for item in &read.items {
                assert_eq!(Object::key_of(item.namespace(), item.name()), item.key());
                let _ = (item.at_version(1), item.label("a"), ENCODINGS.map(|to| read.format.standalone(item, to)));
            }
        }
    }
    assert!(refused > 1000);
}

#[test]
fn a_truncated_list_is_never_a_shorter_list() {
    for mut rng in seeds(10) {
        for encoding in ENCODINGS {
            let whole = encoded(&list(&mut rng, encoding), encoding);
            assert!((0..whole.len() - 1).all(|length| List::parse(encoding, &whole[..length]).is_err()));
        }
    }
}

#[test]
fn a_scope_reads_back_from_its_own_uri() {
    let mut valid = 0;
    for mut rng in seeds(20_000) {
        let labels =
            soup(&mut rng, &["a", "b", "x.io/", "=", "!", " in ", " notin ", "(", ")", ",", " ", ">", "1", "é"]);
        let fields = soup(&mut rng, &["a", "a=", "=", "!", ",", "\\", "&", "%", "é"]);
        for (labels, fields) in [(&*labels, ""), ("", &*fields)] {
            let Ok(scope) = Scope::new(Resource::pods(), "n", labels, fields) else { continue };
            assert_eq!(Scope::from_uri(&scope.to_string()), Some(scope), "{labels:?} {fields:?}");
            valid += 1;
        }
    }
    assert!(valid > 4000);
}

#[test]
fn any_path_and_accept_header_parse_or_are_refused() {
    let words = [
        "/api",
        "/apis",
        "/v1",
        "/watch",
        "/namespaces",
        "/pods",
        "/",
        "/..",
        "/%2f",
        "/%ff",
        "?",
        "watch=1&",
        "limit=-1&",
    ];
    let mut accepted = 0;
    for mut rng in seeds(20_000) {
        let Ok(uri) = soup(&mut rng, &words).parse() else { continue };
        if let Ok(Some(target)) = Target::parse(&Method::GET, &uri) {
            assert!(!target.resource.plural.is_empty() && !target.resource.version.is_empty(), "{uri}");
            let _ = (target.read_options(), target.scope());
            accepted += 1;
        }
        Accept::parse(&soup(&mut rng, &["application/json", "*/*", ",", ";q=", "NaN", "0.5", ";as=", "Table"]))
            .preferred();
    }
    assert!(accepted > 100, "{accepted}");
}

#[test]
fn a_merge_patch_applied_twice_changes_nothing_more() {
    fn value(rng: &mut Rng, depth: u8) -> Value {
        let names = ["conditions", "type", "a", "$patch", "$retainKeys", "$setElementOrder/conditions"];
        match rng.u8(..if depth == 0 { 2 } else { 5 }) {
            0 => Value::Null,
            1 => json!(["delete", "replace", "a"][rng.usize(..3)]),
            2 => (0..rng.u8(..3)).map(|_| value(rng, depth - 1)).collect(),
            _ => (0..rng.u8(..4)).map(|_| (names[rng.usize(..names.len())], value(rng, depth - 1))).collect(),
        }
    }
    for mut rng in seeds(5000) {
        let (mut target, patch) = (value(&mut rng, 3), value(&mut rng, 3));
        let _ = PatchType::Strategic.apply(&mut target.clone(), &patch);
        PatchType::Merge.apply(&mut target, &patch).unwrap();
        let once = target.clone();
        for (name, value) in patch.as_object().into_iter().flatten().filter(|(_, value)| !value.is_object()) {
            assert_eq!(once.get(name), Some(value).filter(|value| !value.is_null()), "{patch}");
        }
        PatchType::Merge.apply(&mut target, &patch).unwrap();
        assert_eq!(target, once);
    }
}
