//! From flags, variables and files to a configuration that is known to be usable.

mod cloud;
mod flags;
mod pods;
mod pool;
mod settings;
#[cfg(test)]
mod tests;
mod values;

use std::{
    ffi::OsString,
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use crate::{
    api::Resource,
    cache::CacheConfig,
    enrol::TokenMode,
    filter::FilterConfig,
    identity::{LocalCallers, NodeCredential, PoolTrust},
    netlink,
    operator::{Command, Invocation},
    pods::PodsConfig,
    pool::{LONGEST_LIFE, PoolConfig},
    proxy::{Limits, ProxyConfig},
    store::{KEY_LENGTH, StoreConfig, StoreKey},
    upstream::{Address, Balancing, Timing},
};
use flags::{FLAGS, Form, Support};
use settings::Settings;

pub enum Stop {
    /// Help, or the version.
    Print(String),
    Problems(Vec<String>),
    /// A command other than the daemon.
    Command(Invocation),
}

pub struct Config {
    pub credential: Arc<NodeCredential>,
    pub servers: Vec<Address>,
    pub balancing: Balancing,
    pub timing: Timing,
    pub store: StoreConfig,
    pub token_mode: Option<TokenMode>,
    pub local_callers: LocalCallers,
    pub filters: FilterConfig,
    pub pods: Option<PodsConfig>,
    pub cache: CacheConfig,
    pub proxy: ProxyConfig,
    pub pool: PoolConfig,
    /// Absent for `poolhub coordinator`.
    pub proxy_address: Option<SocketAddr>,
    pub admin_address: SocketAddr,
    pub coordinator_address: Option<SocketAddr>,
    pub verbose: bool,
    /// What to log about settings that have no effect.
    pub notices: Vec<String>,
}

pub fn read(
    arguments: impl Iterator<Item = OsString>,
    variable: impl Fn(&str) -> Option<OsString>,
) -> Result<Config, Stop> {
    let mut settings = Settings::gather(arguments, &variable)?;
    if settings.command == Some("kubeconfig") {
        return Err(invocation(&mut settings)
            .filter(|_| settings.problems.is_empty())
            .map_or(Stop::Problems(settings.problems), Stop::Command));
    }
    match resolve(&mut settings, &variable) {
        Some(config) if settings.problems.is_empty() => Ok(config),
        _ => Err(Stop::Problems(settings.problems)),
    }
}

fn invocation(s: &mut Settings) -> Option<Invocation> {
    let (valid_for, management) = (s.parse("valid-for", values::duration), socket(s, "bind-address", "serve-port"));
    if valid_for.is_some_and(|life| !(Duration::from_secs(1)..=LONGEST_LIFE).contains(&life)) {
        s.problem("valid-for", "must be from 1s to 24h");
    }
    Some(Invocation { command: Command::Kubeconfig { valid_for: valid_for? }, management: management? })
}

/// Parses everything before it gives up on anything.
fn resolve(s: &mut Settings, variable: &impl Fn(&str) -> Option<OsString>) -> Option<Config> {
    let (root, cache) = (directory(s, "root-dir"), directory(s, "disk-cache-path"));
    let cloud::Cloud { credential, servers, token_mode } = cloud::resolve(s, root.as_deref(), variable);
    let node = node_name(s, credential.as_ref());
    let balancing =
        s.parse("lb-mode", values::one_of(&[("rr", Balancing::RoundRobin), ("priority", Balancing::Priority)]));
    s.parse("working-mode", values::one_of(&[("edge", ())]));
    let timing = timing(s);
    let store_key = root.as_deref().and_then(|root| store_key(s, root, variable));
    let caching = caching(s);
    let free_floor = s.parse("disk-free-floor", |text| (text != "auto").then(|| values::bytes(text)).transpose());
    // As for the API server, 0 means no limit.
    let [requests, caller_requests, caller_watches] =
        ["max-requests-in-flight", "caller-max-requests", "caller-max-watches"].map(|name| {
            s.parse(name, values::number(0..=u32::MAX))
                .map(|limit| if limit == 0 { usize::MAX } else { limit as usize })
        });
    let node_uids =
        [s.list("node-uids", values::number(0..=u32::MAX)), vec![0, rustix::process::geteuid().as_raw()]].concat();
    let default_watch_timeout = s.parse("min-request-timeout", values::duration);
    let verbosity = s.parse("v", values::number(0..=100));

    let serves = s.parse("serve-coordinator", values::switch).unwrap_or(false) || s.command == Some("coordinator");
    let joins = s.parse("enable-coordinator", values::switch).unwrap_or(false) && s.command != Some("coordinator");
    if (serves || joins)
        && token_mode.is_none()
        && credential.as_ref().is_some_and(|credential| {
            certified_node(credential).is_none_or(|named| node.as_ref().is_some_and(|node| *node != named))
        })
    {
        s.problem(
            "kubeconfig",
            "a pool needs this node's client certificate: O=system:nodes, CN=system:node:<node-name>",
        );
    }
    let pool = pool::resolve(s, node.clone(), root.as_deref(), timing, serves, joins);
    let proxy_address = socket(s, "bind-proxy-address", "proxy-port").filter(|_| s.command != Some("coordinator"));
    let admin_address = socket(s, "bind-address", "serve-port");
    let coordinator_address = coordinator_socket(s, serves);
    check_distinct(
        s,
        [("proxy-port", proxy_address), ("serve-port", admin_address), ("coordinator-port", coordinator_address)],
    );
    let pods = pods::listener(s, node.as_deref(), root.as_deref(), proxy_address);
    let filters = pods::filters(s, node.as_deref(), servers.first());
    let trusts_pods = s.parse("trust-host-network-pods", values::switch);
    let notices = notices(s);
    Some(Config {
        credential: credential?.into(),
        servers,
        balancing: balancing?,
        timing: timing?,
        // YurtHub ignores _internal, so a node can be rolled back to it.
        store: StoreConfig {
            directory: cache?.join("_internal/poolhub"),
            key: store_key?,
            free_floor: free_floor?.map(|bytes| bytes as u64),
        },
        token_mode,
        local_callers: LocalCallers::new(node_uids, trusts_pods?),
        filters: filters?,
        pods,
        cache: caching?,
        proxy: ProxyConfig {
            node: node?,
            limits: Limits { requests: requests?, caller_requests: caller_requests?, caller_watches: caller_watches? },
            default_watch_timeout: default_watch_timeout?,
        },
        pool: pool?,
        proxy_address,
        admin_address: admin_address?,
        coordinator_address,
        verbose: verbosity? >= 4,
        notices,
    })
}

fn store_key(s: &mut Settings, root: &Path, variable: &impl Fn(&str) -> Option<OsString>) -> Option<StoreKey> {
    const NAME: &str = "poolhub-store.key";
    let from_systemd = variable("CREDENTIALS_DIRECTORY").map(|directory| Path::new(&directory).join(NAME));
    let Some(file) = s.path("store-key-file").or(from_systemd.filter(|file| file.exists())) else {
        return Some(StoreKey::Kept(root.join(NAME)));
    };
    match std::fs::read(&file) {
        Ok(secret) if secret.len() >= KEY_LENGTH => return Some(StoreKey::Given(secret.into())),
        Ok(_) => s.problem("store-key-file", format!("{} is shorter than {KEY_LENGTH} bytes", file.display())),
        Err(error) => s.problem("store-key-file", format!("cannot read {}: {error}", file.display())),
    }
    None
}

fn caching(s: &mut Settings) -> Option<CacheConfig> {
    let mut pool_scoped =
        [s.list("pool-scope-resources", values::pool_scoped), vec![Resource::services(), Resource::endpoint_slices()]]
            .concat();
    pool_scoped.sort();
    pool_scoped.dedup();
    let never_cache = s.list("never-cache", |rule| rule.parse().map_err(|error| format!("{error}")));
    let (namespace, unused_for) = (s.parse("namespace", values::name), s.parse("cache-unused-for", values::duration));
    let [max_bytes, caller_bytes] = ["cache-max-bytes", "caller-max-bytes"].map(|name| s.parse(name, values::bytes));
    let minutes = s.parse("gc-frequency", values::number(0..=100_000))?;
    let gc_period = Duration::from_secs(60) * if minutes == 0 { 60 } else { minutes };
    Some(CacheConfig {
        pool_scoped,
        namespace: namespace?,
        never_cache,
        unused_for: unused_for?,
        gc_period,
        max_bytes: max_bytes?,
        caller_bytes: caller_bytes?,
    })
}

fn certified_node(credential: &NodeCredential) -> Option<String> {
    PoolTrust::node_of(credential.certificate()?.cert.first()?)
}

fn node_name(s: &mut Settings, credential: Option<&NodeCredential>) -> Option<String> {
    if !s.text("node-name").is_empty() {
        return s.parse("node-name", values::name);
    }
    let named = credential.and_then(certified_node);
    if named.is_none() {
        s.problem("node-name", "required, unless the node's certificate gives it");
    }
    named
}

fn timing(s: &mut Settings) -> Option<Timing> {
    let interval = s.parse("heartbeat-interval-seconds", values::seconds);
    let timeout = s.parse("heartbeat-timeout-seconds", values::seconds);
    let healthy_threshold = s.parse("heartbeat-healthy-threshold", values::number(1..=100));
    Some(Timing {
        interval: interval?,
        timeout: timeout?,
        healthy_threshold: healthy_threshold?,
        longest_pause: Timing::LONGEST_PAUSE,
    })
}

fn directory(s: &mut Settings, name: &str) -> Option<PathBuf> {
    let path = s.path(name);
    match path.as_ref().map(|path| path.ancestors().find(|ancestor| ancestor.exists())) {
        None => s.problem(name, "may not be empty"),
        Some(Some(existing)) if !existing.is_dir() => {
            s.problem(name, format!("{} is not a directory", existing.display()))
        }
        Some(_) => {}
    }
    path.and_then(|path| std::path::absolute(path).ok())
}

fn socket(s: &mut Settings, address: &str, port: &str) -> Option<SocketAddr> {
    s.parse(address, values::ip).zip(s.parse(port, values::port)).map(SocketAddr::from)
}

/// Every address, if there is no default route yet: a node must start without a network.
fn coordinator_socket(s: &mut Settings, serves: bool) -> Option<SocketAddr> {
    let ip = if s.text("node-ip").is_empty() {
        serves.then(|| netlink::default_route_address().unwrap_or(IpAddr::from([0; 4])))
    } else {
        s.parse("node-ip", values::ip)
    };
    ip.zip(s.parse("coordinator-port", values::port)).map(SocketAddr::from).filter(|_| serves)
}

fn check_distinct(s: &mut Settings, sockets: [(&str, Option<SocketAddr>); 3]) {
    let overlap = |a: SocketAddr, b: SocketAddr| {
        a.port() == b.port() && (a.ip() == b.ip() || a.ip().is_unspecified() || b.ip().is_unspecified())
    };
    for (index, &(name, socket)) in sockets.iter().enumerate() {
        if let Some((other, _)) =
            sockets[..index].iter().find(|(_, earlier)| socket.zip(*earlier).is_some_and(|(a, b)| overlap(a, b)))
        {
            s.problem(name, format!("the same address and port as --{other}"));
        }
    }
}

fn notices(s: &mut Settings) -> Vec<String> {
    let mut notices = std::mem::take(&mut s.notices);
    for flag in FLAGS.iter().filter(|flag| flag.support != Support::Full) {
        let Some(origin) = s.origin(flag.name).map(String::from) else { continue };
        let asks_for_nothing = if flag.form == Form::Switch {
            s.parse(flag.name, values::switch) != Some(true)
        } else {
            s.text(flag.name).is_empty()
        };
        match flag.support {
            Support::Ignored => notices.push(format!("{origin} is ignored: it has no meaning for poolhub")),
            _ if asks_for_nothing => {}
            Support::Refused => s.problem(flag.name, flag.help),
            Support::Full => {}
        }
    }
    notices
}
