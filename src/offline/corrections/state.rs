//! Which pods are corrected, and until when. A state machine without I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use tokio::time::Instant;

use crate::{
    api::endpoints::{PodAddresses, PodReport, ReportsByPod},
    upstream::Reachability,
};

/// For this long after the link is back, the cloud may still pass its verdict on the outage.
pub const SETTLING: Duration = Duration::from_secs(20);
/// After this long online, a cloud that has a pod's address is believed about the rest as well.
const PATIENCE: Duration = Duration::from_secs(300);
/// A peer withdraws a correction when its own copy of the endpoints agrees. This hub's may lag.
const PEER_LAG: Duration = Duration::from_secs(10);
/// A pod that only the cloud doubted stays ready for longer: the coordinator may have been lost at the heal.
const PEER_LAG_IF_UNCHANGED: Duration = Duration::from_secs(30);

/// What is known of one pod.
#[derive(Clone, PartialEq)]
pub struct Correction {
    pub report: PodReport,
    /// Of a pod of this node, rather than a peer's.
    pub own: bool,
}

/// Where the link is in an outage.
#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Down,
    /// Since when the link has been up and the endpoints current.
    Settling(Instant),
    Settled(Instant),
}

/// What the cloud says now, as far as this hub follows it.
pub struct Cloud<'a> {
    /// The pods whose endpoints differ from their corrections. `None` if no endpoints are followed.
    pub disputed: Option<&'a BTreeSet<String>>,
    /// This node's pods by UID. `None` if they are not followed.
    pub own_pods: Option<BTreeMap<String, PodAddresses>>,
}

/// The corrections, and the outage that they come from.
pub struct State {
    by_uid: BTreeMap<String, Correction>,
    /// Peers' corrections that they no longer vouch for, and since when the endpoints have been current.
    withdrawn: BTreeMap<String, Instant>,
    phase: Phase,
    /// When the link was last seen down, until the endpoints outside the pool can be trusted again.
    cut_off_at: Option<Instant>,
}

impl State {
    /// Stored corrections mean that the hub stopped during an outage.
    pub fn new(stored: BTreeMap<String, Correction>, now: Instant) -> Self {
        let of_peers = stored.iter().filter(|(_, correction)| !correction.own);
        Self {
            withdrawn: of_peers.map(|(uid, _)| (uid.clone(), now)).collect(),
            phase: if stored.values().any(|one| one.own) { Phase::Settling(now) } else { Phase::Settled(now) },
            by_uid: stored,
            cut_off_at: None,
        }
    }

    /// By pod UID.
    pub fn corrections(&self) -> &BTreeMap<String, Correction> {
        &self.by_uid
    }

    /// Whether the link is down, or the cloud may not have caught up with its return.
    pub fn is_outage(&self) -> bool {
        !matches!(self.phase, Phase::Settled(_))
    }

    /// Whether the link is down, or has just come back and the endpoints are not current yet.
    pub fn is_cut_off(&self) -> bool {
        self.cut_off_at.is_some()
    }

    /// Whether this is one of the node's own pods, and corrected.
    pub fn is_own(&self, uid: &str) -> bool {
        self.by_uid.get(uid).is_some_and(|correction| correction.own)
    }

    /// Takes the link's health, and whether the endpoints that this hub follows are current. When the link
    /// fails, the `own_pods` that are ready stay so until kubelet says otherwise. Says whether to rewrite.
    pub fn observe(
        &mut self,
        now: Instant,
        link: Reachability,
        is_current: bool,
        own_pods: impl FnOnce() -> BTreeMap<String, PodAddresses>,
    ) -> bool {
        if !is_current {
            self.withdrawn.values_mut().for_each(|since| *since = now);
        }
        let before = (self.is_outage(), self.is_cut_off());
        let fails = link == Reachability::Down && self.phase != Phase::Down;
        self.cut_off_at = match link {
            Reachability::Down => Some(now),
            Reachability::Unknown => self.cut_off_at,
            Reachability::Up => self.cut_off_at.filter(|at| !is_current && now - *at < SETTLING),
        };
        self.phase = match (self.phase, link) {
            (_, Reachability::Down) => Phase::Down,
            (Phase::Settled(since), _) => Phase::Settled(since),
            (Phase::Settling(since), Reachability::Up) if is_current && now - since >= SETTLING => Phase::Settled(now),
            (Phase::Settling(since), Reachability::Up) if is_current => Phase::Settling(since),
            _ => Phase::Settling(now),
        };
        if fails {
            for (uid, addresses) in own_pods().into_iter().filter(|(_, addresses)| addresses.ready) {
                let report = PodReport { unchanged: true, ..addresses.into() };
                self.by_uid.entry(uid).or_insert(Correction { report, own: true });
            }
        }
        fails || before != (self.is_outage(), self.is_cut_off())
    }

    /// kubelet has reported one of this node's pods. Says whether that is a change.
    pub fn report(&mut self, uid: &str, addresses: PodAddresses) -> bool {
        let is_news = self.by_uid.get(uid).is_none_or(|known| !known.own || known.report.addresses != addresses);
        if is_news {
            self.withdrawn.remove(uid);
            self.by_uid.insert(uid.into(), Correction { report: addresses.into(), own: true });
        }
        is_news
    }

    /// The pod is gone.
    pub fn remove(&mut self, uid: &str) {
        self.by_uid.remove(uid);
    }

    /// Takes all that the pool's other nodes vouch for. Says whether that is a change.
    pub fn set_of_peers(&mut self, now: Instant, reports: &ReportsByPod) -> bool {
        let absent = self.by_uid.iter().filter(|(uid, correction)| !correction.own && !reports.contains_key(*uid));
        self.withdrawn = absent.map(|(uid, _)| (uid.clone(), *self.withdrawn.get(uid).unwrap_or(&now))).collect();
        let mut has_changed = false;
        for (uid, report) in reports {
            if self.by_uid.get(uid).is_none_or(|known| !known.own && known.report != *report) {
                self.by_uid.insert(uid.clone(), Correction { report: report.clone(), own: false });
                has_changed = true;
            }
        }
        has_changed
    }

    /// Whether [`Self::retire`] could remove anything. Finding out what the cloud says is costly.
    pub fn may_retire(&self) -> bool {
        !self.withdrawn.is_empty() || (!self.is_outage() && self.by_uid.values().any(|correction| correction.own))
    }

    /// Removes the corrections that the cloud has caught up with. Says whether there were any.
    pub fn retire(&mut self, now: Instant, cloud: &Cloud) -> bool {
        let is_settled = |uid: &String, Correction { report, own }: &Correction| {
            let is_disputed = cloud.disputed.map(|disputed| disputed.contains(uid));
            if !own {
                let lag = if report.unchanged { PEER_LAG_IF_UNCHANGED } else { PEER_LAG };
                return self.withdrawn.get(uid).is_some_and(|since| is_disputed == Some(false) || now - *since > lag);
            }
            let Phase::Settled(since) = self.phase else { return false };
            let is_overdue = now - since > PATIENCE;
            match cloud.own_pods.as_ref().map(|pods| pods.get(uid)) {
                Some(None) => true,
                Some(Some(pod)) if pod.ips != report.addresses.ips => report.unchanged,
                Some(Some(_)) if is_overdue => true,
                Some(Some(pod)) => *pod == report.addresses && is_disputed != Some(true),
                None => is_disputed == Some(false) || is_overdue,
            }
        };
        let settled = self.by_uid.iter().filter(|(uid, correction)| is_settled(uid, correction));
        let settled = Vec::from_iter(settled.map(|(uid, _)| uid.clone()));
        for uid in &settled {
            self.by_uid.remove(uid);
            self.withdrawn.remove(uid);
        }
        !settled.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::upstream::Reachability::{Down, Up};

    const SECOND: Duration = Duration::from_secs(1);

    fn at(host: u8, ready: bool) -> PodAddresses {
        PodAddresses { ips: vec![[10, 0, 0, host].into()], ready }
    }

    /// A ready pod, through an outage that ends at the time returned.
    fn after_an_outage() -> (State, Instant) {
        let now = Instant::now();
        let mut state = State::new(BTreeMap::new(), now);
        assert!(state.observe(now, Down, false, || [("p".into(), at(1, true)), ("q".into(), at(2, false))].into()));
        assert_eq!(Vec::from_iter(state.corrections().keys()), ["p"]);
        state.observe(now, Up, true, || unreachable!());
        (state, now)
    }

    fn retires(state: &mut State, now: Instant, is_disputed: bool, pod: Option<PodAddresses>) -> bool {
        state.observe(now, Up, true, || unreachable!());
        let disputed = BTreeSet::from_iter(is_disputed.then(|| "p".into()));
        let own_pods = Some(BTreeMap::from_iter(pod.map(|pod| ("p".into(), pod))));
        state.may_retire() && state.retire(now, &Cloud { disputed: Some(&disputed), own_pods })
    }

    #[test]
    fn an_agreement_counts_only_once_the_verdict_of_the_outage_cannot_follow() {
        let (mut state, healed) = after_an_outage();
        assert!(!retires(&mut state, healed + SETTLING - SECOND, false, Some(at(1, true))));
        assert!(!retires(&mut state, healed + SETTLING, true, Some(at(1, true))));
        assert!(!retires(&mut state, healed + SETTLING, false, Some(at(1, false))));
        assert!(retires(&mut state, healed + SETTLING, false, Some(at(1, true))));
    }

    #[test]
    fn an_outage_lasts_until_the_endpoints_are_current() {
        let (mut state, healed) = after_an_outage();
        state.observe(healed + SETTLING, Up, false, || unreachable!());
        assert!(!state.observe(healed + SETTLING * 2 - SECOND, Up, true, || unreachable!()));
        assert!(state.observe(healed + SETTLING * 2, Up, true, || unreachable!()));
        assert!(!state.is_outage());
    }

    #[test]
    fn a_pool_is_cut_off_until_the_endpoints_are_current_or_the_link_has_lasted() {
        for (later, is_current, expected) in [(SECOND, false, true), (SECOND, true, false), (SETTLING, false, false)] {
            let (mut state, now) = after_an_outage();
            state.observe(now, Down, false, BTreeMap::new);
            assert_eq!(state.observe(now + later, Up, is_current, || unreachable!()), !expected);
            assert_eq!(state.is_cut_off(), expected);
        }
    }

    #[test]
    fn an_address_that_kubelet_has_not_reported_gives_way_to_the_clouds() {
        let (mut state, healed) = after_an_outage();
        assert!(retires(&mut state, healed + SETTLING, false, Some(at(9, true))));
    }

    #[test]
    fn a_cloud_that_never_agrees_is_believed_in_the_end_unless_it_lacks_the_address() {
        let (mut state, healed) = after_an_outage();
        state.report("p", at(2, true));
        let late = healed + SETTLING + PATIENCE + SECOND;
        assert!(!retires(&mut state, healed + SETTLING, true, Some(at(2, false))));
        assert!(!retires(&mut state, late, true, Some(at(1, false))));
        assert!(retires(&mut state, late, true, Some(at(2, false))));
    }

    #[test]
    fn a_second_outage_does_not_undo_what_kubelet_reported() {
        let (mut state, healed) = after_an_outage();
        assert!(!state.report("p", at(1, true)));
        assert!(state.report("p", at(1, false)));
        state.observe(healed, Down, false, || [("p".into(), at(1, true))].into());
        assert!(state.corrections()["p"].report == at(1, false).into());
    }

    #[test]
    fn a_withdrawn_correction_outlasts_a_lagging_copy_of_the_endpoints() {
        let now = Instant::now();
        let mut state = State::new(BTreeMap::new(), now);
        assert!(state.set_of_peers(now, &[("p".into(), at(1, true).into())].into()));
        assert!(!retires(&mut state, now + PATIENCE, true, None));
        state.set_of_peers(now + PATIENCE, &ReportsByPod::new());
        assert!(!retires(&mut state, now + PATIENCE + PEER_LAG, true, None));
        assert!(retires(&mut state, now + PATIENCE + PEER_LAG + SECOND, true, None));
    }
}
