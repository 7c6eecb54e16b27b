//! Finds the members that have died while the cloud cannot say so.
//!
//! A silent hub is not a dead node, so a member is dead only if its kubelet's port does not answer
//! either. Nothing is probed while the cloud's endpoints are served as they are.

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

use super::peers::{Peer, Peers};
use crate::{offline::Corrections, pool::PoolStatus};

const KUBELET_PORT: u16 = 10250;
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
    Accepted,
}

/// A state machine without I/O.
#[derive(Default)]
struct Liveness {
    dead: BTreeSet<String>,
    /// How many rounds in a row have spoken against what is believed of a node.
    doubts: BTreeMap<String, u8>,
}

impl Liveness {
    /// Takes each member's answer in a round. Returns those that have died or returned.
    fn handle_round(&mut self, answers: &BTreeMap<String, Answer>) -> Vec<String> {
        self.dead.retain(|node| answers.contains_key(node));
        let contrary = |node: &String| if self.dead.contains(node) { Answer::Accepted } else { Answer::Silence };
        let doubted = answers.iter().filter(|(node, answer)| **answer == contrary(node));
        self.doubts = doubted.map(|(node, _)| (node.clone(), self.doubts.get(node).unwrap_or(&0) + 1)).collect();
        let needed = |node: &String| if self.dead.contains(node) { ROUNDS_TO_RETURN } else { ROUNDS_TO_DIE };
        let changed = self.doubts.extract_if(.., |node, rounds| *rounds >= needed(node));
        let changed = BTreeSet::from_iter(changed.map(|(node, _)| node));
        self.dead = &self.dead ^ &changed;
        changed.into_iter().collect()
    }
}

/// Tells the corrections who is in the pool and who is dead, for as long as they need to know.
pub async fn run(peers: Arc<Peers>, corrections: Arc<Corrections>, status: watch::Receiver<PoolStatus>) {
    let mut is_needed = corrections.watch_active();
    let publish = |dead: &BTreeSet<String>| {
        let status = status.borrow().clone();
        let members = if status.membership.is_known() { status.members } else { Vec::new() };
        corrections.set_pool(members.into_iter().collect(), dead.clone());
        peers.set_dead(dead.clone());
    };
    while is_needed.wait_for(|is_needed| *is_needed).await.is_ok() {
        let (mut liveness, mut needed_at) = (Liveness::default(), Instant::now());
        while needed_at.elapsed() < LINGER {
            publish(&liveness.dead);
            let probes = peers.all().into_iter().map(async |peer| (peer.node.clone(), probe(&peers, &peer).await));
            let answers = BTreeMap::from_iter(tokio::join!(join_all(probes), sleep(ROUND)).0);
            for node in liveness.handle_round(&answers) {
                if answers[&node] == Answer::Accepted {
                    info!(node, "a member of the pool answers again");
                } else {
                    warn!(node, "a member of the pool is dead: neither its hub nor its kubelet answers");
                }
            }
            if *is_needed.borrow() {
                needed_at = Instant::now();
            }
        }
        publish(&BTreeSet::new());
    }
}

async fn probe(peers: &Peers, peer: &Peer) -> Answer {
    let hub = peer.advertisement.address;
    let of_hub = if peers.is_heard(peer) { Answer::Accepted } else { connect(hub).await };
    if of_hub == Answer::Accepted {
        return of_hub;
    }
    of_hub.max(connect((hub.ip(), KUBELET_PORT).into()).await)
}

async fn connect(address: SocketAddr) -> Answer {
    match timeout(ANSWER_WITHIN, TcpStream::connect(address)).await {
        Ok(Ok(_)) => Answer::Accepted,
        Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused => Answer::Refused,
        _ => Answer::Silence,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A round is `+` if the node accepts and `r` if it refuses, and the verdict after it is `D` if the node is dead.
    fn verdicts(rounds: &str) -> String {
        let mut liveness = Liveness::default();
        let round = |round| {
            let answer = match round {
                '+' => Answer::Accepted,
                'r' => Answer::Refused,
                _ => Answer::Silence,
            };
            liveness.handle_round(&[("n2".into(), answer), ("n3".into(), Answer::Accepted)].into());
            assert!(!liveness.dead.contains("n3"));
            if liveness.dead.contains("n2") { 'D' } else { '.' }
        };
        rounds.chars().map(round).collect()
    }

    #[test]
    fn only_rounds_in_a_row_change_a_verdict() {
        assert_eq!(verdicts("---+---+"), "........");
        assert_eq!(verdicts("-----++++-+++++-"), "...DDDDDDDDDDD..");
        assert_eq!(verdicts("rrrrr----rrrrrr"), "........DDDDDDD");
    }

    #[test]
    fn a_node_that_leaves_the_pool_is_forgotten() {
        let mut liveness = Liveness { dead: ["n2".into()].into(), ..Liveness::default() };
        liveness.handle_round(&BTreeMap::new());
        assert!(liveness.dead.is_empty());
    }
}
