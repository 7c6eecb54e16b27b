//! Kubernetes on the wire: requests, selectors, encodings, lists, Status and watch frames. No I/O.

mod amendment;
pub mod delta;
pub mod edit;
pub mod endpoints;
pub mod event;
mod fields;
pub mod fleet;
mod form;
pub mod gzip;
mod labels;
mod lease_pattern;
pub mod list;
mod media;
mod object;
mod part;
pub mod patch;
pub mod pod;
#[cfg(test)]
mod properties;
pub mod proto;
mod request;
pub mod response;
pub mod review;
mod schema;
mod scope;
mod status;
mod table;
pub mod transcode;
pub mod watch;

pub use amendment::Amendment;
pub use form::Form;
pub use labels::is_subdomain;
pub use lease_pattern::LeasePattern;
pub use media::{Accept, Encoding, Shape};
pub use object::{Format, Kind, Object};
pub use part::{Field, Part};
pub use request::{ReadOptions, Resource, Target, Verb, VersionMatch, is_answered_by_the_api_server, is_built_in};
pub use scope::{Filter, Scope};
pub use status::Status;

/// Of a JSON array; none for anything else.
pub fn elements(list: &serde_json::Value) -> impl Iterator<Item = &serde_json::Value> {
    list.as_array().into_iter().flatten()
}

/// 34 for a Node whose kubelet is v1.34.3.
pub fn kubelet_minor(node: &serde_json::Value) -> Option<u32> {
    node["status"]["nodeInfo"]["kubeletVersion"].as_str()?.strip_prefix("v1.")?.split('.').next()?.parse().ok()
}

/// Bytes from the network or the disk that are not what they claim to be.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub String);

impl Malformed {
    pub fn new(cause: impl Into<String>) -> Self {
        Self(cause.into())
    }
}

impl From<Malformed> for std::io::Error {
    fn from(error: Malformed) -> Self {
        Self::new(std::io::ErrorKind::InvalidData, error)
    }
}

impl From<serde_json::Error> for Malformed {
    fn from(error: serde_json::Error) -> Self {
        // serde's own message quotes the value, which may be part of a Secret.
        Self(format!("invalid JSON ({:?} error at line {}, column {})", error.classify(), error.line(), error.column()))
    }
}
