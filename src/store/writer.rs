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
use tokio::sync::watch;
use tracing::{info, warn};

use super::{
    Document, Figures, Health, StoreConfig, Urgency,
    disk::{Disk, Usage},
    schedule::{Changes, Schedule},
};

const RETRY: Duration = Duration::from_secs(5);
/// How often a full disk is searched for garbage, which takes reading the log.
const RECLAIM_PERIOD: Duration = Duration::from_secs(30);
const WORTH_RECLAIMING: u64 = 256 << 10;

#[derive(Default)]
struct State {
    schedule: Schedule,
    /// Every document that should be on disk.
    live: BTreeMap<String, Weak<dyn Document>>,
    /// What may not be written yet, by how its name begins; and the documents that wait for that.
    withheld_prefixes: &'static [&'static str],
    withheld: BTreeMap<String, Arc<dyn Document>>,
    /// When the disk needs a round even if nothing has changed.
    upkeep_at: Option<Instant>,
    /// Counts fresh starts, and how many of them the disk has had.
    generation: u64,
    generation_on_disk: u64,
    /// How many changes the commit under way has.
    committing: usize,
    /// How many rounds have taken their changes from the schedule.
    rounds_begun: u64,
    closing: bool,
    /// While the disk fails, it is not tried before this.
    retry_at: Option<Instant>,
    usage: Usage,
    commits: u64,
    committed_at: Option<Instant>,
    /// Absent once the store is closed, or if it never had a disk.
    thread: Option<JoinHandle<()>>,
}

/// What the writer's thread shares with every handle on the store.
#[derive(Default)]
pub struct Queue {
    state: Mutex<State>,
    wake: Condvar,
    pub health: watch::Sender<Health>,
    /// The last round whose commit has succeeded.
    committed_round: watch::Sender<u64>,
}

/// Starts the thread. Without a `disk`, it goes on trying to open one.
pub fn start(config: StoreConfig, disk: Option<Disk>, lock: Option<File>) -> io::Result<Arc<Queue>> {
    let queue = Arc::new(Queue::default());
    let writer = Writer {
        queue: Arc::clone(&queue),
        config,
        disk,
        lock,
        has_failed: false,
        reclaimed_at: None,
        has_reclaimed: false,
    };
    queue.state.lock().thread = Some(thread::Builder::new().name("store".into()).spawn(move || writer.run())?);
    Ok(queue)
}

impl Queue {
    /// Schedules a document, or its removal.
    pub fn push(&self, name: &str, urgency: Urgency, document: Option<Arc<dyn Document>>) {
        let mut state = self.state.lock();
        if state.thread.is_none() {
            return;
        }
        state.withheld.remove(name);
        match &document {
            Some(document) if state.withheld_prefixes.iter().any(|prefix| name.starts_with(prefix)) => {
                state.withheld.insert(name.into(), Arc::clone(document));
                return;
            }
            Some(document) => state.live.insert(name.into(), Arc::downgrade(document)),
            None => state.live.remove(name),
        };
        if state.schedule.add(Instant::now(), name, urgency, document) {
            self.wake.notify_one();
        }
    }

    /// Records a document that is on disk already, so that a rebuild of the store includes it.
    pub fn track(&self, name: &str, document: &Arc<dyn Document>) {
        self.state.lock().live.insert(name.into(), Arc::downgrade(document));
    }

    /// Keeps documents with these prefixes off the disk. Those that were withheld under others are scheduled.
    pub fn withhold(&self, prefixes: &'static [&'static str]) {
        let mut state = self.state.lock();
        state.withheld_prefixes = prefixes;
        let withheld = std::mem::take(&mut state.withheld);
        drop(state);
        withheld.into_iter().for_each(|(name, document)| self.push(&name, Urgency::Second, Some(document)));
    }

    /// `None` unless the document waits to be committed.
    pub fn urgency_of(&self, name: &str) -> Option<Urgency> {
        self.state.lock().schedule.changes.get(name).map(|(urgency, _)| *urgency)
    }

    /// Makes everything that waits due now.
    pub fn hurry(&self) {
        self.state.lock().schedule.advance_all_to(Instant::now());
        self.wake.notify_one();
    }

    /// Waits until all that has been scheduled is on disk, or for ever while the disk fails.
    pub async fn flush(&self) {
        let round = {
            let mut state = self.state.lock();
            state.schedule.advance_all_to(Instant::now());
            state.rounds_begun + u64::from(!state.schedule.changes.is_empty())
        };
        self.wake.notify_one();
        let _ = self.committed_round.subscribe().wait_for(|committed| *committed >= round).await;
    }

    /// Forgets every document, and begins a new generation.
    pub fn start_afresh(&self) {
        let mut state = self.state.lock();
        (state.schedule, state.live, state.withheld) = Default::default();
        state.generation += 1;
    }

    /// False if the thread has ended before it was told to.
    pub fn has_writer(&self) -> bool {
        !self.state.lock().thread.as_ref().is_some_and(JoinHandle::is_finished)
    }

    /// Rises at each [`Self::start_afresh`].
    pub fn generation(&self) -> u64 {
        self.state.lock().generation
    }

    /// How many documents are not on disk, apart from those that may wait an hour.
    pub fn unsaved(&self) -> usize {
        let state = self.state.lock();
        let is_pressing = |(urgency, _): &&(Urgency, _)| *urgency < Urgency::Hour;
        state.committing + state.withheld.len() + state.schedule.changes.values().filter(is_pressing).count()
    }

    /// The store's size and activity now.
    pub fn figures(&self) -> Figures {
        let state = self.state.lock();
        let Usage { live_bytes, disk_bytes, capacity } = state.usage;
        Figures {
            capacity,
            live_bytes,
            disk_bytes,
            commits: state.commits,
            since_commit: state.committed_at.map(|at| at.elapsed()),
            waiting: state.committing + state.schedule.changes.len(),
        }
    }

    /// Has the thread commit what waits, and blocks until it has ended.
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
            match state.schedule.next_deadline().into_iter().chain(state.upkeep_at).min().max(state.retry_at) {
                Some(due) if due <= Instant::now() => {
                    let changes = state.schedule.take_due(Instant::now());
                    state.committing = changes.len();
                    state.rounds_begun += 1;
                    return (changes, false);
                }
                Some(due) => drop(self.wake.wait_until(&mut state, due)),
                None => self.wake.wait(&mut state),
            }
        }
        (std::mem::take(&mut state.schedule.changes), true)
    }
}

fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

struct Writer {
    queue: Arc<Queue>,
    config: StoreConfig,
    disk: Option<Disk>,
    lock: Option<File>,
    /// What was on disk may have been lost since.
    has_failed: bool,
    reclaimed_at: Option<Instant>,
    /// The next open will find sled missing, which is then no damage.
    has_reclaimed: bool,
}

impl Writer {
    /// The first round has no changes: it opens and checks the disk.
    fn run(mut self) {
        let (mut changes, mut is_last) = (Changes::new(), false);
        loop {
            let mut outcome = self.commit(&mut changes);
            if outcome.as_ref().is_err_and(is_full) && self.reclaim(&changes) {
                self.has_reclaimed = true;
                outcome = self.commit(&mut changes);
            }
            if outcome.as_ref().is_err_and(is_full) {
                let used = self.queue.state.lock().usage.disk_bytes;
                let capacity = self.config.capacity(used).filter(|_| used > 0);
                self.queue.state.lock().usage.capacity = capacity;
            }
            if let Some(disk) = self.disk.as_mut().filter(|_| is_last && outcome.is_ok()) {
                outcome = disk.erase();
            }
            self.queue.state.lock().upkeep_at = self.disk.as_ref().and_then(Disk::erasing_due);
            self.report(outcome, changes);
            crate::sys::heap::trim();
            if is_last {
                break;
            }
            (changes, is_last) = self.queue.wait_for_changes();
        }
        // Before the lock goes.
        self.disk = None;
    }

    /// Says whether there may be room now.
    fn reclaim(&mut self, changes: &Changes) -> bool {
        let generation = self.queue.generation();
        let is_current = self.queue.state.lock().generation_on_disk == generation;
        if self.lock.is_none() || !is_current || self.reclaimed_at.is_some_and(|at| at.elapsed() < RECLAIM_PERIOD) {
            return false;
        }
        self.reclaimed_at = Some(Instant::now());
        self.disk = None;
        let is_wanted = |name: &[u8], bytes: u64| match str::from_utf8(name).ok().and_then(|name| changes.get(name)) {
            Some((_, Some(changed))) => !changed.is_dispensable() || bytes < WORTH_RECLAIMING,
            Some((_, None)) => false,
            None => true,
        };
        let reclaimed = self.config.reclaim(is_wanted);
        reclaimed.inspect_err(|error| warn!(%error, "cannot free the store's garbage")).unwrap_or(false)
    }

    /// After an I/O error sled fails everything until it is opened again, so such a failure drops the disk.
    fn commit(&mut self, changes: &mut Changes) -> io::Result<()> {
        self.config.check_room()?;
        if self.lock.is_none() {
            let lock = self.config.lock_file()?;
            self.lock = Some(lock.try_lock().map(|()| lock)?);
        }
        let generation = self.queue.generation();
        if self.queue.state.lock().generation_on_disk != generation {
            self.disk = None;
            self.config.set_aside("other-cluster", false)?;
            self.queue.state.lock().generation_on_disk = generation;
            // Any taken before the fresh start are the old cluster's.
            *changes = self.queue.live();
        }
        let has_failed = std::mem::replace(&mut self.has_failed, true);
        let mut disk = self.disk.take().map_or_else(|| Disk::open(&self.config), Ok)?;
        if std::mem::take(&mut disk.recovered) && !std::mem::take(&mut self.has_reclaimed) {
            self.queue.health.send_modify(|health| health.recoveries += 1);
        }
        if has_failed {
            changes.extend(self.queue.live());
        }
        let mut ordered = Vec::from_iter(changes.iter().map(|(name, (_, document))| (&**name, document.as_deref())));
        // Should the disk fill meanwhile, what matters most is on it.
        ordered.sort_by_key(|(_, document)| document.is_some_and(Document::is_dispensable));
        disk.commit(ordered.into_iter())?;
        let usage = disk.usage();
        (self.queue.state.lock().usage, self.disk, self.has_failed) = (usage, Some(disk), false);
        Ok(())
    }

    fn report(&self, outcome: io::Result<()>, changes: Changes) {
        let (mut state, problem) = (self.queue.state.lock(), outcome.err().map(|error| error.to_string()));
        match (&problem, self.queue.health.borrow().problem.is_some()) {
            (None, true) => info!("the store works again"),
            (Some(error), false) => warn!(error, "cannot write the store; caching in memory until the disk works"),
            _ => {}
        }
        state.committing = 0;
        if problem.is_none() {
            self.queue.committed_round.send_replace(state.rounds_begun);
        }
        if problem.is_some() {
            state.retry_at = Some(Instant::now() + RETRY);
            state.schedule.retry(Instant::now(), changes);
        } else if state.retry_at.take().is_some() || !changes.is_empty() {
            (state.commits, state.committed_at) = (state.commits + 1, Some(Instant::now()));
        }
        self.queue.health.send_if_modified(|health| std::mem::replace(&mut health.problem, problem.clone()) != problem);
    }
}
