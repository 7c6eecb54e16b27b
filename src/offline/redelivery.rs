//! Decides when a delivery that fails is tried again, and when it is given up.

use std::time::{Duration, Instant};

use http::StatusCode;

/// The pause between the first attempts.
pub const SHORT_PAUSE: Duration = Duration::from_secs(2);
const LONG_PAUSE: Duration = Duration::from_secs(60);
const SHORT_PAUSES_FOR: Duration = Duration::from_secs(120);
/// A refusal is believed if there was one this long before: an API server that has just started refuses.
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
        let failing_for = now - *self.failing_since.get_or_insert(now);
        let is_believed = is_refusal && now - *self.refused_since.get_or_insert(now) >= REFUSAL_LIMIT;
        if is_believed || failing_for >= FAILURE_LIMIT {
            return None;
        }
        Some(if failing_for < SHORT_PAUSES_FOR { SHORT_PAUSE } else { LONG_PAUSE })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_is_believed_after_a_minute_and_any_other_failure_after_an_hour() {
        for (statuses, seconds) in [
            (&[403][..], 60),
            (&[400, 422], 60),
            (&[503, 403], 62),
            (&[403, 403, 403, 403, 403, 403, 503], 60),
            (&[401], 3600),
            (&[409], 3600),
            (&[429], 3600),
            (&[500], 3600),
        ] {
            // Another delivery, or a new token, may cut a pause short.
            for longest_pause in [LONG_PAUSE, SHORT_PAUSE] {
                let (mut failures, start, mut waited) = (Failures::default(), Instant::now(), Duration::ZERO);
                for status in statuses.iter().cycle().map(|status| StatusCode::from_u16(*status).unwrap()) {
                    let Some(pause) = failures.add(start + waited, is_refusal(status)) else { break };
                    waited += pause.min(longest_pause);
                }
                assert_eq!(waited.as_secs(), seconds, "{statuses:?}");
            }
        }
    }
}
