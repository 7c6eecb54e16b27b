//! When to leave a socket unread for a moment, so that a burst of changes is taken in batches. No I/O.
//!
//! Each wake costs more than the change that it brings, since the processor's caches have gone cold meanwhile.

use std::time::Duration;

use tokio::time::Instant;

/// Messages that are closer than this, on average, are a burst.
const GAP: Duration = Duration::from_millis(10);
/// A burst begins once they are this far ahead of that pace.
const LEAD: Duration = Duration::from_millis(80);
/// More is not counted, so that a burst ends soon after its last message.
const LONGEST_LEAD: Duration = Duration::from_millis(500);
/// The most that a message is delayed.
const PAUSE: Duration = Duration::from_millis(40);
/// A pause that gathers more may have filled the connection's window, and so slowed a watch's backlog.
pub const GATHER_BYTES: u16 = 40 << 10;
/// How long there is no pause after that.
const HOLD_OFF: Duration = Duration::from_millis(100);

/// The recent pace of what arrives on one connection.
#[derive(Default)]
pub struct Bursts {
    /// When the messages so far would have ended, had each taken [`GAP`].
    paced_until: Option<Instant>,
    held_off_until: Option<Instant>,
    paused_until: Option<Instant>,
    /// Replies that somebody waits for.
    awaited: usize,
    /// Since the socket last had nothing to read.
    bytes: usize,
}

impl Bursts {
    /// The end of the present pause, if there is one.
    pub fn pause(&self, now: Instant) -> Option<Instant> {
        self.paused_until.filter(|until| now < *until)
    }

    /// Bytes have been read.
    pub fn handle_data(&mut self, now: Instant, bytes: usize) {
        self.bytes = self.bytes.saturating_add(bytes);
        if self.bytes > GATHER_BYTES.into() {
            self.held_off_until = Some(now + HOLD_OFF);
        }
    }

    /// A watch has taken a message.
    pub fn handle_message(&mut self, now: Instant) {
        self.paced_until = Some((self.paced_until.map_or(now, |until| until.max(now)) + GAP).min(now + LONGEST_LEAD));
    }

    /// The socket has nothing more to read.
    pub fn handle_drained(&mut self, now: Instant) {
        let pauses = self.bytes > 0
            && self.awaited == 0
            && Some(now + LEAD) < self.paced_until
            && Some(now) >= self.held_off_until;
        self.paused_until = pauses.then(|| now + PAUSE);
        self.bytes = 0;
    }

    /// A request is about to be sent. There is no pause until its reply has come.
    pub fn handle_request(&mut self) {
        self.paused_until = None;
        self.awaited += 1;
    }

    /// Nobody waits for one of the replies any more.
    pub fn handle_reply(&mut self) {
        self.awaited = self.awaited.saturating_sub(1);
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    /// How often a reader wakes for messages of this size that arrive in these milliseconds, and each one's delay.
    fn read(arrivals: impl IntoIterator<Item = u64>, size: usize, awaited: Range<u64>) -> (usize, Vec<u64>) {
        let (start, mut bursts, arrivals) = (Instant::now(), Bursts::default(), Vec::from_iter(arrivals));
        let (mut wakes, mut delays) = (0, Vec::new());
        for tick in 0..arrivals.last().unwrap() + 100 {
            let now = start + Duration::from_millis(tick);
            if tick == awaited.start {
                bursts.handle_request();
            }
            if tick == awaited.end {
                bursts.handle_reply();
            }
            if bursts.pause(now).is_some() {
                continue;
            }
            let waiting = Vec::from_iter(arrivals[delays.len()..].iter().take_while(|at| **at <= tick));
            wakes += usize::from(!waiting.is_empty());
            for at in waiting {
                bursts.handle_data(now, size);
                bursts.handle_message(now);
                delays.push(tick - at);
            }
            bursts.handle_drained(now);
        }
        assert_eq!(delays.len(), arrivals.len());
        (wakes, delays)
    }

    #[test]
    fn a_burst_takes_few_wakes_and_a_bounded_delay() {
        let (wakes, delays) = read((0..8000).step_by(7), 1800, 0..0);
        assert!(wakes < delays.len() / 5, "{wakes}");
        assert_eq!(delays.iter().max(), Some(&39));
    }

    #[test]
    fn nothing_else_is_delayed() {
        let burst = || (0..200).step_by(4);
        let is_prompt = |(_, delays): (usize, Vec<u64>), from: usize| delays[from..].iter().all(|delay| *delay == 0);
        assert!(is_prompt(read((0..5000).step_by(10), 1800, 0..0), 0), "a steady flow");
        assert!(is_prompt(read([5, 6, 7, 8, 20], 16_000, 0..0), 0), "one large object");
        assert!(is_prompt(read(burst().chain([600, 610]), 1800, 0..0), 50), "after a burst");
        assert!(is_prompt(read(burst().chain((200..4000).step_by(13)), 1800, 0..0), 150), "a flow after a burst");
        assert!(is_prompt(read(burst(), 1800, 100..300), 25), "a reply during a burst");
        assert!(is_prompt(read(0..5000, 1200, 0..5000), 0), "a download");
    }

    #[test]
    fn a_large_backlog_is_mostly_left_alone() {
        let (_, delays) = read(0..5000, 4000, 0..0);
        assert!(delays.iter().filter(|delay| **delay > 0).count() < delays.len() / 3);
    }
}
