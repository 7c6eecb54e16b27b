//! From flags, variables and files to a configuration that is known to be usable.

mod cloud;
mod commands;
mod flags;
mod help;
pub mod installed;
mod pods;
mod pool;
mod settings;
#[cfg(test)]
mod tests;
mod values;

use std::{
    collections::BTreeMap,
    ffi::OsString,
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use tracing::Level;

use crate::{
    api::Resource,
    cache::{CacheConfig, Sharing},
    enrol::TokenMode,
    filter::FilterConfig,
    identity::{LocalCallers, NodeCredential, PoolTrust},
    pods::PodsConfig,
    pool::{Class, PoolConfig},
    proxy::{Limits, ProxyConfig},
    store::{KEY_LENGTH, StoreConfig, StoreKey},
    sys::{logs::LogConfig, netlink},
    upstream::{Address, Balancing, Timing},
};
pub use commands::{CacheAction, Command, Operation, Setup, StoreLocation};
use flags::{FLAGS, Form, Support};
use settings::Settings;

pub enum Stop {
    /// Help, or the version.
    Print(String),
    Problems(Vec<String>),
    /// A command other than the daemon.
    Command(Box<Command>),
}

impl Stop {
    pub fn problems(self) -> Vec<String> {
        if let Self::Problems(problems) = self { problems } else { vec!["these are not a hub's settings".into()] }
    }
}

pub struct Config {
    pub credential: Arc<NodeCredential>,
    pub servers: Vec<Address>,
    pub balancing: Balancing,
    pub timing: Timing,
    /// Absent in cloud mode.
    pub store: Option<StoreConfig>,
    pub root: PathBuf,
    pub static_pods: PathBuf,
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
    pub logs: LogConfig,
    /// Every setting as it was given or by default, to see what a reload changes.
    pub texts: BTreeMap<&'static str, String>,
    /// What to log about settings that have no effect.
    pub notices: Vec<String>,
}

impl Config {
    /// The ports for the node's own clients, which systemd may hold.
    pub fn node_listeners(&self) -> Vec<SocketAddr> {
        let for_pods = self.pods.iter().flat_map(|pods| [Some(pods.address), pods.plain]);
        [self.proxy_address, Some(self.admin_address)].into_iter().chain(for_pods).flatten().collect()
    }

    /// Other hubs turn elsewhere when these refuse, so they close with the hub.
    pub fn pool_listeners(&self) -> Vec<SocketAddr> {
        let relays = !self.pool.coordinators.is_empty() && self.pool.relay != Class::Off;
        self.coordinator_address.into_iter().chain(relays.then_some(self.pool.peer_address)).collect()
    }
}

pub fn read(
    arguments: impl Iterator<Item = OsString>,
    variable: impl Fn(&str) -> Option<OsString>,
) -> Result<Config, Stop> {
    let mut s = Settings::gather(arguments, &variable)?;
    let outcome = match s.command.filter(|command| command.name != "coordinator") {
        Some(command) => commands::resolve(&mut s, command, &variable).map(Err),
        None => {
            s.problems.extend(s.words.iter().map(|word| format!("{word:?}: unexpected after the command")));
            let (config, dry_run) = (resolve(&mut s, &variable), s.parse("dry-run", values::switch) == Some(true));
            config
                .map(|config| if dry_run { Err(Stop::Print("The settings are usable.\n".into())) } else { Ok(config) })
        }
    };
    outcome.filter(|_| s.problems.is_empty()).unwrap_or(Err(Stop::Problems(s.problems)))
}

/// Parses everything before it gives up on anything.
fn resolve(s: &mut Settings, variable: &impl Fn(&str) -> Option<OsString>) -> Option<Config> {
    let (root, static_pods) = (directory(s, "root-dir"), directory(s, "static-pod-path"));
    let cloud::Cloud { credential, servers, token_mode } = cloud::resolve(s, root.as_deref(), variable);
    let node = node_name(s, credential.as_ref());
    let balancing =
        s.parse("lb-mode", values::one_of(&[("rr", Balancing::RoundRobin), ("priority", Balancing::Priority)]));
    let is_cloud = s.parse("working-mode", is_cloud_mode);
    let timing = timing(s);
    let store = store(s, root.as_deref(), variable);
    let caching = caching(s, is_cloud == Some(true));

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
    let json = s.parse("log-format", values::one_of(&[("text", false), ("json", true)]));

    let is_coordinator = s.command.is_some_and(|command| command.name == "coordinator");
    let serves = s.parse("serve-coordinator", values::switch).unwrap_or(false) || is_coordinator;
    let joins = s.parse("enable-coordinator", values::switch).unwrap_or(false) && !is_coordinator;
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
    let proxy_address = socket(s, "bind-proxy-address", "proxy-port").filter(|_| !is_coordinator);
    let admin_address = socket(s, "bind-address", "serve-port");
    let coordinator_address = coordinator_socket(s, serves);
    check_distinct(
        s,
        [("proxy-port", proxy_address), ("serve-port", admin_address), ("coordinator-port", coordinator_address)],
    );
    let pods = pods::listener(s, node.as_deref(), root.as_deref(), proxy_address);
    let filters = pods::filters(s, node.as_deref(), servers.first(), is_cloud == Some(true));
    let trusts_pods = s.parse("trust-host-network-pods", values::switch);
    let notices = notices(s);
    Some(Config {
        credential: credential?.into(),
        servers,
        balancing: balancing?,
        timing: timing?,
        store: Some(store?).filter(|_| is_cloud == Some(false)),
        root: root?,
        static_pods: static_pods?,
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
        logs: LogConfig { level: if verbosity? >= 4 { Level::DEBUG } else { Level::INFO }, json: json? },
        texts: FLAGS
            .iter()
            .filter(|flag| flag.support == Support::Full)
            .map(|flag| (flag.name, s.text(flag.name).into()))
            .collect(),
        notices,
    })
}

fn is_cloud_mode(mode: &str) -> Result<bool, String> {
    if mode == "local" {
        return Err(
            "poolhub has no local mode, in which YurtHub only keeps iptables rules; keep YurtHub on this node".into()
        );
    }
    values::one_of(&[("edge", false), ("cloud", true)])(mode)
}

fn store(s: &mut Settings, root: Option<&Path>, variable: &impl Fn(&str) -> Option<OsString>) -> Option<StoreConfig> {
    let (cache, key) = (directory(s, "disk-cache-path"), root.and_then(|root| store_key(s, root, variable)));
    let free_floor = s.parse("disk-free-floor", |text| (text != "auto").then(|| values::bytes(text)).transpose());
    // YurtHub ignores _internal, so a node can be rolled back to it.
    Some(StoreConfig {
        directory: cache?.join("_internal/poolhub"),
        key: key?,
        free_floor: free_floor?.map(|bytes| bytes as u64),
    })
}

fn store_key(s: &mut Settings, root: &Path, variable: &impl Fn(&str) -> Option<OsString>) -> Option<StoreKey> {
    const NAME: &str = "poolhub-store.key";
    let from_systemd = variable("CREDENTIALS_DIRECTORY").map(|directory| Path::new(&directory).join(NAME));
    let Some(file) = s.path("store-key-file").or(from_systemd.filter(|file| file.exists())) else {
        return Some(StoreKey::File(root.join(NAME)));
    };
    match std::fs::read(&file) {
        Ok(secret) if secret.len() >= KEY_LENGTH => return Some(StoreKey::Given(secret.into())),
        Ok(_) => s.problem("store-key-file", format!("{} is shorter than {KEY_LENGTH} bytes", file.display())),
        Err(error) => s.problem("store-key-file", format!("cannot read {}: {error}", file.display())),
    }
    None
}

fn caching(s: &mut Settings, only_shared: bool) -> Option<CacheConfig> {
    let mut pool_scoped =
        [s.list("pool-scope-resources", values::pool_scoped), vec![Resource::services(), Resource::endpoint_slices()]]
            .concat();
    pool_scoped.sort();
    pool_scoped.dedup();
    let never_cache = s.list("never-cache", |rule| rule.parse().map_err(|error| format!("{error}")));
    let (namespace, unused_for) = (s.parse("namespace", values::name), s.parse("cache-unused-for", values::duration));
    let [max_bytes, caller_bytes] = ["cache-max-bytes", "caller-max-bytes"].map(|name| s.parse(name, values::bytes));
    let at_least_5s = |text: &str| {
        let duration = values::duration(text)?;
        if duration < Duration::from_secs(5) { Err("must be 5s or more".into()) } else { Ok(duration) }
    };
    let refresh_period = s.parse("cache-refresh-period", at_least_5s);
    let watch_timeout = s.parse("upstream-watch-timeout", at_least_5s);
    let minutes = s.parse("gc-frequency", values::number(0..=100_000))?;
    let gc_period = Duration::from_secs(60) * if minutes == 0 { 60 } else { minutes };
    Some(CacheConfig {
        sharing: Sharing { pool_scoped, never_cache },
        only_shared,
        namespace: namespace?,
        refresh_period: refresh_period?,
        watch_timeout: watch_timeout?,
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
    // A credential that could not be read has been reported.
    if named.is_none() && credential.is_some() {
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
    for flag in FLAGS.iter().filter(|flag| matches!(flag.support, Support::Ignored | Support::Refused)) {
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
            Support::Full | Support::For(_) => {}
        }
    }
    notices
}
