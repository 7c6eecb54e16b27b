//! What `scripts/demo` runs: a real control plane, a pool of three hubs, and a bad day for the link.

use lab::{
    Lab, POOL,
    candidate::{Candidate, until_one_leads},
    hub::{Hub, until_settled},
    kubelet::Heartbeat,
    link::Cut,
    objects::{ALL_SERVICES, AUTHORITY_LABEL, PODS, SERVICES, pod, service},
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

async fn in_the_cloud(lab: &Lab, line: &str) {
    println!("   cloud$ kubectl {line}");
    lab.kubectl(&Vec::from_iter(line.split(' '))).await.lines().for_each(|line| println!("      {line}"));
}

async fn show_the_site(lab: &Lab, connection: &str) {
    lab.until_site(POOL, "/connection", connection).await;
    in_the_cloud(lab, "get sites").await;
}

async fn create(lab: &Lab, name: &str) {
    lab.admin.create(SERVICES, &service(name)).await;
    println!("   The Service {name:?} is created in the cloud.");
}

async fn play(keep: bool) {
    scene("Starting etcd, kube-apiserver and three hubs with --pool=auto");
    let lab = Lab::start().await;
    let mut hubs = lab.auto_pool(&["--site-leases=default/app"]).await;
    lab.admin.label("/api/v1/nodes/n3", AUTHORITY_LABEL, "authority").await;
    for hub in &mut hubs {
        hub.start().await;
    }
    println!("   A client-go program runs on n1 and n2. It elects its leader on a site Lease, which n3 serves.");
    let token = Candidate::token(&lab).await;
    let mut replicas = [0, 1].map(|index| Candidate::start(&lab, &hubs[index], &token, 8));

    scene("poolhub-manager starts in the cloud, and takes the limit off a pod's stay on an unreachable node");
    let _controllers = lab.controllers_with("nodelifecycle", "1h", &["--node-monitor-grace-period=15s"]).await;
    let mut heartbeats = Vec::new();
    for hub in &hubs {
        heartbeats.push(Heartbeat::start(&lab, &hub.client, &hub.name).await);
    }
    lab.admin.create(PODS, &pod("till", "n3")).await;
    let mut manager = lab.manager(1);
    manager.start().await;
    lab.until_tolerates("till", None).await;
    in_the_cloud(&lab, "get pod till -o custom-columns=NAME:.metadata.name,ANNOTATIONS:.metadata.annotations").await;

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
    show_the_site(&lab, "Relayed").await;

    scene("The whole site is cut off");
    let of_n3 = hubs[2].client.inform(ALL_SERVICES).await;
    let elected = until_one_leads(&replicas).await;
    println!("   The program's replica on {} leads.", hubs[elected].name);
    kubectl(&hubs[elected], "get services").await;
    for hub in &mut hubs {
        hub.link.cut(Cut::Refused).await;
    }
    println!("   Waiting up to 30 s for the leader's word on the coordinator's data to lapse.");
    for hub in &hubs {
        hub.until_status("/poolScopedSource", "cache").await;
    }
    show(&hubs).await;
    show_the_site(&lab, "Cut").await;
    create(&lab, "queue").await;

    replicas[elected].until_renewed(1).await;
    println!("   The replica on {} goes on renewing its Lease, on site.", hubs[elected].name);

    scene(&format!("{} dies, with the program's leader", hubs[elected].name));
    hubs[elected].kill();
    replicas[elected].kill();
    let died = std::time::Instant::now();
    let successor = until_one_leads(&replicas).await;
    println!("   The replica on {} leads after {:.1?}; the Lease lasts 8 s.", hubs[successor].name, died.elapsed());
    hubs[2].until_status(&format!("/site/{elected}/state"), "hubSilent").await;
    println!("   n3$ poolhub status");
    let screen = hubs[2].run(&["status"]).await.unwrap();
    let of_the_pool = screen.lines().skip_while(|line| !line.starts_with("Pool"));
    of_the_pool.take_while(|line| !line.starts_with("Clients")).for_each(|line| println!("      {line}"));

    scene(&format!("{} starts again with nothing but its disk", hubs[elected].name));
    hubs[elected].start().await;
    kubectl(&hubs[elected], "get services").await;
    println!("   What it has never seen is an error, not an empty list:");
    kubectl(&hubs[elected], "get configmaps").await;

    scene("The links heal");
    hubs.iter_mut().for_each(|hub| hub.link.heal());
    for hub in &hubs {
        hub.until_status("/cloud/via", "direct").await;
    }
    until_settled(&hubs.each_ref()).await;
    show(&hubs).await;
    of_n3.until_equal_to(&lab.admin).await;
    println!("   A watch that was open on n3 all the while has caught up: {}", of_n3.story().last().unwrap());
    kubectl(&hubs[follower], "get services").await;
    show_the_site(&lab, "Connected").await;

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
