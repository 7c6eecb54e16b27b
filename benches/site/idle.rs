//! Real idle nodes with five pods each: one behind poolhub, one behind YurtHub, one with no hub.

use std::{fs, path::PathBuf, time::Duration};

use serde_json::json;
use tokio::time::sleep;

use lab::{
    node::{Node, Site, web_pod},
    objects::*,
    process, yurthub,
};

use crate::{
    report::{Report, Subject},
    setting,
    usage::Usage,
};

/// The process that listens on the proxy's port, as this namespace numbers it.
pub fn hub_of(node: &Node) -> Option<u32> {
    let is_its = |pid: &u32| {
        let is_hub =
            fs::read_to_string(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line.contains("--disk-cache-path"));
        is_hub && fs::read_link(format!("/proc/{pid}/cwd")).is_ok_and(|directory| directory == node.disk)
    };
    fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).find(is_its)
}

pub async fn run(yurthub: Option<PathBuf>, earlier: Option<PathBuf>) {
    let site = Site::start().await;
    let lab = &site.lab;
    let flags = format!("--nodepool-name=site-a {}", setting("FLAGS", String::new()));
    let node_of = |subject: Subject, flags| (subject, site.node(subject.node(), flags, ""));
    let mut nodes = vec![node_of(Subject::Poolhub, Some(&flags)), node_of(Subject::NoHub, None)];
    if let Some(binary) = earlier {
        let (subject, node) = node_of(Subject::Earlier, Some(&flags));
        let script = node.disk.join("hub.sh");
        let line = fs::read_to_string(&script).unwrap();
        fs::write(script, line.replace(process::poolhub().to_str().unwrap(), binary.to_str().unwrap())).unwrap();
        nodes.push((subject, node));
    }
    if let Some(binary) = yurthub {
        yurthub::prepare_cluster(lab, &["n1", "n2", "n3"]).await;
        let node = site.node(2, Some(""), "");
        let flags = yurthub::prepare_disk(
            lab,
            &node.disk,
            "n2",
            "https://10.77.0.1:6443",
            [[127, 0, 0, 1].into(), [10, 77, 0, 12].into()],
        );
        fs::write(node.disk.join("hub.sh"), format!("exec {binary:?} {flags}\n")).unwrap();
        nodes.push((Subject::YurtHub, node));
    }
    lab.admin.create(CONFIG_MAPS, &config_map("config", "config,")).await;
    lab.admin.create(SECRETS, &json!({"metadata": {"name": "secret"}, "stringData": {"key": "secret"}})).await;
    for (_, node) in &mut nodes {
        node.boot();
        site.until_ready(node).await;
        let pods = [0, 1, 2, 3, 4].map(|index| format!("{}-{index}", node.name));
        for pod in &pods {
            lab.admin.create(PODS, &web_pod(pod, &node.name, None)).await;
        }
        node.until_running(&pods.each_ref().map(String::as_str)).await;
    }
    sleep(Duration::from_secs(75)).await;

    let (minutes, mut report, mut before) = (setting("MINUTES", 11u32), Report::default(), Vec::new());
    let usage = |node| hub_of(node).map(Usage::of).unwrap_or_default();
    for (_, node) in &nodes {
        before.push((node.link_bytes().await, usage(node)));
    }
    sleep(Duration::from_secs(60) * minutes).await;
    let daily_mb = |bytes: f64| bytes * 1440.0 / f64::from(minutes) / 1e6;
    let mut measured = Vec::new();
    for ((subject, node), (wan, before)) in nodes.iter().zip(before) {
        report.add("WAN, MB a day", *subject, daily_mb((node.link_bytes().await - wan) as f64));
        measured.extend((*subject != Subject::NoHub).then(|| (*subject, node, before, usage(node))));
    }
    for (subject, node, before, after) in measured {
        let mut disk = daily_mb(after.disk_bytes - before.disk_bytes);
        // A short run misses poolhub's hourly commit. Losing the link forces one, which is counted 24 times.
        if subject != Subject::YurtHub {
            node.cut().await;
            node.until_hub("/cloud/healthy", false).await;
            sleep(Duration::from_secs(2)).await;
            disk += (usage(node).disk_bytes - after.disk_bytes) * 24.0 / 1e6;
        }
        report.add("Disk writes, MB a day", subject, disk);
        report.add("CPU, % of a core", subject, (after.cpu_seconds - before.cpu_seconds) / f64::from(minutes) / 0.6);
        report.add("Resident memory, MiB", subject, after.resident_mib);
    }
    println!("{}", report.table(&format!("Idle for {minutes} minutes")));
    let wan = |subject| report.median("WAN, MB a day", subject);
    println!("WAN of poolhub / no hub: {:.2}", wan(Subject::Poolhub) / wan(Subject::NoHub));
}
