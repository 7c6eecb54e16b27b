//! The proxy's settings. A field is a flag unless it is skipped.

use std::time::Duration;

use clap::Args;

use crate::values;

/// How many requests may be under way.
#[derive(Clone, Copy, Args)]
pub struct Limits {
    /// Requests under way, of all callers but the node; 0 for no limit
    #[arg(long = "max-requests-in-flight", value_name = "N", default_value = "250", value_parser = values::limit)]
    pub requests: usize,
    /// Requests under way, of one such caller
    #[arg(long = "caller-max-requests", value_name = "N", default_value = "64", value_parser = values::limit)]
    pub caller_requests: usize,
    /// Its watches, followed logs and execs
    #[arg(long = "caller-max-watches", value_name = "N", default_value = "2048", value_parser = values::limit)]
    pub caller_watches: usize,
}

/// The settings with which the proxy started. After a reload, only `Admission` has the limits in force.
#[derive(Args)]
#[command(next_help_heading = "Ports and callers")]
pub struct ProxyConfig {
    #[command(flatten)]
    pub limits: Limits,
    /// A watch without a timeout lasts once to twice this
    #[arg(long = "min-request-timeout", value_name = "DURATION", default_value = "30m", value_parser = values::duration)]
    pub default_watch_timeout: Duration,
    #[arg(skip)]
    pub node: String,
}
