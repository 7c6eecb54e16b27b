//! Which source answers what. `docs/requests.md` is this file as tables. No I/O.
//!
//! [`plan`] sorts a request before anything is sent. If the cloud then does not serve it, [`read_fallback`]
//! or [`write_fallback`] says whether the hub's own answer is given instead.

use http::{Method, StatusCode, request::Parts};

use super::headers;
use crate::{
    api::{
        LeasePattern, ReadOptions, Resource, Scope, Status, Target, Verb, VersionMatch, is_built_in, review::is_review,
    },
    cache::serve,
    identity::AccessCheck,
};

/// Where kubelet's heartbeat is.
pub const LEASE_NAMESPACE: &str = "kube-node-lease";

/// How a request is answered.
pub enum Plan {
    /// exec, attach and port-forward: the connection is joined to one with the cloud.
    Upgrade,
    /// Only the cloud can answer, and nothing is kept.
    Forward,
    /// The cloud says best what is wrong, or understands what the hub does not. Offline, this is the answer.
    Malformed(Status),
    /// The answer is kept, unless a rule excludes it. Discovery, `/version` and OpenAPI have no objects.
    Read(ReadKind, Option<Box<Objects>>),
    /// It goes to the cloud, and the hub learns from the reply.
    Write(Box<Target>, Option<OfflineWrite>),
}

/// Where a read looks first.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReadKind {
    /// In a collection: it is a watch, a streaming list, or a list that takes any version from a given one on.
    Informer,
    /// In the cloud.
    Consistent,
    /// Only in what is held, since the hub gave the page before it.
    NextPage,
}

/// A write that the hub may answer itself while offline. Each has an arm in `offline_writes.rs`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OfflineWrite {
    Lease,
    CreateNode,
    Status,
    CsiNode,
    Token,
    Event,
    EventPatch,
    /// An add-on's write of a Pod or a Node.
    Amendment,
    AddOnToken,
    /// An add-on's create of a custom resource.
    CreateCustom,
    Review,
}

/// The objects that a read asks for.
#[derive(Clone)]
pub struct Objects {
    pub target: Target,
    pub scope: Scope,
    pub options: ReadOptions,
}

impl Objects {
    /// The permission that the read needs.
    pub fn access_check(&self) -> AccessCheck<'_> {
        AccessCheck::new(self.target.verb, &self.scope)
    }

    fn kind(&self) -> ReadKind {
        let has_version = matches!(self.options.version, VersionMatch::AtLeast(_));
        match self.target.verb {
            _ if serve::is_own_continue_token(&self.options) => ReadKind::NextPage,
            Verb::Watch => ReadKind::Informer,
            Verb::List if has_version && self.options.continue_token.is_none() => ReadKind::Informer,
            _ => ReadKind::Consistent,
        }
    }

    /// The path and query that name its kept reply.
    pub fn reply_uri(&self) -> String {
        let parameters =
            ["limit", "continue", "includeObject"].map(|name| (name, self.target.parameter(name).unwrap_or_default()));
        match (self.target.verb, self.target.parameter("includeObject")) {
            (Verb::Get, None) => self.target.object_path(),
            (Verb::Get, Some(rows)) => format!(
                "{}?includeObject={}",
                self.target.object_path(),
                String::from_iter(form_urlencoded::byte_serialize(rows.as_bytes()))
            ),
            _ => self.scope.uri(&parameters),
        }
    }
}

/// `as_node` is this node's name, if the request is the node's own. `target` is absent for a path that names no
/// resource.
pub fn plan(head: &Parts, target: Option<&Target>, as_node: Option<&str>) -> Plan {
    let is_get = head.method == Method::GET;
    match target {
        _ if headers::asks_for_upgrade(&head.headers) => Plan::Upgrade,
        _ if headers::impersonates(&head.headers) => Plan::Forward,
        None if is_get && describes_the_api(head.uri.path()) => Plan::Read(ReadKind::Consistent, None),
        None => Plan::Forward,
        Some(target) if is_get => plan_read(target, as_node),
        Some(target) if target.parameter("dryRun").is_some() || target.verb == Verb::Other => Plan::Forward,
        Some(target) => Plan::Write(target.clone().into(), offline_write(target, as_node)),
    }
}

/// Which site Lease a request is for.
#[derive(Debug, PartialEq)]
pub enum SiteLease {
    Named(String),
    /// A create, in a namespace that has some.
    NamedInBody,
    /// Every Lease of a namespace, all of which are the site's.
    All,
}

/// It comes before [`plan`]: the cloud never hears of a site Lease.
pub fn site_lease(target: &Target, patterns: &[LeasePattern]) -> Option<SiteLease> {
    let namespace = &target.namespace;
    if !target.resource.is_leases() || !target.subresource.is_empty() {
        return None;
    }
    if target.verb == Verb::Create {
        return patterns.iter().any(|pattern| pattern.is_in(namespace)).then_some(SiteLease::NamedInBody);
    }
    let name = match target.verb {
        Verb::List | Verb::Watch => target.scope().ok()?.name().unwrap_or_default().to_owned(),
        _ => target.name.clone(),
    };
    let is_covered = patterns.iter().any(|pattern| pattern.covers(namespace, &name));
    is_covered.then_some(if name.is_empty() { SiteLease::All } else { SiteLease::Named(name) })
}

/// Unlike health and metrics, these are still true when the API server is out of reach.
fn describes_the_api(path: &str) -> bool {
    matches!(path.split('/').nth(1), Some("api" | "apis" | "version" | "openapi" | "openid" | ".well-known"))
}

fn plan_read(target: &Target, as_node: Option<&str>) -> Plan {
    // A cut-off controller must not believe that it leads.
    let is_other_lease = target.resource.is_leases() && !(target.verb == Verb::Get && is_own_lease(target, as_node));
    if is_other_lease || !matches!(&*target.subresource, "" | "status") || !target.has_only_known_parameters() {
        return Plan::Forward;
    }
    match (target.scope(), target.read_options()) {
        (Ok(scope), Ok(options)) => {
            let objects = Objects { target: target.clone(), scope, options };
            Plan::Read(objects.kind(), Some(objects.into()))
        }
        (Err(malformed), _) => Plan::Malformed(malformed.into()),
        (_, Err(status)) => Plan::Malformed(status),
    }
}

fn is_own_lease(target: &Target, as_node: Option<&str>) -> bool {
    target.namespace == LEASE_NAMESPACE && as_node == Some(&target.name)
}

/// The writes of the offline table.
fn offline_write(target: &Target, as_node: Option<&str>) -> Option<OfflineWrite> {
    let resource = &target.resource;
    let names_this_node = as_node == Some(&target.name);
    let creates = target.verb == Verb::Create && target.name.is_empty();
    let changes = matches!(target.verb, Verb::Update | Verb::Patch);
    Some(match &*target.subresource {
        "" if resource.is_events() && creates && !target.namespace.is_empty() => OfflineWrite::Event,
        "" if resource.is_events() && target.verb == Verb::Patch && !target.name.is_empty() => OfflineWrite::EventPatch,
        "" if is_review(resource) && creates => OfflineWrite::Review,
        _ if as_node.is_none() => return offline_write_of_an_add_on(target),
        "" if resource.is_leases() && target.verb == Verb::Update && is_own_lease(target, as_node) => {
            OfflineWrite::Lease
        }
        "" if resource.is_leases() && creates && target.namespace == LEASE_NAMESPACE => OfflineWrite::Lease,
        "" if *resource == Resource::nodes() && creates => OfflineWrite::CreateNode,
        "" if resource.is("storage.k8s.io", "csinodes") && (creates || (changes && names_this_node)) => {
            OfflineWrite::CsiNode
        }
        "status" if changes && *resource == Resource::pods() => OfflineWrite::Status,
        "status" if changes && *resource == Resource::nodes() && names_this_node => OfflineWrite::Status,
        "token" if resource.is("", "serviceaccounts") && target.verb == Verb::Create => OfflineWrite::Token,
        _ => return None,
    })
}

fn offline_write_of_an_add_on(target: &Target) -> Option<OfflineWrite> {
    let is_amendable = target.resource == Resource::pods() || target.resource == Resource::nodes();
    match (&*target.subresource, target.verb) {
        ("", Verb::Create) if target.name.is_empty() && !is_built_in(&target.resource.group) => {
            Some(OfflineWrite::CreateCustom)
        }
        _ if target.name.is_empty() => None,
        ("status", Verb::Update | Verb::Patch) | ("", Verb::Patch) if is_amendable => Some(OfflineWrite::Amendment),
        ("token", Verb::Create) if target.resource.is("", "serviceaccounts") => Some(OfflineWrite::AddOnToken),
        _ => None,
    }
}

/// Whether the node asks about its own Node or Lease. A peer that carries only heartbeats carries it.
pub fn is_heartbeat(target: &Target, as_node: Option<&str>) -> bool {
    if target.resource.is_leases() {
        return is_own_lease(target, as_node) || offline_write(target, as_node).is_some();
    }
    target.resource == Resource::nodes() && as_node == Some(&target.name)
}

/// What has come of asking the cloud.
#[derive(Debug, Clone, Copy)]
pub enum CloudOutcome {
    /// The deadline has passed, and the reply may still come.
    Overdue,
    Answered(StatusCode),
    /// No server could be reached, or the reply broke off.
    Failed,
}

/// When the hub gives its own answer, if it has one, in place of the cloud's.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fallback {
    Never,
    /// Unless that answer is a refusal.
    IfAllowed,
    /// Only once the health check has found the cloud unreachable.
    IfOffline,
    Always,
}

/// For a read of `path`.
pub fn read_fallback(path: &str, objects: Option<&Objects>, is_node: bool, outcome: CloudOutcome) -> Fallback {
    // While the cloud is healthy, no Lease is ever read from the cache.
    let is_lease = objects.is_some_and(|objects| objects.scope.resource.is_leases());
    let is_watch = objects.is_some_and(|objects| objects.target.verb == Verb::Watch);
    match outcome {
        CloudOutcome::Failed if is_lease => Fallback::IfOffline,
        CloudOutcome::Failed => Fallback::Always,
        _ if is_lease => Fallback::Never,
        CloudOutcome::Answered(status) if !is_failing(status, path, objects, is_node) => Fallback::Never,
        _ if is_watch => Fallback::Always,
        _ => Fallback::IfAllowed,
    }
}

/// Whether this status means that the API server is failing, so that held data is better.
fn is_failing(status: StatusCode, path: &str, objects: Option<&Objects>, is_node: bool) -> bool {
    match status {
        // The node's certificate has expired. Its pods must still start.
        StatusCode::UNAUTHORIZED => is_node,
        // For an aggregated API, that is a healthy API server's word that another server is down.
        StatusCode::SERVICE_UNAVAILABLE => {
            path.strip_prefix("/apis/").and_then(|rest| rest.split('/').next()).is_none_or(is_built_in)
        }
        // With a resourceVersion, that is its word that the version is too large.
        StatusCode::GATEWAY_TIMEOUT => objects.is_none_or(|objects| objects.options.least_version() == 0),
        status => status.is_server_error(),
    }
}

/// For a write of the offline table. Any other write has no fallback.
pub fn write_fallback(write: OfflineWrite, outcome: CloudOutcome) -> Fallback {
    match (write, outcome) {
        (_, CloudOutcome::Failed) => Fallback::IfOffline,
        // A pod must start even while the API server is failing or the node's certificate has expired.
        (OfflineWrite::Token, CloudOutcome::Answered(status))
            if status.is_server_error() || status == StatusCode::UNAUTHORIZED =>
        {
            Fallback::IfAllowed
        }
        _ => Fallback::Never,
    }
}

#[cfg(test)]
mod tests;
