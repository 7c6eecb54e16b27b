//! With `--pool=auto`, finds the coordinator: the first member by name that answers.
//!
//! A hub searches when it starts, when the members change and when its coordinator fails. A hub that uses its own
//! coordinator also greets the members that do not, which makes them search. The others do nothing meanwhile.

mod directory;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use http::{Request, StatusCode};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout},
};
use tracing::info;

use super::{client::Client, peers::Peers};
use crate::{
    api::{Malformed, response},
    identity::PoolTrust,
    pool::{
        PoolConfig, PoolStatus, direct,
        protocol::{self, HELLO_PATH, Hello, INSTANCE_HEADER},
    },
    store::Store,
    sys::{backoff::Backoff, retries::Retry, tasks::send_if_changed},
    upstream::{Address, Dialer, Dialled, Error, Link, Reply},
};
use directory::Directory;

const GREETING_LIMIT: Duration = Duration::from_secs(3);
const GREETING_BYTES: usize = 1 << 20;
/// Between searches, whatever asks for them; and between those of a hub that has no coordinator.
const LEAST_PAUSE: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_secs(2);
/// Between a coordinator's greetings of the members that are absent.
const ROLL_CALL: Duration = Duration::from_secs(5);
/// Between readings of the members' addresses in the cloud, while one of them does not answer.
const FIRST_REREAD: Duration = Duration::from_secs(10);
const LONGEST_REREAD: Duration = Duration::from_secs(3600);

/// A coordinator that has answered. The least is the one to use.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Found {
    /// One that was set up by flags comes first, since its other hubs cannot leave it.
    is_auto: bool,
    node: String,
    /// Tells the machines of one name apart.
    run: u64,
    /// Of several ways to this process, its own comes first.
    is_by_lan: bool,
    address: SocketAddr,
}

/// Knows where the members are, and which of them to use.
pub struct Finder {
    node: String,
    own: SocketAddr,
    advertised: Option<IpAddr>,
    trust: PoolTrust,
    peers: Arc<Peers>,
    directory: Directory,
    status: watch::Sender<PoolStatus>,
    chosen: watch::Sender<Option<Found>>,
    greeted: Notify,
    unanswered: Mutex<BTreeMap<String, String>>,
    /// The members whose last answer to a greeting was that this node is none.
    refusing: Mutex<BTreeSet<String>>,
}

impl Finder {
    /// `own` is where this hub's coordinator listens.
    pub fn new(
        config: &PoolConfig,
        own: SocketAddr,
        trust: &PoolTrust,
        peers: &Arc<Peers>,
        store: &Store,
        status: &watch::Sender<PoolStatus>,
    ) -> Self {
        Self {
            node: config.node.clone(),
            own: if own.ip().is_unspecified() { (Ipv4Addr::LOCALHOST, own.port()).into() } else { own },
            advertised: config.advertised.0,
            trust: trust.clone(),
            peers: Arc::clone(peers),
            directory: Directory::load(store),
            status: status.clone(),
            chosen: watch::Sender::default(),
            greeted: Notify::new(),
            unanswered: Mutex::default(),
            refusing: Mutex::default(),
        }
    }

    /// A member has greeted this hub from an address. Returns where this hub takes the members to be.
    pub fn handle_greeting(
        &self,
        node: &str,
        ip: IpAddr,
        run: u64,
        coordinates: bool,
    ) -> BTreeMap<String, Vec<IpAddr>> {
        if run != protocol::run_id() {
            self.directory.put_first(node, ip);
            if coordinates && self.chosen.borrow().as_ref().is_none_or(|chosen| chosen.run != run) {
                self.greeted.notify_one();
            }
        }
        self.members().into_iter().map(|node| (node.clone(), self.ips_of(&node))).collect()
    }

    /// Where a member's coordinator may be, the likeliest first.
    pub fn addresses_of(&self, node: &str) -> Vec<SocketAddr> {
        let on_the_lan = self.ips_of(node).into_iter().map(|ip| SocketAddr::new(ip, self.own.port()));
        (node == self.node).then_some(self.own).into_iter().chain(on_the_lan).collect()
    }

    /// By member, why it did not answer when it was last greeted.
    pub fn unanswered(&self) -> BTreeMap<String, String> {
        self.unanswered.lock().clone()
    }

    fn members(&self) -> Vec<String> {
        self.status.borrow().members.clone()
    }

    fn ips_of(&self, node: &str) -> Vec<IpAddr> {
        let advertised = self.peers.address_of(node).map(|address| address.ip());
        let others = self.directory.of(node).into_iter().filter(|ip| Some(*ip) != advertised);
        advertised.into_iter().chain(others).collect()
    }

    /// Keeps `client` on the right coordinator, for as long as the hub runs.
    pub async fn run(self: Arc<Self>, client: Client, cloud: Arc<Link>) {
        let mut rereading = Rereading::default();
        let (status, mut instance, retry) = (self.status.subscribe(), client.instance.subscribe(), Retry::default());
        loop {
            let members = self.members();
            status.borrow().known_members().inspect(|members| self.directory.keep_only(members));
            instance.mark_unchanged();
            let mut found = self.search(&members, &cloud, &mut rereading).await;
            // One that works is not left for a greeting that was slow.
            let current = self.chosen.borrow().clone().filter(|_| status.borrow().is_healthy());
            let is_unjudged =
                |current: &Found| members.contains(&current.node) && !found.iter().any(|of| of.node == current.node);
            found.extend(current.filter(is_unjudged));
            let best = found.into_iter().min().ok_or_else(|| format!("{:?}", self.unanswered()));
            if let Some(best) = retry.check("find a coordinator", best) {
                self.choose(best, &client.link);
            }
            sleep(LEAST_PAUSE).await;
            tokio::select! {
                () = self.greeted.notified() => {}
                _ = instance.changed() => {}
                () = self.until_members_differ(&members) => {}
                () = self.until_an_absent_one_answers(&cloud, &mut rereading) => {}
                () = self.until_without_a_coordinator() => {}
            }
        }
    }

    async fn until_members_differ(&self, members: &[String]) {
        let _ = self.status.subscribe().wait_for(|status| status.members != members).await;
    }

    /// At once if it is lost, and after a pause if there is none yet.
    async fn until_without_a_coordinator(&self) {
        let mut status = self.status.subscribe();
        if !status.borrow().is_healthy() {
            sleep(RETRY).await;
        }
        let _ = status.wait_for(|status| !status.is_healthy()).await;
    }

    /// Never, unless this hub uses its own coordinator.
    async fn until_an_absent_one_answers(&self, cloud: &Link, rereading: &mut Rereading) {
        while self.status.borrow().coordinates {
            sleep(ROLL_CALL).await;
            let present = BTreeSet::from_iter(
                self.peers.all().into_iter().filter(|peer| self.peers.is_vouched_for(peer)).map(|peer| peer.node),
            );
            let absent =
                Vec::from_iter(self.members().into_iter().filter(|node| *node != self.node && !present.contains(node)));
            if !absent.is_empty() && !self.search(&absent, cloud, rereading).await.is_empty() {
                return;
            }
        }
        std::future::pending().await
    }

    fn choose(&self, best: Found, link: &Link) {
        let (before, coordinates) = (self.chosen.borrow().clone(), best.run == protocol::run_id());
        self.status.send_if_modified(|status| {
            let new = (Some(best.node.clone()), coordinates);
            (
                std::mem::replace(&mut status.coordinator, new.0.clone()),
                std::mem::replace(&mut status.coordinates, new.1),
            ) != new
        });
        let has_moved = before.is_none_or(|before| before.address != best.address);
        if has_moved {
            info!(node = best.node, address = %best.address, "using this member's coordinator");
        }
        if send_if_changed(&self.chosen, Some(best)) && has_moved {
            link.disconnect();
        }
    }

    /// Greets these members, and again at any further address that their peers or the cloud know.
    async fn search(&self, members: &[String], cloud: &Link, rereading: &mut Rereading) -> Vec<Found> {
        let (mut found, mut tried) = (Vec::new(), BTreeSet::new());
        self.greet_untried(members, &mut tried, &mut found).await;
        let missing = Vec::from_iter(members.iter().filter(|node| !found.iter().any(|of| of.node == **node)).cloned());
        if cloud.is_up() && rereading.is_due(Instant::now(), missing) {
            let status = self.status.borrow().clone();
            let _ = timeout(cloud.answer_deadline() * 2, self.directory.read_nodes(cloud, &status)).await;
        }
        self.greet_untried(members, &mut tried, &mut found).await;
        for node in members {
            let answered = Vec::from_iter(
                found.iter().filter(|of| of.node == *node && of.run != protocol::run_id()).map(|of| of.address.ip()),
            );
            if found.iter().any(|of| of.node == *node) {
                self.directory.set(node, answered);
                self.unanswered.lock().remove(node);
            } else if self.addresses_of(node).is_empty() {
                self.unanswered.lock().insert(node.clone(), "its Node has no InternalIP, or has not been read".into());
            }
        }
        self.note_refusals(&found);
        found
    }

    fn note_refusals(&self, found: &[Found]) {
        let is_admitted = found.iter().any(|of| of.node != self.node)
            || self.peers.all().iter().any(|peer| self.peers.is_vouched_for(peer));
        self.refusing.lock().retain(|node| self.trust.is_member(node));
        let by = self.refusing.lock().first().cloned().filter(|_| !is_admitted);
        self.status
            .send_if_modified(|status| std::mem::replace(&mut status.turned_away_by, by) != status.turned_away_by);
    }

    async fn greet_untried(&self, members: &[String], tried: &mut BTreeSet<SocketAddr>, found: &mut Vec<Found>) {
        let addresses = members.iter().flat_map(|node| self.addresses_of(node).into_iter().map(move |at| (node, at)));
        let untried = Vec::from_iter(addresses.filter(|(_, address)| tried.insert(*address)));
        let greet = async |(node, address): (&String, SocketAddr)| {
            let answer = timeout(GREETING_LIMIT, Box::pin(self.greet(address))).await.unwrap_or(Err(Error::Stalled));
            answer
                .inspect_err(|error| drop(self.unanswered.lock().insert(node.clone(), format!("{address}: {error}"))))
                .ok()
        };
        found.extend(join_all(untried.into_iter().map(greet)).await.into_iter().flatten());
    }

    async fn greet(&self, address: SocketAddr) -> Result<Found, Error> {
        let (run, coordinates) = (protocol::run_id(), self.status.borrow().coordinates);
        let from = self.advertised.map(|ip| ip.to_string()).unwrap_or_default();
        let request = Request::get(format!("{HELLO_PATH}?run={run}&coordinates={coordinates}&address={from}"));
        let request = request.body(response::body("")).map_err(|error| Error::from_cause(&error))?;
        let (node, reply) = direct::ask(&self.trust, address, request).await?;
        let reply = Reply::read_up_to(GREETING_BYTES, None, reply, GREETING_LIMIT, || {}).await?;
        if reply.status == StatusCode::FORBIDDEN {
            self.refusing.lock().insert(node.clone());
        } else {
            self.refusing.lock().remove(&node);
        }
        let hello: Hello = match reply.status {
            StatusCode::OK => serde_json::from_slice(&reply.body).map_err(Malformed::from)?,
            // A coordinator of release 0.1.0.
            StatusCode::NOT_FOUND if reply.headers.contains_key(INSTANCE_HEADER) => Hello::default(),
            _ => return Err(Error::Failed(reply.message())),
        };
        for (member, ips) in hello.addresses.iter().filter(|(member, _)| self.trust.is_member(member)) {
            self.directory.add_hearsay(member, ips);
        }
        Ok(Found { is_auto: hello.is_auto, node, run: hello.run, is_by_lan: address != self.own, address })
    }
}

impl Dialer for Finder {
    fn dial<'a>(&'a self, _: &'a Address) -> BoxFuture<'a, Result<Dialled, Error>> {
        async {
            let mut chosen = self.chosen.subscribe();
            let address = chosen.wait_for(Option::is_some).await.ok().and_then(|chosen| Some(chosen.as_ref()?.address));
            Ok(direct::connect(address.ok_or(Error::Unreachable)?).await?.into())
        }
        .boxed()
    }
}

/// Decides when the members' addresses are worth WAN bytes. A state machine without I/O.
#[derive(Default)]
struct Rereading {
    /// The members that were last found missing, and when and after what pause to read again for them.
    last: Option<(Vec<String>, Instant, Backoff)>,
}

impl Rereading {
    fn is_due(&mut self, now: Instant, missing: Vec<String>) -> bool {
        let is_news = |known: &[String]| missing.iter().any(|node| !known.contains(node));
        let mut backoff = match self.last.take() {
            _ if missing.is_empty() => return false,
            Some((known, due, backoff)) if !is_news(&known) && now < due => {
                self.last = Some((known, due, backoff));
                return false;
            }
            Some((known, _, backoff)) if !is_news(&known) => backoff,
            _ => Backoff::new(FIRST_REREAD, LONGEST_REREAD),
        };
        self.last = Some((missing, now + backoff.next_pause(), backoff));
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_member_that_stays_away_costs_the_wan_a_few_readings_a_day() {
        let (start, mut rereading) = (Instant::now(), Rereading::default());
        let mut is_due = |seconds, missing: &[&str]| {
            rereading
                .is_due(start + Duration::from_secs(seconds), missing.iter().map(|node| node.to_string()).collect())
        };
        assert!(!is_due(0, &[]));
        let readings = (0..86_400).step_by(5).filter(|seconds| is_due(*seconds, &["n2"])).count();
        assert!((20..45).contains(&readings), "{readings}");
        assert!(is_due(86_400, &["n2", "n3"]) && !is_due(86_401, &["n3"]));
    }

    #[test]
    fn a_coordinator_that_was_set_up_by_flags_comes_before_the_first_by_name() {
        let found = |is_auto, node: &str| Found {
            is_auto,
            node: node.into(),
            run: 1,
            is_by_lan: true,
            address: ([10, 0, 0, 1], 1).into(),
        };
        assert!(found(false, "n3") < found(true, "n1") && found(true, "n1") < found(true, "n2"));
    }
}
