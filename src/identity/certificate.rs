//! Reading certificates and keys.

use std::{
    net::IpAddr,
    path::Path,
    sync::{Arc, LazyLock},
    time::Duration,
};

use jiff::Timestamp;
use rcgen::{CertificateParams, DnType, KeyPair};
use rustls::{
    RootCertStore,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, UnixTime, pem::PemObject},
    sign::CertifiedKey,
};
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate};

use super::{CredentialError, Pem};

/// The cryptography of all the hub's TLS.
pub fn provider() -> Arc<CryptoProvider> {
    #[expect(
        deprecated,
        reason = "ring has no post-quantum key exchange, but cross-compiles and keeps handshakes small"
    )]
    static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| rustls::crypto::ring::default_provider().into());
    Arc::clone(&PROVIDER)
}

/// ECDSA with P-256, as kubelet's are.
pub fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

/// For a certificate that must be valid whatever the node's clock says.
pub fn timeless_params(common_name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, common_name);
    (params.not_before, params.not_after) = (rcgen::date_time_ymd(1970, 1, 1), rcgen::date_time_ymd(9999, 1, 1));
    params
}

/// What the hub reads from a certificate.
#[derive(Debug, Clone, PartialEq)]
pub struct CertificateInfo {
    pub not_before: Timestamp,
    pub not_after: Timestamp,
    pub ips: Vec<IpAddr>,
}

impl CertificateInfo {
    /// Of the first certificate of the chain.
    pub fn of(pair: &CertifiedKey) -> Option<Self> {
        let (_, parsed) = X509Certificate::from_der(pair.cert.first()?).ok()?;
        let names = parsed.subject_alternative_name().ok()?;
        let time = |seconds| Timestamp::from_second(seconds).unwrap_or(Timestamp::MAX);
        Some(Self {
            not_before: time(parsed.validity().not_before.timestamp()),
            not_after: time(parsed.validity().not_after.timestamp()),
            ips: names.iter().flat_map(|names| &names.value.general_names).filter_map(ip_of).collect(),
        })
    }

    /// A time at which to verify everything but the dates.
    pub fn midlife(&self) -> UnixTime {
        let middle = self.not_before.as_second().midpoint(self.not_after.as_second());
        // Signers backdate a certificate, possibly to before their own.
        let second = middle.max(self.not_before.as_second() + 300).min(self.not_after.as_second());
        UnixTime::since_unix_epoch(Duration::from_secs(second.max(0).cast_unsigned()))
    }
}

/// The address in one of a certificate's names, if it is one.
pub fn ip_of(name: &GeneralName) -> Option<IpAddr> {
    let GeneralName::IPAddress(octets) = *name else { return None };
    <[u8; 4]>::try_from(octets).map(IpAddr::from).or(<[u8; 16]>::try_from(octets).map(IpAddr::from)).ok()
}

/// A file with a certificate chain and its key.
pub fn read_pair(file: &Path) -> Option<Arc<CertifiedKey>> {
    let pem = Pem::Embedded(std::fs::read(file).ok()?);
    certified_key(&pem, &pem).ok()
}

/// Reads a certificate chain and its key.
pub fn certified_key(certificate: &Pem, key: &Pem) -> Result<Arc<CertifiedKey>, CredentialError> {
    let key = key.read("client-key").and_then(|pem| {
        let key = PrivateKeyDer::from_pem_slice(without_bom(&pem)).map_err(|_| CredentialError::NoKey)?;
        rustls::crypto::ring::sign::any_supported_type(&key).map_err(|_| CredentialError::UnsupportedKey)
    });
    let pair = match (certificates(certificate, "client-certificate"), key) {
        (Ok(chain), Ok(key)) => CertifiedKey::new(chain, key),
        (chain, key) => return Err(CredentialError::Several(chain.err().into_iter().chain(key.err()).collect())),
    };
    if pair.keys_match() == Err(rustls::InconsistentKeys::KeyMismatch.into()) {
        return Err(CredentialError::MismatchedKey);
    }
    Ok(pair.into())
}

/// Reads the CAs to trust. It fails unless one is usable.
pub fn authorities(pem: Option<&Pem>) -> Result<RootCertStore, CredentialError> {
    let mut store = RootCertStore::empty();
    let pem = pem.ok_or(CredentialError::NoAuthority)?;
    store.add_parsable_certificates(certificates(pem, "certificate-authority")?);
    if store.is_empty() { Err(CredentialError::UnusableAuthority) } else { Ok(store) }
}

/// At least one certificate. An error names `field` as the kubeconfig's field at fault.
pub fn certificates(pem: &Pem, field: &'static str) -> Result<Vec<CertificateDer<'static>>, CredentialError> {
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(without_bom(&pem.read(field)?)).collect();
    chain.ok().filter(|chain| !chain.is_empty()).ok_or(CredentialError::NoCertificate(field))
}

fn without_bom(pem: &[u8]) -> &[u8] {
    pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem)
}
