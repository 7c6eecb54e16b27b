//! The main job: three real nodes in a pool, quiet at first, then with occasional changes and a clean offline reboot.
//!
//! By default the run is short, and so are the timers. `POOLHUB_LAB_MINUTES` makes it that long, with default timers.
//! It goes on after a violation, and fails at the end.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use serde_json::{Value, json};

use lab::{
    Lab, POOL, announce, figure,
    node::{Node, Site, is_ready, web_pod},
    objects::*,
};

const SERVICE_COUNT: usize = 300;
const POOL_SCOPED: [&str; 2] = ["services", "endpointslices"];
const AUDIT_LOG: &str = "audit.log";
/// How long a condition may take before that is a violation.
const PATIENCE: Duration = Duration::from_secs(180);

struct Size {
    quiet: Duration,
    offline: Duration,
    /// Between samples.
    pause: Duration,
    /// How many changes there are before the reboot, and again after it.
    changes: u32,
    between_changes: Duration,
    hub_flags: &'static str,
    server_flags: &'static [&'static str],
}

impl Size {
    fn chosen() -> Self {
        let Ok(minutes) = std::env::var("POOLHUB_LAB_MINUTES") else {
            return Self {
                // Longer than a watch and the sync Lease last together.
                quiet: Duration::from_secs(50),
                offline: Duration::ZERO,
                pause: Duration::from_secs(1),
                changes: 3,
                between_changes: Duration::from_secs(4),
                hub_flags: "--upstream-watch-timeout=10s --cache-refresh-period=10s",
                server_flags: &["--etcd-compaction-interval=10s"],
            };
        };
        let whole = Duration::from_secs(60) * minutes.parse().expect("POOLHUB_LAB_MINUTES is not a number");
        Self {
            quiet: whole / 2,
            offline: whole / 10,
            pause: Duration::from_secs(2),
            changes: 6,
            between_changes: whole / 30,
            hub_flags: "",
            server_flags: &[],
        }
    }
}

/// Has the API server record every list and watch of a pool-scoped resource that a node makes.
async fn audit(lab: &mut Lab, further_flags: &[&str]) {
    let resources = json!([
        {"group": "", "resources": ["services"]},
        {"group": "discovery.k8s.io", "resources": ["endpointslices"]},
    ]);
    let rule = json!({"level": "Metadata", "userGroups": ["system:nodes"], "verbs": ["list", "watch"], "resources": resources});
    let policy =
        json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": [rule]});
    fs::write(lab.path("audit.json"), policy.to_string()).unwrap();
    let log = format!("--audit-log-path={AUDIT_LOG}");
    lab.cloud.add_flags(&[&["--audit-policy-file=audit.json", &log], further_flags].concat()).await;
}

/// A list or a watch over the WAN, by the API server's account.
struct Read {
    node: String,
    what: String,
    is_open: bool,
}

/// All so far, by their audit IDs.
fn wan_reads(lab: &Lab) -> BTreeMap<String, Read> {
    let log = fs::read_to_string(lab.path(AUDIT_LOG)).unwrap_or_default();
    // The last line may be half written. A request's later stage replaces its earlier one.
    let events = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    // Each hub asks for the one Service `kubernetes` by its name, whenever it finds the cloud.
    let events = events.filter(|event| event["verb"] == "watch" || event["objectRef"]["name"] != "kubernetes");
    let read = |event: Value| {
        let text = |pointer| event.pointer(pointer).and_then(Value::as_str).unwrap_or_default().to_owned();
        let node = text("/user/username").replace("system:node:", "");
        let what = format!("{} {}", text("/verb"), text("/objectRef/resource"));
        (text("/auditID"), Read { node, what, is_open: event["stage"] == "ResponseStarted" })
    };
    events.map(read).collect()
}

/// What one hub says of itself.
struct Report {
    status: Value,
    /// The bodies of the cloud's replies, since the hub's start.
    pool_scoped_bytes: f64,
    resident_mib: f64,
}

impl Report {
    async fn of(node: &Node) -> Option<Self> {
        let both = "curl -sf --max-time 20 127.0.0.1:10267/v1/status && echo && echo --- && \
                    curl -sf --max-time 20 127.0.0.1:10267/metrics";
        let both = node.shell(both).await.ok()?;
        let (status, metrics) = both.split_once("\n---\n")?;
        let sum = |name: &str, label: &str| -> f64 {
            let series = metrics.lines().filter(|line| line.starts_with(name) && line.contains(label));
            series.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum()
        };
        let traffic = |resource| sum("node_yurthub_proxy_traffic_collector{", &format!("resource=\"{resource}\""));
        Some(Self {
            status: serde_json::from_str(status).ok()?,
            pool_scoped_bytes: POOL_SCOPED.map(traffic).iter().sum(),
            resident_mib: sum("process_resident_memory_bytes", "") / f64::from(1 << 20),
        })
    }

    fn leads(&self) -> bool {
        self.status["role"] == "Leader"
    }

    fn is_ready(&self) -> bool {
        self.status["coordinator"]["ready"] == true
    }
}

#[derive(Default)]
struct Tally {
    /// Each kind, with when it was first seen and how often.
    violations: BTreeMap<String, (Duration, usize)>,
    samples: usize,
    /// Those in which every hub answered and a leader had an uplink.
    led_samples: usize,
    /// Each hub's pool-scoped bytes since its start, as far as they are in the two sums below.
    counted: [f64; 3],
    pool_bytes: f64,
    leader_bytes: f64,
}

struct Run {
    nodes: [Node; 3],
    site: Site,
    size: Size,
    began: Instant,
    tally: Tally,
    /// The rules hold from when the pool has formed until the site is cut off.
    is_formed: bool,
    /// The last sample, or nothing if a hub did not answer.
    reports: Vec<Report>,
    reads: BTreeMap<String, Read>,
    /// Watches from before the reboot, whose end the API server may not have seen.
    orphans: BTreeSet<String>,
}

impl Run {
    fn violation(&mut self, what: String) {
        let now = self.began.elapsed();
        if !self.tally.violations.contains_key(&what) {
            announce(&format!("violation at {} s: {what}", now.as_secs()));
        }
        self.tally.violations.entry(what).or_insert((now, 0)).1 += 1;
    }

    /// The leader, if it has an uplink.
    fn leader(&self) -> Option<usize> {
        self.reports.iter().position(|report| report.leads() && report.status["cloud"]["via"] == "direct")
    }

    async fn sample(&mut self) {
        tokio::time::sleep(self.size.pause).await;
        let mut reads = wan_reads(&self.site.lab);
        reads.retain(|id, _| !self.orphans.contains(id));
        let reports: Option<Vec<_>> = join_all(self.nodes.iter().map(Report::of)).await.into_iter().collect();
        let earlier_reports = std::mem::replace(&mut self.reports, reports.unwrap_or_default());
        let earlier_reads = std::mem::replace(&mut self.reads, reads);
        if !self.is_formed {
            return;
        }
        self.tally.samples += 1;
        let Some(leader) = self.leader() else { return };
        self.tally.led_samples += 1;
        self.count_bytes(leader);

        let mut found = BTreeSet::new();
        for (index, (node, report)) in self.nodes.iter().zip(&self.reports).enumerate() {
            if !report.is_ready() {
                let conditions = &report.status["coordinatorConditions"];
                found.insert(format!("the coordinator is not ready on {}: {conditions}", node.name));
            }
            // One that has just stopped leading has had no time to end its watches.
            if !report.leads() && earlier_reports.get(index).is_some_and(|earlier| !earlier.leads()) {
                let recent = self.reads.iter().filter(|(id, read)| read.is_open || !earlier_reads.contains_key(*id));
                let own = recent.filter(|(_, read)| read.node == node.name);
                found.extend(own.map(|(_, read)| format!("the follower {} used the WAN to {}", node.name, read.what)));
            }
        }
        found.into_iter().for_each(|what| self.violation(what));
    }

    /// What was read while the pool formed counts too, and is the leader's if that hub went on to lead.
    fn count_bytes(&mut self, leader: usize) {
        for (index, report) in self.reports.iter().enumerate() {
            let bytes = report.pool_scoped_bytes - self.tally.counted[index];
            self.tally.counted[index] = report.pool_scoped_bytes;
            self.tally.pool_bytes += bytes;
            if index == leader {
                self.tally.leader_bytes += bytes;
            }
        }
    }

    async fn sample_until(&mut self, end: Instant) {
        while Instant::now() < end {
            self.sample().await;
        }
    }

    /// Goes on sampling until `holds`, or until that it does not is a violation.
    async fn until(&mut self, what: &str, holds: impl AsyncFn(&Self) -> bool) {
        let start = Instant::now();
        while !holds(self).await {
            if start.elapsed() > PATIENCE {
                return self.violation(format!("gave up waiting until {what}"));
            }
            self.sample().await;
        }
    }

    async fn until_each(&mut self, what: &str, holds: impl AsyncFn(&Self, &Node) -> bool) {
        let all_hold =
            async |run: &Self| !join_all(run.nodes.iter().map(|node| holds(run, node))).await.contains(&false);
        self.until(what, all_hold).await;
    }

    async fn form(&mut self, when: &str) {
        let start = Instant::now();
        self.until(&format!("the pool has formed {when}"), async |run| {
            let watchers = BTreeSet::from_iter(run.reads.values().filter(|read| read.is_open).map(|read| &read.node));
            let watches_alone = |leader: usize| watchers == BTreeSet::from([&run.nodes[leader].name]);
            run.leader().is_some_and(watches_alone) && run.reports.iter().all(Report::is_ready)
        })
        .await;
        figure(&format!("the pool has formed {when}"), start.elapsed());
        self.is_formed = true;
    }

    async fn start_pods(&mut self) {
        // Until kubelet sees its own status, it finds no room on the Node and rejects a pod for good.
        self.until_each("every kubelet sees its Node Ready", async |_, node| {
            let own =
                format!("'127.0.0.1:10261/api/v1/nodes?resourceVersion=0&fieldSelector=metadata.name={}'", node.name);
            serde_json::from_str::<Value>(&node.fetch(&own).await).is_ok_and(|list| is_ready(&list["items"][0]))
        })
        .await;
        for node in &self.nodes {
            for (name, host_port) in pods_of(node).iter().zip([None, Some(8080)]) {
                self.site.lab.admin.create(PODS, &web_pod(name, &node.name, host_port)).await;
            }
        }
    }

    async fn until_pods_serve(&mut self, when: &str) {
        self.until_each(&format!("every pod runs and its Service answers {when}"), async |run, node| {
            let mut serves = node.running().await == BTreeSet::from(pods_of(node));
            for index in 0..run.nodes.len() {
                serves = serves && node.fetch(&cluster_ip(index)).await == "config,secret";
            }
            serves
        })
        .await;
    }

    async fn until_pods_are_ready(&mut self, when: &str) {
        self.until_each(&format!("every pod is Ready in the cloud {when}"), async |run, node| {
            let mut are_ready = true;
            for name in pods_of(node) {
                let pod = run.site.lab.admin.get(&at(PODS, &name)).await.json();
                // The status must be of this boot, in which the pod has a new address.
                let address = pod["status"]["podIP"].as_str().unwrap_or_default();
                let port = if pod["spec"]["hostNetwork"] == true { 8080 } else { 80 };
                are_ready &= is_ready(&pod) && node.fetch(&format!("{address}:{port}")).await == "config,secret";
            }
            are_ready
        })
        .await;
    }

    /// Moves an endpoint or adds a Service, in turn. Each change must reach every node's rules.
    async fn make_changes(&mut self, round: u32) {
        let start = Instant::now();
        for step in 0..self.size.changes {
            let (lab, address) = (&self.site.lab, format!("10.201.{round}.{}", step + 1));
            if step % 2 == 0 {
                let moved = json!({"endpoints": [{"addresses": [address]}]});
                lab.admin.patch(&at(SLICES, &format!("filler-{step}")), &moved).await.ok();
            } else {
                add_service(lab, &format!("added-{round}-{step}"), &address).await;
            }
            self.until_each(&format!("every kube-proxy routes to {address}"), async |_, node| {
                node.shell(&format!("iptables-save -t nat | grep -cF {address}:80")).await.is_ok()
            })
            .await;
            self.sample_until(start + self.size.between_changes * (step + 1)).await;
        }
    }

    async fn reboot_offline(&mut self) {
        self.is_formed = false;
        join_all(self.nodes.iter().map(Node::cut)).await;
        let end = Instant::now() + self.size.offline;
        self.until("every hub is offline", async |run| {
            !run.reports.is_empty() && run.reports.iter().all(|report| report.status["cloud"]["healthy"] == false)
        })
        .await;
        join_all(self.nodes.iter().map(Node::begin_shutdown)).await;
        self.until_each("kubelet has reported its pods as ended", async |_, node| {
            let pods = join_all(pods_of(node).map(async |name| node.pod(&name).await)).await;
            pods.iter().all(|pod| pod["status"]["phase"] == "Failed")
        })
        .await;
        join_all(self.nodes.iter_mut().map(Node::finish_shutdown)).await;
        self.orphans = wan_reads(&self.site.lab).into_keys().collect();
        self.tally.counted = [0.0; 3];

        let start = Instant::now();
        self.nodes.iter_mut().for_each(Node::boot);
        self.until_pods_serve("after the offline reboot").await;
        figure("every Service answers on every node after a clean offline reboot of all", start.elapsed());
        self.sample_until(end).await;
        join_all(self.nodes.iter().map(Node::heal)).await;
    }

    async fn print_memory(&self, when: &str) {
        for node in &self.nodes {
            let resident = Report::of(node).await.map_or(f64::NAN, |report| report.resident_mib);
            announce(&format!("figure: resident memory of {}'s hub {when}: {resident:.1} MiB", node.name));
        }
    }

    /// Each warning once, with how often it was logged.
    fn print_warnings(&self, node: &Node) {
        let log = fs::read_to_string(self.site.lab.path(&format!("{}.hub.log", node.name))).unwrap();
        let mut warnings = BTreeMap::<&str, usize>::new();
        for line in log.lines() {
            if let Some(start) = [" WARN ", " ERROR ", "panicked"].iter().find_map(|level| line.find(level)) {
                *warnings.entry(line[start..].trim()).or_default() += 1;
            }
        }
        announce(&format!("figure: warnings of {}'s hub: {}", node.name, warnings.values().sum::<usize>()));
        for (warning, count) in warnings {
            announce(&format!("figure: {}, {count} times: {warning}", node.name));
        }
    }

    /// systemd restarts a hub that fails, which must not hide a crash.
    async fn check_starts(&mut self) {
        for index in 0..self.nodes.len() {
            let node = &self.nodes[index];
            if let Ok(failures) = node.shell("journalctl -u poolhub -p warning -q | grep .").await {
                announce(&format!("systemd on the hub of {}:\n{failures}", node.name));
            }
            let in_its_cgroup =
                node.shell("cat /sys/fs/cgroup/unified/system.slice/poolhub.service/cgroup.procs").await;
            assert!(in_its_cgroup.unwrap_or_default().lines().count() <= 1, "the nodes share a cgroup");
            let log = fs::read_to_string(self.site.lab.path(&format!("{}.hub.log", node.name))).unwrap();
            let starts = log.matches(" starting node=").count();
            if starts != 2 {
                self.violation(format!("the hub of {} has started {starts} times in two boots", node.name));
            }
        }
    }

    async fn finish(mut self) {
        let Tally { samples, led_samples, pool_bytes, leader_bytes, .. } = self.tally;
        figure("the main job's run", self.began.elapsed());
        announce(&format!("figure: samples in which a leader had an uplink: {led_samples} of {samples}"));
        announce(&format!(
            "figure: pool-scoped WAN bytes: {pool_bytes:.0} for the pool, {leader_bytes:.0} for its leader ({:.3} times)",
            pool_bytes / leader_bytes
        ));
        for node in &self.nodes {
            announce(&format!("figure: all bytes on {}'s link: {}", node.name, node.link_bytes().await));
        }
        self.print_memory("at the end").await;
        self.nodes.iter().for_each(|node| self.print_warnings(node));
        self.check_starts().await;
        // Otherwise a pool with no leader would pass.
        if led_samples * 4 <= samples * 3 {
            self.violation("too few samples had a leader with an uplink, and an answer from every hub".into());
        }
        let violations = self.tally.violations.iter();
        let lines =
            violations.map(|(what, (first, count))| format!("from {} s, {count} times: {what}", first.as_secs()));
        let lines = Vec::from_iter(lines);
        assert!(lines.is_empty(), "violations:\n{}", lines.join("\n"));
    }
}

/// One behind a Service, and one on the host's network.
fn pods_of(node: &Node) -> [String; 2] {
    ["web", "host"].map(|kind| format!("{kind}-{}", node.name))
}

/// Of the Service before a node's pod.
fn cluster_ip(index: usize) -> String {
    format!("10.96.0.{}", 81 + index)
}

/// One without a selector, so that no controller touches its slice.
async fn add_service(lab: &Lab, name: &str, address: &str) {
    lab.admin.create(SERVICES, &json!({"metadata": {"name": name}, "spec": {"ports": [{"port": 80}]}})).await;
    let mut slice = slice(name, address);
    slice["metadata"]["labels"] = json!({"kubernetes.io/service-name": name});
    lab.admin.create(SLICES, &slice).await;
}

async fn populate(lab: &Lab, nodes: &[Node]) {
    let admin = &lab.admin;
    admin.create(CONFIG_MAPS, &config_map("config", "config,")).await;
    admin.create(SECRETS, &json!({"metadata": {"name": "secret"}, "stringData": {"key": "secret"}})).await;
    for index in 0..SERVICE_COUNT {
        add_service(lab, &format!("filler-{index}"), &format!("10.200.{}.{}", index / 200, index % 200 + 1)).await;
    }
    for (index, member) in nodes.iter().enumerate() {
        // It has the pool's label.
        admin.create("/api/v1/nodes", &node(&member.name)).await;
        let [web, _] = pods_of(member);
        let mut service = service(&web);
        service["spec"]["clusterIP"] = json!(cluster_ip(index));
        admin.create(SERVICES, &service).await;
    }
}

#[tokio::test]
async fn a_pool_shares_through_quiet_changes_and_a_clean_offline_reboot() {
    let size = Size::chosen();
    let site = Site::start_with(async |lab| audit(lab, size.server_flags).await).await;
    let pool =
        format!("--nodepool-name {POOL} --enable-coordinator --coordinator-server-addr https://10.77.0.11:10270");
    let mut nodes = [(1, "--serve-coordinator --node-ip 10.77.0.11"), (2, ""), (3, "")]
        .map(|(index, own)| site.graceful_node(index, &format!("{pool} {own} {}", size.hub_flags)));
    populate(&site.lab, &nodes).await;
    nodes.iter_mut().for_each(Node::boot);
    let mut run = Run {
        nodes,
        site,
        size,
        began: Instant::now(),
        tally: Tally::default(),
        is_formed: false,
        reports: Vec::new(),
        reads: BTreeMap::new(),
        orphans: BTreeSet::new(),
    };
    run.form("at the start").await;
    run.start_pods().await;
    run.until_pods_are_ready("at the start").await;
    run.until_pods_serve("at the start").await;
    run.print_memory("at the start").await;

    run.sample_until(Instant::now() + run.size.quiet).await;
    run.make_changes(1).await;
    run.until_pods_serve("before the reboot").await;
    run.print_memory("before the reboot").await;

    run.reboot_offline().await;
    run.form("after the heal").await;
    run.until_pods_are_ready("after the heal").await;
    run.make_changes(2).await;
    run.until_pods_serve("at the end").await;
    run.finish().await;
}
