//! What is found on the node and in the cloud before anything is decided.

use std::{collections::BTreeSet, fs, net::SocketAddr, path::Path, sync::Arc};

use http::StatusCode;
use serde_json::Value;

use super::{Direction, InstallError, action::systemctl, config_file, kubelet::Kubelet, yurthub};
use crate::{
    api::{Resource, Scope},
    config::{Config, Setup, installed},
    store::{Store, Table},
    sys::{problems::Problems, tasks::Tasks},
    upstream::{Call, Credential, Direct, Link, LinkConfig},
};

const KUBEADM_KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";
const CREDENTIALS: [&str; 4] = ["kubeconfig", "bootstrap-mode", "bootstrap-file", "join-token"];

/// All that the components plan from. Taking it changes nothing.
pub struct Survey {
    pub direction: Direction,
    /// Its settings include those that were found.
    pub setup: Setup,
    /// What the hub runs with, or will. An uninstall goes on without.
    pub config: Option<Config>,
    /// To save for the hub, if it has no file of variables yet.
    pub proxy_variables: installed::Variables,
    /// `None` if it is to be left alone.
    pub kubelet: Option<Result<Kubelet, InstallError>>,
    /// Whether the hub's credential gets this Node from the cloud. `None` before it has enrolled.
    pub hub_access: Option<Result<(), InstallError>>,
    pub may_list_slices: bool,
    /// The way to the cloud that kubelet has without the hub.
    pub cloud_reader: Result<CloudReader, Arc<InstallError>>,
    /// Whether the Node is Ready, by that way.
    pub is_ready: Result<bool, InstallError>,
    /// This node's, as the cloud had them.
    pub pods: Option<Vec<Value>>,
    /// What the config file gives as it is now.
    pub earlier: Result<Config, Problems>,
    /// For an uninstall. `None` if no settings say that a hub was installed.
    pub own_paths: Option<Result<installed::OwnPaths, Problems>>,
    /// Whether an uninstall finds that `kubeadm reset` has taken the node out of its cluster.
    pub is_reset: bool,
    pub is_hub_active: bool,
    pub is_socket_active: bool,
    pub is_hub_enabled: bool,
    pub runs_yurthub: bool,
    hub_ports: BTreeSet<u16>,
}

/// Reads this node's objects straight from the cloud.
pub struct CloudReader {
    link: Arc<Link>,
    node: String,
}

impl CloudReader {
    fn of(config: &Config) -> Self {
        let link = LinkConfig {
            sets_clock: false,
            name: "the API server",
            addresses: config.servers.clone(),
            balancing: config.balancing,
            tls: config.credential.clone(),
            dialer: Arc::new(Direct),
            timing: config.timing,
        };
        let tasks = Tasks::default();
        let link = Link::start(link, &Arc::new(Table::load(&Store::forgetful(), "")), &tasks);
        tasks.spawn(Arc::clone(&config.credential).follow_plugin(link.watch()));
        Self { link, node: config.proxy.node.clone() }
    }

    /// `None` for a 404.
    async fn get(&self, uri: &str) -> Result<Option<Value>, InstallError> {
        // Nothing is known of the link yet, and it may be a slow one.
        if tokio::time::timeout(self.link.answer_deadline() * 5, self.link.until_up()).await.is_err() {
            let causes = self
                .link
                .report()
                .into_iter()
                .map(|server| format!("{}: {}", server.address, server.problem.unwrap_or_default()));
            return Err(InstallError::CloudUnreachable(causes.collect()));
        }
        let reply = self.link.call(&Credential::Node, Call::get(uri)).await?;
        match reply.status {
            StatusCode::OK => Ok(Some(reply.json()?)),
            StatusCode::NOT_FOUND => Ok(None),
            _ => Err(InstallError::CloudRefuses(reply.message())),
        }
    }

    /// Whether the Node is Ready.
    pub async fn is_ready(&self) -> Result<bool, InstallError> {
        let node = self.get(&Resource::nodes().path_of("", &self.node)).await?.unwrap_or_default();
        let mut conditions = crate::api::elements(&node["status"]["conditions"]);
        Ok(conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True"))
    }

    async fn pods(&self) -> Option<Vec<Value>> {
        let uri = Scope::all(Resource::pods()).with_field("spec.nodeName", &self.node).to_string();
        self.get(&uri).await.ok()??["items"].as_array().cloned()
    }

    /// One of this node's pods, or null.
    pub async fn pod(&self, namespace: &str, name: &str) -> Result<Value, InstallError> {
        Ok(self.get(&Resource::pods().path_of(namespace, name)).await?.unwrap_or_default())
    }

    /// kubelet's Lease, or null.
    pub async fn lease(&self) -> Result<Value, InstallError> {
        Ok(self.get(&Resource::leases().path_of("kube-node-lease", &self.node)).await?.unwrap_or_default())
    }
}

impl Survey {
    /// Looks at the node and the cloud.
    pub async fn take(direction: Direction, mut setup: Setup) -> Result<Self, Problems> {
        if !Path::new("/run/systemd/system").is_dir() {
            return Err(Problems::one(
                "systemd is not running here; run the hub as a static pod, or from your own init",
            ));
        }
        if direction == Direction::Uninstall {
            setup.kubelet_unit = Kubelet::redirected_unit().unwrap_or_default();
        }
        let kubelet = (!setup.kubelet_unit.is_empty()).then(|| Kubelet::find(&setup.kubelet_unit));
        let found = kubelet.as_ref().and_then(|kubelet| kubelet.as_ref().ok());
        let (saved, kubelets) = (installed::variables(), found.map(Kubelet::proxy_variables).unwrap_or_default());
        let own_kubeconfig = found.and_then(Kubelet::own_kubeconfig);
        if direction == Direction::Install && !has_credential(&setup) {
            let file = own_kubeconfig
                .clone()
                .or_else(|| Path::new(KUBEADM_KUBECONFIG).exists().then(|| KUBEADM_KUBECONFIG.into()));
            setup.settings.extend(file.map(|file| ("kubeconfig".into(), file)));
        }
        let config = match installed::read(&setup.settings, saved.as_ref().unwrap_or(&kubelets)) {
            Err(problems) if direction == Direction::Install => {
                return Err(problems.and(kubelet.and_then(Result::err)));
            }
            config => config.ok(),
        };
        let is_set_up =
            direction == Direction::Uninstall && (config.is_some() || Path::new(installed::CONFIG_FILE).exists());
        let own_paths = is_set_up.then(|| installed::own_paths(saved.as_ref().unwrap_or(&kubelets)));
        let is_stopped = matches!(kubelet, Some(Err(_)));
        let is_reset =
            direction == Direction::Uninstall && is_stopped && has_lost_kubeadms_kubeconfig(&setup.kubelet_unit);
        let has_credential = |config: &&Config| config.credential.is_complete() || config.credential.has_plugin();
        let as_hub = config.as_ref().filter(has_credential).map(CloudReader::of);
        let (mut hub_access, mut may_list_slices) = (None, true);
        if let Some(hub) = as_hub.as_ref().filter(|_| direction == Direction::Install) {
            let access = hub.is_ready().await.map(drop);
            let slices = Scope::all(Resource::endpoint_slices()).uri(&[("limit", "1")]);
            may_list_slices = access.is_err() || hub.get(&slices).await.is_ok();
            hub_access = Some(access);
        }
        let cloud_reader = match own_kubeconfig {
            Some(file) => {
                let name = config.as_ref().map(|config| ("node-name".into(), config.proxy.node.clone()));
                let own = Vec::from_iter([("kubeconfig".into(), file)].into_iter().chain(name));
                installed::read_alone(&own, &kubelets)
                    .map(|own| CloudReader::of(&own))
                    .map_err(InstallError::BadKubeconfig)
            }
            None => as_hub
                .filter(|_| direction == Direction::Install || yurthub::is_replaced())
                .ok_or(InstallError::NoKubeconfig),
        };
        let cloud_reader = cloud_reader.map_err(Arc::new);
        let is_ready = match &cloud_reader {
            Ok(_) if kubelet.is_none() || setup.force => Ok(true),
            Ok(cloud_reader) => cloud_reader.is_ready().await,
            Err(cause) => Err(Arc::clone(cause).into()),
        };
        let pods = match &cloud_reader {
            Ok(cloud_reader) if kubelet.is_some() && !setup.force && is_ready.is_ok() => cloud_reader.pods().await,
            _ => None,
        };
        let is = |access_check| systemctl(access_check).is_ok();
        let (is_hub_active, is_socket_active) = (is("is-active poolhub.service"), is("is-active poolhub.socket"));
        let runs_yurthub = is("is-active yurthub.service");
        let earlier = installed::read(&[], saved.as_ref().unwrap_or(&kubelets));
        let mut hub_ports =
            if is_hub_active || is_socket_active { present_ports(earlier.as_ref().ok()) } else { BTreeSet::new() };
        hub_ports.extend(yurthub::PORTS.iter().filter(|_| runs_yurthub));
        Ok(Self {
            direction,
            setup,
            config,
            proxy_variables: if saved.is_none() { kubelets } else { Default::default() },
            kubelet,
            hub_access,
            may_list_slices,
            cloud_reader,
            is_ready,
            pods,
            is_hub_active,
            is_hub_enabled: is("is-enabled poolhub.service") && is("is-enabled poolhub.socket"),
            runs_yurthub,
            earlier,
            own_paths,
            is_reset,
            is_socket_active,
            hub_ports,
        })
    }

    /// The files and directories that the hub's settings name, if those could be read.
    pub fn own_paths(&self) -> Option<&installed::OwnPaths> {
        self.own_paths.as_ref()?.as_ref().ok()
    }

    /// What is to be purged, if anything.
    pub fn purged(&self) -> Option<&installed::OwnPaths> {
        self.own_paths().filter(|_| self.setup.purge)
    }

    /// Whether the node has to be Ready afterwards.
    pub fn must_stay_ready(&self) -> bool {
        !self.setup.force && !self.is_reset
    }

    /// An earlier install may be between two starts.
    pub fn was_running(&self) -> bool {
        self.is_hub_active || self.is_socket_active
    }

    /// Whether a port that is taken is taken by an earlier install, or by the YurtHub that this replaces.
    pub fn hub_listens_on(&self, address: SocketAddr) -> bool {
        self.hub_ports.contains(&address.port())
    }
}

fn has_lost_kubeadms_kubeconfig(unit: &str) -> bool {
    let names_it = systemctl(&format!("cat {unit}")).is_ok_and(|text| text.contains(KUBEADM_KUBECONFIG));
    names_it && !Path::new(KUBEADM_KUBECONFIG).exists()
}

/// Given now, or in the config file. The package's file names kubeadm's kubeconfig, which may not exist.
fn has_credential(setup: &Setup) -> bool {
    let saved = config_file::parse(&fs::read_to_string(installed::CONFIG_FILE).unwrap_or_default());
    let is_saved =
        |name: &str| saved[name].as_str().is_some_and(|text| text != KUBEADM_KUBECONFIG || Path::new(text).exists());
    CREDENTIALS.iter().any(|name| is_saved(name) || setup.settings.iter().any(|(given, _)| given == name))
}

fn present_ports(config: Option<&Config>) -> BTreeSet<u16> {
    let own = config
        .iter()
        .flat_map(|config| config.node_listeners().into_iter().chain(config.pool_listeners()))
        .map(|address| address.port());
    let sockets = systemctl("show --value --property=Listen poolhub.socket").unwrap_or_default();
    own.chain(sockets.split_whitespace().filter_map(|word| word.parse().ok()).map(|address: SocketAddr| address.port()))
        .collect()
}
