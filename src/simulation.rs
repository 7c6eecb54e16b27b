//! A fleet through a restart of its API server, with the hub's own state machines and no I/O.
//!
//! The model is of the lists and the heartbeats alone. Each list has a given size. The lists under way share the server's
//! capacity equally, and one for which there is no seat gets a 429. A heartbeat needs no seat, as under the API server's default
//! priorities, and waits only for what is in flight on its own link.

use std::time::Duration;

use fastrand::Rng;
use http::StatusCode;
use tokio::time::Instant;

use crate::{
    cache::{
        Source,
        feed::{
            machine::{CollectionState, Failure, FeedMachine, Reaction, Step},
            pacing::{Pacing, Priority},
        },
    },
    upstream::{Error, Timing, health::Health},
};

const TICK: Duration = Duration::from_millis(50);
const LIMIT: Duration = Duration::from_secs(900);
/// Between kubelet's renewals of its Lease.
const RENEWAL: Duration = Duration::from_secs(10);
/// The most that a hub lets a server have in flight.
const WINDOW_BYTES: f64 = 65_535.0;
const HELD: CollectionState = CollectionState {
    is_known: true,
    is_invalidated: false,
    lacks_changes: false,
    current_with: Source::Cache,
    is_the_nodes: true,
    is_built_in: true,
    has_client: true,
};

/// What is simulated.
#[derive(Clone)]
pub struct Fleet {
    /// How many lone hubs there are.
    pub hubs: usize,
    /// Whether they take turns and honour `Retry-After`. Release 0.1.0 does neither.
    pub is_paced: bool,
    /// What a hub downloads for its Pods, and for each other collection.
    pub list_bytes: Vec<f64>,
    /// What a hub holds.
    pub held_bytes: usize,
    /// How long the API server is away.
    pub outage: Duration,
    /// Of each link.
    pub round_trip: Duration,
    /// Of each link.
    pub link_bytes_per_second: f64,
    /// For all lists together.
    pub server_bytes_per_second: f64,
    /// How many lists the server works on at once.
    pub seats: usize,
}

/// What came of it.
pub struct Outcome {
    /// The bytes of lists in each second from the server's return, until every hub is current.
    pub list_bytes: Vec<f64>,
    /// Between two renewals of one Lease that have reached the server.
    pub longest_heartbeat_gap: Duration,
}

struct Feed {
    machine: FeedMachine,
    priority: Priority,
    place: f32,
    /// When its next request is answered.
    due: Instant,
    bytes_left: f64,
    has_seat: bool,
}

struct Hub {
    health: Health,
    connected_at: Option<Instant>,
    pacing: Pacing,
    feeds: Vec<Feed>,
    next_renewal: Instant,
    last_heartbeat: Instant,
}

struct Server {
    is_up: bool,
    lists: usize,
}

impl Fleet {
    /// The same seed gives the same outcome.
    pub fn restart(&self, seed: u64) -> Outcome {
        let (start, mut rng) = (Instant::now() + RENEWAL, Rng::with_seed(seed));
        let mut hubs = Vec::from_iter((0..self.hubs).map(|_| self.hub(start, &mut rng)));
        let mut outcome = Outcome { list_bytes: Vec::new(), longest_heartbeat_gap: Duration::ZERO };
        let (mut server, mut elapsed) = (Server { is_up: false, lists: 0 }, Duration::ZERO);
        while !hubs.is_empty() && elapsed < LIMIT {
            server.is_up = elapsed >= self.outage;
            let (now, share) = (start + elapsed, self.server_bytes_per_second / server.lists.max(1) as f64);
            let mut sent = 0.0;
            for hub in &mut hubs {
                sent += self.advance(hub, now, &mut server, share, &mut rng);
                let gap = self.renew(hub, now).unwrap_or_default();
                outcome.longest_heartbeat_gap = outcome.longest_heartbeat_gap.max(gap);
            }
            if sent > 0.0 {
                let second = (elapsed - self.outage).as_secs() as usize;
                outcome.list_bytes.resize(second + 1, 0.0);
                outcome.list_bytes[second] += sent;
            }
            hubs.retain(|hub| !hub.feeds.is_empty() || hub.last_heartbeat <= start);
            elapsed += TICK;
        }
        assert!(hubs.is_empty(), "{} hubs never come back", hubs.len());
        outcome
    }

    fn hub(&self, start: Instant, rng: &mut Rng) -> Hub {
        let next_renewal = start + RENEWAL.mul_f32(rng.f32());
        let feed = |(index, &bytes_left): (usize, &f64)| {
            let priority = if index == 0 { Priority::Pods } else { Priority::Rest };
            Feed {
                machine: FeedMachine::default(),
                priority,
                place: rng.f32(),
                due: start,
                bytes_left,
                has_seat: false,
            }
        };
        Hub {
            health: Health::new(start, Duration::from_secs(2), Timing::LONGEST_PAUSE),
            connected_at: None,
            pacing: Pacing::default(),
            feeds: self.list_bytes.iter().enumerate().map(feed).collect(),
            next_renewal,
            last_heartbeat: next_renewal - RENEWAL,
        }
    }

    /// Gives the gap that a renewal has ended.
    fn renew(&self, hub: &mut Hub, now: Instant) -> Option<Duration> {
        if now < hub.next_renewal {
            return None;
        }
        let in_flight = if hub.feeds.iter().any(|feed| feed.has_seat) { WINDOW_BYTES } else { 0.0 };
        hub.next_renewal =
            now + RENEWAL + self.round_trip + Duration::from_secs_f64(in_flight / self.link_bytes_per_second);
        hub.connected_at.filter(|at| *at <= now)?;
        Some(now - std::mem::replace(&mut hub.last_heartbeat, now))
    }

    /// Gives the bytes that the hub has downloaded in this tick.
    fn advance(&self, hub: &mut Hub, now: Instant, server: &mut Server, share: f64, rng: &mut Rng) -> f64 {
        if hub.health.poll_dial(now, rng.f32()) {
            if !server.is_up {
                hub.health.handle_failed();
                return 0.0;
            }
            hub.health.handle_connected();
            // TCP, TLS, and two probes.
            hub.connected_at = Some(now + self.round_trip * 4);
        }
        if hub.connected_at.is_none_or(|at| now < at) {
            return 0.0;
        }
        let lists = hub.feeds.iter().filter(|feed| feed.has_seat).count().max(1);
        let link = self.link_bytes_per_second.min(WINDOW_BYTES / self.round_trip.as_secs_f64());
        let (allowed, mut sent) = (share.min(link / lists as f64) * TICK.as_secs_f64(), 0.0);
        hub.feeds.retain_mut(|feed| {
            let bytes = if feed.has_seat { allowed.min(feed.bytes_left) } else { return true };
            (sent, feed.bytes_left) = (sent + bytes, feed.bytes_left - bytes);
            server.lists -= usize::from(feed.bytes_left <= 0.0);
            feed.bytes_left > 0.0
        });
        hub.pacing.handle_attempt(now, 1);
        for feed in hub.feeds.iter_mut().filter(|feed| !feed.has_seat && feed.due <= now) {
            self.take_step(feed, &mut hub.pacing, now, server, rng);
        }
        sent
    }

    fn take_step(&self, feed: &mut Feed, pacing: &mut Pacing, now: Instant, server: &mut Server, rng: &mut Rng) {
        let failure = match feed.machine.poll_step(Source::Cloud, HELD) {
            Step::HeadStart => return,
            Step::CatchUp { .. } | Step::Watch => Failure::Expired,
            Step::List if server.lists < self.seats => {
                server.lists += 1;
                feed.has_seat = true;
                return;
            }
            Step::List if self.is_paced => {
                Error::Deferred(StatusCode::TOO_MANY_REQUESTS, Duration::from_secs(1)).into()
            }
            Step::List => StatusCode::TOO_MANY_REQUESTS.into(),
        };
        pacing.handle_expiry();
        let pause = match feed.machine.handle_failure(Source::Cloud, &failure, HELD, rng.f32()) {
            Reaction::Retry { pause, .. } => pause,
            Reaction::Refused(refusal) => refusal.pause,
            Reaction::FallBack => Duration::ZERO,
        };
        feed.machine.handle_start();
        let turn = pacing.turn(feed.priority, self.held_bytes, feed.place).filter(|_| self.is_paced);
        feed.due = (now + pause).max(turn.unwrap_or(now)) + self.round_trip;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn turns_alone_cut_the_peak_to_a_third_and_a_server_with_few_seats_delays_no_heartbeat() {
        let paced = Fleet {
            hubs: 500,
            is_paced: true,
            list_bytes: vec![10e3, 40e3, 40e3],
            held_bytes: 2 << 20,
            outage: Duration::from_secs(15),
            round_trip: Duration::from_millis(50),
            link_bytes_per_second: 1e6,
            server_bytes_per_second: f64::INFINITY,
            seats: usize::MAX,
        };
        let peak = |fleet: &Fleet| fleet.restart(1).list_bytes.into_iter().fold(0.0, f64::max);
        assert!(peak(&paced) < peak(&Fleet { is_paced: false, ..paced.clone() }) / 3.0);
        let crowded = Fleet { server_bytes_per_second: 1e6, seats: 20, ..paced }.restart(1);
        assert_eq!(crowded.list_bytes.iter().sum::<f64>().round(), 500.0 * 90e3);
        assert!(crowded.longest_heartbeat_gap < Duration::from_secs(40), "{:?}", crowded.longest_heartbeat_gap);
    }
}
