//! Keeps one connection to poolhub-manager, over the node's uplink or a peer's.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    idle,
    pacing::Pacing,
    streams::Streams,
    upgrade::{secure, upgrade},
};
use crate::{
    cache::Cache,
    identity::NodeCredential,
    node::{ManagerSettings, TunnelTarget},
    pool::Coordinator,
    sys::{retries::Retry, tasks::Tasks},
    upstream::{Dialer, Direct, Error, Io, Link, Socket, Traffic, Via},
};

const OPEN_LIMIT: Duration = Duration::from_secs(20);
/// From one attempt to the next, even if the manager has closed in good order.
const LEAST_PERIOD: Duration = Duration::from_secs(1);
const WHAT: &str = "keep a tunnel to the manager";

/// The tunnel, as the status shows it.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TunnelReport {
    pub address: String,
    pub open: bool,
    pub streams: usize,
}

/// The hub's end of the tunnel.
pub struct Tunnel {
    settings: watch::Receiver<ManagerSettings>,
    credential: Arc<NodeCredential>,
    cloud: Arc<Link>,
    coordinator: Arc<Coordinator>,
    streams: Arc<Streams>,
    traffic: Arc<Traffic>,
    opened_at: Mutex<Option<Instant>>,
}

impl Tunnel {
    /// It runs until `tasks` stop.
    pub fn start(
        settings: &watch::Receiver<ManagerSettings>,
        credential: &Arc<NodeCredential>,
        cache: &Arc<Cache>,
        coordinator: &Arc<Coordinator>,
        tasks: &Tasks,
    ) -> Arc<Self> {
        let tunnel = Arc::new(Self {
            settings: settings.clone(),
            credential: Arc::clone(credential),
            cloud: Arc::clone(cache.cloud()),
            coordinator: Arc::clone(coordinator),
            streams: Streams::new(cache, tasks),
            traffic: Arc::default(),
            opened_at: Mutex::default(),
        });
        tasks.spawn(Arc::clone(&tunnel).run());
        tunnel
    }

    /// `None` unless a manager offers a tunnel.
    pub fn report(&self) -> Option<TunnelReport> {
        let address = self.settings.borrow().tunnel.as_ref()?.address.to_string();
        Some(TunnelReport { address, open: self.opened_at.lock().is_some(), streams: self.streams.count() })
    }

    /// TCP payload since the hub started, both ways.
    pub fn bytes(&self) -> u64 {
        self.traffic.total()
    }

    async fn run(self: Arc<Self>) {
        let mut settings = self.settings.clone();
        loop {
            let target = settings.borrow().tunnel.clone();
            let kept = async {
                match &target {
                    Some(target) => Box::pin(self.keep_open(target)).await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                () = kept => {}
                changed = settings.wait_for(|settings| settings.tunnel != target) => if changed.is_err() { return },
            }
            *self.opened_at.lock() = None;
        }
    }

    /// It never returns.
    async fn keep_open(&self, target: &TunnelTarget) {
        let (retry, mut pacing, mut cloud) = (Retry::default(), Pacing::default(), self.cloud.watch());
        loop {
            if !self.cloud.is_up() {
                // An outage is reported elsewhere.
                retry.clear();
                self.cloud.until_up().await;
            }
            let (via, began, received) = (self.cloud.state().via, Instant::now(), self.traffic.received.load(Relaxed));
            let outcome = tokio::select! {
                outcome = self.open_and_serve(target, via, &retry) => outcome,
                _ = cloud.wait_for(|state| state.via != via) => Ok(()),
            };
            let open_for = self.opened_at.lock().take().map(|at| at.elapsed()).unwrap_or_default();
            if let Err(error) = outcome {
                retry.failed(WHAT, error);
                let pause = pacing.handle_failure(self.traffic.received.load(Relaxed) > received, open_for);
                sleep(pause.mul_f32(fastrand::f32())).await;
            }
            sleep_until(began + LEAST_PERIOD).await;
        }
    }

    async fn open_and_serve(&self, target: &TunnelTarget, via: Via, retry: &Retry) -> Result<(), Error> {
        let mut tunnel = timeout(OPEN_LIMIT, Box::pin(self.open(target, via))).await.unwrap_or(Err(Error::Stalled))?;
        *self.opened_at.lock() = Some(Instant::now());
        retry.succeeded();
        idle::wait_for_the_manager(&mut tunnel).await?;
        Box::pin(Arc::clone(&self.streams).serve(tunnel)).await.map_err(|error| Error::from_cause(&error))
    }

    async fn open(&self, target: &TunnelTarget, via: Via) -> Result<Box<dyn Io>, Error> {
        let dialled = match via {
            Via::Peer => Box::pin(self.coordinator.dial_the_manager()).await?,
            _ => Direct.dial(&target.address).await?,
        };
        let socket = Socket::new(dialled.stream, &self.traffic, CancellationToken::new());
        let stream = secure(socket, target, &self.credential).await?;
        Ok(upgrade(stream, target, idle::PATH, idle::PROTOCOL).await?.0)
    }
}
