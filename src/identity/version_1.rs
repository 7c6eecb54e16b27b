//! X.509 version 1 certificates, which have no extensions. The API server takes them and MicroK8s gives them to its nodes,
//! but rustls does not read them.

use rustls::{
    CertificateError, Error, RootCertStore,
    pki_types::{CertificateDer, SubjectPublicKeyInfoDer, TrustAnchor, UnixTime},
};
use x509_parser::{
    oid_registry::{OID_PKCS1_SHA1WITHRSA, OID_SHA1_WITH_RSA},
    prelude::{FromDer, SubjectPublicKeyInfo, X509Certificate, X509Version},
};

/// A parsed certificate of version 1.
pub struct Version1<'a>(X509Certificate<'a>);

impl<'a> Version1<'a> {
    /// `None` for any other version, and for what is no certificate.
    pub fn parse(certificate: &'a CertificateDer) -> Option<Self> {
        let (rest, parsed) = X509Certificate::from_der(certificate).ok()?;
        (rest.is_empty() && parsed.version() == X509Version::V1 && parsed.extensions().is_empty())
            .then_some(Self(parsed))
    }

    /// The key that must have signed the handshake.
    pub fn public_key(&self) -> SubjectPublicKeyInfoDer<'_> {
        self.0.public_key().raw.into()
    }

    /// It must be valid at that time, and signed by one of the authorities itself, with no intermediate.
    pub fn verify(&self, authorities: &RootCertStore, at: UnixTime) -> Result<(), Error> {
        if !authorities.roots.iter().any(|authority| self.is_issued_by(authority)) {
            return Err(CertificateError::UnknownIssuer.into());
        }
        let (at, validity) = (at.as_secs().cast_signed(), self.0.validity());
        if at < validity.not_before.timestamp() {
            return Err(CertificateError::NotValidYet.into());
        }
        if at > validity.not_after.timestamp() {
            return Err(CertificateError::Expired.into());
        }
        Ok(())
    }

    /// The API server refuses SHA-1 too. Name constraints are not evaluated, so an authority that has them counts for nothing.
    fn is_issued_by(&self, authority: &TrustAnchor) -> bool {
        let key = sequence_of(&authority.subject_public_key_info);
        authority.name_constraints.is_none()
            && ![OID_PKCS1_SHA1WITHRSA, OID_SHA1_WITH_RSA].contains(&self.0.signature_algorithm.algorithm)
            && self.0.issuer().as_raw() == sequence_of(&authority.subject)
            && SubjectPublicKeyInfo::from_der(&key).is_ok_and(|(_, key)| self.0.verify_signature(Some(&key)).is_ok())
    }
}

/// A trust anchor holds its fields without their outer header.
fn sequence_of(contents: &[u8]) -> Vec<u8> {
    yasna::construct_der(|writer| writer.write_sequence(|fields| fields.next().write_der(contents)))
}

#[cfg(test)]
mod tests {
    use std::{path::Path, time::Duration};

    use lab::pki::Pki;

    use super::*;
    use crate::identity::{Pem, authorities, read_pair};

    fn certificate_in(file: &Path) -> CertificateDer<'static> {
        read_pair(file).unwrap().cert[0].clone()
    }

    #[test]
    fn only_an_unchanged_certificate_from_the_clusters_ca_passes_and_only_between_its_dates() {
        let homes = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let [ours, of_the_same_name] = homes.each_ref().map(|home| Pki::new(home.path()));
        let trusted = authorities(Some(&Pem::File(homes[0].path().join("ca.crt")))).unwrap();
        let verify = |certificate: &CertificateDer, year: u64| {
            let at = UnixTime::since_unix_epoch(Duration::from_secs((year - 1970) * 365 * 86_400));
            Version1::parse(certificate).map(|parsed| parsed.verify(&trusted, at))
        };
        let good = certificate_in(&ours.version_1_node("n1"));
        let foreign = certificate_in(&of_the_same_name.version_1_node("n1"));

        assert_eq!(verify(&good, 2030), Some(Ok(())));
        assert_eq!(verify(&good, 1971), Some(Err(CertificateError::NotValidYet.into())));
        assert_eq!(verify(&good, 5000), Some(Err(CertificateError::Expired.into())));
        assert_eq!(verify(&foreign, 2030), Some(Err(CertificateError::UnknownIssuer.into())));
        assert_eq!(verify(&certificate_in(&ours.node("n1")), 2030), None);

        let signed = Version1::parse(&good).unwrap().0.tbs_certificate.as_ref().to_vec();
        let start = memchr::memmem::find(&good, &signed).unwrap();
        for index in 0..good.len() {
            let mut changed = good.to_vec();
            changed[index] ^= 1;
            let passes = verify(&changed.into(), 2030) == Some(Ok(()));
            assert!(!passes || !(start..start + signed.len()).contains(&index), "byte {index}");
        }
    }
}
