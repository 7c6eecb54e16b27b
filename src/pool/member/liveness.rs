//! Finds the members that have died.
//!
//! A silent hub is not a dead node, so a member is dead only if its kubelet's port does not answer
//! either. Nothing is probed while the coordinator hears from every hub.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::ErrorKind,
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use tokio::{
    net::TcpStream,
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tracing::{info, warn};

use super::peers::{Peer, Peers, Presence};
use crate::{
    offline::Corrections,
    pool::{PoolStatus, protocol::KUBELET_PORT},
};

const ROUND: Duration = Duration::from_secs(2);
const ANSWER_WITHIN: Duration = Duration::from_secs(1);
const ROUNDS_TO_DIE: u8 = 4;
/// Time for the kubelet of a node that has rebooted to report its pods.
const ROUNDS_TO_RETURN: u8 = 5;
/// After an outage, the cloud needs its grace period to see a death for itself.
const LINGER: Duration = Duration::from_secs(60);

/// What a member said to a connection, from the worst to the best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Answer {
    Silence,
    /// The machine is up. That is no death, but neither is it a return: the node may be booting.
    Refused,
    Kubelet,
    Hub,
}

/// What is believed of one member. A state machine without I/O.
#[derive(Default)]
struct Liveness {
    presence: Presence,
    /// For how many rounds in a row: nothing has answered; its hub has not; its hub or its kubelet has.
    silent: u8,
    without_hub: u8,
    accepting: u8,
    has_answered: bool,
}

impl Liveness {
    fn handle_round(&mut self, answer: Answer) {
        let streak = |rounds: u8, goes_on| if goes_on { rounds.saturating_add(1) } else { 0 };
        self.silent = streak(self.silent, answer == Answer::Silence);
        self.has_answered |= answer != Answer::Silence;
        self.without_hub = streak(self.without_hub, answer < Answer::Hub);
        self.accepting = streak(self.accepting, answer >= Answer::Kubelet);
        self.presence = match self.presence {
            Presence::Dead if self.accepting < ROUNDS_TO_RETURN => Presence::Dead,
            _ if self.silent >= ROUNDS_TO_DIE => Presence::Dead,
            _ if answer == Answer::Hub => Presence::Alive,
            Presence::Dead => Presence::HubSilent,
            _ if self.without_hub >= ROUNDS_TO_DIE && self.silent == 0 => Presence::HubSilent,
            unchanged => unchanged,
        };
    }
}

/// Judges the members for the status. Around an outage it also tells the corrections who is in the pool and who is dead.
pub async fn run(peers: Arc<Peers>, corrections: Arc<Corrections>, status: watch::Receiver<PoolStatus>) {
    let (mut is_needed, mut changes) = (corrections.watch_active(), peers.changes.subscribe());
    let (mut members, mut needed_at) = (BTreeMap::<String, Liveness>::new(), None::<Instant>);
    loop {
        let was_outage = needed_at.is_some();
        if *is_needed.borrow_and_update() {
            needed_at = Some(Instant::now());
        }
        needed_at.take_if(|at| at.elapsed() >= LINGER);
        let is_outage = needed_at.is_some();
        let tell_corrections = |members: &BTreeMap<String, Liveness>| {
            if is_outage || was_outage {
                let dead = members.iter().filter(|(_, member)| is_outage && member.presence == Presence::Dead);
                let pool = status.borrow().members.iter().cloned().collect();
                let pool = if status.borrow().membership.is_known() { pool } else { BTreeSet::new() };
                corrections.set_pool(pool, dead.map(|(node, _)| node.clone()).collect());
            }
        };
        tell_corrections(&members);
        changes.mark_unchanged();
        let is_trusted = |peer: &Peer| if is_outage { peers.is_heard(peer) } else { peers.is_vouched_for(peer) };
        let all = peers.all();
        let is_calm = !is_outage && all.iter().all(is_trusted);
        let round = sleep(ROUND);
        let probes = all.iter().map(async |peer| if is_trusted(peer) { Answer::Hub } else { probe(peer).await });
        let answers = join_all(probes).await;
        members.retain(|node, _| all.iter().any(|peer| peer.node == *node));
        for (peer, answer) in all.iter().zip(answers) {
            judge(&peer.node, members.entry(peer.node.clone()).or_default(), answer);
        }
        peers.set_presence(members.iter().map(|(node, member)| (node.clone(), member.presence)));
        let silent = members.iter().filter(|(_, member)| member.silent > 0);
        peers.set_silent(silent.map(|(node, member)| (node, member.has_answered)));
        tell_corrections(&members);
        if is_calm && members.values().all(|member| member.presence == Presence::Alive) {
            let mut status = status.clone();
            let known = status.borrow().members.clone();
            tokio::select! {
                _ = changes.changed() => {}
                _ = is_needed.changed() => {}
                _ = async { status.wait_for(|status| status.members != known).await.is_ok() } => {}
            }
        } else {
            round.await;
        }
    }
}

fn judge(node: &str, member: &mut Liveness, answer: Answer) {
    let before = member.presence;
    member.handle_round(answer);
    match (before, member.presence) {
        (Presence::Unknown, Presence::Alive) => {}
        (before, now) if before == now => {}
        (_, Presence::Dead) => warn!(node, "a member of the pool is dead: neither its hub nor its kubelet answers"),
        (Presence::Dead, _) | (_, Presence::Alive) => info!(node, "a member of the pool answers again"),
        _ => warn!(node, "a member's hub does not answer, though its machine does"),
    }
}

async fn probe(peer: &Peer) -> Answer {
    let hub = peer.advertisement.address;
    match connect(hub, Answer::Hub).await {
        Answer::Hub => Answer::Hub,
        of_hub => of_hub.max(connect((hub.ip(), KUBELET_PORT).into(), Answer::Kubelet).await),
    }
}

async fn connect(address: SocketAddr, if_accepted: Answer) -> Answer {
    match timeout(ANSWER_WITHIN, TcpStream::connect(address)).await {
        Ok(Ok(_)) => if_accepted,
        Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused => Answer::Refused,
        _ => Answer::Silence,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In a round the hub accepts (`+`), only kubelet does (`k`), the machine refuses (`r`), or nothing answers.
    fn verdicts(rounds: &str) -> String {
        let mut liveness = Liveness::default();
        let round = |round| {
            liveness.handle_round(match round {
                '+' => Answer::Hub,
                'k' => Answer::Kubelet,
                'r' => Answer::Refused,
                _ => Answer::Silence,
            });
            ['?', '.', 'h', 'D'][liveness.presence as usize]
        };
        rounds.chars().map(round).collect()
    }

    #[test]
    fn only_rounds_in_a_row_change_a_verdict() {
        assert_eq!(verdicts("---+---+"), "???.....");
        assert_eq!(verdicts("-----++++-+++++-"), "???DDDDDDDDDDD..");
        assert_eq!(verdicts("+rrrr----rrrrrr"), "....hhhhDDDDDDD");
        assert_eq!(verdicts("+kkkk+----kkkkk+"), "....h....DDDDDh.");
    }
}
