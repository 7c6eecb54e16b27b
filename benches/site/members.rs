//! What an idle member of a pool costs: with `--pool=auto`, with a fixed coordinator, and in an earlier build.

use std::{path::PathBuf, time::Duration};

use tokio::time::sleep;

use lab::{Lab, hub::until_settled};

use crate::{setting, usage::Usage};

pub async fn run(earlier: Option<PathBuf>) {
    let (lab, mut pools) = (Lab::start().await, Vec::new());
    for (name, first) in [("auto", 1), ("fixed", 4)].into_iter().chain(earlier.as_ref().map(|_| ("earlier", 7))) {
        let mut hubs = [first, first + 1, first + 2].map(|index| lab.hub(index));
        for hub in &hubs {
            lab.register(hub, Some(name)).await;
        }
        for hub in &mut hubs {
            if name == "auto" {
                hub.find_its_pool(&[]);
            } else {
                hub.join(lab.host(10 + first));
                hub.flags.extend([format!("--nodepool-name={name}"), "--pool-relay=all".into()]);
            }
            hub.binary = earlier.clone().filter(|_| name == "earlier").unwrap_or(hub.binary.clone());
            hub.start().await;
            hub.until_status("/coordinator/ready", true).await;
        }
        assert_eq!(until_settled(&hubs.each_ref()).await, 0);
        pools.push((name, hubs));
    }
    sleep(Duration::from_secs(90)).await;

    let minutes = setting("MINUTES", 11u32);
    let measure = || {
        Vec::from_iter(
            pools.iter().map(|(_, hubs)| hubs.each_ref().map(|hub| (hub.link.bytes(), Usage::of(hub.pid())))),
        )
    };
    let before = measure();
    sleep(Duration::from_secs(60) * minutes).await;
    println!("| Pool | Member | WAN, MB a day | CPU, % of a core | Resident memory, MiB |\n|---|---|---|---|---|");
    for (((name, _), before), after) in pools.iter().zip(before).zip(measure()) {
        for (index, ((bytes, usage), (bytes_after, usage_after))) in before.into_iter().zip(after).enumerate() {
            let wan = (bytes_after - bytes) as f64 * 1440.0 / f64::from(minutes) / 1e6;
            let cpu = (usage_after.cpu_seconds - usage.cpu_seconds) / f64::from(minutes) / 0.6;
            let role = if index == 0 { "Coordinator and leader" } else { "Follower" };
            println!("| {name} | {role} | {wan:.2} | {cpu:.3} | {:.1} |", usage_after.resident_mib);
        }
    }
}
