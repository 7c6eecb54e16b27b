//! When a certificate is renewed: after 70 to 90 % of its life, as client-go does.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use crate::identity::CertificateInfo;

/// The wall clock may be stepped, and the file replaced.
const RECHECK: Duration = Duration::from_secs(60);
const LEAST_LIFE: Duration = Duration::from_secs(2);

/// A certificate that has just been issued.
#[derive(Debug, Clone, Copy)]
pub struct Issued {
    pub not_after: Timestamp,
    /// What is left of it.
    pub lifetime: Duration,
}

/// When the present certificate is due.
pub struct Renewal {
    share: f64,
    /// For a certificate that was issued in this run. The node's clock may be far from the signer's,
    /// and must not make it ask again and again.
    issued: Option<(Instant, Issued)>,
}

impl Default for Renewal {
    fn default() -> Self {
        Self { share: 0.7 + fastrand::f64() / 5.0, issued: None }
    }
}

impl Renewal {
    /// Counts the next renewal from now, by the monotonic clock.
    pub fn handle_issued(&mut self, issued: Issued) {
        self.issued = Some((Instant::now(), issued));
    }

    fn due_in(&self, held: Option<CertificateInfo>, wall: Timestamp, now: Instant) -> Duration {
        match (self.issued, held) {
            (Some((at, issued)), Some(held)) if held.not_after == issued.not_after => {
                issued.lifetime.max(LEAST_LIFE).mul_f64(self.share).saturating_sub(now - at)
            }
            (_, Some(CertificateInfo { not_before, not_after, .. })) => {
                let since_start =
                    |time: Timestamp| time.duration_since(not_before).try_into().unwrap_or(Duration::ZERO);
                since_start(not_after).mul_f64(self.share).saturating_sub(since_start(wall))
            }
            (_, None) => Duration::ZERO,
        }
    }

    /// Waits until the certificate that `held` gives should be renewed.
    pub async fn until_due(&self, held: impl Fn() -> Option<CertificateInfo>) {
        loop {
            match self.due_in(held(), Timestamp::now(), Instant::now()) {
                Duration::ZERO => return,
                wait => sleep(wait.min(RECHECK)).await,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_clock_costs_at_most_one_early_renewal() {
        let (second, now) = (|second| Timestamp::from_second(second).unwrap(), Instant::now());
        let held = Some(CertificateInfo { not_before: second(1000), not_after: second(2000), ips: Vec::new() });
        let mut renewal = Renewal { share: 0.75, issued: None };
        for (wall, due_in) in [(0, 750), (1000, 750), (1700, 50), (1750, 0), (1 << 33, 0)] {
            assert_eq!(renewal.due_in(held.clone(), second(wall), now).as_secs(), due_in);
        }
        assert_eq!(renewal.due_in(None, second(0), now), Duration::ZERO);
        renewal.issued = Some((now, Issued { not_after: second(2000), lifetime: Duration::from_secs(1000) }));
        assert_eq!(renewal.due_in(None, second(0), now), Duration::ZERO, "its file has gone");
        assert_eq!(renewal.due_in(held, second(1 << 33), now + Duration::from_secs(50)).as_secs(), 700);
    }
}
