//! What would keep a pod, or the whole node, from restarting offline.

use serde::{Serialize, Serializer};

use crate::commands::{stored::UnreadableStore, text::span};

const REFETCH: &str = "While the node is online, `systemctl restart kubelet` makes it fetch everything through the hub. \
                       Containers keep running.";
const RESTART: &str = "While the node is online, `poolhub install --restart-pods` restarts the pods that started before \
                       the hub; or delete them, for their controllers to make them again.";
const REDIRECT: &str = "If a pod still goes past the hub after its restart, remove the KUBERNETES_SERVICE_HOST that its \
                        envFrom or its command sets. If it never calls the API, set automountServiceAccountToken: false.";
const PULL_LESS: &str = "Use IfNotPresent, or give the hub --use-present-images, which needs kubelet 1.31 and leaves \
                         volumes and static pods out. If that registry is on site, name it in --site-registries.";
const PULL: &str = "While the node is online, pull each missing image with `crictl pull`.";
const VERIFY: &str = "Give the pod the imagePullSecrets with which its image was pulled; or set kubelet's \
                      imagePullCredentialsVerificationPolicy to NeverVerify.";
const NO_CERTIFICATE: &str = "Give a pod that must start offline its certificate in a Secret.";
const NO_ELECTION: &str = "If each site is to elect its own leader, name the Lease in --site-leases on every member.";
const LOCAL_ADDRESSES: &str = "Give the network host-local addresses, which each node allocates itself; with Calico, \
                               set usePodCidr. Cilium has no such setting.";
const PLUGIN_SERVER: &str =
    "If a CNI plugin has not read a pod even after a restart, its kubeconfig names another server than the hub.";
const KEEP_TIME: &str =
    "Enable systemd-timesyncd or fake-hwclock. Each moves the clock forward at boot, with no network.";
const NO_SHUTDOWN: &str = "Set kubelet's shutdownGracePeriod to 0s, so that a shutdown ends no pod in the cloud.";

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
    #[error("PersistentVolume {0} is not attached to this node")]
    NotAttached(String),
    #[error("ResourceClaim {0} is not held for both kubelet and its driver")]
    ResourceClaimNotHeld(String),
    #[error("{kind} {name:?} has imagePullPolicy Always, and needs {registry}")]
    AlwaysPulled { kind: &'static str, name: String, registry: String },
    #[error("the image {0} is not on this node")]
    NoImage(String),
    #[error("kubelet would check with the registry that it may use {0}, since no Secret that pulled it is held")]
    UnverifiedImage(String),
    #[error("it has a pod certificate, which only the cloud can issue, and kubelet asks for a new one at each boot")]
    PodCertificate,
    #[error("it is a static pod, and kubelet rejects it if no device plugin offers {0} yet. Make it a DaemonSet's")]
    StaticPodWithDevice(String),
    #[error("it uses the Lease {0}, which gets a 503 offline")]
    Lease(String),
    #[error("if the node shuts down online, kubelet ends it for good, and an offline boot does not bring it back")]
    LostInShutdown,
    /// With the address that the pod has in the hub's place.
    #[error("it goes past the hub to {0:?}, so nothing that it reads from the API is held")]
    PastTheHub(String),
    #[error("its network comes from the CNI plugin {0}, which cannot work without the cloud")]
    NetworkNeedsTheCloud(String),
    /// With the plugin's user.
    #[error("its CNI plugin ({0}) has never read it through the hub")]
    UnreadByPlugin(String),
    #[error("its hardware clock is missing or far behind, and kubelet runs no pod after a boot in the past")]
    ClockSetBack,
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
    pub fn advice(&self) -> &'static [&'static str] {
        match self {
            Self::NotHeld(_) => &[REFETCH],
            Self::AlwaysPulled { .. } => &[PULL_LESS],
            Self::NoImage(_) => &[PULL],
            Self::UnverifiedImage(_) => &[VERIFY],
            Self::PodCertificate => &[NO_CERTIFICATE],
            Self::Lease(_) => &[NO_ELECTION],
            Self::LostInShutdown => &[NO_SHUTDOWN],
            Self::ResourceClaimNotHeld(_) => &[RESTART],
            Self::PastTheHub(_) => &[RESTART, REDIRECT],
            Self::NetworkNeedsTheCloud(_) => &[LOCAL_ADDRESSES],
            Self::UnreadByPlugin(_) => &[RESTART, PLUGIN_SERVER],
            Self::ClockSetBack => &[KEEP_TIME],
            _ => &[],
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
