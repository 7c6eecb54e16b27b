//! What one client sees in place of a collection's objects, and what it must be told when that changes.

use std::sync::Arc;

use tokio::sync::watch;

use super::subscription::Event;
use crate::api::{Filter, Object};

/// Fixed once it is made: when its inputs change, another takes its place.
pub trait Transform: Send + Sync {
    /// `None` hides the object. What is shown keeps the object's key and version.
    fn show(&self, object: &Object) -> Option<Object>;
}

/// One client's transform over time.
pub struct ClientView {
    pub transform: Arc<dyn Transform>,
    /// Lenses through which the client may have seen what it holds. `None` stands for any.
    pub earlier: Vec<Option<Arc<dyn Transform>>>,
    /// Says when to call `renew`, which gives the new transform if it differs.
    pub changes: watch::Receiver<()>,
    /// Whether the client has yet to be told of the difference from the earlier transforms.
    pub is_owed: bool,
    pub renew: Box<dyn FnMut() -> Option<Arc<dyn Transform>> + Send + Sync>,
}

impl ClientView {
    /// Waits until the transform is another, without taking that change. It never ends if none can come.
    pub async fn changed(&mut self) {
        if self.changes.changed().await.is_err() {
            std::future::pending::<()>().await;
        }
        self.changes.mark_changed();
    }

    /// Moves on to the present transform, and says whether the client may hold what that would not show.
    pub fn refresh(&mut self) -> bool {
        if self.changes.borrow_and_update().has_changed()
            && let Some(transform) = (self.renew)()
        {
            self.earlier.push(Some(std::mem::replace(&mut self.transform, transform)));
            self.is_owed = true;
        }
        self.is_owed
    }

    /// An event as a client with this filter sees it, if at all. `None` if the transform makes no difference.
    pub fn adapt(&self, event: &Event, filter: &Filter) -> Option<Option<Event>> {
        let was_shown = |previous: &&Object| {
            self.transform.show(previous).is_some()
                || self
                    .earlier
                    .iter()
                    .any(|transform| transform.as_ref().is_none_or(|transform| transform.show(previous).is_some()))
        };
        let (previous, shown) = (event.previous.as_ref().filter(was_shown), self.transform.show(&event.object));
        if shown.as_ref().is_some_and(|shown| shown.is(&event.object)) && previous.is_some() == event.previous.is_some()
        {
            return None;
        }
        let previous = previous.filter(|previous| filter.matches(previous)).cloned();
        Some(match shown {
            Some(shown) if !event.is_deletion() && filter.matches(&event.object) => Some(Event::put(shown, previous)),
            shown => previous.map(|previous| Event::delete(shown.unwrap_or_else(|| event.object.clone()), previous)),
        })
    }

    /// The events that take the client from the earlier transforms to the present one. `items` are
    /// those that no waiting event is about.
    pub fn catch_up(&mut self, items: &[Object], filter: &Filter) -> Vec<Event> {
        self.is_owed = false;
        let event = |item: &Object| {
            let now = self.transform.show(item);
            let seen = Vec::from_iter(
                self.earlier.iter().map(|transform| transform.as_ref().map(|transform| transform.show(item))),
            );
            let is_stale = |seen: &Option<Option<Object>>| {
                seen.as_ref().is_none_or(|seen| seen.as_ref().map(Object::bytes) != now.as_ref().map(Object::bytes))
            };
            let was_hidden = seen.iter().all(|seen| matches!(seen, Some(None)));
            seen.iter().any(is_stale).then(|| match now {
                Some(shown) => Event::put(shown, (!was_hidden).then(|| item.clone())),
                None => Event::delete(item.clone(), item.clone()),
            })
        };
        items.iter().filter(|item| filter.matches(item)).filter_map(event).collect()
    }
}
