//! The list of every command and every group of flags.

use clap::{Arg, ArgAction, Args, Command};

use super::{
    cloud::{CloudFlags, EnrolmentFlags},
    commands::{
        DoctorFlags, DryRunOption, InstallOptions, KubeconfigFlags, OutputOption, ReadyOption, UninstallOptions,
        WatchOption,
    },
    etcd::EtcdFlags,
    flag::{Flag, Group, Kind},
    general::{FileFlag, GeneralFlags},
    manager::ManagerFlags,
    pods::{FilterFlags, PodFlags},
    pool::{ElectionFlags, PoolFlags},
    proxy::{ManagementFlags, ProxyFlags},
    store::StoreFlags,
};
use crate::{cache::CacheConfig, proxy::ProxyConfig};

/// In the order of the help.
const SETTINGS: &[Group] = &[
    FileFlag::augment_args,
    GeneralFlags::augment_args,
    CloudFlags::augment_args,
    EnrolmentFlags::augment_args,
    PoolFlags::augment_args,
    ElectionFlags::augment_args,
    EtcdFlags::augment_args,
    ManagerFlags::augment_args,
    StoreFlags::augment_args,
    CacheConfig::augment_args,
    ProxyFlags::augment_args,
    ProxyConfig::augment_args,
    ManagementFlags::augment_args,
    PodFlags::augment_args,
    FilterFlags::augment_args,
    DoctorFlags::augment_args,
    KubeconfigFlags::augment_args,
];

/// YurtHub's and klog's flags that have no meaning here.
const IGNORED_SWITCHES: &str =
    "enable-iptables profiling add-dir-header alsologtostderr logtostderr one-output skip-headers skip-log-headers";
const IGNORED_WITH_VALUES: &str = "heartbeat-failed-retry kubelet-health-grace-period log-backtrace-at log-dir log-file \
                                   log-file-max-size log-flush-frequency stderrthreshold vmodule logging-format";

/// A command, or the hub itself.
pub struct Spec {
    /// Empty for the hub.
    pub name: &'static str,
    pub about: &'static str,
    /// The choices for the word that follows the name.
    pub choices: &'static [&'static str],
    /// Its forms, if more may follow that word.
    pub forms: &'static str,
    pub options: &'static [Group],
    /// The settings that it reads. It accepts the others too, so that it can be given the hub's whole line.
    pub settings: &'static [Group],
    /// Whether it reads the installed hub's config file when it is given none.
    pub reads_installed: bool,
}

const PLAIN: Spec =
    Spec { name: "", about: "", choices: &[], forms: "", options: &[], settings: &[], reads_installed: false };
const ASKS_THE_HUB: Spec =
    Spec { settings: &[FileFlag::augment_args, ManagementFlags::augment_args], reads_installed: true, ..PLAIN };

/// `poolhub` without a command.
pub const HUB: Spec = Spec { options: &[DryRunOption::augment_args], settings: SETTINGS, ..PLAIN };

/// In the order of the help.
pub const COMMANDS: &[Spec] = &[
    Spec {
        name: "install",
        about: "Run the hub under systemd and point kubelet at it. Settings given here are saved",
        options: &[DryRunOption::augment_args, InstallOptions::augment_args, ReadyOption::augment_args],
        ..HUB
    },
    Spec {
        name: "uninstall",
        about: "Point kubelet back at the cloud and stop the hub",
        options: &[DryRunOption::augment_args, ReadyOption::augment_args, UninstallOptions::augment_args],
        ..PLAIN
    },
    Spec {
        name: "status",
        about: "Show the running hub's state",
        options: &[WatchOption::augment_args, OutputOption::augment_args],
        ..ASKS_THE_HUB
    },
    Spec {
        name: "doctor",
        about: "Say whether every pod would restart if the node rebooted offline now",
        options: &[OutputOption::augment_args],
        settings: &[
            FileFlag::augment_args,
            ManagementFlags::augment_args,
            StoreFlags::augment_args,
            DoctorFlags::augment_args,
        ],
        ..ASKS_THE_HUB
    },
    Spec {
        name: "cache",
        about: "List, show, remove or verify what is on disk, with the hub running or not",
        choices: &["ls", "get", "rm", "verify"],
        forms: "ls [TEXT] | get ID [NAME] | rm ID... | verify",
        options: &[OutputOption::augment_args],
        settings: &[FileFlag::augment_args, ManagementFlags::augment_args, StoreFlags::augment_args],
        ..ASKS_THE_HUB
    },
    Spec {
        name: "log-level",
        about: "Show or set the running hub's log level",
        choices: &["error", "warn", "info", "debug"],
        ..ASKS_THE_HUB
    },
    Spec {
        name: "kubeconfig",
        about: "Print a kubeconfig with which kubectl sees the site, without the cloud",
        settings: &[FileFlag::augment_args, ManagementFlags::augment_args, KubeconfigFlags::augment_args],
        ..ASKS_THE_HUB
    },
    Spec { name: "coordinator", about: "Run only a pool's coordinator", ..HUB },
    Spec { name: "completions", about: "Print completions for a shell", choices: &["bash", "zsh", "fish"], ..PLAIN },
    Spec { name: "man", about: "Print the manual page", ..PLAIN },
];

fn ignored(command: Command) -> Command {
    let named = |name: &'static str| Arg::new(name).long(name);
    let switches = IGNORED_SWITCHES.split(' ').map(|name| named(name).action(ArgAction::SetTrue));
    command.args(switches).args(IGNORED_WITH_VALUES.split(' ').map(named))
}

/// Every flag, once.
pub fn flags() -> Vec<Flag> {
    let mut flags = Flag::all_of(SETTINGS, Kind::Setting);
    for option in COMMANDS.iter().flat_map(|spec| Flag::all_of(spec.options, Kind::Option)) {
        if Flag::find(&flags, option.name()).is_none() {
            flags.push(option);
        }
    }
    flags.extend(Flag::all_of(&[ignored], Kind::Ignored));
    flags
}
