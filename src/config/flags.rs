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
    /// For a feature that poolhub lacks and could not do without.
    Refused,
    /// Not a setting, but an option of these commands, on the command line only. The daemon is "".
    For(&'static [&'static str]),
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

const fn option(commands: &'static [&'static str], flag: Flag) -> Flag {
    Flag { support: For(commands), ..flag }
}

impl Flag {
    pub fn short(&self) -> Option<char> {
        ["output", "watch"].contains(&self.name).then(|| self.name.chars().next())?
    }
}

const ANY: Form = Value("VALUE");

#[rustfmt::skip]
pub const FLAGS: &[Flag] = &[
    flag("config", Value("FILE"), "", "YAML file of settings, keyed by flag name"),
    flag("kubeconfig", Value("FILE"), "", "The API server, its CA and the node's credential"),
    flag("bootstrap-mode", Value("MODE"), "token", "Without --kubeconfig: token enrols the node, kubeletcertificate uses kubelet's files"),
    flag("join-token", Value("TOKEN"), "", "Bootstrap token with which to enrol"),
    flag("bootstrap-file", Value("FILE"), "", "Bootstrap kubeconfig with which to enrol"),
    flag("discovery-token-ca-cert-hash", List("PIN"), "", "sha256:<hex> of the CA's public key, for --join-token"),
    flag("discovery-token-unsafe-skip-ca-verification", Switch, "true", "Whether a join token is enough without a pin"),
    flag("client-certificate-shape", Value("SHAPE"), "auto", "stock or openyurt; auto is openyurt if --hub-cert-organizations is set"),
    flag("hub-cert-organizations", List("NAME"), "", "Further organizations in a client certificate of OpenYurt's shape"),
    flag("server-addr", List("URL"), "", "API servers, in place of the kubeconfig's"),
    flag("lb-mode", Value("MODE"), "rr", "rr takes the healthy servers in turn, priority the first of them"),
    flag("node-name", Value("NAME"), "", "This node's name; by default the one in its certificate"),
    flag("root-dir", Value("DIR"), "/var/lib/yurthub", "Where certificates and the store's encryption key are kept"),
    flag("store-key-file", Value("FILE"), "", "The store's encryption key; by default the systemd credential poolhub-store.key, else one that the hub makes"),
    flag("disk-cache-path", Value("DIR"), "/etc/kubernetes/cache/", "The store is in _internal/poolhub below this"),
    flag("bind-proxy-address", Value("IP"), "127.0.0.1", "Address of the proxy"),
    flag("proxy-port", Value("PORT"), "10261", "Port of the proxy"),
    flag("bind-address", Value("IP"), "127.0.0.1", "Address of the management port"),
    flag("serve-port", Value("PORT"), "10267", "The management port"),
    flag("node-uids", List("UID"), "", "Users beside root and the hub's own who act as the node on loopback"),
    flag("trust-host-network-pods", Switch, "false", "Let those users act as the node from within a pod, too"),
    flag("enable-dummy-if", Switch, "true", "Make a link with an address for pods; otherwise they use --bind-proxy-address"),
    flag("dummy-if-name", Value("NAME"), "hub-dummy0", "Name of that link"),
    flag("dummy-if-ip", Value("IP"), "169.254.2.1", "Its address; fd00::2:1 if --bind-address is IPv6"),
    flag("proxy-secure-port", Value("PORT"), "10268", "The TLS port for pods"),
    flag("serving-certificate", Value("ISSUER"), "auto", "cluster, local, or auto: the local CA until the cluster approves a request"),
    flag("enable-resource-filter", Switch, "true", "Whether any response filter acts"),
    flag("disabled-resource-filters", List("NAME"), "", "Filters that do not act; * for all"),
    flag("forward-kube-service", Switch, "false", "Send the kubernetes Service's traffic to the hub even with the local CA"),
    flag("access-server-through-hub", Switch, "true", "If false, pods are given the API server's own address"),
    flag("heartbeat-interval-seconds", Value("N"), "10", "A silent link is noticed within this"),
    flag("heartbeat-timeout-seconds", Value("N"), "2", "How long a server may take before held data is served"),
    flag("heartbeat-healthy-threshold", Value("N"), "2", "Answers in a row that end an outage"),
    flag("min-request-timeout", Value("DURATION"), "30m", "A watch without a timeout lasts once to twice this"),
    flag("never-cache", List("RULE"), "", "What to forward only: resource=NAME[.GROUP], namespace=NAME, caller=USER, joined by &"),
    flag("namespace", Value("NAME"), "kube-system", "Namespace of the ConfigMap yurt-hub-cfg, which holds live settings"),
    flag("cache-unused-for", Value("DURATION"), "24h", "What no pod needs is collected when it has been unused for this long"),
    flag("cache-refresh-period", Value("DURATION"), "8m", "How often what pods need, and no watch covers, is compared with the cloud"),
    flag("upstream-watch-timeout", Value("DURATION"), "20m", "The hub's own watches last about this long before they are renewed"),
    flag("cache-max-bytes", Value("BYTES"), "1Gi", "Budget for all that is cached; what pods need to restart is kept beyond it"),
    flag("disk-free-floor", Value("BYTES"), "auto", "Nothing is written with less free; auto is 64Mi, or a twentieth of a smaller disk"),
    flag("max-requests-in-flight", Value("N"), "250", "Requests under way, of all callers but the node; 0 for no limit"),
    flag("caller-max-requests", Value("N"), "64", "Requests under way, of one such caller"),
    flag("caller-max-watches", Value("N"), "2048", "Its watches, followed logs and execs"),
    flag("caller-max-bytes", Value("BYTES"), "64Mi", "Its share of the budget; past it, it is proxied uncached"),
    flag("gc-frequency", Value("MINUTES"), "120", "Time between collections; 0 means 60"),
    flag("pool-scope-resources", List("GROUP/VERSION/RESOURCE"), "", "Shared resources, beside Services and EndpointSlices"),
    flag("nodepool-name", Value("NAME"), "", "The pool that this node belongs to"),
    flag("pool-members", List("NODE"), "", "The pool's members, instead of asking the cloud"),
    flag("enable-node-pool", Switch, "true", "Take the members from the NodePool, if there is one"),
    flag("enable-pool-service-topology", Switch, "false", "Prefer NodeBuckets to the NodePool"),
    flag("enable-coordinator", Switch, "false", "Join the pool at --coordinator-server-addr"),
    flag("coordinator-server-addr", List("URL"), "https://pool-coordinator-apiserver:443", "Coordinators, in order of preference"),
    flag("serve-coordinator", Switch, "false", "Also run the built-in coordinator"),
    flag("node-ip", Value("IP"), "", "Address for peers and the built-in coordinator; by default that of the default route"),
    flag("coordinator-port", Value("PORT"), "10270", "Port of the built-in coordinator"),
    flag("coordinator-storage-addr", List("URL"), "", "An etcd cluster that the pool's coordinators share"),
    flag("coordinator-storage-prefix", Value("KEY"), "/registry", "What their keys in it begin with"),
    flag("coordinator-storage-ca-file", Value("FILE"), "", "The CA of an https:// etcd"),
    flag("coordinator-storage-cert-file", Value("FILE"), "", "The client certificate for it"),
    flag("coordinator-storage-key-file", Value("FILE"), "", "The key of that certificate"),
    flag("pool-relay", Value("CLASS"), "all", "What goes through a peer without an uplink, and is carried for peers: all, heartbeat or off"),
    flag("multiplexer-port", Value("PORT"), "10269", "The port for peers"),
    flag("peer-advertise-address", Value("IP[:PORT]"), "", "Where peers reach this hub; by default the node's address"),
    flag("valid-for", Value("DURATION"), "1h", "How long the result of poolhub kubeconfig works"),
    flag("leader-elect", Switch, "true", "Whether this hub may lead its pool"),
    flag("leader-elect-lease-duration", Value("DURATION"), "15s", "How long others wait for a silent leader"),
    flag("leader-elect-renew-deadline", Value("DURATION"), "10s", "A leader that cannot renew gives up after this"),
    flag("leader-elect-retry-period", Value("DURATION"), "2s", "Time between renewals, and between attempts"),
    flag("leader-elect-resource-lock", Value("KIND"), "leases", "Must be leases"),
    flag("leader-elect-resource-namespace", Value("NAME"), "kube-system", "Namespace of the election's Lease"),
    flag("leader-elect-resource-name", Value("NAME"), "yurthub", "Name of the election's Lease"),
    flag("working-mode", Value("MODE"), "edge", "edge, or cloud: nothing is stored, and only pool-scoped resources are held"),
    flag("static-pod-path", Value("DIR"), "/etc/kubernetes/manifests", "Where the upgrade route replaces a static pod's manifest"),
    flag("site-registries", List("HOST"), "", "Image registries that are reachable offline, for poolhub doctor"),
    flag("log-format", Value("FORMAT"), "text", "text or json"),
    flag("v", Value("LEVEL"), "0", "From 4 on, log each request and each retry"),

    option(&["", "coordinator", "install", "uninstall"], flag("dry-run", Switch, "false", "Check everything, and neither start nor change anything")),
    option(&["install"], flag("kubelet-unit", Value("NAME"), "kubelet.service", "kubelet's systemd unit; empty to leave kubelet alone")),
    option(&["install", "uninstall"], flag("ready-for", Value("DURATION"), "20s", "How long the node must stay Ready, or all is rolled back")),
    option(&["uninstall"], flag("force", Switch, "false", "Go on even if kubelet cannot reach the cloud by itself")),
    option(&["uninstall"], flag("purge", Switch, "false", "Also remove the binary, the settings, the cache and the hub's own keys")),
    option(&["status"], flag("watch", Switch, "false", "Show it again every 2 s")),
    option(&["status", "doctor", "cache"], flag("output", Value("FORMAT"), "text", "text or json")),

    other(Refused, "host-control-plane-address", ANY, "poolhub has no local mode; keep YurtHub on this node"),

    other(Ignored, "enable-iptables", Switch, ""),
    other(Ignored, "profiling", Switch, ""),
    other(Ignored, "heartbeat-failed-retry", ANY, ""),
    other(Ignored, "kubelet-health-grace-period", ANY, ""),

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
    other(Ignored, "logging-format", ANY, ""),
];

/// Underscores stand for dashes, as in Kubernetes' own programs.
pub fn find(name: &str) -> Option<&'static Flag> {
    FLAGS
        .iter()
        .find(|flag| flag.name == name.replace('_', "-") || flag.short().is_some_and(|short| name.chars().eq([short])))
}

/// The end of a message about an unknown name.
pub fn suggest(name: &str) -> String {
    nearest(name, FLAGS.iter().map(|flag| flag.name))
}

pub fn nearest<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> String {
    let scored = known.map(|known| (strsim::jaro_winkler(&name.to_lowercase(), &known.to_lowercase()), known));
    let nearest = scored.max_by(|a, b| a.0.total_cmp(&b.0)).filter(|(score, _)| *score > 0.8);
    nearest.map_or_else(String::new, |(_, name)| format!("; did you mean {name}?"))
}
