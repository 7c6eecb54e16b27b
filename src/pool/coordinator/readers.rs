//! The coordinator's own CA. Stock clients such as kubectl cannot verify a node's certificate, so
//! they are shown one from this CA, which also issues their read-only client certificates.

use std::{fs, io, path::Path, sync::Arc, time::Duration};

use jiff::Timestamp;
use rcgen::{BasicConstraints, CertificateParams, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose};
use rustls::{
    DistinguishedName, Error, ServerConfig,
    pki_types::{CertificateDer, UnixTime},
    server::{
        ClientHello, ResolvesServerCert, WebPkiClientVerifier,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
    sign::CertifiedKey,
};
use serde::{Deserialize, Serialize};
use tracing::warn;
use x509_parser::prelude::{FromDer, X509Certificate};

use crate::{
    identity::{self, Pem, PoolTrust, new_key, timeless_params, verify_signatures},
    sys::files,
};

/// What stock clients ask for by SNI.
pub const SERVER_NAME: &str = "poolhub-coordinator";
/// The most that a reader's certificate is valid for.
pub const LONGEST_LIFE: Duration = Duration::from_secs(24 * 3600);
/// The name of the file that holds the CA.
pub const AUTHORITY_FILE: &str = "poolhub-coordinator-ca.pem";
const NAME_PREFIX: &str = "poolhub:reader:";

/// What a reader needs, in PEM.
#[derive(Serialize, Deserialize)]
pub struct ReaderCredential {
    pub server: String,
    pub authority: String,
    pub certificate: String,
    pub key: String,
}

/// The CA, and the TLS that admits both members and readers.
pub struct Readers {
    trust: PoolTrust,
    issuer: Issuer<'static, KeyPair>,
    authority: String,
    serving: Arc<CertifiedKey>,
    verifier: Arc<dyn ClientCertVerifier>,
}

impl Readers {
    /// If the CA cannot be stored, what it issues lasts only for this run.
    pub fn load(pki: &Path, trust: PoolTrust) -> io::Result<Arc<Self>> {
        let mut params = timeless_params("poolhub coordinator CA");
        (params.is_ca, params.key_usages) =
            (IsCa::Ca(BasicConstraints::Constrained(0)), vec![KeyUsagePurpose::KeyCertSign]);
        let key = match fs::read_to_string(pki.join(AUTHORITY_FILE)).ok().and_then(|pem| KeyPair::from_pem(&pem).ok()) {
            Some(key) => key,
            None => new_key().map_err(io::Error::other).inspect(|key| {
                let stored = files::write_durably(&pki.join(AUTHORITY_FILE), key.serialize_pem().as_bytes());
                stored.unwrap_or_else(|error| warn!(%error, "cannot keep the coordinator's CA"));
            })?,
        };
        // A certificate with the same name and key is the same CA.
        let authority = params.self_signed(&key).map_err(io::Error::other)?.pem();
        let (issuer, mut serving) = (Issuer::new(params, key), timeless_params(SERVER_NAME));
        serving.subject_alt_names =
            CertificateParams::new([SERVER_NAME.into()]).map_err(io::Error::other)?.subject_alt_names;
        let (certificate, key) =
            sign(serving, ExtendedKeyUsagePurpose::ServerAuth, &issuer).map_err(io::Error::other)?;
        let serving = identity::certified_key(&Pem::Embedded(certificate.into()), &Pem::Embedded(key.into()));
        let serving = serving.map_err(io::Error::other)?;
        let roots = identity::authorities(Some(&Pem::Embedded(authority.clone().into()))).map_err(io::Error::other)?;
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), identity::provider()).build();
        Ok(Arc::new(Self { trust, issuer, authority, serving, verifier: verifier.map_err(io::Error::other)? }))
    }

    /// The TLS of the coordinator's port.
    pub fn server_config(self: &Arc<Self>) -> Result<ServerConfig, Error> {
        identity::mutual_tls(self.clone(), self.clone())
    }

    /// Its dates are by this server's clock, which is also the one that judges them.
    pub fn issue(&self, node: &str, life: Duration, server: String) -> Result<ReaderCredential, rcgen::Error> {
        let mut params = timeless_params(&format!("{NAME_PREFIX}{node}"));
        let now = Duration::from_secs(Timestamp::now().as_second().max(0).cast_unsigned());
        (params.not_before, params.not_after) =
            (params.not_before + now, params.not_before + now + life.min(LONGEST_LIFE));
        let (certificate, key) = sign(params, ExtendedKeyUsagePurpose::ClientAuth, &self.issuer)?;
        Ok(ReaderCredential { server, authority: self.authority.clone(), certificate, key })
    }

    /// For a certificate that passed the handshake: the node that asked for it, and its expiry.
    pub fn sponsor_of(certificate: &CertificateDer) -> Option<(String, Timestamp)> {
        let (_, parsed) = X509Certificate::from_der(certificate).ok()?;
        let node = parsed.subject().iter_common_name().last()?.as_str().ok()?.strip_prefix(NAME_PREFIX)?;
        Some((node.into(), Timestamp::from_second(parsed.validity().not_after.timestamp()).ok()?))
    }
}

fn sign(
    mut params: CertificateParams,
    usage: ExtendedKeyUsagePurpose,
    issuer: &Issuer<KeyPair>,
) -> Result<(String, String), rcgen::Error> {
    params.extended_key_usages = vec![usage];
    let key = new_key()?;
    Ok((params.signed_by(&key, issuer)?.pem(), key.serialize_pem()))
}

impl ResolvesServerCert for Readers {
    fn resolve(&self, hello: ClientHello) -> Option<Arc<CertifiedKey>> {
        if hello.server_name() == Some(SERVER_NAME) {
            Some(Arc::clone(&self.serving))
        } else {
            self.trust.resolve(hello)
        }
    }
}

impl ClientCertVerifier for Readers {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn client_auth_mandatory(&self) -> bool {
        self.trust.client_auth_mandatory()
    }

    fn verify_client_cert(
        &self,
        certificate: &CertificateDer,
        chain: &[CertificateDer],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        match Self::sponsor_of(certificate) {
            Some(_) => self.verifier.verify_client_cert(certificate, chain, now),
            None => self.trust.verify_client_cert(certificate, chain, now),
        }
    }

    verify_signatures!();
}

impl std::fmt::Debug for Readers {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Readers")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::spelling::assert_spelled;

    #[test]
    fn it_is_sent_as_released() {
        assert_spelled::<ReaderCredential>(json!({"server": "s", "authority": "a", "certificate": "c", "key": "k"}));
    }
}
