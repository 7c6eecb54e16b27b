//! What `scripts/demo` runs: a real control plane, a pool of three hubs, and a bad day for the link.

use lab::{
    Lab,
    hub::{Hub, until_settled},
    link::Cut,
    objects::{ALL_SERVICES, SERVICES, service},
};
use tokio::signal::unix::{SignalKind, signal};

fn scene(title: &str) {
    println!("\n== {title}");
}

async fn show(hubs: &[Hub; 3]) {
    println!("   {:<4} {:<9} {:<7} {:<6} {:<12} Services come from", "hub", "role", "leader", "cloud", "coordinator");
    for hub in hubs {
        let status = hub.status().await;
        let text = |pointer| {
            status.pointer(pointer).and_then(|value| value.as_str()).filter(|text| !text.is_empty()).unwrap_or("-")
        };
        let cloud = text("/cloud/via");
        let coordinator =
            ["ready", "healthy"].into_iter().find(|state| status["coordinator"][state] == true).unwrap_or("down");
        println!(
            "   {:<4} {:<9} {:<7} {cloud:<6} {coordinator:<12} {}",
            hub.name,
            text("/role"),
            text("/leader"),
            text("/poolScopedSource")
        );
    }
}

async fn kubectl(hub: &Hub, line: &str) {
    println!("   {}$ kubectl {line}", hub.name);
    let (Ok(output) | Err(output)) = hub.kubectl(&Vec::from_iter(line.split(' '))).await;
    output.lines().for_each(|line| println!("      {line}"));
}

async fn create(lab: &Lab, name: &str) {
    lab.admin.create(SERVICES, &service(name)).await;
    println!("   The Service {name:?} is created in the cloud.");
}

async fn play(keep: bool) {
    scene("Starting etcd, kube-apiserver and three hubs; n3 also runs the coordinator");
    let lab = Lab::start().await;
    let mut hubs = lab.pool(3).await;
    for hub in hubs.iter_mut().rev() {
        hub.flags.push("--pool-relay=all".into());
        hub.start().await;
    }

    scene("The hubs elect a leader. It alone watches Services over the WAN");
    let leader = until_settled(&hubs.each_ref()).await;
    let follower = (leader + 1) % 3;
    show(&hubs).await;
    create(&lab, "web").await;
    kubectl(&hubs[follower], "get services").await;

    scene(&format!("The uplink of the leader, {}, becomes a black hole", hubs[leader].name));
    let watch = hubs[leader].client.inform(ALL_SERVICES).await;
    println!("   A client of that hub has a watch open.");
    println!(
        "   The hub notices after {:.1?}, steps down, and goes on through a peer.",
        hubs[leader].cut(Cut::BlackHole).await
    );
    until_settled(&hubs.each_ref()).await;
    show(&hubs).await;
    create(&lab, "db").await;
    watch.until_equal_to(&lab.admin).await;
    println!("   The same watch gets it, through the coordinator: {}", watch.story().last().unwrap());

    scene("The whole site is cut off");
    kubectl(&hubs[follower], "get services").await;
    for hub in &mut hubs {
        hub.link.cut(Cut::Refused).await;
    }
    println!("   Waiting up to 30 s for the leader's word on the coordinator's data to lapse.");
    for hub in &hubs {
        hub.until_status("/poolScopedSource", "cache").await;
    }
    show(&hubs).await;
    create(&lab, "queue").await;

    scene(&format!("{} is killed, and starts again with nothing but its disk", hubs[follower].name));
    hubs[follower].kill();
    hubs[follower].start().await;
    kubectl(&hubs[follower], "get services").await;
    println!("   What it has never seen is an error, not an empty list:");
    kubectl(&hubs[follower], "get configmaps").await;

    scene("The links heal");
    hubs.iter_mut().for_each(|hub| hub.link.heal());
    for hub in &hubs {
        hub.until_status("/cloud/via", "direct").await;
    }
    until_settled(&hubs.each_ref()).await;
    show(&hubs).await;
    watch.until_equal_to(&lab.admin).await;
    println!("   The watch was never opened again, and has caught up: {}", watch.story().last().unwrap());
    kubectl(&hubs[follower], "get services").await;

    if keep {
        scene("Yours to play with, until Ctrl-C");
        let kubectl = lab::process::program("kubectl");
        println!("   the cloud: {} --kubeconfig {} get services", kubectl.display(), lab.path("admin.conf").display());
        for hub in &hubs {
            println!("   {}: {} --kubeconfig {} get services", hub.name, kubectl.display(), hub.kubeconfig.display());
            println!("       curl http://{}/v1/status; tail -f {}", hub.admin.address, hub.log_path().display());
        }
        println!("   Type `cut n1`, `heal n1` or `status`.");
        obey(&mut hubs).await;
    }
}

async fn obey(hubs: &mut [Hub; 3]) {
    let (typed, mut lines) = tokio::sync::mpsc::channel(1);
    std::thread::spawn(move || {
        std::io::stdin().lines().map_while(Result::ok).try_for_each(|line| typed.blocking_send(line))
    });
    while let Some(line) = lines.recv().await {
        let (verb, name) = line.trim().split_once(' ').unwrap_or((line.trim(), ""));
        match (verb, hubs.iter_mut().find(|hub| hub.name == name)) {
            ("cut", Some(hub)) => println!("   noticed after {:.1?}", hub.cut(Cut::BlackHole).await),
            ("heal", Some(hub)) => println!("   back after {:.1?}", hub.heal().await),
            ("status", _) => show(hubs).await,
            _ => println!("   Type `cut n1`, `heal n1` or `status`."),
        }
    }
    std::future::pending().await
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt()).unwrap(), signal(SignalKind::terminate()).unwrap());
    // Whichever way this ends, the lab is dropped and its processes with it.
    tokio::select! {
        () = play(std::env::args().any(|argument| argument == "--keep")) => println!("\nDone."),
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }
}
