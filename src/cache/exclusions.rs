//! Keeps what the rules exclude out of the cache, and follows the rules in `yurt-hub-cfg`.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::sync::watch;
use tracing::{info, warn};

use super::{Cache, Key, Rule};
use crate::{
    api::{Encoding, Resource, Scope, Shape},
    identity::Identity,
    store::Urgency,
};

const CONFIG_MAP: &str = "yurt-hub-cfg";
const RULES_KEY: &str = "never_cache";

impl Cache {
    pub fn excludes(&self, reader: &Identity, scope: Option<&Scope>) -> bool {
        self.rules.lock().iter().any(|rule| rule.matches(&self.node, reader, scope))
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
        let hold = self.pin(self.settings()).await;
        loop {
            let changed = hold.next_change();
            self.apply_rules();
            changed.await;
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    /// Puts the configured and the live rules in force, and drops what they exclude.
    pub(super) fn apply_rules(&self) {
        let settings = self
            .entry(&self.settings())
            .and_then(|entry| entry.collection.list()?.items.pop()?.to_json().ok())
            .unwrap_or_default();
        let data: BTreeMap<String, String> = serde_json::from_value(settings["data"].clone()).unwrap_or_default();
        self.live_settings.send_if_modified(|known| std::mem::replace(known, data.clone()) != data);
        let live = settings["data"][RULES_KEY]
            .as_str()
            .unwrap_or_default()
            .split([',', '\n'])
            .filter(|text| !text.trim().is_empty());
        let parse = |text: &str| {
            text.parse().inspect_err(|error| warn!(rule = text, %error, "ignoring a rule in {CONFIG_MAP}")).ok()
        };
        let rules: Vec<Rule> = self.config.never_cache.iter().cloned().chain(live.filter_map(parse)).collect();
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
