//! Ends a connection whose client has stopped reading.

use std::{
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    time::{Sleep, sleep},
};

const WRITE_LIMIT: Duration = Duration::from_secs(30);

/// A stream whose writes fail once they have been blocked for too long.
pub struct WriteTimeout {
    stream: TcpStream,
    /// Runs while a write cannot go on.
    blocked: Option<Pin<Box<Sleep>>>,
    reads: Arc<AtomicU32>,
}

impl WriteTimeout {
    /// It counts its reads in `reads`.
    pub fn new(stream: TcpStream, reads: Arc<AtomicU32>) -> Self {
        Self { stream, blocked: None, reads }
    }
}

impl AsyncRead for WriteTimeout {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let read = ready!(Pin::new(&mut self.stream).poll_read(cx, buf));
        self.reads.fetch_add(1, Relaxed);
        Poll::Ready(read)
    }
}

impl AsyncWrite for WriteTimeout {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[io::IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if let Poll::Ready(written) = Pin::new(&mut self.stream).poll_write_vectored(cx, bufs) {
            self.blocked = None;
            return Poll::Ready(written);
        }
        ready!(self.blocked.get_or_insert_with(|| Box::pin(sleep(WRITE_LIMIT))).as_mut().poll(cx));
        // A reset frees the kernel's buffers too.
        self.stream.set_zero_linger()?;
        Poll::Ready(Err(io::Error::new(io::ErrorKind::TimedOut, "the client has stopped reading")))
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
