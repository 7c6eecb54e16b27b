//! The unprivileged tier: hubs against a real kube-apiserver and etcd, with real kubectl.

#[path = "../lab/mod.rs"]
mod lab;

mod apis;
mod backends;
mod bad_links;
mod callers;
mod clients;
mod collections;
mod convergence;
mod coordinator;
mod crashes;
mod daemon;
mod differential;
mod doubtful;
mod drop_in;
mod endpoints;
mod enrolment;
mod faults;
mod filters;
mod formats;
mod health;
mod informers;
mod model;
mod monitoring;
mod offline;
mod operator;
mod over_time;
mod overload;
mod pool;
mod relay;
mod resuming;
mod retention;
mod site;
mod upgrade;
