//! When a feed may download again, after a reconnect that the whole fleet may have made at once. No I/O.
//!
//! Heartbeats never wait, and neither does a watch that can resume. A watch that has expired shows that the API server
//! has restarted, or that the outage was long. The lists that follow are then spread in time.

use std::time::Duration;

use tokio::time::Instant;

/// A hub spreads its lists over one second for each so many bytes that it holds.
const BYTES_PER_SECOND: f32 = 100_000.0;
const LONGEST_SPREAD: Duration = Duration::from_secs(20);

/// The order in which feeds take their turns.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Priority {
    /// This node's Pods, and its Node.
    Pods,
    Rest,
    /// What the pool's leader is likely to fetch for this hub meanwhile.
    Follower,
}

/// What a hub's feeds know of its last reconnect.
#[derive(Default)]
pub struct Pacing {
    /// The link's epoch, and when a feed first saw it.
    reconnect: Option<(u64, Instant)>,
    has_expired: bool,
}

impl Pacing {
    /// A feed is about to use the link.
    pub fn handle_attempt(&mut self, now: Instant, epoch: u64) {
        if self.reconnect.is_none_or(|(known, _)| known != epoch) {
            *self = Self { reconnect: Some((epoch, now)), has_expired: false };
        }
    }

    /// The API server no longer has a feed's version, or has asked it for a pause.
    pub fn handle_expiry(&mut self) {
        self.has_expired = true;
    }

    /// When a feed's turn is, if it has to wait for one. `random` is from 0 to 1.
    pub fn turn(&self, priority: Priority, held_bytes: usize, random: f32) -> Option<Instant> {
        let (_, reconnected_at) = self.reconnect.filter(|_| self.has_expired)?;
        let spread = Duration::from_secs_f32(held_bytes as f32 / BYTES_PER_SECOND).min(LONGEST_SPREAD);
        let (from, to) = match priority {
            Priority::Pods => (0.0, 0.15),
            Priority::Rest => (0.15, 1.0),
            Priority::Follower => (1.1, 1.5),
        };
        Some(reconnected_at + spread.mul_f32(from + (to - from) * random))
    }
}

#[cfg(test)]
mod tests {
    use super::{Priority::*, *};

    #[test]
    fn turns_come_in_order_and_only_after_an_expiry_since_the_reconnect() {
        let (start, mut pacing) = (Instant::now(), Pacing::default());
        let turns = |pacing: &Pacing, priority, held| {
            [0.0, 1.0].map(|random| Some((pacing.turn(priority, held, random)? - start).as_secs_f32().round() as u32))
        };
        pacing.handle_attempt(start, 1);
        assert_eq!(turns(&pacing, Rest, 1 << 30), [None; 2]);
        pacing.handle_expiry();
        pacing.handle_attempt(start + Duration::from_secs(900), 1);
        for (priority, held, first, last) in [
            (Pods, 1 << 30, 0, 3),
            (Rest, 1 << 30, 3, 20),
            (Follower, 1 << 30, 22, 30),
            (Rest, 600_000, 1, 6),
            (Rest, 20_000, 0, 0),
        ] {
            assert_eq!(turns(&pacing, priority, held), [Some(first), Some(last)], "{priority:?} {held}");
        }
        pacing.handle_attempt(start, 2);
        assert_eq!(turns(&pacing, Rest, 1 << 30), [None; 2]);
    }
}
