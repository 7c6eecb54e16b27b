//! When to leave a socket unread for a moment, so that a burst of changes is taken in batches. No I/O.
//!
//! Each wake costs more than the change that it brings, since the processor's caches have gone cold meanwhile.

use std::time::Duration;

use tokio::time::Instant;

/// Reads that are closer than this are of one message.
const TOGETHER: Duration = Duration::from_millis(1);
/// A burst begins with so many messages in a row, each within [`GAP`] of the last.
const RUN: u32 = 8;
const GAP: Duration = Duration::from_millis(8);
/// Pauses hide the pace of the messages, so a burst must then show itself again.
const LENGTH: Duration = Duration::from_secs(2);
/// The most that a message is delayed.
const PAUSE: Duration = Duration::from_millis(25);
/// A pause that gathers more may have filled the connection's window, and so slowed a watch's backlog.
pub const GATHER_BYTES: u16 = 40 << 10;
/// How long there is no pause after that.
const HOLD_OFF: Duration = Duration::from_millis(100);

/// The recent pace of what arrives on one connection.
#[derive(Default)]
pub struct Bursts {
    last_message: Option<Instant>,
    run: u32,
    burst_ends: Option<Instant>,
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
        let gap = self.last_message.map_or(Duration::MAX, |last| now.saturating_duration_since(last));
        if gap < TOGETHER {
            return;
        }
        self.last_message = Some(now);
        self.run = if gap < GAP { self.run + 1 } else { 1 };
        if self.run >= RUN {
            self.run = 0;
            self.burst_ends = Some(now + LENGTH);
        } else if gap > PAUSE * 2 {
            self.burst_ends = None;
        }
    }

    /// The socket has nothing more to read.
    pub fn handle_drained(&mut self, now: Instant) {
        let pauses =
            self.bytes > 0 && self.awaited == 0 && Some(now) < self.burst_ends && Some(now) >= self.held_off_until;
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
                delays.push(tick - at);
            }
            bursts.handle_drained(now);
        }
        assert_eq!(delays.len(), arrivals.len());
        (wakes, delays)
    }

    #[test]
    fn a_burst_takes_few_wakes_and_a_bounded_delay() {
        let (wakes, delays) = read((0..8000).step_by(4), 1800, 0..0);
        assert!(wakes < delays.len() / 5, "{wakes}");
        assert_eq!(delays.iter().max(), Some(&24));
    }

    #[test]
    fn nothing_else_is_delayed() {
        let burst = || (0..200).step_by(4);
        let is_prompt = |(_, delays): (usize, Vec<u64>), from: usize| delays[from..].iter().all(|delay| *delay == 0);
        assert!(is_prompt(read((0..5000).step_by(10), 1800, 0..0), 0), "a steady flow");
        assert!(is_prompt(read([5; 100], 100, 0..0), 0), "one message in many packets");
        assert!(is_prompt(read(burst().chain([300, 310]), 1800, 0..0), 50), "after a burst");
        assert!(is_prompt(read(burst().chain((200..4000).step_by(10)), 1800, 0..0), 240), "a flow after a burst");
        assert!(is_prompt(read(burst(), 1800, 100..300), 25), "a reply during a burst");
        assert!(is_prompt(read(0..5000, 1200, 0..5000), 0), "a download");
    }

    #[test]
    fn a_large_backlog_is_mostly_left_alone() {
        let (_, delays) = read(0..5000, 4000, 0..0);
        assert!(delays.iter().filter(|delay| **delay > 0).count() < delays.len() / 4);
    }
}
