//! Pods as clients of the hub.

use std::{collections::BTreeMap, fs};

use serde_json::{Value, json};

use lab::{
    client::{Client, with},
    go::{client_go, decoded},
    node::{Node, Site},
    objects::*,
    process::{self, Process, program},
    until, until_eq,
};

const HUB: &str = "https://169.254.2.1:10268";
const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// A pod that sees the node's programs, such as curl and iptables, at their usual paths.
pub fn pod_with_programs(name: &str, host_network: bool, script: &str) -> Value {
    let paths = ["/usr", "/lib", "/lib64", "/sbin", "/etc/alternatives"].into_iter().map(std::path::PathBuf::from);
    let paths = paths
        .chain([client_go().into(), fs::canonicalize(program("kube-proxy")).unwrap()])
        .filter(|path| path.exists());
    let (volumes, mounts): (Vec<_>, Vec<_>) = paths
        .enumerate()
        .map(|(index, path)| (format!("v{index}"), path))
        .map(|(name, path)| {
            (
                json!({"name": name, "hostPath": {"path": path}}),
                json!({"name": name, "mountPath": path, "readOnly": true}),
            )
        })
        .unzip();
    let container = json!({
        "name": "main", "image": "localhost/busybox:lab", "imagePullPolicy": "Never", "volumeMounts": mounts,
        "command": ["sh", "-c", format!("export PATH=/bin:/usr/bin:/usr/sbin; {script}; exit 1"), format!("pod:{name}")],
    });
    json!({"metadata": {"name": name}, "spec": {
        "nodeName": "n1", "hostNetwork": host_network, "terminationGracePeriodSeconds": 1,
        "tolerations": [{"operator": "Exists"}], "containers": [container], "volumes": volumes,
    }})
}

fn add_volume(pod: &mut Value, path: &str, mut volume: Value) {
    volume["name"] = json!("added");
    pod["spec"]["volumes"].as_array_mut().unwrap().push(volume);
    pod["spec"]["containers"][0]["volumeMounts"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "added", "mountPath": path}));
}

async fn boot(site: &Site, node: &mut Node) {
    node.boot();
    site.until_ready(node).await;
    node.until_hub("/pods/pointedAtHub", true).await;
}

#[tokio::test]
async fn in_cluster_clients_and_kube_proxy_as_a_pod_start_after_an_offline_reboot() {
    let site = Site::start().await;
    let (lab, mut node) = (&site.lab, site.node(1, Some("--forward-kube-service"), ""));
    node.set("HOST_KUBE_PROXY", "no");
    boot(&site, &mut node).await;
    lab.grant("system:serviceaccounts:default", "list,watch", "configmaps").await;

    // As kubeadm deploys it: its kubeconfig names the cloud, and inclusterconfig takes that away.
    let system = |plural| format!("/api/v1/namespaces/kube-system/{plural}");
    let config = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\nmode: iptables\noomScoreAdj: 0\n\
        clusterCIDR: 10.244.0.0/16\nconntrack: {maxPerCore: 0}\nclientConnection:\n  kubeconfig: /config/kubeconfig.conf\n";
    lab.admin
        .create(&system("configmaps"), &json!({"metadata": {"name": "kube-proxy"}, "data": {"config.conf": config}}))
        .await;
    lab.admin.create(&system("serviceaccounts"), &json!({"metadata": {"name": "kube-proxy"}})).await;
    let binding =
        "create clusterrolebinding proxy --clusterrole=system:node-proxier --serviceaccount=kube-system:kube-proxy";
    lab.kubectl(&Vec::from_iter(binding.split(' '))).await;
    let binary = fs::canonicalize(program("kube-proxy")).unwrap();
    let mut proxy = pod_with_programs("kube-proxy", true, &format!("{binary:?} --config=/config/config.conf"));
    add_volume(&mut proxy, "/config", json!({"configMap": {"name": "kube-proxy"}}));
    proxy["spec"]["serviceAccountName"] = json!("kube-proxy");
    proxy["spec"]["containers"][0]["securityContext"] = json!({"privileged": true});
    lab.admin.create(&system("pods"), &proxy).await;
    let mut kubernetes = slice("kubernetes", "10.77.0.1");
    kubernetes["metadata"]["labels"] = json!({"kubernetes.io/service-name": "kubernetes"});
    kubernetes["ports"] = json!([{"name": "https", "port": 6443}]);
    lab.admin.create(SLICES, &kubernetes).await;

    let informer = |name, host_network, prefix: &str, port: u16| {
        pod_with_programs(name, host_network, &format!("{prefix} {:?} in-cluster :{port}", client_go()))
    };
    lab.admin.create(PODS, &informer("stock", false, "", 80)).await;
    lab.admin
        .create(
            PODS,
            &informer("by-cluster-ip", true, "KUBERNETES_SERVICE_HOST=10.96.0.1 KUBERNETES_SERVICE_PORT=443", 8081),
        )
        .await;
    // The brief token's time must not go on the start of other pods.
    node.until_running(&["by-cluster-ip", "kube-proxy", "stock"]).await;
    // The API server issues no token for under ten minutes, so by default the lab signs a shorter one with its key.
    let is_patient = std::env::var_os("POOLHUB_LAB_LONG").is_some();
    let minted = json!({"metadata": {"name": "brief"}, "stringData": {"token": lab.brief_token("default", 30).await}});
    lab.admin.create(SECRETS, &minted).await;
    let token = match is_patient {
        true => json!({"serviceAccountToken": {"path": "token", "expirationSeconds": 600}}),
        false => json!({"secret": {"name": "brief"}}),
    };
    let mut brief = informer("brief", true, &format!("httpd -p 8083 -h {ACCOUNT};"), 8082);
    add_volume(
        &mut brief,
        ACCOUNT,
        json!({"projected": {"sources": [token, {"configMap": {"name": "kube-root-ca.crt"}}]}}),
    );
    lab.admin.create(PODS, &brief).await;

    let until_synced = async |node: &Node, names: &str| {
        let stock = async || {
            let pod: Value =
                serde_json::from_str(&node.fetch(&format!("127.0.0.1:10261{PODS}/stock")).await).unwrap_or_default();
            node.fetch(pod["status"]["podIP"].as_str().unwrap_or("127.0.0.1:1")).await
        };
        until_eq("the stock client has synced", format!("{HUB} [{names}]"), stock).await;
        for (port, server) in [(8081, "https://10.96.0.1:443"), (8082, HUB)] {
            until_eq("the client has synced", format!("{server} [{names}]"), async || {
                node.fetch(&format!("127.0.0.1:{port}")).await
            })
            .await;
        }
    };
    until_synced(&node, "default/kube-root-ca.crt").await;
    lab.admin.create(CONFIG_MAPS, &config_map("new", "1")).await;
    until_synced(&node, "default/kube-root-ca.crt default/new").await;

    node.cut().await;
    node.until_hub("/cloud/healthy", false).await;
    node.until_hub("/cache/unsaved", 0).await;
    let token = node.fetch("127.0.0.1:8083/token").await;
    let is_refused = async || Client::tls(lab.cloud.address, None).bearer(&token).get(CONFIG_MAPS).await.code == 401;
    for _ in 0..if is_patient { 700 } else { 0 } {
        tokio::time::sleep(std::time::Duration::from_secs((!is_refused().await).into())).await;
    }
    until_eq("the brief token has expired", true, is_refused).await;
    node.power_off();
    node.boot();
    until_synced(&node, "default/kube-root-ca.crt default/new").await;
    assert_eq!(node.fetch("127.0.0.1:8083/token").await, token);

    node.shell("ip link delete hub-dummy0").await.unwrap();
    let version =
        format!("--http2 --cacert /var/lib/yurthub/pki/poolhub-local-ca.crt -o /dev/null -w %{{http_version}} {HUB}");
    until_eq("the link is back, and speaks HTTP/2", "2", async || node.fetch(&version).await).await;
}

/// Runs one curl for each request, in a pod or on the node, and returns the status codes.
async fn codes(node: &Node, place: &str, requests: &[String]) -> Vec<u16> {
    let curls =
        requests.iter().map(|request| format!("/usr/bin/curl -sk -m 20 -o /dev/null -w '%{{http_code}} ' {request};"));
    let script = String::from_iter(curls) + "true";
    fs::write(node.disk.join("var-lib/curls"), script).unwrap();
    let line = match place {
        "root" => "sh /var/lib/curls".into(),
        "nobody" => "setpriv --reuid=65534 sh </var/lib/curls".into(),
        pod => format!(
            "ctr -n k8s.io task exec --exec-id curls $(ctr -n k8s.io containers list -q \
            'labels.\"io.kubernetes.pod.name\"=={pod},labels.\"io.cri-containerd.kind\"==container') sh -c \"$(cat /var/lib/curls)\""
        ),
    };
    node.shell(&line).await.unwrap().split_whitespace().map(|code| code.parse().unwrap()).collect()
}

#[tokio::test]
async fn every_caller_gets_the_api_servers_answer_or_a_refusal() {
    let site = Site::start().await;
    let (lab, mut node) = (&site.lab, site.node(1, Some(""), ""));
    boot(&site, &mut node).await;
    lab.admin.create(SECRETS, &json!({"metadata": {"name": "s"}, "stringData": {"key": "hidden"}})).await;
    for (name, host_network) in [("host", true), ("own", false)] {
        let mut pod = pod_with_programs(name, host_network, "sleep 2147483647");
        add_volume(&mut pod, "/secret", json!({"secret": {"secretName": "s"}}));
        lab.admin.create(PODS, &pod).await;
    }
    let other_token = lab.token("other").await;
    lab.kubectl(&["create", "role", "reader", "--verb=list,watch", "--resource=services,configmaps"]).await;
    lab.kubectl(&["create", "rolebinding", "reader", "--role=reader", "--serviceaccount=default:default"]).await;
    node.until_running(&["host", "own"]).await;
    node.until_hub("/callers/podCheck", "cgroup").await;

    let informer_reads =
        [ALL_SERVICES, SERVICES, ALL_SLICES, PODS_OF_N1, CONFIG_MAPS].map(|uri| with(uri, "resourceVersion=0"));
    let named = with(SECRETS, "fieldSelector=metadata.name%3Ds&resourceVersion=0");
    let uris = [&informer_reads[..], &[named, at(SECRETS, "s"), "/api/v1/nodes/n1".into()]].concat();
    let direct = |certificate| Client::tls(lab.cloud.address, certificate);
    let (node_pem, own_token) = (lab.path("n1.pem"), format!("$(cat {ACCOUNT}/token)"));
    let (loopback, plain, anonymous) = ("http://127.0.0.1:10261", "http://169.254.2.1:10261", direct(None));
    // Where the caller runs, its token, and who it is to the API server.
    let callers = [
        ("root", "", anonymous.clone()),
        ("nobody", "", anonymous.clone()),
        ("host", "", anonymous.clone()),
        ("own", "", anonymous.clone()),
        ("host", &*own_token, anonymous.bearer(&lab.token("default").await)),
        ("own", &own_token, anonymous.bearer(&lab.token("default").await)),
        ("own", &other_token, anonymous.bearer(&other_token)),
        ("root", "not-a-token", anonymous.bearer("not-a-token")),
        ("own", "not-a-token", anonymous.bearer("not-a-token")),
    ];
    let mut tally = BTreeMap::<(bool, u16), usize>::new();
    for online in [true, false] {
        if !online {
            node.cut().await;
            node.until_hub("/cloud/healthy", false).await;
        }
        for (place, token, user) in &callers {
            for listener in
                [loopback, plain, HUB].into_iter().filter(|listener| *place != "own" || *listener != loopback)
            {
                let is_node = (*place, *token, listener) == ("root", "", loopback);
                let user = if is_node { &direct(Some(&node_pem)) } else { user };
                let header =
                    if token.is_empty() { String::new() } else { format!("-H \"Authorization: Bearer {token}\"") };
                let requests =
                    Vec::from_iter(uris.iter().map(|uri| format!("-A kubelet/v1.34.3 {header} '{listener}{uri}'")));
                let answers = codes(&node, place, &requests).await;
                assert_eq!(answers.len(), uris.len());
                for (uri, code) in uris.iter().zip(answers) {
                    let truth = user.get(uri).await.code;
                    let is_right = code == truth || (!online && truth != 200 && code == 503);
                    assert!(
                        is_right,
                        "{code}, not {truth}: {place} with {token:.12} at {listener}{uri}, online {online}"
                    );
                    *tally.entry((online, code)).or_default() += 1;
                }
            }
        }
    }
    println!("answers by (online, code): {tally:?}");
    assert!(tally[&(true, 200)] > 10 && tally[&(true, 200)] == tally[&(false, 200)]);

    let post = ["-d '{\"jointoken\":\"x\"}' http://127.0.0.1:10267/v1/token".to_owned()];
    for (place, code) in [("root", 200), ("nobody", 403), ("host", 403)] {
        assert_eq!(codes(&node, place, &post).await, [code], "{place}");
    }
    let own =
        ["pods", "v1/log-level -d info", "v1/cache/remove -d x", "openyurt.io/v1/namespaces/a/pods/b/upgrade -d x"]
            .map(|route| format!("http://127.0.0.1:10267/{route}"));
    for (place, expected) in [("root", [200, 200, 404, 503]), ("nobody", [403; 4]), ("host", [403; 4])] {
        assert_eq!(codes(&node, place, &own).await, expected, "{place}");
    }
    node.heal().await;
    node.until_hub("/cloud/healthy", true).await;
    let forward = format!(
        "exec {:?} --kubeconfig {:?} --cache-dir=/run/k port-forward host 9000:10261",
        program("kubectl"),
        lab.path("admin.conf")
    );
    let _forward = Process::spawn(&mut node.command(&forward).unwrap(), &node.disk.join("forward.log"));
    let forwarded = [format!("http://127.0.0.1:9000{}", at(SECRETS, "s"))];
    until_eq("a forwarded port is anonymous", [403], async || codes(&node, "root", &forwarded).await).await;

    // A second hub on the node, with YurtHub's way.
    let flags = "--trust-host-network-pods --proxy-port=11261 --serve-port=11267 --enable-dummy-if=false --disk-cache-path=/run/c --root-dir=/run/r";
    let line = format!("exec {:?} --kubeconfig {:?} {flags}", process::poolhub(), lab.path("n1.conf"));
    let _trusting = Process::spawn(&mut node.command(&line).unwrap(), &node.disk.join("trusting.log"));
    until_eq("it takes the pod for the node", [200], async || {
        codes(&node, "host", &[post[0].replace("10267", "11267")]).await
    })
    .await;
}

#[tokio::test]
async fn kube_proxy_follows_a_topology_annotation() {
    let site = Site::start().await;
    let (admin, mut node) = (&site.lab.admin, site.node(1, Some("--nodepool-name=site-a"), ""));
    boot(&site, &mut node).await;
    admin.label("/api/v1/nodes/n1", POOL_LABEL, "site-a").await;
    admin.create("/api/v1/nodes", &lab::objects::node("n2")).await;
    admin.create(SERVICES, &json!({"metadata": {"name": "web"}, "spec": {"ports": [{"port": 80}]}})).await;
    let mut endpoints = slice("web", "");
    endpoints["metadata"]["labels"] = json!({"kubernetes.io/service-name": "web"});
    endpoints["endpoints"] =
        (1..=3).map(|n| json!({"addresses": [format!("10.244.9.{n}")], "nodeName": format!("n{n}")})).collect();
    admin.create(SLICES, &endpoints).await;
    let targets = async || {
        node.shell("iptables-save -t nat | grep -Po 'to-destination 10.244.9.\\K.' | sort | tr -d '\\n'").await.unwrap()
    };
    for (keys, expected) in
        [(None, "123"), (Some("openyurt.io/nodepool"), "12"), (Some("kubernetes.io/hostname"), "1"), (None, "123")]
    {
        admin
            .patch(&at(SERVICES, "web"), &json!({"metadata": {"annotations": {"openyurt.io/topologyKeys": keys}}}))
            .await
            .ok();
        until_eq("kube-proxy's rules lead to these nodes", expected, targets).await;
    }
}

#[tokio::test]
async fn kubelet_renews_its_certificate_through_the_hub_which_reloads_it() {
    let site = Site::start().await;
    let (lab, mut node) = (&site.lab, site.node(1, Some("--kubeconfig= --bootstrap-mode=kubeletcertificate"), ""));
    let (pki, current) = (node.disk.join("var-lib/kubelet/pki"), "/var/lib/kubelet/pki/kubelet-client-current.pem");
    for directory in [&pki, &node.disk.join("etc/kubernetes")] {
        fs::create_dir_all(directory).unwrap();
    }
    let first = lab.pki.node_expiring_in("n1", 30);
    fs::copy(&first, pki.join("kubelet-client-first.pem")).unwrap();
    std::os::unix::fs::symlink("kubelet-client-first.pem", pki.join("kubelet-client-current.pem")).unwrap();
    let kubeconfig = lab.pki.kubeconfig("kubelet", "https://10.77.0.1:6443", Some(current.as_ref()));
    fs::copy(kubeconfig, node.disk.join("etc/kubernetes/kubelet.conf")).unwrap();
    node.set("KUBELET_FLAG", "--rotate-certificates");
    boot(&site, &mut node).await;

    let old = Client::tls(lab.cloud.address, Some(&first));
    until_eq("the first certificate has expired", 401, async || old.get(ALL_SERVICES).await.code).await;
    assert_ne!(
        fs::read_link(pki.join("kubelet-client-current.pem")).unwrap().to_str(),
        Some("kubelet-client-first.pem")
    );
    lab.admin.create(PODS, &pod_with_programs("later", true, "sleep 2147483647")).await;
    node.until_running(&["later"]).await;
    node.until_hub("/credential/state", "valid").await;
    assert!(!fs::read_to_string(lab.path("n1.hub.log")).unwrap().contains("is refused"));
}

/// The hub runs in the lab's own network namespace here, without a node around it.
#[tokio::test]
async fn pods_are_pointed_at_the_hub_only_while_they_can_reach_and_trust_it() {
    // Building it blocks the test's thread, and with that the hub's link.
    client_go();
    let site = Site::start().await;
    let (lab, admin) = (&site.lab, &site.lab.admin);
    admin.create("/api/v1/nodes", &node("n1")).await;
    let variables = json!([{"name": "KUBERNETES_SERVICE_HOST", "value": "cloud"}, {"name": "X", "value": "<x>"}, {"name": "KUBERNETES_SERVICE_PORT"}]);
    let mut with_env = pod("p", "n1");
    with_env["spec"]["containers"][0]["env"] = variables.clone();
    with_env["spec"]["initContainers"] = json!([{"name": "init", "image": "none", "env": variables}]);
    with_env["spec"]["containers"][0]["envFrom"] = json!([{"configMapRef": {"name": "endpoint"}}]);
    let endpoint = json!({"KUBERNETES_SERVICE_HOST": "cloud", "X": "<x>"});
    admin.create(CONFIG_MAPS, &json!({"metadata": {"name": "endpoint"}, "data": endpoint})).await;
    admin.create(PODS, &with_env).await;
    let mut kubernetes = slice("kubernetes", "2001:db8::1");
    (kubernetes["addressType"], kubernetes["ports"]) = (json!("IPv6"), json!([{"name": "https", "port": 6443}]));
    admin.create(SLICES, &kubernetes).await;

    let mut hub = lab.hub(1);
    hub.flags.extend(["--enable-dummy-if", "--dummy-if-ip=fd00::2:1", "--dummy-if-name=lab-v6"].map(String::from));
    let (kubelet, proxy) =
        (hub.client.header("user-agent", "kubelet/v1"), hub.client.header("user-agent", "kube-proxy/v1"));
    let (bundle, own) = (at(CONFIG_MAPS, "kube-root-ca.crt"), at(PODS, "p"));
    let seen = async || {
        let service = decoded(&kubelet, SERVICES).await[0]["spec"].clone();
        let (pod, slice) = (decoded(&kubelet, &own).await["spec"].take(), decoded(&proxy, SLICES).await[0].clone());
        assert_eq!(pod["initContainers"][0]["env"], pod["containers"][0]["env"]);
        assert_eq!(pod["containers"][0]["env"][1], variables[1]);
        let (env, bundle) = (&pod["containers"][0]["env"], decoded(&kubelet, &bundle).await["data"]["ca.crt"].take());
        let from_map = decoded(&kubelet, &at(CONFIG_MAPS, "endpoint")).await["data"].take();
        assert_eq!(from_map, json!({"KUBERNETES_SERVICE_HOST": env[0]["value"], "X": "<x>"}));
        fs::write(lab.path("mounted.crt"), bundle.as_str().unwrap()).unwrap();
        json!({
            "service": [service["clusterIP"], service["ports"][0]["port"]], "env": [env[0]["value"], env[2]["value"]],
            "slice": [slice["endpoints"][0]["addresses"][0], slice["ports"][0]["port"]],
            "authorities": bundle.as_str().unwrap().matches("BEGIN CERTIFICATE").count(),
        })
    };
    let mut expected = json!({"service": ["10.96.0.1", 443], "env": ["cloud", null], "slice": ["2001:db8::1", 6443], "authorities": 1});
    until_eq("the node may read the bundle", 200, async || {
        Client::tls(lab.cloud.address, Some(&lab.path("n1.pem"))).get(&bundle).await.code
    })
    .await;

    let mut unprivileged = process::command("setpriv");
    unprivileged.arg("--bounding-set=-net_admin").arg(process::poolhub()).args(&hub.flags);
    let unprivileged = Process::spawn(&mut unprivileged, &hub.log_path());
    until("the hub listens", async || hub.admin.try_get("/v1/healthz").await.ok()).await;
    hub.until_status_has("/pods/problem", "CAP_NET_ADMIN").await;
    hub.until_status("/pods/certificate", "local").await;
    assert_eq!(seen().await, expected);
    unprivileged.terminate().await;

    hub.start().await;
    hub.until_status("/pods/pointedAtHub", true).await;
    (expected["service"], expected["env"], expected["authorities"]) =
        (json!(["fd00::2:1", 10268]), json!(["fd00::2:1", "10268"]), json!(2));
    assert_eq!(seen().await, expected);
    let patched = kubelet.patch(&at(&own, "status"), &json!({"status": {"message": "m"}})).await.ok();
    assert_eq!(patched["spec"]["containers"][0]["env"][0]["value"], "fd00::2:1");
    let as_pod = || Client::verifying("[fd00::2:1]:10268".parse().unwrap(), &lab.path("mounted.crt"));
    assert_eq!(as_pod().get("/version").await.outcome(), (200, "cloud"));

    let slices = proxy.inform(SLICES).await;
    until("a serving certificate is asked for", async || lab.approve("kubelet-serving").await.pop()).await;
    slices.until_story(&["MODIFIED kubernetes"]).await;
    expected["slice"] = json!(["fd00::2:1", 10268]);
    assert_eq!(seen().await, expected);
    Client::verifying(as_pod().address, &lab.path("ca.crt")).get("/version").await.ok();

    // A pod that started meanwhile goes on trusting the hub when that certificate is no longer valid.
    let running = as_pod();
    fs::copy(lab.pki.future_server("early", running.address.ip()), lab.path("n1/root/pki/yurthub-server-current.pem"))
        .unwrap();
    hub.until_status("/pods/certificate", "local").await;
    running.get("/version").await.ok();
}
