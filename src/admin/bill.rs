//! The data bill of today and of this month. It outlasts a restart.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::{civil::Date, tz::Offset};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Hub;
use crate::{
    store::{Store, Table, Urgency},
    sys::{clock, tasks::beat},
};

const KEY: &str = "wan";
const PERIOD: Duration = Duration::from_secs(60);
/// Of the resources, and of the callers. Past it the smallest are counted together.
const NAME_LIMIT: usize = 64;
const OTHERS: &str = "other";

/// WAN bytes, both ways.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Usage {
    /// TCP payload in all.
    pub bytes: u64,
    /// The bodies' share of it, by resource and by program.
    pub by_resource: BTreeMap<String, u64>,
    pub by_caller: BTreeMap<String, u64>,
}

impl Usage {
    /// Counts a part of `bytes` for a resource and a caller.
    pub fn attribute(&mut self, resource: &str, caller: &str, bytes: u64) {
        *self.by_resource.entry(resource.into()).or_default() += bytes;
        *self.by_caller.entry(caller.into()).or_default() += bytes;
    }

    /// Adds what has been used between two readings of the counters.
    fn add(&mut self, earlier: &Self, later: &Self) {
        self.bytes = self.bytes.saturating_add(later.bytes.saturating_sub(earlier.bytes));
        add_by_name(&mut self.by_resource, &earlier.by_resource, &later.by_resource);
        add_by_name(&mut self.by_caller, &earlier.by_caller, &later.by_caller);
    }
}

fn add_by_name(sums: &mut BTreeMap<String, u64>, earlier: &BTreeMap<String, u64>, later: &BTreeMap<String, u64>) {
    let add = |sums: &mut BTreeMap<String, u64>, name: &str, bytes: u64| {
        let sum = sums.entry(name.into()).or_default();
        *sum = sum.saturating_add(bytes);
    };
    for (name, bytes) in later {
        let used = bytes.saturating_sub(earlier.get(name).copied().unwrap_or(0));
        if used > 0 {
            add(sums, name, used);
        }
    }
    while sums.len() > NAME_LIMIT {
        let smallest = sums.iter().filter(|(name, _)| *name != OTHERS).min_by_key(|(_, bytes)| **bytes);
        let Some(bytes) = smallest.map(|(name, _)| name.clone()).and_then(|name| sums.remove(&name)) else { break };
        add(sums, OTHERS, bytes);
    }
}

/// What is stored. No I/O.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Periods {
    /// The day in UTC that `today` is. Absent until the API server has told the time.
    pub date: Option<Date>,
    pub today: Usage,
    pub this_month: Usage,
}

impl Periods {
    /// Counts what was used between two readings, the later of which is of `date`.
    fn add(&mut self, date: Option<Date>, earlier: &Usage, later: &Usage) {
        if let Some((known, date)) = self.date.zip(date).filter(|(known, date)| date != known) {
            // API servers' clocks differ a little, and must not begin a day twice.
            if date.tomorrow().is_ok_and(|next| next == known) {
                return self.add(None, earlier, later);
            }
            self.today = Usage::default();
            if date.first_of_month() != known.first_of_month() {
                self.this_month = Usage::default();
            }
        }
        self.date = date.or(self.date);
        self.today.add(earlier, later);
        self.this_month.add(earlier, later);
    }
}

/// Adds up the hub's counters, which begin at 0 with each start.
pub struct Bill {
    stored: Table<Periods>,
    /// The last reading that has been added.
    counted: Mutex<Usage>,
}

impl Bill {
    /// With what the store holds.
    pub fn load(store: &Store) -> Self {
        Self { stored: Table::load(store, "bill"), counted: Mutex::default() }
    }
}

/// Brings the bill up to date, and gives it. It goes to the disk with the next commit, and so within an hour.
pub fn update_bill(hub: &Hub) -> Periods {
    let (Bill { stored, counted }, reading) = (&hub.bill, super::wan::since_the_start(hub));
    let (mut counted, before) = (counted.lock(), stored.get(KEY).unwrap_or_default());
    let mut periods = (*before).clone();
    // The node's own clock may be at 1970.
    periods.add(clock::of_the_cloud().map(|now| Offset::UTC.to_datetime(now).date()), &counted, &reading);
    *counted = reading;
    if periods != *before {
        stored.put(KEY, periods.clone(), Urgency::Hour);
    }
    periods
}

/// Runs for ever.
pub async fn keep_bill(hub: Arc<Hub>) {
    loop {
        beat(PERIOD).await;
        update_bill(&hub);
    }
}

#[cfg(test)]
mod tests {
    use jiff::civil::date;
    use serde_json::json;

    use super::*;
    use crate::spelling::assert_spelled;

    fn reading(bytes: u64) -> Usage {
        let mut usage = Usage { bytes, ..Usage::default() };
        usage.attribute("pods", "kubelet", bytes / 2);
        usage
    }

    #[test]
    fn a_day_and_a_month_each_begin_once() {
        let mut periods = Periods::default();
        for (now, today, this_month) in [
            (None, 10, 10),
            (Some(date(2030, 1, 30)), 20, 20),
            (Some(date(2030, 1, 31)), 10, 30),
            (None, 20, 40),
            (Some(date(2030, 2, 1)), 10, 10),
            (Some(date(2030, 1, 31)), 20, 20),
            (Some(date(2030, 2, 1)), 30, 30),
            (Some(date(2031, 2, 1)), 10, 10),
        ] {
            periods.add(now, &reading(100), &reading(110));
            assert_eq!((&periods.today, &periods.this_month), (&reading(today), &reading(this_month)), "{now:?}");
        }
    }

    #[test]
    fn made_up_names_neither_grow_the_bill_nor_hide_a_large_caller() {
        let (mut sum, mut later) = (Usage::default(), reading(2000));
        (0..500).for_each(|index| later.attribute("pods", &index.to_string(), 1));
        sum.add(&Usage::default(), &later);
        assert_eq!((sum.by_caller.len(), sum.by_caller["kubelet"]), (NAME_LIMIT, 1000));
        assert_eq!(sum.by_caller.values().sum::<u64>(), 1500);
    }

    #[test]
    fn it_keeps_its_stored_spelling() {
        let usage = json!({"bytes": 2, "byResource": {"pods": 1}, "byCaller": {"kubelet": 1}});
        assert_spelled::<Periods>(json!({"date": "2030-01-31", "today": usage, "thisMonth": usage}));
    }
}
