//! The settings for a pool and its coordinator.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::Path,
};

use http::Uri;

use super::{settings::Settings, values};
use crate::{
    api::{Resource, Scope},
    enrol::Layout,
    pool::{Class, ElectionTiming, EtcdConfig, LeaseName, MemberSource, PoolConfig},
    upstream::{Address, Timing},
};

pub fn resolve(
    s: &mut Settings,
    node: Option<String>,
    root: Option<&Path>,
    timing: Option<Timing>,
    serves: bool,
    joins: bool,
) -> Option<PoolConfig> {
    let members = s.list("pool-members", values::name);
    let is_label_value = |name: &str| {
        Scope::new(Resource::nodes(), "", &format!("pool in ({name})"), "").is_ok() && !name.contains([',', ')'])
    };
    let name = s.parse("nodepool-name", |name| {
        if is_label_value(name) { Ok(name.to_owned()) } else { Err("expected a label value".into()) }
    });
    if (serves || joins) && name.as_deref() == Some("") && members.is_empty() {
        s.problem("nodepool-name", "required for a pool, unless --pool-members is given");
    }
    let coordinators = s.list("coordinator-server-addr", Address::parse);
    if joins && s.text("coordinator-server-addr").trim_matches([',', ' ']).is_empty() {
        s.problem("coordinator-server-addr", "required with --enable-coordinator");
    }
    s.parse("leader-elect-resource-lock", values::one_of(&[("leases", ())]));
    let [node_pool, buckets_first] =
        ["enable-node-pool", "enable-pool-service-topology"].map(|name| s.parse(name, values::switch));
    let (relay, etcd) = (s.parse("pool-relay", values::one_of(&Class::NAMES)), etcd(s, serves));
    let (peer_port, advertised) =
        (s.parse("multiplexer-port", values::port), s.parse("peer-advertise-address", advertised));
    let node_ip = s.text("node-ip").parse::<IpAddr>().ok();
    let campaigns = s.parse("leader-elect", values::switch);
    let [namespace, lease] =
        ["leader-elect-resource-namespace", "leader-elect-resource-name"].map(|name| s.parse(name, values::name));
    let [lease_duration, renew_deadline, retry_period] = ["lease-duration", "renew-deadline", "retry-period"]
        .map(|name| s.parse(&format!("leader-elect-{name}"), values::duration));
    let election = ElectionTiming {
        lease_duration: lease_duration?,
        renew_deadline: renew_deadline?,
        retry_period: retry_period?,
    };
    if election.lease_duration <= election.renew_deadline {
        s.problem("leader-elect-lease-duration", "must be longer than --leader-elect-renew-deadline");
    }
    if election.renew_deadline <= election.retry_period.mul_f32(1.2) {
        s.problem("leader-elect-renew-deadline", "must be over 1.2 times --leader-elect-retry-period");
    }
    Some(PoolConfig {
        node: node?,
        name: name?,
        members,
        member_sources: MemberSource::all(node_pool?, buckets_first?),
        coordinators: if joins { coordinators } else { Vec::new() },
        lease: LeaseName { namespace: namespace?, name: lease? },
        election,
        campaigns: campaigns?,
        namespace: s.text("namespace").into(),
        relay: relay?,
        peer_address: (node_ip.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), peer_port?).into(),
        advertised: (advertised?.0.or(node_ip.filter(|ip| !ip.is_unspecified())), advertised?.1.or(peer_port)?),
        etcd,
        pki: Layout(root?.into()).pki(),
        timing: timing?,
    })
}

/// An IP address, with a port if peers reach this hub at another than its own.
fn advertised(text: &str) -> Result<(Option<IpAddr>, Option<u16>), String> {
    match (text.parse::<SocketAddr>(), text.parse::<IpAddr>()) {
        _ if text.is_empty() => Ok((None, None)),
        (Ok(socket), _) if !socket.ip().is_unspecified() && socket.port() > 0 => {
            Ok((Some(socket.ip()), Some(socket.port())))
        }
        (_, Ok(ip)) if !ip.is_unspecified() => Ok((Some(ip), None)),
        _ => Err("expected an IP address that peers can reach, with or without a port".into()),
    }
}

fn endpoint(text: &str) -> Result<Uri, String> {
    let (scheme, rest) = text.split_once("://").unwrap_or(("https", text));
    let uri = format!("{scheme}://{}/", rest.trim_end_matches('/')).parse::<Uri>().ok();
    let is_plain = |uri: &Uri| {
        uri.path() == "/"
            && uri.query().is_none()
            && uri.host().is_some_and(|host| !host.is_empty())
            && !rest.contains('@')
    };
    uri.filter(|uri| ["http", "https"].contains(&scheme) && is_plain(uri))
        .ok_or_else(|| "expected http://host:port or https://host:port".into())
}

fn etcd(s: &mut Settings, serves: bool) -> Option<EtcdConfig> {
    let endpoints = s.list("coordinator-storage-addr", endpoint);
    if endpoints.is_empty() {
        return None;
    }
    if !serves {
        s.notices
            .push("--coordinator-storage-addr is ignored: only a coordinator uses etcd, and this hub is none".into());
        return None;
    }
    let [authority, certificate, key] =
        ["ca", "cert", "key"].map(|name| s.path(&format!("coordinator-storage-{name}-file")));
    if certificate.is_some() != key.is_some() {
        s.problem("coordinator-storage-key-file", "goes together with --coordinator-storage-cert-file");
    }
    let config = EtcdConfig {
        endpoints,
        prefix: s.text("coordinator-storage-prefix").into(),
        authority,
        identity: certificate.zip(key),
    };
    if config.endpoints.iter().any(|endpoint| endpoint.scheme_str() == Some("https")) {
        match config.tls() {
            _ if config.authority.is_none() => {
                s.problem("coordinator-storage-ca-file", "required for an https:// etcd")
            }
            Err(problem) => s.problem("coordinator-storage-addr", problem),
            Ok(_) => {}
        }
    }
    Some(config)
}
