//! The settings that the hub has under systemd: its config file, and its file of variables.

use std::{collections::BTreeMap, fs, path::Path};

use super::{Config, Stop};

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
