//! Owned groups of tasks that stop together, and the beat on which they do their rounds.

use std::{sync::LazyLock, time::Duration};

use tokio::time::{Instant, sleep_until};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

/// Sleeps until the next multiple of `period` on a clock that all tasks share. Most of an idle hub's
/// processor time goes on waking, so its rounds should fall together.
pub async fn beat(period: Duration) {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    let (elapsed, period) = (START.elapsed().as_micros(), period.as_micros().max(1));
    sleep_until(*START + Duration::from_micros(((elapsed / period + 1) * period) as u64)).await;
}

#[derive(Clone, Default)]
pub struct Tasks {
    tracker: TaskTracker,
    stop: CancellationToken,
}

impl Tasks {
    /// Runs a task that is dropped, wherever it waits, when the group stops.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        // Unboxed, the wrapper would hold room for the task twice.
        self.tracker.spawn(self.stop.clone().run_until_cancelled_owned(Box::pin(task)));
    }

    /// Runs a task that watches [`Self::stopping`] and winds up by itself.
    pub fn spawn_graceful(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tracker.spawn(task);
    }

    pub fn stopping(&self) -> &CancellationToken {
        &self.stop
    }

    /// Tells every task to stop, and waits until all have.
    pub async fn stop(&self) {
        self.stop.cancel();
        self.tracker.close();
        self.tracker.wait().await;
    }
}
