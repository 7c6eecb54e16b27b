//! The parts of etcd's v3 API that the coordinator uses. Names and tags are those of etcd's `rpc.proto` and `kv.proto`.

use bytes::Bytes;
use prost::Message;

/// Values of [`Compare::result`].
pub mod result {
    /// The target is the given value.
    pub const EQUAL: i32 = 0;
    /// The target is above it.
    pub const GREATER: i32 = 1;
}

/// Values of [`Compare::target`].
pub mod target {
    /// The revision of the key's last change.
    pub const MOD: i32 = 2;
    /// The key's value.
    pub const VALUE: i32 = 3;
}

/// The start of every response.
#[derive(Message)]
pub struct ResponseHeader {
    #[prost(uint64, tag = "3")]
    pub revision: u64,
}

/// One key as it is stored.
#[derive(Message)]
pub struct KeyValue {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(uint64, tag = "3")]
    pub mod_revision: u64,
    #[prost(bytes = "bytes", tag = "5")]
    pub value: Bytes,
}

/// Reads one key, or those up to `range_end`.
#[derive(Message)]
pub struct RangeRequest {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(string, tag = "2")]
    pub range_end: String,
    #[prost(uint64, tag = "3")]
    pub limit: u64,
    /// 0 for the newest.
    #[prost(uint64, tag = "4")]
    pub revision: u64,
}

/// One page of keys.
#[derive(Message)]
pub struct RangeResponse {
    #[prost(message, required, tag = "1")]
    pub header: ResponseHeader,
    #[prost(message, repeated, tag = "2")]
    pub kvs: Vec<KeyValue>,
    #[prost(bool, tag = "3")]
    pub more: bool,
}

/// A condition of a transaction. It has one of the last two fields.
#[derive(Message)]
pub struct Compare {
    #[prost(int32, tag = "1")]
    pub result: i32,
    #[prost(int32, tag = "2")]
    pub target: i32,
    #[prost(string, tag = "3")]
    pub key: String,
    #[prost(uint64, optional, tag = "6")]
    pub mod_revision: Option<u64>,
    #[prost(string, optional, tag = "7")]
    pub value: Option<String>,
}

/// Writes one key.
#[derive(Message)]
pub struct PutRequest {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(bytes = "bytes", tag = "2")]
    pub value: Bytes,
}

/// Deletes the keys up to `range_end`.
#[derive(Message)]
pub struct DeleteRangeRequest {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(string, tag = "2")]
    pub range_end: String,
}

/// A step of a transaction. It has one of its fields.
#[derive(Message)]
pub struct RequestOp {
    #[prost(message, optional, tag = "2")]
    pub request_put: Option<PutRequest>,
    #[prost(message, optional, tag = "3")]
    pub request_delete_range: Option<DeleteRangeRequest>,
}

/// Does `success` if every condition holds.
#[derive(Message)]
pub struct TxnRequest {
    #[prost(message, repeated, tag = "1")]
    pub compare: Vec<Compare>,
    #[prost(message, repeated, tag = "2")]
    pub success: Vec<RequestOp>,
}

/// Whether the conditions held.
#[derive(Message)]
pub struct TxnResponse {
    #[prost(message, required, tag = "1")]
    pub header: ResponseHeader,
    #[prost(bool, tag = "2")]
    pub succeeded: bool,
}

/// Drops the history before a revision.
#[derive(Message)]
pub struct CompactionRequest {
    #[prost(uint64, tag = "1")]
    pub revision: u64,
}

/// The only message that is sent on a watch.
#[derive(Message)]
pub struct WatchRequest {
    #[prost(message, required, tag = "1")]
    pub create_request: WatchCreateRequest,
}

/// Watches the keys up to `range_end`.
#[derive(Message)]
pub struct WatchCreateRequest {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(string, tag = "2")]
    pub range_end: String,
    #[prost(uint64, tag = "3")]
    pub start_revision: u64,
}

/// The events of whole revisions, or the watch's end.
#[derive(Message)]
pub struct WatchResponse {
    #[prost(bool, tag = "4")]
    pub canceled: bool,
    /// Not 0 if etcd no longer has the revision that was asked for.
    #[prost(uint64, tag = "5")]
    pub compact_revision: u64,
    #[prost(message, repeated, tag = "11")]
    pub events: Vec<Event>,
}

/// One change to one key.
#[derive(Message)]
pub struct Event {
    /// etcd's `type`, which is 0 for a put and 1 for a deletion.
    #[prost(bool, tag = "1")]
    pub is_deletion: bool,
    #[prost(message, required, tag = "2")]
    pub kv: KeyValue,
}
