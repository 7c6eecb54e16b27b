//! The unprivileged tier: hubs against a real kube-apiserver and etcd, with real kubectl.

#[path = "../lab/mod.rs"]
mod lab;

mod callers;
mod collections;
mod coordinator;
mod daemon;
mod faults;
mod health;
mod offline;
mod pool;
