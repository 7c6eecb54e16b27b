//! Owned groups of tasks that stop together, and the beat on which they do their rounds.

use std::{panic::AssertUnwindSafe, sync::LazyLock, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

/// Sleeps until the next multiple of `period` on a clock that all tasks share. Most of an idle hub's
/// processor time goes on waking, so its rounds should fall together.
pub async fn beat(period: Duration) {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    let (elapsed, period) = (START.elapsed().as_micros(), period.as_micros().max(1));
    sleep_until(*START + Duration::from_micros(((elapsed / period + 1) * period) as u64)).await;
}

/// Stores the value, and wakes the receivers only if it differs from the last. Says whether it does.
pub fn send_if_changed<T: PartialEq>(sender: &watch::Sender<T>, value: T) -> bool {
    sender.send_if_modified(|held| std::mem::replace(held, value) != *held)
}

static PANICKED: LazyLock<CancellationToken> = LazyLock::new(CancellationToken::new);

/// Ends when a task that the hub cannot do without has panicked.
pub async fn panicked() {
    PANICKED.cancelled().await;
}

async fn supervised(task: BoxFuture<'static, ()>) {
    if AssertUnwindSafe(task).catch_unwind().await.is_err() {
        PANICKED.cancel();
    }
}

/// A handle on one group of tasks. Each is boxed, or its wrappers would hold room for it twice, and be compiled for it anew.
#[derive(Clone, Default)]
pub struct Tasks {
    tracker: TaskTracker,
    stop: CancellationToken,
}

impl Tasks {
    /// Runs a task that is dropped, wherever it waits, when the group stops.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.spawn_for_request(supervised(task.boxed()));
    }

    /// Runs a task that watches [`Self::stopping`] and winds up by itself.
    pub fn spawn_graceful(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tracker.spawn(supervised(task.boxed()));
    }

    /// As [`Self::spawn`], for work that one client has asked for. A panic ends only that work.
    pub fn spawn_for_request(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tracker.spawn(self.stop.clone().run_until_cancelled_owned(task.boxed()));
    }

    /// As [`Self::spawn_graceful`], for one client's connection. A panic ends only that connection.
    pub fn spawn_for_connection(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tracker.spawn(task.boxed());
    }

    /// Cancelled when the group is told to stop.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_background_tasks_panic_is_noticed_and_a_requests_is_its_own() {
        let tasks = Tasks::default();
        tasks.spawn_for_connection(async { panic!("a test") });
        tasks.stop().await;
        assert!(panicked().now_or_never().is_none());
        tasks.spawn_graceful(async { panic!("a test") });
        tasks.stop().await;
        assert!(panicked().now_or_never().is_some());
    }
}
