//! Fewer packets for small exchanges. Each packet costs 52 bytes of headers, and often an acknowledgement.

use std::{
    io::{self, IoSlice},
    os::fd::AsFd,
    pin::Pin,
    task::{Context, Poll, ready},
};

use rustix::{
    io::Errno,
    net::{RecvFlags, SendFlags},
};
use tokio::{
    io::{AsyncRead, AsyncWrite, Interest, ReadBuf},
    net::TcpStream,
};

use crate::sys::sockets::set_low_water_mark;

const GATHER_BYTES: usize = 4096;
/// Linux looks at the send buffer's limit only when it begins a segment, which may grow to 64 KiB. So a larger write is
/// cut to this, and marked as its segment's end.
const SEGMENT_BYTES: usize = 6000;

/// Holds small writes back for one round of the scheduler. HTTP/2 flushes a request's head before its
/// body has had a turn; here they leave as one TLS record.
pub struct CoalescedWrites<S> {
    stream: S,
    waiting: Vec<u8>,
    has_yielded: bool,
}

impl<S: AsyncWrite + Unpin> CoalescedWrites<S> {
    pub fn new(stream: S) -> Self {
        Self { stream, waiting: Vec::new(), has_yielded: false }
    }

    fn poll_drain(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.waiting.is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_write(cx, &self.waiting))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => drop(self.waiting.drain(..written)),
            }
        }
        self.has_yielded = false;
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for CoalescedWrites<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buf)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for CoalescedWrites<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        if self.waiting.len() + buf.len() > GATHER_BYTES {
            ready!(self.poll_drain(cx))?;
        }
        if buf.len() > GATHER_BYTES {
            return Pin::new(&mut self.stream).poll_write(cx, buf);
        }
        self.waiting.extend_from_slice(buf);
        Poll::Ready(Ok(buf.len()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.waiting.is_empty() && !std::mem::replace(&mut self.has_yielded, true) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        ready!(self.poll_drain(cx))?;
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_drain(cx))?;
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

/// A socket that keeps each write to [`SEGMENT_BYTES`], and acknowledges a reply's head and body together. After a
/// pause Linux would acknowledge each at once, and it forgets the setting, so that is made again with each write.
pub struct ThinLinkSocket {
    stream: TcpStream,
    /// Before 4.18, Linux does not signal bytes that arrived under a higher low-water mark.
    may_have_unsignalled_bytes: bool,
}

impl ThinLinkSocket {
    pub fn new(stream: TcpStream) -> Self {
        Self { stream, may_have_unsignalled_bytes: false }
    }

    /// From now on the kernel wakes nobody for fewer bytes.
    pub fn wake_after(&mut self, bytes: u16) -> io::Result<()> {
        self.may_have_unsignalled_bytes = true;
        set_low_water_mark(self.stream.as_fd(), bytes)
    }
}

impl AsyncRead for ThinLinkSocket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.may_have_unsignalled_bytes {
            match rustix::net::recv(&self.stream, buf.initialize_unfilled(), RecvFlags::empty()) {
                Err(Errno::AGAIN) => self.may_have_unsignalled_bytes = false,
                read => return Poll::Ready(read.map(|(length, _)| buf.advance(length)).map_err(io::Error::from)),
            }
        }
        Pin::new(&mut self.stream).poll_read(cx, buf)
    }
}

impl AsyncWrite for ThinLinkSocket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let _ = self.stream.set_quickack(false);
        let is_large = bufs.iter().map(|buf| buf.len()).sum::<usize>() > SEGMENT_BYTES;
        let Some(first) = bufs.iter().find(|buf| is_large && !buf.is_empty()) else {
            return Pin::new(&mut self.stream).poll_write_vectored(cx, bufs);
        };
        let segment = &first[..first.len().min(SEGMENT_BYTES)];
        let send = || Ok(rustix::net::send(&self.stream, segment, SendFlags::EOR | SendFlags::NOSIGNAL)?);
        loop {
            ready!(self.stream.poll_write_ready(cx))?;
            match self.stream.try_io(Interest::WRITABLE, send) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                sent => return Poll::Ready(sent),
            }
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn a_flush_waits_one_turn_for_more() {
        let mut gathered = CoalescedWrites::new(Vec::new());
        gathered.write_all(b"head").await.unwrap();
        assert!(gathered.flush().now_or_never().is_none() && gathered.stream.is_empty());
        gathered.write_all(b"body").await.unwrap();
        gathered.flush().now_or_never().unwrap().unwrap();
        assert_eq!(gathered.stream, b"headbody");
    }

    #[tokio::test]
    async fn writes_of_any_size_pass_a_narrow_stream_in_order() {
        let (mut rng, (near, mut far), mut received) =
            (fastrand::Rng::with_seed(1), tokio::io::duplex(700), Vec::new());
        let writes = Vec::from_iter((0..200).map(|index| vec![index; rng.usize(..GATHER_BYTES * 2) >> rng.u8(..8)]));
        let send = async {
            let mut gathered = CoalescedWrites::new(near);
            for write in &writes {
                gathered.write_all(write).await.unwrap();
                if rng.bool() {
                    gathered.flush().await.unwrap();
                }
            }
            gathered.shutdown().await.unwrap();
        };
        tokio::join!(send, far.read_to_end(&mut received)).1.unwrap();
        assert!(received == writes.concat());
    }
}
