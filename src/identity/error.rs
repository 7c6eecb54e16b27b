//! Why a kubeconfig, a certificate or a key cannot be used.

use std::{io, path::PathBuf};

use crate::{sys::problems::joined, upstream};

/// A fault in a credential. No variant holds a key or a token.
#[derive(Debug, thiserror::Error)]
pub enum CredentialError {
    #[error("{0}: cannot read {1}: {2}")]
    Unreadable(&'static str, PathBuf, io::Error),
    /// With the first line of the parser's message: it goes on to quote the file, which may hold a key.
    #[error("{0}")]
    NotAKubeconfig(String),
    #[error("it has no current-context")]
    NoCurrentContext,
    /// The kind and the name of an entry that the kubeconfig refers to.
    #[error("it has no {0} {1:?}")]
    NoSuchEntry(&'static str, String),
    #[error("{0} is not supported: give a CA, and a client certificate, a token or an exec plugin")]
    Unsupported(&'static str),
    #[error("{0}-data is not base64")]
    NotBase64(&'static str),
    #[error("the user needs client-certificate and client-key, a token, or an exec plugin")]
    NoUserCredential,
    #[error("exec: {0}")]
    BadPlugin(&'static str),
    /// With its command, and the cause.
    #[error("the credential plugin {0} has failed: {1}")]
    PluginFailed(String, String),
    #[error("the credential plugin has given no credential yet")]
    AwaitingPlugin,
    #[error("the token has characters that a header cannot carry")]
    MalformedToken,
    #[error("{0} holds no certificate in PEM")]
    NoCertificate(&'static str),
    #[error("client-key holds no private key in PEM")]
    NoKey,
    #[error("client-key is not RSA (2048 bits or more), P-256, P-384 or Ed25519")]
    UnsupportedKey,
    #[error("client-key does not belong to client-certificate")]
    MismatchedKey,
    #[error("the cluster has no certificate-authority")]
    NoAuthority,
    #[error("certificate-authority holds no usable certificate")]
    UnusableAuthority,
    #[error("the node has no certificate yet")]
    NotEnrolled,
    #[error(transparent)]
    Tls(#[from] rustls::Error),
    #[error("{}", joined(.0))]
    Several(Vec<Self>),
}

impl CredentialError {
    /// Each single fault, so that each can have a line of its own.
    pub fn each(self) -> Vec<Self> {
        match self {
            Self::Several(errors) => errors.into_iter().flat_map(Self::each).collect(),
            single => vec![single],
        }
    }
}

impl From<CredentialError> for upstream::Error {
    fn from(error: CredentialError) -> Self {
        Self::Failed(error.to_string())
    }
}
