//! The time of day as the API server has it. The node's own clock may be wrong by any amount, and
//! may jump, so it is used only until the API server has answered.

use std::time::Instant;

use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;

/// A `Date` header is in whole seconds and has crossed the link. A clock this close to it is better.
const TOLERANCE: SignedDuration = SignedDuration::from_secs(30);

static LAST_SET: Mutex<Option<(Instant, Timestamp)>> = Mutex::new(None);
static LAST_DATE: Mutex<Option<(Instant, Timestamp)>> = Mutex::new(None);

/// Takes the `Date` header of a reply of the API server's.
pub fn set(date: &[u8]) {
    static PARSER: jiff::fmt::rfc2822::DateTimeParser = jiff::fmt::rfc2822::DateTimeParser::new();
    if let Ok(date) = PARSER.parse_timestamp(date) {
        *LAST_SET.lock() = Some((Instant::now(), best_of(date, Timestamp::now())));
        *LAST_DATE.lock() = Some((Instant::now(), date));
    }
}

fn best_of(date: Timestamp, local: Timestamp) -> Timestamp {
    if local.duration_since(date).abs() <= TOLERANCE { local } else { date }
}

/// `None` if no API server has given the time since the hub started.
pub fn of_the_cloud() -> Option<Timestamp> {
    let (at, time) = (*LAST_SET.lock())?;
    time.checked_add(at.elapsed()).ok()
}

/// What the API server's own clock showed at some moment, to about a second. It is for times that the cloud compares.
pub fn in_the_cloud_at(moment: Instant) -> Option<Timestamp> {
    let (at, date) = (*LAST_DATE.lock())?;
    date.checked_add(at.elapsed()).and_then(|now| now.checked_sub(moment.elapsed())).ok()
}

/// The API server's time, or the node's until that has answered once.
pub fn now() -> Timestamp {
    of_the_cloud().unwrap_or_else(Timestamp::now)
}

/// Since the epoch, as the store keeps times.
pub fn seconds() -> i64 {
    now().as_second()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_local_clock_counts_only_if_it_is_about_right() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let chosen = [0, 9_999, 10_020, 17_200].map(|local| best_of(at(10_000), at(local)).as_second());
        assert_eq!(chosen, [10_000, 9_999, 10_020, 10_000]);
    }
}
