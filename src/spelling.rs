//! For tests that pin how a type is spelled on disk, in etcd, or between hubs. Serde takes those
//! spellings from the names of fields and variants, so a rename would lose what a release has written.
//! If such a test fails after a rename, keep the old spelling with `#[serde(rename)]`.

use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

/// Asserts that `released` reads as a `T`, which is then written exactly so.
#[track_caller]
pub fn assert_spelled<T: Serialize + DeserializeOwned>(released: Value) {
    let read: T = serde_json::from_value(released.clone()).unwrap();
    assert_eq!(serde_json::to_value(read).unwrap(), released);
}
