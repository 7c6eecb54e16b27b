//! What a hub without a manager downloads when its watches cannot resume.

use futures_util::future::join_all;

use lab::{Lab, link::Cut, objects::*};

#[tokio::test]
async fn after_a_restart_of_the_api_server_only_metadata_and_what_has_changed_are_downloaded() {
    let mut lab = Lab::start().await;
    lab.define("widgets", "Widget", "WidgetList").await;
    let large = |collection, name: &str| {
        let mut object = match collection {
            SLICES => return wide_slice(name, (0..100).map(|_| noise(50).to_lowercase())),
            PODS => pod(name, "n1"),
            _ => widget(name),
        };
        *object.pointer_mut(if collection == PODS { "/spec/containers/0/image" } else { "/size" }).unwrap() =
            noise(10_000).into();
        object
    };
    let written = [SLICES, PODS, WIDGETS];
    let create = async |collection, name: String| lab.admin.create(collection, &large(collection, &name)).await;
    join_all(written.iter().flat_map(|uri| (0..20).map(|index| create(uri, format!("o{index}"))))).await;
    let mut hub = lab.unhurried_hub().await;
    let watches = join_all([ALL_SLICES, PODS_OF_N1, WIDGETS].map(|uri| hub.client.inform(uri))).await;
    let whole = hub.link.bytes();

    hub.cut(Cut::Refused).await;
    for collection in written {
        lab.admin.label(&at(collection, "o1"), "changed", "yes").await;
        lab.admin.delete(&at(collection, "o2")).await;
        lab.admin.delete(&at(collection, "o3")).await;
        lab.admin.create(collection, &large(collection, "o3")).await;
    }
    lab.cloud.restart().await;
    lab.until_served("widgets").await;
    let before = hub.link.bytes();
    hub.heal().await;
    for watch in &watches {
        watch.until_equal_to(&lab.admin).await;
    }
    let resync = hub.link.bytes() - before;
    assert!(resync < whole / 3, "{resync} bytes, and the lists were {whole}");
    hub.client.until_same_bytes(&lab.admin, ALL_SLICES).await;
}
