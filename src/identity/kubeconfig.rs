//! What a kubeconfig says about the cluster and the node's credential.

use std::{
    fs,
    path::{Path, PathBuf},
};

use base64::prelude::{BASE64_STANDARD, Engine};
use kube::config::Kubeconfig;
use secrecy::ExposeSecret;
use serde_json::{Value, json};

use super::{CredentialError, Plugin};

/// PEM, or a token, that is either embedded or in a file which may be replaced.
#[derive(Clone)]
pub enum Pem {
    Embedded(Vec<u8>),
    File(PathBuf),
}

impl Pem {
    /// Embedded data wins over a file, as in client-go.
    fn choose(
        field: &'static str,
        data: Option<&str>,
        file: Option<String>,
        problems: &mut Vec<CredentialError>,
    ) -> Option<Self> {
        let Some(data) = data.filter(|data| !data.is_empty()) else {
            return file.filter(|file| !file.is_empty()).map(|file| Self::File(file.into()));
        };
        let decoded = BASE64_STANDARD.decode(String::from_iter(data.split_whitespace()));
        decoded.map(Self::Embedded).map_err(|_| problems.push(CredentialError::NotBase64(field))).ok()
    }

    /// `field` is the kubeconfig's name for it, which an error repeats.
    pub fn read(&self, field: &'static str) -> Result<Vec<u8>, CredentialError> {
        match self {
            Self::Embedded(bytes) => Ok(bytes.clone()),
            Self::File(path) => fs::read(path).map_err(|error| CredentialError::Unreadable(field, path.clone(), error)),
        }
    }
}

/// The current context of a kubeconfig.
#[derive(Default)]
pub struct ClusterAccess {
    pub server: Option<String>,
    pub server_name: Option<String>,
    pub proxy_url: Option<String>,
    pub authority: Option<Pem>,
    pub certificate: Option<Pem>,
    pub key: Option<Pem>,
    pub token: Option<Pem>,
    pub(super) plugin: Option<Box<Plugin>>,
}

impl ClusterAccess {
    /// Every key that client-go reads, at any depth but within a plugin's or an extension's own.
    pub const KEYS: &str = "apiVersion kind preferences current-context clusters users contexts name cluster user context namespace \
server tls-server-name insecure-skip-tls-verify certificate-authority certificate-authority-data proxy-url disable-compression \
client-certificate client-certificate-data client-key client-key-data token tokenFile as as-uid as-groups as-user-extra \
username password auth-provider exec extensions";

    /// client-go ignores them, so they matter only as the likely cause of another problem.
    pub fn unknown_keys(path: &Path) -> Vec<String> {
        let config: Value =
            fs::File::open(path).ok().and_then(|file| serde_saphyr::from_reader(file).ok()).unwrap_or_default();
        let mut mappings = vec![&config];
        for (list, inner) in [("clusters", "cluster"), ("users", "user"), ("contexts", "context")] {
            mappings.extend(crate::api::elements(&config[list]).flat_map(|entry| [entry, &entry[inner]]));
        }
        // A long one may be a credential that has lost its place.
        let keys = mappings
            .into_iter()
            .filter_map(Value::as_object)
            .flat_map(|mapping| mapping.keys())
            .filter(|key| key.len() < 32);
        keys.filter(|key| !Self::KEYS.split(' ').any(|known| known == *key)).take(5).cloned().collect()
    }

    /// The first cluster's, even if the file has no user.
    pub fn server_of(path: &Path) -> Option<String> {
        Kubeconfig::read_from(path).ok()?.clusters.into_iter().next()?.cluster?.server
    }

    /// A kubeconfig with one context.
    pub fn kubeconfig(cluster: Value, user: Value) -> Value {
        json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "poolhub",
            "clusters": [{"name": "poolhub", "cluster": cluster}],
            "users": [{"name": "poolhub", "user": user}],
            "contexts": [{"name": "poolhub", "context": {"cluster": "poolhub", "user": "poolhub"}}],
        })
    }

    /// The first cluster's CA, from the text of a kubeconfig that need have no context.
    pub fn embedded_authority(text: &str) -> Option<Vec<u8>> {
        let cluster = Kubeconfig::from_yaml(text).ok()?.clusters.into_iter().next()?.cluster?;
        BASE64_STANDARD.decode(cluster.certificate_authority_data?).ok()
    }

    /// Reads the current context, or the only one.
    pub fn read(path: &Path) -> Result<Self, CredentialError> {
        let config = Kubeconfig::read_from(path)
            .map_err(|error| CredentialError::NotAKubeconfig(error.to_string().lines().take(1).collect()))?;
        let context = match (config.current_context.as_deref().filter(|name| !name.is_empty()), &config.contexts[..]) {
            (None, [only]) => only,
            (None, _) => return Err(CredentialError::NoCurrentContext),
            (Some(name), all) => all
                .iter()
                .find(|context| context.name == name)
                .ok_or_else(|| CredentialError::NoSuchEntry("context", name.into()))?,
        };
        let context = context.context.clone().unwrap_or_default();
        let user_name = context.user.unwrap_or_default();
        let cluster =
            config.clusters.into_iter().find(|cluster| cluster.name == context.cluster).and_then(|named| named.cluster);
        let user = config.auth_infos.into_iter().find(|user| user.name == user_name).and_then(|named| named.auth_info);

        let mut problems = Vec::new();
        problems.extend(cluster.is_none().then_some(CredentialError::NoSuchEntry("cluster", context.cluster)));
        problems.extend(user.is_none().then_some(CredentialError::NoSuchEntry("user", user_name)));
        let (cluster, user) = (cluster.unwrap_or_default(), user.unwrap_or_default());
        for (field, present) in [
            ("insecure-skip-tls-verify", cluster.insecure_skip_tls_verify == Some(true)),
            ("auth-provider", user.auth_provider.is_some()),
            ("username", user.username.is_some()),
            ("as", user.impersonate.is_some()),
        ] {
            problems.extend(present.then_some(CredentialError::Unsupported(field)));
        }
        let key_data = user.client_key_data.as_ref().map(ExposeSecret::expose_secret);
        let embedded_token = user.token.map(|token| Pem::Embedded(token.expose_secret().into()));
        let plugin = user.exec.and_then(|exec| Plugin::of(exec, &cluster).map_err(|error| problems.push(error)).ok());
        let access = Self {
            plugin: plugin.map(Box::new),
            server: cluster.server,
            server_name: cluster.tls_server_name,
            proxy_url: cluster.proxy_url,
            authority: Pem::choose(
                "certificate-authority",
                cluster.certificate_authority_data.as_deref(),
                cluster.certificate_authority,
                &mut problems,
            ),
            certificate: Pem::choose(
                "client-certificate",
                user.client_certificate_data.as_deref(),
                user.client_certificate,
                &mut problems,
            ),
            key: Pem::choose("client-key", key_data, user.client_key, &mut problems),
            token: user.token_file.map(|file| Pem::File(file.into())).or(embedded_token),
        };
        if problems.is_empty() { Ok(access) } else { Err(CredentialError::Several(problems)) }
    }
}
