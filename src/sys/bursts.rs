//! Lets a loop take a burst of input in batches. That saves waking for each input, and writing each alone.

use std::{pin::pin, time::Duration};

use futures_util::FutureExt;
use tokio::time::{Instant, sleep};

/// Input that follows the last sooner than this is part of a burst.
const GAP: Duration = Duration::from_millis(5);
/// The most that a burst's input is delayed.
const GATHER: Duration = Duration::from_millis(10);
/// Other tasks run after so many inputs in a row.
const RUN_LIMIT: u32 = 16;

/// The recent pace of one loop's input.
#[derive(Default)]
pub struct Bursts {
    run: u32,
    is_in_burst: bool,
}

impl Bursts {
    /// Waits for the next input. One that comes alone is not delayed.
    pub async fn next<T>(&mut self, input: impl Future<Output = T>) -> T {
        let mut input = pin!(input);
        self.run += 1;
        if self.run > RUN_LIMIT {
            self.run = 0;
            tokio::task::yield_now().await;
        }
        if let Some(ready) = input.as_mut().now_or_never() {
            return ready;
        }
        if self.is_in_burst {
            sleep(GATHER).await;
        }
        let began = Instant::now();
        let input = input.await;
        (self.run, self.is_in_burst) = (0, began.elapsed() < GAP);
        input
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep_until;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_burst_is_gathered() {
        let (start, mut bursts, mut taken) = (Instant::now(), Bursts::default(), Vec::new());
        for at in [20, 40, 42, 44, 46, 54, 100, 120] {
            bursts.next(sleep_until(start + Duration::from_millis(at))).await;
            taken.push(start.elapsed().as_millis());
        }
        assert_eq!(taken, [20, 40, 42, 52, 52, 62, 100, 120]);
    }
}
