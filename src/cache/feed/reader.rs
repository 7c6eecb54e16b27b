//! One feed's requests to one source.

use std::{sync::Arc, time::Duration};

use http::{Response, StatusCode};
use tokio::time::{Instant, timeout};

use super::machine::Failure;
use crate::{
    api::{Encoding, Malformed, Scope, Shape, list::List, response::Body},
    budget::Charge,
    cache::{Cache, Entry, Source, entry::FeedState, name_kind},
    upstream::{self, Call, Credential, Link, Reply},
};

/// Bounds the memory that a list needs beside its items.
const PAGE: &str = "500";

/// Sends requests with the owner's credential, and keeps the entry's readers waiting while replies arrive.
#[derive(Clone, Copy)]
pub struct Reader<'a> {
    pub cache: &'a Cache,
    pub entry: &'a Arc<Entry>,
    pub link: &'a Link,
    /// What it means if the owner's buffers are full.
    pub lack_of_room: &'a upstream::Error,
}

impl Reader<'_> {
    /// A whole list, its pages joined. `first` are the parameters of its first page.
    pub async fn list(self, first: &[(&str, &str)]) -> Result<List, Failure> {
        let (key, scope, charge) = (&self.entry.key, self.scope(), &mut self.charge());
        let mut page = async |parameters: &[(&str, &str)], starts_over: bool| {
            if starts_over {
                charge.set(0);
            }
            self.page(&scope.uri(parameters), key.shape, key.encoding, charge).await
        };
        let limit = if key.scope.pages_reliably() { PAGE } else { "" };
        let mut list = page(&[first, &[("limit", limit)]].concat(), false).await?;
        while !list.continue_token.is_empty() && list.size() <= self.size_limit() {
            match page(&[("limit", PAGE), ("continue", &list.continue_token)], false).await {
                Ok(page) => list.join(page)?,
                // The link is too slow to finish before the API server forgets the first page.
                Err(Failure::Expired) => {
                    list.items.clear();
                    list = page(first, true).await?;
                }
                Err(failure) => return Err(failure),
            }
        }
        if list.size() > self.size_limit() {
            return Err(upstream::Error::TooLarge.into());
        }
        if list.version == 0 || list.format.shape() != Some(key.shape) {
            return Err(Malformed::new("the list has no numeric resourceVersion, or not the form asked for").into());
        }
        if self.link.leads_to(&self.cache.cloud) {
            name_kind(self.cache, &self.credential(), &key.scope.resource, &mut list).await?;
        }
        Ok(list)
    }

    /// What the source calls the collection.
    pub fn scope(self) -> Scope {
        match self.entry.key.is_filtered() && !self.link.leads_to(&self.cache.cloud) {
            true => Scope::all(self.cache.coordinator.borrow().name_of(&self.entry.key)),
            false => self.entry.key.scope.clone(),
        }
    }

    /// For a list that is to take the place of what is held.
    pub fn charge(self) -> Charge {
        self.entry.account().buffer().replacing(self.entry.charged() * 2)
    }

    /// The reply to one request for a list.
    pub async fn page(self, uri: &str, shape: Shape, encoding: Encoding, charge: &mut Charge) -> Result<List, Failure> {
        let response = self.open(Call { accept: &shape.accept(encoding, true), ..Call::get(uri) }).await?;
        let progress = || self.progress(Duration::ZERO);
        let reply = Reply::read_up_to(self.size_limit(), Some(charge), response, self.link.pause_limit(), progress);
        let reply = reply.await.map_err(|error| match error {
            upstream::Error::TooLarge => self.lack_of_room.clone(),
            error => error,
        })?;
        Ok(List::parse(reply.encoding()?, &reply.body)?)
    }

    /// Any status but 200 is a failure.
    pub async fn open(self, call: Call<'_>) -> Result<Response<Body>, Failure> {
        let is_shared = self.cache.policy.is_shared(&self.entry.key);
        let client =
            if is_shared { Some(self.cache.sharer().into()) } else { self.entry.control.lock().client.clone() };
        let response = timeout(self.link.stall_limit(), self.link.open(&self.credential(), Call { client, ..call }))
            .await
            .map_err(|_| upstream::Error::Stalled)??;
        if response.status() != StatusCode::OK {
            let deferral = upstream::Error::deferral(response.status(), response.headers());
            return Err(deferral.map_or(response.status().into(), Failure::Broken));
        }
        if self.link.leads_to(&self.cache.cloud) {
            self.entry.control.lock().accepted_at = Some(Instant::now());
            self.entry.note_warnings(response.headers());
        }
        Ok(response)
    }

    /// The most that the collection may hold.
    pub fn size_limit(self) -> usize {
        self.cache.budget.list_limit(&self.entry.key.owner)
    }

    fn credential(self) -> Credential {
        self.entry.control.lock().credential.clone()
    }

    /// The source is answering, and may now be silent for `quiet`. Readers go on waiting.
    pub fn progress(self, quiet: Duration) {
        if self.entry.source() == Source::Cache {
            let until = Instant::now() + quiet + self.link.answer_deadline();
            self.entry.set_state(FeedState::Syncing { until }, Duration::ZERO);
        }
    }
}
