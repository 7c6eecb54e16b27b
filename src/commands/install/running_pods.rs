//! Which running pods must be restarted to follow a change, and their restart.

use std::{collections::BTreeSet, io::IsTerminal, net::IpAddr, time::Duration};

use serde_json::Value;

use super::{Direction, InstallError, Survey, waiting};
use crate::{
    api::pod::{account_of, has_resource_claims, key_of},
    commands::{
        cni::CniPlugins,
        given_servers::{GivenServers, can_call_the_api},
        stored::{Snapshot, own_pods},
        text::{print, say},
    },
    node::{kubelet::KubeletSettings, runtime::Runtime},
    sys::problems::Problems,
};

/// The running pods that have another API server than they would be given now.
pub struct RunningPods {
    hub: IpAddr,
    installs: bool,
    given: GivenServers,
    /// The keys of those that a CNI plugin must read through the hub.
    unread: BTreeSet<String>,
    /// `None` if the node's pods are not known.
    behind: Option<Vec<Value>>,
}

/// A program may overwrite its environment, so a pod that shows no address does not count as following.
fn follows(given: &GivenServers, pod: &Value, hub: IpAddr, installs: bool) -> bool {
    let mut own = given.of(pod).peekable();
    own.peek().is_some() && own.all(|host| (host.parse() == Ok(hub)) == installs)
}

fn say_list<'a>(heading: &str, pods: impl IntoIterator<Item = &'a Value>) {
    let mut pods = pods.into_iter().peekable();
    pods.peek().inspect(|_| say(heading));
    pods.for_each(|pod| say(&format!("  {}", key_of(pod))));
}

fn operator_agrees() -> bool {
    if !std::io::stdin().is_terminal() {
        return false;
    }
    print("Restart those that must now, one at a time? [y/N] ");
    std::io::stdin()
        .lines()
        .next()
        .is_some_and(|answer| answer.is_ok_and(|answer| answer.trim().starts_with(['y', 'Y'])))
}

impl RunningPods {
    /// `None` if pods are not pointed at the hub.
    pub async fn survey(node: &Survey) -> Option<Self> {
        let config = node.config.as_ref().filter(|_| node.kubelet.is_some() && !node.is_reset)?;
        let hub = Some(config.pods.as_ref()?.ip).filter(|ip| !ip.is_loopback())?;
        let snapshot = config.store.as_ref().and_then(|store| Snapshot::read(store, false).ok());
        let held = snapshot.map(|snapshot| snapshot.held).unwrap_or_default();
        let (given, installs) = (GivenServers::read(), node.direction == Direction::Install);
        let mut behind = node.pods.clone().or_else(|| Some(own_pods(&held)?.1));
        let cni = match KubeletSettings::find().filter(|_| installs) {
            Some(kubelet) => CniPlugins::find(&kubelet).await,
            None => CniPlugins::default(),
        };
        let running = behind.iter().flatten().filter(|pod| pod["status"]["phase"] == "Running");
        let unread = BTreeSet::from_iter(running.filter(|pod| cni.reader_without(pod, &held).is_some()).map(key_of));
        if let Some(pods) = &mut behind {
            let claims = |pod: &Value| installs && has_resource_claims(pod) && pod["status"]["phase"] == "Running";
            let is_unread = |pod: &Value| unread.contains(&key_of(pod));
            let asks = |pod: &Value| can_call_the_api(pod) || claims(pod);
            pods.retain(|pod| is_unread(pod) || (asks(pod) && !follows(&given, pod, hub, installs)));
            // A CNI plugin must use the hub before it reads a pod, and so must a driver before it reads a ResourceClaim.
            pods.sort_by_key(|pod| (has_resource_claims(pod), is_unread(pod), key_of(pod)));
        }
        Some(Self { hub, installs, given, unread, behind })
    }

    /// The account `default` has no rights unless someone grants them, and few of its pods call the API.
    fn must_restart(&self, pod: &Value) -> bool {
        let has_another = self.given.of(pod).any(|host| host.parse() != Ok(self.hub));
        let asks = (account_of(pod) != "default" && can_call_the_api(pod)) || has_resource_claims(pod);
        (has_another && asks) || self.unread.contains(&key_of(pod))
    }

    /// Tells the operator which pods to restart.
    pub fn report(&self) {
        match &self.behind {
            None => say("This node's pods are not known. Those that call the API follow the change when they restart."),
            Some(pods) if pods.is_empty() => say("No running pod needs a restart."),
            Some(pods) if !self.installs => {
                say_list("If these pods call the API, restart them now: they were given the hub's address:", pods);
            }
            Some(pods) => {
                let (must, may): (Vec<_>, Vec<_>) = pods.iter().partition(|pod| self.must_restart(pod));
                say_list("If these pods call the API, they reach the cloud directly until they are restarted:", may);
                say_list("These pods must restart once, online, before they can start offline:", must);
            }
        }
    }

    /// Restarts the pods that must, if the command line or the operator says so. It stops at the first that fails.
    pub async fn offer_restart(&self, node: &Survey) -> Result<(), Problems> {
        let would_come_back = |pod: &&Value| pod["spec"]["restartPolicy"] == "Always";
        let pods =
            Vec::from_iter(self.behind.iter().flatten().filter(|pod| self.must_restart(pod)).filter(would_come_back));
        if pods.is_empty() || !self.installs {
            return Ok(());
        }
        if !node.setup.restart_pods && !operator_agrees() {
            say("`poolhub install --restart-pods` restarts those that must, one at a time.");
            return Ok(());
        }
        waiting::pods_pointed_at_hub(node).await.map_err(Problems::one)?;
        for pod in pods {
            say(&format!("{:13}restart {}", "pods", key_of(pod)));
            let failure =
                |cause| Problems::one(format!("poolhub is installed, but cannot restart {}: {cause}", key_of(pod)));
            restart(node, pod).await.map_err(failure)?;
        }
        Ok(())
    }
}

/// The Pod stays as it is in the cloud, so one without a controller comes back too.
async fn restart(node: &Survey, pod: &Value) -> Result<(), InstallError> {
    let kubelet = KubeletSettings::find().ok_or(InstallError::KubeletStopped)?;
    let grace = Duration::from_secs(pod["spec"]["terminationGracePeriodSeconds"].as_u64().unwrap_or_default());
    let runtime = Runtime::connect(&kubelet.runtime_socket()).await?;
    runtime.stop_pod(pod["metadata"]["uid"].as_str().unwrap_or_default(), grace).await?;
    waiting::restarted_pod(node, pod).await
}
