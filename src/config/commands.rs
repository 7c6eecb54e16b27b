//! The commands beside the daemon: their own flags, and what each is asked to do.

use std::{net::SocketAddr, time::Duration};

use clap::Args;

use super::{
    proxy::ManagementFlags,
    settings::{Environment, Settings},
    store::StoreFlags,
};
use crate::{
    pool::LONGEST_LIFE,
    store::StoreConfig,
    sys::logs,
    values::{self, Format, Parsed, ValueError},
};

/// An option of the hub, the coordinator, `install` and `uninstall`.
#[derive(Args)]
pub struct DryRunOption {
    /// Check everything, and neither start nor change anything
    #[arg(long)]
    pub dry_run: bool,
}

/// An option of `install` and `uninstall`.
#[derive(Args)]
pub struct ReadyOption {
    /// How long the node must stay Ready, or all is rolled back
    #[arg(long, value_name = "DURATION", default_value = "20s", value_parser = values::duration)]
    ready_for: Duration,
}

/// The options of `install` alone.
#[derive(Args)]
pub struct InstallOptions {
    /// kubelet's systemd unit; empty to leave kubelet alone
    #[arg(long, value_name = "NAME", default_value = "kubelet.service", value_parser = unit_name)]
    kubelet_unit: String,
    /// Without asking, restart the pods that must restart once before they can start offline
    #[arg(long)]
    restart_pods: bool,
}

/// The options of `uninstall` alone.
#[derive(Args)]
pub struct UninstallOptions {
    /// Go on even if kubelet cannot reach the cloud by itself
    #[arg(long)]
    force: bool,
    /// Also remove the binary, the settings, the cache and the hub's own keys
    #[arg(long)]
    purge: bool,
}

/// An option of `status`.
#[derive(Args)]
pub struct WatchOption {
    /// Show it again every 2 s
    #[arg(long, short)]
    watch: bool,
}

/// An option of `status`, `doctor` and `cache`.
#[derive(Args)]
pub struct OutputOption {
    /// text or json
    #[arg(long, short, value_name = "FORMAT", default_value = "text", value_parser = values::format)]
    output: Format,
}

/// A setting that only `doctor` reads.
#[derive(Args)]
#[command(next_help_heading = "Commands' settings")]
pub struct DoctorFlags {
    /// Image registries that are reachable offline, for poolhub doctor
    #[arg(long, value_name = "HOST")]
    site_registries: Vec<String>,
}

/// A setting that only `kubeconfig` reads.
#[derive(Args)]
#[command(next_help_heading = "Commands' settings")]
pub struct KubeconfigFlags {
    /// How long the result of poolhub kubeconfig works
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = values::duration)]
    valid_for: Duration,
}

fn unit_name(text: &str) -> Parsed<String> {
    let is_allowed = |c: u8| c.is_ascii_alphanumeric() || b"-_.@:".contains(&c);
    match text.trim_end_matches(".service") {
        "" => Ok(String::new()),
        name if !name.starts_with(['-', '.']) && name.bytes().all(is_allowed) => Ok(format!("{name}.service")),
        _ => Err(ValueError::Expected("the name of a systemd service")),
    }
}

/// A command, with all that it needs to run.
pub enum Command {
    Operate { hub: SocketAddr, json: bool, operation: Operation },
    Install(Setup),
    Uninstall(Setup),
}

/// A command that looks at a hub, through its management port or on its disk.
pub enum Operation {
    Status { watch: bool },
    LogLevel(Option<String>),
    Kubeconfig { valid_for: Duration },
    Cache(StoreLocation, CacheAction),
    Doctor { place: StoreLocation, site_registries: Vec<String> },
}

/// What follows `poolhub cache`.
pub enum CacheAction {
    List(String),
    Get(String, Option<String>),
    Remove(Vec<String>),
    Verify,
}

/// Where the settings say that the store is. A running hub knows better what was not given.
pub struct StoreLocation {
    pub store: StoreConfig,
    pub is_directory_given: bool,
    pub is_key_given: bool,
}

/// What an install or an uninstall is asked to do.
pub struct Setup {
    /// The hub's settings that were given to the command, with absolute paths.
    pub settings: Vec<(String, String)>,
    /// Empty to leave kubelet alone.
    pub kubelet_unit: String,
    pub restart_pods: bool,
    pub ready_for: Duration,
    pub dry_run: bool,
    pub force: bool,
    pub purge: bool,
}

/// `None` if the words are not ones that this command takes.
pub fn resolve(settings: &mut Settings, name: &str, words: &[&str], environment: Environment) -> Option<Command> {
    let operation = match (name, words) {
        ("install", []) => return Some(Command::Install(setup(settings))),
        ("uninstall", []) => return Some(Command::Uninstall(setup(settings))),
        ("status", []) => Operation::Status { watch: settings.parse::<WatchOption>().watch },
        ("log-level", []) => Operation::LogLevel(None),
        ("log-level", [level]) if logs::LEVELS.iter().any(|(name, _)| name == level) => {
            Operation::LogLevel(Some((*level).into()))
        }
        ("kubeconfig", []) => {
            let KubeconfigFlags { valid_for } = settings.parse();
            if !(Duration::from_secs(1)..=LONGEST_LIFE).contains(&valid_for) {
                settings.problem("valid-for", "must be from 1s to 24h");
            }
            Operation::Kubeconfig { valid_for }
        }
        ("doctor", []) => {
            let DoctorFlags { site_registries } = settings.parse();
            Operation::Doctor { place: place(settings, environment), site_registries }
        }
        ("cache", words) => Operation::Cache(place(settings, environment), cache_action(words)?),
        _ => return None,
    };
    let json = settings.parse::<OutputOption>().output == Format::Json;
    Some(Command::Operate { hub: settings.parse::<ManagementFlags>().address(), json, operation })
}

fn cache_action(words: &[&str]) -> Option<CacheAction> {
    Some(match words {
        ["ls"] | ["ls", _] => CacheAction::List(words[1..].concat()),
        ["get", id] | ["get", id, _] => CacheAction::Get((*id).into(), words.get(2).map(|name| (*name).into())),
        ["rm", ids @ ..] if !ids.is_empty() => CacheAction::Remove(ids.iter().map(|id| (*id).into()).collect()),
        ["verify"] => CacheAction::Verify,
        _ => return None,
    })
}

fn place(settings: &mut Settings, environment: Environment) -> StoreLocation {
    StoreLocation {
        store: settings.parse::<StoreFlags>().resolve(settings, environment),
        is_directory_given: settings.given("disk-cache-path").is_some(),
        is_key_given: settings.given("root-dir").or(settings.given("store-key-file")).is_some(),
    }
}

fn setup(settings: &mut Settings) -> Setup {
    let DryRunOption { dry_run } = settings.parse();
    let ReadyOption { ready_for } = settings.parse();
    let InstallOptions { kubelet_unit, restart_pods } = settings.parse();
    let UninstallOptions { force, purge } = settings.parse();
    Setup { settings: settings.to_save(), kubelet_unit, restart_pods, ready_for, dry_run, force, purge }
}
