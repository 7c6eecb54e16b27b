//! Limits on every caller but the node, and the node's priority over them.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use http_body_util::BodyExt;
use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::Instant};

use super::{Limits, paced_body::PacedBody};
use crate::{
    api::{Status, response::Body},
    budget,
};

/// A request that the API server answers with 401, or as anonymous, costs a TLS handshake on the WAN.
/// An address may make so many at once, and then one in each such time.
const STRANGER_BURST: u32 = 300;
const STRANGER_PACE: Duration = Duration::from_millis(500);
const TRACKED_ADDRESSES: usize = 4096;

/// Whom a request is counted against.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Account {
    Identity(String),
    /// Anonymous, or with a token that the API server has not vouched for: making up tokens gains nothing.
    Stranger(IpAddr),
}

#[derive(Default)]
struct Ledger {
    requests: usize,
    /// Requests and watches under way.
    accounts: HashMap<Account, [usize; 2]>,
    /// When an address will have paid for its costly requests.
    debts: HashMap<IpAddr, Instant>,
}

/// Counts the requests under way, and admits new ones.
pub struct Admission {
    limits: Mutex<Limits>,
    ledger: Mutex<Ledger>,
    turns: Semaphore,
    refused: AtomicU64,
}

/// One request's place, until it is dropped.
pub struct RequestPermit {
    admission: Arc<Admission>,
    caller: Account,
    /// What its buffers are charged to.
    pub account: Arc<budget::Account>,
    pub is_long: bool,
}

impl Admission {
    pub fn new(limits: Limits) -> Self {
        Self { limits: limits.into(), ledger: Mutex::default(), turns: Semaphore::new(1), refused: AtomicU64::new(0) }
    }

    /// They apply to requests that arrive from now on.
    pub fn set_limits(&self, limits: Limits) {
        *self.limits.lock() = limits;
    }

    /// How many requests have been refused for a limit.
    pub fn refused(&self) -> u64 {
        self.refused.load(Relaxed)
    }

    /// Counts a refusal, and gives its 429.
    pub fn refuse(&self, message: String) -> Status {
        self.refused.fetch_add(1, Relaxed);
        Status::too_many_requests(message)
    }

    /// A request `is_long` if it lasts until its client ends it: a watch, a followed log, an exec.
    pub fn admit(
        self: &Arc<Self>,
        account: Account,
        budget: Arc<budget::Account>,
        is_long: bool,
    ) -> Result<RequestPermit, Status> {
        let (mut ledger, Limits { requests, caller_requests, caller_watches }) =
            (self.ledger.lock(), *self.limits.lock());
        let [own_requests, own_watches] = ledger.accounts.get(&account).copied().unwrap_or_default();
        let debt = if let Account::Stranger(address) = &account { ledger.debts.get(address) } else { None };
        let refusal = match is_long {
            _ if debt.is_some_and(|&paid| paid > Instant::now() + STRANGER_PACE * STRANGER_BURST) => {
                "this address has sent too many requests without a valid token".into()
            }
            true if own_watches >= caller_watches => format!("this caller has {caller_watches} watches open"),
            false if own_requests >= caller_requests => format!("this caller has {caller_requests} requests under way"),
            false if ledger.requests >= requests => format!("the hub has {requests} requests under way"),
            _ => {
                ledger.requests += usize::from(!is_long);
                ledger.accounts.entry(account.clone()).or_default()[usize::from(is_long)] += 1;
                return Ok(RequestPermit { admission: Arc::clone(self), caller: account, account: budget, is_long });
            }
        };
        Err(self.refuse(refusal))
    }

    /// All callers with permits take turns, one for each round of the scheduler. The node's tasks run in every round.
    async fn turn(self: Arc<Self>) {
        let _turn = self.turns.acquire().await;
        tokio::task::yield_now().await;
    }
}

impl RequestPermit {
    /// Waits for this request's next turn to run.
    pub fn turn(&self) -> impl Future<Output = ()> + use<> {
        Arc::clone(&self.admission).turn()
    }

    /// Counts the request against its address, which may send only so many without a valid token.
    pub fn charge_stranger(&self) {
        let (Account::Stranger(address), now) = (&self.caller, Instant::now()) else { return };
        let debts = &mut self.admission.ledger.lock().debts;
        if debts.len() >= TRACKED_ADDRESSES {
            debts.retain(|_, paid| *paid > now + STRANGER_PACE * 8);
        }
        if debts.len() < TRACKED_ADDRESSES || debts.contains_key(address) {
            let paid = debts.entry(*address).or_insert(now);
            *paid = now.max(*paid) + STRANGER_PACE;
        }
    }

    /// The body keeps the permit, and is written in turns.
    pub fn pace(self, body: Body) -> Body {
        PacedBody::new(self, body).boxed_unsync()
    }
}

impl Drop for RequestPermit {
    fn drop(&mut self) {
        let mut ledger = self.admission.ledger.lock();
        ledger.requests -= usize::from(!self.is_long);
        if let Some(counts) = ledger.accounts.get_mut(&self.caller) {
            counts[usize::from(self.is_long)] -= 1;
            if *counts == [0, 0] {
                ledger.accounts.remove(&self.caller);
            }
        }
    }
}
