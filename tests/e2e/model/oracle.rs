//! What the hub owes each read, by what its clients have seen it be given.

use std::collections::BTreeMap;

use super::world::{Answer, Caller, Item, Read, WEB, World};
use lab::client::{Reply, name, version};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Owed {
    /// A true answer of any age, or none.
    #[default]
    Nothing,
    Answer,
    /// The caller has heard that its right is gone.
    Refusal,
}

/// The state of the cluster when a read was made.
#[derive(Clone, Copy)]
pub struct Moment {
    pub version: u64,
    /// How often the pod's right had been revoked or restored.
    rights: u32,
}

#[derive(Default)]
pub struct Oracle {
    made: BTreeMap<Read, Owed>,
    /// No answer may be from before this version.
    floors: BTreeMap<Read, u64>,
    rights: u32,
}

/// `None` for a reply that says nothing of the objects.
pub fn answer_in(read: Read, reply: &Reply) -> Option<Answer> {
    let objects = match (read, reply.code) {
        (Read::Get(..), 200) => vec![reply.json()],
        (Read::Get(..), 404) => Vec::new(),
        (Read::List(..), 200) => reply.json()["items"].as_array()?.clone(),
        _ => return None,
    };
    Some(objects.iter().map(|object| (name(object).into(), version(object))).collect())
}

impl Oracle {
    pub fn reads(&self) -> Vec<Read> {
        self.made.keys().copied().collect()
    }

    pub fn note_asked(&mut self, read: Read, world: &World) -> Moment {
        self.made.entry(read).or_default();
        Moment { version: world.version(), rights: self.rights }
    }

    /// The hub may find out by itself, so it owes the pod nothing until the pod asks again.
    pub fn note_rights_changed(&mut self) {
        self.rights += 1;
        self.floors.retain(|read, _| read.caller() == Caller::Node);
        self.made
            .iter_mut()
            .filter(|(read, _)| read.caller() == Caller::Pod)
            .for_each(|(_, owed)| *owed = Owed::Nothing);
    }

    pub fn note_revocation_heard(&mut self, read: Read, asked: Moment) {
        if asked.rights == self.rights {
            self.made.insert(read, Owed::Refusal);
        }
    }

    pub fn note_written(&mut self, caller: Caller, item: Item, version: u64) {
        self.raise(Read::Get(caller, item), version);
    }

    /// The answer came from the API server, and must not be from before the read.
    pub fn note_given(&mut self, read: Read, asked: Moment, answer: &Answer, world: &World) {
        let Some(version) = world.when_true(read, answer, asked.version) else {
            panic!("online, {read:?} gave {answer:?}, which has not been true since version {}", asked.version)
        };
        if read.caller() == Caller::Pod && asked.rights != self.rights {
            return;
        }
        self.made.insert(read, Owed::Answer);
        self.raise(read, version);
        // A pod that this node's list lacks may be on another node.
        let is_shown = |item: &Item| read.covers(*item) && (read.item() != WEB || answer.contains_key(item.1));
        for item in world.0.iter().map(|event| event.item).filter(is_shown) {
            self.raise(Read::Get(read.caller(), item), version);
        }
    }

    pub fn forget_floors_of(&mut self, item: Item) {
        self.floors.iter_mut().filter(|(read, _)| read.covers(item)).for_each(|(_, floor)| *floor = 0);
    }

    fn raise(&mut self, read: Read, version: u64) {
        let floor = self.floors.entry(read).or_default();
        *floor = version.max(*floor);
    }

    /// Checks a reply that the hub gave without the API server.
    pub fn check(&self, read: Read, reply: &Reply, world: &World) {
        let (owed, answer) = (self.made[&read], answer_in(read, reply));
        let floor = if owed == Owed::Answer { self.floors[&read] } else { 0 };
        let is_right = match (owed, &answer) {
            (Owed::Nothing | Owed::Refusal, None) => [403, 503].contains(&reply.code),
            (Owed::Nothing | Owed::Answer, Some(answer)) => world.when_true(read, answer, floor).is_some(),
            (Owed::Answer, None) | (Owed::Refusal, Some(_)) => false,
        };
        let wanted = match owed {
            Owed::Nothing => "a true answer or none".into(),
            Owed::Answer => format!("{:?} of version {floor}, or newer", world.answer(read, floor)),
            Owed::Refusal => "no answer, since its right is revoked".into(),
        };
        assert!(is_right, "without the API server, {read:?} gave {} {answer:?}, and is owed {wanted}", reply.code);
    }
}
