//! The authority for site Leases. They are Leases of the coordinator, and so is the record of its term.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use bytes::Bytes;
use http::{Method, Response, request::Parts};
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tracing::info;

use super::{
    as_json,
    backend::{Change, Guard},
    reads,
    storage::Storage,
    term::{self, Term},
    writes,
};
use crate::{
    api::{Accept, Object, Resource, Status, Target, Verb, response::Body},
    pool::{
        PoolStatus,
        protocol::{Record, SETTLED_HEADER, SITE_LEASES_PATH, TERM_HEADER, TermReport},
    },
    store::Store,
    sys::tasks::Tasks,
};

/// The key of the Lease that holds the term.
pub const TERM_KEY: &str = "poolhub-site/authority";
const TERM_ANNOTATION: &str = "poolhub.io/term";
/// Of one site Lease. Together they take at most half of the coordinator's room for Leases.
pub const BYTE_LIMIT: usize = 8 << 10;
const COUNT_LIMIT: usize = 256;
const DISK_LIMIT: Duration = Duration::from_secs(5);

/// Serves the routes below `SITE_LEASES_PATH`, to members whose hubs have checked their callers' rights.
pub struct Authority {
    node: String,
    storage: Storage,
    store: Store,
    stopping: CancellationToken,
    /// By key, the holders that are known to be on disk.
    on_disk: Mutex<BTreeMap<String, String>>,
    /// Whether a term has ended that the disk may still have.
    has_unsaved_end: AtomicBool,
}

impl Authority {
    pub fn new(node: &str, storage: Storage, store: &Store, tasks: &Tasks) -> Self {
        let stopping = tasks.stopping().clone();
        Self {
            node: node.into(),
            storage,
            store: store.clone(),
            stopping,
            on_disk: Mutex::default(),
            has_unsaved_end: false.into(),
        }
    }

    /// Answers a request of `member`.
    pub async fn handle(
        &self,
        member: &str,
        status: &PoolStatus,
        head: &Parts,
        body: Bytes,
    ) -> Result<Response<Body>, Status> {
        self.storage.backend.catch_up().await?;
        let header = |name| head.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        let pool =
            status.name.as_deref().ok_or_else(|| Status::unavailable("the authority does not know its pool yet"))?;
        // A node that has left its pool, and still has that pool's etcd, must not end the others' term.
        if self.storage.is_shared && (pool.is_empty() || self.term().is_some_and(|term| term.pool != pool)) {
            return Err(Status::unavailable(
                "this etcd is another pool's. Each pool needs its own --coordinator-storage-prefix",
            ));
        }
        let term = self.term().filter(|term| term.pool == pool);
        let uri =
            head.uri.path_and_query().and_then(|uri| uri.as_str().strip_prefix(SITE_LEASES_PATH)).unwrap_or_default();
        let term = match term {
            Some(term) if uri.is_empty() && head.method == Method::GET => return self.report(term, status),
            None if uri.is_empty() && head.method == Method::GET => {
                return self.report(self.begin_term(pool).await?, status);
            }
            term => term
                .filter(|term| term.id == header(TERM_HEADER))
                .ok_or_else(|| Status::outdated("that term has ended"))?,
        };
        if uri.is_empty() && head.method == Method::DELETE {
            info!(member, "ending a term of site Leases that a member has left before");
            self.end_term().await?;
            return self.report(term, status);
        }
        if uri.is_empty() {
            return self.report(self.join(term, member, status).await?, status);
        }
        if let Some(members) = term.waiting_for(&status.members) {
            return Err(Status::unavailable(format!("this is a site Lease, and its authority waits for {members:?}")));
        }
        let target = uri.parse().ok().map(|uri| Target::parse(&head.method, &uri)).transpose()?.flatten();
        let target = target.filter(|target| target.resource == Resource::leases()).ok_or_else(Status::no_such_path)?;
        if head.method == Method::GET {
            let stopping = self.stopping.clone();
            return reads::read(
                self.storage.state.leases.collection(),
                &target,
                &Accept::of(head),
                stopping,
                CancellationToken::new(),
            );
        }
        let settled_for = Duration::from_millis(header(SETTLED_HEADER).parse().unwrap_or(0));
        self.write(member, &target, head, &body, settled_for).await
    }

    fn term(&self) -> Option<Term> {
        let lease = self.storage.state.leases.get(TERM_KEY)?;
        serde_json::from_str(lease["metadata"]["annotations"][TERM_ANNOTATION].as_str()?).ok()
    }

    fn report(&self, term: Term, status: &PoolStatus) -> Result<Response<Body>, Status> {
        let waiting_for = term.waiting_for(&status.members);
        as_json(&TermReport { id: term.id, node: self.node.clone(), is_shared: self.storage.is_shared, waiting_for })
    }

    /// Fails if another server has written the term since this one last read it.
    async fn put(&self, term: Term, version: u64) -> Result<Term, Status> {
        let (namespace, name) = TERM_KEY.split_once('/').unwrap_or_default();
        let annotations = json!({TERM_ANNOTATION: json!(term).to_string()});
        let lease = json!({"kind": "Lease", "apiVersion": "coordination.k8s.io/v1",
            "metadata": {"namespace": namespace, "name": name, "annotations": annotations}, "spec": {}});
        let guard = Guard::LeaseAt { key: TERM_KEY.into(), version };
        let written =
            self.storage.backend.commit(vec![guard], Change::Lease { key: TERM_KEY.into(), lease: Some(lease) });
        written.await?.map(|_| term).ok_or_else(|| Status::conflict(&Resource::leases(), name))
    }

    async fn begin_term(&self, pool: &str) -> Result<Term, Status> {
        if self.storage.state.leases.version_of(TERM_KEY) > 0 {
            self.end_term().await?;
        }
        self.put(Term::new(format!("{:016x}", fastrand::u64(..)), pool), 0).await
    }

    async fn join(&self, before: Term, member: &str, status: &PoolStatus) -> Result<Term, Status> {
        let mut term = before.clone();
        term.join(member, status.known_members());
        if term == before {
            return Ok(term);
        }
        let term = self.put(term, self.storage.state.leases.version_of(TERM_KEY)).await?;
        if term.waiting_for(&status.members).is_none() {
            info!("every member has joined; serving the site Leases");
            // Otherwise a member that dies in the same power cut would be waited for.
            self.store.hurry();
        }
        Ok(term)
    }

    /// Joins the term in the place of a coordinator's node that has no hub to do so.
    pub async fn join_for_own_node(&self, status: &PoolStatus) {
        if let Some(term) = self.term() {
            let _ = self.join(term, &self.node, status).await;
        }
    }

    /// Ends this coordinator's term, unless that is the one with this ID or is shared. That is on disk when this returns.
    pub async fn resign_unless(&self, id: &str) -> Result<(), Status> {
        match self.term() {
            _ if self.storage.is_shared => return Ok(()),
            Some(term) if term.id == id => return Ok(()),
            Some(_) => {
                info!("this node is no longer the authority for site Leases");
                self.has_unsaved_end.store(true, Relaxed);
                self.end_term().await?;
            }
            None if !self.has_unsaved_end.load(Relaxed) => return Ok(()),
            None => {}
        }
        self.flush().await?;
        self.has_unsaved_end.store(false, Relaxed);
        Ok(())
    }

    /// The Leases go too: their holders must not carry on in a later term.
    async fn end_term(&self) -> Result<(), Status> {
        let Storage { state, backend, .. } = &self.storage;
        for key in state.leases.site_keys().into_iter().chain([TERM_KEY.into()]) {
            self.on_disk.lock().remove(&key);
            let (guard, removal) = state.leases.removal(&key);
            backend.commit(vec![guard], removal).await?;
        }
        Ok(())
    }

    async fn flush(&self) -> Result<(), Status> {
        timeout(DISK_LIMIT, self.store.flush())
            .await
            .map_err(|_| Status::unavailable("the disk of the site Leases' authority takes no changes"))
    }

    async fn write(
        &self,
        member: &str,
        target: &Target,
        head: &Parts,
        body: &[u8],
        settled_for: Duration,
    ) -> Result<Response<Body>, Status> {
        let leases = &self.storage.state.leases;
        let serving_for = leases.age_of(TERM_KEY).unwrap_or_default().min(settled_for);
        let mut written = String::new();
        let check = |key: &str, new: &Record| {
            let held = leases.get(key).map(|held| Record::of(&held));
            match (&held, term::remaining_wait(held.as_ref(), new, serving_for)) {
                // Only the right to update has been checked.
                (None, _) if target.verb == Verb::Update => Err(Status::not_found(&target.resource, &target.name)),
                (None, _) if leases.site_keys().len() >= COUNT_LIMIT => {
                    Err(Status::forbidden(format!("the site has {COUNT_LIMIT} Leases already")))
                }
                (_, Duration::ZERO) => {
                    written.push_str(key);
                    Ok(())
                }
                (_, wait) => Err(Status::unavailable(format!(
                    "this is a site Lease, and it can get a new holder in {} s: an earlier one may still lead",
                    wait.as_secs() + 1
                ))),
            }
        };
        let response = writes::write_lease(&self.storage, member, target, head, body, check).await?;
        if target.verb == Verb::Delete {
            self.on_disk.lock().remove(&Object::key_of(&target.namespace, &target.name));
        } else if !self.storage.is_shared {
            self.until_holder_is_on_disk(&written).await?;
        }
        Ok(response)
    }

    /// After a power cut an earlier holder must not find its own name in the Lease.
    async fn until_holder_is_on_disk(&self, key: &str) -> Result<(), Status> {
        let leases = &self.storage.state.leases;
        let (holder, version) = (Record::of(&leases.get(key).unwrap_or_default()).holder, leases.version_of(key));
        if self.on_disk.lock().get(key) == Some(&holder) {
            return Ok(());
        }
        self.on_disk.lock().remove(key);
        self.flush().await?;
        if leases.version_of(key) == version {
            self.on_disk.lock().insert(key.into(), holder);
        }
        Ok(())
    }
}
