//! Where a coordinator's changes are put in order and kept.

use futures_util::future::BoxFuture;
use serde_json::Value;

use crate::api::{Format, Object, Resource, Status, endpoints::ReportsByPod, list::List, watch};

/// Already validated: applying one cannot fail.
#[derive(Clone)]
pub enum Change {
    /// `None` deletes it. Its resourceVersion is the change's revision.
    Lease {
        key: String,
        lease: Option<Value>,
    },
    /// With `rewind`, watchers start over.
    Replace {
        resource: Resource,
        list: List,
        rewind: bool,
    },
    Append {
        resource: Resource,
        format: Format,
        to: u64,
        changes: Vec<(watch::Change, Object)>,
    },
    Drop {
        resource: Resource,
    },
    Upload {
        node: String,
        resource: Resource,
        list: List,
    },
    Correct {
        node: String,
        reaches: ReportsByPod,
    },
    Forget {
        node: String,
    },
}

/// What must still hold when a change is made.
#[derive(Clone)]
pub enum Guard {
    /// This node holds the election's Lease.
    Leads(String),
    /// 0 if it does not exist.
    LeaseAt {
        key: String,
        version: u64,
    },
    MirrorAt {
        resource: Resource,
        version: Option<u64>,
    },
}

/// A back end applies every change to the server's [`super::state::State`], in one order that all
/// servers which share it agree on.
pub trait Backend: Send + Sync {
    /// Differs if what hubs have sent may be gone. `None` until it is known.
    fn instance(&self) -> Option<u64>;

    /// Waits until the state has every change that was made before the call.
    fn catch_up(&self) -> BoxFuture<'_, Result<(), Status>>;

    /// Makes the change if every guard holds, as one step, and gives its revision once the state has it.
    fn commit(&self, guards: Vec<Guard>, change: Change) -> BoxFuture<'_, Result<Option<u64>, Status>>;
}
