//! YurtHub's response filters. Each is a function from an object to an object or nothing; this
//! module chooses them by User-Agent and keeps their inputs current.

mod discard_cloud_service;
mod follow;
mod forward_kube_service;
mod in_cluster_config;
mod inputs;
mod local_ca;
mod master_service;
mod node_port_isolation;
mod present_images;
mod rejected_pods;
mod service_env_updater;
mod service_topology;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::watch, time::timeout};
use tracing::debug;

use crate::{
    api::{Malformed, Object, Part, Resource, Verb, delta::View},
    cache::Cache,
    collection::{ClientView, Transform},
    node::LiveSettings,
    offline::Readmission,
    store::{Store, Table, Urgency},
    sys::tasks::Tasks,
};
pub use follow::POOL_LABELS;
pub use inputs::PodRoute;
use inputs::{InputHistory, Inputs};

/// `None` drops the object.
type Outcome = Result<Option<Part>, Malformed>;

struct Spec {
    name: &'static str,
    /// As `plural.group`.
    resource: &'static str,
    verbs: &'static [Verb],
    agents: &'static [&'static str],
    /// Whether the filter has what it needs.
    acts: fn(&Inputs) -> bool,
    /// Compares every input that `apply` reads. When one changes, open watches are sent the difference.
    has_same_inputs: fn(&Inputs, &Inputs) -> bool,
    apply: fn(&Inputs, &Object, Part) -> Outcome,
}

const SPECS: [&Spec; 12] = [
    &master_service::SPEC,
    &service_topology::SLICES,
    &service_topology::ENDPOINTS,
    &discard_cloud_service::SPEC,
    &in_cluster_config::SPEC,
    &node_port_isolation::SPEC,
    &forward_kube_service::SPEC,
    &service_env_updater::PODS,
    &service_env_updater::CONFIG_MAPS,
    &local_ca::SPEC,
    &present_images::SPEC,
    &rejected_pods::SPEC,
];

/// The filters that a hub in cloud mode leaves off.
pub const EDGE_ONLY: [&str; 3] =
    [discard_cloud_service::SPEC.name, forward_kube_service::SPEC.name, service_env_updater::NAME];

/// The filter that `--use-present-images` turns on, as the status names it.
pub const PRESENT_IMAGES: &str = present_images::SPEC.name;

/// The filters that can be switched off by name.
pub fn names() -> BTreeSet<&'static str> {
    const WITHOUT_A_SWITCH: [&str; 3] = [local_ca::SPEC.name, PRESENT_IMAGES, rejected_pods::SPEC.name];
    SPECS.iter().map(|spec| spec.name).filter(|name| !WITHOUT_A_SWITCH.contains(name)).collect()
}

/// Which filters are on, and the inputs that come from flags.
pub struct FilterConfig {
    pub node: String,
    /// Empty to read it from the Node's labels.
    pub pool: String,
    pub enabled: BTreeSet<String>,
    /// Whether `forwardkubesvctraffic` acts with the local CA too.
    pub forward_kube_service: bool,
    /// Whether `presentimages` is on.
    pub use_present_images: bool,
    /// What `masterservice` advertises in place of the hub.
    pub direct_server: Option<(String, u16)>,
}

/// What selects the filters of a request.
#[derive(Clone)]
pub struct Selector {
    agent: String,
    /// Which program this is, where several share the user agent.
    component: Option<&'static str>,
    resource: Resource,
    verb: Verb,
}

impl Selector {
    /// `None` if the user agent is empty, or no filter is about this resource and verb.
    pub fn new(user_agent: &str, resource: &Resource, verb: Verb, label_selector: &str) -> Option<Self> {
        let agent = user_agent.split('/').next().unwrap_or_default().to_lowercase();
        let component = component_of(&agent, label_selector);
        let selector = Self { agent, component, resource: resource.clone(), verb };
        (!selector.agent.is_empty() && selector.candidates().next().is_some()).then_some(selector)
    }

    fn candidates(&self) -> impl Iterator<Item = &'static Spec> {
        let resource = self.resource.qualified();
        SPECS.into_iter().filter(move |spec| spec.verbs.contains(&self.verb) && spec.resource == resource)
    }

    fn chosen(&self, inputs: &Inputs) -> impl Iterator<Item = &'static Spec> {
        let names = || [&*self.agent].into_iter().chain(self.component);
        self.candidates().filter(move |spec| names().any(|name| inputs.is_for(spec, name)))
    }

    fn chain(&self, inputs: &Arc<Inputs>) -> Arc<Chain> {
        Arc::new(Chain {
            steps: self.chosen(inputs).filter(|spec| (spec.acts)(inputs)).collect(),
            inputs: inputs.clone(),
        })
    }
}

/// k3s runs kubelet and kube-proxy in one process. Only kube-proxy leaves out headless Services or those of another proxy.
fn component_of(agent: &str, label_selector: &str) -> Option<&'static str> {
    let is_kube_proxy = label_selector.contains("!service.kubernetes.io/");
    (agent == "k3s").then_some(if is_kube_proxy { "kube-proxy" } else { "kubelet" })
}

/// The filters of one request, with their inputs at one moment.
pub struct Chain {
    steps: Vec<&'static Spec>,
    inputs: Arc<Inputs>,
}

impl Chain {
    /// Whether it passes every object unchanged.
    pub fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }

    fn is_like(&self, other: &Self) -> bool {
        self.steps.iter().map(|spec| spec.name).eq(other.steps.iter().map(|spec| spec.name))
            && self.steps.iter().all(|spec| (spec.has_same_inputs)(&self.inputs, &other.inputs))
    }

    fn try_show(&self, object: &Object) -> Result<Option<Object>, Malformed> {
        let mut part = Part::of(object);
        for spec in &self.steps {
            let Some(next) = (spec.apply)(&self.inputs, object, part)? else { return Ok(None) };
            part = next;
        }
        Ok(Some(if part.bytes().as_ptr() == object.bytes().as_ptr() { object.clone() } else { part.to_object()? }))
    }
}

impl Transform for Chain {
    /// An object that a filter cannot read is shown as it is: hiding it would be a false answer.
    fn show(&self, object: &Object) -> Option<Object> {
        self.try_show(object).unwrap_or_else(|error| {
            debug!(?object, %error, "cannot filter");
            Some(object.clone())
        })
    }
}

/// Whatever its kind, for fuzzing and benchmarks.
#[cfg(any(test, fuzzing, feature = "bench"))]
pub fn through_every_filter(object: &Object) -> Option<Object> {
    let route =
        Some(PodRoute { address: ([169, 254, 2, 1], 10268).into(), local_ca: Some("CA".into()), is_local: true });
    let topology = Arc::new(
        ["default/web", "default/kubernetes"].map(|key| (key.into(), service_topology::Topology::Pool)).into(),
    );
    let inputs = Arc::new(Inputs { pool: "a".into(), route, topology, ..Inputs::default() });
    SPECS
        .into_iter()
        .try_fold(object.clone(), |object, spec| Chain { steps: vec![spec], inputs: inputs.clone() }.show(&object))
}

/// The filters' present and past inputs, and the tasks that keep them current.
pub struct Filters {
    config: FilterConfig,
    cache: Arc<Cache>,
    tasks: Tasks,
    history: Mutex<InputHistory>,
    stored: Table<InputHistory>,
    changes: watch::Sender<()>,
    /// The highest version of a filtered list that came from no collection.
    served_up_to: AtomicU64,
    following: follow::Following,
}

impl Filters {
    /// With the inputs that the store held.
    pub fn start(
        config: FilterConfig,
        cache: &Arc<Cache>,
        live_settings: &LiveSettings,
        readmission: &Readmission,
        store: &Store,
        tasks: &Tasks,
    ) -> Arc<Self> {
        let stored = Table::<InputHistory>::load(store, "filter");
        let filters = Arc::new(Self {
            history: Mutex::new(stored.get("inputs").map(|history| (*history).clone()).unwrap_or_default()),
            stored,
            config,
            cache: Arc::clone(cache),
            tasks: tasks.clone(),
            changes: watch::Sender::default(),
            served_up_to: AtomicU64::default(),
            following: follow::Following::default(),
        });
        filters.update(|inputs| inputs.configure(&filters.config));
        follow::follow_settings(&filters, live_settings.watch());
        tasks.spawn(follow::follow_withheld(Arc::clone(&filters), readmission.watch()));
        if filters.config.use_present_images {
            tasks.spawn(follow::follow_outages(Arc::clone(&filters)));
        }
        filters
    }

    fn inputs(&self) -> Arc<Inputs> {
        Arc::clone(self.history.lock().present())
    }

    fn update(&self, change: impl FnOnce(&mut Inputs)) {
        let mut inputs = (*self.inputs()).clone();
        change(&mut inputs);
        if inputs != *self.inputs() {
            let seen_up_to = self.cache.newest_version_of_any().max(self.served_up_to.load(Relaxed));
            let mut history = self.history.lock();
            history.advance(inputs, seen_up_to);
            self.stored.put("inputs", history.clone(), Urgency::Second);
            drop(history);
            self.changes.send_replace(());
            self.publish_view();
        }
    }

    /// Tells the cache which changes of EndpointSlices no hub of the pool would pass on.
    fn publish_view(&self) {
        let (inputs, is_on) = (self.inputs(), self.cache.policy.filters_topology());
        let services = inputs.topology.iter().filter(|(_, reach)| is_on && **reach == service_topology::Topology::Pool);
        let nodes = inputs.members.iter().chain([&inputs.node]);
        self.cache.manager.set_view(View::new(services.map(|(key, _)| key), nodes));
    }

    /// Whether this client sees only the near endpoints of a Service that asks for that, whatever the live settings say.
    pub fn applies_topology(&self, selector: &Selector) -> bool {
        let spec = &service_topology::SLICES;
        let is_its_agent =
            [&*selector.agent].into_iter().chain(selector.component).any(|name| spec.agents.contains(&name));
        is_its_agent && selector.chosen(&self.inputs()).any(|chosen| chosen.name == spec.name)
    }

    /// Says where pods can reach the hub, if anywhere.
    pub fn set_pod_route(&self, route: Option<PodRoute>) {
        self.update(|inputs| inputs.route = route);
    }

    /// Whether new pods are told that the hub is their API server.
    pub fn points_pods_at_hub(&self) -> bool {
        let inputs = self.inputs();
        inputs.hub().is_some() && inputs.is_enabled(&master_service::SPEC)
    }

    /// The filters that are on, and have the inputs that they need.
    pub fn acting(&self) -> BTreeSet<&'static str> {
        let inputs = self.inputs();
        SPECS.iter().filter(|spec| inputs.is_enabled(spec) && (spec.acts)(&inputs)).map(|spec| spec.name).collect()
    }

    /// The filters that act on this client's objects now.
    pub fn chain(&self, selector: &Selector) -> Arc<Chain> {
        selector.chain(&self.inputs())
    }

    /// Notes the version of a filtered list, from which its client will watch.
    pub fn note_list(&self, version: u64) {
        self.served_up_to.fetch_max(version, Relaxed);
    }

    /// For a list, or for a watch that resumes from a version.
    pub fn client_view(self: &Arc<Self>, selector: &Selector, resumes_from: Option<u64>) -> ClientView {
        let mut present = self.chain(selector);
        let earlier = resumes_from.map(|version| self.history.lock().since(version)).unwrap_or_default();
        let earlier = earlier.iter().map(|inputs| inputs.as_ref().map(|inputs| selector.chain(inputs)));
        let has_filters = selector.chosen(&self.inputs()).next().is_some();
        let earlier = earlier.filter(|chain| chain.as_ref().map_or(has_filters, |chain| !chain.is_like(&present)));
        let earlier = Vec::from_iter(earlier.map(|chain| chain.map(|chain| chain as _)));
        let (filters, selector, transform) = (Arc::clone(self), selector.clone(), Arc::clone(&present));
        let renew = move || {
            // The live settings may have given this agent a filter whose inputs nobody needed before.
            follow::follow_inputs_of(&filters, &selector);
            let chain = filters.chain(&selector);
            (!std::mem::replace(&mut present, chain.clone()).is_like(&chain)).then_some(chain as _)
        };
        ClientView {
            transform,
            is_owed: !earlier.is_empty(),
            earlier,
            changes: self.changes.subscribe(),
            renew: Box::new(renew),
        }
    }

    /// Waits briefly for inputs that are being fetched for the first time. If they come later, the
    /// client's watch is told.
    pub async fn prepare(self: &Arc<Self>, selector: &Selector, answer_deadline: Duration) {
        if follow::follow_inputs_of(self, selector) {
            let _ = timeout(answer_deadline, self.following.until_asked()).await;
        }
    }

    /// Names a pool for as long as [`Self::set_members`] must be called for it.
    pub fn wanted_pool(&self) -> watch::Receiver<Option<String>> {
        self.following.wanted_pool.subscribe()
    }

    /// `None` keeps the members that are remembered. Returns how many other nodes count as members.
    pub fn set_members(&self, members: Option<&BTreeSet<String>>) -> usize {
        if let Some(members) = members {
            let others = members.iter().filter(|member| **member != self.config.node).cloned().collect();
            self.update(|inputs| inputs.members = Arc::new(others));
        }
        self.following.members_asked.send_replace(true);
        self.inputs().members.len()
    }
}
