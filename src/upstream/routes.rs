//! Notice of changes to the node's links, addresses and routes, after which an outage may be over.

use std::io;

use rustix::net::{self, AddressFamily, SocketFlags, SocketType, netlink::SocketAddrNetlink};
use tokio::{net::UdpSocket, sync::watch};
use tracing::warn;

use crate::tasks::Tasks;

/// `RTMGRP_LINK`, and `RTMGRP_IPV4_` and `RTMGRP_IPV6_` `IFADDR` and `ROUTE`.
const GROUPS: u32 = 0x1 | 0x10 | 0x40 | 0x100 | 0x400;

pub fn changes(tasks: &Tasks) -> watch::Receiver<()> {
    let (changed, changes) = watch::channel(());
    match subscribe() {
        Err(error) => warn!(%error, "cannot watch the node's routes; reconnecting by timer only"),
        Ok(socket) => tasks.spawn(async move {
            loop {
                match socket.recv(&mut [0; 64]).await {
                    // An overflow means that there were many changes.
                    Err(error) if error.raw_os_error() != Some(rustix::io::Errno::NOBUFS.raw_os_error()) => return,
                    _ => changed.send_replace(()),
                }
            }
        }),
    }
    changes
}

/// A netlink socket, in the type that tokio has for reading datagrams.
fn subscribe() -> io::Result<UdpSocket> {
    let socket =
        net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC, None)?;
    net::bind(&socket, &SocketAddrNetlink::new(0, GROUPS))?;
    UdpSocket::from_std(socket.into())
}
