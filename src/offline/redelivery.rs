//! Decides when a delivery that fails is tried again, and when it is given up.

use std::time::{Duration, Instant};

use http::StatusCode;

/// The pause between the first attempts.
pub const SHORT_PAUSE: Duration = Duration::from_secs(2);
const LONG_PAUSE: Duration = Duration::from_secs(60);
/// The pauses are short for this long, and a refusal is not believed sooner: an API server that has just started refuses.
const REFUSAL_LIMIT: Duration = Duration::from_secs(60);
const FAILURE_LIMIT: Duration = Duration::from_secs(3600);

/// Whether this status of a write says that the same write will not be taken later either. A 401 does not: the writer
/// may show a newer token.
pub fn is_refusal(status: StatusCode) -> bool {
    status.is_client_error() && ![401, 408, 409, 429].contains(&status.as_u16())
}

/// How one delivery has failed since the link came up.
#[derive(Default)]
pub struct Failures {
    failing_since: Option<Instant>,
    refused_since: Option<Instant>,
}

impl Failures {
    /// Takes one more. Returns the pause before the next attempt, or `None` to give up.
    pub fn add(&mut self, now: Instant, is_refusal: bool) -> Option<Duration> {
        self.refused_since = is_refusal.then(|| self.refused_since.unwrap_or(now));
        let failing_for = now - *self.failing_since.get_or_insert(now);
        if failing_for >= FAILURE_LIMIT || self.refused_since.is_some_and(|since| now - since >= REFUSAL_LIMIT) {
            return None;
        }
        Some(if failing_for < REFUSAL_LIMIT { SHORT_PAUSE } else { LONG_PAUSE })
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
            (&[401], 60),
            (&[409], 60),
            (&[429], 60),
            (&[500], 60),
            (&[403, 503], 60),
        ] {
            // Another delivery, or a new token, may cut a pause short.
            for longest_pause in [LONG_PAUSE, SHORT_PAUSE] {
                let (mut failures, start, mut waited) = (Failures::default(), Instant::now(), Duration::ZERO);
                for status in statuses.iter().cycle().map(|status| StatusCode::from_u16(*status).unwrap()) {
                    let Some(pause) = failures.add(start + waited, is_refusal(status)) else { break };
                    waited += pause.min(longest_pause);
                }
                assert_eq!(waited.as_secs(), minutes * 60, "{statuses:?}");
            }
        }
    }
}
