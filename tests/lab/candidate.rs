//! A program that elects its leader with client-go, on the Lease `default/app`.

use std::path::PathBuf;

use super::{
    Lab, go,
    hub::Hub,
    process::{self, Process},
    until,
};

pub struct Candidate {
    process: Option<Process>,
    log: PathBuf,
    seconds: u64,
}

impl Candidate {
    /// A token with the rights that a candidate has in any cluster.
    pub async fn token(lab: &Lab) -> String {
        lab.grant("system:serviceaccounts:default", "get,create,update", "leases.coordination.k8s.io").await;
        lab.token("app").await
    }

    /// Its identity is its hub's name, and its Lease lasts so many seconds.
    pub fn start(lab: &Lab, hub: &Hub, token: &str, seconds: u64) -> Self {
        let (mut command, log) = (process::command(go::client_go()), lab.path(&format!("{}.candidate.log", hub.name)));
        command.args(["elect", &format!("http://{}", hub.client.address), token, &hub.name, &seconds.to_string()]);
        Self { process: Some(Process::spawn(&mut command, &log)), log, seconds }
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap()
    }

    pub fn leads(&self) -> bool {
        self.process.is_some() && self.log().lines().rfind(|line| line.ends_with(" leading")) == Some("started leading")
    }

    /// When each of its writes of the Lease began and ended, in milliseconds.
    pub fn writes(&self) -> Vec<(u64, u64)> {
        let times = |line: &str| {
            let (start, end) = line.strip_prefix("wrote ")?.split_once(' ')?;
            Some((start.parse().ok()?, end.parse().ok()?))
        };
        self.log().rsplit_once('\n').unwrap_or_default().0.lines().filter_map(times).collect()
    }

    pub async fn until_renewed(&self, times: usize) {
        let wanted = self.writes().len() + times;
        until("the leader has renewed its Lease", async || (self.writes().len() >= wanted).then_some(())).await;
    }
}

/// Returns the leader's index.
pub async fn until_one_leads(candidates: &[Candidate]) -> usize {
    until("a candidate leads", async || candidates.iter().position(Candidate::leads)).await
}

/// By client-go's rule, a write makes its writer the holder for the Lease's duration.
pub fn assert_never_two_holders(candidates: &[Candidate]) {
    let of_each =
        candidates.iter().enumerate().flat_map(|(index, of)| of.writes().into_iter().map(move |write| (index, write)));
    let (writes, duration) = (Vec::from_iter(of_each), candidates[0].seconds * 1000);
    for (one, other) in writes.iter().flat_map(|one| writes.iter().map(move |other| (one, other))) {
        let ((first, (start, end)), (second, (other_start, other_end))) = (one, other);
        assert!(
            first == second || *other_end >= start + duration || *end >= other_start + duration,
            "{one:?} and {other:?}"
        );
    }
}
