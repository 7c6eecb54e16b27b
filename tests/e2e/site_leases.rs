//! Leases that live on site, with real client-go candidates.

use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::{Value, json};

use lab::{
    Lab, assert_has,
    candidate::{Candidate, assert_never_two_holders, until_one_leads},
    client::{Client, PROTOBUF, with},
    etcd::Cluster,
    figure,
    hub::{Hub, until_settled},
    link::Cut,
    objects::*,
    until, until_eq,
};

const PATTERN: &str = "--site-leases=default/app*";

fn lease(name: &str, holder: &str) -> Value {
    json!({"metadata": {"name": name}, "spec": {"holderIdentity": holder, "leaseDurationSeconds": 1}})
}

async fn until_refused(client: &Client, reason: &str) {
    until_eq("it is refused", (503, reason.to_owned()), async || {
        let reply = client.get(&at(LEASES, "app")).await;
        (reply.code, if reply.text().contains(reason) { reason.into() } else { reply.text() })
    })
    .await;
}

async fn until_served(hubs: &[Hub]) {
    for hub in hubs {
        until_eq("site Leases are served", Value::Null, async || hub.status().await["siteLeases"]["problem"].take())
            .await;
    }
}

async fn move_authority(lab: &Lab, node: &str) {
    lab.kubectl(&["label", "nodes", "--all", &format!("{AUTHORITY_LABEL}-")]).await;
    lab.admin.label(&format!("/api/v1/nodes/{node}"), AUTHORITY_LABEL, "authority").await;
}

#[tokio::test]
async fn a_lone_hub_serves_its_own_with_the_callers_rights_and_no_wan_bytes() {
    let lab = Lab::start().await;
    lab.admin.create("/api/v1/nodes", &node("n1")).await;
    let settings = json!({"metadata": {"name": "yurt-hub-cfg"}, "data": {"site_leases": "default/app*, bad"}});
    lab.admin.create("/api/v1/namespaces/kube-system/configmaps", &settings).await;
    let stranger = lab.token("stranger").await;
    lab.kubectl(&["create", "role", "app", "--verb=get,create,update,watch,patch", "--resource=leases"]).await;
    lab.kubectl(&["create", "rolebinding", "app", "--role=app", "--serviceaccount=default:app"]).await;
    let (token, mut hub) = (lab.token("app").await, lab.hub(1).unhurried());
    hub.start().await;
    let (app, path) = (hub.client.bearer(&token), at(LEASES, "app"));

    until_eq("it does not exist", 404, async || app.get(&path).await.code).await;
    let watch = app.watch(&with(LEASES, "fieldSelector=metadata.name%3Dapp")).await;
    until_eq("it is created", 201, async || app.post(LEASES, &lease("app", "a")).await.code).await;
    let first = app.get(&path).await.ok();
    assert_eq!(app.post(LEASES, &lease("app", "b")).await.json()["reason"], "AlreadyExists");
    let encoded = app.accept(PROTOBUF).get(&path).await.body;
    assert_eq!(app.header("content-type", PROTOBUF).send("PUT", &path, encoded).await.outcome(), (200, "coordinator"));
    assert_eq!(app.put(&path, &first).await.json()["reason"], "Conflict");
    watch.until_story(&["ADDED app", "MODIFIED app"]).await;
    assert_eq!(app.post(LEASES, &lease("other", "a")).await.outcome(), (201, "cloud"));
    assert_eq!(lab.admin.get(LEASES).await.names(), ["other"]);
    assert_eq!(app.patch(&path, &json!({})).await.code, 405);
    assert_eq!(app.send("DELETE", &path, "").await.code, 403);
    assert_eq!(app.header("impersonate-user", "admin").get(&path).await.code, 403);
    assert_eq!(hub.client.bearer(&stranger).get(&path).await.code, 403);
    assert_eq!(hub.client.bearer("nobody's").get(&path).await.code, 401);

    // Whatever else the hub has to say to the cloud, it does not say it at every renewal.
    until("a hundred renewals cost no byte", async || {
        let (bytes, mut held) = (hub.link.bytes(), app.get(&path).await.ok());
        for _ in 0..100 {
            held = app.put(&path, &held).await.ok();
        }
        (hub.link.bytes() == bytes).then_some(())
    })
    .await;

    // A refusal stands offline only once the hub has confirmed it, which it does after it has answered.
    until_eq("the stranger's refusal stands", 403, async || {
        hub.heal().await;
        hub.client.bearer(&stranger).get(&path).await;
        hub.cut(Cut::Refused).await;
        hub.client.bearer(&stranger).get(&path).await.code
    })
    .await;
    hub.until_status("/cache/unsaved", 0).await;
    hub.kill();
    hub.start().await;
    until_eq("the holder has lasted", "a", async || app.get(&path).await.json()["spec"]["holderIdentity"].take()).await;
    assert_eq!(app.put(&path, &app.get(&path).await.ok()).await.code, 200);
    assert_eq!(hub.client.bearer(&stranger).get(&path).await.code, 403);
    assert_has(&app.get(&at(LEASES, "app-never-asked-for")).await.text(), &["does not know that it allows"]);

    // A second node in its pool would be a second authority.
    hub.heal().await;
    lab.admin.create("/api/v1/nodes", &node("n2")).await;
    let mut second = lab.hub(2);
    second.start().await;
    until_refused(&second.client.bearer(&token), "each member of the pool would be an authority").await;
}

#[tokio::test]
async fn a_leader_lasts_through_a_cut_and_the_heal_and_a_standby_takes_over_offline() {
    let lab = Lab::start().await;
    let (mut hubs, token) = (lab.auto_pool(&[PATTERN]).await, Candidate::token(&lab).await);
    for hub in &mut hubs {
        hub.start().await;
    }
    let app = hubs[1].client.bearer(&token);
    until_refused(&app, "no member is their authority: kubectl label node").await;
    lab.kubectl(&["label", "nodes", "n1", "n3", &format!("{AUTHORITY_LABEL}=authority")]).await;
    until_refused(&app, "only one member may have the label").await;
    move_authority(&lab, "n3").await;
    until_served(&hubs).await;
    assert_has(&hubs[0].run(&["status"]).await.unwrap(), &["default/app*", "served by n3"]);

    let mut candidates = [0, 1].map(|index| Candidate::start(&lab, &hubs[index], &token, 15));
    let leader = until_one_leads(&candidates).await;
    assert_eq!(lab.admin.get(LEASES).await.names(), [""; 0]);
    // The standby's hub learns the token's rights from a read, which its candidate may not have made yet.
    let standby = hubs[1 - leader].client.bearer(&token);
    until_eq("the standby's hub serves the Lease", 200, async || standby.get(&at(LEASES, "app")).await.code).await;
    candidates[leader].until_renewed(2).await;
    for hub in &mut hubs {
        hub.link.cut(Cut::BlackHole).await;
    }
    hubs[leader].until_status("/cloud/healthy", false).await;
    candidates[leader].until_renewed(2).await;
    hubs[leader].heal().await;
    candidates[leader].until_renewed(2).await;
    assert!(!candidates[leader].log().contains("stopped leading"));

    hubs[leader].link.cut(Cut::Refused).await;
    hubs[1 - leader].until_status("/cloud/healthy", false).await;
    assert_eq!(candidates[1 - leader].writes(), []);
    candidates[leader].kill();
    hubs[leader].kill();
    let start = Instant::now();
    assert_eq!(until_one_leads(&candidates).await, 1 - leader);
    figure("a standby leads offline after its leader's node has died", start.elapsed());
    assert_never_two_holders(&candidates);

    hubs[2].kill();
    until_refused(&hubs[1 - leader].client.bearer(&token), "the authority does not answer").await;
    hubs[1 - leader].until_status_has("/siteLeases/problem", "the authority does not answer").await;
}

#[tokio::test]
async fn a_set_up_that_could_give_two_authorities_is_refused() {
    let lab = Lab::start().await;
    let ([mut first, mut second, mut third], token) = (lab.pool(1).await, Candidate::token(&lab).await);
    let app = first.client.bearer(&token);
    first.flags.push(PATTERN.into());
    third.flags.extend([PATTERN.into(), format!("--coordinator-server-addr={}:10270,{}:10270", first.ip, second.ip)]);
    first.start().await;
    until_refused(&app, r#"waits for [\"n2\", \"n3\"]"#).await;
    second.start().await;
    until_refused(&app, "the hub of n2 would send it to the cloud").await;
    second.flags.push(PATTERN.into());
    second.restart().await;
    third.start().await;
    until_refused(&third.client.bearer(&token), "each of this hub's coordinators would be an authority").await;

    third.stop().await;
    third.flags.push("--serve-coordinator".into());
    assert_has(&lab::process::output(third.command()).await.unwrap_err(), &["--site-leases: each of the coordinators"]);
    lab.admin.delete("/api/v1/nodes/n3").await;
    first.restart().await;
    until_eq("one coordinator is enough", 404, async || app.get(&at(LEASES, "app")).await.code).await;
}

#[tokio::test]
async fn neither_a_node_that_has_left_nor_an_earlier_authority_disturbs_the_present_one() {
    let lab = Lab::start().await;
    let (mut hubs, token) = (lab.auto_pool(&[PATTERN]).await, Candidate::token(&lab).await);
    lab.grant("system:serviceaccounts:default", "delete", "leases.coordination.k8s.io").await;
    let (apps, path) = (hubs.each_ref().map(|hub| hub.client.bearer(&token)), at(LEASES, "app"));
    move_authority(&lab, "n1").await;
    for hub in &mut hubs {
        hub.start().await;
    }
    until_eq("it is created", 201, async || apps[0].post(LEASES, &lease("app", "by-label")).await.code).await;
    let etcd = Cluster::start(&lab, false).await;
    for hub in &mut hubs {
        hub.flags.extend(etcd.flags(0));
        hub.restart().await;
    }
    until_eq("it is created", 201, async || apps[1].post(LEASES, &lease("app", "on-etcd")).await.code).await;
    for (options, code) in [(json!({"dryRun": ["All"]}), 400), (json!({"preconditions": {"uid": "other"}}), 409)] {
        assert_eq!(apps[1].send("DELETE", &path, options.to_string()).await.code, code);
    }

    lab.kubectl(&["label", "node", "n3", &format!("{POOL_LABEL}-")]).await;
    until_refused(&apps[2], "this etcd is another pool's").await;
    until_eq("the Lease stands", "on-etcd", async || apps[1].get(&path).await.json()["spec"]["holderIdentity"].take())
        .await;

    // n1's disk still has the term that it had before the etcd.
    hubs[0].flags.retain(|flag| !flag.starts_with("--coordinator-storage"));
    hubs[0].restart().await;
    until_refused(&apps[0], r#"waits for [\"n2\"]"#).await;

    // n2 becomes the authority while n1 is down. n1 then boots without an uplink, and with its old members.
    hubs[1].flags.retain(|flag| !flag.starts_with("--coordinator-storage"));
    hubs[1].restart().await;
    until_eq("n1 serves", 404, async || apps[0].get(&path).await.code).await;
    hubs[0].link.cut(Cut::Refused).await;
    hubs[0].stop().await;
    lab.kubectl(&["label", "node", "n1", &format!("{POOL_LABEL}-")]).await;
    move_authority(&lab, "n2").await;
    until_eq("n2 serves", 201, async || apps[1].post(LEASES, &lease("app", "moved")).await.code).await;
    hubs[0].start().await;
    until_refused(&apps[0], "n2 does not count this node as a member").await;
}

/// Hubs are killed, paused and cut off, and with them the authority. A candidate on each contends all the while.
async fn run_schedule(seed: u64, has_etcd: bool) {
    let (lab, mut rng) = (Lab::start().await, fastrand::Rng::with_seed(seed));
    let (mut hubs, token) = (lab.auto_pool(&[PATTERN]).await, Candidate::token(&lab).await);
    let mut etcd = if has_etcd { Some(Cluster::start(&lab, false).await) } else { None };
    move_authority(&lab, "n2").await;
    for (index, hub) in hubs.iter_mut().enumerate() {
        hub.flags.extend(etcd.iter().flat_map(|etcd| etcd.flags(index)));
        hub.start().await;
    }
    until_served(&hubs).await;
    let candidates = hubs.each_ref().map(|hub| Candidate::start(&lab, hub, &token, 3));
    let writes = || candidates.iter().map(|candidate| candidate.writes().len()).sum::<usize>();
    for step in 0..8 {
        let before = writes();
        until("the Lease is renewed", async || (writes() > before + 1).then_some(())).await;
        let leader = until_one_leads(&candidates).await;
        let (index, length) =
            (if step % 2 == 0 { leader } else { rng.usize(..3) }, Duration::from_millis(rng.u64(..6000)));
        match (rng.u8(..4), &mut etcd) {
            (0, _) => {
                hubs[index].signal(Signal::STOP);
                tokio::time::sleep(length).await;
                hubs[index].signal(Signal::CONT);
            }
            (1, None) => {
                hubs.iter_mut().for_each(|hub| hub.link.heal());
                move_authority(&lab, &hubs[index].name).await;
            }
            (1, Some(etcd)) => {
                (etcd.members[index], etcd.members[(index + 1) % 3]) = (None, None);
                tokio::time::sleep(length).await;
                [index, (index + 1) % 3].into_iter().for_each(|index| etcd.spawn(index));
            }
            (kind, _) => {
                if kind == 2 {
                    hubs[index].link.cut(Cut::Refused).await;
                }
                hubs[index].kill();
                tokio::time::sleep(length).await;
                hubs[index].start().await;
            }
        }
    }
    let before = writes();
    until("the Lease is renewed after the last fault", async || (writes() > before + 1).then_some(())).await;
    assert_never_two_holders(&candidates);
    let terms: usize = candidates.iter().map(|candidate| candidate.log().matches("started leading").count()).sum();
    lab::announce(&format!("figure: seed {seed}, etcd {has_etcd}: {} writes by {terms} leaders in turn", writes()));
}

#[tokio::test]
async fn no_schedule_of_faults_gives_two_holders() {
    for seed in lab::seeds(1) {
        run_schedule(seed, false).await;
    }
}

#[tokio::test]
async fn no_schedule_of_faults_gives_two_holders_on_etcd() {
    for seed in lab::seeds(1) {
        run_schedule(seed, true).await;
    }
}

#[tokio::test]
#[ignore = "it needs POOLHUB_LAB_EARLIER"]
async fn a_released_pool_becomes_one_with_a_label_node_by_node() {
    let lab = Lab::start().await;
    let (mut hubs, token) = ([1, 2, 3].map(|index| lab.hub(index)), Candidate::token(&lab).await);
    for hub in &mut hubs {
        lab.register(hub, Some(lab::POOL)).await;
        hub.binary = lab::process::earlier_poolhub();
        hub.join(lab.host(12));
        hub.start().await;
    }
    move_authority(&lab, "n1").await;
    until_settled(&hubs.each_ref()).await;
    for index in [0, 2, 1] {
        let hub = &mut hubs[index];
        hub.binary = lab::process::poolhub();
        hub.find_its_pool(&["--coordinator-server-addr=", PATTERN]);
        hub.restart().await;
        until_settled(&hubs.each_ref()).await;
        let watch = hubs[0].client.inform(ALL_SERVICES).await;
        lab.admin.create(SERVICES, &service(&format!("after-{index}"))).await;
        watch.until_equal_to(&lab.admin).await;
        if index != 1 {
            until_refused(&hubs[index].client.bearer(&token), "would send it to the cloud").await;
        }
    }
    hubs[1].until_status("/coordinator/node", "n1").await;
    until_one_leads(&[Candidate::start(&lab, &hubs[1], &token, 3)]).await;
}
