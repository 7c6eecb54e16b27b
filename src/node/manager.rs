//! What poolhub-manager asks of this hub, through the live settings.

use std::{collections::BTreeMap, sync::Arc};

use rustls::RootCertStore;
use tokio::sync::watch;
use tracing::warn;

use crate::{
    api::fleet::{REPORTS_KEY, TUNNEL_ADDRESS_KEY, TUNNEL_CA_KEY, TUNNEL_KEY},
    identity::{self, CredentialError, Pem},
    sys::tasks::{Tasks, send_if_changed},
    upstream::{Address, AddressError, HttpProxy},
};

/// The hub's own say in the tunnel and the deltas.
pub struct TunnelConfig {
    pub is_enabled: bool,
    pub takes_deltas: bool,
    /// In the place of the live settings' address.
    pub address: Option<Address>,
    /// That of the API server.
    pub proxy: Option<HttpProxy>,
}

/// Where the manager takes tunnels, and serves deltas.
#[derive(Clone)]
pub struct TunnelTarget {
    pub address: Address,
    pub authorities: Arc<RootCertStore>,
}

impl PartialEq for TunnelTarget {
    fn eq(&self, other: &Self) -> bool {
        let place = |of: &Self| (of.address.to_string(), of.address.server_name.clone());
        place(self) == place(other) && self.authorities.roots == other.authorities.roots
    }
}

/// The default is what holds with no manager.
#[derive(Clone, Default, PartialEq)]
pub struct ManagerSettings {
    pub wants_reports: bool,
    pub target: Option<TunnelTarget>,
    /// The same, if the hub is to keep a tunnel there.
    pub tunnel: Option<TunnelTarget>,
}

#[derive(Debug, thiserror::Error)]
enum BadSetting {
    #[error("{TUNNEL_ADDRESS_KEY}: {0}")]
    Address(#[from] AddressError),
    #[error("{TUNNEL_CA_KEY}: {0}")]
    Authority(#[from] CredentialError),
}

impl ManagerSettings {
    /// Follows the data of the live settings.
    pub fn follow(
        config: TunnelConfig,
        mut live: watch::Receiver<BTreeMap<String, String>>,
        tasks: &Tasks,
    ) -> watch::Receiver<Self> {
        let (sender, receiver) = watch::channel(Self::read(&config, &live.borrow_and_update()));
        tasks.spawn(async move {
            while live.changed().await.is_ok() {
                send_if_changed(&sender, Self::read(&config, &live.borrow_and_update()));
            }
        });
        receiver
    }

    fn read(config: &TunnelConfig, live: &BTreeMap<String, String>) -> Self {
        let url = live.get(TUNNEL_ADDRESS_KEY).filter(|_| config.is_enabled || config.takes_deltas);
        let target = url.map(|url| target(config, url, live.get(TUNNEL_CA_KEY).map_or("", String::as_str)));
        let target = target.transpose().inspect_err(|error| warn!(%error, "ignoring the tunnel in the live settings"));
        let target = target.unwrap_or_default();
        let has_tunnel = config.is_enabled && live.get(TUNNEL_KEY).is_none_or(|value| value != "false");
        Self {
            wants_reports: live.get(REPORTS_KEY).is_some_and(|value| value == "true"),
            tunnel: target.clone().filter(|_| has_tunnel),
            target,
        }
    }
}

/// Whichever way the hub goes there, the certificate has the name of the published address.
fn target(config: &TunnelConfig, url: &str, authority: &str) -> Result<TunnelTarget, BadSetting> {
    let published = Address::parse(url)?;
    let mut address = config.address.as_ref().unwrap_or(&published).with_small_window();
    address.server_name = published.server_name;
    address.proxy.clone_from(&config.proxy);
    Ok(TunnelTarget { address, authorities: identity::authorities(Some(&Pem::Embedded(authority.into())))?.into() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tunnel_needs_an_address_a_ca_and_the_hubs_consent() {
        let authority = identity::timeless_params("ca").self_signed(&identity::new_key().unwrap()).unwrap().pem();
        let read = |is_enabled, own: Option<&str>, url: &str, authority: &str| {
            let config = TunnelConfig {
                is_enabled,
                takes_deltas: true,
                address: own.map(|own| Address::parse(own).unwrap()),
                proxy: None,
            };
            let live = [(TUNNEL_ADDRESS_KEY, url), (TUNNEL_CA_KEY, authority)].map(|(k, v)| (k.into(), v.into()));
            let address = ManagerSettings::read(&config, &live.into()).tunnel?.address;
            Some(format!("{address} {}", address.server_name.to_str()))
        };
        assert_eq!(read(true, None, "m:1", &authority).unwrap(), "https://m:1 m");
        assert_eq!(read(true, Some("own:2"), "m:1", &authority).unwrap(), "https://own:2 m");
        assert_eq!(read(false, None, "m:1", &authority), None);
        assert_eq!(read(true, None, "http://m", &authority), None);
        assert_eq!(read(true, None, "m:1", "junk"), None);
    }
}
