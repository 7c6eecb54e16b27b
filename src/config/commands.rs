//! The commands beside the daemon: what each takes, and what it is asked to do.

use std::{ffi::OsString, net::SocketAddr, time::Duration};

use super::{Stop, help, settings::Settings, socket, values};
use crate::{pool::LONGEST_LIFE, store::StoreConfig, sys::logs};

pub struct Spec {
    pub name: &'static str,
    /// What may follow the name: the choices for the first word, and what comes after it.
    pub words: (&'static [&'static str], &'static str),
    pub about: &'static str,
    /// The settings that it reads, separated by spaces; `*` for all.
    pub settings: &'static str,
}

const HUB: &str = "config bind-address serve-port";
const STORE: &str = "config bind-address serve-port root-dir disk-cache-path store-key-file";
const NONE: (&[&str], &str) = (&[], "");

#[rustfmt::skip]
pub const COMMANDS: &[Spec] = &[
    Spec { name: "install", words: NONE, settings: "*", about: "Run the hub under systemd and point kubelet at it. Settings given here are saved" },
    Spec { name: "uninstall", words: NONE, settings: "", about: "Point kubelet back at the cloud and stop the hub" },
    Spec { name: "status", words: NONE, settings: HUB, about: "Show the running hub's state" },
    Spec { name: "doctor", words: NONE, settings: "config bind-address serve-port root-dir disk-cache-path store-key-file site-registries",
           about: "Say whether every pod would restart if the node rebooted offline now" },
    Spec { name: "cache", words: (&["ls", "get", "rm", "verify"], "ls [TEXT] | get ID [NAME] | rm ID... | verify"), settings: STORE,
           about: "List, show, remove or verify what is on disk, with the hub running or not" },
    Spec { name: "log-level", words: (&["error", "warn", "info", "debug"], ""), settings: HUB, about: "Show or set the running hub's log level" },
    Spec { name: "kubeconfig", words: NONE, settings: "config bind-address serve-port valid-for", about: "Print a read-only kubeconfig for the pool's coordinator" },
    Spec { name: "coordinator", words: NONE, settings: "*", about: "Run only a pool's coordinator" },
    Spec { name: "completions", words: (&["bash", "zsh", "fish"], ""), settings: "", about: "Print completions for a shell" },
    Spec { name: "man", words: NONE, settings: "", about: "Print the manual page" },
];

pub enum Command {
    Operate { hub: SocketAddr, json: bool, operation: Operation },
    Install(Setup),
    Uninstall(Setup),
}

pub enum Operation {
    Status { watch: bool },
    LogLevel(Option<String>),
    Kubeconfig { valid_for: Duration },
    Cache(StoreLocation, CacheAction),
    Doctor { place: StoreLocation, site_registries: Vec<String> },
}

pub enum CacheAction {
    List(String),
    Get(String, Option<String>),
    Remove(Vec<String>),
    Verify,
}

pub struct StoreLocation {
    pub store: StoreConfig,
    /// Whether the directory and the key were named. Otherwise a running hub knows better.
    pub is_given: [bool; 2],
}

pub struct Setup {
    /// The hub's settings that were given to the command, with absolute paths.
    pub settings: Vec<(&'static str, String)>,
    /// Empty to leave kubelet alone.
    pub kubelet_unit: String,
    pub ready_for: Duration,
    pub dry_run: bool,
    pub force: bool,
    pub purge: bool,
}

/// `None` once a problem has been recorded.
pub(super) fn resolve(s: &mut Settings, spec: &Spec, variable: &impl Fn(&str) -> Option<OsString>) -> Option<Stop> {
    let words = std::mem::take(&mut s.words);
    let operation = match (spec.name, &Vec::from_iter(words.iter().map(String::as_str))[..]) {
        ("install", []) => return setup(s).map(|setup| Stop::Command(Command::Install(setup).into())),
        ("uninstall", []) => return setup(s).map(|setup| Stop::Command(Command::Uninstall(setup).into())),
        ("completions", [shell]) if spec.words.0.contains(shell) => return help::completions(shell).map(Stop::Print),
        ("man", []) => return Some(Stop::Print(help::manual())),
        ("status", []) => Operation::Status { watch: s.parse("watch", values::switch)? },
        ("log-level", []) => Operation::LogLevel(None),
        ("log-level", [level]) if logs::LEVELS.iter().any(|(name, _)| name == level) => {
            Operation::LogLevel(Some((*level).into()))
        }
        ("kubeconfig", []) => {
            let valid_for = s.parse("valid-for", values::duration)?;
            if !(Duration::from_secs(1)..=LONGEST_LIFE).contains(&valid_for) {
                s.problem("valid-for", "must be from 1s to 24h");
            }
            Operation::Kubeconfig { valid_for }
        }
        ("doctor", []) => Operation::Doctor {
            site_registries: s.list("site-registries", |host| Ok(host.into())),
            place: place(s, variable)?,
        },
        ("cache", words) if let Some(action) = cache_action(words) => Operation::Cache(place(s, variable)?, action),
        _ => {
            s.problems.push(format!("usage: poolhub {}", help::usage(spec)));
            return None;
        }
    };
    let json = s.parse("output", values::one_of(&[("text", false), ("json", true)]));
    Some(Stop::Command(
        Command::Operate { hub: socket(s, "bind-address", "serve-port")?, json: json?, operation }.into(),
    ))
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

fn place(s: &mut Settings, variable: &impl Fn(&str) -> Option<OsString>) -> Option<StoreLocation> {
    let is_given = |names: &[&str]| names.iter().any(|name| s.origin(name).is_some());
    let is_given = [is_given(&["disk-cache-path"]), is_given(&["root-dir", "store-key-file"])];
    let root = super::directory(s, "root-dir");
    Some(StoreLocation { store: super::store(s, root.as_deref(), variable)?, is_given })
}

fn setup(s: &mut Settings) -> Option<Setup> {
    let [dry_run, force, purge] = ["dry-run", "force", "purge"].map(|name| s.parse(name, values::switch));
    let kubelet_unit = s.parse("kubelet-unit", |unit| match unit.trim_end_matches(".service") {
        "" => Ok(String::new()),
        name if !name.starts_with(['-', '.'])
            && name.bytes().all(|c| c.is_ascii_alphanumeric() || b"-_.@:".contains(&c)) =>
        {
            Ok(format!("{name}.service"))
        }
        _ => Err("expected the name of a systemd service".into()),
    });
    let ready_for = s.parse("ready-for", values::duration);
    Some(Setup {
        settings: s.to_save(),
        kubelet_unit: kubelet_unit?,
        ready_for: ready_for?,
        dry_run: dry_run?,
        force: force?,
        purge: purge?,
    })
}
