//! What the hub tells systemd: its state in one line, and that it still makes progress.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use http::Method;
use sd_notify::NotifyState;
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::{
    admin::{self, Hub},
    sys::tasks::beat,
    upstream,
};

const STATUS_REVIEW: Duration = Duration::from_secs(2);

/// Does nothing if the hub is not run by systemd.
pub fn notify(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        warn!(%error, "cannot notify systemd");
    }
}

/// Keeps the line that `systemctl status` shows current.
pub async fn keep_status(hub: Arc<Hub>) {
    let (mut cloud, mut told) = (hub.cloud.watch(), String::new());
    while std::env::var_os("NOTIFY_SOCKET").is_some() {
        let summary = admin::summary(&hub);
        if summary != told {
            notify(NotifyState::Status(&summary));
            told = summary;
        }
        tokio::select! { () = beat(STATUS_REVIEW) => {}, _ = cloud.changed() => {} }
    }
}

/// Feeds the watchdog only after a request to the hub's own port has been answered, and while the
/// store's writer lives. A lost link or a failing disk does not count: a restart would cure neither.
pub async fn feed_watchdog(hub: Arc<Hub>, port: SocketAddr) {
    let Some(limit) = sd_notify::watchdog_enabled() else { return };
    // Any other address may be absent until the network is up.
    let is_local = port.ip().is_loopback() || port.ip().is_unspecified();
    loop {
        let asked = async { !is_local || upstream::ask_plainly(port, Method::OPTIONS, "*", "").await.is_ok() };
        match timeout(limit / 4, asked).await {
            Ok(true) if hub.store.has_writer() => {
                // A lock that is never released shows here.
                hub.cache.size();
                notify(NotifyState::Watchdog);
            }
            Ok(true) => warn!("the store's writer has ended; leaving the hub to the watchdog"),
            _ => warn!(%port, "the hub does not answer its own request; leaving it to the watchdog"),
        }
        sleep(limit / 4).await;
    }
}
