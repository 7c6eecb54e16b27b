//! Lists that clients fetch from the cloud become collections, once all their pages have passed.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{Cache, Entry, Key, Source};
use crate::{
    api::{Scope, list::List},
    identity::Identity,
};

const UNFINISHED_LIMIT: usize = 16;
const UNFINISHED_BYTES: usize = 128 << 20;
/// The API server's continue tokens last about as long.
const UNFINISHED_FOR: Duration = Duration::from_secs(300);
/// How long a running feed has to deliver what a client's list has already shown.
const FEED_LEAD: Duration = Duration::from_secs(1);

/// Lists whose last page has not come yet.
#[derive(Default)]
pub struct Pages(VecDeque<(Key, List, Instant)>);

impl Pages {
    /// Returns the whole list if `page` completes one.
    fn add(&mut self, key: &Key, continued_from: Option<&str>, page: List) -> Option<List> {
        self.0.retain(|(.., at)| at.elapsed() < UNFINISHED_FOR);
        let list = match continued_from {
            None => page,
            Some(_) if !key.scope.pages_reliably() => return None,
            Some(token) => {
                let index = self.0.iter().position(|(of, list, _)| of == key && list.continue_token == token)?;
                let (_, mut list, _) = self.0.remove(index)?;
                list.join(page).ok()?;
                list
            }
        };
        if list.continue_token.is_empty() {
            return Some(list);
        }
        self.0.push_back((key.clone(), list, Instant::now()));
        while self.0.len() > UNFINISHED_LIMIT
            || self.0.iter().map(|(_, list, _)| list.size()).sum::<usize>() > UNFINISHED_BYTES
        {
            self.0.pop_front();
        }
        None
    }
}

impl Cache {
    pub fn seed(self: &Arc<Self>, key: Key, continued_from: Option<&str>, page: List) {
        let Some(list) = self.pages.lock().add(&key, continued_from, page) else { return };
        if list.size() > self.list_limit(&key.owner) {
            return;
        }
        let Ok(entry) = self.find_or_make(&mut self.entries.lock(), key) else { return };
        entry.confirm();
        entry.touch();
        if !entry.is_fed() || entry.collection.version().is_none() {
            return self.replace(&entry, list);
        }
        // A difference hides the steps between two lists, so a feed's own events are better.
        // Without bookmarks, only a list brings the collection to the version that its client now has.
        let lags = !self.needs_bookmarks(&entry);
        if lags || entry.source() == Source::Cache || !entry.collection.agrees_with(&list) {
            let cache = Arc::clone(self);
            self.tasks.spawn(async move {
                tokio::time::sleep(FEED_LEAD).await;
                if lags || !entry.collection.agrees_with(&list) {
                    cache.replace(&entry, list);
                }
            });
        }
    }

    /// The API server has refused the owner this list, and so any wider one. The node's feeds judge
    /// that for themselves, since the Node authorizer also refuses in passing.
    pub fn unseed(&self, owner: &Identity, scope: &Scope) {
        let is_refused = |entry: &&Arc<Entry>| {
            entry.key.owner == *owner && entry.key.scope.contains(scope) && !(owner.is_node() && entry.is_fed())
        };
        self.all().iter().filter(is_refused).for_each(|entry| self.forget(entry));
    }
}
