//! Puts the groups of flags together into the hub's configuration, and checks what spans several of them.

use std::{collections::BTreeMap, net::SocketAddr, path::PathBuf, sync::Arc};

use super::{
    cloud::{Cloud, CloudFlags},
    flag::Kind,
    general::GeneralFlags,
    manager::ManagerFlags,
    pods::{FilterFlags, OtherAddresses, PodFlags},
    pool::PoolFlags,
    proxy::{ManagementFlags, ProxyFlags},
    settings::{Environment, Settings},
    store::StoreFlags,
};
use crate::{
    admin::Mode,
    cache::CacheConfig,
    enrol::TokenMode,
    filter::FilterConfig,
    identity::{LocalCallers, NodeCredential, PoolTrust},
    node::TunnelConfig,
    pods::PodsConfig,
    pool::PoolConfig,
    proxy::ProxyConfig,
    store::StoreConfig,
    sys::logs::LogConfig,
    upstream::{Address, Balancing, Timing},
};

/// Everything that a hub runs with.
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
    pub tunnel: TunnelConfig,
    /// Absent for `poolhub coordinator`.
    pub proxy_address: Option<SocketAddr>,
    pub admin_address: SocketAddr,
    pub coordinator_address: Option<SocketAddr>,
    pub logs: LogConfig,
    /// The text of each setting that is not at its default, to see what a reload changes.
    pub texts: BTreeMap<String, String>,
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
        self.coordinator_address
            .into_iter()
            .chain(self.pool.listens_for_peers().then_some(self.pool.peer_address))
            .collect()
    }
}

/// Checks everything before it gives up on anything. The result is usable only if no problem has been recorded.
pub fn resolve(settings: &mut Settings, environment: Environment, is_only_coordinator: bool) -> Option<Config> {
    let general: GeneralFlags = settings.parse();
    let is_cloud_mode = general.working_mode == Mode::Cloud;
    settings.check_directory("static-pod-path", &general.static_pod_path);
    let disk: StoreFlags = settings.parse();
    let store = disk.resolve(settings, environment);
    let root = disk.root_dir;

    let link: CloudFlags = settings.parse();
    let Cloud { credential, servers, token_mode } = link.resolve(settings, &root, environment);
    let certified = credential.as_ref().and_then(certified_node);
    let node = general.node_name.clone().or(certified.clone()).unwrap_or_default();
    // A credential that could not be read has been reported.
    if node.is_empty() && credential.is_some() {
        settings.problem("node-name", "required, unless the node's certificate gives it");
    }

    let mut pool: PoolFlags = settings.parse();
    if is_only_coordinator && pool.is_auto {
        settings.problem("pool", "auto is for a hub. A coordinator that runs alone needs --nodepool-name");
    }
    pool.serve_coordinator |= is_only_coordinator;
    pool.enable_coordinator &= !is_only_coordinator;
    if pool.is_in_a_pool() && token_mode.is_none() && credential.is_some() && certified.as_ref() != Some(&node) {
        let problem = "a pool needs this node's client certificate: O=system:nodes, CN=system:node:<node-name>";
        settings.problem("kubeconfig", problem);
    }

    let proxy: ProxyFlags = settings.parse();
    let proxy_address = (!is_only_coordinator).then(|| proxy.address());
    let admin_address = settings.parse::<ManagementFlags>().address();
    let coordinator_address = pool.coordinator_address();
    check_distinct(
        settings,
        [("proxy-port", proxy_address), ("serve-port", Some(admin_address)), ("coordinator-port", coordinator_address)],
    );
    let others = OtherAddresses { proxy: proxy.address(), management: admin_address.ip(), node: pool.node_ip };
    let pods = settings.parse::<PodFlags>().resolve(settings, &node, &root, &others);
    let pool = pool.resolve(settings, &node, &general.namespace, &root, link.timing());
    let filters = settings.parse::<FilterFlags>().resolve(settings, &node, &pool.name, servers.first(), is_cloud_mode);
    let cache = settings.parse::<CacheConfig>().completed(&general.namespace, is_cloud_mode);
    let mut tunnel = settings.parse::<ManagerFlags>().resolve(servers.first());
    tunnel.is_enabled &= !is_only_coordinator;

    Some(Config {
        credential: credential?.into(),
        servers,
        balancing: link.lb_mode,
        timing: link.timing(),
        store: (!is_cloud_mode).then_some(store),
        root,
        logs: general.logs(),
        static_pods: general.static_pod_path,
        token_mode,
        local_callers: proxy.local_callers(),
        filters,
        pods: (!is_only_coordinator).then_some(pods),
        cache,
        proxy: ProxyConfig { node, ..settings.parse() },
        pool,
        tunnel,
        proxy_address,
        admin_address,
        coordinator_address,
        texts: settings.changed(),
        notices: notices(settings),
    })
}

fn certified_node(credential: &NodeCredential) -> Option<String> {
    PoolTrust::node_of(credential.certificate()?.cert.first()?)
}

fn check_distinct(settings: &mut Settings, sockets: [(&str, Option<SocketAddr>); 3]) {
    let overlap = |a: SocketAddr, b: SocketAddr| {
        a.port() == b.port() && (a.ip() == b.ip() || a.ip().is_unspecified() || b.ip().is_unspecified())
    };
    // A default that stands in for a bad value clashes with nothing.
    let sockets = sockets.map(|(name, socket)| (name, socket.filter(|_| settings.is_valid(name))));
    for (index, &(name, socket)) in sockets.iter().enumerate() {
        if let Some((other, _)) =
            sockets[..index].iter().find(|(_, earlier)| socket.zip(*earlier).is_some_and(|(a, b)| overlap(a, b)))
        {
            settings.problem(name, format!("the same address and port as --{other}"));
        }
    }
}

fn notices(settings: &Settings) -> Vec<String> {
    let ignored = settings.given_of(Kind::Ignored).map(|(flag, _)| settings.spelling(flag.name()));
    let ignored = ignored.map(|spelling| format!("{spelling} is ignored: it has no meaning for poolhub"));
    settings.notices.iter().cloned().chain(ignored).collect()
}
