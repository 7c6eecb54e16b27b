use fastrand::Rng;
use serde_json::json;

use super::{Update, *};
use crate::api::{
    Encoding, Form, Kind, Resource, Scope, Shape,
    watch::{Decoder, Message},
};

fn pod(name: &str, uid: u64, version: u64, app: &str) -> Object {
    let metadata =
        json!({"name": name, "uid": uid.to_string(), "resourceVersion": version.to_string(), "labels": {"app": app}});
    Object::from_json(&json!({"metadata": metadata})).unwrap()
}

fn list(version: u64, items: impl IntoIterator<Item = Object>) -> List {
    List::new(Format::new(Encoding::Json, Kind::new("v1", "Pod")), version, items.into_iter().collect())
}

fn holding(list: List) -> Collection {
    let collection = Collection::default();
    collection.replace(list);
    collection
}

/// What a client with this selector reads from its watch; `None` for a 410.
fn read(subscription: &mut Subscription, labels: &str) -> Option<Vec<(Change, Object)>> {
    let scope = Scope::new(Resource::pods(), "", labels, "").unwrap();
    let filter = Scope::all(Resource::pods()).narrow_to(&scope, Shape::Whole).unwrap();
    let mut seen = Vec::new();
    while let Some(update) = subscription.ready() {
        let Update::Batch(batch, known) = update else { return None };
        for frame in batch.events[known..].iter().filter_map(|event| {
            event.frame(&filter, &subscription.format, Form::Objects(Encoding::Json, Shape::Whole)).unwrap()
        }) {
            let Some(Message::Change(change, object)) = Decoder::new(Encoding::Json).feed(&frame).unwrap().pop() else {
                panic!()
            };
            seen.push((change, object));
        }
    }
    Some(seen)
}

fn story(collection: &Collection, after: u64) -> String {
    format!("{:?}", read(&mut collection.subscribe(Start::After(after)).unwrap(), ""))
}

#[test]
fn unknown_is_not_empty() {
    let collection = Collection::default();
    assert!(collection.append(vec![(Change::Added, pod("a", 1, 1, ""))], 0).is_none());
    assert!(collection.list().is_none() && collection.subscribe(Start::WithState).is_none());
    collection.replace(list(3, []));
    assert!(collection.list().unwrap().items.is_empty());
}

#[test]
fn the_history_keeps_no_frame_that_every_watcher_has_had() {
    let collection = holding(list(1, []));
    let frame_of_the_first_change = || {
        let mut subscription = collection.subscribe(Start::After(1)).unwrap();
        let Some(Update::Batch(batch, _)) = subscription.ready() else { panic!() };
        let form = Form::Objects(Encoding::Json, Shape::Whole);
        batch.events[0].frame(&Filter::default(), &subscription.format, form).unwrap().unwrap()
    };
    collection.append(vec![(Change::Added, pod("a", 1, 2, ""))], 0);
    let frame = frame_of_the_first_change();
    assert!(!frame.is_unique());
    collection.append(vec![(Change::Added, pod("b", 2, 3, ""))], 0);
    assert!(frame.is_unique());
    assert_eq!(frame_of_the_first_change(), frame);
}

#[test]
fn a_relist_is_a_difference_that_cannot_be_entered_halfway() {
    let collection = holding(list(
        10,
        [pod("gone", 1, 10, ""), pod("same", 2, 2, ""), pod("reborn", 3, 3, ""), pod("new", 4, 4, "")],
    ));
    collection.replace(list(20, [pod("new", 4, 18, ""), pod("reborn", 5, 15, ""), pod("same", 2, 2, "")]));
    assert_eq!(
        story(&collection, 10),
        "Some([(Deleted, gone@11), (Deleted, reborn@11), (Added, reborn@15), (Modified, new@18)])"
    );
    assert_eq!(
        [9, 11, 19, 20, 25].map(|after| story(&collection, after)),
        ["None", "None", "None", "Some([])", "Some([])"]
    );
    assert!(collection.replace(list(19, [])).is_none());
}

#[test]
fn a_list_that_no_history_leads_to_expires_the_watchers() {
    let collection = holding(list(10, [pod("a", 1, 9, "")]));
    let mut watcher = collection.subscribe(Start::Now).unwrap();
    collection.replace(list(12, [pod("a", 1, 5, "")]));
    assert!(read(&mut watcher, "").is_none());
    assert_eq!(collection.get("a").unwrap().version(), 5);
}

#[test]
fn an_override_is_seen_resent_and_withdrawn_but_never_stored() {
    let collection = holding(list(10, [pod("a", 1, 4, "cloud")]));
    collection.set_rewriter(Some(Arc::new(|item| Some(pod(item.name(), 1, item.version(), "local")))));
    assert_eq!(story(&collection, 10), "Some([(Modified, a@4)])");
    assert_eq!(collection.list().unwrap().items[0].label("app"), Some("local"));
    assert_eq!(collection.source_list().unwrap().items[0].label("app"), Some("cloud"));
    let batch = collection.append(vec![(Change::Modified, pod("a", 1, 11, "cloud"))], 0).unwrap();
    assert_eq!(
        [&batch.events[0].object, batch.events[0].source()].map(|pod| pod.label("app")),
        [Some("local"), Some("cloud")]
    );
    collection.set_rewriter(None);
    let resumed = read(&mut collection.subscribe(Start::After(11)).unwrap(), "").unwrap();
    assert_eq!(resumed[0].1.label("app"), Some("cloud"));
}

#[test]
fn a_watcher_that_is_ahead_gets_local_changes_and_then_lists_again() {
    let collection = holding(list(10, [pod("a", 1, 4, "cloud")]));
    let mut ahead = collection.subscribe(Start::After(20)).unwrap();
    collection.set_rewriter(Some(Arc::new(|item| Some(pod(item.name(), 1, item.version(), "local")))));
    assert_eq!(read(&mut ahead, "").unwrap().len(), 1);
    assert_eq!(story(&collection, 20), "Some([(Modified, a@4)])");
    collection.append(vec![(Change::Modified, pod("a", 1, 15, "cloud"))], 21);
    assert!(read(&mut ahead, "").is_none());
}

#[test]
fn history_and_a_stalled_watcher_are_bounded() {
    let collection = holding(list(1, []));
    let _stalled = collection.subscribe(Start::Now).unwrap();
    for version in 2..5000 {
        collection.append(vec![(Change::Modified, pod("a", 1, version, ""))], 0);
    }
    assert!(collection.0.lock().watchers.is_empty());
    assert_eq!([story(&collection, 2), story(&collection, 4998)], ["None", "Some([(Modified, a@4999)])"]);
}

/// A source changes at random, and reaches the collection by overlapping events or by lists. A
/// client with a selector reads, drops its watch at any event, resumes, and lists after a 410.
#[test]
fn a_client_always_converges_and_never_goes_back() {
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let (mut truth, mut log) = (BTreeSet::<Object>::new(), Vec::new());
        let collection = holding(list(1, []));
        let (mut mirror, mut resume_from) = (BTreeSet::<Object>::new(), 1);
        let selected =
            |items: Vec<Object>| BTreeSet::from_iter(items.into_iter().filter(|item| item.label("app") == Some("a")));
        for version in 2..=60 {
            let name = rng.char('a'..='e').to_string();
            let old = truth.take(&*name);
            let new = pod(
                &name,
                old.as_ref().map_or(version, |old| old.uid().parse().unwrap()),
                version,
                ["a", "b"][rng.usize(..2)],
            );
            let change = if old.is_some() && rng.u8(..3) == 0 { Change::Deleted } else { Change::Modified };
            truth.extend((change != Change::Deleted).then(|| new.clone()));
            log.push((change, new));
            let last = version == 60;
            match rng.u8(..if last { 2 } else { 5 }) {
                0 => drop(collection.replace(list(version, truth.clone()))),
                1 => drop(collection.append(log.clone(), 0)),
                _ => continue,
            }
            let Some(mut events) = read(&mut collection.subscribe(Start::After(resume_from)).unwrap(), "app=a") else {
                (mirror, resume_from) = (selected(collection.list().unwrap().items), version);
                continue;
            };
            events.truncate(if last { usize::MAX } else { rng.usize(..4) });
            for (change, object) in events {
                assert!(object.version() >= resume_from, "seed {seed}");
                assert_eq!(mirror.take(&object).is_none(), change == Change::Added, "seed {seed}");
                resume_from = object.version();
                mirror.extend((change != Change::Deleted).then_some(object));
            }
        }
        assert_eq!(format!("{mirror:?}"), format!("{:?}", selected(Vec::from_iter(truth))), "seed {seed}");
    }
}

#[test]
fn a_thousand_watchers_share_one_encoding_of_an_event() {
    let collection = holding(list(1, []));
    let mut watchers = Vec::from_iter((0..1000).map(|_| collection.subscribe(Start::Now).unwrap()));
    collection.append(vec![(Change::Added, pod("a", 1, 2, "web"))], 2);
    let frames = Vec::from_iter(watchers.iter_mut().map(|watcher| {
        let Some(Update::Batch(batch, _)) = watcher.ready() else { panic!() };
        let form = Form::Objects(Encoding::Json, Shape::Whole);
        batch.events[0].frame(&Default::default(), &watcher.format, form).unwrap().unwrap()
    }));
    assert!(frames.iter().all(|frame| frame.as_ptr() == frames[0].as_ptr()));
}

#[test]
fn a_reply_pays_for_the_items_that_only_it_holds_and_ends_without_room() {
    let [a, b] = [pod("a", 1, 1, "web"), pod("b", 2, 2, "web")];
    let collection = holding(list(2, [a.clone(), b.clone()]));
    let account = crate::budget::Account::total(0).share(0);
    let reply = || collection.track(collection.list().unwrap().items.into_iter(), Some(account.buffer()));
    let (read, mut unread) = (reply(), reply());
    assert_eq!(account.used(), 0);

    collection.append(vec![(Change::Modified, pod("a", 1, 3, "web")), (Change::Modified, pod("a", 1, 4, "web"))], 4);
    assert_eq!(account.used(), 2 * a.bytes().len());
    assert_eq!(Vec::from_iter(read.map(|item| item.unwrap().version())), [1, 2]);
    assert_eq!(account.used(), a.bytes().len());

    let mut others = account.buffer();
    others.set(others.room());
    collection.reset(None);
    assert_eq!(account.used(), others.bytes());
    assert!(unread.next().unwrap().is_err() && unread.next().is_none());
}
