//! From flags, variables and files to a configuration that is known to be usable.
//!
//! A flag, a `POOLHUB_*` variable and a key of the config file are three spellings of one setting. Each setting is a
//! field of a struct that derives [`clap::Args`]. Those of the cache and the proxy are the parts' own settings, in
//! `cache/config.rs` and `proxy/config.rs`. Flags that must be checked against each other or the disk are in the files here.

mod catalogue;
mod cloud;
mod command_line;
mod commands;
mod etcd;
mod flag;
mod general;
mod help;
mod hub;
pub mod installed;
mod manager;
mod pods;
mod pool;
mod proxy;
mod read;
mod settings;
mod store;
#[cfg(test)]
mod tests;

pub use commands::{CacheAction, Command, Operation, Setup, StoreLocation};
pub use hub::Config;
pub use read::{Stop, read};
