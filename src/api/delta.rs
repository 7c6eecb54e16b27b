//! What a hub and poolhub-manager say on a stream of deltas. No I/O.
//!
//! The hub upgrades an HTTP request and says [`Hello`]. If the manager's history has the hub's state, the changes since
//! follow. Otherwise it asks for the hub's [`Holdings`], and sends what they lack. A [`Message::Bookmark`] says that the
//! hub is current. Each message carries a hash of all that the stream has said, so none can be changed or lost unnoticed.

mod packing;
mod receiver;
mod view;

use std::time::Duration;

use bytes::Bytes;
use ring::digest;
use zstd_safe::{CCtx, DCtx};

use super::{Malformed, watch::Change};
pub use receiver::{News, Receiver};
pub use view::{Item, View};

/// Of the hub's request. Its query has the `resource`.
pub const PATH: &str = "/poolhub/v1/deltas";
/// In its `Upgrade` header.
pub const PROTOCOL: &str = "poolhub-deltas";
/// In the manager's reply: the resourceVersion that it has reached.
pub const VERSION_HEADER: &str = "x-poolhub-version";
/// How long the manager may hold a request while it catches up with the API server.
pub const CATCH_UP_LIMIT: Duration = Duration::from_secs(8);
/// The silence after which a manager that is current sends a bookmark.
pub const BOOKMARK_AFTER: Duration = Duration::from_secs(20);
/// Of a message, and of what it decompresses to.
pub const SIZE_LIMIT: usize = 16 << 20;
/// Higher ones save almost nothing here.
const LEVEL: i32 = 6;

/// The hub's first message.
#[derive(prost::Message)]
pub struct Hello {
    /// 0 if it holds nothing.
    #[prost(uint64, tag = 1)]
    pub version: u64,
    /// The [`View::digest`] of what it holds.
    #[prost(fixed64, tag = 2)]
    pub digest: u64,
    #[prost(message, required, tag = 3)]
    pub view: View,
}

/// The hub's answer to [`Message::Compare`].
#[derive(prost::Message)]
pub struct Holdings {
    /// The low half of each item's fingerprint.
    #[prost(fixed32, repeated, tag = 1)]
    pub fingerprints: Vec<u32>,
}

/// What the manager sends.
#[derive(prost::Message)]
pub struct Frame {
    #[prost(oneof = "Message", tags = "1, 2, 3, 4, 5")]
    pub message: Option<Message>,
    /// The [`Chain`] after this message.
    #[prost(fixed64, tag = 6)]
    pub check: u64,
}

/// The content of a [`Frame`].
#[derive(prost::Oneof)]
pub enum Message {
    #[prost(message, tag = 1)]
    Compare(()),
    /// Items of a new list: compressed, each as field 1 of a message.
    #[prost(bytes = "bytes", tag = 2)]
    Page(Bytes),
    #[prost(message, tag = 3)]
    Delta(Delta),
    #[prost(message, tag = 4)]
    List(ListEnd),
    #[prost(uint64, tag = 5)]
    Bookmark(u64),
}

/// One change of one object.
#[derive(prost::Message)]
pub struct Delta {
    /// The key of the held object against which it is compressed, if any.
    #[prost(string, tag = 1)]
    pub base: String,
    #[prost(bytes = "bytes", tag = 2)]
    pub compressed: Bytes,
    #[prost(bool, tag = 3)]
    pub is_deletion: bool,
    /// It is part of a new list, and counts only at that list's end.
    #[prost(bool, tag = 4)]
    pub is_of_a_list: bool,
}

impl Delta {
    /// A watcher's event says whether the object is new to it.
    pub fn change(&self) -> Change {
        if self.is_deletion { Change::Deleted } else { Change::Modified }
    }
}

/// Ends a new list, which is what the hub holds with the pages and deltas since the last.
#[derive(prost::Message)]
pub struct ListEnd {
    #[prost(uint64, tag = 1)]
    pub version: u64,
    /// The list's `Format`, in JSON.
    #[prost(bytes = "vec", tag = 2)]
    pub format: Vec<u8>,
    /// The places in the [`Holdings`] of the items that it lacks.
    #[prost(uint32, repeated, tag = 3)]
    pub removed: Vec<u32>,
    #[prost(fixed64, tag = 4)]
    pub digest: u64,
}

/// The first 64 bits of SHA-256.
pub fn hash(bytes: &[u8]) -> u64 {
    digest::digest(&digest::SHA256, bytes).as_ref().first_chunk().map_or(0, |first| u64::from_be_bytes(*first))
}

/// A hash of all that a stream has said.
#[derive(Clone, Copy, Default)]
pub struct Chain(u64);

impl Chain {
    /// Adds a message, and gives its check. `content` is the [`hash`] of what it decompresses to, if anything.
    pub fn add(&mut self, message: &Message, content: u64) -> u64 {
        let [kind, first, second] = match message {
            Message::Compare(()) => [1, 0, 0],
            Message::Page(_) => [2, 0, 0],
            Message::Delta(delta) => [3, delta.is_deletion.into(), delta.is_of_a_list.into()],
            Message::List(end) => [4, end.version, end.digest ^ hash(&end.format)],
            Message::Bookmark(version) => [5, *version, 0],
        };
        self.0 = hash([self.0, kind, first, second, content].map(u64::to_be_bytes).as_flattened());
        self.0
    }
}

/// A message on the wire: its length in 32 bits, and then itself.
pub fn framed(message: &impl prost::Message) -> Vec<u8> {
    [&(message.encoded_len() as u32).to_be_bytes(), &message.encode_to_vec()[..]].concat()
}

/// Reads a message without its length.
pub fn decode<M: prost::Message + Default>(bytes: Bytes) -> Result<M, Malformed> {
    M::decode(bytes).map_err(|_| Malformed::new("a message of the deltas is not valid protobuf"))
}

fn zstd_failure(code: usize) -> Malformed {
    Malformed(format!("zstd: {}", zstd_safe::get_error_name(code)))
}

/// Packs the bytes, and compresses that with zstd. What `base` has too takes almost no room.
pub fn compress(bytes: &[u8], base: &[u8]) -> Result<Bytes, Malformed> {
    let (packed, base) = (packing::pack(bytes), packing::pack(base));
    let (mut context, mut compressed) = (CCtx::create(), Vec::with_capacity(zstd_safe::compress_bound(packed.len())));
    context.compress_using_dict(&mut compressed, &packed, &base, LEVEL).map_err(zstd_failure)?;
    Ok(Bytes::copy_from_slice(&compressed))
}

fn decompress(context: &mut DCtx<'static>, compressed: &[u8], base: &[u8]) -> Result<Vec<u8>, Malformed> {
    let size = zstd_safe::get_frame_content_size(compressed).ok().flatten().filter(|size| *size <= SIZE_LIMIT as u64);
    let size = size.ok_or_else(|| Malformed::new("a delta has no size, or too large a one"))?;
    let mut packed = Vec::with_capacity(size as usize);
    // Nothing packed begins as a zstd dictionary does, so the base counts as plain content.
    context.decompress_using_dict(&mut packed, compressed, &packing::pack(base)).map_err(zstd_failure)?;
    packing::unpack(&packed)
}
