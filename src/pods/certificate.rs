//! Chooses the certificate for pods, and asks the cluster for one.

use std::{fs, net::IpAddr, path::PathBuf, sync::Arc, time::Duration};

use jiff::Timestamp;
use rustls::{
    client::{WebPkiServerVerifier, danger::ServerCertVerifier},
    sign::CertifiedKey,
};
use tokio::{sync::Notify, time::sleep};
use tracing::{info, warn};

use super::{IssuedBy, Issuer, Pods, local_ca};
use crate::{
    api::Resource,
    enrol::{Failure, Renewal, Request},
    identity::{self, CertificateInfo, FILE_CHECK},
    sys::{
        backoff::Backoff,
        files::{self, Stamp},
        retries::Retry,
        tasks::beat,
    },
    upstream::{Call, Credential},
};

/// The DNS names that the certificate for pods has.
pub const NAMES: [&str; 4] =
    ["kubernetes", "kubernetes.default", "kubernetes.default.svc", "kubernetes.default.svc.cluster.local"];
const STEM: &str = "yurthub-server";
const LOCAL_FILE: &str = "poolhub-local-server.pem";
const LOCAL_CA_FILE: &str = "poolhub-local-ca.crt";
/// What only this hub has a use for: the local CA's files, and the key of a request that was never approved.
pub const LOCAL_FILES: [&str; 3] = [LOCAL_FILE, LOCAL_CA_FILE, "yurthub-server-pending.key"];
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);

/// The certificate that pods are shown, with the local CA if that signed it.
#[derive(Clone)]
pub struct ServingCertificate {
    pub key: Arc<CertifiedKey>,
    pub local_ca: Option<String>,
    cert_info: CertificateInfo,
}

impl ServingCertificate {
    /// Who signed it.
    pub fn issuer(&self) -> IssuedBy {
        if self.local_ca.is_some() { IssuedBy::Local } else { IssuedBy::Cluster }
    }

    /// Whether the cluster IPs that it names are all IPv6.
    pub fn is_of_ipv6_cluster(&self, own: &[IpAddr]) -> bool {
        let mut others = self.cert_info.ips.iter().filter(|ip| !own.contains(ip) && !ip.is_loopback()).peekable();
        others.peek().is_some() && others.all(IpAddr::is_ipv6)
    }

    /// `None` for one of the local CA's.
    pub fn expires(&self) -> Option<Timestamp> {
        self.local_ca.is_none().then_some(self.cert_info.not_after)
    }
}

/// Shows pods the best certificate that there is, and gets new ones as they are needed.
pub async fn keep_certified(pods: Arc<Pods>) {
    let written = Notify::new();
    let obtain = async {
        let cluster_ips = cluster_ips(&pods).await;
        let local = ensure_local(&pods, &cluster_ips, &written);
        tokio::join!(local, keep_requested(&pods, &cluster_ips, &written))
    };
    tokio::join!(biased; keep_chosen(&pods, &written), obtain);
}

fn cluster_file(pods: &Pods) -> PathBuf {
    Request::current_file(&pods.config.pki, STEM)
}

/// The cluster's certificate while pods would accept it by this node's clock, else the local one.
async fn keep_chosen(pods: &Pods, written: &Notify) {
    let (mut read, mut cluster, mut local) = (None, None, None);
    let mut renewed = pods.credential.next_change();
    loop {
        let stamps = [cluster_file(pods), pods.config.pki.join(LOCAL_FILE)].map(|file| Stamp::of(&file));
        if read.replace(stamps) != Some(stamps) || renewed.is_cancelled() {
            renewed = pods.credential.next_change();
            cluster = match read_cluster(pods) {
                Err(problem @ Unusable::Untrusted(_)) => {
                    warn!("{problem}");
                    None
                }
                read => read.ok(),
            };
            // Running pods trust the local CA that they were given, even if its file has gone.
            local = read_local(pods).or(local);
            pods.update(|state| {
                state.local_ca = local.as_ref().and_then(|local: &ServingCertificate| local.local_ca.clone())
            });
        }
        let is_current = |shown: &&ServingCertificate| {
            (shown.cert_info.not_before..shown.cert_info.not_after).contains(&Timestamp::now())
        };
        let chosen = cluster.as_ref().filter(is_current).or(local.as_ref());
        let known = pods.state.lock().shown.as_ref().map(|shown| shown.key.cert.clone());
        if known.as_ref() != chosen.map(|shown| &shown.key.cert) {
            let issuer = serde_json::json!(chosen.map_or(IssuedBy::None, ServingCertificate::issuer));
            info!(issuer = issuer.as_str(), "the certificate for pods changed");
            pods.update(|state| state.shown = chosen.cloned());
        }
        tokio::select! { () = beat(FILE_CHECK) => {}, () = written.notified() => {} }
    }
}

#[derive(Debug, thiserror::Error)]
enum Unusable {
    #[error("the cluster's serving certificate is not on disk")]
    Absent,
    #[error("pods would not accept the cluster's serving certificate: {0}")]
    Untrusted(#[from] rustls::Error),
}

fn read_cluster(pods: &Pods) -> Result<ServingCertificate, Unusable> {
    let key = identity::read_pair(&cluster_file(pods)).filter(|_| pods.config.issuer != Issuer::Local);
    let key = key.ok_or(Unusable::Absent)?;
    let ((leaf, chain), cert_info) = key.cert.split_first().zip(CertificateInfo::of(&key)).ok_or(Unusable::Absent)?;
    let authorities = pods.credential.authorities().ok_or(Unusable::Absent)?;
    let verifier = WebPkiServerVerifier::builder_with_provider(authorities, identity::provider()).build();
    let verifier = verifier.or(Err(Unusable::Absent))?;
    verifier.verify_server_cert(leaf, chain, &pods.config.ip.into(), &[], cert_info.midlife())?;
    Ok(ServingCertificate { key, local_ca: None, cert_info })
}

fn read_local(pods: &Pods) -> Option<ServingCertificate> {
    let file = pods.config.pki.join(LOCAL_FILE);
    let key = identity::read_pair(&file).filter(|_| pods.config.issuer != Issuer::Cluster)?;
    let cert_info = CertificateInfo::of(&key).filter(|cert_info| cert_info.ips.contains(&pods.config.ip))?;
    let authority = fs::read_to_string(file).ok()?.split_inclusive("-----END CERTIFICATE-----\n").nth(1)?.into();
    Some(ServingCertificate { key, local_ca: Some(authority), cert_info })
}

async fn cluster_ips(pods: &Pods) -> Vec<IpAddr> {
    let uri = Resource::services().path_of("default", "kubernetes");
    let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));
    loop {
        pods.cloud.until_accepted().await;
        match pods.cloud.call(&Credential::Node, Call::get(&uri)).await {
            Ok(reply) if reply.status.is_success() || reply.status == http::StatusCode::FORBIDDEN => {
                let service = reply.json().unwrap_or_default();
                return serde_json::from_value(service["spec"]["clusterIPs"].clone()).unwrap_or_default();
            }
            _ => sleep(backoff.next_pause()).await,
        }
    }
}

/// It names the cluster IP from the start, since running pods would not trust a second CA.
async fn ensure_local(pods: &Pods, cluster_ips: &[IpAddr], written: &Notify) {
    let ips = [&[pods.config.ip], cluster_ips].concat();
    let is_adequate = |local: ServingCertificate| ips.iter().all(|ip| local.cert_info.ips.contains(ip));
    while pods.config.issuer != Issuer::Cluster && !read_local(pods).is_some_and(is_adequate) {
        let created = local_ca::create(&pods.config.node, &NAMES, &ips).map_err(std::io::Error::other);
        let pki = pods.config.pki.clone();
        let stored = files::off_thread(move || {
            let (authority, serving) = created?;
            files::write_durably(&pki.join(LOCAL_CA_FILE), authority.as_bytes())?;
            files::write_durably(&pki.join(LOCAL_FILE), serving.as_bytes())
        })
        .await;
        match stored {
            Ok(()) => return written.notify_one(),
            Err(error) => warn!(%error, directory = %pods.config.pki.display(), "cannot make the local CA"),
        }
        sleep(Duration::from_secs(60)).await;
    }
}

async fn keep_requested(pods: &Pods, cluster_ips: &[IpAddr], written: &Notify) {
    if pods.config.issuer == Issuer::Local {
        return;
    }
    let mut ips = [&[pods.config.ip], cluster_ips, &pods.config.other_ips].concat();
    ips.sort();
    ips.dedup();
    let request = Request::serving(&pods.config.node, &NAMES, ips, &pods.config.pki, STEM);
    let mut renewal = Renewal::default();
    let mut backoff = Backoff::new(Duration::from_secs(2), LONGEST_PAUSE);
    let retry = Retry::default();
    let held = || {
        let cert_info = read_cluster(pods).ok()?.cert_info;
        [&[pods.config.ip], cluster_ips].concat().iter().all(|ip| cert_info.ips.contains(ip)).then_some(cert_info)
    };
    loop {
        renewal.until_due(held).await;
        pods.cloud.until_accepted().await;
        let note = |text: String| pods.state.lock().request = Some(text);
        let issued = request.obtain(&pods.cloud, "node", note).await;
        let usable = |issued| {
            read_cluster(pods).map(|_| issued).map_err(|problem| Failure::Denied(format!("was in vain: {problem}")))
        };
        match issued.and_then(usable) {
            Ok(issued) => {
                retry.succeeded();
                renewal.handle_issued(issued);
                pods.state.lock().request = None;
                backoff.reset();
                written.notify_one();
            }
            Err(failure) => {
                // An outage is reported elsewhere, and the wait for an approval that follows it may never end.
                if pods.cloud.judged_down().await {
                    retry.clear();
                } else {
                    retry.failed("get a serving certificate from the cluster", &failure);
                }
                note(failure.to_string());
                let pause = if matches!(failure, Failure::Denied(_)) { LONGEST_PAUSE } else { backoff.next_pause() };
                sleep(pause).await;
            }
        }
    }
}
