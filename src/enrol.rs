//! Gets the node its client certificate with a bootstrap credential, and renews it.

mod discovery;
mod error;
mod renewal;
mod request;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::{sync::Notify, time::timeout};
use tracing::{info, warn};

use crate::{
    identity::{CertificateInfo, ClusterAccess, CredentialSource, NodeCredential, digest},
    store::Table,
    sys::{backoff::Backoff, files, tasks::Tasks},
    upstream::{Address, Balancing, Direct, Link, LinkConfig, LinkState, Timing, Tls},
};
pub use discovery::{JoinToken, Pin};
use error::EnrolError;
use renewal::Issued;
pub use renewal::Renewal;
pub use request::{Failure, Request};

const STEM: &str = "yurthub";
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// How long a server may take to be reached for one attempt.
const REACH_LIMIT: Duration = Duration::from_secs(20);

/// How long one bootstrap credential waits for approval before the next is tried. Its request stays.
const APPROVAL_TURN: Duration = Duration::from_secs(300);

/// Where token mode keeps its files. They are YurtHub's, so that either can follow the other.
#[derive(Clone)]
pub struct Layout(pub PathBuf);

impl Layout {
    /// The directory of the key and the certificate.
    pub fn pki(&self) -> PathBuf {
        self.0.join("pki")
    }

    /// The kubeconfig that uses the enrolled certificate.
    pub fn kubeconfig(&self) -> PathBuf {
        self.0.join("yurthub.conf")
    }

    /// The kubeconfig with the bootstrap credential.
    pub fn bootstrap(&self) -> PathBuf {
        self.0.join("bootstrap-hub.conf")
    }

    fn authority(&self) -> PathBuf {
        self.pki().join("ca.crt")
    }

    fn pair(&self) -> PathBuf {
        Request::current_file(&self.pki(), STEM)
    }

    /// The files from which the node's credential is read.
    pub fn source(&self) -> CredentialSource {
        CredentialSource::Enrolled { authority: self.authority(), pair: self.pair() }
    }
}

/// The settings of a hub that gets its own certificate.
pub struct TokenMode {
    pub layout: Layout,
    pub join_token: Option<JoinToken>,
    pub bootstrap_file: Option<PathBuf>,
    pub pins: Vec<Pin>,
    /// Further organizations, if requests have OpenYurt's shape.
    pub openyurt: Option<Vec<String>>,
}

/// The task that keeps the node's certificate valid, and warns when the cloud refuses it.
pub struct Enrolment {
    pub node: String,
    /// Absent if something else provides the node's credential.
    pub mode: Option<TokenMode>,
    pub servers: Vec<Address>,
    pub timing: Timing,
    pub round_trips: Arc<Table<Duration>>,
    pub credential: Arc<NodeCredential>,
    pub cloud: Arc<Link>,
    pub progress: Progress,
}

/// What the status says of enrolment, and the signal to try again at once.
#[derive(Default)]
pub struct Progress {
    /// What the present attempt waits for, or why the last one failed.
    note: Mutex<Option<String>>,
    new_token: Notify,
}

/// The node's client certificate or token, as the status shows it.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CredentialReport {
    pub state: CredentialState,
    pub expires: Option<Timestamp>,
    /// What the present attempt to enrol waits for, or why the last one failed.
    pub enrolment: Option<String>,
    /// What the operator can do, unless the credential is valid.
    pub advice: Option<String>,
}

/// Whether the node's credential works.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CredentialState {
    Valid,
    #[default]
    Missing,
    /// The API server does not accept it.
    Refused,
    /// By this node's clock.
    Expired,
}

/// A link that ends when it is dropped.
struct TemporaryLink(Arc<Link>, Tasks);

impl Drop for TemporaryLink {
    fn drop(&mut self) {
        self.1.stopping().cancel();
    }
}

impl Enrolment {
    fn cert_info(&self) -> Option<CertificateInfo> {
        CertificateInfo::of(&*self.credential.certificate()?)
    }

    /// This part of the hub's status.
    pub fn status(&self) -> CredentialReport {
        let expires = self.cert_info().map(|cert_info| cert_info.not_after);
        let state = match self.cloud.state().refuses_node() {
            _ if !self.credential.is_complete() => CredentialState::Missing,
            true => CredentialState::Refused,
            false if expires.is_some_and(|expires| expires < Timestamp::now()) => CredentialState::Expired,
            false => CredentialState::Valid,
        };
        let advice = (state != CredentialState::Valid).then(|| self.advice());
        CredentialReport { state, expires, enrolment: self.progress.note.lock().clone(), advice }
    }

    fn advice(&self) -> String {
        let dates = self.cert_info().map_or_else(String::new, |CertificateInfo { not_before, not_after, .. }| {
            format!(
                "The certificate is for {not_before} to {not_after}; this node's clock says {:.0}. ",
                Timestamp::now()
            )
        });
        dates
            + if self.mode.is_some() {
                "Run `kubeadm token create` on the control plane, and as root here: \
                 curl -d '{\"jointoken\":\"<token>\"}' http://127.0.0.1:10267/v1/token"
            } else if self.credential.has_plugin() {
                "Check the kubeconfig's exec plugin, which the hub keeps running"
            } else {
                "Put a new certificate in its file, which the hub picks up; \
                 or start the hub with --join-token and --server-addr in place of --kubeconfig or --bootstrap-mode"
            }
    }

    /// Runs for as long as the hub does.
    pub async fn run(self: Arc<Self>) {
        let warn_of_refusals = async {
            let mut cloud = self.cloud.watch();
            while cloud.wait_for(LinkState::refuses_node).await.is_ok() {
                warn!("the node's credential is refused. {}", self.advice());
                let _ = cloud.wait_for(|state| state.accepts_node).await;
            }
        };
        tokio::join!(warn_of_refusals, self.keep_enrolled());
    }

    async fn keep_enrolled(&self) {
        let Some(mode) = &self.mode else { return };
        let request = Request::client(&self.node, mode.openyurt.as_deref(), &mode.layout.pki(), STEM);
        let mut renewal = Renewal::default();
        let mut backoff = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
        let mut cloud = self.cloud.watch();
        loop {
            let due = async || {
                renewal.until_due(|| self.cert_info()).await;
                self.cloud.until_accepted().await;
            };
            let bootstraps = !self.credential.is_complete()
                || tokio::select! { () = due() => false, _ = cloud.wait_for(LinkState::refuses_node) => true };
            let attempt = async {
                match bootstraps {
                    true => self.bootstrap(mode, &request).await,
                    false => Ok(request.obtain(&self.cloud, "node", |note| self.note(note)).await?),
                }
            };
            let outcome = tokio::select! {
                outcome = attempt => outcome,
                () = self.progress.new_token.notified() => continue,
                // The certificate has run out while its renewal waited for approval.
                _ = cloud.wait_for(LinkState::refuses_node), if !bootstraps => continue,
            };
            match outcome {
                Ok(issued) => {
                    info!(lifetime = ?issued.lifetime, "the node has a new client certificate");
                    *self.progress.note.lock() = None;
                    renewal.handle_issued(issued);
                    self.write_kubeconfig(&mode.layout).await;
                    self.credential.reload().await;
                    if timeout(REACH_LIMIT, self.cloud.until_accepted()).await.is_ok() {
                        backoff.reset();
                        continue;
                    }
                }
                Err(cause) => self.note(format!("cannot get a client certificate: {cause}")),
            }
            tokio::select! {
                _ = timeout(backoff.next_pause(), self.progress.new_token.notified()) => {}
                () = self.credential.next_change().cancelled_owned() => {}
            }
        }
    }

    fn note(&self, note: String) {
        if self.progress.note.lock().replace(note.clone()).as_ref() != Some(&note) {
            info!("{note}");
        }
    }

    /// Tries each bootstrap credential: any of them may have expired.
    async fn bootstrap(&self, mode: &TokenMode, request: &Request) -> Result<Issued, EnrolError> {
        let mut causes = Vec::new();
        let files = [Some(mode.layout.bootstrap()), mode.bootstrap_file.clone()];
        for file in files.iter().flatten().filter(|file| file.exists()) {
            match self.bootstrap_with(file, mode, request).await {
                Err(cause) => causes.push(EnrolError::WithFile(file.clone(), cause.into())),
                enrolled => return enrolled,
            }
        }
        if let Some(token) = &mode.join_token {
            let joined = async {
                self.discover(mode, token).await?;
                self.bootstrap_with(&mode.layout.bootstrap(), mode, request).await
            };
            match joined.await {
                Err(cause) => causes.push(EnrolError::WithToken(cause.into())),
                enrolled => return enrolled,
            }
        }
        Err(if causes.is_empty() { EnrolError::NoCredential } else { EnrolError::Several(causes) })
    }

    async fn bootstrap_with(&self, file: &Path, mode: &TokenMode, request: &Request) -> Result<Issued, EnrolError> {
        let access = ClusterAccess::read(file)?;
        let authority = access.authority.as_ref().map(|pem| pem.read("certificate-authority")).transpose()?;
        let credential = NodeCredential::load(CredentialSource::Fixed(access))?;
        // Approval depends on who asks, so each credential makes a request of its own.
        let asker = digest(
            credential.node_token().as_ref().map_or(file.as_os_str().as_encoded_bytes(), |token| token.as_bytes()),
        );
        let temporary = self.temporary(Arc::new(credential)).await?;
        let issued = timeout(APPROVAL_TURN, request.obtain(&temporary.0, &asker, |note| self.note(note))).await;
        let issued = issued.map_err(|_| EnrolError::NotApproved)??;
        write(mode.layout.authority(), authority.unwrap_or_default()).await.map(|()| issued)
    }

    async fn temporary(&self, tls: Arc<dyn Tls>) -> Result<TemporaryLink, EnrolError> {
        let (addresses, timing, tasks) = (self.servers.clone(), self.timing, Tasks::default());
        let config = LinkConfig {
            sets_clock: false,
            name: "for enrolment, the API server",
            addresses,
            balancing: Balancing::Priority,
            dialer: Arc::new(Direct),
            tls,
            timing,
        };
        let temporary = TemporaryLink(Link::start(config, &self.round_trips, &tasks), tasks);
        if timeout(REACH_LIMIT, temporary.0.until_up()).await.is_err() {
            let cause = temporary.0.report().into_iter().find_map(|server| server.problem);
            return Err(EnrolError::Unreachable(cause.unwrap_or_default()));
        }
        Ok(temporary)
    }

    /// Takes a new join token for the next time that the node must enrol.
    pub async fn set_token(&self, token: &JoinToken) -> Result<(), EnrolError> {
        if let Some(mode) = &self.mode {
            self.discover(mode, token).await?;
            self.progress.new_token.notify_waiters();
        }
        Ok(())
    }

    /// Finds the cluster's CA, and writes the bootstrap kubeconfig.
    async fn discover(&self, mode: &TokenMode, token: &JoinToken) -> Result<(), EnrolError> {
        let temporary = self.temporary(Arc::new(discovery::Unverified)).await?;
        let authority = discovery::cluster_ca(&temporary.0, token, &mode.pins).await?;
        let cluster = json!({"certificate-authority-data": BASE64_STANDARD.encode(authority)});
        write(mode.layout.bootstrap(), self.kubeconfig(cluster, json!({"token": token.expose()}))).await
    }

    async fn write_kubeconfig(&self, layout: &Layout) {
        let user = json!({"client-certificate": layout.pair().to_str(), "client-key": layout.pair().to_str()});
        let kubeconfig = self.kubeconfig(json!({"certificate-authority": layout.authority().to_str()}), user);
        write(layout.kubeconfig(), kubeconfig).await.unwrap_or_else(|problem| warn!("{problem}"));
    }

    fn kubeconfig(&self, mut cluster: Value, user: Value) -> Vec<u8> {
        cluster["server"] = json!(self.servers.first().map(ToString::to_string));
        format!("{:#}\n", ClusterAccess::kubeconfig(cluster, user)).into()
    }
}

async fn write(file: PathBuf, bytes: Vec<u8>) -> Result<(), EnrolError> {
    files::write(file.clone(), bytes).await.map_err(|error| EnrolError::Write(file, error))
}
