//! Loops that are failing and trying again. Each says so in the log, and is listed in the status.

use std::{
    collections::BTreeMap,
    fmt::Display,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tracing::{debug, info, warn};

/// One failure is often a race that the next attempt wins.
const ATTEMPTS_BEFORE_WARNING: u32 = 2;
const WARNING_PERIOD: Duration = Duration::from_secs(300);
const CAUSE_LIMIT: usize = 300;

static FAILING: Mutex<BTreeMap<u64, Failing>> = Mutex::new(BTreeMap::new());

struct Failing {
    what: String,
    cause: String,
    attempts: u32,
    since: Instant,
    warned_at: Option<Instant>,
}

impl Failing {
    /// Says whether this failure is to be logged as a warning.
    fn add(&mut self, now: Instant, cause: String) -> bool {
        self.cause = cause;
        self.attempts = self.attempts.saturating_add(1);
        let is_due = self.warned_at.is_none_or(|at| now >= at + WARNING_PERIOD);
        let warns = is_due && self.attempts >= ATTEMPTS_BEFORE_WARNING;
        if warns {
            self.warned_at = Some(now);
        }
        warns
    }
}

/// One failing loop, as the status shows it.
#[derive(Serialize, Deserialize)]
pub struct RetryReport {
    pub what: String,
    pub cause: String,
    pub attempts: u32,
    pub seconds: u64,
}

/// The loops that have been warned of and have not succeeded since, oldest first.
pub fn report() -> Vec<RetryReport> {
    let failing = FAILING.lock();
    let warned = failing.values().filter(|failing| failing.warned_at.is_some());
    let report = |failing: &Failing| RetryReport {
        what: failing.what.clone(),
        cause: failing.cause.clone(),
        attempts: failing.attempts,
        seconds: failing.since.elapsed().as_secs(),
    };
    warned.map(report).collect()
}

/// A loop tells this how each attempt went. Dropping it takes the loop out of the status.
pub struct Retry(u64);

impl Default for Retry {
    fn default() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}

impl Retry {
    /// `what` completes the sentence "cannot …".
    pub fn failed(&self, what: impl Display, cause: impl Display) {
        let now = Instant::now();
        let cause = format!("{:.CAUSE_LIMIT$}", cause.to_string());
        let mut all = FAILING.lock();
        let first =
            || Failing { what: what.to_string(), cause: String::new(), attempts: 0, since: now, warned_at: None };
        let failing = all.entry(self.0).or_insert_with(first);
        if failing.add(now, cause) {
            warn!(cause = failing.cause, attempts = failing.attempts, "cannot {what}; trying again");
        } else {
            debug!(cause = failing.cause, attempts = failing.attempts, "cannot {what}; trying again");
        }
    }

    /// The loop works again. If it was warned of, that is logged.
    pub fn succeeded(&self) {
        if let Some(failing) = FAILING.lock().remove(&self.0).filter(|failing| failing.warned_at.is_some()) {
            info!(attempts = failing.attempts, "can {} again", failing.what);
        }
    }

    /// The loop has stopped trying, for a cause that is reported elsewhere.
    pub fn clear(&self) {
        FAILING.lock().remove(&self.0);
    }

    /// Notes an attempt's outcome, and gives its value.
    pub fn check<T>(&self, what: impl Display, outcome: Result<T, impl Display>) -> Option<T> {
        match &outcome {
            Ok(_) => self.succeeded(),
            Err(cause) => self.failed(what, cause),
        }
        outcome.ok()
    }
}

impl Drop for Retry {
    fn drop(&mut self) {
        self.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_second_failure_warns_and_then_one_in_five_minutes() {
        let start = Instant::now();
        let mut failing = Failing { what: "x".into(), cause: "".into(), attempts: 0, since: start, warned_at: None };
        let warns = [0, 1, 2, 300, 301, 302].map(|at| failing.add(start + Duration::from_secs(at), "y".into()));
        assert_eq!(warns, [false, true, false, false, true, false]);
    }

    #[test]
    fn a_loop_is_listed_until_it_succeeds_or_ends() {
        let causes = || Vec::from_iter(report().into_iter().filter(|loop_| loop_.what == "test").map(|of| of.cause));
        let retry = Retry::default();
        retry.failed("test", "first");
        assert!(causes().is_empty());
        retry.failed("test", "second");
        assert_eq!(causes(), ["second"]);
        assert_eq!(retry.check("test", Ok::<_, String>(1)), Some(1));
        assert!(causes().is_empty());
        (0..2).for_each(|_| retry.failed("test", "again"));
        drop(retry);
        assert!(causes().is_empty());
    }
}
