//! One server's health and when to dial it: a state machine that is given the time.

use std::time::Duration;

use tokio::time::Instant;

const FIRST_MINUTE: Duration = Duration::from_secs(60);
/// How long a server that keeps sending may put off being judged down.
const LONGEST_HANDSHAKE: Duration = Duration::from_secs(20);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// With the time that an attempt takes, traffic returns within 5 s of a short outage's end.
const EARLY_PAUSE: Duration = Duration::from_secs(3);
/// The least time between attempts caused by network changes or by connections that end at once.
const LEAST_PAUSE: Duration = Duration::from_millis(200);

/// Ordered so that the best of several servers is the greatest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Reachability {
    Down,
    Unknown,
    Up,
}

/// Whether a server is up, and the pauses between attempts while it is not.
pub struct Health {
    reachability: Reachability,
    longest_pause: Duration,
    /// Absent while connected.
    search: Option<Search>,
    last_dial: Option<Instant>,
}

/// Attempts overlap: one that outlasts the deadline may still succeed on a slow link, and a new one
/// finds a healed link while an older one hangs.
struct Search {
    since: Instant,
    down_at: Instant,
    next_dial: Instant,
    pause: Duration,
}

impl Health {
    pub fn new(now: Instant, deadline: Duration, longest_pause: Duration) -> Self {
        let mut health = Self { reachability: Reachability::Unknown, longest_pause, search: None, last_dial: None };
        health.handle_lost(now, deadline);
        health
    }

    /// What is known of the server now.
    pub fn reachability(&self) -> Reachability {
        self.reachability
    }

    /// An attempt has succeeded.
    pub fn handle_connected(&mut self) {
        (self.reachability, self.search) = (Reachability::Up, None);
    }

    /// The connection has ended. The server stays up until a new one fails or takes over `deadline`.
    pub fn handle_lost(&mut self, now: Instant, deadline: Duration) {
        let next_dial = self.soonest_dial(now);
        self.search = Some(Search { since: now, down_at: next_dial + deadline, next_dial, pause: FIRST_PAUSE });
    }

    /// Bytes have arrived, so the link is slow rather than down. It is not judged down before `until`, unless
    /// the search has by then lasted [`LONGEST_HANDSHAKE`].
    pub fn handle_progress(&mut self, until: Instant) {
        if let Some(search) = &mut self.search {
            search.down_at = search.down_at.max(until.min(search.since + LONGEST_HANDSHAKE));
        }
    }

    /// An attempt has failed.
    pub fn handle_failed(&mut self) {
        if let Some(search) = &mut self.search {
            self.reachability = Reachability::Down;
            // The next attempt has no handshake to make way for any more.
            search.next_dial =
                self.last_dial.map_or(search.next_dial, |last| search.next_dial.min(last + search.pause));
        }
    }

    /// A route or an address has changed, so the next attempt is made as soon as it may be.
    pub fn handle_network_change(&mut self, now: Instant) {
        let soonest = self.soonest_dial(now);
        if let Some(search) = &mut self.search {
            search.next_dial = search.next_dial.min(soonest);
        }
    }

    fn soonest_dial(&self, now: Instant) -> Instant {
        self.last_dial.map_or(now, |last| now.max(last + LEAST_PAUSE))
    }

    /// Advances to `now`, and says whether to start an attempt. `jitter` is in `0.0..1.0`.
    pub fn poll_dial(&mut self, now: Instant, jitter: f32) -> bool {
        let Some(search) = &mut self.search else { return false };
        if now >= search.down_at {
            self.reachability = Reachability::Down;
        }
        if now < search.next_dial {
            return false;
        }
        let longest = if now < search.since + FIRST_MINUTE { EARLY_PAUSE } else { self.longest_pause };
        search.pause = (search.pause * 2).min(longest).min(self.longest_pause);
        search.next_dial = now + search.pause.mul_f32(0.5 + jitter / 2.0);
        if self.reachability != Reachability::Down {
            // A second handshake would only compete with the first.
            search.next_dial = search.next_dial.max(now + (search.down_at - now) / 2);
        }
        self.last_dial = Some(now);
        true
    }

    /// When `poll_dial` must be called next.
    pub fn next_wake(&self) -> Option<Instant> {
        let search = self.search.as_ref()?;
        Some(if self.reachability == Reachability::Down {
            search.next_dial
        } else {
            search.next_dial.min(search.down_at)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn started(now: Instant) -> Health {
        let mut health = Health::new(now, SECOND * 2, SECOND * 30);
        assert!(health.poll_dial(now, 0.0));
        health
    }

    #[test]
    fn silence_at_start_is_an_outage_at_the_deadline_and_a_late_answer_ends_it() {
        let start = Instant::now();
        let mut health = started(start);
        health.poll_dial(start + SECOND, 0.0);
        assert_eq!(health.reachability(), Reachability::Unknown);
        health.poll_dial(start + SECOND * 2, 0.0);
        assert_eq!(health.reachability(), Reachability::Down);
        health.handle_connected();
        assert_eq!((health.reachability(), health.next_wake()), (Reachability::Up, None));
    }

    #[test]
    fn a_handshake_that_makes_progress_is_waited_for_but_not_for_ever() {
        let start = Instant::now();
        let mut health = started(start);
        let verdicts = [5, 19, 20].map(|seconds| {
            health.handle_progress(start + SECOND * (seconds + 1));
            health.poll_dial(start + SECOND * seconds, 0.0);
            health.reachability()
        });
        assert_eq!(verdicts, [Reachability::Unknown, Reachability::Unknown, Reachability::Down]);
    }

    #[test]
    fn a_closed_connection_is_an_outage_only_if_the_next_fails() {
        let start = Instant::now();
        let mut health = started(start);
        health.handle_connected();
        health.handle_lost(start + SECOND, SECOND * 2);
        assert!(health.poll_dial(start + SECOND, 0.0));
        assert_eq!(health.reachability(), Reachability::Up);
        health.handle_failed();
        assert_eq!(
            (health.reachability(), health.next_wake()),
            (Reachability::Down, Some(start + SECOND + FIRST_PAUSE * 2))
        );
    }

    #[test]
    fn pauses_stay_under_4_s_in_the_first_minute_and_30_s_later() {
        for mut rng in (0..50).map(fastrand::Rng::with_seed) {
            let start = Instant::now();
            let (mut health, mut last, mut longest) = (started(start), start, Duration::ZERO);
            while let Some(now) = health.next_wake().filter(|&now| now < start + SECOND * 600) {
                if health.poll_dial(now, rng.f32()) {
                    assert!(now - last <= SECOND * if last < start + FIRST_MINUTE { 4 } else { 30 });
                    (longest, last) = (longest.max(now - last), now);
                }
            }
            assert!(longest > SECOND * 15);
            health.handle_network_change(last + SECOND);
            assert!(health.poll_dial(last + SECOND, 0.0));
        }
    }
}
