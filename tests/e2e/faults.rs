//! Faults that a real API server cannot be made to show, from a scripted one that speaks HTTP/1.1.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body_util::BodyExt;
use serde_json::json;

use lab::{Lab, client::with, hub::Hub, objects::*, scripted::Chunks, until};

#[derive(Clone, Copy, Debug)]
enum Script {
    Healthy,
    Status(u16),
    /// A 429 that asks for a pause of three seconds.
    Overloaded,
    Truncated,
    Stalled,
    /// A 200 that is no list.
    Garbage,
    /// Any pod's log.
    Endless,
}

#[derive(Clone)]
struct Scripted {
    script: Arc<Mutex<Script>>,
    paths: Arc<Mutex<Vec<String>>>,
    sent: Arc<AtomicUsize>,
}

impl Scripted {
    async fn serving(lab: &Lab) -> (Self, Hub) {
        let scripted =
            Self { script: Arc::new(Mutex::new(Script::Healthy)), paths: Arc::default(), sent: Arc::default() };
        let server = scripted.clone();
        lab::scripted::serve(lab, (lab.host(60), 6443).into(), move |request| server.answer(&request)).await;
        let mut hub = lab.hub(1);
        hub.flags.push(format!("--server-addr={}:6443", lab.host(60)));
        hub.start().await;
        (scripted, hub)
    }

    fn play(&self, script: Script) {
        *self.script.lock().unwrap() = script;
    }

    fn answer<B>(&self, request: &Request<B>) -> Response<Chunks> {
        self.paths.lock().unwrap().push(request.uri().to_string());
        let pods = json!([{"metadata": {"name": "a", "namespace": "default", "resourceVersion": "5"}}]);
        let list = Bytes::from(
            json!({"kind": "PodList", "apiVersion": "v1", "metadata": {"resourceVersion": "9"}, "items": pods})
                .to_string(),
        );
        let (once, sent) = (|bytes: Bytes| stream::iter([bytes]), Arc::clone(&self.sent));
        let script = match (request.uri().path(), *self.script.lock().unwrap()) {
            ("/readyz", _) => Script::Healthy,
            (path, _) if path.ends_with("/log") => Script::Endless,
            (_, script) => script,
        };
        let (code, chunks) = match script {
            Script::Healthy => (200, once(list).boxed()),
            Script::Status(code) => (code, once("{}".into()).boxed()),
            Script::Overloaded => (429, once("{}".into()).boxed()),
            Script::Truncated => (200, once(list.slice(..list.len() - 5)).boxed()),
            Script::Stalled => (200, once(list.slice(..10)).chain(stream::pending()).boxed()),
            Script::Garbage => {
                (200, once(r#"{"kind":"Status","apiVersion":"v1","metadata":{"resourceVersion":"10"}}"#.into()).boxed())
            }
            Script::Endless => (
                200,
                stream::repeat(Bytes::from(vec![b'x'; 1 << 16]))
                    .take(1 << 14)
                    .inspect(move |chunk| _ = sent.fetch_add(chunk.len(), Relaxed))
                    .boxed(),
            ),
        };
        let response = Response::builder()
            .status(code)
            .header("audit-id", "00000000-0000-4000-8000-000000000000")
            .header("content-type", "application/json")
            .header("location", "/elsewhere");
        let pause = if matches!(script, Script::Overloaded) { "3" } else { "" };
        response.header("retry-after", pause).body(chunks).unwrap()
    }
}

#[tokio::test]
async fn a_failing_server_never_replaces_or_becomes_an_answer() {
    let lab = Lab::stock(None).await;
    let (server, hub) = Scripted::serving(&lab).await;
    let informer = with(PODS_OF_N1, "resourceVersion=0");
    for script in [Script::Status(500), Script::Truncated, Script::Garbage] {
        server.play(script);
        hub.client.get(&informer).await;
        server.play(Script::Status(503));
        assert_eq!(hub.client.get(&informer).await.code, 503, "after {script:?}");
    }
    server.play(Script::Healthy);
    let is_feeds_watch = |uri: &String| uri.contains("spec.nodeName") && uri.contains("watch=true");
    until("the feed has got over it", async || server.paths.lock().unwrap().iter().any(is_feeds_watch).then_some(()))
        .await;
    assert_eq!(hub.client.get(PODS_OF_N1).await.outcome(), (200, "cloud"));
    for script in [Script::Truncated, Script::Garbage] {
        server.play(script);
        hub.client.get(PODS_OF_N1).await;
    }
    for script in [Script::Status(500), Script::Status(503), Script::Stalled] {
        server.play(script);
        let reply = hub.client.get(PODS_OF_N1).await;
        assert_eq!((reply.outcome(), reply.names()), ((200, "cache"), vec!["a".into()]), "{script:?}");
    }
    // These are answers, and a redirect is the client's to follow.
    for code in [429, 302] {
        server.play(Script::Status(code));
        assert_eq!(hub.client.get(PODS_OF_N1).await.outcome(), (code, "cloud"));
    }
    server.play(Script::Status(429));
    let other = "/api/v1/namespaces/default/pods?resourceVersion=0";
    assert_eq!(hub.client.get(other).await.outcome(), (429, "cloud"));
    server.play(Script::Healthy);
    assert_eq!(hub.client.get(other).await.names(), ["a"]);
    assert!(!server.paths.lock().unwrap().contains(&"/elsewhere".into()));
    assert_eq!(hub.status().await["cloud"]["healthy"], true);
}

#[tokio::test]
async fn a_retry_after_holds_however_often_clients_ask_and_they_get_what_is_held() {
    let lab = Lab::stock(None).await;
    let (server, hub) = Scripted::serving(&lab).await;
    let informer = with(PODS_OF_N1, "resourceVersion=0");
    assert_eq!(hub.client.get(&informer).await.names(), ["a"]);
    let asked = || server.paths.lock().unwrap().iter().filter(|uri| uri.contains("spec.nodeName")).count();
    server.play(Script::Overloaded);
    let (before, began) = (asked(), Instant::now());
    until("the feed has asked three times", async || {
        assert_eq!(hub.client.get(&informer).await.names(), ["a"]);
        (asked() >= before + 3).then_some(())
    })
    .await;
    assert!(began.elapsed() >= Duration::from_secs(6));
    hub.until_status_has("/retrying", "asks for a pause of 3s").await;
}

#[tokio::test]
async fn a_server_that_answers_5xx_is_passed_over_while_another_works() {
    let lab = Lab::start().await;
    let (server, mut hub) = Scripted::serving(&lab).await;
    hub.stop().await;
    server.play(Script::Status(500));
    server.paths.lock().unwrap().clear();
    hub.flags.push(format!("--server-addr={}:6443,{}", lab.host(60), hub.link.url()));
    hub.start().await;
    hub.until_status("/cloud/servers/0/healthy", true).await;
    hub.until_status("/cloud/servers/1/healthy", true).await;
    let watch = hub.client.inform(ALL_SERVICES).await;
    for index in 0..10 {
        assert_eq!(hub.client.get("/version").await.outcome(), (200, "cloud"));
        hub.client.create("/apis/authentication.k8s.io/v1/selfsubjectreviews", &json!({})).await;
        lab.admin.create(SERVICES, &service(&format!("s{index}"))).await;
    }
    watch.until_equal_to(&lab.admin).await;
    assert!(server.paths.lock().unwrap().iter().any(|path| path != "/readyz"), "the failing server was never asked");
}

#[tokio::test]
async fn a_client_that_does_not_read_holds_the_server_back() {
    let lab = Lab::stock(None).await;
    let (server, hub) = Scripted::serving(&lab).await;
    let mut body = hub.client.open("GET", &at(PODS, "p/log?follow=true"), Bytes::new()).await.unwrap().into_body();
    let mut samples = Vec::new();
    let stalled_at = until("the server can send no more", async || {
        samples.insert(0, server.sent.load(Relaxed));
        (samples[0] > 0 && samples.get(10) == samples.first()).then(|| samples[0])
    })
    .await;
    assert!(stalled_at < 64 << 20, "the hub took {stalled_at} bytes of 1 GiB that nobody read");
    while server.sent.load(Relaxed) == stalled_at {
        body.frame().await.unwrap().unwrap();
    }
}
