//! The settings for what is cached, and for how long.

use std::time::Duration;

use clap::Args;

use super::values::{self, Parsed, ValueError};
use crate::{
    api::Resource,
    cache::{CacheConfig, Rule, Sharing},
};

/// The cache's rules, timers and budget.
#[derive(Args)]
#[command(next_help_heading = "Cache")]
pub struct CacheFlags {
    /// What to forward only: resource=NAME[.GROUP], namespace=NAME, caller=USER, joined by &
    #[arg(long, value_name = "RULE")]
    never_cache: Vec<Rule>,
    /// Shared resources, beside Services and EndpointSlices
    #[arg(long, value_name = "GROUP/VERSION/RESOURCE", value_parser = pool_scoped)]
    pool_scope_resources: Vec<Resource>,
    /// Budget for all that is cached; what pods need to restart is kept beyond it
    #[arg(long, value_name = "BYTES", default_value = "1Gi", value_parser = values::bytes)]
    cache_max_bytes: usize,
    /// The share of it that one caller other than the node has; past that, the caller is proxied uncached
    #[arg(long, value_name = "BYTES", default_value = "64Mi", value_parser = values::bytes)]
    caller_max_bytes: usize,
    /// What no pod needs is collected when it has been unused for this long
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = values::duration)]
    cache_unused_for: Duration,
    /// Time between collections; 0 means 60
    #[arg(long, value_name = "MINUTES", default_value = "120", value_parser = values::number(0..=100_000))]
    gc_frequency: u32,
    /// How often what pods need, and no watch covers, is compared with the cloud
    #[arg(long, value_name = "DURATION", default_value = "8m", value_parser = at_least_5s)]
    cache_refresh_period: Duration,
    /// The hub's own watches last about this long before they are renewed
    #[arg(long, value_name = "DURATION", default_value = "20m", value_parser = at_least_5s)]
    upstream_watch_timeout: Duration,
}

impl CacheFlags {
    /// With `only_shared`, only pool-scoped resources are held.
    pub fn resolve(self, namespace: &str, only_shared: bool) -> CacheConfig {
        let mut pool_scoped = self.pool_scope_resources;
        pool_scoped.extend([Resource::services(), Resource::endpoint_slices()]);
        pool_scoped.sort();
        pool_scoped.dedup();
        CacheConfig {
            sharing: Sharing { pool_scoped, never_cache: self.never_cache },
            only_shared,
            namespace: namespace.into(),
            refresh_period: self.cache_refresh_period,
            watch_timeout: self.upstream_watch_timeout,
            unused_for: self.cache_unused_for,
            gc_period: Duration::from_secs(60) * if self.gc_frequency == 0 { 60 } else { self.gc_frequency },
            max_bytes: self.cache_max_bytes,
            caller_bytes: self.caller_max_bytes,
        }
    }
}

fn pool_scoped(text: &str) -> Parsed<Resource> {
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
