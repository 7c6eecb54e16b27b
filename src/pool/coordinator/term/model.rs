//! Hubs, their terms and client-go's candidates, under every order of their steps in a small world, and under seeded
//! schedules in a larger one. A step that is put off stands for a pause or a partition.

use std::time::Duration;

use stateright::{Checker, Model, Property};

use super::{Record, Term, remaining_wait};

/// Of the Lease, in ticks.
const DURATION: u8 = 2;
const ONE_HOLDER: &str = "never two holders";

/// The rules that a test leaves out, to see that each is needed.
#[derive(Clone, Copy, PartialEq)]
enum Without {
    Nothing,
    Wait,
    Resignation,
    HolderOnDisk,
}

struct Site {
    nodes: usize,
    budget: Budget,
    without: Without,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Budget {
    ticks: u8,
    writes: u8,
    restarts: u8,
    /// Changes of what one hub takes to be the labelled member.
    relabels: u8,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Lease {
    holder: usize,
    /// Stands for `renewTime`.
    stamp: u8,
    version: (u8, u8),
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
struct Stored {
    term: Option<Term>,
    lease: Option<Lease>,
}

/// A hub, its coordinator, and the candidate on its node.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
struct Node {
    labelled: usize,
    /// The authority and the term that it is about to join, and those that it has joined.
    asked: Option<(usize, String)>,
    joined: Option<(usize, String)>,
    memory: Stored,
    disk: Stored,
    serving_for: u8,
    /// What the candidate last read, and for how many ticks it has seen that record.
    observed: Option<(Option<Lease>, u8)>,
    leads_for: u8,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct World {
    nodes: Vec<Node>,
    left: Budget,
    terms: u8,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Step {
    Tick,
    Relabel(usize, usize),
    AskForTerm(usize),
    Join(usize),
    PowerCut(usize),
    Commit(usize),
    Read(usize),
    Write(usize),
}

fn record(holder: usize) -> Record {
    Record {
        holder: holder.to_string(),
        duration: Duration::from_secs(DURATION.into()),
        transitions: 0,
        version: String::new(),
    }
}

impl Site {
    fn members(&self) -> Vec<String> {
        (0..self.nodes).map(|node| node.to_string()).collect()
    }

    /// The authority that would serve this node's candidate.
    fn authority_of(&self, world: &World, node: usize) -> Option<usize> {
        let (authority, id) = world.nodes[node].joined.as_ref()?;
        let term = world.nodes[*authority].memory.term.as_ref()?;
        (term.id == *id && term.waiting_for(&self.members()).is_none()).then_some(*authority)
    }

    fn join(&self, world: &mut World, node: usize) -> Option<()> {
        let (authority, id) = world.nodes[node].asked.take()?;
        if authority != node && self.without != Without::Resignation {
            (world.nodes[node].memory, world.nodes[node].disk) = Default::default();
        }
        let server = &mut world.nodes[authority];
        if let Some(term) = server.memory.term.as_mut().filter(|term| term.id == id) {
            let before = term.clone();
            term.join(&node.to_string(), Some(&self.members()));
            if *term != before {
                server.serving_for = 0;
            }
            world.nodes[node].joined = Some((authority, id));
        }
        Some(())
    }

    /// client-go's `tryAcquireOrRenew`, from what it last read or wrote.
    fn write(&self, world: &mut World, node: usize) -> Option<()> {
        let (authority, (seen, age)) = (self.authority_of(world, node)?, world.nodes[node].observed?);
        let server = &mut world.nodes[authority];
        let held = server.memory.lease;
        let may_try = seen.is_none_or(|seen| seen.holder == node || age >= DURATION);
        let serving_for = Duration::from_secs(server.serving_for.into());
        let wait = remaining_wait(held.map(|held| record(held.holder)).as_ref(), &record(node), serving_for);
        if !may_try || held != seen || (!wait.is_zero() && self.without != Without::Wait) {
            return None;
        }
        world.left.writes = world.left.writes.checked_sub(1)?;
        let lease = Some(Lease { holder: node, stamp: world.left.writes, version: (world.left.writes, u8::MAX) });
        server.memory.lease = lease;
        if held.is_none_or(|held| held.holder != node) && self.without != Without::HolderOnDisk {
            server.disk = server.memory.clone();
        }
        (world.nodes[node].observed, world.nodes[node].leads_for) = (Some((lease, 0)), DURATION);
        Some(())
    }
}

impl Model for Site {
    type State = World;
    type Action = Step;

    /// Every member has long been in the first one's term.
    fn init_states(&self) -> Vec<World> {
        let mut term = Term::new("0".into(), "");
        self.members().iter().for_each(|member| term.join(member, Some(&self.members())));
        let mut nodes =
            vec![Node { joined: Some((0, "0".into())), serving_for: DURATION, ..Node::default() }; self.nodes];
        nodes[0].memory.term = Some(term);
        nodes[0].disk = nodes[0].memory.clone();
        vec![World { nodes, left: self.budget, terms: 0 }]
    }

    fn actions(&self, _: &World, steps: &mut Vec<Step>) {
        steps.push(Step::Tick);
        for node in 0..self.nodes {
            steps.extend(
                [Step::AskForTerm, Step::Join, Step::PowerCut, Step::Commit, Step::Read, Step::Write]
                    .map(|step| step(node)),
            );
            steps.extend((0..self.nodes).map(|labelled| Step::Relabel(node, labelled)));
        }
    }

    fn next_state(&self, before: &World, step: Step) -> Option<World> {
        let mut world = before.clone();
        match step {
            Step::Tick => {
                world.left.ticks = world.left.ticks.checked_sub(1)?;
                for node in &mut world.nodes {
                    node.serving_for = DURATION.min(node.serving_for + 1);
                    node.leads_for = node.leads_for.saturating_sub(1);
                    node.observed.iter_mut().for_each(|(_, age)| *age = DURATION.min(*age + 1));
                }
            }
            Step::Relabel(node, labelled) => {
                world.left.relabels = world.left.relabels.checked_sub(1)?;
                (std::mem::replace(&mut world.nodes[node].labelled, labelled) != labelled).then_some(())?;
            }
            Step::AskForTerm(node) => {
                let authority = world.nodes[node].labelled;
                if world.nodes[authority].memory.term.is_none() {
                    world.terms = Some(world.terms + 1).filter(|terms| *terms <= self.budget.relabels)?;
                    world.nodes[authority].memory.term = Some(Term::new(world.terms.to_string(), ""));
                }
                let asked = world.nodes[authority].memory.term.as_ref().map(|term| (authority, term.id.clone()));
                world.nodes[node].asked = Some(asked.filter(|asked| world.nodes[node].joined.as_ref() != Some(asked))?);
            }
            Step::Join(node) => self.join(&mut world, node)?,
            Step::PowerCut(node) => {
                world.left.restarts = world.left.restarts.checked_sub(1)?;
                let node = &mut world.nodes[node];
                (node.memory, node.serving_for, node.asked, node.joined) = (node.disk.clone(), 0, None, None);
                node.memory.lease.iter_mut().for_each(|lease| lease.version.1 = world.left.restarts);
            }
            Step::Commit(node) => world.nodes[node].disk = world.nodes[node].memory.clone(),
            Step::Read(node) => {
                let lease = world.nodes[self.authority_of(&world, node)?].memory.lease;
                let stamp = |lease: Option<Lease>| lease.map(|lease| lease.stamp);
                let same = world.nodes[node].observed.filter(|(seen, _)| stamp(*seen) == stamp(lease));
                world.nodes[node].observed = Some((lease, same.map_or(0, |(_, age)| age)));
            }
            Step::Write(node) => self.write(&mut world, node)?,
        }
        (world != *before).then_some(world)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![Property::always(ONE_HOLDER, |_, world| holders(world).count() <= 1)]
    }
}

fn holders(world: &World) -> impl Iterator<Item = usize> {
    (0..world.nodes.len()).filter(|node| world.nodes[*node].leads_for > 0)
}

const RESTARTS: Budget = Budget { ticks: 2, writes: 3, restarts: 1, relabels: 0 };
const MOVES: Budget = Budget { ticks: 2, writes: 2, restarts: 0, relabels: 3 };

fn has_two_holders(budget: Budget, without: Without) -> bool {
    let checked = Site { nodes: 2, budget, without }.checker().spawn_bfs().join();
    println!("figure: {} states with {budget:?}", checked.unique_state_count());
    checked.discovery(ONE_HOLDER).is_some()
}

#[test]
fn no_order_of_steps_gives_two_holders() {
    assert!(!has_two_holders(RESTARTS, Without::Nothing));
    assert!(!has_two_holders(MOVES, Without::Nothing));
}

#[test]
#[ignore = "it takes minutes"]
fn no_order_of_more_steps_gives_two_holders() {
    assert!(!has_two_holders(Budget { ticks: 4, writes: 4, restarts: 2, ..RESTARTS }, Without::Nothing));
    assert!(!has_two_holders(Budget { restarts: 1, ..MOVES }, Without::Nothing));
}

#[test]
fn without_any_one_rule_some_order_does() {
    assert!(has_two_holders(RESTARTS, Without::Wait));
    assert!(has_two_holders(RESTARTS, Without::HolderOnDisk));
    assert!(has_two_holders(MOVES, Without::Wait));
    assert!(has_two_holders(MOVES, Without::Resignation));
}

#[test]
fn no_seeded_schedule_gives_two_holders() {
    let budget = Budget { ticks: 200, writes: 200, restarts: 6, relabels: 12 };
    let (site, mut changes) = (Site { nodes: 3, budget, without: Without::Nothing }, 0);
    for seed in 0..200 {
        let (mut rng, mut world, mut steps) =
            (fastrand::Rng::with_seed(seed), site.init_states().remove(0), Vec::new());
        site.actions(&world, &mut steps);
        let (mut last, mut labelled) = (None, 0);
        for _ in 0..1000 {
            if rng.u8(..) == 0 {
                labelled = rng.usize(..site.nodes);
            }
            let step = match steps[rng.usize(..steps.len())] {
                Step::Relabel(node, _) => Step::Relabel(node, labelled),
                Step::PowerCut(_) if rng.u8(..16) > 0 => Step::Tick,
                step => step,
            };
            world = site.next_state(&world, step).unwrap_or(world);
            assert!(holders(&world).count() <= 1, "seed {seed}");
            let holder = holders(&world).next().or(last);
            changes += usize::from(std::mem::replace(&mut last, holder) != holder);
        }
    }
    assert!(changes > 1000, "only {changes} changes of holder");
}
