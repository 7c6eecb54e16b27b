//! Notices an etcd restore. The API server accepts a watch from the future and stays silent, so
//! after each reconnect the hub compares the cloud's version with its own.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use http::StatusCode;
use tokio::sync::Mutex;
use tracing::warn;

use super::Cache;
use crate::{
    api::{Resource, Scope, list::List},
    upstream::{Call, Credential, Error},
};

#[derive(Default)]
pub struct RestoreCheck {
    /// The link's epoch at the last check.
    checked: Mutex<u64>,
    void_up_to: AtomicU64,
}

impl Cache {
    /// The version of the cloud's etcd, from one empty consistent list. `None` if that is refused.
    pub async fn cloud_version(&self) -> Result<Option<u64>, Error> {
        // No Service can have a name that begins with a dash.
        let uri = Scope::named(Resource::services(), "default", "-").to_string();
        let reply = self.cloud.call(&Credential::Node, Call::get(&uri)).await?;
        if reply.status.is_server_error() || reply.status == StatusCode::TOO_MANY_REQUESTS {
            return Err(Error::Failed(reply.message()));
        }
        let list = reply.encoding().and_then(|encoding| List::parse(encoding, &reply.body));
        Ok(list.ok().map(|list| list.version).filter(|&version| version > 0))
    }

    /// The highest version of a history that the cloud has since abandoned.
    pub fn void_up_to(&self) -> u64 {
        self.restore.void_up_to.load(Relaxed)
    }

    pub(super) async fn check_for_restore(&self) -> Result<(), Error> {
        let mut checked = self.restore.checked.lock().await;
        let epoch = self.cloud.state().epoch;
        if *checked == epoch {
            return Ok(());
        }
        // Events and aggregated APIs may have an etcd of their own, whose versions prove nothing.
        let entries = self.all();
        let witnesses = entries.iter().filter(|entry| {
            let resource = &entry.key.scope.resource;
            (resource.group.is_empty() && !resource.is_events()) || *resource == Resource::endpoint_slices()
        });
        if let Some(held) = witnesses.filter_map(|entry| entry.collection.version()).max()
            && let Some(cloud) = self.cloud_version().await?
            && cloud < held
        {
            warn!(
                cloud,
                held, "the cloud's resourceVersion has gone back, as after an etcd restore; listing everything again"
            );
            self.restore.void_up_to.fetch_max(held, Relaxed);
            self.replies.forget_versions();
            for entry in entries.iter().filter(|entry| entry.collection.version().is_some()) {
                if entry.is_fed() {
                    entry.control.lock().void = true;
                    entry.poke.notify_waiters();
                } else {
                    self.forget(entry);
                }
            }
        }
        *checked = epoch;
        Ok(())
    }
}
