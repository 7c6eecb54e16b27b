use super::{CloudOutcome::*, Fallback::*, *};

const NODE: Option<&str> = Some("n1");
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";

/// `line` is a method, a URI and any headers, separated by spaces.
fn parse(line: &str) -> (Parts, Option<Target>) {
    let line = line.replace("LEASES", LEASES);
    let mut words = line.split(' ');
    let request = http::Request::builder().method(words.next().unwrap()).uri(words.next().unwrap());
    let headers = words.map(|header| header.split_once(':').unwrap());
    let request = headers.fold(request, |request, (name, value)| request.header(name, value));
    let (head, ()) = request.body(()).unwrap().into_parts();
    let target = Target::parse(&head.method, &head.uri).unwrap();
    (head, target)
}

fn named_plan(line: &str, as_node: Option<&str>) -> String {
    let (head, target) = parse(line);
    match plan(&head, target.as_ref(), as_node) {
        Plan::Upgrade => "Upgrade".into(),
        Plan::Forward => "Forward".into(),
        Plan::Malformed(_) => "Malformed".into(),
        Plan::Read(kind, _) => format!("{kind:?}"),
        Plan::Write(_, None) => "Write".into(),
        Plan::Write(_, Some(write)) => format!("{write:?}"),
    }
}

fn answered(code: u16) -> CloudOutcome {
    Answered(StatusCode::from_u16(code).unwrap())
}

#[test]
fn requests_that_are_planned_alike_for_every_caller() {
    for (request, expected) in [
        ("GET /api/v1/services?watch=true", "Informer"),
        ("GET /api/v1/services?resourceVersion=0", "Informer"),
        ("GET /api/v1/services?resourceVersion=0&limit=500", "Informer"),
        ("GET /api/v1/services?resourceVersion=7", "Informer"),
        ("GET /api/v1/services?resourceVersion=7&limit=500", "Consistent"),
        ("GET /api/v1/services", "Consistent"),
        ("GET /api/v1/services?resourceVersion=7&resourceVersionMatch=Exact", "Consistent"),
        ("GET /api/v1/services?continue=abc", "Consistent"),
        ("GET /api/v1/namespaces/a/pods/p?resourceVersion=0", "Consistent"),
        ("GET /api/v1/namespaces/a/pods/p/status", "Consistent"),
        ("GET /apis", "Consistent"),
        ("GET /version", "Consistent"),
        ("GET /openapi/v3", "Consistent"),
        ("GET /api/v1/services?continue=poolhub-abc", "NextPage"),
        ("GET /api/v1/services?labelSelector=a%20in", "Malformed"),
        ("GET /api/v1/services?limit=many", "Malformed"),
        ("GET /api/v1/services?futureOption=1", "Forward"),
        ("GET /api/v1/services Impersonate-User:admin", "Forward"),
        ("GET /api/v1/namespaces/a/pods/p/log", "Forward"),
        ("GET /apis/coordination.k8s.io/v1/namespaces/a/leases/n1", "Forward"),
        ("GET LEASES/n2", "Forward"),
        ("GET LEASES?watch=true", "Forward"),
        ("GET /healthz", "Forward"),
        ("GET /metrics", "Forward"),
        ("POST /api/v1/namespaces/a/events?dryRun=All", "Forward"),
        ("POST /api/v1/namespaces/a/events Impersonate-User:admin", "Forward"),
        ("POST /api/v1/namespaces/a/pods/p/exec Connection:Upgrade Upgrade:SPDY/3.1", "Upgrade"),
        ("GET /version Connection:Upgrade Upgrade:h2c", "Consistent"),
        ("POST /api/v1/namespaces/a/events", "Event"),
        ("POST /apis/events.k8s.io/v1/namespaces/a/events", "Event"),
        ("PATCH /api/v1/namespaces/a/events/e", "EventPatch"),
        ("PUT /api/v1/namespaces/a/events/e", "Write"),
        ("PUT LEASES/n2", "Write"),
        ("PUT /apis/coordination.k8s.io/v1/namespaces/a/leases/n1", "Write"),
        ("POST /apis/authentication.k8s.io/v1/tokenreviews", "Review"),
        ("POST /apis/authorization.k8s.io/v1/subjectaccessreviews", "Review"),
        ("POST /apis/authorization.k8s.io/v1/selfsubjectaccessreviews", "Review"),
        ("PUT /api/v1/nodes/n1", "Write"),
        ("PATCH /api/v1/namespaces/a/pods/p/ephemeralcontainers", "Write"),
        ("PUT /apis/storage.k8s.io/v1/csinodes/n2", "Write"),
        ("DELETE /api/v1/namespaces/a/pods/p", "Write"),
    ] {
        assert_eq!([NODE, None].map(|as_node| named_plan(request, as_node)), [expected; 2], "{request}");
    }
}

#[test]
fn requests_that_are_planned_by_their_caller() {
    for (request, for_the_node, for_a_pod) in [
        ("GET LEASES/n1", "Consistent", "Forward"),
        ("PUT LEASES/n1", "Lease", "Write"),
        ("POST LEASES", "Lease", "Write"),
        ("POST /api/v1/nodes", "CreateNode", "Write"),
        ("PATCH /api/v1/nodes/n1/status", "Status", "Amendment"),
        ("PATCH /api/v1/namespaces/a/pods/p/status", "Status", "Amendment"),
        ("PUT /api/v1/namespaces/a/pods/p/status", "Status", "Amendment"),
        ("POST /apis/storage.k8s.io/v1/csinodes", "CsiNode", "Write"),
        ("PUT /apis/storage.k8s.io/v1/csinodes/n1", "CsiNode", "Write"),
        ("POST /api/v1/namespaces/a/serviceaccounts/s/token", "Token", "AddOnToken"),
        ("PATCH /api/v1/nodes/n1", "Write", "Amendment"),
        ("PATCH /api/v1/nodes/n2/status", "Write", "Amendment"),
    ] {
        assert_eq!([NODE, None].map(|as_node| named_plan(request, as_node)), [for_the_node, for_a_pod], "{request}");
    }
}

#[test]
fn heartbeats_are_the_nodes_requests_for_its_own_node_and_lease() {
    for (request, expected) in [
        ("PUT LEASES/n1", true),
        ("GET LEASES/n1", true),
        ("POST LEASES", true),
        ("GET /api/v1/nodes/n1", true),
        ("PATCH /api/v1/nodes/n1/status", true),
        ("PUT LEASES/n2", false),
        ("GET /api/v1/nodes/n2", false),
        ("PATCH /api/v1/namespaces/a/pods/n1/status", false),
    ] {
        let target = parse(request).1.unwrap();
        assert_eq!([NODE, None].map(|as_node| is_heartbeat(&target, as_node)), [expected, false], "{request}");
    }
}

#[test]
fn when_what_is_held_answers_a_read() {
    let outcomes = [Overdue, Failed, answered(500), answered(503), answered(504), answered(401)];
    for (request, expected) in [
        ("GET /api/v1/services", [IfAllowed, Always, IfAllowed, IfAllowed, IfAllowed, IfAllowed]),
        ("GET /version", [IfAllowed, Always, IfAllowed, IfAllowed, IfAllowed, IfAllowed]),
        ("GET /api/v1/services?watch=true", [Always; 6]),
        ("GET /api/v1/services?resourceVersion=7", [IfAllowed, Always, IfAllowed, IfAllowed, Never, IfAllowed]),
        ("GET /apis/metrics.k8s.io/v1beta1/nodes", [IfAllowed, Always, IfAllowed, Never, IfAllowed, IfAllowed]),
        ("GET LEASES/n1", [Never, IfOffline, Never, Never, Never, Never]),
    ] {
        let (head, target) = parse(request);
        let Plan::Read(_, objects) = plan(&head, target.as_ref(), NODE) else { panic!("{request} is no read") };
        let fallback = |is_node, outcome| read_fallback(head.uri.path(), objects.as_deref(), is_node, outcome);
        assert_eq!(outcomes.map(|outcome| fallback(true, outcome)), expected, "{request}");
        assert_eq!(fallback(false, answered(401)), Never, "a pod hears that its token is refused");
        assert_eq!([200, 403, 404, 410, 429].map(|code| fallback(true, answered(code))), [Never; 5], "{request}");
    }
}

#[test]
fn when_the_hub_makes_a_write_itself() {
    let outcomes = [Failed, answered(500), answered(401), answered(403), answered(201)];
    for (write, expected) in [
        (OfflineWrite::Token, [IfOffline, IfAllowed, IfAllowed, Never, Never]),
        (OfflineWrite::AddOnToken, [IfOffline, Never, Never, Never, Never]),
        (OfflineWrite::Lease, [IfOffline, Never, Never, Never, Never]),
        (OfflineWrite::Status, [IfOffline, Never, Never, Never, Never]),
        (OfflineWrite::Event, [IfOffline, Never, Never, Never, Never]),
    ] {
        assert_eq!(outcomes.map(|outcome| write_fallback(write, outcome)), expected, "{write:?}");
    }
}

#[test]
fn a_request_is_for_a_site_lease_only_if_every_lease_that_it_names_is_one() {
    let patterns = ["a/app-*", "b/*"].map(|pattern| pattern.parse().unwrap());
    let named = |name: &str| Some(SiteLease::Named(name.into()));
    for (request, expected) in [
        ("GET /a/leases/app-1", named("app-1")),
        ("PUT /a/leases/app-1", named("app-1")),
        ("GET /a/leases?watch=true&fieldSelector=metadata.name%3Dapp-1", named("app-1")),
        ("POST /a/leases", Some(SiteLease::NamedInBody)),
        ("GET /b/leases?watch=true", Some(SiteLease::All)),
        ("GET /a/leases/other", None),
        ("GET /a/leases", None),
        ("POST /c/leases", None),
    ] {
        let (_, target) = parse(&request.replace(" /", " /apis/coordination.k8s.io/v1/namespaces/"));
        assert_eq!(site_lease(&target.unwrap(), &patterns), expected, "{request}");
    }
}
