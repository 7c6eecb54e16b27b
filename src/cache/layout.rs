//! Which stored part holds which item of a list. A changed item is written to a new part and its old
//! piece is only marked as superseded, so a commit costs what has changed, however long the list is.

use std::{
    collections::HashMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
};

use crate::{
    api::{Encoding, Object},
    store::{Part, Stored},
};

/// A part ends with the item that takes it past this. Longer ones compress no better.
const PART_BYTES: usize = 64 << 10;
/// A part with less that is current is merged into the next one written.
const SMALL_BYTES: usize = 16 << 10;

/// For each part, the positions of its pieces that are no longer in the list, in order.
pub type Superseded = Vec<Vec<usize>>;

/// Each part's fingerprint, and the digests of its pieces.
#[derive(Default)]
pub struct Layout(Vec<(u64, Vec<u64>)>);

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

fn digest(item: &Object) -> u64 {
    hash((item.key(), item.version(), item.checksum()))
}

impl Layout {
    /// With the items, in no order. `None` if any piece is not an object.
    pub fn read(stored: &Stored, encoding: Encoding, superseded: &Superseded) -> Option<(Self, Vec<Object>)> {
        Self::from_parts(stored.parts(|piece| Object::from_item(encoding, piece).ok()), superseded)
    }

    fn from_parts(
        parts: impl Iterator<Item = Option<(u64, Vec<Object>)>>,
        superseded: &Superseded,
    ) -> Option<(Self, Vec<Object>)> {
        let (mut layout, mut items) = (Vec::new(), Vec::new());
        for (index, part) in parts.enumerate() {
            let ((fingerprint, pieces), gone) = (part?, superseded.get(index).map_or(&[][..], Vec::as_slice));
            layout.push((fingerprint, pieces.iter().map(digest).collect()));
            let current = pieces.into_iter().enumerate().filter(|(at, _)| gone.binary_search(at).is_err());
            items.extend(current.map(|(_, item)| item));
        }
        Some((Self(layout), items))
    }

    /// The parts that hold `items`. One that is `on_disk` and at least half current stays, and has no pieces here.
    pub fn arrange(&mut self, items: &[Object], on_disk: &[u64]) -> (Vec<Part>, Superseded) {
        let digests = Vec::from_iter(items.iter().map(digest));
        let mut unplaced: HashMap<_, _> = digests.iter().zip(items).map(|(&digest, item)| (digest, item)).collect();
        let mut superseded = Superseded::new();
        for (index, (fingerprint, pieces)) in self.0.iter_mut().enumerate() {
            let gone = Vec::from_iter((0..pieces.len()).filter(|&at| !unplaced.contains_key(&pieces[at])));
            let size: usize =
                pieces.iter().filter_map(|piece| unplaced.get(piece)).map(|item| item.bytes().len()).sum();
            if on_disk.get(index) == Some(fingerprint) && gone.len() * 2 <= pieces.len() && size >= SMALL_BYTES {
                pieces.iter().for_each(|piece| _ = unplaced.remove(piece));
                superseded.push(gone);
            } else {
                (*fingerprint, *pieces) = Default::default();
                superseded.push(Vec::new());
            }
        }
        let mut parts = Vec::from_iter(self.0.iter().map(|&(fingerprint, _)| Part { fingerprint, pieces: Vec::new() }));
        let mut rest = digests.iter().zip(items).filter(|(digest, _)| unplaced.contains_key(digest)).peekable();
        for index in 0.. {
            if rest.peek().is_none() {
                break;
            }
            if index == parts.len() {
                parts.push(Part::default());
                self.0.push(Default::default());
            }
            let ((fingerprint, pieces), part, mut size) = (&mut self.0[index], &mut parts[index], 0);
            if pieces.is_empty() {
                while let Some((&digest, item)) = rest.next_if(|_| size < PART_BYTES) {
                    size += item.bytes().len();
                    pieces.push(digest);
                    part.pieces.push(item.bytes().clone());
                }
                *fingerprint = hash(&*pieces);
                part.fingerprint = *fingerprint;
            }
        }
        while self.0.pop_if(|(_, pieces)| pieces.is_empty()).is_some() {
            parts.pop();
        }
        while superseded.pop_if(|gone| gone.is_empty()).is_some() {}
        (parts, superseded)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use serde_json::json;

    use super::*;

    fn item(name: usize, version: usize) -> Object {
        let metadata = json!({"name": name.to_string(), "resourceVersion": version.to_string()});
        Object::from_json(&json!({"metadata": metadata, "data": "x".repeat(4000)})).unwrap()
    }

    #[derive(Default)]
    struct Disk(Vec<Part>, Superseded);

    impl Disk {
        /// Returns how many pieces were written.
        fn commit(&mut self, (parts, superseded): (Vec<Part>, Superseded)) -> usize {
            let (old, mut written) = (std::mem::take(&mut self.0), 0);
            for (index, part) in parts.into_iter().enumerate() {
                let same = old.get(index).filter(|old| old.fingerprint == part.fingerprint);
                written += if same.is_some() { 0 } else { part.pieces.len() };
                self.0.push(same.cloned().unwrap_or(part));
            }
            self.1 = superseded;
            written
        }

        fn fingerprints(&self) -> Vec<u64> {
            self.0.iter().map(|part| part.fingerprint).collect()
        }

        fn load(&self) -> (Layout, Vec<Object>) {
            let read = |part: &Part| {
                let items = part.pieces.iter().map(|piece| Object::from_item(Encoding::Json, piece).unwrap());
                Some((part.fingerprint, items.collect()))
            };
            Layout::from_parts(self.0.iter().map(read), &self.1).unwrap()
        }
    }

    #[test]
    fn scattered_changes_cost_their_own_size_and_none_cost_nothing() {
        let (mut layout, mut disk) = (Layout::default(), Disk::default());
        let mut items = Vec::from_iter((0..340).map(|name| item(name, 1)));
        assert_eq!(disk.commit(layout.arrange(&items, &[])), 340);
        (0..340).step_by(5).for_each(|name| items[name] = item(name, 2));
        let mut layout = disk.load().0;
        assert_eq!(disk.commit(layout.arrange(&items, &disk.fingerprints())), 68);
        assert_eq!(disk.commit(layout.arrange(&items, &disk.fingerprints())), 0);
    }

    #[test]
    fn the_disk_holds_exactly_the_list_through_restarts_and_lost_commits() {
        for seed in 0..8 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut layout, mut disk, mut items) = (Layout::default(), Disk::default(), BTreeSet::new());
            for _ in 0..40 {
                for _ in 0..[0, 1, 10, 100][rng.usize(..4)] {
                    // Few versions, so that an item returns to an earlier state, as after a restore.
                    let changed = item(rng.usize(..100), rng.usize(1..4));
                    if rng.u8(..4) == 0 {
                        items.take(&changed)
                    } else {
                        items.replace(changed)
                    };
                }
                let list = Vec::from_iter(items.iter().cloned());
                let arranged = layout.arrange(&list, &disk.fingerprints());
                match rng.u8(..8) {
                    0 => continue,
                    1 => disk = Disk::default(),
                    choice => {
                        disk.commit(arranged);
                        let (loaded, mut read) = disk.load();
                        read.sort();
                        assert_eq!(format!("{read:?}"), format!("{list:?}"), "seed {seed}");
                        assert!(disk.0.iter().map(|part| part.pieces.len()).sum::<usize>() <= list.len() * 2);
                        layout = if choice == 2 { loaded } else { layout };
                    }
                }
            }
        }
    }
}
