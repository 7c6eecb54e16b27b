//! Real nodes with add-ons. Run it with `scripts/test add-ons`, which gives each test namespaces of its own.

mod doctor;
mod install;
mod leaders;
mod manager;
mod manifests;
mod outage;
mod tunnel;
