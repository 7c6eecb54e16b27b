//! The requests that the hub had to refuse because neither the cloud nor its cache could answer them.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tracing::warn;

/// Further callers are counted together.
const CALLER_LIMIT: usize = 64;
const OTHER_CALLERS: &str = "others";
/// For each caller, the different requests that are remembered.
const REQUEST_LIMIT: usize = 8;
const TEXT_LIMIT: usize = 200;
const RECENT: Duration = Duration::from_secs(24 * 3600);
/// A caller gets at most `REQUEST_LIMIT` lines of the log in this time.
const LOG_PERIOD: Duration = Duration::from_secs(600);

struct Miss {
    request: String,
    count: u64,
    at: Instant,
    logged_at: Option<Instant>,
}

#[derive(Default)]
struct CallerMisses {
    total: u64,
    /// Newest first.
    recent: VecDeque<Miss>,
    logged: VecDeque<Instant>,
}

impl CallerMisses {
    /// Says whether to log it.
    fn add(&mut self, now: Instant, request: &str) -> bool {
        let known = self.recent.iter().position(|miss| miss.request == request).and_then(|at| self.recent.remove(at));
        let mut miss = known.unwrap_or_else(|| Miss { request: request.into(), count: 0, at: now, logged_at: None });
        self.logged.retain(|&at| now < at + LOG_PERIOD);
        let logs = self.logged.len() < REQUEST_LIMIT && miss.logged_at.is_none_or(|at| now >= at + LOG_PERIOD);
        if logs {
            self.logged.push_back(now);
            miss.logged_at = Some(now);
        }
        miss.count += 1;
        miss.at = now;
        self.total += 1;
        self.recent.push_front(miss);
        self.recent.truncate(REQUEST_LIMIT);
        logs
    }
}

/// One request that was refused, as the status shows it.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MissReport {
    pub caller: String,
    pub request: String,
    pub count: u64,
    pub seconds_ago: u64,
}

/// The recent refusals, by caller.
#[derive(Default)]
pub struct Misses(Mutex<BTreeMap<String, CallerMisses>>);

impl Misses {
    /// Counts one refusal, and logs it at a limited rate.
    pub fn record(&self, caller: &str, request: &str) {
        let [caller, request] = [caller, request].map(|text| format!("{text:.TEXT_LIMIT$}"));
        let mut callers = self.0.lock();
        let has_room = callers.len() < CALLER_LIMIT || callers.contains_key(&caller);
        let counted_as = if has_room { &caller } else { OTHER_CALLERS };
        if callers.entry(counted_as.into()).or_default().add(Instant::now(), &request) {
            warn!(caller, request, "refused a request that only the API server can answer");
        }
    }

    /// Those of the last day, newest first.
    pub fn recent(&self) -> Vec<MissReport> {
        let mut reports = Vec::new();
        for (caller, misses) in self.0.lock().iter() {
            reports.extend(misses.recent.iter().filter(|miss| miss.at.elapsed() < RECENT).map(|miss| MissReport {
                caller: caller.clone(),
                request: miss.request.clone(),
                count: miss.count,
                seconds_ago: miss.at.elapsed().as_secs(),
            }));
        }
        reports.sort_by_key(|report| report.seconds_ago);
        reports
    }

    /// By caller, since the hub started.
    pub fn totals(&self) -> Vec<(String, u64)> {
        self.0.lock().iter().map(|(caller, misses)| (caller.clone(), misses.total)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_noisy_caller_fills_neither_the_log_nor_the_place_of_another() {
        let start = Instant::now();
        let mut noisy = CallerMisses::default();
        assert_eq!([noisy.add(start, "a"), noisy.add(start, "a"), noisy.add(start, "b")], [true, false, true]);
        assert_eq!((0..100).filter(|n| noisy.add(start, &n.to_string())).count(), REQUEST_LIMIT - 2);
        assert!(noisy.add(start + LOG_PERIOD, "a"));

        let misses = Misses::default();
        misses.record("kubelet", "get a");
        (0..1000).for_each(|n| misses.record(&format!("made-up-{}", n % 100), &n.to_string()));
        assert_eq!(misses.totals().len(), CALLER_LIMIT + 1);
        assert_eq!(misses.totals().iter().map(|(_, total)| total).sum::<u64>(), 1001);
        assert!(misses.recent().iter().any(|miss| miss.caller == "kubelet" && miss.request == "get a"));
    }
}
