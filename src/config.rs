//! From flags, variables and files to a configuration that is known to be usable.
//!
//! A flag, a `POOLHUB_*` variable and a key of the config file are three spellings of one setting. Each setting is a
//! field of a struct that derives [`clap::Args`], in the file named for the part of the hub that it concerns.

mod cache;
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
mod pods;
mod pool;
mod proxy;
mod read;
mod settings;
mod store;
#[cfg(test)]
mod tests;
mod values;

pub use commands::{CacheAction, Command, Operation, Setup, StoreLocation};
pub use hub::Config;
pub use read::{Stop, read};
