//! The one content coding that the API server uses.

use std::io::Read;

use bytes::Bytes;
use http::{HeaderMap, header};

use super::Malformed;

pub fn is_applied(headers: &HeaderMap) -> bool {
    headers.get(header::CONTENT_ENCODING).is_some_and(|coding| coding == "gzip")
}

pub fn inflate(compressed: &[u8], limit: usize) -> Result<Bytes, Malformed> {
    let mut plain = Vec::new();
    let read = flate2::bufread::GzDecoder::new(compressed).take(limit as u64 + 1).read_to_end(&mut plain);
    match read {
        Ok(length) if length <= limit => Ok(plain.into()),
        Ok(_) => Err(Malformed(format!("a gzip body inflates to over {limit} bytes"))),
        Err(error) => Err(Malformed(format!("invalid gzip: {error}"))),
    }
}
