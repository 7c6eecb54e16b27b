//! Kills and damaged stores. `POOLHUB_LAB_CAMPAIGN=1` runs them in full.

use std::{fs, path::Path, time::Instant};

use fastrand::Rng;
use futures_util::future::join_all;

use lab::{
    Lab, announce,
    churn::{Churn, Tally},
    files_under, is_campaign,
    link::Cut,
    objects::*,
    process, repository,
};

async fn copy(from: &Path, to: &Path) {
    let _ = fs::remove_dir_all(to);
    let mut copy = process::command("cp");
    copy.arg("-a").args([from, to]);
    process::output(copy).await.unwrap();
}

#[tokio::test]
async fn after_a_kill_at_any_moment_everything_held_is_true_and_pods_can_restart() {
    let lab = Lab::start().await;
    let (hubs, rounds) = if is_campaign() { (10, 50) } else { (3, 4) };
    let node = async |index: u8| {
        let (mut churn, mut rng, mut tally) =
            (Churn::new(&lab, lab.hub(index)).await, Rng::with_seed(index.into()), Tally::default());
        churn.hub.start().await;
        churn.settle().await;
        for _ in 0..rounds {
            let crashed = churn.run_briefly(&mut rng).await;
            churn.hub.kill();
            churn.restart_and_check(crashed, &mut tally).await;
        }
        assert!(!churn.hub.log().contains("the store is unusable"));
        tally
    };
    let tallies = join_all((1..=hubs).map(node)).await;
    let (lists, pods) = tallies.iter().fold((0, 0), |sum, tally| (sum.0 + tally.lists, sum.1 + tally.pods));
    announce(&format!("figure: {} kills: {lists} lists and {pods} pods checked", usize::from(hubs) * rounds));
    assert!(lists == usize::from(hubs) * rounds * 2 && pods > 0);
}

fn damage(file: &Path, rng: &mut Rng) {
    let mut bytes = fs::read(file).unwrap();
    // sled's file is mostly padding.
    let used = Vec::from_iter((0..bytes.len()).filter(|&at| bytes[at] != 0));
    let mut place = || rng.choice(&used).copied();
    match (place(), place(), place().unwrap_or(0) % 5) {
        (Some(at), _, 0) => bytes.truncate(at),
        (Some(at), _, 1 | 2) => bytes[at] ^= 1 << (at % 8),
        (Some(from), Some(to), 3) => bytes[from.min(to)..=from.max(to)].fill(0),
        _ => return fs::remove_file(file).unwrap(),
    }
    fs::write(file, bytes).unwrap();
}

#[tokio::test]
async fn a_damaged_store_never_lies_and_either_copy_is_enough() {
    let lab = Lab::start().await;
    let (hubs, rounds) = if is_campaign() { (2, 250) } else { (1, 24) };
    let node = async |index: u8| {
        let (mut churn, mut rng) = (Churn::new(&lab, lab.hub(index)).await, Rng::with_seed(index.into()));
        churn.hub.start().await;
        churn.settle().await;
        churn.hub.cut(Cut::Refused).await;
        churn.hub.stop().await;
        let (data, pristine) = (churn.hub.store().join("data"), lab.path(&format!("pristine-{index}")));
        copy(&data, &pristine).await;
        let (mut one_copy, mut both_copies, mut slowest) =
            (Tally::default(), Tally::default(), std::time::Duration::ZERO);
        for round in 0..rounds {
            copy(&pristine, &data).await;
            let (sled, [log, mark]) = (files_under(&data.join("sled")), ["log", "mark"].map(|name| data.join(name)));
            let victims = match round % 8 {
                0..3 => vec![log],
                3 => vec![data.join("sled/db")],
                4 => vec![rng.choice(sled).unwrap()],
                5 => {
                    if rng.bool() {
                        sled
                    } else {
                        vec![mark]
                    }
                }
                _ => vec![log, data.join("sled/db")],
            };
            victims.iter().for_each(|file| damage(file, &mut rng));
            let (is_whole, start) = (round % 8 < 6, Instant::now());
            // The second start finds what the first has repaired.
            for _ in 0..2 {
                churn.hub.start().await;
                slowest = slowest.max(start.elapsed());
                churn.check_damaged(is_whole, if is_whole { &mut one_copy } else { &mut both_copies }).await;
                churn.hub.stop().await;
            }
        }
        announce(&format!(
            "figure: {rounds} damaged stores: one copy {one_copy:?}; both {both_copies:?}; slowest two starts {slowest:.1?}"
        ));
        assert!(one_copy.pods >= rounds / 8 * 6 * 2 * 5 && churn.hub.log().contains("writing it again from the other"));
    };
    join_all((1..=hubs).map(node)).await;
}

/// `tests/stores/format-1` was written by the first release, which had no log.
#[tokio::test]
async fn a_store_of_the_first_release_opens_whole() {
    let lab = Lab::stock(None).await;
    let mut hub = lab.hub(1);
    copy(&repository().join("tests/stores/format-1"), &lab.path("n1")).await;
    hub.link.cut(Cut::Refused).await;
    for _ in 0..2 {
        hub.start().await;
        assert_eq!(hub.client.get(PODS_OF_N1).await.ok()["items"][0]["status"]["podIP"], "10.0.0.9");
        assert_eq!(hub.client.get(ALL_SERVICES).await.names(), ["kubernetes", "web"]);
        assert_eq!(hub.client.get(&at(CONFIG_MAPS, "c")).await.ok()["data"]["key"], "value");
        let bound =
            serde_json::json!({"kind": "Pod", "uid": hub.client.get(&at(PODS, "p")).await.ok()["metadata"]["uid"]});
        hub.client
            .create(
                "/api/v1/namespaces/default/serviceaccounts/default/token",
                &serde_json::json!({"spec": {"boundObjectRef": bound}}),
            )
            .await;
        let cache = hub.status().await["cache"].take();
        assert!(cache["spooledEvents"] == 1 && cache["correctedPods"] == 1 && cache["storeRecoveries"] == 0, "{cache}");
        hub.stop().await;
    }
}
