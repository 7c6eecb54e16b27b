//! The node's own credential and the cluster's CA, as their files or the exec plugin have them now.

use std::{path::PathBuf, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use http::HeaderValue;
use jiff::Timestamp;
use parking_lot::Mutex;
use rustls::{
    ClientConfig, ConfigBuilder, RootCertStore, WantsVerifier,
    client::{Resumption, WantsClientCert},
    sign::{CertifiedKey, SingleCertAndKey},
};
use tokio::{sync::watch, time::sleep};
use tokio_util::sync::CancellationToken;
use tracing::info;

use super::{
    ClusterAccess, CredentialError, Pem, Plugin,
    certificate::{authorities, certified_key, provider},
    plugin::PluginOutput,
};
use crate::{
    sys::{backoff::Backoff, files::Stamp, retries::Retry},
    upstream::{self, LinkState, Tls},
};

/// How often certificate files are looked at.
pub const FILE_CHECK: Duration = Duration::from_secs(2);
/// The least and the most time between two runs of a plugin that fails, or whose credential is refused.
const PLUGIN_PAUSES: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));

/// Where the node's credential is read from.
pub enum CredentialSource {
    /// With a file that outranks the kubeconfig's certificate while it exists.
    Kubeconfig(PathBuf, Option<PathBuf>),
    Fixed(ClusterAccess),
    /// Files that enrolment writes, and that may not be there yet.
    Enrolled {
        authority: PathBuf,
        pair: PathBuf,
    },
}

/// The credential in use, which changes when its files or its plugin's output do.
pub struct NodeCredential {
    source: Arc<CredentialSource>,
    current: Mutex<Loaded>,
    /// Held while the files are read.
    reading: tokio::sync::Mutex<Retry>,
    change: Mutex<CancellationToken>,
    /// Cancelled when the plugin's first run has ended.
    plugin_has_run: CancellationToken,
}

#[derive(Clone, Default)]
struct Loaded {
    authorities: Option<Arc<RootCertStore>>,
    certificate: Option<Arc<CertifiedKey>>,
    token: Option<HeaderValue>,
    /// Where the certificate or the token comes from, if the kubeconfig has neither.
    plugin: Option<Box<Plugin>>,
    /// Every file that was looked at.
    files: Vec<(PathBuf, Stamp)>,
}

impl NodeCredential {
    /// Dates are not checked: with an expired certificate the hub still serves what it holds.
    pub fn load(source: CredentialSource) -> Result<Self, CredentialError> {
        let current = Mutex::new(Loaded::read(&source)?);
        Ok(Self {
            current,
            source: source.into(),
            reading: Default::default(),
            change: Mutex::default(),
            plugin_has_run: CancellationToken::new(),
        })
    }

    /// The client certificate and its key.
    pub fn certificate(&self) -> Option<Arc<CertifiedKey>> {
        self.current.lock().certificate.clone()
    }

    /// The cluster's CAs.
    pub fn authorities(&self) -> Option<Arc<RootCertStore>> {
        self.current.lock().authorities.clone()
    }

    /// Whether it has a CA, and a certificate or a token.
    pub fn is_complete(&self) -> bool {
        let current = self.current.lock();
        current.authorities.is_some() && (current.certificate.is_some() || current.token.is_some())
    }

    /// Whether the credential comes from an exec plugin.
    pub fn has_plugin(&self) -> bool {
        self.current.lock().plugin.is_some()
    }

    /// Runs the plugin, if there is one: at once, before its credential expires, and when the link's server refuses
    /// that. It never returns.
    pub async fn follow_plugin(self: Arc<Self>, mut link: watch::Receiver<LinkState>) {
        let (mut backoff, retry) = (Backoff::new(PLUGIN_PAUSES.0, PLUGIN_PAUSES.1), Retry::default());
        loop {
            let plugin = self.current.lock().plugin.clone();
            let Some(plugin) = plugin else {
                retry.clear();
                self.next_change().cancelled().await;
                continue;
            };
            let output = Box::pin(plugin.run()).await;
            let taken = retry.check("get the node's credential", output.and_then(|output| self.take(&plugin, output)));
            self.plugin_has_run.cancel();
            let changed = self.next_change();
            sleep(backoff.next_pause()).await;
            let Some(good_for) = taken else { continue };
            tokio::select! {
                () = sleep(good_for) => backoff.reset(),
                () = changed.cancelled() => backoff.reset(),
                Ok(_) = link.wait_for(LinkState::refuses_node) => {}
            }
        }
    }

    /// Puts a plugin's credential in use, and says for how long. One that has expired by this node's clock, which may
    /// be wrong, stays until it is refused.
    fn take(&self, plugin: &Plugin, output: PluginOutput) -> Result<Duration, CredentialError> {
        let embedded = |text: String| (!text.is_empty()).then(|| Pem::Embedded(text.into()));
        let token = embedded(output.token).as_ref().map(bearer).transpose()?;
        let certificate = match (embedded(output.client_certificate_data), embedded(output.client_key_data)) {
            (Some(certificate), Some(key)) => Some(certified_key(&certificate, &key)?),
            (None, None) if token.is_some() => None,
            _ => return Err(CredentialError::BadPlugin("it has printed no token, and no certificate with a key")),
        };
        let current = self.current.lock().clone();
        if current.plugin.as_deref() != Some(plugin) {
            return Ok(Duration::ZERO);
        }
        self.replace(Loaded { certificate, token, ..current });
        let left =
            output.expiration_timestamp.and_then(|end| Duration::try_from(end.duration_since(Timestamp::now())).ok());
        Ok(left.map_or(Duration::MAX, |left| left.mul_f32(0.8)))
    }

    /// Says whether that is a change.
    fn replace(&self, new: Loaded) -> bool {
        let mut current = self.current.lock();
        let is_changed = !std::mem::replace(&mut *current, new).is_like(&current);
        if is_changed {
            std::mem::take(&mut *self.change.lock()).cancel();
        }
        is_changed
    }

    /// Cancelled when the credential or the CA next changes.
    pub fn next_change(&self) -> CancellationToken {
        self.change.lock().clone()
    }

    /// Reads the files again whenever they have changed. It never returns.
    pub async fn follow_files(self: Arc<Self>) {
        loop {
            crate::sys::tasks::beat(FILE_CHECK).await;
            self.reload().await;
        }
    }

    /// The kernel has the stamps in memory. The contents may have to wait for a slow disk, so another
    /// thread reads them.
    async fn read_if_changed(&self) {
        let retry = self.reading.lock().await;
        if self.current.lock().files.iter().all(|(file, stamp)| Stamp::of(file) == *stamp) {
            return retry.succeeded();
        }
        let source = Arc::clone(&self.source);
        let Ok(read) = tokio::task::spawn_blocking(move || Loaded::read(&source)).await else { return };

        let Some(mut new) = retry.check("read the node's changed credential", read) else { return };
        let current = self.current.lock().clone();
        new.authorities = new.authorities.or(current.authorities);
        new.certificate = new.certificate.or(current.certificate.filter(|_| new.token.is_none()));
        new.token = new.token.or(current.token.filter(|_| new.plugin.is_some()));
        if self.replace(new) {
            info!("the node's credential or the cluster's CA has changed on disk");
        }
    }

    /// The node's side of TLS with a server that has a CA of its own.
    pub fn client_config_for(&self, authorities: Arc<RootCertStore>) -> Result<ClientConfig, CredentialError> {
        self.finish(client_builder()?.with_root_certificates(authorities), true)
    }

    /// Without a credential the node would pass for anonymous, and be refused its own data.
    pub(super) fn finish(
        &self,
        builder: ConfigBuilder<ClientConfig, WantsClientCert>,
        as_node: bool,
    ) -> Result<ClientConfig, CredentialError> {
        let mut config = match self.certificate().filter(|_| as_node) {
            Some(certificate) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(certificate))),
            None if !as_node || self.node_token().is_some() => builder.with_no_client_auth(),
            None if self.has_plugin() => return Err(CredentialError::AwaitingPlugin),
            None => return Err(CredentialError::NotEnrolled),
        };
        // A resumed session would keep the certificate that it began with.
        config.resumption = Resumption::disabled();
        Ok(config)
    }
}

/// The start of every TLS client's settings.
pub fn client_builder() -> Result<ConfigBuilder<ClientConfig, WantsVerifier>, CredentialError> {
    Ok(ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?)
}

impl Tls for NodeCredential {
    fn client_config(&self, as_node: bool) -> Result<ClientConfig, upstream::Error> {
        let authorities = self.authorities().ok_or(CredentialError::NotEnrolled)?;
        Ok(self.finish(client_builder()?.with_root_certificates(authorities), as_node)?)
    }

    fn node_token(&self) -> Option<HeaderValue> {
        self.current.lock().token.clone()
    }

    /// Waits for a plugin's first run, or each start would begin with an outage.
    fn reload(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            self.read_if_changed().await;
            if self.has_plugin() {
                self.plugin_has_run.cancelled().await;
            }
        })
    }

    fn next_change(&self) -> CancellationToken {
        self.next_change()
    }
}

impl Loaded {
    fn is_like(&self, other: &Self) -> bool {
        self.token == other.token
            && self.plugin == other.plugin
            && self.certificate.as_ref().map(|pair| &pair.cert) == other.certificate.as_ref().map(|pair| &pair.cert)
            && self.authorities.as_ref().map(|store| &store.roots)
                == other.authorities.as_ref().map(|store| &store.roots)
    }

    /// Files are stamped before they are read, so that a change in between is not missed.
    fn read(source: &CredentialSource) -> Result<Self, CredentialError> {
        let stamped = |file: &PathBuf| (file.clone(), Stamp::of(file));
        match source {
            CredentialSource::Fixed(ClusterAccess { plugin: Some(_), .. }) => {
                Err(CredentialError::BadPlugin("a bootstrap kubeconfig cannot have a plugin"))
            }
            CredentialSource::Fixed(access) => Self::of(access, Vec::new()),
            CredentialSource::Kubeconfig(file, preferred) => {
                let files = [file].into_iter().chain(preferred).map(stamped).collect();
                let mut access = ClusterAccess::read(file)?;
                if let Some(pair) = preferred.clone().filter(|pair| pair.exists()).map(Pem::File) {
                    (access.certificate, access.key) = (Some(pair.clone()), Some(pair));
                }
                Self::of(&access, files)
            }
            CredentialSource::Enrolled { authority, pair } => Ok(Self {
                files: [authority, pair].map(stamped).into(),
                authorities: authorities(Some(&Pem::File(authority.clone()))).ok().map(Arc::new),
                certificate: super::read_pair(pair),
                ..Self::default()
            }),
        }
    }

    fn of(access: &ClusterAccess, mut files: Vec<(PathBuf, Stamp)>) -> Result<Self, CredentialError> {
        for pem in [&access.authority, &access.certificate, &access.key, &access.token] {
            if let Some(Pem::File(file)) = pem {
                files.push((file.clone(), Stamp::of(file)));
            }
        }
        let certificate = match (&access.certificate, &access.key) {
            (Some(certificate), Some(key)) => certified_key(certificate, key).map(Some),
            (None, None) if access.token.is_some() || access.plugin.is_some() => Ok(None),
            _ => Err(CredentialError::NoUserCredential),
        };
        match (authorities(access.authority.as_ref()), certificate, access.token.as_ref().map(bearer).transpose()) {
            (Ok(authorities), Ok(certificate), Ok(token)) => {
                // As in client-go, a certificate or a token outranks a plugin.
                let plugin = access.plugin.clone().filter(|_| certificate.is_none() && token.is_none());
                Ok(Self { authorities: Some(authorities.into()), certificate, token, plugin, files })
            }
            (authorities, certificate, token) => {
                let errors = [authorities.err(), certificate.err(), token.err()];
                Err(CredentialError::Several(errors.into_iter().flatten().collect()))
            }
        }
    }
}

fn bearer(token: &Pem) -> Result<HeaderValue, CredentialError> {
    let header = [b"Bearer ", token.read("tokenFile")?.trim_ascii()].concat();
    let mut header = HeaderValue::from_bytes(&header).map_err(|_| CredentialError::MalformedToken)?;
    header.set_sensitive(true);
    Ok(header)
}
