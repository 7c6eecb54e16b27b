//! Listening sockets that systemd holds across restarts, and passes to the hub.

use std::{io, net::SocketAddr};

use listenfd::ListenFd;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tracing::warn;

use crate::sys::tasks::Tasks;

static UNCLAIMED: Mutex<Vec<(SocketAddr, std::net::TcpListener)>> = Mutex::new(Vec::new());

/// Call it before any thread starts: it changes the environment.
pub fn inherit() {
    let mut passed = ListenFd::from_env();
    for index in 0..passed.len() {
        let mut take = || {
            let socket = passed.take_tcp_listener(index)?.ok_or(io::ErrorKind::NotFound)?;
            socket.set_nonblocking(true)?;
            io::Result::Ok((socket.local_addr()?, socket))
        };
        match take() {
            Ok(socket) => UNCLAIMED.lock().push(socket),
            Err(error) => warn!(%error, "ignoring a socket that systemd passed"),
        }
    }
}

/// Takes the socket that systemd passed for this address, if it passed one.
pub(super) fn claim(address: SocketAddr) -> Option<io::Result<TcpListener>> {
    UNCLAIMED
        .lock()
        .extract_if(.., |(bound, _)| *bound == address)
        .next()
        .map(|(_, socket)| TcpListener::from_std(socket))
}

/// Closes each connection to an inherited socket that is not `wanted`. Its client would wait for ever.
pub fn turn_away_others(wanted: &[SocketAddr], tasks: &Tasks) {
    for (address, socket) in UNCLAIMED.lock().extract_if(.., |(bound, _)| !wanted.contains(bound)) {
        warn!(%address, "poolhub.socket listens where the hub's settings do not; run poolhub install again");
        tasks.spawn(async move {
            let Ok(socket) = TcpListener::from_std(socket) else { return };
            while socket.accept().await.is_ok() {}
        });
    }
}
