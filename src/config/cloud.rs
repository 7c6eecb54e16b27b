//! The settings that lead to the cloud: its servers, the way there, and the node's credential.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
    time::Duration,
};

use clap::Args;
use rustls::pki_types::ServerName;

use super::{
    flag::suggest,
    settings::{Environment, Settings},
};
use crate::{
    enrol::{JoinToken, Layout, Pin, TokenMode},
    identity::{ClusterAccess, CredentialError, CredentialSource, NodeCredential},
    sys::problems::Problems,
    upstream::{Address, AddressError, Balancing, HttpProxy, Timing},
    values::{self, Parsed, ValueError},
};

const KUBELET_KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";
const KUBELET_CERTIFICATE: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
const BALANCINGS: [(&str, Balancing); 2] = [("rr", Balancing::RoundRobin), ("priority", Balancing::Priority)];
const SHAPES: [(&str, Shape); 3] = [("auto", Shape::Auto), ("stock", Shape::Stock), ("openyurt", Shape::OpenYurt)];

/// The API servers, and how their health is judged.
#[derive(Args)]
#[command(next_help_heading = "Cloud")]
pub struct CloudFlags {
    /// The API server, its CA and the node's credential
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Without --kubeconfig: token enrols the node, kubeletcertificate uses kubelet's files
    #[arg(long, value_name = "MODE", default_value = "token")]
    bootstrap_mode: String,
    /// API servers, in place of the kubeconfig's
    #[arg(long, value_name = "URL", value_parser = Address::parse)]
    server_addr: Vec<Address>,
    /// rr takes the healthy servers in turn, priority the first of them
    #[arg(long, value_name = "MODE", default_value = "rr", value_parser = values::one_of(&BALANCINGS))]
    pub lb_mode: Balancing,
    /// A silent link is noticed within this
    #[arg(long, value_name = "N", default_value = "10", value_parser = values::seconds)]
    heartbeat_interval_seconds: Duration,
    /// How long a server may take before held data is served
    #[arg(long, value_name = "N", default_value = "2", value_parser = values::seconds)]
    heartbeat_timeout_seconds: Duration,
    /// Answers in a row that end an outage
    #[arg(long, value_name = "N", default_value = "2", value_parser = values::number(1..=100))]
    heartbeat_healthy_threshold: u32,
    /// Further organizations in a client certificate of OpenYurt's shape
    #[arg(long, value_name = "NAME", value_parser = organization)]
    hub_cert_organizations: Vec<String>,
}

/// How a node without a credential gets one. These are checked only in token mode.
#[derive(Args)]
#[command(next_help_heading = "Enrolment")]
pub struct EnrolmentFlags {
    /// Bootstrap token with which to enrol
    #[arg(long, value_name = "TOKEN")]
    join_token: Option<JoinToken>,
    /// sha256:HEX of the CA's public key, for --join-token
    #[arg(long, value_name = "PIN")]
    discovery_token_ca_cert_hash: Vec<Pin>,
    /// Whether a join token is enough without a pin
    #[arg(long, default_value = "true")]
    discovery_token_unsafe_skip_ca_verification: bool,
    /// Bootstrap kubeconfig with which to enrol
    #[arg(long, value_name = "FILE")]
    bootstrap_file: Option<PathBuf>,
    /// stock or openyurt; auto is openyurt if --hub-cert-organizations is set
    #[arg(long, value_name = "SHAPE", default_value = "auto", value_parser = values::one_of(&SHAPES))]
    client_certificate_shape: Shape,
}

#[derive(Clone, Copy, PartialEq)]
enum Shape {
    Auto,
    Stock,
    OpenYurt,
}

fn organization(name: &str) -> Parsed<String> {
    if name.starts_with("openyurt:tenant:") {
        return Err(ValueError::Unsupported(
            "poolhub does not substitute a tenant's token: each caller keeps its own. \
             Drop this organization, or keep YurtHub on this node",
        ));
    }
    Ok(name.into())
}

/// The way to the cloud, as far as it could be found.
#[derive(Default)]
pub struct Cloud {
    /// `None` once a problem has been recorded.
    pub credential: Option<NodeCredential>,
    pub servers: Vec<Address>,
    pub token_mode: Option<TokenMode>,
}

/// Why a kubeconfig does not say where the API server is.
#[derive(Debug, thiserror::Error)]
enum ServerError {
    #[error("server: {0}")]
    Address(#[from] AddressError),
    #[error("no kubeconfig names a server, and --server-addr is not given")]
    Absent,
    #[error("tls-server-name is neither a host name nor an address")]
    ServerName,
}

impl CloudFlags {
    /// The timers of the health checks.
    pub fn timing(&self) -> Timing {
        Timing {
            interval: self.heartbeat_interval_seconds,
            timeout: self.heartbeat_timeout_seconds,
            healthy_threshold: self.heartbeat_healthy_threshold,
            longest_pause: Timing::LONGEST_PAUSE,
        }
    }

    /// Reads the node's credential, or the flags with which it is to enrol.
    pub fn resolve(&self, settings: &mut Settings, root: &Path, environment: Environment) -> Cloud {
        let (flag, file, preferred) = match (&self.kubeconfig, &*self.bootstrap_mode) {
            (Some(file), _) => ("kubeconfig", file.clone(), None),
            (None, "kubeletcertificate") => {
                ("bootstrap-mode", KUBELET_KUBECONFIG.into(), Some(KUBELET_CERTIFICATE.into()))
            }
            (None, _) if settings.is_valid("root-dir") => {
                return self.enrolling(settings, Layout(root.into()), environment);
            }
            (None, _) => return Cloud::default(),
        };
        for name in ["join-token", "bootstrap-file"] {
            if settings.given(name).is_some_and(|text| !text.is_empty()) {
                settings.notices.push(format!("--{name} is ignored: the node's credential is {}", file.display()));
            }
        }
        let access = match ClusterAccess::read(&file) {
            Ok(access) => access,
            Err(error) => {
                report(settings, flag, &file, error.each());
                return Cloud::default();
            }
        };
        let (servers, errors) = self.servers(settings, &access, environment);
        let loaded = NodeCredential::load(CredentialSource::Kubeconfig(file.clone(), preferred));
        let credential = match loaded {
            Ok(credential) if errors.is_empty() => Some(credential),
            loaded => {
                let of_credential = loaded.err().into_iter().flat_map(CredentialError::each);
                report(settings, flag, &file, Problems::default().and(errors).and(of_credential).0);
                None
            }
        };
        Cloud { credential, servers, token_mode: None }
    }

    /// Token mode. A node that has enrolled starts whatever has become of its bootstrap credential.
    fn enrolling(&self, settings: &mut Settings, layout: Layout, environment: Environment) -> Cloud {
        let flags: EnrolmentFlags = settings.parse();
        let credential = NodeCredential::load(layout.source()).ok();
        let is_enrolled = credential.as_ref().is_some_and(NodeCredential::is_complete);
        let has_token = flags.join_token.is_some() || !settings.is_valid("join-token");
        if has_token
            && flags.discovery_token_ca_cert_hash.is_empty()
            && !flags.discovery_token_unsafe_skip_ca_verification
        {
            let problem = "required, since --discovery-token-unsafe-skip-ca-verification is false";
            settings.problem("discovery-token-ca-cert-hash", problem);
        }
        let organizations = &self.hub_cert_organizations;
        if flags.client_certificate_shape == Shape::Stock && !organizations.is_empty() {
            settings.problem("hub-cert-organizations", "needs --client-certificate-shape=openyurt");
        }
        let is_openyurt = flags.client_certificate_shape == Shape::OpenYurt || !organizations.is_empty();

        let given = flags.bootstrap_file.as_ref().and_then(|file| match ClusterAccess::read(file) {
            Err(error) if !is_enrolled => {
                report(settings, "bootstrap-file", file, error.each());
                None
            }
            read => read.ok(),
        });
        let own = || [layout.kubeconfig(), layout.bootstrap()].iter().find_map(|file| ClusterAccess::read(file).ok());
        let access = given.or_else(own);
        let mut servers = Vec::new();
        if !is_enrolled && !has_token && flags.bootstrap_file.is_none() && access.is_none() {
            let problem =
                "required, unless --join-token, --bootstrap-file or --bootstrap-mode=kubeletcertificate is given";
            settings.problem("kubeconfig", problem);
        } else {
            let errors;
            (servers, errors) = self.servers(settings, &access.unwrap_or_default(), environment);
            errors.iter().for_each(|error| settings.problem("server-addr", error));
        }
        let token_mode = TokenMode {
            layout,
            join_token: flags.join_token,
            bootstrap_file: flags.bootstrap_file,
            pins: flags.discovery_token_ca_cert_hash,
            openyurt: is_openyurt.then(|| organizations.clone()),
        };
        Cloud { credential, servers, token_mode: Some(token_mode) }
    }

    /// The servers of `--server-addr` or else the kubeconfig's, with what the kubeconfig says about reaching them.
    fn servers(
        &self,
        settings: &mut Settings,
        access: &ClusterAccess,
        environment: Environment,
    ) -> (Vec<Address>, Vec<ServerError>) {
        let mut servers = self.server_addr.clone();
        let mut errors = Vec::new();
        if servers.is_empty() && settings.is_valid("server-addr") {
            match access.server.as_deref().map(Address::parse) {
                Some(Ok(server)) => servers.push(server),
                Some(Err(error)) => errors.push(error.into()),
                None => errors.push(ServerError::Absent),
            }
        }
        if let Some(name) = access.server_name.clone().filter(|name| !name.is_empty()) {
            match ServerName::try_from(name) {
                Ok(name) => servers.iter_mut().for_each(|server| server.server_name = name.clone()),
                Err(_) => errors.push(ServerError::ServerName),
            }
        }
        choose_proxies(settings, &mut servers, access.proxy_url.as_deref(), environment);
        (servers, errors)
    }
}

/// Records a kubeconfig's problems, and any misspelt key that may be their cause.
fn report(settings: &mut Settings, flag: &str, file: &Path, problems: Vec<impl Display>) {
    let misspelt = ClusterAccess::unknown_keys(file)
        .into_iter()
        .map(|key| format!("{key:?} is not a key of a kubeconfig{}", suggest(&key, ClusterAccess::KEYS.split(' '))));
    for problem in Problems::default().and(problems).and(misspelt).0 {
        settings.problem(flag, format!("{}: {problem}", file.display()));
    }
}

/// The kubeconfig's proxy wins over the environment's, as in client-go.
fn choose_proxies(settings: &mut Settings, servers: &mut [Address], proxy_url: Option<&str>, environment: Environment) {
    let either_case = |name: &str| {
        [name.to_owned(), name.to_lowercase()]
            .iter()
            .find_map(|name| environment(name)?.into_string().ok().filter(|text| !text.is_empty()))
    };
    let (origin, proxy, exceptions) = match (proxy_url.filter(|url| !url.is_empty()), either_case("HTTPS_PROXY")) {
        (Some(url), _) => ("the kubeconfig's proxy-url", url.to_owned(), None),
        (None, Some(url)) => ("HTTPS_PROXY", url, either_case("NO_PROXY")),
        (None, None) => return,
    };
    for server in servers {
        match HttpProxy::choose(&proxy, exceptions.as_deref().unwrap_or_default(), server) {
            Ok(proxy) => server.proxy = proxy,
            Err(cause) => return settings.problems.push(format!("{origin}: {cause}")),
        }
    }
}
