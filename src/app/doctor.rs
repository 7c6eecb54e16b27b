//! Runs `poolhub doctor` now and then, so that the other members and poolhub-manager can show its verdict.
//!
//! It is a process of its own, since it reads the whole store into memory.

use std::{collections::BTreeMap, net::SocketAddr, process::Stdio, sync::Arc, time::Duration};

use tokio::{
    process::Command,
    sync::watch,
    time::{sleep, timeout},
};

use crate::{
    admin::Hub,
    node::ManagerSettings,
    sys::{backoff::Backoff, retries::Retry},
};

const AFTER_START: Duration = Duration::from_secs(10);
/// After a pod has come or gone. While none does, a growing pause is added.
const LEAST_PAUSE: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_secs(900);
const RUN_LIMIT: Duration = Duration::from_secs(120);

/// What makes the doctor look at this very hub. `texts` are the hub's settings.
pub fn arguments(admin: SocketAddr, texts: &BTreeMap<String, String>) -> Vec<String> {
    let given = ["config", "site-registries", "store-key-file"]
        .into_iter()
        .filter_map(|name| Some(format!("--{name}={}", texts.get(name)?)));
    ["doctor".into(), format!("--bind-address={}", admin.ip()), format!("--serve-port={}", admin.port())]
        .into_iter()
        .chain(given)
        .collect()
}

/// A member always has readers, and a lone hub only while a manager asks for reports.
pub async fn keep_verdict_while_read(
    hub: Arc<Hub>,
    arguments: Vec<String>,
    is_a_member: bool,
    mut manager: watch::Receiver<ManagerSettings>,
) {
    let is_read = |manager: &ManagerSettings| is_a_member || manager.wants_reports;
    while manager.wait_for(is_read).await.is_ok() {
        tokio::select! {
            () = Box::pin(keep_verdict(&hub, &arguments)) => {}
            _ = manager.wait_for(|manager| !is_read(manager)) => hub.coordinator.set_doctors_verdict(None),
        }
    }
}

async fn keep_verdict(hub: &Hub, arguments: &[String]) {
    let (pods, retry) = (hub.cache.pin(hub.cache.own_pods()).await, Retry::default());
    let uids = || pods.collection.list().map(|pods| Vec::from_iter(pods.items.iter().map(|pod| pod.uid().to_owned())));
    let mut backoff = Backoff::new(LEAST_PAUSE, LONGEST_PAUSE);
    sleep(AFTER_START).await;
    loop {
        let judged = uids();
        hub.coordinator.set_doctors_verdict(retry.check("run the doctor", ask(arguments).await));
        let until_pods_differ = async {
            while uids() == judged {
                pods.next_change().await;
            }
        };
        if timeout(backoff.next_pause(), until_pods_differ).await.is_ok() {
            backoff.reset();
        }
        sleep(LEAST_PAUSE).await;
    }
}

async fn ask(arguments: &[String]) -> std::io::Result<bool> {
    // This name still works once an upgrade has replaced the file.
    let mut doctor = Command::new("/proc/self/exe");
    doctor.args(arguments).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true);
    let ended = timeout(RUN_LIMIT, doctor.status()).await??;
    match ended.code() {
        Some(code @ (0 | 1)) => Ok(code == 0),
        _ => Err(std::io::Error::other(format!("it ended with {ended}"))),
    }
}
