//! The settings that lead to the cloud: its servers, the way there, and the node's credential.

use std::{ffi::OsString, path::Path};

use rustls::pki_types::ServerName;

use super::{flags, settings::Settings, values};
use crate::{
    enrol::{Layout, TokenMode},
    identity::{ClusterAccess, CredentialSource, NodeCredential},
    upstream::{Address, HttpProxy},
};

const KUBELET_KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";
const KUBELET_CERTIFICATE: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";

#[derive(Default)]
pub struct Cloud {
    pub credential: Option<NodeCredential>,
    pub servers: Vec<Address>,
    pub token_mode: Option<TokenMode>,
}

type Variables<'a> = &'a dyn Fn(&str) -> Option<OsString>;

pub fn resolve(s: &mut Settings, root: Option<&Path>, variable: Variables) -> Cloud {
    let mut servers = s.list("server-addr", Address::parse);
    let organizations = s.list("hub-cert-organizations", |name| match name.starts_with("openyurt:tenant:") {
true => Err("poolhub does not substitute a tenant's token: each caller keeps its own. Drop this organization, or keep YurtHub on this node".into()),
false => Ok(name.to_owned()),
});
    let (setting, file, preferred) = match (s.path("kubeconfig"), s.text("bootstrap-mode")) {
        (Some(file), _) => ("kubeconfig", file, None),
        (None, "kubeletcertificate") => ("bootstrap-mode", KUBELET_KUBECONFIG.into(), Some(KUBELET_CERTIFICATE.into())),
        (None, _) => {
            return root
                .map(|root| enrolling(s, Layout(root.into()), servers, organizations, variable))
                .unwrap_or_default();
        }
    };
    let unused = ["join-token", "bootstrap-file"].into_iter().filter(|name| !s.text(name).is_empty());
    let unused =
        Vec::from_iter(unused.map(|name| format!("--{name} is ignored: the node's credential is {}", file.display())));
    s.notices.extend(unused);
    let credential = ClusterAccess::read(&file).and_then(|access| {
        let mut problems = complete(s, &mut servers, &access, variable);
        match NodeCredential::load(CredentialSource::Kubeconfig(file.clone(), preferred)) {
            Ok(credential) if problems.is_empty() => Ok(credential),
            loaded => {
                problems.extend(loaded.err().into_iter().flatten());
                Err(problems)
            }
        }
    });
    let credential = credential.map_err(|problems| report(s, setting, &file, problems)).ok();
    Cloud { credential, servers, token_mode: None }
}

fn report(s: &mut Settings, setting: &str, file: &Path, problems: Vec<String>) {
    let misspelt = ClusterAccess::unknown_keys(file).into_iter().map(|key| {
        format!("{key:?} is not a key of a kubeconfig{}", flags::nearest(&key, ClusterAccess::KEYS.split(' ')))
    });
    problems
        .into_iter()
        .chain(misspelt)
        .for_each(|problem| s.problem(setting, format!("{}: {problem}", file.display())));
}

/// Token mode. A node that has enrolled starts whatever has become of its bootstrap credential.
fn enrolling(
    s: &mut Settings,
    layout: Layout,
    mut servers: Vec<Address>,
    organizations: Vec<String>,
    variable: Variables,
) -> Cloud {
    let credential = NodeCredential::load(layout.source()).ok();
    let is_enrolled = credential.as_ref().is_some_and(NodeCredential::is_complete);
    // Not through `parse`, which would quote it.
    let join_token = Some(s.text("join-token").to_owned()).filter(|token| !token.is_empty());
    let (has_token, bootstrap_file) = (join_token.is_some(), s.path("bootstrap-file"));
    let join_token = join_token.and_then(|token| token.parse().map_err(|cause| s.problem("join-token", cause)).ok());
    let pins = s.list("discovery-token-ca-cert-hash", str::parse);
    if s.parse("discovery-token-unsafe-skip-ca-verification", values::switch) == Some(false)
        && pins.is_empty()
        && has_token
    {
        s.problem(
            "discovery-token-ca-cert-hash",
            "required, since --discovery-token-unsafe-skip-ca-verification is false",
        );
    }
    let shapes = [("auto", !organizations.is_empty()), ("stock", false), ("openyurt", true)];
    let is_openyurt = s.parse("client-certificate-shape", values::one_of(&shapes)).unwrap_or(true);
    if !is_openyurt && !organizations.is_empty() {
        s.problem("hub-cert-organizations", "needs --client-certificate-shape=openyurt");
    }

    let given = bootstrap_file.as_ref().and_then(|file| {
        let access = ClusterAccess::read(file);
        access
            .map_err(|problems| {
                if !is_enrolled {
                    report(s, "bootstrap-file", file, problems)
                }
            })
            .ok()
    });
    let own = || [layout.kubeconfig(), layout.bootstrap()].iter().find_map(|file| ClusterAccess::read(file).ok());
    let access = given.or_else(own);
    if !is_enrolled && !has_token && bootstrap_file.is_none() && access.is_none() {
        s.problem(
            "kubeconfig",
            "required, unless --join-token, --bootstrap-file or --bootstrap-mode=kubeletcertificate is given",
        );
    } else {
        complete(s, &mut servers, &access.unwrap_or_default(), variable)
            .iter()
            .for_each(|problem| s.problem("server-addr", problem));
    }
    let token_mode =
        TokenMode { layout, join_token, bootstrap_file, pins, openyurt: is_openyurt.then_some(organizations) };
    Cloud { credential, servers, token_mode: Some(token_mode) }
}

/// Adds what a kubeconfig says of the servers, and returns its problems.
fn complete(s: &mut Settings, servers: &mut Vec<Address>, access: &ClusterAccess, variable: Variables) -> Vec<String> {
    let mut problems = Vec::new();
    match &access.server {
        _ if !s.text("server-addr").trim_matches([',', ' ']).is_empty() => {}
        Some(server) => {
            servers.extend(Address::parse(server).map_err(|cause| problems.push(format!("server: {cause}"))))
        }
        None => problems.push("no kubeconfig names a server, and --server-addr is not given".into()),
    }
    if let Some(name) = access.server_name.clone().filter(|name| !name.is_empty()) {
        match ServerName::try_from(name) {
            Ok(name) => servers.iter_mut().for_each(|server| server.server_name = name.clone()),
            Err(_) => problems.push("tls-server-name is neither a host name nor an address".into()),
        }
    }
    choose_proxies(s, servers, access.proxy_url.as_deref(), variable);
    problems
}

/// The kubeconfig's proxy wins over the environment's, as in client-go.
fn choose_proxies(s: &mut Settings, servers: &mut [Address], proxy_url: Option<&str>, variable: Variables) {
    let either_case = |name: &str| {
        [name.to_owned(), name.to_lowercase()]
            .iter()
            .find_map(|name| variable(name)?.into_string().ok().filter(|text| !text.is_empty()))
    };
    let (origin, proxy, exceptions) = match (proxy_url.filter(|url| !url.is_empty()), either_case("HTTPS_PROXY")) {
        (Some(url), _) => ("the kubeconfig's proxy-url", url.to_owned(), None),
        (None, Some(url)) => ("HTTPS_PROXY", url, either_case("NO_PROXY")),
        (None, None) => return,
    };
    for server in servers {
        match HttpProxy::choose(&proxy, exceptions.as_deref().unwrap_or_default(), server) {
            Ok(proxy) => server.proxy = proxy,
            Err(cause) => return s.problems.push(format!("{origin}: {cause}")),
        }
    }
}
