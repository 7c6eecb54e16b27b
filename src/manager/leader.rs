//! Elects one of the managers on a Lease, by client-go's rules.

use std::time::Duration;

use http::{Method, StatusCode};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout_at};
use tracing::{info, warn};

use super::cluster::{CallError, Cluster, NAME};
use crate::{
    api::{Resource, Scope, transcode},
    sys::retries::Retry,
};

/// How long others wait for a silent leader.
pub const LEASE_DURATION: Duration = Duration::from_secs(15);
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const RETRY_PERIOD: Duration = Duration::from_secs(2);

/// The spec with which `identity` takes or renews the Lease, if it may. Only the time for which the spec has been seen
/// unchanged counts, and no other machine's clock.
fn next_spec(spec: &Value, identity: &str, unchanged_for: Duration, now: &str) -> Option<Value> {
    let holder = spec["holderIdentity"].as_str().unwrap_or_default();
    let duration = spec["leaseDurationSeconds"].as_u64().map_or(LEASE_DURATION, Duration::from_secs);
    let is_own = holder == identity;
    let transitions = spec["leaseTransitions"].as_i64().map_or(0, |count| count + i64::from(!is_own));
    (is_own || holder.is_empty() || unchanged_for >= duration).then(|| {
        json!({
            "holderIdentity": identity, "leaseDurationSeconds": LEASE_DURATION.as_secs(), "leaseTransitions": transitions,
            "acquireTime": if is_own { spec["acquireTime"].clone() } else { json!(now) }, "renewTime": now,
        })
    })
}

/// One candidate.
pub struct Elector {
    cluster: Cluster,
    namespace: String,
    identity: String,
    /// The spec as it was last read, and since when it has been that.
    observed: Mutex<(Value, Instant)>,
}

impl Elector {
    pub fn new(cluster: &Cluster, namespace: &str) -> Self {
        let identity = format!("{}_{:016x}", rustix::system::uname().nodename().to_string_lossy(), fastrand::u64(..));
        let observed = Mutex::new((Value::Null, Instant::now()));
        Self { cluster: cluster.clone(), namespace: namespace.into(), identity, observed }
    }

    /// Of the Lease.
    pub fn path(&self) -> String {
        Resource::leases().path_of(&self.namespace, NAME)
    }

    /// The holder as it was last read.
    pub fn holder(&self) -> String {
        self.observed.lock().0["holderIdentity"].as_str().unwrap_or_default().into()
    }

    /// Waits until this candidate holds the Lease, and returns when it asked for it.
    pub async fn acquire(&self) -> Instant {
        let (retry, mut announced) = (Retry::default(), String::new());
        loop {
            let began = Instant::now();
            match retry.check("take part in the election", self.try_to_hold().await) {
                Some(true) => return began,
                Some(false) if announced != self.holder() => {
                    announced = self.holder();
                    info!(leader = announced, "standing by");
                }
                _ => {}
            }
            sleep(RETRY_PERIOD).await;
        }
    }

    /// Renews the Lease, and returns before anyone else may take it.
    pub async fn until_lost(&self, mut renewed_at: Instant) {
        let retry = Retry::default();
        let renew = async || loop {
            sleep(RETRY_PERIOD).await;
            let began = Instant::now();
            if let Some(holds) = retry.check("renew the manager's Lease", self.try_to_hold().await) {
                return holds.then_some(began);
            }
        };
        while let Ok(Some(at)) = timeout_at(renewed_at + RENEW_DEADLINE, renew()).await {
            renewed_at = at;
        }
        warn!("no longer leading");
    }

    /// Lets another candidate take over at once. If that fails, it waits for the Lease to run out.
    pub async fn release(&self) {
        let lease = self.cluster.get(&self.path()).await.unwrap_or_default();
        if let Some(mut lease) = lease.filter(|lease| lease.data["spec"]["holderIdentity"] == self.identity) {
            lease.data["spec"]["holderIdentity"] = json!("");
            let _ = self.cluster.send(Method::PUT, &self.path(), &json!(lease)).await;
        }
    }

    async fn try_to_hold(&self) -> Result<bool, CallError> {
        let lease = self.cluster.get(&self.path()).await?;
        let spec = lease.as_ref().map_or(Value::Null, |lease| lease.data["spec"].clone());
        let unchanged_for = {
            let mut observed = self.observed.lock();
            if observed.0 != spec {
                *observed = (spec.clone(), Instant::now());
            }
            observed.1.elapsed()
        };
        let now = transcode::micro_time(Timestamp::now());
        let Some(spec) = next_spec(&spec, &self.identity, unchanged_for, &now) else { return Ok(false) };
        let written = match lease {
            Some(mut lease) => {
                lease.data["spec"] = spec;
                self.cluster.send(Method::PUT, &self.path(), &json!(lease)).await
            }
            None => {
                let leases = Scope::within(Resource::leases(), &self.namespace).to_string();
                self.cluster.send(Method::POST, &leases, &json!({"metadata": {"name": NAME}, "spec": spec})).await
            }
        };
        match written {
            Err(error) if error.is(StatusCode::CONFLICT) => Ok(false),
            written => written.map(|_| true),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn anothers_lease_is_taken_only_once_it_has_been_seen_to_run_out() {
        let first = next_spec(&Value::Null, "a", Duration::ZERO, "1").unwrap();
        assert_eq!(next_spec(&first, "b", LEASE_DURATION - Duration::from_millis(1), "2"), None);
        let history = |spec: Value| json!([spec["holderIdentity"], spec["acquireTime"], spec["leaseTransitions"]]);
        assert_eq!(history(next_spec(&first, "a", Duration::ZERO, "2").unwrap()), json!(["a", "1", 0]));
        assert_eq!(history(next_spec(&first, "b", LEASE_DURATION, "2").unwrap()), json!(["b", "2", 1]));
    }
}
