//! What the hub does in the cloud's place, and what it could not do.

mod amendments;
mod cloud_uses;
mod corrections;
mod misses;
mod overlay;
mod readmission;
mod recent_events;
mod redelivery;
mod reviews;
mod sender;
mod shutdown;
mod spool;
pub mod tokens;

use std::sync::Arc;

use crate::{cache::Cache, store::Store, sys::tasks::Tasks};
pub use amendments::Amendments;
pub use cloud_uses::{CloudUse, CloudUses};
pub use corrections::Corrections;
pub use misses::{MissReport, Misses};
pub use overlay::Overlay;
pub use readmission::{Readmission, devices_of};
pub use recent_events::RecentEvents;
pub use reviews::{Question, Reviews};
pub use shutdown::is_lost_in_an_online_shutdown;
pub use spool::Spool;
pub use tokens::Tokens;

/// The services that stand in for the cloud. Each owns its state, and its task if it has one.
#[derive(Clone)]
pub struct Offline {
    pub overlay: Arc<Overlay>,
    pub corrections: Arc<Corrections>,
    pub amendments: Arc<Amendments>,
    pub readmission: Arc<Readmission>,
    pub tokens: Arc<Tokens>,
    pub reviews: Arc<Reviews>,
    pub spool: Arc<Spool>,
    pub recent_events: Arc<RecentEvents>,
}

impl Offline {
    /// The rules for what is never cached must be in force by now.
    pub fn start(cache: &Arc<Cache>, store: &Store, tasks: &Tasks) -> Self {
        let corrections = Corrections::start(cache, store, tasks);
        let overlay = Overlay::start(cache, &corrections, store, tasks);
        Self {
            amendments: Amendments::start(cache, &overlay, store, tasks),
            readmission: Readmission::start(cache, &overlay, tasks),
            overlay,
            corrections,
            tokens: Tokens::start(cache, store),
            reviews: Reviews::start(cache, store),
            spool: Spool::start(cache, store, tasks),
            recent_events: Arc::default(),
        }
    }
}
