//! The node workload: 69 protobuf informers behind poolhub with a manager and without, behind YurtHub, and with no hub.

use std::{fs, path::PathBuf, time::Duration};

use futures_util::future::join_all;
use tokio::time::sleep;

use lab::{
    Lab,
    client::PROTOBUF,
    go,
    link::Cut,
    objects::{ALL_SERVICES, ALL_SLICES},
    process,
};

use crate::{
    node::Node,
    report::{Report, Subject, plot},
    setting,
};

const MEMORY: &str = "Resident memory, steady, MiB";
const CHANGES_CPU: &str = "CPU for 2,000 changes, s";

/// Runs a job of the Go program as the cluster's administrator, and returns the numbers that it prints.
pub async fn job(lab: &Lab, server: Option<&str>, line: &str) -> Vec<f64> {
    let (mut command, (name, arguments)) = (process::command(go::workload()), line.split_once(' ').unwrap());
    let server = server.map_or(format!("https://{}", lab.cloud.address), String::from);
    command.args([name, &server]).arg(lab.path("admin.pem")).args(arguments.split(' '));
    process::output(command).await.unwrap().split_whitespace().map(|number| number.parse().unwrap()).collect()
}

/// Work for the processor is done in turn. The changes and the outage happen once, to all.
async fn round(lab: &Lab, nodes: &mut [Node], services: usize, report: &mut Report) {
    for node in nodes.iter_mut() {
        let _ = fs::remove_dir_all(lab.path(&node.place.name));
        let before = node.wan_kb();
        let time = node.start(lab).await;
        sleep(Duration::from_secs(4)).await;
        node.note(report, "Time to the first sync, s", time);
        node.note(report, "CPU for the first sync, s", node.usage().cpu_seconds);
        node.note(report, "WAN for the first sync, kB", node.wan_kb() - before);
    }

    let before = Vec::from_iter(nodes.iter().map(|node| (node.usage(), node.wan_kb())));
    let version = job(lab, None, &format!("change {services} 2000")).await[0];
    join_all(nodes.iter_mut().map(|node| node.until_at(version))).await;
    // Every change is on disk within a minute.
    sleep(Duration::from_secs(60)).await;
    for (node, (before, wan)) in nodes.iter().zip(before) {
        node.note(report, CHANGES_CPU, node.usage().cpu_seconds - before.cpu_seconds);
        node.note(report, "WAN for 2,000 changes, kB", node.wan_kb() - wan);
        node.note(report, "Disk writes for 2,000 changes, MB", (node.usage().disk_bytes - before.disk_bytes) / 1e6);
        node.note(report, MEMORY, node.usage().resident_mib);
        node.note(report, "Of that, not pages of files, MiB", node.usage().anonymous_mib);
    }
    for node in nodes.iter().filter(|node| node.is_hub()) {
        let before = node.usage();
        job(lab, Some(&node.url()), "list 20").await;
        node.note(report, "CPU for one list of all slices, ms", (node.usage().cpu_seconds - before.cpu_seconds) * 50.0);
    }

    let before = Vec::from_iter(nodes.iter().map(Node::wan_kb));
    join_all(nodes.iter_mut().map(|node| node.cut(Cut::BlackHole))).await;
    let version = job(lab, None, &format!("change {services} 10")).await[0];
    sleep(Duration::from_secs(55)).await;
    nodes.iter_mut().for_each(Node::heal);
    join_all(nodes.iter_mut().map(|node| node.until_at(version))).await;
    sleep(Duration::from_secs(10)).await;
    for (node, wan) in nodes.iter_mut().zip(before) {
        node.note(report, "WAN after a 55 s outage, kB", node.wan_kb() - wan);
        node.note(report, "Resident memory, peak, MiB", node.usage().peak_mib);
        node.stop().await;
    }

    for node in nodes.iter_mut() {
        let before = node.wan_kb();
        let time = node.start(lab).await;
        sleep(Duration::from_secs(4)).await;
        node.note(report, "Time for an online restart, s", time);
        node.note(report, "WAN for an online restart, kB", node.wan_kb() - before);
        node.stop().await;
        for (cut, how) in [(Cut::Refused, "refused"), (Cut::BlackHole, "black-holed")] {
            if node.is_hub() && services <= 1000 {
                node.cut(cut).await;
                let time = node.start(lab).await;
                let [slices, _] = node.informers.as_mut().unwrap().slices().await;
                assert_eq!(slices, services as f64, "a hub served part of the slices");
                node.note(report, &format!("Time to sync offline, {how}, s"), time);
                node.stop().await;
            }
        }
        node.heal();
    }
    // With no hub this compares two direct watches, which shows the method's own noise.
    for node in nodes.iter_mut() {
        node.start(lab).await;
        node.informers = None;
        sleep(Duration::from_secs(3)).await;
        // The direct watch crosses a link of the same kind.
        let delays = job(lab, Some(&node.place.link.url()), &format!("delay {services} {}", node.url())).await;
        node.note(report, "Added event delay, median, ms", delays[0]);
        node.note(report, "Added event delay, 99th percentile, ms", delays[1]);
        node.stop().await;
    }
}

pub async fn run(yurthub: Option<PathBuf>, earlier: Option<PathBuf>) {
    let lab = Lab::start().await;
    let mut manager = lab.delta_manager("");
    let (mut nodes, names) = Node::all(&lab, &manager, yurthub, earlier).await;
    manager.start().await;
    let (mut reports, mut sizes, mut made) = (Vec::new(), Vec::new(), 0);
    for services in setting("SERVICES", "1000,10000".to_owned()).split(',').map(|count| count.parse().unwrap()) {
        job(&lab, None, &format!("populate {made} {services} {names}")).await;
        made = services;
        let mut report = Report::default();
        for _ in 0..setting("ROUNDS", 3) {
            round(&lab, &mut nodes, services, &mut report).await;
        }
        let wire =
            join_all([ALL_SERVICES, ALL_SLICES].map(async |uri| lab.admin.accept(PROTOBUF).get(uri).await.body.len()))
                .await;
        sizes.push([
            wire.iter().sum::<usize>() as f64 / 1048576.0,
            report.median(MEMORY, Subject::Poolhub),
            report.median(CHANGES_CPU, Subject::Poolhub),
        ]);
        println!("{}", report.table(&format!("{services} Services")));
        reports.push((format!("{services} Services"), report));
    }
    if let [[wire, memory, cpu], .., [more_wire, more_memory, more_cpu]] = sizes[..] {
        let (added, grown) = (more_wire - wire, more_memory - memory);
        println!(
            "Growth: {grown:.1} MiB for {added:.1} MiB more on the wire ({:.2} times); CPU per change {:.2} times",
            grown / added,
            more_cpu / cpu
        );
    }
    if let Some(svg) = plot(&reports) {
        let file = process::poolhub().with_file_name("performance.svg");
        fs::write(&file, svg).unwrap();
        println!("The plot is {}", file.display());
    }
}
