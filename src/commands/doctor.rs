//! `poolhub doctor`: would every pod restart if the node rebooted offline now? Judged from the disk,
//! since that is all that a reboot leaves.

mod needs;
mod obstacle;

use std::{collections::BTreeSet, net::IpAddr, path::Path};

use serde::Serialize;
use serde_json::Value;

use super::{
    Outcome,
    given_servers::{GivenServers, can_call_the_api},
    stored::{Content, Snapshot, StoredAnswer, UnreadableStore, own_pods},
    text::{self, count, say},
};
use crate::{
    admin::{Mode, StatusReport},
    api::{Field, Object, Part, Resource, Scope},
    config::installed,
    node::NODE_GRACE,
    store::StoreConfig,
    sys::problems::Problems,
};
use needs::Need;
use obstacle::Obstacle;

#[derive(Default, Serialize)]
struct Findings {
    name: String,
    /// Each keeps it from restarting.
    missing: Vec<Obstacle>,
    warnings: Vec<String>,
}

#[derive(Default, Serialize)]
struct Diagnosis {
    safe: bool,
    node: Findings,
    pods: Vec<Findings>,
}

/// What the doctor knows beside the disk.
struct Surroundings<'a> {
    site_registries: &'a [String],
    given_servers: GivenServers,
    /// Where the hub listens for pods.
    hub: Option<IpAddr>,
}

impl<'a> Surroundings<'a> {
    /// The pods' API servers are looked at only if the hub has said which address is its own.
    fn survey(status: Option<&StatusReport>, site_registries: &'a [String]) -> Self {
        let hub = status.and_then(|status| Some(status.pods.as_ref()?.address.ip()));
        let is_known = status.is_some() && !hub.is_some_and(|ip| ip.is_unspecified());
        let given_servers = if is_known { GivenServers::read() } else { GivenServers::default() };
        Self { site_registries, given_servers, hub }
    }

    /// An API server of the pod's that is not the hub.
    fn other_server(&self, pod: &Value) -> Option<String> {
        let mut hosts = self.given_servers.of(pod).filter(|_| can_call_the_api(pod));
        hosts.find(|host| self.hub.is_none_or(|hub| host.parse() != Ok(hub))).map(String::from)
    }
}

/// What the node could read offline.
#[derive(Clone, Copy)]
struct OfflineData<'a> {
    held: &'a [StoredAnswer],
    with_replies: bool,
}

impl OfflineData<'_> {
    fn contents(&self) -> impl Iterator<Item = &Content> {
        let counts = |content: &&Content| self.with_replies || !matches!(content, Content::Reply(..));
        self.held.iter().filter(|held| held.reader.is_node()).map(|held| &held.content).filter(counts)
    }

    /// An informer is never answered from the reply to a get.
    fn for_informers(self) -> Self {
        Self { with_replies: false, ..self }
    }

    /// kubelet watches its pods' ConfigMaps and Secrets, unless it is set to get them.
    fn for_mounts(self) -> Self {
        let is_watched = |content: &Content| matches!(content, Content::Collection(scope, _) if scope.resource.is_among("configmaps secrets") && scope.name().is_some_and(|name| name != "yurt-hub-cfg"));
        if self.contents().any(is_watched) { self.for_informers() } else { self }
    }

    /// With any selectors: kubelet's and kube-proxy's differ from one version to the next.
    fn has_list(&self, resource: &str) -> bool {
        self.contents().any(|content| {
            matches!(content, Content::Collection(scope, list) if scope.resource.is_among(resource) && scope.namespace.is_empty()
                && scope.name().is_none() && list.format.kind.name != "PartialObjectMetadata")
        })
    }

    /// `None` if unknown, and `Some(None)` if it is known not to exist. The newest word counts.
    fn find(&self, plural: &str, namespace: &str, name: &str) -> Option<Option<Object>> {
        let resource = Resource::new("", "v1", plural);
        let (path, wanted) = (resource.path_of(namespace, name), Scope::named(resource, namespace, name));
        let words = self.contents().filter_map(|content| match content {
            Content::Collection(scope, list)
                if scope.contains(&wanted) && list.format.kind.name != "PartialObjectMetadata" =>
            {
                Some((
                    list.version,
                    list.items.iter().find(|item| (item.namespace(), item.name()) == (namespace, name)).cloned(),
                ))
            }
            Content::Reply(uri, kept) if *uri == path && !kept.found => Some((kept.version, None)),
            Content::Reply(uri, kept) if *uri == path => Some((kept.version, Some(kept.object()?.1))),
            _ => None,
        });
        words.max_by_key(|(version, _)| *version).map(|(_, object)| object)
    }

    fn require(&self, plural: &str, namespace: &str, name: &str) -> Result<Object, Obstacle> {
        let kind = match plural {
            "configmaps" => "ConfigMap",
            "secrets" => "Secret",
            "nodes" => "Node",
            "persistentvolumes" => "PersistentVolume",
            _ => "PersistentVolumeClaim",
        };
        let object = format!("{kind} {}", Object::key_of(namespace, name));
        match self.find(plural, namespace, name) {
            None => Err(Obstacle::NotHeld(object)),
            Some(found) => found.ok_or(Obstacle::DoesNotExist(object)),
        }
    }

    fn check_claim(&self, namespace: &str, name: &str) -> Result<(), Obstacle> {
        let claim = Part::of(&self.require("persistentvolumeclaims", namespace, name)?);
        let volume = claim.get(Field("spec", 2)).and_then(|spec| spec.text(Field("volumeName", 3))).unwrap_or_default();
        if volume.is_empty() {
            return Err(Obstacle::UnboundClaim(Object::key_of(namespace, name)));
        }
        let spec = Part::of(&self.require("persistentvolumes", "", &volume)?).get(Field("spec", 2));
        // JSON has the source's fields inline.
        let source = spec.and_then(|spec| {
            Ok(Some(spec.get(Field("", 2))?).filter(|source| !source.bytes().is_empty()).unwrap_or(spec))
        });
        let Some(csi) =
            source.and_then(|source| source.get(Field("csi", 22))).ok().filter(|csi| !csi.bytes().is_empty())
        else {
            return Ok(());
        };
        for secret in [Field("nodeStageSecretRef", 7), Field("nodePublishSecretRef", 8)]
            .into_iter()
            .filter_map(|field| csi.get(field).ok())
        {
            let [name, namespace] =
                [Field("name", 1), Field("namespace", 2)].map(|field| secret.text(field).unwrap_or_default());
            (!name.is_empty()).then(|| self.require("secrets", &namespace, &name)).transpose()?;
        }
        self.check_drivers()
    }

    fn check_drivers(&self) -> Result<(), Obstacle> {
        self.has_list("csidrivers.storage.k8s.io")
            .then_some(())
            .ok_or(Obstacle::NotHeld("the list of CSIDrivers".into()))
    }

    fn has_token(&self, pod: &Value, audience: &Option<String>) -> bool {
        self.contents().any(|content| {
            matches!(content, Content::Token(token) if token.asker.is_node() && pod["metadata"]["uid"] == *token.pod && token.audiences == audience.as_slice())
        })
    }

    fn has_answers_for(&self, namespace: &str, account: &str) -> bool {
        let user = format!("system:serviceaccount:{namespace}:{account}");
        self.held.iter().any(|held| held.reader.is_user(&user))
    }

    fn examine(&self, pod: &Value, surroundings: &Surroundings) -> Findings {
        let [namespace, name] = ["namespace", "name"].map(|field| pod["metadata"][field].as_str().unwrap_or_default());
        let (mut missing, mut warnings) = (Vec::new(), Vec::new());
        // A static pod starts from its file, and needs only its images.
        let (is_static, mounts) =
            (pod["metadata"]["annotations"]["kubernetes.io/config.mirror"].is_string(), self.for_mounts());
        for need in needs::of(pod).into_iter().filter(|_| !is_static) {
            match need {
                Need::Object { plural, name, is_optional: true } if mounts.find(plural, namespace, &name).is_some() => {
                }
                Need::Object { plural, name, .. } => missing.extend(mounts.require(plural, namespace, &name).err()),
                Need::DriverSecret(name) => missing.extend(self.require("secrets", namespace, &name).err()),
                Need::Drivers => missing.extend(self.check_drivers().err()),
                Need::Unjudged(what) => warnings.push(format!("it uses {what}, which is not checked")),
                Need::PullSecret(name) => warnings
                    .extend(self.require("secrets", namespace, &name).err().map(|obstacle| obstacle.to_string())),
                Need::Claim(name) => {
                    missing.extend(self.check_claim(namespace, &name).err());
                    warnings.push(format!("whether the storage of {name} mounts offline is up to its driver"));
                }
                Need::Token(audience) if self.has_token(pod, &audience) => {}
                Need::Token(None) => missing.push(Obstacle::NotHeld("its service account token".into())),
                Need::Token(Some(audience)) => missing.push(Obstacle::NotHeld(format!("its token for {audience}"))),
            }
        }
        if pod["spec"]["runtimeClassName"].is_string() && !self.has_list("runtimeclasses.node.k8s.io") {
            missing.push(Obstacle::NotHeld("the list of RuntimeClasses".into()));
        }
        for container in needs::containers(pod).filter(|container| container["imagePullPolicy"] == "Always") {
            let registry = needs::registry(container["image"].as_str().unwrap_or_default());
            if !surroundings.site_registries.iter().any(|host| host == registry) {
                let container = container["name"].as_str().unwrap_or_default().into();
                missing.push(Obstacle::AlwaysPulled { container, registry: registry.into() });
            }
        }
        // kube-proxy may lead the cluster IP to the hub, and then the pod's reads are held.
        let account = pod["spec"]["serviceAccountName"].as_str().unwrap_or("default");
        match surroundings.other_server(pod).filter(|_| !self.has_answers_for(namespace, account)) {
            // That account has no rights unless someone grants them, and few of its pods call the API.
            Some(host) if account == "default" => warnings.push(Obstacle::PastTheHub(host).to_string()),
            Some(host) => missing.push(Obstacle::PastTheHub(host)),
            None => {}
        }
        if pod["status"]["phase"] == "Pending" {
            warnings.push("it has not started yet, so its images may not be here".into());
        }
        if pod["spec"]["restartPolicy"] == "Never" {
            warnings.push("its restartPolicy is Never, so any reboot ends it".into());
        }

        missing.dedup();
        Findings { name: Object::key_of(namespace, name), missing, warnings }
    }
}

fn is_meant_to_run(pod: &&Value) -> bool {
    pod["metadata"]["deletionTimestamp"].is_null()
        && !["Succeeded", "Failed"].iter().any(|phase| pod["status"]["phase"] == *phase)
}

fn is_enabled(unit: &str) -> bool {
    Path::new("/etc/systemd/system/multi-user.target.wants").join(format!("{unit}.service")).symlink_metadata().is_ok()
}

fn is_a_hub(pod: &Value) -> bool {
    let programs = || needs::containers(pod).filter_map(|container| container["command"][0].as_str());
    programs().any(|program| program.ends_with("poolhub") || program.ends_with("yurthub"))
}

fn diagnose(
    snapshot: Result<Snapshot, UnreadableStore>,
    status: Option<&StatusReport>,
    bad_settings: Problems,
    surroundings: &Surroundings,
) -> Diagnosis {
    let (mut node, mut pods) = (Findings::default(), Vec::new());
    node.missing.extend(bad_settings.0.into_iter().map(Obstacle::BadSetting));
    match status {
        None => node.warnings.push("the hub does not answer; this holds only if it starts at boot".into()),
        Some(status) if status.mode == Mode::Cloud => node.missing.push(Obstacle::CloudMode),
        Some(status) => {
            node.name.clone_from(&status.node);
            node.missing.extend(status.cache.store_problem.clone().map(Obstacle::DiskFailing));
            match status.kubelet.seconds_since_heartbeat {
                None => node
                    .warnings
                    .push("no heartbeat of kubelet's has passed through the hub; is kubelet pointed at it?".into()),
                Some(seconds) if seconds > NODE_GRACE.as_secs() => node.missing.push(Obstacle::KubeletSilent(seconds)),
                Some(_) => {}
            }
        }
    }
    match snapshot {
        Err(cause) => node.missing.push(cause.into()),
        Ok(Snapshot { held, damage }) => {
            let offline = OfflineData { held: &held, with_replies: true };
            node.warnings.extend(damage);
            node.missing
                .extend((!offline.has_list("services")).then(|| Obstacle::NotHeld("the list of Services".into())));
            if !offline.has_list("endpointslices.discovery.k8s.io") {
                node.warnings.push(
                    "the node holds no EndpointSlices; unless kube-proxy has its own, Services would not answer".into(),
                );
            }
            match own_pods(&held) {
                None => node.missing.push(Obstacle::NotHeld("the list of this node's pods".into())),
                Some((name, all)) => {
                    node.missing.extend(offline.for_informers().require("nodes", "", &name).err());
                    node.name = name;
                    if status.is_some() && !is_enabled("poolhub") && !is_enabled("yurthub") && !all.iter().any(is_a_hub)
                    {
                        node.warnings.push("no enabled unit or static pod is seen to start the hub at boot".into());
                    }
                    pods.extend(all.iter().filter(is_meant_to_run).map(|pod| offline.examine(pod, surroundings)));
                }
            }
        }
    }
    pods.sort_by(|a, b| a.name.cmp(&b.name));
    let safe = pods.iter().chain([&node]).all(|findings| findings.missing.is_empty());
    Diagnosis { safe, node, pods }
}

/// Prints the diagnosis, and fails unless the answer is yes.
pub fn run(store: &StoreConfig, status: Option<&StatusReport>, site_registries: &[String], json: bool) -> Outcome {
    // Only the unit's hub starts from that file.
    let settings = is_enabled("poolhub")
        .then(|| installed::read(&[], &installed::variables().unwrap_or_default()).err())
        .flatten();
    let surroundings = Surroundings::survey(status, site_registries);
    let diagnosis = diagnose(Snapshot::read(store, false), status, settings.unwrap_or_default(), &surroundings);
    if json {
        text::print(&(serde_json::to_string_pretty(&diagnosis).unwrap_or_default() + "\n"));
    } else {
        report(&diagnosis).iter().for_each(|line| say(line));
    }
    if diagnosis.safe { Ok(()) } else { Err(Problems::default()) }
}

fn report(Diagnosis { safe, node, pods }: &Diagnosis) -> Vec<String> {
    let mut lines = Vec::new();
    for (kind, findings) in [("node", node)].into_iter().chain(pods.iter().map(|pod| ("pod", pod))) {
        let mark = if findings.missing.is_empty() { "ok" } else { "FAIL" };
        lines.push(format!("{mark:6}{kind} {}", findings.name));
        lines.extend(findings.missing.iter().map(|missing| format!("        {missing}")));
        lines.extend(findings.warnings.iter().map(|warning| format!("        note: {warning}")));
    }
    let (failing, all) = (pods.iter().filter(|pod| !pod.missing.is_empty()).count(), count(pods.len(), "pod"));
    lines.push(String::new());
    lines.push(match node.missing[..] {
        _ if *safe => format!("Yes: every pod would restart if this node rebooted offline now ({all})."),
        [] => format!("No: {failing} of {all} would not restart if this node rebooted offline now."),
        _ => "No: this node could not be relied on to start any pod if it rebooted offline now.".into(),
    });
    let obstacles = pods.iter().chain([node]).flat_map(|findings| &findings.missing);
    let advice = BTreeSet::from_iter(obstacles.filter_map(Obstacle::advice));
    lines.extend(advice.into_iter().map(String::from));
    lines
}
