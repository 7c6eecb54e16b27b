//! The address at which pods reach the hub, and the certificate that it shows them there.

mod certificate;
mod link;
mod local_ca;

use std::{
    io,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use parking_lot::Mutex;
use rustls::{
    ServerConfig,
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use serde::{Deserialize, Serialize};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use crate::{
    filter::{Filters, PodRoute},
    identity::{self, NodeCredential},
    listener,
    proxy::Proxy,
    sys::{files, netlink, tasks::Tasks},
    upstream::Link,
};
use certificate::ServingCertificate;
pub use certificate::{LOCAL_FILES, NAMES as CERTIFICATE_NAMES};
pub use link::remove as remove_link;

/// The link is also checked whenever the kernel reports a change.
const LINK_CHECK: Duration = Duration::from_secs(60);
const WRONG_FAMILY: &str = "the cluster has only IPv6; set --dummy-if-ip=fd00::2:1";
const LEAST_PAUSE: Duration = Duration::from_millis(250);

/// Who signs the certificate that pods see.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Issuer {
    /// The cluster while it has approved a certificate, and otherwise the local CA.
    Auto,
    Cluster,
    Local,
}

/// Where pods reach the hub, and how its certificate is made.
pub struct PodsConfig {
    pub node: String,
    /// The link to make for `address`.
    pub link: Option<String>,
    pub address: SocketAddr,
    /// What pods dial: `address`, unless that is every address.
    pub ip: IpAddr,
    /// A second port for plain HTTP.
    pub plain: Option<SocketAddr>,
    /// Named in a certificate from the cluster, as YurtHub's are.
    pub other_ips: Vec<IpAddr>,
    pub issuer: Issuer,
    pub pki: PathBuf,
}

/// The listener for pods, as the status shows it.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PodsReport {
    pub address: SocketAddr,
    pub listening: bool,
    pub problem: Option<String>,
    pub certificate: IssuedBy,
    /// Only of a certificate from the cluster.
    pub expires: Option<Timestamp>,
    /// Why the cluster has given no certificate.
    pub request: Option<String>,
    pub pointed_at_hub: bool,
}

/// Who signed the certificate that pods are shown.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum IssuedBy {
    Cluster,
    Local,
    None,
}

#[derive(Debug, thiserror::Error)]
enum ListenError {
    #[error("cannot make the link {0} with {1}: {2}. That needs CAP_NET_ADMIN; or set --enable-dummy-if=false")]
    Link(String, IpAddr, io::Error),
    #[error("cannot listen on {0}: {1}")]
    Bind(SocketAddr, io::Error),
    #[error(transparent)]
    Tls(#[from] rustls::Error),
}

#[derive(Default, PartialEq)]
enum Listening {
    #[default]
    NotTried,
    Yes,
    /// With the cause, for the status.
    No(String),
}

#[derive(Default)]
struct State {
    listening: Listening,
    shown: Option<ServingCertificate>,
    /// Pods are given it even while the cluster's certificate is shown, since that may expire offline.
    local_ca: Option<String>,
    /// Why the cluster has given no certificate.
    request: Option<String>,
}

/// The pod-facing link, listener and certificate.
pub struct Pods {
    config: PodsConfig,
    cloud: Arc<Link>,
    credential: Arc<NodeCredential>,
    filters: Arc<Filters>,
    state: Mutex<State>,
    tried: watch::Sender<bool>,
}

impl Pods {
    /// Never fails: without its listener the hub still serves kubelet.
    pub fn start(
        config: PodsConfig,
        cloud: &Arc<Link>,
        credential: &Arc<NodeCredential>,
        filters: &Arc<Filters>,
        proxy: &Arc<Proxy>,
        tasks: &Tasks,
    ) -> Arc<Self> {
        let pods = Arc::new(Self {
            config,
            cloud: Arc::clone(cloud),
            credential: Arc::clone(credential),
            filters: Arc::clone(filters),
            state: Mutex::default(),
            tried: watch::Sender::default(),
        });
        tasks.spawn(certificate::keep_certified(Arc::clone(&pods)));
        tasks.spawn(Arc::clone(&pods).keep_listening(Arc::clone(proxy), tasks.clone()));
        pods
    }

    /// Waits until the filters know whether pods can use the hub.
    pub async fn tried(&self) {
        let _ = self.tried.subscribe().wait_for(|tried| *tried).await;
    }

    /// This part of the hub's status.
    pub fn status(&self) -> PodsReport {
        let state = self.state.lock();
        PodsReport {
            address: self.dialled(),
            listening: state.listening == Listening::Yes,
            problem: match &state.listening {
                Listening::No(cause) => Some(cause.clone()),
                _ => self.has_wrong_family(&state).then(|| WRONG_FAMILY.into()),
            },
            certificate: state.shown.as_ref().map_or(IssuedBy::None, ServingCertificate::issuer),
            expires: state.shown.as_ref().and_then(ServingCertificate::expires),
            request: state.request.clone(),
            pointed_at_hub: self.filters.points_pods_at_hub(),
        }
    }

    fn dialled(&self) -> SocketAddr {
        SocketAddr::new(self.config.ip, self.config.address.port())
    }

    fn has_wrong_family(&self, state: &State) -> bool {
        let own = [&self.config.other_ips[..], &[self.config.ip]].concat();
        self.config.ip.is_ipv4() && state.shown.as_ref().is_some_and(|shown| shown.is_of_ipv6_cluster(&own))
    }

    fn route(&self, state: &State) -> Option<PodRoute> {
        let is_reachable = state.listening == Listening::Yes && !self.config.ip.to_canonical().is_loopback();
        let shown = state.shown.as_ref().filter(|_| is_reachable && !self.has_wrong_family(state))?;
        Some(PodRoute { address: self.dialled(), local_ca: state.local_ca.clone(), is_local: shown.local_ca.is_some() })
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        // Until then the filters keep the route of the last run, so that a restart changes nothing for pods.
        if state.listening != Listening::NotTried {
            self.filters.set_pod_route(self.route(&state));
            self.tried.send_replace(true);
        }
    }

    async fn keep_listening(self: Arc<Self>, proxy: Arc<Proxy>, tasks: Tasks) {
        let (mut changes, mut is_bound) = (netlink::changes(&tasks), false);
        loop {
            let mut outcome = self.ensure_link().await;
            if outcome.is_ok() && !is_bound {
                outcome = self.listen(&proxy, &tasks);
                is_bound = outcome.is_ok();
            }
            let listening = outcome.map_or_else(|error| Listening::No(error.to_string()), |()| Listening::Yes);
            match &listening {
                _ if self.state.lock().listening == listening => {}
                Listening::No(problem) => warn!("pods cannot use the hub: {problem}"),
                _ => info!(address = %self.config.address, "listening for pods"),
            }
            self.update(|state| state.listening = listening);
            if is_bound && self.config.link.is_none() {
                return;
            }
            sleep(LEAST_PAUSE).await;
            if let Ok(Err(_)) = timeout(LINK_CHECK, changes.changed()).await {
                sleep(LINK_CHECK).await;
            }
        }
    }

    async fn ensure_link(&self) -> Result<(), ListenError> {
        let Some(name) = &self.config.link else { return Ok(()) };
        let (link, ip) = (name.clone(), self.config.ip);
        let ensured = files::off_thread(move || link::ensure(&link, ip)).await;
        ensured.map_err(|error| ListenError::Link(name.clone(), ip, error))
    }

    fn listen(self: &Arc<Self>, proxy: &Arc<Proxy>, tasks: &Tasks) -> Result<(), ListenError> {
        let bind = |address| listener::bind(address).map_err(|error| ListenError::Bind(address, error));
        let builder = ServerConfig::builder_with_provider(identity::provider()).with_safe_default_protocol_versions();
        let tls = builder?.with_no_client_auth();
        let mut tls = tls.with_cert_resolver(Arc::new(Resolver(Arc::clone(self))));
        tls.alpn_protocols = listener::protocols();
        listener::serve(bind(self.config.address)?, Some(tls), Arc::clone(proxy), tasks);
        match self.config.plain.map(bind) {
            Some(Ok(plain)) => listener::serve(plain, None, Arc::clone(proxy), tasks),
            Some(Err(problem)) => warn!("{problem}"),
            None => {}
        }
        Ok(())
    }
}

struct Resolver(Arc<Pods>);

impl ResolvesServerCert for Resolver {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        Some(Arc::clone(&self.0.state.lock().shown.as_ref()?.key))
    }
}

impl std::fmt::Debug for Resolver {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Resolver")
    }
}
