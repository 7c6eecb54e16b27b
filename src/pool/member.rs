//! One hub's part in its pool: it follows a coordinator, stands for election, and mirrors while it leads.

pub mod client;
pub mod election;
pub mod elector;
pub mod liveness;
pub mod mirror;
pub mod peers;
pub mod readiness;
pub mod service;
pub mod upload;
