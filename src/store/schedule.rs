//! What waits to be committed, and when: a state machine that is given the time.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Document, Urgency};

/// A document is quiet after this long without a change, and stays so for this many changes.
const QUIET_AFTER: Duration = Duration::from_secs(30);
const QUIET_CHANGES: u32 = 16;

/// The shared allowance: so many early commits at once, and then one in each such time.
const EARLY_COMMITS: u32 = 30;
const EARLY_COMMIT_PACE: Duration = Duration::from_secs(60);

/// By name, each changed document and its urgency. `None` is a removal.
pub type Changes = BTreeMap<String, (Urgency, Option<Arc<dyn Document>>)>;

/// How long changes gather. The rest of the promised time is for the commit itself.
fn gathering(urgency: Urgency) -> Duration {
    match urgency {
        Urgency::Second => Duration::from_millis(400),
        Urgency::Soon | Urgency::SoonIfAffordable | Urgency::Minute => Duration::from_secs(55),
        Urgency::Hour => Duration::from_secs(3540),
    }
}

/// The changes that are not on disk, and their deadlines.
#[derive(Default)]
pub struct Schedule {
    pub changes: Changes,
    deadlines: BTreeMap<Urgency, Instant>,
    /// For each document that has changed lately: when it last did, and how often since it was quiet.
    activity: BTreeMap<String, (Instant, u32)>,
    /// When the early commits so far will have been paid for.
    paid_at: Option<Instant>,
}

impl Schedule {
    /// Returns whether a new deadline was set.
    pub fn add(&mut self, now: Instant, name: &str, urgency: Urgency, document: Option<Arc<dyn Document>>) -> bool {
        let urgency = match urgency {
            Urgency::Soon if self.count_change(now, name) <= QUIET_CHANGES => Urgency::Second,
            Urgency::SoonIfAffordable if self.count_change(now, name) <= QUIET_CHANGES && self.afford(now) => {
                Urgency::Second
            }
            Urgency::Soon | Urgency::SoonIfAffordable => Urgency::Minute,
            fixed => fixed,
        };
        match self.changes.get_mut(name) {
            Some(change) => *change = (change.0.min(urgency), document),
            None => drop(self.changes.insert(name.into(), (urgency, document))),
        }
        let new = !self.deadlines.contains_key(&urgency);
        self.deadlines.entry(urgency).or_insert(now + gathering(urgency));
        new
    }

    /// Joining a commit that is about to be made costs nothing.
    fn afford(&mut self, now: Instant) -> bool {
        if self.deadlines.contains_key(&Urgency::Second) {
            return true;
        }
        let paid_at = self.paid_at.map_or(now, |at| at.max(now)) + EARLY_COMMIT_PACE;
        let is_affordable = paid_at <= now + EARLY_COMMIT_PACE * EARLY_COMMITS;
        if is_affordable {
            self.paid_at = Some(paid_at);
        }
        is_affordable
    }

    fn count_change(&mut self, now: Instant, name: &str) -> u32 {
        let Some((last, count)) = self.activity.get_mut(name) else {
            self.activity.insert(name.into(), (now, 1));
            return 1;
        };
        *count = if now < *last + QUIET_AFTER { count.saturating_add(1) } else { 1 };
        *last = now;
        *count
    }

    /// When the next commit is due.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.values().min().copied()
    }

    /// Makes everything that waits due by then.
    pub fn advance_all_to(&mut self, deadline: Instant) {
        self.deadlines.values_mut().for_each(|due| *due = deadline.min(*due));
    }

    /// What is due, with everything more urgent: it would need a commit of its own soon.
    pub fn take_due(&mut self, now: Instant) -> Changes {
        self.activity.retain(|_, (last, _)| now < *last + QUIET_AFTER);
        let due = self.deadlines.iter().filter(|(_, due)| **due <= now).map(|(&urgency, _)| urgency).max();
        self.deadlines.retain(|&urgency, _| Some(urgency) > due);
        self.changes.extract_if(.., |_, change| Some(change.0) <= due).collect()
    }

    /// Takes back what could not be committed, unless it has changed again.
    pub fn retry(&mut self, now: Instant, failed: Changes) {
        for (name, (_, document)) in failed {
            self.changes.entry(name).or_insert((Urgency::Second, document)).0 = Urgency::Second;
        }
        // Removals that could wait may make room.
        self.advance_all_to(now);
        self.deadlines.insert(Urgency::Second, now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn many_quiet_documents_of_pods_do_not_wear_the_flash() {
        let start = Instant::now();
        let mut schedule = Schedule::default();
        let commits = (0..3600).filter(|&second| {
            schedule.add(start + SECOND * second, &(second % 40).to_string(), Urgency::SoonIfAffordable, None);
            !schedule.take_due(start + SECOND * (second + 1)).is_empty()
        });
        // The allowance, and the commit of each minute.
        assert!((90..=160).contains(&commits.count()));
    }

    #[test]
    fn only_sustained_churn_is_batched() {
        let start = Instant::now();
        let mut schedule = Schedule::default();
        let mut is_durable_at_once = |second: u32, name: &str| {
            schedule.add(start + SECOND * second, name, Urgency::Soon, None);
            schedule.take_due(start + SECOND * (second + 1)).contains_key(name)
        };
        assert!((0..QUIET_CHANGES).all(|second| is_durable_at_once(second, "churning")));
        assert!(!(QUIET_CHANGES..40).any(|second| is_durable_at_once(second, "churning")));
        assert!(is_durable_at_once(40, "quiet"));
        assert!(is_durable_at_once(69, "churning"));
    }
}
