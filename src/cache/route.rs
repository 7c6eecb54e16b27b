//! Which source feeds a collection.

use std::{collections::BTreeMap, sync::Arc};

use super::Key;
use crate::{
    api::Resource,
    upstream::{Link, Reachability, Via},
};

/// Where an answer comes from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Cache,
    Cloud,
    /// The cloud through a peer. Only for what is shown: to a feed it is the cloud.
    Peer,
    Coordinator,
}

impl Source {
    /// Every source.
    pub const ALL: [Self; 4] = [Self::Cache, Self::Cloud, Self::Peer, Self::Coordinator];

    /// `Peer` in place of `Cloud`, if that is how the cloud is reached.
    pub fn by(self, via: Via) -> Self {
        if (self, via) == (Self::Cloud, Via::Peer) { Self::Peer } else { self }
    }

    /// As `X-Poolhub-Source`, the status and the metrics spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cache => "cache",
            Self::Cloud => "cloud",
            Self::Peer => "peer",
            Self::Coordinator => "coordinator",
        }
    }
}

/// What the pool's coordinator has for this hub. The default, nothing, is the null coordinator's.
#[derive(Clone, Default)]
pub struct CoordinatorSource {
    pub link: Option<Arc<Link>>,
    /// Which run of which coordinator this is about.
    pub instance: Option<String>,
    /// The hub has just started, and the coordinator may be ready in a moment.
    pub awaited: bool,
    /// Another hub leads the pool.
    pub is_follower: bool,
    /// What the leader keeps current there.
    pub current: Vec<Resource>,
    /// The version of everything there, current or not, while there is no better source. Otherwise empty.
    pub versions: BTreeMap<Resource, u64>,
    /// The versions there, for a feed that must list: what is there need not cross the WAN again.
    pub head_starts: BTreeMap<Resource, u64>,
}

impl CoordinatorSource {
    /// The resource there that feeds a shared collection. The whole slices will do for the filtered ones.
    pub fn name_of(&self, key: &Key) -> Resource {
        let own = key.mirrored_as();
        if self.current.contains(&own) || self.versions.contains_key(&own) { own } else { key.scope.resource.clone() }
    }
}

/// A change of `is_follower` or `head_starts` alone moves no feed.
impl PartialEq for CoordinatorSource {
    fn eq(&self, other: &Self) -> bool {
        (&self.instance, self.awaited, &self.current, &self.versions)
            == (&other.instance, other.awaited, &other.current, &other.versions)
    }
}

/// Where a feed reads from, or why it does not.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    Cloud,
    Coordinator,
    /// The cloud has not been judged yet.
    Undecided,
    AwaitingCoordinator,
    Nowhere,
}

impl Route {
    /// `coordinator` is given only for a pool-scoped collection; `held` is the version of the hub's copy.
    pub fn choose(
        cloud: Reachability,
        coordinator: Option<&CoordinatorSource>,
        resource: &Resource,
        held: Option<u64>,
    ) -> Self {
        match (cloud, coordinator) {
            (_, Some(coordinator)) if coordinator.current.contains(resource) => Self::Coordinator,
            (Reachability::Up, Some(coordinator)) if coordinator.awaited => Self::AwaitingCoordinator,
            (Reachability::Up, _) => Self::Cloud,
            (Reachability::Unknown, _) => Self::Undecided,
            (Reachability::Down, Some(coordinator)) if coordinator.versions.get(resource).copied() > held => {
                Self::Coordinator
            }
            (Reachability::Down, Some(coordinator)) if coordinator.awaited => Self::AwaitingCoordinator,
            (Reachability::Down, _) => Self::Nowhere,
        }
    }

    /// The source of a collection that is fed this way.
    pub fn source(self) -> Source {
        match self {
            Self::Cloud => Source::Cloud,
            Self::Coordinator => Source::Coordinator,
            Self::Undecided | Self::AwaitingCoordinator | Self::Nowhere => Source::Cache,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Route::*, *};

    #[test]
    fn the_order_of_sources() {
        let services = Resource::services();
        let routes = |coordinator: Option<&CoordinatorSource>, held| {
            [Reachability::Up, Reachability::Unknown, Reachability::Down]
                .map(|cloud| Route::choose(cloud, coordinator, &services, held))
        };
        assert_eq!(routes(None, Some(5)), [Cloud, Undecided, Nowhere]);
        assert_eq!(routes(Some(&CoordinatorSource::default()), None), [Cloud, Undecided, Nowhere]);
        let ready = CoordinatorSource { current: vec![services.clone()], ..CoordinatorSource::default() };
        assert_eq!(routes(Some(&ready), Some(5)), [Coordinator; 3]);
        let starting = CoordinatorSource { awaited: true, ..CoordinatorSource::default() };
        assert_eq!(routes(Some(&starting), None), [AwaitingCoordinator, Undecided, AwaitingCoordinator]);
        let leaderless = CoordinatorSource { versions: [(services.clone(), 6)].into(), ..CoordinatorSource::default() };
        assert_eq!(routes(Some(&leaderless), Some(5)), [Cloud, Undecided, Coordinator]);
        assert_eq!(routes(Some(&leaderless), None)[2], Coordinator);
        assert_eq!(routes(Some(&leaderless), Some(6))[2], Nowhere);
    }
}
