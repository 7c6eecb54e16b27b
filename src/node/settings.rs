//! Follows the live settings in `yurt-hub-cfg`: what is never cached, what is pool-scoped, and which Leases live on site.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use http::StatusCode;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use crate::{
    api::{
        LeasePattern, Resource, Scope,
        fleet::{DELTAS_KEY, FILTER_KEY},
    },
    cache::{Cache, FeedGuard, Observer, Rule, SETTINGS_CONFIG_MAP as CONFIG_MAP, Sharing},
    store::{Store, Table, Urgency},
    sys::tasks::{Tasks, send_if_changed},
    upstream::{Call, Credential},
};

const POOL_SCOPED_KEY: &str = "pool_scope_resources";
const RULES_KEY: &str = "never_cache";
const SITE_LEASES_KEY: &str = "site_leases";
/// A hub tells its peers all of its patterns.
const PATTERN_LIMIT: usize = 64;
/// The documents to which rules apply.
const RULED: &[&str] = &["collection/", "reply/", "token/"];

/// Puts the configured and the live settings in force in the cache.
pub struct LiveSettings {
    cache: Arc<Cache>,
    store: Store,
    configured: Mutex<Sharing>,
    data: watch::Sender<BTreeMap<String, String>>,
    configured_leases: Vec<LeasePattern>,
    site_leases: watch::Sender<Vec<LeasePattern>>,
    /// The live rules as they were last read. `None` until they have been.
    last_rules: Mutex<Option<String>>,
    stored: Table<String>,
    /// Cancelled once readers need not wait for the first rules.
    rules_awaited: CancellationToken,
}

impl LiveSettings {
    /// The stored rules are in force when this returns.
    pub fn start(
        configured: Sharing,
        configured_leases: Vec<LeasePattern>,
        cache: &Arc<Cache>,
        store: &Store,
        tasks: &Tasks,
    ) -> Arc<Self> {
        let stored = Table::<String>::load(store, "settings");
        let settings = Arc::new(Self {
            cache: Arc::clone(cache),
            store: store.clone(),
            configured: Mutex::new(configured),
            data: watch::Sender::default(),
            configured_leases,
            site_leases: watch::Sender::default(),
            last_rules: Mutex::new(stored.get(RULES_KEY).as_deref().cloned()),
            stored,
            rules_awaited: CancellationToken::new(),
        });
        settings.withhold_until_rules_are_known();
        settings.apply();
        cache.add_observer(&settings);
        tasks.spawn(Arc::clone(&settings).follow());
        settings
    }

    /// Until the live rules have been read once, they may forbid anything. Nothing is stored then, and
    /// no Secret is served in the cloud's place.
    pub fn may_be_excluded(&self, scope: &Scope) -> bool {
        scope.resource.is("", "secrets") && !self.are_rules_known()
    }

    /// Takes the settings of a reload.
    pub fn reconfigure(&self, sharing: Sharing) {
        *self.configured.lock() = sharing;
        self.apply();
    }

    /// The data of `yurt-hub-cfg`.
    pub fn watch(&self) -> watch::Receiver<BTreeMap<String, String>> {
        self.data.subscribe()
    }

    /// The patterns of the site Leases, configured and live.
    pub fn watch_site_leases(&self) -> watch::Receiver<Vec<LeasePattern>> {
        self.site_leases.subscribe()
    }

    fn are_rules_known(&self) -> bool {
        self.last_rules.lock().is_some()
    }

    fn withhold_until_rules_are_known(&self) {
        if self.are_rules_known() {
            return;
        }
        if self.cache.is_empty() {
            self.store.withhold(RULED);
        } else {
            // An earlier release stored this, and had the rules in force if it could read them.
            self.remember_rules("");
        }
    }

    fn remember_rules(&self, text: &str) {
        let last = self.last_rules.lock().replace(text.into());
        if last.as_deref() != Some(text) {
            self.stored.put(RULES_KEY, text.into(), Urgency::Second);
            self.store.withhold(&[]);
            self.rules_awaited.cancel();
        }
    }

    async fn follow(self: Arc<Self>) {
        let feed_guard = self.cache.pin(self.cache.policy.settings().clone()).await;
        loop {
            let changed = feed_guard.next_change();
            self.apply();
            tokio::select! {
                () = changed => {}
                // On a stock cluster a node may not read it, and there are no live rules.
                () = self.until_settings_are_denied(&feed_guard), if !self.are_rules_known() => self.remember_rules(""),
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    /// One refusal may be a passing one, so it is asked again.
    async fn until_settings_are_denied(&self, feed_guard: &FeedGuard) {
        let uri = feed_guard.key.scope.to_string();
        loop {
            feed_guard.denied().await;
            let reply = self.cache.cloud().call(&Credential::Node, Call::get(&uri)).await;
            if reply.is_ok_and(|reply| matches!(reply.status, StatusCode::FORBIDDEN | StatusCode::NOT_FOUND)) {
                return;
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    /// On a new hub the first reads wait briefly for the rules, so that what they bring can be stored.
    pub async fn wait_for_first_rules(&self) {
        if !self.are_rules_known() && self.cache.cloud().judged_up().await {
            let _ = tokio::time::timeout(self.cache.cloud().answer_deadline(), self.rules_awaited.cancelled()).await;
            self.rules_awaited.cancel();
        }
    }

    fn apply(&self) {
        let list = self.cache.entry(&self.cache.policy.settings().clone()).and_then(|entry| entry.collection.list());
        let is_known = list.is_some();
        let settings = list.and_then(|mut list| list.items.pop()?.to_json().ok()).unwrap_or_default();
        let data: BTreeMap<String, String> = serde_json::from_value(settings["data"].clone()).unwrap_or_default();
        let offered = data.get(DELTAS_KEY).into_iter().flat_map(|list| list.split(','));
        self.cache
            .manager
            .set_offered(is_known.then(|| offered.filter_map(|resource| resource.parse().ok()).collect()));
        self.cache.policy.set_filters_topology(data.get(FILTER_KEY).is_some_and(|value| value == "true"));
        send_if_changed(&self.data, data.clone());
        self.apply_pool_scoped(data.get(POOL_SCOPED_KEY).map_or("", String::as_str));
        self.apply_site_leases(is_known.then(|| data.get(SITE_LEASES_KEY).map_or("", String::as_str)));
        if is_known {
            let rules = data.get(RULES_KEY).map_or("", String::as_str);
            self.apply_rules(rules);
            self.remember_rules(rules);
        } else {
            // Losing sight of the ConfigMap lifts no rule.
            let last = self.last_rules.lock().clone();
            self.apply_rules(&last.unwrap_or_default());
        }
    }

    /// Losing sight of the ConfigMap moves no Lease back to the cloud.
    fn apply_site_leases(&self, live: Option<&str>) {
        let last = self.stored.get(SITE_LEASES_KEY).unwrap_or_default();
        let live = live.unwrap_or(&last);
        if live != *last {
            self.stored.put(SITE_LEASES_KEY, live.into(), Urgency::Second);
        }
        let parse = |text: &str| {
            text.parse()
                .inspect_err(|error| warn!(pattern = text, %error, "ignoring a site Lease in {CONFIG_MAP}"))
                .ok()
        };
        let live = live.split([',', '\n']).filter(|text| !text.trim().is_empty()).filter_map(parse);
        let mut all = Vec::from_iter(self.configured_leases.iter().cloned().chain(live));
        if all.len() > PATTERN_LIMIT {
            warn!("ignoring all but the first {PATTERN_LIMIT} patterns of site Leases");
            all.truncate(PATTERN_LIMIT);
        }
        send_if_changed(&self.site_leases, all);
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
            listed_resources(live).into_iter().filter_map(parse).chain(self.configured.lock().pool_scoped.clone()),
        );
        self.cache.set_pool_scoped(all.into_iter().collect());
    }

    fn apply_rules(&self, live: &str) {
        let live = live.split([',', '\n']).filter(|text| !text.trim().is_empty());
        let parse = |text: &str| {
            text.parse().inspect_err(|error| warn!(rule = text, %error, "ignoring a rule in {CONFIG_MAP}")).ok()
        };
        let rules: Vec<Rule> =
            self.configured.lock().never_cache.clone().into_iter().chain(live.filter_map(parse)).collect();
        self.cache.set_rules(rules);
    }
}

impl Observer for LiveSettings {
    /// The old rules stay in force until the new cluster's have been read.
    fn cluster_changed(&self) {
        if let Some(rules) = self.last_rules.lock().clone() {
            self.stored.put(RULES_KEY, rules, Urgency::Second);
        }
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

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::{cache::testing::Fixture, identity::Identity};

    fn start(fixture: &Fixture) -> Arc<LiveSettings> {
        let configured = Sharing { pool_scoped: vec![Resource::services()], never_cache: Vec::new() };
        LiveSettings::start(configured, Vec::new(), &fixture.cache, &fixture.store, &fixture.tasks)
    }

    fn receive(fixture: &Fixture, settings: &LiveSettings, version: u64, data: Value) {
        let config_map = json!({"metadata": {"namespace": "kube-system", "name": CONFIG_MAP}, "data": data});
        fixture.list(&fixture.cache.policy.settings().clone(), version, &[config_map]);
        settings.apply();
    }

    #[tokio::test]
    async fn a_rule_holds_until_the_config_map_lifts_it() {
        let fixture = Fixture::new();
        let settings = start(&fixture);
        let secrets = Scope::from_uri("/api/v1/secrets").unwrap();
        let is_excluded = || fixture.cache.policy.excludes(&Identity::node(), Some(&secrets));
        assert!(settings.may_be_excluded(&secrets));

        receive(&fixture, &settings, 1, json!({"never_cache": "resource=secrets"}));
        assert!(is_excluded() && !settings.may_be_excluded(&secrets));

        fixture.cache.discard(&format!("collection/{}", fixture.cache.policy.settings().clone())).unwrap();
        settings.apply();
        assert!(is_excluded());

        fixture.store.start_afresh();
        settings.cluster_changed();
        assert_eq!(*settings.stored.get(RULES_KEY).unwrap(), "resource=secrets");

        receive(&fixture, &settings, 2, json!({}));
        assert!(!is_excluded());
    }

    #[tokio::test]
    async fn live_pool_scoped_resources_add_to_the_configured_in_either_spelling() {
        let fixture = Fixture::new();
        let settings = start(&fixture);
        let yurthubs = r#"[{"Group": "discovery.k8s.io", "Version": "v1", "Resource": "endpointslices"}]"#;
        for (version, text) in [(1, "discovery.k8s.io/v1/endpointslices, /v1/secrets, junk"), (2, yurthubs)] {
            receive(&fixture, &settings, version, json!({"pool_scope_resources": text}));
            assert_eq!(*fixture.cache.policy.pool_scoped(), [Resource::services(), Resource::endpoint_slices()]);
        }
    }
}
