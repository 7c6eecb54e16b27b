//! What a seed makes happen. It is a few episodes, each about one object, so that their steps meet.

use fastrand::Rng;

use super::{
    upstream::Balancer,
    world::{CLAIM, Caller, Item, JOB, MAPS, NODE, Read, SECRET, SERVICE, WEB},
};

const EPISODES: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Edit {
    /// Creates or updates.
    Put,
    /// Deletes the object, or creates it if there is none.
    Flip,
}

#[derive(Clone, Copy, Debug)]
pub enum Step {
    /// In the cloud, behind the hub's back.
    Change(Edit, Item),
    /// Through the hub.
    Write(Caller, Edit, Item),
    Ask(Read),
    /// Lists as an informer does, until the hub's feed has caught up.
    Inform(Read),
    /// Asks, and the reply is held back.
    Hold(Read),
    /// Lets the reply go that was held last, or first.
    Release {
        last: bool,
    },
    /// Asks, and one request gets a 403.
    Forbid(Read),
    /// Asks, and one request gets a 401.
    Unauthorize(Read),
    Revoke,
    Restore,
    /// A balancer answers from now on, or the API server does again.
    Balance(Option<Balancer>),
    /// Each of these ends with every read made offline.
    Cut,
    Stop,
    Kill,
    KillAfterNewService,
}

#[derive(Clone, Copy)]
enum Episode {
    Overtaking,
    Refusal,
    Revocation,
    Balancing,
    NewService,
}

pub fn of(seed: u64) -> Vec<Step> {
    use Episode::*;
    const KINDS: [Episode; 5] = [Overtaking, Refusal, Balancing, Revocation, NewService];
    let mut writer = Writer { rng: Rng::with_seed(seed), steps: Vec::new() };
    writer.steps.extend([NODE, WEB, SERVICE].map(|item| Step::Inform(Read::List(Caller::Node, item))));
    // Any five seeds in a row begin with every kind.
    writer.episode(KINDS[seed as usize % KINDS.len()]);
    for _ in 1..EPISODES {
        let kind = writer.pick(&[Overtaking, Overtaking, Overtaking, Refusal, Refusal, Balancing, Revocation]);
        writer.episode(kind);
    }
    writer.steps.push(Step::Stop);
    writer.steps
}

struct Writer {
    rng: Rng,
    steps: Vec<Step>,
}

impl Writer {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    fn maybe(&mut self, step: Step) {
        self.steps.extend(self.rng.bool().then_some(step));
    }

    /// A read that shows this item. Nobody lists claims.
    fn read(&mut self, caller: Caller, item: Item) -> Read {
        if item == CLAIM || self.rng.u8(..3) > 0 { Read::Get(caller, item) } else { Read::list(caller, item) }
    }

    fn change(&mut self, caller: Caller, item: Item) {
        let edit =
            if item == NODE || item == WEB { Edit::Put } else { self.pick(&[Edit::Put, Edit::Flip, Edit::Flip]) };
        let through_hub = MAPS.contains(&item) && self.rng.bool();
        self.steps.push(if through_hub { Step::Write(caller, edit, item) } else { Step::Change(edit, item) });
    }

    fn outage(&mut self) {
        let step = self.pick(&[Step::Cut, Step::Stop, Step::Kill]);
        self.steps.push(step);
    }

    fn episode(&mut self, kind: Episode) {
        let (caller, item) = if matches!(kind, Episode::Revocation) || self.rng.u8(..3) == 0 {
            (Caller::Pod, self.pick(&MAPS))
        } else {
            (Caller::Node, self.pick(&[NODE, WEB, JOB, SERVICE, SECRET, CLAIM, CLAIM, MAPS[0], MAPS[1], MAPS[1]]))
        };
        let (read, other) = (self.read(caller, item), self.read(caller, item));
        if item != CLAIM && self.rng.u8(..4) == 0 {
            self.steps.push(Step::Inform(Read::list(caller, item)));
        }
        if self.rng.bool() {
            self.change(caller, item);
        }
        match kind {
            Episode::Overtaking => {
                self.maybe(Step::Ask(other));
                let held = self.rng.usize(1..=2);
                for read in &[read, other][..held] {
                    self.steps.push(Step::Hold(*read));
                    self.change(caller, item);
                }
                // A write is news enough.
                if !matches!(self.steps.last(), Some(Step::Write(..))) || self.rng.bool() {
                    let later = self.pick(&[read, read, other]);
                    self.steps.push(Step::Ask(later));
                }
                self.steps.extend((0..held).map(|_| Step::Release { last: self.rng.bool() }));
            }
            Episode::Refusal => {
                self.steps.push(Step::Ask(read));
                self.maybe(Step::Ask(other));
                let (refused, is_token) = (self.pick(&[read, read, other]), caller == Caller::Pod && self.rng.bool());
                self.steps.push(if is_token { Step::Unauthorize(refused) } else { Step::Forbid(refused) });
            }
            Episode::Revocation => {
                self.steps.push(Step::Ask(read));
                self.maybe(Step::Hold(other));
                self.steps.extend([Step::Revoke, Step::Ask(read)]);
                self.maybe(Step::Ask(other));
                self.steps.push(Step::Release { last: true });
                self.outage();
                self.maybe(Step::Hold(read));
                self.steps.extend([Step::Restore, Step::Ask(read), Step::Release { last: true }]);
            }
            Episode::Balancing => {
                use Balancer::*;
                let balancer = self.pick(&[DefaultBackend, JsonNotFound, Html(403), Html(502), Html(200), Redirect]);
                self.steps.extend([Step::Ask(read), Step::Balance(Some(balancer)), Step::Ask(read), Step::Ask(other)]);
                self.change(caller, item);
                self.maybe(Step::Ask(Read::Get(Caller::Node, NODE)));
                self.maybe(Step::Ask(Read::List(Caller::Node, WEB)));
                if self.rng.bool() {
                    self.outage();
                    self.steps.push(Step::Ask(read));
                }
                self.steps.push(Step::Balance(None));
            }
            Episode::NewService => {
                // After a stop nothing has changed lately.
                let services = Step::Inform(Read::List(Caller::Node, SERVICE));
                return self.steps.extend([services, Step::Stop, services, Step::KillAfterNewService]);
            }
        }
        self.outage();
    }
}
