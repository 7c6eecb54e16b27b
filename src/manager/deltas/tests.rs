//! A sender and a receiver, over seeded histories and damaged frames.

use std::collections::BTreeMap;

use bytes::Bytes;
use fastrand::Rng;
use serde_json::json;

use super::{
    history::{History, Start},
    sender::Sender,
};
use crate::{
    api::{
        Encoding, Format, Kind, Malformed, Object,
        delta::{self, Holdings, Item, Message, News, Receiver, View},
        list::List,
        watch::Change,
    },
    collection::Collection,
};

fn format() -> Format {
    Format::new(Encoding::Protobuf, Kind::new("discovery.k8s.io/v1", "EndpointSlice"))
}

/// The API server, and the manager's history of it.
struct Cloud {
    rng: Rng,
    collection: Collection,
    history: History,
}

impl Cloud {
    fn new(seed: u64) -> Self {
        let (collection, list) = (Collection::default(), List::new(format(), 1, Vec::new()));
        collection.reset(Some(list.clone()));
        Self { rng: Rng::with_seed(seed), collection, history: History::new(list, None) }
    }

    fn list(&self) -> List {
        self.collection.list().unwrap()
    }

    fn slice(&mut self, version: u64) -> Object {
        let name = format!("s{}", self.rng.u8(..6));
        let mut endpoint =
            |node, last| json!({"addresses": [format!("10.0.0.{}", self.rng.u8(..last))], "nodeName": node});
        let metadata = json!({"name": name, "namespace": "default", "uid": name, "resourceVersion": version.to_string(),
            "labels": {"kubernetes.io/service-name": name}});
        let slice = json!({"metadata": metadata, "endpoints": [endpoint("n1", 2), endpoint("far", 200)]});
        Object::from_item(
            Encoding::Protobuf,
            &format().item(&Object::from_json(&slice).unwrap(), Encoding::Protobuf).unwrap(),
        )
        .unwrap()
    }

    /// An event, a bookmark, a new list as after the API server's restart, or a restart of the manager.
    fn change(&mut self) {
        let version = self.history.version + 2;
        let (slice, mut list) = (self.slice(version), self.list());
        let batch = match self.rng.u8(..20) {
            0 => return self.history = History::new(list, Some(&self.history)),
            1 => self.collection.append(Vec::new(), version),
            2 | 3 => {
                list.items.retain(|item| *item != slice && self.rng.bool());
                list.items.push(slice);
                self.collection.replace(List { version, ..list })
            }
            4 | 5 => self.collection.append(vec![(Change::Deleted, slice)], 0),
            _ => self.collection.append(vec![(Change::Modified, slice)], 0),
        };
        self.history.add(&batch.unwrap());
    }
}

/// Both ends of one stream.
struct Stream<'a> {
    hub: &'a Collection,
    receiver: Receiver,
    sender: Sender,
    position: u64,
    has_compared: bool,
}

/// Is given each frame without its length, and gives those that arrive.
type Wire<'a> = &'a mut dyn FnMut(Vec<u8>) -> Vec<Vec<u8>>;

impl<'a> Stream<'a> {
    fn open(history: &History, hub: &'a Collection, view: &View, wire: Wire) -> Result<Self, Malformed> {
        let (receiver, hello) = Receiver::new(view.clone(), Encoding::Protobuf, hub.source_list());
        let (start, sender) = (history.start(&hello), Sender::new(hello, format()));
        let mut stream = Self { hub, receiver, sender, position: 0, has_compared: start == Start::Compare };
        if let Start::Resume { position, version } = start {
            stream.position = position;
            stream.sender.send_list(version);
            return Ok(stream);
        }
        stream.sender.send(Message::Compare(()), 0);
        let mut comparison = stream.deliver(wire).map(|holdings| stream.sender.compare(history, &holdings))?;
        while let Some(page) = comparison.next_page() {
            stream.sender.send(Message::Page(delta::compress(&page, &[])?), delta::hash(&page));
        }
        stream.position = comparison.position;
        stream.sender.end_comparison(comparison);
        Ok(stream)
    }

    /// False if the history has lost the stream's position.
    fn catch_up(&mut self, history: &History, wire: Wire) -> Result<bool, Malformed> {
        let Some(steps) = history.steps_from(self.position) else { return Ok(false) };
        steps.into_iter().try_for_each(|step| self.sender.send_step(step))?;
        self.position = history.end();
        self.sender.send_bookmark(history.version);
        self.deliver(wire).map(|_| true)
    }

    fn deliver(&mut self, wire: Wire) -> Result<Holdings, Malformed> {
        let (frames, mut holdings, hub) = (self.sender.take(), Holdings::default(), self.hub);
        let mut rest = &frames[..];
        while let Some(length) = rest.split_off(..4) {
            let length = u32::from_be_bytes(length.try_into().unwrap()) as usize;
            for frame in wire(rest.split_off(..length).unwrap().into()) {
                let items = || hub.source_list().map_or(Vec::new(), |list| list.items);
                match self.receiver.handle(delta::decode(frame.into())?, |key| hub.source_item(key), items)? {
                    News::Nothing => {}
                    News::Answer(answer) => holdings = answer,
                    News::Change(change, object) => drop(hub.append(vec![(change, object)], 0)),
                    News::Bookmark(version) => drop(hub.append(Vec::new(), version)),
                    News::List(list) => drop((hub.amend(&list), hub.replace(list))),
                }
            }
        }
        Ok(holdings)
    }
}

fn views() -> [View; 3] {
    let services = ["default/s0", "default/s1", "default/s2"].map(String::from);
    let nodes = ["n1", "far"].map(String::from);
    [View::default(), View::new(services.iter(), nodes[..1].iter()), View::new(services.iter(), nodes.iter())]
}

fn bytes_of(list: List) -> BTreeMap<(String, u64), Bytes> {
    list.items.iter().map(|item| ((item.key().into(), item.version()), item.bytes().clone())).collect()
}

#[test]
fn a_hub_gets_the_clouds_bytes_or_under_a_view_earlier_ones_that_differ_in_nothing_that_matters() {
    let (mut resumed, mut compared, mut lagged) = (0, 0, 0);
    for seed in 0..30 {
        let (mut cloud, hub, mut truths) = (Cloud::new(seed), Collection::default(), BTreeMap::new());
        for _ in 0..10 {
            let view = &views()[cloud.rng.usize(..3)];
            let mut stream = Stream::open(&cloud.history, &hub, view, &mut |frame| vec![frame]).unwrap();
            *if stream.has_compared { &mut compared } else { &mut resumed } += 1;
            while stream.catch_up(&cloud.history, &mut |frame| vec![frame]).unwrap() {
                let (held, truth) = (hub.list().unwrap(), cloud.list());
                let digest = |list: &List| view.digest(list.items.iter().cloned().map(Item::new));
                assert_eq!((held.version, digest(&held)), (truth.version, digest(&truth)), "seed {seed}");
                let (held, truth) = (bytes_of(held), bytes_of(truth));
                assert!(held == truth || *view != View::default(), "seed {seed}");
                assert!(held.iter().all(|(revision, bytes)| truths.get(revision) == Some(bytes)), "seed {seed}");
                lagged += usize::from(held != truth);
                for _ in 0..cloud.rng.u8(1..4) {
                    cloud.change();
                    truths.extend(bytes_of(cloud.list()));
                }
                if cloud.rng.u8(..4) == 0 {
                    break;
                }
            }
        }
    }
    assert!(resumed > 50 && compared > 50 && lagged > 50, "{resumed} {compared} {lagged}");
}

#[test]
fn a_damaged_lost_or_repeated_frame_never_changes_what_a_hub_holds() {
    let mut errors = 0;
    for seed in 0..400 {
        let (mut cloud, hub, mut rng) = (Cloud::new(seed), Collection::default(), Rng::with_seed(seed));
        let mut wire = |mut frame: Vec<u8>| {
            let at = rng.usize(..frame.len());
            match rng.u8(..24) {
                0 => return Vec::new(),
                1 => return vec![frame.clone(), frame],
                2 => frame.truncate(at),
                3..6 => frame[at] ^= 1 << rng.u8(..8),
                _ => {}
            }
            vec![frame]
        };
        let mut truths = BTreeMap::new();
        (0..6).for_each(|_| cloud.change());
        let mut outcome = Stream::open(&cloud.history, &hub, &View::default(), &mut wire);
        while let Ok(stream) = &mut outcome {
            truths.insert(cloud.history.version, bytes_of(cloud.list()));
            let caught_up = stream.catch_up(&cloud.history, &mut wire);
            assert!(hub.list().is_none_or(|held| truths[&held.version] == bytes_of(held.clone())), "seed {seed}");
            if caught_up != Ok(true) {
                errors += usize::from(caught_up.is_err());
                break;
            }
            cloud.change();
        }
    }
    assert!(errors > 200, "{errors}");
}

#[test]
fn a_hub_that_is_ahead_waits_and_one_that_is_far_behind_compares() {
    let (mut cloud, hub) = (Cloud::new(1), Collection::default());
    let add = |cloud: &mut Cloud, to: &Collection| {
        let slice = cloud.slice(to.version().unwrap() + 1);
        to.append(vec![(Change::Modified, slice)], 0).unwrap()
    };
    let start = |cloud: &Cloud| cloud.history.start(&Receiver::new(View::default(), Encoding::Protobuf, hub.list()).1);
    hub.reset(Some(cloud.list()));
    hub.append(Vec::new(), 2);
    assert_eq!(start(&cloud), Start::Resume { position: 0, version: 2 });
    add(&mut cloud, &hub);
    assert_eq!(start(&cloud), Start::Wait);

    let manager = Collection::default();
    [&hub, &manager].iter().for_each(|collection| drop(collection.reset(Some(cloud.list()))));
    let starts = [10, 100].map(|count| {
        for _ in 0..count {
            let batch = add(&mut cloud, &manager);
            cloud.history.add(&batch);
        }
        start(&cloud)
    });
    assert_eq!(starts, [Start::Resume { position: 0, version: 1 }, Start::Compare]);
}
