//! A hub's side of site Leases: it finds their one authority, joins its term, and sends it the requests.

mod choice;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http::{HeaderValue, Method, Request, Response, StatusCode};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout},
};

use super::{
    PoolConfig, PoolStatus, Wiring,
    coordinator::{Authority, Storage},
    direct,
    member::{Member, client::Client, finder::Finder},
    protocol::{SETTLED_HEADER, SITE_LEASES_PATH, SYNC_LEASE, TERM_HEADER, TermReport},
};
use crate::{
    api::{
        Encoding, LeasePattern, Malformed, Status,
        response::{self, Body},
    },
    store::{Table, Urgency},
    sys::{retries::Retry, tasks::send_if_changed},
    upstream::{Address, Credential, Dialer, Dialled, Error, Reply},
};
use choice::{Choice, Pinned, Refusal, Setup};

const RETRY: Duration = Duration::from_secs(1);
/// A term may end while this hub sends nothing, and the next one waits for every member.
const REJOIN: Duration = Duration::from_secs(60);
/// A change of holder waits for the authority's disk.
const ANSWER_LIMIT: Duration = Duration::from_secs(8);
const PINNED: &str = "pinned";
/// How many of a pool's terms a hub remembers having joined.
const HISTORY_LIMIT: usize = 64;

/// The site Leases in the status.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SiteLeasesReport {
    pub patterns: Vec<LeasePattern>,
    /// The node that serves them.
    pub authority: Option<String>,
    pub problem: Option<String>,
}

/// How the authority is reached.
#[derive(Clone)]
enum Way {
    InProcess(Arc<Authority>, watch::Receiver<PoolStatus>),
    Remote(Client),
}

impl Way {
    async fn send(&self, node: &str, request: Request<Bytes>) -> Result<Response<Body>, Error> {
        let sent = async {
            match self {
                Self::Remote(client) => client.link.send(&Credential::Node, request.map(response::body)).await,
                Self::InProcess(authority, status) => {
                    let ((head, body), status) = (request.into_parts(), status.borrow().clone());
                    let answer = authority.handle(node, &status, &head, body).await;
                    Ok(answer.unwrap_or_else(|status| status.response(Encoding::Json)))
                }
            }
        };
        timeout(ANSWER_LIMIT, Box::pin(sent)).await.unwrap_or(Err(Error::Stalled))
    }

    /// A GET asks for the term, a POST joins it, and a DELETE ends it.
    async fn ask_for_term(&self, node: &str, method: Method, id: &str) -> Result<TermReport, Refusal> {
        let asked = async {
            let request = Request::builder().method(method).uri(SITE_LEASES_PATH).header(TERM_HEADER, id);
            let request = request.body(Bytes::new()).map_err(|error| Error::from_cause(&error))?;
            Reply::read(self.send(node, request).await?, ANSWER_LIMIT, || {}).await
        };
        let reply = asked.await?;
        match reply.status {
            StatusCode::OK => {
                Ok(serde_json::from_slice(&reply.body).map_err(|error| Error::from(Malformed::from(error)))?)
            }
            StatusCode::NOT_FOUND => Err(Refusal::EarlierCoordinator),
            _ => Err(Error::Failed(reply.message()).into()),
        }
    }

    /// Ends when the authority may have restarted or lost its data.
    async fn next_doubt(&self) {
        let Self::Remote(client) = self else { return std::future::pending().await };
        let (mut link, mut instance) = (client.link.watch(), client.instance.subscribe());
        tokio::select! {
            _ = link.changed() => {}
            _ = instance.changed() => {}
        }
    }
}

/// Sends the requests for site Leases to their authority.
pub struct SiteLeases {
    node: String,
    election: (String, String),
    patterns: watch::Receiver<Vec<LeasePattern>>,
    joined: watch::Sender<Result<Joined, Refusal>>,
    /// Why the last attempt to join has failed. The term that was joined before it may still be in use.
    failure: Mutex<Option<Refusal>>,
    outdated: Notify,
    /// The patterns of this hub and its peers, each list once; and since when they have been so.
    settled: Mutex<(BTreeSet<Vec<LeasePattern>>, Instant)>,
    member: Mutex<Option<Member>>,
}

#[derive(Clone)]
struct Joined {
    way: Way,
    term: TermReport,
}

impl SiteLeases {
    pub fn new(config: &PoolConfig, patterns: watch::Receiver<Vec<LeasePattern>>) -> Self {
        Self {
            node: config.node.clone(),
            election: (config.lease.namespace.clone(), config.lease.name.clone()),
            patterns,
            joined: watch::Sender::new(Err(Refusal::Starting)),
            failure: Mutex::default(),
            outdated: Notify::new(),
            settled: Mutex::new((BTreeSet::new(), Instant::now())),
            member: Mutex::default(),
        }
    }

    /// Those of the flags and of the live settings.
    pub fn patterns(&self) -> Vec<LeasePattern> {
        self.patterns.borrow().clone()
    }

    /// `None` if there are no site Leases.
    pub fn report(&self) -> Option<SiteLeasesReport> {
        let patterns = Some(self.patterns()).filter(|patterns| !patterns.is_empty())?;
        let joined = self.joined.borrow().clone().map(|joined| joined.term);
        let peers = self.peers_patterns();
        let disagreement = patterns.iter().find_map(|own| choice::check_peers(&peers, |theirs| theirs == own).err());
        let problem = joined.clone().and_then(|term| choice::check_granted(&term)).err();
        let problem = problem.or(self.failure.lock().clone()).or(disagreement);
        Some(SiteLeasesReport {
            patterns,
            authority: joined.ok().map(|term| term.node),
            problem: problem.map(|problem| problem.to_string()),
        })
    }

    fn peers_patterns(&self) -> Vec<(String, Vec<LeasePattern>)> {
        let peers = self.member.lock().as_ref().map(|member| member.peers.all()).unwrap_or_default();
        peers.into_iter().map(|peer| (peer.node, peer.advertisement.about.site_leases)).collect()
    }

    /// For how long no hub of the pool has changed its patterns, as far as this one knows.
    fn settled_for(&self) -> Duration {
        let lists = self.peers_patterns().into_iter().map(|(_, list)| list).chain([self.patterns()]).collect();
        let mut settled = self.settled.lock();
        if settled.0 != lists {
            *settled = (lists, Instant::now());
        }
        settled.1.elapsed()
    }

    /// Sends a request that the caller is allowed to make. `name` is empty for all of the namespace.
    pub async fn send(
        &self,
        namespace: &str,
        name: &str,
        mut request: Request<Bytes>,
    ) -> Result<Response<Body>, Status> {
        if [(&*self.election.0, &*self.election.1), (SYNC_LEASE.namespace, SYNC_LEASE.name)]
            .contains(&(namespace, name))
        {
            return Err(Status::forbidden("this Lease is the pool's own, and cannot be a site Lease"));
        }
        let refused = |refusal: Refusal| Status::unavailable(format!("this is a site Lease, and {refusal}"));
        let covers = |pattern: &LeasePattern| pattern.covers(namespace, name);
        choice::check_peers(&self.peers_patterns(), covers).map_err(refused)?;
        let Joined { way, term } = self.joined.borrow().clone().map_err(refused)?;
        let path = request.uri().path_and_query().map_or("", |path| path.as_str());
        *request.uri_mut() =
            format!("{SITE_LEASES_PATH}{path}").parse().map_err(|_| Status::bad_request("the URI is too long"))?;
        let settled = u64::try_from(self.settled_for().as_millis()).unwrap_or(u64::MAX);
        request.headers_mut().insert(SETTLED_HEADER, settled.into());
        if let Ok(id) = HeaderValue::from_str(&term.id) {
            request.headers_mut().insert(TERM_HEADER, id);
        }
        let reply = way.send(&self.node, request).await.map_err(|error| refused(error.into()))?;
        if reply.status() == StatusCode::PRECONDITION_FAILED {
            self.outdated.notify_one();
            return Err(refused(Refusal::Starting));
        }
        Ok(reply)
    }
}

/// The task that keeps a hub in its authority's term. It does nothing while there are no patterns.
pub struct Joiner {
    pub leases: Arc<SiteLeases>,
    pub config: PoolConfig,
    pub status: watch::Receiver<PoolStatus>,
    pub member: Option<Member>,
    /// That of this hub's coordinator, if it has one.
    pub own: Option<Arc<Authority>>,
    pub wiring: Wiring,
}

impl Joiner {
    /// Runs for as long as the hub does.
    pub async fn run(mut self) {
        let mut patterns = self.leases.patterns.clone();
        let (pinned, history) =
            (Table::load(&self.wiring.store, "site-leases"), Table::load(&self.wiring.store, "term"));
        self.leases.member.lock().clone_from(&self.member);
        let (labelled, mut to_labelled, retry) = (watch::Sender::default(), None, Retry::default());
        let setup = match &self.member {
            Some(member) if member.finder.is_some() => Setup::Auto { shares_etcd: self.config.etcd.is_some() },
            Some(_) => Setup::Fixed,
            None if self.own.is_some() => Setup::ServesOnly,
            None => Setup::Lone,
        };
        while patterns.wait_for(|patterns| !patterns.is_empty()).await.is_ok() {
            self.leases.settled_for();
            let choice = choice::choose(setup, &self.config.node, &self.status.borrow());
            let joined = match &choice {
                Ok(choice) => {
                    let way = self.way_to(choice, &labelled, &mut to_labelled);
                    Box::pin(self.join(choice, way, &pinned, &history)).await
                }
                Err(refusal) => Err(refusal.clone()),
            };
            let is_granted = joined.clone().and_then(|joined| choice::check_granted(&joined.term).map(|()| joined.way));
            // An authority that does not answer is not thereby another one, and the link may be back before the next try.
            let is_kept = matches!(joined, Err(Refusal::Unanswered(_))) && self.leases.joined.borrow().is_ok();
            *self.leases.failure.lock() = joined.as_ref().err().cloned();
            if !is_kept {
                drop(self.leases.joined.send_replace(joined));
            }
            let way = retry.check("serve site Leases", is_granted);
            let (mut status, node) = (self.status.clone(), &self.config.node);
            let name = status.borrow().name.clone();
            let differs = |status: &PoolStatus| choice::choose(setup, node, status) != choice || status.name != name;
            tokio::select! {
                () = sleep(if way.is_some() { REJOIN } else { RETRY }) => {}
                () = async { if let Some(way) = &way { way.next_doubt().await } }, if way.is_some() => {}
                () = self.leases.outdated.notified() => {}
                () = self.follow_peers() => {}
                _ = patterns.changed() => {
                    self.leases.settled_for();
                    retry.clear();
                }
                _ = async { status.wait_for(differs).await.is_ok() } => drop(self.leases.joined.send_replace(Err(Refusal::Starting))),
            }
        }
    }

    /// Notes each change of a peer's patterns when it happens. It never ends.
    async fn follow_peers(&self) {
        let Some(member) = &self.member else { return std::future::pending().await };
        let mut changes = member.peers.changes.subscribe();
        loop {
            self.leases.settled_for();
            let _ = changes.changed().await;
        }
    }

    fn way_to(&mut self, choice: &Choice, labelled: &watch::Sender<String>, client: &mut Option<Client>) -> Way {
        let Some(member) = &self.member else {
            let Wiring { store, tasks, server_tasks, .. } = &self.wiring;
            let open = || {
                let storage = Storage::open(&self.config, store, tasks);
                Arc::new(Authority::new(&self.config.node, storage, store, server_tasks))
            };
            return Way::InProcess(Arc::clone(self.own.get_or_insert_with(open)), self.status.clone());
        };
        let (Choice::Member(node), Some(finder)) = (choice, &member.finder) else {
            return Way::Remote(member.client.clone());
        };
        if send_if_changed(labelled, node.clone()) {
            client.iter().for_each(|client| client.link.disconnect());
        }
        let start = || {
            let dialer = Arc::new(ToMember { finder: Arc::clone(finder), node: labelled.subscribe() });
            let addresses = Vec::from_iter(Address::parse("labelled-member"));
            Client::start("the authority for site Leases", addresses, dialer, &self.config, &self.wiring)
        };
        Way::Remote(client.get_or_insert_with(start).clone())
    }

    /// The order matters: the term exists before this hub ends its own, and that is on disk before it joins.
    async fn join(
        &self,
        choice: &Choice,
        way: Way,
        pinned: &Table<Pinned>,
        history: &Table<Vec<String>>,
    ) -> Result<Joined, Refusal> {
        let node = &self.config.node;
        let term = way.ask_for_term(node, Method::GET, "").await?;
        let is_service = self.member.as_ref().is_some_and(|member| member.by_service.last.lock().is_some());
        let has_several = self.config.coordinators.len() > 1 || is_service || self.config.auto.is_some();
        let coordinators = Vec::from_iter(self.config.coordinators.iter().map(ToString::to_string));
        let last = pinned.get(PINNED).filter(|last| last.coordinators == coordinators);
        choice::check_term(choice, has_several, &term, last.as_deref(), &self.status.borrow().members)?;
        let now = Pinned { term: term.id.clone(), node: term.node.clone(), coordinators };
        if term.is_shared && last.as_deref() != Some(&now) {
            pinned.put(PINNED, now, Urgency::Second);
        }
        let pool = format!("pool {}", self.status.borrow().name.as_deref().unwrap_or_default());
        let earlier = history.get(&pool).unwrap_or_default();
        // It may still be granted, on a disk that was out of use when this hub left it.
        if earlier.last() != Some(&term.id) && earlier.contains(&term.id) {
            way.ask_for_term(node, Method::DELETE, &term.id).await?;
            return Err(Refusal::Starting);
        }
        if earlier.last() != Some(&term.id) {
            let kept = &earlier[earlier.len().saturating_sub(HISTORY_LIMIT)..];
            history.put(&pool, [kept, std::slice::from_ref(&term.id)].concat(), Urgency::Second);
            let _ = timeout(ANSWER_LIMIT, self.wiring.store.flush()).await;
        }
        if let Some(own) = &self.own {
            own.resign_unless(&term.id).await.map_err(|status| Error::Failed(status.to_string()))?;
        }
        Ok(Joined { term: way.ask_for_term(node, Method::POST, &term.id).await?, way })
    }
}

/// Dials the coordinator of one member, wherever that is now.
struct ToMember {
    finder: Arc<Finder>,
    node: watch::Receiver<String>,
}

impl Dialer for ToMember {
    fn dial<'a>(&'a self, _: &'a Address) -> BoxFuture<'a, Result<Dialled, Error>> {
        let addresses = self.finder.addresses_of(&self.node.borrow());
        async move {
            let mut failure = Error::Failed("its address is not known".into());
            for address in addresses {
                match direct::connect(address).await {
                    Ok(stream) => return Ok(stream.into()),
                    Err(error) => failure = Error::Failed(format!("{address}: {error}")),
                }
            }
            Err(failure)
        }
        .boxed()
    }
}
