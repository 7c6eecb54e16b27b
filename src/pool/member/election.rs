//! Drives the elector: makes its calls, and publishes its role.

use std::sync::Arc;

use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::{
    client::{Client, LeaseReply},
    elector::{Action, HubElector, Outcome},
};
use crate::{
    api::transcode::micro_time,
    pool::{PoolConfig, PoolStatus, protocol::Record},
    upstream::Link,
};

/// Takes part in the election. Once `stopping`, it gives up the Lease if it holds it, and returns.
pub async fn run(
    config: PoolConfig,
    client: Client,
    cloud: Arc<Link>,
    status: watch::Sender<PoolStatus>,
    stopping: CancellationToken,
) {
    let mut elector = HubElector::new(&config.node, config.election, Instant::now());
    let (mut cloud, mut link) = (cloud.watch(), client.link.watch());
    let (mut lease, mut failure, mut stopped) = (Value::Null, None, false);
    let (mut yields, mut is_in_step) = (false, false);
    loop {
        let now = Instant::now();
        // Under the same name it would take the other machine's Lease for its own.
        if std::mem::replace(&mut yields, status.borrow().yields_to_a_clone) != yields {
            elector.rename(now, &if yields { format!("{} (clone)", config.node) } else { config.node.clone() });
        }
        if stopping.is_cancelled() && !std::mem::replace(&mut stopped, true) {
            elector.handle_stop(now);
        }
        let uplink = *cloud.borrow_and_update();
        elector.handle_eligible(now, config.campaigns && !yields && uplink.is_direct() && uplink.accepts_node);
        elector.handle_link(now, link.borrow_and_update().reachability);
        let action = elector.poll(now);
        publish(&mut elector, &status, now);
        let reply = match action {
            Action::Stopped => return,
            Action::Read => match followed(&client, &lease).filter(|_| is_in_step) {
                Some(reply) => Ok(reply),
                None => client.read_lease(&config.lease).await,
            },
            Action::Write(record) => {
                client.write_lease(&config.lease, &record.version, Value::Null, spec(&record, &lease)).await
            }
            Action::Wait(until) => {
                tokio::select! {
                    () = sleep_until(until) => {}
                    _ = cloud.changed() => {}
                    _ = link.changed() => {}
                    () = stopping.cancelled(), if !stopped => {}
                }
                continue;
            }
        };
        let cause = reply.as_ref().err().map(ToString::to_string);
        if std::mem::replace(&mut failure, cause.clone()) != cause && cause.is_some() {
            warn!(cause, "the coordinator does not answer for the election's Lease");
        }
        let outcome = match reply {
            Ok(LeaseReply::Stands(stands)) => {
                lease = stands;
                Outcome::Stands(Record::of(&lease))
            }
            Ok(LeaseReply::Missing) => {
                lease = Value::Null;
                Outcome::Missing
            }
            Ok(LeaseReply::Conflict) => Outcome::Conflict,
            Err(_) => Outcome::Failed,
        };
        is_in_step = !matches!(outcome, Outcome::Conflict | Outcome::Failed);
        elector.handle_outcome(Instant::now(), outcome);
    }
}

/// The Lease as the coordinator has last sent it, unless that is older than the `known` one.
fn followed(client: &Client, known: &Value) -> Option<LeaseReply> {
    let version = |lease| Record::of(lease).version.parse::<u64>().ok();
    let sent = client.election.borrow().clone()?;
    match version(&sent) {
        None => Some(LeaseReply::Missing),
        newest => (newest >= version(known)).then(|| LeaseReply::Stands(sent.clone())),
    }
}

fn publish(elector: &mut HubElector, status: &watch::Sender<PoolStatus>, now: Instant) {
    let leader = elector.leader(now).map(String::from);
    status.send_if_modified(|status| std::mem::replace(&mut status.leader, leader.clone()) != leader);
    while let Some(role) = elector.poll_transition() {
        info!(?role, leader, "role changed");
        status.send_modify(|status| {
            status.role = role;
            status.ready &= status.is_healthy();
        });
    }
}

/// The times are for people and for client-go, which sees a renewal by their change.
fn spec(record: &Record, previous: &Value) -> Value {
    let now = json!(micro_time(Timestamp::now()));
    let renews = previous["spec"]["holderIdentity"] == *record.holder && !record.version.is_empty();
    json!({
        "holderIdentity": record.holder,
        "leaseDurationSeconds": record.duration.as_secs_f64().ceil() as u64,
        "acquireTime": if renews { &previous["spec"]["acquireTime"] } else { &now },
        "renewTime": now,
        "leaseTransitions": record.transitions,
    })
}
