//! Follows the live settings in `yurt-hub-cfg`: what is never cached, and what is pool-scoped.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use http::StatusCode;
use tokio::sync::watch;
use tracing::{info, warn};

use super::{Cache, FeedGuard, Key, Rule, Sharing};
use crate::{
    api::{Encoding, Resource, Scope, Shape},
    identity::Identity,
    store::Urgency,
    upstream::{Call, Credential},
};

const CONFIG_MAP: &str = "yurt-hub-cfg";
const POOL_SCOPED_KEY: &str = "pool_scope_resources";
const RULES_KEY: &str = "never_cache";
/// The documents to which rules apply.
const RULED: &[&str] = &["collection/", "reply/", "token/"];

impl Cache {
    pub fn excludes(&self, reader: &Identity, scope: Option<&Scope>) -> bool {
        let is_pool_scoped = || scope.is_some_and(|scope| self.pool_scoped.borrow().contains(&scope.resource));
        (self.config.only_shared && !is_pool_scoped())
            || self.rules.lock().iter().any(|rule| rule.matches(&self.node, reader, scope))
    }

    /// Until the live rules have been read once, they may forbid anything. Nothing is stored then, and
    /// no Secret is served in the cloud's place.
    pub fn may_be_excluded(&self, scope: &Scope) -> bool {
        scope.resource.is("", "secrets") && self.last_rules.get(RULES_KEY).is_none()
    }

    /// Called once, before the settings are first applied.
    pub(super) fn withhold_until_rules_are_known(&self) {
        if self.last_rules.get(RULES_KEY).is_some() {
            return;
        }
        if self.entries.lock().is_empty() && self.replies.index().is_empty() {
            self.store.withhold(RULED);
        } else {
            // An earlier release stored this, and had the rules in force if it could read them.
            self.remember_rules("");
        }
    }

    /// The old rules stay in force across a fresh start, until the new cluster's have been read.
    pub(super) fn keeping_rules(&self, start_afresh: impl FnOnce()) {
        let last = self.last_rules.get(RULES_KEY);
        start_afresh();
        last.iter().for_each(|rules| self.remember_rules(rules));
    }

    fn remember_rules(&self, text: &str) {
        if self.last_rules.get(RULES_KEY).is_none_or(|last| *last != text) {
            self.last_rules.put(RULES_KEY, text.into(), Urgency::Second);
            self.store.withhold(&[]);
            self.rules_awaited.cancel();
        }
    }

    pub fn reconfigure(&self, sharing: Sharing) {
        *self.sharing.lock() = sharing;
        self.apply_settings();
    }

    /// The hub's own settings are exempt, or it would forget the rules at an offline start.
    pub fn excludes_collection(&self, key: &Key) -> bool {
        self.excludes(&key.owner, Some(&key.scope)) && *key != self.settings()
    }

    pub(super) fn settings(&self) -> Key {
        Key::of_node(
            Scope::named(Resource::new("", "v1", "configmaps"), &self.config.namespace, CONFIG_MAP),
            Shape::Whole,
            Encoding::Json,
        )
    }

    /// The data of `yurt-hub-cfg`.
    pub fn live_settings(&self) -> watch::Receiver<BTreeMap<String, String>> {
        self.live_settings.subscribe()
    }

    pub(super) async fn follow_settings(self: Arc<Self>) {
        let feed_guard = self.pin(self.settings()).await;
        loop {
            let changed = feed_guard.next_change();
            self.apply_settings();
            tokio::select! {
                () = changed => {}
                // On a stock cluster a node may not read it, and there are no live rules.
                () = self.until_settings_are_denied(&feed_guard), if self.last_rules.get(RULES_KEY).is_none() => self.remember_rules(""),
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    /// One refusal may be a passing one, so it is asked again.
    async fn until_settings_are_denied(&self, feed_guard: &FeedGuard) {
        let uri = feed_guard.key.scope.to_string();
        loop {
            feed_guard.denied().await;
            let reply = self.cloud.call(&Credential::Node, Call::get(&uri)).await;
            if reply.is_ok_and(|reply| matches!(reply.status, StatusCode::FORBIDDEN | StatusCode::NOT_FOUND)) {
                return;
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    /// On a new hub the first reads wait briefly for the rules, so that what they bring can be stored.
    pub async fn wait_for_first_rules(&self) {
        if self.last_rules.get(RULES_KEY).is_none() && self.cloud.judged_up().await {
            let _ = tokio::time::timeout(self.cloud.answer_deadline(), self.rules_awaited.cancelled()).await;
            self.rules_awaited.cancel();
        }
    }

    pub(super) fn apply_settings(&self) {
        let list = self.entry(&self.settings()).and_then(|entry| entry.collection.list());
        let is_known = list.is_some();
        let settings = list.and_then(|mut list| list.items.pop()?.to_json().ok()).unwrap_or_default();
        let data: BTreeMap<String, String> = serde_json::from_value(settings["data"].clone()).unwrap_or_default();
        self.live_settings.send_if_modified(|known| std::mem::replace(known, data.clone()) != data);
        self.apply_pool_scoped(data.get(POOL_SCOPED_KEY).map_or("", String::as_str));
        if is_known {
            let rules = data.get(RULES_KEY).map_or("", String::as_str);
            self.apply_rules(rules);
            self.remember_rules(rules);
        } else {
            // Losing sight of the ConfigMap lifts no rule.
            self.apply_rules(self.last_rules.get(RULES_KEY).as_deref().map_or("", String::as_str));
        }
    }

    fn apply_pool_scoped(&self, live: &str) {
        let parse = |text: String| {
            let resource = text.trim().parse::<Resource>().ok().filter(Resource::may_be_pool_scoped);
            if resource.is_none() {
                warn!(
                    resource = text,
                    "ignoring a resource in {CONFIG_MAP} that is malformed or cannot be pool-scoped"
                );
            }
            resource
        };
        let all = BTreeSet::from_iter(
            listed_resources(live).into_iter().filter_map(parse).chain(self.sharing.lock().pool_scoped.clone()),
        );
        let all: Arc<[Resource]> = all.into_iter().collect();
        if self.pool_scoped.send_if_modified(|known| std::mem::replace(known, all.clone()) != all) {
            self.coordinator.send_modify(|_| {});
        }
    }

    /// Puts the configured and the live rules in force, and drops what they exclude.
    fn apply_rules(&self, live: &str) {
        let live = live.split([',', '\n']).filter(|text| !text.trim().is_empty());
        let parse = |text: &str| {
            text.parse().inspect_err(|error| warn!(rule = text, %error, "ignoring a rule in {CONFIG_MAP}")).ok()
        };
        let rules: Vec<Rule> =
            self.sharing.lock().never_cache.clone().into_iter().chain(live.filter_map(parse)).collect();
        if std::mem::replace(&mut *self.rules.lock(), rules.clone()) == rules {
            return;
        }
        info!(rules = rules.len(), "the rules for what is never cached changed");
        for entry in self.all() {
            let excluded = self.excludes_collection(&entry.key);
            if excluded {
                // Their next watches are forwarded.
                entry.collection.dismiss_watchers();
            }
            if excluded && !entry.is_fed() {
                self.remove(&entry);
            } else if excluded || entry.is_fed() {
                self.save_if_known(&entry, Urgency::Second);
            }
        }
        self.replies.retain(|reply| !self.excludes(&reply.reader, Scope::from_uri(&reply.uri).as_ref()));
        self.tokens.retain(|_, account| !self.excludes(&Identity::node(), Some(account)));
    }
}

/// As `group/version/resource`, from a list of those or from YurtHub's JSON.
fn listed_resources(text: &str) -> Vec<String> {
    let Ok(entries) = serde_json::from_str::<Vec<BTreeMap<String, String>>>(text) else {
        return text.split([',', '\n']).filter(|entry| !entry.trim().is_empty()).map(Into::into).collect();
    };
    let field = |entry: &BTreeMap<String, String>, name| {
        entry.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.clone()).unwrap_or_default()
    };
    entries.iter().map(|entry| ["group", "version", "resource"].map(|name| field(entry, name)).join("/")).collect()
}
