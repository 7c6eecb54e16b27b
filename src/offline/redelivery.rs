//! Decides when a delivery that fails is tried again, and when it is given up.

use std::time::Duration;

use http::StatusCode;

/// The pause between the first attempts.
pub const SHORT_PAUSE: Duration = Duration::from_secs(2);
const LONG_PAUSE: Duration = Duration::from_secs(60);
/// A minute of short pauses. An API server that has just started refuses for a few seconds.
const QUICK_ATTEMPTS: u32 = 30;
/// An hour of long pauses after those.
const ATTEMPTS: u32 = QUICK_ATTEMPTS + 60;

/// Whether this status of a write says that the same write will not be taken later either. A 401 does not: the writer
/// may show a newer token.
pub fn is_refusal(status: StatusCode) -> bool {
    status.is_client_error() && ![401, 408, 409, 429].contains(&status.as_u16())
}

/// How one delivery has failed since the link came up.
#[derive(Default)]
pub struct Failures {
    attempts: u32,
    refusals_in_a_row: u32,
}

impl Failures {
    /// Counts one more. Returns the pause before the next attempt, or `None` to give up.
    pub fn add(&mut self, is_refusal: bool) -> Option<Duration> {
        self.attempts += 1;
        self.refusals_in_a_row = if is_refusal { self.refusals_in_a_row + 1 } else { 0 };
        if self.refusals_in_a_row >= QUICK_ATTEMPTS || self.attempts >= ATTEMPTS {
            return None;
        }
        Some(if self.attempts < QUICK_ATTEMPTS { SHORT_PAUSE } else { LONG_PAUSE })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_is_believed_after_a_minute_and_any_other_failure_after_an_hour() {
        for (statuses, minutes) in [
            (&[403][..], 1),
            (&[400, 422], 1),
            (&[401], 61),
            (&[409], 61),
            (&[429], 61),
            (&[500], 61),
            (&[403, 503], 61),
        ] {
            let mut failures = Failures::default();
            let answers = statuses.iter().cycle().map(|status| StatusCode::from_u16(*status).unwrap());
            let waited: Duration = answers.map_while(|status| failures.add(is_refusal(status))).sum();
            assert_eq!(waited.as_secs().div_ceil(60), minutes, "{statuses:?}");
        }
    }
}
