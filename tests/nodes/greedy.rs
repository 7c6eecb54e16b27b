//! One budget, in memory and on disk, whatever a pod does. Each hub runs under a memory cap.
//!
//! The sizes are an eighth of those of a campaign, where a caller has its default share.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{StreamExt, future::join_all, stream};
use serde_json::json;
use tokio::{task::JoinSet, time::sleep};

use lab::{
    Lab, announce,
    client::{Client, with},
    follower::{Follower, versions},
    hub::Hub,
    is_campaign,
    link::Cut,
    objects::*,
    process::{self, Process},
    until, until_eq,
};

const MIB: u64 = 1 << 20;
const CLAIMS: &str = "/api/v1/namespaces/default/persistentvolumeclaims";
/// In a namespace that only the greedy caller reads.
const HOARD: &str = "/api/v1/namespaces/hoard/configmaps";
/// More than the node and the modest pod hold here.
const OTHERS: u64 = MIB;
/// How far replies on their way through may take a caller past its share.
const BUFFERS: u64 = 8 * MIB;

fn sized<T>(quick: T, campaign: T) -> T {
    if is_campaign() { campaign } else { quick }
}

/// `--caller-max-bytes`. `--cache-max-bytes` is twice this.
fn share() -> u64 {
    sized(8, 64) * MIB
}

/// The manual's bounds, given what is held.
fn memory_bound(held: u64, share: u64) -> u64 {
    held + 32 * MIB + 2 * share
}

fn disk_bound(held: u64) -> u64 {
    4 * held + 80 * MIB
}

/// A child of the test's own memory cgroup. With cgroup v2 it is a sibling, within what `scripts/test` was delegated.
struct Cap(PathBuf);

impl Cap {
    fn new(bytes: u64) -> Self {
        let groups = fs::read_to_string("/proc/self/cgroup").unwrap();
        let (parent, limit, swap) = match groups.lines().find_map(|line| line.split_once(":memory:")) {
            Some((_, own)) => (format!("memory{own}"), "memory.limit_in_bytes", "memory.swappiness"),
            None => (format!("{}/..", groups.split_once("0::").unwrap().1.trim()), "memory.max", "memory.swap.max"),
        };
        let cap = Self(format!("/sys/fs/cgroup/{parent}/poolhub-lab-{}", fastrand::u32(..)).into());
        fs::create_dir(&cap.0).unwrap();
        fs::write(cap.0.join(limit), bytes.to_string()).unwrap();
        fs::write(cap.0.join(swap), "0").unwrap();
        cap
    }

    fn admit(&self, hub: &Hub) {
        fs::write(self.0.join("cgroup.procs"), hub.pid().to_string()).unwrap();
    }

    fn has_killed(&self) -> bool {
        let events =
            ["memory.oom_control", "memory.events"].iter().find_map(|file| fs::read_to_string(self.0.join(file)).ok());
        !events.unwrap().contains("oom_kill 0")
    }
}

impl Drop for Cap {
    fn drop(&mut self) {
        if self.has_killed() {
            announce("the hub was killed at its memory cap");
        }
        let _ = fs::remove_dir(&self.0);
    }
}

/// The most that a process has had resident, without its code, which is large in a debug build.
fn peak_memory(pid: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok());
    let [peak, code, heap]: [u64; 3] = [field("VmHWM:")?, field("RssFile:")?, field("RssAnon:")?];
    // Near the cap the kernel drops code, and the difference says too much.
    Some(if code < 4096 { heap } else { peak.saturating_sub(code) } << 10)
}

/// Files may come and go meanwhile.
fn disk_use(path: &Path) -> u64 {
    let below = fs::read_dir(path).into_iter().flatten().flatten().map(|entry| disk_use(&entry.path()));
    below.sum::<u64>() + fs::metadata(path).map_or(0, |file| file.blocks() * 512)
}

#[derive(Clone, Copy, Default)]
struct Peaks {
    held: u64,
    memory: u64,
    disk: u64,
}

impl Peaks {
    async fn sample(peaks: &Mutex<Self>, admin: &Client, pid: u32, store: &Path) {
        let status = admin.try_get("/v1/status").await.ok();
        let held = status.and_then(|status| status.json()["cache"]["bytes"].as_u64());
        let mut peaks = peaks.lock().unwrap();
        peaks.held = peaks.held.max(held.unwrap_or(0));
        peaks.memory = peaks.memory.max(peak_memory(pid).unwrap_or(0));
        peaks.disk = peaks.disk.max(disk_use(store));
    }
}

/// Watches a hub's use, and prints the peaks even if the test fails.
struct Gauge {
    what: &'static str,
    peaks: Arc<Mutex<Peaks>>,
    samplers: JoinSet<()>,
}

impl Gauge {
    fn watch(&mut self, hub: &Hub) {
        let (peaks, admin, pid, store) = (Arc::clone(&self.peaks), hub.admin.clone(), hub.pid(), hub.store());
        self.samplers.abort_all();
        self.samplers.spawn(async move {
            loop {
                Peaks::sample(&peaks, &admin, pid, &store).await;
                sleep(Duration::from_millis(100)).await;
            }
        });
    }
}

impl Drop for Gauge {
    fn drop(&mut self) {
        let Peaks { held, memory, disk } = *self.peaks.lock().unwrap();
        let [held, memory, disk] = [held, memory, disk].map(|bytes| bytes as f64 / MIB as f64);
        announce(&format!(
            "figure: {}: at most {held:.1} MiB held, {memory:.1} resident, {disk:.1} on disk",
            self.what
        ));
    }
}

/// A node with a running pod that has a claim, and two pods that call the hub.
struct Scene {
    hub: Hub,
    gauge: Gauge,
    cap: Cap,
    greedy: Client,
    modest: Client,
    pods: Follower,
}

impl Scene {
    async fn start(lab: &Lab, what: &'static str, share: u64) -> Self {
        let mut scene = Self::prepare(lab, what, share).await;
        scene.boot().await;
        scene.read_as_the_node(lab).await;
        scene
    }

    async fn prepare(lab: &Lab, what: &'static str, share: u64) -> Self {
        lab.grant("system:serviceaccounts", "get,list,watch", "configmaps,endpointslices.discovery.k8s.io").await;
        lab.admin.create("/api/v1/nodes", &node("n1")).await;
        lab.admin.create("/api/v1/namespaces", &json!({"metadata": {"name": "hoard"}})).await;
        let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
        lab.admin.create(CLAIMS, &json!({"metadata": {"name": "data"}, "spec": claim})).await;
        let mut running = pod("running", "n1");
        running["spec"]["volumes"] = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]);
        lab.admin.create(PODS, &running).await;

        let mut hub = lab.hub(1).unhurried();
        hub.flags.extend([format!("--caller-max-bytes={share}"), format!("--cache-max-bytes={}", 2 * share)]);
        let [greedy, modest] = [lab.token("greedy").await, lab.token("modest").await].map(|it| hub.client.bearer(&it));
        let pods = Follower::start(&hub.client, PODS_OF_N1);
        // The cap also counts the hub's code, its files' pages and the kernel's memory for it.
        let cap = Cap::new(memory_bound(2 * share, share) + 64 * MIB);
        let gauge = Gauge { what, peaks: Arc::default(), samplers: JoinSet::new() };
        Self { hub, gauge, cap, greedy, modest, pods }
    }

    async fn read_as_the_node(&self, lab: &Lab) {
        self.pods.until_equal_to(&lab.admin).await;
        for uri in ["/api/v1/nodes/n1", &at(CLAIMS, "data")] {
            until_eq("the node may read it", 200, async || self.hub.client.get(uri).await.code).await;
        }
    }

    async fn boot(&mut self) {
        self.hub.start().await;
        self.cap.admit(&self.hub);
        self.gauge.watch(&self.hub);
    }

    async fn shut_down(&mut self) {
        Peaks::sample(&self.gauge.peaks, &self.hub.admin, self.hub.pid(), &self.hub.store()).await;
        assert!(!self.cap.has_killed());
        self.hub.stop().await;
    }

    /// What the node and the modest pod read, before and from now on, is there after an offline restart.
    async fn assert_others_are_kept(&mut self, lab: &Lab) {
        let late = with(CONFIG_MAPS, "fieldSelector=metadata.name%3Dlate");
        lab.admin.create(CONFIG_MAPS, &config_map("late", &noise(200_000))).await;
        let follower = Follower::start(&self.modest, &late);
        follower.until_equal_to(&lab.admin).await;
        assert_eq!(follower.refusals(), [0; 0]);
        lab.admin.create(PODS, &pod("new", "n1")).await;
        self.pods.until_equal_to(&lab.admin).await;

        self.hub.cut(Cut::Refused).await;
        self.shut_down().await;
        self.boot().await;
        assert_eq!(self.hub.client.get(PODS_OF_N1).await.names(), ["new", "running"]);
        for uri in ["/api/v1/nodes/n1", &at(CLAIMS, "data")] {
            assert_eq!(self.hub.client.get(uri).await.code, 200, "the node has lost {uri}");
        }
        assert_eq!(self.modest.get(&late).await.names(), ["late"]);
        self.shut_down().await;
    }

    /// `most_cached` is what the greedy caller may have cached.
    async fn finish(mut self, lab: &Lab, most_cached: u64) {
        self.assert_others_are_kept(lab).await;
        let Peaks { held, memory, disk } = *self.gauge.peaks.lock().unwrap();
        assert!(held <= most_cached + BUFFERS + OTHERS, "{held} bytes were held");
        assert!(memory <= memory_bound(held, share()), "{memory} bytes were resident, with {held} held");
        assert!(disk <= disk_bound(held), "{disk} bytes were on disk, with {held} held");
    }
}

/// Each selects all of the hoard, and is a collection of its own.
fn view(index: usize) -> String {
    with(HOARD, &format!("labelSelector=!absent-{index}"))
}

async fn follow_views(client: &Client, count: usize) -> Vec<Follower> {
    let follow = async |index| Follower::start(client, &view(index)).listed().await;
    stream::iter(0..count).map(follow).buffered(8).collect().await
}

async fn assert_all_served(lab: &Lab, followers: &[Follower]) {
    let truth = versions(&lab.admin.get(HOARD).await.body);
    for follower in followers {
        follower.until_holds(&truth).await;
        assert!(!follower.refusals().contains(&429), "a full share was refused, not proxied");
    }
}

async fn rewrite(lab: &Lab, name: &str, bytes: usize) {
    let body = config_map(name, &noise(bytes));
    if lab.admin.put(&at(HOARD, name), &body).await.code != 200 {
        lab.admin.create(HOARD, &body).await;
    }
}

#[tokio::test]
async fn watches_of_a_namespace_that_fills_stay_within_the_share() {
    let lab = Lab::start().await;
    let scene = Scene::start(&lab, "12 watches of a namespace that fills", share()).await;
    let followers = follow_views(&scene.greedy, 12).await;
    for index in 0..sized(34, 270) {
        rewrite(&lab, &format!("c{index}"), 100_000).await;
    }
    assert_all_served(&lab, &followers).await;
    // One that begins with the share full.
    assert_all_served(&lab, &[Follower::start(&scene.greedy, &view(12))]).await;
    scene.finish(&lab, share()).await;
}

#[tokio::test]
async fn the_history_of_many_watches_stays_within_the_share() {
    let lab = Lab::start().await;
    let scene = Scene::start(&lab, "many watches of one object that changes", share()).await;
    rewrite(&lab, "busy", 40_000).await;
    let followers = follow_views(&scene.greedy, sized(60, 200)).await;
    for _ in 0..30 {
        rewrite(&lab, "busy", 40_000).await;
        assert_all_served(&lab, &followers).await;
    }
    scene.finish(&lab, share()).await;
}

#[tokio::test]
async fn watches_that_nobody_reads_stay_within_the_share() {
    // Or the kernel would take megabytes of each. It holds for the test's network namespace only.
    fs::write("/proc/sys/net/ipv4/tcp_wmem", "4096 16384 131072").unwrap();
    let lab = Lab::start().await;
    let scene = Scene::start(&lab, "many watches that nobody reads", share()).await;
    rewrite(&lab, "busy", 0).await;
    let mut unread = Vec::new();
    for index in 0..sized(120, 800) {
        let watch = scene.greedy.open("GET", &with(&view(index / 2), "watch=true"), Bytes::new()).await.unwrap();
        assert_eq!(watch.status(), 200);
        unread.push(watch);
    }
    let brisk = Follower::start(&scene.modest, &with(HOARD, "fieldSelector=metadata.name%3Dmarker")).listed().await;
    for _ in 0..50 {
        rewrite(&lab, "busy", 40_000).await;
        rewrite(&lab, "marker", 0).await;
        brisk.until_equal_to(&lab.admin).await;
    }
    // At full size the changes are 800 MB, so the wait is bounded in bytes and not in time.
    let mut carried = 0;
    while scene.hub.link.bytes() - carried >= 40_000 {
        carried = scene.hub.link.bytes();
        assert!(carried < 50 * share(), "the hub goes on downloading");
        sleep(Duration::from_secs(1)).await;
    }
    assert_all_served(&lab, &[Follower::start(&scene.greedy, HOARD)]).await;
    scene.finish(&lab, share()).await;
}

#[tokio::test]
async fn lists_that_nobody_reads_stay_within_the_share() {
    fs::write("/proc/sys/net/ipv4/tcp_wmem", "4096 16384 131072").unwrap();
    let lab = Lab::start().await;
    let scene = Scene::start(&lab, "lists that nobody reads", share()).await;
    let followers = follow_views(&scene.greedy, 1).await;
    let mut unread = Vec::new();
    // Each list is of items that the next round replaces.
    for round in 0..16 {
        for index in 0..sized(4, 32) {
            rewrite(&lab, &format!("c{index}"), 900_000).await;
        }
        assert_all_served(&lab, &followers).await;
        let uri = with(&view(0), ["resourceVersion=0", "watch=true"][round % 4 / 3]);
        unread.push(scene.greedy.open("GET", &uri, Bytes::new()).await.unwrap());
    }
    scene.finish(&lab, share()).await;
}

#[tokio::test]
async fn large_filtered_lists_stay_within_the_overhead() {
    let lab = Lab::start().await;
    let scene = Scene::start(&lab, "eight large lists as kube-proxy", share()).await;
    for index in 0..sized(30, 160) {
        let mut large = slice(&format!("s{index}"), "10.0.0.1");
        large["metadata"]["annotations"] = json!({"noise": noise(250_000)});
        lab.admin.create(SLICES, &large).await;
    }
    let truth = versions(&lab.admin.get(SLICES).await.body);
    let disguised = scene.greedy.header("user-agent", "kube-proxy/v1.34.3 (linux/amd64) kubernetes/df11db1");
    for reply in join_all((0..8).map(|_| disguised.get(SLICES))).await {
        assert_eq!(reply.code, 200, "{}", reply.text());
        assert_eq!(versions(&reply.body), truth);
    }
    scene.finish(&lab, share()).await;
}

#[tokio::test]
async fn reads_of_pods_that_are_gone_push_out_nothing_that_a_pod_needs() {
    let lab = Lab::start().await;
    // Or a newer API server says 403 for a pod that is gone.
    lab.grant("system:nodes", "get", "pods").await;
    let scene = Scene::start(&lab, "reads of pods that are gone", share()).await;
    // A 404 has the name twice, so a few long names weigh as much as many short ones.
    let (count, padding) = sized((2_200, "x".repeat(8_000)), (15_500, String::new()));
    let read = async |index| {
        assert_eq!(scene.hub.client.get(&at(PODS, &format!("gone-{index}{padding}"))).await.code, 404);
    };
    stream::iter(0..count).for_each_concurrent(8, read).await;
    // The node has no share, but its kept replies have a limit.
    scene.finish(&lab, 32 * MIB).await;
}

/// A 64 MiB ext4 file system in a file, as the disk of n1.
struct SmallDisk(PathBuf);

impl SmallDisk {
    async fn mount(lab: &Lab) -> Self {
        let (disk, mut shell) = (Self(lab.path("n1")), process::command("sh"));
        shell.args(["-c", "mkdir $1 && mkfs.ext4 -q -m0 -b4096 $1.img 64M && mount -o loop $1.img $1", "sh"]);
        shell.arg(&disk.0);
        process::output(shell).await.unwrap();
        disk
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = process::command("umount").arg("--lazy").arg(&self.0).status();
    }
}

async fn until_stored(hub: &Hub) {
    until("the batch is on disk, or cannot be", async || {
        let cache = hub.status().await["cache"].take();
        (cache["unsaved"] == 0 || cache["storeHealthy"] == false).then_some(())
    })
    .await;
}

/// Writes 11 MB of ConfigMaps five times over while `reader` follows them through the hub, then deletes them.
async fn make_garbage(lab: &Lab, reader: &Client, mut after_batch: impl AsyncFnMut()) {
    let names = Vec::from_iter((0..12).map(|index| format!("c{index}")));
    let followers = follow_views(reader, 1).await;
    // A few at a time, or a hub that lags would skip versions.
    for batch in names.chunks(4).cycle().take(15) {
        for name in batch {
            rewrite(lab, name, 900_000).await;
        }
        assert_all_served(lab, &followers).await;
        after_batch().await;
    }
    for name in &names {
        lab.admin.delete(&at(HOARD, name)).await;
    }
    assert_all_served(lab, &followers).await;
}

async fn assert_recovers(lab: &Lab, mut scene: Scene) {
    until_eq("the store works, on less than half of the disk", (true, true), async || {
        (scene.hub.status().await["cache"]["storeHealthy"] == true, disk_use(&scene.hub.store()) < 32 * MIB)
    })
    .await;
    scene.assert_others_are_kept(lab).await;
}

#[tokio::test]
async fn a_small_disk_recovers_from_a_pods_garbage() {
    let lab = Lab::start().await;
    let _disk = SmallDisk::mount(&lab).await;
    let scene = Scene::start(&lab, "a pod's garbage on a 64 MiB disk", 64 * MIB).await;
    make_garbage(&lab, &scene.greedy, async || until_stored(&scene.hub).await).await;
    assert_recovers(&lab, scene).await;
}

/// No share keeps the node's data off the disk.
#[tokio::test]
async fn a_small_disk_recovers_from_the_nodes_garbage() {
    let lab = Lab::start().await;
    let _disk = SmallDisk::mount(&lab).await;
    lab.grant("system:nodes", "list,watch", "configmaps").await;
    let scene = Scene::start(&lab, "the node's garbage on a 64 MiB disk", 64 * MIB).await;
    make_garbage(&lab, &scene.hub.client, async || until_stored(&scene.hub).await).await;
    assert_recovers(&lab, scene).await;
}

/// `POOLHUB_LAB_EARLIER` names the binary of a release that fills the disk for good, as 0.1.0 does.
#[tokio::test]
#[ignore = "it needs POOLHUB_LAB_EARLIER"]
async fn a_small_disk_recovers_from_an_earlier_releases_garbage() {
    let binary = process::earlier_poolhub();
    let lab = Lab::start().await;
    let _disk = SmallDisk::mount(&lab).await;
    let mut scene = Scene::prepare(&lab, "an earlier release's garbage on a 64 MiB disk", 64 * MIB).await;
    let earlier = Process::spawn(process::command(binary).args(&scene.hub.flags), &scene.hub.log_path());
    scene.read_as_the_node(&lab).await;
    // It may compact in time, by luck. On a full disk its writer may also hang, while its status says healthy.
    let mut hangs = false;
    for tries in 0.. {
        if hangs || scene.hub.status().await["cache"]["storeHealthy"] == false {
            break;
        }
        assert!(tries < 4, "that release does not fill the disk");
        let after_batch = async || {
            hangs = hangs || tokio::time::timeout(Duration::from_secs(45), until_stored(&scene.hub)).await.is_err();
        };
        make_garbage(&lab, &scene.greedy, after_batch).await;
    }
    if hangs {
        println!("that release's writer hangs, so it is killed");
        drop(earlier);
    } else {
        earlier.terminate().await;
    }
    assert!(disk_use(&scene.hub.store()) >= 32 * MIB, "that release has left too little garbage");
    scene.boot().await;
    assert_recovers(&lab, scene).await;
}
