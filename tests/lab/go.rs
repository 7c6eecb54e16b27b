//! The programs in `tests/informers`, which are client-go as others use it, and those in `tests/addons`.

use std::{
    io::{Seek, Write},
    path::{Path, PathBuf},
    sync::LazyLock,
};

use serde_json::Value;

use super::{
    client::{Client, PROTOBUF},
    process, repository,
};

fn build(module: &str, package: &str, name: &str) -> PathBuf {
    let binary = process::poolhub().with_file_name(name);
    let mut build = std::process::Command::new(process::go());
    build.current_dir(repository().join("tests").join(module)).env("CGO_ENABLED", "0").args(["build", "-o"]);
    assert!(build.arg(&binary).arg(package).status().unwrap().success(), "THE LAB CANNOT RUN: go build failed");
    binary
}

pub fn client_go() -> &'static Path {
    static BUILT: LazyLock<PathBuf> = LazyLock::new(|| build("informers", ".", "lab-informers"));
    &BUILT
}

pub fn add_ons() -> &'static Path {
    static BUILT: LazyLock<PathBuf> = LazyLock::new(|| build("addons", ".", "lab-addons"));
    &BUILT
}

/// The benchmark's.
pub fn workload() -> &'static Path {
    static BUILT: LazyLock<PathBuf> = LazyLock::new(|| build("informers", "./workload", "lab-workload"));
    &BUILT
}

/// What client-go makes of a reply, which must be the same in both encodings.
pub async fn decoded(client: &Client, uri: &str) -> Value {
    let mut objects = Vec::new();
    for media_type in ["application/json", PROTOBUF] {
        let reply = client.accept(media_type).get(uri).await;
        assert_eq!((reply.code, reply.header("content-type")), (200, media_type), "{uri}: {reply:?}");
        let (mut decode, mut input) = (process::command(client_go()), tempfile::tempfile().unwrap());
        input.write_all(&reply.body).and_then(|()| input.rewind()).unwrap();
        decode.arg("decode").stdin(input);
        let mut object: Value = serde_json::from_str(&process::output(decode).await.unwrap()).unwrap();
        objects.push(if object["items"].is_array() { object["items"].take() } else { object });
    }
    // Go prints an empty list as it was sent: null or [].
    let text = |object: &Value| object.to_string().replace("[]", "null");
    assert_eq!(text(&objects[0]), text(&objects[1]), "{uri} differs by encoding");
    objects.remove(0)
}
