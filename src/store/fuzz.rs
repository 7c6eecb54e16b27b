//! The store's parsers, as a fuzzer meets them.

use std::collections::BTreeMap;

use super::{
    Part, Rendered, log,
    record::{Codec, KEY_LENGTH},
};

/// The input is read as a log, and as records; and it must come back unchanged from a document.
pub fn run(data: &[u8]) {
    let (codec, mut held) = (Codec::new(&[0; KEY_LENGTH]).unwrap(), BTreeMap::new());
    log::replay(data, |_, changes, end| assert!(end <= data.len() as u64 && changes.len() <= data.len())).unwrap();

    let pieces = Vec::from_iter(data.split(|&byte| byte == b'\n').take(16));
    let part = Part { fingerprint: 1, pieces: pieces.iter().map(|piece| piece.to_vec().into()).collect() };
    let (name, mut written) = (String::from_utf8_lossy(pieces[0]), Vec::new());
    codec.write(&held, &mut written, &name, |_| Some(Rendered { head: data.into(), parts: vec![part] })).unwrap();
    held.extend(written.into_iter().map(|(key, value)| (key, value.unwrap())));
    let whole = codec.read_all(&held).unwrap().0.remove(0);
    assert_eq!(
        (&*whole.name, whole.parts(|piece| Some(piece.to_vec())).next().flatten().unwrap().1.concat()),
        (&*name, pieces.concat())
    );

    held.extend(pieces.chunks_exact(2).map(|pair| (pair[0].to_vec(), pair[1].to_vec())));
    assert!(codec.read_all(&held).unwrap().0.iter().all(|document| document.head == data), "a forged record was taken");
}

/// Valid inputs.
pub fn seeds() -> Vec<Vec<u8>> {
    let commit = [&1u64.to_be_bytes()[..], &[0, 0, 0, 1], &[0, 0, 0, 1], &[0, 0, 0, 2], b"kvv"].concat();
    vec![[&commit[..], &crc32fast::hash(&commit).to_be_bytes()].concat(), b"a\nb\nda\xff\nvalue".into()]
}
