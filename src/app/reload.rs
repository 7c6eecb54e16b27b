//! Reads the settings again, and applies those that can change while the hub runs.

use std::collections::{BTreeMap, BTreeSet};

use tracing::{info, warn};

use crate::{
    admin::{Hub, Reloaded},
    config,
    sys::{logs, problems::Problems},
    upstream::Tls,
};

const LIVE: [&str; 8] = [
    "v",
    "never-cache",
    "pool-scope-resources",
    "max-requests-in-flight",
    "caller-max-requests",
    "caller-max-watches",
    // Only commands read these.
    "valid-for",
    "site-registries",
];

/// With any problem, nothing changes.
pub async fn reload(hub: &Hub, at_start: &BTreeMap<String, String>) {
    let read = || {
        config::read(std::env::args_os(), &|name| std::env::var_os(name)).map(Box::new).map_err(config::Stop::problems)
    };
    let config = match tokio::task::spawn_blocking(read).await.unwrap_or_else(|error| Err(error.into())) {
        Ok(config) => config,
        Err(Problems(problems)) => {
            problems.iter().for_each(|problem| warn!("keeping the old settings: {problem}"));
            hub.reloaded.lock().problems = problems;
            return;
        }
    };
    logs::set_level(config.logs.level);
    hub.live_settings.reconfigure(config.cache.sharing);
    hub.proxy.set_limits(config.proxy.limits);
    hub.enrolment.credential.reload().await;
    let names = BTreeSet::from_iter(at_start.keys().chain(config.texts.keys()));
    let differs = |name: &&String| !LIVE.contains(&name.as_str()) && at_start.get(*name) != config.texts.get(*name);
    let need_restart = Vec::from_iter(names.into_iter().filter(differs).cloned());
    if need_restart.is_empty() {
        info!("reloaded the settings");
    } else {
        warn!("reloaded the settings, but these change only at a restart: {}", need_restart.join(", "));
    }
    *hub.reloaded.lock() = Reloaded { problems: Vec::new(), need_restart };
}
