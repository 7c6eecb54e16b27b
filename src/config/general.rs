//! The settings that concern the hub as a whole.

use std::path::PathBuf;

use clap::Args;

use crate::{
    admin::Mode,
    sys::logs::LogConfig,
    values::{self, Format, Parsed, ValueError},
};

/// The flag that is read before all others.
#[derive(Args)]
#[command(next_help_heading = "General")]
pub struct FileFlag {
    /// YAML file of settings, keyed by flag name
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
}

/// The node, the mode and the logs.
#[derive(Args)]
#[command(next_help_heading = "General")]
pub struct GeneralFlags {
    /// This node's name; by default the one in its certificate
    #[arg(long, value_name = "NAME", value_parser = values::name)]
    pub node_name: Option<String>,
    /// edge, or cloud: nothing is stored, and only pool-scoped resources are held
    #[arg(long, value_name = "MODE", default_value = "edge", value_parser = working_mode)]
    pub working_mode: Mode,
    /// Namespace of the ConfigMap yurt-hub-cfg, which holds live settings
    #[arg(long, value_name = "NAME", default_value = "kube-system", value_parser = values::name)]
    pub namespace: String,
    /// Where the upgrade route replaces a static pod's manifest
    #[arg(long, value_name = "DIR", default_value = "/etc/kubernetes/manifests", value_parser = values::directory)]
    pub static_pod_path: PathBuf,
    /// text or json
    #[arg(long, value_name = "FORMAT", default_value = "text", value_parser = values::format)]
    log_format: Format,
    /// From 4 on, log each request and each retry
    #[arg(long, value_name = "LEVEL", default_value = "0", value_parser = values::number(0..=100))]
    v: u32,
    #[arg(long, hide = true, value_parser = |text: &str| no_local_mode::<String>(text))]
    host_control_plane_address: Option<String>,
}

impl GeneralFlags {
    /// The level and the format.
    pub fn logs(&self) -> LogConfig {
        LogConfig::new(self.v, self.log_format == Format::Json)
    }
}

fn no_local_mode<T>(_: &str) -> Parsed<T> {
    Err(ValueError::Unsupported(
        "poolhub has no local mode, in which YurtHub only keeps iptables rules; keep YurtHub on this node",
    ))
}

fn working_mode(text: &str) -> Parsed<Mode> {
    match text {
        "local" => no_local_mode(text),
        _ => values::one_of(&[("edge", Mode::Edge), ("cloud", Mode::Cloud)])(text),
    }
}
