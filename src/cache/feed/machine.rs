//! What a feed does next: when it lists, when it resumes, and what a failure means. No I/O.

use std::time::Duration;

use http::StatusCode;
use tokio::time::Instant;

use crate::{api::Malformed, cache::Source, upstream};

/// How long a refusal must last before what is held is dropped. An API server that has just started
/// refuses a node the Secrets of its own pods.
const REFUSAL_GRACE: Duration = Duration::from_secs(10);
/// The same, for what a pod on this node needs.
pub const NEEDED_REFUSAL_GRACE: Duration = Duration::from_secs(30);
const SECOND: Duration = Duration::from_secs(1);

/// Why an attempt to follow a collection has ended.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// The source no longer has the held version.
    #[error("its watches expire at once")]
    Expired,
    #[error("{0}")]
    Answered(StatusCode),
    #[error(transparent)]
    Broken(upstream::Error),
}

impl Failure {
    /// The status and the `Retry-After` of a source that has asked for a pause.
    pub fn deferral(&self) -> Option<(StatusCode, Duration)> {
        if let Self::Broken(upstream::Error::Deferred(code, pause)) = self { Some((*code, *pause)) } else { None }
    }
}

impl From<upstream::Error> for Failure {
    fn from(error: upstream::Error) -> Self {
        match error {
            upstream::Error::TooLarge => Self::Answered(StatusCode::PAYLOAD_TOO_LARGE),
            error => Self::Broken(error),
        }
    }
}

impl From<Malformed> for Failure {
    fn from(error: Malformed) -> Self {
        Self::Broken(error.into())
    }
}

impl From<StatusCode> for Failure {
    fn from(code: StatusCode) -> Self {
        if code == StatusCode::GONE { Self::Expired } else { Self::Answered(code) }
    }
}

/// What the decisions need to know of the collection.
#[derive(Debug, Clone, Copy)]
pub struct CollectionState {
    /// Whether a version of it is held.
    pub is_known: bool,
    /// What is held is of a history that the cloud has abandoned.
    pub is_invalidated: bool,
    /// Changes that were left out of it may matter now.
    pub lacks_changes: bool,
    /// The source with which it has caught up, else the cache.
    pub current_with: Source,
    pub is_the_nodes: bool,
    pub is_built_in: bool,
    /// Whether a client has asked for it, and not only the hub.
    pub has_client: bool,
}

/// One request, or one list in pages.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Step {
    /// List from the coordinator if that is ahead, so that only the changes since cross the WAN.
    HeadStart,
    List,
    /// A resumed watch does not say when it has caught up. A short one does, by going quiet before its end, or
    /// by the bookmark that the API server sends 2 s before a timeout of 3 s or more.
    CatchUp {
        seconds: u64,
    },
    /// The coordinator needs no catching up before this, since it sends a bookmark at once.
    Watch,
}

/// What the driver is to do about a failure.
#[derive(Debug, PartialEq, Eq)]
pub enum Reaction {
    /// The coordinator cannot serve this collection, so the cloud is to.
    FallBack,
    /// The failure may pass by itself.
    Retry {
        pause: Duration,
        is_reported: bool,
        /// Readers stop waiting for the feed.
        is_failing: bool,
    },
    Refused(Refusal),
}

/// The source has answered, but not with this collection.
#[derive(Debug, PartialEq, Eq)]
pub struct Refusal {
    pub code: StatusCode,
    pub pause: Duration,
    pub is_reported: bool,
    /// They come back with a newer token, or hear the refusal from the API server.
    pub dismisses_watchers: bool,
    pub held: HeldData,
}

/// What a refusal means for the data that is held.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HeldData {
    Keep,
    Drop,
    /// See [`FeedMachine::grace`].
    DropIfRevoked,
}

/// Whether a refusal has lasted long enough to be believed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Grace {
    Running,
    OverUnlessNeeded,
    Over,
}

/// The memory of one feed. Its driver takes steps until one fails, and then asks what that means.
#[derive(Default)]
pub struct FeedMachine {
    /// In the present attempt.
    last_step: Option<Step>,
    is_expired: bool,
    /// Since a watch last worked.
    failures: u32,
    /// Since when, and in which of the link's epochs: a server that has started again refuses afresh.
    refused: Option<(Instant, u64)>,
}

impl FeedMachine {
    /// Begins an attempt, after a failure or a change of source.
    pub fn handle_start(&mut self) {
        self.last_step = None;
    }

    /// The step to take, now that the last one has ended well.
    pub fn poll_step(&mut self, source: Source, collection: CollectionState) -> Step {
        let lacks_version = self.is_expired || !collection.is_known;
        let must_list = collection.is_invalidated || (source == Source::Cloud && collection.lacks_changes);
        let is_behind = source == Source::Cloud && collection.current_with != source;
        let step = match self.last_step {
            None if source == Source::Cloud && lacks_version && self.refused.is_none() => Step::HeadStart,
            None | Some(Step::HeadStart) if lacks_version || must_list => Step::List,
            None | Some(Step::HeadStart | Step::List) if is_behind => Step::CatchUp { seconds: 1 },
            Some(Step::CatchUp { .. }) if is_behind => Step::CatchUp { seconds: 3 },
            _ => Step::Watch,
        };
        *self.last_step.insert(step)
    }

    /// Whether the held version cannot be resumed from.
    pub fn is_expired(&self) -> bool {
        self.is_expired
    }

    /// A whole list has been swapped in.
    pub fn handle_list(&mut self) {
        self.is_expired = false;
    }

    /// A watch has worked, or the source has changed. Says whether the feed had been failing.
    pub fn handle_success(&mut self) -> bool {
        self.refused = None;
        std::mem::take(&mut self.failures) > 0
    }

    /// `random` is from 0 to 1.
    pub fn handle_failure(
        &mut self,
        source: Source,
        failure: &Failure,
        collection: CollectionState,
        random: f32,
    ) -> Reaction {
        let is_answer = matches!(failure, Failure::Answered(_)) || failure.deferral().is_some();
        if source == Source::Coordinator && (self.failures >= 2 || is_answer) {
            return Reaction::FallBack;
        }
        self.failures += 1;
        let pause = Duration::from_millis(125 << self.failures.min(13)).mul_f32(0.5 + random / 2.0);
        if let Some((code, asked)) = failure.deferral() {
            // Hubs that were turned away together must not come back together.
            let pause = self.shorten(pause).max(asked.mul_f32(1.0 + random));
            // A refusal would send the readers of what is held to the API server.
            return match collection.is_known || code.is_server_error() {
                true => Reaction::Retry { pause, is_reported: true, is_failing: true },
                false => Reaction::Refused(Refusal { pause, ..self.refusal(code, collection, pause) }),
            };
        }
        match failure {
            Failure::Answered(code) if !code.is_server_error() => {
                Reaction::Refused(self.refusal(*code, collection, pause))
            }
            // An aggregated API may give lists that no collection can be made of. From the API server
            // itself, that is a passing fault.
            Failure::Broken(upstream::Error::Malformed(_)) if !collection.is_known && !collection.is_built_in => {
                Reaction::Refused(self.refusal(StatusCode::NOT_ACCEPTABLE, collection, pause))
            }
            _ => {
                let has_expired = matches!(failure, Failure::Expired);
                let is_first = self.failures == 1;
                self.is_expired |= has_expired;
                Reaction::Retry {
                    pause: if is_first { Duration::ZERO } else { self.shorten(pause) },
                    is_reported: !(is_first && has_expired),
                    is_failing: !is_first && !has_expired,
                }
            }
        }
    }

    /// For what may pass by itself: about a minute of quick retries, as for a reconnect.
    fn shorten(&self, pause: Duration) -> Duration {
        pause.min(SECOND * if self.failures < 20 { 4 } else { 30 })
    }

    fn refusal(&self, code: StatusCode, collection: CollectionState, pause: Duration) -> Refusal {
        let is_definite = !matches!(code, StatusCode::UNAUTHORIZED | StatusCode::TOO_MANY_REQUESTS);
        let is_owners_token = code == StatusCode::UNAUTHORIZED && !collection.is_the_nodes;
        let held = match code {
            StatusCode::PAYLOAD_TOO_LARGE if !collection.is_the_nodes => HeldData::Drop,
            _ if is_definite && collection.is_known => HeldData::DropIfRevoked,
            _ => HeldData::Keep,
        };
        let pause = match code {
            // The whole list would be downloaded again.
            _ if is_unusable(code) => SECOND * 3600,
            StatusCode::TOO_MANY_REQUESTS => self.shorten(pause).max(SECOND),
            _ if held == HeldData::DropIfRevoked && self.failures < 12 => pause.clamp(SECOND, REFUSAL_GRACE / 2),
            _ => pause.max(SECOND),
        };
        // The hub also asks for what few clusters have, such as NodePools. Nothing is amiss without them.
        let is_reported = !is_unusable(code) && (collection.is_known || collection.has_client);
        Refusal { code, pause, is_reported, dismisses_watchers: is_definite || is_owners_token, held }
    }

    /// Notes a refusal in this epoch of the link, and says how long such refusals have lasted.
    pub fn grace(&mut self, now: Instant, epoch: u64, collection: CollectionState) -> Grace {
        self.refused.take_if(|(_, known)| *known != epoch);
        match now - self.refused.get_or_insert((now, epoch)).0 {
            lasted if lasted < REFUSAL_GRACE => Grace::Running,
            lasted if lasted < NEEDED_REFUSAL_GRACE && collection.is_the_nodes => Grace::OverUnlessNeeded,
            _ => Grace::Over,
        }
    }

    /// Buffers may be full for a moment, which is no reason to give up what is held.
    pub fn lack_of_room(&self, collection: CollectionState) -> upstream::Error {
        if collection.is_known && self.failures < 6 {
            upstream::Error::Failed("its caller's buffers are full".into())
        } else {
            upstream::Error::TooLarge
        }
    }
}

/// Whether the list came, and was too large or of no use.
pub fn is_unusable(code: StatusCode) -> bool {
    matches!(code, StatusCode::PAYLOAD_TOO_LARGE | StatusCode::NOT_ACCEPTABLE)
}

#[cfg(test)]
mod tests;
