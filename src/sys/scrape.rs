//! Prometheus metrics that are read from a program's state at each scrape.

use std::collections::BTreeMap;

use prometheus::{CounterVec, Gauge, GaugeVec, HistogramVec, Opts, Registry, TextEncoder};

/// Labels and their values.
pub type Pairs<'a> = &'a [(&'static str, &'a str)];

/// The metrics of one scrape. A value for labels that a metric already has is added to it.
#[derive(Default)]
pub struct Scrape {
    gauges: BTreeMap<&'static str, GaugeVec>,
    counters: BTreeMap<&'static str, CounterVec>,
    pub histograms: Vec<HistogramVec>,
}

impl Scrape {
    /// A gauge, for the caller to set.
    pub fn gauge_for(&mut self, name: &'static str, help: &str, labels: Pairs) -> Gauge {
        let (names, values): (Vec<_>, Vec<_>) = labels.iter().copied().unzip();
        let new = || GaugeVec::new(Opts::new(name, help), &names).expect("the names are constants");
        self.gauges.entry(name).or_insert_with(new).with_label_values(&values)
    }

    /// Adds to a gauge.
    pub fn gauge(&mut self, name: &'static str, help: &str, labels: Pairs, value: u64) {
        self.gauge_for(name, help, labels).add(value as f64);
    }

    /// Adds to a counter.
    pub fn counter(&mut self, name: &'static str, help: &str, labels: Pairs, value: f64) {
        let (names, values): (Vec<_>, Vec<_>) = labels.iter().copied().unzip();
        let new = || CounterVec::new(Opts::new(name, help), &names).expect("the names are constants");
        self.counters.entry(name).or_insert_with(new).with_label_values(&values).inc_by(value);
    }

    /// Adds the process's CPU time and memory.
    pub fn add_process(&mut self) {
        let stat = std::fs::read_to_string("/proc/self/stat").unwrap_or_default();
        // By its number in proc(5). The second is the program's name, in brackets.
        let field = |number: usize| stat.rsplit_once(") ")?.1.split(' ').nth(number - 3)?.parse::<u64>().ok();
        if let (Some(user), Some(system), Some(pages)) = (field(14), field(15), field(24)) {
            let seconds = (user + system) as f64 / rustix::param::clock_ticks_per_second() as f64;
            self.counter("process_cpu_seconds_total", "User and system time.", &[], seconds);
            self.gauge(
                "process_resident_memory_bytes",
                "Resident memory.",
                &[],
                pages * rustix::param::page_size() as u64,
            );
        }
    }

    /// In Prometheus' text format.
    pub fn text(self) -> String {
        self.encode().unwrap_or_else(|error| format!("# {:?}\n", error.to_string()))
    }

    fn encode(self) -> prometheus::Result<String> {
        let registry = Registry::new();
        self.gauges.into_values().try_for_each(|gauges| registry.register(Box::new(gauges)))?;
        self.counters.into_values().try_for_each(|counters| registry.register(Box::new(counters)))?;
        for histograms in self.histograms {
            // Of a server that is named twice, the first counts.
            let _ = registry.register(Box::new(histograms));
        }
        TextEncoder::new().encode_to_string(&registry.gather())
    }
}
