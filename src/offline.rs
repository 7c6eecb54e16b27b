//! What the hub does in the cloud's place, and what it could not do.

mod misses;
pub mod shutdown;

pub use misses::Misses;
