//! A hub's part under poolhub-manager: its report, and its end of the tunnel. Both wait until a manager asks for them.

pub mod idle;
mod pacing;
mod reporter;
mod streams;
mod tunnel;

pub use reporter::Reporter;
pub use streams::{SESSION_WINDOW, STREAM_WINDOW};
pub use tunnel::{Tunnel, TunnelReport};
