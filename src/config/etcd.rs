//! The settings for an etcd that a pool's coordinators share.

use std::path::PathBuf;

use clap::Args;
use http::Uri;

use super::settings::Settings;
use crate::{
    pool::EtcdConfig,
    values::{Parsed, ValueError},
};

/// Where that etcd is, and how to authenticate to it.
#[derive(Args)]
#[command(next_help_heading = "The coordinators' etcd")]
pub struct EtcdFlags {
    /// An etcd cluster that the pool's coordinators share
    #[arg(long, value_name = "URL", value_parser = endpoint)]
    coordinator_storage_addr: Vec<Uri>,
    /// What their keys in it begin with
    #[arg(long, value_name = "KEY", default_value = "/registry")]
    coordinator_storage_prefix: String,
    /// The CA of an https:// etcd
    #[arg(long, value_name = "FILE")]
    coordinator_storage_ca_file: Option<PathBuf>,
    /// The client certificate for it
    #[arg(long, value_name = "FILE")]
    coordinator_storage_cert_file: Option<PathBuf>,
    /// The key of that certificate
    #[arg(long, value_name = "FILE")]
    coordinator_storage_key_file: Option<PathBuf>,
}

impl EtcdFlags {
    /// `None` unless this hub `serves` as a coordinator and is given an etcd.
    pub fn resolve(self, settings: &mut Settings, serves: bool) -> Option<EtcdConfig> {
        if self.coordinator_storage_addr.is_empty() {
            return None;
        }
        if !serves {
            let notice = "--coordinator-storage-addr is ignored: only a coordinator uses etcd, and this hub is none";
            settings.notices.push(notice.into());
            return None;
        }
        if self.coordinator_storage_cert_file.is_some() != self.coordinator_storage_key_file.is_some() {
            settings.problem("coordinator-storage-key-file", "goes together with --coordinator-storage-cert-file");
        }
        let config = EtcdConfig {
            endpoints: self.coordinator_storage_addr,
            prefix: self.coordinator_storage_prefix,
            authority: self.coordinator_storage_ca_file,
            identity: self.coordinator_storage_cert_file.zip(self.coordinator_storage_key_file),
        };
        if config.endpoints.iter().any(|endpoint| endpoint.scheme_str() == Some("https")) {
            match config.tls() {
                _ if config.authority.is_none() => {
                    settings.problem("coordinator-storage-ca-file", "required for an https:// etcd")
                }
                Err(problem) => settings.problem("coordinator-storage-addr", problem),
                Ok(_) => {}
            }
        }
        Some(config)
    }
}

fn endpoint(text: &str) -> Parsed<Uri> {
    let (scheme, rest) = text.split_once("://").unwrap_or(("https", text));
    let uri = format!("{scheme}://{}/", rest.trim_end_matches('/')).parse::<Uri>().ok();
    let is_plain = |uri: &Uri| {
        uri.path() == "/"
            && uri.query().is_none()
            && uri.host().is_some_and(|host| !host.is_empty())
            && !rest.contains('@')
    };
    uri.filter(|uri| ["http", "https"].contains(&scheme) && is_plain(uri))
        .ok_or(ValueError::Expected("http://host:port or https://host:port"))
}
