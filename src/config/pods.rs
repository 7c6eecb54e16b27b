//! The settings for pods: their listener, and the filters that point them at it.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::Path,
};

use super::{settings::Settings, values};
use crate::{
    enrol::Layout,
    filter::{self, FilterConfig},
    pods::{Issuer, PodsConfig},
    upstream::Address,
};

pub fn listener(
    s: &mut Settings,
    node: Option<&str>,
    root: Option<&Path>,
    proxy: Option<SocketAddr>,
) -> Option<PodsConfig> {
    let has_link = s.parse("enable-dummy-if", values::switch);
    let name = s.parse("dummy-if-name", link_name);
    let port = s.parse("proxy-secure-port", values::port);
    let issuers = [("auto", Issuer::Auto), ("cluster", Issuer::Cluster), ("local", Issuer::Local)];
    let issuer = s.parse("serving-certificate", values::one_of(&issuers));
    let [management, node_ip] = ["bind-address", "node-ip"].map(|name| s.text(name).parse::<IpAddr>().ok());
    let link_ip = match s.origin("dummy-if-ip") {
        None if management.is_some_and(|ip| ip.is_ipv6()) => Some(Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 2, 1).into()),
        _ => s.parse("dummy-if-ip", link_ip),
    };
    let (proxy, link) = (proxy?, has_link?.then_some(name?));
    let bound = if link.is_some() { link_ip? } else { proxy.ip() };
    let is_specific = |ip: &IpAddr| !ip.is_unspecified();
    Some(PodsConfig {
        node: node?.into(),
        plain: (link.is_some() && is_specific(&proxy.ip()) && bound != proxy.ip())
            .then(|| (bound, proxy.port()).into()),
        link,
        address: (bound, port?).into(),
        ip: [Some(bound), node_ip].into_iter().flatten().find(is_specific).unwrap_or(Ipv4Addr::LOCALHOST.into()),
        other_ips: [Some(proxy.ip()), management, node_ip].into_iter().flatten().filter(is_specific).collect(),
        issuer: issuer?,
        pki: Layout(root?.into()).pki(),
    })
}

fn link_name(name: &str) -> Result<String, String> {
    let is_valid = (1..=15).contains(&name.len()) && name.bytes().all(|c| c.is_ascii_graphic() && !b"/:%".contains(&c));
    if is_valid { Ok(name.into()) } else { Err("expected 1 to 15 characters, without spaces, /, : or %".into()) }
}

/// Clouds and CNI plugins use the excepted addresses.
fn link_ip(text: &str) -> Result<IpAddr, String> {
    match values::ip(text)? {
        IpAddr::V4(ip) if !ip.is_link_local() || matches!(ip.octets(), [_, _, 31, _] | [_, _, 1, 1]) => {
            Err("expected an address in 169.254.0.0/16, other than 169.254.1.1 and 169.254.31.0/24".into())
        }
        IpAddr::V6(ip)
            if ip.is_loopback() || ip.is_unspecified() || ip.is_multicast() || ip.is_unicast_link_local() =>
        {
            Err("expected a unicast address that is neither loopback nor link-local, such as fd00::2:1".into())
        }
        ip => Ok(ip),
    }
}

pub fn filters(s: &mut Settings, node: Option<&str>, server: Option<&Address>, is_cloud: bool) -> Option<FilterConfig> {
    let known = filter::names();
    let disabled = s.list("disabled-resource-filters", |name| Ok(name.to_owned()));
    for unknown in disabled.iter().filter(|name| *name != "*" && !known.contains(name.as_str())) {
        let known = Vec::from_iter(known.iter().copied()).join(", ");
        s.notices.push(format!("--disabled-resource-filters: {unknown:?} is ignored: the filters are {known}"));
    }
    let [any, forward, through_hub] = ["enable-resource-filter", "forward-kube-service", "access-server-through-hub"]
        .map(|name| s.parse(name, values::switch));
    let is_enabled = |name: &&str| {
        any == Some(true)
            && !(is_cloud && filter::EDGE_ONLY.contains(name))
            && !disabled.iter().any(|off| off == name || off == "*")
    };
    Some(FilterConfig {
        node: node?.into(),
        pool: s.text("nodepool-name").into(),
        enabled: known.into_iter().filter(is_enabled).map(Into::into).collect(),
        forward_kube_service: forward?,
        direct_server: server.filter(|_| through_hub == Some(false)).map(Address::host_and_port),
    })
}
