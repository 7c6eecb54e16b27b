//! The settings for pods: their listener, and the filters that point them at it.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::Path,
};

use clap::Args;

use super::settings::Settings;
use crate::{
    enrol::Layout,
    filter::{self, FilterConfig},
    pods::{Issuer, PodsConfig},
    upstream::Address,
    values::{self, Parsed, ValueError},
};

const ISSUERS: [(&str, Issuer); 3] = [("auto", Issuer::Auto), ("cluster", Issuer::Cluster), ("local", Issuer::Local)];
const IPV6_LINK_IP: IpAddr = IpAddr::V6(Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 2, 1));

/// The address and the certificate at which pods reach the hub.
#[derive(Args)]
#[command(next_help_heading = "Pods")]
pub struct PodFlags {
    /// Make a link with an address for pods; otherwise they use --bind-proxy-address
    #[arg(long, default_value = "true")]
    enable_dummy_if: bool,
    /// Name of that link
    #[arg(long, value_name = "NAME", default_value = "hub-dummy0", value_parser = link_name)]
    dummy_if_name: String,
    /// Its address; fd00::2:1 if --bind-address is IPv6
    #[arg(long, value_name = "IP", default_value = "169.254.2.1", value_parser = link_ip)]
    dummy_if_ip: IpAddr,
    /// The TLS port for pods
    #[arg(long, value_name = "PORT", default_value = "10268", value_parser = values::port)]
    proxy_secure_port: u16,
    /// cluster, local, or auto: the local CA until the cluster approves a request
    #[arg(long, value_name = "ISSUER", default_value = "auto", value_parser = values::one_of(&ISSUERS))]
    serving_certificate: Issuer,
}

/// The hub's other addresses, on which the pods' listener depends.
pub struct OtherAddresses {
    pub proxy: SocketAddr,
    pub management: IpAddr,
    pub node: Option<IpAddr>,
}

impl PodFlags {
    /// The name of the link that the hub makes, if any.
    pub fn link(&self) -> Option<String> {
        self.enable_dummy_if.then(|| self.dummy_if_name.clone())
    }

    /// The settings of the pods' listener.
    pub fn resolve(&self, settings: &Settings, node: &str, root: &Path, others: &OtherAddresses) -> PodsConfig {
        let proxy_ip = others.proxy.ip();
        let bound = match settings.given("dummy-if-ip") {
            _ if !self.enable_dummy_if => proxy_ip,
            None if others.management.is_ipv6() => IPV6_LINK_IP,
            _ => self.dummy_if_ip,
        };
        let is_specific = |ip: &IpAddr| !ip.is_unspecified();
        PodsConfig {
            node: node.into(),
            link: self.link(),
            plain: (is_specific(&proxy_ip) && bound != proxy_ip).then(|| (bound, others.proxy.port()).into()),
            address: (bound, self.proxy_secure_port).into(),
            ip: [bound].into_iter().chain(others.node).find(is_specific).unwrap_or(Ipv4Addr::LOCALHOST.into()),
            other_ips: [proxy_ip, others.management].into_iter().chain(others.node).filter(is_specific).collect(),
            issuer: self.serving_certificate,
            pki: Layout(root.into()).pki(),
        }
    }
}

fn link_name(name: &str) -> Parsed<String> {
    let is_valid = (1..=15).contains(&name.len()) && name.bytes().all(|c| c.is_ascii_graphic() && !b"/:%".contains(&c));
    is_valid.then(|| name.into()).ok_or(ValueError::Expected("1 to 15 characters, without spaces, /, : or %"))
}

/// Clouds and CNI plugins use the excepted addresses.
fn link_ip(text: &str) -> Parsed<IpAddr> {
    match values::ip(text)? {
        IpAddr::V4(ip) if !ip.is_link_local() || matches!(ip.octets(), [_, _, 31, _] | [_, _, 1, 1]) => {
            Err(ValueError::Expected("an address in 169.254.0.0/16, other than 169.254.1.1 and 169.254.31.0/24"))
        }
        IpAddr::V6(ip)
            if ip.is_loopback() || ip.is_unspecified() || ip.is_multicast() || ip.is_unicast_link_local() =>
        {
            Err(ValueError::Expected("a unicast address that is neither loopback nor link-local, such as fd00::2:1"))
        }
        ip => Ok(ip),
    }
}

/// Which filters change responses.
#[derive(Args)]
#[command(next_help_heading = "Filters")]
pub struct FilterFlags {
    /// Whether any response filter acts
    #[arg(long, default_value = "true")]
    enable_resource_filter: bool,
    /// Filters that do not act; * for all
    #[arg(long, value_name = "NAME")]
    disabled_resource_filters: Vec<String>,
    /// Send the kubernetes Service's traffic to the hub even with the local CA
    #[arg(long)]
    forward_kube_service: bool,
    /// Offline, start containers with imagePullPolicy Always from the images on the node
    #[arg(long)]
    use_present_images: bool,
    /// If false, pods are given the API server's own address
    #[arg(long, default_value = "true")]
    access_server_through_hub: bool,
}

impl FilterFlags {
    /// `server` is the first API server.
    pub fn resolve(
        &self,
        settings: &mut Settings,
        node: &str,
        pool: &str,
        server: Option<&Address>,
        is_cloud_mode: bool,
    ) -> FilterConfig {
        let known = filter::names();
        let disabled = &self.disabled_resource_filters;
        for unknown in disabled.iter().filter(|name| *name != "*" && !known.contains(name.as_str())) {
            let known = Vec::from_iter(known.iter().copied()).join(", ");
            settings
                .notices
                .push(format!("--disabled-resource-filters: {unknown:?} is ignored: the filters are {known}"));
        }
        let is_enabled = |name: &&str| {
            self.enable_resource_filter
                && !(is_cloud_mode && filter::EDGE_ONLY.contains(name))
                && !disabled.iter().any(|off| off == name || off == "*")
        };
        FilterConfig {
            node: node.into(),
            pool: pool.into(),
            enabled: known.into_iter().filter(is_enabled).map(Into::into).collect(),
            forward_kube_service: self.forward_kube_service,
            use_present_images: self.use_present_images && !is_cloud_mode,
            direct_server: server.filter(|_| !self.access_server_through_hub).map(Address::host_and_port),
        }
    }
}
