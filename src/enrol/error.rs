//! Why the node got no client certificate.

use std::{io, path::PathBuf};

use super::request::Failure;
use crate::{api::Malformed, identity::CredentialError, sys::problems::joined, upstream};

/// A failed step of enrolment.
#[derive(Debug, thiserror::Error)]
pub enum EnrolError {
    #[error("there is no bootstrap credential")]
    NoCredential,
    #[error("{0}: {1}")]
    WithFile(PathBuf, Box<Self>),
    #[error("--join-token: {0}")]
    WithToken(Box<Self>),
    /// One for each bootstrap credential that was tried.
    #[error("{}", joined(.0))]
    Several(Vec<Self>),
    /// With the link's own account of it.
    #[error("no API server is reachable: {0}")]
    Unreachable(String),
    /// With the API server's message.
    #[error("cannot read kube-public/cluster-info: {0}")]
    ClusterInfoRefused(String),
    #[error("cluster-info has no {0}")]
    ClusterInfoLacks(&'static str),
    #[error("cluster-info is not signed for this token: it has expired, or is not this cluster's")]
    Unsigned,
    #[error("the signature of cluster-info does not match this token")]
    WrongSignature,
    /// With the pins that the cluster's CAs have.
    #[error("the cluster's CA ({}) is none of --discovery-token-ca-cert-hash", .0.join(", "))]
    NotPinned(Vec<String>),
    #[error("its request has not been approved")]
    NotApproved,
    #[error("cannot write {0}: {1}")]
    Write(PathBuf, io::Error),
    #[error(transparent)]
    Credential(#[from] CredentialError),
    #[error(transparent)]
    Request(#[from] Failure),
    #[error(transparent)]
    Upstream(#[from] upstream::Error),
    #[error(transparent)]
    Malformed(#[from] Malformed),
}
