//! Deadlines, and how they grow with a slow link's round trip.

use std::{collections::VecDeque, time::Duration};

/// Configured times hold as they are up to this round trip.
const FAST_ROUND_TRIP: Duration = Duration::from_millis(100);
/// Beyond this a sample says more about the server than about the link.
const SLOWEST_ROUND_TRIP: Duration = Duration::from_secs(5);
const SAMPLES: usize = 8;

/// The health check's settings.
#[derive(Debug, Clone, Copy)]
pub struct Timing {
    /// The most that a silent link takes to be judged down.
    pub interval: Duration,
    /// How long an answer may take.
    pub timeout: Duration,
    /// Answers in a row that a server needs after an outage.
    pub healthy_threshold: u32,
    /// The longest pause between attempts in a long outage.
    pub longest_pause: Duration,
}

impl Timing {
    /// The default of `longest_pause`.
    pub const LONGEST_PAUSE: Duration = Duration::from_secs(30);

    /// The silence after which a connection is pinged. What remains of `interval` is for the ping's
    /// answer and one new connection. By default this is over half of kubelet's 10 s between Lease
    /// renewals, so an idle node pings once between two of them.
    pub(super) fn ping_after(&self) -> Duration {
        self.interval.saturating_sub(self.timeout.mul_f32(2.25)).max(Duration::from_millis(500))
    }
}

/// The least of the latest samples, since each includes an unknown time in the server.
#[derive(Default)]
pub struct RoundTrip(VecDeque<Duration>);

impl RoundTrip {
    /// Adds a sample, and forgets the oldest.
    pub fn record(&mut self, sample: Duration) {
        self.0.truncate(SAMPLES - 1);
        self.0.push_front(sample.min(SLOWEST_ROUND_TRIP));
    }

    /// The least of the recent samples, since a queue only ever adds to one.
    pub fn estimate(&self) -> Duration {
        self.0.iter().min().copied().unwrap_or_default()
    }

    /// A deadline with room for a new connection and one retransmission.
    pub fn stretch(&self, deadline: Duration) -> Duration {
        deadline + self.estimate().saturating_sub(FAST_ROUND_TRIP) * 5
    }

    /// Whether deadlines derived from `remembered` would be far off.
    pub fn differs_from(&self, remembered: Duration) -> bool {
        let (a, b) = (self.estimate().max(FAST_ROUND_TRIP), remembered.max(FAST_ROUND_TRIP));
        a.max(b) > a.min(b).mul_f32(1.5)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn a_black_hole_is_judged_within_the_interval() {
        let timing =
            Timing { interval: SECOND * 10, timeout: SECOND * 2, healthy_threshold: 2, longest_pause: SECOND * 30 };
        let (ping, answer, redial) = (timing.ping_after(), timing.timeout, timing.timeout / 2);
        assert!(ping > SECOND * 5 && ping + answer + redial <= SECOND * 9);
    }

    #[test]
    fn deadlines_grow_with_the_link_and_not_with_one_slow_reply() {
        let mut round_trip = RoundTrip::default();
        round_trip.record(SECOND / 10);
        round_trip.record(SECOND * 30);
        assert_eq!(round_trip.stretch(SECOND * 2), SECOND * 2);
        (0..SAMPLES).for_each(|_| round_trip.record(SECOND * 3 / 2));
        assert_eq!(round_trip.stretch(SECOND * 2), SECOND * 9);
        assert!(round_trip.differs_from(Duration::ZERO) && !round_trip.differs_from(SECOND * 2));
    }
}
