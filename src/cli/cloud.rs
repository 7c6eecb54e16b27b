//! The settings that lead to the cloud: its servers, the way there, and the node's credential.

use std::{ffi::OsString, path::PathBuf};

use rustls::pki_types::ServerName;

use super::settings::Settings;
use crate::{
    identity::{ClusterAccess, NodeCredential},
    upstream::{Address, HttpProxy},
};

const KUBELET_KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";

pub fn resolve(
    s: &mut Settings,
    variable: &impl Fn(&str) -> Option<OsString>,
) -> (Option<NodeCredential>, Vec<Address>) {
    let mut servers = s.list("server-addr", Address::parse);
    let kubelets = (s.text("bootstrap-mode") == "kubeletcertificate")
        .then(|| ("bootstrap-mode", PathBuf::from(KUBELET_KUBECONFIG)));
    let Some((setting, file)) = s.path("kubeconfig").map(|file| ("kubeconfig", file)).or(kubelets) else {
        s.problem("kubeconfig", "required, unless --bootstrap-mode=kubeletcertificate");
        return (None, servers);
    };
    let mut problems = Vec::new();
    let credential = ClusterAccess::read(&file).map_err(|found| problems.extend(found)).ok().and_then(|access| {
        match &access.server {
            _ if !s.text("server-addr").trim_matches([',', ' ']).is_empty() => {}
            Some(server) => {
                servers.extend(Address::parse(server).map_err(|cause| problems.push(format!("server: {cause}"))))
            }
            None => problems.push("the cluster has no server, and --server-addr is not given".into()),
        }
        if let Some(name) = access.server_name.clone().filter(|name| !name.is_empty()) {
            match ServerName::try_from(name) {
                Ok(name) => servers.iter_mut().for_each(|server| server.server_name = name.clone()),
                Err(_) => problems.push("tls-server-name is neither a host name nor an address".into()),
            }
        }
        choose_proxies(s, &mut servers, access.proxy_url.as_deref(), variable);
        NodeCredential::load(access).map_err(|found| problems.extend(found)).ok()
    });
    problems.iter().for_each(|problem| s.problem(setting, format!("{}: {problem}", file.display())));
    (credential, servers)
}

/// The kubeconfig's proxy wins over the environment's, as in client-go.
fn choose_proxies(
    s: &mut Settings,
    servers: &mut [Address],
    proxy_url: Option<&str>,
    variable: &impl Fn(&str) -> Option<OsString>,
) {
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
