//! Power cuts, and disks that are full or read-only. Each hub has an ext4 file system in a file.

use std::{fs, path::PathBuf};

use fastrand::Rng;
use futures_util::future::join_all;
use serde_json::json;

use lab::{
    Lab, announce,
    churn::{Churn, Tally},
    hub::Hub,
    is_campaign,
    link::Cut,
    objects::*,
    process, until_eq,
};

struct Flash {
    image: PathBuf,
    mounted: PathBuf,
}

impl Flash {
    async fn new(lab: &Lab, node: &str) -> Self {
        let flash = Self { image: lab.path(&format!("{node}.img")), mounted: lab.path(node) };
        flash.shell("mkdir $2 && mkfs.ext4 -q -m0 -b4096 $1 64M").await;
        flash.mount().await;
        flash
    }

    /// `$1` is the image, and `$2` where it is mounted.
    async fn shell(&self, line: &str) {
        let mut shell = process::command("sh");
        shell.args(["-c", line, "sh"]).args([&self.image, &self.mounted]);
        process::output(shell).await.unwrap();
    }

    /// The journal is committed only when a program asks.
    async fn mount(&self) {
        self.shell("mount -o loop,commit=3600 $1 $2").await;
    }

    /// Only what has reached the device is left. The page cache and the open journal transaction are lost.
    async fn lose_power(&self) {
        self.shell("cp --sparse=always $1 $1.cut && umount $2 && mv $1.cut $1").await;
        self.mount().await;
    }
}

impl Drop for Flash {
    fn drop(&mut self) {
        let _ = process::command("umount").arg("--lazy").arg(&self.mounted).status();
    }
}

#[tokio::test]
async fn after_a_power_cut_everything_held_is_true_and_pods_can_restart() {
    let lab = Lab::start().await;
    let (hubs, rounds) = if is_campaign() { (8, 25) } else { (3, 3) };
    let node = async |index: u8| {
        let (hub, mut rng, mut tally) = (lab.hub(index), Rng::with_seed(index.into()), Tally::default());
        let flash = Flash::new(&lab, &hub.name).await;
        let (mut churn, witness) = (Churn::new(&lab, hub).await, flash.mounted.join("unsynced"));
        churn.hub.start().await;
        churn.settle().await;
        for _ in 0..rounds {
            let crashed = churn.run_briefly(&mut rng).await;
            churn.hub.kill();
            fs::write(&witness, "kill -9 alone would keep this").unwrap();
            flash.lose_power().await;
            assert!(fs::read(&witness).unwrap_or_default().is_empty(), "the cut lost nothing");
            churn.restart_and_check(crashed, &mut tally).await;
        }
        assert!(!churn.hub.log().contains("the store is unusable"));
        churn.hub.kill();
        (tally, churn.hub.log().matches("writing it again").count())
    };
    let tallies = join_all((1..=hubs).map(node)).await;
    let (lists, pods, repairs) = tallies
        .iter()
        .fold((0, 0, 0), |sum, (tally, repairs)| (sum.0 + tally.lists, sum.1 + tally.pods, sum.2 + repairs));
    announce(&format!(
        "figure: {} power cuts: {lists} lists and {pods} pods checked, {repairs} repairs",
        usize::from(hubs) * rounds
    ));
    assert!(lists == usize::from(hubs) * rounds * 2 && pods > 0);
}

async fn until_shown(lab: &Lab, hub: &Hub, is_healthy: bool) {
    hub.until_status("/cache/storeHealthy", is_healthy).await;
    assert_eq!(hub.metric("poolhub_store_healthy").await, u64::from(is_healthy));
    let (condition, reason) = if is_healthy { ("True", "CacheRecovered") } else { ("Unknown", "CacheFailed") };
    let autonomy = async || lab.admin.get("/api/v1/nodes/n1").await.ok()["status"]["conditions"][0]["status"].clone();
    until_eq("the Node's condition shows it", condition, autonomy).await;
    until_eq("an Event shows it", reason, async || {
        let events = lab.admin.get("/api/v1/events").await.ok();
        events["items"]
            .as_array()
            .unwrap()
            .iter()
            .max_by_key(|event| lab::client::version(event))
            .cloned()
            .unwrap_or_default()["reason"]
            .take()
    })
    .await;
}

#[tokio::test]
async fn a_full_or_read_only_disk_fails_no_request_is_reported_and_heals() {
    let lab = Lab::start().await;
    let flash = Flash::new(&lab, "n1").await;
    let mut churn = Churn::new(&lab, lab.hub(1)).await;
    let annotations = json!({"metadata": {"annotations": {"node.beta.openyurt.io/autonomy": "true"}}});
    lab.admin.patch("/api/v1/nodes/n1", &annotations).await.ok();
    churn.hub.start().await;
    churn.settle().await;
    let (fill, free) = ("cat /dev/zero >$2/filler; true", "rm $2/filler");
    let protect = ["+i", "-i"].map(|change| format!("find $2/cache -type f -exec chattr {change} {{}} +"));
    // At the floor; past it, where writes fail; a disk that refuses writes; one that is read-only at the start.
    for (index, (flag, fault, cure)) in [
        ("--disk-free-floor=auto", fill, free),
        ("--disk-free-floor=0", fill, free),
        ("--disk-free-floor=auto", &protect[0], &protect[1]),
        ("--disk-free-floor=auto", "mount -o remount,ro $2", "mount -o remount,rw $2"),
    ]
    .into_iter()
    .enumerate()
    {
        churn.hub.flags.push(flag.into());
        churn.hub.stop().await;
        if index < 3 {
            churn.hub.start().await;
            until_eq("the store is open", true, async || churn.hub.metric("poolhub_store_live_bytes").await > 0).await;
        }
        flash.shell(fault).await;
        if index == 3 {
            churn.hub.start().await;
        }
        let (name, hub) = (format!("during-{index}"), &mut churn.hub);
        let services = hub.client.inform(ALL_SERVICES).await;
        lab.admin.create(SERVICES, &service(&name)).await;
        services.until_equal_to(&lab.admin).await;
        lab.admin.create(CONFIG_MAPS, &config_map(&name, &noise(900_000))).await;
        let mut user = pod(&name, "n1");
        user["spec"]["volumes"] = json!([{"name": "c", "configMap": {"name": name}}]);
        lab.admin.create(PODS, &user).await;
        until_eq("it is served", 200, async || hub.client.get(&at(CONFIG_MAPS, &name)).await.code).await;
        until_shown(&lab, hub, false).await;

        // Even a restart offline on that disk serves what it held.
        if index % 2 == 1 {
            hub.cut(Cut::Refused).await;
            hub.restart().await;
            churn.check_damaged(true, &mut Tally::default()).await;
            churn.hub.heal().await;
            churn.hub.client.get(&at(CONFIG_MAPS, &name)).await.ok();
            until_shown(&lab, &churn.hub, false).await;
        }
        flash.shell(cure).await;
        until_shown(&lab, &churn.hub, true).await;
        churn.hub.cut(Cut::Refused).await;
        churn.hub.until_status("/cache/unsaved", 0).await;
        churn.hub.kill();
        flash.lose_power().await;
        churn.hub.start().await;
        churn.hub.client.get(&at(CONFIG_MAPS, &name)).await.ok();
        churn.hub.heal().await;
    }
    churn.hub.kill();
}
