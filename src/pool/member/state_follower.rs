//! Keeps one request for the coordinator's state open, in the place of polling.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};
use tracing::{info, warn};

use super::{Member, client::States, peers::Hearing, readiness::Readiness};
use crate::{
    api::endpoints::ReportsByPod,
    cache::CoordinatorSource,
    offline::Corrections,
    pool::{
        PoolStatus, Role,
        protocol::{self, Machine, State, StateQuery},
    },
    sys::{retries::Retry, tasks::send_if_changed},
};

/// Only a coordinator of release 0.1.0 is polled, or one that has failed.
const POLL_WHEN_READY: Duration = Duration::from_secs(2);
const POLL_OTHERWISE: Duration = Duration::from_millis(500);

/// Follows the coordinator's state, and passes each part of it to whoever needs it.
pub struct StateFollower {
    pub member: Member,
    pub node: String,
    pub address: Option<IpAddr>,
    pub corrections: Arc<Corrections>,
    /// The coordinator instance that has this hub's Node and Pods.
    pub uploaded: watch::Receiver<Option<String>>,
    pub status: watch::Sender<PoolStatus>,
}

/// What the state was asked for under. With any change it is asked for again.
#[derive(PartialEq)]
struct Conditions {
    role: Role,
    instance: Option<String>,
    is_online: bool,
    is_uploaded: bool,
}

impl Conditions {
    fn has_a_coordinator(&self) -> bool {
        matches!(self.role, Role::Leader | Role::Follower) && self.instance.is_some()
    }
}

impl StateFollower {
    /// Runs for as long as the hub does.
    pub async fn run(self) {
        let (mut readiness, retry) = (Readiness::new(Instant::now()), Retry::default());
        let mut query = StateQuery { address: self.address, ..StateQuery::default() };
        loop {
            let (conditions, mut states) = (self.conditions(), None);
            if conditions.has_a_coordinator() {
                query.online = conditions.is_online;
                states = retry.check("read the coordinator's state", self.member.client.follow_state(&query).await);
            } else {
                (query.digest, query.peers_digest) = (None, None);
                self.corrections.set_of_peers(&ReportsByPod::new());
                self.note_clones(&State::default());
                retry.clear();
            }
            if states.is_none() {
                self.member.peers.set_hearing(Hearing::Lost);
                self.publish(&mut readiness, &conditions);
            }
            self.follow(states, &conditions, &mut query, &mut readiness).await;
            self.member.client.election.send_replace(None);
        }
    }

    fn conditions(&self) -> Conditions {
        let instance = self.member.client.instance.borrow().clone();
        let is_uploaded = instance.is_some() && *self.uploaded.borrow() == instance;
        Conditions {
            role: self.status.borrow().role,
            instance,
            is_online: self.member.cache.cloud().is_up(),
            is_uploaded,
        }
    }

    /// Returns when the state is to be asked for again.
    async fn follow(
        &self,
        mut states: Option<States>,
        conditions: &Conditions,
        query: &mut StateQuery,
        readiness: &mut Readiness,
    ) {
        let (mut status, mut uploaded) = (self.status.subscribe(), self.uploaded.clone());
        let (mut uplink, mut instance) = (self.member.cache.cloud().watch(), self.member.client.instance.subscribe());
        let pause = || if self.status.borrow().ready { POLL_WHEN_READY } else { POLL_OTHERWISE };
        let mut ask_again = (states.is_none() && conditions.has_a_coordinator()).then(|| Instant::now() + pause());
        while self.conditions() == *conditions && ask_again.is_none_or(|due| Instant::now() < due) {
            let due = readiness.next_deadline(Instant::now()).into_iter().chain(ask_again).min();
            tokio::select! {
                Some(next) = async { Some(states.as_mut()?.next().await) } => match next {
                    Ok(Some(state)) => {
                        (query.digest, query.peers_digest) = (Some(state.corrections_digest), Some(state.peers_digest));
                        self.distribute(&state, conditions);
                        readiness.handle_state(Instant::now(), state);
                        self.publish(readiness, conditions);
                    }
                    Ok(None) | Err(_) => {
                        self.member.client.election.send_replace(None);
                        (states, ask_again) = (None, Some(Instant::now() + pause()));
                    }
                },
                Some(()) = async { sleep_until(due?).await; Some(()) } => self.publish(readiness, conditions),
                _ = status.changed() => {}
                _ = uploaded.changed() => {}
                _ = uplink.changed() => {}
                _ = instance.changed() => {}
            }
        }
    }

    fn distribute(&self, state: &State, conditions: &Conditions) {
        let Member { client, peers, trust, finder, .. } = &self.member;
        if state.lacks_uploads && conditions.is_uploaded {
            // It has forgotten this node, as if it had restarted.
            client.instance.send_modify(|_| {});
        }
        state.peers.iter().for_each(|leased| peers.set_leased(leased.clone()));
        peers.set_hearing(state.silent.clone().map_or(Hearing::LeasesOnly, Hearing::AllBut));
        send_if_changed(&client.knows_unchanged_pods, state.silent.is_some());
        client.election.send_replace(state.election.clone());
        state.corrections.iter().for_each(|reaches| self.corrections.set_of_peers(reaches));
        // Only the coordinator watches the members, so that their changes cross the WAN once.
        if finder.is_some()
            && state.members_digest.is_some_and(|theirs| theirs != self.status.borrow().members_digest())
        {
            trust.doubt_members();
        }
        self.note_clones(state);
    }

    fn note_clones(&self, state: &State) {
        let addresses = |machines: &[Machine]| Vec::from_iter(machines.iter().map(|machine| machine.address));
        let clones =
            BTreeMap::from_iter(state.clones.iter().map(|(node, machines)| (node.clone(), addresses(machines))));
        let yields = state.clones.get(&self.node).into_iter().flatten().any(|machine| machine.run < protocol::run_id());
        if self.status.borrow().clones == clones {
            return;
        }
        for (node, addresses) in &clones {
            warn!(node, ?addresses, "several machines have this member's name and certificate");
        }
        self.status.send_modify(|status| (status.clones, status.yields_to_a_clone) = (clones, yields));
    }

    fn publish(&self, readiness: &mut Readiness, conditions: &Conditions) {
        let (now, Member { client, cache, .. }) = (Instant::now(), &self.member);
        // What was learnt as one role says nothing of another.
        if self.status.borrow().role != conditions.role {
            return;
        }
        let (ready, source) = readiness.judge(now, conditions.role, conditions.is_uploaded, conditions.is_online);
        let (link, instance) = (Some(Arc::clone(&client.link)), client.instance.borrow().clone());
        cache.set_coordinator_source(CoordinatorSource { link, instance, ..source });
        let is_news = self.status.send_if_modified(|status| {
            (status.synced, status.uploaded) = (readiness.is_synced(now), conditions.is_uploaded);
            std::mem::replace(&mut status.ready, ready) != ready
        });
        if is_news {
            info!(ready, "the coordinator's readiness changed");
        }
    }
}
