//! The hub's end of a stream: from frames and what it holds, to the API server's bytes.

use std::collections::{BTreeMap, BTreeSet};

use zstd_safe::DCtx;

use super::{Chain, Frame, Hello, Holdings, Item, ListEnd, Message, View, decompress, hash};
use crate::api::{Encoding, Format, Malformed, Object, list::List, proto, watch::Change};

/// What a frame means, once it has been checked.
pub enum News {
    /// Part of a list that has not ended.
    Nothing,
    /// The manager needs this answer.
    Answer(Holdings),
    Change(Change, Object),
    List(List),
    /// The hub is current.
    Bookmark(u64),
}

/// It gives nothing that the manager did not mean to send. After an error the stream is of no further use.
pub struct Receiver {
    view: View,
    encoding: Encoding,
    chain: Chain,
    context: DCtx<'static>,
    /// The changes of a list that has not ended, by key. `None` is a deletion.
    gathered: BTreeMap<String, Option<Object>>,
    gathered_bytes: usize,
}

impl Receiver {
    /// With the message that begins the stream.
    pub fn new(view: View, encoding: Encoding, held: Option<List>) -> (Self, Hello) {
        let (version, items) = held.map_or((0, Vec::new()), |held| (held.version, held.items));
        let hello = Hello { version, digest: view.digest(items.into_iter().map(Item::new)), view: view.clone() };
        let (chain, context) = (Chain::default(), DCtx::create());
        (Self { view, encoding, chain, context, gathered: BTreeMap::new(), gathered_bytes: 0 }, hello)
    }

    /// What it holds of a list that has not ended.
    pub fn gathered_bytes(&self) -> usize {
        self.gathered_bytes
    }

    /// `item` gives one held item by its key, and `items` all of them in order. They change only by this stream's news.
    pub fn handle(
        &mut self,
        frame: Frame,
        item: impl Fn(&str) -> Option<Object>,
        items: impl Fn() -> Vec<Object>,
    ) -> Result<News, Malformed> {
        let message = frame.message.ok_or_else(|| Malformed::new("a message of the deltas is of an unknown kind"))?;
        let content = match &message {
            Message::Page(page) => decompress(&mut self.context, page, &[])?,
            Message::Delta(delta) => {
                let base = Some(&delta.base).filter(|key| !key.is_empty()).and_then(|key| item(key));
                decompress(&mut self.context, &delta.compressed, base.as_ref().map_or(&[], |base| base.bytes()))?
            }
            _ => Vec::new(),
        };
        if self.chain.add(&message, if content.is_empty() { 0 } else { hash(&content) }) != frame.check {
            return Err(Malformed::new("what was rebuilt from a delta is not what the manager has"));
        }
        Ok(match message {
            Message::Compare(()) => {
                let fingerprint = |object| self.view.fingerprint(&Item::new(object)) as u32;
                News::Answer(Holdings { fingerprints: items().into_iter().map(fingerprint).collect() })
            }
            Message::Page(_) => {
                for bytes in proto::repeated(&content, 1) {
                    self.gather(Change::Modified, self.object(bytes?)?);
                }
                News::Nothing
            }
            Message::Delta(delta) if delta.is_of_a_list => {
                self.gather(delta.change(), self.object(&content)?);
                News::Nothing
            }
            Message::Delta(delta) => News::Change(delta.change(), self.object(&content)?),
            Message::List(end) => News::List(self.finish(&end, items())?),
            Message::Bookmark(version) => News::Bookmark(version),
        })
    }

    fn object(&self, bytes: &[u8]) -> Result<Object, Malformed> {
        let object = Some(Object::from_item(self.encoding, bytes)?);
        let object = object.filter(|object| object.version() > 0 && !object.name().is_empty());
        object.ok_or_else(|| Malformed::new("an object has no name or no numeric resourceVersion"))
    }

    fn gather(&mut self, change: Change, object: Object) {
        self.gathered_bytes += object.bytes().len();
        self.gathered.insert(object.key().into(), (change != Change::Deleted).then_some(object));
    }

    fn finish(&mut self, end: &ListEnd, held: Vec<Object>) -> Result<List, Malformed> {
        let (gathered, removed) = (std::mem::take(&mut self.gathered), BTreeSet::from_iter(&end.removed));
        self.gathered_bytes = 0;
        let stays = |(place, item): &(u32, Object)| !removed.contains(place) && !gathered.contains_key(item.key());
        let mut items = Vec::from_iter((0..).zip(held).filter(stays).map(|(_, item)| item));
        items.extend(gathered.into_values().flatten());
        let format: Format = serde_json::from_slice(&end.format)?;
        if self.view.digest(items.iter().cloned().map(Item::new)) != end.digest || format.encoding != self.encoding {
            return Err(Malformed::new("the rebuilt list is not the one that the manager has"));
        }
        Ok(List::new(format, end.version, items))
    }
}
