//! Certificates and callers: who the node is, who is asking, and what the API server allows them.

mod authorization;
mod callers;
mod certificate;
mod error;
mod kubeconfig;
mod local;
mod node;
mod plugin;
mod pool_trust;
mod socket_owner;
mod version_1;

pub use callers::{Caller, Callers, Identity};
pub use certificate::{
    CertificateInfo, authorities, certificates, certified_key, ip_of, new_key, provider, read_pair, timeless_params,
};
pub use error::CredentialError;
pub use kubeconfig::{ClusterAccess, Pem};
pub use local::{LocalCallers, Origin};
pub use node::{CredentialSource, FILE_CHECK, NodeCredential, client_builder};
use plugin::Plugin;
pub use pool_trust::{PoolTrust, mutual_tls, verify_client};
pub use version_1::Version1;

pub use authorization::{AccessCheck, AuthorizationCache};

use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};

/// How long the API server's word on a token or a permission is reused while it is reachable.
pub const REUSE_FOR: Duration = Duration::from_secs(60);

/// A short stand-in for a secret or a long text, safe to store in a key.
pub fn digest(bytes: &[u8]) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(&ring::digest::digest(&ring::digest::SHA256, bytes).as_ref()[..18])
}

/// As kubelet names files and attachments.
pub fn sha256_hex(bytes: &[u8]) -> String {
    ring::digest::digest(&ring::digest::SHA256, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The part that both of rustls's verifier traits have in common: the handshake's own signatures.
macro_rules! verify_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer,
            signed: &rustls::DigitallySignedStruct,
        ) -> Result<rustls::client::danger::HandshakeSignatureValid, rustls::Error> {
            let algorithms = $crate::identity::provider().signature_verification_algorithms;
            rustls::crypto::verify_tls12_signature(message, certificate, signed, &algorithms)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer,
            signed: &rustls::DigitallySignedStruct,
        ) -> Result<rustls::client::danger::HandshakeSignatureValid, rustls::Error> {
            let algorithms = $crate::identity::provider().signature_verification_algorithms;
            match $crate::identity::Version1::parse(certificate) {
                Some(old) => {
                    rustls::crypto::verify_tls13_signature_with_raw_key(message, &old.public_key(), signed, &algorithms)
                }
                None => rustls::crypto::verify_tls13_signature(message, certificate, signed, &algorithms),
            }
        }

        fn supported_verify_schemes(&self) -> Vec<rustls::SignatureScheme> {
            $crate::identity::provider().signature_verification_algorithms.supported_schemes()
        }
    };
}
pub(crate) use verify_signatures;

/// What a JWT says of itself, unverified. Null for any other token.
pub fn claims_of(token: &[u8]) -> serde_json::Value {
    let claims = token.split(|&byte| byte == b'.').nth(1).and_then(|claims| BASE64_URL_SAFE_NO_PAD.decode(claims).ok());
    claims.and_then(|claims| serde_json::from_slice(&claims).ok()).unwrap_or_default()
}
