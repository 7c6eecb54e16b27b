//! The Python and fabric8 clients get from the hub what they get from the API server.

use serde_json::{Value, json};

use lab::{
    Lab,
    client::name,
    clients::{Library, Program},
    hub::Hub,
    link::Cut,
    objects::*,
    until, until_eq,
};

const OTHERS: &str = "/api/v1/namespaces/other/configmaps";

/// One program twice, as the same service account.
struct Pair {
    direct: Program,
    through: Program,
}

impl Pair {
    async fn start(library: Library) -> (Lab, Hub, Self) {
        let lab = Lab::start().await;
        let hub = lab.lone_hub().await;
        lab.admin.create("/api/v1/namespaces", &json!({"metadata": {"name": "other"}})).await;
        lab.grant("system:serviceaccounts", "get,list,watch", "configmaps").await;
        let token = lab.token("app").await;
        let pair = Self { direct: library.direct(&lab, &token), through: library.through(&lab, &hub, &token).await };
        (lab, hub, pair)
    }

    fn both(&mut self) -> [(&str, &mut Program); 2] {
        [("directly", &mut self.direct), ("through the hub", &mut self.through)]
    }

    /// The answer, which must be the same from both.
    async fn ask(&mut self, command: &str) -> Value {
        let (direct, through) = tokio::join!(self.direct.ask(command), self.through.ask(command));
        assert_eq!(through, direct, "{command}: through the hub, and directly");
        direct
    }

    async fn until_told(&mut self, command: &str, events: &[&str]) {
        for (how, program) in self.both() {
            until_eq(&format!("{command} are these {how}"), json!(events), async || program.ask(command).await).await;
        }
    }

    /// Waits until Python's loop has renewed its watch three more times, and fails if it sees anything but `events`.
    async fn until_renewed(&mut self, events: &[&str]) {
        let goals = [self.direct.ask("watches").await, self.through.ask("watches").await];
        for ((how, program), goal) in self.both().into_iter().zip(goals.map(|count| count.as_u64().unwrap() + 3)) {
            until(&format!("the watch is renewed {how}"), async || {
                let watches = program.ask("watches").await.as_u64().unwrap();
                assert_eq!(program.ask("events").await, json!(events), "{how}");
                (watches >= goal).then_some(())
            })
            .await;
        }
    }
}

async fn set(lab: &Lab, collection: &str, name: &str, value: &str) {
    lab.admin.patch(&at(collection, name), &config_map(name, value)).await.ok();
}

#[tokio::test]
async fn the_python_client_reads_and_renews_its_watch() {
    let (lab, mut hub, mut pair) = Pair::start(Library::python().await).await;
    let names = ["p", "q", "r", "s", "t"];
    for name in names {
        lab.admin.create(OTHERS, &config_map(name, "1")).await;
    }
    assert_eq!(pair.ask("secret other s").await["code"], 403);
    let mut reads = async || {
        assert_eq!(pair.ask("get other p").await["data"]["key"], "1");
        assert_eq!(pair.ask("get other missing").await["code"], 404);
        // In pages of two.
        assert_eq!(Vec::from_iter(pair.ask("list other").await.as_array().unwrap().iter().map(name)), names);
    };
    reads().await;
    hub.cut(Cut::Refused).await;
    reads().await;
    hub.heal().await;

    // The loop renews from a's version, which is older than any list that the hub can have made.
    lab.admin.create(CONFIG_MAPS, &config_map("a", "1")).await;
    set(&lab, OTHERS, "p", "2").await;
    assert_eq!(pair.ask("watch default").await, "started");
    let story = ["ADDED a=1", "MODIFIED a=2", "ADDED b=1", "DELETED a=2"];
    for (_, program) in pair.both() {
        until("the watch has begun", async || program.ask("events").await.get(0).cloned()).await;
    }
    pair.until_renewed(&story[..1]).await;

    set(&lab, CONFIG_MAPS, "a", "2").await;
    lab.admin.create(CONFIG_MAPS, &config_map("b", "1")).await;
    lab.admin.delete(&at(CONFIG_MAPS, "a")).await;
    set(&lab, OTHERS, "p", "3").await;
    pair.until_told("events", &story).await;
    pair.until_renewed(&story).await;
}

#[tokio::test]
async fn what_fabric8_sees_over_websockets_is_held_offline() {
    let (lab, mut hub, mut pair) = Pair::start(Library::fabric8().await).await;
    // A namespace each: the informer's list would keep the watch's objects current.
    let collections = [CONFIG_MAPS, OTHERS];
    for collection in collections {
        lab.admin.create(collection, &config_map("a", "1")).await;
    }
    assert_eq!(pair.ask("get default a").await["data"]["key"], "1");
    assert_eq!(pair.ask("get default missing").await, Value::Null);
    assert_eq!(pair.ask("list default").await[0]["data"]["key"], "1");

    let story = ["ADDED a=1", "ADDED b=1", "DELETED b=1", "MODIFIED a=2", "MODIFIED a=3"];
    assert_eq!(pair.ask("watch default watch").await, "started");
    assert_eq!(pair.ask("inform other informer").await, "started");
    pair.until_told("events watch", &story[..1]).await;
    pair.until_told("events informer", &story[..1]).await;
    for collection in collections {
        lab.admin.create(collection, &config_map("b", "1")).await;
        lab.admin.delete(&at(collection, "b")).await;
        set(&lab, collection, "a", "2").await;
    }
    pair.until_told("events watch", &story[..4]).await;
    pair.until_told("events informer", &story[..4]).await;

    hub.cut(Cut::Refused).await;
    hub.restart().await;
    for namespace in ["other", "default"] {
        assert_eq!(pair.ask(&format!("list {namespace}")).await[0]["data"]["key"], "2");
        assert_eq!(pair.ask(&format!("get {namespace} a")).await["data"]["key"], "2");
    }
    assert_eq!(pair.ask("inform other late").await, "started");
    pair.until_told("events late", &["ADDED a=2"]).await;

    hub.heal().await;
    for collection in collections {
        set(&lab, collection, "a", "3").await;
    }
    pair.until_told("events late", &["ADDED a=2", "MODIFIED a=3"]).await;
    // The first two have outlived the hub's restart.
    pair.until_told("events watch", &story).await;
    pair.until_told("events informer", &story).await;
    assert_eq!(pair.ask("fallbacks").await, 0);
}
