//! The endpoint rule: from the cloud's endpoints and what the site knows, the endpoints that a hub serves.
//! It does no I/O, and knows no encoding.

use std::{collections::BTreeSet, net::IpAddr};

use super::{
    pod::{PodDescription, ReportsByPod},
    service::{Port, Service},
};

/// What the site knows better than the cloud. The default changes nothing.
#[derive(Default)]
pub struct Site {
    pub pods: ReportsByPod,
    /// The nodes of the pool that do not answer.
    pub dead: BTreeSet<String>,
    /// The pool's nodes while it is cut off, and otherwise empty.
    pub cut_off: BTreeSet<String>,
}

impl Site {
    /// Whether the rule would change nothing.
    pub fn is_empty(&self) -> bool {
        self.pods.is_empty() && self.dead.is_empty() && self.cut_off.is_empty()
    }

    /// Whether the site knows something about this pod or its node.
    pub(super) fn knows(&self, uid: &str, node: &str) -> bool {
        self.pods.contains_key(uid) || self.dead.contains(node) || self.cut_off.contains(node)
    }

    /// The pods that could be given an endpoint.
    pub(super) fn described(&self) -> impl Iterator<Item = &PodDescription> {
        self.pods.values().filter_map(|report| report.description.as_ref())
    }
}

/// One endpoint. What it does not name is empty.
#[derive(Debug, Clone, PartialEq)]
pub struct Endpoint {
    pub uid: String,
    pub node: String,
    /// `None` for a host name.
    pub address: Option<IpAddr>,
    pub serving: bool,
    pub terminating: bool,
}

impl Endpoint {
    fn takes_traffic(&self) -> bool {
        self.serving && !self.terminating
    }

    /// Its `ready` condition, as the controllers derive it.
    pub fn is_ready(&self, service: &Service) -> bool {
        self.takes_traffic() || service.publishes_unready
    }
}

/// Endpoints with the same ports: an EndpointSlice, or a subset of Endpoints.
#[derive(Debug, Clone, PartialEq)]
pub struct Group {
    /// Sorted.
    pub ports: Vec<Port>,
    pub endpoints: Vec<Endpoint>,
    /// Whether it takes IPv4 or IPv6 addresses. `None` if Kubernetes' controllers do not fill it.
    pub takes_ipv4: Option<bool>,
}

impl Group {
    /// Drops the endpoints that make no difference to what the rule does with other groups.
    pub fn summarize(&mut self, site: &Site) {
        let mut kept = BTreeSet::new();
        self.endpoints.retain(|one| site.knows(&one.uid, &one.node) || kept.insert(one.takes_traffic()));
    }

    /// Whether it serves every port of the Service that `other` does.
    fn stands_in_for(&self, other: &Self) -> bool {
        other.ports.iter().all(|wanted| self.ports.iter().any(|port| port.name == wanted.name))
    }
}

/// Applies the rule to all of a Service's groups in one address family. Endpoints keep their places, and
/// new ones follow them.
pub fn apply(site: &Site, service: &Service, groups: &mut [Group]) {
    follow_kubelets(site, groups);
    add_missing(site, service, groups);
    let is_dead = |endpoint: &Endpoint| site.dead.contains(&endpoint.node);
    withdraw(groups, is_dead, |endpoint| !is_dead(endpoint));
    if service.prefers_pool {
        let is_inside = |endpoint: &Endpoint| site.cut_off.contains(&endpoint.node);
        // An endpoint without a node may be a device on the site's own network.
        let is_outside = |endpoint: &Endpoint| !endpoint.node.is_empty() && !is_inside(endpoint);
        withdraw(groups, is_outside, |endpoint| is_inside(endpoint) && !is_dead(endpoint));
    }
}

/// A pod has the address and the readiness that its kubelet says.
fn follow_kubelets(site: &Site, groups: &mut [Group]) {
    for endpoint in groups.iter_mut().flat_map(|group| &mut group.endpoints) {
        if let Some((report, old)) = site.pods.get(&endpoint.uid).zip(endpoint.address) {
            let new = report.addresses.in_family(old.is_ipv4());
            // kubelet has not said so itself, and the hub's copy of the Pod may be older than the endpoint.
            if report.unchanged && new != Some(old) {
                continue;
            }
            endpoint.address = Some(new.unwrap_or(old));
            endpoint.serving = report.addresses.ready && new.is_some();
        }
    }
}

/// A ready pod that the Service selects has an endpoint, in a group with its ports or in an empty one.
fn add_missing(site: &Site, service: &Service, groups: &mut [Group]) {
    for (uid, report) in site.pods.iter().filter(|(_, report)| report.addresses.ready || service.publishes_unready) {
        let Some(pod) = report.description.as_ref().filter(|pod| service.selects(pod)) else { continue };
        if groups.iter().flat_map(|group| &group.endpoints).any(|endpoint| endpoint.uid == *uid) {
            continue;
        }
        let ports = service.ports_of(pod);
        let address_in = |group: &Group| report.addresses.in_family(group.takes_ipv4?);
        let fitting = groups
            .iter_mut()
            .filter(|group| address_in(group).is_some() && (group.ports == ports || group.endpoints.is_empty()));
        let Some(group) = fitting.min_by_key(|group| group.ports != ports) else { continue };
        let (address, serving) = (address_in(group), report.addresses.ready);
        group.endpoints.push(Endpoint {
            uid: uid.clone(),
            node: pod.node.clone(),
            address,
            serving,
            terminating: false,
        });
        group.ports = ports;
    }
}

/// The `unreachable` endpoints stop serving, wherever a `substitute` takes their traffic.
fn withdraw(groups: &mut [Group], unreachable: impl Fn(&Endpoint) -> bool, substitute: impl Fn(&Endpoint) -> bool) {
    let has_substitute = |group: &&Group| group.endpoints.iter().any(|one| one.takes_traffic() && substitute(one));
    let substitutes = Vec::from_iter(groups.iter().filter(has_substitute));
    let is_covered = Vec::from_iter(groups.iter().map(|group| substitutes.iter().any(|one| one.stands_in_for(group))));
    for (group, _) in groups.iter_mut().zip(is_covered).filter(|(_, is_covered)| *is_covered) {
        group.endpoints.iter_mut().filter(|one| unreachable(one)).for_each(|one| one.serving = false);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::endpoints::{PodAddresses, PodReport};

    fn port(name: &str) -> Port {
        Port::of(&json!({"name": name, "port": 80}))
    }

    /// `port: pod@node ...`, where `!` marks an endpoint that is not serving, and `~` one that is terminating.
    fn group(text: &str) -> Group {
        let endpoint = |text: &str| {
            let (uid, node) = text.trim_start_matches(['!', '~']).split_once('@').unwrap();
            let (serving, terminating) = (!text.contains('!'), text.contains('~'));
            Endpoint { uid: uid.into(), node: node.into(), address: Some([10, 0, 0, 1].into()), serving, terminating }
        };
        let (ports, endpoints) = text.split_once(':').unwrap();
        Group {
            ports: ports.split_whitespace().map(port).collect(),
            endpoints: endpoints.split_whitespace().map(endpoint).collect(),
            takes_ipv4: Some(true),
        }
    }

    fn groups(text: &str) -> Vec<Group> {
        text.split('|').map(group).collect()
    }

    /// The pods on n1 that kubelet has reported, which the Service selects.
    fn reports(text: &str) -> ReportsByPod {
        let report = |text: &str| {
            let addresses = PodAddresses { ips: vec![[10, 0, 0, 1].into()], ready: !text.starts_with('!') };
            let labels = [("app".into(), "web".into())].into();
            let description = Some(PodDescription { node: "n1".into(), labels, ..PodDescription::default() });
            (text.trim_start_matches('!').into(), PodReport { addresses, unchanged: false, description })
        };
        text.split_whitespace().map(report).collect()
    }

    fn nodes(text: &str) -> BTreeSet<String> {
        text.split_whitespace().map(String::from).collect()
    }

    fn service() -> Service {
        let (selector, ports) = ([("app".into(), "web".into())].into(), vec![(port("http"), json!(80))]);
        Service { selector, ports, prefers_pool: true, ..Service::default() }
    }

    #[test]
    fn the_rule() {
        // Reported pods, dead nodes, the pool if it is cut off; the cloud's groups, and those that are served.
        for (pods, dead, cut_off, before, after) in [
            ("", "", "", "http: a@n1 !b@n2 c@far", "http: a@n1 !b@n2 c@far"),
            ("a !b", "", "", "http: !a@n1 b@n1", "http: a@n1 !b@n1"),
            ("!a", "", "", "http: a@n1", "http: !a@n1"),
            // A pod without an endpoint.
            ("a !b", "", "", ":", "http: a@n1"),
            ("a", "", "", "old: b@n2 | : | http: c@n2", "old: b@n2 | : | http: c@n2 a@n1"),
            ("a", "", "", "http: b@n2 | http: a@n1", "http: b@n2 | http: a@n1"),
            ("a", "", "", "old: b@n2", "old: b@n2"),
            // A dead member.
            ("", "n2", "", "http: a@n1 b@n2", "http: a@n1 !b@n2"),
            ("", "n2", "", "http: b@n2 | http: a@n1", "http: !b@n2 | http: a@n1"),
            ("", "n2", "", "http: !a@n1 ~c@n3 b@n2", "http: !a@n1 ~c@n3 b@n2"),
            ("", "n2", "", "dns http: b@n2 | http: a@n1", "dns http: b@n2 | http: a@n1"),
            ("a", "n2", "", "http: b@n2", "http: !b@n2 a@n1"),
            ("a", "n1", "", "http: a@n1 b@n2", "http: !a@n1 b@n2"),
            // A pool that is cut off.
            ("", "", "n1 n2", "http: a@n1 c@far device@", "http: a@n1 !c@far device@"),
            ("", "", "n1 n2", "http: c@far d@far | http: a@n1", "http: !c@far !d@far | http: a@n1"),
            ("!a", "", "n1 n2", "http: a@n1 c@far", "http: !a@n1 c@far"),
            ("", "n2", "n1 n2", "http: b@n2 c@far", "http: !b@n2 c@far"),
            ("", "n2", "n1 n2", "http: a@n1 b@n2 c@far", "http: a@n1 !b@n2 !c@far"),
        ] {
            let site = Site { pods: reports(pods), dead: nodes(dead), cut_off: nodes(cut_off) };
            let mut served = groups(before);
            apply(&site, &service(), &mut served);
            assert_eq!(served, groups(after), "pods {pods:?}, dead {dead:?}, cut off {cut_off:?}: {before}");

            let mut summarized = groups(before);
            summarized[1..].iter_mut().for_each(|group| group.summarize(&site));
            apply(&site, &service(), &mut summarized);
            assert_eq!(summarized[0], served[0], "{before}");
        }
    }

    #[test]
    fn a_pod_that_kubelet_has_not_reported_moves_no_endpoint() {
        let mut site = Site { pods: reports("a"), ..Site::default() };
        let report = site.pods.get_mut("a").unwrap();
        (report.unchanged, report.addresses.ips) = (true, vec![[10, 0, 0, 5].into()]);
        let mut served = groups("http: a@n1");
        apply(&site, &service(), &mut served);
        assert_eq!(served, groups("http: a@n1"));
    }

    #[test]
    fn a_service_decides_about_unready_pods_and_those_outside() {
        let site = Site { pods: reports("a !b"), cut_off: nodes("n1"), ..Site::default() };
        for (service, after) in [
            (Service { publishes_unready: true, ..service() }, "http: !c@far a@n1 !b@n1"),
            (Service { prefers_pool: false, ..service() }, "http: c@far a@n1"),
            (Service { namespace: "other".into(), ..service() }, "http: c@far"),
            (Service::default(), "http: c@far"),
        ] {
            let mut served = groups("http: c@far");
            apply(&site, &service, &mut served);
            assert_eq!(served, groups(after));
        }
    }
}
