//! Decides when a connection has fallen silent. A state machine without I/O.
//!
//! A hub that is held up, by a busy or swapping machine, neither sends pings nor reads their answers.
//! That says nothing of the link. So when the watchdog is woken late, the server gets a new time to answer.
//! So it does while it is heard on another connection, since the ping may wait behind that one's bytes.

use std::time::Duration;

use tokio::time::Instant;

/// A timer that fires this much after its time shows that the hub was held up.
const LATE: Duration = Duration::from_millis(500);
/// A hub that is held up again and again still notices a dead link after this much more time.
const LONGEST_EXTENSION: Duration = Duration::from_secs(30);

/// What a link of 64 kbit/s takes for the most that one connection has on its way.
const LONGEST_QUEUE: Duration = Duration::from_secs(8);

/// When to ping one connection, and when to give it up.
pub struct Watchdog {
    ping_after: Duration,
    planned_wake: Instant,
    /// When the hub last ran again after being held up.
    resumed_at: Instant,
}

impl Watchdog {
    pub fn new(now: Instant, ping_after: Duration) -> Self {
        Self { ping_after, planned_wake: now, resumed_at: now }
    }

    /// When to poll again, or `None` if the connection has fallen silent. `answer` is how long a ping may take.
    /// `server_heard` is when any connection to the same server last showed a sign of life.
    pub fn poll(
        &mut self,
        now: Instant,
        last_heard: Instant,
        server_heard: Instant,
        answer: Duration,
    ) -> Option<Instant> {
        if now >= self.planned_wake + LATE {
            self.resumed_at = now;
        }
        let ping_due = last_heard + self.ping_after;
        let resumed_at = self.resumed_at.clamp(ping_due, ping_due + LONGEST_EXTENSION);
        let silent_at = resumed_at.max(server_heard.min(ping_due + LONGEST_QUEUE)) + answer;
        // The wake at the ping's time shows whether the hub was running to send it.
        self.planned_wake = if now < ping_due { ping_due } else { silent_at };
        (now < silent_at).then_some(self.planned_wake)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The second at which a connection that hears nothing is ended. The hub does not run during `pauses`.
    fn ended_at(pauses: &[(f64, f64)]) -> f64 {
        ended_beside_another(pauses, 0.0)
    }

    /// The same, while another connection goes on hearing the server until the second `until`.
    fn ended_beside_another(pauses: &[(f64, f64)], until: f64) -> f64 {
        let start = Instant::now();
        let until = start + Duration::from_secs_f64(until);
        let mut watchdog = Watchdog::new(start, Duration::from_millis(5500));
        let mut now = start;
        while let Some(wake) = watchdog.poll(now, start, now.min(until), Duration::from_secs(2)) {
            let due = (wake - start).as_secs_f64();
            let pause = pauses.iter().find(|(from, until)| (*from..*until).contains(&due));
            now = start + Duration::from_secs_f64(pause.map_or(due, |(_, until)| *until));
        }
        (now - start).as_secs_f64()
    }

    #[test]
    fn a_ping_has_its_whole_time_while_the_hub_runs() {
        for (case, pauses, expected) in [
            ("no pause", &[][..], 7.5),
            ("a pause before the ping is due", &[(1.0, 5.0)], 7.5),
            ("a timer that is a little late", &[(5.0, 5.75)], 7.5),
            ("a pause that ends just at the deadline", &[(1.0, 7.5)], 9.5),
            ("a pause past the deadline", &[(1.0, 20.0)], 22.0),
            ("a pause while the answer is awaited", &[(6.0, 9.0)], 11.0),
        ] {
            assert_eq!(ended_at(pauses), expected, "{case}");
        }
    }

    #[test]
    fn a_ping_may_wait_behind_another_connections_bytes_for_a_limited_time() {
        for (case, heard_until, expected) in [
            ("a link that is cut before the ping", 5.0, 7.5),
            ("a link that is cut while it waits", 9.0, 11.0),
            ("a link that works, and has lost this connection", 100.0, 15.5),
        ] {
            assert_eq!(ended_beside_another(&[], heard_until), expected, "{case}");
        }
    }

    #[test]
    fn a_hub_that_is_always_late_still_ends_a_silent_connection() {
        let pauses = Vec::from_iter((0..100).map(|index| f64::from(index) * 4.0).map(|from| (from, from + 4.0)));
        assert_eq!(ended_at(&pauses), 40.0);
    }
}
