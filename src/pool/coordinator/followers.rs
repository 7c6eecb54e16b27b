//! Tells each hub the coordinator's state: once, or again at each change.

use std::{
    collections::BTreeMap,
    io,
    net::IpAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use bytes::Bytes;
use futures_util::stream;
use http::{Response, StatusCode, request::Parts};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{CoordinatorClient, Server, as_json, parameter, state::State};
use crate::{
    api::{
        Status,
        response::{self, Body},
    },
    pool::protocol::{self, Machine, digest},
    sys::tasks::beat,
};

/// After this the others try to reach a hub's node themselves. A hub pings twice a second, and release 0.1.0 asks every 2 s.
const SILENT_AFTER: Duration = Duration::from_secs(5);
const ROUND: Duration = Duration::from_millis(500);
/// How often a shared back end is asked whether it still works.
const CATCH_UP: Duration = Duration::from_secs(2);
/// Two processes of one node are two machines if each is still heard this long after the other has come.
const OVERLAP: Duration = Duration::from_secs(2);

/// The processes that follow the state, by their runs. A state machine without I/O.
#[derive(Default)]
pub struct Followers(Mutex<BTreeMap<(String, u64), Heard>>);

struct Heard {
    address: IpAddr,
    first: Instant,
    last: Instant,
}

impl Followers {
    fn hear(&self, now: Instant, node: &str, Machine { run, address }: Machine) {
        let mut all = self.0.lock();
        all.retain(|_, heard| now - heard.last < SILENT_AFTER * 3);
        all.entry((node.into(), run)).or_insert(Heard { address, first: now, last: now }).last = now;
    }

    /// The nodes that run on several machines at once.
    fn clones(&self) -> BTreeMap<String, Vec<Machine>> {
        let (all, mut clones) = (self.0.lock(), BTreeMap::<_, Vec<_>>::new());
        for ((node, run), own) in all.iter() {
            let overlaps = |other: &Heard| own.last.min(other.last) > own.first.max(other.first) + OVERLAP;
            let mut of_the_node = all.range((node.clone(), 0)..=(node.clone(), u64::MAX));
            if of_the_node.any(|((_, other_run), other)| other_run != run && overlaps(other)) {
                clones.entry(node.clone()).or_default().push(Machine { run: *run, address: own.address });
            }
        }
        clones
    }
}

/// What a hub has said of itself, and what it has been told.
struct Asker {
    client: CoordinatorClient,
    online: bool,
    probes: bool,
    machine: Option<Machine>,
    corrections_digest: Option<u32>,
    peers_digest: Option<u32>,
    told: Option<u32>,
    reads: u32,
    caught_up_at: Instant,
}

/// With `follow=true` the reply has a line of JSON for each change, for as long as the hub may have them.
pub fn answer(server: Arc<Server>, client: &CoordinatorClient, head: &Parts) -> Result<Response<Body>, Status> {
    let [online, probes, follows] = ["online", "probes", "follow"].map(|name| parameter(head, name) == "true");
    let [corrections_digest, peers_digest] = ["digest", "peers"].map(|name| parameter(head, name).parse().ok());
    let machine = parameter(head, "run").parse().ok().map(|run| Machine { run, address: client.address(head) });
    let asker = Asker {
        client: client.clone(),
        online,
        probes,
        machine,
        corrections_digest,
        peers_digest,
        told: None,
        reads: client.reads.load(Relaxed),
        caught_up_at: Instant::now(),
    };
    asker.note_heard(&server);
    if !follows {
        return as_json(&asker.state(&server));
    }
    let lines = stream::unfold((server, asker), async |(server, mut asker)| {
        let line = server.tasks.stopping().run_until_cancelled(asker.next_line(&server)).await??;
        Some((io::Result::Ok(line), (server, asker)))
    });
    Ok(response::with_body(StatusCode::OK, "application/jsonl", response::streamed(lines)))
}

impl Asker {
    fn note_heard(&self, server: &Server) {
        server.storage.state.data.hear(&self.client.node);
        self.machine.inspect(|machine| server.followers.hear(Instant::now(), &self.client.node, *machine));
    }

    /// `None` once the hub is no member, or the state can no longer be vouched for.
    async fn next_line(&mut self, server: &Server) -> Option<Bytes> {
        loop {
            if self.told.is_some() {
                beat(ROUND).await;
            }
            server.trust.is_member(&self.client.node).then_some(())?;
            if self.caught_up_at.elapsed() > CATCH_UP {
                server.storage.backend.catch_up().await.ok()?;
                self.caught_up_at = Instant::now();
            }
            if std::mem::replace(&mut self.reads, self.client.reads.load(Relaxed)) != self.reads {
                self.note_heard(server);
            }
            let mut state = self.state(server);
            // These three are news only by their digests, and by the sync Lease's version.
            let (age, corrections, peers) = (state.sync_age_ms.take(), state.corrections.take(), state.peers.take());
            let summary = digest(&(&state, server.storage.state.leases.sync_version()));
            if self.told.replace(summary) != Some(summary) {
                (self.corrections_digest, self.peers_digest) =
                    (Some(state.corrections_digest), Some(state.peers_digest));
                let mut line =
                    serde_json::to_vec(&protocol::State { sync_age_ms: age, corrections, peers, ..state }).ok()?;
                line.push(b'\n');
                return Some(line.into());
            }
        }
    }

    fn state(&self, server: &Server) -> protocol::State {
        let (State { leases, data }, node) = (&*server.storage.state, &*self.client.node);
        let (corrections_digest, peers) = (data.corrections_digest(node, self.online, self.probes), leases.peers());
        let (peers_digest, (age, synced)) = (digest(&peers), leases.sync());
        let status = server.status.borrow();
        protocol::State {
            corrections: (self.corrections_digest != Some(corrections_digest))
                .then(|| data.corrections_for(node, self.online, self.probes)),
            corrections_digest,
            peers: (self.peers_digest != Some(peers_digest)).then_some(peers),
            peers_digest,
            versions: data.versions(),
            lacks_uploads: !data.has_uploads(node),
            sync_age_ms: age.map(|age| age.as_millis().try_into().unwrap_or(u64::MAX)),
            synced,
            silent: self
                .probes
                .then(|| data.nodes().into_iter().filter(|node| !data.was_heard_within(node, SILENT_AFTER)).collect()),
            election: self.machine.map(|_| leases.election()),
            members_digest: status.membership.is_current().then(|| status.members_digest()),
            clones: server.followers.clones(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_restart_is_no_clone_and_a_clone_that_has_gone_is_forgotten() {
        let (followers, start) = (Followers::default(), Instant::now());
        let hear = |runs: &[u64], seconds: std::ops::Range<u64>| {
            for (second, run) in seconds.flat_map(|second| runs.iter().map(move |run| (second, *run))) {
                followers.hear(
                    start + Duration::from_secs(second),
                    "n1",
                    Machine { run, address: [10, 0, 0, 1].into() },
                );
            }
            followers.clones().get("n1").map_or(0, Vec::len)
        };
        assert_eq!([hear(&[1], 0..10), hear(&[2], 9..20), hear(&[2, 3], 20..25), hear(&[3], 25..45)], [0, 0, 2, 0]);
    }
}
