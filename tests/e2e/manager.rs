//! poolhub-manager. `tests/sites/manager.rs` has it with real kubelets.

mod chart;
mod evictions;
mod tunnel;
