//! Every hub keeps its Node and its Pods in the coordinator, with the overlay applied.

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures_util::future::join_all;
use http::Method;
use tokio::{sync::watch, time::sleep};

use super::{client::Client, mirror::put_list};
use crate::{
    cache::{Cache, FeedGuard},
    collection::Start,
    offline::Corrections,
    pool::protocol::{self, CORRECTIONS_PATH, UPLOAD_PATH},
    sys::retries::Retry,
    upstream::Call,
};

/// Changes gather for this long, since each upload is a whole list.
const GATHER: Duration = Duration::from_millis(250);
/// A large list gathers for longer: etcd keeps every upload for some minutes.
const BYTES_PER_SECOND: u32 = 100_000;
const RETRY: Duration = Duration::from_secs(1);

/// Sets `uploaded` to the coordinator instance that has both lists. A missing Node is an empty one.
pub async fn run(
    client: Client,
    cache: Arc<Cache>,
    corrections: Arc<Corrections>,
    uploaded: watch::Sender<Option<String>>,
) {
    let feed_guards = join_all([cache.own_node(), cache.own_pods()].map(|key| cache.pin(key))).await;
    let mut instance = client.instance.subscribe();
    while let Ok(current) = instance.wait_for(Option::is_some).await.map(|current| current.clone()) {
        let done = watch::Sender::new([false; 2]);
        let mark = |index: usize| {
            done.send_modify(|done| done[index] = true);
            if *done.borrow() == [true; 2] && *uploaded.borrow() != current {
                uploaded.send_replace(current.clone());
            }
        };
        let uploads = feed_guards
            .iter()
            .enumerate()
            .map(|(index, feed_guard)| keep_uploaded(&client, feed_guard, move || mark(index)));
        tokio::select! {
            _ = join_all(uploads) => {}
            _ = keep_corrections_uploaded(&client, &corrections) => {}
            _ = instance.changed() => {}
        }
    }
}

/// Tells the other hubs where this node's pods are, for as long as the cloud's endpoints are wrong.
async fn keep_corrections_uploaded(client: &Client, corrections: &Corrections) -> Infallible {
    let (mut corrections, mut knows_unchanged) = (corrections.watch_own(), client.knows_unchanged_pods.subscribe());
    let retry = Retry::default();
    loop {
        client.link.until_up().await;
        let mut reports = corrections.borrow_and_update().clone();
        let with_unchanged = *knows_unchanged.borrow_and_update();
        reports.retain(|_, report| with_unchanged || !report.unchanged);
        let body = serde_json::to_vec(&reports).unwrap_or_default();
        let sent = client.send(Call::write(Method::PUT, CORRECTIONS_PATH, body)).await;
        match retry.check("tell the coordinator where this node's pods are", sent) {
            Some(_) => tokio::select! {
                _ = corrections.changed() => {}
                _ = knows_unchanged.changed() => {}
            },
            None => sleep(RETRY).await,
        }
    }
}

async fn keep_uploaded(client: &Client, feed_guard: &FeedGuard, done: impl Fn()) -> Infallible {
    let uri = protocol::uri(UPLOAD_PATH, &feed_guard.key.scope.resource, &[]);
    let what = format!("upload this node's {} to the coordinator", feed_guard.key.scope.resource.plural);
    let retry = Retry::default();
    loop {
        feed_guard.known().await;
        client.link.until_up().await;
        let (Some(mut changes), Some(list)) =
            (feed_guard.collection.subscribe(Start::Now), feed_guard.collection.list())
        else {
            continue;
        };
        let pause = GATHER.max(Duration::from_secs(list.size() as u64) / BYTES_PER_SECOND);
        if retry.check(&what, put_list(client, &uri, list).await).is_none() {
            sleep(RETRY).await;
            continue;
        }
        done();
        changes.changed().await;
        sleep(pause).await;
    }
}
