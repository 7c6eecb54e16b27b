//! The node-local CA. It signs one certificate, and its key is then thrown away.

use std::net::IpAddr;

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, CidrSubnet, ExtendedKeyUsagePurpose, GeneralSubtree, IsCa,
    KeyUsagePurpose, NameConstraints, SanType,
};

use crate::identity::{new_key, timeless_params};

/// The CA's certificate; and the serving certificate, the CA's and the serving key. All are PEM.
pub fn create(node: &str, names: &[&str], ips: &[IpAddr]) -> Result<(String, String), rcgen::Error> {
    let host = |ip: &IpAddr| CidrSubnet::from_addr_prefix(*ip, if ip.is_ipv4() { 32 } else { 128 });
    let permitted = names.iter().map(|&name| GeneralSubtree::DnsName(name.into()));
    let permitted = permitted.chain(ips.iter().map(host).map(GeneralSubtree::IpAddress)).collect();

    let mut authority = timeless_params(&format!("poolhub local CA of {node:.40}"));
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    authority.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    authority.name_constraints = Some(NameConstraints { permitted_subtrees: permitted, excluded_subtrees: Vec::new() });
    let authority = CertifiedIssuer::self_signed(authority, new_key()?)?;

    let mut serving = timeless_params("poolhub for pods");
    serving.subject_alt_names =
        CertificateParams::new(Vec::from_iter(names.iter().map(|&name| name.into())))?.subject_alt_names;
    serving.subject_alt_names.extend(ips.iter().copied().map(SanType::IpAddress));
    serving.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    serving.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    serving.use_authority_key_identifier_extension = true;
    let key = new_key()?;
    Ok((authority.pem(), serving.signed_by(&key, &authority)?.pem() + &authority.pem() + &key.serialize_pem()))
}
