//! Lists, gets and watches served from collections, compared with the API server's own.

use serde_json::json;

use lab::{
    Lab,
    client::{Client, PROTOBUF, Watch, version, with},
    link::Cut,
    objects::*,
    until, until_eq,
};

/// Services and slices that between them set every field of the hub's field tables.
async fn create_varied(lab: &Lab) {
    let owner = json!([{"apiVersion": "v1", "kind": "X", "name": "x", "uid": "1", "controller": false, "blockOwnerDeletion": true}]);
    let balancer = json!({
        "metadata": {"name": "balancer", "labels": {"tier": "2"}, "annotations": {"note": "<é\n\"&>"}, "finalizers": ["x.io/y"], "ownerReferences": owner},
        "spec": {
            "type": "LoadBalancer", "externalTrafficPolicy": "Local", "sessionAffinity": "ClientIP", "publishNotReadyAddresses": true,
            "externalIPs": ["192.0.2.1"], "loadBalancerIP": "192.0.2.2", "loadBalancerSourceRanges": ["10.0.0.0/8"],
            "loadBalancerClass": "x.io/lb", "allocateLoadBalancerNodePorts": false, "trafficDistribution": "PreferClose",
            "ports": [{"name": "a", "port": 1, "targetPort": "http", "appProtocol": "h2c", "nodePort": 30001}, {"name": "b", "port": 2, "protocol": "UDP"}],
        },
    });
    let headless =
        json!({"metadata": {"generateName": "headless-", "labels": {"tier": "1"}}, "spec": {"clusterIP": "None"}});
    let external =
        json!({"metadata": {"name": "external"}, "spec": {"type": "ExternalName", "externalName": "x.example"}});
    for service in [balancer, headless, external, service("plain")] {
        lab.admin.create(SERVICES, &service).await;
    }
    let ingress = json!([{"ip": "192.0.2.3", "ipMode": "Proxy", "ports": [{"port": 1, "protocol": "TCP", "error": "x.io/Bad"}]}, {"hostname": "lb.example"}]);
    let condition = json!({"type": "A", "status": "True", "reason": "R", "message": "", "observedGeneration": 2, "lastTransitionTime": "2026-01-02T03:04:05Z"});
    lab.admin
        .patch(
            &at(SERVICES, "balancer/status"),
            &json!({"status": {"loadBalancer": {"ingress": ingress}, "conditions": [condition]}}),
        )
        .await
        .ok();
    lab.admin.delete(&at(SERVICES, "balancer")).await;
    let endpoint = json!({
        "addresses": ["10.0.0.1"], "conditions": {"ready": false, "serving": true, "terminating": false}, "hostname": "h", "nodeName": "n1", "zone": "",
        "targetRef": {"kind": "Pod", "namespace": "default", "name": "p", "uid": "u", "apiVersion": "v1", "resourceVersion": "1", "fieldPath": "f"},
        "hints": {"forZones": [{"name": "z"}], "forNodes": [{"name": "n1"}]},
    });
    let full = json!({"metadata": {"name": "full"}, "addressType": "IPv4", "endpoints": [endpoint], "ports": [{"appProtocol": "h2c"}]});
    for slice in [full, json!({"metadata": {"name": "empty"}, "addressType": "IPv6"}), slice("plain", "10.0.0.2")] {
        lab.admin.create(SLICES, &slice).await;
    }
}

#[tokio::test]
async fn one_protobuf_collection_answers_any_selector_in_either_encoding() {
    let lab = Lab::start().await;
    create_varied(&lab).await;
    let mut hub = lab.unhurried_hub().await;
    let mut uris = vec![
        ALL_SERVICES.into(),
        ALL_SLICES.into(),
        "/api/v1/namespaces/kube-system/services".into(),
        with(SERVICES, "labelSelector=tier"),
        with(SERVICES, "labelSelector=tier%3E1,!app"),
        with(ALL_SERVICES, "labelSelector=app+notin+(plain,x)&fieldSelector=spec.clusterIP!%3DNone"),
        with(ALL_SERVICES, "fieldSelector=spec.type%3DExternalName"),
        with(SLICES, "fieldSelector=metadata.name%3Dfull"),
    ];
    if lab.minor().await < 31 {
        uris.retain(|uri| !uri.contains("spec."));
    }
    for uri in &uris {
        assert_eq!(
            hub.client.get(&with(uri, "resourceVersion=0")).await.ok()["items"],
            lab.admin.get(uri).await.ok()["items"],
            "{uri}"
        );
    }
    // The third holds the live settings.
    hub.until_status("/cache/collections", 3).await;
    hub.kubectl(&["api-resources"]).await.unwrap();

    hub.cut(Cut::Refused).await;
    hub.restart().await;
    for uri in &uris {
        let (held, truth) = (hub.client.get(uri).await, lab.admin.get(uri).await.ok());
        assert_eq!(held.outcome(), (200, "cache"));
        assert!(held.header("x-poolhub-age").parse::<u64>().is_ok());
        assert_eq!([&held.ok()["items"], &held.ok()["kind"]], [&truth["items"], &truth["kind"]], "{uri}");
    }
    for uri in [at(SERVICES, "balancer"), at(SLICES, "full"), at(SERVICES, "absent")] {
        assert_eq!(hub.client.get(&uri).await.json(), lab.admin.get(&uri).await.json());
    }
    for arguments in [["get", "services", "-A", "-owide"], ["get", "endpointslices", "-A", "-owide"]] {
        // Without the ages, which may have moved on.
        let words = |table: String| {
            Vec::from_iter(
                table
                    .split_whitespace()
                    .filter(|word| word.trim_end_matches('s').parse::<u8>().is_err() || !word.ends_with('s'))
                    .map(String::from),
            )
        };
        assert_eq!(words(hub.kubectl(&arguments).await.unwrap()), words(lab.kubectl(&arguments).await));
    }
    // The API server decodes the hub's protobuf to the object that it holds.
    let plain = at(SERVICES, "plain");
    let held = hub.client.accept(PROTOBUF).get(&plain).await;
    assert_eq!(held.header("content-type"), PROTOBUF);
    let decoded = lab.admin.header("content-type", PROTOBUF).send("PUT", &with(&plain, "dryRun=All"), held.body).await;
    assert_eq!(decoded.ok(), lab.admin.get(&plain).await.ok());
    assert_eq!(hub.client.get(&with(SERVICES, "fieldSelector=spec.unknown%3Dx")).await.code, 503);
}

#[tokio::test]
async fn watchers_share_one_upstream_watch_and_see_what_the_api_server_sends() {
    let lab = Lab::start().await;
    let hub = lab.unhurried_hub().await;
    let before = lab.watches("services").await;
    let start = version(&lab.admin.get(ALL_SERVICES).await.ok());
    lab.admin.create(SERVICES, &service("early")).await;
    // The first is from before the hub held anything.
    let resumed = with(ALL_SERVICES, &format!("resourceVersion={start}"));
    let uris = [
        resumed,
        with(SERVICES, "labelSelector=app%3Dweb"),
        with(ALL_SERVICES, "resourceVersion=0"),
        with(SERVICES, STREAMING),
    ];
    let mut through = Vec::new();
    for uri in &uris {
        through.push(hub.client.watch(uri).await);
        through[0].until_story(&["ADDED early"]).await;
    }
    let mut direct = Vec::new();
    for uri in &uris {
        direct.push(lab.admin.watch(uri).await);
    }
    until_eq("the hub has one watch", before + 4 + 1, async || lab.watches("services").await).await;

    let web = at(SERVICES, "web");
    lab.admin.create(SERVICES, &service("web")).await;
    for app in ["other", "web"] {
        lab.admin.label(&web, "app", app).await;
    }
    lab.admin.delete(&web).await;
    direct[1].until_story(&["ADDED web", "DELETED web", "ADDED web", "DELETED web"]).await;
    for (through, direct) in through.iter().zip(&direct) {
        let changes =
            |watch: &Watch| Vec::from_iter(watch.events().into_iter().filter(|event| event["type"] != "BOOKMARK"));
        until("both have seen everything", async || {
            (changes(direct).len() >= 4 && changes(through) == changes(direct)).then_some(())
        })
        .await;
    }
    let end = &through[3].events()[2];
    assert_eq!((&end["type"], &end["object"]["kind"]), (&json!("BOOKMARK"), &json!("Service")));
    assert_eq!(end["object"]["metadata"]["annotations"], json!({"k8s.io/initial-events-end": "true"}));

    let short = hub.client.watch(&with(SERVICES, "labelSelector=none&timeoutSeconds=1&allowWatchBookmarks=true&sendInitialEvents=false&resourceVersionMatch=NotOlderThan")).await;
    assert!(short.ended().await);
    assert!(version(&short.events().last().unwrap()["object"]) > start);
    let too_old = hub.client.watch(&with(ALL_SERVICES, "resourceVersion=1")).await;
    assert!(too_old.ended().await);
    assert_eq!(too_old.events()[0]["object"]["code"], 410);
    assert_eq!(hub.client.get(&with(ALL_SERVICES, "resourceVersion=99999999")).await.outcome(), (504, "cloud"));
}

#[tokio::test]
async fn pages_are_joined_and_only_a_whole_list_is_known() {
    let lab = Lab::start().await;
    lab.grant("system:nodes", "get,list,watch", "configmaps").await;
    let mut hub = lab.unhurried_hub().await;
    let names = Vec::from_iter((0..520).map(|index| format!("c{index:03}")));
    for batch in names.chunks(20) {
        futures_util::future::join_all(
            batch.iter().map(async |name| lab.admin.create(CONFIG_MAPS, &config_map(name, &"x".repeat(400))).await),
        )
        .await;
    }
    let in_pages = async |client: &Client, uri: &str| {
        let (mut found, mut token) = (Vec::new(), String::new());
        loop {
            let page = client.get(&with(uri, &format!("limit=200&continue={token}"))).await;
            assert!(page.names().len() <= 200);
            found.extend(page.names());
            match page.ok()["metadata"]["continue"].as_str() {
                Some(next) => token = next.into(),
                None => return found,
            }
        }
    };
    // Three different lists of the same objects: by a feed, in a client's pages, and left unfinished.
    let [fed, paged, unfinished] = ["a", "b", "c"].map(|label| with(CONFIG_MAPS, &format!("labelSelector=!{label}")));
    assert_eq!(hub.client.get(&with(&fed, "resourceVersion=0")).await.names(), names);
    assert_eq!(in_pages(&hub.client, &paged).await, names);
    assert_eq!(hub.client.get(&at(CONFIG_MAPS, "c007/status")).await.code / 100, 4);
    assert_eq!(hub.client.get(&with(&unfinished, "limit=200")).await.names().len(), 200);
    let empty = "/api/v1/namespaces/kube-public/configmaps";
    hub.client.get(empty).await.ok();
    let compressed = hub.client.header("accept-encoding", "gzip").get(&paged).await;
    assert_eq!((compressed.header("content-encoding"), &compressed.body[..2]), ("gzip", &[0x1f, 0x8b][..]));

    hub.cut(Cut::Refused).await;
    hub.restart().await;
    assert_eq!(hub.client.get(&paged).await.names(), names);
    assert_eq!(in_pages(&hub.client, &fed).await, names);
    assert_eq!(hub.client.get(&unfinished).await.code, 503);
    assert!(hub.client.get(empty).await.names().is_empty());
    assert_eq!(hub.client.get(&at(CONFIG_MAPS, "c007")).await.outcome(), (200, "cache"));
    // No held list would have it if it had all three labels.
    assert_eq!(
        [hub.client.get(&at(CONFIG_MAPS, "absent")).await.code, hub.client.get(&at(empty, "absent")).await.code],
        [503, 404]
    );
}

#[tokio::test]
async fn a_flap_or_restart_downloads_nothing_again_and_a_410_becomes_a_difference() {
    let mut lab = Lab::start().await;
    let mut hub = lab.unhurried_hub().await;
    for name in ["big", "changed", "gone", "reborn"] {
        let mut service = service(name);
        service["metadata"]["annotations"] = json!({"noise": noise(if name == "big" { 200_000 } else { 1 })});
        lab.admin.create(SERVICES, &service).await;
    }
    hub.client.inform(ALL_SERVICES).await;
    let downloaded = hub.link.bytes();
    assert!(downloaded > 100_000);

    // Stored data is not served until the feed has caught up.
    hub.stop().await;
    lab.admin.delete(&at(SERVICES, "gone")).await;
    hub.spawn().await;
    let watch = hub.client.inform(ALL_SERVICES).await;
    assert_eq!(watch.state().len(), 4);
    hub.cut(Cut::Refused).await;
    lab.admin.create(SERVICES, &service("gone")).await;
    hub.heal().await;
    watch.until_story(&["ADDED gone"]).await;
    assert!(hub.link.bytes() - downloaded < 40_000, "{} bytes", hub.link.bytes() - downloaded);

    hub.cut(Cut::Refused).await;
    for name in ["gone", "reborn"] {
        lab.admin.delete(&at(SERVICES, name)).await;
    }
    lab.admin.create(SERVICES, &service("reborn")).await;
    for value in ["1", "2"] {
        lab.admin.label(&at(SERVICES, "changed"), "step", value).await;
    }
    lab.cloud.restart().await;
    hub.heal().await;
    watch.until_story(&["ADDED gone", "DELETED gone", "DELETED reborn", "ADDED reborn", "MODIFIED changed"]).await;
    watch.until_equal_to(&lab.admin).await;
}

#[tokio::test]
async fn an_etcd_restore_ends_watches_with_a_410() {
    let mut lab = Lab::start().await;
    let mut hub = lab.unhurried_hub().await;
    lab.cloud.back_up().await;
    hub.heal().await;
    lab.admin.create(SERVICES, &service("lost")).await;
    for step in 0..100 {
        lab.admin.label(&at(SERVICES, "lost"), "step", &step.to_string()).await;
    }
    let watch = hub.client.inform(ALL_SERVICES).await;
    let lost_version = version(&hub.client.get(&at(SERVICES, "lost")).await.ok());
    lab.cloud.restore().await;
    assert!(watch.ended().await);
    assert_eq!(watch.events().last().unwrap()["object"]["code"], 410);
    assert_eq!(hub.client.get(&with(ALL_SERVICES, "resourceVersion=0")).await.names(), ["kubernetes"]);
    let late = hub.client.watch(&with(ALL_SERVICES, &format!("resourceVersion={lost_version}"))).await;
    assert!(late.ended().await);
    assert_eq!(late.events()[0]["object"]["code"], 410);
    hub.cut(Cut::Refused).await;
    assert_eq!(hub.client.get(&at(SERVICES, "lost")).await.code, 404);
}

#[tokio::test]
async fn on_a_stock_cluster_a_caller_gets_its_own_collection_of_what_the_node_may_not_list() {
    let lab = Lab::stock(None).await;
    lab.grant("system:serviceaccounts", "list,watch", "endpointslices.discovery.k8s.io").await;
    let mut hub = lab.unhurried_hub().await;
    let proxy = hub.client.bearer(&lab.token("kube-proxy").await);
    let watch = proxy.inform(ALL_SLICES).await;
    lab.admin.create(SLICES, &slice("a", "10.0.0.1")).await;
    watch.until_equal_to(&lab.admin).await;
    assert_eq!(hub.client.get(&with(ALL_SLICES, "resourceVersion=0")).await.code, 403);
    hub.cut(Cut::Refused).await;
    hub.restart().await;
    proxy.inform(ALL_SLICES).await.until_equal_to(&lab.admin).await;
    assert_eq!(hub.client.get(ALL_SLICES).await.code, 503);
}

#[tokio::test]
async fn field_selectors_pick_what_the_api_server_picks_in_both_encodings() {
    let lab = Lab::start().await;
    lab.grant("system:nodes", "list", "pods,secrets,events,namespaces").await;
    let events = "/api/v1/namespaces/default/events";
    let mut special = pod("special", "n2");
    special["spec"]["hostNetwork"] = json!(true);
    special["spec"]["restartPolicy"] = json!("Never");
    special["spec"]["schedulerName"] = json!("other");
    special["spec"]["serviceAccountName"] = json!("app");
    lab.token("app").await;
    let about = json!({"kind": "Pod", "namespace": "default", "name": "p", "uid": "u", "apiVersion": "v1", "resourceVersion": "7", "fieldPath": "f"});
    for (collection, object) in [
        (PODS, pod("plain", "n1")),
        (PODS, special),
        ("/api/v1/nodes", node("n1")),
        ("/api/v1/nodes", json!({"metadata": {"name": "special"}, "spec": {"unschedulable": true}})),
        (SECRETS, json!({"metadata": {"name": "plain"}})),
        (SECRETS, json!({"metadata": {"name": "special"}, "type": "x.io/y"})),
        (events, json!({"metadata": {"name": "plain"}, "involvedObject": {}})),
        (
            events,
            json!({"metadata": {"name": "special"}, "involvedObject": about, "reason": "R", "type": "Warning", "reportingComponent": "c"}),
        ),
    ] {
        lab.admin.create(collection, &object).await;
    }
    lab.admin
        .patch(&at(PODS, "special/status"), &json!({"status": {"phase": "Running", "podIP": "10.0.0.1"}}))
        .await
        .ok();
    let selectors = [
        (
            PODS,
            "spec.nodeName=n2 spec.hostNetwork=true spec.restartPolicy=Never spec.schedulerName=other spec.serviceAccountName=app",
        ),
        (PODS, "status.phase=Running status.podIP=10.0.0.1 spec.hostNetwork!=false"),
        ("/api/v1/nodes", "spec.unschedulable=true"),
        (SECRETS, "type=x.io/y"),
        (
            events,
            "reason=R type=Warning reportingComponent=c involvedObject.kind=Pod involvedObject.namespace=default involvedObject.name=p",
        ),
        (
            events,
            "involvedObject.uid=u involvedObject.apiVersion=v1 involvedObject.resourceVersion=7 involvedObject.fieldPath=f",
        ),
    ];
    for (index, encoding) in [(1, "application/json"), (2, PROTOBUF)] {
        let mut hub = lab.hub(index).unhurried();
        hub.start().await;
        for (collection, _) in selectors {
            assert_eq!(hub.client.accept(encoding).get(collection).await.code, 200);
        }
        hub.cut(Cut::Refused).await;
        let metadata = hub.client.accept("application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1");
        for (collection, selector) in
            selectors.iter().flat_map(|(collection, all)| all.split(' ').map(move |one| (collection, one)))
        {
            let uri = with(collection, &format!("fieldSelector={}", selector.replace('=', "%3D")));
            let expected = lab.admin.get(&uri).await.names();
            assert!(expected.contains(&"special".into()) && !expected.contains(&"plain".into()), "{selector}");
            assert_eq!(metadata.get(&uri).await.names(), expected, "{encoding} {selector}");
        }
    }
}
