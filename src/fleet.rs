//! A hub's part under poolhub-manager: its report, its end of the tunnel, and the way to the deltas. Each waits until a manager asks for it.

mod deltas;
pub mod idle;
mod pacing;
mod reporter;
mod streams;
mod tunnel;
mod upgrade;

pub use deltas::{Deltas, DeltasReport};
pub use reporter::Reporter;
pub use streams::{SESSION_WINDOW, STREAM_WINDOW};
pub use tunnel::{Tunnel, TunnelReport};
