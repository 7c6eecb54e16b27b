//! The one thread that writes. Its queue holds each changed document once, however often it changed.

use std::{
    collections::BTreeMap,
    fs::File,
    io,
    sync::{Arc, Weak},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};
use tracing::{info, warn};

use super::{
    Document, Urgency,
    disk::{Disk, Location},
};

const RETRY: Duration = Duration::from_secs(10);

type Changes = BTreeMap<String, (Urgency, Option<Arc<dyn Document>>)>;

impl Urgency {
    /// How long changes gather. The rest of the promised time is for the commit itself.
    fn gathering(self) -> Duration {
        match self {
            Self::Second => Duration::from_millis(400),
            Self::Minute => Duration::from_secs(55),
            Self::Hour => Duration::from_secs(3540),
        }
    }
}

/// What waits to be committed, and when.
#[derive(Default)]
struct Schedule {
    changes: Changes,
    deadlines: BTreeMap<Urgency, Instant>,
}

impl Schedule {
    /// Returns whether a new deadline was set.
    fn add(&mut self, now: Instant, name: &str, urgency: Urgency, document: Option<Arc<dyn Document>>) -> bool {
        match self.changes.get_mut(name) {
            Some(change) => *change = (change.0.min(urgency), document),
            None => drop(self.changes.insert(name.into(), (urgency, document))),
        }
        let new = !self.deadlines.contains_key(&urgency);
        self.deadlines.entry(urgency).or_insert(now + urgency.gathering());
        new
    }

    fn advance_all_to(&mut self, deadline: Instant) {
        self.deadlines.values_mut().for_each(|due| *due = deadline.min(*due));
    }

    /// What is due, with everything more urgent: it would need a commit of its own soon.
    fn take_due(&mut self, now: Instant) -> Changes {
        let due = self.deadlines.iter().filter(|(_, due)| **due <= now).map(|(&urgency, _)| urgency).max();
        self.deadlines.retain(|&urgency, _| Some(urgency) > due);
        self.changes.extract_if(.., |_, change| Some(change.0) <= due).collect()
    }

    /// Takes back what could not be committed, unless it has changed again.
    fn retry(&mut self, at: Instant, failed: Changes) {
        for (name, (_, document)) in failed {
            self.changes.entry(name).or_insert((Urgency::Second, document)).0 = Urgency::Second;
        }
        self.deadlines.insert(Urgency::Second, at);
    }
}

#[derive(Default)]
struct State {
    schedule: Schedule,
    /// Every document that should be on disk.
    live: BTreeMap<String, Weak<dyn Document>>,
    /// Counts fresh starts, and how many of them the disk has had.
    generation: u64,
    generation_on_disk: u64,
    /// How many changes the commit under way has.
    committing: usize,
    closing: bool,
    failing: bool,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
pub struct Queue {
    state: Mutex<State>,
    wake: Condvar,
}

pub fn start(location: Location, disk: Option<Disk>, lock: Option<File>) -> io::Result<Arc<Queue>> {
    let queue = Arc::new(Queue::default());
    queue.state.lock().failing = disk.is_none();
    let writer = Arc::clone(&queue);
    let thread = thread::Builder::new().name("store".into()).spawn(move || {
        writer.run(&location, disk);
        drop(lock);
    })?;
    queue.state.lock().thread = Some(thread);
    Ok(queue)
}

impl Queue {
    pub fn push(&self, name: &str, urgency: Urgency, document: Option<Arc<dyn Document>>) {
        let mut state = self.state.lock();
        match &document {
            Some(document) => state.live.insert(name.into(), Arc::downgrade(document)),
            None => state.live.remove(name),
        };
        if state.schedule.add(Instant::now(), name, urgency, document) {
            self.wake.notify_one();
        }
    }

    pub fn track(&self, name: &str, document: &Arc<dyn Document>) {
        self.state.lock().live.insert(name.into(), Arc::downgrade(document));
    }

    pub fn hurry(&self) {
        self.state.lock().schedule.advance_all_to(Instant::now());
        self.wake.notify_one();
    }

    pub fn start_afresh(&self) {
        let mut state = self.state.lock();
        (state.schedule, state.live) = Default::default();
        state.generation += 1;
    }

    pub fn generation(&self) -> u64 {
        self.state.lock().generation
    }

    pub fn unsaved(&self) -> usize {
        let state = self.state.lock();
        state.committing + state.schedule.changes.values().filter(|(urgency, _)| *urgency < Urgency::Hour).count()
    }

    pub fn is_healthy(&self) -> bool {
        !self.state.lock().failing
    }

    pub fn close(&self) {
        let mut state = self.state.lock();
        state.closing = true;
        let thread = state.thread.take();
        drop(state);
        self.wake.notify_one();
        if thread.is_some_and(|thread| thread.join().is_err()) {
            warn!("the store's writer panicked");
        }
    }

    fn run(&self, location: &Location, mut disk: Option<Disk>) {
        loop {
            let (mut changes, last) = self.wait_for_changes();
            if !changes.is_empty() {
                let outcome = self.commit(location, &mut disk, &mut changes);
                self.report(outcome, changes);
            }
            if last {
                return;
            }
        }
    }

    /// After an I/O error sled fails everything until it is opened again, so a failure drops the disk.
    fn commit(&self, location: &Location, disk: &mut Option<Disk>, changes: &mut Changes) -> io::Result<()> {
        let generation = self.generation();
        if self.state.lock().generation_on_disk != generation {
            *disk = None;
            location.set_aside("other-cluster")?;
            self.state.lock().generation_on_disk = generation;
            // Any taken before the fresh start are the old cluster's.
            *changes = self.live();
        } else if disk.is_none() {
            // What it held may have been lost or set aside.
            changes.extend(self.live());
        }
        let mut open = disk.take().map_or_else(|| Disk::open(location, Duration::MAX).map(|(disk, _)| disk), Ok)?;
        open.commit(
            changes
                .iter()
                .map(|(name, (_, document))| (&**name, document.as_ref().and_then(|document| document.render()))),
        )?;
        *disk = Some(open);
        Ok(())
    }

    fn live(&self) -> Changes {
        let state = self.state.lock();
        state
            .live
            .iter()
            .filter_map(|(name, live)| Some((name.clone(), (Urgency::Second, Some(live.upgrade()?)))))
            .collect()
    }

    fn wait_for_changes(&self) -> (Changes, bool) {
        let mut state = self.state.lock();
        while !state.closing {
            match state.schedule.deadlines.values().min().copied() {
                Some(due) if due <= Instant::now() => {
                    let changes = state.schedule.take_due(Instant::now());
                    state.committing = changes.len();
                    return (changes, false);
                }
                Some(due) => drop(self.wake.wait_until(&mut state, due)),
                None => self.wake.wait(&mut state),
            }
        }
        (std::mem::take(&mut state.schedule.changes), true)
    }

    fn report(&self, outcome: io::Result<()>, changes: Changes) {
        let mut state = self.state.lock();
        match (&outcome, state.failing) {
            (Ok(()), true) => info!("the store works again"),
            (Err(error), false) => warn!(%error, "cannot write the store; caching in memory until the disk works"),
            _ => {}
        }
        (state.failing, state.committing) = (outcome.is_err(), 0);
        if state.failing {
            state.schedule.retry(Instant::now() + RETRY, changes);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_change_is_committed_within_its_promise_and_no_sooner_than_needed() {
        let (start, mut schedule) = (Instant::now(), Schedule::default());
        for (name, urgency) in
            [("lease", Urgency::Hour), ("slices", Urgency::Minute), ("pods", Urgency::Second), ("pods", Urgency::Hour)]
        {
            schedule.add(start, name, urgency, None);
        }
        let mut due = |seconds| Vec::from_iter(schedule.take_due(start + Duration::from_secs(seconds)).into_keys());
        assert_eq!(
            [due(0), due(1), due(30), due(60), due(3600)],
            [vec![], vec!["pods"], vec![], vec!["slices"], vec!["lease"]]
        );
    }
}
