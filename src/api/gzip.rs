//! The one content coding that the API server uses.

use std::io::Read;

use bytes::Bytes;
use http::{HeaderMap, header};

use super::Malformed;

/// Whether the body that goes with these headers is gzipped.
pub fn is_applied(headers: &HeaderMap) -> bool {
    headers.get(header::CONTENT_ENCODING).is_some_and(|coding| coding == "gzip")
}

/// `None` if it is over `limit`.
pub fn inflate(compressed: &[u8], limit: usize) -> Result<Option<Bytes>, Malformed> {
    let mut plain = Vec::new();
    let read = flate2::bufread::GzDecoder::new(compressed).take(limit as u64 + 1).read_to_end(&mut plain);
    match read {
        Ok(length) => Ok((length <= limit).then(|| plain.into())),
        Err(error) => Err(Malformed(format!("invalid gzip: {error}"))),
    }
}
