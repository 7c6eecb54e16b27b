//! Whether the filtered slices must be listed again, because changes that were left out may now matter.

use std::time::Duration;

use tokio::{sync::watch, time::sleep};

use crate::{
    api::{
        Object,
        delta::{Item, View},
        list::List,
    },
    cache::{Entry, entry::FeedState},
    collection::Collection,
};

/// Changes of the view gather for this long, since each costs a new stream.
const AFTER_WIDENING: Duration = Duration::from_millis(500);
const AFTER_NARROWING: Duration = Duration::from_secs(5);

/// What has been left out of a collection.
#[derive(Debug, Clone, PartialEq)]
pub enum Lag {
    None,
    /// The changes that do not matter under this view.
    Under(View),
    /// It comes from the disk, or from the view of another hub.
    Unknown,
}

impl Lag {
    /// Whether a reader with this view may lack a change.
    pub fn matters_to(&self, view: &View) -> bool {
        match self {
            Self::None => false,
            Self::Under(earlier) => view.is_wider_than(earlier),
            Self::Unknown => true,
        }
    }
}

/// Ends a little after the view has come to differ from `known`, but not in the middle of a download.
pub async fn until_view_differs(views: &watch::Sender<View>, known: &View, entry: &Entry) {
    let mut views = views.subscribe();
    let _ = views.wait_for(|view| view != known).await;
    let _ = tokio::time::timeout(AFTER_NARROWING, views.wait_for(|view| view.is_wider_than(known))).await;
    sleep(AFTER_WIDENING).await;
    let _ = entry.feed.subscribe().wait_for(|state| matches!(state, FeedState::Live(_))).await;
}

/// Another hub's list may have an earlier version of a slice than this hub has. Where the two differ in nothing that
/// matters, the list is given the held one. Any other step back is a change of history.
pub fn keep_equivalents(list: &mut List, collection: &Collection, view: &View) {
    let fingerprint = |object: &Object| view.fingerprint(&Item::new(object.clone()));
    for listed in &mut list.items {
        let newer = collection.source_item(listed.key()).filter(|held| held.version() > listed.version());
        if let Some(held) = newer.filter(|held| fingerprint(held) == fingerprint(listed)) {
            *listed = held;
        }
    }
}
