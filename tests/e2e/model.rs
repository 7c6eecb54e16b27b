//! The cache against a model. A scripted upstream delays, reorders, refuses and answers as a balancer
//! would, with reboots in between. Offline, each read must get the newest true answer that the hub was given.

mod oracle;
mod schedule;
mod site;
mod upstream;
mod world;

use std::{collections::VecDeque, panic::AssertUnwindSafe};

use futures_util::{FutureExt, StreamExt, stream};
use tokio::{sync::oneshot, task::JoinHandle};

use lab::{
    client::{Reply, with},
    link::Cut,
    seeds, until, until_eq,
};
use oracle::{Moment, Oracle, answer_in};
use schedule::{Edit, Step};
use site::Site;
use upstream::{BALANCER_WORD, Trap, Upstream};
use world::{Caller, Item, NEW_SERVICE, NODE, Read, SECRET, SERVICE, WEB};

/// A run mostly waits.
const AT_ONCE: usize = 10;

/// `POOLHUB_LAB_SEED` runs one seed alone.
#[tokio::test]
async fn offline_each_read_gets_the_newest_true_answer_that_the_hub_was_given() {
    let only = std::env::var("POOLHUB_LAB_SEED").ok().map(|seed| seed.parse().unwrap());
    let runs = stream::iter(only.map_or(seeds(10), |seed| seed..seed + 1)).map(report_of).buffer_unordered(AT_ONCE);
    let reports = Vec::from_iter(runs.collect::<Vec<_>>().await.into_iter().flatten());
    assert!(reports.is_empty(), "{} seeds failed\n\n{}", reports.len(), reports.join("\n\n"));
}

/// `None` if the seed passes.
async fn report_of(seed: u64) -> Option<String> {
    let (steps, upstream) = (schedule::of(seed), Upstream::new());
    let site = Site::new(upstream.clone()).await;
    let mut run = Run { site, upstream, oracle: Oracle::default(), held: VecDeque::new() };
    let panic = AssertUnwindSafe(run.play(&steps)).catch_unwind().await.err()?;
    let cause = panic.downcast_ref::<String>().map_or("see above", String::as_str);
    let (journal, log) = (run.upstream.state().journal.join("\n"), run.site.log());
    Some(format!(
        "seed {seed}: {cause}\n--- its schedule\n{steps:?}\n--- the last steps, and the hub's requests\n{}\n--- the hub's log\n{}",
        tail(&journal, 80),
        tail(&log, 10),
    ))
}

fn tail(text: &str, count: usize) -> String {
    let lines = Vec::from_iter(text.lines());
    lines[lines.len().saturating_sub(count)..].join("\n")
}

struct Run {
    site: Site,
    upstream: Upstream,
    oracle: Oracle,
    held: VecDeque<(Asked, oneshot::Sender<()>)>,
}

/// A read that is under way.
struct Asked {
    read: Read,
    moment: Moment,
    was_revoked: bool,
    reply: JoinHandle<Reply>,
}

fn assert_not_the_balancers(reply: &Reply) {
    // The hub's own 503 may quote the balancer, as the cause.
    let is_quoted = reply.code == 503 && reply.json()["kind"] == "Status";
    assert!(is_quoted || !reply.text().contains(BALANCER_WORD), "a balancer's reply reached the client: {reply:?}");
}

impl Run {
    async fn play(&mut self, steps: &[Step]) {
        self.site.start().await;
        for (index, &step) in steps.iter().enumerate() {
            self.upstream.state().journal.push(format!("{index}: {step:?}"));
            self.take(step).await;
        }
    }

    async fn take(&mut self, step: Step) {
        match step {
            Step::Change(edit, item) => self.change(edit, item),
            Step::Write(caller, edit, item) => self.write(caller, edit, item).await,
            Step::Ask(read) => {
                let asked = self.ask(read);
                self.hear(asked, None).await;
            }
            Step::Inform(read) => self.inform(read).await,
            Step::Hold(read) => {
                let (release, released) = oneshot::channel();
                self.upstream.state().trap = Some(Trap::Hold(read, released));
                let asked = self.ask(read);
                until_eq("the reply is held", true, async || self.upstream.state().trap.is_none()).await;
                self.held.push_back((asked, release));
            }
            Step::Release { last } => {
                if let Some((asked, release)) = if last { self.held.pop_back() } else { self.held.pop_front() } {
                    drop(release);
                    self.hear(asked, None).await;
                }
            }
            Step::Forbid(read) => self.refuse(read, Trap::Forbid(read), 403).await,
            Step::Unauthorize(read) => self.refuse(read, Trap::Unauthorize, 401).await,
            Step::Revoke | Step::Restore => {
                self.upstream.state().revoked = matches!(step, Step::Revoke);
                self.oracle.note_rights_changed();
            }
            Step::Balance(balancer) => {
                self.upstream.change(|state| (state.balancer, state.era) = (balancer, state.era + 1));
                self.until_online().await;
            }
            Step::Cut => {
                self.cut().await;
                self.check_and_heal().await;
            }
            Step::Stop => {
                self.site.stop().await;
                self.boot_offline().await;
            }
            Step::Kill => self.kill_when_saved().await,
            Step::KillAfterNewService => self.kill_after_new_service().await,
        }
    }

    fn is_balanced(&self) -> bool {
        self.upstream.state().balancer.is_some()
    }

    fn change(&self, edit: Edit, item: Item) {
        self.upstream.change(|state| {
            if edit == Edit::Put || state.world.delete(item).is_none() {
                state.world.put(item);
            }
        });
    }

    async fn write(&mut self, caller: Caller, edit: Edit, item: Item) {
        let (client, exists) = (self.site.client(caller), self.upstream.state().world.get(item).is_some());
        let reply = match (exists, edit) {
            (false, _) => client.post(&item.collection(), &item.object()).await,
            (true, Edit::Put) => client.put(&item.path(), &item.object()).await,
            (true, Edit::Flip) => client.send("DELETE", &item.path(), "").await,
        };
        assert_not_the_balancers(&reply);
        if self.is_balanced() {
            return assert_eq!(reply.code, 503, "{reply:?}");
        }
        reply.ok();
        self.oracle.note_written(caller, item, self.upstream.state().world.version());
    }

    fn ask(&mut self, read: Read) -> Asked {
        let (client, state) = (self.site.client(read.caller()), self.upstream.state());
        Asked {
            read,
            moment: self.oracle.note_asked(read, &state.world),
            was_revoked: state.revoked && read.caller() == Caller::Pod,
            reply: tokio::spawn(async move { client.get(&read.uri()).await }),
        }
    }

    /// `passing` is a refusal that the hub may pass on, or get past by asking again.
    async fn hear(&mut self, asked: Asked, passing: Option<u16>) {
        let (read, reply) = (asked.read, asked.reply.await.unwrap());
        let state = self.upstream.state();
        assert_not_the_balancers(&reply);
        if state.balancer.is_some() {
            return self.oracle.check(read, &reply, &state.world);
        }
        match answer_in(read, &reply) {
            Some(_) if asked.was_revoked && state.revoked => panic!("a revoked right still works online: {read:?}"),
            Some(answer) => self.oracle.note_given(read, asked.moment, &answer, &state.world),
            None if reply.code == 403 && read.caller() == Caller::Pod && (asked.was_revoked || state.revoked) => {
                if asked.was_revoked {
                    self.oracle.note_revocation_heard(read, asked.moment);
                }
            }
            None => assert_eq!(Some(reply.code), passing, "online, {read:?} gave {reply:?}"),
        }
    }

    async fn refuse(&mut self, read: Read, trap: Trap, code: u16) {
        self.upstream.state().trap = Some(trap);
        let asked = self.ask(read);
        self.hear(asked, Some(code)).await;
        assert!(self.upstream.state().trap.is_none(), "{read:?} never reached the API server");
    }

    async fn inform(&mut self, read: Read) {
        let (client, uri) = (self.site.client(read.caller()), with(&read.uri(), "resourceVersion=0"));
        let moment = self.oracle.note_asked(read, &self.upstream.state().world);
        let truth = self.upstream.state().world.answer(read, moment.version);
        let listed = async || answer_in(read, &client.get(&uri).await);
        until_eq(&format!("the feed of {read:?} has caught up"), Some(truth.clone()), listed).await;
        self.oracle.note_given(read, moment, &truth, &self.upstream.state().world);
    }

    async fn until_online(&self) {
        let client = self.site.client(Caller::Node);
        let is_online = async || self.is_balanced() || client.get("/version").await.outcome() == (200, "cloud");
        until_eq("the hub is back on the cloud", true, is_online).await;
    }

    async fn cut(&mut self) {
        self.site.link.cut(Cut::Refused).await;
        until_eq("the hub is offline", false, async || self.site.status().await["cloud"]["healthy"].clone()).await;
    }

    async fn boot_offline(&mut self) {
        self.site.link.cut(Cut::Refused).await;
        self.site.start().await;
        self.check_and_heal().await;
    }

    async fn check_and_heal(&mut self) {
        for read in self.oracle.reads() {
            let as_informer = matches!(read, Read::List(..)).then(|| with(&read.uri(), "resourceVersion=0"));
            for uri in [read.uri()].into_iter().chain(as_informer) {
                let reply = self.site.client(read.caller()).get(&uri).await;
                self.oracle.check(read, &reply, &self.upstream.state().world);
            }
        }
        self.site.link.heal();
        self.until_online().await;
    }

    async fn kill_when_saved(&mut self) {
        // A reply about the Node or a pod is saved at leisure, since kubelet's informers have the same news.
        if self.is_balanced() {
            self.site.stop().await;
        } else {
            self.inform(Read::List(Caller::Node, NODE)).await;
            self.inform(Read::List(Caller::Node, WEB)).await;
            until_eq("all is saved", 0, async || self.site.status().await["cache"]["unsaved"].clone()).await;
            self.site.kill();
        }
        self.boot_offline().await;
    }

    /// No time is measured: the Service must be on disk no later than a Secret that changes after it.
    async fn kill_after_new_service(&mut self) {
        self.change(Edit::Put, NEW_SERVICE);
        self.inform(Read::List(Caller::Node, SERVICE)).await;
        // The first commit may have begun before the Service came.
        for _ in 0..2 {
            let before = self.site.commits().await;
            self.change(Edit::Put, SECRET);
            self.inform(Read::List(Caller::Node, SECRET)).await;
            until("the store commits", async || (self.site.commits().await > before).then_some(())).await;
        }
        self.site.kill();
        // The last commit need not have had the last Secret.
        self.oracle.forget_floors_of(SECRET);
        self.boot_offline().await;
    }
}
