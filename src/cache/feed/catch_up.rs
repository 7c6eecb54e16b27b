//! Whether a short watch that brought no bookmark shows that a collection is current.

use std::time::Duration;

/// How long after its timeout a watch may end without having waited behind other traffic.
const PROMPT: Duration = Duration::from_secs(1);

/// For a watch with the timeout `length` that ended after `lasted`, `quiet_for` after its last event.
///
/// On a busy link the API server may reach the timeout with some or all events unsent. The end of the
/// watch then waits its turn too, so it comes late.
pub fn shows_currency(length: Duration, lasted: Duration, quiet_for: Option<Duration>, is_link_busy: bool) -> bool {
    let ended_promptly = lasted < length + PROMPT;
    match quiet_for {
        Some(quiet_for) => ended_promptly && quiet_for > length / 2,
        None => ended_promptly || !is_link_busy,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_watch_that_had_time_to_send_everything_shows_it() {
        let ms = Duration::from_millis;
        for (lasted, quiet_for, is_link_busy, is_current) in [
            (1050, None, true, true),
            (2500, None, false, true),
            (2500, None, true, false),
            (1050, Some(900), false, true),
            (1050, Some(100), false, false),
            (2500, Some(900), true, false),
        ] {
            let found = shows_currency(ms(1000), ms(lasted), quiet_for.map(ms), is_link_busy);
            assert_eq!(found, is_current, "{lasted} {quiet_for:?} {is_link_busy}");
        }
    }
}
