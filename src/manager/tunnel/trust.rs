//! The TLS of the tunnel's port, and who a client's certificate says that it is.

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use parking_lot::Mutex;
use rustls::{
    ClientConfig, DistinguishedName, Error, RootCertStore, ServerConfig,
    client::{WebPkiServerVerifier, danger::ServerCertVerifier},
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::{
        ClientHello, ResolvesServerCert,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
    sign::{CertifiedKey, SingleCertAndKey},
};
use tokio::time::sleep;
use tracing::info;
use x509_parser::prelude::{FromDer, X509Certificate};

use crate::{
    identity::{self, CredentialError, Pem, PoolTrust, verify_signatures},
    manager::{Flags, cluster::Cluster},
    sys::{problems::Problems, retries::Retry},
};

const FILE_CHECK: Duration = Duration::from_secs(10);

/// Who has connected.
#[derive(Clone, PartialEq)]
pub enum Caller {
    /// With the end of its certificate.
    Hub(String, Timestamp),
    ApiServer,
    /// It has this manager's own certificate.
    Replica,
    /// With its common name, if it has a certificate.
    Other(String),
}

/// Why the files for the tunnel cannot be used.
#[derive(Debug, thiserror::Error)]
enum Unusable {
    #[error("cannot read {}: {}", .0.display(), .1)]
    Unreadable(PathBuf, std::io::Error),
    #[error("{0}: {1}")]
    Malformed(&'static str, CredentialError),
    #[error("a hub with ca.crt would not accept tls.crt at --tunnel-addr: {0}")]
    Untrusted(String),
}

/// What `--tunnel-tls-dir` holds.
struct Own {
    pair: Arc<CertifiedKey>,
    /// In PEM, with nothing but the certificates of that file.
    authority: String,
    authorities: Arc<RootCertStore>,
}

impl Own {
    fn read(directory: &Path, name: &ServerName) -> Result<Self, Unusable> {
        let read = |name| {
            let file = directory.join(name);
            std::fs::read(&file).map(Pem::Embedded).map_err(|error| Unusable::Unreadable(file, error))
        };
        let (authority, malformed) = (read("ca.crt")?, |files| move |error| Unusable::Malformed(files, error));
        let pair =
            identity::certified_key(&read("tls.crt")?, &read("tls.key")?).map_err(malformed("tls.crt and tls.key"))?;
        let authorities = Arc::new(identity::authorities(Some(&authority)).map_err(malformed("ca.crt"))?);
        let verifier =
            WebPkiServerVerifier::builder_with_provider(Arc::clone(&authorities), identity::provider()).build();
        let verifier = verifier.map_err(|error| Unusable::Untrusted(error.to_string()))?;
        let verified = pair
            .end_entity_cert()
            .and_then(|leaf| verifier.verify_server_cert(leaf, &pair.cert[1..], name, &[], UnixTime::now()));
        verified.map_err(|error| Unusable::Untrusted(error.to_string()))?;
        let certificates = identity::certificates(&authority, "ca.crt").map_err(malformed("ca.crt"))?;
        let authority =
            certificates.iter().map(|der| pem::encode(&pem::Pem::new("CERTIFICATE", der.to_vec()))).collect();
        Ok(Self { pair, authority, authorities })
    }
}

/// The manager's certificate, and the CA of its clients.
pub struct Trust {
    directory: PathBuf,
    /// The host of `--tunnel-addr`.
    pub name: ServerName<'static>,
    own: Mutex<Arc<Own>>,
    clients: Arc<RootCertStore>,
    api_server_names: Vec<String>,
}

impl Trust {
    /// `None` if the tunnel is off.
    pub fn load(flags: &Flags, cluster: &Cluster) -> Result<Option<Arc<Self>>, Problems> {
        let Some((address, directory)) = flags.tunnel_addr.as_ref().zip(flags.tunnel_tls_dir.clone()) else {
            return Ok(None);
        };
        let name = address.server_name.clone();
        let own = Own::read(&directory, &name).map_err(|error| Problems::one(format!("--tunnel-tls-dir: {error}")))?;
        let clients = match flags.client_ca_file.as_ref().or(cluster.config.root_cert_file.as_ref()) {
            Some(file) => identity::authorities(Some(&Pem::File(file.clone()))),
            None => {
                let mut store = RootCertStore::empty();
                store.add_parsable_certificates(
                    cluster.config.root_cert.iter().flatten().map(|der| der.as_slice().into()),
                );
                if store.is_empty() { Err(CredentialError::NoAuthority) } else { Ok(store) }
            }
        };
        let clients = clients.map_err(|error| Problems::one(format!("--client-ca-file: {error}")))?.into();
        let api_server_names = flags.api_server_names.clone();
        Ok(Some(Arc::new(Self { directory, name, own: Mutex::new(own.into()), clients, api_server_names })))
    }

    fn own(&self) -> Arc<Own> {
        Arc::clone(&self.own.lock())
    }

    /// The CA with which hubs are to check this manager, in PEM.
    pub fn authority(&self) -> String {
        self.own().authority.clone()
    }

    /// Takes a renewed certificate into use, and says so if the present one has become unusable. It never returns.
    pub async fn follow_files(self: Arc<Self>) {
        let retry = Retry::default();
        loop {
            sleep(FILE_CHECK).await;
            let Some(new) = retry.check("use the files of --tunnel-tls-dir", Own::read(&self.directory, &self.name))
            else {
                continue;
            };
            if new.pair.cert != self.own().pair.cert {
                info!("the tunnel's certificate has changed on disk");
            }
            *self.own.lock() = new.into();
        }
    }

    /// For the tunnel's port.
    pub fn server_config(self: &Arc<Self>) -> Result<ServerConfig, Error> {
        identity::mutual_tls(self.clone(), self.clone())
    }

    /// For a connection to another replica.
    pub fn client_config(&self) -> Result<ClientConfig, CredentialError> {
        let own = self.own();
        let builder = identity::client_builder()?.with_root_certificates(Arc::clone(&own.authorities));
        Ok(builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(Arc::clone(&own.pair)))))
    }

    fn is_own(&self, certificate: &CertificateDer) -> bool {
        self.own().pair.cert.first() == Some(certificate)
    }

    /// For a certificate that the handshake has accepted.
    pub fn identify(&self, certificate: Option<&CertificateDer>) -> Caller {
        let Some((der, (_, parsed))) = certificate.and_then(|der| Some((der, X509Certificate::from_der(der).ok()?)))
        else {
            return Caller::Other(String::new());
        };
        let name = parsed.subject().iter_common_name().last().and_then(|name| name.as_str().ok()).unwrap_or_default();
        let expires = Timestamp::from_second(parsed.validity().not_after.timestamp()).unwrap_or(Timestamp::MAX);
        match PoolTrust::node_of(der) {
            _ if self.is_own(der) => Caller::Replica,
            Some(node) => Caller::Hub(node, expires),
            None if self.api_server_names.iter().any(|allowed| allowed == name) => Caller::ApiServer,
            None => Caller::Other(name.into()),
        }
    }
}

impl ResolvesServerCert for Trust {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        Some(Arc::clone(&self.own().pair))
    }
}

/// The manager's own CA vouches for no client: it may be one that issues certificates to anyone.
impl ClientCertVerifier for Trust {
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
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        if !self.is_own(certificate) {
            identity::verify_client(Arc::clone(&self.clients), certificate, chain, now)?;
        }
        Ok(ClientCertVerified::assertion())
    }

    verify_signatures!();
}

impl fmt::Debug for Trust {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trust").field("directory", &self.directory).finish_non_exhaustive()
    }
}
