//! When a feed next tries the manager. No I/O.

use std::time::Duration;

use tokio::time::Instant;

/// A stream that has lasted this long has worked.
const STEADY: Duration = Duration::from_secs(60);
/// For a manager that is absent. Such an attempt costs a packet or two.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// For one that answers, and so costs a handshake.
const LONGEST_PAUSE_IF_ANSWERED: Duration = Duration::from_secs(900);
/// Every hub hears of a new offer at once.
const AFTER_AN_OFFER: Duration = Duration::from_secs(10);

/// The failures since the link last came up.
#[derive(Default)]
pub struct Attempts {
    epoch: u64,
    failures: u32,
    due: Option<Instant>,
}

impl Attempts {
    /// `None` if nothing speaks against trying now.
    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    /// What failed before a reconnect may have been the link.
    pub fn handle_epoch(&mut self, epoch: u64) {
        if self.epoch != epoch {
            *self = Self { epoch, ..Self::default() };
        }
    }

    /// The manager has become usable. `random` is from 0 to 1.
    pub fn handle_offer(&mut self, now: Instant, random: f32) {
        self.due = self.due.max(Some(now + AFTER_AN_OFFER.mul_f32(random)));
    }

    /// A stream has caught up. Its failures are forgotten only once it has lasted.
    pub fn handle_success(&mut self) {
        self.due = None;
    }

    /// An attempt has failed, or a stream that `lasted` so long.
    pub fn handle_failure(&mut self, now: Instant, lasted: Duration, has_answered: bool, random: f32) {
        self.failures = if lasted >= STEADY { 1 } else { self.failures.saturating_add(1) };
        let longest = if has_answered { LONGEST_PAUSE_IF_ANSWERED } else { LONGEST_PAUSE };
        let pause = Duration::from_secs(2 << self.failures.min(10)).min(longest);
        self.due = Some(now + pause.mul_f32(0.25 + random * 0.75));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_grow_further_for_a_manager_that_answers_and_begin_again_after_a_steady_stream_or_a_reconnect() {
        let (now, mut attempts) = (Instant::now(), Attempts::default());
        let mut pause = |lasted, has_answered| {
            attempts.handle_failure(now, lasted, has_answered, 1.0);
            (attempts.due().unwrap() - now).as_secs()
        };
        assert_eq!([(); 5].map(|()| pause(Duration::ZERO, false)), [4, 8, 16, 30, 30]);
        assert_eq!([(); 5].map(|()| pause(Duration::ZERO, true)), [128, 256, 512, 900, 900]);
        assert_eq!(pause(STEADY, true), 4);
        attempts.handle_epoch(0);
        assert!(attempts.due().is_some());
        attempts.handle_epoch(1);
        assert_eq!(attempts.due(), None);
        attempts.handle_offer(now, 0.5);
        assert_eq!(attempts.due(), Some(now + AFTER_AN_OFFER / 2));
        attempts.handle_success();
        assert_eq!(attempts.due(), None);
    }
}
