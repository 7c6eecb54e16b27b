//! What a request's method, path and query mean to the API server.

use std::{fmt, str::FromStr, time::Duration};

use http::{Method, Uri};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::{Malformed, Object, Scope, Status, labels::is_subdomain};

/// A resource at one version, such as `apps/v1/deployments`. The core group is empty.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Resource {
    pub group: String,
    pub version: String,
    pub plural: String,
}

impl Resource {
    pub fn new(group: &str, version: &str, plural: &str) -> Self {
        Self { group: group.into(), version: version.into(), plural: plural.into() }
    }

    /// Pods, at v1.
    pub fn pods() -> Self {
        Self::new("", "v1", "pods")
    }

    /// Nodes, at v1.
    pub fn nodes() -> Self {
        Self::new("", "v1", "nodes")
    }

    /// Services, at v1.
    pub fn services() -> Self {
        Self::new("", "v1", "services")
    }

    /// EndpointSlices, at v1.
    pub fn endpoint_slices() -> Self {
        Self::new("discovery.k8s.io", "v1", "endpointslices")
    }

    /// Leases, at v1.
    pub fn leases() -> Self {
        Self::new("coordination.k8s.io", "v1", "leases")
    }

    /// Whether it is this resource, at any version.
    pub fn is(&self, group: &str, plural: &str) -> bool {
        self.group == group && self.plural == plural
    }

    /// Whether it is one of these, each as `plural` or `plural.group`, separated by spaces.
    pub fn is_among(&self, resources: &str) -> bool {
        let is_it = |name: &str| {
            let (plural, group) = name.split_once('.').unwrap_or((name, ""));
            self.is(group, plural)
        };
        resources.split(' ').any(is_it)
    }

    /// Whether it is Leases, at any version.
    pub fn is_leases(&self) -> bool {
        self.is("coordination.k8s.io", "leases")
    }

    /// Secrets are never shared, and the coordinator has Leases, Nodes and Pods of its own.
    pub fn may_be_pool_scoped(&self) -> bool {
        !self.is_leases() && !["secrets", "pods", "nodes"].iter().any(|plural| self.is("", plural))
    }

    /// Whether it is Events, of either group.
    pub fn is_events(&self) -> bool {
        self.is("", "events") || self.is("events.k8s.io", "events")
    }

    /// `plural.group`, as error messages name it.
    pub fn qualified(&self) -> String {
        if self.group.is_empty() { self.plural.clone() } else { format!("{}.{}", self.plural, self.group) }
    }

    /// The path of the resource's group and version.
    pub fn root(&self) -> String {
        let (group, version) = (escape_segment(&self.group), escape_segment(&self.version));
        if self.group.is_empty() { format!("/api/{version}") } else { format!("/apis/{group}/{version}") }
    }

    /// The URL path of one object.
    pub fn path_of(&self, namespace: &str, name: &str) -> String {
        format!("{}/{}", Scope::within(self.clone(), namespace), escape_segment(name))
    }
}

/// `group/version/resource`, with an empty group for the core one.
impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.group, self.version, self.plural)
    }
}

impl FromStr for Resource {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        match Vec::from_iter(text.split('/'))[..] {
            [group, version, plural]
                if (group.is_empty() || is_subdomain(group)) && is_subdomain(version) && is_subdomain(plural) =>
            {
                Ok(Self::new(group, version, plural))
            }
            _ => Err(Malformed::new("expected group/version/resource, such as /v1/services")),
        }
    }
}

/// Whether kube-apiserver itself serves a group. Any other is custom or aggregated, and may go.
pub fn is_built_in(group: &str) -> bool {
    const UNDER_K8S_IO: &str = "admissionregistration apiextensions apiregistration authentication authorization certificates \
                                coordination discovery events flowcontrol.apiserver networking node rbac.authorization resource \
                                scheduling storage";
    ["", "apps", "autoscaling", "batch", "policy"].contains(&group)
        || group.strip_suffix(".k8s.io").is_some_and(|name| UNDER_K8S_IO.split(' ').any(|known| known == name))
}

/// Whether kube-apiserver answers this itself, with an object. It passes other requests on: to an
/// aggregated API, a kubelet or a pod.
pub fn is_answered_by_the_api_server(uri: &Uri) -> bool {
    match Vec::from_iter(uri.path().trim_matches('/').split('/'))[..] {
        ["apis", group, ..] if !is_built_in(group) => false,
        ["api", _, "nodes", _, "proxy", ..] | ["api", _, "proxy", ..] => false,
        ["api", _, "namespaces", _, _, _, subresource, ..] => {
            !["proxy", "log", "exec", "attach", "portforward"].contains(&subresource)
        }
        ["api" | "apis" | "version", ..] => true,
        _ => false,
    }
}

/// A name as one segment of a URL path.
pub(super) fn escape_segment(segment: &str) -> impl fmt::Display {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b':');
    utf8_percent_encode(segment, ESCAPED)
}

/// What a request does, as RBAC names it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verb {
    Get,
    List,
    Watch,
    Create,
    Update,
    Patch,
    Delete,
    Other,
}

impl Verb {
    /// As RBAC has it. The keys of stored access checks have it too.
    pub fn name(self) -> &'static str {
        match self {
            Self::Get => "get",
            Self::List => "list",
            Self::Watch => "watch",
            Self::Create => "create",
            Self::Update => "update",
            Self::Patch => "patch",
            Self::Delete => "delete",
            Self::Other => "other",
        }
    }
}

/// A request for a resource. Absent parts are empty.
#[derive(Debug, Clone)]
pub struct Target {
    pub verb: Verb,
    pub resource: Resource,
    pub namespace: String,
    pub name: String,
    pub subresource: String,
    query: Vec<(String, String)>,
    /// Go drops a parameter with a semicolon or a bad escape, so the API server reads another query.
    ambiguous: bool,
}

impl Target {
    /// `None` for a path that names no resource: discovery, `/version`, OpenAPI and the like.
    pub fn parse(method: &Method, uri: &Uri) -> Result<Option<Self>, Malformed> {
        let path = percent_decode_str(uri.path()).decode_utf8().map_err(|_| Malformed::new("the path is not UTF-8"))?;
        let segments = Vec::from_iter(path.trim_matches('/').split('/'));
        if !path.starts_with('/')
            || (segments.len() > 1 && segments.iter().any(|segment| matches!(*segment, "." | "..")))
        {
            return Err(Malformed::new("the path must be absolute, without . or .. segments"));
        }
        let (group, version, rest) = match segments[..] {
            ["api", version, ref rest @ ..] if !rest.is_empty() => ("", version, rest),
            ["apis", group, version, ref rest @ ..] if !rest.is_empty() && !group.is_empty() => (group, version, rest),
            _ => return Ok(None),
        };
        let (watch_path, rest) = match rest {
            ["watch", rest @ ..] if !rest.is_empty() => (true, rest),
            _ => (false, rest),
        };
        let (namespace, rest) = match rest {
            ["namespaces", _, "status" | "finalize"] => ("", rest),
            ["namespaces", namespace, rest @ ..] if !rest.is_empty() => (*namespace, rest),
            _ => ("", rest),
        };
        let part = |index: usize| rest.get(index).copied().unwrap_or_default();
        let raw_query = uri.query().unwrap_or_default();
        let is_escape = |rest: &str| {
            rest.as_bytes().first_chunk::<2>().is_some_and(|digits| digits.iter().all(u8::is_ascii_hexdigit))
        };
        let mut target = Self {
            ambiguous: raw_query.contains(';')
                || !raw_query.split('%').skip(1).all(is_escape)
                || percent_decode_str(raw_query).decode_utf8().is_err(),
            verb: Verb::Other,
            resource: Resource::new(group, version, part(0)),
            namespace: namespace.into(),
            name: part(1).into(),
            subresource: part(2).into(),
            query: form_urlencoded::parse(raw_query.as_bytes()).into_owned().collect(),
        };
        if segments.iter().take(segments.len() - rest.len() + 3).any(|segment| segment.is_empty()) {
            return Err(Malformed::new("the path has an empty segment"));
        }
        target.verb = match *method {
            Method::GET if watch_path || (target.name.is_empty() && target.flag("watch") == Some(true)) => Verb::Watch,
            Method::GET if target.name.is_empty() => Verb::List,
            Method::GET => Verb::Get,
            Method::POST => Verb::Create,
            Method::PUT => Verb::Update,
            Method::PATCH => Verb::Patch,
            Method::DELETE => Verb::Delete,
            _ => Verb::Other,
        };
        Ok(Some(target))
    }

    /// The first value of a query parameter.
    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.query.iter().find(|(key, _)| key == name).map(|(_, value)| &**value)
    }

    /// Any value but `0` and `false` is true, as for the API server.
    fn flag(&self, name: &str) -> Option<bool> {
        self.parameter(name).map(|value| value != "0" && !value.eq_ignore_ascii_case("false"))
    }

    fn number(&self, name: &str) -> Result<Option<u64>, Malformed> {
        let text = self.parameter(name).filter(|text| !text.is_empty());
        text.map(|text| text.parse().map_err(|_| Malformed(format!("{name}: {text:?} is not a whole number"))))
            .transpose()
    }

    /// The key of the object that it names.
    pub fn key(&self) -> String {
        Object::key_of(&self.namespace, &self.name)
    }

    /// The path of the object that it names, without the subresource or the query.
    pub fn object_path(&self) -> String {
        self.resource.path_of(&self.namespace, &self.name)
    }

    /// The objects that the request is about.
    pub fn scope(&self) -> Result<Scope, Malformed> {
        if !self.name.is_empty() {
            return Ok(Scope::named(self.resource.clone(), &self.namespace, &self.name));
        }
        let selector = |name| self.parameter(name).unwrap_or_default();
        Scope::new(self.resource.clone(), &self.namespace, selector("labelSelector"), selector("fieldSelector"))
    }

    /// Whether every query parameter is one whose effect on a read the hub knows.
    pub fn has_only_known_parameters(&self) -> bool {
        const KNOWN: &str = "labelSelector fieldSelector watch allowWatchBookmarks resourceVersion resourceVersionMatch \
                             timeout timeoutSeconds limit continue sendInitialEvents pretty includeObject";
        let is_once = |key: &str| self.query.iter().filter(|(other, _)| other == key).count() == 1;
        !self.ambiguous && self.query.iter().all(|(key, _)| KNOWN.split(' ').any(|known| known == key) && is_once(key))
    }

    /// The error is the Status that the API server would give.
    pub fn read_options(&self) -> Result<ReadOptions, Status> {
        let version = self.number("resourceVersion")?;
        let limit = self.number("limit")?.filter(|&limit| limit > 0);
        let continue_token = self.parameter("continue").filter(|token| !token.is_empty());
        let initial_events = self.flag("sendInitialEvents");
        let matching = self.parameter("resourceVersionMatch").unwrap_or_default();
        let watch = self.verb == Verb::Watch;
        let valid = match matching {
            "" => initial_events.is_none(),
            _ if continue_token.is_some() => false,
            "NotOlderThan" if watch => initial_events.is_some(),
            "NotOlderThan" => initial_events.is_none() && version.is_some(),
            "Exact" => !watch && initial_events.is_none() && version > Some(0),
            _ => false,
        };
        if !valid {
            return Err(Status::invalid(
                "resourceVersion, resourceVersionMatch, sendInitialEvents and continue do not fit together",
            ));
        }
        let bookmarks = self.flag("allowWatchBookmarks") == Some(true);
        Ok(ReadOptions {
            version: match version {
                None => VersionMatch::Latest,
                Some(version @ 1..)
                    if self.verb == Verb::List && (matching == "Exact" || (matching.is_empty() && limit.is_some())) =>
                {
                    VersionMatch::Exact(version)
                }
                Some(version) => VersionMatch::AtLeast(version),
            },
            counts_remaining: self.scope().is_ok_and(|scope| !scope.has_selectors()),
            // The API server ignores the limit of a list at version 0.
            limit: limit.filter(|_| version != Some(0)).map(|limit| usize::try_from(limit).unwrap_or(usize::MAX)),
            continue_token: continue_token.map(Into::into),
            timeout: self
                .number("timeoutSeconds")?
                .filter(|&seconds| seconds > 0)
                .map(|seconds| Duration::from_secs(seconds.min(1 << 24))),
            bookmarks,
            initial_events: initial_events.unwrap_or(version.unwrap_or(0) == 0),
            marks_initial_end: bookmarks && initial_events.unwrap_or(version.unwrap_or(0) == 0),
        })
    }
}

/// Which resourceVersion a read will take.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum VersionMatch {
    /// A consistent read.
    Latest,
    AtLeast(u64),
    Exact(u64),
}

/// The query parameters of a list or a watch, apart from its selectors.
#[derive(Debug, Clone)]
pub struct ReadOptions {
    pub version: VersionMatch,
    pub limit: Option<usize>,
    /// A page says how many items follow it.
    pub counts_remaining: bool,
    pub continue_token: Option<String>,
    pub timeout: Option<Duration>,
    pub bookmarks: bool,
    /// A watch begins with the current state as ADDED events.
    pub initial_events: bool,
    /// Those events end with an annotated bookmark.
    pub marks_initial_end: bool,
}

impl ReadOptions {
    /// The lowest version that an answer may have.
    pub fn least_version(&self) -> u64 {
        match self.version {
            VersionMatch::Latest => 0,
            VersionMatch::AtLeast(version) | VersionMatch::Exact(version) => version,
        }
    }

    /// For a watch, the version after which it continues; `None` if it starts from the present.
    pub fn resumes_from(&self) -> Option<u64> {
        Some(self.least_version()).filter(|&version| version > 0 && !self.initial_events)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get(uri: &str) -> Result<Option<Target>, Malformed> {
        Target::parse(&Method::GET, &uri.parse().unwrap())
    }

    #[test]
    fn paths_are_read_as_the_api_server_reads_them() {
        for (uri, expected) in [
            ("/api/v1/pods?watch=true", "Watch /v1/pods   "),
            ("/api/v1/pods?watch=0", "List /v1/pods   "),
            ("/api/v1/watch/namespaces/a/pods/p", "Watch /v1/pods a p "),
            ("/api/v1/namespaces/a", "Get /v1/namespaces  a "),
            ("/api/v1/namespaces/a/status", "Get /v1/namespaces  a status"),
            ("/api/v1/namespaces/a/pods/p/log", "Get /v1/pods a p log"),
            ("/api/v1/namespaces/a/pods/p/proxy//x", "Get /v1/pods a p proxy"),
            ("/apis/apps/v1/namespaces/a/deployments/", "List apps/v1/deployments a  "),
            (
                "/apis/rbac.authorization.k8s.io/v1/clusterroles/a%3Ab",
                "Get rbac.authorization.k8s.io/v1/clusterroles  a:b ",
            ),
        ] {
            let t = get(uri).unwrap().unwrap();
            assert_eq!(format!("{:?} {} {} {} {}", t.verb, t.resource, t.namespace, t.name, t.subresource), expected);
        }
        for uri in ["/", "/version", "/api/v1", "/apis/apps/v1", "/openapi/v3/apis/apps/v1"] {
            assert!(get(uri).unwrap().is_none(), "{uri}");
        }
        for uri in ["/api/v1/namespaces//secrets", "/api/v1/pods/../secrets", "/api/v1/%ff"] {
            assert!(get(uri).is_err(), "{uri}");
        }
    }

    #[test]
    fn a_query_that_go_reads_differently_is_not_understood() {
        let understood = |query| get(&format!("/api/v1/pods?{query}")).unwrap().unwrap().has_only_known_parameters();
        assert!(understood("fieldSelector=a%3Db&limit=1"));
        assert_eq!(
            ["fieldSelector=a;b", "fieldSelector=%zz", "fieldSelector=%ff", "limit=1&limit=2", "other=1"]
                .map(understood),
            [false; 5]
        );
    }

    #[test]
    fn a_resource_of_another_group_is_another_resource() {
        let is_among = |group| Resource::new(group, "v1", "nodes").is_among("pods nodes nodes.example.test");
        assert_eq!(["", "example.test", "longhorn.io"].map(is_among), [true, true, false]);
    }

    #[test]
    fn what_the_api_server_passes_on_is_not_its_own_answer() {
        let is_own = |path: &str| is_answered_by_the_api_server(&path.parse().unwrap());
        let own = ["/version", "/apis", "/api/v1/namespaces/a/pods/log", "/api/v1/namespaces/a/pods/p/status"];
        assert_eq!(own.map(is_own), [true; 4]);
        let others = [
            "/api/v1/namespaces/a/services/s/proxy/x",
            "/api/v1/namespaces/a/pods/p/log",
            "/api/v1/nodes/n/proxy",
            "/apis/metrics.k8s.io/v1beta1/pods",
        ];
        assert_eq!(others.map(is_own), [false; 4]);
    }

    #[test]
    fn version_parameters() {
        let options = |query| get(&format!("/api/v1/pods?{query}")).unwrap().unwrap().read_options();
        assert_eq!(options("limit=5").unwrap().version, VersionMatch::Latest);
        assert_eq!(options("resourceVersion=0&limit=500").unwrap().limit, None);
        assert_eq!(options("resourceVersion=9&limit=5").unwrap().version, VersionMatch::Exact(9));
        assert_eq!(options("watch=1&resourceVersion=9").unwrap().resumes_from(), Some(9));
        assert!(options("watch=1&resourceVersion=0").unwrap().initial_events);
        let streaming = "watch=1&resourceVersion=9&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true";
        assert!(options(streaming).is_ok_and(|options| options.marks_initial_end && options.resumes_from().is_none()));
        assert_eq!(options("resourceVersion=x").unwrap_err().code, 400);
        assert_eq!(options("watch=1&sendInitialEvents=true").unwrap_err().code, 422);
        assert_eq!(options("resourceVersionMatch=Exact&resourceVersion=0").unwrap_err().code, 422);
    }
}
