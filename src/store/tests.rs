use std::fs;

use tempfile::TempDir;

use super::*;

struct Words(Vec<&'static str>);

impl Document for Words {
    fn render(&self) -> Option<Rendered> {
        let part = |word: &&'static str| Part {
            fingerprint: crc32fast::hash(word.as_bytes()).into(),
            pieces: vec![(*word).into()],
        };
        Some(Rendered { head: b"head".to_vec(), parts: self.0.iter().map(part).collect() })
    }
}

fn open(home: &TempDir) -> Store {
    Store::open(&home.path().join("store"), StoreKey::Kept(home.path().join("key"))).unwrap()
}

fn save(home: &TempDir, words: &[&'static str]) {
    let store = open(home);
    store.save("words", Urgency::Hour, Arc::new(Words(words.to_vec())));
    store.close();
}

fn load(home: &TempDir) -> Option<Vec<String>> {
    let store = open(home);
    let stored = store.take("words").pop();
    assert!(store.is_healthy());
    store.close();
    stored?.pieces(|piece| String::from_utf8(piece.to_vec()).ok())
}

#[test]
fn a_clean_stop_keeps_the_last_state_and_no_plain_text() {
    let home = TempDir::new().unwrap();
    save(&home, &["a-secret-word", "b", "c"]);
    save(&home, &["a-secret-word", "x"]);
    assert_eq!(load(&home).unwrap(), ["a-secret-word", "x"]);
    let raw = fs::read(home.path().join("store/data/sled/db")).unwrap();
    assert!(!raw.windows(13).any(|window| window == b"a-secret-word"));
}

#[test]
fn a_silent_rollback_is_found() {
    let home = TempDir::new().unwrap();
    let db = home.path().join("store/data/sled/db");
    save(&home, &[]);
    let older = fs::read(&db).unwrap();
    save(&home, &["pod"]);
    fs::write(db, older).unwrap();
    assert_eq!(load(&home), None);
    assert!(home.path().join("store/set-aside").exists());
}

#[test]
fn damage_loses_a_document_or_nothing_and_the_store_works_again() {
    let mut lost = 0;
    for seed in 0..40 {
        let (home, mut rng) = (TempDir::new().unwrap(), fastrand::Rng::with_seed(seed));
        save(&home, &[]);
        save(&home, &["a", "b", "c"]);
        let path = home.path().join(
            ["store/data/sled/db", "store/data/sled/db", "store/data/sled/conf", "store/data/mark", "key"]
                [seed as usize % 5],
        );
        let mut bytes = fs::read(&path).unwrap();
        let at = rng.usize(..=bytes.iter().rposition(|&byte| byte != 0).unwrap());
        if rng.bool() {
            bytes.truncate(at)
        } else {
            bytes[at] ^= 1 << rng.u8(..8)
        }
        fs::write(path, bytes).unwrap();
        match load(&home) {
            Some(words) => assert_eq!(words, ["a", "b", "c"], "seed {seed}"),
            None => lost += 1,
        }
        save(&home, &["d"]);
        assert_eq!(load(&home).unwrap(), ["d"], "seed {seed}");
    }
    assert!(lost > 0);
}

#[test]
fn a_snapshot_that_sled_never_finished_is_no_damage() {
    let home = TempDir::new().unwrap();
    save(&home, &["a"]);
    fs::write(home.path().join("store/data/sled/snap.7FFFFFFFFFFFFFFF.generating"), "").unwrap();
    assert_eq!(load(&home).unwrap(), ["a"]);
}

#[test]
fn what_a_failing_disk_loses_is_written_again() {
    let home = TempDir::new().unwrap();
    let store = open(&home);
    Table::load(&store, "t").put("old", 1, Urgency::Hour);
    store.close();
    let store = open(&home);
    let table = Table::<u32>::load(&store, "t");
    fs::remove_dir_all(home.path().join("store/data")).unwrap();
    table.put("new", 2, Urgency::Second);
    while store.is_healthy() {
        std::thread::sleep(Duration::from_millis(10));
    }
    store.close();
    let store = open(&home);
    assert_eq!(Table::<u32>::load(&store, "t").count(), 2);
    store.close();
}

#[test]
fn a_second_daemon_is_refused_and_nothing_is_set_aside() {
    let home = TempDir::new().unwrap();
    save(&home, &["a"]);
    let first = open(&home);
    assert!(matches!(
        Store::open(&home.path().join("store"), StoreKey::Kept(home.path().join("key"))),
        Err(OpenError::Locked(_))
    ));
    first.close();
    assert_eq!(load(&home).unwrap(), ["a"]);
}

#[test]
fn a_table_is_trimmed_by_rank_and_reloaded() {
    let home = TempDir::new().unwrap();
    let store = open(&home);
    let table = Table::<u32>::load(&store, "t");
    for (key, value) in [("a", 3), ("b", 1), ("c", 2)] {
        table.put(key, value, Urgency::Minute);
    }
    table.trim(2, |_| 1, |_, value| *value);
    store.close();
    let store = open(&home);
    assert_eq!(Table::<u32>::load(&store, "t").scan(""), [("a".into(), 3.into()), ("c".into(), 2.into())]);
    store.close();
}
