use std::fs;

use tempfile::TempDir;

use super::*;

struct Words(Vec<&'static str>);

impl Document for Words {
    fn render(&self, _: &[u64]) -> Option<Rendered> {
        let part = |word: &&'static str| Part {
            fingerprint: crc32fast::hash(word.as_bytes()).into(),
            pieces: vec![(*word).into()],
        };
        Some(Rendered { head: b"head".to_vec(), parts: self.0.iter().map(part).collect() })
    }
}

/// A seed, and a length.
struct Noise(u64, usize);

impl Document for Noise {
    fn render(&self, _: &[u64]) -> Option<Rendered> {
        let mut bytes = vec![0; self.1];
        fastrand::Rng::with_seed(self.0).fill(&mut bytes);
        Some(Rendered { head: Vec::new(), parts: vec![Part { fingerprint: self.0, pieces: vec![bytes.into()] }] })
    }
}

fn config(home: &TempDir) -> StoreConfig {
    StoreConfig { directory: home.path().join("store"), key: StoreKey::Kept(home.path().join("key")), free_floor: None }
}

fn open(home: &TempDir) -> Store {
    Store::open(config(home)).unwrap()
}

fn save(home: &TempDir, words: &[&'static str]) {
    let store = open(home);
    store.save("words", Urgency::Hour, Arc::new(Words(words.to_vec())));
    store.close();
}

fn load(home: &TempDir) -> Option<Vec<String>> {
    let store = open(home);
    let stored = store.take("words").pop();
    store.close();
    assert_eq!(store.watch_health().borrow().problem, None);
    stored?.parts(|piece| String::from_utf8(piece.to_vec()).ok()).map(|part| part?.1.pop()).collect()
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
fn a_silent_rollback_of_either_copy_is_repaired_and_of_both_is_found() {
    for (files, expected) in [
        (&["sled/db"][..], Some(vec!["pod".into()])),
        (&["log"], Some(vec!["pod".into()])),
        (&["sled/db", "log"], None),
    ] {
        let home = TempDir::new().unwrap();
        let files = Vec::from_iter(files.iter().map(|file| home.path().join("store/data").join(file)));
        save(&home, &[]);
        let older = Vec::from_iter(files.iter().map(|file| fs::read(file).unwrap()));
        save(&home, &["pod"]);
        files.iter().zip(older).for_each(|(file, older)| fs::write(file, older).unwrap());
        assert_eq!(load(&home), expected);
    }
}

#[test]
fn damage_to_one_file_after_another_loses_nothing() {
    let home = TempDir::new().unwrap();
    save(&home, &[]);
    save(&home, &["a", "b", "c"]);
    for seed in 0..60 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let path =
            home.path().join("store/data").join(["sled/db", "log", "sled/conf", "mark", "log"][seed as usize % 5]);
        let mut bytes = fs::read(&path).unwrap();
        let at = rng.usize(..=bytes.iter().rposition(|&byte| byte != 0).unwrap());
        if rng.bool() {
            bytes.truncate(at)
        } else {
            bytes[at] ^= 1 << rng.u8(..8)
        }
        if seed % 7 == 0 { fs::remove_file(path) } else { fs::write(path, bytes) }.unwrap();
        assert_eq!(load(&home).unwrap(), ["a", "b", "c"], "seed {seed}");
    }
}

#[test]
fn a_store_that_ends_the_process_or_has_a_newer_format_is_set_aside() {
    let home = TempDir::new().unwrap();
    save(&home, &["a"]);
    fs::write(home.path().join("store/data/open-attempts"), "..").unwrap();
    assert_eq!(load(&home).unwrap(), ["a"]);
    assert!(home.path().join("store/set-aside/db").exists());
    let newer = "format 3 commit 1";
    fs::write(home.path().join("store/data/mark"), format!("{newer} crc {:08x}\n", crc32fast::hash(newer.as_bytes())))
        .unwrap();
    assert_eq!(load(&home), None);
    assert!(home.path().join("store/set-aside/log").exists());
}

#[test]
fn both_copies_stay_within_their_budgets() {
    let home = TempDir::new().unwrap();
    let mut disk = Disk::open(&config(&home)).unwrap();
    for seed in 0..40 {
        disk.commit([("a", Some(&Noise(seed, 60_000) as _))].into_iter()).unwrap();
    }
    assert!(
        fs::metadata(home.path().join("store/data/log")).unwrap().len() < 2_300_000
            && disk.usage().disk_bytes < 20 << 20
    );
    assert_eq!(disk.documents().unwrap().len(), 1);
}

#[test]
fn sled_takes_commits_after_it_was_closed_for_its_memory_and_a_rollback_meanwhile_is_found() {
    let home = TempDir::new().unwrap();
    let (mut disk, file) = (Disk::open(&config(&home)).unwrap(), home.path().join("store/data/sled/db"));
    let mut commit = |name| disk.commit([(name, Some(&Noise(1, 600_000) as _))].into_iter());
    commit("a").unwrap();
    let older = fs::read(&file).unwrap();
    commit("b").and_then(|()| commit("c")).unwrap();
    fs::write(file, older).unwrap();
    assert!(commit("d").is_err());
    drop(disk);
    assert_eq!(Disk::open(&config(&home)).unwrap().documents().unwrap().len(), 4);
}

#[test]
fn a_long_commit_that_is_cut_off_leaves_each_document_whole() {
    struct PowerCut;
    impl Document for PowerCut {
        fn render(&self, _: &[u64]) -> Option<Rendered> {
            std::panic::resume_unwind(Box::new(()))
        }
    }
    let home = TempDir::new().unwrap();
    let commit = |documents: [&dyn Document; 3]| {
        Disk::open(&config(&home)).unwrap().commit(["a", "b", "c"].into_iter().zip(documents.map(Some))).unwrap();
    };
    commit([&Noise(1, 10); 3]);
    let cut = std::panic::catch_unwind(|| commit([&Noise(2, 600_000), &Noise(2, 10), &PowerCut]));
    assert!(cut.is_err());
    let documents = Disk::open(&config(&home)).unwrap().documents().unwrap();
    let parts = documents.iter().flat_map(|stored| stored.parts(|piece| Some(piece.len())));
    assert_eq!(Vec::from_iter(parts.flatten()), [(2, vec![600_000]), (1, vec![10]), (1, vec![10])]);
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
    let until = |is_so: &dyn Fn() -> bool| {
        (0..6000)
            .find(|_| {
                std::thread::sleep(Duration::from_millis(10));
                is_so()
            })
            .unwrap()
    };
    until(&|| store.figures().live_bytes > 0);
    fs::remove_dir_all(home.path().join("store/data")).unwrap();
    table.put("new", 2, Urgency::Second);
    until(&|| store.watch_health().borrow().problem.is_some());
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
    assert!(matches!(Store::open(config(&home)), Err(OpenError::Locked(_))));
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
