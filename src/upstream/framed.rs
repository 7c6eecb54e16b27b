//! Messages that each follow their length, on a stream of bytes.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::timeout,
};

use super::{Error, Io};

/// A length is 32 bits, big-endian.
pub struct Framed {
    stream: Box<dyn Io>,
    buffer: BytesMut,
}

impl Framed {
    pub fn new(stream: Box<dyn Io>) -> Self {
        Self { stream, buffer: BytesMut::new() }
    }

    /// The next message, of at most `limit` bytes. It fails after a silence of `pause`, and calls `progress` as bytes
    /// arrive. Cancel-safe.
    pub async fn read(&mut self, limit: usize, pause: Duration, progress: impl Fn()) -> Result<Bytes, Error> {
        loop {
            match self.buffer.first_chunk().map(|length| u32::from_be_bytes(*length) as usize) {
                Some(length) if length > limit => return Err(Error::TooLarge),
                Some(length) if self.buffer.len() >= 4 + length => {
                    return Ok(self.buffer.split_to(4 + length).freeze().slice(4..));
                }
                Some(_) => self.buffer.reserve(16 << 10),
                // An idle stream holds little.
                None if self.buffer.is_empty() => self.buffer = BytesMut::with_capacity(1 << 10),
                None => {}
            }
            if timeout(pause, self.stream.read_buf(&mut self.buffer)).await.map_err(|_| Error::Stalled)?? == 0 {
                return Err(Error::Failed("the other end has closed".into()));
            }
            progress();
        }
    }

    /// Sends messages that have their lengths already.
    pub async fn write(&mut self, framed: &[u8]) -> Result<(), Error> {
        self.stream.write_all(framed).await?;
        Ok(self.stream.flush().await?)
    }
}
