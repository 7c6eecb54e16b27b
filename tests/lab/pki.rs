//! The cluster's CA, and the certificates and kubeconfigs that it issues.

use std::{
    fs,
    net::IpAddr,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair, SanType,
};
use rustls::{
    ClientConfig, DigitallySignedStruct, ServerConfig, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
};
use serde_json::json;

pub struct Pki {
    directory: PathBuf,
    authority: CertifiedIssuer<'static, KeyPair>,
}

impl Pki {
    pub fn new(directory: &Path) -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "lab-ca");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let accounts = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        for (name, pem) in [
            ("ca.crt", authority.pem()),
            ("ca.key", authority.key().serialize_pem()),
            ("sa.key", accounts.serialize_pem()),
            ("sa.pub", accounts.public_key_pem()),
        ] {
            fs::write(directory.join(name), pem).unwrap();
        }
        Self { directory: directory.into(), authority }
    }

    /// Writes `<name>.pem`, with the certificate and its key.
    fn issue(&self, name: &str, params: &CertificateParams) -> PathBuf {
        let (key, path) = (KeyPair::generate().unwrap(), self.directory.join(format!("{name}.pem")));
        fs::write(&path, params.signed_by(&key, &self.authority).unwrap().pem() + &key.serialize_pem()).unwrap();
        path
    }

    pub fn server(&self, name: &str, addresses: impl IntoIterator<Item = IpAddr>) -> PathBuf {
        let mut params = CertificateParams::default();
        params.subject_alt_names.extend(addresses.into_iter().map(SanType::IpAddress));
        self.issue(name, &params)
    }

    /// A serving certificate as YurtHub asks for it.
    pub fn node_server(&self, node: &str, addresses: &[IpAddr]) -> PathBuf {
        let mut params = client_params(&format!("system:node:{node}"), "system:nodes");
        let names =
            ["kubernetes", "kubernetes.default", "kubernetes.default.svc", "kubernetes.default.svc.cluster.local"];
        params.subject_alt_names.extend(names.map(|name| SanType::DnsName(name.try_into().unwrap())));
        params.subject_alt_names.extend(addresses.iter().copied().map(SanType::IpAddress));
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Go's durations end at 292 years.
        (params.not_before, params.not_after) = (rcgen::date_time_ymd(2020, 1, 1), rcgen::date_time_ymd(2200, 1, 1));
        self.issue(&format!("{node}-server"), &params)
    }

    pub fn future_server(&self, name: &str, address: IpAddr) -> PathBuf {
        let mut params = CertificateParams::default();
        params.subject_alt_names.push(SanType::IpAddress(address));
        params.not_before = rcgen::date_time_ymd(3000, 1, 1);
        self.issue(name, &params)
    }

    pub fn node_expiring_in(&self, node: &str, seconds: u64) -> PathBuf {
        let mut params = client_params(&format!("system:node:{node}"), "system:nodes");
        let now = std::time::UNIX_EPOCH.elapsed().unwrap();
        params.not_after = rcgen::date_time_ymd(1970, 1, 1) + now + std::time::Duration::from_secs(seconds);
        self.issue(node, &params)
    }

    pub fn user(&self, name: &str, user: &str, group: &str) -> PathBuf {
        self.issue(name, &client_params(user, group))
    }

    pub fn node(&self, node: &str) -> PathBuf {
        self.user(node, &format!("system:node:{node}"), "system:nodes")
    }

    /// As MicroK8s issues it: without a version number and extensions.
    pub fn version_1_node(&self, node: &str) -> PathBuf {
        let path = self.node(node);
        let [certificate, key] = &pem::parse_many(fs::read(&path).unwrap()).unwrap()[..] else { panic!("{path:?}") };
        let split = |der: &[u8]| yasna::parse_der(der, |all| all.collect_sequence_of(|one| one.read_der())).unwrap();
        let join = |fields: &[Vec<u8>]| {
            yasna::construct_der(|all| all.write_sequence(|one| one.next().write_der(&fields.concat())))
        };
        let mut parts = split(certificate.contents());
        parts[0] = join(&split(&parts[0])[1..7]);
        let signature = rcgen::SigningKey::sign(self.authority.key(), &parts[0]).unwrap();
        parts[2] = yasna::construct_der(|bits| bits.write_bitvec_bytes(&signature, signature.len() * 8));
        fs::write(&path, pem::encode_many(&[pem::Pem::new("CERTIFICATE", join(&parts)), key.clone()])).unwrap();
        path
    }

    /// A certificate in PEM, for a public key in base64.
    pub fn certify(&self, public_key: &str, not_before: SystemTime, not_after: SystemTime) -> String {
        let key = rcgen::SubjectPublicKeyInfo::from_der(&BASE64_STANDARD.decode(public_key).unwrap()).unwrap();
        let mut params = CertificateParams::default();
        (params.not_before, params.not_after) = (not_before.into(), not_after.into());
        params.signed_by(&key, &self.authority).unwrap().pem()
    }

    pub fn expired_node(&self, node: &str) -> PathBuf {
        let mut params = client_params(&format!("system:node:{node}"), "system:nodes");
        params.not_after = rcgen::date_time_ymd(2001, 1, 1);
        self.issue(node, &params)
    }

    /// Writes `<name>.conf`.
    pub fn kubeconfig(&self, name: &str, server: &str, certificate: Option<&Path>) -> PathBuf {
        let user = certificate.map_or(json!({}), |pem| json!({"client-certificate": pem, "client-key": pem}));
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "lab",
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
            "clusters": [{"name": "lab", "cluster": {"server": server, "certificate-authority": self.directory.join("ca.crt")}}],
            "users": [{"name": "lab", "user": user}],
        });
        let path = self.directory.join(format!("{name}.conf"));
        fs::write(&path, config.to_string()).unwrap();
        path
    }
}

/// As kubelet's certificate is: no SAN, and no server usage.
fn client_params(user: &str, group: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, user);
    params.distinguished_name.push(DnType::OrganizationName, group);
    params.extended_key_usages.push(ExtendedKeyUsagePurpose::ClientAuth);
    params
}

#[expect(deprecated, reason = "the provider that the hub uses")]
fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

fn read(pem: &Path) -> (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>) {
    (vec![CertificateDer::from_pem_file(pem).unwrap()], PrivateKeyDer::from_pem_file(pem).unwrap())
}

pub fn server_tls(pem: &Path) -> ServerConfig {
    let (chain, key) = read(pem);
    ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .unwrap()
}

pub fn verifying_tls(authorities: &Path) -> ClientConfig {
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_file_iter(authorities).unwrap().map(Result::unwrap));
    ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth()
}

/// Trusts any server: the lab's own clients talk only to the lab.
pub fn client_tls(pem: Option<&Path>) -> ClientConfig {
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions().unwrap();
    let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(Trusting));
    match pem.map(read) {
        Some((chain, key)) => builder.with_client_auth_cert(chain, key).unwrap(),
        None => builder.with_no_client_auth(),
    }
}

#[derive(Debug)]
struct Trusting;

impl ServerCertVerifier for Trusting {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}
