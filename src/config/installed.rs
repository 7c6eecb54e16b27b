//! The settings that the hub has under systemd: its config file, and its file of variables.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

pub use super::read::CONFIG_FILE;
use super::{
    hub::Config,
    pods::PodFlags,
    read::{self, Stop},
    store::StoreFlags,
};
use crate::{
    store::{StoreConfig, StoreKey},
    sys::problems::Problems,
};

/// The unit's `EnvironmentFile`.
pub const VARIABLES_FILE: &str = "/etc/default/poolhub";

/// Environment variables by name.
pub type Variables = BTreeMap<String, String>;

/// The plain lines of it: `NAME=value`, quoted or not.
pub fn variables() -> Option<Variables> {
    let text = fs::read_to_string(VARIABLES_FILE).ok()?;
    let pairs = text.lines().filter_map(|line| line.split_once('='));
    Some(pairs.map(|(name, value)| (name.trim().into(), value.trim().trim_matches(['"', '\'']).into())).collect())
}

/// What the hub would run with, if these settings were put over its config file.
pub fn read(settings: &[(String, String)], variables: &Variables) -> Result<Config, Problems> {
    let file = Path::new(CONFIG_FILE).exists().then(|| ("config".into(), CONFIG_FILE.into()));
    read_alone(&Vec::from_iter(file.into_iter().chain(settings.iter().cloned())), variables)
}

/// What these flags and variables give by themselves.
pub fn read_alone(settings: &[(String, String)], variables: &Variables) -> Result<Config, Problems> {
    let flags = settings.iter().map(|(name, value)| format!("--{name}={value}"));
    let arguments = ["poolhub".into()].into_iter().chain(flags).map(Into::into);
    read::read(arguments, &|name| variables.get(name).map(Into::into)).map_err(Stop::problems)
}

/// Where the hub keeps what it has made.
pub struct OwnPaths {
    pub root: PathBuf,
    pub store: StoreConfig,
    /// The store's key, unless that is its user's file.
    pub key: Option<PathBuf>,
    /// The name of the pods' link.
    pub link: Option<String>,
}

/// Opens no file that the settings name, so it works when the node's credential is gone.
pub fn own_paths(variables: &Variables) -> Result<OwnPaths, Problems> {
    let file = Path::new(CONFIG_FILE).exists().then(|| format!("--config={CONFIG_FILE}"));
    let arguments = ["poolhub", "--disk-free-floor=auto"].into_iter().chain(file.as_deref()).map(Into::into);
    let (.., mut settings) =
        read::gather(arguments, &|name| variables.get(name).map(Into::into)).map_err(Stop::problems)?;
    let mut flags: StoreFlags = settings.parse();
    let is_key_given = flags.store_key_file.take().is_some();
    let store = flags.resolve(&mut settings, &|_| None);
    // An unknown key counts too: it may be a misspelling of one of these.
    if !settings.problems.is_empty() {
        return Err(Problems(settings.problems));
    }
    let key = match &store.key {
        StoreKey::File(file) if !is_key_given => Some(file.clone()),
        _ => None,
    };
    let link = settings.parse::<PodFlags>().link().filter(|_| settings.problems.is_empty());
    Ok(OwnPaths { root: flags.root_dir, store, key, link })
}
