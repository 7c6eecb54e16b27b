//! The election, as a state machine without I/O. It follows client-go's rules, so that a client-go
//! candidate can contend for the same Lease.
//!
//! The driver reports observations with `handle_*`, then calls `poll` and does what it says. After
//! an action other than `Wait` it must call `handle_outcome` before it polls again.

#[cfg(test)]
mod model;
#[cfg(test)]
mod tests;

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

use crate::{pool::protocol::Record, upstream::Reachability};

/// The discriminants are the values of the role gauge.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Role {
    #[default]
    Init = 0,
    Leader = 1,
    Follower = 2,
    Pending = 3,
}

/// client-go's three durations of an election.
#[derive(Debug, Clone, Copy, PartialEq, Hash)]
pub struct ElectionTiming {
    pub lease_duration: Duration,
    /// A leader that has not renewed for this long stops leading.
    pub renew_deadline: Duration,
    pub retry_period: Duration,
}

/// What the driver must do next.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Action {
    Read,
    Write(Record),
    Wait(Instant),
    Stopped,
}

/// What came of the last read or write.
#[derive(Debug, Clone, PartialEq, Hash)]
pub enum Outcome {
    /// The Lease as it stands after the read or the write.
    Stands(Record),
    Missing,
    Conflict,
    Failed,
}

#[derive(Debug, Clone, PartialEq, Hash)]
enum Knowledge {
    /// The next step must be a read.
    Stale,
    Missing,
    Current,
}

/// One hub's part in the election. The driver calls [`Self::poll`] after each input.
#[derive(Debug, Clone, PartialEq, Hash)]
pub struct HubElector {
    identity: String,
    timing: ElectionTiming,
    role: Role,
    transitions: VecDeque<Role>,
    eligible: bool,
    stopping: bool,
    link: Reachability,
    /// The Lease, and when this hub first saw it so. Expiry counts from then, never from its own times.
    observed: Option<(Record, Instant)>,
    knowledge: Knowledge,
    /// When the action under way was decided, and whether it is a write.
    asked: Option<(Instant, bool)>,
    /// Since when the coordinator has not answered, and whether it has since it was last unreachable.
    unanswered_since: Instant,
    answered: bool,
    leads_until: Option<Instant>,
    next_try: Instant,
}

impl HubElector {
    pub fn new(identity: &str, timing: ElectionTiming, now: Instant) -> Self {
        Self {
            identity: identity.into(),
            timing,
            role: Role::Init,
            transitions: VecDeque::new(),
            eligible: false,
            stopping: false,
            link: Reachability::Unknown,
            observed: None,
            knowledge: Knowledge::Stale,
            asked: None,
            unanswered_since: now,
            answered: false,
            leads_until: None,
            next_try: now,
        }
    }

    /// The holder of an unexpired Lease, while the coordinator is healthy.
    pub fn leader(&self, now: Instant) -> Option<&str> {
        match self.role {
            Role::Leader => Some(&self.identity),
            Role::Follower => {
                self.observed.as_ref().filter(|_| self.rival_until() > Some(now)).map(|(record, _)| &*record.holder)
            }
            Role::Init | Role::Pending => None,
        }
    }

    /// The next change of role that has not been reported yet.
    pub fn poll_transition(&mut self) -> Option<Role> {
        self.transitions.pop_front()
    }

    /// Whether this hub may lead: its uplink is healthy.
    pub fn handle_eligible(&mut self, now: Instant, eligible: bool) {
        if std::mem::replace(&mut self.eligible, eligible) != eligible {
            self.next_try = now;
        }
        self.judge(now);
    }

    /// From now on this hub has another identity. What it held under the old one is a rival's.
    pub fn rename(&mut self, now: Instant, identity: &str) {
        (self.identity, self.leads_until) = (identity.into(), None);
        self.judge(now);
    }

    /// Whether the coordinator can be reached.
    pub fn handle_link(&mut self, now: Instant, link: Reachability) {
        if std::mem::replace(&mut self.link, link) != link {
            (self.next_try, self.knowledge) = (now, Knowledge::Stale);
            self.answered &= link == Reachability::Up;
        }
        self.judge(now);
    }

    /// The hub is stopping. If it holds the Lease, it gives that up first.
    pub fn handle_stop(&mut self, now: Instant) {
        (self.stopping, self.next_try) = (true, now);
        self.judge(now);
    }

    /// The read or write that [`Self::poll`] asked for has ended.
    pub fn handle_outcome(&mut self, now: Instant, outcome: Outcome) {
        let Some((asked, wrote)) = self.asked.take() else { return };
        self.next_try = asked + self.timing.retry_period;
        if !matches!(outcome, Outcome::Failed) {
            (self.answered, self.unanswered_since) = (true, now);
        }
        match outcome {
            Outcome::Stands(record) => {
                let mine = record.holder == self.identity;
                // Counted from before the write, so that it ends before any observer's count does.
                self.leads_until =
                    if wrote { Some(asked + self.timing.renew_deadline) } else { self.leads_until }.filter(|_| mine);
                if self.observed.as_ref().is_none_or(|(known, _)| *known != record) {
                    self.observed = Some((record, now));
                }
                self.knowledge = Knowledge::Current;
                if !wrote && self.wanted_write(now).is_some() {
                    self.next_try = now;
                }
            }
            Outcome::Missing => {
                (self.observed, self.leads_until, self.knowledge) = (None, None, Knowledge::Missing);
                if !wrote && self.wanted_write(now).is_some() {
                    self.next_try = now;
                }
            }
            Outcome::Conflict => (self.knowledge, self.next_try) = (Knowledge::Stale, now),
            Outcome::Failed => {
                self.knowledge = Knowledge::Stale;
                if self.stopping {
                    self.observed = None;
                }
            }
        }
        self.judge(now);
    }

    /// The next step. After a read or a write, [`Self::handle_outcome`] must be called.
    pub fn poll(&mut self, now: Instant) -> Action {
        self.judge(now);
        if self.stopping && !(self.holds() && self.link == Reachability::Up) {
            return Action::Stopped;
        }
        let lapse = self
            .rival_until()
            .filter(|&lapse| self.eligible && lapse > self.unanswered_since && self.role == Role::Follower);
        let due = lapse
            .filter(|_| matches!(self.knowledge, Knowledge::Current))
            .map_or(self.next_try, |lapse| lapse.min(self.next_try));
        if self.link != Reachability::Up || now < due {
            let due = if self.link == Reachability::Up { due } else { now + self.timing.retry_period };
            return Action::Wait(self.leads_until.filter(|&until| until > now).map_or(due, |until| until.min(due)));
        }
        let write = self.wanted_write(now);
        self.asked = Some((now, write.is_some()));
        write.map_or(Action::Read, Action::Write)
    }

    fn holds(&self) -> bool {
        self.observed.as_ref().is_some_and(|(record, _)| record.holder == self.identity)
    }

    /// When another's hold on the Lease runs out.
    fn rival_until(&self) -> Option<Instant> {
        let (record, seen) =
            self.observed.as_ref().filter(|(record, _)| !record.holder.is_empty() && record.holder != self.identity)?;
        Some(*seen + record.duration)
    }

    fn wanted_write(&self, now: Instant) -> Option<Record> {
        let claim = |transitions, version: &str| Record {
            holder: self.identity.clone(),
            duration: self.timing.lease_duration,
            transitions,
            version: version.into(),
        };
        let campaigns = self.eligible && !self.stopping;
        match (&self.knowledge, &self.observed) {
            (Knowledge::Missing, _) => campaigns.then(|| claim(0, "")),
            (Knowledge::Current, Some((record, _))) if self.holds() && campaigns => {
                Some(claim(record.transitions, &record.version))
            }
            (Knowledge::Current, Some((record, _))) if self.holds() => {
                Some(Record { holder: String::new(), duration: Duration::from_secs(1), ..record.clone() })
            }
            (Knowledge::Current, Some((record, _))) if campaigns && self.rival_until() <= Some(now) => {
                Some(claim(record.transitions.saturating_add(1), &record.version))
            }
            _ => None,
        }
    }

    fn judge(&mut self, now: Instant) {
        let silent = now >= self.unanswered_since + self.timing.renew_deadline;
        let role = match self.role {
            _ if self.link == Reachability::Down || silent => Role::Pending,
            role if !self.answered => role,
            _ if self.eligible && !self.stopping && self.leads_until > Some(now) => Role::Leader,
            _ => Role::Follower,
        };
        if role != Role::Leader {
            self.leads_until = None;
        }
        if std::mem::replace(&mut self.role, role) != role {
            self.transitions.push_back(role);
        }
    }
}
