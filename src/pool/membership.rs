//! Which nodes belong to the pool. The cloud's answers are collections, so they are remembered on disk.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures_util::future::select_all;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use super::{PoolConfig, PoolStatus, protocol::AUTHORITY_LABEL};
use crate::{
    api::{Encoding, LeasePattern, Object, Resource, Scope, Shape},
    cache::{Cache, FeedGuard, Key, Source},
    filter::{Filters, POOL_LABELS},
    identity::PoolTrust,
    sys::{backoff::Backoff, tasks::send_if_changed},
    upstream::Link,
};

/// A coordinator watches the members, and so does a hub whose filters need them. Others need only
/// know their peers, and look again this often or when they meet a stranger: every Node's status
/// would cross the WAN for each watch.
const REREAD: Duration = Duration::from_secs(3600);
const LEAST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(120);

/// Where in the cloud a pool's members are listed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MemberSource {
    NodePool,
    NodeBuckets,
    Label(&'static str),
}

impl MemberSource {
    /// In order of precedence.
    pub fn all(node_pool: bool, buckets_first: bool) -> Vec<Self> {
        let mut member_sources = Vec::from_iter(node_pool.then_some(Self::NodePool));
        member_sources.insert(if buckets_first { 0 } else { member_sources.len() }, Self::NodeBuckets);
        member_sources.extend(POOL_LABELS.map(Self::Label));
        member_sources
    }

    fn name(self) -> &'static str {
        match self {
            Self::NodePool => "NodePool",
            Self::NodeBuckets => "NodeBucket",
            Self::Label(label) => label,
        }
    }

    fn key(self, pool: &str) -> Option<Key> {
        let of_openyurt = |version, plural| Resource::new("apps.openyurt.io", version, plural);
        let labelled = |resource, label| Scope::new(resource, "", &format!("{label}={pool}"), "").ok();
        let whole = |scope| Key::of_node(scope, Shape::Whole, Encoding::Json);
        Some(match self {
            Self::NodePool => whole(Scope::named(of_openyurt("v1beta2", "nodepools"), "", pool)),
            Self::NodeBuckets => whole(labelled(of_openyurt("v1alpha1", "nodebuckets"), "openyurt.io/pool-name")?),
            Self::Label(label) => {
                Key::of_node(labelled(Resource::nodes(), label)?, Shape::Metadata, Encoding::Protobuf)
            }
        })
    }

    /// The members that are labelled as the authority for site Leases.
    fn authorities(self, cache: &Cache, pool: &str) -> Vec<String> {
        let list = self.key(pool).and_then(|key| cache.entry(&key)?.collection.list());
        let labelled = list.iter().flat_map(|list| &list.items).filter(|item| item.label(AUTHORITY_LABEL).is_some());
        labelled.map(|node| node.name().into()).collect()
    }

    /// `None` if it is unknown or does not describe the pool.
    fn held(self, cache: &Cache, pool: &str) -> Option<BTreeSet<String>> {
        let items = cache.entry(&self.key(pool)?)?.collection.list()?.items;
        let names = |item: &Object| {
            let json = item.to_json().unwrap_or_default();
            let listed = if self == Self::NodePool { &json["status"]["nodes"] } else { &json["nodes"] };
            let listed = listed.as_array().into_iter().flatten();
            Vec::from_iter(listed.filter_map(|node| Some(node.as_str().or(node["name"].as_str())?.to_owned())))
        };
        (!items.is_empty()).then(|| match self {
            Self::Label(_) => items.iter().map(|node| node.name().into()).collect(),
            _ => items.iter().flat_map(names).collect(),
        })
    }
}

/// Where the members come from, for the status.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    source: Option<String>,
    state: MembershipState,
    /// The source does not name this node.
    #[serde(skip)]
    lacks_own_node: bool,
    /// The cloud does not let this node read the last source.
    #[serde(skip)]
    is_refused: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum MembershipState {
    Current,
    Remembered,
    /// The hub knows only its own node.
    Unknown,
    /// Nothing needs the members.
    #[default]
    Unused,
}

impl Membership {
    /// Whether the members come from a source, now or from the store.
    pub fn is_known(&self) -> bool {
        self.source.is_some()
    }

    /// Whether the members are what their source says now.
    pub fn is_current(&self) -> bool {
        self.state == MembershipState::Current
    }

    /// A label, or the kind that lists the members.
    pub fn source(&self) -> Option<&str> {
        self.source.as_deref()
    }

    /// Whether the others do not count this node as a member.
    pub fn lacks_own_node(&self) -> bool {
        self.lacks_own_node
    }

    /// Whether this node may not list Nodes.
    pub fn is_refused(&self) -> bool {
        self.is_refused
    }
}

/// The task that learns the members, and tells the trust, the filters and the status.
pub struct Members {
    pub config: PoolConfig,
    pub cloud: Arc<Link>,
    pub cache: Arc<Cache>,
    pub filters: Arc<Filters>,
    pub trust: PoolTrust,
    pub status: watch::Sender<PoolStatus>,
    /// Whether this hub runs a coordinator.
    pub serves: bool,
    pub site_leases: watch::Receiver<Vec<LeasePattern>>,
    /// Set once members are known, or the cloud has been asked.
    pub asked: watch::Sender<bool>,
}

impl Members {
    /// Runs for as long as the hub does.
    pub async fn run(self) {
        if !self.config.members.is_empty() {
            let membership = Membership {
                source: Some("--pool-members".into()),
                state: MembershipState::Current,
                ..Membership::default()
            };
            self.status.send_modify(|status| status.name = Some(self.config.name.clone()));
            let (members, mut wanted) = (self.config.members.iter().cloned().collect(), self.filters.wanted_pool());
            loop {
                self.publish(Some(&members), membership.clone());
                self.asked.send_replace(true);
                let Ok(()) = wanted.changed().await else { return };
            }
        }
        let name = watch::Sender::new(None);
        tokio::join!(self.follow_name(&name), self.follow_pools(name.subscribe()));
    }

    /// Whether this hub must know its pool even if no filter does.
    fn trusts(&self) -> bool {
        self.serves || self.config.joins() || !self.site_leases.borrow().is_empty()
    }

    /// The name is that of the flags. Without one, it is read from the Node once something needs it.
    async fn follow_name(&self, name: &watch::Sender<Option<String>>) {
        if !self.config.name.is_empty() {
            return drop(name.send_replace(Some(self.config.name.clone())));
        }
        if self.config.auto.is_none() {
            let _ = self.site_leases.clone().wait_for(|patterns| !patterns.is_empty()).await;
        }
        let nodes = self.cache.pin(self.cache.own_node()).await;
        loop {
            let changed = nodes.next_change();
            let pool = |node: Object| POOL_LABELS.iter().find_map(|label| node.label(label)).unwrap_or_default().into();
            send_if_changed(name, nodes.collection.get(&self.config.node).map(pool));
            changed.await;
        }
    }

    /// The pool whose members are needed, and whether they are to be watched.
    fn wanted(&self, name: Option<&str>) -> (Option<String>, bool) {
        let for_filters = self.filters.wanted_pool().borrow().clone();
        let coordinates = if self.config.auto.is_some() { self.status.borrow().coordinates } else { self.serves };
        let watches = coordinates || for_filters.is_some();
        (if self.trusts() { name.filter(|name| !name.is_empty()).map(String::from) } else { for_filters }, watches)
    }

    async fn follow_pools(&self, mut names: watch::Receiver<Option<String>>) {
        let (mut for_filters, mut status, mut patterns) =
            (self.filters.wanted_pool(), self.status.subscribe(), self.site_leases.clone());
        loop {
            let name = names.borrow().clone();
            // The old pool's members must not count for a moment as the new one's.
            if self.status.borrow().name != name {
                self.status.send_modify(|status| {
                    (status.name, status.membership) = (name.clone(), Membership::default());
                    status.authorities.clear();
                });
                if self.trusts() {
                    info!(pool = name, "this node's pool changed");
                    self.set_trusted(BTreeSet::new());
                }
            }
            let wanted = self.wanted(name.as_deref());
            let follow = async {
                match &wanted {
                    (Some(pool), watches) => self.follow(pool, *watches).await,
                    (None, _) => {
                        if self.trusts() {
                            self.set_trusted(BTreeSet::new());
                            self.asked.send_replace(name.is_some());
                        }
                        std::future::pending().await
                    }
                }
            };
            let until_another_is_wanted = async {
                while *names.borrow_and_update() == name && self.wanted(name.as_deref()) == wanted {
                    tokio::select! {
                        _ = names.changed() => {}
                        // A filter that has begun to wait is answered by the next reading.
                        _ = for_filters.changed() => break,
                        _ = status.changed() => {}
                        _ = patterns.changed() => {}
                    }
                }
            };
            tokio::select! {
                () = follow => {}
                () = until_another_is_wanted => {}
            }
        }
    }

    async fn follow(&self, pool: &str, watches: bool) {
        if self.config.member_sources.iter().any(|member_source| member_source.held(&self.cache, pool).is_some()) {
            self.trust_held(pool);
            self.asked.send_replace(true);
        }
        let mut backoff = Backoff::new(LEAST_PAUSE, LONGEST_PAUSE);
        let mut warned = false;
        loop {
            let mut feed_guards = self.read(pool).await;
            let changes = Vec::from_iter(feed_guards.iter().map(|feed_guard| Box::pin(feed_guard.next_news())));
            let (is_known, has_changed) = self.publish_held(pool);
            self.asked.send_replace(true);
            if !is_known && !std::mem::replace(&mut warned, true) {
                warn!(
                    pool,
                    "no members are known: label the Nodes {}=<pool> and apply configs/rbac.yaml, or set --pool-members",
                    POOL_LABELS[0]
                );
            }
            if watches && !changes.is_empty() {
                select_all(changes).await;
                sleep(LEAST_PAUSE).await;
                continue;
            }
            drop(changes);
            feed_guards.clear();
            // A stranger who keeps knocking must not cost a WAN request each time.
            if has_changed {
                backoff.reset();
            }
            sleep(backoff.next_pause()).await;
            let is_offline = !self.cloud.is_up();
            tokio::select! {
                _ = timeout(REREAD, self.trust.stranger_seen()) => {}
                () = self.cloud.until_up(), if is_offline => {}
            }
        }
    }

    /// Asks each source in turn, until one describes the pool.
    async fn read(&self, pool: &str) -> Vec<FeedGuard> {
        let mut feed_guards = Vec::new();
        for (member_source, key) in self
            .config
            .member_sources
            .iter()
            .filter_map(|member_source| Some((member_source, member_source.key(pool)?)))
        {
            let feed_guard = self.cache.pin(key).await;
            feed_guard.settle(&self.cloud, false, || false).await;
            feed_guards.push(feed_guard);
            if member_source.held(&self.cache, pool).is_some() {
                break;
            }
        }
        feed_guards
    }

    fn trust_held(&self, pool: &str) {
        self.set_trusted(
            self.config
                .member_sources
                .iter()
                .find_map(|member_source| member_source.held(&self.cache, pool))
                .unwrap_or_default(),
        );
    }

    /// Says whether any source describes the pool, and whether the members have changed.
    fn publish_held(&self, pool: &str) -> (bool, bool) {
        let entry = |member_source: &MemberSource| {
            self.cache.entry(&member_source.key(pool)?).filter(|entry| entry.collection.version().is_some())
        };
        let found = self
            .config
            .member_sources
            .iter()
            .find_map(|member_source| Some((member_source, member_source.held(&self.cache, pool)?)));
        let is_known = found.is_some();
        // If even the last source is held and empty, the pool has no other node.
        let last = self.config.member_sources.last().filter(|member_source| entry(member_source).is_some());
        let (member_source, members) = found.or(last.map(|member_source| (member_source, BTreeSet::new()))).unzip();
        let is_current = member_source.and_then(entry).is_some_and(|entry| entry.source() != Source::Cache);
        let state = if is_current { MembershipState::Current } else { MembershipState::Remembered };
        let source = member_source.map(|member_source| member_source.name().into());
        let lacks_own_node = members.as_ref().is_some_and(|members| !members.contains(&self.config.node));
        let last = self.config.member_sources.last().and_then(|last| self.cache.entry(&last.key(pool)?));
        let is_refused = !is_known && last.is_some_and(|entry| entry.is_refused());
        let authorities = member_source.map(|source| source.authorities(&self.cache, pool)).unwrap_or_default();
        let has_moved = self
            .status
            .send_if_modified(|status| std::mem::replace(&mut status.authorities, authorities) != status.authorities);
        (
            is_known,
            self.publish(members.as_ref(), Membership { source, state, lacks_own_node, is_refused }) || has_moved,
        )
    }

    /// With `None`, filters keep the members that they remember, and nobody else is trusted.
    fn publish(&self, members: Option<&BTreeSet<String>>, mut membership: Membership) -> bool {
        if self.filters.set_members(members) == 0 && members.is_none() {
            membership.state = MembershipState::Unknown;
        }
        self.status
            .send_if_modified(|status| std::mem::replace(&mut status.membership, membership.clone()) != membership);
        self.set_trusted(members.cloned().unwrap_or_default())
    }

    /// Says whether they have changed.
    fn set_trusted(&self, mut members: BTreeSet<String>) -> bool {
        members.insert(self.config.node.clone());
        let changed = self.trust.set_members(&members);
        if changed {
            info!(?members, "the pool's members changed");
            self.status.send_modify(|status| status.members = members.into_iter().collect());
        }
        changed
    }
}
