//! Expires peer Leases, shows silent nodes as dead, and drops what nobody uses.

use std::{sync::Arc, time::Duration};

use super::{Server, backend::Change, state::State, storage::Storage};
use crate::{
    pool::{Presence, member::Member},
    sys::tasks::beat,
};

/// A node that this server still hears from is a member somewhere, and uses it.
const STILL_AROUND: Duration = Duration::from_secs(15);
const REVIEW: Duration = Duration::from_secs(1);

/// Runs for as long as the coordinator does.
pub async fn keep_tidy(server: Arc<Server>) {
    let (Storage { state, backend, is_shared }, trust) = (&server.storage, &server.trust);
    let State { leases, data } = &**state;
    loop {
        let status = server.status.borrow().clone();
        // Only on the cloud's present word: a server that knows less must not wipe what others hold.
        let is_sure = status.membership.is_current();
        let uses_another = status.coordinator.is_some() && !status.coordinates;
        let is_unused =
            uses_another && !is_shared && !data.nodes().iter().any(|node| data.was_heard_within(node, STILL_AROUND));
        let has_left =
            |node: &str| is_unused || (is_sure && !trust.is_member(node) && !data.was_heard_within(node, STILL_AROUND));
        judge_nodes(state, server.member.as_ref().filter(|_| !is_unused));
        let lapsed =
            || [leases.lapsed_peers(has_left), if is_unused { leases.leaders_keys() } else { Vec::new() }].concat();
        if !lapsed().is_empty() && backend.catch_up().await.is_ok() {
            for (guard, removal) in Vec::from_iter(lapsed().iter().map(|key| leases.removal(key))) {
                let _ = backend.commit(vec![guard], removal).await;
            }
        }
        for node in data.nodes().into_iter().filter(|node| has_left(node)) {
            let _ = backend.commit(Vec::new(), Change::Forget { node }).await;
        }
        for resource in data.versions().into_keys().filter(|_| is_unused).filter_map(|resource| resource.parse().ok()) {
            let _ = backend.commit(Vec::new(), Change::Drop { resource }).await;
        }
        if server.member.is_none() {
            server.authority.join_for_own_node(&status).await;
        }
        beat(REVIEW).await;
    }
}

/// The coordinator's own hub also knows the members that died before this coordinator was in use.
fn judge_nodes(State { leases, data }: &State, member: Option<&Member>) {
    let (advertised, peers) = (leases.peers(), member.map(|member| member.peers.with_presence()).unwrap_or_default());
    data.judge_nodes(|node| {
        if peers.iter().any(|(peer, presence, _)| peer.node == node && *presence == Presence::Dead) {
            return Some("Neither the node's hub nor its kubelet answers on the site's network.");
        }
        advertised.get(node)?.kubelet_silent.then_some("kubelet has stopped renewing its Lease at the node's hub.")
    });
    let absent = peers.into_iter().filter(|(_, presence, _)| matches!(presence, Presence::Dead | Presence::HubSilent));
    data.set_absent(absent.map(|(peer, ..)| (peer.node, peer.advertisement.address.ip())).collect());
}
