//! What would keep a pod, or the whole node, from restarting offline.

use serde::{Serialize, Serializer};

use crate::commands::{stored::UnreadableStore, text::span};

const REFETCH: &str = "While the node is online, `systemctl restart kubelet` makes it fetch everything through the hub. \
                       Containers keep running.";
const RESTART: &str = "While the node is online, delete each pod that goes past the hub, for its controller to make it again. \
                       If it still does, remove the KUBERNETES_SERVICE_HOST that its envFrom or its command sets. \
                       If it never calls the API, set automountServiceAccountToken: false.";
const PULL_LESS: &str = "Use IfNotPresent; or if that registry is on site, name it in --site-registries.";

/// One finding that makes the doctor say no. In JSON it is its message.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Obstacle {
    /// With the words for what the cache lacks.
    #[error("{0} is not held")]
    NotHeld(String),
    #[error("{0} does not exist")]
    DoesNotExist(String),
    #[error("PersistentVolumeClaim {0} is not bound")]
    UnboundClaim(String),
    #[error("container {container:?} has imagePullPolicy Always, and needs {registry}")]
    AlwaysPulled { container: String, registry: String },
    /// With the address that the pod has in the hub's place.
    #[error("it goes past the hub to {0:?}, so nothing that it reads from the API is held")]
    PastTheHub(String),
    #[error("the hub would not start: {0}")]
    BadSetting(String),
    #[error("with --working-mode=cloud nothing is kept")]
    CloudMode,
    #[error("the disk takes no changes: {0}")]
    DiskFailing(String),
    /// With the seconds since its last heartbeat.
    #[error("kubelet has not used the hub for {}: it is down, or points elsewhere", span(*.0))]
    KubeletSilent(u64),
    #[error("{0}")]
    NoStore(String),
}

impl Obstacle {
    /// What the operator can do about it, unless its message says so.
    pub fn advice(&self) -> Option<&'static str> {
        match self {
            Self::NotHeld(_) => Some(REFETCH),
            Self::AlwaysPulled { .. } => Some(PULL_LESS),
            Self::PastTheHub(_) => Some(RESTART),
            _ => None,
        }
    }
}

impl From<UnreadableStore> for Obstacle {
    fn from(error: UnreadableStore) -> Self {
        Self::NoStore(error.to_string())
    }
}

impl Serialize for Obstacle {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
