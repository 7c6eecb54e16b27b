//! Getting, renewing and replacing the hub's certificates, with the real signers.

use std::{cell::Cell, collections::BTreeSet, fs, io::Write, os::unix::fs::PermissionsExt};

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::{Compression, Decompress, FlushDecompress, write::DeflateEncoder};
use serde_json::json;

use lab::{
    Lab,
    bootstrap::REQUESTS,
    client::{Client, with},
    files_under,
    hub::Hub,
    link::Cut,
    objects::*,
    pki::Pki,
    process, scripted, until, until_eq,
};

const WHO_AM_I: &str = "/apis/authentication.k8s.io/v1/selfsubjectreviews";

fn enrolling(lab: &Lab, flags: &[String]) -> Hub {
    let mut hub = lab.hub(1).unhurried();
    hub.flags.retain(|flag| !flag.starts_with("--kubeconfig"));
    hub.flags.push(format!("--server-addr={}", hub.link.url()));
    hub.flags.extend_from_slice(flags);
    hub
}

#[tokio::test]
async fn a_join_token_enrols_the_node_only_with_the_pinned_ca() {
    let lab = Lab::stock(None).await;
    let _signers = lab.signers("24h").await;
    let token = lab.join_token("abcdef").await;
    for (flag, complaint) in [
        (
            format!("--discovery-token-ca-cert-hash=sha256:{}", "0".repeat(64)),
            "is none of --discovery-token-ca-cert-hash",
        ),
        ("--join-token=abcdef.0000000000000000".into(), "does not match this token"),
        ("--join-token=zzzzzz.0123456789abcdef".into(), "is not signed for this token"),
    ] {
        let mut hub = enrolling(&lab, &[format!("--join-token={token}"), flag]);
        hub.spawn().await;
        hub.until_status_has("/credential/enrolment", complaint).await;
        assert!(hub.admin.get("/v1/readyz").await.text().contains("the node's client certificate"));
        assert_eq!(hub.client.get(ALL_SERVICES).await.code, 503);
        hub.link.cut(Cut::Refused).await;
    }
    assert!(lab.admin.get(REQUESTS).await.names().is_empty());

    let mut hub =
        enrolling(&lab, &[format!("--discovery-token-ca-cert-hash={}", lab.ca_pin()), format!("--join-token={token}")]);
    hub.flags.insert(0, "--v=4".into());
    hub.start().await;
    hub.until_status("/cloud/healthy", true).await;
    assert_eq!(hub.client.create(WHO_AM_I, &json!({})).await["status"]["userInfo"]["username"], "system:node:n1");
    process::kubectl(&lab.path("n1/root/yurthub.conf"), &["get", "services"]).await.unwrap();
    hub.client.get(ALL_SERVICES).await.ok();

    // Nothing approves the serving certificate, and a restart makes no second request for it.
    hub.until_status("/pods/certificate", "local").await;
    hub.until_status_has("/pods/request", "waits for approval").await;
    hub.flags.pop();
    hub.restart().await;
    hub.until_status_has("/pods/request", "waits for approval").await;
    assert_eq!(lab.admin.get(REQUESTS).await.names().len(), 2);

    hub.cut(Cut::Refused).await;
    hub.restart().await;
    assert_eq!(hub.client.get(ALL_SERVICES).await.names(), ["kubernetes"]);
    hub.stop().await;
    assert!(!hub.log().contains("0123456789abcdef"));
    for file in files_under(&lab.path("n1")) {
        assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600, "{file:?}");
    }
}

#[tokio::test]
async fn short_lived_certificates_rotate_under_load() {
    let lab = Lab::start().await;
    // A renewal may begin with only a tenth of this left.
    let _signers = lab.signers("40s").await;
    lab.grant("system:serviceaccounts", "get,list,watch", "services").await;
    let flags = [format!("--join-token={}", lab.join_token("abcdef").await), "--serving-certificate=cluster".into()];
    let mut hub = enrolling(&lab, &flags);
    hub.start().await;
    until("a serving certificate is asked for", async || lab.approve("kubelet-serving").await.pop()).await;
    hub.until_status("/pods/certificate", "cluster").await;

    // This client checks the certificate and its dates on each connection, as a pod does.
    let pod = Client::verifying((hub.ip, 10268).into(), &lab.path("ca.crt")).bearer(&lab.token("app").await);
    let watches = [hub.client.inform(ALL_SERVICES).await, pod.inform(ALL_SERVICES).await];
    // It is forwarded, so it stays on the connection of the first certificate.
    let forwarded = hub.client.watch(&with(ALL_SERVICES, "unknown=1")).await;
    let (done, lease) = (Cell::new(false), "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases");
    hub.client.create(lease, &json!({"metadata": {"name": "n1"}})).await;
    let load = async |client: &Client, writes: bool| {
        let mut count = 0;
        while !done.get() {
            assert_eq!(client.get(&at(SERVICES, "kubernetes")).await.outcome(), (200, "cloud"));
            if writes {
                client.label(&at(lease, "n1"), "count", &count.to_string()).await;
            }
            count += 1;
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
        count
    };
    let rotations = async {
        let mut seen = [BTreeSet::new(), BTreeSet::new()];
        // By the second time, the first have expired.
        for count in [2, 3] {
            until("both certificates have been replaced", async || {
                lab.approve("kubelet-serving").await;
                let status = hub.status().await;
                seen[0].insert(status["credential"]["expires"].to_string());
                seen[1].insert(status["pods"]["expires"].to_string());
                seen.iter().all(|expiries| expiries.len() >= count).then_some(())
            })
            .await;
        }
        done.set(true);
    };
    let (by_node, by_pod, ()) = tokio::join!(load(&hub.client, true), load(&pod, false), rotations);
    assert!(by_node > 20 && by_pod > 20);
    lab.admin.create(SERVICES, &service("after")).await;
    for watch in watches.iter().chain([&forwarded]) {
        watch.until_equal_to(&lab.admin).await;
    }
    assert!(!hub.log().contains("is refused"));
    let kept = files_under(&lab.path("n1/root/pki")).len();
    assert!(kept <= 7, "old certificates pile up: {kept} files");
}

#[tokio::test]
async fn an_expired_certificate_serves_the_cache_and_a_new_token_enrols_again() {
    let lab = Lab::start().await;
    let _signers = lab.signers("24h").await;
    let mut bootstrap: serde_json::Value =
        serde_json::from_slice(&fs::read(lab.pki.kubeconfig("bootstrap", "https://unused.example", None)).unwrap())
            .unwrap();
    bootstrap["users"][0]["user"] = json!({"token": lab.join_token("first1").await});
    fs::write(lab.path("bootstrap.conf"), bootstrap.to_string()).unwrap();
    let shape = "--hub-cert-organizations=site:a,site:b".into();
    let mut hub = enrolling(&lab, &[format!("--bootstrap-file={}", lab.path("bootstrap.conf").display()), shape]);
    hub.spawn().await;

    // As yurt-manager would.
    let asked =
        until("a client certificate is asked for", async || lab.approve("kube-apiserver-client").await.pop()).await;
    assert_eq!(asked["spec"]["usages"], json!(["digital signature", "key encipherment", "client auth"]));
    hub.until_status("/cloud/healthy", true).await;
    let groups = hub.client.create(WHO_AM_I, &json!({})).await["status"]["userInfo"]["groups"].take();
    let groups: BTreeSet<String> = serde_json::from_value(groups).unwrap();
    assert_eq!(
        Vec::from_iter(groups),
        ["openyurt:yurthub", "site:a", "site:b", "system:authenticated", "system:nodes"]
    );
    hub.client.get(ALL_SERVICES).await.ok();

    hub.stop().await;
    lab.admin.delete("/api/v1/namespaces/kube-system/secrets/bootstrap-token-first1").await;
    let first = Client::tls(lab.cloud.address, None).bearer("first1.0123456789abcdef");
    until_eq("the first token is refused", 401, async || first.get(REQUESTS).await.code).await;
    fs::copy(lab.pki.expired_node("n1"), lab.path("n1/root/pki/yurthub-current.pem")).unwrap();
    hub.flags.pop();
    hub.start().await;
    hub.until_status("/credential/state", "refused").await;
    hub.until_status_has("/credential/advice", "/v1/token").await;
    hub.until_status_has("/credential/enrolment", "401").await;
    assert_eq!(hub.client.get(ALL_SERVICES).await.outcome(), (200, "cache"));

    let post = async |body: &str| hub.admin.send("POST", "/v1/token", body.to_owned()).await.code;
    for (body, code) in
        [("{", 400), ("{}", 400), (r#"{"jointoken": "x"}"#, 400), (r#"{"jointoken": "nobody.0123456789abcdef"}"#, 500)]
    {
        assert_eq!(post(body).await, code, "{body}");
    }
    assert_eq!(post(&json!({"jointoken": lab.join_token("second").await}).to_string()).await, 200);
    hub.until_status("/credential/state", "valid").await;
    until_eq("the cloud answers again", "cloud", async || hub.client.get(ALL_SERVICES).await.outcome().1.to_owned())
        .await;
}

#[tokio::test]
async fn replaced_files_are_picked_up_and_a_wrong_clock_is_named() {
    let lab = Lab::start().await;
    let mut hub = lab.unhurried_hub().await;
    let watch = hub.client.inform(ALL_SERVICES).await;
    assert_eq!(hub.admin.post("/v1/token", &json!({"jointoken": "unused"})).await.code, 200);
    let credential = async || hub.client.create(WHO_AM_I, &json!({})).await["status"]["userInfo"]["username"].take();

    // First the certificate's file, then the kubeconfig that names it.
    lab.pki.user("n1", "system:node:second", "system:nodes");
    until_eq("the new certificate is used", "system:node:second", credential).await;
    fs::write(lab.path("n1.pem"), "half a certificate").unwrap();
    lab.pki.kubeconfig("n1", &hub.link.url(), Some(&lab.pki.node("third")));
    until_eq("the new kubeconfig is used", "system:node:third", credential).await;

    // A serving certificate counts only if pods would accept it.
    hub.until_status("/pods/certificate", "local").await;
    let (serving, elsewhere) = (lab.path("n1/root/pki/yurthub-server-current.pem"), tempfile::TempDir::new().unwrap());
    let pod = |authority| Client::verifying((hub.ip, 10268).into(), &lab.path(authority));
    for (pem, issuer, authority) in [
        (lab.pki.server("serving", [hub.ip]), "cluster", "ca.crt"),
        (Pki::new(elsewhere.path()).server("serving", [hub.ip]), "local", "n1/root/pki/poolhub-local-ca.crt"),
        (lab.pki.server("again", [hub.ip]), "cluster", "ca.crt"),
        (lab.pki.future_server("early", hub.ip), "local", "n1/root/pki/poolhub-local-ca.crt"),
    ] {
        fs::copy(pem, &serving).unwrap();
        hub.until_status("/pods/certificate", issuer).await;
        assert_eq!(pod(authority).get(ALL_SERVICES).await.code, 403, "on 10268 even root is anonymous");
    }
    lab.admin.create(SERVICES, &service("after")).await;
    watch.until_equal_to(&lab.admin).await;

    // To a node whose clock is behind, the server's certificate is from the future.
    lab.pki.future_server("apiserver", lab.host(50));
    scripted::serve(&lab, (lab.host(50), 6443).into(), |_| unreachable!()).await;
    hub.flags.push(format!("--server-addr={}:6443", lab.host(50)));
    hub.restart().await;
    hub.until_status_has("/cloud/servers/0/problem", "This node's clock says").await;
    assert_eq!(hub.client.get(ALL_SERVICES).await.names(), ["after", "kubernetes"]);
}

/// Whether any of these is in the bytes, as they are or deflated from any offset on.
fn gives_away(bytes: &[u8], secrets: &[&str]) -> bool {
    let has = |text: &[u8]| secrets.iter().any(|secret| memchr::memmem::find(text, secret.as_bytes()).is_some());
    let (mut inflater, mut plain) = (Decompress::new(false), vec![0; 1 << 16]);
    // sled's file is mostly padding.
    let mut starts = (0..bytes.len()).filter(|&at| bytes[at..].iter().take(2).any(|&byte| byte != 0));
    has(bytes)
        || starts.any(|at| {
            inflater.reset(false);
            let _ = inflater.decompress(&bytes[at..], &mut plain, FlushDecompress::Finish);
            has(&plain[..inflater.total_out() as usize])
        })
}

#[tokio::test]
async fn secrets_and_tokens_are_unreadable_without_the_key_from_systemd() {
    let lab = Lab::start().await;
    lab.grant("system:serviceaccounts", "get,list", "secrets").await;
    let (value, token) = (noise(64), lab.token("app").await);
    let stored = lab.admin.create(SECRETS, &json!({"metadata": {"name": "s"}, "stringData": {"key": value}})).await;
    let mut hub = lab.hub(1).unhurried();
    fs::write(lab.path("poolhub-store.key"), noise(44)).unwrap();
    hub.variables.push(("CREDENTIALS_DIRECTORY", lab.path("").display().to_string()));
    hub.start().await;
    let app = hub.client.bearer(&token);
    // Once as a kept reply, and once in a collection.
    app.get(&at(SECRETS, "s")).await.ok();
    assert_eq!(app.get(SECRETS).await.names(), ["s"]);
    hub.cut(Cut::Refused).await;
    hub.restart().await;
    assert_eq!(app.get(&at(SECRETS, "s")).await.ok(), stored);
    hub.stop().await;

    assert!(!lab.path("n1/root/poolhub-store.key").exists());
    let encoded = stored["data"]["key"].as_str().unwrap();
    // A kept reply is stored in base64, where its text can begin at any of three offsets.
    let twice = [0, 1, 2].map(|offset| BASE64_STANDARD.encode(&encoded[offset..offset + 18]));
    let secrets = [&value[..16], &encoded[..16], &token[token.len() - 16..], &twice[0], &twice[1], &twice[2]];
    let mut encoder = DeflateEncoder::new(b"some head".to_vec(), Compression::fast());
    encoder.write_all(BASE64_STANDARD.encode(stored.to_string()).as_bytes()).unwrap();
    assert!(gives_away(&encoder.finish().unwrap(), &secrets), "the search misses a record that is only deflated");
    for file in files_under(&lab.path("n1")) {
        assert!(!gives_away(&fs::read(&file).unwrap(), &secrets), "{file:?}");
    }
    hub.variables.clear();
    hub.start().await;
    assert_eq!(app.get(&at(SECRETS, "s")).await.code, 503);
}
