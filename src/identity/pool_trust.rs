//! Mutual TLS within a pool. Both ends show their node client certificate, which has no SAN and no
//! server usage, so both are verified as clients: by the cluster's CA, and then by name.

use std::{collections::BTreeSet, fmt, sync::Arc, time::Duration};

use http::HeaderValue;
use parking_lot::Mutex;
use rustls::{
    ClientConfig, DistinguishedName, Error, RootCertStore, ServerConfig,
    client::{
        WebPkiServerVerifier,
        danger::{ServerCertVerified, ServerCertVerifier},
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::{
        ClientHello, NoServerSessionStorage, ResolvesServerCert, WebPkiClientVerifier,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
    sign::CertifiedKey,
};
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;
use x509_parser::prelude::{FromDer, X509Certificate};

use super::{NodeCredential, Version1, client_builder, provider, verify_signatures};
use crate::upstream::{LinkState, Tls};

/// Who is a member of the pool, and the TLS that admits only them.
#[derive(Clone)]
pub struct PoolTrust {
    node: Arc<NodeCredential>,

    cloud: watch::Receiver<LinkState>,
    members: Arc<Mutex<BTreeSet<String>>>,
    removal: Arc<Mutex<CancellationToken>>,
    strangers: Arc<Notify>,
}

impl PoolTrust {
    pub fn new(node: Arc<NodeCredential>, cloud: watch::Receiver<LinkState>) -> Self {
        Self { node, cloud, members: Arc::default(), removal: Arc::default(), strangers: Arc::default() }
    }

    /// The node that a certificate names, if it is a node's.
    pub fn node_of(certificate: &CertificateDer) -> Option<String> {
        let (_, parsed) = X509Certificate::from_der(certificate).ok()?;
        let subject = parsed.subject();
        let name = subject.iter_common_name().last()?.as_str().ok()?.strip_prefix("system:node:")?;
        subject.iter_organization().any(|group| group.as_str() == Ok("system:nodes")).then(|| name.into())
    }

    /// Says whether they have changed.
    pub fn set_members(&self, members: &BTreeSet<String>) -> bool {
        let known = std::mem::replace(&mut *self.members.lock(), members.clone());
        if !known.is_subset(members) {
            std::mem::take(&mut *self.removal.lock()).cancel();
        }
        known != *members
    }

    /// Cancelled when a member is next removed. What was opened before must be checked again.
    pub fn next_removal(&self) -> CancellationToken {
        self.removal.lock().clone()
    }

    /// Waits until the node is no member.
    pub async fn until_removed(&self, node: &str) {
        while self.is_member(node) {
            self.next_removal().cancelled().await;
        }
    }

    /// Whether the node belongs to the pool now.
    pub fn is_member(&self, node: &str) -> bool {
        self.members.lock().contains(node)
    }

    /// The same, but a stranger makes the hub read the members again.
    pub fn admits(&self, node: &str) -> bool {
        let member = self.is_member(node);
        if !member {
            self.doubt_members();
        }
        member
    }

    /// Makes the hub read the members again, as a stranger does.
    pub fn doubt_members(&self) {
        self.strangers.notify_one();
    }

    /// Waits until a node has been turned away. It may have joined since the members were read.
    pub async fn stranger_seen(&self) {
        self.strangers.notified().await;
    }

    /// Admits any node of the cluster. The server checks membership on each request, so that a
    /// removal takes effect on open connections.
    pub fn server_config(&self) -> Result<ServerConfig, Error> {
        mutual_tls(Arc::new(self.clone()), Arc::new(self.clone()))
    }

    /// Dates count only while the cloud is reachable: a site that boots offline may have neither
    /// the time nor a way to renew. They are then compared with the cloud's clock.
    fn verify(&self, certificate: &CertificateDer, chain: &[CertificateDer]) -> Result<String, Error> {
        let now = UnixTime::since_unix_epoch(Duration::from_secs(crate::sys::clock::seconds().max(0).cast_unsigned()));
        let issued = || {
            let (_, parsed) = X509Certificate::from_der(certificate).ok()?;
            Some(UnixTime::since_unix_epoch(Duration::from_secs(
                parsed.validity().not_before.timestamp().try_into().ok()?,
            )))
        };
        let at = if self.cloud.borrow().is_direct() { now } else { issued().unwrap_or(now) };
        let authorities =
            self.node.authorities().ok_or_else(|| Error::General("the cluster's CA is not known yet".into()))?;
        verify_client(authorities, certificate, chain, at)?;
        Self::node_of(certificate).ok_or_else(|| Error::General("the peer's certificate is not a node's".into()))
    }
}

/// Checks a client's certificate as the API server would at that time.
pub fn verify_client(
    authorities: Arc<RootCertStore>,
    certificate: &CertificateDer,
    chain: &[CertificateDer],
    at: UnixTime,
) -> Result<(), Error> {
    if let Some(old) = Version1::parse(certificate) {
        return old.verify(&authorities, at);
    }
    let issuer = WebPkiClientVerifier::builder_with_provider(authorities, provider()).build();
    issuer.map_err(|error| Error::General(error.to_string()))?.verify_client_cert(certificate, chain, at).map(drop)
}

/// The TLS of a port that asks its clients for certificates.
pub fn mutual_tls(
    verifier: Arc<dyn ClientCertVerifier>,
    resolver: Arc<dyn ResolvesServerCert>,
) -> Result<ServerConfig, Error> {
    let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let mut config = builder.with_client_cert_verifier(verifier).with_cert_resolver(resolver);
    config.alpn_protocols = crate::listener::protocols();
    config.session_storage = Arc::new(NoServerSessionStorage {});
    Ok(config)
}

impl Tls for PoolTrust {
    fn client_config(&self, as_node: bool) -> Result<ClientConfig, crate::upstream::Error> {
        let builder = client_builder()?.dangerous().with_custom_certificate_verifier(Arc::new(self.clone()));
        Ok(self.node.finish(builder, as_node)?)
    }

    /// A token would let the coordinator act as this node in the cloud.
    fn node_token(&self) -> Option<HeaderValue> {
        None
    }

    fn reload(&self) -> futures_util::future::BoxFuture<'_, ()> {
        self.node.reload()
    }

    fn next_change(&self) -> CancellationToken {
        self.node.next_change()
    }
}

impl ResolvesServerCert for PoolTrust {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        self.node.certificate()
    }
}

impl ServerCertVerifier for PoolTrust {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        // An API server of the cluster can hold the election's Lease too.
        if let Some(authorities) = self.node.authorities().filter(|_| Self::node_of(certificate).is_none()) {
            let verifier = WebPkiServerVerifier::builder_with_provider(authorities, provider()).build();
            return verifier.map_err(|error| Error::General(error.to_string()))?.verify_server_cert(
                certificate,
                chain,
                name,
                &[],
                now,
            );
        }
        match self.verify(certificate, chain)? {
            node if self.admits(&node) => Ok(ServerCertVerified::assertion()),
            node => Err(Error::General(format!("the node {node:?} is not a member of this pool"))),
        }
    }

    verify_signatures!();
}

impl ClientCertVerifier for PoolTrust {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    /// A caller without a certificate is told so with a 403.
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn verify_client_cert(
        &self,
        certificate: &CertificateDer,
        chain: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.verify(certificate, chain).map(|_| ClientCertVerified::assertion())
    }

    verify_signatures!();
}

impl fmt::Debug for PoolTrust {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PoolTrust").field("members", &*self.members.lock()).finish_non_exhaustive()
    }
}
