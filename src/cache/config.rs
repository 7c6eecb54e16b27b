//! The settings for what is cached, and for how long.

use std::time::Duration;

use clap::Args;

use super::Rule;
use crate::{
    api::Resource,
    values::{self, Parsed, ValueError},
};

/// The settings that a reload may change. `yurt-hub-cfg` adds to both.
#[derive(Clone, Args)]
pub struct Sharing {
    /// What to forward only: resource=NAME[.GROUP], namespace=NAME, caller=USER, joined by &
    #[arg(long, value_name = "RULE")]
    pub never_cache: Vec<Rule>,
    /// Shared resources, beside Services and EndpointSlices
    #[arg(long = "pool-scope-resources", value_name = "GROUP/VERSION/RESOURCE", value_parser = pool_scoped)]
    pub pool_scoped: Vec<Resource>,
}

/// What the cache holds, how much, and for how long. A field is a flag unless it is skipped.
#[derive(Args)]
#[command(next_help_heading = "Cache")]
pub struct CacheConfig {
    #[command(flatten)]
    pub sharing: Sharing,
    /// Budget for all that is cached; what pods need to restart is kept beyond it
    #[arg(long = "cache-max-bytes", value_name = "BYTES", default_value = "1Gi", value_parser = values::bytes)]
    pub max_bytes: usize,
    /// The share of it that one caller other than the node has; past that, the caller is proxied uncached
    #[arg(long = "caller-max-bytes", value_name = "BYTES", default_value = "64Mi", value_parser = values::bytes)]
    pub caller_bytes: usize,
    /// What no pod needs is collected when it has been unused for this long
    #[arg(long = "cache-unused-for", value_name = "DURATION", default_value = "24h", value_parser = values::duration)]
    pub unused_for: Duration,
    /// Time between collections; 0 means 60
    #[arg(long = "gc-frequency", value_name = "MINUTES", default_value = "120", value_parser = gc_period)]
    pub gc_period: Duration,
    /// How often what pods need, and no watch covers, is compared with the cloud
    #[arg(long = "cache-refresh-period", value_name = "DURATION", default_value = "8m", value_parser = at_least_5s)]
    pub refresh_period: Duration,
    /// The hub's own watches last about this long before they are renewed
    #[arg(long = "upstream-watch-timeout", value_name = "DURATION", default_value = "20m", value_parser = at_least_5s)]
    pub watch_timeout: Duration,
    /// Whether only pool-scoped resources are held for clients, as in cloud mode.
    #[arg(skip)]
    pub only_shared: bool,
    /// Of the ConfigMap with live settings.
    #[arg(skip)]
    pub namespace: String,
    /// Its feeds list at once after a reconnect, and not in their turn.
    #[arg(skip)]
    pub is_urgent: bool,
}

impl CacheConfig {
    /// For poolhub-manager, which holds only what it pins.
    pub fn of_the_manager() -> Self {
        let hour = Duration::from_secs(3600);
        Self {
            sharing: Sharing { pool_scoped: Vec::new(), never_cache: Vec::new() },
            max_bytes: usize::MAX,
            caller_bytes: usize::MAX,
            unused_for: hour,
            gc_period: hour,
            refresh_period: hour,
            watch_timeout: hour / 3,
            only_shared: true,
            namespace: String::new(),
            is_urgent: true,
        }
    }

    /// Adds what its own flags do not give.
    pub fn completed(mut self, namespace: &str, only_shared: bool) -> Self {
        let pool_scoped = &mut self.sharing.pool_scoped;
        pool_scoped.extend([Resource::services(), Resource::endpoint_slices()]);
        pool_scoped.sort();
        pool_scoped.dedup();
        Self { namespace: namespace.into(), only_shared, ..self }
    }
}

fn gc_period(text: &str) -> Parsed<Duration> {
    let minutes = values::number(0..=100_000)(text)?;
    Ok(Duration::from_secs(60) * if minutes == 0 { 60 } else { minutes })
}

/// Reads a resource that a pool may share.
pub fn pool_scoped(text: &str) -> Parsed<Resource> {
    let resource: Resource = text.parse()?;
    if !resource.may_be_pool_scoped() {
        return Err(ValueError::Unsupported("Secrets, Pods, Nodes and Leases cannot be pool-scoped"));
    }
    Ok(resource)
}

fn at_least_5s(text: &str) -> Parsed<Duration> {
    let duration = values::duration(text)?;
    if duration < Duration::from_secs(5) { Err(ValueError::Expected("5s or more")) } else { Ok(duration) }
}
