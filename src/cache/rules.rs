//! Rules for what is never cached.

use std::str::FromStr;

use crate::{
    api::{Malformed, Scope, is_subdomain},
    identity::Identity,
};

/// Of what nodes read. Any other resource is taken to be namespaced.
const CLUSTER_SCOPED: &str = "nodes namespaces persistentvolumes csidrivers.storage.k8s.io csinodes.storage.k8s.io \
                              volumeattachments.storage.k8s.io storageclasses.storage.k8s.io runtimeclasses.node.k8s.io \
                              servicecidrs.networking.k8s.io resourceslices.resource.k8s.io nodepools.apps.openyurt.io \
                              clustertrustbundles.certificates.k8s.io";
/// Read across namespaces by kube-proxy and cluster DNS, without which no Service works.
const SERVICE_DATA: &str = "services endpoints endpointslices.discovery.k8s.io";

/// `resource=NAME[.GROUP]`, `namespace=NAME` and `caller=USER`, joined by `&`. All must match.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Rule {
    resource: Option<String>,
    namespace: Option<String>,
    caller: Option<String>,
}

impl FromStr for Rule {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        let mut rule = Self::default();
        for term in text.split('&') {
            let (key, value) = term.split_once('=').map_or(("", ""), |(key, value)| (key.trim(), value.trim()));
            let slot = match key {
                "resource" if is_subdomain(value) => &mut rule.resource,
                "namespace" if is_subdomain(value) => &mut rule.namespace,
                "caller" if !value.is_empty() => &mut rule.caller,
                _ => {
                    return Err(Malformed::new(
                        "expected resource=NAME[.GROUP], namespace=NAME or caller=USER, joined by &",
                    ));
                }
            };
            if slot.replace(value.into()).is_some() {
                return Err(Malformed(format!("{key} is given twice; make that two rules")));
            }
        }
        Ok(rule)
    }
}

impl Rule {
    /// `scope` is absent for discovery. A list across namespaces may hold any of them, so a rule on
    /// a namespace matches it, unless the node needs that list and the rule names only the namespace.
    pub fn matches(&self, node: &str, reader: &Identity, scope: Option<&Scope>) -> bool {
        let resource =
            |name: &str| scope.is_some_and(|scope| name == scope.resource.plural || name == scope.resource.qualified());
        let spans_all = |scope: &Scope| {
            let is_essential =
                scope.resource.is_among(SERVICE_DATA) || (reader.is_node() && scope.resource.is("", "pods"));
            let spared = is_essential && self.resource.is_none() && self.caller.is_none();
            scope.namespace.is_empty() && !scope.resource.is_among(CLUSTER_SCOPED) && !spared
        };
        let namespace = |name: &str| scope.is_some_and(|scope| name == scope.namespace || spans_all(scope));
        let caller = |name: &str| {
            if reader.is_node() { name.strip_prefix("system:node:") == Some(node) } else { reader.is_user(name) }
        };
        self.resource.as_deref().is_none_or(resource)
            && self.namespace.as_deref().is_none_or(namespace)
            && self.caller.as_deref().is_none_or(caller)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_match_what_could_hold_their_objects() {
        let matches = |rule: &str, uri| {
            rule.parse::<Rule>().unwrap().matches("n1", &Identity::node(), Scope::from_uri(uri).as_ref())
        };
        assert!(matches("resource=secrets", "/api/v1/namespaces/a/secrets/s"));
        assert!(matches(
            "resource=leases.coordination.k8s.io & caller=system:node:n1",
            "/apis/coordination.k8s.io/v1/leases"
        ));
        assert!(matches("namespace=a", "/api/v1/secrets") && matches("namespace=a&resource=pods", "/api/v1/pods"));
        assert!(matches("caller=system:node:n1", "/version"));
        for uri in ["/api/v1/namespaces/b/secrets", "/api/v1/nodes", "/api/v1/pods", "/version"] {
            assert!(!matches("namespace=a", uri), "{uri}");
        }
        assert!(!matches("resource=secrets&caller=someone", "/api/v1/secrets"));
    }

    #[test]
    fn any_text_is_refused_or_a_rule_with_a_condition() {
        let words = ["resource", "namespace", "caller", "=", "=a", "&", " ", "é", "A"];
        for mut rng in (0..5000).map(fastrand::Rng::with_seed) {
            let text = String::from_iter((0..rng.usize(..6)).map(|_| words[rng.usize(..words.len())]));
            assert_ne!(text.parse(), Ok(Rule::default()), "{text:?} would match everything");
        }
    }
}
