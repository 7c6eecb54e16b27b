//! Kept replies: the API server's last answer to each read that is not a collection.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::Instant;

use super::{Budget, needs::Needs, quota::NODE_REPLY_LIMIT};
use crate::{
    api::{Encoding, Format, Object, Scope, gzip, list::List},
    budget::Charge,
    identity::{Identity, digest},
    store::{Store, Table, Urgency, base64_bytes},
    sys::clock,
    upstream::Reply,
};

/// The first part of a kept reply's name in the store.
pub const TABLE: &str = "reply";
/// For each reader's 404s. There is no end to the names that do not exist.
const MISSING_LIMIT: usize = 2 << 20;
/// A 404 gives way to another only after this many seconds, so that a flood of them does not wear the disk.
const MISSING_KEPT_FOR: u64 = 60;
/// Counted for each reply beside its body, which bounds their number.
const OVERHEAD: usize = 2048;

/// One kept reply.
#[derive(Clone, Serialize, Deserialize)]
pub struct CachedResponse {
    /// The request's Accept header.
    pub accept: String,
    /// False for a 404.
    pub found: bool,
    pub content_type: String,
    pub gzip: bool,
    #[serde(with = "base64_bytes")]
    pub body: Bytes,
    /// The resourceVersion of what it holds, or 0. For a 404, the newest that the hub knew of then.
    pub version: u64,
    pub on: i64,
    /// When it was asked for, and when it came. Absent if an earlier run stored it.
    #[serde(skip)]
    pub span: Option<(Instant, Instant)>,
}

/// How a reply stands to the kept ones for the same request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Order {
    pub is_newest: bool,
    /// It crossed one that says otherwise, and no version tells which the API server gave last.
    pub needs_recheck: bool,
}

/// Versions decide where both have one. Otherwise the one that was asked for later counts.
fn order<'a>(new: &CachedResponse, kept: impl Iterator<Item = &'a CachedResponse>) -> Order {
    let mut order = Order { is_newest: true, needs_recheck: false };
    for old in kept {
        if old.found && new.found && old.version > 0 && new.version > 0 {
            order.is_newest &= new.version >= old.version;
        } else if let (Some((old_asked, old_came)), Some((new_asked, _))) = (old.span, new.span) {
            order.is_newest &= new_asked >= old_asked;
            order.needs_recheck |= old.found != new.found && old_came > new_asked;
        }
    }
    order
}

/// The reads under way for one request, and when a write or a refusal last made their answers doubtful.
type UnderWay = Arc<Mutex<BTreeMap<String, (usize, Option<Instant>)>>>;

/// A read that has been sent to the API server.
pub struct ReadUnderWay {
    all: UnderWay,
    key: String,
    pub asked: Instant,
}

impl ReadUnderWay {
    /// Whether the kept reply has been dropped since, which this one must not undo.
    pub fn is_overtaken(&self) -> bool {
        self.all.lock().get(&self.key).is_some_and(|(_, dropped)| *dropped > Some(self.asked))
    }
}

impl Drop for ReadUnderWay {
    fn drop(&mut self) {
        let mut all = self.all.lock();
        match all.get_mut(&self.key) {
            Some((count @ 2.., _)) => *count -= 1,
            _ => drop(all.remove(&self.key)),
        }
    }
}

impl CachedResponse {
    /// A larger reply is not kept.
    pub const BODY_LIMIT: usize = 8 << 20;

    /// One object as a get would return it.
    pub fn of_object(encoding: Encoding, body: Bytes, version: u64, asked: Instant) -> Self {
        let media_type = encoding.media_type();
        Self {
            accept: media_type.into(),
            found: true,
            content_type: media_type.into(),
            gzip: false,
            body,
            version,
            on: clock::seconds(),
            span: Some((asked, Instant::now())),
        }
    }

    /// The object that it holds, if it holds one.
    pub fn object(&self) -> Option<(Format, Object)> {
        let encoding = Encoding::from_media_type(&self.content_type).filter(|_| self.found)?;
        let (kind, object) = Object::from_standalone(encoding, &self.plain_body()?).ok()?;
        (!object.name().is_empty()).then(|| (Format::new(encoding, kind), object))
    }

    /// The key and version of each row's object, if this is a whole Table whose rows name them.
    pub fn table_rows(&self) -> Option<BTreeMap<String, u64>> {
        let table: Value = serde_json::from_slice(&self.plain_body()?).ok()?;
        let row =
            |row: &Value| Object::from_json(&row["object"]).ok().map(|object| (object.key().into(), object.version()));
        (table["kind"] == "Table" && table["metadata"]["continue"].is_null())
            .then(|| table["rows"].as_array().into_iter().flatten().map(row).collect())?
    }

    /// Its body, decompressed. `None` if that fails or is too large.
    pub fn plain_body(&self) -> Option<Bytes> {
        if self.gzip { gzip::inflate(&self.body, Reply::LIMIT).ok()? } else { Some(self.body.clone()) }
    }
}

/// A kept reply, and what it answers.
pub struct Indexed {
    pub reader: Identity,
    pub uri: String,
    pub kept: Arc<CachedResponse>,
}

impl Indexed {
    pub fn new(key: &str, kept: Arc<CachedResponse>) -> Option<Self> {
        let mut words = key.split(' ');
        Some(Self { reader: Identity::from_key(words.next()?), uri: words.next()?.into(), kept })
    }
}

/// Called only when something must go, since it reads every pod.
type FindNeeds<'a> = &'a dyn Fn() -> Option<Needs>;

/// The kept replies of all readers, by reader, request and Accept header.
pub struct ResponseCache {
    table: Table<CachedResponse>,
    budget: Arc<Budget>,
    charges: Mutex<BTreeMap<Identity, Charge>>,
    under_way: UnderWay,
}

impl ResponseCache {
    /// With the replies in the store, each charged to its reader.
    pub(super) fn load(store: &Store, budget: &Arc<Budget>) -> Self {
        let table = Table::load(store, TABLE);
        let replies = Self { table, budget: Arc::clone(budget), charges: Mutex::default(), under_way: Arc::default() };
        let readers = std::collections::BTreeSet::from_iter(replies.index().into_iter().map(|reply| reply.reader));
        readers.iter().for_each(|reader| _ = replies.count(reader));
        replies
    }

    /// Charges a reader for its replies, and gives their size.
    fn count(&self, reader: &Identity) -> usize {
        let size = self.table.sum(&format!("{reader} "), size);
        let mut charges = self.charges.lock();
        charges.entry(reader.clone()).or_insert_with(|| self.budget.account(reader).charge()).set(size);
        if size == 0 {
            charges.remove(reader);
        }
        size
    }

    /// After removals, which are not counted one by one.
    pub(super) fn recount(&self) {
        let readers = Vec::from_iter(self.charges.lock().keys().cloned());
        readers.iter().for_each(|reader| _ = self.count(reader));
    }

    /// Notes that a read has been sent, so that its reply can be ordered against what happens meanwhile.
    pub fn begin(&self, reader: &Identity, uri: &str) -> ReadUnderWay {
        let key = prefix(reader, uri);
        self.under_way.lock().entry(key.clone()).or_default().0 += 1;
        ReadUnderWay { all: Arc::clone(&self.under_way), key, asked: Instant::now() }
    }

    /// Whether an answer to `uri` is kept, or is about to be.
    pub fn is_read(&self, reader: &Identity, uri: &str) -> bool {
        !self.find(reader, uri).is_empty() || self.under_way.lock().contains_key(&prefix(reader, uri))
    }

    /// Every form in which the answer to `uri` is kept, newest first.
    pub fn find(&self, reader: &Identity, uri: &str) -> Vec<Arc<CachedResponse>> {
        let mut forms = Vec::from_iter(self.table.scan(&prefix(reader, uri)).into_iter().map(|(_, kept)| kept));
        forms.sort_by_key(|kept| std::cmp::Reverse((kept.version, kept.on)));
        forms
    }

    /// Keeps a reply, and drops the other forms that it shows to be out of date. A first reply is
    /// durable within a second; a later one as `refresh` says.
    fn keep(&self, reader: &Identity, uri: &str, mut kept: CachedResponse, refresh: Urgency) -> Order {
        let prefix = prefix(reader, uri);
        let key = prefix.clone() + &digest(kept.accept.as_bytes());
        let forms = self.table.scan(&prefix);
        let order = order(&kept, forms.iter().map(|(_, old)| &**old));
        if !order.is_newest {
            return order;
        }
        if !kept.found {
            kept.version = forms.iter().map(|(_, old)| old.version).fold(kept.version, u64::max);
        }
        let older =
            |old: &CachedResponse| old.found != kept.found || (kept.found && (1..kept.version).contains(&old.version));
        // The replies to a get and to a write take turns, as kubelet's Node does every few minutes.
        let is_twin = |old: &CachedResponse| {
            old.content_type == kept.content_type && [&old.accept, &kept.accept].contains(&&kept.content_type)
        };
        let urgency = match forms.iter().find(|(of, old)| (*of == key || is_twin(old)) && old.found == kept.found) {
            _ if kept.body.len() > CachedResponse::BODY_LIMIT => {
                self.forget(reader, uri);
                return order;
            }
            Some((_, old)) if old.body == kept.body => Urgency::Hour,
            Some(_) => refresh,
            None => Urgency::Second,
        };
        let replaced = Vec::from_iter(forms.iter().filter(|(of, old)| *of != key && older(old)).map(|(of, _)| of));
        // A form that is still to be written is removed that soon, and the disk must not be left with neither.
        let urgency = replaced.iter().filter_map(|of| self.table.urgency_of(of)).fold(urgency, Urgency::min);
        replaced.iter().for_each(|of| self.table.remove_within(of, urgency));
        self.table.put(&key, kept, urgency);
        order
    }

    /// Drops the replies to this read in every form. A reply that is already on its way is not kept either.
    pub fn forget(&self, reader: &Identity, uri: &str) {
        self.forget_keys(&prefix(reader, uri));
    }

    /// Drops the replies to every request whose path begins so, and those that are on their way.
    pub fn forget_under(&self, reader: &Identity, path: &str) {
        self.forget_keys(&format!("{reader} {path}"));
    }

    fn forget_keys(&self, prefix: &str) {
        for (_, (_, dropped)) in self.under_way.lock().iter_mut().filter(|(key, _)| key.starts_with(prefix)) {
            *dropped = Some(Instant::now());
        }
        self.table.scan(prefix).iter().for_each(|(key, _)| self.table.remove(key));
    }

    /// `None` if there was no such reply.
    pub(super) fn remove(&self, key: &str) -> Option<()> {
        self.table.get(key).map(|_| self.table.remove(key))
    }

    /// Every kept reply, of every reader.
    pub(super) fn index(&self) -> Vec<Indexed> {
        self.table.scan("").into_iter().filter_map(|(key, kept)| Indexed::new(&key, kept)).collect()
    }

    /// The kept replies of one reader.
    pub(super) fn of(&self, reader: &Identity) -> Vec<Indexed> {
        self.table.scan(&format!("{reader} ")).into_iter().filter_map(|(key, kept)| Indexed::new(&key, kept)).collect()
    }

    /// Drops the replies that `keep` rejects.
    pub(super) fn retain(&self, keep: impl Fn(&Indexed) -> bool) {
        for (key, kept) in self.table.scan("") {
            if !Indexed::new(&key, kept).is_some_and(|reply| keep(&reply)) {
                self.table.remove(&key);
            }
        }
    }

    /// A list that was asked for at `asked` has come. A 404 for one of its items that was asked for later
    /// still counts, whatever the item's version. Gives the path and Accept header of each such 404.
    pub fn uphold_missing(
        &self,
        reader: &Identity,
        scope: &Scope,
        list: &List,
        asked: Instant,
    ) -> Vec<(String, String)> {
        let mut upheld = Vec::new();
        for (key, kept) in self.table.scan(&format!("{reader} {}/", scope.resource.root())) {
            let is_later = !kept.found && kept.span.is_some_and(|(missing, _)| missing > asked);
            let Some(Indexed { uri, .. }) = Indexed::new(&key, Arc::clone(&kept)).filter(|_| is_later) else {
                continue;
            };
            let is_it = |item: &&Object| scope.resource.path_of(item.namespace(), item.name()) == uri;
            if let Some(item) = list.items.iter().find(is_it).filter(|item| item.version() > kept.version) {
                self.table.put(&key, CachedResponse { version: item.version(), ..(*kept).clone() }, Urgency::Second);
                upheld.push((uri, kept.accept.clone()));
            }
        }
        upheld
    }

    /// Drops a kept 404, now that the answer exists.
    pub fn forget_missing(&self, reader: &Identity, uri: &str) {
        self.table
            .scan(&prefix(reader, uri))
            .iter()
            .filter(|(_, kept)| !kept.found)
            .for_each(|(key, _)| self.table.remove(key));
    }

    /// Drops every reply that has a version, since after an etcd restore it would outrank new ones.
    pub(super) fn forget_versions(&self) {
        self.table.retain(|_, kept| kept.version == 0);
    }

    /// Keeps a reply unless a newer one is kept. `limit` gives the most that the reader's replies may take, from
    /// what they take now; past it the reader loses its own.
    pub(super) fn keep_within(
        &self,
        reader: &Identity,
        uri: &str,
        kept: CachedResponse,
        refresh: Urgency,
        limit: impl FnOnce(usize) -> usize,
        needs: FindNeeds,
    ) -> Order {
        if !kept.found && !self.make_room_for_missing(reader, uri, needs) {
            return order(&kept, std::iter::empty());
        }
        let order = self.keep(reader, uri, kept, refresh);
        let size = self.count(reader);
        self.trim(reader, size, limit(size), |_| true, needs);
        order
    }

    /// Says whether a 404 may be kept. One that replaces a reply, or is about what a pod names, always may.
    fn make_room_for_missing(&self, reader: &Identity, uri: &str, needs: FindNeeds) -> bool {
        let size_if_missing = |key: &str, kept: &CachedResponse| if kept.found { 0 } else { size(key, kept) };
        let taken = || self.table.sum(&format!("{reader} "), size_if_missing);
        let now = clock::seconds();
        let gives_way = |kept: &CachedResponse| !kept.found && kept.on.abs_diff(now) > MISSING_KEPT_FOR;
        self.trim(reader, taken(), MISSING_LIMIT, gives_way, needs);
        let is_named = |scope: Scope| needs().is_some_and(|needs| needs.name(&scope));
        taken() <= MISSING_LIMIT
            || !self.find(reader, uri).is_empty()
            || (reader.is_node() && Scope::from_uri(uri).is_some_and(is_named))
    }

    /// Brings a reader's replies of some sort, which take `taken`, an eighth below their limit, so that the
    /// next ones find room. 404s go first, and then the oldest. What the node's pods name never does.
    fn trim(
        &self,
        reader: &Identity,
        taken: usize,
        limit: usize,
        is_of_the_sort: impl Fn(&CachedResponse) -> bool,
        needs: FindNeeds,
    ) {
        if taken <= limit {
            return;
        }
        let mut excess = taken - limit + limit / 8;
        let needs = needs().filter(|_| reader.is_node());
        let mut replies = self.table.scan(&format!("{reader} "));
        replies.retain(|(_, kept)| is_of_the_sort(kept));
        let scope_of = |key: &str| Scope::from_uri(key.split(' ').nth(1)?);
        // Any pod's reply is needed only while the list of the node's pods cannot answer for it.
        let is_pod = |scope: &Scope| scope.resource.is("", "pods");
        let may_be_needed = |scope: Option<&Scope>| {
            needs.as_ref().is_none_or(|needs| needs.include(reader, scope)) && !scope.is_some_and(is_pod)
        };
        replies.retain(|(key, _)| !needs.as_ref().zip(scope_of(key)).is_some_and(|(needs, scope)| needs.name(&scope)));
        replies.sort_by_cached_key(|(key, kept)| (may_be_needed(scope_of(key).as_ref()), kept.found, kept.on));
        for (key, kept) in replies {
            // A small budget is no reason to lose the Node or its Lease.
            let is_spared =
                reader.is_node() && kept.found && taken <= NODE_REPLY_LIMIT && may_be_needed(scope_of(&key).as_ref());
            if excess == 0 || is_spared {
                break;
            }
            excess = excess.saturating_sub(size(&key, &kept));
            self.table.remove(&key);
        }
        self.count(reader);
    }
}

/// The store has a reply's key in several places, and a caller chooses how long it and its Accept header are.
fn size(key: &str, kept: &CachedResponse) -> usize {
    OVERHEAD + 5 * key.len() + kept.accept.len() + kept.body.len()
}

fn prefix(reader: &Identity, uri: &str) -> String {
    format!("{reader} {uri} ")
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::json;

    use super::*;
    use crate::spelling::assert_spelled;

    #[test]
    fn dropping_the_replies_under_a_path_overtakes_the_reads_under_way() {
        let replies = ResponseCache::load(&Store::forgetful(), &Arc::new(Budget::new(1 << 20, 1 << 20)));
        let reads = ["/api/v1/namespaces/a/secrets/s", "/api/v1/namespaces/b/secrets/s"].map(|uri| {
            let mut read = replies.begin(&Identity::node(), uri);
            read.asked -= Duration::from_millis(1);
            read
        });
        replies.forget_under(&Identity::node(), "/api/v1/namespaces/a/secrets/");
        assert_eq!(reads.each_ref().map(ReadUnderWay::is_overtaken), [true, false]);
    }

    #[test]
    fn versions_decide_and_without_them_the_later_request() {
        let start = Instant::now();
        let reply = |found, version, asked, came| {
            let span = Some((start + Duration::from_secs(asked), start + Duration::from_secs(came)));
            CachedResponse { found, span, ..CachedResponse::of_object(Encoding::Json, Bytes::new(), version, start) }
        };
        let (old, gone) = (reply(true, 5, 10, 20), reply(false, 0, 10, 20));
        for (kept, new, is_newest, needs_recheck) in [
            (&old, reply(true, 6, 0, 30), true, false),
            (&old, reply(true, 4, 25, 30), false, false),
            (&old, reply(false, 0, 25, 30), true, false),
            (&old, reply(false, 0, 15, 30), true, true),
            (&old, reply(false, 0, 0, 30), false, true),
            (&gone, reply(true, 9, 0, 30), false, true),
            (&gone, reply(true, 9, 25, 30), true, false),
            (&CachedResponse { span: None, ..old.clone() }, reply(false, 0, 0, 1), true, false),
        ] {
            assert_eq!(order(&new, [kept].into_iter()), Order { is_newest, needs_recheck }, "{:?}", new.span);
        }
    }

    #[test]
    fn it_is_stored_as_released() {
        assert_spelled::<CachedResponse>(json!({
            "accept": "*/*", "found": true, "content_type": "application/json", "gzip": false, "body": "e30=",
            "version": 7, "on": 9,
        }));
    }
}
