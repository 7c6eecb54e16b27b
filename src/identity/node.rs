//! The node's own credential, and the cluster's CA.

use std::sync::Arc;

use http::HeaderValue;
use parking_lot::Mutex;
use rustls::{
    ClientConfig, ConfigBuilder, RootCertStore, WantsVerifier,
    client::{Resumption, WantsClientCert},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};
use tracing::debug;

use super::{ClusterAccess, Pem};
use crate::upstream::Tls;

pub struct NodeCredential {
    access: ClusterAccess,
    pub(super) authorities: Arc<RootCertStore>,
    pub(super) client: ConfigBuilder<ClientConfig, WantsVerifier>,
    current: Mutex<Loaded>,
}

#[derive(Clone)]
struct Loaded {
    certificate: Option<Arc<CertifiedKey>>,
    token: Option<HeaderValue>,
}

impl NodeCredential {
    /// Dates are not checked: with an expired certificate the hub still serves what it holds.
    pub fn load(access: ClusterAccess) -> Result<Self, Vec<String>> {
        #[expect(
            deprecated,
            reason = "ring has no post-quantum key exchange, but cross-compiles and keeps handshakes small"
        )]
        let client = ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
        let client = client.with_safe_default_protocol_versions().map_err(|error| vec![error.to_string()])?;
        match (authorities(&access), Loaded::read(&access)) {
            (Ok(authorities), Ok(loaded)) => {
                Ok(Self { access, authorities: authorities.into(), client, current: Mutex::new(loaded) })
            }
            (authorities, loaded) => {
                Err(authorities.err().into_iter().chain(loaded.err().into_iter().flatten()).collect())
            }
        }
    }

    pub fn certificate(&self) -> Option<Arc<CertifiedKey>> {
        self.current.lock().certificate.clone()
    }

    pub(super) fn finish(&self, builder: ConfigBuilder<ClientConfig, WantsClientCert>, as_node: bool) -> ClientConfig {
        let mut config = match self.certificate().filter(|_| as_node) {
            Some(certificate) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(certificate))),
            None => builder.with_no_client_auth(),
        };
        // A resumed session would keep the certificate that it began with.
        config.resumption = Resumption::disabled();
        config
    }
}

impl Tls for NodeCredential {
    fn client_config(&self, as_node: bool) -> ClientConfig {
        self.finish(self.client.clone().with_root_certificates(Arc::clone(&self.authorities)), as_node)
    }

    fn node_token(&self) -> Option<HeaderValue> {
        self.current.lock().token.clone()
    }

    fn reload(&self) -> bool {
        let Ok(new) =
            Loaded::read(&self.access).inspect_err(|problems| debug!(?problems, "keeping the loaded credential"))
        else {
            return false;
        };
        let old = std::mem::replace(&mut *self.current.lock(), new.clone());
        old.token != new.token
            || old.certificate.as_ref().map(|old| &old.cert) != new.certificate.as_ref().map(|new| &new.cert)
    }
}

impl Loaded {
    fn read(access: &ClusterAccess) -> Result<Self, Vec<String>> {
        let certificate = match (&access.certificate, &access.key) {
            (Some(certificate), Some(key)) => Some(certified_key(certificate, key)?),
            (None, None) if access.token.is_some() => None,
            _ => return Err(vec!["the user needs client-certificate and client-key, or a token".into()]),
        };
        let token = access.token.as_ref().map(bearer).transpose().map_err(|problem| vec![problem])?;
        Ok(Self { certificate, token })
    }
}

fn bearer(token: &Pem) -> Result<HeaderValue, String> {
    let header = [b"Bearer ", token.read("tokenFile")?.trim_ascii()].concat();
    let mut header =
        HeaderValue::from_bytes(&header).map_err(|_| "the token has characters that a header cannot carry")?;
    header.set_sensitive(true);
    Ok(header)
}

fn certified_key(certificate: &Pem, key: &Pem) -> Result<Arc<CertifiedKey>, Vec<String>> {
    let key = key.read("client-key").and_then(|pem| {
        let key =
            PrivateKeyDer::from_pem_slice(without_bom(&pem)).map_err(|_| "client-key holds no private key in PEM")?;
        rustls::crypto::ring::sign::any_supported_type(&key)
            .map_err(|_| "client-key is not RSA (2048 bits or more), P-256, P-384 or Ed25519".into())
    });
    let pair = match (certificates(certificate, "client-certificate"), key) {
        (Ok(chain), Ok(key)) => CertifiedKey::new(chain, key),
        (chain, key) => return Err(chain.err().into_iter().chain(key.err()).collect()),
    };
    if pair.keys_match() == Err(rustls::InconsistentKeys::KeyMismatch.into()) {
        return Err(vec!["client-key does not belong to client-certificate".into()]);
    }
    Ok(pair.into())
}

fn authorities(access: &ClusterAccess) -> Result<RootCertStore, String> {
    let mut store = RootCertStore::empty();
    let pem = access.authority.as_ref().ok_or("the cluster has no certificate-authority")?;
    store.add_parsable_certificates(certificates(pem, "certificate-authority")?);
    if store.is_empty() { Err("certificate-authority holds no usable certificate".into()) } else { Ok(store) }
}

fn certificates(pem: &Pem, field: &str) -> Result<Vec<CertificateDer<'static>>, String> {
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(without_bom(&pem.read(field)?)).collect();
    chain.ok().filter(|chain| !chain.is_empty()).ok_or_else(|| format!("{field} holds no certificate in PEM"))
}

fn without_bom(pem: &[u8]) -> &[u8] {
    pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem)
}
