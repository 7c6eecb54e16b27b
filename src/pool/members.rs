//! Which nodes belong to the pool. The cloud's answers are collections, so they are remembered on disk.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use tokio::{
    sync::{oneshot, watch},
    time::{sleep, timeout},
};
use tracing::{info, warn};

use super::{PoolConfig, PoolStatus};
use crate::{
    api::{Encoding, Resource, Scope, Shape},
    cache::{Cache, Hold, Key},
    identity::PoolTrust,
    tasks::Tasks,
};

/// In order of precedence. A kubelet can set the second on its own Node, but not the first.
const LABELS: [&str; 2] = ["node-restriction.kubernetes.io/pool", "apps.openyurt.io/nodepool"];
/// A coordinator watches the members. Other hubs need only know the coordinator, and look again
/// this often or when they meet a stranger: every Node's status would cross the WAN for each watch.
const REREAD: Duration = Duration::from_secs(3600);
const HELD_REREAD: Duration = Duration::from_secs(1);
const LEAST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(120);

pub struct Members {
    pub config: PoolConfig,
    pub cache: Arc<Cache>,
    pub trust: PoolTrust,
    pub status: watch::Sender<PoolStatus>,
}

impl Members {
    /// Returns once the members are known, or after `patience`. They are kept current from then on.
    pub async fn start(self, watches: bool, patience: Duration, tasks: &Tasks) {
        if !self.config.members.is_empty() {
            self.publish(self.config.members.iter().cloned().collect());
            return;
        }
        let (is_known, _) = self.publish_held();
        let (read, first_read) = oneshot::channel::<()>();
        tasks.spawn(self.follow(watches, read));
        if !is_known {
            let _ = timeout(patience, first_read).await;
        }
    }

    async fn follow(self, watches: bool, first_read: oneshot::Sender<()>) {
        let (mut holds, known) = self.read().await;
        drop(first_read);
        if !known {
            warn!(
                pool = self.config.name,
                "no members are known: label the Nodes {}=<pool> and apply configs/rbac.yaml, or set --pool-members",
                LABELS[0]
            );
        }
        let mut pause = LEAST_PAUSE;
        loop {
            if !watches {
                holds.clear();
            }
            // A stranger who keeps knocking must not cost a WAN request each time.
            let due = async {
                sleep(pause).await;
                let _ = timeout(REREAD, self.trust.stranger_seen()).await;
            };
            let held_changes = async {
                while !self.publish_held().1 {
                    sleep(HELD_REREAD).await;
                }
            };
            pause = tokio::select! {
                () = due => (pause * 2).min(LONGEST_PAUSE),
                () = held_changes => LEAST_PAUSE,
            };
            holds = self.read().await.0;
        }
    }

    /// Asks each source in turn, until one describes the pool, and says whether one did.
    async fn read(&self) -> (Vec<Hold>, bool) {
        let mut holds = Vec::new();
        for key in self.sources() {
            let hold = self.cache.pin(key.clone()).await;
            hold.settle(false, || false).await;
            holds.push(hold);
            if self.held(&key).is_some() {
                break;
            }
        }
        (holds, self.publish_held().0)
    }

    /// Says whether any source describes the pool, and whether the members have changed.
    fn publish_held(&self) -> (bool, bool) {
        let members = self.sources().iter().find_map(|key| self.held(key));
        (members.is_some(), self.publish(members.unwrap_or_default()))
    }

    fn sources(&self) -> Vec<Key> {
        let pool = Scope::named(Resource::new("apps.openyurt.io", "v1beta2", "nodepools"), "", &self.config.name);
        let labelled = LABELS
            .iter()
            .filter_map(|label| Scope::new(Resource::nodes(), "", &format!("{label}={}", self.config.name), "").ok());
        let labelled = labelled.map(|scope| Key::of_node(scope, Shape::Metadata, Encoding::Protobuf));
        [Key::of_node(pool, Shape::Whole, Encoding::Json)].into_iter().chain(labelled).collect()
    }

    /// `None` if this source is unknown or does not describe the pool.
    fn held(&self, key: &Key) -> Option<BTreeSet<String>> {
        let items = self.cache.entry(key)?.collection.list()?.items;
        let first = items.first()?;
        if key.shape == Shape::Metadata {
            return Some(items.iter().map(|node| node.name().into()).collect());
        }
        Some(serde_json::from_value(first.to_json().ok()?["status"]["nodes"].clone()).unwrap_or_default())
    }

    /// Says whether they have changed.
    fn publish(&self, mut members: BTreeSet<String>) -> bool {
        members.insert(self.config.node.clone());
        let changed = self.trust.set_members(&members);
        if changed {
            info!(?members, "the pool's members changed");
            self.status.send_modify(|status| status.members = members.into_iter().collect());
        }
        changed
    }
}
