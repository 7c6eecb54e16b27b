//! Finds a cluster's CA from a join token, as kubeadm does: `cluster-info` is fetched without trust,
//! and believed if the token has signed it and the CA's key is pinned.

use std::{str::FromStr, sync::Arc};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use http::HeaderValue;
use ring::{digest, hmac};
use rustls::{
    ClientConfig, Error,
    client::danger::{ServerCertVerified, ServerCertVerifier},
    pki_types::{CertificateDer, ServerName, UnixTime},
};
use secrecy::{ExposeSecret, SecretString};
use tokio_util::sync::CancellationToken;
use x509_parser::prelude::{FromDer, X509Certificate};

use super::error::EnrolError;
use crate::{
    api::Malformed,
    identity::{self, ClusterAccess, Pem},
    upstream::{self, Call, Credential, Link, Tls},
};

const CLUSTER_INFO: &str = "/api/v1/namespaces/kube-public/configmaps/cluster-info";
const ID_LENGTH: usize = 6;

/// A bootstrap token. It is never printed.
#[derive(Clone)]
pub struct JoinToken(SecretString);

impl FromStr for JoinToken {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        let is_part =
            |part: &str, length| part.len() == length && part.bytes().all(|c| matches!(c, b'a'..=b'z' | b'0'..=b'9'));
        match text.split_once('.') {
            Some((id, secret)) if is_part(id, ID_LENGTH) && is_part(secret, 16) => Ok(Self(text.into())),
            _ => Err(Malformed::new("a join token is 6 lower-case letters or digits, a dot, and 16 more")),
        }
    }
}

impl JoinToken {
    /// Its text, for an `Authorization` header or a signature.
    pub fn expose(&self) -> &str {
        self.0.expose_secret()
    }

    fn id(&self) -> &str {
        &self.expose()[..ID_LENGTH]
    }

    /// `signature` is a JWS without its payload.
    fn has_signed(&self, content: &str, signature: &str) -> bool {
        let (header, tag) = signature.split_once("..").unwrap_or_default();
        let key = hmac::Key::new(hmac::HMAC_SHA256, &self.expose().as_bytes()[ID_LENGTH + 1..]);
        let signed = format!("{header}.{}", BASE64_URL_SAFE_NO_PAD.encode(content));
        BASE64_URL_SAFE_NO_PAD.decode(tag).is_ok_and(|tag| hmac::verify(&key, signed.as_bytes(), &tag).is_ok())
    }
}

/// `sha256:` and the digest of a CA's public key, in hex.
#[derive(Clone, PartialEq)]
pub struct Pin(String);

impl FromStr for Pin {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        let pin = text.to_lowercase();
        let is_valid = pin
            .strip_prefix("sha256:")
            .is_some_and(|hex| hex.len() == 64 && hex.bytes().all(|c| c.is_ascii_hexdigit()));
        if is_valid { Ok(Self(pin)) } else { Err(Malformed::new("expected sha256: and 64 hexadecimal digits")) }
    }
}

impl Pin {
    fn of(certificate: &CertificateDer) -> Option<Self> {
        let hash = digest::digest(&digest::SHA256, X509Certificate::from_der(certificate).ok()?.1.public_key().raw);
        Some(Self(hash.as_ref().iter().fold("sha256:".into(), |pin, byte| format!("{pin}{byte:02x}"))))
    }
}

/// The CAs in PEM. With pins, only those that are pinned: whoever has the token could add another.
pub async fn cluster_ca(link: &Link, token: &JoinToken, pins: &[Pin]) -> Result<String, EnrolError> {
    let reply = link.call(&Credential::None, Call::get(CLUSTER_INFO)).await?;
    if !reply.status.is_success() {
        return Err(EnrolError::ClusterInfoRefused(reply.message()));
    }
    let data = &reply.json()?["data"];
    let kubeconfig = data["kubeconfig"].as_str().ok_or(EnrolError::ClusterInfoLacks("kubeconfig"))?;
    let signature = data[format!("jws-kubeconfig-{}", token.id())].as_str();
    let signature = signature.ok_or(EnrolError::Unsigned)?;
    if !token.has_signed(kubeconfig, signature) {
        return Err(EnrolError::WrongSignature);
    }
    let authority = ClusterAccess::embedded_authority(kubeconfig)
        .ok_or(EnrolError::ClusterInfoLacks("certificate-authority-data"))?;
    let mut authorities = identity::certificates(&Pem::Embedded(authority), "cluster-info")?;
    let found = Vec::from_iter(authorities.iter().filter_map(Pin::of).map(|pin| pin.0));
    authorities.retain(|authority| pins.is_empty() || Pin::of(authority).is_some_and(|pin| pins.contains(&pin)));
    if authorities.is_empty() {
        return Err(EnrolError::NotPinned(found));
    }
    Ok(authorities.iter().map(|authority| pem::encode(&pem::Pem::new("CERTIFICATE", &authority[..]))).collect())
}

/// Trusts any server, and shows it nothing.
#[derive(Debug)]
pub struct Unverified;

impl Tls for Unverified {
    fn client_config(&self, _: bool) -> Result<ClientConfig, upstream::Error> {
        Ok(identity::client_builder()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Self))
            .with_no_client_auth())
    }

    fn node_token(&self) -> Option<HeaderValue> {
        None
    }

    fn reload(&self) -> futures_util::future::BoxFuture<'_, ()> {
        Box::pin(std::future::ready(()))
    }

    fn next_change(&self) -> CancellationToken {
        CancellationToken::new()
    }
}

impl ServerCertVerifier for Unverified {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    identity::verify_signatures!();
}
