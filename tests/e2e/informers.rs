//! Real client-go informers through a seeded schedule of cuts, heals, compactions and kills.

use std::process::Stdio;

use fastrand::Rng;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    process::{Child, Command},
};

use lab::{
    Lab,
    client::{name, with},
    go,
    link::Cut,
    objects::*,
    process, seeds, until_eq,
};

/// The stores that the program reports, by name.
async fn stores(program: &mut Child) -> Value {
    program.stdin.as_mut().unwrap().write_all(b"\n").await.unwrap();
    let mut line = String::new();
    BufReader::new(program.stdout.as_mut().unwrap()).read_line(&mut line).await.unwrap();
    serde_json::from_str(&line).expect("the informers have ended")
}

async fn truth(lab: &Lab) -> Value {
    let mut stores = json!({});
    for (store, uri) in [
        ("typed services", ALL_SERVICES.into()),
        ("typed red services", with(SERVICES, "labelSelector=colour%3Dred")),
        ("typed configmaps", CONFIG_MAPS.into()),
        ("dynamic services", ALL_SERVICES.into()),
        ("dynamic red widgets", with(WIDGETS, "labelSelector=colour%3Dred")),
        ("metadata services", ALL_SERVICES.into()),
        ("metadata widgets", WIDGETS.into()),
    ] {
        let items = lab.admin.get(&uri).await.ok()["items"].as_array().unwrap().clone();
        let state =
            |item: &Value| ["uid", "resourceVersion"].map(|field| item["metadata"][field].as_str().unwrap()).join(" ");
        stores[store] = items.iter().map(|item| (name(item), state(item))).collect();
    }
    stores
}

/// Creates, relabels or deletes one of a few objects, so that names are often used again.
pub async fn mutate(lab: &Lab, rng: &mut Rng) {
    let name = format!("o{}", rng.u8(..6));
    let (collection, object) = [
        (SERVICES, service(&name)),
        (CONFIG_MAPS, config_map(&name, "x")),
        (WIDGETS, widget(&name)),
        (SLICES, slice(&name, "10.0.0.1")),
    ][rng.usize(..4)]
    .clone();
    let path = at(collection, &name);
    if lab.admin.post(collection, &object).await.code == 409 && rng.u8(..3) == 0 {
        return lab.admin.delete(&path).await;
    }
    let (key, values) = [("colour", ["red", "blue", ""]), ("rank", ["1", "5", "10"])][rng.usize(..2)];
    lab.admin.label(&path, key, values[rng.usize(..3)]).await;
}

#[tokio::test]
async fn informers_stay_equal_to_the_api_server() {
    let mut lab = Lab::start().await;
    lab.define("widgets", "Widget", "WidgetList").await;
    lab.grant("system:nodes", "list,watch", "configmaps").await;
    let client_go = go::client_go();
    let mut hub = lab.lone_hub().await;
    let mut programs = ["true", "false"].map(|streaming| {
        let mut program = Command::from(process::command(client_go));
        program.arg(format!("http://{}", hub.client.address)).env("KUBE_FEATURE_WatchListClient", streaming);
        let log = std::fs::File::create(lab.path(&format!("informers-{streaming}.log"))).unwrap();
        program.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log).kill_on_drop(true).spawn().unwrap()
    });

    for mut rng in seeds(2).map(Rng::with_seed) {
        let expected = truth(&lab).await;
        for program in &mut programs {
            until_eq("the informers have synced", expected.clone(), async || stores(program).await).await;
        }
        let mut schedule = ["refuse", "black hole", "heal", "compact", "kill", "kill", "stop", "heal"];
        rng.shuffle(&mut schedule);
        for fault in schedule {
            match fault {
                "refuse" => hub.link.cut(Cut::Refused).await,
                "black hole" => hub.link.cut(Cut::BlackHole).await,
                "heal" => _ = hub.heal().await,
                "compact" => lab.cloud.restart().await,
                "stop" => hub.stop().await,
                _ => hub.kill(),
            }
            for _ in 0..rng.u8(5..20) {
                mutate(&lab, &mut rng).await;
            }
            if ["kill", "stop"].contains(&fault) {
                hub.start().await;
            }
        }
        hub.heal().await;
    }
    let expected = truth(&lab).await;
    for program in &mut programs {
        until_eq("the informers have converged", expected.clone(), async || stores(program).await).await;
    }
}
