//! Why a check or a step of an install fails.

use std::{io, path::PathBuf};

use crate::{api::Malformed, commands::client::Unanswered, sys::problems::Problems, upstream};

/// What is wrong with the node, the hub or the way to the cloud.
#[derive(Debug, thiserror::Error)]
pub enum InstallError {
    #[error("systemctl: {0}")]
    NoSystemctl(io::Error),
    /// With what it wrote to standard error.
    #[error("{0}")]
    Systemctl(String),
    #[error(
        "{0} is not running. Start it, name another with --kubelet-unit, or leave kubelet alone with --kubelet-unit="
    )]
    UnitNotRunning(String),
    #[error("{0} has no ExecStart")]
    NoExecStart(String),
    #[error("a hub other than poolhub.service uses {0}; stop it, or leave out --purge")]
    StoreInUse(PathBuf),

    #[error("kubelet has no kubeconfig that leads to the cloud")]
    NoKubeconfig,
    #[error("{0}")]
    BadKubeconfig(Problems),
    /// With each server and its problem.
    #[error("the cloud is not reachable: {}", .0.join("; "))]
    CloudUnreachable(Vec<String>),
    #[error("the cloud does not answer")]
    CloudSilent,
    #[error("the cloud answers {0}")]
    CloudRefuses(String),

    /// With the cause that the hub's status gives.
    #[error("{}", .0.as_deref().unwrap_or("it is offline"))]
    HubNotReady(Option<String>),
    #[error("it cannot write its store: {0}")]
    HubStoreFailing(String),
    #[error("it answers {0}")]
    HubRefuses(String),

    #[error("kubelet is not running")]
    KubeletStopped,
    #[error("poolhub is installed, but does not point pods at itself, so none was restarted. See: poolhub status")]
    PodsNotPointed,
    #[error("it has not come back as it was. The other pods were left alone")]
    PodNotBack,
    #[error("kubelet runs with the wrong kubeconfig: another drop-in may override poolhub's")]
    KubeletMisdirected,
    #[error("kubelet keeps restarting")]
    KubeletRestarts,
    #[error("kubelet does not renew its Lease")]
    LeaseStale,
    #[error("the Node is not Ready")]
    NodeNotReady,
    #[error("it has not been Ready for long enough")]
    NodeNotSteady,

    /// With the arguments that show the logs of the units concerned.
    #[error("{0}. See journalctl {1}")]
    SeeJournal(Box<Self>, String),
    /// A failure that the survey found, met again by a step.
    #[error(transparent)]
    Surveyed(#[from] std::sync::Arc<Self>),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Hub(#[from] Unanswered),
    #[error(transparent)]
    Upstream(#[from] upstream::Error),
    #[error(transparent)]
    Malformed(#[from] Malformed),
}
