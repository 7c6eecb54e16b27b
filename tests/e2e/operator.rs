//! The commands beside the daemon, as an operator runs them, and settings that change while it runs.

use std::{fs, process::Stdio};

use futures_util::future::join_all;
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpListener,
};

use lab::{Lab, assert_has, client::PROTOBUF, hub::Hub, link::Cut, objects::*, process, until, until_eq};

const SECRET: &str = "correct-horse-battery";
const SECRET_IN_BASE64: &str = "Y29ycmVjdC1ob3JzZS1iYXR0ZXJ5";

/// The exit code, and all that it prints. It is given the daemon's whole line.
async fn run(hub: &Hub, line: &str) -> (i32, String) {
    let mut command = tokio::process::Command::from(hub.command());
    let output = command.args(line.split(' ')).output().await.unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

async fn printed_json(hub: &Hub, line: &str) -> Value {
    // Warnings may follow it.
    serde_json::Deserializer::from_str(&run(hub, line).await.1).into_iter().next().unwrap().unwrap()
}

async fn until_doctor(hub: &Hub, pointer: &str, expected: Value) {
    until_eq("the doctor says so", expected, async || {
        printed_json(hub, "doctor -o json").await.pointer(pointer).cloned().unwrap_or_default()
    })
    .await;
}

fn by_name(collection: &str, name: &str) -> String {
    format!("{collection}?resourceVersion=0&fieldSelector=metadata.name%3D{name}")
}

/// A pod of n1 that needs a Secret, an optional ConfigMap that does not exist, and a token.
async fn needy_pod(lab: &Lab) -> Value {
    let annotations = json!({"last-applied": SECRET});
    lab.admin
        .create(
            SECRETS,
            &json!({"metadata": {"name": "db", "annotations": annotations}, "stringData": {"password": SECRET}}),
        )
        .await;
    let container = json!({"name": "main", "image": "app:1", "volumeMounts": [{"name": "token", "mountPath": "/token"}],
        "envFrom": [{"secretRef": {"name": "db"}}, {"configMapRef": {"name": "extra", "optional": true}}]});
    let volume = json!({"name": "token", "projected": {"sources": [{"serviceAccountToken": {"path": "token"}}]}});
    let spec = json!({"nodeName": "n1", "automountServiceAccountToken": false, "containers": [container], "volumes": [volume]});
    lab.admin.create(PODS, &json!({"metadata": {"name": "app"}, "spec": spec})).await
}

async fn ask_for_token(hub: &Hub, pod: &Value) -> String {
    let bound = json!({"kind": "Pod", "apiVersion": "v1", "name": "app", "uid": pod["metadata"]["uid"]});
    let uri = "/api/v1/namespaces/default/serviceaccounts/default/token";
    until("the node may have the token", async || {
        Some(
            hub.client.post(uri, &json!({"spec": {"boundObjectRef": bound}})).await.json()["status"]["token"]
                .as_str()?
                .to_owned(),
        )
    })
    .await
}

#[tokio::test]
async fn the_doctor_names_what_is_missing_until_nothing_is() {
    let lab = Lab::start().await;
    let (mut hub, pod) = (lab.unhurried_hub().await, needy_pod(&lab).await);
    until_doctor(
        &hub,
        "/node/missing",
        json!(["the list of Services is not held", "the list of this node's pods is not held"]),
    )
    .await;
    let _watches = [hub.client.inform(PODS_OF_N1).await, hub.client.inform(ALL_SERVICES).await];
    let lacking = [
        "ConfigMap default/extra is not held",
        "Secret default/db is not held",
        "its service account token is not held",
    ];
    until_doctor(&hub, "/pods/0/missing", json!(lacking)).await;
    until_doctor(&hub, "/node/missing", json!(["Node n1 is not held"])).await;
    let (code, said) = run(&hub, "doctor").await;
    assert_eq!(code, 1);
    assert_has(&said, &["FAIL  pod default/app", lacking[1], "No: "]);

    ask_for_token(&hub, &pod).await;
    for uri in [by_name("/api/v1/nodes", "n1"), by_name(SECRETS, "db"), by_name(CONFIG_MAPS, "extra")] {
        until_eq("the node may read it", 200, async || hub.client.accept(PROTOBUF).get(&uri).await.code).await;
    }
    until_doctor(&hub, "/safe", true.into()).await;

    let mut pulls = pod_with("pulls", json!({"name": "main", "image": "registry.site:5000/app:latest"}));
    pulls["spec"]["automountServiceAccountToken"] = false.into();
    lab.admin.create(PODS, &pulls).await;
    until_doctor(
        &hub,
        "/pods/1/missing",
        json!(["container \"main\" has imagePullPolicy Always, and needs registry.site:5000"]),
    )
    .await;
    hub.stop().await;
    let (code, said) = run(&hub, "doctor --site-registries registry.site:5000").await;
    assert_eq!(code, 0, "{said}");
    assert_has(&said, &["the hub does not answer", "Yes: every pod"]);
    assert_has(&run(&hub, "doctor --root-dir /no/such/place").await.1, &["its key is missing", "No: "]);
}

fn pod_with(name: &str, container: Value) -> Value {
    json!({"metadata": {"name": name}, "spec": {"nodeName": "n1", "containers": [container]}})
}

#[tokio::test]
async fn the_cache_is_listed_shown_without_secrets_removed_and_verified_with_the_hub_up_or_down() {
    let lab = Lab::start().await;
    let (mut hub, pod) = (lab.unhurried_hub().await, needy_pod(&lab).await);
    let (token, named) = (ask_for_token(&hub, &pod).await, by_name(SECRETS, "db"));
    let table = "application/json;as=Table;v=v1;g=meta.k8s.io";
    let metadata = "application/json;as=PartialObjectMetadataList;v=v1;g=meta.k8s.io";
    let whole_rows = at(SECRETS, "db?includeObject=Object");
    let reads = [
        (PROTOBUF, &named),
        ("application/json", &named),
        (metadata, &named),
        (PROTOBUF, &at(SECRETS, "db")),
        (table, &whole_rows),
    ];
    for (accept, uri) in reads {
        until_eq("the node may read it", 200, async || hub.client.accept(accept).get(uri).await.code).await;
    }
    hub.client.inform(ALL_SERVICES).await;
    let ids = async |hub: &Hub, text: &str| {
        let listed = printed_json(hub, &format!("cache ls {text} -o json")).await;
        Vec::from_iter(listed.as_array().unwrap().iter().map(|row| row["id"].as_str().unwrap().to_owned()))
    };
    until_eq("all is on disk", [5, 1], async || [ids(&hub, "secrets").await.len(), ids(&hub, "services").await.len()])
        .await;
    let mut shown = run(&hub, "cache ls").await.1;
    for id in [ids(&hub, "secrets").await, ids(&hub, "token").await].concat() {
        shown += &run(&hub, &format!("cache get {id}")).await.1;
    }
    assert_eq!(shown.matches(r#""password": "<redacted>""#).count(), 3, "{shown}");
    assert!(![SECRET, SECRET_IN_BASE64, &token].iter().any(|secret| shown.contains(secret)), "{shown}");
    let service = printed_json(&hub, &format!("cache get {} kubernetes", ids(&hub, "services").await[0])).await;
    assert_eq!(service["spec"], lab.admin.get(&at(SERVICES, "kubernetes")).await.ok()["spec"]);
    assert_eq!(run(&hub, "cache verify").await.0, 0);

    // Told only where the hub listens, it asks where the store is.
    let mut bare = process::command(process::poolhub());
    bare.args(["cache", "ls", &format!("--bind-address={}", hub.ip)]);
    assert_has(&process::output(bare).await.unwrap(), &["secrets default/db"]);

    hub.cut(Cut::Refused).await;
    assert_eq!(run(&hub, &format!("cache rm {}", ids(&hub, "secrets").await.join(" "))).await.0, 0);
    assert_eq!(hub.client.get(&named).await.code, 503);
    hub.stop().await;
    assert_eq!(ids(&hub, "secrets").await, [""; 0]);
    assert_eq!(run(&hub, "cache rm no-such-id").await.0, 1);
    assert_eq!(run(&hub, &format!("cache rm {}", ids(&hub, "services").await[0])).await.0, 0);

    fs::write(hub.store().join("data/log"), "damaged").unwrap();
    let (code, said) = run(&hub, "cache verify").await;
    assert_eq!((code, ids(&hub, "token").await.len()), (1, 1), "{said}");
    assert_has(&said, &["the log is missing, damaged or behind"]);
    assert_eq!(fs::read(hub.store().join("data/log")).unwrap(), b"damaged");
    hub.start().await;
    assert_eq!(hub.client.get(ALL_SERVICES).await.code, 503);
    until_eq("the start has repaired it", 0, async || run(&hub, "cache verify").await.0).await;
}

#[tokio::test]
async fn the_status_follows_an_outage_and_says_who_used_the_link() {
    let lab = Lab::start().await;
    let (mut hub, token) = (lab.unhurried_hub().await, lab.token("reader").await);
    lab.grant("system:serviceaccounts", "list,watch", "configmaps").await;
    lab.admin.create(CONFIG_MAPS, &config_map("large", &noise(50_000))).await;
    let _watch = hub.client.bearer(&token).header("user-agent", "Greedy/v1").inform(CONFIG_MAPS).await;
    let wan = printed_json(&hub, "status -o json").await["wan"].clone();
    let (greedy, all) = (wan["byCaller"]["greedy"].as_u64().unwrap(), wan["bytes"].as_u64().unwrap());
    assert!((50_000..60_000).contains(&greedy) && (greedy..=hub.link.bytes()).contains(&all), "{wan}");
    assert_has(
        &run(&hub, "status").await.1,
        &[
            "n1: ready",
            "Source        cloud",
            "up, ",
            "node: valid, expires",
            "KiB  caller: greedy",
            "KiB  resource: configmaps",
        ],
    );
    hub.restart().await;
    let wan = printed_json(&hub, "status -o json").await["wan"].clone();
    for period in [&wan["today"], &wan["thisMonth"]] {
        assert_eq!(period["byCaller"]["greedy"], greedy, "{wan}");
        assert!((all..=hub.link.bytes()).contains(&period["bytes"].as_u64().unwrap()), "{wan}");
    }
    assert!(wan["bytes"].as_u64() < Some(greedy), "{wan}");

    let mut watching = tokio::process::Command::from(hub.command());
    let mut watching = watching.args(["status", "-w"]).stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let mut lines = BufReader::new(watching.stdout.take().unwrap()).lines();
    let mut until_line = async |text: &str| {
        until(text, async || lines.next_line().await.unwrap().filter(|line| line.contains(text))).await
    };
    until_line("Source        cloud").await;
    hub.cut(Cut::Refused).await;
    for text in ["Source        cache", "DOWN: ", " old; "] {
        until_line(text).await;
    }
    hub.stop().await;
    until_line("no hub answers").await;
    assert_eq!(run(&hub, "status").await.0, 1);
}

#[tokio::test]
async fn every_command_says_that_a_hung_hub_hangs() {
    let lab = Lab::start().await;
    let hub = lab.lone_hub().await;
    let refusal = async |line: &str| {
        let mut command = process::command(process::poolhub());
        command.args(line.split(' ')).arg(format!("--bind-address={}", hub.ip));
        command.env("POOLHUB_DISK_CACHE_PATH", lab.path("no-cache"));
        process::output(command).await.unwrap_err()
    };
    hub.signal(Signal::STOP);
    let refusals = join_all(["status", "log-level", "kubeconfig", "doctor", "cache ls"].map(refusal)).await;
    hub.signal(Signal::CONT);
    for said in &refusals {
        assert_has(said, &["hangs", "no answer in 3s"]);
    }
    until_eq("the hub answers again", 0, async || run(&hub, "status").await.0).await;
}

/// A real hub cannot be made slow on one route alone.
#[tokio::test]
async fn a_slow_route_of_a_live_hub_is_awaited_for_longer_than_the_status() {
    let port = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let ask = async |name: &str| {
        let mut command = process::command(process::poolhub());
        command.args([name, &format!("--serve-port={}", port.local_addr().unwrap().port())]);
        process::output(command).await
    };
    let serve = async {
        loop {
            let mut stream = BufReader::new(port.accept().await.unwrap().0);
            let mut head = String::new();
            while !head.ends_with("\r\n\r\n") {
                assert_ne!(stream.read_line(&mut head).await.unwrap(), 0);
            }
            if head.starts_with("POST") {
                // Nothing accepts its connection.
                assert_has(&ask("status").await.unwrap_err(), &["hangs"]);
            }
            stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 4\r\n\r\ndone").await.unwrap();
        }
    };
    tokio::select! {
        printed = ask("kubeconfig") => assert_eq!(printed.unwrap(), "done"),
        () = serve => {}
    }
}

#[tokio::test]
async fn a_users_files_beside_the_hubs_own_are_not_taken_for_drafts() {
    let lab = Lab::start().await;
    let (mut hub, root) = (lab.hub(1), lab.path("n1/root"));
    let theirs = ["poolhub-store.new", "poolhub-store.key.new"].map(|name| root.join(name));
    fs::create_dir_all(&root).unwrap();
    theirs.iter().for_each(|file| fs::write(file, "mine").unwrap());
    hub.start().await;
    until("the hub has written its key", async || root.join("poolhub-store.key").exists().then_some(())).await;
    hub.stop().await;
    for file in theirs {
        assert_eq!(fs::read_to_string(&file).ok().as_deref(), Some("mine"), "{file:?}");
    }
}

#[tokio::test]
async fn a_hang_up_applies_what_can_change_and_keeps_the_old_settings_if_the_new_are_bad() {
    let lab = Lab::start().await;
    let (mut hub, file) = (lab.hub(1), lab.path("hub.yaml"));
    fs::write(&file, "log-format: json\n").unwrap();
    hub.flags.push(format!("--config={}", file.display()));
    hub.start().await;
    let (reader, services) = (hub.client.bearer(&lab.token("reader").await), hub.client.inform(ALL_SERVICES).await);
    lab.grant("system:serviceaccounts", "list,watch", "services").await;
    let _first = reader.inform(ALL_SERVICES).await;
    assert_eq!(run(&hub, "log-level debug").await, (0, "debug\n".into()));
    hub.client.get("/version").await;
    assert_eq!(run(&hub, "log-level info").await, (0, "info\n".into()));
    hub.client.get("/api").await;

    fs::write(&file, "log-format: json\nv: 4\ncaller-max-watches: one\n").unwrap();
    assert_eq!(run(&hub, "--dry-run").await.0, 64);
    hub.signal(Signal::HUP);
    hub.until_status_has("/settings/problems", "caller-max-watches").await;
    assert_eq!(hub.status().await["logLevel"], "info");

    fs::write(&file, "log-format: json\ncaller-max-watches: 1\nnever-cache: resource=nodes\nlb-mode: priority\n")
        .unwrap();
    assert_eq!(run(&hub, "--dry-run").await.0, 0);
    hub.signal(Signal::HUP);
    hub.until_status("/settings", json!({"problems": [], "needRestart": ["lb-mode"]})).await;
    assert_eq!(reader.get(&format!("{ALL_SERVICES}?watch=1&timeoutSeconds=1")).await.code, 429);
    let own_node = by_name("/api/v1/nodes", "n1");
    assert_eq!(hub.client.get(&own_node).await.code, 200);
    hub.cut(Cut::Refused).await;
    assert_eq!((hub.client.get(&own_node).await.code, services.is_open()), (503, true));

    hub.stop().await;
    let events = Vec::from_iter(hub.log().lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    let logged = |path: &str| events.iter().any(|event| event["path"] == path && event["level"] == "DEBUG");
    assert_eq!((logged("/version"), logged("/api"), &events[0]["message"]), (true, false, &json!("starting")));
}

#[tokio::test]
async fn help_completions_and_the_manual_page_know_every_command() {
    let printed = async |line: &str| {
        let mut command = process::command(process::poolhub());
        command.args(line.split(' '));
        process::output(command).await
    };
    for line in ["--help", "man", "completions bash", "completions zsh", "completions fish"] {
        let text = printed(line).await.unwrap().replace("\\-", "-");
        assert_has(&text, &["uninstall", "doctor", "log-level", "site-leases"]);
    }
    let complete = "source <(\"$0\" completions bash); COMP_WORDS=(poolhub cache ve) COMP_CWORD=2; _poolhub poolhub ve cache; echo $COMPREPLY";
    let mut bash = process::command("bash");
    bash.args(["-c", complete]).arg(process::poolhub());
    assert_eq!(process::output(bash).await.unwrap(), "verify\n");
    assert_has(&printed("uninstall --help").await.unwrap(), &["--purge"]);
    for (line, expected) in [
        ("docter", "did you mean doctor?"),
        ("cache get", "usage: poolhub cache ls"),
        ("status --purge", "--purge: not an option of poolhub status"),
    ] {
        assert_has(&printed(line).await.unwrap_err(), &[expected]);
    }
}

#[tokio::test]
async fn the_doctor_follows_a_claim_to_its_volumes_secret_in_either_encoding() {
    let lab = Lab::start().await;
    lab.grant("system:nodes", "get", "secrets,persistentvolumes,persistentvolumeclaims,volumeattachments").await;
    lab.admin.create("/api/v1/nodes", &node("n1")).await;
    // The SHA-256 of the volume's handle, the driver and the node.
    let attachment = "csi-d5cb234854f8c5418d9afff913cccdae50900dfc359a6bab016fa989af8134a3";
    let attachments = "/apis/storage.k8s.io/v1/volumeattachments";
    let spec = json!({"attacher": "disk.test", "nodeName": "n1", "source": {"persistentVolumeName": "disk"}});
    lab.admin.create(attachments, &json!({"metadata": {"name": attachment}, "spec": spec})).await;
    let attach = async |volumes: Value| {
        lab.admin.patch("/api/v1/nodes/n1/status", &json!({"status": {"volumesAttached": volumes}})).await.ok();
    };
    let (volumes, claims) = ("/api/v1/persistentvolumes", "/api/v1/namespaces/default/persistentvolumeclaims");
    let (modes, size) = (json!(["ReadWriteOnce"]), json!({"storage": "1Gi"}));
    let csi = json!({"driver": "disk.test", "volumeHandle": "1", "nodeStageSecretRef": {"name": "stage", "namespace": "default"}});
    lab.admin
        .create(
            volumes,
            &json!({"metadata": {"name": "disk"}, "spec": {"accessModes": modes, "capacity": size, "csi": csi}}),
        )
        .await;
    lab.admin.create(claims, &json!({"metadata": {"name": "data"}, "spec": {"accessModes": modes, "resources": {"requests": size}, "volumeName": "disk"}})).await;
    lab.admin.create(SECRETS, &json!({"metadata": {"name": "stage"}})).await;
    let mut pod = pod_with(
        "db",
        json!({"name": "main", "image": "db:1", "volumeMounts": [{"name": "data", "mountPath": "/data"}]}),
    );
    pod["spec"]["volumes"] = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]);
    pod["spec"]["automountServiceAccountToken"] = false.into();
    lab.admin.create(PODS, &pod).await;
    for encoding in [PROTOBUF, "application/json"] {
        let _ = fs::remove_dir_all(lab.path("n1"));
        let mut hub = lab.hub(1);
        hub.start().await;
        attach(Value::Null).await;
        let _watches = [
            hub.client.inform(PODS_OF_N1).await,
            hub.client.inform("/api/v1/nodes?fieldSelector=metadata.name%3Dn1").await,
        ];
        for (lacking, uri) in [
            ("PersistentVolumeClaim default/data", at(claims, "data")),
            ("PersistentVolume disk", at(volumes, "disk")),
            ("Secret default/stage", at(SECRETS, "stage")),
            ("the list of CSIDrivers", "/apis/storage.k8s.io/v1/csidrivers?resourceVersion=0".into()),
        ] {
            until_doctor(&hub, "/pods/0/missing", json!([format!("{lacking} is not held")])).await;
            assert_eq!(hub.client.accept(encoding).get(&uri).await.code, 200);
        }
        until_doctor(&hub, "/pods/0/missing", json!(["PersistentVolume disk is not attached to this node"])).await;
        attach(json!([{"name": "kubernetes.io/csi/disk.test^1", "devicePath": ""}])).await;
        until_doctor(&hub, "/pods/0/missing", json!([format!("VolumeAttachment {attachment} is not held")])).await;
        assert_eq!(hub.client.accept(encoding).get(&at(attachments, attachment)).await.code, 200);
        until_doctor(&hub, "/pods/0/missing", json!([])).await;
        hub.stop().await;
        hub.link.cut(Cut::Refused).await;
    }
}

#[tokio::test]
async fn the_doctor_names_a_pods_lease_its_other_writes_and_its_eviction() {
    let lab = Lab::start().await;
    lab.grant("system:serviceaccounts:default", "get,create", "leases.coordination.k8s.io,configmaps").await;
    let mut hub = lab.unhurried_hub().await;
    let mut pod = pod_with("app", json!({"name": "main", "image": "app:1"}));
    pod["spec"]["automountServiceAccountToken"] = false.into();
    let pod = lab.admin.create(PODS, &pod).await;
    let _pods = hub.client.inform(PODS_OF_N1).await;
    let bound = json!({"spec": {"boundObjectRef": {"kind": "Pod", "name": "app", "uid": pod["metadata"]["uid"]}}});
    let token = lab.admin.create("/api/v1/namespaces/default/serviceaccounts/default/token", &bound).await;
    let app = hub.client.bearer(token["status"]["token"].as_str().unwrap());

    app.create(CONFIG_MAPS, &config_map("state", "")).await;
    assert_eq!(app.post(SECRETS, &json!({"metadata": {"name": "s"}})).await.code, 403);
    let warnings = ["it has sent POST configmaps, which gets a 503 offline"];
    let findings = json!({"name": "default/app", "missing": [], "warnings": warnings, "evictedAfterSeconds": 300});
    until_doctor(&hub, "/pods/0", findings).await;
    assert_eq!(app.get("/apis/coordination.k8s.io/v1/namespaces/default/leases/leader").await.code, 404);
    until_doctor(&hub, "/pods/0/missing", json!(["it uses the Lease default/leader, which gets a 503 offline"])).await;
    assert_has(
        &run(&hub, "doctor").await.1,
        &["evicts it 5 min into an outage", "without tolerationSeconds", "--site-leases"],
    );

    hub.client.bearer(&lab.token("plugin").await).create(CONFIG_MAPS, &config_map("block", "")).await;
    assert_has(&run(&hub, "doctor").await.1, &["has sent POST configmaps as system:serviceaccount:default:plugin"]);
    app.get("/version").await.ok();
    hub.cut(Cut::Refused).await;
    hub.restart().await;
    assert_eq!(app.get("/apis/coordination.k8s.io/v1/namespaces/default/leases/leader").await.code, 503);
    until_doctor(&hub, "/pods/0/missing", json!(["it uses the Lease default/leader, which gets a 503 offline"])).await;
}
