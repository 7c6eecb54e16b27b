//! The credential with which a write that was accepted offline is delivered.

use bytes::Bytes;
use http::HeaderValue;
use serde::{Deserialize, Serialize};

use crate::{store::base64_bytes, upstream::Credential};

/// A [`Credential`] as it is stored.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Sender {
    Node,
    Token(#[serde(with = "base64_bytes")] Bytes),
    Anonymous,
}

impl Sender {
    /// It copies a token, so as not to hold the buffer of its request.
    pub fn of(credential: &Credential) -> Self {
        match credential {
            Credential::Node => Self::Node,
            Credential::Caller(token) => Self::Token(Bytes::copy_from_slice(token.as_bytes())),
            Credential::None => Self::Anonymous,
        }
    }

    /// The reverse of [`Self::of`].
    pub fn credential(&self) -> Credential {
        match self {
            Self::Node => Credential::Node,
            Self::Token(token) => HeaderValue::from_bytes(token).map_or(Credential::None, Credential::caller),
            Self::Anonymous => Credential::None,
        }
    }
}
