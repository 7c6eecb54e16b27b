//! Tells every hub, through the live settings, that there is a manager, what it offers, and where.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use kube::api::DynamicObject;
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::{
    Flags,
    cluster::{CallError, Cluster, if_found},
    mirror::Mirror,
    tunnel::Trust,
};
use crate::{
    api::{
        Resource, Scope,
        fleet::{DELTAS_KEY, FILTER_KEY, REPORTS_KEY, TUNNEL_ADDRESS_KEY, TUNNEL_CA_KEY, TUNNEL_KEY},
    },
    cache::SETTINGS_CONFIG_MAP,
    sys::retries::Retry,
};

const KEYS: [&str; 6] = [REPORTS_KEY, TUNNEL_ADDRESS_KEY, TUNNEL_CA_KEY, TUNNEL_KEY, DELTAS_KEY, FILTER_KEY];
/// Each write reaches every hub, so two writers that disagree must not take turns quickly.
const PAUSE: Duration = Duration::from_secs(5);
/// For a change of the tunnel's CA.
const REVIEW: Duration = Duration::from_secs(10);

/// The manager's own keys that have a value.
type Data = BTreeMap<&'static str, String>;

/// That of ConfigMaps.
pub fn resource() -> Resource {
    Resource::new("", "v1", "configmaps")
}

/// What the hubs are to be told.
pub struct Wanted {
    namespace: String,
    /// The keys that only the flags decide.
    fixed: Data,
    tunnel: Option<(String, Arc<Trust>)>,
}

impl Wanted {
    /// `trust` is there if the tunnel is on.
    pub fn of(flags: &Flags, trust: Option<Arc<Trust>>) -> Self {
        let tunnel = flags.tunnel_addr.as_ref().map(ToString::to_string).zip(trust);
        let has_readers = flags.evictions || flags.fleet_view || (tunnel.is_some() && flags.tunnel);
        let resources = Vec::from_iter(flags.delta_resources().iter().map(ToString::to_string)).join(",");
        let fixed = [
            has_readers.then(|| (REPORTS_KEY, "true".into())),
            (tunnel.is_some() && !flags.tunnel).then(|| (TUNNEL_KEY, "false".into())),
            flags.deltas.then_some((DELTAS_KEY, resources)),
            flags.filter_topology.then(|| (FILTER_KEY, "true".into())),
        ];
        Self { namespace: flags.namespace.clone(), fixed: fixed.into_iter().flatten().collect(), tunnel }
    }

    fn data(&self) -> Data {
        let mut data = self.fixed.clone();
        if let Some((address, trust)) = &self.tunnel {
            data.extend([(TUNNEL_ADDRESS_KEY, address.clone()), (TUNNEL_CA_KEY, trust.authority())]);
        }
        data
    }
}

fn own_keys(config_map: &DynamicObject) -> Option<Data> {
    Some(KEYS.iter().filter_map(|key| Some((*key, config_map.data["data"][key].as_str()?.into()))).collect())
}

/// Runs for as long as this manager leads. The ConfigMap's other keys are the operator's.
pub async fn publish(cluster: Cluster, wanted: Wanted) {
    let (mirror, retry) = (Arc::<Mirror<Data>>::default(), Retry::default());
    let watch = cluster.watch(&Scope::named(resource(), &wanted.namespace, SETTINGS_CONFIG_MAP));
    let keep_written = async {
        let mut changes = mirror.changes();
        mirror.until_listed().await;
        loop {
            changes.mark_unchanged();
            let (held, data) = (mirror.views().values().next().cloned(), wanted.data());
            if held.as_ref().unwrap_or(&Data::new()) == &data {
                retry.succeeded();
                let _ = timeout(REVIEW, changes.changed()).await;
                continue;
            }
            let written = match held {
                Some(_) => set_keys(&cluster, &wanted.namespace, &data).await,
                None => create(&cluster, &wanted.namespace, &data).await,
            };
            retry.check(format_args!("write the manager's keys to {SETTINGS_CONFIG_MAP}"), written);
            sleep(PAUSE).await;
        }
    };
    tokio::join!(Box::pin(Arc::clone(&mirror).follow(watch, own_keys)), Box::pin(keep_written));
}

/// By an apply, since the right to create can then be given for this one name.
async fn create(cluster: &Cluster, namespace: &str, data: &Data) -> Result<(), CallError> {
    let object =
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": SETTINGS_CONFIG_MAP}, "data": data});
    cluster.apply(&resource().path_of(namespace, SETTINGS_CONFIG_MAP), object.to_string()).await.map(drop)
}

async fn set_keys(cluster: &Cluster, namespace: &str, data: &Data) -> Result<(), CallError> {
    let patch = json!({"data": BTreeMap::from(KEYS.map(|key| (key, data.get(key))))});
    if_found(cluster.patch(&resource().path_of(namespace, SETTINGS_CONFIG_MAP), &patch).await).map(drop)
}

/// Hubs then close their tunnels, and take their reports away.
pub async fn withdraw(cluster: &Cluster, namespace: &str) -> Result<(), CallError> {
    set_keys(cluster, namespace, &Data::new()).await
}
