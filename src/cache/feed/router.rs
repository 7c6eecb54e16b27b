//! Follows the health of a feed's sources, and says which one it is to read.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use crate::{
    cache::{Cache, CoordinatorSource, Entry, Key, route::Route},
    upstream::{Link, LinkState},
};

/// How long the cloud stands in for a coordinator that is ready but cannot serve this collection.
const FALLBACK_FOR: Duration = Duration::from_secs(10);

/// Applies [`Route::choose`] to one collection, as the sources change.
pub struct Router<'a> {
    cache: &'a Cache,
    entry: &'a Entry,
    cloud: watch::Receiver<LinkState>,
    coordinator: watch::Receiver<CoordinatorSource>,
    may_be_shared: bool,
    fallback_until: Option<Instant>,
}

impl<'a> Router<'a> {
    pub fn new(cache: &'a Cache, entry: &'a Entry) -> Self {
        Self {
            cache,
            entry,
            cloud: cache.link_for(&entry.key).watch(),
            coordinator: cache.coordinator.subscribe(),
            may_be_shared: entry.key.is_filtered() || entry.key == Key::shared(&entry.key.scope.resource),
            fallback_until: None,
        }
    }

    /// Leaves the coordinator out for a while.
    pub fn fall_back(&mut self) {
        self.fallback_until = Some(Instant::now() + FALLBACK_FOR);
    }

    /// The route to take now.
    pub fn route(&mut self) -> Route {
        self.fallback_until.take_if(|until| *until <= Instant::now());
        let (cloud, coordinator) =
            (self.cloud.borrow_and_update().reachability, self.coordinator.borrow_and_update().clone());
        let usable = self.cache.policy.is_shared(&self.entry.key)
            && self.fallback_until.is_none()
            && !self.entry.control.lock().is_invalidated;
        Route::choose(
            cloud,
            usable.then_some(&coordinator),
            &coordinator.name_of(&self.entry.key),
            self.entry.collection.version(),
        )
    }

    /// `None` for a route that leads to no source.
    pub fn link(&self, route: Route) -> Option<Arc<Link>> {
        match route {
            Route::Cloud => Some(self.cache.link_for(&self.entry.key)),
            Route::Coordinator => self.coordinator.borrow().link.clone(),
            _ => None,
        }
    }

    /// Waits until the feed must leave `route`.
    pub async fn departure(&mut self, route: Route) {
        // With several coordinators, an open watch may be on one that nobody feeds any more.
        let place = |router: &Self| {
            let coordinator = router.coordinator.borrow();
            (coordinator.instance.clone(), coordinator.name_of(&router.entry.key))
        };
        let first = place(self);
        while self.route() == route && (route != Route::Coordinator || place(self) == first) {
            tokio::select! {
                _ = self.cloud.changed() => {}
                _ = self.coordinator.changed(), if self.may_be_shared => self.fallback_until = None,
                () = sleep_until(self.fallback_until.unwrap_or_else(Instant::now)), if self.fallback_until.is_some() => {}
            }
        }
    }
}
