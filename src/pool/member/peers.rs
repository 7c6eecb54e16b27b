//! What a hub knows of the others. It remembers their advertisements on disk.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, time::Instant};

use crate::{
    api::fleet::PeerStates,
    identity::PoolTrust,
    pool::protocol::Advertisement,
    store::{Store, Table, Urgency},
};

/// Another hub of the pool, as the status shows it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Peer {
    pub node: String,
    #[serde(flatten)]
    pub advertisement: Advertisement,
    /// Whether the coordinator had its Lease when last asked. If not, it is only remembered.
    pub leased: bool,
    /// Whether neither its hub nor its kubelet answers.
    #[serde(default)]
    pub dead: bool,
}

/// What this hub has found of a member.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Presence {
    #[default]
    Unknown,
    Alive,
    /// The machine answers, but its hub does not.
    HubSilent,
    Dead,
}

/// An unbroken run of rounds in which nothing at a member's address has answered.
#[derive(Clone, Copy, PartialEq)]
pub struct Silence {
    pub since: Instant,
    /// The member has not answered since this hub started, so the silence may be older.
    pub is_from_the_start: bool,
}

/// The coordinator's word on which hubs it hears from.
#[derive(PartialEq)]
pub enum Hearing {
    /// This hub has no coordinator now.
    Lost,
    /// Release 0.1.0 says only whose peer Lease has not run out.
    LeasesOnly,
    AllBut(Vec<String>),
}

/// The other hubs: those that have a peer Lease now, and those that once had.
pub struct Peers {
    node: String,
    trust: PoolTrust,
    remembered: Table<Advertisement>,
    leased: watch::Sender<BTreeMap<String, Advertisement>>,
    hearing: Mutex<Hearing>,
    /// Each with when it was first found so.
    presence: Mutex<BTreeMap<String, (Presence, Instant)>>,
    silences: Mutex<BTreeMap<String, Silence>>,
    own_address: Mutex<Option<IpAddr>>,
    pub changes: watch::Sender<()>,
}

impl Peers {
    /// With the peers in the store.
    pub fn load(node: &str, trust: &PoolTrust, store: &Store) -> Self {
        let remembered = Table::load(store, "peer");
        Self {
            node: node.into(),
            trust: trust.clone(),
            remembered,
            leased: watch::Sender::default(),
            hearing: Mutex::new(Hearing::Lost),
            presence: Mutex::default(),
            silences: Mutex::default(),
            own_address: Mutex::default(),
            changes: watch::Sender::default(),
        }
    }

    /// Takes what the coordinator has. A peer without a Lease stays remembered while it is a member:
    /// the coordinator may have just lost them all.
    pub fn set_leased(&self, mut leased: BTreeMap<String, Advertisement>) {
        leased.remove(&self.node);
        self.remembered.retain(|node, _| leased.contains_key(node) || self.trust.is_member(node));
        for (node, new) in &leased {
            // If it has just joined, this makes the hub read the members while it still can.
            self.trust.admits(node);
            let needed = |of: &Advertisement| (of.address, of.relay, of.about.site_leases.clone());
            match self.remembered.get(node) {
                Some(old) if needed(&old) == needed(new) && old.about == new.about => {}
                Some(old) if needed(&old) == needed(new) => self.remembered.put(node, new.clone(), Urgency::Hour),
                _ => self.remembered.put(node, new.clone(), Urgency::Second),
            }
        }
        if self.leased.send_replace(leased.clone()) != leased {
            self.changes.send_replace(());
        }
    }

    /// It holds until the next.
    pub fn set_hearing(&self, hearing: Hearing) {
        let mut held = self.hearing.lock();
        if std::mem::replace(&mut *held, hearing) != *held {
            self.changes.send_replace(());
        }
    }

    /// Whether the coordinator has heard from this peer in the last seconds.
    pub fn is_heard(&self, peer: &Peer) -> bool {
        peer.leased && matches!(&*self.hearing.lock(), Hearing::AllBut(silent) if !silent.contains(&peer.node))
    }

    /// The same, or as much as the coordinator can say.
    pub fn is_vouched_for(&self, peer: &Peer) -> bool {
        self.is_heard(peer) || (peer.leased && *self.hearing.lock() == Hearing::LeasesOnly)
    }

    /// Takes the verdicts of the probes.
    pub fn set_presence(&self, verdicts: impl Iterator<Item = (String, Presence)>) {
        let mut held = self.presence.lock();
        let since = |(node, presence): (String, Presence)| {
            let same = held.get(&node).copied().filter(|(old, _)| *old == presence);
            (node, same.unwrap_or((presence, Instant::now())))
        };
        *held = verdicts.map(since).collect();
    }

    /// Takes the members of which nothing has answered in this round, each with whether it ever has.
    pub fn set_silent<'a>(&self, silent: impl Iterator<Item = (&'a String, bool)>) {
        let mut held = self.silences.lock();
        let silence = |(node, has_answered): (&String, bool)| {
            let new = Silence { since: Instant::now(), is_from_the_start: !has_answered };
            (node.clone(), held.get(node).copied().unwrap_or(new))
        };
        *held = silent.map(silence).collect();
    }

    /// What this hub can tell the cloud of these members. A dead one that has just answered is not dead to the cloud.
    pub fn states_of(&self, members: &[String]) -> PeerStates<Silence> {
        let (presence, silences) = (self.presence.lock(), self.silences.lock());
        let mut states = PeerStates { dead: BTreeMap::new(), unknown: BTreeSet::new() };
        for node in members.iter().filter(|node| **node != self.node) {
            match (presence.get(node).map_or(Presence::Unknown, |(presence, _)| *presence), silences.get(node)) {
                (Presence::Dead, Some(silence)) => _ = states.dead.insert(node.clone(), *silence),
                (Presence::Unknown, _) => _ = states.unknown.insert(node.clone()),
                _ => {}
            }
        }
        states
    }

    /// Each with what has been found of it, and for how long.
    pub fn with_presence(&self) -> Vec<(Peer, Presence, Option<Duration>)> {
        let described = |peer: Peer| {
            let (presence, since) = self.presence.lock().get(&peer.node).copied().unzip();
            (peer, presence.unwrap_or_default(), since.map(|since| since.elapsed()))
        };
        self.all().into_iter().map(described).collect()
    }

    /// What a member last advertised.
    pub fn address_of(&self, node: &str) -> Option<SocketAddr> {
        self.remembered.get(node).map(|advertisement| advertisement.address)
    }

    /// What this hub last advertised.
    pub fn own_address(&self) -> Option<IpAddr> {
        *self.own_address.lock()
    }

    /// Notes what this hub advertises.
    pub fn set_own_address(&self, ip: Option<IpAddr>) {
        *self.own_address.lock() = ip;
    }

    /// Those that are still members. One without a Lease is taken to have no uplink.
    pub fn all(&self) -> Vec<Peer> {
        let leased = self.leased.borrow();
        let peer = |(node, remembered): (String, Arc<Advertisement>)| Peer {
            advertisement: leased
                .get(&node)
                .cloned()
                .unwrap_or(Advertisement { uplink: false, ..(*remembered).clone() }),
            leased: leased.contains_key(&node),
            dead: self.presence.lock().get(&node).is_some_and(|(presence, _)| *presence == Presence::Dead),
            node,
        };
        self.remembered.scan("").into_iter().filter(|(node, _)| self.trust.is_member(node)).map(peer).collect()
    }
}
