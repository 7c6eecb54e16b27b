//! The settings that the hub has under systemd: its config file, and its file of variables.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use super::{Config, Stop, settings::Settings};
use crate::store::{StoreConfig, StoreKey};

/// Commands read it too, unless they are given another.
pub const CONFIG_FILE: &str = "/etc/poolhub/poolhub.yaml";
pub const VARIABLES_FILE: &str = "/etc/default/poolhub";

pub type Variables = BTreeMap<String, String>;

/// The plain lines of it: `NAME=value`, quoted or not.
pub fn variables() -> Option<Variables> {
    let text = fs::read_to_string(VARIABLES_FILE).ok()?;
    let pairs = text.lines().filter_map(|line| line.split_once('='));
    Some(pairs.map(|(name, value)| (name.trim().into(), value.trim().trim_matches(['"', '\'']).into())).collect())
}

/// What the hub would run with, if these settings were put over its config file.
pub fn read(settings: &[(&str, String)], variables: &Variables) -> Result<Config, Vec<String>> {
    let file = Path::new(CONFIG_FILE).exists().then(|| ("config", CONFIG_FILE.into()));
    read_alone(&Vec::from_iter(file.into_iter().chain(settings.iter().cloned())), variables)
}

pub fn read_alone(settings: &[(&str, String)], variables: &Variables) -> Result<Config, Vec<String>> {
    let flags = settings.iter().map(|(name, value)| format!("--{name}={value}"));
    let arguments = ["poolhub".into()].into_iter().chain(flags).map(Into::into);
    super::read(arguments, |name| variables.get(name).map(Into::into)).map_err(Stop::problems)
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
pub fn own_paths(variables: &Variables) -> Result<OwnPaths, Vec<String>> {
    let gather = |flags: &[&str]| {
        let file = Path::new(CONFIG_FILE).exists().then(|| format!("--config={CONFIG_FILE}"));
        let arguments = ["poolhub"].into_iter().chain(file.as_deref()).chain(flags.iter().copied());
        let variable = |name: &str| variables.get(name).map(Into::into);
        Settings::gather(arguments.map(Into::into), variable).map_err(Stop::problems)
    };
    let is_key_given = gather(&[])?.path("store-key-file").is_some();
    let mut s = gather(&["--store-key-file=", "--disk-free-floor=auto"])?;
    let root = super::directory(&mut s, "root-dir");
    let store = super::store(&mut s, root.as_deref(), &|_| None);
    // An unknown key counts too: it may be a misspelling of one of these.
    let Some((root, store)) = root.zip(store).filter(|_| s.problems.is_empty()) else {
        return Err(s.problems);
    };
    let key = match &store.key {
        StoreKey::File(file) if !is_key_given => Some(file.clone()),
        _ => None,
    };
    let proxy = super::socket(&mut s, "bind-proxy-address", "proxy-port");
    let link = super::pods::listener(&mut s, Some(""), Some(&root), proxy).and_then(|pods| pods.link);
    Ok(OwnPaths { root, store, key, link })
}
