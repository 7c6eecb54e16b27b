//! Counts of requests by client, verb and resource, in a bounded number of series.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use http::{HeaderMap, Method, header};
use parking_lot::Mutex;
use prometheus::{HistogramOpts, HistogramVec, Opts};

use crate::api::{Target, Verb};

/// Past this, a new kind of request is counted as `other`. The node's may take as many again.
const SERIES_LIMIT: usize = 256;
const LABEL_CHARACTERS: usize = 96;
/// In seconds, for latency histograms.
const BUCKETS: [f64; 9] = [0.001, 0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0];

/// As a request's extension: the client for which the hub makes it.
#[derive(Clone)]
pub struct OnBehalfOf(pub Arc<str>);

/// The User-Agent, as YurtHub's labels have it.
pub fn client_of(headers: &HeaderMap) -> String {
    let agent = headers.get(header::USER_AGENT).and_then(|agent| agent.to_str().ok());
    cut(agent.unwrap_or_default()).to_lowercase()
}

fn cut(text: &str) -> String {
    text.chars().take(LABEL_CHARACTERS).collect()
}

/// What one series of requests has in common.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Labels {
    pub client: String,
    pub verb: &'static str,
    pub resource: String,
    pub subresource: String,
}

impl Labels {
    pub fn new(client: String, method: &Method, target: Option<&Target>) -> Self {
        let verb = match target.map(|target| target.verb) {
            Some(Verb::Get) => "get",
            Some(Verb::List) => "list",
            Some(Verb::Watch) => "watch",
            Some(Verb::Create) => "create",
            Some(Verb::Update) => "update",
            Some(Verb::Patch) => "patch",
            Some(Verb::Delete) if target.is_some_and(|target| target.name.is_empty()) => "deletecollection",
            Some(Verb::Delete) => "delete",
            None if method == Method::GET => "get",
            _ => "other",
        };
        let (resource, subresource) =
            target.map(|target| (cut(&target.resource.plural), cut(&target.subresource))).unwrap_or_default();
        Self { client, verb, resource, subresource }
    }
}

/// The counts for one set of labels.
#[derive(Default)]
pub struct Series {
    pub in_flight: AtomicU64,
    /// Of the bodies.
    pub bytes_sent: AtomicU64,
    pub bytes_received: AtomicU64,
    pub last_latency_ms: AtomicU64,
}

/// Every series of one kind of traffic.
#[derive(Default)]
pub struct Meter(Mutex<BTreeMap<Labels, Arc<Series>>>);

impl Meter {
    /// Counts a request until the [`Flight`] is dropped. Past the limit on series, it counts as `other`.
    pub fn begin(&self, mut labels: Labels, is_node: bool) -> Flight {
        let mut all = self.0.lock();
        if all.len() >= SERIES_LIMIT << u8::from(is_node) && !all.contains_key(&labels) {
            labels = Labels { client: "other".into(), resource: "other".into(), subresource: String::new(), ..labels };
        }
        let (verb, series) = (labels.verb, Arc::clone(all.entry(labels).or_default()));
        series.in_flight.fetch_add(1, Relaxed);
        Flight { series, verb, began: Instant::now() }
    }

    /// All that it has counted so far.
    pub fn series(&self) -> Vec<(Labels, Arc<Series>)> {
        self.0.lock().iter().map(|(labels, series)| (labels.clone(), Arc::clone(series))).collect()
    }
}

/// A request, in flight until this is dropped.
pub struct Flight {
    pub series: Arc<Series>,
    pub verb: &'static str,
    began: Instant,
}

impl Flight {
    /// Notes that the reply has begun, and returns how long that took.
    pub fn answered(&self) -> Duration {
        let latency = self.began.elapsed();
        self.series.last_latency_ms.store(latency.as_millis() as u64, Relaxed);
        latency
    }

    /// Counts one frame of the reply's body.
    pub fn count(&self, frame: &hyper::body::Frame<bytes::Bytes>) {
        self.series.bytes_received.fetch_add(frame.data_ref().map_or(0, |data| data.len() as u64), Relaxed);
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        self.series.in_flight.fetch_sub(1, Relaxed);
    }
}

/// Histograms of the time until a reply begins. The values of their labels must be few and fixed.
pub fn latencies(options: Opts, labels: &[&str]) -> HistogramVec {
    HistogramVec::new(HistogramOpts::from(options).buckets(BUCKETS.into()), labels).expect("the names are constants")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn made_up_agents_neither_grow_the_series_nor_crowd_out_the_node() {
        let meter = Meter::default();
        let begin = |client: String, is_node| meter.begin(Labels::new(client, &Method::GET, None), is_node);
        let flights = Vec::from_iter((0..2000).map(|index| begin(index.to_string(), false)));
        drop(begin("kubelet".into(), true));
        let in_flight = |client| {
            meter.series().iter().find(|(labels, _)| labels.client == client).unwrap().1.in_flight.load(Relaxed)
        };
        assert_eq!((meter.series().len(), in_flight("other"), in_flight("kubelet")), (258, 1744, 0));
        drop(flights);
        assert_eq!(in_flight("other"), 0);
    }
}
