//! How long a hub waits before it dials the manager again. No I/O.

use std::time::Duration;

use crate::sys::backoff::Backoff;

const FIRST: Duration = Duration::from_secs(4);
/// While the manager is away, an attempt costs a packet or two.
const LONGEST_IF_UNANSWERED: Duration = Duration::from_secs(15);
/// An attempt that gets as far as the certificates costs kilobytes.
const LONGEST_IF_ANSWERED: Duration = Duration::from_secs(900);
/// A tunnel that has lasted this long has worked.
const LASTING: Duration = Duration::from_secs(30);

/// The pauses between one hub's attempts.
pub struct Pacing {
    unanswered: Backoff,
    answered: Backoff,
}

impl Default for Pacing {
    fn default() -> Self {
        Self {
            unanswered: Backoff::new(FIRST, LONGEST_IF_UNANSWERED),
            answered: Backoff::new(FIRST, LONGEST_IF_ANSWERED),
        }
    }
}

impl Pacing {
    /// The longest pause after a failure. The caller takes a random part of it, so that a fleet does not come back at once.
    pub fn handle_failure(&mut self, was_answered: bool, open_for: Duration) -> Duration {
        if open_for >= LASTING {
            *self = Self::default();
        }
        if was_answered { self.answered.next_pause() } else { self.unanswered.next_pause() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_failures_that_cost_bytes_lead_to_long_pauses() {
        let mut pacing = Pacing::default();
        let mut after = |times, was_answered, open_for| {
            let pauses = (0..times).map(|_| pacing.handle_failure(was_answered, Duration::from_secs(open_for)));
            pauses.max().unwrap().as_secs()
        };
        assert_eq!([after(100, false, 0), after(1, true, 0), after(100, true, 1), after(1, true, 60)], [15, 4, 900, 4]);
    }
}
