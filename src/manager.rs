//! poolhub-manager, the optional part in the cloud. This file wires its jobs together; `docs/manager.md` says what they do.

mod certificates;
mod cluster;
mod deltas;
mod evictions;
mod flags;
mod health;
mod holds;
mod leader;
mod mirror;
mod node;
mod rights;
mod settings;
mod sites;
mod tolerations;
mod tunnel;
mod uninstall;

use std::{sync::Arc, time::Duration};

use tokio::{
    signal::unix::{SignalKind, signal},
    time::{sleep, timeout},
};
use tracing::info;

use crate::{
    listener,
    sys::{
        heap, logs,
        problems::Problems,
        tasks::{self, Tasks},
    },
};
use cluster::Cluster;
use deltas::Deltas;
pub use flags::Flags;
use flags::Undo;
use health::{Figures, Health};
use leader::Elector;
use mirror::Mirror;
use node::{NodeView, Nodes};
use tunnel::{Port, Trust};

const RELEASE_LIMIT: Duration = Duration::from_secs(3);
/// How long the tunnel's port is served after a stop. A load balancer sends calls to a replica for a while yet.
const DRAIN: Duration = Duration::from_secs(10);

/// Runs a manager until it is told to stop, or one of its commands.
pub fn run(flags: Flags) -> Result<(), Problems> {
    heap::configure();
    logs::start(flags.logs());
    listener::raise_descriptor_limit();
    // A second thread, so that a long list holds up no keystroke in a tunnel.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    let outcome = runtime.block_on(async {
        let cluster = Box::pin(Cluster::connect(flags.kubeconfig.as_deref())).await?;
        match flags.undo {
            Some(Undo::ReleasePods) => Box::pin(uninstall::release_pods(&cluster)).await,
            Some(Undo::Uninstall) => Box::pin(uninstall::run(&cluster, &flags.namespace)).await,
            None => Box::pin(serve(flags, cluster)).await,
        }
    });
    runtime.shutdown_background();
    outcome
}

/// What the jobs share.
struct Manager {
    flags: Flags,
    cluster: Cluster,
    nodes: Arc<Nodes>,
    trust: Option<Arc<Trust>>,
    figures: Arc<Figures>,
}

async fn serve(flags: Flags, cluster: Cluster) -> Result<(), Problems> {
    info!(version = env!("CARGO_PKG_VERSION"), "starting the manager");
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let trust = Trust::load(&flags, &cluster)?;
    let elector = flags.leader_elect.then(|| Elector::new(&cluster, &flags.namespace));
    let manager = Manager { flags, cluster, nodes: Arc::default(), trust, figures: Arc::default() };
    let tasks = Tasks::default();
    let outcome = tokio::select! {
        failed = Box::pin(manager.run(elector.as_ref(), &tasks)) => failed,
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
        () = tasks::panicked() => Err(Problems::one("a background task has panicked")),
    };
    if let Some(elector) = elector {
        let _ = timeout(RELEASE_LIMIT, elector.release()).await;
    }
    if manager.trust.is_some() && outcome.is_ok() {
        info!("draining");
        tokio::select! { () = sleep(DRAIN) => {}, _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    }
    outcome.inspect(|()| info!("stopped"))
}

impl Manager {
    /// It returns only if it cannot start.
    async fn run(&self, elector: Option<&Elector>, tasks: &Tasks) -> Result<(), Problems> {
        let Self { flags, cluster, nodes, figures, .. } = self;
        let health = Health { nodes: Arc::clone(nodes), figures: Arc::clone(figures) };
        health.serve(flags.health_bind_address, tasks)?;
        rights::require(cluster, &rights::of_jobs(flags)).await?;
        tasks.spawn(Arc::clone(nodes).follow(cluster.watch_nodes(), |node| Some(NodeView::of(node).into())));
        nodes.until_listed().await;
        if let Some(trust) = &self.trust {
            let address = flags.tunnel_bind_address;
            let unbound = |error| Problems::one(format!("--tunnel-bind-address: cannot listen on {address}: {error}"));
            let deltas = match flags.deltas {
                true => Some(Deltas::start(flags, cluster, figures, tasks).await?),
                false => None,
            };
            Port::new(flags, trust, nodes, deltas, figures, tasks).serve(address).map_err(unbound)?;
            tasks.spawn(Arc::clone(trust).follow_files());
            info!(%address, "listening for hubs");
        }
        figures.set_ready();
        loop {
            match elector {
                Some(elector) => self.lead(elector.until_lost(elector.acquire().await)).await,
                None => self.lead(std::future::pending()).await,
            }
        }
    }

    /// Runs the jobs that only one manager may do, until `lost` ends.
    async fn lead(&self, lost: impl Future<Output = ()>) {
        let Self { flags, cluster, nodes, figures, .. } = self;
        info!("leading");
        let jobs = Tasks::default();
        let _stop_on_drop = jobs.stopping().clone().drop_guard();
        figures.set_leading(true);
        jobs.spawn(settings::publish(cluster.clone(), settings::Wanted::of(flags, self.trust.clone())));
        if flags.evictions {
            let pods = Arc::<Mirror<_>>::default();
            jobs.spawn(Arc::clone(&pods).follow(cluster.watch_bound_pods(), holds::PodView::of));
            jobs.spawn(holds::run(cluster.clone(), Arc::clone(nodes), Arc::clone(&pods), Arc::clone(figures)));
            let (cluster, nodes, figures) = (cluster.clone(), Arc::clone(nodes), Arc::clone(figures));
            jobs.spawn(
                evictions::Evictor { cluster, nodes, pods, figures, longest_outage: flags.longest_outage }.run(),
            );
        } else {
            jobs.spawn(uninstall::release_pods_if_allowed(cluster.clone()));
        }
        if flags.fleet_view {
            jobs.spawn(sites::run(cluster.clone(), Arc::clone(nodes), Arc::clone(&figures.sites)));
        }
        if flags.approve_certificates {
            let (cluster, nodes, figures) = (cluster.clone(), Arc::clone(nodes), Arc::clone(figures));
            jobs.spawn(certificates::Approver { cluster, nodes, figures, hub_ips: flags.hub_ips.clone() }.run());
        }
        lost.await;
        jobs.stop().await;
        figures.set_leading(false);
    }
}
