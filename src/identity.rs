//! Certificates and callers: who the node is, who is asking, and what the API server allows them.

mod callers;
mod kubeconfig;
mod node;
mod pool_trust;
mod socket_owner;
mod verdicts;

pub use callers::{Caller, Callers, Identity};
pub use kubeconfig::{ClusterAccess, Pem};
pub use node::NodeCredential;
pub use pool_trust::PoolTrust;
pub use socket_owner::socket_owner;
pub use verdicts::{Question, Verdicts};

use std::time::Duration;

/// How long the API server's word on a token or a permission is reused while it is reachable.
pub const REUSE_FOR: Duration = Duration::from_secs(60);

/// A short stand-in for a secret or a long text, safe to store in a key.
pub fn digest(bytes: &[u8]) -> String {
    use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
    BASE64_URL_SAFE_NO_PAD.encode(&ring::digest::digest(&ring::digest::SHA256, bytes).as_ref()[..18])
}
