//! Electors around one coordinator, with a network that delays and loses calls. The same world is
//! explored exhaustively at a small size, and by seeded schedules at the real timing.

use stateright::{Checker, Model, Property};

use super::*;
use crate::pool::protocol::may_write;

const TICK: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, PartialEq, Hash)]
enum Call {
    Sent(Action),
    Answered(Outcome),
}

#[derive(Debug, Clone, PartialEq, Hash)]
struct Hub {
    elector: HubElector,
    /// Its own monotonic clock.
    now: Instant,
    call: Option<Call>,
    /// A write that it has given up on, and that may still arrive.
    stray: Option<Record>,
    /// It began a write of data while it led, and that has not arrived yet.
    writing: bool,
    uplink: bool,
}

#[derive(Debug, Clone, PartialEq, Hash)]
struct World {
    timing: ElectionTiming,
    hubs: Vec<Hub>,
    /// The Lease, and its age by the coordinator's clock.
    lease: Option<(Record, Duration)>,
    revision: u32,
    ticks: u32,
    faults: u32,
    /// Some clock has stood still, so that a hub may believe what is no longer so.
    clocks_lied: bool,
    /// Whose data the coordinator has accepted since the Lease last changed hands.
    writer: Option<usize>,
    two_writers: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Step {
    Tick,
    /// The hub's call reaches the coordinator, or the answer reaches the hub.
    Deliver(usize),
    DeliverData(usize),
    DeliverStray(usize),
    Fault(usize, Fault),
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Fault {
    TimeOut,
    Restart,
    FlipUplink,
    /// A tick that this hub's clock misses, as when its machine is suspended.
    Freeze,
    Leap,
}

const FAULTS: [Fault; 5] = [Fault::TimeOut, Fault::Restart, Fault::FlipUplink, Fault::Freeze, Fault::Leap];

fn name(index: usize) -> String {
    format!("n{index}")
}

impl Hub {
    fn start(index: usize, timing: ElectionTiming, now: Instant) -> Self {
        let mut elector = HubElector::new(&name(index), timing, now);
        elector.handle_link(now, Reachability::Up);
        Self { elector, now, call: None, stray: None, writing: false, uplink: true }
    }

    /// What the driver does while no call is under way.
    fn run(&mut self) {
        if self.call.is_none() {
            self.elector.handle_eligible(self.now, self.uplink);
            match self.elector.poll(self.now) {
                Action::Wait(until) => assert!(until > self.now),
                action => self.call = Some(Call::Sent(action)),
            }
            self.elector.transitions.clear();
        }
        self.writing |= self.elector.role == Role::Leader;
    }

    fn leads(&self) -> bool {
        let mut elector = self.elector.clone();
        elector.judge(self.now);
        elector.role == Role::Leader
    }
}

impl World {
    fn new(hubs: usize, timing: ElectionTiming) -> Self {
        let now = Instant::now();
        let mut hubs = Vec::from_iter((0..hubs).map(|index| Hub::start(index, timing, now)));
        hubs.iter_mut().for_each(Hub::run);
        Self {
            timing,
            hubs,
            lease: None,
            revision: 0,
            ticks: 0,
            faults: 0,
            clocks_lied: false,
            writer: None,
            two_writers: false,
        }
    }

    fn serve(&mut self, action: Action) -> Outcome {
        let held = self.lease.as_ref().map(|(record, _)| record.clone());
        match (action, held) {
            (Action::Write(record), None) if !record.version.is_empty() => Outcome::Missing,
            (Action::Write(record), Some(held)) if record.version != held.version => Outcome::Conflict,
            (Action::Write(record), held) => {
                self.writer.take_if(|_| held.is_some_and(|held| held.holder != record.holder));
                self.revision += 1;
                let record = Record { version: self.revision.to_string(), ..record };
                self.lease = Some((record.clone(), Duration::ZERO));
                Outcome::Stands(record)
            }
            (_, held) => held.map_or(Outcome::Missing, Outcome::Stands),
        }
    }

    fn admits(&self, index: usize) -> bool {
        self.lease.as_ref().is_some_and(|(record, age)| may_write(&name(index), &record.holder, record.duration, *age))
    }

    fn tick(&mut self, frozen: Option<usize>) {
        self.ticks += 1;
        self.lease.iter_mut().for_each(|(_, age)| *age += TICK);
        self.hubs
            .iter_mut()
            .enumerate()
            .filter(|(index, _)| Some(*index) != frozen)
            .for_each(|(_, hub)| hub.now += TICK);
    }

    /// Only `running` hubs act on it.
    fn take(&mut self, step: Step, running: impl Fn(usize) -> bool) {
        match step {
            Step::Tick => self.tick(None),
            Step::Deliver(index) => match self.hubs[index].call.take() {
                Some(Call::Sent(action)) => self.hubs[index].call = Some(Call::Answered(self.serve(action))),
                Some(Call::Answered(outcome)) => {
                    let hub = &mut self.hubs[index];
                    hub.elector.handle_outcome(hub.now, outcome);
                }
                None => {}
            },
            Step::DeliverData(index) => {
                if std::mem::take(&mut self.hubs[index].writing) && self.admits(index) {
                    self.two_writers |= self.writer.replace(index).is_some_and(|other| other != index);
                }
            }
            Step::DeliverStray(index) => {
                drop(self.hubs[index].stray.take().map(|record| self.serve(Action::Write(record))))
            }
            Step::Fault(index, fault) => self.suffer(index, fault),
        }
        self.hubs.iter_mut().enumerate().filter(|(index, _)| running(*index)).for_each(|(_, hub)| hub.run());
    }

    fn suffer(&mut self, index: usize, fault: Fault) {
        self.faults += 1;
        let hub = &mut self.hubs[index];
        if let (Fault::TimeOut | Fault::Restart, Some(Call::Sent(Action::Write(record)))) = (fault, &hub.call) {
            hub.stray = Some(record.clone());
        }
        match fault {
            Fault::TimeOut => hub.call = hub.call.take().map(|_| Call::Answered(Outcome::Failed)),
            Fault::Restart => {
                *hub = Hub { stray: hub.stray.take(), writing: hub.writing, ..Hub::start(index, self.timing, hub.now) }
            }
            Fault::FlipUplink => hub.uplink = !hub.uplink,
            Fault::Freeze => self.tick(Some(index)),
            Fault::Leap => hub.now += self.timing.lease_duration,
        }
        self.clocks_lied |= matches!(fault, Fault::Freeze | Fault::Leap);
    }

    fn leaders(&self) -> Vec<usize> {
        (0..self.hubs.len()).filter(|&index| self.hubs[index].leads()).collect()
    }

    /// With honest clocks, a hub that believes it leads is the one whose writes are accepted.
    fn beliefs_are_true(&self) -> bool {
        self.clocks_lied || self.leaders().into_iter().all(|index| self.admits(index))
    }

    /// Whether, without further faults, one hub comes to lead within a Lease's life and two retries.
    fn recovers(&self) -> bool {
        let (mut world, all) = (self.clone(), 0..self.hubs.len());
        all.clone().for_each(|index| world.take(Step::DeliverStray(index), |_| true));
        for _ in 0..=(self.timing.lease_duration + self.timing.retry_period * 2).as_secs() {
            world.take(Step::Tick, |_| true);
            while let Some(index) = world.hubs.iter().position(|hub| hub.call.is_some()) {
                world.take(Step::Deliver(index), |_| true);
            }
        }
        match world.leaders()[..] {
            [leader] => world.admits(leader) && world.hubs[leader].uplink,
            [] => !world.hubs.iter().any(|hub| hub.uplink),
            _ => false,
        }
    }
}

struct Small {
    hubs: usize,
    ticks: u32,
    faults: u32,
}

impl Model for Small {
    type State = World;
    type Action = Step;

    fn init_states(&self) -> Vec<World> {
        vec![World::new(
            self.hubs,
            ElectionTiming { lease_duration: TICK * 3, renew_deadline: TICK * 2, retry_period: TICK },
        )]
    }

    fn actions(&self, world: &World, steps: &mut Vec<Step>) {
        steps.extend((world.ticks < self.ticks).then_some(Step::Tick));
        for (index, hub) in world.hubs.iter().enumerate() {
            steps.extend(hub.call.is_some().then_some(Step::Deliver(index)));
            steps.extend(hub.writing.then_some(Step::DeliverData(index)));
            steps.extend(hub.stray.is_some().then_some(Step::DeliverStray(index)));
            steps.extend(
                FAULTS.map(|fault| Step::Fault(index, fault)).into_iter().filter(|_| world.faults < self.faults),
            );
        }
    }

    fn next_state(&self, world: &World, step: Step) -> Option<World> {
        let mut next = world.clone();
        next.take(step, |_| true);
        Some(next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always("one accepted writer", |_, world: &World| !world.two_writers),
            Property::always("a leader is the writer", |_, world: &World| world.beliefs_are_true()),
            Property::always("a leader whenever one is possible", |_, world: &World| world.recovers()),
            Property::sometimes("the Lease changes hands", |_, world: &World| {
                world.lease.as_ref().is_some_and(|(record, _)| record.transitions > 0) && world.writer.is_some()
            }),
            Property::sometimes("the fence is what stops a second leader", |_, world: &World| {
                world.leaders().len() > 1
            }),
        ]
    }
}

/// `POOLHUB_MODEL=hubs,ticks,faults` checks a larger world.
#[test]
fn every_interleaving_of_a_small_world_is_safe() {
    let size = std::env::var("POOLHUB_MODEL").unwrap_or_else(|_| "2,3,1".into());
    let [hubs, ticks, faults] = Vec::from_iter(size.split(',').map(|number| number.parse().unwrap()))[..] else {
        panic!("{size}")
    };
    let threads = std::thread::available_parallelism().unwrap().get();
    let checked = Small { hubs: hubs as usize, ticks, faults }.checker().threads(threads).spawn_bfs().join();
    println!("{} states", checked.unique_state_count());
    checked.assert_properties();
}

#[test]
fn seeded_schedules_of_partitions_pauses_restarts_and_clock_steps() {
    let timing = ElectionTiming { lease_duration: TICK * 15, renew_deadline: TICK * 10, retry_period: TICK * 2 };
    let mut handovers = 0;
    for seed in 0..3000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (count, faults) = (rng.usize(2..=5), &FAULTS[..if seed % 2 == 0 { 3 } else { 5 }]);
        // Each lasts until that tick.
        let (mut world, mut cut, mut paused) = (World::new(count, timing), [0; 5], [0; 5]);
        while world.ticks < 60 {
            let (index, now) = (rng.usize(..count), world.ticks);
            let is_reachable = cut[index].max(paused[index]) <= now;
            let step = match rng.u16(..400) {
                0 => {
                    [&mut cut, &mut paused][rng.usize(..2)][index] = now + rng.u32(..40);
                    continue;
                }
                1 => Step::Fault(index, faults[rng.usize(..faults.len())]),
                2..30 => Step::Tick,
                30..40 if cut[index] > now => Step::Fault(index, Fault::TimeOut),
                30..40 => Step::DeliverStray(index),
                40..70 => Step::DeliverData(index),
                _ if is_reachable && world.hubs[index].call.is_some() => Step::Deliver(index),
                _ => continue,
            };
            world.take(step, |index| paused[index] <= now);
            assert!(!world.two_writers && world.beliefs_are_true(), "seed {seed}: {world:#?}");
        }
        assert!(world.recovers(), "seed {seed}: {world:#?}");
        handovers += world.lease.map_or(0, |(record, _)| record.transitions);
    }
    assert!(handovers > 300, "only {handovers} handovers");
}
