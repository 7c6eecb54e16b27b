//! Every setting: its name, default and meaning. A flag, a `POOLHUB_*` variable and a key of the
//! config file are three spellings of one setting.

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Value(&'static str),
    /// Alone it means true; a value must follow an equals sign.
    Switch,
    /// Separated by commas.
    List(&'static str),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Support {
    Full,
    /// YurtHub's, and without meaning here.
    Ignored,
    /// For a feature that poolhub lacks. The hub runs without it, and says so.
    Lacking,
    /// For a feature that poolhub lacks and could not do without.
    Refused,
}

pub struct Flag {
    pub name: &'static str,
    pub form: Form,
    pub default: &'static str,
    pub help: &'static str,
    pub support: Support,
}

use {Form::*, Support::*};

const fn flag(name: &'static str, form: Form, default: &'static str, help: &'static str) -> Flag {
    Flag { name, form, default, help, support: Full }
}

const fn other(support: Support, name: &'static str, form: Form, help: &'static str) -> Flag {
    Flag { name, form, default: "", help, support }
}

const ANY: Form = Value("VALUE");
const NO_POD_ADDRESS: &str = "there is no pod-facing address or TLS listener yet";
const NO_FILTERS: &str = "there are no response filters yet";
const NO_ENROLMENT: &str = "poolhub cannot enrol a node yet; use --kubeconfig or --bootstrap-mode=kubeletcertificate";

#[rustfmt::skip]
pub const FLAGS: &[Flag] = &[
    flag("config", Value("FILE"), "", "YAML file of settings, keyed by flag name"),
    flag("kubeconfig", Value("FILE"), "", "The API server, its CA and the node's credential"),
    flag("bootstrap-mode", Value("MODE"), "token", "kubeletcertificate uses kubelet's files in place of --kubeconfig"),
    flag("server-addr", List("URL"), "", "API servers, in place of the kubeconfig's"),
    flag("lb-mode", Value("MODE"), "rr", "rr takes the healthy servers in turn, priority the first of them"),
    flag("node-name", Value("NAME"), "", "This node's name; by default the one in its certificate"),
    flag("root-dir", Value("DIR"), "/var/lib/yurthub", "Where the store's encryption key is kept"),
    flag("disk-cache-path", Value("DIR"), "/etc/kubernetes/cache/", "The store is in _internal/poolhub below this"),
    flag("bind-proxy-address", Value("IP"), "127.0.0.1", "Address of the proxy"),
    flag("proxy-port", Value("PORT"), "10261", "Port of the proxy"),
    flag("bind-address", Value("IP"), "127.0.0.1", "Address of the management port"),
    flag("serve-port", Value("PORT"), "10267", "The management port"),
    flag("node-uids", List("UID"), "", "Users beside root and the hub's own who act as the node on loopback"),
    flag("heartbeat-interval-seconds", Value("N"), "10", "A silent link is noticed within this"),
    flag("heartbeat-timeout-seconds", Value("N"), "2", "How long a server may take before held data is served"),
    flag("heartbeat-healthy-threshold", Value("N"), "2", "Answers in a row that end an outage"),
    flag("min-request-timeout", Value("DURATION"), "30m", "A watch without a timeout lasts once to twice this"),
    flag("never-cache", List("RULE"), "", "What to forward only: resource=NAME[.GROUP], namespace=NAME, caller=USER, joined by &"),
    flag("namespace", Value("NAME"), "kube-system", "Namespace of the ConfigMap yurt-hub-cfg, which holds live settings"),
    flag("cache-unused-for", Value("DURATION"), "24h", "What no pod needs is collected when it has been unused for this long"),
    flag("gc-frequency", Value("MINUTES"), "120", "Time between collections; 0 means 60"),
    flag("pool-scope-resources", List("GROUP/VERSION/RESOURCE"), "", "Shared resources, beside Services and EndpointSlices"),
    flag("nodepool-name", Value("NAME"), "", "The pool that this node belongs to"),
    flag("pool-members", List("NODE"), "", "The pool's members, instead of asking the cloud"),
    flag("enable-coordinator", Switch, "false", "Join the pool at --coordinator-server-addr"),
    flag("coordinator-server-addr", List("URL"), "https://pool-coordinator-apiserver:443", "Coordinators, in order of preference"),
    flag("serve-coordinator", Switch, "false", "Also run the built-in coordinator"),
    flag("node-ip", Value("IP"), "", "Address of the built-in coordinator; by default that of the default route"),
    flag("coordinator-port", Value("PORT"), "10270", "Port of the built-in coordinator"),
    flag("leader-elect", Switch, "true", "Whether this hub may lead its pool"),
    flag("leader-elect-lease-duration", Value("DURATION"), "15s", "How long others wait for a silent leader"),
    flag("leader-elect-renew-deadline", Value("DURATION"), "10s", "A leader that cannot renew gives up after this"),
    flag("leader-elect-retry-period", Value("DURATION"), "2s", "Time between renewals, and between attempts"),
    flag("leader-elect-resource-lock", Value("KIND"), "leases", "Must be leases"),
    flag("leader-elect-resource-namespace", Value("NAME"), "kube-system", "Namespace of the election's Lease"),
    flag("leader-elect-resource-name", Value("NAME"), "yurthub", "Name of the election's Lease"),
    flag("working-mode", Value("MODE"), "edge", "Must be edge"),
    flag("v", Value("LEVEL"), "0", "From 4 on, log each request and each retry"),

    other(Lacking, "enable-dummy-if", Switch, NO_POD_ADDRESS),
    other(Lacking, "dummy-if-name", ANY, NO_POD_ADDRESS),
    other(Lacking, "dummy-if-ip", ANY, NO_POD_ADDRESS),
    other(Lacking, "proxy-secure-port", ANY, NO_POD_ADDRESS),
    other(Lacking, "access-server-through-hub", Switch, NO_POD_ADDRESS),
    other(Lacking, "enable-resource-filter", Switch, NO_FILTERS),
    other(Lacking, "disabled-resource-filters", ANY, NO_FILTERS),
    other(Lacking, "enable-pool-service-topology", Switch, NO_FILTERS),
    other(Lacking, "enable-node-pool", Switch, NO_FILTERS),
    other(Lacking, "multiplexer-port", ANY, "hubs do not relay for one another yet"),
    other(Lacking, "discovery-token-ca-cert-hash", ANY, NO_ENROLMENT),
    other(Lacking, "discovery-token-unsafe-skip-ca-verification", Switch, NO_ENROLMENT),
    other(Lacking, "hub-cert-organizations", ANY, NO_ENROLMENT),
    other(Lacking, "coordinator-storage-prefix", ANY, "the coordinator cannot use etcd yet"),
    other(Refused, "coordinator-storage-addr", ANY, "the coordinator cannot use etcd yet"),
    other(Refused, "bootstrap-file", ANY, NO_ENROLMENT),
    other(Refused, "join-token", ANY, NO_ENROLMENT),
    other(Refused, "host-control-plane-address", ANY, "poolhub has no local mode"),

    other(Ignored, "enable-iptables", Switch, ""),
    other(Ignored, "profiling", Switch, ""),
    other(Ignored, "heartbeat-failed-retry", ANY, ""),
    other(Ignored, "kubelet-health-grace-period", ANY, ""),
    other(Ignored, "max-requests-in-flight", ANY, ""),
    // klog's.
    other(Ignored, "add-dir-header", Switch, ""),
    other(Ignored, "alsologtostderr", Switch, ""),
    other(Ignored, "logtostderr", Switch, ""),
    other(Ignored, "one-output", Switch, ""),
    other(Ignored, "skip-headers", Switch, ""),
    other(Ignored, "skip-log-headers", Switch, ""),
    other(Ignored, "log-backtrace-at", ANY, ""),
    other(Ignored, "log-dir", ANY, ""),
    other(Ignored, "log-file", ANY, ""),
    other(Ignored, "log-file-max-size", ANY, ""),
    other(Ignored, "log-flush-frequency", ANY, ""),
    other(Ignored, "stderrthreshold", ANY, ""),
    other(Ignored, "vmodule", ANY, ""),
];

/// Underscores stand for dashes, as in Kubernetes' own programs.
pub fn find(name: &str) -> Option<&'static Flag> {
    FLAGS.iter().find(|flag| flag.name == name.replace('_', "-"))
}

/// The end of a message about an unknown name.
pub fn suggest(name: &str) -> String {
    let scored = FLAGS.iter().map(|flag| (strsim::jaro_winkler(&name.to_lowercase(), flag.name), flag.name));
    let nearest = scored.max_by(|a, b| a.0.total_cmp(&b.0)).filter(|(score, _)| *score > 0.8);
    nearest.map_or_else(String::new, |(_, name)| format!("; did you mean {name}?"))
}
