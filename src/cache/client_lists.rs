//! Lists that clients fetch from the cloud become collections, once all their pages have passed.

use std::{sync::Arc, time::Duration};

use http::HeaderMap;
use tokio::time::Instant;

use super::{Cache, Key, Source, feed::needs_bookmarks};
use crate::{api::list::List, budget::Charge};

/// For each caller.
const UNFINISHED_LIMIT: usize = 16;
const UNFINISHED_BYTES: usize = 128 << 20;
/// The API server's continue tokens last about as long.
const UNFINISHED_FOR: Duration = Duration::from_secs(300);
/// How long a running feed has to deliver what a client's list has already shown.
const FEED_LEAD: Duration = Duration::from_secs(1);

/// Lists whose last page has not come yet.
#[derive(Default)]
pub struct Pages(Vec<Unfinished>);

struct Unfinished {
    key: Key,
    list: List,
    at: Instant,
    charge: Charge,
}

impl Pages {
    /// Drops the lists whose next page has not been asked for in time.
    pub(super) fn expire(&mut self) {
        self.0.retain(|pages| pages.at.elapsed() < UNFINISHED_FOR);
    }

    /// Returns the whole list if `page` completes one. `charge` is its owner's, for the pages so far.
    fn add(&mut self, key: &Key, continued_from: Option<&str>, page: List, mut charge: Charge) -> Option<List> {
        self.expire();
        let list = match continued_from {
            None => page,
            Some(_) if !key.scope.pages_reliably() => return None,
            Some(token) => {
                let index = self.0.iter().position(|pages| pages.key == *key && pages.list.continue_token == token)?;
                let mut list = self.0.remove(index).list;
                list.join(page).ok()?;
                list
            }
        };
        if list.continue_token.is_empty() {
            return Some(list);
        }
        let is_own = |pages: &Unfinished| pages.key.owner == key.owner;
        loop {
            let own = Vec::from_iter(self.0.iter().filter(|pages| is_own(pages)).map(|pages| pages.charge.bytes()));
            let fits = own.len() < UNFINISHED_LIMIT && own.iter().sum::<usize>() + list.size() <= UNFINISHED_BYTES;
            if fits && charge.try_add(list.size()) {
                self.0.push(Unfinished { key: key.clone(), list, at: Instant::now(), charge });
                return None;
            }
            self.0.remove(self.0.iter().position(is_own)?);
        }
    }
}

/// Takes one page of a list that a client has fetched. The last page makes the list a collection.
pub fn seed(cache: &Arc<Cache>, key: Key, continued_from: Option<&str>, page: List, headers: &HeaderMap) {
    let charge = cache.budget.account(&key.owner).buffer();
    let Some(list) = cache.pages.lock().add(&key, continued_from, page, charge) else { return };
    if list.size() > cache.budget.list_limit(&key.owner) {
        return outgrown(cache, &key);
    }
    let Ok(entry) = cache.find_or_make(key) else { return };
    if entry.has_no_room() {
        return;
    }
    entry.note_warnings(headers);
    entry.confirm();
    entry.touch();
    if !entry.is_fed() || entry.collection.version().is_none() {
        return cache.replace(&entry, list);
    }
    // A difference hides the steps between two lists, so a feed's own events are better.
    // Without bookmarks, only a list brings the collection to the version that its client now has.
    let lags = !needs_bookmarks(cache, &entry);
    if lags || entry.source() == Source::Cache || !entry.collection.agrees_with(&list) {
        let mut charge = entry.account().buffer();
        if !charge.try_add(list.size()) {
            return cache.replace(&entry, list);
        }
        let tasks = &cache.tasks;
        let cache = Arc::clone(cache);
        tasks.spawn_for_request(async move {
            tokio::time::sleep(FEED_LEAD).await;
            // It may have been revoked or given up meanwhile.
            if entry.collection.version().is_some() && (lags || !entry.collection.agrees_with(&list)) {
                cache.replace(&entry, list);
            }
            drop(charge);
        });
    }
}

/// A client has been given a list that is too large to hold. An idle older one must not answer for it.
fn outgrown(cache: &Cache, key: &Key) {
    cache.entry(key).iter().filter(|entry| !entry.is_fed()).for_each(|entry| cache.remove(entry));
}
