//! The settings for what is kept on disk.

use std::path::{Path, PathBuf};

use clap::Args;

use super::settings::{Environment, Settings};
use crate::{
    store::{KEY_LENGTH, StoreConfig, StoreKey},
    values::{self, Parsed},
};

const KEY_FILE: &str = "poolhub-store.key";

/// Where the store and the certificates are.
#[derive(Args)]
#[command(next_help_heading = "Disk")]
pub struct StoreFlags {
    /// Where certificates and the store's encryption key are kept
    #[arg(long, value_name = "DIR", default_value = "/var/lib/yurthub", value_parser = values::directory)]
    pub root_dir: PathBuf,
    /// The store's encryption key; by default the systemd credential poolhub-store.key, else one that the hub makes
    #[arg(long, value_name = "FILE")]
    pub store_key_file: Option<PathBuf>,
    /// The store is in _internal/poolhub below this
    #[arg(long, value_name = "DIR", default_value = "/etc/kubernetes/cache/", value_parser = values::directory)]
    disk_cache_path: PathBuf,
    /// Nothing is written with less free; auto is 64Mi, or a twentieth of a smaller disk
    #[arg(long, value_name = "BYTES", default_value = "auto", value_parser = free_floor)]
    disk_free_floor: FreeFloor,
}

/// `None` for `auto`.
#[derive(Clone)]
struct FreeFloor(Option<u64>);

fn free_floor(text: &str) -> Parsed<FreeFloor> {
    Ok(FreeFloor(if text == "auto" { None } else { Some(values::bytes(text)? as u64) }))
}

impl StoreFlags {
    /// Reads the key, if one is given.
    pub fn resolve(&self, settings: &mut Settings, environment: Environment) -> StoreConfig {
        settings.check_directory("root-dir", &self.root_dir);
        settings.check_directory("disk-cache-path", &self.disk_cache_path);
        StoreConfig {
            // YurtHub ignores _internal, so a node can be rolled back to it.
            directory: self.disk_cache_path.join("_internal/poolhub"),
            key: self.given_key(settings, environment).unwrap_or_else(|| StoreKey::File(self.root_dir.join(KEY_FILE))),
            free_floor: self.disk_free_floor.0,
        }
    }

    fn given_key(&self, settings: &mut Settings, environment: Environment) -> Option<StoreKey> {
        let from_systemd = environment("CREDENTIALS_DIRECTORY").map(|directory| Path::new(&directory).join(KEY_FILE));
        let file = self.store_key_file.clone().or(from_systemd.filter(|file| file.exists()))?;
        let problem = match std::fs::read(&file) {
            Ok(secret) if secret.len() >= KEY_LENGTH => return Some(StoreKey::Given(secret.into())),
            Ok(_) => format!("{} is shorter than {KEY_LENGTH} bytes", file.display()),
            Err(error) => format!("cannot read {}: {error}", file.display()),
        };
        settings.problem("store-key-file", problem);
        None
    }
}
