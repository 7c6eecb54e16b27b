//! Waits for the hub and for the node, and says what was still wrong when time ran out.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use http::{Method, StatusCode};
use serde_json::Value;
use tokio::{
    net::TcpStream,
    time::{Instant, sleep},
};

use super::{Direction, InstallError, Survey, kubelet::Kubelet};
use crate::{
    admin::StatusReport,
    api::{Resource, elements, pod::namespace_and_name},
    commands::client::status_of,
    upstream::ask_plainly,
};

/// Long enough to enrol.
const HUB_LIMIT: Duration = Duration::from_secs(90);
const POD_LIMIT: Duration = Duration::from_secs(300);
const POLL: Duration = Duration::from_millis(250);
const CLOUD_POLL: Duration = Duration::from_secs(2);
/// kubelet renews its Lease four times in the Lease's duration, by default 40 s.
const DEFAULT_LEASE_SECONDS: u64 = 40;

async fn until(limit: Duration, mut is_so: impl AsyncFnMut() -> Result<(), InstallError>) -> Result<(), InstallError> {
    let deadline = Instant::now() + limit;
    loop {
        match is_so().await {
            Err(_) if Instant::now() < deadline => sleep(POLL).await,
            outcome => return outcome,
        }
    }
}

/// Until it gives this machine's root what it would give kubelet.
pub async fn hub(node: &Survey) -> Result<(), InstallError> {
    let Some((config, proxy)) = node.config.as_ref().and_then(|config| Some((config, config.proxy_address?))) else {
        return Ok(());
    };
    let serves = async || {
        let status: StatusReport = status_of(config.admin_address).await?;
        if !status.cloud.healthy || !status.pending.is_empty() {
            let link = status.cloud.servers.into_iter().next().and_then(|server| server.problem);
            let cause = status.credential.enrolment.or(link).or(status.pending.into_iter().next());
            return Err(InstallError::HubNotReady(cause));
        }
        if let Some(problem) = status.cache.store_problem {
            return Err(InstallError::HubStoreFailing(problem));
        }
        let path = Resource::nodes().path_of("", &config.proxy.node);
        match ask_plainly(proxy, Method::GET, &path, "").await? {
            reply if [StatusCode::OK, StatusCode::NOT_FOUND].contains(&reply.status) || node.kubelet.is_none() => {
                Ok(())
            }
            reply => Err(InstallError::HubRefuses(reply.message())),
        }
    };
    until(HUB_LIMIT, serves).await.map_err(|cause| InstallError::SeeJournal(cause.into(), "-u poolhub".into()))
}

/// Until a container that starts is given the hub's address.
pub async fn pods_pointed_at_hub(node: &Survey) -> Result<(), InstallError> {
    let Some(config) = &node.config else { return Ok(()) };
    let is_so = async || {
        let pods = status_of::<StatusReport>(config.admin_address).await?.pods;
        pods.is_some_and(|pods| pods.pointed_at_hub).then_some(()).ok_or(InstallError::PodsNotPointed)
    };
    until(HUB_LIMIT, is_so).await
}

/// Whether each container of a pod has been replaced by one that is as ready.
fn has_restarted(before: &Value, now: &Value) -> bool {
    let is_back = |(old, new): (&Value, &Value)| {
        new["containerID"] != old["containerID"] && (new["ready"] == true || old["ready"] != true)
    };
    elements(&before["status"]["containerStatuses"]).zip(elements(&now["status"]["containerStatuses"])).all(is_back)
}

/// Until the cloud has a pod that was stopped as running again, or has it no longer.
pub async fn restarted_pod(node: &Survey, before: &Value) -> Result<(), InstallError> {
    let cloud_reader = node.cloud_reader.as_ref().map_err(Arc::clone)?;
    let (namespace, name) = namespace_and_name(before);
    let is_back = async || {
        sleep(CLOUD_POLL).await;
        has_restarted(before, &cloud_reader.pod(namespace, name).await?).then_some(()).ok_or(InstallError::PodNotBack)
    };
    until(POD_LIMIT, is_back).await
}

/// Until the address accepts a connection.
pub async fn listener(address: SocketAddr) -> Result<(), InstallError> {
    until(HUB_LIMIT, async || TcpStream::connect(address).await.map(drop).map_err(InstallError::Io)).await
}

struct NodeSample {
    kubelet: u32,
    is_ready: bool,
    lease: Value,
}

/// Whether a node stays Ready. The cloud goes on calling a node Ready for most of a minute after its
/// kubelet has died, so only a Lease that is seen to be renewed counts. Clocks are never compared.
#[derive(Default)]
struct Steadiness {
    last: Option<(u32, Value)>,
    renewed_at: Option<Instant>,
    /// Since when all has been well, and the renewals seen since.
    well: Option<(Instant, u32)>,
}

impl Steadiness {
    /// `Ok` once all has been well for `span`; until then, what is lacking.
    fn judge(
        &mut self,
        now: Instant,
        seen: Result<NodeSample, InstallError>,
        span: Duration,
    ) -> Result<(), InstallError> {
        let well = self.well.take();
        let NodeSample { kubelet, is_ready, lease } = seen?;
        let last = self.last.replace((kubelet, lease["spec"]["renewTime"].clone()));
        if last.as_ref().is_some_and(|(before, _)| *before != kubelet) {
            self.renewed_at = None;
            return Err(InstallError::KubeletRestarts);
        }
        let is_renewed = last.is_some_and(|(_, before)| before != lease["spec"]["renewTime"]);
        self.renewed_at = is_renewed.then_some(now).or(self.renewed_at);
        let fresh_for =
            Duration::from_secs(lease["spec"]["leaseDurationSeconds"].as_u64().unwrap_or(DEFAULT_LEASE_SECONDS) / 2);
        if self.renewed_at.is_none_or(|at| now - at > fresh_for) {
            return Err(InstallError::LeaseStale);
        }
        if !is_ready {
            return Err(InstallError::NodeNotReady);
        }
        let (since, renewals) =
            *self.well.insert(well.map_or((now, 0), |(since, renewals)| (since, renewals + u32::from(is_renewed))));
        if now - since >= span && renewals > 0 { Ok(()) } else { Err(InstallError::NodeNotSteady) }
    }
}

/// Until kubelet takes the intended way to the cloud, and the Node has been Ready for the time asked.
pub async fn node(node: &Survey) -> Result<(), InstallError> {
    let cloud_reader = node.cloud_reader.as_ref().map_err(Arc::clone)?;
    let unit = &node.setup.kubelet_unit;
    let span = node.setup.ready_for;
    let look = async || {
        let kubelet = Kubelet::find(unit).map_err(|_| InstallError::KubeletStopped)?;
        if kubelet.uses_the_hub() != (node.direction == Direction::Install) {
            return Err(InstallError::KubeletMisdirected);
        }
        Ok(NodeSample {
            kubelet: kubelet.pid,
            lease: cloud_reader.lease().await?,
            is_ready: cloud_reader.is_ready().await?,
        })
    };
    // Time for a start, a first renewal and one setback.
    let (mut steadiness, deadline) = (Steadiness::default(), Instant::now() + span * 2 + Duration::from_secs(30));
    loop {
        let seen =
            tokio::time::timeout_at(deadline + CLOUD_POLL * 5, look()).await.unwrap_or(Err(InstallError::CloudSilent));
        match steadiness.judge(Instant::now(), seen, span) {
            Err(_) if Instant::now() < deadline => sleep(CLOUD_POLL).await,
            outcome => {
                return outcome
                    .map_err(|cause| InstallError::SeeJournal(cause.into(), format!("-u {unit} -u poolhub")));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// When the node first counts as steady, if it is sighted as `at` says every second.
    fn steady_at(at: impl Fn(u64) -> (u32, bool, u64)) -> Option<u64> {
        let (start, mut steadiness) = (Instant::now(), Steadiness::default());
        (0..90).find(|&second| {
            let (kubelet, is_ready, renewal) = at(second);
            let seen = NodeSample { kubelet, is_ready, lease: json!({"spec": {"renewTime": renewal}}) };
            steadiness.judge(start + Duration::from_secs(second), Ok(seen), Duration::from_secs(20)).is_ok()
        })
    }

    #[test]
    fn only_a_kubelet_that_keeps_running_and_renewing_is_steady() {
        assert_eq!(steady_at(|second| (1, true, second / 10)), Some(30));
        assert_eq!(steady_at(|second| (1, second != 15, second / 10)), Some(36));
        assert_eq!(steady_at(|_| (1, true, 0)), None, "Ready in the cloud, but dead");
        assert_eq!(steady_at(|second| (1, true, second.min(1))), None, "it renewed once");
        assert_eq!(steady_at(|second| (second as u32 / 15, true, second)), None, "it crashes");
        assert_eq!(steady_at(|second| (1, false, second)), None);
    }
}
