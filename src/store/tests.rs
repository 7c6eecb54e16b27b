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
    StoreConfig { directory: home.path().join("store"), key: StoreKey::File(home.path().join("key")), free_floor: None }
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
    // Deflating alone would hide a word from a search, so this inflates what follows each record's key.
    let store = open(&home);
    store.save("noise", Urgency::Hour, Arc::new(Noise(7, 4000)));
    store.close();
    let noise = Noise(7, 4000).render(&[]).unwrap().parts.remove(0).pieces.remove(0);
    for file in ["log", "sled/db"] {
        let raw = fs::read(home.path().join("store/data").join(file)).unwrap();
        let inflates_to_it = |at: usize| {
            let mut plain = [0; 68];
            let read = std::io::Read::read_exact(&mut flate2::bufread::DeflateDecoder::new(&raw[at..]), &mut plain);
            read.is_ok() && plain[4..] == noise[..64]
        };
        let mut values = memchr::memmem::find_iter(&raw, b"dnoise\xff").flat_map(|at| at..at + 32).peekable();
        assert!(values.peek().is_some() && !values.any(inflates_to_it), "{file}");
    }
}

fn is_on_disk(home: &TempDir, sealed: &[u8]) -> [bool; 2] {
    let has_it = |file| memchr::memmem::find(&fs::read(home.path().join(file)).unwrap(), sealed).is_some();
    ["store/data/log", "store/data/sled/db"].map(has_it)
}

#[test]
fn nothing_of_a_dropped_or_rotated_secret_outlasts_a_clean_stop() {
    const NAME: &str = "collection/node /api/v1/namespaces/a/secrets";
    let home = TempDir::new().unwrap();
    let change = |document: Option<Noise>| {
        let store = open(&home);
        match document {
            Some(document) => store.save(NAME, Urgency::Hour, Arc::new(document)),
            None => store.remove(NAME, Urgency::Hour),
        }
        store.close();
        let log = log::Log::read(&home.path().join("store/data/log")).unwrap().unwrap();
        log.all().last().and_then(|record| record.unwrap().1).unwrap_or_default()
    };
    let first = change(Some(Noise(1, 100)));
    assert_eq!(is_on_disk(&home, &first), [true; 2]);
    let second = change(Some(Noise(2, 100)));
    assert_eq!([is_on_disk(&home, &first), is_on_disk(&home, &second)], [[false; 2], [true; 2]]);
    change(None);
    assert_eq!(is_on_disk(&home, &second), [false; 2]);
}

#[test]
fn either_copy_of_the_key_is_enough() {
    let home = TempDir::new().unwrap();
    save(&home, &["a"]);
    let files = ["key", "key.copy"].map(|name| home.path().join(name));
    let key = fs::read(&files[0]).unwrap();
    for file in &files {
        for damaged in [None, Some(&key[..7]), Some(&[9; KEY_LENGTH][..])] {
            damaged.map_or_else(|| fs::remove_file(file), |bytes| fs::write(file, bytes)).unwrap();
            assert_eq!(load(&home).unwrap(), ["a"]);
            assert!(files.iter().all(|file| fs::read(file).unwrap() == key));
        }
    }
    fs::write(&files[0], [9; KEY_LENGTH]).unwrap();
    fs::remove_file(home.path().join("store/data/log")).unwrap();
    assert_eq!(load(&home).unwrap(), ["a"]);
}

#[test]
fn what_is_withheld_reaches_the_disk_only_once_it_is_released() {
    let home = TempDir::new().unwrap();
    for is_released in [false, true] {
        let store = open(&home);
        store.withhold(&["words"]);
        store.save("words", Urgency::Second, Arc::new(Words(vec!["a"])));
        assert_eq!(store.unsaved(), 1);
        if is_released {
            store.withhold(&[]);
        }
        store.close();
        assert_eq!(load(&home).is_some(), is_released);
    }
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
    // 48 MB in all, of which 0.6 MB is live at a time.
    let mut largest = (0, 0);
    for seed in 0..80 {
        disk.commit([(&*format!("{}", seed % 2), Some(&Noise(seed, 300_000) as _))].into_iter()).unwrap();
        disk.commit([(&*format!("{seed}-gone"), Some(&Noise(seed, 300_000) as _))].into_iter()).unwrap();
        disk.commit([(&*format!("{seed}-gone"), None)].into_iter()).unwrap();
        let log = fs::metadata(home.path().join("store/data/log")).unwrap().len();
        largest = (largest.0.max(log), largest.1.max(disk.usage().disk_bytes - log));
    }
    let live = disk.usage().live_bytes;
    assert!(live < 700_000 && largest.0 <= 3 * live + (2 << 20) && largest.1 <= 4 * live + (16 << 20), "{largest:?}");
    assert_eq!(disk.documents().unwrap().len(), 2);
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
fn a_table_is_trimmed_by_owner_and_rank_and_reloaded() {
    let home = TempDir::new().unwrap();
    let store = open(&home);
    let table = Table::<u32>::load(&store, "t");
    for (key, value) in [("a", 1), ("b1", 2), ("b2", 4), ("b3", 3)] {
        table.put(key, value, Urgency::Minute);
    }
    table.trim_fairly(2, |key, _| key[..1].into(), |value| *value);
    store.close();
    let store = open(&home);
    assert_eq!(Table::<u32>::load(&store, "t").scan(""), [("a".into(), 1.into()), ("b2".into(), 4.into())]);
    store.close();
}

fn until(what: &str, condition: impl Fn() -> bool) {
    let waited = (0..6000).find(|_| {
        std::thread::sleep(std::time::Duration::from_millis(10));
        condition()
    });
    assert!(waited.is_some(), "gave up waiting until {what}");
}

/// A full disk does this when the log still has room for a change, and sled has none for its whole page.
#[test]
fn a_large_page_that_sled_cannot_write_is_reported_and_the_store_heals() {
    let home = TempDir::new().unwrap();
    // A writer that hangs would also hang the store's drop.
    let store = std::mem::ManuallyDrop::new(open(&home));
    let has_problem = || store.watch_health().borrow().problem.is_some();
    store.save("words", Urgency::Second, Arc::new(Words(vec!["a"])));
    until("it is stored", || store.queue.unsaved() == 0);
    fs::remove_dir_all(home.path().join("store/data/sled/blobs")).unwrap();
    let large: Arc<dyn Document> = Arc::new(Noise(1, 400_000));
    store.save("large", Urgency::Second, Arc::clone(&large));
    until("the failure is reported", has_problem);
    until("the store works again", || !has_problem());
    store.close();

    fs::remove_file(home.path().join("store/data/log")).unwrap();
    let store = open(&home);
    assert_eq!([store.take("words").len(), store.take("large").len()], [1, 1], "sled alone has both");
    store.close();
}
