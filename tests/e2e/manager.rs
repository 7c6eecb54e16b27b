//! poolhub-manager. `tests/sites/manager.rs` has it with real kubelets.

mod chart;
mod deltas;
mod evictions;
mod tunnel;
