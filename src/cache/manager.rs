//! What the feeds know of poolhub-manager's deltas.

use std::sync::{Arc, OnceLock};

use futures_util::future::BoxFuture;
use tokio::sync::watch;

use crate::{
    api::{Resource, delta::View},
    sys::tasks::send_if_changed,
    upstream::{Error, Upgraded},
};

/// The way to the manager.
pub trait DeltaDialer: Send + Sync {
    /// Asks for a stream of the resource's deltas.
    fn open<'a>(&'a self, resource: &'a Resource) -> BoxFuture<'a, Result<Upgraded, Error>>;
}

/// The default is what holds with no manager.
#[derive(Default)]
pub struct ManagerSource {
    pub(super) dialer: OnceLock<Arc<dyn DeltaDialer>>,
    /// Whether the live settings have been read.
    pub(super) is_known: watch::Sender<bool>,
    pub(super) offered: watch::Sender<Vec<Resource>>,
    pub(super) view: watch::Sender<View>,
}

impl ManagerSource {
    /// Without this, no feed reads deltas.
    pub fn set_dialer(&self, dialer: Arc<dyn DeltaDialer>) {
        let _ = self.dialer.set(dialer);
    }

    /// The resources whose deltas the manager serves.
    pub fn offered(&self) -> Vec<Resource> {
        self.offered.borrow().clone()
    }

    /// Takes them from the live settings, or `None` while those are unknown.
    pub fn set_offered(&self, resources: Option<Vec<Resource>>) {
        send_if_changed(&self.is_known, resources.is_some());
        send_if_changed(&self.offered, resources.unwrap_or_default());
    }

    /// Says what matters to the readers of the filtered slices, on every hub of the pool.
    pub fn set_view(&self, view: View) {
        send_if_changed(&self.view, view);
    }
}
