//! Whether the filtered slices must be listed again, because changes that were left out may now matter.

use std::time::Duration;

use tokio::{sync::watch, time::sleep};

use crate::api::delta::View;

/// Changes of the view gather for this long, since each costs a new stream.
const AFTER_WIDENING: Duration = Duration::from_millis(500);
const AFTER_NARROWING: Duration = Duration::from_secs(5);

/// What has been left out of a collection.
#[derive(Debug, Clone, PartialEq)]
pub enum Lag {
    None,
    /// The changes that do not matter under this view.
    Under(View),
    /// It comes from the disk, or from the view of another hub.
    Unknown,
}

impl Lag {
    /// Whether a reader with this view may lack a change.
    pub fn matters_to(&self, view: &View) -> bool {
        match self {
            Self::None => false,
            Self::Under(earlier) => view.is_wider_than(earlier),
            Self::Unknown => true,
        }
    }
}

/// Ends a little after the view has come to differ from `known`.
pub async fn until_view_differs(views: &watch::Sender<View>, known: &View) {
    let mut views = views.subscribe();
    let _ = views.wait_for(|view| view != known).await;
    let _ = tokio::time::timeout(AFTER_NARROWING, views.wait_for(|view| view.is_wider_than(known))).await;
    sleep(AFTER_WIDENING).await;
}
