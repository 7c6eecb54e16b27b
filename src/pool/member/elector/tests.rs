use super::{Role::*, *};

const SECOND: Duration = Duration::from_secs(1);
const TIMING: ElectionTiming = ElectionTiming {
    lease_duration: Duration::from_secs(15),
    renew_deadline: Duration::from_secs(10),
    retry_period: Duration::from_secs(2),
};

/// Hubs around one Lease, on a clock that moves in steps of 100 ms.
struct Site {
    now: Instant,
    lease: Option<Record>,
    writes: u64,
    hubs: Vec<HubElector>,
    /// A hub that is not running; and one whose calls fail though its link looks up.
    dead: Vec<bool>,
    failing: Vec<bool>,
}

impl Site {
    fn new(count: usize) -> Self {
        let now = Instant::now();
        let hub = |index| {
            let mut hub = HubElector::new(&format!("n{index}"), TIMING, now);
            hub.handle_link(now, Reachability::Up);
            hub.handle_eligible(now, true);
            hub
        };
        Self {
            now,
            lease: None,
            writes: 0,
            hubs: (0..count).map(hub).collect(),
            dead: vec![false; count],
            failing: vec![false; count],
        }
    }

    fn run(&mut self, time: Duration) -> Vec<Role> {
        let end = self.now + time;
        loop {
            (0..self.hubs.len())
                .filter(|&index| !self.dead[index])
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|index| self.step(index));
            let roles =
                Vec::from_iter(self.hubs.iter().zip(&self.dead).filter(|(_, dead)| !**dead).map(|(hub, _)| hub.role));
            assert!(roles.iter().filter(|&&role| role == Leader).count() <= 1, "two leaders");
            if self.now >= end {
                return roles;
            }
            self.now += SECOND / 10;
        }
    }

    fn step(&mut self, index: usize) {
        for _ in 0..6 {
            let outcome = match (self.hubs[index].poll(self.now), &self.lease) {
                (Action::Wait(until), _) => return assert!(until > self.now),
                (Action::Stopped, _) => return,
                _ if self.failing[index] => Outcome::Failed,
                (Action::Read, lease) => lease.clone().map_or(Outcome::Missing, Outcome::Stands),
                (Action::Write(record), lease)
                    if lease.as_ref().map_or("", |lease| &lease.version) != record.version =>
                {
                    Outcome::Conflict
                }
                (Action::Write(record), _) => {
                    self.writes += 1;
                    Outcome::Stands(self.lease.insert(Record { version: self.writes.to_string(), ..record }).clone())
                }
            };
            self.hubs[index].handle_outcome(self.now, outcome);
        }
        panic!("the elector never waits");
    }
}

#[test]
fn one_leads_and_every_change_is_reported() {
    let mut site = Site::new(3);
    assert_eq!(site.hubs[0].role, Init);
    assert_eq!(site.run(SECOND * 60), [Leader, Follower, Follower]);
    assert_eq!(site.hubs[2].leader(site.now), Some("n0"));
    site.hubs[0].handle_link(site.now, Reachability::Down);
    assert_eq!(Vec::from_iter(std::iter::from_fn(|| site.hubs[0].poll_transition())), [Follower, Leader, Pending]);
}

#[test]
fn a_leader_that_loses_its_uplink_or_stops_hands_over_within_a_retry_period() {
    for stops in [false, true] {
        let mut site = Site::new(2);
        site.run(SECOND * 5);
        if stops {
            site.hubs[0].handle_stop(site.now)
        } else {
            site.hubs[0].handle_eligible(site.now, false)
        }
        assert_eq!(site.hubs[0].role, Follower);
        assert_eq!(site.run(SECOND * 2), [Follower, Leader]);
        assert_eq!(site.lease.unwrap().transitions, 1);
        assert_eq!(site.hubs[0].poll(site.now) == Action::Stopped, stops);
    }
}

#[test]
fn a_dead_leader_is_replaced_when_its_lease_lapses_and_no_sooner() {
    let mut site = Site::new(2);
    site.run(SECOND * 4);
    site.dead[0] = true;
    assert_eq!(site.run(SECOND * 149 / 10), [Follower]);
    assert_eq!(site.run(SECOND / 10), [Leader]);
    site.dead[0] = false;
    assert_eq!(site.run(SECOND), [Follower, Leader]);
}

#[test]
fn a_leader_whose_calls_fail_gives_up_before_another_may_lead() {
    let mut site = Site::new(2);
    site.run(SECOND * 4);
    site.failing[0] = true;
    assert_eq!(site.run(SECOND * 9), [Leader, Follower]);
    assert_eq!(site.run(SECOND), [Pending, Follower]);
    assert_eq!(site.run(SECOND * 5), [Pending, Leader]);
}

#[test]
fn nobody_leads_without_an_uplink() {
    let mut site = Site::new(2);
    site.hubs.iter_mut().for_each(|hub| hub.handle_eligible(site.now, false));
    assert_eq!(site.run(SECOND * 60), [Follower, Follower]);
    assert_eq!(site.lease, None);
}

#[test]
fn random_faults_never_give_two_leaders_and_one_returns_after_them() {
    for mut rng in (0..200).map(fastrand::Rng::with_seed) {
        let mut site = Site::new(3);
        for _ in 0..25 {
            let (index, now, well) = (rng.usize(..3), site.now, rng.bool());
            match rng.u8(..4) {
                0 => site.dead[index] = !well,
                1 => site.failing[index] = !well,
                2 => site.hubs[index].handle_eligible(now, well),
                _ => site.hubs[index].handle_link(now, if well { Reachability::Up } else { Reachability::Down }),
            }
            site.run(SECOND / 10 * rng.u32(..120));
        }
        (site.dead, site.failing) = (vec![false; 3], vec![false; 3]);
        for hub in &mut site.hubs {
            hub.handle_eligible(site.now, true);
            hub.handle_link(site.now, Reachability::Up);
        }
        assert!(site.run(SECOND * 20).contains(&Leader));
    }
}
